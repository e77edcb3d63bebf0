"""OpenSearch as a local process.

The release's start script runs five JVMs before the server's own, and adds an agent that confines plugins by
rewriting the JDK's classes. This server has no plugin, so its main class is run directly.
"""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from seamkit.core.errors import ServiceUnavailable
from seamkit.services.opensearch.admin import Admin, version_when_ready
from seamkit.spi import Command, Launch, jvm

#: compose/opensearch.yaml has the same settings.
NODE_SETTINGS = {
    "discovery.type": "single-node",
    # On a disk that is 90% full, no index could be made.
    "cluster.routing.allocation.disk.threshold_enabled": "false",
    # A failed test's report takes the errors of its requests from the log.
    "logger.rest.suppressed": "debug",
}
#: Modules that are left out for a quicker start. They serve other programs, transports or an operator.
_UNUSED_MODULES = {
    "cache-common",
    "opensearch-dashboards",
    "rule-framework",
    "store-subdirectory",
    "systemd",
    "test-delayed-aggs",
    "transport-grpc",
}
#: The options of the start script that the server's behaviour depends on.
_JVM_OPTIONS = (
    "--enable-native-access=ALL-UNNAMED",
    "-Dfile.encoding=UTF-8",
    "-Dio.netty.noUnsafe=true",
    "-Djava.awt.headless=true",
    "-Djava.locale.providers=SPI,CLDR",
    "-Dlog4j2.disable.jmx=true",
    "-Dopensearch.bundled_jdk=true",
    "-Dopensearch.distribution.type=tar",
)
_LOGGING = """
appender.out.type = Console
appender.out.name = out
appender.out.layout.type = PatternLayout
appender.out.layout.pattern = [%d][%p][%c{1}] %m%n
rootLogger.level = warn
rootLogger.appenderRef.out.ref = out
# It warns that this is no production server.
logger.checks.name = org.opensearch.bootstrap.BootstrapChecks
logger.checks.level = error
"""


def command(launch: Launch, own_settings: Mapping[str, str]) -> Command:
    """Make the launch's folder the server's home, and return the command that starts the JVM."""
    release = release_of(launch.program("opensearch"))
    modules = [module for module in sorted(release.glob("modules/*")) if module.name not in _UNUSED_MODULES]
    launch.run(["mkdir", "config", "modules", "plugins", "tmp"])
    launch.run(["ln", "-s", *modules, "modules"])
    launch.write("config/log4j2.properties", _LOGGING)
    # The JVM reads this file in place of asking any name server.
    launch.write("hosts", f"127.0.0.1 localhost {socket.gethostname()}\n")
    # The server refers to the agent's classes even where the agent does not run.
    jars = [*sorted(release.glob("lib/*.jar")), *release.glob("agent/*-bootstrap-*.jar")]
    node = partial(_node, launch, jars)

    def rehearsal() -> tuple[jvm.Arguments, Callable[[], None]]:
        port = launch.free_port()
        return node("rehearsal", port, {}), partial(_exercise, f"http://127.0.0.1:{port}")

    archive = jvm.class_archive(launch, next(release.glob("lib/opensearch-[0-9]*.jar")).stem, rehearsal)
    return Command(jvm.java(launch, archive, *node("data", launch.port, own_settings)))


def release_of(script: Path) -> Path:
    """The unpacked release that a start script belongs to. Homebrew keeps it in `libexec`."""
    prefix = script.resolve().parent.parent
    for folder in (prefix, prefix / "libexec"):
        if any(folder.glob("lib/opensearch-[0-9]*.jar")):
            return folder
    raise ServiceUnavailable(
        "INTEGRATION.OPENSEARCH.NO_RELEASE",
        f"{script} is not part of an OpenSearch release: there is no lib/opensearch-*.jar in {prefix}",
        remedy='Put the bin folder of a release on PATH, or set binaries = "pinned".',
    )


def _node(launch: Launch, jars: list[Path], data: str, port: int, own: Mapping[str, str]) -> jvm.Arguments:
    home = launch.folder
    settings = NODE_SETTINGS | {
        "node.name": "seamkit",
        "network.host": "127.0.0.1",
        "http.bind_host": ",".join(launch.hosts),
        "http.port": str(port),
        "transport.port": str(launch.free_port()),
        "path.data": str(home / data),
        "path.repo": "snapshots",
        **own,
    }
    return [
        *_JVM_OPTIONS,
        f"-Djava.io.tmpdir={home / 'tmp'}",
        f"-Djdk.net.hosts.file={home / 'hosts'}",
        f"-Dopensearch.path.home={home}",
        f"-Dopensearch.path.conf={home / 'config'}",
        "-cp",
        os.pathsep.join(map(str, jars)),
        "org.opensearch.bootstrap.OpenSearch",
        *(f"-E{name}={value}" for name, value in settings.items()),
    ]


def _exercise(url: str) -> None:
    """Load the classes that a first test needs, so that the archive holds them too."""
    version_when_ready(url)
    with closing(Admin(url)) as admin:
        admin.send("POST", "/words/_doc?refresh", {"word": "one", "number": 1})
        admin.read("/words/_search", {"query": {"match": {"word": "one"}}})
        admin.send("DELETE", "/words")
