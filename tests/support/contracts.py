"""Small specs and stubs for the tests of the contract checks."""

import json
from pathlib import Path

from seamkit.config.settings import PortfolioSettings
from seamkit.contracts.check import check_partner
from seamkit.contracts.contract import Contract
from seamkit.contracts.findings import verdict_of
from seamkit.contracts.partners import Partner

_SAMPLES = Path(__file__).parents[1] / "contracts/samples/partners"
SAMPLE_PARTNERS = [
    Partner.locate("library", _SAMPLES, "library", strip_prefix="/gateway"),
    Partner.locate("parcels", _SAMPLES, "parcels"),
]
JSON = {"Content-Type": "application/json"}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EMPTY = {"responses": {"200": {"description": ""}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def record(required=(), **properties):
    return {"type": "object", "required": list(required), "properties": properties}


def content(schema, media_type="application/json"):
    return {"content": {media_type: {"schema": schema}}}


def returning(schema, media_type="application/json", **more):
    return {"responses": {"200": content(schema, media_type)}, **more}


def openapi(paths, schemas=None, version="3.0.3", **more):
    return {"openapi": version, "paths": paths, "components": {"schemas": schemas or {}}, **more}


def stub(body=None, method="GET", response=None, **request):
    """A mapping for `/it`, unless `request` has another URL."""
    url = {} if any(key.startswith("url") for key in request) else {"urlPath": "/it"}
    reply = {} if body is None else {"headers": JSON, "jsonBody": body}
    return {"request": {"method": method, **url, **request}, "response": reply | (response or {})}


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = document if isinstance(document, str | bytes) else json.dumps(document, indent=1)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def load(folder, spec, strip_prefix=""):
    name = "openapi.json" if isinstance(spec, dict) else "openapi.yaml"
    return Contract(write(folder / name, spec), strip_prefix)


def check_folder(folder, **portfolio):
    return check_partner(Partner.locate("partner", folder, "."), PortfolioSettings(**portfolio))


def outcome(findings):
    """The verdict and the short codes, as in "drift RESPONSE_BODY"."""
    codes = sorted({finding.code.removeprefix("ERR_CONTRACT_") for finding in findings})
    return " ".join([verdict_of(findings), *codes])
