"""Checks WireMock stubs, and the requests and responses of tests, against a partner's OpenAPI spec.

Read `contract.py` first: `Contract` loads one spec, and checks one stub, request or response against it.
`check.py` does that for all of a partner's stubs, and `report.py` prints the findings.

The spec is read by `documents.py` and `operations.py`, and a stub by `mappings.py`. `routing.py` finds the
operation for a URL, and `validation.py` checks a value against a schema. `comparison.py` compares two
versions of a spec, `replay.py` is `--live`, and `scaffold.py` writes stubs.
"""
