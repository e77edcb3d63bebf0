"""Postgres with many seeded rows, and with many tables."""

from collections.abc import Iterator, Mapping

from benchmarks.racing import NATIVE, TABLE, Comparison, Contender, race

# With the cache, no round but the first would run the migrations.
_CONFIG = TABLE + 'template_cache = false\n[tool.seamkit.services.postgres]\nmigrations = "schema.sql"'
_SEED = """
    create table items (id int primary key, name text not null);
    insert into items select n, 'item ' || n from generate_series(1, {rows}) n;
"""
_UPDATES = """
    import pytest

    @pytest.mark.parametrize("number", range(200))
    def test_update(postgres, number):
        query = "update items set name = name || '!' where id = 7 returning name"
        assert postgres.rows(query) == [("item 7!",)]
"""
_FIRST = """
    def test_first(postgres):
        assert postgres.rows("insert into t1 (name) values ('a') returning id") == [(1,)]
"""
# What any way of testing has to do: the same statements in a new database, which it then drops.
_MIGRATIONS_ALONE = """
    import os, pathlib, uuid, psycopg

    def test_migrate():
        url, name = os.environ["SEAMKIT_POSTGRES_URL"], f"plain_{uuid.uuid4().hex}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"create database {name} template template0")
        with psycopg.connect(url, dbname=name, autocommit=True) as connection:
            connection.execute("set log_statement = none")
            for line in pathlib.Path("schema.sql").read_text().splitlines():
                connection.execute(line)
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"drop database {name} with (force)")
"""


def large_seed(rounds: int) -> Iterator[Comparison]:
    with _project("", "").warm() as bridge:
        field = [_project(_SEED.format(rows=rows), _UPDATES, bridge) for rows in (200_000, 10)]
        large, small = race(field, rounds)
    yield Comparison("200 tests that update one row of 200,000", "the same on ten rows", large, small)


def many_tables(rounds: int) -> Iterator[Comparison]:
    columns = "id serial primary key, name text not null, made timestamptz default now()"
    tables = [
        f"create table t{at} ({columns}, parent int references t{max(at - 1, 0)});" for at in range(2000)
    ]
    # One transaction has room for only so many locks.
    batches = (" ".join(["begin;", *tables[at : at + 100], "commit;"]) for at in range(0, len(tables), 100))
    schema = "\n".join(batches)
    cold = _project(schema, _FIRST)
    with _project("", "").warm() as bridge:
        alone = Contender(
            "migrations", "plain", {"schema.sql": schema, "test_it.py": _MIGRATIONS_ALONE}, bridge
        )
        first, migrations = race([cold, alone], min(rounds, 3))
    yield Comparison("The first test on 2,000 tables", "the migrations alone", first, migrations)


def _project(schema: str, tests: str, env: Mapping[str, str] | None = None) -> Contender:
    files = {"pyproject.toml": _CONFIG, "schema.sql": schema, "test_it.py": tests}
    return Contender("seamkit", "seamkit", files, {**NATIVE, **(env or {})})
