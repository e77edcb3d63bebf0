"""The contract that seamkit ships."""

import json
import shutil

import pytest

from support.wiremock import CLEARING


@pytest.mark.slow
def test_it_passes_with_its_whole_error_portfolio_until_a_stub_is_edited(project):
    folder = shutil.copytree(CLEARING, project.root / "clearing")
    command = [
        "contracts",
        "check",
        "--spec",
        folder / "openapi.yaml",
        "--stubs",
        folder,
        "--require-portfolio",
    ]

    clean = project.cli(*command, "--format", "json")
    assert clean.ret == 0
    assert [(each["verdict"], each["findings"]) for each in json.loads(clean.stdout.str())["stubs"]] == [
        ("ok", [])
    ] * 9

    errors = folder / "mappings" / "errors.json"
    errors.write_text(errors.read_text().replace('"SANCTIONED"', '"BLOCKED"'))
    edited = project.cli(*command)
    assert edited.ret == 1
    line = next(number for number, text in enumerate(errors.read_text().splitlines(), 1) if "BLOCKED" in text)
    edited.stdout.fnmatch_lines([f"*errors.json:{line}*ERR_CONTRACT_RESPONSE_BODY*"])
    assert 'got "BLOCKED"' in edited.stdout.str()
