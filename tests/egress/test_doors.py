"""Each door of the seal opens what it is for, to every client, and opens nothing else."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from seamkit import eventually
from support.netns import AS_USER, FAR, FAR_V6, NEAR

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

SEAMKIT = [sys.executable, "-m", "seamkit"]
SEALED = "seamkit: egress: sealed (*"
WARN = '[tool.seamkit]\non_blocked = "warn"\n'
#: Passes only where a child is kept from the developer's server at port 7200 and from the far host.
IS_SEALED = f"""
from knock import answers
def test_is_sealed():
    assert not answers("127.0.0.1:7200") and not answers("{FAR}:8000")
"""


@pytest.fixture(autouse=True)
def _clients(near):
    near.copy("knock.py")


def attempts_in(result):
    return set(re.findall(r"(?m)^    ((?:connection to|UDP to|DNS look-up of) \S+?),", result.stdout.str()))


def test_egress_allow_opens_its_entries_and_nothing_else(near, outside, as_whom):
    near.configure(
        f"""
        [tool.seamkit]
        egress_allow = [
            "api.outside.test:8000", "*.cdn.outside.test:8001", "{FAR}:8002", "[{FAR_V6}]:8003",
            "gone.example:443", "localhost:7201",
        ]
        """
    )
    near.write(
        "test_it.py",
        f"""
        import socket, urllib.request
        from knock import answers, echoes

        def test_open():
            for address in ("api.outside.test:8000", "a.b.cdn.outside.test:8001", "{FAR}:8002"):
                assert answers(address)
                assert urllib.request.urlopen(f"http://{{address}}").read() == b"hi"
            assert answers("[{FAR_V6}]:8003") and answers("api.outside.test:8000", "--ipv6")
            assert answers("localhost:7201") and answers("[::1]:7201")
            assert echoes("{FAR}", 8002) and echoes("{FAR_V6}", 8003)
            assert not answers("gone.example:443")

        def test_a_server_of_its_own_does_not_take_an_allowed_hosts_port():
            with socket.create_server(("0.0.0.0", 8002)):
                assert answers("{FAR}:8002")

        def test_shut():
            for address in ("api.outside.test:8004", "cdn.outside.test:8001", "{FAR}:8003", "localhost:7200"):
                assert not answers(address, "--ipv4")
            assert not answers("{NEAR}:8002") and not echoes("{FAR}", 8005)
        """,
    )

    result = near.beside([7200, 7201], *as_whom, *near.project.pytest_command("-n1"))

    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines([f"{SEALED}; allowed: api.outside.test:8000, *)"])
    assert (result.ret, result.reached) == (1, ["7201 /"])
    assert attempts_in(result) == {
        f"connection to {FAR}:8004",
        "DNS look-up of cdn.outside.test",
        f"connection to {FAR}:8003",
        f"connection to {NEAR}:8002",
        f"UDP to {FAR}:8005",
    }
    assert set(outside.take_arrivals()) == {
        *("dns api.outside.test", "dns a.b.cdn.outside.test", "dns gone.example"),
        *("tcp 8000", "tcp 8001", "tcp 8002", "tcp 8003", "udp 8002", "udp 8003"),
    }


@pytest.mark.parametrize("entry", ["192.0.2.0/24", "*.outside.test", "db.outside.test"])
def test_an_entry_with_no_port_opens_all_but_development_addresses(near, outside, entry):
    near.configure(
        f"""
        [tool.seamkit]
        egress_allow = ["{entry}", "localhost"]
        reset = "on_request"
        services.redis.export = {{ CACHE = "{{url}}", QUEUE = "{{url}}" }}
        """
    )
    host = FAR if "/" in entry else "db.outside.test"
    near.write(".env", f"CACHE=redis://{host}:8010\nQUEUE=redis://localhost:7200")
    near.write(
        "test_it.py",
        f"""
        from knock import answers
        def test_it():
            assert answers("{host}:8011") and answers("{host}:8029") and answers("localhost:7201")
            assert not answers("{host}:8010") and not answers("localhost:7200")
        """,
    )

    result = near.beside([7200, 7201], *AS_USER, *near.project.pytest_command())

    result.assert_outcomes(passed=1)
    assert result.reached == ["7201 /"]
    assert [arrival for arrival in outside.take_arrivals() if "tcp" in arrival] == ["tcp 8011", "tcp 8029"]


@pytest.mark.slow
def test_a_bridged_server_may_also_be_allowed(near):
    near.configure('[tool.seamkit]\negress_allow = ["localhost"]\nservices.partner.type = "partner:Partner"')
    near.copy("partner.py")
    near.write(
        "test_it.py", "from knock import answers\ndef test_it(partner): assert answers(partner.url + '/it')"
    )
    env = {"SEAMKIT_PARTNER_URL": "http://127.0.0.1:7200"}

    result = near.beside([7200], *near.project.pytest_command("-n1"), env=env)

    result.stdout.fnmatch_lines([SEALED])
    assert (result.ret, "7200 /it" in result.reached) == (0, True)


def test_many_entries_and_a_server_that_the_machine_starts_later(near, outside):
    entries = [*(f"{FAR}:{port}" for port in range(7800, 8001)), "localhost:7202"]
    near.configure(f"[tool.seamkit]\negress_allow = {entries}")
    script = f"curl -s {FAR}:8000; echo; until curl -s -o /dev/null localhost:7202; do :; done"
    run = near.spawn(*AS_USER, *SEAMKIT, "run", "--", "sh", "-c", script)
    assert run.stdout.readline() == "hi\n"

    near.spawn(sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "7202")

    assert run.wait(120) == 0


def test_a_kernel_that_cannot_make_doors_is_named_in_the_header(near):
    near.configure(f'[tool.seamkit]\negress_allow = ["{FAR}"]')
    near.write("test_it.py", "def test_it(): pass")
    near.write(
        "older_kernel.py",
        """
        from seamkit.egress import doors
        step = doors._step
        doors._step = lambda name, attributes: step(name.replace("tproxy", "x" * 6), attributes)
        """,
    )

    result = near.run(*AS_USER, *near.project.pytest_command("-p", "older_kernel"))

    result.stdout.fnmatch_lines(
        ["seamkit: egress: * (not sealed, because the kernel can give it no way out*"]
    )
    assert result.ret == 0


def test_an_allowed_proxy_keeps_its_variable_and_records_other_than_addresses_are_looked_up(near, outside):
    near.configure(f'[tool.seamkit]\negress_allow = ["{FAR}:8000", "*.db.outside.test"]')
    ask = "import dns.resolver; dns.resolver.resolve('_x.db.outside.test', 'SRV', raise_on_no_answer=False)"
    script = f'curl --silent partner.example; echo " $https_proxy."; {sys.executable} -c "{ask}"'
    proxies = {"http_proxy": f"http://{FAR}:8000", "https_proxy": f"http://{FAR}:8001"}

    result = near.cli("run", "--", "sh", "-c", script, env=proxies)

    assert (result.ret, result.outlines) == (0, ["hi ."])
    assert outside.take_arrivals() == ["tcp 8000", "dns _x.db.outside.test"]


def test_live_tests_reach_other_hosts_only_while_they_run_and_never_this_machine(near, outside, as_whom):
    near.configure(WARN)
    near.write(
        "test_it.py",
        f"""
        import os, socket, urllib.request, pytest
        from knock import answers

        @pytest.fixture(scope="module")
        def connections():
            connect = socket.create_connection
            with connect(("{FAR}", 8003)) as one, connect(("{FAR}", 8004)) as two:
                yield one, two

        def test_before():
            assert not answers("{FAR}:8000") and "ftp_proxy" not in os.environ

        @pytest.mark.live
        def test_live(connections):
            assert answers("any.outside.test:8001") and answers("[{FAR_V6}]:8002")
            assert urllib.request.urlopen("http://python.outside.test:8001").read() == b"hi"
            assert not answers("localhost:7200") and not answers("{NEAR}:7200")
            assert "ftp_proxy" in os.environ

        @pytest.mark.paid
        def test_the_next_keeps_a_fixtures_connection(connections):
            connections[0].sendall(b"GET / HTTP/1.0")
            assert connections[0].recv(100).endswith(b"hi")

        def test_after(connections):
            pytest.raises(ConnectionResetError, connections[1].recv, 100)
            assert not answers("any.outside.test:8001") and not answers("{FAR}:8005")
        """,
    )
    command = near.project.pytest_command("-m", "live or paid or not live", *["-n1"] * bool(as_whom))

    result = near.beside([7200], *as_whom, *command, env={"ftp_proxy": f"http://{FAR}:8020"})

    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines([SEALED])
    assert result.reached == []
    assert {arrival for arrival in outside.take_arrivals() if "tcp" in arrival} == {
        f"tcp {port}" for port in (8001, 8002, 8003, 8004)
    }
    assert attempts_in(result) == {
        *(f"connection to {address}" for address in (f"{FAR}:8000", f"{NEAR}:7200", f"{FAR}:8005")),
        "DNS look-up of any.outside.test",
    }


@pytest.mark.slow
def test_a_program_that_calls_pytest_is_sealed_and_each_call_gets_its_own_settings(
    near, outside, redis_on_hand, as_whom
):
    redis = '[tool.seamkit.services.redis]\nserver = "dedicated"\nlocal_port = 6379\n'
    uses_redis = "def test_redis(redis): assert redis.client.set('first', 1, nx=True)\n"
    near.write("one/pyproject.toml", WARN + redis)
    near.write("one/test_one.py", IS_SEALED + uses_redis)
    near.write("two/pyproject.toml", f'[tool.seamkit]\negress_allow = ["{FAR}:8001"]\n{redis}')
    near.write(
        "two/test_two.py", f"import knock\ndef test_it(): assert knock.answers('{FAR}:8001')\n{uses_redis}"
    )
    near.write("three/pyproject.toml", "[tool.seamkit]")
    near.write("three/test_three.py", f"import knock\ndef test_it(): assert not knock.answers('{FAR}:8001')")
    near.write(
        "program.py",
        """
        import os, pytest
        from knock import answers
        print("statuses", *(int(pytest.main([folder])) for folder in ("one", "one", "two", "three")))
        print("afterwards", answers("127.0.0.1:7200"), "SEAMKIT_STACK" in os.environ)
        """,
    )

    result = near.beside([7200], *as_whom, sys.executable, "program.py", env=redis_on_hand)

    result.stdout.fnmatch_lines([*[SEALED] * 4, "statuses 0 0 0 1", "afterwards False False"])
    assert (result.ret, result.reached, outside.take_arrivals()) == (0, [], ["tcp 8001"])
    assert list(near.state.iterdir()) == []


@pytest.mark.slow
def test_a_calling_program_keeps_its_threads(near, as_whom):
    near.configure(WARN)
    near.write("test_it.py", "from knock import answers\ndef test_it(): assert not answers('127.0.0.1:7200')")
    near.write(
        "program.py",
        """
        import concurrent.futures, os, pytest
        pool = concurrent.futures.ThreadPoolExecutor(1)
        before = pool.submit(os.getpid).result()
        print("status", int(pytest.main([])), pool.submit(os.getpid).result() == before)
        """,
    )

    result = near.beside([7200], *as_whom, sys.executable, "program.py")

    unsealed = "seamkit: egress: * (not sealed, because a program that has started threads *"
    header = unsealed if as_whom else f"{SEALED}threads that the calling program started earlier*"
    result.stdout.fnmatch_lines([header, "status * True"])
    if "egress: guard" not in result.stdout.str():
        result.stdout.fnmatch_lines(["status 0 True"])
        assert result.reached == []


@pytest.mark.slow
def test_a_plugins_thread_starts_again_inside_the_seal(near, outside, as_whom):
    near.configure("[tool.seamkit]")
    near.write(
        "busy.py",
        "from concurrent import futures\npool = futures.ThreadPoolExecutor(1)\npool.submit(int).result()",
    )
    near.write(
        "test_it.py",
        f"{IS_SEALED}\nimport busy\ndef test_thread(): busy.pool.submit(test_is_sealed).result()",
    )

    result = near.beside([7200], *as_whom, *near.project.pytest_command("-p", "busy"))

    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines([SEALED, f"*connection to {FAR}:8000, during *"])
    assert (result.ret, result.reached, outside.take_arrivals()) == (1, [], [])
    assert list(near.state.iterdir()) == []


def test_pytest_in_the_process_of_another_pytests_test_does_not_seal_that_process(near, outside):
    near.write("inner/pyproject.toml", "[tool.seamkit]")
    near.write("inner/test_inner.py", "def test_it(): pass")
    near.write(
        "test_outer.py",
        f"""
        import knock, pytest
        def test_it(): assert pytest.main(["inner"]) == 0 and knock.answers("{FAR}:8000")
        """,
    )

    result = near.pytest("-s", "test_outer.py")

    result.stdout.fnmatch_lines(["seamkit: egress: guard (not sealed, because a test has started it*"])
    assert result.ret == 0


@pytest.mark.slow
def test_a_worker_on_another_host_seals_itself(near, outside, as_whom):
    near.configure("[tool.seamkit]")
    near.write("test_it.py", IS_SEALED)
    near.write("bin/ssh", '#!/bin/sh\nshift 2\nexec sh -c "$1"').chmod(0o755)
    worker = f"ssh=build//python={sys.executable}//chdir={near.root}"
    command = near.project.pytest_command("--tx", worker, "--dist=load")

    result = near.beside([7200], *as_whom, *command, env={"PATH": f"{near.root}/bin:{os.environ['PATH']}"})

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*each worker seals itself*", f"*connection to {FAR}:8000, during *"])
    assert (result.ret, result.reached, outside.take_arrivals()) == (1, [], [])


@pytest.mark.slow
def test_a_debugger_stays_attached_and_the_debuggers_of_children_reach_the_editor(near, outside, as_whom):
    near.configure(WARN)
    near.copy("pydevd.py", "debugger.py")
    near.write("test_it.py", f"{IS_SEALED}\ndef test_a_child(): assert answers('127.0.0.1:7300/child')")

    result = near.beside([7200, 7300], *as_whom, sys.executable, "debugger.py", 7300, "follow")

    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines([SEALED])
    forked = ["7300 /forked"] if as_whom else []
    assert result.reached == ["7300 /attached", "7300 /child", *forked]


@pytest.mark.slow
def test_a_debugger_that_would_lose_the_tests_in_a_fork_gets_the_next_level(near):
    near.configure(WARN)
    near.copy("pydevd.py", "debugger.py")
    near.write("test_it.py", "def test_it(): pass")

    result = near.beside([7300], *AS_USER, sys.executable, "debugger.py", 7300, "stay")

    result.stdout.fnmatch_lines(
        ["seamkit: egress: * (not sealed, because a program that has started threads *"]
    )
    assert result.ret == 0


def answers_on(near, address):
    return near.run("curl", "--silent", "--output", "/dev/null", address).ret == 0


@pytest.mark.slow
def test_a_debugger_that_listens_inside_can_be_reached_and_a_tests_server_cannot(near, as_whom):
    near.configure("[tool.seamkit]")
    near.write(
        "remote_pdb.py",
        """
        import socket
        def set_trace(port):
            with socket.create_server(("127.0.0.1", port)) as server:
                print("listening", flush=True)
                with server.accept()[0] as client:
                    client.recv(4096)
                    client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
        """,
    )
    near.write(
        "test_it.py",
        """
        import socket, remote_pdb
        def test_it():
            with socket.create_server(("127.0.0.1", 7401)):
                remote_pdb.set_trace(7400)
        """,
    )
    run = near.spawn(*as_whom, *near.project.pytest_command("-qs"))
    assert run.stdout.readline() == "listening\n"

    assert near.run("curl", "--silent", "127.0.0.1:7401").ret == 7
    assert answers_on(near, "127.0.0.1:7400")
    assert run.wait() == 0


@pytest.mark.slow
def test_pdb_gives_addresses_that_work_from_another_terminal_until_it_is_left(near, redis_on_hand, as_whom):
    near.configure(
        """
        [tool.seamkit.services]
        cache = { type = "redis", server = "dedicated", local_port = 7200, password = "" }
        queue = { type = "redis", faults = true }
        """
    )
    near.write(
        "test_it.py",
        """
        import signal
        def test_it(cache, queue):
            cache.client.set("name", "cache")
            queue.client.set("name", "queue")
            breakpoint()
            print("left", flush=True)
            signal.pause()
        """,
    )
    os.mkfifo(near.root / "keys")
    developer = Path(__file__).parent / "samples" / "developer.py"
    beside = ["unshare", "--mount", sys.executable, "-I", developer, 7200, "--"]
    pytest_with_keys = ["sh", "-c", 'exec "$@" <keys', "sh", *near.project.pytest_command("-qs")]
    run = near.spawn(*beside, *as_whom, *pytest_with_keys, env=redis_on_hand)

    def name_at(url):
        program = "import redis, sys; print(redis.from_url(sys.argv[1], retry=None).get('name').decode())"
        return near.run(sys.executable, "-c", program, url).outlines

    with (near.root / "keys").open("w") as keys:
        offers = (re.search(r"from another terminal, (\w+) is at (\S+)", line) for line in run.stdout)
        offers = filter(None, offers)
        urls = dict(next(offers).groups() for _ in range(2))
        assert {key: name_at(url) for key, url in urls.items()} == {"cache": ["cache"], "queue": ["queue"]}
        print("continue", file=keys, flush=True)
        assert any(line.endswith("left\n") for line in run.stdout)
        assert name_at(urls["cache"]) == []
    # If it were killed, its ledger could be deleted before its janitor had stopped the servers.
    os.killpg(run.pid, signal.SIGINT)
    run.communicate()


def test_seamkit_run_follows_egress(near, outside, as_whom):
    near.configure("[tool.seamkit]")
    command = [
        *as_whom,
        *SEAMKIT,
        "run",
        "--",
        "sh",
        "-c",
        f"curl -s localhost:7200; curl -s {FAR}:8000; echo",
    ]

    sealed = near.beside([7200], *command)
    assert (sealed.ret, sealed.reached, outside.take_arrivals()) == (1, [], [])
    off = near.beside([7200], *command, env={"SEAMKIT_EGRESS": "off"})
    assert (off.ret, off.reached, outside.take_arrivals()) == (0, ["7200 /"], ["tcp 8000"])


@pytest.mark.slow
def test_a_commands_ports_are_offered_while_it_listens_and_a_leases_are_not(near, redis_on_hand, as_whom):
    near.configure(
        """
        [tool.seamkit.services]
        cache = { type = "redis", server = "dedicated", local_port = 7500, password = "" }
        queue = { type = "redis", local_port = 7501, faults = true }
        """
    )
    serve = f"{sys.executable} -m http.server >/dev/null 2>&1"
    script = f"({serve} 7502 --bind ::1 & echo $!); {serve} 7503 --bind 127.0.0.1"
    run = near.spawn(*as_whom, *SEAMKIT, "run", "--", "sh", "-c", script, env=redis_on_hand)
    orphan = run.stdout.readline().strip()

    try:
        eventually(
            lambda: answers_on(near, "localhost:7502") and answers_on(near, "localhost:7503"), timeout=60
        )
        for address in ("localhost:7500", "localhost:7501", f"{NEAR}:7503"):
            assert near.run("curl", "--silent", address).ret == 7
    finally:
        subprocess.run(["kill", orphan], check=True)
    eventually(lambda: near.run("curl", "--silent", "localhost:7502").ret == 7, timeout=60)


@pytest.mark.slow
def test_socket_files_of_services_and_of_docker_are_hidden(near, as_whom):
    near.configure('[tool.seamkit]\nreset = "on_request"\nservices.redis.export = { REDIS_URL = "{url}" }')
    hidden = ["/run/dev/cache.sock", "/run/pg/.s.PGSQL.5544", "/run/late.sock", "/run/docker.sock"]
    hidden += ["/run/podman/podman.sock"]
    near.write(".env", "REDIS_URL=unix:///run/dev/cache.sock")
    near.write("far/down/in/here/settings.txt", "REDIS_URL=unix:///run/late.sock")
    near.write(
        "test_it.py",
        f"""
        import dotenv, pytest
        from knock import answers
        def test_it():
            dotenv.dotenv_values("far/down/in/here/settings.txt")
            assert [path for path in {hidden} if answers("x/", "--unix-socket", path)] == []
            assert answers("x/", "--unix-socket", "/run/app.sock") and not answers("127.0.0.1:7375")

        def test_skips_without_docker():
            if not answers("x/", "--unix-socket", "/run/docker.sock"):
                pytest.skip()

        def test_skips_for_another_reason():
            pytest.skip()
        """,
    )
    env = {"PGHOST": "/run/pg", "DOCKER_HOST": "tcp://127.0.0.1:7375"}

    result = near.beside(
        [*hidden, "/run/app.sock", 7375], *as_whom, *near.project.pytest_command("-n1"), env=env
    )

    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["seamkit: *socket /run/docker.sock was refused. *`allow_docker = true`*"])
    result.stdout.fnmatch_lines(["FAILED test_it.py::test_skips_without_docker*"])
    assert result.reached == ["/run/app.sock /"]
