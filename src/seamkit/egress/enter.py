"""Puts this process inside a seal, where it can reach the run's servers and nothing else.

The process keeps its id, its terminal and its signals, and never leaves the namespace again. A forked child,
the supervisor, stays outside. It stops its servers when this process ends, however it ends.
"""

import errno
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn, Self

from seamkit.core.clock import pause
from seamkit.core.errors import ConfigError
from seamkit.core.tasks import in_background
from seamkit.egress import linux
from seamkit.egress.errors import cannot_seal
from seamkit.egress.inside import LAUNCHER, RESTARTED_VARIABLE, debugger_endpoint, set_variables
from seamkit.egress.namespace import fork_with_channel, require_linux
from seamkit.egress.supervisor import USE_THE_GUARD, Supervisor
from seamkit.network import ipc
from seamkit.network.sockets import listeners
from seamkit.runtime.catalog import import_drivers
from seamkit.runtime.foreground import wait_in_foreground
from seamkit.runtime.run import Run

_PORT_POLL = 0.1


class Seal:
    """Making a `Seal` moves the calling thread, and all that it starts later, into a new namespace for good.

    It raises `ConfigError` where the machine allows no seal. `run` must be unused, because the supervisor
    takes it over.

    Linux lets an ordinary user join a namespace only from a process with one thread. So a process with more
    threads calls `before_restart`, if that is given, and starts again inside. Otherwise root enters
    directly, and for other users `may_fork` lets the program go on in a forked child.
    """

    def __init__(
        self,
        run: Run,
        *,
        has_live_tests: bool = False,
        may_fork: bool = True,
        before_restart: Callable[[], object] | None = None,
    ) -> None:
        require_linux()
        # Both processes are about to need these, and before the fork they are imported only once.
        for service in run.services.values():
            if service.config.local_port or run.project.settings.start == "eager" or run.serves_every_test:
                import_drivers(service)
        sys.stdout.flush()
        sys.stderr.flush()
        #: The earlier values of the environment variables that the seal has changed.
        self._replaced: dict[str, str | None] = {}
        supervisor = Supervisor(run, has_live_tests, debugger_endpoint())
        # The supervisor stops the servers when the lifeline closes, as it does if this process is killed.
        self._supervisor_pid, self._lifeline = fork_with_channel(supervisor.serve)
        try:
            handles = self._wait_for_namespace()
            # Counted after the fork, at which libraries such as OpenBLAS end their threads.
            if len(os.listdir("/proc/self/task")) == 1:  # noqa: PTH208
                linux.join(handles)
            elif before_restart:
                before_restart()
                self._restart_inside(handles)
            else:
                self._enter_with_threads(handles, may_fork)
        except BaseException as error:
            self.restore_variables()
            self.end()
            if isinstance(error, OSError):
                has_threads = error.errno == errno.EINVAL
                why = "a program that has started threads cannot enter a namespace without root"
                raise cannot_seal(why if has_threads else str(error), USE_THE_GUARD) from None
            raise
        # A forked child that outlived this process would keep the servers up.
        os.register_at_fork(after_in_child=self._lifeline.close)

    @classmethod
    def after_restart(cls) -> Self:
        """Take hold again of the seal that this process made before `_restart_inside`."""
        restarted = cls.__new__(cls)
        restarted._supervisor_pid, descriptor = map(int, os.environ.pop(RESTARTED_VARIABLE).split()[1:])
        restarted._lifeline, restarted._replaced = socket.socket(fileno=descriptor), {}
        restarted._lifeline.settimeout(None)
        restarted._lifeline.set_inheritable(False)
        os.register_at_fork(after_in_child=restarted._lifeline.close)
        return restarted

    @property
    def is_held(self) -> bool:
        """Whether this process still controls the supervisor. False after `end`, and in a forked child."""
        return self._lifeline.fileno() >= 0

    def renew(self, run: Run, *, has_live_tests: bool) -> None:
        """Have the supervisor serve another run in the same namespace, for a second `pytest.main()`."""
        next_run = {
            "root": str(run.project.root),
            "variables": dict(os.environ),
            "import_path": list(map(str, sys.path)),
            "has_live_tests": has_live_tests,
            "debugger": debugger_endpoint(),
        }
        try:
            ipc.send(self._lifeline, next_run)
            for handle in self._wait_for_namespace():
                os.close(handle)
        except OSError as error:
            raise cannot_seal(str(error), "Start the program again.") from None

    def restore_variables(self) -> None:
        """Undo the changes to the environment, for a program that goes on after the run."""
        set_variables(self._replaced)
        self._replaced = {}

    def end(self) -> int:
        """Stop the supervisor. Return 1 if a blocked attempt or the teardown fails the run."""
        if not self.is_held:
            return 0
        status = 1
        with suppress(OSError), self._lifeline:
            self._lifeline.shutdown(socket.SHUT_WR)
            status = ipc.receive(self._lifeline)[0]
            os.waitpid(self._supervisor_pid, 0)
        return status

    def _wait_for_namespace(self) -> list[int]:
        """Set the variables that the supervisor sends, and return the descriptors of its namespaces."""
        reply, handles = ipc.receive(self._lifeline)
        # A number is the supervisor's exit status. A fault of seamkit's is no reason to go on unsealed.
        if isinstance(reply, int):
            raise RuntimeError("the process outside the seal has failed, and has printed why")
        if not handles:
            raise ConfigError(*reply)
        self._replaced = {name: os.environ.get(name) for name in reply}
        set_variables(reply)
        return handles

    def _restart_inside(self, handles: list[int]) -> NoReturn:
        """Run the same command line again through `launcher.py`, so that plugins' threads start inside."""
        for descriptor in (*handles, self._lifeline.fileno()):
            os.set_inheritable(descriptor, True)
        os.environ[RESTARTED_VARIABLE] = f"{os.getpid()} {self._supervisor_pid} {self._lifeline.fileno()}"
        joined = ",".join(map(str, handles))
        os.execv(sys.executable, [*LAUNCHER, joined, sys.executable, *sys.orig_argv[1:]])

    def _enter_with_threads(self, handles: list[int], may_fork: bool) -> None:
        *users, mounts, network = handles
        if not (users and may_fork and threading.current_thread() is threading.main_thread()):
            linux.join(handles)
            return
        # In the fork itself, because a debugger that follows the child starts its threads straight after.
        os.register_at_fork(after_in_child=lambda: linux.join_users(users.pop()) if users else None)
        if child := os.fork():
            self._lifeline.close()
            os._exit(wait_in_foreground(child))
        linux.die_with_parent()
        linux.join([mounts, network])


@contextmanager
def offering_ports(command: int, lineage: Mapping[str, str]) -> Iterator[None]:
    """For `seamkit run`: make each port on which the command listens reachable from the machine.

    `command` is a process id. `lineage` has the environment variables that mark its descendants, by which a
    daemon is still recognised. A port that is taken on the machine is left out.
    """
    has_ended = threading.Event()
    offers: dict[int, ipc.SealRequest] = {}

    def follow() -> None:
        seen: set[tuple[int, str]] = set()
        while not has_ended.is_set():
            pause(_PORT_POLL)
            if (current := listeners()) == seen:
                continue
            seen, held = current, _socket_inodes(command, lineage) if current else set()
            ports = {port for port, inode in current if inode in held}
            for port in offers.keys() - ports:
                offers.pop(port).close()
            for port in ports - offers.keys():
                with suppress(OSError):  # the machine has a server of its own there
                    offers[port] = ipc.SealRequest("offer_for_command", port)

    in_background("offer-ports", follow)
    try:
        yield
    finally:
        has_ended.set()  # the offers end with the seal


def _socket_inodes(command: int, lineage: Mapping[str, str]) -> set[str]:
    """The inodes of the sockets that the command and its descendants have open."""
    import psutil

    processes = psutil.process_iter(["environ"])
    family = {
        process.pid for process in processes if lineage.items() <= (process.info["environ"] or {}).items()
    }
    with suppress(psutil.Error):
        family |= {command, *(child.pid for child in psutil.Process(command).children(recursive=True))}
    found = set()
    for pid in family:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    found.add(os.readlink(descriptor).removeprefix("socket:[").removesuffix("]"))  # noqa: PTH115
    return found
