"""The table of docs/safety.md: each client against each level, beside pytest-socket."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from support.levels import LEVELS
from support.netns import AS_USER

SAMPLE = Path(__file__).parent / "samples" / "clients.py"
PORTS = runpy.run_path(str(SAMPLE))["PORTS"]
DOCS = Path(__file__).parents[2] / "docs" / "safety.md"
LABELS = {
    "socket": "socket",
    "socket_ipv6": "socket, IPv6",
    "asyncio": "asyncio",
    "httpx": "httpx",
    "uvloop": "uvloop",
    "psycopg": "psycopg",
    "confluent_kafka": "confluent-kafka",
    "child_process": "child process",
    "child_process_ipv6": "child process, IPv6",
    "dns": "DNS",
    "child_process_dns": "child process, DNS",
    "udp": "UDP",
}


def column(result, arrivals):
    reported = "\n".join(result.outlines + result.errlines)
    cells = {}
    for client, port in PORTS.items():
        if any(str(port) in arrival for arrival in arrivals):
            cells[client] = "reached"
        elif result.ret == 1 and re.search(rf"(?:to \S+:{port}\b|of {port}\.outside\.test)", reported):
            cells[client] = "blocked, reported"
        else:
            cells[client] = "blocked"
    return cells


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("getent")), reason="needs curl and getent")
@pytest.mark.slow
def test_the_documented_table_is_what_happens(near, outside):
    near.configure("[tool.seamkit]")
    near.copy(SAMPLE.name, "test_clients.py")
    off = {"SEAMKIT_EGRESS": "off"}
    # With the guard off, so that the kernel alone is what blocks.
    kernel_alone = [sys.executable, "-m", "seamkit", "run", "--sealed", "--", *near.project.pytest_command()]
    runs = {
        "control": lambda: near.pytest(env=off),
        "pytest-socket": lambda: near.pytest(
            "-p", "pytest_socket", "--disable-socket", "--allow-unix-socket", env=off
        ),
        "no seal": lambda: near.run(*LEVELS["guard"], *near.project.pytest_command()),
        "sealed": lambda: near.run(*AS_USER, *kernel_alone, env=off),
    }
    results, columns = {}, {}
    for name, run in runs.items():
        results[name] = run()
        columns[name] = column(results[name], outside.take_arrivals())

    assert set(columns["control"].values()) == {"reached"}
    assert set(columns["sealed"].values()) == {"blocked, reported"}
    results["control"].stdout.fnmatch_lines(["seamkit: egress: off (*"])
    results["no seal"].stdout.fnmatch_lines(["seamkit: egress: guard (*"])
    results["sealed"].stdout.fnmatch_lines(
        ["seamkit: egress: sealed (*", "ERR_FLAKY_EXTERNAL_DEPENDENCY_BLOCKED: *"]
    )
    for client, port in PORTS.items():
        results["sealed"].stdout.fnmatch_lines([f"*{port}*, during test_clients.py::test_client[[]{client}]"])
    table = "".join(
        f"| {LABELS[client]} | {' | '.join(cells[client] for cells in columns.values())} |\n"
        for client in PORTS
    )
    assert table in DOCS.read_text(), f"docs/safety.md should hold:\n{table}"
