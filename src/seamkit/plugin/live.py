"""`live` and `paid` tests may reach the outside, and run only when `-m` asks for them."""

import os
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import partial

import pytest

from seamkit.core.errors import ConfigError
from seamkit.egress.endpoints import bypass_proxies_for
from seamkit.network import ipc, routes
from seamkit.plugin.egress import GUARD
from seamkit.plugin.sealing import OUTSIDE_MARKERS, SEALING, asked_for

#: Present while the door to outside hosts is open. Closing the stack shuts the door.
_OPEN: pytest.StashKey[ExitStack] = pytest.StashKey()
_WHY_SHUT: pytest.StashKey[str] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    """Register the markers."""
    for name, meaning in OUTSIDE_MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.add_cleanup(partial(_shut_door, config))


# A wrapper, so that it sees the markers that other hooks add.
@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Deselect the `live` and `paid` tests that `-m` does not ask for."""
    yield
    asked = asked_for(config.getoption("markexpr"))
    if unwanted := [item for item in items if _outside_markers(item) - asked]:
        config.hook.pytest_deselected(items=unwanted)
        gone = set(unwanted)
        items[:] = [item for item in items if item not in gone]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, object, object]:
    """Open the door during a `live` test, and keep it open if the next, which may share a client, is one."""
    if _outside_markers(item) and _OPEN not in item.config.stash:
        _open_door(item.config)
    try:
        return (yield)
    finally:
        if not (nextitem and _outside_markers(nextitem)):
            _shut_door(item.config)


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fail a `live` test where the seal has no way out."""
    if _OPEN in item.config.stash and (why := item.config.stash.get(_WHY_SHUT, "")):
        error = ConfigError(
            "INTEGRATION.LIVE_TEST_SEALED",
            f"a `live` or `paid` test cannot reach the outside from this seal: {why}",
            remedy="Run these tests by themselves, with SEAMKIT_EGRESS=guard and no --sealed or --runner.",
        )
        pytest.fail(str(error), pytrace=False)


def _open_door(config: pytest.Config) -> None:
    undo = config.stash[_OPEN] = ExitStack()
    patch = undo.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(config.stash[GUARD], "is_live_test", True)
    undo.enter_context(routes.suspended())
    if config.stash[SEALING].client:
        try:
            door = undo.enter_context(closing(ipc.SealRequest("live")))
        except OSError as error:
            config.stash[_WHY_SHUT] = str(error)
            return
        # The seal has removed these, and the machine may have no other way to the outside.
        for name in door.answer.keys() - os.environ.keys():
            patch.setenv(name, door.answer[name])
        bypass_proxies_for(["localhost", "127.0.0.1"])
    elif ipc.in_runner():
        config.stash[_WHY_SHUT] = "the runner could make no namespace, which its doors need"


def _shut_door(config: pytest.Config) -> None:
    if _OPEN in config.stash:
        config.stash[_OPEN].close()
        del config.stash[_OPEN]


def _outside_markers(item: pytest.Item) -> set[str]:
    return {marker.name for marker in item.iter_markers() if marker.name in OUTSIDE_MARKERS}
