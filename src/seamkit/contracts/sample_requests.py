"""Builds a request that a stub should match, for the live check. It is a guess, which WireMock confirms.

Values come from the stub's matchers, and from the spec for what those leave open. With `maximal`, the
optional parts and the last branch of a matcher are taken, which gives a second request to try.
"""

from __future__ import annotations

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree.ElementTree import Element, SubElement, tostring

from seamkit.config.limits import Unreadable
from seamkit.contracts import lenient_json
from seamkit.contracts.documents import Node
from seamkit.contracts.operations import Operation
from seamkit.contracts.routing import gateway_path, url_form
from seamkit.contracts.sample_values import example_of, json_value, text_matching, text_satisfying

_BOUNDARY = "seamkit-part"
_SLOT = re.compile(r"\{([^}]*)\}|\*\*")
Matcher = Mapping[str, Any]
_XPATH_STEP = re.compile(r"/+((?:[^/\[]|\[[^\]]*\])+)")
_XPATH_TEST = re.compile(r"""(@?[\w.:-]+(?:\(\))?)\s*=\s*['"]([^'"]*)['"]""")
_JSON_PATH_STEP = re.compile(
    r"""\.*(?:\[\?\((?P<filter>.*?)\)\](?=$|[.\[])|\[\s*['"](?P<quoted>[^'"]*)['"]\s*\]"""
    r"""|\[(?P<index>[-\d*:,]+)\]|(?P<name>[^.\[]+))""",
    re.S,
)
_COMPARISON = re.compile(r"(@.*?)\s*(==|!=|<=|>=|<|>|=~|\bin\b|\bcontains\b)\s*(.*)", re.S)
#: Given what is at the path's end, or None, gives what to put there.
Leaf = Callable[[Any], Any]


@dataclass(frozen=True)
class Probe:
    """A request to send to WireMock."""

    method: str
    url: str
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""


def derive(request: Mapping[str, Any], operation: Operation | None, prefix: str, *, maximal: bool) -> Probe:
    """Build a request for the matchers. Odd matchers raise `Unreadable`, `TypeError` and the like."""
    method = request.get("method") or "ANY"
    headers = _pairs(request.get("headers"), _examples(operation, "header"), maximal)
    body, media_type = _body(request, operation, maximal)
    implied = {"Content-Type": media_type}
    if credentials := request.get("basicAuthCredentials") or request.get("basicAuth"):
        token = b64encode(f"{credentials['username']}:{credentials['password']}".encode()).decode()
        implied["Authorization"] = f"Basic {token}"
    if cookies := _pairs(request.get("cookies"), _examples(operation, "cookie"), maximal):
        implied["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies)
    if request.get("host") or request.get("port"):
        host = text_satisfying(request.get("host") or {}, "localhost")
        implied["Host"] = f"{host}:{request.get('port') or 80}"
    if request.get("clientIp"):
        implied["X-Forwarded-For"] = text_satisfying(request["clientIp"], "127.0.0.1") or ""
    matchers = {name.title(): matcher for name, matcher in (request.get("headers") or {}).items()}
    for name, value in implied.items():
        if value:
            headers = [header for header in headers if header[0].title() != name]
            headers += _pairs({name: matchers.get(name, {"equalTo": value})}, {name: value}, maximal)
    if request.get("multipartPatterns"):
        body = _with_boundary_of(headers, request["multipartPatterns"], maximal)
    if method == "ANY":
        method = operation.method if operation else "GET"
    return Probe(method, _url(request, operation, prefix, maximal), tuple(headers), body)


def addresses(operation: Operation, prefix: str, path: str) -> list[str]:
    """`path` under the gateway's prefix and each base path, and without them."""
    gateway = gateway_path(prefix)
    bases = [_SLOT.sub("1", base) for base in operation.bases]
    return list(dict.fromkeys(start + base + path for start in (gateway, "") for base in (*bases, "")))


def _url(request: Mapping[str, Any], operation: Operation | None, prefix: str, maximal: bool) -> str:
    form = url_form(request)
    if form.key == "url":
        return form.text
    pairs = _pairs(request.get("queryParameters"), _examples(operation, "query"), maximal)
    query = urlencode(pairs, quote_via=quote)
    examples = _examples(operation, "path")
    if form.key == "urlPathTemplate":
        path = _fill_path_template(form.text, request.get("pathParameters") or {}, examples)
    elif form.regex is None:
        path = form.text
    else:
        paths = []
        if operation:
            paths = addresses(operation, prefix, _fill_path_template(operation.path, {}, examples))
        if form.key == "urlPattern":
            urls = (url for candidate in paths for url in (_with_query(candidate, query), candidate))
            if url := next(filter(form.regex.fullmatch, urls), None):
                return url
        if not (path := next(filter(form.regex.fullmatch, paths), "")):
            path = "/" + text_matching(form.text, maximal=not maximal).removeprefix("/")
    keeps_query = form.key != "urlPattern" or request.get("queryParameters")
    return _with_query(path, query if keeps_query else "")


def _with_query(path: str, query: str) -> str:
    return f"{path}{'&' if '?' in path else '?'}{query}" if query else path


def _fill_path_template(template: str, matchers: Mapping[str, Any], examples: Mapping[str, str]) -> str:
    # The stub and the spec may name the same segment differently.
    in_order = iter(examples.values())

    def value(slot: re.Match[str]) -> str:
        name, positional = (slot[1] or "").strip(".;*+"), next(in_order, "1")
        text = text_satisfying(matchers.get(name) or {}, examples.get(name, positional))
        return quote(text or "1", safe="")

    return _SLOT.sub(value, template)


def _examples(operation: Operation | None, location: str) -> dict[str, str]:
    if operation is None:
        return {}
    examples = {}
    for parameter in operation.parameters(location):
        if parameter.required:
            value = example_of(parameter.schema, operation.documents.follow)
            value = value[0] if isinstance(value, list) and not parameter.is_json else value
            examples[parameter.name] = value if isinstance(value, str) else json.dumps(value)
    return examples


def _pairs(
    matchers: Mapping[str, Any] | None, examples: Mapping[str, str], maximal: bool
) -> list[tuple[str, str]]:
    defaults = {name.lower(): value for name, value in examples.items()}
    matched = {name.lower() for name in matchers or {}}
    pairs = [(name, value) for name, value in examples.items() if name.lower() not in matched]
    for name, matcher in (matchers or {}).items():
        for operand in matcher.get("hasExactly") or matcher.get("includes") or [matcher]:
            value = text_satisfying(operand, defaults.get(name.lower(), "1"), maximal=maximal)
            if value is not None:
                pairs.append((name, value))
    return pairs


def _with_boundary_of(headers: list[tuple[str, str]], parts: list[Any], maximal: bool) -> bytes:
    """Build a multipart body with the boundary of Content-Type, adding one there if it has none."""
    boundary = _BOUNDARY
    for index, (name, value) in enumerate(headers):
        if name.lower() == "content-type":
            if found := re.search(r'(?i)boundary=(?:"([^"]+)"|([^;\s"]+))', value):
                boundary = found[1] or found[2]
            else:
                headers[index] = name, value + (boundary if value.endswith("=") else f"; boundary={boundary}")
    return multipart_for(parts, boundary, maximal=maximal)


def _body(request: Mapping[str, Any], operation: Operation | None, maximal: bool) -> tuple[bytes, str]:
    if request.get("multipartPatterns"):
        return b"", f"multipart/form-data; boundary={_BOUNDARY}"
    if fields := request.get("formParameters"):
        return urlencode(_pairs(fields, {}, maximal)).encode(), "application/x-www-form-urlencoded"
    example, media_type = None, ""
    if operation and (content := operation.request_body()):
        media_type = next((name for name in content.schemas if "json" in name or name == "*/*"), "")
        if media_type:
            example = example_of(content.schemas[media_type], operation.documents.follow)
    body = body_for(request.get("bodyPatterns") or [], example, maximal=maximal)
    if not body:
        return body, ""
    return body, "application/json" if "*" in media_type else media_type


def body_for(patterns: Sequence[Matcher], example: Any, *, maximal: bool) -> bytes:
    """Build a body for `bodyPatterns`. `example` is a JSON document to start from, or None."""
    document, xpaths, textual = example, [], []
    for matcher in _flattened(patterns, maximal):
        if "binaryEqualTo" in matcher:
            return b64decode(matcher["binaryEqualTo"])
        if "equalToJson" in matcher:
            exact = json_value(matcher["equalToJson"])
            open_ended = matcher.get("ignoreExtraElements") and isinstance(exact, dict)
            document = {**document, **exact} if open_ended and isinstance(document, dict) else exact
        elif "matchesJsonSchema" in matcher:
            document = example_of(Node(lenient_json.loads(matcher["matchesJsonSchema"])), lambda node: node)
        elif "matchesJsonPath" in matcher:
            document = _with_path(document, matcher["matchesJsonPath"], maximal)
        elif "matchesXPath" in matcher:
            xpaths.append(matcher["matchesXPath"])
        else:
            textual.append(matcher)
    text = ""
    if xpaths:
        text = _xml(xpaths)
    elif document is not None:
        text = json.dumps(document, separators=(",", ":"))
    if textual:
        text = text_satisfying({"and": textual}, text, maximal=maximal) or ""
    return text.encode()


def multipart_for(parts: Sequence[Matcher], boundary: str, *, maximal: bool) -> bytes:
    """A body with one part for each pattern."""
    body = b""
    for part in parts:
        headers = {"Content-Disposition": f'form-data; name="{part.get("name") or "part"}"'}
        for name, matcher in (part.get("headers") or {}).items():
            if name.lower() == "content-disposition" and "contains" in matcher:
                headers["Content-Disposition"] += f"; {matcher['contains']}"
            elif (value := text_satisfying(matcher, "1", maximal=maximal)) is not None:
                headers[name.title()] = value
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        content = body_for(part.get("bodyPatterns") or [], None, maximal=maximal)
        body += f"--{boundary}\r\n{head}\r\n".encode() + content + b"\r\n"
    return body + f"--{boundary}--\r\n".encode()


def _flattened(matchers: Sequence[Matcher], maximal: bool) -> Iterator[Matcher]:
    for matcher in matchers:
        if "and" in matcher or "or" in matcher:
            yield from _flattened(matcher.get("and") or [matcher["or"][-1 if maximal else 0]], maximal)
        else:
            yield matcher


def _with_path(document: Any, wanted: str | Matcher, maximal: bool) -> Any:
    if isinstance(wanted, str):
        return _put_at_path(document, wanted)
    if wanted.get("absent"):
        return document

    def leaf(old: Any) -> Any:
        default = old if isinstance(old, str) else json.dumps(_old_or_any(old)).strip('"')
        text = text_satisfying(wanted, default, maximal=maximal) or ""
        # The matcher sees any value as text. The example says which type the partner expects.
        if "equalToJson" in wanted or not isinstance(old, str | None):
            with suppress(ValueError):
                return json.loads(text)
        return text

    return _put_at_path(document, wanted["expression"], leaf)


def _xml(xpaths: Sequence[str | Matcher]) -> str:
    holder = Element("root")
    for wanted in xpaths:
        expression = wanted if isinstance(wanted, str) else wanted["expression"]
        text = "1" if isinstance(wanted, str) else text_satisfying(wanted, "1")
        element = holder[0] if expression.startswith("//") and len(holder) else holder
        for step in _XPATH_STEP.findall(expression):
            element = _descend(element, step.partition("[")[0], text)
            for name, value in _XPATH_TEST.findall(step):
                _descend(element, name, value, is_leaf=True)
        if not isinstance(wanted, str) and not expression.rpartition("/")[2].startswith("@"):
            element.text = text
    return tostring(holder[0] if len(holder) == 1 else holder, encoding="unicode")


def _descend(element: Element, step: str, text: str | None, *, is_leaf: bool = False) -> Element:
    if step.startswith("@"):
        element.set(step[1:], text or "")
        return element
    if step in ("text()", "."):
        element.text = text
        return element
    name = step.rpartition(":")[2]
    child = next((existing for existing in element if existing.tag == name), None)
    child = SubElement(element, name) if child is None else child
    if is_leaf:
        child.text = text
    return child


def _old_or_any(old: Any) -> Any:
    """The value that is there, or any value where there is none."""
    return "1" if old is None else old


def _put_at_path(document: Any, path: str, leaf: Leaf = _old_or_any) -> Any:
    """Return `document`, extended so that the JSONPath selects a value. `leaf` gives that value."""
    steps = list(_JSON_PATH_STEP.finditer(path.strip().lstrip("$@")))
    return _put_at_steps(document, steps, leaf, at_root=True)


def _put_at_steps(old: Any, steps: list[re.Match[str]], leaf: Leaf, *, at_root: bool = False) -> Any:
    if not steps:
        return leaf(old)
    step, *rest = steps
    if step["filter"] is not None:
        alone = isinstance(old, dict) or (at_root and old is None)
        items = [old] if alone or not isinstance(old, list) else [*old] or [None]
        item = items[0]
        for condition in step["filter"].split("||")[0].split("&&"):
            item = _satisfy_filter(item, condition.strip())
        item = _put_at_steps(item, rest, leaf)
        return item if alone else [item, *items[1:]]
    if step["name"] in ("size()", "length()"):
        items = old if isinstance(old, list) and old else [1]
        return items[:1] * min(int(leaf(len(items))), 1000)
    if step["index"] is not None or step["name"] == "*":
        index = min(int(step["index"]), 1000) if (step["index"] or "").isdecimal() else 0
        items = [*old] if isinstance(old, list) else []
        items += [items[0] if items else None] * (index + 1 - len(items))
        items[index] = _put_at_steps(items[index], rest, leaf)
        return items
    members = old if isinstance(old, dict) else {}
    key = step["name"] or step["quoted"]
    return {**members, key: _put_at_steps(members.get(key), rest, leaf)}


def _satisfy_filter(item: Any, condition: str) -> Any:
    if condition.startswith("!"):
        return item
    if not (found := _COMPARISON.fullmatch(condition.lstrip("("))):
        return _put_at_path(item, condition)
    path, operator, text = found.groups()
    value: Any = text
    with suppress(Unreadable):
        value = text_matching(text[1 : text.rindex("/")]) if operator == "=~" else lenient_json.loads(text)
    if operator in ("<", ">", "!="):
        value = value + (-1 if operator == "<" else 1) if isinstance(value, int | float) else f"{value}1"
    elif operator == "in":
        value = value[0]
    elif operator == "contains":
        value = [value]
    return _put_at_path(item, path, lambda _: value)
