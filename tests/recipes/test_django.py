"""`django = "<alias>"`, and aliases that would reach a real database."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from seamkit.django_support.addresses import lead_nowhere
from seamkit.services.postgres.traits import TRAITS
from support.bridge import bridge
from support.leases import open_lease
from support.levels import LEVELS
from support.netns import AS_USER

RECIPE = Path(__file__).parents[2] / "examples" / "recipes" / "django"
HEAD = '[tool.pytest.ini_options]\nDJANGO_SETTINGS_MODULE = "settings"\n[tool.seamkit]\n'
USES_EVERY_ALIAS = """
    import pytest
    from shop.models import Product

    @pytest.mark.django_db(transaction=True, databases="__all__")
    def test_a_product_is_added():
        assert Product.objects.create(name="jam").id
"""


@pytest.fixture
def shop(project):
    shutil.copytree(RECIPE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    return project


@pytest.fixture
def development(servers, tmp_path):
    """Somebody's database with the shop's table, and its entry for DATABASES."""
    lease = open_lease(servers("postgres"), tmp_path, "postgres")
    lease.execute("create table shop_product (id serial, name text); insert into shop_product default values")
    url = urlsplit(lease.url)
    entry = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
    yield {"ENGINE": "django.db.backends.postgresql", "NAME": lease.database, **entry}
    with psycopg.connect(lease.url) as connection:
        left = connection.execute("select count(*) from shop_product").fetchall()
    lease.close()
    assert left == [(1,)]


def change_settings(project, text):
    with (project.root / "settings.py").open("a") as file:
        file.write(text + "\n")


def test_every_kind_of_alias_and_test_works_and_none_reaches_development(shop, development):
    shop.configure(
        HEAD + '[tool.seamkit.services]\npostgres.django = "default"\n'
        'second = { type = "postgres", django = "archive" }'
    )
    change_settings(
        shop,
        f"""DATABASES = {{
            "default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "a.db", "OPTIONS": {{"uri": 1}}}},
            "replica": {development | {"TEST": {"MIRROR": "default"}}},
            "archive": {development | {"NAME": "archive", "OPTIONS": {"sslmode": "require"}}},
            "reports": {development},
            "scratch": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "scratch.db"}},
        }}\nROOT_URLCONF, SECRET_KEY, STATIC_URL = "test_aliases", "x", "/static/"
        """.strip(),
    )
    migration = shop.root / "shop/migrations/0001_initial.py"
    on_its_alias = "objects.using(schema_editor.connection.alias).create"
    migration.write_text(migration.read_text().replace("objects.create", on_its_alias))
    shop.write(
        "test_aliases.py",
        """
        from urllib.request import urlopen
        import pytest
        from django.db import connections
        from django.http import HttpResponse
        from django.urls import path
        from shop.models import Product

        urlpatterns = [path("", lambda request: HttpResponse(Product.objects.count()))]

        @pytest.mark.parametrize("run", [1, 2])
        @pytest.mark.django_db(transaction=True, databases="__all__")
        def test_aliases(postgres, second, live_server, run):
            assert Product.objects.create(name="jam").id == 2
            assert Product.objects.using("replica").count() == postgres.count("shop_product") == 2
            assert urlopen(live_server.url).read() == b"2"
            Product.objects.using("archive").create(name="old")
            assert second.count("shop_product") == 2
            for alias in ("reports", "scratch"):
                Product.objects.using(alias).create(name="own")
                assert Product.objects.using(alias).filter(name="own").count() == 1

        @pytest.mark.django_db(transaction=True, reset_sequences=True)
        def test_a_dropped_table_comes_back():
            assert Product.objects.create(name="jam").id == 2
            assert connections["default"].cursor().execute("drop table shop_product")
        """,
    )
    result = shop.pytest("-pdjango")
    result.assert_outcomes(passed=9, warnings=0)
    result.stdout.no_fnmatch_line("INTEGRATION.*")
    assert not list(shop.root.glob("*.db"))


CHILDREN = """
    import multiprocessing, os, subprocess, sys
    import django, pytest
    django.setup()
    from django.db import connections
    from shop.models import Product

    pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

    def empty(alias="default"):
        Product.objects.using(alias).all().delete()

    def manage(alias, **options):
        job = f"import test_children; test_children.empty({alias!r})"
        command = [sys.executable, "manage.py", "shell", "-c", job]
        return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)

    def is_emptied(alias, child):
        Product.objects.using(alias).create(name="old")
        child()
        return not Product.objects.using(alias).exists()

    @pytest.mark.parametrize("alias", os.environ.get("SHARED", "").split())
    def test_the_tests_own_database(alias):
        assert is_emptied(alias, lambda: manage(alias, check=True, env={"PYTHONPATH": "."}))
        job = f"import test_children; test_children.empty('{alias}')"
        script = f'PYTHONPATH=. {sys.executable} manage.py shell -c "{job}"'
        assert is_emptied(alias, lambda: subprocess.run(script, shell=True, check=True))

    @pytest.mark.parametrize("method", os.environ.get("METHODS", "").split())
    def test_multiprocessing(method):
        child = multiprocessing.get_context(method).Process(target=empty)
        assert is_emptied("default", lambda: (connections.close_all(), child.start(), child.join()))

    def test_a_database_in_memory_cannot_be_shared():
        assert "INTEGRATION.DJANGO_ALIAS_UNSAFE" in manage("in_memory").stderr

    def test_a_file_of_the_tests_own_is_left_alone(tmp_path):
        own = {**os.environ, "DEFAULT_FILE": str(tmp_path / "own.db")}
        subprocess.run([sys.executable, "manage.py", "migrate"], env=own, check=True)
        assert (tmp_path / "own.db").stat().st_size
"""


def develop_on_sqlite(shop, more_aliases):
    """Gives the developer's files, each of which has one product."""
    change_settings(
        shop,
        f"""import os
SQLITE = {{"ENGINE": "django.db.backends.sqlite3"}}
DATABASES = {{
    "default": SQLITE | {{"NAME": os.environ.get("DEFAULT_FILE", "default.db")}},
    "in_memory": SQLITE | {{"NAME": "in_memory.db"}},
    "in_a_file": SQLITE | {{"NAME": "in_a_file.db", "TEST": {{"NAME": "test.sqlite"}}}},
    **{more_aliases},
}}""",
    )
    migration = shop.root / "shop/migrations/0001_initial.py"
    on_its_alias = "objects.using(schema_editor.connection.alias).create"
    migration.write_text(migration.read_text().replace("objects.create", on_its_alias))
    shop.write("test_children.py", CHILDREN)
    files = [shop.root / f"{alias}.db" for alias in ("default", "in_memory", "in_a_file")]
    for file in files:
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript("create table shop_product as select 1 as id, 'mine' as name")
    return {file: file.read_bytes() for file in files}


@pytest.mark.slow
def test_a_child_gets_the_tests_database_for_every_kind_of_alias_or_is_refused(shop, development):
    shop.configure(HEAD + 'services.postgres.django = "default"')
    aliases = {"replica": development | {"TEST": {"MIRROR": "default"}}, "reports": development}
    files = develop_on_sqlite(shop, aliases)
    env = {"SHARED": "default replica reports in_a_file", "METHODS": "fork spawn forkserver"}

    shop.pytest("-pdjango", "test_children.py", env=env).assert_outcomes(passed=9)

    assert files == {file: file.read_bytes() for file in files}


@pytest.mark.parametrize(("level", "user"), [("sealed", AS_USER), ("landlock", []), ("guard", AS_USER)])
@pytest.mark.slow
def test_a_child_gets_the_lease_at_every_level(shop, servers, level, user):
    shop.configure(HEAD + 'services.postgres.django = "default"')
    files = develop_on_sqlite(shop, {})
    command = shop.pytest_command("-pdjango", "test_children.py", "-k", "own_database", "-n1")
    env = bridge("postgres", servers("postgres")) | {
        "SHARED": "default",
        "SEAMKIT_CACHE_DIR": shop.root / "cache",
    }

    with tempfile.TemporaryDirectory() as state:
        result = shop.run([*user, *LEVELS[level], *command], env=env | {"SEAMKIT_STATE_DIR": state})

    result.assert_outcomes(passed=1)
    assert files == {file: file.read_bytes() for file in files}


def test_with_no_sql_service_a_child_still_cannot_open_the_developers_file(shop):
    shop.configure(HEAD)
    files = develop_on_sqlite(shop, {})

    result = shop.pytest("-pdjango", "test_children.py", env={"SHARED": "in_a_file"})

    result.assert_outcomes(passed=3, skipped=1)
    assert files == {file: file.read_bytes() for file in files}


@pytest.mark.slow
def test_a_template_is_migrated_once_and_again_only_when_a_migration_would_differ(shop, tmp_path):
    shop.write("shop/names.py", 'FIRST = "tea"')
    shop.write("shop/views.py", "")
    shop.write(
        "shop/migrations/0002_count.py",
        """
        from django.db import migrations
        from ..names import FIRST

        class Migration(migrations.Migration):
            dependencies = [("shop", "0001_initial")]
            operations = [migrations.RunPython(lambda *_: print(FIRST, file=open("runs.txt", "a")))]
        """,
    )
    for changed, arguments in (("names", ["-n2"]), ("views", []), ("names", [])):
        with (shop.root / f"shop/{changed}.py").open("a") as file:
            file.write(f"\nFIRST = '{tmp_path.parent.name}{len(arguments)}'")
        shop.pytest("-pdjango", *arguments).assert_outcomes(passed=6)
    assert [line[-1] for line in (shop.root / "runs.txt").read_text().split()] == ["1", "0"]


@pytest.mark.slow
def test_the_server_starts_before_collection_unless_a_unit_test_may_be_all_that_runs(shop):
    shop.write(
        "conftest.py",
        """
        from seamkit import eventually
        from seamkit.plugin.state import RUN

        def pytest_sessionstart(session):
            run = session.config.stash[RUN]
            assert run.project.settings.unit_paths or eventually(lambda: run.servers, timeout=60)

        def pytest_terminal_summary(config):
            print("servers:", *config.stash[RUN].servers)
        """,
    )
    shop.write("unit/test_sum.py", "def test_sum():\n    assert 1 + 1 == 2")
    for setting, started in (("", True), ('unit_paths = ["unit"]', False)):
        shop.configure(HEAD + f'{setting}\nservices.postgres.django = "default"')
        result = shop.pytest("-pdjango", "-k", "test_sum")
        assert result.ret == 0
        assert ("servers: postgres" in result.stdout.str()) == started


def test_settings_from_a_conftest_are_migrated_by_the_worker(shop, servers):
    shop.configure('[tool.seamkit.services.postgres]\ndjango = "default"')
    shop.write(
        "conftest.py",
        """
        from django.conf import settings
        import settings as values

        settings.configure(**{name: value for name, value in vars(values).items() if name.isupper()})
        """,
    )
    shop.pytest("-pdjango", env=bridge("postgres", servers("postgres"))).assert_outcomes(passed=6)


def test_on_a_bridge_an_alias_without_a_service_is_refused_by_name(shop, servers, development):
    shop.configure(HEAD + '[tool.seamkit.services.postgres]\ndjango = "default"')
    change_settings(shop, f'DATABASES["archive"] = {development}')
    shop.write("test_shop.py", USES_EVERY_ALIAS)
    result = shop.pytest("-pdjango", env=bridge("postgres", servers("postgres")))
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*INTEGRATION.DJANGO_ALIAS_UNSAFE*'archive'*"])


@pytest.mark.parametrize("archive", [False, True])
def test_a_django_db_setup_that_makes_no_database_cannot_flush_a_real_one(
    shop, servers, development, archive
):
    fields = {"HOST": "host", "PORT": "port", "NAME": "database", "USER": "user", "PASSWORD": "password"}
    shop.configure(
        HEAD + 'start = "eager"\n[tool.seamkit.services.postgres]\n'
        'migrations = { command = "manage.py migrate --no-input" }\n'
        + "".join(f'export.DB_{name} = "{{{field}}}"\n' for name, field in fields.items())
    )
    change_settings(
        shop, f'import os\nDATABASES["default"] |= {{k: os.environ["DB_" + k] for k in {[*fields]}}}'
    )
    shop.write(
        "conftest.py",
        """
        import pytest
        from seamkit import skip_if_unavailable

        @pytest.fixture(scope="session")
        def django_db_setup():
            skip_if_unavailable("postgres")
        """,
    )
    if archive:
        change_settings(shop, f'DATABASES["archive"] = {development}')
        shop.write("test_shop.py", USES_EVERY_ALIAS)
    result = shop.pytest("-pdjango", env=bridge("postgres", servers("postgres")))
    if archive:
        result.stdout.fnmatch_lines(["*INTEGRATION.DJANGO_ALIAS_UNSAFE*'archive'*"])
    else:
        result.assert_outcomes(passed=6)


@pytest.mark.parametrize(
    ("engine", "becomes"),
    [
        ("django.db.backends.sqlite3", "django.db.backends.postgresql"),
        ("django.db.backends.mysql", "django.db.backends.postgresql"),
        ("django.contrib.gis.db.backends.spatialite", "django.contrib.gis.db.backends.postgis"),
        ("django_tenants.postgresql_backend", "django_tenants.postgresql_backend"),
        ("shop.backend", "shop.backend"),
    ],
)
def test_only_another_databases_engine_is_replaced(engine, becomes):
    entry = {"ENGINE": engine, "OPTIONS": {"service": "development"}, "TEST": {}}
    lead_nowhere(entry, "default", TRAITS.django_engines)
    assert (entry["ENGINE"], entry["OPTIONS"], entry["PORT"]) == (becomes, {}, 1)
