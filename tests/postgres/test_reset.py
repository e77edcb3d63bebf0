"""After any work and a reset, pg_dump cannot tell the database from its template."""

from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.postgres import Leases, dump, identity, outsider, turn

ODD = '"Odd ""schema"" 100%"."ta\'ble; {%s} é"'
#: Undone in place, so that pooled connections survive.
CHEAP = {
    "insert": "insert into accounts (name) values ('new'); insert into empty default values",
    "update": "update accounts set balance = balance + 1 where name = 'bob'",
    "upsert": "insert into accounts (name) values ('ada') on conflict (name) do update set mood = 'poor'",
    "delete through circular keys": "delete from accounts where name = 'ada'",
    "self reference": "insert into empty values (100, null), (101, 100)",
    "truncate": "truncate accounts restart identity cascade",
    "write through a view": "update rich set balance = 99",
    "rolled back insert": "begin; insert into payments (account, amount) values (1, 1); rollback",
    "nextval": "select nextval('unused'), nextval('descending'), nextval('set_ahead')",
    "setval": "select setval('unused', 9, false), setval('payments_id_seq', 2, false)",
    "setval that calls": "select setval('set_ahead', 1)",
    "cached sequence": "select nextval('cached')",
    "restart": "alter sequence payments_id_seq restart",
    "triggers that always fire": "delete from watched; insert into watched values (2)",
    "rule that always fires": "insert into ruled values (2); update ruled set n = n + 1",
    "partitions": "insert into events (day) values (2), (60); update events set day = 70 where day = 1",
    "one partition": "delete from events_latest",
    "inheritance": "update animals set name = 'x'",
    "odd names": f"delete from {ODD}; insert into {ODD} default values",
    "no columns": "delete from no_columns",
    "unlogged": "insert into scratch (n) values (2); delete from scratch where n = 1",
    "every kind of value": "delete from kinds",
    "insert beside many rows": "insert into many select max(id) + 1, 0 from many",
    "refresh": "update accounts set balance = 1; refresh materialized view totals",
    "refresh concurrently": "update accounts set balance = 2; refresh materialized view concurrently totals",
    "first refresh": "refresh materialized view unfilled",
    "new large object": "select lo_from_bytea(0, 'new')",
    "DDL that changes nothing": "create table if not exists many (); create table x (); drop table x",
    "temporary table": "create temp table brief (n text) on commit drop",
    "analyze": "analyze accounts",
}
#: `{}` is the database's name.
COSTLY = {
    "new table": "create table extra (n int)",
    "dropped table": "drop table empty",
    "dropped type": "drop type mood cascade",
    "new column": "alter table accounts add note text",
    "new body": "create or replace function audit() returns trigger language plpgsql as 'begin end'",
    "grant": "grant select on accounts to public",
    "comment": "comment on table accounts is 'x'",
    "sequence's step": "alter sequence unused increment 2",
    "disabled trigger": "alter table accounts disable trigger ordinary",
    "storage of long values": "alter table accounts set (toast.autovacuum_enabled = off)",
    "cluster": "cluster many using many_pkey",
    "failed concurrent index": "create unique index concurrently on watched (n)",
    "drop concurrently": "drop index concurrently totals_name_idx",
    "whole schema": "drop schema public cascade",
    "setting": "alter database {} set work_mem = '5MB'",
    "read-only database": "alter database {} set default_transaction_read_only = on",
    "role's setting": "alter role current_user in database {} set work_mem = '5MB'",
    "database grant": "revoke temp on database {} from public",
    "database comment": "comment on database {} is 'mine'",
    "stale view": "refresh materialized view stale",
    "seeded large object": "select lo_put(4242, 0, 'X')",
    "unlinked large object": "select lo_unlink(4242)",
}
AS_SUPERUSER = {
    "as a replica": "set session_replication_role = replica; delete from payments; delete from accounts",
    "DDL as a replica": "set session_replication_role = replica; create table extra ()",
    "all triggers off": (
        "alter table many disable trigger all; delete from many; alter table many enable trigger all"
    ),
    "event trigger off": "alter event trigger seamkit_note_ddl disable; create table extra ()",
    "as another role": "set role pg_write_all_data; delete from scratch",
}


class Subject:
    def __init__(self, server, lease):
        self.lease = lease
        self._server = server
        self._seeded = self._dump()

    def run(self, *statements):
        with turn(self.lease), outsider(self.lease) as connection:
            for statement in statements:
                with suppress(psycopg.Error):
                    connection.execute(statement.replace("{}", self.lease.database))

    def check(self, *, ordered=True):
        __tracebackhide__ = True
        arrange = list if ordered else sorted
        assert arrange(self._dump()) == arrange(self._seeded)

    def _dump(self):
        return dump(self._server, self.lease.url)


@pytest.fixture(scope="module", params=["superuser", "createdb"])
def subject(request, tmp_path_factory, server, bridged, as_role):
    seen = bridged if request.param == "superuser" else as_role("createdb")
    with Leases(tmp_path_factory.mktemp("reset"), seen) as leases:
        yield Subject(server, leases.open(Path(__file__).with_name("awkward.sql").read_text("utf-8")))


@pytest.mark.parametrize("work", CHEAP)
def test_rows_are_undone_in_place(subject, work):
    with outsider(subject.lease) as pooled:
        with turn(subject.lease):
            pooled.execute(CHEAP[work])
        assert pooled.execute("select count(*) from accounts").fetchone() == (3,)
    subject.check()


# Both roles notice these by the same queries, so the slower one takes a sample.
@pytest.mark.parametrize(
    ("subject", "work"),
    [("superuser", work) for work in COSTLY]
    + [
        ("createdb", work)
        for work in ("new table", "dropped table", "grant", "setting", "seeded large object")
    ],
    indirect=["subject"],
    scope="module",
)
def test_anything_else_is_undone_too(subject, work):
    subject.run(COSTLY[work])
    subject.check()


@pytest.mark.parametrize("subject", ["superuser"], indirect=True)
@pytest.mark.parametrize("work", AS_SUPERUSER)
def test_a_superuser_cannot_write_unnoticed(subject, work):
    with turn(subject.lease), outsider(subject.lease) as connection:
        connection.execute(AS_SUPERUSER[work])
    subject.check()


def test_a_large_seeded_table_gets_back_just_its_missing_rows(subject):
    before = identity(subject.lease)
    for _ in range(2):
        subject.run(
            "update many set n = -n where id < 5",
            "delete from many where id = 9",
            "insert into many values (0)",
        )
        subject.check(ordered=False)
    assert identity(subject.lease) == before
    with turn(subject.lease, isolation="clone"):  # Puts the rows in order again, for other tests.
        pass


def test_a_pooled_connection_forgets_the_sequence_values_it_had_cached(subject):
    with outsider(subject.lease) as pooled:
        for _ in range(3):
            with turn(subject.lease):
                assert pooled.execute("select nextval('cached')").fetchone() == (1,)


def test_copy_is_undone(subject):
    with turn(subject.lease), subject.lease.connection.cursor().copy("copy events (day) from stdin") as copy:
        copy.write("3\n30\n")
    subject.check()


def _random_work(subject, tests):
    for statements in tests:
        subject.run(*statements)
    subject.check(ordered=False)


_CHEAP = st.sampled_from([*CHEAP.values(), "update many set n = 0 where id % 7 = 0", "vacuum full accounts"])
_ANY = st.one_of(*[_CHEAP] * 2, _CHEAP.map("begin; {}; rollback".format), st.sampled_from([*COSTLY.values()]))
_TESTS = st.lists(st.lists(_CHEAP, max_size=8) | st.lists(_ANY, max_size=4), min_size=1, max_size=4)
_SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@settings(_SEEDED, max_examples=8)
@given(_TESTS)
@pytest.mark.slow
def test_random_work_leaves_the_same_dump(subject, tests):
    _random_work(subject, tests)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@settings(_SEEDED, max_examples=300)
@given(_TESTS)
def test_much_random_work_leaves_the_same_dump(subject, tests):
    _random_work(subject, tests)
