"""The `wiremock` service: real WireMock, standing in for a partner's API.

Read `lease.py` first. Workers share one server. Each lease has a port of its own (`proxy.py`) that tags every
request, and its stubs match only that tag (`stubs.py`). `activity.py` records a test's requests, `checks.py`
checks them against the spec, and `reset.py` removes what a test added.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import field_validator, model_validator

from seamkit.config.validation import invalid
from seamkit.core.errors import ConfigError, install_remedy
from seamkit.services.wiremock.traits import TRAITS
from seamkit.spi import (
    JAVA,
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
from seamkit.spi.owner import reap_abandoned

if TYPE_CHECKING:
    from seamkit.services.wiremock.checks import Checks

_JAR = Toolchain("wiremock-3.13", maven=("org.wiremock:wiremock-standalone:3.13.2",))
_HOST = re.compile(r"(?ai)((?:[\w-]+\.)*[a-z][\w-]*)(?::([1-9]\d*))?")


class WireMockConfig(ServiceConfig):
    """The keys of a `wiremock` service."""

    #: The folder that holds `mappings/`, `__files/` and the spec. The spec is named `openapi`, `swagger` or
    #: `spec`, and ends in `.yaml`, `.yml` or `.json`. A spec needs the `contracts` extra.
    contract: str | None = None
    #: The path of the spec, if it is elsewhere. Without `contract`, the tests add every stub.
    spec: str | None = None
    #: A gateway's path prefix, which stubs and requests carry and the spec lacks.
    strip_prefix: str = ""
    #: The folder of stubs for a partner that has no spec, in place of `contract`. Nothing is checked.
    stubs: str | None = None
    #: The path of an OpenAPI Overlay that corrects the spec.
    overlay: str | None = None
    #: Whether a request must carry the credentials that the spec asks for. The default is the top-level
    #: setting of the same name.
    check_security: bool | None = None
    #: What a request that no stub matches does to its test.
    on_unmatched: Literal["warn", "fail", "ignore"] = "fail"
    #: The partner's own host names, which then lead to the lease on ports 443 and 80. For another port,
    #: write `host:port`. This needs the `tls` extra.
    hosts: tuple[str, ...] = ()

    @field_validator("hosts")
    @classmethod
    def _are_host_names(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            found = _HOST.fullmatch(host)
            if not found or found[1].lower() == "localhost" or int(found[2] or 1) > 65535:
                raise ValueError(
                    f'{host!r} is not a partner\'s host name, such as "api.partner.example" or '
                    '"api.partner.example:8443". Leave out scheme and path. For localhost, use local_port'
                )
        return tuple(host.lower() for host in hosts)

    @model_validator(mode="after")
    def _has_one_folder(self) -> Self:
        if self.stubs and (self.contract or self.spec):
            raise ValueError("`stubs` is for a folder with no spec: use `contract` where there is one")
        if (self.overlay or self.check_security) and not (self.contract or self.spec):
            raise ValueError("`overlay` and `check_security` need a spec: add `contract` or `spec`")
        return self


class WireMockService(Service[WireMockConfig]):
    """A lease is a port of its own, whose requests match only its own stubs."""

    config_class = WireMockConfig
    code = "WIREMOCK"
    traits = TRAITS
    program = "wiremock"
    test_options = ("check_contract", "on_unmatched")
    jvm = True

    def check(self) -> None:
        """Read the spec, and find the stubs' folder."""
        self._require_tls()
        self._checks()
        self._folder()

    def local_ports(self) -> Mapping[str, int]:
        """No ports, because `local_port` must lead to the lease's proxy and not the server."""
        return {}

    def compose_profile(self) -> ComposeProfile:
        """The shipped compose file's service."""
        return ComposeProfile("wiremock", 8080)

    def toolchains(self) -> Sequence[Toolchain]:
        """Java, and WireMock's standalone jar."""
        return (JAVA, _JAR)

    def native_command(self, launch: Launch) -> Command:
        """WireMock as a local process."""
        from seamkit.services.wiremock.native import command

        return command(launch)

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The server's only variable, `URL`."""
        return {"URL": f"http://{host}:{port}"}

    def probe(self, server: Server) -> str:
        """Ask the admin API for its health."""
        from seamkit.services.wiremock.admin import Admin, Unreachable

        with closing(Admin(server.url, timeout=10)) as admin:
            try:
                return str(admin.call("GET", "/health")["version"])
            except Unreachable as error:
                raise ConnectionError(error.cause) from None  # "Not yet": a SeamkitError would end the start.

    def lease(self, request: LeaseRequest) -> Lease:
        """Load the contract's stubs for this worker, and open its port."""
        from seamkit.contracts.partners import load_stubs
        from seamkit.services.wiremock.admin import Admin
        from seamkit.services.wiremock.lease import WireMockLease
        from seamkit.services.wiremock.reset import Session
        from seamkit.services.wiremock.stubs import LeaseStubs, entry_of, evict

        self._require_tls()
        checks, folder = self._checks(), self._folder()
        if checks:
            checks.warm_up()
        seeds = [entry_of(stub) for stub in load_stubs(folder)] if folder else []
        with ExitStack() as undo:
            admin = undo.enter_context(closing(Admin(request.server.url)))
            stubs = LeaseStubs(admin, request.owner, self.key, folder / "__files" if folder else None)
            undo.callback(evict, admin, stubs.name)
            session = Session(admin, stubs, seeds, checks)
            lease = WireMockLease(request, session, self.config.on_unmatched, self.config.hosts)
            undo.pop_all()
        return lease

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Remove the stubs, files and requests of leases whose owners are gone."""
        from seamkit.services.wiremock.admin import Admin
        from seamkit.services.wiremock.stubs import marked_leases

        with closing(Admin(server.url)) as admin:
            return reap_abandoned(marked_leases(admin), dry_run=dry_run)

    def _folder(self) -> Path | None:
        if not (name := self.config.contract or self.config.stubs):
            return None
        folder = self.project.root / name
        if self.config.stubs and not (folder / "mappings").is_dir():
            raise invalid(f"tool.seamkit.services.{self.key}.stubs: there is no folder {folder / 'mappings'}")
        return folder

    def _require_tls(self) -> None:
        if self.config.hosts and find_spec("cryptography") is None:
            cause = f"{self.key} has hosts, and their certificates need cryptography, which is not installed"
            raise ConfigError("INTEGRATION.MISSING_EXTRA", cause, remedy=install_remedy("tls"))

    def _checks(self) -> "Checks | None":
        config, root = self.config, self.project.root
        if not (config.contract or config.spec):
            return None
        if find_spec("schemathesis") is None:
            cause = (
                f"{self.key} has a spec, and checking against it needs schemathesis, which is not installed"
            )
            raise ConfigError("INTEGRATION.MISSING_EXTRA", cause, remedy=install_remedy("contracts"))
        from seamkit.contracts.partners import Partner
        from seamkit.services.wiremock.checks import Checks

        partner = Partner.locate(
            self.key, root, config.contract or ".", config.spec, config.strip_prefix, overlay=config.overlay
        )
        default, wanted = self.project.settings.check_security, config.check_security
        return Checks(partner, check_security=default if wanted is None else wanted)


SERVICE = WireMockService
