"""The gate cannot pass on nothing."""

import json
import shutil

import pytest

from seamkit.core.errors import ConfigError
from support.gates import Repository

INCOMPLETE = "ERR_GATE_RUN_INCOMPLETE"
STALE = "ERR_GATE_RUN_STALE"


def assert_blocked(shop, code, cause, *reports):
    blockers = shop.blockers(*reports)
    assert any(each.startswith(code) and cause in each for each in blockers), blockers


def test_no_report_blocks(shop):
    assert shop.blockers() == []
    shutil.rmtree(shop.root / ".seamkit")
    result = shop.cli("gate", "--base", "main", "--format", "json")
    answer = json.loads(result.stdout.str())
    assert (result.ret, answer["verdict"]) == (1, "GATE-INTEG-FAIL")
    assert [each["code"] for each in answer["findings"]] == [INCOMPLETE]


@pytest.mark.slow
def test_shards_from_other_folders_must_all_be_there_and_agree(shop, tmp_path):
    downloads = tmp_path / "downloads"
    for group in (1, 2):
        elsewhere = Repository(tmp_path / f"job{group}", shop.variables)
        shop.git("clone", "-q", ".", elsewhere.root)
        elsewhere.pytest("-p", "pytest-split", "--splits", 2, "--group", group).assert_outcomes(passed=1)
        elsewhere.end_children()
        if group == 2:
            assert_blocked(shop, INCOMPLETE, "no report from shard 2 of 2", downloads)
        shutil.copytree(elsewhere.root / ".seamkit", downloads / f"job{group}")
    assert shop.blockers(downloads) == []
    second = downloads / "job2" / "runs" / "run.2-of-2.jsonl"
    second.write_text(
        second.read_text().replace("unit/test_prices.py::test_price", "test_stock.py::test_add")
    )
    assert_blocked(shop, INCOMPLETE, "several shards of run ran tests/test_stock.py::test_add", downloads)


@pytest.mark.slow
def test_a_module_that_no_shard_can_import_is_one_failure(shop):
    shop.write("tests/test_a.py", "import nothing_of_that_name\n")
    for group in (1, 2):
        shop.pytest("-p", "pytest-split", "--splits", 2, "--group", group, "--continue-on-collection-errors")
    assert shop.blockers() == ["ERR_GATE_TESTS_FAILED tests/test_a.py tests/test_a.py failed"]


def test_a_report_from_another_commit_blocks(shop):
    shop.commit()
    assert_blocked(shop, STALE, "but HEAD is")


@pytest.mark.parametrize("path", ["migrations/1_start.sql", "shop/stock.py", "tests/test_stock.py"])
def test_an_edit_after_the_run_blocks(shop, path):
    shop.append(path, "\n")
    assert_blocked(shop, STALE, f"{path} changed after run began")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-k price", "narrowed by -k"),
        ("tests/unit", "leave out tests/test_stock.py"),
        ("-m none", "no test passed"),
    ],
)
def test_part_of_the_suite_blocks(shop, options, cause):
    shop.pytest(*options.split())
    assert_blocked(shop, INCOMPLETE, cause)


def test_what_the_project_always_leaves_out_does_not_block(shop):
    settings = 'testpaths = ["tests"]\naddopts = "--deselect=tests/unit"\npythonpath'
    shop.replace("pyproject.toml", "pythonpath", settings)
    shop.write("scripts/test_by_hand.py", "")
    shop.git("pack-refs", "--all")
    shop.pytest("tests").assert_outcomes(passed=1, deselected=1)
    assert shop.blockers() == []


def test_a_killed_run_blocks(shop):
    shop.write("tests/test_a.py", "import os\ndef test_dies():\n    assert os._exit(0)\n")
    assert shop.pytest().ret == 0
    assert_blocked(shop, INCOMPLETE, "run did not finish")


def test_a_run_that_stops_early_with_status_0_blocks(shop):
    shop.append("tests/test_stock.py", "import pytest\ndef test_ends():\n    assert pytest.exit('bye', 0)\n")
    assert shop.pytest().ret == 0
    assert_blocked(shop, INCOMPLETE, "stopped after 2 of its 3 tests")


def test_tests_skipped_for_an_unavailable_service_block(shop):
    shop.append("pyproject.toml", '[tool.seamkit.services.search]\ntype = "redis"\n')
    shop.append("tests/test_stock.py", "def test_search(search):\n    assert search.url\n")
    shop.write("tests/test_whole.py", "import seamkit\nseamkit.skip_if_unavailable('search')\n")
    run = shop.pytest(
        env={"SEAMKIT_BINARIES": "path", "PATH": str(shop.root), "SEAMKIT_ON_UNAVAILABLE": "skip"}
    )
    run.assert_outcomes(passed=1, skipped=3)
    assert_blocked(shop, "ERR_GATE_SERVICE_UNAVAILABLE", "because search was unavailable")
    assert_blocked(shop, "ERR_GATE_SERVICE_UNAVAILABLE", "because a service was unavailable")


def test_an_unknown_base_is_unusable_input(shop):
    result = shop.cli("gate", "--base", "origin/mian")
    assert (result.ret, result.outlines) == (2, [])
    result.stderr.fnmatch_lines(["INTEGRATION.BASE_UNKNOWN: git knows no commit 'origin/mian'"])
    with pytest.raises(ConfigError, match="BASE_UNKNOWN"):
        shop.findings(base="--all")
    shutil.rmtree(shop.root / ".git")
    with pytest.raises(ConfigError, match="GIT_FAILED"):
        shop.findings()


def test_a_shallow_clone_is_judged_once_it_holds_the_merge_base(shop, tmp_path):
    shop.commit()
    clone = Repository(tmp_path / "clone", {})
    shop.git("clone", "-q", "--depth=1", "--no-single-branch", shop.root.as_uri(), clone.root)
    with pytest.raises(ConfigError, match=r"(?s)BASE_UNKNOWN.*shallow.*fetch-depth: 0"):
        clone.findings(base="origin/main")
    clone.git("fetch", "-q", "--deepen=1")
    assert [each.code for each in clone.findings(base="origin/main")] == [INCOMPLETE]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version":1', '"version":2', "Upgrade seamkit"),
        ('"passed"', '"fine"', "outcome"),
        ("}\n", "\n", "no run"),
    ],
)
def test_a_damaged_or_later_report_is_refused(shop, old, new, complaint):
    shop.replace(".seamkit/runs/run.jsonl", old, new)
    with pytest.raises(ConfigError, match=f"(?s)FILE_UNREADABLE.*{complaint}"):
        shop.findings()
