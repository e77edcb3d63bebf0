"""The two versions of a project that a rehearsal compares: which migrations differ, and a copy of each.

Nothing runs in the work tree itself, so nothing is written there. git is only read, through an index of
our own. Both copies also get what git ignores, such as `.env` and `node_modules`, since code may need it.
"""

import json
import os
import re
import shutil
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from seamkit.config.project import Project
from seamkit.gates.changes import Changes, git, same_code
from seamkit.gates.paths import Layout, matches
from seamkit.runtime.catalog import load_service
from seamkit.sql.sqlfiles import CODE_SUFFIXES, MIGRATION_CODE
from seamkit.sql.step_site.sitecustomize import is_installed, is_left_by_tests
from seamkit.sql.steps import Step

#: An ignored file above this size is linked, as ignored folders are.
_LARGEST_COPY = 2**20
_PROSE = (".md", ".rst", ".adoc")


@dataclass(frozen=True)
class ChangedMigrations:
    """What a change does to one service's migrations."""

    key: str
    #: The changed files, which include pyproject.toml if the steps themselves have changed.
    files: list[str]
    #: Whether one of the files may be a program's.
    concerns_programs: bool
    is_new_service: bool
    base_has_seed: bool


def changed_migrations(project: Project, changes: Changes) -> list[ChangedMigrations]:
    """The Postgres and MySQL services whose migrations differ from the base's. It runs none of them."""
    layout, found = Layout(project), []
    paths = [
        path for path in sorted(changes.files) if not (layout.is_excluded(path) or path.endswith(_PROSE))
    ]
    for key, table in project.settings.services.items():
        if table.get("type", key) not in ("postgres", "mysql"):
            continue
        config: Any = load_service(key, table, project).config
        folders = [step.path for step in config.migrations if step.path]
        of_folders = [path for path in paths if matches(path, folders)]
        of_programs = [
            path for path in paths if path not in of_folders and _is_a_programs(project, key, config, path)
        ]
        files = [path for path in sorted(of_folders + of_programs) if _differs(changes, path)]
        old = _base_table(changes, key) if "pyproject.toml" in changes.files else table
        is_adopted = old is None and config.django
        if is_adopted or (old or {}).get("migrations") != table.get("migrations"):
            files.append("pyproject.toml")
        if files:
            concerns_programs = not set(files).isdisjoint(of_programs)
            found.append(
                ChangedMigrations(key, files, concerns_programs, old is None, bool(old and old.get("seed")))
            )
    return found


def _base_table(changes: Changes, key: str) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError):
        document = tomllib.loads(changes.versions("pyproject.toml")[0].decode("utf-8-sig"))
        return dict(document["tool"]["seamkit"]["services"][key])
    return None


def _differs(changes: Changes, path: str) -> bool:
    """As for the gate's other rules, comments and layout in Python are no change. A new name is one."""
    old, new = changes.versions(path)
    is_same = old == new or (path.endswith(".py") and same_code(old, new))
    return not is_same or changes.files[path].old_path not in (path, None)


def _is_a_programs(project: Project, key: str, config: Any, path: str) -> bool:
    """Whether the file may be a migration that one of the service's programs runs. In doubt it is."""
    layout, file = Layout(project), project.root / path
    programs = [step for step in config.migrations if step.is_program]
    if any(matches(path, step.inputs) or _is_named_by(step, project.root, path) for step in programs):
        return not layout.is_test_code(path)
    owners = {layout.migration_owner(path)} - {None} or {seam.service for seam in layout.seams_of(path)}
    is_anothers = bool(owners & _sql_keys(project)) and key not in owners
    is_a_seed = matches(path, (step.path for step in config.seed if step.path))
    if not (programs or config.django) or is_anothers or is_a_seed or layout.is_test_code(path):
        return False
    if layout.is_migration(path) or (
        file.suffix != ".py" and matches(path, project.settings.gate.migrations)
    ):
        return True
    if programs and file.suffix == ".sql":
        return True
    # A file that has been deleted is known by those that are left beside it.
    like = [file] if file.is_file() else file.parent.glob(f"*{file.suffix}")
    return file.suffix in CODE_SUFFIXES and any(MIGRATION_CODE.search(other.read_bytes()) for other in like)


def _sql_keys(project: Project) -> set[str]:
    return {
        key
        for key, table in project.settings.services.items()
        if table.get("migrations") or table.get("django")
    }


def _is_named_by(step: Step, root: Path, path: str) -> bool:
    """Whether the step, or a file that it names, names this file or a folder above it."""
    command = step.command if isinstance(step.command, str) else " ".join(step.command or ())
    names = set(re.findall(r"[\w./-]+", command or (step.call or "").partition(":")[0]))
    modules = {f"{top}{name.replace('.', '/')}.py" for name in names for top in ("", "src/")}
    scripts = [name for name in names | modules if not name.startswith("/") and (root / name).is_file()]
    for script in scripts:
        text = (root / script).read_text("utf-8", "replace")
        if script.endswith(".py"):
            imported = " ".join(re.findall(r"(?m)^\s*(?:from|import) .*", text))
            if path.endswith(".py") and PurePosixPath(path).stem in re.findall(r"\w+", imported):
                return True
            text = " ".join(re.findall(r"""["']([^"'\s]+)["']""", text))
        folder = PurePosixPath(script).parent
        names |= {
            str(top / name) for name in re.findall(r"[\w./-]+", text) for top in (folder, PurePosixPath())
        }
    return matches(
        path, {name for name in (*names, *scripts) if name.strip("./") and name[0] != "/"} - {"src"}
    )


class Trees:
    """Copies the whole repository twice into `folder`, because a project may read files beside it."""

    def __init__(self, project: Project, commit: str, folder: Path) -> None:
        self._top = Path(os.fsdecode(git(project.root, "rev-parse", "--show-toplevel").rstrip(b"\n")))
        self._inside = project.root.resolve().relative_to(self._top)
        self.old, self.new = folder / "base", folder / "change"
        _check_out(self._top, commit, self.old, folder / "index")
        for name in _listed(self._top, "--cached", "--others"):
            _copy(self._top / name, self.new / name)
        own = [project.root / project.settings.artifacts, project.settings.state, project.settings.cache]
        for name in _listed(self._top, "--others", "--ignored", "--directory"):
            source = self._top / name
            if not (any(map(is_left_by_tests, name.parts)) or any(map(source.is_relative_to, own))):
                for tree in (self.old, self.new):
                    _bring_ignored(source, tree / name)

    def root_in(self, tree: Path) -> Path:
        """The project's root in one of the copies."""
        return tree / self._inside

    def python_path(self, tree: Path) -> str:
        """A PYTHONPATH that finds the project's packages in the copy, however they are installed."""
        own = Path(__file__).parents[2]
        given = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        folders = [folder.resolve() for folder in (*map(Path, sys.path[1:]), *_installed_sources())]
        moved = [
            str(tree / folder.relative_to(self._top))
            for folder in folders
            if folder.is_relative_to(self._top) and folder != own and not is_installed(str(folder))
        ]
        return os.pathsep.join(dict.fromkeys([*moved, *given]))


def _installed_sources() -> Iterator[Path]:
    """The folders from which packages were installed, whether or not as editable."""
    for entry in sys.path:
        for record in Path(entry).glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                origin = json.loads(record.read_bytes())
                if "dir_info" in origin:
                    folder = Path(unquote(urlsplit(origin["url"]).path))
                    has_layout = (folder / "src").is_dir() and not (folder / "src" / "__init__.py").exists()
                    yield folder / "src" if has_layout else folder


def _listed(repository: Path, *kinds: str) -> list[Path]:
    names = git(repository, "ls-files", "-z", "--exclude-standard", *kinds).split(b"\0")
    return [Path(os.fsdecode(name)) for name in dict.fromkeys(names) if name]


def _check_out(repository: Path, commit: str, target: Path, index: Path) -> None:
    """Write a commit's files to `target`, with those of each submodule that is checked out."""
    target.mkdir(parents=True, exist_ok=True)
    git(repository, "read-tree", "--no-sparse-checkout", "--no-recurse-submodules", commit, index=index)
    git(repository, "checkout-index", "--all", f"--prefix={target}/", index=index)
    entries = git(repository, "ls-files", "-z", "--stage", index=index).split(b"\0")
    index.unlink(missing_ok=True)
    for entry in entries:
        details, _, name = os.fsdecode(entry).partition("\t")
        if details.startswith("160000") and (repository / name / ".git").exists():
            _check_out(repository / name, details.split()[1], target / name, index)


def _copy(source: Path, target: Path) -> None:
    if source.is_symlink() or source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)
    elif (source / ".git").exists():
        for name in _listed(source, "--cached", "--others"):
            _copy(source / name, target / name)


def _bring_ignored(source: Path, target: Path) -> None:
    # A folder that the copy lacks belongs to the other version, where it would be taken for a package.
    if os.path.lexists(target) or not target.parent.is_dir() or target.parent.is_symlink():
        return
    if source.is_file() and source.stat().st_size <= _LARGEST_COPY:
        shutil.copy2(source, target)
    else:
        target.symlink_to(source)
