"""Checks all of a partner's stubs against its spec, and optionally compares the spec with an older one.

This module must load without the `contracts` extra, so that `load_contract` can say that the extra is
missing. Modules that need the extra are therefore imported inside the functions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from seamkit.config.project import Project
from seamkit.config.settings import PortfolioSettings
from seamkit.contracts.documents import ON_DISK, Files
from seamkit.contracts.findings import (
    MISSING_ERROR_STUBS,
    NOT_COMPARED,
    ContractFinding,
    error,
    unchecked,
    waive,
    warning,
)
from seamkit.contracts.operations import Operation
from seamkit.contracts.partners import Partner, Stub, load_stubs
from seamkit.contracts.report import PartnerResult, StubResult
from seamkit.core.errors import ConfigError, install_remedy

if TYPE_CHECKING:
    from seamkit.contracts.contract import Contract
    from seamkit.contracts.uses import Use

_RISKS = ("low", "medium", "high", "critical", "none")


@dataclass(frozen=True)
class OlderSpec:
    """An earlier version of a partner's spec."""

    spec: Path
    overlay: Path | None = None
    files: Files = ON_DISK


@dataclass(frozen=True)
class RecordedUse:
    """A request that a test sent, or a stub that it added."""

    test_file: Path
    test: str
    use: Use


def error_stub_settings(project: Project, partner: Partner) -> PortfolioSettings:
    """The project's settings, with `required` set where one of the partner's seams is risky enough."""
    settings = project.settings.error_portfolio
    risks = _RISKS[_RISKS.index(settings.required_from) :]
    is_risky = any(seam.service == partner.key and seam.risk in risks for seam in project.settings.seams)
    return settings.model_copy(update={"required": True}) if is_risky else settings


def load_contract(partner: Partner, older: OlderSpec | None = None) -> Contract:
    """Load the partner's spec, or the version `older` of it."""
    if find_spec("schemathesis") is None:
        raise ConfigError(
            "INTEGRATION.CONTRACTS.EXTRA_MISSING",
            "checking contracts needs schemathesis, which is not installed",
            remedy=install_remedy("contracts"),
        )
    from seamkit.contracts.contract import Contract

    version = older or OlderSpec(partner.spec, partner.overlay)
    return Contract(version.spec, partner.strip_prefix, version.overlay, version.files)


def stubs_of(partner: Partner) -> list[Stub]:
    """Load the stubs in the partner's folder. A partner that has only a spec has none."""
    return load_stubs(partner.folder) if partner.has_stub_files else []


def check_partner(
    partner: Partner,
    settings: PortfolioSettings,
    older: OlderSpec | None = None,
    recorded: Sequence[RecordedUse] = (),
    *,
    has_whole_run: bool = True,
) -> PartnerResult:
    """Check each stub. With `older`, also report what changed for the stubs and for `recorded`."""
    contract = load_contract(partner)
    from seamkit.contracts.mappings import status_of
    from seamkit.contracts.shadows import find_shadowed

    stubs = stubs_of(partner)
    changes, unused = None, None
    if older:
        try:
            old = load_contract(partner, older)
            changes, unused = _changes(partner, old, contract, stubs, recorded, has_whole_run)
        except ConfigError as problem:
            # The change under review may be the one that mends it, so the baseline can accept this.
            message = f"the spec was not compared with its older version: {problem.cause}"
            changes = {None: [unchecked(message, code=NOT_COMPARED)]}
    shadowed = find_shadowed(stubs)
    coverage = ErrorStubCoverage(settings)
    results = []
    for number, stub in enumerate(stubs):
        if stub.problem:
            results.append(StubResult(stub, (stub.problem,)))
            continue
        own = None if changes is None else changes.get(number, [])
        outcome = contract.examine(stub.mapping, partner.folder / "__files", own)
        shadow = shadowed.get((stub.file, stub.index))
        findings = (*outcome.findings, shadow) if shadow else tuple(outcome.findings)
        results.append(StubResult(stub, findings, outcome.operation.label if outcome.operation else None))
        if outcome.operation:
            coverage.add(status_of(stub.mapping), outcome.operation, outcome.reached)
    others = (*(changes or {}).get(None, ()), *contract.documents.faults, *coverage.gaps())
    return PartnerResult(partner, tuple(results), others, unused, has_whole_run=has_whole_run)


def diff_partner(
    partner: Partner, older: OlderSpec, recorded: Sequence[RecordedUse] = (), *, has_whole_run: bool = True
) -> PartnerResult:
    """Report only the changes from `older` to the partner's spec, without checking the stubs."""
    old, new, stubs = load_contract(partner, older), load_contract(partner), stubs_of(partner)
    changes, unused = _changes(partner, old, new, stubs, recorded, has_whole_run)
    results = (
        StubResult(stub, (stub.problem,) if stub.problem else tuple(waive(stub.mapping, changes.get(n, []))))
        for n, stub in enumerate(stubs)
    )
    stale = (fault for fault in new.documents.faults if fault.path)
    others = (*changes.get(None, ()), *stale)
    return PartnerResult(partner, tuple(results), others, unused, has_whole_run=has_whole_run)


def _changes(
    partner: Partner,
    old: Contract,
    new: Contract,
    stubs: Sequence[Stub],
    recorded: Sequence[RecordedUse],
    has_whole_run: bool,
) -> tuple[Mapping[int | None, list[ContractFinding]], int]:
    """Compare the specs. Return the findings and the number of changes to unused parts.

    A finding is listed under the position of its stub, or under None if it concerns a test.
    """
    from seamkit.contracts.comparison import Comparison
    from seamkit.contracts.contract import operation_of
    from seamkit.contracts.uses import use_of_stub

    files = partner.folder / "__files"
    comparison: Comparison[int | tuple[Path, str]] = Comparison(old, new)
    for number, stub in enumerate(stubs):
        if not stub.problem and (operation := operation_of(old.router, stub.mapping, files)):
            request = stub.mapping.get("request") or {}
            comparison.add(number, use_of_stub(operation, stub.mapping, files), request)
    for test_use in recorded:
        comparison.add((test_use.test_file, test_use.test), test_use.use)
    found: dict[int | None, list[ContractFinding]] = defaultdict(list)
    reported: set[str] = set()
    for user, finding in sorted(comparison.findings(), key=lambda pair: not isinstance(pair[0], int)):
        if isinstance(user, int):
            found[user].append(finding)
        elif finding.message not in reported:
            message = f"{finding.message} (used by {user[1]})"
            found[None].append(replace(finding, message=message).placed(user[0], 1))
        reported.add(finding.message)
    if not has_whole_run:
        found[None] += comparison.unjudged()
    unique = {key: list(dict.fromkeys(findings)) for key, findings in found.items()}
    return unique, comparison.unused_changes()


class ErrorStubCoverage:
    """Tracks which statuses each operation has a stub for, to find the missing error stubs."""

    def __init__(self, settings: PortfolioSettings) -> None:
        self._settings = settings
        self._statuses: dict[Operation, set[int]] = defaultdict(set)
        #: The operations that should have error stubs, in the order in which they were met.
        self.stubbed: dict[Operation, None] = {}

    def add(self, status: int, meant: Operation, reached: Sequence[Operation]) -> None:
        """Count a stub for every operation that it reaches.

        An error stub that reaches several operations does not make them need the other error stubs.
        """
        if (status < 400 or len(reached) == 1) and not meant.is_implied:
            self.stubbed[meant] = None
        for operation in reached:
            self._statuses[operation].add(status)

    def missing(self, operation: Operation) -> list[int]:
        """The configured error statuses for which the operation has no stub."""
        return [status for status in self._settings.statuses if status not in self._statuses[operation]]

    def gaps(self) -> Iterator[ContractFinding]:
        """One finding for each stubbed operation that lacks an error stub."""
        finding = error if self._settings.required else warning
        for operation in self.stubbed:
            if missing := self.missing(operation):
                message = f"{operation.label} has no stub for {', '.join(map(str, missing))}"
                yield finding(MISSING_ERROR_STUBS, message, operation.node.pointer)
