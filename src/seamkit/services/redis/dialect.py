"""Finds the commands in a connection to Redis, for faults and races, and asks which of them wait."""

import re

from redis import ResponseError

from seamkit.core.credentials import is_secret_name
from seamkit.core.redaction import MASK
from seamkit.network.dialect import Dialect, LockWaits, words
from seamkit.services.redis.admin import Admin

# What clients send by themselves on a new connection, and a pool's ping.
_HOUSEKEEPING = re.compile(
    rb"(?is)(HELLO|AUTH|SELECT|READONLY|QUIT|CLIENT(?! (KILL|PAUSE|UNPAUSE|UNBLOCK)))( .*)?|PING"
)
_BLOCKED = re.compile(rb"(?m)^id=(\d+) .*? flags=\w*b\w* .*?\bdb=(\d+) ")
#: Settings whose values are passwords, and the word of MIGRATE that comes before a user and a password.
_PASSWORD_SETTINGS, _LOGIN = ("masterauth", "primaryauth", "requirepass"), "auth2"
_LONGEST_NAME = 200
_SHOWN_ARGUMENTS = 8
_SHOWN_BYTES = 60


class RedisDialect(Dialect):
    """A request is a command. A sweep shows its first arguments, and a recording all of them."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._command: list[bytes | bytearray] = []
        #: How many words of the present command are still to come.
        self._missing = 0

    def requests(self, data: bytes) -> list[str]:
        """Raises on anything but arrays of strings, which is what every client library sends."""
        buffer, names, at = self._buffer, [], 0
        buffer += data
        while at < len(buffer):
            if buffer[at] != ord("$" if self._missing else "*"):
                raise ValueError("these bytes are not RESP")
            if (line_end := buffer.find(b"\r\n", at)) < 0:
                break
            number, start = int(buffer[at + 1 : line_end]), line_end + 2
            if not self._missing:
                self._command, self._missing, at = [], number, start
                continue
            if len(buffer) < start + number + 2:
                break
            self._command.append(buffer[start : start + number])
            self._missing, at = self._missing - 1, start + number + 2
            if not self._missing:
                command = _without_secrets(self._command)
                shown = b" ".join(word[:_SHOWN_BYTES] for word in command[:_SHOWN_ARGUMENTS])
                if not _HOUSEKEEPING.fullmatch(shown):
                    names.append(words(shown, b" ".join(command)))
                self._command = []
        del buffer[:at]
        return names


def _without_secrets(command: list[bytes | bytearray]) -> list[bytes | bytearray]:
    """Mask each word that follows a credential's name, and the passwords of ACL SETUSER."""
    names = [word[-_LONGEST_NAME:].decode("latin-1").lower() for word in command]
    is_acl = names[:2] == ["acl", "setuser"]

    def is_secret(at: int) -> bool:
        before = names[at - 1] if at > 1 else ""
        if is_acl:
            return command[at].startswith((b">", b"<", b"#", b"!"))
        return before in _PASSWORD_SETTINGS or is_secret_name(before) or (at > 2 and names[at - 2] == _LOGIN)

    return [MASK.encode() if is_secret(at) else word for at, word in enumerate(command)]


def lock_waits(admin: Admin, db: int | None) -> LockWaits | None:
    """Ask the server which clients of `db`, or of any database, are in a blocking command."""
    try:
        clients = _BLOCKED.findall(admin.call("CLIENT", "LIST"))
    except ResponseError:
        return None
    return LockWaits({int(client): () for client, its_db in clients if db in (None, int(its_db))})
