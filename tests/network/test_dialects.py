"""Real drivers' requests are named in the user's terms, and a lost reply comes after the effect."""

import json
import socket
from contextlib import closing

import boto3
import httpx
import psycopg
import psycopg2
import pytest
import redis
from botocore.config import Config
from botocore.exceptions import ConnectionClosedError
from confluent_kafka import Producer

from seamkit.config.project import Project
from seamkit.network.dialect import Frames, declining_tls
from seamkit.network.entrance import Entrance
from seamkit.network.http import HttpDialect
from seamkit.runtime.run import Run
from seamkit.services.mysql.dialect import MySQLDialect
from seamkit.services.postgres.dialect import PostgresDialect
from seamkit.services.redis.dialect import RedisDialect
from seamkit.services.surrealdb.dialect import SurrealDialect, encode_cbor


def test_psycopg(faulty):
    db = faulty("postgres")
    db.execute("create table t (n int)")
    db.named.clear()
    with psycopg.connect(db.url, prepare_threshold=1) as connection:
        connection.execute("set time zone 'UTC'")
        for number in range(3):
            connection.execute("insert into t\n   values (%s)", [number])
        with connection.cursor().copy("copy t from stdin") as copy:
            copy.write_row([7])
    assert db.named == ["BEGIN", *["insert into t values ($1)"] * 3, "copy t from stdin", "COMMIT"]


@pytest.mark.asyncio
async def test_asyncpg(faulty):
    import asyncpg

    db = faulty("postgres")
    connection = await asyncpg.connect(db.url)
    assert [await connection.fetchval("select $1::int", each) for each in (1, 2)] == [1, 2]
    await connection.close()
    assert db.named == ["select $1::int"] * 2


def test_a_lost_reply_from_postgres_comes_after_the_commit_even_on_a_new_connection(faulty):
    db = faulty("postgres")
    db.execute("create table t (n int)")
    slow = "do $$ begin raise notice 'early'; perform pg_sleep(0.7); insert into t values (1); end $$"
    with db.network.lose_reply(), closing(psycopg2.connect(db.url)) as connection:
        connection.autocommit = True
        with pytest.raises(psycopg2.OperationalError):
            connection.cursor().execute(slow)
        assert db.committed("select n from t") == [(1,)]


def test_redis(faulty):
    cache = faulty("redis")
    with redis.Redis.from_url(cache.url, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0)) as client:
        with cache.network.lose_reply(), pytest.raises(redis.ConnectionError):
            client.incr("visits")
        assert cache.value("visits") == "1"
        client.set("large", b"\0" * 300_000)
        client.pipeline().get("a").get("b").execute()
    assert cache.named == ["INCRBY visits 1", "SET large " + "?" * 60, "MULTI; GET a; GET b; EXEC"]


@pytest.mark.slow
def test_http(faulty):
    partner = faulty("wiremock")
    partner.stub("POST", "/pay")
    with partner.network.lose_reply(), pytest.raises(httpx.ReadError):
        httpx.post(f"{partner.url}/pay?id=1", content=iter([b"a", b"b"]), verify=False)
    assert [(call.body, call.status) for call in partner.requests()] == [(b"ab", 200)]
    assert partner.named == ["POST /pay?id=1"]


def test_bytes_of_another_protocol_still_pass(shouter):
    with closing(Entrance("cache", faults=True)) as entrance:
        address = entrance.open(f"127.0.0.1:{shouter.server_address[1]}", dialect=RedisDialect).split(":")
        with socket.create_connection(tuple(address), 30) as client, entrance.network.lose_reply():
            client.sendall(b"\x16\x03\x01")
            with pytest.raises(ConnectionResetError):
                client.recv(1)
        assert shouter.heard == [b"\x16\x03\x01"]


def test_only_during_a_racing_test_does_the_relay_decline_the_tls_of_postgres(shouter):
    asks_for_tls = bytes.fromhex("0000000804d2162f")
    with closing(Entrance("db", faults=True)) as entrance:
        address = entrance.open(f"127.0.0.1:{shouter.server_address[1]}", dialect=PostgresDialect).split(":")

        def answer():
            with socket.create_connection(tuple(address), 30) as client:
                client.sendall(asks_for_tls)
                return client.recv(100)

        declining_tls.set()
        try:
            assert (answer(), shouter.heard) == (b"N", [])
        finally:
            declining_tls.clear()
        assert (answer(), shouter.heard) == (asks_for_tls, [asks_for_tls])


def masked(payload, opcode):
    size = bytes([128 + len(payload)]) if len(payload) < 126 else b"\xfe" + len(payload).to_bytes(2)
    return bytes([128 + opcode]) + size + b"\1\2\3\4" + bytes(b ^ (i % 4 + 1) for i, b in enumerate(payload))


def mysql_query(text):
    return (len(text) + 1).to_bytes(3, "little") + b"\0\3" + text.encode()


MYSQL_CHATTER = [
    "SET NAMES utf8mb4",
    "SET AUTOCOMMIT = 1",
    "SET AUTOCOMMIT = 0",
    "SELECT 1",
    "SELECT VERSION(), @@sql_mode, CONVERT_TZ('2001-01-01', 'UTC', 'UTC') IS NOT NULL",
]
MYSQL_REQUESTS = [
    "show tables; insert into t values (1)",
    "select @@sql_mode, pay()",
    "set @@global.read_only = 1",
    "set autocommit = 1",
]
LONG_QUERY = "select * from person where " + " or ".join(["a = 1"] * 15)
STREAMS = {
    "http": (
        HttpDialect,
        [b"PUT /a HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi", b"GET /b HTTP/1.1\r\nHost: x\r\n\r\n"],
        ["PUT /a", "GET /b"],
    ),
    "redis": (
        RedisDialect,
        [b"*2\r\n$4\r\nauth\r\n$1\r\nx\r\n*2\r\n$3\r\nGET\r\n$4\r\na\r\nb\r\n"],
        ["GET a b"],
    ),
    "redis chatter": (
        RedisDialect,
        [b"*1\r\n$4\r\nPING\r\n*2\r\n$6\r\nCLIENT\r\n$2\r\nID\r\n*2\r\n$6\r\nCLIENT\r\n$7\r\nUNPAUSE\r\n"],
        ["CLIENT UNPAUSE"],
    ),
    "mysql": (
        MySQLDialect,
        [mysql_query(text) for text in (*MYSQL_CHATTER, *MYSQL_REQUESTS)],
        MYSQL_REQUESTS,
    ),
    "surrealdb": (
        SurrealDialect,
        [
            b"GET /rpc HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n",
            masked(json.dumps({"method": "signin", "params": [{"pass": "secret"}]}).encode(), 1),
            masked(b"", 9) + masked(encode_cbor({"method": "query", "params": [LONG_QUERY]}), 2),
            masked(encode_cbor({"method": "create", "params": ["person"]}), 2),
        ],
        [LONG_QUERY, "create person"],
    ),
}


@pytest.mark.parametrize("piece", [1, 7, 10_000])
@pytest.mark.parametrize(("dialect", "sent", "names"), STREAMS.values(), ids=STREAMS)
def test_the_names_do_not_depend_on_how_the_bytes_arrive(dialect, sent, names, piece):
    reader = dialect()
    pieces = [each[at : at + piece] for each in sent for at in range(0, len(each), piece)]
    assert [name for each in pieces for name in reader.requests(each)] == names


def test_only_the_start_of_a_long_message_is_kept():
    frames = Frames(4, int.from_bytes)
    stream = (100_000).to_bytes(4) + bytes(99_996) + (5).to_bytes(4) + b"x"
    assert [len(each) for each in frames.feed(stream[:50_000]) + frames.feed(stream[50_000:])] == [4096, 5]


@pytest.mark.slow
def test_kafka(tmp_path):
    table = {"type": "kafka", "server": "dedicated", "faults": True, "topics": ["orders"]}
    with Run(Project.from_table(tmp_path, {"provider": "native", "services": {"bus": table}})) as run:
        bus, named, errors = run.lease("bus"), [], []
        producer = Producer({"bootstrap.servers": bus.bootstrap_servers, "retries": 0, "log_level": 0})
        with bus.recording() as seen, bus.network.judged_by(named.append), bus.network.lose_reply():
            producer.produce(bus.topics["orders"], b"one", on_delivery=lambda error, _: errors.append(error))
            producer.flush(60)
        del producer
        assert [error is None for error in errors] == [False]
        assert [record.value for record in bus.records("orders")] == [b"one"]
    assert named == seen == [f"Produce to {bus.topics['orders']}"]


def test_s3(faulty):
    archive = faulty("s3")
    keys = {"aws_access_key_id": archive.access_key_id, "aws_secret_access_key": archive.secret_access_key}
    once = Config(retries={"total_max_attempts": 1}, proxies={})
    client = boto3.client("s3", archive.region, endpoint_url=archive.url, config=once, **keys)
    # boto3 waits for a 100 Continue, which is not yet the reply.
    with closing(client), archive.network.lose_reply(), pytest.raises(ConnectionClosedError):
        client.put_object(Bucket=archive.bucket, Key="receipt", Body=b"paid")
    assert archive.read("receipt") == b"paid"
    assert archive.named == [f"PUT /{archive.bucket}/receipt"]
