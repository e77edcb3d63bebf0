"""Reads and compares addresses: those in servers' URLs, in proxy variables, and the types' usual ones.

One server has many spellings, such as `localhost:5432`, `127.0.0.1:5432` and `/tmp/.s.PGSQL.5432`. Its
*place* is the one `Endpoint` that stands for all of them, and the guard and the seal compare places.
"""

import os
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from glob import escape, glob
from importlib.machinery import SourceFileLoader
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from seamkit import services as built_in
from seamkit.spi import Server, Service
from seamkit.spi.traits import Traits

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\s]*))(?::(?P<port>\d+))?")
#: These schemes belong to no single type of service.
_WEB_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_PROXY_VARIABLES = tuple(
    spelling
    for scheme in ("http", "https", "all", "ftp", "ws", "wss", "grpc", "socks")
    for spelling in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
)
_SOCKS_PORT, _HTTP_PORT = 1080, 80


class Endpoint(NamedTuple):
    """A host and a port, or the path of a socket file."""

    host: str
    port: int | None = None

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class KnownTypes:
    """The usual ports, socket files and drivers of every built-in type, and of the types of `services`."""

    def __init__(self, services: Iterable[Service[Any]] = ()) -> None:
        #: By the type's name. The project's own come first.
        self.traits = {service.config.type: service.traits for service in services}
        self.traits |= {name: traits for name, traits in built_in_traits().items() if name not in self.traits}
        #: The type of each well-known port.
        self.ports: dict[int, str] = {}
        self._schemes = dict(_WEB_PORTS)
        for name, traits in reversed(self.traits.items()):
            self._schemes |= traits.schemes
            self.ports |= {port: name for port in traits.schemes.values() if port not in _WEB_PORTS.values()}

    def default_port(self, scheme: str) -> int | None:
        """The port of a URL's scheme, which may name a driver too, as in `postgresql+psycopg`."""
        return self._schemes.get(scheme.lower().partition("+")[0])

    def driver_packages(self) -> set[str]:
        """The top-level packages that talk to a server which holds data."""
        data = (traits for traits in self.traits.values() if not traits.serves_stubs)
        return {
            name.partition(".")[0] for traits in data for name in (*traits.drivers, *traits.native_clients)
        }

    def machine_sockets(self) -> list[str]:
        """The usual socket files that exist on this machine now."""
        return [
            _in_real_folder(path)
            for pattern, _ in self._socket_patterns()
            for path in glob(escape(pattern).replace("{port}", "*"))  # noqa: PTH207
            if os.access(path, os.F_OK) and Path(path).is_socket()
        ]

    def port_of_socket(self, path: str) -> int | None:
        """The port of the server that usually has this socket file. None for any other file."""
        real = _in_real_folder(path)
        for pattern, usual in self._socket_patterns():
            if match := _as_regex(pattern).fullmatch(real):
                return int(match[1]) if match.groups() else usual
        return None

    def socket_files_in(self, folder: str, port: int | None) -> list[str]:
        """The socket files that a client tries when it is given `folder` as its host, as libpq can be."""
        names = {Path(pattern).name for pattern, _ in self._socket_patterns() if "{port}" in pattern}
        return [str(Path(folder, name.replace("{port}", str(port)))) for name in names]

    def sockets_in_folder(self, folder: Path) -> list[Path]:
        """The existing files in `folder` that such a client would try, at any port."""
        names = {Path(pattern).name for pattern, _ in self._socket_patterns() if "{port}" in pattern}
        return [file for name in names for file in folder.glob(name.replace("{port}", "*"))]

    def _socket_patterns(self) -> Iterator[tuple[str, int | None]]:
        for traits in self.traits.values():
            for pattern in traits.socket_files:
                yield pattern, next(iter(traits.schemes.values()), None)


@cache
def built_in_traits() -> dict[str, Traits]:
    """Load each built-in type's `traits.py` by itself, so that no unused service package is imported."""
    found = {}
    for file in sorted(Path(built_in.__path__[0]).glob("*/traits.py")):
        module = ModuleType(file.parent.name)
        SourceFileLoader(module.__name__, str(file)).exec_module(module)
        found[module.__name__] = module.TRAITS
    return found


def address_of(host: str) -> IPv4Address | IPv6Address | None:
    """The IP address that `host` spells, or None if it is a name."""
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def canonical(host: str | bytes | bytearray) -> str:
    """Return the one spelling of a host: a normalised IP address, or a name in lower case."""
    text = host if isinstance(host, str) else host.decode(errors="replace")
    return str(address_of(text) or text.lower().rstrip("."))


def is_local(host: str) -> bool:
    """Whether a canonical host means this machine."""
    if address := address_of(host):
        return address.is_loopback or address.is_unspecified
    return host in ("", "localhost", socket.gethostname().lower()) or host.endswith(".localhost")


def name_matches(pattern: str, name: str) -> bool:
    """Whether a host name is `pattern`, or lies under a pattern such as `*.example.com`."""
    return pattern == name or (pattern.startswith("*.") and name.endswith(pattern[1:]))


def local_hosts(services: Iterable[Service[Any]]) -> set[str]:
    """The names that are to mean `localhost`. Without `local_port` they would reach the machine's server."""
    return {
        canonical(name)
        for service in services
        if service.config.local_port
        for name in service.config.local_hosts
    }


def place(endpoint: Endpoint, known: KnownTypes | None = None) -> Endpoint:
    """One `Endpoint` for every spelling of a local port. With `known`, also for its socket files."""
    if not endpoint.host.startswith("/"):
        return Endpoint("localhost", endpoint.port) if is_local(endpoint.host) else endpoint
    port = known.port_of_socket(endpoint.host) if known else None
    return Endpoint("localhost", port) if port else Endpoint(os.path.realpath(endpoint.host))


def urls_of(server: Server) -> list[str]:
    """A server's URL, and those of its other variables that are URLs."""
    return [value for name, value in server.variables.items() if name == "URL" or "://" in value]


def endpoints_of(server: Server, known: KnownTypes | None = None) -> set[Endpoint]:
    """Every TCP endpoint in a server's URLs."""
    return {endpoint for url in urls_of(server) for endpoint in endpoints_in(url, known)}


def endpoints_in(url: str, known: KnownTypes | None = None) -> Iterator[Endpoint]:
    """The TCP endpoints in a URL, which may list hosts, lack a scheme or use libpq's `?host=...&port=...`."""
    for host, port in _hosts_in(url, known or KnownTypes()):
        if host and not host.startswith("/"):
            yield Endpoint(canonical(host), port)


def places_in(url: str, known: KnownTypes, default_port: int | None = None) -> Iterator[Endpoint]:
    """The `place` of all that a URL leads to, socket files included. No host means this machine."""
    yield from (place(Endpoint(path), known) for path in socket_files_in(url, known, default_port))
    for host, port in () if names_a_socket(url.partition(":")[0]) else _hosts_in(url, known):
        if not host.startswith("/") and (port or default_port):
            yield place(Endpoint(canonical(host), port or default_port))


def socket_files_in(url: str, known: KnownTypes, default_port: int | None = None) -> Iterator[str]:
    """The socket files that a URL names, and those that a client would try in a folder that it names."""
    scheme, _, rest = url.partition(":")
    if names_a_socket(scheme):
        yield unquote(re.sub(r"^//([^/]*@)?", "", rest).partition("?")[0])
        return
    for host, port in _hosts_in(url, known):
        if host.startswith("/"):
            yield from (host, *known.socket_files_in(host, port or default_port))


def names_a_socket(scheme: str) -> bool:
    """Whether the path of such a URL is a socket file, as in `unix:///run/redis.sock`."""
    return bool({"unix", "socket"} & set(scheme.split("+")))


def database_in(url: str) -> str | None:
    """The database that a URL names, in its path or in libpq's `?dbname=...`."""
    path = url.partition("?")[0].split("//", 1)[-1].partition("/")[2]
    return _query(url).get("dbname") or unquote(path) or None


def _query(url: str) -> dict[str, str]:
    return dict(parse_qsl(url.partition("?")[2].partition("#")[0]))


def _hosts_in(url: str, known: KnownTypes) -> Iterator[tuple[str, int | None]]:
    scheme, _, rest = url.partition("://") if "://" in url else ("", "", url.removeprefix("//"))
    hosts = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    query = _query(url)
    # A folder in the query leaves the port where it usually stands.
    given = query.get("port") or (hosts[1:] if hosts.startswith(":") else "")
    default = int(given) if given.isdecimal() else known.default_port(scheme)
    for entry in (query.get("hostaddr") or query.get("host") or hosts).split(","):
        match = _HOST_AND_PORT.fullmatch(entry.strip())
        host = unquote(match["v6"] or match["host"]) if match else entry
        yield host, int(match["port"]) if match and match["port"] else default


def _in_real_folder(path: str) -> str:
    return str(Path(os.path.realpath(Path(path).parent), Path(path).name))


@cache
def _as_regex(pattern: str) -> re.Pattern[str]:
    return re.compile(r"(\d+)".join(map(re.escape, _in_real_folder(pattern).split("{port}"))))


def proxy_variables(env: Mapping[str, str]) -> list[str]:
    """The names of the proxy variables that are set. A proxy on loopback could lead anywhere."""
    return [name for name in _PROXY_VARIABLES if env.get(name)]


def known_proxies() -> dict[Endpoint, str]:
    """Each proxy that the environment names now, with its variable."""
    return {where: name for name, where in proxy_addresses().items()}


def proxy_addresses() -> dict[str, Endpoint]:
    """The `place` of the proxy that each variable names now."""
    found = {}
    for name in proxy_variables(os.environ):
        url = os.environ[name]
        for host, port in endpoints_in(url):
            default = _SOCKS_PORT if url.startswith("socks") else _HTTP_PORT
            found[name] = place(Endpoint(host, port or default))
    return found


def bypass_proxies_for(hosts: Iterable[str]) -> None:
    """Have HTTP clients go to these hosts directly, since the way through the proxy is shut."""
    if proxy_variables(os.environ):
        listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if listed != "*":
            merged = ",".join(dict.fromkeys(filter(None, [*listed.split(","), *hosts])))
            os.environ.update(no_proxy=merged, NO_PROXY=merged)
