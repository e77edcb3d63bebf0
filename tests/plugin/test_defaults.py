"""There is one set of defaults, and the keys that once chose another are refused."""

import pytest

from seamkit.config.project import Project
from seamkit.core.errors import ConfigError
from seamkit.runtime.catalog import load_services


@pytest.mark.parametrize("table", [{}, {"edition": 2}, {"wide_fixtures": "keep"}])
def test_the_defaults_are_the_safe_ones(table, tmp_path):
    services = {"postgres": {}, "own": {"type": "compose", "port": 1}}
    project = Project.from_table(tmp_path, {**table, "services": services})
    settings, loaded = project.settings, load_services(project)

    assert (settings.egress, settings.reset, settings.allow_docker) == ("auto", "every_test", False)
    assert settings.template_cache and settings.check_security and settings.gate.touch_migrated
    assert settings.error_portfolio.required_from == "high"
    postgres, own = loaded["postgres"].config, loaded["own"].config
    assert (postgres.version, postgres.locale, postgres.trust_bridge) == ("17", "en_US.UTF-8", False)
    assert (own.bind_mounts, own.file) == ("copy", None)


@pytest.mark.parametrize(("key", "value"), [("edition", 1), ("edition", 3), ("wide_fixtures", "reset")])
def test_a_removed_choice_points_to_the_changelog(key, value, tmp_path):
    with pytest.raises(ConfigError, match=rf"{key} cannot be .*CHANGELOG\.md"):
        Project.from_table(tmp_path, {key: value})
