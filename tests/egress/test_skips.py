"""A test that skips after seamkit blocked it fails, at every level and under `on_blocked = "warn"` too."""

import xml.etree.ElementTree as ElementTree

import pytest

from seamkit.network import landlock
from support.levels import LEVELS
from support.netns import AS_USER, FAR

CODE = "ERR_TEST_SKIPPED_AFTER_BLOCK"
HELPERS = f"""
import multiprocessing, socket, subprocess, sys, unittest
import psycopg, pytest

def answers(port, host="{FAR}"):
    try:
        socket.create_connection((host, port)).close()
    except OSError:
        return False
    return True

def runs(*command):
    return subprocess.run(command, capture_output=True).returncode == 0

def skip_unless(holds):
    if not holds:
        pytest.skip("cannot go on")
"""
TESTS = f"""
from helpers import *
from conftest import HAS_REDIS

def test_red_socket(): skip_unless(answers(8000))
def test_red_the_same_address_again(): skip_unless(answers(8000))
def test_red_name(): skip_unless(answers(8001, "a.outside.test"))
def test_red_the_machines_server(): skip_unless(answers(7200, "localhost"))
def test_red_xfail(): answers(8002) or pytest.xfail("later")

@pytest.mark.parametrize("address", ["host={FAR} port=8003", "host=localhost", "host=/run/postgresql"])
def test_red_driver(address):
    try:
        psycopg.connect(address, user="app")
    except psycopg.OperationalError:
        pytest.skip("cannot go on")

def test_red_python_child():
    skip_unless(runs(sys.executable, "-c", "import socket; socket.create_connection(('{FAR}', 8004))"))

def test_red_forked_child():
    child = multiprocessing.get_context("fork").Process(target=answers, args=[8005])
    child.start(), child.join()
    pytest.skip("cannot go on")

@pytest.fixture
def probed(): return answers(8006)
def test_red_fixture(probed): skip_unless(probed)

@pytest.fixture(scope="session")
def probed_once(): return answers(8007)
def test_green_copes(probed_once): assert not probed_once and not answers(8008)
def test_skipped_for_its_own_reason(): pytest.skip("cannot go on")
def test_red_wide_fixture_of_an_earlier_test(probed_once): skip_unless(probed_once)
def test_red_wide_fixture_by_name(request): skip_unless(request.getfixturevalue("probed_once"))

@pytest.fixture(scope="module")
def skipping(): skip_unless(answers(8009))
@pytest.mark.parametrize("turn", [1, 2])
def test_red_wide_fixture_that_skips(skipping, turn): pass

class TestOld(unittest.TestCase):
    def test_red_unittest(self): answers(8010) or self.skipTest("cannot go on")

@pytest.mark.skipif(not HAS_REDIS, reason="needs Redis")
def test_red_probed_by_conftest(): pass

@pytest.mark.skipif(True, reason="needs Windows")
def test_skipped_by_a_mark(): pass
@pytest.mark.xfail
def test_skipped_as_an_expected_failure(): assert answers(8011)
def test_skipped_after_a_program_failed(): skip_unless(runs("false"))
def test_skipped_as_nobody_listens(): skip_unless(answers(9092, "localhost"))
"""


@pytest.mark.parametrize("user", [[], AS_USER], ids=["root", "user-and-xdist"])
@pytest.mark.parametrize("level", LEVELS)
def test_a_skip_after_a_blocked_attempt_fails_and_no_other_does(near, outside, level, user):
    if level == "landlock" and not landlock.is_available():
        pytest.skip("needs Landlock")
    near.configure("[tool.seamkit]\non_blocked = 'warn'")
    near.write("helpers.py", HELPERS)
    near.write("conftest.py", "from helpers import answers\nHAS_REDIS = answers(6379)")
    program = "def test_red_program(): skip_unless(runs('bash', '-c', 'echo >/dev/tcp/127.0.0.1/7200'))"
    near.write("test_it.py", TESTS + program * (level != "guard"))
    near.write(
        "test_red_module.py",
        "from helpers import *\nanswers(8020) or pytest.skip('cannot go on', allow_module_level=True)",
    )
    near.write(
        "test_marked.py",
        """
        from helpers import *
        @pytest.mark.skipif(not answers(8021), reason="cannot go on")
        def test_red_probed_at_import(): pass
        @pytest.mark.skip
        def test_skipped_always(): pass
        """,
    )
    options = ["--junitxml=report.xml", "--continue-on-collection-errors", *["-n1"] * bool(user)]
    machine = [5432, 7200, "/run/postgresql/.s.PGSQL.5432"]

    result = near.beside(machine, *user, *LEVELS[level], *near.project.pytest_command(*options))

    result.stdout.fnmatch_lines([f"seamkit: egress: {level} *"])
    assert result.reached == outside.take_arrivals() == []
    cases = list(ElementTree.parse(near.root / "report.xml").iter("testcase"))
    assert len(cases) == 26 + (level != "guard")
    for case in cases:
        failure = "".join(part.text for part in case if part.tag in ("failure", "error"))
        outcome = "red" if CODE in failure else "skipped" if case.find("skipped") is not None else failure
        assert case.get("name").split("_")[1] == (outcome or "green"), case.get("name")
