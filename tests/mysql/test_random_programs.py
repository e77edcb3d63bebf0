"""After any program of writes, a reset gives the state that mysqldump saw before it."""

import random
import re
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pymysql
import pytest

VALUES = {
    "tinyint": ["-128", "0"],
    "bigint unsigned": ["18446744073709551615", "1"],
    "decimal(65, 30)": ["1.5", "-0.000000000000000000000000000001"],
    "float": ["1.2345678", "1.2345679", "3.4e38"],
    "double": ["0.1e0 + 0.2e0", "0.3e0", "5e-324"],
    "bit(64)": ["18446744073709551615", "18446744073709551614", "0"],
    "year": ["0", "2155"],
    "date": ["'0000-00-00'", "'2020-02-00'", "'9999-12-31'"],
    "time(6)": ["'-838:59:59'", "'00:00:00.000001'"],
    "datetime(6)": ["'2020-03-29 02:30:00.5'", "0"],
    "timestamp(3) null": ["'2038-01-19 03:14:07.999'", "0"],
    "char(3)": ["'a'", "'A'", "''"],
    "varchar(9) character set latin1": ["x'81'", "'a '", "'a'"],
    "varchar(9) character set utf16": ["'🙂'", "'null'"],
    "text character set sjis": ["x'815f'", "x'5c'"],
    "binary(2)": ["x'00'", "x'ff00'"],
    "mediumblob": ["repeat(x'00', 70000)", "''"],
    "enum('', '0', '2')": ["0", "1", "2", "3"],
    "set('a', 'b')": ["''", "'a,b'"],
    "json": ["json_array(12345.5)", "'[12345.5]'", "'null'", "json_object('at', time '01:00', 'b', x'00')"],
    "geometry": ["point(1, 2)", "st_geomfromtext('point(1 2)', 4326)"],
}
SHAPES = (
    "(id int auto_increment primary key, {columns})",
    "(id int, {columns}, key (id))",
    "(id int auto_increment primary key, {columns}) engine = MyISAM",
    "(id int auto_increment primary key, {columns}, twice int as (id is null) invisible)",
    "(id int auto_increment primary key, {columns}) partition by hash (id) partitions 2",
    "(id int primary key default 0, {columns}, half int as (id / 2) stored, secret int invisible default 1)",
    "(id int auto_increment primary key, {columns}) engine = MEMORY",
    "(id int auto_increment primary key, {columns}) engine = ARCHIVE",
    "(id int, {columns}, foreign key (id) references {other} (id) on delete cascade on update set null)",
)
OF_A_TABLE = (
    "delete from {table} limit 1",
    "delete from {table}",
    "update {table} set id = id + 7 limit 1",
    "truncate {table}",
    "alter table {table} truncate partition p0",
    "alter table {table} auto_increment = 500",
    "alter table {table} add more int default 3",
    "alter table {table} convert to character set latin1",
    "rename table {table} to spare, {other} to {table}, spare to {other}",
    "drop table {table}",
    "create trigger {table}_{n} before insert on {table} for each row set @fired = 1",
    "create trigger {table}_{n} after delete on {table} for each row delete from {other}",
    "drop trigger {table}_{n}",
    "create or replace view v{n} as select count(*) as n from {table}",
    "create procedure p{n}() delete from {table}",
    "call p{n}()",
    "drop procedure p{n}",
    "create event e{n} on schedule every 1 day starts '2037-01-01' do delete from {table}",
    "alter event e{n} disable",
    "alter database collate utf8mb4_bin",
    "alter database read only = {n}",
    "set foreign_key_checks = {n}",
)
OF_THE_SERVER = (
    "create database d{n}",
    "use d{n}",
    "use test",
    "drop database d{n}",
    "create user u{n} identified by 'secret{table}'",
    "alter user u{n} account lock",
    "create role r{n}",
    "grant r{n} to u0",
    "set default role all to u0",
    "grant select on test.* to r{n}",
    "grant execute on procedure test.p{n} to u0",
    "drop role r{n}",
    "drop user u{n}",
    "set global max_error_count = 1{n}",
    "set global character_set_server = latin1",
    "set persist long_query_time = 1.{n}",
    "reset persist",
)


def statements(dice, changes):
    """One step of a program. Many are refused by the server, which does no harm."""
    table, other = dice.sample(["a", "b", "c"], 2)
    kind = dice.choice(list(VALUES))
    if (roll := dice.random()) < 0.25:
        yield f"create table {table} " + dice.choice(SHAPES).format(columns=f"value {kind}", other=other)
        for value in (*VALUES[kind], "null"):
            yield f"insert into {table} (id, value) values ({dice.randrange(9)}, {value})"
    elif roll < 0.4:
        yield f"update {table} set value = {dice.choice(VALUES[kind])} limit 1"
        yield f"insert into {other} () values ()"
    else:
        yield dice.choice(changes).format(table=table, other=other, n=dice.randrange(2))


def run_program(db, dice, changes, steps):
    program = []
    with closing(db.connect(autocommit=True, sql_mode="NO_AUTO_VALUE_ON_ZERO")) as connection:
        for _ in range(steps):
            for statement in statements(dice, changes):
                with suppress(pymysql.Error):
                    connection.cursor().execute(statement)
                    program.append(statement)
    return program


def dump(db, whole):
    """By the server's own tool, and by plain queries for what that rounds or leaves out."""
    names = [db.database, *(name for (name,) in db.rows("show databases like 'd_'") if whole)]
    tool = Path(psutil.Process(db.server.pid).exe()).with_name("mysqldump")
    login = ["--no-defaults", f"-h{db.host}", f"-P{db.port}", f"-u{db.user}", f"-p{db.password}"]
    options = ["--hex-blob", "--routines", "--events", "--compact", "--no-tablespaces", "--skip-lock-tables"]
    text = subprocess.run(
        [tool, *login, *options, "--force", "--databases", *names], capture_output=True
    ).stdout
    assert b"CREATE DATABASE" in text
    # A table that is made again is worded with its columns' character sets spelt out.
    found = re.sub(rb" CHARACTER SET \w+(?= COLLATE)", b"", text).split(b"\n")
    exact = {"float": "value + 0e0", "enum": "value + 0", "json": "json_type(value->'$[0]')"}
    for database, table, kind in db.rows(
        "select table_schema, table_name, data_type from information_schema.columns join"
        " information_schema.tables using (table_schema, table_name) where table_schema in %s"
        " and column_name = 'value' order by 1, 2",
        [names],
    ):
        found.append(db.rows(f"select {exact.get(kind, 'hex(value)')} from {database}.{table}"))
    if whole:
        for table in ("user", "db", "role_edges", "default_roles", "procs_priv"):
            rows = db.rows(f"table mysql.{table}")
            found.append([[value for value in row if not hasattr(value, "year")] for row in rows])
        found += db.rows("show global variables") + db.rows("table performance_schema.persisted_variables")
    return found


def check(db, seed, whole):
    dice, changes = random.Random(seed), OF_A_TABLE + (OF_THE_SERVER if whole else ())
    dumps = [dump(db, whole)]
    for _ in range(2):
        run_program(db, dice, changes, 25)
        db.checkpoint()
        dumps.append(dump(db, whole))
    while dumps:
        expected = dumps.pop()
        for steps in (15, 3):
            program = run_program(db, dice, changes, steps)
            db.reset()
            assert dump(db, whole) == expected, program
        db.drop_checkpoint()


SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 60))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_workers_database_comes_back(leases, server, seed):
    check(leases(server=server), seed, whole=False)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_a_dedicated_server_comes_back(dedicated, seed):
    check(dedicated, 1000 + seed, whole=True)
