"""Files as people save them, broken files, and the limits."""

import copy
import json
import os
import random

import pytest

from seamkit.config.limits import MAX_FILE_BYTES
from seamkit.contracts.contract import Contract
from seamkit.contracts.partners import load_stubs
from seamkit.core.errors import ConfigError
from support.contracts import (
    EMPTY,
    INTEGER,
    STRING,
    check_folder,
    content,
    load,
    openapi,
    outcome,
    record,
    ref,
    returning,
    stub,
    write,
)

SPEC = openapi({"/it": {"get": returning(record(id=INTEGER))}})
GOOD = json.dumps(stub({"id": 1}))


def test_what_wiremock_loads_is_loaded(tmp_path):
    text = """// a comment
    {'$schema': 'x', /* "quotes" */ 'name': 'it\\'s "one" // not a comment',
     "request": {"url": "/old"}, "request": {"url": "/it"}, "priority": "1"} ignored"""
    write(tmp_path / "mappings/deep/er/one.json", text)
    write(tmp_path / "mappings/many.json", {"mappings": [{}, {}], "meta": {"total": 2}})
    write(tmp_path / "mappings/notes.txt", "{")
    (tmp_path / "mappings/deep/loop").symlink_to(tmp_path / "mappings")
    one, first, second = load_stubs(tmp_path)
    assert (one.file, one.line, one.mapping["request"]) == ("deep/er/one.json", 2, {"url": "/it"})
    assert one.mapping["name"] == """it's "one" // not a comment"""
    assert [(each.index, each.line) for each in (first, second)] == [(0, 3), (1, 4)]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "the end of the text"),
        ('{\n"request": {},\n}', 3, "expected a quoted name"),
        ('{\n"name": "a\tb"}', 2, "control character"),
        ("\n[]", 2, "expected one mapping"),
        ('{"name":\n"é"}'.encode("cp1252"), 2, "not UTF-8"),
        ('{"request": {\n"urlPaht": "/it"}}', 2, "Did you mean 'urlPath'"),
        ('{"request": {"headers":\n{"a": {"equalTo": 1}}}}', 2, "must be a string"),
        ('{"request": {"bodyPatterns":\n[{"equalToJson": "{"}]}}', 2, "must be JSON"),
        ('{"response": {\n"body": {}}}', 2, "must be a string"),
        ('{"response": {\n"headers": {"Retry-After": 1}}}', 2, "must be a string"),
        ('{\n"id": "one"}', 2, "must be a UUID"),
        ("[" * 100_000, 1, "limit of 100 levels"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_broken_file_is_a_finding_and_the_rest_are_checked(tmp_path, text, line, cause):
    write(tmp_path / "openapi.json", SPEC)
    write(tmp_path / "mappings/a.json", text)
    write(tmp_path / "mappings/b.json", GOOD)
    broken, good = check_folder(tmp_path).stubs
    [finding] = broken.findings
    assert (broken.verdict, broken.stub.line_of(finding), good.verdict) == ("drift", line, "ok")
    assert cause in finding.message


@pytest.mark.parametrize("broken", ['{"request": {"url": "/it",}}', '{"name": oops}', "7"])
def test_a_broken_mapping_spares_its_neighbours_in_the_file(tmp_path, broken):
    write(tmp_path / "openapi.json", SPEC)
    write(tmp_path / "mappings/a.json", f'{{"mappings": [\n{GOOD},\n{broken},\n{GOOD},\n{broken}]}}')
    found = [(each.verdict, each.stub.line) for each in check_folder(tmp_path).stubs]
    assert found == [("ok", 2), ("drift", 3), ("ok", 4), ("drift", 5)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    def save(name, text):
        write(tmp_path / name, text.replace("\n", "\r\n").encode(encoding))

    save(
        "openapi.yaml",
        f"openapi: 3.0.0\npaths:\n  /it:\n    get: {json.dumps(returning({'$ref': 's/a.json'}))}",
    )
    save("s/a.json", json.dumps(record(id={"enum": ["é"]}), indent=1, ensure_ascii=False))
    save("mappings/a.json", json.dumps({"mappings": [stub({"id": "é"}), stub({"id": 1})]}, indent=1))
    good, bad = check_folder(tmp_path).stubs
    assert (good.verdict, bad.verdict, bad.stub.line_of(bad.findings[0])) == ("ok", "drift", 27)


def test_a_file_that_wiremock_would_skip_is_reported(tmp_path):
    write(tmp_path / "mappings/A.JSON", GOOD)
    [skipped] = load_stubs(tmp_path)
    assert "lower-case .json" in skipped.problem.message


def test_a_spec_in_several_files(tmp_path):
    write(tmp_path / "paths/it.yaml", json.dumps({"get": returning({"$ref": "../my%20types/a.yaml#/A"})}))
    write(
        tmp_path / "my types/a.yaml",
        "B: &b {type: integer}\nA: {properties: {b: {<<: *b}, c: {$ref: '#/C'}}}",
    )
    contract = load(tmp_path, openapi({"/it": {"$ref": "paths/it.yaml"}}))
    [finding] = contract.check_stub(stub({"b": "1"}))
    [fault] = contract.documents.faults
    assert finding.pointer == "my types/a.yaml#/A/properties/b"
    assert (fault.severity, fault.pointer) == ("warning", "my types/a.yaml#/A/properties/c")


def test_a_ref_in_sample_data_is_no_reference(tmp_path):
    schema = record(id=INTEGER) | {"example": {"$ref": "https://partner.invalid/users/1"}}
    assert load(tmp_path, openapi({"/it": {"get": returning(schema)}})).documents.faults == []


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
TOWER = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))
REMOTE = {"$ref": "https://partner.invalid/a.yaml"}


@pytest.mark.parametrize(
    ("spec", "code", "cause"),
    [
        ("", "SPEC_INVALID", "not a Swagger 2.0 or OpenAPI 3 spec"),
        ("openapi: 3.0.0\npaths: [\n\t}", "SPEC_INVALID", "line 3"),
        ("openapi: 3.0.0\na: &a [*a]", "SPEC_INVALID", "use $ref"),
        (BOMB, "PAST_LIMIT", "aliases expand"),
        (TOWER, "PAST_LIMIT", "100 levels"),
        ("[" * 100_000, "PAST_LIMIT", "100 levels"),
        (openapi({}, {"A": REMOTE}), "REMOTE_REF", "Vendor the file"),
        (openapi({"/it": {"get": {"responses": {"default": REMOTE}}}}), "REMOTE_REF", "never fetches"),
        (openapi({}, {"A": {"examples": {"a": REMOTE}}}), "REMOTE_REF", "never fetches"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_unusable_spec_is_refused(tmp_path, spec, code, cause):
    with pytest.raises(ConfigError) as refused:
        load(tmp_path, spec)
    assert refused.value.code == f"INTEGRATION.CONTRACTS.{code}"
    assert cause in str(refused.value)


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "openapi.yaml").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ConfigError, match="limit of 32 MB"):
        Contract(tmp_path / "openapi.yaml")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can list any folder")
def test_a_folder_that_cannot_be_listed_is_refused(tmp_path):
    (tmp_path / "mappings").mkdir(mode=0)
    with pytest.raises(ConfigError, match="cannot list"):
        load_stubs(tmp_path)
    (tmp_path / "mappings").chmod(0o700)


def damaged(document, rng):
    """A copy with one value replaced by something of another kind."""
    document = copy.deepcopy(document)
    slots, pending = [], [document]
    for holder in pending:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            slots.append((holder, key))
            pending += [holder[key]] * isinstance(holder[key], dict | list)
    holder, key = rng.choice(slots)
    holder[key] = rng.choice(
        [None, True, -1, 1.5, "", "(", "\ud800", [], [None], [[]], {}, {"$ref": 1}, ref("A")]
    )
    return document


@pytest.mark.slow
def test_no_damage_to_a_spec_or_a_stub_gives_a_traceback(tmp_path):
    tagged = {"oneOf": [ref("B")], "discriminator": {"propertyName": "kind", "mapping": {"b": "B"}}}
    schemas = {"A": tagged, "B": record(["kind"], kind=STRING | {"pattern": "b"}, all={"items": ref("A")})}
    parameters = [{"name": "q", "in": "query", "schema": INTEGER | {"minimum": 0, "enum": [1]}}]
    operation = returning(ref("A"), parameters=parameters, requestBody=content(ref("A")))
    operation["responses"]["200"]["headers"] = {"X": {"schema": INTEGER}}
    servers = [{"url": "/{v}", "variables": {"v": {"default": "v1"}}}]
    spec = openapi({"/it/{id}": {"post": operation, "get": EMPTY}}, schemas, servers=servers)
    body = {"kind": "b", "all": [{"kind": "b"}]}
    mapping = stub(
        body,
        "POST",
        {"status": 200, "transformers": ["response-template"], "transformerParameters": {"a": 1}},
        urlPathTemplate="/it/{id}",
        pathParameters={"id": {"equalTo": "1"}},
        queryParameters={"q": {"or": [{"matches": "1+"}, {"not": {"equalTo": "1"}}]}},
        headers={"Content-Type": {"equalTo": "application/json"}},
        bodyPatterns=[{"equalToJson": body}, {"matchesJsonPath": {"expression": "$.kind", "equalTo": "b"}}],
    ) | {"priority": 1, "metadata": {"seamkit": {"waive": {"A": "b"}}}}
    rng = random.Random(4)
    write(tmp_path / "openapi.json", spec)
    write(tmp_path / "mappings/a.json", {"mappings": [damaged(mapping, rng) for _ in range(400)]})
    verdicts = {each.verdict for each in check_folder(tmp_path).stubs}
    for _ in range(200):
        contract = load(tmp_path, damaged(spec, rng) | {"openapi": "3.0.0"})
        verdicts.add(outcome(contract.check_stub(mapping)).split()[0])
    assert verdicts == {"ok", "drift", "unchecked"}
