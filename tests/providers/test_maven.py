"""Locking a user's own Maven toolchain, against a repository on loopback."""

import hashlib
import json
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from seamkit import ServiceUnavailable, Toolchain
from seamkit.config.settings import Settings
from seamkit.providers.native import toolchains
from seamkit.providers.native.maven import order, within


def needs(*dependencies):
    def one(text):
        name, version, extra = [*text.split(" ", 2), ""][:3]
        versioned = "" if version == "-" else f"<version>{version}</version>"
        return (
            f"<dependency><groupId>g</groupId><artifactId>{name}</artifactId>{versioned}{extra}</dependency>"
        )

    return f"<dependencies>{''.join(map(one, dependencies))}</dependencies>"


def profile(activation, dependency):
    return f"<profile><activation>{activation}</activation>{needs(dependency)}</profile>"


POMS = {
    "app/1": "<parent><groupId>g</groupId><artifactId>parent</artifactId><version>1</version></parent>"
    "<properties><chosen>2</chosen></properties>"
    + needs(
        "managed -",
        "billed -",
        "near ${project.version} <exclusions><exclusion><groupId>*</groupId>"
        "<artifactId>excluded</artifactId></exclusion></exclusions>",
        "ranged [1,2) <scope>runtime</scope><classifier>linux</classifier>",
        "moved 1",
        "tested 1 <scope>test</scope>",
        "provided -",
        "optional 1 <optional>true</optional>",
    )
    + f"<profiles>{profile('<jdk>[9,)</jdk>', 'modern 1')}"
    + f"{profile('<jdk>1.8</jdk>', 'ancient 1')}</profiles>",
    "parent/1": "<properties><chosen>1</chosen></properties><dependencyManagement>"
    + needs(
        "managed ${chosen}",
        "provided 1 <scope>provided</scope>",
        "bill 1 <type>pom</type><scope>import</scope>",
    )
    + f"</dependencyManagement>{needs('inherited 1')}",
    "bill/1": f"<dependencyManagement>{needs('billed 3', 'managed 9')}</dependencyManagement>",
    "managed/2": needs("near 5"),
    "near/1": needs("deep 1"),
    "deep/1": needs("excluded 1", "app 1"),
    "moved/1": "<distributionManagement><relocation><artifactId>new</artifactId></relocation>"
    "</distributionManagement>",
    **dict.fromkeys(["billed/3", "ranged/1.10", "new/1", "modern/1", "inherited/1"], ""),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        release = self.path.removeprefix("/g/").rpartition("/")[0]
        if self.path == "/g/ranged/maven-metadata.xml":
            listed = "".join(f"<version>{each}</version>" for each in ("1.9", "1.10", "2.0"))
            body = f"<metadata><versioning><versions>{listed}</versions></versioning></metadata>"
        elif release in POMS:
            body = (
                f'<project xmlns="urn:pom">{POMS[release]}</project>'
                if self.path.endswith("pom")
                else self.path
            )
        else:
            return self.send_error(404)
        if self.headers["Authorization"] != f"Basic {b64encode(b'me:p@ss').decode()}":
            return self.send_error(401)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(body.encode())


@pytest.fixture
def lock(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def jars(coordinates, login="me:p%40ss@"):
            settings = Settings(maven_mirror=f"http://{login}127.0.0.1:{server.server_port}")
            path = toolchains.refresh(Toolchain("own", maven=(coordinates,)), tmp_path, settings)
            return json.loads(path.read_text())["jars"]

        yield jars
        server.shutdown()


def test_a_lock_holds_what_maven_would_put_on_the_class_path(lock):
    jars = {jar["name"]: jar for jar in lock("g:app:1")}
    assert {name: jar["version"] for name, jar in jars.items()} == {
        **dict.fromkeys(["app", "near", "deep", "new", "modern", "inherited"], "1"),
        "managed": "2",
        "billed": "3",
        "ranged": "1.10",
    }
    assert jars["ranged"]["sha256"] == hashlib.sha256(b"/g/ranged/1.10/ranged-1.10-linux.jar").hexdigest()


def test_a_login_may_come_from_netrc(lock, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert [jar["name"] for jar in lock("g:new:1", login="")] == ["new"]


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [("g:gone:1", r"gone-1\.pom.*404"), ("g:ranged:[3,)", "no version of g:ranged"), ("g", "is not group:")],
)
def test_what_cannot_be_resolved_is_named(lock, coordinates, message):
    with pytest.raises(ServiceUnavailable, match=message) as raised:
        lock(coordinates)
    assert "p%40ss" not in str(raised.value)


def test_versions_are_ordered_as_maven_orders_them():
    ascending = ["1.0-alpha1", "1.0-rc1", "1.0-SNAPSHOT", "1", "1.0-jre", "1.0.1", "1.9", "1.10"]
    assert all(order(low) < order(high) for low, high in pairwise(ascending))
    assert order("1.0.Final") == order("1")
    assert [each for each in ("1", "1.5", "2", "3") if within(each, "(1,2),[3]")] == ["1.5", "3"]
