"""What a wide fixture or a sweep's set-up did lasts through resets, and an idle lease costs nothing."""

import random

import pytest

from seamkit import SeamkitError
from seamkit.services.wiremock import activity, reset
from seamkit.services.wiremock.admin import Admin
from seamkit.spi import TestInfo
from support.wiremock import mapping

STEPS = [
    mapping("/step", state, scenarioName="flow", requiredScenarioState=state, newScenarioState=following)
    for state, following in [("Started", "two"), ("two", "three"), ("three", "three")]
]


def answers(http, lease, *paths):
    return [each.text if each.is_success else None for each in (http.get(lease.url + path) for path in paths)]


def test_checkpoints_form_a_stack_that_outlasts_the_clearing_of_the_server(
    lease_of, admin, http, monkeypatch
):
    monkeypatch.setattr(reset, "_SWEEP_AFTER", 1)
    lease = lease_of([mapping("/seed", "seed")], on_unmatched="ignore")
    paths = ["/seed", "/outer", "/inner", "/test"]
    for name in ("outer", "inner"):
        lease.stub("GET", f"/{name}", body=name)
        assert lease.checkpoint()
    lease.stub("GET", "/test", body="test")
    assert answers(http, lease, *paths) == ["seed", "outer", "inner", "test"]
    for left in (["seed", "outer", "inner", None], ["seed", "outer", None, None], ["seed", None, None, None]):
        for _ in range(2):
            lease.reset()
            assert answers(http, lease, *paths) == left
        lease.drop_checkpoint()
    assert "/outer" not in admin.get("/mappings").text


def test_a_checkpoint_holds_scenario_states_counts_and_requests(lease_of, http):
    lease = lease_of([*STEPS, mapping("/a", "fine")])
    lease.fault("GET", "/a", 503, times=2)
    assert answers(http, lease, "/step", "/a") == ["Started", None]
    lease.checkpoint()
    for _ in range(2):
        assert answers(http, lease, "/step", "/step", "/a", "/a") == ["two", "three", None, "fine"]
        lease.reset()
        lease.begin(TestInfo("test", "id"))
        assert [call.path for call in lease.requests()] == ["/step", "/a"]
    lease.drop_checkpoint()
    lease.reset()
    assert lease.requests() == []
    assert answers(http, lease, "/step", "/a") == ["Started", "fine"]


def test_a_checkpoint_comes_back_after_somebody_has_reset_the_server(lease_of, admin, http):
    lease = lease_of(STEPS)
    lease.stub("GET", "/kept", body="kept")
    lease.set_scenario("flow", "two")
    lease.checkpoint()
    answers(http, lease, "/step")
    admin.post("/reset")
    lease.reset()
    assert answers(http, lease, "/kept", "/step") == ["kept", "two"]


def test_activity_tells_of_each_use_once_and_an_idle_lease_asks_the_server_nothing(
    lease_of, http, monkeypatch
):
    lease = lease_of(STEPS)
    for use in (
        lambda: lease.stub("GET", "/a"),
        lambda: http.get(f"{lease.url}/step"),
        lambda: lease.set_scenario("flow", "two"),
        lambda: http.post(f"{lease.url}/__admin/mappings", json=mapping("/b")),
    ):
        use()
        assert [lease.activity(), lease.activity()] == ["written", "none"]
    for look in (lease.requests, lambda: http.get(f"{lease.url}/__admin/mappings")):
        look()
        assert [lease.activity(), lease.activity()] == ["read", "none"]
    assert lease.was_exercised()
    lease.reset()
    lease.stub("GET", "/a")
    assert not lease.was_exercised()
    lease.reset()
    with monkeypatch.context() as patch:
        patch.delattr(Admin, "call")
        lease.begin(TestInfo("test", "id"))
        lease.verify()
        assert lease.activity() == "none"


def test_neither_a_checkpoint_nor_a_clients_reset_forgives_an_unmatched_request(lease_of, http):
    lease = lease_of([])
    for hide in (
        lambda: http.post(f"{lease.url}/__admin/reset"),
        lambda: (lease.checkpoint(), lease.reset()),
    ):
        http.get(f"{lease.url}/custmers")
        hide()
        with pytest.raises(SeamkitError, match=r"(?s)ERR_REQUEST_UNMATCHED.*/custmers"):
            lease.verify()
        lease.reset()


def write_at_random(rng, lease, http):
    api = f"{lease.url}/__admin"

    def delete_a_stub():
        for stub in rng.choices(http.get(f"{api}/mappings").json()["mappings"] or [{"id": "none"}]):
            http.delete(f"{api}/mappings/{stub['id']}")

    writes = [
        lambda: lease.stub("GET", path, body=word),
        lambda: lease.stub("GET", path, body=word, times=2),
        lambda: lease.fault("GET", path, 503, times=1),
        lambda: http.post(f"{api}/mappings", json=mapping(path, word, priority=rng.randrange(9))),
        lambda: lease.stub(mapping(path, word, scenarioName="flow", newScenarioState="three")),
        lambda: http.get(lease.url + path),
        lambda: http.get(f"{lease.url}/step"),
        lambda: http.put(f"{api}/scenarios/flow/state", json={"state": "two"}),
        lambda: http.post(f"{api}/{rng.choice(['reset', 'scenarios/reset', 'requests/reset'])}"),
        delete_a_stub,
    ]
    for _ in range(8):
        path, word = rng.choice(["/a", "/b"]), str(rng.random())
        rng.choice(writes)()


def everything(lease, http):
    """What a client can see. Looking moves scenarios, so a reset must follow."""
    listed = [http.get(f"{lease.url}/__admin/{kind}").json()[kind] for kind in ("mappings", "requests")]
    sent = [call.url for call in lease.requests()]
    shown = answers(http, lease, *["/step", "/a", "/b"] * 3)
    return listed[0], [event["request"]["url"] for event in listed[1]], sent, shown


@pytest.mark.parametrize("programs", [8, pytest.param(200, marks=pytest.mark.soak)])
def test_a_reset_undoes_any_program_of_writes(lease_of, http, monkeypatch, programs):
    monkeypatch.setattr(reset, "_SWEEP_AFTER", 20)
    lease = lease_of([*STEPS, mapping("/a", "seed")], on_unmatched="ignore")
    for seed in range(programs):
        rng, dumps = random.Random(seed), []
        for level in range(3):
            if level:
                write_at_random(rng, lease, http)
                lease.checkpoint()
            dumps.append(everything(lease, http))
            lease.reset()
        while dumps:
            write_at_random(rng, lease, http)
            lease.reset()
            assert everything(lease, http) == dumps.pop(), f"seed {seed}"
            lease.drop_checkpoint()
            lease.reset()


def test_the_server_does_not_keep_large_bodies(lease_of, admin, http, monkeypatch):
    monkeypatch.setattr(reset, "_SWEEP_AFTER_BYTES", 100_000)
    monkeypatch.setattr(activity, "_MAX_JOURNAL_BYTES", 250_000)
    lease = lease_of([{"request": {"method": "PUT"}, "response": {}}])

    def on_server():
        return admin.post("/requests/count", json={"urlPathPattern": "/large/.*"}).json()["count"]

    for _ in range(6):
        http.put(f"{lease.url}/large/upload", content=b"x" * 100_000)
    assert (len(lease.requests()), on_server()) == (6, 3)
    lease.reset()
    assert on_server() == 0

    lease.stub("GET", "/large/download", body="x" * 60_000)
    http.get(f"{lease.url}/large/download")
    lease.reset()
    assert on_server() == 0
    assert "/large/download" not in admin.get("/mappings").text


def test_what_a_suite_deletes_through_the_admin_api_comes_back(lease_of, http):
    own_id = "0b0e6c3e-7d5b-4f0a-9a55-1f3c2f5d7a10"
    lease = lease_of([mapping("/seed", "seed", id=own_id)], on_unmatched="ignore")
    api = f"{lease.url}/__admin"
    http.post(f"{api}/mappings/import", json={"mappings": [mapping("/a", "first"), mapping("/a", "second")]})
    assert [http.delete(f"{api}/mappings/{own_id}").status_code for _ in range(2)] == [200, 404]
    lease.checkpoint()
    for _ in range(2):
        assert answers(http, lease, "/seed", "/a") == [None, "first"]
        http.delete(f"{api}/mappings/{http.get(f'{api}/mappings').json()['mappings'][0]['id']}")
        assert answers(http, lease, "/a") == ["second"]
        http.delete(f"{api}/requests")
        assert http.post(f"{api}/requests/count", json={}).json()["count"] == 0
        lease.reset()
    lease.drop_checkpoint()
    lease.reset()
    assert answers(http, lease, "/seed", "/a") == ["seed", None]
