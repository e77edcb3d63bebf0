"""Removes what a workspace's ledger names: at the end of a run, as its janitor, or from a later run.

Nothing is destroyed without proof that it is the run's. Only ledgers of the current user are believed.

- A process must have the ledger's id, start time and boot, or else the log that it names as its output.
- A process of a killed `seamkit run` has the run's id in its environment, or descends from one that has.
- A `docker compose` client must have the run's random id in its project's name.
- A container, network or volume must have the run's random id in its project label.
- A shared-memory segment must still have the key and the id that its server wrote down in this boot.
"""

import json
import os
import shutil
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamkit.core.clock import pause, poll
from seamkit.network.sockets import remove_placeholder
from seamkit.providers.docker import kill_compose_clients, remove_project, unknown_containers
from seamkit.spi.owner import Owner, start_time

OWNER = "owner.json"
LEDGER = "ledger.jsonl"
KEPT = "kept"
#: Exists while the user's command runs. It holds that process's record, once there is one.
COMMAND = "command.json"


_STOP_SECONDS = 3.0
_IPC_RMID = 0
#: Names the runs that a process descends from. It is inherited, and so outlasts the parents in between.
LINEAGE = "_SEAMKIT_LINEAGE"
#: The module that a janitor runs.
JANITOR = "seamkit.providers.cleanup"


@dataclass(frozen=True)
class ProcessRecord:
    """The leader of a process group. `started` tells it from a later process with the same id."""

    pid: int
    started: float | None
    stop_signal: int = signal.SIGKILL

    def is_running(self) -> bool:
        """Whether this very process has not ended yet."""
        return self.started is not None and start_time(self.pid) == self.started

    def stop(self) -> None:
        """Send the stop signal, and after a short wait kill it and all that it started."""
        if not self.is_running():
            return
        import psutil

        # Listed first: Postgres puts each child in a session of its own.
        family: list[ProcessRecord] = []
        with suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True)
            family = [ProcessRecord(child.pid, start_time(child.pid)) for child in children]
        self._signal(self.stop_signal)
        _wait_until_ended([self])
        for member in (self, *family):
            member._signal(signal.SIGKILL)
        self.kill_group()
        _wait_until_ended([self, *family])

    def kill_group(self) -> None:
        """Kill the process group. Use only a fresh record: long after, the id may be a stranger's."""
        if start_time(self.pid) in (self.started, None):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.is_running():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)


def clean(folder: Path) -> list[str]:
    """Remove all that the ledger names, and the folder. Returns the things that were still there."""
    found = stop_processes(folder)
    try:
        entries = _entries(folder)
        for entry in entries:
            if "segment" in entry and entry["boot"] == boot_id():
                release_segment(Path(entry["segment"]), entry["line"])
            elif "placeholder" in entry:
                remove_placeholder(Path(entry["placeholder"]))
        found += _remove_projects(entries)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return found


def stop_processes(folder: Path, but: Collection[int] = ()) -> list[str]:
    """End the run's processes, except those with the ids in `but`, and name those that were still running."""
    found = _end_command(folder)
    entries = _entries(folder)
    for record in _processes(entries) + _unrecorded(entries):
        if record.pid not in but and record.is_running():
            found.append(record.pid)
            record.stop()
    return [f"process {pid}" for pid in found]


def leaked_containers(folder: Path, known: list[str]) -> list[str]:
    """Describe the run's containers that are not among the `known` ones."""
    return [
        leak
        for project, host in _projects(_entries(folder))
        for leak in unknown_containers(project, host, known)
    ]


def abandoned(state: Path) -> Iterator[Path]:
    """The folders of dead runs whose janitor was killed too."""
    for path in state.glob(f"*/{OWNER}"):
        with suppress(OSError):
            owner = Owner.from_mark(path.read_bytes())
            if owner and is_ours(path) and owner.is_gone() and not path.with_name(KEPT).exists():
                yield path.parent


def is_ours(file: Path) -> bool:
    """Whether the current user owns a file and its folder. No other ledger may name processes to kill."""
    return file.lstat().st_uid == file.parent.lstat().st_uid == os.geteuid()


def boot_id() -> str | None:
    """Linux's id of this boot. Start times count from the boot, so they compare only within one."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def _end_command(folder: Path) -> list[int]:
    """Kill what a `seamkit run` had started, and return the process ids."""
    try:
        record = json.loads((folder / COMMAND).read_text())
    except FileNotFoundError:
        return []
    first = (
        ProcessRecord(**record["process"]) if "process" in record and record["boot"] == boot_id() else None
    )
    return kill_lineage(folder.name, first)


def _entries(folder: Path) -> list[dict[str, Any]]:
    try:
        text = (folder / LEDGER).read_text()
    except FileNotFoundError:
        return []
    entries = []
    for line in text.splitlines():
        with suppress(ValueError):  # cut short by a kill or a full disk
            entries.append(json.loads(line))
    return entries


def _processes(entries: list[dict[str, Any]]) -> list[ProcessRecord]:
    """The ledger's processes that the run did not stop itself, the latest first."""
    boot = boot_id()
    ended = {ProcessRecord(**entry["ended"]) for entry in entries if "ended" in entry}
    noted = [entry["process"] for entry in entries if "process" in entry and entry.get("boot") == boot]
    return [record for fields in reversed(noted) if (record := ProcessRecord(**fields)) not in ended]


def _unrecorded(entries: list[dict[str, Any]]) -> list[ProcessRecord]:
    """The children that had been started, and were not yet in the ledger, when the run was killed."""
    starting = Counter(entry["starting"] for entry in entries if "starting" in entry)
    if not (logs := starting - Counter(entry.get("log") for entry in entries)):
        return []
    import psutil

    return [
        ProcessRecord(process.pid, start_time(process.pid))
        for process in psutil.process_iter(["open_files"])
        if any(file.fd == 1 and file.path in logs for file in process.info["open_files"] or ())
    ]


def _projects(entries: list[dict[str, Any]]) -> set[tuple[str, str | None]]:
    """The ledger's compose projects, each with its `DOCKER_HOST`."""
    return {(entry["compose"], entry["host"]) for entry in entries if "compose" in entry}


def _remove_projects(entries: list[dict[str, Any]]) -> list[str]:
    projects = _projects(entries)
    for project, _ in projects:
        kill_compose_clients(project)
    return [thing for project, host in projects for thing in remove_project(project, host)]


def kill_lineage(mark: str, first: ProcessRecord | None) -> list[int]:
    """Kill `first`, each process whose `LINEAGE` holds `mark`, and all that descend from them."""
    killed: list[int] = []
    # Repeated, because they may be forking.
    while found := [process for process in _lineage(mark, first) if process.pid not in killed]:
        for record in found:
            record._signal(signal.SIGKILL)
        killed += [record.pid for record in found]
    return killed


def release_segment(file: Path, line: int) -> None:
    """Have the kernel free a System V segment as soon as no process is attached to it.

    The proof is that the key and the id, which its maker wrote into this line, still name one segment.
    """
    import ctypes

    try:
        key, identity = map(int, file.read_text().splitlines()[line - 1].split())
    except (OSError, IndexError, ValueError):
        return  # the server ended in order, or never got so far
    libc = ctypes.CDLL(None)
    if key and libc.shmget(ctypes.c_int(key), ctypes.c_size_t(0), 0) == identity:
        libc.shmctl(identity, _IPC_RMID, None)


def _lineage(mark: str, first: ProcessRecord | None) -> list[ProcessRecord]:
    """The running processes that `kill_lineage` is to kill."""
    import psutil

    found, children = [], defaultdict(list)
    for process in psutil.process_iter(["ppid", "environ", "cmdline"]):
        facts, record = process.info, ProcessRecord(process.pid, start_time(process.pid))
        # An inner run's janitor must live to clean up after that run.
        if process.pid == os.getpid() or JANITOR in " ".join(facts["cmdline"] or []):
            continue
        if record == first or mark in (facts["environ"] or {}).get(LINEAGE, "").split():
            found.append(record)
        else:
            children[facts["ppid"]].append(record)
    for parent in found:
        found += children.pop(parent.pid, [])
    return found


def _wait_until_ended(records: list[ProcessRecord]) -> None:
    poll(lambda: not any(record.is_running() for record in records), timeout=_STOP_SECONDS, interval=0.002)


def _run_janitor(folder: Path) -> None:
    """Clean up after a run that has ended without doing so, unless it became a warm stack."""
    if (folder / KEPT).exists():
        return
    entries = _entries(folder)
    with suppress(Exception):
        clean(folder)
    # Until a moment ago the run held these process ids, so no stranger can have them yet.
    for record in _processes(entries):
        if record.started is not None:
            record.kill_group()
    # The engine finishes requests that were under way when their client died.
    if _projects(entries):
        for _ in range(2):
            pause(1.0)
            with suppress(Exception):
                _remove_projects(entries)


if __name__ == "__main__":
    _run_janitor(Path(sys.argv[1]))
