"""What sealing adds to a suite's time: `python benchmarks/sealing.py [--rounds N] [PROJECT] [-- ARG...]`.

Each round runs the whole pytest process once in every mode, in rotating order, after one run that
is not counted. The figure is the median of each round's ratio to the guard.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TARGET = 0.05
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SEAMKIT_RUN = [sys.executable, "-m", "seamkit", "run"]
BASELINE, SEALED, COMMAND = "pytest (guard)", 'pytest, egress = "sealed"', "seamkit run --sealed -- pytest"
MODES = {
    BASELINE: (PYTEST, "guard"),
    SEALED: (PYTEST, "sealed"),
    "seamkit run -- pytest": ([*SEAMKIT_RUN, "--", *PYTEST], "guard"),
    COMMAND: ([*SEAMKIT_RUN, "--sealed", "--", *PYTEST], "guard"),
}


def seconds(mode: str, project: Path, arguments: list[str]) -> float:
    argv, level = MODES[mode]
    # A suite that skipped its services would measure nothing.
    env = {**os.environ, "SEAMKIT_EGRESS": level, "SEAMKIT_ON_UNAVAILABLE": "fail"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    began = time.perf_counter()
    result = subprocess.run([*argv, *arguments], cwd=project, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{mode} failed:\n{result.stdout}{result.stderr}")
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "project", nargs="?", type=Path, default=Path(__file__).parents[1] / "examples/settlement"
    )
    parser.add_argument("arguments", nargs="*", help="for pytest")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()

    modes = list(MODES)
    times: dict[str, list[float]] = {mode: [] for mode in modes}
    seconds(BASELINE, options.project, options.arguments)
    for number in range(options.rounds):
        for mode in modes[number % len(modes) :] + modes[: number % len(modes)]:
            times[mode].append(seconds(mode, options.project, options.arguments))

    print(f"{options.rounds} rounds, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| Command | Median | Against the guard | Range over rounds |\n|---|---|---|---|")
    added = {}
    for mode, taken in times.items():
        ratios = [each / base - 1 for each, base in zip(taken, times[BASELINE], strict=True)]
        added[mode] = statistics.median(ratios)
        spread = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
        print(f"| `{mode}` | {statistics.median(taken):.2f} s | {added[mode]:+.1%} | {spread} |")
    return int(max(added[SEALED], added[COMMAND]) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
