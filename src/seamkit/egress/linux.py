"""The system calls behind the seal. Made directly, so that no `ip` or `unshare` need be installed."""

import ctypes
import errno
import fcntl
import os
import signal
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

NEW_MOUNTS, NEW_USERS, NEW_NETWORK = 0x0002_0000, 0x1000_0000, 0x4000_0000
_OWN_FOLDERS = 0x200
_MNT_DETACH = 2
_MS_BIND, _MS_REC, _MS_SLAVE, _MS_STRICTATIME = 0x1000, 0x4000, 0x8_0000, 0x100_0000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_SET_PDEATHSIG, _PR_CAP_AMBIENT, _RAISE = 1, 47, 2
# To listen on low ports, to set up a network and watch it, and to enter and change mounts.
_CAPABILITIES_TO_SEAL = (10, 12, 13, 18, 21)
_CAPABILITY_VERSION_3 = 0x2008_0522
_RTM_NEWROUTE, _REQUEST_ACK_CREATE = 24, 0x405
_TABLE_LOCAL, _PROTO_BOOT, _SCOPE_HOST, _TYPE_LOCAL = 255, 3, 254, 2
_RTA_OIF, _RTA_PREFSRC = 4, 7


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc(), name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def unshare(kinds: int) -> None:
    """Move this process into new namespaces."""
    _call("unshare", kinds)


def join(handles: Sequence[int]) -> None:
    """Move this thread, and all that it starts, into these namespaces for good. Close the handles."""
    folder = os.getcwd()  # noqa: PTH109 - a worker's start would wait for pathlib
    try:
        unshare(_OWN_FOLDERS)  # threads that share a current folder cannot differ in their mounts
        for handle in handles:
            _call("setns", handle, 0)
    finally:
        for handle in handles:
            os.close(handle)
    os.chdir(folder)
    # Joining a user namespace grants every capability in it, which would change what tests may read.
    if os.geteuid() != 0:
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())


def join_users(handle: int) -> None:
    """Join a user namespace, which only a process with one thread can do. Close the handle."""
    _call("setns", handle, NEW_USERS)
    os.close(handle)


def keep_power_to_seal() -> None:
    """In a new user namespace: let the next program keep the capabilities that making a seal takes."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    sets[2] = sum(1 << capability for capability in _CAPABILITIES_TO_SEAL)  # the inheritable ones
    _call("capset", header, sets)
    for capability in _CAPABILITIES_TO_SEAL:
        _call("prctl", _PR_CAP_AMBIENT, *map(ctypes.c_ulong, (_RAISE, capability, 0, 0)))


def keep_mounts_private() -> None:
    """Let no mount that is made here show on the machine."""
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None)


def cover(target: os.PathLike[str] | str, source: os.PathLike[str] | str) -> None:
    """Show `source`, and what is mounted below it, in the place of `target`."""
    _call("mount", os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_MS_BIND | _MS_REC), None)


def mount_memory(target: str) -> None:
    """Mount an empty tmpfs on a folder, set to note the time of every access."""
    _call("mount", b"seamkit", os.fsencode(target), b"tmpfs", ctypes.c_ulong(_MS_STRICTATIME), b"mode=755")


def unmount(target: str) -> None:
    """Take a mount away. What `cover` has shown of it elsewhere stays."""
    _call("umount2", os.fsencode(target), _MNT_DETACH)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _call("prctl", _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def route_everything_to_loopback() -> None:
    """Bring loopback up and route every address to it. With no route, an attempt would fail unseen."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    device = struct.pack("HHi", 8, _RTA_OIF, socket.if_nametoindex("lo"))
    source = struct.pack("HH4s", 8, _RTA_PREFSRC, socket.inet_aton("127.0.0.1"))
    _add_default_route(socket.AF_INET, device + source)
    with suppress(OSError):  # IPv6 may be switched off, and then nothing can be sent over it
        _add_default_route(socket.AF_INET6, device)


def _add_default_route(family: int, attributes: bytes) -> None:
    route = struct.pack("8BI", family, 0, 0, 0, _TABLE_LOCAL, _PROTO_BOOT, _SCOPE_HOST, _TYPE_LOCAL, 0)
    header = struct.pack("IHHII", 16 + len(route + attributes), _RTM_NEWROUTE, _REQUEST_ACK_CREATE, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + route + attributes)
        number = -struct.unpack_from("i", kernel.recv(4096), 16)[0]
    if number not in (0, errno.EEXIST):
        raise OSError(number, f"adding a route: {os.strerror(number)}")
