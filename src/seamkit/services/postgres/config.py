"""The keys of a Postgres service's table."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seamkit.sql.steps import SqlConfig

Isolation = Literal["reset", "clone", "rollback"]
#: seamkit's own role and its own database on a dedicated server.
OWN_NAME = "seamkit_admin"
#: The lease's role where `superuser` is false and there is no `user`.
OWNER = "seamkit_owner"
_LONGEST_NAME = 63
_NEEDED_SETTINGS = ("port", "listen_addresses", "data_directory", "config_file", "hba_file")


class PostgresConfig(SqlConfig):
    """The keys of a Postgres service's table."""

    #: The major version. A bridged server, or one from `PATH`, has whatever version it has.
    version: Literal["14", "15", "16", "17", "18"] = "17"
    #: How the database is put back after a test. `reset` undoes the changes, `clone` makes a new database,
    #: and `rollback` rolls back the lease's `connection`.
    isolation: Isolation = "reset"
    #: The lease's database on a dedicated server. It has the user's name by default.
    database: str | None = Field(default=None, min_length=1)
    #: The lease's role on a dedicated server. The default, `postgres`, always exists with the same password.
    user: str | None = Field(default=None, min_length=1)
    #: The password on a dedicated server, which is random by default. With `""`, anyone on the machine who
    #: finds the port can log in, and there is also a superuser named after your system user.
    password: str | None = Field(default=None, repr=False)
    #: The alias in Django's `DATABASES` that this service stands for.
    django: str | None = None
    #: How text is sorted and matched: `"C"`, `"C.UTF-8"`, or a language such as `"de_DE.UTF-8"`. On Linux it
    #: is compiled from the `locales` package. Without that, and on macOS, it comes from ICU, which native
    #: builds have from version 17 and which orders punctuation differently. Under compose, `en_US.UTF-8`
    #: comes from the C library and other languages from ICU; version 15 always uses ICU, and 14 has no
    #: language. A locale that you wrote must be available. A missing default is only noted in the summary.
    locale: str = "en_US.UTF-8"
    #: Extensions that the server must have. Your migrations create them. Every build has contrib. Natively
    #: there is `vector` for versions 15 to 18 and `postgis` for 16 to 18. Under compose there is either
    #: `vector` for 16 to 18, or `postgis` for 16 and 17 on amd64. For anything else, name an `image`.
    extensions: tuple[str, ...] = ()
    #: Server settings, as in `postgresql.conf`, but not the port, the addresses or the places of its files.
    #: With another `log_statement` or `log_line_prefix`, a failed test's SQL trace may cover only the
    #: lease's own connections.
    settings: dict[str, str] = Field(default_factory=dict)
    #: With `false`, the lease's role only owns its database, so grants and row-level security apply to
    #: tests. The role is still a superuser while the migrations run, so that they can create extensions.
    superuser: bool = True

    @property
    def login(self) -> str:
        """The lease's role, on a server that seamkit started."""
        return self.user or ("postgres" if self.superuser else OWNER)

    @property
    def dedicated_database(self) -> str:
        """The lease's database on a dedicated server. The default is that of the official image."""
        return self.database or self.user or "postgres"

    @field_validator("database", "user")
    @classmethod
    def _is_a_free_name(cls, name: str | None) -> str | None:
        if name in ("template0", "template1", OWN_NAME):
            raise ValueError(f"{name} is taken")
        if name and len(name.encode()) > _LONGEST_NAME:
            raise ValueError(f"Postgres cuts names off after {_LONGEST_NAME} bytes")
        return name

    @field_validator("locale")
    @classmethod
    def _in_utf8(cls, name: str) -> str:
        if name in ("C", "POSIX"):
            return "C"
        if not (found := re.fullmatch(r"(C|[a-z]{2,3}_[A-Z]{2})(?i:\.utf-?8)?", name)):
            raise ValueError('write "C", "C.UTF-8", or a language in UTF-8 such as "de_DE.UTF-8"')
        return f"{found[1]}.UTF-8"

    @field_validator("extensions")
    @classmethod
    def _by_sql_name(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple("vector" if name == "pgvector" else name for name in names)

    @field_validator("settings", mode="before")
    @classmethod
    def _as_in_a_file(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        settings: dict[str, str] = {}
        for name, value in table.items():
            if isinstance(value, dict):  # TOML reads auto_explain.log_analyze as a table.
                settings |= cls._as_in_a_file({f"{name}.{inner}": entry for inner, entry in value.items()})
            elif not re.fullmatch(r"[\w.]+", name):
                raise ValueError(f"{name!r} cannot be the name of a setting")
            elif name.lower() in _NEEDED_SETTINGS:
                raise ValueError(f"seamkit sets {name} itself; for a fixed port there is local_port")
            elif isinstance(value, bool):
                settings[name.lower()] = "on" if value else "off"
            else:
                settings[name.lower()] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        return settings

    @model_validator(mode="after")
    def _postgres_stays_a_superuser(self) -> Self:
        if self.user == "postgres" and not self.superuser:
            raise ValueError("the role postgres is always a superuser: give `user` another name")
        return self

    @field_validator("version", mode="before")
    @classmethod
    def _version_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value
