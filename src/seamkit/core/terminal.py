"""Prints progress, and makes others' text safe to print: no terminal nor GitHub Actions will obey it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from seamkit.core.clock import monotonic

# GitHub obeys a line that begins with `::`, also after spaces, and `##[` anywhere in a line.
_COMMAND = re.compile(r"(?m)^[^\S\n]*:(?=:)|##(?=\[)")
# Whatever else could begin a line, move the cursor or change a colour.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


@contextmanager
def showing_progress(terminal: int, what: str) -> Iterator[None]:
    """Write to the descriptor `terminal` that a slow step has begun, and then how long it took."""

    def say(text: str) -> None:
        with suppress(OSError):
            os.write(terminal, f"seamkit: {what} {text}\n".encode())

    began, ending = monotonic(), "failed after"
    say("...")
    try:
        yield
        ending = "took"
    finally:
        say(f"{ending} {monotonic() - began:.1f} s")


def defuse(text: str) -> str:
    """Several lines, with their control characters spelled out."""
    return without_commands(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n")))


def printable(text: str) -> str:
    """One line, with its control characters spelled out."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return without_commands(text)


def without_commands(text: str) -> str:
    """The text, with a backslash in whatever would be a workflow command."""
    return _COMMAND.sub(r"\g<0>\\", text)


def json_without_commands(text: str) -> str:
    """The same JSON value, spelled so that it holds no workflow command."""
    return text.replace("##[", "#\\u0023[")


_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotation(level: str, path: Path, line: int, title: str, message: str) -> str:
    """The workflow command that GitHub Actions shows beside a line. `level` is error, warning or notice."""
    # GitHub wants the path from the root of the checkout.
    file = Path(os.path.relpath(path, os.environ.get("GITHUB_WORKSPACE") or ".")).as_posix()
    properties = f"file={file.translate(_IN_PROPERTY)},line={line},title={title.translate(_IN_PROPERTY)}"
    return f"::{level} {properties}::{message.translate(_IN_MESSAGE)}"
