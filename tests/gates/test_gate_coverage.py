"""Changes to seams, migrations and schemas, each judged after a real run against Redis."""

import sys

import pytest

from support.gates import STOCK

COVERAGE = "ERR_INTEG_COVERAGE_GATE_FAILED"
PYRAMID = "ERR_PYRAMID_BY_HABIT_REJECTED"
# Each function is run by another kind of test. The first starts at line 16.
ADDED = """\
def by_unit_test():
    return 1
def by_other_service():
    return 1
def by_failed_attempt():
    return 1
def by_expected_failure():
    return 1
def half(flag):
    if flag:
        flag = 2
    return flag
def by_fixture_and_thread():
    return 1
def hidden():  # pragma: no cover
    return 1
def waived():  # seamkit: allow ERR_INTEG_COVERAGE_GATE_FAILED: needs a power cut
    return 1
def waived_for_no_reason():  # seamkit: allow ERR_INTEG_COVERAGE_GATE_FAILED
    return 1
def at_collection():
    return 1
# seamkit: allow ERR_INTEG_COVERAGE_GATE_FAILED: needs a power cut
def waived_from_above():
    return 1
"""
ADDED_TESTS = """
import itertools, pytest
from concurrent.futures import ThreadPoolExecutor

attempts = itertools.count()
stock.at_collection()

def test_unit():
    assert stock.by_unit_test()

def test_other(queue):
    assert stock.add(queue.url, "pen", 1) and stock.by_other_service()

def test_that_only_asks_for_the_service(cache):
    assert stock.by_unit_test()

@pytest.mark.flaky(retries=1, reason="fails once")
def test_flaky(cache):
    stock.add(cache.url, "pen", 1)
    assert next(attempts) or not stock.by_failed_attempt()

@pytest.mark.xfail
def test_expected(cache):
    stock.add(cache.url, "pen", 1)
    assert not stock.by_expected_failure()

@pytest.fixture
def made(cache):
    stock.add(cache.url, "pen", 1)
    with ThreadPoolExecutor() as pool:
        return pool.submit(stock.by_fixture_and_thread).result()

def test_half(made):
    assert stock.half(made) == 2
"""


@pytest.mark.parametrize(
    "options",
    [
        "--seamkit-coverage",
        "--seamkit-coverage -n 2",
        "-p pytest_cov --cov=shop --cov-branch",
        "-p pytest_cov --cov=shop --cov-branch --seamkit-coverage -n 2",
    ],
)
@pytest.mark.slow
def test_only_passed_tests_of_the_seams_service_count(shop, options):
    shop.append("shop/stock.py", ADDED)
    shop.append("tests/test_stock.py", ADDED_TESTS)
    shop.commit()
    run = shop.pytest(*options.split())
    assert run.ret == 0
    if "--cov=shop" in options:
        run.stdout.fnmatch_lines(["shop/prices.py * 4 * 1 * 2 * 1 * 67%"])
    coverage, waiver = shop.blockers()
    assert coverage.startswith(f"{COVERAGE} shop/stock.py:17 ")
    assert coverage.endswith("that uses cache ran lines 17, 19, 21, 23, 31, 35, 37; branches 25->27")
    assert waiver.startswith("ERR_WAIVER_INVALID shop/stock.py:34 ")


def test_a_covered_change_passes_also_with_the_contexts_of_pytest_cov(shop):
    shop.replace("shop/stock.py", "count,\n", "int(count),\n")
    shop.replace("shop/stock.py", "stock:", "count:")
    shop.write("shop/scripts/take.lua", "return 2\n")
    shop.write("migrations/2_more.sql", "select 1;\n")
    shop.pytest("-p", "pytest_cov", "--cov=shop", "--cov-branch", "--cov-context=test")
    result = shop.cli("gate", "--base", "main")
    assert (result.ret, result.outlines) == (0, ["GATE-INTEG-PASS"])


PAUSES = """
from greenlet import getcurrent, greenlet
def paused(depth):
    return paused(depth - 1) if depth else getcurrent().parent.switch()
def spawn():
    waiting = greenlet(paused)
    waiting.switch(5)
    return waiting
"""
SWITCHES_GREENLETS = """
from shop.pauses import spawn
def switching(url):
    waiting = spawn()
    count = add(url, "pen", 1)
    return count
"""


@pytest.mark.parametrize("options", ["--seamkit-coverage", "-p pytest_cov --cov=shop --cov-branch -n 1"])
def test_lines_after_a_switch_of_greenlets_count(shop, options):
    shop.write("shop/pauses.py", PAUSES)
    shop.append("shop/stock.py", SWITCHES_GREENLETS)
    shop.append(
        "tests/test_stock.py", "def test_switch(cache):\n    assert stock.switching(cache.url) == 1\n"
    )
    shop.pytest(*options.split()).assert_outcomes(passed=3)
    assert shop.blockers() == []


@pytest.mark.slow
def test_a_rename_needs_tests_for_its_edits_only(shop):
    shop.git("mv", "shop/stock.py", "shop/stock é.py")
    shop.write(
        "shop/stock é.py", "# Counts stock.\r\n" + STOCK.replace("\n", "\r\n").replace("(url)", "( url )")
    )
    other = "import redis\ndef test_other(cache):\n    assert redis.from_url(cache.url).incr('n')\n"
    shop.write("tests/test_stock.py", other)
    shop.commit()
    shop.pytest("--seamkit-coverage")
    assert shop.blockers() == []
    shop.replace("shop/stock é.py", "count,\n", "-count,\n")
    shop.pytest("--seamkit-coverage")
    [blocker] = shop.blockers()
    assert blocker.startswith(f"{COVERAGE} shop/stock é.py:9 0% of the change is covered")


def test_unit_tests_alone_do_not_carry_a_migration_schema_script_or_constant(shop):
    shop.write(
        "tests/test_stock.py", "from shop import stock\ndef test_it(queue):\n    assert stock.PREFIX\n"
    )
    shop.write("migrations/2_more.sql", "select 1;\n")
    shop.write("shop/scripts/order.proto", "message Order {}\n")
    shop.write("shop/scripts/take.lua", "return 2\n")
    shop.replace("shop/stock.py", "stock:", "count:")
    shop.pytest("--seamkit-coverage")
    assert [each.split()[:2] for each in shop.blockers()] == [
        [PYRAMID, "migrations/2_more.sql"],
        [PYRAMID, "shop/scripts/order.proto"],
        [COVERAGE, "shop/scripts/take.lua"],
        [COVERAGE, "shop/stock.py"],
    ]
    waiver = '[[tool.seamkit.waivers]]\ncode = "{}"\npaths = ["{}"]\nreason = "tested elsewhere"\n'
    shop.append("pyproject.toml", waiver.format(PYRAMID, "migrations") + waiver.format(COVERAGE, "shop"))
    assert [each.split()[:2] for each in shop.blockers()] == [[PYRAMID, "shop/scripts/order.proto"]]


def test_a_floor_counts_every_test_and_files_that_none_imported(shop):
    shop.append("pyproject.toml", '[tool.seamkit.gate.floors]\n"shop/prices*" = 100\n"shop/stock.py" = 80\n')
    shop.write("shop/prices_old.py", "OLD = 1\nNEW = 2  # pragma: no cover\n")
    shop.pytest("--seamkit-coverage")
    assert shop.blockers() == [
        f"{COVERAGE} shop/prices* branch coverage is 57.1%, under its floor of 100%: "
        "shop/prices.py lines 3; branches 2->3 | shop/prices_old.py lines 1"
    ]
    shop.replace("pyproject.toml", '"shop/prices*" = 100', '"shop/prizes" = 100')
    assert shop.blockers() == [
        f"{COVERAGE} shop/prizes this floor matches no Python file: correct or remove it"
    ]


@pytest.mark.parametrize(
    ("options", "advice"), [("", "--seamkit-coverage"), ("-p pytest_cov --cov=shop", "--cov-branch")]
)
@pytest.mark.slow
def test_a_changed_seam_without_a_usable_measurement_blocks(shop, options, advice):
    shop.replace("shop/stock.py", "count,\n", "int(count),\n")
    shop.pytest(*options.split())
    [blocker] = shop.blockers()
    assert blocker.startswith("ERR_GATE_COVERAGE_MISSING shop/stock.py")
    assert advice in blocker


def test_a_test_counts_for_a_service_that_it_reaches_through_its_exports(shop):
    shop.replace("pyproject.toml", "unit_paths", 'start = "eager"\nunit_paths')
    # On a shared server, other tests' commands could pass for this one's.
    shop.replace("pyproject.toml", "cache]", 'cache]\nserver = "dedicated"\nexport = { CACHE_URL = "{url}" }')
    shop.variables = {name: value for name, value in shop.variables.items() if "CACHE" not in name}
    shop.append(
        "shop/stock.py", "def stored(url):\n    return add(url, 'ink', 1)\ndef offline():\n    return 1\n"
    )
    tests = "def test_stored():\n    assert stock.stored(os.environ['CACHE_URL'])\n"
    shop.append("tests/test_stock.py", f"import os\n{tests}def test_offline():\n    assert stock.offline()\n")
    shop.pytest("--seamkit-coverage").assert_outcomes(passed=4)
    [blocker] = shop.blockers()
    assert blocker.endswith("no passed test that uses cache ran lines 19")


@pytest.mark.slow
def test_following_greenlets_survives_threads_that_end_together(project):
    project.write(
        "threads.py",
        """
        import threading, coverage
        from seamkit.gates.measuring import follow_greenlets

        measurement = coverage.Coverage(data_file=None, config_file=False)
        measurement.start()
        follow_greenlets(measurement)
        for _ in range(150):
            threads = [threading.Thread(target=int) for _ in range(20)]
            for step in (threading.Thread.start, threading.Thread.join):
                for thread in threads:
                    step(thread)
        """,
    )
    assert project.run([sys.executable, "threads.py"]).ret == 0
