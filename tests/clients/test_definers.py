"""A MySQL script's DEFINER clauses are left out, however they are written."""

from contextlib import closing

from support.leases import open_lease

CLAUSES = [
    *("DEFINER=`shop`@`%`", "DEFINER = `shop` @`%`", "definer='shop'@'%'", 'Definer = "the shop"@"10.%"'),
    *("DEFINER=shop@localhost", "DEFINER=shop@10.0.0.1", "DEFINER = shop", "DEFINER='o''hara; jr'"),
    *("DEFINER=CURRENT_USER", "DEFINER = current_user()", "DEFINER\n=\n/* who */ `a``b`@'%' -- why\n"),
]
KINDS = [
    "create or replace algorithm = merge {clause} sql security definer view v{n} as select {n}",
    "/*!50001 CREATE ALGORITHM=UNDEFINED */\n/*!50013 {clause} */\n/*!50001 VIEW w{n} AS select 1 */",
    "alter {clause} view v{n} as select {n}",
    "create {clause} trigger t{n} before insert on notes for each row begin set @a = 1; set @b = 2; end",
    "create /* old */ {clause} function f{n}() returns int no sql begin set @a = 1; return {n}; end",
    "create {clause} procedure p{n}() begin select 1; select 2; end",
    "create {clause} event e{n} on schedule every 1 year disable do select 1",
    "alter {clause} event e{n} do begin select 1; select 2; end",
]
TEXT = "CREATE DEFINER=`shop`@`%` VIEW"


def test_every_spelling_goes_and_text_that_looks_like_one_stays(servers, tmp_path):
    statements = [
        "create table notes (definer text)",
        *(kind.format(clause=clause, n=n) for n, clause in enumerate(CLAUSES) for kind in KINDS),
        f"replace into notes set definer = '{TEXT}'",
        f"prepare made from '{TEXT} prepared AS select 1'",
        "execute made",
    ]
    definers = " union ".join(
        f"select definer from information_schema.{kind}s where {column}_schema = database()"
        for kind, column in {
            "view": "table",
            "trigger": "trigger",
            "routine": "routine",
            "event": "event",
        }.items()
    )
    with closing(
        open_lease(servers("mysql"), tmp_path, "mysql", migrations={"sql": ";\n".join(statements)})
    ) as db:
        assert db.rows(definers) == [(f"{db.user}@%",)]
        assert db.rows("select definer, f3() from notes, v3, prepared") == [(TEXT, 3)]
