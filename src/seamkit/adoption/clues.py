"""The addresses, commands and CI jobs that `init` finds in a project.

A `where` is the place at which something was found, as `file:line`. The records that a service type's
proposer also needs are in `spi/draft.py`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from seamkit.spi.draft import StartedServer, Variable

#: Stands for a part of a text that is known only when the program runs.
UNKNOWN = "\0"
_LOCAL_HOSTS = ("", "localhost", "127.0.0.1", "0.0.0.0", "::1", "[::1]")
_ADDRESS = re.compile(
    r"(?:(?P<scheme>[a-z][\w+\0-]*)://)?(?:(?P<user>[^:/@\s]*)(?::(?P<password>[^\s]*))?@)?"
    r"(?P<host>\[[\w:]+\]|[\w.\0-]*)(?::(?P<port>[0-9]{1,5}|\0))?(?P<path>/[^?\s]*)?(?:\?(?P<query>\S*))?"
)
_REFERENCE = re.compile(r"\$(?:\{(\w+)(?::?([-?])([^}]*))?\}|(\w+))")


def expand(name: str, text: str, where: str, known: Mapping[str, Variable]) -> Variable:
    """Return a variable whose value is `text`, with its `$NAME` and `${NAME:-default}` filled in."""

    def fill(match: re.Match[str]) -> str:
        other = known.get(match[1] or match[4])
        if other:
            return other.value
        return match[3] if match[2] == "-" else UNKNOWN

    used = (known.get(match[1] or match[4]) for match in _REFERENCE.finditer(text))
    return Variable(name, _REFERENCE.sub(fill, text), where, any(other and other.private for other in used))


@dataclass(frozen=True)
class Address:
    """A URL, a `host:port`, or the arguments of a client. A part that is left out is empty."""

    scheme: str = ""
    host: str = ""
    port: str = ""
    user: str = ""
    password: str = field(default="", repr=False)
    path: str = ""
    query: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address | None":
        """Parse a text that has a scheme, or is a host and a port. Return None for any other."""
        found = _ADDRESS.fullmatch(text.strip()) if len(text) < 2000 else None
        if not found or not (found["scheme"] or (found["host"] and found["port"])):
            return None
        parts = found.groupdict("")
        return cls(**parts | {name: unquote(parts[name]) for name in ("user", "password")})

    @property
    def protocol(self) -> str:
        """The scheme without its driver."""
        return self.scheme.partition("+")[0]

    @property
    def is_local(self) -> bool:
        """Whether the address leads to this machine."""
        return self.host in _LOCAL_HOSTS

    def login(self, where: str) -> "Login":
        """Return the login that the address gives."""
        return Login(where, self.user, self.password, self.path.strip("/"))


@dataclass(frozen=True)
class Login:
    """What one place says of a server's login. A part that it does not state is empty."""

    where: str
    user: str = ""
    password: str = field(default="", repr=False)
    database: str = ""

    def part(self, key: str) -> str:
        """Return the user, the password or the database, or "" if it cannot be told."""
        value: str = getattr(self, key)
        is_usable = UNKNOWN not in value if key == "password" else re.fullmatch(r"\w[\w.-]*", value)
        return value if is_usable else ""


@dataclass(frozen=True)
class FixedAddress:
    """An address that is written into a file, and is not the default of a variable."""

    address: Address
    path: Path
    where: str
    #: The dotted name of the imported call that is given it.
    client: str = ""


def container(image: str, where: str, ports: Iterable[str] = (), **more: Any) -> StartedServer:
    """Return the server of an image. `ports` are such as `5433:5432/tcp`, and `more` are further fields."""
    name, _, tag = image.strip().partition("@")[0].rpartition("/")[2].partition(":")
    pairs = (re.search(r"(?:(?:^|:)([0-9]{1,5}):)?([0-9]{1,5})(/tcp)?$", entry) for entry in ports)
    published = {int(pair[2]): int(pair[1] or pair[2]) for pair in pairs if pair}
    names = (more.get("host", "") if UNKNOWN in name else name,)
    return StartedServer(names, where, tag, ports=published, image=image.strip(), **more)


@dataclass(frozen=True)
class Command:
    """One command of a CI job, without `sudo`, `uv run` and the like."""

    words: tuple[str, ...]
    where: str
    folder: Path
    variables: tuple[Variable, ...] = ()

    @property
    def text(self) -> str:
        """The words in one line, for patterns to search."""
        return " ".join(self.words)


@dataclass(frozen=True)
class Job:
    """One run of the tests in CI, or the compose file that plays that part. Runs of one job share `where`."""

    where: str = ""
    servers: tuple[StartedServer, ...] = ()
    variables: Mapping[str, Variable] = field(default_factory=dict)
    #: The commands that run before the tests.
    setup: tuple[Command, ...] = ()
    #: The command that runs the tests. Only CI has one.
    test: Command | None = None
    #: The values of the matrix's row.
    row: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it tests every change, unlike a benchmark or a job that runs by the clock.
    is_routine: bool = True

    @property
    def command(self) -> str:
        """The command that runs the tests, as one line."""
        return self.test.text if self.test else ""

    @property
    def runs_tests_itself(self) -> bool:
        """Whether the tests run with no tox or container in between, which might prepare more."""
        return bool(
            re.match(r"((python\S*|coverage) (.* )?)?(\S*/)?(py\.?test|manage\S* test)\b", self.command)
        )
