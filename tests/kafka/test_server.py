import re
import sys
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import yaml
from confluent_kafka.admin import NewTopic

from seamkit import ConfigError, Owner, SeamkitError, eventually
from seamkit.config.project import Project
from seamkit.config.settings import Settings
from seamkit.providers.compose.files import fill_in, read_profile, shipped_folder
from seamkit.runtime.catalog import choose_provider, load_services, pin_of
from seamkit.runtime.run import Run
from seamkit.services.kafka import native
from seamkit.services.kafka.wire import addresses
from support.bridge import bridge
from support.leases import dead_owner, service

EXACTLY_ONCE = """
import sys
from confluent_kafka import Consumer, Producer, TopicPartition

servers, source, target, group = sys.argv[1:]
consumer = Consumer({"bootstrap.servers": servers, "group.id": group, "auto.offset.reset": "earliest"})
consumer.subscribe([source])
producer = Producer({"bootstrap.servers": servers, "transactional.id": group})
producer.init_transactions(60)
message = consumer.poll(60)
producer.begin_transaction()
producer.produce(target, message.value().upper())
position = [TopicPartition(source, 0, message.offset() + 1)]
producer.send_offsets_to_transaction(position, consumer.consumer_group_metadata(), 60)
producer.commit_transaction(60)
consumer.close()
"""
WORKER = """
import os, signal, sys
from confluent_kafka import Consumer

settings = {"group.id": "worker", "auto.offset.reset": "earliest"}
consumer = Consumer({"bootstrap.servers": os.environ["SERVERS"]} | settings)
consumer.subscribe([os.environ["TOPIC"]])
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    while True:
        if message := consumer.poll(0.05):
            print(message.value().decode())
            consumer.commit(message, asynchronous=False)
finally:
    consumer.close()
"""


def at(server, url):
    return replace(server, variables={"URL": url})


def test_only_the_topics_of_a_dead_owner_on_this_machine_are_reaped(server, lease_of, admin, tmp_path):
    users = f"seamkit-{Owner.current().run}-a-users-topic"
    admin.create_topics([NewTopic(users, 1)])[users].result()
    kept = [lease_of(owner, ["a"]) for owner in (Owner.current(), replace(dead_owner(), host="elsewhere"))]
    dead = lease_of(dead_owner(), ["a"])
    kafka = service(tmp_path, "kafka")

    assert kafka.reap(server, dry_run=True) == kafka.reap(server) == [f"topic {dead.topic('a')}"]

    eventually(lambda: dead.topic("a") not in admin.list_topics(timeout=60).topics, timeout=60)
    assert {users, *(lease.topic("a") for lease in kept)} <= set(admin.list_topics(timeout=60).topics)
    admin.delete_topics([users])[users].result()
    eventually(lambda: users not in admin.list_topics(timeout=60).topics, timeout=60)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("kafka://127.0.0.1:1", [("127.0.0.1", 1)]),
        ("PLAINTEXT://localhost:1, PLAINTEXT://[::1]:2", [("localhost", 1), ("::1", 2)]),
        ("localhost", [("localhost", 9092)]),
    ],
)
def test_a_bridge_is_written_as_clients_write_it(server, url, expected):
    assert addresses(at(server, url)) == expected


@pytest.mark.parametrize("url", ["SASL_SSL://localhost:1", "kafka://user:pw@localhost", "localhost:99999"])
def test_a_bridge_that_cannot_work_is_refused(server, url):
    with pytest.raises(ConfigError, match=r"SEAMKIT_SHARED_URL must look like"):
        addresses(at(server, url))


def test_the_probe_passes_over_a_dead_broker_and_refuses_another_protocol(server, servers, tmp_path):
    kafka = service(tmp_path, "kafka")
    assert kafka.probe(at(server, f"127.0.0.1:1,{server.url}")) == "1 broker"
    with pytest.raises(ConnectionError):
        kafka.probe(at(server, servers("s3").url.removeprefix("http://")))


@pytest.mark.slow
def test_a_wrong_advertised_address_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(native.BROKER_SETTINGS, "advertised.listeners", "PLAINTEXT://127.0.0.1:1")
    with (
        Run(Project.from_table(tmp_path, {"provider": "native", "services": {"kafka": {}}})) as run,
        pytest.raises(ConfigError, match=r"ADVERTISED_UNREACHABLE.* on to 127\.0\.0\.1:1,"),
    ):
        run.server("kafka")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"topics": ["a b"]}, "'a b' is not 1 to 160"),
        ({"topics": ["a.b", "a_b"]}, "two are the same"),
        ({"topics": ["failed"], "dead_letters": ["faild"]}, "Did you mean 'failed'"),
        ({"topics": ["orders"], "export": {"T": "{topics[order]}"}}, "export.T .* Did you mean 'orders'"),
        ({"topics": ["orders"], "export": {"T": "{topics.orders}"}}, "export.T .* Write {topics"),
    ],
)
def test_bad_topics_are_refused(tmp_path, table, message):
    with pytest.raises(ConfigError, match=message):
        service(tmp_path, "kafka", **table)


def test_redpanda_is_a_compose_profile_only(tmp_path):
    table = {"provider": "native", "services": {"events": {"type": "kafka", "broker": "redpanda"}}}
    [redpanda] = load_services(Project.from_table(tmp_path, table)).values()
    assert choose_provider(redpanda) == "compose"
    assert pin_of(redpanda, "compose").startswith("redpandadata/redpanda:")


@pytest.mark.slow
def test_a_process_that_consumes_starts_afresh_for_each_test(project, server):
    project.configure("""
        [tool.seamkit.services]
        kafka = { topics = ["in"], export = { SERVERS = "{bootstrap_servers}", TOPIC = "{topics[in]}" } }
        app = { type = "process", command = "{python} worker.py", depends_on = ["kafka"] }
    """)
    project.write("worker.py", WORKER)
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.parametrize("word", ["one", "two"])
        def test_it(app, kafka, word):
            kafka.produce("in", word)
            kafka.wait_for_commit("worker", "in", timeout=60)
            assert app.logs().split() == [word]
        """,
    )
    project.pytest(env=bridge("kafka", server)).assert_outcomes(passed=2, warnings=0)


def test_both_providers_set_the_broker_up_alike():
    given = yaml.safe_load((shipped_folder() / "kafka.yaml").read_text())["services"]["kafka"]["environment"]
    wanted = {
        f"KAFKA_{name.upper().replace('.', '_')}": each for name, each in native.BROKER_SETTINGS.items()
    }
    assert {name: given.get(name) for name in wanted} == wanted


def test_the_native_broker_listens_on_loopback_only(server):
    if not server.pin.startswith("openjdk"):
        pytest.skip("Kafka's own script starts the JVM")
    process = psutil.Process(server.pid)
    listening = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    [archive] = [each.partition("=")[2] for each in process.cmdline() if "SharedArchiveFile" in each]
    assert Path(archive).is_file()


def test_a_transaction_and_a_group_work_from_the_host_and_inside_the_network(docker, project):
    image = fill_in(read_profile("runner", Settings())["services"]["runner"]["image"], {})
    version = docker.run(image, ["python3", "-V"], remove=True, networks=["none"])
    if not version.startswith(f"Python {sysconfig.get_python_version()}."):
        pytest.skip(f"the runner's {version} cannot load this environment's confluent-kafka")
    table = {"provider": "compose", "services": {"bus": {"type": "kafka", "topics": ["in", "out"]}}}
    with Run(Project.from_table(project.root, table)) as run:
        bus = run.lease("bus")
        names = [bus.topic("in"), bus.topic("out"), bus.group("shouter")]
        bus.produce("in", "host")
        assert project.run([sys.executable, "-c", EXACTLY_ONCE, bus.bootstrap_servers, *names]).ret == 0
        bus.produce("in", "inside")
        inside = bus.server.internal_variables["URL"].removeprefix("kafka://")
        docker.run(
            image,
            ["python3", "-c", EXACTLY_ONCE, inside, *names],
            networks=[bus.server.network],
            volumes=[(sysconfig.get_path("platlib"), "/packages", "ro")],
            envs={"PYTHONPATH": "/packages"},
            remove=True,
        )
        bus.wait_for_commit(bus.group("shouter"), "in", timeout=60)
        eventually(lambda: [each.value for each in bus.records("out")] == [b"HOST", b"INSIDE"], timeout=60)


@pytest.fixture
def programs(monkeypatch):
    """A folder on PATH. Under root the server runs as `nobody`, who cannot enter `tmp_path`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setenv("PATH", folder)
        yield Path(folder)


def test_kafkas_own_scripts_get_the_heap_in_the_variable_that_they_default(tmp_path, programs):
    for name in ("kafka-storage.sh", "kafka-server-start.sh"):
        (programs / name).write_text(
            '#!/bin/sh\necho "${KAFKA_HEAP_OPTS:--Xmx1G -Xms1G} | $KAFKA_JVM_PERFORMANCE_OPTS"; exit 1'
        )
        (programs / name).chmod(0o755)
    table = {"provider": "native", "binaries": "path", "services": {"kafka": {}}}
    with Run(Project.from_table(tmp_path, table)) as run, pytest.raises(SeamkitError) as raised:
        run.server("kafka")
    assert re.findall(r"-Xm\w+|\|", str(raised.value)) == ["-Xmx512m", "|"]
