"""The lint's three rules about services, which learn drivers and stand-ins from the types' traits.

- `unlisted_module`: source code that talks to a service must be in a seam.
- `Substitutes`: an integration test must not use an in-memory stand-in.
- `find_breaches`: a unit test must not ask for a service, or connect to one.
"""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from seamkit.config.project import Project
from seamkit.config.validation import invalid, suggest
from seamkit.core.errors import ConfigError
from seamkit.core.findings import Finding
from seamkit.gates.paths import Layout, matches
from seamkit.gates.source import UNPARSABLE, Function, Helpers, Hit, Source, last_name
from seamkit.runtime.catalog import known_types
from seamkit.spi.traits import Traits

_CODE = "ERR_INTEG_UNCLASSIFIED_SEAM_RISK"
_REMEDY = "add it to [[tool.seamkit.seams]]"


_SQLITE_URL = re.compile(r"sqlite3?(\+\w+)?://\S*|django\.db\.backends\.sqlite3")
_SQLITE = "sqlite3.connect"
# A fixture that asks these about the test may well leave integration tests alone.
_ASKS_ABOUT_TEST = frozenset({"fixturenames", "get_closest_marker", "iter_markers", "keywords", "nodeid"})
#: A function, by its file and line. Line 0 stands for what the file runs on import.
_Place = tuple[str, int]
#: The calls that open a connection or make a client in most drivers, as opposed to a value or an error.
_CONNECTS = r"connect|(Async|Blocking)?Connection(Pool)?|from_url|client|\w*Client(Session)?|Session"
#: Libraries for servers that may have no type. Their use is a seam all the same.
_UNTYPED_DRIVERS = Traits(
    drivers=("elasticsearch",),
    connects=r"(Async)?Elasticsearch",
)


class ServiceTypes:
    """The drivers and stand-ins of the built-in types, and of a project's `pkg.module:Class` types."""

    def __init__(self, project: Project) -> None:
        #: Why the project's own types are left out, if they are.
        self.problem: ConfigError | None = None
        try:
            self.classes = known_types(project)
        except ConfigError as problem:
            # A pre-commit hook's environment may lack what they import.
            self.classes, self.problem = known_types(), problem
        kinds = {key: str(table.get("type", key)) for key, table in project.settings.services.items()}
        #: The traits of each configured service, by its key.
        self.configured = {
            key: self.classes[kind].traits for key, kind in kinds.items() if kind in self.classes
        }
        self._traits = [*(service_type.traits for service_type in self.classes.values()), _UNTYPED_DRIVERS]

    @cached_property
    def drivers(self) -> tuple[str, ...]:
        """The modules that talk to any service."""
        return tuple(dict.fromkeys(module for traits in self._traits for module in traits.drivers))

    @cached_property
    def stand_ins(self) -> tuple[str, ...]:
        """The modules and calls that imitate any service in memory."""
        return tuple(dict.fromkeys(module for traits in self._traits for module in traits.stand_ins))

    def connects(self, driver: str, name: str) -> bool:
        """Whether a call of `name` in that driver opens a connection or makes a client."""
        patterns = (_CONNECTS, *(traits.connects for traits in self._traits if driver in traits.drivers))
        return any(re.fullmatch(pattern, name) for pattern in patterns)

    def interceptors(self, driver: str) -> list[str]:
        """The libraries that answer in that driver's place."""
        return [name for traits in self._traits if driver in traits.drivers for name in traits.interceptors]

    def service_for(self, driver: str) -> str | None:
        """The key of the first configured service that the driver talks to."""
        return next((key for key, traits in self.configured.items() if driver in traits.drivers), None)

    def migrations_owner(self) -> str | None:
        """The key of the service to which a migration belongs when none names it."""
        return next((key for key, traits in self.configured.items() if traits.owns_migrations), None)


def within(name: str, modules: Iterable[str]) -> str:
    """The one of `modules` that holds the dotted `name`, or nothing."""
    return next((module for module in modules if f"{name}.".startswith(f"{module}.")), "")


def require_known_services(project: Project) -> None:
    """Raise `ConfigError` for a seam whose service is not configured."""
    services = project.settings.services
    for index, seam in enumerate(project.settings.seams):
        if seam.service not in services:
            raise invalid(
                f"tool.seamkit.seams[{index}].service cannot be {seam.service!r}: no such service is "
                f"configured. {suggest(seam.service, services)}"
            )


def unlisted_module(source: Source, drivers: Sequence[str]) -> Iterator[Hit]:
    """A hit if a module that is in no seam uses one of `drivers`."""
    if used := _drivers_in(source, drivers):
        first = min(used.values(), key=lambda node: node.lineno)
        yield Hit(first, _CODE, f"it uses {', '.join(sorted(used))} and is in no seam: {_REMEDY}")


def unlisted_migration(path: str) -> Finding:
    """The finding for a migration that is in no seam."""
    return Finding(path, 1, _CODE, f"this migration is in no seam: {_REMEDY}")


def empty_seams(project: Project) -> Iterator[Finding]:
    """Findings for seam paths that match no file, and so guard nothing, as after a rename."""
    files = list(Layout(project).files())
    for seam in project.settings.seams:
        for pattern in seam.paths:
            if not any(matches(path, [pattern]) for path in files):
                message = f"the seam path {pattern!r} matches no file: correct or remove it"
                yield Finding("pyproject.toml", 0, _CODE, message, pattern)


def _drivers_in(source: Source, drivers: Sequence[str]) -> dict[str, ast.stmt | ast.expr]:
    """Each driver that the module uses at run time, with the first place that shows it."""
    places: list[tuple[ast.stmt | ast.expr, str]] = [
        (statement, target)
        for statement, _, target in source.imports
        if not _is_for_typing(source, statement) and not _is_error(target)
    ]
    places += [(call, name) for call, name in source.calls if not _is_error(name)]
    found: dict[str, ast.stmt | ast.expr] = {}
    for node, name in places:
        if driver := within(name, drivers):
            found.setdefault(driver, node)
    return found


def _is_for_typing(source: Source, node: ast.AST) -> bool:
    return any(
        isinstance(outer, ast.If) and last_name(outer.test) == "TYPE_CHECKING"
        for outer in source.ancestors(node)
    )


def _is_error(name: str) -> bool:
    return name.endswith(("Error", "Exception")) or bool({"errors", "exceptions", "exc"} & {*name.split(".")})


def propose_seams(project: Project) -> list[dict[str, Any]]:
    """Tables for `[[tool.seamkit.seams]]` that take in the files which no seam holds yet.

    A file goes to the first configured service of its driver's type. Where there is none it is left
    out, and the lint reports it.
    """
    layout, types = Layout(project), ServiceTypes(project)
    groups: dict[tuple[str, str, str], set[str]] = {}
    for path in layout.files():
        if layout.seams_of(path) or layout.is_test_code(path):
            continue
        if layout.is_migration(path):
            if owner := layout.migration_owner(path) or types.migrations_owner():
                # The root is no folder of migrations, so a schema there stands for itself.
                folder = PurePosixPath(path).parent.as_posix() if "/" in path else path
                groups.setdefault((owner, "high", "Changes the schema"), set()).add(folder)
        elif path.endswith(".py"):
            with suppress(*UNPARSABLE):
                for driver in _drivers_in(Source(project.root, path), types.drivers):
                    if owner := types.service_for(driver):
                        groups.setdefault((owner, "medium", f"Uses {driver}"), set()).add(path)
    return [
        {"paths": sorted(paths), "service": service, "risk": risk, "reason": reason}
        for (service, risk, reason), paths in sorted(groups.items())
    ]


class Substitutes:
    """Finds the stand-ins that integration tests use, in their own files and in those that they share."""

    def __init__(self, project: Project, types: ServiceTypes, helpers: Helpers) -> None:
        self._layout = Layout(project)
        self._services = project.settings.services
        self._helpers = helpers
        declared = project.settings.gate.substitutes
        self._modules = (*types.stand_ins, *declared)
        # Shared code serves unit tests too, so there only a stand-in for a configured service counts.
        self._in_shared_code = {
            *declared,
            *(name for traits in types.configured.values() for name in traits.stand_ins),
        }

    def find(self, source: Source) -> Iterator[Hit]:
        """The file's stand-ins that serve an integration test: one so placed, marked, or given a service."""
        uses = list(_stand_ins_in(source, self._modules))
        if uses and not self._layout.is_integration(source.path):
            own = {
                function
                for test in self._integration_tests(source)
                for function in _with_fixtures(source, test)
            }
            uses = [
                (node, module)
                for node, module in uses
                if own.intersection(source.owners(node)) or self._is_shared(source, node, module)
            ]
        for node, module in uses:
            name = "SQLite" if isinstance(node, ast.Constant) else module.removesuffix(".connect")
            message = f"{name} stands in for a real service in an integration test: use the service's fixture"
            yield Hit(node, "ERR_IN_MEMORY_SUBSTITUTE", message)

    def _is_shared(self, source: Source, node: ast.AST, module: str) -> bool:
        """Whether an integration test of another file reaches this stand-in in shared test code."""
        if module not in self._in_shared_code or self._layout.is_test(source.path):
            return False
        pending = [node]
        followed: set[str] = set()
        for current in pending:
            functions = [owner for owner in source.owners(current) if isinstance(owner, Function)]
            names = _names_given(source, current, functions)
            place = source.path, functions[-1].lineno if functions else 0
            if place in self._reached and (functions or not names):
                return True
            # Follow it: say from a URL to an engine, to a function that yields a session, to that one's user.
            pending += [use for use in source.nodes if _passes_on(source, use, names - followed)]
            followed |= names
        return False

    @cached_property
    def _reached(self) -> set[_Place]:
        """The functions in shared test code that any integration test of the project runs."""
        reached: set[_Place] = set()
        for path in filter(self._layout.is_test, self._layout.files()):
            try:
                source = Source(self._layout.root, path)
            except UNPARSABLE:
                continue
            tests = source.tests if self._layout.is_integration(path) else self._integration_tests(source)
            if tests and not self._layout.is_unit(path):
                reached.update(self._reach(source, tests))
        return reached

    def _reach(self, source: Source, tests: Sequence[Function]) -> Iterator[_Place]:
        """The conftest files, hooks, fixtures and helpers that these tests run."""
        helpers = self._helpers
        pending = [(source, test) for test in tests]
        for other in helpers.visible(source):
            if other.path.endswith("conftest.py"):
                yield other.path, 0
            for name, functions in other.functions.items():
                if name.startswith("pytest_"):
                    pending += [(other, hook) for hook in functions]
                elif any(map(_is_autouse, functions)) and (nearest := helpers.fixture(source, name)):
                    pending.append(nearest)
        seen: set[Function] = set()
        for home, function in pending:
            nodes = [] if function in seen else list(ast.walk(function))
            if not nodes or any(getattr(node, "attr", "") in _ASKS_ABOUT_TEST for node in nodes):
                continue
            seen.add(function)
            yield home.path, function.lineno
            pending += filter(None, (helpers.fixture(source, name) for name in home.fixtures_of(function)))
            for call in (node for node in nodes if isinstance(node, ast.Call)):
                if isinstance(call.func, ast.Name) or home.dotted(call.func):
                    pending += list(helpers.named(home, last_name(call)))[:1]

    def _integration_tests(self, source: Source) -> list[Function]:
        def asks_for_service(test: Function) -> bool:
            return any(
                name in self._services
                for function in _with_fixtures(source, test)
                for name in source.fixtures_of(function)
            )

        return [
            test
            for test in source.tests
            if {last_name(mark) for mark in source.marks(test)} & {"integration", "seamkit"}
            or asks_for_service(test)
        ]


def _with_fixtures(source: Source, test: Function) -> list[Function]:
    """The test, and the fixtures of its own file that it uses."""
    used, classes = [test], source.owners(test)[1:]
    for functions in source.functions.values():
        used += [
            fixture
            for fixture in functions
            if _is_autouse(fixture) and set(source.owners(fixture)[1:]) <= set(classes)
        ]
    names: set[str] = set()
    for function in used:
        asked = set(source.fixtures_of(function)) - names
        names |= asked
        used += [found for name in asked for found in source.functions.get(name, ())]
    return used


def _is_autouse(function: Function) -> bool:
    keywords = (keyword for mark in function.decorator_list for keyword in getattr(mark, "keywords", ()))
    return any(keyword.arg == "autouse" and getattr(keyword.value, "value", False) for keyword in keywords)


def _names_given(source: Source, node: ast.AST, functions: Sequence[Function]) -> set[str]:
    """The names that stand for a node: its plain function's, or those that it is assigned to."""
    if functions:
        return set() if functions[-1].decorator_list else {functions[-1].name}
    statement = next(outer for outer in source.ancestors(node) if isinstance(outer, ast.stmt))
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return set(names) if len(names) == len(targets) else set()


def _passes_on(source: Source, node: ast.AST, names: set[str]) -> bool:
    """Whether the node uses one of `names` in a way that passes the stand-in on."""
    if not (isinstance(node, ast.Name) and node.id in names and isinstance(node.ctx, ast.Load)):
        return False
    calls = (outer for outer in source.ancestors(node) if isinstance(outer, ast.Call))
    # `create_all` only makes tables, and `_reach` has followed the calls of functions already.
    return not any(
        last_name(call) == "create_all" or (call.func is node and node.id in source.functions)
        for call in calls
    )


def _stand_ins_in(source: Source, modules: Iterable[str]) -> Iterator[tuple[ast.expr, str]]:
    """Each use of a stand-in in the file, with the stand-in's module."""
    for node in source.nodes[1:]:
        parent = source.parents[node]
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if _SQLITE_URL.fullmatch(node.value) and not isinstance(parent, ast.Compare):
                yield node, _SQLITE
        elif (
            isinstance(node, ast.Name | ast.Attribute)
            and isinstance(node.ctx, ast.Load)
            and not isinstance(parent, ast.Attribute | ast.arg | ast.ExceptHandler)
            and node is not getattr(parent, "returns", None)
            and (module := within(source.dotted(node), modules))
        ):
            yield node, module


def find_breaches(
    source: Source, services: Collection[str], types: ServiceTypes, declared: Sequence[str]
) -> Iterator[Hit]:
    """The places where a unit test asks for a service, or connects to one."""
    code = "ERR_TEST_LAYER_BOUNDARY_BREACH"
    remedy = "move it to the integration tests"
    for test in source.tests:
        for name in source.fixtures_of(test):
            if name in services and name not in source.functions:
                yield Hit(test, code, f"a unit test asks for the service {name}: {remedy}")
    for call, name in source.calls:
        driver = within(name, types.drivers)
        connects = driver and driver != "django.db" and types.connects(driver, name.rpartition(".")[2])
        if (connects or within(name, declared)) and not _reaches_no_server(
            source, call, name, types.interceptors(driver)
        ):
            yield Hit(call, code, f"a unit test calls {name}(): {remedy}")


def _reaches_no_server(source: Source, call: ast.Call, name: str, interceptors: Sequence[str]) -> bool:
    """Whether a driver's call reaches no server, because it is patched, intercepted or never used."""
    if any(keyword.arg in ("transport", "app", "mounts") for keyword in call.keywords):
        return True
    if within(name, ("sqlalchemy", "sqlmodel")):
        texts = (str(node.value) for node in ast.walk(call) if isinstance(node, ast.Constant))
        return not name.endswith("_engine") or any(text.startswith("sqlite") for text in texts)
    if name.endswith(".Session") and _is_only_passed_on(source, call):
        return True
    known = [target for _, _, target in source.imports]
    owners = [owner for owner in source.owners(call) if isinstance(owner, Function)]
    known += [fixture for owner in owners for fixture in source.fixtures_of(owner)]
    return any(within(library, interceptors) for library in known) or any(
        _patches(source, node, name) for owner in owners for node in ast.walk(owner)
    )


def _is_only_passed_on(source: Source, session: ast.Call) -> bool:
    """Whether a session is only passed on. It opens nothing until one of its methods is called."""
    statement = source.parents[session]
    if not isinstance(statement, ast.Assign):
        return isinstance(statement, ast.Call | ast.keyword)
    scope, name = next(iter(source.owners(session)), source.tree), statement.targets[0]
    used = (node.value for node in ast.walk(scope) if isinstance(node, ast.Attribute))
    return isinstance(name, ast.Name) and name.id not in (getattr(value, "id", "") for value in used)


def _patches(source: Source, node: ast.AST, name: str) -> bool:
    if not (isinstance(node, ast.Call) and node.args and last_name(node) in ("patch", "object", "setattr")):
        return False
    target = source.dotted(node.args[0]) or str(getattr(node.args[0], "value", ""))
    return name.partition(".")[0] in target.split(".")
