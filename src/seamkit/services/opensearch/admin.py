"""seamkit's own client of OpenSearch, and the counts that show what other clients have done.

The server counts the requests to each REST handler. `Admin` counts its own, and `ClientRequests` subtracts
them.
"""

import re
from collections import Counter
from typing import Any

from seamkit.core.errors import SeamkitError
from seamkit.network.http import HttpClient
from seamkit.spi import Activity

#: The statuses for an index that is missing, or is just being made.
NOT_THERE = (404, 503)
#: The server's names for requests under `/_snapshot`, by their method and the depth of their path.
_SNAPSHOT_HANDLERS = {
    ("POST", 3): "create_snapshot_action",
    ("DELETE", 3): "delete_snapshot_action",
    ("DELETE", 2): "delete_repository_action",
}

# A handler that these patterns do not know is taken to change anything.
_READS = re.compile(
    r"(main|(m|multi_)?search(_scroll|_template)?|count|explain|validate_query|analyze|field_capabilities"
    r"|refresh|clear_scroll|document_(m?get|get_source|multi_get)|(get|cat)_\w+|list_tasks|indices_stats"
    r"|nodes_(usage|stats|info)|cluster_(health|state|stats|get_settings))_action"
)
_INDEX_WRITES = re.compile(
    r"(document_\w+|bulk|(create|delete)_index|put_mapping|indices_aliases|index_put_alias|cancel_tasks)_action(_auto_id)?"
)


class Admin:
    """Sends seamkit's requests. Each returns the decoded answer, or raises `Refused`."""

    def __init__(self, url: str) -> None:
        self._client = HttpClient(url, timeout=120)
        #: How many of its requests the server has certainly counted, and how many of those were no GET.
        self.requests = self.writes = 0
        #: How many of them each of `_SNAPSHOT_HANDLERS` got.
        self.snapshot_requests = Counter[str]()

    def read(self, path: str, body: object = None) -> Any:
        """Send a GET."""
        return self.send("GET", path, body)

    def send(self, method: str, path: str, body: object = None) -> Any:
        """Send a request. One that changes something must not be a GET, or it would be counted as a read."""
        response = self._client.request(method, path, json=body)
        # The server does not count a request that it cannot parse.
        if response.status < 400 or response.status in NOT_THERE:
            self.requests += 1
            if method != "GET":
                self.writes += 1
            if path.startswith("/_snapshot/") and (name := _SNAPSHOT_HANDLERS.get((method, path.count("/")))):
                self.snapshot_requests[name] += 1
        if response.status >= 400:
            raise Refused(f"{method} {path}", response.status, response.text)
        return response.json()

    def close(self) -> None:
        """Close the kept connections."""
        self._client.close()


class Refused(SeamkitError):
    """OpenSearch answered with an error."""

    def __init__(self, request: str, status: int, answer: str) -> None:
        self.status = status
        cause = f"OpenSearch answered {request.partition('?')[0]} with status {status}"
        super().__init__("INTEGRATION.OPENSEARCH.REQUEST_FAILED", cause, answer[:2000])


def version_when_ready(url: str) -> str:
    """The server's version. Raises `OSError` while some index cannot be used yet."""
    with HttpClient(url, timeout=10) as client:
        health = client.request("GET", "/_cluster/health?wait_for_status=yellow&timeout=1s")
        if health.status != 200:
            raise ConnectionError(health.text)
        return str(client.request("GET", "/").json()["version"]["number"])


class ClientRequests:
    """Follows the server's counts of requests, to tell what the lease's clients have sent."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._client_requests = self._client_writes = 0
        #: The counts as the latest complete reset began. With None, the next reset checks everything.
        self.at_reset: Counter[str] | None = None
        self._snapshot_requests = Counter[str]()
        #: What the server's counts do not show: the lease's helpers, which use `admin`, and a restart.
        self._uncounted: Activity = "none"

    def activity(self) -> Activity:
        """Whether clients have read or written since the counts were last read."""
        requests, writes, uncounted = self._client_requests, self._client_writes, self._uncounted
        self.read_counts()
        if uncounted == "written" or writes != self._client_writes:
            return "written"
        return uncounted if requests == self._client_requests else "read"

    def note_read(self) -> None:
        """Record that a test has called one of the lease's helpers."""
        if self._uncounted == "none":
            self._uncounted = "read"

    def read_counts(self) -> Counter[str]:
        """The number of requests to each handler so far, including this very request."""
        [node] = self._admin.read("/_nodes/_local/usage/rest_actions")["nodes"].values()
        counts = Counter[str](node["rest_actions"])
        writes = sum(count for handler, count in counts.items() if not _READS.fullmatch(handler))
        self._client_requests = counts.total() - self._admin.requests
        self._client_writes = writes - self._admin.writes
        self._uncounted = "none"
        return counts

    def snapshots_at_risk(self, counts: Counter[str]) -> int:
        """How many snapshots clients may have left in a repository that they unregistered.

        It counts from the last call. A reset cannot find such snapshots, so it reports them.
        """
        now = Counter({name: counts[name] for name in _SNAPSHOT_HANDLERS.values()})
        now.subtract(self._admin.snapshot_requests)
        sent, self._snapshot_requests = now - self._snapshot_requests, now
        kept = sent["create_snapshot_action"] - sent["delete_snapshot_action"]
        return kept if sent["delete_repository_action"] else 0

    def only_touched_indexes(self, counts: Counter[str]) -> bool:
        """Whether it is certain that no setting was changed and no task started since `at_reset`."""
        if self.at_reset is None:
            return False
        return all(
            _READS.fullmatch(handler) or _INDEX_WRITES.fullmatch(handler)
            for handler in counts - self.at_reset
        )

    def note_restart(self) -> None:
        """Record a restart, which clears the server's counts and its transient settings."""
        self.at_reset, self._uncounted = None, "written"
