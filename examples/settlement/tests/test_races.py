from contextlib import suppress
from functools import partial

import pytest
from settlement import service
from settlement.idempotency import DuplicateRequest
from settlement.ledger import Payment, PaymentBusy

pytestmark = pytest.mark.slow
PAYMENT = Payment("p1", amount=100, currency="EUR", beneficiary="acme")


def settle(key, refusal):
    with suppress(refusal):
        return service.settle("p1", key=key, correlation_id=key)


def test_in_any_order_two_requests_settle_a_payment_once(ledger, keys, clearing, race_sweep):
    service.accept(PAYMENT)

    for race in race_sweep(ledger, keys, clearing, preemptions=1):
        references = race.run(partial(settle, "k1", PaymentBusy), partial(settle, "k2", PaymentBusy))

        assert "CLR-000001" in references, "both requests were turned away"
        assert len(clearing.requests()) == 1, "the payment was sent twice"
        assert ledger.count("outbox") == 1


def test_in_any_order_a_repeated_request_is_refused(ledger, keys, clearing, race_sweep):
    service.accept(PAYMENT)
    request = partial(settle, "k1", DuplicateRequest)

    for race in race_sweep(ledger, keys, clearing, preemptions=1):
        assert set(race.run(request, request)) == {"CLR-000001", None}, "one key let two requests in"
