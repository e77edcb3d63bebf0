"""`seamkit rehearse`, and the gate's rule: can the changed migrations be deployed?

`rehearse` is the way in. For each service whose migrations have changed, it runs these jobs side by side.
Each is a sealed pytest with a server of its own, in a copy that `trees.py` makes. `plugin/rehearsal.py`
does the job, and `sql/rehearsal.py` watches the server.

- "rows" upgrades the base's database, with a generated row in each table that the seed leaves empty.
- "tests" upgrades it without those rows, which tests do not expect, and then runs the base's tests.
- "fresh" builds the new schema on an empty database.

Others run only to check a finding: the failed tests on the base's own schema, the base without its seed,
which tells what the seed adds to the schema, and the base's program for a second time.
"""

import hashlib
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from textwrap import shorten
from typing import Any

from seamkit.config.project import Project
from seamkit.core.clock import monotonic, poll
from seamkit.core.errors import ConfigError
from seamkit.core.findings import Finding
from seamkit.core.redaction import redact
from seamkit.core.terminal import printable
from seamkit.gates.changes import Changes
from seamkit.gates.measuring import digest
from seamkit.gates.paths import Layout, matches, without_waived
from seamkit.gates.runs import Attempt, RunReport, first_few, read_report, read_reports
from seamkit.gates.stored import write_text
from seamkit.gates.trees import ChangedMigrations, Trees, changed_migrations
from seamkit.providers.workspace import Workspace
from seamkit.services.postgres.server.native import SETTINGS
from seamkit.spi import Owner
from seamkit.spi.server import variable_name
from seamkit.sql.inputs import installed_packages
from seamkit.sql.rehearsal import Executed, Upgrade, words
from seamkit.sql.step_site.sitecustomize import is_left_by_tests

FAILS = "ERR_MIGRATION_FAILS_ON_DATA"
DIVERGES = "ERR_MIGRATION_DIVERGES"
BLOCKS = "ERR_MIGRATION_BLOCKS_WRITES"
BREAKS = "ERR_MIGRATION_BREAKS_OLD_CODE"
_CODES = (FAILS, DIVERGES, BLOCKS, BREAKS)
_NOTE = "INTEGRATION.REHEARSAL_NOTE"
_NO_SERVER = "ERR_GATE_SERVICE_UNAVAILABLE"
#: The subject of the finding that the base cannot run. A result that has it is not stored.
_CANNOT_RUN = "the base cannot run"
_RESULT = "rehearsal.json"
#: A deployment gets a server that has what the new migrations need.
_SERVER_KEYS = ("version", "image", "extensions", "settings", "locale")
_PROGRESS_SECONDS = 5


@dataclass(frozen=True)
class Rehearsal:
    """The result of rehearsing a change."""

    #: The changed migration files. With none, nothing was started.
    files: list[str]
    #: The findings that no waiver covers, of the four rules, which the baseline may hold.
    findings: list[Finding]
    #: Notes, and servers that could not be had.
    others: list[Finding]

    def covers(self, path: str, code: str) -> bool:
        """Whether the rehearsal looked for this code in this file, for the baseline."""
        return code in _CODES and path in self.files


def rehearse(project: Project, changes: Changes, reports: Sequence[RunReport] | None = None) -> Rehearsal:
    """Rehearse the change. With the gate's `reports`, a stored result for the same tree will do."""
    changed = changed_migrations(project, changes)
    files = sorted({path for migrations in changed for path in migrations.files})
    if not changed or set(_CODES) <= set(project.settings.gate.disable):
        return Rehearsal(files, [], [])
    store = _Store(project, changes, reports or ())
    found = None if reports is None else store.load()
    if found is None:
        found = list(_rehearse_services(project, changes, changed))
        if not any(finding.subject == _CANNOT_RUN for finding in found):
            store.save(found)
    ruled = [
        finding for finding in found if finding.code in _CODES and not _is_waived_in_file(project, finding)
    ]
    return Rehearsal(
        files, without_waived(project, ruled), [other for other in found if other.code not in _CODES]
    )


def _rehearse_services(
    project: Project, changes: Changes, changed: list[ChangedMigrations]
) -> Iterator[Finding]:
    for migrations in changed:
        if migrations.is_new_service:
            text = f"the base has no seamkit configuration for {migrations.key}, so it was not rehearsed"
            yield Finding("", 0, _NOTE, text, blocks=False)
    if not (due := [migrations for migrations in changed if not migrations.is_new_service]):
        return
    workspace = Workspace(project.settings.state, Owner.current())  # Its janitor tidies up after a kill.
    try:
        folder = workspace.folder.resolve() / "rehearsal"
        folder.mkdir(mode=0o700)
        trees = Trees(project, changes.merge_base, folder)
        for migrations in due:
            _say(f"rehearsing {first_few(migrations.files)} on the {migrations.key} of the base")
            yield from _ServiceRehearsal(project, changes, migrations, trees, workspace).findings()
    finally:
        workspace.close()


def _say(text: str) -> None:
    print(printable(redact(f"seamkit: {text}")), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Job:
    """What `plugin/rehearsal.py` is to do."""

    key: str
    #: The tops of the base's copy and of the work tree's.
    trees: tuple[str, str]
    #: The root of the project whose migrations upgrade the database. Empty for no upgrade.
    new_root: str = ""
    migrations: Sequence[str] = ()
    rerun_programs: bool = False
    generates_rows: bool = False
    runs_tests: bool = False
    #: The files of tests to run, if not all, and the tests in them to leave out.
    only_files: Sequence[str] = ()
    left_out: Sequence[str] = ()
    #: By test, the tables that it touches, where that is known.
    touched: dict[str, list[str]] = field(default_factory=dict)
    #: The work tree's changed Python files, which the base's tests must not import.
    changed_modules: Sequence[str] = ()


class _Process:
    """One job's pytest, and what it left in its folder."""

    def __init__(self, job: Job, folder: Path, root: Path, env: dict[str, str], workspace: Workspace) -> None:
        self._folder = folder
        folder.mkdir()
        (folder / "job").write_text(json.dumps(asdict(job)))
        own = {"SEAMKIT_REHEARSAL": str(folder), "SEAMKIT_ARTIFACTS": str(folder), "PWD": str(root)}
        argv = [sys.executable, "-m", "pytest", "-p", "seamkit.plugin.rehearsal", "--color=no"]
        argv += ["--continue-on-collection-errors", f"--basetemp={folder / 'tmp'}"]
        self._child = workspace.spawn(argv, cwd=root, env=env | own, log=folder / "log")

    def wait(self, what: str) -> "_Process":
        """Wait for its end, and meanwhile say now and then how far it is."""
        began = monotonic()
        while not poll(
            lambda: self._child.exit_status() is not None, timeout=_PROGRESS_SECONDS, interval=0.02
        ):
            test = self.note("progress")
            doing = f"running the base's {test}" if test else what
            _say(f"{doing} ({monotonic() - began:.0f} s)")
        return self

    def note(self, name: str) -> str:
        """The text of a file that the job wrote, or ""."""
        with suppress(FileNotFoundError):
            return (self._folder / name).read_text(errors="replace")
        return ""

    @cached_property
    def upgrade(self) -> Upgrade | None:
        """What happened to the database. None where the job did not get so far."""
        return Upgrade.model_validate_json(text) if (text := self.note("upgrade")) else None

    @cached_property
    def report(self) -> RunReport | None:
        """The run report, if pytest began a session."""
        return next(map(read_report, self._folder.glob("runs/*.jsonl")), None)

    @property
    def results(self) -> list[Attempt]:
        """The last attempt of each test."""
        return self.report.results if self.report else []

    @property
    def problem(self) -> str:
        """Why it failed: the first failure, or else pytest's last words."""
        failures = [result.failure for result in self.results if result.failure]
        return _gist(failures[0] if failures else self.note("log"))


class _ServiceRehearsal:
    """Runs the jobs for one service, and reads findings from their results."""

    def __init__(
        self,
        project: Project,
        changes: Changes,
        changed: ChangedMigrations,
        trees: Trees,
        workspace: Workspace,
    ) -> None:
        self._project = project
        self._changes = changes
        self._changed = changed
        self._key = changed.key
        self._trees = trees
        self._workspace = workspace
        self._job = Job(changed.key, (str(trees.old), str(trees.new)))

    def findings(self) -> Iterator[Finding]:
        """All of the service's findings and notes."""
        old, new, changed = self._trees.old, self._trees.new, self._changed
        upgrading = replace(
            self._job,
            new_root=str(self._trees.root_in(new)),
            migrations=changed.files,
            rerun_programs=changed.concerns_programs,
        )
        testing = replace(
            upgrading,
            runs_tests=BREAKS not in self._project.settings.gate.disable,
            touched=self._touched_by_base_tests(),
            changed_modules=[str(self._project.root.resolve() / path) for path in self._changes.files],
        )
        tests = self._start("tests", testing, old)
        rows = self._start("rows", replace(upgrading, generates_rows=True), old)
        fresh = self._start("fresh", self._job, new, seed=[])
        with_rows = rows.wait("upgrading the base's database").upgrade
        built = fresh.wait("building the new schema afresh").upgrade
        seeded = tests.wait("upgrading the base's database").upgrade
        if not (built or with_rows) and not re.search(r"MIGRATION_FAILED|CONFIG_INVALID", fresh.problem):
            yield Finding(
                "", 0, _NO_SERVER, f"{self._key} could not be rehearsed: {fresh.problem}", _CANNOT_RUN
            )
            return
        if not (with_rows and seeded):
            yield self._cannot_run((tests if with_rows else rows).problem)
        if not with_rows:
            return
        yield from (self._note(text) for text in with_rows.notes)
        # Where generated rows made it fail, the upgrade without them has still shown its locks.
        upgraded = next((done for done in (seeded, with_rows) if done and not done.failure), None)
        yield from self._failures(with_rows, seeded)
        yield from self._blocks(upgraded if with_rows.failure and upgraded else with_rows)
        if upgraded:
            yield from self._differences(upgraded.schema_, fresh)
        if seeded and not seeded.failure and testing.runs_tests:
            yield from self._broken_tests(tests, seeded)

    def _start(self, name: str, job: Job, tree: Path, **keys: object) -> _Process:
        """Start a job in one of the copies. `keys` replace those of the service's table."""
        settings, root = self._project.settings, self._trees.root_in(tree)
        written = settings.services[self._key]
        table: dict[str, Any] = {key: written[key] for key in _SERVER_KEYS if key in written} | keys
        if written.get("type", self._key) == "postgres":  # Its log is how the server is watched.
            logging = {key: value for key, value in SETTINGS.items() if key.startswith("log_")}
            table["settings"] = table.get("settings", {}) | logging
        # Jobs make roles and read the log, so none may use a bridged server.
        left_out = (variable_name(self._key, "URL"), "PYTEST_ADDOPTS")
        env = {name: value for name, value in os.environ.items() if name not in left_out} | {
            "PYTHONPATH": self._trees.python_path(tree),
            "SEAMKIT_SERVICES": json.dumps({self._key: table}),
            "SEAMKIT_CACHE_DIR": str(settings.cache),
            "SEAMKIT_STATE_DIR": str(settings.state),
            "SEAMKIT_COVERAGE": "false",
            "SEAMKIT_ON_UNAVAILABLE": "fail",
        }
        if not job.runs_tests:
            env["SEAMKIT_RESET"] = "on_request"  # The other services need not start.
        return _Process(job, tree.parent / f"{self._key}-{name}", root, env, self._workspace)

    def _failures(self, with_rows: Upgrade, seeded: Upgrade | None) -> Iterator[Finding]:
        certain = (seeded and seeded.failure) or (not with_rows.failure_is_doubtful and with_rows.failure)
        if certain and self._cannot_run_twice(certain):
            yield self._note(
                "its program was not rehearsed, because even the base's cannot run on a database that it has"
                f" migrated ({certain.error}). Have it skip the migrations that are applied"
            )
        elif certain:
            remedy = "Bring the existing rows into line first, in an earlier statement or migration."
            if re.search(r"(?i)null", certain.error):
                remedy = "Give the column a default, or fill it in before you make it NOT NULL."
            elif re.search(r"(?i)exist|unknown|duplicate column|syntax", certain.error) or not certain.text:
                remedy = "Make it work on the base's database, where no applied migration runs again."
            what = _quoted(certain.text) if certain.text else "the upgrade"
            yield self._at(certain, FAILS, f"{what} fails on the base's database: {certain.error}. {remedy}")
        elif doubtful := with_rows.failure:
            yield self._note(
                f"{_quoted(doubtful.text or 'the upgrade')} failed on generated rows, which says nothing"
                f" of real ones ({doubtful.error}). To rehearse it on rows, give its tables some in the seed"
            )

    def _cannot_run_twice(self, failure: Executed) -> bool:
        """Whether the program only builds databases afresh, so that no deployment can be using it."""
        if not (self._changed.concerns_programs and "already exists" in failure.error):
            return False
        old = self._trees.old
        job = Job(self._key, (str(old), str(old)), new_root=str(self._base.root), rerun_programs=True)
        again = self._start("twice", job, old).wait("running the base's program again").upgrade
        return bool(again and again.failure and again.failure.error == failure.error)

    def _blocks(self, upgrade: Upgrade) -> Iterator[Finding]:
        for block in upgrade.blocks:
            taken = f", which {_quoted(block.locked_by)} took" if block.locked_by else ""
            message = (
                f"{_quoted(block.statement.text)} {block.work} {block.table} while writes to it wait for"
                f" the {block.lock} lock{taken}. {block.remedy}"
            )
            yield self._at(block.statement, BLOCKS, message)

    def _differences(self, upgraded: dict[str, str], fresh: _Process) -> Iterator[Finding]:
        edited = [path for path in self._changed.files if self._changes.files[path].old_path]
        if not fresh.upgrade:
            message = (
                f"the migrations upgrade the base's database, but cannot build one afresh: {fresh.problem}"
            )
            yield Finding((edited or self._changed.files)[0], 0, DIVERGES, message)
            return
        built = fresh.upgrade.schema_
        names = [name for name in built | upgraded if built.get(name) != upgraded.get(name)]
        if names and self._changed.base_has_seed:
            names = self._not_from_the_seed(names)
        # The parts of a table that only one side has need no findings of their own.
        whole = [name.partition(" ")[2] for name in names if name.startswith("table ")]
        lone = {table for table in whole if (f"table {table}" in built) != (f"table {table}" in upgraded)}
        for name in names:
            if name.partition(" ")[2].rpartition(".")[0] not in lone:
                after, afresh = (_described(schema.get(name)) for schema in (upgraded, built))
                message = (
                    f"{name} is {after} after the upgrade, but {afresh} in a database built afresh."
                    " Leave applied migrations as they were, and make the change in a new one."
                )
                yield Finding(self._file_naming(words(name), edited), 0, DIVERGES, message, name)

    def _not_from_the_seed(self, names: list[str]) -> list[str]:
        both = (
            self._start("seeded", self._job, self._trees.old),
            self._start("unseeded", self._job, self._trees.old, seed=[]),
        )
        seeded, unseeded = (process.wait("comparing schemas").upgrade for process in both)
        if not (seeded and unseeded):
            return names
        return [name for name in names if seeded.schema_.get(name) == unseeded.schema_.get(name)]

    def _broken_tests(self, tests: _Process, upgrade: Upgrade) -> Iterator[Finding]:
        report, results = tests.report, tests.results
        own = [result for result in results if result.collected][1:]  # The first does the upgrade.
        if imported := tests.note("new code"):
            yield self._cannot_run(f"they import {imported} from the work tree")
            return
        if not (report and report.footer) or len(own) + 1 < report.footer.selected:
            yield self._cannot_run(f"pytest stopped early: {_gist(tests.note('log'))}")
        # The upgrade comes after collection, so it is not why a module cannot be imported.
        unable = [result for result in results if result.outcome == "failed" and result not in own]
        failed = [result for result in own if result.outcome == "failed" and not result.quarantined]
        broken: list[Attempt] = []
        if failed:
            _say(f"{len(failed)} of the base's tests failed, and now run on the base's own schema")
            # With the tests beside them, in case one needs another to have run.
            files = sorted({result.path for result in failed})
            skipped = [result.test for result in own if result.outcome == "skipped"]
            job = replace(self._job, runs_tests=True, only_files=files, left_out=skipped)
            again = self._start("control", job, self._trees.old).wait("building the base's database")
            if not again.upgrade:
                yield self._cannot_run(again.problem)
                return
            on_base = {result.test: result for result in again.results if result.outcome == "failed"}
            broken = [result for result in failed if result.test not in on_base]
            always = [on_base[result.test] for result in failed if result.test in on_base]
            none_works = not broken and not any(result.outcome == "passed" for result in own)
            unable += [result for result in always if _is_unable(result, none_works)]
        if unable:
            yield self._cannot_run(
                f"{first_few(result.test for result in unable)}: {_gist(unable[0].failure)}"
            )
        elif tests.note("collected") == "0" and any(
            map(Layout(self._base).is_test, Layout(self._base).files())
        ):
            yield self._cannot_run("pytest collected none of them")
        elif not broken and not any(result.touched.get(self._key) for result in own):
            yield self._note(
                "no test of the base used a table of the upgraded database, so old code is untried"
            )
        by_cause = defaultdict(list)
        for result in broken:
            by_cause[_gist(result.failure)].append(result.test)
        for cause, names in by_cause.items():
            statement = _likely_cause(cause, upgrade.statements)
            after = f"after {_quoted(statement.text)}" if statement.text else "on the new schema"
            message = (
                f"the base's {first_few(names)} passed, and failed {after}: {cause}. Keep the schema fit for"
                " the deployed code, and remove what that code needs only in a later release."
            )
            yield self._at(statement, BREAKS, message, names[0])

    @cached_property
    def _base(self) -> Project:
        return replace(self._project, root=self._trees.root_in(self._trees.old))

    def _touched_by_base_tests(self) -> dict[str, list[str]]:
        """The tables that each test touches, from a measured run whose code is known to be the base's."""
        touched: dict[str, list[str]] = {}
        with suppress(ConfigError):
            for report in read_reports(self._project):
                tests = [
                    test for test in report.results if test.outcome == "passed" and self._key in test.touched
                ]
                if tests and self._ran_the_base(report):
                    touched |= {test.test: test.touched[self._key] for test in tests}
        return touched

    def _ran_the_base(self, report: RunReport) -> bool:
        digests = report.footer.digests if report.footer else {}

        def was_as_in_base(path: str) -> bool:
            if path in digests:
                return digests[path] == digest(self._base.root / path)
            file = self._project.root / path
            return (
                path not in self._changes.files
                and file.exists()
                and file.stat().st_ctime < report.header.started
            )

        return all(path in self._changed.files or was_as_in_base(path) for path in Layout(self._base).files())

    def _cannot_run(self, why: str) -> Finding:
        message = (
            f"the base's tests cannot run in today's environment, so they cannot vouch for the new schema:"
            f" {why}. Keep what they need installed until this migration is merged."
        )
        return Finding(self._changed.files[0], 0, BREAKS, message, _CANNOT_RUN)

    def _note(self, text: str) -> Finding:
        return Finding("", 0, _NOTE, f"{self._key}: {text}", blocks=False)

    def _at(self, statement: Executed, code: str, message: str, subject: str = "") -> Finding:
        """A finding at the file, and if possible the line, that a statement came from."""
        running = [path for path in reversed(statement.files) if path in self._changed.files]
        pattern = r"\s+".join(map(re.escape, statement.text.rstrip("; \n").split()[:40]))
        path, line = running[0] if running else self._file_naming(words(statement.text or statement.error)), 0
        for candidate in (*running, *self._changed.files) if pattern else ():
            text = _text_of(self._project, candidate)
            if found := re.search(rf"{pattern}(?!\w)", text):
                path, line = candidate, text.count("\n", 0, found.start()) + 1
                break
        subject = subject or shorten(statement.text, 200)
        return Finding(path, line, code, message, subject, code == FAILS or self._is_risky(path))

    def _file_naming(self, names: set[str], preferred: Sequence[str] = ()) -> str:
        """The changed migration that has the most of these words."""
        return max(
            preferred or self._changed.files,
            key=lambda path: len(names & words(_text_of(self._project, path))),
        )

    def _is_risky(self, path: str) -> bool:
        """Whether the file's seam has the risk `high` or above. A file in no seam goes by its service's."""
        seams = [seam for seam in self._project.settings.seams if seam.service == self._key]
        holding = [seam for seam in seams if matches(path, seam.paths)]
        return any(seam.risk in ("high", "critical") for seam in holding or seams)


def _is_unable(result: Attempt, none_works: bool) -> bool:
    """Whether a test that fails on both schemas fails for want of something, and not by being wrong."""
    lacks_something = result.unavailable or re.search(r"(?m)^E +(ModuleNotFound|Import)Error", result.failure)
    is_wrong = re.search(r"(?m)^E +(assert|AssertionError|Failed|psycopg|pymysql)", result.failure)
    return bool(lacks_something or (none_works and not is_wrong))


def _likely_cause(message: str, statements: list[Executed]) -> Executed:
    """The statement that has the most of the names in a test's error. It has no text where none has any."""
    names = words(" ".join(re.findall(r"""["'`]([\w.]+)["'`]""", message) + re.findall(r"\w+\.\w+", message)))
    changing = [known for known in statements if re.search(r"(?i)\b(alter|drop|create|rename)\b", known.text)]
    best = max(changing, key=lambda known: len(names & words(known.text)), default=None)
    return best if best and (len(changing) == 1 or names & words(best.text)) else Executed(text="")


def _gist(failure: str) -> str:
    """The line of pytest's output that says what went wrong."""
    marked = re.search(r"(?m)^E +(\S.*)", failure)
    coded = re.search(r"(?s)INTEGRATION\.[A-Z_.]+:.*", failure)
    lines = (coded[0] if coded else failure).strip().splitlines()
    return shorten(marked[1] if marked and not coded else " ".join([*lines[:1], *lines[1:][-3:]]), 500)


def _quoted(statement: str) -> str:
    return f"`{shorten(statement.rstrip('; '), 200, placeholder=' ...')}`"


def _described(definition: str | None) -> str:
    if definition is None:
        return "missing"
    return _quoted(definition) if definition else "there"


def _text_of(project: Project, path: str) -> str:
    file = project.root / path
    return file.read_text("utf-8", "replace") if file.is_file() else ""


def _is_waived_in_file(project: Project, finding: Finding) -> bool:
    """A comment waives the statement on its line or under it, and anywhere in its file one with no line."""
    lines = _text_of(project, finding.path).split("\n")
    waiver = rf"(#|--|//).*seamkit: *allow +{finding.code}\b[^\w\n]+\w"
    if finding.line:
        above = [
            line
            for line in lines[max(finding.line - 2, 0) : finding.line - 1]
            if re.match(r"\s*(#|--|//)", line)
        ]
        lines = [*above, lines[finding.line - 1]]
    return any(re.search(waiver, line) for line in lines)


class _Store:
    """Keeps the latest result beside the run reports, so that it travels with them, or else in the cache."""

    def __init__(self, project: Project, changes: Changes, reports: Sequence[RunReport]) -> None:
        settings = project.settings
        runs = project.root / settings.artifacts / "runs"
        cached = settings.cache / "rehearsals" / f"{_hash(str(project.root))}.json"
        self._file = runs / _RESULT if runs.is_dir() else cached
        self._files = [*(report.path.with_name(_RESULT) for report in reports), self._file, cached]
        # What the gate's own commands write and download does not make it another tree.
        results = {file.resolve() for file in (*self._files, *(report.path for report in reports))}
        contents = [
            (path, digest(project.root / path))
            for path in sorted(changes.files)
            if path != settings.gate.baseline
            and (project.root / path).resolve() not in results
            and not any(map(is_left_by_tests, Path(path).parts))
        ]
        rules = settings.model_dump_json(include={"services", "seams", "gate"})
        self._tree = _hash([changes.merge_base, contents, rules, installed_packages(), version("seamkit")])

    def load(self) -> list[Finding] | None:
        """The findings of an earlier rehearsal of the same tree, on the same base, with the same packages."""
        for file in self._files:
            with suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads(file.read_bytes())
                if stored["tree"] == self._tree:
                    return [Finding(**fields) for fields in stored["findings"]]
        return None

    def save(self, findings: list[Finding]) -> None:
        """Store the findings, if that can be done."""
        safe = [
            replace(found, message=redact(found.message), subject=redact(found.subject)) for found in findings
        ]
        with suppress(OSError, ConfigError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_text(self._file, json.dumps({"tree": self._tree, "findings": list(map(asdict, safe))}))


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
