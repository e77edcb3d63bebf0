"""A failure's report begins with its cause: the server's errors, or why the server died."""

import io
import re

import pytest

from seamkit.network.error_replies import ErrorFinder
from seamkit.providers.inspection import describe_exit, last_words, logged_errors
from seamkit.services.postgres.evidence import error_form
from support.bridge import bridge

SCHEMA = """
    create table accounts (id int primary key, balance int not null, api_key varchar(40) unique);
    insert into accounts values (1, 100, null), (2, 100, null);
"""
DEADLOCK = """
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

INSERT = "insert into accounts values (%s, 0, %s)"

def deadlock(lease):
    both_hold_one = Barrier(2, timeout=60)
    def transfer(source, target):
        with suppress(Exception), lease.connect() as connection, connection.cursor() as cursor:
            cursor.execute("update accounts set balance = 0 where id = %s", [source])
            both_hold_one.wait()
            cursor.execute("update accounts set balance = 0 where id = %s", [target])
    with ThreadPoolExecutor() as pool:
        list(pool.map(transfer, [1, 2], [2, 1]))

def conflict(client, collection):
    attempt(collection.insert_many, [{"_id": 1}, {"_id": 1}])
    with client.start_session() as first, client.start_session() as second:
        for session in (first, second):
            session.start_transaction()
            attempt(collection.delete_one, {}, session=session)

def attempt(call, *arguments, **options):
    with suppress(Exception):
        call(*arguments, **options)
"""


def sections_of(result, test):
    """The sections of a failed test's report by title, in their order."""
    report = re.search(rf"(?s)_ {test} _+\n(.*?)\n(?:_{{3,}} |={{3,}} )", result.stdout.str())[1]
    parts = re.split(r"(?m)^-{3,} (?:seamkit: )?(.*?) -{3,}$", report)
    return {title: text.strip() for title, text in zip(parts[1::2], parts[2::2], strict=True)}


def configure(project, services, tests):
    project.configure(f"[tool.seamkit.services]\n{services}")
    project.write("schema.sql", SCHEMA)
    project.write("helpers.py", DEADLOCK)
    project.write("test_a.py", tests)


@pytest.mark.slow
@pytest.mark.parametrize(("server", "workers"), [("dedicated", "0"), ("shared", "1")])
def test_postgres_errors_come_first_and_only_this_tests(project, server, workers):
    configure(
        project,
        f'postgres = {{ migrations = "schema.sql", server = "{server}" }}\nmailpit = {{}}',
        """
        from helpers import *
        def test_earlier(postgres):
            attempt(postgres.execute, "select from earlier_table")
        def test_fails(postgres, mailpit):
            print("some output")
            for number in range(30):
                attempt(postgres.execute, "select %s::int", ["word" + "x" * number])
            deadlock(postgres)
            for number in range(3, 40):
                attempt(postgres.execute, INSERT, [number, os.environ["KEY"]])
            attempt(lambda: postgres.connect(dbname="postgres").execute("select from elsewhere"))
            for _ in range(50):
                postgres.execute(f"select length('{' ' * 100_000}')")
            for _ in range(20):
                postgres.execute("select 1")
            assert postgres.count("accounts") == 0
        """,
    )
    env = {"KEY": "hush-4f9a1c77e2b8", "SEAMKIT_TEMPLATE_CACHE": "false"}
    result = project.pytest("-n", workers, env=env)

    result.assert_outcomes(passed=1, failed=1)
    sections = sections_of(result, "test_fails")
    assert list(sections) == ["postgres: errors", "Captured stdout call", "postgres: SQL trace", "evidence"]
    errors = sections["postgres: errors"]
    pytest.LineMatcher(errors.splitlines()).fnmatch_lines(
        [
            "*ERROR:  invalid input syntax*",
            "    (and 29 more like it)",
            "*ERROR:  deadlock detected",
            "    DETAIL:  Process * waits for ShareLock*",
            "    STATEMENT:  update accounts set balance = 0 where id = $1",
            "*ERROR:  duplicate key value*",
            "    DETAIL:  Key (api_key)=(***) already exists.",
            "    (and 35 more like it)",
        ]
    )
    assert ("elsewhere" in errors) == (server == "dedicated")
    assert "earlier_table" not in errors and "hush-" not in result.stdout.str()
    assert all(line.endswith("] select 1") for line in sections["postgres: SQL trace"].splitlines()[1:])
    result.stderr.re_match_lines([r"seamkit: migrating postgres \.\.\.", r".* postgres took \d+\.\d s"])

    assert project.cli("report").ret == 0
    page = (project.root / ".seamkit" / "report.html").read_text()
    assert re.findall(r"<h[23][^>]*>(.*?)<", page)[:2] == ["Failures", "postgres-errors"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_bridged_postgres_shows_its_errors_to_the_lease_that_got_them(project, servers, workers):
    configure(
        project,
        'postgres = { migrations = "schema.sql", local_port = 5432 }\nother = { type = "postgres" }',
        """
        import subprocess, sys
        from helpers import *
        def test_earlier(postgres):
            attempt(postgres.execute, "select from earlier_table")
        def test_fails(postgres, other):
            deadlock(postgres)
            for number in (3, 4):
                attempt(postgres.execute, INSERT, [number, os.environ["KEY"]])
            attempt(postgres.execute, "insert into accounts values (5, null, %s)", [os.environ["KEY"] + "x"])
            attempt(postgres.execute, "select repeat('x', 999), 1 / (n - 500) from generate_series(1, 500) n")
            child = "import psycopg, sys; psycopg.connect(sys.argv[1]).execute('select from childs_table')"
            subprocess.run([sys.executable, "-c", child, postgres.url], capture_output=True)
            assert False
        def test_no_error(postgres):
            postgres.execute("select 'VERROR'")
            assert False
        """,
    )
    server = servers("postgres")
    env = bridge("postgres", server) | bridge("other", server) | {"SEAMKIT_EGRESS": "sealed"}
    result = project.pytest("-n", workers, env=env | {"KEY": "hush-4f9a1c77e2b8"})

    sections = sections_of(result, "test_fails")
    assert next(iter(sections)) == "postgres: errors" and "other: errors" not in sections
    errors = sections["postgres: errors"].splitlines()
    assert [line.split()[1] for line in errors if line.startswith("ERROR:")] == [
        *("deadlock", "duplicate", "null", "division", "relation")
    ]
    assert errors[1].startswith("    DETAIL:  Process ") and "childs_table" in errors[-1]
    assert "hush-" not in result.stdout.str()
    assert "postgres: errors" not in sections_of(result, "test_no_error")


@pytest.mark.slow
def test_a_bridged_mongodb_shows_its_errors(project, servers):
    configure(
        project,
        "mongodb = {}",
        """
        from helpers import *
        def test_refused(mongodb):
            conflict(mongodb.client, mongodb.client[mongodb.database].a); assert False
        def test_accepted(mongodb):
            mongodb.client[mongodb.database].a.insert_one({}); assert False
        """,
    )
    result = project.pytest(env=bridge("mongodb", servers("mongodb")) | {"SEAMKIT_EGRESS": "sealed"})

    title, text = next(iter(sections_of(result, "test_refused").items()))
    assert title == "mongodb: errors" and re.match(r"E11000 duplicate key.*\n.*Write conflict", text)
    assert title not in sections_of(result, "test_accepted")


def test_an_error_is_found_once_wherever_the_replies_are_cut():
    error = b"E\0\0\0\x30SERROR\0VERROR\0C40P01\0Mdeadlock detected\0\0"
    replies = b"D\0\0\0\x0b\0\1\0\0\0\1V" + error + error + b"Z\0\0\0\5I"

    def found(greeting, *pieces):
        finder = ErrorFinder(error_form("shop"), file := io.BytesIO())
        finder.see_request(greeting)
        for piece in pieces:
            finder.see_reply(piece)
        return [bytes.fromhex(line.decode()) for line in file.getvalue().split()]

    client = b"\0user\0app\0database\0shop\0"
    for cut in range(len(replies)):
        assert found(client, replies[:cut], replies[cut:]) == [b"ERROR\0C40P01\0Mdeadlock detected"] * 2
    assert len(found(client, *(bytes([byte]) for byte in replies))) == 2
    assert found(client + b"application_name\0seamkit\0", replies) == []
    assert found(client.replace(b"shop", b"shop2"), replies) == []


@pytest.mark.slow
def test_mysql_errors_are_shown_also_once_the_server_has_forgotten_their_statements(project):
    configure(
        project,
        'mysql = { migrations = "schema.sql" }',
        """
        from helpers import *
        def test_earlier(mysql):
            attempt(mysql.execute, "select * from earlier_table")
        def test_fails(mysql):
            deadlock(mysql)
            for number in (3, 4):
                attempt(mysql.execute, INSERT, [number, os.environ["KEY"]])
            for _ in range(300):
                mysql.execute("select 1")
            assert mysql.count("accounts") == 0
        def test_forgotten(mysql):
            attempt(mysql.execute, "insert into accounts values (5, null, null)")
            for _ in range(10_100):
                mysql.execute("do 1")
            assert False
        """,
    )
    result = project.pytest(env={"KEY": "hush-4f9a1c77e2b8"})

    sections = sections_of(result, "test_fails")
    assert next(iter(sections)) == "mysql: errors"
    pytest.LineMatcher(sections["mysql: errors"].splitlines()).fnmatch_lines(
        ["*ERROR 1213: Deadlock found*", "    update accounts *", "*ERROR 1062: Duplicate entry '***'*"]
    )
    assert "earlier_table" not in sections["mysql: errors"] and "hush-" not in result.stdout.str()
    assert "count" not in sections["mysql: SQL trace"]
    assert "ER_BAD_NULL_ERROR" in sections_of(result, "test_forgotten")["mysql: errors"]


_OTHER_TYPES = {
    "redis": (
        "redis.client.set('a', 1); attempt(redis.client.lpush, 'a', 1)",
        "WRONGTYPE",
        "redis.client.set('a', '-ERR a')",
    ),
    "mongodb": (
        "conflict(mongodb.client, mongodb.client[mongodb.database].a)",
        "DuplicateKey*E11000 duplicate key*WriteConflict",
        "mongodb.client[mongodb.database].a.insert_one({}); mongodb.client.close()",
    ),
    "rabbitmq": (
        "attempt(pika.BlockingConnection(pika.URLParameters(rabbitmq.url)).channel().basic_get, 'nope')",
        "404 NOT_FOUND - no queue 'nope'",
        "pika.BlockingConnection(pika.URLParameters(rabbitmq.url)).close()",
    ),
    "s3": (
        "attempt(s3.client.get_object, Bucket=s3.bucket, Key='nope')",
        "/nope: 404 Not Found",
        "s3.keys()",
    ),
    "opensearch": (
        "attempt(urlopen, opensearch.url + '/nope/_search')",
        "no such index [nope]",
        "urlopen(opensearch.url)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("redis", "0"),
        ("redis", "1"),
        ("mongodb", "1"),
        pytest.param("mongodb", "0", marks=pytest.mark.soak),
        ("s3", "0"),
        pytest.param("rabbitmq", "0", marks=pytest.mark.soak),
        pytest.param("opensearch", "0", marks=pytest.mark.soak),
    ],
)
def test_other_servers_errors_are_shown_for_the_test_that_caused_them(project, kind, workers):
    refused, expected, accepted = _OTHER_TYPES[kind]
    configure(
        project,
        f"{kind} = {{}}",
        f"""
        import pika
        from urllib.request import urlopen
        from helpers import *
        def test_refused({kind}):
            {refused}; assert False
        def test_accepted({kind}):
            {accepted}; assert False
        def test_untouched({kind}):
            assert False
        """,
    )
    result = project.pytest("-n", workers)

    title, text = next(iter(sections_of(result, "test_refused").items()))
    assert title == f"{kind}: errors" and re.search(
        ".*".join(map(re.escape, expected.split("*"))), text, re.S
    )
    assert title not in sections_of(result, "test_accepted")
    assert sections_of(result, "test_untouched") == {}


@pytest.mark.slow
def test_a_programs_traceback_and_a_servers_death_are_shown(project):
    configure(
        project,
        """
        redis = {}
        [tool.seamkit.services.app]
        type = "process"
        command = "{python} app.py {port}"
        ready.tcp = true
        export.APP_URL = "{url}"
        """,
        """
        import psutil
        from urllib.request import urlopen
        from helpers import *
        from seamkit import eventually
        def test_traceback(app):
            attempt(urlopen, app.url)
            eventually(lambda: "line 99" in app.logs())
            assert False
        def test_unasked():
            attempt(urlopen, os.environ["APP_URL"])
            assert False
        def test_killed(redis):
            server = psutil.Process(redis.server.pid)
            server.kill()
            eventually(lambda: server.status() == "zombie")
            redis.client.ping()
        """,
    )
    project.write(
        "app.py",
        """
        import http.server, sys, traceback
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                try:
                    {}["price"]
                except KeyError:
                    traceback.print_exc()
                print(*(f"line {number}" for number in range(100)), sep="\\n")
        http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
        """,
    )
    result = project.pytest()

    title, text = next(iter(sections_of(result, "test_traceback").items()))
    assert (title, text.splitlines()[-1]) == ("app: errors", "KeyError: 'price'")
    assert list(sections_of(result, "test_unasked")) == ["app: errors", "evidence"]
    killed = "Its process was killed by signal 9 (SIGKILL)."
    result.stdout.fnmatch_lines(
        ["*SERVER_DIED*", f"    {killed}", "*seamkit: redis: the server died*", killed]
    )


@pytest.mark.slow
def test_a_run_says_that_it_migrates_while_it_does_and_nothing_once_that_is_cached(project, tmp_path):
    project.configure('[tool.seamkit.services.postgres]\nmigrations = { command = "python migrate.py" }')
    seen = tmp_path / "seen"
    project.write(
        "migrate.py",
        f"""
        # {tmp_path}
        import subprocess
        subprocess.run(["sh", "-c", "until [ -e {seen} ]; do sleep 0.05; done"])
        """,
    )
    project.write("test_a.py", "def test_it(postgres): pass")
    child = project.spawn(project.pytest_command("-q"))
    assert any("seamkit: migrating postgres ..." in line for line in child.stdout)
    seen.touch()
    assert "seamkit: migrating postgres took" in child.stdout.read()
    assert child.wait() == 0
    assert "migrating" not in project.pytest().stderr.str()


@pytest.mark.slow
def test_a_django_tests_trace_has_none_of_seamkits_statements(project):
    project.configure('[tool.seamkit.services.postgres]\ndjango = "default"')
    project.write(
        "settings.py",
        """
        SECRET_KEY = "unused"
        DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}}
        """,
    )
    project.write(
        "test_a.py",
        """
        from django.db import connection
        def test_first(db):
            connection.cursor().execute("select 'first'")
            assert False
        def test_second(transactional_db, postgres):
            connection.cursor().execute("select 'second'")
            assert postgres.committed("select 1") == []
        """,
    )
    env = {"SEAMKIT_TEMPLATE_CACHE": "false"}
    result = project.pytest("-p", "pytest_django.plugin", "--ds=settings", env=env)

    assert "seamkit: migrating postgres took" in result.stderr.str()
    assert "pg_catalog" not in sections_of(result, "test_first")["postgres: SQL trace"]
    [line] = sections_of(result, "test_second")["postgres: SQL trace"].splitlines()
    assert line.endswith("] select 'second'")


@pytest.mark.soak
def test_a_container_shows_its_errors_and_how_it_ended(project, docker):
    project.configure('[tool.seamkit]\nprovider = "compose"\nservices.postgres = {}')
    project.write(
        "test_a.py",
        """
        import contextlib, signal
        from seamkit import eventually
        from seamkit.providers.inspection import read_logs, send_signal
        def test_refused(postgres):
            with contextlib.suppress(Exception):
                postgres.execute("select 1 / 0")
            eventually(lambda: "STATEMENT" in read_logs(postgres.server))
            assert False
        def test_killed(postgres):
            postgres.execute("select 1")
            send_signal(postgres.server, signal.SIGKILL)
            eventually(lambda: "Its container" in read_logs(postgres.server), timeout=60)
        """,
    )
    result = project.pytest()

    assert "division by zero" in sections_of(result, "test_refused")["postgres: errors"]
    result.stdout.fnmatch_lines(["*SERVER_DIED*", "    Its container exited with status 137 (SIGKILL)."])


@pytest.mark.parametrize(
    "reason",
    [
        "2026-01-01 10:00:00.000 UTC [7]  PANIC:  could not write to file",
        "2026-01-01 10:00:00.000 UTC [7]  LOG:  server process (PID 9) was terminated by signal 9: Killed",
        "2026-01-01T10:00:00Z 0 [ERROR] [MY-000067] [Server] unknown variable 'nope=1'.",
        "7:M 01 Jan 2026 10:00:00.000 # Redis 7.2.11 crashed by signal: 11, si_code: 0",
        '{"t":{},"s":"F",  "c":"ASSERT",   "id":23089,   "ctx":"conn1","msg":"Invariant failure"}',
        "java.lang.OutOfMemoryError: Java heap space",
    ],
)
def test_the_line_that_says_why_is_kept_however_many_follow(reason):
    routine = ["[8] db LOG:  statement: select 'panic'", "[8] db FATAL:  terminating connection"]
    after = [f"line {number}" for number in range(300)]
    assert last_words("\n".join([*routine, reason, *routine, *after])).splitlines() == [
        reason,
        "...",
        *after[-10:],
    ]


def test_errors_are_found_in_any_programs_log():
    java = "java.lang.IllegalStateException: no\n\tat a\n\tat b"
    python = 'Traceback (most recent call last):\n  File "a.py", line 1\nshop.OutOfStock: tea'
    log = f"INFO no errors\n{java}\n\tat c\nINFO fine\n{python}\nINFO fine\nlevel=error msg=lost"
    assert logged_errors(log) == [java, python, "level=error msg=lost"]


def test_an_exit_status_names_its_signal():
    assert [describe_exit(status) for status in (3, 137, -11)] == [
        "exited with status 3",
        "exited with status 137 (SIGKILL)",
        "was killed by signal 11 (SIGSEGV)",
    ]
