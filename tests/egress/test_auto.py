"""`auto` seals without changing how pytest behaves."""

import json
import os
import signal

import pytest

from support.netns import AS_USER

AUTO = "[tool.seamkit]\n"
# The limit belongs to the user namespace that is made here, and ends with it.
NO_NAMESPACES = ["unshare", "--map-root-user", "sh", "-c"]
NO_NAMESPACES += ['echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"', "sh"]


@pytest.mark.parametrize("level", ["sealed", "unsealed"])
def test_a_plugin_reaches_its_editor_and_a_test_does_not(near, level):
    near.configure(AUTO + "unit_paths = ['unit']")
    near.copy("editor.py")
    near.write("unit/test_unit.py", "def test_unit(): pass")
    near.write(
        "test_other.py",
        """
        import os, urllib.request, pluggy

        class ApplicationsPlugin:
            @pluggy.HookimplMarker("app")
            def flush(self):
                urllib.request.urlopen(f"http://localhost:{os.environ['EDITOR_PORT']}/from-a-test")

        def test_other():
            plugins = pluggy.PluginManager("app")
            plugins.register(ApplicationsPlugin())
            plugins.hook.flush()
        """,
    )
    near.write(
        "conftest.py",
        """
        import contextlib, editor, os, urllib.request
        def pytest_sessionfinish():
            with contextlib.suppress(Exception): editor.tell("from-conftest")

        class Reporter:
            def pytest_sessionfinish(self):
                urllib.request.urlopen(f"http://localhost:{os.environ['EDITOR_PORT']}/finish").close()
        def pytest_configure(config): config.pluginmanager.register(Reporter())
        """,
    )
    launcher = AS_USER if level == "sealed" else NO_NAMESPACES
    command = near.project.pytest_command("-p", "editor", "-n1")

    result = near.beside([7300], *launcher, *command, env={"EDITOR_PORT": 7300, "PYTHONPATH": near.root})

    result.stdout.fnmatch_lines(["seamkit: egress: sealed *" if level == "sealed" else "*not sealed*"])
    result.assert_outcomes(passed=1, failed=1)
    told = ["call-test_other", "call-test_unit", "failed", "finish", "passed", "start"]
    assert result.reached == [f"7300 /{each}" for each in told]


@pytest.mark.usefixtures("usual_socket_files")
@pytest.mark.slow
def test_without_a_seal_one_worker_gets_the_local_port_and_two_are_refused(near, redis_on_hand):
    near.configure(
        AUTO
        + 'egress = "guard"\n[tool.seamkit.services.redis]\n'
        + 'server = "dedicated"\nlocal_port = 6379\npassword = ""'
    )
    near.write("test_it.py", "import redis\ndef test_it(): assert redis.Redis().ping()")

    near.pytest("-n1", env=redis_on_hand).assert_outcomes(passed=1)
    result = near.pytest("-n2", env=redis_on_hand)

    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(
        ["*LOCAL_PORT_UNAVAILABLE: redis has local_port = 6379, which 2 workers cannot*"]
    )


@pytest.mark.slow
def test_coverage_pdb_and_the_exit_status_are_as_without_a_seal(near):
    near.configure(AUTO)
    near.write("app.py", "def half(n):\n    return n / 2")
    near.write(
        "test_it.py",
        """
        import app, pytest
        def test_fails():
            half = app.half(84)
            assert False
        def test_exits(): pytest.exit("enough", returncode=7)
        """,
    )
    command = near.project.pytest_command("--pdb", "-p", "pytest_cov", "--cov=app", "--cov-report=json")

    result = near.run(*AS_USER, "sh", "-c", 'printf "p half\\nc\\n" | "$@"', "sh", *command, "-k", "fails")

    result.stdout.fnmatch_lines(["seamkit: egress: sealed *", "(Pdb) 42.0"])
    assert json.loads((near.root / "coverage.json").read_text())["totals"]["percent_covered"] == 100
    assert (result.ret, near.pytest("-k", "exits").ret) == (1, 7)


def test_one_interrupt_of_the_whole_group_arrives_once_and_servers_stay_for_the_clean_up(near, redis_on_hand):
    near.configure(AUTO + "[tool.seamkit.services.redis]")
    near.write(
        "test_it.py",
        """
        import os, signal, pytest

        @pytest.fixture
        def tidy(redis):
            yield
            print("tidied", redis.client.ping())

        def test_it(tidy):
            print(os.getpid(), flush=True)
            signal.pause()
        """,
    )
    run = near.spawn(*near.project.pytest_command("-qs"), env=redis_on_hand)
    assert run.stdout.readline() == f"{run.pid}\n"

    os.killpg(run.pid, signal.SIGINT)

    assert "tidied True" in run.communicate()[0]
    assert run.returncode == pytest.ExitCode.INTERRUPTED
    assert list(near.state.iterdir()) == []


def test_the_summary_knows_what_happened_to_servers_outside_the_seal(near):
    near.configure(AUTO + "binaries = 'path'\non_unavailable = 'skip'\n[tool.seamkit.services.redis]")
    near.write("test_it.py", "def test_it(redis): pass")

    result = near.run("env", f"PATH={near.root}", *near.project.pytest_command())

    result.stdout.fnmatch_lines(
        ["seamkit: egress: sealed *", "*SKIPPED because redis is unavailable*", "*redis-server*"]
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_in_a_container_keeps_its_power_over_other_users_files(near):
    near.configure(AUTO)
    near.write("test_it.py", "def test_it(): assert open('private').read() == 'theirs'")
    near.write("private", "theirs")
    os.chown(near.root / "private", 4242, 4242)
    (near.root / "private").chmod(0o600)

    result = near.run("setpriv", "--bounding-set=-sys_admin", *near.project.pytest_command("-n1"))

    result.stdout.fnmatch_lines(["seamkit: egress: sealed *"])
    result.assert_outcomes(passed=1)
