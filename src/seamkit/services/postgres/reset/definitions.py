"""Puts definitions back in place, so that open connections survive.

`drop_additions` is the quick way: objects get rising oids, so all that a test made has a higher oid than the
baseline's newest. Where a test changed or dropped a definition, `rebuild_definitions` drops everything and
runs a script from `dump_definitions`, since only pg_dump can write definitions exactly.
"""

import os
import re
import secrets
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.sql import SQL

from seamkit.config.settings import Settings
from seamkit.services.postgres.admin import Address, Connection, array, value
from seamkit.services.postgres.reset.baseline import (
    DROPPABLE_CATALOGS,
    EXTENSION_FINGERPRINT,
    FIRST_USER_OID,
    FOUNDATIONS,
    Schema,
    catalog_fingerprint,
)
from seamkit.sql.cache import NotStorable

#: A dropped column still counts towards a table's 1,600.
_WIDEST = 800
_OBJECTS = " union all ".join(
    f"select '{name}'::regclass, oid from {name} where oid > %(newest)s" for name in DROPPABLE_CATALOGS
)
# What is part of another object goes with it, or stays with it.
_DROPS = f"""
    select case when catalog = 'pg_constraint'::regclass then (
        select format('alter table %%s drop constraint if exists %%I cascade', conrelid::regclass, conname)
        from pg_constraint where oid = id and conrelid <> 0 and conislocal
    ) else
        format('drop %%s if exists %%s cascade', replace(replace(type, '-', ' '), ' object', ''), identity)
    end
    from (select * from ({_OBJECTS}) new (catalog, id) where not exists (
              select from pg_depend where classid = catalog and objid = id and objsubid = 0
              and (deptype in ('i', 'e', 'P', 'S') or deptype = 'a' and refobjid > %(newest)s)
          ) offset 0) whole,
         pg_identify_object(catalog, id, 0)
    where schema is distinct from 'information_schema'
    and not (catalog = 'pg_namespace'::regclass and (name ^@ 'pg_' or name = 'public'))
    and not (catalog = 'pg_extension'::regclass and (
        select {EXTENSION_FINGERPRINT} from pg_extension e where oid = id) = any (%(spared)s::text[]))
    and not (catalog = 'pg_type'::regclass and id = any (%(types)s::oid[]))
    order by id desc
"""
_NEW_COLUMNS = """
    select attrelid,
        format('alter table %I.%I drop column if exists %I cascade', nspname, relname, attname), attnum
    from unnest({oids}::oid[], {widths}::int[]) was (id, width)
    join pg_class c on c.oid = id and relnatts > width join pg_namespace n on n.oid = relnamespace
    join pg_attribute on attrelid = id and attnum > width and not attisdropped and attislocal
"""
_NEW_NAMES = """
    select attname from unnest({}::oid[], {}::int[]) was (id, width)
    join pg_attribute on attrelid = id and attnum > width
    union select relname from pg_class where oid > {newest}
    union select proname from pg_proc where oid > {newest}
    union select typname from pg_type where oid > {newest}
    union select nspname from pg_namespace where oid > {newest}
"""
# Each with the statement that pg_dump writes for it. The script brings back no more than its owner.
_PLAIN_ENUMS = r"""
    select oid, format(e'CREATE TYPE public.%I AS ENUM (\n    %s\n);', typname, (
        select string_agg(quote_literal(enumlabel), e',\n    ' order by enumsortorder)
        from pg_enum where enumtypid = t.oid))
    from pg_type t where typtype = 'e' and typnamespace = to_regnamespace('public') and typacl is null
    and obj_description(oid, 'pg_type') is null
"""
# A table's row type is left out: a prepared statement hardly ever takes or gives one.
_TYPES_AFTER = """
    select from pg_type t left join pg_class c on c.oid = typrelid
    where t.oid > %s and typcategory <> 'A' and coalesce(relkind, 'c') = 'c' limit 1
"""
_GRANTEES = """
    select distinct case grantee when 0 then 'public' else grantee::regrole::text end
    from pg_namespace, aclexplode(nspacl) where nspname = 'public'
"""


def new_names(connection: Connection, schema: Schema) -> set[str]:
    """The names of the relations, columns, functions, types and schemas that are newer than `schema`."""
    oids, widths = array(table.oid for table in schema.tables), array(table.width for table in schema.tables)
    return {name for (name,) in connection.execute(_NEW_NAMES.format(oids, widths, newest=schema.newest))}


def drop_additions(connection: Connection, schema: Schema) -> set[int] | None:
    """Drop the objects and columns that are newer than `schema`, in the caller's transaction.

    Gives the oids of the tables that lost a column; None where the definitions still differ.
    """
    oids, widths = array(table.oid for table in schema.tables), array(table.width for table in schema.tables)
    columns = connection.execute(_NEW_COLUMNS.format(oids=oids, widths=widths)).fetchall()
    if any(number > _WIDEST for *_, number in columns):
        return None
    if columns:
        connection.execute(";".join(statement for _, statement, _ in columns))
    _drop_newer(connection, schema.newest)
    if value(connection, catalog_fingerprint(connection)) != schema.catalog:
        return None
    return {oid for oid, *_ in columns}


def _drop_newer(
    connection: Connection, newest: int, spared: Sequence[str] = (), types: Sequence[int] = ()
) -> None:
    """Drop every object with a higher oid, but the extensions with these fingerprints and these types."""
    found = connection.execute(_DROPS, {"newest": newest, "spared": list(spared), "types": list(types)})
    if statements := [statement for (statement,) in found if statement]:
        connection.execute(";".join(statements))


def can_rebuild(connection: Connection, schema: Schema) -> bool:
    """Whether all that differs from `schema` is something that its script brings back."""
    [(foundations, has_defaults)] = connection.execute(
        f"select {FOUNDATIONS}, exists (select from pg_default_acl)"
    )
    # Default privileges would apply to what the script makes, though they may have come after it.
    return bool(foundations[0] == schema.foundations[0] and not has_defaults)


def rebuild_definitions(connection: Connection, schema: Schema, script: str) -> None:
    """Drop all that the user has, and run `script`. It changes the session's settings."""
    with connection.transaction():
        _, public, *_ = value(connection, FOUNDATIONS)
        # An enum that is as the script would make it stays, and so keeps the oid that drivers know.
        enums = {oid: text for oid, text in connection.execute(_PLAIN_ENUMS) if f"\n{text}\n" in script}
        for text in enums.values():
            script = script.replace(f"\n{text}\n", "\n", 1)
        _drop_newer(connection, FIRST_USER_OID - 1, schema.foundations[2:], list(enums))
        if public != schema.foundations[1]:
            _renew_public(connection)
        connection.execute(script)


def has_types_after(connection: Connection, newest: int) -> bool:
    """Whether a type that drivers may remember has a higher oid."""
    return connection.execute(_TYPES_AFTER, [newest]).rowcount > 0


def _renew_public(connection: Connection) -> None:
    """Make the schema `public` as initdb does, because a dump says only how it differs from that."""
    modern = connection.info.server_version >= 150000
    owner = "pg_database_owner" if modern else value(connection, "10::regrole::text")
    connection.execute(f"create schema if not exists public; alter schema public owner to {owner}")
    grantees = [name for (name,) in connection.execute(_GRANTEES)]
    connection.execute(
        f"revoke all on schema public from {', '.join([*grantees, 'public'])};"
        f"grant all on schema public to {owner};"
        f"grant {'usage' if modern else 'all'} on schema public to public;"
        "comment on schema public is 'standard public schema'"
    )


#: The `application_name` of pg_dump's connection.
DUMP_APPLICATION = "seamkit dump"
_DUMP_OPTIONS = ("--schema-only", "--no-subscriptions", "--lock-wait-timeout=2000")
# Commands of psql's, the settings that the caller has chosen, and one that an older server lacks.
_UNWANTED = re.compile(r"(?m)^(\\(un)?restrict \w+|SET (lock|transaction)_timeout = 0;)$")


class NoScript(Exception):
    """pg_dump could not be found, or failed."""


def dump_definitions(address: Address, settings: Settings) -> str:
    """The SQL that makes the definitions of the database at `address`."""
    if address.managed:
        return _UNWANTED.sub("", run_on_server(address, "pg_dump", *_DUMP_OPTIONS))
    # Nothing is run on somebody else's server. Any pg_dump will do that is no older than it.
    programs = [shutil.which("pg_dump"), *sorted(settings.cache.glob("tools/postgres-*/bin/pg_dump"))]
    parts = conninfo_to_dict(address.own_url, application_name=DUMP_APPLICATION)
    password = str(parts.pop("password", ""))
    problem = "there is no pg_dump on PATH"
    for program in filter(None, programs):
        done = subprocess.run(
            [program, *_DUMP_OPTIONS, "--encoding=UTF8", "--no-password", "--dbname", make_conninfo(**parts)],  # type: ignore[arg-type]
            env=os.environ | ({"PGPASSWORD": password} if password else {}),
            capture_output=True,
            check=False,
        )
        if not done.returncode:
            return _UNWANTED.sub("", done.stdout.decode())
        problem = done.stderr.decode(errors="replace")
    raise NoScript(problem)


MOST_BYTES = 256 << 20
_WHERE_IT_RUNS = """
    select setting, current_setting('port'),
           coalesce(host(inet_server_addr()), split_part(current_setting('unix_socket_directories'), ',', 1))
    from pg_config where name = 'BINDIR'
"""
# The password goes through a pipe, unquoted: a command line is there for all to see.
_FEED = SQL(r"copy (select {}) to program {} (format csv, delimiter e'\x01', quote e'\x02')")
_LOG_IN = "IFS= read -r PGPASSWORD; export PGPASSWORD PGOPTIONS='-c log_statement=none'; exec "


def run_on_server(address: Address, program: str, *options: str) -> str:
    """Have a server that seamkit started run its own `pg_dump` or `pg_dumpall`, and return the script.

    That works the same natively and in a container.
    """
    file = f"seamkit-{secrets.token_hex(8)}.sql"  # In the server's data folder.
    with address.connect() as connection:
        [(folder, port, host)] = connection.execute(_WHERE_IT_RUNS)
        info = connection.info
        target = make_conninfo(host=host, port=port, user=info.user, dbname=info.dbname, sslmode="disable")
        target = make_conninfo(target, application_name=DUMP_APPLICATION)
        argv = [f"{folder}/{program}", *options, "--encoding=UTF8", "--no-sync"]
        argv += ["-w", "-f", file, "-d", target]
        if program == "pg_dumpall":
            argv += ["-l", info.dbname]
        try:
            connection.execute(_FEED.format(info.password or "none", _LOG_IN + shlex.join(argv)))
            [(size,)] = connection.execute("select size from pg_stat_file(%s)", [file])
            if size > MOST_BYTES:
                raise NotStorable(f"its dump is larger than {MOST_BYTES >> 20} MB")
            [(content,)] = connection.execute("select pg_read_binary_file(%s)", [file], binary=True)
        finally:
            connection.execute(SQL("copy (select where false) to program {}").format(f"rm -f {file}"))
    return str(content.decode())
