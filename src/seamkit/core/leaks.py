"""Finds the threads, connections and child processes that appeared during some work and never went."""

import gc
import os
import stat
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from seamkit.core.clock import poll
from seamkit.core.errors import SeamkitError

LEAK_COUNTER = "testing.integration.leak.count"
# A thread or process that was told to end may need a moment to do so.
_GRACE = 0.5


class LeakDetected(SeamkitError):
    """Something outlived the teardown; `leaks` describes each thing."""

    def __init__(self, leaks: Sequence[str]) -> None:
        self.leaks = tuple(leaks)
        super().__init__(
            "INTEGRATION.LEAK_DETECTED",
            f"{len(leaks)} thing(s) outlived the teardown",
            evidence="\n".join(leaks),
            remedy="Release each of them in the stop() or close() of whatever made it.",
        )


class LeakWarning(UserWarning):
    """`LeakDetected`, outside strict mode."""


def report_leaks(leaks: Sequence[str], *, strict: bool) -> None:
    """Warn of these leaks, or with `strict` raise."""
    if leaks and strict:
        raise LeakDetected(leaks)
    if leaks:
        warnings.warn(str(LeakDetected(leaks)), LeakWarning, stacklevel=3)


class LeakWatch:
    """Remembers what appears while it is watching, to name what is still there later."""

    def __init__(self) -> None:
        self._suspects: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = _open_resources()
        try:
            yield
        finally:
            self._suspects |= _open_resources() - before

    def excuse(self, process_ids: Iterable[int]) -> None:
        """Do not name these children, which somebody else is about to stop."""
        self._suspects -= {f"process {pid}" for pid in process_ids}

    def survivors(self) -> list[str]:
        """A description of each thing that appeared while watching, and is still there."""
        if not self._suspects or poll(lambda: not self._still_open(), timeout=_GRACE, interval=0.01):
            return []
        gc.collect()
        return sorted(self._still_open())

    def _still_open(self) -> set[str]:
        return self._suspects & _open_resources()


def _open_resources() -> set[str]:
    threads = {
        f"thread {thread.name} ({thread.ident})"
        for thread in threading.enumerate()
        if not thread.name.startswith("seamkit-")
    }
    return threads | set(_connections()) | set(child_processes())


def _connections() -> Iterator[str]:
    for descriptor in Path("/dev/fd").iterdir():
        with suppress(OSError):
            status = os.fstat(int(descriptor.name))
            if stat.S_ISSOCK(status.st_mode):
                yield f"connection on descriptor {descriptor.name} (socket {status.st_ino})"


def child_processes() -> Iterator[str]:
    """This process's living children. Linux only: elsewhere the standard library cannot list processes."""
    # Twice, because the children of a thread that ends meanwhile move to a list that may have been read.
    for pid in _child_ids() | _child_ids():
        with suppress(OSError):
            # Not its command line, which is still empty for a moment after it has been started.
            if process_fields(pid)[0] != b"Z":
                yield f"process {pid}"


def process_fields(pid: int | str) -> list[bytes]:
    """What Linux says of a process after its name, beginning with its state. It may raise `OSError`."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _child_ids() -> set[str]:
    found: set[str] = set()
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            found.update((thread / "children").read_text().split())
    return found
