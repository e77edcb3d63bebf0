"""Builds the template: the migrated, seeded database that Postgres leases are cloned from.

`seamkit/sql/template.py` tells how any template is built, and `ensure` below is where Postgres starts.
recipe.py runs the steps, sqlscript.py splits their SQL, dump.py stores their result as text, and
migration_globals.py looks after the roles and databases that they touch.

A template is built under a scratch name, marked as the worker's own. It takes the template's name last, in
the same transaction as the template's mark. So a database with a template's name is complete, and a build
that was killed is reaped like any other database of a dead run.

A seed that may read the clock gives each run a template of its own. On a server that outlives the run,
that one is copied from a template of the earlier steps, so that the migrations still run only once.
"""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import psycopg
from psycopg.sql import SQL, Identifier

from seamkit.core.clock import wall_time
from seamkit.core.errors import SeamkitError
from seamkit.services.postgres.admin import TEMPLATE_PREFIX, Admin, lock_key
from seamkit.services.postgres.reset.data import install_write_log
from seamkit.services.postgres.template import migration_globals
from seamkit.services.postgres.template.dump import Dumper, load_dump
from seamkit.services.postgres.template.migration_globals import BridgeGuard
from seamkit.services.postgres.template.recipe import ChangedTables, PostgresRecipe
from seamkit.spi import Owner
from seamkit.sql.cache import NotStorable
from seamkit.sql.programs import Announce, Usage
from seamkit.sql.template import LoadedStep, TemplateBuilder, hashed_name

PARKED_PREFIX = "seamkit_parked_"
#: Raise it when what seamkit itself puts in a template changes.
_LAYOUT = 5
#: Builds on a warm stack take turns under this lock, because all templates share the server's roles.
_ROLES = "roles"
_LOOK_UP = """
    select shobj_description(d.oid, 'pg_database'),
           datacl is not null or exists (select from pg_db_role_setting where setdatabase = d.oid)
    from pg_database d where datname = %s
"""
_HAS_RELATIONS = "select from pg_class where oid >= 16384 limit 1"
_MARKS = "select datname, shobj_description(oid, 'pg_database') from pg_database where datname ^@ %s"
_IS_HELD = """
    select from pg_locks where locktype = 'advisory' and objsubid = 1
    and (classid::bigint << 32 | objid::bigint) = %s
"""


@dataclass(frozen=True)
class Template:
    """A finished template, and whether migrations set or granted anything on the database itself."""

    name: str
    has_properties: bool

    def clone(self, admin: Admin, name: str, owner: Owner) -> None:
        """Make the database `name` as a copy."""
        admin.create(name, self.name, owner.mark())
        if self.has_properties:
            admin.copy_properties(self.name, name)

    def park(self, admin: Admin, name: str) -> None:
        """Leave a clone in its seeded state for a later run, which then need not copy the template."""
        admin.shut_out_clients(name)
        with admin.connection.transaction():
            admin.mark(name, dated_mark())
            admin.rename(name, _parked_prefix(self.name) + secrets.token_hex(4))

    def adopt(self, admin: Admin, name: str, owner: Owner) -> bool:
        """Rename a parked clone to `name`. Return False if there is none."""
        for parked in _dated_databases(admin, _parked_prefix(self.name)):
            with suppress(psycopg.errors.InvalidCatalogName), admin.connection.transaction():
                admin.rename(parked, name)  # Fails where another worker was quicker.
                admin.mark(name, owner.mark())
                admin.allow_connections(name, True)
                return True
        return False


def ensure(admin: Admin, recipe: PostgresRecipe, owner: Owner, scratch: str) -> Template:
    """Find the template, or build it as `scratch`. It is not pruned while `admin` is connected."""
    builder = _PostgresBuilder(admin, recipe, owner, scratch)
    warm = admin.address.managed and recipe.request.server.shared
    if warm and not recipe.config.superuser:
        with admin.alone(_ROLES):  # Waits for a build, and mends what a killed one has left.
            _set_superuser(admin, builder.target.user, False)
    if template := builder.find_finished():
        return template
    with admin.alone(_ROLES if warm else f"build {builder.key}"):
        if template := builder.find_finished():
            return template
        alone = _remove_earlier_globals(admin, builder.template_name()) if warm else admin.address.managed
        return builder.build(alone=alone)


class _PostgresBuilder(TemplateBuilder[Template]):
    """Fills the scratch database and renames it. `ensure` holds the lock for the whole build."""

    recipe: PostgresRecipe

    def __init__(self, admin: Admin, recipe: PostgresRecipe, owner: Owner, scratch: str) -> None:
        #: The scratch database, with the role that the steps run as.
        self.target = admin.address.at(scratch)
        self._admin = admin
        self._owner = owner
        self._scratch = scratch
        self._has_scratch = False
        self._outlives_run = recipe.request.server.shared
        #: Whether no other run is using the server's roles.
        self._alone = False
        #: The roles that exist already although a step may create them, each with whether it may be altered.
        self._roles: dict[str, bool] = {}
        self._guard: BridgeGuard | None = None
        info = admin.connection.info
        server = (info.server_version, info.user, self.target.user, recipe.is_tracked(admin))
        super().__init__(recipe, TEMPLATE_PREFIX, (_LAYOUT, recipe.digest(), *server))

    def template_name(self) -> str | None:
        """The finished template's name. None while the inputs of its programs are not known."""
        name = self.result_name.get()
        if name and self.recipe.every_run:
            return hashed_name(TEMPLATE_PREFIX, (name, self.recipe.run_token))
        return name

    def find_finished(self) -> Template | None:
        """Return the template, if another worker or run has built it."""
        name = self.template_name()
        return self.find_on_server(name) if name else None

    def build(self, *, alone: bool) -> Template:
        """Fill the scratch database, add the triggers that resets need, and publish it as the template."""
        admin, recipe = self._admin, self.recipe
        self._alone = alone
        if self._outlives_run:
            self._roles = {name: True for kind, name in migration_globals.marked(admin) if kind == "role"}
        if not admin.address.managed:
            self._guard = BridgeGuard(admin.connection, self._roles)
            recipe.check(self._guard)
        elif recipe.config.server == "dedicated":
            self._roles[self.target.user] = False
        try:
            # With no steps for every run, the finished template is itself the saved result.
            self.fill(save_on_server=self._outlives_run and bool(recipe.every_run))
            if recipe.is_tracked(admin):
                with self.target.connect() as connection:
                    install_write_log(connection)
            if not recipe.every_run:
                return self._publish(self.template_name())
            self._drop_templates_of_ended_runs()
            return self._publish(self.template_name(), one_run_of=self.key)
        finally:
            if self._has_scratch:
                with suppress(psycopg.Error):
                    admin.drop(self._scratch)

    def load_or_run(self) -> None:
        """Create the scratch database first, and mark the roles and databases that the steps make."""
        self._create_scratch()
        steps = self.recipe.cacheable
        if steps:
            with self._marking_globals():
                super().load_or_run()
        ran_a_program = any(loaded.stage == "migrations" and loaded.step.is_program for loaded in steps)
        if ran_a_program and not self.recipe.config.django:
            with self.target.connect() as connection:
                if not connection.execute(_HAS_RELATIONS).rowcount:
                    self.recipe.notice(
                        "its migrations made no table."
                        " Their program may not read a variable that `export` sets."
                    )

    def run_every_run_steps(self) -> None:
        with self._marking_globals():
            super().run_every_run_steps()

    def find_on_server(self, name: str) -> Template | None:
        self._admin.hold(name)  # Keeps it from being pruned.
        return _look_up(self._admin, name, self._owner.run if self.recipe.rebuild else None)

    def save_on_server(self, name: str) -> None:
        self.copy_from_server(self._publish(name))

    def copy_from_server(self, saved: Template) -> None:
        saved.clone(self._admin, self._scratch, self._owner)
        self._has_scratch = True

    def can_use_cache(self) -> bool:
        """A dump makes its roles anew, which cannot be done while those of an earlier build are there."""
        return not any(self._roles.values())

    def prepare_dump(self) -> None:
        self._dumper = Dumper(self._admin, self._scratch, new_server=not self._outlives_run)

    def dump(self) -> str | None:
        return self._dumper.dump()

    def load(self, text: str) -> None:
        before = migration_globals.present(self._admin)
        try:
            load_dump(text, self.target)
        except NotStorable:
            self._admin.drop(self._scratch)
            migration_globals.remove(self._admin, migration_globals.present(self._admin) - before)
            self._create_scratch()
            raise

    @contextmanager
    def running_steps(self) -> Iterator[None]:
        """Under `superuser = false` the role is a superuser meanwhile, so steps can create extensions."""
        if self.recipe.config.superuser or not (self._admin.address.managed and self._alone):
            yield
            return
        _set_superuser(self._admin, self.target.user, True)
        try:
            yield
        finally:
            _set_superuser(self._admin, self.target.user, False)

    def watch_tables(self) -> ChangedTables | None:
        return ChangedTables(self._admin, self.target) if self._admin.superuser else None

    def run_steps(self, steps: Sequence[LoadedStep], announce: Announce) -> list[Usage]:
        return self.recipe.apply(steps, self.target, self._roles, self._guard, announce)

    def _create_scratch(self) -> None:
        self._admin.create(self._scratch, "template0", self._owner.mark())
        self._has_scratch = True

    def _marking_globals(self) -> AbstractContextManager[None]:
        if self.recipe.config.server == "dedicated":
            return nullcontext()
        # Also on a server that is not known to last: `seamkit up` builds before it says so.
        sql = " ".join(script.text for script in self.recipe.scripts)
        return migration_globals.marking(self._admin, sql, over_comments=self._outlives_run)

    def _publish(self, name: str | None, **marks: str) -> Template:
        """Rename the scratch database to `name`. A rebuild replaces the template that has that name."""
        admin, scratch, rebuild = self._admin, self._scratch, self.recipe.rebuild
        assert name
        admin.hold(name)
        admin.shut_out_clients(scratch)
        replaced = [f"{scratch}_old"] if rebuild and name in _dated_databases(admin, name) else []
        # Advisory locks are local to a database, so a run whose URL names another one may have won.
        taken = (psycopg.errors.DuplicateDatabase, psycopg.errors.UniqueViolation)
        with suppress(*taken), admin.connection.transaction():
            for old in replaced:  # In the same step, so that another run always finds a template.
                admin.mark(name, self._owner.mark())
                admin.rename(name, old)
            admin.mark(scratch, dated_mark(built_by=self._owner.run, **marks))
            admin.rename(scratch, name)
        stale_clones = _dated_databases(admin, _parked_prefix(name)) if rebuild else []
        for old in (scratch, *replaced, *stale_clones):
            admin.drop(old)
        self._has_scratch = False
        template = _look_up(admin, name, None)
        assert template
        return template

    def _drop_templates_of_ended_runs(self) -> None:
        admin = self._admin
        for name, mark in admin.connection.execute(_MARKS, [TEMPLATE_PREFIX]).fetchall():
            is_for_one_run = last_used(mark) and json.loads(mark).get("one_run_of") == self.key
            # pg_locks also shows the lock of a run whose URL names another database.
            if is_for_one_run and not admin.connection.execute(_IS_HELD, [lock_key(name)]).rowcount:
                with suppress(psycopg.errors.ObjectInUse):
                    for database in (name, *_dated_databases(admin, _parked_prefix(name))):
                        admin.drop(database)


def dated_mark(**more: str) -> str:
    """The comment for a database that no run owns, and that is pruned when it has long been unused."""
    return json.dumps({"seamkit_dated": 1, "used": wall_time(), **more})


def last_used(mark: str | None) -> float | None:
    """When a database with a `dated_mark` was last used. None for any other comment."""
    with suppress(ValueError, KeyError, TypeError):
        fields = json.loads(mark or "")
        if fields["seamkit_dated"] == 1:
            return float(fields["used"])
    return None


def _look_up(admin: Admin, name: str, built_by: str | None) -> Template | None:
    """The template of this name. With `built_by`, only one which that run has built."""
    found = admin.connection.execute(_LOOK_UP, [name]).fetchone()
    if found is None:
        return None
    mark, has_properties = found
    used = last_used(mark)
    if used is None:
        raise SeamkitError(
            "INTEGRATION.POSTGRES.NAME_TAKEN",
            f"the database {name} does not carry seamkit's mark, so seamkit will neither use nor drop it",
            remedy="Drop or rename it.",
        )
    if built_by and json.loads(mark).get("built_by") != built_by:
        return None
    if wall_time() - used > 3600:
        with suppress(psycopg.Error):  # Another worker is doing the same.
            admin.mark(name, json.dumps(json.loads(mark) | {"used": wall_time()}))
    return Template(name, has_properties)


def _remove_earlier_globals(admin: Admin, name: str | None) -> bool:
    """On a warm stack, remove the roles and databases of earlier migrations, with their templates.

    Return False, having removed nothing, where another run is using a template other than `name`.
    """
    keys = [lock_key(other) for other in _dated_databases(admin, TEMPLATE_PREFIX) if other != name]
    taken = [key for key in keys if _call_lock_function(admin, "pg_try_advisory_lock", key)]
    try:
        if len(taken) == len(keys) and (earlier := migration_globals.marked(admin)):
            for database in (
                *_dated_databases(admin, TEMPLATE_PREFIX),
                *_dated_databases(admin, PARKED_PREFIX),
            ):
                admin.drop(database)
            migration_globals.remove(admin, earlier)
    finally:
        for key in taken:
            _call_lock_function(admin, "pg_advisory_unlock", key)
    return len(taken) == len(keys)


def _call_lock_function(admin: Admin, function: str, key: int) -> bool:
    [(answer,)] = admin.connection.execute(f"select {function}(%s)", [key])
    return bool(answer)


def _dated_databases(admin: Admin, prefix: str) -> list[str]:
    """The databases with this prefix that carry the mark of a template or a parked clone."""
    found = admin.connection.execute(_MARKS, [prefix])
    return [name for name, mark in found if last_used(mark) is not None]


def _parked_prefix(template: str) -> str:
    return f"{PARKED_PREFIX}{template.removeprefix(TEMPLATE_PREFIX)}_"


def _set_superuser(admin: Admin, role: str, wanted: bool) -> None:
    """Give or take the role's superuser right. The role that seamkit itself works with is never changed."""
    query = "select from pg_roles where rolname = %s and rolsuper <> %s and rolname <> current_user"
    if admin.connection.execute(query, [role, wanted]).rowcount:
        attribute = SQL("superuser" if wanted else "nosuperuser")
        admin.connection.execute(SQL("alter role {} {}").format(Identifier(role), attribute))
