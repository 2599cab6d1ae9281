"""The parser alone, where a test chooses how the bytes are split."""

import random

import pytest

from tests.support.manager import encode_request
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.http.parser import RequestParser

CHUNKED = {"Transfer-Encoding": "chunked"}
H2C = {"Connection": "Upgrade", "Upgrade": "h2c"}


def parsed(pieces):
    """Each request's target and body, or the code of its refusal."""
    parser, found = RequestParser(None, Limits()), []
    for piece in pieces:
        parser.feed(piece)
        while parser.requests and not (found and found[-1].last):
            found.append(parser.requests.popleft())
            parser.feed(b"")
    return [
        each.error.code if each.error else (each.request.target, each.take(), each.complete)
        for each in found
    ]


def split(data, chance):
    while data:
        size = chance.choice((1, 3, 40, 9000, 70_000))
        yield data[:size]
        data = data[size:]


@pytest.mark.parametrize("seed", range(20))
def test_how_a_pipeline_is_split_changes_nothing(seed):
    chance, sent, expected = random.Random(seed), b"", []
    for number in range(30):
        body, padding = (
            chance.randbytes(chance.choice((0, 5, 30_000))),
            "a" * chance.randrange(9000),
        )
        if chance.random() < 0.5:
            sent += encode_request("PUT", f"/{number}", {"X": padding}, body)
        else:
            chunks = b"".join(b"%x;x\r\n%b\r\n" % (len(each), each) for each in split(body, chance))
            sent += encode_request("PUT", f"/{number}", CHUNKED) + chunks + b"0\r\n\r\n"
        expected.append((f"/{number}", body, True))
    sent += encode_request("GET", "/", {"X": "a" * 32_800})
    assert parsed(split(sent, chance)) == [*expected, "head_too_large"]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (encode_request("POST", "/", H2C, b"body"), ("/", b"body", True)),
        (encode_request("POST", "/", H2C | CHUNKED) + b"1\r\na\r\n0\r\n\r\n", ("/", b"a", True)),
        (encode_request("POST", "/", CHUNKED) + b"0\r\nT: " + b"a" * 50_000, "head_too_large"),
        (b"\r\n" * 30_000, "head_too_large"),
        (b"GET / HTTP/1.1\r\n\r\n", "bad_request"),
        (b"GET / HTTP/2.0\r\nHost: a\r\n\r\n", "bad_request"),
        (b"GET /\r\n\r\n", "bad_request"),
        (b"GET http://a/ HTTP/1.1\r\nHost: a\r\n\r\n", "bad_request"),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", "bad_request"),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", "bad_request"),
        (encode_request("GET", "/", [("User-Agent", "a"), ("user-agent", "b")]), "bad_request"),
        (encode_request("GET", "/", {"Sec-WebSocket-Key1": "1"}), "bad_request"),
    ],
    ids=range(12),
)
def test_awkward_requests(sent, expected):
    assert parsed([sent]) == parsed(split(sent, random.Random(0))) == [expected]


def test_a_body_longer_than_its_stated_length_is_not_cut_short():
    assert parsed([encode_request("POST", "/", {"Content-Length": 2}) + b'{"a": 1}']) == [
        "bad_request"
    ]


def test_a_flood_of_pipelined_requests_is_parsed_a_little_at_a_time():
    parser = RequestParser(None, Limits())
    parser.feed(encode_request("GET", "/") * 7000)
    assert len(parser.requests) < 300 and parser.is_full
