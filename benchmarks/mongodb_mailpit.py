"""MongoDB and Mailpit: their starts, and their resets after a small test."""

from collections.abc import Iterator

from benchmarks.racing import NATIVE, Comparison, Contender, race

_TABLE = "[tool.seamkit]\n[tool.seamkit.services.{}]\n{}"
_LAPS = """
import time

def laps(work, lease):
    for _ in range(30):
        work()
        began = time.perf_counter()
        lease.reset()
        print(1000 * (time.perf_counter() - began), file=open("laps", "a"))
"""
_MONGODB = """
def test_laps(mongodb):
    db = mongodb.client.get_database()

    def work():
        db.products.update_one({"_id": 1}, {"$inc": {"stock": -1}}, upsert=True)
        db.orders.insert_many([{"product": 1}, {"product": 2}])

    laps(work, mongodb)
"""
_MAILPIT = """
import smtplib

def test_laps(mailpit):
    def work():
        with smtplib.SMTP(mailpit.host, mailpit.port, "localhost") as smtp:
            smtp.sendmail("shop@example.com", "ann@example.com", "Subject: Welcome\\r\\n\\r\\nHello")

    laps(work, mailpit)
"""
_PRODUCTS = "".join(f'{{"_id": {number}, "stock": 3}}\n' for number in range(100))


def _project(kind: str, table: str, test: str) -> Contender:
    files = {"pyproject.toml": _TABLE.format(kind, table), "products.json": _PRODUCTS, "test_it.py": test}
    return Contender(kind, "seamkit", files, NATIVE)


def _laps(kind: str, table: str, test: str, rounds: int) -> list[float]:
    project = _project(kind, table, _LAPS + test)
    for _ in range(rounds):
        project.run("pytest")
    return [float(lap) for lap in (project.folder / "laps").read_text().split()]


def _cold(kind: str, name: str, rounds: int) -> Comparison:
    projects = [
        _project(each, "", f"def test_it({each}):\n    assert {each}.url") for each in (kind, "postgres")
    ]
    ours, theirs = race(projects, rounds)
    return Comparison(f"One test on {name} from cold", "the same on Postgres", ours, theirs)


def mongodb_reset(rounds: int) -> Iterator[Comparison]:
    for where, table in (
        ("on a shared server", ""),
        ("on a dedicated server", 'server = "dedicated"'),
        ("with 100 seeded documents", 'seed = "products.json"'),
    ):
        yield Comparison(f"A MongoDB reset {where}", "", _laps("mongodb", table, _MONGODB, rounds), [], "ms")


def mongodb_cold(rounds: int) -> Iterator[Comparison]:
    yield _cold("mongodb", "MongoDB", rounds)


def mailpit_reset(rounds: int) -> Iterator[Comparison]:
    ours = _laps("mailpit", "", _MAILPIT, rounds)
    yield Comparison("A Mailpit reset after one message", "", ours, [], "ms")


def mailpit_cold(rounds: int) -> Iterator[Comparison]:
    yield _cold("mailpit", "Mailpit", rounds)
