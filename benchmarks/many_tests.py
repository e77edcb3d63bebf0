"""The cost of isolation: long suites of tests that write to Postgres."""

import json
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from benchmarks.racing import NATIVE, TABLE, Comparison, Contender, race

_TESTS = """
    import pytest

    @pytest.mark.parametrize("number", range({count}))
    def test_order(connection, number):
        with connection.transaction():
            [(parent,)] = connection.execute("insert into t0 (name) values ('a') returning id")
            connection.execute("insert into t1 (name, parent) values ('b', %s)", [parent])
            connection.execute("insert into t2 (name) values ('c')")
        assert connection.execute("select count(*) from t1").fetchone() == (1,)
"""
_SEAMKIT = """
    import pytest

    @pytest.fixture
    def connection(postgres):
        return postgres.connection
"""
_PYTEST_POSTGRESQL = """
    from pathlib import Path
    import pytest
    from pytest_postgresql import factories

    server = factories.postgresql_noproc(
        host="{0.hostname}", port={0.port}, user="{0.username}", password="{0.password}",
        load=[Path("schema.sql")]
    )
    connection = factories.postgresql("server")
"""
# What `seamkit init` writes for an existing suite that has its address written into it.
_AS_INIT_WRITES = """
    [tool.seamkit]
    start = "eager"
    on_blocked = "warn"

    [tool.seamkit.services.postgres]
    server = "dedicated"
    local_port = 5432
    database = "shop"
    user = "shop"
    password = "shop"
    migrations = "schema.sql"
    export = { DATABASE_URL = "{url}" }
"""
_OWN_CONNECTION = """
    import os, psycopg, pytest

    @pytest.fixture(scope="session")
    def connection():
        with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
            yield connection
"""
# Inside its outer transaction the test's own becomes a savepoint, so nothing is really committed.
_ROLLBACK = """
    import os, psycopg, pytest

    @pytest.fixture(scope="session")
    def shared():
        with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as connection:
            yield connection

    @pytest.fixture
    def connection(shared):
        with shared.transaction(force_rollback=True):
            yield shared
"""
# The whole process's gain, since pytest itself keeps every report. Counting by source line would not do:
# a block that Python reuses stays charged to the line that first had it.
_GAUGE = """
    import gc, json, tracemalloc

    @pytest.fixture(autouse=True)
    def gauge(request, connection, number):
        if number == 100:
            tracemalloc.start()
        if request.node is request.session.items[-1]:
            gc.collect()
            [(connections,)] = connection.execute("select count(client_port) from pg_stat_activity")
            with open("gauge.json", "w") as file:
                json.dump([tracemalloc.get_traced_memory()[0] / 2**20, connections], file)
"""


def _schema(tables: int, seeded_rows: int = 0) -> str:
    columns = "id serial primary key, name text not null, made timestamptz default now()"
    statements = [f"create table t0 ({columns});"]
    statements += [
        f"create table t{at} ({columns}, parent int references t{at - 1});" for at in range(1, tables)
    ]
    statements.append(f"insert into t40 (name) select n::text from generate_series(1, {seeded_rows}) n;")
    return "\n".join(statements)


def committing(env: Mapping[str, str], *, count: int = 1000, conftest: str = "", **shape: int) -> Contender:
    files = {
        "pyproject.toml": TABLE + '[tool.seamkit.services.postgres]\nmigrations = "schema.sql"',
        "schema.sql": _schema(**{"tables": 50, **shape}),
        "conftest.py": _SEAMKIT + conftest,
        "test_orders.py": _TESTS.format(count=count),
    }
    return Contender("seamkit", "seamkit", files, {**NATIVE, **env})


def _rollback(url: str, *, count: int = 1000, conftest: str = "") -> Contender:
    files = {"conftest.py": _ROLLBACK + conftest, "test_orders.py": _TESTS.format(count=count)}
    return Contender("rollback", "plain", files, {"DATABASE_URL": _migrated(url)})


def _existing_suite(name: str, conftest: str) -> Contender:
    files = {**committing({}).files, "pyproject.toml": _AS_INIT_WRITES, "conftest.py": conftest}
    return Contender(name, "seamkit", files, NATIVE)


def adopted(rounds: int) -> Iterator[Comparison]:
    """seamkit's times include starting and stopping its server. The peer's server is running already."""
    field = [_existing_suite("committing", _OWN_CONNECTION), _existing_suite("rolling back", _ROLLBACK)]
    with committing({}).warm() as bridge:
        committed, rolled_back, peer = race([*field, _rollback(bridge["SEAMKIT_POSTGRES_URL"])], rounds)
    beside = "a rollback fixture on a running server"
    yield Comparison("1,000 committing tests, 50 tables, dedicated and sealed", beside, committed, peer)
    yield Comparison("The same tests, which roll back by themselves", beside, rolled_back, peer)


def isolation(rounds: int) -> Iterator[Comparison]:
    with committing({}).warm() as bridge:
        url = bridge["SEAMKIT_POSTGRES_URL"]
        tests = {"schema.sql": _schema(50), "test_orders.py": _TESTS.format(count=1000)}
        cloning = Contender(
            "pytest-postgresql",
            "pytest-postgresql",
            tests | {"conftest.py": _PYTEST_POSTGRESQL.format(urlsplit(url))},
        )
        field = [
            committing(bridge),
            _rollback(url),
            committing(bridge, tables=500),
            committing(bridge, seeded_rows=100_000),
        ]
        ours, rolled_back, wide, seeded = race(field, rounds)
        # Its lap takes over a minute, and leaves the server writing for a while.
        ours_again, cloned = race([field[0], cloning], min(rounds, 3))
    work = "1,000 committing tests, 50 tables"
    yield Comparison(work, "pytest-postgresql", ours_again, cloned)
    yield Comparison(work, "a rollback fixture", ours, rolled_back)
    yield Comparison("The same, 500 tables", "seamkit, 50 tables", wide, ours)
    yield Comparison("The same, 100,000 seeded rows", "seamkit, no seed", seeded, ours)


def growth(rounds: int) -> Iterator[Comparison]:
    with committing({}).warm() as bridge:
        long, short = race([committing(bridge, count=10_000), committing(bridge)], min(rounds, 3))
    yield Comparison("10,000 tests", "1,000 tests", long, short)


def retention(rounds: int) -> Iterator[Comparison]:
    """Once each, whatever `rounds` is: these counts do not depend on the machine's load."""
    with committing({}).warm() as bridge:
        memory, connections = _gauge(committing(bridge, count=10_000, conftest=_GAUGE))
        _, at_first = _gauge(committing(bridge, conftest=_GAUGE))
        unaided, _ = _gauge(_rollback(bridge["SEAMKIT_POSTGRES_URL"], count=10_000, conftest=_GAUGE))
    yield Comparison("10,000 tests: memory gained", "seamkit not installed", [memory], [unaided], "MiB")
    yield Comparison("10,000 tests: connections", "1,000 tests", [connections], [at_first], "")


def _gauge(contender: Contender) -> tuple[float, int]:
    contender.run("pytest")
    memory, connections = json.loads((contender.folder / "gauge.json").read_text())
    return memory, connections


def _migrated(url: str) -> str:
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("create database rollback_bench")
    database = urlsplit(url)._replace(path="/rollback_bench").geturl()
    with psycopg.connect(database) as connection:
        connection.execute(_schema(50).encode())
    return database
