"""A bad change for each of the gate's other rules."""

import json

import pytest

from seamkit.gates.stored import today

SPEC = """
openapi: 3.0.3
info: {title: Rates, version: "1"}
paths:
  /rate:
    get:
      responses:
        "200":
          description: The rate
          content:
            application/json:
              schema: {type: object, required: [rate], properties: {rate: {type: number}}}
"""


def codes(shop):
    return sorted(each.split()[0] for each in shop.blockers())


def test_each_rule_of_the_lint_blocks(shop):
    shop.write("shop/rates.py", "import httpx\n")
    shop.write("tests/unit/conftest.py", "import redis\ndef client():\n    return redis.Redis()\n")
    shop.append(
        "tests/test_stock.py",
        "import sqlite3, time\ndef test_bad(cache):\n"
        "    sqlite3.connect(':memory:').close()\n    time.sleep(0.001)\n",
    )
    assert shop.pytest().ret == 0
    result = shop.cli("gate", "--base", "main")
    assert (result.ret, result.outlines[-1]) == (1, "GATE-INTEG-FAIL")
    assert sorted(line.split()[1] for line in result.outlines[:-1]) == [
        "ERR_ARBITRARY_SLEEP",
        "ERR_ASSERTION_FREE_TEST_DETECTED",
        "ERR_INTEG_UNCLASSIFIED_SEAM_RISK",
        "ERR_IN_MEMORY_SUBSTITUTE",
        "ERR_TEST_LAYER_BOUNDARY_BREACH",
    ]


def test_a_seam_moved_out_of_the_list_blocks(shop):
    shop.git("mv", "shop/stock.py", "shop/counts.py")
    unlisted = [each.path for each in shop.findings() if each.code == "ERR_INTEG_UNCLASSIFIED_SEAM_RISK"]
    assert unlisted == ["pyproject.toml", "shop/counts.py"]


def test_a_failed_test_blocks_unless_quarantined(shop):
    shop.append("tests/test_stock.py", "def test_broken():\n    assert not stock\n")
    shop.pytest()
    assert shop.blockers() == [
        "ERR_GATE_TESTS_FAILED tests/test_stock.py tests/test_stock.py::test_broken failed"
    ]
    names = ("test_broken", "test_add[gone]")
    listed = [
        {"test": f"tests/test_stock.py::{name}", "reason": "races", "date": str(today())} for name in names
    ]
    shop.write("quarantine.json", json.dumps({"version": 1, "tests": listed}))
    shop.pytest()
    assert [(each.code, each.blocks) for each in shop.findings()] == [
        ("INTEGRATION.QUARANTINE_STALE", False),
        ("INTEGRATION.QUARANTINED", False),
    ]


def test_a_run_that_fails_while_its_tests_pass_blocks(shop):
    shop.write("conftest.py", "def pytest_sessionfinish(session):\n    session.exitstatus = 1\n")
    shop.pytest().assert_outcomes(passed=2)
    assert shop.blockers() == ["ERR_GATE_TESTS_FAILED  run ended with exit status 1: read its output"]


@pytest.mark.slow
def test_blown_budgets_block_and_slow_tests_can_join_the_baseline(shop):
    shop.append(
        "tests/test_stock.py", "import pytest\n@pytest.mark.slow\ndef test_slow():\n    assert stock\n"
    )
    shop.pytest()
    shop.replace(
        "pyproject.toml", "[tool.seamkit]\n", "[tool.seamkit]\ntest_budget = 1e-9\nsuite_budget = 0.001\n"
    )
    suite, *tests = shop.blockers()
    assert codes(shop) == ["ERR_INTEG_COVERAGE_GATE_FAILED"] * 3
    assert "over suite_budget" in suite
    assert [each.split()[2].partition("::")[2] for each in tests] == ["test_add", "test_price"]
    shop.cli("gate", "--base", "main", "--update-baseline")
    assert shop.blockers() == [suite]


def test_contract_drift_and_a_required_portfolio_block(shop):
    shop.append("pyproject.toml", '[tool.seamkit.services.rates]\ntype = "wiremock"\ncontract = "rates"\n')
    shop.write("rates/openapi.yaml", SPEC)
    stub = {
        "request": {"method": "GET", "urlPath": "/rate"},
        "response": {"status": 200, "jsonBody": {"rate": 1}},
    }
    stub["response"]["headers"] = {"Content-Type": "application/json"}
    shop.write("rates/mappings/rate.json", json.dumps(stub))
    assert shop.blockers() == []
    shop.append("pyproject.toml", "[tool.seamkit.error_portfolio]\nrequired = true\n")
    [portfolio] = codes(shop)
    assert "PORTFOLIO" in portfolio
    shop.replace("rates/mappings/rate.json", '"rate": 1', '"rate": "one"')
    [drift] = [each for each in shop.blockers() if portfolio not in each]
    assert drift.startswith("ERR_CONTRACT_")
    assert " rates/mappings/rate.json:1 " in drift
