import random
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile

import pytest
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from seamkit import ConfigError, OracleFailed, eventually
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.kafka.wire import Broker
from support.leases import service

TABLE = {"server": "dedicated", "faults": True, "topics": ["declared"]}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    root = tmp_path_factory.mktemp("broker")
    with Run(Project.from_table(root, {"provider": "native", "services": {"kafka": TABLE}})) as run:
        yield run.lease("kafka")


@pytest.fixture
def kafka(broker):
    yield broker
    while len(broker.states) > 1:
        broker.drop_checkpoint()
    broker.reset()


def client(kind, kafka, **settings):
    return kind({"bootstrap.servers": kafka.bootstrap_servers, "log_level": 0, **settings})


def reader(kafka, topic, group="app"):
    consumer = client(Consumer, kafka, **{"group.id": group, "auto.offset.reset": "earliest"})
    consumer.subscribe([topic])
    return closing(consumer)


def values(kafka, topic):
    return [record.value for record in kafka.records(topic)]


def names(kafka):
    admin = client(AdminClient, kafka)
    topics = {name for name in admin.list_topics(timeout=60).topics if not name.startswith("__")}
    return topics, {each.group_id for each in admin.list_consumer_groups().result().valid}


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.slow
def test_topics_are_made_on_first_use_and_go_with_the_test(kafka, idempotent):
    producer = client(Producer, kafka, **{"enable.idempotence": idempotent})
    for value in (b"first", b"second"):
        assert values(kafka, "orders") == []
        producer.produce("orders", value)
        assert (producer.flush(60), values(kafka, "orders")) == (0, [value])
        with reader(kafka, "orders") as consumer:
            assert consumer.poll(60).value() == value
        assert (names(kafka), kafka.activity()) == (({"declared", "orders"}, {"app"}), "written")
        kafka.reset()
        assert (names(kafka), kafka.activity()) == (({"declared"}, set()), "none")


@pytest.mark.slow
def test_a_consumer_that_was_left_goes_and_an_undeclared_dead_letter_topic_is_watched(kafka):
    kafka.produce("orders-dlq", "lost-1")
    with pytest.raises(OracleFailed, match="went to orders-dlq"):
        kafka.wait_for_record("orders", "lost-1")
    with reader(kafka, "orders-dlq") as consumer:
        assert consumer.poll(60).value() == b"lost-1"
        with pytest.warns(UserWarning, match="was left in the group 'app'"):
            kafka.reset()


@pytest.mark.slow
def test_a_wide_fixtures_topic_comes_back_with_its_settings_and_records(kafka):
    admin = client(AdminClient, kafka)
    admin.create_topics([NewTopic("prices", 2, config={"cleanup.policy": "compact"})])["prices"].result()
    kafka.produce("prices", "kept", key="k", partition=1)
    kafka.checkpoint()
    kafka.produce("prices", "test", key="k", partition=1)
    kafka.reset()
    assert (kafka.activity(), values(kafka, "prices")) == ("none", [b"kept"])
    admin.delete_topics(["prices"])["prices"].result()
    kafka.reset()
    assert (kafka.activity(), [record.partition for record in kafka.records("prices")]) == ("none", [1])


@pytest.mark.slow
def test_clients_cannot_get_round_a_fault_and_oracles_do(kafka):
    producer = client(Producer, kafka)
    [advertised] = producer.list_topics(timeout=60).brokers.values()
    assert (advertised.host, advertised.port) == (kafka.host, kafka.port)
    with kafka.network.down():
        producer.produce("declared", "held back")
        kafka.produce("declared", "direct")
        assert (producer.flush(0.3), values(kafka, "declared")) == (1, [b"direct"])
    assert (producer.flush(60), values(kafka, "declared")) == (0, [b"direct", b"held back"])


def survives_a_restart(kafka):
    kafka.produce("orders", "committed")
    with reader(kafka, "orders") as consumer:
        consumer.commit(consumer.poll(60), asynchronous=False)
    kafka.restart()
    eventually(lambda: values(kafka, "orders") == [b"committed"], timeout=60)
    assert kafka.committed("app", "orders") == {0: 1}
    kafka.reset()
    assert names(kafka) == ({"declared"}, set())


@pytest.mark.slow
def test_a_restart_keeps_records_and_offsets(kafka):
    survives_a_restart(kafka)


def test_so_it_does_under_compose(docker, tmp_path):
    with Run(Project.from_table(tmp_path, {"provider": "compose", "services": {"kafka": TABLE}})) as run:
        kafka = run.lease("kafka")
        [advertised] = client(Producer, kafka).list_topics(timeout=60).brokers.values()
        assert advertised.port == kafka.port
        survives_a_restart(kafka)


@pytest.mark.parametrize("table", [{"faults": True}, {"local_port": 9092}])
def test_a_relay_needs_a_dedicated_broker(tmp_path, table):
    with pytest.raises(ConfigError, match='need server = "dedicated"'):
        service(tmp_path, "kafka", **table)


def done(futures):
    return [future.result() for future in futures.values()]


def write_at_random(kafka, admin, chance):
    def configure(kind, name, setting, value):
        entry = ConfigEntry(setting, str(value), incremental_operation=AlterConfigOpType.SET)
        done(admin.incremental_alter_configs([ConfigResource(kind, name, incremental_configs=[entry])]))

    def produce(topic, number):
        producer = client(Producer, kafka, **{"linger.ms": 0})
        done(admin.describe_configs([ConfigResource("topic", topic)]))
        producer.produce(topic, str(number), "key", partition=0)
        assert producer.flush(60) == 0

    def commit(topic, number):
        [end] = done(admin.list_offsets({TopicPartition(topic, 0): OffsetSpec.latest()}))
        offsets = ConsumerGroupTopicPartitions(f"group-{number}", [TopicPartition(topic, 0, end.offset)])
        done(admin.alter_consumer_group_offsets([offsets]))

    def limit(topic, number):
        with Broker((kafka.host, kafka.port)) as broker:
            broker.set_quota(((("client-id", topic),), "producer_byte_rate"), number * 1e6)

    info = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096)
    steps = [
        *[produce] * 4,
        commit,
        limit,
        lambda topic, number: done(admin.create_topics([NewTopic(topic, number)])),
        lambda topic, number: done(admin.create_partitions([NewPartitions(topic, number)])),
        lambda topic, number: done(admin.delete_topics([topic])),
        lambda topic, number: configure("topic", topic, "max.message.bytes", number * 10**6),
        lambda topic, number: configure("broker", "1", "message.max.bytes", number * 10**6),
        lambda topic, number: done(
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion(topic, info, b"pw")])
        ),
    ]
    for step in chance.choices(steps, k=6):
        with suppress(KafkaException):
            step(chance.choice(["declared", "other"]), chance.randrange(1, 4))


def dump(kafka, admin):
    topics, groups = names(kafka)
    found = {"users": set(admin.describe_user_scram_credentials().result())}
    with Broker((kafka.host, kafka.port)) as broker:
        found["quotas"] = {key: value for key, value in broker.quotas().items() if "seamkit" not in str(key)}
    for resource in [ConfigResource("broker", "1"), *(ConfigResource("topic", topic) for topic in topics)]:
        [entries] = done(admin.describe_configs([resource]))
        found[resource.name] = {name: entry.value for name, entry in entries.items()}
    settings = {"group.id": "dump", "enable.auto.commit": False, "enable.partition.eof": True}
    for topic in topics:
        with closing(client(Consumer, kafka, **settings, **{"fetch.wait.max.ms": 1})) as consumer:
            partitions = len(consumer.list_topics(topic, 60).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
            messages = list(
                takewhile(lambda message: not message.error(), iter(partial(consumer.poll, 60), None))
            )
        found[topic, "records"] = partitions, [(message.key(), message.value()) for message in messages]
        for group in groups:
            asked = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0)])
            [at] = done(admin.list_consumer_group_offsets([asked]))[0].topic_partitions
            if at.offset >= 0:
                found[topic, group] = sum(message.offset() < at.offset for message in messages)
    return found


@pytest.mark.parametrize("rounds", [6, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_after_random_writes_a_reset_gives_the_same_dump(kafka, rounds):
    admin = client(AdminClient, kafka)
    chance, dumps = random.Random(rounds), [dump(kafka, admin)]
    for _ in range(rounds):
        write_at_random(kafka, admin, chance)
        if chance.random() < 0.5:
            kafka.checkpoint()
            dumps.append(dump(kafka, admin))
            write_at_random(kafka, admin, chance)
        elif len(dumps) > 1 and chance.random() < 0.8:
            kafka.drop_checkpoint()
            dumps.pop()
        kafka.reset()
        assert (kafka.activity(), dump(kafka, admin)) == ("none", dumps[-1])
