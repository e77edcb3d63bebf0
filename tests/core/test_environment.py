import os
import random
import signal
import subprocess
import sys
import threading

import pytest

from seamkit import (
    ConfigError,
    Context,
    SeamkitError,
    ServiceFixture,
    TeardownError,
    TestEnvironment,
    eventually,
)
from seamkit.core.tasks import in_background
from support.fixtures import Scripted, names, raising


def test_layers_start_in_order_and_stop_in_reverse():
    journal = []
    fixtures = [
        Scripted("app", journal, ["queue"]),
        Scripted("queue", journal, ["db"]),
        Scripted("db", journal),
    ]
    with TestEnvironment(fixtures) as environment:
        assert names(journal, "start") == ["db", "queue", "app"]
    assert names(journal, "stop") == ["app", "queue", "db"]
    kinds = [event.kind for event in environment.events if event.fixture == "db"]
    assert kinds == ["starting", "started", "healthy", "stopping", "stopped"]


def test_a_layer_starts_and_stops_in_parallel():
    journal, meeting = [], threading.Barrier(3, timeout=30)
    with TestEnvironment(
        Scripted(name, journal, on_start=meeting.wait, on_stop=meeting.wait) for name in "abc"
    ):
        pass
    assert sorted(names(journal, "stopped")) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("graph", "code", "text"),
    [
        ([("a", ["b"]), ("b", ["a"])], "DEPENDENCY_CYCLE", "a -> b -> a"),
        ([("a", ["a"])], "DEPENDENCY_CYCLE", "a -> a"),
        ([("a", ["ghost"])], "UNKNOWN_DEPENDENCY", "a depends on 'ghost'"),
        ([("a", []), ("a", [])], "DUPLICATE_FIXTURE", "'a'"),
    ],
)
def test_a_bad_graph_is_a_named_error(graph, code, text):
    with pytest.raises(ConfigError, match=text) as raised:
        TestEnvironment(Scripted(name, [], needs) for name, needs in graph)
    assert raised.value.code == f"INTEGRATION.{code}"


def test_nothing_starts_or_stops_twice():
    journal = []
    environment = TestEnvironment([Scripted("db", journal)])
    callers = [threading.Thread(target=environment.start) for _ in range(8)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    environment.stop()
    environment.stop()
    assert (names(journal, "start"), names(journal, "stop")) == (["db"], ["db"])


def test_a_failed_start_stops_only_what_started_and_keeps_its_own_error():
    journal = []
    fixtures = [
        Scripted("db", journal, on_stop=raising(OSError("stuck"))),
        Scripted("my-queue", journal, ["db"], on_start=raising(OSError("no disk"))),
        Scripted("app", journal, ["my-queue"]),
    ]
    with pytest.raises(SeamkitError, match="no disk") as raised:
        TestEnvironment(fixtures).start()
    assert raised.value.code == "INTEGRATION.MY_QUEUE.START_FAILED"
    assert "stuck" in raised.value.__notes__[0]
    assert (names(journal, "start"), names(journal, "stop")) == (["db", "my-queue"], ["db"])


def test_a_failure_is_raised_while_another_start_is_still_under_way():
    journal, release = [], threading.Event()
    slow = Scripted("app", journal, on_start=release.wait)
    environment = TestEnvironment([slow, Scripted("db", journal, on_start=raising(OSError("no disk")))])
    with pytest.raises(SeamkitError, match="no disk"):
        environment.ensure("app", "db")
    assert names(journal, "started") == []
    release.set()
    environment.stop()


def test_ensure_starts_only_what_is_needed_and_a_failure_leaves_the_rest_running():
    class Exporting(Scripted):
        def env(self):
            return {"DB_URL": "db://"}

    journal = []
    broken = Scripted("broken", journal, on_start=raising(OSError()))
    environment = TestEnvironment([Exporting("db", journal), Scripted("app", journal, ["db"]), broken])
    assert environment.env() == {}
    environment.ensure("app")
    assert names(journal, "start") == ["db", "app"]
    with pytest.raises(SeamkitError):
        environment.ensure("broken")
    assert (environment.env(), names(journal, "stop")) == ({"DB_URL": "db://"}, [])
    environment.stop()


def test_failed_stops_are_aggregated_and_end_no_others():
    journal = []
    environment = TestEnvironment(
        [
            Scripted("a", journal),
            Scripted("b", journal, ["a"], on_stop=raising(OSError("first"))),
            Scripted("c", journal, ["b"], on_stop=raising(ValueError("second"))),
        ]
    )
    environment.start()
    with pytest.raises(TeardownError) as raised:
        environment.stop()
    assert [error.code for error in raised.value.errors] == [
        "INTEGRATION.C.STOP_FAILED",
        "INTEGRATION.B.STOP_FAILED",
    ]
    assert names(journal, "stop") == ["c", "b", "a"]


def test_a_start_or_stop_that_hangs_does_not_hold_up_the_teardown():
    journal, release = [], threading.Event()
    fixtures = [
        Scripted("slow", journal, on_stop=release.wait),
        Scripted("stuck", journal, on_start=release.wait),
    ]
    environment = TestEnvironment(fixtures, stop_timeout=0.05, survey=False)
    environment.ensure("slow")
    caller = in_background("caller", lambda: environment.ensure("stuck"))
    eventually(lambda: ("start", "stuck") in journal)
    with pytest.raises(TeardownError, match=r"(?s)stuck did not stop.*never returned.*slow did not stop"):
        environment.stop()
    release.set()
    assert caller.exception(30).code == "INTEGRATION.CANCELLED"


def test_the_context_reaches_only_fixtures_that_opt_in_and_teardown_gets_a_fresh_signal():
    cancel, rng = threading.Event(), random.Random(1)
    opted, plain = Scripted("opted", [], accepts_context=True), Scripted("plain", [])
    with TestEnvironment([opted, plain], clock=lambda: 7.0, rng=rng, cancel=cancel):
        cancel.set()
    assert (opted.start_ctx.clock(), opted.start_ctx.rng, opted.start_ctx.cancel) == (7.0, rng, cancel)
    assert opted.start_ctx.remaining() == 120
    assert plain.start_ctx.rng is not rng
    assert not plain.start_ctx.cancel.is_set()
    assert not opted.stop_ctx.cancel.is_set()
    assert Context(deadline=0).remaining() == 0


def test_ctrl_c_does_not_cut_the_teardown_short():
    journal, interrupted = [], threading.Event()

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def press_ctrl_c():
        main = threading.main_thread().ident
        eventually(lambda: sys._current_frames()[main].f_back.f_code.co_name == "result", timeout=30)
        os.kill(os.getpid(), signal.SIGINT)
        interrupted.wait(30)

    environment = TestEnvironment(
        [Scripted("db", journal), Scripted("app", journal, ["db"], on_stop=press_ctrl_c)]
    )
    environment.start()
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            environment.stop()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert names(journal, "stopped") == ["app", "db"]


def test_the_core_needs_only_the_standard_library():
    script = """
import importlib, pkgutil, sys
before = set(sys.modules)
import seamkit.core
for module in pkgutil.iter_modules(seamkit.core.__path__):
    importlib.import_module(f"seamkit.core.{module.name}")
from seamkit import ServiceFixture, TestEnvironment
standard = {*sys.stdlib_module_names, "_missing_stdlib_info"}  # Python 3.15 has it, but does not list it
print(sorted({name.split(".")[0] for name in set(sys.modules) - before} - standard))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['seamkit']"


def test_a_fixture_can_be_added_later_and_a_missing_module_is_not_waited_for():
    class Driverless(ServiceFixture):
        def start(self, ctx):
            pass

        def stop(self, ctx):
            pass

        def is_healthy(self):
            import a_driver_that_is_not_installed  # noqa: F401

    environment = TestEnvironment([])
    environment.add(Driverless("db", None))
    with pytest.raises(ConfigError, match=r"MISSING_EXTRA.*a_driver_that_is_not_installed"):
        environment.start()
