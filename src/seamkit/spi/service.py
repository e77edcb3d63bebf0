"""A service says how to run and probe a server, and how to lease and reap slices of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from pydantic import Field, PositiveFloat

from seamkit.config.project import Project
from seamkit.config.validation import Section
from seamkit.core.errors import SeamkitError
from seamkit.core.redaction import redact
from seamkit.spi.launch import Command, Launch, Toolchain
from seamkit.spi.lease import Lease, LeaseRequest
from seamkit.spi.server import Server
from seamkit.spi.traits import Traits


@dataclass(frozen=True)
class Diagnosis:
    """The result of one check. `subject` is what was checked, such as a service's key."""

    #: A warning leaves the exit status at 0.
    status: Literal["ok", "warning", "problem"]
    subject: str
    text: str


def fine(subject: str, text: str) -> Diagnosis:
    """Return the result of a check that passed."""
    return Diagnosis("ok", subject, redact(text))


def trouble(subject: str, code: str, cause: str, remedy: str, *, blocks: bool = True) -> Diagnosis:
    """Return the result of a check that failed: a problem if it `blocks` a run, and else a warning."""
    return Diagnosis(
        "problem" if blocks else "warning", subject, str(SeamkitError(code, cause, remedy=remedy))
    )


class ServiceConfig(Section):
    """The keys that every `[tool.seamkit.services.<key>]` table may have."""

    #: A built-in type, or `package.module:Class` for one of your own. The default is the service's key.
    type: str = ""
    #: Environment variables to set. A value may hold `{url}`, `{host}`, `{port}` and its type's fields.
    export: dict[str, str] = Field(default_factory=dict)
    #: Services that start first. A test that asks for this one gets those clean too.
    depends_on: tuple[str, ...] = ()
    #: Another image to use under compose. `SEAMKIT_<KEY>_IMAGE` sets it too.
    image: str | None = None
    #: The seconds that the server may take to become healthy. Downloads do not count.
    startup_timeout: PositiveFloat = 120.0
    #: When this service starts, in place of the top-level `start`. A lazy `process` runs only for the
    #: tests that ask for it.
    start: Literal["lazy", "eager"] | None = None
    #: Whether all workers share one server, or each has its own.
    server: Literal["shared", "dedicated"] = "shared"
    #: A port of `localhost` at which each worker finds its lease.
    local_port: int | None = Field(default=None, ge=1, le=65535)
    #: Further names for `localhost`, such as a container's, that are written into the project.
    local_hosts: tuple[str, ...] = ()
    #: Whether clients go through a relay that can fail on purpose.
    faults: bool = False
    #: Whether tests may have the bridge's own login, where no restricted one can be made.
    trust_bridge: bool = False


class Port(NamedTuple):
    """A further port of a server. Its address becomes the server's variable `<NAME>_URL`."""

    scheme: str
    #: Its number in a container. A native server takes the one in `Launch.ports`.
    number: int


@dataclass(frozen=True)
class ComposeProfile:
    """How the compose provider runs a server.

    By default it is the service `name` in the shipped `compose/<name>.yaml`. seamkit fills in these
    variables of that file, where <NAME> is `name` in capitals: `SEAMKIT_<NAME>_IMAGE`, `_SECRET`,
    `_HOSTNAME` (its name on the internal network), and `_ADDRESS` and `_PORT` (where tests reach
    its relay; a file that uses `_PORT` has its relay started first). `_FREE_PORT` is a port on which
    the lease may listen.
    """

    name: str
    #: The container's port that the relay forwards to.
    port: int
    #: The port for clients inside the network, where that is another one.
    internal_port: int | None = None
    #: A key of the file's `x-versions` table of images.
    version: str | None = None
    #: Further variables of the file.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: A compose file of the user's or a third party's, in place of a shipped one.
    file: Path | None = None
    #: Keys that replace those of the service in the file. `environment` is merged instead.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    #: Words to add to the service's `command`.
    arguments: Sequence[str] = ()


ConfigT = TypeVar("ConfigT", bound=ServiceConfig)


class Service(ABC, Generic[ConfigT]):
    """One configured service. Making one must be cheap: import drivers in the methods that use them."""

    config_class: ClassVar[type[ServiceConfig]] = ServiceConfig
    #: The middle of its error codes: `INTEGRATION.<code>.START_FAILED`.
    code: ClassVar[str]
    #: How `init`, `doctor`, the lint and the seal recognise it.
    traits: ClassVar[Traits] = Traits()
    #: Keys of its table that only `server = "dedicated"` may have.
    dedicated_keys: ClassVar[tuple[str, ...]] = ()
    #: Attributes of its lease that `export` templates may use, besides `url`, `host` and `port`.
    export_fields: ClassVar[tuple[str, ...]] = ()
    #: Keywords that `@pytest.mark.seamkit(...)` may give its lease.
    test_options: ClassVar[tuple[str, ...]] = ()
    #: Bridge variables besides `URL`, without their `SEAMKIT_<KEY>_` prefix.
    bridge_variables: ClassVar[tuple[str, ...]] = ()
    #: Modules that must be installed, each with the extra that brings it. Imported before it starts.
    requires: ClassVar[Mapping[str, str]] = {}
    #: What the native provider needs on PATH where it downloads nothing. `seamkit doctor` looks for it.
    program: ClassVar[str | None] = None
    #: Whether its server is a JVM, which prints its threads on SIGQUIT.
    jvm: bool = False
    #: False for a type with nothing to share between workers: no provider is asked for a server.
    has_server: ClassVar[bool] = True

    def __init__(self, key: str, config: ConfigT, project: Project) -> None:
        self.key = key
        self.config = config
        self.project = project

    @property
    def runs_natively(self) -> bool:
        """Whether it can run as a local process. If not, compose runs it whatever `provider` says."""
        return type(self).native_command is not Service.native_command

    @property
    def dedicated(self) -> bool:
        """Whether each worker has a server of its own. Each such server has its own copy of this object."""
        return bool(self.config.server == "dedicated")

    @property
    def reset_disturbs_clients(self) -> bool:
        """Whether a `process` that depends on it must be started afresh after a reset."""
        return False

    def further_ports(self) -> Mapping[str, Port]:
        """The ports that tests need besides that of `URL`, by a name in capitals."""
        return {}

    def local_ports(self) -> Mapping[str, int]:
        """The fixed ports that a dedicated native server takes itself inside a seal, with no relay.

        The keys are `URL` and those of `further_ports`. A type whose lease has a proxy of its own gives none.
        """
        return {"URL": self.config.local_port} if self.config.local_port else {}

    def bridge_defaults(self, server: Server) -> dict[str, str]:
        """Values for the `bridge_variables` that were left out. The seal must know every address."""
        return {}

    def check_bridge(self, server: Server, workers: int) -> Iterable[Diagnosis]:
        """For `seamkit doctor`: whether a bridged server can serve so many workers. Only read."""
        return ()

    def check(self) -> None:
        """For `seamkit doctor`: raise what `lease` would about the project's files, with no server."""

    def compose_profile(self) -> ComposeProfile | None:
        """How to run the server in a container. None where the compose provider cannot run it."""
        return None

    def toolchains(self) -> Sequence[Toolchain]:
        """What the native provider downloads. With none, programs come from PATH."""
        return ()

    def native_command(self, launch: Launch) -> Command | None:
        """Prepare `launch.folder` and give the server's command. None where it cannot run natively."""
        return None

    @abstractmethod
    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The bridge variables, `URL` first, of a server that seamkit started."""

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Set up a server that seamkit started, before it is probed. Tried again until it returns.

        `run(["program", ...])` runs a program beside the server, in its container or its folder and
        with its variables. A `SeamkitError` ends the start; any other exception means "not yet".
        """

    @abstractmethod
    def probe(self, server: Server) -> str:
        """Make one real request, with a timeout, and return the server's version.

        A `SeamkitError` ends the start; any other exception means "not yet".
        """

    @abstractmethod
    def lease(self, request: LeaseRequest) -> Lease:
        """Make this worker's slice, in its seeded state. Several processes may do so at once."""

    def prepare_reuse(self, server: Server) -> Callable[[], bool] | None:
        """Note the state of a new dedicated server that `seamkit up` keeps warm.

        The function that this returns is called after each run. It ends the run's connections, removes its
        data, and says whether the server is seen to be as it was. If not, or with None, it is replaced.
        """
        return None

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Remove what dead runs left on a shared server, and name each thing."""
        return []
