"""The commands `seamkit init`, `seamkit doctor` and `seamkit pin`."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from textwrap import indent
from threading import Event, Thread
from typing import Annotated

import typer


def init(
    service: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE", help="Configure this type, not those that the project suggests. Repeatable."
        ),
    ] = None,
    compose: Annotated[
        bool, typer.Option("--compose", help="Copy the pinned compose files, to edit.")
    ] = False,
    flake: Annotated[bool, typer.Option("--flake", help="Write a flake.nix, for `nix develop`.")] = False,
    ci: Annotated[bool, typer.Option("--ci", help="Write a GitHub Actions workflow.")] = False,
) -> None:
    """Look at the project in this folder and configure it in pyproject.toml. Safe to run twice."""
    from importlib.util import find_spec

    from seamkit.adoption import automation
    from seamkit.adoption.initialise import configure, find_root
    from seamkit.adoption.project_files import ProjectFiles
    from seamkit.adoption.stack_file import write_stack
    from seamkit.adoption.user_files import PyprojectFile
    from seamkit.config.project import Project
    from seamkit.core.errors import install_remedy

    here, folder = Path.cwd(), Path()
    with _showing_progress(lambda: f"Reading the project: {ProjectFiles.count_read:,} files so far"):
        root = find_root(here)
        if root in here.parents:
            folder = here.relative_to(root)
            print(f"This folder is part of the project in {root}.")
        elif root != here:
            below = root.relative_to(here)
            print(f"The tests belong to the project in {below}, so that one is configured. Run pytest there.")
        files = ProjectFiles(root, PyprojectFile(root / "pyproject.toml", missing_ok=True).values, folder)
        lines = list(configure(files, service or ()))
    _print_lines(lines)
    project = Project.from_table(root, PyprojectFile(root / "pyproject.toml").table or {})
    if compose:
        _print_lines(write_stack(project))
    if flake:
        _print_lines(automation.write_flake(project, files))
    if ci:
        _print_lines(automation.write_workflow(project, files, compose=compose))
    if extras := {
        extra for module, extra in automation.needed_extras(project).items() if not find_spec(module)
    }:
        print(install_remedy(*sorted(extras)))


@contextmanager
def _showing_progress(describe: Callable[[], str]) -> Iterator[None]:
    """Print how far the work has come on standard error, after one second and then every three."""
    done = Event()

    def report() -> None:
        seconds = 1
        while not done.wait(min(seconds, 3)):
            print(f"{describe()}, after {seconds} s", file=sys.stderr, flush=True)
            seconds += 3

    reporter = Thread(target=report, name="seamkit-progress")
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)


_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(
    workers: Annotated[
        int | None,
        typer.Option(
            "--workers", "-n", min=1, help="As pytest's -n, to check limits against. Default: one a core."
        ),
    ] = None,
) -> None:
    """Say what a test run would use here, and what would stop it. Starts nothing."""
    from rich.console import Console
    from rich.text import Text

    from seamkit.adoption.doctor import diagnose
    from seamkit.config.project import Project

    console = Console(soft_wrap=True)
    has_problem = False
    for found in diagnose(Project.find(required=False), workers or os.cpu_count() or 1):
        if found.status == "problem":
            has_problem = True
        text = indent(found.text, " " * 8).lstrip()
        console.print(
            Text.assemble((f"{found.status:8}", _COLOURS[found.status]), f"{found.subject}: {text}")
        )
    raise typer.Exit(1 if has_problem else 0)


class Part(StrEnum):
    """What `--only` can name."""

    IMAGES = "images"
    NATIVE = "native"


def pin(
    paths: Annotated[
        list[Path] | None, typer.Argument(help="Compose files, or folders of them. Default: the project's.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Change nothing; fail on an unpinned image or a missing healthcheck. Offline."
        ),
    ] = False,
    missing: Annotated[
        bool, typer.Option("--missing", help="Pin only the images that have no digest.")
    ] = False,
    only: Annotated[
        Part | None, typer.Option(help="Refresh only the images, or only the native locks.")
    ] = None,
) -> None:
    """Pin images to the digests that their tags have today, and refresh the native locks."""
    from rich.console import Console

    from seamkit.adoption import pinning
    from seamkit.config.project import Project

    if only is Part.NATIVE and (paths or check or missing):
        raise typer.BadParameter("paths, --check and --missing concern images", param_hint="--only native")
    project = Project.find(required=only is Part.NATIVE)
    progress = Console(stderr=True)
    problems: list[str] = []
    if only is not Part.NATIVE:
        files = pinning.compose_files(paths) if paths else pinning.files_with_images(project)
        if check:
            findings = list(pinning.check(files))
            _print_lines(map(pinning.describe, findings))
            print(f"{len(findings)} finding(s) in {len(files)} file(s)")
            raise typer.Exit(1 if findings else 0)
        with progress.status("Asking the registries"):
            changed, problems = pinning.pin(files, keep_pinned=missing)
        _print_lines(f"{image.where}: {pinned}" for image, pinned in changed.items())
        _print_lines(problems)
        print(f"{len(changed)} pin(s) changed in {len(files)} file(s); {len(problems)} problem(s)")
    wants_everything = not (only or paths or missing)
    if only is Part.NATIVE or (wants_everything and project.settings.native_locks):
        with progress.status("Resolving the native locks"):
            lines = list(pinning.refresh_locks(project))
        print("\n".join(lines) or "No configured service has a native lock.")
    elif wants_everything:
        print("The native locks are those that seamkit ships. For your own: seamkit pin --only native")
    raise typer.Exit(1 if problems else 0)
