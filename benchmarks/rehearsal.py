"""What a rehearsal costs besides the new migrations and the old tests that it runs."""

import subprocess
import time
from collections.abc import Iterator

from benchmarks.racing import NATIVE, Comparison, Contender

_TABLES = 50
_PROJECT = {
    "pyproject.toml": """
        [tool.seamkit.services.postgres]
        migrations = "migrations"
    """,
    ".gitignore": "__pycache__\n",
    "test_notes.py": """
        def test_a_note_is_stored(postgres):
            postgres.execute("insert into notes_1 (body) values ('a')")
            assert postgres.count("notes_1") == 1
    """,
    **{
        f"migrations/{number}_notes.sql": f"create table notes_{number} (id serial primary key, body text);"
        for number in range(1, _TABLES + 1)
    },
}


def overhead(rounds: int) -> Iterator[Comparison]:
    """The whole command counts, beside a plain run of the same migrations and test.

    An untimed first round caches the base's template. Each round has another migration, so the new
    schema is never cached.
    """
    contender = Contender("rehearsal", "seamkit", _PROJECT, NATIVE)
    git = ["git", "-c", "user.name=seamkit", "-c", "user.email=seamkit@example.invalid"]
    for command in ("init -q -b main", "add -A", "commit -q --no-gpg-sign -m Base"):
        subprocess.run([*git, *command.split()], cwd=contender.folder, check=True)
    times, tests_alone = [], []
    for _ in range(rounds + 1):
        migration = f"alter table notes_1 add added_{time.time_ns()} text;"
        (contender.folder / "migrations" / f"{_TABLES + 1}_more.sql").write_text(migration)
        began = time.perf_counter()
        contender.run("seamkit", "rehearse", "--base", "main")
        times.append(time.perf_counter() - began)
        tests_alone.append(contender.time())
    work = f"Rehearse one migration on {_TABLES} tables, with one old test"
    yield Comparison(work, "pytest, on the same migrations and test", times[1:], tests_alone[1:])
