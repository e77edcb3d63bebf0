"""What a rehearsal sees Postgres do, statement by statement."""

from types import SimpleNamespace

import pytest

from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.postgres.rehearsal import PostgresRecipe, PostgresRehearser
from seamkit.spi import LeaseRequest
from seamkit.sql.rehearsal import pending_steps
from seamkit.sql.steps import Script, Step
from seamkit.sql.template import LoadedStep

SCHEMA = """
    create table owners (id bigint generated always as identity primary key, name varchar(20) not null);
    create table t (id serial primary key, owner bigint references owners, n int, code varchar(10),
        price numeric(8, 2), checked text check (checked is not null));
    create index t_code on t (code);
    create table parts (day date not null, n int) partition by range (day);
    create table parts_2030 partition of parts for values from ('2030-01-01') to ('2031-01-01');
    create table schema_migrations (version text);
"""


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    root = tmp_path_factory.mktemp("rehearsed")
    table = {"provider": "native", "services": {"postgres": {"migrations": {"sql": SCHEMA}}}}
    with Run(Project.from_table(root, table)) as run:
        lease = run.lease("postgres")
        request = LeaseRequest(lease.server, run.owner, workspace=run.workspace)
        rehearser = PostgresRehearser(lease, PostgresRecipe(request, run.services["postgres"].config, root))

        def upgrade(*files, first="", in_transaction=None):
            lease.reset()
            if first:
                lease.execute(first)
            scripts = [
                Script(f"{n}.sql", text, in_transaction=in_transaction) for n, text in enumerate(files)
            ]
            steps = pending_steps(
                [], [LoadedStep("migrations", Step(path="."), scripts)], rerun_programs=False
            )
            return rehearser.upgrade(steps, generate_rows=True)

        yield SimpleNamespace(run=upgrade, lease=lease)


@pytest.mark.parametrize(
    "files",
    [
        "alter table t alter code type varchar(50), alter price type numeric(12, 2)",
        "alter table t alter code type text",
        "alter table t add a int not null default 0, add b timestamptz default now()",
        "create table u (id int, t int references t); create index on u (t); insert into u values (1, 1)",
        "create table u (o bigint); alter table u add foreign key (o) references owners",
        "alter table t alter checked set not null",
        "alter table t add constraint c check (n > 0) not valid | alter table t validate constraint c",
        "alter table t add foreign key (n) references owners not valid",
        "create index concurrently i on t (n) | reindex index concurrently i | drop index concurrently i",
        "create unique index concurrently i on t (n) | alter table t add unique using index i",
        "alter table t add a int | update t set a = n",
        "update t set n = 2; alter table t add a int",
        "alter table t drop n; alter table t rename code to label; drop index t_code",
        "alter table owners add a int; insert into t (owner, checked) values (1, '')",
        "alter table owners add a int; select from owners where id = 1",
        "truncate t; create index on t (n)",
        "lock table schema_migrations; update schema_migrations set version = '2'",
        "alter table owners add a int; update t set n = 1",
    ],
)
def test_harmless_migrations_pass(upgrade, files):
    result = upgrade.run(*files.split("|"))
    assert (result.failure, result.blocks, result.notes) == (None, [], [])


@pytest.mark.parametrize(
    ("before", "statement", "expected"),
    [
        ("", "alter table t alter n type bigint", "rewrites t ACCESS EXCLUSIVE"),
        ("", "alter table t add u uuid default gen_random_uuid()", "rewrites t ACCESS EXCLUSIVE"),
        (
            "",
            "do $$ begin execute 'alter table t alter n type bigint'; end $$",
            "rewrites t ACCESS EXCLUSIVE",
        ),
        ("", "create index on t (n)", "scans t SHARE"),
        ("", "alter table t alter n set not null", "scans t ACCESS EXCLUSIVE"),
        ("", "alter table t add unique (n)", "scans t ACCESS EXCLUSIVE"),
        ("", "alter table t add foreign key (n) references owners", "scans t SHARE ROW EXCLUSIVE"),
        (
            "alter table t add constraint c check (n > 0) not valid;",
            "alter table t validate constraint c",
            "scans t ACCESS EXCLUSIVE",
        ),
        ("alter table t add a int;", "update t set a = n where id > 99", "updates t ACCESS EXCLUSIVE"),
        ("lock table t in share mode;", "delete from t where n = 7", "deletes from t SHARE"),
        ("alter table t add a int;", "select count(n) from t", "scans t ACCESS EXCLUSIVE"),
        (
            "lock table t; create table u (n int);",
            "insert into u select n from t",
            "scans t ACCESS EXCLUSIVE",
        ),
        ("", "vacuum full t", "rewrites t ACCESS EXCLUSIVE"),
        ("", "reindex table t", "indexes t SHARE"),
        ("", "create index on parts (n)", "scans parts_2030 SHARE"),
    ],
)
def test_work_under_a_lock_is_named(upgrade, before, statement, expected):
    [block] = upgrade.run("select 1", f"{before} {statement}").blocks
    assert f"{block.work} {block.table} {block.lock}" == expected
    assert (block.statement.text, block.statement.files) == (statement, ["1.sql"])
    assert block.locked_by == (before and before.partition(";")[0] + ";")


@pytest.mark.parametrize(
    ("sql", "is_doubtful"),
    [
        ("alter table t add a text not null", False),
        ("update t set n = 2; alter table t add a text; alter table t alter a set not null", False),
        ("alter table t add a int default 0 check (a > 0)", False),
        ("alter table parts add a text not null", False),
        ("alter table t alter code type uuid using code::uuid", True),
        ("alter table t add check (code like '%@%')", True),
        (
            "alter table t add a int; update t set a = nullif(n, 1); alter table t alter a set not null",
            True,
        ),
        ("alter table t add constraint c check (n > 5) not valid; alter table t validate constraint c", True),
        ("do $$ begin execute 'alter table t add a text not null';end $$", False),
        ("insert into t (id, checked) values (1, '')", True),
    ],
)
def test_a_failure_counts_only_if_any_row_would_cause_it(upgrade, sql, is_doubtful):
    result = upgrade.run(sql)
    assert result.failure.text.rstrip(";") == sql.rpartition("; ")[2]
    assert result.failure_is_doubtful == is_doubtful


def test_rows_are_generated_for_awkward_tables_or_the_table_is_named(upgrade):
    tables = """
        create type mood as enum ('sad', 'glad');
        create domain email as text check (value like '%@%');
        create table a (id uuid primary key default gen_random_uuid(), b uuid not null, m mood, e email,
            tags text[], data jsonb, ip inet, span tstzrange, bits bytea,
            "100% odd" char(3) check (length("100% odd") = 3),
            state text check (state in ('new', 'old')), starts date, ends date, check (starts < ends),
            n int check (n between 10 and 20), twice int generated always as (2 * n) stored);
        create table b (id uuid primary key default gen_random_uuid(), a uuid not null references a);
        alter table a add foreign key (b) references b;
        create table either (x int, y int, check ((x is null) <> (y is null)));
        create table impossible (x text not null check (md5(x) = 'f'));
    """
    [note] = upgrade.run("select 1", first=tables).notes
    assert note.startswith("no row could be generated for impossible")
    assert upgrade.lease.rows("select a is not null from a join b on (a.b, a.id) = (b.id, b.a)") == [(True,)]
    assert upgrade.lease.count("either") == 1


def test_a_file_gets_the_transaction_that_its_tool_gives_it(upgrade):
    backfill = "alter table t add a int; update t set a = n"
    assert upgrade.run(backfill, in_transaction=True).blocks
    assert not upgrade.run(backfill, in_transaction=False).blocks
    failure = upgrade.run("create index concurrently on t (n)", in_transaction=True).failure
    assert "cannot run inside a transaction block" in failure.error


def folder(path, **files):
    return [
        LoadedStep(
            "migrations",
            Step(path=path),
            [Script(f"{path}/{name}.sql", text) for name, text in files.items()],
        )
    ]


def test_only_what_a_deployment_would_run_is_pending():
    old = folder("old", V1__a="a", V3__c="c", R__same="r", R__view="v", afterMigrate="m")
    new = folder(
        "new", V1__renamed="a", V2__b="b", V3__c="edited", R__same="r", R__view="w", afterMigrate="m"
    )
    [pending] = pending_steps(old, new, rerun_programs=False)
    assert [script.text for script in pending.scripts] == ["b", "w", "m"]
