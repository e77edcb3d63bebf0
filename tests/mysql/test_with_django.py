"""`django = "<alias>"` on MySQL."""

from support.bridge import bridge

FILES = {
    "settings.py": """
        import pymysql

        pymysql.install_as_MySQLdb()
        DATABASES = {"default": {"ENGINE": "django.db.backends.mysql", "NAME": "shop", "HOST": "db.invalid"}}
        INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
    """,
    "test_groups.py": """
        import pytest
        from django.contrib.auth.models import Group, Permission
        from django.test import TestCase

        @pytest.mark.parametrize("number", range(2))
        @pytest.mark.django_db(transaction=True)
        def test_commits(number, mysql):
            assert Permission.objects.exists()
            assert Group.objects.create(name="testers").id == 1
            assert mysql.count("auth_group") == 1

        class TestInATransaction(TestCase):
            @classmethod
            def setUpTestData(cls):
                Group.objects.create(name="class")

            def test_one(self):
                Group.objects.create(name="one")
                assert Group.objects.count() == 2

            test_two = test_one
    """,
}


def test_an_alias_becomes_the_lease(project, server):
    project.configure("""
        [tool.pytest.ini_options]
        DJANGO_SETTINGS_MODULE = "settings"
        pythonpath = ["."]
        [tool.seamkit]
        services.mysql.django = "default"
    """)
    for name, text in FILES.items():
        project.write(name, text)
    result = project.pytest("-p", "django", env=bridge("mysql", server))
    result.assert_outcomes(passed=4, warnings=0)
