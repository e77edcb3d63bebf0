"""seamkit's own connections to Redis, and the encoding of commands."""

from collections import Counter
from collections.abc import Callable, Sequence
from socket import SocketType
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from seamkit.network import sockets

Command = Sequence[str | bytes | int]
_WITH_SUBCOMMANDS = {"acl", "client", "command", "config", "function", "script"}


class Admin:
    """One connection, for one thread at a time. It returns replies undecoded, which is quickest."""

    def __init__(self, url: str, name: str | None = None) -> None:
        # redis-py 4 knows only this protocol, and has no such keyword.
        protocol = {} if redis.__version__.startswith("4.") else {"protocol": 2}
        pool = connect(url, client_name=name, decode_responses=False, **protocol).connection_pool
        self._connection = pool.make_connection()
        self._connection.connect()
        #: How often each command was sent, to tell seamkit's share of the server's counts.
        self.sent: Counter[str] = Counter()

    def call(self, *words: str | bytes | int) -> Any:
        """The reply to one command."""
        return self.pipeline(words)[0]

    def pipeline(self, *commands: Command) -> list[Any]:
        """The replies to commands that are safe to repeat, in one round trip."""
        self.sent.update(map(command_name, commands))
        data = b"".join(map(encode_command, commands))
        try:
            return self._exchange(data, len(commands))
        except redis.ConnectionError:  # CLIENT KILL, a restart, or the server's idle timeout.
            return self._exchange(data, len(commands))

    def atomically(self, *commands: Command) -> list[Any]:
        """Like `pipeline`, with no other client's command in between."""
        replies: list[Any] = self.pipeline(("MULTI",), *commands, ("EXEC",))[-1]
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def close(self) -> None:
        """Disconnect."""
        self._connection.disconnect()

    def _exchange(self, data: bytes, replies: int) -> list[Any]:
        try:
            self._connection.send_packed_command([data])
            return [self._connection.read_response() for _ in range(replies)]
        except BaseException:
            self.close()  # Replies may be left unread.
            raise


def command_name(command: Command) -> str:
    """The name as the server's statistics and ACLs write it, such as `get` or `config|set`."""
    name = _bytes(command[0]).decode("latin-1").lower()
    if name in _WITH_SUBCOMMANDS and len(command) > 1:
        return f"{name}|{_bytes(command[1]).decode('latin-1').lower()}"
    return name


def encode_command(command: Command) -> bytes:
    """The command in Redis's protocol."""
    words = [b"$%d\r\n%s\r\n" % (len(word), word) for word in map(_bytes, command)]
    return b"*%d\r\n%s" % (len(words), b"".join(words))


def auth_arguments(url: str) -> list[str]:
    """The arguments of `AUTH` for the URL. Empty where it has no login."""
    given = parse_url(url)  # type: ignore[no-untyped-call]
    if "username" in given:
        return [given["username"], given.get("password", "")]
    return [given["password"]] if "password" in given else []


def open_socket(url: str, login: Sequence[str], greeting: Command) -> SocketType:
    """A bare connection, on which the server has accepted the login and the greeting."""
    given = parse_url(url)  # type: ignore[no-untyped-call]
    connection: SocketType
    if url.startswith("rediss:"):  # Only redis-py knows what the URL's TLS options mean.
        connection = connect(url).connection_pool.make_connection()._connect()
    else:
        address = given.get("path") or (given.get("host", "localhost"), given.get("port", 6379))
        connection = sockets.connect(address, 10)
    commands = [("AUTH", *login), greeting] if login else [greeting]
    try:
        connection.sendall(b"".join(map(encode_command, commands)))
        replies = b""
        while replies.count(b"\n") < len(commands) and (data := connection.recv(1024)):
            replies += data
        if replies != b"+OK\r\n" * len(commands):
            raise ConnectionError(f"the server refused the login: {replies!r}")
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    return connection


def _bytes(word: str | bytes | int) -> bytes:
    return word if isinstance(word, bytes) else str(word).encode()


def connect(url: str, **options: Any) -> Any:
    """A client for seamkit's own use: it answers or fails promptly."""
    prompt = {"socket_timeout": 10, "socket_connect_timeout": 5, "retry": Retry(NoBackoff(), 1)}
    return _Client.from_url(url, **prompt, **{"decode_responses": True, **options})


def prepare_reuse(url: str) -> Callable[[], bool]:
    """Note the state of a new server. The function that this returns empties the server and compares."""

    def describe(client: Any) -> list[object]:
        # Before Redis 7 there are no functions, and the answer is an error.
        lists = client.pipeline(transaction=False).acl_list().module_list().function_list()
        return [client.config_get("*"), *map(str, lists.execute(raise_on_error=False))]

    def make_new() -> bool:
        with connect(url) as client:
            for kind in ("normal", "pubsub", "replica"):
                client.execute_command("CLIENT KILL", "TYPE", kind)
            # SAVE empties the file that a restart would load.
            for command in ("FLUSHALL", "SAVE", "SCRIPT FLUSH", "SLOWLOG RESET", "CONFIG RESETSTAT"):
                client.execute_command(command)
            return describe(client) == new

    with connect(url) as client:
        new = describe(client)
    return make_new


class _Client(redis.Redis):
    def close(self) -> None:
        super().close()
        self.connection_pool.disconnect()  # redis-py 4 would leave the connections open, and so the lock.


def database_url(url: str, db: int) -> str:
    """`url` with the database `db` in place of its own."""
    parts = urlsplit(url)
    query = [(name, value) for name, value in parse_qsl(parts.query) if name != "db"]
    if parts.scheme == "unix":
        return f"{url.partition('?')[0]}?{urlencode([*query, ('db', db)])}"
    return parts._replace(path=f"/{db}", query=urlencode(query)).geturl()
