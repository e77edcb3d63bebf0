"""Copies a bucket into this process, and brings the bucket back to such a copy.

A reset compares listings, and touches only the objects that differ. If a setting has changed or the bucket is
gone, the bucket is made anew under the same name.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote_plus, urlsplit
from xml.etree import ElementTree

from seamkit.network.http import HttpClient
from seamkit.services.s3 import admin

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


# Garage keeps a deleted key for a day and walks past it in every listing. A new bucket has none.
_DELETIONS_PER_BUCKET = 300
# What `get_object` gives under the name that `put_object` takes.
_HEADERS = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
    "Metadata",
    "WebsiteRedirectLocation",
)
Arguments = dict[str, Any]
#: The `x` of each `get_bucket_x`, and the argument of `put_bucket_x` that takes its reply.
_SETTINGS = {
    "cors": "CORSConfiguration",
    "lifecycle_configuration": "LifecycleConfiguration",
    "website": "WebsiteConfiguration",
    "versioning": "VersioningConfiguration",
    "policy": "Policy",
    "tagging": "Tagging",
}
_LONGEST_SIGNATURE = 7 * 24 * 3600 - 1
_NOT_IMPLEMENTED = 501


class Listing(NamedTuple):
    """A bucket's contents in brief. Two are equal only if the bucket has not changed."""

    #: By key: the ETag and the time of the last write.
    objects: dict[str, tuple[str, str]]
    #: The keys of unfinished uploads, by their ids.
    uploads: dict[str, str]
    #: Each setting's document, or the HTTP status with which the server refused to give it.
    settings: dict[str, bytes | int]


@dataclass
class BucketCopy:
    """A bucket at one moment."""

    #: What the bucket lists when it is the same as this copy.
    listing: Listing
    #: The arguments of `put_object` by key, and of `put_bucket_x` by `x`.
    objects: dict[str, Arguments]
    settings: dict[str, Arguments]
    #: Whether a client had changed a setting since the copy before this one.
    reconfigured: bool = False


class Bucket:
    """One bucket that seamkit may empty and make anew. `http` leads to the server's host and port.

    It is listed through URLs that are signed once, because a boto3 call costs several times what the server
    spends on it.
    """

    def __init__(self, client: "S3Client", http: HttpClient, name: str) -> None:
        self._client = client
        self._http = http
        self._name = name
        self._deletions = 0
        self._objects = self._sign("list_objects_v2", EncodingType="url")
        self._uploads = self._sign("list_multipart_uploads", EncodingType="url")
        paths = {kind: self._sign(f"get_bucket_{kind}") for kind in _SETTINGS}
        self._settings = {
            kind: path for kind, path in paths.items() if self._setting(path) != _NOT_IMPLEMENTED
        }

    def copy(self, earlier: BucketCopy | None = None) -> BucketCopy | None:
        """Copy the bucket, reusing the objects that are unchanged since `earlier`. None if it is gone."""
        if (listing := self.listing()) is None:
            with admin.unless_missing():
                self._client.head_bucket(Bucket=self._name)
                raise OSError(f"the bucket {self._name} is there, but cannot be listed")
            return None
        objects = {}
        for key, version in listing.objects.items():
            with admin.unless_missing():
                same = earlier and earlier.listing.objects.get(key) == version and earlier.objects.get(key)
                objects[key] = same or self._read_object(key)
        found = (name for name, value in listing.settings.items() if isinstance(value, bytes))
        return BucketCopy(
            listing, objects, {name: setting for name in found if (setting := self._read_setting(name))}
        )

    def listing(self) -> Listing | None:
        """List the objects, uploads and settings. None if the bucket is gone or cannot be listed."""
        objects: dict[str, tuple[str, str]] = {}
        path = self._objects
        while True:
            if (page := self._document(path)) is None:
                return None
            encoded = page.findtext("{*}EncodingType") == "url"
            for entry in page.iterfind("{*}Contents"):
                key, etag, written = (
                    entry.findtext(f"{{*}}{tag}", "") for tag in ("Key", "ETag", "LastModified")
                )
                objects[unquote_plus(key) if encoded else key] = (etag, written)
            token = page.findtext("{*}NextContinuationToken", "")
            if not token:
                break
            path = self._sign("list_objects_v2", EncodingType="url", ContinuationToken=token)
        page = self._document(self._uploads)
        has_no_uploads = page is not None and page.find("{*}Upload") is None
        uploads = {} if has_no_uploads else admin.list_uploads(self._client, self._name)
        return Listing(objects, uploads, {name: self._setting(path) for name, path in self._settings.items()})

    def restore(self, copy: BucketCopy, *, anew: bool) -> None:
        """Undo every change. Objects that are put back get a new time, which `copy` learns.

        `anew` makes the bucket again, for a change that no listing shows, such as an object's ACL.
        """
        now, kept = None if anew else self.listing(), copy.listing
        if now == kept:
            return
        surplus = [key for key in now.objects if key not in copy.objects] if now else []
        self._deletions += len(surplus)
        if now is None or now.settings != kept.settings or self._deletions > _DELETIONS_PER_BUCKET:
            self._recreate(copy)
            changed = list(copy.objects)
        else:
            admin.delete_objects(self._client, self._name, surplus)
            begun = {upload: key for upload, key in now.uploads.items() if upload not in kept.uploads}
            admin.abort_uploads(self._client, self._name, begun)
            changed = [key for key in copy.objects if now.objects.get(key) != kept.objects.get(key)]
        for key in changed:
            self._client.put_object(Bucket=self._name, Key=key, **copy.objects[key])
        if changed or copy.settings or kept.uploads:
            after = self.listing() or kept
            # Only of what was kept: anything else that is listed came late, and is not the copy's.
            copy.listing = Listing(
                {key: version for key, version in after.objects.items() if key in copy.objects},
                {upload: key for upload, key in after.uploads.items() if upload in kept.uploads},
                after.settings,
            )

    def _recreate(self, copy: BucketCopy) -> None:
        admin.remove_bucket(self._client, self._name)
        admin.create_bucket(self._client, self._name)
        self._deletions = 0
        for name, arguments in copy.settings.items():
            getattr(self._client, f"put_bucket_{name}")(Bucket=self._name, **arguments)

    def _read_object(self, key: str) -> Arguments:
        reply: Any = self._client.get_object(Bucket=self._name, Key=key)
        return {"Body": reply["Body"].read(), **{name: reply[name] for name in _HEADERS if name in reply}}

    def _read_setting(self, name: str) -> Arguments:
        reply: Arguments = getattr(self._client, f"get_bucket_{name}")(Bucket=self._name)
        for header in ("ResponseMetadata", "TransitionDefaultMinimumObjectSize"):
            reply.pop(header, None)
        return reply if not reply or _SETTINGS[name] in reply else {_SETTINGS[name]: reply}

    def _sign(self, operation: str, **parameters: str) -> str:
        parameters["Bucket"] = self._name
        url = urlsplit(self._client.generate_presigned_url(operation, parameters, _LONGEST_SIGNATURE))
        return f"{url.path}?{url.query}"

    def _document(self, path: str) -> ElementTree.Element | None:
        reply = self._http.request("GET", path)
        try:
            return ElementTree.fromstring(reply.body) if reply.status == 200 else None
        except ElementTree.ParseError:  # A control character, from a server that does not encode keys.
            return None

    def _setting(self, path: str) -> bytes | int:
        reply = self._http.request("GET", path)
        # An error's body holds a request id, which differs each time.
        return reply.body if reply.status == 200 else reply.status
