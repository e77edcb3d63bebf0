"""All of seamkit's calls to Docker, and to Podman behind the Docker client.

`call` is the way to ask: it hands python-on-whales' client to a function. `docker_output` runs the `docker`
program itself, only for what that library has no public way to ask. Both have a timeout, run outside this
process's Landlock limit, and raise `EngineError`. The ping goes straight to the engine's socket, because
every run sends it and the library is slow to import.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from seamkit.config.settings import Settings
from seamkit.core.clock import monotonic
from seamkit.core.errors import Cancelled
from seamkit.core.tasks import in_background
from seamkit.network import landlock
from seamkit.spi import Owner

if TYPE_CHECKING:
    from python_on_whales import Container, DockerClient

T = TypeVar("T")
#: The oldest release of the compose plugin that runs the shipped files.
OLDEST_COMPOSE = (2, 24, 7)
#: Long enough to pull or build an image.
PULL_TIMEOUT = 1800.0
PROJECT_LABEL = "com.docker.compose.project"
OWNER_LABEL = "seamkit.owner"
FOLDER_LABEL = "seamkit.folder"
#: The file in a project's root that `seamkit init --compose` writes.
STACK_FILE = "compose.seamkit.yaml"
#: Why no seal can rest on one of Podman's internal networks.
LEAKY_NETWORKS = "on Podman a container on an internal network can still reach the engine's own host"
_DEFAULT_ENDPOINT = "unix:///var/run/docker.sock"
_DEFAULT_HEALTHCHECK_NANOSECONDS = 30 * 10**9
#: The flags of a listening socket in /proc/net/unix.
_LISTENING = " 00010000 "
_ALREADY_GONE = re.compile("no such container|already in progress", re.IGNORECASE)


class EngineError(Exception):
    """A call to Docker failed. The message is what the client printed."""


class DockerTimeout(EngineError):
    """The Docker client did not finish in time."""


def call(
    work: "Callable[[DockerClient], T]",
    timeout: float = 60.0,
    cancel: threading.Event | None = None,
    **client_options: Any,
) -> T:
    """Call `work` with a `DockerClient(**client_options)`, and return its result."""
    from python_on_whales import DockerClient, DockerException

    if not shutil.which("docker"):
        raise EngineError("there is no `docker` program on PATH")
    # Under Landlock a client could use neither a setuid helper nor an engine's port.
    job = partial(work, DockerClient(**client_options))
    future = in_background("docker", lambda: landlock.unrestricted(job))
    deadline = monotonic() + timeout
    while not wait([future], 0.1).done:
        if cancel and cancel.is_set():
            raise Cancelled("a call to Docker")
        if monotonic() > deadline:
            raise DockerTimeout(f"Docker did not answer within {timeout:g} s")
    try:
        return future.result()
    except DockerException as error:
        raise EngineError((error.stderr or error.stdout or str(error)).strip()) from None


def docker_bytes(
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    timeout: float = 60.0,
) -> bytes:
    """Run `docker ARGUMENT...` and return its exact output. `env` adds to this process's variables."""
    run = partial(
        subprocess.run,
        ["docker", *arguments],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        input=stdin.encode(),
        capture_output=True,
        timeout=timeout,
    )
    try:
        done: subprocess.CompletedProcess[Any] = landlock.unrestricted(run)
    except FileNotFoundError:
        raise EngineError("there is no `docker` program on PATH") from None
    except subprocess.TimeoutExpired:
        raise DockerTimeout(f"Docker did not answer within {timeout:g} s") from None
    if done.returncode:
        raise EngineError((done.stderr or done.stdout).decode(errors="replace").strip())
    return bytes(done.stdout)


def docker_output(*arguments: str | Path, **options: Any) -> str:
    """Run `docker ARGUMENT...` with the options of `docker_bytes`, and return its output as stripped text."""
    return docker_bytes(*arguments, **options).decode(errors="replace").strip()


def compose_up(project: str, document: Mapping[str, Any], cancel: threading.Event) -> None:
    """Start a document's services. It goes in on standard input, since Ubuntu's snap cannot read /tmp."""

    def start(docker: "DockerClient") -> None:
        # The library's own `compose.up` takes no standard input.
        # Not `--wait`: it fails when a one-shot service exits, even with status 0.
        command = [*map(str, docker.docker_compose_cmd), "up", "--detach", "--no-recreate"]
        done = subprocess.run(command, input=json.dumps(document).encode(), capture_output=True)
        if done.returncode:
            raise EngineError((done.stderr or done.stdout).decode(errors="replace").strip())

    call(
        start,
        PULL_TIMEOUT,
        cancel,
        compose_files=["-"],
        compose_project_name=project,
        compose_project_directory="/",  # so that compose reads no `.env` of the user's
    )


# The engine


def endpoint() -> str:
    """The engine's address: `DOCKER_HOST`, else that of the current context."""
    if host := os.environ.get("DOCKER_HOST"):
        return host
    context = os.environ.get("DOCKER_CONTEXT")
    with suppress(OSError, ValueError, RuntimeError):  # The last is for a user with no home.
        config = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
        context = context or json.loads(config.read_bytes()).get("currentContext")
    if context in (None, "", "default"):
        return _DEFAULT_ENDPOINT
    with suppress(OSError, EngineError):
        return docker_output("context", "inspect", "--format", "{{.Endpoints.docker.Host}}", timeout=10)
    return _DEFAULT_ENDPOINT


def engine_answers() -> bool:
    """Whether there is a client and an engine. A local engine is pinged, and a remote one is assumed."""
    if not shutil.which("docker"):
        return False
    return urlsplit(endpoint()).scheme != "unix" or _ask_local_engine("/_ping")


def _ask_local_engine(path: str, timeout: float = 5) -> bool:
    """Send a GET to an engine on a unix socket, and say whether it answered 200."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(urlsplit(endpoint()).path)
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return b" 200 " in connection.recv(64)
    return False


def published_address(settings: Settings) -> str:
    """The host at which tests reach a published port. It is never `localhost`, which may mean IPv6."""
    address = settings.docker_address or urlsplit(endpoint()).hostname or "localhost"
    return "127.0.0.1" if address == "localhost" else address


def seems_out_of_reach(settings: Settings) -> bool:
    """Whether the engine's loopback is not this process's, as in a container that has the host's socket.

    The sign is that the engine's socket listens in another network namespace. Only Linux shows that.
    """
    address = urlsplit(endpoint())
    if settings.docker_address or address.scheme != "unix":
        return False
    with suppress(OSError, EngineError), socket.socket(socket.AF_UNIX) as connection:
        sockets = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
        connection.settimeout(5)
        connection.connect(address.path)
        if any(_LISTENING in row and row.endswith(f" {connection.getpeername()}") for row in sockets):
            return False
        # A rootless engine has a namespace of its own, and publishes its ports in the machine's.
        in_container = Path("/.dockerenv").exists() or Path("/run/.containerenv").exists()
        return in_container or "name=rootless" not in docker_output("info", "--format={{.SecurityOptions}}")
    return False


def is_podman() -> bool:
    """Whether the engine is Podman."""
    return "Podman" in docker_output("version", "--format", "{{json .Server.Components}}")


def compose_version() -> str:
    """The version of the compose plugin. Raises `EngineError` where it is missing or too old."""
    try:
        version = docker_output("compose", "version", "--short")
    except EngineError as error:
        first_line = str(error).partition("\n")[0]
        raise EngineError(f"`docker compose` does not run: {first_line}") from None
    # Some distributions' builds call themselves "dev", with no numbers.
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if numbers and numbers < OLDEST_COMPOSE:
        raise EngineError(f"compose {version} is too old")
    return version


def compose_problem() -> str | None:
    """Why the compose plugin cannot be used, or None if it can."""
    try:
        compose_version()
    except EngineError as error:
        return "{}; seamkit needs the compose plugin, {}.{}.{} or later".format(error, *OLDEST_COMPOSE)
    return None


# Images and containers


def ensure_image(image: str, platform: str | None = None) -> None:
    """Pull an image that the engine lacks. `platform` is such as `linux/amd64`, by default the engine's."""
    if not call(lambda docker: docker.image.exists(image)):
        call(lambda docker: docker.image.pull(image, platform=platform), PULL_TIMEOUT)


def inspect_container(container: str) -> "Container":
    """A container, with its present state."""
    return call(lambda docker: docker.container.inspect(container))


def container_logs(container: str, since: float | None = None) -> str:
    """A container's log, or the part after the time `since`."""
    moment = datetime.fromtimestamp(since, UTC) if since else None
    try:
        return str(call(lambda docker: docker.container.logs(container, since=moment)))
    except EngineError as error:
        return f"(no log: {error})"


def run_due_healthchecks(containers: Iterable[str]) -> None:
    """Ask Podman to run the healthchecks that are overdue. It leaves them to systemd, which may be absent."""
    for name in containers:
        with suppress(EngineError):  # not created yet
            container = inspect_container(name)
            check, health = container.config.healthcheck, container.state.health
            if not (container.state.running and check and health and health.status != "healthy"):
                continue
            interval = timedelta(microseconds=(check.interval or _DEFAULT_HEALTHCHECK_NANOSECONDS) / 1000)
            last = health.log[-1].end if health.log else None
            if last is None or last + interval < datetime.now(UTC):
                _ask_local_engine(f"/v4.0.0/libpod/containers/{name}/healthcheck", timeout=60)


# Removing what a run made. `host` is the engine that the run used, which need not be the current one.


def kill_compose_clients(project: str) -> None:
    """Kill any `docker compose` that still works on this project, or it would make more."""
    import psutil

    for process in psutil.process_iter(["cmdline"]):
        argv = process.info["cmdline"] or []
        if "compose" in argv and ("--project-name", project) in pairwise(argv):
            with suppress(psutil.Error):
                process.kill()


def remove_containers(containers: Sequence[str], host: str | None = None, tries: int = 3) -> None:
    """Kill and remove containers, with their anonymous volumes. One that is gone already is no error."""
    if not containers:
        return
    try:
        call(lambda docker: docker.container.remove(list(containers), force=True, volumes=True), host=host)
    except EngineError as error:
        # Podman keeps a container until those that use its network stack have gone.
        if tries > 1 and "dependent containers" in str(error):
            remove_containers(containers, host, tries - 1)
        elif not all(_ALREADY_GONE.search(line) for line in str(error).splitlines()):
            raise


def remove_project(project: str, host: str | None = None) -> list[str]:
    """Remove a compose project. Returns the containers that were still there, and whatever would not go."""
    label: list[Any] = [("label", f"{PROJECT_LABEL}={project}")]
    networks = in_background("list", lambda: call(lambda docker: docker.network.list(label), host=host))
    volumes = in_background("list", lambda: call(lambda docker: docker.volume.list(label), host=host))
    containers = call(lambda docker: docker.container.list(all=True, filters=label), host=host)
    remove_containers([container.id for container in containers], host)
    leaks = [f"container {container.id[:12]} of {project}" for container in containers]

    def remove(thing: Any) -> Future[object]:
        return in_background("remove", lambda: call(lambda _: thing.remove()))

    removals = {
        f"{kind} {str(thing)[:40]} of {project}": remove(thing)
        for kind, things in (("network", networks.result()), ("volume", volumes.result()))
        for thing in things
    }
    return leaks + [name for name, removal in removals.items() if removal.exception()]


def unknown_containers(project: str, host: str | None, known: Sequence[str]) -> list[str]:
    """Describe the project's containers whose names are not in `known`, for the report of leaks."""
    options = ["--all", f"--filter=label={PROJECT_LABEL}={project}", "--format={{.ID}} {{.Names}}"]
    listing = docker_output(*([f"--host={host}"] if host else []), "ps", *options)
    containers = (line.split(" ", 1) for line in listing.splitlines())
    return [f"container {id_} of {project}" for id_, name in containers if name not in known]


def orphaned_projects() -> set[str]:
    """The compose projects whose run is dead and whose folder is gone, as after a reboot."""
    fields = "\t".join(f'{{{{.Label "{label}"}}}}' for label in (PROJECT_LABEL, OWNER_LABEL, FOLDER_LABEL))
    # A project's networks are made first and removed last, so they carry the owner's mark.
    # python-on-whales would inspect each in turn.
    listing = docker_output("network", "ls", f"--filter=label={OWNER_LABEL}", f"--format={fields}")
    networks = [line.split("\t", 2) for line in listing.splitlines() if line.count("\t") >= 2]
    return {
        project
        for project, mark, folder in networks
        if (owner := Owner.from_mark(mark)) and owner.is_gone() and not os.path.lexists(folder)
    }
