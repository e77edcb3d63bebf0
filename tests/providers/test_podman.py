"""What only Podman can show. `.ci/run` runs these beside one."""

import pytest

from seamkit.providers.docker import is_podman


@pytest.fixture(autouse=True)
def _podman(docker):
    if not is_podman():
        pytest.skip("the engine is not Podman")


def test_the_runner_claims_no_seal(project):
    project.configure("[tool.seamkit.services.redis]")
    result = project.cli("run", "--runner", "--", "touch", "ran")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*on Podman a container on an internal network can still reach*"])
    assert not (project.root / "ran").exists()
