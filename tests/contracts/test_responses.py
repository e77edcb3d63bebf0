"""Statuses, headers, content types and WireMock's body forms."""

import re
from pathlib import Path

import pytest

import seamkit
from support.contracts import INTEGER, JSON, STRING, content, load, openapi, outcome, record, stub, write

WRONG = "drift RESPONSE_BODY"
THING = record(["id"], id=INTEGER, note=STRING, state=STRING | {"enum": ["new"]})
RESPONSES = {
    "200": content(THING),
    "201": {"headers": {"X-Left": {"required": True, "schema": INTEGER}}},
    "202": content(THING, "application/xml"),
    "203": content(STRING | {"maxLength": 3}, "text/plain"),
    "204": content(THING),
    "206": content(STRING | {"format": "binary"}, "image/*"),
    "207": content(THING, "*/*"),
    "208": {"$ref": "#/components/responses/Gone"},
    "4XX": content(record(["title"], title=STRING), "application/problem+json"),
}
TEMPLATE = {"transformers": ["response-template"], "headers": JSON}
INJECTED = {"metadata": {"seamkit": {"injected_fault": True}}}


def typed(media_type, status, **body):
    return {"status": status, "headers": {"content-type": media_type}, **body}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("partner")
    write(folder / "__files/a/good.json", b'\xef\xbb\xbf{\r\n"id": 1}\r\n')
    write(folder / "__files/bad.json", {"id": "1"})
    write(folder / "__files/template.json", '{"id": {{parameters.id}}}')
    write(folder / "__files/deep.json", "[" * 50_000 + "]" * 50_000)
    return folder


@pytest.fixture(scope="module")
def contract(folder):
    return load(folder, openapi({"/it": {"get": {"responses": RESPONSES}, "head": {"responses": RESPONSES}}}))


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"headers": JSON, "body": '{"id": 1}'}, "ok"),
        ({"headers": JSON, "body": '{"id": 1}', "bodyFileName": "bad.json"}, "ok"),
        ({"headers": JSON, "body": "{'id': 1}"}, WRONG),
        ({"headers": JSON}, WRONG),
        ({"headers": JSON, "base64Body": "eyJpZCI6IDF9"}, "ok"),
        ({"headers": JSON, "base64Body": "e30="}, WRONG),
        ({"headers": JSON, "bodyFileName": "a/good.json"}, "ok"),
        ({"headers": JSON, "bodyFileName": "bad.json"}, WRONG),
        ({"headers": JSON, "bodyFileName": "deep.json"}, "unchecked PAST_LIMIT"),
        ({"headers": JSON, "bodyFileName": "gone.json"}, "drift MISSING_BODY_FILE"),
        ({"headers": JSON, "bodyFileName": "../openapi.json"}, "drift MISSING_BODY_FILE"),
        ({"jsonBody": {"id": 1}}, "drift CONTENT_TYPE"),
        (typed("text/html", 200, jsonBody={"id": "1"}), "drift CONTENT_TYPE RESPONSE_BODY"),
        (typed("json", 200, jsonBody={"id": 1}), "drift CONTENT_TYPE"),
        (typed(["Application/JSON;charset=UTF-8"], "200", jsonBody={"id": 1}), "ok"),
        ({"status": 500}, "drift UNDOCUMENTED_STATUS"),
        (typed("application/problem+json", 404, jsonBody={"title": "a"}), "ok"),
        (typed("application/problem+json", 404, jsonBody={}), WRONG),
        ({"status": 201, "headers": {"x-left": "1"}}, "ok"),
        ({"status": 201, "headers": {"x-left": "a"}}, "drift RESPONSE_HEADER"),
        ({"status": 201}, "drift RESPONSE_HEADER"),
        ({"status": 201, "headers": {"x-left": "1"}, "body": "a"}, "ok BODY_NOT_DESCRIBED"),
        (typed("application/xml", 202, body="<a><id> 1 </id><note>2</note></a>"), "ok"),
        (typed("application/xml", 202, body="<a/>"), WRONG),
        (typed("application/xml", 202, body="<a><id>one</id></a>"), WRONG),
        (typed("application/xml", 202, body="<a><id>1</id><id>2</id></a>"), WRONG),
        (typed("application/xml", 202, body="<a>" * 200 + "</a>" * 200), "unchecked PAST_LIMIT"),
        (typed("text/csv", 207, body="id"), "unchecked UNCHECKED"),
        (typed("application/xml", 202, body="<a>"), WRONG),
        (typed("text/plain", 203, body="123"), "ok"),
        (typed("text/plain", 203, body="1234"), WRONG),
        ({"status": 204, "body": "lost"}, "ok"),
        (typed("image/png", 206, base64Body="/w=="), "ok"),
        (typed("application/json", 207, jsonBody={}), WRONG),
        ({"status": 208}, "unchecked SPEC_FAULT"),
        ({"fault": "EMPTY_RESPONSE"}, "ok"),
        ({"proxyBaseUrl": "http://partner.invalid"}, "unchecked UNCHECKED"),
        ({"transformers": ["mine"]}, "unchecked UNCHECKED"),
        ({"headers": JSON, "body": "{{request.body}}"}, WRONG),
        (TEMPLATE | {"body": "{{request.body}}"}, "unchecked TEMPLATED"),
        (TEMPLATE | {"body": "{{request.body}}", "status": 500}, "drift TEMPLATED UNDOCUMENTED_STATUS"),
        (TEMPLATE | {"bodyFileName": "{{request.path.0}}.json"}, "unchecked TEMPLATED"),
        (TEMPLATE | {"jsonBody": {"id": 1, "note": "{{now}}"}}, "ok"),
        (TEMPLATE | {"jsonBody": {"id": 1, "state": "{{request.query.s}}"}}, "unchecked TEMPLATED"),
        (TEMPLATE | {"jsonBody": {"note": "{{now}}"}}, WRONG),
        (TEMPLATE | {"bodyFileName": "template.json", "transformerParameters": {"id": 1}}, "ok"),
        (TEMPLATE | {"bodyFileName": "template.json", "transformerParameters": {"id": True}}, WRONG),
        (TEMPLATE | {"status": 201, "headers": {"X-Left": "{{randomInt}}"}}, "unchecked TEMPLATED"),
    ],
)
def test_verdicts(contract, folder, response, expected):
    assert outcome(contract.check_stub(stub(response=response), folder / "__files")) == expected


def test_head_has_no_body(contract):
    assert contract.check_stub(stub(method="HEAD")) == []


def test_an_injected_fault_may_have_a_status_that_the_spec_leaves_out(contract):
    assert contract.check_stub(stub(response={"status": 503, "body": "down"}) | INJECTED) == []
    assert outcome(contract.check_stub(stub({"id": "1"}) | INJECTED)) == WRONG


def test_default_covers_any_status(tmp_path):
    contract = load(tmp_path, openapi({"/it": {"get": {"responses": {"default": content(THING)}}}}))
    assert contract.check_response("GET", "/it", 418, JSON, b'{"id": 1}') == []
    assert outcome(contract.check_response("GET", "/it", 418, JSON, b"{}")) == WRONG


SWAGGER = """
swagger: 2.0
basePath: /v1
produces: [application/json]
paths:
  /it:
    parameters:
      - {name: ids, in: query, type: array, items: {type: integer}, collectionFormat: pipes}
    get:
      responses:
        200: {schema: {$ref: "#/definitions/Pet"}, headers: {X-Left: {type: integer}}}
        404: {description: none}
    post:
      parameters: [{name: pet, in: body, schema: {$ref: "#/definitions/Pet"}}]
      produces: [application/pdf]
      responses: {200: {schema: {type: file}}}
    put:
      parameters: [{name: age, in: formData, type: integer, required: true}]
      responses: {200: {description: none}}
definitions:
  Pet:
    discriminator: kind
    properties:
      kind: {type: string}
      country: {type: string, enum: [NO, on, 2026-01-01], x-nullable: true}
      weight: {type: number, maximum: 1.7976931348623157E308}
  Cat:
    allOf: [{$ref: "#/definitions/Pet"}, {properties: {lives: {type: integer}}}]
"""
PDF = typed("application/pdf", 200, body="%PDF")


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        (stub({"country": "NO", "weight": 1}, url="/v1/it?ids=1|2"), "ok"),
        (stub({"country": "2026-01-01"}), "ok"),
        (stub({"country": None, "kind": "Cat", "lives": 9}), "ok"),
        (stub({"kind": "Cat", "lives": "9"}), WRONG),
        (stub({}, url="/it?ids=1,2"), "drift UNSATISFIABLE_MATCHER"),
        (stub({}, response={"headers": JSON | {"X-Left": "a"}}), "drift RESPONSE_HEADER"),
        (stub(response={"status": 404}), "ok"),
        (stub(response={"jsonBody": {}}), "drift CONTENT_TYPE"),
        (stub(method="POST", response=PDF, bodyPatterns=[{"equalToJson": {"kind": "Pet"}}]), "ok"),
        (stub(None, "POST", PDF, bodyPatterns=[{"equalToJson": {"kind": 1}}]), "drift UNSATISFIABLE_MATCHER"),
        (stub(method="PUT", formParameters={"age": {"equalTo": "1"}}), "ok"),
        (stub(method="PUT", formParameters={"age": {"equalTo": "old"}}), "drift UNSATISFIABLE_MATCHER"),
    ],
)
def test_swagger_2(tmp_path, mapping, expected):
    assert outcome(load(tmp_path, SWAGGER).check_stub(mapping)) == expected


def test_only_public_parts_of_schemathesis_are_imported():
    source = "".join(path.read_text() for path in Path(seamkit.__file__).parent.rglob("*.py"))
    modules = set(re.findall(r"(?m)^\s*(?:from|import) (schemathesis[\w.]*)", source))
    assert modules == {"schemathesis", "schemathesis.errors"}
