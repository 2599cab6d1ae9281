"""Metered prices and `when`, as an author writes them and as they are served."""

import hashlib
import json
import re

import pytest

from tests.support.manager import tool
from tests.support.metered import CHAT, RULE, price_of
from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.invocation import BadArguments, Invoker
from tollhouse.manifest.lint import problems
from tollhouse.manifest.routes import BadPath, route_key
from tollhouse.manifest.served import read_served, serve_manifest

INPUT, OUTPUT = RULE["meters"]
SMALL = tool("small", 10, "/v1/chat", when={"/model": "small"})
LARGE = tool("large", 900, "/v1/chat", when={"/model": "large"})


def served(*tools):
    about = {"name": "a", "issuer": "i", "audience": "a", "port": 1, "configure": None}
    manifest = read_document({"tools": list(tools)})
    return serve_manifest(manifest, **about, command=[], volumes=[], owners=[])


def test_the_text_changes_with_every_part_of_the_rule():
    changes = [
        {},
        {"credits": 101},
        {"max": 50_001},
        {"at_least": []},
        {"failed_if": "/errors"},
        {"free_for": ["wallet"]},
        *({"meters": [INPUT | each, OUTPUT]} for each in ({"per": 999}, {"credits": 1})),
        *({"meters": [INPUT | each, OUTPUT]} for each in ({"from": "/n"}, {"unit": "n"})),
    ]
    texts = {price_of(RULE | change).text for change in changes}
    assert len(texts) == len(changes)
    assert all(re.fullmatch(r"up to 5000\d credits, rates [0-9a-f]{16}", text) for text in texts)


def test_the_text_is_as_the_manual_gives_it():
    rule = {"max": 9, "meters": [{"credits": 2, "unit": "events"}]}
    enforced = (
        b'{"credits":0,"max":9,"meters":[{"credits":2,"per":1,"unit":"events"}],"payer":"caller"}'
    )
    assert (
        price_of(rule).text == f"up to 9 credits, rates {hashlib.sha256(enforced).hexdigest()[:16]}"
    )
    assert price_of({"credits": 5, "failed_if": "/error"}).text == "5 credits"


def test_what_is_served_reads_back_the_same_and_only_to_those_who_know_it():
    for tools in ([CHAT], [SMALL, LARGE], [tool("t", 5, price={"failed_if": "/error"})]):
        body = served(*tools)
        assert read_served(body).manifest.tools == read_document({"tools": tools}).tools
        assert json.loads(body)["version"] == 2
    assert json.loads(served(tool("flat", 5)))["version"] == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"max": None}, r"price.max` must be a whole number from 100"),
        ({"max": 99}, r"price.max` must be a whole number from 100"),
        ({"meters": [], "at_least": []}, "limits `meters`, and there are none"),
        ({"meters": [INPUT, INPUT]}, r"meters\[1\].unit` is used twice"),
        ({"meters": [INPUT | {"per": 0}]}, r"meters\[0\].per` must be"),
        ({"meters": [INPUT | {"credits": 0.15}]}, r"meters\[0\].credits` must be"),
        ({"meters": [INPUT | {"from": "usage.tokens"}]}, "must be a JSON Pointer"),
        ({"meters": [INPUT | {"unit": "a=1, b"}]}, "unit` must be up to 32"),
        ({"meters": [INPUT | {"unit": "events"}]}, "which the manager counts"),
        ({"meters": [{"unit": "tokens"}]}, "unless `from` says"),
        ({"at_least": [INPUT]}, r"at_least\[0\].from` is unknown"),
        ({"failed_if": "error"}, "must be a JSON Pointer"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused(change, complaint):
    with pytest.raises(ManifestError, match=complaint):
        price_of(RULE | change)


def test_lint_wants_a_word_on_those_who_hang_up():
    def found(at_least):
        return problems(read_document({"tools": [tool("t", price=RULE | {"at_least": at_least})]}))

    assert "add `at_least`" in found(None)[0]
    assert found([]) == found(RULE["at_least"]) == []


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (tool("any", 5, "/v1/chat"), "must name the same places"),
        (tool("free", 0, "/v1/chat/"), "must name the same places"),
        (tool("size", 5, "/v1/chat", when={"/size": "l"}), "must name the same places"),
        (SMALL | {"name": "twin"}, 'is the same as that of "small"'),
        (LARGE | {"method": "GET"}, "needs a body"),
        (tool("n", 5, "/v1/chat", when={"/model": 1}), "JSON Pointers with strings"),
        (tool("n", 5, "/v1/chat", when={"/a/0/b": "c"}), "cannot point into an array"),
    ],
)
def test_tools_on_one_route_must_be_told_apart(other, complaint):
    with pytest.raises(ManifestError, match=complaint):
        read_document({"tools": [SMALL, other]})


def test_every_spelling_of_the_route_needs_the_choice():
    manifest = read_document({"tools": [SMALL, LARGE, tool("any", 0, "/{a}/chat")]})
    for path in ("/v1/chat", "/V1//chat/", "/v1/chat.json", "/v1%2Fchat", "/v1/chat;x"):
        assert manifest.route(route_key(path)).needs_choice("POST"), path
    overlapping = [tool("s", 1, "/v1/{b}", when={"/m": "s"}), tool("any", 5, "/{a}/chat")]
    with pytest.raises(BadPath):
        read_document({"tools": overlapping}).route(route_key("/v1/chat"))


def test_a_metered_neighbour_cannot_undercut_a_flat_price():
    tools = [tool("report", 5000, "/v1/report"), tool("model", endpoint="/v1/{m}", price=RULE)]
    manifest = read_document({"tools": tools})
    assert manifest.route("/v1/report").priced.name == "report"
    with pytest.raises(BadPath):
        manifest.route("/v1/report.json")


def test_calling_a_tool_by_name_supplies_its_strings():
    manifest = read_document({"tools": [tool("t", 5, when={"/options/model": "small"})]})

    def body(arguments):
        return Invoker(manifest).request(manifest.tools[0], arguments)[2]

    assert body(b'{"n":1.10}') == b'{"n":1.10,"options":{"model":"small"}}'
    assert json.loads(body(b'{"options":{"model":"small"}}')) == {"options": {"model": "small"}}
    for other in (b'{"options":{"model":"large"}}', b'{"options":1}'):
        with pytest.raises(BadArguments, match='/options/model must be "small"'):
            body(other)
