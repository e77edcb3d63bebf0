"""The flakes' own logic, evaluated offline against a stand-in for nixpkgs. This does not build a shell."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from seamkit.adoption.automation import write_flake
from seamkit.adoption.project_files import ProjectFiles
from seamkit.config.project import Project
from seamkit.services.postgres.config import PostgresConfig
from support.nix import MORE_SERVERS, SERVERS, nix, shells

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("nix"), reason="nix is not installed")


@pytest.fixture
def flake(tmp_path):
    folder = tmp_path / "flake"
    folder.mkdir()
    return folder


def test_the_shell_takes_every_server_from_nix_on_every_system(flake):
    shutil.copy(ROOT / "flake.nix", flake)
    by_system = shells(flake)
    assert len(by_system) == 4
    for system, shell in by_system.items():
        assert (shell["SEAMKIT_PROVIDER"], shell["SEAMKIT_BINARIES"]) == ("native", "path")
        assert {*SERVERS, *MORE_SERVERS, "python312", "gnumake"} <= set(shell["packages"])
        assert (shell["UV_PYTHON"], shell["UV_PYTHON_DOWNLOADS"]) == ("python312/bin/python", "never")
        assert ("LD_LIBRARY_PATH=zlib" in shell["shellHook"]) == system.endswith("linux")
        subprocess.run(["bash", "-n", "-c", shell["shellHook"]], check=True)


def test_its_postgres_is_the_default_one():
    assert f" postgresql_{PostgresConfig().version} " in (ROOT / "flake.nix").read_text()


@pytest.mark.parametrize(
    ("services", "servers", "binaries"),
    [
        ({"a": {"type": "postgres"}, "redis": {}, "s3": {}, "kafka": {}, "wiremock": {}}, SERVERS, "path"),
        (
            {"postgres": {"version": "16", "extensions": ["vector", "postgis_raster", "citext"]}},
            {"postgresql_16+pgvector postgis"},
            "path",
        ),
        ({"mongodb": {}, "redis": {}}, {"redis"}, "pinned"),
        (
            {"postgres": {}, "b": {"type": "postgres", "version": "16"}},
            {"postgresql_16", "postgresql_17"},
            "pinned",
        ),
    ],
)
def test_the_flake_that_init_writes_fits_the_project(flake, services, servers, binaries):
    files = ProjectFiles(flake, {"project": {"requires-python": "~=3.13.2"}})
    said = "\n".join(write_flake(Project.from_table(flake, {"services": services}), files))

    shell = shells(flake)["aarch64-darwin"]
    assert (shell["SEAMKIT_PROVIDER"], shell["SEAMKIT_BINARIES"]) == ("native", binaries)
    assert set(shell["packages"]) == {*servers, "python313", "uv"}
    assert "git add flake.nix" in said
    assert ("seamkit downloads the servers" in said) is (binaries == "pinned")
    locked = json.loads((ROOT / "flake.lock").read_text())["nodes"]["nixpkgs"]["locked"]["rev"]
    assert locked in (flake / "flake.nix").read_text()


def test_the_lock_is_current(flake):
    shutil.copy(ROOT / "flake.nix", flake)
    shutil.copy(ROOT / "flake.lock", flake)
    lock = json.loads((ROOT / "flake.lock").read_text())
    # Compared here first, because Nix would go to the network for an input that the lock lacks.
    inputs = nix(flake, "eval", "--json", "--file", flake / "flake.nix", "inputs")
    wanted = "{type}:{owner}/{repo}/{ref}".format(**lock["nodes"]["nixpkgs"]["original"])
    assert json.loads(inputs.stdout) == {"nixpkgs": {"url": wanted}}
    result = nix(flake, "flake", "metadata", "--json", "--no-update-lock-file", f"path:{flake}")
    assert json.loads(result.stdout)["locks"] == lock
