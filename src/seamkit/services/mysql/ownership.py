"""Marks seamkit's databases, makes the accounts that tests get, and protects a bridged server's own data.

- seamkit drops only marked databases. MySQL has no comment on a database, and a table would show among the
  tests' own. So the mark is a table's comment in a second database, `<name>__mark`, which is made first and
  dropped last.
- A database is reaped only if its name begins with its dead owner's and its named lock is free, or if it is
  an expired template or kept copy.
- On a shared server each worker has its own account, by which the server counts its statements apart.
- On a bridged server that account has rights on the worker's databases alone. SQL migrations keep the
  bridge's login, so `BridgeGuard` reads them before they run.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import pymysql
from pymysql.constants import CR, ER

from seamkit.core.clock import wall_time
from seamkit.core.errors import ConfigError
from seamkit.core.redaction import register_secret
from seamkit.services.mysql import OWN_USER, SYSTEM_DATABASES, MySQLConfig
from seamkit.services.mysql.admin import Address, Admin, message, quoted
from seamkit.services.mysql.sqlscript import STRING, Statement
from seamkit.spi import Owner, Server
from seamkit.spi.owner import Resource, reap_abandoned
from seamkit.spi.service import Diagnosis, trouble
from seamkit.sql.steps import ScriptError

TEMPLATE_PREFIX = "seamkit_template_"
MARK_TABLE = "seamkit_mark"
_MARK_SUFFIX = "__mark"
_DAY = 24 * 3600
_MOST_TEMPLATES = 20
_MARKS = rf"""
    select table_schema, table_comment from information_schema.tables
    where table_name = '{MARK_TABLE}' and table_schema like 'seamkit\_%' order by 1
"""

_PERMISSION_DENIED = "INTEGRATION.MYSQL.PERMISSION_DENIED"
_GRANT_DATABASES = r"Run GRANT ALL ON `seamkit\_%`.* TO the account, or name another one in the server's URL."
_GRANT_ACCOUNTS = (
    r"Give the account CREATE USER ON *.* and GRANT OPTION ON `seamkit\_%`.*, or let seamkit start a server."
    " If tests may have this login, give the service trust_bridge = true."
)
_DESTRUCTIVE = {"ALL PRIVILEGES", "DROP", "DELETE", "UPDATE", "ALTER", "ALTER ROUTINE"}
_FILLED_DATABASES = """
    select table_schema from information_schema.tables
    union select routine_schema from information_schema.routines
"""
_OTHER_ACCOUNTS = r"""
    select user from mysql.user where user not like 'mysql.%' and user not like 'seamkit\_%'
    and user not in ('root', substring_index(current_user(), '@', 1))
"""

NAME = r"`(?:[^`]|``)+`|[\w$]+"
_SERVER_WIDE = re.compile(
    r"""(?isx)(?:^|[;'"]|\b(?:begin|then|else|do)\s)\s*(
        (?:alter|drop|rename)\s+(?:user|role|server|instance|(?:undo\s+)?tablespace|resource\s+group)
      | set\s+(?:password|default\s+role)
      | set\s(?:[^;'"]|'[^']*'|"[^"]*")*?(?<![\w.@])(?:@@)?(?:global|persist|persist_only)(?=[\s.]+\w+\s*:?=)
      | (?:grant|revoke)(?=\s[^;]*\b(?:to|from)\b)
      | (?:un)?install\s+(?:plugin|component) | (?:reset|purge)\s+(?:master|binary|replica|slave|persist)
      | change\s+(?:master|replication) | (?:start|stop)\s+(?:replica|slave)
      | kill(?=\s) | (?:shutdown|restart)$
    )\b"""
)
_DATABASE = re.compile(rf"(?i)(?:\buse|\b(?:drop|alter)\s+(?:database|schema))\s+(?:if\s+exists\s+)?({NAME})")
_QUALIFIED = re.compile(
    rf"(?i)(\b(?:table|exists|view|trigger|procedure|function|event|to)\s+)?({NAME})\s*\.\s*({NAME})"
)
_MAY_BE_PREPARED = re.compile(r"(?i)(set|prepare|select)\b|create\b.*\b(procedure|event)\b", re.DOTALL)
_ALL_OBJECTS = """
    select table_schema, table_name from information_schema.tables
    union all select routine_schema, routine_name from information_schema.routines
"""
_READ_ONLY = ("information_schema", "performance_schema", "sys")


def write_mark(admin: Admin, database: str, mark: str) -> None:
    """Mark a database that is about to be made. For a template, the mark's table also holds the content."""
    admin.rows(f"create database if not exists {quoted(mark_database(database))}")
    columns = "(position int primary key, content longblob)"
    admin.rows(f"create table {quoted(mark_database(database), MARK_TABLE)} {columns} comment %s", mark)


def read_marks(admin: Admin) -> dict[str, str]:
    """The mark of each marked database, by the database's name."""
    return {
        name.removesuffix(_MARK_SUFFIX): mark
        for name, mark in admin.rows(_MARKS)
        if name.endswith(_MARK_SUFFIX)
    }


def dated_mark(**more: str) -> str:
    """A mark for a database that has no owner, and is reaped by its age."""
    return json.dumps({"seamkit_dated": 1, "made": wall_time(), **more})


def mark_database(database: str) -> str:
    """The name of the database that holds the mark."""
    return database + _MARK_SUFFIX


def database_family(admin: Admin, database: str) -> list[str]:
    """The database, if it exists, and those that a suite has named after it, as by adding `_test`."""
    names = admin.column("show databases")
    longer = [name for name in names if name.startswith(database + "_")]
    marked = tuple(name.removesuffix(_MARK_SUFFIX) for name in longer if name.endswith(_MARK_SUFFIX))
    # The name of another service's database, or of a kept copy, can begin in the same way.
    others = tuple(name for name in marked if name != database)
    own = [name for name in longer if name != mark_database(database) and not name.startswith(others)]
    return [database, *own] if database in names else own


def drop_marked(admin: Admin, database: str) -> None:
    """Drop a marked database, with its family and its account. The mark goes last."""
    admin.rows("set lock_wait_timeout = 60")  # A transaction that was ended may still be rolling back.
    for name in database_family(admin, database):
        drop_database(admin, name)
    with suppress(pymysql.OperationalError):  # The bridge's login may not make accounts, so there is none.
        admin.rows("drop user if exists %s@'%%'", worker_account(database))
    admin.rows(f"drop database if exists {quoted(mark_database(database))}")


def drop_database(admin: Admin, database: str) -> None:
    """Drop a database, even if it has clients or is read-only."""
    end_connections(admin, database)
    with suppress(pymysql.Error):  # It is gone already, or the server is too old to have the option.
        admin.rows(f"alter database {quoted(database)} read only = 0")
    admin.rows(f"drop database if exists {quoted(database)}")


def end_connections(admin: Admin, database: str) -> None:
    """End every other connection whose default database is `database`."""
    query = "select id from information_schema.processlist where db = %s and id <> connection_id()"
    for connection in admin.column(query, database):
        admin.kill(connection)


def reap(server: Server, *, dry_run: bool) -> list[str]:
    """Drop dead runs' databases, kept copies after a day, and templates after a week or past the limit."""
    with closing(Admin(Address.of(server))) as admin:
        return reap_abandoned(_reapable_databases(admin), dry_run=dry_run)


def _reapable_databases(admin: Admin) -> Iterator[Resource]:
    marks = read_marks(admin)
    ages = {name: age for name, mark in marks.items() if (age := _age(mark)) is not None}
    templates = sorted((name for name in ages if name.startswith(TEMPLATE_PREFIX)), key=ages.__getitem__)
    for name, mark in marks.items():
        # Taking the lock keeps out a second reaper, and a run that is about to use a template.
        [got_lock] = admin.column("select get_lock(%s, 0)", name)
        owner = Owner.from_mark(mark)
        if name in templates:
            is_reapable = ages[name] > 7 * _DAY or templates.index(name) >= _MOST_TEMPLATES
        elif owner:
            is_reapable = name.startswith(owner.name(""))
        else:
            is_reapable = bool(re.search(r"__kept\d+$", name)) and ages.get(name, 0) > _DAY
        if is_reapable:
            drop = partial(drop_marked, admin, name)
            made_by_another_account = (pymysql.OperationalError,)
            yield Resource(f"database {name}", owner, drop, not got_lock, skip_on=made_by_another_account)
        admin.rows("do release_all_locks()")


def _age(mark: str) -> float | None:
    with suppress(ValueError, KeyError, TypeError):
        fields = json.loads(mark)
        if fields["seamkit_dated"] == 1:
            return wall_time() - float(fields["made"])
    return None


def worker_account(database: str) -> str:
    """The name of the account that is made for a worker's database. MySQL allows 32 characters."""
    return "seamkit_" + hashlib.sha256(database.encode()).hexdigest()[:16]


def own_login(server: Server) -> Address:
    """The server's address, with the account that a lease works through."""
    address = Address.of(server)
    return replace(address, user=OWN_USER) if address.managed else address


def dedicated_login(server: Server, config: MySQLConfig) -> Address:
    """A dedicated server's address, with the account that tests get."""
    address = Address.of(server)
    password = address.password if config.password is None else config.password
    return replace(address, user=config.user or "root", password=password)


def create_accounts(server: Server, config: MySQLConfig) -> None:
    """Make seamkit's account and the suite's, on a server whose root has the run's password."""
    own, login = own_login(server), dedicated_login(server, config)
    try:
        own.connect().close()
        return  # It was set up before.
    except pymysql.OperationalError as error:
        # The server refuses an unknown account in several ways. Higher numbers are the client's errors.
        if error.args[0] >= CR.CR_ERROR_FIRST:
            raise
    with closing(Admin(replace(own, user="root"))) as admin:
        for account in (login, own):
            _make_superuser(admin, account)
        admin.rows("alter user root@'%%' identified by %s", login.password)


def worker_login(admin: Admin, key: str, database: str, *, trusted: bool) -> Address:
    """Make a worker's account on a shared server, and return its login.

    Where a bridge cannot make a restricted account, return the bridge's own login, provided that the bridge
    is `trusted` or the login can destroy nothing else.
    """
    login = replace(admin.address, user=worker_account(database), database=database)
    if login.managed:
        _make_superuser(admin, login)
        return login
    # The first characters satisfy any password policy.
    login = replace(login, password=f"Aa1-{secrets.token_hex(16)}")
    register_secret(login.password)
    try:
        obstacle = _make_restricted(admin, login, trusted)
    except pymysql.OperationalError as error:
        obstacle = message(error)
    if not obstacle:
        return login
    with suppress(pymysql.OperationalError):
        admin.rows("drop user if exists %s@'%%'", login.user)
    if not trusted and (exposed := _exposed_data(admin)):
        raise ConfigError(
            "INTEGRATION.MYSQL.BRIDGE_UNSAFE",
            f"seamkit cannot make a restricted account on the server of {key}, and with the account"
            f" {admin.address.user} a test could destroy {', '.join(exposed[:5])}",
            obstacle,
            _GRANT_ACCOUNTS,
        )
    return admin.address.at(database)


def may_act_for_others(admin: Admin) -> bool:
    """Whether `admin` may end another account's connections, and make objects in that account's name."""
    rights = {right for granted, place in _grants(admin) if place == "*" for right in granted}
    names_definers = rights & {"SET_USER_ID", "SET_ANY_DEFINER"}
    return bool(names_definers and rights & {"SUPER", "CONNECTION_ADMIN"})


def version_of(server: Server) -> str:
    """Ask for the server's version, and refuse one that seamkit cannot work with."""
    with closing(Address.of(server).connect(read_timeout=10)) as connection, connection.cursor() as cursor:
        cursor.execute("select version()")
        [(version,)] = cursor.fetchall()
    require_supported(server.key, version)
    return str(version)


def require_supported(key: str, version: str) -> None:
    """Refuse MariaDB, and MySQL before 8.0, which describe their databases in other ways."""
    if "mariadb" in version.lower() or int(version.partition(".")[0]) < 8:
        raise ConfigError(
            "INTEGRATION.MYSQL.UNSUPPORTED_SERVER",
            f"the server of {key} is {version}, and seamkit needs MySQL 8.0 or later",
            remedy="Bridge to another server, or let seamkit start one.",
        )


def create_database(admin: Admin, database: str, owner: Owner | None) -> None:
    """Make a worker's database. On a shared server, first lock its name and mark it as `owner`'s."""
    try:
        if owner:
            admin.hold(database)
            write_mark(admin, database, owner.mark())
        admin.rows(f"create database {quoted(database)}")
    except pymysql.OperationalError as error:
        if error.args[0] not in (ER.DBACCESS_DENIED_ERROR, ER.TABLEACCESS_DENIED_ERROR):
            raise
        cause = f"the account {admin.address.user} may not create databases, and seamkit uses only its own"
        raise ConfigError(_PERMISSION_DENIED, cause, message(error), _GRANT_DATABASES) from None


def check_bridge(server: Server, *, trusted: bool) -> Iterator[Diagnosis]:
    """Tell `seamkit doctor` which rights the bridge's account lacks. This changes nothing."""
    with closing(Admin(Address.of(server))) as admin:
        grants = _grants(admin)
        makes_accounts = _has_right(grants, {"ALL PRIVILEGES", "CREATE USER"}, "mysql")
        exposed = [] if trusted or makes_accounts else _exposed_data(admin)
    if not _has_right(grants, {"ALL PRIVILEGES", "CREATE"}, "seamkit_0_0_key"):
        cause = "the account's own grants do not let it create databases"
        # A role may give it the right, so this is only a warning.
        yield trouble(server.key, _PERMISSION_DENIED, cause, _GRANT_DATABASES, blocks=False)
    elif exposed:
        cause = f"the account may not make a restricted one, and with it a test could destroy {exposed[0]}"
        yield trouble(server.key, "INTEGRATION.MYSQL.BRIDGE_UNSAFE", cause, _GRANT_ACCOUNTS)


def _make_superuser(admin: Admin, login: Address) -> None:
    admin.rows("create user if not exists %s@'%%' identified by %s", login.user, login.password)
    admin.rows("grant all on *.* to %s@'%%' with grant option", login.user)


def _make_restricted(admin: Admin, login: Address, trusted: bool) -> str:
    """Make an account with rights on the worker's databases alone. Return why that failed, or ""."""
    account = quoted(login.user) + "@`%`"
    admin.rows("create user %s@'%%' identified by %s", login.user, login.password)
    [(has_no_patterns, triggers_need_super)] = admin.rows(
        "select @@partial_revokes, @@log_bin and not @@log_bin_trust_function_creators"
    )
    pattern = login.database.replace("_", r"\_")
    for place in [login.database] if has_no_patterns else [pattern, pattern + r"\_%"]:
        admin.rows(f"grant all on {quoted(place)}.* to {account}")
    with closing(Admin(login)) as new:
        visible = set(new.column("show databases")) - {"information_schema", "performance_schema"}
    if others := sorted(name for name in visible if not name.startswith(login.database)):
        return f"The server gives every account rights on {', '.join(others)}."
    # With the binary log on, as in the official image that CI jobs start, making a trigger needs SUPER.
    if triggers_need_super and (trusted or not _other_databases(admin)):
        with suppress(pymysql.OperationalError):
            admin.rows(f"grant super on *.* to {account}")
    return ""


def _exposed_data(admin: Admin) -> list[str]:
    """Name the databases and accounts that are not seamkit's, and that `admin` could destroy."""
    grants = _grants(admin)
    found = [
        f"the database {name}" for name in _other_databases(admin) if _has_right(grants, _DESTRUCTIVE, name)
    ]
    if _has_right(grants, {"CREATE USER", *_DESTRUCTIVE}, "mysql"):
        try:
            found += [f"the account {name}" for name in admin.column(_OTHER_ACCOUNTS)]
        except pymysql.OperationalError:  # It may drop them without being allowed to list them.
            found.append("other accounts")
    return found


def _other_databases(admin: Admin) -> list[str]:
    # The marks are read twice, since other workers come and go meanwhile.
    before, names, after = read_marks(admin), admin.column(_FILLED_DATABASES), read_marks(admin)
    return sorted(
        name for name in names if name not in SYSTEM_DATABASES and not name.startswith((*before, *after))
    )


def _grants(admin: Admin) -> list[tuple[set[str], str]]:
    """The rights of each grant, with the databases that it covers as a shell pattern."""
    found = []
    for grant in admin.column("show grants"):
        if parts := re.match(r"GRANT (.*?) ON (?:PROCEDURE |FUNCTION )?`?(.*?)`?\.(?:\*|`.*`) TO ", grant):
            rights = set(re.split(", ?", re.sub(r" \(.*?\)", "", parts[1])))
            found.append((rights, re.sub(r"(?<!\\)_", "?", parts[2]).replace("\\", "").replace("%", "*")))
    return found


def _has_right(grants: list[tuple[set[str], str]], wanted: set[str], database: str) -> bool:
    return any(rights & wanted and fnmatchcase(database, place) for rights, place in grants)


def unquoted(name: str) -> str:
    """An identifier without its backticks."""
    return name[1:-1].replace("``", "`") if name[0] == "`" else name


class BridgeGuard:
    """Refuses SQL steps that could change a bridged server's other databases, accounts or settings.

    In MySQL any statement can name another database, and a definition cannot be rolled back. So every
    statement is read before anything runs, with the bodies of routines and the strings that could be
    prepared. `own` is the worker's database.
    """

    def __init__(self, admin: Admin, own: str) -> None:
        self._databases = {
            name.lower() for name in admin.column("show databases") if name not in (own, *_READ_ONLY)
        }
        self._objects = {(database.lower(), name.lower()) for database, name in admin.rows(_ALL_OBJECTS)}

    def check(self, statement: Statement, where: str) -> None:
        """Raise `ScriptError` for a statement that reaches beyond the worker's database."""
        code = statement.code
        if not _MAY_BE_PREPARED.match(code):
            code = re.sub(rf"(?s)(`[^`]*`)|{STRING}", lambda found: found[1] or "''", code)
        if found := _SERVER_WIDE.search(code):
            raise _unsafe_step(where, f"accounts or settings, with {' '.join(found[1].upper().split()[:2])}")
        named = [unquoted(name) for name in _DATABASE.findall(code)]
        # The name before a dot may be a table's, so it counts only in a definition or for a known object.
        for defines, database, name in _QUALIFIED.findall(code):
            if defines or (unquoted(database).lower(), unquoted(name).lower()) in self._objects:
                named.append(unquoted(database))
        for database in named:
            if database.lower() in self._databases:
                raise _unsafe_step(where, f"the database {database}")


def _unsafe_step(where: str, what: str) -> ScriptError:
    return ScriptError(
        where,
        f"This could change {what}, on a bridged server that is not seamkit's. Nothing was run.",
        "Take the statement out of the tests' migrations, or let seamkit start a server of its own.",
        code="INTEGRATION.MYSQL.MIGRATION_UNSAFE",
    )
