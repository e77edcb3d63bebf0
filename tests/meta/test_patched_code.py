"""What seamkit patches or reads in other libraries is still where docs/architecture.md says."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
TARGETS = re.findall(r"`(\w+(?:\.\w+)+)`", PAGE.partition("## Patches of other code")[2])


def is_there(target):
    """An attribute of an instance is looked for in the code of its class."""
    parent, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(parent)
    if hasattr(owner, name):
        return True
    classes = getattr(owner, "__mro__", ())
    methods = [method for kind in classes for method in vars(kind).values() if inspect.isfunction(method)]
    return any(name in inspect.unwrap(method).__code__.co_names for method in methods)


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_is_still_there(target):
    assert is_there(target)


def test_a_target_that_has_moved_is_noticed():
    assert TARGETS
    assert not is_there("subprocess.Popen._moved")
    assert not is_there("subprocess.moved")
