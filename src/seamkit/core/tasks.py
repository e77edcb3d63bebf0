"""Work on daemon threads: unlike an executor's, one that hangs cannot keep the process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Start `work` on a thread, and give the future of its result."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=f"seamkit-{name}", daemon=True)
    # An editor's debugger stops every other thread at a breakpoint, and relays must go on meanwhile.
    thread.pydev_do_not_trace = True  # type: ignore[attr-defined]
    thread.start()
    return future
