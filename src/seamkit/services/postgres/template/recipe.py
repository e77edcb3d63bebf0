"""Runs the migrations and the seed on Postgres, and tells the gate which tables each file changed.

A SQL file runs as psql would run it, in a session and a transaction of its own. A statement that names the
project's own database is rewritten to name the database that is being built.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby, islice
from typing import ClassVar

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Identifier

from seamkit.core.errors import SeamkitError
from seamkit.services.postgres.admin import Address, Admin, Connection
from seamkit.services.postgres.config import PostgresConfig
from seamkit.services.postgres.server.bridge import RESTRICTED_REMEDY, hand_over
from seamkit.services.postgres.server.native import WHAT_EXISTS
from seamkit.services.postgres.template.migration_globals import BridgeGuard
from seamkit.services.postgres.template.sqlscript import Statement, connect_target, names, split, subjects
from seamkit.services.postgres.traits import TRAITS
from seamkit.sql.programs import Announce, Usage, announce_nothing
from seamkit.sql.steps import Script, ScriptError
from seamkit.sql.template import LoadedStep, Recipe

_SERVER_KEYS = ("locale", "extensions", "settings", "superuser", "user", "database", "server", "image")
#: libpq reads these by itself, and they change what a statement means.
_SESSION_VARIABLES = ("PGOPTIONS", "PGTZ", "PGDATESTYLE", "PGCLIENTENCODING")
_LACKS_A_RIGHT = re.compile(r"permission denied|must be (super|own)")


class PostgresRecipe(Recipe[PostgresConfig]):
    """The steps of one Postgres service."""

    codes: ClassVar[Mapping[str, str]] = {
        "migrations": "INTEGRATION.POSTGRES.MIGRATION_FAILED",
        "seed": "INTEGRATION.POSTGRES.SEED_FAILED",
    }
    traits = TRAITS
    default_schema = "public"

    def is_tracked(self, admin: Admin) -> bool:
        """Whether the template gets seamkit's triggers, which tests that each get a clone do without."""
        return admin.superuser and self.config.isolation != "clone"

    def digest(self) -> str:
        """The hash of the steps, with the keys that set the server up."""
        keys = [getattr(self.config, key) for key in _SERVER_KEYS]
        return f"{super().digest()} {keys} {[os.environ.get(name) for name in _SESSION_VARIABLES]}"

    def check(self, guard: BridgeGuard) -> None:
        """Refuse the first statement that would change what the bridged server has."""
        for stage, _, scripts in self.steps:
            with self.failing_as(stage):
                for script in scripts:
                    for statement in split(script.text):
                        guard.check_statement(
                            statement, f"{script.name}:{statement.line}", self._database_aliases
                        )

    def apply(
        self,
        steps: Sequence[LoadedStep],
        address: Address,
        roles: dict[str, bool],
        guard: BridgeGuard | None,
        announce: Announce,
    ) -> list[Usage]:
        """Run `steps` in the database at `address`. `ScriptRunner` explains `roles` and `guard`."""
        dedicated = self.config.server == "dedicated"
        aliases = {address.database, *self._database_aliases}
        runner = ScriptRunner(address.for_sql_steps(), aliases, roles, dedicated, guard, announce=announce)
        usages = []
        for loaded in steps:
            announce([])
            try:
                usages += self.run([loaded], address, runner.run, _libpq_variables(address), announce)
            except SeamkitError as error:
                if loaded.step.is_program and address.restricted and _LACKS_A_RIGHT.search(error.evidence):
                    error.remedy = RESTRICTED_REMEDY
                raise
            if not loaded.step.is_program:
                announce(None)
                hand_over(address)
        return usages

    @contextmanager
    def failing_as(self, stage: str) -> Iterator[None]:
        """Name the key that provides an extension, where one is missing."""
        with super().failing_as(stage):
            try:
                yield
            except ScriptError as error:
                if self.request.server.provider != "bridge":
                    error.remedy = _extension_remedy(error.message) or error.remedy
                raise

    @cached_property
    def _database_aliases(self) -> set[str]:
        """What the scripts call the database: its `database` key, or what they create and connect to."""
        own = {self.config.dedicated_database} if self.config.database or self.config.user else set()
        created, entered, dumped = set(), [], []
        for script in self.scripts:
            if "\\c" not in script.text:
                continue
            for statement in split(script.text):
                if statement.words.startswith("create database"):
                    created |= {subject.name.value for subject in subjects(statement)}
                elif (name := connect_target(statement)) in created:
                    entered.append(name)
                    if _is_dump(script):
                        dumped.append(name)
        if own:  # The suite knows its databases by name, so only a dump of another one is loaded into it.
            return own | (set() if own & set(entered) else set(dumped[:1]))
        return set(entered[:1])


def _libpq_variables(address: Address) -> dict[str, str | None]:
    given = {
        "PGHOST": address.host,
        "PGPORT": str(address.port),
        "PGDATABASE": address.database,
        "PGUSER": address.user,
        "PGPASSWORD": address.password,
        # A server that seamkit started has no TLS, which Go's drivers demand unless they are told.
        "PGSSLMODE": "disable" if address.managed else "",
    }
    return {"PGHOSTADDR": None, "PGSERVICE": None, **{name: value for name, value in given.items() if value}}


_NEEDS_AUTOCOMMIT = re.compile(
    r"(begin|start|commit|end|rollback|abort|vacuum|cluster|reindex|call|discard)\b"
    r"|(create|drop|alter) .*\bconcurrently\b|alter type .*\badd value\b"
    r"|(create|drop|alter) (database|tablespace|subscription|system)\b"
)
_MAY_RUN_CODE = re.compile(r"(do|select|call|with|update|delete)\b")
_COMMITS = re.compile(r"(commit|end|prepare transaction)\b")
# pg_dump writes the first three. The others change only how psql itself behaves.
_HARMLESS_PSQL = re.compile(
    r"\\(restrict|unrestrict|encoding SQL_ASCII|echo|timing|set\s+(ON_ERROR_STOP|QUIET|VERBOSITY))\b"
)
_MISSING_EXTENSION = re.compile(r'extension "([\w-]+)" is not available|/extension/([\w-]+)\.control')


def _is_dump(script: Script) -> bool:
    """Whether pg_dump wrote the script."""
    return bool(re.search(r"(?m)^-- (PostgreSQL database dump|Dumped by pg_dump)", script.text[:1000]))


def _extension_remedy(message: str) -> str:
    """What to do, where a server's message says that it lacks an extension or ICU."""
    if "ICU is not supported in this build" in message:
        return 'Natively, ICU needs version = "17" or later.'
    found = _MISSING_EXTENSION.search(message)
    return f'Give the service extensions = ["{found[1] or found[2]}"]. {WHAT_EXISTS}' if found else ""


@dataclass
class ScriptRunner:
    """Runs SQL scripts in the database at `address`."""

    address: Address
    #: What the scripts call that database.
    template_names: Collection[str] = ()
    #: Roles that exist already. Their `CREATE ROLE` becomes `ALTER ROLE` if True, and is skipped if False.
    roles: dict[str, bool] = field(default_factory=dict)
    #: Whether `\connect` may lead to the server's other databases.
    whole_server: bool = False
    #: Set on a bridged server, where it checks each transaction before that commits.
    guard: BridgeGuard | None = None
    #: Whether statements go many at a time. That is quicker, but an error's line is only roughly right.
    in_batches: bool = False
    announce: Announce = announce_nothing
    _connection: Connection | None = None

    def run(self, scripts: Sequence[Script]) -> None:
        """Run each script in a new session: a dump empties search_path, and ALTER DATABASE needs one."""
        try:
            for script in scripts:
                if not (script.same_session and self._connection):
                    self._connect(self.address.database)
                self.announce([script.name])
                try:
                    self._run_script(script)
                except psycopg.Error as error:
                    raise ScriptError(script.name, str(error)) from None
        finally:
            self._disconnect()

    @property
    def _session(self) -> Connection:
        assert self._connection
        return self._connection

    def _connect(self, database: str) -> None:
        self._disconnect()
        self._connection = self.address.at(database).connect_as_user(autocommit=True, prepare_threshold=None)
        if self.address.managed:
            with suppress(psycopg.errors.InsufficientPrivilege):
                self._connection.execute("set log_statement = none")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _run_script(self, script: Script) -> None:
        for query, wanted in script.only_if:
            if [str(row[0]) for row in self._session.execute(query)] != [wanted]:
                return
        statements = list(split(script.text))
        if statements and (position := statements[-1].open_comment) is not None:
            raise ScriptError(script.place(position), "unterminated /* comment")
        if statements and script.in_transaction is not False and not any(map(_needs_autocommit, statements)):
            last = statements[-1].line
            statements = [Statement(1, "begin", "begin"), *statements, Statement(last, "commit", "commit")]
        if self.guard:
            self.guard.note_state()
        adapted = self._statements_to_run(statements, _is_dump(script) and not self.in_batches)
        for statement in _batched(adapted) if self.in_batches else adapted:
            where = f"{script.name}:{statement.line}"
            try:
                if statement.text.startswith("\\"):
                    self._run_psql_command(statement, where)
                elif self.guard:
                    self._execute_guarded(statement, where, self.guard)
                else:
                    self._execute(statement)
            except psycopg.Error as error:
                raise ScriptError(f"{script.name}:{_line_of(error, statement)}", str(error)) from None
        if self._in_transaction:
            where = f"{script.name}:{statements[-1].line}"
            raise ScriptError(where, "The file ends in a transaction: COMMIT is missing.")

    @property
    def _in_transaction(self) -> bool:
        return self._session.info.transaction_status != TransactionStatus.IDLE

    def _run_psql_command(self, statement: Statement, where: str) -> None:
        database = connect_target(statement)
        if database in self.template_names:
            self._connect(self.address.database)
        elif database and self.whole_server:
            self._connect(database)
        elif not _HARMLESS_PSQL.match(statement.text):
            raise ScriptError(where, f"{statement.text.split()[0]} is a psql command, not SQL. Remove it.")

    def _execute(self, statement: Statement) -> None:
        if statement.copy_data is None:
            self._session.execute(statement.text)
        else:
            with self._session.cursor().copy(statement.text) as copy:
                copy.write(statement.copy_data)

    def _execute_guarded(self, statement: Statement, where: str, guard: BridgeGuard) -> None:
        """Run the statement so that the guard sees its effect before any commit."""
        if self._in_transaction:
            if _COMMITS.match(statement.words):
                guard.check_transaction(self._session, where)
            self._execute(statement)
            if _MAY_RUN_CODE.match(statement.words):
                guard.check_transaction(self._session, where)
        elif _needs_autocommit(statement) and not statement.words.startswith("call"):
            self._execute(statement)
        else:
            try:
                self._session.execute("begin")
                self._execute(statement)
                guard.check_transaction(self._session, where)
                self._session.execute("commit")
            except psycopg.errors.InvalidTransactionTermination:  # A procedure that commits by itself.
                self._session.rollback()
                self._execute(statement)

    def _statements_to_run(self, statements: list[Statement], dump: bool) -> Iterator[Statement]:
        """Skip or rewrite each statement only when it is due, since that depends on those before it."""
        for statement in statements:
            if not self._can_skip(statement, dump) and (text := self._retarget_statement(statement)):
                yield statement if text is statement.text else replace(statement, text=text)

    def _can_skip(self, statement: Statement, dump: bool) -> bool:
        """Whether pg_dump wrote the statement for a setting, role or version that this server lacks."""
        words = statement.words
        setting = re.match(r"(?i)set (\w+) = ", statement.text)
        if setting and (dump or setting[1] == "transaction_timeout"):
            return not self._in_catalog("pg_settings where lower(name)", setting[1].lower())
        if not dump:
            return False
        if re.match(r"alter .* owner to\b", words):
            owner = [name.value for name in names(statement.text) if name.value != ";"][-1]
            return not self._in_catalog("pg_roles where rolname", owner)
        if re.match(r"select from pg_catalog pg_restore_(relation|attribute)_stats", words):
            return self._session.info.server_version < 180000
        return words == "create schema public" and self._in_catalog("pg_namespace where nspname", "public")

    def _in_catalog(self, search: str, name: str) -> bool:
        return self._session.execute(f"select from pg_catalog.{search} = %s", [name]).rowcount > 0

    def _retarget_statement(self, statement: Statement) -> str | None:
        """The text to run, with the real database in place of its alias. None to skip the statement."""
        text, words = statement.text, statement.words
        for kind, name in reversed(subjects(statement)):
            if kind == "database" and name.value in self.template_names:
                settings = re.match(r"(?i)\s*(re)?set\b(?!\s+tablespace\b)", text[name.end :])
                if not (settings or words.startswith(("grant", "revoke"))):
                    return None  # Its name, owner and comment are seamkit's.
                own = Identifier(self.address.database).as_string(self._session)
                text = text[: name.start] + own + text[name.end :]
            elif kind == "role" and words.startswith("create") and name.value in self.roles:
                alterable = self.roles.pop(name.value) and self._in_catalog(
                    "pg_roles where rolname", name.value
                )
                if alterable and not re.search(
                    r" (role|group|admin|user|sysid)\b", words[len("create role") :]
                ):
                    return "alter role " + text[name.start :]
                return None if self._in_catalog("pg_roles where rolname", name.value) else text
        return text


def _batched(statements: Iterator[Statement]) -> Iterator[Statement]:
    def is_plain(statement: Statement) -> bool:
        return statement.copy_data is None and statement.text[0] != "\\" and not _needs_autocommit(statement)

    needed = (statement for statement in statements if statement.copy_data != "")
    for plain, group in groupby(needed, is_plain):
        # A transaction has room for only so many locks.
        while batch := list(islice(group, 200 if plain else 1)):
            yield replace(batch[0], text="\n".join(statement.text for statement in batch))


def _needs_autocommit(statement: Statement) -> bool:
    return statement.commits_inside or bool(
        _NEEDS_AUTOCOMMIT.match(statement.words) or connect_target(statement)
    )


def _line_of(error: psycopg.Error, statement: Statement) -> int:
    if statement.copy_data is not None and (row := re.search(r", line (\d+)", error.diag.context or "")):
        return statement.line + statement.text.count("\n") + int(row[1])
    return statement.line + statement.text.count("\n", 0, int(error.diag.statement_position or 1) - 1)


_LOG = "information_schema.seamkit_migrated"
_NOTE_WRITE = "information_schema.seamkit_migrated_rows()"
_NOTE_DEFINITION = "information_schema.seamkit_migrated_definition()"
_HIDE = "information_schema.seamkit_hide_triggers()"
_OBJECTS = (
    "event trigger seamkit_migrated",
    "event trigger seamkit_dropped",
    f"function {_NOTE_DEFINITION}",
    f"function {_NOTE_WRITE}",
    f"function {_HIDE}",
    f"table {_LOG}",
)
_INSTALL = f"""
    create unlogged table {_LOG} (relid oid, object oid, at timestamptz default clock_timestamp());
    grant select, insert on {_LOG} to public;
    create function {_NOTE_WRITE} returns trigger language plpgsql as $$
    begin
        insert into {_LOG} values (tg_relid);
        return null;
    end $$;
    create function {_HIDE} returns void language sql security definer set search_path = pg_catalog, pg_temp
    as $$ update pg_trigger set tgisinternal = true, tgenabled = 'A'
          where tgfoid = '{_NOTE_WRITE}'::regprocedure and not tgisinternal $$;
    create function {_NOTE_DEFINITION} returns event_trigger language plpgsql
    set search_path = pg_catalog as $$
    declare made text;
    begin
        if tg_event = 'sql_drop' then
            -- The catalog has forgotten whose index or trigger it was, and the log has not.
            insert into {_LOG} select relid from {_LOG}
            where object in (select objid from pg_event_trigger_dropped_objects() where original);
            return;
        end if;
        insert into {_LOG} select coalesce(
            (select indrelid from pg_index where indexrelid = objid),
            (select tgrelid from pg_trigger where oid = objid),
            (select polrelid from pg_policy where oid = objid),
            (select ev_class from pg_rewrite where oid = objid),
            (select conrelid from pg_constraint where oid = objid), objid), objid
        from pg_event_trigger_ddl_commands() where command_tag <> 'COMMENT' and not in_extension;
        for made in select distinct object_identity from pg_event_trigger_ddl_commands()
            where command_tag in ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO') and object_type = 'table'
            and schema_name <> 'pg_temp' and not in_extension
        loop
            execute 'create trigger seamkit_migrated before insert or update or delete or truncate on '
                || made || ' execute function {_NOTE_WRITE}';
            perform {_HIDE};
        end loop;
    end $$;
    create event trigger seamkit_dropped on sql_drop execute function {_NOTE_DEFINITION};
    create event trigger seamkit_migrated on ddl_command_end execute function {_NOTE_DEFINITION};
    alter event trigger seamkit_dropped enable always;
    alter event trigger seamkit_migrated enable always;
"""
# By their last names. What was dropped again is left out, and a partition counts as its table.
_READ = f"""
    select relname, at from {_LOG} join pg_class c on c.oid = coalesce(pg_partition_root(relid), relid)
    where relkind in ('r', 'p', 'v', 'm', 'f') and relpersistence <> 't'
    and relnamespace <> 'information_schema'::regnamespace
    and not exists (select from pg_depend where classid = c.tableoid and objid = c.oid and deptype = 'e')
"""


class ChangedTables:
    """Has the server note which tables each migration file changes, for the gate. It needs a superuser.

    An event trigger logs every definition that changes, and gives each new table a trigger that logs writes.
    Entries carry the server's time, and so does each announcement of the files that are running. That works
    inside a program's own transaction, whatever its driver. `finish` removes all of it.
    """

    def __init__(self, admin: Admin, address: Address) -> None:
        self._admin = admin
        self._address = address
        #: From when, and which files were running.
        self._times: list[datetime] = []
        self._files: list[Sequence[str]] = []
        with address.connect() as connection:
            connection.execute(_INSTALL)
            # As members of an extension they stay out of a dump that a migration tool writes.
            connection.execute(";".join(f"alter extension plpgsql add {name}" for name in _OBJECTS))
        self.announce([])

    def announce(self, files: Sequence[str] | None) -> None:
        """Changes from now on belong to these files. After None they are seamkit's own, and do not count."""
        [(now,)] = self._admin.connection.execute("select clock_timestamp()")
        self._times.append(now)
        self._files.append(() if files is None else files or [""])

    def finish(self) -> dict[str, list[str]] | None:
        """The tables by file, with "" for no file. None where a step has replaced the database."""
        with self._address.connect() as connection:
            if connection.execute("select where to_regclass(%s) is null", [_LOG]).rowcount:
                return None
            entries = connection.execute(_READ).fetchall()
            connection.execute(";".join(f"alter extension plpgsql drop {name}" for name in _OBJECTS))
            connection.execute(";".join(f"drop {name} cascade" for name in _OBJECTS))
        tables: dict[str, set[str]] = {file: set() for files in self._files for file in files}
        for table, at in entries:
            for file in self._files[max(bisect_right(self._times, at) - 1, 0)]:
                tables[file].add(table.lower())
        return {file: sorted(names) for file, names in tables.items()}
