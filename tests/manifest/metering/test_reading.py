"""The meters against a plain model, which parses each whole event with `json`."""

import json
import math
import random
import re
import tracemalloc
from fractions import Fraction

import msgspec
import pytest

from tests.support.metered import RULE, price_of
from tollhouse.manifest.metering import events
from tollhouse.manifest.metering.events import Framing
from tollhouse.manifest.metering.reading import Reading
from tollhouse.proxy.rules.charge import cost_of_answer

POINTERS = ["/a", "/a/b", "/b/0", "/b/1/a", "/~1é", "/a/a/a"]
KEYS = ["a", "b", "0", "/é", "error", 'x"]}', "A"]
SCALARS = [
    0,
    7,
    12,
    4000,
    2**60,
    -3,
    2.5,
    30.0,
    1e3,
    True,
    False,
    None,
    "9",
    '{"a": 9',
    "\\",
    "é\n",
]
OWN = ["events", "response_bytes", "request_bytes"]


def some_value(rng, depth=3):
    kind = rng.random() if depth else 1
    if kind < 0.15 * depth + 0.3:
        keys = dict.fromkeys(rng.choices(KEYS, [6, 4, 1, 1, 1, 1, 1], k=rng.randrange(5)))
        return {key: some_value(rng, depth - 1) for key in keys}
    if kind < 0.15 * depth + 0.45:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice(rng.choice([SCALARS, SCALARS[:5]]))


def some_document(rng):
    """Most have something at one of the pointers."""
    value = some_value(rng, rng.choice([0, 0, 3]))
    for step in reversed(rng.choice(["", *POINTERS]).split("/")[1:]):
        others = some_value(rng, 2)
        if step.isdigit() and rng.random() < 0.8:
            value = [*[others] * int(step), value]
        else:
            value = {rng.choice(KEYS): others} | {step.replace("~1", "/"): value}
    return value


def some_rule(rng):
    def rate():
        return {"credits": rng.randrange(900), "per": rng.choice([1, 3, 7, 1000])}

    reported = [
        {"unit": f"u{n}", "from": rng.sample(POINTERS, rng.randint(2, 4)), **rate()} for n in (1, 2)
    ]
    return {
        "credits": rng.randrange(36),
        "max": rng.choice([60, 5000, 10**9]),
        "meters": [*reported, {"unit": rng.choice(OWN), **rate()}],
        "at_least": [{"unit": unit, **rate()} for unit in rng.sample(OWN, rng.randrange(3))],
        "failed_if": rng.choice([None, "/error"]),
    }


def some_answer(rng, framing):
    """The body, and the documents in it."""
    documents = [some_document(rng) for _ in range(rng.randint(1, 4))]
    newline = rng.choice(["\n", "\r\n", "\r"] if framing is Framing.SSE else ["\n", "\r\n"])
    body, tidy = rng.choice(["", "", "\ufeff"]), rng.random() < 0.4
    newline = "\n" if tidy else newline
    for document in documents:
        indent = None if tidy or framing is Framing.LINES else rng.choice([None, 1])
        lines = json.dumps(document, indent=indent, ensure_ascii=rng.random() < 0.5).split("\n")
        if framing is Framing.SSE:
            lines = [f"data:{rng.choice(['', ' '])}{line}" for line in lines]
            noise = rng.choice([': {"a": 99999}', "event: data", 'database: {"a": 99999}'])
            if not tidy:
                lines.insert(rng.randint(0, len(lines)), noise)
            lines.append("")
        body += newline.join([*lines, *[""] * (1 if tidy else rng.randint(1, 2))])
    return rng.choice([body, body.rstrip()]).encode(), documents


def at(value, pointer):
    for step in pointer.split("/")[1:]:
        if isinstance(value, list):
            value = {str(index): each for index, each in enumerate(value)}
        value = value.get(step.replace("~1", "/")) if isinstance(value, dict) else None
    return value


def modelled(rule, documents, body, request_bytes):
    own = {"events": len(documents), "response_bytes": len(body), "request_bytes": request_bytes}

    def count(meter):
        if "from" not in meter:
            return own[meter["unit"]]
        seen = [at(each, pointer) for each in documents for pointer in meter["from"]]
        whole = [int(n) for n in seen if type(n) in (int, float) and n == int(n)]
        return min(max([0, *whole]), 2**53 - 1)

    lists = rule["meters"], rule["at_least"]
    sums = [sum(Fraction(count(m) * m["credits"], m["per"]) for m in each) for each in lists]
    errors = [at(each, rule["failed_if"]) for each in documents] if rule["failed_if"] else []
    failed = any(error is not None and error is not False for error in errors)
    fee = 0 if failed else min(rule["max"], rule["credits"] + math.floor(max(sums)))
    return fee, {meter["unit"]: count(meter) for each in lists for meter in each}


def read(price, framing, pieces, request_bytes=0):
    reading = Reading(price)
    reading.framing = framing
    reading.add_request_bytes(request_bytes)
    if not isinstance(pieces, bytes):
        for piece in pieces:
            reading.feed(piece)
    elif not reading.read_if_document(pieces):
        reading.feed(pieces)
    return cost_of_answer(price, 200, reading), reading.usage


@pytest.mark.parametrize("kept_bytes", [events.KEPT_BYTES, 9], ids=["kept", "scanned"])
@pytest.mark.parametrize("framing", Framing)
def test_a_split_at_any_byte_gives_the_models_fee(monkeypatch, framing, kept_bytes):
    monkeypatch.setattr(events, "KEPT_BYTES", kept_bytes)
    reported = 0
    for seed in range(36):
        rng = random.Random(seed)
        rule, (body, documents) = some_rule(rng), some_answer(rng, framing)
        price, expected = price_of(rule), modelled(rule, documents, body, seed)
        splits = [[body[:cut], body[cut:]] for cut in range(len(body))]
        for pieces in (body, [bytes([byte]) for byte in body], *splits):
            assert read(price, framing, pieces, seed) == expected, (seed, pieces)
        reported += expected[1]["u1"] + expected[1]["u2"] > 0
    assert reported > 10


@pytest.mark.parametrize("framing", Framing)
def test_no_moment_to_hang_up_is_cheaper_than_an_earlier_one_or_dearer_than_the_end(framing):
    for seed in range(40):
        rng = random.Random(seed)
        rule, (body, documents) = some_rule(rng) | {"failed_if": None}, some_answer(rng, framing)
        price = price_of(rule)
        fees = [read(price, framing, [body[:cut]])[0] for cut in range(len(body) + 1)]
        assert fees == sorted(fees), seed
        assert fees[-1] == modelled(rule, documents, body, 0)[0]


def test_no_bytes_raise_or_pass_the_maximum(monkeypatch):
    monkeypatch.setattr(events, "KEPT_BYTES", 20)
    parts = [
        *re.findall(rb".", b'{}[]",:\\\r\n \xff19e.-', re.S),
        b'"a"',
        b'"b"',
        b"data:",
        b'{"a":',
    ]
    for seed in range(1500):
        rng = random.Random(seed)
        rule, framing = some_rule(rng), rng.choice(list(Framing))
        pieces = rng.choices(parts, k=40)
        fee, usage = read(price_of(rule), framing, pieces)
        assert 0 <= fee <= rule["max"] and min(usage.values()) >= 0


@pytest.mark.parametrize(
    "spoiler",
    [b"NaN", b"-Infinity", b'"\\ud83d"', b'"\xff\x00"', b"[" * 5000 + b"]" * 5000, b"1" * 5000],
    ids=lambda spoiler: repr(spoiler[:9]),
)
def test_what_a_caller_can_make_an_app_write_hides_no_count(spoiler):
    body = b'{"choices":[%b],%b:0,"usage":{"completion_tokens":40}}' % (spoiler, b'"\\ud83d"')
    assert read(price_of(RULE), Framing.JSON, body)[1]["output_tokens"] == 40


@pytest.mark.parametrize(
    ("written", "count"),
    [
        ("1e2", 100),
        ("1e999999999", 2**53 - 1),
        ("1e-999999999", 0),
        ("1e99999999999999999999", 0),
        ("9" * 400, 2**53 - 1),
        ("9" * 5000, 0),
        ("[5]", 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_odd_counts(written, count):
    body = b'{"usage":{"completion_tokens":%b}}' % written.encode()
    for text in (body, body.replace(b"{", b'{"x":NaN,', 1)):
        assert read(price_of(RULE), Framing.JSON, text)[1]["output_tokens"] == count


def test_text_that_a_caller_has_echoed_joins_no_lines():
    assert read(price_of(RULE), Framing.LINES, b'{"\nb\nc\n')[1]["events"] == 3


@pytest.mark.parametrize("framing", Framing)
@pytest.mark.parametrize(
    ("opening", "filling", "closing"),
    [(b'"text":"', b"ab\\n", b'"'), (b'"v":[', b"0.125,", b"0]"), (b'"', b"key", b'":0')],
)
def test_a_count_is_found_after_any_length_in_bounded_memory(framing, opening, filling, closing):
    start = b"data: {" if framing is Framing.SSE else b"{"
    end = closing + b',"usage":{"completion_tokens":40}}\n\n'
    pieces = [start + opening, *[filling * 4000] * 400, end]
    price = price_of(RULE)
    tracemalloc.start()
    usage = read(price, framing, pieces)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert usage == {"input_tokens": 0, "output_tokens": 40, "events": 1}
    assert peak < 300_000


def test_a_rule_with_many_deep_pointers_makes_no_classes_and_still_counts():
    meters = [{"unit": f"u{n}", "from": f"/{n}a/b/c/d", "credits": 1} for n in range(8)]
    price = price_of({"max": 99, "meters": meters})
    classes = len(msgspec.Struct.__subclasses__())
    assert read(price, Framing.JSON, b'{"3a":{"b":{"c":{"d":7}}}}')[0] == 7
    assert len(msgspec.Struct.__subclasses__()) <= classes
