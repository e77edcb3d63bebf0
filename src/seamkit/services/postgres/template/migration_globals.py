"""Looks after the roles and databases that migrations touch, which belong to the whole server.

Those that migrations make outlast their template, so they are marked with a comment and removed before a
rebuild. Those that a bridged server had before are the user's, and `BridgeGuard` protects them.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg.sql import SQL, Identifier

from seamkit.services.postgres.admin import Admin, Connection
from seamkit.services.postgres.template.sqlscript import Statement, Subject, subjects
from seamkit.sql.steps import ScriptError

_MARK = '{"seamkit_made_by_migration": 1}'
_ALL = r"""
    select 'role', rolname, shobj_description(oid, 'pg_authid') from pg_roles
    where rolname !~ '^(pg_|seamkit_login_)'
    union all select 'database', datname, shobj_description(oid, 'pg_database') from pg_database
    where datname !~ '^seamkit_'
"""
_USED_BY_OTHERS = """
    select rolname from pg_shdepend join pg_roles r on r.oid = refobjid
    join pg_database d on d.oid = case dbid when 0 then objid else dbid end where datname !~ '^seamkit_'
"""

#: "role" or "database", and the name.
Global = tuple[str, str]


def present(admin: Admin) -> set[Global]:
    """The server's roles and databases, but for Postgres's built-in roles and seamkit's databases."""
    return {(kind, name) for kind, name, _ in admin.connection.execute(_ALL)}


def marked(admin: Admin) -> set[Global]:
    """The roles and databases that migrations made, less any role that a bridge's user has come to use."""
    found = {(kind, name) for kind, name, mark in admin.connection.execute(_ALL) if mark == _MARK}
    if not admin.address.managed:
        found -= {("role", name) for (name,) in admin.connection.execute(_USED_BY_OTHERS)}
    return found


@contextmanager
def marking(admin: Admin, sql: str, *, over_comments: bool) -> Iterator[None]:
    """Mark the roles and databases that are made inside the block, also by a migration that fails.

    Others use a bridged server too, so there only roles that `sql` names are marked.
    """
    known = marked(admin)
    before = present(admin) - known
    try:
        yield
    finally:
        with suppress(psycopg.Error):
            for kind, name, comment in admin.connection.execute(_ALL).fetchall():
                if (kind, name) in before or (comment and not over_comments):
                    continue
                if admin.address.managed or (kind == "role" and name.lower() in sql.lower()):
                    admin.connection.execute(
                        SQL("comment on {} {} is {}").format(SQL(kind), Identifier(name), _MARK)
                    )


def remove(admin: Admin, made: set[Global]) -> None:
    """Drop them, only on a server that seamkit started. Roles stay while a kept database needs one."""
    for kind, name in made:
        if kind == "database":
            admin.drop(name)
    if roles := [Identifier(name) for kind, name in made if kind == "role"]:
        with suppress(psycopg.errors.DependentObjectsStillExist):
            admin.connection.execute(SQL("drop owned by {0}; drop role {0}").format(SQL(", ").join(roles)))


_OBJECTS = """
    select 'database', datname, oid from pg_database
    union all select 'role', rolname, oid from pg_roles
    union all select 'tablespace', spcname, oid from pg_tablespace
"""
_STATE = """
    with theirs as (select unnest(%s::oid[]) as oid union select 0)
    select 'the role ' || rolname, row(rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin,
        rolreplication, rolconnlimit, rolbypassrls, extract(epoch from rolvaliduntil))::text
    from pg_roles natural join theirs
    union all select 'the database ' || datname,
        row(datdba, datistemplate, datallowconn, datconnlimit, dattablespace, datacl)::text
    from pg_database natural join theirs
    union all select 'the tablespace ' || spcname, row(spcowner, spcacl, spcoptions)::text
    from pg_tablespace natural join theirs
    union all select 'the settings of ' || coalesce(datname, rolname, 'every role'), setconfig::text
    from pg_db_role_setting left join pg_database d on d.oid = setdatabase
    left join pg_roles r on r.oid = setrole
    where setdatabase in (table theirs) and setrole in (table theirs)
    union all select 'the members of ' || roleid::regrole, row(member, admin_option)::text
    from pg_auth_members where roleid in (table theirs) and member in (table theirs)
    union all select 'a comment', row(objoid, description)::text from pg_shdescription
    where objoid in (table theirs)
"""
_PASSWORDS = "select 'the password of ' || rolname, rolpassword from pg_authid where oid = any(%s::oid[])"
_CANNOT_BE_UNDONE = re.compile(
    r"(?i)\b(pg_terminate_backend|pg_drop_replication_slot|pg_replication_slot_advance)\s*\("
)
_CHANGES_THE_SERVER = re.compile(
    r"(?i)\b(alter|drop|reassign)\s+(role|user|group|database|tablespace|owned)\b"
)
_COMMIT = re.compile(r"(?i)\bcommit\b")
_ROLE_KEYWORDS = ("current_user", "session_user", "current_role", "all")


class BridgeGuard:
    """Keeps SQL steps from changing the databases, roles and settings that a bridged server had before.

    Plain statements are refused before anything runs. What a DO block or a function does shows only as it
    runs, so its transaction is compared with the server's earlier state before it may commit.
    `own_roles` were made by earlier migrations, and may be changed.
    """

    def __init__(self, admin: Connection, own_roles: Collection[str]) -> None:
        self._admin = admin
        self._existing = {
            (kind, name): oid
            for kind, name, oid in admin.execute(_OBJECTS)
            if not (kind == "role" and name in own_roles)
        }
        # Other runs change seamkit's databases and its restricted login all the time.
        self._watched = [oid for (_, name), oid in self._existing.items() if not name.startswith("seamkit_")]
        self._state: set[tuple[str, str]] = set()
        self._passwords: set[tuple[str, str]] = set()

    def check_statement(self, statement: Statement, where: str, template_names: Collection[str]) -> None:
        """Refuse a statement by its text. `template_names` stand for the database that is being built."""
        verb = statement.words.partition(" ")[0]
        if verb in ("select", "do", "with") and (call := _CANNOT_BE_UNDONE.search(statement.text)):
            raise _refusal(where, f"other clients, through {call[1]}")
        defines = re.match(r"create (or replace )?procedure\b", statement.words)
        commits = (verb == "do" and statement.commits_inside) or (defines and _COMMIT.search(statement.text))
        if commits and _CHANGES_THE_SERVER.search(statement.text):
            raise _refusal(where, "roles or databases, in a block that commits by itself")
        found = subjects(statement) if verb != "create" else []
        if any(statement.text.startswith("&", subject.name.end) for subject in found):
            raise _refusal(where, "something whose name is written with escapes")
        existing = [subject for subject in found if self._existed_before(subject, template_names)]
        if existing and existing[0].kind == "member":
            # A grant is refused only where both of its sides name one of the user's roles.
            middle = re.search(r"(?i)\s(to|from)\s", statement.text)
            if middle and len({subject.name.start < middle.end() for subject in existing}) == 1:
                return
        if existing:
            kind = existing[0].kind.replace("member", "role")
            raise _refusal(where, f"the {kind} {existing[0].name.value}")

    def note_state(self) -> None:
        """Note the server's state, as a script begins."""
        self._state, self._passwords = self._read(self._admin)

    def check_transaction(self, connection: Connection, where: str) -> None:
        """Refuse if the connection's open transaction has changed anything that was there before."""
        state, passwords = self._read(connection)
        if changed := (state ^ self._state) | (passwords - self._passwords if self._passwords else set()):
            connection.rollback()
            raise _refusal(where, min(changed)[0])

    def _read(self, connection: Connection) -> tuple[set[tuple[str, str]], set[tuple[str, str]]]:
        [(readable,)] = connection.execute("select has_table_privilege('pg_catalog.pg_authid', 'select')")
        passwords = set(connection.execute(_PASSWORDS, [self._watched])) if readable else set()
        return set(connection.execute(_STATE, [self._watched])), passwords

    def _existed_before(self, subject: Subject, template_names: Collection[str]) -> bool:
        kind, name = subject.kind.replace("member", "role"), subject.name
        if kind == "database" and name.value in template_names:
            return False
        is_keyword = kind == "role" and not name.quoted and name.value in _ROLE_KEYWORDS
        return kind == "parameter" or is_keyword or (kind, name.value) in self._existing


def _refusal(where: str, what: str) -> ScriptError:
    return ScriptError(
        where,
        f"This would change {what}, on a bridged server that is not seamkit's. The change was not made.",
        "Take the statement out of the tests' migrations, or let seamkit start a server of its own.",
        code="INTEGRATION.POSTGRES.MIGRATION_UNSAFE",
    )
