"""S3: Garage, or any S3 server over the bridge. A worker has one bucket, or a whole server.

Read `lease.py` first: it has what a test calls. Clients come through `gateway.py`, which keeps them to the
buckets that `ownership.py` says are the worker's. `reset.py` puts a bucket back.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from seamkit.services.s3 import native
from seamkit.services.s3.traits import TRAITS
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


class S3Config(ServiceConfig):
    """The keys of an `s3` service."""

    #: On a dedicated server, the name of the bucket that every test finds. By default it is generated.
    bucket: str | None = Field(default=None, pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")
    #: On a dedicated server, the region that clients must sign for.
    region: str = Field(default="garage", pattern=r"^[A-Za-z0-9-]+$")
    #: On a dedicated server, the id of an access key that clients use in place of Garage's own.
    user: str | None = Field(default=None, pattern=r"^[^\s/,]+$")
    #: The secret of that access key.
    password: str | None = Field(default=None, min_length=1, repr=False)

    @model_validator(mode="after")
    def _has_a_whole_key(self) -> Self:
        if bool(self.user) != bool(self.password):
            raise ValueError("user and password are the two halves of one access key, so give both")
        return self


class S3Service(Service[S3Config]):
    """Garage, or over the bridge any S3 server."""

    config_class = S3Config
    code = "GARAGE_S3"
    traits = TRAITS
    program = "garage"
    dedicated_keys = ("bucket", "region", "user", "password")
    export_fields = ("bucket", "region", "access_key_id", "secret_access_key")
    bridge_variables = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION")
    requires: ClassVar[Mapping[str, str]] = {"boto3": "s3"}

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile. A dedicated server has no tmpfs, which a restart would empty."""
        if not self.dedicated:
            return ComposeProfile("garage", 3900)
        variables = {"SEAMKIT_GARAGE_REGION": self.config.region}
        return ComposeProfile("garage", 3900, variables=variables, overrides={"tmpfs": None})

    def local_ports(self) -> Mapping[str, int]:
        """None: `local_port` leads to the lease's gateway."""
        return {}

    def toolchains(self) -> Sequence[Toolchain]:
        """conda-forge's Garage."""
        return (Toolchain("garage-2", conda=("garage=2",)),)

    def native_command(self, launch: Launch) -> Command:
        """One Garage node."""
        return native.command(launch, self.config.region)

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The endpoint, the key and the region."""
        key_id, secret_key = native.key_pair(secret)
        return {
            "URL": f"http://{host}:{port}",
            "ACCESS_KEY_ID": key_id,
            "SECRET_ACCESS_KEY": secret_key,
            "REGION": self.config.region,
        }

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Give the node its layout and its key."""
        native.set_up(secret, run)

    def probe(self, server: Server) -> str:
        """List the buckets."""
        from seamkit.services.s3.admin import Endpoint

        return Endpoint.of(server).probe()

    def lease(self, request: LeaseRequest) -> Lease:
        """Make the worker's bucket."""
        from seamkit.services.s3.lease import S3Lease

        config = self.config
        key = (config.user, config.password) if config.user and config.password else None
        bucket = config.bucket or request.owner.name(self.key, "-")
        return S3Lease(request, bucket, dedicated=self.dedicated, key=key, trust_bridge=config.trust_bridge)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Remove the marked buckets of dead runs."""
        from seamkit.services.s3.admin import Endpoint
        from seamkit.services.s3.ownership import reap

        return reap(Endpoint.of(server).own_client, dry_run)


SERVICE = S3Service
