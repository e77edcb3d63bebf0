"""How seamkit recognises Postgres in a project, and what `init` and `doctor` say about it."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from seamkit.spi.service import Diagnosis, trouble
from seamkit.spi.traits import URL_ENDING, Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft, Files

_DATABASE = r"(DATABASE|DB|POSTGRES|POSTGRESQL|PG)"

TRAITS = Traits(
    drivers=(
        "psycopg",
        "psycopg2",
        "psycopg_pool",
        "asyncpg",
        "pg8000",
        "sqlalchemy",
        "sqlmodel",
        "django.db",
    ),
    connects=r"create_pool|create(_async)?_engine",
    native_clients={
        "psycopg": ("connect", "Connection.connect", "AsyncConnection.connect"),
        "psycopg2": ("connect",),
    },
    native_destinations="seamkit.services.postgres.destinations:destinations",
    stand_ins=("sqlite3.connect", "aiosqlite.connect", "duckdb.connect"),
    requirements=r"psycopg.*|asyncpg|pg8000|aiopg|pytest-postgresql|\[(postgres.*|asyncpg|psycopg.*)\]",
    images=r"postgres(ql)?|postgis|pgvector|timescaledb.*",
    schemes={"postgresql": 5432, "postgres": 5432},
    socket_files=("/var/run/postgresql/.s.PGSQL.{port}", "/tmp/.s.PGSQL.{port}"),
    variables={
        rf"({_DATABASE}|SQLALCHEMY)_{URL_ENDING}": "{url}",
        rf"{_DATABASE}_?(HOST|SERVER)": "{host}",
        rf"{_DATABASE}_?PORT": "{port}",
        rf"{_DATABASE}_?(NAME|DB|DATABASE)": "{database}",
        rf"{_DATABASE}_?USER(NAME)?": "{user}",
        rf"{_DATABASE}_?PASS(WORD)?": "{password}",
    },
    usual_exports={"DATABASE_URL": "{url}"},
    nix_packages=("postgresql_{version}",),
    owns_migrations=True,
    assumed_unless=r".*mysql.*|mariadb|mssql|(aio)?sqlite|oracle(db)?|pyodbc|duckdb|clickhouse.*|cockroach.*",
    fallback_exports={
        "PGHOST": "{host}",
        "PGPORT": "{port}",
        "PGDATABASE": "{database}",
        "PGUSER": "{user}",
        "PGPASSWORD": "{password}",
    },
    image_login={
        "POSTGRES_DB": "database",
        "POSTGRES_USER": "user",
        "POSTGRES_PASSWORD": "password",
        "POSTGRESQL_DATABASE": "database",
        "POSTGRESQL_USERNAME": "user",
        "POSTGRESQL_PASSWORD": "password",
    },
    default_login={"user": "postgres"},
    can_trust_anyone=True,
    login_programs={"createdb": "database", "createuser": "user"},
    create_database='create database "{name}"',
    create_user="""create user "{name}" superuser password '{password}'""",
    # The shipped profile runs it under emulation on Arm.
    amd64_only_images=("postgis/postgis",),
    proposer="seamkit.services.postgres.traits:propose",
    adviser="seamkit.services.postgres.traits:advise",
    django_engines=(
        "django.db.backends.postgresql",
        "django.db.backends.postgresql_psycopg2",
        "django.contrib.gis.db.backends.postgis",
    ),
    sqlalchemy_drivers=("asyncpg", "psycopg", "psycopg2", "pg8000"),
)

_CREATES_EXTENSION = r"""(?i)\bcreate\s+extension\s+(?:if\s+not\s+exists\s+)?\\?["']?(?!if\b)([a-z][\w-]*)"""
#: The extensions that not every server has, each with the names of the images and packages that use it.
_EXTRA_EXTENSIONS = {"vector": r"pgvector", "postgis": r"postgis|geoalchemy2"}
_IMAGE_ONLY_EXTENSIONS = r"timescaledb.*|citus|paradedb"
#: The server settings that change what a test can do, and not only how fast it runs or what it logs.
_SETTING = (
    r"""(?i)\b(wal_level|shared_preload_libraries|timezone|datestyle|search_path|default_\w+|(?!log)\w+_timeout"""
    r"""|max_(?:connections|prepared_transactions|locks_per_transaction|replication_slots|wal_senders))"""
    r"""\s*=\s*(?:'([^'\0]*)'|"?([^\s"'\0]+))"""
)
_LOCALE = r"""--(?:icu-locale|lc-collate|locale)[= ]["']?(C\b(?:\.UTF-?8)?|POSIX|[a-z]{2,3}[_-][A-Z]{2})"""


def propose(draft: "Draft") -> list["Draft"]:
    """Add the database's default name, the extensions and the server's settings."""
    if "database" not in draft.table and "user" in draft.table and "django" not in draft.table:
        # The image names its database after its user, and so does a client that is given none.
        draft.set("database", draft.table["user"], draft.sources["user"])
    _create_extensions(draft)
    _list_extensions(draft)
    if draft.servers:
        server = draft.servers[0]
        given = {
            name: variable.value for name, variable in server.variables.items() if "\0" not in variable.value
        }
        settings = {"timezone": given["TZ"]} if given.get("TZ") else {}
        settings |= {
            name.lower(): quoted or bare for name, quoted, bare in re.findall(_SETTING, server.command)
        }
        if settings:
            draft.set("settings", settings, server.where)
        # initdb takes the collation from the first of these that is given.
        options = sorted(
            given.get("POSTGRES_INITDB_ARGS", "").replace("--no-locale", "--locale=C").split("--")
        )
        options += [f"locale={given.get(name)}" for name in ("LC_ALL", "LC_COLLATE", "LANG")]
        if locale := re.search(_LOCALE, " --".join(options)):
            name = locale[1].replace("-", "_") + ".UTF-8" if locale[1][0].islower() else locale[1]
            draft.set("locale", name, server.where)
        if server.matches(_IMAGE_ONLY_EXTENSIONS):
            draft.note(
                f"{server.where} runs {server.names[0]}: for its extensions, give {draft.key} an `image`."
            )
    for found in advise(draft.key, draft.files):
        draft.note(found.text)
    return [draft]


def _create_extensions(draft: "Draft") -> None:
    """Add a migration step for each extension that CI or the image creates before the migrations."""
    found = {}
    if draft.servers and draft.servers[0].matches("postgis"):
        found["postgis"] = draft.servers[0].where
    steps = draft.table.get("migrations", [])
    for match, where in draft.setup_statements(_CREATES_EXTENSION):
        # What a script makes in template1 is meant for every database.
        if where.rpartition(":")[0] not in str(steps) or "template1" in match.string:
            found.setdefault(match[1].lower(), where)
    if found:
        created = [{"sql": f'create extension if not exists "{name}"'} for name in found]
        sources = dict.fromkeys(filter(None, (*found.values(), draft.sources.get("migrations"))))
        draft.set("migrations", created + steps, ", ".join(sources))


def _list_extensions(draft: "Draft") -> None:
    """Set `extensions` to those that the project uses and that a plain server lacks."""
    # Every run loads this file, so the rest of the package is imported only here.
    from seamkit.services.postgres.config import PostgresConfig
    from seamkit.services.postgres.server.native import toolchain

    files = draft.files
    sources = [path for path in files.paths if path.suffix in (".py", ".sql")]
    created = [*draft.setup_statements(_CREATES_EXTENSION), *files.search(_CREATES_EXTENSION, sources)]
    found = {}
    for name, users in _EXTRA_EXTENSIONS.items():
        signs = [
            *(server.where for server in draft.servers if server.matches(users)),
            *(where for match, where in created if match[1].lower().partition("_")[0] == name),
            files.requires(users),
            files.first(rf"""(?m)^[^#\n]*(backends\.{name}["']|Extension\(["']{name})""", files.python),
        ]
        if where := next(filter(None, signs), ""):
            found[name] = where
    if found:
        draft.set("extensions", list(found), ", ".join(found.values()))
    if found and (version := draft.table.get("version")):
        build = toolchain(PostgresConfig(version=version, extensions=tuple(found)))
        # A build has one package for the server, and one for each extension that it can offer.
        if len(build.conda) <= len(found):
            del draft.table["version"]
            draft.note(f"No build of Postgres {version} has {' and '.join(found)}, so the default is used.")


def advise(key: str, files: "Files") -> Iterator[Diagnosis]:
    """Warn a Django project on psycopg2 that it will switch to psycopg 3, which seamkit installs."""
    where = files.requires(r"psycopg2(-binary|cffi)?")
    if where and files.requires("django") and not files.requires(r"psycopg(-binary|-c)?"):
        yield trouble(
            key,
            "INTEGRATION.DOCTOR.DRIVER_CHANGES",
            f"{where} asks for psycopg2, but seamkit needs psycopg 3, "
            "and Django prefers that once it is installed",
            "Move the project to psycopg 3, or keep seamkit out of the environment that you deploy.",
            blocks=False,
        )
