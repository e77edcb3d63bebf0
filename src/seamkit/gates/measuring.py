"""Measures coverage during a pytest run, and credits each line to the services of the tests that ran it.

Each attempt of a test is one coverage.py context, and only passed attempts give credit. The result goes
into the run report, where `seam_rules.py` reads it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from coverage import Coverage, CoverageData, version_info

from seamkit.config.project import Project
from seamkit.gates.migrated import MigratedTables
from seamkit.gates.paths import Layout, matches
from seamkit.sql.template import GateWatch

Arcs = set[tuple[int, int]]
# With --cov-context=test, pytest-cov names the contexts, after a test's phases.
_PHASES = ("setup", "run", "teardown")


def start(project: Project) -> Coverage:
    """Start a measurement of our own, in memory, that leaves the user's `.coverage` alone."""
    coverage = Coverage(data_file=None, branch=True, config_file=False)
    coverage.set_option("run:include", [f"{_literal(project.root)}/**"])
    coverage.set_option("run:omit", ["**/site-packages/**"])
    if version_info >= (7, 9):  # before that, there is no such option, and this is the default
        coverage.set_option("run:core", "ctrace")
    coverage.set_option("run:disable_warnings", ["no-data-collected"])
    coverage.start()
    return coverage


def follow_greenlets(coverage: Coverage) -> None:
    """Tell a running tracer about greenlets, whose switches (as in async SQLAlchemy) hide lines.

    coverage.py takes that setting only before it starts, and pytest-cov has started it by now. So this sets
    private attributes of its collector and tracers.
    """
    collector: Any = coverage._collector
    if collector.concur_id_func or not find_spec("greenlet"):
        return
    current_greenlet = import_module("greenlet").getcurrent

    def identify() -> object:
        # Never a thread's own greenlet: the tracer would refer to it weakly, and Python 3.11 can spin for
        # ever in that reference's callback when two threads end together. Any lasting object will do.
        greenlet = current_greenlet()
        return identify if greenlet.parent is None else greenlet

    collector.concur_id_func = identify
    for tracer in collector.tracers:
        if hasattr(tracer, "concur_id_func"):
            tracer.concur_id_func = identify


def watch_migrations(project: Project) -> Callable[[], None]:
    """Have migration steps record their lines and tables, until the returned function is called."""

    @cache
    def python_migrations() -> list[str]:
        layout = Layout(project)
        return [path for path in layout.files() if path.endswith(".py") and layout.is_migration(path)]

    earlier, GateWatch.current = GateWatch.current, GateWatch(project.root, python_migrations)
    return lambda: setattr(GateWatch, "current", earlier)


def _literal(path: Path) -> str:
    """The path as a coverage.py pattern, which has no way to escape a wildcard."""
    return "".join("?" if character in "[]*" else character for character in path.as_posix())


class Attribution:
    """Records which of one process's tests passed, and with which services."""

    def __init__(self, project: Project, coverage: Coverage) -> None:
        self._project = project
        self._coverage = coverage
        self._attempt = 0
        self._passed: dict[str, tuple[int, list[str]]] = {}

    def begin(self, nodeid: str) -> None:
        """Start a new context, for one attempt of a test."""
        self._attempt += 1
        self._coverage.switch_context(f"{nodeid}|{self._attempt}")

    def credit(self, nodeid: str, services: list[str]) -> None:
        """Record that the attempt which began last has passed, and used these services."""
        self._passed[nodeid] = self._attempt, services

    def result(self) -> dict[str, Any]:
        """For each watched file, its arcs from anywhere (`all`) and those credited to each service."""
        layout = Layout(self._project)
        data = self._coverage.get_data()
        files: dict[str, dict[str, Any]] = {}
        for measured in data.measured_files():
            path = layout.relative(self._project.root / measured)
            if is_watched(self._project, path):
                arcs = data.arcs(measured) or []
                credited = (
                    self._by_service(data, measured)
                    if layout.seams_of(path) or layout.is_schema(path)
                    else {}
                )
                files[path] = {"all": arcs, "services": credited}
        migrated = self._add_migration_steps(files)
        return {
            "branches": bool(self._coverage.get_option("run:branch")),
            "files": files,
            "migrated": migrated,
        }

    def _add_migration_steps(self, files: dict[str, dict[str, Any]]) -> dict[str, dict[str, list[str]]]:
        """Credit each service with the lines that its steps ran, and give the tables that they changed."""
        migrated: dict[str, dict[str, list[str]]] = {}
        watch = GateWatch.current or GateWatch(self._project.root, list)
        for service, record in watch.records.items():
            for path, arcs in record.arcs.items():
                if is_watched(self._project, path):
                    file = files.setdefault(path, {"all": [], "services": {}})
                    file["all"] = [*file["all"], *arcs]
                    file["services"][service] = [*file["services"].get(service, ()), *arcs]
            if record.tables is not None:
                migrated[service] = {path: [] for path in record.arcs} | record.tables
        for service, table in self._project.settings.services.items():
            if sent := watch.sent_by_django.get(table.get("django", "")):
                tables = MigratedTables()
                for path, statements in sent.items():
                    tables.add(path, "", ";\n".join(statements))
                found = {path: sorted(names) for path, names in tables.by_file.items() if names}
                migrated[service] = {path: [] for path in sent} | migrated.get(service, {}) | found
        return migrated

    def _by_service(self, data: CoverageData, measured: str) -> dict[str, list[tuple[int, int]]]:
        static = self._coverage.get_option("run:context")
        credited: dict[str, Arcs] = defaultdict(set)
        for context in {name for names in data.contexts_by_lineno(measured).values() for name in names}:
            nodeid, _, suffix = context.removeprefix(f"{static}|" if static else "").rpartition("|")
            attempt, services = self._passed.get(nodeid, (0, []))
            if services and suffix in (str(attempt), *_PHASES):
                data.set_query_context(context)
                arcs = data.arcs(measured) or []
                for service in services:
                    credited[service].update(arcs)
        data.set_query_contexts(None)
        return {service: sorted(arcs) for service, arcs in credited.items()}


def is_watched(project: Project, path: str) -> bool:
    """Whether a rule needs this file's coverage."""
    layout = Layout(project)
    return (
        bool(layout.seams_of(path)) or layout.is_schema(path) or matches(path, project.settings.gate.floors)
    )


def digests(project: Project) -> dict[str, str]:
    """A hash of each watched file, by which the gate can tell that one changed after the run."""
    paths: Iterable[str] = (path for path in Layout(project).files() if is_watched(project, path))
    return {path: digest(project.root / path) for path in paths}


def digest(file: Path) -> str:
    """The hash of a file, whatever its line ends."""
    content = file.read_bytes() if file.is_file() else b""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
