"""Keeps a worker's clients in its own database of a server that others use too.

The server restricts the worker's user, which also binds scripts. But every connection begins in database 0,
and no ACL can forbid that. So clients come through a gateway, which logs in and selects the database for
them. It also sees each command, which the server counts only for all of its clients together.

Channels belong to no database, so the gateway gives their names a prefix, and takes it out of the replies.
"""

import hashlib
import hmac
import re
import secrets
import shlex
from collections import deque
from collections.abc import Sequence
from functools import partial
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import ResponseError

from seamkit.network.relay import CHUNK, Conversation, Gateway, Stream
from seamkit.services.redis.admin import (
    Admin,
    Command,
    auth_arguments,
    command_name,
    encode_command,
    open_socket,
)

#: The commands that would reach beyond one database.
_REFUSED = frozenset(
    {
        *("swapdb", "move", "migrate", "reset", "shutdown", "debug", "replicaof", "slaveof", "failover"),
        *("module", "config|set", "config|rewrite", "config|resetstat", "client|kill", "client|pause"),
        *("acl|setuser", "acl|deluser", "acl|load", "script|kill", "script|debug"),
        *("function|load", "function|delete", "function|flush", "function|restore", "function|kill"),
    }
)
_RULES = ("~*", "+@all", "-@admin", "-flushall", "-swapdb", "-move", "-migrate", "-select")
# Not every version of Redis knows these ACL rules.
_OPTIONAL_RULES = (
    *("&*", "-copy", "-@search", "-script|flush"),
    *(f"-{name}" for name in sorted(_REFUSED) if name.startswith(("function|", "script|"))),
    *("+client|list", "+client|id", "+client|getname", "+client|setname", "+config|get"),
    *("+slowlog|get", "+slowlog|len", "+lastsave", "+role"),
)
# An ACL cannot tell COPY from COPY ... DB, so the user has neither, and this script stands in.
_COPY = """
if KEYS[1] == KEYS[2] then return redis.error_reply('ERR source and destination objects are the same') end
local dump = redis.call('DUMP', KEYS[1])
if not dump or (ARGV[1] == nil and redis.call('EXISTS', KEYS[2]) == 1) then return 0 end
redis.call('RESTORE', KEYS[2], math.max(redis.call('PTTL', KEYS[1]), 0), dump, 'REPLACE')
return 1
"""
_NO_SUCH_SCRIPT = b"0" * 40
_SUBSCRIBING = re.compile("[ps]?(un)?subscribe")
_PUBLISHING_CALL = re.compile(rb"""(?i)call\s*\(\s*['"]s?publish['"]\s*,""")
_BULK_STRING = re.compile(rb"\$(\d+)\r\n")
#: An error reply, unless a length before it shows that it is a value. Clients probe for the two subcommands.
_ERROR = re.compile(rb"(?m)^(\$\d+\r\n)?-([A-Z]{3,} (?!.*'(?i:setinfo|maint_notifications)')[^\r]*)")
#: How the names of the server's own channels begin.
_SERVERS_CHANNELS = (b"__key", b"__redis__")


def create_restricted_user(admin: Admin, user: str, password: str, db: int) -> None:
    """Make a user who can select no other database than `db`. Raises `ResponseError` without the right."""
    digest = hashlib.sha256(password.encode()).hexdigest()
    admin.call("ACL", "SETUSER", user, "reset", f"#{digest}", *_RULES, f"+select|{db}")
    for rule in _OPTIONAL_RULES:
        try:
            admin.call("ACL", "SETUSER", user, rule)
        except ResponseError as error:
            if "Error in ACL SETUSER modifier" not in str(error):
                raise
    admin.call("ACL", "SETUSER", user, "on")


class RedisGateway:
    """Clients log in at `url`. The server sees them as `user`, or with None as the user of `server_url`."""

    def __init__(self, server_url: str, db: int, user: str | None, password: str) -> None:
        own_login = auth_arguments(server_url)
        self.db = db
        self.passwords = [text.encode() for text in (password, *own_login[-1:])]
        self.needs_login = bool(own_login)
        #: The names of the commands that clients have sent. The reset empties this set as it reads it.
        self.called: set[str] = set()
        #: The server's error replies. The lease empties this as each test begins.
        self.errors: deque[str] = deque(maxlen=10_000)
        #: The digests of the scripts that this worker has loaded. The server's cache is everyone's.
        self.scripts: set[bytes] = set()
        #: By digest, the text that is run in place of each script that publishes.
        self.publishing_scripts: dict[bytes, bytes] = {}
        self.channel_prefix = f"seamkit-{secrets.token_hex(8)}:".encode()
        connect = partial(open_socket, server_url, [user, password] if user else own_login, ("SELECT", db))
        self._gateway = Gateway(connect, partial(_Connection, self))
        options = [
            (name, value)
            for name, value in parse_qsl(urlsplit(server_url).query)
            if name not in ("db", "username", "password") and not name.startswith("ssl_")
        ]
        query = f"?{urlencode(options)}" if options else ""
        self.url = f"redis://{user or ''}:{password}@{self._gateway.address}/{db}{query}"

    def close(self) -> None:
        """Stop listening, and end every connection."""
        self._gateway.close()


class _Connection(Conversation):
    """One client's connection. Each command is replaced by exactly one, so the replies stay in step."""

    def __init__(self, gateway: RedisGateway, requests: Stream, replies: Stream) -> None:
        super().__init__(requests, replies)
        self._gateway = gateway
        self._is_logged_in = not gateway.needs_login
        self._has_named_channels = False
        #: A command that changes nothing, and that the server answers with OK.
        self._no_op: Command = ("SELECT", gateway.db)

    def carry_requests(self) -> None:
        while line := self.requests.source.readline():
            if line.startswith(b"*"):
                words = [self._read_word() for _ in range(int(line[1:]))]
            else:  # As typed into telnet.
                words = [word.encode("latin-1") for word in shlex.split(line.decode("latin-1"))]
            if words:
                name = command_name(words)
                self._gateway.called.add(name)
                self.requests.write(encode_command(self._rewrite(name, words)))

    def carry_replies(self) -> None:
        replies, prefix = self.replies, self._gateway.channel_prefix
        while replies.source.peek(1):
            if not self._has_named_channels:
                self._pass_reply(replies.source.read1(CHUNK))
            elif header := _BULK_STRING.fullmatch(line := replies.source.readline()):
                rest = replies.read(int(header[1]) + 2).removeprefix(prefix)
                replies.write(b"$%d\r\n%s" % (len(rest) - 2, rest))
            else:
                self._pass_reply(line)

    def _pass_reply(self, data: bytes) -> None:
        if data.startswith(b"-") or b"\n-" in data:
            found = _ERROR.findall(data)
            self._gateway.errors.extend(text.decode(errors="replace") for size, text in found if not size)
        self.replies.write(data)

    def _read_word(self) -> bytes:
        return self.requests.read(int(self.requests.source.readline()[1:]) + 2)[:-2]

    def _rewrite(self, name: str, words: list[bytes]) -> Command:
        """The command to send to the server in place of the client's."""
        if name == "auth":
            return self._log_in(words[-1], self._no_op)
        if name == "hello" and b"AUTH" in (options := [word.upper() for word in words]):
            at = options.index(b"AUTH")
            return self._log_in(words[at + 2], words[:at] + words[at + 3 :])
        if not self._is_logged_in:
            return _error("NOAUTH Authentication required.")
        if name == "flushall":
            return ("FLUSHDB", *words[1:])
        if name == "select":  # To a client that names no database, the worker's is database 0.
            return self._no_op if words[1:] in ([b"0"], [b"%d" % self._gateway.db]) else _refusal(name)
        if name == "copy" and len(words) >= 3:
            stays_here = [word.upper() for word in words[3:]] in ([], [b"REPLACE"])
            return ("EVAL", _COPY, 2, *words[1:]) if stays_here else _refusal("copy ... db")
        if name.startswith(("eval", "script|")) and name not in _REFUSED and len(words) > 1:
            return self._with_own_scripts(name, words)
        if name in ("publish", "spublish"):
            return [words[0], *self._prefixed(words[1:2]), *words[2:]]
        if name == "pubsub" or _SUBSCRIBING.fullmatch(name):
            self._has_named_channels = True
            first = 2 if name == "pubsub" else 1
            lists_all = name == "pubsub" and len(words) == 2 and words[1].lower().endswith(b"channels")
            return [*words[:first], *self._prefixed([b"*"] if lists_all else words[first:])]
        return _refusal(name) if name in _REFUSED else words

    def _prefixed(self, channels: list[bytes]) -> list[bytes]:
        prefix = self._gateway.channel_prefix
        return [name if name.startswith(_SERVERS_CHANNELS) else prefix + name for name in channels]

    def _log_in(self, password: bytes, command: Command) -> Command:
        if not any(hmac.compare_digest(password, known) for known in self._gateway.passwords):
            return _error("WRONGPASS invalid username-password pair or user is disabled.")
        self._is_logged_in = True
        return command

    def _with_own_scripts(self, name: str, words: list[bytes]) -> Command:
        """Make it seem that the server's script cache holds only what this worker has loaded."""
        scripts, publishing = self._gateway.scripts, self._gateway.publishing_scripts

        def known(digests: Sequence[bytes]) -> list[bytes]:
            return [digest if digest.lower() in scripts else _NO_SUCH_SCRIPT for digest in digests]

        if name in ("eval", "eval_ro", "script|load"):
            text = words[-1] if name == "script|load" else words[1]
            scripts.add(digest := hashlib.sha1(text, usedforsecurity=False).hexdigest().encode())
            if _PUBLISHING_CALL.search(text):
                publishing[digest] = _PUBLISHING_CALL.sub(
                    rb"\g<0>'%s'.." % self._gateway.channel_prefix, text
                )
                return words if name == "script|load" else [name, publishing[digest], *words[2:]]
        elif name in ("evalsha", "evalsha_ro"):
            if (digest := words[1].lower()) in scripts and digest in publishing:
                return [name.replace("sha", ""), publishing[digest], *words[2:]]
            return [words[0], *known(words[1:2]), *words[2:]]
        elif name == "script|exists":
            return [*words[:2], *known(words[2:])]
        elif name == "script|flush":
            scripts.clear()
            return self._no_op
        return words


def _refusal(name: str) -> Command:
    return _error(
        f"NOPERM seamkit refused {name.upper().replace('|', ' ')}, which would reach beyond this worker's "
        'database on a Redis that others use too. Give the service server = "dedicated".'
    )


def _error(message: str) -> Command:
    """A command that the server answers with this error."""
    return ("EVAL", "return redis.error_reply(ARGV[1])", 0, message)
