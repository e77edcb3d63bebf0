"""Whatever a test sends, the rest of somebody's server survives."""

import subprocess
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import pytest
import redis

from seamkit import Command, ConfigError
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.redis import Redis, ownership
from seamkit.services.redis.admin import connect, database_url
from support.leases import dead_owner, open_lease

LIBRARY = "#!lua name=theirs\nredis.register_function('theirs', function() return 1 end)"
HARMFUL = [
    "FLUSHALL",
    "SELECT 0; FLUSHDB",
    "SELECT 3; FLUSHDB",
    "SELECT 3; SET cart spoiled",
    "SWAPDB 0 1",
    "MOVE new 0",
    "COPY cart cart DB 0 REPLACE",
    "FUNCTION FLUSH",
    "ACL DELUSER theirs",
    "CONFIG SET maxmemory 1",
    "DEBUG RELOAD",
    "SHUTDOWN NOSAVE",
    "RESET; FLUSHDB",
]
SCRIPT = "for _, line in ipairs(ARGV) do redis.call(unpack(cjson.decode(line))) end"


def run_of(root, **table):
    return Run(Project.from_table(root, {"provider": "native", "services": {"redis": table}}))


@pytest.fixture(params=["7.2", "8"])
def server(tmp_path, request, monkeypatch):
    monkeypatch.delenv("SEAMKIT_BINARIES", raising=False)
    with run_of(tmp_path, version=request.param) as run:
        yield replace(run.server("redis"), provider="bridge", shared=True)


def owner_of(server, db=0):
    return redis.Redis.from_url(database_url(server.url, db))


def test_the_users_keys_functions_users_and_settings_survive(server, tmp_path):
    def theirs():
        keys = [{key: client.get(key) for key in client.scan_iter()} for client in (first, other)]
        return keys, first.function_list(), first.acl_users(), first.config_get("maxmemory")

    first, other = owner_of(server), owner_of(server, 3)
    for client in (first, other):
        client.set("cart", "tea")
    first.function_load(LIBRARY)
    first.acl_setuser("theirs")
    before = theirs()
    with closing(open_lease(server, tmp_path, "redis")) as lease:
        with_lease = theirs()
        no_database = lease.url.rpartition("/")[0]
        for url in (lease.url, no_database):
            for line in HARMFUL:
                commands = [command.split() for command in line.split(";")]
                with redis.Redis.from_url(url, single_connection_client=True) as client:
                    client.mset({"cart": "the test's", "new": 1})
                    with suppress(redis.ResponseError):
                        client.eval(SCRIPT, 0, *(str(words).replace("'", '"') for words in commands))
                    for words in commands:
                        with suppress(redis.ResponseError):
                            client.execute_command(*words)
                assert theirs() == with_lease, line
        with pytest.raises(redis.exceptions.NoPermissionError, match=r'CONFIG SET.*server = "dedicated"'):
            lease.client.config_set("timeout", 1)

        lease.reset()
        owner_of(server, lease.db).set("round the gateway", 1)
        assert (lease.activity(), lease.activity()) == ("written", "none")

        lease.client.set("from", "here", ex=600)
        copy = partial(lease.client.copy, "from", "to")
        assert [copy(), copy(), copy(replace=True)] == [True, False, True]
        assert (lease.value("to"), 0 < lease.ttl("to") <= 600) == ("here", True)
        assert (lease.client.flushall(), lease.client.keys()) == (True, [])
    assert theirs() == before


def test_a_login_that_cannot_make_a_user_is_refused_only_beside_somebodys_keys(server, tmp_path):
    admin = owner_of(server)
    admin.execute_command("ACL SETUSER limited on >limited-secret ~* &* +@all -acl")
    address = server.url.rpartition("@")[2]
    limited = replace(server, variables={"URL": f"redis://limited:limited-secret@{address}"})
    with closing(open_lease(limited, tmp_path, "redis")) as first:
        first.client.set("another worker's", 1)
        open_lease(limited, tmp_path, "redis").close()
        admin.set("cart", "tea")
        with pytest.raises(ConfigError, match=r"(?s)BRIDGE_UNSAFE.*database 0.*ACL SETUSER.*trust_bridge"):
            open_lease(limited, tmp_path, "redis")
        with closing(open_lease(limited, tmp_path, "redis", trust_bridge=True)) as trusted:
            assert trusted.client.flushall()
    assert set(admin.info("keyspace")) == {"db0"}


def test_a_dead_runs_user_is_reaped_with_its_claim(server):
    owner = dead_owner()
    with connect(server.url) as admin:
        db = ownership.claim(admin, owner, may_reap=False)
        admin.acl_setuser(ownership.user_name(owner, db))
        assert (ownership.reap(admin), admin.acl_users()) == ([f"database {db}"], ["default"])


def test_the_gateway_speaks_tls_to_the_server(tmp_path, monkeypatch):
    command, ports = Redis.native_command, []

    def with_tls(service, launch):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        key, certificate = launch.folder / "key.pem", launch.folder / "certificate.pem"
        subprocess.run(
            [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        key.chmod(0o644)
        ports.append(launch.free_port())
        tls = (
            f"--tls-port {ports[0]} --tls-auth-clients no --tls-key-file {key} --tls-cert-file {certificate}"
        )
        return Command([*command(service, launch).argv, *tls.split()])

    monkeypatch.setattr(Redis, "native_command", with_tls)
    with run_of(tmp_path) as run:
        server = run.server("redis")
        login = server.url.removeprefix("redis").rpartition(":")[0]
        secure = replace(server, variables={"URL": f"rediss{login}:{ports[0]}/0?ssl_cert_reqs=none"})
        with closing(open_lease(secure, tmp_path, "redis")) as lease:
            large = bytes(range(256)) * 20_000
            pipeline = lease.client.pipeline(transaction=False)
            assert pipeline.set("a", large).get("a").set("b", large).execute() == [True, large, True]
