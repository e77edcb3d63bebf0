import json
import os
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pytest
import redis

from seamkit import Command, ConfigError, HealthTimeout, ServiceUnavailable, eventually
from seamkit.config.project import Project
from seamkit.providers import cleanup
from seamkit.providers.native.confinement import Confinement
from seamkit.providers.native.toolchains import Installation
from seamkit.runtime.run import Run
from seamkit.services.redis import Redis
from seamkit.spi.owner import start_time


def redis_run(root, service=None, **settings):
    return Run(
        Project.from_table(root, {"provider": "native", "services": {"redis": service or {}}, **settings})
    )


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    for name in ("SEAMKIT_PROVIDER", "SEAMKIT_STATE_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_servers_listen_on_loopback_only_and_show_no_password(servers, kind):
    server = servers(kind)
    process = psutil.Process(server.pid)
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    assert urlsplit(server.url).password not in " ".join(process.cmdline())
    assert process.uids().effective != 0


def test_a_run_that_is_about_to_exit_stops_its_server_and_leaves_the_data_to_its_janitor(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("SEAMKIT_STRICT_LEAKS", raising=False)
    with redis_run(tmp_path) as run:
        server, folder = psutil.Process(run.lease("redis").server.pid), run.workspace.folder
        [janitor] = [child for child in psutil.Process().children() if str(folder) in child.cmdline()]
        run.workspace.defer_removal(run.project.settings)
        monkeypatch.setattr(cleanup, "clean", lambda _: pytest.fail("the run removed its data itself"))
    assert not server.is_running()
    assert not janitor.is_running(), "a child that still works would count as a leak"
    assert run.leaks == []
    eventually(lambda: not folder.exists(), timeout=120)


NOTES_WHAT_IS_LEFT = """
import json, pytest
from seamkit.plugin.state import RUN

@pytest.fixture(autouse=True)
def note_at_the_end(redis, pytestconfig):
    pid, workspace = redis.server.pid, pytestconfig.stash[RUN].workspace

    @pytestconfig.add_cleanup
    def note():
        with open("notes", "a") as notes:
            print(json.dumps([pid, pid in workspace.stopped_by_janitor]), file=notes)
"""


@pytest.mark.parametrize(
    ("command", "left_to_janitor"),
    [
        ("{pytest}", [True]),
        ("{pytest} -p xdist -n1", [True]),
        # The second run needs the port of the first one's server, in the same seal.
        ("{python} -c 'import pytest; [pytest.main([]) for _ in range(2)]'", [False, False]),
        ("{python} -m seamkit run -- sh -c '{pytest} && {pytest}'", [False, False]),
    ],
)
def test_the_janitor_stops_a_server_unless_a_later_run_may_need_its_port(project, command, left_to_janitor):
    project.configure('[tool.seamkit.services]\nredis = { server = "dedicated", local_port = 6379 }')
    project.write("conftest.py", NOTES_WHAT_IS_LEFT)
    project.write("test_a.py", "def test_a(redis): assert redis.client.incr('runs') == 1")
    line = command.format(python=sys.executable, pytest=f"{sys.executable} -m pytest")

    result = project.run(["sh", "-c", line], env={"SEAMKIT_EGRESS": "sealed"})

    assert result.ret == 0 and "LEAK" not in result.stdout.str() and "Warning" not in result.stderr.str()
    notes = [json.loads(note) for note in (project.root / "notes").read_text().splitlines()]
    assert [is_left for _, is_left in notes] == left_to_janitor
    eventually(lambda: not any(start_time(pid) for pid, _ in notes), timeout=120)


def test_each_run_has_a_password_of_its_own(tmp_path, servers):
    with redis_run(tmp_path) as run:
        url = urlsplit(run.server("redis").url)
        other = urlsplit(servers("redis").url).password
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(url.hostname, url.port, password=other, retry=None).ping()


def test_a_port_lost_to_another_process_is_replaced(tmp_path, monkeypatch):
    with socket.socket() as squatter:
        squatter.bind(("127.0.0.1", 0))
        taken = squatter.getsockname()[1]
        ports, take_port = [taken], Confinement.take_port
        monkeypatch.setattr(Confinement, "take_port", lambda self: ports.pop() if ports else take_port(self))
        with redis_run(tmp_path) as run:
            assert run.lease("redis").port != taken
        assert not ports


def test_a_server_that_exits_is_reported_at_once_with_its_log(tmp_path, monkeypatch):
    command = Redis.native_command
    monkeypatch.setattr(Redis, "native_command", lambda *args: Command([*command(*args).argv, "--nonsense"]))
    with redis_run(tmp_path, {"startup_timeout": 3600}) as run, pytest.raises(ServiceUnavailable) as raised:
        run.server("redis")
    assert raised.value.code == "INTEGRATION.REDIS.START_FAILED"
    assert "nonsense" in raised.value.evidence
    assert "SEAMKIT_PROVIDER=compose" in raised.value.remedy


def test_a_server_that_never_answers_times_out_with_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Redis, "native_command", lambda *_: Command(["sh", "-c", "echo warming up; sleep 600"])
    )
    with redis_run(tmp_path, {"startup_timeout": 1}) as run, pytest.raises(HealthTimeout, match="warming up"):
        run.server("redis")
    assert run.leaks == []


def test_programs_come_from_path_when_asked(tmp_path, monkeypatch, servers):
    servers("redis")
    with redis_run(tmp_path) as pinned:
        if found := Installation.locate(pinned.services["redis"].toolchains()[0], pinned.project.settings):
            monkeypatch.setenv("PATH", f"{found.prefix / 'bin'}:{os.environ['PATH']}")
    with redis_run(tmp_path, binaries="path", cache_dir="empty") as run:
        assert run.server("redis").pin == "from PATH, not pinned"
    assert not (tmp_path / "empty" / "tools").exists()


def test_another_users_state_folder_is_refused(tmp_path):
    folder = tmp_path / "state" if os.geteuid() == 0 else "/"
    if os.geteuid() == 0:
        folder.mkdir()
        os.chown(folder, 12345, 12345)
    with (
        redis_run(tmp_path, state_dir=str(folder)) as run,
        pytest.raises(ConfigError, match="STATE_DIR_UNSAFE"),
    ):
        run.server("redis")
