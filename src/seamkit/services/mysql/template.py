"""Fills a worker's MySQL database. `seamkit/sql/template.py` tells how any template is built.

MySQL cannot copy a database. The template is therefore text, which a shared server keeps in a marked table,
and which the template cache keeps on disk. Text cannot hold every value, so each table that is loaded is
compared with the digest of its original. Where they differ, the migrations run instead.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, ClassVar

import pymysql
from pymysql.constants import SERVER_STATUS

from seamkit.core.errors import SeamkitError
from seamkit.services.mysql import MySQLConfig, catalog, server_state
from seamkit.services.mysql.admin import Address, Admin, Connection, close, message, quoted
from seamkit.services.mysql.catalog import ChangedTables, Definition
from seamkit.services.mysql.ownership import (
    MARK_TABLE,
    NAME,
    TEMPLATE_PREFIX,
    BridgeGuard,
    database_family,
    dated_mark,
    drop_database,
    mark_database,
    read_marks,
    unquoted,
    worker_account,
    write_mark,
)
from seamkit.services.mysql.sqlscript import STRING, Statement, split, without_definer
from seamkit.services.mysql.traits import TRAITS
from seamkit.sql.cache import NotStorable
from seamkit.sql.programs import Announce, Usage
from seamkit.sql.steps import Script, ScriptError
from seamkit.sql.template import LoadedStep, Recipe, TemplateBuilder

#: Raise it when the stored form changes.
_LAYOUT = 3
_PIECE = 1 << 20
#: In the stored form, these stand for the names that differ between the workers of a shared server.
_OWN_DATABASE, _OWN_ACCOUNT = "{seamkit's database}", "{seamkit's account}"


class MySQLBuilder(TemplateBuilder[str]):
    """Fills the empty database of `target`.

    `admin` works in it. `keeper` has seamkit's own login, and keeps the server's templates. They are one
    connection, except where a bridge's login may not act for the worker's account.
    """

    recipe: "MySQLRecipe"

    def __init__(self, admin: Admin, keeper: Admin, recipe: "MySQLRecipe", target: Address) -> None:
        self._admin = admin
        self._keeper = keeper
        self._target = target
        self._dedicated = recipe.config.server == "dedicated"
        self._before: server_state.Items | None = None
        self._is_checked = target.managed
        #: The names that a dump holds as placeholders.
        self._names = {} if self._dedicated else {target.database: _OWN_DATABASE}
        if target.user == worker_account(target.database):
            self._names[target.user] = _OWN_ACCOUNT
        server = recipe.request.server
        login = (Address.of(server).user, target.user in self._names)
        digest = recipe.digest() if recipe.cacheable else ""
        super().__init__(recipe, TEMPLATE_PREFIX, (_LAYOUT, digest, server.version, login))

    def run(self) -> None:
        """Bring the database to its seeded state. A dedicated server has no other worker to save it for."""
        try:
            self.fill(save_on_server=not self._dedicated)
        except SeamkitError:
            if self._dedicated:  # A second attempt at the lease must not find half a schema.
                with suppress(pymysql.Error):
                    drop_database(self._admin, self._target.database)
            raise

    @contextmanager
    def lock(self) -> Iterator[None]:
        self._keeper.hold(self.key)
        try:
            yield
        finally:
            with suppress(pymysql.Error):
                self._keeper.release(self.key)

    def find_on_server(self, name: str) -> str | None:
        mark = read_marks(self._keeper).get(name)
        if mark is None or (self.recipe.rebuild and self.recipe.request.owner.run not in mark):
            return None
        table = quoted(mark_database(name), MARK_TABLE)
        with suppress(zlib.error):  # Its builder was killed before the last piece.
            return zlib.decompress(
                b"".join(self._keeper.column(f"select content from {table} order by position"))
            ).decode()
        return None

    def save_on_server(self, name: str) -> None:
        stored = self._as_text(
            database_family(self._admin, self._target.database), self._accounts_with_rights()
        )
        table, content = quoted(mark_database(name), MARK_TABLE), zlib.compress(stored.encode(), 1)
        self._keeper.rows(f"drop table if exists {table}")
        write_mark(self._keeper, name, dated_mark(built_by=self.recipe.request.owner.run))
        for start in range(0, len(content), _PIECE):
            self._keeper.rows(
                f"insert into {table} values ({start}, x'{content[start : start + _PIECE].hex()}')"
            )

    def copy_from_server(self, saved: str) -> None:
        self.load(saved)

    def prepare_dump(self) -> None:
        # A server that lasts may hold accounts of earlier builds, which this one would not make.
        self._before = None if self.recipe.request.server.shared else self._server_items()

    def dump(self) -> str | None:
        if self._before is None:
            return None
        before, after = self._before, self._server_items()
        databases, accounts = database_family(self._admin, self._target.database), {}
        for kind, name in server_state.differences(before, after):
            if kind == "database" and (kind, name) not in before:
                databases.append(name)
            elif kind == "account" and (kind, name) not in before:
                accounts[name] = after[kind, name]
            elif (kind, name) in before or kind != server_state.CONTENT:
                raise NotStorable(f"they change the {kind} {name}")
        return self._as_text(databases, accounts)

    def load(self, text: str) -> None:
        for name, placeholder in self._names.items():
            text = text.replace(placeholder, name)
        databases, accounts = json.loads(text)
        admin, own = self._admin, self._target.database
        there = set(admin.column("show databases")) - {own}
        new = {name: fields for name, fields in databases.items() if name not in there}
        try:
            for name, fields in new.items():
                admin.rows(f"create database if not exists {quoted(name)}")
                admin.use(name)
                _load_tables(admin, fields)
            for name, fields in new.items():  # A view may read another database.
                admin.use(name)
                _load_other_objects(admin, fields)
            server_state.make_accounts(admin, accounts)
        except (pymysql.Error, NotStorable) as error:
            admin.reconnect()  # The server hangs up on a statement that is too long.
            for name in new:
                drop_database(admin, name)
            admin.rows(f"create database if not exists {quoted(own)}")
            raise NotStorable(message(error) if isinstance(error, pymysql.Error) else error) from None
        finally:
            admin.use(own)

    @contextmanager
    def running_steps(self) -> Iterator[None]:
        """On a bridged server, check every statement before the first one runs."""
        if not self._is_checked:
            self.recipe.check(self._keeper, self._target.database)
            self._is_checked = True
        yield
        self._admin.use(self._target.database)  # A step may have dropped it and made it again.

    def watch_tables(self) -> ChangedTables:
        return ChangedTables(self._keeper, self._target.database)

    def run_steps(self, steps: Sequence[LoadedStep], announce: Announce) -> list[Usage]:
        target = self._target
        sql_login = target if target.managed else self._keeper.address.at(target.database)
        return self.recipe.apply(steps, target, sql_login, self._replace_definers, announce)

    def _replace_definers(self) -> None:
        """Make the worker's account the definer of views and routines, which run with its rights.

        Otherwise tests could act through them with the rights of a bridge's login.
        """
        if self._target.managed or self._target.user not in self._names:
            return
        self._keeper.use(self._target.database)
        self._admin.use(self._target.database)
        definer = f"DEFINER={quoted(self._target.user)}@`%`"
        objects = {
            key: definition._replace(statement=catalog.DEFINER.sub(definer, definition.statement, count=1))
            for key, definition in catalog.definitions(self._keeper).items()
            if not catalog.holds_rows(key)
        }
        catalog.drop(self._keeper, set(objects))
        catalog.create(self._admin, objects)

    def _server_items(self) -> server_state.Items:
        database = "" if self._dedicated else self._target.database
        return server_state.ServerState(self._admin, database, may_watch=True).items

    def _accounts_with_rights(self) -> dict[str, list[str]]:
        """The accounts that a step granted rights on this database. Each worker's copy needs the grants."""
        accounts = server_state.read_accounts(self._admin) if self._target.managed else {}
        return {
            name: statements
            for name, statements in accounts.items()
            if any(self._target.database in statement for statement in statements)
        }

    def _as_text(self, databases: list[str], accounts: dict[str, Any]) -> str:
        stored = {}
        for name in databases:
            self._admin.use(name)
            stored[name] = _dump_database(self._admin)
        self._admin.use(self._target.database)
        text = json.dumps([stored, accounts])
        for name, placeholder in self._names.items():
            text = text.replace(name, placeholder)
        return text


def _dump_database(admin: Admin) -> dict[str, Any]:
    definitions = catalog.definitions(admin)
    layouts = catalog.layouts(admin, definitions)
    digests = catalog.digests(admin, layouts)
    rows = {
        table: admin.column(f"select ifnull({layout.literal}, '') from {quoted(table)} use index ()")
        for table, layout in layouts.items()
        if catalog.row_count(digests[table])
    }
    return {
        "definitions": list(definitions.items()),
        "rows": rows,
        "digests": digests,
        "next_ids": {table: status.next_id for table, status in catalog.statuses(admin).items()},
        "is_read_only": catalog.is_read_only(admin),
    }


def _definitions(fields: dict[str, Any], *, with_rows: bool) -> dict[catalog.Key, Definition]:
    found = {(kind, name): Definition(*definition) for (kind, name), definition in fields["definitions"]}
    return {key: definition for key, definition in found.items() if catalog.holds_rows(key) == with_rows}


def _load_tables(admin: Admin, fields: dict[str, Any]) -> None:
    tables = _definitions(fields, with_rows=True)
    catalog.create(admin, tables)
    layouts = catalog.layouts(admin, tables)
    for table, rows in fields["rows"].items():
        start = 0
        while start < len(rows):
            end, size = start, 0
            while end < len(rows) and size < _PIECE:
                end, size = end + 1, size + len(rows[end])
            values = "),(".join(rows[start:end])
            admin.rows(f"insert into {quoted(table)} ({layouts[table].names}) values ({values})")
            start = end
    for table, digest in catalog.digests(admin, {table: layouts[table] for table in fields["rows"]}).items():
        if digest != fields["digests"][table]:
            raise NotStorable(f"the rows of {table} do not come back the same from text")
    for table, status in catalog.statuses(admin).items():
        if status.next_id != fields["next_ids"][table]:
            admin.rows(f"alter table {quoted(table)} auto_increment = {fields['next_ids'][table]}")


def _load_other_objects(admin: Admin, fields: dict[str, Any]) -> None:
    catalog.create(admin, _definitions(fields, with_rows=False))
    if fields["is_read_only"]:
        admin.rows("alter database read only = 1")


_ABOUT_A_DATABASE = re.compile(
    rf"(?is)(use|(?:create|drop|alter)\s+(?:database|schema))\s+(?:if\s+(?:not\s+)?exists\s+)?({NAME})(.*)"
)
# What mysqldump says of the server that it read.
_OF_ANOTHER_SERVER = re.compile(r"(?i)set\s+@@(global\.gtid_purged|session\.sql_log_bin)\b")
_BEFORE_AN_OBJECT = (
    r"\b(?:table|exists|into|from|join|update|references|view|trigger|procedure|function|call)\s+"
)
_CREATES_AN_ACCOUNT = re.compile(r"(?i)^create\s+(user|role)\s+(?!\s*if\s)")


class MySQLRecipe(Recipe[MySQLConfig]):
    """The steps of one MySQL service."""

    codes: ClassVar[Mapping[str, str]] = {
        "migrations": "INTEGRATION.MYSQL.MIGRATION_FAILED",
        "seed": "INTEGRATION.MYSQL.SEED_FAILED",
    }
    traits = TRAITS

    def digest(self) -> str:
        """The hash of the steps, with the keys that set the server up."""
        keys = [getattr(self.config, key) for key in ("settings", "user", "database", "server", "image")]
        return f"{super().digest()} {keys}"

    def check(self, admin: Admin, database: str) -> None:
        """Refuse the first statement that would change what a bridged server has."""
        guard = BridgeGuard(admin, database)
        for stage, _, scripts in self.steps:
            with self.failing_as(stage):
                for script in scripts:
                    for statement in split(script.text, script.name):
                        if text := self._retarget_statement(statement, database):
                            guard.check(Statement(statement.line, text), f"{script.name}:{statement.line}")

    def apply(
        self,
        steps: Sequence[LoadedStep],
        address: Address,
        sql_login: Address,
        after_sql: Callable[[], None],
        announce: Announce,
    ) -> list[Usage]:
        """Run `steps` in the database at `address`. Programs get its login, and SQL `sql_login`."""

        def run_scripts(scripts: list[Script]) -> None:
            self._run_scripts(sql_login, scripts, announce)
            announce(None)
            after_sql()
            announce([])

        variables = {
            "MYSQL_HOST": address.host,
            "MYSQL_TCP_PORT": str(address.port),
            "MYSQL_PWD": address.password,
        }
        return self.run(steps, address, run_scripts, variables, announce)

    def _run_scripts(self, address: Address, scripts: list[Script], announce: Announce) -> None:
        with ExitStack() as session:
            for position, script in enumerate(scripts):
                if not (position and script.same_session):
                    session.close()
                    connection = address.connect(autocommit=True)
                    session.callback(close, connection)
                announce([script.name])
                self._run_script(connection, script, address.database)

    def _run_script(self, connection: Connection, script: Script, database: str) -> None:
        cursor, line = connection.cursor(), 1
        try:
            for query, wanted in script.only_if:
                cursor.execute(query)
                if [str(row[0]) for row in cursor] != [wanted]:
                    return
            for statement in list(split(script.text, script.name)):
                line = statement.line
                if text := self._retarget_statement(statement, database):
                    cursor.execute(text)
                    while cursor.nextset():
                        pass
        except pymysql.Error as error:
            within = re.search(r"' at line (\d+)$", message(error))
            if within:
                line += int(within[1]) - 1
            raise ScriptError(f"{script.name}:{line}", message(error)) from None
        if connection.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS:  # type: ignore[attr-defined]
            raise ScriptError(f"{script.name}:{line}", "The file ends in a transaction: COMMIT is missing.")

    def _retarget_statement(self, statement: Statement, database: str) -> str | None:
        """The text to run, with `database` in place of the scripts' own name. None to skip it."""
        text = statement.text
        if text[:6].lower() != "insert":  # Those are long, and never one of these.
            code = statement.code
            if _OF_ANOTHER_SERVER.match(code):
                return None
            if (found := _ABOUT_A_DATABASE.match(code)) and unquoted(found[2]) in (self._alias, database):
                if found[1].lower() == "use":
                    return f"use {quoted(database)}"
                return f"alter database {quoted(database)} {found[3]}" if found[3].strip() else None
            # The account may be there already: it is the service's own, or an earlier build made it.
            if self.request.server.provider != "bridge":
                text = _CREATES_AN_ACCOUNT.sub(r"create \1 if not exists ", text)
            text = without_definer(text)
        if self._alias and self._alias != database and self._alias in text:
            name = re.escape(self._alias)
            # Only where a table is meant: elsewhere the name may be that of a table, before a column.
            qualifier = re.compile(rf"(?s){STRING}|((?i:{_BEFORE_AN_OBJECT}))(?:{name}|`{name}`)\.")
            text = qualifier.sub(
                lambda found: f"{found[1]}{quoted(database)}." if found[1] else found[0], text
            )
        return text

    @cached_property
    def _alias(self) -> str | None:
        """What the scripts call the database: the first that they `USE`."""
        for script in self.scripts:
            # A suite that names its database knows the others by name too, unless this is a dump.
            if self.config.database and not re.search(r"(?m)^-- (MySQL|MariaDB) dump", script.text[:500]):
                continue
            if not re.search(r"(?i)\buse\b", script.text):
                continue
            for statement in split(script.text, script.name):
                found = statement.text[:3].lower() == "use" and _ABOUT_A_DATABASE.match(statement.code)
                if found and unquoted(found[2]) != "mysql":
                    return unquoted(found[2])
        return None
