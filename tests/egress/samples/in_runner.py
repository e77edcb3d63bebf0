"""Runs in the runner, in this order, for test_containers.py."""

import http.client
import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest
from redis import Redis

from seamkit import eventually

FAR = "192.0.2.2"
kept = []


def unguarded(code):
    """Run Python that the guard does not see, as it does not see a C library."""
    argv = [sys.executable, "-I", "-c", f"import socket, urllib.request\n{code}"]
    return subprocess.run(argv, capture_output=True, text=True).stdout.strip()


def answers(address):
    return unguarded(f"print(urllib.request.urlopen('http://{address}', timeout=30).status)") == "200"


def docker(method, path, body=None):
    client = http.client.HTTPConnection("localhost")
    client.sock = socket.socket(socket.AF_UNIX)
    client.sock.connect("/var/run/docker.sock")
    client.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    reply = client.getresponse()
    text = reply.read()
    assert reply.status < 300, text
    return json.loads(text or "{}")


def test_a_container(redis):
    assert Redis.from_url(redis.url).ping()


def test_bridges(partner, named):
    assert urllib.request.urlopen(partner.url).read() == urllib.request.urlopen(named.url).read() == b"hi"


def test_allowed_hosts():
    for address in ("ok.outside.test:8011", f"{FAR}:8012", "localhost:8013", "named.outside.test:8015"):
        assert answers(address), address
    assert urllib.request.urlopen("http://ok.outside.test:8011").read() == b"hi"
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(30)
        udp.sendto(b"echo", (FAR, 8012))
        assert udp.recvfrom(100) == (b"echo", (FAR, 8012))


@pytest.mark.live
def test_a_live_test():
    assert answers("live.outside.test:8021")
    kept.append(socket.create_connection((FAR, 8021), 30))
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(30)
        asks_for_srv = b"ab\1\0\0\1\0\0\0\0\0\0\7records\7outside\4test\0\0\x21\0\1"
        udp.sendto(asks_for_srv, ("127.0.0.1", 53))
        assert udp.recv(512)[:4] == b"ab\x81\x80"


@pytest.mark.live
def test_the_host_and_the_development_address_stay_shut_to_a_live_test():
    assert not any(map(answers, ("192.0.2.1:8022", "localhost:8022", f"{FAR}:8020")))


def test_the_live_tests_connection_was_cut():
    with pytest.raises(ConnectionResetError):
        kept[0].recv(1)


def test_all_else_is_shut():
    assert not any(map(answers, (f"{FAR}:8000", "ok.outside.test:8001", "live.outside.test:8021")))


def test_only_a_new_container_is_open():
    description = {
        "Image": os.environ["SEAMKIT_RUNNER_IMAGE"],
        "Cmd": ["python", "-m", "http.server", "80"],
        "ExposedPorts": {"80/tcp": {}},
        "HostConfig": {"PortBindings": {"80/tcp": [{"HostPort": "7611"}]}},
    }
    container = docker("POST", "/containers/create", description)["Id"]
    try:
        docker("POST", f"/containers/{container}/start")
        eventually(lambda: answers("localhost:7611"), timeout=60)
        assert not answers("localhost:7610")
    finally:
        docker("DELETE", f"/containers/{container}?force=1")


def test_python_is_blocked():
    urllib.request.urlopen("http://b.outside.test:8003")


def test_a_skip_for_a_server_of_the_host_fails():
    if not answers("localhost:8023"):
        pytest.skip("no server")
