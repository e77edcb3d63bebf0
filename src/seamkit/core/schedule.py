"""Orders names by what they depend on, starts each once in that order, and stops them in reverse."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Generic, TypeVar

from seamkit.core.errors import ConfigError
from seamkit.core.tasks import in_background

Graph = Mapping[str, Sequence[str]]


def closure(graph: Graph, wanted: Iterable[str]) -> set[str]:
    """The names in `wanted` and all that they depend on. Raises `ConfigError` on an unknown name."""
    found: set[str] = set()
    pending = [("the caller", name) for name in wanted]
    while pending:
        asker, name = pending.pop()
        if name not in graph:
            raise ConfigError(
                "INTEGRATION.UNKNOWN_DEPENDENCY",
                f"{asker} depends on {name!r}, which does not exist",
                remedy=f"Use one of: {', '.join(sorted(graph))}.",
            )
        if name not in found:
            found.add(name)
            pending += [(name, dependency) for dependency in graph[name]]
    return found


def layers(graph: Graph, wanted: Iterable[str]) -> list[list[str]]:
    """The closure of `wanted`, in layers that each need only earlier ones."""
    sorter = TopologicalSorter({name: graph[name] for name in sorted(closure(graph, wanted))})
    try:
        sorter.prepare()
    except CycleError as error:
        raise ConfigError(
            "INTEGRATION.DEPENDENCY_CYCLE",
            f"these depend on each other: {' -> '.join(reversed(error.args[1]))}",
            remedy="Remove one of the depends_on entries.",
        ) from None
    result = []
    while ready := sorter.get_ready():
        result.append(sorted(ready))
        sorter.done(*ready)
    return result


T = TypeVar("T")
R = TypeVar("R")


class Schedule(Generic[T]):
    """Safe to use from any thread. `start` does the work for one name, on a thread of its own."""

    def __init__(self, graph: dict[str, Sequence[str]], start: Callable[[str], T]) -> None:
        layers(graph, graph)
        self.graph = graph
        self.starts: dict[str, Future[T]] = {}
        self._start = start
        self._lock = threading.RLock()

    def start(self, name: str) -> Future[T]:
        """Begin to start `name`, unless that has been done. A dependency's failure becomes this one's."""
        with self._lock:
            if name not in self.starts:
                needed = [self.start(dependency) for dependency in self.graph[name]]
                self.starts[name] = in_background(f"start-{name}", partial(self._start_after, needed, name))
            return self.starts[name]

    def forget(self) -> dict[str, Future[T]]:
        """Hand over the starts so far, so that each name can be started again."""
        with self._lock:
            starts, self.starts = self.starts, {}
        return starts

    def stop(
        self, names: Collection[str], stop: Callable[[str], R], timeout: float
    ) -> Iterator[tuple[str, Future[R]]]:
        """Stop dependents first, in parallel within a layer. A future that is not done has timed out."""
        for layer in reversed(layers(self.graph, names)):
            stops = {
                name: in_background(f"stop-{name}", partial(stop, name)) for name in layer if name in names
            }
            wait(stops.values(), timeout)
            yield from stops.items()

    def _start_after(self, needed: list[Future[T]], name: str) -> T:
        for dependency in needed:
            dependency.result()
        return self._start(name)
