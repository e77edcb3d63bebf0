"""Puts the leases' exports into `os.environ`, keeps them there, and takes them out when the session ends."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from seamkit.config.env_files import LOADERS, child_env_overrides
from seamkit.core.errors import SeamkitError, ServiceUnavailable
from seamkit.core.schedule import closure
from seamkit.plugin.egress import GUARD
from seamkit.plugin.needs import django_alias, is_lazy_process, is_unit_path
from seamkit.plugin.state import RUN, runs_tests
from seamkit.runtime.run import Run
from seamkit.spi import Service
from seamkit.spi.exports import render_exports

NOT_STARTED = "seamkit-has-not-started-this-service"
_EXPORTS: pytest.StashKey["_Exports"] = pytest.StashKey()
# A value that these modules assign is what the test asked for, and is never replaced.
_PATCHERS = ("_pytest.monkeypatch", "unittest.mock", __name__)


def export(config: pytest.Config, variables: Mapping[str, str]) -> None:
    """Set these until the session ends, also against the env files that a test's children load."""
    exports = config.stash[_EXPORTS]
    exports.set(variables)
    exports.protect_children()


def export_at_start(config: pytest.Config) -> list[str]:
    """Before any conftest.py is imported: start what must be there by then, and give the rest dead ends.

    Return the keys of those that are left to `django.py`, because their template needs Django's settings.
    """
    run = config.stash[RUN]
    exports = config.stash[_EXPORTS] = _Exports(config)
    first: list[str] = []
    if runs_tests(config.known_args_namespace):
        exports.development.refuse_partial_exports()
        if not selects_only_unit_tests(config):
            # Code that has a port written into it may connect at import.
            first = [key for key, service in run.services.items() if _starts_first(service)]
    for_django = {key for key, service in run.services.items() if django_alias(service)}
    waiting = [key for key in first if for_django & closure(run.graph, [key])]
    run.prefetch(for_django.intersection(waiting))
    _start(run, [key for key in first if key not in waiting])
    for key, service in run.services.items():
        if key in run.leases:
            exports.set(run.leases[key].env)
        elif _is_eager(service) or django_alias(service):
            exports.set_dead_ends(service)
    return waiting


def start_and_export(config: pytest.Config, keys: list[str]) -> None:
    """Make these leases before the first test, and put their exports in the place of the dead ends."""
    run = config.stash[RUN]
    _start(run, keys)
    for lease in run.leases.values():
        config.stash[_EXPORTS].set(lease.env)


class _Exports:
    """The exported variables of this process."""

    def __init__(self, config: pytest.Config) -> None:
        services = config.stash[RUN].services.values()
        self._services = {name: service for service in services for name in service.config.export}
        self._current: dict[str, str] = {}
        self._patch = pytest.MonkeyPatch()
        config.add_cleanup(self._patch.undo)
        # An application that read the developer's value at import would run its tests on real data.
        self.development = config.stash[GUARD].development
        self.development.on_name = self._reserve
        if self._services:
            self.development.read_all()
            config.add_cleanup(self.development.watch_files())
            self._ignore_env_file_loaders()
            config.pluginmanager.register(self, __name__)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Protect the children of tests that take no lease. Any sooner, xdist's workers would inherit it."""
        if isinstance(collector, pytest.Session):
            self.protect_children()

    def set(self, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            if name not in self._current:
                self._patch.setenv(name, value)
            self._current[name] = os.environ[name] = value

    def set_dead_ends(self, service: Service[Any]) -> None:
        self.development.has_dead_ends |= bool(service.config.export)
        self.set(_dead_ends(service))

    def protect_children(self) -> None:
        if self.development.is_contested:
            self.set(
                child_env_overrides(
                    {name: value for name, value in self._current.items() if name in self._services}
                )
            )

    def _reserve(self, name: str) -> None:
        """Give a variable that an env file has a dead end, unless its service has started."""
        if name not in self._current:
            self.set_dead_ends(self._services[name])

    def _ignore_env_file_loaders(self) -> None:
        """Keep `load_dotenv(override=True)` and its like from putting a development address back."""
        assign = type(os.environ).__setitem__

        def assign_unless_development(environment: Any, name: str, value: str) -> None:
            if name in self._services:
                writer = _writing_module()
                if writer.partition(".")[0] in LOADERS:
                    self.development.learn({name: value}, writer)
                if writer not in _PATCHERS and self.development.knows(name, value):
                    value = self._current[name]
            assign(environment, name, value)

        self._patch.setattr(type(os.environ), "__setitem__", assign_unless_development)


def _writing_module() -> str:
    frame = sys._getframe(2)
    # `update` and `setdefault` are the standard library's.
    while frame.f_back and frame.f_globals.get("__name__") in ("collections.abc", "_collections_abc", "os"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _is_eager(service: Service[Any]) -> bool:
    if is_lazy_process(service):  # Its lease has an address for the exports, and starts no program.
        return service.project.settings.start == "eager" and bool(service.config.export)
    return (service.config.start or service.project.settings.start) == "eager"


def _starts_first(service: Service[Any]) -> bool:
    # Django's template is best built once its settings are known, and it needs no export.
    can_wait = django_alias(service) and "{" not in "".join(service.config.export.values())
    return bool(service.config.local_port or (_is_eager(service) and not can_wait))


def selects_only_unit_tests(config: pytest.Config) -> bool:
    """Whether every path on the command line lies under `unit_paths`."""
    arguments = config.known_args_namespace.file_or_dir
    paths = [Path(config.invocation_params.dir, argument.partition("::")[0]) for argument in arguments]
    return bool(paths) and all(is_unit_path(config, path) for path in paths)


def _start(run: Run, keys: list[str]) -> None:
    """Make these leases now. A failure is raised or noted, since later it is only a refused connection."""
    run.make_leases(keys)
    for key in keys:
        try:
            run.lease(key)
        except SeamkitError as error:
            # xdist would take a worker that stops here for a crashed one.
            may_go_on = isinstance(error, ServiceUnavailable) or run.is_worker
            # Code with the port written into it would find whoever else listens there.
            if not may_go_on or run.services[key].config.local_port:
                raise
            run.notice(f"seamkit: the exports of {key} lead nowhere. {error.code}: {error.cause}")


def _dead_ends(service: Service[Any]) -> dict[str, str]:
    """Exports of the right shape that lead nowhere: importing the application works, connecting does not."""
    if not service.config.export:
        return {}
    url = "http://127.0.0.1:1"
    with suppress(Exception):  # A third party's type may know its variables only once it has started.
        url = service.variables("127.0.0.1", 1, "0" * 32)["URL"] or url
    fields = {name: _Placeholder("1" if name == "db" else NOT_STARTED) for name in service.export_fields}
    lease = SimpleNamespace(**{**fields, "url": url, "host": "127.0.0.1", "port": 1})
    return render_exports(service.config.export, lease)


class _Placeholder(str):
    """Also stands for a table, as in `{topics[orders]}`."""

    def __getitem__(self, _: object) -> str:
        return self
