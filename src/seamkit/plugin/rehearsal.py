"""Does one job of a rehearsal inside pytest. `gates/rehearsal.py` loads it with `-p`, and nothing else does.

A rehearsal runs in pytest so that a database is built, sealed and reset exactly as for the project's tests,
Django's included. The upgrade is the work of a session fixture, so every old test starts from its result.
Imports wait until seamkit is active, which makes them quicker.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Generator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from seamkit.runtime.run import Run
    from seamkit.spi import Service
    from seamkit.sql.rehearsal import Upgrade

#: The fields are those of `gates.rehearsal.Job`.
_JOB: dict[str, Any] = {}
#: Holds the job, and takes its results.
_FOLDER = Path(os.environ.get("SEAMKIT_REHEARSAL", ""))
#: The tests that need not run, which is known only after the upgrade.
_UNAFFECTED: pytest.StashKey[set[str]] = pytest.StashKey()
_LACKS_DJANGO: pytest.StashKey[bool] = pytest.StashKey()
_FIRST_TEST = "seamkit_rehearsal"
# One process, one order, every test, and real migrations, whatever the project's `addopts` say.
_OPTIONS = {
    "numprocesses": 0,
    "dist": "no",
    "maxfail": 0,
    "nomigrations": False,
    "randomly_reorganize": False,
    "randomly_seed": 1,
}


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Read the job. A conftest.py that no longer loads must not hide what the migrations do."""
    _JOB.update(json.loads((_FOLDER / "job").read_text()))
    vars(early_config.known_args_namespace).update(_OPTIONS)
    try:
        yield
    except Exception as error:
        if _JOB["runs_tests"] or type(error).__name__ != "ConftestImportFailure":
            raise
        early_config.pluginmanager._noconftest = True


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    vars(config.option).update(_OPTIONS)
    return (yield)


def pytest_ignore_collect() -> bool | None:
    return None if _JOB["runs_tests"] else True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Keep the tests that may use the service, behind an empty test whose set-up does the job."""
    from seamkit.plugin.coverage import MEASURING
    from seamkit.plugin.needs import also_ask, django_alias, is_unit_test, requested_services

    yield
    run, key = _run(session.config), _JOB["key"]
    (_FOLDER / "collected").write_text(str(len(items)))
    session.config.stash[MEASURING] = True  # The run report then has the tables that each test used.
    left_out = set(_JOB["left_out"])
    only_by_fixture = _is_reached_only_by_its_fixture(run, key)
    items[:] = [
        item
        for item in items
        if _JOB["runs_tests"]
        and not (is_unit_test(item) or item.nodeid in left_out)
        and (key in requested_services(item) or not only_by_fixture)
        and (not _JOB["only_files"] or item.nodeid.partition("::")[0] in _JOB["only_files"])
    ]
    first = pytest.Function.from_parent(session, name=_FIRST_TEST, callobj=lambda: None)
    also_ask(first, [key])
    if session.config.pluginmanager.hasplugin("timeout"):
        first.add_marker(pytest.mark.timeout(0))
    service = run.services[key]
    if alias := django_alias(service):
        if _has_pytest_django(session.config):
            first.add_marker(pytest.mark.django_db(databases=sorted({alias, "default"})))
            import_module("django.conf").settings.MIGRATION_MODULES = _migration_modules()
            import_module("django.db").connections.settings[alias]["TEST"]["MIGRATE"] = True
        elif key in run.leases:  # It has started eagerly, and nothing else will migrate it.
            session.config.stash[_LACKS_DJANGO] = True
        else:
            service.config = _with_django(service, run.project.root, sys.path)
    items.insert(0, first)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skip a test that the upgrade cannot affect, and tell the user's terminal how far the tests are."""
    if item.nodeid in item.config.stash.get(_UNAFFECTED, ()):
        pytest.skip("it touches no table that the upgrade affects")
    (_FOLDER / "progress").write_text(item.nodeid if item.name != _FIRST_TEST else "")


@pytest.fixture(scope="session", autouse=True)
def _seamkit_rehearsal(request: pytest.FixtureRequest) -> None:
    from seamkit.plugin.needs import django_alias

    run, key = _run(request.config), _JOB["key"]
    request.getfixturevalue(key)
    if django_alias(run.services[key]) and _has_pytest_django(request.config):
        request.getfixturevalue("django_db_setup")
    result = _do_job(run, key, lacks_django=_LACKS_DJANGO in request.config.stash)
    (_FOLDER / "upgrade").write_text(result.model_dump_json())
    if result.failure or not _JOB["runs_tests"]:
        pytest.exit("the rehearsal's job is done", 0)
    if result.affected_tables is not None:
        affected = set(result.affected_tables)
        unaffected = {test for test, tables in _JOB["touched"].items() if affected.isdisjoint(tables)}
        request.config.stash[_UNAFFECTED] = unaffected


def pytest_sessionfinish() -> None:
    """Note the changed files that were imported from the work tree, which the base's tests must not do."""
    imported = {os.path.realpath(file) for file in _imported_files()}
    (_FOLDER / "new code").write_text(", ".join(sorted(imported.intersection(_JOB["changed_modules"]))))


def _do_job(run: Run, key: str, *, lacks_django: bool) -> Upgrade:
    from seamkit.config.project import Project
    from seamkit.core.errors import SeamkitError
    from seamkit.core.schedule import closure
    from seamkit.plugin.needs import django_alias
    from seamkit.runtime.catalog import load_service
    from seamkit.spi import LeaseRequest
    from seamkit.sql.rehearsal import Executed, Upgrade, pending_steps
    from seamkit.sql.template import GateWatch

    service, lease = run.services[key], run.leases[key]
    rehearser = import_module(f"seamkit.services.{service.code.lower()}.rehearsal").REHEARSER
    upstream = [run.leases[other].env for other in sorted(closure(run.graph, [key]) - {key})]
    variables = {name: value for exports in upstream for name, value in exports.items()}

    def recipe_of(config: Any, root: Path) -> Any:
        request = LeaseRequest(lease.server, run.owner, config.export, variables, run.workspace)
        return rehearser.recipe_class(request, config.model_copy(update={"seed": ()}), root)

    old = recipe_of(service.config, run.project.root)
    if lacks_django:
        late = recipe_of(_with_django(service, run.project.root, sys.path), run.project.root)
        if failure := rehearser(lease, late).upgrade(late.steps[-1:], generate_rows=False).failure:
            pytest.fail(failure.error, pytrace=False)
    if not _JOB["new_root"]:
        return Upgrade(schema_=rehearser(lease, old).schema())
    project = Project.find(Path(_JOB["new_root"]))
    new_service = load_service(key, project.settings.services[key], project)
    with pytest.MonkeyPatch.context() as patch:
        # Programs inherit these paths, and must import the new code.
        old_tree, new_tree = _JOB["trees"]
        patch.setattr(sys, "path", [os.path.abspath(entry).replace(old_tree, new_tree) for entry in sys.path])  # noqa: PTH100
        patch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", "").replace(old_tree, new_tree))
        config = (
            _with_django(new_service, project.root, sys.path)
            if django_alias(new_service)
            else new_service.config
        )
        new = recipe_of(config, project.root)
        new.watch = GateWatch(project.root, lambda: _JOB["migrations"])
        try:
            steps = pending_steps(old.steps, new.steps, rerun_programs=_JOB["rerun_programs"])
        except SeamkitError as error:
            return Upgrade(failure=Executed(text="", error=f"{error.cause}: {error.evidence}"))
        result: Upgrade = rehearser(lease, new).upgrade(steps, generate_rows=_JOB["generates_rows"])
    return result


def _with_django(service: Service[Any], root: Path, path: list[str]) -> Any:
    """The service's settings, with Django's migrations as their last step."""
    import re

    from django.conf import settings

    from seamkit.config.validation import invalid
    from seamkit.django_support.migrating import template_step

    module = settings.SETTINGS_MODULE if settings.configured else os.environ.get("DJANGO_SETTINGS_MODULE")
    if not module and (root / "manage.py").exists():
        named = re.search(r"""DJANGO_SETTINGS_MODULE['"],\s*['"]([\w.]+)""", (root / "manage.py").read_text())
        module = named and named[1]
    if not module:
        raise invalid("a rehearsal needs Django's settings in a module", "Set DJANGO_SETTINGS_MODULE.")
    changes: dict[str, Any] = {"TEST": {"MIGRATE": True}}
    if settings.configured:
        changes["MIGRATION_MODULES"] = _migration_modules()
    step = template_step(service.config.django, service.traits.django_engines, module, path, changes=changes)
    return service.config.model_copy(update={"migrations": (*service.config.migrations, step)})


def _migration_modules() -> dict[str, str | None]:
    """Django's MIGRATION_MODULES, unless it turns migrations off, as settings for tests often do."""
    modules = import_module("django.conf").settings.MIGRATION_MODULES
    return modules if isinstance(modules, dict) and any(modules.values()) else {}


def _has_pytest_django(config: pytest.Config) -> bool:
    return config.pluginmanager.hasplugin("django") and import_module("django.conf").settings.configured


def _is_reached_only_by_its_fixture(run: Run, key: str) -> bool:
    """Whether a test that does not name the service's fixture has no way to learn its address."""
    config = run.services[key].config
    if (
        config.export
        or config.local_port
        or config.django
        or any(key in needs for needs in run.graph.values())
    ):
        return False
    own = (Path(file) for file in _imported_files() if file.startswith(_JOB["trees"][0]))
    return not any(b"getfixturevalue" in file.read_bytes() for file in own)


def _imported_files() -> list[str]:
    # Not by attribute, which would make a lazy module load.
    modules = [module for module in list(sys.modules.values()) if type(module) is type(sys)]
    return [file for module in modules if isinstance(file := vars(module).get("__file__"), str)]


def _run(config: pytest.Config) -> Run:
    from seamkit.plugin.state import RUN

    return config.stash[RUN]
