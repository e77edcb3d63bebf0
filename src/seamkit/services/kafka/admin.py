"""seamkit's own confluent-kafka clients: `Admin` for topics and groups, and `RecordClient` for records.

Every call waits for the broker's answer, and takes and returns plain values where it can.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    OFFSET_END,
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    AclOperation,
    AdminClient,
    ConfigResource,
    ConfigSource,
    NewTopic,
    OffsetSpec,
    ResourceType,
    ScramMechanism,
    UserScramCredentialDeletion,
)

from seamkit.core.clock import monotonic, pause, poll
from seamkit.services.kafka.wire import client_settings
from seamkit.spi import Server

T = TypeVar("T")
#: A topic's real name, and the number of one of its partitions.
Partition = tuple[str, int]
#: Seconds to wait for the broker.
BROKER_TIMEOUT = 30.0
_INTERNAL_TOPIC = re.compile(
    r"__(consumer_offsets|transaction_state|share_group_state)|_redpanda\..*|_schemas"
)
_HARMLESS_OPERATIONS = {
    AclOperation.READ,
    AclOperation.DESCRIBE,
    AclOperation.DESCRIBE_CONFIGS,
    AclOperation.CREATE,
}
_NOT_SETTLED_YET = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError._NOENT,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
)
#: A correlation id of this length cannot appear in a record by chance.
_LONG_ID_LENGTH = 16


def retry_until_settled(step: Callable[[], T]) -> T:
    """Call `step` again while the broker says that a topic or coordinator is not ready.

    Brokers learn of a new one a moment after the controller has confirmed it.
    """
    deadline, wait = monotonic() + BROKER_TIMEOUT, 0.002
    while True:
        try:
            return step()
        except KafkaException as error:
            if monotonic() > deadline or error.args[0].code() not in _NOT_SETTLED_YET:
                raise
        pause(wait)
        wait = min(2 * wait, 0.1)


def wait_until(is_done: Callable[[], bool], changed: str) -> None:
    """Wait for the brokers to learn of a change. `changed` names it in the `TimeoutError`."""
    if not poll(is_done, timeout=BROKER_TIMEOUT, interval=0.002):
        raise TimeoutError(f"the brokers did not take up a change of {changed} within {BROKER_TIMEOUT:g} s")


class Member(NamedTuple):
    """A consumer in a group."""

    id: str
    client_id: str
    #: The topics of which it holds a partition.
    topics: set[str]


class Admin:
    """Reads and changes topics, offsets, groups and users."""

    def __init__(self, server: Server) -> None:
        self._settings = client_settings(server) | {
            "socket.timeout.ms": int(1000 * BROKER_TIMEOUT),
            "allow.auto.create.topics": False,
        }
        self.reconnect()

    def reconnect(self) -> None:
        """Begin again with a new client."""
        self._client: Any = AdminClient(self._settings)

    def partitions(self, prefix: str = "") -> dict[str, int]:
        """How many partitions each topic has. The broker's own topics are left out."""
        return {
            name: len(topic.partitions)
            for name, topic in self._client.list_topics(timeout=10).topics.items()
            if name.startswith(prefix) and not _INTERNAL_TOPIC.fullmatch(name)
        }

    def topic_ids(self, topics: Iterable[str]) -> dict[str, str]:
        """The broker's id of each of these topics that exists."""
        return {name: str(found.topic_id) for name, found in self._describe(topics).items()}

    def unprotected(self, topics: Collection[str]) -> list[str]:
        """The topics among these that the broker's ACLs let a client write to, change or delete."""
        return sorted(
            name
            for name, found in self._describe(topics, include_authorized_operations=True).items()
            if not found.authorized_operations or set(found.authorized_operations) - _HARMLESS_OPERATIONS
        )

    def scram_users(self) -> set[tuple[str, int]]:
        """Each user's name, with each of its mechanisms."""
        described = self._client.describe_user_scram_credentials().result()
        return {
            (name, info.mechanism.value)
            for name, user in described.items()
            for info in user.scram_credential_infos
        }

    def delete_scram_users(self, users: Iterable[tuple[str, int]]) -> None:
        """Delete these credentials one by one, because a request may name a user only once."""
        for name, mechanism in users:
            deletion = UserScramCredentialDeletion(name, ScramMechanism(mechanism))
            _results(self._client.alter_user_scram_credentials([deletion]))

    def create_topics(self, shapes: Mapping[str, tuple[int, Mapping[str, str]]]) -> None:
        """Create the topics that are missing, each with its number of partitions and its settings."""
        if wanted := [NewTopic(name, count, config=dict(own)) for name, (count, own) in shapes.items()]:
            _results(self._client.create_topics(wanted), KafkaError.TOPIC_ALREADY_EXISTS)

    def delete_topics(self, topics: Collection[str]) -> None:
        """Delete these topics, if they exist."""
        if topics:
            _results(self._client.delete_topics(list(topics)), KafkaError.UNKNOWN_TOPIC_OR_PART)

    def own_settings(self, topics: Collection[str]) -> dict[str, dict[str, str]]:
        """For each topic that exists, the settings that are not the broker's defaults."""
        if not topics:
            return {}
        described = self._client.describe_configs(
            [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
        )
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {
            resource.name: {name: entry.value for name, entry in entries.items() if entry.source == own}
            for resource, entries in _results(described, KafkaError.UNKNOWN_TOPIC_OR_PART).items()
        }

    def first_offsets(self, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """Where each partition's records begin."""
        return self._offsets(partitions, OffsetSpec.earliest(), IsolationLevel.READ_UNCOMMITTED)

    def end_offsets(self, partitions: Iterable[Partition], *, stable: bool = False) -> dict[Partition, int]:
        """Where each partition ends, or with `stable` where its first open transaction begins."""
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        return self._offsets(partitions, OffsetSpec.latest(), level)

    def delete_records(self, partitions: Collection[Partition]) -> None:
        """Delete all of these partitions' records."""
        if partitions:
            ends = [TopicPartition(*partition, OFFSET_END) for partition in partitions]
            _results(self._client.delete_records(ends))

    def groups(self) -> list[str]:
        """The names of all groups."""
        return [group.group_id for group in self._client.list_consumer_groups().result().valid]

    def delete_groups(self, groups: Collection[str]) -> None:
        """Delete these groups, unless they are gone or have a member."""
        if groups:
            refusals = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.NON_EMPTY_GROUP)
            _results(self._client.delete_consumer_groups(list(groups)), *refusals)

    def members(self, groups: Collection[str]) -> dict[str, list[Member]]:
        """The consumers of each of these groups that exists and that this client may describe."""
        if not groups:
            return {}
        refusals = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.GROUP_AUTHORIZATION_FAILED)
        described = retry_until_settled(
            lambda: _results(self._client.describe_consumer_groups(list(groups)), *refusals)
        )
        return {
            group: [
                Member(
                    member.member_id,
                    member.client_id,
                    {assigned.topic for assigned in member.assignment.topic_partitions},
                )
                for member in description.members
            ]
            for group, description in described.items()
        }

    def commit(self, group: str, offsets: Mapping[Partition, int]) -> None:
        """Set a group's offsets, unless a consumer has joined it."""
        positions = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
        asked = [ConsumerGroupTopicPartitions(group, positions)]
        retry_until_settled(
            lambda: _results(self._client.alter_consumer_group_offsets(asked), KafkaError.UNKNOWN_MEMBER_ID)
        )

    def committed(self, group: str, partitions: Collection[Partition]) -> dict[Partition, int]:
        """The group's committed offset in each of these partitions that has one."""
        if not partitions:
            return {}
        asked = [
            ConsumerGroupTopicPartitions(group, [TopicPartition(*partition) for partition in partitions])
        ]
        reply = retry_until_settled(lambda: self._client.list_consumer_group_offsets(asked)[group].result())
        return {
            (partition.topic, partition.partition): partition.offset
            for partition in reply.topic_partitions
            if partition.offset >= 0
        }

    def close(self) -> None:
        """Drop the client. It has no `close`, and ends with its last reference."""
        self._client = None

    def _describe(self, topics: Iterable[str], **options: bool) -> dict[str, Any]:
        if not (names := list(topics)):
            return {}
        described = self._client.describe_topics(TopicCollection(names), **options)
        return _results(described, KafkaError.UNKNOWN_TOPIC_OR_PART)

    def _offsets(self, partitions: Iterable[Partition], spec: Any, level: Any) -> dict[Partition, int]:
        asked = {TopicPartition(*partition): spec for partition in partitions}
        if not asked:
            return {}
        found = retry_until_settled(lambda: _results(self._client.list_offsets(asked, isolation_level=level)))
        return {(partition.topic, partition.partition): result.offset for partition, result in found.items()}


def _results(futures: Mapping[Any, Future[Any]], *tolerated: int) -> dict[Any, Any]:
    """Wait for every future. Those that fail with a `tolerated` error code are left out of the result."""
    results = {}
    for key, future in futures.items():
        try:
            results[key] = future.result()
        except KafkaException as error:
            if error.args[0].code() not in tolerated:
                raise
    return results


@dataclass(frozen=True)
class Record:
    """One record, as the broker holds it."""

    #: The topic's declared name.
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: dict[str, bytes | None]

    @property
    def json(self) -> Any:
        """The value, read as JSON."""
        return json.loads(self.value or b"null")

    def mentions(self, correlation_id: str) -> bool:
        """Whether the id is in the key, the value or a header.

        An id of under 16 characters must stand there as a whole word.
        """
        pattern = re.escape(correlation_id.encode())
        # Avro and the like put a length, which may be a letter, before a string.
        if len(correlation_id) < _LONG_ID_LENGTH:
            pattern = rb"(?<![0-9A-Za-z])" + pattern + rb"(?![0-9A-Za-z])"
        return any(
            re.search(pattern, part) for part in (self.key, self.value, *self.headers.values()) if part
        )

    def __str__(self) -> str:
        key, value = (part and part.decode(errors="backslashreplace") for part in (self.key, self.value))
        headers = {
            name: header and header.decode(errors="backslashreplace") for name, header in self.headers.items()
        }
        return f"{self.topic}[{self.partition}]@{self.offset} key={key} headers={headers} value={value}"


class RecordClient:
    """Writes and reads records. Its producer and consumer are made on first use, and join no group."""

    def __init__(self, server: Server, prefix: str) -> None:
        self._settings = client_settings(server)
        self._prefix = prefix
        self._producer: Any = None
        self._consumer: Any = None

    def write(self, topic: str, value: Any, key: Any, headers: Any, partition: int | None) -> None:
        """Return once the broker has the record."""
        number = -1 if partition is None else partition
        self._deliver([{"topic": topic, "value": value, "key": key, "partition": number, "headers": headers}])

    def write_again(self, messages: Iterable[Any]) -> list[int]:
        """Write copies of one partition's messages, with their timestamps. Returns their new offsets."""
        parts = ("topic", "value", "key", "partition", "headers")
        return self._deliver(
            [
                {part: getattr(message, part)() for part in parts}
                | {"timestamp": max(message.timestamp()[1], 0)}
                for message in messages
            ]
        )

    def read(self, starts: Mapping[Partition, int], ends: Mapping[Partition, int]) -> list[Record]:
        """The committed records from `starts` up to `ends`, by partition and offset."""
        return [self._record(message) for message in self.messages(starts, ends)]

    def messages(self, starts: Mapping[Partition, int], ends: Mapping[Partition, int]) -> list[Any]:
        """Like `read`, but returns confluent-kafka's own messages."""
        unread = {partition for partition, end in ends.items() if starts[partition] < end}
        if not unread:
            return []
        consumer, found, deadline = self._get_consumer(), [], monotonic() + BROKER_TIMEOUT
        consumer.assign([TopicPartition(*partition, starts[partition]) for partition in unread])
        try:
            while unread:
                if monotonic() > deadline:
                    raise TimeoutError(f"could not read {sorted(unread)} within {BROKER_TIMEOUT:g} s")
                if (message := consumer.poll(0.1)) is None:
                    continue
                partition, error = (message.topic(), message.partition()), message.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                if not error and message.offset() < ends[partition]:
                    found.append(message)
                if error or message.offset() + 1 >= ends[partition]:
                    unread.discard(partition)
        finally:
            consumer.unassign()
        return sorted(found, key=lambda record: (record.topic(), record.partition(), record.offset()))

    def close(self) -> None:
        """Close the clients. They are made again when they are needed."""
        if self._consumer is not None:
            self._consumer.close()
        self._producer = self._consumer = None

    def _deliver(self, records: list[dict[str, Any]]) -> list[int]:
        if not records:
            return []
        if self._producer is None:
            settings = {
                "linger.ms": 0,
                "message.timeout.ms": int(1000 * BROKER_TIMEOUT),
                "max.in.flight": 1,  # A retry must not change the order.
                "queue.buffering.max.messages": 0,  # No limit.
            }
            self._producer = Producer(self._settings | settings)
        reports: list[tuple[KafkaError | None, Any]] = []
        for record in records:
            self._producer.produce(**record, on_delivery=lambda *report: reports.append(report))
        self._producer.flush()
        for error, _ in reports:
            if error is not None:
                raise KafkaException(error)
        return sorted(message.offset() for _, message in reports)

    def _get_consumer(self) -> Any:
        if self._consumer is None:
            settings = {
                "group.id": "seamkit",  # Required, though never joined.
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "auto.offset.reset": "earliest",
                "fetch.wait.max.ms": 1,
            }
            self._consumer = Consumer(self._settings | settings)
        return self._consumer

    def _record(self, message: Any) -> Record:
        name, headers = message.topic().removeprefix(self._prefix), dict(message.headers() or ())
        return Record(name, message.partition(), message.offset(), message.key(), message.value(), headers)
