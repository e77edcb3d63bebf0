"""Moves bytes between clients and servers.

Read `relay.py` first. It is the one relay, and the seal, `local_port`, faults and the services' gateways
are all built on it. `entrance.py` decides whether a lease's URL leads straight to its server or through a
relay, and `faults.py` breaks relayed connections on purpose. `ipc.py` is the protocol between the
processes of a run, and `http.py` is seamkit's own HTTP client.

For `race_sweep`, read `races.py`, which plans the rounds, and then `turns.py`, which runs one.
"""
