"""What changed between two specs, for the stubs and requests that depend on them."""

import copy
import json

import pytest

from seamkit.contracts.check import OlderSpec, RecordedUse, diff_partner
from seamkit.contracts.contract import Contract
from seamkit.contracts.partners import Partner
from seamkit.contracts.uses import for_report, from_report, use_of_request
from support.contracts import INTEGER, JSON, STRING, content, openapi, record, ref, stub, write

GONE = object()
KEY = {"type": "apiKey", "in": "header", "name": "X-Key"}
OAUTH = {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": "https://id.example/token"}}}
SPEC = openapi(
    {
        "/quotes/{id}": {
            "post": {
                "parameters": [
                    {"name": "id", "in": "path", "required": True, "schema": STRING},
                    {"name": "mode", "in": "query", "schema": {"type": "string", "enum": ["fast", "safe"]}},
                    {"name": "page", "in": "query", "schema": INTEGER},
                ],
                "requestBody": content(ref("Order")),
                "responses": {
                    "200": content(ref("Quote"))
                    | {"headers": {"X-Left": {"required": True, "schema": INTEGER}}},
                    "404": content(record(why=STRING)),
                },
            }
        },
        "/other": {"get": {"responses": {"200": content(ref("Quote"))}}},
    },
    {
        "Order": record(["payer"], payer=record(name=STRING), amount=INTEGER, note=STRING),
        "Quote": record(
            ["id"],
            id=STRING,
            fee=INTEGER,
            spare=STRING,
            state={"type": "string", "enum": ["open", "paid"]},
            legs={"type": "array", "items": record(rate={"type": "number"})},
            source={"oneOf": [ref("Card"), ref("Bank")]},
            parent=ref("Quote"),
        ),
        "Card": record(last4=STRING, name=STRING),
        "Bank": record(iban=STRING, name=STRING),
        "Cash": record(till=STRING),
    },
    security=[{"key": []}],
    servers=[{"url": "https://bank.example/v1"}],
)
SPEC["components"]["securitySchemes"] = {"key": KEY, "oauth": OAUTH}
BODY = {"id": "q", "fee": 3, "state": "open", "legs": [{"rate": 1.5}], "source": {"iban": "x", "name": "n"}}
POST, QUOTE, ORDER = "paths|/quotes/{id}|post", "components|schemas|Quote", "components|schemas|Order"
FIELD, INPUT = f"{QUOTE}|properties", f"{ORDER}|properties"


def quote_stub(body=BODY, **request):
    matchers = {
        "urlPathPattern": "/v1/quotes/[^/]+",
        "queryParameters": {"mode": {"equalTo": "fast"}},
        "bodyPatterns": [{"matchesJsonPath": "$.amount"}],
    }
    return stub(body, "POST", {"headers": JSON | {"X-Left": "1"}}, **matchers | request)


def edited(edits, spec=SPEC):
    spec = json.loads(json.dumps(spec))
    for path, value in edits.items():
        *steps, last = (int(step) if len(step) == 1 else step for step in path.split("|"))
        holder = spec
        for step in steps:
            holder = holder[step]
        if value is GONE:
            del holder[last]
        else:
            holder[last] = value
    return spec


def compare(folder, edits, stubs=None, requests=(), old=SPEC, **options):
    """`requests` are (query, headers, body), and pass through the text that a run report keeps."""
    write(folder / "mappings/it.json", {"mappings": [quote_stub()] if stubs is None else stubs})
    older, newer = write(folder / "old.json", old), write(folder / "new.json", edited(edits, old))
    operation = Contract(older).operations[0]
    sent = (
        use_of_request(
            operation, query, {"content-type": ["application/json"]} | headers, json.dumps(body).encode()
        )
        for query, headers, body in requests
    )
    uses = [from_report(for_report(operation, each)) for each in sent]
    recorded = [RecordedUse(folder / "test_a.py", "test_a.py::test_it", each) for each in uses]
    return diff_partner(Partner("bank", folder, newer), OlderSpec(older), recorded, **options)


def said(result):
    return [
        f"{'unchecked' if finding.unchecked else finding.severity}: {finding.message.partition(', ')[2]}"
        for _, _, finding in result.located()
    ]


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({f"{FIELD}|fee": GONE}, "the 200 response at /fee was removed"),
        ({f"{FIELD}|fee|writeOnly": True}, "the 200 response at /fee was removed"),
        ({f"{FIELD}|fee|type": "string"}, "the 200 response at /fee changed its type from integer to string"),
        ({f"{FIELD}|fee|type": "number"}, "the 200 response at /fee changed its type from integer to number"),
        ({f"{FIELD}|fee|nullable": True}, "the 200 response at /fee may now be null"),
        ({f"{FIELD}|fee|type": ["integer", "null"]}, "the 200 response at /fee may now be null"),
        (
            {f"{FIELD}|fee": {"anyOf": [INTEGER, {"type": "null"}]}},
            "the 200 response at /fee may now be null",
        ),
        ({f"{QUOTE}|required": []}, "the 200 response at /id is now optional"),
        (
            {f"{FIELD}|state|enum": ["open", "paid", "held"]},
            'the 200 response at /state has the new value "held"',
        ),
        ({f"{FIELD}|legs|items|properties|rate": GONE}, "the 200 response at /legs/*/rate was removed"),
        ({"components|schemas|Bank|properties|name": GONE}, "the 200 response at /source/name was removed"),
        (
            {f"{FIELD}|source|oneOf": [ref("Card"), ref("Bank"), ref("Cash")]},
            "the 200 response at /source may now also be a Cash",
        ),
        ({f"{POST}|responses|200|headers|X-Left": GONE}, "the header X-Left of the 200 response was removed"),
        ({f"{POST}|responses|200": GONE}, "the 200 response was removed"),
        ({POST: GONE}, "the operation was removed"),
        ({"servers|0|url": "https://bank.example/v2"}, "the base path changed from /v1 to /v2"),
        ({f"{INPUT}|amount": GONE}, "the request body at /amount was removed"),
        ({f"{INPUT}|amount|maximum": 9}, "the request body at /amount changed its maximum from none to 9"),
        ({f"{ORDER}|required": ["payer", "note"]}, "the request body at /note is now required"),
        ({f"{INPUT}|payer|required": ["name"]}, "the request body at /payer/name is now required"),
        ({f"{POST}|parameters|2|required": True}, "the query parameter page is now required"),
        ({f"{POST}|parameters|1": GONE}, "the query parameter mode was removed"),
        ({f"{POST}|parameters|1|schema|enum": ["safe"]}, 'the query parameter mode no longer takes ["fast"]'),
        (
            {f"{POST}|parameters|0|schema": INTEGER},
            "the path parameter id changed its type from string to integer",
        ),
        (
            {"components|securitySchemes|key|name": "X-Other"},
            "the security changed from the header x-key to the header x-other",
        ),
    ],
)
def test_a_breaking_change_to_a_used_part_is_the_one_error(tmp_path, edits, expected):
    result = compare(tmp_path, edits)
    assert said(result) == [f"error: {expected}"]
    assert result.failed


def test_a_rename_is_named_with_the_stub_and_both_places(tmp_path):
    result = compare(tmp_path, {f"{FIELD}|fee": GONE, f"{FIELD}|charge": INTEGER, f"{FIELD}|spare": GONE})
    [(path, _, finding)] = result.located()
    assert path == tmp_path / "mappings/it.json"
    assert (
        finding.message == "in POST /quotes/{id}, the 200 response at /fee was removed, or renamed to charge"
    )
    assert finding.old_pointer == "#/components/schemas/Quote/properties/fee"
    assert finding.pointer == "#/components/schemas/Quote/properties/charge"
    assert result.unused_changes == 1


@pytest.mark.parametrize(
    ("edits", "count"),
    [
        ({}, 0),
        ({f"{FIELD}|fee|description": "In cents", "info": {"version": "2"}}, 0),
        ({f"{FIELD}|spare": GONE, f"{INPUT}|note|type": "integer", "paths|/other": GONE}, 3),
        ({f"{FIELD}|extra": STRING, f"{POST}|responses|404": GONE, f"{POST}|parameters|2": GONE}, 3),
        ({"components|schemas|Card|properties|name": GONE}, 1),
    ],
)
def test_changes_to_what_is_not_used_are_only_counted(tmp_path, edits, count):
    result = compare(tmp_path, edits)
    assert (said(result), result.unused_changes) == ([], count)


def test_another_spelling_of_the_same_spec_changes_nothing(tmp_path):
    schemas, item = SPEC["components"]["schemas"], copy.deepcopy(SPEC["paths"]["/quotes/{id}"])
    item["post"]["parameters"][0]["name"] = "quote"
    item["parameters"] = item["post"].pop("parameters")[::-1]
    edits = {
        "components|schemas|Base": schemas["Quote"],
        QUOTE: {"allOf": [ref("Base"), record()]},
        "paths": {"/v1/quotes/{quote}": item},
        "servers": [],
        "security": [{"renamed": []}],
        "components|securitySchemes": {"renamed": KEY},
    }
    assert said(compare(tmp_path, edits)) == []


@pytest.mark.parametrize(
    "edits",
    [
        {f"{ORDER}|required": []},
        {f"{INPUT}|amount|type": "number"},
        {f"{POST}|deprecated": True},
        {f"{POST}|parameters|1|schema|enum": ["fast"]},
        {"security": [{"key": []}, {"oauth": []}]},
        {f"{ORDER}|required": ["payer", "amount"]},
    ],
)
def test_a_harmless_change_to_a_used_part_is_a_warning(tmp_path, edits):
    assert [each.partition(":")[0] for each in said(compare(tmp_path, edits))] == ["warning"]


@pytest.mark.parametrize(
    ("edits", "body"),
    [
        ({f"{FIELD}|fee|nullable": True}, BODY | {"fee": None}),
        ({f"{QUOTE}|required": []}, {"fee": 3}),
        ({f"{FIELD}|fee|type": "string"}, BODY | {"fee": "3"}),
        ({f"{FIELD}|state|enum": ["open", "paid", "held"]}, BODY | {"state": "held"}),
    ],
)
def test_a_stub_for_the_new_case_settles_a_change(tmp_path, edits, body):
    result = compare(tmp_path, edits, [quote_stub(), quote_stub(body)])
    assert said(result)[0].endswith("(the stubs allow for that already)")
    assert not result.failed


def test_a_waiver_settles_a_change(tmp_path):
    tag = {"metadata": {"seamkit": {"waive": {"ERR_CONTRACT_BREAKING_CHANGE": "nothing reads the fee"}}}}
    assert said(compare(tmp_path, {f"{FIELD}|fee": GONE}, [quote_stub() | tag])) == [
        "warning: the 200 response at /fee was removed (waived: nothing reads the fee)"
    ]


def test_the_fields_of_a_template_are_used(tmp_path):
    template = quote_stub()
    body = '{"id": "{{request.path.[2]}}", "fee": {{randomInt}}}'
    template["response"] = {"headers": JSON, "body": body, "transformers": ["response-template"]}
    assert compare(tmp_path, {f"{FIELD}|fee": GONE}, [template]).failed


def test_what_a_test_sent_is_used_though_no_stub_names_it(tmp_path):
    sent = [({"page": ["2"]}, {}, {"payer": {}, "note": "hello"})]
    result = compare(tmp_path, {f"{INPUT}|note": GONE, f"{POST}|parameters|2": GONE}, requests=sent)
    assert said(result) == [
        "error: the query parameter page was removed (used by test_a.py::test_it)",
        "error: the request body at /note was removed (used by test_a.py::test_it)",
    ]
    assert {path.name for path, _, _ in result.located()} == {"test_a.py"}


@pytest.mark.parametrize(
    ("edits", "headers", "ready"),
    [
        ({f"{ORDER}|required": ["payer", "note"]}, {}, True),
        ({f"{ORDER}|required": ["payer", "amount"]}, {}, False),
        ({"security": [{"oauth": []}]}, {"authorization": ["Bearer abc"]}, True),
        ({"security": [{"oauth": []}]}, {"x-key": ["abc"]}, False),
    ],
)
def test_the_requests_decide_whether_a_new_demand_is_met(tmp_path, edits, headers, ready):
    assert compare(tmp_path, edits, requests=[({}, headers, {"payer": {}, "note": "n"})]).failed is not ready


def test_a_new_scope_is_breaking(tmp_path):
    old, sent = edited({"security": [{"oauth": ["read"]}]}), [({}, {"authorization": ["Bearer abc"]}, {})]
    assert compare(tmp_path, {"security": [{"oauth": ["read", "pay"]}]}, requests=sent, old=old).failed


def test_a_report_keeps_names_and_only_the_values_that_the_spec_lists(tmp_path):
    operation = Contract(write(tmp_path / "spec.json", SPEC)).operations[0]
    headers = {"authorization": ["hush1 hush2"], "cookie": ["id=hush3"], "content-type": ["application/json"]}
    body = json.dumps({"note": "hush4", "amount": 987654, "payer": {"name": ["hush5"]}}).encode()
    text = for_report(operation, use_of_request(operation, {"mode": ["fast"], "k": ["hush6"]}, headers, body))
    assert "hush" not in text.lower()
    assert "987654" not in text
    assert json.loads(text)["parameters"]["query"]["mode"] == ["fast"]


WHEN_FAST = {"properties": {"note": {"const": "fast"}}, "required": ["note"]}
NEEDS_DUE = {f"{ORDER}|if": WHEN_FAST, f"{ORDER}|then": {"required": ["due"]}}


@pytest.mark.parametrize(
    ("note", "requests", "expected"),
    [
        ("fast", [], ["error: the request body at /due is now required"]),
        ("slow", [], []),
        (None, [], ["unchecked: the request body has changed, and was not compared: it has another `if`"]),
        (None, [{"payer": {}}], ["warning"]),
        (None, [{"payer": {}, "note": "fast", "due": 1}], ["warning"]),
        (None, [{"payer": {}, "note": "fast"}], ["unchecked"]),
    ],
)
def test_a_new_condition_is_followed_as_far_as_the_values_tell(tmp_path, note, requests, expected):
    matcher = {"matchesJsonPath": f"$[?(@.note == '{note}')]" if note else "$.amount"}
    sent = [({}, {}, body) for body in requests]
    result = compare(tmp_path, NEEDS_DUE, [quote_stub(bodyPatterns=[matcher])], sent)
    assert [text[: len(start)] for text, start in zip(said(result), expected, strict=True)] == expected
    assert result.failed == any(not text.startswith("warning") for text in expected)


def test_a_changed_branch_of_a_response_is_compared(tmp_path):
    old = edited(
        {f"{QUOTE}|if": {"properties": {"state": {"const": "open"}}}, f"{QUOTE}|then": record(["fee"])}
    )
    result = compare(tmp_path, {f"{QUOTE}|then": record()}, old=old)
    assert said(result) == ["error: the 200 response at /fee is now optional"]
    assert said(compare(tmp_path, {f"{QUOTE}|else": record(["spare"])}, old=old)) == []


@pytest.mark.parametrize(
    ("before", "edits", "blocks"),
    [
        ({}, {f"{ORDER}|not": {"required": ["amount"]}}, True),
        ({}, {f"{ORDER}|dependentRequired": {"amount": ["note"]}}, True),
        ({}, {f"{INPUT}|amount": ref("Missing")}, True),
        ({}, {f"{POST}|responses|200": ref("Missing")}, True),
        ({}, {f"{FIELD}|legs": {"type": "array"}}, True),
        ({f"{ORDER}|not": ref("Cash")}, {"components|schemas|Cash|required": ["till"]}, True),
        ({f"{INPUT}|amount": {"allOf": [{"maximum": 9}] * 2}}, {f"{INPUT}|amount|allOf|1|maximum": 5}, True),
        ({f"{ORDER}|not": ref("Cash")}, {"components|schemas|Cash|description": "Notes"}, False),
        ({f"{ORDER}|not": ref("Cash")}, {f"{ORDER}|not": GONE}, False),
        ({}, {f"{INPUT}|note|not": {"const": "unused"}}, False),
        ({}, {f"{FIELD}|fee|not": {"const": 0}}, False),
    ],
)
def test_a_change_to_a_used_part_that_cannot_be_compared_blocks(tmp_path, before, edits, blocks):
    result = compare(tmp_path, edits, old=edited(before))
    assert [finding.code for _, _, finding in result.located()] == ["ERR_CONTRACT_NOT_COMPARED"] * blocks
    assert result.failed is blocks


def test_a_body_that_cannot_be_read_is_not_taken_for_unused(tmp_path):
    unreadable = quote_stub() | {"response": {"headers": JSON, "body": "id,fee"}}
    assert said(compare(tmp_path, {f"{FIELD}|fee": GONE}, [unreadable])) == [
        "unchecked: the 200 response has changed, and was not compared: it cannot be read field by field"
    ]
    assert said(compare(tmp_path, {f"{FIELD}|fee|description": "In cents"}, [unreadable])) == []


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({f"{FIELD}|fee": GONE}, "the 200 response at /fee was removed"),
        ({f"{FIELD}|id": GONE}, "the 200 response at /id was removed"),
        ({f"{FIELD}|legs|items|properties|rate": GONE}, "the 200 response at /legs/*/rate was removed"),
        (
            {f"{FIELD}|fee|xml": {"name": "Fee"}},
            'the 200 response at /fee changed its XML name from "fee" to "Fee"',
        ),
        ({f"{FIELD}|id|xml": GONE}, "the 200 response at /id changed its XML attribute from true to null"),
        ({f"{QUOTE}|xml": {"name": "Offer"}}, "the 200 response is now the element Offer, not Quote"),
        ({f"{INPUT}|note": GONE}, "the request body at /note was removed"),
        ({f"{FIELD}|spare": GONE, f"{INPUT}|amount": GONE}, None),
    ],
)
def test_xml_bodies_are_compared(tmp_path, edits, expected):
    old = edited(
        {
            f"{POST}|requestBody": content(ref("Order"), "text/xml"),
            f"{POST}|responses|200": content(ref("Quote"), "application/xml"),
            f"{FIELD}|id|xml": {"attribute": True},
            f"{FIELD}|legs|xml": {"wrapped": True},
        }
    )
    body = '<Quote xmlns="urn:bank" id="q"><fee>{{now}}</fee><legs><leg><rate>1</rate></leg></legs></Quote>'
    mapping = quote_stub(bodyPatterns=[{"equalToXml": "<Order><note>${xmlunit.ignore}</note></Order>"}])
    mapping["response"] = {"headers": {"Content-Type": "application/xml"}, "body": body}
    assert said(compare(tmp_path, edits, [mapping], old=old)) == ([f"error: {expected}"] if expected else [])


@pytest.mark.parametrize("stubs", [None, []])
def test_with_no_whole_run_the_changed_request_fields_are_named_and_not_counted_as_unused(tmp_path, stubs):
    old = edited(
        {f"{INPUT}|source": {"oneOf": [ref("Card"), ref("Cash")]}, f"{INPUT}|parts": {"items": ref("Order")}}
    )
    edits = {
        f"{INPUT}|note": GONE,
        f"{POST}|parameters|2": GONE,
        "components|schemas|Cash|properties|till|maxLength": 3,
    }
    result = compare(tmp_path, edits, stubs, old=old, has_whole_run=False)
    assert {text.partition(";")[0] for text in said(result)} >= {
        "warning: the query parameter page was removed",
        "warning: the request body at /note was removed",
        "warning: the request body at /source/till changed its maxLength from none to 3",
    }
    assert (result.failed, result.unused_changes) == (False, 0)


def test_swagger_2_forms(tmp_path):
    field = {"name": "to", "in": "formData", "type": "string"}
    operation = {"parameters": [field], "responses": {"200": {"schema": record(id=STRING)}}}
    old = {"swagger": "2.0", "paths": {"/it": {"post": operation}}}
    mapping = stub({"id": "1"}, "POST", formParameters={"to": {"equalTo": "x"}})
    edits = {"paths|/it|post|parameters|0|name": "dest", "paths|/it|post|responses|200|schema": record()}
    assert said(compare(tmp_path, edits, [mapping], old=old)) == [
        "error: the form field to was removed, or renamed to dest",
        "error: the 200 response at /id was removed",
    ]
