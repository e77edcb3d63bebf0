"""How seamkit recognises MySQL in a project, what `init` proposes for it, and where its C client connects."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamkit.spi.traits import URL_ENDING, Traits, client_variables

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

_DATABASE = r"(DATABASE|DB|MYSQL)"

TRAITS = Traits(
    drivers=("pymysql", "MySQLdb", "mysql.connector", "aiomysql", "asyncmy"),
    connects=r"create_pool",
    native_clients={"MySQLdb": ("connect",)},
    native_destinations="seamkit.services.mysql.traits:destinations",
    requirements=r"pymysql|mysqlclient|mysql-connector.*|aiomysql|asyncmy|pytest-mysql|\[(aio|py)?mysql\]",
    images=r"mysql(-server)?|percona(-server)?",
    schemes={"mysql": 3306},
    socket_files=("/var/run/mysqld/mysqld.sock", "/tmp/mysql.sock", "/var/lib/mysql/mysql.sock"),
    variables={
        rf"({_DATABASE}|SQLALCHEMY)_{URL_ENDING}": "{url}",
        rf"{_DATABASE}_?(HOST|SERVER)": "{host}",
        rf"{_DATABASE}_?(TCP_)?PORT": "{port}",
        rf"{_DATABASE}_?(NAME|DB|DATABASE)": "{database}",
        rf"{_DATABASE}_?USER(NAME)?": "{user}",
        rf"{_DATABASE}_?(PASS(WORD|WD)?|PWD)": "{password}",
    },
    usual_exports={"DATABASE_URL": "{url}"},
    nix_packages=("mysql84",),
    owns_migrations=True,
    image_login={
        "MYSQL_ROOT_PASSWORD": "password",
        "MYSQL_DATABASE": "database",
        "MYSQL_USER": "user",
        "MYSQL_PASSWORD": "password",
    },
    default_login={"user": "root"},
    create_database="create database `{name}`",
    create_user="create user '{name}' identified by '{password}'; grant all on *.* to '{name}'",
    proposer="seamkit.services.mysql.traits:propose",
    django_engines=("django.db.backends.mysql", "django.contrib.gis.db.backends.mysql"),
    sqlalchemy_drivers=("pymysql", "aiomysql", "asyncmy", "mysqldb", "mysqlconnector"),
)

_CONNECT_PARAMETERS = ("host", "user", "password", "database", "port", "unix_socket")
#: The options that change what a test can do. Of the others, many would stop a newer server.
_SETTING = (
    r"(?i)\b(character.set.server|collation.server|sql.mode|lower.case.table.names|transaction.isolation"
    r"|default.time.zone|max.allowed.packet|max.connections|group.concat.max.len|local.infile|innodb.ft.\w+"
    r"""|explicit.defaults.for.timestamp|sql.require.primary.key)[ \t]*=[ \t]*["']?([\w,:+/.-]*)(?!\0)"""
)
_OF_A_DATABASE = r"(?i)\b(?:create|alter)\s+database\b[^;]*\bcollate\s*=?\s*'?(\w+)"


def propose(draft: "Draft") -> list["Draft"]:
    """Add the collation and other settings, from the server's command, option files or action."""
    for server in draft.servers:
        inputs = (f"{name}={variable.value}" for name, variable in server.variables.items() if variable.value)
        changes = (
            match[1] for match, _ in draft.setup_statements(r"(?i)\bset\s+(?:global\s+|@@global\.)(.*)")
        )
        found = re.findall(_SETTING, "\n".join([server.command, *inputs, *changes]))
        settings = {re.sub(r"\W", "_", name.lower()): value for name, value in found}
        for match, _ in draft.setup_statements(_OF_A_DATABASE):
            if draft.table.get("database") in re.findall(r"[\w-]+", match[0]):
                settings["collation_server"] = match[1]
        if "collation_server" in settings:
            settings["character_set_server"] = settings["collation_server"].partition("_")[0]
        if "sql_mode" in settings:  # MySQL 8 no longer knows this mode.
            settings["sql_mode"] = re.sub("NO_AUTO_CREATE_USER,?", "", settings["sql_mode"]).strip(",")
        if settings:
            draft.set("settings", settings, server.where)
    return [draft]


def destinations(
    driver: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Iterator[tuple[str, int, str | None]]:
    """Tell the egress guard the host or socket file, port and database of mysqlclient's `connect`.

    This follows the client library's rules, but does not read option files.
    """
    given = {**dict(zip(_CONNECT_PARAMETERS, arguments, strict=False)), **keywords}
    port = int(given.get("port") or client_variables.get().get("MYSQL_TCP_PORT") or TRAITS.default_ports[0])
    database = given.get("database") or given.get("db")
    host = given.get("host") or "localhost"
    if host != "localhost":
        yield host, port, database
    elif socket := given.get("unix_socket") or client_variables.get().get("MYSQL_UNIX_PORT"):
        yield socket, port, database
    else:  # Each build of the library has one of these written into it.
        yield from ((file, port, database) for file in TRAITS.socket_files if Path(file).exists())
