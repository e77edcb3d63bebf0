"""Finds what looks like a credential in other programs' text: headers, JSON, forms, XML and SQL."""

import re
from collections.abc import Callable, Iterator, Sequence

Span = tuple[int, int]

# The one list of secret names, for evidence and for contract findings.
# Each is the end of a name. Matching begins there, not at the name's start, which keeps the search linear.
_NAME = (
    r"(?:pass(?:words?|wd|phrase|code)|pwd|secrets?|token|signature|credentials?|authorization|cookie"
    r"|(?:api|access|refresh|auth)[-_]?tokens"
    r"|session[-_]?id|client_assertion|\bx-(?!idem)[a-z]+-key|(?<![a-z])(?:auth|pass|otp|cv[vc]|jwt|sig)"
    r"|(?:api|access|private|subscription|auth|client|signing|encryption|license"
    r"|account|functions?|master|app|application|secret)[-_]?keys?)"
    r"(?:[-_]?(?:hash|digest|confirm[a-z]*|value|plain|string|base|\d{1,3}))?"
)
_QUOTED = r"""(?:\\"(.*?)\\"|"((?:[^"\\\n]|\\.)*+)|'((?:[^'\\\n]|''|\\.)*+))"""
# What follows such a name, up to its value.
_AFTER_NAME = "|".join(
    [
        rf"""\\?['"`\]]*[ \t]*(?:=>|[:=])[ \t]*(?:\w+\(|\{{"\w+": ?)?[be]?{_QUOTED}""",
        r"""\\?['"]: ?(?:(\d+)|\[\\?['"]([^\]\n]{1,2000}?)\\?['"]\])""",
        rf"""(?:['"], ?['"]value['"]: ?|["`]? (?:i?like |in ?\()|['"]?: ?\[){_QUOTED}""",
        r"""(?:\]|%5D)?=(?!(?:\w+\()?\$\d+\b)([^\s'"&\\]+)""",
        r"\)=\(([^\n)]*)",
        r":([\w.+/=-]{12,})",
        r"(?: [^<>\n]{0,200})?>(?:<!\[CDATA\[)?([^<\n]+)</",
        r'"\r?\n\r?\n([^\r\n]+)',
        r"""["`]?\s*(?:=\s*(?:\w+\()?|in ?\()(?P<bound>\$\d+(?:(?:::\w+)?, ?\$\d+){0,100})""",
        r""":[ \t]*(?P<header>[^\s'"][^\r\n]*)""",
    ]
)
_BEFORE_HEADER = r"(?m)(?:^[ \t]*|-)[\w-]{0,40}\Z"
# These need no such name.
_PATTERNS = [
    r"""(?:authorization|cookie)[ \t]*[:=][ \t]*([^\s'"][^\r\n'"]*)""",
    rf"(?:password|identified (?:with \w+ )?by)\s+(?:e?{_QUOTED}|\$\$(.*?)\$\$)",
    r"\b(?:bearer |basic (?=\S{0,200}[\d=]))([\w.~+/=-]{12,})",
    r"[?&]key=([\w-]{12,})|https?://([\w-]{12,})@",
    r"\b(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*|(?:[sr]k_live|whsec|gh[pousr]|github_pat)_\w{12,}|xox[abp]-[\w-]{12,})",
    r"PRIVATE KEY-----([\w+/=\s\\]{40,})",
]
_INTO = (
    r"\b(?:insert|replace)\s+(?:(?:low_priority|delayed|high_priority|ignore|into)\s+){0,3}"
    r"""((?:"[^"\n]{0,200}"|`[^`\n]{0,200}`|[^\s("`]){1,200}+)"""
)
_ALIAS = r"(?:\s+as\s+\w+)?"
_VALUES = r"\s*(?:overriding \w+ value\s+)?values?\b\s*"
_INSERT = rf"{_INTO}{_ALIAS}\s*\(([^()]*)\){_VALUES}"
_SET_ROW = r"\bset\s*\(([^()]*)\)\s*=\s*"
# A backslash escapes a quote in MySQL, and not in Postgres: what follows the quote tells which it is.
_ROW_PART = r"""'(?:\\'(?!\s*[,)])|\\\\|[^']|'')*+'|"(?:\\.|[^"\\]|"")*+"|[(),]|[^'"(),]+"""
# How far after a statement the server's log gives its parameters.
_PARAMETERS_WITHIN = 20_000


def is_secret_name(name: str) -> bool:
    """Whether a field, column or header of this name holds a credential."""
    return re.search(rf"(?i){_NAME}\W*$", name) is not None


def with_column_names(text: str, columns_of: Callable[[str], Sequence[str]]) -> str:
    """Give each INSERT that names no columns those of its table, so that its credentials can be found."""

    def named(insert: re.Match[str]) -> str:
        columns = [re.sub("[(),]", "_", name) for name in columns_of(insert[1])]
        return f"{insert[0]} ({', '.join(columns)})" if columns else insert[0]

    return re.sub(rf"(?i){_INTO}{_ALIAS}(?={_VALUES})", named, text)


def credentials_in(text: str) -> Iterator[Span]:
    """Where the value of each credential stands in the text. Spans may overlap."""
    after_name, before_header = re.compile(_AFTER_NAME, re.IGNORECASE), re.compile(_BEFORE_HEADER)
    for name in re.finditer(rf"(?i){_NAME}(?![\w-])", text):
        if not (value := after_name.match(text, name.end())):
            continue
        if value["bound"]:
            for parameter in re.compile(r"\$\d+").finditer(text, *value.span("bound")):
                yield from _literal(text, *parameter.span())
        elif not value["header"] or before_header.search(text, max(0, name.start() - 80), name.start()):
            yield value.span(value.lastindex or 0)
    for pattern in _PATTERNS:
        yield from (match.span(match.lastindex or 0) for match in re.finditer(pattern, text, re.IGNORECASE))
    for start, end in _inserted(text):
        yield from _literal(text, start, end)


def _inserted(text: str) -> Iterator[Span]:
    """The values that an INSERT, or `SET (a, b) = (...)`, gives to columns with a credential's name."""
    for insert in re.finditer(f"{_INSERT}|{_SET_ROW}", text, re.IGNORECASE):
        names = (insert[2] or insert[3] or "").split(",")
        secret = {index for index, name in enumerate(names) if is_secret_name(name)}
        depth = index = 0
        for part in re.compile(_ROW_PART).finditer(text, insert.end()) if secret else ():
            if part[0] in "()":
                depth += 1 if part[0] == "(" else -1
                index = index if depth > 0 else 0
            elif part[0] == ",":
                index += 1 if depth == 1 else 0
            elif depth <= 0 and part[0].strip().lower() not in ("", "row"):
                break
            elif depth > 0 and index in secret:
                yield part.span()


def _literal(text: str, start: int, end: int) -> Iterator[Span]:
    """A quoted value's inside, or that of the logged parameter which it stands for."""
    value = text[start:end].strip()
    if value.startswith(("'", '"')):
        yield start + 1, end - 1
    elif number := re.match(r"\$(\d+)", value):
        logged = re.compile(rf"\${number[1]} = '((?:[^']|'')*)")
        if found := logged.search(text, end, end + _PARAMETERS_WITHIN):
            yield found.span(1)
