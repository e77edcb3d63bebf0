"""Real, pinned, isolated services for integration tests.

This module is the public Python API. To read the code, start with `plugin/activation.py` for a run's start,
`egress/__init__.py` for its processes, and `plugin/lifecycle.py` for a test's life from top to bottom.
"""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# Every pytest run imports this module, so each name is loaded when it is first used.
if TYPE_CHECKING:
    from seamkit.core.environment import TestEnvironment as TestEnvironment
    from seamkit.core.errors import ConfigError as ConfigError
    from seamkit.core.errors import HealthTimeout as HealthTimeout
    from seamkit.core.errors import RuleViolation as RuleViolation
    from seamkit.core.errors import SeamkitError as SeamkitError
    from seamkit.core.errors import ServiceUnavailable as ServiceUnavailable
    from seamkit.core.errors import TeardownError as TeardownError
    from seamkit.core.fixture import Context as Context
    from seamkit.core.fixture import HealthPolicy as HealthPolicy
    from seamkit.core.fixture import ServiceFixture as ServiceFixture
    from seamkit.core.leaks import LeakDetected as LeakDetected
    from seamkit.core.leaks import LeakWarning as LeakWarning
    from seamkit.core.oracles import OracleFailed as OracleFailed
    from seamkit.core.oracles import OracleTimeout as OracleTimeout
    from seamkit.core.oracles import eventually as eventually
    from seamkit.core.oracles import eventually_async as eventually_async
    from seamkit.core.oracles import never as never
    from seamkit.plugin.needs import skip_if_unavailable as skip_if_unavailable
    from seamkit.services.compose import ComposeLease as ComposeLease
    from seamkit.services.kafka.lease import KafkaLease as KafkaLease
    from seamkit.services.mailpit.lease import MailpitLease as MailpitLease
    from seamkit.services.mongodb.lease import MongoLease as MongoLease
    from seamkit.services.mysql.lease import MySQLLease as MySQLLease
    from seamkit.services.opensearch.lease import OpenSearchLease as OpenSearchLease
    from seamkit.services.postgres.lease import PostgresLease as PostgresLease
    from seamkit.services.process import ProcessLease as ProcessLease
    from seamkit.services.rabbitmq.lease import RabbitLease as RabbitLease
    from seamkit.services.redis.lease import RedisLease as RedisLease
    from seamkit.services.s3.lease import S3Lease as S3Lease
    from seamkit.services.surrealdb.lease import SurrealLease as SurrealLease
    from seamkit.services.wiremock.lease import WireMockLease as WireMockLease
    from seamkit.spi import CheckpointLease as CheckpointLease
    from seamkit.spi import Command as Command
    from seamkit.spi import ComposeProfile as ComposeProfile
    from seamkit.spi import Dialect as Dialect
    from seamkit.spi import Launch as Launch
    from seamkit.spi import Lease as Lease
    from seamkit.spi import LeaseRequest as LeaseRequest
    from seamkit.spi import LockWaits as LockWaits
    from seamkit.spi import Owner as Owner
    from seamkit.spi import Port as Port
    from seamkit.spi import Server as Server
    from seamkit.spi import Service as Service
    from seamkit.spi import ServiceConfig as ServiceConfig
    from seamkit.spi import TestInfo as TestInfo
    from seamkit.spi import Toolchain as Toolchain
    from seamkit.spi import Traits as Traits

else:

    @cache
    def _homes() -> dict[str, str]:
        """The imports above are the one list of public names."""
        imports = re.findall(r"from (\S+) import (\w+) as", Path(__file__).read_text(encoding="utf-8"))
        return {name: module for module, name in imports}

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return sorted(_homes())
        if name not in _homes():
            raise AttributeError(f"module 'seamkit' has no attribute {name!r}")
        return getattr(import_module(_homes()[name]), name)
