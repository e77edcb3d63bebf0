"""What a test calls: `WireMockLease`, and the `/__admin` at its address.

That admin API acts on this lease alone, because the server's own would reset every worker.
"""

import posixpath
import re
import warnings
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any
from urllib.parse import unquote

from seamkit.config.limits import Unreadable
from seamkit.contracts import lenient_json
from seamkit.contracts.partners import FAULTS
from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.network.http import HttpDialect
from seamkit.services.wiremock.activity import UNSET, Call, is_for, show
from seamkit.services.wiremock.admin import Refused
from seamkit.services.wiremock.proxy import Exchange, LeaseProxy, Request, encode_response
from seamkit.services.wiremock.reset import Session, State
from seamkit.services.wiremock.stubs import TAG, evict, forget_requests, from_journals
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo

_UNMATCHED_REMEDY = (
    "Correct the request, or add a stub for it. Where the partner itself would answer 404, stub that status."
)
_SUPPORTED = (
    "GET health, version, mappings and requests; "
    "POST mappings, mappings/import, requests/find, requests/count, reset, "
    "mappings/reset and scenarios/reset; "
    "PUT scenarios/NAME/state; DELETE requests and mappings/ID, and on a dedicated server mappings"
)


class WireMockLease(CheckpointLease[State]):
    """One worker's stand-in for a partner's API."""

    dialect = HttpDialect

    def __init__(
        self, request: LeaseRequest, session: Session, on_unmatched: str, hosts: Sequence[str] = ()
    ) -> None:
        self._session = session
        self._default_on_unmatched = self._on_unmatched = on_unmatched
        self._reported: set[object] = set()
        #: Errors and warnings from before a checkpoint, which the next `verify` reports.
        self._pending: tuple[list[SeamkitError], list[SeamkitError]] = [], []
        self._exercised = False
        # A stub that is built from a method and a path outranks every stub of the contract.
        self._priority = session.stubs.best_priority() - 1
        self._is_dedicated = request.restart is not None
        self._certificate_env: dict[str, str] = {}
        with ExitStack() as listeners:
            proxy = listeners.enter_context(closing(LeaseProxy(session.admin.connect, self._handle)))
            super().__init__(request, proxy.url)
            if hosts:
                from seamkit.network.hosts import Hosts

                space = request.workspace
                bundle = space.folder / f"authority-{request.owner.worker}.pem" if space else None
                named = listeners.enter_context(closing(Hosts(hosts, (self.host, self.port), bundle)))
                self._certificate_env = named.env
            self._listeners = listeners.pop_all()
        self.start_from(session.seeded)

    @property
    def env(self) -> dict[str, str]:
        """The filled-in `export` table. With `hosts`, also the variables that make clients trust it."""
        return self._certificate_env | super().env

    def stub(
        self,
        method: str | Mapping[str, Any],
        path: str = "",
        *,
        status: int = 200,
        json: Any = UNSET,
        body: str | bytes | None = None,
        headers: Mapping[str, str] | None = None,
        delay: float = 0.0,
        times: int | None = None,
    ) -> None:
        """Answer requests for `method` and `path` until the test ends, or add a whole mapping.

        The stub comes before those of the contract, while a whole mapping keeps its own priority. `path` may
        hold `{name}` segments or an exact query. `delay` is in seconds. After exactly `times` requests, even
        concurrent ones, other stubs answer again.

        Raises `ERR_STUB_BREAKS_CONTRACT` if the stub disagrees with the spec.
        """
        __tracebackhide__ = True
        if isinstance(method, str):
            self._add(method, path, _response_definition(status, json, body, headers, delay), times)
        else:
            self._session.add(dict(method))

    def fault(
        self,
        method: str,
        path: str,
        kind: int | str = "CONNECTION_RESET_BY_PEER",
        *,
        times: int | None = None,
        headers: Mapping[str, str] | None = None,
        json: Any = UNSET,
        body: str | bytes | None = None,
    ) -> None:
        """Fail requests for `method` and `path`, with a status or by breaking the connection.

        `kind` is a status, or one of `CONNECTION_RESET_BY_PEER`, `EMPTY_RESPONSE`, `MALFORMED_RESPONSE_CHUNK`
        and `RANDOM_DATA_THEN_CLOSE`. A status can come with `headers`, such as `Retry-After`, and a body.
        None of these is checked against the spec.
        """
        __tracebackhide__ = True
        if isinstance(kind, int):
            response = _response_definition(kind, json, body, headers, 0)
        elif kind.upper() not in FAULTS:
            raise ValueError(f"a fault is a status or one of {', '.join(FAULTS)}, not {kind!r}")
        elif json is not UNSET or body is not None or headers:
            raise TypeError(f"{kind} sends no response: `headers`, `json` and `body` go with a status")
        else:
            response = {"fault": kind.upper()}
        self._add(method, path, response, times, as_fault=True)

    def set_scenario(self, name: str, state: str) -> None:
        """Put a scenario in a state, until the test ends."""
        states = self._session.stubs.states(name)
        if state not in states:
            known = f"its states are {sorted(states)}" if states else "no stub is in that scenario"
            raise ValueError(f"cannot put the scenario {name!r} in the state {state!r}: {known}")
        self._session.set_scenario(name, state)

    def requests(
        self, method: str | None = None, path: str | None = None, *, correlation_id: str | None = None
    ) -> list[Call]:
        """This test's requests, after those of the wider fixtures that it has, oldest first.

        A correlation id may be in a header, the URL or the body.
        """
        self._session.note_read()
        journal = self._session.journal
        calls = (*journal.earlier, *journal.calls)
        return [call for call in calls if is_for(call, method, path, correlation_id)]

    def begin(self, test: TestInfo) -> None:
        """Read the test's options `check_contract` and `on_unmatched`."""
        if self._session.journal.calls:
            self._session.rewind(self.states[-1])
        self._session.checking = bool(test.options.get("check_contract", True))
        self._on_unmatched = test.options.get("on_unmatched", self._default_on_unmatched)
        if self._on_unmatched not in ("warn", "fail", "ignore"):
            raise ValueError(f'on_unmatched is "warn", "fail" or "ignore", not {self._on_unmatched!r}')

    def verify(self) -> None:
        """Fail the test for a request that broke the spec, or that no stub matched."""
        __tracebackhide__ = True
        self._collect_findings()
        findings, self._pending = self._pending, ([], [])
        self._raise_or_warn(*findings)

    def evidence(self) -> Mapping[str, str]:
        """The contract's findings, the unmatched requests and the journal."""
        journal = self._session.journal
        self._collect_findings()
        (problems, _), self._pending = self._pending, ([], [])
        sections = {
            "contract": [str(problem) for problem in problems],
            "unmatched requests": list(dict.fromkeys(journal.unmatched.values())),
            "journal": [show(call) for call in journal.calls] or ["No request was sent."],
        }
        return {title: self._masked(parts) for title, parts in sections.items() if parts}

    def activity(self) -> Activity:
        """Report a request or a new stub as a write, since a reset must remove both."""
        activity, self._session.activity = self._session.activity, "none"
        return activity

    def was_exercised(self) -> bool:
        """Whether a request has reached the partner since the last reset. Adding a stub is not enough."""
        return self._exercised

    def touched(self) -> Collection[str] | None:
        """The parts of the spec that this test used."""
        self._session.check_traffic()
        return self._session.checks.take_uses() if self._session.checks else None

    def capture(self) -> State:
        """The present stubs, scenario states and requests."""
        self._collect_findings()
        return self._session.capture()

    def restart(self) -> None:
        """Kill a dedicated server, and bring it back with the lease's stubs and scenario states."""
        states = self._session.stubs.moved_scenarios()
        super().restart()
        self._session.stubs.reload(states)
        self._session.note_read()

    def restore(self, state: State) -> None:
        """Remove the test's stubs and requests, and put its scenarios back."""
        __tracebackhide__ = True
        try:
            findings = self._take_findings()
        finally:
            self._reported.clear()
            self._session.checking, self._on_unmatched = True, self._default_on_unmatched
            self._exercised = False
            self._session.rewind(state)
        self._raise_or_warn(*findings)

    def close(self) -> None:
        """Close the lease's port, and remove all that the lease has on the server."""
        self._listeners.close()
        with closing(self._session.admin) as admin:
            evict(admin, self._session.stubs.name)

    def _handle(self, request: Request, exchange: Exchange) -> bytes | None:
        if _is_for_admin_api(request, self._session.admin.base_path):
            return _answer_admin_request(self._session, request, dedicated=self._is_dedicated)
        self._session.activity, self._exercised = "written", True
        return self._session.journal.relay(request, exchange)

    def _add(
        self, method: str, path: str, response: dict[str, Any], times: int | None, *, as_fault: bool = False
    ) -> None:
        __tracebackhide__ = True
        if times is not None and times < 1:
            raise ValueError(f"times must be at least 1, not {times}")
        request = _request_pattern(method, path)
        mapping = {"priority": self._priority, "request": request, "response": response}
        self._session.add(mapping, f"for {method.upper()} {path}", times=times, as_fault=as_fault)

    def _collect_findings(self) -> None:
        for carried, found in zip(self._pending, self._take_findings(), strict=True):
            carried += found

    def _take_findings(self) -> tuple[list[SeamkitError], list[SeamkitError]]:
        """The errors and the warnings that have not been reported yet."""
        session, journal = self._session, self._session.journal
        session.check_traffic()
        problems, session.problems = session.problems, []
        if journal.lost and journal not in self._reported:
            self._reported.add(journal)
            problems = [_stubs_lost()]
        unmatched = {
            call: text for call, text in journal.unmatched.copy().items() if call not in self._reported
        }
        self._reported.update(unmatched)
        if not unmatched or self._on_unmatched == "ignore":
            return problems, []
        cause = f"{len(unmatched)} request(s) to {self.server.key} matched no stub, and got a 404"
        evidence = self._masked(dict.fromkeys(unmatched.values()))
        miss = RuleViolation("ERR_REQUEST_UNMATCHED", cause, evidence, _UNMATCHED_REMEDY)
        return ([*problems, miss], []) if self._on_unmatched == "fail" else (problems, [miss])

    def _masked(self, parts: Collection[str]) -> str:
        text, checks = "\n".join(parts), self._session.checks
        return checks.masked(text) if checks else text

    def _raise_or_warn(self, problems: list[SeamkitError], warned: list[SeamkitError]) -> None:
        __tracebackhide__ = True
        if problems:
            first, *others = [*problems, *warned]
            evidence = "\n".join([first.evidence, *map(str, others)])
            raise RuleViolation(first.code, first.cause, evidence, first.remedy)
        for problem in warned:
            warnings.warn(str(problem), stacklevel=1)


def _stubs_lost() -> SeamkitError:
    return SeamkitError(
        "INTEGRATION.WIREMOCK.STUBS_LOST",
        "a request did not reach this worker's stubs; they are loaded again for the next test",
        remedy="Do not reset a shared WireMock through its own /__admin while tests use it, "
        "and keep the priorities of its other stubs between -1,000,000 and 1,000,000.",
    )


def _request_pattern(method: str, path: str) -> dict[str, Any]:
    if not path.startswith("/"):
        raise ValueError(f"a stub's path must start with a slash, or it never matches: {path!r}")
    form = "urlPath"
    if "?" in path:
        form = "url"
    elif re.search(r"\{\w+\}", path):
        form = "urlPathTemplate"
    return {"method": method.upper(), form: path}


def _response_definition(
    status: int, json: Any, body: str | bytes | None, headers: Mapping[str, str] | None, delay: float
) -> dict[str, Any]:
    built: dict[str, Any] = {"status": status, "headers": dict(headers or {})}
    if json is not UNSET:
        if body is not None:
            raise TypeError("give a stub `json` or `body`, not both")
        built |= {"body": "null"} if json is None else {"jsonBody": json}
        if not any(name.lower() == "content-type" for name in built["headers"]):
            built["headers"]["Content-Type"] = "application/json"
    elif isinstance(body, bytes):
        built["base64Body"] = b64encode(body).decode()
    elif body is not None:
        built["body"] = body
    if delay:
        built["fixedDelayMilliseconds"] = round(delay * 1000)
    return built


def _is_for_admin_api(request: Request, base_path: str) -> bool:
    """Whether the server could take the request for one to its admin API, however its path is spelled."""
    written = re.sub(r"^\w+://[^/?#]*", "", request.target)
    path = unquote(re.sub(r";[^/]*", "", re.split("[?#]", written)[0])).replace("\\", "/")
    resolved = posixpath.normpath(re.sub("/+", "/", f"/{base_path}/{path}"))
    leaves_the_server = not f"{resolved}/".startswith(f"{base_path.rstrip('/')}/")
    return leaves_the_server or f"{resolved}/".startswith(f"{base_path.rstrip('/')}/__admin/")


def _answer_admin_request(session: Session, request: Request, *, dedicated: bool) -> bytes:
    """The whole response to a request for the admin API."""
    session.note_read()
    try:
        status, content = _route_admin_request(session, request, dedicated)
    except Refused as error:
        status, content = error.status, error.evidence
    except (SeamkitError, Unreadable) as error:
        if isinstance(error, RuleViolation):
            session.problems.append(error)
        status, content = 422, str(error)
    return encode_response(status, content, request.method)


def _route_admin_request(session: Session, request: Request, dedicated: bool) -> tuple[int, object]:
    path = request.target.partition("?")[0].removeprefix("/__admin").rstrip("/")
    admin, journal = session.admin, session.journal
    match request.method, path if request.target.startswith("/__admin") else "":
        case "GET", "/health" | "/version":
            return 200, admin.call("GET", path)
        case "GET", "/mappings":
            mappings = [{**entry.mapping, "id": id} for id, entry in reversed(session.stubs.entries.items())]
            return 200, {"mappings": mappings, "meta": {"total": len(mappings)}}
        case "POST", "/mappings":
            mapping = _json_object(request)
            return 201, {**mapping, "id": session.add(mapping)}
        case "POST", "/mappings/import":
            # As in WireMock, the first of an import is the newest.
            for mapping in reversed(_json_object(request).get("mappings") or []):
                session.add(mapping)
            return 200, ""
        case "DELETE", "/mappings" if dedicated:
            session.remove(list(session.stubs.entries))
            return 200, ""
        case "DELETE", _ if path.startswith("/mappings/"):
            wanted, entries = path.removeprefix("/mappings/"), session.stubs.entries.items()
            session.remove(ids := [id for id, entry in entries if wanted in (id, entry.mapping.get("id"))])
            return 200 if ids else 404, ""
        case ("DELETE", "/requests") | ("POST", "/requests/reset"):
            forget_requests(admin, journal.tag)
            journal.listed_tags, session.activity = (journal.tag,), "written"
            return 200, ""
        case "GET", "/requests":
            events = admin.call("GET", path)["requests"]
            starts = tuple(f"{tag}/" for tag in journal.listed_tags)
            own = [event for event in events if str(event["request"]["headers"].get(TAG)).startswith(starts)]
            return 200, {"requests": own, "meta": {"total": len(own)}, "requestJournalDisabled": False}
        case "POST", "/requests/find" | "/requests/count":
            return 200, admin.call("POST", path, from_journals(_json_object(request), journal.listed_tags))
        case "POST", "/reset" | "/mappings/reset":
            session.start_over()
            return 200, ""
        case "POST", "/scenarios/reset":
            for name in session.stubs.scenarios():
                session.set_scenario(name, None)
            return 200, ""
        case "PUT", _ if found := re.fullmatch("/scenarios/([^/]+)/state", path):
            state = _json_object(request).get("state") if request.body else None
            session.set_scenario(unquote(found[1]), state)
            return 200, ""
    return 403, f"seamkit: a lease's /__admin has only: {_SUPPORTED}"


def _json_object(request: Request) -> dict[str, Any]:
    value = lenient_json.loads(request.body.decode(errors="replace"))
    if not isinstance(value, dict):
        raise Unreadable("expected a JSON object")
    return value
