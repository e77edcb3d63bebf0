"""However a run ends, nothing of it remains."""

import os
import random
import signal

import psutil
import pytest

from seamkit import eventually
from seamkit.core.clock import monotonic, pause
from support.remains import Remains

PROVIDERS = ["native", pytest.param("compose", marks=[pytest.mark.docker, pytest.mark.slow])]
CONFIG = """
    [tool.seamkit.services]
    postgres = {}
    redis = {}
    app = { type = "process", command = "sh -c 'sleep 600 & exec sleep 600'" }
"""
HANGS = """
    import pathlib, psutil, pytest, threading
    @pytest.mark.parametrize("number", range(2))
    def test_hangs(postgres, redis, app, number):
        family = [app.pid, *(child.pid for child in psutil.Process(app.pid).children())]
        pathlib.Path(f"running-{number}").write_text(" ".join(map(str, family)))
        threading.Event().wait()
"""


class Victim:
    def __init__(self, project, provider, request, *args):
        project.configure(CONFIG)
        project.write("test_a.py", HANGS)
        for marker in project.root.glob("running-*"):
            marker.unlink()
        self.project = project
        self.remains = Remains(request.getfixturevalue("docker") if provider == "compose" else None)
        self.env = self.remains.env | {"SEAMKIT_PROVIDER": provider, "CI": "true"}
        self.child = project.spawn(project.pytest_command(*args), env=self.env)

    def wait_until_starting(self):
        eventually(lambda: list(self.remains.state.glob("*/ledger.jsonl")), timeout=120, interval=0.005)

    def wait_until_mid_test(self):
        eventually(
            lambda: [path for path in self.project.root.glob("running-*") if path.read_text()], timeout=180
        )

    def end_and_check(self, number, send=os.killpg):
        self.remains.note_projects()
        send(self.child.pid, number)
        self.child.communicate(timeout=120)
        eventually(self.assert_nothing_left, timeout=10 * _load(), interval=0.2)

    def assert_nothing_left(self):
        apps = [int(pid) for path in self.project.root.glob("running-*") for pid in path.read_text().split()]
        running = [each for each in psutil.process_iter(["status"]) if each.pid in apps]
        assert [each for each in running if each.info["status"] != psutil.STATUS_ZOMBIE] == []
        assert self.remains.left() == []


def _load():
    """The promise is 10 s on a machine that is not oversubscribed."""
    return max(1.0, os.getloadavg()[0] / os.cpu_count())


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
@pytest.mark.parametrize("moment", ["starting", "mid_test"])
@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.slow
def test_a_signal_to_the_whole_group_leaves_nothing(project, request, provider, moment, number):
    victim = Victim(project, provider, request)
    getattr(victim, f"wait_until_{moment}")()
    assert victim.remains.left() != []
    victim.end_and_check(number)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_killing_pytest_alone_also_ends_its_helpers(project, request, provider):
    victim = Victim(project, provider, request)
    victim.wait_until_starting()
    eventually(lambda: list(victim.remains.state.glob("*/*postgres*")), timeout=120, interval=0.005)
    victim.end_and_check(signal.SIGKILL, send=os.kill)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.slow
def test_the_next_run_sweeps_up_when_the_janitor_was_killed_too(project, request, provider):
    victim = Victim(project, provider, request)
    victim.wait_until_mid_test()
    project.write("test_b.py", "def test_b(redis): pass")
    assert project.cli("reap", env=victim.env).outlines == ["nothing to reap"]

    [janitor] = [
        each for each in psutil.Process(victim.child.pid).children() if "cleanup" in str(each.cmdline())
    ]
    janitor.kill()
    os.killpg(victim.child.pid, signal.SIGKILL)
    victim.child.communicate()
    project.cli("reap", "--dry-run", env=victim.env).stdout.fnmatch_lines(["would remove run folder *"])
    project.pytest("test_b.py", env=victim.env | {"SEAMKIT_REAP": "0"}).assert_outcomes(passed=1)
    assert victim.remains.left() != []

    project.pytest("test_b.py", env=victim.env).assert_outcomes(passed=1)
    victim.assert_nothing_left()


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_twenty_kills_at_random_moments(project, request, provider):
    first = Victim(project, provider, request, "-n", "2")
    first.wait_until_starting()
    began = monotonic()
    first.wait_until_mid_test()
    start_up = monotonic() - began
    first.end_and_check(signal.SIGKILL)
    dice = random.Random(20)
    for _ in range(20):
        victim = Victim(project, provider, request, "-n", "2")
        victim.wait_until_starting()
        pause(dice.uniform(0, start_up * 1.2))
        victim.end_and_check(signal.SIGKILL)
