"""`seamkit contracts check --live`, against real WireMock."""

import json
import socket

import pytest
from hypothesis.configuration import storage_directory

from seamkit.cli.contracts import check_live
from seamkit.config.project import Project
from seamkit.contracts.check import check_partner
from seamkit.contracts.contract import Contract
from seamkit.contracts.partners import Partner
from seamkit.contracts.replay import generate
from support.bridge import bridge
from support.contracts import SAMPLE_PARTNERS
from support.wiremock import CLEARING, write_stubs

PET = {
    "type": "object",
    "required": ["id"],
    "properties": {"id": {"type": "integer"}, "name": {"type": "string", "minLength": 1}},
}
ANSWER = {"200": {"description": "", "content": {"application/json": {"schema": PET}}}}
ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}
SPEC = {
    "openapi": "3.0.3",
    "info": {"title": "Pets", "version": "1"},
    "servers": [{"url": "https://pets.example/v2"}],
    "paths": {
        "/pets": {
            "post": {"requestBody": {"content": {"application/json": {"schema": PET}}}, "responses": ANSWER}
        },
        "/pets/{id}": {"parameters": [ID], "get": {"responses": ANSWER}, "put": {"responses": ANSWER}},
        "/toys": {"get": {"responses": ANSWER}},
        "/owners": {"get": {"responses": ANSWER}},
        "/any/{name}": {"post": {"responses": {"200": {"description": ""}}}},
    },
}


def templated(method, url, body, **response):
    headers = {"Content-Type": "application/json"}
    key = "bodyFileName" if body.endswith(".json") else "body"
    response = {key: body, "headers": headers, "transformers": ["response-template"], **response}
    return {"request": {"method": method, **url}, "response": response}


def pet(id, request=None, **rest):
    response = {"jsonBody": {"id": id}, "headers": {"Content-Type": "application/json"}}
    return {
        "request": {"method": "GET", "url": f"/v2/pets/{id}", **(request or {})},
        "response": response,
        **rest,
    }


def codes(result):
    return [each.code.removeprefix("ERR_CONTRACT_") for each in result.findings]


@pytest.fixture
def check(servers, tmp_path, monkeypatch):
    """Gives the static result and the live one."""
    monkeypatch.setenv("SEAMKIT_WIREMOCK_URL", servers("wiremock").url)
    project = Project.from_table(tmp_path, {})

    def run(mappings=None, files=None, partner=None):
        if partner is None:
            (tmp_path / "openapi.json").write_text(json.dumps(SPEC))
            partner = Partner.locate("pets", write_stubs(tmp_path, mappings, files), ".")
        static = check_partner(partner, project.settings.error_portfolio)
        return static, check_live(project, partner, static)

    return run


def test_templates_are_decided_by_what_they_render(check):
    waiver = {"seamkit": {"waive": {"ERR_CONTRACT_RESPONSE_BODY": "the partner does so too"}}}
    echo = '{"id": {{jsonPath request.body \'$.id\'}}, "name": "{{jsonPath request.body \'$.name\'}}"}'
    static, live = check(
        [
            templated("POST", {"url": "/v2/pets"}, echo),
            templated("GET", {"urlPathPattern": "/v2/pets/[^/]+"}, "pets/{{request.path.[2]}}.json"),
            templated("PUT", {"url": "/v2/pets/7"}, '{"id": "{{request.path.[2]}}"}'),
            templated("PUT", {"url": "/v2/pets/8"}, '{"name": {{request.path.[2]}} }') | {"metadata": waiver},
            templated("PUT", {"url": "/v2/pets/9"}, "{{#each request.query}}"),
            templated("PUT", {"url": "/v2/pets/10"}, "absent/{{request.path.[2]}}.json"),
            templated("PUT", {"url": "/v2/pets/11"}, '{"id": {{request.path.[2]}}.5 }'),
        ],
        {"pets/1.json": '{"id": {{request.path.[2]}} }'},
    )
    assert [each.verdict for each in static.stubs] == ["unchecked"] * 2 + ["drift"] + ["unchecked"] * 4
    assert [each.verdict for each in live.stubs] == ["ok", "ok", "drift", "ok", "drift", "drift", "drift"]
    assert [codes(each) for each in live.stubs[4:]] == [["LIVE_NOT_RENDERED"]] * 2 + [["RESPONSE_BODY"]]


MATCHERS = [
    {
        "headers": {
            "X-A": {"matches": "v\\d{2}-(a|b)"},
            "X-B": {"absent": True},
            "X-C": {"doesNotMatch": "\\d+"},
        }
    },
    {
        "headers": {
            "X-A": {"and": [{"contains": "left"}, {"contains": "right"}]},
            "X-B": {"not": {"equalTo": "1"}},
        }
    },
    {
        "queryParameters": {
            "a": {"hasExactly": [{"equalTo": "1"}, {"contains": "x y"}]},
            "b": {"after": "now"},
        }
    },
    {
        "queryParameters": {
            "a": {"and": [{"after": "2020-01-01T00:00:00Z"}, {"before": "2020-01-01T02:00:00Z"}]}
        }
    },
    {"cookies": {"s": {"equalTo": "1"}}, "basicAuthCredentials": {"username": "u", "password": "p"}},
    {"host": {"equalTo": "pets.example"}, "port": 8443, "clientIp": {"equalTo": "192.0.2.1"}},
    {"formParameters": {"grant": {"equalTo": "a b&c"}}},
    {"bodyPatterns": [{"equalToJson": '{"a": "${json-unit.any-number}", "b": "${json-unit.regex}x+"}'}]},
    {"bodyPatterns": [{"matchesJsonPath": "$.a.b[1].c"}, {"matchesJsonPath": "$[?(@.n > 5 && @.s == 'x')]"}]},
    {"bodyPatterns": [{"matchesJsonPath": "$.items[?(@.sku =~ /A\\d/i)]"}, {"matchesJsonPath": "$..deep"}]},
    {
        "bodyPatterns": [
            {"matchesJsonPath": {"expression": "$['a b']", "or": [{"equalTo": "x"}, {"absent": True}]}}
        ]
    },
    {"bodyPatterns": [{"matchesJsonPath": "$[?(@.items.size() == 2)]"}]},
    {"bodyPatterns": [{"matchesJsonSchema": PET}]},
    {"bodyPatterns": [{"equalToXml": "<a b='1'/>"}]},
    {
        "bodyPatterns": [
            {"matchesXPath": "/a/b[@c='1']"},
            {"matchesXPath": {"expression": "//d/text()", "equalTo": "e"}},
        ]
    },
    {"bodyPatterns": [{"binaryEqualTo": "AAEC"}]},
    {"bodyPatterns": [{"contains": "one"}, {"matches": "\\p{Alpha}+=.*"}]},
    {
        "multipartPatterns": [
            {
                "headers": {"Content-Disposition": {"contains": 'name="f"'}},
                "bodyPatterns": [{"contains": "x"}],
            }
        ]
    },
    *(
        {"headers": {"content-type": matcher}, "multipartPatterns": [{"bodyPatterns": [{"contains": "PDF"}]}]}
        for matcher in (
            {"matches": "multipart/form-data; boundary=[0-9a-f]{32}"},
            {"equalTo": 'multipart/mixed; boundary="a b"'},
            {"contains": "multipart/related"},
        )
    ),
]
URLS = [
    {"urlPattern": "/any/query\\?page=\\d+(&size=\\d+)?"},
    {"urlPathTemplate": "/any/{n}", "pathParameters": {"n": {"matches": "[A-Z]{3}"}}},
    {"urlPathPattern": "/any/(x|y)[0-9a-f]{8}"},
]


def test_a_request_is_derived_for_every_kind_of_matcher(check):
    requests = [{"urlPath": f"/any/{number}", **each} for number, each in enumerate(MATCHERS)] + URLS
    _, live = check([{"request": {"method": "POST", **each}, "response": {}} for each in requests])
    assert [each.stub.mapping for each in live.stubs if "LIVE" in str(codes(each))] == []


def test_scenarios_faults_delays_and_rivals(check):
    _, live = check(
        [
            pet(1, scenarioName="a b", requiredScenarioState="Started", newScenarioState="later"),
            pet(1, scenarioName="a b", requiredScenarioState="later"),
            pet(2) | {"response": {"fault": "EMPTY_RESPONSE"}},
            pet(3) | {"response": pet(3)["response"] | {"fixedDelayMilliseconds": 3_600_000}},
            pet(4, {"headers": {"X-A": {"equalTo": "ab"}}}),
            pet(4, {"headers": {"X-A": {"matches": "(a)(?=b)."}}}),
            pet(5, {"headers": {"X-A": {"matches": "[ab]"}}}),
            pet(5, {"headers": {"X-A": {"doesNotContain": "z"}}}),
        ]
    )
    assert [codes(each) for each in live.stubs[:4]] == [[]] * 4
    assert (live.stubs[5].verdict, codes(live.stubs[5])) == ("unchecked", ["LIVE_NOT_REPLAYED"])
    assert [(each.verdict, codes(each)) for each in live.stubs[6:7]] == [("ok", ["LIVE_OTHER_STUB"])]


def test_a_stub_that_is_not_loaded_is_drift_and_the_rest_are_replayed(check):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        proxy = pet(1) | {"response": {"proxyBaseUrl": f"http://127.0.0.1:{listener.getsockname()[1]}"}}
        _, live = check([proxy, pet(2, {"urll": "x"}), "text", pet(3)])
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [each.verdict for each in live.stubs] == ["drift", "drift", "drift", "ok"]
    assert codes(live.stubs[0])[-1] == "LIVE_NOT_LOADED"
    assert "OUTBOUND_MAPPING" in live.stubs[0].findings[-1].message


def test_hypothesis_gets_its_own_folder_back(check):
    before = storage_directory().path
    check([pet(1)])
    assert storage_directory().path == before


def test_generated_requests_find_the_operations_that_no_stub_answers(check):
    wide = pet(0, {"url": None, "urlPathPattern": "/v2/(pets/\\d+|toys)"})
    picky = pet(0, {"url": None, "urlPathPattern": "/v2/(toys|owners)", "headers": {"X-A": {"equalTo": "1"}}})
    _, live = check([wide, picky])
    reasons = [each.message for each in live.findings if each.code == "ERR_CONTRACT_LIVE_UNANSWERED"]
    assert [each.partition(":")[0].removeprefix("no stub answers ") for each in reasons] == [
        "POST /pets",
        "PUT /pets/{id}",
        "GET /owners",
        "POST /any/{name}",
    ]
    assert "generated request(s) went unmatched" in reasons[2]
    assert not live.failed


def test_generating_requests_fetches_no_reference(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/pet.json"
        members = {"a": {"enum": [{"$ref": url}]}, "b": {"$ref": "#/absent"}, "c": {"enum": ["kept"]}}
        body = {"content": {"application/json": {"schema": {"required": [*members], "properties": members}}}}
        spec = SPEC | {"paths": {"/a": {"post": {"requestBody": body, "responses": ANSWER}}}}
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        probes = generate(Contract(tmp_path / "spec.json").operations[0])
        assert {json.loads(each.body)["c"] for each in probes} == {"kept"}
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("partner", SAMPLE_PARTNERS, ids=lambda partner: partner.key)
def test_whole_partners_keep_their_verdicts_and_templates_get_one(check, partner):
    static, live = check(partner=partner)
    assert [each.verdict for each in live.stubs] == [
        each.verdict.replace("unchecked", "ok") for each in static.stubs
    ]


@pytest.mark.parametrize("provider", ["native", pytest.param("compose", marks=pytest.mark.docker)])
@pytest.mark.slow
def test_the_command_starts_a_server_with_no_pyproject(project, provider, request):
    if provider == "compose":
        request.getfixturevalue("docker")
    options = ["--spec", CLEARING / "openapi.yaml", "--stubs", CLEARING, "--format", "json"]
    result = project.cli("contracts", "check", "--live", *options, env={"SEAMKIT_PROVIDER": provider})
    assert result.ret == 0
    assert [(each["verdict"], each["findings"]) for each in json.loads(result.stdout.str())["stubs"]] == [
        ("ok", [])
    ] * 9
    assert list(project.root.iterdir()) == []


def test_a_configured_partner_uses_its_bridge_and_drift_exits_1(project, servers):
    project.configure('[tool.seamkit.services.pets]\ntype = "wiremock"\ncontract = "pets"')
    project.write("pets/openapi.json", json.dumps(SPEC))
    write_stubs(project.root / "pets", [templated("GET", {"url": "/v2/toys"}, '{"id": {{now}} }')])
    env = bridge("pets", servers("wiremock")) | {"SEAMKIT_BINARIES": "path", "PATH": ""}
    result = project.cli("contracts", "check", "--live", env=env)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*all.json:*ERR_CONTRACT_RESPONSE_BODY*"])
