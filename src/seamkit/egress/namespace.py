"""Creates the seal's namespaces: a network with only loopback, and mounts that hide some files.

Every address is routed to the private loopback, so a packet can be seen there but cannot leave. The mounts
replace the resolver's settings and cover the socket files of the machine's servers, because a socket file
crosses network namespaces. None of the mounts shows on the machine.
"""

import os
import posix
import re
import signal
import socket
import stat
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from seamkit.core.errors import ConfigError
from seamkit.egress import linux
from seamkit.egress.errors import cannot_seal
from seamkit.network.ipc import receive, send
from seamkit.network.sockets import placeholder

LOOPBACK = ("127.0.0.1", "::1")
_IP_FREEBIND = 15
_CONNECT_PATIENCE = 30.0
_PORT_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")
_FIRST_UNPRIVILEGED_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
_PORTS_WANTED = 16_000
_REMEDY = (
    "Run as root, or allow user namespaces (sysctl user.max_user_namespaces, "
    "kernel.unprivileged_userns_clone, kernel.apparmor_restrict_unprivileged_userns, or the container's "
    'seccomp profile), or use `seamkit run --runner`, or choose egress = "guard".'
)
RESOLVER = ("127.0.0.1", 53)
# A socket in the file system crosses network namespaces, and these daemons would do the look-up.
_RESOLVER_SOCKETS = (
    "/var/run/nscd/socket",
    "/run/nscd/socket",
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/avahi-daemon/socket",
    "/run/dbus/system_bus_socket",
)
# An attempt is noted only while the socket behind the file is open.
_covers: list[socket.socket] = []


class Namespace:
    """The supervisor's handle on one namespace. A small forked process, the anchor, creates it and stays in
    it.

    An ordinary user's process cannot step in and out of a namespace, but it can use a socket that was made
    inside. So the supervisor has the anchor make its sockets and mounts. With `outer`, the new namespace is
    one that a process inside `outer` may join, as an xdist worker does.
    """

    def __init__(self, outer: "Namespace | None" = None) -> None:
        require_linux()
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._hidden: set[str] = set()
        if outer:
            self._channel = socket.socket(fileno=outer._ask_anchor("nest")[0])
        else:
            anchor, self._channel = fork_with_channel(lambda channel: _run_anchor(channel, nested=False))
            self._undo.callback(os.waitpid, anchor, 0)
        self._channel.settimeout(None)
        try:
            #: The anchor's process id, and the descriptors with which `linux.join` enters the namespaces.
            self.anchor, self.handles = receive(self._channel)
        except OSError as error:
            self.close()
            raise cannot_seal(f"the system refuses it a network namespace ({error})", _REMEDY) from None
        for handle in self.handles:
            self._undo.callback(os.close, handle)
        if outer:
            self.hide_sockets(outer.hidden_sockets())  # again, to tell this worker's attempts apart

    def open_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        """Return a new socket that belongs to the namespace, whichever process uses it."""
        inside = socket.socket(family, kind, protocol, self._ask_anchor("socket", family, kind, protocol)[0])
        inside.settimeout(None)
        return inside

    def listen_on(self, address: str, port: int) -> socket.socket:
        """Return a TCP listener inside. `address` may be any IP address, even another host's."""
        listener = self.open_socket(family_of(address), socket.SOCK_STREAM)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)
            listener.bind((address, port))
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
        return listener

    def connect(self, addresses: Sequence[str], port: int) -> socket.socket:
        """A connection to the first of these addresses at which something inside listens."""
        connection = self.open_socket(family_of(addresses[0]), socket.SOCK_STREAM)
        try:
            connection.connect((addresses[0], port))
        except OSError:
            connection.close()
            if addresses[1:]:
                return self.connect(addresses[1:], port)
            raise
        return connection

    def listen_at(self, path: str, track: Callable[[Path], None]) -> socket.socket:
        """Listen at a socket file that is seen only inside. `track` is told of a placeholder outside."""
        self._undo.enter_context(placeholder(Path(path), track))
        return socket.socket(fileno=self._ask_anchor("listen", path)[0])

    def hide_sockets(self, paths: Iterable[str]) -> None:
        """Put these socket files out of the reach of the processes inside."""
        if real := set(map(os.path.realpath, paths)):
            self._ask_anchor("hide", *real)
            self._hidden = self._hidden | real

    def hidden_sockets(self) -> dict[str, float]:
        """Map each hidden socket file to the time of the latest attempt to connect to it, or to 0."""
        inside = {path: f"/proc/{self.anchor}/root{path}" for path in sorted(self._hidden)}
        return {path: Path(file).stat().st_atime for path, file in inside.items() if is_hidden(file)}

    def close(self) -> None:
        """End the anchor. The namespace lasts as long as any process is inside."""
        with suppress(OSError), self._channel:
            self._channel.shutdown(socket.SHUT_RDWR)
        self._undo.close()

    def _ask_anchor(self, *request: object) -> list[int]:
        with self._lock:
            send(self._channel, request)
            return receive(self._channel)[1]


def family_of(address: str) -> int:
    """The family of a socket that can have this IP address."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def connect_to_any(addresses: Sequence[str], port: int) -> socket.socket:
    """A connection, from this process's own network, to the first address that accepts one."""
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), _CONNECT_PATIENCE)
    return socket.create_connection((addresses[-1], port), _CONNECT_PATIENCE)


def require_linux() -> None:
    """On any other system, raise the error that says what to use instead."""
    if sys.platform != "linux":
        raise cannot_seal(
            f"network namespaces exist only on Linux, and this is {sys.platform}",
            'Use `seamkit run --sealed -- pytest`, which runs it in Docker, or choose egress = "guard".',
        )


def why_impossible() -> str | None:
    """Try to make a seal, and give the reason if that fails."""
    try:
        Namespace().close()
    except ConfigError as error:
        return error.cause
    return None


def fork_with_channel(work: Callable[[socket.socket], object]) -> tuple[int, socket.socket]:
    """Run `work` in a child that Ctrl-C does not reach. Return the child's id, and a socket to it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in (ours, theirs):
        end.settimeout(None)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about plugins' threads
        child = posix.fork()  # not `os.fork`, which a debugger replaces in order to follow the child
    if child == 0:
        try:
            os.setsid()
            # What it runs is not the project's to debug or to measure.
            with suppress(KeyError, AttributeError, TypeError):
                sys.modules["pydevd"].settrace_forked(setup_tracing=False)
            sys.settrace(None)
            threading.settrace(None)
            ours.close()
            _release_descriptors_except(theirs.fileno())
            work(theirs)
        finally:
            os._exit(0)
    theirs.close()
    return child, ours


def _release_descriptors_except(kept: int) -> None:
    """Drop the inherited descriptors, so that nobody who waits for one to close waits for this child."""
    # Replaced, not closed: the objects that own these numbers may still close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(entry.name) for entry in Path("/proc/self/fd").iterdir()} - {1, 2, kept, nothing}:
        os.dup2(nothing, descriptor, inheritable=descriptor == 0)


def _run_anchor(channel: socket.socket, *, nested: bool) -> None:
    """The anchor's main function: create the namespaces, then answer `Namespace._ask_anchor`."""
    try:
        send(channel, os.getpid(), _create_namespaces(nested))
    except OSError as error:
        send(channel, error)
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, _ = receive(channel)  # raises, and so ends the anchor, when the channel closes
        try:
            made = _answer_in_anchor(*request)
        except OSError as error:
            send(channel, error)
        else:
            send(channel, None, [sock.fileno() for sock in made])
            for sock in made:
                sock.close()


def _answer_in_anchor(request: str, *arguments: Any) -> list[socket.socket]:
    match request:
        case "socket":
            return [socket.socket(*arguments)]
        case "listen":
            return [_listen_at_private_path(*arguments)]
        case "nest":
            return [fork_with_channel(lambda channel: _run_anchor(channel, nested=True))[1]]
    _cover_socket_files(arguments)
    return []


def _create_namespaces(nested: bool) -> list[int]:
    """Move this process into new namespaces, set them up, and return their descriptors."""
    lowest, highest = map(int, _PORT_RANGE.read_text().split())
    # An ordinary user's worker has no capability, and gains them only by joining a new user namespace.
    kinds = ["mnt", "net"]
    if (nested and os.geteuid() != 0) or not _try_to_unshare():
        kinds.insert(0, "user")
        unshare_with_users(linux.NEW_NETWORK | linux.NEW_MOUNTS)
    linux.route_everything_to_loopback()
    linux.keep_mounts_private()
    if not nested:
        _replace_resolvers()
        # A server that starts later needs its port number to be free inside too.
        if lowest > _PORTS_WANTED + 1024:
            lowest, highest = lowest - _PORTS_WANTED, lowest - 1
    # Both settings belong to this namespace alone.
    with suppress(OSError):
        _PORT_RANGE.write_text(f"{lowest} {highest}")
    with suppress(OSError):
        _FIRST_UNPRIVILEGED_PORT.write_text("0")  # a mail server may be wanted at port 25
    return [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]


def _try_to_unshare() -> bool:
    try:
        linux.unshare(linux.NEW_NETWORK | linux.NEW_MOUNTS)
    except PermissionError:
        return False
    return True


def unshare_with_users(other_kinds: int = 0) -> None:
    """Move into a new user namespace as the same user, and into new namespaces of the other kinds."""
    user, group, folder = os.geteuid(), os.getegid(), Path(f"/proc/{os.getpid()}")
    # Root, as in a container, must keep its power over other users' files. Only an outsider can map them.
    outsider, channel = 0, None
    if user == 0:
        outsider, channel = fork_with_channel(lambda channel: _map_all_users(folder, channel))
    linux.unshare(linux.NEW_USERS | other_kinds)
    if channel:
        channel.close()
        os.waitpid(outsider, 0)
    if not (folder / "uid_map").read_text():
        (folder / "uid_map").write_text(f"{user} {user} 1")
    if not (folder / "gid_map").read_text():
        (folder / "setgroups").write_text("deny")
        (folder / "gid_map").write_text(f"{group} {group} 1")


def _map_all_users(process: Path, channel: socket.socket) -> None:
    channel.recv(1)
    for name in ("uid_map", "gid_map"):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        (process / name).write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))


def _replace_resolvers() -> None:
    """Leave the seal's own name server as the only one."""
    # Where either file is missing, the C library's default is what is written here.
    with suppress(FileNotFoundError):
        _replace_file("/etc/resolv.conf", f"nameserver {RESOLVER[0]}\nsearch .\n".encode())
    with suppress(FileNotFoundError):
        others = re.sub(rb"(?m)^\s*hosts\s*:.*", b"", Path("/etc/nsswitch.conf").read_bytes())
        _replace_file("/etc/nsswitch.conf", others + b"\nhosts: files dns\n")
    for path in _existing_sockets(_RESOLVER_SOCKETS):
        linux.cover(path, os.devnull)


def _cover_socket_files(paths: Iterable[str]) -> None:
    """Cover each of these that exists with a socket that does not listen.

    The kernel refuses a connection to such a socket, and notes the attempt as the file's time of access.
    """
    for path in _existing_sockets(paths):
        _covers.append(_cover_with_socket(path))
        os.utime(path, (0, 0))


def is_hidden(path: str) -> bool:
    """Whether the seal has covered this socket file."""
    with suppress(OSError):
        return Path(path).is_socket() and Path(path).stat().st_mtime == 0
    return False


def _listen_at_private_path(path: str) -> socket.socket:
    """Return a listener that is at `path` in this mount namespace alone."""
    if not os.path.lexists(path):
        _create_private_file(Path(os.path.realpath(path)))
    listener = _cover_with_socket(path)
    listener.listen(socket.SOMAXCONN)
    return listener


def _existing_sockets(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if os.access(path, os.F_OK) and Path(path).is_socket()]


def _cover_with_socket(path: str) -> socket.socket:
    cover = socket.socket(socket.AF_UNIX)
    with _scratch_folder() as scratch:
        os.chdir(scratch)  # the whole path may be too long for a socket
        cover.bind("socket")
        os.chdir("/")
        (scratch / "socket").chmod(0o777)
        linux.cover(path, scratch / "socket")
    return cover


def _create_private_file(path: Path) -> None:
    """Make an empty file that only this namespace sees, by mounting a copy of its nearest folder."""
    folder = next(parent for parent in path.parents if parent.is_dir())
    if folder == folder.parent or folder.stat().st_mode & stat.S_ISVTX:
        raise FileNotFoundError(f"{path.parent} does not exist")
    with _scratch_folder() as copy:
        for entry in folder.iterdir():
            with suppress(FileNotFoundError):
                _mirror(entry, copy / entry.name)
        made = copy / path.relative_to(folder)
        made.parent.mkdir(parents=True, exist_ok=True)
        made.touch()
        linux.cover(folder, copy)


def _mirror(entry: Path, copy: Path) -> None:
    if entry.is_symlink():
        copy.symlink_to(entry.readlink())
        return
    if entry.is_dir():
        copy.mkdir()
    else:
        copy.touch()
    linux.cover(copy, entry)


def _replace_file(path: str, content: bytes) -> None:
    with _scratch_folder() as scratch:
        (scratch / "file").write_bytes(content)
        (scratch / "file").chmod(0o644)
        linux.cover(path, scratch / "file")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A folder in memory, whose files last while they are mounted. A deleted file cannot be covered again."""
    folder = tempfile.mkdtemp(prefix="seamkit-")
    try:
        linux.mount_memory(folder)
        try:
            yield Path(folder)
        finally:
            linux.unmount(folder)
    finally:
        Path(folder).rmdir()  # never a whole tree: real folders were mounted in it
