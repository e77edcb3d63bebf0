"""A run's private folder, and the ledger of all that must be removed when the run ends.

Nothing is started before it is in the ledger. With the folder comes the janitor: a shell in a session of
its own that waits for this process to end and then runs `cleanup.py` on the ledger. So even a SIGKILL
leaves no server behind. A full disk is reported as such, and never as a server that is unavailable.
"""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from seamkit.config.settings import Settings
from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.core.tasks import in_background
from seamkit.providers import cleanup
from seamkit.providers.cleanup import JANITOR, LINEAGE, ProcessRecord
from seamkit.spi.owner import Owner, start_time

# Waits for its standard input to close, which the kernel does however the run ends. A run that hands its
# clean-up over sends a line. The work then goes on in the background, where it is no child of the run.
_CLEAN = f'exec "$0" -m {JANITOR} "$1"'
_JANITOR_SCRIPT = f'if read _; then {_CLEAN} & else [ -d "$1" ] && {_CLEAN}; fi'


_DISK_FULL_MESSAGE = re.compile("no space left on device|disk quota exceeded", re.IGNORECASE)
# A server that had less than this may have failed without room to log why.
_LEAST_BYTES = 2**20


@dataclass(frozen=True)
class Child:
    """A process that cannot outlive the run."""

    process: "subprocess.Popen[bytes]"
    record: ProcessRecord
    #: Called just before its id is given up, after which the id may become a stranger's.
    on_end: Callable[[], None] = lambda: None

    @property
    def pid(self) -> int:
        """The process's id."""
        return self.record.pid

    def stop(self) -> None:
        """Stop the process, with all that it started."""
        self.record.stop()
        if self.process.returncode is None:
            self.record.kill_group()
            self.on_end()
        self.process.wait()

    def exit_status(self) -> int | None:
        """The exit status, or None while it runs. After an exit, the rest of its group is killed too."""
        if self.process.returncode is None and not self.record.is_running():
            self.stop()
        return self.process.returncode


class Workspace:
    """The folder, the ledger and the janitor of one process. All three are made on first use."""

    def __init__(self, state: Path, owner: Owner) -> None:
        self.owner = owner
        self._folder = state / f"{owner.run}-{owner.worker}"
        self._janitor: subprocess.Popen[bytes] | None = None
        self._is_kept = False
        self._lock = threading.Lock()
        #: The containers that the janitor is to remove. None until `defer_removal` is called.
        self.left_to_janitor: list[str] | None = None
        self._is_last_run = False
        #: The ids of the processes that the janitor is to stop.
        self.stopped_by_janitor: list[int] = []

    @property
    def folder(self) -> Path:
        """Where the run keeps its servers' data and logs."""
        with self._lock, explaining_full_disk(self._folder):
            if self._janitor is None and not self._is_kept:
                try:
                    self._create()
                except OSError:
                    self._dismiss_janitor()  # so that the next asker gets this error too
                    raise
        return self._folder

    def spawn(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path,
        env: Mapping[str, str],
        log: Path,
        stop_signal: int = signal.SIGKILL,
        user: tuple[int, int] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> Child:
        """Start a child that cannot outlive the run. Its output is appended to `log`.

        No shell comes between, since one would drop variables such as `spring.profile` and `DYLD_*`.
        """
        # If the run is killed before it has recorded the process, the janitor knows it by its output.
        self._add_to_ledger({"starting": os.path.realpath(log)})
        with explaining_full_disk(log), open(log, "ab", opener=_open_private) as output:
            start: Callable[..., subprocess.Popen[Any]] = partial(
                subprocess.Popen,
                cwd=cwd,
                env={**env, "PWD": str(cwd)} if "PWD" in env else env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                umask=0o022,
                user=user[0] if user else None,
                group=user[1] if user else None,
                extra_groups=[] if user else None,
                pass_fds=pass_fds,
            )
            try:
                process = start(argv)
            except OSError:
                # The shell runs a script that has no `#!` line. Of anything else it logs what is wrong.
                process = start(["/bin/sh", "-c", 'exec "$@"', "seamkit", *argv])
        record = ProcessRecord(process.pid, start_time(process.pid), stop_signal)
        self._add_to_ledger(_process_entry(record) | {"log": os.path.realpath(log)})
        return Child(process, record, partial(self._add_end_to_ledger, record))

    @contextmanager
    def guarding_command(self) -> Iterator[dict[str, str]]:
        """Yield variables for the user's command. If the run is killed, so is each process that has them."""
        file = self.write_private(cleanup.COMMAND, "{}")
        try:
            yield {LINEAGE: f"{os.environ.get(LINEAGE, '')} {self._folder.name}".strip()}
        finally:
            file.unlink(missing_ok=True)

    def note_command(self, pid: int) -> None:
        """Name the command's first process, which may discard the variables of `guarding_command`."""
        self.write_private(cleanup.COMMAND, json.dumps(_process_entry(ProcessRecord(pid, start_time(pid)))))

    def track_compose(self, project: str) -> None:
        """Remove this compose project's containers, networks and volumes with the run."""
        self._add_to_ledger({"compose": project, "host": os.environ.get("DOCKER_HOST")})

    def track_segment(self, file: Path, line: int) -> None:
        """Remove with the run the shared-memory segment that a server names in this line of a file."""
        self._add_to_ledger({"segment": str(file), "line": line, "boot": cleanup.boot_id()})

    def track_placeholder(self, path: Path) -> None:
        """Remove this stand-in for a server's socket file with the run, unless another run is using it."""
        self._add_to_ledger({"placeholder": str(path)})

    def write_private(self, name: str, text: str) -> Path:
        """Write a file that holds secrets. Readers see all of it or nothing."""
        path = self.folder / name
        draft = path.with_name(f"{path.name}.draft")
        with explaining_full_disk(draft), open(draft, "w", encoding="utf-8", opener=_open_private) as file:
            file.write(text)
        return draft.replace(path)

    def keep(self) -> None:
        """Leave everything running after this process ends, until `cleanup.clean` is called."""
        (self.folder / cleanup.KEPT).touch()
        self._is_kept = True
        self._dismiss_janitor()

    def defer_removal(self, settings: Settings, *, is_last_run: bool = False) -> None:
        """Leave the slow removal of containers and data to the janitor, as this process is about to exit.

        With `is_last_run`, no later run will want the ports of the native servers, so the janitor stops those
        too. This does nothing where leaks fail the run, or where the user chose the state folder and may
        delete it next.
        """
        if not (settings.strict_leaks or settings.state_dir):
            self.left_to_janitor, self._is_last_run = [], is_last_run

    def stop_server(self, server: Child) -> None:
        """Stop a native server, or leave that to the janitor where `defer_removal` allows it."""
        if self._is_last_run and server.exit_status() is None:
            self.stopped_by_janitor.append(server.pid)
            in_background("wait", server.process.wait)  # Python warns of a child that nobody waits for.
        else:
            server.stop()

    def close(self) -> list[str]:
        """Remove all that the ledger names. Returns the leaks: the things that were still there."""
        if self._janitor is None:
            return []
        # Only servers have folders in this one. Without any, removing it is cheaper than waking the janitor.
        if self.left_to_janitor or (self.left_to_janitor == [] and any(self._folder.glob("*/"))):
            return self._leave_to_janitor(self.left_to_janitor)
        try:
            return cleanup.clean(self._folder)
        finally:
            self._dismiss_janitor()

    def _leave_to_janitor(self, containers: list[str]) -> list[str]:
        """Stop the processes that leaked, and wake the janitor to remove the rest. Returns the leaks."""
        janitor, self._janitor = self._janitor, None
        assert janitor
        try:
            processes = cleanup.stop_processes(self._folder, but=self.stopped_by_janitor)
            return processes + cleanup.leaked_containers(self._folder, containers)
        finally:
            janitor.communicate(b"\n")

    def _create(self) -> None:
        state = self._folder.parent
        state.mkdir(parents=True, exist_ok=True)
        if state.lstat().st_uid != os.geteuid():
            raise ConfigError(
                "INTEGRATION.STATE_DIR_UNSAFE",
                f"{state} belongs to another user",
                remedy="Set SEAMKIT_STATE_DIR to a folder of your own.",
            )
        self._janitor = janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR_SCRIPT, sys.executable, self._folder],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert janitor.stdin
        # A forked child that outlived the run would hold the pipe open.
        os.register_at_fork(after_in_child=janitor.stdin.close)
        self._folder.mkdir()
        # Root's servers run as another user, who must pass through both.
        state.chmod(state.stat().st_mode | 0o011)
        self._folder.chmod(0o711)
        (self._folder / cleanup.OWNER).write_text(self.owner.mark())

    def _add_to_ledger(self, entry: Mapping[str, object]) -> None:
        path = self.folder / cleanup.LEDGER
        with explaining_full_disk(path), open(path, "a", opener=_open_private) as ledger:
            ledger.write(json.dumps(entry) + "\n")

    def _add_end_to_ledger(self, record: ProcessRecord) -> None:
        # Neither a full disk nor a run that has been closed may keep a child from being stopped.
        with suppress(OSError), open(self._folder / cleanup.LEDGER, "a", opener=_open_private) as ledger:
            ledger.write(json.dumps({"ended": asdict(record)}) + "\n")

    def _dismiss_janitor(self) -> None:
        janitor, self._janitor = self._janitor, None
        if janitor:
            if (self._folder / cleanup.KEPT).exists():
                janitor.kill()
            janitor.communicate()


def _process_entry(record: ProcessRecord) -> dict[str, object]:
    return {"process": asdict(record), "boot": cleanup.boot_id()}


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def disk_full(where: object, evidence: str) -> SeamkitError:
    """The error for a disk with no room."""
    return SeamkitError(
        "INTEGRATION.DISK_FULL",
        f"there is no space left in {where}",
        evidence,
        "Free some space. SEAMKIT_STATE_DIR moves the servers' data, and SEAMKIT_CACHE_DIR the downloads.",
    )


def tells_of_full_disk(output: str) -> bool:
    """Whether a program's output holds the system's message for a full disk."""
    return bool(_DISK_FULL_MESSAGE.search(output))


def is_full(folder: Path) -> bool:
    """Whether the folder's file system has no bytes or no inodes to spare."""
    with suppress(OSError):
        room = os.statvfs(folder)
        # Some file systems count no inodes.
        return room.f_bavail * room.f_frsize < _LEAST_BYTES or (room.f_files > 0 and room.f_favail == 0)
    return False


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn the system's error for a full disk into seamkit's, which names the folder of `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise disk_full(Path(error.filename or path).parent, str(error)) from None
