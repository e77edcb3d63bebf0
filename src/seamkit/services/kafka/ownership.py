"""Tells a worker's topics and groups from everyone else's.

A topic can carry no mark but its name. So each name begins with a prefix that holds the run, the worker, the
service's key, a digest of the host, the process id and a digest of the process's start time. On a server of
the user's, seamkit deletes only topics and groups with such a prefix, and offsets and consumers on those
topics.
"""

import hashlib
import re
from contextlib import closing
from dataclasses import replace
from functools import partial

from seamkit.core.errors import ConfigError
from seamkit.services.kafka.admin import Admin
from seamkit.spi import Owner, Server
from seamkit.spi.owner import Resource, reap_abandoned, start_time

_OWNED = re.compile(r"seamkit-[0-9a-f]{8}-[0-9a-f]{6}-[a-z0-9-]+-([0-9a-f]{8})-(\d{1,9})-([0-9a-f]{8})\.")


def prefix_of(owner: Owner, key: str) -> str:
    """The start of the names of `owner`'s topics and groups."""
    return f"{owner.name(key, '-')}-{_digest(owner.host)}-{owner.pid}-{_digest(owner.started)}."


def is_leased(name: str) -> bool:
    """Whether the name begins with some worker's prefix."""
    return bool(_OWNED.match(name))


def foreign_topics(admin: Admin) -> set[str]:
    """The topics that are no worker's, leaving out the bookkeeping of Confluent's images."""
    return {name for name in admin.partitions() if not is_leased(name) and not name.startswith("_confluent")}


def refuse_unsafe_bridge(server: Server) -> None:
    """Raise if the broker has topics that a test could destroy. A plaintext listener has no logins."""
    with closing(Admin(server)) as admin:
        exposed = admin.unprotected(foreign_topics(admin))
    if exposed:
        raise ConfigError(
            "INTEGRATION.KAFKA.BRIDGE_UNSAFE",
            f"the broker of {server.key} has topics that a test could destroy, and a plaintext listener "
            "gives no right to make a restricted login",
            ", ".join(exposed[:20]),
            "Bridge to an empty broker, deny clients Write, Alter and Delete on those topics with ACLs, "
            f"or set `trust_bridge = true` in [tool.seamkit.services.{server.key}].",
        )


def reap(server: Server, *, dry_run: bool) -> list[str]:
    """Delete the topics and groups of dead runs. Kafka has no locks, so only their own machine can tell."""
    topics: list[str] = []
    groups: list[str] = []
    with closing(Admin(server)) as admin:
        resources = [
            Resource(f"{kind} {name}", owner, partial(to_delete.append, name))
            for kind, names, to_delete in (
                ("topic", admin.partitions(), topics),
                ("group", admin.groups(), groups),
            )
            for name in sorted(names)
            if (owner := _owner_of(name))
        ]
        reaped = reap_abandoned(resources, dry_run=dry_run)
        admin.delete_topics(topics)
        admin.delete_groups(groups)
    return reaped


def _owner_of(name: str) -> Owner | None:
    """The name has only digests of the host and the start time, so they are compared with this machine's."""
    if not (mark := _OWNED.match(name)):
        return None
    host_digest, pid, start_digest = mark[1], int(mark[2]), mark[3]
    current = Owner.current()
    host = current.host if host_digest == _digest(current.host) else "elsewhere"
    started = start_time(pid)
    if started is None or start_digest != _digest(started):
        started = -1.0
    return replace(current, host=host, pid=pid, started=started)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
