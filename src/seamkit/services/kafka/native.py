"""Apache Kafka as a local process: one node, which is both broker and controller."""

import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from seamkit.services.kafka.config import RELAYED
from seamkit.services.kafka.wire import wake_coordinators
from seamkit.spi import Command, Launch, jvm

#: compose/kafka.yaml has the same.
BROKER_SETTINGS = {
    # A misspelt topic would otherwise be shared by all workers, and never be reset.
    "auto.create.topics.enable": "false",
    # The internal topics: one node, and no 50 partitions to create.
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "transaction.state.log.num.partitions": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "share.coordinator.state.topic.num.partitions": "1",
    # Each reset looks at every group, so those that it has emptied must go soon.
    "offsets.retention.check.interval.ms": "1000",
    # Waits that serve a busy cluster.
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "500",
    "group.consumer.heartbeat.interval.ms": "500",
    "group.consumer.min.heartbeat.interval.ms": "500",
    "group.coordinator.append.linger.ms": "0",
    "controller.quorum.append.linger.ms": "0",
    # The default takes 128 MB of the heap.
    "log.cleaner.dedupe.buffer.size": "2097152",
    # A test may date its records as it likes.
    "log.retention.ms": "-1",
    "log.message.timestamp.after.max.ms": str(2**63 - 1),
}
_CLUSTER_ID = "c2VhbWtpdC1uYXRpdmUtMQ"
_LOGGING = ("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dorg.slf4j.simpleLogger.showDateTime=true")


def command(launch: Launch, own_settings: Mapping[str, str], relayed: str | None) -> Command:
    """The broker's command line. `relayed` is the address that a second listener advertises."""
    properties = _properties(launch, "data", launch.port, own_settings, relayed)
    if not launch.jars:
        env = _script_variables(launch)
        launch.run([launch.program("kafka-storage.sh"), *_format(properties)], env)
        return Command([launch.program("kafka-server-start.sh"), properties], env)
    archive = jvm.class_archive(launch, "kafka", partial(_rehearsal, launch))
    return Command(jvm.java(launch, archive, *_node(launch, "data", properties)))


def _script_variables(launch: Launch) -> dict[str, str]:
    """Variables for Kafka's start scripts, whose own defaults suit a production broker."""
    return {
        # The default has -Xms1G, with which a JVM refuses a smaller -Xmx.
        "KAFKA_HEAP_OPTS": jvm.HEAP,
        "KAFKA_JVM_PERFORMANCE_OPTS": " ".join(option for option in jvm.QUICK_START if option != jvm.HEAP),
        # The default opens a JMX port on every interface.
        "KAFKA_JMX_OPTS": "-Djava.awt.headless=true",
        # The default also logs garbage collection.
        "EXTRA_ARGS": "-name kafkaServer",
        "LOG_DIR": str(launch.folder),
        "JAVA_HOME": os.environ.get("JAVA_HOME", ""),
    }


def _rehearsal(launch: Launch) -> tuple[jvm.Arguments, Callable[[], None]]:
    """A throwaway node, and a check that it is ready. The JVM records its class archive from that run."""
    port = launch.free_port()
    node = _node(launch, "rehearsal", _properties(launch, "rehearsal", port, {}, None))
    return node, partial(wake_coordinators, ("127.0.0.1", port), wait=True)


def _node(launch: Launch, folder: str, properties: Path) -> jvm.Arguments:
    """Format the storage in `folder`, and return the node's Java arguments.

    Formatting takes a JVM of its own, so its result is cached.
    """
    formatted = launch.cached("kafka-storage", _CLUSTER_ID)
    if formatted.exists():
        launch.run(["cp", "-R", formatted, folder])
    else:
        launch.run(jvm.java(launch, *_LOGGING, "kafka.tools.StorageTool", *_format(properties)))
        draft = formatted.with_name(f"{formatted.name}.{secrets.token_hex(4)}")
        launch.run(["cp", "-R", folder, draft])
        try:
            draft.rename(formatted)
        except OSError:  # Another run was first.
            shutil.rmtree(draft)
    return [*_LOGGING, "kafka.Kafka", properties]


def _format(properties: Path) -> jvm.Arguments:
    return ["format", "--cluster-id", _CLUSTER_ID, "--config", properties]


def _properties(launch: Launch, folder: str, port: int, own: Mapping[str, str], relayed: str | None) -> Path:
    controller = f"127.0.0.1:{launch.free_port()}"
    settings = BROKER_SETTINGS | {
        "node.id": "1",
        "process.roles": "broker,controller",
        "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://{controller}",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{controller}",
        "controlled.shutdown.enable": "false",
        "log.dirs": folder,
        **own,
    }
    if relayed:
        settings["listeners"] += f",{RELAYED}://127.0.0.1:{launch.ports[RELAYED]}"
        settings["advertised.listeners"] = f"PLAINTEXT://127.0.0.1:{port},{RELAYED}://{relayed}"
        settings["listener.security.protocol.map"] = (
            f"PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{RELAYED}:PLAINTEXT"
        )
    return launch.write(f"{folder}.properties", "\n".join(map("=".join, settings.items())))
