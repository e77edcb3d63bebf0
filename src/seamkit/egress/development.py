"""Finds the developer's own data, so that the guard, the seal and Landlock can keep tests away from it.

A development address is one that the shell or an env file gives for a service, such as the `DATABASE_URL` in
`.env`. This file also finds the socket files and the listeners that were on the machine before the run.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode

from seamkit.config.env_files import LOADERS, find_env_files, is_env_file, read_env_file
from seamkit.core.errors import ConfigError
from seamkit.egress.endpoints import Endpoint, KnownTypes, database_in, is_local, names_a_socket, places_in
from seamkit.network.sockets import listeners
from seamkit.providers.docker import endpoint as engine_address
from seamkit.runtime.run import Run
from seamkit.spi import Service

#: Where an export leads until its service has started.
DEAD_END = Endpoint("localhost", 1)
_SHELL = "the shell"
_WHOLE_ADDRESS = re.compile(r"\{(\w*url|bootstrap_servers)\}|\{host\}.*\{port\}")
_KEYWORD = re.compile(r"(?:^|\s)(host|hostaddr|port|dbname)\s*=\s*'?([^\s']*)")
# SQLAlchemy takes a password with / # or ? in it as it stands. Digits and a slash are a port and a path.
_LOGIN = re.compile(r"://[^/:@]*:(?!\d+[/?,])[^@]*@")
# The names under which a socket file is a service's, and not an agent's, a desktop's or an engine's.
_FOR_A_SERVICE = re.compile(
    r"DB|DATABASE|SQL|^PG|POSTGRES|MARIA|MONGO|REDIS|VALKEY|CACHE|BROKER|CELERY|DSN|_UR[LI]"
)
_NOT_FOR_A_SERVICE = re.compile(r"SEAMKIT_|DBUS_|SSH_|GPG_|DOCKER_|CONTAINER_|TESTCONTAINERS_")
_ENGINE_SOCKETS = (
    "/var/run/docker.sock",
    "/run/podman/podman.sock",
    "/run/containerd/containerd.sock",
    "{runtime}/docker.sock",
    "{runtime}/podman/podman.sock",
    "{home}/.docker/run/docker.sock",
    "{home}/.docker/desktop/docker.sock",
)
# Usual for a type, and far more usual for a web server that a test starts.
_WEB_SERVER_PORTS = {8000, 9000}
# A stack, because pytest can be run inside pytest.
_watchers: list["DevelopmentAddresses"] = []


def usual_ports(known: KnownTypes) -> set[int]:
    """The ports at which a developer's own server of any known type would usually listen."""
    ports = {port for traits in known.traits.values() for port in traits.usual_ports}
    return set(known.ports) | (ports - _WEB_SERVER_PORTS)


def socket_files(run: Run, known: KnownTypes) -> list[str]:
    """The types' usual socket files, and those that the shell or an env file names for a service."""
    root = run.project.root
    exported = {name.upper() for service in run.services.values() for name in service.config.export}
    in_shell = {
        name: value
        for name, value in os.environ.items()
        if name.upper() in exported
        or _FOR_A_SERVICE.search(name.upper())
        or known.default_port(value.partition("://")[0])
    }
    found = known.machine_sockets() + named_socket_files(in_shell, {root}, known)
    for file in find_env_files(root):
        found += named_socket_files(read_env_file(file), {root, file.parent}, known)
    return list(dict.fromkeys(found))


def named_socket_files(variables: Mapping[str, str], folders: set[Path], known: KnownTypes) -> list[str]:
    """The real paths of the sockets that exist, and that the values name or whose folder they name.

    A shell may load the variables in any of `folders`, and then fills in `$PWD`, `$(pwd)` and `$OTHERS`.
    """
    found = []
    for folder in folders:
        filled = {**os.environ, "PWD": str(folder)}
        for name, value in variables.items():
            filled[name] = Template(value.replace("$(pwd)", "$PWD")).safe_substitute(filled)
            if _NOT_FOR_A_SERVICE.match(name.upper()):
                continue
            for word in _possible_paths(filled[name]):
                path = folder / os.path.expanduser(word)  # noqa: PTH111 - Path raises for an unknown user
                with suppress(OSError, ValueError):
                    files = [path, *known.sockets_in_folder(path)]
                    found += [os.path.realpath(file) for file in files if file.is_socket()]
    return found


def _possible_paths(value: str) -> set[str]:
    """A path may be the whole value, a URL's path or escaped host, or follow a keyword or a parameter."""
    words = {value, *re.split(r"[\s=&?,;@()'\"]", value)}
    words |= {word.partition(":")[2].removeprefix("//") for word in words}
    hosts = {re.split("[/:]", word)[0] for word in words if "%2f" in word.lower()}
    return {unquote(word) for word in words | hosts if word} | {value}


def engine_sockets() -> list[str]:
    """The real paths of Docker's and Podman's sockets that exist."""
    home = os.path.expanduser("~")  # noqa: PTH111 - Path raises for a user without a name
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    paths = [pattern.format(home=home, runtime=runtime) for pattern in _ENGINE_SOCKETS]
    named = [engine_address(), os.environ.get("CONTAINER_HOST", "")]
    with suppress(OSError, UnicodeError):
        settings = Path(home, ".testcontainers.properties").read_text().replace("\\", "")
        named += re.findall(r"(?m)^\s*(?:docker|tc)\.host\s*=\s*(\S+)", settings)
    paths += [address.removeprefix("unix://") for address in named if address.startswith("unix://")]
    existing = (path for path in paths if os.access(path, os.F_OK) and Path(path).is_socket())
    return list(dict.fromkeys(map(os.path.realpath, existing)))


@dataclass(frozen=True)
class PreexistingListeners:
    """What was listening on this machine before the run. Plain data, so that xdist workers get the same."""

    #: Each listening port with its socket's inode, which tells it from a later listener on that port.
    sockets: list[tuple[int, str]]
    #: The real paths of the services' socket files.
    files: list[str]
    #: The socket files of Docker and Podman, unless `allow_docker` is set.
    engines: list[str]

    @classmethod
    def of_other_threads(cls) -> "PreexistingListeners":
        """From inside a seal: the listeners that this process's threads outside it can still reach."""
        threads = [f"self/task/{task.name}" for task in Path("/proc/self/task").iterdir()]
        return cls(sorted(set().union(*map(listeners, threads)) - listeners()), [], [])

    @classmethod
    def now(cls, run: Run, known: KnownTypes) -> "PreexistingListeners":
        """List the machine's listeners and socket files as they are now."""
        files = [os.path.realpath(path) for path in socket_files(run, known)]
        return cls(sorted(listeners()), files, [] if run.project.settings.allow_docker else engine_sockets())

    def has(self, endpoint: Endpoint) -> bool:
        """Whether `endpoint` leads to one of these listeners, and not to a later one on the same port."""
        if endpoint.host.startswith("/"):
            return os.path.realpath(endpoint.host) in (*self.files, *self.engines)
        before = {(port, identity) for port, identity in self.sockets if port == endpoint.port}
        return bool(before and is_local(endpoint.host) and before & listeners())


class ForbiddenAddress(NamedTuple):
    """What is known about one development address."""

    #: The variable and the file that gave the address.
    why: str
    database: str | None
    #: Whether it is an HTTP address. That may be a partner's, which a `live` test is meant to reach.
    is_web: bool


def parse_forbidden(
    address: str, why: str, known: KnownTypes, default_port: int | None
) -> dict[Endpoint, ForbiddenAddress]:
    """Map each `place` in `address`, which is a URL, libpq's keywords or `host:port/database`."""
    url = _LOGIN.sub("://", address.strip().removeprefix("jdbc:"), count=1)
    if "://" not in url and (keywords := _KEYWORD.findall(url)):
        url = f"//?{urlencode(keywords)}"
    # As in sqlite:///app.db, which names a file and no server.
    scheme = url.partition("://")[0] if "://" in url else ""
    if not url or (
        url.startswith(f"{scheme}:///") and not known.default_port(scheme) and not names_a_socket(scheme)
    ):
        return {}
    with suppress(ValueError):
        found = ForbiddenAddress(why, database_in(url), scheme in ("http", "https"))
        return dict.fromkeys(places_in(url, known, default_port), found)
    return {}


def forbidden_places(run: Run) -> set[Endpoint]:
    """The `place` of each development address that is known now, to which no door may lead."""
    addresses = DevelopmentAddresses(run, KnownTypes(run.services.values()))
    addresses.read_all()
    return {where for where, found in addresses.forbidden.items() if not all(one.is_web for one in found)}


class DevelopmentAddresses:
    """Collects the development addresses from the shell and the env files.

    It reads the variables that a service exports, and those with a usual name for the service's type.
    """

    def __init__(self, run: Run, known: KnownTypes) -> None:
        #: The addresses that tests may not connect to, by `place`.
        self.forbidden: dict[Endpoint, list[ForbiddenAddress]] = {}
        #: Whether an env file has one of the exported variables.
        self.is_contested = False
        #: Whether an export has been led to `DEAD_END`.
        self.has_dead_ends = False
        #: Called with each exported name that had a value, or that a usual name could stand in for.
        self.on_name: Callable[[str], None] = lambda name: None
        #: Called whenever an address is forbidden.
        self.on_forbidden: Callable[[], None] = lambda: None
        #: Called with the socket files that an env file names, if that file is found only while tests run.
        self.on_socket_files: Callable[[list[str]], None] = lambda paths: None
        self._run = run
        self._known = known
        self._values: set[tuple[str, str]] = set()
        self._sources: dict[str, str] = {}
        self._merged: dict[str, str] = {}
        self._files_read: set[tuple[Path, int]] = set()

    def read_all(self) -> None:
        """Read the shell and the usual env files."""
        self.learn(dict(os.environ), _SHELL)
        for path in find_env_files(self._run.project.root):
            self._read(path)

    def watch_files(self) -> Callable[[], None]:
        """Read any other env file when something opens it. Returns the function that ends this."""
        _watch_opening()
        _watchers.append(self)
        return lambda: _watchers.remove(self)

    def file_opened(self, path: Path) -> None:
        """Read an env file that the application is about to load."""
        if paths := named_socket_files(self._read(path), {self._run.project.root, path.parent}, self._known):
            self.on_socket_files(paths)

    def learn(self, variables: Mapping[str, str], source: str) -> None:
        """Forbid the addresses in `variables`. `source` is the shell or a file's name, for messages."""
        # pydantic-settings, for one, ignores the case of names.
        variables = {name.upper(): value for name, value in variables.items()}
        self._sources |= dict.fromkeys(variables, source)
        self._merged |= variables
        for service in self._run.services.values():
            export = service.config.export
            given = {name: variables[name.upper()] for name in export if name.upper() in variables}
            self._values.update(given.items())
            self.is_contested |= bool(given) and source != _SHELL
            for name in given:
                self.on_name(name)
            # A partner is no data of the developer's, and `live` tests are meant to reach it.
            if export and service.has_server and not service.traits.serves_stubs:
                # One file may give the host, and another the port.
                for values in (variables, self._merged):
                    for name, address in _addresses(export, values).items():
                        self.forbid(address, f"{name} in {self._sources[name]}", _usual_port(service))
                self._learn_other_names(service, variables, source)

    def forbid(self, address: str, why: str, default_port: int | None = None) -> None:
        """Have connections to `address` refused, unless it leads to a lease. `why` says where it is from."""
        for where, found in parse_forbidden(address, why, self._known, default_port).items():
            self.forbidden.setdefault(where, []).append(found)
            self.on_forbidden()

    def knows(self, name: str, value: str) -> bool:
        """Whether some source gave the variable this value."""
        return (name, value) in self._values

    def refuse_partial_exports(self) -> None:
        """Raise if a bridged service exports its host but no database, leaving tests the real one."""
        for key in self._run.bridged:
            service = self._run.services[key]
            exported = " ".join(service.config.export.values())
            if "{host}" not in exported or "{url}" in exported or "{database}" in exported:
                continue
            for name, template in _usual_names(service, self._merged, prefix=r"(\w+_)?").items():
                if template == "{database}":
                    raise ConfigError(
                        "INTEGRATION.EXPORTS_INCOMPLETE",
                        f"{key} exports the bridged server's host but no database, so tests would "
                        f"use the one that {name} in {self._sources[name]} names",
                        remedy=f'Add {name} = "{{database}}" to the export of {key}.',
                    )

    def _read(self, path: Path) -> dict[str, str]:
        """Learn a file's variables and return them, unless the file is as it was the last time."""
        with suppress(OSError):
            if path.is_file() and (state := (path, path.stat().st_mtime_ns)) not in self._files_read:
                self._files_read.add(state)
                variables = read_env_file(path)
                self.learn(variables, os.path.relpath(path, self._run.project.root))
                return variables
        return {}

    def _learn_other_names(self, service: Service[Any], variables: Mapping[str, str], source: str) -> None:
        """Forbid the addresses in usual variables that are not exported, such as `PGHOST` beside a URL."""
        exported = {name.upper() for other in self._run.services.values() for name in other.config.export}
        ours = exported | {name for name in variables if name.startswith("SEAMKIT_")}  # such as a bridge's
        others = {name: value for name, value in variables.items() if name not in ours}
        if _addresses(_usual_names(service, others, prefix=r"(\w+_)?"), others):
            for name in service.config.export:
                self.on_name(name)
        # With a prefix it may be another server, which the tests are meant to use.
        usual = _usual_names(service, others, prefix="")
        allowed = {
            entry.replace("127.0.0.1", "localhost") for entry in self._run.project.settings.egress_allow
        }
        for name, address in _addresses(usual, others).items():
            places = parse_forbidden(address, "", self._known, _usual_port(service))
            if not any({str(where), where.host} & allowed for where in places):
                why = f"{name} in {source}, is not exported or in egress_allow"
                self.forbid(address, why, _usual_port(service))


def _usual_port(service: Service[Any]) -> int | None:
    return next(iter(service.traits.schemes.values()), None)


def _usual_names(service: Service[Any], variables: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Map each variable with a usual name for this type of server to the export that it would have."""
    traits = service.traits
    return {
        name: template
        for pattern, template in {**traits.variables, **traits.dedicated_variables}.items()
        for name in filter(re.compile(f"{prefix}({pattern})").fullmatch, variables)
        if "url}" not in template or re.split("[+:]", variables[name])[0] in traits.schemes
    }


def _addresses(export: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Map variables to addresses: the whole URLs, and the one made of host, port and database."""
    export = {name.upper(): template for name, template in export.items()}
    given = {name: variables[name] for name in export if name in variables}
    addresses = {name: value for name, value in given.items() if _WHOLE_ADDRESS.search(export[name])}
    names = {export[name].strip("{}"): name for name in given}
    host, port, database = (given.get(names.get(field, ""), "") for field in ("host", "port", "database"))
    if host or port or database:
        rest = f":{port}/{database}" if port else f"/{database}"
        address = f"//{rest}?host={host}" if host.startswith("/") else f"{host or 'localhost'}{rest}"
        addresses[names.get("host") or names.get("port") or names["database"]] = address
    return addresses


@cache
def _watch_opening() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watchers and isinstance(arguments[0], str | Path):
            path = os.fspath(arguments[0])
            opener = sys._getframe().f_back
            package = opener and str(opener.f_globals.get("__name__")).partition(".")[0]
            if package in LOADERS or is_env_file(path.rpartition("/")[2]):
                _watchers[-1].file_opened(Path(path).absolute())

    sys.addaudithook(audit)
