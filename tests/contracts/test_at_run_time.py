"""The contract checks while tests run, against real WireMock, and what the gate makes of that run."""

import shutil

import pytest

from support.bridge import bridge
from support.gates import Repository

CONFIG = """
[tool.seamkit.services.bank]
type = "wiremock"
contract = "bank"
"""
SPEC = """
openapi: 3.0.3
security: [{oauth: [pay]}]
components:
  securitySchemes:
    key: {type: apiKey, in: query, name: k}
    oauth:
      type: oauth2
      flows: {clientCredentials: {tokenUrl: "https://id.bank.example/oauth/token", scopes: {pay: Pay}}}
paths:
  /balance:
    get:
      parameters:
        - {name: currency, in: query, schema: {enum: [EUR]}}
        - {name: account, in: query, schema: {type: string}}
      responses:
        200: {content: {application/json: {schema: {properties: {cents: {type: integer}}}}}}
        400: {description: Refused}
  /files:
    post:
      requestBody:
        content:
          text/csv: {schema: {type: array, items: {type: object}}}
          application/json: {schema: {$ref: "#/components/schemas/Gone"}}
          text/plain: {schema: {type: string}}
          application/pdf: {schema: {type: string, format: binary}}
          image/png: {schema: {description: A scan}}
          application/zip: {}
      responses:
        204: {description: Stored}
"""
REFUSAL = """
{"priority": 1, "request": {"method": "GET", "url": "/balance?currency=XXX"}, "response": {"status": 400},
 "metadata": {"seamkit": {"waive": {"ERR_CONTRACT_UNSATISFIABLE_MATCHER": "Shows the refusal"}}}}
"""
TESTS = """
import pytest, requests

TOKEN = {"Authorization": "Bearer hush-token"}

def test_a_token_is_fetched(bank):
    bank.stub("POST", "/oauth/token", json={"access_token": "t"})
    assert requests.post(f"{bank.url}/oauth/token", data={"grant_type": "client_credentials"}).ok

def test_no_token(bank):
    assert requests.get(f"{bank.url}/balance", params={"k": "hush" + "-key"}).ok

def test_wrong_on_purpose(bank):
    assert requests.get(f"{bank.url}/balance?currency=XXX", headers=TOKEN).status_code == 400

def test_wrong_by_mistake(bank):
    assert requests.get(f"{bank.url}/balance?currency=euro", headers=TOKEN).ok

def test_a_scaffolded_error(bank):
    assert requests.get(f"{bank.url}/balance?account=hush-account", headers=TOKEN).status_code == 200
    bank.set_scenario("errors", "503")
    assert requests.get(f"{bank.url}/balance", headers=TOKEN).status_code == 503

@pytest.mark.parametrize("cents", ["{{randomInt}}", '"a"{{! text }}'])
def test_a_template(bank, cents):
    response = {"body": '{"cents": %s }' % cents, "transformers": ["response-template"]}
    response["headers"] = {"Content-Type": "application/json"}
    bank.stub({"priority": 1, "request": {"method": "GET", "url": "/balance"}, "response": response})
    assert requests.get(f"{bank.url}/balance", headers=TOKEN).ok

def test_a_stub_that_cannot_be_checked(bank):
    bank.stub({"request": {"method": "GET", "url": "/balance"}, "response": {"transformers": ["ours"]}})

def upload(bank, kind, **stub):
    bank.stub({"request": {"method": "POST", "url": "/files"}, "response": {"status": 204}, **stub})
    assert requests.post(f"{bank.url}/files", b"{}", headers=TOKEN | {"Content-Type": kind}).ok

@pytest.mark.parametrize("kind", ["text/csv", "application/json"])
def test_an_unchecked_upload(bank, kind):
    upload(bank, kind)

def test_opaque_and_waived_uploads(bank):
    for kind in ("text/plain", "application/pdf", "image/png", "application/zip"):
        upload(bank, kind)
    upload(bank, "text/csv", metadata={"seamkit": {"waive": {"ERR_REQUEST_UNCHECKED": "Read by eye"}}})
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, servers):
    """The project, and its one run."""
    bank = Repository(tmp_path_factory.mktemp("bank"), bridge("bank", servers("wiremock")))
    bank.configure(CONFIG)
    bank.write("bank/openapi.yaml", SPEC)
    assert bank.cli("contracts", "scaffold", "/balance").ret == 0
    bank.write("bank/mappings/refusal.json", REFUSAL)
    bank.write("test_bank.py", TESTS)
    bank.begin()
    return bank, bank.pytest("-rA")


def test_requests_need_credentials_and_a_stubs_waiver_holds(run):
    _, result = run
    result.assert_outcomes(passed=5, failed=6)
    result.stdout.fnmatch_lines(["FAILED*test_no_token*", "FAILED*test_wrong_by_mistake*"])
    result.stdout.fnmatch_lines(["*meets no security scheme of GET /balance: send an OAuth access token*"])


def test_a_tests_own_template_is_judged_by_what_it_renders_and_no_unchecked_stub_passes(run):
    _, result = run
    result.stdout.fnmatch_lines(["ERR_STUB_BREAKS_CONTRACT*", '*/cents: expected integer, got "a"*'])
    result.stdout.fnmatch_lines(["E *ERR_STUB_UNCHECKED*", "*rewritten by the transformer ours*"])


def test_a_request_that_cannot_be_checked_fails_and_an_opaque_body_does_not(run):
    _, result = run
    for reason in ("*a body of type text/csv cannot be compared*", "*ERR_CONTRACT_SPEC_FAULT*Gone*"):
        result.stdout.fnmatch_lines(["ERR_REQUEST_UNCHECKED*", reason])
    result.stdout.fnmatch_lines(["PASSED*test_opaque_and_waived_uploads"])


def test_a_key_that_the_spec_names_stays_out_of_the_evidence(run):
    bank, _ = run
    report = (bank.root / ".seamkit/runs/run.jsonl").read_text()
    assert "/balance?k=***" in report
    assert "hush-key" not in report


def test_a_parameter_that_only_a_test_sends_is_used(run):
    bank, _ = run
    bank.replace("bank/openapi.yaml", "name: account", "name: iban")
    [blocker] = (each for each in bank.blockers() if each.startswith("ERR_CONTRACT_"))
    assert blocker.startswith(
        "ERR_CONTRACT_BREAKING_CHANGE test_bank.py:1 in GET /balance, the query parameter account"
    )
    assert "test_a_scaffolded_error" in blocker
    assert "hush-account" not in (bank.root / ".seamkit/runs/run.jsonl").read_text()


@pytest.mark.slow
def test_what_the_tests_send_outlasts_a_run_of_one_test(run, tmp_path, servers):
    bank = Repository(tmp_path, bridge("bank", servers("wiremock")))
    shutil.copytree(run[0].root, bank.root, dirs_exist_ok=True)
    bank.write("bank/openapi.yaml", SPEC)
    bank.pytest("test_bank.py::test_a_token_is_fetched").assert_outcomes(passed=1)
    bank.replace("bank/openapi.yaml", "name: account", "name: iban")
    result = bank.cli("contracts", "check", "--changed", "HEAD")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*BREAKING_CHANGE*account was removed*test_a_scaffolded_error*"])

    shutil.rmtree(bank.root / ".seamkit")
    result = bank.cli("contracts", "check", "--changed", "HEAD")
    assert (result.ret, "not used" in result.stdout.str()) == (0, False)
    result.stdout.fnmatch_lines(["*warning ERR_CONTRACT_NOT_JUDGED*account was removed*run the tests"])
