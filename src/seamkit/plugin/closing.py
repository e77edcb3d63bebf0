"""Closes the run when the session ends, and gathers what went wrong on each worker."""

import sys
from pathlib import Path
from typing import Any

import pytest

from seamkit.core.leaks import LEAK_COUNTER, LeakDetected
from seamkit.plugin.state import RUN, fail_session
from seamkit.runtime.run import RunEnding, close_run

TEARDOWN_ERRORS: pytest.StashKey[list[str]] = pytest.StashKey()
#: Whether the process ends with this run, and so does any seal in which its servers hold fixed ports.
IS_LAST_RUN: pytest.StashKey[bool] = pytest.StashKey()
#: By key, the version and provider of each server that was started or bridged, here or on a worker.
SERVER_VERSIONS: pytest.StashKey[dict[str, str]] = pytest.StashKey()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Take over what an xdist worker reported as it ended."""
    if output := getattr(node, "workeroutput", {}).get("seamkit"):
        ending = RunEnding(**output["ending"])
        take_over(node.config, ending)
        node.config.stash[RUN].counters[LEAK_COUNTER] += len(ending.leaks)
        node.config.stash.setdefault(SERVER_VERSIONS, {}).update(output["servers"])


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    config = session.config
    run = config.stash[RUN]
    errors = config.stash.setdefault(TEARDOWN_ERRORS, [])
    versions = config.stash.setdefault(SERVER_VERSIONS, {})
    for key, server in run.servers.items():
        source = f"{server.provider}, warm" if server.keeper else server.provider
        versions[key] = f"{server.version} ({source})" if server.version else ""
    run.workspace.defer_removal(run.project.settings, is_last_run=config.stash[IS_LAST_RUN])
    if not is_needed_later(config):
        errors += close_run(run)
    ending = RunEnding.of(run, errors)
    if hasattr(config, "workeroutput"):
        config.workeroutput["seamkit"] = {"ending": vars(ending), "servers": versions}
    elif ending.is_failure(strict_leaks=run.project.settings.strict_leaks):
        fail_session(session)


def take_over(config: pytest.Config, ending: RunEnding) -> None:
    """Have this process's summary and run report show how another process's part of the run ended."""
    ending.add_to(config.stash[RUN])
    config.stash.setdefault(TEARDOWN_ERRORS, []).extend(ending.errors)


def is_needed_later(config: pytest.Config) -> bool:
    """Whether the project has a `pytest_unconfigure` hook, in which it may still use a server."""
    run = config.stash[RUN]
    has_a_port = any(service.config.local_port for service in run.services.values())
    if not (run.leases and (has_a_port or run.project.settings.reset == "every_test")):
        return False
    hooks = config.hook.pytest_unconfigure.get_hookimpls()
    codes = (getattr(hook.function, "__code__", None) for hook in hooks)
    files = (Path(code.co_filename).resolve() for code in codes if code)
    return any(file.is_relative_to(run.project.root) and "-packages/" not in str(file) for file in files)


def close_at_last(config: pytest.Config) -> None:
    """Close a run that the session's end has left open. The summary has been written by now."""
    run = config.stash[RUN]
    already_shown = len(run.leaks)
    run.close()
    if leaks := run.leaks[already_shown:]:
        if run.project.settings.strict_leaks:
            raise LeakDetected(leaks)
        sys.stderr.write(f"{LeakDetected(leaks)}\n")
