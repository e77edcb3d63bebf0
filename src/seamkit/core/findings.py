"""`Finding`, which is what seamkit's checks report, and the three formats in which findings are printed."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path

from seamkit.core.redaction import redact
from seamkit.core.terminal import annotation, json_without_commands, printable


@dataclass(frozen=True, order=True)
class Finding:
    """One problem that the lint, the gate, a contract check or `seamkit pin` found."""

    #: The file, relative to the project's root. It is empty for a finding about the run as a whole.
    path: str
    #: The line in that file, or 0 for a finding about the whole file.
    line: int
    code: str
    message: str
    #: What the finding is about, such as a test's name. The baseline matches on this, so lines may move.
    subject: str = ""
    #: Whether the finding fails the check. If not, it is a warning.
    blocks: bool = True

    @property
    def place(self) -> str:
        """The path, followed by `:line` if there is a line."""
        return f"{self.path}:{self.line}" if self.line else self.path


class Format(StrEnum):
    """How findings are printed."""

    TEXT = "text"
    JSON = "json"
    GITHUB = "github"


def render(findings: Sequence[Finding], style: Format, root: Path, **summary: object) -> str:
    """Format findings whose paths are relative to `root`. `summary` adds keys to the JSON object."""
    # A test's id holds its parameters, which may be credentials.
    findings = [
        replace(finding, message=redact(finding.message), subject=redact(finding.subject))
        for finding in findings
    ]
    if style is Format.JSON:
        report = {"version": 1, **summary, "findings": [asdict(finding) for finding in findings]}
        return json_without_commands(json.dumps(report, indent=2))
    if style is Format.GITHUB:
        return "\n".join(as_annotation(finding, root, printable(finding.message)) for finding in findings)
    return "\n".join(_as_line(finding, root) for finding in findings)


def as_annotation(finding: Finding, root: Path, text: str) -> str:
    """A GitHub annotation that shows `text` at the finding's place."""
    level = "error" if finding.blocks else "warning"
    return annotation(level, root / (finding.path or "pyproject.toml"), finding.line or 1, finding.code, text)


def _as_line(finding: Finding, root: Path) -> str:
    """One line of text, whose path is relative to the current folder so that a terminal can open it."""
    label = finding.code if finding.blocks else f"{finding.code} (warning)"
    if not finding.path:
        return printable(f"{label} {finding.message}")
    place = replace(finding, path=os.path.relpath(root / finding.path)).place
    return printable(f"{place}: {label} {finding.message}")
