"""Turns an OpenAPI description's schemas into JSON Schemas that refer to nothing outside."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from tollhouse.importer.draft import Json, unused
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.pointers import steps

MAX_HOPS = 32  # from reference to reference
INLINE_DEPTH = 8  # below that many schemas, more would risk the label's limit on nesting

# Where a schema holds others. Anywhere else, as in `default`, even a `$ref` is plain data.
_HOLD_SOME = frozenset(
    "additionalItems additionalProperties allOf anyOf contains contentSchema else if items not"
    " oneOf prefixItems propertyNames then unevaluatedItems unevaluatedProperties".split()
)
_HOLD_BY_NAME = frozenset(("properties", "patternProperties", "dependentSchemas"))
# OpenAPI's own, and those that would change what a reference means.
_DROPPED = frozenset(
    "$anchor $defs $dynamicAnchor $id $recursiveAnchor $schema definitions discriminator example"
    " externalDocs nullable xml".split()
)
_LOOSE_REFERENCES = frozenset(("$dynamicRef", "$recursiveRef"))  # without them, any value passes
_ANNOTATIONS = frozenset(("title", "description", "default", "deprecated", "examples", "readOnly"))


class Schemas:
    def __init__(self, description: Json) -> None:
        self._description = description
        self._converted: dict[str, Any] = {}

    def resolved(self, value: Any) -> Any:
        """What a chain of references leads to, with the keys that stand beside them."""
        for _ in range(MAX_HOPS):
            if not (isinstance(value, dict) and "$ref" in value):
                return value
            target, beside = self._target(value["$ref"]), _without(value, "$ref")
            value = target | beside if isinstance(target, dict) else target
        raise ManifestError(f"the reference {quoted(value.get('$ref'))} leads only to references")

    def flattened(self, schema: Any, merged: set[str] | None = None) -> Json:
        """The top of a schema, seen through references, `allOf` and an alternative of null."""
        merged = set() if merged is None else merged
        if isinstance(schema, dict) and "$ref" in schema:
            if str(schema["$ref"]) in merged:
                return {}
            merged.add(str(schema["$ref"]))
        schema = self.resolved(schema)
        if not isinstance(schema, dict):
            return {}
        for key in ("anyOf", "oneOf"):
            others = [each for each in _listed(schema.get(key)) if each != {"type": "null"}]
            if len(others) == 1:
                schema = _without(schema, key) | {"allOf": _listed(schema.get("allOf")) + others}
        flat = _without(schema, "allOf")
        for each in _listed(schema.get("allOf")):
            part = self.flattened(each, merged)
            ours, theirs = properties_of(flat), properties_of(part)
            twice = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
            both = {name: {"allOf": [theirs[name], ours[name]]} for name in twice}
            required = _listed(part.get("required")) + _listed(flat.get("required"))
            flat = part | flat
            if ours or theirs:
                flat["properties"] = theirs | ours | both
            if required:
                flat["required"] = list(dict.fromkeys(map(str, required)))
        return flat

    def self_contained(self, schema: Json) -> Json:
        """What is used once is written in its place. The rest, cycles too, goes under `$defs`."""
        root = self._convert(schema)
        uses = Counter[str]()
        waiting = [root]

        def count(node: Any) -> None:
            if isinstance(node, dict) and (reference := node.get("$ref")):
                uses[reference] += 1
                if uses[reference] == 1:
                    waiting.append(self._convert_target(reference))
            _with_children(node, count)

        while waiting:
            count(waiting.pop())

        names: dict[str, str] = {}
        definitions: Json = {}
        unwritten: list[str] = []

        def write(node: Any, depth: int = 0) -> Any:
            written = _with_children(node, lambda child: write(child, depth + 1))
            if not (isinstance(node, dict) and (reference := node.get("$ref"))):
                return written
            target, beside = self._converted[reference], _without(written, "$ref")
            fits = isinstance(target, dict) and beside.keys() <= _ANNOTATIONS
            if uses[reference] == 1 and fits and depth < INLINE_DEPTH:
                return write(target, depth + 1) | beside
            if reference not in names:
                name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2])
                names[reference] = unused(name or "schema", definitions, 128)
                definitions[names[reference]] = {}
                unwritten.append(reference)
            return {"$ref": f"#/$defs/{names[reference]}", **beside}

        whole: Json = write(root)
        while unwritten:
            reference = unwritten.pop()
            definitions[names[reference]] = write(self._converted[reference])
        return whole | ({"$defs": definitions} if definitions else {})

    def _target(self, reference: object) -> Any:
        if not (isinstance(reference, str) and reference.startswith("#/")):
            raise ManifestError(
                f"the reference {quoted(reference)} is no path in this file; "
                "bundle the description into one file first"
            )
        value: Any = self._description
        try:
            for step in steps(unquote(reference[1:])):
                value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            raise ManifestError(f"the reference {quoted(reference)} leads nowhere") from None
        return value

    def _convert_target(self, reference: str) -> Any:
        if reference not in self._converted:
            self._converted[reference] = self._convert(self._target(reference))
        return self._converted[reference]

    def _convert(self, schema: Any) -> Any:
        """To draft 2020-12, as a request needs it. References stay as they are."""
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else {}
        if "$ref" in schema:
            self._target(schema["$ref"])
        kept = {
            key: value
            for key, value in self.writable(schema).items()
            if not (key in _DROPPED or key in _LOOSE_REFERENCES or key.startswith("x-"))
        }
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and bound in kept:
                kept[exclusive] = kept.pop(bound)
        for key in ("required", "examples"):
            if not isinstance(kept.get(key, []), list):
                del kept[key]
        if schema.get("nullable") is True and isinstance(kept.get("type"), str):
            kept["type"] = list(dict.fromkeys([kept["type"], "null"]))
        return _with_children(kept, self._convert)

    def writable(self, schema: Json) -> Json:
        """Less the properties that only an answer has."""
        properties = properties_of(schema)
        targets = {name: self.resolved(each) for name, each in properties.items()}
        unsent = {
            n for n, each in targets.items() if isinstance(each, dict) and each.get("readOnly")
        }
        if not unsent:
            return schema
        required = [name for name in _listed(schema.get("required")) if str(name) not in unsent]
        sent = {name: each for name, each in properties.items() if name not in unsent}
        kept = _without(schema, "required") | {"properties": sent}
        return kept | ({"required": required} if required else {})


def properties_of(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Json) -> set[str]:
    return set(map(str, _listed(schema.get("required"))))


def _with_children(schema: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SOME:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
        elif key in _HOLD_BY_NAME:
            by_name = value if isinstance(value, dict) else {}
            changed[key] = {name: change(each) for name, each in by_name.items()}
    return changed


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _without(members: Json, key: str) -> Json:
    return {name: value for name, value in members.items() if name != key}
