"""MySQL: its start, and its reset beside truncating every table."""

from collections.abc import Iterator

from benchmarks.racing import NATIVE, Comparison, Contender, race

_TABLE = "[tool.seamkit]\nservices.{}.migrations = 'schema.sql'"
_SCHEMA = "".join(
    f"create table t{number} (id serial primary key, name varchar(50), amount int, made timestamp);\n"
    for number in range(50)
)
_RESETS = """
    import time

    def test_laps(mysql):
        def truncate():
            mysql.execute("set foreign_key_checks = 0")
            for number in range(50):
                mysql.execute(f"truncate t{number}")

        for name, clean in (("reset", mysql.reset), ("truncate", truncate)):
            for _ in range(20):
                for table in ("t1", "t2", "t3"):
                    mysql.execute(f"insert into {table} (name, amount) values ('tea', 3)")
                began = time.perf_counter()
                clean()
                print(1000 * (time.perf_counter() - began), file=open(name, "a"))
"""


def _project(kind: str, test: str) -> Contender:
    files = {"pyproject.toml": _TABLE.format(kind), "schema.sql": _SCHEMA, "test_it.py": test}
    return Contender(kind, "seamkit", files, NATIVE)


def mysql_reset(rounds: int) -> Iterator[Comparison]:
    project = _project("mysql", _RESETS)
    for _ in range(rounds):
        project.run("pytest")
    ours, theirs = (
        [*map(float, (project.folder / name).read_text().split())] for name in ("reset", "truncate")
    )
    yield Comparison("A MySQL reset after a small test, 50 tables", "truncating them", ours, theirs, "ms")


def mysql_cold(rounds: int) -> Iterator[Comparison]:
    test = "def test_it({0}):\n    assert {0}.count('t1') == 0"
    ours, theirs = race([_project(kind, test.format(kind)) for kind in ("mysql", "postgres")], rounds)
    yield Comparison("One test on MySQL from cold, 50 tables", "the same on Postgres", ours, theirs)
