"""Provides the Postgres server and a worker's database on it, in this order.

1. `native.py` chooses the build or the image, and starts a local server.
2. `ownership.py` makes the roles and the worker's database, and reaps what dead runs left. Read it first.
3. `fitness.py` checks that the server has what the service asks for.
4. `bridge.py` keeps tests away from the other data on a server that seamkit did not start.
"""
