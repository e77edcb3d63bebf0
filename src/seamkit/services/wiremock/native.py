"""WireMock as a local process."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from seamkit.services.wiremock.admin import Admin
from seamkit.spi import Command, Launch, jvm


def command(launch: Launch) -> Command:
    """The server's command: the pinned jar, or the `wiremock` program on PATH."""
    options = _options(launch, launch.port)
    if not launch.jars:
        env = {"JAVA_TOOL_OPTIONS": " ".join(jvm.QUICK_START)}
        return Command([launch.program("wiremock"), *options], env)
    archive = jvm.class_archive(launch, "wiremock", partial(_training_run, launch))
    return Command(jvm.java(launch, archive, "wiremock.Run", *options))


def _options(launch: Launch, port: int) -> list[str]:
    return [
        *("--bind-address", "127.0.0.1", "--port", str(port), "--root-dir", str(launch.folder)),
        # Each delayed response holds a thread, and the default is 25 for all workers.
        *("--container-threads", "200", "--disable-banner", "--disable-request-logging"),
    ]


def _training_run(launch: Launch) -> tuple[jvm.Arguments, Callable[[], None]]:
    port = launch.free_port()
    # Another server may take the port. Only ours lists this file.
    token = launch.folder / "__files" / launch.folder.name

    def use() -> None:
        token.touch()
        with closing(Admin(f"http://127.0.0.1:{port}", timeout=10)) as admin:
            if token.name not in admin.call("GET", "/files"):
                raise LookupError(f"another server has port {port}")
            admin.call("POST", "/mappings/import", {"mappings": [{"request": {}, "response": {}}]})
            admin.call("GET", "/requests")
        token.unlink()

    return ["wiremock.Run", *_options(launch, port)], use
