"""Finds the statements in a connection to Postgres, for faults and races, and asks which of them wait."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

import psycopg

from seamkit.network.dialect import KEPT, WHOLE, Dialect, Frames, LockWaits, Retraction, Unnoticeable, words
from seamkit.services.postgres.activity import LogEntry
from seamkit.services.postgres.admin import Admin
from seamkit.spi.lease import OWN_PREFIX

_READY = b"Z\0\0\0\5"
_BACKEND_KEY = re.compile(rb"(?s)K\0\0\0[\x0c-\xff](....)")
_ASKS_FOR_TLS = bytes.fromhex("0000000804d2162f")
# The statements that drivers, pools and ORMs send by themselves, mostly on a new connection.
_CHATTER = re.compile(
    rb"""(?isx)
    | (?-i:SELECT\ 1)  # a pool's ping, as SQLAlchemy and Django spell it
    | (deallocate|show)\s.* | set\s(?!\s*(local|transaction|constraints)\b).*
    | select\ (pg_catalog\.version\(\)|current_schema\(\)|set_config\('TimeZone',[^()]*\))
    | (?-i:select\ pg_catalog\.current_database\(\))  # seamkit, as a lease connects to a bridged server
    # asyncpg, as it takes a connection back into its pool and as it meets a new type
    | (?-i:SELECT\ pg_advisory_unlock_all\(\)|CLOSE\ ALL|UNLISTEN\ \*|RESET\ ALL)
    | select\s+(current_setting\('jit'\)\ as\ cur,\s+)?set_config\('jit',[^()]*\)(\ as\ new)?
    | with\ recursive\ typeinfo_tree\(.*
    # psycopg and psycopg2, as they look a type up
    | select\s+(typname\ as\ name,\ oid,\ typarray\ as\ array_oid|t\.oid,\ typarray\s+from\ pg_type\ t)\b.*
    """
)
_BEGINS = re.compile(r"(?i)begin[\w\s]*;?")
_ROLLS_BACK = re.compile(r"(?i)rollback;?")
_PSYCOPG_SAVEPOINT = re.compile(r'SAVEPOINT "_pg3_\d+"')
_ENDS = re.compile(r"(?i)(commit|rollback|end|abort)( work| transaction)?;?")
_OPENS = re.compile(r"(?i)(begin|start transaction)[\w\s,]*;?")
_ARRANGES = re.compile(r"(?i)(set transaction|savepoint|release) [^;]*;?")
_LOCK_WAITS = """
    select pid, pg_blocking_pids(pid) || pg_safe_snapshot_blocking_pids(pid) from pg_stat_activity
    where datname = %s
"""
_COPIES_IN = re.compile(rb"(?is)\s*copy\b.*\bfrom\s+stdin\b")


class PostgresDialect(Dialect):
    """A request is a simple query, or the statements that are executed up to a Sync or Flush."""

    def __init__(self) -> None:
        self._frames = Frames(5, _size, WHOLE)
        self._statements: dict[bytes, bytes] = {}
        self._portals: dict[bytes, bytes] = {}
        self._unsynced: list[str] = []
        self._executed: list[str] = []
        self._copy = ""
        self._latest = self._before_latest = ""
        self._is_pinged = self._is_looking_type_up = False
        self._ends_in_ready = True
        self._tail = b""
        #: Whether a statement has run since a transaction last began or ended, and whether one awaits a Sync.
        self._has_worked = self._has_unanswered = False
        self._is_open = False

    def requests(self, data: bytes) -> list[str]:
        """The SQL text, without parameters, of each request that these bytes from the client complete."""
        names: list[str] = []
        self.begun, self.expects_reply, self._executed = "", False, []
        for message in self._frames.feed(data):
            kind = message[:1]
            first, second, *_ = *message[5:].split(b"\0", 2), b""
            if kind == b"P":
                self._statements[first] = second
                self._begin(second)
            elif kind == b"B":
                self._portals[first] = self._statements.get(second, second)
                self._begin(self._portals[first])
            elif kind == b"C":
                self._statements.pop(first[1:] if first[:1] == b"S" else b"?", None)
            elif kind in b"EQ":
                self._execute(first if kind == b"Q" else self._portals.get(first, first))
            elif kind == b"c":
                self._unsynced.append(self._copy)
            if kind in b"QSc" or (kind == b"H" and self._has_unanswered):
                self.expects_reply, self._ends_in_ready = True, kind != b"H"
                self.begun = "" if self._unsynced else self.begun
                names += self._unsynced
                self._unsynced = []
            self.expects_reply |= kind in b"\0p"  # a login
            self._has_unanswered = kind in b"PBDEC"
        return names

    def to_record(self, names: list[str]) -> list[str]:
        """Each statement as it is sent, since a pipeline's Sync may come after the block."""
        return [name for name in self._executed if not name.startswith(OWN_PREFIX)]

    def answers(self, data: bytes) -> bool:
        """Whether these bytes end the reply. Rows can come before the commit; ReadyForQuery comes after."""
        if self.session is None and (key := _BACKEND_KEY.search(data)):
            self.session = int.from_bytes(key[1])
        edge, self._tail = self._tail + data[:4], (self._tail + data[-4:])[-4:]
        return not self._ends_in_ready or _READY in edge or _READY in data

    def refusal_of_tls(self, data: bytes) -> bytes:
        """Refuse the SSLRequest with which a client begins."""
        return b"N" if self.session is None and data == _ASKS_FOR_TLS else b""

    def _begin(self, sql: bytes) -> None:
        """Parsing or binding a statement already locks its tables, and takes the transaction's snapshot."""
        if (name := _read(sql)[0]) and self._is_noticeable(name):
            self.begun = name

    def _is_noticeable(self, name: str) -> bool:
        if _ENDS.fullmatch(name):
            return self._has_worked
        return not (_OPENS.fullmatch(name) or _ARRANGES.fullmatch(name))

    def _execute(self, sql: bytes) -> None:
        name, copies_in = _read(sql)
        self._begin(sql)
        is_noticeable = bool(name) and self._is_noticeable(name)
        if _ENDS.fullmatch(name) or (_OPENS.fullmatch(name) and not self._is_open):
            self._has_worked, self._is_open = False, not _ENDS.fullmatch(name)
        else:
            self._has_worked |= is_noticeable
        if copies_in:
            self._copy = name  # it takes effect when its rows end
            self._executed.append(name)
        elif not name:
            # psycopg looks a type up inside a savepoint, as on SQLAlchemy's first connection.
            if _PSYCOPG_SAVEPOINT.fullmatch(self._latest) and b"typarray" in sql:
                self._retract_latest()
                self._latest, self._is_looking_type_up = self._before_latest, True
            # SQLAlchemy pings asyncpg's connections with an empty statement in a transaction of its own.
            self._is_pinged = bool(_BEGINS.fullmatch(self._latest))
            return
        elif self._is_looking_type_up and name.startswith("RELEASE"):
            self._is_looking_type_up = False
            return
        elif self._is_pinged and _ROLLS_BACK.fullmatch(name):
            self._retract_latest()
        else:
            self._unsynced.append(name if is_noticeable else Unnoticeable(name))
            self._executed.append(name)
        self._before_latest, self._latest = self._latest, name
        self._is_pinged = self._is_looking_type_up = False

    def _retract_latest(self) -> None:
        self._unsynced.append(Retraction(self._latest))
        self._executed.append(Retraction(self._latest))


def lock_waits(admin: Admin, database: str) -> LockWaits:
    """Ask the server which sessions of the database wait for a lock of any kind, and for whom."""
    try:
        rows = admin.connection.execute(_LOCK_WAITS, [database]).fetchall()
    except psycopg.OperationalError:
        admin.revive()
        rows = admin.connection.execute(_LOCK_WAITS, [database]).fetchall()
    return LockWaits({pid: blockers for pid, blockers in rows if blockers}, {pid for pid, _ in rows})


def require_all_relayed(key: str, logged: Iterable[LogEntry], relayed: Collection[int | None]) -> None:
    """Fail a recording if the server has logged a statement of a session that did not pass the relay."""
    __tracebackhide__ = True
    from seamkit.network.recording import incomplete

    for entry in logged:
        if entry.is_statement and entry.pid not in relayed and (name := _read(entry.text.encode())[0]):
            raise incomplete(key, f"a client went round the relay, and sent `{name}` straight to the server")


def _read(sql: bytes) -> tuple[str, bool]:
    """The statement's name, which is empty for a driver's chatter, and whether rows follow it."""
    return _read_once(sql) if len(sql) < KEPT else _read_once.__wrapped__(sql)  # A long one is not kept.


@lru_cache(256)
def _read_once(sql: bytes) -> tuple[str, bool]:
    is_chatter = all(_CHATTER.fullmatch(statement.strip()) for statement in sql.split(b";"))
    return "" if is_chatter else words(sql), bool(_COPIES_IN.match(sql))


def _size(header: bytes) -> int:
    if header[0] == 0:  # the messages before the login have no type
        return int.from_bytes(header[:4])
    return 1 + int.from_bytes(header[1:]) if header[:1].isalpha() else 0
