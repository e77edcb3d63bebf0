"""The inputs of migration programs, and the fingerprints that tell whether one has changed.

An input is a kind and a name with a space between them, such as "file shop/data.csv" or "variable TZ".
Names are relative to the project where they can be, so that two checkouts share their templates.
"""

import glob
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from seamkit.sql.step_site.sitecustomize import fingerprint, is_installed, is_left_by_tests

#: The input of a program that cannot be observed: every file of the project.
PROJECT = "project "
#: The input of a result that holds for one run of the tests only.
RUN = "run "
_PACKAGES = "{packages}"
_MACHINE_FOLDERS = ("/etc/", "/usr/lib/", "/usr/share/", "/usr/bin/", "/lib/")
#: Variables that are never inputs: those of seamkit, pytest and coverage.py, and a shell's own state.
_OWN_VARIABLE = re.compile(
    r"(SEAMKIT|_?PYTEST|COV_CORE|COVERAGE)_.*|PYTHONPATH|_|OLDPWD|PWD|SHLVL|COLUMNS|LINES"
)


class Inputs:
    """Fingerprints for one project. Each is taken once, so a new look needs a new object."""

    def __init__(
        self,
        root: Path,
        run: str,
        *,
        own_folders: Collection[Path],
        exports: Collection[str],
        named: list[Path],
    ) -> None:
        self._root = root
        self._run = run
        #: Where seamkit keeps its state, its cache and its reports.
        self._own_folders = tuple(f"{folder}/" for folder in own_folders if not root.is_relative_to(folder))
        self._exports = exports
        #: Files that count with the project's, although git ignores them or they lie outside it.
        self._named = named
        self._known: dict[str, str] = {}

    def names_for(self, kind: str, name: str) -> list[str]:
        """The inputs to record for something that a step used. seamkit's own things need none."""
        if kind in ("variable", "environment", "module"):
            is_own = self._is_own_variable(name) if kind == "variable" else name == "seamkit"
            return [] if is_own else [f"{kind} {name}"]
        if f"{name}/".startswith(self._own_folders) or self._differs_between_checkouts(kind, Path(name)):
            return []
        if Path(name).is_relative_to(self._packages):
            return [f"{kind} {_PACKAGES}/{os.path.relpath(name, self._packages)}"]
        relative, absolute = f"{kind} {os.path.relpath(name, self._root)}", f"{kind} {name}"
        if Path(name).is_relative_to(self._root):
            return [relative]
        # From another checkout, the step may look in the same place or beside that checkout.
        return [absolute] if name.startswith(_MACHINE_FOLDERS) else [absolute, relative]

    def fingerprint(self, key: str) -> str:
        """Text that changes whenever the input does."""
        if key not in self._known:
            self._known[key] = self._take_fingerprint(*key.split(" ", 1))
        return self._known[key]

    def project_changed_after(self, moment: float) -> bool:
        """Whether a file of the project was written after `moment`."""
        return any(file.exists() and file.stat().st_ctime > moment for file in self._project_files)

    def _take_fingerprint(self, kind: str, name: str) -> str:
        if kind == "run":
            return self._run
        if kind == "project":
            return digest_of_files(self._project_files, self._root)
        if kind == "variable":
            return _hash(os.environ.get(name))
        if kind == "environment":
            return _hash(sorted(item for item in os.environ.items() if not self._is_own_variable(item[0])))
        if kind == "module":
            folders = [folder for folder, modules in self._modules.items() if name in modules]
            places = [(os.path.relpath(folder, self._root), f"{folder}/{name}") for folder in folders]
            return " ".join(f"{shown} {fingerprint('import', path)}" for shown, path in places)
        # A Django project has thousands of these, and pathlib would take longer than reading them.
        path = os.path.join(self._root, name.replace(_PACKAGES, self._packages, 1))  # noqa: PTH118
        return fingerprint(kind, os.path.normpath(path))

    def _differs_between_checkouts(self, kind: str, path: Path) -> bool:
        """Where the project and its Python lie, and the scripts that pip wrote, say nothing of a result."""
        places = (self._root, Path(sys.executable), Path(sys.executable).resolve(), Path(__file__))
        is_script = sys.prefix != sys.base_prefix and path.parent == Path(sys.executable).parent
        return is_script or (kind == "path" and any(place.is_relative_to(path) for place in places))

    def _is_own_variable(self, name: str) -> bool:
        return name in self._exports or bool(_OWN_VARIABLE.fullmatch(name))

    @cached_property
    def _packages(self) -> str:
        return sysconfig.get_path("purelib")

    @cached_property
    def _modules(self) -> dict[str, set[str]]:
        """The names that can be imported from each folder of `search_path`."""
        folders = filter(os.path.isdir, search_path(self._root))
        return {
            folder: {path.name.partition(".")[0] for path in Path(folder).iterdir()} for folder in folders
        }

    @cached_property
    def _project_files(self) -> list[Path]:
        files = _unignored(self._root, frozenset())
        return [*(file for file in files if not str(file).startswith(self._own_folders)), *self._named]


def search_path(root: Path) -> list[str]:
    """The folders from which the tests import, other than those of installed packages."""
    folders = dict.fromkeys(map(os.path.abspath, [str(root), *sys.path]))
    return [folder for folder in folders if not is_installed(folder)]


def digest_of_files(files: Iterable[Path], root: Path) -> str:
    """A hash of the files' names and contents."""
    return _hash([(os.path.relpath(file, root), fingerprint("file", str(file))) for file in files])


def matching(pattern: str, root: Path) -> list[Path]:
    """The files of one entry of `inputs`: a file, a folder or a pattern."""
    if (root / pattern).exists():
        return list(walk(root / pattern))
    # Unlike pathlib's, this `**` follows links.
    matches = glob.glob(pattern, root_dir=root, recursive=True, include_hidden=True)  # noqa: PTH207
    paths = [Path(match) for match in sorted(matches)]
    return [
        file for path in paths if not any(map(is_left_by_tests, path.parts)) for file in walk(root / path)
    ]


def walk(path: Path, outer: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files at or under `path` in a fixed order, through links, without what tools have installed."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in outer:  # A link may lead to a folder above it.
        with suppress(PermissionError):
            for child in sorted(path.iterdir()):
                is_installed_here = child.name in (".git", "node_modules") or os.access(
                    child / "pyvenv.cfg", os.F_OK
                )
                if not (is_installed_here or is_left_by_tests(child.name)):
                    yield from walk(child, outer | {real})


def _unignored(folder: Path, outer: frozenset[Path]) -> Iterator[Path]:
    """The files that git does not ignore, also in submodules and linked folders. Without git, all."""
    if (real := folder.resolve()) in outer:
        return
    listing = b""
    with suppress(OSError):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listing = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    if not listing:
        yield from walk(folder, outer)
    for name in sorted({Path(os.fsdecode(name)) for name in listing.split(b"\0") if name}):
        if not any(map(is_left_by_tests, name.parts)):
            path = folder / name
            if path.is_dir():
                yield from _unignored(path, outer | {real})
            else:
                yield path


def installed_packages() -> list[str]:
    """Python's version and each package's, from the names of their folders, which is quick."""
    found = {"python-{}.{}.{}".format(*sys.version_info)}
    for folder in filter(os.path.isdir, sys.path):
        for name in (path.name for path in Path(folder).iterdir()):
            if re.fullmatch(r".+-\d.*\.(dist|egg)-info", name):
                # A package from a repository changes with its commit, under the same version.
                origin = Path(folder, name, "direct_url.json")
                commit = re.findall(r'"commit_id": *"(\w+)', origin.read_text()) if origin.exists() else []
                found.add(" ".join([name, *commit]))
    return sorted(found)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
