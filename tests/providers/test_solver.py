"""The solver, which platforms without a lock use, against a private channel on loopback."""

import json
import ssl
import threading
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from seamkit import ServiceUnavailable
from seamkit.config.settings import Settings
from seamkit.network.hosts import self_signed
from seamkit.providers.native import download

pytestmark = pytest.mark.slow

PACKAGES = [("db", "17.2", []), ("db", "18.1", []), ("maps", "3.6", ["db >=18"])]
VARIABLES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] != f"Basic {b64encode(b'ann:secret').decode()}":
            return self.send_error(401)
        if self.path.startswith("/broken/"):
            self.path = self.path.removeprefix("/broken")
            return self.send_error(503) if "osx-arm64" in self.path else super().send_head()
        if self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/moved"))
            return self.end_headers()
        return super().send_head()


@pytest.fixture
def channel(tmp_path, monkeypatch):
    """The address of a channel for Apple Silicon, with its login in .netrc and its key in key.pem."""
    monkeypatch.setattr(download, "current_platform", lambda: "osx-arm64")
    for subdir, packages in (("osx-arm64", PACKAGES), ("noarch", [])):
        common = {"build": "0", "build_number": 0, "subdir": subdir, "sha256": "ab" * 32}
        records = {
            f"{name}-{version}-0.conda": {"name": name, "version": version, "depends": needs, **common}
            for name, version, needs in packages
        }
        (tmp_path / subdir).mkdir()
        (tmp_path / subdir / "repodata.json").write_text(json.dumps({"packages.conda": records}))
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login ann password secret")
    (tmp_path / "key.pem").write_text(self_signed(["127.0.0.1"]))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (*VARIABLES, "NETRC", "PIP_CONFIG_FILE", "XDG_CONFIG_HOME", "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "key.pem")
    download._tls_context.cache_clear()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}/moved"
        server.shutdown()
    download._tls_context.cache_clear()


@pytest.mark.parametrize("variable", VARIABLES)
def test_it_takes_the_login_and_the_certificates_that_pip_takes(channel, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "key.pem"))
    packages = download.resolve_conda(["db=18", "maps"], Settings(conda_mirror=channel))
    assert [(each["name"], each["version"], each["subdir"]) for each in packages] == [
        ("db", "18.1", "osx-arm64"),
        ("maps", "3.6", "osx-arm64"),
    ]


@pytest.mark.parametrize("file", [".config/pip/pip.conf", "chosen/pip.ini"])
def test_it_takes_the_certificate_in_pips_configuration(channel, tmp_path, monkeypatch, file):
    for name, text in {
        ".pip/pip.conf": "[global]\ncert = /overridden",
        file: "[global]\ncert = ~/key.pem",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "chosen/pip.ini"))
    assert download.resolve_conda(["db=18"], Settings(conda_mirror=channel))[0]["version"] == "18.1"


def test_a_certificate_that_nobody_vouches_for_is_refused(channel):
    with pytest.raises(ServiceUnavailable, match=r"(?s)DOWNLOAD_FAILED.*CERTIFICATE_VERIFY_FAILED"):
        download.resolve_conda(["db=18"], Settings(conda_mirror=channel))


def test_the_strict_checks_of_python_3_13_are_off(channel, monkeypatch):
    strict = ssl.create_default_context()
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda: strict)
    assert not download._tls_context().verify_flags & ssl.VERIFY_X509_STRICT


def test_a_build_that_the_platform_lacks_names_those_that_it_has(channel, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "key.pem"))
    lacks = "PLATFORM_UNSUPPORTED: osx-arm64 has no build of db=17 with maps. It has db=18 with maps.\n"
    with pytest.raises(ServiceUnavailable, match=lacks):
        download.resolve_conda(["db=17", "maps"], Settings(conda_mirror=channel))


def test_an_index_that_cannot_be_had_is_not_taken_for_a_missing_build(channel, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "key.pem"))
    with pytest.raises(ServiceUnavailable, match=r"(?s)DOWNLOAD_FAILED.*503"):
        download.resolve_conda(["db=18"], Settings(conda_mirror=channel.replace("moved", "broken")))
