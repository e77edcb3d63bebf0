"""Does to a process what pydevd does: keeps a thread, connects to the editor, and follows forks.

Its arguments are the editor's port, then `follow` or `stay`, then pytest's.
"""

import os
import socket
import sys
import threading
from types import SimpleNamespace

import pytest

port, follows = int(sys.argv[1]), sys.argv[2] == "follow"
SetupHolder = SimpleNamespace(setup={"client": "127.0.0.1", "port": port, "multiprocess": follows})
sys.modules["pydevd"] = sys.modules[__name__]


def attach(name):
    with socket.create_connection(("127.0.0.1", port)) as editor:
        editor.sendall(f"GET /{name} HTTP/1.0\r\n\r\n".encode())
        editor.recv(100)
    thread = threading.Thread(target=threading.Event().wait, daemon=True)
    thread.is_pydev_daemon_thread = True
    thread.start()


def fork(plain_fork=os.fork):
    if not (child := plain_fork()):
        attach("forked")
    return child


attach("attached")
if follows:
    os.fork = fork
sys.exit(pytest.main(sys.argv[3:]))
