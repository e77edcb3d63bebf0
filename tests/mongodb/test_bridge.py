"""A server that belongs to somebody, with their data on it."""

from contextlib import closing
from dataclasses import replace

import pymongo
import pytest
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from seamkit import ConfigError, RuleViolation, SeamkitError, Server
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.mongodb import MongoDB
from seamkit.services.mongodb.admin import Address
from support.leases import dead_owner, open_lease, service


class Standalone(MongoDB):
    """As developers usually run it: no replica set and no login."""

    def native_command(self, launch):
        command = super().native_command(launch)
        return replace(command, argv=[each for each in command.argv if not str(each).startswith("--replSet")])

    def bootstrap(self, server, secret, run):
        pass


def bridged(url):
    return Server("shared", "bridge", {"URL": url}, shared=True)


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    table = {"type": f"{__name__}:Standalone", "server": "dedicated", "password": ""}
    settings = {"provider": "native", "services": {"own": table}}
    with Run(Project.from_table(tmp_path_factory.mktemp("standalone"), settings)) as run:
        yield bridged(f"mongodb://{Address(run.server('own').url).hosts[0]}/mine")


@pytest.fixture
def with_roles(servers):
    """The address of the replica set, for a user of the database `mine` with these roles."""
    address = Address(servers("mongodb").url).without("authSource")
    with MongoClient(servers("mongodb").url) as root:

        def with_roles(*roles):
            root.mine.command(
                "createUser", "dev", pwd="dev-secret", roles=[{"role": r, "db": "admin"} for r in roles]
            )
            return bridged(f"mongodb://dev:dev-secret@{address.hosts[0]}/mine")

        yield with_roles
        root.mine.command("dropAllUsersFromDatabase")


@pytest.fixture(params=["standalone", "root", "modest user"])
def server(request, with_roles):
    if request.param == "standalone":
        return request.getfixturevalue("standalone")
    return with_roles(
        *["root"] if request.param == "root" else ["readWriteAnyDatabase", "dbAdminAnyDatabase"]
    )


def test_the_users_data_outlives_resets_and_reaping(server, tmp_path):
    (tmp_path / "orders.json").write_text('{"_id": "seeded"}')
    mongodb = service(tmp_path, "mongodb")
    with MongoClient(server.url) as user:
        theirs = ["mine", "seamkit_notes", "seamkit_notes-owner"]
        for name in theirs:
            user[name].owner.insert_one({"mark": dead_owner().mark(), "database": "mine"})
        before = user.list_database_names()
        killed = open_lease(server, tmp_path, "mongodb", dead_owner(), seed="orders.json", trust_bridge=True)

        with closing(open_lease(server, tmp_path, "mongodb", seed="orders.json", trust_bridge=True)) as lease:
            db = lease.client.get_database()
            db.orders.delete_many({})
            db.drafts.create_index("name")
            assert lease.activity() == "written"
            db.orders.find_one()
            is_modest = "appName" in lease.url and "dev" in lease.url
            assert [lease.activity(), lease.activity()] == ["unknown" if is_modest else "read", "none"]
            lease.reset()
            assert (db.list_collection_names(), lease.documents("orders")) == (
                ["orders"],
                [{"_id": "seeded"}],
            )

            assert mongodb.reap(server, dry_run=True) == [f"database {killed.database}"]
            assert mongodb.reap(server) == [f"database {killed.database}"]
            assert (mongodb.reap(server), lease.count("orders")) == ([], 1)

        assert user.list_database_names() == before
        assert [user[name].owner.count_documents({}) for name in theirs] == [1, 1, 1]
        for name in theirs:
            user.drop_database(name)
        killed.close()


def test_a_test_cannot_reach_the_users_data_or_else_the_bridge_is_refused(server, tmp_path):
    with MongoClient(server.url) as user:
        user.mine.orders.insert_one({})
        before = user.list_database_names()
        if "root" in str(user.admin.command("connectionStatus")):
            with closing(open_lease(server, tmp_path, "mongodb")) as lease:
                for command in ("dropDatabase", "dropAllUsersFromDatabase"):
                    with pytest.raises(OperationFailure, match="not authorized"):
                        lease.client.mine.command(command)
        else:
            refusal = r"(?s)MONGODB\.BRIDGE_UNSAFE.*database mine.*userAdminAnyDatabase.*trust_bridge"
            with pytest.raises(ConfigError, match=refusal):
                open_lease(server, tmp_path, "mongodb")
            lines = service(tmp_path, "mongodb").check_bridge(server, 1)
            assert any("BRIDGE_UNSAFE" in line.text for line in lines)
        assert (user.list_database_names(), user.mine.orders.count_documents({})) == (before, 1)
        user.drop_database("mine")


def test_an_empty_server_needs_no_login_and_a_database_that_a_test_left_is_named(standalone, tmp_path):
    with closing(open_lease(standalone, tmp_path, "mongodb")) as lease:
        lease.client.stray.orders.insert_one({})
        assert lease.activity() == "written"
        with pytest.raises(RuleViolation, match=r"(?s)ERR_MONGODB_NOT_UNDONE.*the database stray"):
            lease.reset()
        lease.client.drop_database("stray")


def test_a_login_that_the_server_does_not_enforce_is_no_protection(standalone, tmp_path):
    with MongoClient(standalone.url) as user:
        user.mine.command("createUser", "dev", pwd="dev-secret", roles=[{"role": "root", "db": "admin"}])
        user.mine.orders.insert_one({})
        with pytest.raises(ConfigError, match=r"(?s)BRIDGE_UNSAFE.*authentication off"):
            open_lease(bridged(standalone.url.replace("//", "//dev:dev-secret@")), tmp_path, "mongodb")
        user.mine.command("dropUser", "dev")
        user.drop_database("mine")


def test_only_the_leases_transactions_are_aborted_when_it_shares_the_users_login(with_roles, tmp_path):
    server = with_roles("readWriteAnyDatabase", "dbAdminAnyDatabase")
    with closing(open_lease(server, tmp_path, "mongodb")) as lease, MongoClient(server.url) as user:
        with user.start_session() as theirs, theirs.start_transaction(), lease.client.start_session() as ours:
            user.mine.kept.insert_one({}, session=theirs)
            ours.start_transaction()
            lease.client.get_database().orders.insert_one({}, session=ours)
            assert "transactions" in lease.evidence()
            lease.reset()
            assert "transactions" not in lease.evidence()
        assert user.mine.kept.count_documents({}) == 1
        user.drop_database("mine")


def test_a_dead_runs_transaction_does_not_hold_up_the_reaper(servers, tmp_path):
    server = servers("mongodb")
    with closing(open_lease(server, tmp_path, "mongodb", dead_owner())) as killed:
        session = killed.client.start_session()
        session.start_transaction()
        killed.client.get_database().orders.insert_one({}, session=session)
        with pymongo.timeout(40):  # The server itself would abort it after a minute.
            assert service(tmp_path, "mongodb").reap(server) == [f"database {killed.database}"]


def test_a_missing_right_is_named_by_the_lease_and_by_the_doctor(with_roles, servers, tmp_path):
    anonymous = bridged(f"mongodb://{Address(servers('mongodb').url).hosts[0]}")
    for server in (with_roles("readAnyDatabase"), anonymous):
        with pytest.raises(SeamkitError, match=r"(?s)MONGODB.PRIVILEGE_MISSING.*readWriteAnyDatabase"):
            open_lease(server, tmp_path, "mongodb")
        [line] = service(tmp_path, "mongodb").check_bridge(server, 1)
        assert (line.status, "DOCTOR.PRIVILEGE_MISSING" in line.text) == ("problem", True)


def test_a_wrong_url_or_login_is_named(servers, tmp_path):
    probe = service(tmp_path, "mongodb").probe
    address = Address(servers("mongodb").url)
    with pytest.raises(SeamkitError, match=r"(?s)MONGODB.LOGIN_FAILED.*authSource"):
        probe(bridged(address.logged_in("root", "not-the-one", "admin").url))
    with pytest.raises(ConfigError, match="SEAMKIT_SHARED_URL is not a MongoDB URL"):
        probe(bridged(address.hosts[0]))


def test_the_doctor_warns_of_a_server_with_no_transactions(standalone, project):
    project.configure("[tool.seamkit.services.mongodb]")
    result = project.cli("doctor", env={"SEAMKIT_MONGODB_URL": standalone.url})
    result.stdout.fnmatch_lines(["*bridge to mongodb://*version 8.*", "*INTEGRATION.MONGODB.NO_REPLICA_SET*"])
    assert result.ret == 0


@pytest.mark.parametrize(
    ("given", "lease"),
    [
        ("mongodb://h", "mongodb://h/db?directConnection=true"),
        ("mongodb://u:p@a:1,b:2/app?w=1", "mongodb://u:p@a:1,b:2/db?w=1&authSource=app"),
        ("mongodb://u:p@h/?replicaSet=r&authsource=x", "mongodb://u:p@h/db?replicaSet=r&authsource=x"),
        ("mongodb+srv://u@h/?authMechanism=GSSAPI", "mongodb+srv://u@h/db?authMechanism=GSSAPI"),
    ],
)
def test_a_leases_url_keeps_the_bridges_hosts_and_login(given, lease):
    assert Address(given).direct().on("db").url == lease
