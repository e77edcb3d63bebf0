"""Rewrites the entries of Django's DATABASES.

A test's Python children load this file too, so it uses only Django and the standard library of Python 3.9.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from django.db.utils import ConnectionHandler

Entry = dict[str, Any]
#: An address at which nothing listens. An alias has it until it is given a lease.
NOWHERE = {"HOST": "127.0.0.1", "PORT": 1}
# These OPTIONS would lead past HOST, PORT and NAME, or ask for TLS that a test server lacks.
_ADDRESSING = ("service", "passfile", "host", "hostaddr", "port", "dbname", "database", "db", "unix_socket")
_VENDORS = ("sqlite", "spatialite", "dummy", "postg", "mysql", "oracle", "mssql", "mongo", "clickhouse")
_LOGIN = ("user", "password", "passwd", "read_default_file", "assume_role", "channel_binding")


def is_sqlite(entry: Entry) -> bool:
    """Whether the entry names a file, or memory, and no server."""
    return any(name in entry["ENGINE"] for name in ("sqlite", "spatialite", "dummy"))


def is_in_memory(entry: Entry) -> bool:
    """Whether the entry names a database that only one process can have."""
    return is_sqlite(entry) and (entry["NAME"] in (":memory:", "") or "mode=memory" in str(entry["NAME"]))


def fits_engines(entry: Entry, engines: Sequence[str]) -> bool:
    """Whether the entry's engine is for the same server as `engines`, or names no known server."""
    named = [vendor for vendor in _VENDORS if vendor in entry["ENGINE"]]
    return not named or named[0] in engines[0]


def find_leaders(databases: dict[str, Entry], leased: Collection[str]) -> dict[str, str]:
    """For each alias, the one whose test database it uses: itself, its twin, or the one that it mirrors."""
    first: dict[tuple[str, ...], str] = {}
    twins = {alias: alias for alias in databases}
    for alias in dict.fromkeys([*leased, *databases]):
        entry = databases[alias]
        if not (is_sqlite(entry) or (entry["TEST"]["MIRROR"] and alias not in leased)):
            name = entry["TEST"]["NAME"] or f"test_{entry['NAME']}"
            twins[alias] = first.setdefault((str(entry["HOST"]), str(entry["PORT"]), name), alias)
    return {
        alias: alias if alias in leased else twins.get(entry["TEST"]["MIRROR"], twins[alias])
        for alias, entry in databases.items()
    }


def find_hosts(databases: dict[str, Entry], engines: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each guest, the leased alias on whose server its test database goes.

    A guest is an alias with no lease, for the same kind of server as one that has. `engines` has the
    backends of each leased alias.
    """
    hosts: dict[str, str] = {}
    for alias, leader in find_leaders(databases, engines).items():
        for leased in engines:
            entry = databases[alias]
            if leader not in engines and not is_sqlite(entry) and fits_engines(entry, engines[leased]):
                hosts.setdefault(alias, leased)
    return hosts


def lead_nowhere(entry: Entry, alias: str, engines: Sequence[str] = ()) -> None:
    """Take the developer's own address out of the entry. With `engines`, make it one of those."""
    if engines and not fits_engines(entry, engines):
        is_spatial = ".gis." in entry["ENGINE"]
        spatial = (engine for engine in engines if is_spatial and ".gis." in engine)
        entry.update(ENGINE=next(spatial, engines[0]), OPTIONS={})
    # New tables, since settings often share one between aliases.
    entry["OPTIONS"] = {
        name: value
        for name, value in entry["OPTIONS"].items()
        if name not in _ADDRESSING + _LOGIN and not name.startswith("ssl")
    }
    entry["TEST"] = {**entry["TEST"], "NAME": None}
    entry.update(NOWHERE, NAME=f"seamkit-no-lease-for-{alias}")


def point_at(entry: Entry, lease: Any) -> None:
    """Give the entry the lease's address and login."""
    entry.update(
        HOST=lease.host, PORT=lease.port, NAME=lease.database, USER=lease.user, PASSWORD=lease.password
    )


def configure_settings_with(rewrite: Callable[[dict[str, Entry]], None]) -> Callable[..., dict[str, Entry]]:
    """A `ConnectionHandler.configure_settings` that passes DATABASES through `rewrite` before any use."""
    original = ConnectionHandler.configure_settings

    def configure_settings(handler: ConnectionHandler, given: dict[str, Entry] | None) -> dict[str, Entry]:
        databases: dict[str, Entry] = original(handler, given)
        if given is None:  # Not a handler that a test made for itself.
            databases.update({alias: dict(entry) for alias, entry in databases.items()})
            rewrite(databases)
        return databases

    return configure_settings
