"""What users are told about blocked attempts, and the record that keeps each one until it is reported."""

import fcntl
import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from seamkit.core.clock import wall_time
from seamkit.core.errors import ConfigError, RuleViolation

if TYPE_CHECKING:
    from seamkit.egress.endpoints import KnownTypes
    from seamkit.runtime.run import Run


_CANNOT_SEAL = "cannot seal this run: "
STUB_IT = "Stub the partner, or configure it as a service"
_MOST_KEPT = 20
_MOST_REMEMBERED = 100_000
#: From one `wall_time` to another.
Span = tuple[float, float]


def blocked(cause: str, evidence: str, remedy: str) -> RuleViolation:
    """The error for an attempt to reach something that is not a service of the run."""
    return RuleViolation("ERR_FLAKY_EXTERNAL_DEPENDENCY_BLOCKED", cause, evidence, remedy)


def development_data(what: str, why: str, evidence: str) -> RuleViolation:
    """The error for an attempt to reach the address that an exported variable has outside the tests."""
    return RuleViolation(
        "ERR_TEST_DEVELOPMENT_DATA_BLOCKED",
        f"{what} was blocked: that address comes from {why}, and is not the lease",
        evidence,
        'The application must take the exported value. If it reads it at import, set start = "eager"; '
        "if it reads a file, let the environment come first.",
    )


def breach(what: str, evidence: str = "") -> RuleViolation:
    """The error for a unit test that used `what`."""
    return RuleViolation(
        "ERR_TEST_LAYER_BOUNDARY_BREACH",
        f"a unit test may not use {what}",
        evidence,
        "Move the test out of unit_paths, or give the code under test a fake.",
    )


def unguarded_driver(driver: str, path: str, why: str) -> ConfigError:
    """The error for a C driver that lacks a function which the guard must wrap."""
    return ConfigError(
        "INTEGRATION.DRIVER_NOT_GUARDED",
        f"the guard cannot wrap {driver}.{path}, so that driver could reach your own data unseen",
        why,
        f"Install a release of {driver} that has {path}, or rename the module of yours that has its name.",
    )


def skipped_after(attempts: list[str], reason: str) -> RuleViolation:
    """The error for a test that took a blocked attempt for a server that is down, and skipped."""
    return RuleViolation(
        "ERR_TEST_SKIPPED_AFTER_BLOCK",
        f"this gave up ({reason}) after seamkit had blocked it, so it has tested nothing",
        "\n".join(attempts),
        "Lead it to a service with `export` or `local_port`, list the address in egress_allow, or mark "
        "the test `live`.",
    )


def cannot_seal(why: str, remedy: str) -> ConfigError:
    """The error for a run that cannot be sealed here."""
    return ConfigError("INTEGRATION.SEAL_IMPOSSIBLE", f"{_CANNOT_SEAL}{why}", remedy=remedy)


def why_no_seal(cause: str) -> str:
    """The `why` in the cause of a `cannot_seal` error, for a sentence of the caller's own."""
    return cause.removeprefix(_CANNOT_SEAL)


def cannot_offer(key: str, address: str, error: OSError) -> ConfigError:
    """The error for a server whose address is already taken inside the seal."""
    cause = f"{key} cannot be offered at {address} inside the seal ({error})"
    return cannot_seal(cause, "See that no test listens on that port.")


def print_to_stderr(text: str) -> None:
    """Write to the real standard error, where pytest is not there to show the text."""
    os.write(2, f"{text}\n".encode(errors="replace"))


def local_port_advice(port: int | None, run: "Run", known: "KnownTypes") -> str | None:
    """The line of configuration that would serve a well-known port. None for any other port."""
    if port is None or (kind := known.ports.get(port)) is None:
        return None
    line = f"local_port = {port}"
    for key, service in run.services.items():
        if service.config.type == kind and not service.config.local_port:
            # Code that has the port written into it has its own login and names too.
            also = "" if service.dedicated or key in run.bridged else ' and `server = "dedicated"`'
            return f"If the tests expect {key} there, add `{line}`{also} to [tool.seamkit.services.{key}]."
    for key, service in run.services.items():
        if service.config.type == kind:
            return f"If the tests expect {key} there, change its local_port from {service.config.local_port}."
    return (
        f"If the tests expect a server there, add a table under [tool.seamkit.services] with "
        f'`type = "{kind}"`, `server = "dedicated"` and `{line}`.'
    )


def explain_refusals(ports: set[int], held: set[int], run: "Run", known: "KnownTypes") -> Iterator[str]:
    """Advice for each refused port of loopback that is well known, or is `held` on the machine."""
    served = {service.config.local_port for service in run.services.values()}
    for port in sorted(ports - served):
        start = f"seamkit: a connection to localhost:{port} was refused."
        if port in held:
            start += " This machine's own server on that port is outside the seal."
        if advice := local_port_advice(port, run, known):
            yield f"{start} {advice}"
        elif port in held:
            yield (
                f"{start} To have a lease there, add `local_port = {port}` to its service. "
                f'To let the tests reach it, add "localhost:{port}" to egress_allow.'
            )


class Refusal(NamedTuple):
    """One blocked attempt."""

    text: str
    #: False where `on_blocked = "warn"` lets a test that ignored it pass.
    fails: bool


class SharedLog:
    """A file to which other processes add lines of JSON. With no path, only forked children can."""

    def __init__(self, path: Path | None = None) -> None:
        self._file: IO[bytes] = path.open("a+b", 0) if path else tempfile.TemporaryFile("a+b", 0)  # noqa: SIM115
        # A temporary file is not opened for appending, whatever its mode says.
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._read = 0

    def add(self, refusal: Refusal) -> None:
        """Add a refusal in one write, so that the lines of two processes never mix."""
        with suppress(OSError):  # a daemon closes all that it inherited
            self._file.write(json.dumps(refusal).encode() + b"\n")

    def take(self) -> list[list[Any]]:
        """The lines that were added since the last call."""
        size = os.lseek(self._file.fileno(), 0, os.SEEK_END)
        if size == self._read:
            return []
        lines = os.pread(self._file.fileno(), size - self._read, self._read).split(b"\n")[:-1]
        self._read += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        """Close this process's end."""
        self._file.close()


class Refusals:
    """The attempts that were blocked in this process and its forked children.

    They are kept because the application may swallow the error.
    """

    def __init__(self) -> None:
        #: Set once pytest has made its last report. Each later refusal is passed to it at once.
        self.too_late: Callable[[Refusal], None] | None = None
        self._kept: dict[str, Refusal] = {}
        self._history: deque[tuple[float, str]] = deque(maxlen=_MOST_REMEMBERED)
        self._process = os.getpid()
        self._of_children = SharedLog()

    def add(self, cause: str, refusal: Refusal) -> None:
        """Record a blocked attempt. Of several with the same cause, only the first is reported."""
        self.note(cause)
        if cause in self._kept or len(self._kept) >= _MOST_KEPT:
            return
        self._kept[cause] = refusal
        if os.getpid() != self._process:
            self._of_children.add(refusal)
        elif self.too_late:
            self.too_late(refusal)

    def note(self, cause: str) -> None:
        """Remember an attempt that fails nothing by itself, in case a test skips after it."""
        self._history.append((wall_time(), cause))

    def during(self, spans: Iterable[Span]) -> list[str]:
        """The causes of the attempts that were noted or added in any of these times."""
        history = list(self._history)
        causes = (cause for start, end in spans for moment, cause in history if start <= moment <= end)
        return list(dict.fromkeys(causes))[:_MOST_KEPT]

    def catch_up(self) -> None:
        """Collect the refusals of forked children. Under pytest-forked the child makes the report itself."""
        if os.getpid() == self._process:
            for text, fails in self._of_children.take():
                self.add(text.partition("\n")[0].partition(": ")[2], Refusal(text, fails))

    def take(self) -> list[Refusal]:
        """Return the refusals since the last call, and forget them."""
        kept, self._kept = self._kept, {}
        return [] if self.too_late else list(kept.values())

    def close(self) -> None:
        """Close the file through which forked children report."""
        self._of_children.close()
