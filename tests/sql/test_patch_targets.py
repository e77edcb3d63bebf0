"""The parts of Django and python-dotenv that seamkit patches or recognises are still where it looks."""

import inspect

import pytest
from django.apps.registry import Apps
from django.conf import Settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.migrations import Migration
from django.db.utils import ConnectionHandler
from django.test import TransactionTestCase, testcases
from dotenv import main as dotenv_main

from seamkit.sql.step_site import sitecustomize


@pytest.mark.parametrize(
    ("function", "first_parameters"),
    [
        (ConnectionHandler.configure_settings, ["self", "databases"]),
        (BaseDatabaseWrapper.connect, ["self"]),
        (BaseDatabaseCreation.create_test_db, ["self", "verbosity"]),
        (BaseDatabaseCreation.destroy_test_db, ["self", "old_database_name"]),
        (BaseDatabaseCreation.set_as_test_mirror, ["self", "primary_settings_dict"]),
        (Settings.__init__, ["self", "settings_module"]),
        (Apps.populate, ["self", "installed_apps"]),
        (pytest.PytestPluginManager._set_initial_conftests, ["self"]),
        (Migration.apply, ["self", "project_state", "schema_editor"]),
    ],
)
def test_a_patched_django_method_takes_what_the_patch_passes(function, first_parameters):
    assert list(inspect.signature(function).parameters)[: len(first_parameters)] == first_parameters


def test_django_flushes_through_its_modules_own_call_command():
    names = TransactionTestCase._fixture_teardown.__code__.co_names
    assert "call_command" in names
    assert "call_command" in vars(testcases)


def test_django_gives_the_alias_last_when_it_resets_sequences():
    assert "_reset_sequences" in vars(TransactionTestCase)
    assert list(inspect.signature(TransactionTestCase._reset_sequences).parameters)[-1] == "db_name"


def test_the_tracer_knows_the_file_in_which_django_applies_a_migration():
    assert Migration.apply.__code__.co_filename.endswith(sitecustomize._DJANGO_MIGRATION)


def test_the_observer_knows_the_frame_in_which_dotenv_expands_a_value():
    assert "value" in dotenv_main.resolve_variables.__code__.co_varnames
