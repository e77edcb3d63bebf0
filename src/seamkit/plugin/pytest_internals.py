"""All that seamkit needs of pytest and cannot get the public way."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol


def run_once(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    """Set the test up, call it and tear it down, without logging its reports."""
    return runtestprotocol(item, nextitem=nextitem, log=False)


def skip_at(item: pytest.Item | None, reason: str) -> NoReturn:
    """Skip, with the test as the place. `pytest.skip` in a hook would name a line of pytest's own."""
    __tracebackhide__ = True
    has_line = item is not None and item.reportinfo()[1] is not None
    raise pytest.skip.Exception(reason, allow_module_level=True, _use_item_location=has_line)


def forget_attempt(item: pytest.Item) -> None:
    """pytest keeps one instance of a test's class, with whatever the failed attempt stored on it."""
    item._report_sections.clear()
    if vars(item).pop("_instance", None) is not None:
        item._obj = None  # type: ignore[attr-defined]


def fixture_definitions(item: pytest.Item, name: str) -> Iterator[Any]:
    """What runs when the test asks for `name`: the nearest definition, and those that it wraps."""
    info = getattr(item, "_fixtureinfo", None)
    if info is None:
        return
    place: Any = item if pytest.version_tuple >= (8, 1) else item.nodeid
    visible = info.name2fixturedefs.get(name) or item.session._fixturemanager.getfixturedefs(name, place)
    for definition in reversed(visible or ()):
        yield definition
        if name not in definition.argnames:
            return


def set_up_first(item: pytest.Item, names: list[str]) -> None:
    """Have the test ask for these fixtures, before those that it names itself."""
    if names and isinstance(item, pytest.Function):
        # A new list, because the cases of a parametrised test share the old one.
        item.fixturenames = list(dict.fromkeys([*names, *item.fixturenames]))


def tear_down(definition: Any, request: pytest.FixtureRequest) -> None:
    """End a fixture now, and those that name it. pytest sets it up again when it is next asked for."""
    __tracebackhide__ = True
    definition.finish(request)


def abandon_set_up(definition: Any) -> None:
    """After a hook has kept a fixture from starting: let pytest start it afresh for the next test."""
    definition._finalizers.clear()


def watch_fixture_requests(
    patch: pytest.MonkeyPatch, seen: Callable[[pytest.FixtureRequest, str], None]
) -> None:
    """Show `seen` each name given to `request.getfixturevalue`. pytest has no hook for one that is cached."""
    original = pytest.FixtureRequest.getfixturevalue

    @wraps(original)
    def getfixturevalue(request: pytest.FixtureRequest, argname: str) -> Any:
        __tracebackhide__ = True
        value = original(request, argname)
        seen(request, argname)
        return value

    patch.setattr(pytest.FixtureRequest, "getfixturevalue", getfixturevalue)
