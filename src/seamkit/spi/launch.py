"""How a service describes its server to the native provider."""

import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Toolchain:
    """Something to download once. Its pins are in `<name>.json` among the native locks."""

    name: str
    #: conda-forge match specs, such as `postgresql=16`.
    conda: tuple[str, ...] = ()
    #: Maven coordinates, `group:artifact:version`. Their run-time dependencies come too.
    maven: tuple[str, ...] = ()


JAVA = Toolchain("java-21", conda=("openjdk=21",))


@dataclass(frozen=True)
class Command:
    """A server's command line. It runs in the foreground, in the launch's folder."""

    argv: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)
    #: Its data is thrown away, so the default is not to wait for an orderly shutdown.
    stop_signal: signal.Signals = signal.SIGKILL
    #: For a server that a client could send to another server's socket file, and that needs none itself.
    no_unix_sockets: bool = False


class Launch(Protocol):
    """One attempt to start a native server. After a lost port, the next attempt gets a new one."""

    #: Empty, private, owned by the server's user, and removed with the run.
    folder: Path
    #: The port on 127.0.0.1 that tests connect to.
    port: int
    #: A port on 127.0.0.1 for each of the service's `further_ports`.
    ports: Mapping[str, int]
    #: The addresses to listen on: 127.0.0.1, and ::1 too where clients know the port as `localhost`'s.
    hosts: Sequence[str]
    #: 32 random hexadecimal digits.
    secret: str
    #: The toolchains' jars; empty where `binaries = "path"`.
    jars: Sequence[Path]

    def program(self, name: str) -> Path:
        """A program of the toolchains, or of PATH where `binaries = "path"` or there is no toolchain."""

    def free_port(self) -> int:
        """A further port, for the server's own use."""

    def note_segment(self, file: Path, line: int) -> None:
        """Have a System V shared-memory segment removed, however the server ends.

        The server will write its key and its id into this line of a file in `folder`, counted from 1.
        """

    def write(self, name: str, text: str) -> Path:
        """Write a file in `folder` that only the server's user can read."""

    def run(self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
        """Run a set-up command as the server's user, and return its output. A failure fails the start."""

    def rehearse(self, argv: Sequence[str | Path], use: Callable[[], object]) -> bool:
        """Run a server until `use` returns without raising, then send SIGTERM and await its end.

        False where it ended by itself first.
        """

    def cached(self, name: str, *identity: object) -> Path:
        """A path, kept between runs, in a folder that the server's user can write.

        It differs for each `identity`, and need not exist yet. Fill it by renaming into place.
        """


def store_in_cache(launch: Launch, fresh: Path, cached: Path, *finish: str | Path) -> None:
    """Copy a folder into the cache, whole or not at all. The command `finish` first runs on the copy."""
    staged = cached.with_name(f"{cached.name}.{os.urandom(4).hex()}")
    try:
        launch.run(["cp", "-Rp", fresh, staged])
        if finish:
            launch.run([*finish, staged])
        staged.rename(cached)
    except OSError:
        if not cached.is_dir():  # Otherwise another run got there first.
            raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
