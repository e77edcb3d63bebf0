"""All that the native provider does on the network: it resolves locks, and downloads toolchains.

`toolchains.install` runs this file as a child process. Nothing is installed unless its SHA-256 is the one
in the lock.
"""

import asyncio
import configparser
import hashlib
import json
import os
import secrets
import shutil
import ssl
import sys
import tempfile
from base64 import b64encode
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from netrc import NetrcParseError, netrc
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import BaseHandler, HTTPSHandler, Request, build_opener

import certifi
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from seamkit.config.settings import Settings
from seamkit.core.errors import SeamkitError, ServiceUnavailable, describe
from seamkit.core.tasks import in_background
from seamkit.core.urls import login_of, without_login
from seamkit.providers.native.toolchains import (
    Installation,
    current_platform,
    find,
    jar_name,
    no_build,
    recorded_folder,
    refresh,
)
from seamkit.spi import Toolchain

if TYPE_CHECKING:
    from rattler import RepoDataRecord

# Solving for an old C library, not this machine's, keeps a lock usable on other machines.
_LINUX_BASELINE = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}
#: OpenSSL reads `SSL_CERT_FILE` and `SSL_CERT_DIR` by itself.
_AUTHORITY_VARIABLES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def _install(toolchain: Toolchain, settings: Settings, console: Console) -> None:
    """Install the toolchain, unless another process has done so meanwhile."""
    tools = settings.cache / "tools"
    tools.mkdir(parents=True, exist_ok=True)
    with FileLock(tools / f"{toolchain.name}.lock"):
        if not find(toolchain, settings):
            console.print(
                f"seamkit: no lock pins {toolchain.name} for this machine; resolving and recording one"
            )
            refresh(toolchain, recorded_folder(settings), settings)
        installation = Installation.locate(toolchain, settings)
        assert installation
        if installation.marker.exists():
            return
        console.print(f"seamkit: downloading {installation.pins}", highlight=False, markup=False)
        # conda packages record their prefix, so they cannot be installed elsewhere and then renamed.
        shutil.rmtree(installation.prefix, ignore_errors=True)
        (installation.prefix / "jars").mkdir(parents=True)
        # Under the prefix, what a kill leaves is removed by the next attempt.
        with tempfile.TemporaryDirectory(dir=installation.prefix) as scratch:
            archives = _fetch_all(installation, Path(scratch), settings, console)
            if archives:
                asyncio.run(_install_archives(archives, installation.prefix, Path(scratch, "unpacked")))
        installation.marker.touch()


def _fetch_all(installation: Installation, scratch: Path, settings: Settings, console: Console) -> list[Path]:
    """Download the jars to their places and the conda archives to `scratch`. Returns the archives."""
    pins = installation.pins
    archives, wanted = [], []
    for package in pins.packages:
        name = "{name}-{version}-{build}.{extension}".format_map(package)
        archives.append(scratch / name)
        wanted.append(
            (f"{_conda_channel(settings)}/{package['subdir']}/{name}", archives[-1], package["sha256"])
        )
    for jar, path in zip(pins.jars, installation.jars, strict=True):
        folder = "/".join([*jar["group"].split("."), jar["name"], jar["version"]])
        wanted.append((f"{_maven_repository(settings)}/{folder}/{jar_name(jar)}", path, jar["sha256"]))
    with (
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(partial(_fetch, progress), *zip(*wanted, strict=True)))
    return archives


def _fetch(progress: Progress, url: str, path: Path, sha256: str) -> None:
    digest = hashlib.sha256()
    with _open_url(url) as response, path.open("wb") as file:
        task = progress.add_task(path.name, total=int(response.headers.get("content-length", 0)) or None)
        while chunk := response.read(2**18):
            digest.update(chunk)
            file.write(chunk)
            progress.advance(task, len(chunk))
        progress.remove_task(task)
        if getattr(response, "length", None):
            raise ConnectionError(f"the download of {path.name} was cut short")
    if digest.hexdigest() != sha256:
        raise SeamkitError(
            "INTEGRATION.HASH_MISMATCH", f"{path.name} has SHA-256 {digest.hexdigest()}, not {sha256}"
        )


async def _install_archives(archives: list[Path], prefix: Path, unpacked: Path) -> None:
    """Install the conda archives into `prefix`, without running their scripts."""
    from rattler import RepoDataRecord, install

    records = [await RepoDataRecord.from_package_archive(archive) for archive in archives]
    await install(records, prefix, cache_dir=unpacked, execute_link_scripts=False, show_progress=False)


def _conda_channel(settings: Settings) -> str:
    """The address of the mirror, or else of conda-forge."""
    from rattler import Channel

    return (settings.conda_mirror or Channel("conda-forge").base_url).rstrip("/")


def _maven_repository(settings: Settings) -> str:
    """The address of the mirror, or else of Maven Central."""
    from packageurl.contrib.purl2url import DEFAULT_MAVEN_REPOSITORY

    return (settings.maven_mirror or str(DEFAULT_MAVEN_REPOSITORY)).rstrip("/")


def resolve_conda(specs: Sequence[str], settings: Settings) -> list[dict[str, str]]:
    """The packages that meet these match specs on this platform."""
    from rattler import BuildString, Gateway, GenericVirtualPackage, PackageName, Version, VirtualPackage
    from rattler import solve as solve_specs
    from rattler.exceptions import SolverError

    machine = [package.into_generic() for package in VirtualPackage.detect()]
    if any(package.name.normalized == "__glibc" for package in machine):
        machine = [
            GenericVirtualPackage(PackageName(name), Version(version), BuildString("0"))
            for name, version in _LINUX_BASELINE.items()
        ]

    async def solve(channel: str, gateway: Gateway) -> "list[RepoDataRecord]":
        platforms: list[Any] = [current_platform(), "noarch"]
        attempt = partial(
            solve_specs, [channel], gateway=gateway, platforms=platforms, virtual_packages=machine
        )
        with suppress(SolverError):
            return await attempt(specs)
        # The first package is the server. Which of its versions can be had, with the other packages?
        name, _, wanted = specs[0].partition("=")
        found = await gateway.query([channel], platforms, [name], recursive=False)
        releases = sorted({record.version for records in found for record in records})
        if failures and not releases:
            raise failures[-1]  # The solver takes an index that it could not get for an empty one.
        builds = []
        for version in dict.fromkeys(".".join(str(v).split(".")[: wanted.count(".") + 1]) for v in releases):
            build = [spec.replace(f"={wanted}", f"={version}") for spec in specs]
            with suppress(SolverError):
                await attempt(build)
                builds.append(" with ".join(build))
        others = ", ".join(builds) or "none"
        raise no_build(f"{current_platform()} has no build of {' with '.join(specs)}. It has {others}.")

    with (
        _local_copy_of(_conda_channel(settings)) as (channel, failures),
        tempfile.TemporaryDirectory() as index,
    ):
        try:
            records = asyncio.run(solve(channel, Gateway(cache_dir=Path(index))))
        except SeamkitError:
            raise
        except Exception as error:
            raise _unresolved(specs, failures[-1] if failures else error) from None
    return [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "build": str(record.build),
            "subdir": record.subdir,
            "extension": "conda" if record.file_name.endswith(".conda") else "tar.bz2",
            "sha256": (record.sha256 or b"").hex(),
        }
        for record in sorted(records, key=lambda record: record.name.normalized)
    ]


@contextmanager
def _local_copy_of(channel: str) -> Iterator[tuple[str, list[OSError]]]:
    """Serve a channel on loopback, so that the solver gets it through `_open_url` as downloads do.

    Yields the address, and a list to which the error of each request is added, unless it is "not found".
    """
    failures: list[OSError] = []
    prefix = f"/{secrets.token_hex(16)}"  # Other users of the machine must not borrow the login.

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not self.path.startswith(prefix):
                self.send_error(404)
                return
            try:
                with _open_url(channel + self.path.removeprefix(prefix)) as response:
                    body = response.read() if self.command == "GET" else b""
            except OSError as error:
                if "HTTP Error 404" not in str(error):
                    failures.append(error)
                self.send_error(404)  # The solver then tries the index's other formats.
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_: object) -> None:
            """Keep the requests off the terminal."""

    # The solver would ask a proxy for loopback too.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},127.0.0.1".lstrip(",")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        in_background("channel", partial(server.serve_forever, 0.05))
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}", failures
        finally:
            server.shutdown()


def resolve_maven(coordinates: Sequence[str], settings: Settings) -> list[dict[str, str]]:
    """The jars of these coordinates, and all that they need at run time."""
    from seamkit.providers.native import maven

    def read(path: str) -> bytes:
        with _open_url(f"{_maven_repository(settings)}/{path}") as response:
            return response.read()

    try:
        return maven.resolve(coordinates, read)
    except Exception as error:
        raise _unresolved(coordinates, error) from None


def _unresolved(wanted: Sequence[str], error: Exception) -> ServiceUnavailable:
    return ServiceUnavailable(
        "INTEGRATION.DOWNLOAD_FAILED",
        f"cannot resolve {', '.join(wanted)}",
        describe(error),
        "Check the network and any mirror setting, or use SEAMKIT_PROVIDER=compose.",
    )


def _open_url(url: str) -> HTTPResponse:
    """GET an address as pip would: through proxies, with logins and the user's own CAs.

    A failure is an `OSError` that names the address without its login.
    """
    opener = build_opener(HTTPSHandler(context=_tls_context()), _Logins(url))
    opener.addheaders = [("User-Agent", "seamkit")]
    try:
        response: HTTPResponse = opener.open(without_login(url), timeout=120)
    except URLError as error:
        raise OSError(f"cannot get {without_login(url)}: {error}") from None
    return response


class _Logins(BaseHandler):
    """Gives each request, also after a redirect, its own host's login: from `url`, or else from `.netrc`."""

    def __init__(self, url: str) -> None:
        self._url = url

    def http_request(self, request: Request) -> Request:
        address = urlsplit(request.full_url)
        is_same_origin = address[:2] == urlsplit(without_login(self._url))[:2]
        user, password = login_of(self._url) if is_same_origin else ("", "")
        # Given by name, the file may be readable by others, as pip allows.
        with suppress(OSError, RuntimeError, NetrcParseError):
            file = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
            if not user and (entry := netrc(file).authenticators(address.hostname or "")):
                user, password = entry[0] or entry[1], entry[2]
        if user:
            login = b64encode(f"{user}:{password}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        return request

    https_request = http_request


@cache
def _tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which many companies' authorities do not meet
    # Python's own builds for macOS know no authority at all.
    for own in filter(
        None, (certifi.where(), _pips_authorities(), *map(os.environ.get, _AUTHORITY_VARIABLES))
    ):
        try:
            context.load_verify_locations(*((None, own) if Path(own).is_dir() else (own,)))
        except OSError as error:
            raise OSError(f"cannot read the certificates in {own}: {error}") from None
    return context


def _pips_authorities() -> str:
    """The `cert` of pip's configuration files, of which a later one overrides an earlier."""
    shared = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    apple, own = "/Library/Application Support", os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    folders = [*(f"{folder}/pip" for folder in (*shared, apple)), "/etc", "~/.pip"]
    folders += [f"{own}/pip", f"~{apple}/pip", sys.prefix]
    chosen, files = os.environ.get("PIP_CONFIG_FILE", ""), configparser.RawConfigParser()
    if chosen != os.devnull and not os.environ.get("PIP_CERT"):
        for file in (*(f"{folder}/pip.conf" for folder in folders), chosen):
            with suppress(configparser.Error, UnicodeError):  # pip's trouble, which need not stop a download
                files.read(os.path.expanduser(file), encoding="utf-8")  # noqa: PTH111
    cert = files.get("install", "cert", fallback=files.get("global", "cert", fallback=""))
    return os.path.expanduser(cert)  # noqa: PTH111 - Path raises for a user without a name


def _main(request_file: str) -> int:
    request = json.loads(Path(request_file).read_text())
    name, conda, maven = request["toolchain"].values()
    with os.fdopen(request["terminal"], "w") as terminal:
        try:
            _install(
                Toolchain(name, tuple(conda), tuple(maven)),
                Settings(**request["settings"]),
                Console(file=terminal),
            )
        except Exception as error:
            print(describe(error), flush=True)
            return 1
    return 0


if __name__ == "__main__":
    # rattler's threads can crash an orderly interpreter shutdown, after the work is done.
    os._exit(_main(sys.argv[1]))
