"""Keeps kombu, which Celery sends its tasks with, working across resets.

kombu stores an exchange's bindings in a Redis set. It writes each once for a connection, and silently drops a
message that no binding matches. So when a reset removes a binding:

- This process's connections forget it, and write it again when they next need it.
- Another process cannot be made to forget. While one outlasts the tests, the bindings are put back, except
  those that a test made on a connection that it has closed.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from redis import RedisError

from seamkit.services.redis.admin import Admin
from seamkit.spi.instances import live_instances

#: What the names of kombu's keys have, after any `global_keyprefix`.
KEY_PREFIX = b"_kombu.binding."
#: The queue, exchange and routing key of each binding of the connections that closed since the last reset.
_CLOSED: set[tuple[str, str, str]] = set()


class _Binding(NamedTuple):
    """A member of one of kombu's sets."""

    db: int
    key: bytes
    member: bytes

    @property
    def name(self) -> tuple[str, str, str]:
        """The queue, exchange and routing key, by which kombu remembers it."""
        routing_key, *_, queue = f"{self.member.decode(errors='replace')}\x06\x16".split("\x06\x16")[:3]
        return queue, self.key.partition(KEY_PREFIX)[2].decode(errors="replace"), routing_key


class Bindings:
    """kombu's bindings in the lease's `databases`. `admin` is connected to the database `db`."""

    def __init__(self, admin: Admin, db: int, databases: Callable[[], Collection[int]]) -> None:
        self._admin = admin
        self._db = db
        self._databases = databases
        #: The bindings that a lasting process may rely on.
        self._kept: set[_Binding] = set()

    def keep_present(self) -> None:
        """Take the present bindings for those of a process that has just started."""
        self._kept |= self._read()

    @contextmanager
    def across_reset(self, *, has_workers: bool) -> Iterator[None]:
        """Wrap a reset. `has_workers` says whether a process or thread outlasts the test."""
        before = self._read() if has_workers or "kombu.transport.redis" in sys.modules else set()
        self._kept |= {binding for binding in before if binding.name not in _CLOSED}
        if not has_workers:
            self._kept.clear()
        yield
        for db, key, member in self._kept:
            self._admin.pipeline(("SELECT", db), ("SADD", key, member), ("SELECT", self._db))
        if before and (removed := before - self._read()) and "kombu.transport.redis" in sys.modules:
            _forget({binding.name for binding in removed})

    def _read(self) -> set[_Binding]:
        found: set[_Binding] = set()
        with suppress(RedisError):  # The test has locked seamkit out, which the reset deals with.
            for db in self._databases():
                there, back = ("SELECT", db), ("SELECT", self._db)
                for key in self._admin.pipeline(there, ("KEYS", b"*%s*" % KEY_PREFIX), back)[1]:
                    members = self._admin.pipeline(there, ("SMEMBERS", key), back)[1]
                    found |= {_Binding(db, key, member) for member in members}
        return found


def begin_test() -> None:
    """Start noting the bindings of the connections that close, if kombu is in use."""
    _CLOSED.clear()
    if "kombu" in sys.modules:
        _patch_closing()


@cache
def _patch_closing() -> None:
    transport_class = import_module("kombu.transport.virtual").Transport
    close = transport_class.close_connection

    def close_connection(transport: Any, connection: Any) -> None:
        _CLOSED.update(transport.state.bindings)
        close(transport, connection)

    transport_class.close_connection = close_connection


def _forget(names: set[tuple[str, str, str]]) -> None:
    from kombu.simple import SimpleBase
    from kombu.transport.redis import Transport

    for holder in live_instances([Transport, SimpleBase]):
        if isinstance(holder, SimpleBase):  # It declares its queue only when it is made.
            holder.producer.publish = partial(holder.producer.publish, declare=[holder.queue])
        elif holder.client:
            holder.client.declared_entities.clear()
            for name in names:
                holder.state.binding_delete(*name)
