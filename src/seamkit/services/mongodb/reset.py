"""Saves the state that a lease's clients can reach, and restores it after each test.

- Collections are copied into this process as raw BSON, so types and the order of fields come back exactly.
- The replica set's log says which documents may differ from the latest state, and only those are compared.
  Where the log cannot be read, everything is compared.
- MongoEngine makes a class's indexes when the class is first used. A reset makes it do that again.
- No client is disconnected. What cannot be undone is returned to the lease, which fails the test.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import bson
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.raw_bson import RawBSONDocument
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import DuplicateKeyError, OperationFailure

from seamkit.services.mongodb.activity import (
    ClientSessions,
    Handle,
    OpenHandles,
    OperationCounts,
    Oplog,
    Write,
)
from seamkit.services.mongodb.admin import Client, collection_options, is_ordinary
from seamkit.services.mongodb.ownership import other_databases
from seamkit.spi import Activity

_MOST_IDS = 1000
#: By database and collection, the ids of the documents that may differ, or None for any part of it.
#: The collection "" is the whole database.
_Suspects = dict[tuple[str, str], dict[bytes, Any] | None]
_Databases = dict[str, dict[str, "CollectionCopy"]]

#: Documents stay bytes, so that their types and the order of their fields come back exactly.
RAW: CodecOptions[RawBSONDocument] = CodecOptions(
    RawBSONDocument, datetime_conversion=DatetimeConversion.DATETIME_AUTO
)

#: The value of each item, by its kind and name, such as ("parameter", "notablescan").
Items = dict[tuple[str, str], Any]

_ACCOUNTS = ("system.users", "system.roles")
_PROFILER = {"was": 0, "slowms": None, "sampleRate": None, "filter": "unset"}
#: The prefixes of the server's own collections in `local`.
_SERVER_COLLECTIONS = ("system.", "replset.", "oplog.", "startup_log", "temp_oplog")
_TUNED_BY_THE_SERVER = "Concurrent(Read|Write)Transactions"
_SETTING_COMMANDS = (
    *("setParameter", "setClusterParameter", "setDefaultRWConcern", "setFeatureCompatibilityVersion"),
    *("setQuerySettings", "removeQuerySettings", "setUserWriteBlockMode", "fsync", "fsyncUnlock", "profile"),
)
_LARGE_SECTIONS = ("wiredTiger", "tcmalloc", "locks", "queues", "repl", "network", "transactions")


class State(NamedTuple):
    """The seeded state or a checkpoint: everything that a reset restores."""

    databases: _Databases
    settings: Items
    handles: frozenset[Handle]
    #: The transactions of earlier states in which the fixture of this one may have written.
    written_transactions: frozenset[Handle]
    #: The MongoEngine classes that have made their indexes.
    document_classes: frozenset[Any]


class Clients(NamedTuple):
    """How a lease's clients are observed."""

    handles: OpenHandles
    sessions: ClientSessions
    #: False where they share their login with other workers, or have none.
    have_own_user: bool


class Undo:
    """Observes, saves and restores one `database`, or with None the whole server."""

    def __init__(self, client: Client, database: str | None, clients: Clients, *, bridged: bool) -> None:
        self._client = client
        self._database = database
        self._handles, self._sessions, self._has_own_user = clients
        self._oplog = Oplog(client, database)
        self._operations = OperationCounts(client, self._oplog.covers)
        self._settings = ServerSettings(client, database, bridged=bridged)
        #: The lease's stack of states, which is only read here.
        self.states: Sequence[State] = ()
        #: What may differ from the latest state. None means anything.
        self._suspects: _Suspects | None = None
        #: What was there at the last look, to tell a write from a read.
        self._seen_settings: Items = {}
        self._seen_databases: _Databases = {}
        #: Whether there is a write that `activity` has not reported yet.
        self._written = False
        #: Consumers that were open before the test began, such as those of a `process`.
        self._adopted_consumers: set[Handle] = set()
        self._foreign_databases = self._other_databases()
        #: How long each transaction had been active at the last look. A rise shows that it was used.
        self._active_time: dict[Handle, int] = {}
        #: The transactions of the latest state that may have taken a write since.
        self._written_transactions: frozenset[Handle] = frozenset()
        #: The indexes that the log has shown being made, by database and collection.
        self.made_indexes: dict[tuple[str, str], set[str]] = {}

    def databases(self) -> list[str]:
        """The names of the databases that belong to the lease."""
        if self._database:
            return [self._database]
        return list(filter(self._oplog.covers, self._client.list_database_names()))

    def capture(self) -> State:
        """Copy the collections and settings, and note which transactions and cursors are open."""
        self._oplog.read()
        handles = frozenset(self._handles.read())
        self._note_fixture_transactions()
        classes = frozenset(_used_document_classes())
        state = State(self._copy(), self._settings.read(), handles, self._written_transactions, classes)
        self._start_from(state)
        return state

    def discard(self, state: State) -> None:
        """Forget a checkpoint. The next reset ends what its fixture left open."""
        self._adopted_consumers -= state.handles - self.states[-1].handles
        self._written_transactions |= state.written_transactions
        self.compare_everything_next()

    def compare_everything_next(self) -> None:
        """Make the next reset compare everything, and not rely on the log."""
        self._suspects, self._written = None, True
        self._settings.compare_everything_next()

    def adopt(self) -> None:
        """Record the change streams and tailing cursors that are open now, so that resets spare them."""
        self._adopted_consumers = {handle for handle in self._handles.read() if handle.kind == "consumer"}

    def discount_own_operations(self) -> None:
        """Call this after seamkit has read the lease's collections, so that it is not taken for a client."""
        if self._active_time:  # This needs the counts that are about to be dropped.
            self._handles.read()
            self._note_fixture_transactions()
        self._operations.happened()

    def activity(self) -> Activity:
        """Whether clients have read or written since the last call.

        An open transaction counts as a write, since the log shows it only once it commits.
        """
        has_requests = self._sessions.were_used()
        writes = self._read_log()
        written, self._written = self._written, False
        if has_requests is False and self._oplog.is_readable and not (writes or written):
            return "none"
        held = self._handles.read().keys() - self.states[-1].handles - self._adopted_consumers
        written |= self._note_fixture_transactions()
        if has_requests is not False:
            has_operations = self._operations.happened()
            if not (has_requests and self._has_own_user):
                has_requests = has_operations
        settings, self._seen_settings = self._seen_settings, self._settings.read()
        if writes is None:
            databases, self._seen_databases = self._seen_databases, self._copy()
            written |= databases != self._seen_databases
            self.discount_own_operations()
        has_changed = (
            writes
            or written
            or settings != self._seen_settings
            or self._foreign_databases != self._other_databases()
        )
        if has_changed or (has_requests is not False and any(handle.kind != "cursor" for handle in held)):
            return "written"
        if has_requests is None:
            return "unknown"
        return "read" if has_requests else "none"

    def restore(self, state: State) -> list[str]:
        """Go back to `state`. Return a line for each thing that the test left and that cannot be undone."""
        settings = self._settings.read()
        left = self._handles.end(but=state.handles | self._adopted_consumers)
        self._note_fixture_transactions()
        if not self._written_transactions.isdisjoint(self._handles.seen):
            left.append(
                "what may have been written in a wider fixture's transaction, which has no savepoints"
            )
        left += self._settings.restore(state.settings, settings)
        self._read_log()
        suspects = self._suspects
        self._suspects = None  # in case this fails half way
        with self._handles.skipping_events() as unguarded:
            self._restore(suspects)
        for document_class in set(_used_document_classes()) - state.document_classes:
            document_class._disconnect()
        self._settings.restore_profilers(state.settings, settings)
        self._start_from(state)
        # The log now has the reset's own writes, and any that a thread of the test made meanwhile.
        if suspects != {} or settings != state.settings:
            writes = self._read_log()
            self._written = suspects is not None and any(
                suspects.keys().isdisjoint([(write.database, ""), _place(write)]) for write in writes or ()
            )
            lasting = state.handles & self._handles.seen.keys()
            left += _disturbed_consumers(lasting, unguarded, writes)
        before, self._foreign_databases = self._foreign_databases, self._other_databases()
        return left + [f"the database {name}" for name in sorted(self._foreign_databases - before)]

    def _start_from(self, state: State) -> None:
        self._suspects, self._written, self._written_transactions = {}, False, frozenset()
        self._seen_databases = state.databases
        profilers = (value for (kind, _), value in state.settings.items() if kind == "profiler")
        has_entries = any(profiler["has_entries"] for profiler in profilers)
        self._seen_settings = self._settings.read() if has_entries else state.settings
        self._sessions.were_used()
        self._operations.happened()

    def _note_fixture_transactions(self) -> bool:
        """Whether a wide fixture's transaction may have taken a write since the last look.

        The server tells only that the transaction was used, and that there was a write somewhere.
        """
        before = self._active_time
        self._active_time = {
            handle: about["transaction"].get("timeActiveMicros", 0)
            for handle, about in self._handles.seen.items()
            if handle.kind == "transaction"
        }
        used = {handle for handle, time in self._active_time.items() if before.get(handle, time) != time}
        used = used & self.states[-1].handles if self.states else set()
        if not used or not self._operations.have_written():
            return False
        self._written_transactions |= used
        return True

    def _copy(self) -> _Databases:
        return {name: _copy_database(self._client[name]) for name in self.databases()}

    def _other_databases(self) -> set[str]:
        """The databases outside the lease, where clients have the bridge's login and so could make one."""
        return set() if self._has_own_user else other_databases(self._client)

    def _may_drop(self, database: str) -> bool:
        """Whether to reset a database by dropping it. That is quickest, but it ends change streams."""
        [first, *later] = self.states
        return not (later or self._adopted_consumers or first.databases.get(database) or database == "admin")

    def _read_log(self) -> list[Write] | None:
        """Add the log's new writes to the suspects, and return them. None where they are not known."""
        writes = self._oplog.read()
        if writes is None:
            self._suspects = None
            return None
        for write in writes:
            if write.kind == "index":
                self.made_indexes.setdefault(_place(write), set()).add(write.id)
            if self._suspects is not None:
                self._suspect(self._suspects, write)
        # The drops left out here are a reset's own, or undo a write that has been counted.
        return [write for write in writes if not (write.kind == "drop" and self._may_drop(write.database))]

    def _suspect(self, suspects: _Suspects, write: Write) -> None:
        place = _place(write)
        copies = self.states[-1].databases.get(write.database, {})
        copy = copies.get(place[1])
        is_unsaved = copy is None if place[1] else not (copies or write.collection)
        if write.kind == "drop" and is_unsaved:  # The drop has removed all that was new there.
            suspects.pop(place, None)
        elif copy is None or write.kind not in ("i", "u", "d"):
            suspects[place] = None
        elif (ids := suspects.setdefault(place, {})) is not None:
            key = _key_of(write.id)
            if write.kind != "d" and len(ids) < _MOST_IDS:
                ids[key] = write.id
            elif write.kind != "d" or key in copy.by_key:
                suspects[place] = None
            else:
                ids.pop(key, None)

    def _restore(self, suspects: _Suspects | None) -> None:
        saved = self.states[-1].databases
        if suspects is None:
            suspects = {(name, ""): None for name in (*self.databases(), *saved)}
        dropped = set(filter(self._may_drop, (name for name, _ in suspects)))
        for name in dropped:
            self._client[name].command("dropDatabase")
        for (name, collection), ids in suspects.items():
            database, copies = self._client[name], saved.get(name, {})
            if name in dropped or (collection and (name, "") in suspects):
                continue
            if not collection:
                _restore_database(database, copies)
            elif collection not in copies:
                database.drop_collection(collection)
            elif ids is None:
                options = collection_options(database, collection).get(collection)
                copies[collection].restore(database[collection], options)
            else:
                copies[collection].restore_documents(database[collection], ids)


def _used_document_classes() -> Iterator[Any]:
    waiting = [sys.modules["mongoengine"].Document] if "mongoengine" in sys.modules else []
    while waiting:
        document_class = waiting.pop()
        waiting += document_class.__subclasses__()
        if vars(document_class).get("_collection") is not None:
            yield document_class


def _disturbed_consumers(
    lasting: Iterable[Handle], unguarded: list[Handle], writes: list[Write] | None
) -> list[str]:
    """Name the consumers of wide fixtures that the reset's `writes` have ended, or that have seen them."""
    found = set()
    for handle in lasting:
        database, _, name = str(handle.place).partition(".")
        seen = [
            write
            for write in writes or ()
            if database in ("admin", write.database) and name in ("$cmd.aggregate", write.collection)
        ]
        if any(write.kind == "drop" and write.collection == name for write in seen):
            found.add(f"a wide fixture's change stream ended, as the reset had to drop {handle.place!s}")
        elif handle in unguarded and (seen or writes is None):
            found.add(
                f"a wide fixture's consumer of {handle.place!s} in another process sees the reset's writes"
            )
    return sorted(found)


def _place(write: Write) -> tuple[str, str]:
    return write.database, write.collection if is_ordinary(write.collection) else ""


@dataclass(frozen=True)
class CollectionCopy:
    """The saved options, indexes and documents of a collection, a time series or a view."""

    options: Mapping[str, Any] = field(default_factory=dict)
    indexes: list[Any] = field(default_factory=list)
    documents: list[RawBSONDocument] = field(default_factory=list)

    @classmethod
    def of(cls, collection: Collection[Any], options: Mapping[str, Any]) -> "CollectionCopy":
        """Copy a collection from the server."""
        if "viewOn" in options:
            return cls(options)
        return cls(options, secondary_indexes(collection.list_indexes()), _documents(collection))

    @cached_property
    def by_key(self) -> dict[bytes, RawBSONDocument]:
        """The documents, by the `_key_of` their ids."""
        return {_key_of(document["_id"]): document for document in self.documents if "_id" in document}

    def create(self, collection: Collection[Any]) -> None:
        """Create and fill the collection, which must not exist."""
        collection.database.command("create", collection.name, **self.options)
        self.fill(collection, self.indexes)

    def fill(self, collection: Collection[Any], indexes: list[Any]) -> None:
        """Add `indexes` and then the documents. An index is built at once on an empty collection."""
        self._add_indexes(collection, indexes)
        if self.documents:
            collection.insert_many(self.documents, bypass_document_validation="validator" in self.options)

    def restore(self, collection: Collection[Any], options: Mapping[str, Any] | None) -> None:
        """Compare and restore the whole collection. `options` are its present ones, None if it is gone."""
        now = None if options != self.options else CollectionCopy.of(collection, self.options)
        is_same = now is not None and now.documents == self.documents
        if now is None or (not is_same and self.options.keys() & {"capped", "timeseries"}):
            collection.drop()
            self.create(collection)
            return
        for index in now.indexes:
            if index not in self.indexes:
                collection.drop_index(index["name"])
        missing = [index for index in self.indexes if index not in now.indexes]
        if is_same:
            self._add_indexes(collection, missing)
        else:
            # Insert all again, because a query with no sort gives documents in their order of insertion.
            collection.delete_many({})
            self.fill(collection, missing)

    def restore_documents(self, collection: Collection[Any], ids: Mapping[bytes, Any]) -> None:
        """Restore only the documents with these ids. No saved document may have been deleted."""
        if "capped" in self.options:
            self.restore(collection, self.options)
            return
        if added := [identifier for key, identifier in ids.items() if key not in self.by_key]:
            collection.delete_many({"_id": {"$in": added}})
        if not (updated := [identifier for key, identifier in ids.items() if key in self.by_key]):
            return
        try:
            for now in _documents(collection, {"_id": {"$in": updated}}):
                if now != (saved := self.by_key[_key_of(now["_id"])]):
                    unchecked = "validator" in self.options
                    collection.replace_one({"_id": now["_id"]}, saved, bypass_document_validation=unchecked)
        except DuplicateKeyError:  # Two documents have swapped a unique value.
            self.restore(collection, self.options)

    def _add_indexes(self, collection: Collection[Any], indexes: list[Any]) -> None:
        # An index that is listed with no collation must not inherit the collection's.
        plain = {"collation": {"locale": "simple"}} if "collation" in self.options else {}
        if indexes:
            specifications = [{**plain, **index} for index in indexes]
            collection.database.command("createIndexes", collection.name, indexes=specifications)


def _copy_database(database: Database[Any]) -> dict[str, CollectionCopy]:
    found = collection_options(database).items()
    return {name: CollectionCopy.of(database[name], options) for name, options in found if is_ordinary(name)}


def _restore_database(database: Database[Any], copies: Mapping[str, CollectionCopy]) -> None:
    """Compare every collection with its copy, and restore what differs."""
    existing = collection_options(database)
    has_views = any(copy.options.keys() & {"viewOn", "timeseries"} for copy in copies.values())
    if "system.views" in existing and not has_views and database.name != "admin":
        # It would show among the collections, and goes only with its database.
        database.command("dropDatabase")
        existing = {}
    for name in filter(is_ordinary, existing.keys() - copies.keys()):
        database.drop_collection(name)
    for name, copy in copies.items():
        copy.restore(database[name], existing.get(name))


def secondary_indexes(indexes: Any) -> list[Any]:
    """The indexes other than the one that comes with the collection."""
    return [index for index in indexes if index["name"] != "_id_" and not index.get("clustered")]


def _documents(collection: Collection[Any], where: Mapping[str, Any] | None = None) -> list[RawBSONDocument]:
    return list(collection.with_options(codec_options=RAW).find(where))


def _key_of(identifier: object) -> bytes:
    """An `_id` in a form that can be hashed."""
    return bson.encode({"_id": identifier})


class ServerSettings:
    """Reads and restores what is not documents: the profiler, parameters, users, roles and locks.

    For one `database` that is only the profiler. With None it is all of them.
    """

    def __init__(self, client: Client, database: str | None, *, bridged: bool) -> None:
        self._client = client
        self._database = database
        self._bridged = bridged
        self._command_counts: object = None
        self._server_items: Items = {}
        self._profiled: set[str] = set()

    def compare_everything_next(self) -> None:
        """Make the next `read` ask for everything, since a restart clears the server's counts."""
        self._command_counts = None

    def read(self) -> Items:
        """The present value of every item."""
        if self._database:
            return self._profilers([self._database])
        admin = self._client.admin
        if self._count_commands() != self._command_counts:
            self._server_items = self._read_server()
            self._command_counts = self._count_commands()
        items = dict(self._server_items)
        for collection in _ACCOUNTS:
            for account in admin.get_collection(collection, RAW).find():
                items[collection, account["_id"]] = account
        for name in self._client.local.list_collection_names():
            if not name.startswith(_SERVER_COLLECTIONS):
                items["collection of local", name] = True
        return items

    def restore(self, saved: Items, now: Items) -> list[str]:
        """Restore what differs, but only stop the profilers. Name what cannot be restored."""
        left = []
        wrong = (key for key in saved.keys() | now.keys() if saved.get(key) != now.get(key))
        for kind, name in sorted(wrong, key=lambda key: key[0] != "lock"):
            try:
                self._put(kind, name, saved.get((kind, name)), now.get((kind, name)))
            except OperationFailure as error:
                left.append(f"the {kind} {name}: {(error.details or {}).get('errmsg')}")
                saved.pop((kind, name), None)
                if (kind, name) in now:
                    saved[kind, name] = now[kind, name]
        for (kind, name), profiler in now.items():
            if kind == "profiler" and (profiler["was"] or profiler != saved.get((kind, name))):
                self._client[name].command("profile", 0)
                self._client[name].drop_collection("system.profile")
        return left

    def restore_profilers(self, saved: Items, now: Items) -> None:
        """Call this last, so that a profiler that a fixture started has no entries of the reset."""
        for kind, name in saved.keys() | now.keys():
            if kind != "profiler":
                continue
            default = {**saved.get(("profiler", "admin"), {}), "was": 0, "filter": "unset"}
            wanted, found = saved.get((kind, name), default), now.get((kind, name), default)
            if wanted["was"] or any(wanted[key] != found[key] for key in _PROFILER):
                options = {key: wanted[key] for key in _PROFILER if key != "was" and wanted[key] is not None}
                self._client[name].command("profile", wanted["was"], **options)

    def _count_commands(self) -> list[int]:
        status = self._client.admin.command({"serverStatus": 1} | dict.fromkeys(_LARGE_SECTIONS, 0))
        return [status["metrics"]["commands"].get(name, {}).get("total", 0) for name in _SETTING_COMMANDS]

    def _read_server(self) -> Items:
        admin = self._client.admin
        parameters = admin.command("getParameter", {"allParameters": True, "showDetails": True})
        items: Items = {
            ("parameter", name): about["value"]
            for name, about in parameters.items()
            if isinstance(about, Mapping)
            and about.get("settableAtRuntime")
            and "value" in about
            and not re.search(_TUNED_BY_THE_SERVER, name)
        }
        items["version of", "features"] = parameters["featureCompatibilityVersion"]["value"].get("version")
        for about in admin.command("getClusterParameter", "*")["clusterParameters"]:
            about.pop("clusterParameterTime", None)
            items["cluster parameter", about.pop("_id")] = about
        concerns = admin.command("getDefaultRWConcern")
        for name in ("defaultReadConcern", "defaultWriteConcern"):
            items["default", name] = concerns.get(name)
        for about in admin.aggregate([{"$querySettings": {}}]):
            items["query settings", about["queryShapeHash"]] = about["settings"]
        if self._client.config.user_writes_critical_sections.find_one():
            items["lock", "on user writes"] = True
        if admin.command("currentOp", active=False).get("fsyncLock"):
            items["lock", "of fsync"] = True
        # A database that is dropped keeps its profiler's level, so each that was ever seen is asked.
        self._profiled |= set(self._client.list_database_names()) - {"local"}
        return items | self._profilers(self._profiled)

    def _profilers(self, databases: Iterable[str]) -> Items:
        items: Items = {}
        for name in databases:
            with suppress(OperationFailure):  # A bridged server may have no profiler.
                database = self._client[name]
                reply = database.command("profile", -1)
                profiler = {key: reply.get(key, default) for key, default in _PROFILER.items()}
                if self._bridged:  # These two are the whole server's, and its owner may be changing them.
                    profiler |= {"slowms": None, "sampleRate": None}
                has_entries = database.list_collection_names(filter={"name": "system.profile"})
                # The thresholds are the whole server's, so `admin` stands for every unused profiler.
                is_used = profiler["was"] or profiler["filter"] != "unset" or has_entries
                if is_used or name in ("admin", self._database):
                    items["profiler", name] = profiler | {"has_entries": bool(has_entries)}
        return items

    def _put(self, kind: str, name: str, wanted: Any, found: Any) -> None:
        admin = self._client.admin
        if kind in _ACCOUNTS and wanted is None:
            admin[kind].delete_one({"_id": name})
        elif kind in _ACCOUNTS:  # As a document it keeps its id, so its clients stay logged in.
            admin[kind].replace_one({"_id": name}, wanted, upsert=True)
        elif kind == "parameter" and wanted is not None:
            admin.command({"setParameter": 1, name: wanted})
        elif kind == "cluster parameter" and wanted is not None:
            admin.command("setClusterParameter", {name: wanted})
        elif kind == "default":
            admin.command({"setDefaultRWConcern": 1, name: wanted or {}})
        elif kind == "version of":
            admin.command("setFeatureCompatibilityVersion", wanted, confirm=True)
        elif kind == "query settings":
            if found is not None:
                admin.command("removeQuerySettings", name)
            if wanted is not None:
                admin.command("setQuerySettings", name, settings=wanted)
        elif (kind, name) == ("lock", "on user writes"):
            admin.command({"setUserWriteBlockMode": 1, "global": bool(wanted)})
        elif kind == "lock" and not wanted:
            while admin.command("fsyncUnlock")["lockCount"]:
                pass
        elif kind == "collection of local" and not wanted:
            self._client.local.drop_collection(name)
