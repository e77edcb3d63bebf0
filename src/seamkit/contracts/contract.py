"""`Contract` loads one partner's spec, and checks a stub, a request or a response against it.

A check never passes what it did not look at: a part that cannot be checked gives an `unchecked` finding,
which blocks as an error does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from seamkit.config.limits import Unreadable
from seamkit.contracts.documents import ON_DISK, Documents, Files
from seamkit.contracts.findings import (
    ContractFinding,
    badness,
    check_tags,
    error,
    unchecked,
    verdict_of,
    waive,
    waive_request,
    warning,
)
from seamkit.contracts.mappings import broken_parts, method_of, reply_of
from seamkit.contracts.matcher_checks import check_body_matchers, check_url_and_parameters, why_never_matches
from seamkit.contracts.media import Headers, header_lists
from seamkit.contracts.operations import Operation, read_operations, token_operations
from seamkit.contracts.routing import Route, Router, UrlForm, exact_url, url_form
from seamkit.contracts.traffic_checks import Reply, carries_body, check_request, check_response


class Contract:
    """A loaded spec. Raises `ConfigError` if the spec or overlay is unusable or has a remote `$ref`.

    Each `url` is a path and query as they were sent, with the gateway's prefix.
    """

    def __init__(
        self, spec: Path, strip_prefix: str = "", overlay: Path | None = None, files: Files = ON_DISK
    ) -> None:
        self.documents = Documents(spec, overlay, files)
        self.operations = list(read_operations(self.documents))
        implied = token_operations(self.documents, self.operations)
        self.router = Router([*self.operations, *implied], strip_prefix)

    def find(self, method: str, url: str) -> Operation | None:
        """The operation that a request is for."""
        routes = find_routes(self.router, method.upper(), exact_url(url))
        return None if isinstance(routes, ContractFinding) else routes[0].operation

    def examine(
        self,
        mapping: Mapping[str, Any],
        files: Path | None = None,
        changes: Sequence[ContractFinding] | None = None,
    ) -> MappingResult:
        """Check one mapping, with its waivers applied.

        `files` is the `__files` folder, and `changes` what a comparison of two specs found for the stub.
        """
        outcome = check_mapping(self.router, mapping, files)
        findings = list(dict.fromkeys([*(changes or ()), *outcome.findings]))
        remarks = check_tags(mapping, findings, compared=changes is not None)
        return replace(outcome, findings=waive(mapping, findings) + remarks)

    def check_stub(self, mapping: Mapping[str, Any], files: Path | None = None) -> list[ContractFinding]:
        """Check one mapping as `examine` does, and return only the findings."""
        return self.examine(mapping, files).findings

    def check_request(
        self,
        method: str,
        url: str,
        headers: Headers,
        body: bytes,
        *,
        security: bool = False,
        answered_by: Mapping[str, Any] | None = None,
    ) -> list[ContractFinding]:
        """Check a request, with its credentials if `security`. The waivers of `answered_by` apply."""
        form, lists = exact_url(url), header_lists(headers)
        routes = find_routes(self.router, method.upper(), form)
        if isinstance(routes, ContractFinding):
            findings = [routes]
        else:
            checked = (check_request(route, form.query, lists, body, security=security) for route in routes)
            findings = min(map(list, checked), key=len)
        if answered_by and any(finding.blocks for finding in findings):
            matched = check_mapping(self.router, {"request": answered_by.get("request")}, None)
            return waive_request(answered_by, findings, matched.findings)
        return findings

    def check_response(
        self, method: str, url: str, status: int, headers: Headers, body: bytes, *, injected: bool = False
    ) -> list[ContractFinding]:
        """Check a response. An `injected` failure need not be in the spec."""
        routes = find_routes(self.router, method.upper(), exact_url(url))
        if isinstance(routes, ContractFinding):
            return [routes]
        reply = Reply(status, header_lists(headers), body, injected)
        return min((list(check_response(route.operation, reply)) for route in routes), key=len)


@dataclass(frozen=True)
class MappingResult:
    """The findings about one mapping, and the operations that it concerns."""

    findings: list[ContractFinding]
    #: The operation that the mapping was checked against.
    operation: Operation | None = None
    #: Every operation whose requests the mapping can answer.
    reached: tuple[Operation, ...] = ()
    #: The same as `operation`, or None for a stub that takes any URL and so depends on no operation.
    used: Operation | None = None


def check_mapping(router: Router, mapping: Mapping[str, Any], files: Path | None) -> MappingResult:
    """Check a mapping's grammar, request matchers and response. Waivers are not applied."""
    if broken := broken_parts(mapping):
        return MappingResult(broken)
    request = mapping.get("request") or {}
    reply, findings = reply_of(mapping, files)
    if request.get("customMatcher"):
        at = ("request", "customMatcher")
        findings.append(unchecked("a custom matcher decides what it matches", at=at))
    try:
        form = url_form(request)
        findings += why_never_matches(request, form)
        routes = find_routes(router, method_of(request), form)
        if isinstance(routes, ContractFinding):
            # The leading slash, say, is the one cause of both.
            explained = any(
                finding.code == "ERR_CONTRACT_NEVER_MATCHES" and finding.at == routes.at
                for finding in findings
            )
            return MappingResult(findings if explained else [*findings, routes])
        outcome = _best_fit(routes, form, request, reply)
    except Unreadable as problem:
        findings.append(unchecked(f"the URL pattern cannot be analysed: {problem}", at=("request",)))
        return MappingResult(findings)
    if reply and outcome.operation and not carries_body(outcome.operation, reply.status):
        findings = [
            finding for finding in findings if not (finding.unchecked and finding.at == reply.body_at)
        ]
    reached = tuple(route.operation for route in routes)
    used = None if form.is_catch_all and len(reached) > 1 else outcome.operation
    return MappingResult(findings + outcome.findings, outcome.operation, reached, used)


def operation_of(router: Router, mapping: Mapping[str, Any], files: Path | None) -> Operation | None:
    """The operation that the mapping depends on. The checks run only if its URL fits several."""
    if not broken_parts(mapping):
        request = mapping.get("request") or {}
        with suppress(Unreadable):
            routes = find_routes(router, method_of(request), url_form(request))
            if isinstance(routes, list):
                return check_mapping(router, mapping, files).used if len(routes) > 1 else routes[0].operation
    return None


def find_routes(router: Router, method: str, form: UrlForm) -> list[Route] | ContractFinding:
    """The routes that fit the method and URL, closest first, or a finding that says why none does."""
    routes = router.routes(form)
    if not routes:
        path = form.path or form.text
        message = f"the spec has no path for {path}.{router.hint(path)}"
        return error("ERR_CONTRACT_UNKNOWN_PATH", message, "#/paths", ("request", form.key))
    accepted = ("GET", "HEAD") if method == "GET_OR_HEAD" else (method,)
    fitting = [route for route in routes if method == "ANY" or route.operation.method in accepted]
    if not fitting:
        nearest = routes[0].operation
        methods = " or ".join(
            route.operation.method for route in routes if route.operation.path == nearest.path
        )
        message = f"the method of {nearest.path}: expected {methods}, got {method}"
        return error("ERR_CONTRACT_UNKNOWN_METHOD", message, nearest.item.pointer, ("request", "method"))
    return fitting if form.regex else [route for route in fitting if route.misfit == fitting[0].misfit]


def _best_fit(
    routes: list[Route], form: UrlForm, request: Mapping[str, Any], reply: Reply | None
) -> MappingResult:
    """Check the stub against the operations that its URL pattern reaches, and keep the best result.

    The stub must fit one of the closest operations. A more distant one counts only if the stub fits it with
    no finding at all, because a loose schema somewhere would otherwise excuse anything.
    """
    best: MappingResult | None = None
    for route in routes:
        is_closest = route.misfit == routes[0].misfit or form.is_catch_all
        if best and (not best.findings or (not is_closest and verdict_of(best.findings) != "drift")):
            break
        findings = _check_route(route, form, request, reply)
        if best is None or not findings or (is_closest and badness(findings) < badness(best.findings)):
            best = MappingResult(findings, route.operation)
    assert best is not None
    return best


def _check_route(
    route: Route, form: UrlForm, request: Mapping[str, Any], reply: Reply | None
) -> list[ContractFinding]:
    operation = route.operation
    findings = [*check_url_and_parameters(route, form, request), *check_body_matchers(operation, request)]
    if route.other_slash and not form.regex:
        message = f"the stub's path and the spec's, {operation.path}, differ by a trailing slash"
        findings.append(
            warning("ERR_CONTRACT_TRAILING_SLASH", message, operation.item.pointer, ("request", form.key))
        )
    return findings + list(check_response(operation, reply) if reply else ())
