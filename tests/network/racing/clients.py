"""A lost update is found through each kind of client, and not after its fix. test_races.py runs this."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import closing
from urllib.request import urlopen

import asyncpg
import psycopg
import psycopg2
import pytest
import redis
import sqlalchemy
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy.ext.asyncio import create_async_engine

READ = "select balance from account where id = 1"
both = pytest.mark.parametrize("lock", ["", " for update"], ids=["bug", "fix"])


def balance(sql):
    return sql.committed(READ)[0][0]


def write(amount):
    return f"update account set balance = {amount} where id = 1"


def outcomes(sql, sweep, *actors):
    return [race.run(*actors) and balance(sql) for race in sweep]


async def async_outcomes(sql, sweep, *actors):
    return [await race.run_async(*actors) and balance(sql) async for race in sweep]


def check(found, lock):
    assert found[:2] == [120, 120]
    assert set(found) == ({120} if lock else {110, 120})


def deposit(url, lock="", connect=psycopg.connect):
    with closing(connect(url)) as db:
        cursor = db.cursor()
        cursor.execute(READ + lock)
        cursor.execute(write(cursor.fetchone()[0] + 10))
        db.commit()


@pytest.fixture
def engine(sql):
    made = []

    def make(**options):
        made.append(sqlalchemy.create_engine(sql.url.replace("://", "+psycopg://"), **options))
        return made[-1]

    yield make
    made.pop().dispose()


def deposit_through(engine, lock):
    with engine.begin() as db:
        db.exec_driver_sql(write(db.exec_driver_sql(READ + lock).scalar() + 10))


def test_every_order_within_the_bound_is_tried_once_and_the_simplest_first(cache, race_sweep):
    def push(letter):
        return lambda: [cache.client.rpush("order", letter) for _ in range(3)]

    def order():
        return b"".join(cache.client.lrange("order", 0, -1)).decode()

    seen = [race.run(push("a"), push("b")) and order() for race in race_sweep(cache)]
    assert seen[:6] == ["aaabbb", "bbbaaa", "abbbaa", "aabbba", "baaabb", "bbaaab"]
    assert len(seen) == len(set(seen)) == 14
    assert (
        len({race.run(push("a"), push("b")) and order() for race in race_sweep(cache, preemptions=9)}) == 20
    )
    serial = [race.run(*map(push, "abc")) and order()[::3] for race in race_sweep(cache, preemptions=0)]
    assert sorted(serial) == ["abc", "acb", "bac", "bca", "cab", "cba"]


@both
def test_psycopg2(sql, race_sweep, lock):
    check(outcomes(sql, race_sweep(sql), *[lambda: deposit(sql.url, lock, psycopg2.connect)] * 2), lock)


@both
def test_sqlalchemys_pool(sql, engine, race_sweep, lock):
    pool = engine(pool_pre_ping=True)
    actors = [lambda: deposit_through(pool, lock)] * 2
    found = outcomes(sql, race_sweep(sql), *actors)
    check(found, lock)
    assert outcomes(sql, race_sweep(sql), *actors) == found, "a warm pool gives the same rounds"


@both
def test_fastapis_client(sql, engine, race_sweep, lock):
    app, pool = FastAPI(), engine()
    app.post("/deposit")(lambda: deposit_through(pool, lock))
    with TestClient(app) as client:
        check(outcomes(sql, race_sweep(sql), *[lambda: client.post("/deposit").raise_for_status()] * 2), lock)


@both
@pytest.mark.asyncio
async def test_asyncpgs_pool(sql, race_sweep, lock):
    async def deposit():
        async with pool.acquire() as db, db.transaction():
            await db.execute(
                "update account set balance = $1 where id = 1", await db.fetchval(READ + lock) + 10
            )

    async with asyncpg.create_pool(sql.url, min_size=0) as pool:
        found = await async_outcomes(sql, race_sweep(sql), deposit, deposit)
        check(found, lock)
        assert await async_outcomes(sql, race_sweep(sql), deposit, deposit) == found


@both
@pytest.mark.asyncio
async def test_a_pinged_async_pool(sql, race_sweep, lock):
    engine = create_async_engine(sql.url.replace("://", "+asyncpg://"), pool_pre_ping=True)

    async def deposit():
        async with engine.begin() as db:
            await db.exec_driver_sql(write((await db.exec_driver_sql(READ + lock)).scalar() + 10))

    check(await async_outcomes(sql, race_sweep(sql), deposit, deposit), lock)
    await engine.dispose()


def test_child_processes(cache, race_sweep):
    code = f"""
import socket, time
end = time.process_time() + 0.3
while time.process_time() < end: pass  # longer than the grace for an actor that waits
link = socket.create_connection(("127.0.0.1", {cache.port})).makefile("rwb")
def ask(*words):
    link.write(b"*%d\\r\\n" % len(words) + b"".join(b"$%d\\r\\n%s\\r\\n" % (len(w), w) for w in words))
    link.flush()
    return link.readline()
ask(b"AUTH", {cache.user.encode()}, {cache.password.encode()})
ask(b"SET", b"n", b"x" * (int(ask(b"STRLEN", b"n")[1:]) + 1))
"""
    actors = [lambda: subprocess.run([sys.executable, "-S", "-c", code], check=True)] * 2
    found = [race.run(*actors) and cache.value("n") for race in race_sweep(cache, preemptions=1)]
    assert found == ["xx", "xx", "x", "x"]


def test_a_pool_of_one_and_a_mutex(sql, engine, race_sweep):
    pool, mutex = engine(pool_size=1, max_overflow=0), threading.Lock()

    def locked():
        with mutex:
            deposit(sql.url)
        sql.rows("select 2")

    assert outcomes(sql, race_sweep(sql), *[lambda: deposit_through(pool, "")] * 2) == [120] * 6
    assert set(outcomes(sql, race_sweep(sql, preemptions=1), locked, locked)) == {120}


def test_a_mutex_behind_a_web_client(sql, race_sweep):
    app, mutex = FastAPI(), threading.Lock()

    @app.post("/")
    def locked():
        with mutex:
            deposit(sql.url)

    assert outcomes(sql, race_sweep(sql), *[lambda: TestClient(app).post("/")] * 2) == [120] * 6


@pytest.mark.asyncio
async def test_an_async_mutex_and_an_async_comparison(cache, race_sweep):
    mutex = asyncio.Lock()

    async def count():
        async with mutex:
            await client.set("n", int(await client.get("n") or 0) + 1)
        await client.incr("done")

    async with redis.asyncio.Redis.from_url(cache.url) as client:
        async for race in race_sweep(cache, same_as_serial=lambda: client.get("n"), preemptions=1):
            await race.run_async(count, count)
    assert race.number == 6


@pytest.mark.asyncio
async def test_an_actor_with_two_requests_at_once(cache, race_sweep):
    async def read():
        return await asyncio.gather(client.get("a"), client.get("b"))

    async with redis.asyncio.Redis.from_url(cache.url) as client:
        found = [
            (await race.run_async(read, lambda: client.mset({"a": 1, "b": 1})))[0]
            async for race in race_sweep(cache)
        ]
    assert found == [[None, None], [b"1", b"1"], [None, b"1"]]


def test_a_sleep_keeps_the_turn(cache, race_sweep):
    def count():
        seen = cache.client.strlen("n")
        time.sleep(0.3)
        cache.client.set("n", "x" * (seen + 1))

    found = [race.run(count, count) and cache.value("n") for race in race_sweep(cache, preemptions=1)]
    assert found == ["xx", "xx", "x", "x"]


def test_a_pipeline_is_one_step_in_however_many_pieces(sql, cache, race_sweep):
    def fill():
        with psycopg.connect(sql.url) as db:
            db.cursor().executemany("insert into account values (%s, 0)", [[n] for n in range(3, 1003)])
            with db.cursor().copy("copy account from stdin") as copy:
                copy.write_row([0, 0])
        pipeline = cache.client.pipeline(transaction=False)
        for number in range(2000):
            pipeline.set(number, "x" * 50)
        pipeline.execute()

    def look():
        return cache.client.dbsize()

    assert [race.run(fill, look)[1] for race in race_sweep(sql, cache)] == [2000, 0, 0, 0, 0]


def test_a_blocking_command_waits(cache, race_sweep):
    def produce():
        cache.client.rpush("jobs", "one")
        cache.client.set("state", "queued")

    def consume():
        cache.client.blpop("jobs")
        cache.client.set("state", "done")

    found, traces = set(), ""
    for race in race_sweep(cache):
        race.run(consume, produce)
        found.add(cache.value("state"))
        traces += race.trace()
    assert found == {"queued", "done"}
    assert "BLPOP jobs 0    <-- waits for the server" in traces


def test_an_actor_that_polls_gives_way(cache, race_sweep):
    def count():
        with cache.client.lock("mutex", sleep=0.001):
            cache.client.set("n", int(cache.client.get("n") or 0) + 1)

    assert {race.run(count, count) and cache.value("n") for race in race_sweep(cache, preemptions=1)} == {"2"}

    def wait():
        while not cache.client.get("ready"):
            pass

    assert len([race.run(wait, lambda: cache.client.set("ready", 1)) for race in race_sweep(cache)]) == 3


def test_a_partner_is_called_twice(cache, partner, race_sweep):
    partner.stub("GET", "/pay")

    def pay():
        if not cache.client.get("paid"):
            urlopen(f"{partner.url}/pay").close()
            cache.client.set("paid", 1)

    calls = [
        race.run(pay, pay) and len(partner.requests()) for race in race_sweep(cache, partner, preemptions=1)
    ]
    assert calls == [1, 1, 2, 2, 2, 2]
