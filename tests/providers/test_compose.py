import os
import secrets
import shutil
from pathlib import Path

import pytest
from python_on_whales import DockerClient

from seamkit import ConfigError, ServiceUnavailable, eventually
from seamkit.config.project import Project
from seamkit.providers.compose.files import fill_in, image_of, shipped_folder
from seamkit.providers.docker import engine_answers, orphaned_projects, published_address
from seamkit.runtime.catalog import choose_provider
from seamkit.runtime.run import Run
from support.remains import Remains

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _own_provider(monkeypatch):
    monkeypatch.delenv("SEAMKIT_PROVIDER", raising=False)


def compose_run(root, services, **settings):
    return Run(Project.from_table(root, {"provider": "compose", "services": services, **settings}))


def test_a_server_is_confined_healthy_and_reached_only_through_its_relay(docker, tmp_path):
    with compose_run(tmp_path, {"my_store": {"type": "redis"}}, provider="auto") as run:
        lease = run.lease("my_store")
        server = docker.container.inspect(lease.server.container)
        eventually(lambda: docker.container.inspect(server.id).state.health.status == "healthy", timeout=60)
        [network] = server.network_settings.networks
        assert docker.network.inspect(network).internal
        assert not server.host_config.port_bindings
        assert server.host_config.tmpfs
        project = server.config.labels["com.docker.compose.project"]
        assert run.owner.run in project
        relay = docker.container.inspect(f"{project}-relay-my-store-1")
        assert relay.network_settings.ports["6379/tcp"] == [
            {"HostIp": "127.0.0.1", "HostPort": str(lease.port)}
        ]
        assert project not in orphaned_projects()
    assert run.leaks == []
    assert not docker.network.exists(network)


@pytest.mark.slow
def test_a_container_that_outlives_its_fixture_is_a_leak(docker, tmp_path):
    with compose_run(tmp_path, {"redis": {}}) as run:
        server = docker.container.inspect(run.server("redis").container)
        stray = docker.container.create(
            server.config.image,
            labels={"com.docker.compose.project": server.config.labels["com.docker.compose.project"]},
        )
    assert [leak.split(" of ")[0] for leak in run.leaks] == [f"container {stray.id[:12]}"]
    assert not docker.container.exists(stray.id)


@pytest.mark.slow
def test_a_container_that_exits_is_reported_at_once(docker, tmp_path):
    (tmp_path / "redis.yaml").write_text(
        (shipped_folder() / "redis.yaml").read_text().replace("--databases", "--nonsense")
    )
    services = {"redis": {"startup_timeout": 3600}}
    with compose_run(tmp_path, services, compose_dir=".") as run, pytest.raises(ServiceUnavailable) as raised:
        run.server("redis")
    assert raised.value.code == "INTEGRATION.REDIS.START_FAILED"
    assert "nonsense" in raised.value.evidence
    assert "SEAMKIT_PROVIDER=native" in raised.value.remedy


@pytest.mark.slow
def test_an_image_with_no_digest_is_refused_unless_allowed(docker, tmp_path):
    with compose_run(tmp_path, {"redis": {}}) as run:
        pinned = run.server("redis").pin
    tag = f"seamkit-test:{secrets.token_hex(4)}"
    docker.image.tag(pinned, tag)
    services = {"store": {"type": "redis", "image": tag}}
    try:
        with (
            compose_run(tmp_path, services) as run,
            pytest.raises(ConfigError, match="NOT_PINNED"),
        ):
            run.server("store")
        with compose_run(tmp_path, services, allow_unpinned_images=True) as run:
            assert run.server("store").pin == tag
    finally:
        docker.image.remove(tag)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pytest_attaches_to_plain_docker_compose_and_leaves_it_running(docker, project):
    shutil.copytree(REPOSITORY / "compose", project.root / "compose")
    shutil.copy(REPOSITORY / "compose.yaml", project.root)
    plain = DockerClient(
        compose_files=[project.root / "compose.yaml"],
        compose_profiles=["integ"],
        compose_project_name=f"plain{secrets.token_hex(4)}",
    )
    project.write(
        "app/pyproject.toml",
        "[tool.seamkit.services]\npostgres={}\nredis={}\ns3={}\nwiremock={}\nkafka.topics=['a']",
    )
    project.write(
        "app/test_a.py",
        """
        def test_a(postgres, redis, s3, wiremock, kafka):
            for lease in (postgres, redis, s3, wiremock, kafka):
                assert lease.server.container.startswith("plain")
            assert postgres.rows("select 1") and redis.client.ping()
        """,
    )
    try:
        plain.compose.up(wait=True, quiet=True)
        before = {container.id for container in plain.compose.ps()}
        project.pytest("app", env={"SEAMKIT_PROVIDER": "auto"}).assert_outcomes(passed=1)
        assert {container.id for container in plain.compose.ps()} == before
        dedicated = compose_run(project.root, {"rabbitmq": {"server": "dedicated"}})
        assert (
            "lacks seamkit's label" in dedicated.stack.plain_stack(dedicated.services["rabbitmq"]).objection
        )
    finally:
        plain.compose.down(volumes=True, timeout=0, quiet=True)


@pytest.mark.slow
def test_a_project_whose_folder_and_owner_are_gone_is_reaped(docker, project):
    project.configure("[tool.seamkit.services.redis]")
    remains = Remains(docker)
    env = remains.env | {"SEAMKIT_PROVIDER": "compose"}
    assert project.cli("up", env=env).ret == 0
    [folder] = remains.state.iterdir()
    assert f"seamkit-{folder.name}" not in orphaned_projects()
    shutil.rmtree(folder)  # as a reboot does
    assert project.cli("reap", env=env).ret == 0
    assert remains.left() == []


def test_with_no_engine_auto_is_native_and_compose_never_falls_back(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert not engine_answers()
    assert (
        choose_provider(compose_run(tmp_path, {"redis": {}}, provider="auto").services["redis"]) == "native"
    )
    with (
        compose_run(tmp_path, {"redis": {}}) as run,
        pytest.raises(ServiceUnavailable, match="PROVIDER=native"),
    ):
        run.server("redis")


@pytest.mark.parametrize(
    ("host", "override", "address"),
    [
        ("unix:///var/run/docker.sock", None, "127.0.0.1"),
        ("tcp://localhost:2375", None, "127.0.0.1"),
        ("tcp://docker:2376", None, "docker"),
        ("ssh://me@builder", None, "builder"),
        ("unix:///var/run/docker.sock", "gateway", "gateway"),
    ],
)
def test_the_address_follows_docker_host(tmp_path, monkeypatch, host, override, address):
    monkeypatch.setenv("DOCKER_HOST", host)
    assert published_address(Project.from_table(tmp_path, {"docker_address": override}).settings) == address


@pytest.mark.parametrize("version", ["14", "15", "16", "17", "18"])
def test_each_postgres_version_has_a_pin(tmp_path, monkeypatch, version):
    monkeypatch.setattr(os, "environ", {})
    service = compose_run(tmp_path, {"postgres": {"version": version}}).services["postgres"]
    image = image_of(service, service.compose_profile())
    assert image.startswith(f"postgres:{version}.")
    assert "@sha256:" in image


def test_values_stay_text_in_a_compose_file():
    document = {"a": ["${SEAMKIT_X_SECRET:-no} $$HOME ${OTHER} ${SEAMKIT_X_UNSET:-default}", 1]}
    assert fill_in(document, {"SEAMKIT_X_SECRET": "a$b"}) == {"a": ["a$$b $$HOME ${OTHER} default", 1]}


@pytest.mark.slow
def test_a_run_in_a_hurry_still_names_a_leak_and_its_janitor_removes_everything(
    docker, tmp_path, monkeypatch
):
    for name in ("SEAMKIT_STATE_DIR", "SEAMKIT_STRICT_LEAKS"):
        monkeypatch.delenv(name, raising=False)
    with compose_run(tmp_path, {"redis": {}}) as run:
        server, folder = run.server("redis"), run.workspace.folder
        labels = {"com.docker.compose.project": f"seamkit-{folder.name}"}
        stray = docker.container.create(server.pin, labels=labels)
        run.workspace.defer_removal(run.project.settings)
    assert server.container in run.workspace.left_to_janitor
    assert [leak.split(" of ")[0] for leak in run.leaks] == [f"container {stray.id[:12]}"]
    eventually(lambda: not folder.exists(), timeout=120)
    assert not docker.container.list(all=True, filters=[("name", folder.name)])
    assert not docker.container.exists(stray.id)
    assert not docker.network.exists(server.network)
