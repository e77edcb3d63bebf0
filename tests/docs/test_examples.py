"""The docs' examples work.

A page's Python block that holds a test is run with the TOML block before it. A fence that has a name after
its language, as in ```sql schema.sql, is a file of that project.
"""

import re
import shutil
import tomllib
from pathlib import Path

import pytest

from seamkit.config.project import Project
from seamkit.runtime.catalog import load_services
from support.bridge import bridge

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SLOW_PAGES = ("kafka", "mysql", "opensearch", "rabbitmq")
SHARED = ("postgres", "redis", "kafka", "s3", "wiremock", "rabbitmq")


def blocks(page):
    return FENCE.findall(page.read_text())


def runnable():
    for page in PAGES:
        config = ""
        for language, name, text in blocks(page):
            config = text if language == "toml" and "[tool.seamkit" in text else config
            if language == "python" and not name and (test := re.search(r"^def (test_\w+)", text, re.M)):
                marks = [pytest.mark.slow] if page.stem in SLOW_PAGES else []
                yield pytest.param(page, config, text, marks=marks, id=f"{page.stem}-{test[1]}")


def write_files(project, page):
    shutil.copytree(ROOT / "contracts", project.root / "contracts")
    for language, name, text in blocks(page):
        if name and language != "diff":
            project.write(name, text)


@pytest.mark.parametrize(("page", "config", "code"), list(runnable()))
def test_an_example_passes(page, config, code, project, servers):
    write_files(project, page)
    project.configure(config)
    project.write("test_example.py", code)
    env = {"SEAMKIT_ON_UNAVAILABLE": "fail", "SEAMKIT_STRICT_LEAKS": "1"}
    for key, table in Project.find(project.root, required=False).settings.services.items():
        kind = table.get("type", key)
        if kind == "surrealdb" and not shutil.which("surreal"):
            pytest.skip("needs `surreal` on PATH: make test-surrealdb")
        env |= bridge(key, servers(kind)) if kind in SHARED else {}

    result = project.pytest("test_example.py", env=env)

    assert result.ret == 0
    assert set(result.parseoutcomes()) == {"passed"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_table_is_valid_and_each_link_leads_somewhere(page, project):
    write_files(project, page)
    project.write("deploy/compose.yaml", "")
    for language, _, text in blocks(page):
        if language == "toml" and (table := tomllib.loads(text).get("tool", {}).get("seamkit")):
            load_services(Project.from_table(project.root, table))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text()))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [each for each in targets if not leads_somewhere(*each)] == []


def leads_somewhere(path, anchor):
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
