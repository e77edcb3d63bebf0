"""What a suite pays that was not written for seamkit: idle tests."""

from collections.abc import Iterator

from benchmarks.racing import NATIVE, Comparison, Contender, race_inside

_IDLE = """
    import pytest, time

    began = []

    @pytest.mark.parametrize("number", range(1001))
    def test_sum(number):
        assert number + 1 > number
        began.append(time.perf_counter())
        if number == 1000:
            print(began[-1] - began[0], file=open("seconds", "w"))
"""


def idle(rounds: int) -> Iterator[Comparison]:
    table = "[tool.seamkit]\n[tool.seamkit.services]\npostgres = {}\nredis = {}"
    files = {"pyproject.toml": table, "test_sums.py": _IDLE}
    with_it, *others = race_inside(
        [
            Contender("every_test", "seamkit", files, NATIVE),
            Contender("on_request", "seamkit", files, NATIVE | {"SEAMKIT_RESET": "on_request"}),
            Contender("plain", "plain", {"test_sums.py": _IDLE}),
        ],
        rounds,
    )
    for name, without in zip(("`on_request`", "no seamkit"), others, strict=True):
        more = [mine - theirs for mine, theirs in zip(with_it, without, strict=True)]
        yield Comparison(f"An idle test under `every_test`, over {name}", "", more, [], "ms")
