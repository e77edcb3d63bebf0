"""Request matchers, and whole requests, against parameters and bodies."""

import pytest

from support.contracts import EMPTY, INTEGER, JSON, STRING, content, load, openapi, outcome, record, stub

IMPOSSIBLE, INVALID = "drift UNSATISFIABLE_MATCHER", "drift INVALID_REQUEST"
UNCHECKED = "unchecked UNCHECKED"
FORM = "application/x-www-form-urlencoded"
NUMBERS = {"type": "array", "items": INTEGER}
ORDER = record(
    ["id", "amount", "state"],
    id=INTEGER | {"readOnly": True},
    amount=INTEGER,
    state={"type": "string", "enum": ["new", "paid"]},
    lines={"type": "array", "items": record(["sku"], sku=STRING | {"format": "uuid"})},
)


def query(name, schema, **more):
    return {"name": name, "in": "query", "schema": schema, **more}


PARAMETERS = [
    query("page", INTEGER | {"minimum": 1}, required=True),
    query("sort", STRING | {"enum": ["up", "down"]}),
    query("all", {"type": "boolean"}),
    query("code", STRING),
    query("day", STRING | {"format": "date"}),
    query("ids", NUMBERS, explode=True),
    query("csv", NUMBERS, explode=False),
    query("piped", NUMBERS, style="pipeDelimited"),
    query("filter", record(age=INTEGER), style="deepObject"),
    query("paging", record(size=INTEGER)),
    {"name": "where", "in": "query", **content(record(age=INTEGER))},
    {"name": "X-Count", "in": "header", "schema": INTEGER},
    {"name": "Authorization", "in": "header", "required": True, "schema": INTEGER},
    {"name": "visit", "in": "cookie", "schema": INTEGER},
]
UPLOAD = record(["file"], file=STRING | {"format": "binary"}, count=INTEGER)
PATHS = {
    "/it": {
        "get": EMPTY | {"parameters": PARAMETERS},
        "post": EMPTY | {"requestBody": content(ORDER) | {"required": True}},
        "put": EMPTY | {"requestBody": content(record(["count"], count=INTEGER, extra=record()), FORM)},
        "patch": EMPTY | {"requestBody": content(UPLOAD, "multipart/form-data")},
    },
    "/xml": {"post": EMPTY | {"requestBody": content(ORDER, "application/xml")}},
    "/m/{id}": {"get": EMPTY | {"parameters": [query("id", NUMBERS, style="matrix") | {"in": "path"}]}},
}


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    return load(tmp_path_factory.mktemp("spec"), openapi(PATHS))


@pytest.mark.parametrize(
    ("name", "matcher", "expected"),
    [
        ("page", {"equalTo": "2"}, "ok"),
        ("page", {"equalTo": "0"}, IMPOSSIBLE),
        ("page", {"matches": ".+"}, "ok"),
        ("page", {"matches": "[a-z]+"}, IMPOSSIBLE),
        ("page", {"absent": True}, IMPOSSIBLE),
        ("page", {"or": [{"absent": True}, {"equalTo": "1"}]}, "ok"),
        ("page", {"or": [{"equalTo": "a"}, {"equalTo": "b"}]}, IMPOSSIBLE),
        ("sort", {"absent": True}, "ok"),
        ("sort", {"equalTo": "UP", "caseInsensitive": True}, "ok"),
        ("sort", {"equalTo": "UP"}, IMPOSSIBLE),
        ("sort", {"not": {"equalTo": "up"}}, "ok"),
        ("sort", {"doesNotMatch": "up|down"}, IMPOSSIBLE),
        ("all", {"equalTo": "yes"}, IMPOSSIBLE),
        ("code", {"equalTo": "007"}, "ok"),
        ("code", {"after": "now"}, "ok"),
        ("day", {"and": [{"after": "now"}, {"before": "now +3 days"}]}, "ok"),
        ("day", {"after": "now", "actualFormat": "yyyy-MM-dd"}, "ok"),
        ("day", {"after": "now", "actualFormat": "dd/MM/yyyy"}, UNCHECKED),
        ("page", {"after": "now"}, UNCHECKED),
        ("page", {"after": "now", "actualFormat": "unix"}, "ok"),
        ("page", {"or": [{"after": "now"}, {"equalTo": "1"}]}, "ok"),
        ("ids", {"hasExactly": [{"equalTo": "1"}, {"contains": "2"}]}, "ok"),
        ("ids", {"includes": [{"equalTo": "1"}, {"equalTo": "b"}]}, IMPOSSIBLE),
        ("filter[age]", {"equalTo": "old"}, IMPOSSIBLE),
        ("size", {"equalTo": "5"}, "ok"),
        ("pgae", {"equalTo": "1"}, "ok UNDECLARED_PARAMETER"),
    ],
)
def test_query_matchers(contract, name, matcher, expected):
    assert outcome(contract.check_stub(stub(queryParameters={name: matcher}))) == expected


@pytest.mark.parametrize(
    ("request_pattern", "expected"),
    [
        ({}, "ok"),
        ({"url": "/it"}, IMPOSSIBLE),
        ({"headers": {"x-count": {"equalTo": "many"}}}, IMPOSSIBLE),
        ({"headers": {"X-Other": {"equalTo": "a"}, "Authorization": {"absent": True}}}, "ok"),
        ({"cookies": {"visit": {"equalTo": "first"}}}, IMPOSSIBLE),
        ({"bodyPatterns": [{"contains": "a"}]}, "ok BODY_NOT_DESCRIBED"),
        (
            {"method": "POST", "headers": {"Content-Type": {"equalTo": "application/json; charset=UTF-8"}}},
            "ok",
        ),
        ({"method": "POST", "headers": {"Content-Type": {"equalTo": "text/xml"}}}, IMPOSSIBLE),
        ({"method": "POST", "formParameters": {"a": {"equalTo": "1"}}}, IMPOSSIBLE),
        ({"method": "PUT", "formParameters": {"count": {"matches": ".+"}}}, "ok"),
        ({"method": "PUT", "formParameters": {"count": {"equalTo": "a"}}}, IMPOSSIBLE),
        ({"method": "PUT", "bodyPatterns": [{"equalTo": "extra[a]=1"}]}, IMPOSSIBLE),
        ({"method": "PATCH", "multipartPatterns": [{"name": "file"}]}, "ok"),
        ({"method": "POST", "multipartPatterns": [{"name": "file"}]}, IMPOSSIBLE),
    ],
)
def test_other_matchers(contract, request_pattern, expected):
    assert outcome(contract.check_stub(stub(**request_pattern))) == expected


def order(**changes):
    return {"equalToJson": {"amount": 1, "state": "new"} | changes}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (order(), "ok"),
        (order(id=1), "ok READ_ONLY_PROPERTY"),
        (order(amuont=1), "ok UNDECLARED_PROPERTY"),
        (order(state="lost"), IMPOSSIBLE),
        (order(amount="${json-unit.any-number}", state="${json-unit.regex}n.*"), "ok"),
        (order(amount="${json-unit.any-string}"), IMPOSSIBLE),
        (order(lines=["${json-unit.ignore}", {"sku": "${json-unit.any-string}"}]), "ok"),
        (order(lines=["${json-unit.ignore}", {"sku": "1"}]), IMPOSSIBLE),
        ({"equalToJson": "{'amount': 1}"}, IMPOSSIBLE),
        ({"equalToJson": "{'amount': 1}", "ignoreExtraElements": True}, "ok"),
        ({"equalToJson": {"amount": "1"}, "ignoreExtraElements": True}, IMPOSSIBLE),
        ({"equalTo": '{"amount": 1, "state": "new"}'}, "ok"),
        ({"equalTo": "amount=1"}, IMPOSSIBLE),
        ({"binaryEqualTo": "e30"}, IMPOSSIBLE),
        ({"matchesJsonPath": "$.lines[0].sku"}, "ok"),
        ({"matchesJsonPath": "$.amount.cents"}, IMPOSSIBLE),
        ({"matchesJsonPath": "$.amuont"}, "ok UNDECLARED_PROPERTY"),
        ({"matchesJsonPath": "$..sku"}, "ok"),
        ({"matchesJsonPath": "$..skew"}, "ok UNDECLARED_PROPERTY"),
        ({"matchesJsonPath": "$[?(@.amount > 5 && @.state == 'paid')]"}, "ok"),
        ({"matchesJsonPath": "$[?(@.amount > 5 && @.state == 'lost')]"}, UNCHECKED),
        ({"matchesJsonPath": "$[?(@.lines.size() == 2)]"}, "ok"),
        ({"matchesJsonPath": "$.lines[?(@.sku)]"}, "ok"),
        ({"matchesJsonPath": "$.lines[?(@.sku == 'seven')]"}, UNCHECKED),
        ({"matchesJsonPath": {"expression": "$.state", "doesNotMatch": "paid"}}, "ok"),
        ({"matchesJsonPath": "$[?(@.state == 'paid')]"}, "ok"),
        ({"matchesJsonPath": "$[?(@.state == 'lost')]"}, IMPOSSIBLE),
        ({"matchesJsonPath": {"expression": "$.amount", "equalTo": "5"}}, "ok"),
        ({"matchesJsonPath": {"expression": "$['state']", "equalTo": "lost"}}, IMPOSSIBLE),
        ({"matchesJsonPath": {"expression": "$.other", "absent": True}}, "ok"),
        ({"or": [order(state="lost"), order()]}, "ok"),
        ({"and": [order(state="lost"), {"contains": "a"}]}, IMPOSSIBLE),
        ({"not": order(state="lost")}, "ok"),
        ({"matchesJsonSchema": {"type": "object"}}, "ok"),
        ({"matchesJsonSchema": record(["state"], state={"const": "paid"})}, "ok"),
        ({"matchesJsonSchema": record(["amount"], amount=STRING)}, UNCHECKED),
        ({"matchesJsonSchema": {"$ref": "urn:elsewhere"}}, UNCHECKED),
        ({"matchesJsonPath": {"expression": "$.amount", "after": "now", "actualFormat": "unix"}}, "ok"),
        ({"matchesJsonPath": {"expression": "$.amount", "after": "now"}}, UNCHECKED),
        ({"matchesXPath": "/order/amount"}, UNCHECKED),
    ],
)
def test_body_patterns(contract, pattern, expected):
    assert outcome(contract.check_stub(stub(method="POST", bodyPatterns=[pattern]))) == expected


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ({"matchesXPath": "/order/amount"}, "ok"),
        ({"matchesXPath": "/order[state='paid']"}, "ok"),
        ({"matchesXPath": {"expression": "/order/state/text()", "equalTo": "lost"}}, UNCHECKED),
        ({"matchesXPath": "//order[count(lines) > 1]"}, UNCHECKED),
        ({"equalToXml": "<order><amount>1</amount><state>new</state></order>"}, "ok"),
        ({"equalToXml": "<order><amount>many</amount><state>new</state></order>"}, UNCHECKED),
    ],
)
def test_xml_patterns(contract, pattern, expected):
    mapping = stub(method="POST", urlPath="/xml", bodyPatterns=[pattern])
    assert outcome(contract.check_stub(mapping)) == expected


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("ids=1&ids=2", "ids=1,2"),
        ("csv=1,2", "csv=1,b"),
        ("piped=1%7C2", "piped=1,2"),
        ("filter[age]=1", "filter[age]=old"),
        ("size=1", "size=big"),
        ('where={"age":1}', "where=age"),
        ("all=true", "all=1"),
    ],
)
def test_styles_of_a_query(contract, good, bad):
    assert contract.check_request("GET", f"/it?page=1&{good}", {}, b"") == []
    assert outcome(contract.check_request("GET", f"/it?page=1&{bad}", {}, b"")) == INVALID


def multipart(count):
    parts = ['name="file"; filename="a"\r\n\r\n\xff', f'name="count"\r\n\r\n{count}']
    body = "".join(f"--b\r\nContent-Disposition: form-data; {part}\r\n" for part in parts) + "--b--\r\n"
    return "PATCH", "/it", {"Content-Type": "multipart/form-data; boundary=b"}, body.encode("latin-1")


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (("GET", "/it", {}, b""), INVALID),
        (("GET", "/it?page=1", {"X-COUNT": ["a"]}, b""), INVALID),
        (("GET", "/it?page=1", {"Cookie": "a=b; visit=first"}, b""), INVALID),
        (("GET", "/m/;id=1,2", {}, b""), "ok"),
        (("GET", "/m/;id=a", {}, b""), INVALID),
        (("GET", "/nowhere", {}, b""), "drift UNKNOWN_PATH"),
        (("POST", "/it", JSON, b'{"amount": 1, "state": "new"}'), "ok"),
        (("POST", "/it", JSON, b'{"amount": 1}'), INVALID),
        (("POST", "/it", JSON, b"\xff"), INVALID),
        (("POST", "/it", JSON, b""), INVALID),
        (("POST", "/it", {}, b'{"amount": 1, "state": "new"}'), INVALID),
        (("PUT", "/it", {"Content-Type": FORM}, b"count=1&extra[a]=b"), "ok"),
        (("PUT", "/it", {"Content-Type": FORM}, b"count=a"), INVALID),
        (multipart(1), "ok"),
        (multipart("a"), INVALID),
    ],
)
def test_whole_requests(contract, sent, expected):
    assert outcome(contract.check_request(*sent)) == expected
