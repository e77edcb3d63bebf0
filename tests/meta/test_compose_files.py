"""The promises that every shipped compose file keeps."""

from pathlib import Path

import pytest
import yaml

from seamkit.adoption import pinning

ROOT = Path(__file__).parents[2]
#: Not servers: the others extend the relay, and seamkit starts the runner by itself.
NOT_PROFILES = ("relay", "runner")
PROFILES = sorted(path for path in (ROOT / "compose").glob("*.yaml") if path.stem not in NOT_PROFILES)


def test_every_image_is_pinned_and_every_service_has_a_healthcheck():
    files = pinning.compose_files([ROOT / "compose"])
    assert [str(finding) for finding in pinning.check(files)] == []
    assert all(image.tag for file in files for image in file.images())


def test_the_root_file_includes_every_profile():
    root = yaml.safe_load((ROOT / "compose.yaml").read_text())
    assert [ROOT / path for path in root["include"]] == PROFILES
    assert root["networks"]["internal"]["internal"] is True


@pytest.mark.parametrize("path", PROFILES, ids=lambda path: path.stem)
def test_a_server_is_reached_only_through_its_relay_on_loopback(path):
    services = yaml.safe_load(path.read_text())["services"]
    server, relay = services[path.stem], services[f"{path.stem}-relay"]
    assert f"${{SEAMKIT_{path.stem.upper()}_IMAGE:-" in server["image"]
    assert server["ulimits"] == {"nofile": 20000}
    assert server["networks"] == ["internal"]
    assert server["dns"] == ["127.0.0.1"]
    assert not server.keys() & {"ports", "volumes", "privileged", "network_mode"}
    assert path.stem in server["profiles"]
    assert relay["profiles"] == server["profiles"]
    assert all(port.startswith("127.0.0.1:") for port in relay["ports"])
