"""The guard inside a Python child. It decides nothing: it asks the parent's `Guard` about each attempt.

sitecustomize.py loads this file under whichever Python the child is, so it uses the standard library alone,
imports by relative names, and runs on Python 3.9.
"""

from __future__ import annotations

import _socket
import errno
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn

from .intercept import LOOK_UP, DriverCall, DriverWatch, ImportWatch, intercept

#: JSON, with the parent's `socket`, the `token` that it wants, and the `drivers` to wrap.
VARIABLE = "SEAMKIT_GUARD"
#: JSON from `seamkit run`, with the lease of each Django alias that has one.
DJANGO_LEASES = "SEAMKIT_DJANGO_LEASES"
_CHILD_SITE = os.path.join(__file__.rsplit(os.sep, 2)[0], "config", "child_site")  # noqa: PTH118
_undo: list[Callable[[], None]] = []


class ParentGuard:
    """A client of the guard in the process that started this one. It serves as this process's `Checker`."""

    def __init__(self, variable: str) -> None:
        self.address = json.loads(variable)

    def ask(self, request: str, *arguments: Any, descriptors: Sequence[int] = ()) -> Any:
        """Send a request and return the answer. Raises OSError where the run has ended."""
        message = json.dumps([self.address["token"], request, arguments], default=str, skipkeys=True).encode()
        # Not `socket.socket`, which gevent and others replace.
        connection: Any = _socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(None)
            connection.connect(self.address["socket"])
            if descriptors:
                socket.send_fds(connection, [b" "], descriptors)
            connection.sendall(b" " + message)  # The parent reads the first byte for its descriptors.
            connection.shutdown(socket.SHUT_WR)
            reply = b"".join(iter(lambda: connection.recv(1 << 16), b""))
        finally:
            connection.close()
        if not reply:
            raise ConnectionResetError("the guard gave no answer")
        return json.loads(reply)

    def connect_past_landlock(self, descriptor: int, address: Any) -> int:
        """Have the parent connect the socket."""
        return int(self._ask_or(errno.EACCES, "connect", address, descriptors=[descriptor]))

    def check(self, kind: str, host: str, port: int | None) -> None:
        """Raise unless the parent allows this use of a socket."""
        __tracebackhide__ = True
        if host != self.address["socket"]:
            self._raise_if_refused(
                no_such_name if kind == LOOK_UP else connection_refused, "check", kind, host, port
            )

    def check_driver(self, call: DriverCall) -> None:
        """Raise unless the parent allows this call of a driver."""
        __tracebackhide__ = True
        self._raise_if_refused(call.error, "check_driver", *call[:4], dict(os.environ))

    def cannot_wrap(self, driver: str, path: str, why: str) -> NoReturn:
        """Have the parent fail the test, and fail the import."""
        raise RuntimeError(self._ask_or(why, "cannot_wrap", driver, path, why))

    def connecting(self, sock: socket.socket, host: str, port: int) -> None:
        """Do nothing: unlike a pytest plugin, a child never has its socket moved out of the seal."""

    def redirect(self, host: str, port: int | None, family: int) -> tuple[str, int | None] | None:
        """Where a name that seamkit serves really leads."""
        target = self._ask_or(None, "redirect", host, port, family)
        return (target[0], target[1]) if target else None

    def resolved(self, name: str, addresses: list[str]) -> None:
        """Tell the parent the addresses of a name, since its rules may mention that name."""
        self._ask_or(None, "resolved", name, addresses)

    def is_closed(self, port: int) -> bool:
        """Whether Landlock refuses every connection to the port."""
        return port in self.address["closed_ports"]

    def _ask_or(self, default: Any, request: str, *arguments: Any, descriptors: Sequence[int] = ()) -> Any:
        try:
            return self.ask(request, *arguments, descriptors=descriptors)
        except OSError:
            return default

    def _raise_if_refused(self, raises: Callable[[str], Exception], request: str, *arguments: Any) -> None:
        __tracebackhide__ = True
        # seamkit's janitor and commands work on after the run. Nothing else may, unchecked.
        ended = {"text": "seamkit blocked this, because the run that started this process has ended"}
        refusal = self._ask_or(None if "seamkit" in sys.modules else ended, request, _stack(), *arguments)
        if refusal:
            raise (AssertionError if refusal.get("fails") else raises)(refusal["text"])


def start() -> None:
    """Guard this process, and the Python children that it starts."""
    passed_on = {name: os.environ[name] for name in (VARIABLE, DJANGO_LEASES) if name in os.environ}
    parent = ParentGuard(passed_on[VARIABLE]) if VARIABLE in passed_on else None
    _undo.append(pass_on_to_children(passed_on, lambda: True))
    if parent and parent.address["checks"]:
        _undo.append(intercept(parent))
        _undo.append(DriverWatch(parent.address["drivers"], parent).close)
    # A migration step has been given the template, which it is to fill.
    if "SEAMKIT_TEMPLATE_URL" not in os.environ:
        leases = passed_on.get(DJANGO_LEASES)
        _undo.append(ImportWatch(["django.db"], lambda *_: _redirect_django_aliases(parent, leases)).close)


def stop() -> None:
    """Undo `start`, in a child that has a guard of its own, as an xdist worker has."""
    while _undo:
        _undo.pop()()


def pass_on_to_children(variables: Mapping[str, str], is_wanted: Callable[[], bool]) -> Callable[[], None]:
    """Patch `subprocess.Popen` so that a child with its own `env` is guarded. Return the undo function."""
    original = subprocess.Popen.__init__
    passed_on = dict(variables)

    @wraps(original)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        __tracebackhide__ = True
        given = options.get("env")
        env = {os.fsdecode(name): value for name, value in (os.environ if given is None else given).items()}
        folders = list(filter(None, os.fsdecode(env.get("PYTHONPATH", "")).split(os.pathsep)))
        is_complete = _CHILD_SITE in folders and VARIABLE in env
        if passed_on and not is_complete and is_wanted():
            path = os.pathsep.join(dict.fromkeys([_CHILD_SITE, *folders]))
            options["env"] = {**passed_on, **env, "PYTHONPATH": path}
        original(self, *arguments, **options)

    subprocess.Popen.__init__ = init  # type: ignore[method-assign]
    return passed_on.clear


def no_such_name(text: str) -> OSError:
    """What a look-up raises on a machine that is offline."""
    return socket.gaierror(socket.EAI_NONAME, text)


def connection_refused(text: str) -> OSError:
    """What a connection raises where no server is."""
    return ConnectionRefusedError(errno.ECONNREFUSED, text)


def _redirect_django_aliases(parent: ParentGuard | None, leases: str | None) -> None:
    aliases = import_module("..django_support.in_child", __package__)
    if leases:
        _undo.append(aliases.lead_to_leases(json.loads(leases)))
    elif parent:
        _undo.append(aliases.lead_aliases(parent.ask))


def _stack() -> list[tuple[str, str, int]]:
    """The module, file and line of each caller, the nearest first."""
    stack = []
    frame: FrameType | None = sys._getframe()
    while frame:
        stack.append((str(frame.f_globals.get("__name__")), frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return stack
