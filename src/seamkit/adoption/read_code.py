"""Finds the variables that a Python file reads and the addresses that are written into it, by parsing it."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from seamkit.adoption.clues import UNKNOWN, Address, FixedAddress
from seamkit.gates.source import Function, Source, last_name
from seamkit.spi.draft import VariableRead

#: A file in which this is not found reads no variable, and need not be parsed.
MAY_READ = r"environ|(?i:env)\w*[.(]|envvar|\bconfig\(|Settings\b.*:"
# os.getenv, os.environ.get, the env(...) and config(...) of settings libraries, and a project's own helpers.
_READER = re.compile(
    r"(?i)(?!.*\b((un)?setenv|delenv|putenv|pop)$)"
    r"(.*\.)?(environ\.(get|setdefault)|config|(get_?|\w+_)?env(?!elope)\w*|env\.\w+)"
)
#: Django's helpers, by the variable that they read where they are given no name.
_IMPLIED = {"DATABASE_URL": r"dj_database_url\.config|env\.db(_url)?", "CACHE_URL": r"env\.cache(_url)?"}
_KEYWORDS = {"username": "user", "passwd": "password", "dbname": "path", "database": "path"}


class PythonFile:
    """One parsed Python file of the project."""

    def __init__(self, root: Path, path: Path) -> None:
        self._path = path
        self._source = Source(root, path.as_posix())

    @cached_property
    def reads(self) -> dict[ast.AST, VariableRead]:
        """Each node that reads an environment variable."""
        found: dict[ast.AST, VariableRead] = {}
        for node in self._source.nodes:
            if isinstance(node, ast.ClassDef) and re.search(
                r"Settings\b", " ".join(map(last_name, node.bases))
            ):
                found |= self._settings_fields(node, self._option(node, "env_prefix"))
            elif isinstance(node, ast.Subscript | ast.Call):
                name, default, required = self._lookup(node)
                if re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
                    at_import = not any(isinstance(outer, Function) for outer in self._source.owners(node))
                    # The expression around it shows its kind, as `env.bool("A")` and `env("A") == "1"` do.
                    kind = ast.unparse(self._source.parents[node]) if not default else ""
                    place = self._path, f"{self._path}:{node.lineno}"
                    found[node] = VariableRead(name, *place, at_import, default, required, kind[:200])
        return found

    def _lookup(self, node: ast.Subscript | ast.Call) -> tuple[str, str, bool]:
        """Return the variable that a node reads (or ""), its default, and whether it is required."""
        if isinstance(node, ast.Subscript):
            is_read = last_name(node.value) == "environ" and isinstance(node.ctx, ast.Load)
            return self._text(node.slice) if is_read else "", "", True
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        called, parent = _dotted(node.func), self._source.parents[node]
        if not ("envvar" in keywords or _READER.fullmatch(called)):
            return "", "", False
        named = keywords.get("envvar") or next(iter(node.args), None) or keywords.get("env")
        implied = (name for name, helper in _IMPLIED.items() if re.fullmatch(helper, called))
        default = keywords.get("default") or next(iter(node.args[1:]), None)
        required = default is None and bool(re.fullmatch(r"config|env(\.\w+)?", called))
        if default is None and isinstance(parent, ast.BoolOp) and parent.values[-1] is not node:
            default = parent.values[-1]
        return self._text(named) or next(implied, ""), self._text(default), required

    def _settings_fields(self, model: ast.ClassDef, prefix: str) -> Iterator[tuple[ast.AST, VariableRead]]:
        """Yield the variable of each field of a pydantic-settings class."""
        delimiter = self._option(model, "env_nested_delimiter")
        classes = (node for node in self._source.nodes if isinstance(node, ast.ClassDef))
        earlier = {node.name: node for node in classes if node.lineno < model.lineno}
        for field in (node for node in model.body if isinstance(node, ast.AnnAssign)):
            name, default, kind = prefix + last_name(field.target), field.value, ast.unparse(field.annotation)
            if delimiter and kind in earlier:
                yield from self._settings_fields(earlier[kind], name + delimiter)
                continue
            if isinstance(default, ast.Call):
                alias = re.search(r"(?:alias|env)='(\w+)'", ast.unparse(default))
                given = [*default.args, *(word.value for word in default.keywords if word.arg == "default")]
                name, default = alias[1] if alias else name, next(iter(given), None)
            place = self._path, f"{self._path}:{field.lineno}"
            yield field, VariableRead(name.upper(), *place, True, self._text(default), not field.value, kind)

    def _option(self, model: ast.ClassDef, name: str) -> str:
        """Return an option of a settings class, or else the one that a base class in its file may set."""
        inherits = "BaseSettings" not in map(last_name, model.bases)
        text = ast.unparse(model) + (self._source.raw.decode(errors="replace") if inherits else "")
        return "".join(re.findall(rf"""{name}["']?\s*[=:]\s*["'](\w*)""", text)[:1])

    @cached_property
    def fixed_addresses(self) -> list[FixedAddress]:
        """Each URL, and the arguments of each imported call, that no variable can replace."""
        calls: dict[ast.AST, str] = dict(self._source.calls)
        defaults = {read.default for read in self.reads.values()}
        found = []
        for node in self._source.nodes:
            if isinstance(node, ast.Call) and node in calls:
                address = self._arguments(node)
            elif isinstance(node, ast.Constant | ast.JoinedStr) and self._text(node) not in defaults:
                parent = self._source.parents[node]
                # A bare scheme is an address only where it is a whole value, as in `broker="redis://"`.
                is_prefix = self._text(node).endswith("://") and not isinstance(parent, ast.keyword)
                is_whole = not (is_prefix or isinstance(parent, ast.JoinedStr | ast.Expr))
                address = Address.parse(self._text(node)) if is_whole else None
            else:
                continue
            outers = [node, *self._source.ancestors(node)] if address else []
            if address and not any(map(_is_only_compared, outers)):
                client = next((calls[outer] for outer in outers[:3] if outer in calls), "")
                found.append(FixedAddress(address, self._path, f"{self._path}:{node.lineno}", client))
        return found

    def _arguments(self, call: ast.Call) -> Address | None:
        """Return the address in `connect(host=...)`, `connect("dbname=...")` or `Redis("cache", 6379)`."""
        texts = [self._text(argument) for argument in call.args]
        given = dict(re.findall(r"(\w+)=(\S+)", "".join(texts[:1]))) or dict(zip(("host", "port"), texts))  # noqa: B905
        given |= {keyword.arg or "port": self._text(keyword.value) for keyword in call.keywords}
        parts = {_KEYWORDS.get(name, name): value for name, value in given.items()}
        address = Address(
            **{name: parts.get(name, "") for name in ("host", "port", "user", "password", "path")}
        )
        return address if re.fullmatch(r"[\w.-]*:\d{0,5}", f"{address.host}:{address.port}") else None

    @cached_property
    def _constants(self) -> dict[str, str]:
        """The value of each name that the module itself sets to a constant."""
        assignments = (node for node in self._source.tree.body if isinstance(node, ast.Assign))
        constants = (node for node in assignments if isinstance(node.value, ast.Constant))
        return {last_name(node.targets[0]): self._text(node.value) for node in constants}

    def _text(self, node: ast.AST | None) -> str:
        """Return the text that an expression comes to, with `UNKNOWN` for each part that cannot be told."""
        match node:
            case None | ast.Constant(value=None):
                return ""
            case ast.Constant():
                return re.sub(r"\{\w*\}|%(\(\w+\))?[sd]", UNKNOWN, str(node.value))
            case ast.JoinedStr():
                return "".join(map(self._text, node.values))
            case ast.FormattedValue():
                return self._text(node.value)
        return self._constants.get(node.id, UNKNOWN) if isinstance(node, ast.Name) else UNKNOWN


def _is_only_compared(node: ast.AST) -> bool:
    """Whether the values inside this node are data of a test, and not an address to connect to."""
    called = _dotted(node.func) if isinstance(node, ast.Call) else ""
    is_check = isinstance(node, ast.Assert | ast.Compare | ast.Raise)
    return is_check or bool(re.search(r"assert|patch\b|Mock|parametrize|startswith|replace", called))


def _dotted(node: ast.expr) -> str:
    return (
        f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")
    )
