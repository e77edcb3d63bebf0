"""The loop that every service's reaper uses, and the search for a driver's objects."""

from dataclasses import replace

import pytest

from seamkit.spi.instances import live_instances
from seamkit.spi.owner import Owner, Resource, reap_abandoned
from support.leases import dead_owner


@pytest.mark.parametrize("dry_run", [False, True])
def test_only_a_resource_that_is_proven_abandoned_is_reaped(dry_run):
    dead, removed = dead_owner(), []
    elsewhere = replace(dead, host="elsewhere")

    def resource(label, owner, holds_claim=None):
        return Resource(label, owner, lambda: removed.append(label), holds_claim)

    resources = [
        resource("dead", dead),
        resource("alive", Owner.current(), False),
        resource("claimed", dead, True),
        resource("unknown", elsewhere),
        resource("lapsed", elsewhere, False),
        resource("expired", None),
        resource("expired but in use", None, True),
    ]
    assert reap_abandoned(resources, dry_run=dry_run) == ["dead", "lapsed", "expired"]
    assert removed == ([] if dry_run else ["dead", "lapsed", "expired"])


def test_a_removal_may_be_partial_or_refused():
    def refuse():
        raise PermissionError

    skipped = Resource("theirs", None, refuse, skip_on=(PermissionError,))
    assert reap_abandoned([skipped, Resource("all", None, lambda: "a part")], dry_run=False) == ["a part"]
    with pytest.raises(PermissionError):
        reap_abandoned([replace(skipped, skip_on=())], dry_run=False)


def test_instances_of_subclasses_and_of_static_c_types_are_found():
    class Connection:
        pass

    class Pooled(Connection):
        pass

    made, static = {Connection(), Pooled()}, property()
    assert set(live_instances([Connection])) == made
    assert static in live_instances([property])
    assert live_instances([]) == []
