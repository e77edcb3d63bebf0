"""A type's proposer is found by name, so no type checker sees that it gets what `spi/draft.py` promises."""

from seamkit.adoption.draft import ServiceDraft
from seamkit.adoption.facts import ProjectFacts
from seamkit.adoption.project_files import ProjectFiles
from seamkit.runtime.catalog import known_types
from seamkit.spi.draft import Draft, Files


def missing_members(protocol, value):
    names = [*protocol.__annotations__, *(name for name in vars(protocol) if not name.startswith("_"))]
    return [name for name in names if not hasattr(value, name)]


def test_init_gives_a_proposer_every_member_of_the_protocols(tmp_path):
    files = ProjectFiles(tmp_path, {})
    draft = ServiceDraft("redis", known_types()["redis"], ProjectFacts(files, {}))
    assert missing_members(Draft, draft) == []
    assert missing_members(Files, files) == []
    assert "exports" in missing_members(Draft, files)
