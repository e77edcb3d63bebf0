"""Waiting for asynchronous effects, with three outcomes: PASS, FAIL and INCONCLUSIVE."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, NamedTuple, TypeVar

from seamkit.core.checks import ends_in_assertion, returns_only_none
from seamkit.core.clock import monotonic, pause
from seamkit.core.errors import RuleViolation

T = TypeVar("T")
TIMEOUT = 3.0
INTERVAL = 0.05
_NONE_IS_NO_PASS = (
    "None passes only from a check that has no `return` and ends in an assertion. Write "
    "`return <condition>`, or if reaching its end is enough, add `return True` there."
)


class OracleFailed(RuleViolation):
    """FAIL: a contrary terminal state was seen. Raise it inside a check to end the wait at once."""

    def __init__(self, cause: str, evidence: str = "") -> None:
        super().__init__("ERR_ASYNC_ORACLE_FAILED", cause, evidence)


class OracleTimeout(RuleViolation):
    """INCONCLUSIVE: neither the expected state nor a contrary one was seen."""

    def __init__(self, cause: str, last_seen: object = None, remedy: str = "") -> None:
        self.last_seen = last_seen
        shown = str(last_seen) if isinstance(last_seen, AssertionError) else repr(last_seen)
        super().__init__(
            "ERR_ASYNC_ORACLE_TIMEOUT", f"INCONCLUSIVE: {cause}", f"last value seen: {shown}", remedy
        )


class _Seen(NamedTuple):
    value: Any
    holds: bool


def eventually(
    check: Callable[[], T], *, timeout: float = TIMEOUT, interval: float = INTERVAL, message: str = ""
) -> T:
    """Poll `check` until it holds, and return its result.

    A check holds when it returns something true, or when it has no `return` and ends in an assertion of its
    own. A failed assertion means "not yet", and any other exception ends the wait. Raises `OracleTimeout`
    with the last value seen.
    """
    __tracebackhide__ = True
    deadline = monotonic() + timeout
    while True:
        seen = _observe(check, "eventually")
        if seen.holds:
            return seen.value  # type: ignore[no-any-return]
        pause(_next_wait(check, seen, deadline, timeout, interval, message))


async def eventually_async(
    check: Callable[[], Awaitable[T] | T],
    *,
    timeout: float = TIMEOUT,
    interval: float = INTERVAL,
    message: str = "",
) -> T:
    """`eventually` for asyncio: `check` may be a coroutine function, and the loop keeps running."""
    __tracebackhide__ = True
    import asyncio

    deadline = monotonic() + timeout
    while True:
        _require_callable(check, "eventually_async")
        try:
            value: Any = check()
            if hasattr(value, "__await__"):
                value = await value
        except BaseException as error:
            value = _as_failed_assertion(error)
        seen = _judge(value, check, "eventually_async")
        if seen.holds:
            return value  # type: ignore[no-any-return]
        # The loop's own timers follow a clock that can be frozen; a thread's wait does not.
        await asyncio.to_thread(pause, _next_wait(check, seen, deadline, timeout, interval, message))


def never(
    check: Callable[[], object], *, duration: float = 0.5, interval: float = INTERVAL, message: str = ""
) -> None:
    """Assert that `check` stays false for `duration` seconds. Raises `OracleFailed` as soon as it holds."""
    __tracebackhide__ = True
    _require_callable(check, "never")
    if returns_only_none(check):
        raise TypeError("never() needs a check that returns a condition, and this one returns nothing")
    deadline = monotonic() + duration
    while True:
        seen = _observe(check, "never")
        if seen.holds:
            raise OracleFailed(f"{message or _name(check)} became true", f"value seen: {seen.value!r}")
        remaining = deadline - monotonic()
        if remaining <= 0:
            return
        pause(min(interval, remaining))


def _observe(check: Callable[[], Any], oracle: str) -> _Seen:
    __tracebackhide__ = True
    _require_callable(check, oracle)
    try:
        value = check()
    except BaseException as error:
        value = _as_failed_assertion(error)
    if inspect.iscoroutine(value):
        _close_coroutine(value)
        raise TypeError(f"{oracle}() got a coroutine that nothing awaits: use `await eventually_async(...)`")
    return _judge(value, check, oracle)


def _require_callable(check: object, oracle: str) -> None:
    if not callable(check):
        _close_coroutine(check)
        raise TypeError(f"{oracle}() needs a function to call again and again, not {check!r}: add `lambda:`")


def _close_coroutine(value: object) -> None:
    if inspect.iscoroutine(value):
        value.close()


def _as_failed_assertion(error: BaseException) -> AssertionError:
    __tracebackhide__ = True
    # `pytest.raises` and `pytest.warns` fail with an exception that is no `AssertionError`.
    is_pytests = type(error).__name__ == "Failed" and str(error).startswith("DID NOT ")
    if isinstance(error, RuleViolation) or not (is_pytests or isinstance(error, AssertionError)):
        raise error
    return error if isinstance(error, AssertionError) else AssertionError(str(error))


def _judge(value: object, check: Callable[[], object], oracle: str) -> _Seen:
    __tracebackhide__ = True
    if value is None:
        return _Seen(None, ends_in_assertion(check))
    if problem := _why_always_true(value):
        _close_coroutine(value)
        raise TypeError(f"{oracle}() got a {type(value).__name__} object, which is true {problem}")
    return _Seen(value, not isinstance(value, AssertionError) and bool(value))


def _why_always_true(value: object) -> str:
    """Why a value is true whatever has happened, and what to write. Empty for a value that is an answer."""
    kind = type(value)
    if hasattr(kind, "fetchone"):
        return "whether or not it has rows: add `.fetchall()`"
    if hasattr(kind, "one_or_none"):  # SQLAlchemy's queries and results
        return "whether or not it has rows: add `.all()`"
    if hasattr(kind, "is_set") and hasattr(kind, "wait"):
        return "whether or not it is set: add `.is_set()`"
    if hasattr(kind, "add_done_callback") or (hasattr(kind, "ready") and hasattr(kind, "successful")):
        return "before it has run: ask whether it is done, or for its result"
    if isinstance(value, Iterator | AsyncIterator | Awaitable):
        return "before it has run: add the missing `await`, or put it in all(), any() or list()"
    if inspect.isroutine(value) or isinstance(value, partial):
        return "before it has been called: add the missing `()`"
    if not isinstance(value, Mapping) and _holds_only_false(value):
        return "although it holds only False: return all() of it, or select only the rows that you wait for"
    return ""


def _holds_only_false(value: object) -> bool:
    pending, seen, has_false = [value], {}, False
    while pending:
        part = pending.pop()
        if part is False and part is not value:
            has_false = True
        # asyncpg's records and Django's query sets are not registered as sequences.
        elif isinstance(part, str | bytes) or not (isinstance(part, Sized) and isinstance(part, Iterable)):
            return False
        elif id(part) not in seen:
            seen[id(part)] = part
            pending += part.values() if isinstance(part, Mapping) else part
    return has_false


def _next_wait(
    check: Callable[[], object], seen: _Seen, deadline: float, timeout: float, interval: float, message: str
) -> float:
    __tracebackhide__ = True
    remaining = deadline - monotonic()
    if remaining <= 0:
        cause = f"waited {timeout:g} s in vain for {message or _name(check)}"
        raise OracleTimeout(cause, seen.value, _NONE_IS_NO_PASS if seen.value is None else "")
    return min(interval, remaining)


def _name(check: Callable[[], object]) -> str:
    name = getattr(check, "__name__", "<lambda>")
    return "the condition" if name == "<lambda>" else f"{name}()"
