"""Reads `[tool.seamkit]` and the other files in which a project keeps its settings.

Read `settings.py` first, which lists every key. `project.py` finds the table and checks it.
"""
