"""What Landlock and the guard keep tests from where there is no seal, and what they leave open."""

import json
import secrets
import shutil
import socket
import sys
from pathlib import Path

import pytest

from seamkit import eventually
from seamkit.adoption.doctor import check_seal
from seamkit.config.project import Project
from seamkit.egress import namespace, unsealed
from seamkit.egress.development import named_socket_files, socket_files
from seamkit.egress.endpoints import KnownTypes
from seamkit.network import landlock
from seamkit.network.sockets import in_netstat
from seamkit.runtime.run import Run
from support.levels import LEVELS
from support.netns import AS_USER, FAR

CODE = "ERR_FLAKY_EXTERNAL_DEPENDENCY_BLOCKED"
needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")
UNSEALED = [pytest.param("landlock", marks=needs_landlock), "guard"]
HELPERS = f"""
import asyncio, contextlib, ctypes, multiprocessing, os, socket, struct, subprocess, sys
import psycopg, psycopg2, pytest
FAR = "{FAR}"

def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], **options).returncode

def dial(port, host="127.0.0.1"):
    socket.create_connection((host, port)).close()

def bash(port, host="127.0.0.1"):
    return subprocess.run(["bash", "-c", f"echo >/dev/tcp/{{host}}/{{port}}"]).returncode

def in_c(port):
    address = struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
    with socket.socket() as sock:
        return ctypes.PyDLL(None).connect(sock.fileno(), address, 16)  # holds Python's lock
"""


def outcomes(result):
    """The names of the tests that passed, and of those that failed. Needs -rA."""
    lines = [line.split() for line in result.outlines]
    named = [(words[0], words[1].partition("::")[2]) for words in lines if words[1:] and "::" in words[1]]
    return tuple({name for outcome, name in named if outcome == wanted} for wanted in ("PASSED", "FAILED"))


@pytest.mark.usefixtures("usual_socket_files")
@pytest.mark.parametrize("user", [[], AS_USER], ids=["root", "user-and-xdist"])
@pytest.mark.parametrize("level", UNSEALED)
@pytest.mark.slow
def test_the_machines_servers_are_shut_and_the_tests_own_are_open(near, outside, level, user):
    near.configure("[tool.seamkit]\negress_allow = ['localhost:7201', 'one.outside.test:8001']")
    near.write("helpers.py", HELPERS)
    near.write(".env", "CACHE_URL=unix:///run/app/cache.sock?db=1")
    near.write(
        "test_it.py",
        """
        from helpers import *

        def test_shut_socket(): dial(6379)
        def test_shut_swallowed():
            with contextlib.suppress(Exception): dial(7200)
        @pytest.mark.parametrize("path", ["postgresql/.s.PGSQL.5432", "app/cache.sock", "docker.sock"])
        def test_shut_file(path): socket.socket(socket.AF_UNIX).connect(f"/var/run/{path}")
        def test_shut_psycopg(): psycopg.connect("postgresql://localhost/shop")
        def test_shut_async(): asyncio.run(psycopg.AsyncConnection.connect(host="127.0.0.1"))
        def test_shut_default_socket(): psycopg2.connect(database="shop")
        def test_shut_another_host(): psycopg.connect(f"host={FAR} port=8000")

        def test_shut_child(): python("import socket; socket.create_connection(('localhost', 7200))")
        def test_shut_child_with_its_own_variables():
            python("import psycopg2; psycopg2.connect('dbname=shop')", env={"PYTHONPATH": "."})
        def test_shut_child_to_another_host():
            python("import socket; socket.create_connection(('two.outside.test', 8002))")
        def test_shut_grandchild():
            inner = f"import socket; socket.create_connection(('{FAR}', 8003))"
            python(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}], env={{}})")
        def test_shut_spawned():
            spawning = multiprocessing.get_context("spawn")
            child = spawning.Process(target=socket.create_connection, args=[(FAR, 8004)])
            child.start(), child.join()

        def test_open_own_server():
            with socket.create_server(("127.0.0.1", 0)) as server:
                port = server.getsockname()[1]
                dial(port)
                assert bash(port) == in_c(port) == 0

        def test_open_own_server_at_a_usual_port():
            async def connect(): (await asyncio.open_connection("127.0.0.1", 3306))[1].close()
            with socket.create_server(("127.0.0.1", 3306)):
                dial(3306)
                asyncio.run(connect())
                child = multiprocessing.get_context("fork").Process(target=dial, args=[3306])
                child.start(), child.join()
                assert child.exitcode == 0
                assert python("import socket; socket.create_connection(('localhost', 3306), 30)") == 0

        def test_open_allowed():
            assert bash(7201) == 0
            assert python("import socket; socket.create_connection(('one.outside.test', 8001))") == 0

        def test_open_nobody_there():
            pytest.raises(ConnectionRefusedError, dial, 9092)
            assert bash(9092) != 0
        """,
    )
    near.write(
        "test_kernel.py",
        """
        from helpers import *
        def test_shut_program(): assert bash(7200) != 0
        def test_shut_library(): assert in_c(6379) != 0
        def test_shut_isolated_python():
            code = "import socket; socket.create_connection(('127.0.0.1', 5432))"
            subprocess.run([sys.executable, "-I", "-c", code])
        def test_shut_usual_port_elsewhere(): assert bash(27017, FAR) != 0
        """,
    )
    machine = [
        5432,
        6379,
        7200,
        7201,
        "/run/postgresql/.s.PGSQL.5432",
        "/run/app/cache.sock",
        "/run/docker.sock",
    ]
    files = ["test_it.py", *["test_kernel.py"] * (level == "landlock")]
    command = near.project.pytest_command("-rA", "--tb=line", *files, *["-n1"] * bool(user))

    result = near.beside(machine, *user, *LEVELS[level], *command, env={"DOCKER_HOST": None})

    passed, failed = outcomes(result)
    assert len(passed) == 4 and all(name.startswith("test_open") for name in passed)
    assert len(failed) == (18 if level == "landlock" else 14)
    assert sum(line.startswith("FAILED") and CODE in line for line in result.outlines) == len(failed)
    assert result.reached == ["7201"]
    assert set(outside.take_arrivals()) == {"dns one.outside.test", "tcp 8001"}
    for line in (
        f"seamkit: egress: {level} (not sealed, because *; allowed: localhost:7201, one.outside.test:8001)",
        "seamkit: it cannot stop most C libraries, or programs that are not Python*",
        f"*{CODE}: connection to 127.0.0.1:6379 was blocked: that server was running * before the tests",
        '*Remedy: *`type = "redis"`*`local_port = 6379`.',
        '*Remedy: To let tests use it, add "localhost:7200" to egress_allow.',
        "*Remedy: To let tests use Docker or Podman, set allow_docker = true.",
        "*at <string>:1, in a child process*",
        "seamkit: a connection to localhost:9092 was refused. *`local_port = 9092`.",
        *[f"{CODE}: connection to 127.0.0.1:7200 was blocked by Landlock", "*by bash"]
        * (level == "landlock"),
    ):
        result.stdout.fnmatch_lines([line])


@pytest.mark.usefixtures("usual_socket_files")
@pytest.mark.parametrize("level", UNSEALED)
@pytest.mark.slow
def test_services_and_the_editor_stay_open(near, redis_on_hand, level):
    near.configure(
        """
        [tool.seamkit.services]
        partner.type = "partner:Partner"
        warm = { type = "redis", server = "shared" }
        later = { type = "redis", server = "dedicated", local_port = 6379, password = "" }
        """
    )
    near.copy("partner.py")
    near.copy("editor.py")
    near.write("helpers.py", HELPERS)
    near.write(
        "test_it.py",
        """
        from helpers import *
        def test_it(partner, warm, later):
            assert warm.server.shared and not later.server.shared
            assert [bash(port) for port in (7200, warm.port, 6379)] == [0, 0, 0]
            assert python(f"import redis; redis.from_url({warm.url!r}).ping(); redis.Redis().ping()") == 0
        """,
    )
    env = redis_on_hand | {"SEAMKIT_PARTNER_URL": "http://localhost:7200", "EDITOR_PORT": 7300}
    env["PYTHONPATH"] = near.root
    near.cli("up", "warm", env=env)
    try:
        command = near.project.pytest_command("-p", "editor", "-n1")
        result = near.beside([7200, 7300], *LEVELS[level], *command, env=env)
    finally:
        near.cli("down")

    result.assert_outcomes(passed=1)
    assert {"7300 /start", "7300 /call-test_it", "7300 /passed"} <= set(result.reached)


@needs_landlock
def test_a_stack_of_plain_compose_stays_open_although_it_was_there_before(docker, project):
    from python_on_whales import DockerClient

    repository = Path(__file__).parents[2]
    shutil.copytree(repository / "compose", project.root / "compose")
    plain = DockerClient(
        compose_files=[shutil.copy(repository / "compose.yaml", project.root)],
        compose_profiles=["redis"],
        compose_project_name=f"plain{secrets.token_hex(4)}",
    )
    project.configure("[tool.seamkit]\nprovider = 'compose'\nservices.redis = {}")
    project.write("helpers.py", HELPERS)
    project.write(
        "test_it.py",
        """
        from helpers import *
        def test_it(redis):
            assert redis.server.shared and bash(int(redis.server.url.rpartition(":")[2].split("/")[0])) == 0
        """,
    )
    try:
        plain.compose.up(wait=True, quiet=True)
        result = project.run([*LEVELS["landlock"], *project.pytest_command()])
    finally:
        plain.compose.down(volumes=True, timeout=0, quiet=True)

    result.stdout.fnmatch_lines(["seamkit: egress: landlock *"])
    result.assert_outcomes(passed=1)


@needs_landlock
def test_a_server_that_somebody_starts_at_a_usual_port_during_the_run_is_shut(near):
    near.configure("[tool.seamkit]")
    near.write("helpers.py", HELPERS)
    near.write(
        "test_it.py",
        """
        from helpers import *
        from seamkit import eventually
        def test_python():
            print("running", flush=True)
            eventually(lambda: os.path.exists("started"), timeout=60)
            dial(5432)
        def test_program(): assert bash(5432) != 0
        """,
    )
    run = near.spawn(*LEVELS["landlock"], *near.project.pytest_command("-qs"))
    assert run.stdout.readline() == "running\n"
    serve = "import socket; s = socket.create_server(('', 5432)); open('started', 'w'); s.accept()"
    server = near.spawn(sys.executable, "-c", serve)

    output = run.communicate()[0]

    assert "2 failed" in output and "the tests did not start the server that listens there" in output
    assert server.poll() is None


@pytest.mark.parametrize("user", [[], AS_USER], ids=["root", "user"])
@pytest.mark.parametrize("level", UNSEALED)
def test_seamkit_run_gets_the_same_level(near, outside, level, user):
    near.configure("[tool.seamkit]")
    near.write("helpers.py", HELPERS)
    near.write("test_it.py", "from helpers import *\ndef test_it(): assert bash(7201) != 0")
    script = f"{sys.executable} -c 'import socket; socket.create_connection((\"localhost\", 7200))'"
    if level == "landlock":
        script += f"; echo >/dev/tcp/127.0.0.1/5432; {' '.join(near.project.pytest_command())}"
    command = [sys.executable, "-m", "seamkit", "run", "--", "bash", "-c", f"{script}; true"]

    result = near.beside([5432, 7200, 7201], *user, *LEVELS[level], *command)

    assert (result.ret, result.reached) == (1, [])
    result.stderr.fnmatch_lines([f"seamkit: egress: {level} *", f"{CODE}: *:7200 was blocked*"])
    if level == "landlock":
        result.stderr.fnmatch_lines([f"{CODE}: connection to 127.0.0.1:5432 was blocked by Landlock"])
        result.stdout.fnmatch_lines(["*:7201 was blocked by Landlock", "*during test_it.py::test_it"])


@needs_landlock
def test_a_program_may_call_pytest_twice_and_a_live_test_leaves_only_the_machine(near, outside):
    near.configure("[tool.seamkit]")
    near.write("helpers.py", HELPERS)
    near.write(
        "test_it.py",
        """
        from helpers import *
        def test_program(): assert bash(7200) != 0
        @pytest.mark.live
        def test_outside():
            assert python(f"import socket; socket.create_connection(('{FAR}', 8000))") == 0
        @pytest.mark.live
        def test_the_machine(): dial(7200)
        """,
    )
    near.write("program.py", "import pytest\nfor _ in range(2): pytest.main(['-m', 'live or not slow'])")

    result = near.beside([7200], *LEVELS["landlock"], sys.executable, "program.py")

    run = ["seamkit: egress: landlock *", "*:7200 was blocked by Landlock", "*2 failed, 1 passed*"]
    result.stdout.fnmatch_lines(run * 2)
    assert (result.reached, outside.take_arrivals()) == ([], ["tcp 8000"] * 2)
    eventually(lambda: not list(near.root.parent.glob("seamkit-blocked-*")), timeout=60)


@needs_landlock
def test_a_child_that_outlives_a_killed_run_can_still_connect(near):
    near.configure("[tool.seamkit]")
    near.write(
        "test_it.py",
        """
        import os, subprocess
        def test_it():
            script = "read _; echo >/dev/tcp/127.0.0.1/7999"
            child = subprocess.Popen(["bash", "-c", script], stdin=subprocess.PIPE)
            os.kill(os.getpid(), 9)
        """,
    )

    result = near.run(*LEVELS["landlock"], *near.project.pytest_command("-s"), env={"LC_ALL": "C"})

    result.stderr.fnmatch_lines(["*connect: Connection refused"])


@pytest.mark.parametrize("level", ["sealed", "guard"])
def test_a_driver_that_the_guard_cannot_wrap_is_an_error(near, level):
    near.configure("[tool.seamkit]")
    near.write("MySQLdb.py", "def open_connection(): pass")
    near.write(
        "test_it.py",
        """
        import contextlib, subprocess, sys
        def test_swallowed():
            with contextlib.suppress(Exception): import MySQLdb
            assert "MySQLdb" not in sys.modules
        def test_in_a_child(): subprocess.run([sys.executable, "-c", "import MySQLdb"])
        """,
    )

    result = near.run(*LEVELS[level], *near.project.pytest_command())
    imported_before = near.run(*LEVELS[level], *near.project.pytest_command("-p", "MySQLdb"))

    result.assert_outcomes(failed=2 if level == "guard" else 1, passed=0 if level == "guard" else 1)
    result.stdout.fnmatch_lines(["INTEGRATION.DRIVER_NOT_GUARDED: the guard cannot wrap MySQLdb.connect*"])
    assert imported_before.ret == pytest.ExitCode.USAGE_ERROR
    imported_before.stderr.fnmatch_lines(["*INTEGRATION.DRIVER_NOT_GUARDED*"])


@pytest.mark.parametrize(("has_landlock", "level"), [(True, "Landlock"), (False, "the guard alone")])
def test_doctor_and_the_header_give_ubuntus_command(monkeypatch, tmp_path, has_landlock, level):
    (tmp_path / "restricted").write_text("1\n")
    monkeypatch.setattr(unsealed, "_APPARMOR", tmp_path / "restricted")
    monkeypatch.setattr(unsealed, "_entered", [unsealed.Fallback("", None, has_landlock, [5432], "logs")])
    monkeypatch.setattr(namespace, "why_impossible", lambda: "no namespace")
    monkeypatch.setattr(landlock, "is_available", lambda: has_landlock)
    settings = Project.from_table(tmp_path, {"egress": "auto"}).settings
    command = "`sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`"

    diagnosis, header = str(check_seal(settings)), "\n".join(unsealed.header(settings, "no namespace"))

    assert f"Tests get {level}: it cannot stop" in diagnosis and command in diagnosis
    assert "this machine's port 5432" in header and command in header


@pytest.mark.parametrize(
    "value",
    [
        "{folder}",
        "{folder}/.s.PGSQL.6",
        "run/.s.PGSQL.6",
        "postgresql:///shop?host={folder}&port=6",
        "postgresql://me:secret@{escaped}:6/shop",
        "dbname=shop host='{folder}'",
        "mysql+pymysql://me@localhost/shop?unix_socket={folder}/.s.PGSQL.6",
        "me:secret@unix({folder}/.s.PGSQL.6)/shop",
        "redis+socket://:secret@{folder}/.s.PGSQL.6?db=1",
        "unix://{folder}/.s.PGSQL.6",
        "unix://$PWD/run/.s.PGSQL.6",
        "$(pwd)/run",
    ],
)
def test_the_ways_to_name_a_socket_file(monkeypatch, tmp_path, value):
    folder = tmp_path.resolve() / "run"
    folder.mkdir()
    monkeypatch.chdir(folder)  # The whole path may be too long for a socket.
    value = value.format(folder=folder, escaped=str(folder).replace("/", "%2F"))
    with socket.create_server(".s.PGSQL.6", family=socket.AF_UNIX):
        file, known = str(folder / ".s.PGSQL.6"), KnownTypes()
        run = Run(Project.from_table(tmp_path, {"services": {"redis": {"export": {"CARTS": "{url}"}}}}))
        for name in ("SSH_AUTH_SOCK", "DOCKER_HOST", "SEAMKIT_DB_URL"):
            assert named_socket_files({name: value}, {tmp_path}, known) == []
        for name in ("SHOP_DB", "CARTS"):
            monkeypatch.setenv(name, value)
            assert file in socket_files(run, known)
            monkeypatch.delenv(name)
        assert file not in socket_files(run, known)
        (tmp_path / ".env").write_text(f"ANY_NAME={json.dumps(value)}")
        assert file in socket_files(run, known)


def test_an_env_file_may_name_a_socket_file_from_its_own_folder(monkeypatch, tmp_path):
    folder = tmp_path.resolve() / "backend"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / ".env").write_text("STATE=$PWD\nFIRST=$STATE/a.sock\nSECOND=b.sock")
    with (
        socket.create_server("a.sock", family=socket.AF_UNIX),
        socket.create_server("b.sock", family=socket.AF_UNIX),
    ):
        found = socket_files(Run(Project.from_table(tmp_path, {})), KnownTypes())

    assert {str(folder / "a.sock"), str(folder / "b.sock")} <= set(found)


def test_the_listeners_of_macos():
    netstat = """\
Active Internet connections (including servers)
Proto Recv-Q Send-Q  Local Address          Foreign Address        (state)
tcp4       0      0  127.0.0.1.50111        127.0.0.1.5432         ESTABLISHED
tcp6       0      0  ::1.5432               *.*                    LISTEN
tcp46      0      0  *.6379                 *.*                    LISTEN
"""
    assert in_netstat(netstat) == {(5432, ""), (6379, "")}
