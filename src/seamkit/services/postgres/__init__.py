"""Gives each worker a Postgres database, cloned from a migrated template and reset after each test.

Read `lease.py` first. A test gets its database in these steps:

1. A provider starts the server by the methods of `PostgresService` below, or finds a bridged one. `server/`
   has the details. Under the seal a native server starts inside the run's network namespace, and any other
   is relayed into it, so this package only ever sees a URL that it can reach.
2. Each worker makes one `PostgresLease`. That finds or builds the template (`template/`), clones it as the
   worker's database (`server/ownership.py`), and records this seeded state.
3. The test uses the lease's connections (`connections.py`), or its own by the exported URL.
4. If the test asked for the lease, or a request cannot be ruled out (`activity.py`), `reset/` puts the
   recorded state back.

`admin.py` is seamkit's own client. `evidence.py` reports on a failed test, `dialect.py` serves faults, and
`destinations.py` serves the egress guard. This file imports psycopg only inside its methods.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from seamkit.services.postgres.config import OWN_NAME, PostgresConfig
from seamkit.services.postgres.server import native
from seamkit.services.postgres.traits import TRAITS
from seamkit.spi import (
    Command,
    ComposeProfile,
    Launch,
    Lease,
    LeaseRequest,
    Owner,
    Server,
    Service,
    Toolchain,
)
from seamkit.spi.service import Diagnosis


class PostgresService(Service[PostgresConfig]):
    """The `postgres` type."""

    config_class = PostgresConfig
    code = "POSTGRES"
    traits = TRAITS
    dedicated_keys = ("database", "user", "password")
    export_fields = ("database", "user", "password")
    test_options = ("isolation",)
    requires: ClassVar[Mapping[str, str]] = {"psycopg": "postgres"}
    #: The password of a cached data folder, which serves only to set the run's own.
    _first_password: str | None = None

    def check(self) -> None:
        """Raise if the migrations or the seed cannot be read."""
        from seamkit.services.postgres.template.recipe import PostgresRecipe

        nowhere = LeaseRequest(Server(self.key, "", {"URL": ""}), Owner.current())
        PostgresRecipe(nowhere, self.config, self.project.root).digest()

    def check_bridge(self, server: Server, workers: int) -> Iterable[Diagnosis]:
        """Tell `seamkit doctor` whether a bridged server fits the settings and the number of workers."""
        from seamkit.services.postgres.server import fitness, ownership

        return fitness.check_bridge(self.key, ownership.address_of(server, self.config), self.config, workers)

    def compose_profile(self) -> ComposeProfile:
        """The image that has the version, locale and extensions."""
        return native.compose_profile(self.key, self.config)

    def toolchains(self) -> Sequence[Toolchain]:
        """The build that has the version and extensions."""
        return [native.toolchain(self.config)]

    def native_command(self, launch: Launch) -> Command:
        """Copy a cached data folder, and give the command that serves it."""
        pinned = self.project.settings.binaries == "pinned"
        command, self._first_password = native.prepare(launch, self.config, pinned=pinned)
        return command

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL by which seamkit makes databases. It never names the lease's own."""
        name = OWN_NAME if self.dedicated else "postgres"
        return {"URL": f"postgresql://{name}:{secret}@{host}:{port}/{name}"}

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Set the passwords, and make the lease's role."""
        from seamkit.services.postgres.server import ownership

        ownership.make_roles(server, self.config, self._first_password or secret, secret)
        self._first_password = None

    def probe(self, server: Server) -> str:
        """Log in, and ask for the version."""
        from seamkit.services.postgres.admin import Address

        with Address.of(server).connect() as connection:
            [(version,)] = connection.execute("show server_version")
        return str(version).split()[0]

    def lease(self, request: LeaseRequest) -> Lease:
        """Make this worker's database."""
        from seamkit.services.postgres.lease import PostgresLease

        return PostgresLease(request, self.config, self.project.root, self.project.settings)

    def prepare_reuse(self, server: Server) -> Callable[[], bool]:
        """A server is as new once nothing but a template is left."""
        from seamkit.services.postgres.server.reuse import prepare_reuse

        return prepare_reuse(server, self.config.dedicated_database)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Drop the databases of dead runs, and old templates."""
        from seamkit.services.postgres.server.ownership import reap

        return reap(server, dry_run=dry_run)


SERVICE = PostgresService
