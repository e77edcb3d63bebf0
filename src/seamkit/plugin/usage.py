"""Says which servers a run used, and fails a run that proved less than it seems to.

That is a run in which no test could run for want of a service, or in which the project's code took SQLite
while its SQL service stood unused.
"""

import sys
import traceback
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from seamkit.plugin.closing import SERVER_VERSIONS
from seamkit.plugin.run_report import asks_for_whole_suite
from seamkit.plugin.sealing import OUTSIDE_MARKERS
from seamkit.plugin.state import RUN, facts_of, fail_session, is_worker, runs_tests
from seamkit.plugin.worker_leases import WORKER_LEASES

_SUBSTITUTE = "ERR_IN_MEMORY_SUBSTITUTE"
_SQLITE = "sqlite3.connect"


def watch_usage(config: pytest.Config) -> None:
    """Begin to watch before any of the project's code is imported."""
    if runs_tests(config.known_args_namespace):
        config.pluginmanager.register(_Usage(config))


class _Usage:
    def __init__(self, config: pytest.Config) -> None:
        self._run = config.stash[RUN]
        self._worker = config.stash[WORKER_LEASES]
        self._skipped: Counter[str] = Counter()
        self._a_test_ran = False
        self._collected = 0
        self._has_deselected = False
        self._sql_keys = [
            key for key, service in self._run.services.items() if _SQLITE in service.traits.stand_ins
        ]
        #: Where the project's code first opened SQLite.
        self._sqlite_place = ""
        self._unused: list[str] = []
        self._errors: list[str] = []
        if self._sql_keys and _SUBSTITUTE not in self._run.project.settings.gate.disable:
            sys.addaudithook(self._watch_for_sqlite)

    def _watch_for_sqlite(self, event: str, arguments: object) -> None:
        if event == _SQLITE and not self._sqlite_place:
            self._sqlite_place = self._project_place(sys._getframe(1))

    def _project_place(self, opener: FrameType) -> str:
        """The line that is opening SQLite. Empty where that is a tool's own doing, as coverage's is."""
        root, module = self._run.project.root, opener.f_globals.get("__name__", "")
        if module.partition(".")[0] in ("coverage", "testmon"):
            return ""
        for frame, line in traceback.walk_stack(opener):
            path = Path(frame.f_code.co_filename)
            if path.is_relative_to(root) and not path.is_relative_to(sys.prefix):
                return f"{path.relative_to(root)}:{line}"
        # A framework opens the project's database from its own fixture, or on a thread of its own.
        libraries: set[str] = set()
        for key in self._sql_keys:
            traits = self._run.services[key].traits
            libraries.update(name.partition(".")[0] for name in (*traits.drivers, *traits.stand_ins))
        return module if module.partition(".")[0] in libraries else ""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # Tests of the outside world are left out of every ordinary run.
        if not any(marker.name in OUTSIDE_MARKERS for marker in item.iter_markers()):
            self._collected += 1

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._has_deselected = len(session.items) < self._collected

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        unavailable = facts_of(report).get("unavailable", {})
        if report.skipped and report.when != "teardown":
            self._skipped.update(list(unavailable))
        self._a_test_ran |= report.when == "call" and not unavailable

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if usage := getattr(node, "workeroutput", {}).get("seamkit_usage"):
            self._worker.used.update(usage["used"])
            self._worker.used_by_tests.update(usage["used_by_tests"])
            self._has_deselected |= usage["has_deselected"]
            self._sqlite_place = self._sqlite_place or usage["sqlite_place"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if is_worker(session.config):
            session.config.workeroutput["seamkit_usage"] = {  # type: ignore[attr-defined]
                "used": sorted(self._worker.used),
                "used_by_tests": sorted(self._worker.used_by_tests),
                "has_deselected": self._has_deselected,
                "sqlite_place": self._sqlite_place,
            }
            return
        self._judge(session)
        if self._errors:
            fail_session(session)

    def _judge(self, session: pytest.Session) -> None:
        if self._skipped and not self._a_test_ran and self._run.project.settings.on_unavailable == "auto":
            self._errors.append(
                "INTEGRATION.NOTHING_RAN: the run FAILS, because no test could run. "
                'To accept that, set on_unavailable = "skip".'
            )
        available = [key for key in self._run.services if key not in {*self._skipped, *self._failures()}]
        replaced = [
            key for key in available if key in self._sql_keys and key not in self._worker.used_by_tests
        ]
        replaced = replaced if self._sqlite_place else []
        unused = [key for key in available if key not in {*self._worker.used, *replaced}]
        was_cut_short = session.shouldfail or session.shouldstop or session.exitstatus > 1
        if not (replaced or unused) or not self._a_test_ran or self._has_deselected or was_cut_short:
            return
        if asks_for_whole_suite(session.config):
            self._unused = unused
            self._errors += [
                f"{_SUBSTITUTE}: the run FAILS, because no test used {key}, and SQLite was opened by "
                f"{self._sqlite_place}. Make the `export` of {key} name the variables that the project reads."
                for key in replaced
            ]

    def _failures(self) -> dict[str, str]:
        """By key, why a service could not be started."""
        events = (event for event in self._run.events if event.kind == "failed")
        return {event.fixture.partition("@")[0]: event.detail for event in events}

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        versions = config.stash.get(SERVER_VERSIONS, {})
        if used := [f"{key} {versions[key]}" for key in sorted(self._worker.used) if versions.get(key)]:
            terminalreporter.line(f"seamkit: ran against {', '.join(used)}")
        failures, skipped = self._failures(), self._skipped.copy()
        if terminalreporter.stats.get("skipped") and self._run.project.settings.skips_on_request:
            # A whole module skipped by `skip_if_unavailable` has no test to count.
            skipped.update(dict.fromkeys(failures, 0))
        for key, count in skipped.items():
            tests = f"{count} test(s)" if count else "tests"
            title = f"seamkit: {tests} SKIPPED because {key} is unavailable"
            terminalreporter.section(title, sep="!", yellow=True, bold=True)
            terminalreporter.line(failures.get(key, ""))
        for error in self._errors:
            terminalreporter.line(error, red=True)
        if unused := self._unused:
            terminalreporter.line(
                f"INTEGRATION.SERVICE_UNUSED: {', '.join(unused)} {'were' if len(unused) > 1 else 'was'} "
                "configured but never used. If the tests should use it, check `export`.",
                yellow=True,
            )
