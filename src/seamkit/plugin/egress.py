"""Switches on the guard, and fails whatever was running when an attempt was blocked.

An attempt fails its test or its collector. One that belongs to neither fails the run, even after pytest has
chosen its exit status. A test that skips after a blocked attempt fails too.
"""

import math
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from seamkit.core.clock import wall_time
from seamkit.egress import unsealed
from seamkit.egress.development import PreexistingListeners
from seamkit.egress.errors import Refusal, SharedLog, Span, explain_refusals, print_to_stderr, skipped_after
from seamkit.egress.guard import Guard, leave_parents_guard
from seamkit.plugin.sealing import (
    SEALING,
    asks_for_live_tests,
    fail_after_exit,
    stop_servers,
)
from seamkit.plugin.state import RUN, is_worker

GUARD: pytest.StashKey[Guard] = pytest.StashKey()
_FROM_CONTROLLER = "SEAMKIT_XDIST_GUARD"
_MOST_WARNINGS = 20
_ABOUT_A_SERVER = (
    r"connect|reach|offline|online|network|internet|server|service|running|docker|database|\bdb\b"
    r"|availab|cache|broker|queue|backend|integration|\b(up|down|api|host)\b"
)


@dataclass
class _Findings:
    """The blocked attempts and the advice that the end of the run will report."""

    skips: "BlockedSkips"
    #: The file in which workers log the attempts that are blocked after their last report.
    late_log: SharedLog | None = None
    #: The blocked attempts for which no test or collector has failed.
    unclaimed: list[Refusal] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    session: pytest.Session | None = None
    #: Whether the phase that is being reported ended in `pytest.xfail()`.
    called_xfail: bool = False


_FINDINGS: pytest.StashKey[_Findings] = pytest.StashKey()


def start_guard(config: pytest.Config) -> None:
    """Start the guard, and Landlock where there is no seal. It runs before any conftest.py is imported."""
    run, sealing = config.stash[RUN], config.stash[SEALING]
    parent, fallback = leave_parents_guard(), None
    if run.project.settings.egress == "auto" and not sealing.is_sealed:
        live = asks_for_live_tests(config.known_args_namespace)
        fallback = unsealed.enter(run, parent, live=live, guard_only=sealing.guard_only)
    elif sealing.threads_outside:
        fallback = unsealed.Fallback(str(run.project.root), PreexistingListeners.of_other_threads())
    guard = config.stash[GUARD] = Guard(
        run,
        seal=sealing.client,
        fallback=fallback,
        parent=parent,
        plugin_modules=partial(_plugin_modules, config),
    )
    late_log = os.environ.pop(_FROM_CONTROLLER, None)
    findings = config.stash[_FINDINGS] = _Findings(
        BlockedSkips(guard), SharedLog(Path(late_log)) if late_log else None
    )
    config.pluginmanager.register(findings.skips, "seamkit.blocked-skips")
    if sealing.client:
        guard.development.on_socket_files = sealing.client.hide
    if sealing.client and sealing.is_own:
        run.on_server(partial(sealing.client.relay_server, guard.known))
    config.add_cleanup(partial(_after_pytest, config))


def worker_variables(config: pytest.Config) -> dict[str, str]:
    """The environment variables by which a local xdist worker finds its controller's log of late attempts."""
    findings, path = config.stash[_FINDINGS], config.stash[RUN].workspace.folder / "refusals"
    findings.late_log = findings.late_log or SharedLog(path)
    return {_FROM_CONTROLLER: str(path)}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """An attempt during collection is a collection error."""
    _announce(collector.config, f"collection of {collector.nodeid or 'the session'}")
    skips = collector.config.stash[_FINDINGS].skips
    with skips.collecting(collector):
        report = yield
    _fail_if_refused(collector.config, report)
    if report.skipped and (error := skips.judge(collector, report)):
        fail_report(report, [error])
    return report


def pytest_collection_finish(session: pytest.Session) -> None:
    """Name the next step, in which leases are made and migration commands run, for error messages."""
    _announce(session.config, "the start of the services")


def begin_test(item: pytest.Item) -> None:
    """Note that a test starts. What was blocked since the last one belongs to neither."""
    _keep_unclaimed(item.config)
    _announce(item.config, item.nodeid)
    item.config.stash[_FINDINGS].skips.begin_test()


def note_xfail(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Note whether the phase ended in `pytest.xfail()`, which its report cannot tell from an xfail mark."""
    called_xfail = bool(call.excinfo and call.excinfo.errisinstance(pytest.xfail.Exception))
    item.config.stash[_FINDINGS].called_xfail = called_xfail


def fail_if_blocked(item: pytest.Item, report: pytest.TestReport) -> None:
    """Fail the report after a blocked attempt, even if the test swallowed the error, skipped or xfailed."""
    _fail_if_refused(item.config, report)
    findings = item.config.stash[_FINDINGS]
    has_skipped = report.skipped and (findings.called_xfail or not hasattr(report, "wasxfail"))
    if has_skipped and (error := findings.skips.judge(item, report)):
        fail_report(report, [error])
    if report.when == "teardown":
        item.config.stash[GUARD].during = f"the time after {item.nodeid}"


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Take over what a worker has found."""
    unclaimed, ports = getattr(node, "workeroutput", {}).get("seamkit_egress", ([], []))
    node.config.stash[_FINDINGS].unclaimed += [Refusal(*fields) for fields in unclaimed]
    node.config.stash[GUARD].refused_ports.update(ports)


def pytest_sessionstart(session: pytest.Session) -> None:
    """Set aside the attempts that conftest.py made, which belong to no collector."""
    _keep_unclaimed(session.config)


# Last, because an interrupted session tears its fixtures down in this hook.
@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Fail the run for the attempts that failed no test."""
    config = session.config
    findings, guard = config.stash[_FINDINGS], config.stash[GUARD]
    findings.session = session
    _keep_unclaimed(config)
    guard.during = "the time after the tests"
    guard.refusals.too_late = partial(_report_late, config)
    if is_worker(config):
        if config.stash[SEALING].made_seal:  # It is on another host than its controller.
            stop_servers(session)
            _gather_findings(config)
        found = [list(refusal) for refusal in findings.unclaimed], list(guard.refused_ports)
        config.workeroutput["seamkit_egress"] = found  # type: ignore[attr-defined]
        return
    stop_servers(session)
    _gather_findings(config)
    has_passed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if has_passed and any(refusal.fails for refusal in findings.unclaimed):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Show the attempts that no failure shows, and the ports at which tests found nobody."""
    findings = config.stash[_FINDINGS]
    unclaimed = list(dict.fromkeys(findings.unclaimed))
    if warnings := [refusal.text for refusal in unclaimed if not refusal.fails]:
        terminalreporter.section('seamkit: blocked attempts (on_blocked = "warn")', yellow=True)
        for text in warnings[:_MOST_WARNINGS]:
            terminalreporter.line(text)
        if warnings[_MOST_WARNINGS:]:
            terminalreporter.line(f"... and {len(warnings) - _MOST_WARNINGS} more")
    if failures := [refusal.text for refusal in unclaimed if refusal.fails]:
        terminalreporter.section(
            "seamkit: the run FAILS because of blocked attempts", sep="!", red=True, bold=True
        )
        for text in failures:
            terminalreporter.line(text)
    # Where all went well, a test was only waiting for a server of its own, or making sure that there is none.
    if any(terminalreporter.stats.get(outcome) for outcome in ("failed", "error", "skipped")):
        for hint in findings.hints:
            terminalreporter.line(hint, yellow=True)


def fail_report(report: pytest.TestReport | pytest.CollectReport, texts: list[str]) -> None:
    """Make `report` a failure that shows each of `texts`."""
    if not report.failed:
        report.outcome, report.longrepr = "failed", "\n".join(texts)
        vars(report).pop("wasxfail", None)
    elif unshown := [text for text in texts if text.partition("\n")[0] not in report.longreprtext]:
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("seamkit: blocked", "\n".join(unshown))  # type: ignore[union-attr]
        else:
            report.longrepr = "\n".join([report.longreprtext, *unshown])


def _fail_if_refused(config: pytest.Config, report: pytest.TestReport | pytest.CollectReport) -> None:
    if refusals := config.stash[GUARD].take_refusals():
        config.stash[_FINDINGS].unclaimed += [refusal for refusal in refusals if not refusal.fails]
        if shown := [refusal.text for refusal in refusals if refusal.fails or report.failed]:
            fail_report(report, shown)


def _keep_unclaimed(config: pytest.Config) -> None:
    config.stash[_FINDINGS].unclaimed += config.stash[GUARD].take_refusals()


def _gather_findings(config: pytest.Config) -> None:
    """Add what the workers and the seal have seen."""
    findings, guard, run = config.stash[_FINDINGS], config.stash[GUARD], config.stash[RUN]
    if findings.late_log:
        findings.unclaimed += [Refusal(*line) for line in findings.late_log.take()]
    client = config.stash[SEALING].client
    report, refused, held = client.take_findings() if client else ("", set(), set())
    if report:
        findings.unclaimed.append(Refusal(report, run.project.settings.on_blocked == "fail"))
    findings.hints = list(explain_refusals(refused | guard.refused_ports, held, run, guard.known))


def _after_pytest(config: pytest.Config) -> None:
    findings, guard, sealing = config.stash[_FINDINGS], config.stash[GUARD], config.stash[SEALING]
    if findings.session:
        sealing.exit_status = findings.session.exitstatus
        guard.catch_up()
        if any(refusal.fails for refusal in findings.unclaimed):
            fail_after_exit(sealing)
    elif not config.stash[RUN].is_worker:
        # There is no summary, as when conftest.py could not be imported.
        _keep_unclaimed(config)
        _gather_findings(config)
        _print_each_once([*(refusal.text for refusal in findings.unclaimed), *findings.hints])
    # Otherwise the guard stays on, for `atexit` handlers and threads.
    if not (sealing.is_the_program and findings.session):
        guard.close()
        if findings.late_log:
            findings.late_log.close()


def _report_late(config: pytest.Config, refusal: Refusal) -> None:
    findings = config.stash[_FINDINGS]
    if is_worker(config) and findings.late_log:
        findings.late_log.add(refusal)
        return
    print_to_stderr(refusal.text)
    if refusal.fails:
        findings.unclaimed.append(refusal)
        fail_after_exit(config.stash[SEALING])


def _print_each_once(texts: Iterable[str]) -> None:
    for text in dict.fromkeys(texts):
        print(text, file=sys.stderr)


def _plugin_modules(config: pytest.Config) -> set[str]:
    plugins = config.pluginmanager.get_plugins()
    return {
        plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__ for plugin in plugins
    }


def _announce(config: pytest.Config, step: str) -> None:
    config.stash[GUARD].during = step
    if client := config.stash[SEALING].client:
        client.announce(step)


class BlockedSkips:
    """Fails a test that skips because seamkit blocked it, since that test has tested nothing.

    A skip is blamed on the attempts that were blocked while the test ran, while one of its wider fixtures
    was set up, or while its module was imported. This plugin records those times.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._run_began = self._test_began = wall_time()
        self._collection_ended = math.inf
        self._imports: dict[pytest.Collector, Span] = {}
        self._wide_fixtures: dict[Any, Span] = {}

    @contextmanager
    def collecting(self, collector: pytest.Collector) -> Iterator[None]:
        """Record when a module is collected, which includes its import."""
        began = self._now()
        yield
        if isinstance(collector, pytest.File):
            self._imports[collector] = began, self._now()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        """Record the end of collection. Each later attempt belongs to some test."""
        self._collection_ended = self._now()

    def begin_test(self) -> None:
        """Called before each attempt of a test."""
        self._test_began = wall_time()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """Record when a wide fixture is set up, since later tests may skip for what it found."""
        if fixturedef.scope == "function":
            return (yield)
        began = self._now()
        try:
            return (yield)
        finally:
            self._wide_fixtures[fixturedef] = began, self._now()

    def judge(
        self, node: pytest.Item | pytest.Collector, report: pytest.TestReport | pytest.CollectReport
    ) -> str | None:
        """The error for a report that says skipped, if a blocked attempt came before it."""
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        reason = reason.removeprefix("Skipped: ")
        # The user has asked seamkit to skip for an unavailable service.
        if reason.startswith("INTEGRATION."):
            return None
        spans = [] if node.get_closest_marker("skip") else self._own_spans(node)
        attempts = self._guard.attempts_during(spans) if spans else []
        if not attempts:
            # A conftest.py or a shared module may have probed for it. Only the reason can tie the two.
            earlier = self._guard.attempts_during([(self._run_began, self._collection_ended)])
            attempts = [attempt for attempt in earlier if self._is_about(reason, attempt)]
        return str(skipped_after(attempts, reason)) if attempts else None

    def _own_spans(self, node: pytest.Item | pytest.Collector) -> list[Span]:
        spans = [span for collector, span in self._imports.items() if collector.path == node.path]
        if isinstance(node, pytest.Item):
            # The request also knows those that were asked for with `getfixturevalue`.
            request = getattr(node, "_request", None) or node
            names = set(getattr(request, "fixturenames", ()))
            spans += [
                span
                for fixture, span in self._wide_fixtures.items()
                if fixture.argname in names and node.nodeid.startswith(fixture.baseid)
            ]
            spans.append((self._test_began, math.inf))
        return spans

    def _is_about(self, reason: str, attempt: str) -> bool:
        addresses = re.findall(r"[\w-]+(?:\.[\w-]+)+|(?<=:)\d+", attempt)
        words = "|".join(map(re.escape, [*addresses, *self._guard.known.traits]))
        return bool(re.search(f"{_ABOUT_A_SERVER}|{words}", reason, re.IGNORECASE))

    def _now(self) -> float:
        """The time, after collecting other processes' attempts, which are dated when they are collected."""
        self._guard.catch_up()
        return wall_time()
