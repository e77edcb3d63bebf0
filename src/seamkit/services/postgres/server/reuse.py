"""Shows that a warm dedicated server is as new after a run, but for the template that the next can copy.

Only the lease's database and seamkit's own copies are dropped. Any other difference, such as a role or a
database, may be the work of the template's migrations, so the server is then replaced, template and all.
"""

from collections.abc import Callable
from contextlib import closing

from seamkit.core.clock import poll
from seamkit.services.postgres.admin import TEMPLATE_PREFIX, Address, Admin, Connection
from seamkit.spi import Server

_END_CLIENTS = """
    select pg_terminate_backend(pid) from pg_stat_activity
    where backend_type in ('client backend', 'walsender') and pid <> pg_backend_pid()
"""
_IS_KEPT = "datname = current_database() or (datname <> %(lease)s and not datname ^@ 'seamkit_')"
_USED_UP = f"""
    select datname from pg_database where not ({_IS_KEPT}) and oid is distinct from (
        select max(oid) from pg_database where datname ^@ '{TEMPLATE_PREFIX}' and not datallowconn
    )
"""
_KEPT_OIDS = f"(select oid from pg_database where {_IS_KEPT})"
_DATABASES = f"select datname, datallowconn, xmin::text from pg_database where {_IS_KEPT} order by 1"
#: All that belongs to the whole server. A reset writes such rows anew, so they are compared by value.
_OF_THE_SERVER = (
    *("pg_authid", "pg_auth_members", "pg_tablespace", "pg_shseclabel", "pg_subscription"),
    *("pg_replication_origin", "pg_replication_slots", "pg_prepared_xacts"),
    *("pg_settings", "pg_file_settings", "pg_hba_file_rules"),
    f"({_DATABASES}) databases",
    f"pg_db_role_setting where setdatabase = 0 or setdatabase in {_KEPT_OIDS}",
    f"pg_shdescription where classoid <> 'pg_database'::regclass or objoid in {_KEPT_OIDS}",
)
# Every write changes the number of a table's rows, or the transaction that one of them names.
_CONTENT = """
    select query_to_xml(
        format('select count(*), sum(xmin::text::bigint) from %s', oid::regclass), false, false, ''
    )::text from pg_class where relkind in ('r', 'm') and not relisshared and relname <> 'pg_statistic'
    union all select s::text from pg_sequences s order by 1
"""


def server_state(connection: Connection, lease_database: str) -> object:
    """A digest of the roles, databases and settings, without the lease's database and seamkit's copies."""
    sources = [*_OF_THE_SERVER, *(["pg_parameter_acl"] if connection.info.server_version >= 150000 else [])]
    rows = " union all ".join(f"select t::text from (select * from {source}) t" for source in sources)
    query = f"select md5(string_agg(t, ' ' order by t)) from ({rows}) found (t)"
    return connection.execute(query, {"lease": lease_database}).fetchone()


def prepare_reuse(server: Server, lease_database: str) -> Callable[[], bool]:
    """Note the state of a new server. The function that this returns cleans the server and compares."""
    address, names = Address.of(server), {"lease": lease_database}

    def describe(connection: Connection) -> list[object]:
        found = [server_state(connection, lease_database)]
        for name, allows_connections, _ in connection.execute(_DATABASES, names).fetchall():
            if allows_connections:
                with address.at(name).connect() as inside:
                    found.append(inside.execute(_CONTENT).fetchall())
        return found

    def make_new() -> bool:
        with closing(Admin(address)) as admin:
            connection = admin.connection
            if not poll(lambda: not connection.execute(_END_CLIENTS).rowcount, timeout=5, interval=0.002):
                return False
            for (name,) in connection.execute(_USED_UP, names).fetchall():
                admin.drop(name)
            return describe(connection) == new

    with address.connect() as connection:
        new = describe(connection)
    return make_new
