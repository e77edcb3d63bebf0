from seamkit.core.clock import poll


def test_a_poll_gives_the_first_true_result_or_the_last_false_one():
    assert poll(iter([None, 0, "ready"]).__next__, timeout=30, interval=0.001) == "ready"
    assert poll(list, timeout=0.002, interval=0.001) == []
