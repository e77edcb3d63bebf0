"""The project that `wagtail start` makes, which has slow migrations, beside plain pytest-django."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import many_tests, venvs
from benchmarks.racing import NATIVE, Comparison, Contender, race, race_inside

_GROUPS = """
    import pytest, time
    from django.contrib.auth.models import Group

    began = []

    @pytest.mark.parametrize("number", range(21))
    @pytest.mark.django_db(transaction=True)
    def test_a_group_is_made(number):
        assert Group.objects.create(name="testers").id
        began.append(time.perf_counter())
        if number == 20:
            print((began[-1] - began[0]) / 20, file=open("seconds", "w"))
"""
_SETTINGS = """
    import os, urllib.parse

    from shop.settings.dev import *

    url = urllib.parse.urlsplit(os.environ.get("DATABASE_URL", "//"))
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "site", "HOST": url.hostname,
                             "PORT": url.port, "USER": url.username, "PASSWORD": url.password}}
    INSTALLED_APPS = [*INSTALLED_APPS, "django.contrib.postgres"]
"""
_PAGES = """
    import pytest
    from wagtail.models import Page

    @pytest.mark.django_db
    def test_the_root_page_is_there():
        assert Page.objects.filter(depth=1).exists()
"""
_DJANGO = '[tool.pytest.ini_options]\nDJANGO_SETTINGS_MODULE = "settings"\npythonpath = ["."]\n'
_SEAMKIT = '[tool.seamkit]\n[tool.seamkit.services.postgres]\ndjango = "default"'


def django_commits(rounds: int) -> Iterator[Comparison]:
    with _contenders(_GROUPS) as field:
        reset, flushed = ([1000 * each for each in laps] for laps in race_inside(field, min(rounds, 3)))
    yield Comparison("A `transaction=True` test on Wagtail", "plain pytest-django", reset, flushed, "ms")


def cached_wagtail(rounds: int) -> Iterator[Comparison]:
    with _contenders(_PAGES, PYTEST_ADDOPTS="--reuse-db") as field:
        cached, reused = race(field, rounds * 2)
    yield Comparison("One test on Wagtail, from cold", "pytest-django with `--reuse-db`", cached, reused)


@contextmanager
def _contenders(tests: str, **plain_env: str) -> Iterator[list[Contender]]:
    """seamkit, which starts its server, and pytest-django on a server that is up."""
    venvs.prepare_wagtail()
    files = {"settings.py": _SETTINGS, "test_it.py": tests}
    with many_tests.committing({}).warm() as bridge:
        env = {"DATABASE_URL": bridge["SEAMKIT_POSTGRES_URL"], **plain_env}
        field = [
            Contender("seamkit", "wagtail", {**files, "pyproject.toml": _DJANGO + _SEAMKIT}, NATIVE),
            Contender("pytest-django", "wagtail", {**files, "pyproject.toml": _DJANGO}, env),
        ]
        for contender in field:
            contender.run("wagtail", "start", "shop", ".")
        yield field
