"""The example passes unchanged, wherever its servers come from."""

import pytest

pytestmark = pytest.mark.slow
TESTS = 30
COMPOSE = pytest.param("compose", marks=pytest.mark.docker)


def assert_passes(result, provider):
    result.assert_outcomes(passed=TESTS)
    assert result.ret == 0
    assert result.stdout.str().count(f"): {provider}, ") == 5


@pytest.mark.timeout(600)
@pytest.mark.parametrize("provider", ["native", COMPOSE, "bridge"])
def test_the_example_passes(example, using, provider):
    assert_passes(example.pytest("-n", "2", env=using(provider) | {"SEAMKIT_STRICT_LEAKS": "1"}), provider)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("provider", ["native", COMPOSE])
def test_the_example_passes_on_four_workers_in_random_order(example, using, provider, seed):
    result = example.pytest("-n", "4", "-p", "randomly", f"--randomly-seed={seed}", env=using(provider))
    assert_passes(result, provider)
    result.stdout.fnmatch_lines([f"Using --randomly-seed={seed}"])
