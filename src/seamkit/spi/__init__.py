"""The service provider interface: what a service type implements, and what it is given.

Read `service.py` first. A `Service` says how to start and probe a `Server`, and makes one `Lease` on it for
each worker. A test gets the lease, and `lease.py` says what is called on it around each test.
"""

from seamkit.network.dialect import Dialect, LockWaits
from seamkit.spi.launch import JAVA, Command, Launch, Toolchain
from seamkit.spi.lease import Activity, CheckpointLease, Lease, LeaseRequest, TestInfo
from seamkit.spi.owner import Owner
from seamkit.spi.server import Server
from seamkit.spi.service import ComposeProfile, Port, Service, ServiceConfig
from seamkit.spi.traits import Traits

__all__ = [
    "JAVA",
    "Activity",
    "CheckpointLease",
    "Command",
    "ComposeProfile",
    "Dialect",
    "Launch",
    "Lease",
    "LeaseRequest",
    "LockWaits",
    "Owner",
    "Port",
    "Server",
    "Service",
    "ServiceConfig",
    "TestInfo",
    "Toolchain",
    "Traits",
]
