"""RabbitMQ: one virtual host for each worker, or a whole broker.

Read `lease.py` first: it has what a test calls. `reset.py` puts the definitions of `inventory.py` and the
messages back, and `gateway.py` ends what a test left on its connections. seamkit reaches the broker through
the management API (`admin.py`) and through pika (`amqp.py`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

from pydantic import Field

from seamkit.services.rabbitmq.traits import TRAITS
from seamkit.spi import (
    Command,
    ComposeProfile,
    Launch,
    Lease,
    LeaseRequest,
    Port,
    Server,
    Service,
    ServiceConfig,
    Toolchain,
)
from seamkit.spi.service import Diagnosis, fine

#: seamkit's own login on the brokers that it starts. Applications get another.
_ADMINISTRATOR = "seamkit-admin"
# A node that already has its name starts no epmd, which would outlive it and serve the whole machine.
_NODE = "rabbit@localhost"
_ALONE = f"-sname {_NODE} -dist_listen false"
# Small tables, and schedulers that neither spin nor bind themselves to cores that other servers use.
_SMALL = "+pc unicode +P 65536 +Q 8192 +S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none"


class RabbitConfig(ServiceConfig):
    """The keys of a `rabbitmq` service."""

    #: The queues in which any new message fails `wait_for_message` at once. An empty list turns that off. By
    #: default they are worked out from the queues' names and dead-letter settings.
    dead_letters: tuple[str, ...] | None = None
    #: On a dedicated broker, the name of the virtual host.
    database: str = Field(default="/", min_length=1)
    #: On a dedicated broker, the user in the lease's URL, who is an administrator.
    user: str = Field(default="guest", min_length=1)
    #: On a dedicated broker, the password. By default it is random. AMQP always has one, so "" stands for
    #: `guest`.
    password: str | None = Field(default=None, repr=False)


class RabbitMQ(Service[RabbitConfig]):
    """RabbitMQ with its management plugin."""

    config_class = RabbitConfig
    code = "RABBITMQ"
    traits = TRAITS
    program = "rabbitmq-server"
    dedicated_keys = ("database", "user", "password")
    export_fields = ("vhost", "user", "password", "management_url")
    bridge_variables = ("MANAGEMENT_URL",)
    requires: ClassVar[Mapping[str, str]] = {"pika": "rabbitmq"}

    def further_ports(self) -> Mapping[str, Port]:
        """The management API."""
        return {"MANAGEMENT": Port("http", 15672)}

    def local_ports(self) -> Mapping[str, int]:
        """None: `local_port` leads to the lease's gateway."""
        return {}

    def compose_profile(self) -> ComposeProfile:
        """The shipped profile. A dedicated broker's login is made by its lease."""
        return ComposeProfile("rabbitmq", 5672)

    def toolchains(self) -> Sequence[Toolchain]:
        """conda-forge's broker, with its Erlang."""
        return [Toolchain("rabbitmq-4", conda=("rabbitmq-server=4",))]

    def native_command(self, launch: Launch) -> Command:
        """One Erlang node that no other node can reach, and that reads no file of an installed broker."""
        # Nothing listens there. The broker only needs an answer when it asks for its own port.
        folder, unused = launch.folder, launch.free_port()
        listeners = [f"{host}:{launch.port}" for host in launch.hosts]
        settings = {
            **{f"listeners.tcp.{number}": address for number, address in enumerate(listeners, 1)},
            "management.tcp.ip": "127.0.0.1",
            "management.tcp.port": launch.ports["MANAGEMENT"],
            "default_user": _ADMINISTRATOR,
            "default_pass": f"'{launch.secret}'",
            "loopback_users": "none",
            "log.console.level": "warning",
            "log.console.use_colors": "off",
            "deprecated_features.permit.transient_nonexcl_queues": "true",
            "deprecated_features.permit.global_qos": "true",
        }
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        hosts = '{lookup, [file]}.\n{host, {127,0,0,1}, ["localhost"]}.\n'
        files = {
            "RABBITMQ_CONFIG_FILE": launch.write("rabbitmq.conf", lines),
            "RABBITMQ_CONFIG_FILES": folder / "conf.d",
            "RABBITMQ_ADVANCED_CONFIG_FILE": folder / "advanced.config",
            "RABBITMQ_CONF_ENV_FILE": folder / "rabbitmq-env.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": launch.write("plugins", "[rabbitmq_management].\n"),
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder / "log",
            "ERL_INETRC": launch.write("inetrc", hosts),
        }
        return Command(
            [launch.program("rabbitmq-server")],
            {name: str(path) for name, path in files.items()}
            | {
                "RABBITMQ_NODENAME": _NODE,
                "RABBITMQ_LOGS": "-",
                "RABBITMQ_SERVER_ERL_ARGS": f"{_SMALL} {_ALONE} -erl_epmd_port {unused}",
                # The broker looks for epmd every minute. It must neither start one nor find the machine's.
                "ERL_AFLAGS": "-start_epmd false",
                "ERL_EPMD_PORT": str(unused),
                "ERL_CRASH_DUMP_SECONDS": "0",
            },
        )

    def variables(self, host: str, port: int, secret: str) -> dict[str, str]:
        """The URL, with seamkit's own login."""
        return {"URL": f"amqp://{_ADMINISTRATOR}:{secret}@{host}:{port}/%2F"}

    def bridge_defaults(self, server: Server) -> dict[str, str]:
        """The management API's usual address."""
        from seamkit.services.rabbitmq.admin import usual_management_url

        return {"MANAGEMENT_URL": usual_management_url(server)}

    def probe(self, server: Server) -> str:
        """Reach both ports, and see that they are one broker's."""
        from seamkit.services.rabbitmq.admin import probe

        return probe(server)

    def check_bridge(self, server: Server, workers: int) -> Iterator[Diagnosis]:
        """Report success: the probe has checked both addresses and the login's tag already."""
        yield fine(self.key, "the login may make a virtual host for each worker")

    def lease(self, request: LeaseRequest) -> Lease:
        """Make a virtual host and a user."""
        from seamkit.services.rabbitmq.lease import RabbitLease

        return RabbitLease(request, self.config)

    def prepare_reuse(self, server: Server) -> Callable[[], bool]:
        """A broker is as new once its definitions are."""
        from seamkit.services.rabbitmq.admin import prepare_reuse

        return prepare_reuse(server)

    def reap(self, server: Server, *, dry_run: bool = False) -> list[str]:
        """Delete the virtual hosts and users of dead runs."""
        from seamkit.services.rabbitmq.admin import reap

        return reap(server, dry_run=dry_run)


SERVICE = RabbitMQ
