"""`seamkit doctor`: says what a test run would use and what would stop it. It starts and changes nothing."""

import os
import pkgutil
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seamkit.adoption.project_files import ProjectFiles
from seamkit.adoption.user_files import PyprojectFile
from seamkit.config.project import Project
from seamkit.config.settings import Settings
from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError
from seamkit.core.fixture import Context
from seamkit.providers.compose.files import image_of, require_pinned
from seamkit.providers.docker import OLDEST_COMPOSE, EngineError, compose_version, docker_output, endpoint
from seamkit.providers.native.server import toolchains_of
from seamkit.providers.native.toolchains import Installation
from seamkit.providers.placement import Bridge, bridged_server
from seamkit.runtime.catalog import choose_provider, load_services, pin_of, require_drivers
from seamkit.runtime.stack import WarmStack
from seamkit.spi import Server, Service
from seamkit.spi.server import variable_name
from seamkit.spi.service import Diagnosis, fine, trouble

_ENOUGH_BYTES = 2**30


def diagnose(project: Project, workers: int) -> Iterator[Diagnosis]:
    """Check the project, the machine and each service, for a run with that many workers."""
    services = load_services(project)
    if services:
        yield fine("project", f"{project.root}; provider is {project.settings.provider}")
    else:
        cause = f"{project.root} configures no service"
        yield trouble("project", "INTEGRATION.NOT_CONFIGURED", cause, "Run `seamkit init`.", blocks=False)
    started = [service for service in services.values() if service.has_server and not bridged_server(service)]
    providers = set(map(choose_provider, started))
    yield from check_docker(needed="compose" in providers)
    yield _check_cache(project.settings, needed="native" in providers)
    yield check_seal(project.settings)
    files = ProjectFiles(project.root, PyprojectFile(project.root / "pyproject.toml", missing_ok=True).values)
    for key, service in services.items():
        if service.traits.adviser:
            yield from pkgutil.resolve_name(service.traits.adviser)(key, files)
        try:
            yield from _check_service(service, workers)
        except SeamkitError as error:
            yield Diagnosis("problem", key, str(error))


def _check_service(service: Service[Any], workers: int) -> Iterator[Diagnosis]:
    """Check a service's files and driver, and say which server a run would use for it."""
    require_drivers(service)
    service.check()
    if not service.has_server:
        yield fine(service.key, "each worker starts its own")
    elif service.dedicated and bridged_server(service):
        remedy = f'Unset {variable_name(service.key, "URL")}, or choose server = "shared".'
        raise invalid(f"{service.key} is dedicated, so its reset would wipe the bridged server", remedy)
    elif server := bridged_server(service):
        yield from _check_bridge(service, server, workers)
    elif (warm := WarmStack.find(service.project)) and warm.serves(service):
        yield fine(service.key, f"warm stack: {warm.servers[warm.names(service)[0]].pin}")
    elif (provider := choose_provider(service)) == "native" and _lacks_program(service):
        cause = f"`{service.program}` is not on PATH"
        yield trouble(service.key, "INTEGRATION.DOCTOR.NO_PROGRAM", cause, "Install it, or use compose.")
    else:
        is_fetched = _has_image(service) if provider == "compose" else _has_toolchains(service)
        note = ", one for each worker" if service.dedicated else ""
        if not is_fetched:
            note += "; not downloaded yet (`seamkit fetch` does it beforehand)"
        yield fine(service.key, f"{provider}: {pin_of(service, provider)}{note}")


def _check_bridge(service: Service[Any], server: Server, workers: int) -> Iterator[Diagnosis]:
    bridge = Bridge(service, server)
    bridge.start(Context())
    version = bridge.server.version
    yield fine(service.key, f"bridge to {server.url}, version {version}")
    wanted = service.config.model_dump(exclude_unset=True).get("version")
    if wanted and not f"{version}.".startswith(f"{wanted}."):
        yield trouble(
            service.key,
            "INTEGRATION.DOCTOR.VERSION_DIFFERS",
            f"the server is {version}, and the project's version is {wanted}",
            "Bridge to a server of that version, or change `version`.",
            blocks=False,
        )
    yield from service.check_bridge(server, workers)


def _lacks_program(service: Service[Any]) -> bool:
    return service.program is not None and not toolchains_of(service) and not shutil.which(service.program)


def _has_image(service: Service[Any]) -> bool:
    """Whether the engine has pulled the service's image. A user's own compose file is not looked into."""
    profile = service.compose_profile()
    if profile is None or profile.file:
        return True
    image = image_of(service, profile)
    require_pinned(image, service.project.settings)
    try:
        return bool(docker_output("image", "inspect", "--format", "{{.Id}}", "--", image, timeout=20))
    except EngineError:
        return False


def _has_toolchains(service: Service[Any]) -> bool:
    found = (Installation.locate(toolchain, service.project.settings) for toolchain in toolchains_of(service))
    return all(installation and installation.marker.exists() for installation in found)


def check_docker(*, needed: bool) -> Iterator[Diagnosis]:
    """Check that an engine answers and that the compose plugin is new enough."""
    try:
        engine = docker_output("version", "--format", "{{.Server.Version}}", timeout=20)
    except EngineError as error:
        if needed:
            remedy = "Start Docker, or set DOCKER_HOST. SEAMKIT_PROVIDER=native needs no Docker."
            yield trouble("engine", "INTEGRATION.DOCTOR.NO_ENGINE", str(error).partition("\n")[0], remedy)
        else:
            yield fine("engine", f"none answers at {endpoint()}, and none is needed")
        return
    yield fine("engine", f"{engine} at {endpoint()}")
    try:
        yield fine("compose", compose_version())
    except EngineError as error:
        remedy = "Install the compose plugin, {}.{}.{} or later.".format(*OLDEST_COMPOSE)
        yield trouble("compose", "INTEGRATION.DOCTOR.NO_COMPOSE", str(error), remedy, blocks=needed)


def _check_cache(settings: Settings, *, needed: bool) -> Diagnosis:
    """Check that downloads can be stored, and that the servers' user can read them."""
    cache = settings.cache.absolute()
    existing = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    free = shutil.disk_usage(existing).free
    remedy = "Set cache_dir or SEAMKIT_CACHE_DIR to another folder."
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        cause = f"{cache} cannot be written"
    elif os.geteuid() == 0 and (closed := _closed_to_others(existing)):
        cause = f"root's servers run as `nobody`, who cannot enter {closed}"
    elif free < _ENOUGH_BYTES:
        cause, needed = f"{cache} has only {free // 2**20} MB free", False
    else:
        return fine("cache", f"{cache}, {free / 2**30:.0f} GB free")
    return trouble("cache", "INTEGRATION.DOCTOR.CACHE_UNUSABLE", cause, remedy, blocks=needed)


def _closed_to_others(folder: Path) -> Path | None:
    """Return the folder, or the nearest one above it, that other users cannot enter."""
    return next((path for path in (folder, *folder.parents) if not path.stat().st_mode & stat.S_IXOTH), None)


def check_seal(settings: Settings) -> Diagnosis:
    """Check that seamkit may make a network namespace here. If not, say which level tests get."""
    from seamkit.egress import unsealed
    from seamkit.egress.namespace import why_impossible
    from seamkit.network import landlock

    if not (reason := why_impossible()):
        return fine("seal", f'possible; egress is "{settings.egress}"')
    has_landlock = settings.egress != "guard" and landlock.is_available()
    level = "Landlock" if has_landlock else "the guard alone"
    if settings.egress in ("auto", "guard"):
        reason += f". Tests get {level}: {unsealed.limits(has_landlock)}"
    allow = (
        unsealed.how_to_allow_a_seal()
        or "allow this machine network namespaces, or use `seamkit run --runner`"
    )
    remedy = f"{allow[0].upper()}{allow[1:]}."
    return trouble(
        "seal", "INTEGRATION.DOCTOR.CANNOT_SEAL", reason, remedy, blocks=settings.egress == "sealed"
    )
