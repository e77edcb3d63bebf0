"""Switches seamkit on, in a configured project, before any conftest.py is imported."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from seamkit.config.project import Project
from seamkit.plugin import (
    budgets,
    closing,
    coverage,
    django,
    egress,
    evidence,
    fixtures,
    flakes,
    lifecycle,
    live,
    needs,
    run_report,
    sealing,
    summary,
    sweep,
    unit_tests,
    usage,
    wide_fixtures,
    workers,
)
from seamkit.plugin.state import REBUILD_OPTION, RUN, WORKER_VARIABLE, runs_tests
from seamkit.plugin.worker_leases import WORKER_LEASES, WorkerLeases
from seamkit.runtime.run import Run

#: The modules that have pytest hooks. pytest calls a hook of the last one first.
_PLUGINS = (
    closing,  # Its `trylast` hook closes the run before any other at the session's end.
    lifecycle,
    sealing,
    egress,
    live,
    workers,
    budgets,
    fixtures,
    wide_fixtures,
    sweep,
    django,
    flakes,
    evidence,
    coverage,
    run_report,
    summary,
)


def activate(config: pytest.Config, root: Path, table: Mapping[str, Any]) -> None:
    """Set the run up. The command line is only partly parsed by now."""
    # pytest does not know the option yet, and an eager start needs it now.
    if REBUILD_OPTION in _arguments(config):
        table = {**table, "rebuild_templates": True}
    project = Project.from_table(root, table)
    sealing.enter_seal(config, project)  # It forks, so it comes before seamkit has any thread.
    # Popped, so that a pytest which a test starts does not take itself for a worker.
    is_worker = os.environ.pop(WORKER_VARIABLE, None) is not None
    run = config.stash[RUN] = Run(project, is_worker=is_worker, terminal=_terminal(config))
    config.add_cleanup(partial(closing.close_at_last, config))
    config.stash[WORKER_LEASES] = WorkerLeases(run)
    needs.serve_skip_requests(config)
    for module in _PLUGINS:
        config.pluginmanager.register(module, module.__name__)

    egress.start_guard(config)  # It must hear of every server.
    options = config.known_args_namespace
    is_controller = getattr(options, "numprocesses", None) and not is_worker  # It runs no test.
    if run.serves_every_test and runs_tests(options) and not is_controller:
        run.prefetch(run.services)  # They start while Django and the project are imported.

    # These must be in place before the first lease, and before any of the project's code is imported.
    unit_tests.enforce_unit_paths(config)
    budgets.start_suite_clock(config)
    django.lease_aliases(config)
    coverage.start_measuring(config)
    usage.watch_usage(config)


def _arguments(config: pytest.Config) -> list[object]:
    from_variable = os.environ.get("PYTEST_ADDOPTS", "").split()
    return [*config.getini("addopts"), *from_variable, *config.invocation_params.args]


def _terminal(config: pytest.Config) -> int:
    """The real standard error, which pytest has already begun to capture."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        descriptor = os.dup(2)
    config.add_cleanup(partial(os.close, descriptor))
    return descriptor
