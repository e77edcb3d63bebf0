"""A Docker engine on another host."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from seamkit.providers.docker import endpoint

ENGINE, CLIENT = "198.51.100.1", "198.51.100.2"  # reserved for documentation


def engine_socket():
    return endpoint().removeprefix("unix://")


def beside_a_private_engine():
    """Whether this process is in the network namespace that `.ci/engine start` made."""
    with suppress(OSError, ValueError):
        engine = Path("/proc", str(int(Path(engine_socket()).with_name("pid").read_text())))
        made_it = (engine / "cmdline").read_bytes().startswith(b"unshare\0--net\0")
        return made_it and (engine / "ns/net").readlink() == Path("/proc/self/ns/net").readlink()
    return False


@pytest.fixture
def client(docker, request, forward):
    """A host with a cable to the engine's, on which the engine listens. The cable ends with the host."""
    if not beside_a_private_engine():
        pytest.skip("adds a network link, so it runs only under `.ci/engine run`")
    host, _ = request.getfixturevalue("hosts")
    link = f"seamkit{os.getpid()}"
    script = f"""
        ip link add {link} type veth peer name engine netns {host.pid}
        ip addr add {ENGINE}/30 dev {link}
        ip link set {link} up
    """
    subprocess.run(["sh", "-ec", script], check=True)
    host.shell(f"ip addr add {CLIENT}/30 dev engine; ip link set engine up")
    forward(f"TCP-LISTEN:2375,bind={ENGINE},range={CLIENT}/32,reuseaddr", f"UNIX-CONNECT:{engine_socket()}")
    return host


def test_tests_reach_a_server_at_the_engines_address(project, client, docker):
    project.configure('[tool.seamkit]\nprovider = "auto"\nstrict_leaks = true\nservices.redis = {}')
    project.write(
        "test_a.py",
        f"""
        import socket
        import pytest

        @pytest.mark.parametrize("run", [1, 2])
        def test_a(redis, run):
            assert redis.host == "{ENGINE}"
            assert redis.client.incr("count") == 1
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", redis.port))
            print("container", redis.server.container)
        """,
    )
    no_proxies = {name: None for name in os.environ if name.lower().endswith("_proxy")}
    command = client.command(*project.pytest_command("-rP"), cwd=project.root)
    result = project.run(command, env=no_proxies | {"DOCKER_HOST": f"tcp://{ENGINE}:2375"})
    result.assert_outcomes(passed=2)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["seamkit: ran against redis * (compose)"])
    [container] = {line.split()[1] for line in result.outlines if line.startswith("container ")}
    assert not docker.container.exists(container)
