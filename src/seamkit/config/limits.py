"""Reads a user's file within the stated limits on size and depth, and defines the errors for bad input."""

import json
from pathlib import Path

MAX_FILE_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 100
#: Values that the aliases of one YAML file may stand for, in all.
MAX_ALIASED_VALUES = 1_000_000
#: Subschemas that may apply to one body.
MAX_SUBSCHEMAS = 50_000


class Unreadable(Exception):
    """A file or a text that cannot be used, and the line at fault where that is known."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(f"line {line}: {reason}" if line else reason)
        self.line = line


class PastLimit(Unreadable):
    """Input that is larger or deeper than a stated limit."""


def too_deep(line: int | None = None) -> PastLimit:
    """The error for too much nesting."""
    return PastLimit(f"it is nested deeper than the limit of {MAX_DEPTH} levels", line)


def require_shallow(value: object) -> None:
    """Raise `PastLimit` for a value that is nested too deeply."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[object] = []
        for node in level:
            if isinstance(node, dict):
                children += node.values()
            elif isinstance(node, list):
                children += node
        level = children
        if not level:
            return
    raise too_deep()


def require_small(size: int) -> None:
    """Raise `PastLimit` for a file of too many bytes."""
    if size > MAX_FILE_BYTES:
        raise PastLimit(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MB")


def read_bytes(path: Path) -> bytes:
    """The file's content. Raises `Unreadable`."""
    try:
        require_small(path.stat().st_size)
        return path.read_bytes()
    except OSError as problem:
        raise Unreadable(problem.strerror or str(problem)) from None


def read_text(path: Path) -> str:
    """The file's text. Raises `Unreadable`."""
    return decode_text(read_bytes(path))


def decode_text(data: bytes) -> str:
    """A file's content as text. Raises `Unreadable`."""
    try:
        # JSON, YAML and WireMock all take UTF-8 or UTF-16, with or without a byte order mark.
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise Unreadable("it is not UTF-8; save it as UTF-8", line) from None
