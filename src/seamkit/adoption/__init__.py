"""The commands that bring seamkit into a project and keep it working: `init`, `doctor` and `pin`.

Read `initialise.py`, `doctor.py` or `pinning.py` first. They edit the user's files through `user_files.py`.

`init` copies the job that runs the tests, and never imports or runs the project's code:

1. The `read_*.py` files turn the project's files into the records of `clues.py`. `facts.py` chooses the job,
   and ranks the other sources below it.
2. `proposal.py` chooses the services. For each one, the `propose_*.py` files fill in a `draft.py` table.

What is particular to a type of service is not here, but in that type's `traits.py`.
"""
