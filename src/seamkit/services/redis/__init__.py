"""Redis: one numbered database for each worker, or a whole server.

Read `lease.py` first: it has what a test calls, and chooses between the two. On a server that others use too,
`ownership.py` claims a database and `gateway.py` keeps the worker's clients in it. `reset.py` puts keys,
settings and connections back.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal
from urllib.parse import quote

from pydantic import BeforeValidator, Field

from seamkit.services.redis.traits import TRAITS
from seamkit.spi import (
    Command,
    ComposeProfile,
    Launch,
    Lease,
    LeaseRequest,
    Server,
    Service,
    ServiceConfig,
    Toolchain,
)
from seamkit.spi.service import Diagnosis, fine, trouble


class RedisConfig(ServiceConfig):
    """The keys of a `redis` service."""

    #: The version of Redis. An `image` or a bridge gives others.
    version: Annotated[Literal["7.2", "8"], BeforeValidator(str)] = "7.2"
    #: On a dedicated server, the number of the database in the lease's URL.
    database: int = Field(default=0, ge=0, le=4095)
    #: On a dedicated server, the user in the lease's URL, who has every right.
    user: str = Field(default="default", pattern=r"^[^\s\x00]+$")
    #: On a dedicated server, the password. By default it is random, and "" asks for none.
    password: str | None = Field(default=None, repr=False)


class Redis(Service[RedisConfig]):
    """Redis, or a server that speaks its protocol."""

    config_class = RedisConfig
    code = "REDIS"
    traits = TRAITS
    program = "redis-server"
    dedicated_keys = ("database", "user", "password")
    export_fields = ("db", "user", "password")
    requires: ClassVar[Mapping[str, str]] = {"redis": "redis"}

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile. A dedicated server's settings come after its own, and so win."""
        if not self.dedicated:
            return ComposeProfile("redis", 6379, version=self.config.version)
        settings = self._settings("${SEAMKIT_REDIS_SECRET}")
        return ComposeProfile(
            "redis",
            6379,
            version=self.config.version,
            arguments=[word for name, *values in settings for word in (f"--{name}", *values)],
            # It knows only the shared login, and seamkit's probe says more.
            overrides={"healthcheck": {"disable": True}},
        )

    def toolchains(self) -> Sequence[Toolchain]:
        """conda-forge's server."""
        return [Toolchain(f"redis-{self.config.version}", conda=(f"redis-server={self.config.version}",))]

    def native_command(self, launch: Launch) -> Command:
        """Start the server with its settings in a file, because anyone can read a command line."""
        settings = [("bind", *launch.hosts), ("port", str(launch.port)), ("save", "")]
        lines = [
            " ".join([name, *map(_quoted, values)])
            for name, *values in settings + self._settings(launch.secret)
        ]
        return Command([launch.program("redis-server"), launch.write("redis.conf", "\n".join(lines))])

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL, with the login and the database."""
        user = "" if self.config.user == "default" else quote(self.config.user, safe="")
        password = quote(self._password(secret), safe="")
        login = f"{user}:{password}" if password else user
        address = f"{login}@{host}:{port}" if login else f"{host}:{port}"
        return {"URL": f"redis://{address}/{self.config.database}"}

    def probe(self, server: Server) -> str:
        """Ask for the server's version."""
        from seamkit.services.redis.admin import connect

        with connect(server.url) as client:
            return str(client.info("server")["redis_version"])

    def check_bridge(self, server: Server, workers: int) -> Iterator[Diagnosis]:
        """Whether the user has the rights, and the server a free database for each worker."""
        from redis import RedisError

        from seamkit.services.redis.admin import connect
        from seamkit.services.redis.ownership import count_free

        try:
            with connect(server.url) as client:
                free = count_free(client)
        except RedisError as error:
            remedy = "Allow the user EVAL, SELECT, INFO and CLIENT LIST."
            yield trouble(self.key, "INTEGRATION.DOCTOR.PRIVILEGE_MISSING", str(error), remedy)
            return
        capacity = f"{free} databases are free, and -n {workers} needs {workers}"
        if free >= workers:
            yield fine(self.key, capacity)
        else:
            remedy = "Raise `databases` in redis.conf, or lower -n."
            yield trouble(self.key, "INTEGRATION.DOCTOR.TOO_MANY_WORKERS", capacity, remedy)

    def lease(self, request: LeaseRequest) -> Lease:
        """Claim a database, or take the whole of a server that no other worker uses."""
        from seamkit.services.redis.lease import RedisLease

        return RedisLease(
            request,
            may_reap=self.project.settings.reap,
            dedicated=self.dedicated,
            trust_bridge=self.config.trust_bridge,
        )

    def prepare_reuse(self, server: Server) -> Callable[[], bool]:
        """A server is as new once it is empty, and has its first settings, users and functions."""
        from seamkit.services.redis.admin import prepare_reuse

        return prepare_reuse(server.url)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Give up dead runs' claims, and delete the keys that are provably theirs."""
        from seamkit.services.redis.admin import connect
        from seamkit.services.redis.ownership import reap

        with connect(server.url) as client:
            return reap(client, dry_run=dry_run)

    def _password(self, secret: str) -> str:
        return secret if self.config.password is None else self.config.password

    def _settings(self, secret: str) -> list[tuple[str, ...]]:
        password = self._password(secret)
        databases = max(16, self.config.database + 1) if self.dedicated else 256
        settings: list[tuple[str, ...]] = [("requirepass", password), ("databases", str(databases))]
        if self.config.user != "default":
            login = f">{password}" if password else "nopass"
            settings.append(("user", self.config.user, "on", login, "~*", "&*", "+@all"))
        return settings


def _quoted(value: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in value.encode()) + '"'


SERVICE = Redis
