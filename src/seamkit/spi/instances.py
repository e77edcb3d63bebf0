"""Finds a driver's live objects, such as the application's connections, through the garbage collector.

Some state can be reset only through the client that holds it, and the application never hands its clients
to seamkit. The search walks the whole heap, so a caller should remember the result.
"""

import gc
from collections.abc import Iterable
from typing import Any

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def live_instances(classes: Iterable[type]) -> list[Any]:
    """Every object in this process whose class is one of `classes`, or a subclass of one."""
    wanted: set[type] = set()
    waiting = list(classes)
    while waiting:
        cls = waiting.pop()
        wanted.add(cls)
        waiting += cls.__subclasses__()
    # An instance refers to its class, unless that is a static C type such as psycopg2's connection.
    refer_to_class = all(cls.__flags__ & _HEAP_TYPE for cls in wanted)
    candidates = gc.get_referrers(*wanted) if refer_to_class else gc.get_objects()
    return [candidate for candidate in candidates if type(candidate) in wanted]
