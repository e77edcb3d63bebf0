"""MySQL gives no id back inside a transaction, but each `TestCase` and each marked test starts anew."""

import pytest

from support.bridge import bridge

SETTINGS = """
    import pymysql

    pymysql.install_as_MySQLdb()
    DATABASES = {"default": {"ENGINE": "django.db.backends.mysql", "NAME": "shop", "HOST": "db.invalid"}}
    INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
"""
TESTS = """
    import pytest
    from django.contrib.auth.models import Group
    from django.test import TestCase

    @pytest.mark.parametrize("number", range(2))
    @pytest.mark.django_db
    def test_marked(number):
        assert Group.objects.create(name="first").id == 1

    class TestOne(TestCase):
        def test_it(self):
            assert Group.objects.create(name="first").id == 1

    class TestTwo(TestOne):
        pass
"""


@pytest.mark.slow
def test_ids_start_again_once_djangos_transaction_has_ended(project, server):
    project.configure("""
        [tool.pytest.ini_options]
        DJANGO_SETTINGS_MODULE = "settings"
        pythonpath = ["."]
        [tool.seamkit]
        services.mysql.django = "default"
    """)
    project.write("settings.py", SETTINGS)
    project.write("test_groups.py", TESTS)
    project.pytest("-p", "django", env=bridge("mysql", server)).assert_outcomes(passed=4, warnings=0)
