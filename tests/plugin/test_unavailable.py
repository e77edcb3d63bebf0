"""One service that cannot be had does not take the others with it."""

import pytest

from support.bridge import bridge

MISTAKEN = """
import redis
from seamkit.services.redis import Redis

class Cache(Redis):
    def {method}(self, argument):
        with redis.Redis.from_url({server}.url) as client:
            client.execute_command("MISSPELT")
"""


@pytest.fixture
def half_broken(project, servers):
    """`good` is bridged. `bad` must be started from PATH, where it is not."""
    project.configure(
        '[tool.seamkit]\nreset = "on_request"\nservices = { good.type = "redis", bad.type = "redis" }'
    )
    project.write(
        "test_a.py",
        """
        from seamkit import skip_if_unavailable
        def test_good(good):
            skip_if_unavailable("good")
        def test_bad(bad): pass
        def test_asks():
            skip_if_unavailable("bad")
        """,
    )
    return bridge("good", servers("redis")) | {"SEAMKIT_BINARIES": "path", "PATH": "/nonexistent"}


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.slow
def test_where_the_user_chose_it_its_tests_skip_loudly(project, half_broken, workers):
    project.write("test_b.py", "import seamkit\nseamkit.skip_if_unavailable('bad')\ndef test_b(): pass")
    result = project.pytest("-n", workers, env=half_broken | {"SEAMKIT_ON_UNAVAILABLE": "skip"})
    result.assert_outcomes(passed=1, skipped=3)
    result.stdout.fnmatch_lines(
        [
            "*2 test(s) SKIPPED because bad is unavailable*",
            "INTEGRATION.REDIS.START_FAILED*redis-server*",
            "*=compose*",
        ]
    )


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize(
    ("selected", "setting", "fails"),
    [("asks", "auto", True), ("asks or good", "auto", False), ("bad", "skip", False)],
)
@pytest.mark.slow
def test_a_run_of_nothing_but_such_skips_fails(project, half_broken, workers, selected, setting, fails):
    env = half_broken | {"SEAMKIT_ON_UNAVAILABLE": setting}
    result = project.pytest("-n", workers, "-k", selected, env=env)
    result.assert_outcomes(skipped=1, passed=int("good" in selected))
    assert result.ret == (pytest.ExitCode.TESTS_FAILED if fails else pytest.ExitCode.OK)
    assert ("INTEGRATION.NOTHING_RAN" in result.stdout.str()) is fails


def test_a_skip_names_its_test_and_a_missing_engine_is_told_once(project, tmp_path):
    project.configure('[tool.seamkit]\non_unavailable = "skip"\nprovider = "compose"\nservices.redis = {}')
    project.write("test_a.py", "def test_a(redis): pass")
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock", "SEAMKIT_PROVIDER": "compose"}
    result = project.pytest("-rs", env=env)
    result.stdout.fnmatch_lines(["SKIPPED [[]1[]] test_a.py:1: INTEGRATION.REDIS.START_FAILED*"])
    result.stdout.no_fnmatch_line("*REAP_FAILED*")


def test_by_default_only_a_test_that_asks_for_it_skips(project, half_broken):
    project.write(
        "test_b.py",
        """
        import pytest, seamkit

        def needs_it():
            seamkit.skip_if_unavailable("bad")

        @pytest.fixture
        def guarded():
            needs_it()

        def test_names_nothing(): pass
        def test_through_a_fixture(guarded, bad): pass
        """,
    )
    result = project.pytest("-v", env=half_broken | {"SEAMKIT_RESET": "every_test"})
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    outcomes = ["good ERROR", "bad ERROR", "asks SKIPPED", "names_nothing ERROR", "through_a_fixture SKIPPED"]
    result.stdout.fnmatch_lines([f"*::test_{outcome}*" for outcome in outcomes])


@pytest.mark.parametrize("env", [{"CI": "true"}, {"SEAMKIT_ON_UNAVAILABLE": "fail"}])
def test_in_ci_they_fail(project, half_broken, env):
    result = project.pytest(env=half_broken | env)
    result.assert_outcomes(passed=1, errors=1, failed=1)
    result.stdout.no_fnmatch_line("*Traceback*")


def test_a_dead_bridge_always_fails_and_hides_its_password(project, half_broken, servers):
    wrong = servers("redis").url.replace("://:", "://:wrong")
    result = project.pytest(
        "-k", "bad", env=half_broken | {"SEAMKIT_BAD_URL": wrong, "SEAMKIT_ON_UNAVAILABLE": "skip"}
    )
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(
        ["INTEGRATION.REDIS.BRIDGE_UNREACHABLE: SEAMKIT_BAD_URL names redis://:***@*"]
    )
    assert ":wrong" not in result.stdout.str()


def test_a_server_that_dies_gives_one_explanation_and_no_timeouts(project):
    project.configure('[tool.seamkit]\nreset = "on_request"\nservices.redis = {}')
    project.write(
        "test_a.py",
        """
        import os, psutil, pytest
        from seamkit import eventually
        def test_kills_it(redis):
            server = psutil.Process(redis.server.pid)
            server.kill()
            eventually(lambda: server.status() == "zombie")
        @pytest.mark.parametrize("number", range(20))
        def test_later(redis, number): pass
        def test_unit(): pass
        """,
    )
    result = project.pytest("-rN")
    result.assert_outcomes(passed=2, errors=21)
    assert "INTEGRATION.REDIS.SERVER_DIED" in result.stdout.str()
    assert result.stdout.str().count("Ready to accept connections") == 1


@pytest.mark.slow
def test_a_crashed_workers_replacement_gets_a_clean_lease(project):
    project.configure("[tool.seamkit.services.redis]")
    project.write(
        "test_a.py",
        """
        import os
        def test_crashes(redis):
            redis.client.set("left", 1)
            os._exit(1)
        def test_after(redis):
            assert os.environ["PYTEST_XDIST_WORKER"] == "gw1"
            assert redis.client.dbsize() == 0
        """,
    )
    project.pytest("-n", "1").assert_outcomes(passed=1, failed=1)


@pytest.mark.slow
def test_an_eager_start_gives_the_cause_to_tests_that_ask_for_no_lease(project, servers):
    project.configure(
        """
        [tool.seamkit]
        start = "eager"
        services.postgres = { migrations = "schema.sql", export = { DATABASE_URL = "{url}" } }
        """
    )
    project.write("schema.sql", "create tabel notes ()")
    project.write("test_a.py", "def test_a(): pass")
    broken = project.pytest(env=bridge("postgres", servers("postgres")))
    assert broken.ret == pytest.ExitCode.USAGE_ERROR
    broken.stderr.fnmatch_lines(["*INTEGRATION.POSTGRES.MIGRATION_FAILED*"])
    missing = project.pytest(env={"SEAMKIT_BINARIES": "path", "PATH": "/nonexistent"})
    missing.assert_outcomes(errors=1)
    missing.stdout.fnmatch_lines(["*exports of postgres lead nowhere. INTEGRATION.POSTGRES.START_FAILED*"])


def test_a_lease_that_a_healthy_server_refuses_gives_the_cause(project):
    project.configure("[tool.seamkit.services.cache]\ntype = 'mistaken:Cache'")
    project.write("mistaken.py", MISTAKEN.format(method="lease", server="argument.server"))
    project.write("test_a.py", "def test_a(cache): pass\ndef test_unit(): pass")
    result = project.pytest()
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["INTEGRATION.REDIS.LEASE_FAILED: *cache*unknown command*"])


def test_a_reaper_that_fails_is_reported_and_fails_nothing(project, servers):
    project.configure("[tool.seamkit.services.cache]\ntype = 'mistaken:Cache'")
    project.write("mistaken.py", MISTAKEN.format(method="reap", server="argument"))
    project.write("test_a.py", "def test_a(cache): assert cache.client.ping()")
    result = project.pytest(env=bridge("cache", servers("redis")))
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*INTEGRATION.REAP_FAILED: on the server of cache*unknown command*"])


def test_a_pytest_that_outlives_its_seamkit_run_is_told_so(project):
    project.configure("[tool.seamkit.services.redis]")
    project.write("test_a.py", "def test_a(redis): pass")
    [stack] = project.cli("run", "--", "printenv", "SEAMKIT_STACK").outlines
    result = project.pytest(env={"SEAMKIT_STACK": stack})
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["INTEGRATION.STACK_GONE: *"])
