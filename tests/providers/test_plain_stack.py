"""pytest beside the stack that `docker compose up` starts from the files of `seamkit init --compose`."""

import secrets
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from python_on_whales import DockerClient

from seamkit.adoption.stack_file import write_stack
from seamkit.config.project import Project
from seamkit.providers import cleanup
from seamkit.runtime.run import Run

pytestmark = pytest.mark.slow

AUTO = {"SEAMKIT_PROVIDER": "auto"}


@pytest.fixture
def start_stack(docker, project, monkeypatch):
    """Configures these services, writes their files, starts them, and gives the stack's name."""
    monkeypatch.delenv("SEAMKIT_PROVIDER", raising=False)
    name = f"plain{secrets.token_hex(4)}"
    plain = DockerClient(
        compose_files=[project.root / "compose.yaml"], compose_profiles=["integ"], compose_project_name=name
    )

    def start(services):
        project.configure(f"[tool.seamkit.services]\n{services}")
        list(write_stack(Project.find(project.root)))
        plain.compose.up(wait=True, quiet=True)
        return name

    yield start
    plain.compose.down(volumes=True, timeout=0, quiet=True)


def test_pytest_uses_the_stack_and_says_why_when_it_does_not(start_stack, project, docker):
    services = """
        ledger = { type = "postgres", settings = { work_mem = "9MB" } }
        cache = { type = "redis" }
    """
    # The user's own file has a service of the same name, in another profile.
    own = "services: {cache: {image: none, profiles: [dev]}}\n"
    project.write("compose.yaml", f"{own}include: [compose.seamkit.yaml]")
    name = start_stack(services)
    project.write(
        "test_a.py",
        """
        def test_a(ledger, cache):
            print("ON", ledger.server.container, cache.server.container, ledger.rows("show work_mem"))
        """,
    )

    result = project.pytest("-s", env=AUTO)
    result.stdout.fnmatch_lines(
        [
            f"seamkit: ledger (postgres): compose stack {name}, *@sha256:*",
            f"*ON {name}-ledger-1 {name}-seamkit-cache-1 *9MB*",
            f"seamkit: ledger ran on the compose stack {name}",
            "*1 passed*",
        ]
    )
    status = project.cli("status", env=AUTO)
    assert (status.ret, status.outlines[0]) == (0, f"ledger: up, compose stack {name}, {name}-ledger-1")

    def objection(key, table, **settings):
        run = Run(Project.from_table(project.root, {"services": {key: table}, **settings}))
        return run.stack.plain_stack(run.services[key]).objection

    redis = {"type": "redis"}
    assert objection("cache", redis) == ""
    assert "configuration asks for other@sha256:1" in objection("cache", redis | {"image": "other@sha256:1"})
    assert "its command is not" in objection("ledger", {"type": "postgres"})
    assert "no server for that key" in objection("other", redis)
    assert "out of reach" in objection("cache", redis, docker_address="elsewhere")

    project.configure('[tool.seamkit.services]\ncache = { type = "redis" }')
    project.write("test_a.py", "def test_a(cache):\n    assert not cache.server.container")
    result = project.pytest("-q")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([f'*COMPOSE_STACK_UNUSED: *{name} was passed over for cache: *is "native"*'])

    docker.container.kill(f"{name}-seamkit-cache-1")
    status = project.cli("status", env=AUTO)
    assert status.ret == 1
    status.stdout.fnmatch_lines(["cache: passed over, *is not running"])


def test_one_run_at_a_time_takes_a_dedicated_server_and_finds_it_unused(start_stack, project, docker):
    name = start_stack('redis = { server = "dedicated", password = "pa$s" }')
    container = f"{name}-redis-1"
    started = docker.container.inspect(container).id
    with ExitStack() as runs:
        first, second, third = (runs.enter_context(Run(Project.find(project.root))) for _ in range(3))
        assert first.server("redis").container == container
        assert docker.container.inspect(container).id == started
        first.lease("redis").client.set("left", "behind")
        docker.execute(container, ["touch", "/data/left"])

        assert second.server("redis").container != container
        assert "another worker or run had taken" in second.stack.notices[0]

        first.close()
        assert first.leaks == []
        assert third.server("redis").container == container
        assert third.lease("redis").client.keys() == []
        assert "left" not in docker.execute(container, ["ls", "/data"])

    shared = Run(Project.from_table(project.root, {"services": {"redis": {}}}))
    assert shared.stack.plain_stack(shared.services["redis"]).objection


def test_a_claim_outlasts_its_run_only_while_the_server_is_kept(start_stack, project, docker, request):
    name = start_stack('postgres = { server = "dedicated" }')
    project.write("test_a.py", "def test_a(postgres):\n    assert False")
    state = Path(tempfile.mkdtemp(dir="/tmp"))  # A socket's path must be short.
    request.addfinalizer(lambda: shutil.rmtree(state))
    project.pytest("--seamkit-keep", env=AUTO | {"SEAMKIT_STATE_DIR": state}).assert_outcomes(failed=1)
    [kept] = state.glob(f"*/{cleanup.KEPT}")
    try:
        with Run(Project.find(project.root)) as run:
            assert run.server("postgres").container != f"{name}-postgres-1"
        kept.unlink()  # This leaves what a run that was killed with its janitor would.
        with Run(Project.find(project.root)) as run:
            assert run.server("postgres").container == f"{name}-postgres-1"
    finally:
        cleanup.clean(kept.parent)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "table",
    [
        'type = "postgres", server = "dedicated", user = "shop", password = "secret"',
        'type = "kafka", server = "dedicated", faults = true, topics = ["a"]',
        'type = "kafka", topics = ["a"]',
        'type = "s3", server = "dedicated", region = "eu-west-1"',
        'type = "mongodb"',
        'type = "mysql", server = "dedicated"',
        'type = "rabbitmq", server = "dedicated"',
        'type = "mailpit"',
        'type = "opensearch"',
        'type = "wiremock"',
    ],
)
def test_each_type_serves_two_runs_in_turn(start_stack, project, table):
    name = start_stack(f"own_key = {{ {table} }}")
    for _ in range(2):
        with Run(Project.find(project.root)) as run:
            run.lease("own_key").reset()
        assert run.stack.notices == [f"seamkit: own_key ran on the compose stack {name}"]
