"""What `seamkit init` gives to a service type's `Traits.proposer`.

`init` works out each service's table from the type's `Traits`, and then lets the proposer finish it. The
proposer gets a `Draft`, which holds the table so far and what was found in the project. A `where` is the
place at which something was found, as `file:line`. The package `adoption` implements both protocols.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Variable:
    """An environment variable that one of the project's files sets."""

    name: str
    value: str = field(repr=False)
    where: str
    #: Whether it comes from `.env` or the like, so that its value may be a real secret.
    private: bool = False


@dataclass(frozen=True)
class VariableRead:
    """A place where the project's code reads an environment variable."""

    name: str
    path: Path
    where: str
    at_import: bool
    default: str = ""
    required: bool = False
    #: The class of a settings field, such as `PostgresDsn`, or the expression around a read with no default.
    annotation: str = ""


@dataclass(frozen=True)
class StartedServer:
    """A container of the project's, or a server that a CI step installs or starts."""

    #: The last part of the image's name, or the words of the step that may name the server.
    names: tuple[str, ...]
    where: str
    tag: str = ""
    variables: Mapping[str, Variable] = field(default_factory=dict)
    #: The machine's port for each of the container's. 0 stands for the usual one, where a step does not say.
    ports: Mapping[int, int] = field(default_factory=dict)
    #: Its arguments, and on further lines the text of the option files that are mounted into it.
    command: str = ""
    #: The files in `docker-entrypoint-initdb.d`, which the image runs at its first start.
    init_scripts: tuple[Path, ...] = ()
    #: The name by which other containers reach this one.
    host: str = ""
    #: The whole reference of a container's image.
    image: str = ""

    def matches(self, pattern: str) -> bool:
        """Whether one of `names` matches the pattern. An empty pattern matches nothing."""
        return bool(pattern) and any(re.fullmatch(pattern, name) for name in self.names)


class Files(Protocol):
    """The project's files, by paths that are relative to `root`."""

    root: Path
    paths: list[Path]
    python: list[Path]
    #: The tests, with their helpers and settings.
    test_code: list[Path]

    def text(self, path: Path) -> str:
        """Return the file's text, or "" if it cannot be read."""

    def search(self, pattern: str, paths: Iterable[Path]) -> Iterator[tuple[re.Match[str], str]]:
        """Yield each match in those files, with its place."""

    def first(self, pattern: str, paths: Iterable[Path]) -> str:
        """Return the place of the first match in those files, or ""."""

    def requires(self, pattern: str) -> str:
        """Return the file that requires a distribution whose name matches, or ""."""


class Draft(Protocol):
    """One service's table, while `init` works it out."""

    key: str
    table: dict[str, Any]
    exports: dict[str, str]
    #: Where each key of the table, and each exported variable, was found.
    sources: dict[str, str]
    #: The keys and the exported variables of the services before this one.
    taken: set[str]
    #: Whether the user named the type with `--service`.
    asked_for: bool
    #: Whether each worker gets a server of its own.
    is_dedicated: bool
    #: The names of all service types.
    type_names: Collection[str]
    files: Files
    #: The places where the code reads each variable.
    reads: Mapping[str, list[VariableRead]]
    #: The values that the project gives each variable, the likeliest first.
    values: Mapping[str, list[Variable]]
    #: The server that this service stands for, if the test job or else a compose file starts one.
    servers: list[StartedServer]
    #: The ports at which the project may look for the server, the likeliest first.
    ports: list[int]

    def set(self, key: str, value: object, where: str) -> None:
        """Give the table a key, and remember where its value was found."""

    def export(self, name: str, template: str, where: str) -> None:
        """Export a variable, unless another service does."""

    def note(self, text: str) -> None:
        """Print a note for the user after the table's sources."""

    def setup_statements(self, pattern: str) -> Iterator[tuple[re.Match[str], str]]:
        """Yield the matches in CI's commands before the tests and in the container's init scripts."""

    def another(self, key: str, where: str) -> "Draft":
        """Return an empty draft for a further service of the same type."""
