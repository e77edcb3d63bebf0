"""Makes a worker's database and the roles that use it, and reaps what dead runs have left.

Every database that seamkit makes has a mark in its comment, and a live worker holds an advisory lock for all
of its databases. The reaper drops a database only if it has that mark, its name begins with `seamkit_`, its
lock is free, and its owner does not live on this machine. A template or a kept database has no owner, and
goes by age. Rows and sessions are removed only in a database that the connection has proved it is in.
"""

import getpass
import math
import os
import pwd
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import count

import psycopg
from psycopg.sql import SQL, Identifier

from seamkit.config.validation import invalid
from seamkit.core.clock import wall_time
from seamkit.services.postgres.admin import (
    ORDINARY_RIGHTS,
    TEMPLATE_PREFIX,
    UNMARKED,
    Address,
    Admin,
    Connection,
    lock_key,
    owner_lock,
    quickest_copy,
    role_exists,
)
from seamkit.services.postgres.config import OWN_NAME, OWNER, PostgresConfig
from seamkit.services.postgres.server.bridge import RESTRICTED_PREFIX
from seamkit.services.postgres.server.fitness import require_fit
from seamkit.services.postgres.server.reuse import server_state
from seamkit.services.postgres.template import PARKED_PREFIX, dated_mark, ensure, last_used
from seamkit.services.postgres.template.recipe import PostgresRecipe
from seamkit.spi import LeaseRequest, Owner, Server
from seamkit.spi.owner import Resource, reap_abandoned

_DAY = 24 * 3600
TEMPLATE_LIFE = 7 * _DAY
KEPT_LIFE = _DAY
PARKED_LIFE = _DAY / 12
MOST_TEMPLATES = 20
_OUR_DATABASES = r"""
    select datname, shobj_description(oid, 'pg_database'), datconnlimit from pg_database
    where datname like 'seamkit\_%' and datname <> current_database() and pg_has_role(datdba, 'usage')
    order by 1
"""
_IDLE_LOGINS = f"""
    select rolname, shobj_description(oid, 'pg_authid') from pg_roles r where rolname ^@ '{RESTRICTED_PREFIX}'
    and pg_has_role(oid, 'member') and not exists (select from pg_database where datdba = r.oid)
"""
# pg_locks shows the locks of every database, whichever one another run's URL names.
_IS_LOCKED = """
    select from pg_locks where locktype = 'advisory' and objsubid = 1 and pid <> pg_backend_pid()
    and (classid::bigint << 32 | objid::bigint) = %s
"""


class WorkerDatabase:
    """A worker's database, which can be exchanged for a fresh clone under the same name.

    Making one builds the template first, if need be. `server` has the role that tests get.
    """

    def __init__(self, request: LeaseRequest, recipe: PostgresRecipe, server: Address) -> None:
        self.key = request.server.key
        self._owner = request.owner
        self._shared = request.server.shared
        config = recipe.config
        dedicated = config.server == "dedicated"
        if dedicated and request.server.shared:
            raise invalid(f"{self.key} is dedicated, and its reset would wipe a server that others use")
        #: What the names of the spare, old and kept copies begin with.
        self.stem = self._owner.name(request.server.key)
        self.name = config.dedicated_database if dedicated else self.stem
        self._numbers = count(1)
        self._spare: str | None = None
        self._threads: dict[str, threading.Thread] = {}
        self._copies: set[str] = set()
        self.admin = Admin(server)
        self.address = self.admin.address.at(self.name)
        self.is_tracked = recipe.is_tracked(self.admin)
        #: On a warm stack, which is seamkit's alone, a database passes from one run to the next.
        self.reusable = self._shared and self.address.managed
        try:
            require_fit(request.server.key, server, self.admin.connection, config, request.notice)
            self.admin.hold(owner_lock(self.stem))
            if dedicated:
                self.admin.drop(self.name)  # Every server comes with a `postgres`.
            # Under the real name, migrations find the database that is written into them.
            scratch = self.name if dedicated else self.new_name("build")
            state = partial(server_state, self.admin.connection, self.name)
            before = state() if request.server.keeper else None
            self._template = ensure(self.admin, recipe, self._owner, scratch)
            #: On a warm dedicated server: whether migrations made something outside the template, as a role.
            self._has_changed_server = before is not None and state() != before
            if not (self.reusable and self._template.adopt(self.admin, self.name, self._owner)):
                self._template.clone(self.admin, self.name, self._owner)
        except BaseException:
            self.admin.close()
            raise

    def new_name(self, purpose: str) -> str:
        """A new name for a copy of the database."""
        # Two underscores, which no service's own name has.
        return f"{self.stem}__{purpose}{next(self._numbers)}"

    @contextmanager
    def scratch_clone(self) -> Iterator[Address]:
        """A copy of the template, for the length of the block."""
        name = self.new_name("scratch")
        self._copies.add(name)
        self._template.clone(self.admin, name, self._owner)
        try:
            yield self.admin.address.at(name)
        finally:
            self._drop(self.admin, name)

    def prepare_spare(self) -> None:
        """Clone in the background, so that the next `replace` only renames."""
        cloning = self._threads.get("clone")
        if self._spare is None and not (cloning and cloning.is_alive()):
            self._start("clone", self._make_spare)

    def replace(self, keep_as: str | None = None) -> None:
        """Put a fresh clone in the database's place. The old one is dropped later, or kept."""
        old = keep_as or self.new_name("old")
        with suppress(psycopg.errors.InvalidCatalogName):  # The test dropped it.
            self.admin.shut_out_clients(self.name)
            self.admin.rename(self.name, old)
            if keep_as:
                self.admin.mark(old, dated_mark())
                self.admin.allow_connections(old, True)
            else:
                self._copies.add(old)
        self._wait("clone")
        spare, self._spare = self._spare, None
        if spare:
            self.admin.rename(spare, self.name)
            self._copies.remove(spare)
        else:
            self._template.clone(self.admin, self.name, self._owner)
        self.prepare_spare()
        if not keep_as:
            self._wait("drop")
            self._start("drop", lambda admin: self._drop(admin, old))

    def close(self, *, park: bool) -> None:
        """Drop the copies. Drop the database too, or `park` it: leave it clean for the next run to take."""
        with closing(self.admin):
            for job in self._threads:
                self._wait(job)
            if self._has_changed_server:
                # A fixture may have undone that change, so `reuse.py` must drop the template.
                self.admin.revive()
                self.admin.allow_connections(self._template.name, True)
            if self._shared:  # Any other server is about to be thrown away, or cleaned by its keeper.
                self.admin.revive()
                if park:
                    self._template.park(self.admin, self.name)
                else:
                    self.admin.drop(self.name)
                for name in self._copies:
                    self.admin.drop(name)

    def _make_spare(self, admin: Admin) -> None:
        name = self.new_name("next")
        self._copies.add(name)
        self._template.clone(admin, name, self._owner)
        self._spare = name

    def _drop(self, admin: Admin, name: str) -> None:
        admin.drop(name)
        self._copies.discard(name)

    def _start(self, job: str, work: Callable[[Admin], None]) -> None:
        def run() -> None:
            # After a failure `replace` clones for itself and `close` drops what is left.
            with suppress(psycopg.Error), closing(Admin(self.admin.address)) as admin:
                work(admin)

        self._threads[job] = threading.Thread(target=run, name=f"seamkit-postgres-{job}", daemon=True)
        self._threads[job].start()

    def _wait(self, job: str) -> None:
        if job in self._threads:
            self._threads[job].join()


def make_roles(server: Server, config: PostgresConfig, current: str, secret: str) -> None:
    """Make the roles of a server that is fresh from initdb, where `postgres` has the password `current`."""
    first = Address.of(server).at("postgres")
    with first.connect(user="postgres", password=current) as connection:
        if Address.of(server).database == OWN_NAME:
            with suppress(psycopg.errors.DuplicateDatabase):
                connection.execute(f"create database {OWN_NAME} {quickest_copy(connection)}")
        password = secret if config.password is None else config.password
        with connection.transaction():
            _set_role(connection, "postgres", "superuser", password)
            if config.server == "dedicated":
                # A role of seamkit's own, so that the suite may do as it likes with the others.
                _set_role(connection, OWN_NAME, "superuser", secret)
            if password == "":
                for name in _system_user():
                    _set_role(connection, name, "superuser createdb createrole", password)
            if config.login != "postgres":
                rights = "superuser createdb createrole" if config.superuser else ORDINARY_RIGHTS
                _set_role(connection, config.login, rights, password)


def address_of(server: Server, config: PostgresConfig) -> Address:
    """The server's address, with the role that tests get. Makes that role if a shared server lacks it."""
    address = Address.of(server)
    if config.server == "dedicated":
        return address.as_role(config.login, address.password if config.password is None else config.password)
    if config.superuser:
        return address
    with address.connect() as connection:
        # A bridge may lead to a server that seamkit started elsewhere, and a warm one may lack the role.
        if not role_exists(connection, OWNER):
            if not address.managed:
                return address
            # Another worker may be doing the same.
            with suppress(psycopg.IntegrityError, psycopg.errors.DuplicateObject, psycopg.InternalError):
                _set_role(connection, OWNER, ORDINARY_RIGHTS, address.password)
    return address.as_role(OWNER, address.password)


def _set_role(connection: Connection, name: str, rights: str, password: str) -> None:
    """Create or change a role so that it has these rights and this password."""
    exists = role_exists(connection, name)
    # Hashed here, to stay out of the log. Drivers refuse a hash of fewer rounds than the usual 4,096.
    hashed = connection.pgconn.encrypt_password(password.encode(), name.encode(), b"scram-sha-256")
    connection.execute(
        SQL("{} role {} login {} password {}").format(
            SQL("alter" if exists else "create"),
            Identifier(name),
            SQL(rights),
            hashed.decode() if password else None,
        )
    )


def _system_user() -> list[str]:
    """The roles that drivers ask for when they are given none."""
    with suppress(KeyError, OSError):
        return sorted({getpass.getuser(), pwd.getpwuid(os.geteuid()).pw_name} - {"postgres"})
    return []


def reap(server: Server, *, dry_run: bool) -> list[str]:
    """Drop the databases of dead runs, old templates and unused restricted logins, and name each."""
    with closing(Admin(Address.of(server))) as admin:
        return reap_abandoned(_resources(admin), dry_run=dry_run)


def _resources(admin: Admin) -> Iterator[Resource]:
    connection, forbidden = admin.connection, psycopg.errors.InsufficientPrivilege
    for name, owner in _unwanted(admin):
        lock = lock_key(name if name.startswith(TEMPLATE_PREFIX) else owner_lock(name))
        # Taking the lock keeps out a second reaper, and a run that is about to use the template.
        [(taken,)] = connection.execute("select pg_try_advisory_lock(%s)", [lock])
        claimed = not taken or connection.execute(_IS_LOCKED, [lock]).rowcount > 0
        skip_on = (psycopg.errors.ObjectInUse, forbidden)
        yield Resource(f"database {name}", owner, partial(admin.drop, name), claimed, skip_on)
        connection.execute("select pg_advisory_unlock_all()")
    for name, mark in connection.execute(_IDLE_LOGINS).fetchall():
        used = last_used(mark)
        if used is not None and wall_time() - used > KEPT_LIFE:
            still_needed = (psycopg.errors.DependentObjectsStillExist, forbidden)
            yield Resource(f"role {name}", None, partial(_drop_role, connection, name), skip_on=still_needed)


def _drop_role(connection: Connection, name: str) -> None:
    connection.execute(SQL("drop role if exists {}").format(Identifier(name)))


def _unwanted(admin: Admin) -> list[tuple[str, Owner | None]]:
    """The databases to drop unless they are in use, each with its owner if it has one."""
    found: list[tuple[str, Owner | None]] = []
    templates = []
    for name, mark, connection_limit in admin.connection.execute(_OUR_DATABASES):
        used = last_used(mark)
        if owner := Owner.from_mark(mark):
            # A database that the user has renamed is theirs.
            if name.startswith(f"seamkit_{owner.run}_{owner.worker}_"):
                found.append((name, owner))
        elif used is None:
            if mark is None and connection_limit == UNMARKED:
                found.append((name, None))
        elif name.startswith(TEMPLATE_PREFIX):
            templates.append((wall_time() - used, name))
        elif wall_time() - used > _lifetime(name):
            found.append((name, None))
    for rank, (age, name) in enumerate(sorted(templates)):
        if age > TEMPLATE_LIFE or rank >= MOST_TEMPLATES:
            found.append((name, None))
    return found


def _lifetime(name: str) -> float:
    """The seconds for which an unused database with no owner is left."""
    if name.startswith(PARKED_PREFIX):
        return PARKED_LIFE
    return KEPT_LIFE if re.search(r"__kept\d+$", name) else math.inf
