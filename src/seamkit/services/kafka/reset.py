"""Brings a worker's topics and groups back to a checkpoint. Begin at `Restorer.restore`.

- A reset deletes records, and makes a topic anew only where that is not enough. Offsets go on counting.
- Kafka deletes a partition's records only from its start. So where a test has added to records that must
  stay, all are deleted and the checkpoint's are written again, at new offsets.
- On a broker that the worker has to itself, the settings, quotas and users are put back too.
"""

import sys
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from seamkit.core.clock import poll
from seamkit.services.kafka.admin import Admin, Partition, RecordClient, wait_until
from seamkit.services.kafka.groups import Groups, RemovedConsumers
from seamkit.services.kafka.wire import Broker, QuotaKey, addresses
from seamkit.spi import Activity, Server
from seamkit.spi.instances import live_instances

_EMPTY = range(0)
#: Seconds for the markers of a transaction that has just ended to reach its partitions.
_TRANSACTION_GRACE = 0.5
#: The defaults of the cluster, and the one node of a broker that seamkit starts.
_NODES = ("", "1")
_MARKER = "seamkit-marker-"
#: Seconds for an application's client to get its broker's answer.
_CLIENT_TIMEOUT = 5


class Shape(NamedTuple):
    """What a topic is made with."""

    partitions: int
    settings: Mapping[str, str]


@dataclass
class Checkpoint:
    """What a reset goes back to."""

    shapes: dict[str, Shape]
    #: The range of offsets in each partition that has records.
    spans: dict[Partition, range] = field(default_factory=dict)
    #: The ids of those topics: one that is made anew counts its offsets from 0 again.
    ids: dict[str, str] = field(default_factory=dict)
    #: confluent-kafka's messages, and the offset that each has now.
    messages: dict[Partition, list[Any]] = field(default_factory=dict)
    offsets: dict[Partition, list[int]] = field(default_factory=dict)
    #: The groups that had a consumer. They are left alone.
    running: set[str] = field(default_factory=set)
    #: What the other groups had committed.
    committed: dict[str, dict[Partition, int]] = field(default_factory=dict)
    #: None where the broker is not the worker's alone.
    broker: "BrokerSettings | None" = None

    def renumber(self, partition: Partition, offsets: list[int], end: int) -> None:
        """Note that the partition's records are now at `offsets`. Each group has read as many as before."""
        for committed in self.committed.values():
            if partition in committed:
                read = sum(offset < committed[partition] for offset in self.offsets.get(partition, ()))
                committed[partition] = [*offsets, end][read]
        self.offsets[partition] = offsets
        self.spans.pop(partition, None)
        if offsets:
            self.spans[partition] = range(offsets[0], end)


class LeftOpen(NamedTuple):
    """What a test left open, and a reset ended."""

    consumers: RemovedConsumers
    #: The topics that had an open transaction.
    transactions: set[str]


@dataclass
class Restorer:
    """Captures and restores the topics and groups whose names begin with `scope`."""

    server: Server
    admin: Admin
    records: RecordClient
    groups: Groups
    scope: str
    #: Whether it covers the broker's settings too.
    has_settings: bool
    local: "LocalClients"
    #: The state as `activity` last found it, until the next reset or checkpoint.
    _seen: tuple[object, ...] | None = None
    _seen_groups: set[str] = field(default_factory=set)

    def seed(self, declared: Mapping[str, Shape]) -> Checkpoint:
        """Make the declared topics."""
        self._create(declared)
        return Checkpoint(dict(declared), broker=self._broker_settings())

    def activity(self, kept: Checkpoint) -> Activity:
        """What clients have done since the last call, or else since the checkpoint `kept`."""
        shapes = self._shapes()
        spans = self._filled_spans(shapes)
        groups = self.groups.survey(partitions_of(shapes), kept.running)
        before = self._seen or (kept.shapes, kept.spans, kept.ids, (set(), kept.committed), kept.broker)
        self._seen = (shapes, spans, self.admin.topic_ids(kept.ids), groups, self._broker_settings())
        groups_before, self._seen_groups = self._seen_groups, self.groups.names()
        if self._seen != before:
            return "written"
        return "read" if self._seen_groups - groups_before else "none"

    def capture(self) -> Checkpoint:
        """Copy the committed records into this process."""
        shapes = self._shapes()
        spans = self._filled_spans(shapes)
        checkpoint = Checkpoint(shapes, spans, self.admin.topic_ids({topic for topic, _ in spans}))
        starts = {partition: span.start for partition, span in spans.items()}
        for message in self.records.messages(starts, self.admin.end_offsets(spans, stable=True)):
            partition = (message.topic(), message.partition())
            checkpoint.messages.setdefault(partition, []).append(message)
            checkpoint.offsets.setdefault(partition, []).append(message.offset())
        checkpoint.running, checkpoint.committed = self.groups.survey(partitions_of(shapes), ())
        checkpoint.broker = self._broker_settings()
        self._seen, self._seen_groups = None, self.groups.names()
        return checkpoint

    def restore(self, kept: Checkpoint) -> LeftOpen:
        """Go back to `kept`, and update it with the new offsets of the records that are written again."""
        self._seen = None
        if kept.broker:
            kept.broker.restore(self.server, self.admin)

        # Find the topics that should exist, and which of them are still as they were made.
        found = self._shapes()
        # A running consumer would lose its place in a topic that came back with other offsets.
        in_use = self.groups.topics_in_use(kept.running) if found.keys() - kept.shapes.keys() else set()
        wanted = {topic: shape for topic, shape in found.items() if topic in in_use} | kept.shapes
        recreated = {topic for topic, _ in kept.ids.items() - self.admin.topic_ids(kept.ids).items()}
        intact = {
            topic: shape
            for topic, shape in wanted.items()
            if found.get(topic) == shape and topic not in recreated
        }

        # Find the topics for which deleting the records is not enough.
        changed = {
            partition: span.stop
            for partition, span in self._spans(partitions_of(intact)).items()
            if span != kept.spans.get(partition, _EMPTY)
        }
        in_transaction = self._with_open_transactions(changed)
        counts = {topic: shape.partitions for topic, shape in found.items()}
        removed, stuck = self.groups.forget(counts, kept.running)
        # Kafka refuses to delete the records of a compacted topic.
        compacted = {
            topic for topic, _ in changed if "compact" in intact[topic].settings.get("cleanup.policy", "")
        }
        to_replace = (found.keys() | wanted.keys()) - intact.keys() | in_transaction | stuck | compacted

        # Empty or replace the topics, and put the checkpoint's records and offsets back.
        emptied = {
            (topic, number): end for (topic, number), end in changed.items() if topic not in to_replace
        }
        self.admin.delete_records(emptied)
        if to_replace:
            self.records.close()  # Its clients knew the old topics.
            self._delete(to_replace)
            remade = {topic: shape for topic, shape in wanted.items() if topic in to_replace}
            self._create(remade)
            kept.ids |= self.admin.topic_ids(kept.ids.keys() & to_replace)
            emptied |= dict.fromkeys(partitions_of(remade), 0)
        self.local.drop_fetched(emptied)
        for partition, end in emptied.items():
            offsets = self.records.write_again(kept.messages.get(partition, ()))
            kept.renumber(partition, offsets, offsets[-1] + 1 if offsets else end)
        for group, committed in kept.committed.items():
            self.admin.commit(group, committed)
        self._seen_groups = self.groups.names()
        return LeftOpen(removed, in_transaction)

    def reconnect(self) -> None:
        """Replace the clients after a restart, when the old ones would wait out their back-off."""
        self.records.close()
        self.groups.close()
        self.admin.reconnect()
        self.admin.end_offsets(partitions_of(self._shapes()))

    def remove_all(self, prefix: str) -> None:
        """Delete the topics and groups that begin with `prefix`."""
        self._delete(self.admin.partitions(prefix))
        self.admin.delete_groups([name for name in self.admin.groups() if name.startswith(prefix)])

    def _broker_settings(self) -> "BrokerSettings | None":
        return BrokerSettings.read(self.server, self.admin) if self.has_settings else None

    def _filled_spans(self, shapes: Mapping[str, Shape]) -> dict[Partition, range]:
        spans = self._spans(partitions_of(shapes))
        return {partition: span for partition, span in spans.items() if span}

    def _shapes(self) -> dict[str, Shape]:
        counts = self.admin.partitions(self.scope)
        return {topic: Shape(counts[topic], own) for topic, own in self.admin.own_settings(counts).items()}

    def _spans(self, partitions: Collection[Partition]) -> dict[Partition, range]:
        """The offsets that each partition holds. Empty ranges are all equal."""
        starts, ends = self.admin.first_offsets(partitions), self.admin.end_offsets(partitions)
        return {partition: range(starts[partition], ends[partition]) for partition in partitions}

    def _with_open_transactions(self, ends: Mapping[Partition, int]) -> set[str]:
        """The topics with an open transaction before `ends`, which would hold back every later reader."""
        pending = dict(ends)

        def all_ended() -> bool:
            for partition, stable in self.admin.end_offsets(pending, stable=True).items():
                if stable >= pending[partition]:
                    del pending[partition]
            return not pending

        poll(all_ended, timeout=_TRANSACTION_GRACE, interval=0.005)
        return {topic for topic, _ in pending}

    def _create(self, shapes: Mapping[str, Shape]) -> None:
        """Create the topics, and wait until each partition has a leader that answers."""
        self.admin.create_topics(shapes)
        wait_until(lambda: self.admin.partitions(self.scope).keys() >= shapes.keys(), "topics")
        self.admin.end_offsets(partitions_of(shapes))

    def _delete(self, topics: Iterable[str]) -> None:
        """Delete the topics, and wait until they are gone. A running client may create one again."""
        ids = self.admin.topic_ids(topics)
        self.admin.delete_topics(ids)
        wait_until(lambda: ids.items().isdisjoint(self.admin.topic_ids(ids).items()), "topics")


class LocalClients:
    """The confluent-kafka clients of this process, whose buffers would carry records into the next test."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._found: list[Any] = []

    def flush(self) -> None:
        """Have each producer send the records that it has buffered."""
        for producer in self._clients(Producer):
            with suppress(RuntimeError, KafkaException):  # It is closed, or has failed for good.
                if len(producer) and producer.flush(_CLIENT_TIMEOUT):
                    producer.purge()  # Its broker does not answer now, and may in a later test.

    def drop_fetched(self, ends: Mapping[Partition, int]) -> None:
        """Have each consumer forget what it fetched and did not read, from these emptied partitions."""
        for consumer in self._clients(Consumer) if ends else ():
            with suppress(RuntimeError, KafkaException):  # It is closed, or has fetched nothing yet.
                for place in consumer.position(consumer.assignment()):
                    if (end := ends.get((place.topic, place.partition), place.offset)) == place.offset:
                        continue
                    # Another service's broker may have a topic of the same name.
                    if consumer.get_watermark_offsets(place, _CLIENT_TIMEOUT) == (end, end):
                        consumer.seek(TopicPartition(place.topic, place.partition, end))

    def _clients(self, kind: type) -> list[Any]:
        """The search is slow, so it is made only when there is a new native thread, as each client has."""
        threads = {thread.id for thread in psutil.Process().threads()}
        threads.difference_update(thread.native_id for thread in threading.enumerate())
        if threads - self._threads:
            self._found = live_instances([Producer, Consumer])
        self._threads = threads
        # They take no weak reference. So let go of any that has no more references than a new object.
        self._found.append(object())
        counts = list(map(sys.getrefcount, self._found))
        self._found = [
            client for client, count in zip(self._found, counts, strict=True) if count > counts[-1]
        ]
        return [client for client in self._found if isinstance(client, kind)]


class MetadataBarrier:
    """Waits until the broker knows of every change of topics and settings that it has confirmed.

    The controller confirms a change, and the broker learns of it a moment later. It learns in order, so this
    changes the quota of a client that does not exist, and waits until that shows.
    """

    def __init__(self, server: Server, worker: str) -> None:
        self._address = addresses(server)[0]
        self._quota: QuotaKey = ((("client-id", _MARKER + worker),), "producer_byte_rate")
        self._value = 0.0

    def catch_up(self) -> None:
        """Return once the broker is up to date."""
        self._value += 1
        with Broker(self._address) as broker:
            broker.set_quota(self._quota, self._value)
            wait_until(lambda: broker.quotas().get(self._quota) == self._value, "a quota")

    def remove(self) -> None:
        """Delete the quota."""
        with Broker(self._address) as broker:
            broker.set_quota(self._quota, None)


class BrokerSettings(NamedTuple):
    """What a broker holds besides topics and groups: its dynamic settings, quotas and users."""

    #: By node and name. The broker does not tell a secret's value.
    settings: dict[tuple[str, str], str | None]
    quotas: dict[QuotaKey, float]
    #: Each SCRAM user's name and mechanism.
    users: set[tuple[str, int]]

    @classmethod
    def read(cls, server: Server, admin: Admin) -> "BrokerSettings":
        """Ask the broker for its present settings."""
        with Broker(addresses(server)[0]) as broker:
            quotas = {key: value for key, value in broker.quotas().items() if _MARKER not in str(key)}
            return cls(broker.dynamic_settings(_NODES), quotas, admin.scram_users())

    def differences(self, other: "BrokerSettings") -> list[str]:
        """The name of each thing that is not the same in both."""
        return sorted(
            {f"the setting {name}" for (_, name), _ in self.settings.items() ^ other.settings.items()}
            | {f"the quota {name}" for (_, name), _ in self.quotas.items() ^ other.quotas.items()}
            | {f"the user {name}" for name, _ in self.users ^ other.users}
        )

    def restore(self, server: Server, admin: Admin) -> None:
        """Put these settings back, and wait until they show. A deleted user cannot be brought back."""
        if (now := self.read(server, admin)) == self:
            return
        with Broker(addresses(server)[0]) as broker:
            for node, name in {key for key, _ in self.settings.items() ^ now.settings.items()}:
                broker.set_setting(node, name, self.settings.get((node, name)))
            for quota in {key for key, _ in self.quotas.items() ^ now.quotas.items()}:
                broker.set_quota(quota, self.quotas.get(quota))
        admin.delete_scram_users(now.users - self.users)
        if lost := sorted(name for name, _ in self.users - now.users):
            self.users.intersection_update(now.users)
            raise LookupError(f"the test deleted the SCRAM user {', '.join(lost)}, whose password is unknown")
        wait_until(lambda: self.read(server, admin) == self, "its settings")


def partitions_of(shapes: Mapping[str, Shape]) -> list[Partition]:
    """Every partition of these topics."""
    return [(topic, number) for topic, shape in shapes.items() for number in range(shape.partitions)]
