"""Providers: the code that puts a service's server somewhere, and removes it afterwards.

A server is already running (a bridge), runs in a container (`compose/`) or is a local process (`native/`).
Read `placement.py` first: it is the interface that the three share. `workspace.py` notes all that a run
starts in a ledger, and `cleanup.py` removes it, even after a kill. `docker.py` makes every call to Docker,
and `inspection.py` reads a server's log.
"""
