"""One run of seamkit, for pytest and the command line alike: its services, servers and leases.

Read `run.py` first. A `Run` loads the configured services (`catalog.py`), gets their servers, and makes
leases on them. A server is started by this process (`stack.py`) or by another process of the run
(`sharing.py`). `upkeep.py` does the work of `seamkit up`, `down`, `fetch` and `reap`, and `keeper.py` lends
warm dedicated servers to workers.
"""
