"""Dedicated servers' keys, and servers that stall."""

import os
import signal

import pytest

from seamkit import ConfigError, SeamkitError, eventually
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from support.remains import Remains


def run_of(root, **services):
    return Run(Project.from_table(root, {"provider": "native", "services": services}))


@pytest.mark.parametrize(
    ("services", "complaint"),
    [
        ({"redis": {"password": ""}}, 'password is for a server of.*\n.*server = "dedicated"'),
        ({"app": {"type": "process", "command": "true", "faults": True}}, "is for a type that has a server"),
        ({"redis": {"local_port": 6379}, "postgres": {"local_port": 6379}}, "both have local_port 6379"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(tmp_path, services, complaint):
    with pytest.raises(ConfigError, match=complaint):
        run_of(tmp_path, **services)


def test_a_dedicated_server_cannot_be_bridged(tmp_path, monkeypatch):
    monkeypatch.setenv("SEAMKIT_REDIS_URL", "redis://127.0.0.1:1")
    with pytest.raises(ConfigError, match="its reset wipes the whole server"):
        run_of(tmp_path, redis={"server": "dedicated"})


def test_a_shared_server_cannot_be_restarted(tmp_path):
    with run_of(tmp_path, redis={}) as run, pytest.raises(ConfigError, match='server = "dedicated"'):
        run.lease("redis").restart()


@pytest.mark.slow
def test_a_server_that_answers_again_is_used_again(tmp_path):
    def usable():
        try:
            return run.lease("redis").client.ping()
        except SeamkitError:
            return False

    with run_of(tmp_path, redis={}) as run:
        pid = run.lease("redis").server.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            assert run.diagnose("redis").code == "INTEGRATION.REDIS.SERVER_DIED"
            assert not usable()
        finally:
            os.kill(pid, signal.SIGCONT)
        eventually(usable, timeout=30)


@pytest.mark.slow
def test_down_names_a_dedicated_server_that_was_kept(project):
    remains = Remains()
    project.configure('[tool.seamkit]\n[tool.seamkit.services.postgres]\nserver = "dedicated"')
    project.write("test_a.py", "def test_a(postgres): assert not postgres")
    try:
        project.pytest("--seamkit-keep", env=remains.env).stdout.fnmatch_lines(
            ["psql *", "*servers stay up*"]
        )
        assert remains.processes()
    finally:
        stopped = project.cli("down", env=remains.env)
    assert stopped.outlines == ["stopped postgres"]
    assert remains.left() == []
