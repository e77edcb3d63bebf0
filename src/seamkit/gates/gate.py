"""The gate: may this change merge?

`judge` runs every rule. The rules about the run reports themselves are here: failed tests, unavailable
services, time budgets, quarantine and staleness. The gate never passes on reports that are incomplete or
come from other code, and such findings cannot be waived.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import pytest

from seamkit.config.project import Project
from seamkit.core.findings import Finding
from seamkit.gates.changes import Changes
from seamkit.gates.drift import drift
from seamkit.gates.lint import lint
from seamkit.gates.measuring import digest, is_watched
from seamkit.gates.paths import Layout, without_waived
from seamkit.gates.rehearsal import rehearse
from seamkit.gates.runs import RunReport, all_results, first_few, incomplete
from seamkit.gates.seam_rules import SeamRules
from seamkit.gates.stored import Baseline, Quarantine

PASS = "GATE-INTEG-PASS"
FAIL = "GATE-INTEG-FAIL"


_BUDGET = "ERR_INTEG_COVERAGE_GATE_FAILED"
# A shard may have been dealt no test.
_GOOD_EXITS = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def judge(
    project: Project, reports: Sequence[RunReport], base: str, *, update_baseline: bool = False
) -> list[Finding]:
    """Every finding, warnings first. The change may merge when none of them blocks."""
    changes = Changes(project.root, base)
    quarantine = Quarantine(project.root / "quarantine.json")
    baseline = Baseline(project)
    unusable_reports = [*incomplete(project, reports), *_stale_reports(project, reports, changes)]
    linted = lint(project)
    for_baseline = linted.findings + without_waived(project, _slow_tests(project, reports, quarantine))
    rehearsal = rehearse(project, changes, reports)
    for_baseline += rehearsal.findings

    def scope(path: str, code: str) -> bool:
        is_timed = code == _BUDGET and not unusable_reports
        return is_timed or linted.covers(path, code) or rehearsal.covers(path, code)

    if update_baseline:
        baseline.update(for_baseline, scope)
    findings = [*drift(project, reports, changes.merge_base, update_baseline=update_baseline)]
    findings += [*_failures(reports, quarantine), *_unavailable(reports)]
    findings += [*_slow_runs(project, reports), *rehearsal.others]
    # Judged on part of a run, or on other code, these would send people after lines that are fine.
    if not unusable_reports:
        seams = SeamRules(project, reports, changes)
        findings += [*seams.check_changes(), *seams.check_floors()]
        findings += _stale_quarantine(project, reports, quarantine)
    findings = [*unusable_reports, *without_waived(project, findings), *baseline.apply(for_baseline, scope)]
    return sorted(set(findings), key=lambda finding: (finding.blocks, finding))


def verdict(findings: Sequence[Finding]) -> str:
    """`PASS`, unless a finding blocks."""
    return FAIL if any(finding.blocks for finding in findings) else PASS


def _failures(reports: Sequence[RunReport], quarantine: Quarantine) -> Iterator[Finding]:
    """The failed tests, and the runs that failed for another reason."""
    for report in reports:
        failed = [result for result in report.results if result.outcome == "failed"]
        for result in failed:
            if entry := quarantine.entry_for(result.test):
                message = f"{result.test} failed ({entry.reason})"
                yield Finding(result.path, 0, "INTEGRATION.QUARANTINED", message, blocks=False)
            elif not result.unavailable:
                yield Finding(result.path, 0, "ERR_GATE_TESTS_FAILED", f"{result.test} failed")
        explained = any(result.unavailable or not quarantine.entry_for(result.test) for result in failed)
        if report.footer and report.footer.exit_status not in _GOOD_EXITS and not explained:
            message = f"{report.label} ended with exit status {report.footer.exit_status}: read its output"
            yield Finding("", 0, "ERR_GATE_TESTS_FAILED", message)


def _unavailable(reports: Sequence[RunReport]) -> Iterator[Finding]:
    """The services that tests could not have."""
    causes = Counter(cause for result in all_results(reports) for cause in result.unavailable.items())
    for (service, code), count in causes.items():
        message = f"{count} test(s) did not run, because {service} was unavailable ({code})"
        yield Finding("", 0, "ERR_GATE_SERVICE_UNAVAILABLE", message)


def _slow_tests(project: Project, reports: Sequence[RunReport], quarantine: Quarantine) -> Iterator[Finding]:
    """The tests that are over `test_budget`."""
    budget = project.settings.test_budget
    over_budget = {result.test: result for result in all_results(reports) if result.seconds > budget}
    for result in over_budget.values():
        if result.outcome != "failed" and not result.slow and not quarantine.entry_for(result.test):
            message = f"{result.test} took {result.seconds:.2f} s, over test_budget ({budget:g} s)"
            yield Finding(result.path, 0, _BUDGET, f"{message}: speed it up, or mark it slow", result.test)


def _slow_runs(project: Project, reports: Sequence[RunReport]) -> Iterator[Finding]:
    """The runs that are over `suite_budget`."""
    budget = project.settings.suite_budget
    for report in reports:
        if report.footer and report.footer.seconds > budget:
            message = f"{report.label} took {report.footer.seconds:.1f} s, over suite_budget ({budget:g} s)"
            yield Finding("", 0, _BUDGET, f"{message}: speed it up, or split it into more shards")


def _stale_quarantine(
    project: Project, reports: Sequence[RunReport], quarantine: Quarantine
) -> Iterator[Finding]:
    """Warnings for the quarantine entries that are too old, or name no test."""
    used = quarantine.used_by(result.test for result in all_results(reports))
    for why in quarantine.stale(project.settings.quarantine_days, used):
        yield Finding(quarantine.path.name, 0, "INTEGRATION.QUARANTINE_STALE", why, blocks=False)


def _stale_reports(project: Project, reports: Sequence[RunReport], changes: Changes) -> Iterator[Finding]:
    """Findings for the reports that were made from other code than that in the work tree."""
    layout = Layout(project)
    edited = {
        path: (project.root / path).stat().st_mtime
        for path in changes.uncommitted
        if (path.endswith(".py") or is_watched(project, path))
        and not layout.is_excluded(path)
        and (project.root / path).is_file()
    }
    for report in reports:
        commit = report.header.commit
        digests = report.footer.digests if report.footer else {}
        changed = {path for path, then in digests.items() if digest(project.root / path) != then}
        changed |= {path for path, at in edited.items() if path not in digests and at > report.header.started}
        if commit != changes.head:
            origin = f"commit {commit[:10]}" if commit else "outside a git checkout"
            message = f"{report.path} is from {origin}, but HEAD is {changes.head[:10]}"
            yield Finding("", 0, "ERR_GATE_RUN_STALE", f"{message}: run the tests again, or delete it")
        elif changed:
            message = f"{first_few(sorted(changed))} changed after {report.label} began: run the tests again"
            yield Finding("", 0, "ERR_GATE_RUN_STALE", message)
