"""The proxy is transparent, except for the headers that it must own."""

import gzip
import hashlib
import queue
import random
import threading
import time

import aiohttp
import pytest
from aiohttp import web

from tests.support.manager import encode_request, eventually, read_response

OURS = {
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-privasys-transport",
    "x-privasys-attestation",
}


def read_until(sock, ending):
    received = b""
    while not received.endswith(ending):
        piece = sock.recv(65536)
        assert piece, received
        received += piece
    return received


@pytest.mark.parametrize(
    "target", ["/free?q=a%20b&u=x%3A%2Fy&flag", "/a//b/../c;x?", "/%2562rowse"]
)
def test_the_target_arrives_as_sent(manager, target):
    manager.request("GET", target)
    assert manager.app.requests[0].target == target


def test_no_header_is_invented_in_either_direction(manager):
    manager.app.script = lambda seen: seen.answer(body=b"")
    answer = manager.request("POST", "/free", {"Content-Length": 0})
    assert set(manager.app.requests[0].names) == OURS | {"host", "content-length"}
    assert answer.headers.items() == [("Content-Length", "0")]


def test_bytes_order_and_repeats_of_headers_are_kept(manager):
    cookies = [(b"Set-Cookie", b"a=1"), (b"set-cookie", b"b=\xff\xfe"), (b"Set-Cookie", b"c=3")]
    manager.app.script = lambda seen: seen.answer(headers=cookies)
    answer = manager.request("GET", "/free", [("X-Odd", "\xff"), ("x-odd", "2"), ("X-Empty", "")])
    assert answer.headers.get_all("Set-Cookie") == ["a=1", "b=\xff\xfe", "c=3"]
    assert manager.app.requests[0].lines[1:4] == [
        (b"X-Odd", b"\xff"),
        (b"x-odd", b"2"),
        (b"X-Empty", b""),
    ]
    manager.request("GET", "/free")
    assert manager.app.requests[1].header("Cookie") is None


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_encoded_bodies_are_untouched(manager, coding):
    body = gzip.compress(b"x" * 10_000) if coding == "gzip" else b"not really " + coding.encode()
    encoding = [(b"Content-Encoding", coding.encode())]
    manager.app.script = lambda seen: seen.answer(body=seen.body, headers=encoding)
    answer = manager.pay(headers={"Content-Encoding": coding}, body=body)
    assert (answer.body, answer.headers["Content-Encoding"]) == (body, coding)
    assert answer.headers["Content-Length"] == str(len(body))
    assert manager.app.requests[0].header("Content-Encoding") == coding


FORGED = [
    "X-Billing-Approved",
    "X-Billing-Charged",
    "X-Original-URL",
    "X-Rewrite-URL",
    "X-Tollhouse-Call-Id",
    "X-Privasys-Sub",
    "X-Privasys-Sub-Via",
    "X-Privasys-Transport",
    "X-Privasys-Email",
    "X-Privasys-Name",
    "X-Privasys-Attestation",
    "X-Privasys-Attestation-Level",
    "X-Privasys-Configure-Authorized",
    "X-Privasys-Peer-Verified",
    "X-Privasys-Voucher-Jti",
    "X-Privasys-Wallet-Proof",
    "X-Privasys-Spend",
    "X-Privasys-Spend-Proof",
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "X-Forwarded-Proto",
    "Forwarded",
    "SCRIPT-NAME",
    "PATH-INFO",
    "TE",
]


@pytest.mark.parametrize("dash", "-_")
def test_a_callers_copies_of_our_headers_are_removed(manager, dash):
    manager.request("GET", "/free", {name.replace("-", dash): "forged" for name in FORGED})
    [seen] = manager.app.requests
    assert "forged" not in repr(seen.lines)
    assert seen.header("X-Forwarded-For") == "127.0.0.1"
    assert seen.header("X-Privasys-Transport") == "attested"


def test_connection_tokens_remove_only_the_callers_own_headers(manager):
    named = "X-Hop, Host, X-Privasys-Attestation, X-Tollhouse-Call-Id, Content-Length"
    manager.pay(headers={"Connection": named, "X-Hop": "1"})
    [seen] = manager.app.requests
    assert set(seen.names) == OURS | {
        "host",
        "content-length",
        "x-tollhouse-call-id",
        "x-tollhouse-caller",
    }


def test_an_app_cannot_speak_for_the_gate(manager):
    forged = [
        b"X-Billing-Charged",
        b"X_Billing_Price",
        b"X-Tollhouse-Refusal",
        b"Idempotent-Replayed",
    ]
    lines = b"".join(name + b": 1 credits\r\n" for name in forged)
    manager.app.script = lambda seen: seen.send(
        b"HTTP/1.1 200 OK\r\nConnection: X-Billing-Charged\r\nTrailer: X-Billing-Charged\r\n"
        b"Transfer-Encoding: chunked\r\n%b\r\n2\r\nok\r\n0\r\n%b\r\n" % (lines, lines)
    )
    with manager.connect() as sock:
        sock.sendall(encode_request("GET", "/free", {"Connection": "close"}))
        assert b"credits" not in sock.makefile("rb").read()
    assert manager.pay().headers.get_all("X-Billing-Charged") == ["5000 credits"]


def test_request_trailers_reach_neither_the_app_nor_the_next_request(manager):
    chunked = encode_request("POST", "/free", {"Transfer-Encoding": "chunked"}) + b"2\r\nhi\r\n"
    unapproved = encode_request("POST", "/browse", {"Authorization": f"Bearer {manager.token()}"})
    with manager.connect() as sock:
        sock.sendall(chunked)
        sock.sendall(b"0\r\n\r\n")
        assert read_response(sock).headers["Connection"] is None
        sock.sendall(chunked + b"0\r\nX-Billing-Approved: 5000 credits\r\n\r\n" + unapproved)
        assert read_response(sock).headers["Connection"] == "close"
        assert sock.recv(1) == b""
    assert [seen.body for seen in manager.app.requests] == [b"hi", b"hi"]
    assert manager.fees() == []


@pytest.mark.parametrize(
    ("sent", "relayed"),
    [
        (b"public, max-age=60", "private, max-age=60"),
        (b"s-maxage=60,PUBLIC", "private"),
        (b"no-store", "no-store"),
        (b"", "private"),
    ],
)
def test_a_paid_answer_is_never_public(manager, sent, relayed):
    headers = [(b"CDN-Cache-Control", b"public"), *[(b"Cache-Control", sent)] * bool(sent)]
    manager.app.script = lambda seen: seen.answer(headers=headers)
    paid, free = manager.pay().headers, manager.pay("/free").headers
    assert (paid["Cache-Control"], paid["CDN-Cache-Control"]) == (relayed, None)
    assert (free.get("Cache-Control", ""), free["CDN-Cache-Control"]) == (sent.decode(), "public")


def test_a_length_may_have_any_number_of_leading_zeros(manager):
    zeros = b"0" * 5000

    def script(seen):
        seen.send(b"HTTP/1.1 200 OK\r\nContent-Length: %b2\r\n\r\n" % zeros)
        time.sleep(0.05)  # so that the head arrives alone
        seen.send(b"ok")

    manager.app.script = script
    headers = {"Content-Length": f"{zeros.decode()}2", "X-Billing-Receipt": "request"}
    with manager.begin(headers=headers | {"Expect": "100-continue"}, body=b"") as sock:
        read_until(sock, b"Continue\r\n\r\n")
        sock.sendall(b"hi")
        assert b"X-Billing-Receipt" in read_until(sock, b"\r\n\r\nok")


def test_a_free_head_is_answered_at_once_with_its_length(manager):
    manager.app.script = lambda seen: seen.send(
        b"HTTP/1.1 200 OK\r\nContent-Length: 5000000\r\n\r\n"
    )
    with manager.connect() as sock:
        for _ in range(2):
            sock.sendall(encode_request("HEAD", "/free"))
            assert read_response(sock, "HEAD").headers["Content-Length"] == "5000000"


def test_each_event_arrives_before_the_next_is_sent(manager):
    events = queue.Queue()

    def script(seen):
        seen.start_stream()
        while event := events.get(timeout=30):
            seen.chunk(event)
        seen.chunk(b"")

    manager.app.script = script
    with manager.begin() as sock:
        assert b"X-Billing-Charged: 5000 credits" in read_until(sock, b"\r\n\r\n")
        for number in range(3):
            events.put(b"data: %d\n\n" % number)
            read_until(sock, b"data: %d\n\n\r\n" % number)
            assert manager.fees() == []
        events.put(b"")
        read_until(sock, b"0\r\n\r\n")
    assert len(manager.fees()) == 1


def test_expect_continue_is_refused_before_the_upload_or_continued_once(manager):
    size = 50_000_000
    expecting = {"Expect": "100-continue", "Content-Length": size}
    with manager.connect() as sock:
        sock.sendall(encode_request("POST", "/browse", expecting))
        assert sock.recv(12) == b"HTTP/1.1 402"
    with manager.begin(headers=expecting, body=b"") as sock:
        assert read_until(sock, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(bytes(size))
        assert sock.recv(12) == b"HTTP/1.1 200"
    assert [len(seen.body) for seen in manager.app.requests] == [size]
    assert len(manager.fees()) == 1


@pytest.mark.parametrize("size", [100_000, 20_000_000])
def test_a_refusal_reaches_a_caller_who_sends_the_whole_body_first(manager, size):
    assert manager.request("POST", "/browse", body=bytes(size)).status == 402


async def test_a_duplex_stream_larger_than_any_buffer(manager):
    body = random.Random(2).randbytes(40_000_000)

    def echo(seen):
        seen.start_stream(b"application/octet-stream")
        for piece in seen.pieces():
            seen.chunk(piece)
        seen.chunk(b"")

    async def upload():
        for start in range(0, len(body), 300_000):
            yield body[start : start + 300_000]

    manager.app.reads_body = False
    manager.app.script = echo
    async with (
        aiohttp.ClientSession(headers=manager.approval()) as session,
        session.post(f"{manager.url}/browse", data=upload(), ssl=manager.tls) as answer,
    ):
        assert hashlib.sha256(await answer.read()).digest() == hashlib.sha256(body).digest()


def test_a_reader_who_stops_holds_up_the_app_rather_than_filling_memory(manager):
    sent = [0]

    def flood(seen):
        seen.start_stream()
        seen.sock.settimeout(1)
        try:
            while sent[0] < 1_000_000_000:
                seen.chunk(bytes(100_000))
                sent[0] += 100_000
        finally:
            blocked.set()

    blocked = threading.Event()
    manager.app.script = flood
    with manager.begin("/free"):
        assert blocked.wait(60)
    assert sent[0] < 100_000_000


def test_connections_to_the_app_are_reused_and_replaced(manager):
    with manager.connect() as sock:

        def call():
            sock.sendall(encode_request("POST", "/browse", manager.approval(), b"{}"))
            return read_response(sock).status

        assert [call() for _ in range(30)] == [200] * 30
        assert manager.app.connections < 15
        for _ in range(5):
            manager.app.requests[-1].close()
            assert call() == 200


def test_pipelined_requests_are_answered_in_order(manager):
    manager.app.script = lambda seen: seen.answer(body=seen.target.encode() + seen.body)
    requests = [encode_request("POST", f"/n{n}", body=b";") for n in range(100)]
    with manager.connect() as sock:
        sock.sendall(b"".join(requests))
        received = read_until(sock, b"/n99;")
    bodies = [part.partition(b";")[0] for part in received.split(b"\r\n\r\n")[1:]]
    assert bodies == [b"/n%d" % n for n in range(100)]


@pytest.mark.parametrize(
    "framing",
    [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: +5",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding : chunked",
        "X-Folded: a\r\n b",
        "Host: other",
        "Authorization: Bearer secret\x01",
    ],
)
def test_an_ambiguous_head_is_refused_and_not_quoted(manager, framing):
    with manager.connect() as sock:
        sock.sendall(
            f"POST /free HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n0\r\n\r\n".encode()
        )
        answer = read_response(sock)
    assert (answer.status, answer.code) == (400, "bad_request")
    assert b"secret" not in answer.body
    assert manager.app.requests == []


def test_a_broken_chunk_is_a_bad_request(manager):
    with manager.begin(headers={"Transfer-Encoding": "chunked"}, body=b"") as sock:
        sock.sendall(b"2\r\nhi\r\n")
        sock.sendall(b"zz\r\n")
        assert read_response(sock).status == 400
    assert manager.fees() == []


def test_a_body_on_a_get_cannot_become_a_second_request(manager):
    manager.request("GET", "/free", body=encode_request("POST", "/browse"))
    assert manager.app.requests[0].header("Connection") == "close"


def test_an_http_1_0_caller_gets_a_stream_that_ends_with_the_connection(manager):
    def script(seen):
        seen.start_stream()
        seen.chunk(b"one")
        started.wait(30)
        seen.chunk(b"")

    started = threading.Event()
    manager.app.script = script
    with manager.connect() as sock:
        sock.sendall(b"GET /free HTTP/1.0\r\nHost: localhost\r\n\r\n")
        assert b"chunked" not in read_until(sock, b"\r\n\r\none")
        started.set()
        assert sock.recv(1) == b""


def test_only_websocket_upgrades_are_forwarded(manager):
    switching = b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
    manager.app.script = lambda seen: seen.send(switching)
    for protocol in ("h2c", "websocket"):
        upgrade = {"Connection": "Upgrade", "Upgrade": protocol}
        assert manager.request("GET", "/free", upgrade).status == 502
    assert [seen.header("Upgrade") for seen in manager.app.requests] == [None, "websocket"]


def test_bytes_behind_a_declined_upgrade_never_reach_the_app(manager):
    upgrade = encode_request("GET", "/free", {"Connection": "Upgrade", "Upgrade": "websocket"})
    with manager.connect() as sock:
        sock.sendall(upgrade + encode_request("POST", "/browse"))
        assert read_response(sock).status == 200
        assert sock.recv(1) == b""
    assert [seen.target for seen in manager.app.requests] == ["/free"]


async def test_a_websocket_on_a_free_route_is_relayed(deploy):
    async def echo(request):
        socket = web.WebSocketResponse(max_msg_size=0)
        await socket.prepare(request)
        async for message in socket:
            await socket.send_bytes(message.data)
        return socket

    runner = web.ServerRunner(web.Server(echo))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    manager = deploy(load={"upstream": f"http://127.0.0.1:{runner.addresses[0][1]}"})
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{manager.url}/free", ssl=manager.tls, max_msg_size=0) as socket,
    ):
        for message in (b"hello", random.Random(3).randbytes(5_000_000)):
            await socket.send_bytes(message)
            assert await socket.receive_bytes() == message
    await runner.cleanup()
    eventually(lambda: [line for line in manager.logged("request") if line["status"] == 101])
