"""Tracks and restores what a server holds outside a lease's databases, such as accounts and settings.

The state is read as items, such as one account or one setting. A group of items is read again only when the
server's counters show a kind of statement that could change it.

A lease undoes only its own changes. On a dedicated server that is every change. On a shared one a change is
the lease's if its clients sent such a statement, the server's history does not show another worker behind it,
and no other lease has claimed it with a named lock.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any, TypeVar

import pymysql
from pymysql.constants import ER

from seamkit.services.mysql import OWN_USER, SYSTEM_DATABASES, catalog
from seamkit.services.mysql.activity import INDIRECT, WRITING, Counts, kinds_sent_between, server_counts
from seamkit.services.mysql.admin import Admin, quoted, setting_literal
from seamkit.services.mysql.catalog import COPY_PREFIX
from seamkit.services.mysql.ownership import own_login, worker_account
from seamkit.spi import Server

#: A kind of item and its name, such as ("setting", "sql_mode").
Key = tuple[str, str]
Items = dict[Key, Any]
Name = TypeVar("Name", Key, str)
CONTENT = "content of the database"
PREPARED = "prepared transaction"

_SETTINGS = r"""
    select 'setting' kind, variable_name name, variable_value value from performance_schema.global_variables
    where variable_name not like 'gtid\_%'
    union all select 'persisted setting', variable_name, variable_value
    from performance_schema.persisted_variables
"""
_INSTRUMENTS = """
    select 'consumer' kind, name, concat(enabled) value from performance_schema.setup_consumers
    union all select 'instrument', name, concat_ws(' ', enabled, timed)
    from performance_schema.setup_instruments
"""
_ZONES = r"""
    select 'table', concat('mysql.', table_name), update_time from information_schema.tables
    where table_schema = 'mysql' and table_name like 'time\_zone%' and update_time is not null
    union all select 'table', 'mysql.time_zone_name as a whole', 1 where exists (table mysql.time_zone_name)
"""
_EXTENSIONS = """
    select 'plugin', name, 1 from mysql.plugin
    union all select 'component', convert(component_urn using utf8mb3), 1 from mysql.component
    union all select 'function', convert(name using utf8mb3), 1 from mysql.func
    union all select 'server', convert(server_name using utf8mb3), 1 from mysql.servers
"""
_TABLESPACES = """
    select 'tablespace', name, 1 from information_schema.innodb_tablespaces where space_type = 'General'
"""
_RESOURCE_GROUPS = "select 'resource group', resource_group_name, 1 from information_schema.resource_groups"
_REFERENCE_SYSTEMS = """
    select 'spatial reference system', concat(srs_id), 1 from information_schema.st_spatial_reference_systems
    where not organization <=> 'EPSG'
"""
_SYSTEM_OBJECTS = f"""
    select if(table_type = 'VIEW', 'view', 'table'), table_schema, table_name from information_schema.tables
    where table_schema in ('mysql', 'sys') and table_name not like '{COPY_PREFIX}%'
    union all select lower(routine_type), routine_schema, routine_name from information_schema.routines
    where routine_schema in ('mysql', 'sys')
"""
# No test can reach the root of the socket file, and each start gives it its password anew.
_ACCOUNTS = """
    select user, host from mysql.user where user not like 'mysql.%' and (user, host) <> ('root', 'localhost')
"""
_STATEMENTS = "select thread_id, timer_start, event_name, current_schema, sql_text from performance_schema"
_LATEST_AUTHOR = f"""
    select processlist_user, current_schema from (
        {_STATEMENTS}.events_statements_history_long union all {_STATEMENTS}.events_statements_current
    ) statements left join performance_schema.threads using (thread_id)
    where event_name rlike %s and (instr(lower(sql_text), lower(%s)) or current_schema = %s)
    and (event_name <> 'statement/sql/set_option' or sql_text rlike '(?i)global|persist')
    order by timer_start desc limit 1
"""
_OTHER_LEASES = r"""
    select 1 from performance_schema.metadata_locks where object_type = 'USER LEVEL LOCK'
    and object_name like 'seamkit\_%' and owner_thread_id <> ps_current_thread_id()
"""
_OTHER_CLIENTS = (
    "select id from information_schema.processlist where id <> connection_id() and command <> 'Daemon'"
)
_COPIES = f"select 1 from information_schema.tables where table_name like '{COPY_PREFIX}%'"
# Dropping a routine revokes the rights on it.
_CHANGES_ACCOUNTS = (
    "(create|alter|drop|rename)_(user|role|procedure|function)|grant|revoke|set_password|flush"
)
_SETUP = "performance_schema.setup"
_SETTING_KINDS = ("setting", "persisted setting", "consumer", "instrument")


class ServerState:
    """The items of a server, and the changes that one lease has made to them.

    `database` is the lease's on a shared server, and empty where the lease has the whole server. `may_watch`
    is for servers that seamkit started. Without it, only prepared transactions are read.
    """

    def __init__(self, admin: Admin, database: str, *, may_watch: bool) -> None:
        self._admin = admin
        self._database = database
        self._may_watch = may_watch
        #: Each reader, with the kinds of statement that can change what it reads.
        self._readers: list[tuple[str, Callable[[], Items]]] = [("xa_", self._prepared)]
        if may_watch:
            self._readers += [
                ("set_option|reset", lambda: self._read_if_changed(_SETTINGS)),
                ("update", lambda: self._read_if_changed(_INSTRUMENTS)),
                ("insert|update|delete|replace|load|truncate", lambda: self._read_items(_ZONES)),
                ("(create|drop)_db", self._databases),
                (_CHANGES_ACCOUNTS, self._accounts),
                ("(un)?install|(create|drop)_(udf|function|server)", lambda: self._read_items(_EXTENSIONS)),
                ("alter_tablespace", lambda: self._read_items(_TABLESPACES)),
                ("(create|drop)_resource", lambda: self._read_items(_RESOURCE_GROUPS)),
                ("(create|drop)_spatial", lambda: self._read_items(_REFERENCE_SYSTEMS)),
                ("(create|drop|rename)_(table|view|procedure|function|spfunction)", self._system_objects),
                (WRITING, self._contents),
            ]
        self._cached: dict[str, tuple[object, Items]] = {}
        #: Databases of a shared server that no lease resets, such as those that a migration made.
        self._watched = {name for _, name in self._databases()} if may_watch and database else set()
        self._counts = server_counts(admin)
        self._groups = [read() for _, read in self._readers]
        #: For each item that the lease has changed, what it was before. None where it was not there.
        self._original: Items = {}
        #: Changes that may or may not be the lease's. They are reported, and not undone.
        self._unattributed: list[Key] = []

    @property
    def items(self) -> Items:
        """Every item with its value, as last read."""
        return {key: value for group in self._groups for key, value in group.items()}

    def databases(self) -> list[str]:
        """The databases that the lease has made, or all of them where it has the whole server.

        On a shared server this leaves out the lease's own `database_family`.
        """
        return [
            name
            for kind, name in self.items
            if kind == "database" and (not self._database or self._original.get((kind, name), 1) is None)
        ]

    def watch(self, database: str) -> None:
        """Notice writes to a database of a shared server that the lease's clients use."""
        if self._database and ("database", database) in self.items and database not in self.databases():
            self._watched.add(database)

    def observe(self, counts: Counts, sent: Counts | None) -> bool:
        """Read the items that may have changed, and return whether the lease's clients changed any.

        `counts` are the server's present counts, and `sent` is what those clients sent since the last call.
        """
        kinds = kinds_sent_between(self._counts, counts) if self._counts else None
        has_changed = False
        for position, (causes, read) in enumerate(self._readers):
            if kinds is not None and not any(re.match(causes, kind) for kind in kinds):
                continue
            before, now = self._groups[position], read()
            self._groups[position] = now
            for key in differences(before, now):
                if key not in self._original and self._is_own_change(key, before, now, causes, sent):
                    self._original[key] = before.get(key)
                has_changed |= key in self._original
        self._counts = counts
        return has_changed

    def forget_counts(self) -> None:
        """Make the next `observe` read everything, since a restart clears the counters."""
        self._counts = {}

    def changes(self) -> Items:
        """The present value of each item that the lease has changed, for a checkpoint."""
        items = self.items
        return {key: items.get(key) for key in self._original}

    def restore_settings(self, saved: Items) -> list[str]:
        """Restore the settings and roll back new prepared transactions. Return a line for each rollback.

        This comes before the databases are restored, because either could block a write.
        """
        ended = []
        # Sorted, because setting a character set also sets its collation.
        for (kind, name), wanted in sorted(self._to_restore(saved).items()):
            with suppress(pymysql.Error):  # `finish` names it.
                if kind in _SETTING_KINDS:
                    self._put_setting(kind, name, wanted)
                elif kind == PREPARED and wanted is None:
                    self._admin.rows(f"xa rollback {name}")
                    ended.append(f"the prepared transaction {name}")
        return ended

    def restore_accounts_and_extras(self, saved: Items, spared: set[Key]) -> bool:
        """Restore the accounts, and drop new plugins and the like. Return whether any account differed."""
        wrong = {key: wanted for key, wanted in self._to_restore(saved).items() if key not in spared}
        for (kind, name), wanted in wrong.items():
            if wanted is None and kind not in (*_SETTING_KINDS, "account", "database", PREPARED):
                with suppress(pymysql.Error):  # `finish` names it.
                    self._admin.rows(self._removal(kind, name))
        names = [name for kind, name in wrong if kind == "account"]
        if not names:
            return False
        # Dropping a role takes it from the accounts that have it, so those are made again too.
        accounts = {
            name: statements
            for (kind, name), statements in (self.items | wrong).items()
            if kind == "account"
            and (name in names or any(role in line for role in names for line in statements))
        }
        for name in accounts:
            self._admin.rows(f"drop user if exists {name}")
        make_accounts(self._admin, {name: statements for name, statements in accounts.items() if statements})
        return True

    def finish(self, saved: Items, counts: Counts) -> list[str]:
        """End a reset: name the items that still differ, and accept their values from now on."""
        if self._original:
            self.observe(counts, {})
        self._counts = counts
        items = self.items
        left = [*self._to_restore(saved), *self._unattributed]
        self._unattributed = []
        for key in list(self._original):
            if key in saved:
                saved[key] = items.get(key)
            else:
                del self._original[key]
                if self._database:
                    self._admin.release(_lock_name(key))
        return [f"the {kind} {name}" for kind, name in left]

    def changed_settings(self, saved: Items) -> dict[str, str]:
        """The global settings that are about to be put back, with the values that they have now."""
        items = self.items
        return {
            name: items[kind, name]
            for kind, name in self._to_restore(saved)
            if kind == "setting" and (kind, name) in items
        }

    def is_alone(self) -> bool:
        """Whether no other lease uses the server."""
        return not self._database or (self._may_watch and not self._admin.rows(_OTHER_LEASES))

    def _to_restore(self, saved: Items) -> Items:
        """The wanted value of each item that differs from `saved`. None means that it must go."""
        items = self.items
        wanted = {key: saved.get(key, original) for key, original in self._original.items()}
        return {key: value for key, value in wanted.items() if items.get(key) != value}

    def _is_own_change(self, key: Key, before: Items, now: Items, causes: str, sent: Counts | None) -> bool:
        """Whether this lease changed the item. If so, claim it, so that no other lease undoes it too."""
        kind, name = key
        if kind == "table" and name.startswith("mysql.time_zone") and key not in now and " " not in name:
            return False  # The server forgets when a table was written.
        if not self._database:
            return True
        if sent is None and not self._may_watch:
            return False
        if sent is not None and not any(re.match(f"{causes}|{INDIRECT}", statement) for statement in sent):
            return False
        if kind == CONTENT and (key not in before or key not in now or self._is_claimed(("database", name))):
            return False
        if kind == PREPARED:
            is_own = key in now and self._is_own_prepared(key, len(now.keys() - before.keys()), sent or {})
        else:
            is_own = self.is_alone() or not self._is_other_workers_change(kind, name, causes)
        return is_own and self._admin.try_to_hold(_lock_name(key))

    def _is_own_prepared(self, key: Key, new: int, sent: Counts) -> bool:
        """A prepared transaction names neither its database nor its account, so counts must tell."""
        unfinished = sent.get("xa_prepare", 0) - sent.get("xa_commit", 0) - sent.get("xa_rollback", 0)
        if unfinished == new or self.is_alone():
            return True
        if unfinished <= 0:
            return False
        if self._may_watch:
            text = bytes.fromhex(key[1].split("'")[1]).decode(errors="replace")
            return not self._is_other_workers_change(PREPARED, text, "xa_prepare")
        self._unattributed.append(key)
        return False

    def _is_other_workers_change(self, kind: str, name: str, causes: str) -> bool:
        """Whether the latest statement in the server's history that names the item was another worker's."""
        word = name.split("`")[1] if kind == "account" else name.rpartition(".")[2].strip("`")
        pattern = f"^statement/sql/({causes})"
        authors = self._admin.rows(_LATEST_AUTHOR, pattern, word, name if kind == CONTENT else "")
        user, database = authors[0] if authors else ("", "")
        if user and user != OWN_USER and user.startswith("seamkit_"):
            return bool(user != worker_account(self._database))
        return bool(database and database.startswith("seamkit_") and not database.startswith(self._database))

    def _is_claimed(self, key: Key) -> bool:
        return self._admin.column("select is_free_lock(%s)", _lock_name(key)) != [1]

    def _put_setting(self, kind: str, name: str, value: str | None) -> None:
        admin = self._admin
        if kind == "persisted setting" and value is None:
            admin.rows(f"reset persist if exists {quoted(name)}")
        elif value is None:
            return  # It came with a plugin, and goes with it.
        elif kind == "consumer":
            admin.rows(f"update {_SETUP}_consumers set enabled = %s where name = %s", value, name)
        elif kind == "instrument":
            enabled, _, timed = value.partition(" ")
            update = f"update {_SETUP}_instruments set enabled = %s, timed = %s where name = %s"
            admin.rows(update, enabled, timed or None, name)
        else:
            assignment = f"set {'global' if kind == 'setting' else 'persist_only'} {name} ="
            try:
                admin.rows(f"{assignment} {setting_literal(value)}")
            except pymysql.Error:  # NULL is shown as an empty text.
                admin.rows(f"{assignment} default")

    def _removal(self, kind: str, name: str) -> str:
        if kind in ("plugin", "component"):
            return f"uninstall {kind} {quoted(name) if kind == 'plugin' else repr(name)}"
        return f"drop {kind} {name if name.isdigit() or name.startswith('`') else quoted(name)}"

    def _read_items(self, query: str) -> Items:
        return {(kind, name): value for kind, name, value in self._admin.rows(query)}

    def _read_if_changed(self, query: str) -> Items:
        """Read a long list of items, but fetch it only if its checksum has changed."""
        digest = self._admin.rows(f"select sum(crc32(concat(kind, name, value))) from ({query}) items")
        if self._cached.get(query, (None,))[0] != digest:
            self._cached[query] = digest, self._read_items(query)
        return self._cached[query][1]

    def _prepared(self) -> Items:
        try:
            found = self._admin.rows("xa recover convert xid")
        except pymysql.Error as error:
            if error.args[0] not in (ER.SPECIFIC_ACCESS_DENIED_ERROR, ER.XAER_RMERR):
                raise
            return {}
        return {
            (PREPARED, f"x'{xid[2 : 2 + 2 * length]}', x'{xid[2 + 2 * length :]}', {form}"): 1
            for form, length, _, xid in found
        }

    def _databases(self) -> Items:
        own_pattern = "seamkit_" if self._database else r"seamkit_.*__(kept\d+|mark)$"
        names = self._admin.column("show databases")
        return {
            ("database", name): 1
            for name in names
            if name not in SYSTEM_DATABASES and not re.match(own_pattern, name)
        }

    def _accounts(self) -> Items:
        own = f"`{worker_account(self._database)}`"
        return {
            ("account", name): statements
            for name, statements in read_accounts(self._admin).items()
            if not (self._database and name.startswith("`seamkit_")) or name.startswith(own)
        }

    def _system_objects(self) -> Items:
        return {
            (kind, quoted(database, name)): 1 for kind, database, name in self._admin.rows(_SYSTEM_OBJECTS)
        }

    def _contents(self) -> Items:
        found: Items = {}
        for name in self._watched:
            with suppress(pymysql.OperationalError, pymysql.ProgrammingError):  # It is gone, or changing.
                self._admin.use(name)
                definitions = catalog.definitions(self._admin)
                layouts = catalog.layouts(self._admin, definitions)
                found[CONTENT, name] = definitions, catalog.digests(self._admin, layouts)
        if self._watched:
            with suppress(pymysql.OperationalError):  # The test dropped it.
                self._admin.use(self._database)
        return found


def prepare_reuse(server: Server) -> Callable[[], bool] | None:
    """Note the items of a new server. The function that this returns drops every database and compares."""

    def make_new() -> bool:
        with closing(Admin(own_login(server))) as admin:
            for connection in admin.column(_OTHER_CLIENTS):
                admin.kill(connection)
            admin.rows("set foreign_key_checks = 0, lock_wait_timeout = 5, innodb_lock_wait_timeout = 5")
            for name in set(admin.column("show databases")).difference(SYSTEM_DATABASES):
                admin.rows(f"drop database {quoted(name)}")
            return not admin.rows(_COPIES) and ServerState(admin, "", may_watch=True).items == new

    with closing(Admin(own_login(server))) as admin:
        new = ServerState(admin, "", may_watch=True).items
    # An image that comes with a database would lose it.
    return None if any(kind == "database" for kind, _ in new) else make_new


def differences(before: Mapping[Name, Any], now: Mapping[Name, Any]) -> list[Name]:
    """The items that are new, gone or changed."""
    if before is now:
        return []
    return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))


def read_accounts(admin: Admin) -> dict[str, list[str]]:
    """For each account, the statements that make it and grant to it."""
    admin.rows("set print_identified_with_as_hex = 1")
    found = {}
    for user, host in admin.rows(_ACCOUNTS):
        name = f"{quoted(user)}@{quoted(host)}"
        with suppress(pymysql.OperationalError):  # Another worker has just dropped it.
            found[name] = admin.column(f"show create user {name}") + admin.column(f"show grants for {name}")
    return found


def make_accounts(admin: Admin, accounts: Mapping[str, list[str]]) -> None:
    """All are created before any is granted to, since one may be the role of another."""
    for create, *_ in sorted(accounts.values(), key=lambda statements: " DEFAULT ROLE " in statements[0]):
        admin.rows(create.replace("CREATE USER ", "CREATE USER IF NOT EXISTS ", 1))
    for _, *grants in accounts.values():
        for grant in grants:
            admin.rows(grant)


def _lock_name(key: Key) -> str:
    return "seamkit:" + hashlib.sha256(repr(key).encode()).hexdigest()[:40]
