"""The download cache, against a mirror on loopback."""

import hashlib
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from seamkit import ConfigError, Toolchain, eventually
from seamkit.config.settings import Settings
from seamkit.providers.native import toolchains
from support.remains import Remains

JAR = b"a jar " * 100_000
SERVICE = """
    from seamkit import Service, Toolchain

    class Tool(Service):
        code = "TOOL"
        variables = probe = lease = None
        def native_command(self, launch): ...
        def toolchains(self):
            return [Toolchain("tool-1", maven=("org.example:tool:1.0",))]
"""


class Mirror(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.body, self.requests, self.finish = JAR, [], threading.Event()
        self.finish.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body[:1000])
        self.server.requests.append(self.path)
        self.server.finish.wait(120)
        self.wfile.write(self.server.body[1000:])


@pytest.fixture
def mirror(project, monkeypatch):
    monkeypatch.delenv("SEAMKIT_BINARIES", raising=False)  # the Nix shell turns downloads off
    with Mirror() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        project.configure(
            f"""
            [tool.seamkit]
            cache_dir = "cache"
            native_locks = "locks"
            maven_mirror = "http://127.0.0.1:{server.server_port}"
            services.tool.type = "tool:Tool"
            """
        )
        project.write("tool.py", SERVICE)
        jar = {"group": "org.example", "name": "tool", "version": "1.0", "classifier": ""}
        jar["sha256"] = hashlib.sha256(JAR).hexdigest()
        lock = {"format": 1, "conda": [], "maven": ["org.example:tool:1.0"], "platforms": {}, "jars": [jar]}
        project.write("locks/tool-1.json", json.dumps(lock))
        yield server
        server.finish.set()
        server.shutdown()


def installed(project):
    return [
        marker.parent.joinpath("jars/tool-1.0.jar").read_bytes()
        for marker in project.root.glob("cache/*/*/.complete")
    ]


def test_concurrent_fetches_download_once_and_later_ones_need_no_network(project, mirror):
    fetches = [project.spawn([sys.executable, "-m", "seamkit", "fetch"]) for _ in range(3)]
    outputs = [fetch.communicate()[0] for fetch in fetches]
    assert all("ready: tool 1.0 (lock " in output for output in outputs), outputs
    assert "".join(outputs).count("downloading tool 1.0") == 1
    assert project.cli("fetch").ret == 0
    assert (mirror.requests, installed(project)) == (["/org/example/tool/1.0/tool-1.0.jar"], [JAR])


@pytest.mark.slow
def test_a_killed_download_ends_with_the_run_and_leaves_no_broken_cache(project, mirror):
    mirror.finish.clear()
    remains = Remains()
    fetch = project.spawn([sys.executable, "-m", "seamkit", "fetch"], env=remains.env)
    eventually(lambda: mirror.requests, timeout=120)
    os.killpg(fetch.pid, signal.SIGKILL)
    eventually(lambda: remains.left() == [], timeout=60)
    assert installed(project) == []
    mirror.finish.set()
    assert (project.cli("fetch").ret, installed(project)) == (0, [JAR])


def test_a_file_with_the_wrong_hash_is_refused_and_never_skipped_over(project, mirror):
    mirror.body = JAR + b"tampered"
    project.write("test_a.py", "def test_a(tool): pass")
    result = project.pytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["INTEGRATION.HASH_MISMATCH*", "*tool-1.0.jar has SHA-256 *"])
    assert installed(project) == []


def test_a_mirror_that_is_down_is_reported(project, mirror):
    mirror.shutdown()
    mirror.socket.close()
    result = project.cli("fetch")
    assert result.ret == 1
    result.stderr.fnmatch_lines(["INTEGRATION.DOWNLOAD_FAILED: cannot install tool-1", "*Connect*"])


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "JSONDecodeError"), ('{"format": 2}', "format is 2"), ('{"format": 1}', "jars")]
)
def test_an_unusable_lock_is_named(tmp_path, text, cause):
    (tmp_path / "tool-1.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"INTEGRATION\.LOCK_INVALID.*tool-1.json.*{cause}"):
        toolchains.find(Toolchain("tool-1", conda=("tool",)), Settings(native_locks=tmp_path))


def test_a_lock_in_format_1_opens(monkeypatch):
    monkeypatch.setattr(toolchains, "current_platform", lambda: "linux-64")
    settings = Settings(native_locks=Path(__file__).with_name("format-1"))
    pins = toolchains.find(Toolchain("stored", conda=("redis-server=7.2",)), settings)
    assert str(pins) == "redis-server 7.2.11 (lock 42405e529e38)"


@pytest.mark.parametrize("path", sorted(toolchains.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_shipped_locks_hold_hashes_and_no_addresses(path):
    lock = json.loads(path.read_text())
    entries = lock["jars"] + lock["platforms"].get("linux-64", [])
    assert {len(entry["sha256"]) for entry in entries} == {64}
    assert "://" not in path.read_text()
