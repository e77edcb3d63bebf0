"""`seamkit init` copies the job that runs the tests, and names what it does not serve."""

import re
import shutil
import sys
import textwrap
import time
import tomllib

import pytest
import yaml

from seamkit.adoption import initialise
from seamkit.config.project import Project
from seamkit.runtime.catalog import load_services

TESTS = {"tests/test_shop.py": "def test_it():\n    assert shop"}


def job(text):
    steps = textwrap.indent(textwrap.dedent(text).lstrip("\n"), "    ")
    return TESTS | {".github/workflows/ci.yml": f"jobs:\n  test:\n{steps}"}


def test_every_variable_is_copied_and_only_addresses_are_replaced(init):
    workflow = job("""
        services:
          db: {image: postgres, ports: ["5433:5432"], env: {POSTGRES_USER: shop, POSTGRES_PASSWORD: shop}}
        env: {STORE_HOST: localhost, STORE_PORT: 5433, STORE_USER: shop, STORE_SSL: false, BRAND: shop}
        steps:
          - {run: make docs, env: {ONLY_FOR_DOCS: 1}}
          - run: |
              echo "LASTS=yes" >> $GITHUB_ENV
              export ENDS=yes
          - run: MODE=test pytest
            env:
              ALLOWED_HOST: localhost
              REDIS_URL: redis://localhost
              TOKEN: ${{ secrets.TOKEN }}
              KEY: ${{ secrets.KEY || 'dummy' }}
    """)
    table, output = init(workflow | {"requirements.txt": "redis"})
    [postgres] = table["services"].values()
    assert postgres["export"] == {
        "STORE_HOST": "{host}",
        "STORE_PORT": "{port}",
        "STORE_USER": "{user}",
        "STORE_SSL": "false",
        "BRAND": "shop",
        "LASTS": "yes",
        "MODE": "test",
        "ALLOWED_HOST": "localhost",
        "REDIS_URL": "redis://localhost",
        "KEY": "dummy",
    }
    assert "local_port" not in postgres
    assert "Passed over what only CI can know or use: TOKEN" in output


@pytest.mark.parametrize(("env", "port"), [("{}", 6380), ("{CACHE: 'redis://localhost:6380'}", None)])
def test_a_published_port_that_no_variable_carries_is_kept_and_test_data_gives_none(init, env, port):
    workflow = job(
        f"services: {{a: {{image: redis, ports: ['6380:6379']}}}}\nsteps: [{{run: pytest, env: {env}}}]"
    )
    data = {"tests/test_urls.py": "URLS = ['redis://localhost:7000', 'redis://localhost:6379']"}
    assert init(workflow | data)[0]["services"]["redis"].get("local_port") == port


@pytest.mark.parametrize(("command", "services"), [("pytest", []), ("pytest tests/unit", ["redis"])])
def test_a_job_that_runs_all_tests_with_no_server_gets_none(init, command, services):
    table, _ = init(job(f"steps: [{{run: {command}}}]") | {"requirements.txt": "redis"})
    assert list(table.get("services", {})) == services


def test_the_first_row_with_a_type_is_taken_and_other_servers_become_comments(init, project):
    workflow = job("""
        strategy:
          matrix:
            db: [mariadb, postgres, mysql]
            exclude: [{db: postgres}]
        services:
          maria: {image: "mariadb:11", ports: [3306]}
          my: {image: "mysql:8.4", ports: [3306]}
          pg: {image: postgres}
          search:
            {image: "example.com/elasticsearch:8.15.0", ports: [9200], env: {discovery.type: single-node}}
        steps:
          - {run: pytest, env: {DB: postgres}, if: "matrix.db == 'postgres'"}
          - run: pytest
            env:
              DB_PORT: ${{ matrix.db == 'mysql' && job.services.my.ports[3306]
                || job.services.maria.ports['3306'] }}
              SEARCH: http://localhost:9200/shop
    """)
    table, output = init(workflow)
    assert table["services"]["mysql"]["export"] == {"DB_PORT": "{port}"}
    assert "and left: db=mariadb." in output
    assert re.search("starts elasticsearch.*needs Docker and is not reset", output)

    comment = (project.root / "pyproject.toml").read_text().partition("starts elasticsearch")[2]
    compose, heading, rest = re.sub("(?m)^# ?", "", comment).partition("[tool.seamkit")
    compose = compose[compose.index("  services:") :]
    assert yaml.safe_load(compose)["services"]["elasticsearch"] == {
        "image": "example.com/elasticsearch:8.15.0",
        "environment": {"discovery.type": "single-node"},
    }
    project.write("compose.elasticsearch.yaml", compose)
    written = tomllib.loads(heading + rest)["tool"]["seamkit"]
    [service] = load_services(Project.from_table(project.root, written)).values()
    assert service.config.export == {"SEARCH": "http://{host}:{port}/shop"}


def test_two_servers_of_a_type_and_two_databases_of_a_server_stay_two(init):
    workflow = job("""
        services:
          a: {image: postgres, ports: ["5432:5432"], env: {POSTGRES_DB: shop}}
          b: {image: postgres, ports: ["5433:5432"]}
        env:
          ARCHIVE: postgresql://postgres@localhost:5432/archive
          MAIN: postgresql://postgres@localhost:5432/shop
          LEGACY: postgresql://postgres@localhost:5433/old
        steps: [{run: pytest}]
    """)
    first, second = init(workflow)[0]["services"].values()
    assert first["export"] == {
        "MAIN": "{url}",
        "ARCHIVE": "postgresql://{user}:{password}@{host}:{port}/archive",
    }
    assert first["migrations"] == {"sql": "create database archive"}
    assert (second["type"], second["database"], second["export"]) == ("postgres", "old", {"LEGACY": "{url}"})


def test_a_servers_own_database_is_not_the_leases(init):
    workflow = job("services: {a: {image: mysql}}\nsteps: [{run: 'URL=mysql://root@localhost/mysql pytest'}]")
    mysql = init(workflow)[0]["services"]["mysql"]
    assert mysql["export"] == {"URL": "mysql://{user}:{password}@{host}:{port}/mysql"}
    assert not {"database", "migrations"} & mysql.keys()


def test_mongodbs_urls_keep_their_databases(init):
    files = {".env.example": "DOCS=mongodb://localhost/docs\nLOGS=mongodb://localhost/logs"}
    mongodb = init(TESTS | files)[0]["services"]["mongodb"]
    assert (mongodb["database"], mongodb["export"]["DOCS"]) == ("docs", "{url}")
    assert mongodb["export"]["LOGS"].endswith("{port}/logs?authSource=admin&directConnection=true")


def test_the_code_may_give_the_port_of_cis_host_and_a_parsed_url_gives_nothing(init):
    files = job("services: {a: {image: 'mysql:8.0'}}\nsteps: [{run: DB_HOST=localhost pytest}]")
    files["shop.py"] = "os.getenv('DB_HOST'), os.getenv('DB_PORT', 3306)"
    files["tests/test_urls.py"] = "parse('mysql://somebody@localhost/parsed')"
    files[".github/workflows/benchmark.yml"] = files[".github/workflows/ci.yml"].replace("mysql", "redis")
    table, output = init(files)
    mysql = table["services"]["mysql"]
    assert mysql["export"] == {"DB_HOST": "{host}", "DB_PORT": "{port}"}
    assert not {"local_port", "database"} & mysql.keys()
    assert "runs mysql 8.0, which seamkit lacks" in output


def test_djangos_aliases_keep_their_names(init):
    alias = "{{'ENGINE': 'django.db.backends.postgresql', 'NAME': os.getenv('{}_DB_NAME', '{}')}}".format
    settings = f"DATABASES = {{'old': {alias('OLD', 'old')}, 'default': {alias('MAIN', 'shop')}}}"
    table, output = init(TESTS | {"requirements.txt": "psycopg", "manage.py": "", "settings.py": settings})
    postgres = table["services"]["postgres"]
    assert postgres["export"] == {"MAIN_DB_NAME": "shop", "OLD_DB_NAME": "old"}
    assert (postgres["django"], postgres["database"]) == ("default", "test_default")
    assert "seamkit run -- python manage.py test" in output


@pytest.mark.parametrize(
    "flag",
    ["os.getenv('MAKE_BUCKET', 'false')", "env.bool('MAKE_BUCKET')", "os.getenv('MAKE_BUCKET') == '1'"],
)
def test_a_flag_is_no_bucket(init, flag):
    code = f"boto3.client('s3')\nmake = {flag}\nname = os.getenv('MEDIA_BUCKET')"
    exports = init(TESTS | {"shop.py": code})[0]["services"]["s3"]["export"]
    assert (exports["MEDIA_BUCKET"], "MAKE_BUCKET" in exports) == ("{bucket}", False)


@pytest.mark.parametrize(
    "files",
    [
        {
            "compose.yaml": """
                services:
                  web: {build: ., environment: {CACHE_URL: "redis://cache/1", CACHE_TLS: "false"}}
                  cache: {image: redis}
            """
        },
        {".env.example": "CACHE_URL=redis://localhost/1\nCACHE_TLS=false"},
        {".env": "CACHE_URL=redis://localhost/1\nCACHE_TLS=false\nCACHE_KEY=secret"},
    ],
    ids=["compose", "example", "private"],
)
def test_with_no_ci_the_next_source_plays_its_part(init, files):
    exports = init(TESTS | files)[0]["services"]["redis"]["export"]
    assert exports == {"CACHE_URL": "redis://:{password}@{host}:{port}/1", "CACHE_TLS": "false"}


def test_ci_that_loads_dotenv_does_not_bring_its_secrets_in(init, project):
    workflow = job("services: {a: {image: redis}}\nsteps: [{run: 'source .env; KEY=$SECRET pytest'}]")
    _, output = init(workflow | {".env": "SECRET=hunter2"})
    assert "hunter2" not in output + (project.root / "pyproject.toml").read_text()


def test_gitlabs_references_and_makes_variables_are_followed(init):
    pipeline = """
        .base:
          services: [postgres]
          variables: {HOST: postgres}
        test:
          services: [!reference [.base, services], redis]
          variables: !reference [.base, variables]
          script: [make all]
    """
    makefile = "run = WARN=1\nall: a b\na:\n\t$(run) STORE=sqlite:// pytest\n"
    makefile += "b:\n\t$(run) STORE=postgresql://postgres@$(HOST)/shop pytest\n"
    files = TESTS | {".gitlab-ci.yml": pipeline, "Makefile": makefile}
    services = init(files)[0]["services"]
    assert list(services) == ["postgres", "redis"]
    assert services["postgres"]["export"].items() >= {"STORE": "{url}", "WARN": "1"}.items()


def test_a_migration_keeps_the_variables_that_only_it_has(init):
    workflow = job("""
        services: {a: {image: postgres}}
        env: {STORE: "postgresql://postgres@localhost/postgres"}
        steps: [{run: flask db upgrade, env: {FLASK_APP: shop}}, {run: pytest}]
    """)
    postgres = init(workflow | {"migrations/alembic.ini": ""})[0]["services"]["postgres"]
    assert postgres["migrations"] == {"command": ["env", "FLASK_APP=shop", "flask", "db", "upgrade"]}


BINARY = {"settings": {"collation_server": "utf8mb4_bin", "character_set_server": "utf8mb4"}}


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("{uses: someone/mysql-action@v1, with: {collation server: utf8mb4_bin}}", BINARY),
        ("run: docker run mysql --collation-server=utf8mb4_bin --default-authentication-plugin=x", BINARY),
        ("run: docker run -v $PWD/my.cnf:/etc/mysql/conf.d/my.cnf mysql", BINARY),
        (
            "run: docker run -e POSTGRES_INITDB_ARGS=--lc-collate=C postgres -c timezone=CET -c ssl=on",
            {"locale": "C", "settings": {"timezone": "CET"}},
        ),
    ],
)
def test_a_servers_collation_and_settings_come_along(init, step, expected):
    files = job(f"steps:\n  - {step}\n  - run: pytest") | {
        "my.cnf": "[mysqld]\ncollation-server = utf8mb4_bin"
    }
    [service] = init(files)[0]["services"].values()
    assert {key: service.get(key) for key in expected} == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("psql"), reason="the shell script needs psql")
def test_init_scripts_run_once_as_they_are(init, project):
    compose = """
        services:
          db:
            image: postgres:17
            environment: {POSTGRES_USER: shop, POSTGRES_DB: shop, EXTRA: audit}
            volumes: [./init:/docker-entrypoint-initdb.d]
    """
    test = """
        import os, psycopg
        def test_it():
            with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
                owners = dict(connection.execute("select datname, datdba::regrole::text from pg_database"))
                assert (owners["reports"], owners["audit"]) == ("analyst", "analyst")
                assert connection.execute("select count(*) from runs").fetchone() == (1,)
    """
    files = {
        "compose.yaml": compose,
        "init/1.sql": "create user analyst; create database reports owner analyst; create table runs(n int)",
        "init/2.sh": 'set -e\npsql -v ON_ERROR_STOP=1 -U "$POSTGRES_USER" -d "$POSTGRES_DB" '
        '-c "create database $EXTRA owner analyst" -c "insert into runs values (1)"',
        "init/3.sh": "psql < /only/in/the/container.sql",
        "test_it.py": test,
    }
    assert "init/3.sh needs the container" in init(files)[1]
    assert project.pytest().parseoutcomes() == {"passed": 1}


def test_alembics_settings_in_pyproject_are_read(init):
    files = {
        "pyproject.toml": "[tool.alembic]\nscript_location = 'db'",
        "alembic.ini": "",
        "db/env.py": "import alembic\nengine_from_config()",
    }
    program = init(files)[0]["services"]["postgres"]["migrations"]["command"][-1]
    assert "Config('alembic.ini', toml_file='pyproject.toml')" in program


def test_a_sub_folder_gets_no_pyproject_that_would_hide_the_projects(seamkit, project, monkeypatch):
    project.write("pyproject.toml", "[project]\nname = 'shop'\ndependencies = ['redis']")
    project.write("server/test_a.py", "")
    project.write("server/.env", "CACHE=redis://localhost")
    monkeypatch.chdir(project.root / "server")
    assert seamkit("init")[0] == 0
    assert not (project.root / "server/pyproject.toml").exists()
    assert list(Project.find(project.root / "server").settings.services["redis"]["export"]) == ["CACHE"]


def test_no_line_is_long_and_seams_are_folders_and_patterns(init, project):
    value = 'a "long" \\ value,  ' * 40 + "\n  and its end"
    workflow = job(
        f"services: {{a: {{image: postgres}}}}\nsteps: [{{run: pytest, env: {{LONG: {yaml_text(value)}}}}}]"
    )
    apps = {
        f"src/ward_{n}/{name}": "import psycopg" for n in range(30) for name in ("db/a.py", "migrations/1.py")
    }
    table, output = init(workflow | apps)
    assert table["services"]["postgres"]["export"]["LONG"] == value
    assert [seam["paths"] for seam in table["seams"]] == [["src/*/migrations"], ["src/*/db"]]
    lines = (output + (project.root / "pyproject.toml").read_text()).splitlines()
    assert max(map(len, lines)) <= 200


def yaml_text(value):
    return yaml.safe_dump(value, default_style='"', width=10_000).strip()


def test_a_folder_of_migrations_is_a_seam_before_it_has_any(init):
    table, _ = init({"alembic.ini": "", "migrations/env.py": "import alembic"})
    assert [(seam["paths"], seam["risk"]) for seam in table["seams"]] == [(["migrations"], "high")]


def test_progress_is_shown_while_it_takes_long(seamkit, monkeypatch):
    def wait_for_a_report(*_):
        deadline = time.monotonic() + 30
        while not sys.stderr.buffer.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
        return propose(*_)

    propose = initialise.propose
    monkeypatch.setattr(initialise, "propose", wait_for_a_report)
    assert "Reading the project: " in seamkit("init")[1]


def test_a_service_that_is_asked_for_chooses_the_job_that_starts_it(init):
    workflow = """
        jobs:
          sql:
            services: {db: {image: postgres, ports: ["5432:5432"]}}
            steps: [{run: pytest, env: {DATABASE_URL: "postgres://localhost:5432/shop"}}]
          documents:
            services: {db: {image: mongo, ports: ["27017:27017"]}}
            steps: [{run: pytest, env: {DATABASE_URL: "mongodb://localhost:27017/shop"}}]
    """
    table, _ = init(TESTS | {".github/workflows/ci.yml": workflow}, "--service", "mongodb")
    assert table["services"]["mongodb"]["export"] == {"DATABASE_URL": "{url}"}
