import json
import shutil
from datetime import date
from pathlib import Path

import pytest

from seamkit.core.errors import ConfigError
from seamkit.gates.stored import Quarantine, today

TESTS = """
import pytest

@pytest.mark.parametrize("n", [0, 1])
def test_shaky(n):
    assert n

@pytest.fixture
def broken():
    raise OSError

def test_set_up(broken):
    pass

class TestKept:
    def test_fine(self):
        pass
"""


def entry(test, **changes):
    return {"test": test, "reason": "races", "date": today().isoformat(), **changes}


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_quarantined_tests_run_and_do_not_block(project, options):
    project.configure("[tool.seamkit]")
    project.write("test_a.py", TESTS)
    listed = [
        entry("test_a.py::test_shaky"),
        entry("test_a.py::test_set_up", date="2020-01-31"),
        entry("test_a.py::TestKept::test_gone"),
        entry("test_gone.py::test_it"),
    ]
    project.write("quarantine.json", json.dumps({"version": 1, "tests": listed}))
    result = project.pytest(*options)
    assert result.ret == 0
    result.assert_outcomes(passed=2, xfailed=2)
    result.stdout.fnmatch_lines_random(
        [
            "INTEGRATION.QUARANTINED test_a.py::test_shaky?0? failed (since *: races)",
            "INTEGRATION.QUARANTINED test_a.py::test_shaky?1? passed *",
            "INTEGRATION.QUARANTINE_STALE test_a.py::test_set_up has been quarantined for * days*",
            "INTEGRATION.QUARANTINE_STALE test_a.py::TestKept::test_gone * no such test",
            "INTEGRATION.QUARANTINE_STALE test_gone.py::test_it * no such test",
        ]
    )


def test_commands_add_list_and_remove(project):
    project.configure("[tool.seamkit]")
    project.write("test_a.py", TESTS)
    file = project.root / "quarantine.json"
    assert project.cli("quarantine", "add", "test_a.py::test_shaky[0]", "--reason", "races").ret == 0
    assert json.loads(file.read_text()) == {"version": 1, "tests": [entry("test_a.py::test_shaky[0]")]}
    assert project.cli("quarantine", "list").outlines == [f"{today()} test_a.py::test_shaky[0]: races"]
    for refused in (
        ("add", "test_a.py::test_shakey", "--reason", "races"),
        ("add", "test_a.py::test_shaky", "--reason", " "),
        ("remove", "test_a.py::test_set_up"),
    ):
        result = project.cli("quarantine", *refused)
        assert result.ret == 2
        result.stderr.fnmatch_lines(["INTEGRATION.QUARANTINE_INVALID: *"])
    assert project.cli("quarantine", "remove", "test_a.py::test_shaky[0]").ret == 0
    assert json.loads(file.read_text())["tests"] == []


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        ([], '"version": 1'),
        ({"version": 2, "tests": []}, "Upgrade seamkit"),
        ({"version": 1, "test": []}, 'a list "tests"'),
        ({"version": 1, "tests": [{"test": "a.py::b"}]}, "entry 1"),
        ({"version": 1, "tests": [entry("a.py::b", reason="")]}, "a.py::b has no reason"),
        ({"version": 1, "tests": [entry("a.py::b", date="01/02/2024")]}, "not YYYY-MM-DD"),
    ],
)
def test_a_bad_file_is_explained(project, document, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Quarantine(project.write("quarantine.json", json.dumps(document)))


def test_a_damaged_file_stops_pytest_and_is_not_overwritten(project):
    project.configure("[tool.seamkit]")
    project.write("test_a.py", TESTS)
    file = project.write("quarantine.json", "<<<<<<< HEAD\n")
    result = project.pytest()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*INTEGRATION.FILE_UNREADABLE*quarantine.json*line 1*"])
    assert project.cli("quarantine", "add", "test_a.py::test_shaky", "--reason", "races").ret == 2
    assert file.read_text() == "<<<<<<< HEAD\n"


def test_a_file_of_version_1_opens(tmp_path):
    file = shutil.copy(Path(__file__).parent / "formats" / "quarantine-1.json", tmp_path)
    assert Quarantine(Path(file)).entry_for("test_a.py::test_shaky[1]@group").since == date(2020, 1, 31)
