"""`seamkit run`: runs any command with the services' exports, in a seal where there can be one."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

if TYPE_CHECKING:
    from seamkit.config.project import Project
    from seamkit.runtime.run import Run
    from seamkit.services.process import ProcessLease


# These take leases of their own. Ours would give an application a second database that no test resets.
_LEASE_FOR_THEMSELVES = ("pytest", "py.test", "seamkit")


def register(app: typer.Typer) -> None:
    """Add this module's commands to the application."""
    app.command(context_settings={"allow_interspersed_args": False}, rich_help_panel="Running")(run)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARG]...")],
    service: Annotated[
        list[str] | None, typer.Option(help="Lease only this service. May be repeated.")
    ] = None,
    sealed: Annotated[
        bool, typer.Option("--sealed", help="Refuse to run without a seal, whatever `egress` says.")
    ] = False,
    runner: Annotated[
        bool, typer.Option("--runner", help="Seal by running in the pinned runner container.")
    ] = False,
) -> None:
    """Run a command with the services' exports. Its exit status and signals are passed through."""
    from seamkit.config.project import Project
    from seamkit.core.errors import ConfigError
    from seamkit.egress.enter import Seal
    from seamkit.egress.errors import why_no_seal
    from seamkit.network import ipc
    from seamkit.runtime.run import Run

    project = Project.find()
    insists = sealed or project.settings.egress == "sealed"
    if runner or (insists and sys.platform != "linux"):
        from seamkit.egress.runner import run_in_runner

        options = [f"--service={key}" for key in service or ()]
        with Run(project) as current:
            raise typer.Exit(run_in_runner(current, command, options))
    if ipc.is_inside():
        with Run(project) as current:
            raise typer.Exit(_run_with_exports(current, command, service))
    if not (insists or ipc.in_runner() or project.settings.egress == "auto"):
        raise typer.Exit(_run_unsealed(project, command, service, why_not=""))
    try:
        made = Seal(Run(project))
    except ConfigError as error:
        why_not = why_no_seal(error.cause)
        if ipc.in_runner():
            raise typer.Exit(_run_without_doors(project, command, service, why_not)) from None
        if insists:
            raise
        raise typer.Exit(_run_unsealed(project, command, service, why_not)) from None
    try:
        with Run(project) as current:
            status = _run_with_exports(current, command, service, offers_ports=not ipc.in_runner())
    finally:
        ending = made.end()
    raise typer.Exit(status or ending)


def _run_unsealed(project: "Project", command: list[str], services: list[str] | None, why_not: str) -> int:
    from seamkit.egress import unsealed
    from seamkit.runtime.run import Run

    with Run(project) as current, unsealed.guarding(current) as outcome:
        if why_not:
            print(*unsealed.header(project.settings, why_not), sep="\n", file=sys.stderr)
        status = _run_with_exports(current, command, services)
    return status or int(outcome.failed)


def _run_without_doors(project: "Project", command: list[str], services: list[str] | None, why: str) -> int:
    """In a runner that can make no namespace. Its network still lets nothing out."""
    from seamkit.egress.unsealed import how_to_allow_a_seal
    from seamkit.runtime.run import Run

    for line in filter(None, [f"the runner has no doors here, because {why}", how_to_allow_a_seal()]):
        print(f"seamkit: {line}", file=sys.stderr)
    with Run(project) as current:
        return _run_with_exports(current, command, services)


def _run_with_exports(
    current: "Run", command: list[str], services: list[str] | None, *, offers_ports: bool = False
) -> int:
    from seamkit.config.env_files import protected_exports
    from seamkit.egress.enter import offering_ports
    from seamkit.runtime.foreground import run_in_foreground

    current.workspace.defer_removal(current.project.settings)
    keys = [
        current.service(key).key for key in services or ([] if _leases_itself(command) else current.services)
    ]
    current.make_leases(keys)
    for key in services or ():
        if current.services[key].config.type == "process":  # A lazy one runs only if it is named.
            cast("ProcessLease", current.lease(key)).start()
    exports = {name: value for key in keys for name, value in current.lease(key).env.items()}
    with current.workspace.guarding_command() as lineage, ExitStack() as undo:

        def on_start(pid: int) -> None:
            current.workspace.note_command(pid)
            if offers_ports:
                undo.enter_context(offering_ports(pid, lineage))

        environment = {
            **os.environ,
            **protected_exports(exports, current.project.root),
            **_django_variables(current, keys),
            **current.share(),
            **lineage,
        }
        return run_in_foreground(command, environment, on_start=on_start)


def _django_variables(current: "Run", keys: list[str]) -> dict[str, str]:
    """The variables by which the command's Django gets each `django` service's lease."""
    from seamkit.config.env_files import with_child_site
    from seamkit.egress.in_child import DJANGO_LEASES
    from seamkit.providers.native.toolchains import Installation

    leases, path = {}, os.get_exec_path()
    for key in keys:
        service, lease = current.services[key], current.leases[key]
        if (engines := service.traits.django_engines) and service.config.django:
            login = {name: getattr(lease, name) for name in ("host", "port", "database", "user", "password")}
            leases[service.config.django] = {**login, "engines": engines, "shared": lease.server.shared}
            # Under `--parallel`, Django copies a MySQL database with mysqldump.
            toolchains = service.toolchains() if lease.server.provider == "native" else ()
            tools = (Installation.locate(tool, current.project.settings) for tool in toolchains)
            path += [str(found.prefix / "bin") for found in tools if found]
    if not leases:
        return {}
    return {DJANGO_LEASES: json.dumps(leases), "PATH": os.pathsep.join(path), **with_child_site(os.environ)}


def _leases_itself(command: list[str]) -> bool:
    """Whether the command is pytest or seamkit, also behind a launcher as in `uv run pytest`."""
    after_launcher = [
        word for before, word in zip(["-m", *command], command, strict=False) if before in ("-m", "run")
    ]
    return any(Path(word).name in _LEASE_FOR_THEMSELVES for word in after_launcher)
