"""ERR_ARBITRARY_SLEEP: a test that waits for a length of time, and not for a state."""

import ast
import re
from collections.abc import Iterator
from itertools import takewhile

from seamkit.gates.source import Function, Hit, Source, last_name

_SLEEPS = frozenset(
    {
        f"{module}.sleep"
        for module in ("time", "asyncio", "asyncio.tasks", "anyio", "trio", "gevent", "eventlet")
    }
    | {"anyio.sleep_until", "trio.sleep_until"}
)
_CLOCKS = frozenset({"time", "monotonic", "perf_counter", "now", "utcnow", "current_time"})
# What slow work does to show that it has ended.
_RECORDING_CALLS = _CLOCKS | {"append", "add", "set", "sleep", "print"}
_RUN_BY_THE_FRAMEWORK = re.compile(r"(?i)(async)?_?(test|set_?up|tear_?down|pytest_)")
_OF_TEST_CODE = re.compile(r"staticmethod|classmethod|\w*contextmanager|wraps|patch|given|when|then|step")
_WAITS_FOR_ARGUMENT = frozenset({"wait_for", "run", "run_until_complete", "to_thread", "run_sync"})


def find_sleeps(source: Source) -> Iterator[Hit]:
    """Each sleep, but for the pauses of a polling loop, and those that play slow work."""
    for call, name in source.calls:
        lengths = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg != "result")]
        is_guess = name in _SLEEPS and lengths and not _is_zero_or_infinite(source, lengths[0])
        if is_guess and not _polls(source, call) and not _plays_slow_work(source, call):
            message = f"{name}() guesses how long to wait: poll with seamkit.eventually, or wait on an event"
            yield Hit(call, "ERR_ARBITRARY_SLEEP", message)


def _is_zero_or_infinite(source: Source, length: ast.expr) -> bool:
    """Whether the length is zero, which only yields, or infinite, which waits to be cancelled."""
    if isinstance(length, ast.Call):
        return [getattr(argument, "value", None) for argument in length.args] == ["inf"]
    return (isinstance(length, ast.Constant) and length.value == 0) or source.dotted(length) == "math.inf"


def _polls(source: Source, sleep: ast.Call) -> bool:
    """Whether the sleep's loop ends on a state, and not only on a count or on the clock."""
    around = takewhile(lambda outer: not isinstance(outer, Function), source.ancestors(sleep))
    loop = next((outer for outer in around if isinstance(outer, ast.While | ast.For)), None)
    if loop is None:
        return False
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    counters = {last_name(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    conditions = [loop.test] if isinstance(loop, ast.While) else []
    leaves = ast.Break | ast.Return | ast.Raise if conditions else ast.Break | ast.Return
    for node in nodes:
        if isinstance(node, ast.If | ast.Try | ast.With) and any(
            isinstance(n, leaves) for n in ast.walk(node)
        ):
            if not isinstance(node, ast.If):
                return True  # It tries again until nothing is raised.
            conditions.append(node.test)
    return any(_is_about_state(condition, counters) for condition in conditions)


def _is_about_state(condition: ast.expr, counters: set[str]) -> bool:
    if isinstance(condition, ast.BoolOp):
        return any(_is_about_state(operand, counters) for operand in condition.values)
    names = {last_name(node) for node in ast.walk(condition) if isinstance(node, ast.Name | ast.Attribute)}
    return bool(names) and names.isdisjoint(_CLOCKS | counters)


def _plays_slow_work(source: Source, sleep: ast.Call) -> bool:
    """Whether the sleep is in a task, handler or fake that the test hands to the application."""
    function = next((outer for outer in source.ancestors(sleep) if isinstance(outer, Function)), None)
    if function is None or source.is_fixture(function):
        return False
    holder = source.parents[function]
    scope = holder if isinstance(holder, Function) else source.tree
    if scope is source.tree and _RUN_BY_THE_FRAMEWORK.match(function.name):
        return False
    mentions = [
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Name | ast.Attribute) and last_name(node) == function.name
        if not source.dotted(node)
    ]
    if any(_is_waited_for(source, mention) for mention in mentions):
        return False
    if any(not _OF_TEST_CODE.fullmatch(last_name(decorator)) for decorator in function.decorator_list):
        return True
    # Other files may call what a conftest.py defines, and what a fixture gives them.
    is_own_fake = isinstance(holder, ast.ClassDef) and not source.path.endswith("conftest.py")
    is_handed_over = any(
        not isinstance(source.parents[mention], ast.Return | ast.Yield) for mention in mentions
    )
    return (
        is_handed_over or (is_own_fake and "Test" not in getattr(holder, "name", ""))
    ) and not _acts_after(source, function, sleep)


def _is_waited_for(source: Source, mention: ast.expr) -> bool:
    """Whether the code that names the function also runs it to its end."""
    call = source.parents[mention]
    if not isinstance(call, ast.Call):
        return False
    if call.func is not mention:
        return last_name(call) in _WAITS_FOR_ARGUMENT
    taker = source.parents[call]
    taker = source.parents[taker] if isinstance(taker, ast.keyword) else taker
    return not isinstance(taker, ast.Call) or last_name(taker) in _WAITS_FOR_ARGUMENT


def _acts_after(source: Source, function: Function, sleep: ast.Call) -> bool:
    """Whether the function acts on the application after the sleep, and so does guess at timing."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call | ast.Assert) and node.lineno > sleep.lineno:
            if isinstance(node, ast.Assert):
                return True
            is_own = ast.unparse(node.func).startswith("self.")
            is_result = any(
                isinstance(outer, ast.Return | ast.Yield | ast.Raise) for outer in source.ancestors(node)
            )
            if not (is_result or last_name(node) in _RECORDING_CALLS or is_own):
                return True
    return False
