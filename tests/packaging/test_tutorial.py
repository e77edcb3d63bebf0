"""Follows docs/tutorial.md with an installed seamkit, outside the checkout.

A fence with a name after its language is a file to save, or with `diff` an edit to one. A `console` fence
is a command and, in order, lines that it prints.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# What differs from run to run: a log line's time and process, a duration, a patch version, a rule's width.
VARYING = re.compile(r"^[\d:.]+ \[\d+\]|in [\d.]+s.*|(?<=postgres \d\d)\.\d+|[=_-]{3,}")


def steady(lines):
    return [" ".join(VARYING.sub("", line).split()) for line in lines if line != "..."]


def edit(file, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert file.read_text().count(before) == 1
    file.write_text(file.read_text().replace(before, after))


def console_lines(page):
    fences = FENCE.findall((ROOT / page).read_text())
    return [line for language, _, text in fences if language == "console" for line in text.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_tutorial_works_as_written(source, install, project, request):
    programs = install(request.getfixturevalue(source)) / "bin"
    # `-p seamkit` finds the plugin by its entry point.
    commands = {
        "seamkit": [programs / "seamkit"],
        "pytest": [programs / "python", "-m", "pytest", "-p", "seamkit"],
    }
    env = {"PYTEST_PLUGINS": None, "PYTHONPATH": None, "DATABASE_URL": None, "PYTHONSAFEPATH": "1"}
    statuses = []

    for language, name, text in FENCE.findall((ROOT / "docs/tutorial.md").read_text()):
        if language == "diff":
            edit(project.root / name, text)
        elif name:
            project.write(name, text)
        elif language == "console":
            command, *shown = text.splitlines()
            _, program, *arguments = command.split()
            result = project.run([*commands[program], *arguments], env=env)
            printed = iter(steady(result.outlines))
            assert next((line for line in steady(shown) if line not in printed), None) is None
            statuses.append(result.ret)

    assert statuses == [0, 0, 1, 0, 1]


def test_the_readme_shows_only_what_the_tutorial_checks():
    shown = set(console_lines("README.md"))
    assert shown
    assert shown - set(console_lines("docs/tutorial.md")) == set()
