"""Each rule of the lint, firing and not firing. A line that should be reported ends in `# <-`."""

import textwrap

import pytest

from seamkit.config.project import Project
from seamkit.gates.lint import lint
from seamkit.gates.lint.services import propose_seams

SERVICES = '[tool.seamkit.services.ledger]\ntype = "postgres"\n'


def assert_marked_lines_are_found(project, code, files, config=SERVICES):
    project.configure(config)
    marked = set()
    for path, text in files.items():
        project.write(path, text)
        lines = enumerate(textwrap.dedent(text).splitlines(), 1)
        marked |= {(path, number) for number, line in lines if line.endswith("# <-")}
    findings = lint(Project.find(project.root)).findings
    assert "ERR_LINT_UNPARSABLE" not in {each.code for each in findings}
    assert {(each.path, each.line) for each in findings if each.code == code} == marked


@pytest.mark.parametrize(
    "body",
    [
        "pass",
        "app.pay()",
        "app.pay() == 1",
        "assert True",
        "assert 1 == 1",
        "assert 'paid'",
        "assert (app.pay(), 'a message')",
        "assert app.pay() or True",
        "self.assertTrue(True)",
        "self.assertEqual(1, 1)",
        "def unused():\n    assert app.pay()",
        "def first():\n    second()\ndef second():\n    assert app.pay()",
        "return\nassert app.pay()",
        "if False:\n    assert app.pay()",
        "try:\n    assert app.pay()\nexcept AssertionError:\n    pass",
        "pytest.raises(ValueError)",
        "mock.assert_called_once",
        "mock.called_once_with(1)",
        "check_nothing()",
        "loops()",
        "job.fail()",
        "app.guarded(1)",
        "'''assert app.pay()'''",
    ],
)
def test_a_test_that_checks_nothing_is_found(project, body):
    source = "import app\ndef check_nothing(): print()\ndef loops(): loops()\ndef test_it(self):  # <-\n"
    files = {"tests/test_a.py": source + textwrap.indent(body, "    "), "app.py": "def guarded(n): assert n"}
    assert_marked_lines_are_found(project, "ERR_ASSERTION_FREE_TEST_DETECTED", files)


@pytest.mark.parametrize(
    "body",
    [
        "assert app.pay()",
        "try:\n    app.pay()\nexcept OSError:\n    assert False",
        "with pytest.raises(ValueError):\n    app.pay()",
        "with throws(ValueError):\n    app.pay()",
        "pytest.raises(ValueError, app.pay)",
        "with pytest.warns(UserWarning):\n    app.pay()",
        "if not app.pay():\n    pytest.fail('unpaid')",
        "if not app.pay():\n    raise RuntimeError('unpaid')",
        "self.assertEqual(app.pay(), 1)",
        "mock.assert_called_once_with(1)",
        "numpy.testing.assert_allclose(app.pay(), 1)",
        "seamkit.eventually(lambda: app.paid)",
        "seamkit.never(lambda: app.paid)",
        "ledger.wait_for_rows('select 1')",
        "def inner():\n    assert app.pay()\ninner()",
        "def inner():\n    assert app.pay()\napp.run(callback=inner)",
        "@app.route('/')\ndef inner():\n    assert app.pay()",
        "near()",
        "far()",
        "helpers.far()",
        "app.run(near)",
        "self.inherited()",
        "given_by_fixture(1)",
        "_assert_by_raising()",
        "subprocess.run(['pay'], check=True)",
        "app.run_python('import app\\nassert app.pay()')",
        "house.looks_right(app)",
        "pytest.skip('later')",
    ],
)
def test_a_real_check_is_understood(project, body):
    source = """
        import house
        from pytest import raises as throws
        from tests import helpers
        from .helpers import far

        def near(): far()
        def _assert_by_raising(): raise RuntimeError
        def test_it(self, given_by_fixture):
    """
    files = {
        "tests/test_a.py": textwrap.dedent(source) + textwrap.indent(body, "    "),
        "tests/helpers.py": "def far(): assert app.paid\nclass Base:\n    def inherited(self): far()",
        "conftest.py": "@pytest.fixture\ndef given_by_fixture():\n    def f(n): assert n\n    return f",
    }
    config = '[tool.seamkit.gate]\nassertion_helpers = ["house.looks_*"]'
    assert_marked_lines_are_found(project, "ERR_ASSERTION_FREE_TEST_DETECTED", files, config)


def test_only_what_pytest_would_run_is_a_test(project):
    source = """
        @pytest.fixture
        def test_data(): return 1

        @pytest.fixture
        def before():
            assert ready()
            yield

        @pytest.fixture
        def after():
            yield
            assert clean()

        def test_with_a_check_in_set_up(before): pass  # <-
        def test_with_a_check_in_teardown(after): pass

        @pytest.mark.parametrize("outcome", [pytest.raises(OSError)])
        def test_with_an_expectation(outcome):
            with outcome:
                pay()

        @pytest.mark.benchmark
        def test_speed(): pay()

        @pytest.mark.skip
        def test_skipped(): pass

        class Client:
            def test_connection(self): pass

        class TestPay:
            async def test_async(self): await pay()  # <-

        class Refunds(unittest.TestCase):
            def test_unittest(self): pay()  # <-
    """
    assert_marked_lines_are_found(project, "ERR_ASSERTION_FREE_TEST_DETECTED", {"a_test.py": source})


def test_sleeps_are_found_through_any_alias(project):
    source = """
        import time, asyncio, anyio, math
        import time as clock
        import trio as t
        from asyncio import sleep as nap
        from time import *
        from unittest.mock import patch
        doze = clock.sleep

        async def test_it(robot):
            time.sleep(1)  # <-
            clock.sleep(DELAY)  # <-
            await asyncio.sleep(delay=0.1)  # <-
            await anyio.sleep(1)  # <-
            await t.sleep(1)  # <-
            await nap(1)  # <-
            sleep(1)  # <-
            doze(1)  # <-
            time.sleep(0)
            await nap(0.0)
            await nap(math.inf)
            robot.sleep(1)
            patch("time.sleep")

        def test_shadowed(time, sleep):
            time.sleep(1)
            sleep(1)
    """
    files = {"tests/test_a.py": source, "app.py": "import time\ntime.sleep(1)"}
    assert_marked_lines_are_found(project, "ERR_ARBITRARY_SLEEP", files)


def test_stand_ins_are_found_in_integration_tests_only(project):
    by_path = """
        import sqlite3, fakeredis, house
        from moto import mock_aws

        @mock_aws  # <-
        def test_it():
            sqlite3.connect(":memory:")  # <-
            create_engine("sqlite+aiosqlite://")  # <-
            fakeredis.FakeRedis()  # <-
            house.FakeQueue()  # <-
            print("sqlite is not used")
    """
    by_fixture = """
        import fakeredis

        @pytest.fixture
        def cache():
            return fakeredis.FakeRedis()  # <-

        def test_with_a_service(ledger, cache): pass

        @pytest.mark.integration
        def test_marked():
            fakeredis.FakeRedis()  # <-

        def test_plain():
            fakeredis.FakeRedis()
    """
    files = {
        "tests/integration/test_a.py": by_path,
        "tests/test_b.py": by_fixture,
        "tests/unit/test_c.py": by_path.replace("# <-", ""),
    }
    config = SERVICES + '[tool.seamkit.gate]\nsubstitutes = ["house.FakeQueue"]'
    assert_marked_lines_are_found(project, "ERR_IN_MEMORY_SUBSTITUTE", files, config)


def test_drivers_are_found_in_unit_tests_only(project):
    source = """
        import httpx, psycopg, requests, sqlalchemy
        from redis.asyncio import Redis as Cache
        from urllib import request

        def test_connects():
            psycopg.connect(URL)  # <-
            Cache.from_url(URL)  # <-
            requests.get(URL)  # <-
            request.urlopen(URL)  # <-
            sqlalchemy.create_engine(URL)  # <-

        def test_asks_for_a_service(ledger): pass  # <-

        @pytest.mark.parametrize("ledger", [1])
        def test_stays_in_the_process(ledger):
            httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
            sqlalchemy.delete(TABLE)
            sqlalchemy.create_engine("sqlite://")
            raise psycopg.errors.UniqueViolation()

        def test_intercepted(requests_mock):
            requests.get(URL)

        @patch("psycopg.connect")
        def test_patched(connect):
            psycopg.connect(URL)
    """
    files = {"tests/fast/test_a.py": source, "tests/test_b.py": source.replace("# <-", "")}
    config = '[tool.seamkit]\nunit_paths = ["tests/fast/"]\n' + SERVICES
    assert_marked_lines_are_found(project, "ERR_TEST_LAYER_BOUNDARY_BREACH", files, config)


INVENTORY = {
    "app/store.py": "import os\nimport psycopg  # <-",
    "app/partner.py": "def call():\n    from httpx import get  # <-",
    "app/typed.py": "if TYPE_CHECKING:\n    import psycopg",
    "app/errors.py": "from psycopg.errors import UniqueViolation",
    "app/own.py": "from . import redis\nimport redistribute",
    "app/listed.py": "import psycopg",
    "migrations/1_start.sql": "select 1; -- # <-",
    "migrations/__init__.py": "",
    ".venv/lib/driver.py": "import psycopg",
    "tests/test_a.py": "import psycopg",
}
LISTED = SERVICES + '[[tool.seamkit.seams]]\npaths=["app/li*.py"]\nservice="ledger"\nrisk="low"\nreason="x"\n'


def test_a_driver_or_migration_outside_the_seams_is_found(project):
    assert_marked_lines_are_found(project, "ERR_INTEG_UNCLASSIFIED_SEAM_RISK", INVENTORY, LISTED)


def test_the_proposed_seams_hold_what_has_a_service(project):
    project.configure(LISTED)
    for path, text in INVENTORY.items():
        project.write(path, text)
    proposed = propose_seams(Project.find(project.root))
    assert [(seam["service"], seam["paths"]) for seam in proposed] == [
        ("ledger", ["migrations"]),
        ("ledger", ["app/store.py"]),
    ]
    adopted = Project.from_table(
        project.root, {"services": {"ledger": {"type": "postgres"}}, "seams": proposed}
    )
    assert [each.path for each in lint(adopted).findings] == ["app/listed.py", "app/partner.py"]


def test_polling_and_slow_work_are_no_guesses(project):
    source = """
        import asyncio, threading, time

        def settle():
            time.sleep(1)  # <-

        class SlowPartner:
            def do_GET(self):
                time.sleep(1)
                self.send_response(200)

        async def test_it(app, job):
            while not job.done:
                time.sleep(0.1)
            for _ in range(9):
                if job.done():
                    break
                time.sleep(0.1)
            while time.monotonic() < end:
                time.sleep(0.1)  # <-
            for each in app.jobs:
                time.sleep(0.1)  # <-

            @app.task
            async def test_task():
                await asyncio.sleep(1)

            def slow_reply():
                time.sleep(1)
                return app.reply()

            def stop_later():
                time.sleep(1)  # <-
                app.stop()

            async def pause():
                await asyncio.sleep(1)  # <-

            app.on_request(slow_reply)
            threading.Thread(target=stop_later).start()
            await asyncio.wait_for(pause(), 5)
            settle()
    """
    files = {
        "tests/test_a.py": source,
        "tests/conftest.py": "import time\ndef rest():\n    time.sleep(1)  # <-",
    }
    assert_marked_lines_are_found(project, "ERR_ARBITRARY_SLEEP", files)


def test_an_expected_status_is_a_check(project):
    source = """
        import responses

        def test_refused(webtest):
            webtest.post("/admin", status=403)

        def test_only_stubs():  # <-
            responses.get("/admin", status=403)
    """
    assert_marked_lines_are_found(project, "ERR_ASSERTION_FREE_TEST_DETECTED", {"tests/test_a.py": source})


def test_a_session_that_is_only_handed_on_is_no_breach(project):
    source = """
        import boto3, requests

        def test_handed_on():
            session = boto3.session.Session()
            assert Storage(session)

        def test_used():
            session = requests.Session()  # <-
            assert session.get("/")
    """
    assert_marked_lines_are_found(project, "ERR_TEST_LAYER_BOUNDARY_BREACH", {"tests/unit/test_a.py": source})


@pytest.mark.parametrize("test", ["tests/integration/test_a.py", "tests/test_asks_for_the_service.py"])
def test_stand_ins_are_found_in_the_shared_code_that_integration_tests_run(project, test):
    conftest = """
        import os, fakeredis, pytest

        pytest_plugins = ["tests.plugin"]
        FOR_UNITS = "sqlite://"
        Base.metadata.create_all(create_engine(FOR_UNITS))
        URL = "sqlite:///./test.db"  # <-
        Session = sessionmaker(create_engine(URL))

        def get_test_db():
            yield Session()

        app.dependency_overrides[get_db] = get_test_db
        os.environ.setdefault("REPORTS_URL", "sqlite://")  # <-

        @pytest.fixture(autouse=True)
        def quick(monkeypatch):
            monkeypatch.setenv("DATABASE_URL", "sqlite:///:memory:")  # <-
            fakeredis.FakeRedis()  # no Redis is configured

        @pytest.fixture(autouse=True)
        def overridden():
            return "sqlite://"

        @pytest.fixture(autouse=True)
        def only_without_the_service(request):
            if "ledger" not in request.fixturenames:
                return "sqlite://"

        def make_engine():
            return create_engine("sqlite://")  # <-

        @pytest.fixture
        def engine():
            return make_engine()

        @pytest.fixture
        def unit_engine():
            return create_engine("sqlite://")
    """
    files = {
        "conftest.py": conftest,
        "tests/conftest.py": "import pytest\n@pytest.fixture\ndef overridden(): pass",
        "tests/plugin.py": "def pytest_configure():\n    use('sqlite://')  # <-",
        "tests/unit/test_b.py": "def test_it(unit_engine): assert unit_engine",
        "other/conftest.py": "import os\nos.environ['URL'] = 'sqlite://'",
        test: "def test_it(ledger, engine): assert engine",
    }
    assert_marked_lines_are_found(project, "ERR_IN_MEMORY_SUBSTITUTE", files)


OWN_TYPE = """
    from seamkit.spi import Service
    from seamkit.spi.traits import Traits

    class Nats(Service):
        code = "NATS"
        traits = Traits(drivers=("nats",), connects="dial", stand_ins=("fakenats",))
        variables = probe = lease = None
"""


@pytest.mark.parametrize(
    ("code", "path", "source"),
    [
        ("ERR_INTEG_UNCLASSIFIED_SEAM_RISK", "bus.py", "import nats  # <-"),
        (
            "ERR_TEST_LAYER_BOUNDARY_BREACH",
            "tests/unit/test_a.py",
            "import nats\nnats.dial()  # <-\nnats.Msg()",
        ),
        ("ERR_IN_MEMORY_SUBSTITUTE", "tests/integration/test_a.py", "import fakenats\nfakenats.Bus()  # <-"),
    ],
)
def test_a_type_of_the_projects_own_gets_the_lint(project, code, path, source):
    config = '[tool.seamkit.services.bus]\ntype = "linted_nats_type:Nats"\n'
    assert_marked_lines_are_found(project, code, {"linted_nats_type.py": OWN_TYPE, path: source}, config)
    proposed = [(each["paths"], each["service"]) for each in propose_seams(Project.find(project.root))]
    assert proposed == ([(["bus.py"], "bus")] if path == "bus.py" else [])


def test_a_type_that_cannot_be_imported_is_a_warning(project):
    project.configure('[tool.seamkit.services.bus]\ntype = "no_such_module:Nats"\n')
    [finding] = lint(Project.find(project.root)).findings
    assert (finding.blocks, finding.code) == (False, "INTEGRATION.CONFIG_INVALID")
