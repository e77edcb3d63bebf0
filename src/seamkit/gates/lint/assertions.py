"""The rule ERR_ASSERTION_FREE_TEST_DETECTED: a test that holds nothing able to fail it on purpose.

A check is an `assert`, a known call such as `pytest.raises`, `raise_for_status()`, `check=True` or
WebTest's `status=`, warnings turned into errors, a `raise` under a condition, or an `assert` in a script
that the test holds as a string. It may be in a helper, or in a fixture after its `yield`. A check that is
constant, cannot be reached, or has its failure swallowed does not count.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from seamkit.gates.source import Definition, Function, Helpers, Hit, Source, callee, last_name, parameters

# Calls that count as checks wherever they come from.
_CHECKS = re.compile(
    r"fail(If\w*|Unless\w*)?|raises|warns|deprecated_call|Raises(Group|Exc)|does_not_raise"
    r"|eventually(_async)?|never|raise_for_status|(no_)?(fnmatch|re_match)_lines?(_random)?"
    r"|call_and_validate"
)
# Names that are believed when the function raises something, or its source is out of reach.
_LIKELY_CHECKS = re.compile(
    r"(?i:(\w*_)?assert\w*)|_*(check|verify|expect|should|must)([_A-Z]\w*)?|validate_\w+"
    r"|wait_(for|until)(_\w+)?|fail_after"
)
# A script that the test hands to another interpreter.
_SCRIPT_CHECKS = re.compile(r"(^|;)[ \t]*(assert[ (]|with pytest\.raises\()", re.M)
_CONTEXT_CHECKS = re.compile(r"raises|warns|deprecated_call|assert(Raises|Warns)(Regex)?|assert(No)?Logs")
_TEST_CLIENT_CALL = re.compile(r".*(app|webtest|client)\.(get|post|put|patch|delete|head)(_json)?|.*\.submit")
_EXEMPT_MARKS = frozenset(
    {"skip", "benchmark", "xfail", "expectedFailure", "abstractmethod", "mpl_image_compare"}
)
_EXEMPT_FIXTURES = frozenset({"benchmark"})
_HOLDERS = ast.keyword | ast.Call | ast.List | ast.Tuple | ast.Dict | Function
_CATCHES_ASSERTIONS = ("AssertionError", "Exception", "BaseException")


def find_tests_without_checks(source: Source, helpers: Helpers, declared: Sequence[str]) -> Iterator[Hit]:
    """The tests of the file that check nothing. `declared` names further calls that check."""
    for test in source.tests:
        if not _is_exempt(source, test) and not _Search(source, helpers, declared).test_checks(test):
            message = f"{test.name} checks nothing: assert on what it did"
            yield Hit(test, "ERR_ASSERTION_FREE_TEST_DETECTED", message)


def _is_exempt(source: Source, test: Function) -> bool:
    body = test.body[1:] if ast.get_docstring(test) else test.body
    first = (getattr(body[0], "value", None) or getattr(body[0], "exc", None)) if body else None
    return (
        (isinstance(first, ast.Call) and last_name(first) in ("skip", "skipTest", "SkipTest"))
        or not _EXEMPT_MARKS.isdisjoint(map(last_name, source.marks(test)))
        or not _EXEMPT_FIXTURES.isdisjoint(parameters(test))
    )


class _Search:
    """Looks for a check in one test, and in the helpers and fixtures that it uses."""

    def __init__(self, home: Source, helpers: Helpers, declared: Sequence[str]) -> None:
        self._home = home
        self._helpers = helpers
        self._declared = declared
        self._seen: set[ast.AST] = set()

    def test_checks(self, test: Function) -> bool:
        source = self._home
        marks = [mark for mark in source.marks(test) if last_name(mark) == "parametrize"]
        given = [node for mark in marks for node in ast.walk(mark) if isinstance(node, ast.Name)]
        return (
            self._checks(source, test)
            or any(self._is_check(source, node, test) for node in (*test.decorator_list, *given))
            or any(map(self._checks_afterwards, source.fixtures_of(test)))
        )

    def _checks_afterwards(self, name: str) -> bool:
        """Whether a fixture checks after its `yield`. Checks before that are about the set-up."""
        if found := self._helpers.fixture(self._home, name):
            nodes = list(_reachable(found[1]))
            if yields := [node.lineno for node in nodes if isinstance(node, ast.Yield)]:
                later = (node for node in nodes if getattr(node, "lineno", 0) > min(yields))
                return any(self._is_check(found[0], node, found[1]) for node in later)
        return False

    def _checks(self, source: Source, function: Function) -> bool:
        if function in self._seen:
            return False
        self._seen.add(function)
        return any(self._is_check(source, node, function) for node in _reachable(function))

    def _is_check(self, source: Source, node: ast.AST, function: Function) -> bool:
        if isinstance(node, ast.Assert):
            return not _always_true(node.test) and not _is_swallowed(source, node)
        if isinstance(node, ast.Raise):
            return _is_checking_raise(source, node)
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return not isinstance(source.parents[node], ast.Expr) and bool(_SCRIPT_CHECKS.search(node.value))
        if isinstance(node, ast.withitem):
            # `with expectation:`, where parametrize gives pytest.raises(...) or nullcontext().
            name = getattr(node.context_expr, "id", "")
            return name in parameters(function) and any(
                isinstance(part, ast.Call) and _CHECKS.fullmatch(last_name(part))
                for mark in source.marks(function)
                for part in ast.walk(mark)
            )
        if isinstance(node, ast.Call):
            return self._call_checks(source, node)
        if isinstance(node, ast.Name | ast.Attribute):
            parent = source.parents[node]
            passed_on = isinstance(parent, _HOLDERS) and node is not getattr(parent, "func", None)
            return passed_on and any(
                self._checks(other, helper)
                for other, helper in self._definitions(source, node)
                if not other.is_fixture(helper)
            )
        return False

    def _call_checks(self, source: Source, call: ast.Call) -> bool:
        dotted = source.dotted(call.func)
        name = dotted.rpartition(".")[2] or last_name(call)
        if any(fnmatchcase(spelling, pattern) for pattern in self._declared for spelling in (name, dotted)):
            return True
        if _is_empty_check(source, call, name) or _is_swallowed(source, call):
            return False
        if name == "fail" and isinstance(call.func, ast.Attribute) and not dotted.startswith("pytest."):
            return last_name(call.func.value) in ("self", "pytest")  # not the application's job.fail()
        if _CHECKS.fullmatch(name) or _makes_errors_fatal(call, dotted) or _expects_status(call, dotted):
            return True
        likely = bool(_LIKELY_CHECKS.fullmatch(name))
        if found := self._definitions(source, call.func):
            raises = (isinstance(node, ast.Raise) for _, helper in found for node in ast.walk(helper))
            return any(self._checks(other, helper) for other, helper in found) or (likely and any(raises))
        return likely

    def _definitions(self, source: Source, node: ast.expr) -> list[tuple[Source, Function]]:
        """The helpers that a name may stand for. For a class, they are its special methods."""
        name = source.dotted(node).rpartition(".")[2] or last_name(callee(node))
        names = (name, "__init__", "__call__", "__exit__", "__aexit__") if name[:1].isupper() else (name,)
        found = [
            (other, function)
            for wanted in names
            for start in dict.fromkeys((source, self._home))
            for other, function in self._helpers.named(start, wanted)
            if wanted == name or getattr(other.parents[function], "name", "") == name
        ]
        if isinstance(node, ast.Name) and name in source.functions:
            return [(other, function) for other, function in found if other is source]
        return found


def _reachable(function: Function) -> Iterator[ast.AST]:
    """The nodes of a function that can run. A nested definition can once it is named or decorated."""
    stack: list[ast.AST] = _until_return(function.body)
    waiting: list[Definition] = []
    named: set[str] = set()
    while stack:
        node = stack.pop()
        if isinstance(node, Definition):
            waiting.append(node)
        elif isinstance(node, ast.If | ast.While) and isinstance(node.test, ast.Constant):
            stack += _until_return(node.body if node.test.value else node.orelse)
        else:
            yield node
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                named.add(node.id)
            stack += ast.iter_child_nodes(node)
        if not stack:
            for used in [nested for nested in waiting if nested.name in named or nested.decorator_list]:
                waiting.remove(used)
                stack += [*used.decorator_list, *_until_return(used.body)]
                if isinstance(used, ast.ClassDef):
                    named.update(nested.name for nested in used.body if isinstance(nested, Definition))


def _until_return(body: list[ast.stmt]) -> list[ast.AST]:
    """The statements up to the first `return`."""
    end = next((at + 1 for at, statement in enumerate(body) if isinstance(statement, ast.Return)), len(body))
    return list(body[:end])


def _always_true(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        operands = map(_always_true, test.values)
        return any(operands) if isinstance(test.op, ast.Or) else all(operands)
    if isinstance(test, ast.Constant):
        return bool(test.value)
    if isinstance(test, ast.Tuple | ast.List):
        return bool(test.elts) and not any(isinstance(element, ast.Starred) for element in test.elts)
    return isinstance(test, ast.Lambda | ast.GeneratorExp) or _is_literal(test)


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Name | ast.Await | ast.Yield) for part in ast.walk(node))


def _is_empty_check(source: Source, call: ast.Call, name: str) -> bool:
    """Whether the call cannot fail, as `assertTrue(True)` or `pytest.raises` with no `with`."""
    if _CONTEXT_CHECKS.fullmatch(name):
        return isinstance(source.parents[call], ast.Expr) and len(call.args) <= 1
    if name == "assertTrue" and call.args:
        return _always_true(call.args[0])
    compares = re.fullmatch(r"assert(Equal|Is|False|IsNone|IsNotNone|NotEqual|In)", name)
    return bool(compares and call.args and all(map(_is_literal, call.args)))


def _makes_errors_fatal(call: ast.Call, dotted: str) -> bool:
    values = [
        getattr(argument, "value", None) for argument in (*call.args, *(k.value for k in call.keywords))
    ]
    if dotted.startswith("warnings.") or dotted.endswith(".filterwarnings"):
        return any(isinstance(value, str) and value.startswith("error") for value in values)
    return any(k.arg == "check" and getattr(k.value, "value", None) is True for k in call.keywords)


def _expects_status(call: ast.Call, dotted: str) -> bool:
    """WebTest fails a request whose answer has another `status` than the one that it is given."""
    is_request = not dotted and _TEST_CLIENT_CALL.fullmatch(ast.unparse(call.func))
    return bool(is_request) and any(keyword.arg in ("status", "expected_status") for keyword in call.keywords)


def _is_checking_raise(source: Source, node: ast.Raise) -> bool:
    """Whether a `raise` is a check: an `AssertionError`, or any that the test raises on a condition."""
    name = last_name(node.exc) if node.exc else ""
    if re.search("Assertion|Fail|failureException", name):
        return True
    return (
        name not in ("", "SkipTest", "NotImplementedError")
        and isinstance(source.parents[node], ast.If | ast.Try | ast.ExceptHandler | ast.For)
        and source.owners(node)[0] in source.tests
    )


def _is_swallowed(source: Source, node: ast.AST) -> bool:
    """Whether a `try` around the node catches its failure and does nothing."""
    inner = node
    for outer in source.ancestors(node):
        if isinstance(outer, Function | ast.Lambda):
            return False
        if isinstance(outer, ast.Try) and inner in outer.body and not outer.orelse:
            for handler in outer.handlers:
                if handler.type is None or last_name(handler.type) in _CATCHES_ASSERTIONS:
                    return all(isinstance(statement, ast.Pass) for statement in handler.body)
        inner = outer
    return False
