"""Any service of the user's own compose file. seamkit cannot slice it, so all workers share it."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field

from seamkit.config.project import Project
from seamkit.config.validation import invalid
from seamkit.spi import ComposeProfile, Lease, LeaseRequest, Server, Service, ServiceConfig


class ComposeConfig(ServiceConfig):
    """The keys of a service whose type is `compose`."""

    #: A compose file, or a list of files to merge. By default they are the files that plain compose takes in
    #: the project's root, with the override file.
    file: Path | Annotated[tuple[Path, ...], Field(min_length=1)] | None = None
    #: The service's name in those files. By default it is the key.
    service: str | None = None
    #: The port on which the service listens inside its container.
    port: int = Field(ge=1, le=65535)
    #: The scheme of the service's URL.
    scheme: str = Field("tcp", pattern=r"^[a-z][a-z0-9+.-]*$")
    #: Whether containers write to copies of your bind mounts (`copy`), or to the originals (`shared`).
    bind_mounts: Literal["shared", "copy"] = "copy"
    #: Whether the service stores nothing. Any other is refused by a sweep, since a round would inherit data.
    stateless: bool = False


class ComposeLease(Lease):
    """The address of a service of your compose file. Nothing in it is reset between tests."""

    resets_data = False

    def __init__(self, request: LeaseRequest, *, stateless: bool) -> None:
        super().__init__(request, request.server.url)
        self._is_stateless = stateless

    def checkpoint(self) -> bool:
        """Only a service that stores nothing is as it was after a reset."""
        return self._is_stateless

    def reset(self) -> None:
        """Nothing is reset: seamkit does not know what the server stores."""

    def close(self) -> None:
        """There is no slice to remove."""


class Compose(Service[ComposeConfig]):
    """A service of the user's compose files, with those that it depends on."""

    config_class = ComposeConfig
    code = "COMPOSE"

    def __init__(self, key: str, config: ComposeConfig, project: Project) -> None:
        super().__init__(key, config, project)
        names = [config.file] if isinstance(config.file, Path) else config.file or ()
        self._files = [project.root / name for name in names]
        for file in self._files:
            if not file.is_file():
                raise invalid(f"tool.seamkit.services.{key}.file: there is no file {file}")

    def compose_profile(self) -> ComposeProfile:
        """The service, in the user's files."""
        from seamkit.providers.compose.model import UsersProfile

        first, *overlays = self._files or [self.project.root]
        return UsersProfile(
            self.config.service or self.key,
            self.config.port,
            file=first,
            overlays=tuple(overlays),
            copies_mounts=self.config.bind_mounts == "copy",
        )

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The service's URL, with the configured scheme."""
        return {"URL": f"{self.config.scheme}://{host}:{port}"}

    def probe(self, server: Server) -> str:
        """Connect, and see that the connection stays open."""
        address = urlsplit(server.url)
        with socket.create_connection((address.hostname, address.port or self.config.port), 5) as connection:
            # The relay accepts even when the service does not, and then hangs up.
            connection.settimeout(0.7)
            with suppress(TimeoutError):
                if not connection.recv(1):
                    raise ConnectionError(f"nothing listens on port {self.config.port} yet")
        return "unknown"

    def lease(self, request: LeaseRequest) -> Lease:
        """A lease on the whole server."""
        return ComposeLease(request, stateless=self.config.stateless)


SERVICE = Compose
