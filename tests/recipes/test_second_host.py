"""xdist workers on another host, over bridged servers."""

import shutil
import sys
import tempfile
from urllib.parse import urlsplit

import pytest

from support.netns import FAR, NEAR
from support.project import UserProject

PORTS = (8888, 8889)
TESTS = f"""
    import os, socket
    import pytest

    @pytest.mark.parametrize("run", range(6))
    def test_each_worker_has_a_clean_slice(postgres, redis, run):
        assert socket.gethostname() == "far"
        assert "{NEAR}" in postgres.server.url and "{NEAR}" in redis.server.url
        assert [name for _, name in socket.if_nameindex() if name == "cable"] == []  # it is sealed
        assert os.environ["DATABASE_URL"] == postgres.url
        assert postgres.rows("insert into notes default values returning id") == [(1,)]
        assert redis.client.incr("count") == 1
        print("slices", os.getpid(), postgres.database)
"""


@pytest.fixture
def bridges(hosts, servers, forward):
    """The session's servers, at the near host's address."""
    variables = {}
    # Not under tmp_path, because the path of a unix socket must be short.
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("postgres", "redis"):
            url = servers(kind).url
            port = urlsplit(url).port
            forward(f"UNIX-LISTEN:{folder}/{kind}", f"TCP:127.0.0.1:{port},nodelay")
            forward(f"TCP-LISTEN:{port},bind={NEAR},nodelay", f"UNIX-CONNECT:{folder}/{kind}", on=hosts[0])
            variables[f"SEAMKIT_{kind.upper()}_URL"] = url.replace("127.0.0.1", NEAR)
        yield variables


@pytest.mark.slow
def test_workers_on_a_second_host_take_their_own_leases(project, hosts, bridges, tmp_path, request):
    near, far = hosts
    project.configure(
        """
        [tool.seamkit.services]
        postgres = { migrations = "schema.sql", export = { DATABASE_URL = "{url}" } }
        redis = {}
        """
    )
    project.write("schema.sql", "create table notes (id serial)")
    project.write("test_a.py", TESTS)

    # The far host has a checkout of its own, a name of its own, and none of the controller's variables.
    checkout = UserProject(shutil.copytree(project.root, tmp_path / "elsewhere"))
    request.addfinalizer(checkout.end_children)
    for port in PORTS:
        serve = f'hostname far && exec "$0" -u -m execnet.script.socketserver {FAR}:{port}'
        argv = far.command("unshare", "--uts", "sh", "-c", serve, sys.executable, cwd=checkout.root)
        assert "Accept loop" in checkout.spawn(argv).stdout.readline()

    workers = [f"--tx=socket={FAR}:{port}//chdir={checkout.root}" for port in PORTS]
    command = project.pytest_command(*workers, "--dist=load", "-rP")
    for _ in range(2):  # the far host's processes stay sealed, and serve the next run too
        result = project.run(near.command(*command, cwd=project.root), env=bridges)
        result.assert_outcomes(passed=6)
        assert result.ret == 0
    slices = {tuple(line.split()[1:]) for line in result.outlines if line.startswith("slices")}
    # Not Redis's numbers: a worker that starts late may be given the one that the other has released.
    assert [len(set(column)) for column in zip(*slices, strict=True)] == [2, 2]
