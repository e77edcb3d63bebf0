"""How long OpenSearch takes to start and to reset."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

from benchmarks.racing import Comparison
from seamkit import eventually
from seamkit.config.project import Project
from seamkit.network.http import HttpClient
from seamkit.providers.native.server import free_port
from seamkit.providers.native.toolchains import Installation
from seamkit.runtime.catalog import load_services
from seamkit.runtime.run import Run
from seamkit.services.opensearch.admin import version_when_ready
from seamkit.services.opensearch.native import NODE_SETTINGS, release_of

_TABLE = {"provider": "native", "services": {"opensearch": {"startup_timeout": 600}}}


def opensearch_start(rounds: int) -> Iterator[Comparison]:
    """The same build, started by seamkit and by its own script."""
    with TemporaryDirectory(prefix="seamkit-bench-") as folder:
        project = Project.from_table(Path(folder), _TABLE)
        _start(project)  # fills the caches
        ours, theirs = zip(
            *((_start(project), _start_by_script(project)) for _ in range(rounds)), strict=True
        )
    yield Comparison("Starting OpenSearch", "`bin/opensearch`", ours, theirs)


def opensearch_reset(rounds: int) -> Iterator[Comparison]:
    """After a test that puts a document into each of two indexes, and searches."""
    with (
        TemporaryDirectory(prefix="seamkit-bench-") as folder,
        Run(Project.from_table(Path(folder), _TABLE)) as run,
        HttpClient((lease := run.lease("opensearch")).url) as client,
    ):

        def send(method: str, *paths: str, body: object = None) -> None:
            for path in paths:
                assert client.request(method, path, json=body).status < 300

        def lap() -> float:
            send("PUT", "/orders/_doc/1?refresh", "/users/_doc/1?refresh", body={"state": "new"})
            send("GET", "/orders/_search")
            began = time.perf_counter()
            lease.reset()
            return (time.perf_counter() - began) * 1e3

        laps = [lap() for _ in range(10 * rounds + 5)]
        yield Comparison("An OpenSearch reset", "", laps[5:], [], "ms")


def _start(project: Project) -> float:
    with Run(project) as run:
        began = time.perf_counter()
        run.lease("opensearch")
        return time.perf_counter() - began


def _start_by_script(project: Project) -> float:
    [toolchain] = load_services(project)["opensearch"].toolchains()
    installed = Installation.locate(toolchain, project.settings)
    assert installed
    release, port = release_of(installed.prefix / "bin/opensearch"), free_port()
    user = "nobody" if os.geteuid() == 0 else None  # It refuses root.
    with TemporaryDirectory(prefix="seamkit-bench-") as home:
        copytree(release, home, dirs_exist_ok=True)
        Path(home, "plugins").mkdir()
        Path(home, "tmp").mkdir()
        if user:
            subprocess.run(["chown", "-R", user, home], check=True)
        settings = NODE_SETTINGS | {"network.host": "127.0.0.1", "http.port": port, "transport.port": 0}
        argv = [f"{home}/bin/opensearch", *(f"-E{name}={value}" for name, value in settings.items())]
        env = {
            "PATH": os.defpath,
            "JAVA_HOME": f"{installed.prefix}/lib/jvm",
            "OPENSEARCH_TMPDIR": f"{home}/tmp",
        }
        began = time.perf_counter()
        with subprocess.Popen(
            argv, env=env, user=user, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        ) as server:
            try:
                eventually(lambda: _answers(port), timeout=600)
                return time.perf_counter() - began
            finally:
                server.kill()


def _answers(port: int) -> bool:
    with suppress(OSError):
        return bool(version_when_ready(f"http://127.0.0.1:{port}"))
    return False
