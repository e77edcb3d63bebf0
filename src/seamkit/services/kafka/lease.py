"""A worker's topics, as a test sees them."""

import json
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from seamkit.config.validation import invalid, suggest
from seamkit.core.errors import RuleViolation
from seamkit.core.oracles import TIMEOUT, OracleFailed, OracleTimeout, eventually
from seamkit.network.relay import Conversation, Gateway, Stream
from seamkit.providers.inspection import logged_errors
from seamkit.services.kafka.admin import Admin, Partition, Record, RecordClient
from seamkit.services.kafka.config import RELAYED, KafkaConfig
from seamkit.services.kafka.dialect import KafkaDialect
from seamkit.services.kafka.groups import Groups
from seamkit.services.kafka.ownership import foreign_topics, is_leased, prefix_of, refuse_unsafe_bridge
from seamkit.services.kafka.reset import (
    BrokerSettings,
    Checkpoint,
    LeftOpen,
    LocalClients,
    MetadataBarrier,
    Restorer,
    Shape,
)
from seamkit.services.kafka.wire import addresses, bootstrap_servers, connect_to_any, relayed_port
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo

_RECORDS_SHOWN = 20
_NO_TEST = TestInfo("a test", "")


class KafkaLease(CheckpointLease[Checkpoint]):
    """A worker's Kafka topics. Methods take the name of a topic or group with or without `prefix`."""

    default_port = 9092
    dialect = KafkaDialect
    watches_packets = True

    def __init__(self, request: LeaseRequest, config: KafkaConfig) -> None:
        server = request.server
        self._is_bridged = server.provider == "bridge"
        if self._is_bridged and not config.trust_bridge:
            refuse_unsafe_bridge(server)
        #: The start of the real names of this worker's topics and groups. Empty on a dedicated broker.
        self.prefix = "" if config.server == "dedicated" else prefix_of(request.owner, server.key)
        #: The real name of each topic, by its declared name.
        self.topics = {name: self.prefix + name for name in config.topics}
        self._dead_letters = config.dead_letters_among
        self._reading = threading.Lock()
        self._test = _NO_TEST
        self._had_request = self._has_process = False
        self._run_prefix = f"seamkit-{request.owner.run}-"
        with ExitStack() as stack:
            direct = f"kafka://{bootstrap_servers(addresses(server))}"
            super().__init__(request, self._open_client_url(request, config, direct, stack))
            self.direct_url = direct
            #: The address for the application's clients.
            self.bootstrap_servers = self.url.removeprefix("kafka://")
            self._address = addresses(server, self.url)[0]
            # A worker that has the broker to itself resets all of it, whatever the names.
            scope = "" if request.alone else self.prefix
            self._admin, self._records = Admin(server), RecordClient(server, self.prefix)
            stack.callback(self._admin.close)
            lasting = {*config.lasting_groups, *map(self.group, config.lasting_groups)}
            self._groups = Groups(server, self._admin, scope, lasting)
            stack.callback(self._groups.close)
            knows_settings = config.broker == "kafka" and not self._is_bridged
            self._catch_up: Callable[[], None] = lambda: None
            if knows_settings:
                barrier = MetadataBarrier(server, request.owner.name(server.key))
                self._catch_up = barrier.catch_up
                stack.callback(barrier.remove)
            has_settings = knows_settings and not scope
            self._restorer = Restorer(
                server, self._admin, self._records, self._groups, scope, has_settings, LocalClients()
            )
            if scope and not (self._is_bridged and (config.trust_bridge or foreign_topics(self._admin))):
                settings = BrokerSettings.read(server, self._admin) if knows_settings else None
                stack.callback(self._report_strays, settings)
            if self.prefix:
                stack.callback(self._restorer.remove_all, self.prefix)
            stack.callback(self._records.close)
            self.start_from(
                self._restorer.seed(dict.fromkeys(self.topics.values(), Shape(config.partitions, {})))
            )
            self._closing = stack.pop_all()

    @property
    def host(self) -> str:
        """The host of the first of `bootstrap_servers`."""
        return self._address[0]

    @property
    def port(self) -> int:
        """The port of the first of `bootstrap_servers`."""
        return self._address[1]

    def topic(self, name: str) -> str:
        """The real name of a declared topic. On a dedicated broker, any name is its own."""
        __tracebackhide__ = True
        name = name.removeprefix(self.prefix)
        if self.prefix and name not in self.topics:
            raise invalid(
                f"{self.server.key} has no topic {name!r}. {suggest(name, self.topics)}",
                f"Add it to `topics` in [tool.seamkit.services.{self.server.key}].",
            )
        return self.prefix + name

    def group(self, name: str) -> str:
        """A group id or transactional id that no other worker uses."""
        return self.prefix + name

    def produce(
        self,
        name: str,
        value: Any,
        *,
        key: Any = None,
        headers: Mapping[str, Any] | None = None,
        partition: int | None = None,
    ) -> None:
        """Write a record, and return once the broker has it.

        A value, key or header that is not bytes, text or None is sent as JSON.
        """
        __tracebackhide__ = True
        self._had_request = True
        encoded = {header: _encode(content) for header, content in (headers or {}).items()}
        self._records.write(self.topic(name), _encode(value), _encode(key), encoded, partition)

    def records(self, name: str) -> list[Record]:
        """This test's committed records, by partition and offset.

        Each has `value`, `json`, `key`, `headers`, `partition` and `offset`.
        """
        __tracebackhide__ = True
        return self._read([self.topic(name)])

    def wait_for_record(
        self, name: str, correlation_id: object = None, *, timeout: float = TIMEOUT
    ) -> Record:
        """Wait for the first record that has the correlation id in its key, its value or a header.

        The default id is this test's. An id of under 16 characters must stand as a whole word. Raises
        `OracleFailed` as soon as a dead-letter topic has such a record, and `OracleTimeout` if none comes.
        """
        __tracebackhide__ = True
        wanted = self._test.correlation_id if correlation_id is None else str(correlation_id)
        name = self.topic(name).removeprefix(self.prefix)
        if not wanted:
            raise OracleTimeout(f"there is no correlation id to look for in {name!r}", wanted)

        def arrived() -> Record:
            __tracebackhide__ = True
            seen = self._read({name, *self._dead_letters(self._topic_names())})
            matching = [record for record in seen if record.mentions(wanted)]
            if dead := [record for record in matching if record.topic != name]:
                raise OracleFailed(f"the record for {wanted} went to {dead[0].topic}", _show(dead))
            if not matching:
                advice = f"\nTo wait for any record: eventually(lambda: {self.server.key}.records({name!r}))"
                hint = advice if seen else ""
                raise AssertionError(f"{len(seen)} record(s) without that id\n{_show(seen)}{hint}")
            return matching[0]

        return eventually(arrived, timeout=timeout, message=f"a record for {wanted} in {name!r}")

    def committed(self, group: str, name: str) -> dict[int, int]:
        """The group's offsets, by partition. They do not begin at 0 in each test."""
        admin, partitions = self._admin, self._partitions([name])
        offsets = admin.committed(group, partitions) or admin.committed(self.group(group), partitions)
        return {number: offset for (_, number), offset in offsets.items()}

    def lag(self, group: str, name: str) -> int:
        """How many of this test's committed records lie beyond the group's offsets."""
        offsets = self.committed(group, name)
        return sum(record.offset >= offsets.get(record.partition, 0) for record in self.records(name))

    def wait_for_commit(self, group: str, name: str, *, timeout: float = TIMEOUT) -> None:
        """Wait until the topic has records, and the group has committed past all of them."""
        __tracebackhide__ = True

        def caught_up() -> bool:
            count, lag = len(self.records(name)), self.lag(group, name)
            if lag or not count:
                raise AssertionError(f"{count} record(s), of which {lag} uncommitted")
            return True

        eventually(caught_up, timeout=timeout, message=f"the commit of {name!r} by {group!r}")

    def begin(self, test: TestInfo) -> None:
        """Note the test's correlation id."""
        self._test = test

    def server_errors(self, log: str) -> list[str]:
        """The errors in the broker's log. On a shared broker, those that name a topic of this worker."""
        return [error for error in logged_errors(log) if self.prefix in error]

    def evidence(self) -> Mapping[str, str]:
        """The offsets, each group's lag, and the last records."""
        names, had_request = self._topic_names(), self._had_request
        admin, partitions = self._admin, self._partitions(names)
        starts = admin.first_offsets(partitions)
        lines = [
            f"{topic.removeprefix(self.prefix)}[{number}]: offsets {starts[topic, number]} to {end}"
            for (topic, number), end in sorted(admin.end_offsets(partitions).items())
        ]
        for group in admin.groups():
            for topic in sorted({topic for topic, _ in admin.committed(group, partitions)}):
                name, shown = topic.removeprefix(self.prefix), group.removeprefix(self.prefix)
                offsets, lag = self.committed(group, name), self.lag(group, name)
                lines.append(f"group {shown} on {name}: committed {offsets}, lag {lag}")
        if not (records := self._read(names)) and self.prefix:
            lines.append(
                f"no records; one sent to a name that does not begin with {self.prefix} goes nowhere"
            )
        self._had_request = had_request  # These reads were not the test's.
        return {"offsets and lag": "\n".join(lines), "records": _show(records)}

    def activity(self) -> Activity:
        """Whether the topics, the groups or the broker's settings have changed, or a client has called."""
        had_request, self._had_request = self._had_request, False
        self._restorer.local.flush()

        def ask() -> Activity:
            self._catch_up()
            return self._restorer.activity(self.states[-1])

        found = self.entrance.tap.activity(ask)
        return "read" if had_request and found == "none" else found

    def capture(self) -> Checkpoint:
        """Copy the topics' records and the groups' offsets. A group that has a consumer now is left alone."""
        self._had_request = False
        self._restorer.local.flush()
        self._catch_up()
        with self._reading:
            return self._restorer.capture()

    def dependent_starting(self) -> AbstractContextManager[None]:
        """Note that a process depends on the broker. A reset stops it, unless its groups are lasting ones."""
        self._has_process = True
        return nullcontext()

    def restart(self) -> None:
        """Kill a dedicated broker and bring it back, with its records and committed offsets."""
        super().restart()
        with self._reading:
            self._restorer.reconnect()

    def restore(self, state: Checkpoint) -> None:
        """Put the topics, records, offsets and settings back, and remove the test's consumers."""
        # The correlation id stays, because a fault sweep resets in the middle of a test.
        test, self._test = self._test, replace(self._test, nodeid=_NO_TEST.nodeid)
        self._had_request = False
        self._restorer.local.flush()
        self._catch_up()
        left = self._restorer.restore(state)
        if not left.consumers and not left.transactions:
            return
        returned: set[str] = set()
        if left.consumers and self._consumer_may_still_run():
            returned = self._groups.wait_for_rejoin(left.consumers, state.shapes)
            state.running |= returned
        problem = RuleViolation(
            "ERR_KAFKA_LEFT_OPEN",
            f"{test.nodeid} left a consumer or transaction open in {self.server.key}",
            self._describe(left, returned),
            "Close consumers, a process's on SIGTERM, and end transactions. "
            "A group that outlives tests goes in `lasting_groups`.",
        )
        if returned and not self.has_background_clients():
            raise problem
        warnings.warn(str(problem), stacklevel=1)

    def close(self) -> None:
        """Close every client, and remove the worker's topics and groups from a shared broker."""
        self._closing.close()

    def _open_client_url(
        self, request: LeaseRequest, config: KafkaConfig, direct: str, stack: ExitStack
    ) -> str:
        """The URL that clients are led to: the broker's, its second listener's, or a gateway's."""
        server = request.server
        url = server.variables[f"{RELAYED}_URL"] if config.is_relayed else direct
        if request.is_seam and not config.local_port:
            # A read leaves no trace on the broker, but each new client first calls at this address.
            gateway = Gateway(partial(connect_to_any, addresses(server, url)), self._note_client)
            stack.callback(gateway.close)
            url = f"kafka://{gateway.address}"
        if config.is_relayed:
            request.entrance.open(url, relayed_port(server), dialect=self.dialect)
        return url

    def _note_client(self, requests: Stream, replies: Stream) -> Conversation:
        self._had_request = True
        return Conversation(requests, replies)

    def _consumer_may_still_run(self) -> bool:
        """Whether a removed consumer could rejoin. A process that was stopped for the reset cannot."""
        others = (thread for thread in threading.enumerate() if not thread.name.startswith("seamkit-"))
        return not self._has_process or len(list(others)) > 1

    def _describe(self, left: LeftOpen, returned: set[str]) -> str:
        lines = [
            f"a transaction was left open on {topic.removeprefix(self.prefix)!r}"
            for topic in left.transactions
        ]
        for group, member in left.consumers:
            ending = ", and still runs" if group in returned else ""
            name = group.removeprefix(self.prefix)
            lines.append(f"consumer {member.client_id!r} was left in the group {name!r}{ending}")
        return "\n".join(lines)

    def _report_strays(self, settings: BrokerSettings | None) -> None:
        """Fail the run if tests left topics without a prefix, or settings, on a shared broker.

        Nothing tells which worker made one, or whether it is in use. So only the run's last worker looks.
        """
        self._catch_up()
        leased = [name for name in self._admin.partitions() if is_leased(name)]
        if any(name.startswith(self._run_prefix) for name in leased):
            return
        topics = foreign_topics(self._admin)
        strays = [f"the topic {name}" for name in sorted(topics)]
        strays += settings.differences(BrokerSettings.read(self.server, self._admin)) if settings else []
        if not strays:
            return
        if not self._is_bridged and not leased:  # The next run on a warm stack must not find them.
            self._admin.delete_topics(topics)
            if settings:
                settings.restore(self.server, self._admin)
        raise RuleViolation(
            "ERR_KAFKA_NOT_UNDONE",
            f"tests left {', '.join(strays)} on the shared broker of {self.server.key}",
            remedy='Begin the names of topics with `prefix`, or give the service server = "dedicated".',
        )

    def _topic_names(self) -> list[str]:
        return list(self.topics if self.prefix else self._admin.partitions())

    def _partitions(self, names: Iterable[str]) -> list[Partition]:
        """The present partitions of these topics, to which the test may have added some."""
        self._had_request = True
        counts = self._admin.partitions(self.prefix)
        return [(topic, number) for topic in map(self.topic, names) for number in range(counts.get(topic, 0))]

    def _read(self, names: Iterable[str]) -> list[Record]:
        admin, partitions = self._admin, self._partitions(names)
        starts, ends = admin.first_offsets(partitions), admin.end_offsets(partitions, stable=True)
        with self._reading:
            return self._records.read(starts, ends)


def _encode(part: object) -> bytes | str | None:
    return part if isinstance(part, bytes | str | None) else json.dumps(part)


def _show(records: list[Record]) -> str:
    return "\n".join(map(str, records[-_RECORDS_SHOWN:]))
