"""What every other package builds on. It uses the standard library only, and works without pytest.

Read `environment.py` first: it starts and stops the fixtures that `fixture.py` defines, and every server is
one of those. `oracles.py` has the waits that tests call, and `errors.py` the errors that users see.
"""
