"""`django = "<alias>"` makes a lease that alias's test database. No alias may reach a real one.

Django's migrations become the last step of the service's `migrations`, just before its lease is made. That
is after collection, or for a service that starts first, at the moment when Django loads its settings.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError
from seamkit.core.schedule import closure
from seamkit.core.terminal import showing_progress
from seamkit.egress.endpoints import canonical, is_local
from seamkit.egress.in_child import DJANGO_LEASES
from seamkit.plugin.egress import GUARD
from seamkit.plugin.exports import selects_only_unit_tests, start_and_export
from seamkit.plugin.leases import current_leases
from seamkit.plugin.needs import CURRENT_TEST, also_ask, django_alias, requested_services, services_to_prepare
from seamkit.plugin.state import RUN, runs_tests
from seamkit.plugin.wide_fixtures import is_setting_up
from seamkit.plugin.worker_leases import WORKER_LEASES
from seamkit.spi import Lease
from seamkit.spi.lease import OWN_PREFIX

if TYPE_CHECKING:
    from seamkit.runtime.run import Run


_DJANGO: pytest.StashKey[_Django] = pytest.StashKey()
_PATCH: pytest.StashKey[pytest.MonkeyPatch] = pytest.StashKey()
#: Tells xdist's workers the settings module and the variables with which their controller made its leases.
_AT_FIRST_VARIABLE = "SEAMKIT_DJANGO_AT_FIRST"
# A template may be built before a conftest.py or its fixtures have run, so these go by its text.
_CHANGES_MIGRATING = r"(?m)^[^#\n]*(pre_migrate|post_migrate\.disconnect|def django_db_use_migrations)"
_CHANGES_SETTINGS = r"""(?m)^[^#\n]*(MIGRATION_MODULES|DATABASE_ROUTERS|\[["']TEST["']\])"""
_ASSIGNMENT = r"(?:os\.)?environ(?:\[.*\] = |\.setdefault|\.update)|settings\.[A-Z_]+ = "
_ASSIGNS_IN_A_HOOK = rf"(?m)^def pytest_configure.*\n(?:(?:[ \t].*)?\n)*?[ \t]+({_ASSIGNMENT})"
#: A conftest.py that does this is run by the template's program too.
_ASSIGNS_AT_IMPORT = rf"(?m)^(?:{_ASSIGNMENT}).*"


def lease_aliases(config: pytest.Config) -> None:
    """Arrange that each alias that a service names is led to its lease, once Django reads its settings."""
    config.stash[_PATCH] = pytest.MonkeyPatch()
    config.add_cleanup(config.stash[_PATCH].undo)
    config.stash[_PATCH].delenv(DJANGO_LEASES, raising=False)  # Those of a `seamkit run` around pytest.
    keys: dict[str, str] = {}
    for key, service in config.stash[RUN].services.items():
        if (alias := django_alias(service)) and keys.setdefault(alias, key) != key:
            raise invalid(f"the services {keys[alias]} and {key} both have django = {alias!r}")
    if keys and not find_spec("django"):
        raise invalid("a service has the key `django`, and Django is not installed")
    if keys:
        config.stash[_DJANGO] = _Django(config, keys)


def start_with_settings(config: pytest.Config, keys: list[str]) -> None:
    """Start these services when Django loads its settings, or at the latest before any conftest.py."""
    if keys:
        config.stash[_DJANGO].waiting = keys


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """Workers inherit what the settings have done to the environment, and would need another template."""
    if (django := config.stash.get(_DJANGO, None)) and django.at_first:
        module, before = django.at_first
        changed = {name for name, _ in before.items() ^ os.environ.items()} - {"PYTHONPATH"}
        variables = {name: before.get(name) for name in changed if not name.startswith("SEAMKIT_")}
        config.stash[_PATCH].setenv(_AT_FIRST_VARIABLE, json.dumps([module, variables]))


def pytest_itemcollected(item: pytest.Item) -> None:
    if (django := item.config.stash.get(_DJANGO, None)) and _uses_the_database(item):
        also_ask(item, django.keys.values())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config, run = session.config, session.config.stash[RUN]
    uses_django = "django.db" in sys.modules and sys.modules["django.conf"].settings.configured
    if not uses_django:
        return
    from django.db import connections

    from seamkit.django_support.aliases import refuse_real_aliases

    if django := config.stash.get(_DJANGO, None):
        django.prepare()
    else:
        _redirect_children(
            config, {alias: str(entry["NAME"]) for alias, entry in connections.settings.items()}
        )
    if _has_a_sql_service(run):
        refuse_real_aliases(partial(_is_on_a_lease, run), config.stash[_PATCH])
        config.stash[WORKER_LEASES].in_framework_transaction = partial(_is_in_a_test_case, run)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if django := item.config.stash.get(_DJANGO, None):
        wanted = item.config.stash[WORKER_LEASES].wanted
        django.retry_without_step([key for key in services_to_prepare(item) if key in wanted])
    return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, object, object]:
    """What a transactional class's `setUpClass` writes, such as `fixtures`, goes with the next flush."""
    value = yield
    django, cases = request.config.stash.get(_DJANGO, None), sys.modules.get("django.test.testcases")
    if django and cases and fixturedef.argname.startswith("_unittest_setUpClass_fixture"):
        flushes = issubclass(request.cls, cases.TransactionTestCase) and not issubclass(
            request.cls, cases.TestCase
        )
        if flushes and runs_tests(request.config.option):
            test = current_leases(request.config)
            test.has_own_state = True
            for key in test.leases.keys() & django.keys.values():
                test.observe(key)  # The writes now count as the test's, so no checkpoint keeps them.
    return value


def close_dead_connections(item: pytest.Item) -> None:
    """Close the connections that a reset has ended by replacing the database. Django opens new ones."""
    if _DJANGO in item.config.stash and requested_services(item):
        for connection in _open_connections():
            if not (connection.in_atomic_block or _is_usable(connection)):
                connection.close()


def _is_usable(connection: Any) -> bool:
    """Django's own check would put a `SELECT 1` into the test's SQL trace on Postgres."""
    if connection.vendor != "postgresql":
        return bool(connection.is_usable())
    with suppress(connection.Database.Error), connection.connection.cursor() as cursor:
        cursor.execute(f"{OWN_PREFIX} select 1")
        return True
    return False


class _Django:
    """Gives `LeasedAliases` the leases that it asks for. `keys` has each alias's service."""

    def __init__(self, config: pytest.Config, keys: dict[str, str]) -> None:
        from django.apps.registry import Apps
        from django.conf import Settings

        from seamkit.django_support.aliases import LeasedAliases

        self.keys = keys
        #: The services that must start before the project's code runs, and have not yet.
        self.waiting: list[str] = []
        #: The settings module and the environment with which a lease was made before collection.
        self.at_first: tuple[str | None, dict[str, str]] | None = None
        self._has_queried_at_start = False
        # For each alias that has been given Django's step, its service's settings without that step.
        self._plain_configs: dict[str, Any] = {}
        self._config = config
        self._run = config.stash[RUN]
        self._engines = {alias: self._run.services[key].traits.django_engines for alias, key in keys.items()}
        self._aliases = LeasedAliases(self._engines, self, config.stash[_PATCH])
        _redirect_children(config, self._aliases.real_names)
        self._aliases.wrap(Settings, "__init__", self._load_settings)
        self._aliases.wrap(Apps, "populate", self._load_apps)
        self._aliases.wrap(config.pluginmanager, "_set_initial_conftests", self._load_conftests)

    def leased(self, alias: str) -> tuple[Sequence[str], Lease | None] | None:
        """The engines and the lease of the service that stands for the alias, if one does."""
        leader = self._aliases.leaders.get(alias)
        return (self._engines[leader], self._run.leases.get(self.keys[leader])) if leader else None

    def prepare(self) -> None:
        """Now that the settings are final, add Django's migrations to each template that is not built yet."""
        self._aliases.replace_flush()
        for alias, key in self.keys.items():
            if key in self._run.leases and alias not in self._plain_configs:
                self._aliases.obstacles.setdefault(alias, f"{key} was started before Django")
        self._add_steps(list(self.keys.values()))

    def retry_without_step(self, keys: list[str]) -> None:
        """Where Django's step fails a lease, do without it. The migrations may need what only pytest has."""
        for alias, key in self.keys.items():
            if key not in keys or key in self._run.leases or alias not in self._plain_configs:
                continue
            try:
                self._run.lease(key)
            except SeamkitError as error:
                if "django_support.migrating" in error.cause:
                    self._run.services[key].config = self._plain_configs.pop(alias)
                    self._run.retry_lease(key)
                    last_line = error.evidence.rpartition("\n")[2]
                    self._aliases.obstacles[alias] = f"a child process got {error.code}: {last_line}"

    def take(self, alias: str) -> Lease:
        key = self.keys[alias]
        if self._config.stash.get(CURRENT_TEST, None):
            test = current_leases(self._config)
            test.take([key])
            return test.leases[key]
        if not runs_tests(self._config.known_args_namespace) or selects_only_unit_tests(self._config):
            raise SeamkitError("INTEGRATION.DJANGO_ALIAS_UNSAFE", f"this run does not start {key}")
        self._has_queried_at_start = not sys.modules["django.apps"].apps.ready
        self._start([key], sys.modules["django.conf"].settings.SETTINGS_MODULE)
        return self._run.lease(key)

    def notice(self, text: str) -> None:
        self._run.notice(f"seamkit: {text}")

    def migrating(self, alias: str) -> AbstractContextManager[None]:
        return showing_progress(self._run.site.terminal, f"migrating Django's database {alias!r}")

    def keep(self, alias: str) -> None:
        if not is_setting_up(self._config):  # Else the wide fixture's own checkpoint takes it in.
            self._config.stash[WORKER_LEASES].checkpoint([self.keys[alias]])

    def _load_settings(self, load: Callable[..., None], settings: Any, settings_module: str) -> None:
        self._start_waiting(settings_module)
        with self._aliases.receivers.loading_apps():
            load(settings, settings_module)

    def _load_conftests(self, load: Callable[..., None], *arguments: Any, **options: Any) -> None:
        self._start_waiting(None)
        load(*arguments, **options)

    def _load_apps(self, populate: Callable[..., None], *arguments: Any, **options: Any) -> None:
        with self._aliases.receivers.loading_apps():
            populate(*arguments, **options)
        if self._has_queried_at_start and sys.modules["django.apps"].apps.ready:
            # Without seamkit, what apps write as they start does not reach the test database either.
            self._has_queried_at_start = False
            for connection in _open_connections():
                connection.close()
            for key in self._run.leases.keys() & self.keys.values():
                self._config.stash[WORKER_LEASES].reset(key)

    def _start_waiting(self, module: str | None) -> None:
        keys, self.waiting = self.waiting, []
        try:
            if keys:
                self._start(keys, module)
        except SeamkitError as error:
            raise pytest.UsageError(str(error)) from None

    def _start(self, keys: list[str], module: str | None) -> None:
        needed = list(closure(self._run.graph, keys))
        self.at_first = self.at_first or (module, dict(os.environ))
        with pytest.MonkeyPatch.context() as patch:
            if self._run.is_worker and _AT_FIRST_VARIABLE in os.environ:
                module, variables = json.loads(os.environ[_AT_FIRST_VARIABLE])
                for name, value in variables.items():
                    patch.setenv(name, value or "")
                    if value is None:
                        patch.delenv(name)
            self._add_steps(needed, module)
            self.retry_without_step(needed)
        start_and_export(self._config, keys)

    def _add_steps(self, keys: list[str], module: str | None = None) -> None:
        """Add Django's step to these services. `module` has the settings, if Django is loading them now."""
        from django.apps import apps
        from django.conf import settings

        from seamkit.django_support.migrating import present_settings, template_step

        for alias, key in self.keys.items():
            service = self._run.services[key]
            if (
                key not in keys
                or key in self._run.leases
                or alias in self._plain_configs | self._aliases.obstacles
            ):
                continue
            changes, conftests = None, []
            obstacle = self._find_in_conftests(_CHANGES_MIGRATING)
            if apps.ready:
                module, changes = settings.SETTINGS_MODULE, present_settings(alias)
                is_loadable = bool(changes)
                if self._aliases.receivers.need_this_process():
                    obstacle = "tests change the receivers of Django's migration signals"
            else:
                setters = _initial_conftests_that_assign(self._config)
                conftests = [os.path.relpath(file, self._run.project.root) for file in setters]
                names = [*os.environ, *setters.values()]
                is_loadable = bool(module) or any("DJANGO_SETTINGS_MODULE" in name for name in names)
                obstacle = obstacle or self._find_in_conftests(_CHANGES_SETTINGS, _ASSIGNS_IN_A_HOOK)
            if not is_loadable or "DJANGO_CONFIGURATION" in os.environ:
                self._aliases.obstacles[alias] = "another process cannot load its settings"
            elif obstacle and not service.config.seed:  # A seed needs Django's tables in the template.
                self._aliases.obstacles[alias] = obstacle
            else:
                step = template_step(
                    alias,
                    self._engines[alias],
                    module,
                    sys.path,
                    with_migrations=not getattr(self._config.known_args_namespace, "nomigrations", False),
                    leased=self._engines if service.dedicated and not obstacle else None,
                    changes=changes,
                    conftests=conftests,
                )
                plain = self._plain_configs[alias] = service.config
                service.config = plain.model_copy(update={"migrations": (*plain.migrations, step)})

    def _find_in_conftests(self, *patterns: str) -> str | None:
        for file, text in self._conftests.items():
            for pattern in patterns:
                if found := re.search(pattern, text):
                    return f"{file.relative_to(self._run.project.root)} has `{found[1].strip()}`"
        return None

    @cached_property
    def _conftests(self) -> dict[Path, str]:
        files = _find_conftests(self._run.project.root, depth=3)
        return {file: file.read_text(errors="replace") for file in files}


def _find_conftests(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(PermissionError), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name == "conftest.py":
                yield Path(entry)
            elif depth and "." not in entry.name and entry.name != "node_modules" and Path(entry).is_dir():
                yield from _find_conftests(Path(entry), depth - 1)


def _initial_conftests_that_assign(config: pytest.Config) -> dict[Path, str]:
    """The conftest.py files that pytest imports first, with their lines that set variables or settings."""
    here, root = config.invocation_params.dir, config.rootpath
    given = config.known_args_namespace.file_or_dir or (config.getini("testpaths") if here == root else [])
    files: list[Path] = []
    for path in [(here / name.partition("::")[0]).resolve() for name in given] or [here]:
        folders = [*reversed(path.parents), path, *path.glob("test*")]
        files += [folder / "conftest.py" for folder in folders if folder.is_relative_to(root)]
    lines = {
        file: " ".join(re.findall(_ASSIGNS_AT_IMPORT, file.read_text(errors="replace")))
        for file in filter(Path.is_file, files)
    }
    return {file: text for file, text in lines.items() if text}


def _redirect_children(config: pytest.Config, real_names: Mapping[str, str]) -> None:
    """Lead a child such as `manage.py` to the leases. Its plain settings name the developer's databases."""
    from seamkit.django_support.aliases import ChildAliases

    run, guard = config.stash[RUN], config.stash[GUARD]
    children = ChildAliases(
        run.project.root,
        real_names,
        leased=lambda alias: config.stash[_DJANGO].leased(alias) if _DJANGO in config.stash else None,
        # With no SQL service, it is for the guard and the seal to say which servers may be reached.
        is_harmless=lambda entry: not _has_a_sql_service(run) or _is_on_a_lease(run, entry),
        on_refusal=guard.refusals.note,
    )
    guard.answer_children("django", children.plan)


def _has_a_sql_service(run: Run) -> bool:
    return any(service.traits.django_engines for service in run.services.values())


def _uses_the_database(item: pytest.Item) -> bool:
    cases, owner = sys.modules.get("django.test.testcases"), getattr(item, "cls", None)
    if cases and owner and issubclass(owner, cases.SimpleTestCase) and owner.databases:
        return True
    fixtures = {"django_db_setup", "live_server"}.intersection(getattr(item, "fixturenames", ()))
    return bool(fixtures or item.get_closest_marker("django_db"))


def _open_connections() -> list[Any]:
    from django.db import connections

    return [wrapper for wrapper in connections.all(initialized_only=True) if wrapper.connection is not None]


def _is_on_a_lease(run: Run, entry: dict[str, Any]) -> bool:
    """Whether an alias names a lease, or another database on a server that seamkit started."""
    host = canonical(str(entry["HOST"]))
    for lease in tuple(run.leases.values()):
        port = str(entry["PORT"] or lease.default_port)
        is_here = is_local(lease.host) and (is_local(host) or host.startswith("/"))
        is_ours = lease.server.provider != "bridge" or entry["NAME"] == getattr(lease, "database", None)
        if is_ours and port == str(lease.port) and (is_here or host == canonical(lease.host)):
            return True
    return False


def _is_in_a_test_case(run: Run, key: str) -> bool:
    """A `TestCase` holds one transaction open for its whole class, and rolls each test back by itself."""
    if key not in run.leases or not run.services[key].traits.django_engines:
        return False
    return any(
        connection.in_atomic_block
        and any(block._from_testcase for block in connection.atomic_blocks)
        and connection.settings_dict["NAME"] == getattr(run.leases[key], "database", None)
        for connection in _open_connections()
    )
