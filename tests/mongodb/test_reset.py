"""What a reset undoes, on a shared server's database and on a whole server."""

import asyncio
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import datetime
from pathlib import Path
from subprocess import PIPE, Popen

import bson
import pytest
import yaml
from pymongo import AsyncMongoClient, CursorType, MongoClient
from pymongo.errors import ConnectionFailure, OperationFailure

from seamkit import OracleFailed, OracleTimeout, RuleViolation, TestInfo
from seamkit.services.mongodb import TUNING
from support.leases import open_lease


def everything(db):
    """With the documents as bytes, in the order in which a query gives them."""
    found = {}
    for each in db.list_collections():
        name, is_plain = each["name"], each["type"] == "collection"
        if name.startswith("system."):
            found[name] = None
            continue
        indexes = db[name].index_information() if each["type"] != "view" else None
        found[name] = (
            each["options"],
            indexes,
            [bson.encode(one) if is_plain else one for one in db[name].find()],
        )
    return found


def fill(db):
    db.users.insert_many([{"_id": n, "mail": f"{n}@shop", "visits": bson.Int64(n)} for n in (3, 1, 2)])
    db.users.create_index("mail", unique=True)
    db.create_collection("names", collation={"locale": "en", "strength": 2})
    db.names.create_index("name", collation={"locale": "simple"})
    db.names.create_index([("story", "text")], collation={"locale": "simple"})
    db.create_collection("checked", validator={"n": {"$gt": 0}})
    db.checked.insert_one({"_id": {"a": 1}, "n": 0}, bypass_document_validation=True)
    db.create_collection("log", capped=True, size=4096, max=2).insert_many([{"n": 1}, {"n": 2}])
    db.create_collection("ticks", timeseries={"timeField": "at"}).insert_one({"at": datetime(2020, 1, 1)})
    db.create_collection("packed", clusteredIndex={"key": {"_id": 1}, "unique": True}).insert_one({})
    db.create_collection("mails", viewOn="users", pipeline=[{"$project": {"mail": 1}}])


def swap_unique_values(db):
    for number, mail in ((1, "x"), (2, "1@shop"), (1, "2@shop")):
        db.users.update_one({"_id": number}, {"$set": {"mail": mail}})


def commit(db):
    with db.client.start_session() as session, session.start_transaction():
        db.users.update_one({"_id": 1}, {"$inc": {"visits": 1}}, session=session)
        db.fresh.insert_one({}, session=session)


CHANGES = {
    "insert": lambda db: db.users.insert_many([{"mail": "a"}, {"mail": "b"}]),
    "update": lambda db: db.users.update_many({}, {"$set": {"visits": 1.0}}),
    "delete": lambda db: db.users.delete_one({"_id": 3}),
    "reorder": lambda db: db.users.insert_one(db.users.find_one_and_delete({"_id": 3})),
    "swap": swap_unique_values,
    "transaction": commit,
    "many documents": lambda db: db.users.insert_many({"mail": n} for n in range(1500)),
    "many writes": lambda db: [db.users.update_one({"_id": 1}, {"$inc": {"visits": 1}}) for _ in range(520)],
    "new index": lambda db: db.users.create_index("visits"),
    "no index": lambda db: (db.users.drop_indexes(), db.names.drop_indexes()),
    "rename": lambda db: db.users.rename("people"),
    "out": lambda db: db.log.aggregate([{"$out": "names"}]),
    "options": lambda db: db.command("collMod", "checked", validator={}),
    "invalid document": lambda db: db.checked.update_one({}, {"$set": {"n": 1}}),
    "capped": lambda db: db.log.insert_one({"n": 3}),
    "time series": lambda db: db.ticks.insert_one({"at": datetime(2021, 1, 1)}),
    "views": lambda db: (db.mails.drop(), db.create_collection("all", viewOn="users")),
    "drop": lambda db: db.users.drop(),
    "drop database": lambda db: db.command("dropDatabase"),
}


def test_every_kind_of_change_is_noticed_and_undone(lease):
    db = lease.client.get_database()
    fill(db)
    lease.checkpoint()
    kept = everything(db)
    for name, change in CHANGES.items():
        change(db)
        assert lease.activity() == "written", name
        lease.reset()
        assert (name, lease.activity(), everything(db)) == (name, "none", kept)
    lease.drop_checkpoint()
    lease.reset()
    assert everything(db) == {}


def test_a_first_view_leaves_no_system_collection(lease):
    db = lease.client.get_database()
    db.users.insert_one({})
    lease.checkpoint()
    db.create_collection("all", viewOn="users")
    lease.reset()
    lease.drop_checkpoint()
    assert (db.list_collection_names(), lease.count("users")) == (["users"], 1)


def test_a_reset_aborts_the_tests_transaction_and_leaves_a_wide_fixtures(lease):
    db = lease.client.get_database()
    db.orders.insert_one({"_id": "seeded"})
    with lease.client.start_session() as wide, lease.client.start_session() as forgotten:
        wide.start_transaction()
        db.orders.insert_one({"_id": "wide"}, session=wide)
        lease.checkpoint()
        assert lease.activity() == "none"
        db.drafts.insert_one({})
        assert lease.activity() == "written"
        forgotten.start_transaction()
        db.drafts.insert_one({}, session=forgotten)
        assert lease.activity() == "written"
        assert lease.evidence()["transactions"].startswith("2 still open")

        lease.reset()
        lease.drop_checkpoint()

        with pytest.raises(OperationFailure, match="abort"):
            forgotten.commit_transaction()
        wide.commit_transaction()
    assert (db.list_collection_names(), lease.count("orders")) == (["orders"], 2)


@pytest.mark.parametrize("step", ["insert_one", "find_one"])
def test_a_transaction_in_a_database_that_does_not_exist_yet_is_aborted(lease, step):
    with lease.client.start_session() as forgotten:
        forgotten.start_transaction()
        getattr(lease.client.get_database().drafts, step)({}, session=forgotten)
        lease.reset()
        with pytest.raises(OperationFailure, match="abort"):
            forgotten.commit_transaction()


def test_a_wide_fixtures_change_stream_outlives_a_reset(lease):
    db = lease.client.get_database()
    with db.watch([{"$match": {"operationType": "insert"}}]) as stream:
        lease.checkpoint()
        for word in ("first", "second"):
            db.words.insert_one({"_id": word})
            assert next(stream)["documentKey"] == {"_id": word}
            lease.reset()
        lease.drop_checkpoint()


def test_a_write_in_a_wide_fixtures_transaction_fails_the_test_and_a_read_does_not(lease):
    orders = lease.client.get_database().orders
    orders.insert_one({"_id": "seeded"})
    with lease.client.start_session() as wide:
        wide.start_transaction()
        orders.insert_one({"_id": "wide"}, session=wide)
        lease.checkpoint()
        assert orders.count_documents({}, session=wide) == len(list(orders.find(session=wide))) == 2
        assert lease.activity() == "read"
        lease.reset()
        orders.insert_one({"_id": "outside"})
        lease.reset()
        orders.find_one_and_update({"_id": "wide"}, {"$set": {"paid": True}}, session=wide)
        lease.evidence()
        with pytest.raises(RuleViolation, match=r"(?s)ERR_MONGODB_NOT_UNDONE.*no savepoints"):
            lease.reset()
        orders.insert_one({"_id": "of a narrower fixture"}, session=wide)
        assert lease.activity() == "written"
        lease.checkpoint()
        lease.reset()
        lease.drop_checkpoint()
        with pytest.raises(RuleViolation, match="no savepoints"):
            lease.reset()


def test_a_wide_fixtures_change_stream_sees_no_earlier_test_and_no_reset(lease):
    words = lease.client.get_database().create_collection("words")
    with words.watch() as idle, words.watch() as busy, ThreadPoolExecutor() as pool, asyncio.Runner() as loop:
        client = AsyncMongoClient(lease.url)
        awaited = loop.run(client.get_database().words.watch())
        lease.checkpoint()
        words.insert_one({"_id": "first"})
        assert next(busy)["documentKey"] == {"_id": "first"}
        waiting = pool.submit(next, busy)
        lease.reset()
        words.insert_one({"_id": "second"})
        changes = [next(idle), waiting.result(60), loop.run(awaited.next())]
        assert [change["documentKey"] for change in changes] == [{"_id": "second"}] * 3
        loop.run(awaited.close())
        loop.run(client.close())


def test_a_wide_fixtures_change_stream_that_a_reset_disturbs_fails_the_test(shared):
    db = shared.client.get_database()
    db.create_collection("a")
    program = (
        f"import pymongo; stream = pymongo.MongoClient({shared.url!r}).get_database().a.watch()\n"
        "print(flush=True); input()"
    )
    with Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE) as child, db.absent.watch():
        child.stdout.readline()
        shared.checkpoint()
        db.unwatched.insert_one({})
        shared.reset()
        for name, cause in (("a", r"\.a in another process"), ("absent", r"had to drop .*\.absent")):
            db[name].insert_one({})
            with pytest.raises(RuleViolation, match=cause):
                shared.reset()
        child.communicate(b"\n")


def test_the_consumers_that_a_test_left_end_and_those_from_before_it_stay(lease):
    db = lease.client.get_database()
    db.create_collection("log", capped=True, size=4096).insert_one({})
    lease.checkpoint()
    with db.words.watch() as earlier, ThreadPoolExecutor() as pool:
        lease.begin(TestInfo("a test", "1"))
        idle, tailing = db.words.watch(), db.log.find(cursor_type=CursorType.TAILABLE)
        next(tailing)
        reading = pool.submit(list, db.words.watch())
        assert lease.activity() == "written"
        lease.reset()
        assert wait([reading], timeout=60).done
        assert (list(idle), list(tailing), tailing.alive) == ([], [], False)
        db.words.insert_one({"_id": "later"})
        assert next(earlier)["documentKey"] == {"_id": "later"}
    lease.drop_checkpoint()


def test_a_change_stream_that_another_process_opens_again_fails_the_test(shared):
    program = (
        f"import sys, pymongo; stream = pymongo.MongoClient({shared.url!r}).get_database().a.watch("
        "max_await_time_ms=1)\nfor _ in sys.stdin: print(stream.try_next(), flush=True)"
    )
    shared.checkpoint()
    with Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE, text=True) as child:

        def poll():
            print(file=child.stdin, flush=True)
            return child.stdout.readline()

        poll()
        shared.reset()
        poll()
        with pytest.raises(RuleViolation, match=r"(?s)ERR_MONGODB_NOT_UNDONE.*change stream on .*\.a,"):
            shared.reset()


def test_any_request_is_activity_and_the_profiler_starts_empty(lease):
    db = lease.client.get_database()
    for request in (db.list_collection_names, lambda: db.command("ping"), lambda: lease.count("a")):
        request()
        assert [lease.activity(), lease.activity()] == ["read", "none"]
    db.command("profile", 2)
    assert lease.activity() == "written"
    lease.checkpoint()
    db.words.insert_one({})
    lease.reset()
    assert db.command("profile", -1)["was"] == 2
    assert db.system.profile.count_documents({"ns": f"{db.name}.words"}) == 0
    lease.drop_checkpoint()
    lease.reset()
    assert (db.command("profile", -1)["was"], db.list_collection_names()) == (0, [])


def test_a_dedicated_server_comes_back_from_locks_and_the_loss_of_its_users(dedicated):
    admin = dedicated.client.admin
    for change in (
        lambda: admin.command("fsync", lock=True),
        lambda: admin.command({"setUserWriteBlockMode": 1, "global": True}),
        lambda: admin.command("setParameter", notablescan=True),
        lambda: admin.command("setDefaultRWConcern", defaultReadConcern={"level": "majority"}),
        lambda: dedicated.client.local.create_collection("mine"),
        lambda: admin.command("dropAllUsersFromDatabase"),
    ):
        change()
        assert dedicated.activity() == "written"
        dedicated.reset()
    with MongoClient(dedicated.url) as client:
        client.shop.words.insert_one({"word": "tea"})
        assert client.shop.words.count_documents({"word": "tea"}) == 1
        assert client.admin.command("getDefaultRWConcern")["defaultReadConcern"] == {"level": "local"}
        assert client.config.user_writes_critical_sections.find_one() is None
        assert "mine" not in client.local.list_collection_names()


def test_a_lease_has_no_activity_after_a_reset(lease):
    db = lease.client.get_database()
    fill(db)
    lease.reset()
    assert [lease.activity() for _ in range(3)] == ["none"] * 3


def test_activity_is_of_this_lease_alone(shared, servers, tmp_path):
    shared.begin(TestInfo("a test", "1"))
    with closing(open_lease(servers("mongodb"), tmp_path, "mongodb")) as other:
        other.client.get_database().words.insert_one({})
        assert shared.activity() == "none"
        shared.client.get_database().words.find_one()
        assert [shared.activity(), shared.activity()] == ["read", "none"]
        with other.client.start_session() as session, session.start_transaction():
            other.client.get_database().words.insert_one({}, session=session)
            shared.reset()
        assert other.count("words") == 2


def test_on_a_shared_server_another_database_is_refused(shared):
    with pytest.raises(OperationFailure, match="not authorized"):
        shared.client.shop.orders.insert_one({})


def test_a_dedicated_server_takes_the_suites_login_and_resets_every_database(dedicated):
    login = {"username": "sh@p", "password": dedicated.password, "directConnection": True}
    before = dedicated.client.list_database_names()
    for source in ("admin", "shop"):
        with MongoClient(dedicated.host, dedicated.port, authSource=source, **login) as client:
            for name in ("shop", "other", "admin"):
                client[name].words.insert_one({})
            assert dedicated.count("words", database="other") == 1
            dedicated.reset()
            assert (client.list_database_names(), client.admin.words.find_one()) == (before, None)


def test_a_restart_keeps_what_was_committed(dedicated):
    db = dedicated.client.get_database()
    db.orders.insert_one({"_id": 1})
    dedicated.restart()
    assert dedicated.documents("orders") == [{"_id": 1}]
    dedicated.reset()
    assert db.list_collection_names() == []


def test_a_lost_reply_is_that_of_the_command_and_not_of_the_login(dedicated):
    client = MongoClient(dedicated.url, retryWrites=False)
    with client, dedicated.network.lose_reply(), pytest.raises(ConnectionFailure):
        client.shop.orders.insert_one({"_id": 1})
    assert dedicated.documents("orders") == [{"_id": 1}]


def test_a_container_is_tuned_as_a_native_server_is():
    shipped = yaml.safe_load((Path(__file__).parents[2] / "compose/mongodb.yaml").read_text())
    assert shipped["services"]["mongodb"]["command"] == list(TUNING)


def test_the_oracles_and_the_evidence(shared):
    order = {"_id": uuid.UUID(int=1), "state": "déclinée"}
    with MongoClient(shared.url, uuidRepresentation="standard") as client:
        client.get_database().orders.insert_one(order)
    assert shared.wait_for_document("orders", {"_id": order["_id"]}) == order
    with pytest.raises(OracleTimeout, match=r"(?s)matches \{'state': 'paid'\}.*déclinée"):
        shared.wait_for_document("orders", {"state": "paid"}, timeout=0.05)
    with pytest.raises(OracleFailed, match="déclinée"):
        shared.wait_for_document("orders", {"state": "paid"}, fail_on={"state": {"$ne": "paid"}}, timeout=600)
    heading, document = shared.evidence()["collections"].splitlines()
    assert heading == f"{shared.database}.orders: 1 document(s); indexes: _id_"
    assert '"state": "déclinée"' in document


def test_the_server_runs_javascript_and_a_reset_removes_its_output(lease):
    db = lease.client.get_database()
    db.notes.insert_many([{"word": "fig"}, {"word": "fig"}, {"word": "yam"}])
    scripts = {
        "map": "function () { emit(this.word, 1) }",
        "reduce": "function (word, ones) { return Array.sum(ones) }",
    }
    db.command("mapReduce", "notes", out="counts", **scripts)
    assert list(db.counts.find({"$where": "this.value > 1"})) == [{"_id": "fig", "value": 2}]
    lease.reset()
    assert db.list_collection_names() == []
