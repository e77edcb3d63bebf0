"""The report header, and what the terminal says at the end."""

from typing import Any

import pytest

from seamkit.core.errors import SeamkitError
from seamkit.core.leaks import LeakDetected
from seamkit.core.redaction import redact
from seamkit.plugin.closing import TEARDOWN_ERRORS
from seamkit.plugin.state import RUN
from seamkit.runtime.run import Run
from seamkit.spi import Service


def pytest_report_header(config: pytest.Config) -> list[str]:
    run = config.stash[RUN]
    return [
        f"seamkit: {key} ({service.config.type}): {_origin(run, service)}"
        for key, service in run.services.items()
    ]


def _origin(run: Run, service: Service[Any]) -> str:
    """Where the service's server will come from."""
    if not service.has_server:
        return "a child process of each worker"
    if server := run.bridged.get(service.key):
        return f"bridge, {redact(server.url)}, version not pinned"
    try:
        origin = run.origin(service.key)
        return f"{origin.provider}, {origin.pin}"
    except SeamkitError as error:
        return f"{error.code}: {error.cause}"


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    run = config.stash[RUN]
    for notice in run.stack.notices:
        terminalreporter.line(notice, yellow=True)
    for error in config.stash.get(TEARDOWN_ERRORS, []):
        terminalreporter.line(error, red=True)
    if run.leaks:
        strict = run.project.settings.strict_leaks
        terminalreporter.line(str(LeakDetected(run.leaks)), red=strict, yellow=not strict)
