"""The anomalies of the SQL manuals, and each kind of lock. test_races.py runs this on Postgres and MySQL."""

from contextlib import closing, suppress
from functools import partial

import psycopg
import pymysql
import pytest

LEVELS = ["read uncommitted", "read committed", "repeatable read", "serializable"]
#: How many of the levels, from the weakest, allow each anomaly.
ALLOWED = {
    "postgres": {"dirty_read": 0, "read_skew": 2, "phantom": 2, "lost_update": 2, "write_skew": 3},
    "mysql": {"dirty_read": 1, "read_skew": 2, "phantom": 2, "lost_update": 3, "write_skew": 3},
}
REFUSALS = psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected, pymysql.OperationalError


@pytest.fixture
def kind(sql):
    return "mysql" if sql.url.startswith("mysql") else "postgres"


@pytest.fixture
def session(sql, kind):
    """Runs a function on a new connection with the driver's defaults, which for PyMySQL prefer TLS."""

    def run(work):
        login = {"user": sql.user, "password": sql.password, "database": sql.database}
        connect = partial(pymysql.connect, host=sql.host, port=sql.port, **login)
        with closing(connect() if kind == "mysql" else psycopg.connect(sql.url)) as db:
            cursor = db.cursor()

            def ask(statement):
                cursor.execute(statement)
                return cursor.fetchone()[0] if cursor.description else None

            result = work(ask)
            db.commit()
            return result

    return lambda work: partial(run, work)


def balance(ask, account):
    return ask(f"select balance from account where id = {account}")


def dirty_read(committed):
    def undone(ask):
        ask("update account set balance = 0 where id = 1")
        ask("rollback")

    return [undone, lambda ask: balance(ask, 1)], lambda results: results[1] == 0


def read_skew(committed):
    def move(ask):
        ask("update account set balance = balance + case id when 1 then -5 else 5 end")

    return [move, lambda ask: balance(ask, 1) + balance(ask, 2)], lambda results: results[1] in (195, 205)


def phantom(committed):
    def count_twice(ask):
        return ask("select count(*) from account") != ask("select count(*) from account")

    return [lambda ask: ask("insert into account values (3, 0)"), count_twice], lambda results: results[1]


def lost_update(committed):
    def deposit(ask):
        ask(f"update account set balance = {balance(ask, 1) + 10} where id = 1")
        return True

    return [deposit, deposit], lambda results: all(results) and committed() != 220


def write_skew(committed):
    def withdraw(account, ask):
        if ask("select sum(balance) from account") >= 150:
            ask(f"update account set balance = balance - 150 where id = {account}")

    return [partial(withdraw, 1), partial(withdraw, 2)], lambda results: committed() < 0


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("anomaly", [dirty_read, read_skew, phantom, lost_update, write_skew])
def test_an_anomaly_is_found_where_the_server_allows_it(sql, kind, session, race_sweep, anomaly, level):
    works, has_happened = anomaly(lambda: sql.committed("select sum(balance) from account")[0][0])

    def transaction(work):
        with suppress(*REFUSALS):
            return session(lambda ask: ask(f"set transaction isolation level {level}") or work(ask))()

    found = [
        has_happened(race.run(*(partial(transaction, work) for work in works))) for race in race_sweep(sql)
    ]

    assert not any(found[:2]), "the serial orders"
    assert any(found) == (LEVELS.index(level) < ALLOWED[kind][anomaly.__name__])


LOCKS = {
    "row": ("select id from account where id = 1 for update",) * 2,
    "table": ("lock table account", "lock tables account write"),
    "advisory": ("select pg_advisory_lock(7)", "select get_lock(md5(database()), 60)"),
}


@pytest.mark.parametrize("lock", LOCKS)
def test_the_server_says_who_waits_for_whom(sql, kind, session, race_sweep, lock):
    def deposit(ask):
        ask(LOCKS[lock][kind == "mysql"])
        ask(f"update account set balance = {balance(ask, 1) + 10} where id = 1")

    traces = ""
    for race in race_sweep(sql, preemptions=1):
        race.run(session(deposit), session(deposit))
        assert sql.committed("select balance from account where id = 1") == [(120,)]
        traces += race.trace()

    for holder in (1, 2):
        assert f"{LOCKS[lock][kind == 'mysql']}    <-- waits for actor {holder}" in traces


def test_a_unique_index_makes_an_insert_wait(sql, session, race_sweep):
    insert = session(lambda ask: ask("insert into account values (3, 0)"))
    traces = ""
    for race in race_sweep(sql):
        results = race.run(insert, insert, return_exceptions=True)
        [error] = filter(None, results)
        assert isinstance(error, psycopg.IntegrityError | pymysql.IntegrityError)
        traces += race.trace()
    assert "(3, 0)    <-- waits for actor 1" in traces


def test_a_deadlock_is_the_servers_own_error(sql, session, race_sweep):
    def update(*accounts):
        return session(
            lambda ask: [ask(f"update account set balance = 0 where id = {at}") for at in accounts]
        )

    errors = [
        str(result).lower()
        for race in race_sweep(sql, preemptions=1)
        for result in race.run(update(1, 2), update(2, 1), return_exceptions=True)
        if isinstance(result, Exception)
    ]
    assert ["deadlock" in error for error in errors] == [True, True]


def test_three_actors_queue_for_one_row(sql, session, race_sweep):
    deposit = session(lambda ask: ask("update account set balance = balance + 10 where id = 1"))
    for race in race_sweep(sql, preemptions=1):
        race.run(deposit, deposit, deposit)
        assert sql.committed("select balance from account where id = 1") == [(130,)]
    assert race.number == 30
