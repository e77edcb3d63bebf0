"""Corrects a spec, in memory, with the actions of an OpenAPI Overlay 1.0 or 1.1."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

import jsonpath

from seamkit.config.limits import MAX_ALIASED_VALUES, MAX_DEPTH, PastLimit, Unreadable, too_deep
from seamkit.config.validation import suggest
from seamkit.config.yaml_reader import Trail
from seamkit.contracts.documents import Files
from seamkit.contracts.findings import ContractFinding, warning
from seamkit.core.errors import ConfigError

_INVALID = "INTEGRATION.CONTRACTS.OVERLAY_INVALID"
_KEYS = ("target", "description", "update", "copy", "remove")


def apply_overlay(spec: Any, path: Path, files: Files) -> tuple[Any, list[ContractFinding]]:
    """Return the corrected spec, and a warning for each action that matches nothing."""
    lines: dict[Trail, int] = {}
    overlay = files.load(path, _INVALID, lines)
    editor, stale = _Editor(spec), []
    line = 1
    try:
        if not isinstance(overlay, dict) or not re.match(r"1\.\d", str(overlay.get("overlay"))):
            raise Unreadable("an overlay begins with `overlay: 1.0.0` or `overlay: 1.1.0`")
        if not isinstance(actions := overlay.get("actions"), list):
            line = lines.get(("actions",), 1)
            raise Unreadable("an overlay needs a list of `actions`")
        for index, action in enumerate(actions):
            line = lines.get(("actions", index), line)
            if unmatched := editor.apply(action):
                message = (
                    f"{unmatched} matches nothing in the spec: correct or remove this action of the overlay"
                )
                stale.append(warning("ERR_CONTRACT_STALE_OVERLAY", message).placed(path, line))
    except Unreadable as problem:
        code = "INTEGRATION.CONTRACTS.PAST_LIMIT" if isinstance(problem, PastLimit) else _INVALID
        raise ConfigError(code, f"cannot apply {files.name(path)}: line {line}: {problem}") from None
    return editor.spec, stale


class _Editor:
    def __init__(self, spec: Any) -> None:
        # YAML's aliases share their values, and an action must change only what it selects.
        self.spec = _deep_copy(spec)
        self._written = 0

    def apply(self, action: Any) -> str:
        """Apply one action. Return its JSONPath if that selects nothing, else an empty string."""
        _require_wellformed(action)
        targets = self._select(action["target"])
        if not targets:
            return str(action["target"])
        if action.get("remove"):
            # The last item of a list first, so that the others keep their positions.
            for match in sorted(targets, key=_position, reverse=True):
                if match.parent is None:
                    raise Unreadable("the whole spec cannot be removed")
                del match.parent.obj[match.parts[-1]]
            return ""
        sources = [source.obj for source in self._select(action["copy"])] if "copy" in action else None
        if sources == []:
            return str(action["copy"])
        if sources and len(sources) > 1:
            raise Unreadable(f"`copy` must select one value, and selects {len(sources)}")
        update = _deep_copy(sources[0]) if sources else action["update"]
        for match in targets:
            self._update(match, self._counted_copy(update, len(match.parts)))
        return ""

    def _select(self, expression: str) -> list[Any]:
        try:
            found = list(islice(jsonpath.finditer(expression, self.spec), MAX_ALIASED_VALUES + 1))
        except (jsonpath.JSONPathError, re.error, RecursionError) as problem:
            reason = str(getattr(problem, "message", problem)).partition("\n")[0]
            hint = "write a name that has other signs than letters as ['/pets']"
            raise Unreadable(f"{expression!r} is not a usable JSONPath ({reason}); {hint}") from None
        if len(found) > MAX_ALIASED_VALUES:
            raise PastLimit(f"it selects more than the limit of {MAX_ALIASED_VALUES:,} values")
        return list({match.parts: match for match in found}.values())

    def _update(self, match: Any, update: Any) -> None:
        if isinstance(match.obj, list):
            match.obj.extend(update if isinstance(update, list) else [update])
        elif isinstance(match.obj, dict) and isinstance(update, dict):
            _merge(match.obj, update)
        elif isinstance(match.obj, dict) or isinstance(update, dict | list):
            kind = "an object" if isinstance(match.obj, dict) else "a plain value"
            raise Unreadable(f"{match.path} is {kind}, so its update must be one too")
        else:
            match.parent.obj[match.parts[-1]] = update

    def _counted_copy(self, value: Any, depth: int) -> Any:
        """Copy a value and count it towards the limits, since actions that copy can grow fast."""
        self._written += 1
        if depth > MAX_DEPTH:
            raise too_deep()
        if self._written > MAX_ALIASED_VALUES:
            raise PastLimit(f"its actions write more than the limit of {MAX_ALIASED_VALUES:,} values")
        if isinstance(value, dict):
            return {key: self._counted_copy(member, depth + 1) for key, member in value.items()}
        return [self._counted_copy(item, depth + 1) for item in value] if isinstance(value, list) else value


def _require_wellformed(action: Any) -> None:
    if not isinstance(action, dict):
        raise Unreadable("an action is an object with a `target`")
    for key in action:
        if key not in _KEYS and not key.startswith("x-"):
            raise Unreadable(f"an action has no key {key!r}. {suggest(key, _KEYS)}")
    for key in ("target", *({"copy"} & action.keys())):
        if not (isinstance(action.get(key), str) and action[key].startswith("$")):
            raise Unreadable(f"`{key}` must be a JSONPath, which begins with $")
    if not isinstance(action.get("remove", False), bool):
        raise Unreadable("`remove` is true or false")
    if not action.get("remove") and ("update" in action) == ("copy" in action):
        raise Unreadable("an action needs one of `update`, `copy` and `remove: true`")


def _position(match: Any) -> int:
    return match.parts[-1] if match.parts and isinstance(match.parts[-1], int) else -1


def _merge(target: dict[str, Any], update: dict[str, Any]) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        elif isinstance(value, list) and isinstance(target.get(key), list):
            target[key] += value
        else:
            target[key] = value


def _deep_copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _deep_copy(member) for key, member in value.items()}
    return [_deep_copy(item) for item in value] if isinstance(value, list) else value
