"""The script that tries `seamkit init` on another project's checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from seamkit.egress.namespace import why_impossible

SUITE = """
    import socket
    from redis import Redis

    def test_only_loopback_is_there():
        assert Redis().incr("visits") == 1
        assert "eth0" not in dict(socket.if_nameindex()).values()
"""


@pytest.mark.slow
def test_it_compares_with_servers_started_by_hand_and_leaves_the_checkout_as_it_was(project):
    if why_impossible() or not all(map(shutil.which, ("unshare", "ip"))):
        pytest.skip("needs network namespaces, `unshare` and `ip`")
    project.write("requirements.txt", "redis")
    project.write("test_visits.py", SUITE)
    options = ["--venv", sys.prefix, "--by-hand", "start_redis", "--rounds", "0"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.trial", project.root, *options],
        cwd=Path(__file__).parents[2],
        env=project.environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "At first sight: 1 passed" in done.stdout
    assert "By hand: 1 passed" in done.stdout
    assert not (project.root / "pyproject.toml").exists()
