"""Follows each section of docs/ci.md with an installed seamkit, in a new project and with no network."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from packaging.requirements import Requirement

from seamkit.config.project import Project
from seamkit.providers.native.toolchains import Installation
from seamkit.runtime.catalog import load_service
from support.nix import shells
from support.project import UserProject

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPENING, *SECTIONS = (ROOT / "docs/ci.md").read_text().split("\n## ")
AS_A_USER = {
    **dict.fromkeys(["PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTHONPATH", "VIRTUAL_ENV"]),
    **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
    "EMAIL": "test@example.com",
    "GIT_CONFIG_GLOBAL": os.devnull,
}


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    """Variables that give uv, in place of an index, wheels of what seamkit and two of its extras require."""
    folder = tmp_path_factory.mktemp("index")
    wanted = [Requirement("seamkit[postgres,contracts]")]
    for requirement in wanted:
        installed = distribution(requirement.name)
        for needed in map(Requirement, installed.requires or ()):
            extras = ({"extra": extra} for extra in ("", *requirement.extras))
            if needed not in wanted and (not needed.marker or any(map(needed.marker.evaluate, extras))):
                wanted.append(needed)
        tag = re.search(r"Tag: (.*3.*)", installed.read_text("WHEEL"))[1]
        path = folder / f"{re.sub('[-.]', '_', installed.name)}-{installed.version}-{tag}.whl"
        if requirement.name != "seamkit" and not path.exists():
            with ZipFile(path, "w") as wheel:
                for file in installed.files:
                    if file.suffix != ".pyc" and file.parts[0] != "..":
                        wheel.write(file.locate(), file)
    (folder / "uv.toml").write_text(
        f'no-index = true\nfind-links = ["{folder}"]\ncache-dir = "{folder}/cache"'
    )
    yield {"UV_CONFIG_FILE": folder / "uv.toml"}
    shutil.rmtree(folder)


@pytest.fixture
def tools(tmp_path):
    """A PATH with Python, uv, a `sudo` that only notes its arguments, and neither pytest nor seamkit."""
    folder = tmp_path / "tools"
    folder.mkdir()
    (folder / "python").symlink_to(Path(sys.executable).resolve())
    (folder / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    (folder / "sudo").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/sudo.log')
    (folder / "sudo").chmod(0o755)
    others = [path for path in os.get_exec_path() if not shutil.which("seamkit", path=path)]
    return os.pathsep.join([str(folder), *others])


@pytest.fixture
def follow(install, wheel, tools):
    """`follow(project, heading)` saves a section's files, and gives its commands and a way to run one."""
    programs = install(wheel) / "bin"
    # That environment sees the suite's own plugins too, which a user would not have.
    (programs / "pytest").write_text(f'#!/bin/sh\nexec {programs}/python -m pytest -p seamkit "$@"')
    (programs / "pytest").chmod(0o755)
    variables = AS_A_USER | {"PATH": f"{programs}:{tools}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def section(project, heading):
        def run(command, **env):
            result = project.run(["sh", "-ec", command], env=variables | env)
            assert result.ret == 0
            return result.stdout.str()

        fences = FENCE.findall(OPENING + next(text for text in SECTIONS if text.startswith(heading)))
        for _, name, text in fences:
            if name:
                project.write(name, text)
        run("git rev-parse --git-dir 2>/dev/null || git init -qb main")
        return [line for language, _, text in fences if language == "sh" for line in text.splitlines()], run

    return section


@pytest.mark.skipif(not shutil.which("nix"), reason="nix is not installed")
def test_a_nix_shell(follow, project, index, tools):
    (*before, last), run = follow(project, "A Nix shell")
    # No index may answer for this name.
    project.configure(
        (project.root / "pyproject.toml").read_text() + '[dependency-groups]\ndev = ["seamkit"]'
    )
    run("\n".join(before))

    # What `nix develop` does with the shell, of which the packages are stand-ins.
    shell = shells(project.root, "git+file://")["x86_64-linux"]
    settings = Project.from_table(project.root, {})
    [toolchain] = load_service("postgres", {}, settings).toolchains()
    servers = Installation.locate(toolchain, settings.settings).prefix / "bin"
    env = AS_A_USER | index | {name: value for name, value in shell.items() if name.isupper()}
    env |= {"PATH": f"{servers}:{tools}", "UV_PYTHON": Path(sys.executable).resolve()}
    command = last.removeprefix("nix develop --command ")
    script = f"mkdir -p below; cd below\n{shell['shellHook']}\ncd ..; command -v pytest; {command}"
    result = project.run(["bash", "-c", script], env=env)

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([f"{project.root}/.venv-nix/bin/pytest", "*postgres*from PATH*"])
    assert ".venv-nix" not in run("git status --short")


def test_a_compose_stack(follow, project, docker, request):
    (init, up, test, down), run = follow(project, "A compose stack")
    env = {"SEAMKIT_PROVIDER": None, "COMPOSE_PROJECT_NAME": f"uses-{os.urandom(4).hex()}"}
    run(init, **env)
    request.addfinalizer(lambda: run(down, **env))
    run(up, **env)

    output = run(test, **env)

    assert "1 passed" in output
    assert "postgres ran on the compose stack" in output


def test_another_ci_system(follow, project):
    commands, run = follow(project, "Other CI")
    assert "1 passed" in run("\n".join(["seamkit init", *commands]))


def run_job(clone, env, tmp_path):
    """Run the workflow's steps as GitHub would for a pull request. Returns the failed ones and the output."""
    job = yaml.safe_load((clone / ".github/workflows/seamkit.yaml").read_text())["jobs"]["integration"]
    checkout = UserProject(clone / job["defaults"]["run"]["working-directory"])
    added = tmp_path / "path"
    added.write_text("")
    env = env | {"CI": "true", "GITHUB_BASE_REF": "main", "GITHUB_PATH": added}
    env |= {"GITHUB_STEP_SUMMARY": tmp_path / "summary", "GITHUB_WORKSPACE": clone}
    failed, output = [], ""
    for step in job["steps"]:
        if "run" in step and ("if" in step or not failed):
            path = os.pathsep.join([*added.read_text().split(), env["PATH"]])
            result = checkout.run(["bash", "-e", "-c", step["run"]], env=env | {"PATH": path})
            output += result.stdout.str()
            failed += [step["run"]] if result.ret else []
    [upload] = (step for step in job["steps"] if "upload-artifact" in step.get("uses", ""))
    assert (clone / upload["with"]["path"] / "report.html").is_file() or failed
    return failed, output


def test_a_workflow_on_the_compose_stack(follow, project, docker, tmp_path, index, tools):
    commands, run = follow(project, "A workflow")
    name = f"uses-{os.urandom(4).hex()}"
    on_compose = {"SEAMKIT_PROVIDER": None, "COMPOSE_PROJECT_NAME": name}
    run("echo __pycache__ > .gitignore")
    run("\n".join(commands).replace("init --ci", "init --ci --compose"), **on_compose)
    run(f"git clone -q . {tmp_path}/clone")

    failed, output = run_job(tmp_path / "clone", AS_A_USER | index | on_compose | {"PATH": tools}, tmp_path)

    assert failed == []
    assert "1 passed" in output
    assert f"postgres ran on the compose stack {name}" in output
    assert "GATE-INTEG-PASS" in output
    assert run(f"docker ps --all --quiet --filter label=com.docker.compose.project={name}") == ""


def test_a_workflow_in_a_monorepo(follow, tmp_path, index, tools):
    top, clone = tmp_path / "shop", tmp_path / "clone"
    subprocess.run(["git", "init", "-qb", "main", top], check=True)
    project = UserProject(top / "backend")
    commands, run = follow(project, "A workflow")
    run("echo __pycache__ > ../.gitignore")
    run("\n".join(commands))
    run(f"git clone -q {top} {clone}")
    env = AS_A_USER | index | {"PATH": tools}

    failed, output = run_job(clone, env, tmp_path)

    assert failed == []
    assert "1 passed" in output
    assert "GATE-INTEG-PASS" in output
    assert (tmp_path / "sudo.log").read_text() == "sysctl -w kernel.apparmor_restrict_unprivileged_userns=0\n"

    run(f"""cd {clone}; sed -i 's/"rate": 2/"price": 2/' backend/rates/mappings/*; git commit -qam Drift""")
    failed, output = run_job(clone, env, tmp_path)

    assert [command.split()[1] for command in failed][:2] == ["contracts", "gate"]
    assert re.search("::error file=backend/rates/mappings/rate.json.*rate", output)
    assert "GATE-INTEG-PASS" not in output
