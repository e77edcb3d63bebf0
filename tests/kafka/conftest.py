from contextlib import ExitStack

import pytest
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient

from support.leases import open_lease


@pytest.fixture(scope="session")
def server(servers):
    return servers("kafka")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("seamkit.services.kafka.groups.REJOIN_TIMEOUT", 0.1)


@pytest.fixture
def admin(server):
    return AdminClient({"bootstrap.servers": server.url.removeprefix("kafka://")})


@pytest.fixture
def lease_of(server, tmp_path):
    with ExitStack() as stack:

        def make(owner=None, topics=("orders", "orders-dlq"), on=server, **config):
            lease = open_lease(on, tmp_path, "kafka", owner, topics=topics, **config)
            stack.callback(lease.close)
            return lease

        yield make


@pytest.fixture
def bus(lease_of):
    return lease_of()


@pytest.fixture
def subscriber(lease_of):
    """An application's consumer of `orders`, from the earliest offset."""
    made = []

    def make(lease, group="billing", **settings):
        usual = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "fetch.wait.max.ms": 10}
        made.append(
            Consumer({"bootstrap.servers": lease.bootstrap_servers, "group.id": group} | usual | settings)
        )
        made[-1].subscribe([lease.topic("orders")])
        return made[-1]

    yield make
    for consumer in made:
        consumer.close()


@pytest.fixture
def in_transaction():
    """A producer that has written `value` in a transaction, and not ended it."""

    def begin(lease, value):
        producer = Producer(
            {"bootstrap.servers": lease.bootstrap_servers, "transactional.id": lease.group("writer")}
        )
        producer.init_transactions(60)
        producer.begin_transaction()
        producer.produce(lease.topic("orders"), value)
        assert producer.flush(60) == 0
        return producer

    return begin
