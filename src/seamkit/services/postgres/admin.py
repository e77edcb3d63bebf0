"""seamkit's own client of the server.

`Address` says where a database is, and connects to it. `Admin` makes, renames and drops databases.
`ResetSession` is the connection through which a reset works. The functions at the end save round trips.
"""

import getpass
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL, Identifier, Literal

from seamkit.core.clock import poll
from seamkit.core.errors import ConfigError
from seamkit.core.urls import hosts_of
from seamkit.spi import Server

Connection = psycopg.Connection[Any]

#: SQL for the oid of the current database.
THIS_DATABASE = "(select oid from pg_database where datname = current_database())"
#: What the name of every template begins with.
TEMPLATE_PREFIX = "seamkit_template_"
#: What a test's role may do when it is no superuser.
ORDINARY_RIGHTS = "createdb"
#: A connection limit that stands in for the mark, which CREATE DATABASE cannot write in the same step.
UNMARKED = 1_936_023_917
T = TypeVar("T")
#: Statements sent at once. They share a transaction, which has room for only so many locks.
_BATCH = 200
#: The settings that decide how a row reads as text. Saved rows are text, so these must never vary.
AS_TEXT = {
    "search_path": "pg_catalog,public",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
}
# Whatever the user's database, role or shell sets, seamkit's own statements mean the same.
_OWN_SETTINGS = {
    **AS_TEXT,
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "default_transaction_read_only": "off",
    "default_transaction_isolation": r"read\ committed",
    "standard_conforming_strings": "on",
    "row_security": "off",
    "jit": "off",
}


@dataclass(frozen=True)
class Address:
    """The URL of a database, with the role that tests and migrations have in it."""

    url: str = field(repr=False)
    #: Whether seamkit started the server, and so knows its settings and is its superuser.
    managed: bool
    #: The role and password for seamkit's own statements, as in a URL, where they are not those of `url`.
    own_login: str | None = field(default=None, repr=False)
    #: Whether seamkit chose the database, so that each connection must be shown to have landed in it.
    chosen: bool = False
    #: Whether `url` has the login that keeps tests from the other data of a bridged server.
    restricted: bool = False
    #: Whether it is a bridged server that holds nothing of anybody else's, as a CI job's does.
    is_empty_bridge: bool = False

    @classmethod
    def of(cls, server: Server) -> "Address":
        """The address at which the provider says that the server is."""
        # People paste the URL they give SQLAlchemy, whose scheme names a driver.
        return cls(re.sub(r"^(postgres(?:ql)?)\+\w+:", r"\1:", server.url), server.provider != "bridge")

    def at(self, database: str) -> "Address":
        """Another database of the same server."""
        parts = urlsplit(self.url)  # `with_path` would lose the `//` of a URL that names no host.
        url = f"{parts.scheme}://{parts.netloc}/{quote(database, safe='')}"
        return replace(self, url=url + _query_without(parts.query, "dbname"), chosen=True)

    def as_role(self, user: str, password: str) -> "Address":
        """The same address with another role for tests. seamkit's own statements keep the earlier role."""
        login = quote(user, safe="") + (f":{quote(password, safe='')}" if password else "")
        own = self.own_login or quote(self.user or os.environ.get("PGUSER") or getpass.getuser(), safe="")
        if self.password and not self.own_login:
            own += f":{quote(self.password, safe='')}"
        return replace(self, url=self._with_login(login), own_login=own)

    def for_sql_steps(self) -> "Address":
        """The address for SQL steps. They keep a bridge's own login, because seamkit checks their text."""
        return replace(self, url=self.own_url, own_login=None, restricted=False) if self.restricted else self

    @property
    def own_url(self) -> str:
        """`url`, with seamkit's own role."""
        return self._with_login(self.own_login) if self.own_login else self.url

    @property
    def host(self) -> str:
        """The host, or a socket's folder."""
        return self._part("host") or "127.0.0.1"

    @property
    def port(self) -> int:
        """The port."""
        return int(self._part("port").partition(",")[0] or 5432)

    @property
    def database(self) -> str:
        """The database's name."""
        return self._part("dbname")

    @property
    def user(self) -> str:
        """The role of tests and migrations."""
        return self._part("user")

    @property
    def password(self) -> str:
        """The password of `user`."""
        return self._part("password")

    def connect_as_user(self, **options: Any) -> Connection:
        """A connection with the settings that the user's application would get."""
        defaults: dict[str, Any] = {"connect_timeout": 10, "client_encoding": "UTF8"}
        if self.managed:
            # PGHOSTADDR or PGSSLMODE in the user's shell is meant for some other server.
            defaults |= {"sslmode": "disable", "gssencmode": "disable"}
            if self.host == "127.0.0.1":
                defaults["hostaddr"] = self.host
        connection = psycopg.connect(self.url, **(defaults | options))
        if self.chosen and not self.managed:
            _require_arrival(connection)
        return connection

    def connect(self, **options: Any) -> Connection:
        """A connection for seamkit's own statements, in autocommit."""
        unlogged = {"log_statement": "none", "log_min_messages": "panic"}
        settings = _OWN_SETTINGS | (unlogged if self.managed else {})
        return replace(self, url=self.own_url).connect_as_user(
            autocommit=True,
            prepare_threshold=None,
            application_name="seamkit",
            options=" ".join(f"-c {name}={value}" for name, value in settings.items()),
            **options,
        )

    def _part(self, name: str) -> str:
        return str(conninfo_to_dict(self.url).get(name) or "")

    def _with_login(self, login: str) -> str:
        parts = urlsplit(self.url)
        url = f"{parts.scheme}://{login}@{hosts_of(self.url)}{parts.path}"
        return url + _query_without(parts.query, "user", "password")


def _query_without(query: str, *names: str) -> str:
    """A URL's query with its `?`, less the parameters that would override the URL's other parts."""
    kept = [pair for pair in query.split("&") if pair and unquote(pair).partition("=")[0] not in names]
    return f"?{'&'.join(kept)}" if kept else ""


def _require_arrival(connection: Connection) -> None:
    """Raise unless the connection reached the database that it asked for.

    A pooler can send every name to one database, which would be somebody's own.
    """
    # Below psycopg, which might begin a transaction or trace the statement.
    result = connection.pgconn.exec_(b"select pg_catalog.current_database()")
    asked, found = connection.pgconn.db, result.get_value(0, 0) if result.ntuples else None
    if found == asked:
        return
    problem = connection.pgconn.error_message.decode(errors="replace")
    connection.close()
    if found is None:
        raise psycopg.OperationalError(problem)
    raise ConfigError(
        "INTEGRATION.POSTGRES.WRONG_DATABASE",
        f"a connection to {asked.decode(errors='replace')} lands in {found.decode(errors='replace')}, "
        "as it does behind a pooler. seamkit has written nothing there",
        remedy="Give the server's own host and port in its URL.",
    )


_SETTINGS = """
    select rolname, unnest(setconfig) from pg_db_role_setting
    join pg_database d on d.oid = setdatabase left join pg_roles r on r.oid = setrole where datname = %s
"""
_GRANTS = """
    select case grantee when 0 then 'public' else grantee::regrole::text end, privilege_type, is_grantable
    from pg_database, aclexplode(datacl) where datname = %s
"""
_IS_HALF_DROPPED = "select from pg_database where datname = %s and datconnlimit = -2"
# Autovacuum has no user; the server moves it aside by itself.
_END_CONNECTIONS = """
    select pg_terminate_backend(pid) from pg_stat_activity where datname = %s and usesysid is not null
"""


def lock_key(name: str) -> int:
    """The key of the advisory lock that stands for a name."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 1


def owner_lock(database: str) -> str:
    """The name of the lock that a live worker holds for all its databases: `seamkit_<run>_<worker>`."""
    return "_".join(database.split("_")[:3])


def quickest_copy(connection: Connection) -> str:
    """The option of CREATE DATABASE for a server whose checkpoints need no fsync."""
    return "strategy file_copy" if connection.info.server_version >= 150000 else ""


class Admin:
    """Makes, renames and drops databases, through one connection to the server URL's own database."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._held: list[str] = []
        self._routes_by_name = False
        self.connection: Connection = address.connect()
        self.superuser = self.connection.info.parameter_status("is_superuser") == "on"

    def hold(self, name: str) -> None:
        """Take a shared lock on `name`, which keeps reapers away for as long as this connection lasts."""
        self.connection.execute("select pg_advisory_lock_shared(%s)", [lock_key(name)])
        self._held.append(name)

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        """Hold an exclusive lock on `name` for the length of the block."""
        self.connection.execute("select pg_advisory_lock(%s)", [lock_key(name)])
        try:
            yield
        finally:
            with suppress(psycopg.Error):
                self.connection.execute("select pg_advisory_unlock(%s)", [lock_key(name)])

    def revive(self) -> None:
        """Connect and lock again if a test has ended the connection."""
        try:
            self.connection.execute("select")
        except psycopg.OperationalError:
            self.connection = self.address.connect()
            held, self._held = self._held, []
            for name in held:
                self.hold(name)

    def create(self, name: str, template: str, mark: str) -> None:
        """Copy `template`, and mark the copy as seamkit's."""
        create = f"create database {_quoted(name)} template {_quoted(template)} encoding 'UTF8'"
        if self.address.own_login:
            create += f" owner {_quoted(self.address.user)}"
        if self.address.managed:
            create += f" {quickest_copy(self.connection)}"
        try:
            self.connection.execute(f"{create} connection limit {UNMARKED}")
        except psycopg.errors.InsufficientPrivilege as error:
            raise ConfigError(
                "INTEGRATION.POSTGRES.PERMISSION_DENIED",
                f"role {self.connection.info.user} may not create databases, and seamkit uses only its own",
                str(error),
                "Give the role CREATEDB, or name another one in the server's URL.",
            ) from None
        marking = SQL("comment on database {0} is {1}; alter database {0} connection limit -1")
        self.connection.execute(marking.format(Identifier(name), mark))
        if not self.address.managed and not self._routes_by_name:
            try:  # Now, because a migration's program makes connections that seamkit never sees.
                self.address.at(name).connect().close()
            except BaseException:
                self.drop(name)
                raise
            self._routes_by_name = True

    def copy_properties(self, source: str, name: str) -> None:
        """Copy the settings and grants of the database `source`, which CREATE DATABASE leaves out."""
        if statements := self.properties(source, name):
            self.connection.execute(statements)

    def properties(self, source: str, name: str) -> str:
        """SQL that gives the database `name` the settings and grants of `source`."""
        statements = []
        for role, setting in self.connection.execute(_SETTINGS, [source]).fetchall():
            parameter, _, value = setting.partition("=")
            scope = f"role {_quoted(role)} in " if role else ""
            parts = ".".join(map(_quoted, parameter.split(".")))
            set_here = SQL("select set_config({}, {}, true)").format(parameter, value)
            # FROM CURRENT takes lists, such as search_path, as they were stored.
            store = f"alter {scope}database {_quoted(name)} set {parts} from current"
            statements.append(f"{set_here.as_string(self.connection)}; {store}; commit")
        grants = []
        for role, privilege, grantable in self.connection.execute(_GRANTS, [source]):
            option = " with grant option" if grantable else ""
            grants.append(f"grant {privilege} on database {_quoted(name)} to {role}{option}")
        if grants:
            statements += [f"revoke all on database {_quoted(name)} from public", *grants]
        return ";".join(statements)

    def mark(self, name: str, mark: str) -> None:
        """Write the mark, which says whose the database is, into its comment."""
        self.connection.execute(SQL("comment on database {} is {}").format(Identifier(name), mark))

    def rename(self, name: str, new_name: str) -> None:
        """Rename a database to which nobody is connected."""
        self.connection.execute(f"alter database {_quoted(name)} rename to {_quoted(new_name)}")

    def allow_connections(self, name: str, allowed: bool) -> None:
        """Open or close a database to new connections."""
        self.connection.execute(
            f"alter database {_quoted(name)} allow_connections {allowed} is_template false"
        )

    def shut_out_clients(self, name: str) -> None:
        """End the database's connections and prepared transactions, and allow no new connection."""
        if gids := list(prepared_transactions(self.connection, name).values()):
            self.allow_connections(name, True)
            with self.address.at(name).connect() as inside:
                roll_back_prepared(inside, gids)
        self.allow_connections(name, False)
        # The server would wait for them too, but looks only every 100 ms.
        poll(
            lambda: not self.connection.execute(_END_CONNECTIONS, [name]).rowcount, timeout=5, interval=0.001
        )

    def drop(self, name: str) -> None:
        """End every use of the database and drop it, if it exists. The caller has proved whose it is."""
        with suppress(psycopg.errors.InvalidCatalogName):
            # An interrupted drop leaves a database that can be dropped but not altered.
            if not self.connection.execute(_IS_HALF_DROPPED, [name]).rowcount:
                self.shut_out_clients(name)
            self.connection.execute(f"drop database if exists {_quoted(name)}")

    def close(self) -> None:
        """Close the connection, which frees its locks."""
        self.connection.close()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


_RESET_SETTINGS = (
    "lock_timeout = '2s'",
    "synchronous_commit = off",
    "max_parallel_workers_per_gather = 0",
    "plan_cache_mode = force_generic_plan",
)


class ResetSession:
    """The connection by which a reset works in one database. It is opened again when it has ended."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self.open()

    def open(self) -> None:
        """Connect, or connect again."""
        self.connection = self.another()
        #: The groups of statements that are prepared on it.
        self.prepared: set[str] = set()
        settings = (f"set {setting}" for setting in _RESET_SETTINGS)
        [[(self.database_oid,)]] = run_together(self.connection, *settings, f"select {THIS_DATABASE}")

    def another(self) -> Connection:
        """Open a further connection. For a superuser, the user's triggers do not fire on it."""
        connection = self._address.connect()
        self.superuser = connection.info.parameter_status("is_superuser") == "on"
        if self.superuser:
            # Its errors do not belong in a test's trace, nor its scans in a bridged server's statistics.
            quiet = "log_min_messages = panic" if self._address.managed else "track_counts = off"
            connection.execute(f"set session_replication_role = replica; set {quiet}")
        return connection

    def prepare(self, group: str, *statements: str) -> None:
        """Run these PREPARE statements, with the database's oid written into them to save looking it up."""
        earlier, self.prepared = self.prepared, set()  # After a failure, some of them may exist.
        text = ";".join([*([] if earlier else ["deallocate all"]), *statements])
        self.connection.execute(text.replace(THIS_DATABASE, f"{self.database_oid}::oid"))
        self.prepared = earlier | {group}

    def attempt(self, work: Callable[[], T]) -> T:
        """Do the work, and once more if the connection turns out to have ended."""
        try:
            return work()
        except psycopg.Error:
            if not self.connection.closed:
                raise
        self.open()
        return work()

    def live_connection(self) -> Connection:
        """The connection, reopened first if it has ended. This is for work that cannot be done twice."""
        self.attempt(lambda: self.connection.execute("select"))
        return self.connection


def value(connection: Connection, expression: str) -> Any:
    """The value of `select <expression>`."""
    [(result,)] = connection.execute(f"select {expression}")
    return result


def run_together(connection: Connection, *statements: str) -> list[list[Any]]:
    """Send the statements in one round trip. Returns a list of rows for each one that has columns."""
    cursor = connection.execute(";".join(statements))
    results = []
    while True:
        if cursor.pgresult and cursor.pgresult.nfields:
            results.append(cursor.fetchall())
        if not cursor.nextset():
            return results


def run_in_batches(connection: Connection, statements: Sequence[str]) -> list[list[Any]]:
    """Like `run_together`, for more statements than one transaction has locks for."""
    batches = (statements[start : start + _BATCH] for start in range(0, len(statements), _BATCH))
    return [rows for batch in batches for rows in run_together(connection, *batch)]


def array(values: Iterable[object]) -> str:
    """A SQL array literal of numbers, truth values or plain words."""
    return "'{" + ",".join(map(str, values)) + "}'"


def texts(values: Iterable[str]) -> str:
    """A SQL `text[]` literal of any strings."""
    return f"{Literal(list(values)).as_string(None)}::text[]"


def prepared_transactions(connection: Connection, database: str) -> dict[str, str]:
    """The names of the database's prepared transactions, by transaction id."""
    query = "select transaction::text, gid from pg_prepared_xacts where database = %s"
    return dict(connection.execute(query, [database]).fetchall())


def roll_back_prepared(connection: Connection, gids: list[str]) -> None:
    """Roll back prepared transactions. `connection` must be to the database that has them."""
    for gid in gids:
        connection.execute(SQL("rollback prepared {}").format(gid))


def role_exists(connection: Connection, role: str) -> bool:
    """Whether the server has this role."""
    return connection.execute("select from pg_roles where rolname = %s", [role]).rowcount > 0
