import json
import re

import psutil
import psycopg
import pytest

from seamkit import eventually
from seamkit.config.project import Project
from seamkit.providers.workspace import Workspace
from seamkit.runtime.catalog import load_services
from seamkit.runtime.stack import WarmStack
from seamkit.spi import Owner, Server
from support.remains import Remains

CONFIG = '[tool.seamkit.services]\nredis = {}\ndb = { type = "postgres", migrations = "sql" }\n'


@pytest.fixture
def stack(project):
    project.configure(CONFIG)
    project.write("sql/1.sql", "create table notes (body text)")
    remains = Remains()
    yield remains
    project.cli("down", env=remains.env)


@pytest.mark.parametrize(
    "provider", ["native", pytest.param("compose", marks=[pytest.mark.docker, pytest.mark.slow])]
)
def test_up_attach_and_down(project, stack, provider, request):
    if provider == "compose":
        stack.docker = request.getfixturevalue("docker")
    env = stack.env | {"SEAMKIT_PROVIDER": provider}
    project.write(
        "test_a.py",
        """
        def test_a(redis, db):
            print("PORT", *redis.server.loopback_ports, redis.server.shared)
        """,
    )

    up = project.cli("up", env=env)
    assert project.cli("up", env=env).outlines == up.outlines
    assert sorted(project.cli("status", env=env).outlines) == sorted(up.outlines)
    url = json.loads(project.cli("env", "--json", env=env).stdout.str())["SEAMKIT_REDIS_URL"]
    password, port = re.match(r"redis://:(\w+)@127.0.0.1:(\d+)", url).groups()
    assert password not in up.stdout.str()
    project.cli("logs", "redis", env=env).stdout.fnmatch_lines(["redis | *Ready to accept connections*"])

    result = project.pytest("-s", env=env | {"SEAMKIT_PROVIDER": "auto"})
    result.stdout.fnmatch_lines([f"seamkit: redis (redis): {provider} (warm), *", f"*PORT {port} True"])

    assert project.cli("down", env=env).outlines == ["stopped db, redis"]
    assert stack.left() == []
    status = project.cli("status", env=env)
    assert (status.ret, status.outlines) == (1, ["redis: down", "db: down"])
    project.cli("env", env=env).stderr.fnmatch_lines(["INTEGRATION.NO_WARM_STACK*"])


@pytest.mark.slow
def test_a_changed_or_dead_service_is_noticed_and_not_used(project, stack):
    project.write(
        "test_a.py", "def test_a(redis, db):\n    assert not redis.server.shared and not db.server.shared"
    )
    project.cli("up", env=stack.env)
    [record] = stack.state.glob("*/warm-*.json")
    server = psutil.Process(json.loads(record.read_text())["servers"]["db"]["pid"])
    server.terminate()
    eventually(lambda: not server.is_running() or server.status() == "zombie", timeout=60)
    project.configure(CONFIG.replace("redis = {}", 'redis.type = "postgres"'))

    result = project.pytest(env=stack.env)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["INTEGRATION.WARM_STACK_STALE: the warm db was not used: it does not answer*"]
    )
    result.stdout.fnmatch_lines(["*the warm redis was not used: its configuration has changed*"])

    assert project.cli("up", env=stack.env).ret == 0
    assert project.cli("status", env=stack.env).ret == 0
    assert not record.exists()


@pytest.mark.parametrize("workers", ["0", "1"])
@pytest.mark.slow
def test_keep_leaves_a_failed_tests_database_until_down(project, stack, workers):
    project.write(
        "test_a.py",
        """
        def test_fails(db):
            db.execute("insert into notes values ('clue')")
            assert db.count("notes") == 0
        def test_next(db):
            assert db.count("notes") == 0
        """,
    )
    result = project.pytest("--seamkit-keep", "-n", workers, env=stack.env)
    result.assert_outcomes(passed=1, failed=1)
    [url] = re.findall(r"psql '?(postgresql://[^\s']+)", result.stdout.str())
    with psycopg.connect(url) as connection:
        assert connection.execute("select body from notes").fetchall() == [("clue",)]
    project.cli("down", env=stack.env)
    assert stack.left() == []


def test_every_shell_sees_the_stack(project, stack):
    project.configure('[tool.seamkit.services]\nredis = {}\nown = { type = "redis", server = "dedicated" }')
    shells = [{"TMPDIR": stack.state / name, "SEAMKIT_STATE_DIR": None} for name in ("first", "second")]
    for shell in shells:
        shell["TMPDIR"].mkdir()
    stack.state.chmod(0o711)
    try:
        project.cli("up", env=shells[0]).stdout.fnmatch_lines(["redis: up*", "own: *dedicated*"])
        assert project.cli("status", env=shells[1]).ret == 0
    finally:
        assert project.cli("down", env=shells[1]).outlines == ["stopped own, redis"]


@pytest.mark.parametrize("provider", ["native", "compose"])
@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({"migrations": "sql"}, True),
        ({"locale": "C"}, False),
        ({"settings": {"jit": "off"}}, False),
    ],
)
def test_a_stack_fits_until_a_key_that_decides_the_server_changes(
    project, stack, monkeypatch, provider, change, fits
):
    monkeypatch.delenv("SEAMKIT_PROVIDER", raising=False)

    def service(table):
        tables = {"postgres": table}
        configured = Project.from_table(project.root, {"state_dir": str(stack.state), "services": tables})
        return load_services(configured)["postgres"]

    before, after = service({}), service(change)
    workspace = Workspace(stack.state, Owner.current())
    WarmStack.save(before.project, workspace, [(before, Server("postgres", provider, {"URL": ""}))])
    warm = WarmStack.find(before.project)
    workspace.close()
    assert (warm.serves(before), warm.serves(after)) == (True, fits)
