"""A worker's mail server and the messages that it has caught, as a test sees them."""

import tempfile
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from email import message_from_bytes, policy
from email.message import EmailMessage, MIMEPart
from email.utils import getaddresses
from pathlib import Path
from textwrap import indent
from urllib.parse import urlsplit

from seamkit.core.oracles import TIMEOUT, eventually
from seamkit.network.entrance import Entrance
from seamkit.services.mailpit.admin import Mailbox, Marks
from seamkit.services.mailpit.dialect import SmtpDialect
from seamkit.spi import Activity, CheckpointLease, LeaseRequest

_MESSAGES_SHOWN = 20
_CHARACTERS_SHOWN = 400


@dataclass(frozen=True)
class Attachment:
    """A file in a message, whether attached or inline."""

    filename: str
    content_type: str
    content: bytes = field(repr=False)


class Message:
    """A caught message. Addresses are given without their display names, and lines end with `\\n`."""

    def __init__(self, raw: bytes) -> None:
        #: As the server stored it.
        self.raw = raw
        #: The standard library's reading of it, for any other header or part.
        self.email: EmailMessage = message_from_bytes(raw, policy=policy.default)

    @property
    def subject(self) -> str:
        """The decoded subject. Empty where there is none."""
        return str(self.email.get("Subject", ""))

    @property
    def sender(self) -> str:
        """The address in `From`, or else that of the envelope."""
        return next(iter(self._addresses("From") or self._addresses("Return-Path")), "")

    @property
    def to(self) -> list[str]:
        """The addresses in `To`."""
        return self._addresses("To")

    @property
    def cc(self) -> list[str]:
        """The addresses in `Cc`."""
        return self._addresses("Cc")

    @property
    def bcc(self) -> list[str]:
        """The recipients that are in neither `To` nor `Cc`."""
        return self._addresses("Bcc")

    @property
    def recipients(self) -> list[str]:
        """The addresses in `to`, `cc` and `bcc`."""
        return [*self.to, *self.cc, *self.bcc]

    @property
    def text(self) -> str:
        """The plain body. Empty where there is none."""
        return self._body("plain")

    @property
    def html(self) -> str:
        """The HTML body. Empty where there is none."""
        return self._body("html")

    @property
    def attachments(self) -> list[Attachment]:
        """Every part but the two bodies."""
        bodies = [self.email.get_body((kind,)) for kind in ("plain", "html")]
        return [
            Attachment(part.get_filename(""), part.get_content_type(), _content(part))
            for part in _leaves(self.email)
            if part not in bodies
        ]

    def is_for(self, address: str) -> bool:
        """Whether the address is a recipient, in any case and with the domain in either spelling."""
        return _comparable(address) in map(_comparable, self.recipients)

    def __repr__(self) -> str:
        return f"<Message {self.subject!r} from {self.sender} to {', '.join(self.recipients)}>"

    def _addresses(self, header: str) -> list[str]:
        # One by one, because a single malformed address would hide all the others.
        values = (
            entry
            for value in self.email.get_all(header, [])
            for entry in getattr(value, "addresses", [value])
        )
        # The parser reads an address as ASCII, and leaves the bytes of SMTPUTF8 undecoded.
        texts = (str(value).encode(errors="surrogateescape").decode(errors="replace") for value in values)
        return [address for text in texts for _, address in getaddresses([text]) if address]

    def _body(self, kind: str) -> str:
        if (part := self.email.get_body((kind,))) is None:
            return ""
        try:
            text = _content(part).decode(part.get_content_charset("utf-8"), "replace")
        except LookupError:  # The sender named a character set that does not exist.
            text = _content(part).decode(errors="replace")
        return text.replace("\r\n", "\n")


#: The messages by their ids, the oldest first.
State = dict[str, tuple[Message, Marks]]


class MailpitLease(CheckpointLease[State]):
    """A worker's mail server. `url`, `host` and `port` are those of SMTP."""

    default_port = 25
    dialect = SmtpDialect
    watches_packets = True

    def __init__(self, request: LeaseRequest, *, starttls: bool, api_port: int | None = None) -> None:
        super().__init__(request, request.server.url)
        with ExitStack() as stack:
            self._mailbox = stack.enter_context(closing(Mailbox(self.server)))
            api = Entrance(self.server.key, api_port)
            stack.callback(api.close)
            #: Mailpit's HTTP API and web pages. Faults do not reach it.
            self.api_url = api.open(self.server.variables["API_URL"])
            #: For other processes: the certificate of STARTTLS. Empty where that is not offered.
            self.certificate_file = self._trust_certificate(request, stack) if starttls else ""
            self._closing = stack.pop_all()
        self._parsed: dict[str, Message] = {}
        self._set_baseline({})
        self.start_from({})

    def messages(self, *, to: str | None = None, subject: str | None = None) -> list[Message]:
        """The caught messages, oldest first.

        `to` matches one whole address in To, Cc or Bcc, in any case and any script. `subject` matches a part
        of the subject.
        """
        self._was_asked = True
        return [
            message
            for message, _ in self._stored_messages().values()
            if (to is None or message.is_for(to)) and (subject or "") in message.subject
        ]

    def wait_for_message(
        self, to: str | None = None, *, subject: str | None = None, timeout: float = TIMEOUT
    ) -> Message:
        """Wait for a message that `messages` would give, and return the newest."""
        __tracebackhide__ = True

        def look() -> Message:
            if not (found := self.messages(to=to, subject=subject)):
                raise AssertionError(self.messages()[-_MESSAGES_SHOWN:] or "no message at all")
            return found[-1]

        wanted = "a message" + (f" to {to}" if to else "") + (f" about {subject!r}" if subject else "")
        return eventually(look, timeout=timeout, message=wanted)

    def evidence(self) -> Mapping[str, str]:
        """The newest messages, each with the start of its text."""
        lines = []
        for message, _ in list(self._stored_messages().values())[-_MESSAGES_SHOWN:]:
            lines += [repr(message), indent((message.text or message.html)[:_CHARACTERS_SHOWN].strip(), "  ")]
            lines += (
                f"  attached: {file.filename} ({len(file.content)} bytes)" for file in message.attachments
            )
        return {"messages": "\n".join(filter(None, lines)) or "no message has arrived"}

    def activity(self) -> Activity:
        """Compare the server's messages and counts. They miss a client that only connects or reads."""
        return self.entrance.tap.activity(self._compare)

    def capture(self) -> State:
        """Copy the messages into this process."""
        state = self._stored_messages()
        self._set_baseline({identifier: marks for identifier, (_, marks) in state.items()})
        return state

    def restore(self, state: State) -> None:
        """Delete the test's messages, and give the others their tags and read marks back."""
        present = self._mailbox.listing()
        if state.keys() <= present.keys():
            self._mailbox.delete([identifier for identifier in present if identifier not in state])
        else:
            present = self._send_again(state, list(present))
        for identifier, (_, marks) in state.items():
            if present[identifier] != marks:
                self._mailbox.mark(identifier, marks)
        self._parsed = {identifier: message for identifier, (message, _) in state.items()}
        self._set_baseline({identifier: marks for identifier, (_, marks) in state.items()})

    def restart(self) -> None:
        """Kill the server and bring it back, with its messages."""
        super().restart()
        self._was_asked = True

    def close(self) -> None:
        """Close every connection."""
        self._closing.close()

    def _compare(self) -> Activity:
        listing, traffic, was_asked = self._listing, self._traffic, self._was_asked
        self._set_baseline(self._mailbox.listing())
        if listing != self._listing:
            return "written"
        return "read" if was_asked or traffic != self._traffic else "none"

    def _set_baseline(self, listing: dict[str, Marks]) -> None:
        """Note what the next `activity` compares with."""
        self._listing, self._traffic, self._was_asked = listing, self._mailbox.traffic(), False

    def _send_again(self, state: State, present: list[str]) -> dict[str, Marks]:
        """Send all of the state's messages, to keep their order, and give the state their new ids."""
        self._mailbox.delete(present)
        kept = list(state.values())
        for message, _ in kept:
            sender = str(message.email.get("Return-Path", "")).strip("<>")
            self._mailbox.send(sender, message.recipients, message.raw)
        sent = self._stored_messages()
        wanted = zip(sent.items(), kept, strict=True)
        renamed = {identifier: (message, marks) for (identifier, (message, _)), (_, marks) in wanted}
        state.clear()
        state.update(renamed)
        return {identifier: marks for identifier, (_, marks) in sent.items()}

    def _stored_messages(self) -> State:
        found = {}
        for identifier, marks in self._mailbox.listing().items():
            if identifier not in self._parsed and (raw := self._mailbox.raw(identifier)) is not None:
                self._parsed[identifier] = Message(raw)
            if identifier in self._parsed:
                found[identifier] = self._parsed[identifier], marks
        return found

    def _trust_certificate(self, request: LeaseRequest, stack: ExitStack) -> str:
        """Have this process accept the server's certificate. Returns a file of it for other processes."""
        from seamkit.network.hosts import Authority

        certificate = self._mailbox.certificate()
        hosts = ["localhost", "127.0.0.1", "::1", urlsplit(self.direct_url).hostname or ""]
        Authority.of_this_process().trust(hosts, certificate)
        inside = request.workspace.folder if request.workspace else None
        file = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=inside)), "certificate.pem")
        file.write_text(certificate)
        return str(file)


def _comparable(address: str) -> str:
    name, _, domain = unicodedata.normalize("NFC", address).lower().rpartition("@")
    with suppress(UnicodeError):
        domain = domain.encode("idna").decode()
    return f"{name}@{domain}"


def _leaves(part: MIMEPart) -> Iterator[MIMEPart]:
    """The parts that hold content. A forwarded message counts as one."""
    if part.get_content_maintype() != "multipart":
        yield part
        return
    for child in part.iter_parts():
        yield from _leaves(child)


def _content(part: MIMEPart) -> bytes:
    content = part.get_payload(decode=True)
    return content if isinstance(content, bytes) else b"".join(map(bytes, part.iter_parts()))
