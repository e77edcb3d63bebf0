import json
import os
import signal
from contextlib import suppress

import pytest
from filelock import FileLock

from seamkit.config.project import Project
from seamkit.providers.docker import engine_answers
from seamkit.runtime.run import Run
from support.project import UserProject


@pytest.fixture
def project(tmp_path):
    """A user's project in a temporary folder."""
    made = UserProject(tmp_path / "project")
    yield made
    made.end_children()


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """`servers("postgres", version="15")` is a real native server, shared by the whole session."""
    root = tmp_path_factory.mktemp("servers")
    runs = {}

    def server(kind, **config):
        table = json.dumps({"type": kind, **config}, sort_keys=True)
        if table not in runs:
            runs[table] = Run(
                Project.from_table(root, {"provider": "native", "services": {"shared": json.loads(table)}})
            )
        return runs[table].server("shared")

    yield server
    for run in runs.values():
        run.close()


@pytest.fixture
def usual_socket_files(tmp_path_factory):
    """Take turns at files such as /tmp/redis.sock, where a run with no seal serves a `local_port`."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "socket-files.lock"):
        yield


@pytest.fixture(scope="session")
def docker():
    """A Docker client, where an engine answers."""
    if not engine_answers():
        end = pytest.fail if os.environ.get("SEAMKIT_TEST_REQUIRE_DOCKER") else pytest.skip
        end("no Docker engine answers")
    from python_on_whales import DockerClient

    return DockerClient()


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
    with suppress(ValueError):  # The oldest xdist sometimes runs a worker off its main thread.
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if "docker" in getattr(item, "fixturenames", ()):
        item.add_marker("docker")
