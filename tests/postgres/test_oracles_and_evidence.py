import threading

import psycopg
import pytest

from seamkit.core.oracles import OracleFailed, OracleTimeout
from seamkit.core.redaction import presentable
from seamkit.spi import TestInfo
from support.postgres import Leases, outsider, turn

SCHEMA = """
    create table jobs (id int primary key, state text, version int);
    insert into jobs values (1, 'new', 1), (2, null, 5);
    create table users (name text, password text);
    create table "odd.%s" ("a""b" text);
"""


@pytest.fixture(scope="module")
def lease(tmp_path_factory, server):
    with Leases(tmp_path_factory.mktemp("oracles"), server) as leases:
        yield leases.open(SCHEMA)


@pytest.fixture
def db(lease):
    with turn(lease):
        yield lease


def test_oracles_see_only_what_is_committed(db):
    with db.connection.transaction():
        db.execute("update jobs set version = 2 where id = 1; insert into jobs values (3)")
        assert (db.count("jobs"), db.row_version("jobs", {"id": 1})) == (2, 1)
    assert (db.count("public.jobs"), db.row_version("jobs", {"id": 1})) == (3, 2)
    assert db.count("jobs", {"state": None, "version": 5}) == 1
    assert db.row_version("jobs", {"id": 9}) is None
    with pytest.raises(OracleFailed, match="more than one row"):
        db.row_version("jobs", {"state": None})


def test_names_and_values_stay_text(db):
    db.execute("""insert into "odd.%s" values (''' or true; %s')""")
    assert db.count(("odd.%s",), {'a"b': "' or true; %s"}) == 1
    assert db.count(("odd.%s",), {'a"b': "' or true --"}) == 0


def test_waits_pass_once_the_commit_arrives(db):
    work = "select pg_sleep(0.1); update jobs set state = 'done', version = 2 where id = 1"
    worker = threading.Thread(target=db.execute, args=[work])
    worker.start()
    assert db.wait_for_rows("select id from jobs where state = %s", ["done"], timeout=30) == [(1,)]
    db.wait_for_count("jobs", 1, {"state": "done"})
    db.wait_for_version("jobs", 2, {"id": 1})
    worker.join()


def test_a_contrary_state_fails_at_once(db):
    with pytest.raises(OracleFailed, match=r"\[\('new',\)\]"):
        db.wait_for_rows(
            "select where 0 = %s", [1], fail_on="select state from jobs where id = %s", timeout=600
        )
    with pytest.raises(OracleFailed, match="already 5, past 4"):
        db.wait_for_version("jobs", 4, {"id": 2}, timeout=600)


def test_a_timeout_is_inconclusive_and_shows_the_last_value(db):
    for wait, last in [
        (lambda: db.wait_for_rows("select where false", timeout=0), r"\[\]"),
        (lambda: db.wait_for_count("jobs", 7, timeout=0), "2"),
        (lambda: db.wait_for_version("jobs", 7, {"id": 2}, timeout=0), "5"),
    ]:
        with pytest.raises(OracleTimeout, match=f"last value seen: {last}$"):
            wait()


def test_the_trace_holds_this_tests_statements_from_any_connection(lease, leases, server):
    neighbour = leases.open(SCHEMA, server=server)
    with turn(lease):
        lease.execute("select 'earlier'")
    with turn(lease), outsider(lease) as application:
        application.execute("update jobs\nset state = %s", ["traced"])
        neighbour.execute("select 'neighbour'")
        trace = lease.evidence()["SQL trace"]
    assert "update jobs\n\tset state = $1" in trace and "'traced'" in trace
    assert len([line for line in trace.splitlines() if line[0].isdigit()]) == 2


def test_a_bridge_traces_the_leases_own_connections_and_says_so(leases):
    db = leases.open(SCHEMA)
    with turn(db):
        db.execute("select 'earlier'")
    with turn(db):
        db.connect(autocommit=True).execute("select %s", ["traced"])
        first, note = db.evidence()["SQL trace"].splitlines()
    assert first == "select %s  -- ['traced']"
    assert "only the lease's own connections" in note


def test_evidence_names_the_blocked_query_and_its_blocker(db):
    holder, waiter = db.connect(application_name="holder"), db.connect(autocommit=True)
    holder.execute("update jobs set state = 'mine'")
    thread = threading.Thread(target=waiter.execute, args=["delete from jobs"])
    thread.start()
    db.wait_for_rows(
        "select from pg_locks where pid = %s and not granted", [waiter.info.backend_pid], timeout=30
    )
    evidence = db.evidence()
    holder.rollback()
    thread.join()
    assert f"for {holder.info.backend_pid}: delete from jobs" in evidence["blocked queries"]
    assert "(holder), idle in transaction, holds RowExclusiveLock on jobs; last" in evidence["lock holders"]


def test_a_huge_trace_is_cut_to_its_last_statements(db):
    db.execute("select 'first'")
    for number in range(1000):
        db.execute(f"select {number}")
    db.execute(f"select length('{'word ' * 100_000}')")
    note, *lines = db.evidence()["SQL trace"].splitlines()
    assert (note, len(lines)) == ("(earlier statements are left out)", 1000)
    assert lines[-1].endswith(" characters)") and len(lines[-1]) < 2100
    for _ in range(100):
        db.execute(f"select '{'word ' * 385} {db.password * 4}'")
    trace = db.evidence()["SQL trace"]
    assert len(trace) < 101_000 and db.password[:8] not in trace


def test_a_measured_test_tells_what_it_touched(lease):
    lease.begin(TestInfo("test_inner", "correlation", measured=True))
    assert "jobs" not in lease.touched()
    lease.count("jobs")
    with outsider(lease) as application:
        application.execute(
            """select 1, 2 as alias, 'from literal', E'it\\'s from escaped', (select 1 from pg_am limit 1)
            from /* from remark */ (PG_Class c join pg_catalog."pg_type" on false), only pg_proc order by 1"""
        )
    touched = set(lease.touched())
    assert {"jobs", "pg_am", "pg_class", "pg_type", "pg_proc"} <= touched
    assert not {"alias", "literal", "escaped", "remark", "order"} & touched
    lease.reset()


@pytest.mark.parametrize("provider", ["native", "bridge"])
def test_a_secret_is_masked_where_an_insert_names_no_columns(leases, server, bridged, provider):
    db = leases.open(SCHEMA, server=server if provider == "native" else bridged)
    with turn(db):
        db.execute("insert into users values ('ann', 'first-sesame-1')")
        db.execute("INSERT INTO public.Users VALUES (%s, %s)", ["bob", "second-sesame-2"])
        db.execute("insert into jobs values (7)")
        trace = presentable(db.evidence())["SQL trace"]
    assert "sesame" not in trace
    assert "'ann'" in trace and "'bob'" in trace and "insert into jobs values (7)" in trace


def test_a_secret_is_masked_in_a_row_that_the_server_refused(lease):
    with turn(lease):
        lease.execute("alter table users add check (name is null)")
        lease.execute("insert into users values (null, 'third-' || 'sesame' || 3)")
        for name in ("ann", "lee, bob"):
            with pytest.raises(psycopg.errors.CheckViolation):
                lease.execute(f"update users set name = '{name}', password = password || {len(name)}")
        trace = presentable(lease.evidence())["SQL trace"]
    assert "third-sesame" not in trace and "Failing row contains (ann" in trace
