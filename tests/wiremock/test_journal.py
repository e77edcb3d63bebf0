"""Reading requests, exact checks on them, and what an unmatched one shows."""

from hashlib import sha256

import pytest

from seamkit import SeamkitError
from seamkit.core.redaction import redact
from seamkit.spi import TestInfo
from support.wiremock import mapping

ANYTHING = [{"request": {}, "response": {}}]


def digest(text):
    return sha256(text.encode()).hexdigest()


def test_requests_are_filtered_by_method_path_and_correlation_id(lease_of, http):
    lease = lease_of(ANYTHING)
    http.post(f"{lease.url}/a b?tag=1&tag=2&empty=", json={"id": "c-1"}, headers=[("X-A", "1"), ("X-A", "2")])
    http.get(f"{lease.url}/a b", headers={"X-Correlation-Id": "c-2"})
    http.get(f"{lease.url}/other?id=c-2")

    [call] = lease.requests("post", "/a b")
    assert (call.json, call.query, call.headers["x-a"]) == (
        {"id": "c-1"},
        {"tag": ["1", "2"], "empty": ""},
        "1, 2",
    )
    assert (call.status, call.stub) == (200, "mappings/all.json:3")
    assert "x-seamkit" not in call.headers
    assert lease.requests(correlation_id="c-1") == [call]
    assert [each.path for each in lease.requests(correlation_id="c-2")] == ["/a%20b", "/other"]


@pytest.fixture
def call(lease_of, http):
    lease = lease_of(ANYTHING)
    url = f"{lease.url}/pay?mode=fast&key=query-value-to-hide"
    http.post(url, content='{"amount": 1, "ok": true}', headers={"X-Key": "header-value-to-hide", "X-A": "1"})
    return lease.requests()[0]


def test_exact_checks_pass(call):
    call.expect(json={"ok": True, "amount": 1.0}, body=call.text, headers={"x-a": "1", "X-Absent": None})
    call.expect(query={"mode": "fast"}, query_sha256={"key": digest("query-value-to-hide")})
    call.expect(headers_sha256={"X-Key": digest("header-value-to-hide").upper()})


@pytest.mark.parametrize(
    ("expected", "shown"),
    [
        ({"json": {"amount": 2, "ok": True}}, '-  "amount": 2,'),
        ({"json": {"amount": 1, "ok": 1}}, '+  "ok": true'),
        ({"json": None}, "-null"),
        ({"body": ""}, "body: expected b''"),
        ({"query": {"mode": "fast"}}, "query: expected"),
        ({"headers": {"X-A": "2"}}, "header X-A"),
        ({"headers_sha256": {"X-Absent": digest("")}}, "got None"),
    ],
)
def test_exact_checks_show_the_difference(call, expected, shown):
    with pytest.raises(AssertionError, match="ERR_REQUEST_MISMATCH") as caught:
        call.expect(**expected)
    assert shown in str(caught.value)


def test_a_value_that_is_checked_by_digest_is_never_shown(lease_of, http):
    lease = lease_of(ANYTHING)
    http.post(f"{lease.url}/?k=hidden-in-query", content="hidden-in-body", headers={"K": "hidden-in-header"})
    [call], wrong = lease.requests(), digest("wrong")
    with pytest.raises(AssertionError) as caught:
        call.expect(body_sha256=wrong, query_sha256={"k": wrong}, headers_sha256={"K": wrong})
    assert all(digest(f"hidden-in-{part}") in str(caught.value) for part in ("query", "body", "header"))
    assert "hidden" not in f"{caught.value} {call!r} {call.headers!r} {redact(lease.evidence()['journal'])}"


def test_an_unmatched_request_shows_the_nearest_stub_of_its_own_lease(lease_of, http):
    wanted = {
        "method": "POST",
        "headers": {"X-Mode": {"equalTo": "fast"}, "Authorization": {"equalTo": "Bearer stub-secret"}},
        "queryParameters": {"v": {"matches": "\\d"}},
        "bodyPatterns": [{"matchesJsonPath": "$.amount"}],
    }
    lease = lease_of([mapping("/pay", request=wanted), mapping("/refund")])
    lease_of([mapping("/pay", request={"method": "POST"})])
    headers = {"X-Mode": "slow", "Authorization": "Bearer sent-secret"}
    answer = http.post(f"{lease.url}/pay?v=1", json={"amuont": 1}, headers=headers)
    assert answer.status_code == 404
    assert answer.text.splitlines() == [
        "No stub matches POST /pay?v=1",
        "Nearest stub: mappings/all.json:3",
        "  wanted header X-Mode: equalTo fast",
        "  got    header X-Mode: slow",
        "  wanted header Authorization: ***",
        "  got    header Authorization: ***",
        "  wanted body: matchesJsonPath $.amount",
        '  got    body: {"amuont":1}',
    ]
    assert lease.evidence()["unmatched requests"] == answer.text


def test_the_difference_may_be_the_url_or_a_scenarios_state(lease_of, http):
    later = mapping("/later", scenarioName="flow", requiredScenarioState="ready")
    lease = lease_of([later, {"request": {"urlPathPattern": "/orders/\\d+"}}])
    assert "wanted urlPathPattern: /orders/\\d+" in http.get(f"{lease.url}/order/12").text
    assert (
        "wanted scenario flow: ready\n  got    scenario flow: Started" in http.get(f"{lease.url}/later").text
    )
    assert "this test has no stubs" in http.get(f"{lease_of().url}/a").text


def test_an_unmatched_request_warns_once_or_fails_as_asked(lease_of, http):
    lease = lease_of([mapping("/a")], on_unmatched="warn")
    http.head(f"{lease.url}/b")
    with pytest.warns(UserWarning, match="ERR_REQUEST_UNMATCHED") as warned:
        lease.verify()
        lease.reset()
    assert len(warned) == 1
    lease.begin(TestInfo("test", "id", {"on_unmatched": "fail"}))
    http.get(f"{lease.url}/b")
    with pytest.raises(SeamkitError, match=r"(?s)ERR_REQUEST_UNMATCHED.*Nearest stub"):
        lease.verify()
