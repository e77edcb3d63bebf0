"""Stubs that never answer, because another one takes every request that they match."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from seamkit.config.limits import Unreadable
from seamkit.contracts.findings import ContractFinding, warning
from seamkit.contracts.mappings import broken_parts, whole_number
from seamkit.contracts.partners import DEFAULT_PRIORITY, Stub
from seamkit.contracts.routing import URL_KEYS, UrlForm, url_form

# Subsets of more conditions than this are too many to look up, so only the whole set is.
_MAX_CONDITIONS = 8


@dataclass(frozen=True)
class _StubPattern:
    """The URL, other conditions and priority by which a stub matches requests."""

    stub: Stub
    form: UrlForm
    conditions: frozenset[str]
    priority: int

    @property
    def url(self) -> str:
        if self.form.path is not None:
            return f"path {self.form.path}"
        return f"{self.form.key} {self.form.text}"


def find_shadowed(stubs: Sequence[Stub]) -> dict[tuple[str, int], ContractFinding]:
    """A warning for each stub that never answers, by its file and index.

    Stubs are looked up by their conditions, because comparing them in pairs would be too slow.
    """
    patterns = [pattern for stub in stubs if (pattern := _pattern_of(stub))]
    # Of stubs that ask for the same, only the strongest of all and of each file can shadow another.
    strongest: dict[tuple[str, frozenset[str], str | None], _StubPattern] = {}
    regex_urls: dict[str, dict[str, UrlForm]] = defaultdict(dict)
    for pattern in patterns:
        for file in (None, pattern.stub.file):
            key = pattern.url, pattern.conditions, file
            if key not in strongest or pattern.priority <= strongest[key].priority:
                strongest[key] = pattern
        if pattern.form.regex:
            stem = re.split(r"[^\w/-]", pattern.form.text.removeprefix("^"))[0].rpartition("/")[0]
            regex_urls[stem][pattern.url] = pattern.form
    shadowed = {}
    for pattern in patterns:
        keys = (
            (url, conditions, file)
            for url in _covering_urls(pattern, regex_urls)
            for conditions in _subsets(pattern.conditions)
            for file in (None, pattern.stub.file)
        )
        rivals = (strongest[key] for key in keys if key in strongest)
        if rival := next((rival for rival in rivals if _wins(rival, pattern)), None):
            shadowed[pattern.stub.file, pattern.stub.index] = _finding(rival, pattern)
    return shadowed


def _pattern_of(stub: Stub) -> _StubPattern | None:
    if stub.problem or broken_parts(stub.mapping):
        return None
    request = stub.mapping.get("request") or {}
    try:
        form = url_form(request)
    except Unreadable:
        return None
    conditions: list[object] = [("whole query", form.query)] if form.key == "url" else []
    for key, value in request.items():
        if key in URL_KEYS or value is None or (key, value) == ("method", "ANY"):
            continue
        many = value.items() if isinstance(value, dict) and key.endswith("s") else None
        conditions += [
            (key, part) for part in many or (value if isinstance(value, list) else [value]) if part
        ]
    if stub.mapping.get("requiredScenarioState") is not None:
        conditions.append((stub.mapping.get("scenarioName"), stub.mapping["requiredScenarioState"]))
    priority = whole_number(stub.mapping.get("priority"), DEFAULT_PRIORITY)
    return _StubPattern(
        stub, form, frozenset(json.dumps(condition, sort_keys=True) for condition in conditions), priority
    )


def _covering_urls(pattern: _StubPattern, regex_urls: dict[str, dict[str, UrlForm]]) -> Iterator[str]:
    yield pattern.url
    yield from (f"{key} {text}" for key in ("", "urlPattern", "urlPathPattern") for text in (".*", "/.*"))
    path = pattern.form.path or ""
    for slash in re.finditer("/", path):
        for url, form in regex_urls.get(path[: slash.start()], {}).items():
            if form.key == "urlPattern" and pattern.form.key != "url" and not form.text.endswith(".*"):
                continue
            if form.regex and form.regex.fullmatch(pattern.form.text if form.key == "urlPattern" else path):
                yield url


def _subsets(conditions: frozenset[str]) -> Iterator[frozenset[str]]:
    yield conditions
    for size in range(len(conditions) if len(conditions) <= _MAX_CONDITIONS else 2):
        yield from map(frozenset, combinations(sorted(conditions), size))


def _wins(rival: _StubPattern, pattern: _StubPattern) -> bool:
    """At equal priority the stub loaded last wins, and files are loaded in no fixed order."""
    if rival.priority != pattern.priority:
        return rival.priority < pattern.priority
    if rival.stub.file == pattern.stub.file:
        return rival.stub.index > pattern.stub.index
    return (rival.url, rival.conditions) == (pattern.url, pattern.conditions)


def _finding(rival: _StubPattern, pattern: _StubPattern) -> ContractFinding:
    other = f"{rival.stub.file}:{rival.stub.line}"
    if rival.priority == pattern.priority and rival.stub.file != pattern.stub.file:
        message = f"{other} matches the same requests at the same priority, so only one of them ever answers"
    else:
        message = f"this stub never answers: {other} takes every request that it matches"
    return warning("ERR_CONTRACT_SHADOWED", message, at=("request",))
