"""The service as a pytest run meets it."""

import json
import os
import shlex
import shutil
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from support.bridge import bridge
from support.wiremock import CLEARING, HEADERS, INSTRUCTION, SETTLE

needs_the_pinned_jar = pytest.mark.skipif(
    os.environ.get("SEAMKIT_BINARIES") == "path", reason="needs the pinned jar"
)
TESTS = f"""
    import json, os, urllib.error, urllib.request
    import pytest

    def send(path={SETTLE!r}, **changes):
        headers = {HEADERS!r} | {{"Content-Type": "application/json"}}
        body = json.dumps({INSTRUCTION!r} | changes).encode()
        try:
            urllib.request.urlopen(urllib.request.Request(os.environ["URL"] + path, body, headers)).close()
        except urllib.error.HTTPError as error:
            error.close()

    def test_valid(clearing):
        send()
        [call] = clearing.requests("POST", {SETTLE!r})
        assert call.json["amount"] == 100

    def test_wrong_payload(clearing):
        send(currency="XXX")

    def test_swallowed_404(clearing):
        send("/v1/swift/setle")

    @pytest.mark.seamkit("clearing", check_contract=False)
    def test_opted_out():
        send(currency="XXX")
"""


def test_a_violation_fails_its_own_test_and_the_report_has_the_journal(project, server):
    shutil.copytree(CLEARING, project.root / "clearing")
    project.configure("""
        [tool.seamkit.services.clearing]
        type = "wiremock"
        contract = "clearing"
        export = { URL = "{url}" }
    """)
    project.write("test_it.py", TESTS)

    result = project.pytest(env=bridge("clearing", server))

    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*_ test_wrong_payload _*",
            "ERR_REQUEST_BREAKS_CONTRACT*",
            '*currency*got "XXX"*#/components/schemas/Instruction/properties/currency*',
            f"*POST {SETTLE} -> 200 (mappings/settled.json:1)",
            "*_ test_swallowed_404 _*",
            "*Nearest stub: mappings/settled.json:1",
            f"*wanted urlPath: {SETTLE}",
        ]
    )
    assert "a-token-of-ours" not in result.stdout.str()


@needs_the_pinned_jar
def test_the_jvm_starts_from_a_class_data_archive(server):
    process = psutil.Process(server.pid)
    [archive] = [each.partition("=")[2] for each in process.cmdline() if "SharedArchiveFile" in each]
    assert Path(archive).is_file()
    if hasattr(process, "memory_maps"):
        assert archive in [each.path for each in process.memory_maps()]


@needs_the_pinned_jar
@pytest.mark.slow
def test_a_wiremock_program_on_path_is_used_when_asked(project, server):
    java, *arguments = psutil.Process(server.pid).cmdline()
    jar = arguments[arguments.index("-cp") + 1]
    project.configure('[tool.seamkit]\nbinaries = "path"\n[tool.seamkit.services.wiremock]')
    project.write(
        "test_it.py",
        """
        from urllib.request import urlopen

        def test_it(wiremock):
            wiremock.stub("GET", "/a", body="hello")
            assert urlopen(f"{wiremock.url}/a").read() == b"hello"
        """,
    )
    # Under root the server runs as another user, who cannot enter pytest's folders.
    with TemporaryDirectory() as folder:
        program = Path(folder, "wiremock")
        program.write_text(f'#!/bin/sh\nexec {shlex.join([java, "-jar", jar])} "$@"\n')
        for path in (program, program.parent):
            path.chmod(0o755)
        project.pytest(env={"PATH": folder}).assert_outcomes(passed=1)


@pytest.mark.slow
def test_a_dedicated_server_at_a_fixed_port_and_in_a_folder_that_is_not_ascii(project):
    shutil.copytree(CLEARING, project.root / "clearing")
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
    project.configure(f"""
        [tool.seamkit.services.clearing]
        type = "wiremock"
        contract = "clearing"
        server = "dedicated"
        local_port = {port}
    """)
    project.write(
        "test_it.py",
        f"""
        import sys
        from urllib.request import Request, urlopen

        def test_it(clearing):
            loaded = set(sys.modules)
            clearing.stub("POST", {SETTLE!r}, json={{"reference": "CLR-000009", "status": "SETTLED"}})
            assert not [each for each in set(sys.modules) - loaded if each.startswith("schemathesis")]
            clearing.restart()
            headers = {HEADERS!r} | {{"Content-Type": "application/json"}}
            body = {json.dumps(INSTRUCTION).encode()!r}
            request = Request("http://localhost:{port}{SETTLE}", body, headers)
            assert b"CLR-000009" in urlopen(request).read()
            urlopen(Request("http://localhost:{port}/__admin/mappings", method="DELETE"))
            assert b'"total": 0' in urlopen("http://localhost:{port}/__admin/mappings").read()
        """,
    )
    # Under root the server runs as another user, who cannot enter pytest's folders.
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        env = {"SEAMKIT_STATE_DIR": f"{folder}/état 状态", "LC_ALL": "C", "LANG": None}
        project.pytest(env=env).assert_outcomes(passed=1)
