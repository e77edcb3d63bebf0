import warnings
from contextlib import suppress

import pika
import pytest

from seamkit.services.rabbitmq.admin import Management
from support.leases import open_lease


@pytest.fixture
def server(servers):
    return servers("rabbitmq")


@pytest.fixture
def api(server):
    with Management(server) as made:
        yield made


@pytest.fixture
def lease(server, tmp_path):
    made = open_lease(server, tmp_path, "rabbitmq")
    yield made
    made.close()


@pytest.fixture
def connect():
    """`connect(url)` is a channel of a new connection, as an application would open it."""
    opened = []

    def connect(url):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            opened.append(pika.BlockingConnection(pika.URLParameters(url)))
        channel = opened[-1].channel()
        channel.confirm_delivery()
        return channel

    yield connect
    for connection in opened:
        with suppress(pika.exceptions.AMQPError):
            connection.close()


@pytest.fixture
def channel(lease, connect):
    return connect(lease.url)
