"""Gathers an operation's parameters and body into one object of arguments, each with its place."""

from typing import Any

from tollhouse.importer.draft import Json, unused
from tollhouse.importer.schemas import Schemas, properties_of, required_of
from tollhouse.manifest.errors import quoted
from tollhouse.manifest.fields import Fields
from tollhouse.wire.headers import media_type_in

_MULTIPART, _FORM = "multipart/form-data", "application/x-www-form-urlencoded"
_DELIMITERS = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|"}
_NOT_PARAMETERS = ("accept", "content-type", "authorization")  # OpenAPI has these ignored
# A body with one of these cannot be told by its properties alone.
_ALTERNATIVES = frozenset(("anyOf", "oneOf", "if", "not"))
_FILE = {"type": "string", "contentEncoding": "base64"}
_HOW_TO_GIVE_A_FILE = 'A file, in base64 or as "data:TYPE;name=NAME;base64,...".'


class Arguments:
    def __init__(self, schemas: Schemas) -> None:
        self.places: dict[str, str] = {}
        self.notes: list[str] = []
        self._schemas = schemas
        self._properties: Json = {}
        self._required: dict[str, None] = {}
        self._others: Json = {}  # what the body says of properties that it does not list

    def schema(self) -> Json:
        required = {"required": list(self._required)} if self._required else {}
        top = {"type": "object", "properties": self._properties, **required, **self._others}
        return self._schemas.self_contained(top)

    def add_to_path(self, name: str, parameter: Fields) -> None:
        self._add(name, _schema_of(parameter) or {"type": "string"}, "path", True)

    def add_parameter(self, parameter: Fields) -> None:
        name, place = parameter.text("name"), parameter.text("in")
        required = parameter.members.get("required") is True
        if place == "query":
            self._add_to_query(name, parameter, required)
        elif required and place != "path" and name.lower() not in _NOT_PARAMETERS:
            self.notes.append(f"it needs the {place} {quoted(name)}, which no argument can set")

    def add_body(self, body: Fields) -> None:
        content = body.child("content")
        offered = {media_type_in(key.encode()).decode(): key for key in content.members}
        kinds = [kind for kind in offered if kind.endswith(("/json", "+json", "*/*"))]
        kinds += [kind for kind in (_MULTIPART, _FORM) if kind in offered]
        if not kinds:
            if offered:
                self.notes.append(f"its body is {quoted(min(offered))}: only `request` can send it")
            return
        kind = "application/json" if "application/json" in offered else kinds[0]
        schema = content.child(offered[kind]).members.get("schema", {})
        flat = self._schemas.writable(self._schemas.flattened(schema))
        required = body.members.get("required") is True
        if kind in (_MULTIPART, _FORM):
            self._add_form(flat, kind == _MULTIPART)
        elif self._can_spread(flat):
            self._add_members(flat)
        else:
            self._add(unused("body", self._properties), schema, "whole_body", required)

    def _add(self, name: str, schema: Any, place: str | None, required: bool) -> None:
        if name in self._properties:
            self.notes.append(f"it has two parameters named {quoted(name)}; one is left out")
            return
        self._properties[name] = schema
        if place:
            self.places[name] = place
        if required:
            self._required[name] = None

    def _add_to_query(self, name: str, parameter: Fields, required: bool) -> None:
        schema = _schema_of(parameter)
        flat = self._schemas.flattened(schema)
        style = parameter.text("style") or "form"
        explodes = parameter.members.get("explode", style == "form") or style == "deepObject"
        is_list = _has_type(flat, "array")
        if "content" in parameter.members:  # JSON in the query, as an object is sent anyway
            schema = _as_text(flat, "As JSON.") if is_list else schema
        elif is_list and style == "deepObject":
            name += "[]"
        elif is_list and not explodes:
            schema = _as_text(flat, f"A list, joined by {quoted(_DELIMITERS.get(style, ','))}.")
        elif explodes and (members := properties_of(flat)):
            needed = required_of(flat) if required else set()
            for key, each in members.items():
                whole = f"{name}[{key}]" if style == "deepObject" else key
                self._add(whole, each, "query", key in needed)
            return
        elif _has_type(flat, "object"):
            self.notes.append(f"the object {quoted(name)} goes in the query as JSON")
        self._add(name, schema, "query", required)

    def _can_spread(self, body: Json) -> bool:
        """Whether a body's members can stand beside the parameters."""
        is_object = _has_type(body, "object") or "properties" in body
        clashes = properties_of(body).keys() & self._properties.keys()
        return is_object and not clashes and _ALTERNATIVES.isdisjoint(body)

    def _add_members(self, body: Json) -> None:
        required = required_of(body)
        for name, schema in properties_of(body).items():
            self._add(name, schema, None, name in required)
        keys = ("additionalProperties", "patternProperties")
        self._others = {key: body[key] for key in keys if key in body}

    def _add_form(self, body: Json, multipart: bool) -> None:
        required = required_of(body)
        for name, schema in properties_of(body).items():
            file = self._as_file(schema) if multipart else None
            self._add(name, file or schema, "file" if file else "form", name in required)
        if not properties_of(body):
            self.notes.append("its form lists no fields: only `request` can send it")
        elif multipart and "file" not in self.places.values():
            self.notes.append("its multipart form has no file, and so is sent URL-encoded")

    def _as_file(self, schema: Any) -> Json | None:
        flat = self._schemas.flattened(schema)
        choices = flat.get("anyOf") or flat.get("oneOf")
        for each in map(self._schemas.flattened, choices if isinstance(choices, list) else [flat]):
            is_list = _has_type(each, "array")
            item = self._schemas.flattened(each.get("items")) if is_list else each
            encoded = "contentEncoding" in item
            if item.get("format") == "binary" or ("contentMediaType" in item and not encoded):
                shape = {"type": "array", "items": _FILE} if is_list else _FILE
                return shape | _described(flat, _HOW_TO_GIVE_A_FILE)
        return None


def _schema_of(parameter: Fields) -> Json:
    content = parameter.child("content")
    holder = content.child(min(content.members)) if content.members else parameter
    schema = holder.members.get("schema")
    schema = schema if isinstance(schema, dict) else {}
    description = parameter.members.get("description")
    return schema | {"description": description} if description else schema


def _has_type(schema: Json, name: str) -> bool:
    stated = schema.get("type")
    return name in stated if isinstance(stated, list) else stated == name


def _as_text(schema: Json, how: str) -> Json:
    return {"type": "string", **_described(schema, how)}


def _described(schema: Json, more: str) -> Json:
    return {"description": f"{schema.get('description') or ''} {more}".strip()}
