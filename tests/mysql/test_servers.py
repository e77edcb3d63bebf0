"""Migrations, a bridged server's other contents, and a dedicated server."""

import re
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pymysql
import pytest
import yaml

from seamkit import Owner, SeamkitError
from seamkit.config.project import Project
from seamkit.config.settings import Settings
from seamkit.runtime.run import Run
from seamkit.services.mysql import native
from seamkit.services.mysql.ownership import require_supported, write_mark
from seamkit.services.mysql.traits import destinations

COUNT = {"command": [sys.executable, "-c", "open('builds', 'a').write('x')"], "inputs": ["schema.sql"]}
DUMP = """-- MySQL dump 10.13  Distrib 8.4.2, for Linux (x86_64)
/*!40101 SET @OLD_CHARACTER_SET_CLIENT=@@CHARACTER_SET_CLIENT */;
/*!40014 SET @OLD_FOREIGN_KEY_CHECKS=@@FOREIGN_KEY_CHECKS, FOREIGN_KEY_CHECKS=0 */;
SET @@SESSION.SQL_LOG_BIN= 0;
SET @@GLOBAL.GTID_PURGED=/*!80000 '+'*/ '3e11fa47-71ca-11e1-9e33-c80aa9429562:1-5';
/*!40000 DROP DATABASE IF EXISTS `{0}`*/;
CREATE DATABASE /*!32312 IF NOT EXISTS*/ `{0}` /*!40100 DEFAULT CHARACTER SET latin1 */
/*!80016 DEFAULT ENCRYPTION='N' */;
USE `{0}`;
DROP TABLE IF EXISTS `orders`;
CREATE TABLE `orders` (`id` int NOT NULL, `note` text);
LOCK TABLES `orders` WRITE;
/*!40000 ALTER TABLE `orders` DISABLE KEYS */;
INSERT INTO `orders` VALUES (5,'drop table {0}.orders; \\' --');
UNLOCK TABLES;
DELIMITER ;;
/*!50003 CREATE*/ /*!50017 DEFINER=`production`@`%`*/ /*!50003 TRIGGER `t` BEFORE INSERT ON `orders`
FOR EACH ROW begin set new.note = 'noted'; end */;;
DELIMITER ;
INSERT INTO {0}.orders VALUES (6, null);
"""


@pytest.fixture(scope="module")
def theirs(admin):
    """The developer's database, with a row in it."""
    name = f"shop_{secrets.token_hex(4)}"
    admin.rows(f"create database {name}")
    admin.rows(f"create table {name}.orders as select 1 as id")
    yield name
    assert admin.rows(f"table {name}.orders") == [(1,)]
    assert admin.rows(f"show tables in {name}") == [("orders",)]
    admin.rows(f"drop database {name}")


def test_a_dump_of_the_developers_database_loads_into_the_lease(leases, theirs):
    db = leases(DUMP.format(theirs))
    assert db.rows("table orders") == [(5, f"drop table {theirs}.orders; ' --"), (6, "noted")]
    assert db.rows("select @@character_set_database") == [("latin1",)]


@pytest.mark.parametrize(
    "statement",
    [
        "drop database if exists `{}`",
        "delete from {}.orders",
        "create table {} . more (n int)",
        "/*!50000 truncate `{}`.`orders` */",
        "create procedure p() begin update {}.orders set id = 2; end",
        "prepare s from 'drop table {}.orders'",
        "delete from mysql.user",
        "alter user root identified by 'new'",
        "grant all on *.* to root",
        "set global max_connections = 1",
        "set sql_mode = '', global max_connections = 1",
        "set @a = 1, @@persist.max_connections = 1",
    ],
)
def test_a_change_to_the_bridged_server_is_refused_before_anything_runs(leases, theirs, tmp_path, statement):
    (tmp_path / "schema.sql").write_text(f"select 1;\n\n{statement.format(theirs)};")
    with pytest.raises(SeamkitError, match=r"INTEGRATION\.MYSQL\.MIGRATION_UNSAFE.* at schema\.sql:3\n"):
        leases(migrations=[COUNT, "schema.sql"])
    assert not (tmp_path / "builds").exists()


def test_names_and_texts_that_only_look_unsafe_are_run(leases, theirs):
    db = leases(f"""
        create table {theirs} (id int, global int, note text);
        insert into {theirs} values (1, 1, 'x; drop user root');
        update {theirs} set global = {theirs}.id + 1;
    """)
    assert db.count(theirs, {"global": 2}) == 1


@pytest.mark.parametrize(
    ("stage", "sql", "expected"),
    [
        (
            "migrations",
            "select 1;\ncreate table t (\nn int,\nm nope);",
            r"MIGRATION_FAILED.*bad\.sql:4\n.*syntax",
        ),
        ("seed", "\ninsert into nowhere values (1)", r"SEED_FAILED.*bad\.sql:2\n.*doesn't exist"),
        ("seed", "create table t (n int); begin; insert into t values (1)", "SEED_FAILED.*COMMIT is missing"),
    ],
)
def test_a_failed_step_is_named_and_leaves_nothing(leases, admin, tmp_path, stage, sql, expected):
    (tmp_path / "bad.sql").write_text(sql)
    before = admin.column("show databases")
    with pytest.raises(SeamkitError, match=rf"(?s)INTEGRATION\.MYSQL\.{expected}"):
        leases(**{stage: "bad.sql"})
    assert admin.column("show databases") == before


def test_workers_on_one_server_migrate_once_until_the_flag_says_otherwise(leases, tmp_path, monkeypatch):
    (tmp_path / "schema.sql").write_text(f"create table t as select uuid() -- {tmp_path}")

    def rows(_):
        return tuple(leases(migrations=["schema.sql", COUNT]).rows("table t"))

    with ThreadPoolExecutor() as pool:
        [first] = set(pool.map(rows, range(3)))
    monkeypatch.setenv("SEAMKIT_REBUILD_TEMPLATES", "1")
    assert rows(None) != first
    assert (tmp_path / "builds").read_text() == "xx"


PROGRAM = """
import os, pymysql
from urllib.parse import urlsplit
url = urlsplit(os.environ["DATABASE_URL"])
db = pymysql.connect(host=url.hostname, port=url.port, user=url.username, password=url.password)
try:
    db.cursor().execute("drop database {}")
except pymysql.OperationalError as error:
    db.cursor().execute(f"create table {{url.path[1:]}}.refused as select {{error.args[0]}}")
"""


@pytest.mark.parametrize("rights", [(), ("create user on *.*", r"all on `seamkit\_%`.* with grant option")])
def test_tests_and_programs_get_a_login_that_the_bridged_server_restricts(
    leases, theirs, bridged, as_account, admin, rights
):
    server = as_account(*rights) if rights else bridged
    steps = [
        {"sql": "create procedure run(text text) begin set @s = text; prepare s from @s; execute s; end"},
        {"command": [sys.executable, "-c", PROGRAM.format(theirs)]},
    ]
    for _ in ("migrated", "loaded from the template"):
        db = leases(migrations=steps, server=server)
        assert db.rows("table refused") == [(1044,)]
        for statement in (
            f"drop database {theirs}",
            f"delete from {theirs}.orders",
            f"call run('delete from {theirs}.orders')",
            "drop user root",
            "set global max_connections = 9",
        ):
            with pytest.raises(pymysql.OperationalError, match="denied"):
                db.execute(statement)
        db.execute("drop procedure run")
        db.execute(f"create database {db.database}_test")
        db.reset()
        db.execute("call run('do 0')")
        assert db.rows(f"show databases like '{db.database}_test'") == []
    db.close()
    assert admin.rows("select 1 from mysql.user where user = %s", db.user) == []


def test_a_bridge_that_cannot_be_restricted_is_refused_if_it_could_destroy_data(
    leases, service, as_account, theirs
):
    server = as_account(r"all on `seamkit\_%`.*", f"delete on {theirs}.orders")
    with pytest.raises(SeamkitError, match=rf"(?s)MYSQL\.BRIDGE_UNSAFE.*{theirs}.*CREATE USER.*trust_bridge"):
        leases(server=server)
    [line] = service().check_bridge(server, 1)
    assert (line.status, "BRIDGE_UNSAFE" in line.text) == ("problem", True)
    assert leases(server=server, trust_bridge=True).user in server.url
    reader = as_account(r"all on `seamkit\_%`.*", f"select on {theirs}.*")
    assert leases(server=reader).user in reader.url


@pytest.mark.slow
def test_an_empty_server_with_the_binary_log_on_takes_triggers_from_the_restricted_login(leases, servers):
    server = replace(servers("mysql", settings={"log_bin": "binlog"}), provider="bridge", shared=True)
    db = leases(Path(__file__).with_name("awkward.sql").read_text("utf-8"), server=server)
    db.execute("create trigger more before update on accounts for each row set new.id2 = 3")
    db.execute("delete from entries")
    db.reset()
    assert (db.rows("select @@log_bin"), db.count("entries"), len(db.rows("show triggers"))) == ([(1,)], 1, 3)
    with pytest.raises(pymysql.OperationalError, match="denied"):
        db.execute("drop user root")


def test_a_carriage_return_stays_in_a_literal_and_an_open_comment_is_refused(leases, tmp_path):
    script = "create table t (note text);\r\nDELIMITER $$\r\ninsert into t values ('one\r\ntwo')$$\r\n"
    (tmp_path / "windows.sql").write_bytes(script.encode())
    assert leases(migrations="windows.sql").rows("table t") == [("one\r\ntwo",)]
    with pytest.raises(SeamkitError, match=r"(?s)MIGRATION_FAILED.*schema\.sql:2.*unterminated"):
        leases("select 1;\n" + "/* " * 100_000)


def test_each_workers_objects_name_its_own_database_and_account(leases, server, admin):
    sql = """
        use shop; create table t (n int); create procedure fill() insert into shop.t values (1);
        create user visitor; grant select on * to visitor
    """
    first, second = leases(sql, server=server), leases(sql, server=server)
    second.execute("call fill()")
    assert (first.count("t"), second.count("t")) == (0, 1)
    assert second.connect(user="visitor", password="").cursor().execute("table t") == 1
    admin.rows("drop user visitor")


@pytest.mark.slow
def test_a_result_that_the_cache_cannot_hold_is_built_again(tmp_path):
    (tmp_path / "schema.sql").write_text("insert into mysql.time_zone values (90000, 'N')")
    table = {"type": "mysql", "server": "dedicated", "migrations": "schema.sql"}
    project = Project.from_table(tmp_path, {"provider": "native", "services": {"db": table}})
    for _ in range(2):
        with closing(Run(project)) as run, pytest.MonkeyPatch.context() as patch:
            run.server("db")
            patch.setattr(Settings, "cache", tmp_path / "cache")
            assert run.lease("db").count("mysql.time_zone", {"time_zone_id": 90000}) == 1


def test_a_bridge_that_cannot_serve_says_why(leases, service, as_account, bridged, theirs):
    limited = as_account(f"all on {theirs}.*")
    with pytest.raises(SeamkitError, match=r"(?s)INTEGRATION\.MYSQL\.PERMISSION_DENIED.*GRANT ALL"):
        leases(server=limited)
    assert [line.status for line in service().check_bridge(limited, 1)] == ["warning"]
    assert list(service().check_bridge(as_account(r"all on `seamkit\_%`.*"), 1)) == []
    assert list(service().check_bridge(bridged, 1)) == []
    with pytest.raises(SeamkitError, match="is not MySQL's"):
        service().probe(replace(bridged, variables={"URL": "postgresql://localhost/shop"}))


@pytest.mark.parametrize("version", ["5.7.44", "11.4.2-MariaDB"])
def test_another_kind_of_server_is_refused(version):
    with pytest.raises(SeamkitError, match=r"INTEGRATION\.MYSQL\.UNSUPPORTED_SERVER"):
        require_supported("db", version)


def test_the_reaper_takes_only_what_a_dead_run_marked(leases, service, bridged, admin, theirs):
    live, dead = leases(), replace(Owner.current(), started=-1.0)
    write_mark(admin, dead.name("db"), dead.mark())
    write_mark(admin, "seamkit_renamed", dead.mark())
    write_mark(admin, "seamkit_template_old", '{"seamkit_dated": 1, "made": 0}')
    stay = {"seamkit_renamed", dead.name("unmarked")}
    for name in (dead.name("db"), *stay):
        admin.rows(f"create database {name}")
    expected = {f"database {dead.name('db')}", "database seamkit_template_old"}
    assert set(service().reap(bridged, dry_run=True)) == set(service().reap(bridged)) == expected
    left = set(admin.column("show databases"))
    assert left >= {*stay, live.database, theirs}
    assert not any(name.startswith((dead.name("db"), "seamkit_template_old")) for name in left)


def test_the_guard_is_told_where_mysqlclient_connects():
    assert list(destinations("MySQLdb", ["db", "me"], {"db": "shop"})) == [("db", 3306, "shop")]
    by_socket = {"host": "localhost", "port": 1, "unix_socket": "/run/my.sock"}
    assert list(destinations("MySQLdb", [], by_socket)) == [("/run/my.sock", 1, None)]


def test_what_mysqldump_writes_of_a_lease_is_a_migration(leases, server):
    first = leases(Path(__file__).with_name("awkward.sql").read_text("utf-8"))

    def dump(db):
        program = Path(psutil.Process(server.pid).exe()).with_name("mysqldump")
        login = ["--no-defaults", f"-h{db.host}", f"-P{db.port}", f"-u{db.user}", f"-p{db.password}"]
        options = ["--hex-blob", "--routines", "--events", "--databases", db.database]
        return subprocess.check_output([program, *login, *options], text=True)

    text = dump(first)
    second = leases(text)
    inserts = [re.findall(r"(?m)^INSERT.*", dumped) for dumped in (text, dump(second))]
    assert inserts[0] == inserts[1] != []
    assert second.rows("table a_outer") == first.rows("table a_outer")
    assert len(second.rows("show triggers")) == 3


def test_a_container_gets_the_options_of_a_native_server():
    profile = yaml.safe_load((Path(__file__).parents[2] / "compose" / "mysql.yaml").read_text())
    assert tuple(profile["services"]["mysql"]["command"]) == native.OPTIONS


@pytest.mark.slow
def test_a_dedicated_server_is_reset_whole_restarts_and_comes_back_from_the_cache(tmp_path):
    (tmp_path / "schema.sql").write_text("""
        create database if not exists shop; create table shop.orders (id int);
        create user reader identified by 'secret'; grant select on shop.* to reader;
        create database other; create table other.t as select 7;
    """)
    table = {"type": "mysql", "server": "dedicated", "database": "shop", "user": "shop", "password": "é#@"}
    table |= {"migrations": ["schema.sql", COUNT], "settings": {"long_query_time": 3}}
    project = Project.from_table(
        tmp_path, {"provider": "native", "template_cache": True, "services": {"db": table}}
    )
    for restarts in (False, True):
        with closing(Run(project)) as run, pytest.MonkeyPatch.context() as patch:
            run.server("db")  # The programs come from the usual folder.
            patch.setattr(Settings, "cache", tmp_path / "cache")
            db = run.lease("db")
            for statement in (
                "create database made",
                "create user made",
                "revoke select on shop.* from reader",
                "set global long_query_time = 1.5, global sql_mode = '', global max_connections = 99",
                "insert into orders values (1)",
                "set persist max_error_count = 7",
                "delete from other.t",
            ):
                db.execute(statement)
            if restarts:
                db.restart()
                assert db.count("orders") == 1
            db.reset()
            assert db.rows("select @@global.long_query_time, @@max_connections, @@sql_mode <> ''") == [
                (3, 300, 1)
            ]
            assert db.count("mysql.user", {"user": "made"}) == 0
            assert db.count("performance_schema.persisted_variables") == 0
            assert db.rows("show databases like 'made'") == []
            assert db.rows("table other.t") == [(7,)]
            assert db.connect(user="reader", password="secret").cursor().execute("table orders") == 0
    assert (tmp_path / "builds").read_text() == "x"


@pytest.mark.slow
def test_with_faults_a_driver_that_prefers_tls_has_its_statements_named_and_two_phases_end(tmp_path):
    (tmp_path / "schema.sql").write_text("create table t (n int); insert into t values (1)")
    table = {"type": "mysql", "server": "dedicated", "faults": True, "migrations": "schema.sql"}
    with Run(Project.from_table(tmp_path, {"provider": "native", "services": {"db": table}})) as run:
        db = run.lease("db")
        with db.network.lose_reply(), pytest.raises(pymysql.OperationalError):
            db.connect(ssl_disabled=False, autocommit=True).cursor().execute("update t set n = 2")
        assert "lost the reply to `update t set n = 2`" in db.network.history()

        for statement in (
            "xa start 'a', 'b', 7",
            "delete from t",
            "xa end 'a', 'b', 7",
            "xa prepare 'a', 'b', 7",
        ):
            db.execute(statement)
        with pytest.warns(UserWarning, match="the prepared transaction"):
            db.reset()
        assert (db.rows("table t"), db.rows("xa recover")) == ([(1,)], [])
