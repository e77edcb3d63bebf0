"""Watches a Postgres database while it is upgraded. `seamkit/sql/rehearsal.py` tells what for.

Locks and scan counts can be read only inside the migration's own transaction. So triggers take a snapshot
of them there: around each DDL command, before each write, and at the commit. That works for any client, and
inside a DO block. Snapshots go to the server's log, where a rollback cannot take them back, and where they
stand in order among the statements. `_Reader` compares each with the one before it.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import psycopg
from psycopg.sql import Identifier, Literal

from seamkit.core.clock import poll
from seamkit.core.errors import SeamkitError
from seamkit.providers.inspection import log_mark, read_logs
from seamkit.services.postgres.activity import log_entries
from seamkit.services.postgres.admin import Address, Connection
from seamkit.services.postgres.server.ownership import address_of
from seamkit.services.postgres.template.recipe import PostgresRecipe
from seamkit.services.postgres.template.sqlscript import split
from seamkit.sql.programs import Announce
from seamkit.sql.rehearsal import BOOKKEEPING, Block, Executed, Rehearser, insert_row, plausible_values, words
from seamkit.sql.steps import Script
from seamkit.sql.template import LoadedStep


def _is_the_projects(alias: str, namespace: str) -> str:
    """The SQL condition that an object is neither the server's, nor seamkit's, nor an extension's."""
    return f"""{alias}.{namespace}::regnamespace::text !~ '^(pg_|information_schema$)' and not exists (
        select from pg_depend where classid = {alias}.tableoid and objid = {alias}.oid and deptype = 'e')"""


# The order of columns is left out, since two branches may add theirs in either order.
_SCHEMA = f"""
    with r as (
        select c.oid::regclass::text as name, c.* from pg_class c
        where {_is_the_projects("c", "relnamespace")})
    select 'table ' || name, concat_ws(' ',
        case when relpersistence = 'u' then 'unlogged' end, case when relrowsecurity then 'row security' end,
        pg_get_partkeydef(oid), pg_get_expr(relpartbound, oid), reloptions,
        (select string_agg('of ' || inhparent::regclass, ' ') from pg_inherits where inhrelid = oid),
        (select string_agg(acl::text, ' ' order by acl::text) from unnest(relacl) acl
         where acl::text !~ '^(.+)=.*/\\1$'))
    from r where relkind in ('r', 'p', 'f')
    union all select 'view ' || name, pg_get_viewdef(oid) from r where relkind in ('v', 'm')
    union all select 'column ' || name || '.' || attname, concat_ws(' ',
        format_type(atttypid, atttypmod), 'collate ' || nullif(nullif(attcollation, 0), 100)::regcollation,
        case when attnotnull then 'not null' end, 'default ' || pg_get_expr(adbin, adrelid),
        'identity ' || nullif(attidentity::text, ''))
    from r join pg_attribute on attrelid = oid left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
    where relkind in ('r', 'p', 'f', 'c') and attnum > 0 and not attisdropped
    union all select 'constraint ' || name || '.' || conname, pg_get_constraintdef(k.oid)
    from r join pg_constraint k on conrelid = r.oid where contype <> 'n'
    union all select 'index ' || indexrelid::regclass, pg_get_indexdef(indexrelid)
    from r join pg_index on indrelid = oid
    union all select 'sequence ' || name, concat_ws(' ', seqtypid::regtype, seqstart, 'by', seqincrement)
    from r join pg_sequence on seqrelid = oid
    union all select 'trigger ' || name || '.' || tgname, pg_get_triggerdef(t.oid) || ' ' || tgenabled::text
    from r join pg_trigger t on tgrelid = r.oid where not tgisinternal
    union all select 'rule ' || name || '.' || rulename, pg_get_ruledef(w.oid)
    from r join pg_rewrite w on ev_class = r.oid where rulename <> '_RETURN'
    union all select 'policy ' || tablename || '.' || policyname,
        concat_ws(' ', permissive, roles, cmd, qual, with_check)
    from pg_policies
    union all select 'function ' || oid::regprocedure,
        case when prokind = 'a' then '' else pg_get_functiondef(oid) end
    from pg_proc p where {_is_the_projects("p", "pronamespace")}
    union all select 'type ' || oid::regtype, concat_ws(' ', nullif(typbasetype, 0)::regtype,
        (select string_agg(enumlabel, ', ' order by enumsortorder) from pg_enum where enumtypid = t.oid),
        (select string_agg(pg_get_constraintdef(oid), ' ' order by conname) from pg_constraint
         where contypid = t.oid))
    from pg_type t where typtype in ('e', 'd', 'r') and {_is_the_projects("t", "typnamespace")}
    union all select 'schema ' || nspname, '' from pg_namespace n where {_is_the_projects("n", "oid")}
    union all select 'extension ' || extname, '' from pg_extension
"""
_TABLES = f"""
    select oid, oid::regclass::text, relname, relispartition from pg_class c
    where relkind in ('r', 'p') and {_is_the_projects("c", "relnamespace")} order by 1
"""
# With the text of all that limits the column's values: checks, an enum's labels, and partitions' bounds.
_COLUMNS = """
    select attname, format_type(atttypid, atttypmod), atthasdef or attidentity <> '', attnotnull,
    concat_ws(' ',
        (select string_agg(pg_get_constraintdef(oid), ' ') from pg_constraint
         where contype = 'c' and (conrelid = attrelid and attnum = any(conkey) or contypid = atttypid)),
        (select string_agg(quote_literal(enumlabel), ' ') from pg_enum where enumtypid = atttypid),
        (select string_agg(pg_get_expr(relpartbound, oid), ' ') from pg_partition_tree(attrelid)
         join pg_class on oid = relid))
    from pg_attribute where attrelid = %s and attnum > 0 and not attisdropped and attgenerated = ''
    order by attnum
"""
_RULE = """
    select coalesce(
        (select pg_get_constraintdef(oid) from pg_constraint where conname = %s and conrelid = %s),
        pg_get_partkeydef(%s::oid))
"""
_FOREIGN_KEYS = """
    select conrelid::regclass::text, string_agg(quote_ident(own.attname), ',' order by position),
        confrelid::regclass::text, string_agg(quote_ident(other.attname), ',' order by position)
    from pg_constraint k, unnest(conkey, confkey) with ordinality keys (own_number, other_number, position),
        pg_attribute own, pg_attribute other
    where contype = 'f' and conrelid = any(%s::oid[]) and (own.attrelid, own.attnum) = (conrelid, own_number)
    and (other.attrelid, other.attnum) = (confrelid, other_number)
    group by k.oid, conrelid, confrelid order by k.oid
"""

_SNAPSHOT = "seamkit snapshot "
#: The locks that stop writes, by their names in pg_locks, the weakest first.
_LOCKS = {
    "ShareLock": "SHARE",
    "ShareRowExclusiveLock": "SHARE ROW EXCLUSIVE",
    "ExclusiveLock": "EXCLUSIVE",
    "AccessExclusiveLock": "ACCESS EXCLUSIVE",
}
_OWN = "information_schema.seamkit_rehearsal"
_DEFINER = "language plpgsql security definer set search_path = pg_catalog, pg_temp"
_INSTALL = f"""
    create unlogged table {_OWN}_files as select c.oid as relid, t as owner, relfilenode as file
    from unnest(%(tables)s::oid[]) t join pg_class c
    on c.oid = t or c.oid in (select indexrelid from pg_index where indrelid = t);
    create unlogged table {_OWN}_commits ();
    create function {_OWN}(event text, subject jsonb) returns void {_DEFINER}
    set log_min_error_statement = panic set log_error_verbosity = terse set log_min_messages = warning as $$
    declare locks jsonb := (
        select jsonb_agg(jsonb_build_array(relation::bigint, mode)) from pg_locks where pid = pg_backend_pid()
        and mode in ('{"', '".join(_LOCKS)}') and relation in (select owner from {_OWN}_files));
    begin
        if locks is null and event in ('INSERT', 'UPDATE', 'DELETE') then return; end if;
        raise log '{_SNAPSHOT}%%', jsonb_build_object(
            'event', event, 'subject', subject, 'locks', coalesce(locks, '[]'),
            'transaction', (select min(virtualtransaction) from pg_locks where pid = pg_backend_pid()),
            'scans', array(select array[relid::bigint, owner::bigint, pg_stat_get_xact_numscans(relid)]
                           from {_OWN}_files where pg_stat_get_xact_numscans(relid) > 0),
            'files', array(select array[relid::bigint, owner::bigint, relfilenode::bigint]
                           from {_OWN}_files join pg_class on oid = relid where relfilenode <> file));
        if locks is not null and event not in ('commit', 'ddl_command_start') then
            insert into {_OWN}_commits default values;
        end if;
    end $$;
    create function {_OWN}_write() returns trigger {_DEFINER} as $$
    begin
        perform {_OWN}(coalesce(tg_argv[0], tg_op), to_jsonb(tg_relid::bigint));
        return null;
    end $$;
    create function {_OWN}_ddl() returns event_trigger {_DEFINER} as $$
    declare parents bigint[] := '{{}}';
    begin
        if tg_event = 'ddl_command_end' and tg_tag = 'ALTER TABLE' then
            parents := array(select confrelid from pg_event_trigger_ddl_commands() join pg_constraint
                             on conrelid = objid where contype = 'f' and confrelid <> conrelid);
        end if;
        perform {_OWN}(tg_event, jsonb_build_object('tag', tg_tag, 'parents', parents));
    end $$;
    create constraint trigger seamkit_rehearsal after insert on {_OWN}_commits deferrable initially deferred
    for each row execute function {_OWN}_write('commit');
    do $$ declare watched regclass; begin
        for watched in select distinct owner from {_OWN}_files loop
            execute 'create trigger seamkit_rehearsal before insert or update or delete or truncate on '
                || watched || ' execute function {_OWN}_write()';
        end loop;
    end $$;
    update pg_trigger set tgisinternal = true, tgenabled = 'A' where tgname = 'seamkit_rehearsal';
    create event trigger seamkit_rehearsal_start on ddl_command_start execute function {_OWN}_ddl();
    create event trigger seamkit_rehearsal_end on ddl_command_end execute function {_OWN}_ddl();
    alter event trigger seamkit_rehearsal_start enable always;
    alter event trigger seamkit_rehearsal_end enable always;
"""
_REMOVE = f"""
    drop event trigger seamkit_rehearsal_start, seamkit_rehearsal_end;
    drop function {_OWN}, {_OWN}_write, {_OWN}_ddl cascade;
    drop table {_OWN}_files, {_OWN}_commits;
"""
# The planner scans a table that it knows to be tiny, even for a row that an index would find.
_LOOK_LARGE = (
    "update pg_class set relpages = 1, reltuples = 10000 where oid = any(%s::oid[]) and relkind = 'r'"
)


class PostgresRehearser(Rehearser):
    """Sees all four kinds of fault."""

    recipe_class = PostgresRecipe
    recipe: PostgresRecipe

    @cached_property
    def _address(self) -> Address:
        return address_of(self.lease.server, self.recipe.config).at(self.lease.database)

    def _connect(self) -> Connection:
        connection = self._address.connect(cursor_factory=psycopg.ClientCursor)
        connection.execute("set session_replication_role = replica")  # No trigger or foreign key fires.
        return connection

    def schema(self) -> dict[str, str]:
        with self._connect() as connection:
            return dict(connection.execute(_SCHEMA).fetchall())

    def fill_empty_tables(self) -> Iterator[tuple[str, str]]:
        with self._connect() as connection:
            filled, tables = [], _tables(connection)
            rows = _RowMaker(connection)
            for oid, (name, is_partition) in tables.items():
                if not (is_partition or connection.execute(f"select from {name} limit 1").rowcount):
                    if why := rows.insert(oid, name):
                        yield name, why
                    else:
                        filled.append(oid)
            # Twice, because a key that is pointed at may itself point at another table.
            for table, columns, parent, key in 2 * connection.execute(_FOREIGN_KEYS, [filled]).fetchall():
                with suppress(psycopg.Error):
                    connection.execute(
                        f"update {table} set ({columns}) = (select {key} from {parent} limit 1)"
                        f" where ({columns}) is not null and exists (select from {parent})"
                    )
            connection.execute(_LOOK_LARGE, [list(tables)])

    def start_watching(self) -> Announce:
        self._connection = self._connect()
        self._names = {oid: name for oid, (name, _) in _tables(self._connection).items()}
        self._connection.execute(_INSTALL, {"tables": list(self._names)})
        self._mark = log_mark(self.lease.server)
        self._take_snapshot("first")
        return lambda files: self._take_snapshot("file", files) if files else None

    def apply(self, steps: Sequence[LoadedStep], announce: Announce) -> None:
        # As when a template is built, the steps have a superuser.
        role = None if self.recipe.config.superuser else Identifier(self._address.user).as_string()
        if role:
            self._connection.execute(f"alter role {role} superuser")
        try:
            for loaded in steps:
                # On a managed server, SQL steps would keep their statements out of the log.
                address = replace(self._address, managed=loaded.step.is_program, chosen=False)
                scripts = list(map(_as_its_tool_runs_it, loaded.scripts))
                self.recipe.apply([loaded._replace(scripts=scripts)], address, {}, None, announce)
        finally:
            if role:
                self._connection.execute(f"alter role {role} nosuperuser")

    def stop_watching(self) -> tuple[list[Executed], list[Block]]:
        with self._connection:
            self._take_snapshot("last")
            self._connection.execute(_REMOVE)
        poll(lambda: '"event": "last"' in self._log(), timeout=10, interval=0.05)  # A container's log lags.
        log, reader = self._log(), _Reader(self._names)
        if not ('"event": "first"' in log and '"event": "last"' in log):
            cause = "the server's log does not hold the whole upgrade, so its locks are not known"
            raise SeamkitError("INTEGRATION.REHEARSAL_FAILED", cause, remedy="Use the native provider.")
        for entry in log_entries(log, self.lease.database):
            reader.read(entry.pid, entry.text.replace("\n\t", "\n"), entry.is_statement)
        return reader.statements, list(reader.blocks.values())

    def _take_snapshot(self, event: str, files: Sequence[str] = ()) -> None:
        self._connection.execute(f"select {_OWN}(%s, %s)", [event, json.dumps(list(files))])

    def _log(self) -> str:
        server = self.lease.server
        if server.container:
            return read_logs(server, self._mark, redacted=False)
        return Path(server.log_file).read_bytes()[self._mark.offset :].decode(errors="replace")


REHEARSER = PostgresRehearser


def _as_its_tool_runs_it(script: Script) -> Script:
    """For tests, a file with a statement that refuses a transaction gets none. Most tools still begin one."""
    return replace(script, text=f"begin; {script.text}\n;commit;") if script.in_transaction else script


def _tables(connection: Connection) -> dict[int, tuple[str, bool]]:
    """By oid, the name of each of the project's tables, and whether it is a partition."""
    found = connection.execute(_TABLES).fetchall()
    return {oid: (name, is_part) for oid, name, bare, is_part in found if not BOOKKEEPING.fullmatch(bare)}


class _RowMaker:
    """Generates rows. The server says which values a type takes, so every type is treated alike."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_valid = cache(self._try_value)

    def insert(self, oid: int, table: str) -> str:
        """Insert a row with every column filled, if the table's checks allow. Return "", or why not."""
        choices = {}
        for name, kind, has_default, required, limits in self._connection.execute(_COLUMNS, [oid]).fetchall():
            texts = plausible_values(limits)
            if kind.startswith("json"):
                texts.insert(0, "{}")
            if vector := re.fullmatch(r"(?:vector|halfvec)(?:\((\d+)\))?", kind):
                texts = [str([1] * int(vector[1] or 1))]
            values = [f"{Literal(text).as_string()}::{kind}" for text in dict.fromkeys(texts)]
            choices[name] = ["default"] if has_default else []
            choices[name] += filter(self._is_valid, values)
            if not (required and choices[name]):
                choices[name].append("null")
        return insert_row(choices, lambda row: self._try_row(oid, table, row))

    def _try_value(self, value: str) -> bool:
        with suppress(psycopg.Error):
            self._connection.execute(f"select {value}")
            return True
        return False

    def _try_row(self, oid: int, table: str, row: dict[str, str]) -> str:
        columns = ", ".join(Identifier(name).as_string() for name in row)
        values = f"({columns}) overriding system value values ({', '.join(row.values())})"
        try:
            self._connection.execute(f"insert into {table} {values if row else 'default values'}")
        except psycopg.Error as error:
            [(rule,)] = self._connection.execute(_RULE, [error.diag.constraint_name, oid, oid])
            return str(rule or error.diag.message_primary)
        return ""


@dataclass
class _Transaction:
    """What the latest snapshot of one transaction showed."""

    name: str = ""
    #: By table: its lock, and the statement that took it.
    locks: dict[int, tuple[str, Executed | None]] = field(default_factory=dict)
    #: By table or index. The server's counts may include earlier transactions, so only a rise tells.
    scans: dict[int, int] = field(default_factory=dict)
    #: The tables that were truncated. Work on them takes no time.
    emptied: set[int] = field(default_factory=set)
    #: How many statements the server had received by then.
    position: int = 0


class _Reader:
    """Goes through the log's entries, and gathers the statements and what blocked writes."""

    def __init__(self, names: dict[int, str]) -> None:
        self.statements: list[Executed] = []
        #: By the statement's text and the table.
        self.blocks: dict[tuple[str, int], Block] = {}
        self._names = names
        self._files: list[str] = []
        self._latest: dict[int, Executed] = {}
        self._transactions: dict[int, _Transaction] = {}
        self._seen_files: set[int] = set()
        self._emptied: set[int] = set()
        self._position = 0
        self._error = ""

    def read(self, pid: int, text: str, is_statement: bool) -> None:
        """Take in one entry."""
        level, _, message = text.partition(":  ")
        if is_statement:
            self._latest[pid] = Executed(text=text, files=self._files)
            self.statements.append(self._latest[pid])
        elif level == "ERROR":
            self._error = re.sub(r" at character \d+$", "", message)
        elif level == "STATEMENT" and self._error:
            if pid not in self._latest or self._latest[pid].text != message:  # It could not be parsed.
                self.read(pid, message, True)
            self._latest[pid].error, self._error = self._error, ""
        elif message.startswith(_SNAPSHOT):
            self._compare(pid, json.loads(message.removeprefix(_SNAPSHOT)))

    def _compare(self, pid: int, snapshot: dict[str, Any]) -> None:
        event, subject, current = snapshot["event"], snapshot["subject"], self._latest.get(pid)
        before = self._transactions.get(pid)
        scans = {relid: count for relid, _, count in snapshot["scans"]}
        if not before or before.name != snapshot["transaction"]:
            before = _Transaction(snapshot["transaction"], scans=scans, position=self._position)
        ends_ddl = event == "ddl_command_end"
        locks = {}
        for table, mode in sorted(snapshot["locks"], key=lambda lock: list(_LOCKS).index(lock[1])):
            taken_by = current if ends_ddl else self._statement_about(table, before.position, "lock")
            locks[table] = _LOCKS[mode], before.locks[table][1] if table in before.locks else taken_by

        def note(table: int, work: str, lock: tuple[str, Executed | None], by: Executed | None) -> None:
            if by and table not in before.emptied:
                self.blocks.setdefault((by.text, table), _block(by, self._names[table], work, *lock))

        for relid, table, file in sorted(snapshot["files"], key=lambda row: row[0] != row[1]):
            if file not in self._seen_files and table not in self._emptied:
                # VACUUM FULL, CLUSTER and REINDEX fire no trigger, and their lock may be gone by now.
                by = (
                    current
                    if ends_ddl
                    else self._statement_about(table, self._position, "vacuum|cluster|reindex")
                )
                work, usual = ("rewrites", "ACCESS EXCLUSIVE") if relid == table else ("indexes", "SHARE")
                note(table, work, locks.get(table, (usual, None)), by)
            self._seen_files.add(file)
        for relid, table, count in snapshot["scans"]:
            if count <= before.scans.get(relid, 0):
                continue
            if ends_ddl:
                # Checking a foreign key takes as long as its own table is large, and may go by an index.
                is_whole = relid == table or subject["tag"] == "ALTER TABLE"
                if is_whole and table in locks and table not in subject["parents"]:
                    note(table, "scans", locks[table], current)
            elif relid == table and table in before.locks:
                note(table, "scans", before.locks[table], self._statement_about(table, before.position))
        if event in ("UPDATE", "DELETE") and subject in locks:
            note(subject, "updates" if event == "UPDATE" else "deletes from", locks[subject], current)
        if event == "TRUNCATE":
            before.emptied.add(subject)
            self._emptied.add(subject)
        else:
            self._emptied.clear()
        if event == "file":
            self._files = subject
        self._position = max(len(self.statements) - 1, 0)  # The latest statement may still be running.
        self._transactions[pid] = replace(before, locks=locks, scans=scans, position=self._position)

    def _statement_about(self, table: int, since: int, verbs: str = r"\w+") -> Executed | None:
        """Of the statements from `since` on, the one that most likely did something to the table."""
        name = words(self._names[table].rpartition(".")[2])

        def likelihood(statement: Executed) -> tuple[bool, bool, bool]:
            has_verb = bool(re.search(rf"(?i)\b({verbs})\b", statement.text))
            return has_verb, name <= words(statement.text), not words(statement.text) & {"alter", "lock"}

        return max(self.statements[since:], key=likelihood, default=None)


_REMEDIES = (
    (r"create (unique )?index|reindex", "Build the index CONCURRENTLY, in a migration with no transaction."),
    (r"vacuum|cluster", "Leave this out of the migrations, and use a tool such as pg_repack."),
    (
        r"alter .*\badd .*\b(unique|primary key)",
        "Build a unique index CONCURRENTLY first, and then add the constraint USING INDEX.",
    ),
    (
        r"alter .*\bset not null",
        "Add CHECK (... IS NOT NULL) NOT VALID, and validate it in a later transaction before SET NOT NULL.",
    ),
    (
        r"alter .*\badd .*\b(check|references)",
        "Add the constraint NOT VALID, and VALIDATE it in a later transaction.",
    ),
    (r"alter .*\badd .*\bnot null", "Give the new column a constant default, which needs no scan."),
)
_IN_STEPS = (
    "Add a new column with no default or a constant one, fill it in batches, and then switch over to it."
)
_ON_ITS_OWN = "Move this to a later transaction, so that the lock is released first, and work in batches."


def _block(statement: Executed, table: str, work: str, lock: str, locker: Executed | None) -> Block:
    # A client may send a whole file as one query.
    name = words(table.rpartition(".")[2])
    parts = [part.text for part in split(statement.text) if name <= words(part.text)]
    text = " ".join(parts) or statement.text
    plain = " ".join(text.lower().split())
    remedy = next((remedy for pattern, remedy in _REMEDIES if re.search(pattern, plain)), _ON_ITS_OWN)
    if work == "rewrites" and not plain.startswith(("vacuum", "cluster")):
        remedy = _IN_STEPS
    elif work in ("updates", "deletes from"):
        remedy = _ON_ITS_OWN
    return Block(
        statement=Executed(text=text, files=statement.files),
        table=table,
        work=work,
        lock=lock,
        locked_by=locker.text if locker and locker is not statement else "",
        remedy=remedy,
    )
