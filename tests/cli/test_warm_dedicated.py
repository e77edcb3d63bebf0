"""`seamkit up` keeps dedicated servers, and lends each to one worker at a time."""

import json
import os
import re
import signal
import socket
import stat
from pathlib import Path

import psutil
import psycopg
import pytest

from seamkit import LeaseRequest, Owner, eventually
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from support.remains import Remains

pytestmark = pytest.mark.slow

POSTGRES = """
[tool.seamkit.services.db]
type = "postgres"
server = "dedicated"
user = "app"
password = ""
migrations = "sql"
"""
REDIS = '[tool.seamkit.services.cache]\ntype = "redis"\nserver = "dedicated"\npassword = ""\n'
PROVIDERS = ["native", pytest.param("compose", marks=pytest.mark.docker)]


@pytest.fixture
def stack(project):
    project.write("sql/1.sql", "create table notes (body text)")
    remains = Remains()
    yield remains
    project.end_children()
    project.cli("down", env=remains.env)


def warm_servers(stack):
    records = (json.loads(path.read_text()) for path in stack.state.glob("*/warm-*.json"))
    return {name: server for record in records for name, server in record["servers"].items()}


def is_on_the_machine(server):
    with socket.socket() as probe:
        return (
            probe.connect_ex(("127.0.0.1", int(re.search(r"0\.1:(\d+)", server["variables"]["URL"])[1]))) == 0
        )


def wait_until_free(project, env):
    eventually(lambda: " 0 taken" in project.cli("status", env=env).stdout.str(), timeout=120)


def hold(project, env, name):
    """Start a run, and return it once its test has said that it is under way."""
    run = project.spawn(project.pytest_command("-s", name), env=env)
    assert any("HOLDING" in line for line in run.stdout)
    return run


def test_postgres_is_reused_after_a_restart_and_replaced_after_a_kill(project, stack):
    project.configure(POSTGRES + "local_port = 5432")
    project.write(
        "test_clean.py",
        """
        import psycopg

        def test_clean(db):
            assert db.server.keeper
            print("LOG", db.server.log_file)
            with psycopg.connect("host=localhost user=app", autocommit=True) as app:
                assert not app.execute("select from notes").rowcount
                assert not app.execute("select from pg_database where datname = 'extra'").rowcount
                assert not app.execute("select from pg_roles where rolname = 'extra'").rowcount
                assert app.execute("show work_mem").fetchone() == ("4MB",)
                app.execute("insert into notes values ('a'); create extension dblink")
                app.execute("select dblink_connect('host=127.0.0.1 port=5432 user=app')")
            db.restart()
            assert db.count("notes") == 1
        """,
    )
    project.write(
        "test_killed.py",
        """
        import signal, psycopg

        def test_killed(db):
            app = psycopg.connect(db.url, autocommit=True)
            for statement in (
                "insert into notes values ('a')",
                "create database extra",
                "create role extra",
                "alter system set work_mem = '9MB'",
                "select pg_reload_conf()",
                "alter role app nologin",
            ):
                app.execute(statement)
            print("HOLDING", flush=True)
            signal.pause()
        """,
    )

    def log_of_a_clean_run():
        result = project.pytest("-s", "test_clean.py", env=stack.env)
        result.assert_outcomes(passed=1)
        result.stdout.fnmatch_lines(
            ["seamkit: db (postgres): native (warm)*", "*against db * (native, warm)"]
        )
        return re.search(r"LOG (\S+)", result.stdout.str())[1]

    up = project.cli("up", env=stack.env)
    up.stdout.fnmatch_lines(["db: up, native, *, dedicated: 1 warm, 0 taken"])
    assert all(line.startswith("seamkit: migrating db") for line in up.errlines)  # unless it is cached
    assert project.cli("up", env=stack.env).outlines == up.outlines
    first = warm_servers(stack)["db@1"]["log_file"]
    assert log_of_a_clean_run() == first
    project.write("sql/1.sql", "create table notes (body text, added int)")
    project.write("test_new.py", "def test_new(db):\n    db.execute('select added from notes')")
    project.pytest("test_new.py", env=stack.env).assert_outcomes(passed=1)
    assert log_of_a_clean_run() == first

    os.kill(hold(project, stack.env, "test_killed.py").pid, signal.SIGKILL)
    wait_until_free(project, stack.env)
    assert log_of_a_clean_run() != first
    assert not Path(first).exists()

    project.configure(POSTGRES.replace('"app"', '"other"'))
    result = project.pytest("test_new.py", env=stack.env)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*the warm db was not used: its configuration has changed*"])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_worker_has_its_own_and_nobody_else_reaches_one(project, stack, provider, request):
    if provider == "compose":
        stack.docker = request.getfixturevalue("docker")
    env = stack.env | {"SEAMKIT_PROVIDER": provider}
    project.configure(REDIS)
    project.write(
        "test_hold.py",
        """
        import signal

        def test_hold(cache):
            assert cache.server.keeper and cache.client.dbsize() == 0
            cache.client.set("key", "value")
            print("HOLDING", flush=True)
            signal.pause()
        """,
    )
    project.write(
        "test_a.py",
        """
        def test_a(cache):
            assert cache.client.dbsize() == 0
            cache.restart()
            assert cache.client.set("key", "value")
        """,
    )
    project.cli("up", "-n", "2", env=env).stdout.fnmatch_lines(["cache: up, *: 2 warm, 0 taken"])
    assert not any(map(is_on_the_machine, warm_servers(stack).values()))
    assert project.cli("env", "--json", env=env).outlines == ["{}"]
    project.cli("logs", env=env).stdout.fnmatch_lines(["cache@1 | *Ready*", "cache@2 | *Ready*"])

    holders = [
        hold(project, env, "test_hold.py"),
        hold(project, env | {"SEAMKIT_EGRESS": "guard"}, "test_hold.py"),
    ]
    project.cli("status", env=env).stdout.fnmatch_lines(["*2 warm, 2 taken"])
    if provider == "native":
        assert not is_on_the_machine(warm_servers(stack)["cache@1"])
        sockets = [*stack.state.glob("*/keeper.sock"), *stack.state.glob("*/way*")]
        assert [stat.S_IMODE(path.stat().st_mode) for path in sockets] == [0o600] * 4
    third = project.pytest("test_a.py", env=env)
    third.assert_outcomes(passed=1)
    third.stdout.fnmatch_lines(["seamkit: a worker started its own cache, because every warm one was taken*"])

    for holder in holders:
        os.kill(holder.pid, signal.SIGKILL)
    wait_until_free(project, env)
    result = project.pytest("test_a.py", "-n", "1", env=env)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([f"*against cache * ({provider}, warm)"])
    wait_until_free(project, env)
    assert not any(map(is_on_the_machine, warm_servers(stack).values()))

    assert project.cli("down", env=env).outlines == ["stopped cache"]
    eventually(lambda: stack.left() == [], timeout=60)


def test_up_counts_the_controller_where_it_takes_a_server_too(project, stack):
    project.configure(REDIS + "local_port = 6379")
    project.write("test_a.py", "def test_a(cache):\n    assert cache.server.keeper")
    project.cli("up", "-n", "2", env=stack.env).stdout.fnmatch_lines(["*3 warm, 0 taken"])
    project.pytest("-n", "2", "--dist=each", env=stack.env).assert_outcomes(passed=2)


def test_a_warm_server_cannot_connect_out_and_a_dead_one_is_passed_over(project, stack):
    project.configure(POSTGRES)
    with socket.create_server(("127.0.0.1", 0)) as outside:
        project.write(
            "test_a.py",
            f"""
            import psycopg, pytest

            def test_a(db):
                db.execute("create extension dblink")
                with pytest.raises(psycopg.Error, match="refused|denied"):
                    db.execute("select dblink_connect('port={outside.getsockname()[1]} connect_timeout=2')")
            """,
        )
        project.cli("up", env=stack.env)
        warm = project.pytest(env=stack.env | {"SEAMKIT_EGRESS": "off"})
    warm.assert_outcomes(passed=1)
    warm.stdout.fnmatch_lines(["*(native, warm)"])

    project.write("test_a.py", "def test_a(db):\n    assert not db.server.keeper")
    wait_until_free(project, stack.env)
    server = psutil.Process(warm_servers(stack)["db@1"]["pid"])
    keeper = server.parent()
    server.terminate()
    eventually(lambda: server.status() == "zombie", timeout=60)
    status = project.cli("status", env=stack.env)
    assert (status.ret, status.outlines) == (1, ["db: dead: run `seamkit up` again"])
    project.pytest(env=stack.env).stdout.fnmatch_lines(
        ["*warm db was not used: it does not answer (it *", "*1 passed*"]
    )

    wait_until_free(project, stack.env)
    keeper.kill()
    eventually(lambda: "dead" in project.cli("status", env=stack.env).stdout.str(), timeout=60)
    project.pytest(env=stack.env).stdout.fnmatch_lines(["*its keeper has ended*", "*1 passed*"])
    project.cli("down", env=stack.env)
    assert stack.left() == []


def test_a_kept_warm_server_is_lent_to_nobody_else(project, stack):
    project.configure(POSTGRES)
    project.write(
        "test_a.py", "def test_a(db):\n    db.execute(\"insert into notes values ('clue')\")\n    assert 0"
    )
    project.cli("up", env=stack.env)
    result = project.pytest("--seamkit-keep", env=stack.env)
    result.stdout.fnmatch_lines(["*(native, warm)", "*stay up until `seamkit down`"])
    [url] = re.findall(r"psql '?(postgresql://[^\s']+)", result.stdout.str())
    project.cli("status", env=stack.env).stdout.fnmatch_lines(["*1 warm, 1 taken"])
    with psycopg.connect(url) as connection:
        assert connection.execute("select body from notes").fetchall() == [("clue",)]


def test_a_role_that_a_migration_made_and_the_suite_dropped_is_back_in_the_next_run(project, stack):
    project.configure(POSTGRES)
    project.write("sql/2.sql", "create role reader")
    project.write(
        "conftest.py",
        """
        import psycopg, pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_sessionfinish():
            with psycopg.connect(pytest.url) as connection:
                connection.execute("drop role reader")
        """,
    )
    project.write(
        "test_a.py", "import pytest\ndef test_a(db):\n    pytest.url = db.url\n    assert db.server.keeper"
    )
    project.cli("up", env=stack.env)
    assert [project.pytest(env=stack.env).ret for _ in range(2)] == [0, 0]


def test_a_server_that_cannot_start_fails_up_and_leaves_nothing(project, stack):
    project.configure(POSTGRES + 'settings = { no_such_setting = "1" }')
    up = project.cli("up", env=stack.env)
    assert up.ret != 0
    up.stderr.fnmatch_lines(["INTEGRATION.POSTGRES.START_FAILED*", "*no_such_setting*"])
    eventually(lambda: stack.left() == [], timeout=60)


def test_postgres_counts_as_new_only_while_nothing_outside_the_lease_differs(project, stack):
    project.configure('[tool.seamkit]\nprovider = "native"' + POSTGRES)
    with Run(Project.find(project.root)) as run:
        server = run.server("db")
        for database, change in [
            ("postgres", "create table left_over ()"),
            ("template1", "create schema left_over"),
            ("postgres", "create database extra"),
            ("postgres", "alter role app password 'changed'"),
            ("postgres", "alter role app set work_mem = '9MB'"),
            ("postgres", "alter system set work_mem = '9MB'"),
        ]:
            make_new = run.services["db"].prepare_reuse(server)
            assert make_new()
            with psycopg.connect(server.url, dbname=database, autocommit=True) as connection:
                connection.execute(change)
            assert not make_new(), change


@pytest.mark.parametrize("kind", ["redis", "mysql"])
def test_a_used_server_is_emptied_and_counts_as_new_unless_a_setting_differs(project, kind):
    project.configure(f'[tool.seamkit]\nprovider = "native"\nservices.{kind}.server = "dedicated"')
    with Run(Project.find(project.root)) as run:
        service, server = run.services[kind], run.server(kind)
        make_new = service.prepare_reuse(server)
        for is_last in (False, True):
            lease = service.lease(LeaseRequest(server, Owner.current()))
            if kind == "redis":
                assert lease.client.set("key", "value", nx=True)
                lease.client.config_set("maxmemory-samples", 9 if is_last else 5)
            else:
                lease.execute("create table notes (body text)")
                lease.execute(f"set global max_error_count = {9 if is_last else 'default'}")
            lease.close()
            assert make_new() != is_last


def test_rabbitmq_is_emptied_and_counts_as_new_unless_the_broker_itself_differs(project):
    from seamkit.services.rabbitmq.admin import Management

    project.configure('[tool.seamkit]\nprovider = "native"\nservices.rabbitmq.server = "dedicated"')
    with Run(Project.find(project.root)) as run, Management(server := run.server("rabbitmq")) as api:
        make_new = run.services["rabbitmq"].prepare_reuse(server)
        api.call("PUT", "/vhosts/extra", {})
        api.call("PUT", "/users/extra", {"password": "secret", "tags": ""})
        api.call("PUT", "/queues/%2F/orders", {"durable": True})
        assert make_new()
        assert [
            api.call("GET", path) for path in ("/vhosts/extra", "/users/extra", "/queues/%2F/orders")
        ] == [None] * 3
        api.call("PUT", "/global-parameters/extra", {"value": "left over"})
        assert not make_new()
