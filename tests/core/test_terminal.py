import re

import pytest

from seamkit.core.terminal import showing_progress


def test_a_slow_step_is_shown_as_it_begins_and_then_with_its_time(capfd):
    with showing_progress(2, "migrating ledger"):
        assert capfd.readouterr().err == "seamkit: migrating ledger ...\n"
    assert re.fullmatch(r"seamkit: migrating ledger took \d+\.\d s\n", capfd.readouterr().err)
    with pytest.raises(KeyError), showing_progress(2, "migrating ledger"):
        raise KeyError
    assert "ledger failed after " in capfd.readouterr().err


def test_a_closed_terminal_does_not_hide_the_steps_own_error():
    with pytest.raises(KeyError), showing_progress(-1, "migrating ledger"):
        raise KeyError
