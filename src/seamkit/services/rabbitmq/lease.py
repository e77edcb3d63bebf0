"""A worker's virtual host, or its whole broker, as a test sees it."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, parse_qsl, urlencode, urlsplit

from seamkit.config.validation import invalid, suggest
from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.core.oracles import TIMEOUT, OracleFailed, eventually
from seamkit.core.redaction import register_secret
from seamkit.core.urls import with_login
from seamkit.network.http import HttpClient
from seamkit.network.relay import take_all
from seamkit.services.rabbitmq.admin import Management, amqp_connector, mark_vhost, path, remove_vhost
from seamkit.services.rabbitmq.amqp import Amqp, Message
from seamkit.services.rabbitmq.dialect import AmqpDialect
from seamkit.services.rabbitmq.gateway import Clients
from seamkit.services.rabbitmq.inventory import Address, Inventory, Queue, Routes
from seamkit.services.rabbitmq.reset import Checkpoint, Restorer
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo

if TYPE_CHECKING:
    from seamkit.services.rabbitmq import RabbitConfig

_MESSAGES_SHOWN = 20
_DEAD_LETTER_NAME = re.compile(r"(?i)(dlq|dead.?letters?)$")


class RabbitLease(CheckpointLease[Checkpoint]):
    """A worker's virtual host, or its whole broker. The application keeps its own names for queues."""

    default_port = 5672
    dialect = AmqpDialect
    watches_packets = True

    def __init__(self, request: LeaseRequest, config: "RabbitConfig") -> None:
        server, name = request.server, request.owner.name(request.server.key)
        self._dedicated = config.server == "dedicated"
        #: The virtual host in `url`.
        self.vhost = config.database if self._dedicated else name
        #: The login in `url`. On a shared broker it can reach no other virtual host.
        self.user = config.user if self._dedicated else name
        #: The password in `url`.
        self.password = config.password or "guest"
        if config.password is None:
            self.password = secrets.token_hex(16)
            register_secret(self.password)
        self._dead_letters = config.dead_letters
        self._test = TestInfo("a test", "")
        with ExitStack() as stack:
            self._clients = Clients(amqp_connector(server), lambda: self.has_background_clients())
            stack.callback(self._clients.close)
            direct = urlsplit(server.url)._replace(path=path(self.vhost))
            options = urlencode([pair for pair in parse_qsl(direct.query) if not pair[0].startswith("ssl")])
            url = self._logged_in(direct._replace(scheme="amqp", netloc=self._clients.address, query=options))
            super().__init__(request, url)
            self.direct_url = self._logged_in(direct)
            self._clients.are_relayed = self.url != url
            self._api = api = stack.enter_context(Management(server))
            web = urlsplit(api.url)
            # A bridged broker's API may be one of many sites at its address, which a gateway would not reach.
            self._is_bridged = server.provider == "bridge"
            if not self._is_bridged:
                web = web._replace(netloc=self._clients.watch_http(HttpClient(api.url).connect))
            #: The management API, with the lease's login.
            self.management_url = self._logged_in(web)
            if self._dedicated:
                api.call("PUT", path("vhosts", self.vhost), {})
            else:
                mark_vhost(api, name, request.owner, connected=False)
                stack.callback(remove_vhost, api, name)
            tags = "administrator" if self._dedicated else "policymaker"
            api.call("PUT", path("users", self.user), {"password": self.password, "tags": tags})
            for user in (self.user, api.user):
                api.grant_all(user, self.vhost)
            self._amqp = Amqp(server.url)
            stack.callback(self._amqp.close)
            self._amqp.connect(self.vhost)
            if server.shared:
                mark_vhost(api, name, request.owner, connected=True)
            self._inventory = Inventory(api, None if self._dedicated else self.vhost)
            self._restorer = Restorer(self._inventory, self._amqp, self._clients)
            #: On a bridged broker: what the virtual host should hold, until a write is seen.
            self._expected: object = None
            self.start_from(self.capture())
            self._closing = stack.pop_all()

    def publish(self, routing_key: str, body: Any, *, exchange: str = "", **properties: Any) -> None:
        """Send a persistent message, and return once a queue has it.

        With no `exchange`, the routing key is a queue's name. A body that is not bytes or text is sent as
        JSON. `properties` are AMQP's, such as `headers`. `correlation_id` is by default this test's.
        """
        __tracebackhide__ = True
        usual = {"correlation_id": self._test.correlation_id or None, "delivery_mode": 2}
        if not isinstance(body, bytes | str):
            body, usual["content_type"] = json.dumps(body), "application/json"
        self._clients.seen.add("written")
        encoded = body.encode() if isinstance(body, str) else body
        message = Message("", exchange, routing_key, encoded, usual | properties)
        if not self._amqp.publish(self.vhost, message):
            names = [queue.name for queue in self._queues()]
            target = f"the exchange {exchange!r} routes {routing_key!r} to no queue"
            raise SeamkitError(
                "INTEGRATION.RABBITMQ.UNROUTABLE",
                target if exchange else f"there is no queue {routing_key!r}. {suggest(routing_key, names)}",
                self._describe_routes(),
                "Let the application declare and bind its queue first, in this test or in a wider fixture.",
            )

    def messages(self, queue: str) -> list[Message]:
        """The messages that wait in the queue, oldest first, or none if it does not exist. They stay there.

        Each has `body`, `text`, `json()`, `headers`, `properties`, `exchange`, `routing_key` and `death`.

        A classic queue marks them as `redelivered`. A quorum queue would count each look against its delivery
        limit, so its messages are taken and published again.
        """
        __tracebackhide__ = True
        address = Address(self.vhost, queue)
        self._clients.seen.add("read")
        return self._read(address, self._queues().get(address))

    def wait_for_message(
        self, queue: str, correlation_id: object = None, *, timeout: float = TIMEOUT
    ) -> Message:
        """Wait for the first message in the queue, or the first with the id in its body or a property.

        Raises `OracleFailed` as soon as such a message is a dead letter instead, and `OracleTimeout` if none
        comes. A dead letter is one that the broker dead-lettered, or any in a queue with a name like `dlq`.
        One that merely expired in another queue does not count, since delays are built so. Nor does a queue
        that dead-letters onward, which is a step of a retry.
        """
        __tracebackhide__ = True
        wanted = "" if correlation_id is None else str(correlation_id)

        def arrived() -> Message:
            __tracebackhide__ = True
            seen = self.messages(queue)
            if matching := [message for message in seen if message.mentions(wanted)]:
                return matching[0]
            if dead := [message for message in self._new_dead_letters(queue) if message.mentions(wanted)]:
                raise OracleFailed(f"a message went to {dead[0].queue} and none to {queue}", _show(dead))
            if (self.vhost, queue) not in (queues := self._queues()):
                raise AssertionError(f"no such queue. {suggest(queue, [known.name for known in queues])}")
            consumers = self._amqp.counts(Address(self.vhost, queue)).consumers
            taken = (
                f"; {consumers} consumer(s) take its messages before they can be seen" if consumers else ""
            )
            raise AssertionError(f"{len(seen)} other message(s){taken}\n{_show(seen)}")

        what = f"a message for {wanted}" if wanted else "a message"
        return eventually(arrived, timeout=timeout, message=f"{what} in {queue!r}")

    def begin(self, test: TestInfo) -> None:
        """Note the test's correlation id."""
        self._test = test
        self._clients.errors.clear()

    def server_errors(self, log: str) -> list[str]:
        """The errors with which the broker closed a channel or a connection, or returned a message."""
        return list(self._clients.errors)

    def evidence(self) -> Mapping[str, str]:
        """The queues with their counts, the bindings, and the first messages of each queue."""
        lines, messages = [], []
        for address, queue in sorted(self._queues().items()):
            if not queue.is_readable:
                lines.append(f"{address.name}: {'exclusive' if queue.exclusive else 'a stream'}")
                continue
            ready, consumers = self._amqp.counts(address)
            held = f", {queue.unacknowledged} unacknowledged" if queue.type == "classic" else ""
            lines.append(f"{address.name}: {ready} ready{held}, {consumers} consumer(s)")
            messages.append(_show(self._read(address, queue, _MESSAGES_SHOWN)))
        return {
            "queues": "\n".join(lines),
            "bindings": self._describe_routes(),
            "messages": "\n".join(filter(None, messages)),
        }

    def activity(self) -> Activity:
        """What the gateway saw. A bridged broker is also compared, since clients may bypass the gateway."""
        seen = take_all(self._clients.seen)
        if "written" in seen or (self._expected and self._restorer.snapshot() != self._expected):
            self._expected = None
            return "written"
        return "read" if seen else "none"

    def capture(self) -> Checkpoint:
        """From now on a reset purges the present queues, and puts back the messages that wait in them."""
        take_all(self._clients.seen)
        self._clients.accept_settings()
        made = self._restorer.capture()
        self._expected = made.state if self._is_bridged else None
        return made

    def discard(self, state: Checkpoint) -> None:
        """Stop sparing what the connections of that checkpoint's fixture hold."""
        self._restorer.forget_spared()

    def adopt_clients(self) -> None:
        """Keep the prefetch that a wide fixture set on its channels."""
        self._clients.accept_settings()

    def put_clients_back(self) -> None:
        """Undo changes of prefetch, and roll back transactions."""
        self._clients.put_back()

    def dependent_starting(self) -> AbstractContextManager[None]:
        """Have resets purge the starting process's queues, and never delete them."""
        return self._restorer.process_starting()

    def restart(self) -> None:
        """Kill a dedicated broker and bring it back, with its durable queues and persistent messages."""
        if self._dedicated:
            self._amqp.close()
        super().restart()
        self._clients.seen.add("written")

    def restore(self, state: Checkpoint) -> None:
        """Cancel the test's consumers, and put the definitions and the messages back."""
        returned = self._clients.cancel_leftovers(state.consumers)
        self._clients.put_back()
        self._clients.accept_settings()
        take_all(self._clients.seen)
        replayed = take_all(self._clients.replayed) & self._restorer.unemptied
        stuck = self._restorer.restore(state)
        self.removed = self._restorer.removed
        self._expected = self._restorer.snapshot() if self._is_bridged else None
        if returned:
            raise RuleViolation(
                "ERR_RABBITMQ_LEFT_OPEN",
                f"{self._test.nodeid} left a consumer on {self.server.key} that cannot be cancelled",
                "\n".join(f"it came back to the queue {queue.name!r}" for queue in returned),
                "Stop it before the test ends, or start it in a wider fixture.",
            )
        if stuck:
            raise RuleViolation(
                "ERR_RABBITMQ_UNACKNOWLEDGED",
                f"{self._test.nodeid} left messages with a worker of {self.server.key} that outlives it",
                "\n".join(f"{queue.name}: {number} unacknowledged" for queue, number in stuck.items()),
                "Wait in the test until the worker has finished, or give its process `restart = true`.",
            )
        if replayed:
            raise RuleViolation(
                "ERR_RABBITMQ_STREAM_KEPT",
                f"{self._test.nodeid} read a stream of {self.server.key} that keeps earlier tests' messages",
                "\n".join(f"{stream.name}: it has a consumer that outlives tests" for stream in replayed),
                'Consume from the offset "next", or end the other consumer after each test.',
            )

    def close(self) -> None:
        """Close every connection, and remove the virtual host and the user from a shared broker."""
        self._closing.close()

    def _logged_in(self, url: SplitResult) -> str:
        return with_login(url.geturl(), self.user, self.password)

    def _queues(self) -> dict[Address, Queue]:
        queues = self._inventory.queues()
        return {address: queue for address, queue in queues.items() if address.vhost == self.vhost}

    def _read(self, address: Address, queue: Queue | None, limit: int | None = None) -> list[Message]:
        __tracebackhide__ = True
        if queue is None:
            return []
        if not queue.is_readable:
            raise invalid(
                f"{address.name!r} cannot be read: it is {'exclusive' if queue.exclusive else 'a stream'}",
                "Bind a queue of the test's own to the same exchange, and read that.",
            )
        if queue.type == "classic":
            return self._amqp.read(address, limit=limit)
        # A quorum queue counts each look as a failed delivery, and drops the message after 20.
        if messages := self._amqp.read(address, take=True):
            routes = Routes(self._inventory.definitions())
            self._amqp.put_back(address, messages, partial(routes.leads_only_to, queue=address))
        return messages[:limit]

    def _new_dead_letters(self, awaited: str) -> Iterator[Message]:
        routes, queues = Routes(self._inventory.definitions()), self._queues()
        onward = {source: routes.dead_letter_queues(source) for source in routes.queues}
        targets = set().union(*onward.values())
        for address, queue in queues.items():
            if address.name == awaited or not queue.is_readable:
                continue
            if self._dead_letters is not None:
                named, is_last_stop = address.name in self._dead_letters, False
            else:
                # A queue that passes its own dead letters on is a step of a retry.
                named = bool(_DEAD_LETTER_NAME.search(address.name)) and not onward.get(address)
                is_last_stop = address in targets and not onward.get(address)
            saved = [kept.body for kept in self.states[-1].messages.get(address, ())]
            if not (named or is_last_stop):
                continue
            for message in self._read(address, queue):
                if message.body in saved:
                    saved.remove(message.body)
                elif named or _has_failed(message, awaited):
                    yield message

    def _describe_routes(self) -> str:
        bindings = (item.fields for item in self._inventory.definitions() if item.kind == "bindings")
        return "\n".join(
            sorted(
                "{source} -> {destination} by {routing_key!r}".format_map(binding)
                for binding in bindings
                if binding["vhost"] == self.vhost
            )
        )


def _has_failed(message: Message, awaited: str) -> bool:
    """Whether the broker dead-lettered the message. Expiry in another queue is only a delay."""
    return message.death is not None and (message.death[1] != "expired" or message.death[0] == awaited)


def _show(messages: list[Message]) -> str:
    return "\n".join(map(str, messages[:_MESSAGES_SHOWN]))
