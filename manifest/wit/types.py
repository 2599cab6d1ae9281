"""WIT types, in the form that `GET /rpc/{app}/schema` gives them, and their JSON Schemas."""

from typing import Any, NotRequired, TypedDict

WitType = dict[str, Any]  # {"kind": the WIT name}, with its parts


class Parameter(TypedDict):
    name: str
    type: WitType
    description: NotRequired[str]


class Function(TypedDict):
    name: str  # <interface>/<function> if an interface holds it
    params: list[Parameter]
    results: list[Parameter]


INTEGER_RANGES = {
    **{f"u{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{f"s{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}


def cases_of(wit: WitType) -> dict[str, WitType | None]:
    """The cases of a variant or a result, with their payloads."""
    if wit["kind"] == "result":
        return {"ok": wit.get("ok"), "err": wit.get("err")}
    return {case["name"]: case["type"] for case in wit["cases"]}


def object_schema(members: list[Parameter]) -> dict[str, Any]:
    """For a record's fields or a function's parameters."""
    properties = {}
    for member in members:
        properties[member["name"]] = schema = json_schema(member["type"])
        if "description" in member:
            schema["description"] = member["description"]
    required = [member["name"] for member in members if member["type"]["kind"] != "option"]
    return {"type": "object", "properties": properties, "required": required}


def json_schema(wit: WitType | None) -> dict[str, Any]:
    """Describes exactly the JSON that a call accepts for this type."""
    if wit is None:
        return {"type": "null"}
    match wit["kind"]:
        case "bool":
            return {"type": "boolean"}
        case "f32" | "f64":
            return {"type": "number"}
        case "char":
            return {"type": "string", "minLength": 1, "maxLength": 1}
        case "string":
            return {"type": "string"}
        case "list":
            array = {"type": "array", "items": json_schema(wit["element"])}
            is_bytes = wit["element"]["kind"] == "u8"
            return {"anyOf": [{"type": "string"}, array]} if is_bytes else array
        case "tuple":
            items = [json_schema(element) for element in wit["elements"]]
            size = len(items)
            return {"type": "array", "prefixItems": items, "minItems": size, "maxItems": size}
        case "record":
            return object_schema(wit["fields"])
        case "enum":
            return {"type": "string", "enum": wit["names"]}
        case "flags":
            return {"type": "array", "items": {"type": "string", "enum": wit["names"]}}
        case "option":
            return {"anyOf": [json_schema(wit["inner"]), {"type": "null"}]}
        case "variant" | "result":
            return _cases_schema(cases_of(wit))
        case kind:
            low, high = INTEGER_RANGES[kind]
            return {"type": "integer", "minimum": low, "maximum": high}


def _cases_schema(cases: dict[str, WitType | None]) -> dict[str, Any]:
    forms: list[dict[str, Any]] = [
        {
            "type": "object",
            "properties": {name: json_schema(payload)},
            "required": [name],
            "additionalProperties": False,
        }
        for name, payload in cases.items()
    ]
    if bare := [name for name, payload in cases.items() if payload is None]:
        forms.append({"type": "string", "enum": bare})
    return {"anyOf": forms}
