import json

import pytest

from seamkit.core.findings import Finding, Format, render

FINDINGS = [
    Finding("tests/test_a.py", 3, "ERR_A", "at a line", "test_a"),
    Finding("app.py", 0, "ERR_B", "in a file", blocks=False),
    Finding("", 0, "ERR_C", "about the run"),
]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    return tmp_path / "project"


def test_text_gives_paths_from_the_current_folder(root):
    assert render(FINDINGS, Format.TEXT, root).splitlines() == [
        "project/tests/test_a.py:3: ERR_A at a line",
        "project/app.py: ERR_B (warning) in a file",
        "ERR_C about the run",
    ]


def test_every_annotation_has_a_file_and_a_line(root):
    assert render(FINDINGS, Format.GITHUB, root).splitlines() == [
        "::error file=project/tests/test_a.py,line=3,title=ERR_A::at a line",
        "::warning file=project/app.py,line=1,title=ERR_B::in a file",
        "::error file=project/pyproject.toml,line=1,title=ERR_C::about the run",
    ]


def test_json_gives_paths_from_the_root_and_the_summary(root):
    place = {"path": "tests/test_a.py", "line": 3}
    assert json.loads(render(FINDINGS[:1], Format.JSON, root, files=2)) == {
        "version": 1,
        "files": 2,
        "findings": [place | {"code": "ERR_A", "message": "at a line", "subject": "test_a", "blocks": True}],
    }
