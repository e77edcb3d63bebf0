"""How seamkit recognises S3 in a project, and what `seamkit init` proposes for it."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from seamkit.spi.traits import Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

_STORE = r"(S3|MINIO|AWS)(_STORAGE)?"

TRAITS = Traits(
    drivers=("boto3", "aioboto3", "aiobotocore", "minio", "s3fs"),
    connects=r"resource|Minio|S3FileSystem",
    stand_ins=("moto", "botocore.stub"),
    interceptors=("moto", "botocore.stub"),
    requirements=r"s3fs|minio|\[s3\]",
    images=r"minio|garage",
    variables={r"(S3_)?BUCKET(_NAME)?": "{bucket}", r"S3_ENDPOINT(_URL)?": "{url}"},
    usual_exports={"S3_BUCKET": "{bucket}"},
    driver_exports={
        "AWS_ENDPOINT_URL_S3": "{url}",
        "AWS_DEFAULT_REGION": "{region}",
        "AWS_ACCESS_KEY_ID": "{access_key_id}",
        "AWS_SECRET_ACCESS_KEY": "{secret_access_key}",
        # boto3 cannot check Garage's checksum of an object that was uploaded in parts.
        "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
    },
    nix_packages=("garage_2",),
    usual_ports=(9000, 4566),
    dedicated_variables={
        rf"{_STORE}_ENDPOINT(_URL)?": "{url}",
        rf"{_STORE}_ACCESS_KEY(_ID)?|MINIO_(ROOT_)?USER": "{access_key_id}",
        rf"{_STORE}_SECRET(_ACCESS)?_KEY|MINIO_(ROOT_)?PASSWORD": "{secret_access_key}",
        rf"{_STORE}_REGION(_NAME)?": "{region}",
    },
    proposer="seamkit.services.s3.traits:propose",
    code_signs=r"""\.(client|resource|create_client)\(\s*(service_name=)?["']s3["']""",
)

_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
_MAKES_A_BUCKET = rf"\bmb\b.*/({_BUCKET})\b|create-bucket.*--bucket[ =]({_BUCKET})"
_WRITTEN_REGION = r"""(?i)region(?:_name)?["']?\s*[=:]\s*["']([a-z]{2}(?:-[a-z]+)+-\d)["']"""
_WRITTEN_KEY = r"""(?i)access_?key(?:_?id)?["']?\]?\s*[=:]\s*["']([\w-]+)["']"""
_WRITTEN_SECRET = r"""(?i)secret_?(?:access_?)?key["']?\]?\s*[=:]\s*["']([\w-]+)["']"""
_NOT_IN_GARAGE = r"\.(set|put)_(bucket_(policy|versioning|acl)|object_(acl|tags|tagging))\("


def propose(draft: "Draft") -> list["Draft"]:
    """Give a dedicated server the region, bucket and access key that the suite expects.

    Garage checks the region and the key of each request, which other S3 servers often do not.
    """
    if not draft.is_dedicated:
        return [draft]
    files = draft.files
    regions = (
        (match[1], where) for match, where in files.search(_WRITTEN_REGION, files.test_code + files.python)
    )
    draft.set("region", *next(regions, ("us-east-1", "what clients sign for when they are given none")))
    if bucket := next((pair for pair in _bucket_names(draft) if re.fullmatch(_BUCKET, pair[0])), None):
        draft.set("bucket", *bucket)
    if key := next(_written_keys(draft), None):
        user, password, where = key
        draft.set("user", user, where)
        draft.set("password", password, where)
    if where := files.first(_NOT_IN_GARAGE, files.python):
        draft.note(
            f"{where} sets a policy, an ACL, tags or versioning, which Garage lacks. "
            f"Tests that do so need another server: bridge to it with SEAMKIT_{draft.key.upper()}_URL."
        )
    return [draft]


def _bucket_names(draft: "Draft") -> Iterator[tuple[str, str]]:
    """Yield the buckets that CI makes and then those that variables name, each with its place."""
    for match, where in draft.setup_statements(_MAKES_A_BUCKET):
        yield match[1] or match[2], where
    for name, template in draft.exports.items():
        for variable in draft.values.get(name, ()):
            if template == "{bucket}" and not variable.private:
                yield variable.value, variable.where


def _written_keys(draft: "Draft") -> Iterator[tuple[str, str, str]]:
    """Yield the access keys that are written into the code, each with its secret and its place.

    Outside the tests only the key of a local container counts, since any other may be a real one.
    """
    files = draft.files
    pairs = [
        (server.variables.get(f"MINIO_{user}"), server.variables.get(f"MINIO_{secret}"))
        for server in draft.servers
        for user, secret in (("ROOT_USER", "ROOT_PASSWORD"), ("ACCESS_KEY", "SECRET_KEY"))
    ]
    local = [
        (user.value, secret.value)
        for user, secret in pairs
        if user and secret and not (user.private or secret.private)
    ]
    for user, secret in (*local, ("minioadmin", "minioadmin")):
        is_plain = re.fullmatch(r"[\w-]+", user) and secret and secret.isprintable()
        if is_plain and (where := files.first(rf"""["']{re.escape(secret)}["']""", files.python)):
            yield user, secret, where
    if any(draft.exports.get(name) == "{access_key_id}" for name in draft.reads):
        return  # The real key comes from a variable, so one in the tests is meant to be refused.
    for key, where in files.search(_WRITTEN_KEY, files.test_code):
        found = re.compile(_WRITTEN_SECRET).search(key.string, key.end(), key.end() + 200)
        if found and not re.match("A[KS]IA", key[1]):  # Amazon's own keys begin so.
            yield key[1], found[1], where
