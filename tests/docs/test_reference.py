"""The pages of docs/reference/ are current and complete."""

import re

import seamkit
from seamkit.config.settings import Settings
from seamkit.runtime.catalog import known_types
from support.surface import error_codes, reference


def test_the_pages_are_current():
    written = {path.name: path.read_text() for path in reference.FOLDER.iterdir()}
    assert written == reference.pages(), "write them anew: python docs/make_reference.py"


def test_every_setting_has_its_comment():
    models = [Settings, *(service.config_class for service in known_types().values())]
    rows = [(model.__name__, *row) for model in models for row in reference.settings_of(model)]
    assert [(model, key) for model, key, _, _, comment in rows if not comment] == []


def test_the_docs_have_a_remedy_for_every_code_and_for_no_other():
    explained = {code for code, meaning, remedy in reference.error_entries() if meaning and remedy}
    raised = set(error_codes())
    assert sorted(code for code in raised if explained.isdisjoint({code, of_any_service(code)})) == []
    assert sorted(code for code in explained if raised.isdisjoint({code, of_any_service(code)})) == []


def of_any_service(code):
    return re.sub(r"\.\w+\.", ".<SERVICE>.", code)


def test_a_built_in_lease_shows_only_what_tests_use():
    shown = reference.members(seamkit.PostgresLease)
    assert {"rows", "wait_for_rows", "database"} <= shown.keys()
    assert shown.keys().isdisjoint({"capture", "restore", "activity", "dialect"})
    assert reference.callable_part(seamkit.PostgresLease) is None
