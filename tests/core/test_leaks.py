import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from seamkit import LeakDetected, LeakWarning, TeardownError, TestEnvironment
from seamkit.core.leaks import LEAK_COUNTER, LeakWatch, child_processes
from support.fixtures import Scripted, raising


def open_thread(stack):
    done = threading.Event()
    thread = threading.Thread(target=done.wait, name="poller")
    thread.start()
    stack.callback(thread.join)
    stack.callback(done.set)


def open_connection(stack):
    stack.enter_context(socket.socket())


def open_process(stack):
    stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))


RESOURCES = [
    (open_thread, "thread poller"),
    (open_connection, "connection"),
    pytest.param(
        open_process, "process", marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
    ),
]


@pytest.mark.parametrize(("acquire", "named"), RESOURCES)
def test_a_leak_is_a_warning_and_a_count(acquire, named):
    with ExitStack() as stack:
        environment = TestEnvironment([Scripted("db", [], on_start=lambda: acquire(stack))])
        with pytest.warns(LeakWarning, match=f"(?s)INTEGRATION.LEAK_DETECTED.*{named}"), environment:
            pass
    assert environment.counters[LEAK_COUNTER] == 1


@pytest.mark.parametrize(("acquire", "named"), RESOURCES)
def test_what_is_released_or_is_not_the_fixtures_is_no_leak(acquire, named):
    with ExitStack() as own, ExitStack() as others:
        fixture = Scripted("db", [], on_start=lambda: acquire(own), on_stop=own.close)
        with TestEnvironment([fixture], strict=True) as environment:
            acquire(others)
    assert environment.leaks == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_only_the_excused_child_is_no_leak():
    watch = LeakWatch()
    with ExitStack() as stack:
        with watch.watching():
            excused, other = (
                stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(2)
            )
        watch.excuse([excused.pid])
        assert watch.survivors() == [f"process {other.pid}"]


def test_a_child_that_exited_is_no_leak():
    children = []

    def start():
        children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

    with TestEnvironment(
        [Scripted("db", [], on_start=start, on_stop=lambda: children[0].stdin.close())]
    ) as environment:
        pass
    assert (environment.leaks, children[0].wait()) == ([], 0)


class Forgetful(Scripted):
    def leftovers(self):
        return ["container 1f2e", "network a7"]


def test_strict_mode_fails():
    with pytest.raises(LeakDetected) as raised, TestEnvironment([Forgetful("db", [])], strict=True):
        pass
    assert raised.value.leaks == ("db: container 1f2e", "db: network a7")


def test_a_leak_does_not_hide_a_failed_stop():
    fixtures = [Forgetful("db", []), Scripted("app", [], on_stop=raising(OSError()))]
    with pytest.raises(TeardownError) as raised, TestEnvironment(fixtures, strict=True):
        pass
    assert [error.code for error in raised.value.errors] == [
        "INTEGRATION.APP.STOP_FAILED",
        "INTEGRATION.LEAK_DETECTED",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_child_is_seen_from_the_moment_that_it_starts():
    for _ in range(50):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert f"process {child.pid}" in set(child_processes())
