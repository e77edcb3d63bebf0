"""Points Django's database aliases at leases, and keeps them from the developer's own databases.

Read aliases.py first. migrating.py runs Django's migrations, in_child.py redirects a test's child processes,
and addresses.py edits the entries of DATABASES for all three. Only a project that uses Django loads them.
"""
