"""Finds the statements in a connection to MySQL, for faults and races, and asks which of them wait."""

import re

import pymysql

from seamkit.network.dialect import KEPT, WHOLE, Dialect, Frames, LockWaits, Unnoticeable, words
from seamkit.services.mysql.admin import Admin

_QUERY, _PREPARE, _EXECUTE, _CLOSE = 0x03, 0x16, 0x17, 0x19
#: COM_QUIT, COM_STMT_SEND_LONG_DATA and COM_STMT_CLOSE.
_UNANSWERED = (0x01, 0x18, _CLOSE)
_ASKS_FOR_TLS = 36
#: The capabilities with which a client asks for zlib or zstd.
_COMPRESSES = 1 << 5 | 1 << 26
#: The first byte of a greeting, and the bit in the second byte of its capabilities that offers TLS.
_GREETING, _OFFERS_TLS = b"\x0a", 0x08
# The statements that drivers, pools and ORMs send by themselves, mostly on a new connection.
_DRIVER_HOUSEKEEPING = re.compile(
    rb"""(?isx)
    | (?-i:SELECT\ 1)  # a pool's ping
    | (show|use)\s.*
    | set\s+(?!.*\b(global|persist|persist_only|select)\b)(names|autocommit|session|@@).*
    | select\s+((@@[\w.]+|version\(\)|database\(\)|convert_tz\([^()]*\)\ is\ not\ null)(\s+as\s+\w+)?[\s,]*)++
    """
)
_TURNS_AUTOCOMMIT_ON = re.compile(rb"(?i)autocommit\s*=\s*(1|on|true)")
_ENDS_TRANSACTION = re.compile(rb"(?i)\s*(commit|rollback)\s*;?\s*")
_BEGINS = re.compile(rb"(?i)\s*(begin|start\s+transaction(\s+read\s+\w+)?|set\s+transaction\s[^;]*)\s*;?\s*")
# A row's lock may be listed under the thread that came upon it, so its holder is found by the table's lock.
# Metadata locks are those of LOCK TABLES, DDL and GET_LOCK.
_LOCK_WAITS = """
    with waits (waiter, holder) as (
        select requesting_thread_id, thread_id from performance_schema.data_lock_waits
        join performance_schema.data_locks
        on engine_transaction_id = blocking_engine_transaction_id and lock_type = 'TABLE'
        union select pending.owner_thread_id, held.owner_thread_id
        from performance_schema.metadata_locks pending join performance_schema.metadata_locks held
        on (pending.object_type, pending.object_schema, pending.object_name)
        <=> (held.object_type, held.object_schema, held.object_name)
        where pending.lock_status = 'PENDING' and held.lock_status = 'GRANTED'
    ), sessions as (
        select thread_id, processlist_id from performance_schema.threads where processlist_id is not null
    )
    select session.processlist_id, blocker.processlist_id from sessions session
    left join waits on waiter = session.thread_id and holder <> waiter
    left join sessions blocker on blocker.thread_id = holder
"""
_TURNS_AUTOCOMMIT_OFF = re.compile(rb"(?i)autocommit\s*=\s*(0|off|false)")


class MySQLDialect(Dialect):
    """A request is a query, or the execution of a prepared statement."""

    reads_first = True  # Only the reply to a PREPARE tells the statement's id.

    def __init__(self) -> None:
        self._frames = Frames(4, lambda header: 4 + int.from_bytes(header[:3], "little"), WHOLE)
        #: The text of each prepared statement by its id, and of the one that awaits its id.
        self._statements: dict[bytes, bytes] = {}
        self._preparing = self._reply = b""
        self._has_logged_in = False
        self._autocommits = True
        self._has_uncommitted = False
        #: Whether a statement has run since the last COMMIT or ROLLBACK.
        self._has_worked = False

    def requests(self, data: bytes) -> list[str]:
        """The SQL text of each request in `data`."""
        names = []
        self.begun, self.expects_reply = "", False
        for packet in self._frames.feed(data):
            if not self._has_logged_in and len(packet) == _ASKS_FOR_TLS:
                raise ValueError("the rest is encrypted")
            if not self._has_logged_in and packet[3] and int.from_bytes(packet[4:8], "little") & _COMPRESSES:
                raise ValueError("the rest is compressed")
            self._has_logged_in = True
            # A command's first packet has the number 0. Some clients put an empty list before the text.
            command = packet[4] if len(packet) > 4 and packet[3] == 0 else None
            text = packet[5:].removeprefix(b"\0\1")
            self.expects_reply |= command not in _UNANSWERED
            if command == _PREPARE:
                self._preparing, self._reply, self.begun = text, b"", words(text)
            elif command == _CLOSE:
                self._statements.pop(packet[5:9], None)
            elif command == _EXECUTE or (command == _QUERY and not self._is_housekeeping(text, len(packet))):
                sql = text if command == _QUERY else self._statements.get(packet[5:9], self._preparing)
                names.append(self._name(sql))
                self.begun = ""
        return names

    def _name(self, text: bytes) -> str:
        if _BEGINS.fullmatch(text) and not self._has_uncommitted:  # otherwise it commits
            return Unnoticeable(words(text))
        ends = _ENDS_TRANSACTION.fullmatch(text)
        has_worked, self._has_worked = self._has_worked, not ends
        self._has_uncommitted = not (self._autocommits or ends)
        return Unnoticeable(words(text)) if ends and not has_worked else words(text)

    def _is_housekeeping(self, text: bytes, packet_size: int) -> bool:
        # A driver's own statements are short.
        if packet_size >= KEPT or not all(
            _DRIVER_HOUSEKEEPING.fullmatch(statement.strip()) for statement in text.split(b";")
        ):
            return False
        if _TURNS_AUTOCOMMIT_OFF.search(text):
            self._autocommits = False
        elif _TURNS_AUTOCOMMIT_ON.search(text):
            self._autocommits = True
            return not self._has_uncommitted  # otherwise it is the commit
        return True

    def answers(self, data: bytes) -> bool:
        """Always true, because a write has one reply, which comes after its commit."""
        if self.session is None and data[4:5] == _GREETING:
            after_version = data.index(0, 5) + 1
            self.session = int.from_bytes(data[after_version : after_version + 4], "little")
        if self._preparing:
            self._reply += data[:9]
            if len(self._reply) >= 9:
                if self._reply[4] == 0:  # not an error
                    self._statements[self._reply[5:9]] = self._preparing
                self._preparing = b""
        return True

    def without_offer_of_tls(self, data: bytes) -> bytes:
        """Clear the capability in the greeting. The session's number and part of the salt come before it."""
        if self.session is not None or data[4:5] != _GREETING:
            return data
        at = data.index(0, 5) + 15
        return data[:at] + bytes([data[at] & ~_OFFERS_TLS]) + data[at + 1 :]


def lock_waits(admin: Admin) -> LockWaits | None:
    """Ask the server which sessions wait for a lock, and for whom. None without the performance schema."""
    try:
        rows = admin.rows(_LOCK_WAITS)
    except pymysql.DatabaseError:
        return None
    blockers: dict[int, set[int]] = {}
    for session, blocker in rows:
        if blocker is not None:
            blockers.setdefault(session, set()).add(blocker)
    return LockWaits(blockers, {session for session, _ in rows}) if rows else None
