"""Machines that lack something: room, a compose plugin, addresses, glibc, a name for the user."""

import errno
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from seamkit import ServiceUnavailable, eventually
from seamkit.adoption.doctor import check_docker
from seamkit.config.project import Project
from seamkit.config.settings import EgressSettings, Settings
from seamkit.egress import namespace, unsealed
from seamkit.network import sockets
from seamkit.network.relay import Link
from seamkit.providers.workspace import Workspace
from seamkit.runtime.catalog import choose_provider
from seamkit.runtime.run import Run
from seamkit.spi import Owner
from support.netns import AS_USER
from support.remains import Remains


@pytest.fixture
def client(tmp_path, monkeypatch):
    """`client(script)` puts a `docker` first on PATH. An engine on TCP is taken to answer."""
    monkeypatch.delenv("SEAMKIT_PROVIDER", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_HOST", "tcp://127.0.0.1:1")

    def install(cases):
        (tmp_path / "docker").write_text(f'#!/bin/sh\ncase " $* " in {cases};; esac')
        (tmp_path / "docker").chmod(0o755)

    return install


def redis_run(root, provider):
    return Run(Project.from_table(root, {"provider": provider, "services": {"redis": {}}}))


@pytest.mark.parametrize(
    ("answer", "provider"),
    [("exit 1", "native"), ("echo 2.24.6", "native"), ("echo 2.24.7", "compose"), ("echo dev", "compose")],
)
def test_auto_and_doctor_need_a_compose_plugin_that_is_new_enough(tmp_path, client, answer, provider):
    client(f"*compose*) {answer}")
    assert choose_provider(redis_run(tmp_path, "auto").services["redis"]) == provider
    assert ("2.24.7 or later" in str(list(check_docker(needed=True)))) is (provider == "native")


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ("*' compose '*) echo not a docker command >&2; exit 1", "seamkit needs the compose plugin"),
        (
            "*'network create'*) echo all predefined address pools have been fully subnetted >&2; exit 1",
            "(?s)no address left for a network.*default-address-pools",
        ),
    ],
)
def test_an_engine_that_cannot_serve_says_why(tmp_path, client, cases, message):
    client(cases)
    with redis_run(tmp_path, "compose") as run, pytest.raises(ServiceUnavailable, match=message):
        run.server("redis")


def test_a_full_state_folder_fails_the_run_and_skips_nothing(project):
    private = ["unshare", "--mount"]
    if os.geteuid() or not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs root, and a mount namespace")
    project.configure("[tool.seamkit.services.postgres]")
    project.write("test_a.py", "def test_a(postgres): pass")
    remains = Remains()
    # Full from the start, and too small for a database.
    for size, before in (("4k", f"head -c 4096 /dev/zero >{remains.state}/filler"), ("3m", "true")):
        script = f'mount -t tmpfs -o size={size} none {remains.state} && {before} && exec "$@"'
        result = project.run([*private, "sh", "-c", script, "sh", *project.pytest_command()], env=remains.env)
        assert result.ret != 0
        output = result.stdout.str() + result.stderr.str()
        assert f"INTEGRATION.DISK_FULL: there is no space left in {remains.state}" in output


@pytest.mark.slow
def test_a_user_id_with_no_name_and_no_home_gets_a_postgres(project, tmp_path):
    if subprocess.run([*AS_USER, "true"]).returncode:
        pytest.skip("needs a user namespace")
    project.configure("[tool.seamkit.services.postgres]")
    project.write("test_a.py", "def test_a(postgres): assert postgres.rows('select 1') == [(1,)]")
    # The downloads, but no data folder that another user's initdb has made.
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/tools").symlink_to(Settings().cache / "tools")
    env = (
        Remains().env | dict.fromkeys(["HOME", "USER", "LOGNAME"]) | {"SEAMKIT_CACHE_DIR": tmp_path / "cache"}
    )
    project.run([*AS_USER, *project.pytest_command()], env=env).assert_outcomes(passed=1)


def test_a_home_that_cannot_be_written_holds_no_cache(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    monkeypatch.setenv("HOME", "/nonexistent")
    for name in ("XDG_CACHE_HOME", "SEAMKIT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert Settings().cache == Settings().state / "cache"


def test_alpine_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.delenv("SEAMKIT_BINARIES", raising=False)
    monkeypatch.setenv("SEAMKIT_PROVIDER", "native")
    with redis_run(tmp_path, "native") as run, pytest.raises(ServiceUnavailable, match=r"glibc.*Alpine"):
        run.server("redis")


def test_a_child_gets_its_environment_whole(tmp_path):
    def output_of(*argv):
        log = tmp_path / f"{len(list(tmp_path.iterdir()))}.log"
        child = workspace.spawn(argv, cwd=tmp_path, env=env, log=log)
        eventually(lambda: child.exit_status() is not None, timeout=60)
        return child.exit_status(), log.read_text()

    env = {"PATH": os.defpath, "spring.profiles.active": "test", "my-flag": "$x", "IFS": ","}
    (tmp_path / "script").write_text("echo no first line")
    (tmp_path / "script").chmod(0o755)
    with closing(Workspace(tmp_path / "state", Owner.current())) as workspace:
        assert output_of("env") == (0, "".join(f"{name}={value}\n" for name, value in env.items()))
        assert output_of("./script") == (0, "no first line\n")
        assert output_of("no-such-program")[0] == 127


def test_a_child_is_found_if_the_run_is_killed_before_it_has_recorded_it(tmp_path):
    workspace = Workspace(tmp_path / "state", Owner.current())
    child = workspace.spawn(["tail", "-f", os.devnull], cwd=tmp_path, env=os.environ, log=tmp_path / "log")
    ledger = workspace.folder / "ledger.jsonl"
    ledger.write_text(ledger.read_text().splitlines()[0])
    assert workspace.close() == [f"process {child.pid}"]
    assert child.process.wait(60) == -signal.SIGKILL


def test_a_relay_ends_a_connection_on_macos():
    class Darwin(sockets.Socket):
        """Once its reading side is shut, `SHUT_RDWR` fails before it shuts the other."""

        is_deaf = False

        def shutdown(self, how):
            if how != socket.SHUT_WR:
                if self.is_deaf:
                    raise OSError(errno.ENOTCONN, "not connected")
                self.is_deaf = True
            super().shutdown(how)

    client, accepted = socket.socketpair()
    with client, closing(Darwin(socket.AF_UNIX, accepted.detach())) as inner:
        link = Link(inner, None)
        link.cut()
        link._shut_down(socket.SHUT_RDWR)
        client.settimeout(10)
        assert client.recv(1) == b""


@pytest.mark.parametrize(
    ("system", "egress", "reason", "apparmor", "advice"),
    [
        ("linux", "guard", None, "0", 'ports, set egress = "auto".'),
        ("linux", "auto", "refused", "1", "kernel.apparmor_restrict_unprivileged_userns=0`."),
        ("linux", "auto", "refused", "0", "with `export`."),
        ("darwin", "auto", "not Linux", "0", "`seamkit run --runner -- pytest -n auto`."),
    ],
)
def test_the_remedy_for_a_shared_port_fits_the_machine(
    tmp_path, monkeypatch, system, egress, reason, apparmor, advice
):
    (tmp_path / "apparmor").write_text(apparmor)
    settings = EgressSettings(egress=egress)
    monkeypatch.setattr(unsealed, "_APPARMOR", tmp_path / "apparmor")
    monkeypatch.setattr(namespace, "why_impossible", lambda: reason)
    monkeypatch.setattr(sys, "platform", system)
    assert unsealed.how_to_get_own_ports(settings).endswith(advice)


@pytest.mark.usefixtures("usual_socket_files")
@pytest.mark.slow
def test_workers_cannot_share_the_machines_port(project):
    project.configure("[tool.seamkit]\negress = 'guard'\nservices.redis.local_port = 6379")
    result = project.pytest("-n2")
    result.stderr.fnmatch_lines(["*LOCAL_PORT_UNAVAILABLE: *2 workers cannot share", "*Run without -n*"])
