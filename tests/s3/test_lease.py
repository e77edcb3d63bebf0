import io
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import boto3
import pytest
import urllib3
from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from seamkit import ConfigError, OracleTimeout, Owner, SeamkitError, ServiceUnavailable
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.s3 import native
from seamkit.services.s3.admin import Endpoint
from seamkit.services.s3.traits import TRAITS
from support.bridge import bridge
from support.leases import dead_owner, open_lease, service

ODD_KEYS = ["a b+c%20.txt", "ünï/çödé", " spaces ", "tab\tand\x01control", "<&>'\"", "folder/", "a//b"]


@pytest.fixture(scope="session")
def server(servers):
    return servers("s3")


@pytest.fixture
def lease_of(server, tmp_path):
    with ExitStack() as stack:

        def make(owner=None):
            lease = open_lease(server, tmp_path, "s3", owner)
            stack.callback(lease.close)
            return lease

        yield make


@pytest.fixture
def s3(lease_of):
    return lease_of()


def put(lease, *keys):
    with ThreadPoolExecutor(4) as pool:
        client = lease.client
        list(pool.map(lambda key: client.put_object(Bucket=lease.bucket, Key=key, Body=b"x"), keys))


def buckets(lease):
    return {entry["Name"] for entry in owner_of(lease.server).list_buckets()["Buckets"]}


def owner_of(server):
    return Endpoint.of(server).own_client


@pytest.mark.parametrize(
    "keys",
    [ODD_KEYS[:3], ODD_KEYS, pytest.param([f"k{number}" for number in range(1100)], marks=pytest.mark.slow)],
    ids=["few", "odd", "1100"],
)
def test_a_reset_removes_every_key_and_unfinished_upload(lease_of, keys):
    s3, other = lease_of(), lease_of()
    bucket = s3.bucket
    put(s3, *keys)
    put(other, "theirs")
    upload = s3.client.create_multipart_upload(Bucket=bucket, Key="half")["UploadId"]
    s3.client.upload_part(Bucket=bucket, Key="half", UploadId=upload, PartNumber=1, Body=b"x")
    assert s3.keys() == sorted(keys)

    s3.reset()

    assert (s3.bucket, s3.keys(), other.keys()) == (bucket, [], ["theirs"])
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=bucket)


def test_uploads_under_odd_keys_are_aborted_by_a_reset_and_by_closing(lease_of):
    s3 = lease_of()
    s3.client = replace(Endpoint.of(s3.server), url=s3.url).new_client(attempts=1)
    for undo in (s3.reset, s3.close):
        for key in [*ODD_KEYS, "return\r.pdf", "line\n", "a/../b", "./dot", "/rooted", "%41", "\ufffe"]:
            with suppress(ClientError, ResponseParserError):  # Garage begins some, and replies in bad XML.
                s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
            owner_of(s3.server).put_object(Bucket=s3.bucket, Key=key, Body=b"x")
        undo()
        if undo == s3.reset:
            assert (s3.activity(), s3.keys()) == ("none", [])
            assert "Uploads" not in owner_of(s3.server).list_multipart_uploads(Bucket=s3.bucket)
    assert s3.bucket not in buckets(s3)


def test_checkpoints_are_a_stack_and_keep_headers_and_settings(s3):
    at = {"Bucket": s3.bucket, "Key": "session"}
    rules = [{"AllowedMethods": ["GET"], "AllowedOrigins": ["*"]}]
    s3.client.put_object(**at, Body=b"kept", ContentType="text/csv", Metadata={"by": "fixture"})
    s3.client.put_bucket_cors(Bucket=s3.bucket, CORSConfiguration={"CORSRules": rules})
    assert (s3.activity(), s3.checkpoint(), s3.activity()) == ("written", True, "none")
    put(s3, "module")
    s3.checkpoint()

    for spoil in (
        lambda: put(s3, "session", "test"),
        lambda: s3.client.put_object(**at, Body=b"kept"),
        lambda: s3.client.delete_object(**at),
        lambda: s3.client.delete_bucket_cors(Bucket=s3.bucket),
    ):
        spoil()
        assert (s3.activity(), s3.activity()) == ("written", "none")
        s3.reset()
        found = s3.client.get_object(**at)
        assert (found["Body"].read(), found["ContentType"]) == (b"kept", "text/csv")
        assert (found["Metadata"], s3.keys(), s3.activity()) == (
            {"by": "fixture"},
            ["module", "session"],
            "read",
        )
        assert s3.client.get_bucket_cors(Bucket=s3.bucket)["CORSRules"] == rules
    for left in (["session"], []):
        s3.drop_checkpoint()
        s3.reset()
        assert (s3.activity(), s3.keys()) == ("none", left)


@pytest.mark.parametrize("provider", ["native", pytest.param("compose", marks=pytest.mark.docker)])
def test_a_dedicated_server_has_any_bucket_and_keeps_them_over_a_restart(tmp_path, request, provider):
    if provider == "compose":
        request.getfixturevalue("docker")
    table = {"server": "dedicated", "bucket": "media", "region": "us-east-1", "faults": True}
    with Run(Project.from_table(tmp_path, {"provider": provider, "services": {"s3": table}})) as run:
        s3 = run.lease("s3")
        assert (buckets(s3), s3.client.meta.region_name) == ({"media"}, "us-east-1")
        assert s3.client.meta.endpoint_url == s3.url != s3.direct_url
        s3.client.create_bucket(Bucket="session")
        s3.checkpoint()
        s3.client.delete_bucket(Bucket="session")
        s3.client.create_bucket(Bucket="test")
        s3.client.put_object(Bucket="test", Key="k", Body=b"x" * 10_000)

        s3.restart()

        assert s3.wait_for_object("k", bucket="test") == b"x" * 10_000
        assert list(s3.evidence()) == ["objects in test (at most 50)"]
        with s3.network.down():
            s3.reset()
        assert (buckets(s3), s3.activity()) == ({"media", "session"}, "none")
        s3.drop_checkpoint()
        s3.reset()
        assert buckets(s3) == {"media"}


def test_a_buckets_settings_and_its_deletion_are_undone(s3):
    rules = {"CORSRules": [{"AllowedMethods": ["GET"], "AllowedOrigins": ["*"]}]}
    s3.client.put_bucket_cors(Bucket=s3.bucket, CORSConfiguration=rules)
    s3.reset()
    try:
        assert "CORSRules" not in s3.client.get_bucket_cors(Bucket=s3.bucket)
    except ClientError as error:
        assert error.response["ResponseMetadata"]["HTTPStatusCode"] == 404

    s3.client.delete_bucket(Bucket=s3.bucket)
    s3.reset()
    put(s3, "again")
    assert s3.keys() == ["again"]


def test_presigned_urls_work(s3):
    def signed(operation):
        return s3.client.generate_presigned_url(operation, {"Bucket": s3.bucket, "Key": "a file"})

    assert urllib3.request("PUT", signed("put_object"), body=b"paid").status == 200
    assert urllib3.request("GET", signed("get_object")).data == b"paid"
    assert urllib3.request("GET", signed("get_object").partition("?")[0]).status == 403


def signed_head(s3, method, *headers, version="1.1"):
    operation = {"GET": "get_object", "PUT": "put_object"}[method]
    url = urlsplit(s3.client.generate_presigned_url(operation, {"Bucket": s3.bucket, "Key": "reçu 1"}))
    lines = [f"{method} {url.path}?{url.query} HTTP/{version}", f"Host: {url.netloc}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def exchange(s3, request):
    with socket.create_connection((s3.host, s3.port), timeout=60) as client, client.makefile("rb") as replies:
        client.sendall(request)
        return replies.read()


def test_the_gateway_passes_on_a_chunked_body_and_the_request_behind_it(s3):
    upload = signed_head(s3, "PUT", "Transfer-Encoding: chunked") + b"2\r\npa\r\n2\r\nid\r\n0\r\n\r\n"
    answer = exchange(s3, upload + signed_head(s3, "GET", "Connection: close"))
    assert answer.count(b"HTTP/1.1 200") == 2
    assert answer.endswith(b"\r\n\r\npaid")


def test_the_gateway_answers_a_malformed_request_with_400(s3):
    for request in (
        b"no request\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET /a b HTTP/1.1\r\nHost: s3\r\n\r\n",
        signed_head(s3, "GET", "Authorization Signature=private"),
        signed_head(s3, "PUT", "Content-Length: many"),
        signed_head(s3, "PUT", "Transfer-Encoding: chunked") + b"2\r\npa\r\nno size\r\n",
    ):
        answer = exchange(s3, request)
        assert answer.startswith(b"HTTP/1.1 400 "), request
        assert b"seamkit: The request is not valid HTTP" in answer
        assert b"private" not in answer
    assert s3.keys() == []


def test_the_gateway_passes_on_http_1_0(s3):
    assert b" 200 " in exchange(s3, signed_head(s3, "PUT", "Content-Length: 4", version="1.0") + b"paid")
    assert exchange(s3, signed_head(s3, "GET", version="1.0")).endswith(b"\r\n\r\npaid")
    assert b"seamkit" not in exchange(s3, b"GET / HTTP/1.0\r\n\r\n")  # It needs no Host.


def test_the_gateway_passes_on_a_target_that_is_not_ascii_and_leaves_the_body_alone(s3):
    upload = signed_head(s3, "PUT", "Content-Length: 2") + "ü".encode()
    requests = upload + signed_head(s3, "GET", "Connection: close")
    assert exchange(s3, requests.replace(b"%C3%A7", "ç".encode())).endswith("\r\n\r\nü".encode())


def test_a_client_that_expects_100_continue_gets_it_before_its_body(s3):
    with socket.create_connection((s3.host, s3.port), timeout=60) as client, client.makefile("rb") as replies:
        client.sendall(signed_head(s3, "PUT", "Content-Length: 4", "Expect: 100-continue"))
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"paid")
        assert replies.readline().startswith(b"HTTP/1.1 200 ")
    assert s3.read("reçu 1") == b"paid"


def test_the_gateway_passes_on_an_aws_chunked_body(s3):
    def checksum_in_trailer(params, **_):  # As boto3 does by itself over TLS.
        algorithm = {"algorithm": "crc32", "in": "trailer", "name": "x-amz-checksum-crc32"}
        params["context"]["checksum"] = {"request_algorithm": algorithm}

    sent, content = [], random.Random(0).randbytes(3 << 20)
    s3.client.meta.events.register("before-call.s3.PutObject", checksum_in_trailer)
    s3.client.meta.events.register("before-send.s3.PutObject", lambda request, **_: sent.append(request))
    s3.client.put_object(Bucket=s3.bucket, Key="large", Body=content)
    assert sent[0].headers["Content-Encoding"] == b"aws-chunked"
    assert s3.read("large") == content


def test_an_applications_own_client_works_with_what_init_exports(server, tmp_path, monkeypatch):
    with closing(
        open_lease(server, tmp_path, "s3", export={**TRAITS.usual_exports, **TRAITS.driver_exports})
    ) as s3:
        # Were an export missing, boto3 would otherwise look for it outside this machine.
        for name, value in (s3.env | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(name, value)
        client, content = boto3.Session().client("s3"), b"x" * (9 << 20)  # enough to go in parts
        assert client.meta.endpoint_url == s3.url
        client.upload_fileobj(io.BytesIO(content), s3.bucket, "big")
        assert client.get_object(Bucket=s3.bucket, Key="big")["Body"].read() == content


def test_the_oracles(s3):
    s3.client.put_object(Bucket=s3.bucket, Key="empty", Body=b"")
    assert (s3.wait_for_object("empty"), s3.read("missing")) == (b"", None)
    with pytest.raises(OracleTimeout, match=r"(?s)an object at 'missing'.*holds \['empty'\]"):
        s3.wait_for_object("missing", timeout=0)
    assert list(s3.evidence().values()) == ["'empty'"]


def test_ambient_aws_settings_are_ignored(project, server):
    project.configure("[tool.seamkit.services.s3]")
    project.write("test_it.py", "def test_it(s3): assert s3.client.put_object(Bucket=s3.bucket, Key='k')")
    nowhere = "http://127.0.0.1:1"
    ambient = {
        "AWS_CONFIG_FILE": project.write("aws", "[not a config file"),
        "AWS_PROFILE": "production",
        "AWS_REGION": "eu-west-1",
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_ACCESS_KEY_ID": "ambient",
        "AWS_SECRET_ACCESS_KEY": "ambient",
        "AWS_SESSION_TOKEN": "ambient",
        "AWS_ENDPOINT_URL": nowhere,
        "AWS_ENDPOINT_URL_S3": nowhere,
        "AWS_USE_FIPS_ENDPOINT": "true",
        "AWS_USE_DUALSTACK_ENDPOINT": "true",
        "HTTP_PROXY": nowhere,
    }
    project.pytest(env=bridge("s3", server) | ambient).assert_outcomes(passed=1)


def test_only_the_bucket_of_a_dead_owner_on_this_machine_is_reaped(server, lease_of, tmp_path):
    kept = [lease_of(owner) for owner in (Owner.current(), replace(dead_owner(), host="elsewhere"))]
    dead = lease_of(dead_owner())
    put(dead, "left")
    users = {f"seamkit-{Owner.current().run}{suffix}" for suffix in ("", "--mark")}
    for name in users:
        owner_of(server).create_bucket(Bucket=name)
    s3 = service(tmp_path, "s3")

    assert s3.reap(server, dry_run=True) == s3.reap(server) == [f"bucket {dead.bucket}"]

    assert not any(name.startswith(dead.bucket) for name in buckets(dead))
    assert users | {lease.bucket for lease in kept} <= buckets(dead)
    for name in users:
        owner_of(server).delete_bucket(Bucket=name)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"SECRET_ACCESS_KEY": "0" * 64}, "ACCESS_DENIED"),
        ({"REGION": "eu-west-1"}, "ACCESS_DENIED"),
        ({"ACCESS_KEY_ID": ""}, "CREDENTIALS_MISSING"),
        ({"URL": "s3://a-bucket"}, "CONFIG_INVALID"),
    ],
)
def test_a_wrong_bridge_is_named(server, tmp_path, change, code):
    with pytest.raises(ConfigError, match=code):
        service(tmp_path, "s3").probe(replace(server, variables=server.variables | change))


@pytest.mark.parametrize(
    ("wrong", "error", "code"),
    [
        ({"1G": "lots"}, ServiceUnavailable, "LAYOUT_APPLY_FAILED"),
        ({"import": "smuggle"}, ServiceUnavailable, "KEY_CREATE_FAILED"),
        ({"allow": "deny"}, SeamkitError, "BUCKET_CREATE_FAILED"),
    ],
)
def test_each_step_of_the_set_up_has_its_code(tmp_path, monkeypatch, wrong, error, code):
    set_up = native.set_up

    def garbled(secret, run):
        set_up(secret, lambda argv: run([wrong.get(each, each) for each in argv]))

    monkeypatch.setattr(native, "set_up", garbled)
    with (
        Run(Project.from_table(tmp_path, {"provider": "native", "services": {"s3": {}}})) as run,
        pytest.raises(error, match=f"INTEGRATION.GARAGE_S3.{code}"),
    ):
        run.lease("s3")


def test_a_key_of_the_users_own_works_for_any_region_and_only_with_its_secret(tmp_path):
    table = {"server": "dedicated", "bucket": "media", "user": "minioadmin", "password": "minioadmin"}
    with Run(Project.from_table(tmp_path, {"provider": "native", "services": {"s3": table}})) as run:
        s3 = run.lease("s3")
        assert (s3.access_key_id, s3.secret_access_key) == ("minioadmin", "minioadmin")
        own = Endpoint(s3.url, "eu-west-2", "minioadmin", "minioadmin")
        name, large = "a b/ü+&.txt", os.urandom(9_000_000)
        with closing(own.new_client()) as client:
            client.upload_fileobj(io.BytesIO(large), "media", name)  # in parts, on several connections
            assert s3.read(name) == large
            assert client.list_objects_v2(Bucket="media", Prefix="a b/ü+")["KeyCount"] == 1
            url = urlsplit(client.generate_presigned_url("put_object", {"Bucket": "media", "Key": name}))
        with closing(HTTPConnection(url.netloc)) as connection:
            for path, status in [(url.path, 200), ("/media/another", 403)]:
                connection.request("PUT", f"{path}?{url.query}", iter([b"in ", b"chunks"] * (status == 200)))
                with connection.getresponse() as reply:
                    assert (reply.status, reply.read())[0] == status
        assert s3.client.get_object(Bucket="media", Key=name)["Body"].read() == b"in chunks"
        wrong = replace(own, secret_access_key="wrong")
        with closing(wrong.new_client()) as client, pytest.raises(ClientError, match="AccessDenied"):
            client.list_buckets()


def test_activity_is_this_workers_alone_and_counts_reads(lease_of):
    s3, other = lease_of(), lease_of()
    put(other, "theirs")
    s3.evidence()
    assert (s3.activity(), other.activity()) == ("none", "written")
    s3.client.list_objects_v2(Bucket=s3.bucket)
    assert (s3.activity(), s3.activity(), s3.read("key"), s3.activity()) == ("read", "none", None, "read")


def test_a_further_bucket_is_one_workers_until_its_reset(lease_of, monkeypatch):
    s3, other = lease_of(), lease_of()
    name = f"exports-{Owner.current().run}"
    s3.client.create_bucket(Bucket=name)
    s3.client.put_object(Bucket=name, Key="report", Body=b"x")
    assert (s3.read("report", bucket=name), other.read("report", bucket=name)) == (b"x", None)
    listed = [{entry["Name"] for entry in lease.client.list_buckets()["Buckets"]} for lease in (s3, other)]
    assert listed == [{s3.bucket, name}, {other.bucket}]
    with monkeypatch.context() as patch, pytest.raises(ClientError, match="somebody else's"):
        patch.setattr("seamkit.services.s3.ownership.NAME_TIMEOUT", 0)
        other.client.create_bucket(Bucket=name)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(other.client.create_bucket, Bucket=name)
        s3.reset()
        waiting.result(60)
    assert other.keys(bucket=name) == []
    other.close()
    assert name not in buckets(s3)


@pytest.mark.parametrize("trusted", [False, True])
def test_on_a_bridge_the_users_buckets_survive(server, tmp_path, trusted):
    owner, name = owner_of(server), f"photos-{Owner.current().run}"
    theirs = {"Bucket": name, "Key": "cat"}
    owner.create_bucket(Bucket=name)
    owner.put_object(**theirs, Body=b"precious")
    bridged = replace(server, provider="bridge", shared=True)
    with closing(open_lease(bridged, tmp_path, "s3", trust_bridge=trusted)) as s3:
        assert (s3.access_key_id == server.variables["ACCESS_KEY_ID"]) == trusted
        round_the_gateway = Endpoint(server.url, s3.region, s3.access_key_id, s3.secret_access_key)
        for client in [s3.client] if trusted else [s3.client, round_the_gateway.new_client()]:
            for operation, arguments in [
                ("create_bucket", {"Bucket": name}),
                ("put_object", theirs | {"Body": b"spoiled"}),
                ("copy_object", theirs | {"CopySource": f"{s3.bucket}/mine"}),
                ("delete_object", theirs),
                ("delete_objects", {"Bucket": name, "Delete": {"Objects": [{"Key": "cat"}]}}),
                ("delete_bucket", {"Bucket": name}),
            ]:
                with pytest.raises(ClientError, match=r"NoSuchBucket|AccessDenied"):
                    getattr(client, operation)(**arguments)
        signed = s3.client.generate_presigned_url("put_object", {"Bucket": s3.bucket, "Key": "mine"})
        assert (urllib3.request("PUT", signed, body=b"paid").status, s3.read("mine")) == (200, b"paid")
        s3.reset()
        owner.put_object(Bucket=s3.bucket, Key="round the gateway")
        assert (s3.activity(), s3.activity()) == ("written", "none")
    assert owner.get_object(**theirs)["Body"].read() == b"precious"
    owner.delete_object(**theirs)
    owner.delete_bucket(Bucket=name)


def write_at_random(s3, names, chance):
    for _ in range(8):
        bucket, word = {"Bucket": chance.choice(names)}, chance.choice("xyz")
        key = bucket | {"Key": chance.choice(["a", "b/c", "ü +"])}
        rules = {"CORSRules": [{"AllowedMethods": ["GET"], "AllowedOrigins": [word]}]}
        expiry = {"Rules": [{"ID": word, "Status": "Enabled", "Filter": {}, "Expiration": {"Days": 9}}]}
        operation, arguments = chance.choice(
            [
                *[("create_bucket", bucket)] * 2,
                *[("put_object", key | {"Body": word.encode(), "Metadata": {"by": chance.choice("12")}})] * 4,
                ("put_object", key | {"ContentType": f"text/{word}", "CacheControl": word}),
                ("copy_object", key | {"CopySource": f"{names[0]}/a"}),
                ("delete_object", key),
                ("delete_bucket", bucket),
                ("put_bucket_cors", bucket | {"CORSConfiguration": rules}),
                ("delete_bucket_cors", bucket),
                ("put_bucket_lifecycle_configuration", bucket | {"LifecycleConfiguration": expiry}),
                (
                    "put_bucket_website",
                    bucket | {"WebsiteConfiguration": {"IndexDocument": {"Suffix": word}}},
                ),
            ]
        )
        with suppress(ClientError):
            getattr(s3.client, operation)(**arguments)


def dump(s3, names):
    owner, found = owner_of(s3.server), {}
    for name in buckets(s3) & set(names):
        found[name] = owner.list_multipart_uploads(Bucket=name).get("Uploads")
        for entry in owner.list_objects_v2(Bucket=name).get("Contents", ()):
            reply = owner.get_object(Bucket=name, Key=entry["Key"])
            headers = [reply.get(header) for header in ("ContentType", "CacheControl", "Metadata")]
            found[name, entry["Key"]] = reply["Body"].read(), headers
        for setting in ("cors", "lifecycle_configuration", "website"):
            with suppress(ClientError):
                reply = getattr(owner, f"get_bucket_{setting}")(Bucket=name)
                found[name, setting] = reply | {"ResponseMetadata": None}
    return found


@pytest.mark.parametrize("rounds", [8, pytest.param(300, marks=pytest.mark.soak)])
def test_after_random_writes_a_reset_gives_the_same_dump(s3, rounds):
    names = [s3.bucket, *(f"{word}-{Owner.current().run}" for word in ("first", "second"))]
    chance, dumps = random.Random(rounds), [dump(s3, names)]
    for _ in range(rounds):
        write_at_random(s3, names, chance)
        if chance.random() < 0.5:
            s3.checkpoint()
            dumps.append(dump(s3, names))
            write_at_random(s3, names, chance)
        elif len(dumps) > 1 and chance.random() < 0.8:
            s3.drop_checkpoint()
            dumps.pop()
        with suppress(ClientError):
            s3.client.create_multipart_upload(Bucket=chance.choice(names), Key="half")
        s3.reset()
        assert (s3.activity(), dump(s3, names)) == ("none", dumps[-1])
