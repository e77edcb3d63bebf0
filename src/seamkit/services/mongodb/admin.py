"""MongoDB URLs, seamkit's own client, and the steps that make a new server ready for tests."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import quote, unquote, urlsplit

from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import OperationFailure
from pymongo.monitoring import CommandListener

from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError
from seamkit.core.urls import hosts_of, login_of, with_login, with_path
from seamkit.services.mongodb import MongoConfig
from seamkit.spi import Server
from seamkit.spi.server import variable_name

Client: TypeAlias = MongoClient[dict[str, Any]]

UNAUTHORIZED = 13
_LOGIN_FAILED = 18
_ALREADY_A_SET = 23
_USER_EXISTS = 51003
# Options that the application's URL may have. seamkit must read current data, and wait for its own writes.
_NOT_FOR_SEAMKIT = ("w", "readPreference", "readPreferenceTags", "maxStalenessSeconds", "readConcernLevel")


@dataclass(frozen=True)
class Address:
    """A MongoDB URL, which may name several hosts. Each method that changes it returns a new address."""

    url: str

    @property
    def hosts(self) -> list[str]:
        """Each `host` or `host:port`."""
        return hosts_of(self.url).split(",")

    @property
    def host(self) -> str:
        """The first host."""
        return urlsplit(f"//{self.hosts[0]}").hostname or "127.0.0.1"

    @property
    def port(self) -> int:
        """The first host's port."""
        return urlsplit(f"//{self.hosts[0]}").port or 27017

    @property
    def database(self) -> str:
        """The database in the URL, or ""."""
        return unquote(urlsplit(self.url).path[1:])

    @property
    def user(self) -> str:
        """The user in the URL, or ""."""
        return login_of(self.url)[0]

    @property
    def password(self) -> str:
        """The password in the URL, or ""."""
        return login_of(self.url)[1]

    def on(self, database: str) -> "Address":
        """The URL with another database. `authSource` keeps the user's database as it was."""
        moved = Address(with_path(self.url, f"/{database}"))
        options = self._options()
        by_password = self.user and options.get("authmechanism", "SCRAM").startswith("SCRAM")
        if by_password and "authsource" not in options:
            return moved.with_options(authSource=self.database or "admin")
        return moved

    def logged_in(self, user: str, password: str, source: str) -> "Address":
        """The URL with the login of a user who is defined in the database `source`."""
        url = self.without("authMechanism", "authMechanismProperties").url
        return Address(with_login(url, user, password)).with_options(authSource=source)

    def direct(self) -> "Address":
        """Add `directConnection` if possible, since the set's own name for the node may lead elsewhere."""
        chosen = self._options().keys() & {"replicaset", "directconnection", "loadbalanced"}
        if chosen or len(self.hosts) > 1 or self.url.startswith("mongodb+srv:"):
            return self
        return self.with_options(directConnection="true")

    def with_options(self, **options: str) -> "Address":
        """The URL with these options, in place of any with the same names."""
        added = [f"{name}={quote(value)}" for name, value in options.items()]
        return self._with_query(self._pairs(*options) + added)

    def without(self, *options: str) -> "Address":
        """The URL without these options."""
        return self._with_query(self._pairs(*options))

    def _pairs(self, *left_out: str) -> list[str]:
        names = {name.lower() for name in left_out}
        pairs = urlsplit(self.url).query.split("&")
        return [pair for pair in pairs if pair and pair.partition("=")[0].lower() not in names]

    def _options(self) -> dict[str, str]:
        return {pair.partition("=")[0].lower(): pair.partition("=")[2] for pair in self._pairs()}

    def _with_query(self, pairs: list[str]) -> "Address":
        parts = urlsplit(self.url)
        return Address(parts._replace(path=parts.path or "/", query="&".join(pairs)).geturl())


def connect(url: str, *listeners: CommandListener) -> Client:
    """A client for seamkit's own requests."""
    return MongoClient(
        Address(url).direct().without(*_NOT_FOR_SEAMKIT, "timeoutMS").url,
        appname="seamkit",
        serverSelectionTimeoutMS=10_000,
        socketTimeoutMS=300_000,
        datetime_conversion="DATETIME_AUTO",
        uuidRepresentation="unspecified",
        event_listeners=listeners,
    )


@contextmanager
def unless_refused(*codes: int) -> Iterator[None]:
    """Ignore the server's errors of these codes."""
    try:
        yield
    except OperationFailure as error:
        if error.code not in codes:
            raise


def initiate_replica_set(server: Server, config: MongoConfig, secret: str) -> None:
    """Make a new node a replica set, and create its root user.

    This raises until the node is primary, so the caller repeats it. Every step is safe to repeat.
    """
    address = Address(server.url)
    _require_answer(address)
    # The key file is the password of this built-in user, so no shell has to run beside the server.
    login = address.logged_in("__system", secret, "local") if address.user else address
    with connect(login.url) as client:
        replica_set = {
            "_id": config.replica_set,
            "members": [{"_id": 0, "host": _member_name(server, config)}],
            # Otherwise each write waits for the disk. `restart` flushes the journal instead.
            "writeConcernMajorityJournalDefault": False,
        }
        if not client.admin.command("hello")["isWritablePrimary"]:
            with unless_refused(_ALREADY_A_SET):
                client.admin.command("replSetInitiate", replica_set)
            _require_primary(client)
        # A URL with no `authSource` looks for its user in its own database.
        for source in {"admin", address.database or "admin"} if address.user else ():
            with unless_refused(_USER_EXISTS):
                roles = [{"role": "root", "db": "admin"}]
                client[source].command("createUser", address.user, pwd=address.password, roles=roles)


def probe(server: Server) -> str:
    """Return the server's version, or raise if it does not take writes yet."""
    variable = variable_name(server.key, "URL")
    if not server.url.startswith(("mongodb://", "mongodb+srv://")):
        raise invalid(f"{variable} is not a MongoDB URL", "Write it as mongodb://user:password@host:port/.")
    address = Address(server.url)
    if server.provider != "bridge":
        _require_answer(address)
    elif len(address.hosts) == 1 and address.url.startswith("mongodb:") and "%2f" not in address.host.lower():
        # Fail at once if nothing listens. The driver would go on trying until its timeout.
        socket.create_connection((address.host, address.port), 10).close()
    with connect(server.url) as client:
        try:
            _require_primary(client)
        except OperationFailure as error:
            if error.code != _LOGIN_FAILED or server.provider != "bridge":
                raise
            raise SeamkitError(
                "INTEGRATION.MONGODB.LOGIN_FAILED",
                f"the server refuses the login in {variable}",
                remedy="Correct the user and the password, and name the user's database in `authSource`.",
            ) from None
        return str(client.admin.command("buildInfo")["version"])


def _require_primary(client: Client) -> None:
    if not client.admin.command("hello")["isWritablePrimary"]:
        raise ConnectionError("the server is not the primary of its replica set")


def _require_answer(address: Address) -> None:
    """Fail unless MongoDB itself answers, since a container's relay accepts before its server does.

    The driver is not used for this, because it waits half a second after one failure.
    """
    with socket.create_connection((address.host, address.port), 10) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")  # MongoDB answers this with a line of advice.
        if not connection.recv(1):
            raise ConnectionError("the server is not listening yet")


def _member_name(server: Server, config: MongoConfig) -> str:
    """The address by which the node reaches itself. A client without `directConnection` goes there too."""
    if not server.internal_variables:
        return Address(server.url).hosts[0]
    if config.local_port:
        return f"127.0.0.1:{config.local_port}"
    return Address(server.internal_variables["URL"]).hosts[0]


def collection_options(database: Database[Any], name: str | None = None) -> dict[str, Any]:
    """The options of each collection by its name, or only those of the collection `name`."""
    found = database.list_collections(filter={"name": name} if name else {})
    return {collection["name"]: collection.get("options", {}) for collection in found}


def is_ordinary(name: str) -> bool:
    """Whether a reset copies this collection. Views and time series are copied under their own names."""
    return name == "system.js" or not name.startswith("system.")
