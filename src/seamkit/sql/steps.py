"""The steps that fill a template: the settings that list them, and the SQL scripts that they stand for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field, field_validator, model_validator

from seamkit.config.validation import Section
from seamkit.spi import ServiceConfig


class Step(Section):
    """One source of schema or rows: SQL files, SQL text, a command, or a Python callable."""

    #: A file, or a folder of migrations, relative to the project's root.
    path: str | None = None
    #: SQL text to run.
    sql: str | None = None
    #: A program to run in the project's root, with no shell. A list gives its arguments one by one.
    #: They may hold `{url}`, `{host}`, `{port}`, `{database}`, `{user}` and `{password}`.
    command: str | tuple[str, ...] | None = None
    #: A plain or async function, as `"module:function"`. A child process calls it with the database's URL.
    call: str | None = None
    #: Files, folders and patterns that decide what a program does. For a Python step they count besides what
    #: it was seen to use. For any other program they take the place of all the project's files.
    inputs: tuple[str, ...] = ()
    #: The text that takes the place of each `${name}` in a `path` or `sql` step. Names ignore case.
    placeholders: dict[str, str] = Field(default_factory=dict)

    @field_validator("placeholders", mode="before")
    @classmethod
    def _booleans_as_text(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: str(text).lower() if isinstance(text, bool) else text for name, text in value.items()}

    @model_validator(mode="after")
    def _has_one_source(self) -> "Step":
        sources = [source for source in (self.path, self.sql, self.command, self.call) if source]
        if len(sources) != 1:
            raise ValueError("give exactly one of path, sql, command and call")
        if self.call and not all(self.call.partition(":")):
            raise ValueError('write call as "package.module:function"')
        if self.placeholders and self.is_program:
            raise ValueError("placeholders are filled in only for path and sql")
        return self

    @property
    def is_program(self) -> bool:
        """Whether it is a command or a callable, whose statements seamkit never sees."""
        return bool(self.command or self.call)


class SqlConfig(ServiceConfig):
    """The keys that every SQL server's table has."""

    #: The step, or list of steps, that makes the schema. A plain string is a `path`.
    migrations: tuple[Step, ...] = ()
    #: The step, or list of steps, that runs after the migrations and adds the rows that every test sees.
    seed: tuple[Step, ...] = ()
    #: Whether this service's template is kept on disk between runs. It overrides the top-level setting.
    template_cache: bool | None = None

    @field_validator("migrations", "seed", mode="before")
    @classmethod
    def _as_steps(cls, value: Any) -> Any:
        steps = value if isinstance(value, list | tuple) else [value]
        return [{"path": step} if isinstance(step, str) else step for step in steps]


PLACEHOLDER = re.compile(r"\$\{([\w.:-]+)\}")
_LONGEST_MESSAGE = 10_000


class ScriptError(Exception):
    """Where a step failed, and the server's or the program's message."""

    def __init__(self, where: str, message: str, remedy: str = "", code: str = "") -> None:
        super().__init__(where, message)
        self.where = where
        # A server quotes all that follows a quotation mark that is never closed.
        half = _LONGEST_MESSAGE // 2
        self.message = message if len(message) <= 2 * half else f"{message[:half]} [...] {message[-half:]}"
        self.remedy = remedy
        self.code = code


@dataclass(frozen=True)
class Script:
    """The SQL to run from one file. Parts that do not run are blank lines, so line numbers still hold."""

    name: str
    text: str
    #: Whether it needs the session of the script before it. Otherwise it gets a new one.
    same_session: bool = False
    #: Queries, each with the value that it must give for the script to run.
    only_if: tuple[tuple[str, str], ...] = ()
    #: Whether its own tool runs it in a transaction. None where that depends on its statements.
    in_transaction: bool | None = None

    def filled(self, values: Mapping[str, str]) -> "Script":
        """A copy with each `${name}` replaced that `values` has, whatever its case."""
        known = {name.lower(): value for name, value in values.items()}
        return replace(self, text=PLACEHOLDER.sub(lambda m: known.get(m[1].lower(), m[0]), self.text))

    def place(self, position: int) -> str:
        """The file and line of a position in the text."""
        line = self.text.count("\n", 0, position) + 1
        return f"{self.name}:{line}"


def blanked(text: str) -> str:
    """As many lines as `text` has, all empty."""
    return "\n" * text.count("\n")
