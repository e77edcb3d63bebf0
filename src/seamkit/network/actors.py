"""The threads and coroutines that `race_sweep` runs, and how it tells that none of them is at work.

An actor that waits inside the process, as for a mutex, is "stalled", and another gets the turn. When the
stalled actor wakes, it stops at once until it is given the turn again. So only one actor runs at a time.
"""

import asyncio
import ctypes
import inspect
import signal
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from types import FrameType, coroutine
from typing import Any

import psutil

from seamkit.core.clock import monotonic

_WORKING = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
#: The CPU seconds between two looks that count as work. A timer's thread uses less.
_LEAST_WORK = 0.0005
#: Listing the children reads every process of the machine, so it is done only this often.
_CHILDREN_KEPT = 0.1
#: Ends a task that blocks its loop. A process ignores this signal unless it has a handler.
_INTERRUPT = signal.SIGURG


class Actor(ABC):
    """One of the functions that race. `number` counts from 0."""

    def __init__(self, number: int, function: Callable[[], Any]) -> None:
        self.number = number
        name = getattr(getattr(function, "func", function), "__name__", "")
        self.name = f"actor {number + 1}" + (f" ({name})" if name.isidentifier() else "")
        self.result: Any = None
        self.error: BaseException | None = None
        self.has_started = self.has_ended = self.is_stalled = False
        #: Whether it was stalled, and now waits only for its turn.
        self.has_woken = False
        self._function = function

    @abstractmethod
    def start(self, on_end: Callable[[], None]) -> None:
        """Begin to run the function. `on_end` is called once `has_ended` is set."""

    @abstractmethod
    def resume(self) -> None:
        """End the stall, and let the actor go on if it has woken."""

    @abstractmethod
    def abandon(self) -> None:
        """End the actor, as far as Python can, without waiting for it."""

    @abstractmethod
    def frames(self) -> list[FrameType]:
        """The actor's stack, outermost first."""

    def stack(self) -> traceback.StackSummary:
        """Where the user's code is now."""
        frames = [frame for frame in self.frames() if frame.f_globals.get("__name__") != __name__]
        return traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in frames)

    def is_asleep(self) -> bool:
        """Whether it is in a `sleep`, which will end without another actor's help."""
        return any(place.name == "sleep" or "sleep(" in (place.line or "") for place in self.stack()[-1:])

    def is_in_debugger(self) -> bool:
        """Whether it has stopped at a breakpoint."""
        return any(frame.f_globals.get("__name__") == "bdb" for frame in self.frames())


class ThreadActor(Actor):
    """Runs a function on a thread of its own."""

    def start(self, on_end: Callable[[], None]) -> None:
        """Start the thread."""
        self._turn = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, args=[on_end], name=self.name, daemon=True)
        self._thread.start()

    def resume(self) -> None:
        """Release the thread from `_stop_if_stalled`."""
        self.is_stalled = self.has_woken = False
        self._turn.release()

    def abandon(self) -> None:
        """Raise `SystemExit` in the thread, at the next Python code that it runs."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        self.resume()

    def frames(self) -> list[FrameType]:
        """The thread's frames, without those that started it."""
        innermost = sys._current_frames().get(self._thread.ident or 0)
        frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
        return frames[::-1][3:]

    def _run(self, on_end: Callable[[], None]) -> None:
        __tracebackhide__ = True
        try:
            sys.setprofile(self._stop_if_stalled)
            self.result = self._function()
            if inspect.iscoroutine(self.result):
                self.result.close()
                raise TypeError(f"{self.name} is a coroutine function: use `await race.run_async(...)`")
        except BaseException as error:
            self.error = error
        finally:
            sys.setprofile(None)
            # Django opens connections for each thread, and closes them only after a web request.
            if django_db := sys.modules.get("django.db"):
                with suppress(Exception):
                    django_db.connections.close_all()
            self.has_ended = True
            on_end()

    def _stop_if_stalled(self, frame: FrameType, event: str, argument: object) -> None:
        """Python calls this at each call and return in the thread, and so right after a wait has ended."""
        while self.is_stalled:
            self.has_woken = True
            self._turn.acquire()


class TaskActor(Actor):
    """Runs a coroutine function as a task of the caller's event loop, to which pools may be bound."""

    def __init__(self, number: int, function: Callable[[], Any]) -> None:
        super().__init__(number, function)
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._turn = asyncio.Semaphore(0)
        self._awaited: Any = None
        self._loop_thread = threading.current_thread()
        self._running_task: asyncio.Task[Any] | None = None
        self.is_abandoned = False

    def start(self, on_end: Callable[[], None]) -> None:
        """Start the task."""
        self._task = self._context.run(asyncio.run_coroutine_threadsafe, self._run(on_end), self._loop)

    def resume(self) -> None:
        """Release the task from `_stopping_if_stalled`."""
        self.is_stalled = self.has_woken = False
        self._loop.call_soon_threadsafe(self._turn.release)

    def abandon(self) -> None:
        """Cancel the task. One that blocks the loop cannot notice that, so it is interrupted too."""
        self.is_stalled, self.is_abandoned = False, True
        self._task.cancel()
        if self.holds_the_loop() and self._loop_thread is threading.main_thread():
            signal.pthread_kill(self._loop_thread.ident or 0, _INTERRUPT)

    def holds_the_loop(self) -> bool:
        """Whether the loop is inside this task just now."""
        return self._running_task is not None and asyncio.current_task(self._loop) is self._running_task

    def frames(self) -> list[FrameType]:
        """The frames of the coroutines that await one another."""
        frames, awaited = [], self._awaited
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = awaited.cr_await
        return frames

    async def _run(self, on_end: Callable[[], None]) -> None:
        __tracebackhide__ = True
        self._running_task = asyncio.current_task()
        try:
            self._awaited = self._function()
            if not inspect.isawaitable(self._awaited):
                raise TypeError(f"{self.name} is no coroutine function: use `race.run(...)`")
            self.result = await self._stopping_if_stalled(self._awaited.__await__())
        except BaseException as error:
            self.error = error
        finally:
            self.has_ended = True
            on_end()

    @coroutine
    def _stopping_if_stalled(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await `steps`, and each time that the loop wakes them, first wait for the actor's turn."""
        __tracebackhide__ = True
        thrown: BaseException | None = None
        while True:
            try:
                future = steps.throw(thrown) if thrown else next(steps)
            except StopIteration as end:
                return end.value
            try:
                yield future
                while self.is_stalled:
                    self.has_woken = True
                    yield from self._turn.acquire().__await__()
                thrown = None
            except BaseException as error:
                thrown = error


@contextmanager
def interrupting_abandoned(actors: Sequence[Actor]) -> Iterator[None]:
    """Let `TaskActor.abandon` end a task that blocks the loop. Only the main thread can get a signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        for actor in actors:
            if isinstance(actor, TaskActor) and actor.is_abandoned and actor.holds_the_loop():
                raise asyncio.CancelledError

    earlier = signal.signal(_INTERRUPT, interrupt)
    try:
        yield
    finally:
        signal.signal(_INTERRUPT, earlier or signal.SIG_DFL)


class Workload:
    """Tells whether this process or one of its descendants is computing, or is in line for a CPU.

    Time during which they are does not count as a wait. So a loaded machine changes no decision.
    """

    def __init__(self) -> None:
        self._own_seconds = 0.0
        self._children: list[psutil.Process] = []
        self._children_seconds: dict[int, float] = {}
        self._listed_at = 0.0

    def is_busy(self, *, finds_new_children: bool) -> bool:
        """Whether anything but the calling thread has worked since the last call, or is about to."""
        before, self._own_seconds = self._own_seconds, time.process_time() - time.thread_time()
        if self._own_seconds - before > _LEAST_WORK or _has_working_thread():
            return True
        if finds_new_children and monotonic() > self._listed_at + _CHILDREN_KEPT:
            self._children, self._listed_at = psutil.Process().children(recursive=True), monotonic()
        return any([self._is_working(child) for child in list(self._children)])  # noqa: C419 - each is read

    def _is_working(self, child: psutil.Process) -> bool:
        try:
            with child.oneshot():
                before = self._children_seconds.get(child.pid)
                self._children_seconds[child.pid] = now = sum(child.cpu_times()[:2])
                # Only Linux tells a process that is in line for a CPU from one that waits.
                return before not in (None, now) or (psutil.LINUX and child.status() in _WORKING)
        except psutil.Error:
            self._children.remove(child)
            return False


def _has_working_thread() -> bool:
    """psutil gives no thread's state."""
    for task in Path("/proc/self/task").iterdir() if psutil.LINUX else ():
        with suppress(OSError):  # The thread has ended.
            state = (task / "stat").read_bytes().rpartition(b") ")[2][:1]
            if state in (b"R", b"D") and int(task.name) != threading.get_native_id():
                return True
    return False
