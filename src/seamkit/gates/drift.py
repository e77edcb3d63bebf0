"""Runs the contract checks for a project, with its git history, its run reports and its baseline.

Drift is a disagreement between a stub and its partner's spec. The checks themselves are in `contracts`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from seamkit.config.project import Project
from seamkit.contracts.check import RecordedUse, check_partner, error_stub_settings
from seamkit.contracts.findings import (
    BREAKING_CHANGE,
    HARMLESS_CHANGE,
    NOT_COMPARED,
    NOT_JUDGED,
    TEMPLATED,
    ContractFinding,
    waived,
    warning,
)
from seamkit.contracts.partners import Partner, find_partners
from seamkit.contracts.report import Located, PartnerResult, shown
from seamkit.contracts.revisions import Revision, older_spec
from seamkit.core.findings import Finding
from seamkit.gates.lint.services import ServiceTypes
from seamkit.gates.paths import Layout, matches, without_waived
from seamkit.gates.runs import RunReport, Sent
from seamkit.gates.stored import Baseline

# What a message says of lines and tests may change while the finding stays the same.
_INCIDENTAL = re.compile(r"(?<=\.json):\d+| \(used by .*\)$")


def partners_of(project: Project) -> list[Partner]:
    """The project's partners, those of its own service types included."""
    tables = project.settings.services.values()
    if not any(":" in str(table.get("type")) for table in tables):
        return find_partners(project)
    return find_partners(project, ServiceTypes(project).classes)


def recorded_uses(project: Project, partner: Partner, sent: Sent) -> list[RecordedUse]:
    """The requests and stubs that tests had for the partner, each with the first test that had it."""
    if not sent.tests:
        return []
    from seamkit.contracts.uses import from_report

    found: dict[str, RecordedUse] = {}
    for test in sorted(sent.tests):
        for text in sorted(sent.tests[test].uses.get(partner.key, set()) - found.keys()):
            # The key may have been another type's when the report was written.
            with suppress(ValueError):
                found[text] = RecordedUse(project.root / test.partition("::")[0], test, from_report(text))
    return list(found.values())


def drift(
    project: Project,
    reports: Sequence[RunReport] = (),
    base: str | None = None,
    *,
    update_baseline: bool = False,
) -> Iterator[Finding]:
    """The contract findings that the baseline does not hold. With `base`, also the specs' changes."""
    partners = partners_of(project)
    revision = Revision(project.root, base) if base and partners else None
    # The gate refuses reports that are not those of a whole run, so no earlier one is needed.
    results, sent = [], Sent()
    sent.add(project, reports)
    for partner in partners:
        older = older_spec(partner, revision, project.root) if revision else None
        recorded = recorded_uses(project, partner, sent) if older else []
        if older or partner.has_stub_files:
            results.append(check_partner(partner, error_stub_settings(project, partner), older, recorded))
    layout = Layout(project)
    for result in with_baseline(project, results, update=update_baseline, compared=bool(base)):
        for path, line, found in shown([result]):
            message = found.message
            if found.old_pointer:
                message += f" (old spec: {found.old_pointer}; new spec: {found.pointer})"
            yield Finding(layout.relative(path), line, found.code, message, blocks=found.blocks)
        if result.unused_changes:
            message = f"{result.unused_changes} change(s) to the spec concern nothing that is used"
            yield Finding(layout.relative(result.partner.spec), 0, HARMLESS_CHANGE, message, blocks=False)


def with_baseline(
    project: Project,
    results: Sequence[PartnerResult],
    *,
    update: bool = False,
    checked: bool = True,
    compared: bool = False,
    live: bool = False,
) -> list[PartnerResult]:
    """The results without the findings that the baseline holds.

    `checked`, `compared` and `live` say which checks ran, and so which of the baseline's entries may be
    updated or called stale. A finding that something could not be checked stays, marked as accepted, or its
    stub would pass for a good one.
    """
    if not results:
        return []
    layout, baseline = Layout(project), Baseline(project)

    def as_entry(located: Located) -> Finding:
        path, line, found = located
        subject = _INCIDENTAL.sub("", found.message)
        return Finding(layout.relative(path), line, found.code, found.message, subject)

    owned = [layout.relative(path) for result in results for path in _files_of(result.partner)]
    tables = project.settings.services.items()
    checked_keys = {result.partner.key for result in results}
    others = {key for key, table in tables if table.get("contract")} - checked_keys

    def scope(path: str, code: str) -> bool:
        if code in (BREAKING_CHANGE, HARMLESS_CHANGE, NOT_COMPARED):
            # A change that a test depends on stands at the test's file, which names no partner.
            return compared and (not others or matches(path, owned))
        was_run = live if code.startswith("ERR_CONTRACT_LIVE_") else checked
        if live and code == TEMPLATED:
            # The gate has no replay, so it still needs the entry of a template that this one has settled.
            was_run = any(found.path == path and found.code == code for found in entries)
        return code.startswith("ERR_CONTRACT_") and was_run and matches(path, owned)

    found = [located for result in results for located in result.located()]
    entries = [
        as_entry(located)
        for located in found
        if located[2].code != NOT_JUDGED and not _is_accepted(located[2])
    ]
    if update:
        baseline.update(entries, scope)
    holds = baseline.holder()

    def not_in_baseline(found: Iterable[Located]) -> tuple[ContractFinding, ...]:
        kept = []
        for located in found:
            finding, is_held = located[2], holds(as_entry(located))
            if finding.unchecked and not without_waived(project, [as_entry(located)]):
                kept.append(waived(finding, "in pyproject.toml"))
            elif finding.unchecked:
                kept.append(waived(finding, "in the baseline" if is_held else None))
            elif not is_held:
                kept.append(finding)
        return tuple(kept)

    left = []
    for result in results:
        stubs = tuple(replace(stub, findings=not_in_baseline(result.of_stub(stub))) for stub in result.stubs)
        kept = replace(result, stubs=stubs, findings=not_in_baseline(result.of_spec()))
        left.append(replace(kept, in_baseline=len([*result.located()]) - len([*kept.located()])))
    if stale := baseline.stale(entries, scope):
        note = warning(stale.code, stale.message).placed(baseline.path, 1)
        left[-1] = replace(left[-1], findings=(*left[-1].findings, note))
    return left


def _is_accepted(finding: ContractFinding) -> bool:
    return finding.unchecked and finding.waived


def _files_of(partner: Partner) -> list[Path]:
    return [partner.folder / "mappings", partner.spec, *filter(None, [partner.overlay])]
