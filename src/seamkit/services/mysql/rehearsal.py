"""Watches a MySQL database while it is upgraded. `seamkit/sql/rehearsal.py` tells what for.

The statements come from the server's own history of them. Its locks are not observed.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import pymysql
from pymysql.converters import escape_string

from seamkit.services.mysql import catalog
from seamkit.services.mysql.admin import Admin, message, quoted
from seamkit.services.mysql.ownership import own_login
from seamkit.services.mysql.template import MySQLRecipe
from seamkit.sql.programs import Announce
from seamkit.sql.rehearsal import BOOKKEEPING, Block, Executed, Rehearser, insert_row, plausible_values
from seamkit.sql.template import LoadedStep

_COLUMNS = """
    select column_name, data_type, column_type, is_nullable = 'YES',
    column_default is not null or extra like '%%auto_increment%%'
    from information_schema.columns where table_schema = database() and table_name = %s
    and generation_expression = '' order by ordinal_position
"""
_FOREIGN_KEYS = """
    select table_name, column_name, referenced_table_name, referenced_column_name
    from information_schema.key_column_usage
    where table_schema = database() and referenced_table_schema = database()
"""
_HISTORY = """
    select sql_text, if(mysql_errno, message_text, ''), thread_id = ps_current_thread_id()
    from performance_schema.events_statements_history_long
    where sql_text is not null and timer_start >= %s order by timer_start
"""
_NOW = """
    select timer_start from performance_schema.events_statements_current
    where thread_id = ps_current_thread_id()
"""
_FIRST_VALUES = {
    "date|datetime|timestamp": "'2001-01-01'",
    "year": "2001",
    "json": "'{}'",
    "bit": "1",
    "point|geometry": "point(1, 1)",
}


class MySQLRehearser(Rehearser):
    """Sees every kind of fault but locks."""

    recipe_class = MySQLRecipe
    recipe: MySQLRecipe
    limits = ("locks are not observed on MySQL, so this does not tell whether a migration blocks writes",)

    def _connect(self) -> Admin:
        admin = Admin(own_login(self.lease.server))
        admin.use(self.lease.database)
        return admin

    def schema(self) -> dict[str, str]:
        with closing(self._connect()) as admin:
            definitions = catalog.definitions(admin)
        found = {}
        for (kind, name), definition in definitions.items():
            text = catalog.DEFINER.sub("", definition.statement).replace(self.lease.database, "")
            if kind == "TABLE" and not name.startswith(catalog.COPY_PREFIX):
                parts, _, found[f"table {name}"] = text.partition("\n")[2].partition("\n)")
                for line in parts.splitlines():
                    found[_part_name(name, line.strip())] = line.strip(" ,")
            elif kind != "TABLE":
                # An event that names no start begins when it is made.
                found[f"{kind.lower()} {name}"] = re.sub(r" STARTS '[^']*'", "", text)
        return found

    def fill_empty_tables(self) -> Iterator[tuple[str, str]]:
        with closing(self._connect()) as admin:
            definitions = catalog.definitions(admin)
            admin.rows("set sql_mode = 'STRICT_ALL_TABLES,NO_ZERO_DATE,NO_ZERO_IN_DATE'")
            filled = set()
            for table in catalog.layouts(admin, definitions):
                if not (BOOKKEEPING.fullmatch(table) or catalog.with_rows(admin, [table])):
                    if why := _insert_row(admin, table, definitions["TABLE", table].statement):
                        yield table, why
                    else:
                        filled.add(table)
            # Twice, because a key that is pointed at may itself point at another table.
            for table, column, parent, key in 2 * admin.rows(_FOREIGN_KEYS):
                for (value,) in admin.rows(f"select {quoted(key)} from {quoted(parent)} limit 1"):
                    if table in filled:
                        own, name = quoted(table).replace("%", "%%"), quoted(column).replace("%", "%%")
                        with suppress(pymysql.Error):
                            admin.rows(f"update {own} set {name} = %s where {name} is not null", value)

    def start_watching(self) -> Announce:
        self._admin = self._connect()
        [self._began] = self._admin.column(_NOW)
        self._announced: list[list[str]] = []

        def announce(files: Sequence[str] | None) -> None:
            if files:
                self._admin.rows(f"do {len(self._announced)}")  # This marks the place in the history.
                self._announced.append(list(files))

        return announce

    def apply(self, steps: Sequence[LoadedStep], announce: Announce) -> None:
        lease = self.lease
        address = replace(
            own_login(lease.server).at(lease.database),
            port=urlsplit(lease.direct_url).port or 3306,
            user=lease.user,
            password=lease.password,
        )
        self.recipe.apply(steps, address, address, lambda: None, announce)

    def stop_watching(self) -> tuple[list[Executed], list[Block]]:
        statements: list[Executed] = []
        files: list[str] = []
        with closing(self._admin):
            for text, error, is_own in self._admin.rows(_HISTORY, self._began):
                if not is_own:
                    statements.append(Executed(text=text, files=files, error=error))
                elif text.startswith("do "):
                    files = self._announced[int(text[3:])]
        return statements, []


REHEARSER = MySQLRehearser


def _part_name(table: str, line: str) -> str:
    """The name, as `schema` gives it, of what one line of CREATE TABLE defines."""
    name = re.match(r"(?:[A-Z ]*)`((?:[^`]|``)*)`", line)
    if line.startswith("`") and name:
        return f"column {table}.{name[1]}"
    kind = "constraint" if line.startswith("CONSTRAINT") else "index"
    return f"{kind} {table}.{name[1] if name else 'PRIMARY'}"


def _insert_row(admin: Admin, table: str, definition: str) -> str:
    """Insert a row with every column filled, if the table's checks allow. Return "", or why not."""
    checks = dict(re.findall(r"(?m)^ *CONSTRAINT `(.*?)` (CHECK .*)", definition))
    choices = {}
    for name, kind, full_type, nullable, has_default in admin.rows(_COLUMNS, table):
        limits = " ".join([full_type, *(check for check in checks.values() if quoted(name) in check)])
        choices[name] = ["default"] if has_default else []
        choices[name] += [value for kinds, value in _FIRST_VALUES.items() if re.fullmatch(kinds, kind)]
        choices[name] += [f"'{escape_string(text)}'" for text in dict.fromkeys(plausible_values(limits))]
        if nullable:
            choices[name].append("null")
    return insert_row(choices, partial(_try_row, admin, table, checks))


def _try_row(admin: Admin, table: str, checks: dict[str, str], row: dict[str, str]) -> str:
    try:
        admin.rows(
            f"insert into {quoted(table)} ({', '.join(map(quoted, row))}) values ({', '.join(row.values())})"
        )
    except pymysql.Error as error:
        named = re.search(r"(?:constraint|column) '(.*?)'", message(error))
        return checks.get(named[1], f"no value suits {named[1]}") if named else message(error)
    return ""
