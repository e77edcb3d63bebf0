"""The JSON files that a project commits to accept known problems: the baseline and the quarantine.

Each has a version, is checked strictly when it is read, and is replaced in one step when it is written.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import filterfalse
from pathlib import Path
from typing import Any

from seamkit.config.project import Project
from seamkit.core.clock import wall_time
from seamkit.core.errors import ConfigError
from seamkit.core.findings import Finding

VERSION = 1


_FIELDS: dict[str, type] = {"path": str, "code": str, "subject": str, "count": int}
#: Whether a check looked for this code in this path. Entries outside its scope are left alone.
Scope = Callable[[str, str], bool]


class Baseline:
    """The findings that a suite had when it adopted the lint, the budgets and the contract checks."""

    def __init__(self, project: Project) -> None:
        self._name = project.settings.gate.baseline
        self.path = project.root / self._name
        self._counts: Counter[tuple[str, str, str]] = Counter()
        for entry in read_entries(self.path, "findings", _FIELDS):
            self._counts[entry["path"], entry["code"], entry["subject"]] += entry["count"]

    def apply(self, findings: Sequence[Finding], scope: Scope) -> list[Finding]:
        """The findings that the baseline does not hold, and a warning if some of its own are gone."""
        return [*filterfalse(self.holder(), findings), *filter(None, [self.stale(findings, scope)])]

    def holder(self) -> Callable[[Finding], bool]:
        """A function that says whether the baseline holds a finding. Each yes uses up one count."""
        left = self._counts.copy()

        def holds(finding: Finding) -> bool:
            left[_key(finding)] -= 1
            return left[_key(finding)] >= 0

        return holds

    def stale(self, findings: Iterable[Finding], scope: Scope) -> Finding | None:
        """A warning, if the baseline holds findings in `scope` that are not among `findings`."""
        left = self._counts - Counter(map(_key, findings))
        if gone := sum(count for (path, code, _), count in left.items() if scope(path, code)):
            message = f"{gone} of its findings are gone; drop them with --update-baseline"
            return Finding(self._name, 0, "ERR_BASELINE_STALE", message, blocks=False)
        return None

    def update(self, findings: Iterable[Finding], scope: Scope) -> None:
        """Replace the entries in `scope` with `findings`."""
        self._counts = Counter({key: count for key, count in self._counts.items() if not scope(*key[:2])})
        self._counts.update(_key(found) for found in findings if scope(found.path, found.code))
        entries = [dict(zip(_FIELDS, (*key, n), strict=True)) for key, n in sorted(self._counts.items())]
        write_entries(self.path, "findings", entries)


def _key(finding: Finding) -> tuple[str, str, str]:
    return finding.path, finding.code, finding.subject


@dataclass(frozen=True)
class Entry:
    """One quarantined test."""

    test: str
    reason: str
    since: date


def today() -> date:
    """The real date, even under a frozen clock."""
    return date.fromtimestamp(wall_time())


class Quarantine:
    """`quarantine.json`: the tests that still run, but do not block. A missing file lists none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        for listed in read_entries(path, "tests", {"test": str, "reason": str, "date": str}):
            test = listed["test"]
            try:
                since = date.fromisoformat(listed["date"])
            except ValueError:
                raise unreadable(path, f"the date of {test} is {listed['date']!r}, not YYYY-MM-DD") from None
            if not listed["reason"].strip():
                raise unreadable(path, f"{test} has no reason")
            self.entries[test] = Entry(test, listed["reason"], since)

    def entry_for(self, nodeid: str) -> Entry | None:
        """The test's entry. One without parameters stands for all, and xdist's `@group` is ignored."""
        names = (nodeid, nodeid.rpartition("@")[0], nodeid.partition("[")[0], nodeid.partition("@")[0])
        return next((self.entries[name] for name in names if name in self.entries), None)

    def used_by(self, nodeids: Iterable[str]) -> set[str]:
        """The entries' names that match one of these tests."""
        return {entry.test for entry in map(self.entry_for, nodeids) if entry}

    def stale(self, days: int, used: Collection[str] | None = None) -> Iterator[str]:
        """A reason for each entry that should go. `used` are those that matched a test of a whole run."""
        for test, entry in self.entries.items():
            if not self.could_name_a_test(test) or (used is not None and test not in used):
                yield f"{test} is quarantined, but there is no such test"
            elif (age := (today() - entry.since).days) > days:
                yield f"{test} has been quarantined for {age} days, over the limit of {days}"

    def could_name_a_test(self, test: str) -> bool:
        """Whether the id's file has its function, or the class that may inherit its method."""
        path, _, name = test.partition("[")[0].partition("::")
        file = self.path.parent / path
        word = re.escape(name.partition("::")[0].partition("@")[0])
        return (
            bool(name)
            and file.is_file()
            and bool(re.search(rf"\b{word}\b", file.read_text("utf-8", "replace")))
        )

    def save(self) -> None:
        """Write the file."""
        listed = [
            {"test": test, "reason": entry.reason, "date": entry.since.isoformat()}
            for test, entry in sorted(self.entries.items())
        ]
        write_entries(self.path, "tests", listed)


def read_entries(path: Path, key: str, fields: dict[str, type]) -> list[dict[str, Any]]:
    """The objects listed under `key`, each with exactly `fields`. A missing file lists none."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, error) from None
    require_version(path, document)
    entries = document.get(key)
    if not isinstance(entries, list) or document.keys() != {"version", key}:
        raise unreadable(path, f'it must hold "version" and a list "{key}", and nothing else')
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or {name: type(value) for name, value in entry.items()} != fields:
            wanted = ", ".join(f'"{name}" ({kind.__name__})' for name, kind in fields.items())
            raise unreadable(path, f'entry {number} of "{key}" must hold exactly {wanted}')
    return entries


def write_entries(path: Path, key: str, entries: list[dict[str, Any]]) -> None:
    """Replace the file with one that lists `entries` under `key`."""
    write_text(path, json.dumps({"version": VERSION, key: entries}, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a failure leaves the old one whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise ConfigError("INTEGRATION.FILE_UNWRITABLE", f"cannot write {path}: {error.strerror}") from None


def require_version(path: Path, document: object) -> None:
    """Raise `ConfigError` unless this release can read the document's format."""
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise unreadable(path, f'it must be a JSON object with "version": {VERSION}')
    if version > VERSION:
        raise unreadable(path, f"its format is version {version}", "Upgrade seamkit.")


def unreadable(path: Path, problem: object, remedy: str = "Correct the file.") -> ConfigError:
    """The error for a stored file that cannot be used."""
    return ConfigError("INTEGRATION.FILE_UNREADABLE", f"cannot read {path}: {problem}", remedy=remedy)
