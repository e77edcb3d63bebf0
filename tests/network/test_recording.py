"""`lease.recording()` gives each request of real drivers once and whole, or fails with the cause."""

import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psycopg
import psycopg2
import pytest
import redis

from seamkit.core.errors import ConfigError, RuleViolation
from seamkit.network.entrance import Entrance
from seamkit.network.recording import record
from seamkit.spi import LeaseRequest, Owner, TestInfo
from support.leases import service

LONG = "select " + " + ".join(["1"] * 2000) + " as the_end"


def incomplete(cause):
    return pytest.raises(RuleViolation, match=f"ERR_RECORDING_INCOMPLETE.*{cause}")


def test_it_needs_faults(servers, tmp_path):
    cache = service(tmp_path, "redis").lease(LeaseRequest(servers("redis"), Owner.current()))
    with closing(cache), pytest.raises(ConfigError, match=r"(?s)cannot be recorded.*`faults = true`"):
        cache.recording()


def test_psycopg_prepared_pipelined_and_nested(faulty):
    db = faulty("postgres")
    db.execute("create table t (n int)")
    insert = "insert into t values (%s)"
    with psycopg.connect(db.url, autocommit=True) as connection:
        for _ in range(7):
            connection.execute(LONG)
        with db.recording() as seen:
            with db.recording() as inner:
                assert inner == []
                connection.execute(LONG)
            for number in range(8):
                connection.execute(insert, [number])
            assert len(seen) == 9
            connection.cursor().executemany(insert, [[number] for number in range(20)])
            with connection.pipeline():
                connection.execute("select 2")
                connection.execute("select 3")
            assert db.committed("select count(*) from t") == [(28,)]
        connection.execute("select 4")
    assert inner == [LONG]
    assert Counter(seen) == {LONG: 1, "insert into t values ($1)": 28, "select 2": 1, "select 3": 1}
    assert {type(request) for request in seen} == {str}


def test_threads_and_children_count_and_seamkits_own_statements_and_passwords_do_not(faulty):
    db = faulty("postgres")
    db.begin(TestInfo("a test", "", {"isolation": "rollback"}))

    def ask(_):
        with closing(psycopg2.connect(db.url)) as connection:
            connection.autocommit = True
            connection.cursor().execute("select %s", [5])

    child = f"import psycopg2; psycopg2.connect({db.url!r}).cursor().execute('select 6')"
    with db.recording() as seen, ThreadPoolExecutor(3) as pool:
        db.rows("select 7")
        list(pool.map(ask, range(3)))
        subprocess.run([sys.executable, "-c", child], check=True)
    assert seen == ["select 7", *["select 5"] * 3, "BEGIN", "select 6"]
    with db.recording() as seen, suppress(psycopg.Error):
        db.execute("alter role nobody_at_all password 'hunter22'")
    assert seen == ["alter role nobody_at_all password '***'"]


@pytest.mark.asyncio
async def test_asyncpg_under_sqlalchemy_without_its_pings(faulty):
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine

    db = faulty("postgres")
    engine = create_async_engine("postgresql+asyncpg:" + db.url.partition(":")[2], pool_pre_ping=True)
    with db.recording() as seen:
        for _ in range(2):
            async with engine.begin() as connection:
                await connection.execute(text("select 2"))
    await engine.dispose()
    assert seen == ["BEGIN;", "select 2", "COMMIT;"] * 2


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pg8000"])
def test_sqlalchemy_without_what_a_new_engine_asks(faulty, driver):
    from sqlalchemy import create_engine, text

    db = faulty("postgres")
    engine = create_engine(f"postgresql+{driver}:" + db.url.partition(":")[2], pool_pre_ping=True)
    with db.recording() as seen:
        for _ in range(2):
            with engine.begin() as connection:
                connection.execute(text("select 2"))
    engine.dispose()
    assert [request.lower().split()[0] for request in seen] == ["begin", "select", "commit"] * 2


def test_the_log_of_postgres_shows_a_client_that_goes_round_the_relay(faulty):
    db = faulty("postgres")
    with incomplete("sent `select 2` straight"), db.recording(), psycopg.connect(db.direct_url) as direct:
        direct.autocommit = True
        direct.execute("select 2")


@pytest.mark.slow
def test_mysql_names_each_prepared_statement_and_fails_on_compression(faulty):
    import mysql.connector

    db = faulty("mysql")
    login = {name: getattr(db, name) for name in ("host", "port", "user", "password", "database")}
    with closing(mysql.connector.connect(**login, ssl_disabled=True, use_pure=True)) as connection:
        cursors = {sql: connection.cursor(prepared=True) for sql in ("select ? + 1", LONG + ", ?")}

        def run_each():
            for sql, cursor in cursors.items():
                cursor.execute(sql, [1])
                cursor.fetchall()

        run_each()
        with db.recording() as seen:
            run_each()
            run_each()
            db.rows("select 2")
            db.committed("select 3")
    assert seen == [*cursors, *cursors, "select 2"]
    for options in ({"compress": True, "ssl_disabled": True}, {}):
        connection = mysql.connector.connect(**login, **options, use_pure=True)
        with closing(connection), incomplete("encrypted, compressed"), db.recording():
            connection.cursor(buffered=True).execute("select 2")


def test_the_secrets_in_redis_commands_are_masked(faulty):
    cache = faulty("redis")
    commands = {
        "HSET user:1 name ann password hunter2": "HSET user:1 name ann password ***",
        "SET shop:api_token hunter2 EX 60": "SET shop:api_token *** EX 60",
        "CONFIG SET masterauth hunter2": "CONFIG SET masterauth ***",
        "ACL SETUSER bob on >hunter2": "ACL SETUSER bob on ***",
        "MIGRATE localhost 1 a 0 1 AUTH hunter2": "MIGRATE localhost 1 a 0 1 AUTH ***",
        "MIGRATE localhost 1 a 0 1 AUTH2 bob hunter2": "MIGRATE localhost 1 a 0 1 AUTH2 *** ***",
    }
    with cache.recording() as seen:
        for command in commands:
            with suppress(redis.RedisError):  # A shared server refuses all but the first two.
                cache.client.execute_command(*command.split())
    assert seen == list(commands.values())


def test_redis_pipelines_and_requests_with_no_reply(faulty):
    cache = faulty("redis")
    keys = [f"key{number}" for number in range(100)]
    with cache.recording() as seen:
        pipeline = cache.client.pipeline(transaction=False)
        for key in keys:
            pipeline.get(key)
        pipeline.mget(keys).execute()
        assert cache.value("key1") is None
    assert seen == [*(f"GET {key}" for key in keys), " ".join(["MGET", *keys])]
    connection = cache.client.connection_pool.get_connection()
    connection.send_command("GET", "before")
    with cache.recording() as seen:
        for count in range(1, 50):
            connection.send_command("GET", "unanswered")
            assert len(seen) == count
        with cache.network.silence():
            connection.send_command("GET", "lost")
            assert seen[-1] == "GET lost"
    connection.disconnect()


def test_a_python_client_that_goes_round_the_relay_fails_the_blocks_in_which_it_sends(faulty):
    cache = faulty("redis")
    with redis.Redis.from_url(cache.direct_url) as direct:
        with incomplete("went round the relay"), cache.recording():
            direct.get("on a new connection")
        with cache.recording() as seen:
            cache.client.get("a")
        assert seen == ["GET a"]
        if sys.platform == "linux":
            with incomplete("went round the relay"), cache.recording():
                direct.get("on an old one")


def test_tls_fails_the_block_but_hides_no_other_failure(faulty):
    cache = faulty("redis")
    with socket.create_connection((cache.host, cache.port)) as client:
        client.sendall(b"*1\r\n$4\r\nPING\r\n")
        client.recv(100)
        with incomplete("encrypted"), cache.recording(), pytest.raises(KeyError), cache.recording() as seen:
            client.sendall(b"\x16\x03\x01")
            raise KeyError(len(seen))


def test_a_type_with_no_dialect_gives_first_lines_until_it_meets_tls(shouter):
    with closing(Entrance("room", faults=True)) as entrance:
        host, port = entrance.open(f"127.0.0.1:{shouter.server_address[1]}").split(":")
        with socket.create_connection((host, port)) as client:
            with record("room", entrance.network, (), ()) as seen:
                client.sendall(b"a" * 500 + b"\r\nmore")
                client.recv(1000)
            assert seen == ["a" * 500]
            with incomplete("encrypted"), record("room", entrance.network, (), ()):
                client.sendall(b"\x16\x03\x01")


@pytest.mark.slow
def test_mongodb(faulty):
    import pymongo

    db = faulty("mongodb")
    with db.recording() as seen:
        db.client[db.database].orders.insert_many([{"note": "x" * 5000}, {}])
        db.client[db.database].orders.find_one()
        db.client.admin.command("hello")
        assert db.count("orders") == 2
    assert seen == ["insert orders", "find orders"]
    # Given only a host and a port, the driver looks up the replica set's own address.
    client = pymongo.MongoClient(db.host, db.port)
    with client, incomplete("went round"), db.recording(), suppress(pymongo.errors.OperationFailure):
        client[db.database].orders.find_one()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
def test_rabbitmq(faulty):
    import pika

    broker = faulty("rabbitmq")
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel = connection.channel()
        with broker.recording() as seen:
            channel.queue_declare("jobs", durable=True)
            for _ in range(30):
                channel.basic_publish("", "jobs", b"work")
    assert seen == ["queue.declare jobs", *["basic.publish jobs"] * 30]


@pytest.mark.slow
def test_http(faulty):
    partner = faulty("wiremock")
    target = "/rates?pairs=" + "EUR," * 100
    with partner.recording() as seen:
        partner.stub("GET", "/rates")
        httpx.get(partner.url + target, verify=False)
        assert len(partner.requests()) == 1
    assert seen == [f"GET {target}"]
