"""Captures and restores a lease's state: its stubs, scenario states and requests.

After a reset, no stub, scenario state or request of the last test is visible. Most resets need no round trip,
because the proxy just stops tagging requests for the old stubs. If somebody has reset the server, all of the
lease's stubs are loaded again.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from seamkit.core.errors import SeamkitError
from seamkit.services.wiremock.activity import Call, Journal
from seamkit.services.wiremock.admin import Admin, Refused
from seamkit.services.wiremock.stubs import Entry, LeaseStubs, Snapshot
from seamkit.spi import Activity

if TYPE_CHECKING:
    from seamkit.services.wiremock.checks import Checks

# No test sees an earlier one's requests or stubs on the server, so they are removed in batches:
# once they are this many, or hold this many bytes of the server's heap.
_SWEEP_AFTER = 200
_SWEEP_AFTER_BYTES = 4 << 20


@dataclass(frozen=True)
class State:
    """A checkpoint that a reset can go back to."""

    stubs: Snapshot
    #: The scenarios that are not in their first state.
    scenarios: Mapping[str, str]
    calls: Sequence[Call]
    #: The journals that hold those calls, which therefore stay on the server.
    tags: Sequence[str]
    #: The tags of the journals that no client has cleared through `/__admin`.
    listed_tags: Sequence[str]


class Session:
    """Holds the lease's stubs and the current test's journal, and checks both against the spec."""

    def __init__(
        self, admin: Admin, stubs: LeaseStubs, seeds: Sequence[Entry], checks: "Checks | None"
    ) -> None:
        self.admin = admin
        self.stubs = stubs
        self.checks = checks
        self.checking = True
        #: Violations that no error has carried to the test yet.
        self.problems: list[SeamkitError] = []
        #: What clients have done since the last call of `WireMockLease.activity`.
        self.activity: Activity = "none"
        self._numbers = itertools.count()
        self._checked_count = 0
        self._dead_count = self._dead_bytes = 0
        self.journal = Journal(admin, stubs, next(self._numbers), (), ())
        stubs.seed(seeds)
        self.seeded = State(stubs.snapshot(), {}, (), (), ())
        self._latest = self.seeded

    def note_read(self) -> None:
        """Record that a client has read the stubs or the requests."""
        if self.activity == "none":
            self.activity = "read"

    def add(
        self, mapping: dict[str, Any], label: str = "", *, times: int | None = None, as_fault: bool = False
    ) -> str:
        """Add a stub and return its id. `label` marks one built by `stub()` or `fault()` from a path."""
        __tracebackhide__ = True
        copy = json.loads(json.dumps(mapping))
        entry = Entry(f"{label or copy.get('name') or 'with no name'} (added by the test)", copy, bool(label))
        self.stubs.scope(entry)  # A malformed stub is reported as that, before any check against the spec.
        if self.checks and self.checking:
            # A fault's status stands for a gateway's, whose body no spec describes.
            to_check = {**copy, "response": {"fault": "EMPTY_RESPONSE"}} if as_fault else copy
            is_template = self.checks.require_valid_stub(replace(entry, mapping=to_check))
            entry = replace(entry, is_template=is_template)
        self.activity = "written"
        return self.stubs.add(entry, times)

    def remove(self, ids: Sequence[str]) -> None:
        """Remove stubs until the next rewind."""
        self.activity = "written"
        for id in ids:
            self.stubs.remove(id)

    def set_scenario(self, name: str, state: str | None) -> None:
        """Put a scenario in a state until the next rewind. None is its first state."""
        self.activity = "written"
        self.journal.moved.add(name)
        self.stubs.set_scenario(name, state)

    def check_traffic(self) -> None:
        """Check the new requests, and the responses that templates rendered, against the spec."""
        calls = self.journal.calls[self._checked_count :]
        self._checked_count += len(calls)
        if calls and self.checks and self.checking:
            answered = {call: self.journal.answered.get(call) for call in calls}
            self.problems += self.checks.request_problems(answered)
        for call, exchange in self.journal.rendered.copy().items():
            if exchange.is_complete and self.checks and self.checking:
                del self.journal.rendered[call]
                self.problems += self.checks.response_problems(call, self.journal.answered[call], exchange)

    def capture(self) -> State:
        """The present stubs, scenario states and requests."""
        journal = self.journal
        calls = [*journal.earlier, *journal.calls]
        tags = (*self._latest.tags, journal.tag)
        state = State(self.stubs.snapshot(), self.stubs.moved_scenarios(), calls, tags, journal.listed_tags)
        self.rewind(state)
        return state

    def start_over(self) -> None:
        """Reset at a client's request. Problems from before that still fail the test."""
        self.check_traffic()
        past = self.journal
        self.rewind(self._latest)
        self.journal.unmatched, self.journal.lost = past.unmatched, past.lost
        self.activity = "written"

    def rewind(self, goal: State) -> None:
        """Go back to `goal`. This needs no round trip unless a scenario has changed or a sweep is due."""
        past = self.journal
        self.journal = Journal(self.admin, self.stubs, next(self._numbers), goal.calls, goal.listed_tags)
        if goal is not self._latest:
            past.moved |= {*self._latest.scenarios, *goal.scenarios}
        self._latest, self._checked_count, self.activity = goal, 0, "none"
        has_all = (
            self.stubs.entries is goal.stubs.entries or self.stubs.entries.keys() >= goal.stubs.entries.keys()
        )
        retired = self.stubs.restore(goal.stubs)
        if has_all and not past.lost:
            # A refusal means that somebody has reset the server, though no request met the loss.
            with suppress(Refused):
                self._undo(past, retired, goal.scenarios)
                return
        self.stubs.reload(goal.scenarios)
        self.stubs.sweep(goal.tags)

    def _undo(self, past: Journal, retired: Mapping[str, Entry], states: Mapping[str, str]) -> None:
        self._dead_count += len(past.calls) + len(retired)
        self._dead_bytes += past.size + self.stubs.retire(retired)
        if not past.all_accounted_for():
            past.moved |= self.stubs.scenarios()
        if past.moved:
            for name in past.moved & self.stubs.scenarios():
                self.stubs.set_scenario(name, states.get(name))
        if self._dead_count >= _SWEEP_AFTER or self._dead_bytes >= _SWEEP_AFTER_BYTES:
            self._dead_count = self._dead_bytes = 0
            self.stubs.sweep(self._latest.tags)
        self.stubs.renew_mark()
