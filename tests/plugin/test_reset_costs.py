"""A test pays only for the services that it used, and their resets overlap."""

import sys

import pytest

from seamkit.config.settings import Settings
from support.netns import AS_USER
from support.remains import Remains

TYPES = """
    import threading
    from seamkit import Lease, Service, ServiceConfig

    events, both = [], threading.Barrier(2)

    class Store(Lease):
        def reset(self):
            events.append(self.server.key)
            both.wait(60)  # passes only while the other store is being reset too
            if self.server.key == "two" and events.count("two") == 2:
                raise ValueError("two is stuck")

        def close(self):
            pass

    class Writer(Store):
        resets_data = False

        def reset(self):
            events.append("writer")

    class Fake(Service[ServiceConfig]):
        code = "FAKE"

        def variables(self, host, port, secret):
            return {"URL": f"http://{host}:{port}"}

        def probe(self, server):
            return "1"

        def lease(self, request):
            return (Writer if self.key == "writer" else Store)(request, request.server.url)
"""


def test_leases_are_reset_side_by_side_after_what_writes_to_them(project):
    project.configure("""
        [tool.seamkit]
        egress = "guard"

        [tool.seamkit.services]
        one.type = "fakes:Fake"
        two.type = "fakes:Fake"
        writer = { type = "fakes:Fake", depends_on = ["one"] }
    """)
    project.write("fakes.py", TYPES)
    project.write(
        "test_it.py",
        """
        import fakes

        def test_first(one, two, writer):
            fakes.events.clear()

        def test_second(one, two, writer):
            assert fakes.events[0] == "writer" and sorted(fakes.events[1:]) == ["one", "two"]
        """,
    )
    urls = {f"SEAMKIT_{key}_URL": "http://127.0.0.1:1" for key in ("ONE", "TWO", "WRITER")}
    result = project.pytest(env=urls)
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*RESET_FAILED*clean two*two is stuck*"])


def test_outside_a_class_a_class_fixture_costs_no_checkpoint(project):
    project.configure("[tool.seamkit.services.redis]")
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.fixture(scope="class", autouse=True)
        def counted(redis):
            return redis.client.incr("count")

        @pytest.mark.parametrize("again", range(2))
        def test_alone(redis, counted, again):
            assert (counted, len(redis.states)) == (1, 1)

        class TestInAClass:
            @pytest.mark.parametrize("again", range(2))
            def test_shared(self, redis, counted, again):
                assert (counted, redis.client.incr("count"), len(redis.states)) == (1, 2, 2)
        """,
    )
    project.pytest().assert_outcomes(passed=4)


IDLE_AND_NOT = """
    import os, subprocess, sys
    import psycopg, pytest
    from seamkit.network import tap

    tap._LONGEST_TRUST = 3600
    ROUTES = {
        "pool": lambda db, pool: pool.execute(INSERT),
        "child": lambda db, pool: subprocess.run([sys.executable, "-c", CHILD, db.url, INSERT], check=True),
        "ipv6": lambda db, pool: visit(db, host="::1" if os.path.exists("/proc/net/if_inet6") else None),
        "file": lambda db, pool: visit(db, host="/tmp"),
        "peer": lambda db, pool: peers[0].execute("select dblink_exec(%s, %s)", [db.direct_url, INSERT]),
        "flood": lambda db, pool: [pool.execute(sql) for sql in ["select"] * 1000 + [INSERT]],
    }
    INSERT = "insert into notes default values"
    CHILD = "import psycopg, sys; psycopg.connect(sys.argv[1], autocommit=True).execute(sys.argv[2])"
    calls, peers = [], []

    def visit(db, **options):
        with psycopg.connect(db.url, autocommit=True, **options) as connection:
            connection.execute(INSERT)

    @pytest.fixture(scope="session")
    def pool(db):
        resetter = db._resetter
        for name in ("_ask_server", "restore"):
            def spy(*args, real=getattr(resetter, name), **options):
                calls.append(real)
                return real(*args, **options)
            setattr(resetter, name, spy)
        with psycopg.connect(os.environ["DB"], autocommit=True) as connection:
            yield connection

    @pytest.mark.parametrize("route", ROUTES)
    def test_a_write_after_idle_tests_is_undone(db, peer, pool, clean_slate, route):
        peers.append(peer)
        for _ in range(2000):  # until an idle block costs neither a request nor a reset
            calls.clear()
            with clean_slate():
                pass
            if not calls:
                break
        assert not calls
        with clean_slate():
            ROUTES[route](db, pool)
        assert pool.execute("select count(*), nextval('notes_id_seq') from notes").fetchone() == (0, 1)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the seal needs Linux")
@pytest.mark.parametrize(("warm", "user"), [(False, []), (True, []), (True, AS_USER)])
def test_an_idle_server_gets_no_request_and_no_later_write_is_missed(project, tmp_path, warm, user):
    project.configure("""
        [tool.seamkit]
        egress = "sealed"

        [tool.seamkit.services.peer]
        type = "postgres"
        server = "dedicated"
        migrations = { sql = "create extension dblink" }

        [tool.seamkit.services.db]
        type = "postgres"
        server = "dedicated"
        local_port = 5432
        migrations = { sql = "create table notes (id serial)" }
        export.DB = "{url}"
    """)
    project.write("test_it.py", IDLE_AND_NOT)
    # The downloads, but no data folder that another user's initdb has made.
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/tools").symlink_to(Settings().cache / "tools")
    remains = Remains()
    env = remains.env | ({"SEAMKIT_CACHE_DIR": tmp_path / "cache"} if user else {})
    seamkit = [*user, sys.executable, "-m", "seamkit"]
    try:
        assert not warm or project.run([*seamkit, "up"], env=env).ret == 0
        result = project.run([*user, *project.pytest_command()], env=env)
    finally:
        project.run([*seamkit, "down"], env=env)

    result.assert_outcomes(passed=6)
    assert ("native, warm" in result.stdout.str()) == warm


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the seal needs Linux")
def test_an_idle_warm_kafka_is_not_asked_and_no_later_record_is_missed(project):
    project.configure("""
        [tool.seamkit]
        egress = "sealed"
        services.kafka = { server = "dedicated", local_port = 9092, topics = ["orders"] }
    """)
    project.write(
        "test_it.py",
        """
        from confluent_kafka import Producer
        from seamkit.network import tap

        tap._LONGEST_TRUST = 3600

        def test_it(kafka, clean_slate, monkeypatch):
            questions, ask = [], kafka._restorer.activity
            monkeypatch.setattr(kafka._restorer, "activity", lambda state: questions.append(1) or ask(state))
            for _ in range(500):  # until an idle block costs no question
                questions.clear()
                with clean_slate():
                    pass
                if not questions:
                    break
            assert not questions
            with clean_slate():
                producer = Producer({"bootstrap.servers": "localhost:9092"})
                producer.produce("orders", b"an order")
                assert producer.flush(60) == 0
            assert kafka.records("orders") == []
        """,
    )
    remains = Remains()
    try:
        assert project.cli("up", env=remains.env).ret == 0
        result = project.pytest(env=remains.env)
    finally:
        project.cli("down", env=remains.env)

    result.assert_outcomes(passed=1)
    assert "native, warm" in result.stdout.str()
