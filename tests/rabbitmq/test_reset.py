import random
import sys
import threading
from contextlib import closing, suppress
from functools import partial

import kombu
import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker

from seamkit import RuleViolation, eventually
from seamkit.config.project import Project
from seamkit.network.http import HttpClient
from seamkit.runtime.run import Run
from seamkit.services.rabbitmq import reset
from seamkit.services.rabbitmq.admin import LIVE, Management, path
from support.leases import open_lease

QUORUM = {"durable": True, "arguments": {"x-queue-type": "quorum"}}


@pytest.fixture
def held(api, lease):
    """Everything in the lease's virtual host, by the broker's own listings."""

    def held():
        kinds = ("queues", "exchanges", "bindings", "policies")
        listed = {kind: api.call("GET", path(kind, lease.vhost) + LIVE) for kind in kinds}
        keys = ("name", "source", "destination", "routing_key", "arguments", "durable")
        return {kind: sorted(str([each.get(key) for key in keys]) for each in listed[kind]) for kind in kinds}

    return held


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(reset, "WORKER_TIMEOUT", 0.5)


def bodies(lease, queue):
    return [message.body for message in lease.messages(queue)]


def test_a_reset_undoes_every_kind_of_thing_and_keeps_the_connection(api, lease, channel, held, monkeypatch):
    monkeypatch.delitem(sys.modules, "kombu")
    clean = held()
    channel.exchange_declare("shop/events ü", "topic")
    channel.exchange_bind("shop/events ü", "amq.topic", "#")
    channel.exchange_bind("amq.fanout", "amq.headers", arguments={"kind": "x"})
    for name, options in {"a/b %2F?": {}, "safe": QUORUM}.items():
        channel.queue_declare(name, **options)
        channel.queue_bind(name, "shop/events ü", "order.*")
    channel.queue_declare("")
    channel.basic_publish("shop/events ü", "order.paid", b"1")
    assert channel.basic_get("a/b %2F?")[2] == b"1"
    api.call("PUT", path("policies", lease.vhost, "ttl"), {"pattern": ".", "definition": {"message-ttl": 1}})
    assert lease.activity() == "written"

    lease.reset()

    assert held() == clean
    assert lease.activity() == "none"
    assert channel.queue_declare("a/b %2F?", durable=True).method.message_count == 0


def test_activity_tells_an_idle_lease_from_a_connection_and_a_message(lease, connect, tmp_path):
    assert lease.activity() == "none"
    channel = connect(lease.url)
    assert lease.activity() == "read"
    channel.queue_declare("jobs")
    lease.checkpoint()
    assert lease.activity() == "none"
    channel.basic_publish("", "jobs", b"1")
    channel.basic_get("jobs", auto_ack=True)
    assert (lease.activity(), lease.activity()) == ("written", "none")
    channel.basic_get("jobs")
    channel.queue_declare("jobs", passive=True)
    assert lease.activity() == "read"
    with closing(open_lease(lease.server, tmp_path, "rabbitmq")) as other:
        connect(other.url).queue_declare("jobs")
        lease.evidence()
        assert lease.activity() == "none"
    assert (lease.messages("jobs"), lease.activity()) == ([], "read")
    with HttpClient(lease.management_url) as web:
        web.request("PUT", "/api" + path("queues", lease.vhost, "by-http"), json={})
    assert lease.activity() == "written"


def test_an_exclusive_queue_goes_with_its_owner_and_a_fixtures_connection_stays(lease, connect, held):
    clean, bystander = held(), connect(lease.url)
    lease.checkpoint()
    owner = connect(lease.url)
    owner.queue_declare("replies", exclusive=True)
    lease.reset()
    assert held() == clean
    bystander.queue_declare("replies", exclusive=True)
    with pytest.raises(AMQPConnectionError, match="seamkit's reset closed"):
        owner.queue_declare("other")
    lease.reset()
    assert held() == clean
    bystander.queue_declare("still open")


def test_kombu_declares_again_what_a_reset_deleted(lease):
    queue = kombu.Queue("tasks", kombu.Exchange("tasks"), "tasks")
    with kombu.Connection(lease.url, transport_options={"confirm_publish": True}) as connection:
        producer = connection.Producer()
        for body in ("first", "second"):
            producer.publish(body, "tasks", exchange="tasks", declare=[queue], retry=True)
            assert bodies(lease, "tasks") == [body.encode()]
            lease.reset()


def test_checkpoints_nest_and_bring_back_what_a_test_deleted_or_changed(lease, channel, held):
    empty = held()
    channel.exchange_declare("events", "topic")
    for name in ("orders", "audit"):
        channel.queue_declare(name, arguments={"x-max-length": 9})
        channel.queue_bind(name, "events", "order.#")
    lease.publish("order.paid", b"\xff", exchange="events", headers={"try": 1})
    lease.checkpoint()
    outer = held()
    lease.publish("orders", b"inner")
    lease.checkpoint()

    channel.queue_delete("audit")
    channel.queue_declare("audit", durable=True)
    channel.queue_unbind("orders", "events", "order.#")
    channel.queue_bind("orders", "events", "a~b/#")
    channel.basic_get("orders", auto_ack=True)
    lease.publish("orders", b"the test's")
    lease.reset()

    assert held() == outer
    assert bodies(lease, "orders") == [b"\xff", b"inner"]
    [message] = lease.messages("audit")
    assert (message.routing_key, message.headers) == ("order.paid", {"try": 1})
    lease.drop_checkpoint()
    lease.reset()
    assert bodies(lease, "orders") == [b"\xff"]
    lease.drop_checkpoint()
    lease.reset()
    assert held() == empty


@pytest.mark.parametrize("options", [{}, QUORUM], ids=["classic", "quorum"])
def test_an_unacknowledged_message_does_not_come_back(lease, channel, connect, options):
    channel.queue_declare("jobs", **options)
    channel.queue_bind("jobs", "amq.direct", "job")
    lease.checkpoint()
    lease.publish("jobs", b"stale")
    assert channel.basic_get("jobs")[2] == b"stale"
    lease.reset()
    channel.close()
    lease.publish("job", b"fresh", exchange="amq.direct")
    assert bodies(lease, "jobs") == [b"fresh"]


def consume(channel, queue, *, auto_ack):
    """Gives a function that lists what has been delivered."""
    got = []
    channel.basic_consume(queue, lambda *delivery: got.append(delivery[3]), auto_ack=auto_ack)

    def delivered():
        channel.connection.process_data_events(0)
        return got

    return delivered


def test_a_fixtures_consumer_keeps_consuming_and_a_tests_own_gives_up_what_it_holds(
    lease, channel, connect, impatient
):
    channel.queue_declare("jobs")
    worker = consume(channel, "jobs", auto_ack=True)
    lease.checkpoint()
    thief = consume(connect(lease.url), "jobs", auto_ack=False)
    for body in (b"1", b"2"):
        lease.publish("jobs", body)
    eventually(lambda: worker() and thief(), timeout=30)

    lease.reset()

    for body in (b"3", b"4"):
        lease.publish("jobs", body)
    eventually(lambda: worker()[-2:] == [b"3", b"4"], timeout=30)


def test_a_lasting_consumer_that_sits_on_a_message_fails_one_test(lease, channel, impatient):
    channel.queue_declare("jobs")
    worker = consume(channel, "jobs", auto_ack=False)
    lease.checkpoint()
    lease.publish("jobs", b"1")
    with pytest.raises(RuleViolation, match=r"(?s)ERR_RABBITMQ_UNACKNOWLEDGED.*jobs: 1 unacknowledged"):
        lease.reset()
    lease.reset()
    assert worker() == [b"1"]


def test_what_a_process_declares_outlasts_checkpoints_even_where_it_comes_late(api, lease, connect):
    lease.checkpoint()
    with lease.dependent_starting():
        process = connect(lease.url)
        process.queue_declare("results")
    process.exchange_declare("dead", "fanout")
    process.queue_declare("parked")
    process.queue_bind("parked", "dead")
    process.queue_declare("late", arguments={"x-dead-letter-exchange": "dead"})
    worker = consume(process, "late", auto_ack=True)
    connect(lease.url).queue_declare("the test's")
    lease.publish("results", b"old")

    lease.drop_checkpoint()
    lease.reset()

    queues = api.call("GET", path("queues", lease.vhost) + LIVE)
    assert {each["name"] for each in queues} == {"results", "late", "parked"}
    assert lease.messages("results") == []
    lease.publish("late", b"new")
    eventually(lambda: worker() == [b"new"], timeout=30)
    assert consume(connect(lease.url), "late", auto_ack=True)() == []
    lease.reset()
    assert process.queue_declare("late", passive=True).method.consumer_count == 1


@pytest.mark.parametrize("options", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_consumer_that_a_test_left_is_cancelled_even_on_a_fixtures_connection(lease, channel, options):
    channel.queue_declare("orders", **options)
    lease.checkpoint()
    left = consume(channel, "orders", auto_ack=True)
    lease.reset()
    lease.publish("orders", b"tea")
    assert (bodies(lease, "orders"), left()) == ([b"tea"], [])
    assert channel.basic_get("orders")[2] == b"tea"


def test_a_consumer_that_comes_back_fails_the_test(lease, channel, monkeypatch):
    monkeypatch.setattr("seamkit.services.rabbitmq.gateway.REJOIN_TIMEOUT", 30)
    channel.queue_declare("orders")
    lease.checkpoint()
    consume(channel, "orders", auto_ack=True)

    def persist():
        channel.start_consuming()
        consume(channel, "orders", auto_ack=True)

    thread = threading.Thread(target=persist)
    thread.start()
    with pytest.raises(RuleViolation, match=r"(?s)ERR_RABBITMQ_LEFT_OPEN.*'orders'"):
        lease.reset()
    thread.join()


def test_a_fixtures_worker_that_connects_late_stays(lease, channel):
    channel.queue_declare("orders")
    lease.checkpoint()
    lease.has_background_clients = lambda: True
    worker = consume(channel, "orders", auto_ack=True)
    lease.reset()
    lease.publish("orders", b"tea")
    assert eventually(worker, timeout=30) == [b"tea"]


def test_a_tests_prefetch_and_transaction_do_not_stay_on_a_channel(lease, channel):
    channel.queue_declare("jobs")
    transacted = channel.connection.channel()
    transacted.tx_select()
    lease.checkpoint()
    channel.basic_qos(prefetch_count=1)
    transacted.basic_publish("", "jobs", b"never committed")
    channel.queue_declare("jobs", passive=True)

    lease.reset()

    transacted.tx_commit()
    for body in (b"1", b"2"):
        lease.publish("jobs", body)
    worker = consume(channel, "jobs", auto_ack=False)
    eventually(lambda: worker() == [b"1", b"2"], timeout=30)


def test_a_fixtures_stream_has_only_the_fixtures_messages(lease, channel):
    channel.queue_declare("log", durable=True, arguments={"x-queue-type": "stream"})
    lease.publish("log", b"kept")
    lease.checkpoint()
    lease.publish("log", b"the test's")
    lease.reset()
    lease.publish("log", b"last")
    channel.basic_qos(prefetch_count=9)
    deliveries = channel.consume("log", arguments={"x-stream-offset": "first"}, inactivity_timeout=30)
    assert [next(deliveries)[2] for _ in range(2)] == [b"kept", b"last"]


def test_no_test_reads_an_earlier_ones_messages_in_a_processs_stream(lease, channel, connect):
    def first_from(offset):
        reader = connect(lease.url)
        reader.basic_qos(prefetch_count=9)
        bodies = []
        reader.basic_consume("log", lambda *got: bodies.append(got[3]), arguments={"x-stream-offset": offset})
        lease.publish("log", b"own")
        eventually(lambda: reader.connection.process_data_events(0.01) or bodies, timeout=30)
        reader.connection.close()
        return bodies[0]

    with lease.dependent_starting():
        channel.queue_declare("log", durable=True, arguments={"x-queue-type": "stream"})
    lease.publish("log", b"earlier")
    lease.reset()
    assert first_from("first") == b"own"
    lease.reset()

    with lease.dependent_starting():
        worker = connect(lease.url)
        worker.basic_qos(prefetch_count=9)
        worker.basic_consume("log", print)
    lease.publish("log", b"earlier")
    lease.reset()
    assert first_from("next") == b"own"
    lease.reset()
    assert first_from("first") == b"earlier"
    with pytest.raises(RuleViolation, match=r"(?s)ERR_RABBITMQ_STREAM_KEPT.*log: it has a consumer"):
        lease.reset()


def write_at_random(lease, chance, connect):
    channel = connect(lease.url)
    with HttpClient(lease.management_url) as web:
        for _ in range(12):
            name, other, number = chance.choice("ab"), chance.choice("ab"), chance.randrange(50, 53)
            vhost, rights = chance.choice([lease.vhost, "extra"]), dict.fromkeys(("write", "read"), other)
            policy = {"pattern": other, "definition": {"max-length": number}}
            where, body = chance.choice(
                [
                    (("vhosts", "extra"), {"description": other, "tags": name}),
                    (("vhost-limits", vhost, "max-queues"), {"value": number}),
                    (("users", name), {"password": other, "tags": chance.choice(["", "monitoring"])}),
                    (("user-limits", name, "max-channels"), {"value": number}),
                    (("permissions", vhost, name), rights | {"configure": ""}),
                    (("topic-permissions", vhost, name), rights | {"exchange": other}),
                    (("global-parameters", name), {"name": name, "value": {"n": number}}),
                    (("policies", vhost, name), policy),
                    (("operator-policies", vhost, name), policy | {"apply-to": "queues"}),
                    (("queues", vhost, name), {"durable": True}),
                    (("exchanges", vhost, name), {"type": chance.choice(["fanout", "topic"])}),
                ]
            )
            web.request(chance.choice(["PUT"] * 4 + ["DELETE"]), "/api" + path(*where), json=body)
            method, arguments = chance.choice(
                [
                    ("queue_declare", (name, False, True)),
                    ("queue_bind", (name, chance.choice([other, "amq.direct"]), other)),
                    ("queue_unbind", (name, other, other)),
                    ("exchange_bind", (name, "amq.topic", other)),
                    *[("basic_publish", (chance.choice(["", other]), name, str(number)))] * 3,
                    ("basic_get", (name, True)),
                    ("queue_purge", (name,)),
                ]
            )
            channel = channel if channel.is_open else channel.connection.channel()
            with suppress(ChannelClosedByBroker):
                getattr(channel, method)(*arguments)
                channel.exchange_declare("amq.direct", passive=True)
    channel.connection.close()


def dump(lease, connect, whole):
    kinds = ["queues", "exchanges", "bindings", "policies", "operator-policies", "vhost-limits"]
    kinds += [
        "vhosts",
        "users",
        "user-limits",
        "permissions",
        "topic-permissions",
        "global-parameters",
    ] * whole
    fields = "name vhost user source destination routing_key type durable arguments description tags value"
    fields += " pattern definition password_hash read write configure exchange"
    found = {}
    with Management(lease.server) as api:
        for kind in kinds:
            listed = api.call("GET", (path(kind) if whole else path(kind, lease.vhost)) + LIVE)
            listed = [entry for entry in listed if entry.get("user") != api.user]
            found[kind] = sorted(str([entry.get(field) for field in fields.split()]) for entry in listed)
    channel = connect(lease.direct_url)
    for name in "ab":
        channel = channel.connection.channel()
        with suppress(ChannelClosedByBroker):
            found[name] = [body for *_, body in iter(partial(channel.basic_get, name), (None, None, None))]
            channel.basic_nack(0, multiple=True)
            channel.queue_declare(name, passive=True)
    channel.connection.close()
    return found


def compare_dumps(lease, connect, rounds, whole):
    chance, dumps = random.Random(rounds), [dump(lease, connect, whole)]
    for _ in range(rounds):
        write_at_random(lease, chance, connect)
        if chance.random() < 0.5:
            dumps.append(dump(lease, connect, whole))
            lease.checkpoint()
            write_at_random(lease, chance, connect)
        elif len(dumps) > 1 and chance.random() < 0.8:
            lease.drop_checkpoint()
            dumps.pop()
        lease.reset()
        assert dump(lease, connect, whole) == dumps[-1]


ROUNDS = pytest.mark.parametrize("rounds", [8, pytest.param(150, marks=pytest.mark.soak)])


@ROUNDS
@pytest.mark.slow
def test_after_random_writes_a_reset_gives_the_same_virtual_host(lease, connect, rounds):
    compare_dumps(lease, connect, rounds, whole=False)


@ROUNDS
@pytest.mark.slow
def test_after_random_writes_a_reset_gives_the_same_broker(tmp_path, connect, rounds):
    services = {"rabbitmq": {"server": "dedicated"}}
    with Run(Project.from_table(tmp_path, {"provider": "native", "services": services})) as run:
        compare_dumps(run.lease("rabbitmq"), connect, rounds, whole=True)
