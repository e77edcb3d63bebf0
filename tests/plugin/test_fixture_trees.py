"""In random trees of fixtures, each test sees the seed and the writes of the fixtures that are alive."""

import random

import pytest

from support.bridge import bridge

SCOPES = ["session", "package", "module", "class", "function"]
CONFIG = """
[tool.seamkit.services.postgres]
migrations = { sql = "create table notes (text text); insert into notes values ('seed')" }
export.DB = "{url}"

[tool.seamkit.services.redis]
export.CACHE = "{url}"
"""
# The model knows only which fixtures have been set up and not torn down.
MODEL = """
import os, psycopg, redis

ALIVE = {}

def write(owner, store):
    if store == "postgres":
        with psycopg.connect(os.environ["DB"]) as db:
            db.execute("insert into notes values (%s)", [owner])
    else:
        with redis.Redis.from_url(os.environ["CACHE"]) as cache:
            cache.rpush("notes", owner)
    ALIVE.setdefault(owner, []).append(store)

def check():
    with psycopg.connect(os.environ["DB"]) as db:
        seen = [(text, "postgres") for (text,) in db.execute("table notes")]
    with redis.Redis.from_url(os.environ["CACHE"], decode_responses=True) as cache:
        seen += [(text, "redis") for text in cache.lrange("notes", 0, -1)]
    written = [(owner, store) for owner, stores in ALIVE.items() for store in stores]
    assert sorted(seen) == sorted([("seed", "postgres"), *written])
"""


class Tree:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scopes = {}
        self.parametrised = set()

    def steps(self, owner, choices):
        """Writes and lazy requests, in any order. pytest refuses a lazy request for a parameter."""
        lazy = [name for name in choices if name not in self.parametrised]
        stores = self.random.choices(["postgres", "redis"], k=self.random.choice([0, 1, 1, 2]))
        lines = [f"write({owner}, {store!r})" for store in stores]
        lines += [f"request.getfixturevalue({name!r})" for name in self.some(lazy, 1)]
        self.random.shuffle(lines)
        return lines

    def some(self, names, most):
        return self.random.sample(names, self.random.randint(0, min(most, len(names))))

    def fixture(self, name):
        scope = self.random.choice(SCOPES)
        wider = [other for other, its in self.scopes.items() if SCOPES.index(its) <= SCOPES.index(scope)]
        arguments = self.some(wider, 2)
        params = ["a", "b"] if self.random.random() < 0.2 else None
        body = [f"owner = {name!r} + getattr(request, 'param', '')", *self.steps("owner", wider)]
        body += ["ALIVE.setdefault(owner, [])", "yield owner", *self.steps("owner", []), "del ALIVE[owner]"]
        self.scopes[name] = scope
        if params or self.parametrised.intersection(arguments):
            self.parametrised.add(name)
        return function(f"@pytest.fixture(scope={scope!r}, params={params})", name, arguments, body)

    def test(self, name, *, in_class):
        arguments = self.some(list(self.scopes), 3)
        body = [*self.steps("'test'", list(self.scopes)), "check()"]
        body += [f"assert {argument} in ALIVE" for argument in arguments]
        text = function("", name, [*arguments, "forget_the_test"], body, is_method=in_class)
        return "".join(f"    {line}\n" for line in text.splitlines()) if in_class else text


def function(decorator, name, arguments, body, *, is_method=False):
    parameters = ", ".join(["self"] * is_method + ["request", *arguments])
    return "\n".join([decorator, f"def {name}({parameters}):", *(f"    {line}" for line in body), ""])


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.soak) for n in range(3, 60))]
)
def test_each_test_sees_only_what_is_alive_for_it(project, servers, seed):
    tree = Tree(seed)
    project.configure(CONFIG)
    project.write("model.py", MODEL)
    head = "import pytest\nfrom model import *\n"
    forget = function("@pytest.fixture", "forget_the_test", [], ["yield", "ALIVE.pop('test', None)"])
    project.write("conftest.py", head + forget + "".join(tree.fixture(f"fixture_{n}") for n in range(10)))
    for module in ("one/test_a", "one/test_b", "two/test_c"):
        tests = [tree.test(f"test_{n}", in_class=False) for n in range(2)]
        for group in ("TestX", "TestY"):
            methods = [tree.test(f"test_{n}", in_class=True) for n in range(2)]
            tests.append(f"class {group}:\n{''.join(methods)}")
        tree.random.shuffle(tests)
        project.write(f"{module}.py", head + "".join(tests))
        project.write(f"{module.partition('/')[0]}/__init__.py", "")

    result = project.pytest(env=bridge("postgres", servers("postgres")) | bridge("redis", servers("redis")))

    assert set(result.parseoutcomes()) == {"passed"}
    assert result.parseoutcomes()["passed"] >= 18
