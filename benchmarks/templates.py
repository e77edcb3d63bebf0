"""Slow migrations, paid for once: a cold run that finds its template in the cache."""

from collections.abc import Iterator

from benchmarks.racing import NATIVE, Comparison, Contender, race

_SLOW = {
    "pyproject.toml": "[tool.seamkit]\nservices.postgres.migrations = 'schema.sql'",
    "schema.sql": "create table orders (id serial primary key); select pg_sleep(8);",
    "test_orders.py": "def test_there_is_none(postgres):\n    assert postgres.count('orders') == 0",
}


def second_cold(rounds: int) -> Iterator[Comparison]:
    rebuilding = Contender("first", "seamkit", _SLOW, {**NATIVE, "PYTEST_ADDOPTS": "--seamkit-rebuild"})
    first, second = race([rebuilding, Contender("second", "seamkit", _SLOW, NATIVE)], min(rounds, 3))
    yield Comparison("The second cold run after an 8 s migration", "the first", second, first)
