"""A process with `start = "lazy"` runs only for the tests that ask for it."""

import pytest

pytestmark = pytest.mark.slow

CONFIG = """
    [tool.seamkit]
    strict_leaks = true
    start = "eager"
    services.redis.export = { REDIS_URL = "{url}" }

    [tool.seamkit.services.worker]
    type = "process"
    start = "lazy"
    command = "{python} -S worker.py {port}"
    depends_on = ["redis"]
    ready.tcp = true
    export = { WORKER_PORT = "{port}" }
    restart = RESTART

    [tool.seamkit.services.front]
    type = "process"
    start = "lazy"
    command = "sleep 600"
    depends_on = ["worker"]
"""
WORKER = """
    import os, signal, socket, sys, urllib.parse

    def write_last_words(*_):
        url = urllib.parse.urlsplit(os.environ["REDIS_URL"])
        commands = [["AUTH", url.username or "default", url.password or ""], ["SELECT", url.path[1:]]]
        with socket.create_connection((url.hostname, url.port)) as store:
            for words in [*commands, ["SET", "last-words", "bye"]]:
                parts = [f"*{len(words)}", *(part for word in words for part in (f"${len(word)}", word)), ""]
                store.sendall("\\r\\n".join(parts).encode())
                reply = store.recv(1000)
        print(reply == b"+OK\\r\\n", file=open("ends", "a"), flush=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, write_last_words)
    print(os.getpid(), file=open("starts", "a"), flush=True)
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        listener.accept()[0].close()
"""
PROBE = """
    import os, socket

    PORT = int(os.environ["WORKER_PORT"])

    def is_running():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", PORT)) == 0
"""
TESTS = """
    import os
    from pathlib import Path

    import pytest
    from probe import PORT, is_running

    @pytest.fixture(scope="module")
    def named(worker):
        yield
        assert is_running()

    @pytest.fixture(scope="session")
    def fetched(request):
        return request.getfixturevalue("worker")

    @pytest.fixture
    def unasked(redis):
        starts = Path("starts").read_text()
        assert not is_running()
        assert redis.client.keys() == []
        assert os.environ["WORKER_PORT"] == str(PORT)
        yield
        assert Path("starts").read_text() == starts

    def test_first(): assert not is_running()
    def test_by_fixture(worker): assert is_running() and worker.port == PORT
    def test_by_wide_fixture(named): assert is_running()
    def test_after(unasked): pass
    def test_after_again(unasked): pass
    def test_by_wide_fixture_that_fetches(fetched): assert is_running()
    def test_by_that_fixture_again(fetched): assert is_running()

    @pytest.mark.skip
    def test_skipped(worker): pass
    def test_after_a_skip(unasked): pass

    @pytest.mark.seamkit("worker")
    def test_by_marker(): assert is_running()

    def test_by_fetching(request):
        assert not is_running()
        request.getfixturevalue("worker")
        assert is_running()

    def test_by_a_dependent(front): assert is_running()
    def test_last(unasked): pass
"""


def prepare(project, *, restart="false", more=""):
    project.configure(CONFIG.replace("RESTART", restart) + more)
    project.write("worker.py", WORKER)
    project.write("probe.py", PROBE)
    return project.write("starts", "")


@pytest.mark.parametrize(("restart", "starts"), [("false", 5), ("true", 8)])
def test_it_runs_for_each_way_of_asking_and_for_no_other_test(project, restart, starts):
    noted = prepare(project, restart=restart)
    project.write("test_it.py", TESTS)
    result = project.pytest()
    result.assert_outcomes(passed=12, skipped=1)
    assert result.ret == 0
    assert len(noted.read_text().split()) == starts
    assert (project.root / "ends").read_text().split() == ["True"] * starts


def test_one_that_is_not_lazy_keeps_its_lazy_dependency_running(project):
    more = '[tool.seamkit.services.app]\ntype = "process"\ncommand = "sleep 600"\ndepends_on = ["worker"]'
    noted = prepare(project, more=more)
    project.write(
        "test_it.py",
        "from probe import *\ndef test_a(): assert is_running()\ndef test_b(): assert is_running()",
    )
    project.pytest().assert_outcomes(passed=2)
    assert len(noted.read_text().split()) == 1


def test_seamkit_run_starts_it_only_when_it_is_named(project):
    prepare(project)
    command = ["--", "sh", "-c", 'echo "${WORKER_PORT:+exported}" $(wc -l < starts)']
    assert project.cli("run", *command).outlines == ["exported 0"]
    assert project.cli("run", "--service", "front", "--service", "worker", *command).outlines == [
        "exported 1"
    ]


def test_one_that_is_never_ready_is_waited_for_once_and_fails_only_those_that_ask(project):
    project.configure("""
        [tool.seamkit.services.app]
        type = "process"
        start = "lazy"
        command = ["sh", "-c", "echo $$ >> starts; exec sleep 600"]
        ready.tcp = true
        startup_timeout = 1
    """)
    starts = project.write("starts", "")
    project.write("test_it.py", "def test_a(app): pass\ndef test_b(): pass\ndef test_c(app): pass")
    result = project.pytest()
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["INTEGRATION.HEALTH_TIMEOUT*(explained at its first test)"])
    assert len(starts.read_text().split()) <= 1


def test_what_it_does_while_a_wide_fixture_is_set_up_reaches_no_other_test(project):
    prepare(project)
    project.write(
        "test_a.py",
        """
        import pytest
        from probe import is_running

        @pytest.fixture(scope="session", autouse=True)
        def first():
            assert not is_running()

        def test_asks(worker): assert is_running()
        """,
    )
    project.write(
        "test_b.py",
        """
        import pytest
        from probe import is_running

        @pytest.fixture(scope="module", autouse=True)
        def event(redis):
            assert not is_running()
            redis.client.set("event", 1)

        @pytest.fixture(scope="class", autouse=True)
        def for_each_test():
            pass

        def test_asks(worker): assert is_running()
        def test_asks_again(worker): assert is_running()
        def test_does_not(redis): assert redis.client.keys() == [b"event"]
        """,
    )
    project.pytest().assert_outcomes(passed=4)
    assert len((project.root / "starts").read_text().split()) == 2


def test_one_that_exits_at_its_start_fails_only_those_that_ask(project):
    project.configure("""
        [tool.seamkit.services.app]
        type = "process"
        start = "lazy"
        command = ["sh", "-c", "exit 3"]
        ready.tcp = true
    """)
    project.write(
        "test_it.py",
        "def test_a(app, tmp_path): pass\ndef test_b(tmp_path): pass\ndef test_c(app, tmp_path): pass",
    )
    result = project.pytest()
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.no_fnmatch_line("*AssertionError*")


def test_a_wide_fixture_never_outlives_the_process_that_it_was_given(project):
    prepare(project)
    project.write(
        "test_it.py",
        """
        import pytest
        from probe import is_running

        @pytest.fixture(scope="session")
        def pid(worker):
            yield worker.pid
            assert is_running()

        @pytest.fixture(scope="module")
        def later(redis):
            redis.client.set("event", 1)

        def test_asks(pid, worker): assert pid == worker.pid
        def test_sets_another_up(pid, later, worker): assert pid == worker.pid
        def test_does_not(later, redis): assert not is_running() and redis.client.keys() == [b"event"]
        def test_asks_again(pid, worker): assert pid == worker.pid
        """,
    )
    project.pytest().assert_outcomes(passed=4)


@pytest.mark.parametrize(("restart", "keys"), [("false", []), ("true", [b"last-words"])])
def test_what_it_writes_as_it_starts_is_there_for_every_test_that_asks_or_for_none(project, restart, keys):
    prepare(project, restart=restart)
    writes_first = WORKER.replace("os._exit(0)", "").replace(
        "signal.signal(signal.SIGTERM, write_last_words)", "write_last_words()"
    )
    project.write("worker.py", writes_first)
    project.write(
        "test_it.py",
        f"""
        def test_starts_it(worker, redis): assert redis.client.keys() == {keys}
        def test_follows(worker, redis): assert redis.client.keys() == {keys}
        def test_does_not_ask(redis): assert redis.client.keys() == []
        def test_with_a_fixture(worker, redis, tmp_path): assert redis.client.keys() == {keys}
        """,
    )
    project.pytest().assert_outcomes(passed=4)


def test_what_a_restarted_process_writes_as_it_ends_reaches_no_test(project):
    prepare(project, restart="true")
    project.configure((project.root / "pyproject.toml").read_text().replace('start = "lazy"', "", 1))
    project.write(
        "test_it.py", "def test_idle(): pass\ndef test_looks(redis): assert redis.client.keys() == []"
    )
    project.pytest().assert_outcomes(passed=2)
