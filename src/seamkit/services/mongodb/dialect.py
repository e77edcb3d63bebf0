"""Finds the commands in a connection to MongoDB, for faults and races."""

from seamkit.network.dialect import KEPT, WHOLE, Dialect, Frames, Unreadable, words

_OP_MSG = 2013
_OPCODES = (2004, 2012, _OP_MSG)
_STRING = 2
#: The flag of an OP_MSG that asks for no reply, as a write with w=0 does.
_MORE_TO_COME = 2
# What drivers send by themselves.
_DRIVER_HOUSEKEEPING = (b"hello", b"ismaster", b"saslstart", b"saslcontinue", b"endsessions", b"killcursors")


class MongoDialect(Dialect):
    """A request is a command, with its collection."""

    def __init__(self) -> None:
        self._frames = Frames(16, lambda head: _int32(head, 0) if _int32(head, 12) in _OPCODES else 0, WHOLE)

    def requests(self, data: bytes) -> list[str]:
        """The name of each command in `data`. Raises on bytes of another protocol, such as TLS."""
        messages = self._frames.feed(data)
        self.expects_reply = any(map(_is_awaited, messages))
        return [name for message in messages if (name := _command_name(message))]


def _is_awaited(message: bytes) -> bool:
    """False also for the greeting with which a driver's monitor waits for news of the server."""
    asks_for_no_reply = _int32(message, 12) == _OP_MSG and _int32(message, 16) & _MORE_TO_COME
    return not asks_for_no_reply and (b"maxAwaitTimeMS" not in message or bool(_command_name(message)))


def _command_name(message: bytes) -> str:
    opcode = _int32(message, 12)
    if opcode == 2004:  # Only a greeting still has this old form.
        return ""
    if opcode != _OP_MSG:
        return Unreadable("a compressed command")
    offset = 20
    # Lists of documents may come before the command.
    while offset < len(message) and message[offset] == 1:
        offset += 1 + _int32(message, offset + 1)
    command, _, value = message[offset + 6 : offset + KEPT].partition(b"\0")
    if command.lower() in _DRIVER_HOUSEKEEPING:
        return ""
    return words(
        command + b" " + value[4:].partition(b"\0")[0] if message[offset + 5] == _STRING else command
    )


def _int32(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")
