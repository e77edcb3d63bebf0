"""Undoes what a test leaves on connections that stay open: transactions, locks and session settings.

- A connection of this process is repaired through its driver's object, and stays open. MySQL lets nobody else
  end a connection's transaction or change its settings, short of killing it.
- A connection of another process is killed, but only if it holds something or has changed its settings.
- What a wide fixture holds is left alone. Its open transaction goes back to a savepoint.
"""

import asyncio
import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import pymysql
from pymysql.constants import ER

from seamkit.core.clock import poll
from seamkit.services.mysql.activity import Lock, Session, add_locks, list_sessions
from seamkit.services.mysql.admin import Admin, quoted, setting_literal
from seamkit.services.mysql.server_state import differences
from seamkit.spi.instances import live_instances

_TABLES = """
    select table_name from information_schema.tables
    where table_schema = database() and table_type = 'BASE TABLE'
"""
_SETTINGS = """
    select variable_name, variable_value from performance_schema.variables_by_thread where thread_id = %s
"""
_USER_VARIABLES = """
    select variable_name, variable_value from performance_schema.user_variables_by_thread
    where thread_id = %s and variable_value is not null
"""
_STATEMENT_COUNT = """
    select count_star from performance_schema.events_statements_summary_by_thread_by_event_name
    where thread_id = %s and event_name = %s
"""
_TEMPORARY_NAMES = """
    select ifnull(schema_name, ''), digest_text from performance_schema.events_statements_summary_by_digest
    where digest_text like 'CREATE TEMPORARY TABLE %'
"""
_TEMPORARY_COUNT = """
    select count(*) from information_schema.innodb_temp_table_info
    join information_schema.innodb_session_temp_tablespaces using (space) where id = %s
"""
_TABLE_NAME = re.compile(r"(?:(`(?:[^`]|``)+`) \. )?(`(?:[^`]|``)+`)")
#: Session variables that change by themselves, or with the connection's database.
_NOT_SETTINGS = re.compile(
    r"timestamp|(last_)?insert_id|identity|rand_seed\d|(warning|error)_count|statement_id|gtid_.*"
    r"|(character_set|collation)_database|pseudo_thread_id|original_commit_timestamp"
)
_ROLLBACK = "rollback and no chain no release"
#: How long a statement gets to end, and the server to notice that a client has closed its connection.
_GRACE = 0.5


#: The connections at a checkpoint, with their transactions and locks, by connection id.
Held = dict[int, Session]


class Settings(NamedTuple):
    """The state of a connection that outlasts its transactions."""

    #: `Session.statement` when this was read. While that stays the same, nothing has changed.
    statement: int | None
    #: For each part of the state, the statement that gives it its value.
    statements: dict[str, str]
    #: The numbers of SET ROLE and CREATE TABLE statements. Roles and tables are read only when these rise.
    counts: tuple[int, int]
    #: For each temporary table, the checksum of its rows.
    temporary: dict[str, object]


class Sessions:
    """The connections of one lease's clients, which are those for which `is_own(user, database)` holds.

    `observable` says whether the performance schema can be read. Without it, much less can be seen.
    """

    def __init__(
        self, admin: Admin, local: "LocalConnections", is_own: Callable[[str, str], bool], *, observable: bool
    ) -> None:
        self._admin = admin
        self._local = local
        self._is_own = is_own
        self._observable = observable
        [self._started] = admin.column("select unix_timestamp()")
        #: The connections and statements that ran longer than `_GRACE`: now, and when the test began.
        self._slow: set[tuple[int, int | None]] = set()
        self._slow_before = self._slow
        #: Each connection's settings as they were last read.
        self._settings: dict[int, Settings] = {}
        #: The earlier settings of connections that have changed them. The next reset restores these.
        self.replaced: dict[int, Settings] = {}
        #: Connections that the lease has closed itself, which the server may not have noticed yet.
        self.closed: set[int] = set()
        #: Lines for the lease's warning and for its error. The lease empties both lists after a reset.
        self.ended: list[str] = []
        self.not_undone: list[str] = []

    def forget(self) -> None:
        """Forget every connection, after a restart of the server."""
        self._settings, self.replaced, self.closed = {}, {}, set()
        self._local.forget()

    def read(self) -> list[Session]:
        """List the connections, without their locks.

        The server records a statement's end only just after its reply, so this waits briefly for busy ones.
        """
        found = self._list()
        awaited = {(session.id, session.statement) for session in found if session.is_busy} - self._slow

        def is_pending(session: Session) -> bool:
            is_finishing = session.is_busy and (session.id, session.statement) in awaited
            return is_finishing or session.id in self.closed

        def has_settled() -> bool:
            found[:] = self._list()
            return not any(map(is_pending, found))

        if any(map(is_pending, found)):
            poll(has_settled, timeout=_GRACE, interval=0.001)
        busy = {(session.id, session.statement) for session in found if session.is_busy}
        self._slow = busy & (awaited | self._slow)
        self.closed &= {session.id for session in found}
        return found

    def with_locks(self, sessions: list[Session]) -> list[Session]:
        """Add each connection's locks. Without the performance schema, add only its transaction."""
        if not self._observable:
            return [session._replace(transaction=self._ask_for_transaction(session)) for session in sessions]
        return add_locks(self._admin, sessions)

    def set_savepoints(self, savepoint: str) -> Held:
        """Set a savepoint in each open transaction, and return the connections for a checkpoint."""
        for session in self.with_locks(self.read()):
            if session.transaction and not session.is_busy:
                with suppress(Unreachable):
                    self._local.run(session.id, f"savepoint {savepoint}")
        return {session.id: session for session in self.with_locks(self.read())}

    def end_transactions(self, held: Held, savepoint: str) -> bool:
        """End the transactions and locks that are not in `held`. Return whether any client is connected."""
        if not (sessions := self.with_locks(self.read())):
            self._settings, self.replaced = {}, {}
            return False
        remaining = []
        for session in sessions:
            before = held.get(session.id)
            if before and _is_in_held_transaction(session, held):
                savepoint_rollbacks = session.savepoint_rollbacks
                if self._roll_back_to(savepoint, session, before):
                    savepoint_rollbacks += 1
                held[session.id] = before._replace(
                    savepoints=session.savepoints, savepoint_rollbacks=savepoint_rollbacks
                )
            if not self._observable and not before and not session.is_busy:
                with suppress(Unreachable):
                    self._local.run(session.id, "do release_all_locks()")
            if has_new_transaction_or_lock(session, held):
                remaining.append(session)
                self._release(session, held)
        if remaining:
            self._end_by_force(remaining, held)
        if not self._observable:
            self._end_unseen_transactions(held)
        # A statement that is still running, or a reader of the binary log, would go on into the next test.
        earlier = self._slow_before | {(session.id, session.statement) for session in held.values()}
        running = self._slow - earlier
        for session in self._list() if running and self._observable else ():
            if session.is_busy and (session.id, session.statement) in running:
                self._kill(session)
                self.ended.append(f"connection {session.id}, whose statement was still running")
        return True

    def free_tables(self, database: str, tables: Collection[str], required: bool) -> Collection[str]:
        """Return those of `tables` whose definitions can be changed, which even a reader prevents.

        If the change is `required`, idle connections that hold one of the tables are killed.
        """
        taken = set()
        for session in self.with_locks(self._list()) if self._observable else ():
            names = {lock.name for lock in session.locks if lock.database == database} & set(tables) - {""}
            if names and not session.is_busy:
                if required:
                    self._kill(session)
                    self.ended.append(session.describe())
                else:
                    taken |= names
        return [table for table in tables if table not in taken]

    def adopt_settings(self) -> None:
        """Record the connections' present settings as the ones that a reset restores."""
        self._settings = {
            session.id: settings for session in self.read() if (settings := self._read_settings(session))
        }
        self._slow_before = self._slow

    def have_settings_changed(self) -> bool:
        """Whether an adopted connection has changed its settings since they were last read."""
        has_changed = False
        for session in self.read() if self._settings else ():
            if (before := self._settings.get(session.id)) and (now := self._read_settings(session)):
                self._settings[session.id] = now
                if _differences(now, before):
                    self.replaced.setdefault(session.id, before)
                    has_changed = True
        return has_changed

    def restore_settings(self, changed_globals: Mapping[str, str]) -> None:
        """Give each connection the settings that it had before the test, or kill it."""
        kept, changed = {}, []
        for session in self.read():
            before = self.replaced.get(session.id) or self._settings.get(session.id)
            if (now := self._read_settings(session)) is None:
                continue
            # A connection that the test opened has no earlier state, but for what it took from the server.
            inherited = {
                name: f"set session {name} = default"
                for name, value in changed_globals.items()
                if now.statements.get(name) == _assignment(name, value)
            }
            wanted = before or now._replace(statements=now.statements | inherited, temporary={})
            try:
                if self._apply_settings(session, now, wanted):
                    changed.append(session.id)
            except Unreachable as error:
                self._kill(session)
                report = self.not_undone if before else self.ended
                report.append(f"{', '.join(_differences(now, wanted))} of connection {session.id}: {error}")
                continue
            kept[session.id] = now._replace(statement=None) if session.id in changed else now
        self._settings, self.replaced = kept, {}
        if changed:
            self.adopt_settings()

    def _list(self) -> list[Session]:
        sessions = list_sessions(self._admin, observable=self._observable)
        return [session for session in sessions if self._is_own(session.user, session.database or "")]

    def _ask_for_transaction(self, session: Session) -> int | None:
        """Detect a transaction by a statement that fails inside one, and does nothing outside one."""
        try:
            if not session.is_busy:
                self._local.run(session.id, "set transaction read write")
        except Unreachable as error:
            return 1 if "1568" in str(error) else None  # ER_CANT_CHANGE_TX_CHARACTERISTICS
        return None

    def _end_unseen_transactions(self, held: Held) -> None:
        """Without the performance schema, detect other processes' transactions by locking every table."""
        idle = [session for session in self._list() if not session.is_busy]
        others = [session for session in idle if not self._local.can_reach(session.id)]
        if not others or not (tables := self._admin.column(_TABLES)):
            return
        names = [f"connection {session.id} of another process" for session in others]
        if any(session.id in held and session.transaction for session in self.with_locks(idle)):
            cause = "without the performance schema, a wide fixture's transaction hides it"
            self.not_undone += [f"any transaction of {name}: {cause}" for name in names]
            return
        try:
            self._admin.rows(f"lock tables {', '.join(f'{quoted(table)} write' for table in tables)}")
            self._admin.rows("unlock tables")
        except pymysql.Error as error:
            if error.args[0] not in (ER.LOCK_WAIT_TIMEOUT, ER.LOCK_DEADLOCK):
                raise
            for session in others:
                self._kill(session)
            self.ended += [f"{name}, which may have held a table" for name in names]

    def _roll_back_to(self, savepoint: str, session: Session, before: Session) -> bool:
        """Undo the test's part of a wide fixture's transaction. Return whether that was done."""
        # A suite that has gone back to a savepoint and set a new one would lose that.
        has_own = (
            session.savepoints > before.savepoints
            and session.savepoint_rollbacks > before.savepoint_rollbacks
        )
        if not (has_own or session.is_busy):
            with suppress(Unreachable):  # The suite has gone back further, and the savepoint is gone.
                self._local.run(session.id, f"rollback to savepoint {savepoint}")
                return True
        return False

    def _release(self, session: Session, held: Held) -> None:
        """Roll back and unlock through the connection's own driver, if it is in this process."""
        if session.is_busy:
            return
        locks = _new_locks(session, held)
        names = [lock.name for lock in locks if lock.kind == "USER LEVEL LOCK"]
        statements = [] if _is_in_held_transaction(session, held) else [_ROLLBACK]
        if any(lock.outlasts_transactions and lock.kind != "USER LEVEL LOCK" for lock in locks):
            is_backup = any(lock.kind == "BACKUP LOCK" and lock.mode == "SHARED" for lock in locks)
            statements += ["unlock tables", "unlock instance"] if is_backup else ["unlock tables"]
        try:
            for statement in statements:
                self._local.run(session.id, statement)
            for name in map(setting_literal, names):  # A name can be locked several times over.
                while self._local.run(session.id, f"select release_lock({name})") == [(1,)]:
                    pass
        except Unreachable:
            return
        if any(lock.writes for lock in locks):
            self.ended.append(session.describe())

    def _end_by_force(self, sessions: list[Session], held: Held) -> None:
        """Kill the connections that keep their transaction or locks. A client that moves on is spared."""
        earlier = {session.id: session for session in sessions}
        stuck: list[Session] = []

        def all_have_let_go() -> bool:
            stuck[:] = [
                session
                for session in self.with_locks(self._list())
                if session.id in earlier
                and session.transaction in (None, earlier[session.id].transaction)
                and has_new_transaction_or_lock(session, held)
            ]
            return not stuck

        poll(all_have_let_go, timeout=_GRACE, interval=0.002)
        for session in stuck:
            self._kill(session)
            if session.id not in self.closed and session.describe() not in self.ended:
                self.ended.append(session.describe())

    def _kill(self, session: Session) -> None:
        self._admin.kill(session.id)
        # The connection is listed until its rollback has finished.
        poll(lambda: all(other.id != session.id for other in self._list()), timeout=30, interval=0.002)

    def _read_settings(self, session: Session) -> Settings | None:
        """Read a connection's settings. Return None where they cannot be seen."""
        before = self._settings.get(session.id)
        is_unchanged = before and session.statement is not None and before.statement == session.statement
        if session.is_busy or is_unchanged:
            return before
        admin = self._admin
        try:
            values = dict(
                admin.rows(_SETTINGS, session.thread)
                if self._observable
                else self._local.run(session.id, "show session variables")
            )
        except Unreachable:
            return None
        if not values:  # It has just been closed.
            return None
        statements = {
            name: _assignment(name, value or "")
            for name, value in values.items()
            if not _NOT_SETTINGS.fullmatch(name)
        }
        if session.database:
            statements["database"] = f"use {quoted(session.database)}"
        if not self._observable:
            return Settings(None, statements, (0, 0), {})
        # Unless it is set, a connection's time is the server's, to the microsecond.
        [now] = admin.column("select unix_timestamp()")
        time = float(values["timestamp"])
        is_set = time.is_integer() or not self._started - 1 <= time <= now + 1
        statements["timestamp"] = f"set timestamp = {values['timestamp'] if is_set else 'default'}"
        for name, value in admin.rows(_USER_VARIABLES, session.thread):
            text = value.decode(errors="replace")
            literal = setting_literal(text) if text.encode() == value else f"x'{value.hex()}'"
            statements[f"@{name}"] = f"set @{quoted(name)} = {literal}"
        roles, tables = (
            sum(admin.column(_STATEMENT_COUNT, session.thread, f"statement/sql/{kind}"))
            for kind in ("set_role", "create_table")
        )
        statements["role"] = self._role(session, roles, before)
        has_tables = tables != (before.counts[1] if before else 0) or (before and before.temporary)
        temporary = self._temporary_tables(session) if has_tables else {}
        return Settings(session.statement, statements, (roles, tables), temporary)

    def _role(self, session: Session, count: int, before: Settings | None) -> str:
        """The statement that gives a connection its present role."""
        if before and count == before.counts[0]:
            return before.statements["role"]
        if not count:
            return "set role default"
        try:
            return f"set role {self._local.run(session.id, 'select current_role()')[0][0]}"
        except Unreachable:
            return f"set role /* unknown, after {count} changes */"

    def _temporary_tables(self, session: Session) -> dict[str, object]:
        """The server lists no connection's temporary tables, so each name that any has used is tried."""
        names = {
            f"{found[1] or quoted(database)}.{found[2]}"
            for database, text in self._admin.rows(_TEMPORARY_NAMES)
            if (found := _TABLE_NAME.search(text))
            and (self._is_own("", database) or not database.startswith("seamkit_"))
        }
        tables: dict[str, object] = {}
        try:
            if names:
                # So that a later error means that a table is not there.
                self._local.run(session.id, "do 0")
            for name in sorted(names):
                with suppress(Unreachable):
                    definition = self._local.run(session.id, f"show create table {name}")[0][1]
                    if definition.startswith("CREATE TEMP"):
                        tables[name] = self._local.run(session.id, f"checksum table {name}")[0][1]
            if tables and not session.transaction:
                self._local.run(session.id, _ROLLBACK)
        except Unreachable:
            with suppress(pymysql.OperationalError):  # The account may not look.
                [count] = self._admin.column(_TEMPORARY_COUNT, session.id)
                return {f"number {number + 1}": None for number in range(count)}
        return tables

    def _apply_settings(self, session: Session, now: Settings, wanted: Settings) -> bool:
        """Send the statements that turn `now` into `wanted`. Return whether there were any."""
        statements = [
            f"drop temporary table {name}" for name in now.temporary if name not in wanted.temporary
        ]
        for name, checksum in wanted.temporary.items():
            if name not in now.temporary or now.temporary[name] != checksum:
                self.not_undone.append(f"the temporary table {name} of connection {session.id}")
        # Sorted, because setting a character set also sets its collation.
        for name in differences(now.statements, wanted.statements):
            unset = f"set @{quoted(name[1:])} = null" if name[0] == "@" else ""
            statement = wanted.statements.get(name, unset)
            would_commit = name == "autocommit" and session.transaction
            if statement and not would_commit:
                statements.append(statement)
                if name == "character_set_client":
                    self._local.use_character_set(session.id, bytes.fromhex(statement.split("'")[1]).decode())
        for statement in statements:
            self._local.run(session.id, statement)
        if statements and not session.transaction:
            self._local.run(session.id, _ROLLBACK)
        return bool(statements)


def has_new_transaction_or_lock(session: Session, held: Held) -> bool:
    """Whether a connection has a transaction or lock that a reset would end."""
    if _is_in_held_transaction(session, held):
        return any(lock.outlasts_transactions for lock in _new_locks(session, held))
    return bool(session.transaction or _new_locks(session, held))


def _new_locks(session: Session, held: Held) -> frozenset[Lock]:
    return session.locks - held[session.id].locks if session.id in held else session.locks


def _is_in_held_transaction(session: Session, held: Held) -> bool:
    before = held.get(session.id)
    return bool(session.transaction and before and session.transaction == before.transaction)


def _assignment(name: str, value: str) -> str:
    is_null = name == "character_set_results" and not value
    return f"set session {name} = {'null' if is_null else setting_literal(value)}"


def _differences(now: Settings, wanted: Settings) -> list[str]:
    parts = differences(now.statements, wanted.statements)
    return parts + (["temporary tables"] if now.temporary != wanted.temporary else [])


_DRIVER_CLASSES = (
    ("pymysql.connections", "Connection"),
    ("MySQLdb.connections", "Connection"),
    ("mysql.connector.abstracts", "MySQLConnectionAbstract"),
    ("aiomysql.connection", "Connection"),
    ("asyncmy.connection", "Connection"),
)
_ASYNC_TIMEOUT = 10


class Unreachable(Exception):
    """The connection is not this process's, or it does not take the statement."""


class LocalConnections:
    """Sends statements through the application's own connection objects, in this process.

    An object counts only if it is connected to one of `ports`, and its server has this `server_uuid`.
    """

    def __init__(self, ports: Collection[int], server_uuid: str) -> None:
        self._ports = ports
        self._server_uuid = server_uuid
        self._objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._not_local: set[int] = set()
        #: Whether a statement was sent since the reset last cleared this flag.
        self.has_sent = False

    def forget(self) -> None:
        """Forget the objects found so far, because a restarted server uses the same ids again."""
        self._objects.clear()
        self._not_local.clear()

    def run(self, connection: int, sql: str) -> list[tuple[Any, ...]]:
        """Send a statement on the idle connection that has this id."""
        return self._send(self._find(connection), sql)

    def can_reach(self, connection: int) -> bool:
        """Whether the idle connection that has this id is this process's."""
        with suppress(Unreachable):
            return self._find(connection) is not None
        return False

    def use_character_set(self, connection: int, name: str) -> None:
        """Tell the connection's driver to encode in the character set that is about to be restored."""
        with suppress(Exception):  # Not every driver can be told.
            self._find(connection).set_character_set(name)

    def _find(self, connection: int) -> Any:
        if (known := self._objects.get(connection)) is not None and _id_and_port(known)[0] == connection:
            return known
        for candidate in () if connection in self._not_local else _connection_objects():
            number, port = _id_and_port(candidate)
            if number == connection and port in self._ports:
                with suppress(Unreachable):
                    [(server_uuid,)] = self._send(candidate, "select @@server_uuid")
                    if server_uuid == self._server_uuid:
                        self._objects[connection] = candidate
                        return candidate
        self._not_local.add(connection)
        raise Unreachable("it belongs to another process, or to a driver that seamkit does not know")

    def _send(self, client: Any, sql: str) -> list[tuple[Any, ...]]:
        self.has_sent = True
        try:
            loop = getattr(client, "loop", None)
            if loop is None:
                with client.cursor() as cursor:
                    cursor.execute(sql)
                    rows = cursor.fetchall() if cursor.description else ()
            elif loop.is_closed():
                raise RuntimeError("its event loop is closed")
            elif loop.is_running():
                rows = asyncio.run_coroutine_threadsafe(_send_async(client, sql), loop).result(_ASYNC_TIMEOUT)
            else:
                rows = loop.run_until_complete(_send_async(client, sql))
        except Exception as error:  # Each driver has errors of its own.
            raise Unreachable(error) from None
        values = (row.values() if isinstance(row, Mapping) else row for row in rows)
        return [tuple(map(_as_text, row)) for row in values]


async def _send_async(client: Any, sql: str) -> Any:
    async with asyncio.timeout(_ASYNC_TIMEOUT), client.cursor() as cursor:
        await cursor.execute(sql)
        return await cursor.fetchall() if cursor.description else ()


def _as_text(value: object) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes | bytearray) else value


def _connection_objects() -> list[Any]:
    classes = [
        getattr(sys.modules[module], name) for module, name in _DRIVER_CLASSES if module in sys.modules
    ]
    return live_instances(classes)


def _id_and_port(client: Any) -> tuple[int | None, int | None]:
    """The id that the server gave the connection, and the port that it was opened to."""
    with suppress(Exception):  # It is closed, or was never opened.
        if hasattr(client, "server_port"):
            return client.connection_id, int(client.server_port)
        return client.thread_id(), int(getattr(client, "port", None) or client._port)
    return None, None
