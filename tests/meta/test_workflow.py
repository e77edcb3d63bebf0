"""What can be known of the GitHub workflow without running it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / ".github/workflows/ci.yaml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_it_passes_actionlint():
    result = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_it_runs_the_suite_on_the_pinned_images_and_under_nix():
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"]
    commands = {name: [step.get("run", "") for step in job["steps"]] for name, job in jobs.items()}
    # With no image overridden, and no way to skip.
    assert jobs["pinned-images"]["env"] == {"SEAMKIT_TEST_REQUIRE_DOCKER": "1"}
    assert "make test" in commands["pinned-images"]
    for job in ("pinned-images", "nix"):
        assert "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0" in commands[job]
    assert any(re.fullmatch(r"nix develop .* make .*test", command) for command in commands["nix"])


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_every_make_target_that_ci_names_exists():
    text = WORKFLOW.read_text() + (ROOT / ".ci/run").read_text()
    targets = {target for line in re.findall(r"\bmake ([a-z ]+)", text) for target in line.split()}
    assert {"lint", "test", "demo"} <= targets
    result = subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
