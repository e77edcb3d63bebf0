"""What the plugin's modules share: the run, and the facts about a test that travel with its reports."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from seamkit.runtime.run import Run

WORKER_VARIABLE = "SEAMKIT_XDIST_WORKER"
REBUILD_OPTION = "--seamkit-rebuild"
RUN: pytest.StashKey[Run] = pytest.StashKey()
#: Set on a test that will fail at set-up whatever happens, so that nothing is started for it.
REFUSED: pytest.StashKey[bool] = pytest.StashKey()
_FACTS: pytest.StashKey[dict[str, Any]] = pytest.StashKey()
_RUNS_NO_TEST = (
    "collectonly",
    "help",
    "version",
    "markers",
    "showfixtures",
    "show_fixtures_per_test",
    "setupplan",
)


def runs_tests(options: object) -> bool:
    """False where the command line only lists, explains or plans."""
    return not any(getattr(options, name, False) for name in _RUNS_NO_TEST)


def is_worker(config: pytest.Config) -> bool:
    """Whether this is an xdist worker. Before conftest is imported, only `Run.is_worker` knows."""
    return hasattr(config, "workerinput")


def fail_session(session: pytest.Session) -> None:
    """Make pytest exit with a failure, although every test has passed."""
    if session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def facts(item: pytest.Item) -> dict[str, Any]:
    """JSON values about a test that travel with its reports, also from an xdist worker.

    seamkit sets `services` (the keys it used), `unavailable` (key to error code), `inconclusive`
    (True) and `evidence` (a folder, relative to the project's root). Each attempt starts empty.
    """
    return item.stash.setdefault(_FACTS, {})


def forget_facts(item: pytest.Item) -> None:
    """Empty `facts(item)`."""
    if _FACTS in item.stash:
        del item.stash[_FACTS]


def attach_facts(item: pytest.Item, report: pytest.TestReport) -> None:
    """Copy `facts(item)` onto a report, where `facts_of` finds them."""
    known = facts(item)
    if known:
        snapshot = _shared_facts(*known["services"]) if known.keys() == {"services"} else dict(known)
        report.seamkit = snapshot  # type: ignore[attr-defined]


@cache
def _shared_facts(*services: str) -> dict[str, Any]:
    """pytest keeps every report to the end of the run, so reports with the same facts share one table."""
    return {"services": list(services)}


def facts_of(report: pytest.TestReport) -> dict[str, Any]:
    """`facts(item)` as they stood when `report` was made. Not to be changed."""
    return getattr(report, "seamkit", {})
