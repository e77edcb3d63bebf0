"""`seamkit report`: a summary of the run reports, as Markdown and as one HTML page.

`summarize` gathers plain text in tables, and both formats are made from that. Whatever came from a test
stays text in both, and credentials are masked.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nlargest
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from seamkit.config.project import Project
from seamkit.config.settings import Seam
from seamkit.core.environment import Event
from seamkit.core.findings import Finding
from seamkit.core.redaction import redact
from seamkit.core.terminal import printable, without_commands
from seamkit.gates import gate
from seamkit.gates.drift import drift
from seamkit.gates.measuring import digest
from seamkit.gates.paths import Layout, matches
from seamkit.gates.runs import Attempt, RunReport, all_results
from seamkit.gates.seam_rules import Covered, format_percent, percent
from seamkit.gates.source import UNPARSABLE

_RISKS = ("critical", "high", "medium", "low")
_SLOWEST = 10


# GitHub refuses a step summary over 1 MiB.
_MOST_ROWS = 50
_MOST_FAILURES = 10
_LONGEST_CELL = 300
_FAILURE_TAIL = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Bar:
    """A cell's text, drawn in HTML as the stretch from `start` to `end` percent of the cell."""

    text: str
    start: float
    end: float
    bad: bool = False

    def __str__(self) -> str:
        return self.text


Row = tuple[str | Bar, ...]


@dataclass(frozen=True)
class Table:
    """One section of the report."""

    title: str
    columns: tuple[str, ...]
    rows: list[Row]
    when_empty: str = "None."


@dataclass(frozen=True)
class Summary:
    """All that the report shows."""

    #: Empty when no base was given.
    verdict: str
    counts: str
    tables: list[Table]
    failures: list[Attempt] = field(default_factory=list)


def summarize(project: Project, reports: Sequence[RunReport], base: str | None) -> Summary:
    """Gather the report's tables. With `base`, they include the gate's verdict."""
    findings = gate.judge(project, reports, base) if base else list(drift(project))
    of_contracts = [finding for finding in findings if finding.code.startswith("ERR_CONTRACT_")]
    others = [finding for finding in findings if finding not in of_contracts]
    results = all_results(reports)
    attempts = [attempt for report in reports for attempt in report.attempts]
    counts = Counter(
        "failed in quarantine" if attempt.quarantined and attempt.outcome == "failed" else attempt.outcome
        for attempt in attempts
    )
    tables = [
        *([_findings_table("Gate", others)] if base else []),
        Table("Runs", ("Run", "Commit", "Tests", "Wall time", "Exit status"), list(map(_run_row, reports))),
        _timeline(reports),
        Table(
            "Seams",
            ("File", "Service", "Risk", "Reason", "Integration coverage", "Missing"),
            list(_seam_rows(project, reports)),
            "No seam is listed.",
        ),
        Table("Slowest tests", ("Test", "Call", "Services"), list(_slowest_rows(project, results))),
        Table("Flakes", ("Test", "Retries", "Last attempt", "Reason"), list(_flake_rows(attempts))),
        Table(
            "Quarantine",
            ("Test", "Outcome", "Reason"),
            [(result.test, result.outcome, result.quarantined) for result in results if result.quarantined],
        ),
        Table(
            "Leaks",
            ("Run", "Left behind"),
            [(run.label, leak) for run in reports if run.footer for leak in run.footer.leaks],
        ),
        _findings_table("Contract drift", of_contracts),
    ]
    return Summary(
        gate.verdict(findings) if base else "",
        ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "No tests",
        tables,
        sorted(
            (attempt for attempt in attempts if attempt.failure),
            key=lambda attempt: (attempt.outcome, bool(attempt.quarantined)),
        ),
    )


def _findings_table(title: str, findings: Sequence[Finding]) -> Table:
    ordered = sorted(findings, key=lambda finding: not finding.blocks)
    rows: list[Row] = [
        ("blocks" if finding.blocks else "warning", finding.code, finding.place, finding.message)
        for finding in ordered
    ]
    return Table(title, ("Effect", "Code", "Where", "What"), rows)


def _run_row(report: RunReport) -> Row:
    footer = report.footer
    ending = (f"{footer.seconds:.1f} s", str(footer.exit_status)) if footer else ("", "did not finish")
    return report.label, (report.header.commit or "none")[:10], str(len(report.results)), *ending


def _timeline(reports: Sequence[RunReport]) -> Table:
    spans: list[tuple[str, Event, Event]] = []
    for report in reports:
        starts: dict[str, Event] = {}
        for event in report.footer.events if report.footer else ():
            if event.kind == "starting":
                starts[event.fixture] = event
            elif event.kind in ("healthy", "failed") and event.fixture in starts:
                spans.append((report.label, starts.pop(event.fixture), event))
    scale = 100 / max([0.001, *(end.at for _, _, end in spans)])
    rows: list[Row] = [
        (
            label,
            start.fixture,
            Bar(f"{start.at:.2f} to {end.at:.2f} s", start.at * scale, end.at * scale, end.kind == "failed"),
            f"{end.kind} {end.detail}".strip(),
        )
        for label, start, end in spans
    ]
    return Table(
        "Start-up timeline", ("Run", "Service", "Starting", "Outcome"), rows, "No server was started."
    )


def _seam_rows(project: Project, reports: Sequence[RunReport]) -> Iterator[Row]:
    layout, covered = Layout(project), Covered(project, reports)
    files = [path for path in layout.files() if layout.seams_of(path)]
    digests = {path: then for run in reports if run.footer for path, then in run.footer.digests.items()}
    passed = Counter(
        key for test in all_results(reports) if test.outcome == "passed" for key in test.services
    )

    def coverage_of(path: str, seam: Seam) -> Row:
        if covered.problem:
            return "not measured", ""
        if digests.get(path) == digest(project.root / path):
            with suppress(*UNPARSABLE):
                tally = covered.by_services(path, [seam.service])
                return Bar(
                    format_percent(percent([tally])), 0, percent([tally]), tally.hit < tally.total
                ), tally.missing()
        return "changed since the run", ""

    for seam in sorted(project.settings.seams, key=lambda seam: _RISKS.index(seam.risk)):
        about = seam.service, seam.risk, seam.reason
        for pattern in seam.paths:
            held = [path for path in files if matches(path, [pattern])]
            code = [path for path in held if path.endswith(".py") and not layout.is_migration(path)]
            yield from ((path, *about, *coverage_of(path, seam)) for path in code)
            if len(code) < len(held):
                yield pattern, *about, f"{passed[seam.service]} passed test(s) use {seam.service}", ""


def _slowest_rows(project: Project, results: Sequence[Attempt]) -> Iterator[Row]:
    slowest = nlargest(
        _SLOWEST, (result for result in results if result.seconds), lambda result: result.seconds
    )
    for result in slowest:
        over = result.seconds > project.settings.test_budget and not (result.slow or result.quarantined)
        note = ", marked slow" if result.slow else ""
        if over:
            note = ", over budget"
        bar = Bar(f"{result.seconds:.3f} s{note}", 0, 100 * result.seconds / slowest[0].seconds, over)
        yield result.test, bar, ", ".join(result.services)


def _flake_rows(attempts: Sequence[Attempt]) -> Iterator[Row]:
    by_test = defaultdict(list)
    for attempt in attempts:
        by_test[attempt.test].append(attempt)
    for test, tries in by_test.items():
        if retries := sum(attempt.outcome == "retried" for attempt in tries):
            yield test, str(retries), tries[-1].outcome, tries[-1].flaky


def as_html(summary: Summary) -> str:
    """One page, with no scripts and no outside files."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = _plain
    environment.tests["cause"] = _is_cause
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(summary=summary)


def as_markdown(summary: Summary) -> str:
    """A summary that fits GitHub's limit, and holds no workflow command."""
    blocks = [f"## seamkit: {summary.verdict or 'test report'}", summary.counts]
    for table in summary.tables:
        blocks += [f"### {table.title}", "\n".join(_markdown_table(table))]
    blocks.append("### Failures")
    for attempt in summary.failures[:_MOST_FAILURES]:
        causes = "\n".join(
            f"{title}:\n{text}\n" for title, text in attempt.evidence.items() if _is_cause(title)
        )
        text = f"{_plain(causes)[:_FAILURE_TAIL]}\n{_plain(attempt.failure)[-_FAILURE_TAIL:]}".strip("\n")
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        blocks += [f"**{attempt.outcome}** {_escape(attempt.test)}", f"{fence}text\n{text}\n{fence}"]
    blocks.append(_more_note(len(summary.failures), _MOST_FAILURES) if summary.failures else "None.")
    return without_commands("\n\n".join(filter(None, blocks)))


def _is_cause(title: str) -> bool:
    """Whether the evidence of this title has a server's errors, or says why it died."""
    return title.endswith(("-errors", "-the-server-died"))


def _markdown_table(table: Table) -> Iterator[str]:
    if not table.rows:
        yield table.when_empty
        return
    yield f"| {' | '.join(table.columns)} |"
    yield "|---" * len(table.columns) + "|"
    for row in table.rows[:_MOST_ROWS]:
        yield f"| {' | '.join(_escape(str(cell)) for cell in row)} |"
    if rest := _more_note(len(table.rows), _MOST_ROWS):
        yield f"\n{rest}"


def _more_note(count: int, shown: int) -> str:
    return f"{count - shown} more are in the HTML page." if count > shown else ""


def _escape(text: str) -> str:
    """Text as one short Markdown cell. An underscore inside a word stays, so codes can be searched for."""
    text = printable(" ".join(_plain(text).split()))
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..."
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def _plain(text: object) -> str:
    """Text with no colours, credentials or control characters."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], redact(_COLOUR.sub("", str(text))))
