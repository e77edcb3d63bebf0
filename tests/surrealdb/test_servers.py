import socket
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from seamkit import SeamkitError
from seamkit.config.project import Project
from seamkit.runtime.run import Run
from seamkit.services.surrealdb.admin import Refused, Root, require_supported
from seamkit.spi import Server
from support.bridge import bridge
from support.leases import dead_owner, open_lease, service


@pytest.fixture
def surrealdb(tmp_path):
    return service(tmp_path, "surrealdb")


def bridged(**variables):
    return Server("shared", "bridge", variables, shared=True)


def test_the_native_server_is_on_loopback_and_hides_its_password(server):
    process = psutil.Process(server.pid)
    assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    assert server.variables["PASSWORD"] not in " ".join(process.cmdline())
    assert process.environ()["SURREAL_ONLINE_VERSION_CHECK"] == "false"
    assert server.version.startswith("3.")


def test_a_missing_program_has_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    project = Project.from_table(tmp_path, {"provider": "native", "services": {"surrealdb": {}}})
    with (
        Run(project) as run,
        pytest.raises(SeamkitError, match=r"PROGRAM_MISSING(?s:.*)SEAMKIT_SURREALDB_URL"),
    ):
        run.server("surrealdb")


def test_an_old_server_is_refused():
    with pytest.raises(SeamkitError, match=r"VERSION_UNSUPPORTED.*2\.3\.7"):
        require_supported("2.3.7")


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("rocksdb://data", "CONFIG_INVALID"),
        ("127.0.0.1:8000", "CONFIG_INVALID"),
        ("http://127.0.0.1:8000", r"CREDENTIALS_MISSING(?s:.*)SEAMKIT_SHARED_PASSWORD"),
    ],
)
def test_an_incomplete_bridge_is_explained(url, complaint):
    with pytest.raises(SeamkitError, match=complaint):
        Root(bridged(URL=url))


def test_a_bridge_may_be_a_websocket_url_with_credentials(server, root, leases):
    root.query("DEFINE USER OVERWRITE ops ON ROOT PASSWORD 'p@ss:word' ROLES OWNER")
    address = server.url.removeprefix("http://")
    lease = leases(on=bridged(URL=f"ws://ops:p%40ss%3Aword@{address}/rpc"), trust_bridge=True)
    assert (lease.url, lease.ws_url) == (server.url, f"ws://{address}/rpc")
    assert (lease.user, lease.password) == ("ops", "p@ss:word")

    # Defining a user anew ends its tokens, as an hour does.
    root.query("DEFINE USER OVERWRITE ops ON ROOT PASSWORD 'p@ss:word' ROLES OWNER")
    lease.query("CREATE t")
    lease.reset()
    assert lease.query("(INFO FOR DB).tables") == {}


def test_wrong_credentials_and_too_few_rights_are_explained(server, root, surrealdb, leases):
    with pytest.raises(SeamkitError, match=r"ACCESS_DENIED.*'root'(?s:.*)SEAMKIT_SHARED_PASSWORD") as caught:
        surrealdb.probe(bridged(URL=server.url, USER="root", PASSWORD="wrong"))
    assert "wrong" not in str(caught.value)
    root.query("DEFINE USER OVERWRITE reader ON ROOT PASSWORD 'reader' ROLES VIEWER")
    with pytest.raises(SeamkitError, match=r"ACCESS_DENIED.*'reader'(?s:.*)OWNER"):
        leases(on=bridged(URL=server.url, USER="reader", PASSWORD="reader"))
    with pytest.raises(ValueError, match="this is not SurrealDB"):
        surrealdb.probe(bridged(**server.variables | {"URL": f"{server.url}/elsewhere"}))


def test_only_a_dead_local_owners_namespace_is_reaped(server, root, surrealdb, leases, namespaces):
    abandoned = leases(owner=dead_owner()).namespace
    leases()
    leases(owner=replace(dead_owner(), host="another-machine"))
    root.query(
        "DEFINE NAMESPACE seamkit_unmarked; DEFINE NAMESPACE copied COMMENT $mark", mark=dead_owner().mark()
    )
    before = namespaces()

    assert surrealdb.reap(server, dry_run=True) == [f"namespace {abandoned}"]
    assert namespaces() == before
    assert surrealdb.reap(server) == [f"namespace {abandoned}"]
    assert namespaces() == before - {abandoned}


def test_a_run_exports_reports_and_cleans_up_whatever_the_proxy_and_clock(project, server, namespaces):
    project.configure("""
        [tool.seamkit.services.surrealdb.export]
        WHERE = "{ws_url} {namespace} {database}"
        WHO = "{user} {password}"
    """)
    project.write(
        "test_it.py",
        """
        import os, freezegun

        def test_fails(surrealdb):
            surrealdb.query("CREATE invoice:7 SET total = 12, note = $who", {"who": os.environ["WHO"]})
            surrealdb.wait_for("SELECT * FROM invoice WHERE paid", timeout=0.1)

        @freezegun.freeze_time("2001-01-01")
        def test_passes(surrealdb):
            assert os.environ["WHERE"] == f"{surrealdb.ws_url} {surrealdb.namespace} test"
            assert surrealdb.query("(INFO FOR DB).tables") == {}
        """,
    )
    before = namespaces()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "ALL_PROXY": proxy, "no_proxy": None, "NO_PROXY": None}
        result = project.pytest(env=bridge("surrealdb", server) | proxies)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*ERR_ASYNC_ORACLE_TIMEOUT*", "*invoice: 1 record(s)", "*'total': 12*"])
    assert server.variables["PASSWORD"] not in result.stdout.str()
    assert namespaces() == before


def test_on_a_bridge_with_other_data_the_login_reaches_only_its_namespace(server, root, leases):
    root.query("DEFINE NAMESPACE shop; USE NS shop; DEFINE DATABASE shop; USE DB shop; CREATE cart:1")
    lease = leases(on=bridged(**server.variables))
    for _ in range(2):
        login = {"user": lease.user, "pass": lease.password, "ns": lease.namespace}
        token = root.endpoint.call("signin", login, headers={}, timeout=30)
        headers = {"Authorization": f"Bearer {token}", "Surreal-NS": lease.namespace, "Surreal-DB": "test"}
        assert root.endpoint.query("CREATE mine", {}, headers)
        for attack in (
            "REMOVE NAMESPACE shop",
            "USE NS shop; USE DB shop; DELETE cart",
            "REMOVE USER root ON ROOT",
        ):
            with suppress(Refused):
                root.endpoint.query(attack, {}, headers)
        lease.reset()
    assert len(root.query("USE NS shop; USE DB shop; SELECT * FROM cart")[-1]) == 1
    root.query("REMOVE NAMESPACE shop")


def test_what_a_test_leaves_outside_its_namespace_fails_the_run(server, root, project):
    lease = open_lease(server, project.root, "surrealdb")
    root.query("DEFINE NAMESPACE stray")
    with pytest.raises(SeamkitError, match=r"LEFT_ON_SERVER: tests left the namespace stray"):
        lease.close()
    root.query("REMOVE NAMESPACE stray")
