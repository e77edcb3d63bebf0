"""A lost update through Django's ORM. test_races.py runs this."""

import pytest
from django.db import models, transaction


class Account(models.Model):
    balance = models.IntegerField()

    class Meta:
        app_label = "bank"
        db_table = "account"
        managed = False


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("locks", "balances"), [(False, {110, 120}), (True, {120})])
def test_django(sql, race_sweep, locks, balances):
    @transaction.atomic
    def deposit():
        account = (Account.objects.select_for_update() if locks else Account.objects).get(id=1)
        account.balance += 10
        account.save()

    assert {
        race.run(deposit, deposit) and Account.objects.get(id=1).balance for race in race_sweep(sql)
    } == balances
