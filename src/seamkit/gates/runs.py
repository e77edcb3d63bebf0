"""Run reports: their format, how they are read, and whether they add up to a whole run.

The plugin writes one report for each run or shard, as JSON lines: a `Header`, an `Attempt` for each attempt
of a test, and a `Footer` if the run finished. `Sent` keeps what tests sent to partners across runs, since
each run replaces its report.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from seamkit.config.project import Project
from seamkit.core.environment import Event
from seamkit.core.errors import ConfigError
from seamkit.core.findings import Finding
from seamkit.gates.paths import Layout
from seamkit.gates.stored import require_version, unreadable, write_text

Arc = tuple[int, int]


class Header(BaseModel):
    """A report's first line: which run it is."""

    name: str
    group: PositiveInt
    splits: int = Field(ge=1, le=10_000)
    commit: str | None
    started: float
    #: The options by which the run left tests out.
    narrowed: list[str]
    #: The paths it was given; none when it ran pytest's `testpaths`.
    paths: list[str]
    testpaths: list[str]
    #: Whether it chose tests by `-m` or `--ignore`, as one of several named runs of a suite may.
    partial: bool = False


class Attempt(BaseModel):
    """One attempt of one test."""

    test: str
    outcome: Literal["passed", "failed", "skipped", "retried"]
    #: False for a module that skipped itself, or could not be imported.
    collected: bool = True
    seconds: float = 0
    services: tuple[str, ...] = ()
    #: By service, what `Lease.touched` said. A service that could not tell is left out.
    touched: dict[str, list[str]] = Field(default_factory=dict)
    unavailable: dict[str, str] = Field(default_factory=dict)
    inconclusive: bool = False
    slow: bool = False
    flaky: str = ""
    quarantined: str = ""
    failure: str = ""
    evidence: dict[str, str] = Field(default_factory=dict)
    #: The order in which a `race_sweep` failed: the actors' names, and then rows with a cell for each actor.
    race: list[list[str]] = Field(default_factory=list)

    @property
    def path(self) -> str:
        """The test's file."""
        return self.test.partition("::")[0]


class FileArcs(BaseModel):
    """One file's arcs: all that ran, and those credited to each service."""

    all: list[Arc]
    services: dict[str, list[Arc]]


class Measurement(BaseModel):
    """The coverage that one process measured."""

    branches: bool
    files: dict[str, FileArcs]
    #: By service and then by file, the tables that the server saw the migration steps change. Under ""
    #: are those that changed outside every migration file. A service that could not watch is left out.
    migrated: dict[str, dict[str, list[str]]] = Field(default_factory=dict)


class Footer(BaseModel):
    """A report's last line, which only a finished run has."""

    exit_status: int
    seconds: float
    selected: int
    events: list[Event]
    counters: dict[str, int]
    leaks: list[str]
    digests: dict[str, str]
    coverage: list[Measurement]


@dataclass(frozen=True)
class RunReport:
    """The report of one run, or of one shard."""

    path: Path
    header: Header
    attempts: list[Attempt]
    #: None when the run was killed, or still goes on.
    footer: Footer | None

    @property
    def label(self) -> str:
        """The run's name, with its shard if it is one."""
        header = self.header
        return header.name if header.splits == 1 else f"{header.name} {header.group}/{header.splits}"

    @cached_property
    def results(self) -> list[Attempt]:
        """The last attempt of each test."""
        return [attempt for attempt in self.attempts if attempt.outcome != "retried"]


def read_reports(project: Project, paths: Sequence[Path] = ()) -> list[RunReport]:
    """The reports in the given files and folders; by default, those of the project's own runs."""
    reports = []
    for path in paths:
        if not path.exists():
            raise ConfigError("INTEGRATION.PATH_NOT_FOUND", f"{path} does not exist")
        if path.is_file():
            reports.append(read_report(path))
    for folder in paths or [project.root / project.settings.artifacts / "runs"]:
        found = [read_report(file) for file in sorted(folder.glob("**/*.jsonl")) if _is_report(file)]
        # Where a folder holds one name split in several ways, the newest way counts.
        by_age = sorted(found, key=lambda run: run.header.started)
        splits = {(run.path.parent, run.header.name): run.header.splits for run in by_age}
        reports += [run for run in found if run.header.splits == splits[run.path.parent, run.header.name]]
    # The same report may have been reached twice, or copied.
    distinct = {report.header.model_dump_json(): report for report in reports}
    return sorted(distinct.values(), key=lambda report: (report.header.name, report.header.group))


def _is_report(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return b'"seamkit"' in stream.read(32)
    return False


def read_report(path: Path) -> RunReport:
    """Raises `ConfigError` for a file that is no report, or is from a later release."""
    remedy = "Run the tests again to replace it."
    try:
        first, *lines = path.read_bytes().splitlines() or [b""]
        header = json.loads(first)
        require_version(path, header)
        records = [json.loads(line) for line in lines[:-1]]
        # A run that was killed may have left half a line.
        with suppress(ValueError):
            records += [json.loads(line) for line in lines[-1:]]
        finished = records and isinstance(records[-1], dict) and "exit_status" in records[-1]
        footer = Footer.model_validate(records.pop()) if finished else None
        return RunReport(
            path, Header.model_validate(header), list(map(Attempt.model_validate, records)), footer
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise unreadable(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}", remedy) from None
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, f"it is no run report ({error})", remedy) from None


def all_results(reports: Iterable[RunReport]) -> list[Attempt]:
    """The last attempt of each test of each report."""
    return [result for report in reports for result in report.results]


def incomplete(project: Project, reports: Sequence[RunReport]) -> Iterator[Finding]:
    """Findings for each way in which the reports fall short of a whole run."""
    for message in _gaps(project, reports):
        yield Finding("", 0, "ERR_GATE_RUN_INCOMPLETE", message)


def _gaps(project: Project, reports: Sequence[RunReport]) -> Iterator[str]:
    if not reports:
        yield "no run report was found: run pytest first, or name the folder that holds the shards' reports"
        return
    yield from _missing_shards(reports)
    for report in reports:
        ran = sum(result.collected for result in report.results)
        if report.footer is None:
            yield f"{report.label} did not finish: run the tests again"
        elif ran < report.footer.selected:
            yield f"{report.label} stopped after {ran} of its {report.footer.selected} tests"
        if report.header.narrowed:
            yield f"{report.label} was narrowed by {', '.join(report.header.narrowed)}: run the whole suite"
    if not any(result.outcome == "passed" for result in all_results(reports)):
        yield "no test passed"
    if all(report.header.paths for report in reports):
        given = [path for report in reports for path in report.header.paths]
        if left := Layout(project).tests_left_out(reports[0].header.testpaths, given):
            remedy = "run them, or add them to gate.exclude"
            yield f"the paths given to pytest leave out {first_few(left)}: {remedy}"


def _missing_shards(reports: Sequence[RunReport]) -> Iterator[str]:
    runs: dict[tuple[str, int], list[RunReport]] = defaultdict(list)
    for report in reports:
        runs[report.header.name, report.header.splits].append(report)
    for (name, splits), shards in runs.items():
        if missing := set(range(1, splits + 1)) - {shard.header.group for shard in shards}:
            yield f"{name} has no report from shard {first_few(map(str, sorted(missing)))} of {splits}"
        groups = {
            (result.test, shard.header.group)
            for shard in shards
            for result in shard.results
            if result.collected
        }
        if twice := sorted(test for test, count in Counter(test for test, _ in groups).items() if count > 1):
            yield (
                f"several shards of {name} ran {first_few(twice)}, so other tests may have run in none: "
                "give every shard the same durations file and random seed"
            )


def first_few(names: Iterable[str]) -> str:
    """The first five names, and how many more there are."""
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if listed[5:] else "")


class SentByTest(BaseModel):
    """One test's requests and stubs."""

    #: When the latest run of the test began.
    started: float = 0
    #: By service, the texts of `contracts.diff.recording`.
    uses: dict[str, set[str]] = Field(default_factory=dict)


class Sent(BaseModel):
    """The requests and stubs of all tests, from any number of runs."""

    #: Whether one of those runs was of the whole suite.
    has_whole_run: bool = False
    tests: dict[str, SentByTest] = Field(default_factory=dict)

    @classmethod
    def load(cls, project: Project) -> "Sent":
        """The requests that earlier runs left in `sent.json`, with those of the present reports."""
        sent = cls()
        with suppress(OSError, ValueError):
            sent = cls.model_validate_json(_sent_file(project).read_bytes())
        sent.add(project, read_reports(project))
        return sent

    def add(self, project: Project, reports: Sequence[RunReport]) -> None:
        """Take in the reports' requests. A test that passed replaces its earlier ones, and any other adds."""
        tables = project.settings.services.items()
        partners = {key for key, table in tables if table.get("contract") or table.get("spec")}
        for report in sorted(reports, key=lambda report: report.header.started):
            for attempt in report.attempts:
                uses = {key: set(texts) for key, texts in attempt.touched.items() if key in partners}
                earlier = self.tests.get(attempt.test, SentByTest())
                if (uses or earlier.uses) and earlier.started <= report.header.started:
                    if attempt.outcome != "passed":
                        uses |= {key: texts | uses.get(key, set()) for key, texts in earlier.uses.items()}
                    self.tests[attempt.test] = SentByTest(started=report.header.started, uses=uses)
        if _is_whole(project, reports):
            self.has_whole_run = True
            began = min(report.header.started for report in reports)
            self.tests = {test: sent for test, sent in self.tests.items() if sent.started >= began}


def keep_sent(project: Project) -> None:
    """Save the tests' requests to `sent.json`. The plugin calls this before a run replaces a report."""
    with suppress(ConfigError):  # The report that cannot be read may be the one to be replaced.
        write_text(_sent_file(project), Sent.load(project).model_dump_json())


def _is_whole(project: Project, reports: Sequence[RunReport]) -> bool:
    """Whether the reports cover the whole suite. Partial runs do only if they have several names."""
    names = {report.header.name for report in reports}
    return not (
        (len(names) == 1 and any(report.header.partial for report in reports))
        or any(result.unavailable for result in all_results(reports))
        or any(incomplete(project, reports))
    )


def _sent_file(project: Project) -> Path:
    return project.root / project.settings.artifacts / "sent.json"
