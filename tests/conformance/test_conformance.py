"""Every service keeps the same promises on every provider."""

import json
import os
import runpy
import shutil
import signal
from pathlib import Path

import pytest

from seamkit import eventually
from seamkit.runtime.catalog import built_in_types, known_types
from support.bridge import bridge
from support.remains import Remains

CASES = {path.stem: path for path in sorted(Path(__file__).with_name("cases").glob("*.py"))}
PROMISES = """
    import json, os, pathlib, socket
    import pytest
    import case

    @pytest.mark.parametrize("word", [f"word{number}" for number in range(6)])
    def test_starts_seeded_and_sees_only_its_own_writes(thing, word, request):
        assert request.node.get_closest_marker("integration")
        assert case.read(thing) == case.SEEDED
        case.write(thing, word)
        assert case.read(thing) == sorted([*case.SEEDED, word])

        assert thing.env == {"THING": f"{thing.url} {thing.host} {thing.port}"}
        assert os.environ["THING"] == thing.env["THING"]
        socket.create_connection((thing.host, thing.port), 5).close()
        assert all(isinstance(text, str) for text in thing.evidence().values())
        seen = [os.environ["PYTEST_XDIST_WORKER"], thing.url, thing.server.url, thing.server.provider]
        pathlib.Path(f"{word}.json").write_text(json.dumps(seen))
"""
WIDE_FIXTURE = """
    import json, os, pathlib
    import pytest
    import case

    LEASE = []

    @pytest.fixture(scope="session", autouse=True)
    def lasting(thing):
        LEASE.append(thing)
        case.write(thing, "word0")

    @pytest.fixture(scope="class")
    def passing(thing):
        case.write(thing, "word1")

    @pytest.mark.usefixtures("passing")
    class TestWithAClassFixture:
        @pytest.mark.parametrize("word", ["word2", "word3"])
        def test_sees_both(self, word):
            assert case.read(LEASE[0]) == sorted([*case.SEEDED, "word0", "word1"])
            case.write(LEASE[0], word)

    @pytest.mark.parametrize("word", ["word4", "word5"])
    def test_sees_the_session_fixtures_alone(word):
        [thing] = LEASE
        assert case.read(thing) == sorted([*case.SEEDED, "word0"])
        case.write(thing, word)
        assert thing.activity() in ("written", "unknown")
        worker = os.environ.get("PYTEST_XDIST_WORKER", "only")
        pathlib.Path(f"{worker}.json").write_text(json.dumps(thing.server.url))
"""
HANGS = """
    import pathlib, threading
    def test_hangs(thing):
        pathlib.Path("running").touch()
        threading.Event().wait()
"""
COMPOSE = pytest.param("compose", marks=[pytest.mark.docker, pytest.mark.slow])
SLOW_TO_START = ("kafka", "opensearch", "rabbitmq", "mysql", "wiremock")


def is_always_dedicated(kind):
    return known_types()[kind].config_class.model_fields["server"].default == "dedicated"


KINDS = [pytest.param(kind, marks=[pytest.mark.slow] if kind in SLOW_TO_START else []) for kind in CASES]
SHAREABLE = [param for param in KINDS if not is_always_dedicated(*param.values)]


@pytest.fixture
def set_up(kind, provider, project, servers, request):
    """Writes the case's project, and gives the variables to run it with and its remains."""

    def set_up(table=""):
        case = runpy.run_path(str(CASES[kind]))
        if reason := case.get("unavailable", lambda provider: None)(provider):
            pytest.skip(reason)
        remains = Remains(request.getfixturevalue("docker") if provider == "compose" else None)
        env = bridge("thing", servers(kind)) if provider == "bridge" else {"SEAMKIT_PROVIDER": provider}
        table += "" if provider == "bridge" else "\n" + case.get("SERVER_KEYS", "")
        project.configure(
            "[tool.seamkit]\nstrict_leaks = true\n"
            f'[tool.seamkit.services.thing]\ntype = "{kind}"\n{table}\n'
            f'export = {{ THING = "{{url}} {{host}} {{port}}" }}\n{case["TABLE"]}'
        )
        for path, text in case["FILES"].items():
            project.write(path, text)
        shutil.copy(CASES[kind], project.root / "case.py")
        return remains.env | env, remains

    return set_up


def test_every_built_in_type_with_a_server_of_its_own_has_a_case():
    assert set(CASES) == set(built_in_types()) - {"compose", "process"}


@pytest.mark.parametrize("provider", ["native", COMPOSE, "bridge"])
@pytest.mark.parametrize("kind", SHAREABLE)
def test_service_conforms(kind, provider, project, set_up):
    env, remains = set_up()
    project.write("test_promises.py", PROMISES)

    result = project.pytest("-n", "2", env=env)

    result.assert_outcomes(passed=6)
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"seamkit: thing ({kind}): {provider}, *"])
    seen = {tuple(json.loads(path.read_text())) for path in project.root.glob("word*.json")}
    assert len(seen) == len({worker for worker, *_ in seen}), "a worker's address must not change"
    assert len({server for *_, server, _ in seen}) == 1, "the workers must share one server"
    assert {used for *_, used in seen} == {provider}
    assert remains.left() == []


@pytest.mark.parametrize("provider", ["bridge"])
@pytest.mark.parametrize("kind", SHAREABLE)
def test_a_shared_server_keeps_what_wide_fixtures_wrote(project, set_up):
    env, _ = set_up()
    project.write("test_wide.py", WIDE_FIXTURE)
    result = project.pytest(env=env)
    result.assert_outcomes(passed=4)
    assert result.ret == 0


@pytest.mark.parametrize("provider", ["native", COMPOSE])
@pytest.mark.parametrize("kind", KINDS)
def test_a_dedicated_server_conforms(provider, project, set_up):
    env, remains = set_up('server = "dedicated"')
    project.write("test_wide.py", WIDE_FIXTURE)

    # Each worker runs every test, so that each must have had a server to itself.
    result = project.pytest("--tx", "2*popen", "--dist", "each", env=env)

    result.assert_outcomes(passed=8)
    assert result.ret == 0
    assert len({path.read_text() for path in project.root.glob("gw*.json")}) == 2
    assert remains.left() == []


@pytest.mark.parametrize("provider", ["native"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_run_leaves_no_dedicated_server(project, set_up):
    env, remains = set_up('server = "dedicated"')
    project.write("test_hangs.py", HANGS)
    child = project.spawn(project.pytest_command(), env=env)
    eventually(lambda: (project.root / "running").exists() or child.poll() is not None, timeout=240)
    assert child.poll() is None, child.stdout.read()
    os.killpg(child.pid, signal.SIGKILL)
    eventually(lambda: remains.left() == [], timeout=60, interval=0.2)
