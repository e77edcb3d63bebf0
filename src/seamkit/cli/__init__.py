"""The `seamkit` command.

`build_app` lists every command. A command is a function in one of the other files here: it parses its
arguments, calls into a lower package and prints the result. Each imports what it needs inside the function,
so that `seamkit --help` stays quick.
"""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from seamkit.cli.adoption import doctor, init, pin
from seamkit.cli.contracts import register as register_contracts
from seamkit.cli.gates import gate, lint, quarantine_add, quarantine_list, quarantine_remove, rehearse, report
from seamkit.cli.run import register as register_run
from seamkit.cli.servers import down, env, fetch, logs, reap, status, up
from seamkit.core.errors import SeamkitError


def build_app() -> typer.Typer:
    app = typer.Typer(
        name="seamkit",
        help="Real, pinned, isolated services for integration tests.",
        epilog="Exit status: 0 fine, 1 findings or failure, 2 unusable input or configuration.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    command: Callable[..., None]
    for command in (doctor, gate, init, lint, pin, rehearse, report):
        app.command()(command)
    register_run(app)
    for command in (up, down, status, env, logs):
        app.command(rich_help_panel="Warm stack")(command)
    for command in (fetch, reap):
        app.command(rich_help_panel="Running")(command)
    register_contracts(app)
    quarantine = typer.Typer(help="Tests that still run, but do not block.", no_args_is_help=True)
    quarantine.command("add")(quarantine_add)
    quarantine.command("remove")(quarantine_remove)
    quarantine.command("list")(quarantine_list)
    app.add_typer(quarantine, name="quarantine")
    _show_flags_bare(app)
    return app


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def _show_flags_bare(app: typer.Typer) -> None:
    """Typer prints `<bool>` beside each flag, even its own `--help`, as if the flag took a value."""
    app.info.cls = _Group
    for command in app.registered_commands:
        command.cls = _Command
    for group in app.registered_groups:
        assert group.typer_instance
        _show_flags_bare(group.typer_instance)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"seamkit {version('seamkit')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        build_app()(prog_name="seamkit")
    except SeamkitError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
