"""Finds the operations that a URL, or a stub's pattern of URLs, can reach.

A URL may come with or without a gateway's prefix, and with or without the spec's base path.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any
from urllib.parse import parse_qs, unquote

from seamkit.contracts.operations import PATH_VARIABLE, Operation
from seamkit.contracts.regexes import OPEN, PathTrie, Pattern, compile_java, literal, parse

#: In the order in which WireMock prefers them.
URL_KEYS = ("url", "urlPattern", "urlPath", "urlPathPattern", "urlPathTemplate")
_TEMPLATE_PART = re.compile(r"(\{[^}]+\}|\*\*)")
_LITERAL_QUERY = re.compile(r"(?:\\\?|&)([\w%-]+)=((?:[\w%,:@-]|\\[.+-])+)(?=&|\$?$)")
# Decoding these would change where a segment or the path ends, or be repeated for a parameter's value.
_KEPT_ESCAPES = re.compile(r"(?i)%(?=2f|3f|25)")


@dataclass(frozen=True)
class UrlForm:
    """How a stub matches URLs, or the one URL of a request."""

    #: One of `URL_KEYS`, or empty for a stub that matches any URL.
    key: str
    text: str
    #: The one path that it matches, or else `regex`.
    path: str | None = None
    regex: re.Pattern[str] | None = None
    #: What it fixes of the query: with `url`, all of it.
    query: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def is_catch_all(self) -> bool:
        """Whether this is a pattern such as `.*`, which names no part of a path."""
        return self.regex is not None and not re.search(r"\w", self.text)

    @property
    def pattern(self) -> Pattern:
        """The URL as a parsed pattern, for `PathTrie`."""
        return (
            parse(self.regex) if self.regex else literal(unquote(_KEPT_ESCAPES.sub("%25", self.path or "")))
        )


def exact_url(url: str) -> UrlForm:
    """The `UrlForm` of one path and query."""
    path, _, query = url.partition("?")
    return UrlForm("url", url, path, query=parse_qs(query, keep_blank_values=True))


def url_form(request: Mapping[str, Any]) -> UrlForm:
    """Read a stub's URL matcher. Raises `Unreadable` for a pattern that cannot be compiled."""
    key = next((key for key in URL_KEYS if request.get(key) is not None), "")
    text = str(request[key]) if key else ".*"
    if key == "url":
        return exact_url(text)
    if key == "urlPath":
        return UrlForm(key, text, text)
    if key == "urlPathTemplate":
        return UrlForm(key, text, regex=_template_regex(text, request.get("pathParameters") or {}))
    fixed = _LITERAL_QUERY.findall(text) if key == "urlPattern" and not set("|[") & set(text) else []
    query = {unquote(name): [unquote(value.replace("\\", ""))] for name, value in fixed}
    return UrlForm(key, text, regex=compile_java(text), query=query)


def template_variables(template: str) -> list[str]:
    """The names of a path template's variables, in order."""
    return [re.sub(r"[{}.;*]", "", part) for part in _TEMPLATE_PART.findall(template)]


def _template_regex(template: str, matchers: Mapping[str, Any]) -> re.Pattern[str]:
    parts = _TEMPLATE_PART.split(template)
    texts = [re.escape(part) for part in parts]
    for index, name in enumerate(template_variables(template)):
        matcher = matchers.get(name) or {}
        value = None if matcher.get("caseInsensitive") else matcher.get("equalTo")
        fixed = re.escape(value.replace("/", "%2F").replace("?", "%3F")) if value else None
        texts[2 * index + 1] = fixed or ("[^/]+" if name else ".*")
    return re.compile("".join(texts))


@dataclass(frozen=True)
class Route:
    """One way in which a URL form reaches an operation."""

    operation: Operation
    #: The whole template that was matched, with its prefix and base path.
    template: str
    #: Whether it differs from the spec's path by a trailing slash.
    other_slash: bool
    #: How loosely the URL fits the template, as `PathTrie.match` counts it. Lower is closer.
    misfit: int
    #: A URL that matches both, with `OPEN` for each character that the pattern leaves open.
    example: str

    def path_values(self) -> dict[str, str]:
        """The value of each path parameter that the URL fixes."""
        parts = PATH_VARIABLE.split(self.template)
        regex = "(.+?)".join(map(re.escape, parts[::2]))
        match = re.fullmatch(regex, self.example.partition("?")[0], re.DOTALL)
        values = zip(parts[1::2], match.groups() if match else (), strict=False)
        return {name: unquote(value) for name, value in values if OPEN not in value}


def gateway_path(strip_prefix: str) -> str:
    """The gateway's prefix with a leading slash and no trailing one. Empty if there is none."""
    return f"/{strip_prefix.strip('/')}".rstrip("/")


class Router:
    """Finds the operations of a spec by URL."""

    def __init__(self, operations: Sequence[Operation], strip_prefix: str) -> None:
        self._operations = operations
        self._prefix = gateway_path(strip_prefix)
        self._templates: PathTrie[tuple[Operation, str, bool]] = PathTrie()
        for operation in operations:
            for template, other_slash in dict(self._spellings(operation)).items():
                self._templates.add(template, (operation, template, other_slash))

    def routes(self, form: UrlForm) -> list[Route]:
        """Every operation that the form can reach, whatever its method, the closest fit first."""
        matches = self._templates.match(form.pattern, query=form.key == "urlPattern")
        routes = [
            Route(operation, template, other_slash, misfit + 1 if other_slash else misfit, example)
            for (operation, template, other_slash), misfit, example in matches
        ]
        if form.text.startswith(f"{self._prefix}/"):
            # Else the prefix could pass for the value of a leading parameter.
            routes = [route for route in routes if route.template.startswith(self._prefix)]
        closest: dict[Operation, Route] = {}
        for route in sorted(routes, key=lambda route: (route.misfit, route.other_slash)):
            closest.setdefault(route.operation, route)
        return list(closest.values())

    def hint(self, text: str) -> str:
        """A sentence that suggests what was meant by a URL that reaches no operation."""
        path = text.partition("?")[0].removeprefix(self._prefix)
        for cut in [match.start() for match in re.finditer("/", path)][1:4]:
            rest = UrlForm("urlPath", path[cut:], path[cut:])
            if any(not route.operation.path.startswith("/{") for route in self.routes(rest)):
                return f" It has {path[cut:]}: if {path[:cut]} is a gateway's prefix, set strip_prefix."
        paths = {
            operation.path
            for operation in self._operations
            if abs(operation.path.count("/") - path.count("/")) < 3
        }
        nearest = get_close_matches(path[:200], paths, n=1)
        return f" The nearest is {nearest[0]}." if nearest else ""

    def _spellings(self, operation: Operation) -> Iterator[tuple[str, bool]]:
        path = "/" + unquote(operation.bare_path).removeprefix("/")
        other = path.removesuffix("/") if path.endswith("/") else f"{path}/"
        # A client's base URL may hold any leading part of a base path.
        tails = [base[match.start() :] for base in operation.bases for match in re.finditer("/", base)]
        for prefix in dict.fromkeys((self._prefix, "")):
            for base in ("", *tails):
                # A variable alone would let any first segment pass for a base path.
                if base.startswith("/{") and base not in operation.bases:
                    continue
                yield prefix + base + other, path != "/"
                yield prefix + base + path, False
