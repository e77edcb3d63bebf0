"""The methods of a SQL lease that count committed rows, and wait until rows are committed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from seamkit.core.oracles import TIMEOUT, OracleFailed, OracleTimeout, eventually

T = TypeVar("T")
QueryT = TypeVar("QueryT")
ParamsT = TypeVar("ParamsT")
#: `"payments"`, `"billing.payments"`, or the parts of a name that has a dot in it.
TableName = str | tuple[str, ...]
Where = Mapping[str, object] | None


class Waits(ABC, Generic[QueryT, ParamsT]):
    """A base of both SQL leases. Its type parameters are the driver's types of query and parameters."""

    @abstractmethod
    def committed(self, sql: QueryT, params: ParamsT | None = None) -> list[Any]:
        """The rows of a query as any other connection would see them."""

    @abstractmethod
    def _select(self, column: str | None, table: tuple[str, ...], where: Mapping[str, object]) -> QueryT:
        """A query for at most two values of `column`, or with None for the count, in the matching rows."""

    def count(self, table: TableName, where: Where = None) -> int:
        """The number of committed rows whose columns equal those in `where`."""
        return int(self.committed(self._select(None, _parts(table), where or {}))[0][0])

    def row_version(self, table: TableName, where: Where, *, column: str = "version") -> Any:
        """The committed version of the one row that `where` picks, or None where there is no such row."""
        rows = self.committed(self._select(column, _parts(table), where or {}))
        if len(rows) > 1:
            raise OracleFailed(f"more than one row of {table} has {where}")
        return rows[0][0] if rows else None

    def wait_for_rows(
        self,
        sql: QueryT,
        params: ParamsT | None = None,
        *,
        fail_on: QueryT | None = None,
        timeout: float = TIMEOUT,
    ) -> list[Any]:
        """Wait for committed rows. Fails at once if `fail_on`, given the same `params`, has any."""
        __tracebackhide__ = True

        def look() -> list[Any]:
            if fail_on and (contrary := self.committed(fail_on, params)):
                raise OracleFailed(f"{fail_on!r} has rows", repr(contrary))
            return self.committed(sql, params)

        try:
            return eventually(look, timeout=timeout)
        except OracleTimeout as error:
            raise _not_committed(f"a row for {sql!r}", timeout, error.last_seen) from None

    def wait_for_count(
        self, table: TableName, count: int, where: Where = None, *, timeout: float = TIMEOUT
    ) -> None:
        """Wait until exactly `count` committed rows match."""
        __tracebackhide__ = True
        wanted = f"a count of {count} in {table}" + (f" where {where}" if where else "")
        _wait(lambda: self.count(table, where), lambda seen: seen == count, timeout, wanted)

    def wait_for_version(
        self,
        table: TableName,
        version: int,
        where: Where,
        *,
        column: str = "version",
        timeout: float = TIMEOUT,
    ) -> None:
        """Wait until the row has this version. Versions only rise, so a higher one fails at once."""
        __tracebackhide__ = True

        def reached(seen: Any) -> bool:
            if seen is not None and seen > version:
                raise OracleFailed(f"{table}.{column} where {where} is already {seen}, past {version}")
            return bool(seen == version)

        wanted = f"{table}.{column} = {version} where {where}"
        _wait(lambda: self.row_version(table, where, column=column), reached, timeout, wanted)


def _wait(look: Callable[[], T], holds: Callable[[T], bool], timeout: float, wanted: str) -> None:
    __tracebackhide__ = True
    seen: list[T] = []

    def check() -> bool:
        seen[:] = [look()]
        return holds(seen[0])

    try:
        eventually(check, timeout=timeout)
    except OracleTimeout:
        raise _not_committed(wanted, timeout, seen[0]) from None


def _not_committed(wanted: str, timeout: float, last_seen: object) -> OracleTimeout:
    return OracleTimeout(f"{wanted} was not committed within {timeout:g} s", last_seen)


def _parts(table: TableName) -> tuple[str, ...]:
    return tuple(table.split(".") if isinstance(table, str) else table)
