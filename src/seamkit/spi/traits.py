"""What a service type says about itself to `init`, `doctor`, the lint, the guard and the seal.

Each built-in type has its `Traits` in a `traits.py`. Every run loads all of those files, whichever types it
uses, so they import little at the top and nothing of their own package.
"""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

#: The usual endings of a variable that holds a whole address.
URL_ENDING = "(URL|URI|DSN)"
#: For `native_destinations`: the variables of the process that is connecting, which may be a child.
client_variables: ContextVar[Mapping[str, str]] = ContextVar("client_variables", default=os.environ)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How seamkit recognises a type of server in a project's code, files and variables.

    Every field is optional. A pattern is a regular expression that must match a whole name, unless its field
    says that it is searched for.
    """

    #: The Python modules that talk to the server.
    drivers: tuple[str, ...] = ()
    #: A pattern for the calls in those modules that make a client, besides the usual `connect` and the like.
    connects: str = ""
    #: For each module, the callables that connect in C, where Python's sockets do not see them.
    native_clients: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: `"package.module:function"` that tells the guard where such a call leads. Given the module's name, the
    #: arguments and the keywords, it yields (host or socket file, port, database).
    native_destinations: str = ""
    #: The modules and calls that imitate the server in memory.
    stand_ins: tuple[str, ...] = ()
    #: The libraries that answer in a driver's place, so that a unit test's call goes nowhere.
    interceptors: tuple[str, ...] = ()
    #: A pattern for the distributions, and `[extras]`, that show that a project uses the server.
    requirements: str = ""
    #: A pattern for the last part of the names of the server's images.
    images: str = ""
    #: The server's URL schemes, each with its default port. The first is the usual one.
    schemes: Mapping[str, int] = field(default_factory=dict)
    #: Where clients look for a unix socket by default. `{port}` stands for the port.
    socket_files: tuple[str, ...] = ()
    #: Patterns for the end of a variable's name, each with the export that such a variable wants.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: The variables that `init` exports where the project reads none that matches `variables`.
    usual_exports: Mapping[str, str] = field(default_factory=dict)
    #: The variables that the drivers read by themselves. `init` always exports these.
    driver_exports: Mapping[str, str] = field(default_factory=dict)
    #: The packages of nixpkgs for `init --flake`. `{version}` stands for the service's version.
    nix_packages: tuple[str, ...] = ()
    #: Whether the gate takes migration files that no service names to be for this type.
    owns_migrations: bool = False
    #: Whether the server stands in for a partner's HTTP API.
    serves_stubs: bool = False

    #: The ports at which projects usually run the server, besides those of `schemes`.
    usual_ports: tuple[int, ...] = ()
    #: A pattern that `init` searches Python files for, where no requirement shows that the server is used.
    code_signs: str = ""
    #: If set, `init` assumes this type for a project with SQL migrations, unless one of its requirements or
    #: images matches this pattern.
    assumed_unless: str = ""
    #: Like `variables`, for the variables that only a dedicated server can serve.
    dedicated_variables: Mapping[str, str] = field(default_factory=dict)
    #: The variables that drivers read for the parts that an address leaves out. `init` exports them where a
    #: suite relies on them.
    fallback_exports: Mapping[str, str] = field(default_factory=dict)
    #: The variables of the server's images, each with the key of `Service.dedicated_keys` that it sets.
    image_login: Mapping[str, str] = field(default_factory=dict)
    #: The values of those keys in an image that is given no variable.
    default_login: Mapping[str, str] = field(default_factory=dict)
    #: Whether the server, with `password = ""`, takes whatever password a client offers.
    can_trust_anyone: bool = False
    #: The programs that create a database or a user, such as `createdb`, each with the key that it sets.
    login_programs: Mapping[str, str] = field(default_factory=dict)
    #: The SQL that makes a further database, with `{name}`. Only a SQL server has it.
    create_database: str = ""
    #: The SQL that makes a further user with every right, with `{name}` and `{password}`.
    create_user: str = ""
    #: The option that gives the server its password on a container's command line.
    password_option: str = ""
    #: Patterns to search variables' names for. `init` exports no such variable, as no lease can serve it.
    unserved_variables: tuple[str, ...] = ()
    #: Images that are built for amd64 only, which `seamkit pin` accepts all the same.
    amd64_only_images: tuple[str, ...] = ()
    #: Django's backends for the server, the usual one first. The type must then have the key `django`.
    django_engines: tuple[str, ...] = ()
    #: SQLAlchemy's drivers for the server, as in `scheme+driver://`, the preferred one first.
    sqlalchemy_drivers: tuple[str, ...] = ()
    #: `"package.module:function"` that finishes the table that `init` proposes. It is called with a
    #: `seamkit.spi.draft.Draft`, and returns the list of drafts to write, usually that one.
    proposer: str = ""
    #: `"package.module:function"` that `doctor` calls with the service's key and the project's
    #: `seamkit.spi.draft.Files`. It yields a `seamkit.spi.service.Diagnosis` for each line to print.
    adviser: str = ""

    @property
    def default_ports(self) -> tuple[int, ...]:
        """The ports of `schemes` and `usual_ports`, the usual one first."""
        return tuple(dict.fromkeys((*self.schemes.values(), *self.usual_ports)))
