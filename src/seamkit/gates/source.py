"""Parsed Python files, for the lint, the gate and `seamkit init`. Nothing here imports the user's code.

`Source` is one file, with its names traced back to their imports. `Helpers` finds the fixtures and helper
functions that a test file can reach in other files.
"""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from seamkit.gates.paths import Layout

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
#: What reading or parsing a file can raise.
UNPARSABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Hit:
    """A place where a lint rule is broken, before waivers are applied."""

    node: ast.stmt | ast.expr
    code: str
    message: str


def parse(source: bytes) -> ast.Module:
    """The syntax tree of a file, without the compiler's warnings."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def parameters(function: Function | ast.Lambda) -> list[str]:
    """The names of a function's parameters, except `*args` and `**kwargs`."""
    given = function.args
    return [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]


class Source:
    """One file. Making it raises one of `UNPARSABLE` where it cannot be read."""

    def __init__(self, root: Path, path: str) -> None:
        self.path = path
        self.raw = b"\n".join((root / path).read_bytes().splitlines())
        self.tree = parse(self.raw)
        self.parents: dict[ast.AST, ast.AST] = {}
        self.nodes: list[ast.AST] = [self.tree]
        for node in self.nodes:
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr_context):
                    self.parents[child] = node
                    self.nodes.append(child)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes around `node`, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def owners(self, node: ast.AST) -> list[Definition]:
        """The functions and classes around `node`, itself included, innermost first."""
        return [outer for outer in (node, *self.ancestors(node)) if isinstance(outer, Definition)]

    def qualified_name(self, node: ast.AST) -> str:
        """Such as `TestPay.test_refund`, for the definition around `node`."""
        return ".".join(owner.name for owner in reversed(self.owners(node)))

    @cached_property
    def imports(self) -> list[tuple[ast.stmt, str, str]]:
        """Each import: its statement, the name it binds, and the dotted name it asks for."""
        found: list[tuple[ast.stmt, str, str]] = []
        for node in self.nodes:
            if isinstance(node, ast.Import):
                found += [(node, alias.asname or alias.name, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                prefix = "." * node.level + (f"{node.module}." if node.module else "")
                found += [(node, alias.asname or alias.name, prefix + alias.name) for alias in node.names]
        return found

    @cached_property
    def _bindings(self) -> dict[tuple[ast.AST, str], str | ast.expr | None]:
        """What a name means in a scope: a dotted name, another expression, or nothing we can follow."""
        bound: dict[tuple[ast.AST, str], str | ast.expr | None] = {}
        for node in self.nodes:
            if isinstance(node, Function | ast.Lambda):
                bound.update({(node, name): None for name in parameters(node)})
            if isinstance(node, Definition):
                bound[next(self._scopes(node)), node.name] = None
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                parent = self.parents[node]
                value = parent.value if isinstance(parent, ast.Assign | ast.AnnAssign) else None
                bound[next(self._scopes(node)), node.id] = value
        for statement, name, target in self.imports:
            if "." in name:
                name = target = name.partition(".")[0]
            elif name == "*":
                name, target = "sleep", target.replace("*", "sleep")
                if (self.tree, name) in bound or "." in target.removesuffix(".sleep"):
                    continue
            bound[next(self._scopes(statement)), name] = target
        return bound

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        """Where a name at `node` is looked up. A class's names are not seen from its methods."""
        nearest = True
        for outer in self.ancestors(node):
            if isinstance(outer, Function | ast.Lambda | ast.Module | ast.ClassDef):
                if nearest or not isinstance(outer, ast.ClassDef):
                    yield outer
                nearest = False

    def dotted(self, node: ast.AST) -> str:
        """The imported name that `node` stands for, through any alias; empty when it is none."""
        attributes = ""
        seen = set()
        while node not in seen:
            seen.add(node)
            if isinstance(node, ast.Attribute):
                attributes, node = f".{node.attr}{attributes}", node.value
            elif isinstance(node, ast.Name):
                keys = ((scope, node.id) for scope in self._scopes(node))
                meaning = next((self._bindings[key] for key in keys if key in self._bindings), None)
                if not isinstance(meaning, ast.expr):
                    return meaning + attributes if meaning else ""
                node = meaning
        return ""

    @cached_property
    def calls(self) -> list[tuple[ast.Call, str]]:
        """Each call of something imported, with its dotted name."""
        named = ((node, self.dotted(node.func)) for node in self.nodes if isinstance(node, ast.Call))
        return [(node, name) for node, name in named if name]

    @cached_property
    def functions(self) -> dict[str, list[Function]]:
        """Functions and methods by their bare name, without those inside other functions."""
        found: dict[str, list[Function]] = {}
        for node in self.nodes:
            if isinstance(node, Function) and not any(
                isinstance(outer, Function) for outer in self.ancestors(node)
            ):
                found.setdefault(node.name, []).append(node)
        return found

    @cached_property
    def tests(self) -> list[Function]:
        """The functions and methods that pytest would collect."""
        return [
            function
            for name, functions in self.functions.items()
            if name.startswith("test")
            for function in functions
            if not self.is_fixture(function) and all(map(_holds_tests, self.owners(function)[1:]))
        ]

    def is_fixture(self, function: Function) -> bool:
        """Whether a function is a fixture or a property, and so neither a test nor a plain helper."""
        names = (
            last_name(decorator) + self.dotted(callee(decorator)) for decorator in function.decorator_list
        )
        return any("fixture" in name or "property" in name for name in names)

    def marks(self, node: ast.AST) -> list[ast.expr]:
        """The decorators and `pytestmark` entries that apply to `node`."""
        owners = self.owners(node)
        found = [decorator for owner in owners for decorator in owner.decorator_list]
        for holder in (*owners, self.tree):
            for statement in holder.body:
                if isinstance(statement, ast.Assign) and last_name(statement.targets[0]) == "pytestmark":
                    value = statement.value
                    found += value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
        return found

    def fixtures_of(self, function: Function) -> list[str]:
        """The fixtures that a function asks for, as parameters or through `usefixtures`."""
        named = parameters(function)
        for mark in self.marks(function):
            if isinstance(mark, ast.Call) and mark.args:
                texts = [str(argument.value) for argument in mark.args if isinstance(argument, ast.Constant)]
                if last_name(mark) == "usefixtures":
                    named += texts
                elif last_name(mark) == "parametrize" and texts:
                    given = texts[0].replace(",", " ").split()
                    named = [name for name in named if name not in given]
        return named


def callee(node: ast.expr) -> ast.expr:
    """What a call calls. Any other node is given back."""
    return node.func if isinstance(node, ast.Call) else node


def last_name(node: ast.expr) -> str:
    """`c` for `a.b.c` and for `a.b.c()`."""
    node = callee(node)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _holds_tests(owner: Definition) -> bool:
    """Whether pytest would collect this class."""
    if not isinstance(owner, ast.ClassDef):
        return False
    hidden = any(
        isinstance(statement, ast.Assign)
        and last_name(statement.targets[0]) == "__test__"
        and not getattr(statement.value, "value", True)
        for statement in owner.body
    )
    return not hidden and any("Test" in name for name in (owner.name, *map(last_name, owner.bases)))


class Helpers:
    """Follows a test file into other test code. An `assert` in the application is no check of a test's."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._sources: dict[str, Source | None] = {}
        self._neighbours: dict[str, list[Source]] = {}

    def named(self, source: Source, name: str) -> Iterator[tuple[Source, Function]]:
        """Functions and methods called `name`, nearest first."""
        for other in self.visible(source):
            yield from ((other, function) for function in other.functions.get(name, ()))

    def fixture(self, source: Source, name: str) -> tuple[Source, Function] | None:
        """The nearest fixture called `name`, and its file."""
        return next((found for found in self.named(source, name) if found[0].is_fixture(found[1])), None)

    def visible(self, source: Source) -> Iterator[Source]:
        """The file, its conftest files and the test code that those import, nearest first."""
        queue, seen = [source], {source.path}
        for current in queue:
            yield current
            for other in self._used_directly(current):
                if other.path not in seen:
                    seen.add(other.path)
                    queue.append(other)

    def _used_directly(self, source: Source) -> list[Source]:
        """The test code that a file uses directly: its conftest files and its imports."""
        if source.path not in self._neighbours:
            loaded = map(self._load, dict.fromkeys(_candidates(source)))
            self._neighbours[source.path] = [other for other in loaded if other]
        return self._neighbours[source.path]

    def _load(self, path: str) -> Source | None:
        if path not in self._sources:
            self._sources[path] = None
            if self._layout.is_test_code(path) or "test" in path.rpartition("/")[2]:
                try:
                    self._sources[path] = Source(self._layout.root, path)
                except UNPARSABLE:
                    return None
        return self._sources[path]


def _candidates(source: Source) -> Iterator[str]:
    """The paths at which a file's conftests and imports may be. Any parent may be on `sys.path`."""
    folders = list(PurePosixPath(source.path).parents)
    yield from (str(folder / "conftest.py") for folder in folders)
    plugins = [
        str(node.value)
        for statement in source.tree.body
        if isinstance(statement, ast.Assign) and last_name(statement.targets[0]) == "pytest_plugins"
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant)
    ]
    for target in dict.fromkeys([*(target for _, _, target in source.imports), *plugins]):
        parts = target.lstrip(".").split(".")
        level = len(target) - len(target.lstrip("."))
        for folder in folders[level - 1 : level] if level else (*folders, PurePosixPath("src")):
            for module in (parts, parts[:-1]):
                stem = "/".join((*folder.parts, *module))
                if stem:
                    yield from (f"{stem}.py", f"{stem}/__init__.py")
