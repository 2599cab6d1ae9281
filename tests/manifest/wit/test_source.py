import contextlib
import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.components import ECHO, NOTHING, component, from_text, price
from tollhouse.cli import main
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.model import Access, Configure
from tollhouse.manifest.price import Price
from tollhouse.manifest.wit.rules import Annotations
from tollhouse.manifest.wit.section import read_docs, with_docs
from tollhouse.manifest.wit.source import read_world

WIT = """package example:shop@1.0.0;

/// Further tools.
interface more {
    use other.{thing};
    record point { x: u32, y: u32 }
    /// @price {"credits": 7}
    @since(version = 1.0.0)
    run: func();
}

/// @default-price {"credits": 100}
world shop {
    import wasi:random/random@0.2.0;
    /* a /* nested */ comment */

    /// Says it back.
    /// @author somebody
    /// @auth Role(a, b)

    // An ordinary comment keeps them pending.
    /// @price {"credits": 5000.0, "free_for": ["wallet"]}
    export echo: func(
        /// What to say.
        text: string,
    ) -> string;
    /// @price {"credits": 0}
    export %list: func();
    export plain: func();
    /// @config-api
    export setup: func();
    export more;
}
"""
FUNCTIONS = {
    "echo": ECHO,
    **dict.fromkeys(["list", "plain", "setup", "example:shop/more@1.0.0/run"], NOTHING),
}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def wit(tmp_path):
    path = tmp_path / "app.wit"
    path.write_text(WIT)
    return path


def annotate(wit, content):
    (wit.parent / "in.wasm").write_bytes(content)
    return run("wasm", "annotate", wit, wit.parent / "in.wasm", "-o", wit.parent / "out.wasm")


def test_annotations_become_the_flat_map(wit):
    assert annotate(wit, component(FUNCTIONS)).exit_code == 0
    assert read_docs((wit.parent / "out.wasm").read_bytes()) == {
        "price:__default__": '{"credits":100}',
        "echo": "Says it back.\n@author somebody",
        "echo.text": "What to say.",
        "auth:echo": "Role(a, b)",
        "price:echo": '{"credits":5000,"free_for":["wallet"]}',
        "price:list": '{"credits":0}',
        "config-api": "setup",
        "example:shop/more@1.0.0": "Further tools.",
        "price:example:shop/more@1.0.0/run": '{"credits":7}',
    }


def test_the_rules_that_follow(wit):
    manifest = read_world(wit).preview("shop")
    assert {tool.name: (tool.price, tool.access) for tool in manifest.tools} == {
        "echo": (Price(5000, free_for_wallet=True), Access("role", ("a", "b"))),
        "list": (None, None),
        "plain": (Price(100), None),
        "setup": (None, Access("owner")),
        "example:shop/more@1.0.0/run": (Price(7), None),
    }
    assert (manifest.configure, manifest.ignored) == (Configure("POST", "/rpc/shop/setup"), ())


def test_annotating_again_replaces_and_repeats(wit):
    annotate(wit, component(FUNCTIONS))
    first = (wit.parent / "out.wasm").read_bytes()
    wit.write_text(WIT, encoding="utf-8-sig", newline="\r\n")
    annotate(wit, with_docs(first, {"price:echo": price(1)}))
    assert (wit.parent / "out.wasm").read_bytes() == first


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('/// @price {"credits": "5000"}', "`price.credits` must be a whole number"),
        ('/// @price {"credits": 1, "credits": 2}', "appears twice"),
        ('/// @price {"credit": 5}', "is unknown"),
        ('/// @price {"credits": 5, "payer": "calller"}', "`price.payer`"),
        ('/// @price {"credits": 5, "free_for": ["walet"]}', "`price.free_for`"),
        ('/// @price {"credits": 5, "payer": "sponsor"}', "sponsor_from"),
        ('/// @price {"credits": 5, "payer": "sponsor", "sponsor_from": "x"}', "string parameter"),
        ("/// @price {}", "is missing"),
        ("/// @price 5000", "must be an object"),
        ("/// @price {credits: 5}", "one line of JSON"),
        ("/// @price", "one line of JSON"),
        ('/// @prise {"credits": 5}', "did you mean @price"),
        ('/// @Price {"credits": 5}', "did you mean @price"),
        ('/// @default_price {"credits": 5}', "did you mean @default-price"),
        ('// @price {"credits": 5}', "three slashes"),
        ("/* @auth owner */", "three slashes"),
        ('/// Costs @price {"credits": 5}', "a /// line of its own"),
        ("/// @auth admin", "an access rule is"),
        ("/// @auth", "an access rule is"),
        ("/// @default-auth role()", "an access rule is"),
        ("/// @config-api yes", "takes nothing"),
        ("export g: func(); /// @auth owner", "on the line above"),
        ("/** @auth owner */ type t = u8;", "belongs on an exported function"),
        ("/** @auth owner */ export a:b/c;", "belongs on an exported function"),
        ("/** @auth owner */ import g: func();", "belongs on an exported function"),
        ("export g: func(/** @auth owner */ a: u8);", "belongs on an exported function"),
        ("/** @auth owner */ /** @auth public */", "repeats the annotation"),
        ("export g: func()", "semicolon is missing"),
        ("export schema: func();", "is reserved"),
        ("/* never closed", "never closed"),
    ],
)
def test_a_bad_annotation_is_an_error_with_its_file_and_line(wit, line, cause):
    wit.write_text(f"world w {{\n{line}\nexport f: func(text: string);\n}}")
    result = run("manifest", "lint", wit)
    assert result.exit_code == 1
    assert f"{wit}:2: " in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({**FUNCTIONS, "echo": NOTHING}, "app.wit:23: the component has other parameters for echo"),
        ({"echo": ECHO}, "app.wit:28: the component does not export list"),
        ({**FUNCTIONS, "hidden": NOTHING}, "exports hidden, but the world does not"),
    ],
)
def test_the_component_must_match_its_world(wit, functions, cause):
    result = annotate(wit, component(functions))
    assert result.exit_code == 1
    assert cause in result.stderr
    assert not (wit.parent / "out.wasm").exists()


def test_a_sponsor_rule_is_free_and_says_so(wit):
    rule = price(5, payer="sponsor", sponsor_from="text")
    wit.write_text(f"world w {{\n/// @price {rule}\nexport f: func(text: name);\n}}")
    assert run("manifest", "lint", wit).exit_code == 1
    result = annotate(wit, component({"f": ECHO}))
    assert (result.exit_code, "only callers pay" in result.stderr) == (0, True)
    assert "free" in result.stdout
    result = annotate(wit, component({"f": ("same", '(param "text" u32) (result u32)')}))
    assert f"{wit}:2: `sponsor_from` must name a string parameter" in result.stderr


def test_a_function_with_no_json_form_cannot_be_priced(wit):
    make = ("count", "(result (own $file))")
    content = component({"make": make}, types={"file": "(resource (rep i32))"})
    wit.write_text("world w {\n/// Text.\nexport make: func() -> file;\n}")
    assert "make is not served" in annotate(wit, content).stderr
    wit.write_text("world w {\n/// @auth owner\nexport make: func() -> file;\n}")
    assert f"{wit}:2: the component exports no such function" in annotate(wit, content).stderr


def test_a_folder_with_several_worlds(tmp_path):
    (tmp_path / "a.wit").write_text("package a:b;\nworld one { include two; export a:b/api; }")
    (tmp_path / "b.wit").write_text(
        "interface api { f: func(a: tuple<u8, u8>, b: u8); }\n"
        "world two {\n/// @default-auth owner\nexport inner: interface { g: func(); } }"
    )
    assert "--world: one, two" in run("manifest", "lint", tmp_path).stderr
    assert read_world(tmp_path, "one").functions == {"a:b/api/f": ["a", "b"], "inner/g": []}
    report = json.loads(run("manifest", "lint", tmp_path, "--world=one", "--json").stdout)
    assert [tool["x-privasys"] for tool in report["tools"]] == [{"auth": "owner"}] * 2


@pytest.mark.parametrize(
    "docs",
    [
        {"price:g": price(5)},
        {"prise:f": price(5)},
        {"price:f": "5000 credits"},
        {"price:__default__": price(-1)},
        {"auth:f": "anyone"},
        {"config-api": "g"},
    ],
)
def test_a_section_written_by_another_tool_is_held_to_the_same_rules(docs):
    with pytest.raises(ManifestError, match=f'annotation "{next(iter(docs))}"'):
        Annotations(docs, [{"name": "f", "params": [], "results": []}]).manifest("app")


def test_a_function_that_no_path_could_name_is_never_left_free():
    name = "a:b/c@1.0.0-" + ".".join("x" * 20) + "/f"
    with pytest.raises(ManifestError, match="cannot be part of a path"):
        Annotations({}, [{"name": name, "params": [], "results": []}]).manifest("app")


EMPTY = from_text("(component)")
SECTION = with_docs(EMPTY, {"f": "x"})[len(EMPTY) :]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a WebAssembly component"),
        (from_text("(module)"), "core module"),
        (EMPTY + SECTION[:-1], "cut short"),
        (EMPTY + b"\0" + b"\xff" * 9, "cut short"),
        (EMPTY + SECTION * 2, "there are two"),
        (EMPTY + SECTION.replace(b'"x"', b"123"), "must be a string"),
        (EMPTY + SECTION.replace(b"{", b"\1"), "package-docs section"),
        (EMPTY + b"\0\1\0" * 100_001, "more than 100000 sections"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_components(content, cause):
    with pytest.raises(ManifestError, match=cause):
        read_docs(content)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(0, len(WIT)), st.integers(0, 9), st.text("{}();,/*@<>: \nx", max_size=3))
def test_damaged_wit_is_read_or_refused(tmp_path_factory, start, length, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.wit"
    source = WIT[:start] + inserted + WIT[start + length :]
    path.write_text(source)
    with contextlib.suppress(ManifestError):
        world = read_world(path)
        world.preview("app")
        # No price that is still spelt out has been dropped without a word.
        assert sum(key.startswith("price:") for key in world.docs) >= source.count("@price {")
