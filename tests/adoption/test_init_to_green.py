"""`seamkit init`, then `pytest`, with nothing in between."""

import sys

import pytest

from seamkit.egress.namespace import why_impossible
from support.bridge import bridge

TEST = """
    def test_the_schema_is_there(postgres):
        assert postgres.rows("select * from {table}") == []
"""


@pytest.fixture
def is_green(seamkit, project, servers):
    def run(table):
        project.write("test_it.py", TEST.format(table=table))
        assert seamkit("init")[0] == 0
        return project.pytest(env=bridge("postgres", servers("postgres"))).parseoutcomes() == {"passed": 1}

    return run


def test_sql_files(is_green, project):
    project.write("migrations/1_orders.sql", "create table orders (id int)")
    assert is_green("orders")


@pytest.mark.slow
def test_alembic_as_it_is_generated(is_green, project):
    """Its env.py takes the URL from alembic.ini, where nothing that could connect is named."""
    project.write("requirements.txt", "alembic\npsycopg")
    assert project.run([sys.executable, "-m", "alembic", "init", "migrations"]).ret == 0
    project.write(
        "migrations/versions/first.py",
        """
        from alembic import op
        revision, down_revision = "first", None
        def upgrade():
            op.execute("create table orders (id int)")
        """,
    )
    assert is_green("orders")


@pytest.mark.slow
def test_django(is_green, project):
    project.write("requirements.txt", "Django\npsycopg")
    project.write(
        "manage.py",
        """
        import os
        from django.core.management import execute_from_command_line
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        execute_from_command_line()
        """,
    )
    project.write(
        "settings.py",
        """
        import os
        INSTALLED_APPS = ["django.contrib.sessions"]
        DATABASES = {"default": {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": os.environ["DB_HOST"], "PORT": os.environ["DB_PORT"], "NAME": os.environ["DB_NAME"],
            "USER": os.environ["DB_USER"], "PASSWORD": os.environ["DB_PASSWORD"],
        }}
        """,
    )
    assert is_green("django_session")


SUITE = {
    "requirements.txt": "psycopg\nredis",
    "setup.cfg": "[tool:pytest]\npython_functions = check_*\npythonpath = src",
    "schema.sql": "create table orders (id serial primary key)",
    "src/shop.py": """
        import os, psycopg, redis
        database = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
        cache = redis.Redis(db=3)
    """,
    "test_shop.py": """
        import pytest
        from shop import cache, database

        @pytest.mark.parametrize("n", range(2))
        def check_it_is_the_first_order(n):
            assert database.execute("insert into orders default values returning id").fetchone() == (1,)
            assert cache.incr("orders") == 1
    """,
}


def test_a_suite_that_never_heard_of_seamkit_keeps_its_pytest_settings(init, project):
    if reason := why_impossible():
        pytest.skip(f"its Redis is at a fixed port, which takes a seal: {reason}")
    init(SUITE)
    assert project.pytest().parseoutcomes() == {"passed": 2}


def test_a_suite_that_reads_a_whole_url_gets_a_password_in_it(init, project):
    test = """
        import os, pytest, redis
        def test_it():
            client = redis.Redis.from_url(os.getenv("REDIS_URL", "redis://localhost/2"))
            assert client.client_info()["db"] == 2
            with pytest.raises(redis.AuthenticationError):
                redis.Redis(port=client.get_connection_kwargs()["port"], retry=None).ping()
    """
    init({"requirements.txt": "redis", "test_it.py": test})
    assert project.pytest().parseoutcomes() == {"passed": 1}
