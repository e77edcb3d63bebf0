"""The `mysql` service type. Each worker gets a database, which is migrated once and reset after each test.

Read `lease.py` first: it makes the database, and has the methods that tests call. `template.py` runs the
migrations. `reset.py` saves and restores the databases, with the help of `sessions.py` for open connections
and `server_state.py` for accounts and global settings. `ownership.py` marks what seamkit made, and keeps
tests away from everything else on a bridged server.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from seamkit.services.mysql.traits import TRAITS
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
from seamkit.sql.steps import SqlConfig

#: seamkit's own account on a server that it started, so that the suite may do as it likes with the others.
OWN_USER = "seamkit_admin"
_RESERVED_SETTINGS = ("port", "bind_address", "datadir", "socket", "init_file", "skip_networking")
SYSTEM_DATABASES = ("mysql", "sys", "information_schema", "performance_schema")


class MySQLConfig(SqlConfig):
    """The keys of a MySQL service's table."""

    #: The version of the server that seamkit starts. A bridged server must be MySQL 8.0 or later.
    #: The shipped lock for the native server covers Linux on x86-64.
    version: Literal["8.4"] = "8.4"
    #: The name of the database on a dedicated server. It is `test` if you leave the key out.
    database: str | None = Field(default=None, min_length=1, max_length=64)
    #: The account that tests get on a dedicated server, with every right. It is `root` if left out.
    user: str | None = Field(default=None, min_length=1, max_length=32)
    #: That account's password. It is random if you leave the key out, and "" means no password.
    password: str | None = Field(default=None, repr=False)
    #: The alias in Django's DATABASES that this service stands for.
    django: str | None = None
    #: Server options as in my.cnf, such as `{ sql_mode = "TRADITIONAL" }`. A bridged server is not changed.
    #: The defaults are MySQL's, but for UTC, 300 connections, no binary log and no waiting for the disk.
    #: With `faults = true` the server offers no TLS, unless you set `tls_version` here.
    settings: dict[str, str | bool | int | float] = Field(default_factory=dict)

    @field_validator("version", mode="before")
    @classmethod
    def _version_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, float) else value

    @field_validator("database")
    @classmethod
    def _not_the_servers_own(cls, name: str | None) -> str | None:
        if name in SYSTEM_DATABASES:
            raise ValueError("that database is the server's own")
        return name

    @field_validator("settings")
    @classmethod
    def _not_seamkits(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for name in settings:
            if name.replace("-", "_") in _RESERVED_SETTINGS:
                raise ValueError(f"seamkit sets {name} itself")
        return settings

    @property
    def options(self) -> tuple[str, ...]:
        """`settings` as arguments for the server's command line."""
        # Most drivers take TLS where it is offered, and the relay could then not tell the statements apart.
        without_tls = {"tls_version": ""} if self.faults else {}
        return tuple(
            f"--{name}={int(value) if isinstance(value, bool) else value}"
            for name, value in (without_tls | self.settings).items()
        )


class MySQLService(Service[MySQLConfig]):
    """Starts and probes a MySQL server, and leases its databases."""

    config_class = MySQLConfig
    code = "MYSQL"
    traits = TRAITS
    dedicated_keys = ("database", "user", "password")
    export_fields = ("database", "user", "password")
    requires: ClassVar[Mapping[str, str]] = {"pymysql": "mysql", "cryptography": "mysql"}

    def check(self) -> None:
        """Read the migrations and the seed, so that a mistake in them shows before a server starts."""
        from seamkit.services.mysql.template import MySQLRecipe

        request_without_server = LeaseRequest(Server(self.key, "", {"URL": ""}), Owner.current())
        MySQLRecipe(request_without_server, self.config, self.project.root).digest()

    def check_bridge(self, server: Server, workers: int) -> Iterable[Diagnosis]:
        """Check that the account may make seamkit's databases, and that tests can be kept from the others."""
        from seamkit.services.mysql.ownership import check_bridge

        return check_bridge(server, trusted=self.config.trust_bridge)

    def compose_profile(self) -> ComposeProfile:
        """The official image, with the service's settings."""
        # A tmpfs would lose the data at a restart.
        overrides = {"tmpfs": None} if self.dedicated else {}
        return ComposeProfile("mysql", 3306, overrides=overrides, arguments=self.config.options)

    def toolchains(self) -> Sequence[Toolchain]:
        """The server, and the client package for its table of time zones."""
        version = self.config.version
        return [Toolchain(f"mysql-{version}", conda=(f"mysql-server={version}", f"mysql-client={version}"))]

    def native_command(self, launch: Launch) -> Command:
        """Copy a cached data folder, and give the command that serves it."""
        from seamkit.services.mysql.native import prepare

        return prepare(launch, self.config)

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL with which seamkit logs in to make databases."""
        return {"URL": f"mysql://{OWN_USER if self.dedicated else 'root'}:{secret}@{host}:{port}/"}

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Make seamkit's own account, and on a dedicated server the suite's."""
        from seamkit.services.mysql.ownership import create_accounts

        create_accounts(server, self.config)

    def probe(self, server: Server) -> str:
        """Log in, and ask for the version."""
        from seamkit.services.mysql.ownership import version_of

        return version_of(server)

    def lease(self, request: LeaseRequest) -> Lease:
        """Make and fill this worker's database."""
        from seamkit.services.mysql.lease import MySQLLease

        return MySQLLease(request, self.config, self.project)

    def prepare_reuse(self, server: Server) -> Callable[[], bool] | None:
        """A server is as new once it has its first databases, accounts and settings."""
        from seamkit.services.mysql.server_state import prepare_reuse

        return prepare_reuse(server)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Drop the databases of dead runs, and old templates."""
        from seamkit.services.mysql.ownership import reap

        return reap(server, dry_run=dry_run)


SERVICE = MySQLService
