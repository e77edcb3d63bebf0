"""Tells whether any client has sent a request to a database, so that a needless reset can be left out.

One quick query takes a "sample": the database's connections with the time of each one's last statement, and
the count of all connections so far. Two equal samples prove that no request came between them. Where samples
cannot prove that, the server's log is read, and without a log the answer is "unknown".
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from seamkit.providers.inspection import LogMark, log_mark, read_logs
from seamkit.services.postgres.admin import Connection, value
from seamkit.spi import Server
from seamkit.spi.lease import OWN_PREFIX

#: "request": a read or a write. "departure": a connection has ended, and the server's log shows
#: that it sent nothing more.
Verdict = Literal["none", "departure", "request", "unknown"]

# A session is either still listed, or was counted before it left the list. So the list is read first.
_SAMPLE = """concat_ws('|', array_to_string(array(
    select concat_ws(' ', pid, state, extract(epoch from
        case when state ^@ 'idle' then state_change else clock_timestamp() end))
    from pg_stat_get_activity(null)
    where datid = {database} and usesysid is not null and leader_pid is null and not ({own})
), ','), {sessions}, {server}, coalesce({database}, 0))"""
# pg_stat_reset() sets the count back, but leaves the time at which it did so.
_SESSIONS = (
    "concat(pg_stat_get_db_sessions({0}), ' ', extract(epoch from pg_stat_get_db_stat_reset_time({0})))"
)
_BYPASSES_EVENT_TRIGGERS = re.compile(
    r'(?i)(?:update|insert\s+into|delete\s+from)\s+"?pg_|\bevent_triggers\b'
)


#: Bytes of the log.
_FIRST_LINES, _MOST_UNREAD = 1000, 1_000_000
_LOG_ENTRY = re.compile(
    r"^\d{4}-\d\d-\d\d (?P<time>[\d:.]+) \S+ \[(?P<pid>\d+)\] (?P<database>.*?) (?=[A-Z]+\d?:  )",
    re.MULTILINE,
)
_PARAMETER = re.compile(r"(\$\d+) = ('(?:[^']|'')*'|NULL)")
_LOG_NOISE = re.compile(r"LOG:  (?:statement|execute [^:]*): ")


class TrafficSample(NamedTuple):
    """What the server's statistics show of one database's clients at one moment."""

    #: Each connection's "mark", by process id: its state and the time of its last statement, as text.
    clients: dict[int, str]
    #: Changes with each new connection. Empty where the server does not count them in time.
    sessions: str
    #: On a shared server, a fingerprint of its roles, databases and the like.
    server: str
    #: The database's oid, which changes when another database takes its name.
    oid: str


class SampleSql:
    """Writes the SQL that takes a sample. `shared` is the SQL for `TrafficSample.server`, if any."""

    def __init__(self, connection: Connection, shared: str | None) -> None:
        # In 14 the count of sessions arrives late, through another process.
        is_modern = connection.info.server_version >= 150000
        self._counts = is_modern and value(connection, "current_setting('track_counts')::boolean")
        self._own = "coalesce(application_name, '') = 'seamkit'" if shared else "usesysid = user::regrole"
        self._server = shared or "''"

    def for_database(self, database: str) -> str:
        """A SQL expression for a sample. `database` is a SQL expression for the database's oid."""
        sessions = _SESSIONS.format(database) if self._counts else "''"
        return _SAMPLE.format(database=database, own=self._own, sessions=sessions, server=self._server)


class TrafficMonitor:
    """Compares each new sample of one database with the one before."""

    def __init__(self, server: Server, database: str, *, logs_statements: bool) -> None:
        self.server = server
        self.database = database
        #: Whether every statement is in a file that is quick to read.
        self.has_log_file = logs_statements and bool(server.log_file) and not server.container
        #: The last sample, as the server gave it and taken apart.
        self.last_text = ""
        self.last = TrafficSample({}, "", "", "")
        #: The connections through which seamkit has sent a statement, which must not count as traffic.
        self.used_by_seamkit: set[int] = set()
        self._ended: set[int] = set()
        self._log_mark = self._catalog_mark = log_mark(server)

    def remember(self, text: str) -> None:
        """Keep this sample for the next comparison."""
        self.last_text, self.last = text, self._parse(text)

    def restart_log(self) -> None:
        """Skip what the server has logged so far."""
        self._log_mark = log_mark(self.server)

    def compare(self, text: str) -> Verdict:
        """Say whether a request was sent since the last sample, and keep the new sample."""
        before = self.last
        self.remember(text)
        now = self.last
        has_new_statement = bool(now.clients.items() - before.clients.items())
        if has_new_statement or now.oid != before.oid or now.sessions != before.sessions:
            self.restart_log()
            return "request"
        has_departure = now.clients != before.clients
        if now.sessions and not has_departure:
            return "none"
        if not self.has_log_file:
            return "unknown"  # A connection may have sent a last request, or only have been slow to leave.
        since, self._log_mark = self._log_mark, log_mark(self.server)
        log = read_logs(self.server, since=since, redacted=False)
        if any(entry.is_statement for entry in log_entries(log, self.database)):
            return "request"
        return "departure" if has_departure else "none"

    def has_logged_statement(self, since: LogMark) -> bool:
        """Whether the log's first lines after `since` and the last sample show a client's statement."""
        offset = max(since.offset, self._log_mark.offset)
        if not (self.has_log_file and self.server.log_file and log_mark(self.server).offset > offset):
            return False
        with suppress(OSError), open(self.server.log_file, "rb", buffering=0) as log:  # noqa: PTH123
            log.seek(offset)
            # A line that is cut short could pass one of seamkit's statements for a client's.
            start = log.read(_FIRST_LINES).rpartition(b"\n")[0].decode(errors="replace")
            return any(entry.is_statement for entry in log_entries(start, self.database))
        return False

    def has_long_unread_log(self) -> bool:
        """Whether the log must be searched soon, before its beginning is out of reach."""
        return log_mark(self.server).offset - self._catalog_mark.offset > _MOST_UNREAD

    def has_catalog_writes(self) -> bool:
        """Whether the server's log shows a new write to a system catalog, which fires no trigger."""
        if not self.has_log_file:
            return False
        since, self._catalog_mark = self._catalog_mark, log_mark(self.server)
        if since.offset >= self._catalog_mark.offset:
            return False
        log = read_logs(self.server, since=since, redacted=False)
        words = log.lower()  # Each of these searches is much quicker than the next.
        if not (("pg_" in words or "event_triggers" in words) and _BYPASSES_EVENT_TRIGGERS.search(log)):
            return False
        return any(_BYPASSES_EVENT_TRIGGERS.search(entry.text) for entry in log_entries(log, self.database))

    def ignore_own_statements(self, text: str) -> None:
        """Do not count what seamkit sent through clients' connections before the sample `text` was taken."""
        later = self._parse(text).clients
        self.last.clients.update({pid: later[pid] for pid in self.used_by_seamkit if pid in later})

    def note_ended(self, pids: Iterable[int]) -> None:
        """Ignore connections that seamkit has closed, which the server may list a little longer."""
        for pid in pids:
            self._ended.add(pid)
            self.last.clients.pop(pid, None)

    def _parse(self, text: str) -> TrafficSample:
        listed, *rest = text.split("|")
        clients = {int(entry.partition(" ")[0]): entry for entry in listed.split(",") if entry}
        self._ended &= clients.keys()
        return TrafficSample({pid: mark for pid, mark in clients.items() if pid not in self._ended}, *rest)


class LogEntry(NamedTuple):
    """One entry of the server's log."""

    time: str
    pid: int
    database: str
    text: str
    is_statement: bool


def log_entries(log: str, database: str | None = None) -> Iterator[LogEntry]:
    """Parse the server's log. Leaves out seamkit's own statements, and other databases if one is given."""
    heads = list(_LOG_ENTRY.finditer(log))
    ends = [head.start() for head in heads[1:]] + [len(log)]
    for head, end in zip(heads, ends, strict=False):
        if database in (None, head["database"]):
            noise = _LOG_NOISE.match(log, head.end())
            text = log[(noise or head).end() : end].rstrip()
            if not text.startswith(OWN_PREFIX):
                yield LogEntry(head["time"], int(head["pid"]), head["database"], text, bool(noise))


def completed_statements(log: str, database: str, pids: Collection[int]) -> dict[int, list[str]]:
    """The statements that these connections sent and the server accepted, by process id.

    The parameters of a `set_config` call are written into it, so that it can be replayed.
    """
    found: dict[int, list[str]] = {}
    for entry in log_entries(log, database):
        sent = found.setdefault(entry.pid, []) if entry.pid in pids else None
        if sent is not None and entry.is_statement:
            sent.append(entry.text)
        elif sent and entry.text.startswith("STATEMENT:") and entry.text.endswith(sent[-1]):
            sent.pop()
        elif sent and entry.text.startswith("DETAIL:") and "set_config" in sent[-1].lower():
            values: dict[str, str] = dict(_PARAMETER.findall(entry.text))
            sent[-1] = "".join(values.get(part) or part for part in re.split(r"(\$\d+)", sent[-1]))
    return found
