"""A kept template is used exactly while all that went into it is the same."""

import random
import secrets
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from seamkit.config.project import Project
from seamkit.runtime.run import Run
from support.postgres import Leases, databases

# Stores what it can see, by every way that a Python program has to see something.
PYTHON_STEP = """
import importlib, os, pathlib, wsgiref.handlers, dotenv, psycopg
import sibling, linked.module

def optional(name):
    try:
        return importlib.import_module(name).VALUE
    except ImportError:
        return None

def migrate(url):
    seen = [
        sibling.VALUE,
        linked.module.VALUE,
        optional("local_settings"),
        optional("linked.plugin"),
        open("data/items.txt").read(),
        open("../outside.dat").read(),
        pathlib.Path("current").resolve().read_text(),
        sorted(os.listdir("versions")),
        pathlib.Path("flag").exists(),
        os.getenv("SHOP_MODE"),
        dotenv.dotenv_values("shop.conf"),
    ]
    with psycopg.connect(url) as db, open(os.environ["BUILD_LOG"], "a") as log:
        log.write("x")
        db.execute("create table seen as select %s::text", [repr(seen)])
"""
SHELL_STEP = """
printf x >>"$BUILD_LOG"
seen=$(cat data/items.txt linked/module.py .hidden/notes current; ls versions flag 2>&1)
exec "$PYTHON" -S -c 'import site; site.main(); import psycopg, sys
psycopg.connect(autocommit=True).execute("create table seen as select %s::text", sys.argv[1:])' "$seen"
"""
STEPS = {"python": {"call": "schema:migrate"}, "shell": {"command": "sh migrate.sh"}}


class Shop:
    """A project in a monorepo. Each edit sets one of its parts to state 0, 1 or 2."""

    def __init__(self, top, patch):
        self.root, self._log, self._patch = top / "project", top / "builds", patch
        for folder in ("project/data", "project/versions", "project/.hidden", "models", "shared"):
            (top / folder).mkdir(parents=True)
        (self.root / "linked").symlink_to("../shared")
        (top / "shared" / "loop").symlink_to("../shared")
        files = {"schema.py": PYTHON_STEP, "migrate.sh": SHELL_STEP, ".gitignore": "ignored.log\n"}
        for name, text in (files | {f"release{state}": str(state) for state in range(3)}).items():
            (self.root / name).write_text(text)
        (self.root / "shop.conf").write_text("PLACE=${SHOP_PLACE}")
        subprocess.run(["git", "init", "-q"], cwd=self.root, check=True)
        self._log.touch()
        patch.syspath_prepend(top / "models")
        patch.setenv("BUILD_LOG", str(self._log))
        patch.setenv("PYTHON", sys.executable)
        self.edits = {
            "a package beside the project": self._writes("../models/sibling.py"),
            "a module in a linked folder": self._writes("linked/module.py"),
            "a module that may be missing": self._writes("local_settings.py", may_be_missing=True),
            "a submodule that may be missing": self._writes("linked/plugin.py", may_be_missing=True),
            "a data file": self._writes("data/items.txt"),
            "a file outside": self._writes("../outside.dat"),
            "a hidden file": self._writes(".hidden/notes"),
            "a folder's names": self._writes("versions/new", may_be_missing=True),
            "a file's presence": self._writes("flag", may_be_missing=True),
            "a link's target": self._retarget,
            "a variable": lambda state: patch.setenv("SHOP_MODE", str(state)),
            "a variable in an env file": lambda state: patch.setenv("SHOP_PLACE", str(state)),
        }
        for edit in self.edits.values():
            edit(0)

    @property
    def builds(self):
        return len(self._log.read_text())

    def _writes(self, name, may_be_missing=False):
        def edit(state):
            (self.root / name).write_text(f"VALUE = {state}\n")
            if may_be_missing and not state:
                (self.root / name).unlink()

        return edit

    def _retarget(self, state):
        (self.root / "current").unlink(missing_ok=True)
        (self.root / "current").symlink_to(f"release{state}")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    return Shop(tmp_path, monkeypatch)


@pytest.fixture
def on_a_bridge(shop, bridged, tmp_path):
    """Gives what the steps stored, from a server that keeps its templates."""
    own_step = {"sql": f"-- {secrets.token_hex(8)}"}

    def seen(*steps):
        with Leases(shop.root, bridged, cache_dir=tmp_path / "cache") as leases:
            return leases.open(migrations=[own_step, *steps]).rows("table seen")

    return seen


def compare_after_random_edits(shop, seen, step, seed, count):
    chance = random.Random(seed)
    states = dict.fromkeys(shop.edits, 0)
    names = [name for _ in range(count) for name in chance.sample(list(states), len(states))][:count]
    seen(step)
    for name in names:
        states[name] = (states[name] + chance.choice([1, 2])) % 3
        shop.edits[name](states[name])
        warm = seen(step)
        assert warm == seen({"sql": f"-- never seen before: {secrets.token_hex(8)}"}, step), name
    builds = shop.builds
    assert seen(step) == warm
    assert shop.builds == builds  # So the warm runs did have a cache.


@pytest.mark.parametrize(("kind", "count"), [("python", 12), ("shell", 4)])
@pytest.mark.slow
def test_after_a_random_edit_a_warm_run_equals_a_cold_one(shop, on_a_bridge, kind, count):
    compare_after_random_edits(shop, on_a_bridge, STEPS[kind], seed=1, count=count)


@pytest.mark.soak
@pytest.mark.parametrize("kind", STEPS)
def test_after_many_random_edits_the_cache_on_disk_equals_a_cold_run(shop, version, kind):
    def seen(*steps):
        table = {"provider": "native", "services": {"postgres": {"migrations": steps, **version}}}
        with closing(Run(Project.from_table(shop.root, table))) as run:
            return run.lease("postgres").rows("table seen")

    compare_after_random_edits(shop, seen, STEPS[kind], seed=2, count=33)


def test_what_a_python_step_did_not_use_rebuilds_nothing(shop, on_a_bridge, monkeypatch):
    (shop.root / "shop.conf").write_text("DATABASE_URL=postgresql://localhost/mine")  # The step sees another.
    on_a_bridge(STEPS["python"])
    for name in ("views.py", "test_views.py", "data/other.txt", "linked/other.py"):
        (shop.root / name).write_text("VALUE = 1")
    monkeypatch.setenv("UNREAD", "1")
    on_a_bridge(STEPS["python"])
    assert shop.builds == 1
    for state in (1, 0):  # The earlier template is still good for the earlier file.
        shop.edits["a data file"](state)
        on_a_bridge(STEPS["python"])
    assert shop.builds == 2


def test_inputs_narrow_another_program_and_only_add_to_a_python_step(shop, on_a_bridge):
    def builds_after(edit, kind, **keys):
        step = STEPS[kind] | keys
        on_a_bridge(step)
        before = shop.builds
        edit()
        on_a_bridge(step)
        return shop.builds - before

    assert builds_after((shop.root / "ignored.log").touch, "shell") == 0
    assert builds_after((shop.root / "README").touch, "shell", inputs=["data", "linked"]) == 0
    assert builds_after((shop.root / "linked/new").touch, "shell", inputs=["data", "linked"]) == 1
    assert builds_after(lambda: shop.edits["a data file"](1), "python", inputs=["schema.py"]) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "subprocess.check_output(['cat', 'data/items.txt'])",
        "dict(os.environ).get('SHOP_MODE')",
        # As when somebody saves the file while the migrations run.
        "[open('counter').read(), open('counter', 'w').write('changed')]",
    ],
)
def test_what_a_python_step_learns_indirectly_counts_too(shop, on_a_bridge, expression):
    store = "psycopg.connect(autocommit=True).execute('create table seen as select %s::text', [seen])"
    program = f"import os, subprocess, psycopg; seen = repr({expression}); {store}"
    step = {"command": ["python", "-c", program]}
    (shop.root / "counter").write_text("first")
    before = on_a_bridge(step)
    shop.edits["a data file"](1)
    shop.edits["a variable"](1)
    assert on_a_bridge(step) != before


def test_asking_about_the_machine_does_not_tie_a_template_to_one_shell(shop, on_a_bridge, monkeypatch):
    program = """if True:
        import ctypes.util, os, platform, psycopg
        platform.architecture(), ctypes.util.find_library("no-such-library")
        print(end="x", file=open(os.environ["BUILD_LOG"], "a"))
        psycopg.connect(autocommit=True).execute("create table seen as select 'anything'")
    """
    for terminal in ("first", "second"):
        monkeypatch.setenv("TERM_SESSION_ID", terminal)
        on_a_bridge({"command": ["python", "-c", program]})
    assert shop.builds == 1


@pytest.mark.parametrize(
    ("schema", "seed"),
    [
        ("", "insert into t values (timeofday())"),
        ("alter table t alter at set default statement_timestamp()", "insert into t default values"),
        ("create function f() returns text return now()", "insert into t values (f())"),
        ("", "do $$ begin execute 'insert into t values (n' || 'ow())'; end $$"),
    ],
)
def test_a_seed_that_reads_the_clock_runs_in_each_run_on_a_server_that_lasts(leases, admin, schema, seed):
    steps = {
        "migrations": {"sql": f"create table t (at text); create table once as select random(); {schema}"}
    }
    runs, standing = [], []
    for _ in range(2):
        db = leases.open(**steps, seed={"sql": seed})
        runs.append(db.rows("select * from t, once")[0])
        leases.close(db)
        standing.append({name for name in databases(admin) if name.startswith("seamkit_template_")})
    assert runs[0][0] != runs[1][0]
    assert runs[0][1] == runs[1][1]
    assert standing[0] - standing[1]  # The first run's own template has gone.


def test_a_seed_that_cannot_read_the_clock_is_kept(leases):
    steps = {
        "migrations": {"sql": "create table t (n float)"},
        "seed": {"sql": "insert into t select random()"},
    }
    assert leases.open(**steps).rows("table t") == leases.open(**steps).rows("table t")


@pytest.mark.slow
def test_a_seed_that_runs_again_on_a_warm_stack_finds_its_databases_gone(tmp_path, version):
    run = Run(Project.from_table(tmp_path, {"provider": "native", "services": {"postgres": version}}))
    seed = {"sql": "create database reports; insert into t values (now())"}
    times = set()
    with closing(run), Leases(tmp_path, replace(run.server("postgres"), shared=True)) as leases:
        for _ in range(2):
            db = leases.open("create table t (at timestamptz)", seed=seed)
            times.update(db.rows("table t"))
            leases.close(db)
    assert len(times) == 2
