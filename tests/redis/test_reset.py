"""What a test leaves on its connections or on the server, on each kind of lease."""

import random
import sys
import threading
from contextlib import ExitStack, closing, suppress

import pytest
import redis

from seamkit import RuleViolation, eventually
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.redis import admin as redis_admin
from support.leases import open_lease

KINDS = ["dedicated", "only worker", "one of many"]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def lease(kind, servers, tmp_path):
    if kind == "one of many":
        with closing(open_lease(servers("redis"), tmp_path, "redis")) as made:
            yield made
        return
    table = {"server": "dedicated" if kind == "dedicated" else "shared"}
    with Run(Project.from_table(tmp_path, {"provider": "native", "services": {"redis": table}})) as run:
        yield run.lease("redis")


@pytest.fixture
def connect(lease):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(redis_admin.connect(lease.url)))


def subscribe(client, channel):
    subscriber = client.pubsub()
    subscriber.subscribe(channel)
    assert subscriber.get_message(timeout=30)["type"] == "subscribe"
    return subscriber


@pytest.fixture
def worker(lease, connect):
    """Starts a thread that takes jobs in a loop, and gives what it took."""
    stop, threads = threading.Event(), []

    def start(reconnects):
        client, taken = redis.Redis.from_url(lease.url), []

        def work():
            while not stop.is_set():
                try:
                    taken.extend((client.blpop("jobs", 1) or ())[1:])
                except redis.ConnectionError:
                    if not reconnects:
                        break
            client.connection_pool.disconnect()

        threads.append(threading.Thread(target=work))
        threads[-1].start()
        eventually(lambda: any("b" in line["flags"] for line in lease.client.client_list()), timeout=30)
        return taken

    yield start
    stop.set()
    for thread in threads:
        thread.join()


def test_a_tests_subscriber_goes_and_those_of_a_fixture_and_a_process_stay(lease, connect):
    channel = f"news of {lease.db}"
    kept = [subscribe(connect(), channel)]
    assert lease.activity() == "written"
    lease.checkpoint()
    with lease.dependent_starting():
        kept.append(subscribe(connect(), channel))
    left = subscribe(connect(), channel)
    lease.reset()
    assert (lease.client.publish(channel, "hello"), left.subscribed) == (2, True)
    assert [subscriber.get_message(timeout=30)["data"] for subscriber in kept] == ["hello"] * 2
    lease.drop_checkpoint()
    lease.reset()
    assert lease.client.publish(channel, "hello") == 1


@pytest.mark.parametrize("kind", ["dedicated"])
def test_beside_a_process_a_late_subscriber_stays_only_if_it_is_another_programs(lease, connect, project):
    with lease.dependent_starting():
        pass
    program = (
        "import redis, sys; s = redis.from_url(sys.argv[1]).pubsub(); s.subscribe('late'); [*s.listen()]"
    )
    project.spawn([sys.executable, "-c", program, lease.url])
    eventually(lambda: lease.client.pubsub_channels(), timeout=60)
    left = subscribe(connect(), "the test's")
    lease.reset()
    assert (lease.client.pubsub_channels(), left.subscribed) == ([b"late"], True)


def test_a_subscription_added_to_a_fixtures_subscriber_fails_the_test(lease, connect):
    subscriber = subscribe(connect(), "kept")
    lease.checkpoint()
    subscriber.subscribe("the test's")
    subscriber.get_message(timeout=30)
    with pytest.raises(RuleViolation, match=r"(?s)ERR_REDIS_LEFT_OPEN.*had 1 subscription"):
        lease.reset()
    lease.reset()


def test_a_loop_that_a_test_left_is_ended_or_fails_the_test(lease, worker, monkeypatch):
    monkeypatch.setattr("seamkit.services.redis.reset.REJOIN_TIMEOUT", 1.0)
    worker(reconnects=False)
    lease.reset()
    assert (lease.client.rpush("jobs", "next"), lease.client.lpop("jobs")) == (1, b"next")
    worker(reconnects=True)
    with pytest.raises(RuleViolation, match=r"(?s)ERR_REDIS_LEFT_OPEN.*came back to BLPOP"):
        lease.reset()


def test_a_fixtures_worker_that_connects_late_stays(lease, worker):
    lease.has_background_clients = lambda: True
    taken = worker(reconnects=False)
    lease.reset()
    lease.client.rpush("jobs", "next")
    assert eventually(lambda: taken, timeout=30) == [b"next"]


def test_what_a_test_set_on_a_pooled_connection_is_put_back(kind, lease, connect):
    pooled, untouched = connect(), connect()
    pooled.ping()
    same = untouched.client_id()
    lease.adopt_clients()
    for command in ["CLIENT SETNAME tenant", "MULTI", *(["SELECT 3"] if kind != "one of many" else [])]:
        pooled.execute_command(*command.split())
        lease.reset()
        assert [pooled.client_info()[name] for name in ("db", "name", "multi")] == [lease.db, "", -1]
    assert untouched.client_id() == same
    if kind != "one of many":
        lease.client.select(3)
        lease.reset()
        assert lease.client.client_info()["db"] == lease.db


WRITES = [
    "SET {key} {number}",
    "SET {key} {number} EX 9{number}000",
    "PERSIST {key}",
    "DEL {key}",
    "RPUSH {key} {number}",
    "LPOP {key}",
    "HSET {key} {other} {number}",
    "ZADD {key} {number} {other}",
    "SADD {key} {number}",
    "XADD {key} * n {number}",
    "XGROUP CREATE {key} {other} 0 MKSTREAM",
    "XREADGROUP GROUP {other} reader STREAMS {key} >",
    "RENAME {key} {other}",
    "COPY {key} {other} DB {number}",
    "MOVE {key} {number}",
    "SWAPDB 0 {number}",
    "SELECT {number}",
    "FLUSHDB",
    "FLUSHALL",
    "EVAL redis.call('SELECT',{number});redis.call('INCR','{key}') 0",
    "CONFIG SET timeout 9{number}00",
    "CONFIG RESETSTAT",
    "ACL SETUSER {key} on >{other} ~{number}",
    "ACL DELUSER {key}",
    "FUNCTION LOAD REPLACE LIBRARY",
    "FUNCTION FLUSH",
]
LIBRARY = "#!lua name={key}\nredis.register_function('{key}', function() return {number} end)"
READS = {
    b"string": lambda client, key: client.get(key),
    b"list": lambda client, key: client.lrange(key, 0, -1),
    b"hash": lambda client, key: client.hgetall(key),
    b"set": lambda client, key: client.smembers(key),
    b"zset": lambda client, key: client.zrange(key, 0, -1, withscores=True),
    b"stream": lambda client, key: (client.xrange(key), client.xinfo_groups(key)),
}


def write_at_random(lease, chance):
    with redis.Redis.from_url(lease.url) as client:
        for template in chance.choices(WRITES, k=15):
            values = {
                "key": chance.choice("abc"),
                "other": chance.choice("abc"),
                "number": chance.randrange(4),
            }
            words = [word.replace("LIBRARY", LIBRARY).format_map(values) for word in template.split()]
            with suppress(redis.ResponseError):
                client.execute_command(*words)
        client.connection_pool.disconnect()


def dump(lease):
    found = {}
    for db in {0, 1, 2, 3, lease.db}:
        with redis.Redis.from_url(redis_admin.database_url(lease.server.url, db)) as client:
            for key in client.scan_iter():
                found[db, key] = READS[client.type(key)](client, key), client.pexpiretime(key)
    with redis.Redis.from_url(lease.server.url) as client:
        libraries = sorted(map(str, client.function_list(withcode=True)))
        return found, client.config_get("timeout"), sorted(client.acl_list()), libraries


@pytest.mark.parametrize("rounds", [8, pytest.param(400, marks=pytest.mark.soak)])
def test_after_random_writes_a_reset_gives_the_same_dump(lease, rounds):
    chance, dumps = random.Random(rounds), [dump(lease)]
    for _ in range(rounds):
        write_at_random(lease, chance)
        if chance.random() < 0.5:
            lease.checkpoint()
            dumps.append(dump(lease))
            write_at_random(lease, chance)
        elif len(dumps) > 1 and chance.random() < 0.7:
            lease.drop_checkpoint()
            dumps.pop()
        if chance.random() < 0.5:
            lease.activity()
        lease.reset()
        assert lease.activity() == "none"
        assert dump(lease) == dumps[-1]
