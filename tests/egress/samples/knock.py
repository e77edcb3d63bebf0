"""Clients that no guard sees, so that the kernel alone decides what they reach."""

import subprocess
import sys

_DATAGRAMS = """
import socket, sys
family, kind, _, _, address = socket.getaddrinfo(sys.argv[1], sys.argv[2], type=socket.SOCK_DGRAM)[0]
client = socket.socket(family, kind)
client.connect(address)
for _ in range(2):
    client.send(b"echo")
    assert client.recv(10) == b"echo"
"""


def answers(address, *options):
    """Whether curl gets an answer. Where it does not, it must have found no name or been refused."""
    command = ["curl", "--silent", "--globoff", "--output", "/dev/null", *options, address]
    status = subprocess.run(command).returncode
    assert status in (0, 6, 7)
    return status == 0


def echoes(host, port):
    command = [sys.executable, "-I", "-S", "-c", _DATAGRAMS, host, str(port)]
    return subprocess.run(command, capture_output=True).returncode == 0
