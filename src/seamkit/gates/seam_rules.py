"""The gate's coverage rules: changed seams, migrations and schemas need tests, and paths may have floors.

`SeamRules` holds each changed file against what passed tests of its service ran. `Covered` turns the arcs
in the run reports (coverage.py's jumps from line to line) into lines and branches that were hit or missed.
"""

import json
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tokenize import TokenError

from coverage import Coverage, CoverageException
from coverage.exceptions import NoDataError

from seamkit.config.project import Project
from seamkit.core.findings import Finding
from seamkit.gates.changes import Changes, changed_statements, function_lines, same_code
from seamkit.gates.lint.services import ServiceTypes
from seamkit.gates.migrated import MigratedTables, changed_tables, mentions, sql_in
from seamkit.gates.paths import Layout, matches, without_waived
from seamkit.gates.runs import Arc, RunReport, all_results
from seamkit.gates.source import UNPARSABLE
from seamkit.gates.stored import unreadable

_COVERAGE = "ERR_INTEG_COVERAGE_GATE_FAILED"
_PYRAMID = "ERR_PYRAMID_BY_HABIT_REJECTED"
_MISSING = "ERR_GATE_COVERAGE_MISSING"
_NOT_SEEN_BY_SERVER = (
    "no server saw what this migration changes: it must run in a step of `migrations`, "
    "and a bridge must have a superuser"
)


_WAIVER = r"#.*seamkit: *allow +ERR_INTEG_COVERAGE_GATE_FAILED\b[^\w\n#]+\w"
_WAIVERS = (rf"^[ \t]*{_WAIVER}.*\n.*", _WAIVER)
_NEVER_RUNS = (r"if (typing\.)?TYPE_CHECKING:", r"^[ \t]*((async )?def .*: *)?\.\.\. *(#|$)")


def _run_again(labels: Sequence[str]) -> str:
    return f"{', '.join(labels)} measured no coverage: run pytest with --seamkit-coverage"


class SeamRules:
    """The rules that hold a change against what the tests ran."""

    def __init__(self, project: Project, reports: Sequence[RunReport], changes: Changes) -> None:
        self._project = project
        self._layout = Layout(project)
        self._changes = changes
        self._covered = Covered(project, reports)
        self._passed = [result for result in all_results(reports) if result.outcome == "passed"]
        self._exercised = {service for result in self._passed for service in result.services}

    def check_changes(self) -> Iterator[Finding]:
        """The changed seams, migrations and schemas that lack an integration test."""
        layout = self._layout
        for path in self._changes.files:
            guarded = layout.seams_of(path) or layout.is_migration(path) or layout.is_schema(path)
            if guarded and not layout.is_excluded(path) and not layout.is_test_code(path):
                # The lint reports a file that does not parse.
                with suppress(TokenError, *UNPARSABLE[1:]):
                    yield from self._check_file(path)

    def _check_file(self, path: str) -> Iterator[Finding]:
        """The finding for one changed seam, migration or schema, if its tests fall short."""
        layout, deleted = self._layout, self._changes.files[path].deleted
        old, new = self._changes.versions(path)
        is_python = path.endswith(".py")
        kind = ""  # a plain seam
        if layout.is_migration(path):
            kind = "migration"
        elif layout.is_schema(path):
            kind = "schema"
        if old == new or (is_python and same_code(old, new)) or (deleted and not kind):
            return
        services = {seam.service for seam in layout.seams_of(path)} or set(self._project.settings.services)
        wanted = f"passed test that uses {' or '.join(sorted(services)) or 'a service'}"
        exercised = not self._exercised.isdisjoint(services)
        # A migration runs while its service's template is built, outside every test.
        is_measurable = is_python and kind != "migration" and not deleted
        if is_measurable and (exercised or not kind):
            if self._is_waived(path, _COVERAGE) and (not kind or self._is_waived(path, _PYRAMID)):
                return
            if problem := self._unmeasured(services):
                yield Finding(path, 0, _MISSING, problem)
                return
            exercised = exercised and self._covered.was_called(path, services)
            tally = self._covered.by_services(path, services).only(changed_statements(old, new))
            if percent([tally]) < self._project.settings.gate.seam_coverage and (exercised or not kind):
                first = min(tally.lines_missed | {start for start, _ in tally.branches_missed})
                share = format_percent(percent([tally]))
                yield Finding(
                    path,
                    first,
                    _COVERAGE,
                    f"{share} of the change is covered; no {wanted} ran {tally.missing()}",
                )
                return
        # A step's lines count as covered, so a file that migrates answers for its tables wherever it lies.
        migrates = kind == "migration" or path in (self._covered.migrated(services) or ())
        if exercised and migrates and not deleted and self._project.settings.gate.touch_migrated:
            yield from self._check_touched(path, services, wanted)
        elif not exercised and kind:
            yield Finding(
                path, 0, _PYRAMID, f"this {kind} changed, and no {wanted} covers it; unit tests do not count"
            )
        elif not exercised and self._project.settings.gate.seam_coverage:
            yield Finding(path, 0, _COVERAGE, f"this seam changed, and no {wanted} covers it")

    def _check_touched(self, path: str, services: Collection[str], wanted: str) -> Iterator[Finding]:
        """The finding for a migration that changes a table which no passed test touched."""
        if self._is_waived(path, _PYRAMID):
            return
        seen = self._covered.migrated(services)
        named = self._named_tables.by_file.get(path, set())
        tables = changed_tables(path, *self._changes.versions(path), named, seen)
        is_unseen = path.endswith(".py") and path not in (seen or ())
        # A service reports the names of tables, or the words of its SQL.
        reported = [test.touched[key] for test in self._passed for key in services if key in test.touched]
        touched = set[str]().union(*reported)
        untouched = sorted(name for name in tables if not mentions(touched, name))
        if not (untouched or is_unseen):
            return
        traits = ServiceTypes(self._project).configured
        with_tables = [key for key in services if key in traits and traits[key].owns_migrations]
        if labels := self._covered.unmeasured(with_tables):
            yield Finding(path, 0, _MISSING, _run_again(labels))
        elif is_unseen and (reported or seen is not None):
            yield Finding(path, 0, _MISSING, _NOT_SEEN_BY_SERVER)
        elif reported:
            message = f"this migration changes {', '.join(untouched)}, which no {wanted} touched"
            yield Finding(path, 0, _PYRAMID, message)
        elif seen is not None:
            message = f"the bridged server cannot say whether a test touched {', '.join(untouched)}"
            yield Finding(path, 0, _MISSING, f"{message}: run the tests on a server that seamkit starts")

    @cached_property
    def _named_tables(self) -> MigratedTables:
        """The tables that the SQL of each changed migration names."""
        named, layout = MigratedTables(), self._layout
        paths = [
            path
            for path in self._changes.files
            if layout.is_migration(path) or (path.endswith(".py") and layout.seams_of(path))
        ]
        for path in sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path)):
            with suppress(*UNPARSABLE):
                named.add(path, *(sql_in(path, source) for source in self._changes.versions(path)))
        return named

    def _is_waived(self, path: str, code: str) -> bool:
        return not without_waived(self._project, [Finding(path, 0, code, "")])

    def _unmeasured(self, services: Collection[str]) -> str:
        """Why the coverage of these services is unknown, or an empty string."""
        if labels := self._covered.unmeasured(services):
            return _run_again(labels)
        return self._covered.problem

    def check_floors(self) -> Iterator[Finding]:
        """The paths whose coverage is under their floor."""
        floors = self._project.settings.gate.floors
        sources = [path for path in self._layout.files() if path.endswith(".py")] if floors else []
        for pattern, floor in floors.items():
            paths = [path for path in sources if matches(path, [pattern])]
            if self._is_waived(pattern, _COVERAGE):
                continue
            if not paths:
                yield Finding(
                    pattern, 0, _COVERAGE, "this floor matches no Python file: correct or remove it"
                )
            elif problem := self._covered.problem:
                yield Finding(pattern, 0, _MISSING, problem)
            else:
                tallies = self._covered.by_all_tests(paths)
                share = percent(tallies.values())
                if share >= floor:
                    continue
                gaps = " | ".join(
                    f"{path} {tally.missing()}" for path, tally in tallies.items() if tally.missing()
                )
                message = f"branch coverage is {format_percent(share)}, under its floor of {floor:g}%: {gaps}"
                yield Finding(pattern, 0, _COVERAGE, message)


@dataclass(frozen=True)
class Tally:
    """The lines and branches of one file that were hit and missed."""

    lines_hit: set[int] = field(default_factory=set)
    lines_missed: set[int] = field(default_factory=set)
    branches_hit: set[Arc] = field(default_factory=set)
    branches_missed: set[Arc] = field(default_factory=set)

    @property
    def hit(self) -> int:
        """How many lines and branches were hit."""
        return len(self.lines_hit) + len(self.branches_hit)

    @property
    def total(self) -> int:
        """How many lines and branches there are."""
        return self.hit + len(self.lines_missed) + len(self.branches_missed)

    def only(self, lines: Collection[int]) -> "Tally":
        """The part of the tally that starts at these lines."""
        return Tally(
            self.lines_hit.intersection(lines),
            self.lines_missed.intersection(lines),
            {arc for arc in self.branches_hit if arc[0] in lines},
            {arc for arc in self.branches_missed if arc[0] in lines},
        )

    def missing(self) -> str:
        """The missed lines and branches as text, such as "lines 3-5, 9; branches 12->14, 20->exit"."""
        runs: list[list[int]] = []
        for line in sorted(self.lines_missed):
            if line - 1 not in self.lines_missed:
                runs.append([])
            runs[-1].append(line)
        lines = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        branches = ", ".join(
            f"{start}->{end if end > 0 else 'exit'}"
            for start, end in sorted(self.branches_missed)
            if start not in self.lines_missed
        )
        return "; ".join(
            f"{title} {text}" for title, text in (("lines", lines), ("branches", branches)) if text
        )


def percent(tallies: Iterable[Tally]) -> float:
    """The share of lines and branches that were hit, as coverage.py counts. Nothing to cover is 100."""
    counts = [(tally.hit, tally.total) for tally in tallies]
    total = sum(total for _, total in counts)
    return 100 * sum(hit for hit, _ in counts) / total if total else 100.0


def format_percent(share: float) -> str:
    """A percentage as text. It is rounded down, so that only full coverage reads as 100%."""
    return f"{int(share * 10) / 10:g}%"


class Covered:
    """The coverage of all the given runs together."""

    def __init__(self, project: Project, reports: Sequence[RunReport]) -> None:
        self._root = project.root
        self._reports = reports
        self._measured = [
            measured for report in reports if report.footer for measured in report.footer.coverage
        ]

    @property
    def problem(self) -> str:
        """Why there is no usable measurement, if there is none."""
        if not self._measured:
            return "no run measured coverage: run pytest with --seamkit-coverage"
        if not all(measured.branches for measured in self._measured):
            return "coverage was measured without branches: add --cov-branch, or set branch = true"
        return ""

    def unmeasured(self, services: Collection[str]) -> list[str]:
        """The runs that used one of `services` and measured nothing."""
        return [
            report.label
            for report in self._reports
            if not (report.footer and report.footer.coverage)
            and any(service in services for result in report.results for service in result.services)
        ]

    def migrated(self, services: Collection[str]) -> dict[str, set[str]] | None:
        """By file, the tables that their servers saw change, with "" for no file. None if none watched."""
        watched = [run.migrated[key] for run in self._measured for key in services if key in run.migrated]
        paths = {path for tables in watched for path in tables}
        found = {path: {name for tables in watched for name in tables.get(path, ())} for path in paths}
        return found if watched else None

    def _arcs(self, path: str, services: Collection[str] | None = None) -> set[Arc]:
        files = [measured.files[path] for measured in self._measured if path in measured.files]
        if services is None:
            return {arc for file in files for arc in file.all}
        return {arc for file in files for service in services for arc in file.services.get(service, ())}

    def was_called(self, path: str, services: Collection[str]) -> bool:
        """Whether tests of `services` ran a function of the file. True where it has no code in any."""
        tally = self.by_services(path, services).only(function_lines((self._root / path).read_bytes()))
        return bool(tally.lines_hit) or not tally.total

    def by_services(self, path: str, services: Collection[str]) -> Tally:
        """The file's coverage by passed tests of `services`, together with what ran on import."""
        source = (self._root / path).read_bytes()
        inside = function_lines(source)
        on_import = {arc for arc in self._arcs(path) if inside.isdisjoint(arc)}
        credited = self._arcs(path, services)
        coverage = Coverage(data_file=None, branch=True, config_file=False)
        coverage.set_option("report:exclude_lines", [*_WAIVERS, *_NEVER_RUNS])
        coverage.set_option("report:partial_branches", list(_WAIVERS))
        tally = self._tally(coverage, {path: credited | on_import}).get(path, Tally())
        # A plugin such as pytest-django can import the file before any measurement starts.
        return tally.only(inside) if credited and not on_import else tally

    def by_all_tests(self, paths: Iterable[str]) -> dict[str, Tally]:
        """Each file's coverage by any test, under the project's own coverage.py settings."""
        with chdir(self._root):
            try:
                coverage = Coverage(data_file=None, branch=True)
            except CoverageException as error:
                raise unreadable(Path("the coverage.py settings"), error) from None
            coverage.set_option("run:relative_files", False)
            coverage.set_option("paths", {})
            return self._tally(coverage, {path: self._arcs(path) for path in paths})

    def _tally(self, coverage: Coverage, arcs: dict[str, set[Arc]]) -> dict[str, Tally]:
        paths = {str((self._root / path).resolve()): path for path in arcs}
        coverage.get_data().add_arcs({file: arcs[path] for file, path in paths.items()})
        with tempfile.NamedTemporaryFile() as output:
            try:
                coverage.json_report(list(paths), outfile=output.name)
            except NoDataError:
                return {}
            except CoverageException as error:
                raise unreadable(self._root, error) from None
            files = json.load(output)["files"]
        return {
            paths[str(Path(name).resolve())]: Tally(
                set(file["executed_lines"]) - set(file["excluded_lines"]),
                set(file["missing_lines"]),
                set(map(tuple, file["executed_branches"])),
                set(map(tuple, file["missing_branches"])),
            )
            for name, file in files.items()
        }
