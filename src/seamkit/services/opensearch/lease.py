"""The OpenSearch fixture: the searches and waits that tests call, and the lease's part in a reset."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from seamkit.core.oracles import TIMEOUT, OracleFailed, eventually
from seamkit.network.http import HttpDialect
from seamkit.services.opensearch.admin import NOT_THERE, Admin, ClientRequests, Refused
from seamkit.services.opensearch.reset import Checkpoint, Indexes, definitions_in, read_metadata
from seamkit.spi import Activity, CheckpointLease, LeaseRequest

Query = Mapping[str, Any]
#: The most that OpenSearch gives in one answer.
_MOST_HITS = 10_000
_INDEXES_SHOWN = 20
_DOCUMENTS_SHOWN = 10
_CHARACTERS_SHOWN = 500


class OpenSearchLease(CheckpointLease[Checkpoint]):
    """A worker's own OpenSearch cluster. Wherever a method takes `index`, an alias or a pattern will do."""

    default_port = 9200
    dialect = HttpDialect
    watches_packets = True

    def __init__(self, request: LeaseRequest) -> None:
        super().__init__(request, request.server.url)
        self._admin = Admin(self.direct_url)
        self._requests = ClientRequests(self._admin)
        self._requests.read_counts()
        self.start_from(Checkpoint(self._admin, empty=True))

    def refresh(self, index: str = "*") -> None:
        """Make all that has been written so far visible to searches."""
        __tracebackhide__ = True
        self._requests.note_read()
        self._admin.read(f"/{_target(index)}/_refresh")

    def documents(self, index: str, query: Query | None = None) -> list[dict[str, Any]]:
        """Refresh the index, and return the `_source` of each document that matches `query`.

        A query is what goes under "query" in a search, such as `{"term": {"paid": True}}`. More than 10,000
        matches are an error.
        """
        __tracebackhide__ = True
        self._requests.note_read()
        found = self._search(index, query, _MOST_HITS)
        if found["total"]["value"] > _MOST_HITS:
            raise ValueError(
                f"{found['total']['value']} documents match, and the limit is {_MOST_HITS}: narrow the query"
            )
        return [_source(hit) for hit in found["hits"]]

    def wait_for_document(
        self,
        index: str,
        query: Query | None = None,
        *,
        id: str | int | None = None,
        fail_on: Query | None = None,
        timeout: float = TIMEOUT,
    ) -> dict[str, Any]:
        """Wait for a document that matches `query` and has that `id`, and return its `_source`.

        The index need not exist yet. Fails at once if any of its documents matches `fail_on`.
        """
        __tracebackhide__ = True
        self._requests.note_read()
        clauses = [query] if query else []
        if id is not None:
            clauses.append({"ids": {"values": [str(id)]}})
        wanted = {"bool": {"must": clauses}} if len(clauses) > 1 else next(iter(clauses), None)

        def look() -> list[Any]:
            __tracebackhide__ = True
            try:
                if fail_on and (unwanted := self._search(index, fail_on, 1)["hits"]):
                    raise OracleFailed(f"a document in {index!r} matches {fail_on!r}", _shown(unwanted[0]))
                if hits := self._search(index, wanted, 1)["hits"]:
                    return list(hits)
                raise AssertionError("\n".join(self._contents(index)))
            except Refused as error:
                if error.status in NOT_THERE:
                    raise AssertionError(error.evidence) from None
                raise

        message = f"a document in {index!r}" + (f" that matches {wanted!r}" if wanted else "")
        return _source(eventually(look, timeout=timeout, message=message)[0])

    def evidence(self) -> Mapping[str, str]:
        """Each index with its aliases and first documents, and the names of templates and pipelines."""
        metadata = read_metadata(self._admin)
        indexes, lines = Indexes(metadata), []
        for name in sorted(indexes.parts)[:_INDEXES_SHOWN]:
            aliases = ", ".join(indexes.aliases(name))
            try:
                count, *documents = self._contents(name)
            except Refused as error:
                count, documents = f"cannot be read: {error.evidence[:_CHARACTERS_SHOWN]}", []
            heading = f"{name} (alias {aliases})" if aliases else name
            lines += [f"{heading}: {count}", *documents]
        kinds = definitions_in(metadata).items()
        found = {
            f"indexes ({len(indexes.parts)})": lines,
            "definitions": [f"{kind}/{name}" for kind, names in kinds for name in sorted(names)],
        }
        return {title: "\n".join(section) for title, section in found.items() if section}

    def activity(self) -> Activity:
        """Whether clients have read or written, by the server's counts of requests."""
        return self.entrance.tap.activity(self._requests.activity)

    def capture(self) -> Checkpoint:
        """Take a snapshot of the indexes, and copy everything else into this process."""
        self._requests.snapshots_at_risk(self._requests.read_counts())
        return Checkpoint(self._admin)

    def discard(self, state: Checkpoint) -> None:
        """Delete the state's snapshot."""
        self._requests.at_reset = None
        # A block that a test has left can forbid it. The files then go with the server.
        with suppress(Refused):
            state.discard()

    def restart(self) -> None:
        """Kill the server and bring it back, with every write that it had acknowledged."""
        self._requests.note_restart()
        super().restart()

    def restore(self, state: Checkpoint) -> None:
        """Undo what differs from `state`."""
        __tracebackhide__ = True
        counts = self._requests.read_counts()
        only_indexes = self._requests.only_touched_indexes(counts)
        self._requests.at_reset = None
        state.restore(only_indexes=only_indexes, snapshots_at_risk=self._requests.snapshots_at_risk(counts))
        self._requests.at_reset = counts
        self.removed |= state.removed

    def close(self) -> None:
        """Close seamkit's connections. The data goes with the server."""
        self._admin.close()

    def _search(self, index: str, query: Query | None, size: int) -> Any:
        __tracebackhide__ = True
        self._admin.read(f"/{_target(index)}/_refresh")
        body = {"query": query or {"match_all": {}}, "size": size, "track_total_hits": True}
        options = "search_pipeline=_none&allow_partial_search_results=false"
        return self._admin.read(f"/{_target(index)}/_search?{options}", body)["hits"]

    def _contents(self, index: str) -> Iterator[str]:
        found = self._search(index, None, _DOCUMENTS_SHOWN)
        yield f"{found['total']['value']} document(s)"
        yield from (f"  {_shown(hit)}" for hit in found["hits"])


def _target(index: str) -> str:
    return quote(index, safe="*,")


def _source(hit: Mapping[str, Any]) -> dict[str, Any]:
    return dict(hit.get("_source", {}))


def _shown(hit: Mapping[str, Any]) -> str:
    return f"{hit['_id']}: {json.dumps(_source(hit), ensure_ascii=False)}"[:_CHARACTERS_SHOWN]
