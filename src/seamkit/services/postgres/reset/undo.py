"""Undoes what a test did to one database, in place, and as a rule in one or two round trips.

After a `run` that reports success, the rows, sequences, definitions and large objects are the baseline's.
Otherwise it reports failure, and the caller rebuilds or clones the database. `Undo._undo` is the algorithm:

1. The first round trip begins a transaction, checks that no unknown transaction is open, rewinds the
   sequences, empties the write log table (see `data.py`), and reads a few quick fingerprints.
2. Only if DDL ran, the catalog is compared with the baseline's, and new objects are dropped.
3. The second round trip restores the rows of the tables that were written, and commits. While tests commit
   nothing, as in a suite that rolls back by itself, the first is all there is: see `begin_early`.

It rests on the "floor", which is the transaction id of the last reset or checkpoint. Every row of the
baseline was written no later than the floor, so a row with a later `xmin` is the test's, and is deleted. The
rows that are then missing are inserted from the baseline. A transaction that was open across the floor breaks
that rule when it commits, so `_changes` then restores its tables whole.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import psycopg
from psycopg.sql import Literal

from seamkit.services.postgres.activity import TrafficMonitor
from seamkit.services.postgres.admin import Address, Connection, ResetSession, array, run_together, value
from seamkit.services.postgres.reset.baseline import (
    DATABASE_PROPERTIES,
    SILENT_DDL,
    Baseline,
    Change,
    Schema,
    catalog_fingerprint,
    large_objects_fingerprint,
    read_checkpoint,
    read_contents,
    read_views,
)
from seamkit.services.postgres.reset.data import (
    DDL_ENTRY,
    TAKE_LOG,
    WRITE_LOG,
    RowRestorer,
    Step,
    add_triggers,
    ensure_write_log,
    has_write_log,
    merge_changes,
    moved_sequences_sql,
    read_large_objects,
    restart_sequences_sql,
    restore_large_objects,
    rewind_sequences_sql,
    stored_baseline,
    summarise_log,
    tables_lacking_triggers,
    uncalled_sequences_sql,
)
from seamkit.services.postgres.reset.definitions import drop_additions, new_names, rebuild_definitions
from seamkit.services.postgres.reset.outside import ServerResetter
from seamkit.services.postgres.reset.transactions import ANY_OPEN, OpenTransactions

T = TypeVar("T")
#: Dead rows after which a table is vacuumed, so that the ten-thousandth test is as quick as the first.
_VACUUM_AFTER = 1000
_ATTEMPTS = 20
#: After so many resets in a row with no rows to restore, the next is expected to have none either.
_EMPTY_RESETS = 3
#: A look at what clients did must not wait for a lock that one of them still holds.
_SHORT_LOCK_TIMEOUT = "set local lock_timeout = '50ms'"
#: Comparing a row takes about as long as cloning this many bytes. Below so many rows it is always quicker.
_BYTES_PER_ROW = 2000
_FEW_ROWS = 10_000


@dataclass
class ResetOutcome:
    """What a reset found and did. The lease turns it into errors and warnings."""

    #: Whether the database was put back in place, with no clone.
    undone: bool = False
    #: The names of the tables, and of other things, to which the test committed a change.
    changes: list[str] = field(default_factory=list)
    #: The names of the tables, and of other things, that the test had made.
    removed: set[str] = field(default_factory=set)
    #: The transactions and locks that had to be ended.
    ended: list[str] = field(default_factory=list)
    #: The server's message, where one stopped the reset.
    error: str = ""
    #: Whether a database was made afresh.
    cloned: bool = False
    #: The connections whose settings could not be put back, and which were ended.
    settings_left: list[str] = field(default_factory=list)
    #: What the test changed outside its database, on a shared server.
    left_on_server: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Undo:
    """Undoes changes to one database. It must be made while the database is in its seeded state."""

    address: Address
    #: False for a database that a step or a fixture has made. Its first baseline is then an empty one.
    from_template: bool
    #: Whether the template has the write log. Without it, every table is scanned.
    tracked: bool
    #: Whether the server is dedicated. Then the database's own settings are put back with the server's.
    dedicated: bool
    transactions: OpenTransactions
    traffic: TrafficMonitor
    #: The SQL that takes a traffic sample. It is sent along with other statements.
    sample_sql: str
    #: Whether a clone would end nobody's connection.
    clone_is_harmless: Callable[[], bool]

    def __post_init__(self) -> None:
        self._has_dropped_checkpoint = False
        self._empty_resets = 0
        #: The results of the first round trip, where `begin_early` has made it.
        self._early_answers: list[list[Any]] | None = None
        #: How the database differs from the baseline, besides what the write log table says.
        self._pending: dict[str, Change] = {}
        #: The last value of `SILENT_DDL`. None forces a comparison of the definitions.
        self._silent_ddl: str | None = None
        #: What `peek` last saw: the count of write log entries, of those for DDL, and the moved sequences.
        self._last_peek: tuple[int, int, list[str]] = (0, 0, [])
        #: What `has_other_changes` last saw.
        self._differences: set[str] = set()
        self._tables_to_lock: list[int] = []
        self._session = ResetSession(self.address)
        self._objects_sql = large_objects_fingerprint(superuser=self._session.superuser)
        properties = "''" if self.dedicated else DATABASE_PROPERTIES
        self._fingerprints_sql = f"select {properties}, {SILENT_DDL}, {self._objects_sql}"
        try:
            self._seeded = self._read_seeded()
            #: What a reset goes back to.
            self.baseline = self._seeded
            self._seeded_schema = copy(self._seeded.schema)
            self._start_afresh()
        except BaseException:
            self.close()
            raise

    @property
    def is_seeded(self) -> bool:
        """Whether the baseline is the template's."""
        return self.baseline is self._seeded

    @property
    def connection(self) -> Connection:
        """seamkit's connection, which may have ended."""
        return self._session.connection

    @property
    def pids(self) -> list[int]:
        """The process id of seamkit's connection, or nothing while that is closed."""
        return [] if self.connection.closed else [self.connection.info.backend_pid]

    @property
    def has_own_schema(self) -> bool:
        """Whether a checkpoint holds other definitions than the template's."""
        return self.baseline.schema is not self._seeded.schema

    def begin_early(self, server: ServerResetter | None, outcome: ResetOutcome) -> bool:
        """Make the first round trip of `run` now, and in it ask whether `server` is as it was last seen.

        Returns False where it is not, or where anything is unusual. Then `run` begins again by itself.
        """
        if "reset" not in self._session.prepared:
            return False
        self.notice_catalog_writes()
        is_known = self._silent_ddl and not (self._pending or self._writers or self._rows.scanned)
        expects_nothing = bool(is_known) and self._empty_resets >= _EMPTY_RESETS
        try:
            if self.transactions.keys:
                outcome.ended += self.transactions.end_abandoned(self.connection)
            if server and "server" not in self._session.prepared:
                self._session.prepare("server", *server.prepare_sql)
            along = server.LOOK if server else ()
            answers = run_together(
                self.connection, *self._first_statements(only_looks=expects_nothing), *along
            )
            if server and not server.is_unchanged(answers[-len(along) :]):
                self.connection.rollback()
                return False
        except psycopg.Error:
            with suppress(psycopg.Error):
                self.connection.rollback()
            return False
        _, marks, cached_sequences, write_log, *_ = answers
        usual = [(self.baseline.properties, self._silent_ddl, self.baseline.objects_fingerprint)]
        if not expects_nothing or (marks == usual and not (cached_sequences or write_log)):
            self._early_answers = answers[: len(answers) - len(along)]
        return True

    def run(self, outcome: ResetOutcome, *, exactly: bool = True) -> None:
        """Go back to the baseline if rows and new objects are all that differs, and set `outcome.undone`.

        `exactly` is False just after a clone, when there is nothing else to try. The database's settings and
        materialized views are then accepted as they are.
        """
        try:
            outcome.undone = self._session.attempt(
                lambda: self._retry_past_locks(lambda: self._undo(outcome, exactly), outcome)
            )
        except psycopg.Error as error:  # Say, a seeded row that its NOT VALID constraint now refuses.
            outcome.error = str(error)
        if self._has_dropped_checkpoint:
            outcome.changes.clear()  # They are a fixture's.
        self._has_dropped_checkpoint = False

    def _undo(self, outcome: ResetOutcome, exactly: bool) -> bool:
        """One attempt at the whole undo. Returns False where a rebuild or a clone is needed."""
        baseline = self.baseline
        # Step 1: read what has changed.
        answers, self._early_answers = self._early_answers, None
        try:
            answers = answers or self._begin(outcome)
        except (psycopg.ProgrammingError, psycopg.InternalError):
            outcome.changes.append("the schema")  # Something that the baseline names is gone.
            return False
        if answers is None:
            return False
        look, marks, cached_sequences, write_log, *scan = answers
        [(xid, _, sample)] = look
        [(properties, silent_ddl, objects)] = marks
        ran_ddl, written = summarise_log(write_log, self._rows.tables)
        written |= {oid: "any" for rows in scan for oid, _ in rows}
        if not exactly:
            baseline.properties = properties

        # Step 2: the definitions.
        ran_ddl = ran_ddl or silent_ddl != self._silent_ddl
        if properties != baseline.properties or (ran_ddl and not self._restore_definitions(written, outcome)):
            outcome.changes.append("the schema or the database's settings")
            return False
        if ran_ddl:
            silent_ddl = value(self.connection, SILENT_DDL)

        # Step 3: the rows.
        changes = self._changes(written)
        if exactly and self._is_slower_than_a_clone(changes):
            outcome.changes += changes
            return False
        self._tables_to_lock = [self._rows.named[name].oid for name in changes]
        if self._session.superuser:
            steps = self._rows.as_replica(changes, f"'{self._floor}'::xid")
        else:
            steps = self._rows.as_owner(changes, truncate=not self.transactions.sessions)
        steps += [
            (sql, None) for sql in restart_sequences_sql(baseline, {oid for (oid,) in cached_sequences})
        ]
        self._empty_resets = 0 if steps or ran_ddl else self._empty_resets + 1
        if self._empty_resets:
            self.connection.commit()  # This sends nothing if the first round trip has committed.
            self._dead_rows[WRITE_LOG] += 2  # for the entries that were rolled back
        elif not self._apply(steps, outcome):
            self.mark_all_tables_dirty()
            return False
        self._note_clean(xid, sample, silent_ddl)

        # What is rare takes round trips of its own.
        if objects != baseline.objects_fingerprint:
            outcome.changes.append("large objects")
            if not restore_large_objects(self.connection, baseline, self._objects_sql):
                return False
        if ran_ddl and baseline.views:
            self._silent_ddl = None  # Should the connection end now, the next attempt looks at them again.
            if not self._restore_views(outcome) and exactly:
                return False
            self._silent_ddl = silent_ddl
        self._vacuum()
        return True

    def _begin(self, outcome: ResetOutcome) -> list[list[Any]] | None:
        """Begin the reset's transaction while no unknown one is open, and read what has changed.

        Returns the results of the statements that `_prepare` made, or None if clients never came to rest.
        """
        transactions = self.transactions
        self._notice_another_database()
        self.notice_catalog_writes()
        for attempt in range(_ATTEMPTS):
            # Preparing takes locks, too.
            if attempt or transactions.keys or "reset" not in self._session.prepared:
                outcome.ended += transactions.end_abandoned(self.connection)
            if "reset" not in self._session.prepared:
                self._prepare()
            try:
                return run_together(self.connection, *self._first_statements())
            except psycopg.errors.DivisionByZero:  # `look` found an unknown transaction or lock.
                self.connection.rollback()
        return None

    def rebuild(self, script: str, outcome: ResetOutcome, *, exactly: bool = True) -> None:
        """Make the baseline's definitions anew from `script`, and then its rows."""
        schema = self.baseline.schema

        def make() -> None:
            outcome.ended += self.transactions.end_abandoned(self.connection)
            with self._session.another() as connection:
                connection.execute(f"set lock_timeout = '{self._lock_timeout}'")
                rebuild_definitions(connection, schema, script)

        self.live_connection()
        self._retry_past_locks(make, outcome)
        made = Schema.read(self.connection)
        if self.tracked:
            add_triggers(self.connection, made, self.baseline.contents)
        made.take_fingerprints(self.connection)
        schema.take_oids_from(made)
        self.mark_all_tables_dirty()
        self._use_baseline()
        rows = ResetOutcome(ended=outcome.ended)
        outcome.undone = self._retry_past_locks(lambda: self._undo(rows, exactly), rows)

    def attach_to_clone(self) -> None:
        """Start on a fresh clone. If the baseline is a checkpoint, `run` or `rebuild` must follow."""
        self._session.open()
        if self.tracked and not self.from_template:
            ensure_write_log(self.connection)
        self._seeded.schema.take_oids_from(self._seeded_schema)
        self._start_afresh()
        if not self.is_seeded:
            self._pending = dict.fromkeys(self.baseline.changed_since_seed, "all")
            self._silent_ddl = None

    def mark_all_tables_dirty(self, *, only_unlogged: bool = False) -> None:
        """Have the next `run` restore every table and compare the definitions, despite the write log."""
        tables = [table for table in self.baseline.schema.tables if table.unlogged or not only_unlogged]
        self._pending |= {table.name: "all" for table in tables if not table.partitioned}
        self._silent_ddl = None

    def notice_catalog_writes(self) -> bool:
        """Whether the server's log shows a write to a catalog. If so, `run` compares the definitions."""
        if found := self.traffic.has_catalog_writes():
            self._silent_ddl = None
        return found

    def capture(self) -> Baseline:
        """Make the present state the baseline."""
        connection = self.live_connection()
        self._notice_another_database()
        self.notice_catalog_writes()
        if not self.from_template:  # A copy of the lease's database has the write log table.
            self.tracked |= has_write_log(connection)
        if self.tracked and self.dedicated:
            ensure_write_log(connection)
        kept = self.transactions.kept
        self.transactions.keep_all(connection)
        try:
            self.baseline = self._retry_past_locks(self._capture, ResetOutcome())
        except BaseException:
            self.transactions.kept = kept
            raise
        self._use_baseline()
        return self.baseline

    def go_back_to(self, below: Baseline) -> None:
        """Drop the latest checkpoint: the next `run` goes back to `below`, on top of which it was made."""
        dropped, self.baseline = self.baseline, below
        self._has_dropped_checkpoint = True
        self._pending = merge_changes(dropped.changes, self._pending)
        if dropped.schema is not below.schema or dropped.views != below.views:
            self._silent_ddl = None
        self._use_baseline()

    def peek(self, last_sample: str) -> tuple[str, bool, bool]:
        """Look for changes in one round trip, and undo nothing.

        Returns a traffic sample, whether the write log or a sequence has moved, and whether DDL may have run.
        """
        return self._session.attempt(lambda: self._peek(last_sample))

    def has_other_changes(self) -> bool:
        """Whether something that `peek` cannot see has changed since the last call. This is slower."""
        return self._session.attempt(self._has_other_changes)

    def written_tables(self) -> list[str]:
        """The names of the tables in the write log."""
        query = f"array(select distinct relid::regclass::text from {WRITE_LOG})"
        return list(value(self.live_connection(), query)) if self.tracked else []

    def live_connection(self) -> Connection:
        """seamkit's connection, opened again if it has ended."""
        return self._session.live_connection()

    def prepare_for_reuse(self) -> bool:
        """Reset the database for another run to take. Returns False if it cannot be left so."""
        self.run(outcome := ResetOutcome())
        as_stored = self.is_seeded and self.baseline.schema.catalog == self._seeded_schema.catalog
        return outcome.undone and self.tracked and as_stored

    def close(self) -> None:
        """Close the connection."""
        self.connection.close()

    @property
    def _lock_timeout(self) -> str:
        """How long to wait for a lock. A transaction that was left open will not end by itself."""
        return "50ms" if self.transactions.sessions else "2s"

    def _peek(self, last_sample: str) -> tuple[str, bool, bool]:
        if "peek" not in self._session.prepared:
            log = f"select count(*), count(*) filter (where relid = {DDL_ENTRY}) from {WRITE_LOG}"
            self._session.prepare(
                "peek",
                f"""prepare peek (text) as
                    select sample, entries, commands,
                           case when sample <> $1 then {moved_sequences_sql(self.baseline)} end
                    from (select {self.sample_sql} offset 0) traffic (sample),
                         ({log if self.tracked else "select 0, 0"}) log (entries, commands)""",
            )
        [[(sample, entries, commands, moved)]] = run_together(
            self.connection, _SHORT_LOCK_TIMEOUT, f"execute peek({Literal(last_sample).as_string(None)})"
        )
        before = self._last_peek
        self._last_peek = (entries, commands, before[2] if moved is None else moved)
        return sample, self._last_peek != before, commands != before[1] or not self.tracked

    def _has_other_changes(self) -> bool:
        baseline = self.baseline
        if "inspect" not in self._session.prepared:
            self._session.prepare(
                "inspect",
                f"""prepare inspect (text[], xid) as select *, {ANY_OPEN},
                    {"null" if self.tracked else self._catalog_sql}, {uncalled_sequences_sql(baseline)},
                    array(select s::text from ({self._rows.scan("$2")}) s)
                    from ({self._fingerprints_sql}) marks""",
            )
        [[(properties, silent_ddl, objects, is_busy, catalog, unseen, scanned)]] = run_together(
            self.connection, _SHORT_LOCK_TIMEOUT, f"execute inspect('{{}}', '{self._floor}')"
        )
        marks = {properties, silent_ddl, objects, catalog or baseline.schema.catalog}
        usual = {baseline.properties, self._silent_ddl, baseline.objects_fingerprint, baseline.schema.catalog}
        before, self._differences = self._differences, (marks - usual) | {*unseen, *scanned}
        if not is_busy:
            self.transactions.forget_reported()
        holds_more = is_busy and self.transactions.holds_more(self.connection)
        return bool(holds_more or self._differences != before)

    def _read_seeded(self) -> Baseline:
        if not self.from_template:
            return Baseline(Schema([], []), {}, {}, [], [])
        if self.tracked:
            return stored_baseline(self.connection)
        schema = Schema.read(self.connection)
        schema.take_fingerprints(self.connection)
        return Baseline.capture(self.connection, schema, read_contents(self.connection, schema.tables))

    def _start_afresh(self) -> None:
        """Set the floor and read the fingerprints of a database that nobody has used yet."""
        self._pending = {}
        self._database_oid = self._session.database_oid
        self._dead_rows: Counter[str] = Counter()
        #: The transactions that had written, and were still open, when the floor was last set.
        self._writers: set[str] = set()
        self._catalog_sql = catalog_fingerprint(self.connection)
        [(self._floor, sample)], [marks] = run_together(
            self.connection,
            f"select pg_current_xact_id()::xid::text, {self.sample_sql}",
            self._fingerprints_sql,
        )
        self._start_watching(sample)
        if self.from_template:
            self._seeded.properties, self._silent_ddl, self._seeded.objects_fingerprint = marks
        self._use_baseline()

    def _start_watching(self, sample: str) -> None:
        """Note that the database equalled its baseline when this sample was taken."""
        self.traffic.remember(sample)
        self.transactions.forget_reported()
        self._last_peek, self._differences = (0, 0, []), set()

    def _notice_another_database(self) -> None:
        """Trust no table if the suite has dropped the database and made another under its name."""
        if self._database_oid != self._session.database_oid:
            self._database_oid = self._session.database_oid
            self.mark_all_tables_dirty()

    def _use_baseline(self) -> None:
        self._rows = RowRestorer(self.baseline)
        self._session.prepared.clear()
        self._early_answers = None
        self._tables_to_lock = []

    def _prepare(self) -> None:
        # The id is taken before the look for open transactions, so whoever writes later has a later one.
        # Dividing by zero stops the statements that are sent with it, which might wait for a lock.
        self._session.prepare(
            "reset",
            f"""prepare look (text[]) as select pg_current_xact_id()::xid::text,
                1 / (not ({ANY_OPEN}))::int, {self.sample_sql}""",
            f"prepare marks as {self._fingerprints_sql}",
            f"prepare rewind (oid[]) as {rewind_sequences_sql(self.baseline)}",
            f"prepare logged as {self._take_log}",
            f"prepare any_logged as select 1 {f'from {WRITE_LOG} limit 1' if self.tracked else ''}",
            f"prepare forget as {self._forget_own_writes()}",
            f"prepare scan (xid) as {self._rows.scan('$1')}",
        )

    @property
    def _take_log(self) -> str:
        return TAKE_LOG if self.tracked else f"select {DDL_ENTRY}, '', null, 1"

    def _first_statements(self, *, only_looks: bool = False) -> list[str]:
        """The first round trip. One that `only_looks` leaves the write log table as it is, and commits."""
        sessions = self.transactions.sessions
        # A transaction that may yet commit has used its sequences' values.
        in_use = {oid for session in sessions if session.has_written for oid in session.relations}
        statements = [] if only_looks else ["begin"]
        if sessions:
            statements.append(f"set local lock_timeout = '{self._lock_timeout}'")
        # `look` takes the new floor and a traffic sample, and fails if an unknown transaction is open.
        # `marks` reads the fingerprints, `rewind` rewinds the sequences, `logged` empties the write log
        # table, and `scan` finds the changed tables among those that have no triggers.
        statements += [
            f"execute look({array(self.transactions.keys)}); execute marks; execute rewind({array(in_use)})",
            "execute any_logged" if only_looks else "execute logged",
        ]
        if self._rows.scanned:
            statements.append(f"execute scan('{self._floor}')")
        return statements

    def _retry_past_locks(self, work: Callable[[], T], outcome: ResetOutcome) -> T:
        """Do the work. Where a transaction that was left open is in its way, end that and try again."""
        while True:
            try:
                return work()
            except psycopg.errors.LockNotAvailable as error:
                self.connection.rollback()
                rows = " tuple " in (error.diag.context or "")
                ended = self.transactions.end_lock_holders(self.connection, self._tables_to_lock, rows=rows)
                if ended is None:
                    raise
                outcome.ended += ended
            finally:
                if not self.connection.closed:
                    self.connection.rollback()

    def _restore_definitions(self, written: dict[int, Change], outcome: ResetOutcome) -> bool:
        """Drop what the test added. Returns False if the definitions then still differ."""
        schema = self.baseline.schema
        self._discard_rows_of_altered_tables(written)
        if value(self.connection, self._catalog_sql) == schema.catalog:
            return True
        self._tables_to_lock = [
            oid for session in self.transactions.sessions for oid in session.relations if oid > schema.newest
        ]
        outcome.removed |= new_names(self.connection, schema)
        narrowed = drop_additions(self.connection, schema)
        if narrowed is None:
            return False
        outcome.changes.append("the schema")
        for oid in narrowed:  # Adding a column can rewrite the table, and its children.
            written |= dict.fromkeys(self._rows.family(oid), "any")
        return True

    def _discard_rows_of_altered_tables(self, written: dict[int, Change]) -> None:
        """Ignore an altered table's logged rows, which may have other columns or be a dropped child's."""
        if logged := [oid for oid, change in written.items() if isinstance(change, Counter)]:
            altered = self.connection.execute(
                f"select oid from pg_class where oid = any ({array(logged)})"
                f" and (relhassubclass or age(xmin) < age('{self._floor}'::xid))"
            )
            written |= {oid: "any" for (oid,) in altered}

    def _changes(self, written: dict[int, Change]) -> dict[str, Change]:
        """How each table differs from the baseline, by name: what is `written`, and what is pending."""
        changes = self._rows.changes(written)
        if self._writers - self.transactions.writers:
            # A transaction from before the floor has ended, and its rows look as old as the baseline's.
            for name in [*changes, *(table.name for table in self._rows.scanned)]:
                if not (isinstance(changes.get(name), Counter) and self._rows.named[name].key):
                    changes[name] = "all"
        both = merge_changes(self._pending, changes)
        return {name: change for name, change in both.items() if name in self._rows.named}

    def _is_slower_than_a_clone(self, changes: dict[str, Change]) -> bool:
        rows = self._rows.to_compare(changes)
        return (
            rows > _FEW_ROWS
            and rows * _BYTES_PER_ROW > value(self.connection, "pg_database_size(current_database())")
            and self.clone_is_harmless()
        )

    def _note_clean(self, xid: str, sample: str, silent_ddl: str) -> None:
        """Note that the database equals its baseline as of transaction `xid`, which is the new floor."""
        self._floor, self._silent_ddl = xid, silent_ddl
        self._start_watching(sample)
        self._pending = {}
        self._writers = self.transactions.writers

    def _capture(self) -> Baseline:
        connection, below = self.connection, self.baseline
        [(xid, sample)], [(properties, silent_ddl, objects)], log = run_together(
            connection,
            f"begin isolation level repeatable read; set local lock_timeout = '{self._lock_timeout}'",
            f"select pg_current_xact_id()::xid::text, {self.sample_sql}",
            self._fingerprints_sql,
            self._take_log,
        )
        ran_ddl, written = summarise_log(log, self._rows.tables)
        schema = below.schema
        if ran_ddl or silent_ddl != self._silent_ddl:
            self._discard_rows_of_altered_tables(written)
            # A database with no template has no fingerprint to compare with at first.
            if not schema.catalog or value(connection, self._catalog_sql) != schema.catalog:
                schema = Schema.read(connection)
                schema.take_fingerprints(connection)
        if schema is below.schema:
            written |= {oid: "any" for oid, _ in connection.execute(self._rows.scan(f"'{self._floor}'::xid"))}
        else:
            written |= {table.oid: "any" for table in self._rows.scanned}
        baseline = read_checkpoint(connection, below, schema, self._changes(written))
        # A trigger cannot be added beside a transaction that has written. Such tables are scanned instead.
        if (
            self.tracked
            and not self.transactions.writers
            and tables_lacking_triggers(schema, baseline.contents)
        ):
            baseline.schema = replace(schema, tables=schema.tables.copy())
            add_triggers(connection, baseline.schema, baseline.contents)
            baseline.schema.take_fingerprints(connection)
            connection.execute(self._forget_own_writes())
        baseline.properties, baseline.objects_fingerprint = properties, objects
        same_objects = objects == below.objects_fingerprint
        baseline.saved_objects = below.saved_objects if same_objects else read_large_objects(connection)
        connection.commit()
        self._note_clean(xid, sample, silent_ddl)
        return baseline

    def _apply(self, steps: list[Step], outcome: ResetOutcome) -> bool:
        """Run the steps and commit. Returns False if they set off a user's event trigger that wrote."""
        statements = [statement for statement, _ in steps]
        cursor = self.connection.execute(";".join([*statements, "execute forget", "commit"]))
        restored = {DDL_ENTRY}
        for _, table in steps:
            if table:
                restored.add(table.oid)
                self._dead_rows[table.name] += cursor.rowcount + 1
                if cursor.rowcount and table.name not in outcome.changes:
                    outcome.changes.append(table.name)
            cursor.nextset()
        if self.tracked:
            self._dead_rows[WRITE_LOG] += 2 * (len(restored) + cursor.rowcount)
        if any(statement.startswith("alter ") for statement in statements):
            self.baseline.schema.catalog = value(self.connection, self._catalog_sql)
        return all(oid in restored for (oid,) in cursor)

    def _forget_own_writes(self) -> str:
        """SQL that takes this transaction's entries out of the write log, and returns their tables."""
        if self.tracked:
            return f"delete from {WRITE_LOG} where xmin = pg_current_xact_id()::xid returning relid"
        return "select 0 where false"

    def _restore_views(self, outcome: ResetOutcome) -> bool:
        """Refresh the materialized views that changed. Returns False if one was stale in the baseline."""
        now = read_views(self.connection)
        changed = [view for view in self.baseline.views if view not in now]
        if not changed:
            return True
        outcome.changes += [view.name for view in changed]
        self.connection.execute("begin")
        refresh = "refresh materialized view {} with {} data"
        steps: list[Step] = [(refresh.format(name, "" if filled else "no"), None) for name, filled in changed]
        return self._apply(steps, outcome) and set(read_views(self.connection)) == set(self.baseline.views)

    def _vacuum(self) -> None:
        names = [name for name, dead in self._dead_rows.items() if dead > _VACUUM_AFTER]
        for name in names:
            del self._dead_rows[name]
        names = [name for name in names if name in self._rows.named or name == WRITE_LOG]
        if names:
            # Giving pages back would wait seconds for a transaction that was left open.
            truncate = not self.transactions.sessions
            self.connection.execute(f"vacuum (skip_locked, truncate {truncate}) {', '.join(names)}")
