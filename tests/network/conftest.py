import socket
import socketserver
import threading
from contextlib import ExitStack, closing

import pytest

from seamkit.network.entrance import Entrance
from seamkit.spi import LeaseRequest, Owner
from support.leases import service


class Shouting(socketserver.BaseRequestHandler):
    def handle(self):
        try:
            while data := self.request.recv(1 << 16):
                self.server.heard.append(data)
                self.request.sendall(data.upper())
        except OSError:
            pass


@pytest.fixture
def shouter():
    """A server that answers in capitals, and remembers what it heard."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Shouting) as server:
        server.daemon_threads = True
        server.heard = []
        server.url = f"shout://me:pw@127.0.0.1:{server.server_address[1]}/room?loud=1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@pytest.fixture
def faulty(servers, tmp_path):
    """A lease with faults, whose `named` lists the requests that came through."""
    with ExitStack() as stack:

        def make(kind, **config):
            entrance = stack.enter_context(closing(Entrance(kind, faults=True)))
            request = LeaseRequest(servers(kind), Owner.current(), entrance=entrance)
            lease = stack.enter_context(closing(service(tmp_path, kind, **config).lease(request)))
            lease.named = []
            stack.enter_context(lease.network.judged_by(lease.named.append))
            return lease

        yield make
