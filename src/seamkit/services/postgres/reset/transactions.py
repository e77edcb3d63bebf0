"""Ends the transactions and locks that a test left open, so that none reaches the next test.

What a wide fixture opened stays, and so does an idle transaction that has only read, unless it is in the
reset's way. The server can only end a whole session. So a connection of this process is found through its
driver and rolled back, which its pool survives; any other is terminated. psycopg, psycopg2 and asyncpg are
known. `OpenTransactions` decides what ends, and the classes after it speak to the drivers.
"""

import asyncio
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus

from seamkit.core.clock import monotonic, pause, poll
from seamkit.services.postgres.activity import TrafficMonitor
from seamkit.services.postgres.admin import (
    THIS_DATABASE,
    Connection,
    prepared_transactions,
    roll_back_prepared,
)
from seamkit.services.postgres.reset.data import WRITE_LOG
from seamkit.spi.instances import live_instances
from seamkit.spi.lease import OWN_PREFIX

#: Seconds for a statement in flight, or a connection that was just closed, to finish by itself.
_GRACE = 0.1

# Every transaction holds a lock on its own virtual id. Autovacuum has no user, and gives way unasked.
_LOCKS = """
    from pg_locks l join pg_stat_get_activity(null) a on a.pid = l.pid
    where datid = {} and usesysid is not null and leader_pid is null and l.pid <> pg_backend_pid()
"""
_KEY = "l.pid || '@' || virtualtransaction"
_BUSY = f"""
    select l.pid, {_KEY}, bool_or(locktype = 'virtualxid'), bool_or(locktype = 'transactionid'),
        bool_or(locktype in ('relation', 'object') and mode !~ '^(AccessShare|Row|SIRead)'),
        bool_or(locktype = 'relation' and mode ^@ 'Row'
                and not exists (select from pg_sequence where seqrelid = relation)),
        min(backend_xmin::text) filter (where state = 'idle in transaction'),
        array_remove(array_agg(relation), null),
        array_agg(concat_ws(' ', l.pid, classid, objid, objsubid)) filter (where locktype = 'advisory'),
        min(application_name), min(state), min(query)
    {_LOCKS.format("(select oid from pg_database where datname = %s)")} group by 1, 2
"""
#: Whether the current database has any transaction or lock besides those whose keys are in `$1`.
ANY_OPEN = f"""
    exists (select {_LOCKS.format(THIS_DATABASE)} and {_KEY} <> all ($1))
    or exists (select from pg_prepared_xact() where dbid = {THIS_DATABASE} and transaction::text <> all ($1))
"""
# Under READ COMMITTED a session's last query can still show as a snapshot, though the next takes a new one.
_KEEPS_SNAPSHOT = """
    select (current_setting('transaction_isolation') !~ '^read'
            or exists (select from pg_catalog.pg_cursors where name <> '' and not is_holdable))::text
"""
_MAY_READ_LOG = f"select concat(has_table_privilege(to_regclass('{WRITE_LOG}'), 'select'))"


class Session(NamedTuple):
    """A connection that is in a transaction or holds a lock."""

    pid: int
    #: Names its present transaction, as `<pid>@<virtual transaction id>`.
    key: str
    in_transaction: bool
    has_written: bool
    blocks_writers: bool
    locks_rows: bool
    #: The oldest transaction that it cannot see past, if it is idle and has a snapshot.
    snapshot: str | None
    relations: list[int]
    advisory_locks: list[str] | None
    application: str | None
    state: str | None
    query: str | None

    @property
    def holdings(self) -> set[str]:
        """A name for each transaction, lock and snapshot that it holds. Checkpoints keep these names."""
        held = set(self.advisory_locks or ())
        if self.in_transaction:
            held.add(self.key)
        if self.blocks_writers or self.locks_rows:
            held.add(f"{self.key} writes")
        return held | ({f"{self.key} sees {self.snapshot}"} if self.snapshot else set())

    def describe(self) -> str:
        """A line for the warning that the session had to be ended."""
        what = {"idle": "held an advisory lock", "active": "was still running"}.get(
            self.state or "", "was left in a transaction"
        )
        who = f"connection {self.pid}" + (f" ({self.application})" if self.application else "")
        is_own = (self.query or "").startswith(OWN_PREFIX)
        return f"{who} {what}" + ("" if is_own else f"; last statement: {self.query}")


class OpenTransactions:
    """The open transactions and locks of one database.

    `traffic` is told of each connection that seamkit ends or uses, so that neither counts as a request.
    """

    def __init__(self, traffic: TrafficMonitor, local: "ConnectionFinder") -> None:
        self._traffic = traffic
        self._database = traffic.database
        self._local = local
        #: The sessions that were allowed to stay open when they were last listed.
        self.sessions: list[Session] = []
        self._prepared: list[str] = []
        #: What the latest checkpoint holds, and what a dependent process took as it started.
        self.kept: frozenset[str] = frozenset()
        self._kept_for_good: set[str] = set()
        self._reported: set[str] = set()
        #: By key, how many writes each kept transaction had made at the checkpoint, and at the last look.
        self.saved_writes: Mapping[str, str] = {}
        self._seen_writes: Mapping[str, str] = {}

    @property
    def kept_pids(self) -> set[int]:
        """The connections whose transaction belongs to a checkpoint."""
        return {session.pid for session in self.sessions if session.key in self.kept}

    @property
    def keys(self) -> list[str]:
        """The keys of the transactions that were left open, as `ANY_OPEN` takes them."""
        return [session.key for session in self.sessions] + self._prepared

    @property
    def writers(self) -> set[str]:
        """The keys of the open transactions that have written, and so may yet commit something."""
        return {session.key for session in self.sessions if session.has_written} | set(self._prepared)

    def holds_more(self, connection: Connection) -> bool:
        """Whether a client has taken a transaction or a lock since the last look, reset or checkpoint."""
        before = self._reported | self.kept | {name for session in self.sessions for name in session.holdings}
        sessions = [session._replace(snapshot=None) for session in self._busy(connection)]
        self._reported = _all_held(sessions, prepared_transactions(connection, self._database))
        return not self._reported <= before

    def forget_reported(self) -> None:
        """Forget what `holds_more` has seen, so that a lock which is taken again counts as new."""
        self._reported = set()

    def keep_all(self, connection: Connection) -> None:
        """Let a new checkpoint keep all that is open now."""
        self.sessions = self._busy(connection)
        self._prepared = list(prepared_transactions(connection, self._database))
        self.kept = frozenset(_all_held(self.sessions, self._prepared))

    def save_writes(self, own_pids: Collection[int]) -> None:
        """Set a savepoint in each transaction that has written, so that tests' writes can be undone."""
        keys = {
            session.key for session in self.sessions if session.has_written and session.pid not in own_pids
        }
        counts = self._count_writes(keys)
        self._seen_writes = self.saved_writes = {key: count for key, count in counts.items() if count}
        self.renew_savepoints()

    def renew_savepoints(self) -> None:
        """Set the savepoints again. Going back to an older one would destroy any that a fixture has set."""
        for session, local in self._local_sessions(self.saved_writes):
            with suppress(Unreachable):
                if _count_log_entries(local) == self.saved_writes[session.key]:
                    local.run(f"savepoint seamkit_{self.saved_writes[session.key]}")

    def has_written_more(self) -> bool:
        """Whether the writes of a kept transaction have changed since this was last asked."""
        before, self._seen_writes = self._seen_writes, self._count_writes(self.saved_writes)
        return any(before.get(key) != count for key, count in self._seen_writes.items())

    def undo_writes(self, connection: Connection) -> list[str]:
        """Roll kept transactions back to their savepoints. Ends and describes any that has lost its own."""
        lost, counts = [], self._count_writes(self.saved_writes)
        for session, local in self._local_sessions(self.saved_writes):
            saved = self.saved_writes[session.key]
            if "aborted" in (session.state or "") or counts.get(session.key, saved) != saved:
                try:
                    local.run(f"rollback to savepoint seamkit_{saved}")
                except Unreachable:
                    lost.append(session._replace(state="idle in transaction"))
        self._seen_writes = self.saved_writes
        if lost:
            self._end(connection, lost)
        return [session.describe() for session in lost]

    def keep_for_good(self, connection: Connection) -> None:
        """Keep what is open now through every reset, except what ends with a checkpoint."""
        self._kept_for_good |= _all_held(self._busy(connection), ()) - self.kept

    def end_abandoned(self, connection: Connection, *, roll_back: bool = True) -> list[str]:
        """End what the test left open, after a short grace, and return a line on each.

        With `roll_back`, prepared transactions end too, and `connection` must be to their database.
        """
        kept = self.kept | self._kept_for_good
        waiting: set[str] | None = None
        deadline = monotonic() + _GRACE
        while True:
            busy = self._busy(connection)
            if self._roll_back_failed(busy, kept):
                busy = self._busy(connection)
            busy = self._without_harmless(busy, kept)
            self.sessions = [session for session in busy if _may_stay(session, kept)]
            stuck = [session for session in busy if session not in self.sessions]
            stuck = [session for session in stuck if waiting is None or session.key in waiting]
            if not stuck or monotonic() > deadline:
                break
            waiting = {session.key for session in stuck}
            pause(0.002)
        self._end(connection, stuck)
        found = prepared_transactions(connection, self._database)
        self._prepared = [xid for xid in found if xid in kept]
        gids = [gid for xid, gid in found.items() if xid not in kept]
        if roll_back:
            roll_back_prepared(connection, gids)
        return [session.describe() for session in stuck] + [
            f"transaction {gid!r} was left prepared" for gid in gids
        ]

    def end_lock_holders(
        self, connection: Connection, relations: Collection[int], *, rows: bool
    ) -> list[str] | None:
        """End and describe the likeliest holders of the lock that the reset is waiting for.

        `rows` says that it is a lock on rows, not on a table. Returns None where there is nobody to end.
        """
        holders = [session for session in self.sessions if session.relations]
        alike = [session for session in holders if session.has_written == rows]
        suspects = (
            [session for session in alike if set(session.relations) & set(relations)] or alike or holders
        )
        if not suspects:
            return None
        terminated = self._end(connection, suspects)
        return [session.describe() for session in suspects if session.has_written or session in terminated]

    def _local_sessions(self, keys: Collection[str]) -> Iterator[tuple[Session, "LocalConnection"]]:
        """Yield the sessions with these keys that belong to this process, each with its connection."""
        sessions = {session.pid: session for session in self.sessions if session.key in keys}
        for pid, local in self._local.find(sessions).items():
            self._traffic.used_by_seamkit.add(pid)
            yield sessions[pid], local

    def _count_writes(self, keys: Collection[str]) -> dict[str, str]:
        counts = {}
        for session, local in self._local_sessions(keys):
            with suppress(Unreachable):
                counts[session.key] = _count_log_entries(local)
        return counts

    def _busy(self, connection: Connection) -> list[Session]:
        return [Session(*row) for row in connection.execute(_BUSY, [self._database])]

    def _roll_back_failed(self, busy: list[Session], kept: Collection[str]) -> bool:
        """Quietly roll back this process's failed transactions. Returns whether there may have been any."""
        failed = [one.pid for one in busy if "aborted" in (one.state or "") and one.key not in kept]
        for local in self._local.find(failed).values():
            with suppress(Unreachable):
                local.roll_back()
        return bool(failed)

    def _without_harmless(self, busy: list[Session], kept: Collection[str]) -> list[Session]:
        """Quietly roll back the transactions that must end but have nothing to lose, such as a snapshot's."""
        idle = {
            session.pid: session
            for session in busy
            if session.state == "idle in transaction" and not _may_stay(session, kept)
        }
        remaining = {session.pid: session for session in busy}
        for pid, local in self._local.find(idle).items():
            with suppress(Unreachable):
                if idle[pid].snapshot and local.ask(_KEEPS_SNAPSHOT) == "false":
                    remaining[pid] = idle[pid]._replace(snapshot=None)
                session = remaining[pid]
                would_lose = session.blocks_writers or session.locks_rows or session.advisory_locks
                if not (would_lose or _may_stay(session, kept)):
                    local.roll_back()
                    del remaining[pid]
        return list(remaining.values())

    def _end(self, connection: Connection, sessions: list[Session]) -> list[Session]:
        """Roll the sessions back or terminate them. Returns those that were terminated."""
        idle = {
            session.pid
            for session in sessions
            if session.state == "idle in transaction" and not session.advisory_locks
        }
        spared = set()
        for pid, local in self._local.find(idle).items():
            with suppress(Unreachable):
                local.roll_back()
                spared.add(pid)
        terminated = [session for session in sessions if session.pid not in spared]
        for session in terminated:
            connection.execute("select pg_terminate_backend(%s)", [session.pid])
        if keys := {session.key for session in terminated}:
            poll(
                lambda: all(busy.key not in keys for busy in self._busy(connection)),
                timeout=5,
                interval=0.001,
            )
        ended = {session.pid for session in sessions}
        self.sessions = [session for session in self.sessions if session.pid not in ended]
        self._traffic.note_ended([session.pid for session in terminated])
        return terminated


def _count_log_entries(local: "LocalConnection") -> str:
    """How many entries of the write log a transaction sees, as text. Empty if it may not read that table."""
    # An error would end the transaction.
    may_read = local.ask(_MAY_READ_LOG) == "t"
    return local.ask(f"select count(*)::text from {WRITE_LOG}") if may_read else ""


def _all_held(sessions: list[Session], prepared: Collection[str]) -> set[str]:
    return {name for session in sessions for name in session.holdings} | set(prepared)


def _may_stay(session: Session, kept: Collection[str]) -> bool:
    """What a checkpoint holds stays, and so does an idle transaction that has only read, with no snapshot."""
    extra = session.holdings.difference(kept)
    only_read = session.state == "idle in transaction" and not session.has_written
    return not extra or (only_read and extra == {session.key})


#: Seconds to wait for a thread that is using the connection, and for an event loop to answer.
_BUSY_TIMEOUT, _LOOP_TIMEOUT = 0.1, 5.0


class Unreachable(Exception):
    """The connection is busy or broken, or it refused the statement."""


class LocalConnection(ABC):
    """Wraps one of the application's connection objects. Each method may raise `Unreachable`."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @property
    def place(self) -> tuple[int, str, int]:
        """The connection's backend process id, database and port."""
        with _errors_as_unreachable():
            info = self._connection.info
            return info.backend_pid, info.dbname, info.port

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open, or has failed and was not rolled back."""
        with _errors_as_unreachable():
            return bool(self._connection.info.transaction_status != TransactionStatus.IDLE)

    @abstractmethod
    def ask(self, query: str) -> str:
        """The one text value that a query gives."""

    def run(self, statements: str) -> None:
        """Run statements, and open no transaction for them."""
        self.ask(f"{statements}; select ''")

    def roll_back(self) -> None:
        """End its transaction."""
        self.run("rollback")

    def forget_listeners(self, channels: Collection[str]) -> None:  # noqa: B027
        """Tell the driver that it no longer listens on these channels."""

    @abstractmethod
    def forget_types(self, exists: Callable[[int], bool]) -> bool:
        """Have the driver forget the types that are gone. Returns False if it cannot."""


class _Psycopg(LocalConnection):
    def ask(self, query: str) -> str:
        connection = self._connection
        is_threaded = isinstance(connection, psycopg.Connection)
        if is_threaded:
            poll(lambda: not connection.lock.locked(), timeout=_BUSY_TIMEOUT, interval=0.001)
        is_free = connection.lock.acquire(blocking=False) if is_threaded else not connection.lock.locked()
        if not is_free:
            raise Unreachable("it is in use")
        try:
            with _errors_as_unreachable():
                result = connection.pgconn.exec_(f"{OWN_PREFIX} {query}".encode())
        finally:
            if is_threaded:
                connection.lock.release()
        if result.status != ExecStatus.TUPLES_OK:
            raise Unreachable(result.error_message.decode(errors="replace"))
        return str(result.get_value(0, 0).decode())

    def forget_types(self, exists: Callable[[int], bool]) -> bool:
        with _errors_as_unreachable():
            self._connection._prepared.clear()
        self.run("deallocate all")
        return all(exists(info.oid) for info in self._connection.adapters.types)


class _Psycopg2(LocalConnection):
    def ask(self, query: str) -> str:
        connection = self._connection
        with _errors_as_unreachable():
            status = connection.info.transaction_status
            if status == TransactionStatus.ACTIVE:
                raise Unreachable("it is in use")
            # The application's own kind of cursor might trace the statement, or give dictionaries.
            with sys.modules["psycopg2.extensions"].cursor(connection) as cursor:
                cursor.execute(f"{OWN_PREFIX} {query}")
                [(answer,)] = cursor
            if status == TransactionStatus.IDLE:
                connection.commit()
        return str(answer)

    def roll_back(self) -> None:
        with _errors_as_unreachable():
            self._connection.rollback()
        if self.in_transaction:  # It began in autocommit, where the driver does not follow it.
            super().roll_back()

    def forget_types(self, exists: Callable[[int], bool]) -> bool:
        return all(map(exists, self._connection.string_types))


class _Asyncpg(LocalConnection):
    @property
    def place(self) -> tuple[int, str, int]:
        with _errors_as_unreachable():
            connection = self._connection
            return connection.get_server_pid(), connection._params.database, connection._addr[1]

    @property
    def in_transaction(self) -> bool:
        with _errors_as_unreachable():
            return bool(self._connection.is_in_transaction())

    def ask(self, query: str) -> str:
        return str(self._wait_for(lambda: self._connection.fetchval(f"{OWN_PREFIX} {query}")))

    def run(self, statements: str) -> None:
        self._wait_for(lambda: self._connection.execute(f"{OWN_PREFIX} {statements}"))

    def roll_back(self) -> None:
        # Its owner would take later statements for a part of the transaction, and they would commit.
        raise Unreachable("asyncpg does not begin a transaction again by itself")

    def forget_listeners(self, channels: Collection[str]) -> None:
        for channel in channels:
            self._connection._listeners.pop(channel, None)

    def forget_types(self, exists: Callable[[int], bool]) -> bool:
        return False  # SQLAlchemy keeps prepared statements of its own, out of the driver's reach.

    def _wait_for(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        with _errors_as_unreachable():
            loop = self._connection._loop
            if loop.is_closed() or asyncio._get_running_loop():
                raise Unreachable("its event loop cannot run now")
            if loop.is_running():
                return asyncio.run_coroutine_threadsafe(call(), loop).result(_LOOP_TIMEOUT)
            return loop.run_until_complete(asyncio.wait_for(call(), _LOOP_TIMEOUT))


class ConnectionFinder:
    """Finds this process's connections to one database, which it reaches at `ports`."""

    def __init__(self, database: str, ports: Collection[int]) -> None:
        self._database = database
        self._ports = ports
        #: By process id. None for a connection that is not here, so that the slow search is made once.
        self._known: dict[int, weakref.ref[Any] | None] = {}

    def find(self, pids: Collection[int]) -> dict[int, LocalConnection]:
        """The connections with these backend process ids, as far as they belong to this process."""
        if unknown := set(pids) - self._known.keys():
            self._known |= dict.fromkeys(unknown)
            for candidate in live_instances(_wrappers()):
                with suppress(Unreachable):
                    pid, database, port = _wrap(candidate).place
                    if database == self._database and port in self._ports:
                        self._known[pid] = weakref.ref(candidate)
        alive = {pid: reference() for pid in pids if (reference := self._known[pid])}
        return {pid: _wrap(found) for pid, found in alive.items() if found is not None}

    def keep_only(self, pids: Collection[int]) -> None:
        """Forget the connections that have ended, whose process ids may be used again."""
        self._known = {pid: reference for pid, reference in self._known.items() if pid in pids}


def _wrappers() -> dict[type, type[LocalConnection]]:
    """The connection class of each driver that is loaded, with the class that wraps it."""
    wrappers: dict[type, type[LocalConnection]] = {
        psycopg.Connection: _Psycopg,
        psycopg.AsyncConnection: _Psycopg,
    }
    if module := sys.modules.get("psycopg2.extensions"):
        wrappers[module.connection] = _Psycopg2
    if module := sys.modules.get("asyncpg.connection"):
        wrappers[module.Connection] = _Asyncpg
    return wrappers


def _wrap(connection: Any) -> LocalConnection:
    return next(wrapper(connection) for kind, wrapper in _wrappers().items() if isinstance(connection, kind))


@contextmanager
def _errors_as_unreachable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each driver has errors of its own.
        raise Unreachable(str(error)) from None
