"""The flake of `seamkit init --flake`, and the workflow of `seamkit init --ci`.

Both make an environment from nothing, with the same commands: the project's own packages, and seamkit from
where the user installed it. seamkit is never asked for by its bare name, which on an index could be anyone's.
"""

import json
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.resources import files as package_files
from pathlib import Path
from textwrap import indent
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from seamkit.adoption import pinning
from seamkit.adoption.project_files import ProjectFiles
from seamkit.config.project import Project
from seamkit.config.validation import invalid
from seamkit.contracts.partners import find_partners
from seamkit.core.errors import ConfigError
from seamkit.core.urls import without_login
from seamkit.providers.docker import STACK_FILE
from seamkit.runtime.catalog import load_services

_PYTHONS = ("3.11", "3.12", "3.13", "3.14")
_UNKNOWN_SOURCE = "file:///path/to/seamkit"
_COMPOSE = f"docker compose -f {STACK_FILE} --profile integ"
#: A requirement that says where seamkit comes from, as a URL, a path or a table of uv's or Poetry's.
_PINS_SEAMKIT = re.compile(r"(?im)seamkit(\[.*\])?\s*@|^(-e |[./]|[\w+]+:/).*seamkit|^\s*seamkit\s*=\s*\{")
#: The extensions of Postgres outside contrib that nixpkgs has under their own names.
_NIX_EXTENSIONS = re.compile(
    "postgis|pgrouting|hypopg|pgaudit|pgmq|pgtap|rum|pg_(bigm|cron|hint_plan|ivm|partman|repack|uuidv7)"
)


def write_flake(project: Project, files: ProjectFiles) -> Iterator[str]:
    """Write a `flake.nix` whose shell has the servers and the project's environment. Yields what to print."""
    path = project.root / "flake.nix"
    if path.exists():
        yield "Kept flake.nix as it is."
        return
    servers, lacking = _nix_servers(project)
    # The hook runs each time that the shell is entered, so it speaks only of errors.
    commands = _install_commands(project, files)
    install = " &&\n".join(command.replace("uv ", "uv --quiet ", 1) for command in commands)
    hook = {"flake": shlex.quote(str(path.relative_to(project.repository))), "install": install}
    text = _template(
        "flake.nix",
        python="python" + _python_version(files).replace(".", ""),
        servers=" ".join(servers),
        binaries="pinned" if lacking else "path",
        **{name: value.replace("''", "'''").replace("${", "''${") for name, value in hook.items()},
    )
    yield _write(project, path, text)
    yield "Nix sees only the files that git knows. Run `git add flake.nix`, `nix develop`, and then `pytest`."
    if lacking:
        yield f"Note: the shell cannot have the server of {lacking[0]}, so seamkit downloads the servers."
    yield from _source_notes(project)


def write_workflow(project: Project, files: ProjectFiles, *, compose: bool) -> Iterator[str]:
    """Write a workflow for GitHub Actions at the repository's top. Yields what to print."""
    folder = project.root.relative_to(project.repository)
    working_directory = json.dumps(str(folder))
    path = project.repository / ".github/workflows/seamkit.yaml"
    # Each project of a monorepo gets a workflow of its own.
    earlier = re.findall("working-directory: (.*)", files.text(path))
    if path.exists() and working_directory not in (earlier or ['"."']):
        path = path.with_stem("-".join(["seamkit", *(folder.parts or ["top"])]))
    if path.exists():
        yield f"Kept {os.path.relpath(path, project.root)} as it is."
        return
    # A development compose file that was never pinned should not fail the first run.
    commands = [] if any(pinning.check(pinning.files_with_images(project))) else ["seamkit pin --check"]
    if find_partners(project):
        commands.append("seamkit contracts check --format github")
    has_stack = compose and any(service.has_server for service in load_services(project).values())
    if has_stack:
        commands.append(f"{_COMPOSE} up --wait")
    cache = project.settings.cache_dir
    text = _template(
        "workflow.yaml",
        name=json.dumps(f"Integration tests of {folder}" if folder.parts else "Integration tests"),
        folder=working_directory,
        python=_python_version(files),
        cache=json.dumps(os.path.relpath(cache, project.repository) if cache else "~/.cache/seamkit"),
        key=path.stem,
        install="\n".join(_install_commands(project, files)),
        steps="\n".join(f"- run: {command}" for command in [*commands, "pytest --seamkit-coverage"]),
        report=shlex.quote(str(project.settings.artifacts / "report.html")),
        artifacts=json.dumps(str(folder / project.settings.artifacts)),
    )
    if has_stack:
        text += indent(f"- if: always()\n  run: {_COMPOSE} down --volumes\n", " " * 6)
    yield _write(project, path, text)
    yield from _source_notes(project)


def needed_extras(project: Project) -> dict[str, str]:
    """The modules that the project's services need, each with the extra that brings it."""
    needs = {"schemathesis": "contracts"} if find_partners(project) else {}
    for service in load_services(project).values():
        needs |= service.requires
        if getattr(service.config, "hosts", None) or getattr(service.config, "starttls", None):
            needs.setdefault("cryptography", "tls")
    return needs


def _nix_servers(project: Project) -> tuple[list[str], list[str]]:
    """The servers as Nix expressions, and the keys of the services that they cannot serve."""
    extensions: defaultdict[str, set[str]] = defaultdict(set)
    chosen: dict[str, str] = {}
    lacking = []
    for key, service in load_services(project).items():
        for pattern in service.traits.nix_packages:
            package = pattern.format(version=getattr(service.config, "version", ""))
            if chosen.setdefault(pattern, package) != package:  # PATH has room for one version.
                lacking.append(key)
            wanted = getattr(service.config, "extensions", ()) if package.startswith("postgresql") else ()
            extensions[package].update(filter(None, map(_nix_extension, wanted)))
        if service.toolchains() and not service.traits.nix_packages:
            lacking.append(key)
    servers = []
    for package, names in extensions.items():
        added = " ".join(f"p.{name}" for name in sorted(names))
        servers.append(f"({package}.withPackages (p: [ {added} ]))" if added else package)
    return servers, lacking


def _nix_extension(name: str) -> str | None:
    """The package of nixpkgs that has a Postgres extension. None for one of contrib."""
    if name.startswith(("postgis_", "address_standardizer")):
        return "postgis"
    if name == "vector":
        return "pgvector"
    return name if _NIX_EXTENSIONS.fullmatch(name) else None


def _python_version(files: ProjectFiles) -> str:
    """That of `.python-version`, else this Python's, else the oldest: the first that the project allows."""
    required = str(files.pyproject.get("project", {}).get("requires-python", ""))
    try:
        allowed = SpecifierSet(required)
    except InvalidSpecifier:
        raise invalid(f"requires-python cannot be {required!r}") from None
    named = "\n".join(files.text(folder / ".python-version") for folder in files.folders_up)
    running = "{}.{}".format(*sys.version_info)
    for version in (*re.findall(r"(?m)^[^#\d]*(3\.\d+)", named), running, *_PYTHONS):
        if version in _PYTHONS and any(f"{version}.{patch}" in allowed for patch in range(30)):
            return version
    raise invalid(f"requires-python is {required!r}, and seamkit runs on Python {', '.join(_PYTHONS)}")


def _install_commands(project: Project, files: ProjectFiles) -> list[str]:
    """The commands that fill the active environment, run in the project's root."""
    own = distribution("seamkit").metadata.get_all("Provides-Extra") or ()
    extras = ",".join(sorted({extra for extra in needed_extras(project).values() if extra in own}))
    name = f"seamkit[{extras}]" if extras else "seamkit"
    source = _source(project)
    if isinstance(source, Path):
        seamkit = f'"{name} @ file://$PWD/"{shlex.quote(os.path.relpath(source, project.root))}'
    else:
        seamkit = shlex.quote(f"{name} @ {source}")
    lists = [path for path in files.paths if re.fullmatch(r"[^/]*requirements[^/]*(/[^/]+)?\.txt", str(path))]
    if Path("poetry.lock") in files.paths:
        return ["uv tool run poetry install --all-extras", f"uv pip install {seamkit}"]
    if any((project.root / folder / "uv.lock").exists() for folder in files.folders_up):
        sync = "uv sync --locked --active --inexact --all-extras --all-groups"
        return [sync, f"uv pip install {seamkit}"]
    words = [word for path in lists for word in ("-r", str(path))]
    if "project" in files.pyproject:
        words += ["-r", "pyproject.toml", "--all-extras"]
    elif Path("setup.py") in files.paths:
        words += ["-r", "setup.py", "--all-extras"]
    if "build-system" in files.pyproject or Path("setup.py") in files.paths:
        words += ["-e", "."]
    words += [word for group in files.pyproject.get("dependency-groups", {}) for word in ("--group", group)]
    # uv refuses two addresses for one package.
    if words and any(_PINS_SEAMKIT.search(files.text(path)) for path in (Path("pyproject.toml"), *lists)):
        return [f"uv pip install {shlex.join(words)}", f"uv pip install {seamkit}"]
    # In one command, so that the address also serves a bare `seamkit` among the project's dependencies.
    return [" ".join(["uv pip install", *map(shlex.quote, words), seamkit])]


def _source(project: Project) -> str | Path:
    """Where this seamkit was installed from: a path inside the repository, or else a URL."""
    record = json.loads(distribution("seamkit").read_text("direct_url.json") or "{}")
    url: str = record.get("url", _UNKNOWN_SOURCE)
    if url.startswith("http"):
        url = without_login(url)
    if vcs := record.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := record.get("subdirectory"):
        return f"{url}#subdirectory={subdirectory}"
    path = Path(url2pathname(urlsplit(url).path))
    return path if url.startswith("file:") and path.is_relative_to(project.repository) else url


def _source_notes(project: Project) -> Iterator[str]:
    source = _source(project)
    remedy = "Put a git URL, or a wheel that you commit, in its place."
    if source == _UNKNOWN_SOURCE:
        yield f"Note: nothing records where seamkit was installed from, so that file has {source}. {remedy}"
    elif isinstance(source, str) and "file://" in source:
        yield f"Note: that file installs seamkit from {source}, which other machines lack. {remedy}"


def _template(file: str, **values: str) -> str:
    """Read a file of templates/, and put each value in place of its `@NAME@`, at that line's depth."""

    def fill(line: str) -> str:
        margin = "\n" + " " * (len(line) - len(line.lstrip()))
        return re.sub("@([A-Z]+)@", lambda name: values[name[1].lower()].replace("\n", margin), line)

    text = (package_files(__package__) / "templates" / file).read_text(encoding="utf-8")
    return "".join(map(fill, text.splitlines(keepends=True)))


def _write(project: Project, path: Path, text: str) -> str:
    name = os.path.relpath(path, project.root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError("INTEGRATION.FILE_UNUSABLE", f"cannot write {name}: {error}") from None
    return f"Wrote {name}."
