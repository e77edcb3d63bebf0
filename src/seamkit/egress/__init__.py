"""Keeps tests away from the internet and from the developer's own servers.

Two mechanisms do that. The *seal* is a Linux network namespace, in which the kernel stops every client.
The *guard* hooks into Python's sockets, so that a blocked attempt fails its test and names its line. The
guard is on with or without a seal.

This is how a test gets its Postgres under the seal:

1. Before any conftest.py is imported, `plugin/sealing.py` makes a `Seal` (`enter.py`). That forks the
   *supervisor* (`supervisor.py`), which stays on the machine's network for the whole run.
2. The supervisor forks a small *anchor*, which creates the namespace (`namespace.py`). pytest joins the
   namespace, and from then on has a private loopback and no other network.
3. A test needs Postgres, so pytest's `Run` asks the supervisor for the server. The request goes through
   a socket file, which crosses namespaces (`runtime/sharing.py`).
4. A container, which is the default where Docker works, or a bridged server is outside. The supervisor
   starts or finds it, listens at its address inside the namespace, and relays each connection
   (`namespace_host.py`). So one URL works on both sides.
5. For a native server the supervisor only downloads the programs, and answers "start it yourself".
   pytest then starts Postgres as its own child, inside the namespace, and needs no relay.
6. pytest makes a lease, which is a database of its own on that server. The test connects to its URL.
7. Each xdist worker starts in a namespace of its own (`launcher.py`), and asks pytest's controller for
   its servers. The supervisor relays from the worker's namespace to wherever each server listens.
8. A packet to any other address is refused by the kernel, and seen by the supervisor (`monitor.py`). Only
   the *doors* lead out: `egress_allow`, `allow_docker` and `live` tests (`doors.py`).
9. At the end pytest has the supervisor stop its servers, and fetches the blocked attempts (`inside.py`).
   If pytest is killed, the supervisor stops its servers all the same.

Read `enter.py` and `supervisor.py` first for the seal, and `guard.py` for the guard. `unsealed.py` is what
a run gets where there can be no seal, and `runner.py` runs a command in Docker, with this seal inside.
"""
