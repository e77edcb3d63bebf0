"""Tells a worker's buckets from everyone else's on a shared server.

The lease's bucket has a mark that names its owner, so that it can be reaped. Further buckets that tests make
have none, and are known only to `OwnBuckets`.
"""

import fcntl
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from seamkit.core.clock import monotonic, poll
from seamkit.services.s3.admin import Endpoint, create_bucket, list_buckets, remove_bucket
from seamkit.spi import Owner
from seamkit.spi.owner import Resource, reap_abandoned

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


#: Seconds to wait for a bucket's name that another worker's test is using.
NAME_TIMEOUT = 20.0
# A test's bucket must be empty and Garage has no bucket tags, so the mark has a bucket of its own.
_MARK_SUFFIX = "--mark"
_MARK_KEY = "owner.json"


def create_marked(client: "S3Client", bucket: str, owner: Owner) -> None:
    """Create a bucket and its mark. The mark is first, so that a kill never leaves unmarked data."""
    create_bucket(client, bucket + _MARK_SUFFIX)
    client.put_object(Bucket=bucket + _MARK_SUFFIX, Key=_MARK_KEY, Body=owner.mark().encode())
    create_bucket(client, bucket)


def remove_marked(client: "S3Client", bucket: str) -> None:
    """Remove a marked bucket, and then its mark."""
    remove_bucket(client, bucket)
    remove_bucket(client, bucket + _MARK_SUFFIX)


def has_foreign_buckets(client: "S3Client") -> bool:
    """Whether the server has a bucket that no run has marked as its own."""
    found = list_buckets(client)
    return any(
        not name.startswith("seamkit-") or name.removesuffix(_MARK_SUFFIX) + _MARK_SUFFIX not in found
        for name in found
    )


def reap(client: "S3Client", dry_run: bool) -> list[str]:
    """Remove the marked buckets of dead runs. S3 has no locks, so only their own machine can tell."""
    return reap_abandoned(_marked_buckets(client), dry_run=dry_run)


def _marked_buckets(client: "S3Client") -> Iterator[Resource]:
    for entry in client.list_buckets()["Buckets"]:
        bucket = entry["Name"].removesuffix(_MARK_SUFFIX)
        if bucket == entry["Name"] or not bucket.startswith("seamkit-"):
            continue
        owner = None
        with suppress(ClientError):
            owner = Owner.from_mark(client.get_object(Bucket=entry["Name"], Key=_MARK_KEY)["Body"].read())
        if owner and bucket.startswith(owner.name("", "-")):
            yield Resource(f"bucket {bucket}", owner, partial(remove_marked, client, bucket))


class OwnBuckets:
    """The buckets of one worker on a shared server.

    Two workers may ask for one name at once, so a lock file on this machine gives it to one of them.
    """

    def __init__(self, endpoint: Endpoint, first: str) -> None:
        self._endpoint = endpoint
        self._first = first
        self._locks: dict[str, int] = {}
        self._claiming = threading.Lock()

    @property
    def names(self) -> set[str]:
        """The names of the worker's buckets. A test may have deleted some of them."""
        return {self._first, *self._locks}

    def claim(self, name: str) -> bool:
        """Reserve a name for this worker. False if another worker keeps it, or such a bucket exists."""
        deadline = monotonic() + NAME_TIMEOUT
        with self._claiming:
            if name in self.names:
                return True
            timeout = deadline - monotonic()
            lock = poll(partial(_try_lock, self._lock_file(name)), timeout=timeout, interval=0.02)
            if lock is None:
                return False
            is_free = False
            try:
                is_free = name not in list_buckets(self._endpoint.own_client)
            finally:
                if is_free:
                    self._locks[name] = lock
                else:
                    self._unlock(name, lock)
            return is_free

    def release(self, name: str) -> None:
        """Free the name for other workers, once its bucket is removed."""
        if name in self._locks:
            self._unlock(name, self._locks.pop(name))

    def _unlock(self, name: str, lock: int) -> None:
        self._lock_file(name).unlink(missing_ok=True)
        fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have a copy of the descriptor.
        os.close(lock)

    def _lock_file(self, name: str) -> Path:
        digest = hashlib.sha256(f"{os.getuid()} {self._endpoint.url} {name}".encode()).hexdigest()[:24]
        return Path(tempfile.gettempdir(), f"seamkit-bucket-{digest}.lock")


def _try_lock(path: Path) -> int | None:
    """The descriptor of the locked file, or None if someone else holds the lock."""
    lock = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(lock).st_nlink:  # Or else its last holder has just removed it.
            return lock
    os.close(lock)
    return None
