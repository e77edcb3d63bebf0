"""Finds out from the server what a lease's clients have done, and ends what they have left open.

- `Oplog` says which documents were written, from the replica set's log.
- `ClientSessions` says whether any request was sent. A driver sends every request in a session, and its
  heartbeats in none, and the server notes when each user's sessions were last used.
- `OperationCounts` answers the same question where the lease has no user of its own.
- `OpenHandles` lists and ends transactions, cursors and change streams.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from bson import Regex, Timestamp
from pymongo import change_stream, monitoring
from pymongo.errors import OperationFailure

from seamkit.core.clock import poll
from seamkit.services.mongodb.admin import Client, unless_refused
from seamkit.spi.instances import live_instances

_LONGEST_TICK = 0.1
#: The server's counts of operations, by collection and kind. None where they are not known.
_Counts = dict[tuple[str, str], int] | None

_MOST_ENTRIES = 500
#: The commands that change one collection, which they name.
_COLLECTION_COMMANDS = (
    *("create", "drop", "collMod", "createIndexes", "dropIndexes"),
    *("startIndexBuild", "commitIndexBuild", "abortIndexBuild"),
)
_FIELDS = (
    "op",
    "ns",
    "o2._id",
    "o.indexes.name",
    *(
        f"o.{name}"
        for name in ("_id", "name", "dropDatabase", "renameCollection", "to", *_COLLECTION_COMMANDS)
    ),
)
# A transaction, or a batch of writes, is one entry with its operations under `applyOps`.
_PROJECTION = dict.fromkeys(("ts", *_FIELDS, *(f"o.applyOps.{field}" for field in _FIELDS)), 1)

_END_TIMEOUT = 2
_CURSOR_NOT_FOUND = 43

try:
    from pymongo.asynchronous.change_stream import AsyncChangeStream

    _STREAM_CLASSES: list[Any] = [change_stream.ChangeStream, AsyncChangeStream]
except ImportError:  # It came with PyMongo 4.9.
    _STREAM_CLASSES = [change_stream.ChangeStream]

#: For each change stream, the time up to which its events are skipped, as `_time_of` gives it.
_SKIPPED_UNTIL: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
#: A time that is later than any event.
_FOREVER = "FF"


class Write(NamedTuple):
    """One change in the log. With no `collection`, anything in the database may have changed."""

    database: str
    collection: str = ""
    #: "i", "u" and "d" insert, update and delete the document `id`, and "index" makes the index of that name.
    #: Else "drop", or "" for any other change.
    kind: str = ""
    id: Any = None


class Oplog:
    """Reads the writes to one `database`, or with None to all that are not the server's own."""

    def __init__(self, client: Client, database: str | None) -> None:
        self._client = client
        self._database = database
        #: The time of the last entry that has been dealt with. None where there is no log to read.
        self._read_up_to: Timestamp | None = client.admin.command("ping").get("operationTime")
        self._latest = Timestamp(0, 0)

    @property
    def is_readable(self) -> bool:
        """False where the server has no log, or the user may not read it."""
        return self._read_up_to is not None

    def read(self) -> list[Write] | None:
        """The writes since the last call. None if there are too many, or the log cannot show them all."""
        if not (read_up_to := self._read_up_to):
            return None
        try:
            reply = self._client.local.command(
                "find",
                "oplog.rs",
                filter=self._filter(read_up_to),
                projection=_PROJECTION,
                batchSize=_MOST_ENTRIES,
                singleBatch=True,
                # With any such time, the server first makes all committed writes visible in the log.
                readConcern={"afterClusterTime": read_up_to},
            )
        except OperationFailure:
            self._read_up_to = None
            return None
        entries, before, self._latest = reply["cursor"]["firstBatch"], self._latest, reply["operationTime"]
        # The last entry that was read is asked for again, as proof that nothing after it is missing.
        if not (0 < len(entries) < _MOST_ENTRIES and entries[0]["ts"] == read_up_to):
            self._read_up_to = self._latest
            return None
        # Move past other workers' entries too, as far as this reading is sure to have covered them.
        self._read_up_to = max(entries[-1]["ts"], before)
        writes = (write for entry in entries[1:] for write in _writes(entry))
        return [write for write in writes if self.covers(write.database, write.collection)]

    def covers(self, database: str, collection: str = "") -> bool:
        """Whether this database or collection belongs to the lease."""
        if self._database:
            return database == self._database
        is_servers = database == "admin" and collection.startswith("system.")
        return database not in ("local", "config") and not is_servers

    def _filter(self, read_up_to: Timestamp) -> dict[str, Any]:
        wanted: list[dict[str, Any]] = [{"op": {"$ne": "n"}}]
        if self._database:
            inside = Regex(f"^{self._database}\\.")
            wanted = [{field: inside} for field in ("ns", "o.applyOps.ns", "o.to")]
        return {"ts": {"$gte": read_up_to}, "$or": [{"ts": read_up_to}, *wanted]}


def _writes(entry: dict[str, Any]) -> Iterator[Write]:
    database, _, collection = entry["ns"].partition(".")
    kind, body = entry["op"], entry.get("o", {})
    if kind in ("i", "u", "d"):
        named = entry.get("o2", {}) if kind == "u" else body
        if "_id" in named:
            yield Write(database, collection, kind, named["_id"])
        else:
            yield Write(database, collection)
    elif kind != "c":
        return
    elif "applyOps" in body:
        for operation in body["applyOps"]:
            yield from _writes(operation)
    elif "renameCollection" in body:
        yield from (Write(*body[side].split(".", 1)) for side in ("renameCollection", "to"))
    elif indexed := body.get("createIndexes") or body.get("commitIndexBuild"):
        yield from (Write(database, indexed, "index", index["name"]) for index in body.get("indexes", [body]))
    elif command := next((name for name in _COLLECTION_COMMANDS if name in body), None):
        yield Write(database, body[command], "drop" if command == "drop" else "")
    else:
        yield Write(database, "", "drop" if "dropDatabase" in body else "")


class OwnSessions(monitoring.CommandListener):
    """Learns the ids of the sessions that seamkit's own clients use."""

    def __init__(self) -> None:
        self.ids: set[bytes] = set()

    def started(self, event: monitoring.CommandStartedEvent) -> None:
        """Note the command's session."""
        if session := event.command.get("lsid"):
            self.ids.add(bytes(session["id"]))

    def succeeded(self, event: monitoring.CommandSucceededEvent) -> None:
        """Do nothing. PyMongo requires the method."""

    def failed(self, event: monitoring.CommandFailedEvent) -> None:
        """Do nothing. PyMongo requires the method."""


class ClientSessions:
    """Watches the sessions of the user of `client`, or of `everyone`, except seamkit's `own`."""

    def __init__(self, client: Client, own: OwnSessions, *, everyone: bool) -> None:
        self._client = client
        self._own = own
        self._stage = {"$listLocalSessions": {"allUsers": True} if everyone else {}}
        self._since = datetime.min
        # The server forgets all sessions every few minutes. This one is used once, to show when it has.
        self._canary = client.start_session()
        self.were_used()

    def were_used(self) -> bool | None:
        """Whether a client has sent a request since the last call. None where the server does not know."""
        since = self._since
        uses: dict[bytes, datetime] = {}

        def clock_has_moved_on() -> bool:
            nonlocal uses
            uses = self._last_uses(since)
            self._since = max(uses.values(), default=since)
            return all(time != self._since for session, time in uses.items() if session not in self._own.ids)

        try:
            # A later request must get a later time than any that is counted now.
            poll(clock_has_moved_on, timeout=_LONGEST_TICK, interval=0.001)
        except OperationFailure:
            return None
        has_clients = bool(uses.keys() - self._own.ids)
        if bytes(self._canary.session_id["id"]) in uses:
            return has_clients
        # The server has forgotten its sessions, so finding none proves nothing.
        self._client.admin.command("ping", session=self._canary)
        return True if has_clients else None

    def _last_uses(self, since: datetime) -> dict[bytes, datetime]:
        wanted: list[dict[str, Any]] = [
            {"lastUse": {"$gte": since}, "user": {"$ne": "__system@local"}},
            {"_id.id": self._canary.session_id["id"]},
        ]
        found = self._client.admin.aggregate([self._stage, {"$match": {"$or": wanted}}], batchSize=100_000)
        return {bytes(session["_id"]["id"]): session["lastUse"].replace(tzinfo=None) for session in found}


class OperationCounts:
    """Counts the operations on the collections for which `covers(database, collection)` holds."""

    def __init__(self, client: Client, covers: Callable[[str, str], bool]) -> None:
        self._client = client
        self._covers = covers
        self._is_allowed = True
        self._counts: _Counts = None

    def happened(self) -> bool | None:
        """Whether there was one since the last call, even seamkit's. None if the server will not tell."""
        before, self._counts = self._counts, self._count()
        return _has_risen("total", before, self._counts)

    def have_written(self) -> bool:
        """Whether there may have been a write since the last `happened`, even an uncommitted one."""
        return _has_risen("writeLock", self._counts, self._count()) is not False

    def _count(self) -> _Counts:
        if not self._is_allowed:
            return None
        try:
            totals = self._client.admin.command("top")["totals"]
        except OperationFailure:
            self._is_allowed = False
            return None
        own = (name for name in totals if "." in name and self._covers(*name.split(".", 1)))
        return {(name, kind): totals[name][kind]["count"] for name in own for kind in ("total", "writeLock")}


def _has_risen(kind: str, before: _Counts, now: _Counts) -> bool | None:
    if before is None or now is None:
        return None
    return any(count > before.get(key, 0) for key, count in now.items() if key[1] == kind)


class Handle(NamedTuple):
    """An open transaction, change stream or other cursor."""

    #: "transaction", "cursor", "consumer" for a change stream or tailing cursor, or "resumed" for a
    #: change stream that a reset ended and its driver opened again.
    kind: str
    #: A session's id with the number of a transaction in it, or a cursor's namespace with its id.
    place: bytes | str
    number: int


class OpenHandles:
    """The open transactions and cursors of the user of `client`, of one `application`, or of `everyone`."""

    def __init__(self, client: Client, *, application: str = "", everyone: bool = False) -> None:
        self._client = client
        self._everyone = everyone
        transaction = {"transaction": {"$exists": True}} | ({"appName": application} if application else {})
        # An idle cursor shows no application, but the lease's database has the same name.
        namespace = f"^{application}\\." if application else "^(?!config\\.)"
        cursor = {"cursor.cursorId": {"$exists": True}, "ns": {"$regex": namespace}}
        fields = ("lsid", "ns", "cursor.cursorId", "cursor.tailable", "transaction")
        #: The result of the latest `read`.
        self.seen: dict[Handle, Any] = {}
        #: The consumers that outlasted the latest reset, with their streams. None for another process's.
        self._streams: dict[Handle, Any] = {}
        _patch_change_streams()
        #: The server's time at which a change stream of another process was last ended, as in a token.
        self._ended_at = ""
        self._pipeline: list[dict[str, Any]] = [
            {"$currentOp": {"allUsers": everyone, "idleSessions": True, "idleCursors": True}},
            {"$match": {"$or": [transaction, cursor], "appName": {"$ne": "seamkit"}}},
            {"$project": dict.fromkeys(fields, 1) | {"stages": "$cursor.originatingCommand.pipeline"}},
        ]

    def read(self) -> dict[Handle, Any]:
        """Each open handle, with the server's `$currentOp` entry for it."""
        found = {}
        for operation in self._client.admin.aggregate(self._pipeline, batchSize=100_000):
            if transaction := operation.get("transaction"):
                session, number = bytes(operation["lsid"]["id"]), transaction["parameters"]["txnNumber"]
                found[Handle("transaction", session, number)] = operation
            else:
                kind = "consumer" if operation["cursor"].get("tailable") else "cursor"
                options = (operation.get("stages") or [{}])[0].get("$changeStream", {})
                if "" < _time_of(options.get("resumeAfter", {})) <= self._ended_at:
                    kind = "resumed"
                found[Handle(kind, operation["ns"], operation["cursor"]["cursorId"])] = operation
        self.seen = found
        return found

    @contextmanager
    def skipping_events(self) -> Iterator[list[Handle]]:
        """Hide the events of this block, and all earlier ones, from the change streams that stay open.

        Yields the consumers for which that is impossible, such as those of another process.
        """
        lasting = [handle for handle in self.seen if handle.kind == "consumer"]
        found = _find_streams({handle.number for handle in lasting if handle not in self._streams})
        self._streams = {handle: self._streams.get(handle, found.get(handle.number)) for handle in lasting}
        here = list(filter(None, self._streams.values()))
        _SKIPPED_UNTIL.update(dict.fromkeys(here, _FOREVER))
        try:
            yield [handle for handle in lasting if not self._streams[handle]]
        finally:
            if here:
                _SKIPPED_UNTIL.update(dict.fromkeys(here, self._now()))

    def end(self, but: Collection[Handle] = ()) -> list[str]:
        """End every handle `but` these, and name the change streams that another process reopens."""
        resumed: set[str] = set()
        # A consumer that was waiting for an event goes only after a moment.
        poll(lambda: self._end_once(but, resumed), timeout=_END_TIMEOUT, interval=0.005)
        return [f"a change stream on {place}, which another process opens again" for place in sorted(resumed)]

    def _end_once(self, but: Collection[Handle], resumed: set[str]) -> bool:
        """Add the namespaces of reopened streams to `resumed`. Return True if there was no consumer."""
        left = {handle: about for handle, about in self.read().items() if handle not in but}
        consumers = [handle for handle in left if handle.kind in ("consumer", "resumed")]
        closed = _find_streams({handle.number for handle in consumers})
        for stream in closed.values():
            stream._closed = True  # Or PyMongo would open it again.
        self._abort([about["lsid"] for handle, about in left.items() if handle.kind == "transaction"])
        for handle in left:
            if isinstance(handle.place, str):
                database, _, collection = handle.place.partition(".")
                with unless_refused(_CURSOR_NOT_FOUND):  # It has just ended by itself.
                    self._client[database].command("killCursors", collection, cursors=[handle.number])
        if elsewhere := [handle for handle in consumers if handle.number not in closed]:
            resumed.update(str(handle.place) for handle in elsewhere if handle.kind == "resumed")
            self._ended_at = self._now(ahead=1)  # That is where a stream with no event yet stands.
        return not consumers

    def _now(self, ahead: int = 0) -> str:
        """The server's time, as in a resume token. Empty where it is no replica set."""
        now = self._client.admin.command("ping").get("operationTime")
        return f"82{now.time:08X}{now.inc + ahead:08X}" if now else ""

    def _abort(self, sessions: list[Any]) -> None:
        if sessions and self._everyone:
            self._client.admin.command(
                "killAllSessionsByPattern", [{"lsid": session} for session in sessions]
            )
        elif sessions:
            self._client.admin.command("killSessions", [{"id": session["id"]} for session in sessions])


def _time_of(token: Any) -> str:
    """The start of a resume token, which is its time. A later time sorts after it."""
    return str(token.get("_data", ""))[:18]


def _find_streams(cursors: Collection[int]) -> dict[int, Any]:
    """PyMongo's change streams in this process that have these cursors, by cursor id."""
    if not cursors:
        return {}
    opened = (stream for stream in live_instances(_STREAM_CLASSES) if hasattr(stream, "_cursor"))
    return {stream._cursor.cursor_id: stream for stream in opened if stream._cursor.cursor_id in cursors}


@cache
def _patch_change_streams() -> None:
    """Wrap `try_next` of PyMongo's change streams, so that a stream can skip a reset's events.

    The server cannot move a stream on, and a driver opens a stream again when its cursor is killed. Call this
    before any stream is opened, since a thread may be waiting in `try_next` at the reset.
    """
    blocking, awaitable = _STREAM_CLASSES[0].try_next, _STREAM_CLASSES[-1].try_next

    @wraps(blocking)
    def try_next(stream: Any) -> Any:
        while _is_skipped(stream, change := blocking(stream)):
            pass
        return change

    @wraps(awaitable)
    async def try_next_async(stream: Any) -> Any:
        while _is_skipped(stream, change := await awaitable(stream)):
            pass
        return change

    for stream_class, method in zip(_STREAM_CLASSES, (try_next, try_next_async), strict=False):
        stream_class.try_next = method


def _is_skipped(stream: Any, change: Any) -> bool:
    return (
        change is not None and stream in _SKIPPED_UNTIL and _time_of(change["_id"]) <= _SKIPPED_UNTIL[stream]
    )
