"""The built-in service types, one module or package each. Each names its `Service` class `SERVICE`.

A type's package uses these names, and leaves out the files that it has no need of. Read `lease.py` first.

| File           | Job                                                                   |
|----------------|-----------------------------------------------------------------------|
| `__init__.py`  | The `Service`: how to start the server, probe it and make a lease     |
| `config.py`    | The keys of its table in pyproject.toml                               |
| `traits.py`    | How `init`, the lint and the seal recognise the type                  |
| `lease.py`     | What a test calls                                                     |
| `admin.py`     | The server's address, and seamkit's own client of it                  |
| `ownership.py` | Making, marking and reaping a worker's part of the server             |
| `template.py`  | The migrated database that leases are copied from                     |
| `activity.py`  | What clients have done since the last look                            |
| `reset.py`     | Saving a state, and going back to it                                  |
| `evidence.py`  | What a failed test's report shows                                     |
| `dialect.py`   | The wire protocol, for faults                                         |
| `gateway.py`   | A relay in front of the server that reads or restricts its clients    |
| `native.py`    | Starting the server as a local process                                |
"""
