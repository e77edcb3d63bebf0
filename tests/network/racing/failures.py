"""Sweeps that must fail, and two that pass. test_races.py runs this, and reads the output."""

import itertools
import threading
from contextlib import suppress

import psycopg
import pytest


def test_lost_update(sql, race_sweep):
    def deposit():
        with psycopg.connect(sql.url) as db:
            [(balance,)] = db.execute("select balance from account where id = 1 and '<b>' > ''")
            db.execute("update account set balance = %s where id = 1", [balance + 10])

    for race in race_sweep(sql):
        print("running round", race.number)
        race.run(deposit, deposit)
        assert sql.committed("select balance from account where id = 1") == [(120,)]


def test_an_actor_raises(cache, race_sweep):
    def claim():
        if cache.client.incr("holders") > 1:
            raise LookupError("two holders")
        cache.client.decr("holders")

    for race in race_sweep(cache):
        race.run(claim, claim)


@pytest.fixture
def count(cache):
    return lambda: cache.client.set("n", int(cache.client.get("n") or 0) + 1)


def test_not_serial(cache, count, race_sweep):
    seen = []

    def value():
        seen[:] = [cache.value("n")]
        return seen

    for race in race_sweep(cache, same_as_serial=value):
        race.run(count, count)


def test_sound(cache, count, race_sweep):
    for race in race_sweep(cache):
        assert race.run(count, count) == [True, True]


def test_other_words(cache, count, race_sweep):
    keys = itertools.cycle("abc")
    for race in race_sweep(cache):
        race.run(lambda: cache.client.get(next(keys)) or count(), count)


def test_not_repeatable(cache, count, race_sweep):
    once = [lambda: cache.client.exists("token")]
    for race in race_sweep(cache):
        race.run(lambda: (once and once.pop()()) or count(), count)


def test_waits_for_ever(cache, race_sweep):
    def forgotten():
        threading.Event().wait()

    def starved():
        cache.client.blpop("nothing")

    for race in race_sweep(cache, timeout=2):
        with suppress(Exception):
            race.run(forgotten, starved)


def test_polls_for_ever(cache, count, race_sweep):
    def poll():
        while True:
            cache.client.get("nothing")

    for race in race_sweep(cache, timeout=2):
        race.run(count, poll)


@pytest.mark.asyncio
async def test_awaits_for_ever(cache, race_sweep):
    import asyncio

    async def forgotten():
        await asyncio.Event().wait()

    async for race in race_sweep(cache, timeout=0.5):
        await race.run_async(forgotten, forgotten)


@pytest.mark.asyncio
async def test_blocks_its_loop(cache, race_sweep):
    async def blocking():
        threading.Event().wait()

    async def idle():
        pass

    async for race in race_sweep(cache, timeout=0.5):
        await race.run_async(blocking, idle)


def test_one_sender(cache, count, race_sweep):
    for race in race_sweep(cache):
        race.run(count, lambda: cache.value("an oracle goes round the relay"))


def test_no_run(cache, race_sweep):
    list(race_sweep(cache))


def test_left_early(cache, count, race_sweep):
    for race in race_sweep(cache):
        race.run(count, count)
        break


def test_too_long(cache, count, race_sweep):
    for race in race_sweep(cache, max_rounds=3):
        race.run(count, count)


def test_run_twice(cache, count, race_sweep):
    for race in race_sweep(cache):
        race.run(count, count)
        race.run(count, count)


def test_a_result_for_an_actor(cache, count, race_sweep):
    for race in race_sweep(cache):
        race.run(count(), count())


def test_a_coroutine_on_a_thread(cache, count, race_sweep):
    async def forgotten():
        pass

    for race in race_sweep(cache):
        race.run(count, forgotten)
