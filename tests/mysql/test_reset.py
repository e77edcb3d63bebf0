"""Whatever a test does, the next one finds the seeded state."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pymysql
import pytest

from seamkit import OracleTimeout, RuleViolation, TestInfo, eventually
from seamkit.services.mysql.dialect import MySQLDialect

AWKWARD = Path(__file__).with_name("awkward.sql").read_text("utf-8")
SIMPLE = "create table t (id int auto_increment primary key, n int); insert into t (n) values (1)"
DEFINITIONS = {
    "columns": "table_name, column_name, column_type, collation_name, extra",
    "statistics": "table_name, index_name, column_name",
    "table_constraints": "table_name, constraint_name",
    "partitions": "table_name, partition_name",
    "triggers": "trigger_name, action_order, action_statement, sql_mode",
    "routines": "routine_name, routine_definition, sql_mode",
    "events": "event_name, event_definition, starts",
}


def state(db):
    """Read in another way than the reset reads it."""
    db.execute("set information_schema_stats_expiry = 0")
    tables = db.rows(
        "select table_name, coalesce(auto_increment, 1), table_comment from information_schema.tables"
        " where table_schema = database() order by 1"
    )
    found = {
        name: sorted(db.rows(f"select * from `{name.replace('`', '``')}`"), key=repr) for name, *_ in tables
    }
    for view, columns in DEFINITIONS.items():
        schema = f"{view[:-1]}_schema" if view in ("triggers", "routines", "events") else "table_schema"
        found[view] = sorted(
            db.rows(f"select {columns} from information_schema.{view} where {schema} = database()"), key=repr
        )
    exact = db.rows("select f + 0e0 from `odd ``name` where f"), db.rows("select hidden from accounts")
    return tables, found, exact, db.rows("select @@collation_database")


def outsider(db, **options):
    """A connection that the lease knows nothing of, like one in an application's pool."""
    login = {"user": db.user, "password": db.password, "database": db.database}
    return closing(pymysql.connect(host=db.host, port=db.port, ssl_disabled=True, **login, **options))


def test_every_kind_of_change_is_undone_and_a_pooled_connection_lives_on(leases):
    migrated = leases(AWKWARD)
    seeded = state(migrated)
    assert migrated.rows("table audit") == [("first",), ("second;",)]
    db = leases(AWKWARD)  # This one is loaded from the template.
    assert (state(db), leases.notices) == (seeded, [])
    with outsider(db, autocommit=True) as pooled:
        db.adopt_clients()
        for change in (
            "insert into accounts (name) values ('new'); insert into entries (account) values (12)",
            "delete from accounts",
            "update accounts set id = 99 where id = 10; update accounts set hidden = 6",
            "begin; insert into entries (account) values (10); rollback",
            "truncate entries; truncate audit",
            "update `odd ``name` set f = 1.2345679 where f",
            "delete from `odd ``name` where f is null limit 1",
            "alter table accounts add more int, comment 'other'",
            "call widen()",
            "prepare s from 'create index i on entries (id, account)'; execute s",
            "set foreign_key_checks = 0; drop table accounts; set foreign_key_checks = 1",
            "rename table entries to x, audit to entries, x to audit",
            "create table new (id int primary key, foreign key (id) references accounts (id))",
            "drop trigger first; drop function twice; drop view z_inner; drop event nightly",
            "create trigger third before update on accounts for each row set new.id2 = 3",
            "alter database character set latin1",
            "delete from audit; alter database read only = 1",
            "update `odd ``name` set j = cast(j as char), e = 'none', s = ''",
            f"drop database {db.database}",
            "update accounts set name = 'last'",
        ):
            for statement in ("set sql_mode = ''", *change.split(";")):
                pooled.cursor().execute(statement)
            db.reset()
            assert state(db) == seeded, change


def test_a_large_table_is_put_back_whenever_and_however_it_was_written(leases):
    db = leases("""
        create table big (n int primary key) partition by range (n)
        (partition old values less than (101), partition new values less than maxvalue);
        insert into big with recursive n (n) as (select 1 union all select n + 1 from n where n < 600) table n
    """)
    settled = (
        "select 1 from information_schema.tables"
        " where table_schema = database() and update_time < now() - interval 2 second"
    )
    for change in ("alter table big truncate partition old", "delete from big where n = 1"):
        db.execute("set information_schema_stats_expiry = 0")
        eventually(lambda: db.rows(settled), timeout=20)
        db.reset()
        db.execute(change)
        db.reset()
        assert db.rows("select sum(n) from big") == [(180300,)]


@pytest.mark.slow
def test_values_that_text_cannot_hold_are_the_same_for_every_worker_and_test(leases):
    sql = """
        create table t (doc json);
        insert into t values (json_object('price', 12345.5, 'since', date '2020-01-02'))
    """
    types = "select json_type(doc->'$.price'), json_type(doc->'$.since') from t"
    leases(sql)
    db = leases(sql)
    assert "the rows of t do not come back the same" in leases.notices[0]
    assert db.rows(types) == [("DECIMAL", "DATE")]
    db.execute("create table files (content longblob) as select repeat('x', 34 << 20) as content")
    db.checkpoint()
    db.execute("update t set doc = cast(doc as char)")
    db.execute("update files set content = insert(content, 34 << 20, 1, 'y')")
    db.reset()
    assert db.rows(types) == [("DECIMAL", "DATE")]
    assert db.rows("select length(content), right(content, 1) from files") == [(34 << 20, b"x")]


@pytest.mark.parametrize(
    ("statement", "held"),
    [
        ("update t set n = 2", "t"),
        ("lock tables t read", "t"),
        ("do get_lock('nightly', 0), get_lock('nightly', 0)", "nightly"),
    ],
)
def test_what_a_test_left_open_is_ended_with_a_warning(leases, statement, held):
    db = leases(SIMPLE)
    db.begin(TestInfo("test_careless", ""))
    with outsider(db) as careless:
        careless.cursor().execute(statement)
        assert db.activity() == "written"
        with pytest.warns(UserWarning, match=rf"(?s)ERR_MYSQL_LEFT_OPEN: test_careless.*held {held}"):
            db.reset()
        careless.commit()
        assert db.rows("select *, is_free_lock('nightly') from t for update nowait") == [(1, 1, 1)]


def test_a_statement_that_is_still_running_is_ended(leases):
    db = leases(SIMPLE)
    with outsider(db) as slow, ThreadPoolExecutor() as pool:
        running = pool.submit(slow.cursor().execute, "do sleep(60)")
        eventually(lambda: db.count("information_schema.processlist", {"state": "User sleep"}), timeout=30)
        with pytest.warns(UserWarning, match="still running"):
            db.reset()
        assert isinstance(running.exception(), pymysql.OperationalError)


def test_a_reader_loses_its_snapshot_and_keeps_its_connection(leases):
    db = leases(SIMPLE)
    with outsider(db) as session:
        db.execute("insert into t (n) values (2)")
        assert session.cursor().execute("table t") == 2
        db.reset()
        assert db.activity() == "none"
        assert db.execute("insert into t (n) values (3)").lastrowid == 2
        db.execute("delete from t where n = 3")
        assert session.cursor().execute("table t") == 1


SESSION = "select @@time_zone, @@autocommit, @tenant, @more, database(), current_role(), year(now()) > 2001"


def test_a_pooled_connection_gets_its_settings_back_and_loses_its_temporary_tables(dedicated):
    db = dedicated
    db.execute("create role reader")
    db.execute("grant reader to root")
    db.checkpoint()
    with outsider(db, init_command="set time_zone = '+02:00', @tenant = 'acme'") as pooled:
        cursor = pooled.cursor()
        cursor.execute("create temporary table of_a_fixture as select 1 as n")
        pooled.commit()
        db.adopt_clients()
        for statement in (
            "create temporary table accounts (n int)",
            "set time_zone = '-03:00', autocommit = 1, @tenant = 'other', @more = 1, timestamp = 1e9",
            "set role reader",
            "use mysql",
        ):
            cursor.execute(statement)
        pooled.set_character_set("latin1")
        db.reset()
        cursor.execute(SESSION)
        assert cursor.fetchall() == (("+02:00", 0, "acme", None, "test", "NONE", 1),)
        assert cursor.execute("select name from accounts where name = 'zéro'") == 1
        cursor.execute("delete from of_a_fixture")
        pooled.commit()
        with pytest.raises(RuleViolation, match=r"(?s)ERR_MYSQL_NOT_UNDONE.*temporary table .*of_a_fixture"):
            db.reset()


def test_the_settings_that_a_wide_fixture_gave_an_older_connection_end_with_it(leases):
    db = leases(SIMPLE)
    with outsider(db, autocommit=True) as pooled:
        cursor = pooled.cursor()

        def settings_after_a_test():
            cursor.execute("set @tenant = 'a test'")
            db.activity()
            db.reset()
            cursor.execute("select @@time_zone, @tenant")
            return cursor.fetchone()

        db.adopt_clients()
        for statement in ("set time_zone = '+02:00'", "select 'acme' into @tenant"):
            cursor.execute(statement)
            assert [db.activity(), db.activity()] == ["written", "none"]
            db.adopt_clients()
            db.checkpoint()
        for expected in (("+02:00", "acme"), ("+02:00", None)):
            assert settings_after_a_test() == expected
            db.put_clients_back()
            db.adopt_clients()
            db.drop_checkpoint()
            db.reset()
        assert settings_after_a_test() == ("+00:00", None)


@contextmanager
def another_process(db):
    """Gives a function that runs a statement on the connection of a child."""
    program = (
        "import sys, pymysql\n"
        f"db = pymysql.connect(host={db.host!r}, port={db.port}, user={db.user!r}, password={db.password!r},"
        f" database={db.database!r}, ssl_disabled=True)\n"
        "for line in sys.stdin: print(db.cursor().execute(line), flush=True)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as child:

        def run(statement):
            print(statement, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        yield run


def test_a_connection_of_another_process_is_ended_where_it_cannot_be_put_right(leases):
    db = leases(SIMPLE)
    with another_process(db) as reader, another_process(db) as setter, another_process(db) as tidy:
        for run in (reader, setter, tidy):
            run("do 0")
        db.begin(TestInfo("test_careless", ""))
        reader("table t")
        with pytest.warns(UserWarning, match=r"(?s)ERR_MYSQL_LEFT_OPEN.*held t"):
            db.reset()
        setter("set time_zone = '+01:00'")
        tidy("set time_zone = '+01:00'")
        tidy("set time_zone = default")
        with pytest.raises(RuleViolation, match=r"(?s)ERR_MYSQL_NOT_UNDONE: test_careless.*time_zone of"):
            db.reset()
        assert [run("do 0") for run in (reader, setter, tidy)] == ["", "", "0"]


@pytest.mark.slow
def test_an_account_that_cannot_see_locks_still_gets_its_reset(leases, as_account):
    db = leases(SIMPLE, server=as_account(r"all on `seamkit\_%`.*"))
    assert "cannot read the server's performance schema" in leases.notices[0]
    with outsider(db) as session, another_process(db) as careless:
        db.adopt_clients()
        db.execute("insert into t (n) values (2)")
        session.cursor().execute("set time_zone = '+01:00'")
        assert session.cursor().execute("table t") == 2
        assert db.activity() == "written"
        db.reset()
        assert session.cursor().execute("select * from t where @@time_zone = '+00:00'") == 1
        db.execute("insert into t (n) values (2)")
        careless("update t set n = 3")
        with pytest.warns(UserWarning, match="of another process"):
            db.reset()
        with another_process(db) as reader:
            reader("do 0")
            db.reset()
            db.execute("insert into t (n) values (2)")
            assert reader("table t") == "2"
            with pytest.warns(UserWarning, match="of another process"):
                db.reset()
            assert (reader("table t"), session.cursor().execute("table t")) == ("", 1)
        with another_process(db) as hidden:
            hidden("do 0")
            db.checkpoint()
            with pytest.raises(RuleViolation, match="a wide fixture's transaction hides it"):
                db.reset()
    assert db.rows("table t") == [(1, 1)]


def test_checkpoints_nest_and_keep_their_open_transactions(leases):
    db = leases(SIMPLE)
    db.execute("create table wide as select 1 as n")
    db.checkpoint()
    db.execute("insert into t (n) values (2)")
    with outsider(db) as fixture:
        fixture.cursor().execute("insert into wide values (2)")
        db.checkpoint()
        db.execute("delete from t")
        fixture.cursor().execute("insert into wide values (3)")
        db.reset()
        assert db.count("t") == 2
        assert fixture.cursor().execute("table wide") == 2
        fixture.rollback()
    db.drop_checkpoint()
    db.reset()
    assert (db.count("t"), db.count("wide")) == (1, 1)
    db.drop_checkpoint()
    db.reset()
    assert db.rows("show tables") == [("t",)]
    assert len(db.rows(f"show tables in {db.database}__mark like 'seamkit_copy%'")) == 1


def test_a_native_server_has_the_collation_and_time_zones_of_the_official_image(leases):
    query = "select @@collation_database, hour(convert_tz('2020-01-01 12:00', 'UTC', 'Europe/Paris'))"
    assert leases().rows(query) == [("utf8mb4_0900_ai_ci", 13)]


@pytest.mark.parametrize("kind", ["bridged", "shared", "dedicated"])
def test_activity_is_what_this_leases_clients_did_since_it_was_asked(leases, server, request, kind):
    where = {"server": server} if kind == "shared" else {}
    db = request.getfixturevalue(kind) if kind == "dedicated" else leases(AWKWARD, **where)
    neighbour = leases(SIMPLE, **where)
    with outsider(db, autocommit=True) as pooled:
        assert db.activity() == "read"
        for statement, expected in (
            ("table accounts", "read"),
            ("update accounts set id2 = 2", "written"),
            ("select twice(1)", "read"),
            ("delete from accounts where id = 999", "read"),
            ("prepare reading from 'table accounts'", "read"),
            ("execute reading", "read"),
            ("call widen()", "written"),
            ("begin", "written"),
            ("delete from entries", "written"),
            ("commit", "written"),
        ):
            pooled.cursor().execute(statement)
            assert (statement, db.activity()) == (statement, expected)
            neighbour.execute("insert into t (n) values (2)")
            pooled.ping()
            assert (statement, db.activity()) == (statement, "none")
        db.count("accounts")
        assert db.activity() == "read"
        db.reset()
    db.begin(TestInfo("test", "", measured=True))
    db.evidence()
    assert db.activity() == "none"
    db.count("parts")
    assert db.touched() == ["parts"]


def test_clearing_or_switching_off_the_servers_counts_hides_no_write(dedicated):
    clear = "truncate performance_schema.events_statements_summary_by_user_by_event_name"
    switch_off = "update performance_schema.setup_consumers set enabled = 'NO'"
    with outsider(dedicated, autocommit=True) as pooled:
        for hide in (clear, clear, switch_off):
            pooled.cursor().execute(hide)
            dedicated.activity()
            pooled.cursor().execute("delete from accounts")
            pooled.cursor().execute(hide)
            assert dedicated.activity() == "written"
            dedicated.reset()
    assert (dedicated.count("accounts"), dedicated.activity()) == (2, "read")


def test_a_shared_server_loses_what_one_lease_made_and_keeps_anothers(leases, server):
    db, neighbour = leases(SIMPLE, server=server), leases(SIMPLE, server=server)
    there = (
        "select schema_name from information_schema.schemata where schema_name like 'of\\_%' union all"
        " select convert(user using utf8mb3) from mysql.user where user like 'of\\_%' order by 1"
    )
    for lease, name in ((neighbour, "of_neighbour"), (db, "of_db")):
        lease.execute(f"create database {name}")
        lease.execute(f"create user {name}")
        for step in (f"start '{name}'", f"end '{name}'", f"prepare '{name}'"):
            lease.execute(f"xa {step}")
            if step.startswith("start"):
                lease.execute("insert into t values (2, 2)")
    db.execute(f"create database {db.database}_test")
    db.execute("set persist long_query_time = 2")
    neighbour.execute("set global max_error_count = 7")
    with pytest.warns(UserWarning, match="the prepared transaction"):
        db.reset()
    assert db.rows(there) == [("of_neighbour",)] * 2
    assert db.rows(f"show databases like '{db.database}_test'") == []
    assert db.rows("select @@global.long_query_time, @@global.max_error_count") == [(10, 7)]
    assert db.rows("table performance_schema.persisted_variables") == []
    assert [row[3] for row in db.rows("xa recover")] in (["of_neighbour"], [b"of_neighbour"])
    with pytest.warns(UserWarning, match="the prepared transaction"):
        neighbour.reset()
    assert (db.rows(there), db.rows("select @@global.max_error_count")) == ([], [(1024,)])


def test_a_write_to_a_database_that_workers_share_fails_the_test(leases, server, admin):
    db = leases("create database common; create table common.t (n int)", server=server)
    try:
        db.execute("insert into common.t values (1)")
        with pytest.raises(RuleViolation, match=r"(?s)ERR_MYSQL_NOT_UNDONE.*database common.*dedicated"):
            db.reset()
        db.rows("table common.t")
        db.reset()
    finally:
        admin.rows("drop database common")


def test_a_dedicated_server_drops_new_things_and_names_a_time_zone_that_stays(dedicated):
    made = (
        "create tablespace space add datafile 'space.ibd'",
        "create server other foreign data wrapper mysql options (user 'a')",
        "create table mysql.mine (n int)",
        "create resource group slow type = user",
    )
    for _ in range(2):
        for statement in (*made, "set global super_read_only = 1"):
            dedicated.execute(statement)
        dedicated.reset()
    dedicated.execute("insert into mysql.time_zone values (90000, 'N')")
    with pytest.raises(RuleViolation, match=r"(?s)ERR_MYSQL_NOT_UNDONE.*mysql\.time_zone"):
        dedicated.reset()


def test_a_reset_survives_the_end_of_its_own_connection(leases, server):
    db = leases(SIMPLE, server=server)
    db.execute("delete from t")
    for (other,) in db.rows(
        "select id from information_schema.processlist where db = database() and id <> connection_id()"
    ):
        db.execute(f"kill {other}")
    assert db.activity() == "written"
    db.reset()
    assert db.count("t") == 1


def test_a_reset_that_cannot_be_done_says_so(leases, as_account, admin):
    server = as_account(r"all on `seamkit\_%`.*")
    db = leases(SIMPLE, server=server)
    db.execute("drop table t")
    admin.rows(rf"revoke create on `seamkit\_%`.* from {db.user}")
    with pytest.raises(Exception, match=r"(?s)INTEGRATION\.MYSQL\.RESET_FAILED.*CREATE command denied"):
        db.reset()


def test_oracles_see_only_what_is_committed(leases):
    db = leases("create table `a%` (id int, note text, version int); insert into `a%` values (1, null, 1)")
    writer = db.connect()
    writer.cursor().execute("insert into `a%` values (2, 'it''s 100%', 2)")
    with pytest.raises(OracleTimeout):
        db.wait_for_count("a%", 2, timeout=0.05)
    writer.commit()
    db.wait_for_version("a%", 2, {"note": "it's 100%"})
    assert db.count((db.database, "a%"), {"note": None}) == 1
    assert db.wait_for_rows("select id from `a%%` where version = %s", [2]) == [(2,)]


def test_evidence_has_this_tests_statements_and_a_kept_copy_its_rows(leases, admin):
    db = leases(SIMPLE)
    db.execute("select 'before'")
    db.begin(TestInfo("test", ""))
    db.execute("insert into t (n) values (7)")
    with pytest.raises(pymysql.Error):
        db.connect().cursor().execute("insert into t values (1, 1)")
    eventually(lambda: "Duplicate entry" in db.evidence()["SQL trace"])
    assert "values (7)" in db.evidence()["SQL trace"]
    assert "insert into t (id, n) values (1, 1)" in db.evidence()["SQL trace"]
    assert "before" not in db.evidence()["SQL trace"]
    kept = db.keep().split()[-1]
    db.reset()
    assert admin.column(f"select n from {kept}.t") == [1, 7]


def test_faults_count_statements_and_not_the_login():
    def packet(number, body):
        return len(body).to_bytes(3, "little") + bytes([number]) + body

    sent = [
        (1, b"\3" * 80),
        (0, b"\3SET NAMES utf8mb4"),
        (0, b"\x0e"),
        (0, b"\3\0\1delete from t"),
        (0, b"\3COMMIT"),
    ]
    assert MySQLDialect().requests(b"".join(packet(*fields) for fields in sent)) == [
        "delete from t",
        "COMMIT",
    ]
