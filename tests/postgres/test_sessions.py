"""What a test leaves on connections: transactions, locks and session state."""

import threading

import psycopg
import pytest

from seamkit import eventually
from seamkit.core.errors import RuleViolation, SeamkitError
from support.postgres import Leases, databases, identity, outsider, turn

SCHEMA = "create table notes (id serial primary key, text text); insert into notes (text) values ('seeded')"
SEEDED = [(1, "seeded")]
pytestmark = pytest.mark.filterwarnings("error:ERR_POSTGRES")


@pytest.fixture(scope="module")
def db(tmp_path_factory, bridged):
    with Leases(tmp_path_factory.mktemp("sessions"), bridged) as leases:
        yield leases.open(SCHEMA)


@pytest.mark.parametrize(
    ("work", "report"),
    [
        ("begin; update notes set text = 'x'", "left in a transaction; last statement: begin; update"),
        ("begin; drop table notes", "left in a transaction"),
        ("select pg_advisory_lock(7)", "held an advisory lock"),
        ("begin; delete from notes; prepare transaction 'it''s'", "was left prepared"),
    ],
)
@pytest.mark.parametrize("isolation", ["reset", "clone"])
def test_what_is_left_open_is_ended_and_reported(db, work, report, isolation):
    culprit, idle = outsider(db), outsider(db)
    with (
        pytest.warns(match=f"(?s)ERR_POSTGRES_LEFT_OPEN: test_inner .*{report}"),
        turn(db, isolation=isolation),
    ):
        culprit.execute(work)
    with turn(db):
        assert db.rows("select * from notes for update nowait") == SEEDED
        assert db.rows("select pg_try_advisory_lock(7)") == [(True,)]
    if isolation == "reset":
        assert idle.execute("select 1").fetchone() == (1,)
    culprit.close()
    idle.close()


def test_a_thread_still_running_on_the_leases_connection_is_ended(db):
    errors = []

    def hang():
        try:
            db.execute("select pg_sleep(600)")
        except psycopg.OperationalError as error:
            errors.append(error)

    thread = threading.Thread(target=hang)
    with pytest.warns(match="was still running"), turn(db):
        thread.start()
        db.wait_for_rows("select from pg_stat_activity where query = 'select pg_sleep(600)'", timeout=30)
    thread.join()
    assert errors
    with turn(db):
        assert db.rows("table notes") == SEEDED


def test_connections_of_the_lease_end_with_the_test(db):
    with pytest.warns(match="left in a transaction"), turn(db):
        forgotten = db.connect()
        forgotten.execute("delete from notes")
    assert forgotten.closed
    assert db.committed("table notes") == SEEDED


def test_a_connection_closed_in_mid_transaction_is_not_reported(db):
    with turn(db):
        connection = outsider(db, autocommit=False)
        connection.execute("delete from notes")
        connection.close()
    assert db.committed("table notes") == SEEDED


@pytest.mark.parametrize(
    ("work", "question"),
    [
        ("set search_path = nowhere", "show search_path"),
        ("set role pg_monitor", "select current_user"),
        ("set session authorization pg_monitor", "select session_user"),
        ("set app.tenant = '7'", "select current_setting('app.tenant', true)"),
        ("select set_config('app.user', '7', true)", "select current_setting('app.user', true)"),
        ("create temp table notes (n int)", "table notes"),
        ("prepare plan as select 1", "select name from pg_prepared_statements"),
        ("declare held cursor with hold for select 1", "select name from pg_cursors where name <> ''"),
        ("listen news", "select pg_listening_channels()"),
        ("select pg_advisory_lock(7)", "select 1 from pg_locks where locktype = 'advisory' and objid = 7"),
    ],
)
def test_session_state_does_not_reach_the_next_test(db, work, question):
    before = identity(db)
    with turn(db):
        expected = db.rows(question)
        db.execute(work)
        assert db.rows(question) != expected
    with turn(db):
        assert db.rows(question) == expected
    assert identity(db) == before


def test_changes_to_the_connection_object_do_not_reach_the_next_test(db):
    for name, value in [("row_factory", psycopg.rows.dict_row), ("read_only", True), ("autocommit", False)]:
        with turn(db):
            setattr(db.connection, name, value)
        with turn(db):
            assert db.rows("insert into notes default values returning id") == [(2,)]
            assert db.count("notes") == 2


def test_what_a_test_registers_on_the_leases_connection_goes_with_it(leases):
    db, notices = leases.open(SCHEMA), []
    with turn(db):
        db.connection.adapters.register_loader("int4", psycopg.types.string.TextLoader)
        db.connection.add_notice_handler(notices.append)
        assert db.rows("select 1") == [("1",)]
    db.execute("do $$ begin raise notice 'later'; end $$")
    assert (db.rows("select 1"), notices) == ([(1,)], [])


def test_a_write_to_a_system_catalog_is_undone(leases, server):
    db = leases.open("create type size as enum ('small')", server=server)
    with turn(db):
        db.execute("update pg_enum set enumlabel = 'tiny'")
        assert db.activity() == "written"
    assert db.rows("select 'small'::size") == [("small",)]


def test_a_temporary_table_on_a_pooled_connection_does_not_reach_the_next_test(db):
    with outsider(db) as pooled:
        with turn(db):
            pooled.execute("create temp table notes ()")
        assert pooled.execute("table notes").fetchall() == SEEDED


def test_a_test_may_end_every_connection_and_drop_its_database(leases, as_role, admin):
    db = leases.open(SCHEMA, server=as_role("createdb"))
    with turn(db):
        admin.execute("select pg_terminate_backend(pid) from pg_stat_activity where usename = %s", [db.user])
        admin.execute(f"drop database {db.database} with (force)")
    assert db.rows("table notes") == SEEDED


def test_no_test_begins_until_a_failed_reset_has_been_made_good(leases, as_role, admin):
    db = leases.open(SCHEMA, server=as_role("createdb"))
    with pytest.raises(SeamkitError, match=r"INTEGRATION\.POSTGRES\.RESET_FAILED"), turn(db):
        db.execute("drop table notes")
        admin.execute(f"alter role {db.user} nocreatedb")
    admin.execute(f"alter role {db.user} createdb")
    with turn(db):
        assert db.rows("table notes") == SEEDED


def test_a_role_that_cannot_read_its_own_tables_gets_clones(leases, as_role):
    secured = "; alter table notes enable row level security, force row level security"
    db = leases.open(SCHEMA + secured, server=as_role("createdb"))
    for _ in range(2):
        with turn(db):
            assert db.rows("select nextval('notes_id_seq')") == [(2,)]


def test_clone_gives_each_test_a_new_database_at_the_same_url(leases, admin):
    db = leases.open(SCHEMA, isolation="clone")
    url, seen = db.url, set()
    for _ in range(4):
        with turn(db):
            assert db.rows("delete from notes returning *") == SEEDED
            seen.add(identity(db))
    with turn(db, isolation="reset"):
        assert db.rows("delete from notes returning *") == SEEDED
        last = identity(db)
    assert (len(seen), db.url, identity(db), db.rows("table notes")) == (4, url, last, SEEDED)
    leases.close(db)
    assert not [name for name in databases(admin) if name.startswith(db.database)]


@pytest.mark.parametrize(("isolation", "triggers"), [("reset", 2), ("clone", 0)])
def test_a_service_that_clones_has_no_trigger_of_ours(leases, isolation, triggers):
    db = leases.open(SCHEMA, isolation=isolation)
    with turn(db):
        assert (
            len(db.rows("select oid from pg_trigger union all select oid from pg_event_trigger")) == triggers
        )


def test_rollback_commits_nothing_and_rewinds_sequences(db):
    before = identity(db)
    for _ in range(2):
        with turn(db, isolation="rollback"):
            with db.connection.transaction():
                assert db.rows("insert into notes default values returning id") == [(2,)]
            db.execute("create table extra ()")
            assert db.count("notes") == 1
    assert identity(db) == before


@pytest.mark.parametrize(
    ("escape", "named"),
    [
        (lambda db: (db.execute("delete from notes"), db.connection.commit()), "public.notes"),
        (lambda db: db.execute("update notes set text = ''; commit"), "public.notes"),
        (lambda db: db.connect(autocommit=True).execute("insert into notes default values"), "public.notes"),
        (lambda db: db.execute("drop table notes; commit"), "the schema"),
    ],
)
def test_a_commit_that_escapes_rollback_is_repaired_and_blamed(db, escape, named):
    blame = f"(?s)ERR_POSTGRES_COMMIT_ESCAPED: test_inner .*{named}"
    with pytest.raises(RuleViolation, match=blame), turn(db, isolation="rollback"):
        escape(db)
    with turn(db, isolation="rollback"):
        assert db.rows("table notes") == SEEDED


def test_a_commit_of_nothing_is_not_blamed(db):
    with turn(db, isolation="rollback"):
        db.execute("delete from notes where false; commit")
    assert db.committed("table notes") == SEEDED


def test_an_unknown_isolation_names_the_nearest(db):
    with pytest.raises(SeamkitError, match="Did you mean 'rollback'"), turn(db, isolation="rolback"):
        pass


def test_writers_in_many_threads_never_wait_on_the_tracking(db):
    with turn(db):
        writers = [db.connect(options="-c lock_timeout=5s") for _ in range(3)]
        for writer in writers:
            writer.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            writer.execute("insert into notes default values")
        for writer in writers:
            writer.commit()
        assert db.count("notes") == 4
    assert db.committed("table notes") == SEEDED


@pytest.mark.parametrize("tests", [400, pytest.param(10_000, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_connections_and_table_sizes_stay_flat(leases, admin, tests):
    db = leases.open(SCHEMA)
    for number in range(tests):
        with turn(db):
            db.execute("insert into notes (text) select repeat('x', 100) from generate_series(1, 50)")
            if number % 100 == 0:
                db.connect()
    query = "select count(*) from pg_stat_activity where datname = %s and usesysid is not null"
    eventually(lambda: admin.execute(query, [db.database]).fetchone() == (2,), timeout=30)
    [(size,)] = db.rows("select pg_relation_size('notes')")
    assert size < 500_000
