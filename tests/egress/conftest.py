import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from seamkit.config.project import Project
from seamkit.core.clock import poll
from seamkit.providers.cleanup import abandoned
from support.netns import AS_USER, outside_world, two_hosts


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as (near, far), outside_world(far) as world:
        yield near, far, world


@pytest.fixture
def outside(hosts):
    """What has reached the far host during this test."""
    hosts[2].take_arrivals()
    return hosts[2]


@pytest.fixture
def near(hosts, project):
    """The `project` fixture, with its commands run on the near host."""
    # Not under tmp_path, because the path of a unix socket must be short.
    with tempfile.TemporaryDirectory() as state:
        yield OnHost(project, hosts[0], Path(state))
        # The janitor of a run that is killed here needs the run's ledger, to stop its servers.
        project.end_children()
        poll(lambda: not any(abandoned(Path(state))), timeout=10, interval=0.02)


@pytest.fixture(params=["root", "user"])
def as_whom(request):
    """What to put before a command, to run it as root and as an ordinary user."""
    if request.param == "root" and os.geteuid() != 0:
        pytest.skip("needs root")
    return AS_USER if request.param == "user" else []


@pytest.fixture
def redis_on_hand(servers):
    """Downloaded by now: the near host could not do it."""
    servers("redis")
    return {"SEAMKIT_CACHE_DIR": Project.from_table(Path(), {}).settings.cache}


class OnHost:
    def __init__(self, project, host, state):
        self.project = project
        self.host = host
        self.state = state
        self.root, self.configure, self.write = project.root, project.configure, project.write

    def copy(self, sample, name=None):
        self.write(name or sample, (Path(__file__).parent / "samples" / sample).read_text())

    def run(self, *argv, env=None):
        return self.project.run(self.host.command(*argv, cwd=self.root), env=self._variables(env))

    def spawn(self, *argv, env=None):
        return self.project.spawn(self.host.command(*argv, cwd=self.root), env=self._variables(env))

    def pytest(self, *args, env=None):
        return self.run(*self.project.pytest_command(*args), env=env)

    def beside(self, servers, *argv, env=None):
        """Run while the host has servers at these ports and socket files. Adds `reached` to the result."""
        script = Path(__file__).parent / "samples" / "developer.py"
        result = self.run("unshare", "--mount", sys.executable, "-I", script, *servers, "--", *argv, env=env)
        result.reached = json.loads(result.outlines[-2].removeprefix("reached:"))
        return result

    def cli(self, *args, env=None):
        return self.run(sys.executable, "-m", "seamkit", *args, env=env)

    def _variables(self, env):
        inherited = {name: None for name in self.project.environment() if name.lower().endswith("_proxy")}
        return inherited | {"SEAMKIT_STATE_DIR": self.state, "TMPDIR": self.root.parent} | (env or {})
