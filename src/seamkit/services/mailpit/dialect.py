"""Finds the messages in an SMTP connection, for faults and races."""

from seamkit.network.dialect import Dialect, words

_END = b"\r\n.\r\n"


class SmtpDialect(Dialect):
    """A request is a whole message. The commands before it change nothing."""

    def __init__(self) -> None:
        self._buffer = b""
        self._recipients: list[bytes] = []
        self._in_message = False

    def requests(self, data: bytes) -> list[str]:
        """Raises once the client has asked for TLS."""
        self._buffer += data
        names = []
        while (end := _END if self._in_message else b"\r\n") in self._buffer:
            line, _, self._buffer = self._buffer.partition(end)
            command = line[:8].upper()
            if self._in_message:
                names.append(words(b"a message to " + b", ".join(self._recipients)))
                self._in_message = False
            elif command == b"STARTTLS":
                raise ValueError("the rest is encrypted")
            elif command.startswith(b"MAIL"):
                self._recipients = []
            elif command.startswith(b"RCPT"):
                self._recipients.append(line.partition(b"<")[2].partition(b">")[0])
            elif command == b"DATA":
                self._in_message, self._buffer = True, b"\r\n" + self._buffer
        if self._in_message:
            self._buffer = self._buffer[-len(_END) :]
        return names
