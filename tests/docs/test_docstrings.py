"""The API reference is made from the docstrings, so every public name needs one."""

import inspect
import re
from functools import cached_property

import pytest

import seamkit
from support.surface import reference

DEFINITIONS = (property, cached_property, classmethod, staticmethod)


def undocumented(name, value):
    """An override may rely on the docstring of what it overrides, as the reference does."""
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # a dataclass's generated one
        yield name
    for owner in value.__mro__ if inspect.isclass(value) else ():
        if owner is not value and not owner.__module__.startswith("seamkit."):
            continue
        for member, definition in vars(owner).items():
            defined = inspect.isfunction(definition) or isinstance(definition, DEFINITIONS)
            field = member in getattr(owner, "__dataclass_fields__", ())  # its default may be a function
            if defined and not field and not member.startswith("_") and not documented(value, member):
                yield f"{name}.{member}"


def documented(cls, member):
    return any(vars(owner)[member].__doc__ for owner in cls.__mro__ if vars(owner).get(member))


@pytest.mark.parametrize("name", seamkit.__all__)
def test_every_public_name_has_a_docstring(name):
    assert sorted(set(undocumented(name, getattr(seamkit, name)))) == []


def test_a_missing_docstring_is_found():
    class Base:
        """Documented."""

        def inherited(self):
            """Documented."""

    class Lease(Base):
        def inherited(self): ...

        def method(self): ...

        @property
        def field(self): ...

        @classmethod
        def make(cls): ...

        def _private(self): ...

    assert list(undocumented("Lease", Lease)) == ["Lease", "Lease.method", "Lease.field", "Lease.make"]


def test_the_reference_lists_every_public_name_once():
    page = "\n\n".join(reference.api_page())
    assert sorted(re.findall(r"^### (\w+)$", page, re.MULTILINE)) == seamkit.__all__
