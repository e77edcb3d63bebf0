"""What a service type can ask of the compose provider."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import redis

from seamkit import eventually
from seamkit.config.project import Project
from seamkit.core.fixture import Context
from seamkit.providers.compose.files import image_of
from seamkit.providers.compose.model import build_model
from seamkit.providers.compose.project import ComposeProject
from seamkit.providers.compose.server import ComposeServer
from seamkit.providers.workspace import Workspace
from seamkit.spi import ComposeProfile, Owner, Service, ServiceConfig
from seamkit.spi.service import Port

PASSWORD = "pa$$ $HOME ${X}"


class Durable(Service):
    """Redis that stores every write, and answers on a second port."""

    code = "DURABLE"

    def compose_profile(self):
        second_port = "while :; do nc -l -p 7000 -e echo second; done"
        server = 'exec redis-server --dir /data --appendonly yes --appendfsync always "$@"'
        return ComposeProfile(
            "redis",
            6379,
            overrides={"tmpfs": None, "command": ["sh", "-c", f"{second_port} & {server}", "sh"]},
            arguments=["--requirepass", PASSWORD],
        )

    def further_ports(self):
        return {"SECOND": Port("tcp", 7000)}

    def variables(self, host, port, secret):
        return {"URL": f"redis://{host}:{port}"}

    probe = lease = None


def client(placement):
    connection = redis.from_url(placement.server.url, password=PASSWORD)

    def answers():
        with suppress(redis.RedisError):
            return connection.ping()
        return False

    eventually(answers, timeout=120)
    return connection


@pytest.mark.slow
def test_dedicated_servers_are_apart_publish_further_ports_and_survive_a_kill(docker, tmp_path):
    project = Project.from_table(tmp_path, {})
    workspace = Workspace(project.settings.state, Owner.current())
    compose = ComposeProject(workspace)
    service = Durable("store", ServiceConfig(server="dedicated"), project)
    first, second = (ComposeServer(service, service.compose_profile(), compose) for _ in range(2))
    try:
        first.start(Context())
        second.start(Context())
        client(first).set("a", "1")
        assert client(second).get("a") is None
        assert first.server.internal_variables["URL"] != second.server.internal_variables["URL"]
        assert first.server.internal_variables["SECOND_URL"].endswith(":7000")
        assert eventually(lambda: greeting(first.server.variables["SECOND_URL"]), timeout=30) == b"second\n"

        run_id = client(first).info()["run_id"]
        first.restart()
        assert client(first).info()["run_id"] != run_id
        assert client(first).get("a") == b"1"
        assert "ready to exit" not in docker.container.logs(first.server.container)
    finally:
        workspace.close()


def greeting(url):
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), 30) as connection:
        return connection.recv(100)


@pytest.mark.parametrize("environment", ["{KEPT: a, GONE: b, SET: c}", "[KEPT=a, GONE=b, SET=c]"])
def test_overrides_merge_the_environment_and_arguments_extend_the_command(tmp_path, environment):
    (tmp_path / "own.yaml").write_text(
        f"services:\n  own: {{image: x, tmpfs: [/a], command: 'run --now', environment: {environment}}}"
    )
    service = Durable("own", ServiceConfig(), Project.from_table(tmp_path, {"compose_dir": "."}))
    overrides = {"tmpfs": None, "environment": {"GONE": None, "SET": "$1 ${SEAMKIT_OWN_SECRET}"}}
    model = build_model(service, ComposeProfile("own", 1, overrides=overrides, arguments=["$x"]))
    definition = model.filled_in({"SEAMKIT_OWN_SECRET": "s"})["services"]["own"]
    assert definition["environment"] == {"KEPT": "a", "SET": "$$1 s"}
    assert definition["command"] == ["run", "--now", "$$x"]
    assert "tmpfs" not in definition


@pytest.mark.parametrize(
    ("key", "version", "image", "chosen"),
    [
        ("redis", "7", None, "plain"),
        ("redis", "7-big", None, "big"),
        ("redis", "7-other", None, "plain"),
        ("store", "7-big", "written", "written"),
        ("own", "7-big", "written", "own"),
    ],
)
def test_a_variant_has_a_variable_of_its_own(tmp_path, monkeypatch, key, version, image, chosen):
    for name, value in (("REDIS", "plain"), ("REDIS_BIG", "big"), ("OWN", "own")):
        monkeypatch.setenv(f"SEAMKIT_{name}_IMAGE", value)
    service = Durable(key, ServiceConfig(image=image), Project.from_table(tmp_path, {}))
    assert image_of(service, ComposeProfile("redis", 1, version=version)) == chosen
