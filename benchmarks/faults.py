"""What the relay of `faults = true` costs, and how long the sweeps take."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import psycopg
import redis

from benchmarks import venvs
from benchmarks.racing import NATIVE, Comparison, Contender
from seamkit import eventually
from seamkit.config.project import Project
from seamkit.network.http import HttpClient
from seamkit.runtime.run import Run

_TOXIPROXY = "github.com/Shopify/toxiproxy/v2/cmd/server@v2.11.0"
_TRIPS = 2000
_SWEEP = {
    "pyproject.toml": """
        [tool.seamkit]

        [tool.seamkit.services.ledger]
        type = "postgres"
        migrations = "schema.sql"
        faults = true
    """,
    "schema.sql": "create table entry (n int)",
    "test_sweep.py": """
        import time
        from contextlib import suppress

        import psycopg

        def test_sweep(ledger, fault_sweep):
            began, rounds = time.perf_counter(), 0
            for fault in fault_sweep(ledger):
                with fault, suppress(psycopg.OperationalError), psycopg.connect(ledger.url) as db:
                    for number in range(18):  # and BEGIN and COMMIT
                        db.execute("insert into entry values (%s)", [number])
                assert ledger.count("entry") in (0, 18)
                rounds += 1
            assert rounds == 41
            print(f"took {time.perf_counter() - began}")
    """,
}
_RACE = _SWEEP | {
    "schema.sql": "create table entry (id int primary key, n int); insert into entry values (1, 0), (2, 0)",
    "test_sweep.py": """
        import time
        from functools import partial

        import psycopg

        def test_sweep(ledger, race_sweep):
            def count(id):
                with psycopg.connect(ledger.url) as db:
                    for _ in range(5):  # and BEGIN and COMMIT
                        db.execute("update entry set n = n + 1 where id = %s", [id])

            began = time.perf_counter()
            for race in race_sweep(ledger):
                race.run(partial(count, 1), partial(count, 2))
                assert ledger.committed("select n from entry") == [(5,), (5,)]
            took = time.perf_counter() - began
            assert race.number == 62

            began = time.perf_counter()
            for _ in range(race.number):
                count(1), count(2)
                assert ledger.committed("select n from entry") == [(5,), (5,)]
                ledger.reset()
            print(f"took {took} beside {time.perf_counter() - began}")
    """,
}


def relay(rounds: int) -> Iterator[Comparison]:
    """Both lead to the same server, and neither has a fault. Needs `go`, to build Toxiproxy."""
    services = {kind: {"faults": True} for kind in ("postgres", "redis")}
    folder = Contender("relay", "seamkit", {}).folder
    project = Project.from_table(folder, {"provider": "native", "services": services})
    with Run(project) as run, _toxiproxy() as through_toxiproxy:
        for kind in services:
            lease = run.lease(kind)
            urls = [lease.url, through_toxiproxy(lease.direct_url)]
            laps = [[_round_trip(kind, url) for url in urls] for _ in range(3 * rounds)]
            ours, theirs = zip(*laps, strict=True)
            yield Comparison(f"A round trip to {kind} with `faults`", "Toxiproxy 2.11", ours, theirs, "µs")


def sweep(rounds: int) -> Iterator[Comparison]:
    contender = Contender("sweep", "seamkit", _SWEEP, NATIVE)
    outputs = "".join(contender.run("pytest", "-s") for _ in range(rounds))
    times = [float(each) for each in re.findall(r"took ([\d.]+)", outputs)]
    yield Comparison("A sweep of 20 exchanges on Postgres", "", times, [])

    contender = Contender("race", "seamkit", _RACE, NATIVE)
    outputs = "".join(contender.run("pytest", "-s") for _ in range(rounds))
    laps = [tuple(map(float, lap)) for lap in re.findall(r"took ([\d.]+) beside ([\d.]+)", outputs)]
    yield Comparison("A race of two actors with five statements each", "", [swept for swept, _ in laps], [])
    ours, serial = ([seconds / 62 * 1000 for seconds in times] for times in zip(*laps, strict=True))
    yield Comparison("One of its 62 rounds", "One after the other, and a reset", ours, serial, "ms")


def _round_trip(kind: str, url: str) -> float:
    with ExitStack() as stack:
        if kind == "postgres":
            db = stack.enter_context(psycopg.connect(url, autocommit=True))
            ask, question = db.execute, "select 1"
        else:
            ask, question = stack.enter_context(redis.Redis.from_url(url)).get, "key"
        ask(question)
        began = time.perf_counter()
        for _ in range(_TRIPS):
            ask(question)
        return (time.perf_counter() - began) / _TRIPS * 1e6


@contextmanager
def _toxiproxy() -> Iterator[Callable[[str], str]]:
    """Gives a function that turns a URL into one that leads through Toxiproxy."""
    program = venvs.HOME / "toxiproxy" / "server"
    if not program.exists():
        subprocess.run(["go", "install", _TOXIPROXY], env={**os.environ, "GOBIN": program.parent}, check=True)
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
    argv = [program, "-host", "127.0.0.1", "-port", str(port)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server, ExitStack() as stack:
        stack.callback(server.kill)
        api = stack.enter_context(closing(HttpClient(f"http://127.0.0.1:{port}")))
        eventually(lambda: _listens(port), timeout=30)

        def through(url: str) -> str:
            [upstream] = re.findall(r"127\.0\.0\.1:\d+", url)
            proxy = {"name": upstream, "listen": "127.0.0.1:0", "upstream": upstream}
            return url.replace(upstream, api.request("POST", "/proxies", json=proxy).json()["listen"])

        yield through


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
