"""Checks a test's requests, and the stubs that it adds, against the partner's spec."""

import gzip
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from seamkit.contracts.contract import Contract
from seamkit.contracts.findings import TEMPLATED, ContractFinding, is_injected, waive
from seamkit.contracts.media import header_lists
from seamkit.contracts.operations import Operation, key_names
from seamkit.contracts.partners import Partner
from seamkit.contracts.routing import exact_url
from seamkit.contracts.uses import Use, for_report, use_of_request, use_of_stub
from seamkit.core.errors import RuleViolation
from seamkit.core.redaction import MASK, recognise

if TYPE_CHECKING:
    from seamkit.services.wiremock.activity import Call
    from seamkit.services.wiremock.proxy import Exchange
    from seamkit.services.wiremock.stubs import Entry


class Checks:
    """One lease's checks. They also note what the tests use of the spec, for `contracts diff`."""

    def __init__(self, partner: Partner, *, check_security: bool) -> None:
        self._contract = Contract(partner.spec, partner.strip_prefix, partner.overlay)
        self._spec = partner.spec.name
        self._files = partner.folder / "__files"
        self._check_security = check_security
        self._uses: set[str] = set()

    def warm_up(self) -> None:
        """Do the slow imports now, so that they count towards no test's time."""
        from seamkit.contracts import conformance

        conformance.warm_up()

    def require_valid_stub(self, entry: "Entry") -> bool:
        """Raise for a stub that breaks the spec or cannot be checked.

        Return True for a template, whose responses must be checked as it renders them.
        """
        __tracebackhide__ = True
        outcome = self._contract.examine(entry.mapping, self._files)
        blocking = [finding for finding in outcome.findings if finding.blocks]
        if problems := self._stub_problems(entry, [found for found in blocking if found.code != TEMPLATED]):
            raise problems[0]
        if operation := outcome.used:
            self._note(operation, use_of_stub(operation, entry.mapping, self._files))
        return bool(blocking)

    def response_problems(self, call: "Call", entry: "Entry", response: "Exchange") -> list[RuleViolation]:
        """Check the response that a template has rendered."""
        body = bytes(response.body or b"")
        if "gzip" in response.headers.get("content-encoding", "") and body.startswith(b"\x1f\x8b"):
            body = gzip.decompress(body)
        injected = is_injected(entry.mapping)
        findings = self._contract.check_response(
            call.method, call.url, response.status or 0, response.headers, body, injected=injected
        )
        return self._stub_problems(entry, [found for found in waive(entry.mapping, findings) if found.blocks])

    def request_problems(self, answered: Mapping["Call", "Entry | None"]) -> list[RuleViolation]:
        """Check requests, applying the waivers of the stubs that answered them."""
        errors: dict[str, None] = {}
        unchecked: dict[str, None] = {}
        for call, entry in answered.items():
            for finding in self._check_request(call, entry.mapping if entry else None):
                lines = unchecked if finding.unchecked else errors
                lines[f"{call.method} {call.path}: {_describe(finding)}"] = None
        if errors:
            cause = "the application sent a request that the partner's spec does not allow"
            return [RuleViolation("ERR_REQUEST_BREAKS_CONTRACT", cause, "\n".join(errors))]
        cause = f"the application sent a request that could not be checked against {self._spec}"
        remedy = "Correct the spec with an overlay, or waive ERR_REQUEST_UNCHECKED in the stub that answers."
        return (
            [RuleViolation("ERR_REQUEST_UNCHECKED", cause, "\n".join(unchecked), remedy)] if unchecked else []
        )

    def masked(self, text: str) -> str:
        """Mask the values of the spec's API keys in a text. Their names may be as innocent as `k`."""
        for name in map(re.escape, key_names(self._contract.documents)):
            text = re.sub(rf"(?i)(?<![\w-])(?:({name}=)([^\s&;]+)|({name}: )(.+))", _without_value, text)
        return text

    def take_uses(self) -> set[str]:
        """Return the parts of the spec that were used since the last call, for the run report."""
        taken, self._uses = self._uses, set()
        return taken

    def _check_request(self, call: "Call", mapping: Mapping[str, Any] | None) -> list[ContractFinding]:
        findings = self._contract.check_request(
            call.method, call.url, call.headers, call.body, security=self._check_security, answered_by=mapping
        )
        # A request that is wrong on purpose shows nothing that the application depends on.
        is_waived = any(finding.waived and not finding.unchecked for finding in findings)
        if not is_waived and (operation := self._contract.find(call.method, call.url)):
            query, headers = exact_url(call.url).query, header_lists(call.headers)
            self._note(operation, use_of_request(operation, query, headers, call.body))
        return [finding for finding in findings if finding.blocks]

    def _stub_problems(self, entry: "Entry", blocking: list[ContractFinding]) -> list[RuleViolation]:
        if not blocking:
            return []
        if errors := [_describe(finding) for finding in blocking if not finding.unchecked]:
            cause = f"the stub {entry.label} disagrees with {self._spec}"
            remedy = "Make the stub agree with the spec. For a failure that the spec leaves out, use fault()."
            return [RuleViolation("ERR_STUB_BREAKS_CONTRACT", cause, "\n".join(errors), remedy)]
        cause = f"the stub {entry.label} could not be checked against {self._spec}"
        remedy = "Waive that code in the stub's metadata, or mark the test with check_contract=False."
        return [RuleViolation("ERR_STUB_UNCHECKED", cause, "\n".join(map(_describe, blocking)), remedy)]

    def _note(self, operation: Operation, use: Use) -> None:
        if not operation.is_implied:
            # Many tests have the same use, and pytest keeps every report to the end of the run.
            self._uses.add(sys.intern(for_report(operation, use)))


def _without_value(named: re.Match[str]) -> str:
    recognise(named[2] or named[4])
    return f"{named[1] or named[3]}{MASK}"


def _describe(finding: ContractFinding) -> str:
    return f"{finding.code}: {finding.message}" + (f" ({finding.pointer})" if finding.pointer else "")
