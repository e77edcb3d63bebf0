"""Tells coverage.py which test is running, so that the gate can tell integration coverage from the rest."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from seamkit.plugin.state import RUN, facts, is_worker

if TYPE_CHECKING:
    from coverage import Coverage

    from seamkit.gates.measuring import Attribution


#: One entry for each process that measured, and the watched files' digests from before the tests.
MEASURED: pytest.StashKey[list[dict[str, Any]]] = pytest.StashKey()
DIGESTS: pytest.StashKey[dict[str, str]] = pytest.StashKey()
#: Whether this process measures for the gate.
MEASURING: pytest.StashKey[bool] = pytest.StashKey()
_ATTRIBUTION: pytest.StashKey[Attribution] = pytest.StashKey()
_PASSED: pytest.StashKey[bool] = pytest.StashKey()
_OPTION = "--seamkit-coverage"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--seamkit-coverage`."""
    parser.getgroup("seamkit").addoption(
        _OPTION, action="store_true", help="Measure which tests run the seams, for `seamkit gate`."
    )


def start_measuring(config: pytest.Config) -> None:
    """Start measuring before the application is imported, unless something else measures."""
    project = config.stash[RUN].project
    # The option was added after the first parse, so it is still among the unknown arguments.
    given = " ".join(map(str, (*config.invocation_params.args, *config.getini("addopts"))))
    wanted = project.settings.coverage or _OPTION in f"{given} {os.environ.get('PYTEST_ADDOPTS', '')}".split()
    if wanted and not _running_coverage():
        from seamkit.gates import measuring

        config.add_cleanup(measuring.start(project).stop)
    # In an xdist worker, pytest-cov starts later than a service may.
    another_measures = _running_coverage() or getattr(config.known_args_namespace, "cov_source", None)
    if wanted or (another_measures and project.settings.seams):
        from seamkit.gates import measuring

        config.add_cleanup(measuring.watch_migrations(project))


def _running_coverage() -> Coverage | None:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if hasattr(module, "Coverage") else None  # type: ignore[union-attr]


# Innermost, because pytest-cov ends its measurement in a wrapper of this hook.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """Credit the tests while they run, and hand the result to the run report."""
    config = session.config
    project = config.stash[RUN].project
    coverage = _running_coverage()
    rules = project.settings.gate
    if not (coverage and (project.settings.seams or rules.floors or rules.touch_migrated)):
        return (yield)
    from seamkit.gates import measuring

    config.stash[MEASURING] = True
    measuring.follow_greenlets(coverage)
    attribution = config.stash[_ATTRIBUTION] = measuring.Attribution(project, coverage)
    if not is_worker(config):
        config.stash[DIGESTS] = measuring.digests(project)
    try:
        return (yield)
    finally:
        result = attribution.result()
        if is_worker(config):
            config.workeroutput["seamkit_coverage"] = result  # type: ignore[attr-defined]
        else:
            config.stash.setdefault(MEASURED, []).append(result)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Take over what an xdist worker measured."""
    if result := getattr(node, "workeroutput", {}).get("seamkit_coverage"):
        node.config.stash.setdefault(MEASURED, []).append(result)


def begin_attempt(item: pytest.Item) -> None:
    """Credit what runs from now on to this attempt."""
    if attribution := item.config.stash.get(_ATTRIBUTION, None):
        item.stash[_PASSED] = True
        attribution.begin(item.nodeid)


def credit_if_passed(item: pytest.Item, report: pytest.TestReport) -> None:
    """An attempt counts for its services once all three phases have passed."""
    if attribution := item.config.stash.get(_ATTRIBUTION, None):
        passed = item.stash[_PASSED] = item.stash.get(_PASSED, False) and report.passed
        if report.when == "teardown" and passed and (services := facts(item).get("services")):
            attribution.credit(report.nodeid, services)
