"""Captures and restores a worker's slice of Redis: one `Database`, or a `WholeServer`.

- Keys are copied into this process with DUMP, and put back with their original expiry times.
- A whole server also gets its settings, users, functions and scripts back (`ServerState`).
- What a test left on the application's connections is ended, but workers that outlive tests stay (`Clients`).
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from redis import RedisError, ResponseError

from seamkit.core.clock import pause, poll
from seamkit.network.relay import ports_of_this_process, take_all
from seamkit.services.redis.admin import Admin, Command
from seamkit.services.redis.bindings import KEY_PREFIX
from seamkit.services.redis.gateway import RedisGateway
from seamkit.spi import Activity

_CALLS = re.compile(r"cmdstat_([^:]+):calls=(\d+),.*rejected_calls=(\d+)")
_FAILURES = re.compile(r"cmdstat_([^:]+):.*rejected_calls=(\d+),failed_calls=(\d+)")
_ERROR_CODES = re.compile(r"errorstat_([^:]+):count=(\d+)()")
_STATISTICS = ("INFO", "commandstats", "errorstats", "clients")
_BLOCKED = re.compile(r"\nblocked_clients:(\d+)")
# No application sends this. So its count falls behind seamkit's own when a test resets the statistics.
_STATS_CANARY = ("CLIENT", "GETREDIR")
_CHANGE_SETTINGS = {"config|set", "replicaof", "slaveof"}
# `requirepass` is a user's password.
_CHANGE_USERS = {"acl|setuser", "acl|deluser", "acl|load", "config|set"}
_CHANGE_FUNCTIONS = {"function|load", "function|delete", "function|flush", "function|restore"}
_CHANGE_SCRIPTS = {"script|load", "script|flush", "eval", "eval_ro"}
#: The commands that change anything of a `ServerState`.
_CHANGE_SERVER_STATE = (
    _CHANGE_SETTINGS | _CHANGE_USERS | _CHANGE_FUNCTIONS | _CHANGE_SCRIPTS | {"client|pause"}
)
#: How CLIENT LIST shows one of seamkit's own connections.
_OWN_NAME = b" name=seamkit_"
#: Seconds for a consumer that still runs to come back.
REJOIN_TIMEOUT = 0.3
_FIELD = re.compile(rb"(\S+?)=(\S*)")


class KeyCopy(NamedTuple):
    """One key's value."""

    dump: bytes
    #: In milliseconds of the server's clock; 0 for never.
    expires: int


class Client(NamedTuple):
    """One connection, as CLIENT LIST shows it."""

    #: The database, the name, the user, and the flags that a command of its own sets.
    settings: tuple[object, ...]
    subscriptions: int
    waits: bool
    in_transaction: bool
    command: str
    #: The port that it comes from, as the server sees it.
    port: int

    @property
    def consumes(self) -> bool:
        """Whether it would take a later test's message or item."""
        return bool(self.subscriptions) or self.waits


#: Copies of keys, by database and name.
Keys = dict[tuple[int, bytes], KeyCopy]
#: Connections, by their ids.
Listing = Mapping[bytes, Client]


class State(NamedTuple):
    """What a reset goes back to."""

    keys: Keys
    #: The connections at that time, such as that of a session fixture's worker.
    clients: Listing
    #: Set only for a whole server.
    server: "ServerState | None" = None
    #: Set only for one database: the digests of the worker's scripts.
    scripts: frozenset[bytes] = frozenset()


class Slice(ABC):
    """The part of a server that a lease resets. `admin` is connected to the database `db`."""

    def __init__(self, admin: Admin, db: int, clients: "Clients") -> None:
        self._admin = admin
        self._db = db
        self._clients = clients
        #: By a command's name, whether it changes anything.
        self._writes = dict.fromkeys(_CHANGE_SERVER_STATE, True)
        self._has_groups = False

    def activity(self) -> Activity:
        """What clients have done since the last call, judged by their commands."""
        try:
            if not (called := self._newly_called()):
                return "none"
            self._has_groups |= not called.isdisjoint(("xgroup", "xgroup|create"))
            holds_more = self._clients.has_new_holds()
            return "written" if holds_more or any(map(self._is_write, called)) else "read"
        except RedisError:  # The test locked seamkit out, which the reset deals with.
            return "written"

    def streams(self) -> set[str]:
        """The names of the first streams, once a client has made a consumer group."""
        with suppress(RedisError):
            if self._has_groups:
                _, names = self._admin.call("SCAN", 0, "COUNT", 1000, "TYPE", "stream")
                return {name.decode(errors="replace") for name in names}
        return set()

    def capture(self) -> State:
        """Copy the present state."""
        self._newly_called()
        return State(_copy_keys(self._admin, self.databases(), self._db), self._clients.accept_settings())

    @abstractmethod
    def forget_errors(self) -> None:
        """Called as a test begins. It sends no request."""

    @abstractmethod
    def errors(self) -> list[str]:
        """The server's error replies since `forget_errors`."""

    @abstractmethod
    def restore(self, state: State) -> list[str]:
        """Go back to `state`. Returns a line on each client that could not be put back."""

    @abstractmethod
    def databases(self) -> Collection[int]:
        """The numbers of the slice's databases that may have keys."""

    @abstractmethod
    def _newly_called(self) -> set[str]:
        """The names of the commands that clients have sent since this was last asked."""

    def _is_write(self, name: str) -> bool:
        if name not in self._writes:
            [described] = self._admin.call("COMMAND", "INFO", name)
            self._writes[name] = bool(described) and b"write" in described[2]
        return self._writes[name]

    def _restore_keys(self, flush: Command, kept: Keys) -> None:
        restoring = _restore_commands(kept, self._db)
        # A full Redis 6 refuses every MULTI, and a flush alone needs none.
        send = self._admin.atomically if restoring else self._admin.pipeline
        send(flush, *restoring)


class Database(Slice):
    """A claimed database of a server that others use too. Its clients come through `gateway`."""

    def __init__(
        self, admin: Admin, db: int, clients: "Clients", gateway: RedisGateway, *, is_bridged: bool
    ) -> None:
        super().__init__(admin, db, clients)
        self._gateway = gateway
        self._is_bridged = is_bridged
        #: The keys that the database should have, until a write is seen.
        self._expected: Keys | None = None
        # The gateway does not see what a script does.
        self._writes |= {"evalsha": True, "fcall": True}

    def activity(self) -> Activity:
        """Also compares a bridged server's keys, since an application may bypass the gateway there."""
        found = super().activity()
        if found != "written" and self._is_bridged and self._expected is not None:
            now = _copy_keys(self._admin, [self._db], self._db)
            if _values(now) != _values(self._expected):
                found = "written"
        if found == "written":
            self._expected = None
        return found

    def capture(self) -> State:
        """Copy the keys, and note the scripts."""
        state = super().capture()._replace(scripts=frozenset(self._gateway.scripts))
        self._expected = state.keys
        return state

    def restore(self, state: State) -> list[str]:
        """End what clients hold, flush the database, and put the checkpoint's keys back."""
        problems = self._clients.end_leftovers(state.clients)
        self._newly_called()
        self._gateway.scripts = set(state.scripts)
        self._restore_keys(("FLUSHDB",), state.keys)
        self._expected = state.keys
        return problems

    def databases(self) -> Collection[int]:
        """The claimed database."""
        return [self._db]

    def forget_errors(self) -> None:
        """Empty the gateway's list."""
        self._gateway.errors.clear()

    def errors(self) -> list[str]:
        """The replies that have passed the gateway."""
        return list(self._gateway.errors)

    def _newly_called(self) -> set[str]:
        return take_all(self._gateway.called)


class WholeServer(Slice):
    """A server that seamkit started, and that this worker alone uses.

    `restart` kills it and starts it again. `health_check` are the commands of a container's health check.
    """

    def __init__(
        self,
        admin: Admin,
        db: int,
        clients: "Clients",
        restart: Callable[[], None] | None,
        health_check: Collection[str],
    ) -> None:
        super().__init__(admin, db, clients)
        self._restart = restart
        self._health_check = health_check
        self._counts: Counter[str] = Counter()
        self._blocked = 0
        #: The server's latest statistics, and those from before the test.
        self._report = self._report_before = ""
        #: The state that the server was last known to be in, and the commands that it has had since.
        self._known_state: ServerState | None = None
        self._called: set[str] = set()

    def capture(self) -> State:
        """Copy the keys of every database, and the settings, users and functions."""
        state = super().capture()._replace(server=ServerState.read(self._admin))
        self._known_state, self._called = state.server, self._called & {"save", "bgsave"}
        return state

    def restore(self, state: State) -> list[str]:
        """End what clients hold, and restore the settings, users, functions, scripts and keys."""
        try:
            return self._restore(state)
        except RedisError:  # The test took seamkit's rights away, or paused or stopped the server.
            if not self._restart:
                raise
            self._restart()
            return self._restore(state)

    def databases(self) -> Collection[int]:
        """The databases that have keys."""
        return [int(db) for db in re.findall(rb"db(\d+):keys=", self._admin.call("INFO", "keyspace"))]

    def forget_errors(self) -> None:
        """Count from the statistics that the last reset, or `activity`, has read."""
        self._report_before = self._report

    def errors(self) -> list[str]:
        """The commands that failed and the errors' codes, which is all that the server keeps."""
        now = self._admin.call(*_STATISTICS).decode()

        def added(pattern: re.Pattern[str]) -> Counter[str]:
            before, after = (
                Counter({name: int(one) + int(other or 0) for name, one, other in pattern.findall(report)})
                for report in (self._report_before, now)
            )
            return after - before

        failed, codes = added(_FAILURES), added(_ERROR_CODES)
        if codes["ERR"] <= added(_CALLS)["hello"] and (len(codes) > 1 or not failed):
            del codes["ERR"]  # After HELLO, redis-py tries a command that the server may not know.
        lines = [f"{name.upper().replace('|', ' ')} failed {count} time(s)" for name, count in failed.items()]
        return ["\n    ".join([f"The server answered with {', '.join(codes)}", *lines])] if codes else []

    def _restore(self, state: State) -> list[str]:
        assert state.server
        problems = self._clients.end_leftovers(state.clients)
        self._newly_called()
        state.server.restore(
            self._admin, self._called if self._known_state == state.server else _CHANGE_SERVER_STATE
        )
        if self._called & {"save", "bgsave"}:
            # A restart in a later test would load the file. SAVE is refused while a BGSAVE is ending.
            with suppress(ResponseError):
                self._admin.pipeline(("FLUSHALL",), ("SAVE",))
        self._restore_keys(("FLUSHALL",), state.keys)
        self._known_state, self._called = state.server, set()
        return problems

    def _newly_called(self) -> set[str]:
        """The server's counts of commands, less seamkit's own."""
        report = self._report = self._admin.pipeline(_STATS_CANARY, _STATISTICS)[1].decode()
        expected = self._counts + self._admin.sent
        expected["info"] -= 1  # This one is counted only once it has answered.
        self._admin.sent = Counter(["info"])
        self._counts = Counter(
            {name: int(ran) + int(refused) for name, ran, refused in _CALLS.findall(report)}
        )
        called = set(self._counts - expected).difference(self._health_check)
        if expected - self._counts:  # After CONFIG RESETSTAT or a restart, anything may have been called.
            called |= {*_CHANGE_SERVER_STATE, "save"}
        # A command that waits is counted only once it ends.
        blocked, self._blocked = self._blocked, sum(map(int, _BLOCKED.findall(report)))
        if self._blocked > blocked:
            called.add("blpop")
        self._called |= called
        return called


@dataclass(frozen=True)
class ServerState:
    """What a whole server holds besides keys."""

    settings: dict[bytes, bytes]
    #: The rules of each user.
    users: dict[bytes, list[bytes]]
    functions: bytes
    #: Redis cannot list its scripts. So where some must stay, all do.
    has_scripts: bool

    @classmethod
    def read(cls, admin: Admin) -> "ServerState":
        """The present state."""
        functions, memory = admin.pipeline(("FUNCTION", "DUMP"), ("INFO", "memory"))
        return cls(_settings(admin), _users(admin), functions, b"number_of_cached_scripts:0" not in memory)

    def restore(self, admin: Admin, called: set[str]) -> None:
        """Undo what the commands in `called` may have changed."""
        if "client|pause" in called:
            admin.call("CLIENT", "UNPAUSE")
        if called & _CHANGE_SETTINGS:
            admin.call("REPLICAOF", "NO", "ONE")
            for name, value in self.settings.items() - _settings(admin).items():
                admin.call("CONFIG", "SET", name, value)
        commands: list[Command] = []
        if called & _CHANGE_USERS:
            users = _users(admin)
            commands += [("ACL", "DELUSER", name) for name in users.keys() - self.users.keys()]
            commands += [
                ("ACL", "SETUSER", name, "reset", *rules)
                for name, rules in self.users.items()
                if users.get(name) != rules
            ]
        if called & _CHANGE_FUNCTIONS:
            commands.append(("FUNCTION", "RESTORE", self.functions, "FLUSH"))
        if called & _CHANGE_SCRIPTS and not self.has_scripts:
            commands.append(("SCRIPT", "FLUSH"))
        if commands:
            admin.pipeline(*commands)


@dataclass
class Clients:
    """Ends what a test left on the application's connections: subscriptions, waits, transactions, settings.

    Redis cannot change one client's state from another connection. So such a connection is closed, and the
    application's pool opens a new one with its own settings.
    """

    admin: Admin
    db: int
    has_background_clients: Callable[[], bool]
    #: Whether it covers all connections, or only those on the database `db`.
    whole_server: bool
    #: Whether a new connection that is found in another database counts as changed by the test.
    begin_at_db: bool
    #: Whether clients come through a relay, which hides where they are.
    are_relayed: bool = True
    has_process: bool = False
    #: Connections that outlast every checkpoint, such as a process's.
    _lasting: set[bytes] = field(default_factory=set)
    #: Each connection's settings before the test.
    _settings: dict[bytes, tuple[object, ...]] = field(default_factory=dict)
    #: The settings that were to be put back on connections that had to be closed.
    _settings_of_closed: list[tuple[object, ...]] = field(default_factory=list)
    _held: set[tuple[object, ...]] = field(default_factory=set)

    def listing(self) -> Listing:
        """The connections as they are now."""
        lines = self.admin.call("CLIENT", "LIST").splitlines()
        on_database = b"" if self.whole_server else b" db=%d " % self.db
        ours = (line for line in lines if on_database in line and _OWN_NAME not in line)
        found = {fields[b"id"]: _parse_client(fields) for fields in map(dict, map(_FIELD.findall, ours))}
        self._settings = {
            key: self._settings.get(key) or self._original_settings(found[key]) for key in found
        }
        self._lasting &= found.keys()
        return found

    def accept_settings(self) -> Listing:
        """Make the connections' present settings the ones that a reset keeps. Returns the connections."""
        found = self.listing()
        self._settings = {key: client.settings for key, client in found.items()}
        return found

    def use_other_databases(self) -> bool:
        """Whether a connection of the latest listing was first seen outside the lease's database."""
        return any(db != self.db for db, *_ in self._settings.values())

    @contextmanager
    def process_starting(self) -> Iterator[None]:
        """Treat the connections that appear inside the block as a process's, which resets leave alone."""
        before = self.listing()
        yield
        self.has_process = True
        self._lasting |= self.listing().keys() - before.keys()

    def has_new_holds(self) -> bool:
        """Whether a client has begun to subscribe, wait or queue commands since this was last asked."""
        before, self._held = self._held, _holds(self.listing())
        return bool(self._held - before)

    def end_leftovers(self, kept: Listing) -> list[str]:
        """End the consumers, transactions and settings that the checkpoint's connections, `kept`, lack.

        Returns a line on each client that could not be put back.
        """
        now = self.listing()
        if self.has_process and not self.are_relayed and (new := self._new_consumers(now, kept)):
            own_ports = ports_of_this_process()
            self._lasting |= {key for key, client in new.items() if client.port not in own_ports}
        has_workers = (self.has_process and self.are_relayed) or self.has_background_clients()
        if has_workers:
            self._adopt_late_workers(now, kept)
        grown = [key for key in now if key in kept and 0 < kept[key].subscriptions < now[key].subscriptions]
        problems = [
            f"a subscriber of a wider fixture had {kept[key].subscriptions} subscription(s), "
            f"and now has {now[key].subscriptions}"
            for key in grown
            if not has_workers and key not in self._lasting
        ]
        self._lasting.update(grown)
        self.put_back(kept, now)
        left = self._new_consumers(now, kept)
        if left:  # A wait is first ended as if it had timed out.
            self._end_consumers(left, unblock={key for key in left if not left[key].subscriptions})
            left = self._wait_for_rejoin(kept)
        if left and not has_workers:  # Only a client that waits again is closed.
            self._end_consumers(left, unblock=set())
            left = self._wait_for_rejoin(kept)
        self._lasting |= left.keys()
        if not has_workers:
            problems += [
                f"a client that was closed came back to {client.command}" for client in left.values()
            ]
        self._held = _holds(self.listing() if _holds(now) else now)
        return problems

    def put_back(self, kept: Listing, now: Listing | None = None) -> None:
        """Close the connections whose settings have changed, or that have begun a transaction."""
        now = self.listing() if now is None else now
        changed = [key for key, client in now.items() if self._is_changed(key, client, kept)]
        self._settings_of_closed += [
            self._settings[key] for key in changed if self._settings[key] not in self._settings_of_closed
        ]
        self._close(changed)

    def _original_settings(self, client: Client) -> tuple[object, ...]:
        """The settings that a connection seen for the first time is taken to have begun with."""
        if self._settings_of_closed and client.settings not in self._settings_of_closed:
            # It may have replaced one that was closed, and been changed at once.
            return self._settings_of_closed[0]
        return (self.db, *client.settings[1:]) if self.begin_at_db else client.settings

    def _adopt_late_workers(self, now: Listing, kept: Listing) -> None:
        """Spare a worker that connects late: the first subscribers, and the first clients to wait."""
        new = self._new_consumers(now, kept)
        present = {client.waits for key, client in now.items() if client.consumes and key not in new}
        self._lasting |= {key for key, client in new.items() if client.waits not in present}

    def _new_consumers(self, now: Listing, kept: Listing) -> Listing:
        """The connections that subscribe or wait, and are neither lasting nor did so at the checkpoint."""
        return {
            key: client
            for key, client in now.items()
            if client.consumes and key not in self._lasting and not (key in kept and kept[key].consumes)
        }

    def _is_changed(self, key: bytes, client: Client, kept: Listing) -> bool:
        if client.consumes or key in self._lasting:
            return False
        began = client.in_transaction and not (key in kept and kept[key].in_transaction)
        return began or client.settings != self._settings[key]

    def _end_consumers(self, consumers: Listing, *, unblock: set[bytes]) -> None:
        self.admin.pipeline(*(("CLIENT", "UNBLOCK", key) for key in unblock), ("PING",))
        self._close(consumers.keys() - unblock)

    def _close(self, keys: Iterable[bytes]) -> None:
        if commands := [("CLIENT", "KILL", "ID", key) for key in keys]:
            self.admin.pipeline(*commands)
            pause(0.02)  # The end has to pass any relay before the next test looks at the connection.

    def _wait_for_rejoin(self, kept: Listing) -> Listing:
        return poll(lambda: self._new_consumers(self.listing(), kept), timeout=REJOIN_TIMEOUT, interval=0.01)


def _parse_client(fields: Mapping[bytes, bytes]) -> Client:
    flags = fields[b"flags"].decode()
    return Client(
        (int(fields[b"db"]), fields[b"name"], fields.get(b"user"), set(flags) & set("eTtrO")),
        sum(int(fields.get(name, 0)) for name in (b"sub", b"psub", b"ssub")),
        "b" in flags,
        "x" in flags or fields[b"cmd"] == b"watch",
        fields[b"cmd"].decode().upper(),
        int(fields[b"addr"].rpartition(b":")[2]),
    )


def _holds(clients: Listing) -> set[tuple[object, ...]]:
    """The state of each connection that subscribes, waits or is in a transaction."""
    return {
        (key, client.subscriptions, client.waits, client.in_transaction)
        for key, client in clients.items()
        if client.consumes or client.in_transaction
    }


def _copy_keys(admin: Admin, databases: Iterable[int], home: int) -> Keys:
    """Every key of these databases. The connection is on the database `home` before and after."""
    found: Keys = {}
    for db in databases:
        _, names, _ = admin.pipeline(("SELECT", db), ("KEYS", "*"), ("SELECT", home))
        if not names:
            continue
        expiry = "PEXPIRETIME" if admin.call("COMMAND", "INFO", "PEXPIRETIME")[0] else "PTTL"  # From Redis 7.
        reads = [(command, name) for name in names for command in ("DUMP", expiry)]
        _, (seconds, micros), *replies, _ = admin.atomically(
            ("SELECT", db), ("TIME",), *reads, ("SELECT", home)
        )
        start = int(seconds) * 1000 + int(micros) // 1000 if expiry == "PTTL" else 0
        for name, dump, time in zip(names, replies[::2], replies[1::2], strict=True):
            if dump is not None:
                found[db, name] = KeyCopy(dump, 0 if time < 0 else start + time)
    return found


def _values(keys: Keys) -> dict[tuple[int, bytes], bytes]:
    """The keys without their expiry times, which Redis 6 cannot give exactly. kombu's may outlast a reset."""
    return {place: copy.dump for place, copy in keys.items() if KEY_PREFIX not in place[1]}


def _restore_commands(keys: Keys, home: int) -> list[Command]:
    """The commands that put `keys` into empty databases. A key that has expired meanwhile stays gone."""
    commands: list[Command] = []
    selected = home
    for (db, name), (dump, expires) in keys.items():
        if db != selected:
            commands.append(("SELECT", db))
            selected = db
        commands.append(("RESTORE", name, expires, dump, "ABSTTL"))
    return commands if selected == home else [*commands, ("SELECT", home)]


def _settings(admin: Admin) -> dict[bytes, bytes]:
    listed = admin.call("CONFIG", "GET", "*")
    return dict(zip(listed[::2], listed[1::2], strict=True))


def _users(admin: Admin) -> dict[bytes, list[bytes]]:
    return {name: rules for _, name, *rules in map(bytes.split, admin.call("ACL", "LIST"))}
