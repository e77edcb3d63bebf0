"""The part of a reset that deals with consumer groups.

- On a broker of the worker's own, every group is deleted.
- On a shared broker, workers may use one group name, so only its offsets and members on this worker's topics
  go.
- Lasting groups and `spared` groups are left alone, and so is a consumer of a bridged broker's owner.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TypeVar

from confluent_kafka import KafkaError, KafkaException

from seamkit.core.clock import pause, poll
from seamkit.services.kafka.admin import Admin, Member, Partition, retry_until_settled
from seamkit.services.kafka.ownership import is_leased
from seamkit.services.kafka.wire import Broker, advertised
from seamkit.spi import Server

T = TypeVar("T")
#: Consumers that a reset took out of their groups, each after its group's name.
RemovedConsumers = list[tuple[str, Member]]
#: Seconds for a consumer that still runs to come back. Clients send a heartbeat every three.
REJOIN_TIMEOUT = 4.0
# Such a group has gone, is not one of consumers, or is closed to the tests as it is to seamkit.
_NOT_OURS = (KafkaError.GROUP_ID_NOT_FOUND, KafkaError.NON_EMPTY_GROUP, KafkaError.GROUP_AUTHORIZATION_FAILED)


class Groups:
    """The consumer groups on a worker's topics. With no `prefix`, all groups of the broker are the worker's.

    Make this before the topics, so that it can note which consumers were there already.
    """

    def __init__(self, server: Server, admin: Admin, prefix: str, lasting: Collection[str]) -> None:
        self._server = server
        self._admin = admin
        self._prefix = prefix
        self._lasting = set(lasting)
        self._brokers: list[Broker] = []
        self._bridged = server.provider == "bridge"
        described = admin.members(admin.groups()) if self._bridged else {}
        self._preexisting_members = {member.id for members in described.values() for member in members}

    def survey(
        self, partitions: Collection[Partition], spared: Collection[str]
    ) -> tuple[set[str], dict[str, dict[Partition, int]]]:
        """The groups that have a consumer of this worker's, and what the others have committed."""
        topics = {topic for topic, _ in partitions}
        groups = [group for _, group in self._retrying(partial(self._list_groups, spared))]
        running = {
            group
            for group, members in self._admin.members(groups).items()
            if (members and group.startswith(self._prefix))
            or any(member.topics & topics for member in members)
        }
        committed = {group: self._admin.committed(group, partitions) for group in set(groups) - running}
        return running, {group: offsets for group, offsets in committed.items() if offsets}

    def names(self) -> set[str]:
        """The names of the groups that have the worker's prefix, except the lasting ones."""
        listed = self._retrying(partial(self._list_groups, ()))
        return {group for _, group in listed if group.startswith(self._prefix)}

    def wait_for_rejoin(self, removed: RemovedConsumers, topics: Collection[str]) -> set[str]:
        """The groups that a removed consumer joins again, once its next heartbeat has told it."""
        # aiokafka's event loop stands still during a reset, so it would come back only in the next test.
        if paused := {group for group, member in removed if member.client_id.startswith("aiokafka")}:
            return paused

        def rejoined() -> set[str]:
            return {
                group
                for group, members in self._admin.members({group for group, _ in removed}).items()
                for member in members
                if group.startswith(self._prefix) or member.topics.intersection(topics)
            }

        pause(0.05)
        return poll(rejoined, timeout=REJOIN_TIMEOUT, interval=0.05)

    def topics_in_use(self, spared: Collection[str]) -> set[str]:
        """The topics that a consumer of a lasting or spared group reads."""
        described = self._admin.members({*self._lasting, *spared})
        return {topic for members in described.values() for member in members for topic in member.topics}

    def forget(
        self, partitions: Mapping[str, int], spared: Collection[str]
    ) -> tuple[RemovedConsumers, set[str]]:
        """Remove the consumers and offsets on some topics, each given with its number of partitions.

        Returns the consumers that were removed, and the topics whose offsets could not be deleted.
        """
        if not self._prefix:
            return self._retrying(partial(self._delete_all, spared)), set()
        return self._retrying(partial(self._forget_topics, partitions, spared)) if partitions else ([], set())

    def close(self) -> None:
        """Close the connections. They are opened again when they are needed."""
        while self._brokers:
            self._brokers.pop().close()

    def _retrying(self, step: Callable[[], T]) -> T:
        try:
            return retry_until_settled(step)
        except OSError:  # A broker closes a connection that has been idle for ten minutes.
            self.close()
            return retry_until_settled(step)

    def _delete_all(self, spared: Collection[str]) -> RemovedConsumers:
        brokers = {group: broker for broker, group in self._list_groups(spared)}
        removed = []
        for group, members in self._admin.members(brokers).items():
            if members:
                brokers[group].remove_members(group, [member.id for member in members])
                removed += [(group, member) for member in members]
        self._admin.delete_groups(brokers)
        return removed

    def _forget_topics(
        self, partitions: Mapping[str, int], spared: Collection[str]
    ) -> tuple[RemovedConsumers, set[str]]:
        removed, stuck = [], set()
        all_partitions = [(topic, number) for topic, count in partitions.items() for number in range(count)]
        for broker, group in self._list_groups(spared):
            if _delete_offsets(broker, group, partitions):
                continue
            members = self._admin.members([group]).get(group, [])
            removable = self._removable(group, members)
            if ours := [member for member in removable if not member.topics.isdisjoint(partitions)]:
                # One with no partition may be waiting for ours. If it is not, it loses nothing.
                idle = [member for member in removable if not member.topics]
                broker.remove_members(group, [member.id for member in ours + idle])
                removed += [(group, member) for member in ours]
            elif members != removable:
                continue  # A stranger's offsets do no harm, and making the topic anew would disturb it.
            if not _delete_offsets(broker, group, partitions):
                stuck |= {topic for topic, _ in self._admin.committed(group, all_partitions)}
        return removed, stuck

    def _removable(self, group: str, members: list[Member]) -> list[Member]:
        """The members that a reset may remove.

        On a bridged broker, someone else's consumer may have subscribed to our topics through a pattern. So
        outside the worker's own groups, a member must have joined after the lease began and read only this
        worker's topics, and nobody in its group may read a topic that is not seamkit's.
        """
        if not self._bridged or group.startswith(self._prefix):
            return members
        if not all(is_leased(topic) for member in members for topic in member.topics):
            return []
        return [
            member
            for member in members
            if member.id not in self._preexisting_members
            and all(topic.startswith(self._prefix) for topic in member.topics)
        ]

    def _list_groups(self, spared: Collection[str]) -> list[tuple[Broker, str]]:
        """Each group that is neither lasting nor spared, with the broker that coordinates it."""
        self._brokers = self._brokers or [Broker(address) for address in advertised(self._server)]
        found = []
        for broker in self._brokers:
            error, groups = broker.groups()
            _raise_if_error(error)
            found += [
                (broker, group) for group in groups if group not in self._lasting and group not in spared
            ]
        return found


def _delete_offsets(broker: Broker, group: str, partitions: Mapping[str, int]) -> bool:
    """Delete the group's offsets. Returns False if a member may still be subscribed to one of the topics."""
    error = broker.delete_offsets(group, partitions)
    if error not in (KafkaError.GROUP_SUBSCRIBED_TO_TOPIC, *_NOT_OURS):
        _raise_if_error(error)
    return error != KafkaError.GROUP_SUBSCRIBED_TO_TOPIC


def _raise_if_error(error: int) -> None:
    if error:
        raise KafkaException(KafkaError(error))
