"""WireMock's admin API."""

import json
from typing import Any
from urllib.parse import urlsplit

from seamkit.core.errors import SeamkitError
from seamkit.network.http import HttpClient

TIMEOUT = 60.0


class Refused(SeamkitError):
    """The admin API answered with an error status."""

    def __init__(self, request: str, status: int, body: str) -> None:
        self.status = status
        super().__init__(
            "INTEGRATION.WIREMOCK.ADMIN_REFUSED",
            f"WireMock answered {status} to {request}",
            evidence=body[:2000],
            remedy="Put the admin API's user and password in the URL." if status in (401, 403) else "",
        )


class Unreachable(SeamkitError):
    """The admin API gave no answer."""

    def __init__(self, url: str, error: Exception) -> None:
        super().__init__("INTEGRATION.WIREMOCK.UNREACHABLE", f"WireMock at {url} did not answer: {error!r}")


class Admin:
    """A client of the admin API. Threads can share it."""

    def __init__(self, url: str, timeout: float = TIMEOUT) -> None:
        self._url = url = url.rstrip("/").removesuffix("/__admin")
        self._http = HttpClient(url, timeout=timeout, headers={"Content-Type": "application/json"})
        #: The path that WireMock is deployed under, usually empty.
        self.base_path = urlsplit(url).path
        #: Makes a new connection to the server.
        self.connect = self._http.connect

    def call(self, method: str, path: str, body: object = b"") -> Any:
        """Send `body` as JSON, or as it is where it is bytes, and return the decoded answer."""
        payload = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = self._http.request(method, f"/__admin{path}", payload)
        except OSError as error:
            raise Unreachable(self._url, error) from None
        if response.status >= 300:
            raise Refused(f"{method} /__admin{path}", response.status, response.text)
        return response.json()

    def close(self) -> None:
        """Close the kept connections."""
        self._http.close()
