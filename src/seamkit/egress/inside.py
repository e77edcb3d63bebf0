"""The sealed side: what pytest asks of the supervisor, and how it keeps a debugger working.

pydevd, which several functions here look at, is the engine of both PyCharm's debugger and debugpy.
"""

import os
import shlex
import socket
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from seamkit.core.clock import wall_time
from seamkit.egress import callers
from seamkit.egress.endpoints import Endpoint, KnownTypes, canonical, endpoints_of
from seamkit.egress.errors import cannot_offer
from seamkit.network import ipc
from seamkit.spi import Server

#: Runs `launcher.py`, which takes a step and then a command.
LAUNCHER = (sys.executable, "-S", "-P", str(Path(__file__).with_name("launcher.py")))
#: Set by a process that starts again inside its seal: its id, and what it needs to hold the seal.
RESTARTED_VARIABLE = "SEAMKIT_RESTARTED_IN_SEAL"
_COPIED_SOCKET_OPTIONS = ((socket.IPPROTO_TCP, socket.TCP_NODELAY), (socket.SOL_SOCKET, socket.SO_KEEPALIVE))
_LISTENING_DEBUGGERS = ("debugpy", "pydevd", "pudb", "remote_pdb")
_offers: list[ipc.SealRequest] = []


def run_of_the_seal() -> str | None:
    """The id of the run whose seal this process is in. None outside a seal."""
    return str(ipc.ask("run")[0]) if ipc.is_inside() else None


def has_restarted() -> bool:
    """Whether this very process made a seal, and then started again inside it."""
    return os.environ.get(RESTARTED_VARIABLE, "").startswith(f"{os.getpid()} ")


def worker_command(python: str | None) -> str:
    """The command that xdist should start in place of `python`, so that a worker gets its own namespace."""
    return f"{shlex.join(LAUNCHER)} worker {python or shlex.quote(sys.executable)}"


def self_sealing_command(python: str) -> str:
    """The command for a worker that will make a seal of its own, perhaps on another host."""
    return f"{python} -P -m seamkit.egress.launcher users {python}"


class SealClient:
    """One pytest session's connection to the supervisor. It can be made only inside a seal."""

    def __init__(self) -> None:
        self._session = ipc.SealRequest("session")
        [self._timeline] = self._session.descriptors
        self._controller_ports = set(ipc.ask("controller_ports")[0])

    def announce(self, test: str) -> None:
        """Note the test that starts now, so that a blocked packet can be traced to it."""
        os.write(self._timeline, f"{wall_time()} {os.getpid()} {test}\0".encode(errors="replace"))

    def relay_server(self, known: KnownTypes, server: Server) -> None:
        """Have the supervisor make a server of the run reachable in this process's namespace."""
        for endpoint in endpoints_of(server, known):
            try:
                ipc.ask("open", *endpoint)
            except OSError as error:
                raise cannot_offer(server.key, str(endpoint), error) from None

    def is_open(self, endpoint: Endpoint) -> bool:
        """Whether a door leads to a host other than loopback. With no port, to any of its ports."""
        with suppress(OSError):  # this thread is outside the seal
            return bool(ipc.ask("is_open", *endpoint)[0])
        return False

    def hide(self, paths: Iterable[str]) -> None:
        """Put more socket files out of reach."""
        with suppress(OSError):  # this thread is outside the seal
            ipc.ask("hide", *paths)

    def attempts_during(self, spans: Sequence[tuple[float, float]]) -> list[str]:
        """What the seal stopped in this process's namespace, within any of these spans of `wall_time`."""
        return list(ipc.ask("attempts_during", spans)[0])

    def tried_sockets(self) -> list[str]:
        """The hidden socket files that anything in the run has tried."""
        with suppress(OSError):  # the tests have already failed for it
            return list(ipc.ask("tried_sockets")[0])
        return []

    def move_socket_outside(self, sock: socket.socket, port: int, *, is_plugin: bool) -> None:
        """Swap `sock` for a socket of an outer namespace, if it is about to connect to a listener there.

        A worker may reach its controller in this way, and a plugin may also reach the machine's loopback.
        """
        # A debugger's own threads may be outside the seal.
        if not ((is_plugin or port in self._controller_ports) and ipc.is_inside()):
            return
        for descriptor in ipc.ask("way_out", sock.family, port, is_plugin)[1]:
            with closing(socket.SocketType(fileno=descriptor)) as outside:
                for option in _COPIED_SOCKET_OPTIONS:
                    outside.setsockopt(*option, sock.getsockopt(*option))
                os.set_blocking(descriptor, os.get_blocking(sock.fileno()))
                os.dup2(descriptor, sock.fileno(), inheritable=False)

    def take_findings(self) -> tuple[str, set[int], set[int]]:
        """Return the blocked attempts' text, the ports that refused, and those of them in use on the
        machine.
        """
        with suppress(OSError):  # the tests have already failed for it
            findings, refused, held = ipc.ask("findings")[0]
            return findings, set(refused), set(held)
        return "", set(), set()

    def close(self) -> None:
        """Say that this process runs no more tests."""
        self.announce("")
        os.close(self._timeline)
        self._session.close()


def debugger_is_attached() -> bool:
    """Whether an editor's debugger is running this process."""
    return bool(_pydevd_setup())


def debugger_endpoint() -> Endpoint | None:
    """Where the debugger of each Python child will connect."""
    setup = _pydevd_setup()
    if not setup.get("port") or setup.get("server"):
        return None
    return Endpoint(canonical(setup.get("client") or "localhost"), int(setup["port"]))


def debugger_follows_forks() -> bool:
    """Whether the debugger attaches itself to a forked child."""
    return bool(
        debugger_endpoint() and (_pydevd_setup().get("multiprocess") or _pydevd_setup().get("multiproc"))
    )


def non_debugger_threads() -> list[threading.Thread]:
    """Python's threads, except the current one and the debugger's."""
    threads = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return [thread for thread in threads if not getattr(thread, "is_pydev_daemon_thread", False)]


@cache
def offer_ports_of_later_debuggers() -> None:
    """Make a debugger that starts to listen inside the seal, as `debugpy.listen()` does, reachable."""
    if any(name in sys.modules for name in _LISTENING_DEBUGGERS):
        _offer_ports_that_debuggers_open()
    else:
        sys.meta_path.insert(0, _DebuggerImportWatch)


class _DebuggerImportWatch:
    """An audit hook slows every test, so it is added only once a debugger is imported."""

    @staticmethod
    def find_spec(name: str, _path: object, _target: object = None) -> None:
        if name in _LISTENING_DEBUGGERS:
            _offer_ports_that_debuggers_open()


@cache
def _offer_ports_that_debuggers_open() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        port = 0
        if event == "socket.bind" and isinstance(arguments[1], tuple):
            port = arguments[1][1]
        elif event == "subprocess.Popen" and isinstance(arguments[1], list):
            argv = arguments[1]
            if "--for-server" in argv:  # debugpy listens in a child, its adapter
                port = int(argv[argv.index("--port") + 1])
        if port and callers.is_tool():
            with suppress(OSError):  # this thread is outside the seal
                _offers.append(ipc.SealRequest("offer", port))

    sys.addaudithook(audit)


def _pydevd_setup() -> Mapping[str, Any]:
    holder = getattr(sys.modules.get("pydevd"), "SetupHolder", None)
    return getattr(holder, "setup", None) or {}


def set_variables(variables: Mapping[str, str | None]) -> None:
    """Set these environment variables, and remove those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
