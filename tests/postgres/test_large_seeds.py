"""A reset of a large seeded table writes only the rows that the test changed."""

import pytest

from support.postgres import Leases, identity, outsider, turn, wide

SCHEMA = """
    create table keyed (id int primary key, n int, at timestamptz default '2020-01-02 03:04+00');
    create table keyless (like keyed including defaults);
    create table parted (like keyed including all) partition by hash (id);
    create table part0 partition of parted for values with (modulus 2, remainder 0);
    create table part1 partition of parted for values with (modulus 2, remainder 1);
    insert into keyed select n, n from generate_series(1, 12000) n;
    insert into keyless select n / 2, 0 from generate_series(1, 3000) n;
    insert into parted select n, n from generate_series(1, 5000) n;
"""
TABLES = ["keyed", "keyless", "parted"]
FEW = """
    set timezone = 'Asia/Tokyo'; set datestyle = german;
    update {0} set n = -1 where id = 1; update {0} set n = n where id = 2;
    update {0} set id = -id where id = 3;
    delete from {0} where id = 4; insert into {0} values (4, 44), (0, 0); delete from {0} where id = 0
"""


@pytest.fixture(scope="module")
def db(tmp_path_factory, server):
    with Leases(tmp_path_factory.mktemp("large"), server) as leases:
        yield leases.open(SCHEMA)


def content(db, table):
    return db.committed(f"select count(*), sum(hashtext(t::text)) from {table} t")


@pytest.mark.parametrize("table", TABLES)
def test_a_few_rows_are_undone_with_no_look_at_the_seed(db, table):
    before = content(db, table), identity(db)
    with outsider(db, autocommit=False) as guard:
        guard.execute("lock table information_schema.seamkit_seed")
        with wide(db):
            for _ in range(2):
                with turn(db):
                    db.execute(FEW.format(table))
                    assert content(db, table) != before[0]
            guard.rollback()
    assert (content(db, table), identity(db)) == before


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.slow
def test_bulk_work_is_undone_under_a_pool_and_under_a_checkpoint(db, table):
    seeded = content(db, table)
    with outsider(db) as pooled:
        pooled.execute(FEW.format(table))
        with wide(db):
            kept = content(db, table)
            for work in ("update {} set n = 7", "update {} set n = 8 where id = 1", "truncate {}"):
                with turn(db):
                    pooled.execute(work.format(table))
                assert content(db, table) == kept
        assert pooled.execute("select").fetchall() == [()]
    assert content(db, table) == seeded


def test_the_rows_of_a_child_that_came_and_went_are_not_put_back(db):
    before = content(db, "keyless")
    with turn(db):
        db.execute("create table child () inherits (keyless); insert into child values (-5, 0)")
        db.execute("delete from keyless where id in (-5, 1); drop table child")
    assert content(db, "keyless") == before


def test_with_nobody_connected_bulk_work_gets_the_quicker_clone(db):
    before, was = content(db, "keyed"), identity(db)
    with turn(db):
        db.execute("update keyed set n = 0")
    assert content(db, "keyed") == before
    assert identity(db) != was


def test_a_table_that_a_fixture_filled_is_undone_by_its_rows_too(leases):
    db = leases.open("create table old (id int primary key, n int)")
    db.execute("insert into old select n, n from generate_series(1, 3000) n; create table new as table old")
    with wide(db):
        for table in ("old", "new"):
            kept, untouched = content(db, table), f"select ctid from {table} where id = 9"
            place = db.committed(untouched)
            with turn(db):
                db.execute(FEW.format(table))
                assert db.rows("select from information_schema.seamkit_written where content is not null")
            assert (content(db, table), db.committed(untouched)) == (kept, place)
    assert db.rows("select count(*), to_regclass('new') from old") == [(0, None)]


def test_a_large_table_may_have_a_virtual_column(leases, server):
    if int(server.version.partition(".")[0]) < 18:
        pytest.skip("virtual columns came with version 18")
    virtual = "doubled int generated always as (n * 2) virtual"
    db = leases.open(f"{SCHEMA} alter table keyless add {virtual}; alter table parted add {virtual};")
    for table in TABLES:
        before = content(db, table)
        with turn(db):
            db.execute(f"alter table {table} add if not exists {virtual}" if table == "keyed" else "select")
            db.execute(FEW.format(table))
        assert content(db, table) == before
