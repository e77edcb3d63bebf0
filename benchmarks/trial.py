"""Tries `seamkit init`, then `pytest`, on a checkout of another project, beside servers started by hand.

    python -m benchmarks.trial ~/shop --venv ~/shop/.venv --by-hand 'start_redis' -- tests/test_cart.py

The virtual environment must hold the project's packages and seamkit. The project's code runs only in a
network namespace with no way out. Its pyproject.toml is put back afterwards.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from seamkit.config.project import Project
from seamkit.providers.native.server import toolchains_of
from seamkit.providers.native.toolchains import Installation
from seamkit.runtime.catalog import load_services

_HELPERS = Path(__file__).with_name("by_hand.sh")
# $1 prepares the servers, $2 is the time limit, and the other arguments are pytest's. Each line of input
# runs pytest once, with that line's options. Only pytest is timed.
_LAPS = """
set -e; ip link set lo up; source "$0"; eval "$1" </dev/null; limit=$2; shift 2; set +e
TIMEFORMAT=$'\\ntook %R'
while read -r -a options; do
  time timeout --foreground --signal INT --kill-after 20 "$limit" pytest "$@" "${options[@]}" </dev/null
done
"""
_OUTCOME = re.compile(r"(\d+) (passed|failed|skipped|error)")


@dataclass(frozen=True)
class Lap:
    """One run of pytest."""

    outcomes: Counter[str]
    seconds: float
    output: str

    def __str__(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self.outcomes.items()) or "no test ran"


#: Runs pytest once, with these further options.
RunPytest = Callable[[str], Lap]


@dataclass(frozen=True)
class Trial:
    """A checkout, its virtual environment, and the tests to run."""

    checkout: Path
    venv: Path
    selection: Sequence[str]
    #: Seconds after which pytest is interrupted, so that a suite that hangs shows where.
    limit: float = 600

    @contextmanager
    def initialised(self) -> Iterator[Project]:
        """`seamkit init` for the length of the block. Neither it nor `fetch` runs the project's code."""
        pyproject = self.checkout / "pyproject.toml"
        before = pyproject.read_bytes() if pyproject.exists() else None
        try:
            for command in ("init", "fetch"):
                subprocess.run(["seamkit", command], cwd=self.checkout, env=self._environment(), check=True)
            yield Project.find(self.checkout)
        finally:
            if before is None:
                pyproject.unlink(missing_ok=True)
            else:
                pyproject.write_bytes(before)

    def with_seamkit(self) -> AbstractContextManager[RunPytest]:
        """The whole of each run counts, with the servers' start."""
        return self._shell([], "", [], self._environment())

    @contextmanager
    def by_hand(self, commands: str, project: Project) -> Iterator[RunPytest]:
        """The servers are seamkit's own builds. They keep their data until the block ends."""
        services = load_services(project).values()
        builds = (
            Installation.locate(each, project.settings) for one in services for each in toolchains_of(one)
        )
        with tempfile.TemporaryDirectory(prefix="seamkit-trial-") as scratch:
            environment = self._environment() | {"SCRATCH": scratch}
            programs = [f"{build.prefix}/bin" for build in builds if build]
            environment["PATH"] = ":".join([f"{self.venv}/bin", *programs, os.environ["PATH"]])
            namespaces = ["--pid", "--kill-child", "--mount-proc"]
            with self._shell(namespaces, commands, ["-p", "no:seamkit"], environment) as run_pytest:
                yield run_pytest

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        return inherited | {
            "PATH": f"{self.venv}/bin:{os.environ['PATH']}",
            "SEAMKIT_PROVIDER": "native",
            "SEAMKIT_ON_UNAVAILABLE": "fail",
        }

    @contextmanager
    def _shell(
        self, namespaces: list[str], commands: str, options: Sequence[str], env: dict[str, str]
    ) -> Iterator[RunPytest]:
        as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        script = ["bash", "-c", _LAPS, str(_HELPERS), commands, str(self.limit), *self.selection, *options]
        with subprocess.Popen(
            ["unshare", *as_user, "--net", *namespaces, *script],
            cwd=self.checkout,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as shell:
            yield partial(self._lap, shell)

    def _lap(self, shell: "subprocess.Popen[str]", options: str) -> Lap:
        assert shell.stdin
        assert shell.stdout
        print(options, file=shell.stdin, flush=True)
        output = ""
        for line in shell.stdout:
            if took := re.fullmatch(r"took ([\d.]+)\n", line):
                break
            output += line
        else:
            sys.exit(f"pytest did not start:\n{output[-4000:]}")
        summary = ["", *re.findall(r"(?m)^.* in [\d.]+s\b.*$", output)][-1]
        outcomes = Counter({name: int(count) for count, name in _OUTCOME.findall(summary)})
        if float(took[1]) >= self.limit:
            outcomes["out of time"] = 1
        return Lap(outcomes, float(took[1]), output)


def main(arguments: Sequence[str]) -> int:
    """Prints the results. Gives 0 if tests passed, and none did worse than by hand."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.trial", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="where to run pytest, whose arguments follow --")
    parser.add_argument("--venv", type=Path, required=True)
    parser.add_argument(
        "--by-hand", metavar="COMMANDS", help=f"bash that starts the servers; see {_HELPERS.name}"
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds, after the first sight")
    parser.add_argument("--workers", type=int, help="also time seamkit with pytest's -n")
    parser.add_argument("--reuse-db", action="store_true", help="also time pytest-django's option by hand")
    parser.add_argument("--limit", type=float, default=Trial.limit, help="seconds for one run of pytest")
    own = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    options = parser.parse_args(own)
    trial = Trial(
        options.checkout.resolve(), options.venv.resolve(), arguments[len(own) + 1 :], options.limit
    )
    with ExitStack() as stack:
        project = stack.enter_context(trial.initialised())
        ours = stack.enter_context(trial.with_seamkit())
        first, theirs, expected = ours(""), None, None
        if options.by_hand is not None:
            theirs = stack.enter_context(trial.by_hand(options.by_hand, project))
            expected = theirs("--reuse-db" if options.reuse_db else "")
        is_green = first.outcomes["passed"] > 0 and (
            first.outcomes == expected.outcomes
            if expected
            else first.outcomes.keys() <= {"passed", "skipped"}
        )
        if not is_green:
            print(first.output[-8000:])
            print(f"The run by hand:\n{expected.output[-4000:]}" if expected else "")
        else:
            # These say which services the tests really used.
            print(*re.findall(r"(?m)^seamkit: .*", first.output), sep="\n")
        print(f"At first sight: {first}, in {first.seconds:.1f} s")
        if expected:
            print(f"By hand: {expected}, in {expected.seconds:.1f} s")
        sides = {"seamkit": partial(ours, "")}
        if options.workers:
            sides[f"seamkit with -n {options.workers}"] = partial(ours, f"-n {options.workers}")
        if theirs and options.reuse_db:
            sides["by hand with --reuse-db"] = partial(theirs, "--reuse-db")
        if theirs:
            # --create-db migrates as a plain run does, and --reuse-db keeps the result for the next round.
            sides["by hand"] = partial(theirs, "--reuse-db --create-db" if options.reuse_db else "")
        # The sides take turns, so that a machine that slows down slows them all.
        rounds = [[run() for run in sides.values()] for _ in range(options.rounds if is_green else 0)]
        for name, laps in zip(sides, zip(*rounds, strict=True), strict=False):
            seconds = statistics.median(lap.seconds for lap in laps)
            print(f"Median, {name}: {seconds:.2f} s ({'; '.join(dict.fromkeys(map(str, laps)))})")
    return 0 if is_green else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
