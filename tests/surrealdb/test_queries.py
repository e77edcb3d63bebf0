from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from seamkit import OracleFailed, OracleTimeout, SeamkitError
from seamkit.services.surrealdb.dialect import encode_cbor

UUID_TEXT = "0190d9df-ac1b-7000-8000-0123456789ab"
VALUES = {
    "string": [
        "",
        "person:ada",
        "2026-01-01T00:00:00Z",
        UUID_TEXT,
        "'; REMOVE TABLE t; --",
        "é😀\0\\",
        "x" * 70_000,
    ],
    "int": [0, 23, 24, 255, 256, 2**16, 2**32, 2**63 - 1, -1, -25, -(2**63)],
    "float": [1.5, 100_000.5, 0.1, float("inf")],
    "bool": [True, False],
    "none": [None],
    "bytes": [b"\0\xff"],
    "decimal": [Decimal("10.01"), Decimal("1E+20")],
    "uuid": [UUID(UUID_TEXT)],
    "datetime": [datetime(2026, 1, 2, 3, 4, 5, 678901, UTC), datetime(1969, 1, 1, 0, 0, 0, 1, UTC)],
    "duration": [timedelta(), timedelta(days=2), timedelta(microseconds=5)],
    "array": [[], [1, ["a:b"]]],
    "object": [{"a b": {"c": "a:b"}}],
}


def test_values_stay_what_they_are(leases):
    lease = leases()
    for kind, values in VALUES.items():
        for value in values:
            assert lease.query("[type::of($v), $v]", {"v": value}) == [kind, value]
    assert lease.query("[type::of($v), $v]", {"v": {2, 1}}) == ["set", [1, 2]]
    assert lease.query("NULL") is None
    assert lease.query("-- nothing") is None


def test_ids_and_values_that_python_lacks_can_be_sent_back(leases):
    lease = leases()
    record = lease.query("CREATE ONLY place:home SET at = (1.5, 2.5), span = 1..3, age = 9999999y")
    assert record["id"] == ("place", "home")
    check = "[$id.at = $at, type::is_point($at), $span = 1..3, $age = 9999999y]"
    assert lease.query(check, record) == [True] * 4


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (2**63, "too large"),
        (datetime(2026, 1, 1), "no time zone"),
        (timedelta(-1), "negative"),
        ({1: 2}, "must be strings"),
        (object(), "cannot be sent"),
    ],
)
def test_a_value_that_would_change_on_the_way_is_refused(value, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        encode_cbor({"v": value})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("RETURN 1; THROW 'no funds'; RETURN 2", r"statement 2 of the query\n.*no funds"),
        ("BEGIN; CREATE t; THROW 'no funds'; CREATE t; COMMIT", r"statement 3 of the query\n.*no funds"),
        ("SELEKT * FROM t", r"the query\n.*Parse error"),
    ],
)
def test_a_failed_statement_raises_with_the_servers_message(leases, text, complaint):
    with pytest.raises(SeamkitError, match=rf"INTEGRATION\.SURREALDB\.QUERY_FAILED: .* {complaint}"):
        leases().query(text)


def test_the_oracle_has_three_outcomes(leases):
    lease = leases()
    paid, bounced = "SELECT VALUE n FROM paid WHERE n = $n", "SELECT * FROM bounced WHERE n = $n"
    with pytest.raises(OracleTimeout, match="'paid' does not exist"):
        lease.wait_for(paid, {"n": 1}, fail_on=bounced, timeout=0.1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lease.wait_for, paid, {"n": 1}, fail_on=bounced, timeout=60)
        lease.query("CREATE paid SET n = 1; CREATE bounced SET n = 2")
        assert waiting.result() == [1]
    with pytest.raises(OracleFailed, match="'n': 2"):
        lease.wait_for(paid, {"n": 2}, fail_on=bounced, timeout=60)
    with pytest.raises(OracleTimeout, match=r"last value seen: \[\]"):
        lease.wait_for(paid, {"n": 3}, timeout=0.1)
    with pytest.raises(SeamkitError, match="QUERY_FAILED"):
        lease.wait_for("SELEKT 1", timeout=60)


def test_evidence_counts_each_table_and_shows_its_first_records(leases):
    lease = leases()
    assert lease.evidence() == {}
    lease.query("DEFINE TABLE empty; CREATE `odd; name`:1 SET a = 'b'; FOR $n IN 0..30 { CREATE many }")
    [text] = lease.evidence().values()
    lines = text.splitlines()
    assert [lines[0], lines[21], len(lines)] == ["many: 30 record(s)", "odd; name: 1 record(s)", 23]
    assert "'a': 'b'" in lines[22]
