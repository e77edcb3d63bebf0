"""Stubs, scenarios and journal belong to one test, whoever else uses the server."""

import dataclasses
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest

from seamkit import SeamkitError, eventually
from seamkit.services.wiremock import reset
from seamkit.services.wiremock.admin import Admin
from seamkit.spi import Owner
from support.wiremock import client, mapping, open_lease, service, write_stubs

ID = "0b0e6c3e-7d5b-4f0a-9a55-1f3c2f5d7a10"
STEPS = [
    mapping(
        "/step", "one", id=ID, scenarioName="a b/c", requiredScenarioState="Started", newScenarioState="two"
    ),
    mapping("/step", "two", persistent=True, scenarioName="a b/c", requiredScenarioState="two"),
]
PICKS_A_FILE = {
    "request": {"urlPath": "/file"},
    "response": {"bodyFileName": "{{request.query.name}}", "transformers": ["response-template"]},
}


def everything(admin):
    return [admin.get(path).json() for path in ("/mappings", "/scenarios", "/files", "/requests")]


@pytest.fixture
def users_stub(admin, server, http):
    """Somebody's own catch-all, at the best priority that people use, and one request of theirs."""
    theirs = {"priority": 0, "request": {}, "response": {"body": "theirs"}, "scenarioName": "a b/c"}
    id = admin.post("/mappings", json=theirs).json()["id"]
    http.get(f"{server.url}/theirs")
    yield
    admin.delete(f"/mappings/{id}")


def test_one_leases_reset_leaves_anothers_stubs_scenarios_and_journal(lease_of, http):
    first, second = lease_of(STEPS), lease_of(STEPS)
    first.stub("GET", "/added", body="first")
    second.stub("GET", "/added", body="second")
    assert [http.get(f"{each.url}/step").text for each in (first, second, first)] == ["one", "one", "two"]
    assert http.get(f"{first.url}/added").text == "first"

    first.reset()

    assert first.requests() == []
    assert [call.path for call in second.requests()] == ["/step"]
    assert [http.get(f"{each.url}/step").text for each in (first, second)] == ["one", "two"]
    assert [http.get(f"{each.url}/added").status_code for each in (first, second)] == [404, 200]


def test_a_users_own_stubs_neither_answer_nor_change(users_stub, server, admin, tmp_path, http):
    before = everything(admin)
    write_stubs(tmp_path, [*STEPS, PICKS_A_FILE], {"a/b": "ours"})
    lease = open_lease(server, tmp_path, stubs=".", on_unmatched="ignore")
    assert http.get(f"{lease.url}/step").text == "one"
    assert http.get(f"{lease.url}/file?name=a/b").text == "ours"
    assert http.get(f"{lease.url}/theirs").status_code == 404
    assert http.post(f"{lease.url}/__admin/reset").status_code == 200
    lease.reset()
    lease.close()
    assert everything(admin) == before


def test_a_leases_stubs_do_not_answer_the_servers_other_clients(lease_of, server, http):
    lease = lease_of(STEPS)
    assert http.get(f"{server.url}/step").status_code == 404
    assert lease.requests() == []


def test_concurrent_requests_land_in_their_own_journals(lease_of):
    leases = [lease_of([mapping("/who", str(number))]) for number in range(3)]

    def hammer(number):
        with client() as http:
            return {http.get(f"{leases[number % 3].url}/who?n={number % 3}").text for _ in range(10)}

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(hammer, range(9))) == [{"0"}, {"1"}, {"2"}] * 3
    for number, lease in enumerate(leases):
        assert [call.query for call in lease.requests()] == [{"n": str(number)}] * 30


def test_a_scenario_that_was_set_is_put_back(lease_of, http):
    lease = lease_of(STEPS)
    lease.set_scenario("a b/c", "two")
    assert http.get(f"{lease.url}/step").text == "two"
    lease.reset()
    assert http.get(f"{lease.url}/step").text == "one"
    with pytest.raises(ValueError, match=r"its states are \['Started', 'two'\]"):
        lease.set_scenario("a b/c", "three")


def test_a_request_that_is_still_unanswered_stays_with_its_test(lease_of, admin, http):
    slow = {**STEPS[0], "request": {"urlPath": "/slow"}, "response": {"fixedDelayMilliseconds": 5000}}
    lease = lease_of([*STEPS, slow])
    with pytest.raises(httpx.ReadTimeout):
        http.get(f"{lease.url}/slow", timeout=0.05)
    eventually(lambda: admin.post("/requests/count", json={"url": "/slow"}).json()["count"], timeout=30)
    lease.reset()
    assert http.get(f"{lease.url}/step").text == "one"
    assert [call.path for call in lease.requests()] == ["/step"]


def test_a_reset_asks_the_server_only_to_undo_what_was_touched(lease_of, http, monkeypatch):
    lease = lease_of([*STEPS, mapping("/plain")])
    asked, call = [], Admin.call
    monkeypatch.setattr(Admin, "call", lambda *args: asked.append(args[1]) or call(*args))
    lease.stub("GET", "/added")
    http.get(f"{lease.url}/plain")
    lease.reset()
    assert asked == ["POST"]
    http.get(f"{lease.url}/step")
    lease.reset()
    assert asked == ["POST", "PUT"]


def test_a_scenario_that_a_test_added_starts_afresh_in_the_next(lease_of, http):
    lease = lease_of()
    for _ in range(2):
        for each in STEPS:
            lease.stub(each)
        assert [http.get(f"{lease.url}/step").text for _ in range(2)] == ["one", "two"]
        lease.reset()


def test_what_tests_leave_on_the_server_does_not_pile_up(lease_of, admin, http, monkeypatch):
    monkeypatch.setattr(reset, "_SWEEP_AFTER", 4)
    lease = lease_of(STEPS)
    left = []
    for _ in range(2):
        lease.stub("GET", "/counted")
        http.get(f"{lease.url}/counted")
        lease.reset()
        left.append([path for path in ("/mappings", "/requests") if "/counted" in admin.get(path).text])
    assert left == [["/mappings", "/requests"], []]
    assert http.get(f"{lease.url}/step").text == "one"


def test_stubs_that_somebody_removed_are_reported_and_loaded_again(lease_of, admin, http):
    lease = lease_of(STEPS)
    admin.post("/reset")
    assert http.get(f"{lease.url}/step").status_code == 404
    with pytest.raises(SeamkitError, match=r"INTEGRATION\.WIREMOCK\.STUBS_LOST"):
        lease.verify()
    lease.reset()
    assert http.get(f"{lease.url}/step").text == "one"


def test_the_admin_api_at_the_leases_address_is_the_leases_own(lease_of, http):
    lease, other = lease_of(STEPS), lease_of(STEPS)
    api = f"{lease.url}/__admin"
    assert http.get(f"{api}/health").json()["status"] == "healthy"
    assert http.post(f"{api}/mappings", json=mapping("/added", "hello")).status_code == 201
    assert http.post(f"{api}/mappings", json={"requets": {}}).status_code == 422
    assert [http.get(each).text for each in (f"{lease.url}/added", f"{lease.url}/step")] == ["hello", "one"]
    http.get(f"{other.url}/step")
    assert http.get(f"{api}/mappings").json()["meta"] == {"total": 3}
    assert http.get(f"{api}/requests").json()["meta"] == {"total": 2}
    assert http.post(f"{api}/requests/count", json={"url": "/step"}).json()["count"] == 1
    assert http.delete(f"{api}/mappings").status_code == 403
    http.post(f"{api}/scenarios/reset")
    assert [http.get(f"{each.url}/step").text for each in (lease, other)] == ["one", "two"]
    http.put(f"{api}/scenarios/a%20b%2Fc/state", json={"state": "Started"})
    assert http.get(f"{lease.url}/step").text == "one"
    http.post(f"{api}/reset")
    assert http.get(f"{api}/requests").json()["requests"] == []
    assert http.get(f"{api}/mappings").json()["meta"] == {"total": 2}


def test_only_the_leases_of_dead_or_long_silent_owners_are_reaped(server, admin, tmp_path, http, monkeypatch):
    write_stubs(tmp_path, [*STEPS, PICKS_A_FILE], {"a": "ours"})
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        dead = dataclasses.replace(Owner.current(), pid=ended.pid, started=1.0)
    far, silent = (dataclasses.replace(Owner.current(), host="elsewhere") for _ in range(2))
    leases = [open_lease(server, tmp_path, owner, stubs=".") for owner in (Owner.current(), far, dead)]
    with monkeypatch.context() as patch:
        patch.setattr("seamkit.services.wiremock.stubs.wall_time", lambda: 1.0)
        leases.append(open_lease(server, tmp_path, silent, stubs="."))
    http.get(f"{leases[2].url}/step")
    doomed = sorted(f"stubs of {owner.name('partner', '-')}" for owner in (dead, silent))
    try:
        assert sorted(service(tmp_path).reap(server, dry_run=True)) == doomed
        assert sorted(service(tmp_path).reap(server)) == doomed
        assert dead.worker not in str(everything(admin))
        assert [http.get(f"{each.url}/file?name=a").status_code for each in leases] == [200, 200, 404, 404]
    finally:
        for lease in leases:
            lease.close()


def test_closing_ends_the_address_and_its_connections(server, tmp_path):
    lease = open_lease(server, tmp_path)
    with socket.create_connection((lease.host, lease.port), timeout=60) as kept:
        kept.sendall(b"GET /__admin/nothing HTTP/1.1\r\n\r\n")
        assert kept.recv(65536).startswith(b"HTTP/1.1 403")
        lease.close()
        assert kept.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((lease.host, lease.port))


@pytest.mark.parametrize(
    "target",
    [
        "/x/../__admin/reset",
        "/./__admin/reset",
        "//__admin/reset",
        "/%5F_admin/reset",
        "/x/%2e%2e/__admin/reset",
        "/__admin;a=b/reset",
        "/x/..;/__admin/reset",
        "http://127.0.0.1/__admin/reset",
    ],
)
def test_no_spelling_of_the_admin_path_reaches_the_servers_own_api(lease_of, admin, target):
    theirs = admin.post("/mappings", json={"request": {"url": "/theirs"}, "response": {}}).json()["id"]
    lease = lease_of([])
    with closing(HTTPConnection(lease.host, lease.port, timeout=60)) as connection:
        connection.request("POST", target)
        assert connection.getresponse().status == 403
    assert admin.delete(f"/mappings/{theirs}").status_code == 200
