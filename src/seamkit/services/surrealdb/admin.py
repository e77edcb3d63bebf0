"""seamkit's own client of a SurrealDB server: `Endpoint` sends requests, and `Root` signs them as root."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from seamkit.config.validation import invalid
from seamkit.core.errors import ConfigError
from seamkit.core.urls import hosts_of, login_of
from seamkit.network.http import HttpClient
from seamkit.services.surrealdb.dialect import decode_cbor, encode_cbor
from seamkit.spi import Server
from seamkit.spi.server import variable_name

_ATTEMPTS = 20

_SCHEMES = {"http": "http", "ws": "http", "https": "https", "wss": "https"}
# What the other statements of a failed transaction say.
_SIDE_EFFECT_OF_FAILURE = re.compile(
    r"not executed due to a (failed|cancelled) transaction$|^Cannot COMMIT: the transaction"
)


class Refused(Exception):
    """An error from the server. `statement` counts from 1, and is None where the whole request failed."""

    def __init__(self, error: Mapping[str, Any], statement: int | None = None) -> None:
        super().__init__(error.get("message") or error["result"])
        self.statement = statement
        self.kind = error.get("kind")
        #: What narrows `kind` down, such as "Table" for "NotFound".
        self.detail = (error.get("details") or {}).get("kind")


@dataclass(frozen=True)
class Endpoint:
    """A server's address. Each request has a connection of its own."""

    #: http or https, with no credentials and no `/rpc`.
    url: str

    @classmethod
    def of(cls, server: Server) -> "Endpoint":
        """The endpoint in a server's URL. Raises for a URL that is not HTTP or WebSocket."""
        url = urlsplit(server.url)
        if url.scheme not in _SCHEMES or not url.hostname:
            raise invalid(
                f"{variable_name(server.key, 'URL')} must begin with http://, https://, ws:// or wss://"
            )
        path = url.path.rstrip("/").removesuffix("/rpc")
        return cls(f"{_SCHEMES[url.scheme]}://{hosts_of(server.url)}{path}")

    def version(self) -> str:
        """The server's version. Raises `ValueError` where something other than SurrealDB answers."""
        status, body = self._request("GET", "/version", b"", {}, timeout=5)
        if status != HTTPStatus.OK or not body.startswith(b"surrealdb-"):
            raise ValueError(f"this is not SurrealDB: /version gave {status} {body[:80]!r}")
        return body.decode().strip().removeprefix("surrealdb-")

    def call(self, method: str, *parameters: object, headers: Mapping[str, str], timeout: float = 120) -> Any:
        """The result of one RPC method. Raises `Refused`."""
        headers = {"Content-Type": "application/cbor", "Accept": "application/cbor", **headers}
        request = encode_cbor({"method": method, "params": parameters})
        status, body = self._request("POST", "/rpc", request, headers, timeout)
        if status != HTTPStatus.OK:
            kind = "Unauthorized" if status == HTTPStatus.UNAUTHORIZED else None
            raise Refused({"message": f"HTTP {status}: {body.decode(errors='replace')}", "kind": kind})
        reply = decode_cbor(body)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]

    def query(self, text: str, variables: Mapping[str, object], headers: Mapping[str, str]) -> list[Any]:
        """Each statement's result. The server carries on after one that fails; this raises for the first."""
        replies = self.call("query", text, variables, headers=headers)
        failures = [
            Refused(reply, number) for number, reply in enumerate(replies, 1) if reply["status"] != "OK"
        ]
        if failures:
            raise min(failures, key=lambda failure: bool(_SIDE_EFFECT_OF_FAILURE.search(str(failure))))
        return [reply["result"] for reply in replies]

    def export(self, headers: Mapping[str, str]) -> str:
        """The database that `headers` name, as SurrealQL."""
        status, body = self._request("GET", "/export", b"", headers, timeout=120)
        if status != HTTPStatus.OK:
            raise Refused({"message": f"HTTP {status}: {body.decode(errors='replace')}"})
        return body.decode()

    def _request(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str], timeout: float
    ) -> tuple[int, bytes]:
        with HttpClient(self.url, timeout=timeout) as http:
            response = http.request(method, path, body, headers=headers)
        return response.status, response.body


class Root:
    """The root user, who makes and removes namespaces. The login is in the server's variables or its URL."""

    def __init__(self, server: Server) -> None:
        url_user, url_password = login_of(server.url)
        self.endpoint = Endpoint.of(server)
        self.user = server.variables.get("USER") or url_user
        self.password = server.variables.get("PASSWORD") or url_password
        self._remedy = (
            f"Set {variable_name(server.key, 'USER')} and {variable_name(server.key, 'PASSWORD')} "
            "to those of a root user with the OWNER role."
        )
        if not (self.user and self.password):
            raise ConfigError(
                "INTEGRATION.SURREALDB.CREDENTIALS_MISSING",
                f"the server for {server.key} has no user or no password; SURREAL_* variables are never read",
                remedy=self._remedy,
            )
        # Checking a password is slow by design, so it is traded for a token once.
        self._token = ""

    def probe(self) -> str:
        """Sign in, and return the server's version."""
        version = self.endpoint.version()
        require_supported(version)
        self._sign_in()
        return version

    def query(self, text: str, **variables: object) -> list[Any]:
        """Run SurrealQL as root. `text` must be safe to repeat, because it is retried after a conflict."""
        attempts = count(1)
        while True:
            self._token = self._token or self._sign_in()
            try:
                return self.endpoint.query(text, variables, {"Authorization": f"Bearer {self._token}"})
            except Refused as error:
                if error.kind == "NotAllowed":
                    raise self._denied(error) from None
                if error.kind == "Unauthorized":  # By default a token lasts an hour.
                    self._token = ""
                if next(attempts) == _ATTEMPTS or (self._token and "can be retried" not in str(error)):
                    raise

    def export(self, namespace: str, database: str) -> str:
        """A database as SurrealQL. Call `query` just before: that renews the token."""
        return self.endpoint.export(self._headers(namespace, database))

    def load(self, namespace: str, database: str, text: str) -> None:
        """Run an export in a database. Call `query` just before."""
        self.endpoint.query(text, {}, self._headers(namespace, database))

    def sign_out(self) -> None:
        """Forget the token, which a restarted server does not know."""
        self._token = ""

    def _headers(self, namespace: str, database: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}", "Surreal-NS": namespace, "Surreal-DB": database}

    def _sign_in(self) -> str:
        credentials = {"user": self.user, "pass": self.password}
        try:
            return str(self.endpoint.call("signin", credentials, headers={}, timeout=30))
        except Refused as error:
            if error.kind == "NotAllowed":
                raise self._denied(error) from None
            raise

    def _denied(self, error: Refused) -> ConfigError:
        cause = f"{self.endpoint.url} refused the user {self.user!r}"
        return ConfigError("INTEGRATION.SURREALDB.ACCESS_DENIED", cause, str(error), self._remedy)


def require_supported(version: str) -> None:
    """Refuse a server older than 3.0."""
    if int(version.partition(".")[0]) < 3:
        raise ConfigError(
            "INTEGRATION.SURREALDB.VERSION_UNSUPPORTED",
            f"the server is SurrealDB {version}",
            remedy="Use SurrealDB 3.",
        )
