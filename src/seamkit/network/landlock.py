"""Landlock, with which Linux 6.7 and later lets any user limit the TCP ports that a process may connect to.

A limit holds for the thread that sets it and for all threads and programs that it starts afterwards, and
cannot be lifted. It knows ports and not hosts, and covers neither UDP nor socket files. A refused
`connect` fails with EACCES. Nothing newer than version 4 of the kernel's interface is used.
"""

import _socket
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache, partial
from glob import glob
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from seamkit.core.tasks import in_background
from seamkit.network.sockets import listeners

ResultT = TypeVar("ResultT")

# These numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION, _FIRST_VERSION_WITH_PORTS = 1, 4
_RULE_NET_PORT, _CONNECT_TCP = 2, 2
_PR_SET_NO_NEW_PRIVS = 38
_CONNECT_PATIENCE = 30.0

#: The ports that `close_ports` has closed, in this process or in the one that started it.
closed_ports: set[int] = set()
# Jobs for the thread outside the limit. By process id, because a forked child has no such thread.
_jobs: dict[int, SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = {}


def is_available() -> bool:
    """Whether this kernel can limit TCP ports."""
    if sys.platform != "linux":
        return False
    version: int = _libc().syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_FOR_VERSION)
    return version >= _FIRST_VERSION_WITH_PORTS


def make_ruleset(allowed: Iterable[int]) -> int:
    """A descriptor for `restrict` that allows these ports and no others. The caller closes it."""
    handled = struct.pack("QQ", 0, _CONNECT_TCP)
    syscall = _libc().syscall
    ruleset = _checked(syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    rule = (ctypes.c_uint64 * 2)(_CONNECT_TCP, 0)
    try:
        for port in allowed:
            rule[1] = port
            _checked(syscall(_ADD_RULE, ruleset, _RULE_NET_PORT, rule, 0))
    except OSError:
        os.close(ruleset)
        raise
    return ruleset


def restrict(ruleset: int) -> None:
    """Limit this thread, and all that it starts, for good. Programs such as `sudo` then gain no rights."""
    _checked(_libc().prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_libc().syscall(_RESTRICT_SELF, ruleset, 0))


def close_ports(ports: Collection[int]) -> None:
    """Allow this thread every port but these. One thread stays outside the limit, for `unrestricted`."""
    if os.getpid() not in _jobs:
        _jobs[os.getpid()] = SimpleQueue()
        in_background("unrestricted", _start_jobs)
    ruleset = make_ruleset(port for port in range(1 << 16) if port not in ports)
    try:
        restrict(ruleset)
    finally:
        os.close(ruleset)
    closed_ports.update(ports)


def unrestricted(job: Callable[[], ResultT]) -> ResultT:
    """Do `job` outside the limit that this process has set with `close_ports`, if it has set one."""
    if os.getpid() not in _jobs:
        return job()
    started: Future[Future[ResultT]] = Future()
    _jobs[os.getpid()].put((job, started))
    return started.result().result()


def connect_unrestricted(descriptor: int, address: tuple[Any, ...]) -> int:
    """Connect a socket on the thread that Landlock does not limit. Return 0, or the number of the error."""
    return unrestricted(partial(_connect, descriptor, address))


def has_foreign_listener(port: int) -> bool:
    """Whether the port has a listener that the run did not start.

    Landlock lets a process look only at the open files of those that share its limit.
    """
    wanted = {f"socket:[{inode}]" for number, inode in listeners() if number == port}
    for link in glob("/proc/[0-9]*/fd/*") if wanted else ():  # noqa: PTH207 - Path.glob raises for a process that ends
        with suppress(OSError):
            wanted.discard(str(Path(link).readlink()))
    return bool(wanted)


def _start_jobs() -> None:
    while True:
        job, started = _jobs[os.getpid()].get()
        try:
            started.set_result(in_background("unrestricted", job))
        except RuntimeError as error:  # Python starts no thread while it exits.
            started.set_exception(error)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Landlock: {os.strerror(number)}")
    return result


def _connect(descriptor: int, address: tuple[Any, ...]) -> int:
    was_blocking = os.get_blocking(descriptor)
    with closing(_socket.socket(fileno=os.dup(descriptor))) as sock:
        try:
            sock.settimeout(_CONNECT_PATIENCE)
            sock.connect(address)
        except OSError as error:
            return error.errno or errno.ETIMEDOUT
        finally:
            os.set_blocking(descriptor, was_blocking)
    return 0
