"""The runner serves what pytest does. test_containers.py shows that it has no way out."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import pytest
import yaml

from seamkit import eventually
from seamkit.core.tasks import in_background
from seamkit.network import sockets
from seamkit.network.relay import Relay
from seamkit.network.tunnel import Tunnel
from seamkit.providers.compose.files import shipped_folder
from support.bridge import bridge

SUITE = """
    import os, smtplib, psycopg, pytest
    from redis import Redis
    from seamkit.providers.inspection import read_logs

    def test_a_local_port_leads_to_this_workers_own_server(cache):
        worker = os.environ["PYTEST_XDIST_WORKER"]
        password = cache.client.get_connection_kwargs()["password"]
        assert Redis(host="cache", password=password).set(worker, 1)
        assert cache.client.keys() == [worker.encode()]
        assert "Ready to accept" in read_logs(cache.server)
        cache.restart()
        assert cache.client.ping()

    def test_mail_arrives(mailpit):
        with smtplib.SMTP(mailpit.host, mailpit.port) as smtp:
            smtp.sendmail("pay@example.com", "ann@example.com", "Subject: Receipt\\r\\n\\r\\nThanks")
        assert mailpit.wait_for_message(to="ann@example.com").subject == "Receipt"

    def test_docker_is_out_of_reach():
        assert not os.path.exists("/var/run/docker.sock")

    def test_a_bridge_on_the_hosts_loopback(postgres):
        with psycopg.connect(postgres.url) as connection:
            assert connection.execute("select length(%s)", ["x" * 10**6]).fetchone() == (10**6,)
"""
OTHER_KINDS = """
    import socket, subprocess, sys, psycopg, pytest, redis as driver
    from urllib.request import urlopen

    def test_a_bridge_on_a_socket_file(postgres):
        with psycopg.connect(postgres.url) as connection:
            assert connection.info.host.startswith("/")

    def test_a_stubbed_host_in_a_child_that_has_no_guard(rates):
        code = "import urllib.request as r; print(r.urlopen('https://api.rates.test/rate').read())"
        assert subprocess.check_output([sys.executable, "-I", "-c", code], text=True) == "b'2'\\n"

    def test_a_process_and_a_compose_service(app, web):
        assert urlopen(app.url).status == urlopen(web.url).status == 200

    def test_a_fault(redis):
        with redis.network.down(), pytest.raises(ConnectionRefusedError):
            socket.create_connection((redis.host, redis.port))
        assert driver.from_url(redis.url).ping()

    def test_a_failure(redis):
        redis.client.set("kept-for-evidence", 1)
        pytest.fail("on purpose")
"""


@pytest.fixture
def in_runner(docker, project, tmp_path):
    """`in_runner(services, *argv)` runs a command there with this environment's packages."""
    if not os.environ.get("SEAMKIT_RUNNER_IMAGE"):
        pytest.skip("needs a runner image that has this environment's Python")
    packages = sysconfig.get_path("purelib")
    profile = yaml.safe_load((shipped_folder() / "runner.yaml").read_text())
    profile["services"]["runner"]["volumes"] = [f"{packages}:{packages}:ro"]
    project.write("profiles/runner.yaml", yaml.safe_dump(profile))
    # As Docker from a snap, it reads a compose file only where the project's own files are.
    snap = tmp_path / "bin/docker"
    snap.parent.mkdir()
    snap.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *" run --rm "*) case $3 in {project.root}/[!.]*) ;; *) exit 9;; esac;; esac\n'
        f'exec {shutil.which("docker")} "$@"\n'
    )
    snap.chmod(0o755)

    def run(services, *argv, env=None):
        install = f'echo {packages} > "$(echo "$VIRTUAL_ENV"/lib/*)/site-packages/outside.pth"'
        project.configure(
            f"[tool.seamkit]\ncompose_dir = 'profiles'\nrunner_install = '{install}'\n{services}"
        )
        variables = {"PATH": f"{snap.parent}:{os.environ['PATH']}", **(env or {})}
        result = project.cli("run", "--runner", "--", *argv, env=variables)
        assert not list(project.root.glob("seamkit-runner-*"))
        return result

    return run


@pytest.mark.slow
def test_each_worker_has_its_dedicated_servers_and_local_ports(in_runner, project, servers):
    project.write("test_it.py", SUITE)
    services = """
        services.cache = { type = "redis", server = "dedicated", local_port = 6379, local_hosts = ["cache"] }
        services.mailpit = {}
        services.postgres = {}
    """
    env = {"SEAMKIT_PROVIDER": "compose", **bridge("postgres", servers("postgres"))}

    result = in_runner(services, "python", "-m", "pytest", "-p", "xdist", "-n2", "--dist=each", env=env)

    result.assert_outcomes(passed=8)
    result.stdout.fnmatch_lines(["seamkit: egress: sealed (by the runner's*"])
    assert result.ret == 0


@pytest.mark.slow
def test_the_other_kinds_of_service_and_the_reports(in_runner, project, servers, tmp_path, request):
    url = urlsplit(servers("postgres").url)
    # Not under tmp_path, because the path of a unix socket must be short.
    folder = tempfile.TemporaryDirectory()
    request.addfinalizer(folder.cleanup)
    listener = sockets.listening(f"{folder.name}/.s.PGSQL.5432")
    request.addfinalizer(Relay(listener, partial(sockets.connect, (url.hostname, url.port))).close)
    web = {"image": os.environ["SEAMKIT_RUNNER_IMAGE"], "command": "python -m http.server 8000", "init": True}
    project.write("own.yaml", yaml.safe_dump({"services": {"web": web}}))
    project.write("rates/mappings/all.json", '{"request": {"url": "/rate"}, "response": {"body": "2"}}')
    project.write("test_it.py", OTHER_KINDS)
    services = f"""
        artifacts = "{tmp_path}/elsewhere"
        services.postgres = {{}}
        services.redis = {{ faults = true }}
        services.rates = {{ type = "wiremock", stubs = "rates", hosts = ["api.rates.test"] }}
        services.web = {{ type = "compose", file = "own.yaml", port = 8000, scheme = "http" }}
        services.app = {{ type = "process", command = "python -m http.server {{port}}", ready.tcp = true }}
    """
    login = url.netloc.rpartition("@")[0]
    env = {
        "SEAMKIT_PROVIDER": "compose",
        "SEAMKIT_POSTGRES_URL": f"postgresql://{login}@{url.path}?host={folder.name}",
    }

    result = in_runner(services, "python", "-m", "pytest", env=env)

    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["E * on purpose"])
    written = [path.read_text() for path in (tmp_path / "elsewhere/evidence").rglob("*") if path.is_file()]
    assert "kept-for-evidence" in "".join(written)
    assert (tmp_path / "elsewhere/runs/run.jsonl").is_file()


@pytest.mark.slow
def test_a_native_server_has_its_local_port_and_its_log(in_runner, project):
    services = "services.redis = { server = 'dedicated', local_port = 6379, export = { URL = '{url}' } }"
    project.write(
        "test_it.py",
        """
        from seamkit.providers.inspection import log_mark, read_logs

        def test_it(redis):
            assert "Ready to accept" in read_logs(redis.server)
            assert "Ready to accept" not in read_logs(redis.server, log_mark(redis.server))
        """,
    )
    script = "import os, redis; print(os.environ['URL'], redis.from_url(os.environ['URL']).ping())"

    result = in_runner(services, "sh", "-c", 'python -c "$0" && python -m pytest -n1 -p xdist', script)

    result.stdout.fnmatch_lines(["redis://*127.0.0.1:6379* True", "*1 passed*"])


def test_the_tunnel_carries_connections_side_by_side(tmp_path):
    def echo(link):
        while data := link.client.recv(2**16):
            link.client.sendall(data)

    def exchange(data):
        with closing(sockets.connect(inside)) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return b"".join(iter(partial(connection.recv, 2**16), b""))

    inside, outside, dead = (str(tmp_path / name) for name in ("in", "out", "dead"))
    server = Relay(sockets.listening(outside), None, echo)
    argv = [sys.executable, "-m", Tunnel.__module__]
    with closing(server), subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far_end:
        tunnel = Tunnel(far_end.stdout, far_end.stdin)
        tunnel.offer(dead, partial(sockets.connect, str(tmp_path / "nothing")))
        tunnel.offer(inside, partial(sockets.connect, outside))
        serving = in_background("tunnel", tunnel.serve)
        eventually(lambda: os.access(inside, os.F_OK), timeout=60)
        messages = [os.urandom(2**21) for _ in range(3)]
        replies = [in_background("client", partial(exchange, message)) for message in messages]
        assert [reply.result(60) for reply in replies] == messages
        with closing(sockets.connect(dead)) as connection:
            assert connection.recv(1) == b""
        far_end.stdin.close()
        serving.result(60)
