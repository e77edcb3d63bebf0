"""An overlay corrects a spec that stays as the partner wrote it."""

import sys

import pytest

from seamkit.config.settings import PortfolioSettings
from seamkit.contracts.check import check_partner
from seamkit.contracts.documents import Documents
from seamkit.contracts.partners import Partner
from seamkit.core.errors import ConfigError
from support.contracts import INTEGER, openapi, record, returning, stub, write

HEAD = "overlay: 1.1.0\ninfo: {title: Fixes, version: '1'}\nactions:\n"
SPEC = """
openapi: 3.0.3
a: &shared {n: 1, list: [1, 2, 3]}
b: *shared
params: [{name: x}, {name: y}, {name: x}]
"""


def corrected(folder, text, name="fixes.yaml"):
    return Documents(write(folder / "openapi.yaml", SPEC), write(folder / name, text))


@pytest.mark.parametrize(
    ("action", "key", "expected"),
    [
        ("{target: $.a, update: {n: 2, list: [4], m: {}}}", "a", {"n": 2, "list": [1, 2, 3, 4], "m": {}}),
        ("{target: $.a, update: {n: 2}}", "b", {"n": 1, "list": [1, 2, 3]}),
        ("{target: $.a.list, update: 4}", "a", {"n": 1, "list": [1, 2, 3, 4]}),
        ("{target: $..n, update: null}", "b", {"n": None, "list": [1, 2, 3]}),
        ("{target: \"$.params[?@.name == 'x']\", remove: true}", "params", [{"name": "y"}]),
        ("{target: '$.params[0,0,1]', remove: true}", "params", [{"name": "x"}]),
        ("{target: $.a, copy: '$.params[1]'}", "a", {"n": 1, "list": [1, 2, 3], "name": "y"}),
        ("{target: $, update: {c: 1}}", "c", 1),
    ],
)
def test_actions(tmp_path, action, key, expected):
    documents = corrected(tmp_path, f"{HEAD}  - {action}\n")
    assert (documents.root.get(key), documents.faults) == (expected, [])


def test_it_makes_a_stub_right_and_an_idle_action_is_reported_at_its_line(tmp_path):
    spec = write(tmp_path / "openapi.json", openapi({"/it": {"get": returning(record(id=INTEGER))}}))
    write(tmp_path / "mappings/it.json", stub({"id": None}))
    before = spec.read_bytes()
    actions = (
        "  - target: $.paths['/it']..id\n    update: {nullable: true}\n  - target: $.gone\n    remove: true\n"
    )
    overlay = write(tmp_path / "fixes.yaml", HEAD + actions)
    settings = PortfolioSettings(statuses=())
    assert check_partner(Partner("bank", tmp_path, spec), settings).failed
    [(path, line, finding)] = check_partner(
        Partner("bank", tmp_path, spec, overlay=overlay), settings
    ).located()
    assert (path, line, finding.code) == (overlay, 6, "ERR_CONTRACT_STALE_OVERLAY")
    assert spec.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("openapi: 3.0.3", "line 1: an overlay begins"),
        (HEAD, "line 3: an overlay needs a list"),
        (f"{HEAD}  - [\n", "line 5: it is not valid YAML"),
        (f"{HEAD}  - just words", "line 4: an action is an object"),
        (f"{HEAD}  - {{target: $.a, remove: true}}\n  - {{target: $.b, updat: 1}}", "line 5: .*'update'"),
        (f"{HEAD}  - {{target: $.a}}", "line 4: an action needs one of"),
        (f"{HEAD}  - {{target: a, remove: true}}", "line 4: `target` must be a JSONPath"),
        (f"{HEAD}  - {{target: '$.a[', remove: true}}", "line 4: .* not a usable JSONPath"),
        (f"{HEAD}  - {{target: $.a, update: 1}}", "line 4: .* is an object"),
        (f"{HEAD}  - {{target: $.a, copy: $..n}}", "line 4: `copy` must select one"),
        (f"{HEAD}  - {{target: $, remove: true}}", "line 4: the whole spec"),
    ],
)
def test_a_malformed_overlay_is_refused_by_file_and_line(tmp_path, text, expected):
    with pytest.raises(
        ConfigError, match=rf"INTEGRATION.CONTRACTS.OVERLAY_INVALID: .*fixes.yaml: {expected}"
    ):
        corrected(tmp_path, text)


def test_a_json_overlay_has_lines_too(tmp_path):
    with pytest.raises(ConfigError, match="line 3: an action needs"):
        corrected(tmp_path, '{"overlay": "1.0.0",\n"actions": [\n{"target": "$"}]}', "fixes.json")


def test_actions_that_double_the_spec_meet_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("seamkit.contracts.overlay.MAX_ALIASED_VALUES", 1000)
    with pytest.raises(ConfigError, match=r"PAST_LIMIT.*line \d+: its actions write more"):
        corrected(tmp_path, HEAD + "  - {target: $.params, copy: $.params}\n" * 40)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonpath", None)
    with pytest.raises(ConfigError, match=r"EXTRA_MISSING.*python-jsonpath"):
        corrected(tmp_path, HEAD)
