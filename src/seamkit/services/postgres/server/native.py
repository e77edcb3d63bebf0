"""Chooses the build or image of Postgres that a service runs, and starts it as a local process.

A local server starts from a copy of a data folder that `initdb` made once. The last part of this file gives a
server a locale that its machine or image may lack. Nothing here imports psycopg.
"""

import os
import platform
import pwd
import secrets
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from seamkit.core.errors import ConfigError
from seamkit.services.postgres.config import PostgresConfig
from seamkit.spi import Command, ComposeProfile, Launch, Toolchain
from seamkit.spi.launch import store_in_cache
from seamkit.spi.server import variable_name

# Small WAL segments make the folder quick to copy.
_INITDB = ("--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--wal-segsize=1", "--no-sync")
_TRUST = "host all all all trust\nhost replication all all trust\n"
#: The line of postmaster.pid with the key and id of the server's System V segment. After a kill, the janitor
#: removes the segment only if both match.
_SEGMENT_LINE = 7
#: compose/postgres.yaml gives the same.
SETTINGS = {
    "fsync": "off",
    "synchronous_commit": "off",
    "full_page_writes": "off",
    "max_connections": "300",
    "max_prepared_transactions": "32",
    "max_wal_size": "128MB",
    "timezone": "UTC",
    "log_statement": "all",
    "log_lock_waits": "on",
    "log_checkpoints": "off",
    "log_parameter_max_length": "200",
    "log_line_prefix": "%m [%p] %d ",
}
_SOURCES = Path("/usr/share/i18n/locales")
#: conda-forge builds earlier versions without ICU.
_FIRST_WITH_ICU = 17
#: For each extension outside contrib, its conda-forge package.
_PACKAGES = {"postgis": "postgis", "vector": "pgvector"}
_NATIVE = {"postgis": ("16", "17", "18"), "vector": ("15", "16", "17", "18")}
#: The keys of `x-versions` in compose/postgres.yaml are "<version>-<variant>".
_IMAGES = {"postgis": ("16", "17"), "vector": ("16", "17", "18"), "debian": ("16", "17", "18")}
WHAT_EXISTS = (
    "Every build has contrib. Natively there is "
    + ", and ".join(f"{name} for {versions[0]} to {versions[-1]}" for name, versions in _NATIVE.items())
    + ". Under compose there is "
    + ", or ".join(f"{name} for {_IMAGES[name][0]} to {_IMAGES[name][-1]}" for name in _PACKAGES)
    + ", but no image with both."
)


@dataclass(frozen=True)
class Locale:
    """What a native server needs to have a locale."""

    options: tuple[str, ...]
    #: For initdb and the server alike.
    env: dict[str, str] = field(default_factory=dict)


def toolchain(config: PostgresConfig) -> Toolchain:
    """The nearest native build. What it lacks is reported once the server runs."""
    added = [name for name in _extra_extensions(config) if config.version in _NATIVE[name]]
    return Toolchain(
        "-".join(["postgres", config.version, *added]),
        conda=(f"postgresql={config.version}", *(_PACKAGES[name] for name in added)),
    )


def compose_profile(key: str, config: PostgresConfig) -> ComposeProfile:
    """The nearest image, and how its container differs from the one in compose/postgres.yaml."""
    variants = [*_extra_extensions(config), *(["debian"] if is_language(config.locale) else [])]
    variant = next((name for name in variants if config.version in _IMAGES[name]), None)
    own_image = os.environ.get(variable_name(key, "IMAGE")) or config.image
    alpine = not variant
    if own_image:
        alpine = "alpine" in own_image and "locale" in config.model_fields_set
    options = _image_locale_options(config.locale, config.version, alpine=alpine)
    environment = {"POSTGRES_INITDB_ARGS": " ".join(["--encoding=UTF8", *options, "--no-sync"])}
    if config.password == "":
        environment["POSTGRES_HOST_AUTH_METHOD"] = "trust"
    overrides: dict[str, object] = {"environment": environment}
    if config.server == "dedicated":
        overrides["tmpfs"] = None  # It would lose the data at a restart.
    if variant == "postgis" and not own_image:
        overrides["platform"] = "linux/amd64"
    return ComposeProfile(
        "postgres",
        5432,
        version=f"{config.version}-{variant}" if variant else config.version,
        overrides=overrides,
        arguments=tuple(f"--{name}={value}" for name, value in own_settings(config).items()),
    )


def own_settings(config: PostgresConfig) -> dict[str, str]:
    """The server settings in which this service differs from `SETTINGS`."""
    # A commit that has not left the server's memory would not survive `restart`.
    durable = {"synchronous_commit": "on"} if config.server == "dedicated" else {}
    return durable | config.settings


def _extra_extensions(config: PostgresConfig) -> list[str]:
    """The extensions outside contrib that the service asks for."""
    names = {
        "postgis" if name.startswith(("postgis_", "address_standardizer")) else name
        for name in config.extensions
    }
    return sorted(names & _PACKAGES.keys())


def prepare(launch: Launch, config: PostgresConfig, *, pinned: bool) -> tuple[Command, str]:
    """Give the launch its data folder. Returns the server's command, and the password that the folder has."""
    locale = _provide_locale(
        launch,
        config.locale,
        config.version if pinned else None,
        required="locale" in config.model_fields_set,
    )
    program = launch.program("postgres").resolve()
    cached = launch.cached(
        "postgres-data",
        program,
        program.stat().st_mtime_ns,
        _INITDB,
        locale.options,
        locale.env.get("LOCPATH"),
    )
    if not cached.is_dir():
        _initialise(launch, cached, locale)
    launch.note_segment(launch.folder / "data/postmaster.pid", _SEGMENT_LINE)
    launch.run(["cp", "-Rp", cached, launch.folder / "data"])
    if config.password == "":
        launch.write("data/pg_hba.conf", _TRUST)
    return _command(launch, config, locale), (cached / "first-password").read_text()


def _initialise(launch: Launch, cached: Path, locale: Locale) -> None:
    password = launch.write("first-password", secrets.token_hex(16))
    fresh, initdb = launch.folder / "fresh", launch.program("initdb")
    launch.note_segment(fresh / "postmaster.pid", _SEGMENT_LINE)
    program, env = _initdb_for_any_user(launch)
    options: list[str | Path] = [*_INITDB, *locale.options, f"--pwfile={password}", "--pgdata", fresh]
    launch.run([program, *options], locale.env | env)
    password.rename(fresh / password.name)
    # The sync keeps a power cut from breaking the cache.
    store_in_cache(launch, fresh, cached, initdb, "--sync-only", "--pgdata")


def _initdb_for_any_user(launch: Launch) -> tuple[Path, dict[str, str]]:
    """The program that makes a data folder, and its variables.

    initdb and the single-user server that it starts insist on the user's name, although they do not use it,
    and a container's user often has none. Such a user can neither add one nor make a namespace. So it gets
    copies of both programs that ask the C library for the first user that it knows.
    """
    initdb = launch.program("initdb")
    with suppress(KeyError):
        pwd.getpwuid(os.geteuid())
        return initdb, {}
    for name in ("initdb", "postgres"):
        copy = launch.folder / name
        copy.write_bytes(launch.program(name).read_bytes().replace(b"\0getpwuid\0", b"\0getpwent\0"))
        copy.chmod(0o700)
    return launch.folder / "initdb", {"LD_LIBRARY_PATH": str(initdb.resolve().parents[1] / "lib")}


def _command(launch: Launch, config: PostgresConfig, locale: Locale) -> Command:
    settings = {
        **SETTINGS,
        "listen_addresses": ",".join(launch.hosts),
        "port": str(launch.port),
        "unix_socket_directories": "",
        **own_settings(config),
        # In the data folder, which is always removed; /dev/shm would keep it after a kill.
        "dynamic_shared_memory_type": "mmap",
    }
    return Command(
        [
            launch.program("postgres"),
            "-D",
            launch.folder / "data",
            *(f"--{name}={value}" for name, value in settings.items()),
        ],
        # A dblink or a foreign server that names no host means this server, not the machine's usual one.
        env={"LC_ALL": "C", "PGHOST": "127.0.0.1", "PGPORT": str(launch.port), **locale.env},
        # As quick as SIGKILL, but the server frees its System V segment and ends its children.
        stop_signal=signal.SIGQUIT,
        no_unix_sockets=not settings["unix_socket_directories"],
    )


def is_language(name: str) -> bool:
    """Whether the locale sorts as a dictionary does."""
    return name not in ("C", "C.UTF-8")


def _image_locale_options(name: str, version: str, *, alpine: bool) -> tuple[str, ...]:
    """initdb's options in a container. Debian's images have only en_US, and Alpine's compare bytes."""
    if is_language(name) and (alpine or name != "en_US.UTF-8") and version != "14":
        return _with_icu(name, "en_US.UTF-8")
    return _with_libc(name)


def _provide_locale(launch: Launch, name: str, version: str | None, *, required: bool) -> Locale:
    """The C library's locale, compiled if need be, or else ICU's. `version` is None for binaries on PATH."""
    if not is_language(name):
        return Locale(_with_libc(name))
    has_icu = version is None or int(version) >= _FIRST_WITH_ICU
    if sys.platform == "darwin":  # Its C library has the names, but not the order.
        return Locale(_with_icu(name, "en_US.UTF-8") if has_icu else _with_libc(name))
    language, installed_as = name.removesuffix(".UTF-8"), name.replace("UTF-8", "utf8")
    if (_SOURCES / language).is_file() and shutil.which("localedef"):
        folder = _compiled(launch, language)
        return Locale(
            _with_libc(name),
            {"LOCPATH": str(folder), "PATH": f"{folder}:{os.environ.get('PATH', os.defpath)}"},
        )
    if shutil.which("locale") and installed_as in launch.run(["locale", "-a"]).split():
        return Locale(_with_libc(name))
    if has_icu:
        return Locale(_with_icu(name, "C.UTF-8"))
    if not required:  # The lease says in the summary that it sorts by bytes.
        return Locale(_with_libc("C.UTF-8"))
    raise ConfigError(
        "INTEGRATION.POSTGRES.SERVER_UNFIT",
        f"this machine has neither the locale {name} nor its source, and Postgres {version} has no ICU",
        remedy=f"Install the `locales` package, use version {_FIRST_WITH_ICU} or later, or use compose.",
    )


def _compiled(launch: Launch, language: str) -> Path:
    cached = launch.cached("postgres-locale", language, platform.libc_ver())
    if not cached.is_dir():
        fresh = launch.folder / "locale"
        launch.run(["mkdir", fresh])
        launch.run(["localedef", "-i", language, "-f", "UTF-8", fresh / f"{language}.utf8"])
        # initdb makes a collation for each name in `locale -a`, which does not look in LOCPATH.
        lister = launch.write("lister", f"#!/bin/sh\necho C.utf8\necho {language}.utf8\n")
        lister.rename(fresh / "locale").chmod(0o755)
        store_in_cache(launch, fresh, cached)
    return cached


def _with_libc(name: str) -> tuple[str, ...]:
    # The SQL trace is read from the log, in English.
    return (f"--locale={name}", *(["--lc-messages=C"] if name != "C" else []))


def _with_icu(name: str, for_the_rest: str) -> tuple[str, ...]:
    tag = name.removesuffix(".UTF-8").replace("_", "-")
    return (*_with_libc(for_the_rest), "--locale-provider=icu", f"--icu-locale={tag}")
