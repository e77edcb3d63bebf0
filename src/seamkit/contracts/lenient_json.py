"""JSON as WireMock reads it: with comments, single quotes and repeated keys, and with line numbers."""

import json
import re
from typing import Any

from seamkit.config.limits import MAX_DEPTH, Unreadable, too_deep
from seamkit.config.yaml_reader import Trail

_TOKEN = re.compile(
    r"""(?:[ \t\r\n]+|//[^\r\n]*|/\*.*?\*/)*+
        ( "(?:[^"\\\n]++|\\.)*+" | '(?:[^'\\\n]++|\\.)*+' | [\w.+-]+ | /\*.* | . | \Z )""",
    re.VERBOSE | re.DOTALL,
)
_BARE = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_QUOTING = re.compile(r"""\\.|\"""")
_REQUOTED = {"\\'": "'", '"': '\\"'}
_DEEPEST_LINE = 8


class Parser:
    """Parses one text. Afterwards, `lines` has the line of each value near the top.

    A broken item of the list under the top-level key `recover_in` becomes its `Unreadable`.
    """

    def __init__(
        self, text: str, recover_in: str | None = None, lines: dict[Trail, int] | None = None
    ) -> None:
        self.lines = {} if lines is None else lines
        self._text = text
        self._recover_in = (recover_in,)
        self._token = ""
        self._start = self._end = 0
        self._line = 1

    def parse(self) -> Any:
        """The first value of the text. Raises `Unreadable`."""
        # Like WireMock, this does not look at what follows the first value.
        self._advance()
        return self._value(())

    def _advance(self) -> str:
        match = _TOKEN.match(self._text, self._end)
        assert match is not None
        self._line += self._text.count("\n", self._start, match.start(1))
        self._start, self._end = match.span(1)
        self._token = match[1]
        return self._token

    def _expected(self, what: str) -> Unreadable:
        found = repr(self._token[:30]) if self._token else "the end of the text"
        return Unreadable(f"expected {what}, found {found}", self._line)

    def _value(self, trail: Trail) -> Any:
        if len(trail) > MAX_DEPTH:
            raise too_deep(self._line)
        if len(trail) <= _DEEPEST_LINE:
            self.lines[trail] = self._line
        if self._token == "{":
            return self._object(trail)
        if self._token == "[":
            return self._array(trail)
        if not _BARE.fullmatch(self._token):
            return self._string("a value")
        try:
            return json.loads(self._token)
        except ValueError:
            raise self._expected("a shorter number") from None

    def _string(self, what: str) -> str:
        if len(self._token) < 2 or self._token[0] not in "\"'":
            raise self._expected(what)
        inner = _QUOTING.sub(lambda match: _REQUOTED.get(match[0], match[0]), self._token[1:-1])
        try:
            return str(json.loads(f'"{inner}"'))
        except json.JSONDecodeError as problem:
            raise Unreadable(f"{problem.msg.removesuffix(' at')} in a string", self._line) from None

    def _object(self, trail: Trail) -> dict[str, Any]:
        members: dict[str, Any] = {}
        more = self._advance() != "}"
        while more:
            key = self._string("a quoted name")
            if self._advance() != ":":
                raise self._expected("':'")
            self._advance()
            members[key] = self._value((*trail, key))
            more = self._more("}")
        return members

    def _array(self, trail: Trail) -> list[Any]:
        items: list[Any] = []
        more = self._advance() != "]"
        while more:
            index, start = len(items), (self._token, self._start, self._end, self._line)
            try:
                items.append(self._value((*trail, index)))
                more = self._more("]")
            except Unreadable as problem:
                if trail != self._recover_in:
                    raise
                self._token, self._start, self._end, self._line = start
                items[index:] = [problem]
                more = self._skip_item()
                if not more:
                    # Nothing after the last item matters: close the enclosing object.
                    self._text, self._start, self._end = "}", 0, 0
        return items

    def _more(self, closer: str) -> bool:
        if self._advance() == closer:
            return False
        if self._token != ",":
            raise self._expected(f"',' or '{closer}'")
        self._advance()
        return True

    def _skip_item(self) -> bool:
        """Move to the start of the next item, if there is one."""
        depth = 0
        while self._token:
            if self._token in ("{", "["):
                depth += 1
            elif self._token in ("}", "]"):
                depth -= 1
            self._advance()
            if depth <= 0:
                return (self._advance() if self._token == "," else self._token) == "{"
        return False


def loads(written: object) -> Any:
    """The value of a text. A mapping may also hold the value itself. Raises `Unreadable`."""
    return Parser(written).parse() if isinstance(written, str) else written
