"""Tests cannot reach what an exported variable used to name."""

import select
import socket
import sys
from urllib.parse import urlsplit

import pytest

from seamkit.config.env_files import find_env_files, read_env_file
from support.bridge import bridge
from support.leases import open_lease

TABLE = """
    [tool.seamkit]
    start = "{start}"
    [tool.seamkit.services.postgres]
    migrations = {{ sql = "create table orders (id int)" }}
    export.DATABASE_URL = "{{url}}"
    export.DB_HOST = "{{host}}"
    export.DB_PORT = "{{port}}"
    export.DB_NAME = "{{database}}"
"""
APPLICATION = """
    import os
    import psycopg, pytest
    from dotenv import dotenv_values, load_dotenv
    from pydantic_settings import BaseSettings

    class Settings(BaseSettings, env_file=".env", extra="ignore"):
        database_url: str

    def by_hand(path):
        os.environ.update(line.strip().split("=", 1) for line in open(path))
        return os.environ["DATABASE_URL"]

    def overriding(path):
        load_dotenv(path, override=True)
        return os.environ["DATABASE_URL"]

    def from_fields(values):
        login = os.environ["DATABASE_URL"].rpartition("@")[0]
        return f"{login}@{values['DB_HOST']}:{values['DB_PORT']}/{values['DB_NAME']}"

    AT_IMPORT = {"settings": Settings().database_url, "override": overriding(".env")}
    LATER = {
        "override": lambda: overriding("a/b/c/settings.txt"),
        "by_hand": lambda: by_hand("a/b/c/dev.env"),
        "fields": lambda: (load_dotenv(".env", override=True), from_fields(os.environ))[1],
    }
    PAST_THE_ENVIRONMENT = {
        "whole": lambda: dotenv_values(".env")["DATABASE_URL"],
        "fields": lambda: from_fields(dotenv_values(".env")),
    }

    def empties_its_lease(url, postgres):
        postgres.execute("insert into orders values (1)")
        with psycopg.connect(url) as connection:
            connection.execute("delete from orders")
        return postgres.count("orders") == 0

    @pytest.mark.parametrize("way", AT_IMPORT)
    def test_at_import(postgres, way):
        assert empties_its_lease(AT_IMPORT[way], postgres)

    @pytest.mark.parametrize("way", LATER)
    def test_later(postgres, way):
        assert empties_its_lease(LATER[way](), postgres)

    @pytest.mark.parametrize("way", PAST_THE_ENVIRONMENT)
    def test_past_the_environment(postgres, way):
        assert empties_its_lease(PAST_THE_ENVIRONMENT[way](), postgres)

    def test_a_test_may_still_set_the_variable(postgres, monkeypatch):
        monkeypatch.setenv("DB_HOST", dotenv_values(".env")["DB_HOST"])
        os.environ["DATABASE_URL"] = "sqlite://"
        assert os.environ["DATABASE_URL"] == "sqlite://"
"""


@pytest.mark.parametrize("start", ["lazy", "eager"])
def test_no_way_of_reading_dotenv_leads_to_the_development_database(project, servers, tmp_path, start):
    development = open_lease(servers("postgres"), tmp_path, "postgres")
    development.execute("create table orders (id int); insert into orders values (1)")
    url = urlsplit(development.url)
    lines = f"DB_HOST={url.hostname}\nDB_PORT={url.port}\nDB_NAME={development.database}\n"
    project.write(".env", f"{lines}DATABASE_URL={development.url}\n")
    for number, name in enumerate(["settings.txt", "dev.env"]):
        project.write(f"a/b/c/{name}", f"DATABASE_URL={development.url}?application_name={number}\n")
    project.configure(TABLE.format(start=start))
    project.write("test_app.py", APPLICATION)

    result = project.pytest("-rA", env=bridge("postgres", servers("postgres")))

    left = development.count("orders")
    development.close()
    assert left == 1
    result.assert_outcomes(passed=4 if start == "lazy" else 6, failed=4 if start == "lazy" else 2)
    result.stdout.fnmatch_lines(["FAILED *test_past_the_environment*"] * 2)
    result.stdout.fnmatch_lines(["*ERR_TEST_DEVELOPMENT_DATA_BLOCKED*"])
    assert ("an export led nowhere" in result.stdout.str()) == (start == "lazy")


@pytest.mark.parametrize(
    ("export", "file", "text", "reading"),
    [
        ("DATABASE_URL", ".env", "database_url={url}", "dotenv_values('.env')['database_url']"),
        ("DATABASE_URL", ".envs/.local/.db", "DATABASE_URL={url}", "dotenv_values(FILE)['DATABASE_URL']"),
        ("DATABASE_URL", "settings.ini", "DATABASE_URL: {url}", "open(FILE).read().split()[1]"),
        (
            "DATABASE_URL",
            ".env",
            "MY_DB_URL={url}",
            "getenv('DATABASE_URL') or dotenv_values()['MY_DB_URL']",
        ),
        ("DATABASE_URL", ".env", "DB_PORT={port}\nDB_NAME={database}", "'{url}'"),
        ("PG_DSN", ".env", "DATABASE_URL={url}", "dotenv_values()['DATABASE_URL']"),
    ],
)
def test_other_spellings_and_files_are_known_too(project, servers, tmp_path, export, file, text, reading):
    development = open_lease(servers("postgres"), tmp_path, "postgres")
    fields = {"url": development.url, "port": development.port, "database": development.database}
    project.write(file, text.format(**fields))
    project.configure(f'[tool.seamkit.services.postgres]\nexport.{export} = "{{url}}"')
    project.write(
        "test_a.py",
        f"""
        from os import getenv
        import psycopg
        from dotenv import dotenv_values
        FILE = {file!r}
        URL = {reading.format(**fields)}
        def test_a(): psycopg.connect(URL).close()
        """,
    )
    result = project.pytest(env=bridge("postgres", servers("postgres")))
    development.close()
    result.assert_outcomes(failed=1)
    result.stdout.re_match_lines([".*(DEVELOPMENT_DATA_BLOCKED|port 1 failed)"])


@pytest.mark.parametrize(
    ("kind", "value", "call"),
    [
        ("redis", "redis://127.0.0.1:{}", "uvloop.run(redis.asyncio.from_url(FORMER).ping())"),
        ("kafka", "127.0.0.1:{}", "confluent_kafka.Producer({'bootstrap.servers': FORMER})"),
    ],
)
@pytest.mark.slow
def test_clients_that_connect_in_c_are_refused_too(project, kind, value, call):
    with socket.create_server(("127.0.0.1", 0)) as development:
        project.write(".env", f"BROKER={value.format(development.getsockname()[1])}")
        field = "url" if kind == "redis" else "bootstrap_servers"
        project.configure(f'[tool.seamkit.services.{kind}]\nexport.BROKER = "{{{field}}}"')
        project.write(
            "test_a.py",
            f"""
            import confluent_kafka, dotenv, redis.asyncio, uvloop
            FORMER = dotenv.dotenv_values()["BROKER"]
            def test_a(): {call}
            """,
        )
        result = project.pytest()
        assert select.select([development], [], [], 0)[0] == []
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*ERR_TEST_DEVELOPMENT_DATA_BLOCKED*"])


def test_a_test_that_skips_because_its_export_led_nowhere_fails(project, servers):
    project.write(".env", "REDIS_URL=redis://127.0.0.1:2/0")
    project.configure('[tool.seamkit.services.redis]\nexport.REDIS_URL = "{url}"')
    project.write(
        "test_a.py",
        """
        import os, socket, urllib.parse, pytest
        PORT = urllib.parse.urlsplit(os.environ["REDIS_URL"]).port
        def test_a():
            with socket.socket() as client:
                client.connect_ex(("127.0.0.1", PORT)) and pytest.skip("cannot go on")
        """,
    )
    result = project.pytest(env=bridge("redis", servers("redis")))
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["ERR_TEST_SKIPPED_AFTER_BLOCK*", '*led nowhere*start = "eager"'])


def test_egress_allow_keeps_a_server_that_is_not_exported_in_reach(project, servers):
    url = servers("postgres").url
    project.write(".env", f"DATABASE_URL={url}")
    project.configure(
        f"""
        [tool.seamkit]
        egress_allow = ["127.0.0.1:{urlsplit(url).port}"]
        services.postgres.export.PG_DSN = "{{url}}"
        """
    )
    project.write("test_a.py", f"import psycopg\ndef test_a(): psycopg.connect({url!r}).close()")
    project.pytest().assert_outcomes(passed=1)


def test_a_bridged_host_exported_without_its_database_stops_the_run(project, servers):
    project.configure('[tool.seamkit.services.postgres]\nexport = { DB_HOST = "{host}", DB_PORT = "{port}" }')
    project.write(".env.local", "DB_NAME=shop")
    result = project.pytest(env=bridge("postgres", servers("postgres")))
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*INTEGRATION.EXPORTS_INCOMPLETE*DB_NAME in .env.local*"])


def test_env_files_are_found_and_read_as_people_save_them(tmp_path):
    for name in (
        ".env",
        "app/.env.test",
        "app/config/dev.env",
        "app/.env.example",
        "app/.venv/.env",
        "app/.envs/.local/.db",
        "app/env.local",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(
            b'\xef\xbb\xbfexport HOST = "db"\r\n# caf\xe9\r\n???\r\nURL=x://${HOST} # a\r\n'
        )
    found = [path for path in find_env_files(tmp_path / "app") if path.is_relative_to(tmp_path)]
    assert sorted(path.name for path in found) == [".db", ".env", ".env.test", "dev.env", "env.local"]
    assert read_env_file(found[0]) == {"HOST": "db", "URL": "x://db"}


def test_a_sub_project_that_is_run_from_above_stops_the_run_and_is_named(project):
    project.write("backend/pyproject.toml", "[tool.seamkit]")
    project.write("backend/tests/test_a.py", "open('imported', 'w')\ndef test_a(correlation_id): assert True")
    result = project.pytest()
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*backend/pyproject.toml*", "*pytest backend*"])
    assert not (project.root / "imported").exists()

    project.write("pytest.ini", "[pytest]\ntestpaths = backend/tests")
    project.pytest().assert_outcomes(passed=1)


def test_children_that_load_dotenv_over_their_environment_still_get_the_lease(project, servers):
    project.configure(
        """
        [tool.seamkit.services]
        redis.export.REDIS_URL = "{url}"
        app = { type = "process", command = "{python} show.py", depends_on = ["redis"], ready.log = "OTHER" }
        """
    )
    project.write(".env", "REDIS_URL=redis://127.0.0.1:2/0\nOTHER=kept")
    project.write(
        "show.py",
        """
        import dotenv, os, sys, threading
        dotenv.load_dotenv(override=True)
        print(os.environ["REDIS_URL"], "OTHER", os.environ["OTHER"])
        sys.argv[1:] or threading.Event().wait()
        """,
    )
    project.write(
        "test_a.py",
        """
        import subprocess, sys
        def test_a_child(redis):
            shown = subprocess.check_output([sys.executable, "show.py", "once"], text=True)
            assert shown == f"{redis.url} OTHER kept\\n"
        """,
    )
    project.write(
        "test_0.py",
        "def test_it(app, redis):\n    app.stop(), app.start()\n    assert str(redis.port) in app.logs()",
    )
    env = bridge("redis", servers("redis"))
    project.write(
        "test_00.py",
        """
        import subprocess, sys
        SHOWN = subprocess.check_output([sys.executable, "show.py", "once"], text=True)
        def test_a_child_from_before_the_service_started(): assert "127.0.0.1:1" in SHOWN
        """,
    )
    project.pytest(env=env).assert_outcomes(passed=3)
    result = project.cli("run", "--service", "redis", "--", sys.executable, "show.py", "once", env=env)
    result.stdout.fnmatch_lines(["redis://*@127.0.0.1:????*/* OTHER kept"])
