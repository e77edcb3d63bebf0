"""Reads the servers and variables of a project's compose files, env files, and tox and pytest settings."""

import io
import re
from collections.abc import Iterable, Iterator
from configparser import ConfigParser
from configparser import Error as IniError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from seamkit.adoption.clues import UNKNOWN, Job, container, expand
from seamkit.adoption.project_files import (
    ProjectFiles,
    command_text,
    is_for_tests,
    items,
    line_of,
    read_yaml,
    table,
    text,
)
from seamkit.adoption.user_files import COMPOSE_FILE_NAMES
from seamkit.config.env_files import is_env_file
from seamkit.core.errors import ConfigError
from seamkit.egress.endpoints import built_in_traits
from seamkit.spi.draft import StartedServer, Variable

_USUAL_FOLDERS = ("docker", "tests", ".devcontainer")


@dataclass
class ComposeProject:
    """One compose file with its override. Each table has the services' names as its keys."""

    where: str
    servers: dict[str, StartedServer] = field(default_factory=dict)
    #: The variables of the services that run the project's own code.
    applications: dict[str, dict[str, Variable]] = field(default_factory=dict)
    depends_on: dict[str, list[str]] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)

    def started_by(self, words: Iterable[str]) -> list[str]:
        """Return the services that `compose up` starts when it is given these words."""
        wanted = [name for name in words if name in self.depends_on] or list(self.depends_on)
        for name in wanted:
            wanted += [other for other in self.depends_on.get(name, ()) if other not in wanted]
        return wanted

    def as_job(self) -> Job:
        """Return the job for which the file stands in a project with no CI. Services for tests lead."""
        variables: dict[str, Variable] = {}
        for name in sorted(self.applications, key=lambda name: "test" not in name):
            variables = self.applications[name] | variables
        servers = sorted(self.servers.values(), key=lambda server: "test" not in server.host)
        return Job(self.where, tuple(servers), variables)


def find_compose_projects(files: ProjectFiles, notes: list[str]) -> list[ComposeProject]:
    """Read the compose files, those for tests first. Only the root's own file must be readable."""
    paths = [
        path
        for folder in dict.fromkeys((files.folder, *files.folders_up, *map(Path, _USUAL_FOLDERS)))
        for path in files.glob(folder, "*compose*.y*ml")
        if not _FOR_ANOTHER_MACHINE.search(path.name) and not re.search(r"\.(override|seamkit)\.", path.name)
    ]
    projects = []
    for path in sorted(paths, key=lambda path: (not is_for_tests(path), path.name not in COMPOSE_FILE_NAMES)):
        try:
            projects.append(read_compose(files, [path]))
        except ConfigError as error:
            if str(path) in COMPOSE_FILE_NAMES:
                raise
            notes.append(f"Passed over a file: {error.cause}")
    return projects


def read_compose(files: ProjectFiles, paths: list[Path]) -> ComposeProject:
    """Read the compose project of those files, each of which adds to those before it."""
    first = paths[0]
    if len(paths) == 1:
        paths = [first, first.with_name(f"{first.stem}.override{first.suffix}")]
    # A fresh clone has only the example, which its README says to copy.
    dotenvs = (read_dotenv(files, first.with_name(f".env{end}")) for end in ("", ".example", ".sample"))
    known = next(filter(None, dotenvs), {})
    parts: dict[str, list[tuple[Path, dict[str, Any]]]] = {}
    for path in paths:
        for name, service in table(read_yaml(files, path).get("services")).items():
            parts.setdefault(name, []).append((path, table(service)))
    project = ComposeProject(str(first))
    for name, layers in parts.items():
        merged = {key: value for _, service in layers for key, value in service.items()}
        variables: dict[str, Variable] = {}
        for path, service in layers:
            variables |= _service_variables(files, path, service, known)
        needs = merged.get("depends_on")
        project.depends_on[name] = [*table(needs)] or [*map(text, items(needs))]
        # Nothing from `.env` is filled in here: a password may be among the words.
        command = project.commands[name] = expand("", command_text(merged.get("command")), "", {}).value
        image = merged.get("image")
        volumes = [_joined(entry, "source") for _, layer in layers for entry in items(layer.get("volumes"))]
        scripts, options = read_mounts(files, first.parent, volumes)
        where = next((f"{path}:{line_of(image)}" for path, layer in reversed(layers) if "image" in layer), "")
        if "build" in merged:
            image, where, copied = _built_from(files, first.parent, merged["build"])
            scripts += copied
        written = [text(image), *(_joined(entry, "published") for entry in items(merged.get("ports")))]
        image, *ports = (expand("", entry, "", known).value for entry in written)
        server = container(image, where, ports, variables=variables, init_scripts=scripts, host=name)
        has_a_type = any(server.matches(traits.images) for traits in built_in_traits().values())
        if not has_a_type and ("build" in merged or not image or server.matches("python|uv")):
            project.applications[name] = variables
        else:
            project.servers[name] = replace(server, command=command + options)
    return project


def _built_from(files: ProjectFiles, folder: Path, build: object) -> tuple[str, str, tuple[Path, ...]]:
    """Return a Dockerfile's base image, its place and its init scripts, for a server that is built."""
    context = folder / text(table(build).get("context", build))
    path = files.relative(context / (text(table(build).get("dockerfile")) or "Dockerfile"))
    bases = [(found[1], where) for found, where in files.search(r"(?im)^FROM\s+(?:--\S+\s+)?(\S+)", [path])]
    copies = files.search(r"(?im)^(?:ADD|COPY)\s+(?:--\S+\s+)*(\S+)\s+/docker-entrypoint-initdb", [path])
    image, where = bases[-1] if bases and build else ("", "")
    return image, where, tuple(file for found, _ in copies for file in files.at(context / found[1]))


def _service_variables(
    files: ProjectFiles, path: Path, service: dict[str, Any], known: dict[str, Variable]
) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for entry in items(service.get("env_file")):
        if name := text(table(entry).get("path", entry)):
            found |= read_dotenv(files, files.relative(path.parent / name))
    given = service.get("environment")
    entries = [(name, text(value), name) for name, value in table(given).items()]
    for scalar in map(text, items(given)):
        name, equals, value = scalar.partition("=")
        if equals:
            entries.append((name, value, scalar))
    for name, value, scalar in entries:
        found[name] = expand(name, value, f"{path}:{line_of(scalar)}", known)
    return found


def _joined(entry: object, outer: str) -> str:
    """Return a port or a mount in its short form, `outer:target`."""
    return text(entry) or f"{table(entry).get(outer)}:{table(entry).get('target')}"


def read_mounts(files: ProjectFiles, folder: Path, mounts: Iterable[str]) -> tuple[tuple[Path, ...], str]:
    """Return the scripts that a container runs at its first start, and the text of its option files."""
    scripts: dict[str, Path] = {}
    options = ""
    for mount in mounts:
        # What cannot be told at the start of a path is the working folder, as in `$PWD/init`.
        source, _, target = re.sub(r"^(\0|\$\{?PWD\}?)/", "", mount).replace(UNKNOWN, "_").partition(":")
        path = files.relative(folder / source)
        if target.startswith("/docker-entrypoint-initdb.d"):
            scripts |= {f"{target}/{file.name}": file for file in files.at(path)}
        elif re.search(r"\.co?nf\b|/conf\.d", target):
            options += "".join("\n" + re.sub("#.*", "", files.text(file)) for file in files.at(path))
    return tuple(scripts[name] for name in sorted(scripts)), options


_EXAMPLE_NAME = re.compile(r"(.*\.)?env[._-](example|sample|template)")
_EXAMPLE = re.compile(r"example|sample|template|dist\b")
#: Files that describe another machine than the one on which tests run.
_FOR_ANOTHER_MACHINE = re.compile(r"prod|stag|deploy|release")
_PYTEST_SECTIONS = {
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}


def read_dotenv(files: ProjectFiles, path: Path) -> dict[str, Variable]:
    """Read one env file. Its variables are private unless its name calls it an example."""
    found: dict[str, Variable] = {}
    for binding in parse_stream(io.StringIO(files.text(path))):
        if binding.key and binding.value is not None:
            raw = binding.original.string
            line = binding.original.line + raw[: len(raw) - len(raw.lstrip())].count("\n")
            value = expand(binding.key, binding.value, "", found).value
            found[binding.key] = Variable(
                binding.key, value, f"{path}:{line}", not _EXAMPLE.search(path.name)
            )
    return found


def dotenv_variables(files: ProjectFiles) -> Iterator[Variable]:
    """Yield the variables of all env files: those for tests first, and the examples last."""
    paths = [
        path
        for folder in dict.fromkeys((files.folder, *files.folders_up, files.folder / "tests"))
        for path in files.glob(folder, "*env*")
        if (is_env_file(path.name) or _EXAMPLE_NAME.fullmatch(path.name))
        and not _FOR_ANOTHER_MACHINE.search(path.name)
    ]
    for path in sorted(paths, key=lambda path: (not is_for_tests(path), bool(_EXAMPLE.search(path.name)))):
        yield from read_dotenv(files, path).values()


def _ini_sections(files: ProjectFiles, path: Path) -> dict[str, dict[str, str]]:
    """Return the sections of an INI file, as far as it can be read."""
    parser = ConfigParser(interpolation=None, strict=False)
    with suppress(IniError):
        parser.read_string(files.text(path))
    return {name: dict(parser[name]) for name in parser.sections()}


def pytest_settings(files: ProjectFiles) -> tuple[dict[str, Any], Path]:
    """Return pytest's settings with their names in lower case, and the file that has them."""
    in_toml = files.pyproject.get("tool", {}).get("pytest", {})
    for name, section in _PYTEST_SECTIONS.items():
        if in_toml and "pytest" not in name:  # pyproject.toml comes before tox.ini and setup.cfg.
            break
        for path in (files.folder / name, Path(name)):
            if found := _ini_sections(files, path).get(section):
                return found, path
    table = in_toml.get("ini_options", in_toml)
    return {name.lower(): value for name, value in table.items()}, Path("pyproject.toml")


def pytest_variables(files: ProjectFiles) -> Iterator[tuple[Variable, bool]]:
    """Yield each variable that pytest-env sets, and whether it overwrites one that is set already."""
    settings, path = pytest_settings(files)
    entries = settings.get("env", [])
    for entry in entries.splitlines() if isinstance(entries, str) else entries:
        if found := re.fullmatch(r"\s*((?:[DR]:)*)(\w+)\s*=\s*(.*)", str(entry)):
            yield _variable_in(files, path, found[2], found[3]), "D:" not in found[1]
    for name, value in files.pyproject.get("tool", {}).get("pytest_env", {}).items():
        entry = value if isinstance(value, dict) else {"value": value}
        variable = _variable_in(files, Path("pyproject.toml"), name, str(entry.get("value", "")))
        yield variable, not entry.get("skip_if_set")


def tox_variables(files: ProjectFiles) -> Iterator[tuple[Variable, str]]:
    """Yield the variable of every `setenv` line, with the environments to which it is limited, or ""."""
    path = Path("tox.ini")
    for name, section in _ini_sections(files, path).items():
        for line in (section.get("setenv") or section.get("set_env") or "").splitlines():
            if found := re.fullmatch(r"\s*(?:([\w,!{}.-]+):\s*)?(\w+)\s*=\s*(.*)", line):
                value = re.sub(r"\{[^{}]*\}", UNKNOWN, re.sub(r"\{env:\w+:([^{}]*)\}", r"\1", found[3]))
                yield _variable_in(files, path, found[2], value), found[1] or name.partition(":")[2]


def _variable_in(files: ProjectFiles, path: Path, name: str, value: str) -> Variable:
    return Variable(name, value, files.first(rf"\b{re.escape(name)}\s*=", [path]) or str(path))
