"""The object that a test gets as its fixture.

The plugin calls `begin` before each test. After it, the plugin asks `activity`, and calls `reset`, which
`CheckpointLease` turns into `restore` with the latest saved state. `capture` saves a state after a wide
fixture. `reset/` does the work of all three.
"""

import re
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

import psycopg
from psycopg.abc import Params
from psycopg.sql import SQL, Composable, Identifier

from seamkit.config.settings import Settings
from seamkit.config.validation import invalid, suggest
from seamkit.core.errors import RuleViolation
from seamkit.network.dialect import LockWaits
from seamkit.network.error_replies import ErrorReplies
from seamkit.providers.inspection import log_mark, read_logs
from seamkit.services.postgres import evidence
from seamkit.services.postgres.activity import SampleSql, log_entries
from seamkit.services.postgres.config import Isolation, PostgresConfig
from seamkit.services.postgres.connections import Connections, Query
from seamkit.services.postgres.dialect import PostgresDialect, lock_waits, require_all_relayed
from seamkit.services.postgres.evidence import ColumnsOf
from seamkit.services.postgres.reset import LeaseParts, LeaseResetter, LeaseState
from seamkit.services.postgres.reset.data import WRITE_LOG
from seamkit.services.postgres.reset.outside import SharedServerWatch
from seamkit.services.postgres.reset.undo import ResetOutcome
from seamkit.services.postgres.server.bridge import join_migrated_roles, restrict
from seamkit.services.postgres.server.ownership import WorkerDatabase, address_of
from seamkit.services.postgres.template.migration_globals import marked
from seamkit.services.postgres.template.recipe import PostgresRecipe
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo
from seamkit.sql.waits import Waits


class Oracles(Waits[Query, Params]):
    """Questions about what has been committed, and their waiting forms."""

    def _select(self, column: str | None, table: tuple[str, ...], where: Mapping[str, object]) -> Query:
        # Values are quoted in place: beside parameters, a % in a name would be read as a placeholder.
        conditions: list[Composable] = [
            SQL("{} is null" if value is None else "{} = {}").format(Identifier(name), value)
            for name, value in where.items()
        ]
        return SQL("select {} from {} where {} limit 2").format(
            SQL("count(*)") if column is None else Identifier(column),
            Identifier(*table),
            SQL(" and ").join(conditions or [SQL("true")]),
        )


_MODES = get_args(Isolation)


class PostgresLease(CheckpointLease[LeaseState], Oracles):
    """One worker's database, in its migrated and seeded state at the start of each test.

    Its URL and login stay the same for the worker's whole run. The oracles read through a separate
    connection, so they see only what is committed, and neither faults nor row-level security affect them.
    """

    default_port = 5432
    reports_own_log = True
    dialect = PostgresDialect
    watches_packets = True

    def __init__(self, request: LeaseRequest, config: PostgresConfig, root: Path, settings: Settings) -> None:
        dedicated = config.server == "dedicated"
        server = address_of(request.server, config)
        if not (server.managed or server.own_login):
            server = restrict(request.server.key, server, config, settings.cache)
        if dedicated:
            request.entrance.open(server.url, default_port=self.default_port)  # For the migrations.
        database = WorkerDatabase(request, PostgresRecipe(request, config, root, settings), server)
        self._database, self._address = database, database.address
        #: The name of the worker's database.
        self.database = self._address.database
        #: The role that tests log in with.
        self.user = self._address.user
        #: The password of that role.
        self.password = self._address.password
        self._is_alone = request.alone
        self._default_mode = self._mode = config.isolation
        self._nodeid = "the test"
        self._measured = self._knows_background = False
        self._keep_as: str | None = None
        self._scan_counts: Mapping[str, int] = {}
        try:
            super().__init__(request, self._address.url)
            entrance = replace(self._address, url=self.url)
            self._connections = Connections(
                self._address, entrance, dedicated=dedicated, faults=config.faults
            )
            if server.restricted:
                join_migrated_roles(server, database.admin.connection)
            server_watch = None
            made = marked(database.admin) if server.managed else ()
            migrated = [name for kind, name in made if kind == "database"]
            if not dedicated:
                server_watch = SharedServerWatch(
                    database.admin,
                    self.server,
                    self.database,
                    self._connections,
                    [] if request.alone else migrated,
                )
            fingerprint = server_watch.fingerprint if server_watch else None
            sample_sql = SampleSql(database.admin.connection, fingerprint)
            ports = {self._address.port, entrance.port}
            parts = LeaseParts(
                self.server,
                database,
                self._connections,
                config,
                settings,
                sample_sql,
                ports,
                migrated if request.alone else [],
                self.entrance.tap,
            )
            self._resetter = LeaseResetter(parts, server_watch, alone=request.alone)
            self.start_from(self._resetter.seeded())
            if self._mode == "clone":
                database.prepare_spare()
        except BaseException:
            database.close(park=False)
            raise
        self._log_mark = self._measured_from = log_mark(self.server)
        self._error_replies = ErrorReplies(
            None if server.managed else self.direct_url, evidence.error_form(self.database)
        )

    @property
    def connection(self) -> psycopg.Connection[Any]:
        """The connection of `execute` and `rows`: in autocommit, or under `rollback` in a transaction."""
        return self._connections.hand_out()

    def connect(self, **options: Any) -> psycopg.Connection[Any]:
        """Open a connection, with the options of `psycopg.connect`.

        It is closed when the test, or the wider fixture that opened it, ends.
        """
        return self._connections.open(**options)

    def execute(self, sql: Query, params: Params | None = None) -> psycopg.Cursor[Any]:
        """Run a statement on `connection`."""
        return self._connections.default_connection().execute(sql, params)

    def rows(self, sql: Query, params: Params | None = None) -> list[Any]:
        """The rows of a query, as tuples."""
        return self.execute(sql, params).fetchall()

    def committed(self, sql: Query, params: Params | None = None) -> list[Any]:
        """The rows of a query as another connection sees them, whatever row-level security says."""
        return self._connections.observe(sql, params)

    def begin(self, test: TestInfo) -> None:
        """Take the test's isolation, and under `rollback` begin its transaction."""
        mode = test.options.get("isolation", self._default_mode)
        if mode not in _MODES:
            raise invalid(f"{test.nodeid}: isolation cannot be {mode!r}. {suggest(mode, _MODES)}")
        self._mode, self._nodeid, self._measured = mode, test.nodeid, test.measured
        if self._resetter.is_unfinished:
            self._resetter.restore(self.states[-1])
        self._resetter.begin()
        if test.measured and not self._address.managed:
            self._scan_counts = self._scan_counts or self._resetter.own.scan_counts() or {}
        if mode == "clone":
            self._database.prepare_spare()
        self._log_mark = self._measured_from = log_mark(self.server)
        self._error_replies.clear()
        self._connections.begin(in_transaction=mode == "rollback", measured=test.measured)

    def server_errors(self, log: str) -> list[str]:
        """The errors in the worker's database, or in any where no other worker uses the server."""
        columns: ColumnsOf = _no_columns
        with suppress(psycopg.Error):
            columns = cache(partial(evidence.columns_of, self._resetter.own.connection()))
        if not self._address.managed:
            return evidence.replied_errors(self._error_replies.read(), columns)
        return evidence.logged_errors(log, None if self._is_alone else self.database, columns)

    def evidence(self) -> Mapping[str, str]:
        """The SQL trace, the blocked queries and who blocks them."""
        columns: ColumnsOf = _no_columns
        locks = {}
        with suppress(psycopg.Error):
            connection = self._resetter.own.connection()
            columns = cache(partial(evidence.columns_of, connection))
            locks = evidence.locks(connection, WRITE_LOG, columns)
        found = {"SQL trace": self._trace(columns), **locks}
        return {title: text for title, text in found.items() if text}

    def touched(self) -> Collection[str] | None:
        """For the gate, the words in the names of the tables that the test used.

        A bridged server's log cannot be read, so there the statistics tell which tables were used.
        """
        if not self._measured:
            return None
        statements, texts = [*self._connections.measured_statements], self._resetter.own.written_tables()
        if self._address.managed:
            log = read_logs(self.server, since=self._measured_from, redacted=False)
            statements += [entry.text for entry in log_entries(log, self.database) if entry.is_statement]
        elif (counts := self._resetter.own.scan_counts()) is None:
            return None
        else:
            texts += [name for name, count in counts.items() if count > self._scan_counts.get(name, 0)]
            self._scan_counts = counts
        texts += [name for statement in set(statements) for name in evidence.table_names(statement)]
        return set(re.findall(r"[^\W\d][\w$]*", " ".join(texts).lower()))

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """List the statements that clients send during the block. Needs `faults = true`."""
        __tracebackhide__ = True
        mark = log_mark(self.server)
        with super().recording() as seen:
            yield seen
        if self._address.managed:
            log = read_logs(self.server, since=mark, redacted=False)
            require_all_relayed(self.server.key, log_entries(log, self.database), self.network.sessions())

    def lock_waits(self) -> LockWaits | None:
        """For `race_sweep`: the sessions that wait for a lock, and for whom."""
        return lock_waits(self._database.admin, self.database)

    def keep(self) -> str | None:
        """Have the next reset set the database aside, and return a `psql` command that opens it."""
        # The rename waits for the reset: it ends every connection, and fixtures still need theirs.
        self._keep_as = self._keep_as or self._database.new_name("kept")
        if self._mode == "rollback":
            self._connections.commit()
        url = self._address.at(self._keep_as).url
        if self.server.kept_port:
            url = url.replace(f":{self._address.port}/", f":{self.server.kept_port}/", 1)
        return f"psql {shlex.quote(url)}"

    def activity(self) -> Activity:
        """Whether any client has sent a request, and whether that left something for a reset."""
        return self._activity(briefly=False)

    def activity_before_reset(self) -> Activity:
        """Stops at the first sign of a request, because the reset finds out the rest."""
        return self._activity(briefly=not self._has_unknown_background())

    def adopt_clients(self) -> None:
        """From now on, resets put back the settings that the open connections have."""
        self._connections.adopt()
        self._resetter.adopt_clients(self.states[-1])
        self._knows_background = False
        # What a wide fixture used earns no test any credit.
        self._measured_from = log_mark(self.server)
        if self._measured and not self._address.managed:
            self._scan_counts = self._resetter.own.scan_counts() or {}

    @contextmanager
    def dependent_starting(self) -> Iterator[None]:
        """Let a dependent process keep the locks and LISTENs that it takes as it starts."""
        yield
        self._resetter.adopt_clients(self.states[-1], with_channels=True, with_locks=True)

    def checkpoint(self) -> bool:
        """Save the present state. Returns False if the role cannot read it all, or the last reset failed."""
        return (
            bool(self._resetter.own.state.baseline)
            and not self._resetter.is_unfinished
            and super().checkpoint()
        )

    def capture(self) -> LeaseState:
        """Save the rows and definitions, what clients hold, and on a dedicated server all the rest."""
        return self._resetter.capture(self.states[-1])

    def discard(self, state: LeaseState) -> None:
        """Have the next reset undo what the checkpoint held."""
        self._resetter.discard(self.states)

    def restart(self) -> None:
        """Kill a dedicated server and start it again. What was committed stays, except in unlogged tables."""
        super().restart()
        self._connections.close_own()
        self._resetter.note_crash()

    def restore(self, state: LeaseState) -> None:
        """Go back to `state`, and then fail or warn the test for what it should not have left."""
        __tracebackhide__ = True
        mode, self._mode = self._mode, self._default_mode
        keep_as, self._keep_as = self._keep_as, None
        if self._has_unknown_background():
            # A wide fixture's thread may connect and LISTEN only once the first test is under way.
            self._knows_background = True
            self._resetter.adopt_clients(state, with_channels=True)
        self._report(self._resetter.restore(state, clone=mode == "clone", keep_as=keep_as), mode)

    def close(self) -> None:
        """Close every connection and drop the database. Raises if the run left a shared server changed."""
        while len(self.states) > 1:
            self.drop_checkpoint()
        self._error_replies.close()
        self._connections.close()
        if left := self._resetter.close():
            raise self._left_on_server("a test of this run", left)

    def _activity(self, *, briefly: bool) -> Activity:
        if self._resetter.is_unfinished or self._keep_as:  # Each calls for a reset, whatever clients did.
            return "unknown"
        return self._resetter.activity(
            self.states[-1], briefly_since=self._measured_from if briefly else None
        )

    def _has_unknown_background(self) -> bool:
        return not self._knows_background and self.has_background_clients()

    def _report(self, outcome: ResetOutcome, mode: Isolation) -> None:
        __tracebackhide__ = True
        key = self.server.key
        self.removed |= outcome.removed
        if mode == "rollback" and outcome.changes:
            raise RuleViolation(
                "ERR_POSTGRES_COMMIT_ESCAPED",
                f"{self._nodeid} committed to {key} under rollback isolation; it has been undone",
                "changed: " + ", ".join(outcome.changes),
                'Use only the lease\'s connection and do not commit, or use isolation="reset".',
            )
        if outcome.left_on_server:
            raise self._left_on_server(self._nodeid, outcome.left_on_server)
        if outcome.settings_left:
            raise RuleViolation(
                "ERR_POSTGRES_SESSION_LEFT_SET",
                f"{self._nodeid} changed a connection to {key} that seamkit cannot put back, and has ended",
                "\n".join(outcome.settings_left),
                "Use SET LOCAL, or RESET it before the test ends.",
            )
        if outcome.ended:
            left = RuleViolation(
                "ERR_POSTGRES_LEFT_OPEN",
                f"{self._nodeid} left a transaction, lock or LISTEN in {key}, which seamkit ended",
                "\n".join(outcome.ended),
                "Commit, roll back or close before the test ends.",
            )
            warnings.warn(str(left), stacklevel=1)

    def _left_on_server(self, who: str, changes: list[str]) -> RuleViolation:
        return RuleViolation(
            "ERR_POSTGRES_LEFT_ON_SERVER",
            f"{who} left a change outside its database, on the shared server of {self.server.key}",
            "\n".join(changes),
            'Undo it before the test or its fixture ends, or give the service server = "dedicated".',
        )

    def _trace(self, columns: ColumnsOf) -> str:
        if self._address.managed:
            log = read_logs(self.server, since=self._log_mark, redacted=False)
            if logged := evidence.logged_statements(log, self.database, columns):
                return logged
        traced = evidence.traced_statements(self._connections.trace, columns)
        if not traced:
            return ""
        return f"{traced}\n(only the lease's own connections: the server's log is not available)"


def _no_columns(table: str) -> list[str]:
    return []
