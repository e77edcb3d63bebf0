"""Toolchains: the programs and jars that native servers run, their locks, and the cache that holds them.

A lock is a JSON file that pins each file of a toolchain by name, version and SHA-256. The shipped ones are
in `locks/`. `install` returns a toolchain from the cache, and downloads it first if need be. An interrupted
or concurrent download does no harm.
"""

import hashlib
import json
import os
import platform
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seamkit.config.settings import Settings
from seamkit.core.errors import ConfigError, SeamkitError, ServiceUnavailable
from seamkit.core.fixture import Context
from seamkit.providers.inspection import last_lines, read_log_file
from seamkit.providers.placement import Site
from seamkit.providers.workspace import disk_full, tells_of_full_disk
from seamkit.spi import Toolchain

FORMAT = 1
SHIPPED = Path(__file__).with_name("locks")
_PLATFORMS = {
    ("linux", "x86_64"): "linux-64",
    ("darwin", "x86_64"): "osx-64",
    ("darwin", "arm64"): "osx-arm64",
}
_PACKAGE_KEYS = {"name", "version", "build", "subdir", "extension", "sha256"}
_JAR_KEYS = {"group", "name", "version", "classifier", "sha256"}


@dataclass(frozen=True)
class Pins:
    """The packages and jars that a lock pins for this machine."""

    toolchain: Toolchain
    packages: list[dict[str, str]]
    jars: list[dict[str, str]]

    @property
    def digest(self) -> str:
        """A short name for exactly these files."""
        hashes = " ".join(entry["sha256"] for entry in self.packages + self.jars)
        return hashlib.sha256(hashes.encode()).hexdigest()[:12]

    def __str__(self) -> str:
        asked = re.split(r"[\s:=<>!~\[]+", " ".join(self.toolchain.conda + self.toolchain.maven))
        named = [
            f"{entry['name']} {entry['version']}"
            for entry in self.packages + self.jars
            if entry["name"] in asked
        ]
        return f"{', '.join(named)} (lock {self.digest})"


@dataclass(frozen=True)
class Installation:
    """A toolchain's pins, and its folder in the cache."""

    pins: Pins
    prefix: Path

    @classmethod
    def locate(cls, toolchain: Toolchain, settings: Settings) -> "Installation | None":
        """The toolchain's place in the cache, installed or not. None if no lock covers this machine."""
        pins = find(toolchain, settings)
        return cls(pins, settings.cache / "tools" / f"{toolchain.name}-{pins.digest}") if pins else None

    @property
    def marker(self) -> Path:
        """A file that is written last, so that a folder without it is known to be half made."""
        return self.prefix / ".complete"

    @property
    def jars(self) -> list[Path]:
        """Its jars, in the order of the class path."""
        return [self.prefix / "jars" / jar_name(jar) for jar in self.pins.jars]


def jar_name(jar: dict[str, str]) -> str:
    """The file name of a lock's jar."""
    return "-".join(filter(None, (jar["name"], jar["version"], jar["classifier"]))) + ".jar"


def install(toolchain: Toolchain, settings: Settings, site: Site, ctx: Context) -> Installation:
    """The installed toolchain. The first call downloads it; later ones need no network."""
    installation = Installation.locate(toolchain, settings)
    if not (installation and installation.marker.exists()):
        _download(toolchain, settings, site, ctx)
        installation = Installation.locate(toolchain, settings)
        assert installation
    return installation


def _download(toolchain: Toolchain, settings: Settings, site: Site, ctx: Context) -> None:
    """Run `download.py` as a child process, and turn its failure into an error."""
    # In a child process it can be killed at any moment, and neither pytest's patches nor the guard reach it.
    terminal = os.dup(site.terminal)
    request = {
        "toolchain": asdict(toolchain),
        "settings": settings.model_dump(
            mode="json", include={"cache_dir", "native_locks", "conda_mirror", "maven_mirror"}
        ),
        "terminal": terminal,
    }
    name = f"download-{toolchain.name}-{terminal}"
    log = site.workspace.folder / f"{name}.log"
    argv = [sys.executable, "-m", "seamkit.providers.native.download"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SEAMKIT_")}
    try:
        request_file = site.workspace.write_private(f"{name}.json", json.dumps(request))
        child = site.workspace.spawn(
            [*argv, request_file], cwd=site.workspace.folder, env=environment, log=log, pass_fds=[terminal]
        )
        while child.exit_status() is None and not ctx.cancel.wait(0.05):
            pass
        child.stop()
    finally:
        os.close(terminal)
    ctx.raise_if_cancelled(f"the download of {toolchain.name}")
    if child.exit_status() == 0:
        return
    output = read_log_file(log)
    if tells_of_full_disk(output):
        raise disk_full(settings.cache, last_lines(output, 3))
    # A wrong hash is never a reason to skip tests.
    if "INTEGRATION.HASH_MISMATCH" in output:
        raise SeamkitError(
            "INTEGRATION.HASH_MISMATCH",
            f"a download for {toolchain.name} is not the file that its lock pins",
            last_lines(output, 3).replace("INTEGRATION.HASH_MISMATCH: ", ""),
            "Check your mirror or proxy. Nothing of it was installed.",
        )
    if lacking := re.search("INTEGRATION.PLATFORM_UNSUPPORTED: (.*)", output):
        raise no_build(lacking[1])
    raise ServiceUnavailable(
        "INTEGRATION.DOWNLOAD_FAILED",
        f"cannot install {toolchain.name}",
        last_lines(output, 8),
        "Run `seamkit fetch` where there is a network, or use SEAMKIT_PROVIDER=compose.",
    )


def no_build(cause: str) -> ServiceUnavailable:
    """The error for a toolchain that is not built for this machine."""
    remedy = "Choose a `version` that it has, or use SEAMKIT_PROVIDER=compose."
    return ServiceUnavailable("INTEGRATION.PLATFORM_UNSUPPORTED", cause, remedy=remedy)


def current_platform() -> str:
    """conda's name for this machine."""
    return _PLATFORMS.get((sys.platform, platform.machine()), f"{sys.platform}-{platform.machine()}")


def find(toolchain: Toolchain, settings: Settings) -> Pins | None:
    """The toolchain's pins: from the project's lock, else the shipped one, else one recorded here."""
    if toolchain.conda and sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
        raise ServiceUnavailable(
            "INTEGRATION.PLATFORM_UNSUPPORTED",
            f"the native builds of {toolchain.name} need glibc, and this Linux has another C library, "
            "as Alpine has musl",
            remedy="Use an image with glibc, such as Debian's, or SEAMKIT_PROVIDER=compose, or a bridge. "
            "Or install the server yourself, and set SEAMKIT_BINARIES=path.",
        )
    for folder in filter(None, (settings.native_locks, SHIPPED, recorded_folder(settings))):
        lock = _read_lock(toolchain, folder)
        packages = lock["platforms"].get(current_platform(), [])
        if bool(packages) == bool(toolchain.conda) and bool(lock["jars"]) == bool(toolchain.maven):
            return Pins(toolchain, packages, lock["jars"])
    return None


def recorded_folder(settings: Settings) -> Path:
    """Where the locks that this machine had to resolve by itself are kept."""
    return settings.cache / "locks"


def refresh(toolchain: Toolchain, folder: Path, settings: Settings) -> Path:
    """Resolve `toolchain` anew for this machine, and write its lock. Other platforms' pins are kept."""
    from seamkit.providers.native.download import resolve_conda, resolve_maven

    lock = _read_lock(toolchain, folder)
    if toolchain.conda:
        lock["platforms"][current_platform()] = resolve_conda(toolchain.conda, settings)
    if toolchain.maven:
        lock["jars"] = resolve_maven(toolchain.maven, settings)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{toolchain.name}.{os.getpid()}.draft"
    draft.write_text(json.dumps(lock, indent=1) + "\n")
    return draft.replace(folder / f"{toolchain.name}.json")


def _read_lock(toolchain: Toolchain, folder: Path) -> dict[str, Any]:
    """The lock in `folder`; an empty one where there is none for exactly these requests."""
    path = folder / f"{toolchain.name}.json"
    empty = {
        "format": FORMAT,
        "conda": [*toolchain.conda],
        "maven": [*toolchain.maven],
        "platforms": {},
        "jars": [],
    }
    if not path.exists():
        return empty
    try:
        lock: dict[str, Any] = json.loads(path.read_bytes())
        if lock["format"] != FORMAT:
            raise ValueError(f"its format is {lock['format']!r}, and this seamkit reads {FORMAT}")
        for entries, keys in [
            (lock["jars"], _JAR_KEYS),
            *((packages, _PACKAGE_KEYS) for packages in lock["platforms"].values()),
        ]:
            for entry in entries:
                if missing := keys - entry.keys():
                    raise ValueError(f"{entry} lacks {sorted(missing)}")
        return lock if (lock["conda"], lock["maven"]) == (empty["conda"], empty["maven"]) else empty
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            "INTEGRATION.LOCK_INVALID",
            f"cannot use the lock {path}: {error!r}",
            remedy="Restore it, or delete it and run `seamkit pin`.",
        ) from None
