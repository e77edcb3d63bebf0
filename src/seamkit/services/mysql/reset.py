"""Saves the state that a lease's clients can reach, and restores it after each test.

- A reset compares each database with its snapshot, so it does not matter who wrote, or how. The server's
  counts of statements decide only whether there was a request, and whether definitions must be compared.
- Definitions are saved in memory. Rows are copied to other tables of the same server, so no value passes
  through text.
- Each copy, and the first restore from it, is checked against the digest of the original.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

import pymysql
from pymysql.constants import ER

from seamkit.core.errors import SeamkitError
from seamkit.services.mysql import OWN_USER, catalog
from seamkit.services.mysql.activity import (
    DEFINING,
    INDIRECT,
    WRITING,
    Counts,
    Session,
    StatementCounter,
    is_observable,
    kinds_sent_between,
    server_counts,
)
from seamkit.services.mysql.admin import Address, Admin, close, connection_id, quoted
from seamkit.services.mysql.catalog import COPY_PREFIX, Definition, Layout
from seamkit.services.mysql.ownership import database_family, drop_database, end_connections, mark_database
from seamkit.services.mysql.server_state import Items, Key, ServerState
from seamkit.services.mysql.sessions import (
    Held,
    LocalConnections,
    Sessions,
    Settings,
    has_new_transaction_or_lock,
)
from seamkit.spi import Activity

T = TypeVar("T")
_Definitions = dict[catalog.Key, Definition]
_ACTIVITIES_BY_STRENGTH: tuple[Activity, ...] = ("none", "read", "unknown", "written")

#: A table with more rows is read again only when the server says that it was written.
_LARGE = 500
_NEEDS_A_KEY = """
    show variables where value = 'ON'
    and variable_name in ('sql_require_primary_key', 'sql_generate_invisible_primary_key')
"""

#: `Sessions.free_tables` for one database: given tables and `required`, it returns those that can be altered.
FreeTables = Callable[[Collection[str], bool], Collection[str]]


class State(NamedTuple):
    """The seeded state or a checkpoint: everything that a reset restores."""

    databases: dict[str, "Snapshot"]
    #: The accounts, settings and other items of the server that the lease had changed.
    server: Items
    #: The transactions and locks that wide fixtures held.
    held: Held
    #: The name of the savepoint that was set in the transactions of `held`.
    savepoint: str
    #: The settings that connections had before the fixture of this state changed them.
    replaced: dict[int, Settings]


class Undo:
    """Observes, saves and restores the state of the lease whose clients log in as `login`.

    They connect directly or at `port`. `whole_server` says that no other lease or run uses the server.
    """

    def __init__(self, admin: Admin, login: Address, port: int, *, whole_server: bool) -> None:
        self._admin = admin
        self._login = login
        self._whole_server = whole_server
        self.is_observable = is_observable(admin)
        self._has_own_account = login.user != admin.address.user
        counted_user = login.user if self.is_observable and self._has_own_account else ""
        self._statements = StatementCounter(admin, counted_user)
        self._local = LocalConnections({port, login.port}, admin.column("select @@server_uuid")[0])
        self.sessions = Sessions(admin, self._local, self._is_own, observable=self.is_observable)
        self._server = ServerState(admin, "" if whole_server else login.database, may_watch=login.managed)
        # Suites that drop every database of a server pass over the server's own.
        self._copies = RowCopies(admin, "sys" if whole_server else mark_database(login.database))
        self._savepoints = count(1)
        #: The strongest activity that `activity` has not reported yet.
        self._activity: Activity = "none"
        #: Whether clients have sent anything since their settings were last adopted or restored.
        self._has_new_requests = True
        #: At the last look: whether a statement was running, and whether the clients' counts were unknown.
        self._has_running_statement = False
        self._is_uncounted = False
        #: The connections whose open transaction had written at the last look, with its number.
        self._writers: set[tuple[int, int | None]] = set()
        #: The server's counters at the last look, and when the definitions were last known to be right.
        self._counts: Counts = {}
        self._counts_at_last_comparison: Counts | None = None
        #: Whether no client of the server has sent anything since `_counts` was read.
        self._has_latest_counts = False
        #: What wide fixtures that have ended had changed on the server.
        self._left_by_fixtures: set[Key] = set()
        self._cache_password()

    def activity(self, state: State) -> Activity:
        """Whether clients have read or written since the last call."""
        try:
            self._observe(state)
            if self._activity != "none":
                if self.sessions.have_settings_changed():
                    self._note("written")
                self._discount_own_statements()
        except pymysql.Error:  # A client has ended seamkit's connection, or stands in its way.
            self._note("written")
        activity, self._activity = self._activity, "none"
        return activity

    def sessions_with_locks(self) -> list[Session]:
        """The lease's connections, with their locks."""
        return self.sessions.with_locks(self.sessions.read()) if self.is_observable else []

    def adopt(self, state: State) -> None:
        """Record the connections' present settings as the ones that the next reset restores."""
        self._observe(state)
        if self._has_new_requests:
            self._has_new_requests = False
            self.sessions.adopt_settings()
            self._discount_own_statements()

    def put_clients_back(self, state: State) -> None:
        """Restore the connections' settings alone. The next reset reports any that could not be restored."""
        self._observe(state)
        if self._has_new_requests:
            self.sessions.restore_settings({})
            self._discount_own_statements()

    def snapshot(self, database: str) -> "Snapshot":
        """Save what one database holds now."""
        self._admin.use(database)
        return Snapshot.take(self._admin, self._copies)

    def capture(self, latest: State | None = None) -> State:
        """Save the present state. `latest` is the one before it."""
        return self._retry_once(partial(self._capture, latest))

    def discard(self, state: State, remaining: Sequence[State]) -> None:
        """Free what only `state` needed."""
        self._counts_at_last_comparison = None
        self.sessions.replaced |= state.replaced
        self._left_by_fixtures |= {key for key in state.server if key[0] in ("database", "account")}
        with suppress(pymysql.Error):  # The next discard drops them.
            self._copies.keep_only(snapshot for kept in remaining for snapshot in kept.databases.values())

    def restore(self, state: State) -> list[str]:
        """Go back to `state`. Return the tables whose next id an open transaction kept from going back."""
        return self._retry_once(partial(self._restore, state), may_end_clients=True)

    def after_restart(self, states: Sequence[State]) -> None:
        """Connect again, and forget the connections and counters that the server has lost."""
        self._admin.reconnect()
        self._forget_counts()
        self._server.forget_counts()
        self.sessions.forget()
        for state in states:
            state.held.clear()
            state.replaced.clear()
        self._cache_password()
        self._note("written")

    def _is_own(self, user: str, database: str) -> bool:
        """Whether a connection with this user and default database is a client of this lease."""
        if user == OWN_USER:
            return False
        if self._whole_server or (self._has_own_account and user == self._login.user):
            return True
        return database == self._login.database

    def _note(self, activity: Activity) -> None:
        self._activity = max(self._activity, activity, key=_ACTIVITIES_BY_STRENGTH.index)
        self._has_new_requests = True

    def _observe(self, state: State) -> None:
        """Read what clients have sent since the last look, and note it for `activity`."""
        if self._statements.is_quiet() and not self._has_running_statement:
            return
        sessions = self.sessions.read()
        sent = self._statements.read()
        self._has_running_statement = any(session.is_busy for session in sessions)
        self._has_latest_counts = sent != {} or self._has_running_statement
        if not self._has_latest_counts:
            return
        before, self._counts = self._counts, server_counts(self._admin)
        for session in sessions:
            self._server.watch(session.database or "")
        has_changed_server = self._server.observe(self._counts, sent)
        self._is_uncounted = sent is None
        if sent is None:
            self._note("written" if self._whole_server or has_changed_server else "unknown")
            return
        kinds = set(sent)
        if any(re.match(INDIRECT, kind) for kind in sent):
            # The rows that a prepared statement changed are counted, but not those of a stored program.
            unseen = WRITING if "stmt" in sent else DEFINING
            kinds |= {kind for kind in kinds_sent_between(before, self._counts) if re.match(unseen, kind)}
        sessions = self.sessions.with_locks(sessions)
        earlier_writers = self._writers
        self._note_writers(sessions)
        has_written = (
            has_changed_server
            or any(re.match(WRITING, kind) for kind in kinds)
            or any(has_new_transaction_or_lock(session, state.held) for session in sessions)
            or earlier_writers - self._writers  # It may have committed.
        )
        self._note("written" if has_written else "read")

    def _note_writers(self, sessions: Sequence[Session]) -> None:
        self._writers = {
            (session.id, session.transaction)
            for session in sessions
            if any(lock.writes for lock in session.locks)
        }

    def _discount_own_statements(self) -> None:
        """Drop from the counts the statements that seamkit sent on the application's connections."""
        if self._local.has_sent or self._is_uncounted:
            self._local.has_sent = self._has_latest_counts = False
            self._statements.is_quiet()
            self.sessions.read()
            self._statements.read()

    def _cache_password(self) -> None:
        """Log in once. Without TLS, many drivers can log in only once the server has cached the password."""
        with suppress(pymysql.OperationalError):  # A fixture has changed the password.
            connection = self._login.at("").connect()
            self.sessions.closed.add(connection_id(connection))
            close(connection)
        self._local.has_sent = True
        self._discount_own_statements()

    def _forget_counts(self) -> None:
        self._counts_at_last_comparison, self._has_latest_counts = None, False
        self._statements.forget_total()

    def _retry_once(self, work: Callable[[], T], *, may_end_clients: bool = False) -> T:
        try:
            return work()
        except pymysql.Error as error:
            # The test ended seamkit's connection, or holds a lock that did not show.
            self._admin.reconnect()
            self._forget_counts()
            if may_end_clients and error.args[0] in (ER.LOCK_WAIT_TIMEOUT, ER.LOCK_DEADLOCK):
                end_connections(self._admin, self._login.database)
                self.sessions.ended.append("every connection, since one of them held a lock")
            return work()

    def _databases(self) -> list[str]:
        family = [] if self._whole_server else database_family(self._admin, self._login.database)
        return family + self._server.databases()

    def _capture(self, latest: State | None) -> State:
        if latest:
            self._observe(latest)
        savepoint = f"seamkit_{next(self._savepoints)}"
        held = self.sessions.set_savepoints(savepoint)
        self._note_writers(list(held.values()))
        self._discount_own_statements()
        databases = {name: self.snapshot(name) for name in self._databases()}
        self._use_own_database(databases)
        self._counts_at_last_comparison = self._counts = server_counts(self._admin)
        self._activity = "none"
        replaced, self.sessions.replaced = self.sessions.replaced, {}
        return State(databases, self._server.changes(), held, savepoint, replaced)

    def _restore(self, state: State) -> list[str]:
        admin, server = self._admin, self._server
        # If this reset fails half way, the next one must compare the definitions.
        compared_at, self._counts_at_last_comparison = self._counts_at_last_comparison, None
        self._observe(state)
        has_clients = self.sessions.end_transactions(state.held, state.savepoint)
        self._discount_own_statements()
        counts = self._counts if self._has_latest_counts and not has_clients else server_counts(admin)

        # First the server's settings, which could block a write.
        server.observe(counts, {})
        changed_globals = server.changed_settings(state.server)
        self.sessions.ended += server.restore_settings(state.server)

        # Then the databases.
        redefined = compared_at is None or any(
            re.match(DEFINING, kind) for kind in kinds_sent_between(compared_at, counts)
        )
        # Another worker's fixture may have found the same database or account there, and be using it.
        spared = set() if not self._left_by_fixtures or server.is_alone() else self._left_by_fixtures
        if redefined:
            self._restore_list_of_databases(state, spared)
        unreset_ids = self._restore_databases(state, redefined, has_clients)

        # Last the accounts, and the connections' own settings.
        if redefined:
            server.observe(server_counts(admin), {})
        if server.restore_accounts_and_extras(state.server, spared):
            self._cache_password()
        if has_clients:
            self.sessions.restore_settings(changed_globals)
        self._discount_own_statements()
        self._counts_at_last_comparison = self._counts = server_counts(admin)
        self._activity, self._has_new_requests, self._left_by_fixtures = "none", False, set()
        self._note_writers(list(state.held.values()))
        self.sessions.not_undone += server.finish(state.server, self._counts)
        return unreset_ids

    def _restore_list_of_databases(self, state: State, spared: set[Key]) -> None:
        existing = self._databases()
        for name in existing:
            if name not in state.databases and ("database", name) not in spared:
                drop_database(self._admin, name)
        for name in state.databases:
            if name not in existing:
                self._admin.rows(f"create database if not exists {quoted(name)}")

    def _restore_databases(self, state: State, redefined: bool, has_clients: bool) -> list[str]:
        def restore(name: str, redefined: bool) -> list[str]:
            if redefined or name != self._admin.database:
                self._admin.use(name)
            free_tables = partial(self.sessions.free_tables, name) if has_clients else _all_tables_free
            return state.databases[name].restore(self._admin, redefined=redefined, free_tables=free_tables)

        unreset_ids, failed = [], []
        for name in state.databases:
            try:
                unreset_ids += restore(name, redefined)
            except pymysql.Error:
                if len(state.databases) == 1:
                    raise
                self._admin.rows("rollback")
                failed.append(name)  # A view may read a database that comes later.
        for name in failed:
            unreset_ids += restore(name, True)
        self._use_own_database(state.databases)
        return unreset_ids

    def _use_own_database(self, databases: dict[str, "Snapshot"]) -> None:
        if self._admin.database != self._login.database and self._login.database in databases:
            self._admin.use(self._login.database)


def _column_names(definition: Definition) -> set[str]:
    return set(re.findall(r"(?m)^  `([^`]+)`", definition.statement))


def _all_tables_free(tables: Collection[str], required: bool) -> Collection[str]:
    """The `FreeTables` for a database that has no clients."""
    return tables


@dataclass
class Snapshot:
    """The saved definitions and rows of one database. Each method works in the database that `admin` uses."""

    definitions: _Definitions
    rows: dict[str, "SavedRows"]
    next_ids: dict[str, int]
    is_read_only: bool
    #: What the server showed for the definitions. It may reword one that is made again.
    _shown: _Definitions
    #: Each table's time of last write, when its rows were last found to be right.
    _unchanged_at: dict[str, datetime | None] = field(default_factory=dict)
    #: The tables whose rows have come back with the right digest once, and need no second check.
    _verified: set[str] = field(default_factory=set)
    #: The names of the objects and columns that restoring it has removed.
    removed: set[str] = field(default_factory=set)

    @classmethod
    def take(cls, admin: Admin, copies: "RowCopies") -> "Snapshot":
        """Save what has been committed."""
        definitions = catalog.definitions(admin)
        layouts = catalog.layouts(admin, definitions)
        rows = {
            table: copies.save(table, definitions["TABLE", table], layouts[table], digest)
            for table, digest in catalog.digests(admin, layouts).items()
        }
        next_ids = {table: status.next_id for table, status in catalog.statuses(admin).items()}
        return cls(definitions, rows, next_ids, catalog.is_read_only(admin), dict(definitions))

    def fill(self, admin: Admin) -> None:
        """Load the snapshot into a new database, with the account of `admin` as each object's definer."""
        definitions = {key: catalog.without_definer(value) for key, value in self.definitions.items()}
        replace(self, definitions=definitions, _shown={}).restore(admin)

    def restore(
        self, admin: Admin, *, redefined: bool = True, free_tables: FreeTables = _all_tables_free
    ) -> list[str]:
        """Restore whatever differs. Return the tables whose next id had to stay as it is.

        `redefined` may be False only where no statement has defined, altered or truncated anything.
        """
        if not redefined:
            return self._restore_content(admin, [], free_tables)
        if catalog.is_read_only(admin):
            self._set_read_only(admin, 0, free_tables)
        # Swapping tables or partitions changes rows, and leaves the time of the last write as it was.
        self._unchanged_at = {}
        now = catalog.definitions(admin)
        wrong = {
            key
            for key in (*now, *self.definitions)
            if key not in self._shown or now.get(key) != self._shown[key]
        }
        for key in wrong & now.keys():
            saved = self.definitions.get(key)
            self.removed |= _column_names(now[key]) - _column_names(saved) if saved else {key[1]}
        made = self._recreate(admin, wrong, now, free_tables)
        unreset_ids = self._restore_content(admin, made, free_tables)
        if self.is_read_only:
            self._set_read_only(admin, 1, free_tables)
        return unreset_ids

    def _set_read_only(self, admin: Admin, value: int, free_tables: FreeTables) -> None:
        free_tables(list(self.next_ids), True)
        admin.rows(f"alter database read only = {value}")

    def _restore_content(self, admin: Admin, made: list[str], free_tables: FreeTables) -> list[str]:
        """Restore the rows and next ids, except in the tables that were just `made`."""
        statuses = catalog.statuses(admin)
        to_compare = {
            table: rows.layout
            for table, rows in self.rows.items()
            if table not in made and not self._is_large_and_unwritten(table, statuses)
        }
        with_copies = {table: layout for table, layout in to_compare.items() if self.rows[table].copy}
        digests = catalog.digests(admin, with_copies)
        changed = [table for table, digest in digests.items() if digest != self.rows[table].digest]
        changed += catalog.with_rows(admin, [table for table in to_compare if table not in digests])
        self._unchanged_at = {table: statuses[table].written for table in self.rows if table not in changed}
        # Some tables must be created again. Engines other than InnoDB may not support DELETE, and they
        # reuse free space, which changes the order of rows. A full-text id cannot be used twice.
        to_recreate = {
            ("TABLE", table)
            for table in changed
            if to_compare[table].engine != "InnoDB" or "`FTS_DOC_ID`" in to_compare[table].names
        }
        self._refill(admin, [table for table in changed if ("TABLE", table) not in to_recreate], free_tables)
        if self._recreate(admin, to_recreate, self._shown, free_tables):
            statuses = catalog.statuses(admin)
        # Putting a row back can raise the next id only to what it was.
        moved = [table for table, next_id in self.next_ids.items() if statuses[table].next_id != next_id]
        free = free_tables(moved, False) if moved else ()
        for table in free:
            admin.rows(f"alter table {quoted(table)} auto_increment = {self.next_ids[table]}")
        return [table for table in moved if table not in free]

    def _is_large_and_unwritten(self, table: str, statuses: dict[str, catalog.Status]) -> bool:
        if catalog.row_count(self.rows[table].digest) <= _LARGE:
            return False
        written = statuses[table].written
        return written is not None and written == self._unchanged_at.get(table)

    def _recreate(
        self, admin: Admin, wrong: set[catalog.Key], now: _Definitions, free_tables: FreeTables
    ) -> list[str]:
        """Drop the `wrong` objects, and create those of them that the snapshot has. Return the new tables."""
        if not wrong:
            return []
        both = [*now.items(), *self.definitions.items()]
        tables = {name for kind, name in wrong if kind == "TABLE"}
        # A table's triggers go with it, and their order holds only if all of them are made again.
        with_triggers = tables | {definition.table for key, definition in both if key in wrong}
        wrong = wrong | {key for key, definition in both if definition.table in with_triggers - {""}}
        # A foreign key makes the server lock the table at its other end too.
        linked = any(" REFERENCES " in definition.statement for key, definition in both if key in wrong)
        locked = list(self.next_ids) if linked or catalog.DATABASE in wrong else []
        free_tables([*locked, *with_triggers, *(name for _, name in wrong)], True)
        catalog.drop(admin, wrong & set(now))
        missing = {key: definition for key, definition in self.definitions.items() if key in wrong}
        catalog.create(admin, {key: missing[key] for key in missing if catalog.holds_rows(key)})
        made = [table for table in self.next_ids if table in tables]
        self._insert(admin, made)
        catalog.create(admin, {key: missing[key] for key in missing if not catalog.holds_rows(key)})
        self._shown = catalog.definitions(admin)
        return made

    def _refill(self, admin: Admin, tables: list[str], free_tables: FreeTables) -> None:
        """Replace all rows of these tables with the saved ones, in one transaction."""
        if not tables:
            return
        # MySQL cannot turn a trigger off.
        triggers = {
            key: trigger
            for key, trigger in self.definitions.items()
            if trigger.table in tables
            and (trigger.event == "DELETE" or (trigger.event == "INSERT" and self.rows[trigger.table].copy))
        }
        if triggers:
            free_tables([trigger.table for trigger in triggers.values()], True)
        catalog.drop(admin, set(triggers))
        admin.rows("begin")
        for table in tables:
            admin.rows(f"delete from {quoted(table)}")
        self._insert(admin, tables)
        admin.rows("commit")
        catalog.create(admin, triggers)

    def _insert(self, admin: Admin, tables: list[str]) -> None:
        for table in tables:
            if not ((rows := self.rows.get(table)) and rows.copy):
                continue
            names = rows.layout.names
            if rows.layout.generated:  # Such a column may take a date from a timestamp.
                admin.rows("set time_zone = default")
            admin.rows(f"insert into {quoted(table)} ({names}) select {names} from {rows.copy}")
            if rows.layout.generated:
                admin.rows("set time_zone = '+00:00'")
            if table not in self._verified:
                if catalog.digests(admin, {table: rows.layout})[table] != rows.digest:
                    admin.rows("rollback")
                    raise SeamkitError(
                        "INTEGRATION.MYSQL.RESET_FAILED",
                        f"the rows of {table} did not come back as they were saved",
                        remedy="If a thread was still writing to it, end that before the test ends.",
                    )
                self._verified.add(table)


class SavedRows(NamedTuple):
    """The saved rows of a table."""

    layout: Layout
    digest: str
    #: The name of the table that holds them, as SQL. Empty where there are none.
    copy: str


class RowCopies:
    """The tables of `database` that hold saved rows. Snapshots share the copy of a table that is the same."""

    def __init__(self, admin: Admin, database: str) -> None:
        self._admin = admin
        self._database = database
        self._numbers = count(1)
        self._made: dict[tuple[Definition, str], SavedRows] = {}
        self._key = "(seamkit_position bigint auto_increment primary key)" if admin.rows(_NEEDS_A_KEY) else ""

    def save(self, table: str, definition: Definition, layout: Layout, digest: str) -> SavedRows:
        """Copy a table's committed rows, unless rows with this digest already have a copy."""
        admin = self._admin
        for _ in range(5):  # A thread may be writing to the table.
            if not catalog.row_count(digest):
                return SavedRows(layout, digest, "")
            if known := self._made.get((definition, digest)):
                return known
            name = f"{COPY_PREFIX}{next(self._numbers)}"
            copy, engine = quoted(self._database, name), "MyISAM" if layout.engine == "MyISAM" else "InnoDB"
            rows = f"select {layout.all_names} from {quoted(table)} use index ()"
            admin.rows(f"create table {copy} {self._key} engine = {engine} {rows}")
            copied = catalog.digests(admin, {name: layout}, self._database)[name]
            if copied != digest:
                digest = catalog.digests(admin, {table: layout})[table]
            if copied == digest:
                return self._made.setdefault((definition, digest), SavedRows(layout, digest, copy))
            admin.rows(f"drop table {copy}")
        raise SeamkitError(
            "INTEGRATION.MYSQL.RESET_FAILED",
            f"the table {table} cannot be saved, because each copy of it differs from it",
            remedy="If a thread keeps writing to it, let that finish before the fixture ends its set-up.",
        )

    def keep_only(self, snapshots: Iterable[Snapshot]) -> None:
        """Drop the copies that none of these snapshots needs."""
        needed = {rows.copy for snapshot in snapshots for rows in snapshot.rows.values()}
        for key, rows in list(self._made.items()):
            if rows.copy not in needed:
                self._admin.rows(f"drop table if exists {rows.copy}")
                del self._made[key]
