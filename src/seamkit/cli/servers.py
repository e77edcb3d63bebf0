"""The commands that manage servers between runs: `up`, `down`, `status`, `env`, `logs`, `fetch`, `reap`."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.core.redaction import redact

if TYPE_CHECKING:
    from seamkit.config.project import Project
    from seamkit.runtime.run import Run
    from seamkit.runtime.stack import WarmStack


Keys = Annotated[list[str] | None, typer.Argument(metavar="[SERVICE]...", help="Default: every service.")]
_DEDICATED = "dedicated, and not warm: each worker of a run starts its own"


def up(
    services: Keys = None,
    workers: Annotated[
        int | None,
        typer.Option("--workers", "-n", min=1, help="Keep dedicated servers for this many xdist workers."),
    ] = None,
) -> None:
    """Start the services and leave them running, so that pytest starts at once."""
    from seamkit.config.project import Project
    from seamkit.egress.errors import why_no_seal
    from seamkit.egress.namespace import why_impossible
    from seamkit.runtime.upkeep import bring_up

    project = Project.find()
    no_seal = why_impossible()
    bring_up(project, services or [], workers, partial(_sealed_while_starting, project), can_seal=not no_seal)
    run, lines = _open_run(), []
    for key, service in run.services.items():
        if run.stack.warm and run.stack.warm.names(service):
            lines.append(f"{key}: {_describe_state(run, key)}")
        elif no_seal and service.dedicated and service.has_server and key in (services or [key]):
            why = why_no_seal(no_seal)
            lines.append(f"{key}: {_DEDICATED}. Only Docker or a seal can hide it, and {why}")
    print("\n".join(lines) or "nothing to start")


def down() -> None:
    """Stop the warm stack and remove its data."""
    from seamkit.config.project import Project
    from seamkit.runtime.upkeep import bring_down

    stopped = bring_down(Project.find())
    print(f"stopped {', '.join(stopped)}" if stopped else "no warm stack")


def status() -> None:
    """Show the state of the warm or compose stack. Exits 1 unless services are up, bridged or dedicated."""
    run = _open_run()
    states = {key: _describe_state(run, key) for key, service in run.services.items() if service.has_server}
    for key, state in states.items():
        print(f"{key}: {state}")
    raise typer.Exit(
        0 if all(state.startswith(("up", "bridged", "dedicated")) for state in states.values()) else 1
    )


def env(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Print the warm stack's bridge variables, passwords included: eval "$(seamkit env)"."""
    servers = _require_warm_stack(_open_run()).servers.values()
    for key in sorted({server.key for server in servers if server.keeper}):
        print(f"{key} is dedicated, so only a run can reach it: use `seamkit run -- CMD`", file=sys.stderr)
    variables = {
        name: value for server in servers if not server.keeper for name, value in server.env().items()
    }
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    print(json.dumps(variables) if as_json else "\n".join(lines))


def logs(
    services: Keys = None, tail: Annotated[int, typer.Option(min=1, help="Lines for each service.")] = 100
) -> None:
    """Print the warm servers' logs."""
    from seamkit.providers.inspection import last_lines, read_logs

    run = _open_run()
    keys = [run.service(key).key for key in services or run.services]
    servers = _require_warm_stack(run).servers
    for key in keys:
        own = {name: server for name, server in sorted(servers.items()) if server.key == key}
        for name, server in own.items():
            for line in last_lines(read_logs(server), tail).splitlines():
                print(f"{name if len(own) > 1 else key} | {line}")


def fetch(
    every_type: Annotated[
        bool, typer.Option("--all", help="Also every built-in type, configured or not.")
    ] = False,
) -> None:
    """Download the servers now, so that runs need no network."""
    from seamkit.config.project import Project
    from seamkit.runtime.run import Run
    from seamkit.runtime.upkeep import fetch_all

    seen = set()
    with Run(Project.find(required=not every_type)) as run:
        for thing in fetch_all(run, every_type=every_type):
            if thing not in seen:
                seen.add(thing)
                print(f"ready: {thing}")


def reap(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
) -> None:
    """Remove what dead runs left behind: on this machine, its Docker engine, and bridged or warm servers."""
    from dataclasses import replace

    from seamkit.config.project import Project
    from seamkit.runtime.run import Run
    from seamkit.runtime.upkeep import reap_all

    project = Project.find(required=False)
    # The background reaper would race this one, and knows no dry run.
    with Run(replace(project, settings=project.settings.model_copy(update={"reap": False}))) as run:
        things = list(reap_all(run, dry_run=dry_run))
    print(
        "\n".join(f"{'would remove' if dry_run else 'removed'} {thing}" for thing in things)
        or "nothing to reap"
    )


@contextmanager
def _sealed_while_starting(project: "Project", needs_seal: bool) -> Iterator[None]:
    """Native servers start inside a seal where there can be one, and stay in its network namespace."""
    from rich.console import Console

    from seamkit.egress.enter import Seal
    from seamkit.runtime.run import Run

    with ExitStack() as stack:
        if needs_seal and project.settings.egress in ("auto", "sealed"):
            with suppress(ConfigError):
                stack.callback(Seal(Run(project)).end)
        # Only now: a process that has a second thread cannot be sealed.
        with Console(stderr=True).status("starting"):
            yield


def _open_run() -> "Run":
    from seamkit.config.project import Project
    from seamkit.runtime.run import Run

    return Run(Project.find())


def _require_warm_stack(run: "Run") -> "WarmStack":
    if not run.stack.warm:
        raise SeamkitError(
            "INTEGRATION.NO_WARM_STACK", "this project has no warm stack", remedy="Run `seamkit up`."
        )
    return run.stack.warm


def _describe_state(run: "Run", key: str) -> str:
    warm, service = run.stack.warm, run.services[key]
    if key in run.bridged:
        return f"bridged, {redact(run.bridged[key].url)}"
    if not (warm and warm.names(service)):
        stack = run.stack.plain_stack(service)
        if stack and stack.objection:
            return f"passed over, compose stack {stack.name}: {stack.objection}"
        if stack:
            return f"up, compose stack {stack.name}, {stack.container}"
        return _DEDICATED if service.dedicated else "down"
    if not warm.answers(service):
        return "dead: run `seamkit up` again"
    if not warm.serves(service):
        return "stale, its configuration has changed: run `seamkit up` again"
    server = warm.servers[warm.names(service)[0]]
    where = redact(server.url)
    if states := service.dedicated and warm.states(service):
        where = f"dedicated: {len(states)} warm, {states.count('taken')} taken"
    return f"up, {server.provider}, {server.version}, {where}"
