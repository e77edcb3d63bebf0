"""The MySQL fixture: it makes a worker's database, runs a test's queries, and reports on each reset."""

import re
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import pymysql
from pymysql.cursors import Cursor

from seamkit.config.project import Project
from seamkit.core.clock import monotonic
from seamkit.core.credentials import is_secret_name, with_column_names
from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.core.redaction import recognise
from seamkit.network.dialect import LockWaits
from seamkit.services.mysql import MySQLConfig
from seamkit.services.mysql.admin import Address, Admin, Connection, close, connection_id, message, quoted
from seamkit.services.mysql.dialect import MySQLDialect, lock_waits
from seamkit.services.mysql.ownership import (
    NAME,
    create_accounts,
    create_database,
    dated_mark,
    dedicated_login,
    drop_marked,
    end_connections,
    may_act_for_others,
    own_login,
    unquoted,
    worker_login,
    write_mark,
)
from seamkit.services.mysql.reset import State, Undo
from seamkit.services.mysql.template import MySQLBuilder, MySQLRecipe
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo
from seamkit.spi.lease import OWN_PREFIX
from seamkit.sql.waits import Waits

Params = Sequence[Any] | Mapping[str, Any]

_BEGIN = "do 'a test begins'"
_HISTORY = "performance_schema.events_statements_history_long"
_BEGAN_AT = f"""
    select coalesce(max(timer_start), 0) from {_HISTORY}
    where thread_id = ps_current_thread_id() and sql_text = %s
"""
_STATEMENTS = f"""
    select thread_id, ifnull(sql_text, ''), if(errors, concat('ERROR ', mysql_errno, ': ', message_text), '')
    from {_HISTORY} where (current_schema = %s or %s) and timer_start > %s
    and thread_id not in (ps_current_thread_id(), ifnull(ps_thread_id(%s), 0))
"""
_TRACE = f"{_STATEMENTS} and sql_text is not null order by timer_start desc limit 200"
_FAILED = f"{_STATEMENTS} and errors and nesting_event_level = 0 order by timer_end"
# The server keeps 10,000 statements, but for each account and error also the second in which it last came.
_ERRORS_SINCE = """
    select error_number, error_name from performance_schema.events_errors_summary_by_user_by_error
    where user = %s and sum_error_raised and sql_state not like '0%%'
    and last_seen > from_unixtime(%s - 1) and exists (
        select 1 from performance_schema.events_statements_summary_by_digest
        where schema_name = %s and sum_errors and last_seen > from_unixtime(%s)
    ) order by last_seen
"""
_FORGOTTEN = "    (The server has forgotten their statements. One may be from the second before this test.)"
_DUPLICATE = re.compile(r"Duplicate entry '(.*)' for key '(.*)'")
_VISIBLE_COLUMNS = """
    select column_name from information_schema.columns
    where table_schema = %s and table_name = %s and extra not like '%%INVISIBLE%%' order by ordinal_position
"""
_UNOBSERVABLE = (
    "seamkit cannot read the server's performance schema, so it resets after every test, and does not see"
    " the settings and named locks of other processes' connections"
)
_TABLE_USES = """
    select lower(object_name), count_star from performance_schema.table_lock_waits_summary_by_table
    where object_type = 'TABLE' and object_schema = %s
"""


class MySQLLease(CheckpointLease[State], Waits[str, Params]):
    """One worker's database, in its migrated and seeded state at the start of each test."""

    default_port = 3306
    dialect = MySQLDialect
    watches_packets = True

    def __init__(self, request: LeaseRequest, config: MySQLConfig, project: Project) -> None:
        self._dedicated = config.server == "dedicated"
        self._has_whole_server = self._dedicated or request.alone
        self._name_prefix = request.owner.name(request.server.key)
        #: The name of the worker's database.
        self.database = (config.database or "test") if self._dedicated else self._name_prefix
        self._recipe = MySQLRecipe(request, config, project.root, project.settings)
        self._nodeid = "the test"
        self._began = monotonic()
        self._connection: Connection | None = None
        self._oracle: Connection | None = None
        self._opened: list[Connection] = []
        self._kept_numbers = count(1)
        #: Whether a test has called the lease since `activity` was last asked.
        self._was_called = False
        #: The server's count of uses of each table when the test began, if the gate measures the test.
        self._table_uses: dict[str, int] | None = None
        if request.server.provider != "bridge" and request.server.shared:
            create_accounts(request.server, config)  # Whoever started the stack may not have.
        with ExitStack() as on_failure:
            # `_server_admin` makes and drops the database, and `_admin` works in it. They are one
            # connection, unless a bridge's login may not act for the worker's account.
            self._admin = self._server_admin = Admin(own_login(request.server))
            on_failure.callback(self._clean_up_failed_start)
            create_database(self._admin, self.database, None if self._dedicated else request.owner)
            if self._dedicated:
                self._direct = dedicated_login(request.server, config).at(self.database)
            else:
                key = request.server.key
                self._direct = worker_login(self._admin, key, self.database, trusted=config.trust_bridge)
            #: The account in `url`. Like the database, it stays the same for the worker's whole run.
            self.user = self._direct.user
            #: The password in `url`.
            self.password = self._direct.password
            super().__init__(request, self._direct.url)
            if not self._direct.managed and not may_act_for_others(self._server_admin):
                self._admin = Admin(self._direct.at(""))
            self._admin.use(self.database)
            MySQLBuilder(self._admin, self._server_admin, self._recipe, self._direct).run()
            if self._server_admin is not self._admin:  # Or it would be taken for a client of the lease.
                self._server_admin.use("information_schema")
            self._undo = Undo(self._admin, self._direct, self.port, whole_server=self._has_whole_server)
            self.start_from(self._undo.capture())
            on_failure.pop_all()
        if not self._undo.is_observable:
            self._recipe.notice(_UNOBSERVABLE)

    @property
    def connection(self) -> Connection:
        """The PyMySQL connection that `execute` and `rows` use, in autocommit. Each test gets a new one."""
        if not (self._connection and self._connection.open):
            self._connection = self.connect(autocommit=True)
        return self._connection

    def connect(self, **options: Any) -> Connection:
        """Open a connection, with the options of `pymysql.connect`. It is closed when the test ends."""
        self._was_called = True
        connection = replace(self._direct, host=self.host, port=self.port).connect(**options)
        self._opened.append(connection)
        return connection

    def execute(self, sql: str, params: Params | None = None) -> Cursor:
        """Run a statement, and return its PyMySQL cursor."""
        self._was_called = True
        cursor: Cursor = self.connection.cursor()
        cursor.execute(sql, params)
        return cursor

    def rows(self, sql: str, params: Params | None = None) -> list[Any]:
        """Run a query, and return its rows as tuples."""
        return list(self.execute(sql, params).fetchall())

    def committed(self, sql: str, params: Params | None = None) -> list[Any]:
        """Run a query on a separate connection, which sees only committed rows, and return them."""
        self._was_called = True
        with self._oracle_connection().cursor() as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall())

    def begin(self, test: TestInfo) -> None:
        """Note the connections' settings, and where the test's statements start in the server's history."""
        self._nodeid, self._began = test.nodeid, monotonic()
        if self.entrance.tap.is_silent() and not test.measured:
            return  # Nothing has happened since the last test began.
        with suppress(pymysql.Error):  # The reset connects again.
            self._undo.adopt(self.states[-1])
            self._table_uses = self._read_table_uses() if test.measured else None
            self._admin.rows(_BEGIN)

    def adopt_clients(self) -> None:
        """Record the settings that a wide fixture gave its connections as the ones that a reset restores."""
        self._opened = [connection for connection in self._opened if connection is self._connection]
        with suppress(pymysql.Error):
            self._undo.adopt(self.states[-1])
            self._count_table_uses_afresh()

    def put_clients_back(self) -> None:
        """Undo what the test did to the settings of connections that were open before it."""
        with suppress(pymysql.Error):
            self._undo.put_clients_back(self.states[-1])

    def touched(self) -> Collection[str] | None:
        """The tables that the server has opened since the test began."""
        with suppress(pymysql.Error):
            if (before := self._table_uses) is not None and (now := self._read_table_uses()) is not None:
                return [table for table, uses in now.items() if uses != before.get(table, 0)]
        return None

    def server_errors(self, log: str) -> list[str]:
        """The statements that failed. Of those that the server has forgotten, the errors' names."""
        errors = []
        with suppress(pymysql.Error):
            for thread, text, error in self._history(_FAILED):
                if (duplicate := _DUPLICATE.search(error)) and is_secret_name(duplicate[2]):
                    recognise(duplicate[1])
                errors.append(f"[{thread}] {error}\n    {with_column_names(text, self._columns_of)}")
            if self._direct.managed and self._admin.column(_BEGAN_AT, _BEGIN) == [0]:
                # The server's clock is read first, so that a slow answer can only move the start back.
                [now] = self._admin.column("select unix_timestamp(now(6))")
                start = float(now) - (monotonic() - self._began)
                forgotten = [
                    f"ERROR {number}: {name.removeprefix('ER_').replace('_', ' ').lower()} ({name})"
                    for number, name in self._admin.rows(
                        _ERRORS_SINCE, self.user, start, self.database, start
                    )
                    if not any(f"] ERROR {number}: " in error for error in errors)
                ]
                errors[:0] = ["\n".join([*forgotten, _FORGOTTEN])] if forgotten else []
        return errors

    def evidence(self) -> Mapping[str, str]:
        """The test's last 200 statements, and the tables that open transactions hold.

        On a bridged server the statements need the consumer `events_statements_history_long` of the
        performance schema.
        """
        found = {}
        with suppress(pymysql.Error):
            found["open transactions"] = "\n".join(
                f"connection {session.id} {'writes' if lock.writes else 'reads'} {lock.name}"
                for session in self._undo.sessions_with_locks()
                for lock in sorted(session.locks)
                if lock.kind == "TABLE"
            )
            found["SQL trace"] = "\n".join(
                f"[{thread}] {with_column_names(text, self._columns_of)}\n    {error}".rstrip()
                for thread, text, error in reversed(self._history(_TRACE))
            )
        return {title: text for title, text in found.items() if text}

    def lock_waits(self) -> LockWaits | None:
        """For `race_sweep`: the sessions that wait for a lock, and for whom."""
        return lock_waits(self._admin)

    def keep(self) -> str | None:
        """Copy what is committed to a new database, and return a `mysql` command that opens the copy."""
        name = f"{self._name_prefix}__kept{next(self._kept_numbers)}"
        with closing(Admin(self._server_admin.address)) as admin:
            write_mark(admin, name, dated_mark())
            admin.rows(f"create database {quoted(name)}")
            admin.use(name)
            self._undo.snapshot(self.database).fill(admin)
        # A worker's own account goes with its database.
        address = self._direct if self._dedicated else Address.of(self.server)
        port = self.server.kept_port or address.port
        return shlex.join(["mysql", f"-h{address.host}", f"-P{port}", f"-u{address.user}", "-p", name])

    def activity(self) -> Activity:
        """Whether clients have read or written, by the server's count of their account's statements."""
        was_called, self._was_called = self._was_called, False
        seen = self.entrance.tap.activity(lambda: self._undo.activity(self.states[-1]))
        return "written" if was_called and seen == "unknown" else seen

    def capture(self) -> State:
        """Save the databases. The connections that are open now are the fixture's to close."""
        self._opened = [connection for connection in self._opened if connection is self._connection]
        self._was_called = False
        with self._as_reset_error("saved"):
            return self._undo.capture(self.states[-1])

    def discard(self, state: State) -> None:
        """Drop the copies that only this state needed."""
        self._undo.discard(state, self.states)

    def restart(self) -> None:
        """Kill a dedicated server, and bring it back at the same address with what was committed."""
        super().restart()
        self._disconnect()
        self._undo.after_restart(self.states)

    def restore(self, state: State) -> None:
        """Restore whatever differs from `state`, and report what the test left open or cannot be undone."""
        __tracebackhide__ = True
        sessions = self._undo.sessions
        sessions.closed |= self._disconnect()
        self._was_called = False
        with self._as_reset_error("put back"):
            unreset_ids = self._undo.restore(state)
        self.removed.update(*(snapshot.removed for snapshot in state.databases.values()))
        ended, sessions.ended = sessions.ended, []
        not_undone, sessions.not_undone = sessions.not_undone, []
        if unreset_ids:
            self._recipe.notice(
                "ids go on counting in tables that a wide fixture's open transaction has used"
            )
        if not_undone:
            wider = ' With server = "dedicated" a reset covers the whole server.'
            raise RuleViolation(
                "ERR_MYSQL_NOT_UNDONE",
                f"{self._nodeid} left changes in {self.server.key} that seamkit cannot undo",
                "\n".join(not_undone),
                f"Undo them before the test or its fixture ends.{'' if self._has_whole_server else wider}",
            )
        if ended:
            left = RuleViolation(
                "ERR_MYSQL_LEFT_OPEN",
                f"{self._nodeid} left a transaction or lock in {self.server.key}, which seamkit ended",
                "\n".join(ended),
                "Commit, roll back or close before the test ends.",
            )
            warnings.warn(str(left), stacklevel=1)

    def close(self) -> None:
        """Drop the database and its account, unless the whole server is about to go."""
        self._disconnect()
        self._admin.close()
        with closing(self._server_admin):
            if self.server.shared:
                self._drop()

    @contextmanager
    def _as_reset_error(self, action: str) -> Iterator[None]:
        try:
            yield
            self._count_table_uses_afresh()
        except pymysql.Error as error:
            cause = f"the database of {self.server.key} could not be {action}"
            raise SeamkitError("INTEGRATION.MYSQL.RESET_FAILED", cause, message(error)) from None

    def _select(self, column: str | None, table: tuple[str, ...], where: Mapping[str, object]) -> str:
        escape = self._oracle_connection().escape
        conditions = " and ".join(f"{quoted(name)} <=> {escape(value)}" for name, value in where.items())
        what = "count(*)" if column is None else quoted(column)
        return f"select {what} from {quoted(*table)} where {conditions or 'true'} limit 2"

    def _history(self, query: str) -> list[Any]:
        """Ask the server's history about this test's statements. seamkit's own are left out."""
        oracle = connection_id(self._oracle) if self._oracle else 0
        [began] = self._admin.column(_BEGAN_AT, _BEGIN)
        rows = self._admin.rows(query, self.database, self._has_whole_server, began, oracle)
        return [row for row in rows if not row[1].startswith(OWN_PREFIX)]

    def _columns_of(self, table: str) -> list[str]:
        names = [self.database, *map(unquoted, re.findall(NAME, table))]
        return self._admin.column(_VISIBLE_COLUMNS, *names[-2:]) if len(names) > 1 else []

    def _count_table_uses_afresh(self) -> None:
        """Start counting again, so that a wide fixture's or seamkit's uses of tables are not the test's."""
        if self._table_uses is not None:
            self._table_uses = self._read_table_uses()

    def _read_table_uses(self) -> dict[str, int] | None:
        return dict(self._admin.rows(_TABLE_USES, self.database)) if self._undo.is_observable else None

    def _oracle_connection(self) -> Connection:
        if not (self._oracle and self._oracle.open):
            self._oracle = self._direct.connect(autocommit=True)
        return self._oracle

    def _clean_up_failed_start(self) -> None:
        self._admin.close()
        with suppress(pymysql.Error), closing(self._server_admin):
            self._drop()

    def _drop(self) -> None:
        if self._dedicated:
            return
        if self._admin is not self._server_admin:  # The bridge's login cannot end the account's connections.
            with suppress(pymysql.Error), closing(Admin(self._admin.address)) as account:
                end_connections(account, self.database)
        self._server_admin.reconnect()
        drop_marked(self._server_admin, self.database)

    def _disconnect(self) -> set[int]:
        """Close the connections that the test was given, and return their ids."""
        opened = [
            connection for connection in (*self._opened, self._oracle) if connection and connection.open
        ]
        ids = {connection_id(connection) for connection in opened}
        for connection in opened:
            close(connection)
        self._opened, self._connection, self._oracle = [], None, None
        return ids
