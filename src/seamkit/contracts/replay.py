"""The live check: replays each stub against a real WireMock, and checks the response that it renders.

Each stub is loaded, and sent requests that were derived from its matchers until it answers one. If another
stub answers them all, it is replayed again at the top priority. A stub that never answers is unchecked. For
an operation that no request reached, schemathesis generates requests.
"""

from __future__ import annotations

import gzip
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from seamkit.config.limits import Unreadable
from seamkit.contracts.contract import Contract
from seamkit.contracts.documents import Documents, Node
from seamkit.contracts.findings import (
    TEMPLATED,
    ContractFinding,
    error,
    is_injected,
    unchecked,
    verdict_of,
    waive,
    warning,
)
from seamkit.contracts.mappings import status_of
from seamkit.contracts.operations import Operation
from seamkit.contracts.report import PartnerResult, StubResult
from seamkit.contracts.routing import Router, url_form
from seamkit.contracts.sample_requests import Probe, addresses, derive
from seamkit.contracts.schema_walker import choice_lists
from seamkit.core.errors import SeamkitError, describe
from seamkit.network.http import HttpClient

_TOP_PRIORITY, _BOTTOM_PRIORITY = -1_000_000, 1_000_000
_TIMEOUT = 60.0
_DELAYS = ("fixedDelayMilliseconds", "delayDistribution", "chunkedDribbleDelay")
_LEFT_AS_WRITTEN = "%/:=&?~+!$,;'@()*[]"
_GENERATED_REQUESTS = 5
_MAX_DEPTH = 6
_KEYWORDS_FOR_GENERATING = (
    *("type", "format", "enum", "const", "pattern", "multipleOf", "minimum", "maximum", "exclusiveMinimum"),
    *("exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)


@dataclass
class _Trial:
    """The replay of one stub."""

    static: StubResult
    id: str | None = None
    probes: list[Probe] = field(default_factory=list)
    #: The request that reached the stub, and its answer.
    hit: tuple[Probe, Answer] | None = None
    findings: list[ContractFinding] = field(default_factory=list)

    @property
    def mapping(self) -> dict[str, Any]:
        return self.static.stub.mapping


def replay(url: str, static: PartnerResult) -> PartnerResult:
    """Add the live findings to `static`. The WireMock at `url` must have the body files and no stubs."""
    return _Replay(WireMock(url), static).run()


class _Replay:
    def __init__(self, server: WireMock, static: PartnerResult) -> None:
        self._server = server
        self._static = static
        self._prefix = static.partner.strip_prefix
        self._contract = Contract(static.partner.spec, self._prefix, static.partner.overlay)
        self._operations = {operation.label: operation for operation in self._contract.operations}
        self._trials = [_Trial(stub) for stub in static.stubs]
        self._by_id: dict[str | None, _Trial] = {}

    def run(self) -> PartnerResult:
        # Else the server would search for the nearest stub at each miss.
        self._server.load({"priority": _BOTTOM_PRIORITY, "response": {"status": 404}})
        for trial in self._trials:
            self._load(trial)
        loaded = list(self._by_id.values())
        rivals = [self._send(trial, trial.id) for trial in loaded]
        unanswered = list(self._unanswered())
        # Last, as a promoted copy stays in the way of other stubs.
        for trial, rival in zip(loaded, rivals, strict=True):
            if not trial.hit:
                self._replay_at_top_priority(trial, rival)
        results = tuple(self._result(trial) for trial in self._trials)
        return replace(self._static, stubs=results, findings=(*self._static.findings, *unanswered))

    def _load(self, trial: _Trial) -> None:
        if trial.static.stub.problem:
            return
        try:
            trial.id = self._server.load(trial.mapping)
        except Rejected as reason:
            trial.findings.append(error("ERR_CONTRACT_LIVE_NOT_LOADED", f"the stub was not loaded: {reason}"))
            return
        self._by_id[trial.id] = trial
        operation = self._operations.get(trial.static.operation or "")
        for maximal, source in ((False, operation), (True, operation), (False, None), (True, None)):
            # WireMock coerces many a value whose type we do not expect. Such a stub stays unchecked.
            with suppress(Unreadable, ValueError, TypeError, LookupError, AttributeError, OverflowError):
                trial.probes.append(
                    derive(trial.mapping.get("request") or {}, source, self._prefix, maximal=maximal)
                )

    def _send(self, trial: _Trial, id: str | None) -> _Trial | None:
        """Send the stub's requests until it answers one. If it never does, return the stub that did."""
        rival = None
        scenario, state = trial.mapping.get("scenarioName"), trial.mapping.get("requiredScenarioState")
        for probe in dict.fromkeys(trial.probes):
            if scenario is not None and state is not None:
                self._server.set_scenario(scenario, state)
            answer = self._server.send(probe)
            # A response that cannot be rendered is the server's own error page, which names no stub.
            if answer.stub == id or (answer.stub is None and answer.status == 500 and id != trial.id):
                trial.hit = probe, answer
                return None
            rival = rival or self._by_id.get(answer.stub)
        return rival

    def _unanswered(self) -> Iterator[ContractFinding]:
        """Warn of each operation that no stub answers."""
        hits = [trial.hit[0] for trial in self._trials if trial.hit]
        answered = {self._contract.find(probe.method, probe.url) for probe in hits}
        reachable = set(self._reachable())
        for operation in self._contract.operations:
            if operation in answered:
                continue
            # Generating takes far longer than routing.
            reason = (
                self._try_generated(operation) if operation in reachable else "none has its method and path"
            )
            if reason:
                message = f"no stub answers {operation.label}: {reason}"
                yield warning("ERR_CONTRACT_LIVE_UNANSWERED", message, operation.node.pointer)

    def _reachable(self) -> Iterator[Operation]:
        router = Router(self._contract.operations, self._prefix)
        for trial in self._by_id.values():
            request = trial.mapping.get("request") or {}
            try:
                routed = [route.operation for route in router.routes(url_form(request))]
            except Unreadable:
                routed = self._contract.operations
            yield from (found for found in routed if request.get("method") in (None, "ANY", found.method))

    def _try_generated(self, operation: Operation) -> str | None:
        """Send generated requests. Return None if a stub answers one, and else what went wrong."""
        try:
            probes = generate(operation)
        except Exception as problem:
            return f"no derived request reached it, and none could be generated ({describe(problem)[:200]})"
        for probe in probes:
            for url in addresses(operation, self._prefix, probe.url):
                if self._server.send(replace(probe, url=url)).stub in self._by_id:
                    return None
        return f"{len(probes)} generated request(s) went unmatched"

    def _replay_at_top_priority(self, trial: _Trial, rival: _Trial | None) -> None:
        self._send(trial, self._server.load({**trial.mapping, "priority": _TOP_PRIORITY}))
        known = any(finding.code == "ERR_CONTRACT_SHADOWED" for finding in trial.static.findings)
        if not trial.hit:
            tried = f" ({trial.probes[0].method} {trial.probes[0].url})" if trial.probes else ""
            message = f"no request could be derived that this stub answers{tried}"
            trial.findings.append(unchecked(message, at=("request",), code="ERR_CONTRACT_LIVE_NOT_REPLAYED"))
        elif rival and not known:
            other = f"{rival.static.stub.file}:{rival.static.stub.line}"
            message = f"{other} answers each request derived from this stub, which was then replayed alone"
            trial.findings.append(warning("ERR_CONTRACT_LIVE_OTHER_STUB", message, at=("request",)))

    def _result(self, trial: _Trial) -> StubResult:
        static = trial.static.findings
        if trial.hit and (rendered := self._check_rendered(trial, *trial.hit)) is not None:
            static = tuple(finding for finding in static if finding.code != TEMPLATED)
            known = {(finding.code, finding.pointer) for finding in static}
            trial.findings += [
                finding for finding in rendered if (finding.code, finding.pointer) not in known
            ]
        return replace(trial.static, findings=(*static, *waive(trial.mapping, trial.findings)))

    def _check_rendered(self, trial: _Trial, probe: Probe, answer: Answer) -> list[ContractFinding] | None:
        """Check the rendered response. Return None if the replay cannot decide."""
        response = trial.mapping.get("response") or {}
        templated = any(finding.code == TEMPLATED for finding in trial.static.findings)
        operation = self._contract.find(probe.method, probe.url)
        if response.get("fault") or not operation or operation.label != trial.static.operation:
            return None
        if answer.status is None or answer.status != status_of(trial.mapping) or not answer.stub:
            text = answer.body.decode(errors="replace").partition("</title>")[0].rpartition("<title>")[2]
            message = f"WireMock answered {answer.status} in place of the stub's response: {text[:300]}"
            findings = [error("ERR_CONTRACT_LIVE_NOT_RENDERED", message, at=("response",))]
        else:
            injected = is_injected(trial.mapping)
            findings = self._contract.check_response(
                probe.method, probe.url, answer.status, answer.headers, answer.body, injected=injected
            )
        if templated and verdict_of(findings) == "drift":
            # A template that echoes a request is only as valid as that request.
            sent = self._contract.check_request(probe.method, probe.url, dict(probe.headers), probe.body)
            may_echo = "request." in json.dumps(response) or "bodyFileName" in response
            if may_echo and verdict_of(sent) == "drift":
                return None
        return [finding if finding.at else replace(finding, at=("response",)) for finding in findings]


class Rejected(Exception):
    """WireMock would not load a mapping."""


@dataclass(frozen=True)
class Answer:
    """WireMock's response to a `Probe`."""

    #: The id of the stub that answered.
    stub: str | None
    #: None after a connection fault.
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


class WireMock:
    """A client for the WireMock that the stubs are replayed against."""

    def __init__(self, url: str) -> None:
        self._url = url

    def load(self, mapping: dict[str, Any]) -> str:
        """Add the stub, without its delays, and return its id."""
        stub = {key: value for key, value in mapping.items() if key not in ("id", "uuid", "persistent")}
        if isinstance(response := stub.get("response"), dict):
            stub["response"] = {key: value for key, value in response.items() if key not in _DELAYS}
        answer = self._admin("POST", "/mappings", stub)
        if answer.status != 201:
            raise Rejected(" ".join(answer.body.decode(errors="replace").split()))
        return str(json.loads(answer.body)["id"])

    def set_scenario(self, name: str, state: str) -> None:
        """Put a scenario in a state."""
        self._admin("PUT", f"/scenarios/{quote(str(name), safe='')}/state", {"state": state})

    def send(self, probe: Probe) -> Answer:
        """Send the request, and find out which stub answered."""
        try:
            return self._exchange(probe)
        except OSError:
            # A fault has no headers, so only the journal knows its stub.
            events = json.loads(self._admin("GET", "/requests").body)["requests"]
            return Answer(events[0].get("stubMapping", {}).get("id") if events else None)

    def _admin(self, method: str, path: str, body: object = None) -> Answer:
        payload = json.dumps(body).encode() if body else b""
        try:
            return self._exchange(Probe(method, f"/__admin{path}", body=payload))
        except OSError as error:
            raise SeamkitError(
                "INTEGRATION.WIREMOCK.UNREACHABLE", f"WireMock stopped answering: {error!r}"
            ) from None

    def _exchange(self, probe: Probe) -> Answer:
        url = quote(probe.url, safe=_LEFT_AS_WRITTEN)
        headers = [header for header in probe.headers if header[0].lower() != "content-length"]
        # A connection of its own, as the client would send a request again that a kept one lost to a fault.
        with HttpClient(self._url, timeout=_TIMEOUT) as client:
            response = client.request(probe.method, url, probe.body, headers=headers)
        body = response.body
        if response.headers.get("Content-Encoding") == "gzip":
            with suppress(OSError, EOFError):
                body = gzip.decompress(body)
        return Answer(response.headers.get("Matched-Stub-Id"), response.status, dict(response.headers), body)


def generate(operation: Operation) -> list[Probe]:
    """Generate valid requests, whose URLs have no base path. schemathesis's errors pass through."""
    # It would fetch any reference that is a URL, so it is shown a copy that has none.
    schema = schemathesis.openapi.from_dict(_required_part(operation))
    probes = []

    @settings(
        max_examples=_GENERATED_REQUESTS,
        phases=[Phase.generate],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[operation.path][operation.method].as_strategy())
    def collect(case: schemathesis.Case[Any]) -> None:
        sent = requests.Request(**case.as_transport_kwargs(base_url="http://127.0.0.1")).prepare()
        body = sent.body.encode() if isinstance(sent.body, str) else sent.body
        headers = tuple((name, str(value)) for name, value in sent.headers.items())
        probes.append(
            Probe(operation.method, sent.path_url, headers, body if isinstance(body, bytes) else b"")
        )

    with warnings.catch_warnings(action="ignore"):
        collect()
    return probes


def _required_part(operation: Operation) -> dict[str, Any]:
    documents = operation.documents
    described: dict[str, Any] = {"responses": {"default": {"description": ""}}}
    described["parameters"] = [
        {
            "name": parameter.name,
            "in": location,
            "required": True,
            "schema": _inlined(parameter.schema, documents),
        }
        for location in ("path", "query", "header", "cookie")
        for parameter in operation.parameters(location)
        if parameter.required or location == "path"
    ]
    if (body := operation.request_body()) and body.schemas:
        name = next((name for name in body.schemas if "json" in name), next(iter(body.schemas)))
        media_type = "application/json" if "*" in name else name
        content = {media_type: {"schema": _inlined(body.schemas[name], documents)}}
        described["requestBody"] = {"required": True, "content": content}
    version = "3.1.0" if str(documents.root.get("openapi")).startswith("3.1") else "3.0.3"
    paths = {operation.path: {operation.method.lower(): described}}
    return {"openapi": version, "info": {"title": "", "version": ""}, "paths": paths}


def _inlined(node: Node, documents: Documents, depth: int = 0) -> dict[str, Any]:
    node = documents.follow(node)
    if depth > _MAX_DEPTH:
        return {}
    schema = {key: node.get(key) for key in _KEYWORDS_FOR_GENERATING if _is_plain(node.get(key))}
    if node.get("items"):
        schema["items"] = _inlined(node["items"], documents, depth + 1)
    if parts := node["allOf"].elements() + [branches[0] for branches in choice_lists(node).values()]:
        schema["allOf"] = [_inlined(part, documents, depth + 1) for part in parts]
    declared = node["properties"]
    required = [
        name for name in node["required"].strings() if not documents.follow(declared[name]).get("readOnly")
    ]
    if required:
        schema["required"] = required
        schema["properties"] = {name: _inlined(declared[name], documents, depth + 1) for name in required}
    if (declared.value or required) and depth == 0 and "allOf" not in schema:
        schema |= {"type": "object", "additionalProperties": False}
    return schema


def _is_plain(value: object) -> bool:
    """schemathesis takes an object with "$ref" for a reference even where it is data, as in an enum."""
    values = value if isinstance(value, list) else [value]
    return value is not None and not any(isinstance(item, dict | list) for item in values)
