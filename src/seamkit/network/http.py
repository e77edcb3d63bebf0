"""HTTP/1.x: the client for seamkit's own requests to servers, and the dialect that finds requests for
faults.

The client reads no proxy variable, and is not affected when a test patches requests, httpx or `http.client`.
"""

import json as json_module
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from socket import SocketType
from typing import Any, Self
from urllib.parse import urlsplit

import h11

from seamkit.core.redaction import redact
from seamkit.core.urls import hosts_of, login_of
from seamkit.network import sockets
from seamkit.network.dialect import KEPT, Dialect, words


class Headers(Mapping[str, str]):
    """HTTP headers, looked up in any case. The values of a repeated header are joined with commas."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, list[str]] = {}
        for name, value in pairs:
            self._values.setdefault(name.lower(), []).append(value)

    def __getitem__(self, name: str) -> str:
        return ", ".join(self._values[name.lower()])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return redact(repr(dict(self)))


def header_pairs(message: h11.Request | h11.Response | h11.InformationalResponse) -> list[tuple[str, str]]:
    """The headers as they were written."""
    return [(name.decode(), value.decode("latin-1")) for name, value in message.headers.raw_items()]


@dataclass(frozen=True)
class Response:
    """A whole response, of any status."""

    status: int
    headers: Headers
    body: bytes

    @property
    def text(self) -> str:
        """The body, as UTF-8."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """The decoded body, or None where it is empty."""
        return json_module.loads(self.body) if self.body.strip() else None


class HttpClient:
    """Requests to one server, on kept connections. Threads can share it.

    Paths are added to that of `url`, and its user and password become basic authentication.
    """

    def __init__(self, url: str, *, timeout: float = 60.0, headers: Mapping[str, str] | None = None) -> None:
        self._url = urlsplit(url)
        self._timeout = timeout
        self._idle: list[SocketType] = []
        self._headers = {"Host": hosts_of(url)}
        if self._url.username:
            login = ":".join(login_of(url))
            self._headers["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        self._headers.update(headers or {})

    def request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        *,
        json: object = None,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        timeout: float | None = None,
    ) -> Response:
        """Send a request, whose `path` is percent-encoded. Raises `OSError` where no whole response comes."""
        given = list(headers.items() if isinstance(headers, Mapping) else headers)
        usual = self._headers.copy()
        if json is not None:
            body, usual["Content-Type"] = json_module.dumps(json).encode(), "application/json"
        if body or method not in ("GET", "HEAD"):
            usual["Content-Length"] = str(len(body))
        named = {name.lower() for name, _ in given}
        given += [(name, value) for name, value in usual.items() if name.lower() not in named]
        try:
            head = h11.Request(
                method=method,
                target=self._url.path.rstrip("/") + path or "/",
                headers=[(name.encode(), value.strip().encode()) for name, value in given],
            )
            with suppress(_Unanswered):  # A server may close an idle connection at any moment.
                if kept := self._take_idle():
                    return self._exchange(kept, head, body, timeout)
            return self._exchange(self.connect(timeout), head, body, timeout)
        except h11.ProtocolError as error:
            raise ConnectionError(f"{method} {path} failed: {error}") from None

    def connect(self, timeout: float | None = None) -> SocketType:
        """A new connection to the server."""
        secure, host = self._url.scheme == "https", self._url.hostname or ""
        port = self._url.port or (443 if secure else 80)
        connection = sockets.connect((host, port), timeout or self._timeout)
        if not secure:
            return connection
        import ssl

        return ssl.create_default_context().wrap_socket(connection, server_hostname=host)  # type: ignore[arg-type]

    def close(self) -> None:
        """Close the kept connections. A later request makes a new one."""
        while self._idle:
            self._idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_idle(self) -> SocketType | None:
        with suppress(IndexError):
            while not sockets.is_idle(connection := self._idle.pop()):
                connection.close()
            return connection
        return None

    def _exchange(
        self, connection: SocketType, head: h11.Request, body: bytes, timeout: float | None
    ) -> Response:
        protocol = h11.Connection(h11.CLIENT)
        try:
            connection.settimeout(timeout or self._timeout)
            events: list[h11.Event] = [head, h11.Data(body), h11.EndOfMessage()]
            sent = False
            # A server may refuse a large body without reading it. Its answer says so.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.sendall(b"".join(protocol.send(event) or b"" for event in events))
                sent = True
            response = _read_response(connection, protocol)
        except BaseException:
            connection.close()
            raise
        if sent and protocol.their_state is h11.DONE:
            self._idle.append(connection)
        else:
            connection.close()
        return response


class _Unanswered(ConnectionError):
    pass


def _read_response(connection: SocketType, protocol: h11.Connection) -> Response:
    first = b""
    with suppress(ConnectionResetError):
        first = connection.recv(65536)
    if not first:
        raise _Unanswered("the server closed the connection without an answer")
    protocol.receive_data(first)
    parts = []
    while not isinstance(event := protocol.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Response):
            head = event
        elif isinstance(event, h11.Data):
            parts.append(event.data)
        elif event is h11.NEED_DATA:
            protocol.receive_data(connection.recv(1 << 18))
    return Response(head.status_code, Headers(header_pairs(head)), b"".join(parts))


class HttpDialect(Dialect):
    """Finds the requests in an HTTP/1.x connection, and names each by its method and target."""

    #: How many bytes of a body `name` is given.
    kept = KEPT

    def __init__(self) -> None:
        self._parser = h11.Connection(h11.SERVER)
        self._head: h11.Request | None = None
        self._body = bytearray()

    def requests(self, data: bytes) -> list[str]:
        """A request counts once its body is whole, in however many pieces it was sent."""
        names = []
        self._parser.receive_data(data)
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                self._head, self._body = event, bytearray()
            elif isinstance(event, h11.Data):
                self._body += event.data[: self.kept - len(self._body)]
            elif self._head:
                names.append(self.name(self._head, bytes(self._body)))
                rest, self._parser = self._parser.trailing_data[0], h11.Connection(h11.SERVER)
                if rest:
                    self._parser.receive_data(rest)
        return list(filter(None, names))

    def name(self, head: h11.Request, body: bytes) -> str:
        """The words for a request, given the start of its body. Empty for one that is to be left out."""
        return words(head.method + b" " + head.target)

    def answers(self, data: bytes) -> bool:
        """Whether these bytes answer the request, as anything does but a `100 Continue` on its own."""
        return not data.startswith(b"HTTP/1.1 100") or b"HTTP/1." in data[1:]
