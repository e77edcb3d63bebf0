"""Tells the egress guard where a call of psycopg's or psycopg2's `connect` leads.

Those drivers connect in C, where the guard cannot see, so this follows libpq's rules for the arguments, the
environment and the service file. It must not import a driver that the caller does not use.
"""

import configparser
import getpass
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import Any

from seamkit.services.postgres.traits import TRAITS
from seamkit.spi.traits import client_variables

_VARIABLES = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "service": "PGSERVICE",
}
_USUAL_PORT = 5432


def destinations(
    driver: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Iterator[tuple[str, int, str | None]]:
    """Yield each host or socket file that the call may try, with its port and the database."""
    text = arguments[0] if arguments else keywords.get("conninfo") or keywords.get("dsn")
    try:
        written = _parse(driver, text) if text else {}
    except Exception:
        return  # the driver is about to say what is wrong with it
    named = {"dbname": keywords.get("database"), **keywords}
    written |= {name: str(named[name]) for name in _VARIABLES if named.get(name) is not None}
    ambient = {name: client_variables.get().get(variable, "") for name, variable in _VARIABLES.items()}
    given = ambient | _service(written.get("service", ambient["service"])) | written

    database = given["dbname"] or given["user"] or _system_user()
    ports = given["port"].split(",")
    hosts = zip_longest(given["hostaddr"].split(","), given["host"].split(","), fillvalue="")
    for number, (address, name) in enumerate(hosts):
        text = ports[min(number, len(ports) - 1)].strip()
        host, port = address or name, int(text) if text.isdecimal() else _USUAL_PORT
        if host:
            yield f"{host}/.s.PGSQL.{port}" if host.startswith("/") else host, port, database
        else:  # which of them is the default depends on how libpq was built
            yield from ((file.format(port=port), port, database) for file in TRAITS.socket_files)


def _parse(driver: str, text: Any) -> dict[str, str]:
    if driver == "psycopg2":
        return dict(import_module("psycopg2.extensions").parse_dsn(text))
    return dict(import_module("psycopg.conninfo").conninfo_to_dict(text))


def _service(name: str) -> dict[str, str]:
    if not name:
        return {}
    files = configparser.ConfigParser(interpolation=None, strict=False)
    shared = Path(client_variables.get().get("PGSYSCONFDIR", "/etc/postgresql-common"), "pg_service.conf")
    with suppress(configparser.Error, UnicodeError):
        files.read(
            [shared, client_variables.get().get("PGSERVICEFILE") or Path.home() / ".pg_service.conf"], "utf-8"
        )
    return dict(files[name]) if name in files else {}


def _system_user() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None
