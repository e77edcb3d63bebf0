"""Lets the other processes of a run ask for its servers.

The process that owns servers has a `StackListener`, and gives its children the address in `SEAMKIT_STACK`.
They ask through a `StackClient`, in the protocol of `network/ipc.py`. The address is a socket file, so it
also works from inside a seal.
"""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seamkit.core.errors import ConfigError, SeamkitError, ServiceUnavailable, describe
from seamkit.network import ipc
from seamkit.spi import Server

VARIABLE = "SEAMKIT_STACK"
# The class decides whether tests may skip, and the exit status.
_ERRORS = {"unavailable": ServiceUnavailable, "config": ConfigError, "other": SeamkitError}


@dataclass(frozen=True)
class StackClient:
    """A client of the process that owns the run's servers."""

    root: str
    run: str
    socket: str
    #: A folder for all processes of the run, where that is not the socket's.
    folder: str = ""

    @classmethod
    def inherited(cls, root: Path) -> "StackClient | None":
        """The stack that the environment names, unless a test has started pytest on another project."""
        value = os.environ.get(VARIABLE)
        stack = cls(**json.loads(value)) if value else None
        return stack if stack and stack.root == str(root) else None

    def variables(self) -> dict[str, str]:
        """The environment variables by which a child process finds this stack."""
        return {VARIABLE: json.dumps(asdict(self))}

    def ask(self, **arguments: str) -> Server | None:
        """Call `Run.answer` in the other process, and return its result or raise its error."""
        try:
            reply, _ = ipc.ask("server", arguments, to=self.socket)
        except (OSError, ValueError) as error:
            detail = (
                "it closed the connection" if isinstance(error, ConnectionResetError) else describe(error)
            )
            cause = f"the process that owns this run's servers has gone: {detail}"
            raise SeamkitError("INTEGRATION.STACK_GONE", cause) from None
        if "error" in reply:
            raise error_from(reply)
        return Server(**reply["server"]) if reply["server"] else None


class StackListener:
    """Listens at `path`, and answers each `StackClient.ask` by calling `answer`, which is `Run.answer`."""

    def __init__(
        self, path: Path, answer: Callable[..., Server | None], **others: Callable[..., object]
    ) -> None:
        """`others` answers further requests, as in `ipc.serve_requests`."""
        self.path = path
        self._answer = answer
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        try:
            self._socket.bind(str(path))
        except OSError as error:
            self._socket.close()
            raise cannot_listen(path, error) from None
        path.chmod(0o600)
        ipc.serve_requests(self._socket, {"server": self._answer_server, **others})

    def close(self) -> None:
        """Stop listening."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _answer_server(self, _: ipc.IncomingRequest, arguments: dict[str, str]) -> dict[str, object]:
        try:
            server = self._answer(**arguments)
        except SeamkitError as error:
            return error_as_json(error)
        return {"server": asdict(server) if server else None}


def error_as_json(error: SeamkitError) -> dict[str, object]:
    """An error in a form that can be sent to another process."""
    kind = next(name for name, cls in _ERRORS.items() if isinstance(error, cls))
    return {"error": kind, "fields": [error.code, error.cause, error.evidence, error.remedy]}


def error_from(sent: dict[str, Any]) -> SeamkitError:
    """The error that `error_as_json` was given."""
    return _ERRORS[sent["error"]](*sent["fields"])


def cannot_listen(path: Path, error: OSError) -> ConfigError:
    """The error for a socket file that cannot be made in the run's folder, whose path may be too long."""
    remedy = "Set SEAMKIT_STATE_DIR to a folder with a short path."
    return ConfigError("INTEGRATION.STATE_DIR_UNSAFE", f"cannot listen at {path}: {error}", remedy=remedy)
