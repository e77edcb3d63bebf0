"""Writes stubs from a spec: for chosen operations, and the error stubs that are missing."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any

from seamkit.config.settings import PortfolioSettings
from seamkit.contracts import media
from seamkit.contracts.check import ErrorStubCoverage
from seamkit.contracts.contract import Contract
from seamkit.contracts.documents import Documents, Node
from seamkit.contracts.findings import ContractFinding
from seamkit.contracts.mappings import status_of
from seamkit.contracts.operations import PATH_VARIABLE, Content, Operation, parameter
from seamkit.contracts.partners import DEFAULT_PRIORITY, Partner, load_stubs
from seamkit.contracts.routing import URL_KEYS, gateway_path, url_form
from seamkit.contracts.sample_values import example_of
from seamkit.contracts.schema_walker import keyword_of
from seamkit.contracts.traffic_checks import carries_body
from seamkit.core.errors import ConfigError

#: An error stub answers while this scenario is in the state of its status.
SCENARIO = "errors"


@dataclass(frozen=True)
class Step:
    """One line of the command's output: a file that was written, or a stub that was not."""

    message: str
    #: The file, if one was written.
    path: Path | None = None
    failed: bool = False


class Scaffold:
    """Adds files to one partner's `mappings/`, and never changes one."""

    def __init__(self, partner: Partner, contract: Contract, settings: PortfolioSettings) -> None:
        self._partner = partner
        self._contract = contract
        self._coverage = ErrorStubCoverage(settings)
        #: For each operation that has a stub for a success: the URL by which the application reaches it.
        self._urls: dict[Operation, dict[str, Any]] = {}
        self._first_priority = 1
        for stub in (stub for stub in load_stubs(partner.folder) if not stub.problem):
            outcome = contract.examine(stub.mapping, partner.folder / "__files")
            if outcome.operation:
                status, priority = status_of(stub.mapping), stub.mapping.get("priority")
                self._coverage.add(status, outcome.operation, outcome.reached)
                if status < 400:
                    self._urls.setdefault(outcome.operation, stub.mapping.get("request") or {})
                    if type(priority) is int:
                        self._first_priority = min(self._first_priority, priority - 1)

    def select(self, names: Sequence[str]) -> list[Operation]:
        """The operations with these operationIds, paths, or methods and paths."""
        known: dict[str, list[Operation]] = {}
        for operation in self._contract.operations:
            for name in filter(None, (operation.node.get("operationId"), operation.label, operation.path)):
                known.setdefault(str(name), []).append(operation)
        chosen = []
        for name in names:
            method, space, path = name.partition(" ")
            if not (found := known.get(name) or known.get(f"{method.upper()}{space}{path.strip()}")):
                nearest = "".join(
                    f" Did you mean {close!r}?" for close in get_close_matches(name, known, n=1)
                )
                raise ConfigError(
                    "INTEGRATION.CONTRACTS.USAGE",
                    f"{self._partner.spec.name} has no operation {name!r}.{nearest}",
                    remedy="Give an operationId, a path, or a method and a path such as 'GET /pets/{id}'.",
                )
            chosen += found
        return list(dict.fromkeys(chosen))

    def write(self, chosen: Sequence[Operation], *, errors: bool = True) -> Iterator[Step]:
        """Stub the chosen operations. With none chosen, complete the error stubs of those that have stubs."""
        for operation in chosen:
            if operation in self._urls:
                yield Step(f"{operation.label} has a stub already")
            else:
                successes = (status for status in operation.statuses if re.fullmatch(r"[23]\d\d", status))
                yield from self._write(operation, "", [min(map(int, successes), default=200)])
        if errors:
            for operation in chosen or list(self._coverage.stubbed):
                yield from self._write(operation, "-errors", self._coverage.missing(operation))

    def _write(self, operation: Operation, suffix: str, statuses: Sequence[int]) -> Iterator[Step]:
        mappings = []
        for status in statuses:
            if isinstance(made := self._valid_mapping(operation, status), dict):
                mappings.append(made)
            else:
                yield Step(f"no valid {status} stub could be made for {operation.label}: {made}", failed=True)
        if mappings:
            stem = "-".join(re.findall(r"[a-z0-9]+", operation.label.lower()))[:100] + suffix
            document = {"mappings": mappings} if suffix else mappings[0]
            path = _create(self._partner.folder / "mappings", stem, document)
            answers = ", ".join(str(mapping["response"]["status"]) for mapping in mappings)
            yield Step(f"{operation.label} answers {answers}", path)

    def _valid_mapping(self, operation: Operation, status: int) -> dict[str, Any] | str:
        """Return the valid candidate with the fewest warnings, or else why the last one fails."""
        mapping: dict[str, Any] = {"name": f"{status} for {operation.label}"}
        if status >= 400:
            mapping |= {
                "priority": self._first_priority,
                "scenarioName": SCENARIO,
                "requiredScenarioState": str(status),
            }
        elif slots := len(PATH_VARIABLE.findall(operation.path)):
            # `/pets/{id}` must give way to `/pets/mine`.
            mapping["priority"] = DEFAULT_PRIORITY + slots
        mapping["request"] = {"method": operation.method, **self._url(operation)}
        content = operation.response(status)
        tag = {} if content or status < 400 else {"metadata": {"seamkit": {"injected_fault": True}}}
        passing: list[tuple[int, dict[str, Any]]] = []
        errors: list[ContractFinding] = []
        for response in _responses(operation, status, content):
            candidate = mapping | {"response": response} | tag
            findings = self._contract.check_stub(candidate)
            if not findings:
                return candidate
            if not (errors := [finding for finding in findings if finding.severity == "error"]):
                passing.append((len(findings), candidate))
        return min(passing, key=lambda pair: pair[0])[1] if passing else errors[0].message

    def _url(self, operation: Operation) -> dict[str, str]:
        path = f"{self._prefix(operation)}/{operation.bare_path.removeprefix('/')}"
        if "{" not in path:
            return {"urlPath": path}
        # WireMock's templates take only word characters in a name, and no name twice.
        names = [re.sub(r"\W", "_", slot) or "id" for slot in PATH_VARIABLE.findall(path)]
        unique = iter(name if names.count(name) == 1 else f"{name}{at}" for at, name in enumerate(names))
        return {"urlPathTemplate": PATH_VARIABLE.sub(lambda _: f"{{{next(unique)}}}", path)}

    def _prefix(self, operation: Operation) -> str:
        """The prefix that existing stubs put before the spec's paths, or else gateway and base path."""
        for known, request in sorted(self._urls.items(), key=lambda pair: pair[0] is not operation):
            if any(key in request for key in URL_KEYS) and known.bases == operation.bases:
                routes = self._contract.router.routes(url_form(request))
                template = next((route.template for route in routes if route.operation is known), "")
                if template.endswith(known.path):
                    return template.removesuffix(known.path)
        return gateway_path(self._partner.strip_prefix) + next(iter(operation.bases), "")


def _responses(operation: Operation, status: int, content: Content | None) -> Iterator[dict[str, Any]]:
    """Yield candidate responses: first with the spec's examples, then with ever plainer values."""
    documents = operation.documents
    if content is None:
        yield {"status": status}
        return
    headers = {}
    for name, node in content.node["headers"].members().items():
        if (header := parameter(name, "header", documents.follow(node))).required:
            value = example_of(header.schema, documents.follow, is_response=True)
            headers[name] = _text(value[0] if isinstance(value, list) and value else value)
    if not (content.schemas and carries_body(operation, status)):
        yield {"status": status} | ({"headers": headers} if headers else {})
        return
    name = media.likeliest(content.schemas)
    media_type = "application/json" if "*" in name else name
    for value in _examples(documents, content, name):
        body = (
            {"jsonBody": value} if media.is_json(media_type) and value is not None else {"body": _text(value)}
        )
        if media_type.endswith("xml") and not str(value).startswith("<"):
            body = {"body": "<response/>"}
        yield {"status": status, "headers": {"Content-Type": media_type, **headers}, **body}


def _examples(documents: Documents, content: Content, name: str) -> Iterator[Any]:
    described, schema = content.node["content"][name], content.schemas[name]
    named = [documents.follow(example)["value"] for example in described["examples"].members().values()]
    own = Node(keyword_of(documents, schema, "example"))
    given = (described["example"], *named[:3], content.node["examples"][name], own)
    yield from (example.value for example in given if example.value is not None)
    if schema.value is None:
        yield ""
        return
    for branch in range(3):
        for optional_depth in (3, 1, 0):
            yield example_of(
                schema, documents.follow, is_response=True, optional_depth=optional_depth, branch=branch
            )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _create(folder: Path, stem: str, document: object) -> Path:
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    for number in count(1):
        path = folder / f"{stem}{f'-{number}' if number > 1 else ''}.json"
        try:
            folder.mkdir(exist_ok=True)
            with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
            break
        except OSError as problem:
            if not (isinstance(problem, FileExistsError) and folder.is_dir()):
                cause = f"cannot write {path}: {problem.strerror}"
                raise ConfigError("INTEGRATION.FILE_UNWRITABLE", cause) from None
    return path
