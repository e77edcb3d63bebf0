"""Fails when pytest moves what seamkit takes from its private parts."""

import pytest

from seamkit.plugin import pytest_internals


@pytest.fixture
def wrapped():
    return "outer"


class TestInAClass:
    @pytest.fixture
    def wrapped(self, wrapped):
        return wrapped

    def test_a_fixtures_definitions_are_found_from_the_nearest_outwards(self, request, wrapped):
        found = pytest_internals.fixture_definitions(request.node, "wrapped")
        assert [definition.func.__qualname__ for definition in found] == ["TestInAClass.wrapped", "wrapped"]


def test_a_cached_fixture_that_is_fetched_is_seen(request, monkeypatch, wrapped):
    seen = []
    pytest_internals.watch_fixture_requests(monkeypatch, lambda _, name: seen.append(name))
    request.getfixturevalue("wrapped")
    assert seen == ["wrapped"]


def test_an_attempt_can_be_run_and_forgotten(pytester):
    pytester.makeini("[pytest]\naddopts = -p no:asyncio -p no:randomly")
    item = pytester.getitem("class TestA:\n    def test_func(self): self.left = print('said')")
    assert [report.outcome for report in pytest_internals.run_once(item, None)] == ["passed"] * 3
    pytest_internals.forget_attempt(item)
    assert not hasattr(item.instance, "left")


def test_a_fixture_can_be_ended_early_and_set_up_first(pytester):
    pytester.makeini("[pytest]\naddopts = -p no:asyncio -p no:randomly")
    pytester.makeconftest(
        """
        import pytest
        from seamkit.plugin import pytest_internals

        LIVES = []

        @pytest.fixture(scope="session")
        def wide(request):
            LIVES.append(request)

        def pytest_runtest_setup(item):
            if LIVES:
                [definition] = pytest_internals.fixture_definitions(item, "wide")
                pytest_internals.tear_down(definition, LIVES[0])
                pytest_internals.abandon_set_up(definition)
                pytest_internals.set_up_first(item, ["wide"])
        """
    )
    pytester.makepyfile(
        "from conftest import LIVES\ndef test_a(wide): pass\ndef test_b(): assert len(LIVES) == 2"
    )
    pytester.runpytest_inprocess().assert_outcomes(passed=2)
