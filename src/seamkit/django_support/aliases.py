"""Decides which database each of Django's aliases gets, so that no test reaches the developer's own.

`LeasedAliases` puts leases in the place of the test databases that Django would create, migrate and flush.
`refuse_real_aliases` stops a connection through any alias that still names a real database. `ChildAliases`
answers the same question for a test's child processes.
"""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import pytest
from django.apps import apps
from django.conf import settings
from django.db import OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.utils import ConnectionHandler

from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.django_support import migrating
from seamkit.django_support.addresses import (
    NOWHERE,
    Entry,
    configure_settings_with,
    find_hosts,
    find_leaders,
    is_in_memory,
    is_sqlite,
    lead_nowhere,
    point_at,
)
from seamkit.spi import Lease

_ADDRESS = ("HOST", "PORT", "NAME", "USER", "PASSWORD")


class Leases(Protocol):
    """What `LeasedAliases` needs from the pytest plugin."""

    def take(self, alias: str) -> Lease:
        """The alias's lease, held by the current test."""

    def keep(self, alias: str) -> None:
        """Make the lease's present state the clean one, for the rest of the run."""

    def notice(self, text: str) -> None:
        """Add a line to the run's summary."""

    def migrating(self, alias: str) -> AbstractContextManager[None]:
        """Show on the terminal that the alias is being migrated, and then how long that took."""


class LeasedAliases:
    """Patches Django so that aliases use leases. `engines` has the backends for each leased alias.

    When the settings load, every server's alias is pointed at `NOWHERE`. It gets its lease's address only
    when Django creates its test database, or first connects.
    """

    def __init__(
        self, engines: Mapping[str, Sequence[str]], leases: Leases, patch: pytest.MonkeyPatch
    ) -> None:
        self._engines = engines
        self._leases = leases
        self._patch = patch
        #: For each alias whose template lacks Django's tables, the reason.
        self.obstacles: dict[str, str] = {}
        self.receivers = migrating.Receivers()
        #: By alias, the leased alias that it is, or mirrors.
        self.leaders: dict[str, str] = {alias: alias for alias in engines}
        #: By alias, the NAME that the settings gave it.
        self.real_names: dict[str, str] = {}
        # By alias, the leased alias on whose server Django may create its test database.
        self._server_of: dict[str, str] = {}
        patch.setattr(ConnectionHandler, "configure_settings", configure_settings_with(self._rewrite))
        self.wrap(BaseDatabaseWrapper, "connect", self._connect)
        self.wrap(BaseDatabaseCreation, "create_test_db", self._create_test_db)
        self.wrap(BaseDatabaseCreation, "destroy_test_db", self._destroy_test_db)
        self.wrap(BaseDatabaseCreation, "set_as_test_mirror", _mirror_whole_address)

    def replace_flush(self) -> None:
        """Skip Django's flush of a lease. The reset does that work, and keeps data migrations' rows."""
        from django.test import TransactionTestCase, testcases

        def unless_a_flush(call_command: Callable[..., Any], name: str, *rest: Any, **options: Any) -> Any:
            is_ours = name == "flush" and options.get("database") in self.leaders
            return None if is_ours else call_command(name, *rest, **options)

        self.wrap(testcases, "call_command", unless_a_flush)
        reset = TransactionTestCase._reset_sequences
        is_static = isinstance(vars(TransactionTestCase)["_reset_sequences"], staticmethod)

        def reset_above_rows(*arguments: Any) -> None:
            reset(*arguments)
            if arguments[-1] in self.leaders:  # Django has set them to 1, under rows that are still there.
                _move_sequences_past_rows(connections[arguments[-1]])

        replacement = staticmethod(reset_above_rows) if is_static else reset_above_rows
        self._patch.setattr(TransactionTestCase, "_reset_sequences", replacement)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, call `wrapper` in place of a function, with that function as first argument."""
        original = getattr(owner, name)
        self._patch.setattr(owner, name, lambda *given, **options: wrapper(original, *given, **options))

    def _rewrite(self, databases: dict[str, Entry]) -> None:
        self.real_names.update({alias: str(entry["NAME"]) for alias, entry in databases.items()})
        if missing := self._engines.keys() - databases.keys():
            raise ConfigError(
                "INTEGRATION.CONFIG_INVALID",
                f"django = {min(missing)!r} names no alias of DATABASES, which has {', '.join(databases)}",
            )
        self._server_of |= find_hosts(databases, self._engines)
        for alias, leader in find_leaders(databases, self._engines).items():
            entry = databases[alias]
            if leader in self._engines:
                self.leaders[alias] = leader
                lead_nowhere(entry, leader, self._engines[leader])
            elif not is_sqlite(entry):
                lead_nowhere(entry, leader)

    def _point_at_lease(self, leader: str) -> Lease:
        lease = self._leases.take(leader)
        for entry in (connections.settings[alias] for alias, its in self.leaders.items() if its == leader):
            point_at(entry, lease)
            entry["TEST"]["NAME"] = entry["NAME"]  # Channels' live server looks for it there.
        return lease

    def _connect(self, connect: Callable[[Any], None], connection: Any) -> None:
        # An app queries as it starts, a conftest.py has replaced `django_db_setup`, or a test uses an alias
        # that it did not name.
        if connection.settings_dict["PORT"] == NOWHERE["PORT"]:
            try:
                if connection.alias not in self.leaders:
                    raise _needs_a_service(connection.alias)
                self._point_at_lease(self.leaders[connection.alias])
            except SeamkitError as error:
                if apps.ready:
                    raise
                raise OperationalError(str(error)) from None  # Apps that start with a query expect this.
        connect(connection)

    def _create_test_db(self, create: Callable[..., str], creation: Any, *given: Any, **options: Any) -> str:
        connection = creation.connection
        alias, entry = connection.alias, connection.settings_dict
        if leader := self.leaders.get(alias):
            lease = self._point_at_lease(leader)
            if lease.server.shared or not _differs_from_a_lease(connection, lease):
                self._finish_migrating(leader)
                self._leases.keep(leader)
                return str(entry["NAME"])
            self.leaders = {other: its for other, its in self.leaders.items() if its != leader}
            self._server_of[alias] = leader
        if is_sqlite(entry):
            return create(creation, *given, **options)
        # On a server that outlives the run, a killed run would leave that database behind.
        if alias not in self._server_of or (lease := self._leases.take(self._server_of[alias])).server.shared:
            raise _needs_a_service(alias)
        point_at(entry, lease)
        name = entry["TEST"]["NAME"] = migrating.guest_database(connection)
        # Only Django's own method keeps the rows for `serialized_rollback`, where it is asked to.
        may_adopt = not (options.get("serialize") or self.receivers.need_this_process())
        if may_adopt and migrating.suits_a_template(connection) and _has_database(lease, name):
            entry["NAME"] = name  # The template's program has made it.
            self._finish_migrating(alias)
        else:
            with self._leases.migrating(alias):
                create(creation, *given, **options | {"autoclobber": True, "keepdb": False})
        self._leases.keep(self._server_of[alias])
        return name

    def _finish_migrating(self, alias: str) -> None:
        """Do in this process what the template's program has not done."""
        obstacle = self.obstacles.get(alias)
        if obstacle:
            self._leases.notice(f"each worker runs Django's migrations, because {obstacle}")
            with self._leases.migrating(alias):
                migrating.migrate(alias)
        elif migrating.lacks_tables(alias):
            migrating.migrate(alias)
        else:
            if self.receivers.need_this_process():
                self._leases.notice(
                    "the template was migrated before tests changed the receivers of Django's migration "
                    "signals. Make that change in a conftest.py, and each worker migrates for itself."
                )
            self.receivers.call_others(alias)

    def _destroy_test_db(
        self, destroy: Callable[..., None], creation: Any, *given: Any, **options: Any
    ) -> None:
        if is_sqlite(creation.connection.settings_dict):
            destroy(creation, *given, **options)
        else:  # It goes with the lease or its server.
            creation.connection.close()


def _mirror_whole_address(mirror: Callable[..., None], creation: Any, primary: Entry) -> None:
    """Django copies only NAME, which would leave the mirror on no server."""
    mirror(creation, primary)
    if creation.connection.settings_dict["PORT"] == NOWHERE["PORT"]:
        creation.connection.settings_dict.update({name: primary[name] for name in _ADDRESS})


def _differs_from_a_lease(connection: Any, lease: Lease) -> bool:
    """Whether TEST asks Postgres for an encoding or a template, which only a new database can have."""
    test = connection.settings_dict["TEST"]
    if connection.vendor != "postgresql":
        return False
    if (test["CHARSET"] or "utf8").lower().replace("-", "") not in ("utf8", "unicode"):
        return True
    template = test.get("TEMPLATE")
    return template not in (None, "", "template0") and _has_database(lease, template)


def _has_database(postgres: Any, name: str) -> bool:
    return bool(postgres.committed("select 1 from pg_database where datname = %s", [name]))


def _move_sequences_past_rows(connection: Any) -> None:
    from django.core.management.color import no_style

    tables = set(connection.introspection.table_names())
    models = [model for model in apps.get_models(include_auto_created=True) if model._meta.db_table in tables]
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)


def _needs_a_service(alias: str) -> ConfigError:
    return ConfigError(
        "INTEGRATION.DJANGO_ALIAS_UNSAFE",
        f"the Django alias {alias!r} has no lease, and its own database is not for tests",
        remedy=f'Add a service with django = "{alias}", or make the alias a TEST MIRROR of one that has.',
    )


def refuse_real_aliases(is_seamkits: Callable[[Entry], bool], patch: pytest.MonkeyPatch) -> None:
    """Refuse to connect through an alias that kept its NAME, which a test database never does."""
    names = {alias: entry["NAME"] for alias, entry in connections.settings.items()}
    connect = BaseDatabaseWrapper.connect

    def connect_unless_real(connection: Any) -> None:
        entry = connection.settings_dict
        kept_its_name = connection.alias in names and entry["NAME"] == names[connection.alias]
        if kept_its_name and not (_is_throwaway(entry) or is_seamkits(entry)):
            raise ConfigError(
                "INTEGRATION.DJANGO_ALIAS_UNSAFE",
                f"the Django alias {connection.alias!r} names {entry['NAME']}, which is neither a lease "
                "nor a test database",
                remedy=f'Add a service with django = "{connection.alias}", and remove any django_db_setup '
                "of your own that makes no test databases.",
            )
        connect(connection)

    patch.setattr(BaseDatabaseWrapper, "connect", connect_unless_real)


def _is_throwaway(entry: Entry) -> bool:
    if is_sqlite(entry):
        return is_in_memory(entry) or str(entry["NAME"]) == str(entry["TEST"]["NAME"])
    return str(entry["PORT"]) == str(NOWHERE["PORT"])


class ChildAliases:
    """Says what each alias of a Python child gets: the test's own database, or a refusal.

    `real_names` has the NAME that the project's settings give each alias. `leased` gives, for an alias
    that a service stands for, that service's engines and its lease if it has one yet.
    `is_harmless` says whether an entry for a server may stay as it is.
    """

    def __init__(
        self,
        root: Path,
        real_names: Mapping[str, str],
        leased: Callable[[str], tuple[Sequence[str], Lease | None] | None],
        is_harmless: Callable[[Entry], bool],
        on_refusal: Callable[[str], None],
    ) -> None:
        self._real_names = real_names
        self._root = root
        self._leased = leased
        self._is_harmless = is_harmless
        self._on_refusal = on_refusal

    def plan(self, alias: str, entry: Entry, is_connecting: bool) -> dict[str, Any] | None:
        """What the child is to do with its entry for the alias. None leaves the entry as it is.

        Otherwise the child uses `address`, or raises `error` at its first connection if that is empty.
        """
        if self._is_a_tests_own_file(entry):
            return None
        engines: Sequence[str] = ()
        address: Entry = {}
        if leased := self._leased(alias):
            engines, lease = leased
            if lease:
                point_at(address, lease)
        elif is_in_memory(entry) or (not is_sqlite(entry) and self._is_harmless(entry)):
            return None
        else:
            address = self._test_database(alias, entry)
        error = ConfigError(
            "INTEGRATION.DJANGO_ALIAS_UNSAFE",
            f"the Django alias {alias!r} of a child process names {entry['NAME']}, and the test has no "
            "database for that alias which a child could share",
            remedy=f'Add a service with django = "{alias}", or give a SQLite alias a file as its TEST NAME. '
            "The test must use the database itself.",
        )
        if is_connecting and not address:
            self._on_refusal(error.cause)
        return {"engines": engines, "address": address, "error": str(error)}

    def _is_a_tests_own_file(self, entry: Entry) -> bool:
        if "FILE" not in entry or entry["NAME"] in self._real_names.values():
            return False
        file, temporary = Path(entry["FILE"]), Path(tempfile.gettempdir()).resolve()
        return file.is_relative_to(temporary) and not file.is_relative_to(self._root)

    def _test_database(self, alias: str, entry: Entry) -> Entry:
        """The address of the test database that Django made for the alias, if a child can share it."""
        ours = connections.settings.get(alias) if settings.configured and alias in self._real_names else None
        if not ours or is_sqlite(ours) != is_sqlite(entry) or is_in_memory(ours):
            return {}
        if ours["PORT"] == NOWHERE["PORT"] or str(ours["NAME"]) == self._real_names[alias]:
            return {}
        address = {name: str(ours[name]) for name in _ADDRESS}
        return address | {"NAME": os.path.realpath(ours["NAME"])} if is_sqlite(ours) else address
