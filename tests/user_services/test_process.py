import pytest

APP = """
    import http.server, os, sys, redis
    store = redis.from_url(os.environ["REDIS_URL"])
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/crash":
                print("about to crash")
                os._exit(3)
            if self.path == "/hit":
                print("hit number", store.incr("hits"), os.environ["GREETING"])
            self.send_response(200)
            self.end_headers()
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_the_application_runs_on_its_workers_exports(project):
    project.configure(
        """
        [tool.seamkit]
        strict_leaks = true
        services.redis.export = { REDIS_URL = "{url}" }

        [tool.seamkit.services.app]
        type = "process"
        command = "{python} app.py {port}"
        env = { GREETING = "{hello}" }
        depends_on = ["redis"]
        ready = { http = "/health", tcp = true }

        [tool.seamkit.services.worker]
        type = "process"
        command = ["sh", "-c", "echo polling; exec sleep 600"]
        ready.log = "poll.ng"
        restart = true
        """
    )
    project.write("app.py", APP)
    project.write(
        "test_a.py",
        """
        import contextlib, urllib.request, psutil, pytest
        from seamkit import eventually
        WORKERS = set()

        def test_a_crash_fails_the_test(app):
            with contextlib.suppress(OSError):
                urllib.request.urlopen(app.url + "/crash")
            eventually(lambda: psutil.Process(app.pid).status() == "zombie")

        @pytest.mark.parametrize("attempt", range(3))
        def test_what_it_depends_on_is_reset_too(app, worker, attempt):
            urllib.request.urlopen(app.url + "/hit").close()
            assert [line for line in app.logs().splitlines() if "number" in line] == ["hit number 1 {hello}"]
            assert worker.pid not in WORKERS
            WORKERS.add(worker.pid)

        def test_stopping_it_on_purpose_is_fine(app):
            app.stop()
        """,
    )
    result = project.pytest()
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["INTEGRATION.PROCESS.EXITED: app exited with status 3*", "*about to crash"])
    result.stdout.no_fnmatch_line("*LEAK*")


@pytest.mark.parametrize(
    ("ending", "code"), [("exit 2", "PROCESS.START_FAILED"), ("exec sleep 600", "HEALTH_TIMEOUT")]
)
def test_one_that_is_never_ready_fails_with_its_log(project, ending, code):
    project.configure(
        f"""
        [tool.seamkit.services.app]
        type = "process"
        command = ["sh", "-c", "echo no licence; {ending}"]
        ready.tcp = true
        startup_timeout = 1
        """
    )
    project.write("test_a.py", "def test_a(app): pass")
    result = project.pytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"INTEGRATION.{code}*", "*no licence"])


@pytest.mark.slow
def test_a_sweep_restarts_a_process_that_keeps_state(project):
    project.configure("""
        [tool.seamkit.services]
        redis.faults = true
        stateful = { type = "process", command = "sleep 600", depends_on = ["redis"], restart = true }
        stateless = { type = "process", command = "sleep 600", depends_on = ["redis"] }
    """)
    project.write(
        "test_it.py",
        """
        import contextlib
        from redis import RedisError

        def test_it(redis, stateful, stateless, fault_sweep):
            pids = []
            for fault in fault_sweep(redis):
                pids.append((stateful.pid, stateless.pid))
                with fault, contextlib.suppress(RedisError):
                    redis.client.set("paid", 1)
            assert [len(set(column)) for column in zip(*pids)] == [3, 1]
        """,
    )
    project.pytest().assert_outcomes(passed=1)
