"""The commands that judge a suite: `lint`, `gate`, `rehearse`, `report` and `quarantine`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seamkit.core.errors import ConfigError
from seamkit.core.findings import Format, render
from seamkit.core.terminal import printable

if TYPE_CHECKING:
    from seamkit.gates.stored import Quarantine


def lint(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders. Default: the project.")
    ] = None,
    style: Annotated[Format, typer.Option("--format", help="How to print the findings.")] = Format.TEXT,
    update_baseline: Annotated[
        bool, typer.Option("--update-baseline", help="Accept today's findings, so that only new ones block.")
    ] = False,
) -> None:
    """Check tests and the seam inventory, without importing or running anything."""
    from seamkit.gates.lint import lint as run_lint
    from seamkit.gates.lint import project_of
    from seamkit.gates.stored import Baseline

    project = project_of(paths or ())
    baseline = Baseline(project)
    linted = run_lint(project, paths or ())
    if update_baseline:
        baseline.update(linted.findings, linted.covers)
    findings = baseline.apply(linted.findings, linted.covers)
    if text := render(findings, style, project.root, files=linted.files):
        print(text)
    blocking = sum(finding.blocks for finding in findings)
    held = len(set(linted.findings) - set(findings))
    print(
        f"{blocking} finding(s) in {linted.files} file(s)" + (f"; {held} in the baseline" if held else ""),
        file=sys.stderr,
    )
    raise typer.Exit(1 if blocking else 0)


def gate(
    base: Annotated[
        str, typer.Option(metavar="REF", help="What the change merges into, such as origin/main.")
    ],
    reports: Annotated[
        list[Path] | None, typer.Argument(help="Run reports, or folders of them. Default: the project's own.")
    ] = None,
    style: Annotated[Format, typer.Option("--format", help="How to print the findings.")] = Format.TEXT,
    update_baseline: Annotated[
        bool,
        typer.Option(
            "--update-baseline", help="Accept today's lint, contract and rehearsal findings, and slow tests."
        ),
    ] = False,
) -> None:
    """Say whether a change may merge, from the run reports and the git diff."""
    from seamkit.config.project import Project
    from seamkit.gates.gate import PASS, judge, verdict
    from seamkit.gates.runs import read_reports

    project = Project.find()
    findings = judge(project, read_reports(project, reports or ()), base, update_baseline=update_baseline)
    outcome = verdict(findings)
    if text := render(findings, style, project.root, verdict=outcome):
        print(text)
    if style is not Format.JSON:
        print(outcome)
    raise typer.Exit(0 if outcome == PASS else 1)


def rehearse(
    base: Annotated[
        str, typer.Option(metavar="REF", help="What the change merges into, such as origin/main.")
    ],
    style: Annotated[Format, typer.Option("--format", help="How to print the findings.")] = Format.TEXT,
) -> None:
    """Run the changed migrations on the base's database, as a deployment would, and say what went wrong."""
    from seamkit.config.project import Project
    from seamkit.gates import rehearsal
    from seamkit.gates.changes import Changes
    from seamkit.gates.stored import Baseline

    project = Project.find()
    baseline = Baseline(project)
    result = rehearsal.rehearse(project, Changes(project.root, base))
    findings = [*result.others, *baseline.apply(result.findings, result.covers)]
    findings.sort(key=lambda finding: (finding.blocks, finding))
    if text := render(findings, style, project.root, migrations=result.files):
        print(text)
    errors = sum(finding.blocks for finding in findings)
    summary = f"{errors} error(s) in {len(result.files)} changed migration file(s)"
    if not result.files:
        summary = f"No migration has changed since {base}, so there is nothing to rehearse."
    print(printable(summary), file=sys.stderr if style is Format.JSON else sys.stdout)
    raise typer.Exit(1 if errors else 0)


def report(
    reports: Annotated[
        list[Path] | None, typer.Argument(help="Run reports, or folders of them. Default: the project's own.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(help="Where to write the page. Default: .seamkit/report.html.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="REF", help="Include the gate's verdict against REF.")
    ] = None,
) -> None:
    """Print a Markdown summary of the last run, and write it as one HTML page."""
    from seamkit.config.project import Project
    from seamkit.gates.report import as_html, as_markdown, summarize
    from seamkit.gates.runs import read_reports
    from seamkit.gates.stored import write_text

    project = Project.find()
    found = read_reports(project, reports or ())
    if not found:
        raise ConfigError("ERR_GATE_RUN_INCOMPLETE", "no run report was found", remedy="Run pytest first.")
    summary = summarize(project, found, base)
    page = html or project.artifacts() / "report.html"
    write_text(page, as_html(summary))
    print(as_markdown(summary))
    print(f"Wrote {page}", file=sys.stderr)


TestId = Annotated[
    str, typer.Argument(help="The test's id as pytest prints it: tests/test_pay.py::test_refund.")
]


def quarantine_add(
    test: TestId, reason: Annotated[str, typer.Option(help="Why it cannot be trusted.")]
) -> None:
    """Quarantine a test. Adding it again changes the reason and keeps the date."""
    from seamkit.gates.stored import Entry, today

    quarantine, _ = _open_quarantine()
    test = test.removeprefix("./")
    if not reason.strip():
        raise _refusal("the reason is empty", "Say why the test cannot be trusted.")
    if not quarantine.could_name_a_test(test):
        raise _refusal(
            f"{test} names no test", "Give its id from the project's root: path/test_file.py::test_name."
        )
    earlier = quarantine.entries.get(test)
    quarantine.entries[test] = Entry(test, reason.strip(), earlier.since if earlier else today())
    quarantine.save()
    print(printable(f"Quarantined {test}"))


def quarantine_remove(test: TestId) -> None:
    """Let a test block again."""
    from seamkit.config.validation import suggest

    quarantine, _ = _open_quarantine()
    if quarantine.entries.pop(test.removeprefix("./"), None) is None:
        raise _refusal(f"{test} is not quarantined", suggest(test, quarantine.entries))
    quarantine.save()
    print(printable(f"Released {test}"))


def quarantine_list() -> None:
    """List the quarantined tests, and the entries that are stale."""
    quarantine, days = _open_quarantine()
    lines = [f"{entry.since} {entry.test}: {entry.reason}" for entry in quarantine.entries.values()]
    lines += [f"INTEGRATION.QUARANTINE_STALE {why}" for why in quarantine.stale(days)]
    print("\n".join(map(printable, lines)) or "No test is quarantined.")


def _open_quarantine() -> tuple["Quarantine", int]:
    from seamkit.config.project import Project
    from seamkit.gates.stored import Quarantine

    project = Project.find()
    return Quarantine(project.root / "quarantine.json"), project.settings.quarantine_days


def _refusal(cause: str, remedy: str) -> ConfigError:
    return ConfigError("INTEGRATION.QUARANTINE_INVALID", cause, remedy=remedy)
