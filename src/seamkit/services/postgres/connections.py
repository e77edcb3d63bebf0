"""The connections that a lease opens for a test.

There are three kinds. The "default" connection serves `execute`, `rows` and `connection`; it is kept from
test to test and scrubbed in between. The "observer" is read-only and serves the oracles. Those that
`connect` opens are closed when their test or wide fixture ends. `reset/` deals with the application's own.
"""

import re
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psycopg
from psycopg.abc import Params
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.sql import SQL, Composed

from seamkit.services.postgres.admin import Address, Connection
from seamkit.services.postgres.evidence import TRACE_LENGTH
from seamkit.spi import Activity
from seamkit.spi.lease import OWN_PREFIX

Query = str | bytes | SQL | Composed

#: The `application_name` of the default connection and the observer on a dedicated server.
LEASE_APPLICATION = "seamkit lease"


# DISCARD ALL, except that plans stay cached.
_SCRUB = (
    f"{OWN_PREFIX} close all; set session authorization default; reset role; reset all; deallocate all;"
    " unlisten *; discard temp; discard sequences; select pg_catalog.pg_advisory_unlock_all()"
)
# Once set, a custom parameter reads as '' and no longer as null, whatever is reset.
_OUTLIVES_SCRUB = re.compile(
    r'(?i)set_config|\bset\s+(?:session\s+|local\s+)?"?\w+"?\.|^\s*(?:load|listen)\s'
)


class Connections:
    """A test's connections go through `entrance`, which may have faults. The observer uses `address`."""

    def __init__(self, address: Address, entrance: Address, *, dedicated: bool, faults: bool) -> None:
        self._opening = threading.Lock()
        #: On a dedicated server, the name by which `IdleConnectionCloser` knows the lease's connections.
        self._application_name: dict[str, Any] = {"application_name": LEASE_APPLICATION} if dedicated else {}
        self._reopens_in_a_test = dedicated and not faults
        self._address = address
        self._entrance = entrance
        self._default: Connection | None = None
        self._observer: Connection | None = None
        self._opened: list[Connection] = []
        #: Whether a wide fixture may have kept the default connection's object.
        self.is_held = False
        self._is_handed_out = self._has_request = False
        self._reported: list[Connection] = []
        self._closed_pids: list[int] = []
        self._used = self._cannot_be_scrubbed = self._in_transaction = self._measured = False
        #: The statements of the test and its oracles, where the gate measures which tables it uses.
        self.measured_statements: list[str] = []
        #: This test's latest statements, with their parameters.
        self.trace: deque[tuple[str, Any]] = deque(maxlen=TRACE_LENGTH)
        trace = self._trace_statement

        class TracedCursor(psycopg.Cursor[Any]):
            def execute(self, query: Any, params: Any = None, **options: Any) -> "TracedCursor":
                trace(self, query, params)
                return super().execute(query, params, **options)

            def executemany(self, query: Any, params_seq: Any, **options: Any) -> None:
                trace(self, query, "many")
                super().executemany(query, params_seq, **options)

        self._cursor = TracedCursor

    @property
    def own_pids(self) -> list[int]:
        """The process ids of the default connection and the observer, which can be reopened unnoticed."""
        return [own.info.backend_pid for own in (self._default, self._observer) if own and not own.closed]

    def activity(self) -> Activity:
        """What the test did through the lease since the last call.

        A connection that is newly open counts as "written", because a reset would close it.
        """
        has_request, self._has_request = self._has_request, False
        before, self._reported = self._reported, [opened for opened in self._opened if not opened.closed]
        if any(opened not in before for opened in self._reported):
            return "written"
        return "read" if has_request else "none"

    def take_closed(self) -> list[int]:
        """The process ids of the connections that were closed here since the last call."""
        pids, self._closed_pids = self._closed_pids, []
        return pids

    def begin(self, *, in_transaction: bool, measured: bool) -> None:
        """Start a new trace, and under `rollback` the test's transaction."""
        self._in_transaction, self._measured = in_transaction, measured
        self.measured_statements = []
        self.trace.clear()
        if in_transaction and self.is_held:  # The test may use it without asking the lease.
            self.default_connection()
            self._has_request = False

    def hand_out(self) -> Connection:
        """The default connection, for a caller who may keep it."""
        self._is_handed_out = True
        return self.default_connection()

    def adopt(self) -> None:
        """Note that a wide fixture has just run, and may have kept the default connection."""
        self.is_held |= self._is_handed_out
        self.measured_statements = []

    def default_connection(self) -> Connection:
        """The default connection, opened if need be. Under `rollback` it is in the test's transaction."""
        self._has_request = True
        # A test must see the loss of its connection, unless `IdleConnectionCloser` may have ended it.
        may_reopen = not self._used or (self._reopens_in_a_test and not self._in_transaction)
        if self._default is None or self._default.closed or (may_reopen and not _is_alive(self._default)):
            self._default = self._connect(autocommit=True, prepare_threshold=None, **self._application_name)
            self._used = False
        if not self._used:
            self._used = True
            if self._in_transaction:
                self._default.autocommit = False
                # Begun now, so that `connection.transaction()` makes a savepoint and does not commit.
                self._default.pgconn.exec_(f"{OWN_PREFIX} begin".encode())
        return self._default

    def observe(self, query: Query, params: Params | None) -> list[Any]:
        """Run a query on the observer, which sees only what is committed."""
        self._has_request = True
        if self._measured:
            self.measured_statements.append(_as_text(query, self._observer))
        if self._observer and not self._observer.closed:
            try:
                return self._observer.execute(query, params).fetchall()
            except psycopg.Error:
                if not self._observer.broken:
                    raise
        self._observer = self._connect_observer()
        # A wait for a lock would outlast the oracle's timeout, and polling would fill the SQL trace.
        settings = ["default_transaction_read_only = on", "lock_timeout = '3s'"]
        settings += ["log_statement = none", "log_min_messages = panic"] if self._address.managed else []
        self._observer.execute(OWN_PREFIX + ";".join(f"set {setting}" for setting in settings))
        return self._observer.execute(query, params).fetchall()

    def open(self, **options: Any) -> Connection:
        """A new connection, which lasts until `release`."""
        self._has_request = True
        connection = self._connect(**options)
        with self._opening:  # A test's threads may connect at the same time.
            self._opened = [*(opened for opened in self._opened if not opened.closed), connection]
        return connection

    def release(self, kept: Collection[Connection]) -> list[str]:
        """Scrub the default connection, and close those that the test opened, except the `kept`.

        Returns a warning's line for each that was left in a transaction.
        """
        unfinished = [opened for opened in self._opened if opened not in kept and _in_transaction(opened)]
        if self._default and not self._in_transaction and _in_transaction(self._default):
            unfinished.append(self._default)
            self._used = True
        notes = [f"connection {left.info.backend_pid} was left in a transaction" for left in unfinished]
        if self._default and self._used and (self._cannot_be_scrubbed or not _scrub(self._default)):
            self._opened.append(self._default)
            self._default = None
        elif self._default and self._is_handed_out and not self.is_held:
            _forget_registrations(self._default)
        for opened in list(self._opened):
            if opened not in kept and self._close(opened):
                self._opened.remove(opened)
        self._reported = list(self._opened)
        self._used = self._cannot_be_scrubbed = self._in_transaction = False
        self._is_handed_out = self._has_request = False
        return notes

    def capture(self) -> tuple[Connection, ...]:
        """Return the connections that a new checkpoint keeps open, and commit what its fixture wrote."""
        self.adopt()
        if self._default and self._in_transaction and self._used:
            self.commit()
            if not self._default.closed:
                self._default.pgconn.exec_(f"{OWN_PREFIX} begin".encode())
        elif self._default and _in_transaction(self._default):
            self._opened.append(self._default)
            self._default = None
        self._reported, self._has_request = list(self._opened), False
        return tuple(self._opened)

    def commit(self) -> None:
        """Commit the test's transaction."""
        if self._default:
            with suppress(psycopg.Error):
                self._default.commit()

    def close(self) -> None:
        """Close every connection."""
        for connection in self._opened:
            self._close(connection)
        self.close_own()

    def close_own(self) -> None:
        """Close the default connection and the observer. They are opened again when they are needed."""
        for connection in filter(None, (self._default, self._observer)):
            self._close(connection)
        self._default = self._observer = None

    def _close(self, connection: Connection) -> bool:
        """Returns False while another thread is using it. The reset then ends its session."""
        if connection.lock.locked():
            return False
        if not connection.closed:
            self._closed_pids.append(connection.info.backend_pid)
        if _in_transaction(connection):
            with suppress(psycopg.Error):
                connection.rollback()  # Frees its locks now, and not when its backend gets round to it.
        connection.close()
        return True

    def _connect_observer(self) -> Connection:
        connection = self._address.connect_as_user(
            autocommit=True, prepare_threshold=None, **self._application_name
        )
        if (
            not (self._address.own_login and self._address.managed)
            or connection.info.parameter_status("is_superuser") == "on"
        ):
            return connection
        # Row-level security would make a count of 0 pass. Names still mean what they mean to the test.
        with connection:
            [(path,)] = connection.execute(
                f"{OWN_PREFIX} select replace(current_setting('search_path'), '\"$user\"', quote_ident(user))"
            )
        own = replace(self._address, url=self._address.own_url)
        connection = own.connect_as_user(autocommit=True, prepare_threshold=None)
        connection.execute(f"{OWN_PREFIX} set log_statement = none")
        connection.execute("select set_config('search_path', %s, false)", [path])
        return connection

    def _connect(self, **options: Any) -> Connection:
        return self._entrance.connect_as_user(**{"cursor_factory": self._cursor, **options})

    def _trace_statement(self, cursor: psycopg.Cursor[Any], query: Any, params: Any) -> None:
        text = _as_text(query, cursor.connection)
        self.trace.append((text, params))
        if self._measured:
            self.measured_statements.append(text)
        if cursor.connection is self._default:
            self._used = True
            self._cannot_be_scrubbed = self._cannot_be_scrubbed or bool(_OUTLIVES_SCRUB.search(text))


def _as_text(query: Any, connection: Connection | None) -> str:
    if isinstance(query, psycopg.sql.Composable):
        return query.as_string(connection)
    return query.decode(errors="replace") if isinstance(query, bytes) else str(query)


def _is_alive(connection: Connection) -> bool:
    """Whether the server or a fault has not ended the idle connection. This takes no round trip."""
    if not connection.lock.acquire(blocking=False):
        return True
    try:
        for _ in range(2):  # One read takes the server's last message, and the next finds the end.
            connection.pgconn.consume_input()
    except psycopg.OperationalError:
        connection.pgconn.finish()
    finally:
        connection.lock.release()
    return not connection.closed


def _in_transaction(connection: Connection) -> bool:
    status = connection.pgconn.transaction_status
    return status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)


def _forget_registrations(connection: Connection) -> None:
    """Remove the adapters and handlers that a test registered. psycopg has no public way to do so."""
    connection._adapters = None
    connection._notice_handlers.clear()
    connection._notify_handlers.clear()


def _scrub(connection: Connection) -> bool:
    """Clear the session's state. Returns False where the connection cannot be made as good as new."""
    if connection.lock.locked():
        return False
    try:
        connection.rollback()
        if not connection.autocommit:
            connection.autocommit = True
        if (connection.isolation_level, connection.read_only, connection.deferrable) != (None, None, None):
            return False
        connection.row_factory = tuple_row
        return connection.pgconn.exec_(_SCRUB.encode()).status == psycopg.pq.ExecStatus.TUPLES_OK
    except psycopg.Error:
        return False
