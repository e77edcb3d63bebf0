"""The pytest plugin. In a project without `[tool.seamkit]`, this module is all that pytest loads.

Otherwise it calls `activation.py`, which seals the process, makes the `Run` and registers the other modules.
Read `lifecycle.py` first: it has a test's life from top to bottom. `leases.py` has what happens to the
leases during one test, and `worker_leases.py` what a worker remembers between tests. Each of the other
modules is one feature, with its options, state and hooks.
"""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import pytest

from seamkit.core.pyproject import find_table

# Where seamkit is not active: the folders of test modules that no `[tool.seamkit]` governs.
_UNCONFIGURED: pytest.StashKey[set[Path]] = pytest.StashKey()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    try:
        found = find_table(_first_path(early_config)) or find_table(early_config.rootpath.resolve())
        if not found:
            early_config.stash[_UNCONFIGURED] = set()
            return
        with loading_quickly():
            from seamkit.plugin.activation import activate
            from seamkit.plugin.django import start_with_settings
            from seamkit.plugin.exports import export_at_start

            activate(early_config, *found)
        start_with_settings(early_config, export_at_start(early_config))
    except Exception as error:
        from seamkit.core.errors import SeamkitError

        if isinstance(error, SeamkitError):
            raise pytest.UsageError(str(error)) from None
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> None:
    """A sub-project's tests, run from above it, would use whatever their settings name."""
    looked_at = parent.config.stash.get(_UNCONFIGURED, None)
    if looked_at is None or module_path.parent in looked_at:
        return
    if found := find_table(module_path.parent):
        folder = os.path.relpath(found[0], parent.config.invocation_params.dir)
        raise parent.CollectError(
            f"INTEGRATION.NOT_CONFIGURED: {folder}/pyproject.toml has [tool.seamkit], which this run has "
            f"passed over, so its tests would not get their services.\n  Remedy: Run `pytest {folder}`."
        )
    looked_at.add(module_path.parent)


def _first_path(config: pytest.Config) -> Path:
    """The first test path on the command line or in `testpaths`, else the current folder."""
    here = config.invocation_params.dir
    given = config.known_args_namespace.file_or_dir
    usual = config.getini("testpaths") if here == config.rootpath else []
    paths = (here / argument.partition("::")[0] for argument in given or usual)
    return next(filter(os.path.exists, paths), here).resolve()


class _PlainImports:
    """An import hook that keeps pytest from rewriting the asserts of all seamkit's modules."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("seamkit.") else None


@contextmanager
def loading_quickly() -> Iterator[None]:
    """Import seamkit and pydantic with no assert rewriting and no garbage collection."""
    sys.meta_path.insert(0, _PlainImports)
    # What is imported here lives as long as the process: the collector would only walk it again and again.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
