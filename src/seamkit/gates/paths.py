"""Path patterns, the part that each file plays in a project, and the waivers that go by path."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from seamkit.config.project import Project
from seamkit.config.settings import Seam
from seamkit.core.findings import Finding

_SKIPPED = frozenset({"__pycache__", "node_modules", "site-packages"})
_BUILD_OUTPUT = ("build", "dist")
_TEST_FOLDERS = ("**/tests", "**/test", "**/testing", "**/*_tests")
_UNIT_FOLDERS = ("**/unit", "**/unit_tests", "**/unittests")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names `path` or a folder above it. `*` stays in a folder; `**` crosses them."""
    return any(_compile(pattern).match(path) for pattern in patterns)


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    clean = PurePosixPath(pattern.replace("\\", "/")).as_posix()
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", "**" if clean == "." else clean)
    return re.compile("".join(_WILDCARDS.get(part) or re.escape(part) for part in parts) + r"(?:/|\Z)", re.S)


class Layout:
    """Tells tests, seams, migrations and schemas apart. Paths are relative to the project's root."""

    def __init__(self, project: Project) -> None:
        self.root = project.root
        self._settings = project.settings
        self._rules = project.settings.gate

    def relative(self, path: Path) -> str:
        """The path from the project's root, with forward slashes."""
        return Path(os.path.relpath(path, self.root)).as_posix()

    def files(self, start: Path | None = None) -> Iterator[str]:
        """The files at or under `start`, without hidden folders, environments and `exclude`."""
        start = start or self.root
        if start.is_file():
            found: Iterable[Path] = [start]
        else:
            found = self._walk(start)
        return (name for name in map(self.relative, found) if not self.is_excluded(name))

    def _walk(self, start: Path) -> Iterator[Path]:
        for top, folders, names in os.walk(start):
            folders[:] = sorted(name for name in folders if self._is_source_folder(Path(top, name)))
            yield from (Path(top, name) for name in sorted(names) if not name.startswith("."))

    def _is_source_folder(self, folder: Path) -> bool:
        return not (
            folder.name.startswith(".")
            or folder.name in _SKIPPED
            or (folder.name in _BUILD_OUTPUT and folder.parent == self.root)
            or any(os.access(folder / mark, os.F_OK) for mark in ("pyvenv.cfg", "conda-meta"))
        )

    def is_excluded(self, path: str) -> bool:
        """Whether `gate.exclude` names the file."""
        return matches(path, self._rules.exclude)

    def is_test(self, path: str) -> bool:
        """Whether the file is a file of tests."""
        return path.endswith(".py") and matches(path, self._rules.test_files)

    def tests_left_out(self, testpaths: Sequence[str], given: Sequence[str]) -> list[str]:
        """The files of tests under pytest's `testpaths` that lie under none of the given paths."""
        suite = (path for path in self.files() if matches(path, testpaths or ["."]))
        return [path for path in suite if self.is_test(path) and not matches(path, given)]

    def is_test_code(self, path: str) -> bool:
        """Whether the file holds tests, or supports them."""
        return self.is_test(path) or matches(path, ("**/conftest.py", *_TEST_FOLDERS))

    def is_unit(self, path: str) -> bool:
        """Whether the file belongs to the unit tests."""
        return matches(path, map(str, self._settings.unit_paths or _UNIT_FOLDERS))

    def is_integration(self, path: str) -> bool:
        """Whether every test in the file is an integration test."""
        return matches(path, self._rules.integration_paths) and not self.is_unit(path)

    def is_migration(self, path: str) -> bool:
        """Whether the file is one step of a database's migrations."""
        file = PurePosixPath(path)
        return (
            file.suffix.lower() in (".sql", ".py", ".surql")
            and file.name not in ("__init__.py", "env.py")
            and (matches(path, self._rules.migrations) or self.migration_owner(path) is not None)
            and not self.is_test_code(path)
        )

    def migration_owner(self, path: str) -> str | None:
        """The service whose `migrations` folder holds the file."""
        for key, table in self._settings.services.items():
            written = table.get("migrations")
            steps = written if isinstance(written, list) else [written]
            paths = (step.get("path") if isinstance(step, dict) else step for step in steps)
            if matches(path, (folder for folder in paths if isinstance(folder, str))):
                return key
        return None

    def is_schema(self, path: str) -> bool:
        """Whether the file defines messages, as a `.proto` file does."""
        return matches(path, self._rules.schemas) and not self.is_test_code(path)

    def seams_of(self, path: str) -> list[Seam]:
        """The seams that hold the file."""
        return [seam for seam in self._settings.seams if matches(path, seam.paths)]


def without_waived(project: Project, findings: Iterable[Finding]) -> list[Finding]:
    """Drop the findings of disabled rules, and those that the configuration waives."""
    settings = project.settings
    return [
        finding
        for finding in findings
        if finding.code not in settings.gate.disable
        and not any(
            waiver.code == finding.code and matches(finding.path or "pyproject.toml", waiver.paths)
            for waiver in settings.waivers
        )
    ]
