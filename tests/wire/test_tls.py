"""The TLS transport, as a server and as a client, against the standard library's TLS."""

import asyncio
import itertools
import random
import socket
import ssl

import pytest
from OpenSSL import SSL

from tests.wire.peers import Contexts, Peer, some_turns, until
from tollhouse.wire.tls import RECORD_BYTES

MORE_THAN_THE_KERNEL_HOLDS = 2 * 1024 * 1024
AWKWARD_SIZES = [1, 2, RECORD_BYTES - 1, RECORD_BYTES, RECORD_BYTES + 1, 2 * RECORD_BYTES + 1]
SEEDS = range(4)


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    return Contexts(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["server", "client"])
def role(request):
    return request.param


@pytest.fixture
async def new_peer(contexts, role):
    peers, escaped = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: escaped.append(context))

    def new_peer(contexts=contexts, **options):
        peers.append(Peer(contexts, role, **options))
        return peers[-1]

    yield new_peer
    for peer in peers:
        peer.close()
    await some_turns()
    assert escaped == []
    assert [peer.heard.events.count("lost") for peer in peers] == [1] * len(peers)


@pytest.fixture
async def peer(new_peer):
    return await new_peer().handshake()


def noise(size):
    return random.Random(size).randbytes(size)


def flipped(raw, at):
    return raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]


async def assert_carries_both_ways(peer, messages=(b"hello",)):
    whole = b"".join(messages)
    peer.heard.pieces.clear()
    peer.received.clear()
    await peer.send(peer.records(*messages))
    await until(lambda: len(peer.heard.data) >= len(whole) or peer.transport.is_closing())
    assert peer.heard.data == whole
    for message in messages:
        peer.transport.write(message)
    assert await peer.receive(len(whole)) is None
    assert peer.received == whole


# Framing.


async def test_a_whole_connection_one_byte_at_a_time(new_peer):
    peer = await new_peer(cut=lambda: 1).handshake()
    assert peer.tls.version() == "TLSv1.3"
    await assert_carries_both_ways(peer, [b"a", noise(300)])
    await peer.send(peer.close_notify())
    assert await peer.heard.lost() is None
    assert peer.heard.events == ["made", "eof", "lost"]


@pytest.mark.parametrize("seed", SEEDS)
async def test_records_cut_at_random(new_peer, seed):
    chance = random.Random(seed)
    peer = await new_peer(cut=lambda: chance.randint(1, 2 ** chance.randint(1, 16))).handshake()
    sizes = AWKWARD_SIZES * 2 + [chance.randint(1, 400_000) for _ in range(3)]
    chance.shuffle(sizes)
    await assert_carries_both_ways(peer, [chance.randbytes(size) for size in sizes])


@pytest.mark.parametrize(
    "sizes",
    [[1] * 500, [RECORD_BYTES] * 2, [RECORD_BYTES, 1, RECORD_BYTES, 1]],
    ids=["small", "full", "mixed"],
)
async def test_many_records_that_arrive_together_with_the_close(peer, sizes):
    chance = random.Random(0)
    messages = [chance.randbytes(size) for size in sizes]
    raw = peer.records(*messages) + peer.close_notify()
    peer.transport.pause_reading()
    await peer.send(raw)
    await until(lambda: peer.unread() == len(raw))
    peer.transport.resume_reading()
    assert await peer.heard.lost() is None
    assert (peer.heard.data, peer.heard.events) == (b"".join(messages), ["made", "eof", "lost"])


async def test_data_in_the_same_segment_as_the_end_of_the_handshake(new_peer):
    peer = await new_peer().handshake(then=[b"early"])
    await until(lambda: peer.heard.pieces)
    assert (peer.heard.events, peer.heard.data) == (["made"], b"early")


async def test_connections_with_half_read_records_keep_their_own_bytes(new_peer):
    chance = random.Random(0)
    peers = [await new_peer(cut=lambda: chance.randint(1, 9000)).handshake() for _ in range(4)]
    await asyncio.gather(
        *(assert_carries_both_ways(peer, [chance.randbytes(100_000)]) for peer in peers)
    )


# Back-pressure.


async def test_writing_pauses_while_any_byte_is_unsent(peer):
    first, second = noise(MORE_THAN_THE_KERNEL_HOLDS), bytearray(b"second")
    peer.transport.write(b"small")
    assert (peer.heard.events, peer.transport.blocked_since) == (["made"], None)
    peer.transport.write(first)
    peer.transport.write(second)
    second[:] = b"reused"
    await some_turns()
    assert peer.heard.events == ["made", "pause"]
    assert peer.transport.get_write_buffer_size() > 0
    blocked = peer.transport.blocked_since

    await peer.receive(len(first) // 2)
    assert peer.heard.events == ["made", "pause"]
    assert peer.transport.blocked_since > blocked

    whole = b"small" + first + b"second"
    await peer.receive(len(whole))
    assert peer.received == whole
    assert peer.heard.events == ["made", "pause", "resume"]
    assert (peer.transport.get_write_buffer_size(), peer.transport.blocked_since) == (0, None)


async def test_reading_goes_on_while_writing_is_blocked(peer):
    answer = noise(MORE_THAN_THE_KERNEL_HOLDS)
    peer.transport.write(answer)
    await peer.send(peer.records(b"hello"))
    await until(lambda: peer.heard.pieces)
    assert (peer.heard.events, peer.heard.data) == (["made", "pause"], b"hello")
    await peer.receive(len(answer))
    assert peer.received == answer


async def test_paused_reading_holds_the_sender_back_and_loses_nothing(peer):
    upload = noise(MORE_THAN_THE_KERNEL_HOLDS)
    peer.transport.pause_reading()
    sending = asyncio.create_task(peer.send(peer.records(upload)))
    await until(peer.unread)
    await some_turns()
    assert not (sending.done() or peer.heard.pieces)
    peer.transport.resume_reading()
    await sending
    await until(lambda: sum(map(len, peer.heard.pieces)) >= len(upload))
    assert peer.heard.data == upload


# How the peer ends it.


@pytest.mark.parametrize("ending", ["close", "half close", "reset"])
@pytest.mark.parametrize("size", [5, RECORD_BYTES])
async def test_an_end_without_close_notify_is_an_error(peer, ending, size):
    await assert_carries_both_ways(peer, [noise(size)])
    if ending == "half close":
        peer.sock.shutdown(socket.SHUT_WR)
    else:
        peer.reset() if ending == "reset" else peer.sock.close()
    assert isinstance(await peer.heard.lost(), SSL.Error)
    assert peer.heard.events == ["made", "lost"]


async def test_a_stream_cut_at_any_byte_never_looks_complete(new_peer):
    for kept in itertools.count():
        peer = await new_peer().handshake()
        record = peer.records(b"hello")
        raw = record + peer.close_notify()
        await peer.send(raw[:kept])
        peer.sock.shutdown(socket.SHUT_WR)
        error = await peer.heard.lost()
        assert peer.heard.data == (b"hello" if kept >= len(record) else b""), kept
        assert (error is None) == ("eof" in peer.heard.events) == (kept == len(raw)), kept
        if kept == len(raw):
            break


async def test_a_reset_ends_a_blocked_write(peer):
    peer.transport.pause_reading()
    peer.transport.write(noise(MORE_THAN_THE_KERNEL_HOLDS))
    peer.reset()
    assert isinstance(await peer.heard.lost(), SSL.Error)
    assert peer.heard.events == ["made", "pause", "lost"]
    assert peer.transport.get_write_buffer_size() == 0


async def test_a_hang_up_can_be_noticed_while_reading_is_paused(peer):
    peer.transport.pause_reading()
    await peer.send(peer.records(b"unread"))
    await until(peer.unread)
    peer.transport.notice_hang_up()
    assert not peer.transport.is_closing()
    peer.sock.shutdown(socket.SHUT_WR)
    await until(lambda: peer.transport.notice_hang_up() or peer.transport.is_closing())
    assert isinstance(await peer.heard.lost(), ConnectionResetError)


# How the transport ends it.


@pytest.mark.parametrize(
    ("method", "seen", "clean"),
    [("close", "close_notify", True), ("abort", "cut", False), ("reset", "reset", False)],
)
async def test_both_sides_can_tell_how_it_was_ended(peer, method, seen, clean):
    await assert_carries_both_ways(peer)
    getattr(peer.transport, method)()
    peer.transport.write(b"too late")
    assert (await peer.receive(), peer.received) == (seen, b"hello")
    assert (await peer.heard.lost() is None) == clean


async def test_close_first_sends_what_is_unsent(peer):
    answer = noise(MORE_THAN_THE_KERNEL_HOLDS)
    peer.transport.write(answer)
    peer.transport.close()
    assert await peer.receive() == "close_notify"
    assert peer.received == answer
    assert await peer.heard.lost() is None


async def test_close_notify_waits_for_room_in_the_kernel(new_peer, monkeypatch):
    def unix_pair():  # which holds the same number of writes each time, as TCP does not
        pair = socket.socketpair()
        for sock in pair:
            sock.setblocking(False)
        return pair

    monkeypatch.setattr("tests.wire.peers.socket_pair", unix_pair)
    gauge, peer = await new_peer().handshake(), await new_peer().handshake()
    while gauge.transport.write(b"x") or "pause" not in gauge.heard.events:
        peer.transport.write(b"x")
    peer.transport.close()
    assert await peer.receive() == "close_notify"
    assert await peer.heard.lost() is None


async def test_lingering_lets_the_answer_reach_a_peer_that_is_still_sending(peer):
    peer.transport.write(b"refused")
    peer.transport.linger()
    await peer.send(peer.records(noise(MORE_THAN_THE_KERNEL_HOLDS)))
    assert (await peer.receive(), peer.received) == ("close_notify", b"refused")
    assert (peer.heard.events, peer.heard.pieces) == (["made"], [])
    peer.sock.close()
    assert await peer.heard.lost() is None


# Failures.


async def test_no_byte_of_a_corrupt_record_or_after_it_is_delivered(new_peer):
    # Of the five bytes of header, the last two are the length: a longer one just waits for more.
    for at in [0, 1, 2, *range(5, 5 + len(b"bad") + 17)]:
        peer = await new_peer().handshake()
        good, bad, later = (peer.records(text) for text in (noise(RECORD_BYTES), b"bad", b"later"))
        await peer.send(good + flipped(bad, at) + later)
        assert isinstance(await peer.heard.lost(), SSL.Error), at
        assert (peer.heard.data, peer.heard.events) == (noise(RECORD_BYTES), ["made", "lost"])


async def test_a_replayed_record_is_delivered_once(peer):
    await peer.send(peer.records(b"once") * 2)
    assert isinstance(await peer.heard.lost(), SSL.Error)
    assert peer.heard.data == b"once"


async def plain_http(peer):
    await peer.send(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")


async def half_a_handshake(peer):
    await peer.send(b"\x16\x03\x03\x01\x00\x01")
    peer.sock.shutdown(socket.SHUT_WR)


async def reset_at_once(peer):
    peer.reset()


async def corrupt_record(peer):
    await peer.handshake()
    await peer.send(flipped(peer.records(b"bad"), 6))


async def cut_record(peer):
    await peer.handshake()
    await peer.send(peer.records(b"cut")[:-1])
    peer.sock.shutdown(socket.SHUT_WR)


async def write_after_reset(peer):
    await peer.handshake()
    peer.transport.pause_reading()
    peer.reset()
    await until(lambda: peer.transport.write(b"x") or peer.transport.is_closing())


@pytest.mark.parametrize("failure", [plain_http, half_a_handshake, reset_at_once])
async def test_a_failed_handshake_is_lost_and_never_made(new_peer, failure):
    peer = new_peer()
    await failure(peer)
    assert isinstance(await peer.heard.lost(), SSL.Error)
    assert (peer.heard.events, peer.heard.pieces) == (["lost"], [])


async def test_tls_1_2_is_refused(new_peer, role, tmp_path):
    old = Contexts(tmp_path)
    old.theirs[role].maximum_version = ssl.TLSVersion.TLSv1_2
    peer = new_peer(contexts=old)
    with pytest.raises(ssl.SSLError, match="PROTOCOL"):
        await peer.handshake()
    await peer.send(peer.records())
    assert isinstance(await peer.heard.lost(), SSL.Error)
    assert peer.heard.events == ["lost"]


@pytest.mark.parametrize(
    "failure",
    [plain_http, half_a_handshake, reset_at_once, corrupt_record, cut_record, write_after_reset],
)
async def test_one_connections_failure_does_not_blame_the_next(new_peer, peer, failure):
    """OpenSSL has one error queue for all of a thread's connections."""
    record = peer.records(b"innocent")
    await peer.send(record[:3])
    culprit = new_peer()
    await failure(culprit)
    assert await culprit.heard.lost() is not None
    await peer.send(record[3:10])
    await peer.send(record[10:])
    await until(lambda: peer.heard.pieces or peer.transport.is_closing())
    assert (peer.heard.data, peer.heard.events) == (b"innocent", ["made"])
    peer.sock.shutdown(socket.SHUT_WR)
    assert (await peer.heard.lost()).args == (-1, "Unexpected EOF")  # its own cause, and no other
    await assert_carries_both_ways(await new_peer().handshake())
