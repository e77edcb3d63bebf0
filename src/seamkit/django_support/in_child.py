"""Leads the aliases of a test's Python child, such as `manage.py`, to the test's own databases.

The child loads this file as it does `egress/in_child.py`, so besides addresses.py it uses only Django and the
standard library. The parent decides what each alias gets, in `aliases.ChildAliases`. Under `seamkit run`
there is no test, and `lead_to_leases` does the work.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import ConnectionHandler, OperationalError

from .addresses import (
    NOWHERE,
    Entry,
    configure_settings_with,
    find_leaders,
    fits_engines,
    is_in_memory,
    is_sqlite,
    lead_nowhere,
    point_at,
)


def lead_aliases(ask: Callable[..., Any]) -> Callable[[], None]:
    """Patch Django, and return a function that undoes it. `ask` sends a request to the parent."""
    configure, connect = ConnectionHandler.configure_settings, BaseDatabaseWrapper.connect
    as_written: dict[str, Entry] = {}

    def plan_for(alias: str, *, is_connecting: bool) -> dict[str, Any] | None:
        try:
            plan: dict[str, Any] | None = ask("django", alias, as_written[alias], is_connecting)
        except OSError:
            return {"engines": (), "address": {}, "error": "the run that started this process has ended"}
        return plan

    def rewrite(databases: dict[str, Entry]) -> None:
        for alias, entry in databases.items():
            as_written[alias] = {name: str(entry[name]) for name in ("ENGINE", "NAME", "HOST", "PORT")}
            if is_sqlite(entry) and not is_in_memory(entry):
                as_written[alias]["FILE"] = os.path.realpath(str(entry["NAME"]).removeprefix("file:"))
            if plan := plan_for(alias, is_connecting=False):
                lead_nowhere(entry, alias, plan["engines"])
                entry.update(plan["address"])
                # Channels' live server reads this. A child that runs `manage.py test` would drop it.
                if "multiprocessing.spawn" in sys.modules:
                    entry["TEST"]["NAME"] = entry["NAME"]

    def connect_unless_nowhere(connection: Any) -> None:
        entry = connection.settings_dict
        is_nowhere = entry["PORT"] == NOWHERE["PORT"] and connection.alias in as_written
        # The test may have got its database since this process started.
        if (
            is_nowhere
            and not is_in_memory(entry)
            and (plan := plan_for(connection.alias, is_connecting=True))
        ):
            if not plan["address"]:
                raise OperationalError(plan["error"])
            entry.update(plan["address"])
        connect(connection)

    def undo() -> None:
        ConnectionHandler.configure_settings, BaseDatabaseWrapper.connect = configure, connect

    ConnectionHandler.configure_settings = configure_settings_with(rewrite)
    BaseDatabaseWrapper.connect = connect_unless_nowhere
    return undo


def lead_to_leases(leases: dict[str, dict[str, Any]]) -> Callable[[], None]:
    """Give a command's aliases their leases, and return a function that undoes it.

    `manage.py test` then makes its own test databases on the leases' servers. So do the other aliases of
    the same engine.
    """

    def rewrite(databases: dict[str, Entry]) -> None:
        given = {alias: SimpleNamespace(**lease) for alias, lease in leases.items() if alias in databases}
        written = {alias: dict(entry) for alias, entry in databases.items()}
        for alias, leader in find_leaders(databases, given).items():
            entry, own = databases[alias], written[leader]
            fitting = (lease for lease in given.values() if fits_engines(own, lease.engines))
            if not (lease := given.get(leader) or next(fitting, None)):
                continue
            lead_nowhere(entry, alias, lease.engines)
            point_at(entry, lease)
            if leader not in given:
                entry["NAME"] = f"{lease.database}__{leader}" if lease.shared else own["NAME"]
            # Django drops a database of this name, which on a shared server could be somebody's own.
            keeps_name = not (lease.shared or is_sqlite(own) or own["TEST"]["NAME"] == lease.database)
            entry["TEST"]["NAME"] = (keeps_name and own["TEST"]["NAME"]) or f"test_{entry['NAME']}"

    undo = partial(setattr, ConnectionHandler, "configure_settings", ConnectionHandler.configure_settings)
    ConnectionHandler.configure_settings = configure_settings_with(rewrite)
    return undo
