"""A bug put into a copy of the example fails its tests, with evidence that points at the cause."""

import pytest

BUGS = {
    "no row lock": (
        "ledger.py",
        (" for update nowait", ""),
        "test_settling.py::test_a_payment_that_somebody_holds_is_not_sent",
        [
            "select * from payments where id = $1\n",
            "Process holding the lock",
            "POST /v1/swift/settle -> 200",
        ],
    ),
    "silently dead-lettered": (
        "service.py",
        ('"reference": reference', '"ref": reference'),
        "test_outbox.py::test_a_settlement_is_announced_and_has_a_receipt",
        ["ERR_ASYNC_ORACLE_FAILED", "settled-dlq", "it lacks reference", '"ref": "CLR-000001"'],
    ),
    # This test asserts nothing about the payload, and the stub answers 200 whatever it is.
    "wrong partner payload": (
        "clearing.py",
        ("payment.amount", "str(payment.amount)"),
        "test_settling.py::test_a_repeated_request_moves_no_money",
        ["ERR_REQUEST_BREAKS_CONTRACT", 'expected integer, got "100"', "Instruction/properties/amount"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("module", "edit", "test", "evidence"), BUGS.values(), ids=BUGS)
def test_a_seeded_bug_is_caught(example, using, module, edit, test, evidence):
    source = example.root / "settlement" / module
    assert source.read_text().count(edit[0]) == 1
    source.write_text(source.read_text().replace(*edit))

    # A bridged server has no log, which is where the application's SQL is traced.
    env = {name: value for name, value in using("bridge").items() if "LEDGER" not in name}
    result = example.pytest("--tb=short", f"tests/{test}", env=env)

    result.assert_outcomes(failed=1)
    filed = [path.read_text() for path in (example.root / ".seamkit" / "evidence").glob("*/*.txt")]
    assert [each for each in evidence if each not in "\n".join([result.stdout.str(), *filed])] == []
