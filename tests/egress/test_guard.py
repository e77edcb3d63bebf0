import re
import xml.etree.ElementTree as ElementTree

import pytest

from support.netns import FAR

CODE = "ERR_FLAKY_EXTERNAL_DEPENDENCY_BLOCKED"
HELPERS = f"""
import socket
from contextlib import suppress

FAR = "{FAR}"

def quietly(port):
    with suppress(Exception):
        socket.create_connection((FAR, port), 30).close()
"""


def failures(project):
    """The text of each test's failures and errors, by name; empty for one that passed."""
    cases = ElementTree.parse(project.root / "report.xml").iter("testcase")
    texts = {}
    for case in cases:
        found = "".join(each.text for each in case if each.tag in ("failure", "error"))
        texts[case.get("name")] = texts.get(case.get("name"), "") + found
    return texts


def test_every_way_out_of_python_fails_its_test(near, outside):
    near.configure("[tool.seamkit]\negress = 'guard'")
    near.write("helpers.py", HELPERS)
    near.write("test_import.py", "from helpers import *\nquietly(8020)\ndef test_never(): pass")
    near.write(
        "test_ways.py",
        """
        import _socket, asyncio, http.server, threading, unittest
        import httpx, pytest
        from helpers import *

        def test_raises():
            socket.create_connection((FAR, 8000))

        def test_swallowed():
            quietly(8001)

        def test_thread():
            thread = threading.Thread(target=socket.create_connection, args=[(FAR, 8002)])
            thread.start(); thread.join()

        def test_asyncio_name():
            async def main():
                await asyncio.open_connection("c.outside.test", 8003)
            asyncio.run(main())

        def test_async_httpx():
            async def main():
                await httpx.AsyncClient(verify=False).get(f"http://{FAR}:8004")
            asyncio.run(main())

        def test_connect_by_name():
            socket.socket().connect_ex(("d.outside.test", 8005))

        def test_udp_by_name():
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("e.outside.test", 8006))

        def test_sendmsg():
            socket.socket(type=socket.SOCK_DGRAM).sendmsg([b""], [], 0, (FAR, 8007))

        def test_the_c_class():
            _socket.socket().connect((FAR, 8008))

        def test_mapped_address():
            socket.socket(socket.AF_INET6).connect((f"::ffff:{FAR}", 8009))

        def test_gethostbyname():
            socket.gethostbyname("f.outside.test")

        def test_reverse_look_up():
            socket.gethostbyaddr(FAR)

        def test_getnameinfo():
            socket.getnameinfo((FAR, 80), 0)

        @pytest.mark.xfail
        def test_expected_to_fail():
            socket.create_connection((FAR, 8010))

        def test_skips_when_offline():
            quietly(8011)
            pytest.skip("offline")

        def test_fails_otherwise_too():
            quietly(8012)
            assert 1 == 2

        class TestOld(unittest.TestCase):
            def test_unittest(self):
                quietly(8013)

        @pytest.fixture(scope="module")
        def module_wide():
            quietly(8014)

        def test_module_fixture(module_wide):
            pass

        def test_loopback():
            server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
            for host in ("127.0.0.1", "localhost", "0.0.0.0"):
                socket.create_connection((host, server.server_port)).close()
            socket.getaddrinfo(FAR, 80)
            assert socket.getnameinfo((FAR, 80), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV) == (FAR, "80")

        def test_a_debugger_may_dial_its_editor():
            exec("socket.create_connection((FAR, 8029)).close()", {**globals(), "__name__": "pydevd_comm"})

        def test_but_not_the_code_that_it_runs():
            exec("quietly(8015)", {**globals(), "__name__": "pydevd_comm"})

        @pytest.fixture(scope="session")
        def session_wide():
            yield
            quietly(8016)

        def test_session_fixture(session_wide):
            pass
        """,
    )

    near.pytest("--junitxml=report.xml", "--continue-on-collection-errors")

    assert outside.take_arrivals() == ["tcp 8029"]
    texts = failures(near)
    assert (texts.pop("test_loopback"), texts.pop("test_a_debugger_may_dial_its_editor")) == ("", "")
    assert re.search(
        f"{CODE}: connection to {FAR}:8020 .*\n +during collection of test_import.py",
        texts.pop("test_import"),
    )
    assert len(texts) == 20
    for name, text in texts.items():
        assert re.search(
            rf"{CODE}: .*(outside\.test|{FAR}).* was blocked\n.*during test_ways.py::.*{name}\n", text
        ), name
    for name, line in {
        "test_raises": "test_ways.py:7: socket.create_connection((FAR, 8000))",
        "test_swallowed": "helpers.py:9: socket.create_connection((FAR, port), 30).close()",
        "test_asyncio_name": 'test_ways.py:18: await asyncio.open_connection("c.outside.test", 8003)',
        "test_async_httpx": "test_ways.py:23: await httpx.AsyncClient(",
    }.items():
        assert f"at {line}" in texts[name]


def test_an_attempt_outside_any_test_fails_the_run_under_xdist(near, outside):
    near.configure("[tool.seamkit]")
    near.write(
        "conftest.py",
        HELPERS + "quietly(8000)\ndef pytest_sessionfinish(session):\n"
        "    if hasattr(session.config, 'workerinput'): quietly(8001)",
    )
    near.write("test_it.py", "def test_it(): pass")

    result = near.pytest("-n1")

    result.assert_outcomes(passed=1)
    assert result.ret == 1
    for port in (8000, 8001):
        result.stdout.fnmatch_lines([f"{CODE}: connection to {FAR}:{port} was blocked"])
    assert outside.take_arrivals() == []


def test_the_allow_list_bridges_live_tests_and_proxies(near, outside):
    near.configure(
        """
        [tool.seamkit]
        egress = "guard"
        egress_allow = ["one.outside.test:8000", "*.many.outside.test:8001", "2001:db8::/64"]
        [tool.seamkit.services.partner]
        type = "partner:Partner"
        """
    )
    near.copy("partner.py")
    near.write("helpers.py", HELPERS)
    near.write(
        "test_it.py",
        """
        import urllib.request
        import httpx, pytest, requests
        from helpers import *

        @pytest.fixture(scope="module", autouse=True)
        def proxy():
            with socket.create_server(("127.0.0.1", 3128)) as proxy:
                yield
                proxy.setblocking(False)
                pytest.raises(BlockingIOError, proxy.accept)

        def test_allowed(partner):
            assert httpx.get("http://one.outside.test:8000", verify=False).text == "hi"
            assert requests.get(partner.url).text == "hi"
            socket.create_connection(("a.many.outside.test", 8001)).close()
            socket.create_connection(("2001:db8::2", 8002)).close()

        def test_another_port():
            socket.socket().connect((socket.gethostbyname("one.outside.test"), 8003))

        @pytest.mark.parametrize("get", [httpx.get, requests.get, urllib.request.urlopen], ids=list("abc"))
        def test_proxy(get):
            get("http://hidden.outside.test:8004/")

        def test_a_proxy_set_later(monkeypatch):
            monkeypatch.setenv("https_proxy", "http://localhost:3129")
            requests.get("https://hidden.outside.test:8004/")

        @pytest.mark.live
        def test_live():
            quietly(8005)

        def test_after_live():
            quietly(8006)

        @pytest.mark.live
        @pytest.mark.paid
        def test_paid():
            quietly(8007)
        """,
    )
    env = {
        "HTTP_PROXY": "http://user:hunter2@127.0.0.1:3128",
        "SEAMKIT_PARTNER_URL": "http://p.outside.test:8010",
    }

    result = near.pytest("--junitxml=report.xml", "-m", "live or not slow", "--tb=short", env=env)

    result.assert_outcomes(passed=2, failed=6, deselected=1)
    result.stdout.fnmatch_lines(["seamkit: egress: guard (*; allowed: one.outside.test:8000, *"])
    arrivals = set(outside.take_arrivals())
    assert {each for each in arrivals if "tcp" in each} == {
        f"tcp {port}" for port in (8000, 8001, 8002, 8005, 8010)
    }
    assert "dns hidden.outside.test" not in arrivals
    texts = failures(near)
    assert texts["test_allowed"] == texts["test_live"] == ""
    for client in "abc":
        assert (
            "to hidden.outside.test:8004 through the proxy 127.0.0.1:3128 (HTTP_PROXY)"
            in texts[f"test_proxy[{client}]"]
        )
    assert ":3129 (https_proxy)" in texts["test_a_proxy_set_later"]
    assert "hunter2" not in result.stdout.str()


def test_live_and_paid_stay_deselected_beside_another_marker_expression(project):
    project.configure("[tool.seamkit]\negress = 'off'")
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items[0].add_marker('paid')")
    project.write(
        "test_it.py",
        """
        import pytest
        def test_marked_by_a_hook(): assert False
        @pytest.mark.live
        def test_live(): assert False
        def test_plain(): pass
        """,
    )

    project.pytest("--strict-markers", "-m", "not integration").assert_outcomes(passed=1, deselected=2)


@pytest.mark.parametrize(
    ("expression", "asked"),
    [
        ("", set()),
        ("live", {"live"}),
        ("not live", set()),
        ("not (slow and live)", set()),
        ("not slow and paid", {"paid"}),
        ("not (slow or not paid) or (live)", {"live", "paid"}),
        ("lively or seamkit(mode='live')", set()),
    ],
)
def test_which_expressions_ask_for_outside_tests(expression, asked):
    from seamkit.plugin.sealing import asked_for

    assert asked_for(expression) & {"live", "paid"} == asked
