"""Reads the source of a wait's check, to tell what its result of None means.

None means "it holds" only from a check that has no `return` and ends in an assertion of its own. Such a
check cannot give None without having passed that assertion. Without its source, None means "not yet".
"""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def ends_in_assertion(check: Callable[..., object]) -> bool:
    """Whether the check has no `return`, and its last statement is an assertion."""
    # Such as a mock's `assert_called_once`, passed as the check. It stands for a call of that name.
    is_passed_on = not inspect.isfunction(check) or check.__module__ == "unittest.mock"
    called = check.func if isinstance(check, partial) else check
    if is_passed_on and _is_assertion_name(getattr(called, "__name__", "")):
        return True
    *wrappers, function = _layers(check)
    definition = _definition(function)
    if definition is None or any(_may_skip_or_swallow(wrapper) for wrapper in wrappers):
        return False
    assert isinstance(function, FunctionType)
    if isinstance(definition, ast.Lambda):
        return _is_assertion_call(definition.body, function)
    return not _returns(definition) and _is_assertion(definition.body[-1], function)


def returns_only_none(check: Callable[..., object]) -> bool:
    """Whether the check's source shows that it can give no result but None."""
    *wrappers, function = _layers(check)
    definition = _definition(function)
    if definition is None or any(_may_skip_or_swallow(wrapper) for wrapper in wrappers):
        return False
    if isinstance(definition, ast.Lambda):
        return _is_none(definition.body) or _is_assertion_name(_called_name(definition.body))
    return all(_is_none(statement.value) for statement in _returns(definition))


def _layers(check: object) -> list[object]:
    """The decorators' wrappers from the outside in, and then the function that the user wrote."""
    if isinstance(check, partial):
        return _layers(check.func)
    if inspect.ismethod(check):
        return _layers(check.__func__)
    if wrapped := getattr(check, "__wrapped__", None):
        return [check, *_layers(wrapped)]
    if inspect.isroutine(check):
        return [check]
    return _layers(type(check).__call__)


def _may_skip_or_swallow(wrapper: object) -> bool:
    """Whether a decorator could give None although the function in it did not get to its end."""
    definition = _definition(wrapper)
    nodes = ast.walk(definition) if definition else ()
    return any(
        isinstance(node, ast.If | ast.ExceptHandler) or _called_name(node) == "suppress" for node in nodes
    )


def _is_assertion(statement: ast.stmt, function: FunctionType) -> bool:
    if isinstance(statement, ast.With | ast.AsyncWith):
        managers = [item.context_expr for item in statement.items]
        if any(_called_name(call) == "suppress" or _callee(call, function) is suppress for call in managers):
            return False
        if any(_is_assertion_call(call, function) for call in managers):
            return True
        return _is_assertion(statement.body[-1], function)
    if isinstance(statement, ast.Expr):
        # A coroutine that nothing awaits has asserted nothing.
        is_forgotten = inspect.iscoroutinefunction(_callee(statement.value, function))
        return _is_assertion_call(statement.value, function) and not is_forgotten
    return isinstance(statement, ast.Assert)


def _is_assertion_call(node: ast.expr, function: FunctionType) -> bool:
    call = node.value if isinstance(node, ast.Await) else node
    is_pytests = str(getattr(_callee(call, function), "__module__", "")).startswith("_pytest.")
    name = _called_name(call)
    return _is_assertion_name(name) or name == "raises" or (name == "warns" and is_pytests)


def _is_assertion_name(name: str) -> bool:
    return name.lstrip("_").startswith("assert")


def _is_none(node: ast.expr | None) -> bool:
    return node is None or (isinstance(node, ast.Constant) and node.value is None)


def _called_name(node: ast.AST) -> str:
    """For a call, the last part of the name that is called. Empty for anything else."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""


def _callee(node: ast.expr, function: FunctionType) -> object:
    """For a call, the object that is called, where that is known without running the function."""
    return _value_of(node.func, function) if isinstance(node, ast.Call) else None


def _value_of(node: ast.expr, function: FunctionType) -> object:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(node.value, function), node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[node.id].cell_contents if node.id in cells else function.__globals__.get(node.id)


def _returns(node: ast.AST) -> list[ast.Return]:
    """The `return` statements of a function, without those of the functions that it defines."""
    found = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            found.append(child)
        elif not isinstance(child, Definition):
            found += _returns(child)
    return found


def _definition(function: object) -> Definition | None:
    if not isinstance(function, FunctionType):
        return None
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    matches = [
        node for node in _definitions_by_line(source).get(code.co_firstlineno, []) if _is_for(node, code)
    ]
    return matches[0] if len(matches) == 1 else None


@lru_cache(64)
def _definitions_by_line(source: str) -> dict[int, list[Definition]]:
    """A file's functions by their first line, which for a decorated one is that of its first decorator."""
    found: dict[int, list[Definition]] = {}
    for node in _definitions(source):
        decorators = [] if isinstance(node, ast.Lambda) else node.decorator_list
        found.setdefault(min(part.lineno for part in (node, *decorators)), []).append(node)
    return found


def _definitions(source: str) -> Iterator[Definition]:
    with suppress(SyntaxError):  # The file may have been edited since it was imported.
        yield from (node for node in ast.walk(ast.parse(source)) if isinstance(node, Definition))


def _is_for(node: Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    # One line can hold several lambdas. The right one ends where the last of its instructions does.
    last = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
    ends = {(part.end_lineno, part.end_col_offset) for part in (node, node.body)}
    return code.co_name == "<lambda>" and last in ends
