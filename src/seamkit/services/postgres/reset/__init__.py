"""Puts back all that a test changed. Read `LeaseResetter.restore`, then `DatabaseResetter.restore`.

A reset goes back to the latest saved state: the seeded one, or a checkpoint taken after a wide fixture.
With the exceptions that docs/isolation.md lists, it guarantees that:

- The rows, sequences, definitions and large objects are the saved ones, at the same URL.
- No transaction, lock, setting or LISTEN of the test reaches the next test. A wide fixture's are left alone.
- The application's idle connections survive, unless the database must be cloned or they cannot be cleaned.
- After a reset that failed or was cut short, no test begins until a fresh clone is in place.

These are its steps:

1. The connections that the lease opened for the test are closed or scrubbed (`../connections.py`).
2. On a dedicated server, roles, databases and server settings are put back (`outside.py`).
3. The lease's database, and any other saved one that was used, is put back by an undo. If that fails or
   would be slower, it is cloned. Where a clone would end a connection or lose a checkpoint's definitions, a
   rebuild is tried first.
   - Undo (`undo.py`), the usual way. End open transactions (`transactions.py`), read which tables were
     written, restore their rows (`data.py`) from the saved state (`baseline.py`), and drop new objects.
   - Rebuild (`definitions.py`), where a definition was changed or dropped. Make the schema again, and undo.
   - Clone. A fresh copy of the template takes the database's name, and gets what the checkpoint holds.
4. After an undo or a rebuild, the application's connections get their settings back (`settings.py`).
5. On a shared server, a change outside the database is reported (`outside.py`), and the lease fails the
   test. A worker that has the server to itself puts the change back instead.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import psycopg
from psycopg.sql import Literal

from seamkit.config.settings import Settings
from seamkit.core.clock import poll
from seamkit.core.errors import SeamkitError
from seamkit.network.tap import Tap
from seamkit.providers.inspection import LogMark
from seamkit.services.postgres.activity import SampleSql, TrafficMonitor, Verdict
from seamkit.services.postgres.admin import TEMPLATE_PREFIX, THIS_DATABASE, Address, Connection, value
from seamkit.services.postgres.config import OWN_NAME, PostgresConfig
from seamkit.services.postgres.connections import Connections
from seamkit.services.postgres.reset.baseline import FIRST_USER_OID, Baseline
from seamkit.services.postgres.reset.definitions import (
    DUMP_APPLICATION,
    NoScript,
    can_rebuild,
    dump_definitions,
    has_types_after,
    new_names,
)
from seamkit.services.postgres.reset.outside import (
    Facts,
    IdleConnectionCloser,
    ServerResetter,
    ServerSnapshot,
    SharedServerWatch,
)
from seamkit.services.postgres.reset.settings import PooledConnections, SessionSettings
from seamkit.services.postgres.reset.transactions import ConnectionFinder, OpenTransactions, Unreachable
from seamkit.services.postgres.reset.undo import ResetOutcome, Undo
from seamkit.spi import Activity, Server

if TYPE_CHECKING:  # It imports the template, which imports this package.
    from seamkit.services.postgres.server.ownership import WorkerDatabase


_WEAKEST_FIRST: tuple[Activity, ...] = ("none", "unknown", "read", "written")
_WITHOUT_A_WRITE: dict[Verdict, Activity] = {
    "none": "none",
    "departure": "none",
    "request": "read",
    "unknown": "unknown",
}
_FAILED = "INTEGRATION.POSTGRES.RESET_FAILED"
_OTHER_CONNECTIONS = (
    "select from pg_stat_activity where datname = %s and usesysid is not null and pid <> all (%s)"
)
_END_CONNECTIONS = (
    "select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = %s and pid = any (%s)"
)
_NAMED_CONNECTIONS = "select from pg_stat_activity where datname = %s and application_name = %s"
#: Seconds for which a connection that was just closed may still be listed.
_EXIT_DELAY = 0.02


@dataclass(frozen=True)
class LeaseParts:
    """The objects that all the resetters of one lease share."""

    server: Server
    database: "WorkerDatabase"
    connections: Connections
    config: PostgresConfig
    settings: Settings
    sample_sql: SampleSql
    #: The ports at which this process reaches the server.
    ports: Collection[int]
    #: The further databases that migrations made on a shared server which this worker has alone.
    migrated: list[str]
    tap: Tap


@dataclass(frozen=True)
class DatabaseState:
    """The saved state of one database, when it was seeded or at a checkpoint."""

    #: None where the role cannot read all of its own database. Each test then gets a clone.
    baseline: Baseline | None
    #: SQL that gives a clone the settings and grants which fixtures have added.
    properties: str = ""
    #: The transactions and locks that fixtures hold.
    held: frozenset[str] = frozenset()
    #: The settings of the application's connections, by process id.
    sessions: Mapping[int, SessionSettings] = field(default_factory=dict)
    #: How many writes each of the held transactions had made.
    saved_writes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LeaseState:
    """The saved state of all that a lease's tests can reach: the seeded state, or a checkpoint."""

    #: By name. The lease's own is missing where a fixture has dropped it.
    databases: Mapping[str, DatabaseState]
    #: The roles, databases and settings of a server that no other worker uses.
    server: ServerSnapshot | None = None
    #: What fixtures have changed on a shared server, outside the database.
    shared: Facts = field(default_factory=dict)
    #: The connections that fixtures have opened with `connect`.
    connections: tuple[Connection, ...] = ()

    @property
    def has_other_databases(self) -> bool:
        """Whether it holds databases besides the lease's own. Fixtures or migrations made them."""
        return len(self.databases) > 1


class LeaseResetter:
    """Saves and restores all of a lease's databases, and the server around them.

    `server_watch` is None on a dedicated server. `alone` says that no other worker or run uses a shared one.
    """

    def __init__(self, parts: LeaseParts, server_watch: SharedServerWatch | None, *, alone: bool) -> None:
        self._is_dedicated = server_watch is None
        self._covers_server = alone or self._is_dedicated
        self._parts = parts
        self._server_watch = server_watch
        self._name = parts.database.name
        own_prefixes = (
            ("seamkit_",) if server_watch else (f"{parts.database.stem}__", TEMPLATE_PREFIX, OWN_NAME)
        )
        self._server = ServerResetter(parts.database.admin, own_prefixes, parts.sample_sql)
        self._idle_closer = None if server_watch else IdleConnectionCloser(parts.database.admin.address)
        #: The resetter of the lease's own database.
        self.own = DatabaseResetter(parts, self._name)
        self._resetters = {self._name: self.own}
        #: The samples of a dedicated server's databases that no state holds.
        self._new_databases: dict[str, str] = {}
        self._in_test = self._has_had_a_test = False
        #: What was seen while clients were adopted, for the next call of `activity`.
        self._unreported: Activity = "none"
        #: The server's state in the reset that is under way.
        self._wanted_server: ServerSnapshot | None = None
        #: Whether the last reset failed, or a timeout cut it short.
        self.is_unfinished = False

    def seeded(self) -> LeaseState:
        """Save the state before any fixture or test."""
        return self.capture(LeaseState({self._name: self.own.state}), read_own=False)

    def begin(self) -> None:
        """Note that a test's fixtures are about to be set up."""
        self._in_test = self._has_had_a_test = True
        if self._idle_closer:
            self._idle_closer.keep_running()

    def restore(self, state: LeaseState, *, clone: bool = False, keep_as: str | None = None) -> ResetOutcome:
        """Go back to `state`. `clone` forces a clone, and `keep_as` keeps the old database by that name."""
        # Step 1: the lease's connections.
        outcome = ResetOutcome(ended=self._parts.connections.release(state.connections))
        self.own.traffic.note_ended(self._parts.connections.take_closed())
        clone = clone or self.is_unfinished
        self.is_unfinished = True
        self._wanted_server = state.server
        self.own.traffic.restart_log()
        # Step 2: roles and databases come first, because what is inside a database may need them.
        # As a rule they are unchanged, which the first round trip of step 3 can show.
        server = self._server if self._is_dedicated or state.has_other_databases else None
        may_begin = not (clone or keep_as) and self._name in state.databases
        may_begin &= server is None or server.is_at(state.server)
        has_begun = may_begin and self.own.begin_early(server, outcome)
        has_changed, samples = False, {}
        if server:
            if state.server and not has_begun:
                has_changed = server.restore(state.server, outcome.removed)
            samples = server.last_samples if state.server else server.samples()
        # Steps 3 and 4: each database.
        if self._name in state.databases:
            with self._server.opened(self._name, state.server):
                self.own.restore(outcome, clone=clone, keep_as=keep_as)
        for name in state.databases:
            if name != self._name and name in samples and self._may_have_changed(name, samples):
                self._resetters[name].traffic.restart_log()
                with self._server.opened(name, state.server):
                    self._resetters[name].restore(outcome)
                self._disconnect_from(name)
        # Step 5, and on a dedicated server what had to wait for step 3, such as replication slots.
        if self._server_watch:
            self._look_at_shared()
            has_changed |= self._server_watch.capture() != state.shared
        if state.server and (has_changed or outcome.cloned):
            self._server.restore(state.server, outcome.removed, is_last=True)
            if self._server_watch:
                self._server_watch.look(None, is_active=True)
        if self._server_watch:
            outcome.left_on_server = self._server_watch.restore(state.shared)
        self._new_databases, self._unreported = {}, "none"
        self.is_unfinished = self._in_test = False
        return outcome

    def activity(self, state: LeaseState, *, briefly_since: LogMark | None = None) -> Activity:
        """Whether any client has read or written since the last call, reset or checkpoint.

        `briefly_since` is where the test begins in the log. With it, any request may count as a write.
        """
        found = [self._unreported, self._parts.connections.activity()]
        self._unreported, traffic = "none", self.own.traffic
        briefly = briefly_since is not None and not (traffic.has_log_file and traffic.has_long_unread_log())
        if briefly and briefly_since and (found[1] != "none" or traffic.has_logged_statement(briefly_since)):
            self.own.is_dirty = True
            return "written"
        found.append(self._parts.tap.activity(partial(self._ask_server, state, found[1] != "none", briefly)))
        return max(found, key=_WEAKEST_FIRST.index)

    def adopt_clients(
        self, state: LeaseState, *, with_channels: bool = False, with_locks: bool = False
    ) -> None:
        """Take the open connections' present settings as the ones that resets go back to."""
        self._unreported = self.activity(state)
        for name in state.databases:
            self._resetters[name].adopt_clients(with_channels=with_channels, with_locks=with_locks)

    def capture(self, below: LeaseState, *, read_own: bool = True) -> LeaseState:
        """Save the present state. Databases that no client has visited keep their state from `below`."""
        connections = self._parts.connections.capture()
        self._parts.database.admin.revive()
        databases = {}
        if self._server_watch:
            databases[self._name] = self.own.capture() if read_own else self.own.state
            self._look_at_shared()
        snapshot = self._server.look() if self._covers_server else None
        names = self._server.database_names()
        if self._server_watch:
            migrated = (name for name in self._parts.migrated if name in names)
            names = list(dict.fromkeys([*self._server_watch.own_databases, *migrated]))
        samples = self._server.samples() if names else {}
        for name in names:
            if name in below.databases and not self._may_have_changed(name, samples, own_answer=read_own):
                databases[name] = below.databases[name]
                continue
            with self._server.opened(name, snapshot):
                if name not in self._resetters:
                    self._resetters[name] = DatabaseResetter(
                        self._parts, name, partial(self._make_empty, name)
                    )
                databases[name] = self._resetters[name].capture()
            if name != self._name:
                self._resetters[name].disconnect()
        for name in below.databases.keys() - databases.keys():
            self._resetters[name].mark_all_tables_dirty()  # It may only have been renamed.
        self._new_databases, self._unreported = {}, "none"
        return LeaseState(
            databases, snapshot, self._server_watch.capture() if self._server_watch else {}, connections
        )

    def discard(self, remaining: Sequence[LeaseState]) -> None:
        """Forget the latest checkpoint. `remaining` is the rest of the stack of saved states."""
        for name, resetter in list(self._resetters.items()):
            if earlier := [state.databases[name] for state in remaining if name in state.databases]:
                resetter.go_back_to(earlier[-1])
            else:
                self._resetters.pop(name).disconnect()

    def note_crash(self) -> None:
        """Note that the server was killed and started again, which empties the write log."""
        self._parts.database.admin.revive()
        self.begin()
        for resetter in self._resetters.values():
            resetter.mark_all_tables_dirty(crashed=True)

    def close(self) -> list[str]:
        """Drop the database or leave it for the next run. Returns what is left on a shared server."""
        database = self._parts.database
        park = database.reusable and not self.is_unfinished and self.own.prepare_for_reuse()
        for resetter in self._resetters.values():
            resetter.disconnect()
        if self._idle_closer:
            self._idle_closer.close()
        database.close(park=park)
        return self._server_watch.left_by_anyone() if self._server_watch else []

    def _ask_server(self, state: LeaseState, has_request: bool, briefly: bool) -> Activity:
        found: list[Activity] = []
        if self._server_watch:
            found.append(self.own.activity(briefly=briefly))
            found.append("written" if self._look_at_shared(found[-1] != "none") else "none")
        if self._is_dedicated or state.has_other_databases:
            samples = self._server.samples()
            for name in state.databases.keys() & samples.keys():
                if self._is_dedicated or name != self._name:  # Else it was asked above.
                    found.append(self._resetters[name].activity(samples[name], briefly=briefly))
                    self._disconnect_from(name)
            if self._is_dedicated:
                new = {name: sample for name, sample in samples.items() if name not in state.databases}
                found.append("none" if new == self._new_databases else "written")
                self._new_databases = new
                is_settled = briefly and "written" in found
                if (has_request or set(found) != {"none"}) and not is_settled and self._server.has_changed():
                    found.append("written")
        return max(found, key=_WEAKEST_FIRST.index)

    def _may_have_changed(self, name: str, samples: Mapping[str, str], *, own_answer: bool = False) -> bool:
        """Whether a database may differ from its saved state. For the lease's own, that is `own_answer`."""
        if name == self._name:
            return own_answer
        resetter = self._resetters[name]
        resetter.is_dirty |= name not in samples or resetter.traffic.compare(samples[name]) != "none"
        return resetter.is_dirty

    def _look_at_shared(self, has_traffic: bool = False) -> bool:
        """Whether this worker has changed the shared server outside its database."""
        assert self._server_watch
        # Before the first test, traffic comes from modules that pytest is importing.
        is_importing = has_traffic and not self._has_had_a_test
        is_active = self._in_test or is_importing or self._covers_server
        return self._server_watch.look(self.own.traffic.last.server, is_active=is_active)

    def _disconnect_from(self, name: str) -> None:
        """Disconnect from another database, unless `IdleConnectionCloser` can do so when it is wanted."""
        stays = self._idle_closer and self._parts.config.superuser and name != "template1"
        if name != self._name and not stays:
            self._resetters[name].disconnect()

    def _make_empty(self, name: str) -> None:
        """Drop a database that has no template, and create it again empty."""
        if not self._wanted_server:
            raise SeamkitError(
                _FAILED,
                f"the database {name}, which a fixture made on a shared server, could not be put back",
                remedy='Give the service server = "dedicated".',
            )
        self._parts.database.admin.drop(name)
        self._server.restore(self._wanted_server, set())
        self._server.allow_connections(name, True)


class DatabaseResetter:
    """Saves and restores one database.

    The lease's own database is cloned from the template. Any other has none, and comes with `make_empty`.
    """

    def __init__(self, parts: LeaseParts, name: str, make_empty: Callable[[], None] | None = None) -> None:
        self._parts = parts
        self._name = name
        self._make_empty = make_empty
        self._admin = parts.database.admin
        self._address = self._admin.address.at(name)
        logs_statements = not any(key.startswith("log") for key in parts.config.settings)
        self.traffic = TrafficMonitor(parts.server, name, logs_statements=logs_statements)
        self._local = ConnectionFinder(name, parts.ports)
        self._pooled = PooledConnections(self.traffic, self._local)
        self._transactions = OpenTransactions(self.traffic, self._local)
        self._undo: Undo | None = None
        try:
            self._undo = Undo(
                self._address,
                from_template=make_empty is None,
                tracked=make_empty is None and parts.database.is_tracked,
                dedicated=parts.config.server == "dedicated",
                transactions=self._transactions,
                traffic=self.traffic,
                sample_sql=parts.sample_sql.for_database(THIS_DATABASE),
                clone_is_harmless=self._clone_is_harmless,
            )
        except psycopg.Error:  # The role cannot read all of its database, so every reset is a clone.
            if make_empty:
                raise
            self.traffic.remember(self._take_sample())
        #: What the next reset goes back to.
        self.state = DatabaseState(self._undo.baseline if self._undo else None)
        #: Whether the database may differ from `state`.
        self.is_dirty = False
        self._has_unreported_write = self._has_crashed = False
        self._seeded_script: str | None = None
        self._why_no_script = ""

    def begin_early(self, server: ServerResetter | None, outcome: ResetOutcome) -> bool:
        """See `Undo.begin_early`. `restore` must follow."""
        return bool(self._undo and self._undo.begin_early(server, outcome))

    def restore(self, outcome: ResetOutcome, *, clone: bool = False, keep_as: str | None = None) -> None:
        """Go back to `self.state` by an undo, a rebuild or a clone. Adds what was found to `outcome`."""
        outcome.undone = False
        may_undo = not (clone or keep_as)
        if self._undo and may_undo:
            self._undo.run(outcome)
        if self._undo and not outcome.undone:
            with suppress(psycopg.Error):  # The test may have dropped the database.
                outcome.removed |= new_names(self._undo.live_connection(), self._undo.baseline.schema)
            if may_undo and not self._clone_is_harmless():
                self._rebuild(self._undo, outcome)
        if outcome.undone:
            self._restore_pooled(outcome)
        else:
            self._clone(keep_as, outcome)
        self.is_dirty = self._has_unreported_write = False

    def connection(self) -> Connection:
        """seamkit's own connection to the database."""
        return self._undo.live_connection() if self._undo else self._admin.connection

    def activity(self, sample: str | None = None, *, briefly: bool = False) -> Activity:
        """What clients did since the last call, reset or checkpoint. A `sample` may save a round trip.

        Asked `briefly`, it takes any request for a write.
        """
        has_written, self._has_unreported_write = self._has_unreported_write, False
        verdict = None if sample is None else self.traffic.compare(sample)
        if verdict != "none":
            try:
                verdict, has_written_now = self._look(verdict, briefly)
            except psycopg.Error:  # The database is gone, or is another, or a client holds a lock in it.
                verdict = verdict or self.traffic.compare(self._take_sample())
                has_written_now = verdict != "none"
            has_written |= has_written_now
        activity: Activity = "written" if has_written else _WITHOUT_A_WRITE[verdict]
        self.is_dirty |= activity != "none"
        return activity

    def adopt_clients(self, *, with_channels: bool, with_locks: bool) -> None:
        """Take the open connections' settings as usual. They may keep their LISTENs and locks for good."""
        self._pooled.adopt(with_channels=with_channels)
        self._transactions.renew_savepoints()
        self._ignore_own_statements()
        if with_locks:
            self._transactions.keep_for_good(self._admin.connection)

    def capture(self) -> DatabaseState:
        """Save the present state, on top of `state`."""
        assert self._undo
        self.traffic.restart_log()
        earlier = self._undo.baseline
        baseline = self._undo.capture()
        self._look_at_pooled()
        self._transactions.save_writes(self._parts.connections.own_pids)
        self._ignore_own_statements()
        properties = "" if self._make_empty else self._admin.properties(self._name, self._name)
        self.state = DatabaseState(
            baseline,
            properties,
            self._transactions.kept,
            self._pooled.capture(),
            self._transactions.saved_writes,
        )
        self._has_unreported_write = False
        if baseline.schema is not earlier.schema:
            is_empty = self._make_empty and baseline.schema.newest < FIRST_USER_OID
            baseline.schema.script = "" if is_empty else self._dump_definitions(self._address)
            # pg_dump's visit is no request.
            self._has_unreported_write = not is_empty and self.activity() == "written"
        self.is_dirty = self._has_unreported_write
        return self.state

    def go_back_to(self, state: DatabaseState) -> None:
        """Make an earlier state the one that the next reset goes back to."""
        if state is not self.state and self._undo and state.baseline:
            self._undo.go_back_to(state.baseline)
            self._transactions.kept, self._transactions.saved_writes = state.held, state.saved_writes
            self.state, self.is_dirty = state, True

    def written_tables(self) -> list[str]:
        """The names of the tables in the write log, for the gate."""
        with suppress(psycopg.Error):
            return self._undo.written_tables() if self._undo else []
        return []

    def scan_counts(self) -> dict[str, int] | None:
        """How often clients have used each table, by the server's statistics. None where they do not tell."""
        if not (self._undo and self._admin.superuser and self.traffic.last.sessions):
            return None
        # An idle session reports its counts only after ten seconds.
        for pid, connection in self._local.find(self.traffic.last.clients).items():
            with suppress(Unreachable):
                self.traffic.used_by_seamkit.add(pid)
                connection.run("select pg_catalog.pg_stat_force_next_flush()")
        self._ignore_own_statements()
        query = """
            select relname, sum(seq_scan + coalesce(idx_scan, 0) + n_tup_ins)::bigint
            from pg_stat_user_tables group by 1
        """
        return dict(self.connection().execute(query).fetchall())

    def mark_all_tables_dirty(self, *, crashed: bool = False) -> None:
        """Have the next reset restore every table, because the write log may have missed something."""
        self._has_crashed |= crashed
        self.is_dirty = True
        if self._undo:
            self._undo.mark_all_tables_dirty()

    def prepare_for_reuse(self) -> bool:
        """Reset the database for another run to take. Returns False if it cannot be left so."""
        with suppress(psycopg.Error):
            return bool(self._undo and self._undo.prepare_for_reuse())
        return False

    def disconnect(self) -> None:
        """Close seamkit's own connection. It is opened again when it is needed."""
        if self._undo:
            self._undo.close()

    def _take_sample(self) -> str:
        oid = f"(select oid from pg_database where datname = {Literal(self._name).as_string(None)})"
        with suppress(psycopg.OperationalError):
            return str(value(self._admin.connection, self._parts.sample_sql.for_database(oid)))
        self._admin.revive()
        return str(value(self._admin.connection, self._parts.sample_sql.for_database(oid)))

    def _look(self, verdict: Verdict | None, briefly: bool) -> tuple[Verdict, bool]:
        """Whether there was a request, and whether something has changed that a reset would undo or end."""
        if not self._undo or (briefly and verdict == "request"):
            verdict = verdict or self.traffic.compare(self._take_sample())
            return verdict, verdict == "request"
        sample, has_written, ran_ddl = self._undo.peek("" if verdict else self.traffic.last_text)
        if verdict:
            self.traffic.remember(sample)
        verdict = verdict or self.traffic.compare(sample)
        if briefly and verdict == "request":
            return verdict, True
        if verdict != "none":
            if ran_ddl or not has_written:
                has_written |= self._undo.has_other_changes()
            has_written |= self._undo.notice_catalog_writes() | self._look_at_pooled()
            has_written |= self._transactions.has_written_more()
            self._ignore_own_statements()
        return verdict, has_written

    def _look_at_pooled(self) -> bool:
        """Whether one of the application's connections has a setting or a LISTEN to put back."""
        assert self._undo
        own = self._parts.connections.own_pids
        catalog = self._undo.baseline.schema.catalog
        marks = {pid: mark for pid, mark in self.traffic.last.clients.items() if pid not in own}
        return self._pooled.look(self._undo.connection, marks, catalog, self._transactions.kept_pids)

    def _restore_pooled(self, outcome: ResetOutcome) -> None:
        """Undo writes in fixtures' transactions, put settings back, and end connections where that fails."""
        self._look_at_pooled()
        outcome.ended += self._transactions.undo_writes(self._admin.connection)
        self._end(self._pooled.restore(self.state.sessions, self._transactions.kept_pids, outcome))
        self._ignore_own_statements()

    def _ignore_own_statements(self) -> None:
        if self.traffic.used_by_seamkit:
            self.traffic.ignore_own_statements(self._take_sample())
            self._pooled.note_marks(self.traffic.last.clients)

    def _end(self, pids: Collection[int]) -> None:
        if pids:
            self._admin.revive()
            self._admin.connection.execute(_END_CONNECTIONS, [self._name, list(pids)])
            self.traffic.note_ended(pids)

    def _clone_is_harmless(self) -> bool:
        """Whether a clone ends nobody's connection, and needs no rebuild afterwards."""
        assert self._undo
        if self._undo.has_own_schema or self._parts.connections.is_held:
            return False
        self._admin.revive()
        own = [*self._parts.connections.own_pids, *self._undo.pids]
        return poll(
            lambda: not self._admin.connection.execute(_OTHER_CONNECTIONS, [self._name, own]).rowcount,
            timeout=_EXIT_DELAY,
            interval=0.002,
        )

    def _dump_definitions(self, address: Address) -> str | None:
        """The database's definitions as SQL, or None if pg_dump cannot give them."""
        try:
            return dump_definitions(address, self._parts.settings)
        except (NoScript, psycopg.Error) as error:
            self._why_no_script = str(error)
            return None
        finally:
            # Its backend outlives it for a moment, whose transaction and departure would pass for a client's.
            admin, dump = self._admin.connection, [address.database, DUMP_APPLICATION]
            poll(lambda: not admin.execute(_NAMED_CONNECTIONS, dump).rowcount, timeout=10, interval=0.002)

    def _rebuild(self, undo: Undo, outcome: ResetOutcome) -> None:
        with suppress(psycopg.Error):  # The clone that follows puts anything right.
            if not can_rebuild(undo.live_connection(), undo.baseline.schema):
                return
            if not (undo.has_own_schema or self._seeded_script):
                with self._parts.database.scratch_clone() as address:
                    self._seeded_script = self._dump_definitions(address)
            script = undo.baseline.schema.script if undo.has_own_schema else self._seeded_script
            if script is not None:
                newest = undo.baseline.schema.newest
                undo.rebuild(script, outcome)
                if has_types_after(self.connection(), newest):
                    self._forget_types()

    def _forget_types(self) -> None:
        """Have drivers forget the types that a rebuild replaced. End each connection that cannot."""
        types = set(value(self.connection(), "array(select oid from pg_type)"))
        stale = self.traffic.last.clients.keys() - set(self._parts.connections.own_pids)
        for pid, connection in self._local.find(stale).items():
            with suppress(Unreachable):
                self.traffic.used_by_seamkit.add(pid)
                if connection.forget_types(lambda oid: oid < FIRST_USER_OID or oid in types):
                    stale.remove(pid)
        self._end(stale)

    def _clone(self, keep_as: str | None, outcome: ResetOutcome) -> None:
        if not self._make_empty:
            self._parts.connections.close()
        self.disconnect()
        try:
            self._admin.revive()
            outcome.ended += self._transactions.end_abandoned(self._admin.connection, roll_back=False)
            if self._make_empty:
                self._make_empty()
            else:
                self._parts.database.replace(keep_as)
            outcome.cloned = True
            if self._undo:
                self._restore_checkpoint_in_clone(self._undo)
            else:
                self.traffic.remember(self._take_sample())
        except psycopg.Error as error:
            cause = f"the database {self._name} of {self._parts.server.key} could not be made afresh"
            raise SeamkitError(_FAILED, cause, str(error)) from None

    def _restore_checkpoint_in_clone(self, undo: Undo) -> None:
        """Give a fresh clone the rows and definitions of the latest checkpoint, if there is one."""
        key = self._parts.server.key
        if self.state.properties and self._parts.config.server != "dedicated":
            self._admin.connection.execute(self.state.properties)
        undo.attach_to_clone()
        if self._has_crashed:
            undo.mark_all_tables_dirty(only_unlogged=True)
        elif undo.is_seeded:
            return
        outcome = ResetOutcome()
        if not undo.has_own_schema:
            undo.run(outcome, exactly=False)
        elif (script := undo.baseline.schema.script) is not None:
            undo.rebuild(script, outcome, exactly=False)
        else:
            raise SeamkitError(
                _FAILED,
                f"a test changed definitions in {key} that a wider fixture had made",
                self._why_no_script,
                "Put pg_dump on PATH, which can make them again, or make them in `migrations`.",
            )
        if not outcome.undone:
            raise SeamkitError(
                _FAILED, f"what a wider fixture wrote to {key} could not be put back", outcome.error
            )
