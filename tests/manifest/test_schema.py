import copy
import json

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from tests.support.shared import shared_data
from tollhouse.commands.manifest import command
from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError

PRICE = {"credits": 5, "payer": "caller", "free_for": ["wallet"], "sponsor_from": "a"}
METERED = {
    "max": 9,
    "meters": [{"unit": "tokens", "from": ["/a", "/b"], "credits": 1, "per": 2}],
    "at_least": [{"unit": "events", "credits": 1, "per": 2}],
    "failed_if": "/error",
}
FULL = {
    "tools": [
        {
            "name": "t",
            "title": "T",
            "description": "D",
            "endpoint": "/t",
            "method": "GET",
            "role": "action",
            "inputSchema": {},
            "x-privasys": {"auth": "owner", "price": PRICE, "in": {"q": "query"}},
        },
        {"name": "m", "endpoint": "/m", "x-privasys": {"price": METERED, "when": {"/model": "m"}}},
    ],
    "configure": {"endpoint": "/c", "method": "PUT", "optional": True, "status_path": "/s"},
    "surfaces": {
        "static": ["/assets"],
        "public": [{"method": "GET", "path": "/p", "headers": ["X-A"]}],
        "cors": "*",
        "direct": "private",
        "limits": {"rps": 1, "burst": 1},
    },
    "x-privasys": {"undeclared": "deny"},
}
REMOVED = object()
VALUES = [REMOVED, None, True, 0, -1, 7, 1.5, 2**53, [], ["x"], [1], {}, {"other": 1}, "", "x"]
VALUES += [
    "/x",
    "/x/",
    "/x/{id}",
    "/x/{id...}",
    "/{id...}/x",
    "/x/:id",
    "/x?y",
    "/api",
    "post",
    "OWNER",
    "role(a, b)",
    "role()",
    "/x~2",
    "events",
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(command, ["schema"]).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(member, (*path, key))


def changed(path, value):
    document = parent = copy.deepcopy(FULL)
    for key in path[:-1]:
        parent = parent[key]
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return document


def loads(document):
    try:
        read_document(document)
    except ManifestError:
        return False
    return True


def test_the_schema_and_the_loader_agree_on_every_change_to_one_field(validator):
    assert loads(FULL)
    disagreements = [
        (path, value)
        for path in places(FULL)
        for value in VALUES
        if validator.is_valid(document := changed(path, value)) != loads(document)
    ]
    assert disagreements == []


def test_real_manifests_fit_the_schema(validator):
    for path in shared_data("manifests").glob("*.json"):
        validator.validate(json.loads(path.read_text()))
