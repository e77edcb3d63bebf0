import shutil
import signal
import sys

import psutil
import pytest

from seamkit import eventually
from seamkit.config.project import Project
from seamkit.core.errors import ConfigError
from seamkit.egress.namespace import why_impossible
from seamkit.egress.runner import run_in_runner
from seamkit.runtime.run import Run
from support.netns import AS_USER, FAR, FAR_V6

CODE = "ERR_FLAKY_EXTERNAL_DEPENDENCY_BLOCKED"
SEAMKIT = [sys.executable, "-m", "seamkit"]
pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


def test_services_are_reached_and_nothing_else(near, outside, redis_on_hand, as_whom):
    as_user = bool(as_whom)
    near.configure(
        """
        [tool.seamkit]
        egress = "sealed"
        [tool.seamkit.services]
        redis = {}
        by_name = { type = "partner:Partner" }
        by_address = { type = "partner:Partner" }
        """
    )
    near.copy("partner.py")
    near.write(
        "test_it.py",
        f"""
        import os, socket, subprocess, pytest
        from redis import Redis

        def curl(url):
            return subprocess.run(["curl", "--silent", url], capture_output=True, text=True).stdout

        def test_a_server_that_starts_late(redis):
            client, value = Redis.from_url(redis.url), os.urandom(3_000_000)
            client.set("large", value)
            assert client.get("large") == value

        def test_bridges(by_name, by_address):
            assert curl(by_name.url) == curl(by_address.url) == "hi"

        def test_a_server_of_the_tests_own():
            with socket.create_server(("::1", 0), family=socket.AF_INET6) as server:
                socket.create_connection(server.getsockname()[:2]).close()

        def test_the_user_is_the_same_and_has_no_new_powers():
            assert (os.geteuid() == 0) != {as_user}
            assert ("CapEff:\\t0000000000000000" in open("/proc/self/status").read()) == {as_user}

        def test_another_port_of_a_bridged_host():
            assert curl("http://db.outside.test:8002") == ""

        def test_through_a_proxy():
            assert curl("http://hidden.outside.test") == ""
        """,
    )
    env = redis_on_hand | {
        "SEAMKIT_BY_NAME_URL": "http://db.outside.test:8000",
        "SEAMKIT_BY_ADDRESS_URL": f"http://[{FAR_V6}]:8001",
        "http_proxy": "http://127.0.0.1:3128",
    }
    command = [*AS_USER, *near.project.pytest_command()] if as_user else near.project.pytest_command("-n1")

    result = near.run(*command, env=env)

    result.assert_outcomes(passed=6)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "seamkit: egress: sealed (*",
            f"{CODE}: *",
            f"*connection to {FAR}:8002, during test_it.py::test_another_port_of_a_bridged_host",
            "*DNS look-up of hidden.outside.test, during test_it.py::test_through_a_proxy",
        ]
    )
    assert set(outside.take_arrivals()) == {"dns db.outside.test", "tcp 8000", "tcp 8001"}
    assert list(near.state.iterdir()) == []


def test_a_clean_command_keeps_its_status_and_an_ignored_attempt_does_not(near, outside):
    near.configure("[tool.seamkit]")

    assert near.cli("run", "--sealed", "--", "true").ret == 0
    result = near.cli("run", "--sealed", "--", "sh", "-c", f"curl --silent {FAR}:8000; true")

    assert result.ret == 1
    result.stderr.fnmatch_lines([f"{CODE}: *", f"    connection to {FAR}:8000"])
    assert outside.take_arrivals() == []


def test_pytest_as_the_command_is_sealed_even_without_the_plugin(near, outside):
    near.configure("[tool.seamkit]")
    near.write(
        "test_it.py", f"import subprocess\ndef test_it(): subprocess.run(['curl', '--silent', '{FAR}:8000'])"
    )

    result = near.cli("run", "--sealed", "--", *near.project.pytest_command(), env={"PYTEST_PLUGINS": None})

    result.assert_outcomes(passed=1)
    assert result.ret == 1
    result.stderr.fnmatch_lines([f"{CODE}: *", f"    connection to {FAR}:8000"])
    assert outside.take_arrivals() == []


def test_a_commands_local_port_is_the_lease_although_the_machine_has_a_server_there(near, redis_on_hand):
    near.configure("[tool.seamkit.services.redis]\nserver = 'dedicated'\nlocal_port = 6379\npassword = ''")
    ping = [sys.executable, "-c", "import redis; print(redis.Redis().ping())"]

    result = near.beside([6379], *SEAMKIT, "run", "--sealed", "--", *ping, env=redis_on_hand)

    assert (result.ret, result.outlines[0], result.reached) == (0, "True", [])


def test_a_seal_inside_another_run_reaches_that_runs_servers(near, redis_on_hand):
    near.configure("[tool.seamkit.services.redis]")
    near.write("test_it.py", "def test_it(redis): assert redis.client.ping()")
    command = ["env", "SEAMKIT_EGRESS=sealed", *near.project.pytest_command()]

    result = near.run(
        *AS_USER, *SEAMKIT, "run", "--", *command, env=redis_on_hand | {"SEAMKIT_EGRESS": "off"}
    )

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["seamkit: egress: sealed (*"])
    assert (result.ret, result.errlines) == (0, [])


def test_a_failure_outside_the_seal_is_one_plain_message(near):
    near.configure("[tool.seamkit]\negress = 'sealed'\n[tool.seamkit.services.redis]")

    result = near.pytest(env={"SEAMKIT_REDIS_URL": f"unheard-of://{FAR}"})

    assert (result.ret, result.outlines) == (2, [])
    assert result.errlines == [
        "INTEGRATION.SEAL_IMPOSSIBLE: cannot seal this run: the URL of redis gives no port",
        "  Remedy: Write the port in the URL.",
    ]


def test_resolvers_behind_unix_sockets_are_out_of_reach(near):
    near.configure("[tool.seamkit]")
    near.write(
        "daemons.py",
        """
        import os, socket, subprocess, sys
        PATHS = ["/run/nscd/socket", "/run/systemd/resolve/io.systemd.Resolve", "/run/avahi-daemon/socket"]

        if sys.argv[1] == "client":
            print([socket.socket(socket.AF_UNIX).connect_ex(path) == 0 for path in [*PATHS, "/run/other"]])
            print(open("/etc/nsswitch.conf").read().split())
            sys.exit()
        subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
        subprocess.run(["mount", "--bind", "nsswitch.conf", "/etc/nsswitch.conf"], check=True)
        daemons = []
        for path in [*PATHS, "/run/other"]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            daemons.append(socket.create_server(path, family=socket.AF_UNIX))
        client = [sys.executable, "-I", "daemons.py", "client"]
        subprocess.run(sys.argv[1:] + client)
        subprocess.run(client)
        """,
    )
    near.write("nsswitch.conf", "passwd: files\nhosts: files resolve mdns4 dns\n")

    result = near.run("unshare", "--mount", sys.executable, "daemons.py", *SEAMKIT, "run", "--sealed", "--")

    assert result.outlines == [
        "[False, False, False, True]",
        "['passwd:', 'files', 'hosts:', 'files', 'dns']",
        "[True, True, True, True]",
        "['passwd:', 'files', 'hosts:', 'files', 'resolve', 'mdns4', 'dns']",
    ]


def test_python_attempts_keep_their_line(near, outside):
    near.configure("[tool.seamkit]\negress = 'sealed'")
    near.write(
        "test_it.py",
        f"""
        import socket
        def test_python(): socket.create_connection(("{FAR}", 8000))
        """,
    )

    result = near.pytest()

    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*at test_it.py:3: *"])
    assert outside.take_arrivals() == []


def test_a_live_test_is_refused_in_a_runner_that_has_no_namespace(project):
    project.configure("[tool.seamkit]")
    project.write("test_it.py", "import pytest\n@pytest.mark.live\ndef test_live(): pass")

    result = project.pytest("-m", "live", env={"SEAMKIT_IN_RUNNER": "1"})

    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["INTEGRATION.LIVE_TEST_SEALED: *the runner could make no namespace*"])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_sealed_run(near, redis_on_hand, ending):
    near.configure("[tool.seamkit]\negress = 'sealed'\n[tool.seamkit.services.redis]")
    near.write(
        "test_it.py",
        "import signal\ndef test_it(redis):\n    print('waiting', flush=True)\n    signal.pause()",
    )
    run = near.spawn(*AS_USER, *near.project.pytest_command("-qs"), env=redis_on_hand)
    assert run.stdout.readline() == "waiting\n"
    family = psutil.Process(run.pid).children(recursive=True)
    assert any("redis" in each.name() for each in family)

    run.send_signal(ending)

    assert run.wait() == (pytest.ExitCode.INTERRUPTED if ending == signal.SIGINT else -ending)
    eventually(lambda: not any(map(is_alive, family)), timeout=60)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("launcher", [[], [*SEAMKIT, "run", "--"]], ids=["pytest", "seamkit-run"])
def test_without_namespaces_nothing_runs(near, launcher):
    near.configure("[tool.seamkit]\negress = 'sealed'")
    near.write("conftest.py", "open('ran', 'w').close()")
    # The limit belongs to the user namespace that is made here, and ends with it.
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    command = [*launcher, *near.project.pytest_command()]

    result = near.run(
        "unshare",
        "--map-root-user",
        "sh",
        "-c",
        forbid,
        "sh",
        *command,
    )

    assert result.ret == (2 if launcher else pytest.ExitCode.USAGE_ERROR)
    result.stderr.fnmatch_lines(
        ["*INTEGRATION.SEAL_IMPOSSIBLE: *refuses it a network namespace*", "*Remedy: *--runner*"]
    )
    assert not (near.root / "ran").exists()


def test_the_reason_for_the_doctor(hosts, monkeypatch):
    assert why_impossible() is None
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only on Linux, and this is darwin" in why_impossible()


def test_the_runner_refuses_without_an_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")

    with (
        Run(Project.from_table(tmp_path, {})) as run,
        pytest.raises(ConfigError, match="needs a Docker engine"),
    ):
        run_in_runner(run, ["true"])
