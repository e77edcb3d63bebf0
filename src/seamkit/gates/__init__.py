"""The checks that decide whether a change may merge: the lint, the gate and the report.

pytest leaves run reports (`runs.py`) with coverage in them (`measuring.py`), and the gate holds those against
the git diff (`changes.py`). Read `gate.py` first: `judge` lists every rule. Only `rehearsal.py` runs the
project's code, when a migration has changed. The lint, which only parses source files, is in `lint/`.
"""
