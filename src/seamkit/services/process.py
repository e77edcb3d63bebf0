"""The `process` type: the user's own application or worker, as a child of each pytest worker.

The type has no server. `ProcessLease` starts the program, with the exports of the services that it depends
on, and `ChildFixture` tells when the program is ready. A lazy one has a lease and a port all along, and runs
only once it is asked for.
"""

import os
import re
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from seamkit.config.env_files import protected_exports
from seamkit.config.validation import Section
from seamkit.core.errors import HealthTimeout, RuleViolation, SeamkitError
from seamkit.core.fixture import Context, HealthPolicy, ServiceFixture, wait_until_healthy
from seamkit.network import sockets
from seamkit.network.http import HttpClient
from seamkit.providers.inspection import describe_exit, last_words, logged_errors, read_log_file
from seamkit.providers.native.server import free_port
from seamkit.spi import Lease, LeaseRequest, Server, Service, ServiceConfig, TestInfo
from seamkit.spi.lease import Child, Workspace

# Programs start side by side, but a lease that they share serves one thread at a time.
_telling_dependencies = threading.RLock()
Argv = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
]


class Readiness(Section):
    """The signs that the program is ready. All that are given must hold. With none, it is ready at once."""

    #: A path on the program's port that must answer with a status below 400.
    http: str | None = Field(None, pattern="^/")
    #: Whether the program's port must accept a connection.
    tcp: bool = False
    #: A regular expression that the program's output must match.
    log: re.Pattern[str] | None = None


class ProcessConfig(ServiceConfig):
    """The keys of a service whose type is `process`."""

    #: The program and its arguments, as a list or as a string that is split as a shell would. No shell runs.
    #: `{port}` stands for a free port, and `{python}` for this interpreter.
    command: Argv
    #: The folder in which the program runs, relative to the project's root.
    cwd: Path = Path()
    #: Further environment variables, which may use `{port}` and `{python}`.
    env: dict[str, str] = Field(default_factory=dict)
    #: How to tell that the program is ready. By default it is ready as soon as it has started.
    ready: Readiness = Readiness()
    #: Whether to start the program afresh for each test. By default that happens only if it depends on a
    #: service whose reset disturbs clients, such as Kafka or MongoDB.
    restart: bool | None = None

    @model_validator(mode="after")
    def _has_a_command(self) -> Self:
        if not self.command:
            raise ValueError("command is empty")
        return self


class Process(Service[ProcessConfig]):
    config_class = ProcessConfig
    code = "PROCESS"
    has_server = False

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        return {"URL": ""}

    def probe(self, server: Server) -> str:
        return ""

    def lease(self, request: LeaseRequest) -> Lease:

        config = self.config.model_copy(update={"restart": self._restarts_for_each_test(request)})
        return ProcessLease(request, config, self.project.root)

    def _restarts_for_each_test(self, request: LeaseRequest) -> bool:
        if self.config.restart is not None:
            return self.config.restart
        return any(dependency.reset_disturbs_clients for dependency in request.dependencies.values())


class ProcessLease(Lease):
    """One worker's copy of the program, on a port of its own."""

    resets_data = False

    def __init__(self, request: LeaseRequest, config: ProcessConfig, root: Path) -> None:
        assert request.workspace
        port = free_port()
        super().__init__(request, f"http://127.0.0.1:{port}")
        self._config = config
        self._dependencies = request.dependencies.values()
        self._fixture = ChildFixture(request.server.key, config, root, request.workspace, port)
        self._fixture.exports = request.upstream
        self._log_offset = 0
        self._stopped = True
        #: Whether `begin` leaves the start to the plugin, as it does for a lazy program.
        self.is_held_back = False
        self._has_been_ready = False
        self._first_failure: SeamkitError | None = None
        self._held_port = ExitStack()
        self._port = port
        if config.start == "lazy":
            self._fixture.log.touch()
            self._hold_port()
        else:
            self.start()

    @property
    def is_stopped(self) -> bool:
        """Whether the program has yet to be started, or has been stopped."""
        return self._stopped

    @property
    def restarts(self) -> bool:
        """Whether each test gets a new copy of the program."""
        return bool(self._config.restart)

    @property
    def pid(self) -> int:
        """The program's process id."""
        return self._fixture.child.pid

    def logs(self) -> str:
        """The program's output during this test."""
        return read_log_file(self._fixture.log, self._log_offset)

    def start(self) -> None:
        """Start the program on the same port, unless it is running, and wait until it is ready."""
        if not self._stopped and self._fixture.child.exit_status() is None:
            return
        if self._first_failure:  # Each test would wait for it in vain.
            raise self._first_failure.with_traceback(None)
        policy = HealthPolicy(0.01, self._config.startup_timeout, backoff=1.2, max_interval=0.2)
        try:
            with ExitStack() as stack:
                with _telling_dependencies:
                    for dependency in self._dependencies:
                        stack.enter_context(dependency.lease.dependent_starting())
                self._held_port.close()
                self._fixture.start(Context())
                self._stopped = False
                wait_until_healthy(self._fixture, policy, Context())
                with _telling_dependencies:
                    stack.close()
        except HealthTimeout as error:
            self.stop()
            # The user's own program is at fault, which is never a reason to skip.
            failure = SeamkitError(error.code, error.cause, error.evidence, error.remedy)
            self._first_failure = None if self._has_been_ready else failure
            raise failure from None
        self._has_been_ready = True

    def stop(self) -> None:
        """Send SIGTERM, and SIGKILL after 3 s. The next test that gets the program starts it again."""
        if not self._stopped:
            self._stopped = True
            self._fixture.stop(Context())
            self._hold_port()

    def dependent_starting(self) -> AbstractContextManager[None]:
        """Start a lazy program before one that depends on it."""
        if self._config.start == "lazy":
            self.start()
        return nullcontext()

    def begin(self, test: TestInfo) -> None:
        # Under `clone` isolation a dependency's address changes with each test.
        exports = {name: os.environ.get(name, value) for name, value in self._fixture.exports.items()}
        if exports != self._fixture.exports:
            self._fixture.exports = exports
            self.stop()
        self._log_offset = self._fixture.log.stat().st_size
        if not self.is_held_back:
            self.start()

    def verify(self) -> None:
        status = self._fixture.child.exit_status()
        if status and not self._stopped:
            raise RuleViolation(
                "INTEGRATION.PROCESS.EXITED",
                f"{self.server.key} {describe_exit(status)} during the test",
                last_words(self.logs()),
                "If the test means to end it, call the lease's stop() afterwards.",
            )

    def server_errors(self, log: str) -> list[str]:
        with self._fixture.log.open(encoding="utf-8", errors="replace") as output:
            output.seek(self._log_offset)
            return logged_errors(output.read())

    def evidence(self) -> Mapping[str, str]:
        return {"log": self.logs()}

    def reset(self) -> None:
        if self.restarts:
            self.stop()

    def close(self) -> None:
        self.stop()
        self._held_port.close()

    def _hold_port(self) -> None:
        """Keep the port from other programs, since the exports still name it. Its clients are refused."""
        if sys.platform == "linux":  # macOS would leave them waiting.
            with suppress(OSError):
                self._held_port.enter_context(closing(sockets.bound(("127.0.0.1", self._port))))


class ChildFixture(ServiceFixture[ProcessConfig]):
    """Starts and stops the program, and checks the signs of `Readiness`."""

    child: Child

    def __init__(self, name: str, config: ProcessConfig, root: Path, workspace: Workspace, port: int) -> None:
        super().__init__(name, config)
        self.log = workspace.folder / f"{name}.log"
        self.exports: Mapping[str, str] = {}
        self._root = root
        self._cwd = root / config.cwd
        self._workspace = workspace
        self._port = port
        self._log_offset = 0

    def start(self, ctx: Context) -> None:
        self._log_offset = self.log.stat().st_size if self.log.exists() else 0
        own = {name: self._fill_in(value) for name, value in self.config.env.items()}
        self.child = self._workspace.spawn(
            [self._fill_in(word) for word in self.config.command],
            cwd=self._cwd,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **protected_exports(self.exports, self._root), **own},
            log=self.log,
            stop_signal=signal.SIGTERM,
        )

    def stop(self, ctx: Context) -> None:
        self.child.stop()

    def is_healthy(self) -> bool:
        if (status := self.child.exit_status()) is not None:
            cause = f"{self.name} {describe_exit(status)} before it was ready"
            raise SeamkitError("INTEGRATION.PROCESS.START_FAILED", cause, self.logs())
        ready = self.config.ready
        if ready.tcp:
            socket.create_connection(("127.0.0.1", self._port), 5).close()
        if ready.http:
            with HttpClient(f"http://127.0.0.1:{self._port}", timeout=5) as client:
                if (answer := client.request("GET", ready.http).status) >= 400:
                    raise ConnectionError(f"GET {ready.http} answered {answer}")
        if ready.log and not ready.log.search(read_log_file(self.log, self._log_offset)):
            raise LookupError(f"its output does not match ready.log = {ready.log.pattern!r}")
        return True

    def logs(self) -> str:
        return last_words(read_log_file(self.log, self._log_offset))

    def _fill_in(self, text: str) -> str:
        # Not str.format: commands are full of other braces.
        return text.replace("{port}", str(self._port)).replace("{python}", sys.executable)


SERVICE = Process
