"""Splits a SQL file into statements as the mysql client would, keeping the line that each starts on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from seamkit.sql.steps import ScriptError, blanked

STRING = r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?"""
# Tools write their own comments without the space that MySQL asks for.
_COMMENT = r"(?:\#|--(?=\s|\Z)|^[ \t]*--)[^\n]*|/\*(?![!+]).*?\*/"
_BLANKS = re.compile(rf"(?ms)(?:{_COMMENT}|--[^\n]*|\s)*+")
_UNCLOSED = r"(?P<unclosed>/\*(?![!+]))"
_DELIMITER = re.compile(r"(?i)delimiter[ \t]+(\S+)[^\n]*")
_NOT_CODE = re.compile(rf"(?ms)({STRING}|`[^`]*`)|{_COMMENT}|/\*!\d*|\*/")
#: What may stand between two words. mysqldump puts a definition's parts into comments that the server runs.
_GAP = rf"(?:\s|{_COMMENT}|/\*!\d*|\*/)*+"
_ACCOUNT_PART = r"""(?:'(?:[^'\\]|\\.|'')*+'|"(?:[^"\\]|\\.|"")*+"|`(?:[^`]|``)*+`|[\w$.%:-]++)"""
_DEFINER = re.compile(
    rf"(?ims)(?P<verb>{_GAP}(?:create|alter){_GAP}(?:or{_GAP}replace{_GAP})?(?:algorithm{_GAP}={_GAP}\w+{_GAP})?)"
    rf"(?P<clause>definer{_GAP}={_GAP}{_ACCOUNT_PART}(?:{_GAP}(?:\(\s*\)|@{_GAP}{_ACCOUNT_PART}?))?)"
    rf"(?={_GAP}(?:sql|view|trigger|procedure|function|event)\b)"
)
_HAS_BODY = re.compile(rf"(?ims)(?:create|alter)?{_GAP}(?:trigger|procedure|function|event)\b")
_BLOCK_EDGE = (
    r"(?<![\w.@])(?:(?P<opens>begin|case)|end\s+(?:if|loop|while|repeat)|(?P<closes>end(?:\s+case)?))\b"
)


@dataclass(frozen=True)
class Statement:
    """One statement, without its delimiter."""

    line: int
    text: str

    @cached_property
    def code(self) -> str:
        """Without comments, but with what stands inside the `/*! */` kind, which the server runs."""
        return _NOT_CODE.sub(lambda found: found[1] or " ", self.text).strip()


def split(script: str, name: str) -> Iterator[Statement]:
    """The statements. A routine's body holds together under `DELIMITER`, or between BEGIN and END."""
    position, line, counted, delimiter = 0, 1, 0, ";"
    while (blanks := _BLANKS.match(script, position)) and (start := blanks.end()) < len(script):
        if change := _DELIMITER.match(script, start):
            position, delimiter = change.end(), change[1]
            continue
        line, counted = line + script.count("\n", counted, start), start
        end, position = _end_of_statement(script, start, delimiter, name)
        if text := script[start:end].strip("; \t\r\n"):
            yield Statement(line, text)


def without_definer(statement: str) -> str:
    """The statement without its DEFINER clause, or without those of the statements that it prepares."""

    def removed(found: re.Match[str]) -> str:
        return f"{found['verb']} {blanked(found['clause'])}"

    if found := _DEFINER.match(statement):
        return removed(found) + statement[found.end() :]
    return _DEFINER.sub(removed, statement) if re.match(r"(?i)prepare\b|set\s*@", statement) else statement


def _end_of_statement(script: str, start: int, delimiter: str, name: str) -> tuple[int, int]:
    depth = 0
    definer = _DEFINER.match(script, start)
    has_blocks = delimiter == ";" and bool(_HAS_BODY.match(script, definer.end() if definer else start))
    for token in _scanner(delimiter, has_blocks).finditer(script, start):
        if token.lastgroup == "delimiter" and depth <= 0:
            return token.span()
        if token.lastgroup == "unclosed":
            line = script.count("\n", 0, token.start()) + 1
            raise ScriptError(f"{name}:{line}", "unterminated /* comment")
        if token.lastgroup == "opens":
            depth += 1
        elif token.lastgroup == "closes":
            depth -= 1
    return len(script), len(script)


@cache
def _scanner(delimiter: str, has_blocks: bool) -> re.Pattern[str]:
    blocks = f"|{_BLOCK_EDGE}" if has_blocks else ""
    skipped = rf"{STRING}|`[^`]*`|{_COMMENT}"
    return re.compile(rf"(?ims)(?P<delimiter>{re.escape(delimiter)})|{skipped}|{_UNCLOSED}{blocks}")
