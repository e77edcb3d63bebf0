"""The cost of starting: one test on two servers, and a project that does not use seamkit."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.racing import NATIVE, TABLE, Comparison, Contender, race
from seamkit import Service
from seamkit.config.project import Project
from seamkit.providers.compose.files import fill_in, image_of, read_profile
from seamkit.providers.docker import engine_answers
from seamkit.runtime.catalog import load_services

_TEST = """
    import psycopg, redis

    def test_both(urls):
        with psycopg.connect(urls[0]) as connection:
            assert connection.execute("select 1").fetchone() == (1,)
        assert redis.from_url(urls[1]).set("key", "value")
"""
_SEAMKIT = """
    import pytest

    @pytest.fixture
    def urls(postgres, redis):
        return postgres.url, redis.url
"""
_NO_PLUGIN = """
    import os, pytest

    @pytest.fixture
    def urls():
        return os.environ["SEAMKIT_POSTGRES_URL"], os.environ["SEAMKIT_REDIS_URL"]
"""
_TESTCONTAINERS = """
    import pytest
    from testcontainers.postgres import PostgresContainer
    from testcontainers.redis import RedisContainer

    @pytest.fixture(scope="session")
    def urls():
        database = PostgresContainer({postgres[image]!r}, driver=None).with_command({postgres[command]!r})
        for name in ("POSTGRES_INITDB_ARGS", "PGDATA"):
            database.with_env(name, {postgres[environment]!r}[name])
        database.with_kwargs(mounts=[{{"Type": "tmpfs", "Target": "/pgdata"}}])
        with database, RedisContainer({redis[image]!r}) as store:
            yield database.get_connection_url(), f"redis://127.0.0.1:{{store.get_exposed_port(6379)}}"
"""
_PYTEST_DOCKER = """
    import contextlib, psycopg, pytest, redis

    @pytest.fixture(scope="session")
    def urls(docker_ip, docker_services):
        port_for = docker_services.port_for
        database = f"postgresql://postgres:{secret}@{{docker_ip}}:{{port_for('postgres', 5432)}}"
        store = f"redis://:{secret}@{{docker_ip}}:{{port_for('redis', 6379)}}"

        def responsive():
            with contextlib.suppress(psycopg.Error, redis.RedisError):
                psycopg.connect(database).close()
                return redis.from_url(store).ping()

        docker_services.wait_until_responsive(responsive, timeout=60, pause=0.1)
        return database, store
"""
_DEDICATED = """
start = "eager"
services.postgres = { server = "dedicated", local_port = 5432 }
services.redis = { server = "dedicated", local_port = 6379 }
"""
_ADOPTED = """
start = "eager"
on_blocked = "warn"

[tool.seamkit.services.postgres]
server = "dedicated"
local_port = 5432
password = "secret"
export = { DATABASE_URL = "{url}" }

[tool.seamkit.services.rabbitmq]
server = "dedicated"
local_port = 5672
password = ""
export = { BROKER_URL = "{url}" }
"""
_ADOPTED_TEST = """
    import os, pika, psycopg

    def test_both():
        with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
            assert connection.execute("select 1").fetchone() == (1,)
        with pika.BlockingConnection(pika.URLParameters(os.environ["BROKER_URL"])) as connection:
            assert connection.channel().queue_declare("orders", durable=True).method.queue
"""


class _Lent(Contender):
    """A project whose warm servers are cleaned after each run, which must not slow the next contender."""

    def time(self) -> float:
        took = super().time()
        self.run("seamkit", "status")  # It waits until they are ready.
        return took


def _seamkit(provider: str, config: str = _DEDICATED) -> Contender:
    files = {"pyproject.toml": TABLE + config, "conftest.py": _SEAMKIT, "test_both.py": _TEST}
    return Contender(f"seamkit, {provider}", "seamkit", files, {"SEAMKIT_PROVIDER": provider})


def _container(service: Service[Any]) -> dict[str, Any]:
    """The peers get the same image, server options and tmpfs as seamkit."""
    profile = service.compose_profile()
    assert profile
    shipped = fill_in(read_profile(profile.name, service.project.settings)["services"][profile.name], {})
    environment = shipped.get("environment", {}) | profile.overrides.get("environment", {})
    return shipped | {"image": image_of(service, profile), "environment": environment}


def cold(rounds: int) -> Iterator[Comparison]:
    if not engine_answers():
        print("no Docker engine answers: the container peers are left out", file=sys.stderr)
        return
    ours = _seamkit("compose")
    profiles = {key: _container(each) for key, each in load_services(Project.find(ours.folder)).items()}
    services = {
        name: {key: value for key, value in profiles[name].items() if key not in ("profiles", "networks")}
        | {"ports": [f"127.0.0.1::{port}"]}
        for name, port in (("postgres", 5432), ("redis", 6379))
    }
    testcontainers = Contender(
        "testcontainers",
        "testcontainers",
        {"conftest.py": _TESTCONTAINERS.format(**profiles), "test_both.py": _TEST},
        # Its reaper is one more container to start, and its image has no pin here.
        {"TESTCONTAINERS_RYUK_DISABLED": "true", "TESTCONTAINERS_HOST_OVERRIDE": "127.0.0.1"},
    )
    conftest = _PYTEST_DOCKER.format(secret=profiles["postgres"]["environment"]["POSTGRES_PASSWORD"])
    files = {"tests/docker-compose.yml": json.dumps({"services": services}), "conftest.py": conftest}
    pytest_docker = Contender("pytest-docker", "pytest-docker", files | {"test_both.py": _TEST})
    native, containers, compose, docker = race(
        [_seamkit("native"), testcontainers, ours, pytest_docker], rounds
    )
    yield Comparison("One test on dedicated Postgres and Redis, native", "testcontainers", native, containers)
    yield Comparison("The same on compose", "pytest-docker", compose, docker)


def warm(rounds: int) -> Iterator[Comparison]:
    attached = _seamkit("native", "services = { postgres = {}, redis = {} }")
    with attached.warm() as bridge:
        plain = Contender("no plugin", "plain", {"conftest.py": _NO_PLUGIN, "test_both.py": _TEST}, bridge)
        ours, theirs = race([attached, plain], rounds * 3)
    yield Comparison(
        "One test after `seamkit up`, shared Postgres and Redis", "no plugin, servers up", ours, theirs
    )

    test = {"test_both.py": _ADOPTED_TEST}
    adopted = _Lent("seamkit, dedicated", "seamkit", test | {"pyproject.toml": TABLE + _ADOPTED}, NATIVE)
    # With no seal, the peer's servers listen on the machine themselves, and no relay slows it.
    config = TABLE + "egress = 'off'\nservices = { postgres = {}, rabbitmq = {} }"
    with adopted.warm(), Contender("servers", "seamkit", {"pyproject.toml": config}, NATIVE).warm() as bridge:
        urls = {"DATABASE_URL": bridge["SEAMKIT_POSTGRES_URL"], "BROKER_URL": bridge["SEAMKIT_RABBITMQ_URL"]}
        ours, theirs = race([adopted, Contender("no plugin", "plain", test, urls)], rounds * 3)
    work = "One test after `seamkit up`, dedicated Postgres and RabbitMQ"
    yield Comparison(work, "no plugin, servers up", ours, theirs)


def unconfigured(rounds: int) -> Iterator[Comparison]:
    files = {
        "pyproject.toml": "[project]\nname = 'other'",
        "test_unit.py": "def test_sum():\n    assert 1 + 1 == 2",
    }
    ours, theirs = race([Contender(venv, venv, files) for venv in ("seamkit", "plain")], rounds * 12)
    yield Comparison("A project without `[tool.seamkit]`", "seamkit not installed", ours, theirs)


def loading(rounds: int) -> Iterator[Comparison]:
    """What `loading_quickly` saves in a configured project whose test starts nothing."""
    files = {
        "pyproject.toml": TABLE + "unit_paths = ['.']\nservices.redis = {}",
        "test_sum.py": "def test_sum(): assert 1 + 1",
    }
    undo = "import contextlib, seamkit.plugin as it\nit.loading_quickly = contextlib.nullcontext"
    env = {"PYTHONPATH": ".", "PYTEST_PLUGINS": "plainly"}
    field = [
        Contender("seamkit", "seamkit", files),
        Contender("plainly", "seamkit", {**files, "plainly.py": undo}, env),
    ]
    quickly, plainly = race(field, 3 * rounds)
    yield Comparison("A unit test in a configured project", "plain imports", quickly, plainly)
