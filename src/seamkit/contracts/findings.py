"""The findings of contract checks, and the waivers under a mapping's `metadata.seamkit` that accept them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from seamkit.config.yaml_reader import Trail
from seamkit.core.credentials import is_secret_name
from seamkit.core.findings import Finding
from seamkit.core.redaction import MASK, recognise, redact

Verdict = Literal["ok", "drift", "unchecked"]
MISSING_ERROR_STUBS = "ERR_CONTRACT_ERROR_PORTFOLIO"
TEMPLATED = "ERR_CONTRACT_TEMPLATED"
UNSATISFIABLE = "ERR_CONTRACT_UNSATISFIABLE_MATCHER"
BREAKING_CHANGE = "ERR_CONTRACT_BREAKING_CHANGE"
HARMLESS_CHANGE = "ERR_CONTRACT_CHANGED"
NOT_COMPARED = "ERR_CONTRACT_NOT_COMPARED"
#: A change to a request that no stub shows, when there is no whole run to say whether the tests do.
NOT_JUDGED = "ERR_CONTRACT_NOT_JUDGED"
#: `ContractFinding.about`, for a request that meets no security scheme.
CREDENTIALS = "credentials"
_INVALID_REQUEST, _BREAKS_CONTRACT = "ERR_CONTRACT_INVALID_REQUEST", "ERR_REQUEST_BREAKS_CONTRACT"
_REQUEST_UNCHECKED = "ERR_REQUEST_UNCHECKED"
_TAGS_AT = ("metadata", "seamkit")
_TAGS_FORMAT = '{"injected_fault": true, "waive": {"CODE": "reason"}}'


@dataclass(frozen=True)
class ContractFinding(Finding):
    """A disagreement with a spec, or a part that could not be checked.

    `path` and `line` are set only for a finding outside the stub and the spec, as in an overlay or a test.
    """

    #: The part of the spec, as `file#/json/pointer`; the file is left out for the main one.
    pointer: str = ""
    #: The part of the mapping, which `Stub.line_of` turns into a line.
    at: Trail = ()
    #: Whether a part could not be checked. Such a finding blocks, as an error does.
    unchecked: bool = False
    #: Whether the finding blocked until a waiver or the baseline accepted it.
    waived: bool = False
    #: The part of a request that is wrong, such as "header x-key". It is empty for the body.
    about: str = ""
    #: For a change: the part of the older spec.
    old_pointer: str = ""

    @property
    def severity(self) -> Literal["error", "warning"]:
        """The severity in reports. An unchecked part is a warning there, even while it blocks."""
        return "error" if self.blocks and not self.unchecked else "warning"

    def placed(self, path: Path, line: int) -> "ContractFinding":
        """The same finding, at a line of another file."""
        return replace(self, path=str(path), line=line)


def error(code: str, message: str, pointer: str = "", at: Trail = ()) -> ContractFinding:
    """A finding that fails the check. Its message is redacted."""
    return ContractFinding("", 0, code, redact(message), pointer=pointer, at=at)


def warning(code: str, message: str, pointer: str = "", at: Trail = ()) -> ContractFinding:
    """A finding that fails nothing. Its message is redacted."""
    return ContractFinding("", 0, code, redact(message), blocks=False, pointer=pointer, at=at)


def unchecked(
    message: str, pointer: str = "", at: Trail = (), code: str = "ERR_CONTRACT_UNCHECKED"
) -> ContractFinding:
    """A finding that a part could not be checked. It blocks until it is waived or in the baseline."""
    return ContractFinding("", 0, code, redact(message), pointer=pointer, at=at, unchecked=True)


def verdict_of(findings: Sequence[ContractFinding]) -> Verdict:
    """Return "drift" if there is an error, else "unchecked" if a part was not checked, else "ok"."""
    if count_errors(findings):
        return "drift"
    return "unchecked" if any(finding.unchecked for finding in findings) else "ok"


def count_errors(findings: Iterable[ContractFinding]) -> int:
    """How many of the findings are errors."""
    return sum(finding.severity == "error" for finding in findings)


def badness(findings: Sequence[ContractFinding]) -> tuple[int, int]:
    """A key for picking the best of several outcomes: the fewest errors, then the fewest findings."""
    return count_errors(findings), len(findings)


def brief(value: object, width: int = 80) -> str:
    """A value as JSON, cut to fit in a message."""
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()
    return text if len(text) <= width else f"{text[: width - 3]}..."


def brief_value(value: object, names: Iterable[str], *, is_secret: bool = False) -> str:
    """Like `brief`, with credentials masked. `names` are the keys that lead to the value."""
    if not (is_secret or any(map(is_secret_name, names))):
        return brief(_without_secrets(value))
    if isinstance(value, str):
        recognise(value)
    return MASK


def _without_secrets(value: object) -> object:
    if isinstance(value, dict):
        return {
            name: MASK if is_secret_name(str(name)) else _without_secrets(member)
            for name, member in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def is_injected(mapping: Mapping[str, Any]) -> bool:
    """Whether the stub imitates a failure that the spec need not list."""
    tags = _tags(mapping)
    return isinstance(tags, dict) and tags.get("injected_fault") is True


def waive(mapping: Mapping[str, Any], findings: Iterable[ContractFinding]) -> list[ContractFinding]:
    """The findings, with each waived one turned into a warning that gives the reason."""
    reasons = _reasons(mapping)
    return [waived(finding, reasons.get(finding.code)) for finding in findings]


def waive_request(
    mapping: Mapping[str, Any], findings: list[ContractFinding], of_matchers: list[ContractFinding]
) -> list[ContractFinding]:
    """Apply a stub's waivers to the findings about a request that the stub answered.

    `of_matchers` are the findings about the stub's own matchers. A stub that matches an invalid request on
    purpose excuses only the parts that it matches on.
    """
    reasons = _reasons(mapping)
    meant = {finding.about for finding in of_matchers if finding.code == UNSATISFIABLE}

    def reason_for(finding: ContractFinding) -> str | None:
        if finding.unchecked and _REQUEST_UNCHECKED in reasons:
            return reasons[_REQUEST_UNCHECKED]
        is_meant = finding.code == _INVALID_REQUEST and (not meant or finding.about in (*meant, CREDENTIALS))
        on_purpose = reasons.get(UNSATISFIABLE) if is_meant else None
        return reasons.get(finding.code) or reasons.get(_BREAKS_CONTRACT) or on_purpose

    return [waived(finding, reason_for(finding)) for finding in findings]


def check_tags(
    mapping: Mapping[str, Any], findings: list[ContractFinding], *, compared: bool
) -> list[ContractFinding]:
    """Report a malformed `metadata.seamkit`, and each waiver for which `findings` has nothing to waive.

    `compared` says whether `findings` include the changes from an older spec.
    """
    tags = _tags(mapping)
    if tags is None:
        return []
    if not _is_wellformed(tags):
        return [error("ERR_CONTRACT_BAD_TAG", f"metadata.seamkit takes only {_TAGS_FORMAT}", at=_TAGS_AT)]
    errors = {finding.code for finding in findings if finding.blocks}
    # Only a run of the tests, or a comparison, can tell whether these are still needed.
    errors |= {_INVALID_REQUEST, _BREAKS_CONTRACT, _REQUEST_UNCHECKED}
    if not compared:
        errors |= {BREAKING_CHANGE, NOT_COMPARED}
    undecided = any(finding.unchecked for finding in findings)
    found = []
    for code, reason in _waivers(mapping).items():
        at = (*_TAGS_AT, "waive", code)
        if not _is_reason(reason):
            found.append(error("ERR_CONTRACT_BAD_TAG", f"the waiver of {code} needs a reason", at=at))
        elif code not in errors and not undecided and not code.startswith("ERR_CONTRACT_LIVE_"):
            message = f"the stub has no {code} error to waive; remove the waiver"
            found.append(warning("ERR_CONTRACT_STALE_WAIVER", message, at=at))
    return found


def waived(finding: ContractFinding, reason: str | None) -> ContractFinding:
    """Turn a blocking finding into a warning that shows the reason. Without a reason it is unchanged."""
    if reason is None or not finding.blocks:
        return finding
    message = f"{finding.message} (waived: {redact(reason)})"
    return replace(finding, blocks=False, message=message, waived=True)


def _reasons(mapping: Mapping[str, Any]) -> dict[str, str]:
    return {code: reason for code, reason in _waivers(mapping).items() if _is_reason(reason)}


def _tags(mapping: Mapping[str, Any]) -> Any:
    metadata = mapping.get("metadata")
    return metadata.get("seamkit") if isinstance(metadata, dict) else None


def _is_wellformed(tags: object) -> bool:
    kinds = {"injected_fault": bool, "waive": dict}
    return isinstance(tags, dict) and all(type(value) is kinds.get(key) for key, value in tags.items())


def _waivers(mapping: Mapping[str, Any]) -> dict[str, Any]:
    tags = _tags(mapping)
    return tags.get("waive", {}) if _is_wellformed(tags) else {}


def _is_reason(reason: object) -> bool:
    return isinstance(reason, str) and bool(reason.strip())
