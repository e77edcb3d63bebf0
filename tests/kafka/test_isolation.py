import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic

from seamkit import ConfigError, Owner, RuleViolation, eventually
from seamkit.spi import LeaseRequest
from support.leases import open_lease, service

pytestmark = pytest.mark.filterwarnings("error")
PROTOCOLS = pytest.mark.parametrize("protocol", ["classic", "consumer"])
TWO_CONSUMERS = """
import signal, sys
from confluent_kafka import Consumer

servers, topic, group, protocol = sys.argv[1:]
settings = {"group.id": group, "group.protocol": protocol, "auto.offset.reset": "earliest"}
reader, standby = (Consumer({"bootstrap.servers": servers, "client.id": "killed"} | settings) for _ in "12")
reader.subscribe([topic])
reader.commit(reader.poll(60), asynchronous=False)
standby.subscribe([topic])
signal.pause()
"""


def take(consumer):
    message = consumer.poll(60)
    consumer.commit(message, asynchronous=False)
    return message.value()


def values(lease):
    return [record.value for record in lease.records("orders")]


def done(futures):
    return [future.result() for future in futures.values()]


def members(admin, group):
    return done(admin.describe_consumer_groups([group]))[0].members


def topics_of(admin, lease):
    found = admin.list_topics(timeout=60).topics
    return {
        name.removeprefix(lease.prefix): len(topic.partitions)
        for name, topic in found.items()
        if name.startswith(lease.prefix)
    }


@PROTOCOLS
def test_records_and_offsets_are_gone_under_the_same_names(bus, subscriber, protocol):
    group, names = f"billing-{protocol}", dict(bus.topics)
    bus.produce("orders", "first")
    bus.produce("orders", "never read")
    consumer = subscriber(bus, group, **{"group.protocol": protocol})
    assert take(consumer) == b"first"
    assert bus.committed(group, "orders") == {0: 1}
    consumer.close()

    bus.reset()

    assert (bus.topics, values(bus), bus.committed(group, "orders")) == (names, [], {})
    bus.produce("orders", "second")
    assert take(subscriber(bus, group, **{"group.protocol": protocol})) == b"second"


def test_no_record_reaches_the_next_test_in_a_clients_buffer(bus):
    settings, topic = {"bootstrap.servers": bus.bootstrap_servers}, bus.topic("orders")
    with (
        Producer(settings | {"linger.ms": 60_000}) as producer,
        Consumer(settings | {"group.id": "unused", "enable.auto.commit": False}) as consumer,
    ):
        for value in ("read", "fetched and never read"):
            bus.produce("orders", value)
        consumer.assign([TopicPartition(topic, 0, 0)])
        assert consumer.poll(60).value() == b"read"
        producer.produce(topic, "never flushed")

        bus.reset()

        producer.produce(topic, "next")
        assert producer.flush(60) == 0
        assert (values(bus), consumer.poll(60).value()) == ([b"next"], b"next")


def test_a_client_that_the_application_has_dropped_is_not_kept_alive(bus):
    ended = []

    class Own(Producer):
        def __del__(self):
            ended.append(True)

    producer = Own({"bootstrap.servers": bus.bootstrap_servers})
    bus.activity()
    del producer
    bus.reset()
    assert ended


def test_another_worker_in_the_same_group_keeps_its_records_offsets_and_member(lease_of, subscriber):
    mine, theirs = lease_of(), lease_of()
    for lease, value in ((mine, "mine"), (theirs, "theirs")):
        lease.produce("orders", value)
    own = subscriber(mine, "both")
    assert take(own) == b"mine"
    own.close()
    other = subscriber(theirs, "both")
    assert take(other) == b"theirs"
    member = other.memberid()

    mine.reset()

    assert (values(mine), mine.committed("both", "orders")) == ([], {})
    assert (values(theirs), theirs.committed("both", "orders")) == ([b"theirs"], {0: 1})
    theirs.produce("orders", "more")
    assert (take(other), other.memberid()) == (b"more", member)


@PROTOCOLS
def test_killed_consumers_do_not_keep_the_partition(bus, admin, subscriber, project, protocol):
    group = bus.group("billing")
    bus.produce("orders", "first")
    child = project.spawn(
        [sys.executable, "-c", TWO_CONSUMERS, bus.bootstrap_servers, bus.topic("orders"), group, protocol]
    )
    bus.wait_for_commit(group, "orders", timeout=60)
    eventually(lambda: len(members(admin, group)) == 2, timeout=60)
    child.kill()

    with pytest.warns(
        UserWarning, match=r"(?s)ERR_KAFKA_LEFT_OPEN.*'killed' was left in the group 'billing'"
    ):
        bus.reset()

    assert bus.committed(group, "orders") == {}
    assert members(admin, group) == []
    bus.produce("orders", "second")
    assert take(subscriber(bus, group, **{"group.protocol": protocol})) == b"second"


def test_offsets_go_even_where_another_workers_consumer_keeps_the_group_going(lease_of, subscriber):
    mine, theirs = lease_of(), lease_of()
    pair = [subscriber(each, "busy", **{"heartbeat.interval.ms": 100}) for each in (mine, theirs)]
    eventually(lambda: all([each.poll(0) or each.assignment() for each in pair]), timeout=60)  # noqa: C419
    mine.produce("orders", "first")
    assert take(pair[0]) == b"first"

    with pytest.warns(UserWarning, match="was left in the group 'busy'"):
        mine.reset()

    assert (values(mine), mine.committed("busy", "orders")) == ([], {})
    theirs.produce("orders", "more")
    assert pair[1].poll(60).value() == b"more"


def test_a_lasting_group_reads_on_across_tests(lease_of, subscriber):
    bus = lease_of(lasting_groups=["app"])
    consumer = subscriber(bus, bus.group("app"))
    for value in (b"first", b"second"):
        bus.produce("orders", value)
        assert take(consumer) == value
        member = consumer.memberid()
        bus.reset()
    assert (bus.committed(bus.group("app"), "orders"), consumer.memberid()) == ({0: 2}, member)


def test_only_committed_transactions_are_records(bus, in_transaction):
    in_transaction(bus, "aborted").abort_transaction(60)
    producer = in_transaction(bus, "committed")
    assert values(bus) == []
    producer.commit_transaction(60)
    assert eventually(lambda: values(bus), timeout=60) == [b"committed"]
    bus.reset()
    assert values(bus) == []


def test_a_transaction_left_open_does_not_hold_back_the_next_test(bus, in_transaction, subscriber):
    in_transaction(bus, "left open")
    assert values(bus) == []

    with pytest.warns(UserWarning, match="a transaction was left open on 'orders'"):
        bus.reset()

    bus.produce("orders", "next")
    assert (values(bus), take(subscriber(bus, bus.group("billing")))) == ([b"next"], b"next")


def compact(admin, topic):
    entry = ConfigEntry("cleanup.policy", "compact", incremental_operation=AlterConfigOpType.SET)
    done(admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=[entry])]))
    eventually(lambda: policy(admin, topic) == "compact", timeout=60)


def policy(admin, topic):
    [entries] = done(admin.describe_configs([ConfigResource("topic", topic)]))
    return entries["cleanup.policy"].value


def test_changes_to_the_topics_themselves_are_undone(lease_of, admin):
    bus = lease_of(topics=["orders", "grown", "deleted"])
    bus.produce("orders", "old", key="k")
    compact(admin, bus.topic("orders"))
    done(admin.create_partitions([NewPartitions(bus.topic("grown"), 3)]))
    done(admin.delete_topics([bus.topic("deleted")]))
    done(admin.create_topics([NewTopic(bus.prefix + "extra", 1)]))
    eventually(lambda: topics_of(admin, bus) == {"orders": 1, "grown": 3, "extra": 1}, timeout=60)

    bus.reset()

    assert topics_of(admin, bus) == {"orders": 1, "grown": 1, "deleted": 1}
    assert policy(admin, bus.topic("orders")) == "delete"
    bus.produce("orders", "new")
    assert values(bus) == [b"new"]


def test_offsets_committed_without_joining_are_gone_too(bus, subscriber):
    consumer = subscriber(bus, bus.group("manual"))
    consumer.unsubscribe()
    consumer.commit(offsets=[TopicPartition(bus.topic("orders"), 0, 500)], asynchronous=False)
    assert bus.committed(bus.group("manual"), "orders") == {0: 500}
    bus.reset()
    assert bus.committed(bus.group("manual"), "orders") == {}


def test_two_keys_of_one_worker_do_not_reset_each_other(server, tmp_path, admin):
    owner = Owner.current()
    short, long = (
        open_lease(replace(server, key=key), tmp_path, "kafka", owner, topics=["orders"])
        for key in ("bus", "bus_two")
    )
    long.produce("orders", "kept")
    short.reset()
    short.close()
    assert values(long) == [b"kept"]
    long.close()
    eventually(lambda: topics_of(admin, short) == topics_of(admin, long) == {}, timeout=60)


@pytest.mark.parametrize("stranger", ["older than the lease", "reads a topic of its own"])
def test_on_a_bridge_a_strangers_consumer_that_matches_our_topics_stays(server, admin, lease_of, stranger):
    bridged, name = replace(server, provider="bridge", shared=True), f"audit-{Owner.current().run}"
    settings = {"auto.offset.reset": "earliest", "topic.metadata.refresh.interval.ms": 100}
    address = {"bootstrap.servers": server.url.removeprefix("kafka://"), "group.id": name}
    done(admin.create_topics([NewTopic(name, 1)]))
    with closing(Consumer(address | settings)) as audit:
        if stranger == "older than the lease":
            audit.subscribe([f"^.*{name}$"])
            eventually(lambda: audit.poll(0) or audit.assignment(), timeout=60)
            done(admin.delete_topics([name]))
        bus = lease_of(on=bridged, topics=[name], trust_bridge=True)
        if stranger != "older than the lease":
            audit.subscribe([f"^.*{name}$"])
        bus.produce(name, "seen")
        eventually(lambda: (message := audit.poll(0.1)) and message.value() == b"seen", timeout=60)
        [member] = members(admin, name)

        bus.reset()

        assert [each.member_id for each in members(admin, name)] == [member.member_id]
        assert bus.records(name) == []
    if stranger != "older than the lease":
        with pytest.raises(ConfigError, match=rf"(?s)BRIDGE_UNSAFE.*{name}.*trust_bridge"):
            lease_of(on=bridged)
        done(admin.delete_topics([name]))
    eventually(lambda: name not in admin.list_topics(timeout=60).topics, timeout=60)


def test_on_a_bridge_the_tests_own_consumer_is_still_removed(server, lease_of, subscriber):
    bus = lease_of(on=replace(server, provider="bridge", shared=True))
    bus.produce("orders", "first")
    assert take(subscriber(bus, "unprefixed")) == b"first"
    with pytest.warns(UserWarning, match="was left in the group 'unprefixed'"):
        bus.reset()


def test_checkpoints_are_a_stack_and_keep_records_and_what_groups_have_read(bus, subscriber):
    group = bus.group("billing")
    assert bus.activity() == "none"
    bus.produce("orders", "read", key="k", headers={"by": "session"})
    bus.produce("orders", "unread")
    consumer = subscriber(bus, group)
    assert take(consumer) == b"read"
    consumer.close()
    assert (bus.activity(), bus.checkpoint(), bus.activity()) == ("written", True, "none")
    bus.produce("orders", "module")
    bus.checkpoint()

    for _ in range(2):
        consumer = subscriber(bus, group)
        assert (take(consumer), bus.activity()) == (b"unread", "written")
        consumer.close()
        bus.produce("orders", "test")
        assert (bus.activity(), bus.activity()) == ("written", "none")
        bus.reset()
        assert (bus.activity(), values(bus)) == ("none", [b"read", b"unread", b"module"])
    bus.drop_checkpoint()
    bus.reset()
    first, _ = bus.records("orders")
    assert (first.key, first.headers, bus.lag(group, "orders")) == (b"k", {"by": b"session"}, 1)
    bus.drop_checkpoint()
    bus.reset()
    assert (bus.activity(), values(bus), bus.committed(group, "orders")) == ("none", [], {})


def test_a_consumer_that_ran_at_the_checkpoint_reads_on(bus, subscriber):
    consumer = subscriber(bus, bus.group("session"))
    eventually(lambda: consumer.poll(0) or consumer.assignment(), timeout=60)
    member = consumer.memberid()
    bus.checkpoint()
    for value in (b"first", b"second"):
        bus.produce("orders", value)
        assert take(consumer) == value
        bus.reset()
    assert consumer.memberid() == member


def test_a_consumer_that_still_runs_fails_the_test(bus, subscriber, monkeypatch):
    monkeypatch.setattr("seamkit.services.kafka.groups.REJOIN_TIMEOUT", 60)
    consumer, stop = subscriber(bus, bus.group("loop"), **{"heartbeat.interval.ms": 100}), threading.Event()
    eventually(lambda: consumer.poll(0) or consumer.assignment(), timeout=60)

    def consume():
        while not stop.is_set():
            consumer.poll(0.05)

    thread = threading.Thread(target=consume)
    thread.start()
    try:
        with pytest.raises(RuleViolation, match=r"(?s)ERR_KAFKA_LEFT_OPEN.*'loop', and still runs"):
            bus.reset()
    finally:
        stop.set()
        thread.join()


def test_a_topic_without_the_prefix_fails_the_run_that_left_it(server, admin, tmp_path):
    run = Owner.current().run
    first, last = (open_lease(server, tmp_path, "kafka", Owner.current(run), topics=["a"]) for _ in range(2))
    done(admin.create_topics([NewTopic("stray", 1)]))
    first.close()
    with pytest.raises(RuleViolation, match=r"ERR_KAFKA_NOT_UNDONE.*the topic stray"):
        last.close()
    eventually(lambda: "stray" not in admin.list_topics(timeout=60).topics, timeout=60)


def test_a_seams_reads_count_for_the_worker_that_sent_them(server, tmp_path, lease_of):
    request = LeaseRequest(server, Owner.current(), is_seam=True)
    with closing(service(tmp_path, "kafka", topics=["orders"]).lease(request)) as bus:
        lease_of().produce("orders", "another worker's")
        bus.evidence()
        assert bus.activity() == "none"
        with closing(Consumer({"bootstrap.servers": bus.bootstrap_servers, "group.id": "unused"})) as reader:
            assert reader.get_watermark_offsets(TopicPartition(bus.topic("orders"), 0), 60) == (0, 0)
        assert (bus.activity(), bus.activity(), values(bus), bus.activity()) == ("read", "none", [], "read")
