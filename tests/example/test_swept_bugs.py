"""Classic bugs that the example's ordinary tests miss, and its sweeps catch."""

import pytest

MARK = "        ledger.mark_settled(db, payment_id, reference, event)\n"
MARK_OR_RETRY = """\
        try:
            ledger.mark_settled(db, payment_id, reference, event)
        except ledger.psycopg.OperationalError:
            with ledger.transaction() as db:
                reference = clearing.settle(payment, correlation_id, again=True)
                ledger.mark_settled(db, payment_id, reference, event)
"""
BUGS = {
    "a write outside the transaction": (
        [
            (
                "ledger.py",
                '    db.execute("insert into outbox',
                '    db.commit()\n    db.execute("insert into outbox',
            )
        ],
        ["its event is lost or doubled", "which lost the reply to `COMMIT`"],
    ),
    "a retry with no idempotency key": (
        [
            ("service.py", MARK, MARK_OR_RETRY),
            ("clearing.py", "correlation_id: str)", "correlation_id: str, again=False)"),
            (
                "clearing.py",
                "    try:\n",
                '    if again:\n        del headers["Idempotency-Key"]\n    try:\n',
            ),
        ],
        ["the money has moved twice", "which lost the request `update payments set reference"],
    ),
    "a cache set before the commit": (
        [
            (
                "service.py",
                "idempotency.once(keys, key), ledger.transaction() as db",
                "ledger.transaction() as db, idempotency.once(keys, key)",
            )
        ],
        ["the payment is lost", "which lost the request `SET idempotency:k1 done"],
    ),
    "a claim that nothing frees": (
        [("idempotency.py", "    try:\n", "    keys.claim(key, attempt)\n    try:\n")],
        ["the payment is lost", "which lost the reply to `SET idempotency:k1"],
    ),
}
LOCK = "    cursor = db.cursor("
SETTLE = "    with idempotency.connect() as keys"
UPDATE = '    db.execute("update payments set'
CHECK_LIMITS = """\
    with ledger.transaction() as db:
        db.execute("select pg_advisory_xact_lock(hashtext('beneficiary'))")
        db.execute("select pg_advisory_xact_lock(hashtext('currency'))")
"""
BOOK_LIMITS = """\
    db.execute("select pg_advisory_xact_lock(hashtext('currency'))")
    db.execute("select pg_advisory_xact_lock(hashtext('beneficiary'))")
"""
CLAIM = '        holder = self._client.set(f"idempotency:{key}", attempt, nx=True, get=True, ex=HELD_FOR)\n'
CHECK_THEN_SET = """\
        if (holder := self._client.get(f"idempotency:{key}")) is None:
            self._client.set(f"idempotency:{key}", attempt, ex=HELD_FOR)
"""
RACES = {
    "NOWAIT": (
        [
            ("ledger.py", LOCK, f'    db.execute("select from outbox for share")\n{LOCK}'),
            ("ledger.py", UPDATE, f'    db.execute("lock table outbox in exclusive mode nowait")\n{UPDATE}'),
        ],
        ["LockNotAvailable", "(raises LockNotAvailable)", "clearing: POST /v1/swift/settle"],
    ),
    "a lock order": (
        [("service.py", SETTLE, CHECK_LIMITS + SETTLE), ("ledger.py", UPDATE, BOOK_LIMITS + UPDATE)],
        ["DeadlockDetected", "<-- waits for actor 1 (settle)", "<-- waits for actor 2 (settle)"],
    ),
    "a check and then a set": (
        [("idempotency.py", CLAIM, CHECK_THEN_SET)],
        ["one key let two requests in", "keys: GET idempotency:k1"],
    ),
}
CASES = {name: (*bug, "test_sweep.py", "test_races.py") for name, bug in BUGS.items()}
CASES |= {name: (*bug, "test_races.py", "test_sweep.py") for name, bug in RACES.items()}


def plant(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(("edits", "shown", "sweep", "other_sweep"), CASES.values(), ids=CASES)
def test_only_a_sweep_catches_it(example, using, edits, shown, sweep, other_sweep):
    for module, old, new in edits:
        plant(example.root / "settlement" / module, old, new)

    # The job queue shares no code with a settlement.
    ignored = "--ignore=tests/test_jobs.py", f"--ignore=tests/{other_sweep}"
    result = example.pytest("--tb=short", "-rfp", *ignored, env=using("bridge"))

    outcomes = [line.partition("::")[0] for line in result.outlines if line.startswith(("PASSED", "FAILED"))]
    assert {line for line in outcomes if line.startswith("FAILED")} == {f"FAILED tests/{sweep}"}
    assert len([line for line in outcomes if sweep not in line]) == 24
    assert [each for each in shown if each not in result.stdout.str()] == []


def test_a_fake_that_lacks_a_method_of_its_protocol_is_caught(example):
    plant(example.root / "tests" / "fakes.py", "def finish", "def _finish")

    result = example.pytest("-rf", "tests/test_key_stores.py::test_no_method_of_the_protocol_is_missing")

    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["FAILED *missing?InMemoryKeys?*"])
