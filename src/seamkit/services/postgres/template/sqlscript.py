"""Splits a SQL file into statements as psql would, and finds the roles and databases that one names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_TOKEN = re.compile(
    r"""
      (?P<space>\s+|--[^\r\n]*)
    | (?P<comment>/\*)
    | (?P<meta>\\[^\r\n]*)
    | [eE]'(?:[^'\\]++|\\.|'')*+'?
    | '[^']*+'?
    | "(?:[^"]++|"")*+"?
    | (?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?:(?P=tag)|\Z)
    | (?P<word>[^\W\d][\w$]*)
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_END_OF_COPY = re.compile(r"^\\\.\r?$|\Z", re.MULTILINE)


@dataclass(frozen=True)
class Statement:
    """One statement, or one psql command."""

    line: int
    text: str
    #: Its unquoted words in lower case, with a space between them.
    words: str = ""
    #: The rows that follow `COPY ... FROM stdin`.
    copy_data: str | None = None
    #: Where in the script a comment of this statement begins that never ends.
    open_comment: int | None = None

    @property
    def commits_inside(self) -> bool:
        """Whether it is a DO block that ends transactions by itself."""
        is_block = self.words.partition(" ")[0] == "do"
        return is_block and bool(re.search(r"(?i)\b(commit|rollback)\s*;", self.text))


class Name(NamedTuple):
    """A token as the server reads it, and its place in the statement's text."""

    value: str
    quoted: bool
    start: int
    end: int


def names(text: str) -> Iterator[Name]:
    """The tokens of a statement. The server folds only the ASCII letters of a name."""
    for token in _tokens(text, 0):
        quoted = token[0][0] == '"'
        value = token[0][1:-1].replace('""', '"') if quoted else token[0].encode().lower().decode()
        yield Name(value, quoted, token.start(), token.end())


def split(script: str) -> Iterator[Statement]:
    """The statements, each with its first line. A psql command such as `\\connect` counts as one."""
    position, line, counted = 0, 1, 0
    while (start := _skip_blanks(script, position)) < len(script):
        line += script.count("\n", counted, start)
        counted = start
        position, words, open_comment = _read_statement(script, start)
        text, data = script[start:position], None
        if re.match(r"copy\b.* from stdin\b", words):
            first_row = script.find("\n", position) + 1 or len(script)
            end = next(_END_OF_COPY.finditer(script, first_row))
            data, position = script[first_row : end.start()], end.end()
        if text != ";":
            yield Statement(line, text, words, data, open_comment)


def _tokens(script: str, position: int) -> Iterator[re.Match[str]]:
    while token := _TOKEN.match(script, position):
        position = token.end()
        if token["comment"]:
            end = _end_of_comment(script, position)
            if end is None:
                yield token  # The comment never ends, so nothing follows it.
                return
            position = end
        elif not token["space"]:
            yield token


def _end_of_comment(script: str, position: int) -> int | None:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(script, position):
        depth += 1 if edge[0] == "/*" else -1
        if depth == 0:
            return edge.end()
    return None


def _skip_blanks(script: str, position: int) -> int:
    return next((token.start() for token in _tokens(script, position)), len(script))


def _read_statement(script: str, start: int) -> tuple[int, str, int | None]:
    """The statement's end, its words, and the start of a comment that never ends."""
    words: list[str] = []
    brackets = blocks = 0
    for token in _tokens(script, start):
        text = token[0]
        if token["comment"]:
            return len(script), " ".join(words), token.start()
        if token["word"]:
            words.append(text.lower())
            # Semicolons inside a function's BEGIN ATOMIC ... END do not end the statement.
            if words[-2:] == ["begin", "atomic"] or (blocks and words[-1] == "case"):
                blocks += 1
            elif blocks and words[-1] == "end":
                blocks -= 1
        elif text in "()":
            brackets += 1 if text == "(" else -1
        elif (text == ";" and brackets <= 0 and not blocks) or (token["meta"] and token.start() == start):
            return token.end(), " ".join(words), None
    return len(script), " ".join(words), None


_CANDIDATE = re.compile(
    r"(create|drop|alter) (database|role|user(?! mapping\b)|group|tablespace|system)\b"
    r"|(comment|security label( for \w+)?) on (database|role|tablespace)\b"
    r"|(drop|reassign) owned\b|(grant|revoke)\b"
)
_KINDS = {"user": "role", "group": "role", "owned": "role"}


class Subject(NamedTuple):
    """One thing that a statement creates, drops or changes."""

    #: "database", "role", "tablespace" or "parameter". Either side of a role's grant is a "member".
    kind: str
    name: Name


def subjects(statement: Statement) -> list[Subject]:
    """The databases, roles and tablespaces that a statement changes. Most statements have none."""
    if not _CANDIDATE.match(statement.words):
        return []
    tokens = list(names(statement.text))
    keywords = ["" if token.quoted else token.value for token in tokens]
    if keywords[0] in ("grant", "revoke") and "on" not in keywords:
        if not {"to", "from"} & set(keywords):
            return []
        granted = keywords.index("for") + 1 if keywords[2:4] == ["option", "for"] else 1
        members = keywords.index("to" if "to" in keywords else "from") + 1
        return [
            Subject("member", name) for start in (granted, members) for name in _comma_list(tokens[start:])
        ]
    if keywords[1] == "system":
        return [Subject("parameter", tokens[-1] if len(tokens) < 4 else tokens[3])]
    if keywords[0] == "alter" and keywords[3:5] == ["in", "database"]:
        start = 4
    else:
        start = 1 if keywords[0] in ("create", "drop", "alter", "reassign") else keywords.index("on") + 1
    kind = keywords[start] if start < len(keywords) else ""
    if start == 1:
        kind = _KINDS.get(kind, kind)
    following = keywords[start + 1 : start + 3]
    if kind not in ("database", "role", "tablespace", "parameter") or following[:1] in (["to"], ["from"]):
        return []
    if following == ["if", "exists"]:
        start += 2
    elif following[:1] == ["by"]:
        start += 1
    return [Subject(kind, name) for name in _comma_list(tokens[start + 1 :])]


def connect_target(statement: Statement) -> str | None:
    """The database of a psql `\\connect`, as people and pg_dump write it."""
    found = re.fullmatch(
        r'\\c(?:onnect)?\s+(?:-reuse-previous=on\s+)?("(?:[^"]|"")*"|[^\s;]+)[\s;]*', statement.text
    )
    if not found:
        return None
    name = found[1][1:-1].replace('""', '"') if found[1][0] == '"' else found[1]
    inner = re.fullmatch(r"dbname='(.*)'", name)
    return re.sub(r"\\(.)", r"\1", inner[1]) if inner else name


def _comma_list(tokens: list[Name]) -> Iterator[Name]:
    """The names that commas join, from the first token on."""
    for position in range(0, len(tokens), 2):
        yield tokens[position]
        if [token.value for token in tokens[position + 1 : position + 2]] != [","]:
            return
