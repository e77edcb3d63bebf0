"""Makes, marks and removes a worker's database on a shared server, and gives it a user.

- A database is reaped only if a second one, `<name>-owner`, holds its name and the mark of a dead owner on
  this machine.
- A reset deletes only in the lease's database, and aborts only the transactions that have the lease's own
  user or its `appName`.
- On a bridged server tests get a user that is refused everywhere else, unless the server is trusted or holds
  no other data.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from pymongo.errors import OperationFailure

from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.core.redaction import register_secret
from seamkit.services.mongodb.activity import OpenHandles
from seamkit.services.mongodb.admin import UNAUTHORIZED, Address, Client, connect, unless_refused
from seamkit.spi import Owner, Server
from seamkit.spi.owner import Resource, reap_abandoned
from seamkit.spi.server import variable_name
from seamkit.spi.service import Diagnosis, fine, trouble

_GRANT_DATABASES = "Name a user with the roles readWriteAnyDatabase and dbAdminAnyDatabase, or root."
_GRANT_USERS = (
    "Bridge to a server that has authentication on, as a user with the role userAdminAnyDatabase,"
    " or let seamkit start a server."
    " If tests may reach all of it, give the service trust_bridge = true."
)
#: The mark is in a database of its own, where tests neither see it nor drop it.
_MARK_SUFFIX = "-owner"
_OWN_USER = "seamkit_admin"
_NO_LOGIN = "The server has authentication off."
_NEEDED_ACTIONS = {"find", "insert", "remove", "createIndex", "dropCollection", "dropDatabase"}


def claim_database(client: Client, server: Server, owner: Owner, *, trusted: bool) -> Address:
    """Mark a new database, and give the address at which clients reach it.

    Its user is refused everywhere else. Where there can be no such user, clients get the server's own
    login, provided that the server is `trusted` or holds nothing else.
    """
    name = owner.name(server.key)
    if not _may_make_databases(client):
        raise SeamkitError(
            "INTEGRATION.MONGODB.PRIVILEGE_MISSING",
            f"the user in {variable_name(server.key, 'URL')} may not make and drop databases",
            remedy=_GRANT_DATABASES,
        )
    client[name + _MARK_SUFFIX].owner.insert_one({"mark": owner.mark(), "database": name})
    address = Address(server.url).direct().on(name)
    login = address.logged_in(name, secrets.token_hex(16), name)
    register_secret(login.password)
    obstacle = _make_user(client, login, server) if address.user else _NO_LOGIN
    if not obstacle:
        return login
    if not trusted and (exposed := _exposed_data(client)):
        release_database(client, name)
        raise ConfigError(
            "INTEGRATION.MONGODB.BRIDGE_UNSAFE",
            f"seamkit cannot make a restricted user on the server of {server.key},"
            f" and a test could destroy {', '.join(exposed[:5])}",
            obstacle,
            _GRANT_USERS,
        )
    # With a shared login, only the application's name tells the lease's transactions from other people's.
    return address.with_options(appName=name)


def release_database(client: Client, name: str) -> None:
    """Drop a worker's database and its user. The mark goes last, so that a reaper can finish the job."""
    client.drop_database(name)
    with suppress(OperationFailure):  # There is no such user, or seamkit was not allowed to make one.
        client[name].command("dropUser", name)
    client.drop_database(name + _MARK_SUFFIX)


def own_login(server: Server) -> Address:
    """Make a user for seamkit on a dedicated server, so that the suite may change all the others."""
    address = Address(server.url)
    if not address.user:
        return address
    login = address.logged_in(_OWN_USER, secrets.token_hex(16), _OWN_USER)
    register_secret(login.password)
    with connect(server.url) as client:
        # No lesser role may write the collections that hold users and roles.
        roles = [{"role": "__system", "db": "admin"}]
        client[_OWN_USER].command("dropAllUsersFromDatabase")
        client[_OWN_USER].command("createUser", _OWN_USER, pwd=login.password, roles=roles)
    return login


def other_databases(client: Client) -> set[str]:
    """The databases that are neither the server's own nor a lease's."""
    names = set(client.list_database_names())
    marked = set(filter(_holds_a_mark, names))
    leased = {name.removesuffix(_MARK_SUFFIX) for name in marked}
    return names - marked - leased - {"admin", "config", "local"}


def check_bridge(server: Server, *, trusted: bool) -> Iterator[Diagnosis]:
    """Tell `seamkit doctor` what a bridged server or its user lacks. This changes nothing."""
    with connect(server.url) as client:
        if _may_make_databases(client):
            yield fine(server.key, "its user may make a database for each worker")
            if not trusted and (exposed := _unprotected_data(client)):
                cause = f"seamkit cannot make a restricted user, and a test could destroy {exposed[0]}"
                yield trouble(server.key, "INTEGRATION.MONGODB.BRIDGE_UNSAFE", cause, _GRANT_USERS)
        else:
            cause = "its user may not make and drop databases"
            yield trouble(server.key, "INTEGRATION.DOCTOR.PRIVILEGE_MISSING", cause, _GRANT_DATABASES)
        hello = client.admin.command("hello")
    if "setName" not in hello and hello.get("msg") != "isdbgrid":
        cause = "the server is no replica set, so it has no transactions and no change streams"
        remedy = "If your tests need them, start it with --replSet and run rs.initiate()."
        yield trouble(server.key, "INTEGRATION.MONGODB.NO_REPLICA_SET", cause, remedy, blocks=False)


def reap(client: Client, *, dry_run: bool) -> list[str]:
    """Drop the marked databases of dead runs. Stop at the first request that the user may not make."""
    reaped = []
    with unless_refused(UNAUTHORIZED):
        for marked in filter(_holds_a_mark, client.list_database_names()):
            name = marked.removesuffix(_MARK_SUFFIX)
            # A copy of a mark under another name proves nothing.
            record = client[marked].owner.find_one({"database": name}) or {}
            if owner := Owner.from_mark(record.get("mark")):
                database = Resource(f"database {name}", owner, partial(_abort_and_release, client, name))
                reaped += reap_abandoned([database], dry_run=dry_run)
    return reaped


def _holds_a_mark(database: str) -> bool:
    return database.startswith("seamkit_") and database.endswith(_MARK_SUFFIX)


def _abort_and_release(client: Client, name: str) -> None:
    """Release a dead run's database. A transaction left open would hold up the drop for a minute."""
    with suppress(OperationFailure):
        client.admin.command("killAllSessions", [{"user": name, "db": name}])
    with suppress(OperationFailure):
        OpenHandles(client, application=name).end()
    release_database(client, name)


def _unprotected_data(client: Client) -> list[str]:
    """Name what tests could destroy because seamkit may not make a restricted user."""
    status = client.admin.command("connectionStatus", showPrivileges=True)["authInfo"]
    actions = {action for right in status["authenticatedUserPrivileges"] for action in right["actions"]}
    return [] if actions & {"createUser", "anyAction"} else _exposed_data(client)


def _make_user(client: Client, login: Address, server: Server) -> str:
    """Make a user with rights on the worker's database alone. Return why that failed, or ""."""
    roles: list[object] = ["readWrite", "dbAdmin"]
    roles += [{"role": "clusterMonitor", "db": "admin"}] if server.provider != "bridge" else []
    try:
        client[login.user].command("createUser", login.user, pwd=login.password, roles=roles)
    except OperationFailure as error:
        reason = (error.details or {}).get("codeName", error.code)
        return f"The bridge's user may not run createUser: {reason}."
    if server.provider != "bridge":
        return ""
    with connect(login.url) as restricted, unless_refused(UNAUTHORIZED):
        restricted.seamkit_absent.absent.find_one()
        return _NO_LOGIN
    return ""


def _exposed_data(client: Client) -> list[str]:
    """Name what the server holds that is not seamkit's. A login that may make databases may drop any."""
    found = [f"the database {name}" for name in sorted(other_databases(client))]
    with unless_refused(UNAUTHORIZED):
        names = client.admin.list_collection_names(filter={"type": "collection"})
        found += [f"the collection admin.{name}" for name in names if not name.startswith("system.")]
    with unless_refused(UNAUTHORIZED):
        own = client.admin.command("connectionStatus")["authInfo"]["authenticatedUsers"]
        found += [
            f"the user {user['_id']}"
            for user in client.admin.command("usersInfo", {"forAllDBs": True})["users"]
            if {"user": user["user"], "db": user["db"]} not in own and not user["db"].startswith("seamkit_")
        ]
    return found


def _may_make_databases(client: Client) -> bool:
    """Whether the client's user may make, fill and drop any database. This changes nothing."""
    status = client.admin.command("connectionStatus", showPrivileges=True)["authInfo"]
    if not status["authenticatedUsers"]:
        with unless_refused(UNAUTHORIZED):
            client.seamkit_absent.list_collection_names(filter={"type": "collection"})
            return True
        return False
    anywhere = ({"db": "", "collection": ""}, {"anyResource": True})
    granted = (right for right in status["authenticatedUserPrivileges"] if right["resource"] in anywhere)
    actions = {action for right in granted for action in right["actions"]}
    return actions >= _NEEDED_ACTIONS or "anyAction" in actions
