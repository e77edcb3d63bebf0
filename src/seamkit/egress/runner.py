"""`seamkit run --runner`: seals a command by running it in a container that has no way out.

This works on any Docker host, macOS included. The container's packages are installed first, in a separate
container that has a network and runs no test.

The process on the host owns the servers, and the command asks it for each one through a tunnel
(`network/tunnel.py`). The container joins the internal network of the run's shared containers. Any other
server, such as a bridged or a native one, is offered to it through the tunnel.

In the container, `seamkit run` makes the ordinary seal, which reports blocked attempts, gives each worker its
own ports and has the doors. Those lead through the tunnel too (`machine.py`). Where the engine's kernel
allows no namespace, the command runs on the container's network alone.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import Distribution, distribution, distributions
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from filelock import FileLock

from seamkit.config.project import Project
from seamkit.config.settings import parse_allowed
from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.core.tasks import in_background
from seamkit.egress.development import forbidden_places
from seamkit.egress.endpoints import (
    KnownTypes,
    address_of,
    endpoints_of,
    places_in,
    proxy_variables,
    socket_files_in,
)
from seamkit.egress.errors import cannot_seal, print_to_stderr
from seamkit.egress.machine import Machine
from seamkit.egress.supervisor import tcp_engines
from seamkit.network import ipc, sockets
from seamkit.network.tunnel import Tunnel
from seamkit.providers.compose.files import fill_in, read_profile, require_pinned, shipped_folder
from seamkit.providers.compose.project import ComposeProject
from seamkit.providers.docker import (
    LEAKY_NETWORKS,
    EngineError,
    call,
    docker_output,
    endpoint,
    engine_answers,
    is_podman,
    remove_containers,
)
from seamkit.providers.inspection import LogMark, log_mark, read_logs, send_signal, whole_log
from seamkit.runtime import sharing
from seamkit.runtime.foreground import run_in_foreground
from seamkit.runtime.run import Run, RunEnding, close_run
from seamkit.spi import Server

_PASSED_IN = ("SEAMKIT_", "PYTEST_", "GITHUB_ACTIONS", "FORCE_COLOR", "NO_COLOR", "PYTHONHASHSEED")
_FOR_INSTALLERS = ("PIP_", "UV_INDEX", "UV_DEFAULT_INDEX")
_NO_GATEWAY = {"com.docker.network.bridge.inhibit_ipv4": "true"}
#: Docker's own profiles refuse the seal its namespaces and the settings of their network. No capability is
#: added.
_ALLOW_A_SEAL = ("seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined")
_ENGINE_SOCKET = "/var/run/docker.sock"
#: Inside a container, Testcontainers would look for published ports at a gateway.
_FOR_TESTCONTAINERS = {"TESTCONTAINERS_CONNECTION_MODE": "docker_host", "TC_HOST": "localhost"}
#: Each destination behind a door gets an address of its own on the container's loopback, from this one on.
_FIRST_DOOR, _DOOR_PORT = IPv4Address("127.2.0.1"), 10000
# `seamkit run` once more, inside, seals the command and gives it its exports.
_START = f"""
until [ -S {ipc.RUNNER_SOCKET} ]; do sleep 0.02; done
. "$VIRTUAL_ENV/bin/activate" && exec seamkit run "$@"
"""
#: seamkit itself is mounted here and never downloaded, so both sides run the same code.
_OWN_FOLDER = "/opt/seamkit"
_DEFAULT_INSTALL = 'pip install --quiet --requirement "$SEAMKIT_REQUIREMENTS"'
_INPUTS = ("pyproject.toml", "requirements*.txt", "requirements/*.txt", "*.lock", "pylock*.toml")
# The image's pip is copied: `ensurepip` takes many seconds in an image that ships no bytecode.
_PREPARE = f"""
pip=$(python -c 'import pip; print(pip.__path__[0])')
python -m venv --clear --without-pip "$VIRTUAL_ENV"
. "$VIRTUAL_ENV/bin/activate"
site=$(python -c 'import site; print(site.getsitepackages()[0])')
cp -R "$pip" "$pip"-*.dist-info "$site"
echo {_OWN_FOLDER} > "$site/seamkit-mount.pth"
for tool in pip seamkit; do
    printf '#!/bin/sh\\nexec python -m %s "$@"\\n' $tool > "$VIRTUAL_ENV/bin/$tool"
    chmod +x "$VIRTUAL_ENV/bin/$tool"
done
"""


def run_in_runner(run: Run, argv: list[str], options: Sequence[str] = ()) -> int:
    """Run the command and close `run`. Return the exit status. `options` are those of `seamkit run`."""
    if not engine_answers():
        raise cannot_seal(
            "the runner needs a Docker engine, and none answers",
            'Start Docker, or on Linux use --sealed without --runner, or choose egress = "guard".',
        )
    try:
        if is_podman():
            raise cannot_seal(
                LEAKY_NETWORKS, 'Use Docker, or on Linux --sealed without --runner, or egress = "guard".'
            )
        runner = _Runner(run)
        runner.install()
        status = runner.execute([*options, "--", *argv])
    except EngineError as error:
        raise SeamkitError(
            "INTEGRATION.RUNNER.START_FAILED", "Docker refused the runner", str(error)
        ) from None
    ending = RunEnding.of(run, close_run(run))
    for text in ending.lines():
        print_to_stderr(text)
    return status or int(ending.is_failure(strict_leaks=run.project.settings.strict_leaks))


class _Runner:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._settings = settings = run.project.settings
        # The services' own project, so that after a kill its containers go before their networks.
        self._project = ComposeProject(run.workspace)
        run.workspace.track_compose(self._project.name)
        overrides = {"SEAMKIT_RUNNER_IMAGE": settings.runner_image or ""}
        self._service = fill_in(read_profile("runner", settings)["services"]["runner"], overrides)
        require_pinned(self._service["image"], settings)
        self._packages = Packages(run.project, self._service["image"])
        self._name = self._project.container("runner")
        self._engine = call(lambda docker: docker.system.info())

    def install(self) -> None:
        """Install the packages if they are out of date. This container has a network, and no service."""
        with FileLock(self._packages.folder / "install.lock"):
            if self._packages.are_current():
                return
            print("seamkit: installing the runner's packages", file=sys.stderr, flush=True)
            variables = _variables_to_pass(_FOR_INSTALLERS)
            service = self._container(self._run.project.root)
            service = {key: value for key, value in service.items() if key not in ("networks", "dns")}
            given, argv = variables | self._packages.prepare(), ["sh", "-ec", self._packages.script]
            with self._compose_file(service | {"network_mode": "bridge"}, given) as file:
                status = self._compose_run(file, given, argv)
            if status:
                raise ConfigError(
                    "INTEGRATION.RUNNER.INSTALL_FAILED",
                    f"installing the runner's packages ended with status {status}",
                    remedy="Read the output above. Set runner_install to a command that works there.",
                )
            self._packages.mark_installed()

    def execute(self, argv: list[str]) -> int:
        """Run the command, and serve its requests meanwhile."""
        run, has_ended = self._run, threading.Event()
        host = _Host(run, self._name, self._project.network("internal"))
        variables = _variables_to_pass(_PASSED_IN, "CI")
        if self._settings.allow_docker:
            variables = _FOR_TESTCONTAINERS | _variables_to_pass(("TESTCONTAINERS_",)) | variables
        variables |= sharing.StackClient(str(run.project.root), run.owner.run, ipc.RUNNER_SOCKET).variables()
        variables["SEAMKIT_CACHE_DIR"] = str(self._packages.folder / "cache")
        # Never the host's folder, whose process ids and sockets mean nothing in there.
        variables["SEAMKIT_STATE_DIR"] = "/tmp/seamkit-state"
        for server in run.bridged.values():
            variables |= host.seen_inside(server).env()
        service = self._container(Path.cwd()) | {"networks": ["runner"]}
        service["extra_hosts"] = [f"{name}:{address}" for name, address in host.names.items()]
        service["security_opt"] = [*service.get("security_opt", []), *_ALLOW_A_SEAL]
        with self._compose_file(service, variables) as file:
            serving = in_background("runner", partial(self._serve, host, has_ended, file.unlink))
            # Without the tunnel, the command would wait for ever.
            serving.add_done_callback(
                lambda done: remove_containers([self._name] if done.exception() else [])
            )
            try:
                return self._compose_run(file, variables, ["sh", "-c", _START, "runner", *argv])
            finally:
                has_ended.set()
                remove_containers([self._name])
                serving.result()

    def _serve(self, host: "_Host", has_ended: threading.Event, on_start: Callable[[], None]) -> None:
        """Wait for the container, and hold the tunnel to it until it ends."""
        while not docker_output("ps", "--quiet", f"--filter=name=^{self._name}$"):
            if has_ended.wait(0.1):
                return
        on_start()
        python = f"{self._packages.venv}/bin/python"
        user = ["--user=0"] if host.socket_files else []  # to make them in any folder
        argv = ["docker", "exec", "--interactive", *user, self._name, python, "-BPm", Tunnel.__module__]
        pipe = subprocess.PIPE
        # In a session of its own, since the command needs its servers after Ctrl-C too.
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as link:
            assert link.stdin and link.stdout and link.stderr
            host.serve(Tunnel(link.stdout, link.stdin))
            if complaint := link.stderr.read().decode(errors="replace"):
                raise EngineError(complaint)

    def _container(self, folder: Path) -> dict[str, Any]:
        # At the same path on both sides, so that the paths in reports hold on the host.
        project = self._run.project
        is_read_only = {project.repository: True, project.root: False, project.artifacts(): False}
        mounts = [_mount(path, str(path), read_only=flag) for path, flag in is_read_only.items()]
        mounts += [_mount(path, target, read_only=True) for path, target in _own_mounts().items()]
        # A rootless engine's root is the user.
        rootless = "name=rootless" in (self._engine.security_options or [])
        # The user cannot write bytecode into the image, and each start would compile the library anew.
        given = {
            "VIRTUAL_ENV": self._packages.venv,
            "PYTHONPYCACHEPREFIX": self._packages.folder / "bytecode",
        }
        return {key: value for key, value in self._service.items() if key != "profiles"} | {
            "user": "0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
            "working_dir": _escape_for_compose(folder),
            "volumes": [*self._service.get("volumes", []), *mounts],
            "environment": {name: _escape_for_compose(value) for name, value in given.items()}
            | self._service["environment"],
        }

    @contextmanager
    def _compose_file(self, service: dict[str, Any], variables: Mapping[str, str]) -> Iterator[Path]:
        """A file that defines the container. It names the variables, and holds none of their values."""
        service = service | {"environment": dict.fromkeys(variables) | service["environment"]}
        network = {"internal": True, "driver_opts": _NO_GATEWAY}
        # Docker from a snap reads neither /tmp nor hidden folders, and standard input is the command's.
        descriptor, name = tempfile.mkstemp(".json", "seamkit-runner-", self._run.project.root)
        try:
            with os.fdopen(descriptor, "w") as file:
                json.dump({"services": {"runner": service}, "networks": {"runner": network}}, file)
            yield Path(name)
        finally:
            Path(name).unlink(missing_ok=True)

    def _compose_run(self, file: Path, variables: Mapping[str, str], argv: list[str]) -> int:
        compose = ["docker", "compose", "--file", str(file), "--project-name", self._project.name]
        options = ["--rm", "--name", self._name, *([] if os.isatty(0) and os.isatty(1) else ["-T"])]
        command = [*compose, "--progress=quiet", "run", *options, "runner", *argv]
        return run_in_foreground(command, {**os.environ, **variables, "COMPOSE_IGNORE_ORPHANS": "1"})


class _Host:
    """Answers the container's requests, and offers it each server and each destination behind a door."""

    _tunnel: Tunnel

    def __init__(self, run: Run, container: str, network: str) -> None:
        self._run = run
        self._container = container
        self._network = network
        self._has_joined = False
        self._lock = threading.RLock()
        self._machine = Machine()
        #: By the name of the container, or else of the log file.
        self._servers: dict[str | None, Server] = {}
        self._doors: dict[object, int] = {}
        #: The address on the container's loopback that stands for each host.
        self._addresses = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1"}
        hosts = {host for server in run.bridged.values() for host, _ in endpoints_of(server)} - {"localhost"}
        #: For the container's /etc/hosts. A bridged server keeps its name, which its certificate may have.
        self.names = {host: self._address_for(host) for host in sorted(hosts) if not address_of(host)}
        #: What each socket file in the container leads to.
        self.socket_files: dict[str, sockets.Address] = dict(_bridged_socket_files(run))
        if run.project.settings.allow_docker:
            engine = urlsplit(endpoint())
            self.socket_files[_ENGINE_SOCKET] = (
                (engine.hostname, engine.port or 2375) if engine.hostname else engine.path
            )

    def serve(self, tunnel: Tunnel) -> None:
        """Answer requests until the container ends."""
        self._tunnel = tunnel
        answers: dict[str, Callable[..., object]] = {
            "container_log": self._answer_log,
            "signal_container": self._answer_signal,
            "log_size": lambda _, file: log_mark(self._servers[file]).offset,
            "log_from": lambda _, file, start, most: whole_log(self._servers[file], LogMark(start, 0), most),
            "addresses_of": lambda _, name: self._machine.addresses_of(name),
            "name_server": lambda _: self._machine.name_server(),
            "own_addresses": lambda _: self._machine.own_addresses(),
            "listening_ports": self._answer_listening_ports,
            "hidden_places": lambda _: list(forbidden_places(self._run) | tcp_engines()),
            "offer_tcp": self._answer_offer_tcp,
            "offer_udp": self._answer_offer_udp,
        }
        path = self._run.workspace.folder / "runner.sock"
        with closing(sharing.StackListener(path, self._answer_server, **answers)):
            for server in self._run.bridged.values():
                self._offer(server)
            # The command waits for the last of these.
            for inside, target in (*self.socket_files.items(), (ipc.RUNNER_SOCKET, str(path))):
                tunnel.offer(inside, partial(sockets.connect, target))
            tunnel.serve()

    def seen_inside(self, server: Server) -> Server:
        """A server that is offered through the tunnel, with the addresses that it has in the container."""
        variables = server.variables
        for host, port in endpoints_of(server):
            if host not in (*self.names, "localhost", address := self._address_for(host)):
                pattern = re.compile(rf"(?i)(^|//|[@,])\[?{re.escape(host)}\]?(?=:{port}\b|[/?,]|$)")
                variables = {key: pattern.sub(rf"\g<1>{address}", value) for key, value in variables.items()}
        return replace(server, variables=variables, pid=None)

    def _answer_server(self, **request: Any) -> Server | None:
        server = self._run.answer(**request)
        if not (server and server.url):
            return server
        self._servers[server.container or server.log_file] = server
        # On a second network a name could mean two servers. The seal looks a name up only once, and
        # dedicated containers can swap their addresses when they restart.
        if server.network != self._network or self._run.services[server.key].dedicated:
            self._offer(server)
            return self.seen_inside(server)
        with self._lock:
            if not self._has_joined:
                docker_output("network", "connect", self._network, self._container)
                self._has_joined = True
        return replace(server, variables=server.internal_variables)

    def _answer_log(self, _: ipc.IncomingRequest, container: str, since: float | None) -> str:
        return read_logs(self._servers[container], LogMark(0, since) if since else None, redacted=False)

    def _answer_signal(self, _: ipc.IncomingRequest, container: str, number: int) -> bool:
        send_signal(self._servers[container], number)
        return True

    def _answer_listening_ports(self, _: ipc.IncomingRequest) -> list[int]:
        # A bridged server's name leads to loopback in there, where a door opens only if something listens.
        allowed = map(parse_allowed, self._run.project.settings.egress_allow)
        ports = [port for host, port in allowed if port and host in self.names]
        return [*self._machine.listening_ports(), *ports]

    def _answer_offer_tcp(self, _: ipc.IncomingRequest, addresses: list[str], port: int) -> sockets.Address:
        names = {address: name for name, address in self.names.items()}
        hosts = [names.get(address, address) for address in addresses]
        inside = str(_FIRST_DOOR + self._number_of_door(*hosts, port)), _DOOR_PORT
        self._tunnel.offer(inside, partial(self._machine.connect, hosts, port))
        return inside

    def _answer_offer_udp(self, _: ipc.IncomingRequest, address: str, port: int) -> sockets.Address:
        inside = f"\0seamkit-door-{self._number_of_door(address, port)}"
        self._tunnel.offer(inside, partial(self._machine.connect_udp, address, port))
        return inside

    def _number_of_door(self, *destination: object) -> int:
        with self._lock:
            return self._doors.setdefault(destination, len(self._doors))

    def _offer(self, server: Server) -> None:
        for host, port in endpoints_of(server):
            if port:
                self._tunnel.offer((self._address_for(host), port), partial(sockets.connect, (host, port)))

    def _address_for(self, host: str) -> str:
        with self._lock:
            return self._addresses.setdefault(host, f"127.0.1.{len(self._addresses)}")


def _bridged_socket_files(run: Run) -> Iterator[tuple[str, str]]:
    """Each path at which a client may look for a bridged server, with the host's socket file."""
    known = KnownTypes(run.services.values())
    for key, server in run.bridged.items():
        paths = list(socket_files_in(server.url, known))
        if paths:
            yield from ((path, path) for path in paths if Path(path).is_socket())
        elif not endpoints_of(server, known):  # The URL has no host, so each client has its usual folder.
            for _, port in places_in(server.url, known):
                usual = [path.format(port=port) for path in run.services[key].traits.socket_files]
                if found := next((path for path in usual if Path(path).is_socket()), None):
                    yield from ((path, found) for path in usual)


def _variables_to_pass(prefixes: tuple[str, ...], *names: str) -> dict[str, str]:
    """These variables of the host, and those of its proxies. The seal removes a proxy that is shut."""
    names = (*names, "no_proxy", "NO_PROXY", *proxy_variables(os.environ))
    return {name: value for name, value in os.environ.items() if name in names or name.startswith(prefixes)}


def _mount(source: Path, target: str, *, read_only: bool) -> dict[str, Any]:
    # An engine on another machine then refuses, where it would have made an empty folder.
    bind = {"create_host_path": False}
    return {
        "type": "bind",
        "source": _escape_for_compose(source),
        "target": _escape_for_compose(target),
        "read_only": read_only,
        "bind": bind,
    }


def _escape_for_compose(value: object) -> str:
    return str(value).replace("$", "$$")


class Packages:
    """The runner's virtual environment, which by default has the same versions as this one.

    It is kept in the artefact folder, and installed again when the image or any list of requirements
    changes.
    """

    def __init__(self, project: Project, image: str) -> None:
        self.folder = project.artifacts() / "runner"
        self.folder.mkdir(exist_ok=True)
        self.venv = self.folder / "venv"
        self.script = _PREPARE + (project.settings.runner_install or _DEFAULT_INSTALL)
        self._stamp = self.venv / "installed-from"
        self._requirements = "".join(f"{line}\n" for line in sorted(set(requirements(project.root))))
        digest = hashlib.sha256(repr((image, self.script, self._requirements, str(self.venv))).encode())
        for path in sorted(path for pattern in _INPUTS for path in project.root.glob(pattern)):
            digest.update(path.read_bytes())
        self._digest = digest.hexdigest()

    def are_current(self) -> bool:
        """Whether the image and the requirements are the same as at the last install."""
        return self._stamp.exists() and self._stamp.read_text() == self._digest

    def prepare(self) -> dict[str, str]:
        """Write the list of requirements, and give the variables of the install command."""
        listing = self.folder / "requirements.txt"
        listing.write_text(self._requirements, encoding="utf-8")
        return {"SEAMKIT_REQUIREMENTS": str(listing), "UV_PROJECT_ENVIRONMENT": str(self.venv)}

    def mark_installed(self) -> None:
        """Record the digest of the image and the requirements, for `are_current`."""
        self._stamp.write_text(self._digest)


def requirements(root: Path) -> Iterator[str]:
    """This environment's packages, as pip should install them in the runner."""
    for package in distributions():
        if package.name.lower() in ("seamkit", "pip"):
            continue
        source = json.loads(package.read_text("direct_url.json") or "{}")
        url = urlsplit(source.get("url", ""))
        path = Path(url2pathname(url.path))
        if url.scheme == "file" and path.is_relative_to(root):
            is_editable = source.get("dir_info", {}).get("editable", False)
            yield f"--editable {path.as_uri()}" if is_editable else path.as_uri()
        # A package that came from a checkout or an address must not be taken from an index by its name.
        elif vcs := source.get("vcs_info"):
            yield f"{package.name} @ {vcs['vcs']}+{source['url']}@{vcs['commit_id']}"
        elif source and not _is_from_conda(package):
            yield f"{package.name} @ {source['url']}"
        else:
            yield f"{package.name}=={package.version}"


def _own_mounts() -> dict[Path, str]:
    """seamkit's code and profiles, and the metadata by which pytest finds its plugin."""
    installed = distribution("seamkit")
    metadata = f"seamkit-{installed.version}.dist-info"
    return {
        Path(__file__).parents[1]: f"{_OWN_FOLDER}/seamkit",
        shipped_folder(): f"{Path(_OWN_FOLDER).parent}/compose",  # where a checkout has them
        Path(str(installed.locate_file(metadata))): f"{_OWN_FOLDER}/{metadata}",
    }


def _is_from_conda(installed: Distribution) -> bool:
    """conda leaves the folder of its build machine as the source."""
    return (installed.read_text("INSTALLER") or "").strip() == "conda"
