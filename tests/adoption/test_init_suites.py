"""What `seamkit init` proposes for a project that has tests already."""

import sys
import textwrap

import pytest

from seamkit.config.project import Project

TESTS = {"tests/test_shop.py": "def test_it():\n    assert shop"}
WORKFLOW = ".github/workflows/ci.yml"
FALLBACKS = {
    "PGHOST": "{host}",
    "PGPORT": "{port}",
    "PGDATABASE": "{database}",
    "PGUSER": "{user}",
    "PGPASSWORD": "{password}",
}


@pytest.fixture
def suite(init):
    """The services' tables, without `server`, which every one of them has."""

    def run(files):
        table, run.output = init(TESTS | files)
        assert {service.pop("server") for service in table["services"].values()} == {"dedicated"}
        return table["services"]

    return run


def job(text):
    return {WORKFLOW: "jobs:\n  test:\n" + textwrap.indent(textwrap.dedent(text).lstrip("\n"), "    ")}


def test_a_suite_starts_eagerly_is_reset_and_is_told_which_line_to_change(init):
    table, output = init(TESTS | {"requirements.txt": "redis"})
    del table["services"]
    assert table == {"start": "eager", "on_blocked": "warn"}
    assert 'add reset = "on_request"' in output


def test_tests_that_a_plugin_orders_are_not_reset(init):
    assert init(TESTS | {"requirements.txt": "redis\npytest-dependency"})[0]["reset"] == "on_request"


@pytest.mark.parametrize(("conftest", "server"), [("", None), ("def redis(): ...", "dedicated")])
def test_tests_that_ask_for_seamkits_fixture_keep_a_shared_server(init, conftest, server):
    files = {"requirements.txt": "redis", "test_a.py": "def test_a(redis): ...", "conftest.py": conftest}
    table, _ = init(files)
    assert table["services"]["redis"].get("server") == server


def test_a_workflows_container_variables_and_steps(suite):
    workflow = job("""
        strategy:
          matrix: {pg: [13, 15]}
        services:
          db:
            image: postgres:${{ matrix.pg }}-alpine
            env: {POSTGRES_USER: shop, POSTGRES_PASSWORD: in-ci, POSTGRES_DB: shop_test}
        steps:
          - run: pip install pytest
          - run: |
              psql -h localhost -c 'CREATE EXTENSION hstore;'
              createdb -h localhost -U shop reports
              psql -U shop \\
                -f db/tables.sql
          - run: uv run --frozen pytest
            env:
              STORE: postgresql+asyncpg://shop:in-ci@localhost/shop_test?ssl=true&prepared=0
              TOKEN: "{plain}"
              PAYMENT_KEY: ${{ secrets.KEY }}
    """)
    code = "a, b, c = os.environ['STORE'], os.environ['TOKEN'], os.environ['PAYMENT_KEY']"
    services = suite(workflow | {"db/tables.sql": "create table t ()", "shop.py": code})
    assert services == {
        "postgres": {
            "version": "15",
            "database": "shop_test",
            "user": "shop",
            "password": "in-ci",
            "migrations": [
                {"sql": 'create extension if not exists "hstore"'},
                {"sql": "create database reports"},
                "db/tables.sql",
            ],
            "export": {
                "STORE": "postgresql+asyncpg://{user}:{password}@{host}:{port}/{database}?prepared=0",
                "TOKEN": "{{plain}}",
            },
        }
    }
    lines = [line.split() for line in suite.output.splitlines()]
    assert ["version", "=", "15", f"{WORKFLOW}:7"] in lines
    assert ["migrations", f"{WORKFLOW}:12,", f"{WORKFLOW}:13,", f"{WORKFLOW}:14"] in lines


def test_gitlabs_pipeline(suite):
    pipeline = """
        variables: {POSTGRES_DB: shop, POSTGRES_USER: runner, POSTGRES_PASSWORD: in-ci}
        .servers:
          services: [{name: "postgis/postgis:16-3.4", alias: db}, "redis:7"]
          variables:
            DATABASE_URL: postgres://$POSTGRES_USER:${POSTGRES_PASSWORD}@db/$POSTGRES_DB
        test:
          extends: .servers
          variables: {BROKER: "redis://redis:6379/3"}
          script: [!reference [.setup, script], make test]
    """
    services = suite({".gitlab-ci.yml": pipeline, "Makefile": "test:\n\t@python -m pytest\n"})
    postgres = services["postgres"]
    assert [postgres[key] for key in ("version", "database", "user")] == ["16", "shop", "runner"]
    assert postgres["extensions"] == ["postgis"]
    assert postgres["migrations"] == {"sql": 'create extension if not exists "postgis"'}
    assert postgres["export"]["DATABASE_URL"] == "postgres://{user}:{password}@{host}:{port}/{database}"
    assert services["redis"]["export"] == {"BROKER": "redis://:{password}@{host}:{port}/3"}


@pytest.mark.parametrize(
    "step",
    [
        "uses: someone/redis-github-action@1",
        "run: sudo apt-get install -y redis-server postgresql-client",
        "run: sudo systemctl start redis.service",
        "run: docker run -d --name cache -p 6379:6379 redis:7-alpine",
        "run: docker compose up -d cache",
        "run: ./scripts/servers.sh",
        "uses: ./.github/actions/servers",
    ],
)
def test_only_the_servers_that_ci_starts_are_proposed(suite, step):
    files = {
        "requirements.txt": "redis\npsycopg",
        "compose.yaml": "services: {cache: {image: redis}, db: {image: postgres}}",
        "scripts/servers.sh": "# Don't wait.\nredis-server &",
        ".github/actions/servers/action.yml": "runs: {steps: [{run: brew services start redis}]}",
    }
    assert list(suite(files | job(f"steps:\n  - {step}\n  - run: tox"))) == ["redis"]
    assert "Left out postgres, which compose.yaml:1 suggests" in suite.output


def test_a_server_that_the_tests_imitate_is_left_out(suite):
    files = {"requirements.txt": "redis", "app.py": "boto3.client('s3')", "conftest.py": "import moto"}
    assert list(suite(files)) == ["redis"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tests/base.py": "from redis import Redis\nRedis(db=4)"}, {"password": "", "local_port": 6379}),
        ({"jobs.py": "Celery(broker='redis://')"}, {"password": "", "local_port": 6379}),
        (
            {"conftest.py": "os.environ['REDIS_URL'] = 'redis://:pw@127.0.0.1:6380'"},
            {"password": "pw", "local_port": 6380},
        ),
        ({"pytest.ini": "[pytest]\nenv =\n  REDIS_URL=redis://localhost/1"}, {"local_port": 6379}),
        ({"test.ini": "[app]\ncache = redis://localhost:6379/2"}, {"local_port": 6379}),
        ({"app.py": "Redis(os.getenv('REDIS_HOST', 'localhost'), 6379)"}, {"local_port": 6379}),
        ({"app.py": "os.getenv('REDIS_HOST')", ".env": "REDIS_PORT=6379"}, {"local_port": 6379}),
    ],
    ids=[
        "defaults",
        "application",
        "conftest",
        "pytest-env",
        "ini",
        "no port variable",
        "unread port variable",
    ],
)
def test_an_address_that_no_variable_changes_is_served_where_it_is(suite, files, expected):
    redis = suite(files | {"requirements.txt": "redis"})["redis"]
    assert {key: redis.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    "files",
    [
        {"conftest.py": "url = os.getenv('CACHE', 'redis://localhost:6379/1')"},
        {"conftest.py": "url = os.environ.get('CACHE') or 'redis://localhost:6379/1'"},
        {"conftest.py": "os.environ.setdefault('CACHE', 'redis://localhost/1')"},
        {"conftest.py": "USUAL = 'redis://localhost/1'\nurl = env.str('CACHE', default=USUAL)"},
        {"app.py": "class Config(BaseSettings):\n    cache: str = Field('redis://localhost/1')"},
        {"pytest.ini": "[pytest]\nenv =\n  D:CACHE=redis://localhost/1"},
        {"tox.ini": "[testenv]\nsetenv =\n  py311: CACHE = {env:CACHE:redis://localhost/1}"},
        {
            ".env.example": "CACHE=redis://localhost/1",
            "tests/test_url.py": "assert url == 'redis://localhost'",
        },
    ],
)
def test_an_address_that_a_variable_changes_is_exported(suite, files):
    redis = suite(files | {"requirements.txt": "redis"})["redis"]
    assert redis == {"export": {"CACHE": "redis://:{password}@{host}:{port}/1"}}


@pytest.mark.parametrize(
    ("driver", "code", "password"),
    [
        ("redis", "os.environ['REDIS_URL']", None),
        ("redis", "os.getenv('REDIS_HOST'), os.getenv('REDIS_PORT'), os.getenv('REDIS_PASSWORD')", None),
        ("redis", "os.getenv('REDIS_HOST'), os.getenv('REDIS_PORT')", ""),
        ("redis", "os.environ['REDIS_URL'], os.getenv('REDIS_HOST'), os.getenv('REDIS_PORT')", ""),
        ("redis", "os.getenv('REDIS_URL', 'localhost:6379')", ""),
        ("pymongo", "os.environ['MONGO_URL']", None),
        ("pymongo", "os.getenv('MONGO_HOST'), os.getenv('MONGO_PORT')", ""),
        ("psycopg", "import psycopg\npsycopg.connect('dbname=shop')", None),
        ("psycopg", "import psycopg\npsycopg.connect(user='reader')", ""),
    ],
)
def test_the_password_is_empty_only_where_the_suite_cannot_be_given_one(suite, driver, code, password):
    [service] = suite({"requirements.txt": driver, "conftest.py": code}).values()
    assert service.get("password") == password


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ({"conftest.py": "from testcontainers.redis import RedisContainer"}, True),
        ({"shop/testing.py": "def start():\n    import testcontainers.core.container"}, True),
        ({"conftest.py": "def web(docker_ip, docker_services): ..."}, True),
        ({"conftest.py": "# No docker_services here.", "requirements-dev.txt": "pytest-docker"}, None),
    ],
)
@pytest.mark.parametrize("requirement", ["redis", ""])
def test_a_suite_that_starts_containers_may_reach_docker(init, files, allowed, requirement):
    table, _ = init(TESTS | files | {"requirements.txt": requirement})
    assert table.get("allow_docker") == allowed
    table, _ = init({}, "--service", "redis")
    assert (table.get("allow_docker"), list(table["services"])) == (allowed, ["redis"])


def test_a_written_login_is_the_servers(suite):
    conftest = "create_engine(f'postgresql+{driver}://shop:p%40ss@localhost:5433/shop_test')"
    assert suite({"requirements.txt": "psycopg", "conftest.py": conftest})["postgres"] == {
        "database": "shop_test",
        "user": "shop",
        "password": "p@ss",
        "local_port": 5433,
    }


def test_a_client_that_names_no_server_gets_its_drivers_variables(suite):
    services = suite({"requirements.txt": "psycopg", "conftest.py": "import psycopg\npsycopg.connect('')"})
    assert (services["postgres"]["export"], "local_port" in services["postgres"]) == (FALLBACKS, False)


def test_every_field_of_a_split_address_is_exported(suite):
    settings = """
        class Store(BaseModel):
            server: str = "localhost"
            port: int = 5432
            user: str = "shop"
            pwd: str
            name: str = "shop"

        class Settings(BaseSettings):
            model_config = SettingsConfigDict(env_prefix="app_", env_nested_delimiter="__")
            store: Store
            mysql_db_host: str
    """
    assert suite({"requirements.txt": "asyncpg", "settings.py": settings})["postgres"] == {
        "database": "shop",
        "user": "shop",
        "export": {
            "APP_STORE__NAME": "{database}",
            "APP_STORE__PORT": "{port}",
            "APP_STORE__PWD": "{password}",
            "APP_STORE__SERVER": "{host}",
            "APP_STORE__USER": "{user}",
        },
    }


def test_a_url_that_nothing_sets_is_not_switched_on(suite):
    code = "main, replica = os.environ['DATABASE_URL'], os.getenv('REPLICA_DATABASE_URL')"
    services = suite(
        {"requirements.txt": "psycopg", "app.py": code, ".env": "DATABASE_URL=postgresql://db/a"}
    )
    assert services["postgres"]["export"] == {"DATABASE_URL": "{url}"}


def test_a_secret_from_dotenv_is_neither_printed_nor_written(suite, project):
    compose = """
        services:
          db: {image: postgres, environment: ["POSTGRES_PASSWORD=${DB_PASSWORD}"], env_file: secrets.env}
          cache: {image: redis, command: "redis-server --requirepass ${DB_PASSWORD}"}
    """
    dotenv = """
        DB_PASSWORD=hunter2
        DATABASE_URL=postgresql://hunter2:${DB_PASSWORD}@db.example.com/hunter2?key=hunter2
        REDIS_URL=rediss://:hunter2@cache.example.com/hunter2
        SECRET_KEY=hunter2
        DB_ENGINE=postgres.hunter2
    """
    code = "os.environ['SECRET_KEY'], os.environ['DB_ENGINE']"
    files = {
        "compose.yaml": compose,
        ".env": dotenv,
        "secrets.env": "POSTGRES_PASSWORD=hunter2",
        "a.py": code,
    }
    assert suite(files)["postgres"]["export"]["DATABASE_URL"] == "{url}"
    assert "hunter2" not in suite.output + (project.root / "pyproject.toml").read_text()


def test_a_sub_folder_reads_the_repositorys_files(seamkit, project, monkeypatch):
    workflow = """
        jobs:
          other:
            services: {cache: {image: redis}}
            steps: [{run: pytest, working-directory: worker}]
          backend:
            defaults: {run: {working-directory: backend}}
            steps: [{run: docker compose up -d db}, {run: bash scripts/test.sh}]
    """
    files = {
        WORKFLOW: workflow,
        "compose.yml": "services:\n  db: {image: 'pgvector/pgvector:pg18', command: -c wal_level=logical}",
        ".env": "DATABASE_URL=postgresql://localhost/app",
        "pyproject.toml": "",
        "backend/scripts/test.sh": "alembic upgrade head\npytest",
        "backend/alembic.ini": "[alembic]\nscript_location = db",
        "backend/db/env.py": "import alembic\ncreate_engine(os.environ['DATABASE_URL'])",
        "backend/test_a.py": "",
    }
    for path, text in files.items():
        project.write(path, text)
    monkeypatch.chdir(project.root / "backend")
    status, output = seamkit("init")
    assert (status, (project.root / "pyproject.toml").read_text()) == (0, "")
    assert ["version", "=", "18", "../compose.yml:2"] in [line.split() for line in output.splitlines()]
    services = Project.find(project.root / "backend").settings.services
    assert list(services) == ["postgres"]
    assert (services["postgres"]["extensions"], services["postgres"]["settings"]) == (
        ["vector"],
        {"wal_level": "logical"},
    )
    assert services["postgres"]["migrations"] == {"command": ["alembic", "upgrade", "head"]}


def test_tests_that_make_their_own_tables_get_no_migrations(suite):
    files = {"alembic.ini": "", "conftest.py": "Base.metadata.create_all(engine)"}
    assert "migrations" not in suite(files)["postgres"]
    assert "The tests make their own tables (conftest.py:1)" in suite.output


def test_a_version_without_the_extension_gives_way(suite):
    postgres = suite({"compose.yaml": "services: {db: {image: 'postgis/postgis:12-3.0'}}"})["postgres"]
    assert ("version" in postgres, postgres["extensions"]) == (False, ["postgis"])


def test_a_workflow_that_cannot_be_read_is_passed_over(suite):
    assert list(suite({WORKFLOW: "jobs: [", "requirements.txt": "redis"})) == ["redis"]
    assert f"Passed over a file: cannot use {WORKFLOW}" in suite.output


DJANGO = {
    "requirements.txt": "django\npsycopg\npytest-django",
    "setup.cfg": "[tool:pytest]\nDJANGO_SETTINGS_MODULE = shop.test",
}
SQLITE = "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}\n"
POSTGRES = "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'PORT': 5432}}\n"


@pytest.mark.parametrize(
    ("settings", "exports"),
    [
        (POSTGRES, None),
        ("from .base import *", None),
        (f"{SQLITE}if os.getenv('USE_POSTGRES'):\n    {POSTGRES}", None),
        ("DATABASES = {'default': {'ENGINE': os.getenv('ENGINE', 'django.db.backends.sqlite3')}}", None),
        ("DATABASES = {'default': dj_database_url.config(default='sqlite://')}", {"DATABASE_URL": "{url}"}),
    ],
    ids=["written", "inherited", "flag", "engine", "url"],
)
def test_django_is_switched_to_the_lease(suite, settings, exports):
    postgres = suite(DJANGO | {"shop/test.py": settings, "shop/base.py": POSTGRES})["postgres"]
    assert (postgres["django"], postgres.get("export"), postgres.get("local_port")) == (
        "default",
        exports,
        None,
    )


def test_django_that_is_on_sqlite_by_design_stays_there(suite):
    files = {"shop/test.py": f"from .base import *\n{SQLITE}", "shop/base.py": POSTGRES}
    assert not {"django", "local_port"} & suite(DJANGO | files)["postgres"].keys()
    assert "Django stays on the database that shop/test.py names" in suite.output


def test_init_and_doctor_say_that_django_would_drop_psycopg2(suite, seamkit):
    suite(DJANGO | {"requirements.txt": "Django\npsycopg2-binary", "shop/test.py": POSTGRES})
    status, output = seamkit("doctor")
    assert status == 0, output
    assert "warning postgres: INTEGRATION.DOCTOR.DRIVER_CHANGES: requirements.txt asks for psycopg2" in output
    assert "INTEGRATION.DOCTOR.DRIVER_CHANGES" in suite.output


def test_an_image_of_the_projects_own_is_known_by_its_port(suite):
    workflow = job("""
        services:
          db: {image: someone/postgres-ssl, ports: ["5433:5432"], env: {POSTGRES_USER: shop}}
          ui: {image: someone/redis-commander, ports: ["8081:8081"]}
        steps: [{run: pytest}]
    """)
    services = suite(workflow | {"alembic.ini": ""})
    del services["postgres"]["export"]
    # It has no migrations, because CI runs none.
    assert services == {"postgres": {"user": "shop", "database": "shop", "password": "", "local_port": 5433}}


def test_s3s_key_region_and_bucket(suite):
    conftest = """
        boto3.client(
            "s3", endpoint_url="http://localhost:9000", region_name="eu-west-2",
            aws_access_key_id=os.environ["MINIO_ACCESS_KEY"],
        )
        bucket = os.getenv("UPLOAD_BUCKET", "uploads")
    """
    s3 = suite({"conftest.py": conftest})["s3"]
    assert (s3["local_port"], s3["region"], s3["bucket"]) == (9000, "eu-west-2", "uploads")
    assert s3["export"]["MINIO_ACCESS_KEY"] == "{access_key_id}"


def test_a_django_database_is_named_as_django_would(suite):
    settings = "DATABASES = {'default': env.db()}"
    files = {"shop/test.py": settings, ".env.example": "DATABASE_URL=postgresql://localhost/shop"}
    postgres = suite(DJANGO | files)["postgres"]
    assert (postgres["database"], postgres["export"]) == ("test_shop", {"DATABASE_URL": "{url}"})


def test_a_password_that_cannot_be_told_is_not_asked_for(suite):
    compose = "services: {db: {image: postgres, environment: {POSTGRES_PASSWORD: in-compose}}}"
    conftest = "def url(password):\n    return f'postgresql://shop:{password}@localhost/shop'"
    assert suite({"compose.yaml": compose, "conftest.py": conftest})["postgres"]["password"] == ""


def test_of_two_databases_that_a_project_supports_the_tests_get_the_first(suite):
    workflow = job("""
        strategy: {matrix: {db: [mysql, postgres]}}
        services: {a: {image: mysql}, b: {image: postgres}}
        steps: [{run: pytest, env: {DB: "${{ matrix.db }}"}}]
    """)
    services = suite(workflow | {"app.py": "os.getenv('DB'), os.getenv('DB_PORT')"})
    assert {key: table["export"] for key, table in services.items()} == {"mysql": {"DB": "mysql"}}
    assert services["mysql"]["local_port"] == 3306
    assert "and left: db=postgres" in suite.output


def test_a_users_password_counts_before_the_administrators(suite):
    variables = "{MYSQL_ROOT_PASSWORD: root, MYSQL_USER: shop, MYSQL_PASSWORD: own}"
    compose = f"services: {{db: {{image: mysql, environment: {variables}}}}}"
    mysql = suite({"compose.yaml": compose, "app.py": "os.environ['DATABASE_URL']"})["mysql"]
    assert (mysql["user"], mysql["password"]) == ("shop", "own")


def test_a_container_for_which_no_driver_is_there_is_left_out(suite, monkeypatch):
    monkeypatch.setitem(sys.modules, "pika", None)
    compose = "services: {cache: {image: redis}, broker: {image: rabbitmq}}"
    assert list(suite({"compose.yaml": compose, "requirements.txt": "celery"})) == ["redis"]
    assert "Left out rabbitmq, which compose.yaml:1 suggests: no client" in suite.output


def test_of_a_jobs_several_runs_the_one_on_the_server_counts(suite):
    workflow = job("""
        services: {db: {image: "postgres:16", env: {POSTGRES_PASSWORD: in-ci}}}
        steps:
          - {run: pytest, env: {ENGINE: "sqlite://"}}
          - {run: pytest, env: {ENGINE: "postgresql://postgres:in-ci@localhost/postgres"}}
          - run: ENGINE=mysql://root@localhost/test pytest
    """)
    services = suite(workflow | {"conftest.py": "os.getenv('ENGINE', 'sqlite://')"})
    assert services["postgres"]["export"] == {"ENGINE": "{url}"}


def test_circlecis_configuration(suite):
    config = """
        executors:
          python:
            docker:
              - image: cimg/python:<< parameters.version >>
              - {image: "cimg/postgres:15.4", environment: {POSTGRES_USER: shop, POSTGRES_DB: shop_test}}
        commands:
          check:
            steps:
              - run: createdb reports
              - run: {command: pytest, environment: {STORE: "postgresql://shop@localhost/shop_test"}}
        jobs:
          test: {executor: {name: python}, steps: [checkout, check]}
    """
    assert suite({".circleci/config.yml": config, "requirements.txt": "redis"}) == {
        "postgres": {
            "version": "15",
            "database": "shop_test",
            "user": "shop",
            "migrations": {"sql": "create database reports"},
            "export": {"STORE": "{url}"},
        }
    }


def test_what_only_a_job_in_containers_starts_is_left_out(suite):
    workflow = """
        jobs:
          composed: {steps: [{run: docker compose run web pytest}]}
          direct: {services: {db: {image: postgres}}, steps: [{run: pytest}]}
    """
    compose = (
        "services: {web: {build: ., depends_on: [db, mq]}, db: {image: postgres}, mq: {image: rabbitmq}}"
    )
    assert list(suite({WORKFLOW: workflow, "compose.yaml": compose})) == ["postgres"]


def test_a_back_end_with_no_client_installed_does_not_stop_the_others(suite, monkeypatch):
    monkeypatch.setattr("seamkit.adoption.proposal.find_spec", lambda name: name == "redis")
    workflow = job("services: {a: {image: redis}, b: {image: rabbitmq}}\nsteps: [{run: pytest}]")
    assert list(suite(workflow)) == ["redis"]
    assert "Left out rabbitmq" in suite.output


@pytest.mark.parametrize("line", ['url = f"{db_uri}_test"', 'url = app.config["DATABASE_URL"] + "_test"'])
def test_a_database_whose_name_the_tests_derive_is_made(suite, line):
    files = {
        "compose.yaml": "services: {db: {image: postgres, environment: ['POSTGRES_USER=${OWNER}']}}",
        ".env.example": "export OWNER=shop",
        "conftest.py": f"db_uri = os.environ['DATABASE_URL']\n{line}",
    }
    postgres = suite(files)["postgres"]
    assert (postgres["database"], postgres["migrations"]) == ("shop", {"sql": "create database shop_test"})


@pytest.mark.parametrize(
    "written",
    [
        {"shop.py": "import redis\nredis.Redis(host='cache')"},
        {"shop.py": "import redis\nredis.Redis('cache', 6379)"},
        {"shop.py": "BROKER = 'redis://cache:6379/0'"},
        {"config.yaml": "store:\n  host: cache\n  port: 6379"},
    ],
)
def test_a_containers_name_that_is_written_in_is_served(suite, written):
    redis = suite(written | {"compose.yaml": "services: {cache: {image: redis}}"})["redis"]
    assert (redis["local_port"], redis["local_hosts"]) == (6379, ["cache"])


def test_a_login_that_tests_only_parse_is_not_the_servers(suite):
    workflow = job("""
        services: {a: {image: postgres, env: {POSTGRES_USER: shop}}, b: {image: rabbitmq}}
        steps: [{run: pytest}]
    """)
    tests = """
        parse("postgresql://somebody@localhost/db"), parse("amqp://localhost/elsewhere")
        connect("postgresql://shop@localhost"), connect("amqp://localhost/"), create_user()
        parse("postgresql://somebody@localhost/db")
    """
    services = suite(workflow | {"tests/test_urls.py": tests})
    assert (services["postgres"]["user"], services["rabbitmq"].get("database")) == ("shop", None)


def test_a_clusters_address_is_not_a_leases(suite):
    conftest = "os.getenv('REDIS_URL', 'redis://localhost'), os.getenv('REDIS_CLUSTER_URL')"
    assert list(suite({"requirements.txt": "redis", "conftest.py": conftest})["redis"]["export"]) == [
        "REDIS_URL"
    ]


@pytest.mark.parametrize(
    ("address", "port"), [("ws://localhost:8000/rpc", 8000), ("http://localhost:8000", None)]
)
def test_only_a_websocket_on_a_web_servers_port_is_surrealdbs(suite, address, port):
    conftest = f"os.environ['SURREAL_URL']; other = {address!r}"
    files = {"requirements.txt": "surrealdb", "shop.py": "os.environ['SURREAL_URL']", "conftest.py": conftest}
    assert suite(files)["surrealdb"].get("local_port") == port


@pytest.mark.parametrize(
    ("path", "text", "key"),
    [
        ("shop.py", "Minio('localhost:9000', 'minioadmin', 'minioadmin')", ("minioadmin", "minioadmin")),
        ("conftest.py", "Minio(HOST, access_key='test', secret_key='also')", ("test", "also")),
        (
            "conftest.py",
            "os.environ['MINIO_ACCESS_KEY'], Minio(access_key='a', secret_key='b')",
            (None, None),
        ),
        ("shop.py", "Minio(HOST, access_key='real', secret_key='secret')", (None, None)),
    ],
)
def test_a_written_access_key_is_taken_unless_it_may_be_real(suite, path, text, key):
    s3 = suite({"requirements.txt": "minio", path: text})["s3"]
    assert (s3.get("user"), s3.get("password")) == key


def test_init_says_what_cannot_work(suite):
    conftest = "import minio\nclient.set_bucket_policy('media', PUBLIC)"
    suite({"requirements.txt": "minio", "conftest.py": conftest})
    assert "conftest.py:2 sets a policy" in suite.output


def test_a_server_that_the_project_builds_is_known_by_its_base_image(suite):
    compose = """
        services:
          web: {build: ., depends_on: [store, cache]}
          store: {build: {context: ., dockerfile: store/Dockerfile}, image: shop_store}
          cache: {image: redis}
    """
    files = {
        "compose.yaml": compose,
        "Dockerfile": "FROM python:3.13",
        "store/Dockerfile": "FROM docker.io/postgres:16\nCOPY store/tables.sql /docker-entrypoint-initdb.d/",
        "store/tables.sql": "create table t ()",
    }
    postgres = suite(files | job("steps: [{run: docker compose run web pytest}]"))["postgres"]
    assert (postgres["version"], postgres["migrations"]) == ("16", "store/tables.sql")


def test_tests_that_an_action_runs_under_names_of_their_own(init):
    workflow = job("services: {db: {image: 'postgres:15'}}\nsteps: [{uses: someone/actions/tox@v1}]")
    table, _ = init(workflow | {"shop/tests/cart.py": "class Cart(TestCase):\n  def test_it(self): ..."})
    assert table["services"]["postgres"].items() >= {"version": "15", "server": "dedicated"}.items()


def test_a_plain_url_does_not_become_asynchronous(init):
    files = {
        "requirements.txt": "sqlalchemy\nasyncpg\npsycopg2",
        ".env.example": "SYNC_DB_URL=postgresql://localhost/shop",
        "shop.py": "create_async_engine(os.environ['DATABASE_URL'])",
    }
    exports = init(files)[0]["services"]["postgres"]["export"]
    assert [each.partition(":")[0] for each in exports.values()] == [
        "postgresql+asyncpg",
        "postgresql+psycopg2",
    ]


@pytest.mark.parametrize(("more", "topics"), [("", ["orders", "refunds"]), ("NewTopic('orders')", None)])
def test_the_topics_that_consumers_wait_for_are_there_first(suite, more, topics):
    code = f"AIOKafkaConsumer('orders').subscribe(['refunds'])\n{more}"
    assert suite({"requirements.txt": "aiokafka", "shop.py": code})["kafka"].get("topics") == topics


def test_a_host_that_chooses_the_port_keeps_its_name(suite):
    code = 'host = os.getenv("REDIS_HOST", "localhost")\nport = 63791 if host == "localhost" else 6379'
    compose = "services: {redis: {image: redis, ports: ['63791:6379']}}"
    redis = suite({"compose.yaml": compose, "shop.py": code})["redis"]
    assert (redis["local_port"], redis["export"]) == (63791, {"REDIS_HOST": "localhost"})
