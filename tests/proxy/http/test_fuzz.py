"""Seeded mutations of requests and answers. Set TOLLHOUSE_FUZZ_ROUNDS for a longer search."""

import contextlib
import http.client
import os
import random
import socket

import pytest

from tests.support.manager import encode_request, read_response
from tollhouse.manifest.routes import route_key

ROUNDS = int(os.environ.get("TOLLHOUSE_FUZZ_ROUNDS", 300))
SPLICES = [
    *(b"\r\n", b"\n", b"\r", b"\x00", b"\xff", b" ", b"\t", b":", b",", b";", b"%", b"0", b"-1"),
    b"f" * 17,
    b"\r\n\r\n",
    b"Content-Length: 3\r\n",
    b"Transfer-Encoding: chunked\r\n",
    b"Connection: Upgrade\r\nUpgrade: websocket\r\n",
    b"Expect: 100-continue\r\n",
    b"X-Privasys-Edge: terminate\r\n",
    b"Idempotency-Key: k\r\nX-Billing-Receipt: request\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\n",
    encode_request("POST", "/browse"),
]
REQUESTS = [
    encode_request("POST", "/free?a=b", {"Authorization": "Bearer a.eyJhdWQiOjF9.c"}, b"body"),
    encode_request("POST", "/free", {"Transfer-Encoding": "chunked"})
    + b"2;x\r\nhi\r\n0\r\nT: 1\r\n\r\n",
    encode_request("GET", "/free") + encode_request("HEAD", "/browse"),
    encode_request("POST", "/browse", {"X-Billing-Approved": "5000 credits"}),
    b"GET /free HTTP/1.0\r\nHost: localhost\r\n\r\n",
]
ANSWERS = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nCache-Control: public\r\n\r\nwhole",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2\r\nwh\r\n3;x\r\nole\r\n0\r\nT: 1\r\n\r\n",
    b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 204 None\r\nConnection: close\r\n\r\n",
    b"HTTP/1.0 500 Bad\r\nX-Billing-Charged: 1 credits\r\n\r\nto the end",
]


def mutated(chance, samples):
    data = bytearray(chance.choice(samples))
    for _ in range(chance.choice((1, 1, 1, 2, 3))):
        line_starts = [0, *(at + 1 for at, byte in enumerate(data) if byte == 10)]
        at = chance.choice((chance.randrange(len(data) + 1), chance.choice(line_starts)))
        data[at : at + chance.choice((0, 0, 1, 5))] = chance.choice([b"", *SPLICES])
    return bytes(data)


@pytest.fixture(scope="module")
def manager_options():
    return {"limits": {"stall_seconds": 5}}


def test_no_request_gets_a_free_ride_or_breaks_the_manager(manager):
    chance = random.Random(1)
    for _ in range(ROUNDS):
        request = mutated(chance, REQUESTS)
        with manager.connect() as sock, contextlib.suppress(OSError):
            sock.sendall(request)
            sock.sendall(b"\r\n" * 10)  # ends a head, or a body cut short
            sock.settimeout(1)
            assert not sock.recv(12).endswith(b" 500"), request
    manager.settle_down()
    assert len(manager.app.requests) > ROUNDS / 20
    for seen in manager.app.requests:
        assert route_key(seen.target.partition("?")[0]) != "/browse"
        assert not (seen.header("Content-Length") and seen.header("Transfer-Encoding"))
    assert manager.fees() == []


def test_a_fee_means_a_whole_2xx_whatever_the_app_sends(manager):
    chance = random.Random(2)
    whole = set()
    for number in range(ROUNDS):
        answer = mutated(chance, ANSWERS)
        cut = chance.randrange(len(answer) + 1)

        def script(seen, pieces=(answer[:cut], answer[cut:])):
            for piece in pieces:
                seen.send(piece)
            seen.sock.shutdown(socket.SHUT_RDWR)

        manager.app.script = script
        extra = {"Idempotency-Key": number, "X-Billing-Receipt": "request"} if number % 2 else {}
        with manager.begin(headers=extra) as sock, contextlib.suppress(http.client.HTTPException):
            relayed = read_response(sock)
            assert relayed.code != "internal_error", answer
            assert relayed.charged == ("5000 credits" if 200 <= relayed.status < 300 else None)
            if relayed.charged:
                whole.add(relayed.headers["X-Billing-Call-Id"])
    manager.settle_down()
    assert {fee["call_id"] for fee in manager.fees()} == whole
    assert len(whole) > ROUNDS / 20
