"""The server's address and key, and seamkit's own calls on buckets.

Its clients take nothing from the machine's AWS settings, and use only calls that every S3 server has.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_plus, urlsplit

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError

from seamkit.core.errors import ConfigError
from seamkit.core.urls import login_of, without_login
from seamkit.spi import Server
from seamkit.spi.server import variable_name

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


_session_lock = threading.Lock()


@dataclass(frozen=True)
class Endpoint:
    """A server's address, region and key."""

    url: str
    region: str
    access_key_id: str
    secret_access_key: str = field(repr=False)

    @classmethod
    def of(cls, server: Server) -> "Endpoint":
        """The endpoint that the server's variables name. Raises if they are incomplete."""
        url, given = urlsplit(server.url), server.variables
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ConfigError(
                "INTEGRATION.CONFIG_INVALID",
                f"{variable_name(server.key, 'URL')} must look like http://127.0.0.1:3900, not {server.url}",
            )
        user, password = login_of(server.url)
        key_id = given.get("ACCESS_KEY_ID") or user
        secret_key = given.get("SECRET_ACCESS_KEY") or password
        if not (key_id and secret_key):
            raise ConfigError(
                "INTEGRATION.GARAGE_S3.CREDENTIALS_MISSING",
                f"the S3 server for {server.key} has no access key; AWS_* variables are never read",
                remedy=f"Set {variable_name(server.key, 'ACCESS_KEY_ID')} and "
                f"{variable_name(server.key, 'SECRET_ACCESS_KEY')}.",
            )
        address = without_login(server.url).rstrip("/")
        return cls(address, given.get("REGION") or "us-east-1", key_id, secret_key)

    def new_client(self, *, attempts: int = 3) -> "S3Client":
        """A client that tries each call so many times."""
        # Many S3 servers lack the checksums that boto3 sends and expects from 1.36 on.
        names = ("request_checksum_calculation", "response_checksum_validation")
        checksums: Any = {name: "when_required" for name in names if name in Config.OPTION_DEFAULTS}
        config = Config(
            signature_version="s3v4",
            s3={"addressing_style": "path"},
            proxies={},
            connect_timeout=5,
            read_timeout=60,
            retries={"total_max_attempts": attempts, "mode": "standard"},
            **checksums,
        )
        with _session_lock:
            return _session().client(
                "s3",
                endpoint_url=self.url,
                region_name=self.region,
                aws_access_key_id=self.access_key_id,
                aws_secret_access_key=self.secret_access_key,
                config=config,
            )

    @property
    def own_client(self) -> "S3Client":
        """seamkit's client, apart from the one that tests may patch, stub or close."""
        return _own_client(self)

    def probe(self) -> str:
        """List the buckets, and return the name that the server gives itself."""
        try:
            reply = self.own_client.list_buckets()
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (400, 401, 403):
                raise
            raise ConfigError(
                "INTEGRATION.GARAGE_S3.ACCESS_DENIED",
                f"{self.url} refused key {self.access_key_id} in region {self.region}",
                evidence=str(error),
                remedy="Check the bridge's _ACCESS_KEY_ID, _SECRET_ACCESS_KEY and _REGION variables.",
            ) from None
        return reply["ResponseMetadata"]["HTTPHeaders"].get("server", "S3")


@cache
def _own_client(endpoint: Endpoint) -> "S3Client":
    return endpoint.new_client(attempts=1)


@cache
def _session() -> boto3.Session:
    # Each entry is (key in ~/.aws/config, variable, default, converter): keep only the default.
    settings = {
        name: (None, None, os.devnull if name in ("config_file", "credentials_file") else default, None)
        for name, (_, _, default, _) in botocore.session.Session.SESSION_VARIABLES.items()
    }
    return boto3.Session(botocore_session=botocore.session.Session(session_vars=settings))


def create_bucket(client: "S3Client", bucket: str) -> None:
    """Make a bucket in the client's region."""
    region: Any = client.meta.region_name
    if region == "us-east-1":  # The one region that S3 refuses as a location.
        client.create_bucket(Bucket=bucket)
    else:
        client.create_bucket(Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": region})


def list_buckets(client: "S3Client") -> set[str]:
    """Every bucket that the key can see."""
    return {entry["Name"] for entry in client.list_buckets()["Buckets"]}


def list_keys(client: "S3Client", bucket: str, prefix: str = "") -> Iterator[str]:
    """The keys that begin with `prefix`, in order."""
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        yield from (entry["Key"] for entry in page.get("Contents", ()))


def delete_objects(client: "S3Client", bucket: str, keys: list[str]) -> None:
    """Delete these objects, in batches where that is possible."""
    # A batch travels as XML, which cannot carry control characters and may lose outer spaces.
    plain = [name for name in keys if name.isprintable() and name == name.strip()]
    singly = set(keys).difference(plain)
    for start in range(0, len(plain), 1000):
        batch = plain[start : start + 1000]
        try:
            reply = client.delete_objects(
                Bucket=bucket, Delete={"Objects": [{"Key": name} for name in batch], "Quiet": True}
            )
            singly.update(failure["Key"] for failure in reply.get("Errors", ()))
        except ClientError:  # Some servers have no batch delete, or want an older checksum on it.
            singly.update(batch)
    for name in singly:
        client.delete_object(Bucket=bucket, Key=name)


def list_uploads(client: "S3Client", bucket: str) -> dict[str, str]:
    """The keys of unfinished uploads, by their ids."""
    found: dict[str, str] = {}
    after: Any = {}
    while True:
        # XML cannot carry every key. boto3 decodes other listings by itself, but not this one.
        page = client.list_multipart_uploads(Bucket=bucket, EncodingType="url", **after)
        decode = unquote_plus if page.get("EncodingType") == "url" else str
        listed = {upload["UploadId"]: decode(upload["Key"]) for upload in page.get("Uploads", ())}
        if not page.get("IsTruncated") or listed.keys() <= found.keys():
            return found | listed
        found |= listed
        after = {"KeyMarker": decode(page["NextKeyMarker"])}
        if marker := page.get("NextUploadIdMarker"):
            after["UploadIdMarker"] = marker


def abort_uploads(client: "S3Client", bucket: str, keys_by_id: Mapping[str, str]) -> None:
    """Abort these uploads."""
    for upload, key in keys_by_id.items():
        with unless_missing():
            client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload)


def remove_bucket(client: "S3Client", bucket: str) -> None:
    """Remove a bucket, if it is there, and all that is in it."""
    with unless_missing():
        abort_uploads(client, bucket, list_uploads(client, bucket))
        delete_objects(client, bucket, list(list_keys(client, bucket)))
        try:
            client.delete_bucket(Bucket=bucket)
        except ClientError as error:
            if error.response["Error"]["Code"] != "BucketNotEmpty":
                raise
            versions: list[Any] = []
            with suppress(ClientError):  # Garage has no versions, and refuses the call.
                for page in client.get_paginator("list_object_versions").paginate(Bucket=bucket):
                    versions += [*page.get("Versions", ()), *page.get("DeleteMarkers", ())]
            for version in versions:
                client.delete_object(Bucket=bucket, Key=version["Key"], VersionId=version["VersionId"])
            client.delete_bucket(Bucket=bucket)


@contextmanager
def unless_missing() -> Iterator[None]:
    """Ignore a 404."""
    try:
        yield
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
            raise
