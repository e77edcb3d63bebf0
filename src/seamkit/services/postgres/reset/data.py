"""Notes which tables a test writes, and puts back their rows, the sequences and the large objects.

The template gets a "write log": a trigger on each table, and an event trigger for DDL, add entries to one
unlogged table. A reset reads that log, so its cost follows the tables that were written. A large table logs
the changed rows themselves. The template also keeps a copy of the seeded rows. All this needs a superuser;
without one, every table is scanned.

None of it shows in the user's tools. The tables and functions are in information_schema, which they all skip;
the triggers are internal, as those of foreign keys are; and the event trigger is a member of the plpgsql
extension, which pg_dump leaves out.

Sequences and large objects fire no trigger, so every reset checks all of them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from seamkit.services.postgres.admin import AS_TEXT, Connection, array, run_in_batches, texts, value
from seamkit.services.postgres.reset.baseline import (
    EMPTY,
    LARGE_TABLE,
    Baseline,
    Change,
    Content,
    Schema,
    Table,
    tables_with_rows,
)

_SEED = "information_schema.seamkit_seed"
#: Has a row for each statement that wrote. With no key, writers never wait for each other here.
WRITE_LOG = "information_schema.seamkit_written"
#: Stands in the write log in place of a table's oid when DDL has run.
DDL_ENTRY = 0
#: A statement that changes so many rows logs no more of them, and the table is compared after all.
_MOST_ROWS = 2000
_BASELINE = "information_schema.seamkit_baseline"
TAKE_LOG = (
    f"with taken as (delete from {WRITE_LOG} returning *) select *, count(*) from taken group by 1, 2, 3"
)

_STEADY_TEXT = " ".join(f"set {name} = {setting}" for name, setting in AS_TEXT.items())
_NOTE_ROWS = """
    insert into {log} select tg_relid, '{kind}', row(r.*)::text from {rows} r limit {most};
    get diagnostics noted = row_count;
"""
_NOTE_REMOVED = _NOTE_ROWS.format(log=WRITE_LOG, kind="-", rows="gone", most=_MOST_ROWS)
_NOTE_ADDED = _NOTE_ROWS.format(log=WRITE_LOG, kind="+", rows="come", most=_MOST_ROWS)
_FUNCTIONS = f"""
    create unlogged table {WRITE_LOG} (relid oid, kind text, content text);
    create function information_schema.seamkit_note_write() returns trigger
    language plpgsql security definer as $$
    begin
        insert into {WRITE_LOG} values (tg_relid, tg_op);
        return null;
    end $$;
    create function information_schema.seamkit_note_rows() returns trigger
    language plpgsql security definer {_STEADY_TEXT} as $$
    declare noted bigint;
    begin
        -- A trigger cannot read a virtual column, so such a table is compared after all.
        if exists (select from pg_attribute where attrelid = tg_relid and attgenerated = 'v') then
            insert into {WRITE_LOG} values (tg_relid, tg_op), (tg_relid, 'MORE');
            return null;
        end if;
        if tg_level = 'ROW' then
            if tg_op <> 'INSERT' then insert into {WRITE_LOG} values (tg_relid, '-', old::text); end if;
            if tg_op <> 'DELETE' then insert into {WRITE_LOG} values (tg_relid, '+', new::text); end if;
            return null;
        end if;
        if tg_op <> 'INSERT' then {_NOTE_REMOVED} end if;
        if tg_op <> 'DELETE' then {_NOTE_ADDED} end if;
        if noted = {_MOST_ROWS} then insert into {WRITE_LOG} values (tg_relid, 'MORE'); end if;
        return null;
    end $$;
    create function information_schema.seamkit_note_ddl() returns event_trigger
    language plpgsql security definer as $$
    begin
        insert into {WRITE_LOG} values ({DDL_ENTRY});
    end $$;
"""
# At a command's end, because DROP INDEX CONCURRENTLY refuses a transaction that has written.
_EVENT_TRIGGER = f"""
    create event trigger seamkit_note_ddl on ddl_command_end
    execute function information_schema.seamkit_note_ddl();
    alter extension plpgsql add event trigger seamkit_note_ddl;
    alter event trigger seamkit_note_ddl enable always;
    delete from {WRITE_LOG};
"""
_TRIGGER = "create trigger seamkit_note_{} {} on {} {} execute function information_schema.seamkit_note_{}()"
_TRANSITIONS = {
    "insert": "new table come",
    "update": "old table gone new table come",
    "delete": "old table gone",
}
# 'A' is ENABLE ALWAYS: also under session_replication_role = replica.
_HIDE_TRIGGERS = """
    update pg_trigger set tgisinternal = true, tgenabled = 'A'
    where tgname ^@ 'seamkit_note_' and not tgisinternal
"""
# As text: a copy with typed columns would depend on the user's types, and stop a test from dropping one.
_STORES = (
    f"create table {_SEED} (relid oid, position bigint, content text);"
    f" create table {_BASELINE} (content text)"
)
# A publication FOR ALL TABLES leaves out what is called unlogged, and a crash empties only what was made so.
_UNPUBLISH = (
    f"update pg_class set relpersistence = 'u' where oid in ('{_SEED}'::regclass, '{_BASELINE}'::regclass)"
)


class Written(NamedTuple):
    """The write log, summed up: whether DDL ran, and how each table changed, by oid."""

    ddl: bool
    tables: dict[int, Change]


def install_write_log(connection: Connection) -> None:
    """Give a finished template the write log, its triggers, and a copy of the seeded state."""
    connection.execute("set session_replication_role = replica")  # The user's event triggers stay quiet.
    connection.execute(_FUNCTIONS + _STORES)
    schema = Schema.read(connection)
    baseline = Baseline.capture(connection, schema, _copy_rows(connection, schema.tables))
    add_triggers(connection, schema, baseline.contents)
    connection.execute(_EVENT_TRIGGER)
    # The fingerprint is that of the finished database, but it must be stored while writes are still logged.
    with connection.transaction(force_rollback=True):
        connection.execute(_UNPUBLISH)
        schema.take_fingerprints(connection)
    connection.execute(f"insert into {_BASELINE} values (%s)", [baseline.dumps()])
    connection.execute(_UNPUBLISH)


def has_write_log(connection: Connection) -> bool:
    """Whether the database has the write log table, as every copy of a tracked template does."""
    return bool(value(connection, f"to_regclass('{WRITE_LOG}') is not null"))


def ensure_write_log(connection: Connection) -> None:
    """Add the write log to a database that the suite has made in the place of the lease's."""
    if not has_write_log(connection):
        connection.execute(_FUNCTIONS + _EVENT_TRIGGER)


def tables_lacking_triggers(
    schema: Schema, contents: Mapping[str, Content]
) -> dict[int, Literal["statements", "rows"]]:
    """The tables that log less than they should, by oid, with what they should log."""
    lacking: dict[int, Literal["statements", "rows"]] = {}
    for table in schema.tables:
        is_large = contents.get(table.name, EMPTY).size > LARGE_TABLE
        if not table.logs or (is_large and table.logs == "statements"):
            lacking[table.oid] = "rows" if is_large else "statements"
    return lacking


def add_triggers(connection: Connection, schema: Schema, contents: Mapping[str, Content]) -> None:
    """Give the tables the triggers that they lack."""
    wanted = tables_lacking_triggers(schema, contents)
    related = {oid for table in schema.tables for child in table.children for oid in (table.oid, child)}
    statements: list[str] = []
    for index, table in enumerate(schema.tables):
        if logs := wanted.get(table.oid):
            statements += _triggers(table, logs, related=table.oid in related)
            schema.tables[index] = table._replace(logs=logs)
    run_in_batches(connection, [*statements, _HIDE_TRIGGERS])


def stored_baseline(connection: Connection) -> Baseline:
    """Read the seeded state that the template holds."""
    return Baseline.loads(value(connection, f"content from {_BASELINE}"))


def summarise_log(entries: Iterable[tuple[int, str, str, int]], known: Mapping[int, Table]) -> Written:
    """Sum up the result of `TAKE_LOG`."""
    rows: dict[int, Counter[str]] = {}
    kinds: dict[int, set[str]] = {}
    for oid, kind, content, times in entries:
        kinds.setdefault(oid, set()).add(kind)
        if content is not None:
            rows.setdefault(oid, Counter())[content] += times if kind == "+" else -times
    tables: dict[int, Change] = {}
    for oid in kinds.keys() - {DDL_ENTRY}:
        logged = rows.get(oid, Counter())
        complete = not kinds[oid] & {"MORE", "TRUNCATE"} and len(logged) <= 5 * _MOST_ROWS
        if complete and oid in known and known[oid].logs == "rows":
            tables[oid] = logged
        else:
            tables[oid] = "inserts" if kinds[oid] <= {"+", "INSERT", "MORE"} else "any"
    return Written(DDL_ENTRY in kinds, tables)


def _triggers(table: Table, logs: str, *, related: bool) -> Iterator[str]:
    if not table.logs:
        yield _TRIGGER.format(
            "write", "before insert or update or delete or truncate", table.name, "", "write"
        )
    if logs == "rows" and related:  # A statement's own rows would mix parents and children.
        yield _TRIGGER.format("rows", "after insert or update or delete", table.name, "for each row", "rows")
    elif logs == "rows":
        for event, rows in _TRANSITIONS.items():
            yield _TRIGGER.format(event, f"after {event}", table.name, f"referencing {rows}", "rows")


def _copy_rows(connection: Connection, tables: list[Table]) -> dict[str, Content]:
    contents = {}
    for table in tables_with_rows(connection, tables):
        if size := connection.execute(
            f"insert into {_SEED} select {table.oid}, row_number() over (), row(t.*)::text"
            f" from only {table.name} t"
        ).rowcount:
            contents[table.name] = Content(size, table.oid)
    connection.execute(f"create index on {_SEED} (relid)")
    return contents


#: A statement, with the table whose rows it counts if it changes any.
Step = tuple[str, Table | None]


class RowRestorer:
    """Writes the SQL that restores the rows of one baseline. `undo.py` explains the `floor`."""

    def __init__(self, baseline: Baseline) -> None:
        self.tables = {table.oid: table for table in baseline.schema.tables}
        self.named = {table.name: table for table in baseline.schema.tables}
        self.scanned = [
            table
            for table in self.tables.values()
            if table.logs in ("", "disturbed") and not table.partitioned
        ]
        self._contents = baseline.contents

    def scan(self, floor: str) -> str:
        """A query for the changed tables among those that have no triggers: an oid and a fingerprint."""
        fingerprint = f"row(count(*), sum(xmin::text::bigint) filter (where {_is_new(floor)}))::text"
        checks = [
            f"select {table.oid}::oid, {fingerprint} from only {table.name}"
            f" having count(*) <> {self.size(table)} or bool_or({_is_new(floor)})"
            for table in self.scanned
        ]
        return " union all ".join(checks) or "select 0, '' where false"

    def size(self, table: Table) -> int:
        """How many rows the table has in the baseline."""
        return self._contents.get(table.name, EMPTY).size

    def family(self, oid: int) -> list[int]:
        """The table and all that inherit from it."""
        return [table.oid for table in self._reach([oid], _children)]

    def changes(self, written: Mapping[int, Change]) -> dict[str, Change]:
        """By name, the tables whose own rows may have changed."""
        found = {oid: change for oid, change in written.items() if oid in self.tables}
        # A statement fires the trigger of the table that it names, not those of the partitions it reaches.
        for oid, change in list(found.items()):
            for child in self._reach(self.tables[oid].children, _children):
                if child.logs != "rows" and found.get(child.oid) != "any":
                    found[child.oid] = "inserts" if change == "inserts" else "any"
        return {
            self.tables[oid].name: change for oid, change in found.items() if not self.tables[oid].partitioned
        }

    def to_compare(self, changes: Mapping[str, Change]) -> int:
        """How many rows `as_replica` would have to compare or write again."""
        return sum(self.size(self.named[name]) for name in changes if changes[name] in ("any", "all"))

    def as_replica(self, changes: Mapping[str, Change], floor: str) -> list[Step]:
        """The steps that restore the tables as a superuser, who can turn foreign keys and triggers off."""
        tables = [self.named[name] for name in changes]
        steps: list[Step] = [
            (statement, table)
            for table in tables
            for statement in self._restore(table, changes[table.name], floor)
        ]
        return _without_triggers(tables, steps)

    def as_owner(self, changes: Mapping[str, Change], *, truncate: bool) -> list[Step]:
        """The steps for a role that cannot turn foreign keys off: refill the tables and their referrers.

        Pass `truncate=False` while a transaction is open, because TRUNCATE waits even for readers.
        """
        written = [self.named[name] for name in changes]
        tables = self._reach((table.oid for table in written), lambda table: table.children + table.referrers)
        if not tables:
            return []
        # Each in one statement, at whose end the foreign keys are checked: so order and cycles do not matter.
        deletes = [f"delete from only {table.name}" for table in tables if not table.partitioned]
        inserts = [self._insert(table, self._rows(table)) for table in tables if self.size(table)]
        statements = [
            f"truncate {', '.join(table.name for table in tables)}"
            if truncate
            else _as_one_statement(deletes)
        ]
        if inserts:
            statements.append(_as_one_statement(inserts))
        statements.append("set constraints all immediate")
        steps: list[Step] = [(statement, None) for statement in statements]
        # Each bare `select` gives one row, so that its table is reported as changed.
        return [*_without_triggers(tables, steps), *(("select", table) for table in written)]

    def _restore(self, table: Table, change: Change, floor: str) -> Iterator[str]:
        size = self.size(table)
        if not size or change == "all":
            yield f"delete from only {table.name}"
            if size:
                yield self._insert(table, self._rows(table))
        elif isinstance(change, Counter):
            if any(change.values()):
                yield self._reverse(table, change, floor)
        else:
            yield f"delete from only {table.name} where {_is_new(floor)}"
            if change == "any":
                yield from self._refill(table, size)

    def _refill(self, table: Table, size: int) -> Iterator[str]:
        """Insert the saved rows that the table lacks, once the test's rows are deleted."""
        incomplete = f"(select count(*) from only {table.name}) <> {size}"
        rows = self._rows(table)
        if size <= LARGE_TABLE:  # It is written again whole, which keeps the order of its rows.
            yield f"delete from only {table.name} where {incomplete}"
        else:
            rows = f"({rows}) except all select row(t.*)::text from only {table.name} t"
        yield self._insert(table, f"select content from ({rows}) missing where {incomplete}")

    def _reverse(self, table: Table, change: Counter[str], floor: str) -> str:
        """One statement that deletes the rows which were logged as added, and inserts the removed ones."""
        added, removed = texts((+change).elements()), texts((-change).elements())
        by_key = f"({table.key}) in (select {table.key} from unnest({added}::{table.name}[]))"
        # With no key, all that the test wrote is taken out. That includes rows which it left as they were.
        unchanged = "" if table.key else f" union all (table gone except all select unnest({added}))"
        insert = self._insert(
            table, f"select unnest({removed}) as content where (select count(*) from gone) >= 0{unchanged}"
        )
        return (
            f"with gone as (delete from only {table.name} t where {by_key if table.key else _is_new(floor)}"
            f" returning row(t.*)::text), back as ({insert}) select from gone union all select"
        )

    def _rows(self, table: Table) -> str:
        """A query for the table's saved rows, as text."""
        content = self._contents[table.name]
        added = f"select unnest({texts(content.added)}) as content"
        rows = f"select content from {_SEED} where relid = {content.seed} order by position"
        if content.seed is None:
            rows = added
        elif content.added:
            rows = f"({rows}) union all {added}"
        return f"({rows}) except all select unnest({texts(content.removed)})" if content.removed else rows

    def _insert(self, table: Table, rows: str) -> str:
        columns = f"({table.columns})" if table.columns else ""
        return (
            f"insert into {table.name} {columns} overriding system value select {table.columns}"
            f" from unnest(array(select content::{table.name} from ({rows}) seeded))"
        )

    def _reach(self, oids: Iterable[int], links: Callable[[Table], Iterable[int]]) -> list[Table]:
        """These tables, and all that can be reached from them along `links`."""
        found: dict[int, Table] = {}
        waiting = list(oids)
        while waiting:
            oid = waiting.pop()
            if oid in self.tables and oid not in found:
                found[oid] = self.tables[oid]
                waiting += links(found[oid])
        return list(found.values())


def merge_changes(earlier: Mapping[str, Change], later: Mapping[str, Change]) -> dict[str, Change]:
    """Merge two sets of changes. `earlier` happened before the last reset or checkpoint."""
    both = {**earlier, **later}
    for name in earlier.keys() & later.keys():
        first, second = earlier[name], later[name]
        if isinstance(first, Counter) and isinstance(second, Counter):
            both[name] = total = first.copy()
            total.update(second)
        else:
            both[name] = "all"
    return both


def _is_new(floor: str) -> str:
    return f"age(xmin) < age({floor})"


def _children(table: Table) -> list[int]:
    return table.children


def _as_one_statement(statements: list[str]) -> str:
    parts = ", ".join(f"part_{number} as ({sql})" for number, sql in enumerate(statements))
    return f"with {parts} select" if parts else "select"


def _without_triggers(tables: list[Table], steps: list[Step]) -> list[Step]:
    """Wrap the steps in statements that turn the tables' triggers and rules off and on again."""
    switches = [(f"alter table only {table.name}", off, on) for table in tables for off, on in table.switches]
    return [
        *((f"{alter} {off}", None) for alter, off, _ in switches),
        *steps,
        *((f"{alter} {on}", None) for alter, _, on in switches),
    ]


def rewind_sequences_sql(baseline: Baseline) -> str:
    """A query that rewinds every sequence but those in `$1`.

    A used sequence with a cache is not rewound. Its oid is returned, for `restart_sequences_sql`.
    """
    seeded = [(oid, cached, *baseline.positions[name]) for oid, name, cached in baseline.schema.sequences]
    if not seeded:
        return "select 0 where false"
    # pg_sequence_last_value is null both for an unused sequence and after setval(..., false). Setting
    # those blindly costs a quarter of reading each one as a table, which would tell the two apart.
    ids, cached, values, called = map(array, zip(*seeded, strict=True))
    return f"""
        select id from unnest({ids}::oid[], {values}::bigint[], {called}::boolean[], {cached}::boolean[])
            seeded (id, value, called, cached)
        where case when id = any ($1) then false
                   when cached and pg_sequence_last_value(id) is distinct from case when called then value end
                   then true
                   when not called or pg_sequence_last_value(id) is distinct from value
                   then setval(id, value, called) is null end
    """


def moved_sequences_sql(baseline: Baseline) -> str:
    """An expression for the sequences whose last value is not the baseline's, each with that value."""
    seeded = [(oid, *baseline.positions[name]) for oid, name, _ in baseline.schema.sequences]
    if not seeded:
        return "'{}'::text[]"
    ids, values, called = map(array, zip(*seeded, strict=True))
    return f"""array(
        select concat(id, ' ', last_value)
        from unnest({ids}::oid[], {values}::bigint[], {called}::boolean[]) seeded (id, value, called),
             pg_sequence_last_value(id) last_value
        where last_value is distinct from case when called then value end
    )"""


def uncalled_sequences_sql(baseline: Baseline) -> str:
    """An expression for the sequences that `setval(..., false)` has set, which have no last value."""
    reads = [
        f"select concat({oid}, ' ', last_value) from {name}"
        f" where not is_called and last_value <> {baseline.positions[name][0]}"
        for oid, name, _ in baseline.schema.sequences
    ]
    return f"array({' union all '.join(reads)})" if reads else "'{}'::text[]"


def restart_sequences_sql(baseline: Baseline, oids: set[int]) -> list[str]:
    """Statements that rewind cached sequences. Only a restart makes sessions drop their cached values."""
    statements = []
    for oid, name, _ in baseline.schema.sequences:
        if oid in oids:
            position, is_called = baseline.positions[name]
            statements += [
                f"alter sequence {name} restart",
                f"select setval({oid}::oid, {position}, {is_called})",
            ]
    return statements


_UNLINK_OTHERS = "select lo_unlink(oid) from pg_largeobject_metadata where oid <> all (%s::oid[])"
_LARGE_OBJECTS = """
    select oid, lo_get(oid), concat_ws(';',
        format('alter large object %s owner to %s', oid, lomowner::regrole),
        format('comment on large object %s is ', oid)
            || quote_literal(obj_description(oid, 'pg_largeobject')),
        (select string_agg(format('grant %s on large object %s to %s %s', privilege_type, oid,
                                  case grantee when 0 then 'public' else grantee::regrole::text end,
                                  case when is_grantable then 'with grant option' end), ';')
         from aclexplode(lomacl)))
    from pg_largeobject_metadata
"""


def read_large_objects(connection: Connection) -> dict[int, tuple[bytes, str]]:
    """Each large object's bytes, and the SQL that gives it its owner, comment and grants, by oid."""
    return {oid: (content, properties) for oid, content, properties in connection.execute(_LARGE_OBJECTS)}


def restore_large_objects(connection: Connection, baseline: Baseline, fingerprint: str) -> bool:
    """Put the large objects back. Returns False if one of the template's changed, which needs a clone."""
    connection.execute(_UNLINK_OTHERS, [baseline.large_objects])
    if value(connection, fingerprint) == baseline.objects_fingerprint:
        return True
    if baseline.saved_objects is None:
        return False
    connection.execute(_UNLINK_OTHERS, [[]])
    for oid, (content, properties) in baseline.saved_objects.items():
        connection.execute("select lo_from_bytea(%s::oid, %s)", [oid, content])
        connection.execute(properties)
    baseline.objects_fingerprint = value(connection, fingerprint)
    return True
