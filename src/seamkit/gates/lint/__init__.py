"""The lint. It parses the project's files, and imports none but those of its own service types.

Read `lint` first. It runs the rules of `assertions.py`, `sleeps.py` and `services.py` over each file, and
applies the waivers in the file's comments: `# seamkit: allow CODE: reason`.
"""

import ast
import io
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from seamkit.config.project import Project
from seamkit.config.settings import LintRule, Rule
from seamkit.config.validation import suggest
from seamkit.core.errors import ConfigError
from seamkit.core.findings import Finding
from seamkit.core.pyproject import find_table
from seamkit.gates.lint.assertions import find_tests_without_checks
from seamkit.gates.lint.services import (
    ServiceTypes,
    Substitutes,
    empty_seams,
    find_breaches,
    require_known_services,
    unlisted_migration,
    unlisted_module,
)
from seamkit.gates.lint.sleeps import find_sleeps
from seamkit.gates.paths import Layout, matches, without_waived
from seamkit.gates.source import UNPARSABLE, Definition, Helpers, Hit, Source

CODES = frozenset(get_args(LintRule))


_COMMENT = re.compile(r"seamkit:\s*allow\b\s*(\w*)[\s:,-]*([^#]*)")


@dataclass(frozen=True)
class Linted:
    """What the lint found, and where it looked."""

    findings: list[Finding]
    files: int
    starts: list[str]

    def covers(self, path: str, code: str) -> bool:
        """Whether the lint looked for this code in this path."""
        return code in CODES and matches(path, self.starts)


def project_of(paths: Sequence[Path]) -> Project:
    """The project that holds all of `paths`, configured or not."""
    resolved = [path.resolve() for path in paths] or [Path.cwd()]
    common = Path(os.path.commonpath([path.parent if path.is_file() else path for path in resolved]))
    above = (folder for folder in (common, *common.parents) if (folder / "pyproject.toml").is_file())
    fallback = Path.cwd() if common.is_relative_to(Path.cwd()) else common.parent
    return Project.find(next(above, fallback), required=False)


def lint(project: Project, paths: Sequence[Path] = ()) -> Linted:
    """The findings under `paths`, or in the whole project, after waivers and before the baseline."""
    for path in paths:
        if not path.exists():
            raise ConfigError("INTEGRATION.PATH_NOT_FOUND", f"{path} does not exist")
    require_known_services(project)
    linter = _Linter(project)
    layout = linter.layout
    starts = [path.resolve() for path in paths] or [project.root]
    files = [
        name
        for name in dict.fromkeys(name for start in starts for name in layout.files(start))
        if name.endswith(".py") or layout.is_migration(name)
    ]
    findings = [finding for name in files for finding in linter.check(name)]
    if project.root in starts:
        findings += empty_seams(project)
    if problem := linter.types.problem:
        message = f"only the built-in service types were looked for: {problem.cause}"
        findings.append(Finding("pyproject.toml", 0, problem.code, message, blocks=False))
    return Linted(sorted(without_waived(project, findings)), len(files), list(map(layout.relative, starts)))


class _Linter:
    def __init__(self, project: Project) -> None:
        self.layout = Layout(project)
        self._settings = project.settings
        self._helpers = Helpers(self.layout)
        self.types = ServiceTypes(project)
        self._substitutes = Substitutes(project, self.types, self._helpers)
        # Without [tool.seamkit] there is nowhere to list seams.
        self._has_inventory = find_table(project.root) is not None

    def check(self, path: str) -> list[Finding]:
        if self.layout.is_migration(path):
            return [unlisted_migration(path)] if self._needs_seam(path) else []
        try:
            source = Source(self.layout.root, path)
            return list(_apply_comments(source, list(self._hits(source))))
        except UNPARSABLE as error:
            cause = getattr(error, "msg", None) or getattr(error, "strerror", None) or str(error)
            if "null bytes" in cause:
                cause += " (is it UTF-16? Python needs UTF-8)"
            line = getattr(error, "lineno", None) or 1
            return [
                Finding(path, line, "ERR_LINT_UNPARSABLE", f"not checked: {cause or 'too deeply nested'}")
            ]

    def _needs_seam(self, path: str) -> bool:
        return self._has_inventory and not self.layout.seams_of(path)

    def _hits(self, source: Source) -> Iterator[Hit]:
        layout, path = self.layout, source.path
        rules, services = self._settings.gate, self._settings.services
        if not layout.is_test_code(path):
            if self._needs_seam(path):
                yield from unlisted_module(source, (*self.types.drivers, *rules.drivers))
            return
        if layout.is_test(path):
            yield from find_tests_without_checks(source, self._helpers, rules.assertion_helpers)
        if layout.is_test(path) or path.endswith("conftest.py"):
            yield from find_sleeps(source)
        if layout.is_unit(path):
            yield from find_breaches(source, services, self.types, rules.drivers)
        else:
            yield from self._substitutes.find(source)


@dataclass(frozen=True)
class _WaiverComment:
    """One waiver in a Python comment."""

    line: int
    code: str
    reason: str
    stands_alone: bool

    @property
    def problem(self) -> str:
        """Why the waiver is not valid, or an empty string."""
        if self.code not in get_args(Rule):
            return f"{self.code!r} is not a rule that can be waived. {suggest(self.code, get_args(Rule))}"
        if not re.search(r"\w", self.reason):
            return f"a waiver needs a reason: `# seamkit: allow {self.code}: why`"
        return ""


def _waivers_in(source: bytes) -> Iterator[_WaiverComment]:
    """The waivers among a Python file's comments. Text in strings is none."""
    if b"seamkit:" not in source:
        return
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.tokenize(io.BytesIO(source).readline):
            if token.type == tokenize.COMMENT:
                for found in _COMMENT.finditer(token.string):
                    yield _WaiverComment(
                        token.start[0], found[1], found[2], token.line.lstrip().startswith("#")
                    )


def _apply_comments(source: Source, hits: list[Hit]) -> Iterator[Finding]:
    """Findings for the hits that no comment waives, and for waivers that are invalid or unused."""
    comments = list(_waivers_in(source.raw))
    used: set[_WaiverComment] = set()
    for hit in hits:
        waivers = {
            waiver for waiver in comments if waiver.code == hit.code and _applies_to(source, waiver, hit.node)
        }
        used |= waivers
        if all(waiver.problem for waiver in waivers):
            yield Finding(
                source.path, hit.node.lineno, hit.code, hit.message, source.qualified_name(hit.node)
            )
    for comment in comments:
        if comment.problem:
            yield Finding(source.path, comment.line, "ERR_WAIVER_INVALID", comment.problem)
        elif comment.code in CODES and comment not in used:
            message = f"nothing here breaks {comment.code}: remove the waiver"
            yield Finding(source.path, comment.line, "ERR_WAIVER_UNUSED", message, blocks=False)


def _applies_to(source: Source, comment: _WaiverComment, node: ast.stmt | ast.expr) -> bool:
    """Whether a waiver stands on the node's statement, its `def` or its `class`, or just above one."""
    statement = next(outer for outer in (node, *source.ancestors(node)) if isinstance(outer, ast.stmt))
    for holder in (statement, *source.owners(node)):
        decorators = holder.decorator_list if isinstance(holder, Definition) else []
        first = decorators[0].lineno if decorators else holder.lineno
        body = getattr(holder, "body", None)
        last = max(body[0].lineno - 1, holder.lineno) if body else holder.end_lineno or first
        # A comment of its own under a `def` line belongs to the first statement, unless the def is at fault.
        if body and comment.stands_alone and holder is not node:
            last = holder.lineno
        if comment.stands_alone:
            first -= 1
        if first <= comment.line <= last:
            return True
    return False
