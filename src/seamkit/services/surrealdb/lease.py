"""The SurrealDB fixture: it runs a test's queries, and makes the worker's namespace anew at each reset."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from seamkit.core.errors import RuleViolation, SeamkitError
from seamkit.core.oracles import TIMEOUT, OracleFailed, eventually
from seamkit.services.surrealdb import SurrealConfig
from seamkit.services.surrealdb.admin import Refused, Root
from seamkit.services.surrealdb.dialect import SurrealDialect
from seamkit.services.surrealdb.ownership import Namespace, remove_namespace
from seamkit.services.surrealdb.reset import (
    Dump,
    Script,
    clear_server,
    dump_namespaces,
    dump_server,
    holds_data,
    load_dump,
    outside_leases,
)
from seamkit.spi import Activity, CheckpointLease, LeaseRequest

_RECORDS_SHOWN = 20
_TABLES = """
    (INFO FOR DB).tables.keys().map(|$name| {
        name: $name,
        count: (SELECT count() FROM type::table($name) GROUP ALL)[0].count,
        first: (SELECT * FROM type::table($name) LIMIT $limit),
    })
"""


class SurrealLease(CheckpointLease[Dump]):
    """A worker's SurrealDB namespace, or all of a dedicated server, in its seeded state for each test."""

    dialect = SurrealDialect

    def __init__(self, request: LeaseRequest, scripts: Sequence[Script], config: SurrealConfig) -> None:
        self._root = root = Root(request.server)
        super().__init__(request, root.endpoint.url)
        #: The server's WebSocket address, `ws://host:port/rpc`.
        self.ws_url = f"ws{self.url.removeprefix('http')}/rpc"
        #: The worker's namespace. The application must use this one.
        self.namespace = config.namespace or request.owner.name(request.server.key)
        #: The database in that namespace, in which the migrations and the seed have run.
        self.database = database = config.database
        self._scripts = scripts
        self._has_queried = False
        self._owns_server = config.server == "dedicated" or request.alone
        is_restricted = request.server.provider == "bridge" and not config.trust_bridge and holds_data(root)
        self._namespace = Namespace(root, self.namespace, request.owner, database, with_user=is_restricted)
        #: The root user. On a bridge that holds other data, a user of the namespace alone.
        self.user, self.password = self._namespace.login or (root.user, root.password)
        # With the root user a test can leave things outside its namespace, where other workers see them.
        self._outside_at_start = None if self._owns_server or is_restricted else outside_leases(root)
        seeded = dump_server(root) if self._owns_server else Dump({})
        seeded.exports.pop(self.namespace, None)
        self.start_from(seeded)
        try:
            with request.progress(f"migrating {request.server.key}") if config.migrations else nullcontext():
                self.reset()
        except BaseException:
            with suppress(Exception):
                self.close()
            raise

    def query(self, text: str, variables: Mapping[str, object] | None = None) -> Any:
        """Run SurrealQL, with each `$name` from `variables`, and return the last statement's result.

        It raises if any statement failed. A string stays a string even if it looks like a record id, a date
        or a UUID. `Decimal`, `UUID`, `bytes`, `timedelta` and a `datetime` with a time zone travel as
        themselves, and times are read to the microsecond. `None` is sent as `NONE`, and `NULL` is read as
        `None` too. A set is read as a list. A record id is read as a named tuple `(table, key)`, and a
        geometry, range or file as an opaque `Tagged`. Both can be passed back as they are.
        """
        __tracebackhide__ = True
        self._has_queried = True
        try:
            return self._last_result(text, variables)
        except Refused as error:
            raise _query_failed(error) from None

    def wait_for(
        self,
        text: str,
        variables: Mapping[str, object] | None = None,
        *,
        fail_on: str | None = None,
        timeout: float = TIMEOUT,
    ) -> Any:
        """Repeat a query until its result is not empty, zero or false, and return that result.

        A table that does not exist yet counts as empty. The wait fails at once if the query `fail_on`, given
        the same `variables`, has such a result.
        """
        __tracebackhide__ = True
        self._has_queried = True

        def result_of(query: str) -> Any:
            __tracebackhide__ = True
            try:
                return self._last_result(query, variables)
            except Refused as error:
                # The first write to a table makes it, and may be what is awaited.
                if (error.kind, error.detail) == ("NotFound", "Table"):
                    raise AssertionError(str(error)) from None
                raise _query_failed(error) from None

        def look() -> Any:
            __tracebackhide__ = True
            unwanted = None
            with suppress(AssertionError):
                unwanted = fail_on and result_of(fail_on)
            if unwanted:
                raise OracleFailed(f"{fail_on!r} has a result", repr(unwanted))
            return result_of(text)

        return eventually(look, timeout=timeout, message=f"a result from {text!r}")

    def evidence(self) -> Mapping[str, str]:
        """Each table's count and its first records."""
        try:
            tables = self._last_result(_TABLES, {"limit": _RECORDS_SHOWN})
        except Refused as error:
            return {"records": f"cannot be read: {error}"}
        lines = []
        for table in tables:
            if table["first"]:
                lines.append(f"{table['name']}: {table['count']} record(s)")
                lines += [f"  {record!r}" for record in table["first"]]
        return {f"records (at most {_RECORDS_SHOWN} a table)": "\n".join(lines)} if lines else {}

    @property
    def tells_activity(self) -> bool:
        """False, because the server does not tell who has sent it what."""
        return False

    def activity(self) -> Activity:
        """Report "written" after a call of `query` or `wait_for`, and otherwise "unknown"."""
        has_queried, self._has_queried = self._has_queried, False
        return "written" if has_queried else "unknown"

    def capture(self) -> Dump:
        """Export the worker's databases into this process."""
        root = self._root
        return dump_server(root) if self._owns_server else dump_namespaces(root, [self.namespace])

    def restart(self) -> None:
        """Kill a dedicated server and bring it back. It runs in memory, so its data is exported first."""
        self.checkpoint()
        try:
            super().restart()
            self._root.sign_out()
            self.reset()
        finally:
            self.drop_checkpoint()

    def restore(self, state: Dump) -> None:
        """Make the namespace anew and run the files, then load the latest checkpoint over that."""
        if self._owns_server:
            clear_server(self._root, state, but=self.namespace)
        self._namespace.renew()
        # Also before a checkpoint is loaded: an export lacks what the files define on the namespace.
        for script in self._scripts:
            script.run(self._namespace)
        load_dump(self._root, state)

    def close(self) -> None:
        """Remove the namespace, and fail the run for what tests have left outside it."""
        remove_namespace(self._root, self.namespace)
        if self._outside_at_start is not None and (
            left := outside_leases(self._root) - self._outside_at_start
        ):
            raise RuleViolation(
                "ERR_SURREALDB_LEFT_ON_SERVER",
                f"tests left {', '.join(sorted(left))} on the shared server, where no reset removes it",
                remedy='Give the service server = "dedicated", or stay in the namespace of the lease.',
            )

    def _last_result(self, text: str, variables: Mapping[str, object] | None) -> Any:
        results = self._namespace.query(text, variables or {})
        return results[-1] if results else None


def _query_failed(error: Refused) -> SeamkitError:
    what = f"statement {error.statement} of the query" if error.statement else "the query"
    return SeamkitError("INTEGRATION.SURREALDB.QUERY_FAILED", f"SurrealDB refused {what}", str(error))
