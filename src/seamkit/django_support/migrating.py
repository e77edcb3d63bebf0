"""Runs Django's migrations for one alias, as Django's test runner would.

Usually `template_step` adds a step that runs this file as a program on the template, once for all workers.
Where that program cannot do what pytest's process would, each worker calls `migrate` on its own lease.
On a dedicated server the program also makes the databases of the guests: the aliases with no lease.
`Receivers` tells apart the receivers of Django's migration signals that the program calls from the others.
"""

import hashlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_migrate, pre_migrate
from django.db.utils import ConnectionHandler

from seamkit.core.urls import login_of
from seamkit.django_support.addresses import (
    Entry,
    configure_settings_with,
    find_hosts,
    find_leaders,
    is_sqlite,
    lead_nowhere,
    point_at,
)

if TYPE_CHECKING:
    from seamkit.sql.steps import Step

#: The program reads its job, as JSON, from the variable with this prefix and its own argument.
_JOB_VARIABLE = "SEAMKIT_DJANGO_JOB_"
# What a conftest.py may have changed, so that the settings module alone would not tell.
_PASSED_ON = ("INSTALLED_APPS", "AUTH_USER_MODEL", "DATABASE_ROUTERS", "DEFAULT_AUTO_FIELD", "USE_TZ")


def template_step(
    alias: str,
    engines: Sequence[str],
    module: str | None,
    path: Sequence[str],
    *,
    with_migrations: bool = True,
    leased: Mapping[str, Sequence[str]] | None = None,
    changes: Mapping[str, Any] | None = None,
    conftests: Sequence[str] = (),
) -> "Step":
    """The step that migrates the alias, with the settings of `module` and with `path` as `sys.path`.

    `changes` replace settings, and under "TEST" those of the alias. `conftests` are files to run first,
    relative to the project's root. With no `module`, one of them or the environment names it.
    With `leased`, which has the backends of every leased alias, the step also migrates the alias's guests.
    """
    from seamkit.sql.steps import Step  # Slow to import, and the program below has no need of it.

    changes = dict(changes or {})
    test = {**changes.pop("TEST", {}), **({} if with_migrations else {"MIGRATE": False})}
    leased = leased if leased and with_migrations else {}
    job = {"alias": alias, "engines": engines, "module": module, "conftests": conftests, "leased": leased}
    job_text = json.dumps([job, changes, test])
    # The command is part of the template's hash. The path is not, since it differs between checkouts.
    digest = hashlib.sha256(job_text.encode()).hexdigest()[:16]
    os.environ[_JOB_VARIABLE + digest] = json.dumps({**job, "settings": changes, "test": test, "path": path})
    return Step(command=("python", "-m", __name__, digest))


def present_settings(alias: str) -> dict[str, Any] | None:
    """The `changes` that give the program this process's settings. None where that cannot be done."""
    routers_are_named = all(isinstance(router, str) for router in settings.DATABASE_ROUTERS)
    if not (settings.SETTINGS_MODULE in sys.modules and routers_are_named):
        return None
    # pytest-django puts an object there that has only `in` and `[]`.
    modules, test = settings.MIGRATION_MODULES, connections.settings[alias]["TEST"]
    return {
        **{name: getattr(settings, name) for name in _PASSED_ON},
        "MIGRATION_MODULES": {label: modules[label] for label in apps.app_configs if label in modules},
        "TEST": {name: test[name] for name in ("MIGRATE", "CHARSET", "COLLATION")},
    }


class Receivers:
    """Knows which receivers the settings and the apps connected. The program calls those, and no others."""

    def __init__(self) -> None:
        self._of_apps = self._connected() if apps.ready else set()

    @contextmanager
    def loading_apps(self) -> Iterator[None]:
        """Count the receivers that are connected during the block as the apps' own."""
        before = self._connected()
        yield
        self._of_apps |= self._connected() - before

    def need_this_process(self) -> bool:
        """Whether tests have disconnected a receiver, or connected one that must precede the migrations."""
        return bool(self._of_apps - self._connected() or self._others(pre_migrate))

    def call_others(self, alias: str) -> None:
        """Send both signals to the receivers that the program did not know, as `migrate` would have."""
        if not (self._others(pre_migrate) or self._others(post_migrate)):
            return
        from django.core.management.sql import emit_post_migrate_signal, emit_pre_migrate_signal
        from django.db.migrations.executor import MigrationExecutor

        executor = MigrationExecutor(connections[alias])
        plan = executor.migration_plan(executor.loader.graph.leaf_nodes(), clean_start=True)
        state = executor.loader.project_state()
        with self.only(of_apps=False):
            emit_pre_migrate_signal(0, False, alias, apps=state.apps, plan=plan)
            emit_post_migrate_signal(0, False, alias, apps=state.apps, plan=plan)

    @contextmanager
    def only(self, *, of_apps: bool) -> Iterator[None]:
        """For the length of the block, disconnect all but the apps' receivers, or just those."""
        whole = {signal: signal.receivers for signal in (pre_migrate, post_migrate)}
        for signal, receivers in whole.items():
            signal.receivers = [row for row in receivers if ((signal, row[0]) in self._of_apps) == of_apps]
            signal.sender_receivers_cache.clear()
        try:
            yield
        finally:
            for signal, receivers in whole.items():
                signal.receivers = receivers
                signal.sender_receivers_cache.clear()

    def _others(self, signal: Any) -> bool:
        return any((signal, row[0]) not in self._of_apps for row in signal.receivers)

    def _connected(self) -> set[tuple[Any, Any]]:
        return {(signal, row[0]) for signal in (pre_migrate, post_migrate) for row in signal.receivers}


def migrate(alias: str) -> None:
    """Migrate in pytest's own process, and note for the gate what each migration file sends."""
    from django.db.migrations import Migration

    from seamkit.sql.template import GateWatch

    if not (watch := GateWatch.current):
        _apply_migrations(alias)
        return
    sent, apply = watch.sent_by_django.setdefault(alias, {}), Migration.apply

    def apply_and_note(migration: Any, *arguments: Any, **options: Any) -> Any:
        file = sys.modules[type(migration).__module__].__file__ or ""
        statements = sent.setdefault(os.path.relpath(file, watch.root), [])

        def note(execute: Callable[..., Any], sql: object, *rest: Any) -> Any:
            statements.append(str(sql))
            return execute(sql, *rest)

        with connections[alias].execute_wrapper(note):
            return apply(migration, *arguments, **options)

    Migration.apply = apply_and_note
    try:
        _apply_migrations(alias)
    finally:
        Migration.apply = apply


def _apply_migrations(alias: str) -> None:
    """This also makes the tables of apps that have no migrations."""
    connection, modules = connections[alias], settings.MIGRATION_MODULES
    if connection.vendor == "mysql" and (options := connection.creation.sql_table_creation_suffix()):
        with connection.cursor() as cursor:  # CHARSET and COLLATION under TEST
            cursor.execute(f"alter database {options}")
    if connection.settings_dict["TEST"]["MIGRATE"] is False:
        settings.MIGRATION_MODULES = dict.fromkeys(apps.app_configs)
    try:
        call_command(
            "migrate", database=alias, run_syncdb=True, interactive=False, verbosity=0, skip_checks=True
        )
    finally:
        settings.MIGRATION_MODULES = modules
    call_command("createcachetable", database=alias, verbosity=0)


def lacks_tables(alias: str) -> bool:
    """Whether a model has no table, as one that a test module defines."""
    from seamkit.spi.lease import OWN_PREFIX  # Slow to import, and the program below has no need of it.

    connection = connections[alias]
    with connection.execute_wrapper(lambda execute, sql, *rest: execute(f"{OWN_PREFIX} {sql}", *rest)):
        tables = set(connection.introspection.table_names(include_views=True))
    return not set(connection.introspection.django_table_names()) <= tables


def guest_database(guest: Any) -> str:
    """The name of the test database for a guest's connection, while that names the lease's."""
    return f"test_{guest.settings_dict['NAME']}_{list(connections).index(guest.alias)}"


def suits_a_template(guest: Any) -> bool:
    """Whether a guest's connection is for Postgres, and asks for nothing unusual under TEST."""
    test = guest.settings_dict["TEST"]
    return guest.vendor == "postgresql" and test["MIGRATE"] and not (test["CHARSET"] or test.get("TEMPLATE"))


def _migrate_guest(guest: Any, host: Any) -> None:
    """Make a guest's database. If its migrations fail or use another alias, leave it to the workers.

    Django migrates a guest only for tests that use it, so this must leave no trace in another database.
    """
    connect, others_used = BaseDatabaseWrapper.connect, []

    def connect_only_guest(connection: Any) -> None:
        if connection.alias != guest.alias:
            others_used.append(connection.alias)  # The caller may swallow the error.
            raise OperationalError(f"{connection.alias} is closed while {guest.alias} is migrated")
        connect(connection)

    name = guest.settings_dict["NAME"] = guest_database(guest)
    host.cursor().execute(f"create database {host.ops.quote_name(name)}")
    connections.close_all()
    with suppress(Exception), patch.object(BaseDatabaseWrapper, "connect", connect_only_guest):
        _apply_migrations(guest.alias)
        if not others_used:
            return
    host.cursor().execute(f"drop database {host.ops.quote_name(name)} with (force)")


def _migrate_template(job: dict[str, Any]) -> None:
    from django.test.utils import setup_test_environment

    url = urlsplit(os.environ["SEAMKIT_TEMPLATE_URL"])
    user, password = login_of(url.geturl())
    template = SimpleNamespace(
        host=url.hostname, port=url.port, database=unquote(url.path[1:]), user=user, password=password
    )

    guests: list[str] = []

    def rewrite(databases: dict[str, Entry]) -> None:
        leaders = find_leaders(databases, job["leased"])
        for alias, host in find_hosts(databases, job["leased"]).items():
            if host == job["alias"] and leaders[alias] == alias:
                guests.append(alias)
        for alias, entry in databases.items():
            if alias == job["alias"]:
                lead_nowhere(entry, alias, job["engines"])
                point_at(entry, template)
                entry["TEST"].update(job["test"])
            elif is_sqlite(entry):
                entry["NAME"] = ":memory:"
            else:
                lead_nowhere(entry, alias)

    receivers, set_up = Receivers(), django.setup

    def set_up_and_note_receivers(*arguments: Any, **options: Any) -> None:
        with receivers.loading_apps():
            set_up(*arguments, **options)

    sys.path[:] = job["path"]
    ConnectionHandler.configure_settings = configure_settings_with(rewrite)
    django.setup = set_up_and_note_receivers  # A conftest.py may be the first to call it.
    if job["module"]:
        os.environ["DJANGO_SETTINGS_MODULE"] = job["module"]
        with receivers.loading_apps():
            for name, value in job["settings"].items():
                setattr(settings, name, value)
            set_up()
    for file in job["conftests"]:
        _run_conftest(Path(file).absolute())
    if not apps.ready:
        django.setup()
    setup_test_environment(debug=False)
    with receivers.only(of_apps=True):
        _apply_migrations(job["alias"])
        for alias in guests:
            if suits_a_template(connections[alias]):
                point_at(connections[alias].settings_dict, template)
                _migrate_guest(connections[alias], host=connections[job["alias"]])


def _run_conftest(file: Path) -> None:
    top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(top))
    runpy.run_module(".".join(file.relative_to(top).with_suffix("").parts))


if __name__ == "__main__":
    _migrate_template(json.loads(os.environ[_JOB_VARIABLE + sys.argv[1]]))
