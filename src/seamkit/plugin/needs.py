"""Which services a test needs, and whether it skips or fails when one of them cannot be had."""

import inspect
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn
from weakref import WeakSet

import pytest

from seamkit.core.errors import ConfigError, SeamkitError, ServiceUnavailable
from seamkit.plugin.pytest_internals import fixture_definitions, skip_at
from seamkit.plugin.state import REFUSED, RUN, facts, runs_tests
from seamkit.spi import Service

#: The attribute that marks the function of a lease's own fixture.
LEASE_FIXTURE = "seamkit_lease"
_ALSO_ASKED: pytest.StashKey[tuple[str, ...]] = pytest.StashKey()


def requested_services(item: pytest.Item) -> list[str]:
    """The keys of the services that a test asks for, directly or through other fixtures.

    A lazy process may also be named by the `seamkit` marker.
    A parameter, or a fixture of the project's own, may have a service's name without being its lease.
    """
    services = item.config.stash[RUN].services
    named = [
        name
        for name in getattr(item, "fixturenames", ())
        if name in services
        and any(hasattr(found.func, LEASE_FIXTURE) for found in fixture_definitions(item, name))
    ]
    if lazy := lazy_processes(item.config):
        named += [key for marker in item.iter_markers("seamkit") for key in lazy if key in marker.args]
    return list(dict.fromkeys([*named, *item.stash.get(_ALSO_ASKED, ())]))


def lazy_processes(config: pytest.Config) -> list[str]:
    """The keys of the processes that run only for the tests that ask for them."""
    return [key for key, service in config.stash[RUN].services.items() if is_lazy_process(service)]


def is_lazy_process(service: Service[Any]) -> bool:
    """Whether it is a `process` whose own table says `start = "lazy"`. The top-level key does not count."""
    return service.code == "PROCESS" and service.config.start == "lazy"


def also_ask(item: pytest.Item, keys: Iterable[str]) -> None:
    """Count the test as one that asks for these services, although it names none of their fixtures."""
    item.stash[_ALSO_ASKED] = tuple(keys)


def services_to_prepare(item: pytest.Item) -> list[str]:
    """The keys of the services whose leases are made for a test."""
    run = item.config.stash[RUN]
    if item.stash.get(REFUSED, False):
        return []
    if run.project.settings.reset == "every_test" and not is_unit_test(item):
        return list(run.services)
    return requested_services(item)


def django_alias(service: Service[Any]) -> str | None:
    """The alias in Django's DATABASES that the service stands for."""
    return service.config.django if service.traits.django_engines else None


def is_unit_test(node: pytest.Item | pytest.Collector) -> bool:
    """Whether a test or a collector lies under `unit_paths`."""
    return is_unit_path(node.config, node.path)


def is_unit_path(config: pytest.Config, path: Path) -> bool:
    """Whether a file or folder lies under `unit_paths`."""
    project = config.stash[RUN].project
    return bool(project.settings.unit_paths) and _is_under(path, project.root, project.settings.unit_paths)


@cache
def _is_under(path: Path, root: Path, folders: tuple[str, ...]) -> bool:
    return any(path.resolve().is_relative_to((root / folder).resolve()) for folder in folders)


#: The test that is being set up, called or torn down.
CURRENT_TEST: pytest.StashKey[pytest.Item | None] = pytest.StashKey()
#: The errors that have been shown in full.
_EXPLAINED: pytest.StashKey[WeakSet[SeamkitError]] = pytest.StashKey()
# A stack, because pytest can be run inside pytest.
_configs: list[pytest.Config] = []


def serve_skip_requests(config: pytest.Config) -> None:
    """Have `skip_if_unavailable`, which is given no config, use this one until the session ends."""
    _configs.append(config)
    config.add_cleanup(_configs.pop)  # type: ignore[arg-type]


def skip_if_unavailable(name: str) -> None:
    """Start the service `name`, and skip the calling test or module if it cannot be had.

    It fails instead where `on_unavailable` is "fail", and by default in CI.
    """
    __tracebackhide__ = True
    if not _configs:
        raise ConfigError("INTEGRATION.NOT_CONFIGURED", "this needs pytest, in a project with [tool.seamkit]")
    config = _configs[-1]
    if not runs_tests(config.option):
        return
    try:
        config.stash[RUN].server(name)
        return
    except SeamkitError as error:
        failure = error
    skip_or_fail(config, name, failure, asked_to_skip=True)


def skip_or_fail(config: pytest.Config, key: str, error: SeamkitError, *, asked_to_skip: bool) -> NoReturn:
    """End the current test. Call it outside `except`, or pytest prints the error a second time."""
    __tracebackhide__ = True
    if item := config.stash.get(CURRENT_TEST, None):
        facts(item).setdefault("unavailable", {})[key] = error.code
    settings = config.stash[RUN].project.settings
    may_skip = settings.on_unavailable == "skip" or (asked_to_skip and settings.skips_on_request)
    if isinstance(error, ServiceUnavailable) and may_skip:
        skip_at(item, f"{error.code}: {error.cause}")
    pytest.fail(explain_once(config, error), pytrace=False)


def would_ask_to_skip(item: pytest.Item, key: str) -> bool:
    """Whether the test, a fixture of it or a function that they name calls `skip_if_unavailable(key)`.

    A test is never run without its services, so one that has not got so far is judged by its code.
    """
    mentioned: list[object] = list(item.callspec.params.values()) if hasattr(item, "callspec") else []
    calls_it = False
    for function in _functions_of(item):
        values = _globals_named_by(function)
        mentioned += [*function.__code__.co_consts, *values]
        calls_it |= "skip_if_unavailable" in function.__code__.co_names
        calls_it |= any(value is skip_if_unavailable for value in values)
    return calls_it and any(isinstance(value, str) and value == key for value in mentioned)


def _functions_of(item: pytest.Item) -> set[FunctionType]:
    """The functions of the test and of its fixtures, and those that they name in turn."""
    names = getattr(item, "fixturenames", ())
    pending: list[Any] = [found.func for name in names for found in fixture_definitions(item, name)]
    pending.append(getattr(item, "function", None))
    functions: set[FunctionType] = set()
    while pending:
        candidate = pending.pop()
        function = inspect.unwrap(candidate.__func__ if inspect.ismethod(candidate) else candidate)
        if isinstance(function, FunctionType) and function not in functions:
            functions.add(function)
            if Path(function.__code__.co_filename).is_relative_to(item.config.rootpath):
                pending += [value for value in _globals_named_by(function) if isinstance(value, FunctionType)]
    return functions


def _globals_named_by(function: FunctionType) -> list[object]:
    return [function.__globals__.get(name) for name in function.__code__.co_names]


def explain_once(config: pytest.Config, error: SeamkitError) -> str:
    """The whole error for the first test that it stops, and one line for the thousand after it."""
    explained = config.stash.setdefault(_EXPLAINED, WeakSet())
    if error in explained:
        return f"{error.code}: {error.cause} (explained at its first test)"
    explained.add(error)
    return str(error)
