"""The stack that plain `docker compose up` starts: the file that describes it, and how a run uses it.

A run uses a server of such a stack only if its container is seen to run what the configuration asks for.
A dedicated server must also carry seamkit's label, since its reset wipes it. One worker at a time takes it,
and gets it unused: a container that an earlier run took is replaced first.
"""

import hashlib
import json
import os
import re
import tarfile
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from seamkit.providers.cleanup import KEPT
from seamkit.providers.compose.files import default_of, image_expression, read_profile, rewrite_variables
from seamkit.providers.compose.model import build_model, published_ports, relay_for, relayed_ports
from seamkit.providers.compose.project import NETWORK_OPTIONS, ComposeProject
from seamkit.providers.docker import (
    FOLDER_LABEL,
    OWNER_LABEL,
    PROJECT_LABEL,
    PULL_TIMEOUT,
    EngineError,
    call,
    docker_output,
    inspect_container,
    published_address,
    remove_containers,
    seems_out_of_reach,
)
from seamkit.spi import ComposeProfile, Owner, Service
from seamkit.spi.server import variable_name

#: The key of the service that a container serves.
KEY_LABEL = "seamkit.service"
#: A hash of the server's definition. It shows a setting that was removed, which the container would not.
_SETTINGS_LABEL = "seamkit.settings"
_SERVICE_LABEL = "com.docker.compose.service"
_FOLDER_LABEL = f"{PROJECT_LABEL}.working_dir"
_DEFAULT_SECRET = "5ea3c170" * 4
#: A file in the root of each container that a run has taken.
_USED = ".seamkit-used"
_RENEW = "Run `seamkit init --compose`, and `docker compose --profile integ up --wait` again"


def has_place_in_stack(service: Service[Any]) -> bool:
    """Whether the stack's file can hold the server. One from another compose file stays in that file."""
    profile = service.compose_profile() if service.has_server else None
    return profile is not None and not profile.file


def stack_document(services: Iterable[Service[Any]], relay_image: str, taken: Collection[str]) -> Any:
    """The compose file for these services. None of its own gets a name in `taken`."""
    document: dict[str, Any] = {"services": {}, "configs": {}}
    for service in services:
        planned = _PlannedServer(service)
        name = planned.model.main
        if name in taken or f"{name}-relay" in taken:
            name = f"seamkit-{name}"
        server, configs = planned.definition()
        for use in server.get("configs", []):
            document["configs"][f"seamkit-{name}-{use['source']}"] = configs[use["source"]]
            use["source"] = f"seamkit-{name}-{use['source']}"
        labels = {KEY_LABEL: service.key, _SETTINGS_LABEL: planned.fingerprint()}
        document["services"][name] = server | {"profiles": ["integ"], "labels": labels}
        document["services"][f"{name}-relay"] = planned.relay() | {
            "image": relay_image,
            "profiles": ["integ"],
            "labels": labels,
        }
    # Prefixed, because the file is included in the user's, whose networks may have any plain name.
    document["networks"] = {
        f"seamkit-{name}": {"internal": name == "internal", "driver_opts": options}
        for name, options in NETWORK_OPTIONS.items()
    }
    return {key: value for key, value in document.items() if value}


class _PlannedServer:
    """A service's server as the stack is to run it."""

    def __init__(self, service: Service[Any]) -> None:
        profile = service.compose_profile()
        assert profile
        self.service = service
        self.profile: ComposeProfile = profile
        self.model = build_model(service, profile)
        self._ports = relayed_ports(service, profile)
        self._secret_variable = variable_name(profile.name, "SECRET")
        document = read_profile(profile.name, service.project.settings)
        self._default_secret = default_of(self._secret_variable, document) or _DEFAULT_SECRET
        # A server that advertises its address needs fixed ports. These lie below the ones that Docker picks.
        self._port = 20000 + 2 * (zlib.crc32(service.key.encode()) % 4000)
        self._port_text = f"${{{variable_name(service.key, 'PORT')}:-{self._port}}}"

    @property
    def secret(self) -> str:
        return os.environ.get(self._secret_variable) or self._default_secret

    def variables(self, secret: str, hostname: str, port: str) -> dict[str, str]:
        """The values of the profile's variables."""
        given = {"SECRET": secret, "HOSTNAME": hostname, "ADDRESS": "127.0.0.1", "PORT": port}
        given["FREE_PORT"] = str(self._port + 1)
        return {variable_name(self.profile.name, name): value for name, value in given.items()}

    def definition(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The server's compose service and its configs, with variables left for compose to fill in."""
        secret = f"${{{self._secret_variable}:-{self._default_secret}}}"
        texts = self.variables(secret, self.model.hostname, self._port_text)
        texts |= {name: value.replace("$", "$$") for name, value in self.profile.variables.items()}
        server = rewrite_variables(self.model.services[self.model.main], texts)
        server["image"] = image_expression(self.service, self.profile)
        server["networks"] = {"seamkit-internal": server["networks"]["internal"]}
        if server.get("healthcheck", {"disable": True}).get("disable"):
            # This sends no request, which the lease would take for a test's.
            listens = f"grep -qE ':{self.profile.port:04X} 0+:0000 0A' /proc/net/tcp /proc/net/tcp6"
            server["healthcheck"] = {"test": ["CMD-SHELL", listens], "interval": "1s", "retries": 180}
        return server, rewrite_variables(self.model.resources.get("configs", {}), texts)

    def relay(self) -> dict[str, Any]:
        """The compose service that publishes the server's ports."""
        relay = relay_for(self.service, self.model, self._ports, "127.0.0.1")
        if self.model.needs_port(self.profile):
            relay["ports"][0] = f"127.0.0.1:{self._port_text}:{self.profile.port}"
        return relay | {"networks": [f"seamkit-{name}" for name in NETWORK_OPTIONS]}

    def fingerprint(self) -> str:
        """A hash of all that decides the server but its image, which a variable may replace."""
        server, configs = self.definition()
        kept = {key: value for key, value in server.items() if key not in ("image", "platform")}
        text = json.dumps([kept, configs, self._ports, self.service.dedicated], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class PlainStack:
    """A running stack, as it concerns one service. The other attributes are set if it has no `objection`."""

    def __init__(self, name: str, service: Service[Any], relay: str | None, objection: str) -> None:
        #: The compose project's name.
        self.name = name
        #: Why a run cannot use the stack for the service. It is empty if a run can.
        self.objection = objection
        self._claims: list[str] = []
        if objection:
            return
        if not has_place_in_stack(service):
            self.objection = "a run starts its own copy of a service from another compose file"
        elif relay is None:
            self.objection = f"it runs no server for that key. {_RENEW}"
        else:
            self._planned = planned = _PlannedServer(service)
            self._relay = inspect_container(relay)
            self._labels = self._relay.config.labels or {}
            self.container = re.sub(r"-relay(?=[-_]\d+$)", "", relay)
            self.hostname = planned.model.hostname if KEY_LABEL in self._labels else planned.profile.name
            self.ports = published_ports(self._relay)
            self.secret = planned.secret
            # A dedicated server that is not running is started when it is taken.
            self.objection = self._misfit(must_run=not service.dedicated)

    @classmethod
    def find(cls, service: Service[Any], objection: str = "") -> "PlainStack | None":
        """A stack that was started at or above the project's root, and if possible one that fits."""
        profile = service.compose_profile()
        labels = (PROJECT_LABEL, _SERVICE_LABEL, KEY_LABEL, _FOLDER_LABEL)
        fields = "\t".join(["{{.Names}}", *(f'{{{{.Label "{label}"}}}}' for label in labels)])
        relays: dict[str, str | None] = {}
        with suppress(EngineError):  # Starting a container meets the same error, and reports it.
            # python-on-whales would inspect each container in turn.
            listing = docker_output("ps", f"--filter=label={_FOLDER_LABEL}", f"--format={fields}", timeout=30)
            for container, project, name, key, folder in (row.split("\t", 4) for row in listing.splitlines()):
                if name.endswith("-relay") and service.project.root.is_relative_to(Path(folder).resolve()):
                    # The profiles in compose/ have no labels, and serve any key of their type.
                    if key == service.key or (not key and profile and name == f"{profile.name}-relay"):
                        relays[project] = container
                    elif key:
                        relays.setdefault(project, None)
            stacks = [cls(project, service, relay, objection) for project, relay in sorted(relays.items())]
            return min(stacks, key=lambda stack: bool(stack.objection), default=None)
        return None

    def take(self, project: ComposeProject) -> None:
        """Take the dedicated server, unused, until `release`. Where that cannot be done, set `objection`."""
        # An engine gives a name to one container only. This one is never started, and goes with the run.
        claim = f"seamkit-claim-{self._relay.id[:12]}"
        labels = {
            PROJECT_LABEL: project.name,
            OWNER_LABEL: project.workspace.owner.mark(),
            FOLDER_LABEL: str(project.workspace.folder),
        }
        project.workspace.track_compose(project.name)
        _remove_if_abandoned(claim)
        try:
            call(lambda docker: docker.container.create(self._relay.image, name=claim, labels=labels))
            self._claims.append(claim)
            self._make_unused()
        except EngineError as error:
            self.objection = f"Docker refused to hand its dedicated server over: {error}"
            if "already in use" in str(error):
                self.objection = "another worker or run had taken its dedicated server"
        if self.objection:
            self.release()

    def release(self) -> None:
        """Let the next run take the dedicated server."""
        remove_containers(self._claims)
        self._claims = []

    def _make_unused(self) -> None:
        """Replace the server's container if a run has used it, and mark it as used."""
        if not self._inspect() or f"/{_USED}" in call(lambda docker: docker.container.diff(self.container)):
            remove_containers([self.container])
            name = self._labels[_SERVICE_LABEL].removesuffix("-relay")
            call(
                lambda docker: docker.compose.up([name], detach=True, quiet=True),
                PULL_TIMEOUT,
                compose_files=self._labels[f"{PROJECT_LABEL}.config_files"].split(","),
                compose_project_directory=self._labels[_FOLDER_LABEL],
                compose_project_name=self.name,
            )
        self.objection = self._misfit(must_run=True)
        # As an archive on standard input, which python-on-whales cannot send: some images have no shell.
        archive = tarfile.TarInfo(_USED).tobuf() + bytes(2 * tarfile.BLOCKSIZE)
        docker_output("cp", "-", f"{self.container}:/", stdin=archive.decode())

    def _inspect(self) -> Any:
        """The server's container, or None unless it is running."""
        with suppress(EngineError):
            container = inspect_container(self.container)
            return container if container.state.running else None
        return None

    def _misfit(self, *, must_run: bool) -> str:
        """How the stack differs from the configuration, or an empty text. It never quotes a password."""
        planned, service = self._planned, self._planned.service
        settings = service.project.settings
        if published_address(settings) != "127.0.0.1" or seems_out_of_reach(settings):
            return "it publishes on the Docker host's loopback, which is out of reach from here"
        if service.dedicated and KEY_LABEL not in self._labels:
            return f"a dedicated server is wiped, and this one lacks seamkit's label. {_RENEW}"
        if not self.ports.keys() >= {*relayed_ports(service, planned.profile)}:
            return f"its relay lacks a port. {_RENEW}"
        container = self._inspect()
        if container:
            self.network = next(iter(container.network_settings.networks))
            variables = planned.variables(self.secret, self.hostname, str(self.ports[planned.profile.port]))
            wanted = planned.model.filled_in(variables | {**planned.profile.variables})["services"]
            if difference := _difference(container.config, wanted[planned.model.main]):
                return f"{difference}. {_RENEW}"
        if KEY_LABEL in self._labels and self._labels.get(_SETTINGS_LABEL) != planned.fingerprint():
            return f"it was started with other settings. {_RENEW}"
        return f"its container {self.container} is not running" if must_run and not container else ""


def _difference(running: Any, wanted: dict[str, Any]) -> str:
    """The first difference between a container's configuration and a compose service, or an empty text."""
    if running.image != wanted["image"]:
        return f"it runs {running.image}, and the configuration asks for {wanted['image']}"
    for key, words in (("command", running.cmd), ("entrypoint", running.entrypoint)):
        if isinstance(wanted.get(key), list) and [str(w).replace("$$", "$") for w in wanted[key]] != words:
            return f"its {key} is not the configured one"
    environment = wanted.get("environment")
    for name, value in environment.items() if isinstance(environment, dict) else ():
        if isinstance(value, str) and f"{name}={value.replace('$$', '$')}" not in running.env:
            return f"its variable {name} does not have the configured value"
    return ""


def _remove_if_abandoned(claim: str) -> None:
    """Remove the claim of a run that died with its janitor. That of `--seamkit-keep` stays."""
    with suppress(EngineError):
        container = inspect_container(claim)
        labels = container.config.labels or {}
        owner = Owner.from_mark(labels.get(OWNER_LABEL))
        if owner and owner.is_gone() and not os.path.lexists(Path(labels[FOLDER_LABEL], KEPT)):
            remove_containers([container.id])
