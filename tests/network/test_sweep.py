"""`fault_sweep` and `lease.network`, as a project's tests meet them."""

import re
import shlex

import pytest

from support.bridge import bridge
from support.project import UserProject

CONFIG = """
    [tool.seamkit.services.ledger]
    type = "postgres"
    migrations = "schema.sql"
    faults = true

    [tool.seamkit.services.cache]
    type = "redis"
    faults = true

    [tool.seamkit.services.partner]
    type = "wiremock"
    faults = true

    [tool.seamkit.services.plain]
    type = "redis"
"""
TESTS = """
    import subprocess, sys, uuid
    from contextlib import suppress
    from urllib.request import urlopen

    import psycopg, pytest, redis

    def transfer(url, autocommit=False):
        with psycopg.connect(url, autocommit=autocommit) as db:
            db.execute("update account set balance = balance - 30 where id = 1")
            db.execute("update account set balance = balance + 30 where id = 2")

    def total(ledger):
        return ledger.committed("select sum(balance) from account")

    @pytest.fixture
    def funded(ledger):
        ledger.execute("insert into account values (1, 100), (2, 0)")

    def test_atomic(ledger, funded, fault_sweep):
        outcomes = []
        for fault in fault_sweep(ledger):
            with fault, suppress(psycopg.OperationalError):
                transfer(ledger.url)
            assert total(ledger) == [(100,)]
            outcomes += ledger.committed("select balance from account where id = 2")[0]
        # Of the faults, only a lost reply to COMMIT leaves the money moved.
        assert outcomes == [30, 0, 0, 0, 0, 0, 0, 0, 30]

    def test_not_atomic(ledger, funded, fault_sweep):
        for fault in fault_sweep(ledger):
            print("running round", fault.number)
            with fault, suppress(psycopg.OperationalError):
                transfer(ledger.url, autocommit=True)
            assert total(ledger) == [(100,)]

    def test_the_next_test_is_clean(ledger):
        assert total(ledger) == [(None,)]

    def test_several_services_with_fresh_ids(cache, partner, fault_sweep):
        cache.client.set("count", 5)
        partner.stub("GET", "/quote/{id}", body="1")
        rounds = []
        for fault in fault_sweep(cache, partner):
            with fault, suppress(OSError, redis.ConnectionError), redis.Redis.from_url(cache.url) as client:
                urlopen(f"{partner.url}/quote/{uuid.uuid4()}").close()
                client.incr("count")
            rounds.append((len(partner.requests()), int(cache.value("count"))))
        assert rounds == [(1, 6), (0, 5), (1, 5), (1, 5), (1, 6)]

    @pytest.mark.asyncio
    async def test_async(ledger, funded, fault_sweep):
        errors = 0
        async for fault in fault_sweep(ledger):
            try:
                async with fault, await psycopg.AsyncConnection.connect(ledger.url) as db:
                    await db.execute("update account set balance = 0")
            except psycopg.OperationalError:
                errors += 1
        assert errors == 6

    def test_a_rule_that_one_round_breaks(partner, fault_sweep):
        partner.stub("GET", "/pay")
        for fault in fault_sweep(partner):
            with fault:
                try:
                    urlopen(f"{partner.url}/pay").close()
                except OSError:
                    with suppress(OSError):
                        urlopen(f"{partner.url}/cancle")

    @pytest.mark.seamkit("partner", on_unmatched="ignore")
    def test_options_last_through_the_rounds(partner, fault_sweep):
        for fault in fault_sweep(partner):
            with fault, suppress(OSError):
                urlopen(f"{partner.url}/unknown")

    def test_reordered(cache, fault_sweep):
        for fault in fault_sweep(cache):
            with fault, suppress(redis.ConnectionError), redis.Redis.from_url(cache.url) as client:
                for key in ("ba" if fault.number else "ab"):
                    client.get(key)

    @pytest.mark.asyncio
    async def test_pinged_pool(ledger, fault_sweep):
        from sqlalchemy import text
        from sqlalchemy.ext.asyncio import create_async_engine

        engine = create_async_engine(ledger.url.replace("://", "+asyncpg://"), pool_pre_ping=True)
        async for fault in fault_sweep(ledger):
            with fault, suppress(Exception):
                for statement in ("select * from account", "insert into account values (1, 1)"):
                    async with engine.begin() as db:
                        await db.execute(text(statement))
        await engine.dispose()
        assert fault.number == 12

    def test_a_write_behind_chatter(ledger, fault_sweep):
        for fault in fault_sweep(ledger):
            with fault, suppress(psycopg.Error), psycopg.connect(ledger.url, autocommit=True) as db:
                db.execute("show timezone; deallocate all")
                db.execute("show timezone; insert into account values (1, 1)")
                db.execute(f"set application_name = '{'x' * 5000}'; delete from account")
        assert fault.number == 4

    def test_left_early(cache, fault_sweep):
        for fault in fault_sweep(cache):
            with fault, redis.Redis.from_url(cache.url) as client:
                client.get("key")
            break

    def test_skipped_midway(cache, fault_sweep):
        for fault in fault_sweep(cache):
            pytest.skip("no more")

    def test_never_looped_over(cache, fault_sweep):
        fault_sweep(cache)

    def test_cannot_be_put_back(cache, fault_sweep, monkeypatch):
        monkeypatch.setattr(cache, "checkpoint", lambda: False)
        list(fault_sweep(cache))

    def test_differing(cache, fault_sweep):
        for fault in fault_sweep(cache):
            with fault, suppress(redis.ConnectionError), redis.Redis.from_url(cache.url) as client:
                if not fault.number:
                    client.get("once")
                client.get("always")

    def test_too_long(cache, fault_sweep):
        for fault in fault_sweep(cache, max_rounds=4):
            with fault, redis.Redis.from_url(cache.url) as client:
                for key in "abc":
                    client.get(key)

    def test_nothing(cache, fault_sweep):
        for fault in fault_sweep(cache):
            with fault:
                cache.value("an oracle goes round the relay")

    def test_dead_connection(ledger, fault_sweep):
        with psycopg.connect(ledger.url, autocommit=True) as db:
            for fault in fault_sweep(ledger):
                with fault, suppress(psycopg.OperationalError):
                    db.execute("select 1")

    def test_no_key(plain, fault_sweep):
        for fault in fault_sweep(plain):
            pass

    def test_no_lease(fault_sweep):
        fault_sweep("ledger")

    def test_left_down(cache, request):
        request.session.block = cache.network.down()
        request.session.block.__enter__()
        code = f"import socket; socket.create_connection(('127.0.0.1', {cache.port}))"
        child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert cache.value("an oracle goes round it") is None
        raise RuntimeError(child.stderr.splitlines()[-1])

    def test_up_again(cache):
        with redis.Redis.from_url(cache.url) as client:
            assert client.ping()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, servers):
    project = UserProject(tmp_path_factory.mktemp("sweep"))
    project.configure(CONFIG)
    project.write("schema.sql", "create table account (id int primary key, balance int not null)")
    project.write("test_it.py", TESTS)
    kinds = {"ledger": "postgres", "cache": "redis", "partner": "wiremock", "plain": "redis"}
    env = {name: value for key, kind in kinds.items() for name, value in bridge(key, servers(kind)).items()}
    yield lambda *args: project.pytest("-p", "asyncio", "--tb=short", *args, env=env)
    project.end_children()


@pytest.fixture(scope="module")
def output(run):
    return run("-v").stdout.str()


def failure(output, test):
    return re.search(rf"(?s)_ {test} _+\n(.*?)\n[_=]{{5}}", output)[1]


def test_sound_code_passes_every_round(output):
    assert re.findall(r"::test_(\w+) PASSED", output) == [
        "atomic",
        "the_next_test_is_clean",
        "several_services_with_fresh_ids",
        "async",
        "options_last_through_the_rounds",
        "reordered",
        "pinged_pool",
        "a_write_behind_chatter",
        "up_again",
    ]
    assert " ERROR" not in output.partition("= FAILURES =")[0]


def test_a_failure_names_its_round_and_can_be_replayed_alone(run, output):
    text = failure(output, "test_not_atomic")
    cut = "round 2, which lost the reply to `update account set balance = balance - 30 where id = 1`"
    assert f"{cut} (exchange 1 of 2, with ledger)" in text
    assert "<-- the reply was lost" in text

    replay = run(*shlex.split(re.search("To replay it: pytest (.*)", text)[1]))

    replay.assert_outcomes(failed=1)
    assert cut in replay.stdout.str()
    assert re.findall(r"(?m)^running round (\d)", replay.stdout.str()) == ["0", "2"]


@pytest.mark.slow
def test_a_round_that_does_not_exist_is_an_error(run):
    result = run("test_it.py::test_reordered", "--seamkit-round=9")
    assert result.ret == 1
    assert "--seamkit-round=9 names no round: this test has rounds 1 to 4" in result.stdout.str()


def test_exchanges_that_differ_are_reported_and_fresh_ids_are_not(output):
    assert output.count("fault_sweep: the exchanges differ from run to run") == 1
    assert "exchange 1 was first `cache: GET a`, and in round 1 `cache: GET b`" in output


@pytest.mark.parametrize(
    ("test", "shown"),
    [
        (
            "a_rule_that_one_round_breaks",
            ["ERR_REQUEST_UNMATCHED", "round 1, which lost the request `GET /pay`"],
        ),
        ("too_long", ["ERR_SWEEP_TOO_LONG", "3 exchanges, which make 6 rounds, and the limit is 4"]),
        ("left_early", ["ERR_SWEEP_INCOMPLETE: a sweep was left before its last round"]),
        ("skipped_midway", ["ERR_SWEEP_INCOMPLETE: a sweep was left before its last round"]),
        ("never_looped_over", ["ERR_SWEEP_INCOMPLETE: a sweep was never looped over"]),
        ("differing", ["ERR_SWEEP_INCOMPLETE", "round 1 never made exchange 1, cache: GET once"]),
        ("cannot_be_put_back", ["ERR_SWEEP_CANNOT_RESTORE: cache cannot be put back"]),
        ("nothing", ["ERR_SWEEP_SAW_NOTHING: the block had no exchange with cache"]),
        ("dead_connection", ["ERR_SWEEP_SAW_NOTHING", "round 2 had none with ledger"]),
        ("no_key", ["`faults = true` to [tool.seamkit.services.plain]"]),
        ("no_lease", ["fault_sweep takes one or more leases"]),
        ("left_down", ["RuntimeError: ConnectionRefusedError", "seamkit: cache: faults", " s  down() began"]),
    ],
)
def test_a_failure_says_why(output, test, shown):
    assert [each for each in shown if each not in failure(output, f"test_{test}")] == []
