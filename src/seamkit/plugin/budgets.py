"""Time budgets. A run reports a blown one; the gate blocks on it, and so does `strict_budgets`."""

from typing import Any

import pytest

from seamkit.core.clock import monotonic
from seamkit.plugin.state import RUN, facts, facts_of, fail_session, is_worker

STARTED: pytest.StashKey[float] = pytest.StashKey()
_CALLED: pytest.StashKey[float] = pytest.StashKey()
_DRIFT = 0.5
_BUDGET_KEYS = {"test_budget", "suite_budget", "strict_budgets"}
_CODE = "ERR_INTEG_COVERAGE_GATE_FAILED"


def start_suite_clock(config: pytest.Config) -> None:
    """Note when the run began."""
    config.stash[STARTED] = monotonic()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: may take longer than test_budget")
    if not is_worker(config):
        config.pluginmanager.register(_Budgets(config))


def start_test_clock(item: pytest.Item) -> None:
    """Note when the test's body began."""
    if item.get_closest_marker("slow"):
        facts(item)["slow"] = True
    item.config.stash[_CALLED] = monotonic()


def stop_test_clock(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Note the test's real time, where pytest's figure follows a clock that the test has frozen or moved."""
    if call.when == "call":
        took = monotonic() - item.config.stash.get(_CALLED, monotonic())
        if abs(took - call.duration) > _DRIFT or "seconds" in facts(item):
            facts(item)["seconds"] = took


def seconds_of(report: pytest.TestReport) -> float:
    """How long a call really took."""
    return float(facts_of(report).get("seconds", report.duration))


class _Budgets:
    def __init__(self, config: pytest.Config) -> None:
        self._settings = config.stash[RUN].project.settings
        self._blown: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        budget, took = self._settings.test_budget, seconds_of(report)
        exempt = report.failed or facts_of(report).keys() & {"slow", "quarantined"}
        if report.when == "call" and took > budget and not exempt:
            self._blown[report.nodeid] = (
                f"took {took:.2f} s, over test_budget ({budget:g} s): speed it up, or mark it slow"
            )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        took, budget = monotonic() - session.config.stash[STARTED], self._settings.suite_budget
        if took > budget:
            self._blown["the suite"] = f"took {took:.1f} s, over suite_budget ({budget:g} s)"
        if self._blown and self._settings.strict_budgets:
            fail_session(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._blown:
            terminalreporter.section("seamkit: over budget", yellow=True)
            # In a project that has set no budget, the gate's code would read as a failure.
            code = f"{_CODE} " if self._settings.model_fields_set & _BUDGET_KEYS else ""
            for subject, text in self._blown.items():
                terminalreporter.line(f"{code}{subject} {text}")
