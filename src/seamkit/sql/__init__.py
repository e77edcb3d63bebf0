"""What Postgres and MySQL share: building a template from migrations and a seed, and waiting for commits.

Read template.py first. steps.py has the settings that list the steps. layouts.py and sqlfiles.py read a
folder of SQL files, and programs.py runs a command or a function. inputs.py tells whether what a program
used has changed, and cache.py keeps results on disk. waits.py has the `wait_for_*` methods of a lease.
"""
