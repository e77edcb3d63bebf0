"""Which tests get clean leases, and how long a wide fixture's writes last."""

import psutil
import pytest

from support.bridge import bridge

SERVICES = """
[tool.seamkit.services]
postgres = { migrations = { sql = "create table notes (id serial, text text)" }, export.DB = "{url}" }
redis.export.CACHE = "{url}"
"""
APP = """
    import os, psycopg, redis

    def write(text):
        with psycopg.connect(os.environ["DB"]) as connection:
            connection.execute("insert into notes (text) values (%s)", [text])
        with redis.Redis.from_url(os.environ["CACHE"], decode_responses=True) as client:
            client.rpush("notes", text)

    def read():
        with psycopg.connect(os.environ["DB"]) as connection:
            texts = [text for (text,) in connection.execute("select text from notes order by id")]
        with redis.Redis.from_url(os.environ["CACHE"], decode_responses=True) as client:
            assert client.lrange("notes", 0, -1) == texts
        return " ".join(texts)
"""


@pytest.fixture
def run(project, servers):
    def run(settings, *arguments, env=()):
        project.configure(f"[tool.seamkit]\n{settings}\n{SERVICES}")
        project.write("app.py", APP)
        bridges = bridge("postgres", servers("postgres")) | bridge("redis", servers("redis"))
        return project.pytest(*arguments, env=bridges | dict(env))

    return run


def test_what_a_wide_fixture_writes_lasts_as_long_as_the_fixture(project, run):
    project.write(
        "conftest.py",
        """
        import pytest, app
        app.write("import")

        @pytest.fixture(scope="session", autouse=True)
        def first():
            app.write("session")

        @pytest.fixture(scope="session")
        def late():
            app.write("late")

        @pytest.fixture(autouse=True)
        def scribble():
            yield
            app.write("test")
        """,
    )
    project.write(
        "test_a.py",
        """
        import unittest, pytest, app

        def setup_module():
            app.write("module")

        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                app.write("class")

            def test_one(self):
                assert app.read() == "import session module class"

            test_two = test_one

        @pytest.fixture(scope="class", params=["red", "blue"])
        def colour(request):
            app.write(request.param)
            return request.param

        class TestColours:
            @pytest.mark.parametrize("again", [1, 2])
            def test_sees_its_own_colour_only(self, colour, again):
                assert app.read() == f"import session module {colour}"

        def test_after_the_classes():
            assert app.read() == "import session module"
        """,
    )
    project.write(
        "test_b.py",
        """
        import pytest, app

        def test_after_the_module():
            assert app.read() == "import session"

        @pytest.fixture(scope="class")
        def narrow():
            app.write("narrow")

        @pytest.mark.usefixtures("narrow")
        class TestNarrow:
            def test_before_the_wider_one(self):
                assert app.read() == "import session narrow"

            def test_starts_the_wider_one(self, late):
                assert app.read() == "import session narrow late"

        def test_the_narrow_rows_go_and_those_of_the_wider_fixture_stay():
            assert app.read() == "import session late"
        """,
    )
    result = run('start = "eager"')
    result.assert_outcomes(passed=11, warnings=0)
    result.stdout.no_fnmatch_line("INTEGRATION.*")
    result.stdout.fnmatch_lines(["seamkit: the session fixture late was torn down early*"])


def test_a_fixture_that_writes_nothing_keeps_nothing_and_runs_once(project, run):
    pytest.importorskip("pytest_asyncio")  # The oldest pytest is tried without it.
    project.write(
        "conftest.py",
        """
        import app

        def pytest_runtest_logfinish(nodeid):
            if nodeid.endswith("test_that_leaves_a_thread"):
                app.write("late")
        """,
    )
    project.write(
        "test_a.py",
        """
        import pytest, app

        RUNS = []

        @pytest.fixture(scope="session")
        def reader():
            RUNS.append(app.read())

        @pytest.fixture
        def ann():
            app.write("ann")

        @pytest.mark.asyncio(loop_scope="session")
        async def test_the_loop_starts_after_a_write(ann, request):
            request.getfixturevalue("reader")
            assert app.read() == "ann"

        def test_that_leaves_a_thread(reader):
            assert app.read() == ""

        def test_starts_a_session_fixture(tmp_path):
            assert app.read() == ""

        def test_much_later(reader):
            assert (app.read(), RUNS) == ("", ["ann"])
        """,
    )
    result = run("", "-p", "asyncio", "-o", "asyncio_default_fixture_loop_scope=session")
    result.assert_outcomes(passed=4)
    result.stdout.no_fnmatch_line("*torn down early*")


def test_writes_that_cannot_be_told_apart_within_a_test_fail_it(project, run):
    project.write(
        "test_a.py",
        """
        import pytest, app

        @pytest.fixture(scope="module")
        def user():
            app.write("user")

        def test_a_reset_would_lose_the_fixtures_row(request, clean_slate):
            app.write("test")
            request.getfixturevalue("user")
            with clean_slate():
                pass

        def test_the_next_one_has_it(user):
            assert app.read() == "user"

        @pytest.fixture(scope="module")
        def colour(request):
            app.write(getattr(request, "param", "plain"))

        @pytest.mark.parametrize("colour", ["red"], indirect=True)
        def test_red(colour):
            assert app.read() == "user red"

        def test_red_ends_in_the_middle(request):
            request.getfixturevalue("colour")

        def test_afterwards(colour):
            assert app.read() == "user plain"
        """,
    )
    result = run("")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*FIXTURE_WRITES_MIXED: a reset of * would remove what the module fixture user wrote*",
            "*FIXTURE_WRITES_MIXED: the module fixture colour has ended*",
        ]
    )


def test_a_type_without_checkpoints_gets_its_fixtures_set_up_again(project):
    project.configure("[tool.seamkit.services.cache]\ntype = 'plain:Cache'")
    project.write(
        "plain.py",
        """
        import redis
        from seamkit import Lease
        from seamkit.services.redis import Redis

        class CacheLease(Lease):
            def reset(self):
                with redis.Redis.from_url(self.direct_url) as client:
                    client.flushall()

            close = reset

        class Cache(Redis):
            def lease(self, request):
                return CacheLease(request, request.server.url)
        """,
    )
    project.write(
        "test_a.py",
        """
        import pytest, redis

        @pytest.fixture(scope="module")
        def client(cache):
            with redis.Redis.from_url(cache.url) as client:
                client.set("user", 1)
                yield client

        @pytest.mark.parametrize("attempt", [1, 2])
        def test_the_key_is_there(client, attempt):
            assert client.delete("user") == 1
        """,
    )
    project.pytest().assert_outcomes(passed=2)


def test_a_lease_that_is_fetched_is_clean_like_one_that_is_named(project, run):
    project.write(
        "test_a.py",
        """
        import pytest, app

        @pytest.fixture
        def by_a_fixture(request):
            return request.getfixturevalue("postgres"), request.getfixturevalue("redis")

        @pytest.fixture(scope="module")
        def by_a_wide_fixture(request):
            return request.getfixturevalue("postgres"), request.getfixturevalue("redis")

        @pytest.mark.parametrize("step", ["by_a_fixture", "by_a_wide_fixture"] * 2)
        class TestEach:
            def test_steps(self, request, step):
                request.getfixturevalue(step)
                assert app.read() == ""

        def test_writes_without_asking():
            assert app.write("left") is None

        def test_named_wide_fixture(by_a_wide_fixture):
            assert app.read() == ""

        test_writes_again = test_writes_without_asking

        def test_fetched_in_the_body(request):
            assert request.getfixturevalue("postgres").count("notes") == 0
        """,
    )
    run('reset = "on_request"').assert_outcomes(passed=8)


def test_unit_tests_and_namesakes_start_nothing_even_under_every_test(project, run):
    project.write(
        "unit/test_a.py",
        """
        import os, pytest

        @pytest.fixture
        def postgres():
            return "own"

        @pytest.mark.parametrize("redis", ["a word"])
        def test_namesakes(postgres, redis, request):
            assert not request.node.get_closest_marker("integration")
            assert "DB" not in os.environ and "CACHE" not in os.environ
        """,
    )
    result = run('unit_paths = ["unit"]')
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("seamkit: ran against*")


def test_one_service_can_start_eagerly_by_itself(project, run):
    project.write(
        "test_a.py", "import os\nSEEN = {*os.environ}\ndef test_a(): assert SEEN & {'DB', 'CACHE'} == {'DB'}"
    )
    run("", env={"SEAMKIT_SERVICES__POSTGRES__START": "eager"}).assert_outcomes(passed=1)


@pytest.mark.parametrize(("egress", "workers"), [("auto", "0"), ("auto", "2"), ("guard", "0")])
@pytest.mark.slow
def test_a_suite_can_still_clean_up_in_pytest_unconfigure(project, egress, workers):
    project.configure(
        f'[tool.seamkit]\negress = "{egress}"\nstart = "eager"\nstrict_leaks = true\n'
        'services.redis = { server = "dedicated", export.CACHE = "{url}" }'
    )
    project.write(
        "conftest.py",
        """
        import os, redis

        def pytest_configure():
            redis.from_url(os.environ["CACHE"]).set("made", 1)

        def pytest_unconfigure():
            with redis.from_url(os.environ["CACHE"]) as client:
                assert client.delete("made") == 1
                print(client.info()["process_id"], file=open("servers", "a"))
        """,
    )
    project.write("test_it.py", "def test_it(redis):\n    assert redis.client.get('made')")
    result = project.pytest("-n", workers)
    assert (result.ret, result.errlines) == (0, [])
    result.stdout.fnmatch_lines(["seamkit: ran against redis 7* (native)"])
    servers = (project.root / "servers").read_text().split()
    assert len(servers) == 1 + int(workers)
    assert not any(psutil.pid_exists(int(pid)) for pid in servers)
