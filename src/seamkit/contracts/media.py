"""Compares media types, and decodes text and JSON bodies."""

import json
from collections.abc import Iterable, Mapping, Sequence
from email.message import Message
from typing import Any, NoReturn

from seamkit.config.limits import Unreadable, require_shallow, too_deep

Headers = Mapping[str, str | Sequence[str]]


def header_lists(headers: Headers) -> dict[str, list[str]]:
    """The values of each header, by its lower-case name."""
    lists: dict[str, list[str]] = {}
    for name, value in headers.items():
        lists.setdefault(name.lower(), []).extend([value] if isinstance(value, str) else value)
    return {name: values for name, values in lists.items() if values}


def essence(media_type: str) -> str:
    """The media type in lower case, without its parameters."""
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    """Whether the media type is JSON, or ends in `+json`."""
    return essence(media_type).endswith(("/json", "+json"))


def is_xml(media_type: str) -> bool:
    """Whether the media type is XML, or ends in `+xml`."""
    return essence(media_type).endswith(("/xml", "+xml"))


def documented_as(actual: str, documented: Iterable[str]) -> str | None:
    """The most specific documented media type that covers `actual`."""
    main, _, sub = essence(actual).partition("/")
    names = sorted(documented, key=lambda name: _without_spaces(name) != _without_spaces(actual))
    covers = (f"{main}/{sub}", f"{main}/*+{sub.rpartition('+')[2]}", f"{main}/*", "*/*")
    return next((name for cover in covers for name in names if essence(name) == cover), None)


def likeliest(documented: Iterable[str]) -> str:
    """The documented media type to assume when a body's own is missing or wrong. JSON comes first."""
    return min(documented, key=lambda name: (not is_json(name), "*" not in name))


def decode(body: bytes, media_type: str) -> str:
    """The text of a body, in its charset. Raises `Unreadable`."""
    header = Message()
    header["content-type"] = media_type
    charset = header.get_content_charset("utf-8")
    try:
        return body.decode("utf-8-sig" if charset == "utf-8" else charset)
    except (UnicodeDecodeError, LookupError):
        raise Unreadable(f"its bytes are not {charset} text") from None


def parse_json(text: str) -> Any:
    """Strict JSON, within the limits. Raises `Unreadable`."""
    try:
        value = json.loads(text, parse_constant=_refuse)
    except RecursionError:
        raise too_deep() from None
    except ValueError as problem:
        raise Unreadable(str(problem)) from None
    require_shallow(value)
    return value


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


def _without_spaces(media_type: str) -> str:
    return media_type.replace(" ", "").lower()
