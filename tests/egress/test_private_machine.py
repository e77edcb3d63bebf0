"""Under `auto` each worker has a loopback and socket files of its own."""

import os
import secrets
import shutil

import psutil
import pytest

from seamkit import eventually
from seamkit.egress.endpoints import built_in_traits
from seamkit.network.sockets import placeholder, remove_placeholder
from seamkit.runtime.catalog import known_types
from support.netns import AS_USER

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

OWN_TYPE = """
from partner import Partner
from seamkit.services.redis import SERVICE as Redis
from seamkit.spi.traits import Traits

class Cache(Redis):
    traits = Traits(
        schemes={{"redis": 7001}},
        socket_files=("/var/run/cache/cache.{{port}}", "/run/absent/below/cache.{{port}}", "{in_tmp}"),
    )

class Ledger(Partner):
    traits = Traits(schemes={{"ledger": 7002}}, socket_files=("/run/ledger/ledger.sock",))
"""


@pytest.mark.slow
def test_each_worker_has_its_own_ports_and_socket_files(near, outside, redis_on_hand, as_whom):
    as_user = bool(as_whom)
    in_tmp = f"/tmp/seamkit-test-{secrets.token_hex(4)}.sock"
    near.configure(
        """
        [tool.seamkit]
        reset = "on_request"
        [tool.seamkit.services]
        cache = { type = "own:Cache", server = "dedicated", local_port = 7001, password = "" }
        ledger = { type = "own:Ledger" }
        """
    )
    near.copy("partner.py")
    near.write("own.py", OWN_TYPE.format(in_tmp=in_tmp))
    near.write(
        "conftest.py",
        """
        import os, socket, threading
        from redis import Redis

        Redis(port=7001).rpush("importers", os.getpid())

        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                config.for_workers = socket.create_server(("127.0.0.1", 7100))
        """,
    )
    near.write(
        "test_it.py",
        f"""
        import os, socket, subprocess, tempfile, time, pytest
        from pathlib import Path
        from redis import Redis
        from seamkit import eventually

        FILES = ["/var/run/cache/cache.7001", "/run/absent/below/cache.7001", "{in_tmp}"]

        def test_every_way_leads_to_this_workers_server():
            clients = [Redis(host, 7001) for host in ("localhost", "127.0.0.1", "::1")]
            for client in clients + [Redis(unix_socket_path=path) for path in FILES]:
                assert client.lrange("importers", 0, -1) == [b"%d" % os.getpid()]

        def test_both_workers_listen_on_one_port_and_share_tmp(worker_id, tmp_path_factory):
            shared = tmp_path_factory.getbasetemp().parent
            with socket.create_server(("127.0.0.1", 8080)):
                (shared / f"listening-{{worker_id}}").touch()
                eventually(lambda: len(list(shared.glob("listening-*"))) == 2, timeout=120)

        def test_the_machines_servers_are_out_of_reach():
            for port in (5432, 7002, 7200):
                assert subprocess.run(["curl", "--silent", f"127.0.0.1:{{port}}"]).returncode == 7
            for path in ("/var/run/postgresql/.s.PGSQL.5433", "/run/ledger/ledger.sock"):
                assert subprocess.run(["curl", "--silent", "--unix-socket", path, "x/"]).returncode == 7
            subprocess.run(["curl", "--silent", "--unix-socket", "/run/app.sock", "x/"], check=True)

        def test_a_server_of_the_controllers_conftest():
            socket.create_connection(("localhost", 7100)).close()

        def test_no_new_powers():
            assert ("CapEff:\\t0000000000000000" in open("/proc/self/status").read()) == {as_user}

        tries = []
        @pytest.mark.flaky(reruns=1)
        def test_rerun():
            tries.append(1)
            assert len(tries) == 2

        def test_skips():
            pytest.skip()
        """,
    )
    machine = [5432, 7001, 7002, 7200, "/run/postgresql/.s.PGSQL.5433", "/run/cache/cache.7001"]
    machine += ["/run/ledger/ledger.sock", "/run/app.sock"]
    command = near.project.pytest_command("-n2", "--dist=each", "-p", "pytest_rerunfailures")

    result = near.beside(machine, *as_whom, *command, env=redis_on_hand)

    result.assert_outcomes(passed=12, skipped=2)
    assert result.ret == 0
    assert result.reached == ["/run/app.sock /"]
    assert outside.take_arrivals() == []
    result.stdout.fnmatch_lines(
        [
            "seamkit: egress: sealed (*",
            '*localhost:5432 was refused. This machine\'s own *`type = "postgres"`*`local_port = 5432`.',
            "*localhost:7002 was refused. *add `local_port = 7002` * to [[]tool.seamkit.services.ledger].",
            "*localhost:7200 was refused. This machine's own *egress_allow.",
        ]
    )
    assert "absent" not in result.outlines[-1]
    assert not os.path.lexists(in_tmp)
    assert list(near.state.iterdir()) == []


@pytest.mark.slow
def test_a_crashed_workers_replacement_is_sealed_too_and_its_attempts_are_its_own(near, outside):
    near.configure("[tool.seamkit]")
    near.write(
        "test_it.py",
        """
        import os, subprocess
        def test_crashes(): os._exit(1)
        def test_reaches_out(): subprocess.run(["curl", "--silent", "192.0.2.2:8000"])
        """,
    )

    result = near.run(*AS_USER, *near.project.pytest_command("-n1"))

    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*connection to 192.0.2.2:8000, during test_it.py::test_reaches_out"])
    assert outside.take_arrivals() == []


@pytest.mark.slow
def test_libpq_finds_the_lease_by_default_and_a_refusal_at_import_names_the_line(
    near, servers, redis_on_hand
):
    servers("postgres", version="17")
    table = '[tool.seamkit]\n[tool.seamkit.services.postgres]\nserver = "dedicated"\n'
    near.write("conftest.py", "import psycopg\npsycopg.connect(dbname='shop', user='shop').close()")
    near.write("test_it.py", "def test_it(): pass")
    machine = [5432, "/run/postgresql/.s.PGSQL.5432"]

    near.configure(table)
    refused = near.beside(machine, *near.project.pytest_command(), env=redis_on_hand)
    near.configure(table + 'local_port = 5432\ndatabase = "shop"\nuser = "shop"\npassword = ""')
    served = near.beside(machine, *near.project.pytest_command(), env=redis_on_hand)

    refused.stderr.fnmatch_lines(["*add `local_port = 5432` to [[]tool.seamkit.services.postgres]."])
    served.assert_outcomes(passed=1)
    assert refused.reached == served.reached == []


@pytest.mark.parametrize("url", ["postgresql:///shop", "postgresql://u@/shop?host=/var/run/postgresql"])
def test_the_socket_file_of_a_bridged_server_stays_in_reach(near, url):
    near.configure('[tool.seamkit]\nreset = "on_request"\n[tool.seamkit.services.postgres]')
    knock = "for n in 5432 5433; do curl --silent --unix-socket /run/postgresql/.s.PGSQL.$n x/; done"
    near.write("test_it.py", f"import os\ndef test_it(): os.system({knock!r})")
    machine = ["/run/postgresql/.s.PGSQL.5432", "/run/postgresql/.s.PGSQL.5433"]
    env = {"SEAMKIT_POSTGRES_URL": url, "SEAMKIT_EGRESS": "auto"}

    result = near.beside(machine, *near.project.pytest_command(), env=env)

    assert result.reached == ["/run/postgresql/.s.PGSQL.5432 /"]


def test_a_name_leads_to_a_listener_of_the_worker_at_every_level(near, outside):
    near.configure("[tool.seamkit]")
    near.write(
        "test_it.py",
        """
        import asyncio, http.server, os, socket, subprocess, threading, httpx, pytest, requests
        from seamkit.network import routes

        URL = "http://api.outside.test/"

        @pytest.fixture(autouse=True)
        def routed():
            with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
                threading.Thread(target=server.serve_forever, args=[0.01]).start()
                undo = [routes.add("api.outside.test", port, server.server_address) for port in (80, 8000)]
                yield
                for each in undo:
                    each()
                server.shutdown()

        def test_clients():
            assert "test_it.py" in requests.get(URL).text
            assert "test_it.py" in asyncio.run(httpx.AsyncClient(verify=False).get(URL)).text
            if os.environ["SEAMKIT_EGRESS"] == "sealed":
                assert b"test_it.py" in subprocess.check_output(["curl", "--silent", URL])

        @pytest.mark.live
        def test_live():
            assert requests.get("http://api.outside.test:8000").text == "hi"
        """,
    )

    for level in ("off", "sealed"):
        result = near.run(*AS_USER, *near.project.pytest_command(), env={"SEAMKIT_EGRESS": level})
        assert result.ret == 0
        assert outside.take_arrivals() == []
    for level in ("guard", "sealed"):
        near.pytest("-m", "live or not live", env={"SEAMKIT_EGRESS": level}).assert_outcomes(passed=2)
        assert set(outside.take_arrivals()) == {"dns api.outside.test", "tcp 8000"}


def test_runs_share_a_placeholder_and_remove_nothing_else(tmp_path):
    tmp_path.chmod(0o1777)
    path, theirs = tmp_path / "socket", tmp_path / "theirs"
    theirs.touch()

    tracked = []

    with placeholder(path, tracked.append), placeholder(theirs, tracked.append):
        with placeholder(path, tracked.append):
            pass
        for file in tracked:
            remove_placeholder(file)
        assert path.is_file()

    assert list(tmp_path.iterdir()) == [theirs]


@pytest.mark.parametrize("victim", ["outside", "both"])
@pytest.mark.slow
def test_a_killed_run_leaves_no_placeholder(near, redis_on_hand, as_whom, victim):
    in_tmp = f"/tmp/seamkit-test-{secrets.token_hex(4)}.sock"
    near.configure('[tool.seamkit.services]\ncache = { type = "own:Cache", local_port = 7001 }')
    near.copy("partner.py")
    near.write("own.py", OWN_TYPE.format(in_tmp=in_tmp))
    near.write(
        "test_it.py", "import signal\ndef test_it():\n    print('waiting', flush=True)\n    signal.pause()"
    )
    run = near.spawn(*as_whom, *near.project.pytest_command("-qs"), env=redis_on_hand)
    assert run.stdout.readline() == "waiting\n"
    assert os.path.lexists(in_tmp)
    process = psutil.Process(run.pid)
    [outside] = (child for child in process.children() if child.cmdline() == process.cmdline())

    for killed in [outside, process] if victim == "both" else [outside]:
        killed.kill()

    eventually(lambda: not os.path.lexists(in_tmp), timeout=60)


def test_the_traits_that_are_read_without_their_package_are_the_types_own():
    types = {name: each.traits for name, each in known_types().items() if each.traits != type(each.traits)()}

    assert types
    assert types.items() <= built_in_traits().items()


@pytest.mark.usefixtures("usual_socket_files")
@pytest.mark.parametrize(("egress", "options"), [("sealed", ["-n", "2"]), ("guard", [])])
def test_a_containers_name_means_localhost(near, redis_on_hand, egress, options):
    near.configure(
        f"""
        [tool.seamkit]
        egress = "{egress}"
        on_blocked = "warn"
        [tool.seamkit.services]
        redis = {{ server = "dedicated", password = "", local_port = 7001, local_hosts = ["shop_cache"] }}
        other = {{ type = "redis", start = "lazy", local_hosts = ["portless"] }}
        """
    )
    near.write(
        "test_it.py",
        f"""
        import socket, subprocess, sys, pytest
        from redis import Redis

        def test_python(redis):
            Redis("shop_cache", 7001).set("k", "v")
            assert redis.client.get("k") == b"v"
            with socket.socket() as plain:
                plain.connect(("shop_cache", 7001))

        @pytest.mark.skipif({egress == "guard"}, reason="only the seal has a name server")
        def test_a_child():
            program = "import socket; socket.create_connection(('shop_cache', 7001))"
            subprocess.run([sys.executable, "-c", program], check=True)

        def test_a_name_with_no_port_is_still_blocked():
            pytest.raises(socket.gaierror, socket.getaddrinfo, "portless", 6379)
        """,
    )
    result = near.pytest(*options)
    assert result.ret == 0, result.stdout.str()
    assert "look-up of shop_cache" not in result.stdout.str()
