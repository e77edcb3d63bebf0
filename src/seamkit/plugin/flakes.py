"""Keeps flaky tests from failing a run, without hiding them.

`@pytest.mark.flaky(retries=, reason=)` allows a few retries, each on clean leases and each reported. A test
in quarantine.json runs and is reported, but its failure does not fail the run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.core.redaction import redact
from seamkit.core.terminal import printable
from seamkit.plugin.pytest_internals import forget_attempt, run_once
from seamkit.plugin.state import RUN, facts, facts_of

if TYPE_CHECKING:
    from seamkit.gates.stored import Quarantine


COUNTER = "testing.integration.flake.count"
_QUARANTINE: pytest.StashKey[Quarantine] = pytest.StashKey()
_QUARANTINED = "INTEGRATION.QUARANTINED"
_TIMEOUT: pytest.StashKey[Any] = pytest.StashKey()
_RERUN: Any = "rerun"  # the outcome that pytest-rerunfailures uses, which other tools already know


def pytest_configure(config: pytest.Config) -> None:
    _read_quarantine(config)
    config.addinivalue_line("markers", "flaky(retries=1, reason=...): run the test again when it fails")
    config.pluginmanager.register(_Retries(config))


def _flaky_marker(item: pytest.Item) -> pytest.Mark | None:
    """The marker, unless it is written for another installed plugin of the same marker."""
    marker = item.get_closest_marker("flaky")
    if marker is None or "retries" in marker.kwargs or marker.kwargs.keys() == {"reason"}:
        return marker
    other_plugins = ("rerunfailures", "pytest_rerunfailures", "flaky")
    return None if any(map(item.config.pluginmanager.has_plugin, other_plugins)) else marker


def _marker_problem(item: pytest.Item, marker: pytest.Mark) -> str:
    limit = item.config.stash[RUN].project.settings.max_retries
    retries, reason = marker.kwargs.get("retries", 1), marker.kwargs.get("reason")
    if marker.args or marker.kwargs.keys() - {"retries", "reason"}:
        return "it takes the keywords retries and reason, and nothing else"
    if type(retries) is not int or not 1 <= retries <= limit:
        return f"retries must be a whole number from 1 to {limit} (max_retries), not {retries!r}"
    return "" if isinstance(reason, str) and reason.strip() else "it needs a reason"


def run_with_retries(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Run a test that is marked flaky until it passes or has no retry left. None for any other test."""
    marker = _flaky_marker(item)
    if marker is None:
        return None
    retries = 0 if _marker_problem(item, marker) else marker.kwargs.get("retries", 1)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for attempts_left in range(retries, -1, -1):
        reports = run_once(item, nextitem)
        hopeless = any("unavailable" in facts_of(report) for report in reports)
        again = attempts_left > 0 and not hopeless and any(report.failed for report in reports)
        for report in reports:
            if again and report.failed:
                report.outcome = _RERUN
            # A call that passed before a failed teardown must not be counted twice.
            if not (again and report.passed and report.when == "call"):
                item.ihook.pytest_runtest_logreport(report=report)
        if not again:
            break
        forget_attempt(item)
        _restart_timeout(item)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> None:
    if not settings.func_only and _flaky_marker(item):
        item.stash[_TIMEOUT] = settings


def _restart_timeout(item: pytest.Item) -> None:
    """pytest-timeout sets one timer for a test. Once it has gone off, a retry could hang for ever."""
    if settings := item.stash.get(_TIMEOUT, None):
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if marker := _flaky_marker(item):
        if problem := _marker_problem(item, marker):
            remedy = 'Write @pytest.mark.flaky(retries=2, reason="why it fails now and then").'
            error = RuleViolation(
                "ERR_FLAKY_MARKER_INVALID", f"the flaky marker is unusable: {problem}", remedy=remedy
            )
            pytest.fail(str(error), pytrace=False)
        facts(item)["flaky"] = marker.kwargs["reason"]


def pytest_report_teststatus(
    report: pytest.TestReport,
) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
    return ("rerun", "R", ("RERUN", {"yellow": True})) if report.outcome == _RERUN else None


class _Retries:
    """Counts retries where the reports arrive, so those of workers and of pytest-rerunfailures too."""

    def __init__(self, config: pytest.Config) -> None:
        self._run = config.stash[RUN]
        self._lines: list[str] = []
        self._counted: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when in ("setup", "???"):
            self._counted.discard(report.nodeid)
        if report.outcome == _RERUN and report.nodeid not in self._counted:
            self._counted.add(report.nodeid)
            self._run.counters[COUNTER] += 1
            reason = facts_of(report).get("flaky", "no reason given")
            self._lines.append(f"INTEGRATION.FLAKE_RETRIED {report.nodeid}: {report.when} failed ({reason})")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section(f"seamkit: {COUNTER} = {len(self._lines)}", yellow=True)
            for line in self._lines:
                terminalreporter.line(line)


def _read_quarantine(config: pytest.Config) -> None:
    """Read quarantine.json, if there is one."""
    path = config.stash[RUN].project.root / "quarantine.json"
    if path.exists():
        from seamkit.gates.stored import Quarantine

        try:
            config.stash[_QUARANTINE] = Quarantine(path)
        except SeamkitError as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(_QuarantineSummary(config.stash[_QUARANTINE]))


def forgive_quarantined(item: pytest.Item, report: pytest.TestReport) -> None:
    """Turn a quarantined test's failure into an expected one, unless its service was missing."""
    quarantine = item.config.stash.get(_QUARANTINE, None)
    if quarantine and (entry := quarantine.entry_for(item.nodeid)):
        known = facts(item)
        known["quarantined"] = entry.reason
        known.pop("forgiven", None)  # It is about one phase.
        if report.failed and "unavailable" not in known:
            known["forgiven"] = True
            report.outcome = "skipped"
            report.wasxfail = f"{_QUARANTINED}: {entry.reason}"


class _QuarantineSummary:
    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine = quarantine
        self._outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        known = facts_of(report)
        if "forgiven" in known:
            self._outcomes[report.nodeid] = "failed"
        elif "quarantined" in known and (report.when == "call" or not report.passed):
            self._outcomes.setdefault(report.nodeid, report.outcome)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config, exitstatus: int) -> None:
        quarantine = self._quarantine
        lines = [
            f"{_QUARANTINED} {nodeid} {outcome} (since {entry.since}: {entry.reason})"
            for nodeid, outcome in self._outcomes.items()
            if (entry := quarantine.entry_for(nodeid))
        ]
        used = quarantine.used_by(self._outcomes) if exitstatus == 0 and _runs_everything(config) else None
        days = config.stash[RUN].project.settings.quarantine_days
        lines += [f"INTEGRATION.QUARANTINE_STALE {why}" for why in quarantine.stale(days, used)]
        if lines:
            terminalreporter.section("seamkit: quarantine", yellow=True)
            for line in lines:
                terminalreporter.line(printable(redact(line)))


def _runs_everything(config: pytest.Config) -> bool:
    options = (
        "keyword",
        "markexpr",
        "deselect",
        "ignore",
        "ignore_glob",
        "lf",
        "stepwise",
        "splits",
        "collectonly",
    )
    from_the_top = (
        config.args_source is not config.ArgsSource.ARGS and config.invocation_params.dir == config.rootpath
    )
    return from_the_top and not any(config.getoption(name, None) for name in options)
