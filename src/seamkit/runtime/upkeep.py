"""The work between test runs: bringing a warm stack up and down, downloading, and reaping."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import IO, Any

from filelock import FileLock

from seamkit.config.project import Project
from seamkit.core.errors import ServiceUnavailable
from seamkit.core.fixture import Context
from seamkit.core.schedule import closure
from seamkit.providers import cleanup
from seamkit.providers.docker import (
    EngineError,
    engine_answers,
    ensure_image,
    orphaned_projects,
    remove_project,
)
from seamkit.providers.native.server import toolchains_of
from seamkit.providers.native.toolchains import install
from seamkit.runtime.catalog import built_in_types, choose_provider, load_service, require_drivers
from seamkit.runtime.run import Run
from seamkit.runtime.sharing import VARIABLE, error_from
from seamkit.runtime.stack import WarmStack, record_name
from seamkit.spi import Service
from seamkit.sql.steps import SqlConfig

_USER_DEFINED = ("compose", "process")
#: What a keeper prints once its servers answer. After a failure it prints the error as JSON.
KEEPER_IS_READY = "ready"


def bring_up(
    project: Project,
    keys: list[str],
    workers: int | None,
    starting: Callable[[bool], AbstractContextManager[object]],
    *,
    can_seal: bool,
) -> None:
    """Leave these servers running, with their templates built. A stack that already fits is left alone.

    A dedicated service gets a server for each of `workers`: by default as many as it had, or one. The shared
    servers start within `starting`, which is told whether a seal is needed, and may seal this process.
    """
    with _lock(project):
        run = Run(project)  # holds nothing, since no server is asked of it
        warm = WarmStack.find(project)
        had = [len(warm.names(service)) for service in run.services.values()] if warm else []
        count = workers or max([1, *had])
        if workers and workers > 1 and any(map(_serves_controller, run.services.values())):
            count += 1

        def can_be_warm(key: str) -> bool:
            service = run.service(key)
            # A dedicated server may have no password, and only a namespace hides a native one.
            return (service.has_server and key not in run.bridged) and (
                can_seal or not service.dedicated or choose_provider(service) == "compose"
            )

        def fits(service: Service[Any]) -> bool:
            has_enough = warm and len(warm.names(service)) == (count if service.dedicated else 1)
            return bool(warm and has_enough and warm.serves(service) and warm.answers(service))

        wanted = set(
            filter(can_be_warm, closure(run.graph, [run.service(key).key for key in keys or run.services]))
        )
        if all(fits(run.services[key]) for key in wanted):
            return
        wanted |= set(filter(can_be_warm, run.services.keys() & _remove_all(project)))
        services = [service for key, service in run.services.items() if key in wanted]
        try:
            _start_keepers(run, [service for service in services if service.dedicated], count)
            _start_shared_and_migrate(project, services, starting)
        except BaseException:
            _remove_all(project)
            raise


def _serves_controller(service: Service[Any]) -> bool:
    """Whether xdist's controller takes a server too, because `conftest.py` may connect as it is imported."""
    is_eager = (service.config.start or service.project.settings.start) == "eager"
    return service.dedicated and service.has_server and bool(service.config.local_port or is_eager)


def _start_keepers(run: Run, services: list[Service[Any]], count: int) -> None:
    """Start one keeper for all containers, and one for each worker's native servers."""
    native = [service for service in services if choose_provider(service) == "native"]
    for service in services:
        require_drivers(service)
    for service in native:
        run.stack.install_native(service)
    numbers = range(1, count + 1)
    plans = [("native", [f"{service.key}@{number}" for service in native]) for number in numbers]
    plans += [
        ("compose", [f"{one.key}@{number}" for one in services if one not in native for number in numbers])
    ]
    with ExitStack() as stack:
        replies = [
            stack.enter_context(_spawn_keeper(str(run.project.root), provider, *names))
            for provider, names in plans
            if names
        ]
        for reply in [reply.read() for reply in replies]:
            if reply != KEEPER_IS_READY:
                raise (
                    error_from(json.loads(reply))
                    if reply
                    else RuntimeError("a keeper failed, as shown above")
                )


def _spawn_keeper(*arguments: str) -> IO[str]:
    """Start a keeper that belongs to no run or terminal, and return its output."""
    env = {name: value for name, value in os.environ.items() if name not in (VARIABLE, cleanup.LINEAGE)}
    command = [sys.executable, "-P", "-m", "seamkit.cli.keeper", *arguments]
    keeper = subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    keeper.returncode = 0  # it outlives this process on purpose, which Popen would warn of
    assert keeper.stdout
    return keeper.stdout


def _start_shared_and_migrate(
    project: Project, services: list[Service[Any]], starting: Callable[[bool], AbstractContextManager[object]]
) -> None:
    # The lease of a dedicated server leaves nothing for later runs but what its migrations have built.
    leased = [one for one in services if not one.dedicated or isinstance(one.config, SqlConfig)]
    needs_seal = any(service.dedicated or choose_provider(service) == "native" for service in leased)
    with starting(needs_seal), Run(project) as owner:
        owner.make_leases([service.key for service in leased])
        for service in leased:
            owner.lease(service.key)
        for service in leased:
            if not service.dedicated:
                owner.keep_running(service.key)
        if any(not service.dedicated for service in leased):
            owner.leave_running()


def bring_down(project: Project) -> list[str]:
    """Stop the project's warm stack, and name its services."""
    with _lock(project):
        return _remove_all(project)


def _remove_all(project: Project) -> list[str]:
    stacks = WarmStack.find_all(project)
    for stack in stacks:
        cleanup.clean(stack.folder)
    return sorted({server.key for stack in stacks for server in stack.servers.values()})


def _lock(project: Project) -> FileLock:
    return FileLock(project.artifacts() / f"{record_name(project)}.lock")


def fetch_all(run: Run, *, every_type: bool) -> Iterator[str]:
    """Download what the configured services need, or also every built-in type, and yield each name."""
    services = [
        configured
        for key, configured in run.services.items()
        if configured.has_server and key not in run.bridged
    ]
    if every_type:
        services += [
            load_service(kind, {}, run.project) for kind in built_in_types() if kind not in _USER_DEFINED
        ]
    for service in services:
        if choose_provider(service) == "compose":
            yield from _pull_images(service)
        else:
            for toolchain in toolchains_of(service):
                yield str(install(toolchain, run.project.settings, run.site, Context()).pins)


def _pull_images(service: Service[Any]) -> Iterator[str]:
    from seamkit.providers.compose.files import relay_definition, require_pinned
    from seamkit.providers.compose.model import build_model

    profile, settings = service.compose_profile(), service.project.settings
    if profile is None:
        return
    try:
        model = build_model(service, profile)
    except EngineError as error:
        raise ServiceUnavailable("INTEGRATION.DOWNLOAD_FAILED", f"{service.key}: {error}") from None
    for definition in (relay_definition(settings), *model.services.values()):
        if "build" not in definition:
            image = definition["image"]
            require_pinned(image, settings)
            try:
                ensure_image(image, definition.get("platform"))
            except EngineError as error:
                raise ServiceUnavailable(
                    "INTEGRATION.DOWNLOAD_FAILED", f"cannot pull {image}", str(error)
                ) from None
            yield image


def reap_all(run: Run, *, dry_run: bool) -> Iterator[str]:
    """Remove what dead runs left, and yield a name for each thing. This starts no server."""
    for folder in cleanup.abandoned(run.project.settings.state):
        if not dry_run:
            cleanup.clean(folder)
        yield f"run folder {folder}"
    if engine_answers():
        for project in orphaned_projects():
            if not dry_run:
                remove_project(project)
            yield f"compose project {project}"
    warm = run.stack.warm
    for key, service in run.services.items():
        is_warm = warm and not service.dedicated and warm.serves(service) and warm.answers(service)
        if key in run.bridged or is_warm:
            yield from (f"{key}: {thing}" for thing in service.reap(run.server(key), dry_run=dry_run))
