"""Finds and searches the files of a project, and lists the packages that it requires.

The functions at the end read its YAML files leniently: a value of the wrong kind counts as empty.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from seamkit.config.limits import Unreadable
from seamkit.config.yaml_reader import one_line, read_texts
from seamkit.core.errors import ConfigError

_NOT_THE_PROJECT = {"__pycache__", "node_modules", "site-packages", "build", "dist", "htmlcov"}
#: Folders that say nothing about the servers that the tests need.
_DOCS_AND_EXAMPLES = re.compile(r"docs?|examples?|demos?|samples?|benchmarks?")
_REQUIREMENT_FILE = re.compile(r"(.*requirements[^/]*(/[^/]+)?\.(txt|in))|Pipfile|setup\.(cfg|py)|tox\.ini")
_REQUIREMENT = re.compile(
    r"""(?:^[ \t]*(?:[\w,!{}-]+:[ \t]+)?|["'])([a-z0-9][\w.-]*)[ \t]*(?:\[([\w, -]*)\])?"""
    r"""(?=[ \t]*(?:[=<>~!;@#"',\\]|$))""",
    re.MULTILINE,
)
_TEST_FILE = re.compile(r"test_.*\.py|.*_tests?\.py|tests\.py")
_TEST_WORD = re.compile(r"(?i)(^|[\W_])(conftest|tests?|testing|testapp|testproject|pytest)($|[\W_])")
_REPOSITORY_SIGNS = (".git", ".hg", ".github", ".gitlab-ci.yml", ".circleci")


@dataclass(frozen=True)
class ProjectFiles:
    """The files of a project, each read at most once. Every path is relative to `root`."""

    root: Path
    pyproject: dict[str, Any]
    #: Where the tests are run, which may be below the root.
    folder: Path = Path()
    _texts: dict[Path, str] = field(default_factory=dict)
    #: How many files this process has read, for the report of progress.
    count_read: ClassVar[int] = 0

    @cached_property
    def paths(self) -> list[Path]:
        """All files, shallowest first, without hidden files, virtual environments, docs and examples."""
        return sorted(self._walk(), key=lambda path: (len(path.parts), path))

    @cached_property
    def folders_up(self) -> list[Path]:
        """The root and, in a monorepo, each folder above it. The repository's top is the last."""
        for depth, folder in enumerate((self.root, *self.root.parents)):
            if folder != Path.home() and any((folder / sign).exists() for sign in _REPOSITORY_SIGNS):
                return [Path(*[".."] * up) for up in range(depth + 1)]
        # An unpacked archive has no such sign.
        has_compose = self.root.parent != Path.home() and self.glob(Path(".."), "*compose.y*ml")
        return [Path(), Path("..")] if has_compose else [Path()]

    def text(self, path: Path) -> str:
        """Return the file's text, or "" if it cannot be read."""
        if "\0" in str(path):
            return ""
        if path not in self._texts:
            ProjectFiles.count_read += 1
            readable = os.access(self.root / path, os.R_OK) and (self.root / path).is_file()
            self._texts[path] = (self.root / path).read_text("utf-8-sig", "replace") if readable else ""
        return self._texts[path]

    def relative(self, path: Path) -> Path:
        """Return the shortest form of a path such as `../backend/scripts`."""
        return Path(os.path.relpath(str(self.root / path).replace("\0", "_"), self.root))

    def glob(self, folder: Path, pattern: str) -> list[Path]:
        """Return the files in a folder that match a pattern, hidden ones too."""
        return sorted(self.relative(path) for path in (self.root / folder).glob(pattern) if path.is_file())

    def at(self, path: Path) -> list[Path]:
        """Return the file at a path, the files of the folder there, or those that its last part matches."""
        if (self.root / path).is_dir():
            return self.glob(path, "[!.]*")
        return self.glob(path.parent, path.name.replace("**", "*"))

    def named(self, name: str) -> Path | None:
        """Return the shallowest file of that name."""
        return next((path for path in self.paths if path.name == name), None)

    def search(self, pattern: str, paths: Iterable[Path]) -> Iterator[tuple[re.Match[str], str]]:
        """Yield each match in those files, with its place as `file:line`."""
        compiled = re.compile(pattern)
        for path in paths:
            for match in compiled.finditer(self.text(path)):
                line = match.string.count("\n", 0, match.start()) + 1
                yield match, f"{path}:{line}"

    def first(self, pattern: str, paths: Iterable[Path]) -> str:
        """Return the place of the first match in those files, or ""."""
        return next((where for _, where in self.search(pattern, paths)), "")

    @cached_property
    def python(self) -> list[Path]:
        """The Python files."""
        return [path for path in self.paths if path.suffix == ".py"]

    @cached_property
    def tests(self) -> list[Path]:
        """The files that hold tests, also under names that pytest collects only when it is told to."""
        return [
            path
            for path in self.python
            if _TEST_FILE.fullmatch(path.name)
            or (is_for_tests(path.parent) and re.search(r"def test_\w+\(self\b", self.text(path)))
        ]

    @cached_property
    def test_code(self) -> list[Path]:
        """The tests, with their helpers and settings."""
        return [path for path in self.python if is_for_tests(path)]

    @cached_property
    def requirements(self) -> dict[str, str]:
        """The names of distributions, and of extras as `[extra]`, each with the file that has it."""
        texts = {Path("pyproject.toml"): "\n".join(self._declared_dependencies())}
        texts |= {
            path: self.text(path) for path in self.paths if _REQUIREMENT_FILE.fullmatch(path.as_posix())
        }
        found: dict[str, str] = {}
        for path, text in texts.items():
            for name, extras in _REQUIREMENT.findall(re.sub(r"(?m)^\s*#.*", "", text.lower())):
                for required in (
                    re.sub(r"[_.]", "-", name),
                    *map("[{}]".format, re.findall(r"[\w-]+", extras)),
                ):
                    found.setdefault(required, str(path))
        return found

    def requires(self, pattern: str) -> str:
        """Return the file that requires a distribution whose name matches, or ""."""
        return next((path for name, path in self.requirements.items() if re.fullmatch(pattern, name)), "")

    def _declared_dependencies(self) -> Iterator[str]:
        project, tool = self.pyproject.get("project", {}), self.pyproject.get("tool", {})
        poetry = tool.get("poetry", {})
        tables = [
            project.get("dependencies"),
            *project.get("optional-dependencies", {}).values(),
            *self.pyproject.get("dependency-groups", {}).values(),
            tool.get("uv", {}).get("dev-dependencies"),
            *tool.get("pdm", {}).get("dev-dependencies", {}).values(),
            *(env.get("dependencies") for env in tool.get("hatch", {}).get("envs", {}).values()),
            poetry.get("dependencies"),
            poetry.get("dev-dependencies"),
            *(group.get("dependencies") for group in poetry.get("group", {}).values()),
        ]
        # A list holds requirements; Poetry's tables have them as keys.
        return (entry for table in tables for entry in table or () if isinstance(entry, str))

    def _walk(self) -> Iterator[Path]:
        for parent, folders, names in os.walk(self.root):
            folders[:] = [name for name in folders if self._is_part_of_project(Path(parent, name))]
            paths = (Path(parent, name) for name in names if not name.startswith("."))
            yield from (
                path.relative_to(self.root) for path in paths if os.access(path, os.R_OK) and path.is_file()
            )

    def _is_part_of_project(self, folder: Path) -> bool:
        if folder.name.startswith(".") or folder.name in _NOT_THE_PROJECT:
            return False
        if _DOCS_AND_EXAMPLES.fullmatch(folder.name):
            # Many a Django application is tested with the settings of its example project.
            settings = str(self.pyproject.get("tool", {}).get("pytest"))
            for name in ("pytest.ini", "tox.ini", "setup.cfg"):
                settings += "".join(re.findall("DJANGO_SETTINGS_MODULE.*", self.text(Path(name))))
            return f"{folder.name}." in settings
        return not any(os.access(folder / sign, os.F_OK) for sign in ("pyvenv.cfg", "conda-meta"))


def is_for_tests(path: Path) -> bool:
    """Whether the name of the file, or of a folder above it, says that only tests use it."""
    return bool(_TEST_WORD.search(path.as_posix()))


def read_yaml(files: ProjectFiles, path: Path) -> dict[str, Any]:
    """Return a YAML file's top table. Every scalar in it is a text that knows its line."""
    try:
        return table(read_texts(files.text(path)))
    except (Unreadable, RecursionError) as error:
        raise ConfigError("INTEGRATION.FILE_UNUSABLE", f"cannot use {path}: {one_line(error)}") from None


def line_of(value: object) -> int:
    """Return the line on which a scalar of `read_yaml` begins."""
    return getattr(value, "line", 1)


def table(value: object) -> dict[str, Any]:
    """Return the value if it is a table, and else an empty one."""
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    """Return the value as a flat list. A single value stands for a list of one."""
    if isinstance(value, list):
        return [item for entry in value for item in (items(entry) if isinstance(entry, list) else [entry])]
    return [value] if value else []


def text(value: object) -> str:
    """Return the value if it is a scalar, and else ""."""
    return value if isinstance(value, str) else ""


def command_text(value: object) -> str:
    """Return a command that is written as a text or as a list, as one text."""
    return " ".join(map(text, items(value)))
