"""The compose project of one run: its networks, `up`, and the copies of a user's bind mounts.

A user's writable bind mounts hold development data, so containers get copies in their place.
"""

import hashlib
import itertools
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from seamkit.config.validation import invalid
from seamkit.core.fixture import Context
from seamkit.core.tasks import in_background
from seamkit.providers.docker import (
    FOLDER_LABEL,
    OWNER_LABEL,
    PROJECT_LABEL,
    PULL_TIMEOUT,
    EngineError,
    call,
    compose_up,
    docker_output,
    endpoint,
)
from seamkit.providers.workspace import Workspace

#: The driver's options for the two kinds of network.
NETWORK_OPTIONS = {
    # Without an address of its own on the network, the Docker host's listeners are out of reach too.
    "internal": {"com.docker.network.bridge.inhibit_ipv4": "true"},
    # Ports can be published from it, but nothing that the relay sends out gets an answer.
    "edge": {"com.docker.network.bridge.enable_ip_masquerade": "false"},
}

Mount = dict[str, Any]
_SYSTEM_FOLDERS = ("/dev", "/proc", "/run", "/sys", "/var/run")


class ComposeProject:
    """All that one run has on the engine. Every network is internal, except the relays' `edge`."""

    def __init__(self, workspace: Workspace) -> None:
        self.name = f"seamkit-{workspace.owner.run}-{workspace.owner.worker}"
        self.workspace = workspace
        self._lock = threading.Lock()
        self._turns: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)
        self._steps: dict[str, Future[object]] = {}
        self._numbers = itertools.count(1)

    def new_suffix(self) -> str:
        """An ending that makes a name unique in this project."""
        # Two hyphens, so that it cannot spell a key such as `db_1`.
        return f"--{next(self._numbers)}"

    def network(self, name: str) -> str:
        """The engine's name for one of the project's networks."""
        return f"{self.name}_{name}"

    def container(self, service: str, replica: int = 1) -> str:
        """The engine's name for a service's container."""
        return f"{self.name}-{service}-{replica}"

    def once(self, name: str, work: Callable[[], object]) -> None:
        """Do `work` once for each `name`, however many servers ask, and wait until it is done."""
        # The networks carry the owner's mark, so nothing may exist before them.
        self._ensure_networks(["internal", "edge"])
        self._start_step(name, work).result()

    def up(self, document: Mapping[str, Any], ctx: Context, turn: object = None) -> None:
        """Start `document`'s services without waiting for health. Calls with the same `turn` take turns."""
        used = {name for service in document["services"].values() for name in service.get("networks", ())}
        call(lambda _: self._ensure_networks(sorted({"internal", "edge", *used})), cancel=ctx.cancel)
        networks = {name: {"name": self.network(name), "external": True} for name in used}
        with self._turns[turn] if turn else nullcontext():
            compose_up(self.name, {**document, "networks": networks}, ctx.cancel)

    def _start_step(self, name: str, work: Callable[[], object]) -> Future[object]:
        """Start `work` in the background, unless the step `name` has been started already."""
        with self._lock:
            if not self._steps:
                self.workspace.track_compose(self.name)
            if name not in self._steps:
                self._steps[name] = in_background("docker", work)
            return self._steps[name]

    def _ensure_networks(self, names: list[str]) -> None:
        # Made here, once: two `compose up` at a time would each create their own.
        creations = [
            self._start_step(f"network {name}", partial(self._create_network, name)) for name in names
        ]
        # All are awaited first, so that none is still being made when the project is removed.
        wait(creations)
        for creation in creations:
            creation.result()

    def _create_network(self, name: str) -> None:
        labels = {
            PROJECT_LABEL: self.name,
            OWNER_LABEL: self.workspace.owner.mark(),
            FOLDER_LABEL: self.workspace.folder,
        }
        kind = "edge" if name == "edge" else "internal"
        options = [
            *(["--internal"] if kind == "internal" else []),
            *(f"--opt={option}={value}" for option, value in NETWORK_OPTIONS[kind].items()),
            *(f"--label={label}={value}" for label, value in labels.items()),
        ]
        # python-on-whales' own `network.create` has no `internal` option.
        docker_output("network", "create", *options, self.network(name))


def copy_mounts(
    document: dict[str, Any], owner: str, project: ComposeProject, image: str, ctx: Context
) -> None:
    """Point the document's mounts at copies, made once for each `owner`. `image` must have `cp`."""
    for source in _writable_sources(document["services"]):
        name = "copy-" + hashlib.sha256(bytes(source) + owner.encode()).hexdigest()[:12]
        if source == Path("/") or any(map(source.is_relative_to, _SYSTEM_FOLDERS)):
            changes: Mount = {"read_only": True}
        elif source.is_file():
            copy = project.workspace.folder / name / source.name
            project.once(name, partial(_copy_file, source, copy))
            changes = {"source": str(copy).replace("$", "$$")}
        else:
            volume = f"{project.name}_{name}"
            project.once(name, partial(_copy_folder, source, volume, project.name, image, ctx))
            document["volumes"][name] = {"name": volume, "external": True}
            changes = {"type": "volume", "source": name, "volume": {"nocopy": True}}
        # Read-only mounts of the same source too: they must show what the writer writes.
        for mount in list(_bind_mounts(document["services"].values())):
            if _source(mount) == source:
                mount.update(changes)
                if mount["type"] == "volume":
                    mount.pop("bind", None)


def _writable_sources(services: Mapping[str, Any]) -> list[Path]:
    """The files and folders of the user's that these services can change."""
    sources = {_source(mount) for mount in _bind_mounts(services.values()) if not mount.get("read_only")}
    return sorted(source for source in sources if not _is_special_file(source))


def _bind_mounts(services: Iterable[Mapping[str, Any]]) -> Iterator[Mount]:
    return (mount for service in services for mount in service.get("volumes", []) if mount["type"] == "bind")


def _source(mount: Mount) -> Path:
    return Path(mount["source"].replace("$$", "$"))


def _is_special_file(path: Path) -> bool:
    """Whether the path is a socket, a pipe or a device, of which a copy would lead nowhere."""
    return os.access(path, os.F_OK) and not (path.is_file() or path.is_dir())


def _copy_file(source: Path, copy: Path) -> None:
    # The folder is closed, because the file's own may have been all that protected it.
    copy.parent.mkdir(0o700)
    try:
        shutil.copy2(source, copy)
    except PermissionError as error:
        raise invalid(f"cannot copy a bind mount: {error}", "Mount it read-only, with `:ro`.") from None
    with suppress(PermissionError):
        os.chown(copy, source.stat().st_uid, source.stat().st_gid)


def _copy_folder(source: Path, volume: str, project: str, image: str, ctx: Context) -> None:
    """Copy a folder of the user's into a new volume of the project."""
    # In a container, because a server's data usually belongs to a user whose files we cannot read.
    call(lambda docker: docker.volume.create(volume, labels={PROJECT_LABEL: project}))
    # Plain compose would make an empty folder there, and the volume is empty already.
    with suppress(PermissionError):
        if endpoint().startswith("unix:") and not source.exists():
            return
    quoted = str(source).replace('"', '""')
    options = [
        *("--rm", "--network=none", "--user=0:0", "--security-opt=label=disable", "--entrypoint=cp"),
        f"--label={PROJECT_LABEL}={project}",
        f'--mount=type=bind,"source={quoted}",target=/from,readonly',
        f"--mount=type=volume,source={volume},target=/to",
    ]
    # python-on-whales' `run` would leave the reason for a failure on the terminal.
    command = ["run", *options, image, "-a", "/from/.", "/to"]
    try:
        call(lambda _: docker_output(*command, timeout=PULL_TIMEOUT), PULL_TIMEOUT, ctx.cancel)
    except EngineError as error:
        # Only a remote engine can tell that its source folder is missing, which is fine as above.
        is_missing = "path does not exist" in str(error) and not os.access(source, os.F_OK)
        if not is_missing:
            raise EngineError(f"cannot copy the bind mount {source}: {error}") from None
