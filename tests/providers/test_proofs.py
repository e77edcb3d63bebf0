"""Nothing is killed or removed without proof that it is seamkit's."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from seamkit import eventually
from seamkit.providers import cleanup
from seamkit.providers.inspection import send_signal
from seamkit.providers.workspace import Workspace
from seamkit.spi import Owner, Server
from seamkit.spi.owner import start_time, unmoving_start_time


@pytest.fixture
def stranger():
    """The leader of a process group, which ends when its input is closed."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process


def survived(process):
    process.stdin.close()
    return process.wait() == 0


def write_ledger(folder, *entries):
    folder.mkdir(exist_ok=True)
    (folder / cleanup.LEDGER).write_text("".join(json.dumps(entry) + "\n" for entry in entries))


@pytest.mark.parametrize(
    ("later", "boot", "spared"),
    [(0, cleanup.boot_id(), False), (1, cleanup.boot_id(), True), (0, "an earlier one", True)],
    ids=["same", "later", "earlier boot"],
)
def test_a_ledger_kills_only_the_very_process_that_it_names(tmp_path, stranger, later, boot, spared):
    record = {"pid": stranger.pid, "started": start_time(stranger.pid) + later}
    write_ledger(tmp_path / "run", {"process": record, "boot": boot})
    cleanup.clean(tmp_path / "run")
    assert survived(stranger) is spared


def test_the_janitor_leaves_a_group_whose_id_the_run_had_given_up(tmp_path):
    workspace = Workspace(tmp_path / "state", Owner.current())
    child = workspace.spawn(["true"], cwd=tmp_path, env=os.environ, log=tmp_path / "log")
    child.stop()
    ledger = (workspace.folder / cleanup.LEDGER).read_text()
    workspace.close()
    # A daemon's group has the id of a parent that has exited. Here that id was once the child's.
    daemon = subprocess.Popen(
        ["sh", "-c", "exec 3<&0; cat <&3 &"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    daemon.wait()
    (tmp_path / cleanup.LEDGER).write_text(ledger.replace(f'"pid": {child.pid},', f'"pid": {daemon.pid},'))
    subprocess.run([sys.executable, "-m", cleanup.__name__, tmp_path], check=True)
    assert daemon.communicate(b"alive")[0] == b"alive"


def test_a_servers_id_that_has_gone_to_a_stranger_is_not_signalled(tmp_path, stranger):
    server = Server("old", "native", {"URL": ""}, pid=stranger.pid, log_file=str(tmp_path / "old.log"))
    send_signal(server, signal.SIGKILL)
    assert survived(stranger)


def test_a_folder_is_abandoned_only_where_its_owner_is_known_to_be_gone(tmp_path):
    live = Owner.current()
    owners = {
        "live": live,
        "dead": Owner("a", "b", live.host, live.pid, live.started - 1),
        "elsewhere": Owner("a", "b", "another machine", live.pid, live.started - 1),
    }
    for name, owner in owners.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / cleanup.OWNER).write_text(owner.mark())
    (tmp_path / "link").symlink_to(tmp_path / "live")
    assert [folder.name for folder in cleanup.abandoned(tmp_path)] == ["dead"]


def test_a_start_time_stays_when_the_clock_is_set(monkeypatch, stranger):
    """This fails when psutil moves the private part that is used where there is no /proc."""
    before, date = unmoving_start_time(stranger.pid), psutil.Process(stranger.pid).create_time()
    boot = psutil.boot_time()
    monkeypatch.setattr(psutil._psplatform, "boot_time", lambda: boot + 3600)
    if psutil.version_info < (7, 1):
        pytest.skip("only later releases correct a start time on macOS")
    assert psutil.Process(stranger.pid).create_time() != date
    assert unmoving_start_time(stranger.pid) == before > 0
    stranger.kill()
    eventually(lambda: unmoving_start_time(stranger.pid) is None, timeout=30)
