"""How `seamkit contracts check` scales: python benchmarks/contracts_scale.py SPEC

SPEC is a large one, such as Stripe's. Each measurement is a child process; the figures are its CPU
time and peak resident memory, start-up and the reading of the spec included.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

SIZES = (500, 1000, 2500, 5000)
SCALARS = {"string": "x", "integer": 1, "number": 1.5, "boolean": True}


def example(documents, node, depth=0):
    """A value with the required properties of a schema, and at the top its optional scalars too."""
    node = documents.follow(node)
    if node.get("nullable") and depth > 1:
        return None
    if node.get("enum"):
        return node.get("enum")[0]
    if branches := node["anyOf"].elements() or node["oneOf"].elements():
        return example(documents, branches[0], depth)
    if node.get("type") == "array":
        return [example(documents, node["items"], depth + 1)] if depth < 2 else []
    if node.get("type") in SCALARS:
        return (
            re.sub(r"\[\^/\]\+|[$^]", lambda found: "x" * (len(found[0]) > 1), node.get("pattern") or "")
            or SCALARS[node.get("type")]
        )
    return {
        name: example(documents, each, depth + 1)
        for name, each in node["properties"].members().items()
        if name in node["required"].strings() or (depth == 0 and each.get("type") in SCALARS)
    }


def write_stubs(spec, work):
    """Folders of stubs: one for each operation, and one for each size."""
    from seamkit.contracts.documents import Documents
    from seamkit.contracts.operations import read_operations

    documents = Documents(spec)
    replies = []
    for operation in read_operations(documents):
        media_type, schema = next(iter(operation.response(200).schemas.items()))
        response = {"headers": {"Content-Type": media_type}, "jsonBody": example(documents, schema)}
        replies.append((operation, response))
    for name, count in (("each", len(replies)), *((str(size), size) for size in SIZES)):
        (work / name / "mappings").mkdir(parents=True)
        for number, (operation, response) in enumerate(islice(cycle(replies), count)):
            request = {
                "method": operation.method,
                "urlPath": re.sub(r"\{[^}]*\}", f"id{number}", operation.path),
            }
            mapping = {"name": operation.path, "request": request, "response": response}
            (work / name / "mappings" / f"{number}.json").write_text(json.dumps(mapping, indent=2))


def plain_sweep(spec, folder):
    """The same responses through schemathesis, with the whole spec loaded as its manual shows."""
    import requests
    import schemathesis
    from schemathesis.core.failures import FailureGroup
    from schemathesis.specs.openapi import checks

    wanted = ("status_code", "content_type", "response_headers", "response_schema")
    named = [getattr(checks, f"{name}_conformance") for name in wanted]
    schema = schemathesis.openapi.from_path(spec)
    request = requests.Request("GET", "http://partner.invalid/").prepare()
    verdicts = []
    for path in (folder / "mappings").iterdir():
        mapping = json.loads(path.read_text())
        headers = {name: [value] for name, value in mapping["response"]["headers"].items()}
        body = json.dumps(mapping["response"]["jsonBody"]).encode()
        path_parameters = dict.fromkeys(re.findall(r"\{([^}]*)\}", mapping["name"]), "id")
        case = schema[mapping["name"]][mapping["request"]["method"]].Case(path_parameters=path_parameters)
        try:
            case.validate_response(schemathesis.Response(200, headers, body, request, 0, False), checks=named)
            verdicts.append({"verdict": "ok"})
        except FailureGroup:
            verdicts.append({"verdict": "drift"})
    print(json.dumps({"stubs": verdicts}))


def measure(label, *arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    verdicts = Counter(stub["verdict"] for stub in json.loads(output)["stubs"])
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        f"{label:34} {usage.ru_utime + usage.ru_stime:6.1f} s {megabytes:6.0f} MB  {dict(verdicts)}",
        flush=True,
    )


def main(spec):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # In a child, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, "--write", spec, work], check=True)
        check = ("-m", "seamkit", "contracts", "check", "--format", "json", "--spec", spec, "--stubs")
        measure("seamkit, each operation", *check, work / "each")
        measure("plain schemathesis, each operation", __file__, "--sweep", spec, work / "each")
        for size in SIZES:
            measure(f"seamkit, {size} stubs", *check, work / str(size))


if __name__ == "__main__":
    if len(sys.argv) == 4:
        {"--write": write_stubs, "--sweep": plain_sweep}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        main(Path(sys.argv[1]))
