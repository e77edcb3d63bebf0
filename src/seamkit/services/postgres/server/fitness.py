"""Checks that a server has the extensions, locale, settings and role that a service asks for.

Every query only reads.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import psycopg

from seamkit.core.errors import ConfigError
from seamkit.services.postgres.admin import Address, Connection
from seamkit.services.postgres.config import PostgresConfig
from seamkit.services.postgres.server.bridge import require_safe
from seamkit.services.postgres.server.native import WHAT_EXISTS, is_language
from seamkit.spi.service import Diagnosis, fine, trouble

_UNFIT = "INTEGRATION.POSTGRES.SERVER_UNFIT"
#: Up to five of seamkit's, and at least one of the application's.
_CONNECTIONS_A_WORKER = 6
_ROLE = """
    select rolname, rolsuper, rolcreatedb, least(
        current_setting('max_connections')::int
            - current_setting('superuser_reserved_connections')::int * (not rolsuper)::int
            - (select sum(numbackends) - 1 from pg_stat_database),
        case when rolconnlimit >= 0 and not rolsuper then
            rolconnlimit - (select count(*) - 1 from pg_stat_activity where usename = rolname)
        end
    ) from pg_roles where rolname = current_user
"""
# The column for ICU is missing in 14, and has another name from 17 on.
_LOCALE = """
    select coalesce(to_jsonb(d) ->> 'datlocale', to_jsonb(d) ->> 'daticulocale', datcollate)
    from pg_database d where datname = 'template0'
"""
_SWITCHES = {"true": "on", "yes": "on", "false": "off", "no": "off"}
#: What is wrong, and the remedy.
Shortfall = tuple[str, str]


def require_fit(
    key: str, address: Address, connection: Connection, config: PostgresConfig, notice: Callable[[str], None]
) -> None:
    """Raise if the server lacks something that the user wrote. A missing default locale is only noted."""
    if shortfall := next(_shortfalls(address, connection, config), None):
        cause, remedy = shortfall
        raise ConfigError(_UNFIT, f"the server of {key} {cause}", remedy=remedy)
    if address.managed and is_language(config.locale):
        [(in_order,)] = connection.execute("select 'a'::text < 'B'")
        cause = f"the server of {key} sorts by bytes, and not as {config.locale} does"
        remedy = 'Use version 17 or later, or a Debian image, or set locale = "C".'
        if not in_order and "locale" in config.model_fields_set:
            raise ConfigError(_UNFIT, cause, remedy=remedy)
        if not in_order and not config.image:
            notice(f"{_UNFIT}: {cause}. {remedy}")


def check_bridge(key: str, address: Address, config: PostgresConfig, workers: int) -> Iterator[Diagnosis]:
    """What `seamkit doctor` says about a bridged server."""
    with address.connect() as connection:
        [(role, superuser, creates_databases, free)] = connection.execute(_ROLE)
        shortfalls = list(_shortfalls(address, connection, config))
    for cause, remedy in shortfalls:
        yield trouble(key, _UNFIT, f"the server {cause}", remedy)
    try:
        require_safe(key, address, config)
    except ConfigError as unsafe:
        yield trouble(key, unsafe.code, f"{unsafe.cause}. {unsafe.evidence}", unsafe.remedy)
    if superuser:
        yield fine(key, f"{role} is a superuser")
    elif creates_databases:
        yield fine(key, f"{role} may create databases; a superuser's resets would be faster")
    else:
        cause = f"{role} may not create databases"
        yield trouble(key, "INTEGRATION.DOCTOR.PRIVILEGE_MISSING", cause, "Give the role CREATEDB.")
    needed = workers * _CONNECTIONS_A_WORKER
    capacity = f"{free} connections are free, and -n {workers} needs at least {needed}"
    remedy = "Raise max_connections or the role's connection limit, or lower -n."
    if free >= needed:
        yield fine(key, capacity)
    else:
        yield trouble(key, "INTEGRATION.DOCTOR.TOO_MANY_WORKERS", capacity, remedy)


def _shortfalls(address: Address, connection: Connection, config: PostgresConfig) -> Iterator[Shortfall]:
    if config.extensions:
        available = {name for (name,) in connection.execute("select name from pg_available_extensions")}
        remedy = f"{WHAT_EXISTS} For anything else, name an `image` that has it."
        if not address.managed:
            remedy = "Install it on that server."
        yield from (
            (f"has no extension {name}", remedy) for name in config.extensions if name not in available
        )
    if not address.managed:
        remedy = "seamkit never changes a bridged server. Bridge to one that fits, or remove the key."
        yield from ((cause, remedy) for cause in _differences(address, connection, config))


def _differences(address: Address, connection: Connection, config: PostgresConfig) -> Iterator[str]:
    """Describe each setting that the user wrote and a bridged server does not have."""
    if "locale" in config.model_fields_set:
        [(found,)] = connection.execute(_LOCALE)
        if _language(found) != _language(config.locale):
            yield f"has the locale {found}, and `locale` is {config.locale}"
    if "superuser" in config.model_fields_set and address.own_url == address.url:
        is_superuser = connection.info.parameter_status("is_superuser") == "on"
        if is_superuser != config.superuser:
            kind = "a superuser" if is_superuser else "an ordinary role"
            yield f"is reached as {kind}, and `superuser` is {str(config.superuser).lower()}"
    if config.settings:
        # Not seamkit's own session, which sets some of them. A role may be forbidden to read others.
        with address.connect_as_user(autocommit=True) as plain:
            for name, wanted in config.settings.items():
                with suppress(psycopg.errors.InsufficientPrivilege):
                    [(found,)] = plain.execute("select current_setting(%s, true)", [name])
                    if not _has_value(plain, name, found, wanted):
                        yield f"has {name} = {found!r}, and `settings` asks for {wanted!r}"


def _has_value(connection: Connection, name: str, found: str | None, wanted: str) -> bool:
    """Whether a setting's value `found` means the same as `wanted`, in any unit or spelling."""
    if name.endswith("_libraries"):
        return set(re.findall(r"[^\s,\"]+", wanted)) <= set(re.findall(r"[^\s,\"]+", found or ""))
    if _SWITCHES.get(wanted.lower(), wanted.lower()) == (found or "").lower():
        return True
    in_units = "select from pg_settings where name = %s and setting = %s"
    if connection.execute(in_units, [name, wanted]).rowcount:
        return True
    for kind in ("pg_size_bytes({})", "{}::interval"):
        with suppress(psycopg.DataError):
            same = f"select where {kind.format('%s')} = {kind.format('%s')}"
            return bool(connection.execute(same, [found, wanted]).rowcount)
    return False


def _language(locale: str) -> str:
    return re.sub(r"(?i)\.utf-?8$", "", locale).replace("-", "_").replace("POSIX", "C")
