"""A stub answers through a lease as it does on a plain WireMock."""

import gzip
import re
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import httpx
import pytest

from seamkit import eventually
from seamkit.services.wiremock import proxy
from support.wiremock import mapping

TEMPLATED = {"transformers": ["response-template"]}
FILES = {
    "plain.bin": bytes(range(256)),
    "greeting.txt": "héllo {{request.query.name}}",
    "by name/a+b c.json": '{"path": "{{request.path}}"}',
}
MAPPINGS = [
    {"request": {"url": "/f/exact?a=1"}, "response": {"body": "url"}},
    {"request": {"urlPattern": "^/f/pattern/\\d+\\?q=.*$"}, "response": {"body": "urlPattern"}},
    {"request": {"urlPathPattern": "/f/either|/f/or"}, "response": {"body": "urlPathPattern"}},
    {
        "request": {"urlPathTemplate": "/f/pets/{id}", "pathParameters": {"id": {"matches": "\\d+"}}},
        "response": {"body": "{{request.path.id}} {{request.path.[1]}} {{request.url}}", **TEMPLATED},
    },
    {"request": {"urlPath": "/f/binary"}, "response": {"bodyFileName": "plain.bin"}},
    {"request": {"urlPath": "/f/literal"}, "response": {"bodyFileName": "greeting.txt"}},
    {"request": {"urlPath": "/f/rendered"}, "response": {"bodyFileName": "greeting.txt", **TEMPLATED}},
    {
        "request": {"urlPath": "/f/verbatim"},
        "response": {
            "bodyFileName": "greeting.txt",
            "transformerParameters": {"disableBodyFileTemplating": True},
            **TEMPLATED,
        },
    },
    {
        "request": {"urlPath": "/f/picked"},
        "response": {"bodyFileName": "by name/{{request.query.file}}.json", **TEMPLATED},
    },
    {"request": {"urlPath": "/f/inline"}, "response": {"body": "inline wins", "bodyFileName": "plain.bin"}},
    mapping("/f/tie", "older"),
    mapping("/f/tie", "newer"),
    mapping("/f/rank", "first", priority=2),
    mapping("/f/rank", "last", priority=9000),
    mapping("/f/empty", "dropped", response={"status": 204}),
    mapping("/f/host", "host", request={"host": {"equalTo": "partner.test"}, "port": 81}),
    mapping(
        "/f/slow",
        "drop by drop",
        response={"chunkedDribbleDelay": {"numberOfChunks": 3, "totalDuration": 30}},
    ),
]
EXPECTED = {
    "/f/exact?a=1": b"url",
    "/f/pattern/12?q=x": b"urlPattern",
    "/f/or": b"urlPathPattern",
    "/f/pets/7?x=1": b"7 pets /f/pets/7?x=1",
    "/f/binary": FILES["plain.bin"],
    "/f/literal": FILES["greeting.txt"].encode(),
    "/f/rendered?name=Zoe": "héllo Zoe".encode(),
    "/f/verbatim": FILES["greeting.txt"].encode(),
    "/f/picked?file=a%2Bb%20c": b'{"path": "/f/picked"}',
    "/f/inline": b"inline wins",
    "/f/tie": b"newer",
    "/f/rank": b"first",
    "/f/empty": b"",
    "/f/host": b"host",
    "/f/slow": b"drop by drop",
}


def test_answers_equal_those_of_the_same_stubs_loaded_plainly(lease_of, server, admin, http):
    lease = lease_of(MAPPINGS, FILES)
    lease_answers = {url: http.get(lease.url + url, headers={"Host": "partner.test:81"}) for url in EXPECTED}
    assert {url: answer.content for url, answer in lease_answers.items()} == EXPECTED

    for name in ("plain.bin", "greeting.txt"):
        admin.put(f"/files/{name}", content=FILES[name])
    ids = [admin.post("/mappings", json=each).json()["id"] for each in MAPPINGS]
    try:
        # The admin API cannot store a file whose name has a space.
        for url in (each for each in EXPECTED if "picked" not in each):
            plain, ours = http.get(server.url + url, headers={"Host": "partner.test:81"}), lease_answers[url]
            assert (ours.status_code, ours.content) == (plain.status_code, plain.content)
            assert {**ours.headers, "matched-stub-id": ""} == {**plain.headers, "matched-stub-id": ""}
    finally:
        for path in [f"/mappings/{id}" for id in ids] + ["/files/plain.bin", "/files/greeting.txt"]:
            admin.delete(path)


def test_a_client_that_joins_urls_and_follows_rendered_links_stays_in_the_lease(lease_of):
    redirect = {"status": 302, "headers": {"Location": "{{request.baseUrl}}/b"}, **TEMPLATED}
    lease = lease_of([mapping("/a", response=redirect), mapping("/b", "arrived")])
    with urllib.request.urlopen(urljoin(lease.url, "/a"), timeout=60) as answer:
        assert answer.read() == b"arrived"


@pytest.mark.parametrize("name", ["absent.json", "../mappings/all.json"])
def test_a_missing_body_file_loads_and_answers_500(lease_of, http, name):
    lease = lease_of([{"request": {"url": "/a"}, "response": {"bodyFileName": name}}], {"other": ""})
    assert http.get(f"{lease.url}/a").status_code == 500


def test_mapping_files_saved_on_windows_with_comments_load(lease_of, tmp_path, http):
    (tmp_path / "w" / "mappings" / "deep").mkdir(parents=True)
    text = "\ufeff// ours\r\n{'request': {'url': '/a'},\r\n 'response': {'body': 'grüß'}}\r\n"
    (tmp_path / "w" / "mappings" / "deep" / "a.json").write_bytes(text.encode())
    assert http.get(f"{lease_of(stubs='w').url}/a").content == "grüß".encode()


def test_chunked_compressed_and_large_bodies_reach_the_matchers(lease_of, http):
    wanted = {"method": "POST", "bodyPatterns": [{"matches": "ab+c"}]}
    lease = lease_of([mapping("/a", "seen", request=wanted)])
    large = b"a" + b"b" * 3_000_000 + b"c"
    for options in (
        {"content": iter([b"a", b"bb", b"c"])},
        {"content": gzip.compress(b"abbc"), "headers": {"Content-Encoding": "gzip"}},
        {"content": large},
    ):
        assert http.post(f"{lease.url}/a", **options).text == "seen"
    assert [call.body for call in lease.requests()] == [b"abbc", b"abbc", large]


def exchange(lease, data):
    with socket.create_connection((lease.host, lease.port), timeout=60) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_continue_is_granted_and_an_upgrade_to_http_2_is_declined(lease_of):
    lease = lease_of([mapping("/a", "seen", request={"method": "PUT"})])
    answer = exchange(
        lease,
        b"PUT /a HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 1\r\n"
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n\r\nx",
    )
    assert answer.startswith(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK")
    assert b"seen" in answer


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x16\x03\x01\x02\x00", b"not TLS"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"not HTTP/2.0"),
        (b"hello\r\n\r\n", b"not well-formed"),
        (b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (proxy.MAX_BODY + 1), b"must have 0 to"),
        (b"GET /".ljust(proxy.MAX_HEAD, b"a"), b"headers exceed"),
    ],
    ids=["tls", "http2", "garbage", "body", "head"],
)
def test_what_cannot_be_relayed_gets_a_400_that_says_why(lease_of, data, reason):
    answer = exchange(lease_of(), data)
    assert answer.startswith(b"HTTP/1.1 400")
    assert reason in answer


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("CONNECTION_RESET_BY_PEER", httpx.ReadError),
        ("EMPTY_RESPONSE", httpx.RemoteProtocolError),
        ("MALFORMED_RESPONSE_CHUNK", httpx.RemoteProtocolError),
        ("RANDOM_DATA_THEN_CLOSE", httpx.RemoteProtocolError),
    ],
)
def test_connection_faults_reach_the_client(lease_of, http, kind, error):
    lease = lease_of([mapping("/a", "fine")])
    lease.fault("GET", "/a", kind, times=1)
    with pytest.raises(error):
        http.get(f"{lease.url}/a")
    assert http.get(f"{lease.url}/a").text == "fine"
    assert [call.status for call in lease.requests()] == [None, 200]
    assert lease.requests()[0].stub == "for GET /a (added by the test)"


def test_pipelined_requests_are_answered_in_order(lease_of):
    slow = mapping("/slow", "<first>", response={"fixedDelayMilliseconds": 100})
    lease = lease_of([slow, mapping("/put", "<second>", request={"method": "PUT"}), mapping("/a", "<third>")])
    requests = [
        b"GET /slow HTTP/1.1\r\nHost: x\r\n\r\n",
        b"PUT /put HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
        b"HEAD /none HTTP/1.1\r\nHost: x\r\n\r\n",
        b"GET /__admin/health HTTP/1.1\r\nHost: x\r\n\r\n",
        "GET /a?q=é HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode(),
    ]
    # The connection stays open, so only the requests themselves can show that there are more.
    with socket.create_connection((lease.host, lease.port), timeout=60) as connection:
        connection.sendall(b"".join(requests))
        answers = connection.makefile("rb").read()
    parts = re.findall(rb"<\w+>|404 Not Found|healthy", answers)
    assert parts == [b"<first>", b"<second>", b"404 Not Found", b"healthy", b"<third>"]
    assert [(call.status, call.body) for call in lease.requests()] == [
        (200, b""), (200, b"hi"), (404, b""), (200, b"")
    ]  # fmt: skip
    assert lease.requests()[-1].query == {"q": "é"}


@pytest.mark.parametrize("path", ["/a/1", "/a/{id}", "/a/1?q=2"])
def test_times_is_exact_under_concurrent_requests(lease_of, http, path):
    lease = lease_of([mapping("/a/1", "fine")])
    with ThreadPoolExecutor(12) as pool:
        for _ in range(4):
            lease.fault("GET", path, 503, times=3)
            statuses = pool.map(lambda _: http.get(f"{lease.url}/a/1?q=2").status_code, range(12))
            assert sorted(statuses) == [200] * 9 + [503] * 3
            lease.reset()


def test_times_counts_only_the_requests_that_the_stub_answers(lease_of, http):
    lease = lease_of([mapping("/a/1", "contract")])
    lease.stub("ANY", "/a/{id}", body="older", times=1)
    lease.stub("GET", "/a/{id}", body="newer", times=1)
    lease.stub("GET", "/a/newest", body="newest")
    lease.stub(mapping("/a/best", "best", priority=-5))
    paths = ["newest", "best", "1", "1", "1"]
    answers = ["newest", "best", "newer", "older", "contract"]
    assert [http.get(f"{lease.url}/a/{each}").text for each in paths] == answers


def test_a_slow_limited_stub_does_not_hold_up_the_retry(lease_of, http):
    lease = lease_of([mapping("/a", "quick")])
    lease.stub("GET", "/a", delay=20, times=1)
    with pytest.raises(httpx.ReadTimeout):
        http.get(f"{lease.url}/a", timeout=0.05)
    eventually(lease.requests, timeout=30)
    assert http.get(f"{lease.url}/a").text == "quick"
    assert [call.status for call in lease.requests()] == [None, 200]
