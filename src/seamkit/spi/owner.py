"""Records which process made a resource on a server, and removes the resources of dead processes.

A service stores `Owner.mark()` on each database, bucket or topic that it makes. Later it lists the marked
ones for `reap_abandoned`, which removes a resource only on proof that its owner is dead.
"""

import json
import os
import secrets
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from seamkit.core.leaks import process_fields


@dataclass(frozen=True)
class Owner:
    """One process of one run."""

    run: str
    #: Random for each process, so that a crashed worker's replacement never meets the old lease.
    worker: str
    host: str
    pid: int
    started: float

    @classmethod
    def current(cls, run: str | None = None) -> "Owner":
        """This process, as a new member of `run` or of a new run."""
        pid = os.getpid()
        return cls(run or secrets.token_hex(4), secrets.token_hex(3), _host(), pid, start_time(pid) or 0.0)

    def name(self, key: str, separator: str = "_") -> str:
        """A resource name of at most 48 characters: lower-case letters, digits and `separator`."""
        return separator.join(["seamkit", self.run, self.worker, *filter(None, key.lower().split("_"))])

    def mark(self) -> str:
        """One line of text that names this owner, to store on a resource."""
        return json.dumps({"seamkit": 1, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def from_mark(cls, mark: str | bytes | None) -> "Owner | None":
        """The owner that wrote `mark`, or None where seamkit did not write it."""
        try:
            fields = json.loads(mark or "")
            if fields["seamkit"] == 1:
                return cls(*(fields[name] for name in ("run", "worker", "host", "pid", "started")))
        except (ValueError, KeyError, TypeError):
            pass
        return None

    @property
    def is_local(self) -> bool:
        """Whether this machine can see the owner's process at all."""
        return self.host == _host()

    def lives_here(self) -> bool:
        """Whether the owner's process is running on this machine."""
        return self.is_local and start_time(self.pid) == self.started

    def is_gone(self, *, holds_claim: bool | None = None) -> bool:
        """Whether it is proven that the owner has ended. Every reaper decides by this rule.

        On the owner's machine the process table is the proof. From elsewhere only the server can give one:
        `holds_claim` is whether it still sees the owner's lock or heartbeat, or None if it has no such thing.
        """
        if holds_claim:
            return False
        return not self.lives_here() if self.is_local else holds_claim is False


@dataclass(frozen=True)
class Resource:
    """Something that seamkit made on a server, as a service lists it for `reap_abandoned`."""

    #: The words for it in the output of `seamkit reap`, such as "database seamkit_1f_2e_db".
    label: str
    #: None for a resource that belongs to no run, such as a template. List one only once it has expired.
    owner: Owner | None
    #: Removes the resource. If it can remove only a part, it returns a label for that part.
    remove: Callable[[], str | None]
    #: Whether the server sees a lock or heartbeat on the resource. None where it has no such thing.
    holds_claim: bool | None = None
    #: Errors of `remove` that mean "leave it for now", such as a missing privilege.
    skip_on: tuple[type[Exception], ...] = ()

    def is_abandoned(self) -> bool:
        """Whether it is proven that no live run needs the resource."""
        if self.owner is None:
            return not self.holds_claim
        return self.owner.is_gone(holds_claim=self.holds_claim)


def reap_abandoned(resources: Iterable[Resource], *, dry_run: bool) -> list[str]:
    """Remove the abandoned resources, and return their labels. A dry run removes nothing.

    Each resource is dealt with before the next is asked for, so a generator may hold a lock around `yield`.
    """
    labels = []
    for resource in resources:
        if resource.is_abandoned():
            with suppress(*resource.skip_on):
                removed_part = None if dry_run else resource.remove()
                labels.append(removed_part or resource.label)
    return labels


def start_time(pid: int) -> float | None:
    """When a process started, which tells it from a later one with the same id. None once it has ended."""
    if Path("/proc/self/stat").exists():
        # Ticks since boot. psutil gives a date instead, which moves when the clock is set.
        try:
            fields = process_fields(pid)
        except OSError:
            return None
        return None if fields[0] == b"Z" else float(fields[19])
    return unmoving_start_time(pid)


def unmoving_start_time(pid: int) -> float | None:
    """`start_time` for systems without /proc, read from a private attribute of psutil.

    The public `create_time` is corrected when the clock is set, so a live process would seem to be another.
    """
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return float(process._ident[1] or 0.0)  # type: ignore[attr-defined]
    return None


@cache
def _host() -> str:
    # Containers can share a host name without seeing each other's processes.
    with suppress(OSError):
        return f"{socket.gethostname()}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()
