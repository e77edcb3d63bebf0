"""The outside world of support/netns.py. Each line on standard input asks what has arrived."""

import json
import os
import selectors
import socket
import struct
import sys
from contextlib import suppress
from functools import partial

domain, v4, v6 = sys.argv[1:]
arrivals = []
selector = selectors.DefaultSelector()


def listen(kind, port, handler):
    listener = socket.socket(socket.AF_INET6, kind)
    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("::", port))
    if kind == socket.SOCK_STREAM:
        listener.listen(64)
    selector.register(listener, selectors.EVENT_READ, partial(handler, listener, port))


def accept(listener, port):
    connection = listener.accept()[0]
    arrivals.append(f"tcp {port}")
    selector.register(connection, selectors.EVENT_READ, partial(reply, connection))


def reply(connection):
    selector.unregister(connection)
    with connection, suppress(OSError):
        if connection.recv(65536):
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi")


def receive(listener, port):
    data, sender = listener.recvfrom(65536)
    arrivals.append(f"udp {port}")
    if data == b"echo":
        listener.sendto(data, sender)


def resolve(listener, _):
    query, asker = listener.recvfrom(1024)
    end = query.index(0, 12)
    labels, rest = [], query[12:end]
    while rest:
        labels.append(rest[1 : 1 + rest[0]].decode())
        rest = rest[1 + rest[0] :]
    name, kind = ".".join(labels), int.from_bytes(query[end + 1 : end + 3])
    arrivals.append(f"dns {name}")
    known = name.endswith(domain)
    data = known and {1: socket.inet_aton(v4), 28: socket.inet_pton(socket.AF_INET6, v6)}.get(kind)
    header = query[:2] + struct.pack("!5H", 0x8180 if known else 0x8183, 1, bool(data), 0, 0)
    record = struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(data)) + data if data else b""
    with suppress(OSError):  # there may be no way back
        listener.sendto(header + query[12 : end + 5] + record, asker)


for number in range(8000, 8030):
    listen(socket.SOCK_STREAM, number, accept)
    listen(socket.SOCK_DGRAM, number, receive)
listen(socket.SOCK_DGRAM, 53, resolve)
selector.register(0, selectors.EVENT_READ)
while True:
    # The question is answered only once everything that came before it has been counted.
    if handlers := [key.data for key, _ in selector.select() if key.data]:
        for handler in handlers:
            handler()
    elif os.read(0, 1):
        print(json.dumps(arrivals), flush=True)
        arrivals.clear()
    else:
        break
