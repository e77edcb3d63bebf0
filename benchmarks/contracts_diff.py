"""`seamkit contracts diff` beside oasdiff: python benchmarks/contracts_diff.py OLD NEW [OASDIFF]

It stubs a seeded third of OLD's operations, each with about half of its optional fields. A breaking change
of oasdiff's counts as used when a stub holds the part that it names. Those that seamkit does not report
are printed, and so are seamkit's errors for which oasdiff has nothing, so that both can be read.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

_INFO = 1
_BRANCH = re.compile(r"(any|one|all)Of\[.*?\]/?")
_NAMED = (
    re.compile(r"(?:parameter|property) `(?!format`|type`|anyOf`|oneOf`)([^`]+)`"),
    re.compile(r"`([^`]+)` (?:request|response)(?:'s)? p"),
)
_OURS = re.compile(r"in (\S+ \S+), the (?:.*? (?:at (\S+)|(?:parameter|field|header) (\S+)))?")


def thinned(documents, schema, value, rng):
    """`value` without about half of its optional members."""
    from seamkit.contracts.schema_walker import EVERY_BRANCH, child_schema, parts_of, properties_of

    if isinstance(value, list):
        return [thinned(documents, child_schema(documents, schema, "items"), each, rng) for each in value]
    if not isinstance(value, dict):
        return value
    declared = properties_of(documents, schema)
    parts = parts_of(documents, schema, EVERY_BRANCH)
    required = {name for part in parts for name in part["required"].strings()}
    return {
        name: thinned(documents, declared[name], each, rng) if name in declared else each
        for name, each in value.items()
        if name in required or rng.random() < 0.5
    }


def flattened(value, name=""):
    """A value as form fields."""
    if not isinstance(value, dict | list):
        return {name: {"equalTo": value if isinstance(value, str) else json.dumps(value)}}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    inner = (flattened(each, f"{name}[{key}]" if name else key) for key, each in members)
    return {key: matcher for each in inner for key, matcher in each.items()}


def write_stubs(spec, folder):
    """The stubs, and used.json: for each operation, the places that its stub holds."""
    from seamkit.contracts.contract import Contract
    from seamkit.contracts.media import likeliest
    from seamkit.contracts.sample_values import example_of

    contract, rng, used = Contract(spec), random.Random(1), {}
    documents = contract.documents

    def example(content, is_response):
        name = likeliest(content.schemas)
        value = example_of(content.schemas[name], documents.follow, is_response=is_response)
        return name, thinned(documents, content.schemas[name], value, rng)

    (folder / "mappings").mkdir()
    for number, operation in enumerate(rng.sample(contract.operations, len(contract.operations) // 3)):
        status = min((int(each) for each in operation.statuses if each.isdecimal()), default=200)
        request = {"method": operation.method, "urlPath": re.sub(r"\{[^}]*\}", "id1", operation.path)}
        response, sent, answered = {"status": status}, {}, {}
        query = {
            each.name: example_of(each.schema, documents.follow)
            for each in operation.parameters("query")
            if each.required or rng.random() < 0.5
        }
        request["queryParameters"] = flattened(query)
        if (body := operation.request_body()) and body.schemas:
            name, sent = example(body, False)
            form = {"formParameters": flattened(sent)}
            request |= {"bodyPatterns": [{"equalToJson": sent}]} if "json" in name else form
        if (content := operation.response(status)) and content.schemas:
            name, answered = example(content, True)
            response |= {"headers": {"Content-Type": name}, "jsonBody": answered}
        mapping = {"request": request, "response": response}
        (folder / "mappings" / f"{number}.json").write_text(json.dumps(mapping))
        in_path = dict.fromkeys(re.findall(r"\{([^}]*)\}", operation.path), "id1")
        inputs = query | in_path | (sent if isinstance(sent, dict) else {})
        used[operation.label] = {"status": status, "request": inputs, "response": answered}
    (folder / "used.json").write_text(json.dumps(used))


def place_in(value, steps):
    """The steps in seamkit's spelling, or None where the value has no such place."""
    place = []
    for step in steps:
        if isinstance(value, list) and value and step == "items":
            value, step = value[0], "*"
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            return None
        place.append(step)
    return place


def used_places(change, stub):
    """Where a change of oasdiff's meets the stub. For a shared schema it names only the first few places."""
    text, _, shared = change["text"].partition(" (shared schema: ")
    statuses = re.findall(r"status `(\w+)`", text)
    if statuses and statuses[0] != str(stub["status"]):
        return
    if not (named := next(filter(None, (each.search(text) for each in _NAMED)), None)):
        yield ""
        return
    value = stub["response" if "response" in change["id"] else "request"]
    is_demand = bool(re.search("new-required-request|request.*became-required", change["id"]))
    for path in (named[1], *re.findall(r"`([^`]+)`", shared)[1:]):
        steps = [step for step in _BRANCH.sub("", path).split("/") if step]
        if (place := place_in(value, steps[:-1] if is_demand else steps)) is not None:
            yield "/".join(place + steps[-1:] * is_demand)


def measured(label, *command):
    """The command's JSON output. Prints its CPU time and peak memory."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{label:16} {usage.ru_utime + usage.ru_stime:6.1f} s {megabytes:6.0f} MB", flush=True)
    return json.loads(output)


def main(old, new, oasdiff="oasdiff"):
    with tempfile.TemporaryDirectory() as name:
        # In a child, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, "--write", old, name], check=True)
        contracts, options = (
            (sys.executable, "-m", "seamkit", "contracts"),
            ("--stubs", name, "--format", "json"),
        )
        report = measured("seamkit diff", *contracts, "diff", old, new, *options)
        for spec in (old, new):
            measured("seamkit check", *contracts, "check", "--spec", spec, *options)
        flags = ("--allow-external-refs=false", "--flatten-allof", "--flatten-params", "--format", "json")
        theirs = measured("oasdiff", oasdiff, "changelog", *flags, old, new)
        used = json.loads(Path(name, "used.json").read_text())
    ours = defaultdict(list)
    for finding in (each for stub in report["stubs"] for each in stub["findings"]):
        if found := _OURS.match(finding["message"]):
            ours[found[1], (found[2] or found[3] or "").strip("/")].append(finding)
    to_used, breaking, shared = defaultdict(list), {}, defaultdict(set)
    for change in theirs:
        label = f"{change.get('operation')} {change.get('path')}"
        if "(shared schema: " in change["text"]:
            shared[label].update(re.findall(r"added the new `([^`]+)` enum", change["text"]))
        for place in used_places(change, used[label]) if label in used else ():
            to_used[label, place].append(change)
            if change["level"] > _INFO:
                breaking[label, place] = change
    errors = {key: each for key, listed in ours.items() for each in listed if each["severity"] == "error"}
    everywhere = sum(each["level"] > _INFO for each in theirs)
    print(f"{len(used)} stubs; oasdiff: {everywhere} breaking changes, at {len(breaking)} used places")
    print(f"seamkit reports {len(breaking.keys() & ours.keys())} of those, and has errors at {len(errors)}")
    for key in breaking.keys() - ours.keys():
        print(f"only oasdiff: {key[0]}: {breaking[key]['text']}")
    for key in errors.keys() - to_used.keys():
        added = re.findall(r'has the new values? "([^"]+)"', errors[key]["message"])
        if not shared[key[0]].intersection(added):
            print(f"only seamkit: {errors[key]['message']}")


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        write_stubs(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        main(*sys.argv[1:])
