"""What a run says about the services that it used, and did not use."""

import json

import pytest

from support.bridge import bridge

CONFIG = """
[tool.seamkit]
{}
[tool.seamkit.services]
postgres.export.DATABASE_URL = "{{url}}"
redis.export.CACHE = "{{url}}"
"""
ON_SQLITE = """
import os, sqlite3, redis

def test_stock():
    assert sqlite3.connect(":memory:").execute("select 1").fetchall()

def test_cache(postgres):
    assert redis.from_url(os.environ["CACHE"]).set("a", 1)
"""


@pytest.fixture
def run(project, servers):
    def run(*arguments, settings=""):
        project.configure(CONFIG.format(settings))
        env = bridge("postgres", servers("postgres")) | bridge("redis", servers("redis"))
        return project.pytest("-q", *arguments, env=env)

    return run


@pytest.mark.parametrize("arguments", [(), ("-n", "2", "tests")])
@pytest.mark.slow
def test_a_whole_run_on_sqlite_fails(project, run, arguments):
    project.write("tests/test_shop.py", ON_SQLITE)
    result = run(*arguments)
    result.assert_outcomes(passed=2)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.re_match_lines(
        [
            r"seamkit: ran against redis [\d.]+ \(bridge\)$",
            "ERR_IN_MEMORY_SUBSTITUTE: .*no test used postgres.* by tests/test_shop.py:5",
        ]
    )


@pytest.mark.parametrize(
    "arguments", [("tests/test_shop.py",), ("-m", "not slow"), ("tests/test_shop.py::test_stock",)]
)
def test_a_part_of_the_suite_is_told_nothing(project, run, arguments):
    project.write("tests/test_shop.py", ON_SQLITE)
    project.write("tests/test_more.py", "import pytest\n@pytest.mark.slow\ndef test_more(): pass")
    result = run(*arguments)
    assert result.ret == pytest.ExitCode.OK
    result.stdout.no_re_match_line("ERR_|INTEGRATION")


def test_an_unused_service_is_a_notice_where_only_a_tool_opened_sqlite(project, run):
    project.write("test_it.py", "def test_it(postgres, redis): assert redis.client.set('a', 1)")
    result = run("-p", "pytest_cov", "--cov=.", "--cov-context=test")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["INTEGRATION.SERVICE_UNUSED: postgres was configured but never used*"])


def test_a_test_counts_only_for_the_services_that_it_sent_a_request(project, run):
    project.write(
        "test_it.py",
        """
        import sqlite3, pytest

        @pytest.fixture(scope="module", autouse=True)
        def seeded(postgres, redis):
            redis.client.set("seed", 1)
            yield
            redis.client.delete("seed")

        def test_first_asks_only(postgres, redis): pass
        def test_reads(postgres): assert postgres.rows("select 1") and sqlite3.connect(":memory:")
        def test_last_asks_only(postgres, redis): pass
        """,
    )
    assert run().ret == pytest.ExitCode.OK
    assert services_by_test(project) == [None, ["postgres"], None]


def test_a_project_that_set_no_budget_is_shown_no_code_of_the_gate(project):
    project.configure("[tool.seamkit]")
    project.write(
        "conftest.py",
        """
        from seamkit.plugin.budgets import STARTED

        def pytest_sessionstart(session):
            session.config.stash[STARTED] -= 1000
        """,
    )
    project.write("test_it.py", "def test_it(): pass")
    result = project.pytest()
    result.stdout.fnmatch_lines(["the suite took * over suite_budget*"])
    result.stdout.no_fnmatch_line("*ERR_*")


def test_a_seams_service_that_cannot_tell_is_watched_through_a_relay(project):
    project.configure(
        """
        [tool.seamkit]
        seams = [{ paths = ["client.py"], service = "site", risk = "high", reason = "It calls the site" }]

        [tool.seamkit.services.site]
        type = "process"
        command = "{python} -m http.server {port} --bind 127.0.0.1"
        ready.tcp = true
        """
    )
    project.write("client.py", "")
    project.write(
        "test_it.py",
        """
        from urllib.request import urlopen

        def test_sends(site): assert urlopen(site.url).read()
        def test_asks_only(site): pass
        """,
    )
    project.pytest().assert_outcomes(passed=2)
    assert services_by_test(project) == [["site"], None]


def services_by_test(project):
    records = map(json.loads, (project.root / ".seamkit/runs/run.jsonl").read_text().splitlines())
    return [record.get("services") for record in records if "test" in record]
