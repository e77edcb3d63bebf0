"""The `surrealdb` service type. Each worker gets a namespace, which is made anew after each test.

Read `lease.py` first: it has the methods that tests call, and the steps of a reset. `ownership.py` makes and
marks the namespace, and `reset.py` fills it again from the migrations and from checkpoints.
"""

import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field

from seamkit.core.errors import ServiceUnavailable
from seamkit.services.surrealdb.traits import TRAITS
from seamkit.spi import Command, ComposeProfile, Launch, Lease, LeaseRequest, Server, Service, ServiceConfig
from seamkit.spi.server import variable_name

if TYPE_CHECKING:
    from seamkit.services.surrealdb.reset import Script

_NAME = r"^[A-Za-z0-9_.-]+$"
_Paths = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class SurrealConfig(ServiceConfig):
    """The keys of a `surrealdb` service."""

    #: A `.surql` file, a folder of them, or a list of either. They run again after every test, with rights
    #: in the worker's namespace alone. A folder's files run in natural order, `2_` before `10_`, subfolders
    #: included. Hidden files and undo files such as `2_x.down.surql` are left out.
    migrations: _Paths = ()
    #: More such files, which run after the migrations. A dump from `surreal export` works too.
    seed: _Paths = ()
    #: The namespace on a dedicated server. It has a generated name if you leave the key out. Names may have
    #: letters, digits, dots, hyphens and underscores.
    namespace: str | None = Field(default=None, pattern=_NAME)
    #: The database on a dedicated server, in which the migrations and the seed run.
    database: str = Field(default="test", pattern=_NAME)
    #: The name of a dedicated server's root user.
    user: str = Field(default="root", pattern=_NAME)
    #: That user's password. It is random if you leave the key out, and with "" clients need not sign in.
    password: str | None = Field(default=None, repr=False)


class SurrealDB(Service[SurrealConfig]):
    """Starts and probes a SurrealDB 3 server that runs in memory, and leases its namespaces."""

    config_class = SurrealConfig
    code = "SURREALDB"
    traits = TRAITS
    dedicated_keys = ("namespace", "database", "user", "password")
    export_fields = ("ws_url", "namespace", "database", "user", "password")
    bridge_variables = ("USER", "PASSWORD")
    program = "surreal"
    requires: ClassVar[Mapping[str, str]] = {"cbor2": "surrealdb"}

    def check(self) -> None:
        """Read the migrations and the seed."""
        self._scripts()

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile, with a dedicated server's login."""
        if not self.dedicated:
            return ComposeProfile("surrealdb", 8000)
        login = self._login("${SEAMKIT_SURREALDB_SECRET}")
        return ComposeProfile("surrealdb", 8000, overrides={"environment": login})

    def native_command(self, launch: Launch) -> Command:
        """The command for `surreal`, which must be on PATH."""
        if not shutil.which("surreal"):
            raise ServiceUnavailable(
                "INTEGRATION.SURREALDB.PROGRAM_MISSING",
                f"{self.key} needs the program `surreal` on PATH; seamkit has no download of it",
                remedy="Install SurrealDB 3, use Docker with SEAMKIT_PROVIDER=compose, "
                f"or name a running server in {variable_name(self.key, 'URL')}.",
            )
        env = {
            # The login goes in variables, because anyone can read a command line.
            **self._login(launch.secret),
            # By default it asks its maker's site for a newer version at each start.
            "SURREAL_ONLINE_VERSION_CHECK": "false",
            "SURREAL_HTTP_MAX_RPC_BODY_SIZE": str(128 << 20),
            "SURREAL_LOG": "warn",
            "NO_COLOR": "1",
        }
        address = f"127.0.0.1:{launch.port}"
        return Command([launch.program("surreal"), "start", "--no-banner", "--bind", address, "memory"], env)

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL, and the root user's login."""
        return {
            "URL": f"http://{host}:{port}",
            "USER": self.config.user,
            "PASSWORD": self.config.password or secret,
        }

    def probe(self, server: Server) -> str:
        """Ask for the version, and sign in."""
        from seamkit.services.surrealdb.admin import Root

        return Root(server).probe()

    def lease(self, request: LeaseRequest) -> Lease:
        """Make the worker's namespace, and run the migrations and the seed in it."""
        from seamkit.services.surrealdb.lease import SurrealLease

        return SurrealLease(request, self._scripts(), self.config)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Remove the marked namespaces of dead runs."""
        from seamkit.services.surrealdb.admin import Root
        from seamkit.services.surrealdb.ownership import reap

        return reap(Root(server), dry_run=dry_run)

    def _login(self, secret: str) -> dict[str, str]:
        login = {"SURREAL_USER": self.config.user, "SURREAL_PASS": self.config.password or secret}
        return login | ({"SURREAL_UNAUTHENTICATED": "true"} if self.config.password == "" else {})

    def _scripts(self) -> "list[Script]":
        from seamkit.services.surrealdb.reset import read_scripts

        root = self.project.root
        migrations = read_scripts(self.key, "migrations", self.config.migrations, root)
        return migrations + read_scripts(self.key, "seed", self.config.seed, root)


SERVICE = SurrealDB
