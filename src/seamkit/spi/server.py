"""Where a running server is, whoever started it."""

import re
from dataclasses import dataclass, field

from seamkit.core.redaction import register_secret
from seamkit.core.urls import login_of


def variable_name(key: str, suffix: str) -> str:
    """The name of one of a service's bridge variables, such as `SEAMKIT_LEDGER_URL`."""
    return f"SEAMKIT_{key.upper()}_{suffix}"


@dataclass(frozen=True)
class Server:
    """A running server's address and login. It is plain data, so that it can be sent to xdist workers."""

    key: str
    provider: str
    #: The bridge variables without their `SEAMKIT_<KEY>_` prefix. `URL` is always there.
    variables: dict[str, str] = field(repr=False)
    version: str = ""
    pin: str = ""
    #: Under compose: the same variables as seen from inside the internal network, and its name.
    internal_variables: dict[str, str] = field(default_factory=dict, repr=False)
    network: str | None = None
    container: str | None = None
    pid: int | None = None
    log_file: str | None = None
    #: True where the server outlives this run: a bridge, a warm stack or an attached compose stack.
    shared: bool = False
    #: For a native server: the machine's port that leads to it once it is kept. In a seal, `url` has another.
    kept_port: int | None = None
    #: For a warm dedicated server: the socket file of the process that lends it to one worker at a time.
    keeper: str | None = None

    def __post_init__(self) -> None:
        register_secret(login_of(self.url)[1])
        for name, value in self.variables.items():
            if any(word in name for word in ("SECRET", "PASSWORD", "TOKEN")):
                register_secret(value)

    @property
    def url(self) -> str:
        """The server's own address, with seamkit's login."""
        return self.variables["URL"]

    @property
    def loopback_ports(self) -> set[int]:
        """The ports of 127.0.0.1 that its variables name."""
        return set(map(int, re.findall(r"[/@]127\.0\.0\.1:(\d+)", " ".join(self.variables.values()))))

    def env(self) -> dict[str, str]:
        """The variables that bridge another run to this server."""
        return {variable_name(self.key, name): value for name, value in self.variables.items()}
