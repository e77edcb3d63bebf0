"""Turning the checks on in a project: the baseline, scaffolding, and changes to a spec in git."""

import json

import pytest
from typer.testing import CliRunner

from seamkit.cli import build_app
from seamkit.core.errors import ConfigError
from support.contracts import INTEGER, STRING, content, openapi, record, ref, returning, stub, write
from support.gates import Repository

CONFIG = '[tool.seamkit]\n[tool.seamkit.services.bank]\ntype = "wiremock"\ncontract = "bank"\n'
SEAM = '[[tool.seamkit.seams]]\npaths = ["bank"]\nservice = "bank"\nrisk = "{}"\nreason = "Pays"\n'
THING = record(["id"], id=INTEGER, fee=INTEGER)
PET = {
    "oneOf": [ref("Cat")],
    "discriminator": {"propertyName": "kind", "mapping": {"cat": ref("Cat")["$ref"]}},
}
CREATED = content(PET) | {"headers": {"Location": {"required": True, "schema": STRING}}}
SPEC = openapi(
    {
        "/it": {"get": returning({"$ref": "thing.json"})},
        "/pets/{pet-id}": {
            "put": {"operationId": "putPet", "responses": {"201": CREATED, "4XX": content(ref("Cat"))}}
        },
    },
    {"Cat": record(["kind", "id"], kind=STRING, id=INTEGER | {"readOnly": True}, mother=ref("Cat"))},
    servers=[{"url": "https://bank.example/v1"}],
)


@pytest.fixture
def bank(tmp_path, monkeypatch):
    made = Repository(tmp_path, {})
    made.configure(CONFIG)
    write(tmp_path / "bank/openapi.json", SPEC)
    write(tmp_path / "bank/thing.json", THING)
    write(tmp_path / "bank/mappings/get-it.json", stub({"id": 1, "fee": 2}))
    monkeypatch.chdir(tmp_path)
    return made


def seamkit(*arguments):
    return CliRunner().invoke(build_app(), list(arguments), catch_exceptions=False)


def contract_blockers(bank):
    return [each for each in bank.blockers() if each.startswith("ERR_CONTRACT_")]


def test_the_baseline_holds_todays_findings_beside_the_lints(bank):
    bank.write("test_a.py", "def test_it(): pass")
    write(bank.root / "bank/mappings/bad.json", stub({"id": "x"}, url="/it?a=1"))
    bank.begin()
    assert seamkit("contracts", "check").exit_code == 1
    for command in (("contracts", "check"), ("lint",), ("contracts", "check")):
        assert seamkit(*command, "--update-baseline").exit_code == 0
    bank.write("bank/mappings/bad.json", "\n\n" + (bank.root / "bank/mappings/bad.json").read_text())
    assert seamkit("contracts", "check").stdout.endswith("0 error(s), 0 warning(s); 3 in the baseline\n")
    assert (seamkit("lint").exit_code, contract_blockers(bank)) == (0, [])

    write(bank.root / "bank/mappings/bad.json", stub({"id": 1, "fee": "x"}, url="/it?a=1"))
    result = seamkit("contracts", "check")
    assert result.exit_code == 1
    assert "ERR_BASELINE_STALE" in result.stdout


def test_missing_error_stubs_take_one_line(bank):
    write(bank.root / "bank/mappings/pet.json", stub(None, "PUT", {"fault": "EMPTY_RESPONSE"}, url="/pets/1"))
    assert seamkit("contracts", "check").stdout.count("ERROR_PORTFOLIO: 2 operations of bank lack") == 1
    assert seamkit("contracts", "check", "--details").stdout.count("has no stub for 400") == 2


@pytest.mark.parametrize(("risk", "blocks"), [("medium", False), ("high", True)])
def test_a_risky_seam_must_have_its_error_stubs(bank, risk, blocks):
    bank.configure(CONFIG + SEAM.format(risk))
    bank.begin()
    assert (bool(contract_blockers(bank)), seamkit("contracts", "check").exit_code) == (blocks, int(blocks))


def test_scaffold_writes_valid_stubs_and_overwrites_nothing(bank):
    taken = write(bank.root / "bank/mappings/get-it-errors.json", {"mappings": []})
    before = {path: path.read_bytes() for path in taken.parent.iterdir()}
    assert seamkit("contracts", "scaffold", "putPet", "get /it").exit_code == 0
    assert {path: path.read_bytes() for path in before} == before
    made = json.loads((taken.parent / "put-pets-pet-id.json").read_text())
    # Like the stub that was there, it has no base path.
    assert made["request"] == {"method": "PUT", "urlPathTemplate": "/pets/{pet_id}"}
    assert (made["response"]["status"], made["response"]["jsonBody"]["kind"]) == (201, "cat")
    report = seamkit("contracts", "check", "--require-portfolio").stdout
    assert report == "18 stub(s) of 1 partner(s): 18 ok, 0 drift, 0 unchecked; 0 error(s), 0 warning(s)\n"
    assert seamkit("contracts", "scaffold").stdout == "0 file(s) written\n"


def test_scaffold_writes_no_stub_that_is_wrong(bank):
    write(bank.root / "bank/openapi.json", openapi({"/no": {"get": returning(STRING | {"not": STRING})}}))
    result = seamkit("contracts", "scaffold", "/no", "--no-errors")
    assert (result.exit_code, result.stdout) == (1, "0 file(s) written\n")
    assert "no valid 200 stub could be made for GET /no" in result.stderr
    with pytest.raises(ConfigError, match=r"no operation '/now'\. Did you mean '/no'"):
        seamkit("contracts", "scaffold", "/now")


@pytest.mark.parametrize("edit", ["a referenced file", "another file", "an overlay"])
def test_a_renamed_field_blocks_until_it_is_accepted(bank, edit):
    bank.begin()
    renamed = record(["id"], id=INTEGER, charge=INTEGER)
    if edit == "a referenced file":
        write(bank.root / "bank/thing.json", renamed)
    elif edit == "another file":
        write(bank.root / "v2.json", openapi({"/it": {"get": returning(renamed)}}))
        bank.append("pyproject.toml", 'spec = "v2.json"\n')
    else:
        target = "$.paths['/it']..schema"
        actions = [{"target": f"{target}['$ref']", "remove": True}, {"target": target, "update": renamed}]
        write(bank.root / "fixes.json", {"overlay": "1.0.0", "actions": actions})
        bank.append("pyproject.toml", 'overlay = "fixes.json"\n')
    bank.commit()
    result = seamkit("contracts", "check", "--changed", "main")
    assert result.exit_code == 1
    assert "/fee was removed, or renamed to charge\n    old spec: thing.json#/properties/fee" in result.stdout
    [blocker] = contract_blockers(bank)
    assert blocker.startswith("ERR_CONTRACT_BREAKING_CHANGE bank/mappings/get-it.json:1")
    seamkit("gate", "--base", "main", "--update-baseline")
    assert (contract_blockers(bank), seamkit("contracts", "check", "--changed", "main").exit_code) == ([], 0)


def test_diff_takes_files_and_revisions(bank):
    bank.begin()
    write(bank.root / "new.json", openapi({"/it": {"get": returning(record(["id"], id=INTEGER))}}))
    for old in ("bank/openapi.json", "main:bank/openapi.json"):
        result = seamkit("contracts", "diff", old, "new.json", "--format", "json")
        [finding] = json.loads(result.stdout)["stubs"][0]["findings"]
        assert (result.exit_code, finding["old_pointer"]) == (1, "thing.json#/properties/fee")
    same = seamkit("contracts", "diff", "bank/openapi.json", "bank/openapi.json")
    assert (same.exit_code, same.stdout.splitlines()[0]) == (0, "bank: 0 change(s) to what is not used")
    with pytest.raises(ConfigError, match=r"SPEC_INVALID: cannot read gone\.json"):
        seamkit("contracts", "diff", "gone.json", "new.json")


def test_an_older_spec_that_cannot_be_read_blocks_until_it_is_accepted(bank):
    write(bank.root / "bank/thing.json", "{")
    bank.begin()
    write(bank.root / "bank/thing.json", THING)
    result = seamkit("contracts", "check", "--changed", "main")
    assert (result.exit_code, "was not compared" in result.stdout) == (1, True)
    seamkit("contracts", "check", "--changed", "main", "--update-baseline")
    assert (contract_blockers(bank), seamkit("contracts", "check", "--changed", "main").exit_code) == ([], 0)


@pytest.mark.parametrize("way", ["the baseline", "the stub", "pyproject.toml"])
def test_an_unchecked_stub_blocks_until_it_is_accepted_and_then_stays_in_sight(bank, way):
    code = "ERR_CONTRACT_TEMPLATED"
    template = stub({}, response={"body": "{{request.body}}", "transformers": ["response-template"]})
    write(bank.root / "bank/mappings/get-it.json", template)
    bank.begin()
    assert seamkit("contracts", "check").exit_code == 1
    assert [blocker.split()[0] for blocker in contract_blockers(bank)] == [code]
    if way == "the baseline":
        seamkit("contracts", "check", "--update-baseline")
    elif way == "the stub":
        waiver = {"metadata": {"seamkit": {"waive": {code: "It echoes"}}}}
        write(bank.root / "bank/mappings/get-it.json", template | waiver)
    else:
        waiver = f'[[tool.seamkit.waivers]]\ncode = "{code}"\npaths = ["bank"]\nreason = "It echoes"\n'
        bank.append("pyproject.toml", waiver)
    result = seamkit("contracts", "check")
    assert (result.exit_code, contract_blockers(bank)) == (0, [])
    assert "0 ok, 0 drift, 1 unchecked" in result.stdout
    assert "STALE" not in result.stdout


def test_a_finding_masks_what_the_evidence_would(bank):
    secrets = {"private_key": "hush-1", "cvv": "hush-2", "card": {"credentials": {"pin": "hush-3"}}}
    write(bank.root / "bank/thing.json", record(**dict.fromkeys(secrets, INTEGER)))
    write(bank.root / "bank/mappings/get-it.json", stub(secrets))
    output = seamkit("contracts", "check").stdout
    assert (output.count("expected integer"), "hush" in output) == (3, False)


@pytest.mark.parametrize("style", ["text", "json", "junit"])
def test_no_name_becomes_a_workflow_command(bank, style):
    write(bank.root / "bank/mappings/a.json", stub(urlPath="/##[error]x\n::error::y"))
    bank.write("::error::test_a.py/test_##[error].py", "def test_it(): pass")
    output = seamkit("contracts", "check", "--format", style).stdout
    output += seamkit("lint", "--format", style.replace("junit", "text")).stdout
    assert "error]" in output
    assert "##[" not in output
    assert not any(line.lstrip().startswith("::") for line in output.splitlines())


@pytest.mark.parametrize("place", ["a link", "a submodule"])
def test_an_older_spec_is_found_behind(bank, place):
    vendor = Repository(bank.root / "vendor", {})
    write(vendor.root / "v1.json", openapi({"/it": {"get": returning(THING)}}))
    if place == "a submodule":
        vendor.begin()
    (bank.root / "bank/openapi.json").unlink()
    (bank.root / "bank/openapi.json").symlink_to("../vendor/v1.json")
    if place == "a submodule":
        bank.append("pyproject.toml", 'spec = "vendor/v1.json"\n')
    bank.begin()
    write(vendor.root / "v1.json", openapi({"/it": {"get": returning(record(["id"], id=INTEGER))}}))
    assert "/fee was removed" in seamkit("contracts", "check", "--changed", "main").stdout
