"""All of WIT's grammar, in a package that `jco` accepts."""

from pathlib import Path

import pytest

from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.wit.source import read_world

GRAMMAR = Path(__file__).parent / "grammar"
SHAPES = "example:shop/shapes@1.0.0-rc.1+b2"


def built(world, without=()):
    return [
        {"name": name, "params": [{"name": each} for each in parameters]}
        for name, parameters in world.functions.items()
        if name not in without
    ]


def world_of(tmp_path, source):
    (tmp_path / "app.wit").write_text(source)
    return read_world(tmp_path / "app.wit", "w")


def test_each_function_is_found_under_its_exported_name_at_its_price():
    world = read_world(GRAMMAR, "shop")
    assert {tool.name: tool.price and tool.price.credits for tool in world.preview("a").tools} == {
        f"{SHAPES}/area": 1,
        f"{SHAPES}/volume": 2,
        f"{SHAPES}/interface": None,
        "pong": 3,
        "example:inner/tools/sharpen": 4,
        "example:base/clock@0.2.0/now": 5,
        "example:base/store@0.2.0/get": None,
        "example:shop/func@1.0.0-rc.1+b2/run": None,
        "export": None,
        "extra": None,
    }
    assert world.functions[f"{SHAPES}/area"] == ["of", "type"]


def test_an_unstable_function_is_priced_if_it_was_built():
    world, volume = read_world(GRAMMAR, "shop"), f"{SHAPES}/volume"
    assert f"price:{volume}" in world.docs_for(built(world), [])
    assert f"price:{volume}" not in world.docs_for(built(world, without=[volume]), [])


@pytest.mark.parametrize(
    ("members", "functions"),
    [
        ("export f: func(a: u8) -> (x: u8, y: u8);", {"f": ["a"]}),
        ("export f: async func(a: stream<u8>, b: map<u8, list<u8, 4>>);", {"f": ["a", "b"]}),
        ('@external-id("a) { // b;") export f: func();', {"f": []}),
        ("export first: api; export second: a:b/api;", {"first/g": [], "second/g": []}),
        ("include w; export f: func();", {"f": []}),
    ],
)
def test_older_and_newer_forms(tmp_path, members, functions):
    source = f"package a:b; interface api {{ g: func(); }} world w {{ {members} }}"
    assert world_of(tmp_path, source).functions == functions


def test_a_world_whose_source_is_not_at_hand_may_export_anything(tmp_path):
    world = world_of(tmp_path, "/// @default-auth owner\nworld w { include other:package/world; }")
    assert world.docs_for([{"name": "f", "params": []}], []) == {"auth:__default__": "owner"}


def test_includes_that_multiply_are_refused(tmp_path):
    twice = "world w{0} {{ include w{1} with {{ a{0} as b }} include w{1}; }}"
    with pytest.raises(ManifestError, match="includes more than 1000 worlds"):
        world_of(tmp_path, "".join(twice.format(n, n + 1) for n in range(40)))
