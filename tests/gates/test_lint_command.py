"""Waivers, the baseline, odd files, and what `seamkit lint` prints."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from seamkit.config.project import Project
from seamkit.core.errors import ConfigError
from seamkit.gates.lint import lint
from seamkit.gates.paths import matches
from seamkit.gates.stored import Baseline

HERE = Path(__file__).parent
EMPTY = "def test_empty():\n    pass\n"
FREE = "ERR_ASSERTION_FREE_TEST_DETECTED"


def found(project):
    return [(each.line, each.code) for each in lint(Project.find(project.root, required=False)).findings]


def test_it_needs_no_configuration_and_runs_nothing(project):
    project.write("tests/test_a,b.py", "open('ran', 'w')\n" + EMPTY)
    project.write("app.py", "import psycopg")
    text = project.cli("lint")
    assert text.ret == 1
    assert text.outlines == [f"tests/test_a,b.py:2: {FREE} test_empty checks nothing: assert on what it did"]
    [finding] = json.loads(project.cli("lint", "--format", "json").stdout.str())["findings"]
    assert (finding["path"], finding["line"], finding["code"]) == ("tests/test_a,b.py", 2, FREE)
    [annotation] = project.cli("lint", "--format", "github", env={"GITHUB_WORKSPACE": None}).outlines
    assert annotation.startswith(f"::error file=tests/test_a%2Cb.py,line=2,title={FREE}::")
    assert not (project.root / "ran").exists()


def test_a_missing_path_is_unusable_input(project):
    result = project.cli("lint", "tset")
    assert (result.ret, result.errlines) == (2, ["INTEGRATION.PATH_NOT_FOUND: tset does not exist"])


def test_the_pre_commit_hook_checks_the_files_it_is_given(project):
    hooks = yaml.safe_load((HERE.parents[1] / ".pre-commit-hooks.yaml").read_text())
    [entry] = [hook["entry"].split() for hook in hooks if hook["id"] == "seamkit-lint"]
    project.write("test_old.py", EMPTY)
    project.write("test_new.py", "def test_it():\n    assert app.pay()\n")
    assert project.cli(*entry[1:], "test_new.py").ret == 0


@pytest.mark.parametrize(
    "content",
    [
        b"def test_(:\n",
        EMPTY.encode("utf-16"),
        b"x = '\xe9'\n",
        b"x = " + b"(" * 999,
        b"x = 1" + b"+1" * 99_999,
    ],
    ids=["syntax", "utf-16", "latin-1", "brackets", "deep"],
)
def test_a_file_that_does_not_parse_is_one_finding(project, content):
    (project.root / "test_a.py").write_bytes(content)
    project.write("test_b.py", "import test_a\n" + EMPTY)
    assert found(project) == [(1, "ERR_LINT_UNPARSABLE"), (2, FREE)]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("latin-1", "\n"), ("utf-8", "\r")])
def test_files_are_read_as_python_reads_them(project, encoding, newline):
    first = "# coding: latin-1" if encoding == "latin-1" else "# a file"
    text = f"{first}\n{EMPTY}def test_é():  # seamkit: allow {FREE}: café\n    pass\n"
    (project.root / "test_a.py").write_text(text, encoding=encoding, newline=newline)
    assert found(project) == [(2, FREE)]


def test_a_comment_waives_its_statement_or_function_and_needs_a_reason(project):
    source = """\
        import time
        def wait():
            time.sleep(1)  # seamkit: allow ERR_ARBITRARY_SLEEP: the lock expires
            time.sleep(1)
            # seamkit: allow ERR_ARBITRARY_SLEEP: the lock expires
            time.sleep(1)
            time.sleep(1)  # seamkit: allow ERR_ARBITRARY_SLEEP
            time.sleep(1)  # seamkit: allow ERR_ARBITRARY_SLEP: misspelt
            time.sleep(0)  # seamkit: allow ERR_ARBITRARY_SLEEP: no longer needed
            time.sleep(len("# seamkit: allow ERR_ARBITRARY_SLEEP: only text"))
        def slowly():  # seamkit: allow ERR_ARBITRARY_SLEEP: plays a slow partner
            time.sleep(1)
        def once():
            # seamkit: allow ERR_ARBITRARY_SLEEP: the first only
            time.sleep(1)
            time.sleep(1)
    """
    project.write("test_a.py", source)
    sleep, invalid = "ERR_ARBITRARY_SLEEP", "ERR_WAIVER_INVALID"
    assert found(project) == [
        (4, sleep), (7, sleep), (7, invalid), (8, sleep), (8, invalid), (9, "ERR_WAIVER_UNUSED"),
        (10, sleep), (16, sleep),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "config",
    [
        f'[[tool.seamkit.waivers]]\ncode = "{FREE}"\npaths = ["old"]\nreason = "smoke tests"',
        f'[tool.seamkit.gate]\ndisable = ["{FREE}"]',
        '[tool.seamkit.gate]\nexclude = ["./old/"]',
    ],
)
def test_the_configuration_waives(project, config):
    project.write("old/test_a.py", EMPTY)
    assert found(project) == [(1, FREE)]
    project.configure(config)
    assert found(project) == []


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (f'[[tool.seamkit.waivers]]\ncode = "{FREE}"\npaths = ["a"]\nreason = " "', r"waivers\[0\].reason"),
        ('[tool.seamkit.gate]\ndisable = ["ERR_GATE_TESTS_FAILED"]', "disable"),
        (
            '[tool.seamkit.services.redis]\n[[tool.seamkit.seams]]\npaths=["a"]\nservice="reddis"\nrisk="low"\n'
            'reason="x"',
            "Did you mean 'redis'",
        ),
    ],
)
def test_bad_settings_are_named(project, config, complaint):
    project.configure(config)
    with pytest.raises(ConfigError, match=complaint):
        found(project)


def test_the_baseline_holds_old_findings_and_lets_new_ones_through(project):
    project.write("a/test_a.py", EMPTY)
    project.write("b/test_b.py", EMPTY)
    assert project.cli("lint", "--update-baseline").ret == 0
    project.write("a/test_a.py", "\n\n" + EMPTY + EMPTY.replace("empty", "new"))
    project.write("b/test_b.py", "")
    result = project.cli("lint")
    assert result.ret == 1
    result.stdout.fnmatch_lines([f"a/test_a.py:5: {FREE} test_new *", "*ERR_BASELINE_STALE (warning) 1 of*"])
    assert len(result.outlines) == 2
    assert project.cli("lint", "b", "--update-baseline").ret == 0
    kept = json.loads((project.root / "seamkit-baseline.json").read_text())["findings"]
    assert [entry["path"] for entry in kept] == ["a/test_a.py"]


def test_a_baseline_of_version_1_opens(project):
    shutil.copy(HERE / "formats" / "baseline-1.json", project.root / "seamkit-baseline.json")
    project.write("tests/test_old.py", EMPTY)
    settings = Project.find(project.root, required=False)
    linted = lint(settings)
    assert len(linted.findings) == 1
    assert Baseline(settings).apply(linted.findings, linted.covers) == []


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("src", "src/a.py", True),
        ("src", "src2/a.py", False),
        ("src/*.py", "src/deep/a.py", False),
        ("src/**/*.py", "src/a.py", True),
        ("src\\app", "src/app/a.py", True),
        ("src/[id].py", "src/[id].py", True),
        (".", "a.py", True),
    ],
)
def test_path_patterns(pattern, path, expected):
    assert matches(path, [pattern]) is expected
