"""Reads from the server which statements its clients have sent, and which locks they hold.

A reset uses this to tell whether a test sent any request, and which parts of the state need comparing.
"""

import re
from typing import NamedTuple

import pymysql
from pymysql.constants import ER

from seamkit.services.mysql import OWN_USER
from seamkit.services.mysql.admin import Admin

#: The number of statements of each kind, such as "insert" or "create_table".
Counts = dict[str, int]
#: By account and kind of statement: how many there were, their time, and the rows that they changed.
_Totals = dict[tuple[str, str], tuple[int, int, int]]

#: Regular expressions that match the start of a kind of statement.
DEFINING = "create|alter|drop|rename|truncate|import|optimize|repair"
WRITING = f"{DEFINING}|insert|replace|update|delete|load|grant|revoke|set_password|(un)?install|xa_commit"
#: A prepared statement, or one of a stored program. Only the server's counters show its real kind.
INDIRECT = "Execute|execute_sql|stmt"

# What drivers and pools send by themselves.
_NO_REQUESTS = ("Ping", "Quit", "Connect", "Sleep", "new_packet")
_COUNTERS = r"show global status where variable_name like 'Com\_%' and value <> '0'"
_USERS_IF_INSTRUMENTED = """
    select user from performance_schema.users where user is not null and (
        select count(*) from performance_schema.setup_consumers where enabled = 'YES' and name in (
            'global_instrumentation', 'thread_instrumentation',
            'events_statements_current', 'events_transactions_current'
        )
    ) = 4 and not exists (
        select 1 from performance_schema.setup_instruments where enabled = 'NO'
        and (name like 'statement/sql/%' or name like 'statement/com/%' or name like 'statement/abstract/%'
        or name in ('statement/sp/stmt', 'transaction', 'wait/lock/metadata/sql/mdl'))
    ) and not exists (select 1 from performance_schema.setup_actors where enabled = 'NO')
"""
_USER_TOTALS = """
    select user, event_name, count_star, sum_timer_wait, sum_rows_affected
    from performance_schema.events_statements_summary_by_user_by_event_name where user = %s and count_star
"""

_SESSIONS = """
    select processlist_id, threads.thread_id, processlist_user, processlist_db, statement.event_id,
    processlist_command <> 'Sleep' or (statement.event_id is not null and statement.end_event_id is null),
    if(state = 'ACTIVE', transaction.event_id, null),
    number_of_savepoints - number_of_release_savepoint, number_of_rollback_to_savepoint
    from performance_schema.threads
    left join performance_schema.events_statements_current statement
    on statement.thread_id = threads.thread_id and statement.nesting_event_level = 0
    left join performance_schema.events_transactions_current transaction
    on transaction.thread_id = threads.thread_id
    where name = 'thread/sql/one_connection' and processlist_id <> connection_id()
    and processlist_user is not null
"""

_PROCESSES = """
    select id, 0, user, db, null, command <> 'Sleep', null, 0, 0 from information_schema.processlist
    where id <> connection_id()
"""

_LOCKS = """
    select owner_thread_id, object_type, ifnull(object_schema, ''), ifnull(object_name, ''), lock_type
    from performance_schema.metadata_locks where lock_status = 'GRANTED'
"""


class StatementCounter:
    """Counts the statements of one lease's clients, by their account `user`.

    `user` is empty where the server cannot count them apart. On a server that seamkit started, every account
    that is not another lease's counts too.
    """

    def __init__(self, admin: Admin, user: str) -> None:
        self._admin = admin
        self._user = user
        self._others_statements: int | None = None
        self._totals: _Totals = {}

    def is_quiet(self) -> bool:
        """Whether no client of the server has sent anything since this was last asked."""
        [(_, total)] = self._admin.rows("show global status like 'Queries'")
        before, self._others_statements = self._others_statements, int(total) - self._admin.sent
        return before == self._others_statements

    def forget_total(self) -> None:
        """Make the next `is_quiet` return False, after the server's count may have started again."""
        self._others_statements = None

    def read(self) -> Counts | None:
        """The statements that were sent since the last `read`. None where that is not known."""
        before, now = self._totals, self._read_totals()
        if _has_fallen(before, now):  # So it may seem while a closed connection's counts pass to its account.
            now = self._read_totals()
        self._totals = now
        # A lease has logged in at least once, so nothing, or less than before, means a cleared count.
        if not now or _has_fallen(before, now):
            return None
        sent: Counts = {}
        for key, (count, time, rows) in now.items():
            earlier_count, earlier_time, earlier_rows = before.get(key, (0, 0, 0))
            kind = key[1].rpartition("/")[2]
            # The time shows a count that was cleared and has come to the same number again.
            if kind in _NO_REQUESTS or (count, time) == (earlier_count, earlier_time):
                continue
            if rows == earlier_rows and count > earlier_count and re.fullmatch("update|delete", kind):
                kind = "select"  # It changed no row.
            elif rows != earlier_rows and re.match(INDIRECT, kind):
                sent.setdefault("update", 0)
            sent[kind] = sent.get(kind, 0) + count - earlier_count
        return sent

    def _read_totals(self) -> _Totals:
        if not self._user:
            return {}
        users = [
            user
            for user in self._admin.column(_USERS_IF_INSTRUMENTED)
            if user == self._user
            or (self._admin.address.managed and not re.fullmatch(rf"{OWN_USER}|seamkit_[0-9a-f]{{16}}", user))
        ]
        found = self._admin.rows(" union all ".join([_USER_TOTALS] * len(users)), *users) if users else []
        return {(user, name): (count, time, rows) for user, name, count, time, rows in found}


def _has_fallen(before: _Totals, now: _Totals) -> bool:
    return any(now.get(key, (0,))[0] < before[key][0] for key in before)


def server_counts(admin: Admin) -> Counts:
    """Count all clients' statements, also in prepared statements and stored programs. Nobody can clear it."""
    return {name.removeprefix("Com_"): int(value) for name, value in admin.rows(_COUNTERS)}


def kinds_sent_between(before: Counts, now: Counts) -> set[str]:
    """The kinds of statement that were sent between two readings of `server_counts`."""
    return {kind for kind, count in now.items() if count != before.get(kind)}


def is_observable(admin: Admin) -> bool:
    """Whether the performance schema records statements, transactions and locks, and `admin` may read it."""
    try:
        return bool(admin.rows(_USERS_IF_INSTRUMENTED))
    except pymysql.OperationalError as error:
        if error.args[0] not in (ER.TABLEACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR):
            raise
        return False


class Lock(NamedTuple):
    """A connection's hold on a table, on a name, or on the whole server."""

    kind: str
    database: str
    name: str
    mode: str

    @property
    def writes(self) -> bool:
        """Whether it keeps other connections from writing."""
        return self.kind != "SCHEMA" and (
            self.kind in ("GLOBAL", "BACKUP LOCK")
            or self.mode not in ("SHARED", "SHARED_HIGH_PRIO", "SHARED_READ")
        )

    @property
    def outlasts_transactions(self) -> bool:
        """Whether the lock was taken explicitly, so that a rollback does not release it."""
        by_lock_tables = self.mode in ("SHARED_READ_ONLY", "SHARED_NO_READ_WRITE")
        return by_lock_tables or self.kind in ("USER LEVEL LOCK", "LOCKING SERVICE", "GLOBAL", "BACKUP LOCK")


class Session(NamedTuple):
    """One client's connection, as the server sees it."""

    id: int
    thread: int
    user: str
    database: str | None
    #: A number that changes with each statement. None where the server does not tell.
    statement: int | None
    is_busy: bool
    #: The number of its open transaction, and how many savepoints and rollbacks to one that has had.
    transaction: int | None
    savepoints: int
    savepoint_rollbacks: int
    locks: frozenset[Lock] = frozenset()

    def describe(self) -> str:
        """Name the connection and what it held, for a warning."""
        names = sorted({lock.name or "the server" for lock in self.locks if lock.kind != "SCHEMA"})
        return f"connection {self.id}, which held {', '.join(names) or 'a transaction'}"


def list_sessions(admin: Admin, *, observable: bool) -> list[Session]:
    """Every other connection to the server, without its locks."""
    return [Session(*row) for row in admin.rows(_SESSIONS if observable else _PROCESSES)]


def add_locks(admin: Admin, sessions: list[Session]) -> list[Session]:
    """The same connections, with the locks that the performance schema shows for them."""
    if not sessions:
        return []
    locks: dict[int, set[Lock]] = {}
    for thread, *lock in admin.rows(_LOCKS):
        locks.setdefault(thread, set()).add(Lock(*lock))
    return [session._replace(locks=frozenset(locks.get(session.thread, ()))) for session in sessions]
