"""None passes only from a check that has no `return` and ends in an assertion of its own."""

import asyncio
import contextlib
import sqlite3
import threading
import unittest
import warnings
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from contextlib import suppress as quietly
from functools import partial, wraps
from multiprocessing.pool import ThreadPool
from unittest import mock

import pytest
from asyncpg.protocol.protocol import _create_record
from sqlalchemy.orm import Query

from seamkit import OracleTimeout, eventually, eventually_async, never

QUICK = {"timeout": 0.01, "interval": 0.005}
ORDERS = {"old": "paid", "new": "pending"}
CALLED = mock.Mock()
CALLED(1)


def is_paid(order):
    assert order in ORDERS
    return ORDERS[order] == "paid"


def assert_exists(order):
    if order not in ORDERS:
        raise AssertionError(order)


async def assert_paid_later():
    await asyncio.to_thread(int)
    assert ORDERS["old"] == "paid"


def logged(function):
    @wraps(function)
    def wrapper():
        return function()

    return wrapper


def forgiving(function):
    @wraps(function)
    def wrapper():
        with suppress(KeyError):
            return function()

    return wrapper


def forgets_to_return():
    is_paid("new")


def compares_without_assert():
    assert ORDERS
    ORDERS["new"] == "paid"  # noqa: B015


def leaves_before_asserting():
    assert ORDERS["new"] != "refused"
    if ORDERS["new"] == "pending":
        return
    assert ORDERS["new"] == "paid"


def asserts_on_each_row():
    for row in []:
        assert row


def swallows_its_assertion():
    with contextlib.suppress(AssertionError):
        assert ORDERS["new"] == "paid"


def swallows_it_by_another_name():
    with nullcontext(), quietly(AssertionError):
        assert ORDERS["new"] == "paid"


def forgets_to_await():
    with warnings.catch_warnings(action="ignore"):
        assert_paid_later()


@forgiving
def has_its_error_swallowed():
    assert ORDERS["gone"]


def asserts_last():
    def helper():
        return ORDERS["old"]

    assert helper() == "paid"


@logged
def asserts_in_a_final_block():
    with nullcontext():
        assert ORDERS["old"] == "paid"


def expects_an_error():
    with pytest.raises(KeyError):
        ORDERS["gone"]


def expects_a_warning():
    with pytest.warns(UserWarning):
        warnings.warn("late", stacklevel=1)


def expects_an_error_with_unittest():
    with unittest.TestCase().assertRaises(KeyError):
        ORDERS["gone"]


def closure():
    helper = assert_exists

    def check():
        helper("old")

    return check


class Check:
    def __call__(self):
        assert ORDERS

    def method(self, order="old"):
        assert order in ORDERS


def without_source():
    names = {}
    exec("def check():\n    assert True", names)
    return names["check"]


@pytest.mark.parametrize(
    "check",
    [
        forgets_to_return,
        compares_without_assert,
        leaves_before_asserting,
        asserts_on_each_row,
        swallows_its_assertion,
        swallows_it_by_another_name,
        forgets_to_await,
        has_its_error_swallowed,
        closure(),
        without_source(),
        partial(ORDERS.get, "gone"),
        lambda: assert_exists("old") or ORDERS.get("gone"),
        [lambda: assert_exists("old"), lambda: ORDERS.get("gone")][1],
    ],
)
def test_any_other_none_times_out_and_says_what_to_write(check):
    with pytest.raises(OracleTimeout, match="add `return True`"):
        eventually(check, **QUICK)


@pytest.mark.parametrize(
    "check",
    [
        asserts_last,
        asserts_in_a_final_block,
        expects_an_error,
        expects_a_warning,
        expects_an_error_with_unittest,
        Check(),
        Check().method,
        partial(Check().method, "new"),
        partial(assert_exists, "old"),
        CALLED.assert_called_once,
        lambda: CALLED.assert_called_with(1),
        lambda: unittest.TestCase().assertEqual(ORDERS["old"], "paid"),
        [lambda: ORDERS.get("gone"), lambda: assert_exists((lambda: "old")())][1],
    ],
)
def test_none_from_a_check_that_ends_in_an_assertion_passes(check):
    assert eventually(check, timeout=0) is None


def test_a_coroutine_may_end_in_an_awaited_assertion():
    async def awaits():
        await assert_paid_later()

    for check in (awaits, assert_paid_later, lambda: assert_paid_later()):
        assert asyncio.run(eventually_async(check, timeout=0)) is None


def test_an_error_that_is_not_raised_yet_means_not_yet():
    keys = iter(["old", "new", "gone"])

    def is_gone():
        with pytest.raises(KeyError):
            ORDERS[next(keys)]

    assert eventually(is_gone, interval=0) is None


def test_a_file_that_was_broken_after_its_import_gives_no_pass(tmp_path):
    (tmp_path / "checks.py").write_text("def check(:")
    names = {}
    exec(compile("def check():\n    assert True", tmp_path / "checks.py", "exec"), names)
    with pytest.raises(OracleTimeout):
        eventually(names["check"], **QUICK)


@pytest.mark.parametrize("wait", [eventually, never])
@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ((False for _ in ORDERS), "put it in all"),
        (iter([]), "put it in all"),
        (Future(), "ask whether it is done"),
        (is_paid, "add the missing `\\(\\)`"),
        (ORDERS.keys, "add the missing `\\(\\)`"),
        (partial(is_paid, "new"), "add the missing `\\(\\)`"),
        ([False], "holds only False"),
        ([(False,), [[False, False], []]], "holds only False"),
        ([{"exists": False}], "holds only False"),
        ([[False]] * 2, "holds only False"),
        ([_create_record({"paid": 0}, (False,))], "holds only False"),
        (Query([]), "whether or not it has rows"),
        (threading.Event(), "whether or not it is set"),
    ],
)
def test_what_is_true_without_saying_anything_is_refused(wait, value, advice):
    with pytest.raises(TypeError, match=advice):
        wait(lambda: value)


def test_a_cursor_and_a_pools_pending_result_are_refused():
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(TypeError, match="fetchall"):
        eventually(lambda: db.execute("select 1 where 0"))
    with ThreadPool(1) as pool, pytest.raises(TypeError, match="ask whether it is done"):
        eventually(lambda: pool.apply_async(int))


@pytest.mark.parametrize("value", [[(1, False)], [0], ["False"], {"paid": False}, [()]])
def test_rows_that_say_something_are_an_answer(value):
    assert eventually(lambda: value, timeout=0) is value


def test_a_forgotten_await_is_refused():
    async def check():
        return assert_paid_later()

    with pytest.raises(TypeError, match="add the missing `await`"):
        asyncio.run(eventually_async(check))


@pytest.mark.parametrize(
    "check",
    [forgets_to_return, leaves_before_asserting, asserts_last, lambda: None, lambda: assert_exists("a")],
)
def test_never_refuses_a_check_that_cannot_return_a_value(check):
    with pytest.raises(TypeError, match="returns nothing"):
        never(check)


def test_never_takes_a_check_whose_source_does_not_tell():
    assert never(partial(ORDERS.get, "gone"), duration=0) is None
