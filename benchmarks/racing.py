"""Runs contenders in turn, and compares their medians."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import venvs
from seamkit.config.settings import Settings
from seamkit.providers.cleanup import abandoned

TABLE = "[tool.seamkit]\n"
NATIVE = {"SEAMKIT_PROVIDER": "native"}
_SCRATCH = tempfile.TemporaryDirectory(prefix="seamkit-bench-")


@dataclass
class Contender:
    """A project folder, and the environment whose pytest runs it."""

    name: str
    venv: str
    files: Mapping[str, str]
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
        for name, text in {"pyproject.toml": "", **self.files}.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))

    def run(self, program: str, *arguments: str) -> str:
        env = {**os.environ, "SEAMKIT_ON_UNAVAILABLE": "fail", **self.env}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [venvs.program(self.venv, program), *arguments]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{self.name} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        return done.stdout

    def time(self) -> float:
        began = time.perf_counter()
        self.run("pytest")
        took = time.perf_counter() - began
        # A janitor that is still removing containers must not slow the next contender.
        while any(abandoned(Settings().state)) and time.perf_counter() < began + took + 10:
            time.sleep(0.05)
        return took

    @contextmanager
    def warm(self) -> Iterator[dict[str, str]]:
        """`seamkit up` for the length of the block, which gets the bridge variables."""
        self.run("seamkit", "up")
        try:
            yield json.loads(self.run("seamkit", "env", "--json"))
        finally:
            self.run("seamkit", "down")


@dataclass(frozen=True)
class Comparison:
    """One row of the table. A figure that has no peer leaves `beside` and `theirs` empty."""

    work: str
    beside: str
    ours: Sequence[float]
    theirs: Sequence[float]
    unit: str = "s"

    def row(self) -> str:
        peer = f"{self.beside}: {self._spread(self.theirs)} " if self.theirs else ""
        return f"| {self.work} | {self._spread(self.ours)} | {peer}|"

    def _spread(self, values: Sequence[float]) -> str:
        median = f"{statistics.median(values):.3g} {self.unit}".strip()
        return f"{median} ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else median


def race(contenders: Sequence[Contender], rounds: int) -> list[list[float]]:
    """Each one's times. An untimed first round fills caches; taking turns spreads the machine's noise."""
    laps = [[contender.time() for contender in contenders] for _ in range(rounds + 1)]
    return [list(times) for times in zip(*laps[1:], strict=True)]


def race_inside(contenders: Sequence[Contender], rounds: int) -> list[list[float]]:
    """The seconds that each suite notes itself, which leave its set-up aside."""
    laps: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, times in zip(contenders, laps, strict=True):
            contender.run("pytest")
            times.append(float((contender.folder / "seconds").read_text()))
    return laps
