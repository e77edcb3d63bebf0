"""The keys that make the server like production's."""

import os
import select
import socket
import socketserver
import threading
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import yaml

from seamkit.config.project import Project
from seamkit.core.errors import ConfigError
from seamkit.providers.compose.files import image_of
from seamkit.providers.native import toolchains
from seamkit.runtime.catalog import load_service
from seamkit.services.postgres.server import native
from seamkit.spi import LeaseRequest, Owner
from support.postgres import databases, dump, identity, turn

PROVIDERS = ["native", pytest.param("compose", marks=pytest.mark.docker)]
IN_ORDER = "select array(select n from unnest(array['c', 'B', 'a']) n order by n), 'É' ilike 'é'"
UNFIT = r"(?s)INTEGRATION\.POSTGRES\.SERVER_UNFIT.*"
once = pytest.mark.skipif("SEAMKIT_TEST_POSTGRES_VERSION" in os.environ, reason="it chooses its own version")


@pytest.fixture(autouse=True)
def pinned_builds(server, monkeypatch):
    monkeypatch.delenv("SEAMKIT_BINARIES", raising=False)


@pytest.fixture(params=PROVIDERS)
def provider(request):
    if request.param == "compose":
        request.getfixturevalue("docker")
    return request.param


@once
@pytest.mark.slow
def test_a_server_like_productions(own_server, provider):
    schema = """
        create extension vector; create extension pg_stat_statements;
        create table notes (tenant text, at vector(2));
        insert into notes values ('north', '[1,2]'), ('south', null);
        alter table notes enable row level security, force row level security;
        create policy own on notes using (tenant = current_setting('app.tenant', true))
    """
    settings = {"wal_level": "logical", "shared_preload_libraries": "pg_stat_statements", "jit": False}
    keys = {"extensions": ["vector", "citext"], "settings": settings, "superuser": False}
    with own_server(provider, migrations={"sql": schema}, **keys) as db:
        assert db.server.version.startswith("17.")
        assert db.rows(IN_ORDER) == [(["a", "B", "c"], True)]
        assert db.rows("""select 'a' < 'B' collate "en_US", count(*) > 0 from pg_stat_statements""") == [
            (True, True)
        ]
        assert db.rows("select current_setting('wal_level'), current_setting('jit')") == [("logical", "off")]
        before = identity(db)
        for tenant in ("north", "south", "north"):
            with turn(db):
                assert (db.count("notes"), db.rows("table notes")) == (2, [])
                db.execute("select set_config('app.tenant', %s, false)", [tenant])
                assert db.rows("delete from notes returning tenant") == [(tenant,)]
        assert identity(db) == before


@once
@pytest.mark.slow
def test_an_extensions_own_table_survives_resets(own_server, provider):
    schema = {"sql": "create extension postgis"}
    with own_server(provider, version="17", extensions=["postgis"], migrations=schema) as db:
        for work in ("delete from spatial_ref_sys where srid = 4326", "truncate spatial_ref_sys", "select"):
            with turn(db):
                assert db.rows(
                    "select round(st_x(st_transform('srid=4326;point(1 0)'::geometry, 3857)))"
                ) == [(111319,)]
                db.execute(work)


@once
def test_with_no_source_for_the_locale_icu_serves_or_the_error_says_what_would(
    own_server, monkeypatch, tmp_path
):
    monkeypatch.setattr(native, "_SOURCES", tmp_path)
    with own_server(version="17", locale="sv_FI.utf8") as db:
        assert db.rows(IN_ORDER + ", 'z' < 'ä'") == [(["a", "B", "c"], True, True)]
    with (
        pytest.raises(ConfigError, match=UNFIT + "`locales` package, use version 17"),
        own_server(version="16", locale="sv_FI"),
    ):
        pass


@once
def test_a_default_locale_that_cannot_be_had_does_not_stop_the_run(own_server, monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_SOURCES", tmp_path)
    with own_server(version="16") as db:
        assert db.rows("select 'É' ilike 'é'") == [(True,)]


def test_a_dedicated_service_never_takes_a_server_that_others_use(leases):
    with pytest.raises(ConfigError, match="would wipe a server"):
        leases.service(server="dedicated").lease(LeaseRequest(leases.server, Owner.current()))


def test_an_extension_with_no_build_names_those_that_have_one(leases, server):
    with pytest.raises(ConfigError, match=UNFIT + "no extension timescaledb.*vector for 15 to 18"):
        leases.open(server=server, extensions=["timescaledb"])


def test_a_server_that_sorts_by_bytes_is_refused(leases, own_server):
    with own_server(locale="C") as first, pytest.raises(ConfigError, match=UNFIT + "sorts by bytes"):
        leases.open(server=first.server, locale="en_US.UTF-8")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"locale": "de_DE.UTF-8"}, "`locale` is de_DE"),
        ({"settings": {"wal_level": "logical"}}, "has wal_level = 'replica'"),
        ({"settings": {"shared_preload_libraries": "auto_explain"}}, "asks for 'auto_explain'"),
        ({"extensions": ["vector"]}, "no extension vector.*Install it"),
    ],
)
def test_a_bridged_server_is_checked_against_what_the_user_wrote(leases, bridged, keys, complaint):
    with pytest.raises(ConfigError, match=UNFIT + complaint):
        leases.open(**keys)
    assert [each.status for each in leases.service(**keys).check_bridge(bridged, 1)] == [
        "problem",
        "ok",
        "ok",
    ]


def test_a_bridges_role_is_checked_against_superuser(leases, as_role):
    with pytest.raises(ConfigError, match=UNFIT + "is reached as an ordinary role"):
        leases.open(server=as_role("createdb"), superuser=True)


def test_a_bridged_server_is_not_checked_against_defaults(leases, as_role):
    leases.settings = {"template_cache": False}
    fitting = {"fsync": False, "work_mem": "4096kB", "deadlock_timeout": "1000ms", "timezone": "utc"}
    assert leases.open(server=as_role("createdb"), settings=fitting).rows("select 1") == [(1,)]


@pytest.mark.parametrize(
    ("keys", "image", "initdb"),
    [
        ({"locale": "C"}, "postgres:17.12-alpine", "--locale=C --no"),
        ({}, "postgres:17.12-bookworm", "--locale=en_US.UTF-8 --lc-messages=C --no"),
        ({"locale": "de_DE"}, "postgres:17.12-bookworm", "--icu-locale=de-DE"),
        ({"locale": "en_US", "version": 15}, "postgres:15.20-alpine", "--icu-locale=en-US"),
        ({"locale": "en_US", "image": "postgres:17-alpine"}, "postgres:17-alpine", "--icu-locale=en-US"),
        ({"extensions": ["pgvector"], "version": 18}, "pgvector/pgvector:0.8.7-pg18", "en_US"),
        ({"extensions": ["postgis_topology"]}, "postgis/postgis:17-3.5", "en_US"),
    ],
)
def test_the_image_has_what_the_keys_need(leases, monkeypatch, keys, image, initdb):
    for name in [name for name in os.environ if name.startswith("SEAMKIT_POSTGRES_")]:
        monkeypatch.delenv(name)
    service = leases.service(**keys)
    profile = service.compose_profile()
    assert image_of(service, profile).startswith(image)
    given = profile.overrides.get("environment", {}).get("POSTGRES_INITDB_ARGS")
    assert initdb in given


@pytest.mark.parametrize("extensions", [["vector"], ["postgis"], ["vector", "postgis"]])
def test_every_build_has_a_shipped_lock_and_a_pinned_image(tmp_path, pytestconfig, extensions):
    project = Project.from_table(tmp_path, {"cache_dir": str(tmp_path)})
    images = yaml.safe_load((pytestconfig.rootpath / "compose/postgres.yaml").read_text())["x-versions"]
    for version in ("14", "15", "16", "17", "18"):
        service = load_service("postgres", {"version": version, "extensions": extensions}, project)
        [toolchain] = service.toolchains()
        assert (toolchains.SHIPPED / f"{toolchain.name}.json").is_file()
        assert service.compose_profile().version in images


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"locale": "en_US.ISO-8859-1"}, "a language in UTF-8"),
        ({"settings": {"port": 5432}}, "local_port"),
        ({"settings": {"a b": 1}}, "cannot be the name of a setting"),
        ({"server": "dedicated", "user": "postgres", "superuser": False}, "always a superuser"),
        ({"server": "dedicated", "database": "template1"}, "is taken"),
        ({"server": "dedicated", "database": "é" * 32}, "63 bytes"),
    ],
)
def test_keys_that_cannot_work_are_refused(leases, keys, complaint):
    with pytest.raises(ConfigError, match=complaint):
        leases.service(**keys)


def test_a_publication_for_all_tables_has_none_of_seamkits(leases):
    db = leases.open(
        "create table t (id serial); insert into t default values; create publication p for all tables"
    )
    before = identity(db)
    for _ in range(2):
        with turn(db):
            assert db.rows("select tablename from pg_publication_tables") == [("t",)]
            assert db.rows("insert into t default values returning id, (select count(*) from t)") == [(2, 1)]
    assert identity(db) == before


class Pooler(socketserver.ThreadingTCPServer):
    """Once it has a `database`, it sends every connection there."""

    daemon_threads = True
    database = None

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._port = port

    def finish_request(self, client, _):
        length = int.from_bytes(client.recv(4, socket.MSG_WAITALL))
        hello = client.recv(length - 4, socket.MSG_WAITALL)
        if self.database:  # The last value of a parameter counts.
            hello = hello[:-1] + f"database\0{self.database}\0\0".encode()
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            server.sendall((len(hello) + 4).to_bytes(4) + hello)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**16):
                (server if source is client else client).sendall(data)


def test_behind_a_pooler_nothing_is_written_and_nothing_is_left(leases, server, bridged, admin, request):
    shop = leases.open("create table orders (id int); insert into orders values (1)", isolation="clone")
    before, port = dump(server, shop.url), urlsplit(server.url).port
    pooler = Pooler(port)
    threading.Thread(target=pooler.serve_forever, args=[0.01]).start()
    request.addfinalizer(pooler.server_close)
    request.addfinalizer(pooler.shutdown)
    url = (
        bridged.url.replace(f":{port}/", f":{pooler.server_address[1]}/")
        + "?sslmode=disable&gssencmode=disable"
    )
    pooled = replace(bridged, variables={"URL": url})
    early = leases.open(server=pooled)
    pooler.database = shop.database
    wrong = rf"INTEGRATION\.POSTGRES\.WRONG_DATABASE.* lands in {shop.database}"

    with pytest.raises(ConfigError, match=wrong):
        early.execute("drop table orders")
    known = {name for name in databases(admin) if not name.startswith(shop.database)}
    leases.write(
        "drop.py",
        "import psycopg, sys\npsycopg.connect(sys.argv[1], autocommit=True).execute('drop table orders')",
    )
    for steps in ([], {"sql": "drop table orders"}, {"command": "drop.py {url}"}):
        with pytest.raises(ConfigError, match=wrong):
            leases.open(server=pooled, migrations=steps)
    pooler.database = None
    assert dump(server, shop.url) == before
    assert {name for name in databases(admin) if not name.startswith(shop.database)} <= known


@pytest.mark.slow
def test_a_server_that_is_already_running_gets_the_ordinary_role(own_server, leases):
    with own_server() as first:
        db = leases.open("create table t ()", server=first.server, superuser=False)
        assert db.rows("select current_setting('is_superuser'), count(*) from t") == [("off", 0)]
        leases.close(db)
