"""A worker's Redis database, or its whole server, as a test sees it."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from redis import Redis, ResponseError

from seamkit.core.errors import ConfigError, RuleViolation
from seamkit.core.oracles import TIMEOUT, eventually
from seamkit.core.redaction import register_secret
from seamkit.core.urls import login_of
from seamkit.network.dialect import LockWaits
from seamkit.services.redis import ownership
from seamkit.services.redis.admin import Admin, connect, database_url
from seamkit.services.redis.bindings import Bindings, begin_test
from seamkit.services.redis.dialect import RedisDialect, lock_waits
from seamkit.services.redis.gateway import RedisGateway, create_restricted_user
from seamkit.services.redis.reset import Clients, Database, Slice, State, WholeServer
from seamkit.spi import Activity, CheckpointLease, LeaseRequest, TestInfo

_KEYS_SHOWN = 100


class RedisLease(CheckpointLease[State]):
    """One numbered database of a server that others use too, or else the whole server."""

    default_port = 6379
    dialect = RedisDialect
    watches_packets = True

    def __init__(
        self, request: LeaseRequest, *, may_reap: bool, dedicated: bool = False, trust_bridge: bool = False
    ) -> None:
        server, name = request.server, ownership.lock_name(request.owner)
        # Before Redis 7 the statistics do not tell CONFIG SET from CONFIG GET.
        is_whole = dedicated or (request.alone and int(server.version.partition(".")[0]) >= 7)
        with ExitStack() as stack:
            lock = stack.enter_context(connect(server.url, client_name=name))
            #: The number of the database in `url`.
            self.db = (
                int(urlsplit(server.url).path[1:]) if is_whole else _claim(lock, request, may_reap, stack)
            )
            direct_url = database_url(server.url, self.db)
            self._reader = stack.enter_context(
                connect(direct_url, client_name=name, encoding_errors="backslashreplace")
            )
            self._admin = admin = Admin(direct_url, name)
            stack.callback(admin.close)
            self._clients = Clients(
                admin,
                self.db,
                lambda: self.has_background_clients(),
                whole_server=is_whole,
                begin_at_db=not dedicated,
            )
            self._gateway: RedisGateway | None = None
            self._slice: Slice
            if is_whole:
                health_check = ("auth", "ping") if server.container and not dedicated else ()
                restart = self.restart if dedicated else None
                self._slice = WholeServer(admin, self.db, self._clients, restart, health_check)
            else:
                self._gateway = _open_gateway(admin, lock, request, self.db, trust_bridge)
                stack.callback(self._gateway.close)
                self._slice = Database(
                    admin, self.db, self._clients, self._gateway, is_bridged=server.provider == "bridge"
                )
            super().__init__(request, self._gateway.url if self._gateway else direct_url)
            self.direct_url = direct_url
            self._clients.are_relayed = self.url != direct_url or bool(server.container or server.keeper)
            self._bindings = Bindings(admin, self.db, self._slice.databases)
            self.start_from(self.capture())
            self._closing = stack.pop_all()

    @property
    def user(self) -> str:
        """The user that `url` logs in as."""
        return login_of(self.url)[0] or "default"

    @property
    def password(self) -> str:
        """The password in `url`; empty where there is none."""
        return login_of(self.url)[1]

    @cached_property
    def client(self) -> Redis:
        """A redis-py client on the database, with the library's defaults."""
        return Redis.from_url(self.url)

    def value(self, key: str) -> str | None:
        """The string at `key`, or None."""
        found: str | None = self._reader_for_test().get(key)
        return found

    def ttl(self, key: str) -> float | None:
        """Seconds until `key` expires: infinite where it never does, None where there is no such key."""
        return _seconds(self._reader_for_test().pttl(key))

    def wait_for_value(self, key: str, expected: str | None = None, *, timeout: float = TIMEOUT) -> str:
        """Wait until `key` holds `expected`, or with None any string, and return it."""
        __tracebackhide__ = True

        def read() -> list[str]:
            found = self.value(key)
            if found is None or expected not in (None, found):
                raise AssertionError(repr(found))
            return [found]  # In a list, because an empty string is false.

        wanted = "a value" if expected is None else repr(expected)
        return eventually(read, timeout=timeout, message=f"{wanted} at the Redis key {key!r}")[0]

    def begin(self, test: TestInfo) -> None:
        """Start watching kombu's connections, and the server's errors."""
        begin_test()
        self._slice.forget_errors()

    def server_errors(self, log: str) -> list[str]:
        """The server's error replies."""
        return self._slice.errors()

    def evidence(self) -> Mapping[str, str]:
        """The first keys of each database, with their types and times to live."""
        found = {"keys": self._first_keys(self.db)}
        for db in self._slice.databases():
            if db != self.db:
                found[f"keys of database {db}"] = self._first_keys(db)
        return found

    def lock_waits(self) -> LockWaits | None:
        """For `race_sweep`: the clients that are in a blocking command."""
        return lock_waits(self._admin, self.db if self._gateway else None)

    def activity(self) -> Activity:
        """What clients have done, by the commands that they sent."""
        return self._slice.activity() if self._gateway else self.entrance.tap.activity(self._slice.activity)

    def capture(self) -> State:
        """Copy the keys into this process, and of a whole server its settings, users and functions."""
        return self._slice.capture()

    def restore(self, state: State) -> None:
        """Put the keys back, and end what the test left on its connections."""
        self.removed |= self._slice.streams()
        with self._bindings.across_reset(
            has_workers=self._clients.has_process or self.has_background_clients()
        ):
            problems = self._slice.restore(state)
        if "client" in vars(self) and self._clients.use_other_databases():
            self.client.connection_pool.disconnect(inuse_connections=False)
        if problems:
            raise RuleViolation(
                "ERR_REDIS_LEFT_OPEN",
                f"the test left a consumer on {self.server.key} that the reset cannot end",
                "\n".join(problems),
                "Stop it or unsubscribe before the test ends, or start it in a wider fixture.",
            )

    def adopt_clients(self) -> None:
        """Keep the settings that a wide fixture made on its connections."""
        self._clients.accept_settings()

    def put_clients_back(self) -> None:
        """Close the connections whose settings a test has changed."""
        self._clients.put_back(self.states[-1].clients)

    @contextmanager
    def dependent_starting(self) -> Iterator[None]:
        """Have resets leave the starting process's connections, and kombu's bindings, alone."""
        with self._clients.process_starting():
            yield
        self._bindings.keep_present()

    def close(self) -> None:
        """Close every connection, and flush and give up a claimed database."""
        if "client" in vars(self):
            self.client.connection_pool.disconnect()
        self._closing.close()

    def _reader_for_test(self) -> Any:
        """A client whose reads count as the test's, though they go round the gateway."""
        if self._gateway:
            self._gateway.called.add("get")
        return self._reader

    def _first_keys(self, db: int) -> str:
        there, back = ("SELECT", db), ("SELECT", self.db)
        names = sorted(self._admin.pipeline(there, ("KEYS", "*"), back)[1])[:_KEYS_SHOWN]
        questions = [(command, name) for name in names for command in ("TYPE", "PTTL")]
        answers = self._admin.pipeline(there, *questions, back)[1:-1]
        return "\n".join(
            f"{name.decode(errors='backslashreplace')} ({kind.decode()}, ttl {_seconds(milliseconds)})"
            for name, kind, milliseconds in zip(names, answers[::2], answers[1::2], strict=True)
        )


def _seconds(milliseconds: int) -> float | None:
    return {-2: None, -1: float("inf")}.get(milliseconds, milliseconds / 1000)


def _claim(lock: Any, request: LeaseRequest, may_reap: bool, stack: ExitStack) -> int:
    """Claim a database until `stack` is closed."""
    server, owner = request.server, request.owner
    db = ownership.claim(lock, owner, may_reap=may_reap, private=not server.shared)
    if server.shared:
        stack.enter_context(ownership.inventory_if_killed(server.url, db, owner))
    stack.callback(ownership.release, lock, db, owner)
    return db


def _open_gateway(admin: Admin, lock: Any, request: LeaseRequest, db: int, is_trusted: bool) -> RedisGateway:
    """Open the gateway, with a restricted user. If none can be made, refuse where keys are at stake."""
    server, user, password = request.server, ownership.user_name(request.owner, db), secrets.token_hex(16)
    register_secret(password)
    try:
        create_restricted_user(admin, user, password, db)
    except ResponseError as error:
        if server.provider == "bridge" and not is_trusted and (filled := ownership.filled_by_others(lock)):
            raise ConfigError(
                "INTEGRATION.REDIS.BRIDGE_UNSAFE",
                f"the server of {server.key} has keys in database {', '.join(map(str, filled))} that a test "
                "could destroy, and its login may not run ACL SETUSER to make a restricted one",
                str(error),
                "Allow the login `+acl|setuser +acl|deluser`, bridge to an empty server, or set "
                f"`trust_bridge = true` in [tool.seamkit.services.{server.key}].",
            ) from None
        return RedisGateway(server.url, db, None, password)
    return RedisGateway(server.url, db, user, password)
