"""A lease is one worker's private part of a server, such as one database. Tests get it as a fixture.

A service type implements `Lease`, and gets a `LeaseRequest` to make one from. The plugin calls the lease's
methods around each test, in the order that `Lease` states.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from seamkit.config.validation import invalid
from seamkit.core.redaction import redact
from seamkit.network.dialect import Dialect, LockWaits
from seamkit.network.entrance import Entrance
from seamkit.spi.exports import render_exports
from seamkit.spi.owner import Owner
from seamkit.spi.server import Server

if TYPE_CHECKING:
    from seamkit.network.faults import Network


class Child(Protocol):
    """A process that cannot outlive the run."""

    @property
    def pid(self) -> int:
        """Its process id."""

    def stop(self) -> None:
        """End it, and all that it started."""

    def exit_status(self) -> int | None:
        """None while it runs."""


class Workspace(Protocol):
    """A run's folder and child processes. All of them go with the run, however the run ends."""

    @property
    def folder(self) -> Path:
        """A folder of this process's own."""

    def spawn(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: Path,
        env: Mapping[str, str],
        log: Path,
        stop_signal: int = ...,
    ) -> Child:
        """Start a child. Its output is appended to `log`."""


#: What clients have done to a lease:
#: - "none": no client has sent a request. This must be certain, because the reset is then left out.
#: - "read": there were requests, and they left nothing for a reset to undo or end.
#: - "written": data has changed, or a client holds what a reset would end, such as a transaction.
#: - "unknown": the type cannot tell.
Activity = Literal["none", "read", "written", "unknown"]
#: Begins a statement that seamkit sends through a connection of the test's. Evidence leaves it out.
OWN_PREFIX = "/* seamkit */"
StateT = TypeVar("StateT")


@dataclass(frozen=True)
class TestInfo:
    """The test about to run."""

    __test__ = False

    nodeid: str
    correlation_id: str
    #: The keywords of its `@pytest.mark.seamkit(...)` markers that apply to this service.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether the gate's coverage is on, so that `Lease.touched` will be asked.
    measured: bool = False


class Dependency(NamedTuple):
    """This worker's lease on one of the services in `depends_on`."""

    lease: "Lease"
    reset_disturbs_clients: bool


@dataclass(frozen=True)
class LeaseRequest:
    """What a service needs to make a lease."""

    server: Server
    owner: Owner
    #: The service's `export` table.
    export: Mapping[str, str] = field(default_factory=dict)
    #: The exports of this worker's leases on the services in `depends_on`.
    upstream: Mapping[str, str] = field(default_factory=dict)
    #: Starts children that cannot outlive the run.
    workspace: Workspace | None = None
    #: The services in `depends_on`, by key.
    dependencies: Mapping[str, Dependency] = field(default_factory=dict)
    #: Gives clients their address, which `local_port` or `faults` make another than the server's.
    entrance: Entrance = field(default_factory=Entrance)
    #: For a dedicated server: a folder that all workers of the run share, for work that is done once.
    run_folder: Path | None = None
    #: For a dedicated server: kills it, and returns once it answers again.
    restart: Callable[[], Server] | None = None
    #: Adds a line to the run's summary, once however often it is given.
    notice: Callable[[str], None] = lambda text: None
    #: Whether a seam names the service, so that the gate needs to know which tests send it a request.
    is_seam: bool = False
    #: Whether seamkit started the server and no other worker uses it, so that a reset may cover all of it.
    alone: bool = False
    #: Wraps a slow step, such as "migrating ledger". The terminal shows it at once, and then its time.
    progress: Callable[[str], AbstractContextManager[object]] = nullcontext


class Lease(ABC):
    """One worker's part of a server. It is made once, in its seeded state, and keeps its address.

    Around each test that asks for it: `begin`, the test, `verify`, on a failure `evidence` and
    perhaps `keep`, then `reset`. A test that reaches it by surprise gets `reset` without `begin`,
    and one that did not ask for it and left `activity()` at "none" gets `begin` without `reset`.
    """

    default_port: ClassVar[int] = 80
    #: Finds the requests in its clients' bytes, for `lose_reply`, `recording` and the sweeps.
    dialect: ClassVar[type[Dialect]] = Dialect
    #: True where `evidence` gives this lease's part of a server log that other workers also fill.
    reports_own_log: ClassVar[bool] = False
    #: False where `reset` removes no stored data, so that no fixture's writes need a checkpoint.
    resets_data: ClassVar[bool] = True
    #: True where all requests come by TCP, and only a request calls for a reset. A test that asks for the
    #: lease then gets no `reset` if `activity` is "none" and seamkit has seen no packet to the server.
    watches_packets: ClassVar[bool] = False

    def __init__(self, request: LeaseRequest, url: str) -> None:
        #: The address for oracles, resets and evidence, which no fault touches.
        self.direct_url = url
        if request.is_seam and not self.tells_activity and re.search(r":\d+$", urlsplit(url).netloc):
            request.entrance.watch()  # The gate credits only the tests that sent a request.
        #: The address for the application.
        self.url = request.entrance.open(url, default_port=self.default_port, dialect=self.dialect)
        self.server = request.server
        self._export = request.export
        self.entrance = request.entrance
        self._restart_server = request.restart
        #: Whether a thread or child that a wide fixture started is still running. It may connect at any time.
        self.has_background_clients: Callable[[], bool] = lambda: False
        #: The names of what resets have removed, such as tables. A test that fails for want of one is told.
        self.removed: set[str] = set()

    @property
    def tells_activity(self) -> bool:
        """Whether `activity` sees every request. For the gate, a relay counts them where it does not."""
        return type(self).activity is not Lease.activity

    @property
    def host(self) -> str:
        """The host of `url`."""
        return urlsplit(self.url).hostname or "127.0.0.1"

    @property
    def port(self) -> int:
        """The port of `url`."""
        return urlsplit(self.url).port or (443 if self.url.startswith("https:") else self.default_port)

    @property
    def network(self) -> "Network":
        """The faults between the application and the server. Needs `faults = true`."""
        return self.entrance.network

    @property
    def env(self) -> dict[str, str]:
        """The service's `export` table, filled in."""
        return render_exports(self._export, self)

    def recording(self) -> AbstractContextManager[list[str]]:
        """`with lease.recording() as seen:` lists the requests that clients send during the block.

        Each is one line of text, in the dialect's words. Needs `faults = true`. Where the list may lack a
        request, the block ends with `ERR_RECORDING_INCOMPLETE`.
        """
        __tracebackhide__ = True
        from seamkit.network.recording import record

        key = self.server.key
        if self.entrance.faults is None:
            raise invalid(
                f"the requests to {key} cannot be recorded, because they pass no relay",
                f"Add `faults = true` to [tool.seamkit.services.{key}].",
            )
        # Other services may share a bridged server, so a connection to it proves nothing.
        behind = () if self.server.provider == "bridge" else (self.direct_url, self.server.url)
        ports = {int(port) for url in behind for port in re.findall(r":(\d+)(?:,|$)", urlsplit(url).netloc)}
        return record(key, self.entrance.faults, ports - {self.port}, {type(self).__module__})

    def begin(self, test: TestInfo) -> None:  # noqa: B027
        """Called before the test's fixtures are set up."""

    def verify(self) -> None:  # noqa: B027
        """Called after the test's body. Raise `RuleViolation` to fail the test."""

    def server_errors(self, log: str) -> Sequence[str] | None:
        """The errors that the server raised during this failed test, oldest first, each with its details.

        `log` is all that the server has logged since `begin`, for any worker. With None, the report takes
        the lines that look like errors from it, unless other workers use the server.
        """
        return None

    def evidence(self) -> Mapping[str, str]:
        """What happened during this test, by title. Called for failed tests only; seamkit redacts it."""
        return {}

    def keep(self) -> str | None:
        """Set the failed test's data aside for `--seamkit-keep`, and say how to connect to it."""
        return None

    def activity(self) -> Activity:
        """What clients have done since it was last asked, reset or checkpointed.

        Asked after each test, and before and after each fixture that is wider than a test. Only "none"
        lets a reset be left out, and only "read" and "written" count as a use of the service.
        """
        return "unknown"

    def activity_before_reset(self) -> Activity:
        """`activity`, where a reset will follow any request. It may save work by calling a read "written"."""
        return self.activity()

    def was_exercised(self) -> bool:
        """False where this test only prepared the lease, as by adding a stub. That earns no gate credit."""
        return True

    def touched(self) -> Collection[str] | None:
        """What this test used, such as the names of tables, for the gate. None where that is not known."""
        return None

    def lock_waits(self) -> LockWaits | None:
        """For `race_sweep`: which requests the server keeps waiting now. None where it cannot be asked."""
        return None

    def checkpoint(self) -> bool:
        """Make the present state the one that `reset` goes back to. False where the type cannot.

        Checkpoints form a stack. What is open now, such as a transaction, belongs to the checkpoint.
        """
        return False

    def drop_checkpoint(self) -> None:  # noqa: B027
        """Forget the latest checkpoint. The `reset` that follows goes back to the one before it."""

    def adopt_clients(self) -> None:  # noqa: B027
        """Called after a wide fixture's set-up or teardown has sent a request, and after collection.

        The connections that are open now, with their present settings, are what the next test begins with.
        """

    def put_clients_back(self) -> None:  # noqa: B027
        """Undo what the test did to the settings of adopted connections, and leave the data alone.

        Called before a wide fixture's teardown, so that `adopt_clients` takes in none of the test's changes.
        """

    def dependent_starting(self) -> AbstractContextManager[None]:
        """Entered while a `process` that depends on this lease starts, until it is ready."""
        return nullcontext()

    def restart(self) -> None:
        """Kill a dedicated server, and bring it back at the same address with what was committed."""
        if self._restart_server is None:
            raise invalid(
                f"{self.server.key} cannot be restarted, because other workers use its server",
                'Give the service server = "dedicated".',
            )
        self.server = self._restart_server()

    @abstractmethod
    def reset(self) -> None:
        """Go back to the latest checkpoint or the seeded state, after the test's fixtures are torn down.

        To blame the test, finish the reset and then raise `RuleViolation`, or `warnings.warn`.
        """

    @abstractmethod
    def close(self) -> None:
        """Remove the worker's part of the server, and close every connection."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {redact(self.url)}>"


class CheckpointLease(Lease, Generic[StateT]):
    """A lease that can save its state and go back to it. This class keeps the stack of checkpoints.

    A type gives `capture` and `restore`, and ends its `__init__` with `start_from`.
    """

    def start_from(self, seeded: StateT) -> None:
        """Give the state that resets go back to while there is no checkpoint."""
        #: The seeded state, and then one state for each checkpoint, oldest first.
        self.states = [seeded]

    @abstractmethod
    def capture(self) -> StateT:
        """Save the present state. `self.states[-1]` is the one before it."""

    @abstractmethod
    def restore(self, state: StateT) -> None:
        """Go back to `state`, the latest of `states`. It may blame the test, as `Lease.reset` may."""

    def discard(self, state: StateT) -> None:
        """Free what a state holds, once it has left `states`. A `restore` always follows."""

    def checkpoint(self) -> bool:
        """Make the present state the one that `reset` goes back to."""
        self.states.append(self.capture())
        return True

    def drop_checkpoint(self) -> None:
        """Forget the latest checkpoint. The seeded state always stays."""
        if len(self.states) > 1:
            self.discard(self.states.pop())

    def reset(self) -> None:
        """Go back to the latest checkpoint, or to the seeded state."""
        self.restore(self.states[-1])
