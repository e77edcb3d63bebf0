import json
import secrets
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from pika.exceptions import AMQPConnectionError

from seamkit import Owner, SeamkitError, Server
from seamkit.network import sockets
from seamkit.network.relay import Relay
from seamkit.services.rabbitmq.admin import LIVE, management_url, mark_vhost, path
from support.bridge import bridge
from support.leases import dead_owner, open_lease, service


def names(api, kind):
    return {each["name"] for each in api.call("GET", f"/{kind}{LIVE}")}


def test_a_users_data_beside_the_lease_is_never_touched(server, api, tmp_path, connect):
    theirs = connect(server.url)
    queue = theirs.queue_declare(f"orders-{secrets.token_hex(4)}").method.queue
    theirs.basic_publish("", queue, b"precious")
    lookalike, copy = dead_owner().name("shared"), f"copy-{secrets.token_hex(4)}"
    api.call("PUT", path("vhosts", lookalike), {})
    api.call("PUT", path("vhosts", copy), {"description": dead_owner().mark()})

    lease = open_lease(replace(server, shared=True), tmp_path, "rabbitmq")
    connect(lease.url).queue_declare(queue)
    assert lease.messages(queue) == []
    with pytest.raises(AMQPConnectionError, match="refused"):
        connect(lease.url.removesuffix(lease.vhost))
    lease.reset()
    lease.close()
    service(tmp_path, "rabbitmq").reap(server)

    method, _, body = theirs.basic_get(queue)
    assert (body, method.redelivered) == (b"precious", False)
    assert {lookalike, copy} <= names(api, "vhosts")
    assert lease.vhost not in names(api, "vhosts") | names(api, "users")


def test_only_dead_owners_are_reaped(server, api, lease, tmp_path):
    def elsewhere():
        return replace(Owner.current(), host="another machine")

    shared, reap = replace(server, shared=True), service(tmp_path, "rabbitmq").reap
    connected = open_lease(shared, tmp_path, "rabbitmq", elsewhere())
    dead, vanished, starting = dead_owner(), elsewhere(), elsewhere()
    for owner in (dead, vanished, starting):
        mark_vhost(api, owner.name("shared"), owner, connected=owner is vanished)
    api.call("PUT", path("users", dead.name("shared")), {"password": "x", "tags": ""})
    gone = {owner.name("shared") for owner in (dead, vanished)}

    assert {f"virtual host {name}" for name in gone} <= set(reap(server, dry_run=True))
    assert gone <= names(api, "vhosts")
    reap(server)

    assert not gone & (names(api, "vhosts") | names(api, "users"))
    assert {lease.vhost, connected.vhost, starting.name("shared")} <= names(api, "vhosts")
    connected.close()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"URL": "amqp://broker.example"}, "http://guest:guest@broker.example:15672"),
        ({"URL": "amqps://a:b%40@[::1]/shop"}, "https://a:b%40@[::1]:15671"),
        ({"URL": "amqp://a:b@h:5673", "MANAGEMENT_URL": "https://h/mq/api/"}, "https://a:b@h/mq"),
        ({"URL": "amqp://a:b@h", "MANAGEMENT_URL": "http://c:d@h:1"}, "http://c:d@h:1"),
    ],
)
def test_the_management_address(variables, expected):
    assert management_url(Server("mq", "bridge", variables)) == expected


@pytest.mark.slow
def test_a_sealed_run_finds_the_management_api_at_its_usual_port(server, project):
    def relay(port, name):
        target = ("127.0.0.1", urlsplit(server.variables[name]).port)
        return closing(Relay(sockets.listening(("127.0.0.1", port)), partial(sockets.connect, target)))

    project.configure("[tool.seamkit]\n[tool.seamkit.services.rabbitmq]")
    project.write("test_it.py", "def test_it(rabbitmq):\n    assert rabbitmq.messages('jobs') == []")
    with ExitStack() as stack:
        for port in range(20000, 22000):
            with suppress(OSError):
                stack.enter_context(relay(port, "URL"))
                stack.enter_context(relay(port + 10000, "MANAGEMENT_URL"))
                break
        url = server.url.replace(f":{urlsplit(server.url).port}/", f":{port}/")
        project.pytest(env={"SEAMKIT_RABBITMQ_URL": url}).assert_outcomes(passed=1)


def test_each_wrong_bridge_has_its_own_message(server, api, tmp_path):
    amqp, web = (
        urlsplit(server.variables[name]).netloc.rpartition("@")[2] for name in ("URL", "MANAGEMENT_URL")
    )
    watcher = f"watcher-{secrets.token_hex(4)}"
    api.call("PUT", path("users", watcher), {"password": "let-me-look", "tags": "monitoring"})

    def probe(**variables):
        return service(tmp_path, "rabbitmq").probe(Server("mq", "bridge", server.variables | variables))

    assert probe().startswith("4.")
    for variables, message in [
        ({"URL": f"http://{web}"}, "SEAMKIT_MQ_URL is not an amqp://"),
        ({"URL": f"amqp://nobody:not-known@{amqp}"}, "RABBITMQ.REFUSED.*status 401"),
        ({"URL": f"amqp://{watcher}:let-me-look@{amqp}"}, f"(?s)RABBITMQ.REFUSED.*set_user_tags {watcher}"),
        ({"MANAGEMENT_URL": web}, "SEAMKIT_MQ_MANAGEMENT_URL must be an http://"),
        ({"MANAGEMENT_URL": f"http://{amqp}"}, "(?s)RABBITMQ.NO_MANAGEMENT.*SEAMKIT_MQ_MANAGEMENT_URL"),
    ]:
        with pytest.raises(SeamkitError, match=message):
            probe(**variables)
    with pytest.raises(ConnectionError, match="does not answer in AMQP"):
        probe(URL=f"amqp://{web}")


def test_the_management_api_of_another_broker_is_refused(server, tmp_path):
    other = json.dumps({"cluster_name": "rabbit@other", "rabbitmq_version": "4.2.5"}).encode()

    class Overview(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(other)

    with HTTPServer(("127.0.0.1", 0), Overview) as web:
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        variables = {"URL": server.url, "MANAGEMENT_URL": f"http://127.0.0.1:{web.server_port}"}
        try:
            with pytest.raises(SeamkitError, match="manages rabbit@other, which is another broker"):
                service(tmp_path, "rabbitmq").probe(Server("mq", "bridge", variables))
        finally:
            web.shutdown()


def test_doctor_checks_a_bridge(server, project):
    project.configure("[tool.seamkit.services.rabbitmq]")
    result = project.cli("doctor", env=bridge("rabbitmq", server))
    result.stdout.fnmatch_lines(["*rabbitmq*may make a virtual host for each worker*"])
