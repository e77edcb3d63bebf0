import math
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
import redis

from seamkit import Command, OracleTimeout, Owner, SeamkitError, eventually
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.redis import Redis, ownership
from seamkit.services.redis.admin import connect, database_url
from seamkit.services.redis.lease import RedisLease
from seamkit.spi import LeaseRequest
from support.leases import dead_owner, service


@pytest.fixture
def leases():
    with ExitStack() as stack:

        def lease(server, owner=None, may_reap=True):
            made = RedisLease(LeaseRequest(server, owner or Owner.current()), may_reap=may_reap)
            stack.callback(made.close)
            return made

        yield lease


@pytest.fixture
def small_server(tmp_path, monkeypatch):
    """Five databases: 0, one for the claims, a user's 3, and two to lease."""
    command = Redis.native_command
    monkeypatch.setattr(
        Redis, "native_command", lambda *args: Command([*command(*args).argv, "--databases", "5"])
    )
    with Run(Project.from_table(tmp_path, {"provider": "native", "services": {"redis": {}}})) as run:
        server = run.server("redis")
        for db in (0, 3):
            database(server, db).set("precious", db)
        yield server


def database(server, db):
    return redis.Redis.from_url(database_url(server.url, db), single_connection_client=True)


def test_32_workers_claiming_at_once_each_get_a_database(servers, leases):
    server = servers("redis")
    with ThreadPoolExecutor(32) as pool:
        taken = list(pool.map(lambda _: leases(server), range(32)))
    assert len({lease.db for lease in taken}) == 32
    for lease in taken:
        lease.client.set("mine", lease.db)
    taken[0].reset()
    assert [lease.value("mine") for lease in taken] == [None] + [str(lease.db) for lease in taken[1:]]


def test_a_small_server_fails_early_and_the_users_data_is_never_touched(small_server, leases):
    taken = [leases(small_server), leases(small_server)]
    with pytest.raises(SeamkitError, match=r"INTEGRATION\.REDIS\.NO_FREE_DATABASE"):
        leases(small_server)
    for lease in taken:
        assert lease.client.dbsize() == 0
        lease.reset()
    assert {lease.db for lease in taken} == {1, 2}
    assert [database(small_server, db).get("precious") for db in (0, 3)] == [b"0", b"3"]


def test_an_empty_database_that_someone_is_connected_to_is_not_claimed(small_server, leases):
    with database(small_server, 2) as application:
        application.ping()
        assert leases(small_server).db == 1


def test_a_claim_is_reaped_only_once_its_lock_and_its_process_are_gone(small_server, leases):
    alive, remote = Owner.current(), replace(Owner.current(), host="another-host")
    with connect(small_server.url) as admin:
        ownership.claim(admin, alive, may_reap=False)
        with connect(small_server.url, client_name=ownership.lock_name(remote)) as lock:
            db = ownership.claim(lock, remote, may_reap=False)
            with database(small_server, db) as client:
                client.set("left", 1)
            assert ownership.reap(admin) == []
        assert eventually(lambda: ownership.reap(admin, dry_run=True)) == [f"database {db}"]
    with pytest.raises(SeamkitError, match="NO_FREE_DATABASE"):
        leases(small_server, may_reap=False)
    lease = leases(small_server)
    assert (lease.db, lease.client.dbsize()) == (db, 0)


def test_closing_leaves_no_key_of_seamkits(small_server):
    lease = RedisLease(LeaseRequest(small_server, Owner.current()), may_reap=False)
    lease.client.set("key", 1)
    lease.close()
    assert set(database(small_server, 0).info("keyspace")) == {"db0", "db3"}


def test_a_blocked_reader_does_not_take_the_next_tests_item(servers, leases):
    lease = leases(servers("redis"))
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(lease.client.blpop, "jobs")
        eventually(lambda: lease.client.info("clients")["blocked_clients"], timeout=30)
        lease.reset()
        lease.client.rpush("jobs", "next")
        assert reader.result(30) is None
    assert lease.client.llen("jobs") == 1


def test_oracles(servers, leases):
    lease = leases(servers("redis"))
    lease.client.set("lock", "held", ex=60)
    lease.client.set("empty", "")
    assert (lease.value("lock"), lease.value("none")) == ("held", None)
    assert 0 < lease.ttl("lock") <= 60
    assert (lease.ttl("empty"), lease.ttl("none")) == (math.inf, None)
    assert (lease.wait_for_value("lock", "held"), lease.wait_for_value("empty")) == ("held", "")
    with pytest.raises(OracleTimeout, match="last value seen: 'held'"):
        lease.wait_for_value("lock", "free", timeout=0.05)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rediss://u:p@h:1/0?db=2&ssl_cert_reqs=none", "rediss://u:p@h:1/9?ssl_cert_reqs=none"),
        ("redis://h", "redis://h/9"),
        ("unix:///run/redis.sock?db=1", "unix:///run/redis.sock?db=9"),
    ],
)
def test_the_bridge_urls_own_database_is_replaced(url, expected):
    assert database_url(url, 9) == expected


KILLED = """
import os, signal, sys
from seamkit import Owner
from seamkit.services.redis.lease import RedisLease
from seamkit.spi import LeaseRequest, Server

server = Server("redis", "bridge", {"URL": sys.argv[1]}, shared=True)
lease = RedisLease(LeaseRequest(server, Owner.current()), may_reap=False)
lease.client.mset({"left": 1, "overwritten": 1})
print(lease.db, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_reaper_deletes_only_the_keys_that_the_killed_run_left(small_server, project):
    db = int(project.run([sys.executable, "-c", KILLED, small_server.url]).outlines[0])
    with connect(small_server.url) as admin, database(small_server, db) as user:
        assert eventually(lambda: ownership.reap(admin, dry_run=True), timeout=30) == [f"database {db}"]
        assert ownership.count_free(admin) == 2
        user.mset({"customer": "precious", "overwritten": "precious"})
        assert ownership.count_free(admin) == 1

        assert ownership.reap(admin) == [
            f"the claim on database {db}, but not 2 key(s) in it that may be yours"
        ]

        assert sorted(user.keys()) == [b"customer", b"overwritten"]
        assert set(admin.info("keyspace")) == {"db0", "db3", f"db{db}"}


def test_with_no_inventory_no_key_is_deleted_even_to_make_room(small_server, leases):
    bridged = replace(small_server, shared=True)
    leases(bridged)
    with connect(bridged.url) as admin:
        db = ownership.claim(admin, dead_owner(), may_reap=False)
    with database(bridged, db) as user:
        user.set("customer", "precious")
    with pytest.raises(SeamkitError, match="NO_FREE_DATABASE"):
        leases(bridged)
    assert database(bridged, db).get("customer") == b"precious"


def test_doctor_counts_the_free_databases(small_server, tmp_path):
    checks = [[*service(tmp_path, "redis").check_bridge(small_server, workers)] for workers in (2, 3)]
    assert [[each.status for each in found] for found in checks] == [["ok"], ["problem"]]


def test_checkpoints_are_a_stack_and_keep_types_and_expiry(servers, leases):
    lease = leases(servers("redis"))
    client = lease.client
    client.set(b"\xff", "session", ex=600)
    assert lease.checkpoint()
    client.rpush("jobs", "module")
    lease.checkpoint()
    client.flushdb()
    client.set("test", 1)

    lease.reset()
    assert (sorted(client.keys()), client.lrange("jobs", 0, -1)) == ([b"jobs", b"\xff"], [b"module"])
    lease.drop_checkpoint()
    lease.reset()
    assert (client.keys(), 0 < client.ttl(b"\xff") <= 600) == ([b"\xff"], True)
    lease.drop_checkpoint()
    lease.reset()
    assert client.keys() == []


def test_a_reader_that_was_waiting_at_the_checkpoint_waits_on(servers, leases):
    lease = leases(servers("redis"))
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(lease.client.blpop, "jobs")
        eventually(lambda: lease.client.info("clients")["blocked_clients"], timeout=30)
        lease.checkpoint()
        lease.reset()
        lease.client.rpush("jobs", "next")
        assert reader.result(30) == (b"jobs", b"next")


def test_activity_is_this_workers_alone(servers, leases):
    lease, other = leases(servers("redis")), leases(servers("redis"))
    lease.client.set("kept", 1)
    lease.checkpoint()
    assert (lease.activity(), other.activity()) == ("none", "none")
    with redis.Redis.from_url(lease.url) as brief:
        brief.get("kept")
    other.client.set("theirs", 1)
    assert (lease.activity(), lease.activity(), other.activity()) == ("read", "none", "written")
    for _ in range(2):
        lease.client.incr("kept")
        database(lease.server, 0).config_resetstat()
        assert lease.activity() == "written"
    lease.reset()
    lease.evidence()
    other.client.get("theirs")
    assert lease.activity() == "none"
    assert (lease.value("kept"), lease.activity()) == ("1", "read")


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_subscriber_hears_only_its_own_worker(servers, leases, protocol):
    lease, other = leases(servers("redis")), leases(servers("redis"))
    script = "return redis.call('PUBLISH', ARGV[1], ARGV[2])"
    with redis.Redis.from_url(lease.url, protocol=protocol) as client, client.pubsub() as subscriber:
        subscriber.subscribe("news")
        subscriber.psubscribe("new*")
        assert [subscriber.get_message(timeout=30)["channel"] for _ in range(2)] == [b"news", b"new*"]
        assert (other.client.publish("news", "theirs"), other.client.pubsub_channels()) == (0, [])
        assert other.client.eval(script, 0, "news", "theirs") == 0
        assert (client.pubsub_channels(), client.pubsub_numsub("news")) == ([b"news"], [(b"news", 1)])
        texts = [b"$5\r\n" * 50_000, b"by text", b"by digest"]
        assert client.publish("news", texts[0]) == client.eval(script, 0, "news", texts[1]) == 2
        assert client.register_script(script + " -- loaded")(args=["news", texts[2]]) == 2
        heard = [subscriber.get_message(timeout=30) for _ in range(6)]
        assert [(message["pattern"], message["channel"], message["data"]) for message in heard] == [
            (pattern, b"news", text) for text in texts for pattern in (None, b"new*")
        ]


def test_scripts_are_each_tests_own_though_the_servers_cache_is_shared(servers, leases):
    lease, other = leases(servers("redis")), leases(servers("redis"))
    kept = lease.client.script_load("return 1")
    lease.checkpoint()
    digest = lease.client.script_load("return 2")
    assert (lease.client.evalsha(digest, 0), other.client.script_exists(digest)) == (2, [False])
    other.client.script_flush()
    lease.reset()
    assert lease.client.evalsha(kept, 0) == 1
    with pytest.raises(redis.exceptions.NoScriptError):
        lease.client.evalsha(digest, 0)


def test_the_gateway_wants_the_password_and_reads_what_is_typed(servers, leases):
    lease = leases(servers("redis"))
    for password in (None, "wrong"):
        with (
            redis.Redis(lease.host, lease.port, password=password, retry=None) as client,
            pytest.raises(redis.AuthenticationError),
        ):
            client.get("key")
    with socket.create_connection((lease.host, lease.port)) as typed, typed.makefile("rb") as replies:
        typed.sendall(f'AUTH {lease.password}\r\nSET key "two words"\r\n'.encode())
        assert replies.read(10) == b"+OK\r\n" * 2
    assert lease.value("key") == "two words"
    large = bytes(range(256)) * 20_000
    assert lease.client.pipeline().set("large", large).get("large").execute() == [True, large]
