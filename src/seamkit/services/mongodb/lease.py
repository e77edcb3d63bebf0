"""The MongoDB fixture: it makes a worker's database, answers a test's queries, and reports on each reset."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import groupby, islice
from typing import Any

from bson import json_util
from bson.binary import UuidRepresentation
from pymongo import MongoClient
from pymongo.collection import Collection
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError

from seamkit.core.errors import RuleViolation
from seamkit.core.oracles import TIMEOUT, OracleFailed, eventually
from seamkit.network.error_replies import ErrorForm, ErrorReplies
from seamkit.providers.inspection import whole_log
from seamkit.services.mongodb.activity import ClientSessions, OpenHandles, OwnSessions
from seamkit.services.mongodb.admin import Address, Client, collection_options, connect, is_ordinary
from seamkit.services.mongodb.dialect import MongoDialect
from seamkit.services.mongodb.ownership import claim_database, own_login, release_database
from seamkit.services.mongodb.reset import Clients, State, Undo
from seamkit.services.mongodb.seed import Seed
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo

Filter = Mapping[str, Any] | None
_COLLECTIONS_SHOWN = 30
_DOCUMENTS_SHOWN = 5
_CHARACTERS_SHOWN = 400
# The internal ones are mostly of the network. Those of the entry point go to a client.
_LOGGED_ERROR = re.compile(
    r'(?m)^\{.*"ctx":"conn\d+","msg":"(?:User assertion|Internal assertion.*service_entry_point).*\}$'
)
_CLIENT_LEFT = ("ClientDisconnect", "HostUnreachable", "ConnectionClosed", "SocketException")
_LOGGED_CLIENT = re.compile(r'"ctx":"(conn\d+)","msg":"(?:Successfully auth|Connection not auth)(.*)')


class MongoLease(CheckpointLease[State]):
    """A worker's MongoDB database, or all of a dedicated server, in its seeded state for each test."""

    default_port = 27017
    dialect = MongoDialect
    watches_packets = True
    reports_own_log = True

    def __init__(self, request: LeaseRequest, seed: Seed, *, dedicated: bool, trusted: bool) -> None:
        server, own_sessions = request.server, OwnSessions()
        self._nodeid = "the test"
        self._was_called = False
        self._is_alone = request.alone
        with ExitStack() as stack:
            own_url = own_login(server).url if dedicated else server.url
            self._admin = admin = observer = stack.enter_context(connect(own_url, own_sessions))
            self._codec = admin.codec_options.with_options(uuid_representation=UuidRepresentation.STANDARD)
            if dedicated:
                address, has_own_user = Address(server.url), True
                self._handles = OpenHandles(admin, everyone=True)
            else:
                address = claim_database(admin, server, request.owner, trusted=trusted)
                stack.callback(release_database, admin, address.database)
                has_own_user = address.user == address.database
                if has_own_user:  # The server shows a user's sessions and cursors to that user.
                    observer = stack.enter_context(connect(address.url, own_sessions))
                self._handles = OpenHandles(observer, application="" if has_own_user else address.database)
                stack.callback(self._end_handles)
            super().__init__(request, address.url)
            #: The name of the database in `url`.
            self.database = address.database
            #: The user in `url`. It is empty where the server asks for no login.
            self.user = address.user
            #: The password in `url`.
            self.password = address.password
            seed.run(admin[self.database], address, request)
            clients = Clients(
                self._handles, ClientSessions(observer, own_sessions, everyone=dedicated), has_own_user
            )
            bridged = server.provider == "bridge"
            self._undo = Undo(admin, None if dedicated else self.database, clients, bridged=bridged)
            self.start_from(self._undo.capture())
            self._undo.states = self.states
            replies = ErrorReplies(address.url if bridged else None, _error_form(self.user))
            self._error_replies = stack.enter_context(closing(replies))
            self._closing = stack.pop_all()

    @property
    def host(self) -> str:
        """The first host of `url`."""
        return Address(self.url).host

    @property
    def port(self) -> int:
        """The first port of `url`."""
        return Address(self.url).port

    @cached_property
    def client(self) -> Client:
        """A PyMongo client on `url`, with the library's defaults."""
        return MongoClient(self.url)

    def documents(
        self, collection: str, filter: Filter = None, *, database: str = ""
    ) -> list[dict[str, Any]]:
        """Return the committed documents that match. On a dedicated server, `database` may name another."""
        return list(self._collection(collection, database).find(filter))

    def count(self, collection: str, filter: Filter = None, *, database: str = "") -> int:
        """Return the number of committed documents that match."""
        return self._collection(collection, database).count_documents(filter or {})

    def wait_for_document(
        self,
        collection: str,
        filter: Filter = None,
        *,
        fail_on: Filter = None,
        database: str = "",
        timeout: float = TIMEOUT,
    ) -> dict[str, Any]:
        """Wait for a committed document that matches, and return it. Fail if one matches `fail_on`."""
        __tracebackhide__ = True
        source = self._collection(collection, database)

        def look() -> dict[str, Any]:
            if fail_on is not None and (unwanted := source.find_one(fail_on)):
                raise OracleFailed(f"a document of {collection} matches {fail_on}", _shown(unwanted))
            if not (found := source.find_one(filter)):
                raise AssertionError("\n".join(_newest(source)) or f"{source.full_name} is empty")
            return found

        wanted = f"a document in {collection}" + (f" that matches {filter}" if filter else "")
        return eventually(look, timeout=timeout, message=wanted)

    def begin(self, test: TestInfo) -> None:
        """Note the change streams that are open now, so that they stay open after the test."""
        self._nodeid = test.nodeid
        self._error_replies.clear()
        if not self.entrance.tap.is_silent():
            self._undo.adopt()

    def server_errors(self, log: str) -> list[str]:
        """The errors that the server logged for this worker's clients, or that a bridged one sent them."""
        if self.server.provider == "bridge":
            return self._error_replies.read()
        if not (entries := [json.loads(line) for line in _LOGGED_ERROR.findall(log)]):
            return []
        own = {
            connection
            for connection, client in dict(_LOGGED_CLIENT.findall(whole_log(self.server, None))).items()
            if '{"name":"seamkit"}' not in client and (self._is_alone or f'"user":"{self.user}"' in client)
        }
        errors = (entry["attr"]["error"] for entry in entries if entry["ctx"] in own)
        texts = (
            text if isinstance(text, str) else f"{text['codeName']}: {text['errmsg']}" for text in errors
        )
        # The server logs one error at each place that it passes, and also a driver's leaving.
        return [text for text, _ in groupby(texts) if not text.startswith(_CLIENT_LEFT)]

    def evidence(self) -> Mapping[str, str]:
        """Each collection's size, indexes and newest documents, and the number of open transactions."""
        places = (
            (database, name)
            for database in self._undo.databases()
            for name, options in sorted(collection_options(self._admin[database]).items())
            if is_ordinary(name) and "viewOn" not in options
        )
        lines = []
        for database, name in islice(places, _COLLECTIONS_SHOWN):
            source = self._admin[database].get_collection(name, self._codec)
            indexes = source.index_information()
            count = source.count_documents({})
            lines.append(f"{source.full_name}: {count} document(s); indexes: {', '.join(indexes)}")
            # The server says nothing of an index that is missing.
            lost = self._undo.made_indexes.get((database, name), set()) - indexes.keys()
            lines += (f"  the earlier index {index} does not exist" for index in sorted(lost))
            lines += (f"  {document}" for document in _newest(source))
        found = {"collections": "\n".join(lines)}
        self._undo.discount_own_operations()
        if count := sum(handle.kind == "transaction" for handle in self._handles.read()):
            found["transactions"] = f"{count} still open, whose writes no other client sees"
        return found

    def activity(self) -> Activity:
        """Whether clients have read or written, by their sessions and the replica set's log."""
        was_called, self._was_called = self._was_called, False
        seen = self.entrance.tap.activity(self._undo.activity)
        return "read" if was_called and seen in ("none", "unknown") else seen

    def capture(self) -> State:
        """Copy the collections, with their options and indexes, and the settings into this process."""
        self._was_called = False
        return self._undo.capture()

    def discard(self, state: State) -> None:
        """Forget a checkpoint. The next reset compares everything."""
        self._undo.discard(state)

    def restart(self) -> None:
        """Kill a dedicated server, and bring it back with what was committed."""
        if not self.server.shared:
            with suppress(PyMongoError):
                self._admin.admin.command("fsync")
        super().restart()
        self._undo.compare_everything_next()
        with suppress(ConnectionFailure):  # This is how the driver learns that its connections are dead.
            self._admin.admin.command("ping")

    def restore(self, state: State) -> None:
        """End what the test left open, and undo its writes. No client is disconnected."""
        __tracebackhide__ = True
        self._was_called = False
        left = self._undo.restore(state)
        self.removed.update(*self._undo.made_indexes.values())
        if left:
            raise RuleViolation(
                "ERR_MONGODB_NOT_UNDONE",
                f"{self._nodeid} left changes in {self.server.key} that seamkit cannot undo",
                "\n".join(left),
                "Undo them before the test or its fixture ends. Give a test its own transaction or stream.",
            )

    def close(self) -> None:
        """Close every connection, and drop a shared server's database."""
        if "client" in vars(self):
            self.client.close()
        self._closing.close()

    def _end_handles(self) -> None:
        with suppress(OperationFailure):  # Somebody has dropped the lease's user.
            self._handles.end()

    def _collection(self, name: str, database: str) -> Collection[dict[str, Any]]:
        self._was_called = True
        return self._admin[database or self.database].get_collection(name, self._codec)


def _error_form(user: str) -> ErrorForm:
    """Finds the field `errmsg` in replies: its type, its name, its length and then its text."""
    client = rf"(?!.*\x02name\0.{{4}}seamkit\0).*{re.escape(user)}"
    return ErrorForm(client, start=r"\x02errmsg\0", rest=r".{4}([^\0]*)\0")


def _newest(source: Collection[dict[str, Any]]) -> Iterator[str]:
    return map(_shown, source.find(sort=[("_id", -1)], limit=_DOCUMENTS_SHOWN))


def _shown(document: Mapping[str, Any]) -> str:
    options = json_util.RELAXED_JSON_OPTIONS.with_options(uuid_representation=UuidRepresentation.STANDARD)
    text = json_util.dumps(document, json_options=options, ensure_ascii=False)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
