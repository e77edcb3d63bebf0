"""Keeps tests away from the other data on a bridged server, which is one that seamkit did not start.

Where such a server holds other data, tests and migration programs get a "restricted login". That role owns
seamkit's databases and nothing else, so the server itself refuses whatever would harm the rest. Where no such
login can be made and other data is in reach, the run stops, unless the service has `trust_bridge`.

If PUBLIC may write a table or run a SECURITY DEFINER function in one of the other databases, the login is
also barred from connecting to it. Only a superuser's bridge can do that.
"""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psycopg
from psycopg.sql import SQL, Identifier

from seamkit.core.clock import wall_time
from seamkit.core.errors import ConfigError
from seamkit.core.redaction import register_secret
from seamkit.services.postgres.admin import (
    ORDINARY_RIGHTS,
    Address,
    Connection,
    lock_key,
    role_exists,
    run_in_batches,
    value,
)
from seamkit.services.postgres.config import PostgresConfig

RESTRICTED_PREFIX = "seamkit_login_"
RESTRICTED_REMEDY = (
    "On a bridged server that holds other data, programs get a login that cannot harm it. Move the "
    "statement to a SQL step, or give the service `superuser = true` and `trust_bridge = true`."
)
#: No such library exists, so the server refuses the connection. Only a superuser can undo the setting.
_BARRIER = "seamkit_keeps_tests_out_of_this_database"
_DATABASES = """
    select datname, datallowconn and has_database_privilege(oid, 'connect'), pg_has_role(datdba, 'member'),
           datistemplate or datname in ('postgres', current_database(), user)
    from pg_database where datname !~ '^seamkit_' and datname <> 'template0'
    and not pg_get_userbyid(datdba) ^@ 'seamkit_login_' order by 1
"""
# Gives null where there is no table, and else whether this login could change one.
_MAY_CHANGE_TABLES = """
    select bool_or(has_table_privilege(c.oid, 'insert, update, delete, truncate')) from pg_class c
    where c.oid >= 16384 and relkind in ('r', 'p', 'm', 'f') and relpersistence <> 't' and not exists (
        select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e')
"""
_OPEN_TO_ANYONE = """
    exists (select from pg_class where oid >= 16384 and relacl is not null and case relkind
            when 'S' then has_sequence_privilege('public', oid, 'usage, update')
            else has_table_privilege('public', oid, 'insert, update, delete, truncate') end)
    or exists (select from pg_attribute, aclexplode(attacl)
               where attrelid >= 16384 and grantee = 0 and privilege_type <> 'SELECT')
    or exists (select from pg_proc where oid >= 16384 and prosecdef and prorettype <> 'trigger'::regtype
               and has_function_privilege('public', oid, 'execute'))
"""
# A role that came after seamkit's first database is taken for the work of a migration or a test.
_OTHER_ROLES = """
    select rolname from pg_roles where oid >= 16384 and rolname <> user and rolname !~ '^seamkit_'
    and oid < all (select oid from pg_database where datname ~ '^seamkit_')
    and shobj_description(oid, 'pg_authid') is distinct from '{"seamkit_made_by_migration": 1}'
"""
# The roles that migrations made, unless they would give a right to anything else on the server.
_HARMLESS_ROLES = """
    select oid from pg_roles r
    where (oid > (select oid from pg_database where datname = current_database() and %(building)s)
           and exists (select from pg_shdepend where refobjid = r.oid)
           or shobj_description(oid, 'pg_authid') = '{"seamkit_made_by_migration": 1}')
    and rolname !~ '^seamkit_' and not exists (
        select from pg_roles above where pg_has_role(r.oid, above.oid, 'member') and (
            rolsuper or rolcreaterole or rolreplication or above.oid < 16384 or exists (
                select from pg_shdepend
                left join pg_database d on d.oid = case dbid when 0 then objid else dbid end
                where refobjid = above.oid and coalesce(datname, '') !~ '^seamkit_')))
"""
_OWNERS = " union all ".join(
    f"select tableoid, oid, {prefix}owner from pg_{catalog} where oid >= 16384 and {condition}"
    for catalog, prefix, condition in (
        ("namespace", "nsp", "nspname !~ '^pg_'"),
        ("class", "rel", "relkind in ('r', 'p', 'v', 'm', 'f', 'S') and relpersistence <> 't'"),
        ("type", "typ", "true"),
        ("proc", "pro", "true"),
        ("collation", "coll", "true"),
        ("operator", "opr", "true"),
        ("statistic_ext", "stx", "true"),
        ("ts_config", "cfg", "true"),
        ("ts_dict", "dict", "true"),
    )
)
# A part of another object changes hands with it. An extension's objects stay the extension's.
_HAND_OVER = f"""
    (select format('alter %%s %%s owner to %%I', replace(type, ' object', ''), identity, %(login)s::text)
    from ({_OWNERS}) objects (catalog, id, owner), pg_identify_object(catalog, id, 0)
    where owner not in ({_HARMLESS_ROLES}) and pg_get_userbyid(owner) <> %(login)s and not exists (
        select from pg_depend where classid = catalog and objid = id and objsubid = 0
        and (deptype in ('i', 'e') or deptype = 'a' and type = 'sequence'))
    order by type <> 'schema')
    union all select format('alter large object %%s owner to %%I', oid, %(login)s::text)
    from pg_largeobject_metadata
    union all select format('grant all on %%s %%s to %%I', replace(type, 'view', 'table'), identity,
                            %(login)s::text)
    from pg_depend, pg_identify_object(classid, objid, 0)
    where deptype = 'e' and type in ('schema', 'table', 'view', 'sequence')
    and current_setting('is_superuser')::boolean
"""


def restrict(key: str, address: Address, config: PostgresConfig, cache: Path) -> Address:
    """Return the address that tests and programs get on a bridge. Raises if they could harm its data."""
    with address.connect() as connection:
        others = dict(_other_data(address, connection))
        if not others:
            return replace(address, is_empty_bridge=True)
        obstacle = _obstacle(connection, config)
        if not obstacle:
            names = [name for kind, name in others if kind == "database"]
            try:
                return _restricted(address, connection, config, cache, names)
            except (psycopg.errors.InsufficientPrivilege, psycopg.OperationalError) as error:
                obstacle = f"The server does not let in a restricted login (see its pg_hba.conf): {error}"
    _require_trust(key, config, others, obstacle)
    return address


def require_safe(key: str, address: Address, config: PostgresConfig) -> None:
    """Raise what `restrict` would, as far as that can be known without making a login."""
    if not address.own_login:
        with address.connect() as connection:
            if obstacle := _obstacle(connection, config):
                _require_trust(key, config, dict(_other_data(address, connection)), obstacle)


def _obstacle(connection: Connection, config: PostgresConfig) -> str:
    """Why tests cannot be given a restricted login. Empty where they can."""
    if config.superuser and "superuser" in config.model_fields_set:
        return "`superuser = true` asks for a login that nothing restricts."
    if not value(connection, "rolsuper or rolcreaterole from pg_roles where rolname = user"):
        return f"The role {connection.info.user} lacks CREATEROLE, which seamkit needs to restrict them."
    return ""


def _require_trust(
    key: str, config: PostgresConfig, others: Mapping[tuple[str, str], bool], obstacle: str
) -> None:
    at_risk = [f"the {kind} {name}" for (kind, name), in_reach in others.items() if in_reach]
    if at_risk and not config.trust_bridge:
        raise ConfigError(
            "INTEGRATION.POSTGRES.BRIDGE_UNSAFE",
            f"tests could destroy {', '.join(at_risk[:5])} on the bridged server of {key}",
            obstacle,
            "Bridge with a role that has CREATEDB and CREATEROLE, or with one that owns nothing else. "
            "To accept the risk, give the service `trust_bridge = true`.",
        )


def hand_over(address: Address) -> None:
    """Give what a SQL step has made to the restricted login, if there is one."""
    if address.restricted:
        with address.connect() as connection:
            found = connection.execute(_HAND_OVER, {"login": address.user, "building": True}).fetchall()
            run_in_batches(connection, [statement for (statement,) in found])
            join_migrated_roles(address, connection, building=True)


def join_migrated_roles(address: Address, connection: Connection, *, building: bool = False) -> None:
    """Let the restricted login use the roles that migrations made, as the bridge's own login could."""
    query = f"""
        select format('grant %%s to %%I', oid::regrole, %(login)s::text) from ({_HARMLESS_ROLES}) harmless
        where not pg_has_role(%(login)s::name, oid, 'member')
    """
    for (grant,) in connection.execute(query, {"login": address.user, "building": building}).fetchall():
        # Another worker may be doing the same, or the role may be another bridge's.
        with suppress(psycopg.IntegrityError, psycopg.errors.InsufficientPrivilege):
            connection.execute(grant)


def _other_data(address: Address, connection: Connection) -> Iterator[tuple[tuple[str, str], bool]]:
    """Yield each database and role that is not seamkit's, with whether the bridge's login can harm it."""
    superuser = connection.info.parameter_status("is_superuser") == "on"
    for name, can_connect, owns, is_usual in connection.execute(_DATABASES).fetchall():
        may_change = None
        if can_connect and (is_usual or not owns):
            try:
                with address.at(name).connect() as inside:
                    [(may_change,)] = inside.execute(_MAY_CHANGE_TABLES)
            except psycopg.OperationalError:
                is_usual = False  # What cannot be seen is not known to be empty.
        if not is_usual or may_change is not None:
            yield ("database", name), owns or bool(may_change)
    for (name,) in connection.execute(_OTHER_ROLES):
        yield ("role", name), superuser


def _restricted(
    address: Address, connection: Connection, config: PostgresConfig, cache: Path, databases: list[str]
) -> Address:
    """Make or update the restricted login, and return the address that has it.

    One login serves every run of one bridge, because it owns the templates that they share.
    """
    superuser = connection.info.parameter_status("is_superuser") == "on"
    rights = f"{ORDINARY_RIGHTS} bypassrls" if superuser and config.superuser else ORDINARY_RIGHTS
    name = RESTRICTED_PREFIX + hashlib.sha256(f"{connection.info.user} {rights}".encode()).hexdigest()[:12]
    seed = connection.info.password or _machine_secret(cache)
    password = hmac.new(seed.encode(), name.encode(), "sha256").hexdigest()[:32]
    register_secret(password)
    role, mark = Identifier(name), json.dumps({"seamkit_dated": 1, "used": wall_time()})
    # The barrier shows in a dump of the database, so it is set only where it is needed.
    barred = [database for database in databases if superuser and _is_open_to_anyone(address.at(database))]
    with connection.transaction():
        connection.execute("select pg_advisory_xact_lock(%s)", [lock_key(RESTRICTED_PREFIX)])
        if not role_exists(connection, name):
            connection.execute(SQL("create role {} login {}").format(role, SQL(rights)))
            if not superuser:
                connection.execute(SQL("grant {} to current_user").format(role))
        # The date keeps reapers away until the login owns a database.
        connection.execute(SQL("comment on role {} is {}").format(role, mark))
        verifier = connection.pgconn.encrypt_password(password.encode(), name.encode()).decode()
        connection.execute(SQL("alter role {} password {}").format(role, verifier))
        for database in barred:
            barrier = SQL("alter role {} in database {} set session_preload_libraries = {}")
            with suppress(psycopg.errors.InvalidCatalogName), connection.transaction():
                connection.execute(barrier.format(role, Identifier(database), _BARRIER))
    restricted = replace(address.as_role(name, password), restricted=True)
    try:
        restricted.at(connection.info.dbname).connect_as_user().close()
    except psycopg.OperationalError as error:
        # Both of these come only after the server has accepted the login.
        if _BARRIER not in str(error) and "CONNECT" not in str(error):
            raise
    return restricted


def _is_open_to_anyone(address: Address) -> bool:
    """Whether any login could change the database's rows. In doubt, the answer is yes."""
    with suppress(psycopg.OperationalError), address.connect() as inside:
        return bool(value(inside, _OPEN_TO_ANYONE))
    return True


def _machine_secret(cache: Path) -> str:
    """A random secret of this machine, which stands in for the password of a bridge that has none."""
    file = cache / "postgres-login"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cache) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(16))
            draft.flush()
            os.link(draft.name, file)
    return file.read_text()
