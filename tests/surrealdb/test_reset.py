import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamkit import SeamkitError

SCHEMA = """
    DEFINE TABLE person SCHEMAFULL;
    DEFINE FIELD name ON person TYPE string;
    DEFINE INDEX by_name ON person FIELDS name UNIQUE;
    DEFINE SEQUENCE numbers;
    DEFINE PARAM $rate VALUE 1;
    CREATE person:ada SET name = 'Ada';
"""
STATE = """[
    INFO FOR NS, INFO FOR DB, INFO FOR TABLE person, (SELECT * FROM person),
    sequence::nextval('numbers'), $rate
]"""


class WebSocket:
    """An application's session: as much of RFC 6455 as short JSON messages need."""

    def __init__(self, lease):
        with socket.create_connection((lease.host, lease.port), 60) as connection:
            self.stream = connection.makefile("rwb")
        path = lease.ws_url.removeprefix(f"ws://{lease.host}:{lease.port}")
        self.send(
            f"GET {path} HTTP/1.1\r\nHost: {lease.host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {'A' * 22}==\r\n"
            "Sec-WebSocket-Protocol: json\r\n\r\n".encode()
        )
        assert b" 101 " in self.stream.readline()
        while self.stream.readline().strip():
            pass
        self.notifications = []

    def send(self, data):
        self.stream.write(data)
        self.stream.flush()

    def receive(self):
        while True:
            kind, size = self.stream.read(2)
            payload = self.stream.read(int.from_bytes(self.stream.read(2)) if size == 126 else size)
            if kind == 0x81:
                return json.loads(payload)

    def call(self, method, *params, **more):
        payload = json.dumps({"id": 1, "method": method, "params": params, **more}).encode()
        self.send(b"\x81\xfe" + len(payload).to_bytes(2) + bytes(4) + payload)
        while "id" not in (reply := self.receive()):
            self.notifications.append(reply["result"])
        return reply.get("result", reply.get("error"))


@pytest.fixture
def lease(project, leases):
    project.write("schema.surql", SCHEMA)
    return leases(migrations="schema.surql")


@pytest.fixture
def session(lease):
    made = WebSocket(lease)
    made.call("signin", {"user": lease.user, "pass": lease.password})
    made.call("use", lease.namespace, lease.database)
    with made.stream:
        yield made


@pytest.mark.parametrize(
    "mess",
    [
        "CREATE person SET name = 'Bob'; UPDATE person:ada SET name = 'Eve'; sequence::nextval('numbers')",
        "REMOVE INDEX by_name ON person; DEFINE FIELD age ON person TYPE option<int>; CREATE pet;"
        "DEFINE FUNCTION fn::one() { 1 }; DEFINE PARAM OVERWRITE $rate VALUE 2",
        "DEFINE DATABASE other; DEFINE USER a ON NAMESPACE PASSHASH 'x';"
        "DEFINE USER b ON DATABASE PASSHASH 'x'",
        "REMOVE DATABASE test",
        "REMOVE ACCESS seamkit ON NAMESPACE",
    ],
    ids=["rows", "schema", "databases and users", "no database", "no access"],
)
def test_reset_is_exact(lease, mess):
    seeded = lease.query(STATE)
    lease.query(mess)
    lease.reset()
    assert lease.query(STATE) == seeded


def test_a_removed_namespace_comes_back(lease, root):
    root.query("REMOVE NAMESPACE $name", name=lease.namespace)
    assert "cannot be read" in lease.evidence()["records"]
    lease.reset()
    assert lease.query("SELECT VALUE name FROM person") == ["Ada"]


def test_an_open_websocket_session_carries_on_but_its_live_query_ends(lease, session):
    session.call("query", "CREATE person SET name = 'Before'; LIVE SELECT * FROM person")
    session.call("let", "name", "After")
    lease.reset()
    session.call("query", "CREATE person SET name = $name")
    assert lease.query("SELECT VALUE name FROM person ORDER BY name") == ["Ada", "After"]
    heard = session.notifications or [session.receive()["result"]]
    assert [each["action"] for each in heard] == ["KILLED"]


def test_a_user_that_the_files_define_keeps_its_session_but_not_its_token(project, leases):
    project.write("user.surql", "DEFINE USER app ON DATABASE PASSWORD 'app' ROLES EDITOR")
    lease = leases(migrations="user.surql")
    credentials = {"ns": lease.namespace, "db": lease.database, "user": "app", "pass": "app"}
    session = WebSocket(lease)
    with session.stream:
        token = session.call("signin", credentials)
        lease.reset()
        assert session.call("query", "CREATE t")[0]["status"] == "OK"
        assert session.call("authenticate", token)["kind"] == "NotAllowed"
        assert session.call("signin", credentials).startswith("eyJ")


def test_a_transaction_left_open_neither_blocks_the_reset_nor_reaches_the_next_test(lease, session):
    transaction = session.call("begin")
    [reply] = session.call("query", "CREATE person SET name = 'Late'", txn=transaction)
    assert reply["status"] == "OK"
    lease.reset()
    session.call("commit", transaction)
    assert lease.query("SELECT VALUE name FROM person") == ["Ada"]


def test_workers_that_reset_at_once_keep_to_their_own_namespaces(leases, namespaces):
    before = namespaces()

    def work(number):
        lease = leases()
        for _ in range(15):
            lease.reset()
            lease.query("CREATE mine SET worker = $number", {"number": number})
            assert lease.query("SELECT VALUE worker FROM mine") == [number]
        lease.close()
        return lease.namespace

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(work, range(8)))) == 8
    assert namespaces() == before


def test_a_query_cannot_reach_another_namespace(lease, leases):
    with pytest.raises(SeamkitError, match="QUERY_FAILED"):
        leases().query(f"USE NS {lease.namespace} DB test; DELETE person")
    assert lease.query("SELECT VALUE name FROM person") == ["Ada"]


WRITES = [
    "CREATE person SET name = <string> rand::uuid()",
    "UPDATE person:ada SET name = 'Eve'",
    "DELETE person",
    "REMOVE INDEX IF EXISTS by_name ON person",
    "DEFINE FIELD OVERWRITE age ON person TYPE option<int>",
    "DEFINE PARAM OVERWRITE $rate VALUE rand::int()",
    "RETURN sequence::nextval('numbers')",
    "DEFINE DATABASE IF NOT EXISTS other",
    "RELATE person:ada->knows->person:ada",
    "DEFINE FUNCTION OVERWRITE fn::one() { 1 }",
]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.soak) for n in range(3, 40))]
)
def test_a_reset_undoes_any_program_of_writes(lease, seed):
    chance = random.Random(seed)
    before = lease.query(STATE)
    for statement in chance.choices(WRITES, k=8):
        lease.query(statement)
    lease.reset()
    assert lease.query(STATE) == before
