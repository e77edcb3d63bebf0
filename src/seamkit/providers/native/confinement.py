"""Gives native servers their ports, and keeps them from connecting to anything but each other.

Inside a seal a server is a child of the sealed process, so it shares that network namespace. Elsewhere
Landlock limits it to the ports of the run's servers. Neither covers socket files, so a server that could
be told to open one gets a seccomp filter that refuses it every unix socket.
"""

import errno
import os
import platform
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from socket import SocketType

from seamkit.core.tasks import in_background
from seamkit.network import doorway, ipc, landlock, sockets
from seamkit.network import entrance as local_port
from seamkit.providers.workspace import Child, Workspace

# A Landlock limit cannot be widened, so the ports of the servers that may start later are chosen first.
_PORTS_IN_ADVANCE = 64
#: The number of the `socket` system call.
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_NUMBER, _FIRST_ARGUMENT = 0, 16
_ALLOW, _FAIL_WITH = 0x7FFF_0000, 0x0005_0000


class Confinement:
    """The ports and limits of one process's native servers. `is_wanted` is false for egress "off"."""

    def __init__(self, *, is_sealed: bool, is_wanted: bool) -> None:
        self.is_sealed = is_sealed
        self._is_wanted = is_wanted
        self._lock = threading.Lock()
        #: Sockets that keep ports of the machine from other programs.
        self._holders: dict[int, SocketType] = {}
        self._local_ports: set[int] = set()
        self._allowed: set[int] = set()
        self._has_chosen_ports = False

    def take_port(self) -> int:
        """A free port for a server. In a seal it is held on the machine too, in case the server is kept."""
        with self._lock:
            if self.is_sealed:
                return self._take_port_in_seal()
            if self._limits_ports() and not self._has_chosen_ports:
                self._has_chosen_ports = True
                for _ in range(_PORTS_IN_ADVANCE):
                    self._hold(bind_free_port())
                self._allowed.update(self._holders)
            with closing(self._holders.popitem()[1] if self._holders else bind_free_port()) as holder:
                port: int = holder.getsockname()[1]
            self._allowed.add(port)
            return port

    def take_local_port(self, port: int) -> bool:
        """Whether a server may listen on this fixed port itself. If not, the lease's entrance tries to."""
        with self._lock:
            if not self.is_sealed or port in self._local_ports or not can_bind("127.0.0.1", port):
                return False
            ipc.ask("serves", port, None)
            self._local_ports.add(port)
            local_port.taken_by_servers.add(port)
            return True

    def allow(self, ports: Iterable[int]) -> None:
        """Let the servers that start from now on reach these ports of another server of the run."""
        with self._lock:
            self._allowed.update(ports)

    def confine(self, spawn: Callable[[], Child], *, no_unix_sockets: bool) -> Child:
        """Call `spawn` on a thread of its own, whose limits the child inherits."""

        def spawn_within_limits() -> Child:
            if self._limits_ports():
                with self._lock:
                    ruleset = landlock.make_ruleset(self._allowed)
                try:
                    landlock.restrict(ruleset)
                finally:
                    os.close(ruleset)
            if self._is_wanted and no_unix_sockets:
                _refuse_unix_sockets()
            return spawn()

        return in_background("spawn", spawn_within_limits).result()

    def open_doorway(self, ports: Mapping[int, int], workspace: Workspace) -> None:
        """Start the process that offers a kept seal's ports (the keys) on the machine (the values)."""
        holders = {inside: self._holders[outside] for inside, outside in ports.items()}
        folder = workspace.folder
        env = {"PYTHONPATH": str(Path(doorway.__file__).parents[2])}
        with doorway.command(holders, folder) as (argv, descriptors):
            workspace.spawn(argv, cwd=folder, env=env, log=folder / "doorway.log", pass_fds=descriptors)

    def close(self) -> None:
        """Give back every port that is still held."""
        with self._lock:
            local_port.taken_by_servers.difference_update(self._local_ports)
            while self._holders:
                self._holders.popitem()[1].close()

    def _limits_ports(self) -> bool:
        return self._is_wanted and not self.is_sealed and landlock.is_available()

    def _take_port_in_seal(self) -> int:
        while True:
            _, [descriptor] = ipc.ask("machine_port")
            port = self._hold(sockets.Socket(socket.AF_INET, descriptor))
            if can_bind("127.0.0.1", port):
                ipc.ask("serves", port, None)
                return port

    def _hold(self, holder: SocketType) -> int:
        port: int = holder.getsockname()[1]
        self._holders[port] = holder
        return port


def can_bind(host: str, port: int) -> bool:
    """Whether a server could listen there."""
    try:
        sockets.bound((host, port)).close()
    except OSError:
        return False
    return True


def bind_free_port() -> SocketType:
    """A socket that holds a port of 127.0.0.1, and does not listen."""
    while True:
        holder = sockets.Socket(socket.AF_INET)
        holder.bind(("127.0.0.1", 0))
        # A port stays closed to this run although the program that listened on it has ended.
        if holder.getsockname()[1] not in landlock.closed_ports:
            return holder
        holder.close()


def _refuse_unix_sockets() -> None:
    """Make `socket(AF_UNIX, ...)` fail in this thread and all that it starts, where the kernel can."""
    if sys.platform != "linux" or platform.machine() not in _SOCKET_CALL:
        return
    import ctypes

    # Each is an operation, how many to skip if it holds and if not, and its operand.
    instructions = [
        (_LOAD, 0, 0, _CALL_NUMBER),
        (_JUMP_IF_EQUAL, 0, 3, _SOCKET_CALL[platform.machine()]),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, socket.AF_UNIX),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EACCES),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *fields) for fields in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), program)
