"""Each project under examples/recipes passes, from a copy."""

import shutil
from pathlib import Path

import pytest

from support.bridge import bridge

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"
#: The plugins that each recipe needs, and how many tests it has.
NEEDS = {
    "sqlalchemy-alembic": ([], 6),
    "fastapi-asyncpg": (["asyncio"], 4),
    "django": (["django"], 6),
    "pytest-plugins": (["timeout", "randomly", "pytest_cov", "hypothesispytest"], 5),
}


@pytest.mark.parametrize(
    "workers", [[], pytest.param(["-n", "2"], marks=pytest.mark.soak)], ids=["one", "two"]
)
@pytest.mark.parametrize("name", sorted(each.parent.name for each in RECIPES.glob("*/pyproject.toml")))
@pytest.mark.slow
def test_the_recipe_passes(project, servers, name, workers):
    plugins, tests = NEEDS[name]
    shutil.copytree(RECIPES / name, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    bridges = bridge("postgres", servers("postgres")) | bridge("redis", servers("redis"))
    result = project.pytest(*(f"-p{each}" for each in plugins), *workers, env=bridges)
    result.assert_outcomes(passed=tests, warnings=0)
    assert result.ret == 0
