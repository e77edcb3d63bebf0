"""The `mongodb` service type. Each worker gets a database or a server, which is reset after each test.

The server is a replica set of one node. Read `lease.py` first: it makes the database, and has the methods
that tests call. `activity.py` finds out what clients did, and `reset.py` undoes it. `ownership.py` marks a
worker's database and gives it a user.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from seamkit.core.urls import with_login
from seamkit.services.mongodb.traits import TRAITS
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
from seamkit.spi.service import Diagnosis
from seamkit.sql.steps import Step

#: The server's options. compose/mongodb.yaml has the same list, and says what each is for.
TUNING = (
    "--quiet",
    "--nounixsocket",
    "--oplogSize=256",
    "--syncdelay=5",
    "--wiredTigerCacheSizeGB=0.5",
    "--wiredTigerEngineConfigString=log=(file_max=8MB,prealloc=false)",
    "--setParameter=minSnapshotHistoryWindowInSeconds=5",
    "--setParameter=diagnosticDataCollectionEnabled=false",
    "--setParameter=indexBuildMinAvailableDiskSpaceMB=0",
    "--setParameter=scramSHA256IterationCount=5000",
    "--setParameter=logComponentVerbosity={assert:3}",
)
# Each collection and index is an open file, and the server aborts when it may open no more.
# It also aborts when it runs JavaScript, unless it may list its working folder and each one above that.
_WRAPPER = 'ulimit -n 64000 2>/dev/null || ulimit -n "$(ulimit -Hn)"; cd / && exec "$@"'


class MongoConfig(ServiceConfig):
    """The keys of a MongoDB service's table."""

    #: The version of the server that seamkit starts.
    version: Annotated[Literal["8.0"], BeforeValidator(str)] = "8.0"
    #: A step or a list of steps that fill the database once for each worker. A file such as `products.json`
    #: fills the collection of that name from Extended JSON: an array, or one document after another.
    #: `.jsonl`, `.ndjson` and `.gz` work too. A file whose one object is `{"products": [...], ...}` fills a
    #: collection for each key. A folder loads every such file, and the output of `mongodump` with its
    #: indexes. `{ call = "shop.indexes:create" }` calls a function with the URL in a child process, and
    #: `{ command = "mongosh {url} seed.js" }` runs a program with the service's exports.
    seed: tuple[Step, ...] = ()
    #: On a dedicated server, the database that `url` names and the seed fills.
    database: str = Field(default="test", pattern=r"^[A-Za-z0-9_-]{1,63}$")
    #: On a dedicated server, a user with every right. It can log in through `admin` or through `database`.
    user: str = Field(default="root", min_length=1)
    #: That user's password. It is random if you leave the key out, and with "" clients do not log in.
    password: str | None = Field(default=None, repr=False)
    #: The name of a dedicated server's replica set, for a suite that has one written into it. The default
    #: is not the usual `rs0`, so that a driver refuses a server of another set, such as the developer's own.
    replica_set: str = Field(default="seamkit", pattern=r"^[A-Za-z0-9_.-]+$")

    @field_validator("seed", mode="before")
    @classmethod
    def _as_steps(cls, value: Any) -> Any:
        steps = value if isinstance(value, list | tuple) else [value]
        return [{"path": step} if isinstance(step, str) else step for step in steps]

    @field_validator("seed")
    @classmethod
    def _without_sql(cls, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if any(step.sql or step.placeholders for step in steps):
            raise ValueError("sql and placeholders are for SQL servers: give a path, a command or a call")
        return steps

    @field_validator("database")
    @classmethod
    def _not_the_servers_own(cls, name: str) -> str:
        if name in ("local", "config"):
            raise ValueError("MongoDB keeps its own data in that database")
        return name


class MongoDB(Service[MongoConfig]):
    """Starts and probes a MongoDB 8 server, and leases its databases."""

    config_class = MongoConfig
    code = "MONGODB"
    traits = TRAITS
    program = "mongod"
    dedicated_keys = ("database", "user", "password", "replica_set")
    export_fields = ("database", "user", "password")
    requires: ClassVar[Mapping[str, str]] = {"pymongo": "mongodb"}

    @property
    def reset_disturbs_clients(self) -> bool:
        """A reset drops the indexes that a program made when it started, and ends its change streams."""
        return True

    def check(self) -> None:
        """Read the seed's files, so that a mistake in them shows before a server starts."""
        from seamkit.services.mongodb.seed import Seed

        Seed(self.key, self.config, self.project.root)

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile. The container listens on `local_port` too, so the node can reach itself."""
        config = self.config
        port = config.local_port or 27017
        if not (self.dedicated or config.local_port):
            return ComposeProfile("mongodb", port)
        changed = {"PORT": str(port), "REPLICA_SET": config.replica_set}
        changed |= {"KEY": ""} if config.password == "" else {}
        return ComposeProfile("mongodb", port, overrides={"environment": changed})

    def toolchains(self) -> Sequence[Toolchain]:
        """conda-forge's server."""
        return [Toolchain(f"mongodb-{self.config.version}", conda=(f"mongodb={self.config.version}",))]

    def native_command(self, launch: Launch) -> Command:
        """The command for `mongod`. A key file is what makes a replica set ask for a login."""
        argv: list[str | Path] = [launch.program("mongod"), *TUNING, f"--replSet={self.config.replica_set}"]
        argv += [f"--bind_ip={','.join(launch.hosts)}", f"--port={launch.port}", f"--dbpath={launch.folder}"]
        if len(launch.hosts) > 1:
            argv.append("--ipv6")
        if self.config.password != "":
            argv.append(f"--keyFile={launch.write('key', launch.secret)}")
        return Command(["/bin/sh", "-c", _WRAPPER, "sh", *argv], {"GLIBC_TUNABLES": "glibc.pthread.rseq=1"})

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL, with the root user's login."""
        config = self.config
        url = f"mongodb://{host}:{port}/{config.database if self.dedicated else ''}"
        if config.password == "":
            return {"URL": f"{url}?directConnection=true"}
        url = with_login(url, config.user, config.password or secret)
        return {"URL": f"{url}?authSource=admin&directConnection=true"}

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Make the node a replica set, and give it its root user."""
        from seamkit.services.mongodb.admin import initiate_replica_set

        initiate_replica_set(server, self.config, secret)

    def probe(self, server: Server) -> str:
        """Log in, and ask whether the server takes writes."""
        from seamkit.services.mongodb.admin import probe

        return probe(server)

    def check_bridge(self, server: Server, workers: int) -> Iterator[Diagnosis]:
        """Check that the user may make databases, and that the server has transactions."""
        from seamkit.services.mongodb.ownership import check_bridge

        return check_bridge(server, trusted=self.config.trust_bridge)

    def lease(self, request: LeaseRequest) -> Lease:
        """Make a database, or take the whole of a dedicated server, and seed it."""
        from seamkit.services.mongodb.lease import MongoLease
        from seamkit.services.mongodb.seed import Seed

        seed = Seed(self.key, self.config, self.project.root)
        return MongoLease(request, seed, dedicated=self.dedicated, trusted=self.config.trust_bridge)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Drop the marked databases of dead runs, and their users."""
        from seamkit.services.mongodb.admin import connect
        from seamkit.services.mongodb.ownership import reap

        with connect(server.url) as client:
            return reap(client, dry_run=dry_run)


SERVICE = MongoDB
