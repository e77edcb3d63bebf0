"""After any program of writes, a reset gives the state that plain queries saw before it."""

import random
from contextlib import suppress
from datetime import datetime

import bson
import pytest
from pymongo.errors import PyMongoError

VALUES = (1, 1.0, bson.Int64(1), bson.Decimal128("1.00"), "a", "A", None, [1, 2], {"b": 1, "a": 2}, b"\0")
IDS = (1, 1.0, 2, "a", "A", {"a": 1, "b": 2}, {"b": 2, "a": 1}, bson.Binary(b"0" * 16, 4), None)
OPTIONS = (
    {},
    {"capped": True, "size": 4096, "max": 3},
    {"collation": {"locale": "en", "strength": 2}},
    {"validator": {"value": {"$ne": "A"}}},
    {"timeseries": {"timeField": "at"}},
    {"clusteredIndex": {"key": {"_id": 1}, "unique": True}},
    {"viewOn": "a", "pipeline": []},
)


def document(dice):
    return {
        "_id": dice.choice(IDS),
        "value": dice.choice(VALUES),
        "at": datetime(2020, 1, dice.randint(1, 9)),
    }


def in_a_transaction(here, dice):
    with here.database.client.start_session() as session, session.start_transaction():
        here.delete_one({}, session=session)
        here.insert_one(document(dice), session=session)


OF_A_COLLECTION = (
    *[lambda here, dice: here.insert_many([document(dice) for _ in range(3)], ordered=False)] * 4,
    lambda here, dice: here.update_many({}, {"$set": {"value": dice.choice(VALUES)}}),
    lambda here, dice: here.replace_one({"_id": dice.choice(IDS)}, {"at": 1, "value": 2}, upsert=True),
    lambda here, dice: here.delete_one({"_id": dice.choice(IDS)}),
    in_a_transaction,
    lambda here, dice: here.database.command("create", here.name, **dice.choice(OPTIONS)),
    lambda here, dice: here.create_index(dice.choice(["value", "more"]), unique=dice.random() < 0.5),
    lambda here, dice: here.drop_indexes(),
    lambda here, dice: here.database.command("collMod", here.name, index={"name": "value_1", "hidden": True}),
    lambda here, dice: here.database.command("collMod", here.name, validationLevel="off"),
    lambda here, dice: here.database.command("convertToCapped", here.name, size=4096),
    lambda here, dice: here.rename(dice.choice("abc"), dropTarget=True),
    lambda here, dice: here.aggregate([{dice.choice(["$out", "$merge"]): dice.choice("abc")}]),
    lambda here, dice: here.drop(),
    lambda here, dice: dice.random() < 0.3 and here.database.command("dropDatabase"),
    lambda here, dice: here.database.command("profile", dice.randrange(3), slowms=dice.choice([50, 100])),
)
OF_THE_SERVER = (
    lambda here, dice: here.database.command("createUser", here.name, pwd="secret", roles=["read"]),
    lambda here, dice: here.database.command("createRole", here.name, privileges=[], roles=["read"]),
    lambda here, dice: here.database.command("grantRolesToUser", here.name, roles=[dice.choice("abc")]),
    lambda here, dice: here.database.command("dropUser", here.name),
    lambda here, dice: here.database.command("dropAllRolesFromDatabase"),
    lambda here, dice: here.database.client.admin.command(
        "setParameter", cursorTimeoutMillis=dice.randint(9000, 9999)
    ),
    lambda here, dice: here.database.client.admin.command("setParameter", logLevel=dice.randrange(2)),
    lambda here, dice: here.database.client.admin.command(
        "setClusterParameter", {"defaultMaxTimeMS": {"readOperations": dice.randint(90000, 99999)}}
    ),
)


def run_program(lease, names, dice, steps):
    changes = OF_A_COLLECTION + (OF_THE_SERVER if len(names) > 1 else ())
    for _ in range(steps):
        with suppress(PyMongoError):  # The server refuses many, which does no harm.
            dice.choice(changes)(lease.client[dice.choice(names)][dice.choice("abc")], dice)


def dump(lease, names):
    found = {}
    for name in names:
        db = lease.client[name]
        found[name] = [db.command("profile", -1)[key] for key in ("was", "slowms")]
        for about in db.list_collections(filter={"name": {"$regex": "^[^.]*$"}}):
            here = db[about["name"]]
            indexes = about["type"] != "view" and here.index_information()
            is_plain = about["type"] == "collection"
            documents = [bson.encode(one) if is_plain else repr(sorted(one.items())) for one in here.find()]
            found[name, here.name] = about["options"], indexes, documents if is_plain else sorted(documents)
        if len(names) > 1:
            found[name, "users"] = db.command("usersInfo", 1, showCredentials=True)["users"]
            found[name, "roles"] = sorted(db.command("rolesInfo", 1)["roles"], key=str)
    if len(names) > 1:
        admin = lease.client.admin
        parameters = admin.command("getParameter", cursorTimeoutMillis=1, logLevel=1)
        [limit] = admin.command("getClusterParameter", "defaultMaxTimeMS")["clusterParameters"]
        found["server"] = parameters["cursorTimeoutMillis"], parameters["logLevel"], limit["readOperations"]
    return found


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 60))]
)
@pytest.mark.slow
def test_each_checkpoint_comes_back(lease, seed):
    is_dedicated = lease.database == "shop"
    names = [lease.database, "other"] if is_dedicated else [lease.database]
    dice = random.Random(seed * 2 + is_dedicated)
    dumps = [dump(lease, names)]
    for _ in range(2):
        run_program(lease, names, dice, 25)
        lease.checkpoint()
        dumps.append(dump(lease, names))
    while dumps:
        expected = dumps.pop()
        for steps in (15, 2, 2, 5):
            run_program(lease, names, dice, steps)
            lease.reset()
            assert dump(lease, names) == expected
        lease.drop_checkpoint()
