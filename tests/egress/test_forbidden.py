"""The addresses that exported variables have outside the tests are refused at every level."""

import psycopg
import pytest

from seamkit.egress.development import parse_forbidden
from seamkit.egress.endpoints import KnownTypes
from seamkit.services.postgres.destinations import destinations
from support.bridge import bridge
from support.netns import FAR

CODE = "ERR_TEST_DEVELOPMENT_DATA_BLOCKED"
CONFTEST = """
import os
from seamkit.plugin.egress import GUARD

def pytest_configure(config):
    for address in os.environ["FORBIDDEN"].split(";"):
        config.stash[GUARD].development.forbid(address, "SHOP_URL in .env")
"""


@pytest.mark.parametrize("level", ["off", "auto"])
def test_every_spelling_of_the_address_is_refused(near, outside, level):
    near.configure(f"[tool.seamkit]\negress = '{level}'")
    near.write("conftest.py", CONFTEST)
    near.write(
        "test_it.py",
        """
        import socket, psycopg, psycopg2, redis

        def test_url(): psycopg.connect("postgresql://127.0.0.1/other")
        def test_keywords(): psycopg2.connect(host="LOCALHOST", port=5432)
        def test_default_socket(): psycopg.connect()
        def test_socket(): socket.create_connection(("0.0.0.0", 5432))
        def test_socket_file(): redis.Redis(unix_socket_path="/var/run/app/redis.sock").ping()
        def test_remote_driver(): psycopg.connect("host=db.outside.test port=8000")
        def test_other_ports_are_free():
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname()).close()
        """
        + "def test_by_address(): socket.create_connection(('db.outside.test', 8000))" * (level == "off"),
    )
    addresses = (
        "postgres://a:hunter2@localhost/shop;unix:///run/app/redis.sock?db=1;db.outside.test:8000/shop"
    )
    machine = [5432, "/run/postgresql/.s.PGSQL.5432", "/run/app/redis.sock"]

    result = near.beside(machine, *near.project.pytest_command("--tb=line"), env={"FORBIDDEN": addresses})

    failed = 6 + (level == "off")
    result.assert_outcomes(passed=1, failed=failed)
    assert sum(line.startswith("FAILED") and CODE in line for line in result.outlines) == failed
    result.stdout.fnmatch_lines(
        ["*was blocked: that address comes from SHOP_URL in .env, and is not the lease"]
    )
    assert result.reached == []
    assert not [each for each in outside.take_arrivals() if each.startswith("tcp")]
    assert "hunter2" not in result.stdout.str()


def test_on_a_bridged_server_only_that_database_is_refused(project, servers):
    server = servers("postgres")
    project.configure("[tool.seamkit.services.postgres]")
    project.write("conftest.py", CONFTEST)
    project.write(
        "test_it.py",
        """
        import os, subprocess, sys, psycopg, pytest

        @pytest.mark.parametrize("n", range(2))
        def test_the_lease_and_its_reset(postgres, n):
            with psycopg.connect(postgres.url) as connection:
                connection.execute("create table orders (id int)")

        def test_the_developers(postgres):
            psycopg.connect(os.environ["FORBIDDEN"]).execute("create table harm (id int)").connection.commit()

        def test_the_developers_from_a_child(postgres):
            given = psycopg.conninfo.conninfo_to_dict(os.environ["FORBIDDEN"])
            given["database"] = given.pop("dbname")
            code = "import psycopg; psycopg.connect(autocommit=True).execute('create table harm (id int)')"
            subprocess.run([sys.executable, "-c", code], env={f"PG{k.upper()}": v for k, v in given.items()})
        """,
    )

    result = project.pytest(env=bridge("postgres", server) | {"FORBIDDEN": server.url})

    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines([f"*{CODE}: connection to 127.0.0.1:*, database postgres, was blocked*"])
    with psycopg.connect(server.url) as connection:
        assert connection.execute("select to_regclass('harm')").fetchone() == (None,)


@pytest.mark.parametrize(
    ("address", "places", "database"),
    [
        ("postgresql+asyncpg://u:p@[::1]:5433/my%20shop?ssl=1", ["localhost:5433"], "my shop"),
        ("postgresql://u:p/a#s?s@db/shop", ["db:5432"], "shop"),
        ("postgresql://db:6/shop?user=a@b", ["db:6"], "shop"),
        ("postgresql:///shop", ["localhost:5432"], "shop"),
        ("jdbc:postgresql://a,b:6/shop", ["a:5432", "b:6"], "shop"),
        ("host=db port=6 dbname='shop' password=x", ["db:6"], "shop"),
        ("dbname=shop", ["localhost:1234"], "shop"),
        ("amqps://broker/shop", ["broker:5671"], "shop"),
        ("db/shop", ["db:1234"], "shop"),
        (":6/shop", ["localhost:6"], "shop"),
        ("a:1,b:2", ["a:1", "b:2"], None),
        ("//:6/shop?host=/nowhere", ["/nowhere", "/nowhere/.s.PGSQL.6"], "shop"),
        ("sqlite:///shop.db", [], None),
        ("", [], None),
    ],
)
def test_the_forms_of_an_address(address, places, database):
    found = parse_forbidden(address, "", KnownTypes(), 1234)

    assert set(places) <= set(map(str, found)) and bool(found) == bool(places)
    assert all(each.database == database for each in found.values())


def test_libpqs_order_of_arguments_service_file_and_variables(monkeypatch, tmp_path):
    (tmp_path / "services").write_text("[shop]\nhost=from-file\nport=2\n")
    variables = {"PGSERVICEFILE": tmp_path / "services", "PGHOST": "ambient", "PGPORT": 1, "PGDATABASE": "d"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    def of(*arguments, **keywords):
        return list(destinations("psycopg", arguments, keywords))

    assert of() == [("ambient", 1, "d")]
    assert of("service=shop") == [("from-file", 2, "d")]
    assert of("service=shop port=3", dbname="e") == [("from-file", 3, "e")]
    assert of(conninfo="postgresql://a:4,b:5/f") == [("a", 4, "f"), ("b", 5, "f")]
    assert of(host="/run/x", hostaddr=None) == [("/run/x/.s.PGSQL.1", 1, "d")]
    assert of(host="name", hostaddr=FAR) == [(FAR, 1, "d")]
    assert of("not a connection string") == []
