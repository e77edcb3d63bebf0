"""A worker's bucket, or its whole server."""

import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from seamkit.core.errors import SeamkitError
from seamkit.core.oracles import TIMEOUT, eventually
from seamkit.core.redaction import register_secret
from seamkit.core.urls import with_path
from seamkit.network.http import HttpClient, HttpDialect
from seamkit.network.relay import take_all
from seamkit.services.s3 import admin, ownership
from seamkit.services.s3.admin import Endpoint
from seamkit.services.s3.gateway import S3Gateway
from seamkit.services.s3.reset import Bucket, BucketCopy, Listing
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_KEYS_SHOWN = 50


class S3Lease(CheckpointLease[dict[str, BucketCopy]]):
    """The buckets that one worker makes on a shared server, or every bucket of a `dedicated` one."""

    dialect = HttpDialect
    watches_packets = True

    def __init__(
        self,
        request: LeaseRequest,
        bucket: str,
        *,
        dedicated: bool = False,
        key: tuple[str, str] | None = None,
        trust_bridge: bool = False,
    ) -> None:
        endpoint = Endpoint.of(request.server)
        #: The bucket that every test finds, and that the oracles read.
        self.bucket = bucket
        #: The region that clients must sign for.
        self.region = endpoint.region
        self._own_client = endpoint.own_client
        self._own_buckets = None if dedicated else ownership.OwnBuckets(endpoint, bucket)
        self._is_bridged = request.server.provider == "bridge"
        if self._is_bridged and not trust_bridge and ownership.has_foreign_buckets(self._own_client):
            # The server knows no such key, so only the gateway can open anything to it.
            key = f"SK{secrets.token_hex(9).upper()}", secrets.token_hex(20)
            register_secret(key[1])
        key = key or (endpoint.access_key_id, endpoint.secret_access_key)
        #: The id of the access key for the application's clients.
        self.access_key_id = key[0]
        #: The secret of that key.
        self.secret_access_key = key[1]
        with ExitStack() as stack:
            stack.callback(self._own_client.close)
            self._gateway = S3Gateway(endpoint, key, self._own_buckets)
            stack.callback(self._gateway.close)
            super().__init__(request, self._gateway.url)
            self.direct_url = endpoint.url
            try:
                if self._own_buckets:
                    ownership.create_marked(self._own_client, bucket, request.owner)
                else:
                    admin.create_bucket(self._own_client, bucket)
            except ClientError as error:
                raise SeamkitError(
                    "INTEGRATION.GARAGE_S3.BUCKET_CREATE_FAILED",
                    f"{self.direct_url} did not create the bucket {bucket}",
                    evidence=str(error),
                    remedy="Let the key create buckets. On Garage: `garage key allow --create-bucket KEY`.",
                ) from None
            http = HttpClient(with_path(self.direct_url, ""), timeout=30)
            self._bucket = cache(partial(Bucket, self._own_client, stack.enter_context(http)))
            #: What the buckets should list, until a write is seen.
            self._expected: dict[str, Listing] | None = None
            self.start_from({})
            self.start_from(self.capture())
            self._closing = stack.pop_all()

    @cached_property
    def client(self) -> "S3Client":
        """A boto3 client for this server. It ignores `AWS_*` variables, `~/.aws` and proxies."""
        return Endpoint(self.url, self.region, self.access_key_id, self.secret_access_key).new_client()

    def keys(self, prefix: str = "", *, bucket: str | None = None) -> list[str]:
        """The keys in the lease's bucket or in `bucket`, in order."""
        name = bucket or self.bucket
        return list(admin.list_keys(self._reader(name), name, prefix))

    def read(self, key: str, *, bucket: str | None = None) -> bytes | None:
        """An object's content, or None where there is no such object."""
        name = bucket or self.bucket
        with admin.unless_missing():
            return self._reader(name).get_object(Bucket=name, Key=key)["Body"].read()
        return None

    def wait_for_object(self, key: str, *, bucket: str | None = None, timeout: float = TIMEOUT) -> bytes:
        """The object's content once it exists. Raises `OracleTimeout`, with the keys that do."""
        __tracebackhide__ = True

        def stored() -> list[bytes]:
            content = self.read(key, bucket=bucket)
            if content is None:
                name = bucket or self.bucket
                raise AssertionError(f"the bucket holds {_first_keys(self._reader(name), name)}")
            return [content]  # In a list, because an empty object is false.

        return eventually(stored, timeout=timeout, message=f"an object at {key!r}")[0]

    def begin(self, test: TestInfo) -> None:
        """Forget the errors of earlier tests."""
        self._gateway.errors.clear()

    def server_errors(self, log: str) -> list[str]:
        """The requests that got an error status."""
        return list(self._gateway.errors)

    def evidence(self) -> Mapping[str, str]:
        """The first keys of each bucket."""
        return {
            f"objects in {bucket} (at most {_KEYS_SHOWN})": "\n".join(map(repr, keys))
            for bucket in sorted(self._names())
            if (keys := _first_keys(self._own_client, bucket))
        }

    def activity(self) -> Activity:
        """What the gateway saw. A bridged server is also listed, since clients may bypass the gateway."""
        seen = take_all(self._gateway.seen)
        if "written" not in seen and self._is_bridged and self._expected is not None:
            listings = {name: found for name in self._names() if (found := self._bucket(name).listing())}
            if listings != self._expected:
                seen.add("written")
        if "written" in seen:
            self._expected = None
            return "written"
        return "read" if seen else "none"

    def capture(self) -> dict[str, BucketCopy]:
        """Copy the objects, their headers and the buckets' settings into this process."""
        take_all(self._gateway.seen)
        earlier = self.states[-1]
        state = {name: copy for name in self._names() if (copy := self._bucket(name).copy(earlier.get(name)))}
        for name, copy in state.items():
            copy.reconfigured = name in self._gateway.reconfigured
        self._gateway.reconfigured.clear()
        self._expected = {name: copy.listing for name, copy in state.items()}
        return state

    def discard(self, state: dict[str, BucketCopy]) -> None:
        """The next reset makes anew the buckets whose settings that checkpoint's fixture changed."""
        self._gateway.reconfigured.update(name for name, copy in state.items() if copy.reconfigured)

    def restore(self, state: dict[str, BucketCopy]) -> None:
        """Remove the buckets that `state` lacks, and bring the others back to their copies."""
        take_all(self._gateway.seen)
        reconfigured = self._gateway.reconfigured
        try:
            for name in self._names() - state.keys():
                self._remove(name)
            for name, copy in state.items():
                self._bucket(name).restore(copy, anew=name in reconfigured)
        except ClientError as error:
            raise SeamkitError(
                "INTEGRATION.GARAGE_S3.RESET_FAILED",
                f"the bucket {self.bucket} or another could not be emptied",
                evidence=str(error),
                remedy="Stop whatever still writes to it when the test ends, and lock no object.",
            ) from None
        reconfigured.clear()
        self._expected = {name: copy.listing for name, copy in state.items()}

    def close(self) -> None:
        """Close every connection, and remove the worker's buckets from a shared server."""
        with self._closing:
            if self._own_buckets:
                for name in self._own_buckets.names - {self.bucket}:
                    self._remove(name)
                ownership.remove_marked(self._own_client, self.bucket)
            if "client" in vars(self):
                self.client.close()

    def _reader(self, bucket: str) -> "S3Client":
        """The client for the test's own reads of `bucket`, which bypass faults and count as activity.

        A bucket that is not the worker's is read through the gateway, which refuses it.
        """
        self._gateway.seen.add("read")
        return self._own_client if not self._own_buckets or bucket in self._own_buckets.names else self.client

    def _remove(self, bucket: str) -> None:
        admin.remove_bucket(self._own_client, bucket)
        if self._own_buckets:
            self._own_buckets.release(bucket)

    def _names(self) -> set[str]:
        """The buckets that are this worker's."""
        return self._own_buckets.names if self._own_buckets else admin.list_buckets(self._own_client)


def _first_keys(client: "S3Client", bucket: str) -> list[str]:
    with admin.unless_missing():
        return list(islice(admin.list_keys(client, bucket), _KEYS_SHOWN))
    return []
