"""Puts a virtual host, or a whole broker, back to a checkpoint. Begin at `Restorer.restore`.

- What the test declared is deleted, and what it deleted is declared again.
- A queue that stays is purged, so that a worker keeps consuming from it. It is made anew only where a purge
  is not enough: for a stream, or for unacknowledged messages that no worker holds.
- A connection is closed only if it would spoil the next test.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from seamkit.core.clock import poll
from seamkit.services.rabbitmq.amqp import Amqp, Counts, Message
from seamkit.services.rabbitmq.gateway import Clients, Consumer
from seamkit.services.rabbitmq.inventory import REPLACEABLE, Address, Definition, Inventory, Queue, Routes

#: How many seconds a worker has to finish the messages that it holds.
WORKER_TIMEOUT = 2.0


@dataclass(frozen=True)
class Snapshot:
    """What the broker holds at one moment. Two are equal if the definitions and the queues' counts are."""

    definitions: frozenset[Definition]
    queues: Mapping[Address, Queue]
    counts: Mapping[Address, Counts]
    clients: frozenset[str] = field(compare=False)


@dataclass(frozen=True)
class Checkpoint:
    """What a reset goes back to."""

    state: Snapshot
    #: The messages that every test finds, in the queues and in the streams that nobody consumes.
    messages: Mapping[Address, list[Message]]
    streams: Mapping[Address, list[Message]]
    consumers: frozenset[Consumer]


class Restorer:
    """Takes checkpoints and goes back to them. What a dependent process has declared outlasts them all."""

    def __init__(self, inventory: Inventory, amqp: Amqp, clients: Clients) -> None:
        self._inventory = inventory
        self._amqp = amqp
        self._clients = clients
        self._has_process = False
        self._process_definitions: set[Definition] = set()
        self._process_clients: set[str] = set()
        #: By queue, how many unacknowledged messages a reset has to leave.
        self._spared_unacknowledged: dict[Address, int] = {}
        #: Exclusive queues of workers' connections, which stay.
        self._spared_exclusive: set[Address] = set()
        #: The streams that the last reset could not empty, because that would end a lasting consumer.
        self.unemptied: set[Address] = set()
        #: The names of the queues and exchanges that resets have deleted.
        self.removed: set[str] = set()

    def capture(self) -> Checkpoint:
        """Copy the definitions, and the messages of the queues that nobody consumes."""
        state, consumers = self.snapshot(), self._clients.consumers()
        messages = {
            queue: self._amqp.read(queue, take=True)
            for queue, counts in state.counts.items()
            if counts.ready and not counts.consumers
        }
        unread = state.queues.keys() - {consumer.queue for consumer in consumers}
        streams = {
            stream: self._amqp.read_stream(stream)
            for stream in unread
            if state.queues[stream].type == "stream"
        }
        if streams:
            self._inventory.remove([Routes(state.definitions).queues[stream] for stream in streams])
            self._declare(state.definitions - self._inventory.definitions())
        checkpoint = Checkpoint(state, messages, streams, consumers)
        self._spared_unacknowledged = {queue: found.unacknowledged for queue, found in state.queues.items()}
        self._put_back_messages(checkpoint)
        return checkpoint

    def forget_spared(self) -> None:
        """Stop sparing the messages and exclusive queues that a dropped checkpoint's fixture held."""
        self._spared_unacknowledged, self._spared_exclusive = {}, set()

    @contextmanager
    def process_starting(self) -> Iterator[None]:
        """Make the definitions and connections that appear inside the block outlast every checkpoint."""
        definitions, clients = self._inventory.definitions(), self._inventory.clients()
        with self._clients.process_starting():
            yield
        self._has_process = True
        # What went with an earlier start, such as a queue named after its pid, is forgotten.
        self._process_definitions &= definitions
        self._process_definitions |= self._inventory.definitions() - definitions
        self._process_clients |= self._inventory.clients() - clients
        self._spared_exclusive = self._exclusive_queues()

    def restore(self, checkpoint: Checkpoint) -> dict[Address, int]:
        """Go back to the checkpoint. Returns how many messages a lasting consumer still holds, by queue."""
        inventory, definitions = self._inventory, self._inventory.definitions()
        if self._has_process:
            self._adopt_consumed_queues(checkpoint, definitions)
        wanted = checkpoint.state.definitions | self._process_definitions
        if accounts := {definition for definition in wanted - definitions if definition.kind in REPLACEABLE}:
            inventory.make(accounts)
            definitions = inventory.definitions()
        routes = Routes(wanted & definitions)
        kept = routes.queues
        to_remake, stuck = self._wait_for_workers(checkpoint, kept.keys())
        # A stream cannot be purged.
        consumed = {consumer.queue for consumer in self._clients.consumers()}
        unread = checkpoint.streams.keys() | (Routes(self._process_definitions).streams - consumed)
        to_remake |= unread & kept.keys()
        self.unemptied = routes.streams - to_remake
        extra = (definitions - wanted) | {kept[queue] for queue in to_remake}
        self.removed |= {
            new.address.name for new in definitions - wanted if new.kind in ("queues", "exchanges")
        }
        self._disconnect(checkpoint, will_delete=bool(extra))
        if extra:
            inventory.remove(extra)
            definitions = inventory.definitions()
        self._declare(wanted - definitions)
        self._purge(kept.keys() - to_remake)
        self._put_back_messages(checkpoint)
        return stuck

    def snapshot(self) -> Snapshot:
        """Read the present definitions, queues and counts."""
        definitions, queues = self._inventory.definitions(), self._inventory.queues()
        counts = {queue: self._amqp.counts(queue) for queue, details in queues.items() if details.is_readable}
        return Snapshot(definitions, queues, counts, self._inventory.clients())

    def _adopt_consumed_queues(self, checkpoint: Checkpoint, definitions: frozenset[Definition]) -> None:
        """Keep the new queues that have a consumer: a process with no `ready` check declares them late."""
        routes = Routes(definitions)
        known = checkpoint.state.definitions | self._process_definitions
        for queue, definition in routes.queues.items():
            if definition not in known and self._is_consumed(queue):
                self._process_definitions |= routes.needed_by(queue)
                self._process_clients |= self._inventory.clients()

    def _wait_for_workers(
        self, checkpoint: Checkpoint, kept: Collection[Address]
    ) -> tuple[set[Address], dict[Address, int]]:
        """Purge the `kept` queues, and wait for the unacknowledged messages that a purge leaves.

        Returns the queues to make anew, and the number of messages that a worker still holds in each other.
        """
        if not kept:
            return set(), {}
        self._purge(kept)
        _wait(lambda: not any(map(self._is_consumed, self._newly_unacknowledged(kept))), WORKER_TIMEOUT)
        held = self._newly_unacknowledged(kept)
        with_worker = {queue for queue in held if self._has_worker(checkpoint, queue)}
        if with_worker and (test_clients := self._new_clients(checkpoint)):
            self._inventory.disconnect(test_clients)
            _wait(lambda: not self._newly_unacknowledged(with_worker), WORKER_TIMEOUT)
        stuck = self._newly_unacknowledged(with_worker) if with_worker else {}
        self._spared_unacknowledged |= stuck
        to_remake = held.keys() - with_worker
        if self._inventory.clients():
            queues = self._inventory.queues().items()
            # Whether a client holds one of their messages cannot be seen.
            unseen = (queue for queue, details in queues if queue in kept and details.type == "quorum")
            to_remake |= {queue for queue in unseen if not self._has_worker(checkpoint, queue)}
        return to_remake, stuck

    def _newly_unacknowledged(self, among: Collection[Address]) -> dict[Address, int]:
        now = {queue: details.unacknowledged for queue, details in self._inventory.queues().items()}
        self._spared_unacknowledged = {
            queue: min(number, now.get(queue, 0)) for queue, number in self._spared_unacknowledged.items()
        }
        return {
            queue: now[queue]
            for queue in among
            if now.get(queue, 0) > self._spared_unacknowledged.get(queue, 0)
        }

    def _is_consumed(self, queue: Address) -> bool:
        return bool(self._amqp.counts(queue).consumers)

    def _has_worker(self, checkpoint: Checkpoint, queue: Address) -> bool:
        counts = checkpoint.state.counts.get(queue)
        lasting = bool(counts and counts.consumers) or queue in Routes(self._process_definitions).queues
        return lasting and self._is_consumed(queue)

    def _new_clients(self, checkpoint: Checkpoint) -> frozenset[str]:
        return self._inventory.clients() - checkpoint.state.clients - self._process_clients

    def _disconnect(self, checkpoint: Checkpoint, *, will_delete: bool) -> None:
        """Close all of the test's connections if any would spoil the next test: which one is unknown."""
        exclusive = self._exclusive_queues() - checkpoint.state.queues.keys() - self._spared_exclusive
        # kombu, under Celery, declares a queue once for each connection, and reconnects by itself.
        kombu_must_redeclare = will_delete and "kombu" in sys.modules
        if (exclusive or kombu_must_redeclare) and (new := self._new_clients(checkpoint)):
            self._inventory.disconnect(new)
        if exclusive:
            going = exclusive - self._clients.delete_exclusive(exclusive)
            _wait(lambda: going.isdisjoint(self._inventory.addresses()), 5 * WORKER_TIMEOUT)
            self._spared_exclusive = self._exclusive_queues()

    def _exclusive_queues(self) -> set[Address]:
        return {queue for queue, details in self._inventory.queues().items() if details.exclusive}

    def _declare(self, missing: frozenset[Definition]) -> None:
        # Nobody may declare a name that the broker chose.
        generated = {
            definition
            for definition in missing
            if definition.kind in ("queues", "bindings") and definition.address.name.startswith("amq.gen-")
        }
        self._inventory.make(missing - generated)

    def _purge(self, among: Collection[Address]) -> None:
        if not among:
            return
        for queue, details in self._inventory.queues().items():
            if queue in among and (details.ready or details.type == "quorum"):
                self._amqp.purge(queue)

    def _put_back_messages(self, checkpoint: Checkpoint) -> None:
        for queue, messages in {**checkpoint.messages, **checkpoint.streams}.items():
            routes = Routes(checkpoint.state.definitions | self._process_definitions)
            self._amqp.put_back(queue, messages, partial(routes.leads_only_to, queue=queue))


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    poll(condition, timeout=seconds, interval=0.005)
