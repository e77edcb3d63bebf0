import pytest
import redis

from seamkit import ConfigError
from seamkit.config.project import Project
from seamkit.providers.compose.files import fill_in, read_profile
from seamkit.providers.compose.model import build_model
from seamkit.runtime.run import Run
from support.remains import Remains


@pytest.fixture
def image(project):
    return fill_in(read_profile("redis", Project.find(project.root, required=False).settings), {})[
        "services"
    ]["redis"]["image"]


@pytest.mark.slow
def test_a_service_with_a_one_shot_dependency_runs_confined(project, docker, image):
    volume = docker.volume.create()
    project.write(
        "deploy/stack.yaml",
        f"""
        volumes:
          data: {{ name: {volume.name}, external: true }}
        services:
          prepare:
            image: {image}
            command: [sh, -c, "echo requirepass $$WORD > /conf/redis.conf"]
            env_file: words.env
            volumes: ["data:/conf"]
          kv:
            image: {image}
            container_name: the-users-own
            profiles: [extra]
            ports: ["6379:6379"]
            command: [redis-server, /conf/redis.conf]
            volumes: ["data:/conf"]
            depends_on:
              prepare: {{ condition: service_completed_successfully }}
            healthcheck: {{ test: [CMD-SHELL, "redis-cli -a sesame ping | grep PONG"], interval: 200ms }}
          unrelated:
            image: never-started
        """,
    )
    project.write("deploy/words.env", "WORD=sesame")
    project.configure(
        """
        [tool.seamkit]
        allow_docker = true  # for the test's own look at the container

        [tool.seamkit.services.store]
        type = "compose"
        file = "deploy/stack.yaml"
        service = "kv"
        port = 6379
        export = { KV_URL = "redis://:sesame@{host}:{port}" }
        """
    )
    project.write(
        "test_a.py",
        """
        import os, redis
        from python_on_whales import docker
        def test_a(store):
            assert redis.from_url(os.environ["KV_URL"]).ping()
            container = docker.container.inspect(store.server.container)
            assert not container.host_config.port_bindings
            [network] = container.network_settings.networks
            assert docker.network.inspect(network).internal
            [mount] = [each for each in container.mounts if each.destination == "/conf"]
            open("volume", "w").write(mount.name)
        """,
    )
    remains = Remains(docker)
    try:
        result = project.pytest(env=remains.env | {"SEAMKIT_STRICT_LEAKS": "1"})
        result.assert_outcomes(passed=1)
        assert (result.ret, remains.left()) == (0, [])
        assert not docker.volume.exists((project.root / "volume").read_text())
        assert docker.volume.exists(volume.name)
    finally:
        volume.remove()


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ("kv: { image: redis }", "IMAGE_NOT_PINNED"),
        ("kv: { image: redis, network_mode: host }", "would leave the internal network"),
        ("kvs: { image: redis }", "has no service 'kv'. Did you mean 'kvs'"),
        ("kv: [", "compose cannot read"),
        ("kv: { image: redis, env_file: gone.env }", "gone.env not found"),
        ("kv: { image: redis, volumes_from: ['container:dev'] }", "a container that is not this run's"),
    ],
)
def test_an_unusable_file_is_refused(project, docker, services, message):
    project.write("compose.yaml", f"services:\n  {services}")
    table = {"services": {"kv": {"type": "compose", "port": 6379}}}
    with Run(Project.from_table(project.root, table)) as run, pytest.raises(ConfigError, match=message):
        run.server("kv")


def own_run(project, services, **settings):
    tables = {key: {"type": "compose", "port": 6379} | table for key, table in services.items()}
    return Run(Project.from_table(project.root, {"services": tables, **settings}))


@pytest.mark.slow
def test_it_takes_plain_composes_files_names_and_copies_of_its_mounts(project, docker, image):
    project.write(
        "docker-compose.yml",
        f"""
        name: shop
        services:
          web: {{ image: never-started, env_file: .env.production }}
          redis:
            image: {image}
            container_name: by-container
            networks: {{ default: {{ aliases: [by.alias] }} }}
            volumes: ["./da$$ta 1:/seen:ro"]
          plain: {{ image: "{image}", healthcheck: {{ test: [CMD, redis-cli, ping], interval: 200ms }} }}
          pod: {{ image: "{image}", links: ["redis:by-link", plain], command: [sleep, "600"] }}
          kv:
            image: {image}
            network_mode: service:pod
            depends_on: {{ plain: {{ condition: service_healthy }} }}
            env_file: words.env
            volumes: ["./da$$ta 1:/kept", ./notes.txt:/notes.txt, ./missing:/missing]
        """,
    )
    project.write(
        "docker-compose.override.yml", "services: {kv: {command: [--dir, /kept, --maxclients, '77']}}"
    )
    project.write(".env", "WORD=sesame")
    project.write("words.env", "SAID=${WORD}")
    project.write("notes.txt", "mine\n")
    data = project.write("da$ta 1/old", "old").parent
    data.chmod(0o777)
    # seamkit's own server has the name of one of the user's.
    services = {"kv": {}, "redis": {"type": "redis"}}
    table = {
        "provider": "compose",
        "services": services | {"kv": {"type": "compose", "port": 6379}},
    }
    with Run(Project.from_table(project.root, table)) as run:
        run.make_leases(services)
        kv = run.lease("kv")

        def shell(script, container=kv.server.container):
            return docker.execute(container, ["sh", "-ec", script]).split()

        with redis.Redis(kv.host, kv.port) as client:
            assert client.config_get("maxclients") == {"maxclients": "77"}
            assert client.save()
        names = ["redis"] * 8 + ["by-container", "by.alias", "by-link", "shop-plain-1"]
        assert shell(f"for name in {' '.join(names)}; do redis-cli -h $name ping; done") == ["PONG"] * len(
            names
        )
        script = "echo $SAID; echo theirs >>/notes.txt; cat /notes.txt; touch /missing/a; rm /kept/old"
        assert shell(script) == ["sesame", "mine", "theirs"]
        assert shell("ls /seen", kv.server.container.replace("-kv-", "-redis-")) == ["dump.rdb"]
    assert (run.leaks, run.stack.notices) == ([], [])
    assert [path.name for path in data.iterdir()] == ["old"]
    assert (project.root / "notes.txt").read_text() == "mine\n"
    assert not (project.root / "missing").exists()
    assert not [each for each in docker.volume.list() if run.owner.run in each.name]


@pytest.mark.slow
def test_a_mount_is_shared_only_where_the_user_chose_that(project, docker, image):
    project.write("compose.yaml", f"services: {{kv: {{image: '{image}', volumes: [./data:/kept]}}}}")
    with own_run(project, {"kv": {}, "chosen": {"service": "kv", "bind_mounts": "shared"}}) as run:
        run.make_leases(run.services)
        for key in run.services:
            docker.execute(run.lease(key).server.container, ["touch", f"/kept/{key}"])
    assert [path.name for path in (project.root / "data").iterdir()] == ["chosen"]


@pytest.mark.slow
def test_a_list_of_files_is_merged_and_dedicated_copies_share_no_name_or_volume(project, docker):
    project.write("проект/a.yaml", "{volumes: {data: {}}, services: {kv: {image: a, volumes: ['data:/d']}}}")
    project.write("проект/b.yaml", "services: {kv: {image: b}}")
    service = own_run(project, {"kv": {"file": ["проект/a.yaml", "проект/b.yaml"]}}).services["kv"]
    first, second = (build_model(service, service.compose_profile(), suffix) for suffix in ("--1", "--2"))
    assert first.services[first.main]["image"] == "b"
    assert first.services[first.main]["networks"]["internal"] == {}
    assert first.network != second.network
    assert not first.resources["volumes"].keys() & second.resources["volumes"].keys()
