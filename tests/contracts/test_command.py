"""`seamkit contracts check`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from seamkit.cli import build_app
from seamkit.config.project import Project
from seamkit.contracts.check import check_partner, error_stub_settings
from seamkit.contracts.partners import find_partners
from seamkit.core.errors import ConfigError
from support.contracts import INTEGER, openapi, record, returning, stub, write

GIVEN = ("--spec", "bank/openapi.json", "--stubs", "bank")
CONFIG = """
[tool.seamkit.error_portfolio]
statuses = [503]

[tool.seamkit.services.bank]
type = "wiremock"
contract = "bank"

[tool.seamkit.services.wiremock]
contract = "post"
spec = "specs/post.json"
strip_prefix = "/post"
"""


@pytest.fixture
def root(project, monkeypatch):
    root = project.root
    spec = openapi({"/it": {"get": returning({"$ref": "../specs/thing.json"})}})
    write(root / "specs/thing.json", record(id=INTEGER))
    write(root / "specs/post.json", spec)
    write(root / "bank/openapi.json", spec)
    template = {"body": "{{request.body}}", "transformers": ["response-template"]}
    mappings = [stub({"id": 1}), stub({"id": "1%"}), stub({}, response=template)]
    for number, mapping in enumerate(mappings):
        mapping["request"]["headers"] = {"X": {"equalTo": str(number)}}
    write(root / "bank/mappings/a,b/it.json", {"mappings": mappings})
    write(root / "post/mappings/it.json", stub({"id": 1}, urlPath="/post/it"))
    monkeypatch.chdir(root)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    return root


def check(*arguments):
    return CliRunner().invoke(build_app(), ["contracts", "check", *arguments], catch_exceptions=False)


def test_text_and_exit_status_with_no_pyproject(project, root):
    result = project.cli("contracts", "check", *GIVEN)
    assert result.ret == 1
    assert result.outlines[:2] == [
        "bank/mappings/a,b/it.json:37: error ERR_CONTRACT_RESPONSE_BODY: "
        'the response body at /id: expected integer, got "1%"',
        "    spec: ../specs/thing.json#/properties/id",
    ]
    assert result.outlines[-1].startswith("3 stub(s) of 1 partner(s): 1 ok, 1 drift, 1 unchecked")


def test_unusable_input_exits_with_2(project, root):
    result = project.cli("contracts", "check", "--spec", "gone.yaml", "--stubs", "bank")
    assert (result.ret, result.outlines) == (2, [])
    assert result.errlines[0].startswith("INTEGRATION.CONTRACTS.SPEC_MISSING")


def test_json_keeps_to_version_1(root):
    sample = json.loads((Path(__file__).parent / "samples/report-v1.json").read_text())
    assert json.loads(check(*GIVEN, "--format", "json").stdout) == sample


def test_github_annotations_beside_junit(root):
    write(root / "bank/mappings/z.json", stub(urlPath="/<\x1b\n::error::"))
    lines = check(*GIVEN, "--format", "github", "--junit", "out/contracts.xml").stdout.splitlines()
    assert lines[0].startswith(
        "::error file=bank/mappings/a%2Cb/it.json,line=37,title=ERR_CONTRACT_RESPONSE_BODY::"
    )
    assert '"1%25"%0A' in lines[0]
    assert all(line.startswith(("::error file=", "::warning file=")) for line in lines[:-1])
    suite = ElementTree.parse(root / "out/contracts.xml").find("testsuite")
    assert suite.attrib == {"name": "bank", "tests": "5", "failures": "3", "skipped": "0"}
    assert suite[1].get("name") == "a,b/it.json[1]"


def test_configured_partners(project, root):
    project.configure(CONFIG)
    bank, post = check_project(Project.find(root))
    assert (bank.failed, post.failed) == (True, False)
    assert [finding.message for finding in post.findings] == ["GET /it has no stub for 503"]
    (root / "bank/mappings/a,b/it.json").unlink()
    assert check().exit_code == 0
    assert check("--require-portfolio").exit_code == 1


@pytest.mark.parametrize(
    ("config", "arguments", "code"),
    [
        ("", ("--spec", "bank/openapi.json"), "CONTRACTS.USAGE"),
        ("", (*GIVEN, "--junit", "bank"), "CONTRACTS.USAGE"),
        ("", (*GIVEN[:3], "bank/mappings"), "CONTRACTS.STUBS_MISSING"),
        ("", (*GIVEN, "--changed", "no-such-revision"), "CONTRACTS.GIT_FAILED"),
        ("[tool.seamkit]", (), "CONTRACTS.NO_PARTNERS"),
        ('[tool.seamkit.services.wiremock]\ncontract = "gone"', (), "CONTRACTS.STUBS_MISSING"),
        ("[tool.seamkit.services.wiremock]\ncontract = 1", (), "CONFIG_INVALID"),
    ],
)
def test_refusals(project, root, config, arguments, code):
    project.configure(config)
    with pytest.raises(ConfigError) as refused:
        check(*arguments)
    assert refused.value.code == f"INTEGRATION.{code}"


def test_a_missing_extra_is_named(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "schemathesis", None)
    with pytest.raises(ConfigError, match=r"EXTRA_MISSING(.|\n)*pip install .*schemathesis"):
        check(*GIVEN)


@pytest.mark.parametrize(
    ("path", "partners"),
    [
        ("README.md", set()),
        ("post/mappings/it.json", {"wiremock"}),
        ("bank/__files/néw body.json", {"bank"}),
        ("specs/post.json", {"wiremock"}),
        ("specs/thing.json", {"bank", "wiremock"}),
    ],
)
def test_changed_checks_only_partners_that_differ(project, root, path, partners):
    project.configure(CONFIG)
    identity = (
        "-c",
        "user.name=seamkit",
        "-c",
        "user.email=seamkit@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for command in (("init",), ("add", "."), ("commit", "-m", "Start")):
        subprocess.run(["git", *identity, *command], check=True, capture_output=True)
    write(root / path, (root / path).read_text() + "\n" if (root / path).exists() else "{}")
    report = json.loads(check("--changed", "HEAD", "--format", "json").stdout)
    assert {each["partner"] for each in report["stubs"]} == partners


def check_project(project):
    return [
        check_partner(partner, error_stub_settings(project, partner)) for partner in find_partners(project)
    ]
