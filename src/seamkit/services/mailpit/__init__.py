"""Mailpit: a mail server for each worker, which keeps every message and delivers none.

Read `lease.py` first: it has what a test calls, and the reset. `admin.py` talks to the server.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from seamkit.config.validation import invalid
from seamkit.core.errors import install_remedy
from seamkit.services.mailpit.traits import TRAITS
from seamkit.spi import (
    Command,
    ComposeProfile,
    Launch,
    Lease,
    LeaseRequest,
    Port,
    Server,
    Service,
    ServiceConfig,
    Toolchain,
)

#: compose/mailpit.yaml has the same.
SETTINGS = {
    "MP_SMTP_AUTH_ACCEPT_ANY": "true",
    "MP_SMTP_AUTH_ALLOW_INSECURE": "true",
    "MP_SMTP_DISABLE_RDNS": "true",
    "MP_DISABLE_VERSION_CHECK": "true",
    "MP_BLOCK_REMOTE_CSS_AND_FONTS": "true",
    "MP_MAX_MESSAGES": "0",
    "MP_SMTP_MAX_RECIPIENTS": "10000",
    "MP_COMPRESSION": "0",
}
# A container gets its key from `bootstrap`, since a compose profile may hold nothing random.
_KEY_FILE = "/tmp/tls.pem"
_AWAIT_KEY = f"until [ -f {_KEY_FILE} ]; do sleep 0.05; done; exec /mailpit"
_WRITE_KEY = f'echo "$0" >{_KEY_FILE}.part && mv {_KEY_FILE}.part {_KEY_FILE}'


class MailpitConfig(ServiceConfig):
    """The keys of a `mailpit` service."""

    #: Always `dedicated`, because Mailpit has no part that could belong to one worker.
    server: Literal["dedicated"] = "dedicated"
    #: Whether the server offers STARTTLS. By default it does if the `tls` extra is installed, and `true`
    #: makes a missing extra an error.
    starttls: bool | None = None
    #: A fixed port on localhost for the HTTP API, as `local_port` is for SMTP.
    local_api_port: int | None = Field(default=None, ge=1, le=65535)

    @model_validator(mode="after")
    def _has_both_ports(self) -> Self:
        if self.local_api_port and self.local_port in (None, self.local_api_port):
            raise ValueError("local_api_port needs a local_port too, with another number")
        return self


class Mailpit(Service[MailpitConfig]):
    """Mailpit 1."""

    config_class = MailpitConfig
    code = "MAILPIT"
    traits = TRAITS
    program = "mailpit"
    export_fields = ("api_url", "certificate_file")

    def check(self) -> None:
        """Raise if STARTTLS is asked for and no certificate can be made."""
        self._offers_starttls()

    def further_ports(self) -> Mapping[str, Port]:
        """The HTTP API, which also serves the web pages."""
        return {"API": Port("http", 8025)}

    def local_ports(self) -> Mapping[str, int]:
        """`local_port` for SMTP, and `local_api_port` for the HTTP API."""
        api_port = self.config.local_api_port
        return {**super().local_ports(), **({"API": api_port} if api_port else {})}

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile, made to wait for its key."""
        if not self._offers_starttls():
            return ComposeProfile("mailpit", 1025)
        overrides = {
            "entrypoint": ["sh", "-c", _AWAIT_KEY],
            "environment": _with_key(_KEY_FILE),
            # `docker compose up --wait` must not wait for the key, which only a run brings.
            "healthcheck": {
                "test": f"[ ! -f {_KEY_FILE} ] || /mailpit readyz",
                "interval": "1s",
                "retries": 120,
            },
        }
        return ComposeProfile("mailpit", 1025, overrides=overrides)

    def toolchains(self) -> Sequence[Toolchain]:
        """conda-forge's server."""
        return [Toolchain("mailpit-1", conda=("mailpit=1",))]

    def native_command(self, launch: Launch) -> Command:
        """Start the server with a database file, so that messages outlast a restart."""
        env = SETTINGS | {
            "MP_SMTP_BIND_ADDR": f"127.0.0.1:{launch.port}",
            "MP_UI_BIND_ADDR": f"127.0.0.1:{launch.ports['API']}",
            "MP_DATABASE": str(launch.folder / "mailpit.db"),
        }
        if self._offers_starttls():
            env |= _with_key(str(launch.write("tls.pem", _new_key())))
        return Command([launch.program("mailpit")], env)

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL has no login, since any is accepted."""
        return {"URL": f"smtp://{host}:{port}"}

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Give a container its key."""
        if server.container and self._offers_starttls():
            hosts = (urlsplit(url).hostname or "" for url in (server.url, server.internal_variables["URL"]))
            run(["sh", "-c", _WRITE_KEY, _new_key(*hosts)])

    def probe(self, server: Server) -> str:
        """Be greeted on the SMTP port, and ask the API for the version."""
        from seamkit.services.mailpit.admin import Mailbox

        with closing(Mailbox(server)) as mailbox:
            return mailbox.probe()

    def lease(self, request: LeaseRequest) -> Lease:
        """Take the whole server."""
        from seamkit.services.mailpit.lease import MailpitLease

        return MailpitLease(request, starttls=self._offers_starttls(), api_port=self.config.local_api_port)

    def _offers_starttls(self) -> bool:
        has_cryptography = find_spec("cryptography") is not None
        if self.config.starttls and not has_cryptography:
            raise invalid(f"{self.key} has starttls = true, which needs cryptography", install_remedy("tls"))
        return has_cryptography and self.config.starttls is not False


def _new_key(*hosts: str) -> str:
    from seamkit.network.hosts import self_signed

    return self_signed(list(dict.fromkeys(["localhost", "127.0.0.1", "::1", *hosts])))


def _with_key(file: str) -> dict[str, str]:
    return {"MP_SMTP_TLS_CERT": file, "MP_SMTP_TLS_KEY": file}


SERVICE = Mailpit
