"""The results of a contract check, and their output as text, JSON, JUnit XML or GitHub annotations."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from seamkit.contracts.findings import MISSING_ERROR_STUBS, NOT_JUDGED, ContractFinding, Verdict, verdict_of
from seamkit.contracts.partners import Partner, Stub
from seamkit.core.findings import as_annotation
from seamkit.core.terminal import json_without_commands, printable

#: A finding, after its file and line.
Located = tuple[Path, int, ContractFinding]
FORMAT_VERSION = 1
_UNCHECKED_ADVICE = (
    "What could not be checked does not pass. --live checks templates. "
    "Review the rest, and then waive it or accept it with --update-baseline."
)


@dataclass(frozen=True)
class StubResult:
    """The findings about one stub."""

    stub: Stub
    findings: tuple[ContractFinding, ...]
    #: The operation that it was checked against, as `GET /pets/{id}`.
    operation: str | None = None

    @property
    def verdict(self) -> Verdict:
        """The verdict: "ok", "drift" or "unchecked"."""
        return verdict_of(self.findings)


@dataclass(frozen=True)
class PartnerResult:
    """The findings about one partner's stubs and spec."""

    partner: Partner
    stubs: tuple[StubResult, ...]
    #: Findings about the spec, a whole operation or a test's traffic, not about one stub.
    findings: tuple[ContractFinding, ...] = ()
    #: How many changes to the spec concern nothing that is used. None where no older spec was compared.
    unused_changes: int | None = None
    #: How many findings the baseline has taken away.
    in_baseline: int = 0
    #: Whether a comparison knew what the whole suite sends.
    has_whole_run: bool = True

    @property
    def failed(self) -> bool:
        """Whether there is an error, or something unchecked that nobody has accepted."""
        return any(finding.blocks for _, _, finding in self.located())

    def of_stub(self, checked: StubResult) -> list[Located]:
        """The findings about one stub, each with its file and line."""
        path = self.partner.folder / "mappings" / checked.stub.file
        return [(path, checked.stub.line_of(finding), finding) for finding in checked.findings]

    def of_spec(self) -> list[Located]:
        """The findings that concern no stub. One without a file is put at the spec's first line."""
        return [
            (Path(finding.path or self.partner.spec), finding.line or 1, finding) for finding in self.findings
        ]

    def located(self) -> Iterator[Located]:
        """All findings, each with its file and line."""
        for checked in self.stubs:
            yield from self.of_stub(checked)
        yield from self.of_spec()


Results = Sequence[PartnerResult]


def render(results: Results, style: str, *, details: bool = False) -> str:
    """Format the results as text, github, json or junit. The last two always have the details."""
    if style == "json":
        return as_json(results)
    if style == "junit":
        return as_junit(results)
    found = list(shown(results, details=details))
    lines = map(_annotation if style == "github" else _describe, found)
    needs_advice = style == "text" and any(finding.unchecked and finding.blocks for _, _, finding in found)
    advice = [_UNCHECKED_ADVICE] if needs_advice else []
    return "\n".join([*lines, *_unused(results), *advice, _summary(results, found)])


def shown(results: Results, *, details: bool = False) -> Iterator[Located]:
    """The findings to print. Without `details`, a partner's missing error stubs become one finding."""
    for result in results:
        gaps = [finding for finding in result.findings if finding.code == MISSING_ERROR_STUBS]
        if details or len(gaps) < 2:
            yield from result.located()
            continue
        yield from (located for located in result.located() if located[2].code != MISSING_ERROR_STUBS)
        message = (
            f"{len(gaps)} operations of {result.partner.key} lack error stubs: "
            "`seamkit contracts check --details` lists them, and `seamkit contracts scaffold` writes them"
        )
        yield result.partner.spec, 1, replace(gaps[0], message=message, pointer="")


def as_json(results: Results) -> str:
    """The report that `--format json` prints."""
    stubs = [
        {
            "file": checked.stub.file,
            "index": checked.stub.index,
            "verdict": checked.verdict,
            "findings": [
                _fields(finding) | {"line": checked.stub.line_of(finding)} for finding in checked.findings
            ],
            "partner": result.partner.key,
            "operation": checked.operation,
        }
        for result in results
        for checked in result.stubs
    ]
    others = [
        _fields(finding) | {"partner": result.partner.key}
        for result in results
        for finding in result.findings
    ]
    report = {"version": FORMAT_VERSION, "stubs": stubs, "findings": others}
    if unused := {
        result.partner.key: result.unused_changes for result in results if result.unused_changes is not None
    }:
        report["unused_changes"] = unused
    return json_without_commands(json.dumps(report, indent=1))


def as_junit(results: Results) -> str:
    """One suite for each partner: a case for each stub, and one for the spec and the portfolio."""
    root = ElementTree.Element("testsuites", name="seamkit contracts")
    for result in results:
        name = printable(result.partner.key)
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for checked in result.stubs:
            _add_case(suite, f"{checked.stub.file}[{checked.stub.index}]", result.of_stub(checked))
        if result.findings:
            _add_case(suite, result.partner.spec.name, result.of_spec())
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            suite.set(count, str(len(list(suite.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root).decode()


def _add_case(suite: ElementTree.Element, name: str, found: list[Located]) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(name))
    findings = [finding for _, _, finding in found]
    tag = {"drift": "failure", "unchecked": "skipped", "ok": "system-out"}[verdict_of(findings)]
    if any(finding.blocks for finding in findings):
        tag = "failure"
    if findings:
        detail = ElementTree.SubElement(case, tag)
        detail.text = "\n".join(map(_describe, found))
        if tag != "system-out":
            gravest = min(
                findings,
                key=lambda finding: (finding.severity != "error", not finding.blocks, not finding.unchecked),
            )
            detail.set("message", printable(f"{gravest.code}: {gravest.message}"))


def _describe(found: Located) -> str:
    path, line, finding = found
    shown = os.path.relpath(path) if path.resolve().is_relative_to(Path.cwd()) else path
    label = "unchecked" if finding.unchecked else finding.severity
    return f"{printable(str(shown))}:{line}: {label} {finding.code}: {_message(finding)}"


def _annotation(found: Located) -> str:
    path, line, finding = found
    return as_annotation(finding.placed(path, line), Path(), _message(finding))


def _message(finding: ContractFinding) -> str:
    places = {"spec": finding.pointer}
    if finding.old_pointer:
        places = {"old spec": finding.old_pointer, "new spec": finding.pointer}
    lines = [finding.message, *(f"    {name}: {pointer}" for name, pointer in places.items() if pointer)]
    return "\n".join(map(printable, lines))


def _fields(finding: ContractFinding) -> dict[str, Any]:
    fields = {key: getattr(finding, key) for key in ("code", "severity", "message", "pointer")}
    if finding.old_pointer:
        fields["old_pointer"] = finding.old_pointer
    if finding.path:
        fields |= {"path": os.path.relpath(finding.path), "line": finding.line}
    return fields


def _unused(results: Results) -> Iterator[str]:
    for result in results:
        if (count := result.unused_changes) is None:
            continue
        text = f"{count} change(s) to what is not used"
        if any(finding.code == NOT_JUDGED for finding in result.findings):
            text = f"{count} other change(s) concern no stub; no whole run shows what the tests use"
        elif count and not result.has_whole_run:
            text += " by a stub; no whole run shows what the tests use"
        yield printable(f"{result.partner.key}: {text}")


def _summary(results: Results, found: Sequence[Located]) -> str:
    verdicts = Counter(checked.verdict for result in results for checked in result.stubs)
    severities = Counter(finding.severity for _, _, finding in found)
    held = sum(result.in_baseline for result in results)
    return (
        f"{verdicts.total()} stub(s) of {len(results)} partner(s): "
        f"{verdicts['ok']} ok, {verdicts['drift']} drift, {verdicts['unchecked']} unchecked; "
        f"{severities['error']} error(s), {severities['warning']} warning(s)"
    ) + (f"; {held} in the baseline" if held else "")
