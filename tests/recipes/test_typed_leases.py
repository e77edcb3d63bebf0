"""What an editor or a type checker knows of a lease."""

import sys

import pytest

USE = """
    from typing import assert_type

    from seamkit import PostgresLease, RedisLease, eventually

    def test_right(ledger: PostgresLease, cache: RedisLease) -> None:
        assert_type(ledger.port, int)
        assert_type(ledger.connection.autocommit, bool)
        assert_type(cache.value("key"), str | None)
        assert_type(eventually(lambda: ledger.count("payments")), int)

    def test_wrong(ledger: PostgresLease, cache: RedisLease) -> None:
        ledger.row("select 1")
        cache.wait_for_value("key", timeout="soon")
"""


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_mypy_accepts_right_use_and_rejects_wrong_use(project, pytestconfig):
    project.write("test_a.py", USE)
    # The cache outlives the test, because mypy reads every driver's types.
    cache = pytestconfig.rootpath / ".mypy_cache" / "typed-leases"
    result = project.run([sys.executable, "-m", "mypy", "--strict", f"--cache-dir={cache}", "test_a.py"])
    result.stdout.fnmatch_lines(
        [
            'test_a.py:13: error: "PostgresLease" has no attribute "row"; maybe "rows"?*',
            'test_a.py:14: error: Argument "timeout" * has incompatible type "str"; expected "float"*',
            "Found 2 errors in 1 file*",
        ]
    )
