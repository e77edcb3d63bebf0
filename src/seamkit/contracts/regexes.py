"""Compiles WireMock's Java regular expressions, and finds the path templates that one of them can match.

A stub's URL may be a pattern and a spec's path is a template, so neither is a plain text. `PathTrie`
therefore runs the parsed pattern over a trie of the templates. It may find too many matches, never too few.
"""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any, Generic, TypeVar

from seamkit.config.limits import Unreadable

_PART = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\k<\w+>|\\.|\(\?<(?=[A-Za-z])|\[\^?\]?|&&|\{\d|.", re.S
)
_CLASSES = {
    "Lower": "a-z",
    "Upper": "A-Z",
    "Alpha": "a-zA-Z",
    "Digit": "0-9",
    "Alnum": "a-zA-Z0-9",
    "XDigit": "0-9a-fA-F",
    "Punct": r"!-/:-@\[-`{-~",
    "Graph": "!-~",
    "Print": " -~",
    "ASCII": r"\x00-\x7f",
    "Blank": r" \t",
    "Space": r"\s",
    "L": r"a-zA-Z\xc0-\U0010ffff",
    "N": r"\d",
}
_CLASS_ESCAPES = {rf"\p{{{name}}}": members for name, members in _CLASSES.items()} | {r"\h": r" \t"}
# Python rejects these for the same reason as Java. It may reject others that Java accepts.
_INVALID_IN_BOTH = ("missing ),", "unbalanced paren", "unterminated character set")
_DANGLING_STAR = re.compile(r"(^|[(|*])\*")
_LEADING_FLAGS = re.compile(r"^\^(\(\?[a-z]+\))")
T = TypeVar("T")
#: A parsed regular expression: pairs of an operation's name and its argument.
Pattern = Sequence[tuple[Any, Any]]

#: Stands, in an example, for a character that the pattern leaves open.
OPEN = "\0"
_ANY = "".join(map(chr, range(33, 127))) + "é"
_SEGMENT = _ANY.replace("/", "").replace("?", "")
_SLOT = re.compile(r"(\{[^}]*\})")
_GREEDY_SLOT = re.compile(r"\{(\+.*|\*.*|.*\+|.*\*)\}")
_CATEGORIES = {"DIGIT": re.compile(r"\d"), "SPACE": re.compile(r"\s"), "WORD": re.compile(r"\w")}
_MAX_STEPS = 2_000_000
# A "/" that the pattern spells out is seldom meant to lie in the query.
_SLASH_IN_QUERY = 9


class InvalidRegex(Unreadable):
    """A pattern that Java refuses too, so that WireMock cannot load the mapping."""


@lru_cache(maxsize=4096)
def compile_java(pattern: str) -> re.Pattern[str]:
    """Compile a Java pattern. Raises `InvalidRegex`, or `Unreadable` for syntax that Python lacks."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(_LEADING_FLAGS.sub(r"\1", _translate(pattern)), re.DOTALL)
    except re.error as problem:
        dangling = problem.msg.endswith(" repeat") and _DANGLING_STAR.search(pattern)
        kind = InvalidRegex if dangling or problem.msg.startswith(_INVALID_IN_BOTH) else Unreadable
        raise kind(problem.msg) from None
    except (RecursionError, OverflowError):
        raise Unreadable("it is too large") from None


def _translate(pattern: str) -> str:
    out: list[str] = []
    depth = 0
    for part in _PART.findall(pattern):
        if part.startswith(r"\Q"):
            part = re.escape(part[2:].removesuffix(r"\E"))
        elif part in _CLASS_ESCAPES:
            part = _CLASS_ESCAPES[part] if depth else f"[{_CLASS_ESCAPES[part]}]"
        elif depth and part in ("&&", "[^"):
            raise Unreadable("it intersects or negates character classes inside one another")
        elif part.startswith("["):
            depth += 1
            part = part if depth == 1 else ""
        elif depth and part == "]":
            depth -= 1
            part = "" if depth else part
        elif depth and part == "-" and out[-1] in (r"\w", r"\d", r"\s"):
            part = r"\-"
        elif not depth and part == "{":
            raise InvalidRegex("'{' starts no repetition; for {name}, use urlPathTemplate")
        elif part.startswith(r"\k<"):
            part = f"(?P={part[3:-1]})"
        elif not depth:
            part = {"(?<": "(?P<", r"\z": r"\Z"}.get(part, part)
        out.append(part)
    return "".join(out)


def parse(regex: re.Pattern[str]) -> Pattern:
    """Parse a regular expression into a list of operations."""
    # The standard library has no public name for its parser; Hypothesis uses this one too.
    parsed: Pattern = import_module("re._parser").parse(regex.pattern, regex.flags)
    return [("SUBPATTERN", (None, regex.flags, 0, parsed))]


def literal(text: str) -> Pattern:
    """The pattern that matches only `text`."""
    return [("LITERAL", ord(char)) for char in text]


@dataclass(eq=False, slots=True)
class _State:
    chars: dict[str, "_State"] = field(default_factory=dict)
    #: Edges that take one character of a parameter, by the parameter's alphabet.
    slots: dict[str, "_State"] = field(default_factory=dict)
    ends: list[Any] = field(default_factory=list)


#: Each state reached, with the misfit of reaching it and an example of the text read so far.
_Reached = dict[_State, tuple[int, str]]


class PathTrie(Generic[T]):
    """Path templates, each with a value, in one automaton that a pattern can be run against."""

    def __init__(self) -> None:
        self._start = _State()

    def add(self, template: str, value: T, alphabet: str | None = None, only: str | None = None) -> None:
        """Add a template. `alphabet` limits the characters of every `{parameter}`, or of `only` one."""
        state = self._start
        for index, part in enumerate(_SLOT.split(template)):
            if index % 2:
                allowed = alphabet if alphabet and only in (None, part[1:-1]) else _SEGMENT
                allowed += "/" if _GREEDY_SLOT.fullmatch(part) else ""
                state = state.slots.setdefault(allowed, _State())
                state.slots[allowed] = state
            else:
                for char in part:
                    state = state.chars.setdefault(char, _State())
        state.ends.append(value)
        query = state.chars.setdefault("?", _State())
        query.slots[_ANY] = query
        query.ends.append(value)

    def match(self, pattern: Pattern, *, query: bool = False) -> Iterator[tuple[T, int, str]]:
        """For each template that the pattern can match, yield its value, the misfit and an example.

        The misfit counts the characters where a wildcard met a template's text, or text met a parameter.
        """
        reached = _Walk(query).over(pattern, {self._start: (0, "")}, loose=False, ignore_case=False)
        for state, (misfit, example) in reached.items():
            yield from ((value, misfit, example) for value in state.ends)


class _Walk:
    """One run of a pattern over the trie. Lookarounds count as satisfied.

    `loose` is set inside an optional part or a branch, where the example must not fix a character.
    """

    def __init__(self, query: bool) -> None:
        self._query = query
        self._steps = 0

    def over(self, pattern: Pattern, reached: _Reached, loose: bool, ignore_case: bool) -> _Reached:
        for operation, argument in pattern:
            name = str(operation)
            if not reached:
                break
            if name in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
                reached = _best(self._step(name, argument, reached, loose, ignore_case))
            elif name == "SUBPATTERN":
                reached = self.over(argument[3], reached, loose, ignore_case or bool(argument[1] & re.I))
            elif name == "ATOMIC_GROUP":
                reached = self.over(argument, reached, loose, ignore_case)
            elif name == "BRANCH":
                branches = [self.over(branch, reached, True, ignore_case) for branch in argument[1]]
                reached = _best(pair for branch in branches for pair in branch.items())
            elif name.endswith("_REPEAT"):
                reached = self._repeat(argument, reached, loose, ignore_case)
            elif name not in ("AT", "ASSERT", "ASSERT_NOT"):
                raise Unreadable("it has a back reference")
        return reached

    def _repeat(self, argument: Any, reached: _Reached, loose: bool, ignore_case: bool) -> _Reached:
        least, most, body = argument
        for _ in range(least):
            self._spend(1)
            reached = self.over(body, reached, loose=loose or least != most, ignore_case=ignore_case)
        reached, fresh = dict(reached), reached
        for _ in range(most - least):
            further = self.over(body, fresh, loose=True, ignore_case=ignore_case)
            fresh = {
                state: way
                for state, way in further.items()
                if state not in reached or way[0] < reached[state][0]
            }
            if not fresh:
                break
            reached |= fresh
        return reached

    def _step(
        self, name: str, argument: Any, reached: _Reached, loose: bool, ignore_case: bool
    ) -> Iterator[tuple[_State, tuple[int, str]]]:
        self._spend(len(reached))
        exact = chr(argument) if name == "LITERAL" else None
        wildcard_cost = 1 if exact is None else 0

        def accepts(char: str) -> bool:
            return accepts_char(name, argument, char) or (
                ignore_case and accepts_char(name, argument, char.swapcase()[0])
            )

        for state, (misfit, example) in reached.items():
            for char in (
                filter(accepts, state.chars) if exact is None or ignore_case else state.chars.keys() & exact
            ):
                if char != "?" or self._query:
                    yield state.chars[char], (misfit + wildcard_cost, example + char)
            for alphabet, target in state.slots.items():
                if exact is None:
                    if any(map(accepts, alphabet)):
                        yield target, (misfit, example + OPEN)
                elif exact in alphabet or (exact not in _ANY and "é" in alphabet):
                    cost = 1
                    if alphabet is _ANY:
                        cost = _SLASH_IN_QUERY if exact == "/" else 0
                    yield target, (misfit + cost, example + (OPEN if loose or ignore_case else exact))

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise Unreadable("it is too intricate")


def _best(ways: Iterable[tuple[_State, tuple[int, str]]]) -> _Reached:
    reached: _Reached = {}
    for state, way in ways:
        if state not in reached or way < reached[state]:
            reached[state] = way
    return reached


def accepts_char(name: str, argument: Any, char: str) -> bool:
    """Whether one operation of a parsed pattern matches the character."""
    if name in ("LITERAL", "NOT_LITERAL"):
        return bool(ord(char) == argument) == (name == "LITERAL")
    if name == "RANGE":
        return bool(argument[0] <= ord(char) <= argument[1])
    if name == "CATEGORY":
        category = str(argument)
        return bool(_CATEGORIES[category.rpartition("_")[2]].match(char)) != ("NOT" in category)
    if name == "IN":
        negated = str(argument[0][0]) == "NEGATE"
        members = argument[1:] if negated else argument
        return any(accepts_char(str(kind), value, char) for kind, value in members) != negated
    return True
