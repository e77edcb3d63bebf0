"""Saves the state of a cluster, and restores it after each test.

Settings, templates, pipelines, scripts and repositories are saved in this process. Indexes are saved in a
snapshot, which brings back what a copy of their documents would lose: versions, scores, and fields that are
not in `_source`. An index that has not changed is left as it is.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from seamkit.core.errors import RuleViolation
from seamkit.services.opensearch.admin import Admin, Refused

_REPOSITORY = "seamkit-checkpoints"
#: The tasks that go on writing after their request was answered.
_BACKGROUND_WRITERS = "actions=*/reindex,*/byquery&wait_for_completion=true"
_POINTS_IN_TIME = "/_search/point_in_time"

_INDEX_TEMPLATE = "_index_template"
#: By the path of its API and its name, the body that makes each definition.
Definitions = dict[str, dict[str, Any]]
#: By `persistent` or `transient`, and name.
ClusterSettings = dict[tuple[str, str], Any]

#: A request line may have 4 kB. This leaves room for one more name, which has up to 765 bytes once quoted.
_LONGEST_BATCH = 3000
_VERSIONS = ("state", "mapping_version", "settings_version", "aliases_version")
_BLOCKS = ("read_only", "metadata")
#: The system indexes that the bundled plugins fill by themselves, and `.tasks`, which a reset deletes.
_SELF_FILLED = re.compile(
    r"top_queries-.*|\.tasks|\.plugins-ml-(config|jobs)|\.opensearch-sap-(log-types|pre-packaged-rules)-config"
    r"|.*(job-scheduler|history).*"
)


class Checkpoint:
    """The saved state of a cluster. Making one saves the present state; with `empty`, without indexes."""

    def __init__(self, admin: Admin, *, empty: bool = False) -> None:
        self._admin = admin
        #: The names of the indexes that the latest `restore` removed.
        self.removed: set[str] = set()
        self._snapshot = f"/_snapshot/{_REPOSITORY}/{secrets.token_hex(8)}"
        admin.read(f"/_tasks?{_BACKGROUND_WRITERS}&timeout=100s")
        metadata = read_metadata(admin)
        self._settings = _read_settings(admin)
        self._definitions = definitions_in(metadata)
        self._indexes = Indexes(metadata)
        self._fingerprints = self._indexes.fingerprints(admin, () if empty else self._indexes.parts)
        self._own_snapshots = self._snapshots_in(self._definitions)
        self._plugin_documents = _system_documents(admin, metadata)
        self._points_in_time = self._open_points_in_time()
        if self._fingerprints:
            self._save()

    def restore(self, *, only_indexes: bool, snapshots_at_risk: int) -> None:
        """Undo what differs, and raise `RuleViolation` for what cannot be undone.

        `only_indexes` promises that clients have only read, and written to indexes, which saves some checks.
        """
        admin = self._admin
        if not only_indexes:
            _restore_settings(admin, self._settings)
            admin.send("POST", f"/_tasks/_cancel?{_BACKGROUND_WRITERS}")
            if opened := self._open_points_in_time() - self._points_in_time:
                admin.send("DELETE", _POINTS_IN_TIME, {"pit_id": sorted(opened)})
        metadata = read_metadata(admin)
        indexes, definitions = Indexes(metadata), definitions_in(metadata)
        fingerprints = indexes.fingerprints(admin, indexes.parts.keys() & self._fingerprints.keys())
        intact = {
            name for name, fingerprint in fingerprints.items() if fingerprint == self._fingerprints[name]
        }
        if definitions[_INDEX_TEMPLATE] != self._definitions[_INDEX_TEMPLATE]:
            intact -= indexes.streams
        self.removed = indexes.parts.keys() - self._fingerprints.keys()
        indexes.delete(admin, indexes.parts.keys() - intact)
        deleted = 0 if only_indexes else self._delete_new_snapshots(definitions)
        _restore_definitions(admin, definitions, self._definitions)
        if definitions["_snapshot"] != self._definitions["_snapshot"]:
            deleted += self._delete_new_snapshots(self._definitions)
        if missing := self._fingerprints.keys() - intact:
            self._load(missing)
        before, now = self._plugin_documents, _system_documents(admin, metadata)
        self._plugin_documents = now
        if not only_indexes and self._own_snapshots:
            self._require_own_snapshots()
        left = [
            f"the document {name} of a plugin's system index"
            for name in sorted(before.keys() | now.keys())
            # With no request to a plugin, a change is the plugin's own, unless the whole index is gone.
            if before.get(name) != now.get(name)
            and not (only_indexes and name.partition("/")[0] in metadata["indices"])
        ]
        if snapshots_at_risk > deleted:
            left.append("a snapshot that may still be in the folder of a repository that was unregistered")
        if left:
            raise RuleViolation(
                "INTEGRATION.OPENSEARCH.NOT_UNDONE",
                "the test, or a fixture that ended with it, left changes that seamkit cannot undo",
                "\n".join(left),
                "Undo a change through its plugin. Leave a repository registered for the reset to empty.",
            )

    def discard(self) -> None:
        """Free the snapshot's files."""
        # A fixture's teardown may have unregistered its repositories, and a reset must find their snapshots.
        if self._own_snapshots:
            for name, body in self._definitions["_snapshot"].items():
                self._admin.send("PUT", f"/_snapshot/{_path_part(name)}", body)
        if self._fingerprints:
            with self._repository():
                self._admin.send("DELETE", self._snapshot)

    def _open_points_in_time(self) -> set[str]:
        return {point["pit_id"] for point in self._admin.read(f"{_POINTS_IN_TIME}/_all").get("pits", ())}

    def _snapshots_in(self, definitions: Definitions) -> dict[str, str]:
        """The path of each snapshot in the suite's own repositories, by its UUID."""
        found = {}
        for name, repository in definitions["_snapshot"].items():
            path = f"/_snapshot/{_path_part(name)}"
            if repository["type"] == "fs" and repository["settings"].get("readonly") != "true":
                with suppress(Refused):  # A test may register one that cannot be read.
                    for snapshot in self._admin.read(f"{path}/_all?verbose=false")["snapshots"]:
                        found[snapshot["uuid"]] = f"{path}/{_path_part(snapshot['snapshot'])}"
        return found

    def _delete_new_snapshots(self, definitions: Definitions) -> int:
        """Delete and count the test's snapshots, which would show in a later repository at that location."""
        found = self._snapshots_in(definitions)
        new = found.keys() - self._own_snapshots.keys()
        for uuid in new:
            self._admin.send("DELETE", found[uuid])
        return len(new)

    def _require_own_snapshots(self) -> None:
        present = self._snapshots_in(self._definitions)
        if lost := [self._own_snapshots.pop(uuid) for uuid in self._own_snapshots.keys() - present.keys()]:
            raise RuleViolation(
                "INTEGRATION.OPENSEARCH.SNAPSHOT_LOST",
                f"the test deleted a wider fixture's snapshot, which no reset restores: {', '.join(lost)}",
                remedy="Have the test take the snapshot that it deletes.",
            )

    def _save(self) -> None:
        # Only an open index can be saved.
        closed = self._indexes.closed(self._fingerprints)
        self._post_for_indexes(closed, "_open")
        with self._repository():
            self._transfer(self._snapshot, set(self._fingerprints))
        # A restored index shows every document, so the first test must see them all as well.
        self._admin.read("/_refresh?expand_wildcards=open,hidden")
        self._post_for_indexes(closed, "_close")

    def _load(self, names: set[str]) -> None:
        with self._repository():
            self._transfer(f"{self._snapshot}/_restore", names)
        self._post_for_indexes(self._indexes.closed(names), "_close")
        self._fingerprints |= Indexes(read_metadata(self._admin)).fingerprints(self._admin, names)

    def _transfer(self, path: str, names: set[str]) -> None:
        body = {"indices": sorted(names), "include_global_state": False}
        done = self._admin.send("POST", f"{path}?wait_for_completion=true", body)["snapshot"]
        if done["shards"]["failed"] or done.get("state", "SUCCESS") != "SUCCESS":
            raise Refused(f"POST {path}", 200, f"Some shards failed: {done}")

    def _post_for_indexes(self, indexes: list[str], action: str) -> None:
        for batch in _in_batches(indexes):
            self._admin.send("POST", f"/{batch}/{action}")

    @contextmanager
    def _repository(self) -> Iterator[None]:
        """Register seamkit's repository only while it is used, so that no test can see it or empty it."""
        path = f"/_snapshot/{_REPOSITORY}"
        self._admin.send("PUT", f"{path}?verify=false", {"type": "fs", "settings": {"location": _REPOSITORY}})
        try:
            yield
        finally:
            self._admin.send("DELETE", path)


class Indexes:
    """The indexes in a cluster's metadata, but for plugins' own. A data stream stands for its indexes."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        # A plugin needs its system indexes. `.tasks` is one too, but holds only what tests have run.
        self._indexes = {
            name: index
            for name, index in metadata["indices"].items()
            if name == ".tasks" or not index["system"]
        }
        streams = metadata.get("data_stream", {}).get("data_stream", {})
        #: The names of the data streams.
        self.streams: set[str] = set(streams)
        backing = {
            name: [index["index_name"] for index in stream["indices"]] for name, stream in streams.items()
        }
        standalone = self._indexes.keys() - {index for parts in backing.values() for index in parts}
        #: Each index or data stream, with the indexes that it is made of.
        self.parts: dict[str, list[str]] = {name: [name] for name in standalone} | backing

    def closed(self, names: Iterable[str]) -> list[str]:
        """The closed indexes that these indexes and data streams are made of."""
        return [part for name in names for part in self.parts[name] if self._indexes[part]["state"] != "open"]

    def aliases(self, name: str) -> list[str]:
        """The aliases of an index. A data stream has none."""
        return sorted(self._indexes.get(name, {}).get("aliases", ()))

    def fingerprints(self, admin: Admin, names: Collection[str]) -> dict[str, object]:
        """For each name, a value that changes with any write, mapping, setting or alias."""
        if not names:
            return {}
        only = "filter_path=nodes.*.indices.shards.**.seq_no.max_seq_no"
        nodes = admin.read(f"/_nodes/_local/stats/indices/docs?level=shards&{only}").get("nodes", {})
        shards = {name: stats for node in nodes.values() for name, stats in node["indices"]["shards"].items()}

        def fingerprint(part: str) -> object:
            index = self._indexes[part]
            writes = {number: stats for shard in shards.get(part, ()) for number, stats in shard.items()}
            return index["settings"]["index"]["uuid"], [index[key] for key in _VERSIONS], writes

        return {name: [fingerprint(part) for part in self.parts[name]] for name in names}

    def delete(self, admin: Admin, names: set[str]) -> None:
        """Delete these indexes and data streams, with their aliases, whatever blocks they have."""
        for part in (part for name in names for part in self.parts[name]):
            blocks = self._indexes[part]["settings"]["index"].get("blocks", {})
            for block in _BLOCKS:
                if blocks.get(block) == "true":
                    admin.send("PUT", f"/{_path_part(part)}/_settings", {f"index.blocks.{block}": False})
        for batch in _in_batches(names & self.streams):
            admin.send("DELETE", f"/_data_stream/{batch}")
        for batch in _in_batches(names - self.streams):
            admin.send("DELETE", f"/{batch}?ignore_unavailable")


def read_metadata(admin: Admin) -> dict[str, Any]:
    """The cluster state's metadata, which can be read whatever blocks are set."""
    metadata: dict[str, Any] = admin.read("/_cluster/state/metadata?local")["metadata"]
    return metadata


def definitions_in(metadata: Mapping[str, Any]) -> Definitions:
    """The templates, pipelines, scripts and repositories. A kind comes after those that it can refer to."""

    def pipelines(key: str) -> dict[str, Any]:
        return {pipeline["id"]: pipeline["config"] for pipeline in metadata.get(key, {}).get("pipeline", ())}

    return {
        "_scripts": {name: {"script": script} for name, script in metadata.get("stored_scripts", {}).items()},
        "_ingest/pipeline": pipelines("ingest"),
        "_search/pipeline": pipelines("search_pipeline"),
        "_template": {
            name: body | {"mappings": body.get("mappings", {}).get("_doc", {})}
            for name, body in metadata.get("templates", {}).items()
        },
        "_component_template": metadata.get("component_template", {}).get("component_template", {}),
        _INDEX_TEMPLATE: metadata.get("index_template", {}).get("index_template", {}),
        "_snapshot": {
            name: {"type": body["type"], "settings": body["settings"]}
            for name, body in metadata.get("repositories", {}).items()
        },
    }


def _restore_definitions(admin: Admin, present: Definitions, wanted: Definitions) -> None:
    """Turn `present` into `wanted`. First delete each data stream whose index template differs."""
    # Index templates go first: one blocks deleting its components, and making an overlapping template.
    templates = present[_INDEX_TEMPLATE].copy()
    for name, body in present[_INDEX_TEMPLATE].items():
        if wanted[_INDEX_TEMPLATE].get(name) != body:
            admin.send("DELETE", f"/{_INDEX_TEMPLATE}/{_path_part(name)}")
            del templates[name]
    for kind, existing in (present | {_INDEX_TEMPLATE: templates}).items():
        for name in existing.keys() - wanted[kind].keys():
            admin.send("DELETE", f"/{kind}/{_path_part(name)}")
        for name, body in wanted[kind].items():
            if existing.get(name) != body:
                admin.send("PUT", f"/{kind}/{_path_part(name)}", body)


def _read_settings(admin: Admin) -> ClusterSettings:
    """The cluster settings that were set through the API."""
    scopes = admin.read("/_cluster/settings?flat_settings")
    return {(scope, name): value for scope, settings in scopes.items() for name, value in settings.items()}


def _restore_settings(admin: Admin, wanted: ClusterSettings) -> None:
    """Restore the cluster settings that differ."""
    present = _read_settings(admin)
    others: dict[str, dict[str, Any]] = {}
    for scope, name in present.keys() | wanted.keys():
        if (value := wanted.get((scope, name))) == present.get((scope, name)):
            continue
        if name.startswith("cluster.blocks."):
            # A read-only cluster accepts only a request that lifts the block and does nothing else.
            admin.send("PUT", "/_cluster/settings", {scope: {name: value}})
        else:
            others.setdefault(scope, {})[name] = value
    if others:
        admin.send("PUT", "/_cluster/settings", others)


def _system_documents(admin: Admin, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What plugins keep for their clients, such as ISM policies, by index and id."""
    names = [
        name
        for name, index in metadata["indices"].items()
        if index["system"] and index["state"] == "open" and not _SELF_FILLED.fullmatch(name)
    ]
    found = {}
    for batch in _in_batches(names):
        admin.read(f"/{batch}/_refresh")
        for hit in admin.read(f"/{batch}/_search?size=10000&search_pipeline=_none")["hits"]["hits"]:
            # ISM keeps such a document for each index that it manages, and deletes it with the index.
            if not any(field.startswith("managed_index") for field in hit.get("_source", ())):
                found[f"{hit['_index']}/{hit['_id']}"] = hit.get("_source")
    return found


def _path_part(name: str) -> str:
    return quote(name, safe="")


def _in_batches(names: Iterable[str]) -> Iterator[str]:
    """Join the names with commas, in batches that each fit into a URL's path."""
    batch = ""
    for name in names:
        batch += f",{_path_part(name)}"
        if len(batch) > _LONGEST_BATCH:
            yield batch[1:]
            batch = ""
    if batch:
        yield batch[1:]
