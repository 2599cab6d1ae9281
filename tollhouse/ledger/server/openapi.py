"""The API's description in OpenAPI 3.1, made from its operations."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from tollhouse.ledger.server.inputs import KEY_HEADER, MAX_KEY_LENGTH
from tollhouse.ledger.server.operations import Access, Csv, Operation
from tollhouse.ledger.server.problems import Refusal

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_REFUSALS = {
    400: "The input is malformed, or the ledger cannot accept it.",
    401: "The token is missing or not good here.",
    429: "This subject has too many requests in progress.",
    503: "The database is out of reach, or too slow. Try again.",
}
_FORBIDDEN = {
    Access.PAYING: "The token lacks the scope for paying.",
    Access.BILLING: "The token lacks the billing role.",
}
_BODY_REFUSALS = {
    408: "The body took too long to arrive.",
    413: "The body is too large.",
    415: "The body is compressed.",
}


def describe(operations: Sequence[Operation]) -> Schema:
    types = [Refusal, *(each.takes for each in operations)]
    types += [each.gives for each in operations if each.gives != Csv]
    found, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, found, strict=True))
    paths: dict[str, Schema] = {}
    for each in operations:
        summary, _, details = (inspect.getdoc(each.work) or "").partition("\n\n")
        described = {
            "operationId": each.work.__name__,
            "summary": summary,
            "description": details,
            "parameters": _key_parameter(each),
            "responses": _responses(each, schemas),
        }
        if each.method == "POST":
            described["requestBody"] = {"required": True, **_json(schemas[each.takes])}
        else:
            described["parameters"] = _parameters(each, components[each.takes.__name__])
        paths.setdefault(each.path, {})[each.method.lower()] = described
    for each in operations:
        if each.method != "POST":
            components.pop(each.takes.__name__, None)
    token = {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Tollhouse accounts",
            "version": version("tollhouse"),
            "description": "Amounts are whole credits, and 1,000,000 are £1. Days are in UTC.",
        },
        "servers": [{"url": "."}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": token}},
    }


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _parameters(operation: Operation, fields: Schema) -> list[Schema]:
    return [
        {
            "name": name,
            "in": "path" if f"{{{name}}}" in operation.path else "query",
            "required": name in fields["required"],
            "schema": schema,
        }
        for name, schema in fields["properties"].items()
    ]


def _key_parameter(operation: Operation) -> list[Schema]:
    if operation.needs_key is None:
        return []
    schema = {"type": "string", "minLength": 1, "maxLength": MAX_KEY_LENGTH}
    return [{"name": KEY_HEADER, "in": "header", "required": operation.needs_key, "schema": schema}]


def _responses(operation: Operation, schemas: dict[Any, Schema]) -> Schema:
    refusals = _REFUSALS | operation.refusals
    if operation.access in _FORBIDDEN:
        refusals[403] = _FORBIDDEN[operation.access]
    if operation.method == "POST":
        refusals |= _BODY_REFUSALS
    csv = {"content": {"text/csv": {"schema": {"type": "string"}}}}
    answer = csv if operation.gives == Csv else _json(schemas[operation.gives])
    return {str(operation.status): {"description": "Done.", **answer}} | {
        str(status): {"description": why, **_json(schemas[Refusal])}
        for status, why in sorted(refusals.items())
    }
