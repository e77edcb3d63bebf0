"""Kafka: a worker has its own copy of each declared topic, or a whole broker.

On a shared broker, the names of a worker's topics begin with its prefix (`ownership.py`). Read `lease.py`
first: it has what a test calls. `reset.py` puts topics and records back, and `groups.py` does so for consumer
groups. They reach the broker through `admin.py`, which wraps confluent-kafka, and `wire.py`, which sends the
requests that the library lacks.
"""

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from seamkit.config.project import Project
from seamkit.services.kafka.config import RELAYED, RELAYED_PORT, KafkaConfig
from seamkit.services.kafka.traits import TRAITS
from seamkit.spi import (
    JAVA,
    Command,
    ComposeProfile,
    Launch,
    Lease,
    LeaseRequest,
    Port,
    Server,
    Service,
    Toolchain,
)

_KAFKA = Toolchain("kafka-4", maven=("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36"))
#: The listeners of both shipped compose profiles, for the host and for the internal network.
_HOST_PORT, _INTERNAL_PORT = 19092, 9092


class Kafka(Service[KafkaConfig]):
    """Apache Kafka, or Redpanda."""

    config_class = KafkaConfig
    code = "KAFKA"
    traits = TRAITS
    program = "kafka-server-start.sh"
    export_fields = ("bootstrap_servers", "topics", "prefix")
    requires: ClassVar[Mapping[str, str]] = {"confluent_kafka": "kafka"}

    def __init__(self, key: str, config: KafkaConfig, project: Project) -> None:
        super().__init__(key, config, project)
        self.jvm = config.broker == "kafka"

    @property
    def runs_natively(self) -> bool:
        """Redpanda runs only under compose."""
        return self.config.broker == "kafka"

    @property
    def reset_disturbs_clients(self) -> bool:
        """A reset takes a running consumer out of its group, unless that is a lasting one."""
        return not self.config.lasting_groups

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile of the `broker`."""
        if not self.dedicated:
            return ComposeProfile(self.config.broker, _HOST_PORT, _INTERNAL_PORT)
        # The provider chooses the port, since a profile may hold nothing random.
        relayed = self._relayed_address(f"${{SEAMKIT_{self.config.broker.upper()}_FREE_PORT}}")
        if self.config.broker == "redpanda":
            return _dedicated_redpanda(self.config.partitions, relayed)
        return _dedicated_kafka(self._dedicated_settings(), relayed)

    def further_ports(self) -> Mapping[str, Port]:
        """The second listener, which `local_port` and `faults` need."""
        return {RELAYED: Port("kafka", RELAYED_PORT)} if self.config.is_relayed else {}

    def local_ports(self) -> Mapping[str, int]:
        """The second listener takes `local_port`."""
        return {RELAYED: self.config.local_port} if self.config.local_port else {}

    def toolchains(self) -> Sequence[Toolchain]:
        """Java, and Kafka's jars."""
        return (JAVA, _KAFKA)

    def native_command(self, launch: Launch) -> Command:
        """One node, which is both broker and controller."""
        from seamkit.services.kafka import native

        return native.command(launch, self._dedicated_settings(), self._relayed_address())

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL. There is no password."""
        return {"URL": f"kafka://{host}:{port}"}

    def bootstrap(self, server: Server, secret: str, run: Callable[[Sequence[str]], str]) -> None:
        """Have the broker make its internal topics."""
        from seamkit.services.kafka.wire import addresses, wake_coordinators

        wake_coordinators(addresses(server)[0])

    def probe(self, server: Server) -> str:
        """Reach every broker at its advertised address."""
        from seamkit.services.kafka.wire import probe, relayed_port

        if self.config.is_relayed:
            relayed_port(server)
        return probe(server)

    def lease(self, request: LeaseRequest) -> Lease:
        """Make the worker's topics."""
        from seamkit.services.kafka.lease import KafkaLease

        return KafkaLease(request, self.config)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Delete the topics and groups of dead runs."""
        from seamkit.services.kafka.ownership import reap

        return reap(server, dry_run=dry_run)

    def _dedicated_settings(self) -> dict[str, str]:
        if not self.dedicated:
            return {}
        return {
            "auto.create.topics.enable": "true",
            "num.partitions": str(self.config.partitions),
            # After a kill, the broker can rejoin only once its old session has run out: 9 s by default.
            "broker.session.timeout.ms": "3000",
            "broker.heartbeat.interval.ms": "300",
        }

    def _relayed_address(self, free_port: str = "") -> str | None:
        """The address on which the lease's relay will listen, for the second listener to advertise."""
        if not self.config.is_relayed:
            return None
        if port := self.config.local_port or free_port:
            return f"127.0.0.1:{port}"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{probe.getsockname()[1]}"


def _dedicated_kafka(settings: Mapping[str, str], relayed: str | None) -> ComposeProfile:
    """The compose profile of a dedicated Kafka. It has no tmpfs, so that its data outlives a restart.

    `relayed` is the address that the second listener advertises, if there is one.
    """
    settings = {**settings, "log.dirs": "/var/lib/kafka/data/log"}
    if relayed:
        settings |= {
            "listeners": f"INTERNAL://:{_INTERNAL_PORT},HOST://:{_HOST_PORT},CONTROLLER://127.0.0.1:9093,"
            f"{RELAYED}://:{RELAYED_PORT}",
            "advertised.listeners": f"INTERNAL://${{SEAMKIT_KAFKA_HOSTNAME}}:{_INTERNAL_PORT},"
            f"HOST://${{SEAMKIT_KAFKA_ADDRESS}}:${{SEAMKIT_KAFKA_PORT}},{RELAYED}://{relayed}",
            "listener.security.protocol.map": ",".join(
                f"{name}:PLAINTEXT" for name in ("INTERNAL", "HOST", "CONTROLLER", RELAYED)
            ),
        }
    environment = {f"KAFKA_{name.upper().replace('.', '_')}": value for name, value in settings.items()}
    return ComposeProfile(
        "kafka", _HOST_PORT, _INTERNAL_PORT, overrides={"environment": environment, "tmpfs": None}
    )


def _dedicated_redpanda(partitions: int, relayed: str | None) -> ComposeProfile:
    """The compose profile of a dedicated Redpanda. A later `--set` wins, and lists of addresses add up."""
    arguments = ["--set", "redpanda.auto_create_topics_enabled=true"]
    arguments += ["--set", f"redpanda.default_topic_partitions={partitions}"]
    arguments += ["--set", "redpanda.data_directory=/var/lib/redpanda/data"]
    if relayed:
        arguments += [
            f"--kafka-addr=relayed://0.0.0.0:{RELAYED_PORT}",
            f"--advertise-kafka-addr=relayed://{relayed}",
        ]
    return ComposeProfile(
        "redpanda", _HOST_PORT, _INTERNAL_PORT, arguments=arguments, overrides={"tmpfs": None}
    )


SERVICE = Kafka
