"""What `seamkit init` writes."""

import shutil
import subprocess

import pytest

STUB = '{"request": {"url": "/"}, "response": {"status": 200}}'
PYPROJECT = """\
\ufeff# Café
[tool.ruff]
line-length   =  99   # as agreed

[project]
name = 'shop'
dependencies = ["psycopg[binary]>=3", "Redis"]

[tool.pytest.ini_options]
# the last line"""


def snapshot(project):
    return {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_rest_of_the_file_is_kept_and_a_second_run_changes_nothing(init, project, newline):
    original = PYPROJECT.replace("\n", newline).encode()
    path = project.root / "pyproject.toml"
    path.write_bytes(original)

    table, _ = init({}, "--compose", "--flake", "--ci")

    assert path.read_bytes().startswith(original)
    assert path.read_bytes().count(b"\n") == path.read_bytes().count(newline.encode())
    assert list(table["services"]) == ["postgres", "redis"]
    assert (project.root / "compose.seamkit.yaml").exists()
    project.write("compose.seamkit.yaml", "services: {}  # edited")
    before = snapshot(project)
    init({}, "--compose", "--flake", "--ci")
    assert snapshot(project) == before


@pytest.mark.parametrize(
    ("files", "services"),
    [
        ({"requirements/base.txt": "-r x.txt\naiokafka==1  # events\n# redis\ncelery[sqs]"}, ["kafka"]),
        ({"pyproject.toml": "[tool.poetry.group.dev.dependencies]\nasyncpg = '*'"}, ["postgres"]),
        (
            {"pyproject.toml": "[dependency-groups]\ndev = ['celery[redis]', {include-group = 'x'}]"},
            ["redis"],
        ),
        ({"requirements.txt": "boto3", "app.py": "boto3.client('sqs')"}, []),
        ({"app.py": "boto3.client('s3')"}, ["s3"]),
        ({"db/migrations/1.sql": "", "requirements.txt": "oracledb"}, []),
        ({"venv/pyvenv.cfg": "", "venv/lib/migrations/1.sql": ""}, []),
        ({"compose.yml": "services: {a: {image: valkey/valkey}, b: {image: minio/minio}}"}, ["redis", "s3"]),
    ],
)
def test_services_are_found_from_dependencies_code_and_compose(init, files, services):
    table, _ = init(files)
    assert list(table.get("services", {})) == services


def test_the_version_the_migrations_the_variables_and_the_seams_are_the_projects(init):
    table, _ = init(
        {
            "docker-compose.yml": "services: {db: {image: 'postgres:15.4-alpine'}}",
            "app/sql/report.sql": "select 1",
            "db/migrations/001.sql": "create table t ()",
            "app/store.py": "import os, psycopg\ndef db():\n    psycopg.connect(os.getenv('SHOP_DB_DSN'))",
        }
    )
    assert table["services"] == {
        "postgres": {"version": "15", "migrations": "db/migrations", "export": {"SHOP_DB_DSN": "{url}"}}
    }
    assert "start" not in table
    assert sorted(path for seam in table["seams"] for path in seam["paths"]) == [
        "app",
        "db/migrations",
    ]


def test_settings_that_are_read_at_import_make_the_start_eager(init):
    settings = """
        class Settings(BaseSettings):
            model_config = SettingsConfigDict(env_prefix="shop_")
            redis_url: RedisDsn
    """
    table, _ = init({"requirements.txt": "redis", "settings.py": settings})
    assert (table["start"], table["services"]["redis"]["export"]) == ("eager", {"SHOP_REDIS_URL": "{url}"})


def test_kafkas_names_are_exported_and_a_method_is_not_read_at_import(init):
    worker = """
        class Worker:
            def __init__(self):
                self.topics = os.environ.get("ORDERS_TOPIC", "orders.v1"), os.environ["DLQ_TOPIC"]
                self.group = os.getenv("KAFKA_GROUP_ID", "shipping")
    """
    table, _ = init({"requirements.txt": "confluent-kafka", "worker.py": worker})
    kafka = table["services"]["kafka"]
    assert ("start" in table, kafka["topics"]) == (False, ["dlq_topic", "orders.v1"])
    assert kafka["export"]["ORDERS_TOPIC"] == "{topics[orders.v1]}"
    assert kafka["export"]["KAFKA_GROUP_ID"] == "{prefix}shipping"


def test_below_a_configured_project_nothing_is_written(init, seamkit, project, monkeypatch):
    init({"requirements.txt": "redis", "tests/test_a.py": ""})
    before = snapshot(project)
    monkeypatch.chdir(project.root / "tests")
    status, output = seamkit("init")
    assert (status, snapshot(project)) == (0, before)
    assert f"part of the project in {project.root}" in output


def test_wiremock_folders_become_partners(init):
    table, _ = init(
        {
            "contracts/Card-Network/mappings/pay.json": STUB,
            "contracts/Card-Network/openapi.yaml": "",
            "stubs/import/mappings/nested/a.json": STUB,
            "search/mappings/index.json": "{}",
            "app.py": "def url():\n    return os.environ['CARD_NETWORK_BASE_URL']",
        }
    )
    assert table["services"] == {
        "card_network": {
            "type": "wiremock",
            "contract": "contracts/Card-Network",
            "export": {"CARD_NETWORK_BASE_URL": "{url}"},
        },
        "wiremock": {"type": "wiremock", "stubs": "stubs/import", "export": {"WIREMOCK_URL": "{url}"}},
    }


@pytest.mark.parametrize(
    "files",
    [
        {"manage.py": "", "site/settings.py": "DATABASES = {'default': {'NAME': 'development'}}"},
        {
            "alembic.ini": "",
            "db/env.py": "import alembic\ncreate_engine('postgresql://127.0.0.1/development')",
        },
    ],
    ids=["django", "alembic"],
)
def test_a_migrator_with_an_address_of_its_own_is_not_run(init, files):
    table, output = init(files | {"requirements.txt": "psycopg", "job.py": "os.getenv('DATABASE_URL')"})
    assert "migrations" not in table["services"]["postgres"]
    assert "Note: Once " in output


@pytest.mark.parametrize(
    ("ini", "script", "command"),
    [
        ("alembic.ini", "create_engine(settings.url)", ["alembic", "-c", "alembic.ini", "upgrade", "head"]),
        ("db/alembic.ini", "current_app.extensions", ["flask", "db", "upgrade", "--directory", "db"]),
    ],
)
def test_alembic_that_takes_the_applications_url_is_run_as_it_is(init, ini, script, command):
    settings = "url = os.environ['DATABASE_URL']"
    files = {ini: "", "db/env.py": f"import alembic\n{script}", "settings.py": settings}
    table, _ = init(files | {"requirements.txt": "SQLAlchemy[asyncio]\nasyncpg"})
    assert table["services"]["postgres"] == {
        "migrations": {"command": command},
        "export": {"DATABASE_URL": "postgresql+asyncpg://{user}:{password}@{host}:{port}/{database}"},
    }


def test_alembic_of_a_folder_below_runs_there(init):
    script = "import alembic\ncreate_engine(os.environ['DATABASE_URL'])"
    table, _ = init({"backend/alembic.ini": "script_location = db", "backend/db/env.py": script})
    command = table["services"]["postgres"]["migrations"]["command"]
    assert command[3:] == ["backend", "alembic", "-c", "alembic.ini", "upgrade", "head"]


def test_an_empty_folder_is_told_how_to_name_its_services(init):
    table, output = init({})
    assert table == {}
    assert "--service" in output
    table, _ = init({}, "--service", "s3", "--service", "wiremock", "--service", "surrealdb")
    assert list(table["services"]) == ["s3", "surrealdb", "wiremock"]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"pyproject.toml": "[project"}, [], "INTEGRATION.FILE_UNUSABLE"),
        ({"pyproject.toml": "tool = { ruff = {} }"}, [], "cannot be added to it"),
        ({"pyproject.toml": "tool.seamkit = 1"}, [], "must be a table"),
        ({"compose.yaml": "services: ["}, [], "compose.yaml: while parsing"),
        ({}, ["--service", "postgress"], "Did you mean 'postgres'?"),
    ],
)
def test_bad_input_changes_nothing(seamkit, project, files, options, message):
    for path, text in files.items():
        project.write(path, text)
    before = snapshot(project)
    status, output = seamkit("init", *options)
    assert (status, snapshot(project)) == (2, before)
    assert message in output


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_passes_actionlint(init, project):
    init({"uv.lock": "", "pay/mappings/a.json": STUB, "pay/openapi.yaml": ""}, "--ci")
    workflow = project.root / ".github/workflows/seamkit.yaml"
    assert subprocess.run(["actionlint", workflow]).returncode == 0
    for command in (
        "uv sync --locked",
        "seamkit pin --check",
        "seamkit contracts check",
        "run: pytest",
        "seamkit gate",
    ):
        assert command in workflow.read_text()


def test_a_schema_in_the_root_is_a_seam_by_itself(init):
    table, _ = init({"schema.sql": "create table t ()"})
    assert [seam["paths"] for seam in table["seams"]] == [["schema.sql"]]


def test_at_the_top_of_a_monorepo_the_project_with_the_tests_is_configured(seamkit, project):
    project.write("compose.yaml", "services: {cache: {image: redis}}")
    project.write("backend/pyproject.toml", "")
    project.write("backend/tests/test_a.py", "")
    status, output = seamkit("init")
    assert (status, "the project in backend" in output) == (0, True)
    assert "[tool.seamkit.services.redis]" in (project.root / "backend/pyproject.toml").read_text()


def test_a_folder_that_only_its_own_tool_can_run_is_not_proposed(init):
    table, output = init({"migrations/1.sql": "create table t ()", "migrations/2.go": "package migrations"})
    assert "migrations" not in table["services"]["postgres"]
    assert "Note: migrations is not among the migrations. migrations/2.go" in output
