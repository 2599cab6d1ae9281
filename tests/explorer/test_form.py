"""The form follows the schema, and what it shows is what is sent."""

import json
import random
import re
from enum import StrEnum
from typing import Annotated, Literal

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from tests.explorer.driving import button, call_for_free, choose, field, pay, schema, sent
from tests.support.manager import tool

BIG = 2**64 + 1


class Speed(StrEnum):
    slow = "slow"
    fast = "fast"


class Server(BaseModel):
    host: str
    port: int = 8080


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str


class Job(BaseModel):
    text: str
    maybe: str | None
    speed: Speed = Speed.slow
    loud: bool | None = None
    seed: int = BIG
    proxy: Server | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    pair: tuple[int, str] | None = None
    labels: dict[str, int] | None = None
    steps: list["Job"] | None = None


LIMITED = schema(
    ["name"],
    name={"type": "string", "minLength": 2, "maxLength": 4},
    code={"type": "string", "pattern": "^[A-Z]+$"},
    ratio={"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.01},
    sizes={"type": "array", "items": {"type": "integer"}, "maxItems": 1},
)
UNTOUCHED = {"maybe": None, "speed": "slow", "seed": BIG}
ENDLESS = {"type": "object", "properties": {f"p{n}": {"$ref": "#"} for n in range(30)}}
TEXT_OR_MORE = {"$ref": "#/properties/a"}
LOOPING = schema(
    ["a"], a={"anyOf": [TEXT_OR_MORE, {"type": "string"}, {"type": ["integer", "array"]}]}
)
TOOLS = [
    tool("job") | {"inputSchema": Job.model_json_schema()},
    tool("limited", 5000) | LIMITED,
    tool("plain") | schema(proxy=Server.model_json_schema()),
    tool("upload", **{"in": {"audio": "file"}}) | schema(audio={}, note={"type": "string"}),
    tool("endless") | {"inputSchema": ENDLESS | {"required": list(ENDLESS["properties"])}},
    tool("looping") | LOOPING,
    tool("slow", 5) | schema(a={"type": "string", "pattern": "^(a+)+$", "default": "a" * 60 + "!"}),
]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}}


def group(page, name):
    return page.get_by_role("group", name=re.compile(rf"^{name} (?!\d)"))


def expect_error(control, words):
    expect(control).to_have_attribute("aria-invalid", "true")
    expect(control).to_have_accessible_description(re.compile(re.escape(words)))


def type_json(page, text):
    button(page, "Edit as JSON").click()
    field(page, "Arguments").fill(text)
    button(page, "Back to the form").click()


def drawn(page, schema_text, values):
    """For each value, or None for a new form: what the form gives, and how much text it shows."""
    script = """async ([schemaText, values]) => {
      const [{ parse, write }, { Shape }, { fields }, { present }] = await Promise.all(
        ["/json.js", "/schema.js", "/form.js", "/initial.js"].map((name) => import(name)));
      const schema = parse(schemaText), shape = new Shape([schema], schema);
      return Array.fromAsync(values, (text) => {
        const form = fields(shape, text ? parse(text) : present(shape), ["text", "steps"]);
        return [write(form.read()), form.nodes.map((node) => node.textContent).join("").length];
      });
    }"""
    return page.evaluate(script, [schema_text, list(values)])


def test_an_optional_object_is_sent_only_once_it_is_added(manager, page):
    choose(page, "plain")
    assert sent(manager, page) == {}
    button(page, "Add proxy").click()
    field(page, "host").fill("a.example")
    assert sent(manager, page) == {"proxy": {"host": "a.example", "port": 8080}}
    button(page, "Leave out proxy").click()
    assert sent(manager, page) == {}


def test_a_pydantic_schema_has_drop_downs_and_nested_fields(manager, page):
    field(page, "text").fill("top")
    assert sent(manager, page) == UNTOUCHED | {"text": "top"}
    field(page, "speed").select_option(label="fast")
    field(page, "loud").select_option("false")
    field(page, "labels").fill('{"a": 1}')
    page.get_by_label("Kind of pet").select_option(label="Dog")
    field(page, "name").fill("Rex")
    boxes = [name.bounding_box() for name in page.get_by_text("pet", exact=True).all()]
    assert sum(box["width"] > 1 for box in boxes) == 1
    for _ in range(2):
        button(page, "Add an item to steps").last.click()
    button(page, "Remove steps 1").click()
    step = group(page, "steps 1")
    field(step, "text").fill("inner")
    button(step, "Add an item to steps").click()
    button(page, "Call for").click()
    innermost = field(page, "text").last
    expect_error(innermost, "This is required.")
    expect(innermost).to_be_focused()
    innermost.fill("innermost")
    inner = UNTOUCHED | {"text": "inner", "steps": [UNTOUCHED | {"text": "innermost"}]}
    assert sent(manager, page) == UNTOUCHED | {
        "text": "top",
        "speed": "fast",
        "loud": False,
        "labels": {"a": 1},
        "pet": {"kind": "dog", "name": "Rex"},
        "steps": [inner],
    }


def test_limits_are_shown_and_a_request_that_breaks_them_is_explained_and_held(manager, page):
    choose(page, "limited")
    for limit in ("2 to 4 characters", "matching ^[A-Z]+$", "above 0, at most 1", "at most 1 item"):
        expect(page.locator("form")).to_contain_text(limit)
    for _ in range(2):
        button(page, "Add an item to sizes").click()
    wrong = {
        "name": ("Grüße", "at most 4 characters"),
        "code": ("abc", "Must match ^[A-Z]+$"),
        "ratio": ("1.5", "Must be at most 1."),
        "sizes 2": ("many", "Must be a whole number."),
    }
    for name, (text, _) in wrong.items():
        field(page, name).fill(text)
    field(page, "sizes 1").fill("3")
    button(page, "Call for").click()
    for name, (_, words) in wrong.items():
        expect_error(field(page, name), words)
    expect(group(page, "sizes").locator("> .error")).to_have_text("Must have at most 1 item.")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert not manager.app.requests

    button(page, "Send it anyway").click()
    expect(page.get_by_role("dialog")).to_contain_text("does not fit the tool's schema")
    expect(pay(page)).to_contain_text("Charged")
    assert json.loads(manager.app.requests[0].body)["sizes"] == [3, "many"]

    for name, text in {"name": "Köln", "code": "ABC", "ratio": "0.07"}.items():
        field(page, name).fill(text)
    button(page, "Remove sizes 2").click()
    button(page, "Call for").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.locator("[aria-invalid], #consent-warning:visible")).to_have_count(0)


def test_what_is_typed_as_json_is_in_the_form_and_is_sent(manager, page):
    typed = {"text": "a\r\nb", "maybe": "", "seed": BIG + 2, "proxy": {"host": "h"}, "mine": [1]}
    type_json(page, json.dumps(typed))
    expect(field(page, "seed")).to_have_value(str(BIG + 2))
    expect(field(page, "host")).to_have_value("h")
    assert sent(manager, page) == typed
    field(page, "seed").fill(str(BIG + 4))
    page.reload()
    button(page, "Edit as JSON").click()
    assert json.loads(field(page, "Arguments").input_value()) == typed | {"seed": BIG + 4}


def test_what_is_not_json_is_kept_and_never_sent(manager, page):
    field(page, "labels").fill('1, "seed": 2')
    button(page, "Call for").click()
    expect_error(field(page, "labels"), "This is not JSON")
    field(page, "labels").fill("")
    button(page, "Edit as JSON").click()
    for text, words in [("{", "not JSON"), ("[]", "JSON object"), ('{"a":1,"a":2}', '"a" twice')]:
        field(page, "Arguments").fill(text)
        button(page, "Back to the form").click()
        expect(page.locator("form > .error")).to_contain_text(words)
        expect(field(page, "Arguments")).to_have_value(text)
    assert not manager.app.requests


def test_the_form_gives_back_any_value_that_it_is_given(page):
    chance = random.Random(17)
    names = [*Job.model_fields, "host", "port", "kind", "lives", "name", "other", "__proto__"]
    plain = [None, True, "", "cat", "fast", "a\r\n", 0, -1.5, 1e300, BIG, [], {}]

    def members(depth):
        return {name: value(depth) for name in chance.sample(names, chance.randrange(6))}

    def value(depth):
        kind = chance.randrange(4 if depth < 3 else 2)
        if kind == 2:
            return [value(depth + 1) for _ in range(chance.randrange(4))]
        return members(depth + 1) if kind == 3 else chance.choice(plain)

    given = [members(0) for _ in range(300)]
    schema_text = json.dumps(TOOLS[0]["inputSchema"])
    returned = [json.loads(read) for read, _ in drawn(page, schema_text, map(json.dumps, given))]
    assert [json.dumps(each, sort_keys=True) for each in returned] == [
        json.dumps(each, sort_keys=True) for each in given
    ]


def test_a_schema_without_end_holds_up_neither_the_page_nor_the_process(page):
    choose(page, "endless")
    button(page, "Call for").click()
    expect(button(page, "Send it anyway")).to_be_visible()
    choose(page, "slow")
    button(page, "Call for").click()
    expect(page.get_by_role("dialog")).to_contain_text("could not be checked")


def test_a_union_of_unions_or_of_itself_is_one_choice(manager, page):
    choose(page, "looping")
    expect(page.locator("form option")).to_have_text(["string", "integer", "array"])
    page.get_by_label("Kind of a").select_option(label="integer")
    field(page, "a").fill("7")
    assert sent(manager, page) == {"a": 7}


def test_references_cannot_multiply_a_long_part(page):
    """Unbounded, each of these holds the page for minutes, or draws hundreds of megabytes."""
    long, part = "x" * 500_000, {"$ref": "#/$defs/part"}
    ten = {
        "type": "array",
        "minItems": 10,
        "items": {"type": "array", "minItems": 10, "items": part},
    }
    for name, described in [
        ("a", {"enum": [long, 1]}),
        ("a", {"allOf": [{}] * 100_000}),
        ("a", {"anyOf": [{"properties": {long: {}}}, {"type": "string"}]}),
        (long, {"type": "string"}),
    ]:
        lists = {f"{name}{n}": ten for n in range(1 if name is long else 8)}
        whole = schema(lists, **lists)["inputSchema"] | {"$defs": {"part": described}}
        [(_, characters)] = drawn(page, json.dumps(whole), [None])
        assert 0 < characters < 3_000_000


def test_a_large_file_is_sent_whole_and_costs_no_other_field_a_reload(manager, page, tmp_path):
    choose(page, "upload")
    file, content = tmp_path / "talk.wav", random.Random(1).randbytes(5 * 2**20)
    file.write_bytes(bytes(20 * 2**20 + 1))
    field(page, "audio").set_input_files(file)
    expect(page.locator("form")).to_contain_text("A file may have 20 MiB")
    file.write_bytes(content)
    field(page, "audio").set_input_files(file)
    field(page, "note").fill("kept")
    expect(call_for_free(page).locator(".charge")).to_have_text("No charge")
    assert content in manager.app.requests[0].body
    page.reload()
    expect(field(page, "note")).to_have_value("kept")
    expect(page.locator("form")).not_to_contain_text("talk.wav")
