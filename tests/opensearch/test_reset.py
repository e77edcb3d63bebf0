import random

import pytest

from seamkit import SeamkitError
from seamkit.network.http import HttpClient

KINDS = "_template _index_template _component_template _snapshot _data_stream _cluster/settings"


def everything(send):
    """All that an application can see, without what a restored index has of its own."""
    own = "-*.settings.index.uuid,-*.settings.index.history,-*.settings.index.verified_before_close"
    state = "/_cluster/state/metadata?filter_path=metadata"
    found = {kind: send(f"GET /{kind}?filter_path=-**.index_uuid") for kind in KINDS.split()}
    found["indexes"] = send(f"GET /*?expand_wildcards=all&filter_path={own}")
    found["pipelines"] = send(f"GET {state}.ingest.pipeline.*,metadata.search_pipeline.pipeline.*")
    found["scripts"] = send(f"GET {state}.stored_scripts.*")
    found["states"] = send(f"GET {state}.indices.*.state")
    found["snapshots"] = sorted(
        (name, snapshot["snapshot"])
        for name in found["_snapshot"]
        for snapshot in send(f"GET /_snapshot/{name}/_all")["snapshots"]
    )
    found["points in time"] = len(send("GET /_search/point_in_time/_all").get("pits", ()))
    send("POST /_refresh")
    hits = send("GET /_search?version=true&seq_no_primary_term=true&size=100")["hits"]["hits"]
    found["documents"] = {(hit["_index"], hit["_id"]): (hit["_version"], hit.get("_source")) for hit in hits}
    return found


def define(send, name, word):
    mappings = {"properties": {word: {"type": "keyword"}}}
    send(
        f"PUT /_scripts/{name}",
        {"script": {"lang": "mustache", "source": {"query": {"match": {word: "{{q}}"}}}}},
    )
    send(f"PUT /_ingest/pipeline/{name}", {"processors": [{"set": {"field": word, "value": 1}}]})
    send(f"PUT /_search/pipeline/{name}", {"description": word})
    send(
        f"PUT /_template/{name}",
        {"index_patterns": [f"old-{name}*"], "mappings": mappings, "aliases": {word: {}}},
    )
    send(f"PUT /_component_template/{name}", {"template": {"mappings": mappings}})
    template = {
        "index_patterns": [f"log-{name}*"],
        "composed_of": [name],
        "data_stream": {},
        "_meta": {word: 1},
    }
    send(f"PUT /_index_template/{name}", template)
    send(f"PUT /_snapshot/{name}", {"type": "fs", "settings": {"location": word}})
    send("PUT /_cluster/settings", {"persistent": {"search.max_buckets": len(word)}})
    send(f"POST /log-{name}/_doc", {"@timestamp": 1})
    send(f"PUT /{name}/_doc/1", {word: "é"})
    send(f"PUT /{name}/_alias/{word}-{name}", {"filter": {"exists": {"field": word}}})


def test_a_reset_undoes_everything(lease, send):
    before = everything(send)
    define(send, "orders", "one")
    send("PUT /.hidden", {"settings": {"index.hidden": True}})
    send("PUT /b%C3%BCcher%25%2B")
    send("PUT /_snapshot/orders/first?wait_for_completion=true", {"indices": "orders"})
    send("POST /.hidden/_search/point_in_time?keep_alive=10m")
    send("POST /orders/_close")
    assert [kind for kind, now in everything(send).items() if now == before[kind]] == []
    lease.reset()
    assert everything(send) == before
    send("PUT /_snapshot/again", {"type": "fs", "settings": {"location": "one"}})
    assert send("GET /_snapshot/again/_all")["snapshots"] == []


def test_a_test_that_deletes_a_wide_fixtures_snapshot_is_named(lease, send):
    send("PUT /_snapshot/backups", {"type": "fs", "settings": {"location": "backups"}})
    send("PUT /_snapshot/backups/monday?wait_for_completion=true")
    lease.checkpoint()
    send("DELETE /_snapshot/backups/monday")
    with pytest.raises(SeamkitError, match=r"SNAPSHOT_LOST.*backups/monday"):
        lease.reset()


def test_the_snapshots_of_an_unregistered_repository_are_deleted_or_named(lease, send):
    def take(repository, name):
        send(f"PUT /_snapshot/{repository}", {"type": "fs", "settings": {"location": repository}})
        send(f"PUT /_snapshot/{repository}/{name}?wait_for_completion=true")
        return [found["snapshot"] for found in send(f"GET /_snapshot/{repository}/_all")["snapshots"]]

    take("wide", "of-a-fixture")
    lease.checkpoint()
    for name in ("one", "two"):
        assert take("wide", name) == ["of-a-fixture", name]
        send("DELETE /_snapshot/wide")
        lease.reset()
    send("DELETE /_snapshot/wide")
    lease.drop_checkpoint()
    lease.reset()
    assert take("wide", "tidy") == ["tidy"]
    send("DELETE /_snapshot/wide/tidy")
    send("DELETE /_snapshot/wide")
    lease.reset()
    take("lost", "careless")
    send("DELETE /_snapshot/lost")
    with pytest.raises(SeamkitError, match=r"(?s)NOT_UNDONE.*unregistered"):
        lease.reset()


def test_a_change_to_a_system_index_is_named_unless_it_was_undone(lease, send):
    def store(number):
        """This server has no plugin, but takes any name that begins with `.tasks` for a system index."""
        send(f"PUT /policies/_doc/{number}?refresh", {"days": 1})
        send("POST /_reindex", {"source": {"index": "policies"}, "dest": {"index": ".tasks-of-a-plugin"}})

    store(1)
    send("DELETE /.tasks-of-a-plugin/_doc/1")
    send("PUT /top_queries-2030.01.01-1/_doc/1", {"latency": 1})
    lease.reset()
    store(2)
    with pytest.raises(SeamkitError, match=r"(?s)NOT_UNDONE.*\.tasks-of-a-plugin/2"):
        lease.reset()
    lease.reset()
    send("DELETE /.tasks-of-a-plugin")
    with pytest.raises(SeamkitError, match="NOT_UNDONE"):
        lease.reset()


def random_write(rng):
    index, other, word = rng.choice("abc"), rng.choice("abc"), rng.choice(["red", "green"])
    number = rng.randrange(3)
    mappings = {"properties": {word: {"type": "keyword"}}}
    return rng.choice(
        [
            (f"PUT /{index}/_doc/{number}", {"word": word}),
            (f"PUT /{index}/_doc/{number}?refresh", {word: number}),
            (f"POST /{index}/_update/{number}", {"doc": {"word": word}, "doc_as_upsert": True}),
            (f"DELETE /{index}/_doc/{number}", None),
            (f"POST /{index}/_delete_by_query", {"query": {"match": {"word": word}}}),
            ("POST /_reindex", {"source": {"index": index}, "dest": {"index": other}}),
            (f"DELETE /{index}", None),
            (f"POST /{index}/{rng.choice(['_close', '_open'])}", None),
            (f"PUT /{index}/_mapping", mappings),
            (f"PUT /{index}/_settings", {"max_result_window": 200 + number}),
            (f"PUT /{index}/_block/{rng.choice(['write', 'read_only'])}", None),
            (f"{rng.choice(['PUT', 'DELETE'])} /{index}/_alias/{word}", None),
            (f"PUT /_component_template/{index}", {"template": {"mappings": mappings}}),
            (f"PUT /_index_template/{index}", {"index_patterns": [f"{index}*"], "composed_of": [other]}),
            ("PUT /_index_template/log", {"index_patterns": ["log"], "data_stream": {}, "priority": number}),
            ("POST /log/_doc", {"@timestamp": number}),
            ("POST /log/_rollover", None),
            (f"PUT /_ingest/pipeline/{index}", {"description": word, "processors": []}),
            (
                f"DELETE /{rng.choice(['_index_template', '_ingest/pipeline'])}/{index}",
                None,
            ),
            (
                "PUT /_cluster/settings",
                {rng.choice(["persistent", "transient"]): {"search.max_buckets": number}},
            ),
        ]
    )


@pytest.mark.parametrize("programs", [2, pytest.param(40, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_a_reset_undoes_any_program_of_writes(lease, send, programs):
    def run(rng):
        with HttpClient(lease.url) as client:
            for line, body in [random_write(rng) for _ in range(12)]:
                client.request(*line.split(), json=body)  # Many are refused, which is fine.

    for seed in range(programs):
        rng, dumps = random.Random(seed), [everything(send)]
        for _ in range(2):
            run(rng)
            lease.checkpoint()
            dumps.append(everything(send))
        while dumps:
            run(rng)
            lease.reset()
            assert everything(send) == dumps.pop(), f"seed {seed}"
            lease.drop_checkpoint()


def test_no_block_keeps_a_reset_out(lease, send):
    before = everything(send)
    for name, blocks in {
        "a": ["read_only"],
        "b": ["metadata"],
        "c": ["read_only", "metadata", "write"],
    }.items():
        send(f"PUT /{name}")
        send(f"PUT /{name}/_settings", {f"index.blocks.{block}": True for block in blocks})
    locked = {"cluster.blocks.read_only": True, "action.destructive_requires_name": True}
    send("PUT /_cluster/settings", {"persistent": locked, "transient": locked})
    lease.reset()
    assert everything(send) == before


@pytest.mark.slow
def test_more_names_than_fit_in_a_request_line(lease, send):
    for number in range(7):
        send(f"PUT /{number}{'%C3%A9' * 120}")
    lease.reset()
    assert send("GET /_cat/indices?format=json") == []


def test_a_task_that_is_still_writing_is_ended(lease, send):
    for number in range(3):
        send(f"PUT /source/_doc/{number}?refresh", {"number": number})
    body = {"source": {"index": "source", "size": 1}, "dest": {"index": "copy"}}
    send("POST /_reindex?wait_for_completion=false&requests_per_second=0.01", body)
    lease.wait_for_document("copy", timeout=30)
    lease.reset()
    assert send("GET /_tasks?actions=*reindex")["nodes"] == {}
    assert lease.documents("*") == []


@pytest.mark.slow
def test_checkpoints_are_a_stack(lease, send):
    empty = everything(send)
    define(send, "orders", "one")
    send("PUT /archive", {"mappings": {"_source": {"enabled": False}}})
    send("PUT /archive/_doc/1", {"word": "unsaved"})
    send("POST /archive/_close")
    assert lease.checkpoint()
    outer = everything(send)
    assert list(outer["_snapshot"]) == ["orders"], "seamkit's own repository must not show"

    define(send, "orders", "three")
    define(send, "users", "three")
    send("DELETE /archive")
    lease.checkpoint()
    inner = everything(send)

    for line in ("_data_stream/*", "*", "_index_template/*", "_component_template/*", "_ingest/pipeline/*"):
        send(f"DELETE /{line}")
    for expected in (inner, outer):
        lease.reset()
        assert everything(send) == expected
        lease.drop_checkpoint()
    send("POST /archive/_open")
    assert lease.documents("archive", {"match": {"word": "unsaved"}}) == [{}]
    lease.reset()
    assert everything(send) == empty


def test_only_an_index_that_changed_is_restored(lease, send):
    changes = {
        "deleted": ("DELETE /deleted/_doc/1", None),
        "mapped": ("PUT /mapped/_mapping", {"properties": {"more": {"type": "long"}}}),
        "tuned": ("PUT /tuned/_settings", {"refresh_interval": "-1"}),
        ".a.b": ("PUT /.a.b/_doc/1", {"word": "b"}),
        "aliased": ("PUT /aliased/_alias/other", None),
        "read": ("GET /read/_search", None),
    }
    for name in changes:
        send(f"PUT /{name}/_doc/1", {"word": "a"})
    send("PUT /read/_block/read_only")
    lease.checkpoint()
    before = everything(send)

    def identities():
        return {each["index"]: each["uuid"] for each in send("GET /_cat/indices?format=json")}

    first = identities()
    for change in changes.values():
        send(*change)
    lease.reset()
    assert everything(send) == before
    second = identities()
    assert [name for name in changes if first[name] == second[name]] == ["read"]
    lease.reset()
    assert identities() == second


def test_an_index_that_cannot_be_saved_fails_the_checkpoint(lease, send):
    send(
        "PUT /nowhere?wait_for_active_shards=0",
        {"settings": {"index.routing.allocation.require.rack": "none"}},
    )
    with pytest.raises(SeamkitError, match=r"(?s)INTEGRATION.OPENSEARCH.REQUEST_FAILED.*nowhere"):
        lease.checkpoint()
    assert send("GET /_snapshot") == {}


def test_activity_is_that_of_clients_alone(lease, send):
    lease.reset()
    assert lease.activity() == "none"
    send("PUT /words/_doc/1", {"word": "a"})
    assert [lease.activity(), lease.activity()] == ["written", "none"]
    lease.checkpoint()
    lease.evidence()
    assert lease.activity() == "none"
    lease.wait_for_document("words")
    assert [lease.activity(), lease.activity()] == ["read", "none"]
    for line in ("GET /", "POST /words/_search", "GET /words/_doc/1", "GET /words/_count", "HEAD /words"):
        send(line)
        assert lease.activity() == "read", line
    send("DELETE /words/_doc/1")
    lease.reset()
    assert lease.activity() == "none"
    with pytest.raises(SeamkitError):  # The server does not count this one, which must not hide the next.
        lease.documents("words", {"unknown": {}})
    lease.activity()
    send("GET /")
    assert lease.activity() == "read"


@pytest.mark.slow
def test_a_restart_keeps_documents_and_checkpoints(lease, send):
    send("PUT /words/_doc/1", {"word": "kept"})
    send("PUT /_cluster/settings", {"transient": {"search.max_buckets": 7}})
    lease.checkpoint()
    lease.reset()
    before, pid = everything(send), lease.server.pid
    send("PUT /words/_doc/2", {"word": "acknowledged"})
    lease.restart()
    assert lease.server.pid != pid
    assert [lease.activity(), lease.activity()] == ["written", "none"]
    assert len(lease.documents("words")) == 2
    lease.reset()
    assert everything(send) == before
