"""No caller can use up the connections or the memory that another needs."""

import contextlib
import socket
import time

import pytest

from tests.support.crowds import abandon, slow_when_asked, unfinished, with_other_app
from tests.support.manager import encode_request, eventually, read_response
from tests.support.mcp import APPROVED, post, tool_call

LIMIT = 40


@pytest.fixture
def crowded(deploy):
    return with_other_app(deploy, limits={"connections": LIMIT, "drain_seconds": 0.1})


def everyone_else_is_served(manager):
    for host in ("localhost", "other.test"):
        assert manager.request("POST", "/browse", manager.approval(), host=host).status == 200
    assert manager.request("GET", "/healthz", host="127.0.0.1").status == 200
    assert manager.feed()["epoch"]
    return True


def test_abandoned_keyed_calls(crowded):
    slow_when_asked(crowded)
    hog = crowded.approval(subject="hog")
    for number in range(LIMIT - 2):
        abandon(crowded, hog | {"Idempotency-Key": number})
    refused = []
    for number in range(LIMIT, 3 * LIMIT):
        with crowded.connect() as sock, contextlib.suppress(TimeoutError):
            sock.sendall(encode_request("POST", "/browse?slow", hog | {"Idempotency-Key": number}))
            sock.settimeout(30 if refused else 0.5)
            refused.append(read_response(sock).code)
    assert set(refused) == {"too_many_calls"}
    assert everyone_else_is_served(crowded)
    assert crowded.metric("tollhouse_connections") <= LIMIT + 2
    assert crowded.metric("tollhouse_share_full_total", share="connections", action="refused")
    assert eventually(lambda: crowded.logged("share_full"))[0]["share"] == "connections"


def test_silent_sockets_from_the_same_address_as_everyone_else(crowded):
    with contextlib.ExitStack() as stack:
        for _ in range(10 * LIMIT):
            stack.enter_context(socket.create_connection(("127.0.0.1", crowded.port)))
        assert everyone_else_is_served(crowded)
        assert crowded.metric("tollhouse_connections") <= 66
        assert crowded.metric("tollhouse_share_full_total", share="handshakes", action="cut") > 300


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
@pytest.mark.parametrize("source", ["127.0.0.1", "127.0.0.2"])
def test_connections_that_say_nothing_after_their_handshake(crowded, host, source):
    def served():
        with contextlib.suppress(OSError):
            return everyone_else_is_served(crowded)

    with contextlib.ExitStack() as stack:
        for _ in range(2 * LIMIT):
            with contextlib.suppress(OSError):
                stack.enter_context(crowded.connect(host, source))
        # From one address, they cannot be told from a newcomer until they have idled a while.
        assert eventually(served, 8) if source == "127.0.0.1" else served()


def test_a_strangers_slow_calls_are_cut_once_the_reserve_is_used(crowded):
    slow_when_asked(crowded)
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(crowded.connect()) for _ in range(LIMIT)]
        for sock in slow:
            sock.sendall(encode_request("GET", "/free?slow"))
        eventually(lambda: len(crowded.app.requests) == LIMIT)
        for _ in range(LIMIT // 2):
            sock = stack.enter_context(crowded.connect("other.test"))
            sock.sendall(encode_request("POST", "/browse", crowded.approval(), host="other.test"))
            assert read_response(sock).status == 200
        assert read_response(slow[0]).code == "too_many_calls"


def test_filling_the_connections_makes_no_stream_free(crowded):
    crowded.app.script = lambda seen: seen.start_stream() if "?" in seen.target else seen.answer()
    with contextlib.ExitStack() as stack:
        for _ in range(LIMIT):
            sock = stack.enter_context(crowded.begin("/browse?s", crowded.approval(subject="hog")))
            assert sock.recv(12) == b"HTTP/1.1 200"
        assert everyone_else_is_served(crowded)
        for number in range(LIMIT):
            with contextlib.suppress(OSError):
                stack.enter_context(crowded.connect(source=f"127.0.1.{number + 1}"))
    crowded.settle_down()
    assert sum(fee["caller_sub"] == "hog" for fee in crowded.fees()) == LIMIT


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"], ids=["idle", "slow"])
def test_a_stranger_cannot_sit_on_the_reserve_behind_paid_streams(crowded, host):
    def served():
        with contextlib.suppress(OSError):
            return everyone_else_is_served(crowded)

    crowded.app.script = lambda seen: seen.start_stream() if "?" in seen.target else seen.answer()
    with contextlib.ExitStack() as stack:
        for _ in range(LIMIT):
            sock = stack.enter_context(crowded.begin("/browse?s", crowded.approval(subject="hog")))
            assert sock.recv(12) == b"HTTP/1.1 200"
        for _ in range(LIMIT // 2):
            with contextlib.suppress(OSError):
                sock = stack.enter_context(crowded.connect(host, "127.0.0.2"))
                target = "/free?s" if host == "localhost" else "/healthz"
                sock.sendall(encode_request("GET", target, host=host))
                sock.recv(12)
        assert eventually(served, 8)


def test_strangers_who_read_nothing_do_not_hold_up_the_management_api(deploy):
    manager = deploy()
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            raw = socket.socket()
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 200)
            raw.connect(("127.0.0.1", manager.port))
            sock = stack.enter_context(manager.tls.wrap_socket(raw, server_hostname="127.0.0.1"))
            sock.settimeout(0.5)
            with contextlib.suppress(OSError):
                sock.sendall(encode_request("GET", "/x", host="127.0.0.1") * 2500)
        eventually(lambda: manager.logged("request"))
        answered = -1
        while answered < (answered := len(manager.logged("request"))):
            time.sleep(0.5)
        assert 0 < answered < 5000
        assert manager.request("GET", "/readyz", host="127.0.0.1").status == 401


@pytest.mark.parametrize("signed_in", [False, True])
def test_mcp_uploads_that_never_finish(deploy, signed_in):
    manager = deploy(limits={"buffered_bytes": 12_000_000})
    headers = {"Content-Type": "application/json"}
    if signed_in:
        headers["Authorization"] = f"Bearer {manager.token('hog')}"
    upload = encode_request("POST", "/__privasys/mcp", headers, bytes(1_000_000))
    with unfinished(manager, upload, 32) as waiting:
        assert 1 <= len(waiting()) <= 4
        for _ in range(3):
            answer = post(manager, tool_call(arguments={"text": "x" * 500_000}, meta=APPROVED))
            assert answer.charged == "5000 credits"
    assert manager.metric("tollhouse_refusals_total", code="app_busy") >= 28


def test_a_keyed_stream_that_there_is_no_memory_to_copy_still_arrives(deploy):
    manager = deploy(limits={"buffered_bytes": 100_000})
    manager.app.script = lambda seen: seen.answer(body=bytes(900_000))
    assert len(manager.pay(headers={"Idempotency-Key": "k"}).body) == 900_000
    assert manager.pay(headers={"Idempotency-Key": "k"}).status == 409
    assert len(manager.fees()) == 1
