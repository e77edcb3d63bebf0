"""Asks schemathesis whether one response conforms.

It is given a spec of one operation, with only the schema that `validation.py` extracted. Given a whole spec,
it keeps gigabytes of validators and passes any body that has a dangling `$ref`.
"""

import json
from functools import cache
from typing import Any

import schemathesis
from requests import PreparedRequest, Request
from schemathesis.errors import FailureGroup, InvalidSchema

from seamkit.contracts.validation import JsonSchema

_JSON = "application/json"


def value_conforms(schema: JsonSchema, value: Any) -> bool | None:
    """Whether schemathesis accepts the value. None if it cannot handle the schema."""
    # It would follow, and even fetch, a "$ref" that is mere data inside an `enum` or a `const`.
    if '"$ref": "' in json.dumps(schema):
        return None
    operation = _operation({_JSON: {"schema": schema}})
    try:
        # Not `Case.validate_response`: it renders each failure, and crashes on a property named "0".
        operation.validate_response(_response(_JSON, json.dumps(value).encode()))
    except (AssertionError, FailureGroup):
        return False
    except (InvalidSchema, ValueError, RecursionError):
        # It rewrites `prefixItems` into a form that its own validator refuses.
        return None
    return True


def content_type_conforms(documented: list[str], actual: str) -> bool:
    """Whether one of the documented media types covers `actual`."""
    case = _operation({name: {} for name in documented}).Case()
    try:
        case.validate_response(_response(actual, b""), checks=[schemathesis.checks.content_type_conformance])
    except FailureGroup:
        return False
    return True


@cache
def warm_up() -> None:
    """Run each check once, because schemathesis does most of its imports on first use."""
    content_type_conforms([_JSON], _JSON)
    value_conforms({"type": "object"}, {})


@cache
def _config() -> schemathesis.Config:
    # The defaults: a schemathesis.toml in the project must not switch a check off.
    return schemathesis.Config()


def _operation(content: dict[str, Any]) -> Any:
    responses = {"default": {"description": "", "content": content}}
    spec = {"openapi": "3.1.0", "info": {}, "paths": {"/": {"get": {"responses": responses}}}}
    return schemathesis.openapi.from_dict(spec, config=_config())["/"]["GET"]


def _response(content_type: str, body: bytes) -> schemathesis.Response:
    headers = {"content-type": [content_type]} if content_type else {}
    return schemathesis.Response(200, headers, body, _request(), 0, False)


@cache
def _request() -> PreparedRequest:
    """A response must name its request. This one is never sent."""
    return Request("GET", "http://partner.invalid/").prepare()
