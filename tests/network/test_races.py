"""`race_sweep`, as a project's tests meet it. Those tests are the files in racing/."""

import re
import shlex
from pathlib import Path

import pytest

from support.bridge import bridge
from support.project import UserProject

SCHEMA = """
    create table account (id int primary key, balance int not null);
    insert into account values (1, 100), (2, 100);
"""
SITE = """
    command = "{python} test_it.py {port}"
    depends_on = ["cache"]
    ready = { http = "/" }
    [tool.seamkit.services.cache.export]
    REDIS_URL = "{url}"
"""


def prepare(project, servers, file, tables="", **kinds):
    """Make a file of racing/ the project's tests, and give a function that runs them on shared servers."""
    config = "".join(
        f'[tool.seamkit.services.{key}]\ntype = "{kind}"\nfaults = true\n'
        + ('migrations = "schema.sql"\n' if key == "sql" else "")
        for key, kind in kinds.items()
    )
    project.configure(config + tables)
    project.write("schema.sql", SCHEMA)
    project.write("test_it.py", (Path(__file__).parent / "racing" / file).read_text())
    env = {name: value for key, kind in kinds.items() for name, value in bridge(key, servers(kind)).items()}
    return lambda *args: project.pytest("-p", "asyncio", "--tb=short", *args, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_anomalies_and_locks(project, servers, kind):
    prepare(project, servers, "anomalies.py", sql=kind)().assert_outcomes(passed=26)


@pytest.mark.slow
def test_clients(project, servers):
    run = prepare(project, servers, "clients.py", sql="postgres", cache="redis", partner="wiremock")
    result = run("--durations=10")
    result.assert_outcomes(passed=21)
    assert "the exchanges differ" not in result.stdout.str()


@pytest.mark.slow
def test_djangos_orm(project, servers):
    run = prepare(project, servers, "django_orm.py", 'django = "default"', sql="postgres")
    project.write("settings.py", 'DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql"}}')
    run("-p", "django", "--ds=settings").assert_outcomes(passed=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mongodb", "s3", "rabbitmq"])
def test_other_services(project, servers, kind):
    run = prepare(project, servers, "other_services.py", it=kind, cache="redis")
    run(f"test_it.py::test_{kind}").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("mailpit", "faults = true", marks=pytest.mark.slow),
        pytest.param("process", SITE, marks=pytest.mark.slow),
        pytest.param(
            "kafka", 'faults = true\nserver = "dedicated"\ntopics = ["orders"]', marks=pytest.mark.soak
        ),
    ],
    ids=["mailpit", "process", "kafka"],
)
def test_dedicated_services(project, servers, kind, settings):
    table = f'[tool.seamkit.services.it]\ntype = "{kind}"\n{settings}'
    run = prepare(project, servers, "other_services.py", table, cache="redis")
    run(f"test_it.py::test_{kind}").assert_outcomes(passed=1)


@pytest.fixture(scope="module")
def failing(tmp_path_factory, servers):
    project = UserProject(tmp_path_factory.mktemp("races"))
    project.run_tests = prepare(project, servers, "failures.py", sql="postgres", cache="redis")
    project.output = project.run_tests("-v").stdout.str()
    project.cli("report", "--html", "report.html")
    yield project
    project.end_children()


def failure(output, test):
    return re.search(rf"(?s)_ {test} _+\n(.*?)\n[_=]{{5}}", output)[1]


def test_a_pass_says_how_far_it_has_looked(failing):
    assert re.findall(r"::test_(\w+) PASSED", failing.output) == ["sound", "other_words"]
    assert " ERROR" not in failing.output.partition("= FAILURES =")[0]
    assert "race_sweep: test_it.py::test_sound: 6 orders tried, with at most 2 preemptions" in failing.output
    assert "actor 1 sent `cache: GET a` in round 1, but sent `cache: GET c` in round 3" in failing.output


def test_a_failure_shows_its_order_and_can_be_replayed(failing):
    text = failure(failing.output, "test_lost_update")
    assert "this is round 3, with 2 switches between actors" in text
    order = re.findall(r"actor (\d) \(deposit\) +sql: (\w+)", text)
    assert [" ".join(step) for step in order] == [
        *("1 BEGIN", "1 select", "2 BEGIN", "2 select", "2 update", "2 COMMIT", "1 update", "1 COMMIT")
    ]

    test, _ = shlex.split(re.search("To replay it: pytest (.*)", text)[1])
    replay = failing.run_tests(test, "--seamkit-round=4", "--pdb").stdout.str()

    assert re.findall(r"(?m)^running round (\d)", replay)[:4] == ["1", "2", "4"]
    assert re.search(r"update account .* <-- waits for actor 1 \(deposit\)", replay)
    assert "(Pdb)" in replay


def test_the_html_report_draws_the_order(failing):
    page = (failing.root / "report.html").read_text()
    assert '<th scope="col">actor 1 (deposit)</th><th scope="col">actor 2 (deposit)</th>' in page
    assert "<tr><td></td><td>sql: COMMIT</td></tr>" in page
    assert "&lt;b&gt;" in page
    assert "&#39;<b>" not in page


@pytest.mark.slow
def test_a_round_that_does_not_exist_is_an_error(failing):
    result = failing.run_tests("test_it.py::test_sound", "--seamkit-round=7")
    assert "--seamkit-round=7 names no round: this test has rounds 1 to 6" in result.stdout.str()


@pytest.mark.parametrize(
    ("test", "shown"),
    [
        ("an_actor_raises", ["LookupError: two holders", "actor 2 (claim) raised this", "--seamkit-round=3"]),
        ("not_serial", ["ERR_RACE_NOT_SERIAL: this order gave ['1']", "orders gave ['2']", "round 3"]),
        (
            "not_repeatable",
            ["ERR_RACE_NOT_REPEATABLE", "`cache: EXISTS token` in round 1, but sent `cache: GET n`"],
        ),
        ("waits_for_ever", ["ERR_RACE_STUCK", "in forgotten", "in starved", "waits for the server"]),
        ("polls_for_ever", ["ERR_RACE_STUCK", "actor 1 has ended", "in poll\n"]),
        ("awaits_for_ever", ["ERR_RACE_STUCK", "actor 2 (forgotten) is at", "await asyncio.Event().wait()"]),
        ("blocks_its_loop", ["ERR_RACE_STUCK", "actor 1 (blocking) is at", "threading.Event().wait()"]),
        ("one_sender", ["ERR_SWEEP_SAW_NOTHING: in no round did two actors send a request to cache"]),
        ("no_run", ["ERR_SWEEP_SAW_NOTHING: round 1 ran no actors"]),
        ("left_early", ["ERR_SWEEP_INCOMPLETE: a sweep was left before its last round"]),
        ("too_long", ["ERR_SWEEP_TOO_LONG", "the limit is 3"]),
        ("run_twice", ["a race is run once"]),
        ("a_result_for_an_actor", ["an actor is a function with no arguments"]),
        ("a_coroutine_on_a_thread", ["use `await race.run_async(...)`"]),
    ],
)
def test_a_failure_says_why(failing, test, shown):
    assert [text for text in shown if text not in failure(failing.output, f"test_{test}")] == []
