"""Checking a request against a schema that anyone may have written."""

import json

import pytest

from tests.support.scripted_app import ScriptedApp
from tollhouse.explorer.checker import Checker
from tollhouse.explorer.validator import check

CAT = {"properties": {"kind": {"const": "cat"}, "a": {"maximum": 9}, "b": {"type": "null"}}}
DOG = {"properties": {"kind": {"const": "dog"}}}
NESTED_NAMES = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "properties": {"name": {"pattern": r"\p{L}"}, "in": {"$ref": "#"}},
}


@pytest.mark.parametrize(
    ("schema", "value", "problems"),
    [
        ({"maximum": 2**64}, 2**64 + 1, {(): f"Must be at most {2**64}."}),
        ({"type": "integer", "multipleOf": 0.1}, 3.0, {}),
        ({"multipleOf": 0.01}, 0.07, {}),
        ({"enum": ["Köln", 1.5]}, 2, {(): 'Must be "Köln" or 1.5.'}),
        ({"pattern": r"^\p{L}+(?<n>\d)$"}, "Köln1", {}),
        ({"pattern": r"^\p{Lu}"}, "köln", {(): r"Must match ^\p{Lu}"}),
        ({"pattern": "^a$"}, "a\n", {(): "Must match ^a$"}),
        ({"pattern": r"(?i)^(?P<n>a)\-\Z"}, "A-", {}),
        ({"pattern": "(?P<n>a)"}, "b", {(): "Must match (?P<n>a)"}),
        ({"pattern": "a"}, 1, {}),
        (NESTED_NAMES, {"in": {"name": "1"}}, {("in", "name"): r"Must match \p{L}"}),
        ({"format": "date"}, "2027-02-30", {(): "Must be a valid date."}),
        ({"required": ["a", "b"]}, {}, dict.fromkeys([("a",), ("b",)], "This is required.")),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 1, {(): "Must be text or null."}),
        (
            {"anyOf": [{"type": "null"}, {"items": {"minLength": 1}}]},
            ["a", ""],
            {(1,): "Must have at least 1 character."},
        ),
        (
            {"oneOf": [DOG, CAT]},
            {"kind": "cat", "a": 10, "b": 1},
            {("a",): "Must be at most 9.", ("b",): "Must be null."},
        ),
    ],
)
def test_each_problem_has_its_place_and_plain_words(schema, value, problems):
    verdict = check(json.dumps(schema), json.dumps(value))
    assert verdict["unchecked"] is None
    assert {each["path"]: each["message"] for each in verdict["problems"]} == problems


async def test_no_schema_fetches_anything_or_holds_up_the_next_check(tmp_path):
    elsewhere, file, checker = ScriptedApp(), tmp_path / "schema.json", Checker()
    file.write_text("false")
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    try:
        for schema, why in [
            ({"$ref": elsewhere.url}, "does not hold"),
            ({"$id": elsewhere.url, "$schema": elsewhere.url, "$ref": "a"}, "does not hold"),
            ({"$ref": file.as_uri()}, "does not hold"),
            ({"$ref": "#"}, "only to itself"),
            ({"required": 1}, "malformed"),
            ({"patternProperties": {"^(a+)+$": {}}}, "too long"),
            ({"$ref": "#/$defs/0", "$defs": doubling | {"60": {}}}, "too long"),
        ]:
            verdict = await checker.check(json.dumps(schema), json.dumps({"a" * 60 + "!": 1}))
            assert why in verdict["unchecked"] and not verdict["problems"]
        assert (await checker.check('{"type": "array"}', "{}"))["problems"]
    finally:
        await checker.close()
        elsewhere.stop()
    assert elsewhere.connections == 0
