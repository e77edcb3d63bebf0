import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import redis

from seamkit import ConfigError, eventually
from seamkit.config.project import Project
from seamkit.runtime.catalog import pin_of
from seamkit.runtime.run import Run
from support.leases import service

LIBRARY = "#!lua name={0}\nredis.register_function('{0}', function() return 1 end)"
ODD_PASSWORD = "p@ss w/\"ord' $HOME é"


@contextmanager
def dedicated(root, provider="native", **table):
    services = {"redis": {"server": "dedicated", **table}}
    with Run(Project.from_table(root, {"provider": provider, "services": services})) as run:
        yield run.lease("redis")


@pytest.fixture(params=["7.2", "8"])
def lease(tmp_path, request, monkeypatch):
    monkeypatch.delenv("SEAMKIT_BINARIES", raising=False)
    with dedicated(tmp_path, password="", version=request.param) as made:
        assert made.server.version.startswith(request.param)
        yield made


def everything(lease):
    with redis.Redis(lease.host, lease.port) as client:
        return {
            "keys": {db: each["keys"] for db, each in client.info("keyspace").items()},
            "settings": client.config_get(),
            "users": client.acl_list(),
            "functions": sorted(map(str, client.function_list())),
            "scripts": client.info("memory")["number_of_cached_scripts"] > 0,
        }


def change_everything(lease, word, db):
    with redis.Redis(lease.host, lease.port, db) as client:
        client.set(word, 1)
        client.config_set("maxmemory", f"{db}00mb", "notify-keyspace-events", "KEA")
        client.execute_command("ACL", "SETUSER", word, "on", ">pw", "+get", "(+set ~own:*)")
        client.function_load(LIBRARY.format(word))
        return client.script_load(f"return '{word}'")


def test_it_has_the_defaults_of_redis_and_a_reset_covers_the_whole_server(lease):
    new = everything(lease)
    assert (lease.url, new["settings"]["databases"]) == (f"redis://127.0.0.1:{lease.port}/0", "16")
    assert (new["keys"], len(new["users"])) == ({}, 1)
    sha = change_everything(lease, "session", 3)
    lease.checkpoint()
    kept = everything(lease)
    change_everything(lease, "test", 9)
    lease.client.acl_deluser("session")
    lease.client.swapdb(3, 4)

    lease.reset()
    assert (everything(lease), lease.client.evalsha(sha, 0)) == (kept, b"session")
    lease.drop_checkpoint()
    lease.reset()
    assert everything(lease) == new


@pytest.mark.parametrize(
    "commands",
    [
        ["CONFIG SET maxmemory 1"],
        ["CONFIG SET timeout 500", "CONFIG RESETSTAT"],
        ["CONFIG SET requirepass other"],
        ["CONFIG SET requirepass other", "CLIENT KILL TYPE normal"],
        ["ACL SETUSER default -@all"],
    ],
    ids=str,
)
def test_a_test_that_wrecks_the_server_does_not_reach_the_next(tmp_path, commands):
    with dedicated(tmp_path, password="") as lease:
        lease.client.set("kept", 1)
        lease.checkpoint()
        kept = everything(lease)
        for command in commands:
            lease.client.execute_command(*command.split())
        assert lease.activity() == "written"
        lease.reset()
        assert everything(lease) == kept


def test_activity(lease):
    assert lease.activity() == "none"
    lease.client.get("key")
    assert (lease.activity(), lease.activity()) == ("read", "none")
    lease.client.config_set("timeout", 500)
    assert lease.activity() == "written"
    lease.reset()
    assert (lease.activity(), lease.client.config_get("timeout")) == ("none", {"timeout": "0"})
    for _ in range(3):  # Each round leaves the same counts.
        lease.client.set("key", 1)
        lease.client.config_resetstat()
        assert (lease.activity(), lease.activity()) == ("written", "none")
    lease.evidence()
    assert lease.activity() == "none"
    assert (lease.client.ping(), lease.activity()) == (True, "read")
    with ThreadPoolExecutor(1) as pool:
        lease.reset()
        reader = pool.submit(lease.client.blpop, "jobs")
        eventually(lambda: lease.activity() == "written", timeout=30)
        lease.reset()
        assert reader.result(30) is None


@pytest.mark.parametrize("provider", ["native", pytest.param("compose", marks=pytest.mark.docker)])
@pytest.mark.parametrize(
    "login", [{"password": ""}, {"user": "app", "password": ODD_PASSWORD, "database": 20}, {"user": "app"}]
)
def test_the_login_and_a_restart(tmp_path, request, provider, login):
    if provider == "compose":
        request.getfixturevalue("docker")
    with dedicated(tmp_path, provider, **login) as lease:
        user, password = login.get("user", "default"), login.get("password", lease.password)
        with redis.Redis(lease.host, lease.port, login.get("database", 0), password, username=user) as app:
            app.set("kept", user)
        lease.checkpoint()
        lease.client.set("saved", 1)
        lease.client.save()
        lease.reset()

        lease.restart()

        assert (lease.client.keys(), lease.activity()) == ([], "written")
        lease.reset()
        assert (lease.value("kept"), lease.client.acl_whoami()) == (user, user)


def test_oracles_and_resets_go_round_a_fault(tmp_path):
    with dedicated(tmp_path, faults=True) as lease:
        lease.client.set("key", "value")
        with lease.network.down():
            with pytest.raises(redis.ConnectionError):
                lease.client.get("key")
            assert lease.value("key") == "value"
            lease.reset()
        assert lease.client.keys() == []


def test_a_login_needs_a_dedicated_server(tmp_path):
    with pytest.raises(ConfigError, match='Add server = "dedicated"'):
        service(tmp_path, "redis", password="")


def test_each_version_has_its_own_pinned_image(tmp_path, monkeypatch):
    monkeypatch.delenv("SEAMKIT_REDIS_IMAGE", raising=False)
    for version in ("7.2", 8):
        image = pin_of(service(tmp_path, "redis", version=version), "compose")
        assert re.fullmatch(rf"redis:{version}\..*@sha256:\w{{64}}", image)


def test_the_evidence_shows_every_database(tmp_path):
    with dedicated(tmp_path, password="") as lease, redis.Redis(lease.host, lease.port, 2) as client:
        client.set("job", 1)
        assert lease.evidence() == {"keys": "", "keys of database 2": "job (string, ttl inf)"}
