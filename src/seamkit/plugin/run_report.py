"""Writes the run report that `seamkit gate` and `seamkit report` read.

One JSON object a line: a header, each attempt as it ends, and a footer. So memory stays flat, and a
killed run leaves a report with no footer.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from seamkit.core.clock import monotonic, wall_time
from seamkit.core.redaction import redact
from seamkit.plugin.budgets import STARTED, seconds_of
from seamkit.plugin.coverage import DIGESTS, MEASURED
from seamkit.plugin.state import RUN, facts_of, is_worker, runs_tests

_FACTS = ("services", "unavailable", "inconclusive", "slow", "flaky", "quarantined", "touched", "race")
_LONGEST_TEXT = 20_000
_UNAVAILABLE = re.compile(r"Skipped: (INTEGRATION\.[A-Z0-9_.]+):")


def pytest_sessionstart(session: pytest.Session) -> None:
    """Open the report, in the process that sees every test's result."""
    config = session.config
    if runs_tests(config.option) and not is_worker(config):
        try:
            config.pluginmanager.register(_Writer(config))
        except OSError as error:
            print(f"seamkit: no run report is written: {error}", file=sys.stderr)


class _Writer:
    def __init__(self, config: pytest.Config) -> None:
        self._run = config.stash[RUN]
        self._open: dict[tuple[str, object], dict[str, Any]] = {}
        header = _header(config)
        shard = "" if header["splits"] == 1 else f".{header['group']}-of-{header['splits']}"
        path = self._run.project.artifacts() / "runs" / f"{header['name']}{shard}.jsonl"
        path.parent.mkdir(exist_ok=True)
        if any(
            table.get("contract") or table.get("spec")
            for table in self._run.project.settings.services.values()
        ):
            from seamkit.gates.runs import keep_sent

            keep_sent(self._run.project)
        # A run that is still writing the old file keeps it, and the two never mix.
        path.unlink(missing_ok=True)
        self._file = path.open("w", encoding="utf-8")
        self._write(header)
        self._file.flush()

    def _write(self, record: dict[str, Any]) -> None:
        # A full disk must not end the tests; the gate refuses what is left of the report.
        if not self._file.closed:
            try:
                self._file.write(json.dumps(record, separators=(",", ":")) + "\n")
            except OSError:
                self._close()

    def _close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        record = {"test": report.nodeid, "outcome": report.outcome, "collected": False}
        if report.failed:
            self._write({**record, "failure": _clip(report.longreprtext)})
        elif report.skipped:
            found = _UNAVAILABLE.search(report.longreprtext)
            self._write({**record, "unavailable": {"a service": found[1]} if found else {}})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        key = report.nodeid, getattr(report, "node", None)  # the xdist worker
        if report.when == "setup" and key in self._open:
            self._write(self._open.pop(key))
        record = self._open.setdefault(key, {"test": report.nodeid, "outcome": "passed"})
        known = facts_of(report)
        record |= {name: known[name] for name in _FACTS if name in known}
        if report.when == "call":
            record["seconds"] = round(seconds_of(report), 4)
        if report.outcome not in ("passed", "skipped") or "forgiven" in known:
            record["outcome"] = "failed" if report.failed or report.skipped else "retried"
            record["failure"] = _clip(f"{record.get('failure', '')}\n{report.longreprtext}".strip())
            if "evidence" in known:
                record["evidence"] = _exhibits(self._run.project.root / known["evidence"])
        elif report.skipped and record["outcome"] == "passed" and not hasattr(report, "context"):
            record["outcome"] = "skipped"
        if report.when not in ("setup", "call"):
            self._write(self._open.pop(key))

    # Outermost, so that the run is closed and other plugins have settled the exit status.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        try:
            yield
            for record in self._open.values():
                self._write(record if record["outcome"] != "passed" else record | {"outcome": "skipped"})
            self._write(self._footer(session))
        finally:
            self._close()

    def _footer(self, session: pytest.Session) -> dict[str, Any]:
        stash = session.config.stash
        return {
            "exit_status": int(session.exitstatus),
            "seconds": round(monotonic() - stash[STARTED], 3),
            "selected": session.testscollected,
            "events": [{**vars(event), "detail": _clip(event.detail)} for event in self._run.events],
            "counters": dict(self._run.counters),
            "leaks": list(map(redact, self._run.leaks)),
            "digests": stash.get(DIGESTS, {}),
            "coverage": stash.get(MEASURED, []),
        }


def _header(config: pytest.Config) -> dict[str, Any]:
    project = config.stash[RUN].project
    # What addopts leaves out is left out of every run, and so is no part of the suite.
    typed = [*map(str, config.invocation_params.args), *os.environ.get("PYTEST_ADDOPTS", "").split()]
    return {
        "seamkit": "run",
        "version": 1,
        "name": project.settings.run_name,
        "group": config.getoption("group", None) or 1,
        "splits": config.getoption("splits", None) or 1,
        "commit": _commit(project.root),
        "started": wall_time(),
        "testpaths": config.getini("testpaths"),
        "narrowed": narrowed_by(config),
        "paths": given_paths(config),
        "partial": any(argument.startswith(("-m", "--ignore")) for argument in typed),
    }


def _commit(root: Path) -> str | None:
    # The usual case without a child process, which would cost more than all the rest of the report.
    with suppress(OSError, ValueError):
        head = (root / ".git" / "HEAD").read_text("utf-8").strip()
        if head.startswith("ref: "):
            head = (root / ".git" / head.removeprefix("ref: ")).read_text("utf-8").strip()
        if head.isalnum():
            return head
    with suppress(OSError):
        done = subprocess.run(
            ["git", "rev-parse", "-q", "--verify", "HEAD"], cwd=root, capture_output=True, text=True
        )
        return done.stdout.strip() or None
    return None


def _exhibits(folder: Path) -> dict[str, str]:
    """The files of an evidence folder. They are copied in, so that a shard uploads only the report."""
    with suppress(OSError):
        return {file.stem: _clip(file.read_text("utf-8", "replace")) for file in sorted(folder.iterdir())}
    return {}


def _clip(text: str) -> str:
    # Most events have no detail, and the first redaction compiles many patterns.
    text = redact(text) if text else text
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[... left out ...]\n{text[-half:]}"


_NARROWING = {
    "keyword": "-k",
    "lf": "--lf",
    "stepwise": "--sw",
    "deselect": "--deselect",
    "setuponly": "--setup-only",
}


def narrowed_by(config: pytest.Config) -> list[str]:
    """The options that leave tests out, and the first argument that names a single test."""
    # What addopts leaves out is left out of every run, and so is no part of the suite.
    usual = {argument.partition("=")[0] for argument in config.getini("addopts")}
    flags = [flag for name, flag in _NARROWING.items() if config.getoption(name, None) and flag not in usual]
    return flags + [argument for argument in _arguments(config) if "::" in argument][:1]


def given_paths(config: pytest.Config) -> list[str]:
    """The paths on the command line, from the project's root."""
    root = config.stash[RUN].project.root
    return [
        os.path.relpath((config.invocation_params.dir / argument).resolve(), root)
        for argument in ([] if config.getoption("pyargs") else _arguments(config))
    ]


def asks_for_whole_suite(config: pytest.Config) -> bool:
    """Whether the command line names every file of tests, with no shard and no option that narrows."""
    from seamkit.gates.paths import Layout

    is_shard = (config.getoption("splits", None) or 1) > 1
    leaves_files_out = any(config.getoption(name) for name in ("ignore", "ignore_glob")) and any(
        str(argument).startswith("--ignore") for argument in config.invocation_params.args
    )
    if is_shard or leaves_files_out or narrowed_by(config) or config.getoption("pyargs"):
        return False
    paths, layout = given_paths(config), Layout(config.stash[RUN].project)
    return not (paths and layout.tests_left_out(config.getini("testpaths"), paths))


def _arguments(config: pytest.Config) -> list[str]:
    return [] if config.args_source is config.ArgsSource.TESTPATHS else config.args
