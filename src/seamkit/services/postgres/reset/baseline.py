"""The saved state of one database, called a baseline, and the fingerprints that show a change to it.

The seeded baseline is stored in the template. A checkpoint is a baseline that is kept in this process, on top
of an earlier one. Rows are saved as text. A fingerprint is a SQL expression whose value changes when some
part of the database does.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from seamkit.services.postgres.admin import THIS_DATABASE, Connection, run_in_batches, value

#: A table with more seeded rows than this logs the rows that change, so that a reset need not compare it.
LARGE_TABLE = 2000


#: How a table differs from a baseline, which decides how it is restored:
#: - "inserts": rows were only added, so deleting those written since the last reset is enough.
#: - "any": rows may also have been changed or deleted, so the missing ones are inserted afterwards.
#: - "all": nothing is known, so the table is emptied and filled again.
#: - A counter of rows as text, with each added row at 1 and each removed one at -1: just those are reversed.
Change = Literal["inserts", "any", "all"] | Counter[str]


class Table(NamedTuple):
    """One of the user's tables."""

    oid: int
    #: Quoted, with its schema. So are all names here.
    name: str
    partitioned: bool
    unlogged: bool
    #: The columns that an INSERT names: all but the generated ones.
    columns: str
    #: The columns of its primary key, if it has one.
    key: str
    #: The number of its last column, counting dropped ones.
    width: int
    #: A fingerprint that changes when its rows would read differently as text.
    shape: str
    children: list[int]
    #: Tables with a foreign key to this one.
    referrers: list[int]
    #: What is in a reset's way, each as the clauses that turn it off and on: triggers and rules that would
    #: fire, and the want of a replica identity, for which a publication refuses deletes.
    switches: list[list[str]]
    #: What seamkit's triggers log. A table with none, or whose triggers were "disturbed", is scanned.
    logs: Literal["", "disturbed", "statements", "rows"]


class SequenceInfo(NamedTuple):
    """One of the user's sequences."""

    oid: int
    name: str
    cached: bool


class View(NamedTuple):
    """A materialized view. It has no fingerprint while it is not populated."""

    name: str
    fingerprint: str | None


class Content(NamedTuple):
    """A table's saved rows: those that the template stores under `seed`, plus `added`, less `removed`."""

    size: int
    seed: int | None = None
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


EMPTY = Content(0)
_USERS_RELATIONS = """
    select c.oid, format('%I.%I', nspname, relname) as name, relkind, relispopulated, relpersistence,
           relnatts, relfilenode, relreplident
    from pg_class c join pg_namespace n on n.oid = relnamespace
    where nspname !~ '^pg_' and nspname <> 'information_schema' order by c.oid
"""
# Each subquery is one look in an index, so the time is linear however stale the statistics are.
# A user's trigger is known by its function: Postgres 14 calls its copy on a partition internal.
_TABLES = """
    select oid, name, relkind = 'p', relpersistence = 'u', coalesce(columns, ''),
        coalesce((select string_agg(quote_ident(attname), ', ') from pg_index, pg_attribute
                  where indrelid = r.oid and indisprimary and attrelid = r.oid
                  and attnum = any ((indkey::int2[])[:indnkeyatts - 1])), ''),
        relnatts, concat(relfilenode, ' ', written),
        array(select inhrelid from pg_inherits where inhparent = r.oid),
        array(select conrelid from pg_trigger t, lateral (
                  select conrelid from pg_constraint where oid = tgconstraint and confrelid = r.oid offset 0
              ) k where tgrelid = r.oid),
        array(select array[format('disable %s %I', kind, own_name), format('enable %s %s %I',
                           case mode when 'A' then 'always' when 'R' then 'replica' end, kind, own_name)]
              from (select 'trigger', tgname, tgenabled from pg_trigger
                    where tgrelid = r.oid and tgfoid in (select tgfoid from pg_trigger where not tgisinternal)
                    union all select 'rule', rulename, ev_enabled from pg_rewrite where ev_class = r.oid
                   ) switch (kind, own_name, mode)
              where mode in ('A', '{firing}')
              union all select array['replica identity full', 'replica identity ' ||
                  case relreplident when 'd' then 'default' else 'nothing' end]
              where exists (select from pg_publication) and relkind = 'r' and (relreplident = 'n'
                  or relreplident = 'd' and not exists (
                      select from pg_index where indrelid = r.oid and indisprimary))
        ),
        (select case when count(*) = 0 then '' when not bool_and(tgenabled = 'A') then 'disturbed'
                     when count(*) > 1 then 'rows' else 'statements' end
         from pg_trigger where tgrelid = r.oid and tgname ^@ 'seamkit_note_')
    from ({relations}) r, lateral (
        select string_agg(quote_ident(attname), ', ' order by attnum) filter (where attgenerated = ''),
               sum(xmin::text::bigint)
        from pg_attribute where attrelid = r.oid and attnum > 0 and not attisdropped
    ) a (columns, written)
    where relkind in ('r', 'p')
"""
_SEQUENCES = f"select oid, name, seqcache > 1 from ({_USERS_RELATIONS}) r join pg_sequence on seqrelid = oid"


@dataclass
class Schema:
    """A database's definitions. Baselines that differ only in their rows share one."""

    tables: list[Table]
    sequences: list[SequenceInfo]
    #: The fingerprint of every definition.
    catalog: str = ""
    #: An object with a higher oid was made later.
    newest: int = 0
    #: The fingerprints of what a rebuild leaves standing: see `FOUNDATIONS`.
    foundations: list[str] = field(default_factory=list)
    #: SQL that makes it all again, where it is not the template's.
    script: str | None = None

    @classmethod
    def read(cls, connection: Connection) -> "Schema":
        """Read the tables and sequences. Call `take_fingerprints` once the last object is made."""
        # A superuser resets as a replica, for whom ordinary triggers are already off.
        superuser = connection.info.parameter_status("is_superuser") == "on"
        query = _TABLES.format(relations=_USERS_RELATIONS, firing="R" if superuser else "O")
        return cls(
            [Table(*row) for row in connection.execute(query)],
            [SequenceInfo(*row) for row in connection.execute(_SEQUENCES)],
        )

    def take_fingerprints(self, connection: Connection) -> None:
        """Read the fingerprints of the definitions as they are now."""
        [(self.catalog, self.newest, self.foundations)] = connection.execute(
            f"select {catalog_fingerprint(connection)}, {_NEWEST_OID}, {FOUNDATIONS}"
        )

    def take_oids_from(self, other: "Schema") -> None:
        """Follow the same definitions to their new oids, after a rebuild or a clone."""
        vars(self).update(vars(other), script=self.script)


@dataclass
class Baseline:
    """The seeded state, or a checkpoint."""

    schema: Schema
    #: The rows of each table that has any, by its name.
    contents: dict[str, Content]
    #: Each sequence's value and whether it has been called, by its name.
    positions: dict[str, tuple[int, bool]]
    views: list[View]
    large_objects: list[int]
    #: The fingerprints of the database's settings and large objects, which each lease reads for itself.
    properties: str = ""
    objects_fingerprint: str = ""
    #: A checkpoint's large objects, where they are not the template's.
    saved_objects: dict[int, tuple[bytes, str]] | None = None
    #: How a checkpoint's tables differ from the baseline below it.
    changes: dict[str, Change] = field(default_factory=dict)
    #: The tables whose rows may not be the template's.
    changed_since_seed: frozenset[str] = frozenset()

    @classmethod
    def capture(cls, connection: Connection, schema: Schema, contents: dict[str, Content]) -> "Baseline":
        """Make a baseline of `schema` and `contents`, and read its sequences, views and large objects."""
        names = [sequence.name for sequence in schema.sequences]
        rows = run_in_batches(connection, [f"select last_value, is_called from {name}" for name in names])
        positions = {name: position for name, [position] in zip(names, rows, strict=True)}
        large_objects = value(connection, "array(select oid from pg_largeobject_metadata)")
        return cls(schema, contents, positions, read_views(connection), large_objects)

    def dumps(self) -> str:
        """The baseline as JSON, to be stored in the template."""
        return json.dumps([vars(self.schema), self.contents, self.positions, self.views, self.large_objects])

    @classmethod
    def loads(cls, text: str) -> "Baseline":
        """Read the JSON that `dumps` wrote."""
        schema, contents, positions, views, large_objects = json.loads(text)
        schema["tables"] = [Table(*fields) for fields in schema["tables"]]
        schema["sequences"] = [SequenceInfo(*fields) for fields in schema["sequences"]]
        contents = {name: Content(size, seed) for name, (size, seed, *_) in contents.items()}
        return cls(Schema(**schema), contents, positions, [View(*fields) for fields in views], large_objects)


def read_views(connection: Connection) -> list[View]:
    """Every materialized view, in the order in which they were made."""
    found = connection.execute(f"select name, relispopulated from ({_USERS_RELATIONS}) r where relkind = 'm'")
    return [
        View(name, value(connection, content_fingerprint(f"table {name}")) if populated else None)
        for name, populated in found
    ]


def tables_with_rows(connection: Connection, tables: list[Table]) -> list[Table]:
    """Those of the tables that have ever had a row."""
    query = "select oid from unnest(%s::oid[]) oid where pg_relation_size(oid) > 0"
    oids = {oid for (oid,) in connection.execute(query, [[table.oid for table in tables]])}
    return [table for table in tables if table.oid in oids]


def read_contents(connection: Connection, tables: list[Table]) -> dict[str, Content]:
    """The rows of those tables that have any, kept in this process."""
    tables = tables_with_rows(connection, tables)
    results = run_in_batches(
        connection, [f"select row(t.*)::text from only {table.name} t" for table in tables]
    )
    return {
        table.name: Content(len(rows), added=tuple(row for (row,) in rows))
        for table, rows in zip(tables, results, strict=True)
        if rows
    }


def read_checkpoint(
    connection: Connection, below: Baseline, schema: Schema, changes: Mapping[str, Change]
) -> Baseline:
    """Read the database's present state as a baseline on top of `below`.

    Only the tables in `changes`, which are those since `below`, are read, unless `schema` is a new one.
    """
    earlier = {table.name: table for table in below.schema.tables}
    contents, differences = {}, dict(changes)
    to_read = []
    for table in schema.tables:
        content, change = below.contents.get(table.name, EMPTY), changes.get(table.name)
        # A changed type can make a row read differently. Only for a large table is that worth ruling out.
        same = schema is below.schema or (
            content.size > LARGE_TABLE and _has_same_form(table, earlier.get(table.name))
        )
        if same and change is None:
            contents[table.name] = content
        elif same and isinstance(change, Counter) and table.key:
            contents[table.name] = _content_after(content, change)
        elif not table.partitioned:
            to_read.append(table)
    contents |= read_contents(connection, to_read)
    for table in to_read:
        if table.name in changes or table.name in contents or table.name in below.contents:
            differences[table.name] = "all"
    contents = {name: content for name, content in contents.items() if content.size}
    baseline = Baseline.capture(connection, schema, contents)
    baseline.changes = differences
    baseline.changed_since_seed = below.changed_since_seed.union(differences)
    return baseline


def _has_same_form(table: Table, other: Table | None) -> bool:
    return other is not None and (table.oid, table.shape, table.logs) == (other.oid, other.shape, other.logs)


def _content_after(content: Content, change: Counter[str]) -> Content:
    return Content(
        content.size + change.total(),
        content.seed,
        (*content.added, *(+change).elements()),
        (*content.removed, *(-change).elements()),
    )


#: Objects with a lower oid came with the server.
FIRST_USER_OID = 16384
#: The catalogs of the objects that have a DROP command of their own.
DROPPABLE_CATALOGS = tuple(
    f"pg_{name}"
    for name in (
        *("class", "type", "proc", "namespace", "extension", "constraint", "trigger", "policy", "rewrite"),
        *("collation", "conversion", "cast", "operator", "opclass", "opfamily", "am", "language"),
        *("statistic_ext", "publication", "event_trigger", "foreign_data_wrapper", "foreign_server"),
        *("ts_config", "ts_dict", "ts_parser", "ts_template"),
    )
)
_TOAST = "(select oid from pg_class where relnamespace = 'pg_toast'::regnamespace)"
# Where rows are stored, and statistics about them, are not state: TRUNCATE, VACUUM and REFRESH change both.
_ROWS_THAT_COUNT = {
    "pg_attribute": f"not attisdropped and attrelid not in {_TOAST}",
    "pg_index": f"indrelid not in {_TOAST}",
    "pg_depend": f"not (classid = 'pg_class'::regclass and objid in {_TOAST})",
    "pg_namespace": "nspname !~ '^pg_(toast_)?temp_'",
}
_BY_CONTENT = (
    """select oid, relname, relnamespace, reltype, reloftype, relowner, relam, reltablespace, relpersistence,
              relkind, relrowsecurity, relforcerowsecurity, relreplident, relacl, reloptions, relpartbound
       from pg_class where relnamespace <> 'pg_toast'::regnamespace or reloptions is not null""",
    "table pg_sequence",
    "table pg_user_mappings",
)
_OTHER_CATALOGS = """
    select relname from pg_class
    where relnamespace = 'pg_catalog'::regnamespace and relkind = 'r' and not relisshared
    and relname not in ('pg_class', 'pg_sequence', 'pg_user_mapping', 'pg_statistic', 'pg_statistic_ext_data',
                        'pg_largeobject', 'pg_largeobject_metadata')
    order by 1
"""


def content_fingerprint(query: str) -> str:
    """A fingerprint of a query's rows, in any order."""
    return (
        f"(select count(*) || ':' || coalesce(sum(hashtextextended(row(r.*)::text, 0)), 0) from ({query}) r)"
    )


def writes_fingerprint(table: str, where: str = "true") -> str:
    """A quicker fingerprint of a table, from the ids of the transactions that wrote its rows."""
    return f"(select count(*) || ':' || coalesce(sum(xmin::text::bigint), 0) from {table} where {where})"


def join_fingerprints(*parts: str) -> str:
    """Several fingerprints as one."""
    return f"concat_ws(' ', {', '.join(parts)})"


def _newest_oid(*catalogs: str) -> str:
    """The highest oid in these catalogs."""
    return f"greatest({', '.join(f'(select max(oid) from {name})' for name in catalogs)})"


_NEWEST_OID = _newest_oid(*DROPPABLE_CATALOGS)
#: What is set on the database itself. The same in each clone.
DATABASE_PROPERTIES = """(
    select concat(row(datdba, datistemplate, datallowconn, datconnlimit, dattablespace, datacl),
        array(select row(setrole, setconfig) from pg_db_role_setting
              where setdatabase = d.oid order by setrole),
        array(select description from pg_shdescription where objoid = d.oid))
    from pg_database d where datname = current_database()
)"""
#: The definitions that can change without an event trigger firing. Quick enough to read after every test.
SILENT_DDL = join_fingerprints(
    writes_fingerprint("pg_event_trigger"),
    # EXPLAIN ANALYZE CREATE TABLE AS.
    _newest_oid("pg_class"),
    # CLUSTER, and the remains of a concurrent command that failed.
    writes_fingerprint("pg_index", "indisclustered or not indisvalid"),
    writes_fingerprint("pg_inherits", "inhdetachpending"),
    # REASSIGN OWNED. Large objects are undone by themselves.
    f"""(select sum(refobjid::bigint) from pg_shdepend where dbid = {THIS_DATABASE}
         and classid <> 'pg_largeobject'::regclass)""",
)
#: An extension `e` that a rebuild can leave in place, so that its types keep the oids that drivers know.
EXTENSION_FINGERPRINT = """
    concat_ws(' ', extname, e.xmin, (select count(*) from pg_depend
                                     where refclassid = 'pg_extension'::regclass and refobjid = e.oid
                                     and deptype = 'e' and classid <> 'pg_event_trigger'::regclass))
"""
_BUILT_IN = join_fingerprints(
    writes_fingerprint(
        "pg_proc", f"oid < {FIRST_USER_OID} or pronamespace = 'information_schema'::regnamespace"
    ),
    content_fingerprint(f"select oid, relowner, relacl from pg_class where oid < {FIRST_USER_OID}"),
    writes_fingerprint("pg_event_trigger", "evtname ^@ 'seamkit_'"),
    "(select count(*) from pg_default_acl)",
)
#: What no dump brings back, the schema `public`, and then each extension.
FOUNDATIONS = f"""(
    array[{_BUILT_IN}, {writes_fingerprint("pg_namespace", "nspname = 'public'")}]
    || array(select {EXTENSION_FINGERPRINT} from pg_extension e
             where extnamespace::regnamespace::text in ('public', 'pg_catalog'))
)"""


def catalog_fingerprint(connection: Connection) -> str:
    """A fingerprint of every definition in the database. It takes some milliseconds to evaluate."""
    names = [name for (name,) in connection.execute(_OTHER_CATALOGS)]
    writes = [writes_fingerprint(name, _ROWS_THAT_COUNT.get(name, "true")) for name in names]
    return f"md5({join_fingerprints(*writes, *map(content_fingerprint, _BY_CONTENT))})"


def large_objects_fingerprint(*, superuser: bool) -> str:
    """A fingerprint of every large object."""
    pages = (
        writes_fingerprint("pg_largeobject")
        if superuser
        else content_fingerprint("select oid, md5(lo_get(oid)) from pg_largeobject_metadata")
    )
    return join_fingerprints(writes_fingerprint("pg_largeobject_metadata"), pages)
