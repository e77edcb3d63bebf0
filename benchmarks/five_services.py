"""Postgres, Redis, Kafka, S3 and WireMock together: starting them, and resetting them."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from urllib.request import urlopen

from benchmarks.racing import NATIVE, TABLE, Comparison, Contender, race
from seamkit import Lease, LeaseRequest, Owner, TestInfo
from seamkit.config.project import Project
from seamkit.runtime.run import Run

_TABLES = {
    "postgres": 'migrations = "schema.sql"',
    "redis": "",
    "kafka": 'topics = ["orders", "orders-dlq"]',
    "s3": "",
    "wiremock": 'stubs = "partner"',
}
#: What `seamkit init` adds for an existing suite.
_ADOPTED = {
    "postgres": 'server = "dedicated"\nlocal_port = 5432\npassword = "secret"',
    "redis": 'server = "dedicated"\nlocal_port = 6379\npassword = ""',
    "kafka": 'server = "dedicated"\nlocal_port = 9092',
    "s3": 'server = "dedicated"',
}
_STUBS = [{"request": {"url": f"/orders/{number}"}, "response": {"status": 200}} for number in range(10)]
_FILES = {
    "schema.sql": "\n".join(f"create table t{at} (id serial primary key, name text);" for at in range(50)),
    "partner/mappings/orders.json": json.dumps({"mappings": _STUBS}),
}
_USES: dict[str, Callable[..., object]] = {
    "postgres": lambda lease: lease.execute("insert into t0 (name) values ('a')"),
    "redis": lambda lease: lease.client.set("key", "value"),
    "kafka": lambda lease: lease.produce("orders", b"order"),
    "s3": lambda lease: lease.client.put_object(Bucket=lease.bucket, Key="receipt", Body=b"paid"),
    "wiremock": lambda lease: urlopen(f"{lease.url}/orders/1").close(),
}


def _project(*kinds: str, adopted: bool = True) -> Contender:
    config, further = ('start = "eager"\non_blocked = "warn"\n', _ADOPTED) if adopted else ("", {})
    for kind in kinds:
        config += f"[tool.seamkit.services.{kind}]\n{_TABLES[kind]}\n{further.get(kind, '')}\n"
    test = f"def test_up({', '.join(kinds)}):\n    assert {kinds[0]}.url"
    files = _FILES | {"pyproject.toml": TABLE + config, "test_up.py": test}
    return Contender(" and ".join(kinds), "seamkit", files, NATIVE)


def five_cold(rounds: int) -> Iterator[Comparison]:
    together, *alone = race([_project(*_TABLES), *map(_project, _TABLES)], rounds)
    name, slowest = max(zip(_TABLES, alone, strict=True), key=lambda each: statistics.median(each[1]))
    yield Comparison("All five services from cold", f"the slowest alone ({name})", together, slowest)


def five_reset(rounds: int) -> Iterator[Comparison]:
    """In one process, since pytest's own start would drown a few milliseconds."""
    folder = _project(*_TABLES, adopted=False).folder
    found = Project.find(folder)
    project = Project(found.root, found.settings.model_copy(update={"provider": "native"}))
    resets: dict[str, list[float]] = {kind: [] for kind in _TABLES}
    remakes: dict[str, list[float]] = {kind: [] for kind in _TABLES}
    # The peer has servers of its own, since a reset covers all of a server that one worker has alone.
    with Run(project) as run, Run(project) as peer:

        def make(kind: str) -> Lease:
            return peer.services[kind].lease(LeaseRequest(peer.server(kind), Owner.current(peer.owner.run)))

        run.make_leases(_TABLES)
        disposable = {kind: make(kind) for kind in _TABLES}
        for _ in range(rounds * 6):
            for kind, use in _USES.items():
                lease = run.lease(kind)
                use(lease)
                began = time.perf_counter()
                lease.reset()
                lease.begin(TestInfo("benchmark", "benchmark"))
                resets[kind].append(1000 * (time.perf_counter() - began))

                use(disposable[kind])
                began = time.perf_counter()
                disposable[kind].close()
                disposable[kind] = make(kind)
                remakes[kind].append(1000 * (time.perf_counter() - began))
        for lease in disposable.values():
            lease.close()
    for kind in _TABLES:
        reset, anew = statistics.median(resets[kind]), statistics.median(remakes[kind])
        print(f"{kind}: reset {reset:.1f} ms, anew {anew:.1f} ms", file=sys.stderr)
    ours, theirs = ([sum(lap) for lap in zip(*times.values(), strict=True)] for times in (resets, remakes))
    yield Comparison("Reset after a test that used all five", "deleting and recreating", ours, theirs, "ms")
