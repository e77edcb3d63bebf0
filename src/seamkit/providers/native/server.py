"""Runs one server as a local process.

`NativeServer` installs the service's toolchains, asks the service for its command, and spawns that through
the run's workspace, so that it cannot outlive the run. `NativeLaunch` is what the service gets for building
the command: a folder, ports, programs and a way to run set-up steps.
"""

import hashlib
import os
import pwd
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from seamkit.config.validation import invalid
from seamkit.core.fixture import Context
from seamkit.core.redaction import register_secret
from seamkit.providers.cleanup import release_segment
from seamkit.providers.inspection import describe_exit, last_words, read_log_file, read_logs
from seamkit.providers.native.confinement import Confinement, bind_free_port, can_bind
from seamkit.providers.native.toolchains import Installation, find, install
from seamkit.providers.placement import Placement, Site
from seamkit.providers.workspace import Child, Workspace
from seamkit.spi import Command, Server, Service, Toolchain

_ATTEMPTS = 5
_LOST_PORT = re.compile(r"address (already )?in use|failed to bind", re.IGNORECASE)


def toolchains_of(service: Service[Any]) -> Sequence[Toolchain]:
    """What must be downloaded for the service: nothing where programs come from PATH."""
    return service.toolchains() if service.project.settings.binaries == "pinned" else ()


def install_for(service: Service[Any], site: Site, ctx: Context) -> list[Installation]:
    """The service's toolchains. Those that are missing are downloaded."""
    return [install(toolchain, service.project.settings, site, ctx) for toolchain in toolchains_of(service)]


def native_pin(service: Service[Any]) -> str:
    """A description of the versions and locks that the native provider would run."""
    pins = [
        str(find(toolchain, service.project.settings) or f"{toolchain.name} (locked at first use)")
        for toolchain in toolchains_of(service)
    ]
    return ", ".join(pins) or "from PATH, not pinned"


class NativeServer(Placement):
    """A server that the native provider runs."""

    secret: str

    def __init__(self, service: Service[Any], site: Site, confinement: Confinement) -> None:
        super().__init__(service)
        self.secret = secrets.token_hex(16)
        register_secret(self.secret)
        self._site = site
        self._confinement = confinement
        self._fixed_ports: dict[str, int] = {}
        self._child: Child | None = None
        self._installed: list[Installation] = []
        self._attempts = 0

    def start(self, ctx: Context) -> None:
        """Download what is missing, and start the process."""
        service = self.service
        self._installed = install_for(service, self._site, ctx)
        # The download does not count against the start-up timeout.
        self._ctx = replace(ctx, deadline=ctx.clock() + service.config.startup_timeout)
        if service.dedicated and not _needs_a_relay(service):
            wanted = service.local_ports().items()
            self._fixed_ports = {
                name: port for name, port in wanted if self._confinement.take_local_port(port)
            }
        self._launch_server()

    def stop(self) -> None:
        """End the process, with all that it started."""
        if self._child:
            self._site.workspace.stop_server(self._child)

    def discard(self) -> None:
        """End the process, and remove its folder and its log."""
        self.stop()
        if self._child:
            shutil.rmtree(self._launch.folder, ignore_errors=True)
            self._launch.log.unlink(missing_ok=True)

    def check_running(self) -> None:
        """Raise if the process has exited. If it only lost its port, start it on another."""
        status = self._child.exit_status() if self._child else None
        if status is None:
            return
        logs = read_logs(self.server)
        # Between choosing a free port and the server binding it, another process can take it.
        if _LOST_PORT.search(logs) and self._attempts < _ATTEMPTS:
            self._launch_server()
        else:
            raise self.start_failed(
                "native", f"it {describe_exit(status)}", _with_permission_hint(last_words(logs))
            )

    def confirm_ready(self) -> bool:
        """Mark the server's shared memory for removal, now that the server has made it."""
        self._launch.release_segments()
        return True

    def kept_address(self) -> tuple[Server, dict[int, int]]:
        """For a server that outlives its seal: its new address, and the machine's port for each inner one."""
        launch = self._launch
        own_ports = {"URL": launch.port, **launch.ports}
        server = replace(self.server, variables=self._variables(launch.machine_ports))
        return server, {own_ports[name]: port for name, port in launch.machine_ports.items()}

    def restart(self) -> None:
        """End the process, and run the same command in the same folder."""
        assert self._child
        self._child.stop()
        self._child = self._launch.spawn(self._command, self._launch.log)
        self.server = replace(self.server, pid=self._child.record.pid)

    def run(self, argv: Sequence[str]) -> str:
        """Run one of the toolchain's programs in the server's folder."""
        return self._launch.run([self._launch.program(argv[0]), *argv[1:]], self._command.env)

    def _launch_server(self) -> None:
        service = self.service
        self._attempts += 1
        self._launch = launch = NativeLaunch(
            service,
            self._installed,
            self.secret,
            self._site.workspace,
            self._ctx,
            self._confinement,
            self._fixed_ports,
        )
        try:
            command = service.native_command(launch)
        except LaunchError as error:
            raise self.start_failed("native", error.args[0], _with_permission_hint(error.args[1])) from None
        if command is None:
            raise invalid(f"{service.key} cannot run on the native provider", "Use compose, or a bridge.")
        self._command = command
        self._child = launch.spawn(command, launch.log)
        self.server = Server(
            service.key,
            "native",
            self._variables({"URL": launch.port, **launch.ports}),
            pin=native_pin(service),
            pid=self._child.record.pid,
            log_file=str(launch.log),
            kept_port=launch.machine_ports["URL"],
        )

    def _variables(self, ports: Mapping[str, int]) -> dict[str, str]:
        variables = self.service.variables("127.0.0.1", ports["URL"], self.secret)
        return variables | self.further_variables("127.0.0.1", ports)


def _needs_a_relay(service: Service[Any]) -> bool:
    """Whether traffic must pass a relay: for faults, or to count requests to a third-party seam."""
    is_built_in = type(service).__module__.startswith("seamkit.")
    is_seam = any(seam.service == service.key for seam in service.project.settings.seams)
    return service.config.faults or (is_seam and not is_built_in)


def _with_permission_hint(output: str) -> str:
    """Add the usual cause to output that says "Permission denied"."""
    if "Permission denied" not in output:
        return output
    return (
        f"{output}\nUnder root, servers run as `nobody`, who must be able to reach cache_dir and state_dir."
    )


class LaunchError(Exception):
    """A set-up step failed. The arguments are the reason and the step's output."""


def free_port() -> int:
    """A port of 127.0.0.1 that nothing is using just now."""
    with closing(bind_free_port()) as holder:
        return int(holder.getsockname()[1])


class NativeLaunch:
    """One attempt to start a server. It implements `spi.Launch`.

    `fixed` holds the ports of `Service.local_ports` on which the server itself is to listen.
    """

    def __init__(
        self,
        service: Service[Any],
        installed: Sequence[Installation],
        secret: str,
        workspace: Workspace,
        ctx: Context,
        confinement: Confinement,
        fixed: Mapping[str, int],
    ) -> None:
        self.secret = secret
        #: The machine's port for `URL` and for each further port. In a seal it is only reserved.
        self.machine_ports = {name: confinement.take_port() for name in ("URL", *service.further_ports())}
        ports = {**self.machine_ports, **fixed}
        self.port = ports.pop("URL")
        self.ports: Mapping[str, int] = ports
        has_ipv6 = "URL" in fixed and can_bind("::1", self.port)
        self.hosts: Sequence[str] = ("127.0.0.1", "::1") if has_ipv6 else ("127.0.0.1",)
        self._confinement = confinement
        self._segment_notes: list[tuple[Path, int]] = []
        self.jars: Sequence[Path] = [jar for installation in installed for jar in installation.jars]
        self._installed = installed
        self._cache = service.project.settings.cache
        self._workspace = workspace
        self._ctx = ctx
        self._bin = [str(installation.prefix / "bin") for installation in installed]
        # Postgres refuses root. A program of the user's own stays root's: it may sit in root's home.
        self._user = _nobody() if os.geteuid() == 0 and service.toolchains() else None
        self.folder = self._chown(Path(tempfile.mkdtemp(prefix=f"{service.key}-", dir=workspace.folder)))
        self.log = self.folder.with_suffix(".log")

    def program(self, name: str) -> Path:
        """A program of the toolchains, or of PATH where there are none."""
        found = shutil.which(name, path=os.pathsep.join(self._bin) if self._bin else None)
        if not found:
            raise LaunchError(
                f"there is no program {name!r} {'in its toolchain' if self._bin else 'on PATH'}", ""
            )
        return Path(found).absolute()

    def free_port(self) -> int:
        """A further port, for the server's own use."""
        return self._confinement.take_port()

    def note_segment(self, file: Path, line: int) -> None:
        """Have the System V segment that this line will name removed, however the server ends."""
        self._segment_notes.append((file, line))
        self._workspace.track_segment(file, line)

    def release_segments(self) -> None:
        """Have the kernel free the server's segments when it ends, even if the whole run is killed."""
        for file, line in self._segment_notes:
            release_segment(file, line)

    def write(self, name: str, text: str) -> Path:
        """Write a file that only the server's user can read."""
        path = self.folder / name
        path.touch(0o600)
        path.write_text(text, encoding="utf-8")
        return self._chown(path)

    def run(self, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
        """Run a set-up command as the server's user, and return its output."""
        with tempfile.NamedTemporaryFile(dir=self._workspace.folder, suffix=".log") as log:
            child = self.spawn(Command(argv, env or {}), Path(log.name))
            self._wait_for_exit(child)
            if child.exit_status() != 0:
                why = f"{Path(argv[0]).name} ended with status {child.exit_status()}"
                raise LaunchError(why, last_words(read_log_file(Path(log.name))))
            return log.read().decode(errors="replace")

    def rehearse(self, argv: Sequence[str | Path], use: Callable[[], object]) -> bool:
        """Run a server until `use` succeeds, and then end it in order. False where it ended first."""
        child = self.spawn(Command(argv), self.log.with_suffix(".rehearsal"))
        used = False
        while not used and self._still_running(child, 0.1):
            with suppress(Exception):
                use()
                used = True
        child.process.terminate()
        self._wait_for_exit(child)
        return used and self._ctx.remaining() > 0

    def cached(self, name: str, *identity: object) -> Path:
        """A path that is kept between runs, and differs for each toolchain and `identity`."""
        digests = [installation.pins.digest for installation in self._installed]
        folder = self._cache / "data"
        for parent in (self._cache, folder):
            parent.mkdir(parents=True, exist_ok=True)
            parent.chmod(parent.stat().st_mode | 0o011)
        return (
            self._chown(folder)
            / f"{name}-{hashlib.sha256(repr((digests, identity)).encode()).hexdigest()[:16]}"
        )

    def spawn(self, command: Command, log: Path) -> Child:
        """Start a command in the launch's folder, as the server's user."""
        # Not the caller's environment: PGPORT, JAVA_TOOL_OPTIONS and their like would change the server.
        env = {
            "PATH": os.pathsep.join([*self._bin, os.environ.get("PATH", os.defpath)]),
            "HOME": str(self.folder),
            "LC_CTYPE": "C.UTF-8",  # without it a JVM cannot open a path that is not ASCII
            **command.env,
        }
        spawn = partial(
            self._workspace.spawn,
            command.argv,
            cwd=self.folder,
            env=env,
            log=log,
            stop_signal=command.stop_signal,
            user=self._user,
        )
        return self._confinement.confine(spawn, no_unix_sockets=command.no_unix_sockets)

    def _still_running(self, child: Child, wait: float) -> bool:
        """Wait a moment, and say whether the child still runs and the start is still wanted."""
        return child.exit_status() is None and bool(self._ctx.remaining()) and not self._ctx.cancel.wait(wait)

    def _wait_for_exit(self, child: Child) -> None:
        while self._still_running(child, 0.003):
            pass
        child.stop()
        self._ctx.raise_if_cancelled(f"the set-up of {self.folder.name}")

    def _chown(self, path: Path) -> Path:
        """Give the path to the server's user, and return it."""
        if self._user:
            os.chown(path, *self._user, follow_symlinks=False)
        return path


def _nobody() -> tuple[int, int]:
    entry = pwd.getpwnam("nobody")
    return entry.pw_uid, entry.pw_gid
