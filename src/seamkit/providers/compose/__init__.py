"""The compose provider: servers in containers, on an internal network, each behind a relay container.

Read `server.py` first. It builds a compose file with `model.py`, from a shipped profile (`files.py`) or from
the user's own files, and starts it in the run's compose project (`project.py`). `plain.py` is about the
stack that the user starts with plain `docker compose up`.
"""
