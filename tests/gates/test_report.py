"""The run report, and the Markdown and HTML that are made from it."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from seamkit.core.findings import Finding, Format, render
from seamkit.gates.runs import read_report
from seamkit.gates.stored import today
from support.gates import FILES, Repository, records

MARKUP = "<script>document.title='taken'</script><img src=x>|`[a](b)"
TESTS = f"""
import itertools, pytest, redis

attempts = itertools.count()

@pytest.mark.parametrize("name", [{MARKUP!r}])
def test_markup(cache, name):
    with redis.Redis.from_url(cache.url) as client:
        client.set(name, "</pre>" + name)
    raise OSError("```\\n# \\x1b[31mheading \\ud800 redis://app:" + "hunter" + "2222@db " + name)

@pytest.mark.flaky(retries=1, reason="loses a race")
def test_flaky():
    assert next(attempts)

def test_shaky():
    assert False, "x\\n  ::error::taken ##[error]taken"
"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def reported(tmp_path_factory, bridges):
    """The Markdown and the page's path, for a run in which much goes wrong."""
    shop = Repository(tmp_path_factory.mktemp("reported"), bridges)
    for path, text in FILES.items():
        shop.write(path, text)
    shop.begin()
    shop.write("tests/test_bad.py", TESTS)
    listed = {"test": "tests/test_bad.py::test_shaky", "reason": "needs the moon", "date": str(today())}
    shop.write("quarantine.json", json.dumps({"version": 1, "tests": [listed]}))
    shop.write(
        "conftest.py",
        "from seamkit.plugin.state import RUN\n"
        "def pytest_sessionstart(session): session.config.stash[RUN].leaks.append('thread poller')",
    )
    shop.pytest("--seamkit-coverage")
    result = shop.cli("report", "--base", "main")
    shop.end_children()
    assert result.ret == 0
    return result.stdout.str(), shop.root / ".seamkit" / "report.html"


def test_the_markdown_has_every_part(reported):
    pytest.LineMatcher(reported[0].splitlines()).fnmatch_lines(
        [
            "## seamkit: GATE-INTEG-FAIL",
            "3 passed, 1 failed, 1 retried, 1 failed in quarantine",
            "| blocks | ERR_GATE_TESTS_FAILED | tests/test_bad.py | *",
            "### Start-up timeline",
            "| run | cache | * to * s | healthy* |",
            "| shop/stock.py | cache | high | Stock is counted here | 85.7% | lines 15 |",
            "| migrations | cache | high | * | 1 passed test(s) use cache |  |",
            "### Slowest tests",
            "| tests/test_bad.py::test_flaky | 1 | passed | loses a race |",
            "| tests/test_bad.py::test_shaky | failed | needs the moon |",
            "| run | thread poller |",
            "### Contract drift",
            "### Failures",
        ]
    )


def test_names_and_logs_stay_text_and_secrets_stay_out(reported):
    markdown, path = reported
    assert r"\<img src=x\>\|\`\[a\](b)" in markdown
    assert MARKUP not in markdown.partition("````text")[0]
    page = Page(path.read_text())
    assert f"test_markup[{MARKUP}]" in page.text
    assert page.tags.isdisjoint({"script", "img", "link"})
    assert all(link.startswith("#") for link in page.links)
    assert "cache-" in page.text, "the service's evidence is missing"
    stored = (path.parent / "runs" / "run.jsonl").read_text()
    for text in (markdown, page.text, stored):
        assert "hunter2222" not in text
        assert "\x1b" not in text


def test_no_line_of_the_markdown_is_a_workflow_command(reported):
    markdown = reported[0]
    assert "taken ##\\[error]" in markdown
    assert "##[" not in markdown
    assert not any(line.lstrip().startswith("::") for line in markdown.splitlines())


def test_a_credential_in_a_tests_id_is_masked(tmp_path):
    finding = Finding("test_a.py", 0, "ERR_GATE_TESTS_FAILED", "test_a[redis://a:hunter2222@db] failed")
    for style in Format:
        assert "test_a[redis://a:***@db]" in render([finding], style, tmp_path)


@pytest.mark.slow
def test_the_page_opens_in_a_browser(reported, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", reported[1].as_uri()], capture_output=True, text=True
    )
    assert "<title>seamkit: GATE-INTEG-FAIL</title>" in shown.stdout
    assert MARKUP in Page(shown.stdout).text


def test_there_is_no_report_without_a_run(project):
    project.configure("[tool.seamkit]")
    project.write("test_a.py", "def test_a(): pass")
    project.pytest("--collect-only")
    result = project.cli("report")
    assert (result.ret, result.errlines[0]) == (2, "ERR_GATE_RUN_INCOMPLETE: no run report was found")


def test_a_plain_run_imports_no_gate_and_no_coverage(project):
    project.configure("[tool.seamkit]")
    source = "import sys\ndef test_a(): assert not {'coverage', 'jinja2', 'seamkit.gates'} & set(sys.modules)"
    project.write("test_a.py", source)
    project.pytest().assert_outcomes(passed=1)
    assert records(project)[1]["outcome"] == "passed"


def test_tests_run_where_no_report_can_be_written(project):
    project.configure("[tool.seamkit]")
    project.write(".seamkit", "a file, not a folder")
    project.write("test_a.py", "def test_a(): pass")
    result = project.pytest()
    result.assert_outcomes(passed=1)
    result.stderr.fnmatch_lines(["seamkit: no run report is written: *"])


@pytest.mark.slow
def test_crashed_workers_subtests_and_collection_errors_are_recorded_as_failures(project):
    project.configure("[tool.seamkit]")
    project.write("test_a.py", "import os\ndef test_crash(): os._exit(1)")
    project.write("test_b.py", "import nothing_of_that_name")
    project.write("test_c.py", "def test_sub(subtests):\n    with subtests.test():\n        assert False")
    project.pytest("-n", "1")
    results = read_report(project.root / ".seamkit" / "runs" / "run.jsonl").results
    assert {each.test: each.outcome for each in results} == dict.fromkeys(
        ["test_a.py::test_crash", "test_b.py", "test_c.py::test_sub"], "failed"
    )


def test_a_run_report_of_version_1_opens():
    report = read_report(Path(__file__).parent / "formats" / "run-1.jsonl")
    assert [each.outcome for each in report.attempts] == ["retried", "passed", "passed"]
    assert report.footer.coverage[0].files["shop/stock.py"].services["cache"]
    assert report.footer.events[0].fixture == "cache"


def test_a_page_that_cannot_be_written_is_named_and_leaves_no_draft(project):
    project.configure("[tool.seamkit]")
    project.write("test_a.py", "def test_a(): assert 1")
    project.write("taken/mine.txt", "mine")
    project.pytest().assert_outcomes(passed=1)
    result = project.cli("report", "--html", "taken")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["INTEGRATION.FILE_UNWRITABLE: cannot write taken: *"])
    assert (project.root / "taken" / "mine.txt").read_text() == "mine"
    assert not list(project.root.glob(".taken*"))
