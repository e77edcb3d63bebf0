"""Records the requests of one test, and explains a request that no stub matched.

The journal is kept in this process, so reading and clearing it need no round trip to the server.
"""

from __future__ import annotations

import gzip
import hashlib
import heapq
import itertools
import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher, unified_diff
from typing import Any
from urllib.parse import parse_qs, unquote, unquote_to_bytes

from seamkit.config.limits import Unreadable
from seamkit.contracts.routing import URL_KEYS, url_form
from seamkit.core.errors import RuleViolation
from seamkit.core.redaction import redact, register_secret
from seamkit.network.http import Headers
from seamkit.services.wiremock.admin import Admin
from seamkit.services.wiremock.proxy import Exchange, Request, encode_response
from seamkit.services.wiremock.stubs import FIRST_STATE, TAG, Entry, LeaseStubs, forget_requests, tagged

# WireMock keeps every body in its heap. Past this many bytes in one test, it keeps only small ones.
_MAX_JOURNAL_BYTES = 16 << 20
_SMALL_BODY_BYTES = 4096
UNSET: Any = object()
_SHOWN_BODY = 4000
_CANDIDATES = 20
_NAMED = {"headers": "header", "queryParameters": "query", "formParameters": "form", "cookies": "cookie"}


class Journal:
    """One test's traffic. A response that is still on its way when the test ends stays with this journal."""

    def __init__(
        self, admin: Admin, stubs: LeaseStubs, number: int, earlier: Sequence[Call], tags: Sequence[str]
    ) -> None:
        #: What the tags of this journal's requests start with.
        self.tag = f"{stubs.name}/{number}"
        #: The journals whose requests the lease's admin API lists: those of `earlier`, and this one.
        self.listed_tags = (*tags, self.tag)
        #: The requests that came before the latest checkpoint.
        self.earlier = earlier
        self.calls: list[Call] = []
        #: The stub that answered each request.
        self.answered: dict[Call, Entry] = {}
        #: The responses that have yet to be checked against the spec.
        self.rendered: dict[Call, Exchange] = {}
        #: For each request that no stub matched: the nearest stub, and the difference.
        self.unmatched: dict[Call, str] = {}
        #: Scenarios that may have left their first state.
        self.moved: set[str] = set()
        #: Whether the server was found to have lost the lease's stubs.
        self.lost = False
        #: Roughly how many bytes of bodies the server's own journal holds of these requests.
        self.size = 0
        self._admin = admin
        self._stubs = stubs
        self._numbers = itertools.count()

    def relay(self, request: Request, exchange: Exchange) -> bytes | None:
        """Record a request and send it to WireMock.

        Return the first bytes of the client's response, or None to reset its connection.
        """
        call, tag = Call(request), f"{self.tag}/{next(self._numbers)}"
        self.calls.append(call)
        reserved = self._stubs.reserve_limited_stub(call)
        tags = " ".join(f"{name}/" for name in (tag, *self._stubs.tags(reserved)))
        start = exchange.send(request.encode(self._admin.base_path, (TAG, tags)))
        status = exchange.status
        id = exchange.headers.get("Matched-Stub-Id") or (None if status == 404 else self._fault_for(tags))
        if reserved and id not in (reserved, None):
            self._stubs.cancel_reservation(reserved)
        if id == self._stubs.fallback:
            self.unmatched[call] = _explain_miss(self._admin, self._stubs, call, tag)
            start = encode_response(404, self.unmatched[call], request.method)
        entry = self._stubs.entries.get(id or "")
        if entry:
            self.answered[call], call.stub = entry, entry.label
            if entry.scenario is not None:
                self.moved.add(entry.scenario)
        elif id != self._stubs.fallback and (id or status == 404):
            self.lost = True
        if entry and entry.is_template:
            self.rendered[call] = exchange
        else:
            exchange.body = None
        call.status = None if entry and entry.fault else status
        size = len(call.body) + self._stubs.size_of(id)
        if self.size > _MAX_JOURNAL_BYTES and size > _SMALL_BODY_BYTES:
            forget_requests(self._admin, tag)
        else:
            self.size += size
        # A relay in front of the server would turn the reset into an orderly close.
        return None if entry and entry.fault == "CONNECTION_RESET_BY_PEER" else start

    def all_accounted_for(self) -> bool:
        """Whether `moved` is complete: a request with no answer yet may have moved any scenario."""
        return all(call.stub or call in self.unmatched for call in self.calls)

    def _fault_for(self, tags: str) -> str | None:
        """Find the id of the fault stub that answered. A fault has no `Matched-Stub-Id` header."""
        for id, entry in self._stubs.entries.items():
            if entry.fault:
                events = self._admin.call("GET", f"/requests?matchingStub={id}")["requests"]
                if any(event["request"]["headers"].get(TAG) == tags for event in events):
                    return id
        return None


class Call:
    """One request that the application sent, as `requests()` returns it."""

    def __init__(self, request: Request) -> None:
        #: The HTTP method.
        self.method = request.method
        #: The path and the query, as sent.
        self.url = request.target
        path, _, self._query = request.target.partition("?")
        #: The path, without the query.
        self.path = path
        #: The headers, whose names may be given in any case.
        self.headers = Headers(request.headers)
        #: The body as bytes, decompressed if it was sent with gzip.
        self.body = request.body
        if "gzip" in self.headers.get("content-encoding", ""):
            with suppress(OSError, EOFError, zlib.error):
                self.body = gzip.decompress(request.body)
        #: None until WireMock answers, and after a connection fault.
        self.status: int | None = None
        #: The stub that answered: its file and position, or its name where a test added it.
        self.stub: str | None = None

    @property
    def query(self) -> dict[str, str | list[str]]:
        """Decoded parameters. A repeated one gives a list."""
        values = parse_qs(self._query, keep_blank_values=True)
        return {name: texts[0] if len(texts) == 1 else texts for name, texts in values.items()}

    @property
    def text(self) -> str:
        """The body, as UTF-8."""
        return self.body.decode(errors="replace")

    @property
    def json(self) -> Any:
        """The body, decoded from JSON."""
        return json.loads(self.body)

    def expect(
        self,
        *,
        json: Any = UNSET,
        body: str | bytes | None = None,
        query: Mapping[str, str | list[str]] | None = None,
        headers: Mapping[str, str | None] | None = None,
        body_sha256: str | None = None,
        query_sha256: Mapping[str, str] | None = None,
        headers_sha256: Mapping[str, str] | None = None,
    ) -> None:
        """Fail unless the request has exactly these parts.

        `query` must be the whole query. Only the named `headers` are compared, and None means that one must
        be absent. A value that is checked by its SHA-256 is never shown, and is masked in later reports if it
        has 10 characters or more.
        """
        __tracebackhide__ = True
        differences = []
        for name, digest in (headers_sha256 or {}).items():
            differences += _digests_differ(f"header {name}", digest, self.headers.get(name), "latin-1")
        for name, digest in (query_sha256 or {}).items():
            value = self.query.get(name)
            joined = ",".join(value) if isinstance(value, list) else value
            differences += _digests_differ(f"query {name}", digest, joined, "utf-8")
        if body_sha256 is not None:
            register_secret(self.text)
            differences += _differ("SHA-256 of the body", body_sha256.lower(), _sha256(self.body))
        if json is not UNSET:
            differences += self._json_differences(json)
        if body is not None:
            differences += _differ("body", body.encode() if isinstance(body, str) else body, self.body)
        if query is not None:
            plain = {name: value for name, value in self.query.items() if name not in (query_sha256 or {})}
            differences += _differ("query", dict(query), plain)
        for name, expected in (headers or {}).items():
            differences += _differ(f"header {name}", {name: expected}, {name: self.headers.get(name)})
        if differences:
            cause = f"{self.method} {self.path} is not the expected request"
            raise RuleViolation("ERR_REQUEST_MISMATCH", cause, "\n".join(differences))

    def _json_differences(self, expected: Any) -> list[str]:
        try:
            sent = _json_lines(self.json)
        except ValueError:
            return [f"body: expected JSON, got {self.text[:_SHOWN_BODY]!r}"]
        return list(unified_diff(_json_lines(expected), sent, "expected", "sent", lineterm=""))

    def __repr__(self) -> str:
        return redact(f"<Call {self.method} {self.url} -> {self.status}>")


def is_for(call: Call, method: str | None, path: str | None, correlation_id: str | None) -> bool:
    """Whether the call fits each filter that is given."""
    if method is not None and call.method != method.upper():
        return False
    if path is not None and path not in (call.path, unquote(call.path), call.url):
        return False
    if correlation_id is None:
        return True
    places = (*call.headers.values(), unquote(call.url))
    return any(correlation_id in text for text in places) or any(
        correlation_id.encode() in data for data in (call.body, unquote_to_bytes(call.body))
    )


def show(call: Call) -> str:
    """Format a request, and the stub that answered it, for a failed test's report."""
    lines = [f"{call.method} {call.url} -> {call.status or 'no response'} ({call.stub or 'no stub'})"]
    if call.body:
        text = redact(call.text)
        lines.append(f"    {text[:_SHOWN_BODY]}{'...' if len(text) > _SHOWN_BODY else ''}")
    return "\n".join(lines + [f"    {name}: {value}" for name, value in call.headers.items()])


def _differ(where: str, expected: object, actual: object) -> list[str]:
    return [] if expected == actual else [f"{where}: expected {expected!r}, got {actual!r}"]


def _digests_differ(where: str, digest: str, value: str | None, encoding: str) -> list[str]:
    register_secret(value)
    actual = None if value is None else _sha256(value.encode(encoding))
    return _differ(f"SHA-256 ({where})", digest.lower(), actual)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _json_lines(value: Any) -> list[str]:
    # JSON has one kind of number: 1.0 is 1, though `true` is not.
    alike = json.loads(json.dumps(value), parse_float=lambda text: n if (n := float(text)) % 1 else int(n))
    return json.dumps(alike, indent=2, sort_keys=True).splitlines()


@dataclass(frozen=True)
class _Condition:
    """One condition of a stub, with what the request had in its place."""

    what: str
    wanted: object
    sent: object
    pattern: dict[str, Any]
    weight: int = 1


def _explain_miss(admin: Admin, stubs: LeaseStubs, call: Call, tag: str) -> str:
    """Describe the nearest stub to an unmatched request, and how the two differ.

    WireMock's own near misses range over every worker's stubs. So the candidates are picked here, and
    WireMock tests each of their conditions alone against the request, which `tag` finds in its journal.
    """
    verdicts: dict[str, bool] = {}

    def holds(matcher: _Condition) -> bool:
        if (key := json.dumps(matcher.pattern)) not in verdicts:
            verdicts[key] = admin.call("POST", "/requests/count", tagged(matcher.pattern, tag))["count"] != 0
        return verdicts[key]

    heading = f"No stub matches {call.method} {call.url}"
    newest_first = reversed(stubs.entries.values())
    candidates = heapq.nlargest(_CANDIDATES, newest_first, key=lambda stub: _likeness(stub, call))
    if not candidates:
        return redact(f"{heading}: this test has no stubs.")
    entry, failed, least = candidates[0], list[_Condition](), math.inf
    for candidate in candidates:
        missed = []
        for matcher in _conditions_of(candidate, call):
            if not holds(matcher):
                missed.append(matcher)
            if sum(condition.weight for condition in missed) >= least:
                break
        else:
            entry, failed, least = candidate, missed, sum(condition.weight for condition in missed)
    if (scenario := entry.scenario) is not None:
        wanted = entry.mapping.get("requiredScenarioState")
        state = stubs.moved_scenarios().get(scenario, FIRST_STATE)
        if wanted not in (None, state):
            failed.append(_Condition(f"scenario {scenario}", wanted, state, {}))
    lines = [heading, f"Nearest stub: {entry.label}"]
    for condition in failed:
        lines.append(f"  wanted {condition.what}: {_text(condition.wanted)}")
        lines.append(f"  got    {condition.what}: {_text(condition.sent)}")
    return redact("\n".join(lines))


def _likeness(entry: Entry, call: Call) -> tuple[float, bool, bool]:
    request = entry.mapping.get("request") or {}
    same_method = request.get("method") in (None, "ANY", call.method)
    # Among equals, the stub for success is the one that the test most likely meant.
    succeeds = str((entry.mapping.get("response") or {}).get("status") or 200) < "400"
    try:
        form = url_form(request)
    except Unreadable:
        return 0.5, same_method, succeeds
    sent = call.path if "Path" in form.key else call.url
    fits = form.regex is not None and form.regex.fullmatch(sent)
    return 1.0 if fits else SequenceMatcher(None, form.text, sent[:500]).ratio(), same_method, succeeds


def _conditions_of(entry: Entry, call: Call) -> Iterator[_Condition]:
    request = {key: value for key, value in (entry.mapping.get("request") or {}).items() if value is not None}
    url = {key: request[key] for key in URL_KEYS if key in request}
    for key, wanted in request.items():
        if key in url:
            yield _Condition(key, wanted, call.path if "Path" in key else call.url, url, weight=10)
        elif key == "method":
            yield _Condition(key, wanted, call.method, {key: wanted}, weight=3)
        elif key == "pathParameters":
            yield _Condition(key, wanted, call.path, {**url, key: wanted})
        elif key in _NAMED:
            for name, matcher in wanted.items():
                sent = _sent(call, key, name)
                yield _Condition(f"{_NAMED[key]} {name}", matcher, sent, {key: {name: matcher}})
        elif key in ("bodyPatterns", "multipartPatterns"):
            yield from (_Condition("body", pattern, call.text, {key: [pattern]}) for pattern in wanted)
        else:
            yield _Condition(key, wanted, "something else", {key: wanted})


def _sent(call: Call, kind: str, name: str) -> object:
    if kind == "formParameters":
        return call.text
    if kind == "queryParameters":
        return call.query.get(name)
    return call.headers.get(name) if kind == "headers" else "another value, or none"


def _text(value: object) -> str:
    """Format a value. A matcher's operand gets no quotes, so that redaction masks all of a secret."""
    if isinstance(value, dict):
        text = ", ".join(
            f"{key} {operand if isinstance(operand, str) else json.dumps(operand)}"
            for key, operand in value.items()
        )
    else:
        text = str(value) if value else "(nothing)"
    return text[:2000]
