"""The address that a lease gives its clients, since S3 keeps no trace of reads and has no portable logins.

- The gateway notes each request.
- On a shared server, it lets a worker reach only the buckets that it has made.
- Where clients have another key than the server's, it checks their signatures and signs their requests again.
"""

import hashlib
import hmac
import re
from collections import deque
from functools import partial
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.sax.saxutils import escape

import h11
from botocore.exceptions import BotoCoreError, ClientError

from seamkit.core.urls import hosts_of
from seamkit.network.http import HttpClient, header_pairs
from seamkit.network.relay import CHUNK, Conversation, Gateway, Stream
from seamkit.services.s3.admin import Endpoint
from seamkit.services.s3.ownership import OwnBuckets
from seamkit.spi import Activity

Event = TypeVar("Event")
_LARGEST_HEAD = 1 << 20
_READS = ("GET", "HEAD", "OPTIONS")
# With any other parameter, a write changes a setting of the bucket or of an object.
_PLAIN_WRITES = (
    "uploads",
    "uploadId",
    "partNumber",
    "delete",
    "x-id",
    "AWSAccessKeyId",
    "Expires",
    "Signature",
)
_REMEDY = 'On a shared server a worker has only the buckets that it made. Try server = "dedicated".'
_FAILURE = re.compile(rb"HTTP/1\.1 ([45]\d\d [^\r]*)")
_REASON = re.compile(rb"<(?:Code|Message)>([^<]*)")
_ALGORITHM = "AWS4-HMAC-SHA256"


class Request:
    """A request's head. The fields of its signature are in `Authorization` or, if presigned, in the query."""

    def __init__(self, head: h11.Request) -> None:
        self.method, self.target = head.method.decode(), head.target.decode()
        self._version = head.http_version.decode()
        self._headers = header_pairs(head)

    def __bytes__(self) -> bytes:
        lines = [f"{self.method} {self.target} HTTP/{self._version}", *map(": ".join, self._headers)]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    def header(self, wanted: str) -> str:
        """The value of a header, given in lower case, in the form that is signed."""
        return ",".join(" ".join(value.split()) for name, value in self._headers if name.lower() == wanted)

    def field(self, name: str) -> str:
        """A field of the signature, such as `Credential`. Empty if there is none."""
        found = re.search(rf"\b{name}=([^,\s]+)", self.header("authorization"))
        return found[1] if found else dict(self.query).get(f"X-Amz-{name}", "")

    def set_field(self, name: str, value: str) -> None:
        self.target = re.sub(rf"(?<=[?&]X-Amz-{name}=)[^&]*", quote(value, ""), self.target)
        self._headers = [
            (key, re.sub(rf"(?<=\b{name}=)[^,\s]+", value, text) if key.lower() == "authorization" else text)
            for key, text in self._headers
        ]

    def is_signed_with(self, key_id: str, secret: str) -> bool:
        """Whether its signature is right, and made with this key."""
        signer, *scope = self.field("Credential").split("/")
        return signer == key_id and len(scope) == 4 and self.signature(secret) == self.field("Signature")

    def sign_for(self, endpoint: Endpoint) -> None:
        """Address it to the server, and replace its signature by one with the server's key."""
        host = hosts_of(endpoint.url)
        self._headers = [(name, host if name.lower() == "host" else value) for name, value in self._headers]
        _, day, _, *service = self.field("Credential").split("/")
        self.set_field("Credential", "/".join((endpoint.access_key_id, day, endpoint.region, *service)))
        self.set_field("Signature", self.signature(endpoint.secret_access_key))

    def signature(self, secret: str) -> str:
        """Compute the signature by AWS's Version 4. The body counts only through the hash in its header."""
        signed, scope = self.field("SignedHeaders"), self.field("Credential").split("/")[1:]
        query = sorted(pair for pair in self.query if pair[0] != "X-Amz-Signature")
        canonical = [
            self.method,
            self.target.partition("?")[0],
            urlencode(query, quote_via=quote),
            *(f"{name}:{self.header(name)}" for name in signed.split(";")),
            "",
            signed,
            self.header("x-amz-content-sha256") or "UNSIGNED-PAYLOAD",
        ]
        digest = hashlib.sha256("\n".join(canonical).encode("latin-1")).hexdigest()
        moment = self.header("x-amz-date") or self.field("Date")
        key = f"AWS4{secret}".encode()
        for part in (*scope, "\n".join((_ALGORITHM, moment, "/".join(scope), digest))):
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex()

    @property
    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.target.partition("?")[2], keep_blank_values=True)


class S3Gateway:
    """Clients sign with `key`. `own` is None where every bucket is the worker's."""

    def __init__(self, endpoint: Endpoint, key: tuple[str, str], own: OwnBuckets | None) -> None:
        self._endpoint = endpoint
        self._key = key
        self._own = own
        server = urlsplit(endpoint.url)
        self._root = server.path
        # A server behind TLS may be one of many at its address, and must be named in the signed Host header.
        is_servers_key = key == (endpoint.access_key_id, endpoint.secret_access_key)
        self._signs_again = not is_servers_key or server.scheme == "https"
        #: What clients have done. The lease empties this set as it reads it.
        self.seen: set[Activity] = set()
        #: The buckets of which a client has changed a setting, or an object's.
        self.reconfigured: set[str] = set()
        #: The requests that were refused, with the reasons. The lease empties this as each test begins.
        self.errors: deque[str] = deque(maxlen=10_000)
        self._gateway = Gateway(HttpClient(endpoint.url, timeout=30).connect, partial(_Connection, self))
        self.url = f"http://{self._gateway.address}{self._root}"

    def admit(self, request: Request) -> bytes | None:
        """Return the gateway's own answer, or None once the request is ready to go to the server."""
        bucket, _, key = unquote(request.target.partition("?")[0]).removeprefix(self._root)[1:].partition("/")
        parameters = {name for name, _ in request.query if not name.lower().startswith("x-amz-")}
        is_signed, is_read = request.is_signed_with(*self._key), request.method in _READS
        self.seen.add("read")
        if self._own and (
            answer := self._guard_foreign_buckets(self._own, request, bucket, key, parameters, is_signed)
        ):
            return answer
        if self._signs_again and not is_signed and request.field("Credential").startswith(f"{self._key[0]}/"):
            return _error(request, 403, "AccessDenied", "The signature is wrong.")
        if not is_read:
            self.seen.add("written")
            if parameters.difference(_PLAIN_WRITES):
                self.reconfigured.add(bucket)
        # AWS answers these whatever region they are signed for. MinIO's clients find the region so.
        is_for_any_region = not key and parameters <= {"location"}
        if is_signed and (self._signs_again or is_for_any_region):
            request.sign_for(self._endpoint)
        return None

    def close(self) -> None:
        """Stop listening, and end every connection."""
        self._gateway.close()

    def _guard_foreign_buckets(
        self, own: OwnBuckets, request: Request, bucket: str, key: str, parameters: set[str], is_signed: bool
    ) -> bytes | None:
        """Answer a request that goes beyond the worker's buckets. Returns None for one that may pass."""
        is_read = request.method in _READS
        if bucket in own.names:
            # A proxy in front of the server might resolve the dots.
            leaves = self._signs_again and not is_read and ".." in key.split("/")
            return _error(request, 400, "InvalidRequest", f"A key has `..`. {_REMEDY}") if leaves else None
        if is_read and not is_signed and not parameters and not request.header("authorization"):
            return None  # Such as a health check.
        if not is_signed:
            return _error(request, 403, "AccessDenied", "The request is not signed with the lease's key.")
        try:
            if not bucket and not key and is_read:
                return _reply(request, 200, self._listing(own))
            if bucket and not key and request.method == "PUT" and parameters <= {"x-id"}:
                taken = f"The bucket {bucket} is somebody else's. {_REMEDY}"
                return None if own.claim(bucket) else _error(request, 403, "AccessDenied", taken)
        except (BotoCoreError, ClientError) as error:
            return _error(request, 503, "ServiceUnavailable", str(error))
        return _error(request, 404, "NoSuchBucket", f"This worker has no bucket {bucket}. {_REMEDY}")

    def _listing(self, own: OwnBuckets) -> str:
        entries = "".join(
            f"<Bucket><Name>{escape(entry['Name'])}</Name>"
            f"<CreationDate>{entry['CreationDate']:%Y-%m-%dT%H:%M:%S.000Z}</CreationDate></Bucket>"
            for entry in self._endpoint.own_client.list_buckets()["Buckets"]
            if entry["Name"] in own.names
        )
        return (
            '<ListAllMyBucketsResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<Owner><ID>{escape(self._key[0])}</ID></Owner><Buckets>{entries}</Buckets></ListAllMyBucketsResult>"
        )


class _Connection(Conversation):
    def __init__(self, gateway: S3Gateway, requests: Stream, replies: Stream) -> None:
        super().__init__(requests, replies)
        self._gateway = gateway
        self._latest_request = ""

    def carry_requests(self) -> None:
        try:
            self._pass_reply(self._pass_on_until_answered())
        except h11.RemoteProtocolError as error:
            # h11's own words may quote a header, and so a signature.
            cause = str(error).partition(":")[0]
            self.replies.write(_error(None, 400, "BadRequest", f"The request is not valid HTTP: {cause}."))
        self.replies.flush()

    def carry_replies(self) -> None:
        while data := self.replies.source.read1(CHUNK):
            self._pass_reply(data)

    def _pass_reply(self, data: bytes) -> None:
        if failure := _FAILURE.match(data):
            reason = b": ".join([failure[1], *_REASON.findall(data)]).decode(errors="replace")
            self._gateway.errors.append(f"{self._latest_request}: {reason}")
        self.replies.write(data)

    def _pass_on_until_answered(self) -> bytes:
        """Pass requests on to the server until the gateway answers one itself, and return that answer."""
        unparsed = b""
        while True:
            parser = h11.Connection(h11.SERVER, max_incomplete_event_size=_LARGEST_HEAD)
            if unparsed:
                parser.receive_data(_escape_first_line(unparsed))
            request = Request(self._read_until(parser, h11.Request))
            self._latest_request = f"{request.method} {request.target.partition('?')[0]}"
            if answer := self._gateway.admit(request):
                if not request.header("expect"):
                    self._read_until(parser, h11.EndOfMessage)
                return answer
            self.requests.write(bytes(request))
            self._read_until(parser, h11.EndOfMessage, pass_on=True)
            unparsed = parser.trailing_data[0]

    def _read_until(self, parser: h11.Connection, wanted: type[Event], *, pass_on: bool = False) -> Event:
        """Parse up to an event of the `wanted` type. With `pass_on`, those bytes go on unchanged."""
        data = parser.trailing_data[0]
        while not isinstance(event := parser.next_event(), wanted):
            if event is h11.NEED_DATA:
                if pass_on:
                    self.requests.write(data)
                if not (data := self.requests.source.read1(CHUNK)):
                    raise EOFError
                if wanted is h11.Request and b"\n" not in parser.trailing_data[0]:
                    data = _escape_first_line(data)
                parser.receive_data(data)
        if pass_on:
            self.requests.write(data.removesuffix(parser.trailing_data[0]))
        return event


def _escape_first_line(data: bytes) -> bytes:
    """Percent-encode what is not ASCII. curl sends a query as it was typed, which h11 would refuse."""
    line, newline, rest = data.partition(b"\n")
    return quote(line, safe=bytes(range(128))).encode() + newline + rest


def _error(request: Request | None, status: int, code: str, message: str) -> bytes:
    document = f"<Error><Code>{code}</Code><Message>seamkit: {escape(message)}</Message></Error>"
    return _reply(request, status, document)


def _reply(request: Request | None, status: int, document: str) -> bytes:
    body = f'<?xml version="1.0" encoding="UTF-8"?>{document}'.encode()
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/xml\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (b"" if request and request.method == "HEAD" else body)
