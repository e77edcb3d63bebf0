"""A change to what users write against shows in review, as a change to public_surface.txt."""

from pathlib import Path

import pytest

from support.surface import surface


@pytest.mark.slow
def test_the_record_is_current():
    recorded, current = (
        set(Path(__file__).with_name("public_surface.txt").read_text().splitlines()),
        surface(),
    )
    assert sorted(recorded.difference(current)) == [], "programs that use these would break"
    assert [line for line in current if line not in recorded] == [], (
        "record these: python tests/support/surface.py > tests/meta/public_surface.txt"
    )
