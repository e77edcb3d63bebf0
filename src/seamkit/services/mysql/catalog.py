"""Reads and recreates the objects of a database, and computes the digests that show a change to its rows.

Each function works in the default database of `admin`. Resets and templates are both built on this file.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import compress
from typing import NamedTuple

import pymysql

from seamkit.services.mysql.admin import OWN_SQL_MODE, Admin, quoted

#: A kind of object and its name, such as ("TABLE", "orders"). The database itself has no name here.
Key = tuple[str, str]
DATABASE: Key = ("DATABASE", "")
#: The kinds of object, in the order in which they can be created.
_KINDS = ("DATABASE", "TABLE", "FUNCTION", "PROCEDURE", "VIEW", "TRIGGER", "EVENT")
#: The names of the tables that hold saved rows begin with this.
COPY_PREFIX = "seamkit_copy_"
DEFINER = re.compile(r"DEFINER=`[^`]*`@`[^`]*`")

_OBJECTS = """
    select if(table_type = 'VIEW', 'VIEW', 'TABLE'), table_name, '', '', 0
    from information_schema.tables where table_schema = database()
    union all select routine_type, routine_name, '', '', 0
    from information_schema.routines where routine_schema = database()
    union all select 'EVENT', event_name, '', '', 0
    from information_schema.events where event_schema = database()
    union all select 'TRIGGER', trigger_name, event_object_table, event_manipulation, action_order
    from information_schema.triggers where trigger_schema = database() order by 5, 2
"""
# The time of a write is kept to the second, and by a clock that lags a little.
_TABLES = """
    select table_name, coalesce(auto_increment, 1),
    if(engine = 'InnoDB' and update_time < now(3) - interval 1.1 second, update_time, null)
    from information_schema.tables where table_schema = database() and table_type = 'BASE TABLE'
"""
_COLUMNS = """
    select table_name, column_name, data_type, generation_expression <> '', extra like 'STORED%'
    from information_schema.columns where table_schema = database() order by table_name, ordinal_position
"""
_COLLATION = "select default_collation_name from information_schema.schemata where schema_name = database()"
_HASH = "cast(conv(left(sha2({}, 256), 15), 16, 10) as unsigned)"
# A decimal and a double, or a date and a string, can have the same text in a JSON document.
_JSON_TYPES = """(
    select sum(crc32(concat(seamkit_n, json_type(seamkit_value)))) from json_table(
        json_extract({}, '$', '$**.*', '$**[*]'), '$[*]'
        columns (seamkit_n for ordinality, seamkit_value json path '$')
    ) seamkit_values
)"""
_COUNTER = re.compile(r"(?m)^(\).* ENGINE=\w+) AUTO_INCREMENT=\d+")
_ENGINE = re.compile(r"(?m)^\).*? ENGINE=(\w+)")
_WITH_NO_ROWS_OF_THEIR_OWN = ("mrg_myisam", "federated", "blackhole")
_READ_ONLY = " /* READ ONLY = 1 */"
_NUMBERS = r"(tiny|small|medium|big)?int|decimal|double|year"
_TIMES = ("date", "time", "datetime", "timestamp")
_SHORT_TEXTS = ("char", "varchar", "binary", "varbinary")


class Definition(NamedTuple):
    """The statement that makes an object, and the session's settings that it was made under."""

    statement: str
    sql_mode: str = OWN_SQL_MODE
    collation: str = ""
    #: For a trigger: its table, and INSERT, UPDATE or DELETE.
    table: str = ""
    event: str = ""
    time_zone: str = "+00:00"
    #: A stored program's variables have the collation that the database had when it was made.
    database_collation: str = ""


class Status(NamedTuple):
    """What the server knows of a table without reading it."""

    next_id: int
    #: When it was last written, to the second. None where that is unknown, or a write could still share it.
    written: datetime | None


class Layout(NamedTuple):
    """A table's columns and engine, from which the statements that copy and hash its rows are built."""

    #: The name and type of each column that takes a value.
    columns: tuple[tuple[str, str], ...]
    #: The name and type of generated columns that are stored, or that another column's default may name.
    generated: tuple[tuple[str, str], ...]
    engine: str
    #: Whether a query with no ORDER BY gives the rows in the order of the primary key.
    is_sorted: bool

    @property
    def names(self) -> str:
        """The columns that take a value, as a list in SQL."""
        return ", ".join(quoted(name) for name, _ in self.columns)

    @property
    def all_names(self) -> str:
        """`names`, followed by the generated columns."""
        return ", ".join(quoted(name) for name, _ in self.columns + self.generated)

    @property
    def literal(self) -> str:
        """An SQL expression that gives a row as INSERT values. JSON and very long values may not survive."""
        values = (f"ifnull({_literal(quoted(name), kind)}, 'null')" for name, kind in self.columns)
        return f"convert(concat_ws(',', {', '.join(values)}) using ascii)"

    def digest_query(self, table: str) -> str:
        """The end of a SELECT that gives the number of rows, a colon and their hash."""
        values = [
            f"ifnull({_digest_input(quoted(name), kind)}, 'null')"
            for name, kind in self.columns + self.generated
        ]
        if not self.is_sorted:
            values.append("row_number() over ()")
        row = _HASH.format(f"concat_ws(',', {', '.join(values)})")
        rows = f"select {row} as hash from {table} use index ()"
        return f"concat(count(*), ':', ifnull(sum(hash), 0)) from ({rows}) hashes"


def definitions(admin: Admin) -> dict[Key, Definition]:
    """The definition of every object. A table's triggers come in the order in which they fire."""
    options = _database_options(admin).removesuffix(_READ_ONLY)
    found = {DATABASE: Definition(f"alter database {options}")}
    for kind, name, table, event, _ in admin.rows(_OBJECTS):
        [row] = admin.rows(f"show create {kind} {quoted(name)}")
        if kind == "TABLE":
            found[kind, name] = Definition(_COUNTER.sub(r"\1", row[1]))
        elif kind == "VIEW":
            found[kind, name] = Definition(row[1], collation=row[3])
        elif kind == "EVENT":
            found[kind, name] = Definition(
                row[3], row[1], row[5], time_zone=row[2], database_collation=row[6]
            )
        else:
            found[kind, name] = Definition(row[2], row[1], row[4], table, event, database_collation=row[5])
    return found


def is_read_only(admin: Admin) -> bool:
    """Whether the database has the READ ONLY option."""
    return _database_options(admin).endswith(_READ_ONLY)


def create(admin: Admin, objects: Mapping[Key, Definition]) -> None:
    """Create the objects in a working order. A view that needs a later one is tried again afterwards."""
    keys = sorted(objects, key=lambda key: _KINDS.index(key[0]))
    while keys:
        failed: dict[Key, pymysql.Error] = {}
        for key in keys:
            try:
                _create_one(admin, objects[key])
            except pymysql.Error as error:
                if key[0] != "VIEW":
                    raise
                failed[key] = error
        if len(failed) == len(keys):
            raise failed[keys[0]]
        keys = list(failed)


def drop(admin: Admin, keys: set[Key]) -> None:
    """Drop these objects, but never the database itself."""
    for kind, name in sorted(keys - {DATABASE}, key=lambda key: -_KINDS.index(key[0])):
        admin.rows(f"drop {kind} if exists {quoted(name)}")


def holds_rows(key: Key) -> bool:
    """Whether an object is made before the rows go in. The others come after, so that no trigger fires."""
    return key[0] in ("DATABASE", "TABLE")


def without_definer(definition: Definition) -> Definition:
    """Remove the DEFINER clause, so that the object belongs to the account that creates it."""
    if not definition.collation:
        return definition
    return definition._replace(statement=DEFINER.sub("", definition.statement, count=1))


def statuses(admin: Admin) -> dict[str, Status]:
    """The next id and the time of the last write, for every table."""
    return {name: Status(int(next_id), written) for name, next_id, written in admin.rows(_TABLES)}


def layouts(admin: Admin, objects: Mapping[Key, Definition]) -> dict[str, Layout]:
    """The layout of each table among `objects` that stores rows of its own."""
    columns: dict[str, list[tuple[str, str]]] = {}
    generated: dict[str, list[tuple[str, str]]] = {}
    for table, name, kind, is_generated, is_stored in admin.rows(_COLUMNS):
        if not (definition := objects.get(("TABLE", table))):
            continue
        if not is_generated:
            columns.setdefault(table, []).append((name, kind))
        elif is_stored or " DEFAULT (" in definition.statement:
            generated.setdefault(table, []).append((name, kind))
    found = {}
    for table in columns:
        statement = objects["TABLE", table].statement
        engine = named[1] if (named := _ENGINE.search(statement)) else "InnoDB"
        if engine.lower() not in _WITH_NO_ROWS_OF_THEIR_OWN:
            is_sorted = engine == "InnoDB" and "\n  PRIMARY KEY (" in statement
            found[table] = Layout(tuple(columns[table]), tuple(generated.get(table, ())), engine, is_sorted)
    return found


def digests(admin: Admin, tables: Mapping[str, Layout], database: str = "") -> dict[str, str]:
    """For each table, a text that differs whenever a query could tell its rows from the earlier ones."""
    names = list(tables)
    found: dict[str, str] = {}
    for start in range(0, len(names), 200):
        queries = [
            f"select {position}, {tables[name].digest_query(quoted(*filter(None, (database, name))))}"
            for position, name in enumerate(names[start : start + 200], start)
        ]
        found |= {names[position]: digest for position, digest in admin.rows(" union all ".join(queries))}
    return found


def with_rows(admin: Admin, tables: list[str]) -> list[str]:
    """The tables that are not empty. This is quicker than computing their digests."""
    found: list[str] = []
    for start in range(0, len(tables), 200):
        batch = tables[start : start + 200]
        [row] = admin.rows("select " + ", ".join(f"exists (select 1 from {quoted(name)})" for name in batch))
        found += compress(batch, row)
    return found


def row_count(digest: str) -> int:
    """The number of rows that a digest stands for."""
    return int(digest.partition(":")[0])


def _database_options(admin: Admin) -> str:
    [name] = admin.column("select database()")
    [(_, statement)] = admin.rows(f"show create database {quoted(name)}")
    return str(statement.rpartition("` ")[2])


def _create_one(admin: Admin, definition: Definition) -> None:
    if not definition.collation:
        admin.rows(definition.statement)
        return
    settings = definition.sql_mode, definition.collation, definition.time_zone
    [current_collation] = admin.column(_COLLATION) if definition.database_collation else [""]
    admin.rows("set sql_mode = %s, collation_connection = %s, time_zone = %s", *settings)
    try:
        if definition.database_collation != current_collation:
            admin.rows(f"alter database collate {definition.database_collation}")
        admin.rows(definition.statement)
    finally:
        if definition.database_collation != current_collation:
            admin.rows(f"alter database collate {current_collation}")
        admin.rows(f"set sql_mode = '{OWN_SQL_MODE}', names utf8mb4, time_zone = '+00:00'")


def _literal(name: str, kind: str) -> str:
    """An SQL expression that gives a column's value as an SQL literal."""
    if re.fullmatch(_NUMBERS, kind):
        return f"concat({name})"
    if kind == "float":  # As text, a float has only six digits.
        return f"concat(cast({name} as double))"
    if kind in ("bit", "enum", "set"):
        return f"concat(cast({name} as unsigned))"
    if kind in _TIMES:
        return f"concat('''', {name}, '''')"
    return f"concat('{'_utf8mb4 ' if kind == 'json' else ''}x''', hex({name}), '''')"


def _digest_input(name: str, kind: str) -> str:
    """An SQL expression for a short, exact text of a value. Past `max_allowed_packet` a text is NULL."""
    if kind == "json":
        return f"concat(sha2({name}, 256), {_JSON_TYPES.format(name)})"
    if re.fullmatch(_NUMBERS, kind) or kind in ("float", "bit", "enum", "set", *_TIMES, *_SHORT_TEXTS):
        return _literal(name, kind)
    return f"sha2({name}, 256)"


_TABLE_DETAILS = (
    "select table_name, column_name, ordinal_position, column_type, is_nullable, column_default, extra,"
    " collation_name, generation_expression from information_schema.columns where table_schema = %s",
    "select table_name, index_name, seq_in_index, column_name, non_unique, is_visible"
    " from information_schema.statistics where table_schema = %s",
    "select table_name, constraint_name from information_schema.table_constraints where table_schema = %s",
    "select table_name, partition_name from information_schema.partitions where table_schema = %s",
    "select table_name, view_definition from information_schema.views where table_schema = %s",
    "select event_object_table, trigger_name, action_statement from information_schema.triggers"
    " where event_object_schema = %s",
)
# A lock is counted also for a statement that finds no row.
_WRITES = """
    select lower(object_name), count_write from performance_schema.table_lock_waits_summary_by_table
    where object_type = 'TABLE' and object_schema = %s
"""


class ChangedTables:
    """Records which tables each migration file changes, for the gate. Make it before the migrations run.

    MySQL commits each definition at once, and counts a write before its commit. So another connection can
    compare the tables whenever the next file begins.
    """

    def __init__(self, admin: Admin, database: str) -> None:
        self._admin = admin
        self._database = database
        self._files: Sequence[str] = [""]
        self._tables: dict[str, set[str]] = defaultdict(set)
        self._definitions, self._writes = self._read()

    def announce(self, files: Sequence[str] | None) -> None:
        """Attribute the changes from now on to `files`. With None they are seamkit's own, and ignored."""
        definitions, writes = self._read()
        changed = {table for table, *_ in definitions ^ self._definitions}
        changed |= {table for table, count in writes.items() if count > self._writes.get(table, 0)}
        for file in self._files:
            self._tables[file] |= changed
        self._definitions, self._writes = definitions, writes
        if files is None:
            self._files = ()
        else:
            self._files = files or [""]

    def finish(self) -> dict[str, list[str]]:
        """The changed tables by file, with "" for no file. A table that was dropped again is left out."""
        self.announce(None)
        present = {table for table, *_ in self._definitions}
        return {file: sorted(tables & present) for file, tables in self._tables.items()}

    def _read(self) -> tuple[set[tuple[str, str]], dict[str, int]]:
        rows = [row for query in _TABLE_DETAILS for row in self._admin.rows(query, self._database)]
        writes = {}
        with suppress(pymysql.OperationalError):  # A bridge's login may not read the statistics.
            writes = dict(self._admin.rows(_WRITES, self._database))
        return {(row[0].lower(), repr(row)) for row in rows}, writes
