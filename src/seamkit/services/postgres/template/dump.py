"""Stores what migrations made on a server as one SQL script, and loads that script on a new server.

The first line is JSON with a checksum of each database's definitions. A load that does not reproduce the
checksums raises `NotStorable`, and so does a result that pg_dump cannot hold.
The migrations then run instead.
"""

import json
import re
from dataclasses import replace

import psycopg
from psycopg.sql import SQL, Identifier

from seamkit.services.postgres.admin import Address, Admin
from seamkit.services.postgres.config import OWNER
from seamkit.services.postgres.reset.definitions import run_on_server
from seamkit.services.postgres.template import migration_globals
from seamkit.services.postgres.template.recipe import ScriptRunner
from seamkit.services.postgres.template.sqlscript import split, subjects
from seamkit.sql.cache import NotStorable
from seamkit.sql.steps import Script, ScriptError

#: Sums up the definitions of a database, to show whether a dump has brought all of them back. A dump
#: leaves out changes to built-in objects and to an extension's, and holds only some of an extension's rows.
_CHECKSUM = """
    select row(
        (select count(*) from pg_class c join pg_namespace n on n.oid = relnamespace
         where c.oid >= 16384 and nspname !~ '^pg_(toast|temp)'),
        (select sum(hashtext(concat(proname, prosrc, provolatile, proparallel, prosecdef, proleakproof)))
         from pg_proc where pronamespace::regnamespace::text !~ '^pg_temp'),
        (select sum(hashtext(concat(relname, relrowsecurity, array(
            select concat(attname, attnotnull, atthasdef) from pg_attribute
            where attrelid = c.oid and attnum > 0 and not attisdropped order by attnum))))
         from pg_class c where c.oid >= 16384 and relkind in ('r', 'p', 'f') and relpersistence <> 't'),
        (select sum(hashtext(concat(castsource::regtype, casttarget::regtype, castcontext))) from pg_cast),
        (select sum(hashtext(concat(mapcfg::regconfig, maptokentype, mapdict::regdictionary)))
         from pg_ts_config_map),
        (select sum(hashtext(concat(dictname, dictinitoption))) from pg_ts_dict),
        (select sum(hashtext(concat(nspname, grantee::regrole, privilege_type)))
         from pg_namespace, aclexplode(coalesce(nspacl, acldefault('n', nspowner))) where nspname !~ '^pg_t'),
        (select count(*) from pg_type where typtype in ('d', 'e', 'r')),
        (select count(*) from pg_collation),
        (select count(*) from pg_operator),
        (select count(*) from pg_largeobject_metadata),
        (select count(*) from pg_trigger where tgenabled <> 'O'),
        (select count(*) from pg_namespace where oid >= 16384 and nspname !~ '^pg_'),
        (select count(*) from pg_trigger where not tgisinternal),
        (select count(*) from pg_index where not indisvalid),
        (select count(*) from pg_default_acl),
        array(select extname || extversion from pg_extension order by 1),
        array(select query_to_xml(format('select sum(hashtext(t::text)) from %s t', c.oid::regclass),
                                  false, true, '')::text
              from pg_depend join pg_class c on c.oid = objid and classid = 'pg_class'::regclass
              where deptype = 'e' and relkind = 'r' order by 1))::text
"""
_BEYOND_A_DUMP = """
    select 'ALTER SYSTEM', name || setting from pg_file_settings where sourcefile like '%%.auto.conf'
    union all select 'a replication slot', slot_name from pg_replication_slots
    union all select 'a replication origin', roname from pg_replication_origin
    union all select 'a new password for ' || rolname, coalesce(rolpassword, '') from pg_authid
    where rolname = any(%(roles)s)
    union all select 'a subscription', subname from pg_subscription
    union all select 'a tablespace', spcname from pg_tablespace
    union all select 'a change to the database ' || datname, row(datdba, datacl)::text from pg_database
    where datname = any(%(others)s)
    union all select 'a setting for other databases', setconfig::text from pg_db_role_setting
    left join pg_database d on d.oid = setdatabase where datname = any(%(others)s) or setdatabase = setrole
"""
_ATTRIBUTES = "select rolname, r::text from pg_roles r"
_EXTENSIONS = """
    select quote_ident(extname), quote_ident(rolname), rolsuper
    from pg_extension join pg_roles r on r.oid = extowner
"""
_FILLED_VIEWS = "select oid::regclass::text from pg_class where relkind = 'm' and relispopulated"
_EMPTY_PATH = "SELECT pg_catalog.set_config('search_path', '', false);"


class Dumper:
    """Notes the server's state before the migrations run in `scratch`, to dump only what they add."""

    def __init__(self, admin: Admin, scratch: str, *, new_server: bool) -> None:
        self._admin = admin
        self._scratch = scratch
        self._before = migration_globals.present(admin)
        self._roles = {name for kind, name in self._before if kind == "role"}
        self._others = [
            name for kind, name in self._before if kind == "database" and name not in (scratch, "template0")
        ]
        # A migration may leave a role or a database unmade because an earlier run has left it here.
        self._is_new_server = new_server or all(
            name in ("postgres", "template0", "template1", OWNER) for _, name in self._before
        )
        self._attributes = set(admin.connection.execute(_ATTRIBUTES))
        self._checksums = {name: _checksum(admin.address.at(name)) for name in self._others}
        self._beyond = self._beyond_a_dump()

    def dump(self) -> str | None:
        """Return the script. None where this server cannot tell what the migrations made."""
        if not self._is_new_server:
            return None
        if changed := self._beyond_a_dump() ^ self._beyond:
            raise NotStorable(f"a dump cannot hold {min(changed)[0]}")
        address = self._admin.address
        made = [
            name for kind, name in migration_globals.present(self._admin) - self._before if kind == "database"
        ]
        try:
            contents = {name: _checksum(address.at(name)) for name in (self._scratch, *made, *self._others)}
            dumped = {name: found for name, found in contents.items() if found != self._checksums.get(name)}
            parts = [self._roles_script()]
            parts += [self._database_script(name, create=name not in self._others) for name in dumped]
        except psycopg.Error as error:
            raise NotStorable(f"the server's pg_dump failed: {str(error).splitlines()[0]}") from None
        heading = {"name": self._scratch, "contents": dumped}
        return "\n".join([json.dumps(heading), *parts])

    def _beyond_a_dump(self) -> set[tuple[str, str]]:
        known = {"others": self._others, "roles": list(self._roles)}
        return set(self._admin.connection.execute(_BEYOND_A_DUMP, known))

    def _roles_script(self) -> str:
        """The statements for new roles, and for changes to the roles that were there."""
        kept = []
        same = {name for name, _ in self._attributes & set(self._admin.connection.execute(_ATTRIBUTES))}
        for statement in split(run_on_server(self._admin.address, "pg_dumpall", "--roles-only")):
            text = statement.text
            roles = {name.value for kind, name in subjects(statement) if kind == "role"}
            if roles & self._roles:
                if statement.words.startswith("create") or roles <= same:
                    continue
                text = re.sub(r" PASSWORD '[^']*'", "", text)  # Each run has its own.
            kept.append(text)
        return "\n".join(kept)

    def _database_script(self, name: str, *, create: bool) -> str:
        options = ["--create"] if create else []
        script = run_on_server(self._admin.address.at(name), "pg_dump", *options)
        # Functions behind indexes and checks may need the usual path. The dump itself names every schema.
        script = script.replace(_EMPTY_PATH, "SET search_path = public;")
        parts = [] if create else [f"\\connect {Identifier(name).as_string(self._admin.connection)}"]
        with self._admin.address.at(name).connect() as connection:
            for extension in connection.execute(_EXTENSIONS):
                script = _made_by_its_owner(script, *extension)
            parts.append(script)
            connection.execute("set search_path = ''")
            # A restore refreshes materialized views, but one that was stale must stay so.
            for (view,) in connection.execute(_FILLED_VIEWS).fetchall():
                with connection.cursor().copy(f"copy (table {view}) to stdout") as copy:
                    rows = b"".join(map(bytes, copy)).decode()
                become = SQL("update pg_class set relkind = {} where oid = {}::regclass;")
                table, back = (become.format(kind, view).as_string(connection) for kind in "rm")
                parts += [
                    f"begin; {table} truncate {view}; copy {view} from stdin;\n{rows}\\.\n{back} commit;"
                ]
        return "\n".join(parts)


def _made_by_its_owner(script: str, extension: str, owner: str, is_superuser: bool) -> str:
    """A dump gives an extension to whoever loads it. Its owner was a superuser when it made it."""
    before, after = f"set role {owner};", "reset role;"
    if not is_superuser:
        before = f"begin; alter role {owner} superuser; {before}"
        after += f" alter role {owner} nosuperuser; commit;"
    creation = rf"(?m)^CREATE EXTENSION IF NOT EXISTS {re.escape(extension)} .*;$"
    return re.sub(creation, lambda found: f"{before} {found[0]} {after}", script, count=1)


def load_dump(stored: str, address: Address) -> None:
    """Run a stored script, so that the migrated database is the one at `address`."""
    first_line, _, script = stored.partition("\n")
    heading = json.loads(first_line)
    try:
        ScriptRunner(
            replace(address, url=address.own_url), {heading["name"]}, whole_server=True, in_batches=True
        ).run([Script("its dump", script)])
    except ScriptError as error:
        raise NotStorable(f"its dump does not load: {error.message.splitlines()[0]}") from None
    for name, contents in heading["contents"].items():
        if _checksum(address if name == heading["name"] else address.at(name)) != contents:
            raise NotStorable("its dump does not bring back every definition")


def _checksum(address: Address) -> str:
    with address.connect() as connection:
        [(contents,)] = connection.execute(_CHECKSUM)
    return str(contents)
