"""Finds a cluster's brokers, and sends the requests that confluent-kafka lacks or retries without an answer.

This file needs no driver. Each request is sent in an old, fixed version that Kafka 2.4 to 4 and Redpanda all
document.
"""

import io
import re
import socket
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from socket import SocketType
from typing import Self, TypeVar

from seamkit.config.validation import invalid
from seamkit.core.errors import ConfigError, describe
from seamkit.network import sockets, tap
from seamkit.services.kafka.config import RELAYED
from seamkit.spi import Server
from seamkit.spi.server import variable_name

Address = tuple[str, int]
#: Whom a quota limits, as pairs such as ("client-id", "app") with None for the default, and its name.
QuotaKey = tuple[tuple[tuple[str, str | None], ...], str]
T = TypeVar("T")
# Codes of the protocol: a broker as a kind of resource, and two sources of a setting.
_BROKER = b"\x04"
_SET_FOR_A_NODE, _SET_FOR_THE_CLUSTER = 2, 3
_ADDRESS = re.compile(r"(?i)(?:kafka://|plaintext://)?(?:\[([0-9a-f:]+)\]|([\w.-]+))(?::(\d{1,5}))?/?")


def addresses(server: Server, url: str | None = None) -> list[Address]:
    """The brokers that `url` names, by default the server's own."""
    matches = [_ADDRESS.fullmatch(part.strip()) for part in (url or server.url).split(",")]
    found = [(match[1] or match[2], int(match[3] or 9092)) for match in matches if match]
    if len(found) < len(matches) or any(port > 65535 for _, port in found):
        raise invalid(
            f"{variable_name(server.key, 'URL')} must look like kafka://host:9092,other:9092",
            "Name a plaintext listener: TLS and SASL are not supported.",
        )
    return found


def bootstrap_servers(listed: list[Address]) -> str:
    """The addresses as clients take them."""
    return ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in listed)


def client_settings(server: Server) -> dict[str, str | int | float | bool]:
    """The settings of seamkit's own confluent-kafka clients, whose failures are raised and need no log."""
    return {
        "bootstrap.servers": bootstrap_servers(addresses(server)),
        "client.id": "seamkit",
        "log_level": 0,
        "socket.nagle.disable": True,
    }


def advertised(server: Server) -> list[Address]:
    """Every broker's address, from the first that answers."""
    *others, last = addresses(server)
    for address in others:
        with suppress(OSError), Broker(address) as broker:
            return broker.brokers()
    with Broker(last) as broker:
        return broker.brokers()


def connect_to_any(listed: list[Address]) -> SocketType:
    """A socket to the first broker that accepts a connection."""
    *others, last = listed
    for address in others:
        with suppress(OSError):
            return sockets.connect(address)
    return sockets.connect(last)


def relayed_port(server: Server) -> int:
    """The port that the second listener sends its clients on to."""
    with Broker(addresses(server, server.variables[f"{RELAYED}_URL"])[0]) as broker:
        [(_, port)] = broker.brokers()
    return port


def probe(server: Server) -> str:
    """Reach every advertised broker. Returns the cluster's size, since Kafka does not tell its version."""
    brokers = advertised(server)
    if not brokers:
        raise ConnectionError("no broker has joined the cluster")
    for address in brokers:
        try:
            with Broker(address, timeout=5) as broker:
                broker.brokers()
        except OSError as error:
            raise ConfigError(
                "INTEGRATION.KAFKA.ADVERTISED_UNREACHABLE",
                f"{server.url} sends its clients on to {bootstrap_servers([address])}, which does not answer",
                describe(error),
                "Set the broker's advertised.listeners to an address that the tests can reach.",
            ) from None
    return "1 broker" if len(brokers) == 1 else f"{len(brokers)} brokers"


def wake_coordinators(address: Address, *, wait: bool = False) -> None:
    """Have the broker make its internal topics now. The first client to need them would wait a second."""
    with Broker(address) as broker:
        errors = broker.find_coordinator(of_transactions=False), broker.find_coordinator(of_transactions=True)
    if wait and any(errors):
        raise ConnectionError("the coordinators are not ready")


class Reply(io.BytesIO):
    """The body of a reply, read field by field."""

    def int16(self) -> int:
        """The next two bytes, as a number."""
        return int.from_bytes(self.read(2), signed=True)

    def int32(self) -> int:
        """The next four bytes, as a number."""
        return int.from_bytes(self.read(4), signed=True)

    def string(self) -> str:
        """The next string; empty for null."""
        return self.string_or_none() or ""

    def string_or_none(self) -> str | None:
        """The next string, which may be null."""
        size = self.int16()
        return None if size < 0 else self.read(size).decode()

    def check(self) -> None:
        """Read an error's code and message, and raise it if there is one."""
        code, message = self.int16(), self.string()
        if code:
            raise OSError(f"the broker answered with error {code}: {message}")

    def array(self, item: Callable[[], T]) -> list[T]:
        """The next array, whose items `item` reads."""
        return [item() for _ in range(self.int32())]


class Broker:
    """A connection to one broker. Methods that return a number return Kafka's error code, or 0."""

    def __init__(self, address: Address, timeout: float = 10) -> None:
        self._socket = socket.create_connection(address, timeout)
        tap.brief_connections.add(self._socket.getsockname()[1])
        self._stream = self._socket.makefile("rb")

    def brokers(self) -> list[Address]:
        """The addresses that the cluster advertises."""
        reply = self._call(3, 4, _array([]) + b"\0")  # Metadata, of no topic
        reply.int32()
        nodes = reply.array(lambda: (reply.int32(), reply.string(), reply.int32(), reply.string()))
        return [(host, port) for _, host, port, _ in nodes]

    def find_coordinator(self, *, of_transactions: bool) -> int:
        """Ask for the coordinator of groups, or of transactions."""
        reply = self._call(10, 1, _string("seamkit") + bytes([of_transactions]))
        reply.int32()
        return reply.int16()

    def groups(self) -> tuple[int, list[str]]:
        """The error code, and the groups that this broker coordinates."""
        reply = self._call(16, 2, b"")
        reply.int32()
        return reply.int16(), [name for name, _ in reply.array(lambda: (reply.string(), reply.string()))]

    def delete_offsets(self, group: str, partitions: Mapping[str, int]) -> int:
        """Delete the group's offsets on some topics. `partitions` has each topic's number of partitions."""
        topics = (
            _string(topic) + _array(number.to_bytes(4) for number in range(count))
            for topic, count in partitions.items()
        )
        reply = self._call(47, 0, _string(group) + _array(topics))
        error, _ = reply.int16(), reply.int32()
        replies = reply.array(lambda: (reply.string(), reply.array(lambda: (reply.int32(), reply.int16()))))
        return error or max((code for _, results in replies for _, code in results), default=0)

    def remove_members(self, group: str, member_ids: Iterable[str]) -> None:
        """Take consumers out of their group."""
        no_instance_id = _string(None)
        self._call(13, 3, _string(group) + _array(_string(member) + no_instance_id for member in member_ids))

    def dynamic_settings(self, nodes: Iterable[str]) -> dict[tuple[str, str], str | None]:
        """The settings changed while the broker ran, by node and name. The node "" is the cluster."""
        every_setting = b"\xff" * 4
        reply = self._call(32, 1, _array(_BROKER + _string(node) + every_setting for node in nodes) + b"\0")
        reply.int32()
        found = {}
        for _ in range(reply.int32()):
            reply.check()
            _, node = reply.read(1), reply.string()
            for _ in range(reply.int32()):
                name, value = reply.string(), reply.string_or_none()
                source = reply.read(7)[1]  # Between two flags, and before an empty list of synonyms.
                if source == (_SET_FOR_A_NODE if node else _SET_FOR_THE_CLUSTER):
                    found[node, name] = value
        return found

    def set_setting(self, node: str, name: str, value: str | None) -> None:
        """Change a dynamic setting, or with None remove it."""
        change = _string(name) + bytes([value is None]) + _string(value)
        reply = self._call(44, 0, _array([_BROKER + _string(node) + _array([change])]) + b"\0")
        reply.read(8)
        reply.check()

    def quotas(self) -> dict[QuotaKey, float]:
        """Every client quota."""
        reply = self._call(48, 0, _array([]) + b"\0")
        reply.int32()
        reply.check()
        found = {}
        for _ in range(reply.int32()):
            entity = tuple(sorted(reply.array(lambda: (reply.string(), reply.string_or_none()))))
            for name, value in reply.array(lambda: (reply.string(), reply.read(8))):
                found[entity, name] = struct.unpack(">d", value)[0]
        return found

    def set_quota(self, quota: QuotaKey, value: float | None) -> None:
        """Change a quota, or with None remove it."""
        entity = _array(_string(kind) + _string(name) for kind, name in quota[0])
        change = _string(quota[1]) + struct.pack(">d?", value or 0, value is None)
        reply = self._call(49, 0, _array([entity + _array([change])]) + b"\0")
        reply.read(8)
        reply.check()

    def close(self) -> None:
        """Disconnect."""
        self._stream.close()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, api: int, version: int, body: bytes) -> Reply:
        """Send the request with this API key and version. The key also serves as the correlation id."""
        request = struct.pack(">hhi", api, version, api) + _string("seamkit") + body
        self._socket.sendall(len(request).to_bytes(4) + request)
        head = self._stream.read(8)
        if head[4:] != api.to_bytes(4):
            raise ConnectionError("no answer in Kafka's plaintext protocol; TLS and SASL are not supported")
        return Reply(self._stream.read(int.from_bytes(head[:4]) - 4))


def _string(text: str | None) -> bytes:
    if text is None:
        return b"\xff\xff"
    return struct.pack(">h", len(text.encode())) + text.encode()


def _array(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return len(listed).to_bytes(4) + b"".join(listed)
