"""Whole projects, as their owners would run them."""

import socket
import tomllib

import psutil
import pytest

from support.bridge import bridge

TASKS = """
    import os
    from celery import Celery

    app = Celery("tasks", broker=os.environ["CELERY_BROKER_URL"], backend="rpc://")

    @app.task
    def add(a, b):
        return a + b

    @app.task(ignore_result=True)
    def invoice(order):
        with app.connection_for_write() as connection, connection.SimpleQueue("invoices") as queue:
            queue.put({"order": order})
"""
CELERY_TESTS = """
    import pytest
    from tasks import add, invoice

    PIDS = set()

    @pytest.mark.parametrize("order", [1, 2, 3])
    def test_an_invoice_is_written(rabbitmq, worker, order):
        assert rabbitmq.messages("invoices") == []
        invoice.delay(order)
        assert rabbitmq.wait_for_message("invoices", timeout=60).json() == {"order": order}
        assert add.delay(order, 1).get(timeout=60) == order + 1
        PIDS.add(worker.pid)
        assert len(PIDS) == 1 and "onnection to broker lost" not in worker.logs()
"""
DEDICATED_TESTS = """
    from contextlib import suppress
    import pika, pytest
    from seamkit.network.http import HttpClient

    def connect(mq, vhost="shop"):
        login = pika.PlainCredentials("app", "p@ss/word")
        channel = pika.BlockingConnection(pika.ConnectionParameters(mq.host, mq.port, vhost, login)).channel()
        channel.confirm_delivery()
        return channel

    @pytest.mark.parametrize("again", range(2))
    def test_virtual_hosts_and_users_are_reset(mq, again):
        with HttpClient(mq.management_url) as api:
            assert api.request("PUT", "/api/vhosts/other", json={}).status == 201
            assert api.request("PUT", "/api/users/bob", json={"password": "x", "tags": ""}).status == 201
            with connect(mq, "other").connection as connection:
                connection.channel().queue_declare("jobs")
            assert mq.activity() == "written"
            assert api.request("DELETE", "/api/vhosts/shop").status == 204

    def test_a_sweep_meets_each_request(mq, fault_sweep):
        outcomes = []
        for fault in fault_sweep(mq):
            with fault, suppress(pika.exceptions.AMQPError):
                channel = connect(mq)
                channel.queue_declare("jobs")
                channel.basic_publish("", "jobs", b"x" * 200_000)
                channel.connection.close()
            outcomes.append(len(mq.messages("jobs")))
        assert outcomes == [1, 0, 0, 0, 1]

    def test_a_restart_keeps_what_was_confirmed(mq):
        with connect(mq).connection as connection:
            connection.channel().queue_declare("jobs", durable=True)
        mq.publish("jobs", b"kept")
        mq.restart()
        assert mq.wait_for_message("jobs").body == b"kept"

    def test_it_is_clean_afterwards(mq):
        assert mq.messages("jobs") == []
"""


@pytest.mark.slow
def test_a_celery_worker_keeps_consuming_through_resets(project, server):
    project.configure("""
        [tool.seamkit]

        [tool.seamkit.services.rabbitmq]
        start = "eager"
        export = { CELERY_BROKER_URL = "{url}" }

        [tool.seamkit.services.worker]
        type = "process"
        command = "{python} -m celery -A tasks worker --pool solo --loglevel info --without-mingle"
        depends_on = ["rabbitmq"]
        ready = { log = "ready\\\\." }
    """)
    project.write("tasks.py", TASKS)
    project.write("test_tasks.py", CELERY_TESTS)
    result = project.pytest(env=bridge("rabbitmq", server))
    result.assert_outcomes(passed=3)
    assert "ERR_RABBITMQ" not in result.stdout.str()


def test_a_native_broker_has_two_loopback_ports_and_no_epmd(server):
    family = psutil.Process(server.pid).children(recursive=True)
    [beam] = [each for each in family if each.name().startswith("beam")]
    assert [each.laddr.ip for each in beam.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"] * 2
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(beam.environ()["ERL_EPMD_PORT"])))


@pytest.mark.slow
def test_a_dedicated_broker(project):
    project.configure("""
        [tool.seamkit]

        [tool.seamkit.services.mq]
        type = "rabbitmq"
        server = "dedicated"
        database = "shop"
        user = "app"
        password = "p@ss/word"
        faults = true
    """)
    project.write("test_dedicated.py", DEDICATED_TESTS)
    project.pytest().assert_outcomes(passed=5)


COMPOSE = """
    services:
      mq:
        image: rabbitmq:3-management
        environment:
          RABBITMQ_DEFAULT_USER: shop
          RABBITMQ_DEFAULT_PASS: cake
          RABBITMQ_DEFAULT_VHOST: orders
"""


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"requirements.txt": "pika", "app.py": "import pika\npika.BlockingConnection()"},
            {"local_port": 5672, "password": ""},
        ),
        (
            {"requirements.txt": "celery", "app.py": "Celery(broker='pyamqp://guest@localhost//')"},
            {"local_port": 5672, "user": "guest"},
        ),
        (
            {"compose.yaml": COMPOSE, "app.py": "import os\nos.environ['CELERY_BROKER_URL']"},
            {
                "database": "orders",
                "user": "shop",
                "password": "cake",
                "export": {"CELERY_BROKER_URL": "{url}"},
            },
        ),
        ({"requirements.txt": "celery\nkombu\namqp\nredis"}, None),
    ],
)
def test_init_proposes_it(project, files, expected):
    for name, text in (files | {"tests/test_it.py": "def test_it(): ..."}).items():
        project.write(name, text)
    assert project.cli("init").ret == 0
    table = tomllib.loads((project.root / "pyproject.toml").read_text())["tool"]["seamkit"]["services"]
    if expected is None:
        assert "rabbitmq" not in table
    else:
        assert table["rabbitmq"].items() >= ({"server": "dedicated"} | expected).items()
