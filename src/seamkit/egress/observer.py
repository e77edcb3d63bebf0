"""Sees the connections that Landlock refuses, which would otherwise leave no trace.

A seccomp filter pauses each `connect` of the tests and their children until a helper process lets it go on.
That decides nothing: Landlock does the blocking. An attempt at a closed port is added to the log of the
nearest process above it that keeps one, which is pytest, an xdist worker or `seamkit run`.

The helper is a process of its own because a C client may hold Python's lock while it connects, and because
children may outlive the run. Ubuntu lets only an ancestor read a process's memory, so the helper reads the
address only for the process that started it, and leaves that process's descendants to one of its threads.
This file is also the helper's program, so it uses the standard library alone.
"""

import _socket
import ctypes
import fcntl
import json
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

# By machine: its number in seccomp's data, and the system calls `connect` and `seccomp`.
_MACHINES = {"x86_64": (0xC000003E, 42, 317), "aarch64": (0xC00000B7, 203, 277)}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_FILTER = 1
# A listener, no slow defence against speculation, and no signal that ends a call once the helper has it.
_FILTER_FLAGS = 8 | 4 | 32
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
# The call's id, the thread, and the first two arguments: the descriptor and where the address is.
_NOTIFICATION = struct.Struct("QI20xQQ32x")


def log_file(folder: Path, pid: int) -> Path:
    """The log of a process, which asks for one by making the file. A line is JSON: program, host and port."""
    return folder / f"blocked-{pid}"


def start(ports: Collection[int]) -> Path | None:
    """Observe this thread and all that it starts, for good. Return the logs' folder, or None if refused."""
    if os.uname().machine not in _MACHINES:
        return None
    folder = Path(tempfile.mkdtemp(prefix="seamkit-blocked-"))
    libc = ctypes.CDLL(None)
    ours, theirs = _socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.settimeout(None)
    helper = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, str(folder), str(os.getpid()), *map(str, ports)],
        cwd="/",
        stdin=theirs.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    theirs.close()
    libc.prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (helper.pid, 0, 0, 0)))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener = _add_filter(libc)
    if listener < 0:
        ours.close()
        helper.wait()
        return None
    socket.send_fds(ours, [b" "], [listener])  # type: ignore[arg-type]
    os.close(listener)
    helper.returncode = 0  # It outlives this process on purpose, which Popen would warn of.
    channel = ours.detach()
    # A forked child that outlived this process would keep the helper waiting for an answer.
    os.register_at_fork(after_in_child=_closing_once(channel))
    arguments = (channel, folder, ports)
    threading.Thread(
        target=_note_for_descendants, args=arguments, name="seamkit-observer", daemon=True
    ).start()
    return folder


def _closing_once(descriptor: int) -> Callable[[], None]:
    still_open = [descriptor]

    def close() -> None:
        with suppress(OSError, IndexError):
            os.close(still_open.pop())

    return close


def _add_filter(libc: ctypes.CDLL) -> int:
    """Install the seccomp filter that pauses each `connect`. Return its descriptor, or -1."""
    machine, connect, seccomp = _MACHINES[os.uname().machine]
    steps = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 3, machine),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, connect),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return int(libc.syscall(seccomp, _SET_FILTER, _FILTER_FLAGS, program))


def _note_for_descendants(channel: int, folder: Path, ports: Collection[int]) -> None:
    read, write = os.read, os.write  # A test may replace them.
    while notification := read(channel, _NOTIFICATION.size):
        _note(notification, folder, os.getpid(), ports)
        write(channel, notification)


def _note(notification: bytes, folder: Path, owner: int, ports: Collection[int]) -> None:
    """Log the attempt, if it is a TCP connection to one of `ports`."""
    _, thread, descriptor, pointer = _NOTIFICATION.unpack(notification)
    # The caller may have gone, or a test may have replaced a function. The call must go on all the same.
    with suppress(Exception):
        address = _read(f"/proc/{thread}/mem", 24, pointer)
        family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4], "big")
        if family not in (socket.AF_INET, socket.AF_INET6) or port not in ports:
            return
        protocol = os.getxattr(f"/proc/{thread}/fd/{descriptor & 0xFFFFFFFF}", "system.sockprotoname")
        if protocol.startswith(b"TCP"):
            host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:])
            program = _read(f"/proc/{thread}/comm", 64).decode(errors="replace").strip()
            _add_to_nearest_log(folder, owner, thread, [program, host, port])


def _add_to_nearest_log(folder: Path, owner: int, thread: int, entry: list[Any]) -> None:
    pid = _status(thread, "Tgid")
    while pid > 1 and not log_file(folder, pid).exists():
        pid = _status(pid, "PPid")
    if not log_file(folder, pid).exists():  # A daemon has left its ancestors.
        pid = owner
    with log_file(folder, pid).open("ab", 0) as log:
        log.write(json.dumps(entry).encode() + b"\n")


def _status(pid: int, field: str) -> int:
    return int(_read(f"/proc/{pid}/status", 4096).partition(f"\n{field}:".encode())[2].split()[0])


def _read(path: str, size: int, offset: int = 0) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _serve(folder: Path, owner: int, ports: set[int]) -> None:
    """The helper's main function. It ends with the last process that it observes."""
    channel = socket.socket(fileno=0)
    channel.setblocking(True)
    if not (descriptors := socket.recv_fds(channel, 1, 1)[1]):
        return
    listener = descriptors[0]
    channel.setblocking(False)
    events = select.poll()
    events.register(listener, select.POLLIN)
    events.register(channel, select.POLLIN)
    with_the_owner: set[bytes] = set()

    def let_go(notification: bytes) -> None:
        with_the_owner.discard(notification)
        with suppress(OSError):  # The caller was killed meanwhile.
            fcntl.ioctl(listener, _SEND, notification[:8] + struct.pack("qiI", 0, 0, _GO_ON))

    def take_call() -> None:
        notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        if os.access(f"/proc/{owner}/task/{_NOTIFICATION.unpack(notification)[1]}", os.F_OK):
            _note(notification, folder, owner, ports)
        else:
            with suppress(OSError):  # The owner has gone, or is far behind.
                channel.send(notification)
                with_the_owner.add(notification)
                return
        let_go(notification)

    def take_answer() -> None:
        with suppress(ConnectionError):
            if notification := channel.recv(_NOTIFICATION.size):
                let_go(notification)
                return
        events.unregister(channel)
        for notification in list(with_the_owner):
            let_go(notification)

    while True:
        for descriptor, event in events.poll():
            if descriptor != listener:
                take_answer()
            elif event & select.POLLIN:
                with suppress(OSError):  # A signal has ended the call meanwhile.
                    take_call()
            elif event & select.POLLHUP:
                return


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), set(map(int, sys.argv[3:])))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
