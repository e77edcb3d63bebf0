"""Deals with what lies outside a database: roles, other databases, tablespaces, slots and server settings.

On a server that is one worker's alone, `ServerResetter` puts them back. That server is thrown away after the
run, so its shared catalogs are written directly. This gives a dropped role its old oid back, and needs no
command for each kind of row.

On a server that workers share, nothing can be put back while others run, so `SharedServerWatch` finds out who
made a change. It is this worker's if one of its statements names it, or if no other worker is there. Any
other change that outlasts all workers fails the run.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import psycopg
from psycopg.sql import SQL, Identifier

from seamkit.core.clock import poll
from seamkit.providers.inspection import log_mark, read_logs
from seamkit.services.postgres.activity import SampleSql, log_entries
from seamkit.services.postgres.admin import (
    TEMPLATE_PREFIX,
    THIS_DATABASE,
    Address,
    Admin,
    Connection,
    run_together,
    texts,
    value,
)
from seamkit.services.postgres.connections import LEASE_APPLICATION, Connections
from seamkit.services.postgres.reset.baseline import (
    content_fingerprint,
    join_fingerprints,
    writes_fingerprint,
)
from seamkit.spi import Server

Row = dict[str, Any]
#: The shared catalogs, each with its column that can name a database. Roles come first, because
#: privileges are read by name.
_CATALOGS = {
    "pg_authid": None,
    "pg_auth_members": None,
    "pg_db_role_setting": "setdatabase",
    "pg_shdescription": "objoid",
    "pg_replication_origin": None,
    "pg_subscription": "subdbid",
    "pg_shdepend": "objid",
    "pg_parameter_acl": None,
}
_WHERE = {"pg_shdepend": "dbid = 0"}
_DATABASE_COLUMNS = "datname, datdba, datistemplate, datallowconn, datconnlimit, datacl"
# A spare clone may be in the making.
_ONE_SNAPSHOT = "set transaction isolation level repeatable read"
_SYSTEM_FILE = "postgresql.auto.conf"
_SLOTS = "array(select array[slot_name, plugin, database]::text[] from pg_replication_slots order by 1)"
_TABLESPACES = """(
    select json_object_agg(spcname, array[pg_tablespace_location(oid), pg_get_userbyid(spcowner)::text])
    from pg_tablespace
)"""
#: The options of CREATE DATABASE that cannot be changed later, by their columns.
_LOCALE_OPTIONS = {"datcollate": "lc_collate", "datctype": "lc_ctype", "daticurules": "icu_rules"}
_PROVIDERS = {"i": "icu", "b": "builtin"}
#: The connection limit of a database whose drop was interrupted.
_HALF_DROPPED = -2


@dataclass
class ServerSnapshot:
    """The saved state of all that belongs to the whole server."""

    rows: dict[str, list[Row]]
    databases: list[Row]
    #: For each database's oid, the options that would create it again.
    options: dict[str, dict[str, str]]
    #: Each tablespace's folder and owner, by name.
    tablespaces: dict[str, list[str]]
    #: Each replication slot's name, and for a logical one its plugin and database.
    slots: list[list[str]]
    system_settings: bytes


class ServerResetter:
    """Reads and restores snapshots, without the databases whose names begin with `own_prefixes`."""

    #: The statements of a look, for a connection that has run `prepare_sql`.
    LOOK = ("execute server", "execute samples")

    def __init__(self, admin: Admin, own_prefixes: tuple[str, ...], sample_sql: SampleSql) -> None:
        self._admin = admin
        self._own_prefixes = own_prefixes
        self._catalogs = dict(_CATALOGS)
        if admin.connection.info.server_version < 150000:
            del self._catalogs["pg_parameter_acl"]
        fingerprint = join_fingerprints(
            *(writes_fingerprint(name, _WHERE.get(name, "true")) for name in self._catalogs),
            *map(writes_fingerprint, ("pg_database", "pg_tablespace")),
            f"pg_read_file('{_SYSTEM_FILE}')",
            "array(select slot_name from pg_get_replication_slots())",
        )
        self.prepare_sql = (
            f"prepare server as select {fingerprint}",
            f"""prepare samples as select datname, {sample_sql.for_database("d.oid")} from pg_database d
                where datname <> 'template0' and not datname ^@ any ({texts(self._own_prefixes)})""",
        )
        self._prepared_on: Connection | None = None
        self._fingerprint = ""
        self._snapshot: ServerSnapshot | None = None
        #: The sample of each database at the last `look`.
        self.last_samples: dict[str, str] = {}

    def samples(self) -> dict[str, str]:
        """A traffic sample of each database, by name."""
        return dict(self._execute("execute samples")[0])

    def look(self) -> ServerSnapshot:
        """Return the present state. Unless it has changed, this takes one quick round trip."""
        [(fingerprint,)], samples = self._execute(";".join(self.LOOK))
        self.last_samples = dict(samples)
        if self._snapshot is None or fingerprint != self._fingerprint:
            self._fingerprint, self._snapshot = fingerprint, self._read()
        return self._snapshot

    def is_at(self, wanted: ServerSnapshot | None) -> bool:
        """Whether the last `look` found this state."""
        return wanted is not None and self._snapshot == wanted

    def is_unchanged(self, answers: list[list[Any]]) -> bool:
        """Whether the results of `LOOK` on another connection show the state of the last `look`."""
        [(fingerprint,)], samples = answers
        self.last_samples = dict(samples)
        return bool(fingerprint == self._fingerprint)

    def has_changed(self) -> bool:
        """Whether the state has changed since the last `look`."""
        before = self._snapshot
        return self.look() != before

    def database_names(self) -> list[str]:
        """The databases that tests can use, as of the last `look`."""
        rows = self._snapshot.databases if self._snapshot else []
        usable = [row["datname"] for row in rows if row["datconnlimit"] != _HALF_DROPPED]
        return [name for name in usable if name != "template0"]

    @contextmanager
    def opened(self, name: str, snapshot: ServerSnapshot | None) -> Iterator[None]:
        """Let seamkit into a database, even if it allows no connections in `snapshot`."""
        databases = snapshot.databases if snapshot else []
        if not any(row["datname"] == name and not row["datallowconn"] for row in databases):
            yield
            return
        self.allow_connections(name, True)
        try:
            yield
        finally:
            self.allow_connections(name, False)

    def allow_connections(self, name: str, allowed: bool) -> None:
        """Open or close a database to connections, and change nothing else about it."""
        self._connection.execute(
            "update pg_database set datallowconn = %s where datname = %s", [allowed, name]
        )

    def restore(self, wanted: ServerSnapshot, removed: set[str], *, is_last: bool = False) -> bool:
        """Go back to `wanted`, and say whether anything differed. A dropped database comes back empty.

        `removed` gets the names of the new databases. A slot would record the reset of its database, so it is
        made only in the call that `is_last`.
        """
        now = self.look()
        if now == wanted:
            return False
        removed |= {row["datname"] for row in now.databases} - {row["datname"] for row in wanted.databases}
        self._drop_slots({slot[0] for slot in now.slots if slot not in wanted.slots})
        oids = self._match_databases(wanted, now.databases)
        known = {role["oid"] for role in wanted.rows["pg_authid"]}
        if new_roles := [role["oid"] for role in now.rows["pg_authid"] if role["oid"] not in known]:
            ending = "select pg_terminate_backend(pid) from pg_stat_activity where usesysid = any (%s::oid[])"
            self._connection.execute(ending, [new_roles])
        with self._connection.transaction():
            self._connection.execute(_ONE_SNAPSHOT)
            self._write_catalogs(wanted, oids)
        if now.system_settings != wanted.system_settings:
            self._write_system_settings(wanted.system_settings)
        self._match_tablespaces(wanted.tablespaces, now.tablespaces)
        if is_last:
            self._make_slots([slot for slot in wanted.slots if slot not in now.slots])
        restored = self.look()
        if is_last:
            vars(wanted).update(vars(restored))  # Databases that were made again have new oids.
        return True

    @property
    def _connection(self) -> Connection:
        return self._admin.connection

    def _execute(self, statements: str) -> list[list[Any]]:
        try:
            if self._prepared_on is self._connection:
                return run_together(self._connection, statements)
        except psycopg.OperationalError:
            pass  # The test has ended the connection.
        self._admin.revive()
        self._prepared_on = self._connection
        return run_together(self._connection, "deallocate all", *self.prepare_sql, statements)

    def _read(self) -> ServerSnapshot:
        with self._connection.transaction(force_rollback=True):
            self._connection.execute(_ONE_SNAPSHOT)
            databases, own = self._databases()
            [(tablespaces, slots, settings)] = self._connection.execute(
                f"select {_TABLESPACES}, {_SLOTS}, pg_read_binary_file('{_SYSTEM_FILE}')"
            )
            rows = {name: sorted(self._rows(name, own).values(), key=str) for name in self._catalogs}
            described = self._connection.execute(
                "select to_jsonb(d), pg_encoding_to_char(encoding) from pg_database d"
            )
            options = {
                row["oid"]: _create_options(row, encoding)
                for row, encoding in described
                if row["oid"] not in own
            }
        return ServerSnapshot(rows, databases, options, tablespaces, slots, settings)

    def _databases(self) -> tuple[list[Row], set[str]]:
        """The suite's databases, and the oids of seamkit's own."""
        query = f"select to_jsonb(d) from (select oid, {_DATABASE_COLUMNS} from pg_database order by 1) d"
        rows = [row for (row,) in self._connection.execute(query)]
        own = {row["oid"] for row in rows if row["datname"].startswith(self._own_prefixes)}
        return [row for row in rows if row["oid"] not in own], own

    def _rows(self, catalog: str, own: set[str]) -> dict[str, Row]:
        """The rows of a shared catalog, by `ctid`, without those about seamkit's own databases."""
        query = f"select ctid::text, to_jsonb(c) from {catalog} c where {_WHERE.get(catalog, 'true')}"
        column = self._catalogs[catalog]
        return {place: row for place, row in self._connection.execute(query) if row.get(column) not in own}

    def _match_databases(self, snapshot: ServerSnapshot, present: list[Row]) -> dict[str, str]:
        """Drop and create databases to match the snapshot. Maps each one's saved oid to its present one."""
        wanted = snapshot.databases
        wanted_oids = {row["oid"] for row in wanted}
        oids = {row["oid"]: row["oid"] for row in present if row["oid"] in wanted_oids}
        others = {row["datname"]: row["oid"] for row in present if row["oid"] not in oids}
        missing = [row for row in wanted if row["oid"] not in oids]
        # One that was made again under its old name stays: its own reset finds the difference.
        for row in missing:
            if row["datname"] in others:
                oids[row["oid"]] = others.pop(row["datname"])
        for name, oid in others.items():
            self._connection.execute("delete from pg_subscription where subdbid = %s::oid", [oid])
            self._admin.drop(name)
        for row in [row for row in missing if row["oid"] not in oids]:
            name = f"dropped_{row['oid']}"  # Its own may be taken by one that was renamed.
            options = SQL(" ").join(
                SQL("{} {}").format(SQL(option), text)
                for option, text in snapshot.options[row["oid"]].items()
            )
            self._connection.execute(
                SQL("create database {} template template0 {}").format(Identifier(name), options)
            )
            oids[row["oid"]] = value(self._connection, f"oid::text from pg_database where datname = '{name}'")
        return oids

    def _match_tablespaces(self, wanted: Mapping[str, list[str]], present: Mapping[str, list[str]]) -> None:
        # One that is still in use can go only after the reset of its database, and then frees its folder.
        for name in present.keys() - wanted.keys():
            with suppress(
                psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.DependentObjectsStillExist
            ):
                self._connection.execute(SQL("drop tablespace {}").format(Identifier(name)))
        for name in wanted.keys() - present.keys():
            folder, owner = wanted[name]
            with suppress(psycopg.errors.ObjectInUse):
                self._connection.execute("set allow_in_place_tablespaces = on")
                create = SQL("create tablespace {} owner {} location {}")
                location = folder if folder.startswith("/") else ""
                self._connection.execute(create.format(Identifier(name), Identifier(owner), location))

    def _drop_slots(self, names: set[str]) -> None:
        ending = (
            "select pg_terminate_backend(active_pid, 5000) from pg_replication_slots where slot_name = %s"
        )
        for name in names:
            self._connection.execute(ending, [name])
            with suppress(psycopg.errors.UndefinedObject):  # A temporary one went with its session.
                self._connection.execute("select pg_drop_replication_slot(%s)", [name])

    def _make_slots(self, slots: list[list[str]]) -> None:
        for name, plugin, database in slots:
            if plugin:
                with self._admin.address.at(database).connect() as inside:
                    inside.execute("set statement_timeout = '5s'")  # It waits for every open transaction.
                    inside.execute("select pg_create_logical_replication_slot(%s, %s)", [name, plugin])
            else:
                self._connection.execute("select pg_create_physical_replication_slot(%s)", [name])

    def _write_catalogs(self, wanted: ServerSnapshot, oids: Mapping[str, str]) -> None:
        databases, own = self._databases()
        for catalog, column in self._catalogs.items():
            rows = [
                row | {column: oids.get(row[column], row[column])} if column else row
                for row in wanted.rows[catalog]
            ]
            present = self._rows(catalog, own)
            if extra := [place for place, row in present.items() if row not in rows]:
                self._connection.execute(f"delete from {catalog} where ctid = any (%s::tid[])", [extra])
            if missing := [row for row in rows if row not in present.values()]:
                self._connection.execute(
                    f"insert into {catalog} select * from jsonb_populate_recordset(null::{catalog}, %s)",
                    [json.dumps(missing)],
                )
        for saved in wanted.databases:
            row = saved | {"oid": oids[saved["oid"]]}
            if row not in databases:
                self._connection.execute(
                    f"update pg_database set ({_DATABASE_COLUMNS}) = (select {_DATABASE_COLUMNS}"
                    " from jsonb_populate_record(null::pg_database, %s)) where oid = %s::oid",
                    [json.dumps(row), row["oid"]],
                )

    def _write_system_settings(self, content: bytes) -> None:
        loaded = value(self._connection, "pg_conf_load_time()")
        with self._connection.transaction(force_rollback=True):
            [(oid,)] = self._connection.execute("select lo_from_bytea(0, %s)", [content])
            self._connection.execute("select lo_export(%s::oid, %s)", [oid, _SYSTEM_FILE])
        self._connection.execute("select pg_reload_conf()")
        poll(lambda: value(self._connection, "pg_conf_load_time()") != loaded, timeout=5, interval=0.001)


def _create_options(database: Row, encoding: str) -> dict[str, str]:
    options = {option: database[column] for column, option in _LOCALE_OPTIONS.items() if database.get(column)}
    if provider := _PROVIDERS.get(database.get("datlocprovider", "")):
        options |= {
            "locale_provider": provider,
            f"{provider}_locale": database.get("datlocale") or database["daticulocale"],
        }
    elif "datlocprovider" in database:
        options["locale_provider"] = "libc"
    return options | {"encoding": encoding}


# To drop, rename or copy a database, the server locks it and then waits 5 s for its connections to leave.
_CLOSE_IDLE_LOOP = f"""
    do $$ begin loop
        perform pg_sleep(0.05);
        perform pg_terminate_backend(a.pid) from pg_locks l, pg_stat_get_activity(null) a
        where locktype = 'object' and classid = 'pg_database'::regclass and objid = datid
        and mode in ('ShareLock', 'AccessExclusiveLock') and datid <> {THIS_DATABASE}
        and state = 'idle' and (usesysid = user::regrole or application_name = '{LEASE_APPLICATION}');
        commit;
    end loop; end $$
"""


class IdleConnectionCloser:
    """Lets a suite drop, rename or copy any database of a dedicated server.

    A loop inside the server ends seamkit's idle connections to a database as soon as such a command waits.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._start()

    def keep_running(self) -> None:
        """Start the loop again if a test or a restart has ended it. This takes no round trip."""
        with suppress(psycopg.OperationalError):
            for _ in range(2):  # One read takes the server's last message, and the next finds the end.
                self._connection.pgconn.consume_input()
            if self._connection.pgconn.is_busy():
                return
        self._connection.close()
        self._start()

    def close(self) -> None:
        """Close its connection. The loop ends with the server."""
        self._connection.close()

    def _start(self) -> None:
        self._connection = self._address.connect()
        self._connection.pgconn.send_query(_CLOSE_IDLE_LOOP.encode())
        self._connection.pgconn.flush()


#: The kind and name of something outside the database, such as ("role", "acme").
Subject = tuple[str, str]
#: How each subject is defined. None where it does not exist.
Facts = Mapping[Subject, str | None]

_FACTS = """
    select 'role', rolname, concat(r,
        array(select roleid from pg_auth_members where member = r.oid
              and pg_get_userbyid(roleid) !~ '^seamkit_' order by 1),
        array(select setconfig::text from pg_db_role_setting where setrole = r.oid and setdatabase = 0))
    from {roles} r where rolname !~ '^seamkit_' and {everything}
    union all select 'database', datname, concat(row(datdba, datallowconn, datconnlimit, datacl),
        array(select row(setrole, setconfig) from pg_db_role_setting where setdatabase = d.oid
              and pg_get_userbyid(setrole) !~ '^seamkit_login_' order by 1))
    from pg_database d where datname !~ '^seamkit_' and ({everything} or pg_get_userbyid(datdba) = %(login)s)
    union all select 'setting', split_part(setting, '=', 1), string_agg(setting, ' ' order by setrole)
    from pg_db_role_setting, unnest(setconfig) setting
    where setdatabase = 0
    and (setrole = 0 or pg_get_userbyid(setrole) = %(login)s and %(login)s ^@ 'seamkit_') group by 2
    union all select 'tablespace', spcname, '' from pg_tablespace where {everything}
    union all select 'replication slot', slot_name, '' from pg_replication_slots
    where not temporary and {everything}
"""
_SYSTEM_FACTS = """
    union all select 'server setting', name, setting from pg_file_settings where sourcefile ~ 'auto.conf$'
"""
_TABLE_FACTS = """
    select 'table', oid::regclass || ' in the database ' || current_database(), {rows} from pg_class
    where oid >= 16384 and relkind in ('r', 'p', 'v', 'm', 'S') and relpersistence <> 't'
"""
_ROWS = """case relkind when 'r' then query_to_xml(
    format('select sum(hashtext(row(t.*)::text)) from %s t', oid::regclass), false, true, ''
)::text else '' end"""
_OTHER_WORKERS = """
    exists (select from pg_locks l join pg_stat_get_activity(null) a using (pid)
            where locktype = 'advisory' and application_name = 'seamkit' and pid <> pg_backend_pid())
"""
_TEMPLATES = f"array(select oid from pg_database where datname ^@ '{TEMPLATE_PREFIX}' order by 1)"
_CHANGES_THE_SERVER = re.compile(
    r"(?i)\b(create|alter|drop)\s+(role|user|group|database|tablespace|system)\b"
    r"|\b(grant|revoke)\b|_replication_slot"
)
#: Seconds for which a worker that has just closed may still be listed.
_EXIT_DELAY = 0.2


class SharedServerWatch:
    """Tracks what one worker changes on a shared server, outside its own database.

    `unreset` are the databases that migrations made and that no reset covers. Their rows are watched.
    """

    def __init__(
        self, admin: Admin, server: Server, database: str, connections: Connections, unreset: list[str]
    ) -> None:
        self._unreset = unreset
        self._admin = admin
        self._server = server
        self._database = database
        self._connections = connections
        address = admin.address
        #: Whether nobody but seamkit's workers can have changed what `_query` reads.
        self._is_private = address.managed or address.is_empty_bridge or address.restricted
        roles = "pg_authid" if admin.superuser else "pg_roles"
        self._query = _FACTS.format(roles=roles, everything=not address.restricted)
        self._query += _SYSTEM_FACTS if admin.superuser and not address.restricted else ""
        self._query += "union all" + _TABLE_FACTS.format(rows="''") if address.managed else ""
        #: SQL for a quick fingerprint, which changes whenever the facts do.
        self.fingerprint = self._fingerprint_sql()
        self._seen: str | None = None
        self._facts = self._read(admin.connection)
        self._templates = value(admin.connection, _TEMPLATES)
        #: What this worker has changed, and what some worker has, each as it was before.
        self._ours: dict[Subject, str | None] = {}
        self._unclear: dict[Subject, str | None] = {}
        #: This worker's changes that one of its statements named. Only these may be dropped.
        self._proven: set[Subject] = set()
        self._log_mark = log_mark(server)

    @property
    def own_databases(self) -> list[str]:
        """The databases that this worker's tests and fixtures have made, if seamkit started the server."""
        made = [
            subject for subject, before in self._ours.items() if before is None and subject in self._facts
        ]
        return [name for kind, name in made if kind == "database" and self._admin.address.managed]

    def look(self, fingerprint: str | None, *, is_active: bool) -> bool:
        """Read what has changed, and return whether this worker did any of it.

        `fingerprint` is the latest value of `self.fingerprint`, if known. `is_active` says that this worker's
        clients may have been at work.
        """
        # The fingerprint covers neither rows nor further databases.
        has_tables = self._unreset or any(kind == "table" for kind, _ in self._facts)
        if fingerprint and fingerprint == self._seen and not has_tables:
            return False
        self._admin.revive()
        before, self._facts, self._seen = self._facts, self._read(self._admin.connection), fingerprint
        changed = {subject for subject, _ in before.items() ^ self._facts.items()}
        has_changed = False
        statements = self._statements() if changed else []
        for subject in changed:
            author = self._author(subject, statements, is_active)
            if author == "us" or subject in self._ours:
                self._ours.setdefault(subject, before.get(subject))
                has_changed = True
            elif author == "unclear":
                self._unclear.setdefault(subject, before.get(subject))
        return has_changed

    def capture(self) -> Facts:
        """This worker's changes, which a wide fixture may keep for as long as it lives."""
        return {subject: self._facts.get(subject) for subject in self._ours}

    def restore(self, allowed: Facts) -> list[str]:
        """Describe this worker's changes beyond those `allowed`, and drop what it provably made."""
        left = []
        for subject, original in sorted(self._ours.items()):
            wanted, found = allowed.get(subject, original), self._facts.get(subject)
            if found != wanted:
                left.append(_describe(subject, wanted, found))
                if wanted is None and subject in self._proven and self._admin.address.managed:
                    self._drop(subject)
            if subject not in allowed or found != wanted:
                del self._ours[subject]
                self._proven.discard(subject)
        self._log_mark = log_mark(self._server)
        return left

    def left_by_anyone(self) -> list[str]:
        """After the last worker has closed, describe the changes that no worker could be blamed for."""
        if not self._unclear:
            return []
        with self._admin.address.connect() as connection:
            if not poll(lambda: not value(connection, _OTHER_WORKERS), timeout=_EXIT_DELAY, interval=0.01):
                return []
            if value(connection, _TEMPLATES) != self._templates:
                return []  # Another run's migrations may have made them.
            facts = self._read(connection)
        return [
            _describe(subject, before, facts.get(subject))
            for subject, before in sorted(self._unclear.items())
            if facts.get(subject) != before
        ]

    def _fingerprint_sql(self) -> str:
        admin = self._admin
        parts = [
            *map(writes_fingerprint, ("pg_auth_members", "pg_db_role_setting", "pg_tablespace")),
            writes_fingerprint("pg_database", "not datname ^@ 'seamkit_'"),
            "array(select slot_name from pg_get_replication_slots())",
        ]
        if admin.superuser:
            parts += [
                writes_fingerprint("pg_authid"),
                "pg_read_file('postgresql.auto.conf', 0, 65536, true)",
            ]
        else:
            parts.append(content_fingerprint("table pg_roles"))
        if admin.address.managed and admin.connection.info.server_version >= 150000:
            first_database = value(admin.connection, THIS_DATABASE)
            parts.append(f"pg_stat_get_db_tuples_inserted({first_database})")
        return f"md5({join_fingerprints(*parts)})"

    def _read(self, connection: Connection) -> dict[Subject, str]:
        found = connection.execute(self._query, {"login": self._admin.address.user}).fetchall()
        with_tables = {connection.info.dbname for kind, _, _ in found if kind == "table"}
        for database in with_tables.union(self._unreset):
            # Tables that cannot be read count as changed.
            with suppress(psycopg.Error), self._admin.address.at(database).connect() as inside:
                inside.execute("set lock_timeout = '2s'")
                found += inside.execute(_TABLE_FACTS.format(rows=_ROWS))
        return {(kind, name): definition for kind, name, definition in found}

    def _statements(self) -> list[tuple[str, str]]:
        """The statements since the last reset that could have changed the server, with their databases."""
        log = read_logs(self._server, since=self._log_mark, redacted=False)
        logged = [(entry.database, entry.text) for entry in log_entries(log) if entry.is_statement]
        own = [(self._database, text) for text, _ in self._connections.trace]
        return [(database, text) for database, text in logged + own if _CHANGES_THE_SERVER.search(text)]

    def _author(
        self, subject: Subject, statements: list[tuple[str, str]], is_active: bool
    ) -> Literal["us", "other", "unclear"]:
        """Decide which worker changed `subject`."""
        name = re.compile(rf"(?i)(?<![\w$]){re.escape(subject[1])}(?![\w$])")
        senders = {database for database, text in statements if name.search(text)}
        if senders == {self._database}:
            self._proven.add(subject)
            return "us"
        is_another_workers = self._database not in senders and any(
            database.startswith("seamkit_") for database in senders
        )
        if is_another_workers or not (self._is_private and is_active):
            return "other"
        return "unclear" if value(self._admin.connection, _OTHER_WORKERS) else "us"

    def _drop(self, subject: Subject) -> None:
        kind, name = subject
        with suppress(psycopg.Error):  # The test fails all the same.
            if kind == "database":
                self._admin.drop(name)
            elif kind == "role":
                self._admin.connection.execute(SQL("drop role {}").format(Identifier(name)))
            else:
                return
            del self._facts[subject]


def _describe(subject: Subject, before: str | None, now: str | None) -> str:
    kind, name = subject
    if before is None:
        return f"the {kind} {name} was made"
    return f"the {kind} {name} was {'dropped' if now is None else 'changed'}"
