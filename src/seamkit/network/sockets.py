"""seamkit's own sockets, the machine's listening ports, and placeholders for socket files.

pytest-socket, mocket and the like replace the `socket` module during a test, and seamkit's traffic must go
on meanwhile. So these sockets are made with `_socket`, which lies beneath that module.
"""

import _socket
import fcntl
import os
import re
import select
import stat
import struct
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

Address = tuple[str, int] | str
_open: "weakref.WeakSet[Socket]" = weakref.WeakSet()
_LISTENING = "0A"
_NETSTAT_ROW = re.compile(r"(?m)^tcp\S*\s+\d+\s+\d+\s+\S+[.:](\d+)\s+\S+\s+LISTEN\b")
#: Without a seal, the placeholder is a link to a socket with this ending. That proves who made it.
SOCKET_SUFFIX = ".seamkit"
_SO_ATTACH_FILTER = 26
_PLACEHOLDER_TEXT = b"seamkit has a private socket here, inside a sealed test run.\n"


class Socket(_socket.socket):
    """A stream socket that a forked child closes at once, so that it cannot keep a cut connection open."""

    def __init__(self, family: int, fileno: int | None = None) -> None:
        super().__init__(family, _socket.SOCK_STREAM, 0, fileno)
        _open.add(self)


def _close_all() -> None:
    for sock in list(_open):
        with suppress(OSError):
            sock.close()


os.register_at_fork(after_in_child=_close_all)


def bound(address: Address) -> Socket:
    """A socket that holds the address and does not listen yet. A string is the path of a unix socket."""
    if isinstance(address, str):
        sock = Socket(_socket.AF_UNIX)
    else:
        sock = Socket(_socket.AF_INET6 if ":" in address[0] else _socket.AF_INET)
    try:
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    return sock


def listening(address: Address) -> Socket:
    """A socket that listens at the address."""
    sock = bound(address)
    sock.listen(_socket.SOMAXCONN)
    return sock


def accept(listener: _socket.socket) -> Socket:
    """The next connection."""
    return Socket(listener.family, listener._accept()[0])  # type: ignore[attr-defined]


def connect(address: Address, timeout: float | None = 30.0) -> Socket:
    """A connection to the first of the host's addresses that accepts one."""
    candidates: list[tuple[int, Any]] = [(_socket.AF_UNIX, address)]
    if not isinstance(address, str):
        candidates = [(info[0], info[4]) for info in _socket.getaddrinfo(*address, 0, _socket.SOCK_STREAM)]
    while True:
        family, target = candidates.pop(0)
        sock = Socket(family)
        try:
            sock.settimeout(timeout)
            sock.connect(target)
        except BaseException as error:
            sock.close()
            if not (candidates and isinstance(error, OSError)):
                raise
        else:
            send_at_once(sock)
            return sock


def send_at_once(connection: _socket.socket) -> None:
    """Turn off the kernel's wait for more bytes, which would add 40 ms to some round trips."""
    if connection.family != _socket.AF_UNIX:
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)


def reset_on_close(connection: _socket.socket) -> None:
    """Make the peer see a reset, not an orderly end."""
    with suppress(OSError):
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, struct.pack("ii", 1, 0))


def is_idle(connection: _socket.socket) -> bool:
    """Whether a kept connection is still open, with nothing to read."""
    if connection.fileno() < 0:
        return False
    waiting = select.poll()
    waiting.register(connection, select.POLLIN)
    return not waiting.poll(0)


def listeners(process: int | str = "thread-self") -> set[tuple[int, str]]:
    """The listening TCP ports in the network of `process`, each with its socket's inode (on Linux)."""
    if sys.platform != "linux":
        # psutil can list other users' sockets only as root.
        with suppress(OSError):
            return in_netstat(
                subprocess.run(["netstat", "-an", "-p", "tcp"], capture_output=True, text=True).stdout
            )
        return set()
    found = set()
    for name in ("tcp", "tcp6"):
        with suppress(OSError), Path(f"/proc/{process}/net/{name}").open() as table:
            rows = (row.split() for row in table)
            found |= {(int(row[1].rpartition(":")[2], 16), row[9]) for row in rows if row[3] == _LISTENING}
    return found


def listening_ports(process: int | str = "thread-self") -> set[int]:
    """The ports of `listeners`."""
    return {port for port, _ in listeners(process)}


def in_netstat(output: str) -> set[tuple[int, str]]:
    """The listeners in what the netstat of macOS and the BSDs prints."""
    return {(int(port), "") for port in _NETSTAT_ROW.findall(output)}


@contextmanager
def placeholder(path: Path, track: Callable[[Path], None]) -> Iterator[None]:
    """Keep a file at `path` for a seal to mount a socket on, if the folder is shared like /tmp.

    Enter it outside the seal. Runs share the file, each holding a lock on it, and the last one removes it.
    `track` is called before the file is made, so that it can be removed after a kill.
    """
    if not (path.parent.is_dir() and path.parent.stat().st_mode & stat.S_ISVTX):
        yield
        return
    track(path)
    while not os.path.lexists(path) or (path.is_file() and path.read_bytes() == _PLACEHOLDER_TEXT):
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(_PLACEHOLDER_TEXT)
            os.fchmod(draft.fileno(), 0o444)
            os.link(draft.name, path)
        try:
            file = path.open("rb")
        except FileNotFoundError:
            continue
        with closing(file):
            fcntl.flock(file, fcntl.LOCK_SH)
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                continue  # another run has removed it meanwhile
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
                remove_placeholder(path)
            return
    yield


def remove_placeholder(path: Path) -> None:
    """Remove what is at `path` if seamkit put it there and no run is using it."""
    with suppress(OSError):
        if path.is_symlink():
            target = str(path.readlink())
            if target.endswith(SOCKET_SUFFIX):
                try:
                    connect(target, 1).close()
                except (FileNotFoundError, ConnectionRefusedError):
                    path.unlink()
        elif path.is_file():
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_still_there = os.path.samestat(path.stat(), os.fstat(file.fileno()))
                if is_still_there and file.read(len(_PLACEHOLDER_TEXT) + 1) == _PLACEHOLDER_TEXT:
                    path.unlink()


def attach_filter(sock: _socket.socket, program: bytes) -> None:
    """Have the kernel keep only the packets that a BPF program chooses."""
    import ctypes

    buffer = ctypes.create_string_buffer(program)
    sock.setsockopt(
        _socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    )
