"""The lease's own port, which relays each request to WireMock. Whatever arrives there belongs to the lease.

A path prefix would not do: clients drop it when they join URLs, and templates would see it.
"""

from __future__ import annotations

import json
import re
import select
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from socket import SocketType

import h11

from seamkit.core.errors import describe
from seamkit.network import sockets
from seamkit.network.http import Headers, header_pairs
from seamkit.network.relay import CHUNK, Link, Relay

MAX_HEAD = 256 * 1024
MAX_BODY = 256 * 1024 * 1024
# Expect is answered here, and an upgrade to HTTP/2 would hide the later requests.
_NOT_RELAYED = ("expect", "upgrade", "http2-settings")


class Exchange:
    """One request to WireMock. The response is parsed only to find its end, so faults pass unchanged."""

    def __init__(self, link: Link, method: str) -> None:
        #: None until WireMock answers, and where its bytes are no HTTP response.
        self.status: int | None = None
        self.headers = Headers(())
        #: The response's body so far. Set it to None where it is not needed.
        self.body: bytearray | None = bytearray()
        self._link = link
        self._method = method
        self._parser: h11.Connection | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the whole response has come."""
        return self._parser is not None and self._parser.their_state in (h11.DONE, h11.MUST_CLOSE, h11.CLOSED)

    def send(self, request: bytes) -> bytes:
        """Send the request. Return at least the response's head, or what came before the connection ended."""
        # WireMock closes a connection that has been idle for half a minute.
        if self._link.server is None or not sockets.is_idle(self._link.server):
            self._link.connect()
        self._parser = h11.Connection(h11.CLIENT, MAX_HEAD)
        self._parser.send(h11.Request(method=self._method, target="/", headers=[("Host", "")]))
        with suppress(ConnectionError):
            self._server.sendall(request)
        start = b""
        while self._parser.their_state is h11.SEND_RESPONSE and self.status is None:
            start += self._receive(self._parser)
        return start

    def pass_the_rest(self) -> bool:
        """Relay the rest of the response. Return whether the connection can be used again."""
        if (parser := self._parser) is None:
            return True
        while parser.their_state is h11.SEND_BODY:
            self._link.client.sendall(self._receive(parser))
        if parser.their_state in (h11.ERROR, h11.SEND_RESPONSE):
            self._pass_until_either_closes()
        return parser.their_state is h11.DONE

    @property
    def _server(self) -> SocketType:
        assert self._link.server
        return self._link.server

    def _receive(self, parser: h11.Connection) -> bytes:
        data = b""
        with suppress(ConnectionResetError):
            data = self._server.recv(CHUNK)
        parser.receive_data(data)
        with suppress(h11.RemoteProtocolError):
            while parser.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                if (event := parser.next_event()) is h11.NEED_DATA:
                    break
                if isinstance(event, h11.Response | h11.InformationalResponse):
                    self.status, self.headers = event.status_code, Headers(header_pairs(event))
                elif isinstance(event, h11.Data) and self.body is not None:
                    self.body += event.data
        return data

    def _pass_until_either_closes(self) -> None:
        waiting = select.poll()
        waiting.register(self._link.client, select.POLLIN)
        waiting.register(self._server, select.POLLIN)
        while self._server.fileno() in dict(waiting.poll()) and (data := self._server.recv(CHUNK)):
            self._link.client.sendall(data)


#: Gives the bytes that the client's response starts with. None resets the client's connection.
Handler = Callable[["Request", Exchange], bytes | None]


class LeaseProxy:
    """Listens on 127.0.0.1, and takes each connection's requests one after the other."""

    def __init__(self, connect: Callable[[], SocketType], handle: Handler) -> None:
        self._handle = handle
        listener = sockets.listening(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._relay = Relay(listener, connect, self._carry)

    def close(self) -> None:
        """Close the port and its connections."""
        self._relay.close()

    def _carry(self, link: Link) -> None:
        reader = RequestReader(link.client)
        try:
            while (request := reader.read()) and self._answer(link, request) and not request.is_last:
                pass
        except BadRequest as error:
            link.client.sendall(encode_response(400, f"seamkit: {error}"))

    def _answer(self, link: Link, request: Request) -> bool:
        exchange = Exchange(link, request.method)
        try:
            start = self._handle(request, exchange)
        except Exception as error:
            message = f"seamkit could not relay to WireMock: {describe(error)}"
            link.client.sendall(encode_response(502, message))
            return False
        if start is None:
            link.cut()
            return False
        link.client.sendall(start)
        return exchange.pass_the_rest()


class BadRequest(Exception):
    """A client's request cannot be relayed."""


@dataclass(frozen=True)
class Request:
    """A whole request."""

    method: str
    target: str
    version: str
    headers: list[tuple[str, str]]
    body: bytes
    chunked: bool

    @property
    def is_last(self) -> bool:
        """Whether the client expects the connection to end with the response."""
        wish = Headers(self.headers).get("connection", "").lower()
        return "close" in wish or (self.version == "HTTP/1.0" and "keep-alive" not in wish)

    def encode(self, base_path: str, extra: tuple[str, str]) -> bytes:
        """The bytes for WireMock, with one more header."""
        headers = [header for header in self.headers if header[0].lower() not in _NOT_RELAYED]
        lines = [f"{self.method} {base_path}{self.target} {self.version}"]
        lines += [f"{name}: {value}" for name, value in (*headers, extra)]
        body = self.body
        if self.chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


class RequestReader:
    """One connection's requests, in order, however early the client sends them."""

    def __init__(self, client: SocketType) -> None:
        self._client = client
        self._unread = b""

    def read(self) -> Request | None:
        """The next request, or None once the client has closed the connection."""
        if not (start := self._unread or self._receive()):
            return None
        if not start[:1].isalpha():
            raise BadRequest("this address speaks plain HTTP/1.x, not TLS")
        try:
            parser, head = self._read_head(start)
            if (version := f"HTTP/{head.http_version.decode()}") not in ("HTTP/1.0", "HTTP/1.1"):
                raise BadRequest(f"this address speaks HTTP/1.x, not {version}")
            known = dict(head.headers)
            _require_room(int(known.get(b"content-length", 0)))
            if parser.they_are_waiting_for_100_continue:
                self._client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = self._read_body(parser)
        except h11.RemoteProtocolError as error:
            raise BadRequest(f"the request is not well-formed HTTP: {error}") from None
        self._unread = parser.trailing_data[0]
        method, target = head.method.decode(), head.target.decode()
        return Request(method, target, version, header_pairs(head), body, b"transfer-encoding" in known)

    def _read_head(self, data: bytes) -> tuple[h11.Connection, h11.Request]:
        while not (end := re.search(rb"\n\r?\n", data)):
            if len(data) >= MAX_HEAD:
                raise BadRequest(f"the request's headers exceed {MAX_HEAD} bytes")
            data += self._receive(required=True)
        # h11 is stricter than WireMock: curl sends UTF-8 as it is, and hand-written checks leave Host out.
        line, _, rest = data.partition(b"\n")
        line = re.sub(rb"[\x80-\xff]", lambda found: b"%%%X" % found[0][0], line)
        host = b"" if b"\nhost:" in data[: end.end()].lower() else b"Host: localhost\r\n"
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(line + b"\n" + host + rest)
        head = parser.next_event()
        assert isinstance(head, h11.Request)
        return parser, head

    def _read_body(self, parser: h11.Connection) -> bytes:
        body = bytearray()
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                body += event.data
                _require_room(len(body))
            else:
                parser.receive_data(self._receive(required=True))
        return bytes(body)

    def _receive(self, *, required: bool = False) -> bytes:
        if not (data := self._client.recv(1 << 18)) and required:
            raise ConnectionAbortedError
        return data


def _require_room(size: int) -> None:
    if size > MAX_BODY:
        raise BadRequest(f"a request's body must have 0 to {MAX_BODY} bytes")


def encode_response(status: int, content: object, method: str = "GET") -> bytes:
    """A whole response of seamkit's own: text as it is, anything else as JSON."""
    if isinstance(content, str):
        kind, body = "text/plain; charset=utf-8", content.encode(errors="replace")
    else:
        kind, body = "application/json", json.dumps(content).encode()
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {kind}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + (b"" if method == "HEAD" else body)
