"""What the generated workflow says. tests/packaging/test_three_uses.py runs it."""

import json
import shutil
import subprocess
from importlib.metadata import PathDistribution

import pytest
import yaml

PYPROJECT = '[project]\nname = "pay"\nversion = "1"\ndependencies = ["psycopg", "redis"]\n'
GIT = {"url": "https://ann:secret@git.example/kit", "vcs_info": {"vcs": "git", "commit_id": "f00d"}}


def steps(path):
    return [step.get("run", "") for step in yaml.safe_load(path.read_text())["jobs"]["integration"]["steps"]]


@pytest.mark.parametrize(
    ("record", "source", "note"),
    [
        (GIT, "git+https://git.example/kit@f00d'", ""),
        ({"url": "ROOT/vendor/kit.whl"}, 'file://$PWD/"vendor/kit.whl', ""),
        ({"url": "file:///opt/kit"}, "file:///opt/kit'", "which other machines lack"),
        ({}, "file:///path/to/seamkit'", "nothing records where"),
    ],
)
def test_seamkit_comes_from_where_it_was_installed(init, project, monkeypatch, record, source, note):
    text, read_text = json.dumps(record).replace("ROOT", project.root.as_uri()), PathDistribution.read_text
    monkeypatch.setattr(
        PathDistribution,
        "read_text",
        lambda self, name: text if "direct_url" in name else read_text(self, name),
    )
    _, output = init({"pyproject.toml": PYPROJECT}, "--ci")

    assert f"seamkit[postgres,redis] @ {source}\n" in "".join(
        steps(project.root / ".github/workflows/seamkit.yaml")
    )
    assert note in output if note else "in its place" not in output


def test_each_project_of_a_monorepo_has_a_workflow_at_the_top(seamkit, project, monkeypatch):
    (project.root / ".git").mkdir()
    for folder, options in (("api", ["--compose"]), ("jobs/mail", []), ("jobs/mail", []), ("api", [])):
        monkeypatch.chdir(project.write(f"{folder}/pyproject.toml", PYPROJECT).parent)
        assert seamkit("init", "--ci", *options)[0] == 0

    second, first = sorted((project.root / ".github/workflows").iterdir())
    assert (first.name, second.name) == ("seamkit.yaml", "seamkit-jobs-mail.yaml")
    up = "docker compose -f compose.seamkit.yaml --profile integ up --wait"
    assert steps(first).index(up) + 1 == steps(first).index("pytest --seamkit-coverage")
    assert up not in steps(second)
    if shutil.which("actionlint"):
        assert subprocess.run(["actionlint", first, second]).returncode == 0


def test_the_python_is_the_projects(init, seamkit, project):
    workflow = project.root / ".github/workflows/seamkit.yaml"
    init({"pyproject.toml": PYPROJECT, ".python-version": "# 3.12 was slow\n3.14.1\n"}, "--ci")
    assert 'python-version: "3.14"' in workflow.read_text()

    workflow.unlink()
    project.configure(f'{PYPROJECT}requires-python = "<3.11"')
    status, output = seamkit("init", "--ci")
    assert (status, workflow.exists()) == (2, False)
    assert "seamkit runs on Python 3.11" in output
