"""seamkit's own requests to one Mailpit."""

import re
import ssl
from smtplib import SMTP
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from seamkit.network.http import HttpClient, Response
from seamkit.spi import Server

_MESSAGES = "/api/v1/messages"
# SQLite takes only so many values in one statement.
_IDS_AT_ONCE = 5000
# The header that Mailpit adds to each message.
_RECEIVED = re.compile(rb"(?m)^Received: from .*\n\s+by .*\(Mailpit\).*\n(?:[ \t].*\n)*")


class Marks(NamedTuple):
    """What the API can change of a stored message."""

    is_read: bool
    tags: list[str]


class Mailbox:
    """Lists, reads, deletes and sends messages. Nothing that it reads is marked as read."""

    def __init__(self, server: Server) -> None:
        self._smtp = urlsplit(server.url)
        self._api = HttpClient(server.variables["API_URL"])

    def probe(self) -> str:
        """The version, once both ports answer."""
        version: str = self._request("GET", "/api/v1/info").json()["Version"]
        self._connect().close()
        return version.removeprefix("v")

    def listing(self) -> dict[str, Marks]:
        """All messages by their ids, the oldest first."""
        listed = self._request("GET", f"{_MESSAGES}?limit=0").json()["messages"]
        return {entry["ID"]: Marks(entry["Read"], sorted(entry["Tags"])) for entry in reversed(listed)}

    def traffic(self) -> list[int]:
        """The server's counts of messages that came, were refused and were deleted."""
        counts = self._request("GET", "/api/v1/info").json()["RuntimeStats"]
        return [counts[name] for name in ("SMTPAccepted", "SMTPRejected", "MessagesDeleted")]

    def mark(self, identifier: str, marks: Marks) -> None:
        """Set whether a message is read, and its tags."""
        self._request("PUT", _MESSAGES, {"IDs": [identifier], "Read": marks.is_read})
        self._request("PUT", "/api/v1/tags", {"IDs": [identifier], "Tags": marks.tags})

    def raw(self, identifier: str) -> bytes | None:
        """A message as it is stored. None where it has been deleted."""
        response = self._request("GET", f"/api/v1/message/{identifier}/raw", tolerated=404)
        return response.body if response.status == 200 else None

    def delete(self, ids: list[str]) -> None:
        """Delete these messages by id, because a request to delete all also rewrites the database's file."""
        for start in range(0, len(ids), _IDS_AT_ONCE):
            self._request("DELETE", _MESSAGES, {"IDs": ids[start : start + _IDS_AT_ONCE]})

    def send(self, sender: str, recipients: list[str], raw: bytes) -> None:
        """Store a message again, under a new id."""
        with self._connect() as smtp:
            smtp.sendmail(sender, recipients, _RECEIVED.sub(b"", raw, count=1))

    def certificate(self) -> str:
        """The certificate that the server shows after STARTTLS, as PEM."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with self._connect() as smtp:
            smtp.starttls(context=context)
            assert isinstance(smtp.sock, ssl.SSLSocket)
            return ssl.DER_cert_to_PEM_cert(smtp.sock.getpeercert(binary_form=True) or b"")

    def close(self) -> None:
        """Close the kept connections."""
        self._api.close()

    def _connect(self) -> SMTP:
        # With no name of its own it would look one up.
        smtp = SMTP(self._smtp.hostname or "", self._smtp.port or 0, "localhost", timeout=60)
        smtp.command_encoding = "utf-8"
        return smtp

    def _request(self, method: str, path: str, json: Any = None, *, tolerated: int = 200) -> Response:
        response = self._api.request(method, path, json=json)
        if response.status not in (200, tolerated):
            raise ConnectionError(f"Mailpit answers {method} {path} with {response.status}: {response.text}")
        return response
