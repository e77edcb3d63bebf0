"""What a user gets who has no checkout."""

import shutil
import tarfile
import zipfile
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.bridge import bridge
from support.project import UserProject

ROOT = Path(__file__).parents[2]
# Redis is left to start from the package's own lock.
BRIDGED = {"ledger": "postgres", "clearing": "wiremock", "bus": "kafka", "archive": "s3"}
WHERE = """
    import sys
    import seamkit
    from seamkit.providers.compose.files import shipped_folder

    def test_seamkit_is_the_installed_one():
        assert seamkit.__file__.startswith(sys.prefix)
        assert (shipped_folder() / "redis.yaml").is_relative_to(sys.prefix)
"""


def package_files(sources):
    """Where the checkout's files belong in site-packages."""
    code = {name.removeprefix("src/") for name in sources if name.startswith("src/")}
    code.remove("seamkit/config/child_site/seamkit.pth")  # It goes to the top.
    return code | {f"seamkit/{name}" for name in sources if name.startswith("compose/")}


def test_the_sdist_holds_only_the_projects_own_files(sdist, sources):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names - sources == {"PKG-INFO"}


def test_the_wheel_holds_the_code_the_profiles_the_locks_and_the_licence(wheel, sources):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert {name for name in names if ".dist-info/" not in name} == {*package_files(sources), "seamkit.pth"}
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    assert "Requires-Dist: seamkit" not in metadata


@pytest.mark.slow
def test_an_install_from_git_holds_the_same_and_has_its_command(install, git_url, sources, project):
    environment = install(git_url)
    [packages] = environment.glob("lib/*/site-packages")
    files = {str(each.relative_to(packages)) for each in packages.glob("seamkit/**/*") if each.is_file()}
    assert files == package_files(sources)
    assert project.run([environment / "bin/seamkit", "init", "--service", "redis", "--compose"]).ret == 0
    assert "redis-relay:" in (project.root / "compose.seamkit.yaml").read_text()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("source", "provider"),
    [
        ("wheel", "bridge"),
        pytest.param("git_url", "native", marks=pytest.mark.soak),
        pytest.param("wheel", "compose", marks=[pytest.mark.soak, pytest.mark.docker]),
    ],
)
def test_the_example_passes_outside_the_checkout(install, servers, tmp_path, request, source, provider):
    env = {"SEAMKIT_ON_UNAVAILABLE": "fail", "PYTEST_PLUGINS": None, "PYTHONPATH": None}
    if provider == "compose":
        request.getfixturevalue("docker")
        env["SEAMKIT_PROVIDER"] = "compose"
    for key, kind in BRIDGED.items() if provider == "bridge" else ():
        env |= bridge(key, servers(kind))
    for folder in ("contracts", "examples/settlement"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    example = UserProject(tmp_path / "examples/settlement")
    request.addfinalizer(example.end_children)
    example.write("tests/test_where.py", WHERE)

    python = install(request.getfixturevalue(source)) / "bin/python"
    quick = ["-m", "not slow"] if provider == "bridge" else []
    # `-p seamkit` finds the plugin by its entry point.
    result = example.run([python, "-m", "pytest", "-p", "seamkit", "-rp", *quick], env=env)

    assert result.ret == 0
    assert set(result.parseoutcomes()) - {"deselected"} == {"passed"}
    result.stdout.fnmatch_lines(["seamkit: ran against archive *, bus *, clearing *, keys *, ledger *"])
    result.stdout.fnmatch_lines(["PASSED *test_seamkit_is_the_installed_one"])


def test_seamkit_is_a_light_guest():
    def closure(name, extras=("",)):
        requirements = [Requirement(each) for each in requires(name) or ()]
        return {canonicalize_name(name)}.union(
            *(
                closure(each.name, each.extras or ("",))
                for each in requirements
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
            )
        )

    added = closure("seamkit", ["postgres"]) - closure("pytest") - closure("psycopg", ["binary"])
    assert len(added) <= 27, sorted(added)
