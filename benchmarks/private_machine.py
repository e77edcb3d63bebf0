"""The cost of a private machine: dedicated servers at their usual ports, inside the seal."""

from collections.abc import Iterator

from benchmarks.racing import NATIVE, Comparison, Contender, race

_TEST = """
    import psycopg, redis as driver

    def test_both(postgres, redis):
        with psycopg.connect(postgres.url) as connection:
            assert connection.execute("select 1").fetchone() == (1,)
        assert driver.from_url(redis.url).set("key", "value")
"""
_SHARED = """
    [tool.seamkit]
    egress = "guard"
    [tool.seamkit.services]
    postgres = {}
    redis = {}
"""
_DEDICATED = """
    [tool.seamkit]
    egress = "sealed"
    [tool.seamkit.services]
    postgres = { server = "dedicated", local_port = 5432 }
    redis = { server = "dedicated", local_port = 6379 }
"""


def sealed_cold(rounds: int) -> Iterator[Comparison]:
    contenders = [
        Contender(name, "seamkit", {"pyproject.toml": config, "test_both.py": _TEST}, NATIVE)
        for name, config in (("dedicated", _DEDICATED), ("shared", _SHARED))
    ]
    ours, theirs = race(contenders, rounds * 3)
    yield Comparison(
        "One test on dedicated Postgres and Redis, sealed", "shared servers, guard", ours, theirs
    )
