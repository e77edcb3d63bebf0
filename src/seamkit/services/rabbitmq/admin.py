"""The broker's addresses, its management API, and the marks on the virtual hosts that workers own.

Only the management API can list what a broker holds. This file does not need pika.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from socket import SocketType
from typing import Any, Self
from urllib.parse import quote, urlsplit

from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError, describe
from seamkit.core.urls import hosts_of, login_of
from seamkit.network.http import HttpClient
from seamkit.spi import Owner, Server
from seamkit.spi.owner import Resource, reap_abandoned
from seamkit.spi.server import variable_name

#: Statistics are seconds old. Without them the broker answers from its present state.
LIVE = "?disable_stats=true"
#: The tag of a virtual host whose owner keeps a connection to it, which other machines can see.
_CONNECTED_TAG = "seamkit-connected"


def path(*names: str) -> str:
    """A path of the API. Each name may hold any character."""
    return "".join(f"/{quote(name, safe='')}" for name in names)


def amqp_address(server: Server) -> tuple[str, int, bool]:
    """The host and the port in the server's URL, and whether it asks for TLS."""
    url = urlsplit(server.url)
    if url.scheme not in ("amqp", "amqps") or not url.hostname:
        raise invalid(
            f"{variable_name(server.key, 'URL')} is not an amqp:// or amqps:// URL",
            "Write it as amqp://user:password@host:5672/.",
        )
    secure = url.scheme == "amqps"
    usual_port = 5671 if secure else 5672
    return hosts_of(server.url).removesuffix(f":{url.port}"), url.port or usual_port, secure


def amqp_connector(server: Server) -> Callable[[], SocketType]:
    """Makes bare connections to the broker, over TLS where its URL asks for it."""
    host, port, secure = amqp_address(server)
    return HttpClient(f"{'https' if secure else 'http'}://{host}:{port}", timeout=10).connect


def usual_management_url(server: Server) -> str:
    """The API's address if its port is 10000 above AMQP's, as is usual. Empty if no such port can exist."""
    host, port, secure = amqp_address(server)
    return f"{'https' if secure else 'http'}://{host}:{port + 10000}" if port + 10000 < 2**16 else ""


def management_url(server: Server) -> str:
    """The management API's URL, with the AMQP login unless it has one of its own."""
    url = urlsplit(server.variables.get("MANAGEMENT_URL") or usual_management_url(server))
    if url.scheme not in ("http", "https"):
        raise invalid(
            f"{variable_name(server.key, 'MANAGEMENT_URL')} must be an http:// or https:// URL",
            "Set it to the address of the broker's management API.",
        )
    login = urlsplit(server.url).netloc.rpartition("@")[0] or "guest:guest"
    netloc = url.netloc if url.username else f"{login}@{url.netloc}"
    return url._replace(netloc=netloc, path=url.path.rstrip("/").removesuffix("/api")).geturl()


class Management:
    """A client of the management API, with seamkit's own login."""

    def __init__(self, server: Server) -> None:
        self.url = management_url(server)
        self.http = HttpClient(self.url, timeout=30)
        #: seamkit's own user in AMQP. Every other user's connection is an application's.
        self.user = login_of(server.url)[0] or "guest"
        self._key = server.key

    def call(self, method: str, where: str, body: object = None) -> Any:
        """The decoded answer. None for something that is not there to read or to delete."""
        answer = self.http.request(method, f"/api{where}", json=body)
        if answer.status == 404 and method in ("GET", "DELETE"):
            return None
        if answer.status >= 400:
            raise SeamkitError(
                "INTEGRATION.RABBITMQ.REFUSED",
                f"the broker of {self._key} refused {method} {where} with status {answer.status}",
                answer.text[:500],
                "seamkit needs a login with the `administrator` tag, and room for a virtual host and a user.",
            )
        return answer.json()

    def grant_all(self, user: str, vhost: str) -> None:
        """Give the user every right in the virtual host."""
        self.call("PUT", path("permissions", vhost, user), {"configure": ".*", "write": ".*", "read": ".*"})

    def connections(self) -> list[dict[str, str]]:
        """The `name`, `vhost` and `user` of each open connection."""
        return list(self.call("GET", f"/connections{LIVE}"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()


def probe(server: Server) -> str:
    """Check that both ports belong to one broker that seamkit may administer, and return its version.

    AMQP is tried first, because its port is the last to open.
    """
    greeting = _read_greeting(server)
    with Management(server) as api:
        try:
            overview, login = api.call("GET", f"/overview{LIVE}"), api.call("GET", "/whoami")
            name, version = overview["cluster_name"], overview["rabbitmq_version"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            if server.provider != "bridge":
                raise
            raise _no_management(server, f"{api.url} is no management API", describe(error)) from None
    if name.encode() not in greeting:
        raise _no_management(server, f"{api.url} manages {name}, which is another broker than {server.url}")
    if "administrator" not in login["tags"]:
        raise SeamkitError(
            "INTEGRATION.RABBITMQ.REFUSED",
            f"the user {login['name']} may not make virtual hosts on the broker of {server.key}",
            remedy=f"Run `rabbitmqctl set_user_tags {login['name']} administrator`, or use another login.",
        )
    return str(version)


def _read_greeting(server: Server) -> bytes:
    """The broker's first frame, which names its cluster."""
    _, port, _ = amqp_address(server)
    with closing(amqp_connector(server)()) as connection:
        connection.sendall(b"AMQP\x00\x00\x09\x01")
        frame = b""
        while len(frame) < 8 + int.from_bytes(frame[3:7]):
            piece = connection.recv(4096)
            frame += piece
            if not piece or frame[0] != 1:
                raise ConnectionError(f"port {port} does not answer in AMQP 0-9-1")
    return frame


def _no_management(server: Server, cause: str, evidence: str = "") -> SeamkitError:
    return SeamkitError(
        "INTEGRATION.RABBITMQ.NO_MANAGEMENT",
        cause,
        evidence,
        "Run `rabbitmq-plugins enable rabbitmq_management`, and give its address in "
        f"{variable_name(server.key, 'MANAGEMENT_URL')}.",
    )


def mark_vhost(api: Management, name: str, owner: Owner, *, connected: bool) -> None:
    """Create a worker's virtual host, or update it. Its description names its owner."""
    tags = _CONNECTED_TAG if connected else ""
    api.call("PUT", path("vhosts", name), {"description": owner.mark(), "tags": tags})


def remove_vhost(api: Management, name: str) -> None:
    """Delete a worker's user and virtual host, which share a name. The host has the mark, so it goes last."""
    api.call("DELETE", path("users", name))
    api.call("DELETE", path("vhosts", name))


def prepare_reuse(server: Server) -> Callable[[], bool]:
    """Note a new broker's definitions. Deleting a virtual host removes all that it holds, and its clients."""

    def describe_broker(api: Management) -> tuple[Any, Any]:
        return api.call("GET", "/definitions"), api.call("GET", "/feature-flags")

    def make_new() -> bool:
        with Management(server) as api:
            for user in api.call("GET", "/users"):
                if user["name"] != api.user:
                    api.call("DELETE", path("users", user["name"]))
            for vhost in api.call("GET", f"/vhosts{LIVE}"):
                api.call("DELETE", path("vhosts", vhost["name"]))
            api.call("PUT", path("vhosts", "/"), {"description": "Default virtual host"})
            return describe_broker(api) == new

    with Management(server) as api:
        new = describe_broker(api)
    return make_new


def reap(server: Server, *, dry_run: bool) -> list[str]:
    """Remove the virtual hosts and users of dead runs."""
    with Management(server) as api:
        return reap_abandoned(_marked_vhosts(api), dry_run=dry_run)


def _marked_vhosts(api: Management) -> Iterator[Resource]:
    vhosts = api.call("GET", f"/vhosts{LIVE}")
    # A test's user is named after its virtual host, so any other user's connection is the owner's.
    held = {link["vhost"] for link in api.connections() if link["user"] != link["vhost"]}
    for vhost in vhosts:
        name, owner = vhost["name"], Owner.from_mark(vhost.get("description"))
        # A copy under another name, as an import of definitions makes, is the user's.
        if owner and name.startswith(f"{owner.name('')}_"):
            holds_claim = name in held if _CONNECTED_TAG in vhost["tags"] else None
            yield Resource(f"virtual host {name}", owner, partial(remove_vhost, api, name), holds_claim)
