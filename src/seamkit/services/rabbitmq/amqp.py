"""seamkit's own AMQP connections, and the messages that they read. Only this file uses pika."""

import json
import secrets
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pika import BasicProperties, BlockingConnection, URLParameters
from pika.exceptions import AMQPConnectionError, AMQPError, ChannelClosedByBroker, UnroutableError

from seamkit.services.rabbitmq.inventory import Address

T = TypeVar("T")
_NOT_FOUND = 404
_RETURN_EXCHANGE = "seamkit.return"
_BYTES_SHOWN = 300


@dataclass(frozen=True)
class Message:
    """One message in a queue."""

    queue: str
    exchange: str
    routing_key: str
    body: bytes
    #: The AMQP properties that it has, under pika's names, such as `content_type`.
    properties: Mapping[str, Any] = field(default_factory=dict)

    @property
    def headers(self) -> Mapping[str, Any]:
        """The message's headers, which may be empty."""
        return dict(self.properties.get("headers", {}))

    @property
    def text(self) -> str:
        """The body, as UTF-8."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """The body, read as JSON."""
        return json.loads(self.body)

    def mentions(self, wanted: str) -> bool:
        """Whether the text is in its body, a header or another property."""
        return wanted.encode() in self.body or wanted in str(self.properties)

    @property
    def death(self) -> tuple[str, str] | None:
        """The queue in which it last died and the reason, such as `rejected`, if it is a dead letter."""
        deaths = self.headers.get("x-death")
        latest = deaths[0] if isinstance(deaths, list) and deaths else None
        return (latest.get("queue", ""), latest.get("reason", "")) if isinstance(latest, dict) else None

    def __str__(self) -> str:
        body = repr(self.body[:_BYTES_SHOWN])
        if len(self.body) > _BYTES_SHOWN:
            body += "..."
        death = " ({1} in {0})".format(*self.death) if self.death else ""
        return f"{self.queue}{death}: {body} by {self.exchange!r} and {self.routing_key!r}, {self.properties}"


class Counts(NamedTuple):
    """A queue's numbers of waiting messages and of consumers."""

    ready: int
    consumers: int


class Amqp:
    """One connection to each virtual host that is used. Threads can share it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._connections: dict[str, Any] = {}
        self._channels: dict[str, Any] = {}
        self._lock = threading.RLock()

    def connect(self, vhost: str) -> None:
        """Open the connection now."""
        self._on_channel(vhost, lambda channel: None)

    def counts(self, queue: Address) -> Counts:
        """The queue's counts, or zeros if there is no such queue."""

        def ask(channel: Any) -> Counts:
            answer = channel.queue_declare(queue.name, passive=True).method
            return Counts(answer.message_count, answer.consumer_count)

        return self._on_channel(queue.vhost, ask) or Counts(0, 0)

    def purge(self, queue: Address) -> None:
        """Drop the messages that no consumer holds."""
        self._on_channel(queue.vhost, lambda channel: channel.queue_purge(queue.name))

    def publish(self, vhost: str, message: Message) -> bool:
        """Send a message, and wait until the broker has it. Returns False if it reached no queue."""
        return bool(self._on_channel(vhost, lambda channel: _send(channel, message.exchange, message)))

    def read(self, queue: Address, *, take: bool = False, limit: int | None = None) -> list[Message]:
        """The waiting messages. Unless they are taken, they go back to their places."""

        def get_all(channel: Any) -> list[Message]:
            found: list[Message] = []
            waiting, tag = channel.queue_declare(queue.name, passive=True).method.message_count, 0
            for _ in range(min(waiting, limit or waiting)):
                method, properties, body = channel.basic_get(queue.name, auto_ack=take)
                if method is None:
                    break
                found.append(_message(queue, method, properties, body))
                tag = method.delivery_tag
            if found and not take:
                channel.basic_nack(tag, multiple=True, requeue=True)
                # A nack has no reply. This one comes from the queue, after it has the messages back.
                channel.queue_declare(queue.name, passive=True)
            return found

        return self._on_channel(queue.vhost, get_all) or []

    def read_stream(self, queue: Address) -> list[Message]:
        """Read a whole stream. It does not say where it ends, so this adds a last message, which stays."""
        last = secrets.token_bytes(16)

        def get_all(channel: Any) -> list[Message]:
            found: list[Message] = []
            _send(channel, "", Message(queue.name, "", queue.name, last))
            channel.basic_qos(prefetch_count=1000)
            start = {"x-stream-offset": "first"}
            for method, properties, body in channel.consume(
                queue.name, arguments=start, inactivity_timeout=30
            ):
                if method is None:
                    raise TimeoutError(f"the stream {queue.name!r} could not be read to its end")
                channel.basic_ack(method.delivery_tag)
                if body == last:
                    break
                (properties.headers or {}).pop("x-stream-offset", None)
                found.append(_message(queue, method, properties, body))
            channel.close()
            return found

        return self._on_channel(queue.vhost, get_all) or []

    def put_back(
        self, queue: Address, messages: Sequence[Message], is_private: Callable[[str], bool]
    ) -> None:
        """Publish the messages again, into this queue alone.

        A message goes through its own exchange if `is_private` says that it leads to no other queue.
        Otherwise it goes through a temporary exchange. It loses its `user_id`, and its time to live starts
        anew.
        """

        def send_all(channel: Any) -> None:
            has_detour = False
            for message in messages:
                direct = (message.exchange, message.routing_key) == ("", queue.name)
                if (direct or is_private(message.exchange)) and _send(channel, message.exchange, message):
                    continue
                # The default exchange would replace its routing key.
                if not has_detour:
                    channel.exchange_declare(_RETURN_EXCHANGE, "fanout")
                    channel.queue_bind(queue.name, _RETURN_EXCHANGE)
                    has_detour = True
                _send(channel, _RETURN_EXCHANGE, message)
            if has_detour:
                channel.exchange_delete(_RETURN_EXCHANGE)

        self._on_channel(queue.vhost, send_all)

    def close(self, vhosts: Iterable[str] | None = None) -> None:
        """Close these connections, or all. A later use opens them again."""
        with self._lock:
            for vhost in list(self._connections if vhosts is None else vhosts):
                self._channels.pop(vhost, None)
                with suppress(KeyError, AMQPError):
                    self._connections.pop(vhost).close()

    def _on_channel(self, vhost: str, work: Callable[[Any], T]) -> T | None:
        """Call `work` with the virtual host's channel. Returns None if a queue or exchange is missing."""
        with self._lock:
            try:
                return work(self._channel(vhost))
            except ChannelClosedByBroker as error:
                if error.reply_code != _NOT_FOUND:
                    raise
                return None

    def _channel(self, vhost: str) -> Any:
        if vhost in self._connections:
            try:
                self._connections[vhost].process_data_events(0)
            except AMQPConnectionError:  # The broker was restarted, or a test closed every connection.
                self.close([vhost])
        if vhost not in self._connections or not self._connections[vhost].is_open:
            self._connections[vhost] = self._open(vhost)
        if vhost not in self._channels or not self._channels[vhost].is_open:
            self._channels[vhost] = self._connections[vhost].channel()
            self._channels[vhost].confirm_delivery()
        return self._channels[vhost]

    def _open(self, vhost: str) -> Any:
        parameters = URLParameters(self._url)
        parameters.virtual_host = vhost
        parameters.heartbeat = 0  # nothing would answer them between tests
        parameters.blocked_connection_timeout = parameters.socket_timeout = parameters.stack_timeout = 30
        parameters.client_properties = {"connection_name": "seamkit"}
        with warnings.catch_warnings():
            # pika 1.5 prefers a class that earlier releases lack, and a project's filters may be "error".
            warnings.simplefilter("ignore", DeprecationWarning)
            return BlockingConnection(parameters)


def _message(queue: Address, method: Any, properties: Any, body: bytes) -> Message:
    given = {name: getattr(properties, name) for name in vars(BasicProperties())}
    given = {name: value for name, value in given.items() if value is not None}
    return Message(queue.name, method.exchange, method.routing_key, body, given)


def _send(channel: Any, exchange: str, message: Message) -> bool:
    # The broker refuses a `user_id` that is not the sender's.
    properties = BasicProperties(**{**message.properties, "user_id": None})
    try:
        channel.basic_publish(exchange, message.routing_key, message.body, properties, mandatory=True)
    except UnroutableError:
        return False
    return True
