"""Retries and time budgets, in real pytest runs."""

import pytest

from support.gates import records

FLAKY = """
import itertools, unittest
import pytest, redis

calls, set_ups, teardowns, cases = (itertools.count(1) for _ in range(4))

class TestIt:
    @pytest.mark.flaky(retries=2, reason="loses a race")
    def test_third_time(self, cache):
        assert not hasattr(self, "used")
        self.used = True
        with redis.Redis.from_url(cache.url) as client:
            assert client.incr("attempts") == 1
        assert next(calls) == 3

class Case(unittest.TestCase):
    @pytest.mark.flaky(retries=1, reason="unittest")
    def test_unittest(self):
        self.assertEqual(next(cases), 2)

@pytest.fixture
def shaky():
    assert next(set_ups) > 1
    yield
    assert next(teardowns) > 1

@pytest.mark.flaky(retries=2, reason="its fixture")
def test_fixture(shaky):
    pass

@pytest.mark.flaky(retries=2, reason="hopeless")
def test_always():
    assert False

def test_unmarked():
    assert False
"""


@pytest.mark.parametrize("options", [(), ("-n", "2", "-p", "rerunfailures")], ids=["alone", "xdist"])
def test_retries_are_bounded_clean_and_reported(project, bridges, options):
    project.configure('[tool.seamkit.services.cache]\ntype = "redis"')
    project.write("test_a.py", FLAKY)
    result = project.pytest(*options, env=bridges)
    assert result.parseoutcomes() == {"passed": 3, "failed": 2, "rerun": 7}
    result.stdout.fnmatch_lines(["*testing.integration.flake.count = 7*"])
    retried = "INTEGRATION.FLAKE_RETRIED test_a.py::TestIt::test_third_time: call failed (loses a race)"
    assert result.outlines.count(retried) == 2
    _, *attempts, footer = records(project)
    assert footer["counters"]["testing.integration.flake.count"] == 7
    outcomes = [each["outcome"] for each in attempts if each["test"].endswith("test_always")]
    assert outcomes == ["retried", "retried", "failed"]


def test_a_marker_without_a_reason_or_bound_fails_its_test(project):
    project.configure("[tool.seamkit]")
    markers = [
        "",
        "retries=1",
        "retries=1, reason=' '",
        "retries=4, reason='x'",
        "retries='2', reason='x'",
        "2",
    ]
    tests = (f"@pytest.mark.flaky({each})\ndef test_{n}(): pass\n" for n, each in enumerate(markers))
    project.write("test_a.py", "import pytest\n" + "".join(tests))
    result = project.pytest("--strict-markers")
    result.assert_outcomes(errors=6)
    result.stdout.fnmatch_lines(["ERR_FLAKY_MARKER_INVALID: *needs a reason", "ERR_FLAKY*from 1 to 3*not 4"])


def test_rerunfailures_keeps_its_own_markers_and_its_retries_are_counted(project):
    project.configure("[tool.seamkit]")
    source = """
        import pytest

        @pytest.mark.flaky(reruns=4)
        def test_theirs(): assert False

        @pytest.mark.flaky(retries=2, reason="ours")
        def test_ours(): assert False

        def test_global(): assert False
    """
    project.write("test_a.py", source)
    result = project.pytest("-p", "rerunfailures", "--reruns", "1")
    assert result.parseoutcomes() == {"failed": 3, "rerun": 7}
    assert records(project)[-1]["counters"]["testing.integration.flake.count"] == 7


def test_each_attempt_has_its_own_timeout(project):
    project.configure("[tool.seamkit]")
    source = """
        import threading, pytest

        @pytest.mark.timeout(0.3)
        @pytest.mark.flaky(retries=1, reason="hangs")
        def test_hangs(): threading.Event().wait(60)
    """
    project.write("test_a.py", source)
    assert project.pytest("-p", "timeout").parseoutcomes() == {"failed": 1, "rerun": 1}


def test_a_moved_clock_does_not_blow_the_budget(project):
    project.configure("[tool.seamkit]\nstrict_budgets = true\ntest_budget = 60")
    source = """
        import freezegun, pytest

        @pytest.fixture
        def clock():
            with freezegun.freeze_time("2001-01-01") as frozen:
                yield frozen

        def test_a_day_later(clock): clock.tick(86400)
    """
    project.write("test_a.py", source)
    assert project.pytest().ret == 0
    assert records(project)[1]["seconds"] < 60


@pytest.mark.slow
def test_a_blown_budget_is_reported_and_fails_a_strict_run(project):
    project.configure("[tool.seamkit]\ntest_budget = 0.01\nsuite_budget = 0.02")
    source = """
        import time, pytest

        def test_unmarked(): time.sleep(0.02)

        @pytest.mark.slow
        def test_marked(): time.sleep(0.02)

        def test_failed(): assert time.sleep(0.02)
    """
    project.write("test_a.py", source)
    result = project.pytest("--strict-markers")
    blown = [
        line.split(" took ")[0] for line in result.outlines if line.startswith("ERR_INTEG_COVERAGE_GATE")
    ]
    assert [each.partition(" ")[2] for each in blown] == ["test_a.py::test_unmarked", "the suite"]
    for strict in (0, 1):
        assert project.pytest("-k", "marked", env={"SEAMKIT_STRICT_BUDGETS": strict}).ret == strict
