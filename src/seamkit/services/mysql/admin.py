"""The address of a MySQL database, and the connection on which seamkit sends its own statements."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit

import pymysql

from seamkit.config.validation import invalid
from seamkit.core.urls import login_of
from seamkit.spi import Server

if TYPE_CHECKING:
    Connection = pymysql.connections.Connection[Any]
else:
    Connection = pymysql.connections.Connection

#: This mode lets seamkit insert any row that it has read, even one with a zero id or an impossible date.
OWN_SQL_MODE = "NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES"
_OWN_SETTINGS = f"""
    set sql_mode = '{OWN_SQL_MODE}', time_zone = '+00:00', foreign_key_checks = 0, sql_safe_updates = 0,
    information_schema_stats_expiry = 0, sql_quote_show_create = 1, sql_select_limit = 18446744073709551615,
    max_execution_time = 0, wait_timeout = 31536000, lock_wait_timeout = 2, innodb_lock_wait_timeout = 2,
    transaction_isolation = 'READ-COMMITTED', transaction_read_only = 0, completion_type = 'NO_CHAIN',
    sql_big_selects = 1, sql_auto_is_null = 0
"""


@dataclass(frozen=True)
class Address:
    """The place of a database, with a login for it."""

    host: str
    port: int
    user: str
    password: str = field(repr=False)
    #: Whether seamkit started the server.
    managed: bool
    database: str = ""

    @classmethod
    def of(cls, server: Server) -> "Address":
        """The server's own URL, without the database that it may name."""
        parts = urlsplit(server.url)
        # People paste the URL they give SQLAlchemy, whose scheme names a driver.
        if parts.scheme.partition("+")[0] != "mysql" or not parts.hostname:
            raise invalid(f"the URL of {server.key} is not MySQL's", "Write mysql://user:password@host:3306.")
        user, password = login_of(server.url)
        return cls(
            parts.hostname, parts.port or 3306, user or "root", password, managed=server.provider != "bridge"
        )

    @property
    def url(self) -> str:
        """The address as a `mysql://` URL."""
        login = quote(self.user, safe="") + (f":{quote(self.password, safe='')}" if self.password else "")
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"mysql://{login}@{host}:{self.port}/{quote(self.database, safe='')}"

    def at(self, database: str) -> "Address":
        """The same server and login, with another database."""
        return replace(self, database=database)

    def connect(self, **options: Any) -> Connection:
        """A connection with the settings that the user's application would get."""
        defaults: dict[str, Any] = {
            "host": self.host,
            "port": self.port,
            "user": self.user,
            "password": self.password.encode(),
            "database": self.database or None,
            "charset": "utf8mb4",
            "ssl_disabled": self.managed or self.host in ("127.0.0.1", "localhost"),
        }
        connection: Connection = pymysql.connect(**(defaults | options))
        return connection


class Admin:
    """seamkit's own connection. It fixes its session settings, so that global ones cannot affect it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        #: The number of statements sent, which `activity.py` subtracts from the server's total.
        self.sent = 0
        self._held_locks: list[str] = []
        #: The database of the latest `use`.
        self.database = ""
        self._connect()

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        """Run a statement, and return its rows."""
        self.sent += 1
        with self._connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return list(cursor.fetchall())

    def column(self, sql: str, *parameters: object) -> list[Any]:
        """Run a query, and return the first value of each row."""
        return [row[0] for row in self.rows(sql, *parameters)]

    def use(self, database: str) -> None:
        """Make `database` the connection's default database."""
        self.rows(f"use {quoted(database)}")
        self.database = database

    def hold(self, name: str) -> None:
        """Wait for a named lock on the server, which lasts until `release` or the connection's end."""
        self.rows("do get_lock(%s, -1)", name)
        self._held_locks.append(name)

    def try_to_hold(self, name: str) -> bool:
        """Take a named lock unless another connection has it. Return whether it was taken."""
        if is_free := self.column("select get_lock(%s, 0)", name) == [1]:
            self._held_locks.append(name)
        return is_free

    def kill(self, connection: int) -> None:
        """End another connection."""
        with suppress(pymysql.OperationalError, pymysql.InternalError):  # It has just ended by itself.
            self.rows(f"kill {connection}")

    def release(self, name: str) -> None:
        """Release a named lock."""
        self._held_locks.remove(name)
        self.rows("do release_lock(%s)", name)

    def reconnect(self) -> None:
        """Connect again and retake the named locks, after a test or a restart has ended the connection."""
        self.close()
        self._connect()
        for name in self._held_locks:
            self.rows("do get_lock(%s, 10)", name)
        if self.database:
            with suppress(pymysql.OperationalError):  # The test dropped it.
                self.use(self.database)

    def close(self) -> None:
        """End the connection."""
        close(self._connection)

    def _connect(self) -> None:
        self._connection = self.address.connect(autocommit=True, init_command=_OWN_SETTINGS)


def quoted(*name: str) -> str:
    """Quote an identifier for SQL. Several parts are joined with dots."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in name)


def setting_literal(value: str) -> str:
    """A variable's value as SQL that means the same under any character set and `sql_mode`."""
    return value if re.fullmatch(r"-?\d+(\.\d+)?", value) else f"_utf8mb4 x'{value.encode().hex()}'"


def connection_id(connection: Connection) -> int:
    """The id by which the server knows a connection."""
    return int(connection.thread_id())  # type: ignore[no-untyped-call]


def close(connection: Connection) -> None:
    """Close a connection, even one that is already closed or broken."""
    with suppress(pymysql.Error, OSError):
        connection.close()


def message(error: pymysql.Error) -> str:
    """The server's message in an error, without the error number."""
    return str(error.args[-1]) if error.args else type(error).__name__
