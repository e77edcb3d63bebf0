"""SurrealDB's wire protocol: the calls in a connection, for faults, and values in its dialect of CBOR.

seamkit sends CBOR (RFC 8949) and not JSON, because the server turns a JSON string that looks like a record
id, a date or a UUID into one.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import cbor2
import h11

from seamkit.network.dialect import WHOLE, Frames, Unreadable, words
from seamkit.network.http import HttpDialect

_DRIVER_HOUSEKEEPING = ("signin", "signup", "authenticate", "use", "version", "ping")
_TEXT, _BINARY = 1, 2
# By the short length in a WebSocket frame's second byte, how many more bytes hold the real one.
_LONG_LENGTHS = {126: 2, 127: 8}


class SurrealDialect(HttpDialect):
    """A request is an RPC call, over HTTP or a WebSocket, named by its method and its query or table."""

    kept = WHOLE
    _websocket: Frames | None = None

    def requests(self, data: bytes) -> list[str]:
        """The name of each call in `data`. After an upgrade, each WebSocket message is a call."""
        if self._websocket is None:
            return super().requests(data)
        frames = (frame for frame in self._websocket.feed(data) if frame[0] & 15 in (_TEXT, _BINARY))
        return list(filter(None, (_call_name(_unmasked(frame)) for frame in frames)))

    def name(self, head: h11.Request, body: bytes) -> str:
        """The name of an HTTP request, or "" for an upgrade or a login."""
        if dict(head.headers).get(b"upgrade", b"").lower() == b"websocket":
            self._websocket = Frames(10, _frame_size, WHOLE)  # no call is shorter; a ping waits for more
            return ""
        if head.target.endswith((b"/signin", b"/signup")):
            return ""
        if head.target.endswith(b"/rpc"):
            return _call_name(body)
        return words(body) if head.target.endswith(b"/sql") else super().name(head, body)


def _frame_size(header: bytes) -> int:
    extra = _LONG_LENGTHS.get(header[1] & 127, 0)
    return 6 + extra + (int.from_bytes(header[2 : 2 + extra]) if extra else header[1] & 127)


def _unmasked(frame: bytes) -> bytes:
    offset = 2 + _LONG_LENGTHS.get(frame[1] & 127, 0)
    payload = frame[offset + 4 :]
    mask = (frame[offset : offset + 4] * (len(payload) // 4 + 1))[: len(payload)]
    return (int.from_bytes(payload) ^ int.from_bytes(mask)).to_bytes(len(payload))


def _call_name(message: bytes) -> str:
    try:
        call = json.loads(message) if message.startswith(b"{") else decode_cbor(message)
        method, subject = call["method"], (call.get("params") or [""])[0]
    except Exception:
        return Unreadable("a call")
    if method in _DRIVER_HOUSEKEEPING:
        return ""
    return words(str(subject) if method == "query" else f"{method} {subject}")


_NONE, _TABLE, _RECORD_ID, _DECIMAL, _DATETIME, _DURATION, _SET = 6, 7, 8, 10, 12, 14, 56
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class RecordId(NamedTuple):
    """The id of a record."""

    table: str
    key: Any


@dataclass(frozen=True)
class Tagged:
    """A value with no Python counterpart, such as a geometry or a range. It can be sent back as it is."""

    tag: int
    value: Any


def encode_cbor(value: object) -> bytes:
    """Encode a request. Raises `TypeError` or `ValueError` for a value that SurrealDB cannot hold."""
    return cbor2.dumps(_to_wire(value))


def decode_cbor(data: bytes) -> Any:
    """Decode a reply into Python values."""
    return _from_wire(cbor2.loads(data))


def _to_wire(value: object) -> object:
    match value:
        case None:
            return cbor2.CBORTag(_NONE, None)
        case int() if not -(2**63) <= value < 2**63:  # The server would wrap it round.
            raise ValueError(f"{value} is too large for SurrealDB's 64-bit integers: pass a Decimal")
        case int() | float() | bytes() | str() | UUID():
            return value
        case list() | tuple() if not isinstance(value, RecordId):
            return [_to_wire(item) for item in value]
        case Mapping():
            if not all(isinstance(key, str) for key in value):
                raise TypeError(f"the keys of a SurrealDB object must be strings: {list(value)!r}")
            return {key: _to_wire(item) for key, item in value.items()}
    tagged = _tagged(value)
    return cbor2.CBORTag(tagged.tag, _to_wire(tagged.value))


def _tagged(value: object) -> Tagged:
    match value:
        case Tagged():
            return value
        case RecordId():
            return Tagged(_RECORD_ID, list(value))
        case Decimal():
            return Tagged(_DECIMAL, f"{value:f}")
        case set() | frozenset():
            return Tagged(_SET, list(value))
        case datetime():
            if value.utcoffset() is None:
                raise ValueError(f"{value!r} has no time zone, which SurrealDB needs")
            return Tagged(_DATETIME, _seconds_and_nanoseconds(value - _EPOCH))
        case timedelta():
            if value < timedelta():
                raise ValueError(f"SurrealDB has no negative durations: {value!r}")
            return Tagged(_DURATION, _seconds_and_nanoseconds(value))
    raise TypeError(f"a {type(value).__name__} cannot be sent to SurrealDB")


def _seconds_and_nanoseconds(span: timedelta) -> list[int]:
    return [span // timedelta(seconds=1), span.microseconds * 1000]


def _span(seconds: int = 0, nanoseconds: int = 0) -> timedelta:
    return timedelta(seconds=seconds, microseconds=nanoseconds // 1000)


_FROM_TAG: dict[int, Callable[[Any], object]] = {
    _NONE: lambda _: None,
    _TABLE: str,
    _RECORD_ID: lambda parts: RecordId(*parts),
    _DECIMAL: Decimal,
    _DATETIME: lambda parts: _EPOCH + _span(*parts),
    _DURATION: lambda parts: _span(*parts),
    _SET: list,  # Its members may be objects, which a Python set cannot hold.
}


def _from_wire(value: Any) -> Any:
    match value:
        case cbor2.CBORTag():
            content = _from_wire(value.value)
            try:
                return _FROM_TAG[value.tag](content)
            except (KeyError, OverflowError):  # SurrealDB's dates and durations reach further than Python's.
                return Tagged(value.tag, content)
        case list() | tuple():
            return [_from_wire(item) for item in value]
        case Mapping():
            return {key: _from_wire(item) for key, item in value.items()}
    return value
