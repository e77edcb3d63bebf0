"""Whole partners, with stubs such as teams write. Each stub's `metadata.expected` is its label."""

import copy
import json
import random
from collections import Counter

import pytest

from seamkit.config.settings import PortfolioSettings
from seamkit.contracts.check import check_partner
from seamkit.contracts.contract import Contract
from seamkit.contracts.documents import Node
from seamkit.contracts.findings import verdict_of
from seamkit.contracts.partners import load_stubs
from seamkit.contracts.schema_walker import child_schema, choices_of, parts_of, types_of
from support.contracts import SAMPLE_PARTNERS

VERDICTS = {"drift": "drift", "live-only": "unchecked"}
WARNINGS = {
    "undeclared-properties": "ERR_CONTRACT_UNDECLARED_PROPERTY",
    "body-not-described": "ERR_CONTRACT_BODY_NOT_DESCRIBED",
}


@pytest.mark.parametrize("partner", SAMPLE_PARTNERS, ids=lambda partner: partner.key)
def test_every_verdict_is_as_labelled(partner):
    results = check_partner(partner, PortfolioSettings()).stubs
    assert len(results) > 5
    for result in results:
        name, label = result.stub.mapping["name"], result.stub.mapping["metadata"]["expected"]
        assert result.verdict == VERDICTS.get(label, "ok"), name
        if label not in VERDICTS:
            assert [each.code for each in result.findings] == (
                [WARNINGS[label]] if label in WARNINGS else []
            ), name


def fields(documents, schema, value, trail=()):
    """Each declared member of a body: its trail, its schema, and whether it is required."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from fields(documents, child_schema(documents, schema, "items"), item, (*trail, index))
    for part in parts_of(documents, schema) if isinstance(value, dict) else ():
        for name, member in part["properties"].members().items():
            if name in value:
                yield (*trail, name), member, name in part["required"].strings()
                yield from fields(documents, member, value[name], (*trail, name))


def changed(mapping, trail, *value):
    """With no value, the member is removed."""
    holder = mutant = copy.deepcopy(mapping)
    for step in trail[:-1]:
        holder = holder[step]
    if value:
        holder[trail[-1]] = value[0]
    else:
        del holder[trail[-1]]
    return mutant


def mutants(contract, mapping, files, rng):
    operation = contract.examine(mapping, files).operation
    request, response = mapping["request"], mapping["response"]
    if unlisted := [status for status in range(200, 600) if operation.response(status) is None]:
        yield "status", changed(mapping, ("response", "status"), rng.choice(unlisted))
    used = {each.method for each in contract.operations if each.path == operation.path}
    method = rng.choice(sorted({"GET", "POST", "PUT", "PATCH", "DELETE"} - used))
    yield "method", changed(mapping, ("request", "method"), method)
    key = next(key for key in request if key.startswith("url"))
    segment = rng.choice([part for part in operation.path.split("/") if part and "{" not in part])
    yield "path", changed(mapping, ("request", key), request[key].replace(f"/{segment}", f"/x{segment}", 1))
    if "bodyFileName" in response:
        response["jsonBody"] = json.loads((files / response.pop("bodyFileName")).read_text())
    schemas = operation.response(response.get("status", 200)).schemas.values()
    documents, schema = contract.documents, next(iter(schemas), Node(None))
    found = list(fields(documents, schema, response.get("jsonBody"), ("response", "jsonBody")))
    for kind, fitting, value in (
        ("type", [at for at, each, _ in found if types_of(documents, each) - {"boolean"}], [True]),
        ("enum", [at for at, each, _ in found if choices_of(documents, each)], ["not-listed"]),
        ("required", [at for at, _, required in found if required], []),
    ):
        for trail in rng.sample(fitting, min(3, len(fitting))):
            yield kind, changed(mapping, trail, *value)


def test_seeded_mutations_of_clean_stubs_are_all_caught():
    rng, caught, missed = random.Random(4), Counter(), []
    for partner in SAMPLE_PARTNERS:
        contract, files = Contract(partner.spec, partner.strip_prefix), partner.folder / "__files"
        for stub in load_stubs(partner.folder):
            if stub.mapping["metadata"]["expected"] in VERDICTS:
                continue
            for kind, mutant in mutants(contract, stub.mapping, files, rng):
                if verdict_of(contract.check_stub(mutant, files)) == "drift":
                    caught[kind] += 1
                else:
                    missed.append((kind, stub.mapping["name"], mutant["request"]))
    assert missed == []
    assert caught.keys() == {"status", "type", "required", "enum", "path", "method"}
