import pytest

from seamkit import ConfigError
from seamkit.core.pyproject import find_table

TABLE = '[tool.seamkit]\nprovider = "native"  # café\n'


@pytest.mark.parametrize("raw", [TABLE.encode(), TABLE.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_table_is_found_from_below_however_the_file_was_saved(tmp_path, raw):
    (tmp_path / "pyproject.toml").write_bytes(raw)
    assert find_table(tmp_path / "tests" / "test_a.py") == (tmp_path, {"provider": "native"})


@pytest.mark.parametrize(
    "text", ["[project]\nnot even TOML", 'tool = "seamkit"', '[project]\ndependencies = ["seamkit"]']
)
def test_a_nested_project_does_not_inherit(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(TABLE)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "pyproject.toml").write_text(text)
    assert find_table(tmp_path / "inner") is None


def test_no_file_means_no_table(tmp_path):
    assert find_table(tmp_path) is None


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (TABLE.encode("utf-16"), "not UTF-8"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (b"[tool.seamkit]\nprovider = native", "line 2"),
        (b"[tool]\nseamkit = 1", "must be a table"),
        pytest.param(b"[tool.seamkit]\nn = " + b"[" * 5000 + b"]" * 5000, "nested too deeply", id="arrays"),
        pytest.param(b"[tool.seamkit]\n" + b"n." * 200 + b"n = 1", "nested too deeply", id="keys"),
        pytest.param(b"[tool.seamkit]\nn = " + b"1" * 5000, "digits", id="number"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, raw, cause):
    (tmp_path / "pyproject.toml").write_bytes(raw)
    with pytest.raises(ConfigError, match=cause):
        find_table(tmp_path)
