"""Which operation a stub's URL and method reach."""

import pytest

from seamkit.contracts.regexes import PathTrie, compile_java, parse
from support.contracts import EMPTY, INTEGER, STRING, load, openapi, outcome, record, returning, stub

NO_PATH, NEVER, IMPOSSIBLE = "drift UNKNOWN_PATH", "drift NEVER_MATCHES", "drift UNSATISFIABLE_MATCHER"


def by(name, schema):
    return {"parameters": [{"name": name, "in": "path", "required": True, "schema": schema}]}


PATHS = {
    "/pets": {"get": EMPTY | {"parameters": [{"name": "limit", "in": "query", "schema": INTEGER}]}},
    "/pets/mine": {"get": EMPTY},
    "/pets/{id}": {"get": EMPTY, "delete": EMPTY, **by("id", INTEGER)},
    "/pets/{id}/photos": {"get": EMPTY},
    "/kinds/{kind}": {"get": EMPTY, **by("kind", STRING | {"enum": ["cat", "big dog"]})},
    "/files/{name}.{ext}": {"get": EMPTY},
    "/proxy/{rest+}": {"get": EMPTY},
    "/lost": {"$ref": "gone.yaml"},
}


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    return load(
        tmp_path_factory.mktemp("spec"), openapi(PATHS, servers=[{"url": "https://h.invalid/api/v1"}])
    )


@pytest.mark.parametrize(
    ("key", "text", "path"),
    [
        ("url", "/pets?limit=1", "/pets"),
        ("urlPath", "/api/v1/pets/1", "/pets/{id}"),
        ("urlPath", "/v1/pets/mine", "/pets/mine"),
        ("urlPath", "/kinds/big%20dog", "/kinds/{kind}"),
        ("urlPath", "/files/a%2Fb.tar.gz", "/files/{name}.{ext}"),
        ("urlPath", "/proxy/a/b", "/proxy/{rest+}"),
        ("urlPathTemplate", "/pets/{petId}/photos", "/pets/{id}/photos"),
        ("urlPathTemplate", "/pets/**", "/pets/{id}"),
        ("urlPathPattern", "/pets/[^/]+", "/pets/{id}"),
        ("urlPathPattern", r"^/pets/(?<id>\p{Digit}{1,9})$", "/pets/{id}"),
        ("urlPathPattern", r"/pets/[\w-.]++/photos/?", "/pets/{id}/photos"),
        ("urlPathPattern", "/pets/.*/photos", "/pets/{id}/photos"),
        ("urlPathPattern", r"\Q/pets/mine\E", "/pets/mine"),
        ("urlPathPattern", "(?i)/PETS", "/pets"),
        ("urlPathPattern", "/kinds/(fish|cat)", "/kinds/{kind}"),
        ("urlPathPattern", ".*/pets/mine", "/pets/mine"),
        ("urlPattern", "/pets.*", "/pets"),
        ("urlPattern", r"/pets\?limit=[0-9]+", "/pets"),
        ("urlPattern", r"/pets/1(\?.*)?", "/pets/{id}"),
    ],
)
def test_each_form_reaches_its_operation(contract, key, text, path):
    examined = contract.examine(stub(**{key: text}))
    assert (examined.findings, examined.operation.path) == ([], path)


@pytest.mark.parametrize(
    ("request_pattern", "expected"),
    [
        ({"urlPath": "/pest"}, NO_PATH),
        ({"urlPath": "/api/v2/pets"}, NO_PATH),
        ({"urlPathPattern": "/pets/[0-9]+/toys"}, NO_PATH),
        ({"urlPathPattern": "/pet"}, NO_PATH),
        ({"urlPattern": "/pets?limit=1"}, NO_PATH),
        ({"urlPath": "/pets", "method": "PUT"}, "drift UNKNOWN_METHOD"),
        ({"urlPath": "/pets/1", "method": "ANY"}, "ok"),
        ({"urlPath": "/pets/1", "method": "GET_OR_HEAD"}, "ok"),
        ({"url": None, "method": None}, "ok"),
        ({"urlPath": "/pets/"}, "ok TRAILING_SLASH"),
        ({"urlPath": "/lost"}, "unchecked SPEC_FAULT"),
        ({"urlPath": "/pets/rex"}, IMPOSSIBLE),
        ({"url": "/pets?limit=all"}, IMPOSSIBLE),
        ({"urlPattern": r"/pets\?limit=all&.*"}, IMPOSSIBLE),
        ({"urlPathPattern": "/pets/[a-f]+"}, IMPOSSIBLE),
        ({"urlPathPattern": "/kinds/(fish|bird)"}, IMPOSSIBLE),
        ({"urlPathTemplate": "/pets/{p}", "pathParameters": {"p": {"equalTo": "rex"}}}, IMPOSSIBLE),
        ({"urlPathTemplate": "/kinds/{k}", "pathParameters": {"k": {"contains": "z"}}}, IMPOSSIBLE),
        ({"urlPath": "pets"}, NEVER),
        ({"url": "https://h.invalid/pets"}, NEVER),
        ({"urlPathPattern": "pets/.*"}, NEVER),
        ({"urlPath": "/pets?limit=1"}, NEVER),
        ({"urlPathPattern": r"/pets\?limit=1"}, NEVER),
        ({"urlPath": "/kinds/big dog"}, NEVER),
        ({"urlPath": "/pets", "method": "get"}, NEVER),
        ({"url": "/pets", "queryParameters": {"limit": {"equalTo": "1"}}}, NEVER),
        ({"urlPath": "/pets/1", "pathParameters": {"id": {"equalTo": "1"}}}, NEVER),
        ({"urlPath": "/pets", "headers": {"a": {"and": [{"equalTo": "1"}, {"equalTo": "2"}]}}}, NEVER),
        ({"urlPathPattern": "/pets/{id}"}, "drift BROKEN_MAPPING"),
        ({"urlPathPattern": "/pets/**"}, "drift BROKEN_MAPPING"),
        ({"urlPathPattern": "/pets/[0-9&&[^5]]"}, "unchecked UNCHECKED"),
        ({"urlPathPattern": r"/pets/(1)\1"}, "unchecked UNCHECKED"),
        ({"urlPath": "/pets", "customMatcher": {"name": "mine"}}, "unchecked UNCHECKED"),
    ],
)
def test_verdicts(contract, request_pattern, expected):
    assert outcome(contract.check_stub(stub(**request_pattern))) == expected


@pytest.mark.parametrize(
    ("server", "path"),
    [
        ({"url": "/base/"}, "/base/it"),
        ({"url": "h.invalid/base"}, "/base/it"),
        ({"url": "{root}/base", "variables": {"root": {"default": "https://h.invalid/a"}}}, "/a/base/it"),
        (
            {"url": "https://{h}:{p}/{v}", "variables": {"v": {"default": "v1", "enum": ["v1", "v2"]}}},
            "/v2/it",
        ),
        ({"url": "https://h.invalid/t/{tenant}", "variables": {"tenant": {"default": "demo"}}}, "/t/acme/it"),
    ],
)
def test_servers_of_an_operation(tmp_path, server, path):
    contract = load(tmp_path, openapi({"/it": {"get": EMPTY | {"servers": [server]}}}))
    assert contract.find("GET", path) is contract.find("GET", "/it") is contract.operations[0]
    assert contract.find("GET", f"/other{path}") is None


def test_a_gateway_prefix_is_stripped_or_suggested(tmp_path):
    spec = openapi({"/it": {"get": EMPTY}})
    assert load(tmp_path, spec, "gateway/").check_stub(stub(urlPathPattern="/gateway/i.")) == []
    [finding] = load(tmp_path, spec).check_stub(stub(urlPath="/gateway/it"))
    assert "if /gateway is a gateway's prefix, set strip_prefix" in finding.message


def test_a_prefix_does_not_pass_for_a_parameter(tmp_path):
    contract = load(tmp_path, openapi({"/{tenant}/it": {"get": EMPTY}}), "/gateway")
    assert outcome(contract.check_stub(stub(urlPath="/gateway/it"))) == NO_PATH


def test_a_wide_pattern_is_judged_by_the_operation_it_fits(tmp_path):
    paths = {
        "/it/{id}": {"get": returning(record(["id"], id=INTEGER))},
        "/it/{id}/loose": {"get": returning(record(note=STRING))},
    }
    contract = load(tmp_path, openapi(paths))
    assert contract.check_stub(stub({"note": "a"}, urlPathPattern="/it/.*")) == []
    assert outcome(contract.check_stub(stub({"id": "1"}, urlPathPattern="/it/.*"))) == "drift RESPONSE_BODY"


def test_the_private_regex_parser_of_python_still_gives_the_operations_that_we_read():
    trie = PathTrie()
    for template in ("/pets/1", "/cats/22", "/pets/x", "/dogs/1"):
        trie.add(template, template)

    found = trie.match(parse(compile_java(r"^/(pets|cats)/[\d]{1,2}$")))

    assert {template for template, _, _ in found} == {"/pets/1", "/cats/22"}
