"""Native servers run inside the seal, reach nothing but each other, and leave no shared memory."""

import ctypes
import json
import os
import re
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from seamkit import eventually
from seamkit.config.project import Project
from seamkit.egress.namespace import why_impossible
from seamkit.network import landlock
from seamkit.providers.cleanup import release_segment
from support.remains import Remains

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

#: With no capability, and under a name that initdb can look up.
AS_USER = ["unshare", "--map-user=nobody", "--map-group=65534"]
FIXED_PORTS = """
    [tool.seamkit.services]
    db = { type = "postgres", server = "dedicated", local_port = 5432, password = "", locale = "C" }
    cache = { type = "redis", server = "dedicated", local_port = 6379, password = "" }
    shared = { type = "redis" }
"""


class Person:
    """Runs commands in the project, as this process's user or as one with no privilege."""

    def __init__(self, project, prefix, env):
        self.project, self.prefix, self.remains = project, prefix, Remains()
        self.env = env | self.remains.env

    def pytest(self, *args, **env):
        return self.project.run([*self.prefix, *self.project.pytest_command(*args)], self.env | env)

    def cli(self, *args, **env):
        return self.project.run([*self.prefix, sys.executable, "-m", "seamkit", *args], self.env | env)


@pytest.fixture(scope="session")
def users_cache(tmp_path_factory, servers):
    """The same downloads. Root's cached data folders belong to the user that its servers run as."""
    servers("postgres"), servers("redis")
    cache = tmp_path_factory.mktemp("cache")
    (cache / "tools").symlink_to(Project.from_table(Path(), {}).settings.cache / "tools")
    return cache


@pytest.fixture(params=["this_user", "ordinary_user"])
def person(request, project):
    if reason := why_impossible():
        pytest.skip(reason)
    if request.param == "this_user":
        made = Person(project, [], {})
    else:
        made = Person(project, AS_USER, {"SEAMKIT_CACHE_DIR": request.getfixturevalue("users_cache")})
    yield made
    if made.remains.left():
        made.cli("down")


@pytest.mark.slow
def test_each_worker_has_its_servers_on_the_local_ports_and_the_machine_has_none(person):
    machine = Path("/proc/self/ns/net").readlink()
    person.project.configure(FIXED_PORTS)
    person.project.write(
        "test_it.py",
        f"""
        import os, socket, psutil, psycopg, redis

        def network(pid):
            return os.readlink(f"/proc/{{pid}}/ns/net")

        def test_it(db, cache, shared):
            for lease in (db, cache):
                assert network(lease.server.pid) == network("self") != "{machine}"
                assert psutil.Process(lease.server.pid).uids().effective != 0
            for host in ("127.0.0.1", "localhost"):
                with psycopg.connect(host=host, user=db.user, dbname=db.database) as client:
                    [(port_seen,)] = client.execute("select inet_client_port()")
                    with socket.socket(fileno=os.dup(client.fileno())) as own_end:
                        assert own_end.getsockname()[1] == port_seen, "a relay is in between"
            with psycopg.connect(host="/tmp", user=db.user, dbname=db.database) as client:
                client.execute("create table kept as select 1")
            assert redis.Redis("localhost").info("server")["tcp_port"] == 6379
            assert shared.client.ping()

            before = db.server.pid
            db.restart()
            assert db.server.pid != before and db.count("kept") == 1

            with open("/proc/{os.getpid()}/net/tcp") as table:
                on_machine = {{int(row[1][-4:], 16) for row in map(str.split, table) if row[3] == "0A"}}
            assert not on_machine & {{lease.server.kept_port for lease in (db, cache, shared)}}
        """,
    )
    result = person.pytest("-n2", "--dist=each", SEAMKIT_STRICT_LEAKS="1")
    result.assert_outcomes(passed=2)
    assert result.ret == 0
    assert person.remains.left() == []


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "port"),
    [
        ("mysql", 3306),
        ("mongodb", 27017),
        ("kafka", 9092),
        ("opensearch", 9200),
        ("mailpit", 25),
        ("rabbitmq", 5672),
        ("s3", 9000),
        ("wiremock", 8080),
    ],
)
def test_every_type_starts_and_restarts_inside_and_tries_to_reach_nothing(project, kind, port):
    project.configure(
        f'[tool.seamkit.services.it]\ntype = "{kind}"\nserver = "dedicated"\nlocal_port = {port}'
    )
    project.write(
        "test_it.py",
        f"""
        import os, socket
        def test_it(it):
            it.restart()
            assert os.readlink(f"/proc/{{it.server.pid}}/ns/net") == os.readlink("/proc/self/ns/net")
            assert it.port == {port}
            socket.create_connection(("localhost", {port})).close()
        """,
    )
    result = project.pytest(env={"SEAMKIT_EGRESS": "sealed"})
    assert (result.ret, result.parseoutcomes()) == (0, {"passed": 1})


@pytest.mark.slow
def test_a_kept_server_is_reached_at_another_port_than_the_developers(person):
    person.project.configure(FIXED_PORTS)
    person.project.write(
        "test_it.py",
        """
        def test_fails(db):
            db.execute("create table notes as select 'clue' as body")
            assert db.count("notes") == 0
        """,
    )
    result = person.pytest("--seamkit-keep", "-n1")
    result.stdout.fnmatch_lines(["*create table notes*", "*servers stay up*"])
    [url] = re.findall(r"psql '?(postgresql://[^\s']+)", result.stdout.str())
    assert ":5432/" not in url
    with psycopg.connect(url) as connection:
        assert connection.execute("select body from notes").fetchall() == [("clue",)]
    # The Redis with no password holds nothing that was asked for.
    assert set(json.loads(person.cli("env", "--json").outlines[0])) == {
        "SEAMKIT_DB_URL",
        "SEAMKIT_SHARED_URL",
    }
    assert person.cli("down").outlines == ["stopped db, shared"]
    assert person.remains.left() == []


def test_a_command_and_its_pytest_use_one_shared_server(person):
    person.project.configure("[tool.seamkit.services.redis]")
    person.project.write(
        "test_it.py",
        f"""
        import pathlib
        def test_it(redis):
            logs = pathlib.Path("{person.remains.state}").glob("*/redis-*.log")
            assert list(map(str, logs)) == [redis.server.log_file]
        """,
    )
    result = person.cli("run", "--sealed", "--", "sh", "-c", " ".join(person.project.pytest_command()))
    result.assert_outcomes(passed=1)
    assert person.remains.left() == []


REACHING_OUT = """
    import os, psycopg, pytest, redis

    PORT, FOLDER = int(os.environ["TRAP_PORT"]), os.environ["TRAP_FOLDER"]

    def connect(port):
        return f'bash -c "echo >/dev/tcp/127.0.0.1/{port}"'

    @pytest.fixture
    def admin(db):
        with psycopg.connect(db.server.url, autocommit=True) as connection:
            connection.execute("create extension if not exists dblink")
            yield connection

    @pytest.mark.parametrize("where", [f"host=127.0.0.1 port={PORT}", f"host={FOLDER} port=1"])
    def test_dblink(admin, where):
        with pytest.raises(psycopg.Error, match="could not establish connection"):
            admin.execute("select dblink_connect(%s)", [f"{where} connect_timeout=5"])

    def test_a_program(admin):
        with pytest.raises(psycopg.Error, match="exit code 1"):
            admin.execute(f"copy (select) to program '{connect(PORT)}'")

    def test_migrate(cache):
        client = redis.Redis.from_url(cache.server.url)
        client.set("a", 1)
        with pytest.raises(redis.ResponseError, match="IOERR"):
            client.migrate("127.0.0.1", PORT, "a", 0, 1000)

    def test_the_runs_own_servers_are_open(admin, db, cache):
        admin.execute("select dblink_connect(%s)", [db.direct_url])
        admin.execute(f"copy (select) to program '{connect(cache.server.kept_port)}'")
"""


@pytest.mark.parametrize(
    "how", ["dedicated", "warm_dedicated", "shared", "warm", "landlock", "warm_landlock"]
)
@pytest.mark.slow
def test_no_server_connects_to_anything_but_the_runs_own(person, how):
    if "landlock" in how and not landlock.is_available():
        pytest.skip("needs Landlock")
    server = "dedicated" if "dedicated" in how else "shared"
    person.project.configure(
        f"""
        [tool.seamkit.services]
        db = {{ type = "postgres", locale = "C", server = "{server}" }}
        cache = {{ type = "redis", server = "{server}" }}
        """
    )
    person.project.write("test_it.py", REACHING_OUT)
    level = {"SEAMKIT_EGRESS": "guard"} if "landlock" in how else {}
    if "warm" in how:
        assert person.cli("up", **level).ret == 0
    elsewhere = Remains()
    elsewhere.state.chmod(0o755)
    with ExitStack() as stack:
        on_port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        path = elsewhere.state / ".s.PGSQL.1"
        at_file = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        path.chmod(0o777)
        traps = {"TRAP_PORT": on_port.getsockname()[1], "TRAP_FOLDER": elsewhere.state}

        result = person.pytest(**traps, **level)

        result.assert_outcomes(passed=5)
        assert ("(warm)" in result.stdout.str()) == ("warm" in how)
        for trap in (on_port, at_file):
            trap.setblocking(False)
            with pytest.raises(BlockingIOError):
                trap.accept()


def segments():
    return {line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()}


@pytest.mark.parametrize("victims", ["server", "run", "whole_tree"])
def test_a_killed_postgres_leaves_no_shared_memory(project, victims):
    project.configure('[tool.seamkit.services.postgres]\nserver = "dedicated"')
    project.write(
        "test_it.py",
        """
        import pathlib, threading
        def test_hangs(postgres):
            [(text,)] = postgres.rows("select pg_read_file('postmaster.pid')")
            pathlib.Path("draft").write_text(text)
            pathlib.Path("draft").rename("postmaster.pid")
            threading.Event().wait()
        """,
    )
    remains = Remains()
    child = project.spawn(project.pytest_command(), env=remains.env)
    eventually((project.root / "postmaster.pid").exists, timeout=120)
    lines = (project.root / "postmaster.pid").read_text().splitlines()
    server, run, segment = psutil.Process(int(lines[0])), psutil.Process(child.pid), lines[6].split()[1]
    assert segment in segments()
    assert "/dev/shm" not in Path(f"/proc/{server.pid}/maps").read_text()

    chosen = {"server": [server], "run": [run], "whole_tree": [run, *run.children(recursive=True)]}[victims]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in chosen:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    eventually(lambda: segment not in segments(), timeout=60)


@pytest.mark.slow
def test_the_segment_that_postgres_makes_after_a_crash_goes_too(project):
    project.configure('[tool.seamkit.services.postgres]\nserver = "dedicated"')
    project.write(
        "test_it.py",
        """
        import os, pathlib
        from seamkit import eventually
        def test_crashes(postgres):
            file = pathlib.Path(postgres.rows("show data_directory")[0][0], "postmaster.pid")
            segment = lambda: file.read_text().splitlines()[6].split()[1]
            first = segment()
            os.kill(postgres.connect().info.backend_pid, 9)
            eventually(lambda: segment() != first, timeout=60)
            pathlib.Path("segment").write_text(segment())
            os.kill(postgres.server.pid, 9)
        """,
    )
    project.pytest()
    eventually(lambda: (project.root / "segment").read_text() not in segments(), timeout=60)


def test_a_segment_goes_only_if_both_its_key_and_its_id_are_named(tmp_path):
    key = os.getpid() | 1 << 30
    identity = ctypes.CDLL(None).shmget(key, ctypes.c_size_t(64), 0o3600)  # IPC_CREAT and IPC_EXCL
    note = tmp_path / "note"
    for text in (f"{key + 1} {identity}", f"{key} {identity + 1}", f"0 {identity}", "", "no numbers"):
        note.write_text(text)
        release_segment(note, 1)
        assert str(identity) in segments()
    note.write_text(f"{key} {identity}")
    release_segment(note, 1)
    assert str(identity) not in segments()
