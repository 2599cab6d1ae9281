"""The client's HTTP connection, against a server that sends any bytes in any pieces."""

import asyncio
import itertools
import random
import threading

import pytest

from tests.client.raw_server import Peer, RawServer
from tollhouse.client.answer_parser import FIELD_BYTES, MAX_FIELDS
from tollhouse.client.connection import HttpConnection
from tollhouse.client.messages import Message, Origin
from tollhouse.client.transport import Request, read_all

OK = b"HTTP/1.1 200 OK\r\n"
EMPTY = b"Content-Length: 0\r\n\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
INTERIM = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
ELABORATE = (
    INTERIM + OK + b"Set-Cookie: a=1 \r\nset-cookie: \xff\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;note=1\r\nhe\r\n3\r\nllo\r\n0\r\nX-Billing-Charged: 9 credits\r\n\r\n"
)


@pytest.fixture
async def connect():
    connections = []

    async def to_script(script):
        server = RawServer(script)
        origin = Origin("127.0.0.1", server.port)
        connections.append(await HttpConnection.open(origin, origin))
        return connections[-1], server

    yield to_script
    for connection in connections:
        connection.drop()


async def send(connection, method="GET", body=b"", timeout=30):
    message = Message(Origin("localhost", 443), method, "/", body=body)
    return await connection.send(Request(message, timeout))


async def fetch(connection, *arguments, **options):
    head = await send(connection, *arguments, **options)
    return head, await read_all(connection.read, 1 << 30)


def in_pieces(generator, data, longest):
    while data:
        size = generator.randint(1, longest)
        yield data[:size]
        data = data[size:]


@pytest.mark.parametrize("seed", range(8))
async def test_an_answer_is_the_same_however_records_and_packets_split_it(connect, seed):
    generator, longest = random.Random(seed), (1, 3, 20, 200)[seed % 4]

    def script(peer):
        records = peer.encrypted(*in_pieces(generator, ELABORATE, longest))
        for packet in in_pieces(generator, records, 30):
            peer.sock.sendall(packet)
        peer.read_until()
        peer.send(SIZED)

    connection, _ = await connect(script)
    head, body = await fetch(connection)
    assert (head.status, body) == (200, b"hello")
    assert head.headers.getall("SET-COOKIE") == ["a=1", "\udcff"]
    assert "Link" not in head.headers and "X-Billing-Charged" not in head.headers
    assert connection.reusable
    assert (await fetch(connection))[1] == b"hello"


@pytest.mark.parametrize("ending", [Peer.close_cleanly, Peer.cut, Peer.reset])
@pytest.mark.parametrize("answer", [SIZED, ELABORATE], ids=["sized", "chunked"])
async def test_no_part_of_an_answer_passes_for_the_whole(connect, answer, ending):
    for length in (0, *random.Random(0).sample(range(len(answer)), 8), len(answer) - 1):
        connection, _ = await connect(lambda peer, n=length: (peer.send(answer[:n]), ending(peer)))
        with pytest.raises(ConnectionError, match="closed early"):
            await fetch(connection)
        assert not connection.reusable


async def test_a_cut_within_a_record_is_an_error(connect):
    connection, _ = await connect(lambda p: (p.sock.sendall(p.encrypted(SIZED)[:-1]), p.cut()))
    with pytest.raises(ConnectionError, match="closed early"):
        await fetch(connection)


async def test_a_whole_answer_survives_an_abrupt_close(connect):
    connection, _ = await connect(lambda peer: (peer.send(SIZED), peer.reset()))
    assert (await fetch(connection))[1] == b"hello"


async def test_only_a_clean_close_ends_a_body_with_no_length(connect):
    connection, _ = await connect(lambda p: (p.send(OK + b"\r\nhe", b"llo"), p.close_cleanly()))
    assert ((await fetch(connection))[1], connection.reusable) == (b"hello", False)
    connection, _ = await connect(lambda peer: (peer.send(OK + b"\r\nhe"), peer.cut()))
    with pytest.raises(ConnectionError, match="closed early"):
        await fetch(connection)
    connection, _ = await connect(lambda peer: peer.send(OK + b"\r\n"))
    await send(connection)
    connection.drop()
    with pytest.raises(ConnectionError, match="closed early"):
        await connection.read()


@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("HEAD", OK + b"Content-Length: 5\r\n\r\n"),
        ("HEAD", CHUNKED),
        ("GET", b"HTTP/1.1 204 No Content\r\n\r\n"),
        ("GET", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n"),
    ],
)
async def test_an_answer_with_no_body_leaves_the_connection_usable(connect, method, answer):
    connection, _ = await connect(lambda p: (p.send(answer), p.read_until(), p.send(SIZED)))
    assert ((await fetch(connection, method))[1], connection.reusable) == (b"", True)
    assert (await fetch(connection))[1] == b"hello"


@pytest.mark.parametrize(
    ("method", "records", "body"),
    [
        ("GET", [SIZED + SIZED], b"hello"),
        ("GET", [SIZED, SIZED], b"hello"),
        ("HEAD", [SIZED], b""),
    ],
)
async def test_what_follows_an_answer_ends_the_connection(connect, method, records, body):
    connection, server = await connect(lambda peer: peer.send(*records))
    assert (await fetch(connection, method))[1] == body
    assert await asyncio.to_thread(server.finished.wait, 30)
    assert not connection.reusable


async def test_a_connection_that_the_server_will_close_is_not_reused(connect):
    connection, _ = await connect(lambda peer: peer.send(OK + b"Connection: close\r\n" + EMPTY))
    await fetch(connection)
    assert not connection.reusable


async def test_a_head_at_the_limits_is_accepted(connect):
    fields = b"A: %b\r\n" % (b"a" * (FIELD_BYTES - 1)) + b"B: b\r\n" * (MAX_FIELDS - 2)
    records = in_pieces(random.Random(0), OK + fields + EMPTY, 500)
    connection, _ = await connect(lambda peer: peer.send(*records))
    assert len((await fetch(connection))[0].headers) == MAX_FIELDS


REFUSED = {
    "a long field": (OK + b"A: %b\r\n" % (b"a" * FIELD_BYTES) + EMPTY, "too large"),
    "an unfinished field": (OK + b"A: " + b"a" * 8 * FIELD_BYTES, "too large"),
    "an unfinished reason": (b"HTTP/1.1 200 " + b"a" * 8 * FIELD_BYTES, "too large"),
    "many fields": (OK + b"A: a\r\n" * MAX_FIELDS + EMPTY, "more than 1024"),
    "many long fields": (OK + b"A: %b\r\n" % (b"a" * 60_000) * 30, "too large"),
    "many 1xx": (INTERIM * 50_000, "too large"),
    "many trailers": (CHUNKED + b"0\r\n" + b"A: a\r\n" * 300_000, "too large"),
    "a long chunk extension": (CHUNKED + b"1;" + b"a" * 8 * FIELD_BYTES, "too large"),
    "another protocol": (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP"),
    "an upgrade": (b"HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n", "not valid"),
    "two framings": (OK + b"Transfer-Encoding: chunked\r\n" + EMPTY, "not valid HTTP"),
    "two lengths": (OK + b"Content-Length: 1\r\n" + EMPTY, "not valid HTTP"),
    "another coding": (OK + b"Transfer-Encoding: gzip\r\n\r\n", "not valid HTTP"),
    "a bad chunk": (CHUNKED + b"xyz\r\n", "not valid HTTP"),
}


@pytest.mark.parametrize(("answer", "words"), REFUSED.values(), ids=REFUSED)
async def test_an_oversized_or_invalid_answer_is_refused(connect, answer, words):
    connection, _ = await connect(lambda peer: peer.send(answer))
    with pytest.raises(ConnectionError, match=words):
        await fetch(connection)
    assert not connection.reusable


async def test_a_slow_reader_holds_the_server_back_and_is_not_timed_out(connect):
    megabytes, blocked = 64, threading.Event()

    def script(peer):
        peer.send(OK + b"Content-Length: %d\r\n\r\n" % (megabytes << 20))
        peer.sock.settimeout(0.01)
        waits = 0
        for _ in range(megabytes):
            unsent = memoryview(peer.encrypted(bytes(1 << 20)))
            while unsent:
                try:
                    unsent, waits = unsent[peer.sock.send(unsent) :], 0
                except TimeoutError:
                    if (waits := waits + 1) == 120:  # for longer than the client's timeout
                        blocked.set()

    connection, _ = await connect(script)
    await send(connection, timeout=1)
    assert await asyncio.to_thread(blocked.wait, 10)
    first = await connection.read()
    assert 0 < len(first) <= 1 << 20
    assert len(first) + len(await read_all(connection.read, 1 << 30)) == megabytes << 20


@pytest.mark.parametrize("sent", [b"", OK, INTERIM, SIZED[:-1]])
async def test_each_call_has_its_own_timeout(connect, sent):
    def script(peer):
        for answer in (SIZED, SIZED):
            peer.send(answer)
            peer.read_until()
        peer.send(sent)

    connection, _ = await connect(script)
    await fetch(connection, timeout=float("inf"))
    await fetch(connection, timeout=600)
    with pytest.raises(TimeoutError):
        await fetch(connection, timeout=0.05)


async def test_the_timeout_bounds_each_silence_and_not_the_whole(connect):
    def script(peer):
        peer.send(SIZED[:-5])
        for byte in b"hello":
            threading.Event().wait(0.25)
            peer.send(bytes([byte]))

    connection, _ = await connect(script)
    assert (await fetch(connection, timeout=1))[1] == b"hello"
    await asyncio.sleep(1.1)
    assert connection.reusable


@pytest.mark.parametrize("invited", [True, False])
async def test_a_streamed_body_goes_when_invited_or_after_a_wait(connect, monkeypatch, invited):
    monkeypatch.setattr("tollhouse.client.connection.CONTINUE_SECONDS", 600 if invited else 0.01)
    bodies = []

    def script(peer):
        peer.send(b"HTTP/1.1 100 Continue\r\n\r\n" if invited else b"")
        bodies.append(peer.read_until(b"0\r\n\r\n"))
        peer.send(SIZED)

    connection, _ = await connect(script)
    assert (await fetch(connection, "POST", iter([b"ab", b"", b"c"])))[1] == b"hello"
    assert (bodies, connection.reusable) == ([b"2\r\nab\r\n1\r\nc\r\n"], True)


@pytest.mark.parametrize("ending", [Peer.wait_for_hang_up, Peer.close_cleanly, Peer.cut])
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_early_answer_to_a_large_upload_arrives(connect, streamed, ending):
    def script(peer):
        peer.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        peer.read_until(b"a")
        peer.send(b"HTTP/1.1 413 X\r\nContent-Length: 9\r\n\r\n", b"too", b" ", b"large")
        ending(peer)

    body = itertools.repeat(b"a" * (1 << 20), 256) if streamed else b"a" * (64 << 20)
    connection, _ = await connect(script)
    head, text = await fetch(connection, "POST", body)
    assert (head.status, text, connection.reusable) == (413, b"too large", False)
