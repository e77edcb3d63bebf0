import os
import socket
import threading
from contextlib import closing

import pytest

from seamkit.core.errors import ConfigError
from seamkit.network import sockets
from seamkit.network.entrance import Entrance, check_local_port


def ask(address, text=b"hello"):
    with closing(sockets.connect(address, 20)) as client:
        client.sendall(text)
        return client.recv(100)


def has_ipv6():
    try:
        sockets.bound(("::1", 0)).close()
    except OSError:
        return False
    return True


def test_without_either_key_clients_go_straight_to_the_server(shouter):
    before = threading.active_count()
    assert Entrance("db").open(shouter.url) == shouter.url
    assert threading.active_count() <= before


def test_the_local_port_is_served_on_loopback_and_at_the_socket_files(shouter, free_port, tmp_path):
    files = [f"{tmp_path}/.s.{{port}}", f"{tmp_path}/no-such-folder/s"]
    with closing(Entrance("db", free_port, False, files)) as entrance:
        assert entrance.open(shouter.url) == f"shout://me:pw@127.0.0.1:{free_port}/room?loud=1"
        assert entrance.open(shouter.url) == f"shout://me:pw@127.0.0.1:{free_port}/room?loud=1"
        assert entrance.open("http://127.0.0.1:9/") == "http://127.0.0.1:9/"
        assert ask(("127.0.0.1", free_port)) == ask(f"{tmp_path}/.s.{free_port}") == b"HELLO"
        if has_ipv6():
            assert ask(("::1", free_port)) == b"HELLO"
    assert not list(tmp_path.iterdir())
    with pytest.raises(ConnectionRefusedError):
        ask(("127.0.0.1", free_port))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_taken_port_is_an_error_that_names_the_holder(shouter, host):
    if host == "::1" and not has_ipv6():
        pytest.skip("no IPv6 on loopback")
    with closing(sockets.listening((host, 0))) as theirs:
        port = theirs.getsockname()[1]
        with pytest.raises(ConfigError, match=rf"LOCAL_PORT_UNAVAILABLE.*port {port}.*process {os.getpid()}"):
            Entrance("db", port).open(shouter.url)
        with pytest.raises(ConfigError, match="is using it"):
            check_local_port("db", port)


def test_somebodys_socket_file_is_never_replaced(shouter, free_port, tmp_path):
    path = tmp_path / "s"
    with closing(sockets.listening(str(path))):
        with pytest.raises(ConfigError, match="belongs to another server"):
            Entrance("db", free_port, False, [str(path)]).open(shouter.url)
        assert path.is_socket() and not path.is_symlink()
    check_local_port("db", free_port)


def test_the_socket_file_of_a_killed_run_is_replaced_but_not_that_of_a_live_one(shouter, free_port, tmp_path):
    path = tmp_path / "s"
    path.symlink_to(tmp_path / "gone" / "5432.seamkit")
    with closing(Entrance("db", free_port, False, [str(path)])) as entrance:
        entrance.open(shouter.url)
        assert ask(str(path)) == b"HELLO"
        with closing(sockets.bound(("127.0.0.1", 0))) as other:
            port = other.getsockname()[1]
        with pytest.raises(ConfigError, match="another run of seamkit"):
            check_local_port("db", port, [str(path)])


def test_a_server_that_must_know_the_port_chooses_it(shouter, free_port):
    address = f"127.0.0.1:{shouter.server_address[1]}"
    with closing(Entrance("broker", faults=True)) as entrance:
        assert entrance.open(address, free_port) == entrance.open(address) == f"127.0.0.1:{free_port}"


def test_several_hosts_are_refused():
    with pytest.raises(ConfigError, match="several addresses"):
        Entrance("broker", faults=True).open("127.0.0.1:1,127.0.0.1:2")


@pytest.mark.parametrize("splice", [True, False])
def test_bulk_and_a_half_close_pass_with_and_without_splice(shouter, free_port, monkeypatch, splice):
    if not splice:
        monkeypatch.delattr(os, "splice", raising=False)
    with closing(Entrance("db", free_port)) as entrance:
        entrance.open(shouter.url)
        with (
            socket.create_connection(("127.0.0.1", free_port), 20) as client,
            client.makefile("rb") as reader,
        ):

            def send():
                client.sendall(b"abc" * 2_000_000)
                client.shutdown(socket.SHUT_WR)

            threading.Thread(target=send).start()
            assert reader.read() == b"ABC" * 2_000_000


def test_the_relay_works_while_a_test_has_disabled_sockets(free_port, monkeypatch):
    with closing(Entrance("db", free_port)) as entrance, socket.create_server(("127.0.0.1", 0)) as server:
        entrance.open(f"127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(socket, "socket", None)
        with closing(sockets.connect(("127.0.0.1", free_port))) as client:
            client.sendall(b"hello")
            with closing(sockets.accept(server)) as served:
                assert served.recv(5) == b"hello"


def test_a_plain_file_at_a_socket_path_is_no_server_and_is_left_alone(shouter, free_port, tmp_path):
    (tmp_path / "s").write_text("mine")
    with closing(Entrance("db", free_port, False, [f"{tmp_path}/s"])) as entrance:
        entrance.open(shouter.url)
    assert (tmp_path / "s").read_text() == "mine"
