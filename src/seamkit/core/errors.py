"""Every error has a stable code, a cause, and where known its evidence and remedy."""

import shlex
from collections.abc import Sequence
from textwrap import indent

from seamkit.core.redaction import redact
from seamkit.core.terminal import defuse


class SeamkitError(Exception):
    """The base of every error that seamkit raises on purpose. Its text is safe to show."""

    exit_status = 1

    def __init__(self, code: str, cause: str, evidence: str = "", remedy: str = "") -> None:
        self.code = code
        self.cause = defuse(redact(cause))
        self.evidence = defuse(redact(evidence)).strip("\n")
        self.remedy = redact(remedy)
        super().__init__(code, self.cause)

    def __str__(self) -> str:
        lines = [f"{self.code}: {self.cause}", indent(self.evidence, "    ")]
        if self.remedy:
            lines.append(f"  Remedy: {self.remedy}")
        return "\n".join(filter(None, lines))


class ConfigError(SeamkitError):
    """Unusable input or configuration. Never a reason to skip."""

    exit_status = 2


class ServiceUnavailable(SeamkitError):
    """A server could not be had on this machine. Its tests skip or fail, as `on_unavailable` says."""


class HealthTimeout(ServiceUnavailable):
    """A fixture started but did not become healthy in time."""

    def __init__(self, fixture: str, elapsed: float, logs: str = "") -> None:
        self.fixture = fixture
        self.elapsed = elapsed
        self.logs = redact(logs)
        super().__init__(
            "INTEGRATION.HEALTH_TIMEOUT",
            f"{fixture} was not healthy after {elapsed:.1f} s",
            evidence=logs,
            remedy="Read the server's log above; on a slow machine, raise startup_timeout.",
        )


class Cancelled(SeamkitError):
    """The cancel signal was set."""

    def __init__(self, what: str) -> None:
        super().__init__("INTEGRATION.CANCELLED", f"{what} was cancelled")


class TeardownError(SeamkitError):
    """Several things went wrong while stopping; `errors` holds each of them."""

    def __init__(self, errors: Sequence[BaseException]) -> None:
        self.errors = tuple(errors)
        super().__init__(
            "INTEGRATION.TEARDOWN_FAILED",
            f"{len(errors)} step(s) of the teardown failed; all the others ran",
            evidence="\n".join(map(str, errors)),
        )


class RuleViolation(SeamkitError, AssertionError):
    """A test broke a rule. These carry the `ERR_*` codes."""


def describe(error: BaseException) -> str:
    """One readable line or block for any exception."""
    return str(error) if isinstance(error, SeamkitError) else redact(f"{type(error).__name__}: {error}")


def install_remedy(*extras: str) -> str:
    """How to install these extras. It names their packages: on an index, `seamkit` could be anyone's."""
    from importlib.metadata import requires

    packages = [
        package.strip()
        for package, _, marker in (line.partition(";") for line in requires("seamkit") or ())
        if marker.rpartition("extra ==")[2].strip(" '\"") in extras
    ]
    what = ("the extras " if len(extras) > 1 else "the extra ") + ", ".join(extras)
    # A third party's service may name an extra of its own package.
    return f"Install {what}: pip install {shlex.join(packages)}" if packages else f"Install {what}."
