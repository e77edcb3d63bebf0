"""`seamkit init`: adds `[tool.seamkit]` to a project. A table that exists is left as it is."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from textwrap import wrap
from typing import Any

from seamkit.adoption.project_files import ProjectFiles, is_for_tests
from seamkit.adoption.proposal import propose
from seamkit.adoption.user_files import PyprojectFile
from seamkit.config.project import Project
from seamkit.gates.lint.services import ServiceTypes, propose_seams
from seamkit.runtime.catalog import load_services

#: A seam with more paths than this gets the folders above them.
_MOST_PATHS = 8


def find_root(folder: Path) -> Path:
    """Return the folder whose pyproject.toml gets the table, when `init` is run in `folder`."""
    for inner, outer in pairwise((folder, *folder.parents)):
        if (inner / "pyproject.toml").exists() or (inner / ".git").exists() or outer == Path.home():
            break
        # A new file here would hide the project's own from uv, and its services from the tests.
        if PyprojectFile(outer / "pyproject.toml", missing_ok=True).values:
            return outer
    if PyprojectFile(folder / "pyproject.toml", missing_ok=True).table:
        return folder
    # pytest would never see a table above the project that has all the tests.
    files = ProjectFiles(folder, {})
    projects = {path.parent for path in files.paths if path.name == "pyproject.toml"}
    nearest = {next((above for above in test.parents if above in projects), Path()) for test in files.tests}
    return folder / nearest.pop() if len(nearest) == 1 else folder


def configure(files: ProjectFiles, types: Sequence[str]) -> Iterator[str]:
    """Add services of these types, or those that the tests need. Yield the lines to print."""
    pyproject = PyprojectFile(files.root / "pyproject.toml", missing_ok=True)
    existing = pyproject.table or {}
    # An earlier `init` that found no service may have written `allow_docker` alone.
    if existing.keys() - {"allow_docker"}:
        load_services(Project.from_table(files.root, existing))  # Raises if the table is invalid.
        yield "Kept [tool.seamkit] as it is." + (" Add further services to it by hand." if types else "")
        return
    proposal = propose(files, types)
    project = Project.from_table(files.root, proposal.table)
    load_services(project)
    pyproject.add_table(proposal.table | {"seams": _seams(project, files)} | existing, proposal.comment)
    if keys := ", ".join(draft.key for draft in proposal.drafts):
        yield f"Added [tool.seamkit] to pyproject.toml, with the fixtures: {keys}. Each value comes from:"
        yield from (line[:200] for line in proposal.sources())
    else:
        yield "Found no service that the tests need. Name each one: seamkit init --service TYPE"
    for note in dict.fromkeys(proposal.notes):
        yield from wrap(
            " ".join(f"Note: {note}".split()), 200, subsequent_indent="  ", break_on_hyphens=False
        )


def _seams(project: Project, files: ProjectFiles) -> list[dict[str, Any]]:
    """Return the seams as folders and patterns, so that they also hold the files that are added later."""
    proposed = propose_seams(project) if project.settings.services else []
    if owner := ServiceTypes(project).migrations_owner():
        # A folder of migrations may have none yet.
        paths = (path for path in files.python if path.match("migrations/*") or path.match("alembic/env.py"))
        schema = [path for path in paths if not is_for_tests(path)]
        proposed.append({"paths": schema, "service": owner, "risk": "high", "reason": "Changes the schema"})
    seams: dict[tuple[str, str], dict[str, Any]] = {}
    held: set[Path] = set()
    for seam in sorted(proposed, key=lambda seam: seam["risk"] != "high"):
        own = seams.setdefault((seam["service"], seam["risk"]), seam | {"paths": set()})["paths"]
        for path in (path for path in map(Path, seam["paths"]) if held.isdisjoint(path.parents)):
            own.add(path.parent if path.suffix == ".py" and path.parent.name else path)
        held |= own if seam["risk"] == "high" else set()
    return [seam | {"paths": _as_patterns(seam["paths"])} for seam in seams.values() if seam["paths"]]


def _as_patterns(paths: set[Path]) -> list[str]:
    """Return a few patterns that hold all the paths."""
    outermost = {path for path in paths if paths.isdisjoint(path.parents)}
    # As each application of a Django project has its `migrations`.
    alike = {path: path.parent.parent / "*" / path.name for path in outermost if len(path.parts) > 1}
    counts = Counter(alike.values())
    patterns = {alike[path] if counts[alike.get(path, path)] > 2 else path for path in outermost}
    depth = max(len(path.parts) for path in patterns)
    if len(patterns) <= _MOST_PATHS or depth == 1:
        return sorted(path.as_posix() for path in patterns)
    return _as_patterns({path.parent if len(path.parts) == depth else path for path in outermost})
