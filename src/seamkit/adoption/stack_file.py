"""Writes the compose file of `seamkit init --compose`, and finds where it no longer fits the configuration.

Its first line holds a checksum of the rest, so a file that the user has edited is never overwritten.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from seamkit.adoption.user_files import COMPOSE_FILE_NAMES, ComposeFile, UserFile
from seamkit.config.limits import Unreadable
from seamkit.config.project import Project
from seamkit.config.yaml_reader import one_line, read_values
from seamkit.core.findings import Finding
from seamkit.core.pyproject import find_table
from seamkit.providers.compose.files import read_profile, without_variables
from seamkit.providers.compose.plain import KEY_LABEL, has_place_in_stack, stack_document
from seamkit.providers.docker import STACK_FILE
from seamkit.runtime.catalog import load_services

_INCLUDE = f"include: [{STACK_FILE}]"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Compose reads more words as numbers than PyYAML does, such as `1e3`. This puts them in quotes.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.]?\d"), list("-+.0123456789"))


def write_stack(project: Project) -> Iterator[str]:
    """Write the stack's file, and a compose.yaml where there is none. Yield the lines to print."""
    yield renew(project)
    for image in ComposeFile(project.root / STACK_FILE).images():
        if not image.is_pinned:
            yield f"Note: {image.reference} has no digest. Run `seamkit pin`."
    for key, service in load_services(project).items():
        if service.has_server and not has_place_in_stack(service):
            yield f"Note: {key} has no profile of seamkit's, so it is not in that file. pytest starts it."
    own = _users_files(project)
    if not own:
        UserFile(project.root / "compose.yaml", missing_ok=True).save(f"{_INCLUDE}\n")
        yield "Wrote compose.yaml. Start the servers with: docker compose --profile integ up --wait"
    elif STACK_FILE not in (path.name for file in own for path in file.referenced_files()):
        yield f"Kept {own[0].path.name} as it is. Add this line to it, or the name to its `include` list:"
        yield _INCLUDE


def renew(project: Project) -> str:
    """Make the stack's file fit the configuration, unless the user has edited it. Say what was done."""
    file = UserFile(project.root / STACK_FILE, missing_ok=True)
    document = _wanted_document(project)
    text = _with_checksum(yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=200))
    old = file.text.replace("\r\n", "\n")
    if old == text:
        return f"Kept {STACK_FILE} as it is."
    if old and old != _with_checksum(old.partition("\n")[2]):
        return f"Kept {STACK_FILE}, because it was edited. Delete it to have it written anew."
    file.save(text)
    return f"Wrote {STACK_FILE}."


def misfits(file: ComposeFile) -> Iterator[Finding]:
    """Find the services in which a stack's file differs from its project. Keys that the user added pass."""
    wanted = _wanted_document(Project.find(file.path.parent))
    try:
        written = read_values(file.text)
    except Unreadable as error:
        raise file.unusable(one_line(error)) from None
    for section in ("services", "networks", "configs"):
        entries = {name: _table(entry) for name, entry in _table(written.get(section)).items()}
        problems = {
            name: "is no longer configured"
            for name, entry in entries.items()
            if KEY_LABEL in _table(entry.get("labels")) and name not in wanted.get(section, {})
        }
        for name, entry in wanted.get(section, {}).items():
            if name not in entries:
                problems[name] = "is missing"
            elif keys := [key for key, value in entry.items() if entries[name].get(key) != value]:
                problems[name] = f"differs from the configuration in: {', '.join(keys)}"
        for name, problem in problems.items():
            message = f"{name} {problem}. Run `seamkit init --compose`."
            yield Finding(str(file.path), 0, "ERR_COMPOSE_STALE", message)


def _wanted_document(project: Project) -> Any:
    # From the table, since the settings would give the variable of whoever writes the file.
    _, table = find_table(project.root) or (None, {})
    shipped = read_profile("relay", project.settings)["services"]["relay"]["image"]
    return stack_document(
        filter(has_place_in_stack, load_services(project).values()),
        f"${{SEAMKIT_RELAY_IMAGE:-{table.get('relay_image') or without_variables(shipped)}}}",
        taken={name for file in _users_files(project) for name in file.services},
    )


def _users_files(project: Project) -> list[ComposeFile]:
    """The root's compose files and those that they name, without seamkit's."""
    overrides = [name.replace(".", ".override.") for name in COMPOSE_FILE_NAMES]
    paths = [project.root / name for name in (*COMPOSE_FILE_NAMES, *overrides)]
    files: list[ComposeFile] = []
    for path in paths:
        if path.is_file() and path.name != STACK_FILE:
            files.append(ComposeFile(path))
            paths += {named.resolve() for named in files[-1].referenced_files()}.difference(paths)
    return files


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _with_checksum(body: str) -> str:
    checksum = hashlib.sha256(body.encode()).hexdigest()[:8]
    return f"# `seamkit init --compose` writes this from [tool.seamkit]. Checksum: {checksum}\n{body}"
