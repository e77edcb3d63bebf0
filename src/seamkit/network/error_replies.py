"""Copies the errors out of a bridged server's replies, since its log cannot be read.

In a seal, every connection to such a server passes the supervisor's relay. A lease makes `ErrorReplies`, and
the supervisor then has an `ErrorFinder` look at each connection. That writes each error into a file which
both processes have open, before the client gets it. Nothing can be read inside TLS.
"""

import os
import re
from contextlib import suppress
from typing import IO, NamedTuple

from seamkit.network import ipc

_LONGEST_ERROR = 1 << 16
_LONGEST_START = 16
#: A client says who it is within so many bytes.
_GREETING = 4096


class ErrorForm(NamedTuple):
    """How to find a lease's errors. Each is a pattern for bytes, in which a dot matches any byte."""

    #: Matches from the first byte that a client sends, if it is one of the lease's and not seamkit's own.
    client: str
    #: The first bytes of an error, which no text holds.
    start: str
    #: What follows those, to the error's end. Its first group is kept.
    rest: str


class ErrorReplies:
    """The errors that the server at `url` has sent to this worker. There are none without a URL or a seal."""

    def __init__(self, url: str | None, form: ErrorForm) -> None:
        self._request = ipc.SealRequest("error_replies", url, form) if url and ipc.is_inside() else None

    def clear(self) -> None:
        """Forget the errors so far."""
        if self._request:
            os.ftruncate(self._request.descriptors[0], 0)

    def read(self) -> list[str]:
        """The errors since `clear`, oldest first."""
        if not self._request:
            return []
        [file] = self._request.descriptors
        lines = os.pread(file, os.fstat(file).st_size, 0).decode().split()
        return [bytes.fromhex(line).decode(errors="replace") for line in lines]

    def close(self) -> None:
        """Stop noting errors."""
        if self._request:
            self._request.close()
            os.close(self._request.descriptors[0])
        self._request = None


class ErrorFinder:
    """Looks at one connection's bytes, and appends each error to `file` as a line of hex digits."""

    def __init__(self, form: ErrorForm, file: IO[bytes]) -> None:
        self._client, self._start, self._rest = (re.compile(part.encode(), re.DOTALL) for part in form)
        self._file = file
        self._greeting = b""
        #: The end of the replies so far, where an error may have begun.
        self._unread = b""

    def see_request(self, data: bytes) -> None:
        """Take the next bytes from the client."""
        self._greeting += data[: _GREETING - len(self._greeting)]

    def see_reply(self, data: bytes) -> None:
        """Take the next bytes from the server."""
        replies, position = self._unread + data, 0
        while start := self._start.search(replies, position):
            position = start.end()
            if error := self._rest.match(replies, position):
                position = error.end()
                self._note(error[1])
            elif len(replies) - position < _LONGEST_ERROR:
                self._unread = replies[start.start() :]
                return
        self._unread = replies[max(position, len(replies) - _LONGEST_START) :]

    def _note(self, error: bytes) -> None:
        if self._client.match(self._greeting):
            with suppress(
                ValueError, OSError
            ):  # Neither a closed lease nor a full disk may cut the client off.
                self._file.write(error.hex().encode() + b"\n")
