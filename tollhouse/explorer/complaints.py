"""The validator's errors, as a person should read them beside a field."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from jsonschema import ValidationError

Complaint = tuple[tuple[str | int, ...], str]  # the path of a value, and what is wrong with it

_MAX_CHARACTERS = 300
_TYPES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "an object",
    "string": "text",
}
_SENTENCES = {
    "minimum": "Must be at least {}.",
    "maximum": "Must be at most {}.",
    "exclusiveMinimum": "Must be above {}.",
    "exclusiveMaximum": "Must be below {}.",
    "multipleOf": "Must be a multiple of {}.",
    "minLength": "Must have at least {} character{s}.",
    "maxLength": "Must have at most {} character{s}.",
    "minItems": "Must have at least {} item{s}.",
    "maxItems": "Must have at most {} item{s}.",
    "uniqueItems": "Must have no item twice.",
    "pattern": "Must match {}",
    "format": "Must be a valid {}.",
}


def complaints(error: ValidationError) -> Iterator[Complaint]:
    path = tuple(error.absolute_path)
    rule: Any = error.validator_value
    value: Any = error.instance
    if error.validator == "required":
        yield from (((*path, name), "This is required.") for name in rule if name not in value)
    elif meant := _meant_alternative(error):
        for each in meant:
            yield from complaints(each)
    else:
        sentence = _sentence(error)
        yield path, sentence[:_MAX_CHARACTERS] + "…" * (len(sentence) > _MAX_CHARACTERS)


def _meant_alternative(error: ValidationError) -> list[ValidationError]:
    """Of an `anyOf` or a `oneOf`, the errors of the one that the value comes nearest to."""
    alternatives = defaultdict(list)
    for each in error.context or ():
        alternatives[each.relative_schema_path[0] if each.relative_schema_path else -1].append(each)
    of_its_type = [errors for errors in alternatives.values() if not any(map(_is_type, errors))]

    def distance(errors: list[ValidationError]) -> tuple[bool, int]:
        return any(each.validator == "const" for each in errors), len(errors)

    return min(of_its_type, key=distance, default=[])


def _is_type(error: ValidationError) -> bool:
    return error.validator == "type" and not error.relative_path


def _sentence(error: ValidationError) -> str:
    keyword = str(error.validator)
    rule: Any = error.validator_value
    if keyword == "type" or error.context:
        mismatches = filter(_is_type, error.context) if error.context else [error]
        stated: list[Any] = [each.validator_value for each in mismatches]
        names = [name for each in stated for name in (each if isinstance(each, list) else [each])]
        return f"Must be {' or '.join(dict.fromkeys(_TYPES.get(name, name) for name in names))}."
    if keyword in ("enum", "const"):
        allowed = rule if keyword == "enum" else [rule]
        written = (json.dumps(each, ensure_ascii=False, default=float) for each in allowed)
        return f"Must be {' or '.join(written)}."
    if keyword in _SENTENCES:
        return _SENTENCES[keyword].format(rule, s="" if rule == 1 else "s")
    return error.message
