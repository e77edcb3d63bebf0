"""Upgrades one database as a deployment would, and tells what the server did meanwhile.

`Rehearser.upgrade` is the way in. Postgres and MySQL each subclass `Rehearser` in their own rehearsal.py.
`gates/rehearsal.py` decides which databases are upgraded, and turns each `Upgrade` into findings.

A generated row has values that nobody chose. So a failure on such rows counts only where no value of theirs
can have caused it, which `_fails_on_any_row` decides.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from seamkit.core.errors import SeamkitError
from seamkit.sql.programs import Announce
from seamkit.sql.steps import Script
from seamkit.sql.template import LoadedStep, Recipe

#: The tables in which migration tools keep their records and locks. They get no row, and are not watched.
BOOKKEEPING = re.compile(
    r"(?i)(schema|_prisma|_sqlx|__drizzle|__diesel_schema|django|knex|gorp|typeorm|pg)?_*migrations?(_lock|_log)?"
    r"|schema_versions?|alembic_version\w*|_?yoyo_\w+|databasechangelog(lock)?|changelog|flyway_schema_history"
    r"|goose_db_version|atlas_schema_revisions|sequelizemeta"
)


class Executed(BaseModel):
    """A statement that the server received."""

    text: str
    #: The migration files that were running. Empty where the program did not say.
    files: list[str] = []
    #: The server's message, if it refused the statement.
    error: str = ""


class Block(BaseModel):
    """Work on a table whose length grows with the table, done under a lock that stops writes to it."""

    statement: Executed
    table: str
    #: Such as "rewrites" or "scans".
    work: str
    lock: str
    #: The earlier statement that took the lock, if it was not this one.
    locked_by: str = ""
    remedy: str


class Upgrade(BaseModel):
    """What happened to one database. A database that was only built has nothing but a `schema`."""

    #: Each object's definition, by a name such as "column users.email".
    schema_: dict[str, str] = {}
    statements: list[Executed] = []
    blocks: list[Block] = []
    failure: Executed | None = None
    #: Whether the failure may be due to the values of generated rows.
    failure_is_doubtful: bool = False
    #: What could not be done or seen, for the user.
    notes: list[str] = []
    #: The tables through which alone the upgrade can affect a client. None where that is not certain.
    affected_tables: list[str] | None = None


class Rehearser(ABC):
    """Works on one lease, on a server that no other process uses. `recipe` has the new steps."""

    recipe_class: ClassVar[type[Recipe[Any]]]
    #: What this kind of server cannot tell.
    limits: ClassVar[tuple[str, ...]] = ()

    def __init__(self, lease: Any, recipe: Any) -> None:
        self.lease = lease
        self.recipe = recipe

    def upgrade(self, steps: Sequence[LoadedStep], *, generate_rows: bool) -> Upgrade:
        """Run `steps` on the database, and describe what they did."""
        before, notes = self.schema(), list(self.limits)
        if generate_rows:
            notes += [
                f"no row could be generated for {table}, which stayed empty ({why}): give it one in the seed"
                for table, why in self.fill_empty_tables()
            ]
        error = None
        announce = self.start_watching()
        try:
            self.apply(steps, announce)
        except SeamkitError as raised:
            error = raised
        statements, blocks = self.stop_watching()
        result = Upgrade(statements=statements, blocks=blocks, notes=notes)
        if error:
            result.failure = _failure(error, statements)
            result.failure_is_doubtful = generate_rows and not _fails_on_any_row(
                result.failure, statements, before
            )
        else:
            result.schema_ = self.schema()
            result.affected_tables = _affected_tables(before, result.schema_, statements)
        return result

    @abstractmethod
    def schema(self) -> dict[str, str]:
        """Each object's definition by "<kind> <name>". The parts of a table are named "<table>.<part>"."""

    @abstractmethod
    def fill_empty_tables(self) -> Iterator[tuple[str, str]]:
        """Give each empty table a row, and yield each for which that failed, with the server's reason."""

    @abstractmethod
    def start_watching(self) -> Announce:
        """Begin to note what the server does. Return the function to call when another file begins."""

    @abstractmethod
    def apply(self, steps: Sequence[LoadedStep], announce: Announce) -> None:
        """Run the steps."""

    @abstractmethod
    def stop_watching(self) -> tuple[list[Executed], list[Block]]:
        """Remove all that `start_watching` added, and return what was seen."""


def words(text: str) -> set[str]:
    """The words of SQL or of a message, in lower case."""
    return set(re.findall(r"[^\W\d][\w$]*", text.lower()))


def _failure(error: SeamkitError, statements: list[Executed]) -> Executed:
    """The statement that ended the upgrade. A program may also fail by itself, or survive a refusal."""
    for statement in reversed(statements):
        if statement.error and statement.error[:40] in error.evidence.replace("\\'", "'").replace('\\"', '"'):
            return statement
    last = statements[-1].files if statements else []
    output = " ".join(error.evidence.splitlines()[-3:])
    return Executed(text="", files=last, error=f"{error.cause}: {output}")


_ADD = r"\badd\s+(?:column\s+)?(?:if\s+not\s+exists\s+)?"


def _fails_on_any_row(failure: Executed, statements: list[Executed], before: Mapping[str, str]) -> bool:
    """Whether an ALTER TABLE failed on a new column that took no value from the rows that were there."""
    altered = re.search(r"(?is)\balter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?(\S+)(.*)", failure.text)
    if not altered or failure.text.endswith("..."):  # MySQL cuts a long statement short.
        return False
    table = altered[1].rpartition(".")[2].strip('"`').lower()
    prefix = re.compile(rf"(?i)column (?:.*\.)?{re.escape(table)}\.(.*)")
    old_columns = {found[1].lower() for name in before if (found := prefix.fullmatch(name))}
    # These words bring in values from elsewhere, and a statement that has one may have filled the column.
    filling = {"update", "rename", "change", "using", "generated", "as", "call", "execute", "insert"}
    texts = [re.sub(r"(?i)\bon\s+update\b", "", statement.text) for statement in statements]
    fillers = [words(text) for text in texts if words(text) & filling]
    if null := re.search(r'column "(.+)" of relation "(.+)" contains null values', failure.error):
        column = null[1].lower()
        added = re.search(rf'(?i){_ADD}"?{re.escape(column)}"?\s([^;]*\bnot\s+null\b[^;]*)', failure.text)
        if added and not words(added[1]) & {"generated", "using"}:
            return True
        return column not in old_columns and not any(words(column) <= filler for filler in fillers)
    adds_a_column = re.match(rf"(?i)\s+{_ADD}(?!constraint|check|unique|primary|foreign|exclude)", altered[2])
    reads_rows = words(altered[2]) & (old_columns | {"references", "validate"})
    return bool(adds_a_column and old_columns and not reads_rows) and not any(
        table in names for names in fillers
    )


def _affected_tables(
    before: Mapping[str, str], after: Mapping[str, str], statements: list[Executed]
) -> list[str] | None:
    """The tables that the upgrade named or changed, and those that a definition ties to them."""
    changed = {name for name in {*before, *after} if before.get(name) != after.get(name)}
    named = words(" ".join([*changed, *(statement.text for statement in statements)]))
    of_tables = ("table ", "column ", "constraint ", "index ", "sequence ")
    # Through any of these, a statement can reach a table that it does not name.
    indirect = ("view ", "function ", "procedure ", "trigger ", "policy ", "rule ", "event ")
    if any(name.startswith(indirect) for name in {*before, *after}) or "execute" in named:
        return None
    if not all(name.startswith(of_tables) for name in changed):
        return None
    tables = {name[6:].rpartition(".")[2].lower() for name in {*before, *after} if name.startswith("table ")}
    if any(words(table) != {table} for table in tables):
        return None
    ties = [words(f"{name} {text}") & tables for name, text in (*before.items(), *after.items())]
    affected = named & tables
    while further := {table for tie in ties if tie & affected for table in tie} - affected:
        affected |= further
    return sorted(affected)


_MOST_ATTEMPTS = 300


def plausible_values(definitions: str) -> list[str]:
    """Texts to try for a column: the constants in its type and its checks, and then some of every type."""
    texts = [text.replace("''", "'") for text in re.findall(r"'((?:[^']|'')*)'", definitions)]
    numbers = [int(digits) for digits in re.findall(r"(?<![\w.])\d{1,15}\b", definitions)]
    return [
        "1",  # As text, this can be cast to the most types.
        *texts,
        *(text.replace("%", "a") for text in texts),
        *(str(number + step) for number in numbers for step in (0, 1, -1)),
        *(letter * number for number in numbers if 0 < number < 200 for letter in "1Aa"),
        *("2", "0", "-1", "0.5", "a", "A", "a@example.com", "2001-01-01", "2002-01-01", "01:00", "02:00"),
        *("{}", "[]", "00000000-0000-4000-8000-000000000001", "192.0.2.1", "02:00:00:00:00:01", "empty"),
        *("(1,1)", "POINT(1 1)", "<a/>"),
    ]


def insert_row(choices: Mapping[str, Sequence[str]], insert: Callable[[dict[str, str]], str]) -> str:
    """Look for a row that the table accepts. Return "", or why the last one was refused.

    `choices` has each column's SQL values, the best first. `insert` returns "" or the rule that a row broke,
    and then other values are tried for the columns that this rule names.
    """
    row = {column: values[0] for column, values in choices.items()}
    broken, mended = insert(row), set()
    while broken and broken not in mended:
        mended.add(broken)
        blamed = [column for column in choices if words(column) <= words(broken)]
        # The more columns a rule names, the fewer values are tried for each. The last may be NULL.
        most = max(int(_MOST_ATTEMPTS ** (1 / max(len(blamed), 1))) - 1, 1)
        options = [dict.fromkeys([*choices[column][:most], choices[column][-1]]) for column in blamed]
        for values in islice(product(*options), _MOST_ATTEMPTS):
            attempt = row | dict(zip(blamed, values, strict=True))
            if (refusal := insert(attempt)) not in mended:
                row, broken = attempt, refusal
                break
    return broken


_VERSION = re.compile(r"(?i)v?\d+(?:[._]\d+)*")
_CHANGESET = re.compile(r"(?im)^--\s*changeset\s+(\S+)(.*)")
_CALLBACK = re.compile(r"(?:before|after)[A-Z]")
_BASELINE = re.compile(r"B\d[\d._]*__")
_REPEATABLE = re.compile(r"R__|current\.sql$")


def pending_steps(
    old: Sequence[LoadedStep], new: Sequence[LoadedStep], *, rerun_programs: bool
) -> list[LoadedStep]:
    """What a deployment of the steps `new` runs on a database that has had `old`.

    A tool knows an applied file by its name or its version, and does not run it again after an edit.
    """
    applied = {_identity(loaded, script): script for loaded in old for script in loaded.scripts}
    present = {_identity(loaded, script) for loaded in new for script in loaded.scripts}
    renamed = [_version(identity) for identity in applied.keys() - present]
    old_steps = [loaded.step for loaded in old]
    pending = []
    for loaded in new:
        if loaded.step.is_program and (rerun_programs or loaded.step not in old_steps):
            pending.append(loaded)
        scripts = []
        for script in loaded.scripts:
            identity = _identity(loaded, script)
            if identity in applied:
                is_due = _runs_again(script, applied[identity])
            elif _version(identity) in renamed:
                renamed.remove(_version(identity))
                is_due = False
            else:
                # A baseline stands for the files before it, and runs only on an empty database.
                is_baseline = _BASELINE.match(Path(script.name).name) or "atlas:checkpoint" in script.text
                is_due = not (applied and is_baseline)
            if is_due:
                scripts.append(script)
        if scripts:
            pending.append(loaded._replace(scripts=scripts))
    return pending


def _identity(loaded: LoadedStep, script: Script) -> tuple[str, str]:
    """A script's path inside its step's folder, which may have moved, and its Liquibase changeset."""
    if loaded.step.sql:
        return "", script.text
    path, folder = Path(script.name), Path(loaded.step.path or "")
    inside = path.relative_to(folder) if folder in path.parents else Path(path.name)
    changeset = _CHANGESET.search(script.text)
    return inside.as_posix(), changeset[1] if changeset else ""


def _version(identity: tuple[str, str]) -> object:
    """What stays the same when a file is renamed. All `sql` steps share one, so an edit is not a new step."""
    found = _VERSION.match(identity[0]) or _VERSION.match(Path(identity[0]).name)
    return (found[0], identity[1]) if found else identity[0] and identity


def _runs_again(script: Script, applied: Script) -> bool:
    name, changeset = Path(script.name).name, _CHANGESET.search(script.text)
    options: Collection[str] = changeset[2].lower().split() if changeset else ()
    if _CALLBACK.match(name) or "runalways:true" in options:
        return True
    repeats = _REPEATABLE.match(name) or "runonchange:true" in options
    return bool(repeats) and script.text.strip() != applied.text.strip()
