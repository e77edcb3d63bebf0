"""What starts, and when."""

import pytest

from support.remains import Remains

REDIS = '[tool.seamkit.services.store]\ntype = "redis"\nexport = { REDIS_URL = "{url}" }\n'
ON_REQUEST = '[tool.seamkit]\nreset = "on_request"\n'
# With no programs on PATH, any attempt to start a server is an error.
NO_SERVERS = {"SEAMKIT_BINARIES": "path", "PATH": "/nonexistent", "CI": "true"}


def test_an_unconfigured_project_loads_next_to_nothing(project):
    project.configure("[project]\nname = 'other'")
    project.write(
        "test_a.py",
        """
        import sys
        def test_a():
            assert sorted(name for name in sys.modules if name.startswith("seamkit")) == [
                "seamkit", "seamkit.core", "seamkit.core.pyproject", "seamkit.plugin"]
            assert not {"pydantic", "psycopg", "redis", "python_on_whales"} & set(sys.modules)
        """,
    )
    project.pytest().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    "args", [["-m", "not integration"], ["--collect-only"], ["--setup-plan"]], ids=" ".join
)
def test_unit_tests_and_listings_start_nothing(project, args):
    project.configure(ON_REQUEST + REDIS)
    project.write(
        "conftest.py",
        """
        import glob, os, sys
        def pytest_sessionfinish():
            print("\\nlogs:", glob.glob(os.environ["SEAMKIT_STATE_DIR"] + "/*/*.log"))
        def pytest_unconfigure():
            print("loaded:", sorted({"redis", "python_on_whales"} & set(sys.modules)))
        """,
    )
    project.write("test_a.py", "def test_unit(): pass\ndef test_real(store): pass")
    remains = Remains()
    result = project.pytest(*args, env=remains.env)
    assert result.ret == 0
    assert {"loaded: []", "logs: []"} <= set(result.outlines)


def test_a_skipped_test_starts_nothing(project):
    project.configure(ON_REQUEST + REDIS)
    project.write("test_a.py", "import pytest\n@pytest.mark.skip\ndef test_real(store): pass")
    result = project.pytest(env=NO_SERVERS | {"CI": None})
    result.assert_outcomes(skipped=1)
    result.stdout.no_fnmatch_line("*START_FAILED*")


@pytest.mark.slow
def test_an_eager_start_sets_the_exports_before_conftest_on_each_worker(project):
    project.configure(f'[tool.seamkit]\nstart = "eager"\n{REDIS}')
    project.write("conftest.py", "import os\nAT_IMPORT = os.environ['REDIS_URL']")
    project.write(
        "test_a.py",
        """
        import pytest, redis
        from conftest import AT_IMPORT

        @pytest.mark.parametrize("attempt", range(4))
        class TestOneAfterTheOther:
            def test_asks_for_no_fixture(self, attempt):
                redis.Redis.from_url(AT_IMPORT).set("stray", 1)

            def test_starts_clean_all_the_same(self, store, attempt):
                assert store.url == AT_IMPORT
                assert store.value("stray") is None
        """,
    )
    project.pytest("-n", "2").assert_outcomes(passed=8)
    listing = project.pytest("--collect-only", "-q", env=NO_SERVERS)
    assert listing.ret == 0


def test_an_ambient_variable_never_reaches_the_application(project):
    project.configure(REDIS)
    project.write(
        "test_a.py",
        """
        import os
        AT_IMPORT = os.environ["REDIS_URL"]
        def test_a(store):
            assert "development" not in AT_IMPORT + store.url
            assert os.environ["REDIS_URL"] == store.url
        """,
    )
    project.pytest(env={"REDIS_URL": "redis://development.invalid/0"}).assert_outcomes(passed=1)


def test_leases_serve_fixtures_of_any_scope_and_late_requests(project):
    project.configure(REDIS)
    project.write(
        "tests/test_a.py",
        """
        import os, unittest, pytest

        @pytest.fixture(scope="session")
        def pool(store):
            return store.client

        @pytest.fixture
        def settings():
            return os.environ["REDIS_URL"]

        IDS = set()

        @pytest.mark.parametrize("attempt", range(3))
        def test_late(request, attempt):
            assert request.getfixturevalue("store").client.incr("count") == 1

        @pytest.mark.parametrize("attempt", range(2))
        def test_through_a_pool(settings, pool, correlation_id, attempt, request):
            assert pool.incr("count") == 1
            assert request.node.get_closest_marker("integration")
            assert correlation_id not in IDS
            IDS.add(correlation_id)

        @pytest.mark.usefixtures("pool")
        class Old(unittest.TestCase):
            def test_unittest(self):
                self.assertIn("REDIS_URL", os.environ)

        @pytest.mark.seamkit("stor")
        def test_misspelt_service(store): pass

        @pytest.mark.seamkit(isolaton="clone")
        def test_misspelt_option(store): pass
        """,
    )
    result = project.pytest("tests/test_a.py", "--strict-markers")
    result.assert_outcomes(passed=6, errors=2)
    result.stdout.fnmatch_lines(["seamkit: store (redis): native, redis-server 7.2.* (lock *)"])
    result.stdout.fnmatch_lines(["*names 'stor'*Did you mean 'store'?", "*has no option 'isolaton'*"])


@pytest.mark.parametrize("fixtures", ["request, store, db", "request"], ids=["declared", "asked for late"])
@pytest.mark.slow
def test_no_thread_that_starts_a_server_imports_a_driver(project, fixtures):
    project.configure(
        ON_REQUEST + REDIS + 'depends_on = ["db"]\n[tool.seamkit.services.db]\ntype = "postgres"'
    )
    project.write(
        "test_a.py",
        f"""
        import sys, threading
        importers = {{}}

        def note(event, arguments):
            if event == "import" and (package := arguments[0].partition(".")[0]) in ("psycopg", "redis"):
                importers.setdefault(package, threading.current_thread().name)

        sys.addaudithook(note)

        def test_a({fixtures}):
            request.getfixturevalue("store")
            assert importers == {{"psycopg": "MainThread", "redis": "MainThread"}}
        """,
    )
    project.pytest().assert_outcomes(passed=1)


def test_a_driver_that_cannot_be_imported_fails_only_its_service(project):
    project.configure(ON_REQUEST + REDIS + '[tool.seamkit.services.db]\ntype = "postgres"')
    project.write("conftest.py", "")
    project.write("psycopg/__init__.py", "raise ImportError('libpq is missing')")
    project.write("test_a.py", "def test_db(db): pass\ndef test_store(store): assert store.client.ping()")
    result = project.pytest(env={"CI": "true"})
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*libpq is missing*"])
