"""The JSON mapping, through real guests that hand their argument back."""

import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.support.components import ECHO, NOTHING, OUTCOME, component
from tollhouse.manifest.price import Price
from tollhouse.manifest.wit.types import INTEGER_RANGES, object_schema
from tollhouse.proxy.backends.wasm.backend import stating_cost
from tollhouse.proxy.rules.charge import cost_of_answer
from tollhouse.sandbox.compiler import compile_component
from tollhouse.sandbox.engine import new_engine
from tollhouse.sandbox.messages import Compiled, Guest
from tollhouse.sandbox.runner import Runner
from tollhouse.sandbox.values import MAX_VALUES

NAMED = {
    "point": '(record (field "x-y" s8) (field "label" (option string)))',
    "shape": '(variant (case "dot") (case "at" $point))',
    "colour": '(enum "red" "green")',
    "access": '(flags "read" "write")',
}
TYPES = {
    **{kind: kind for kind in (*INTEGER_RANGES, "f32", "f64", "bool", "char", "string")},
    **{name: f"${name}" for name in NAMED},
    "bytes": "(list u8)",
    "pair": "(tuple u8 string)",
    "maybe": "(option u8)",
    "either": "(result $point (error string))",
    "bare": "(result)",
}
FUNCTIONS = {
    **{
        f"echo-{n}": ("echo", f'(param "v" (list {t})) (result (list {t}))')
        for n, t in TYPES.items()
    },
    **{
        f"first-{name}": ("first", f'(param "v" (list {TYPES[name]})) (result {TYPES[name]})')
        for name in ("either", "bytes", "pair", "maybe", "point")
    },
    **{
        f"same-{name}": ("same", f'(param "v" {TYPES[name]}) (result {TYPES[name]})')
        for name in ("u8", "s16", "bool", "char", "colour", "bare")
    },
    "echo": ECHO,
    "outcome": OUTCOME,
    "nothing": NOTHING,
}


class Guests:
    def __init__(self, path):
        built, exports = compile_component(new_engine(), component(FUNCTIONS, types=NAMED))
        path.write_bytes(built.serialize())
        compiled = Compiled(exports, hashlib.sha256(path.read_bytes()).hexdigest())
        self.runner = Runner(Guest(str(path), compiled, 10**7, 2**26, 60))
        self.functions = {function["name"]: function for function in exports.functions}

    def send(self, name, body, credits=0):
        status, answer = self.runner.answer(list(self.functions).index(name), body)
        return status, json.loads(stating_cost(cost_of_answer(Price(credits), status), answer))

    def call(self, name, value, credits=0):
        return self.send(name, json.dumps({"v": value}).encode(), credits)

    def advertises(self, name, value):
        schema = object_schema(self.functions[name]["params"])
        return Draft202012Validator(schema).is_valid({"v": value})


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    return Guests(tmp_path_factory.mktemp("wasm") / "native")


POINT = {"x-y": -3, "label": None}
UNCHANGED = [
    *((kind, bound) for kind, bounds in INTEGER_RANGES.items() for bound in bounds),
    *(
        ("f32", 1.5),
        ("f64", 0.1),
        ("bool", True),
        ("char", "🦀"),
        ("string", ""),
        ("string", "é\0"),
    ),
    *(("point", POINT), ("shape", {"at": POINT}), ("shape", {"dot": None}), ("colour", "green")),
    *(("access", []), ("access", ["read", "write"]), ("bytes", []), ("bytes", [0, 255])),
    *(("pair", [1, "a"]), ("maybe", None), ("maybe", 0), ("bare", {"err": None})),
    *(("either", {"ok": POINT}), ("either", {"err": "no"})),
]


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        *((kind, value, value) for kind, value in UNCHANGED),
        ("u8", 5.0, 5),
        ("f64", 2**70, 2.0**70),
        ("bytes", "é", [195, 169]),
        ("shape", "dot", {"dot": None}),
        ("point", {"x-y": -3, "extra": 1}, POINT),
        ("access", ["write", "read", "write"], ["read", "write"]),
    ],
)
def test_values_cross_both_ways(guests, kind, given, expected):
    status, answer = guests.call(f"echo-{kind}", [given, given])
    assert (status, answer["returns"][0]["value"]) == (200, [expected, expected])
    assert guests.advertises(f"echo-{kind}", [given])


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        *((kind, low - 1) for kind, (low, _) in INTEGER_RANGES.items()),
        *((kind, high + 1) for kind, (_, high) in INTEGER_RANGES.items()),
        *(("u8", True), ("u8", 1.5), ("u8", "1"), ("u8", None), ("f64", False), ("bool", 1)),
        *(("char", "ab"), ("char", ""), ("string", 1), ("bytes", [256]), ("bytes", {})),
        *(("pair", [1]), ("point", {}), ("point", []), ("colour", "blue"), ("colour", [])),
        *(("access", ["run"]), ("access", "read"), ("shape", "at"), ("shape", {"dot": 1})),
        *(("shape", {"tag": "dot", "value": None}), ("either", {"ok": POINT, "err": "no"})),
        *(("either", POINT), ("either", "no"), ("maybe", 256)),
    ],
)
def test_values_that_do_not_fit_are_refused(guests, kind, given):
    status, answer = guests.call(f"echo-{kind}", [given], credits=5)
    assert (status, answer["status"], answer["code"]) == (400, "error", "bad_argument")
    assert answer["message"].startswith("`v[0]")
    assert not guests.advertises(f"echo-{kind}", [given])


@pytest.mark.parametrize(("kind", "given"), [("f32", 1e39), ("f64", 10**400), ("u64", 2.0**60)])
def test_numbers_that_would_change_are_refused(guests, kind, given):
    assert guests.call(f"echo-{kind}", [given])[0] == 400


def test_a_refusal_names_the_place_and_not_the_value(guests):
    _, answer = guests.call("echo-shape", ["dot", {"at": {"x-y": "private"}}])
    assert answer["message"] == "`v[1].at.x-y` must be a whole number from -128 to 127"


@pytest.mark.parametrize(
    ("function", "given", "returned"),
    [
        ("same-u8", 7, {"type": "u32", "value": 7}),
        ("same-s16", -7, {"type": "s32", "value": -7}),
        ("same-bool", False, {"type": "bool", "value": False}),
        ("same-char", "a", {"type": "string", "value": "a"}),
        ("same-colour", "red", {"type": "record", "value": "red"}),
        ("first-bytes", ["a"], {"type": "bytes", "value": [97]}),
        ("first-maybe", [None], {"type": "record", "value": None}),
        ("echo-string", [], {"type": "bytes", "value": []}),
        ("echo-string", ["a"], {"type": "list", "value": ["a"]}),
    ],
)
def test_the_shape_of_an_answer(guests, function, given, returned):
    assert guests.call(function, given) == (200, {"status": "ok", "returns": [returned]})


@pytest.mark.parametrize(
    ("function", "given", "status"),
    [
        ("first-either", [{"ok": POINT}], 200),
        ("first-either", [{"err": "no"}], 422),
        ("same-bare", "ok", 200),
        ("same-bare", "err", 422),
        ("echo-either", [{"err": "nested"}], 200),
        ("first-pair", [[1, "err"]], 200),
    ],
)
def test_only_a_top_level_err_is_free(guests, function, given, status):
    found, answer = guests.call(function, given, credits=5)
    assert (found, answer["status"]) == (status, "ok")
    assert answer.get("billing_charged") == (5 if status == 200 else None)


@pytest.mark.parametrize("body", [b"", b" \r\n", b"\xef\xbb\xbf{}", b'{"other": 1}'])
def test_bodies_with_no_arguments(guests, body):
    assert guests.send("nothing", body) == (200, {"status": "ok", "returns": []})


@pytest.mark.parametrize(
    "body",
    [b"[]", b"{", b"\xff", b'{"text": "\\ud800"}', b'{"text": NaN}', b'{"a":' + b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_bodies_that_are_not_arguments(guests, body):
    status, answer = guests.send("echo", body)
    assert (status, answer["code"]) == (400, "bad_json")


def test_the_number_of_values_is_limited(guests):
    status, answer = guests.call("echo-u8", "x" * MAX_VALUES)
    assert (status, "send bulk as a string" in answer["message"]) == (400, True)


WORDS = st.sampled_from(["ok", "err", "at", "dot", "x-y", "label", "red", "read", "a"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-300, 300) | st.just(0.5) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=600)
@given(st.sampled_from(list(TYPES)), JSON)
def test_a_call_accepts_exactly_what_its_schema_advertises(guests, kind, value):
    status, _ = guests.call(f"echo-{kind}", [value])
    assert status == (200 if guests.advertises(f"echo-{kind}", [value]) else 400)
