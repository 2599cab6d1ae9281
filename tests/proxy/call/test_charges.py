"""Each way that an approved call can end, and what it costs."""

import contextlib
import errno
import http.client
import os
import socket
import struct
import threading

import pytest

from tests.support.manager import encode_request, eventually, read_response

FIN_WAIT1 = 4  # the TCP state until the other end has had our close


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def manager_options(request):
    return {"workers": request.param, "limits": {"stall_seconds": 2, "first_byte_seconds": 3}}


def closing_after(data):
    def script(seen):
        seen.send(data)
        seen.close()

    return script


def fees_at_rest(manager):
    manager.settle_down()
    return len(manager.fees())


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 204 No Content\r\n\r\n",
        b"HTTP/1.1 299 \r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nends with a clean close",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
        b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n",
    ],
)
def test_a_complete_2xx_costs_one_fee(manager, answer):
    manager.app.script = closing_after(answer)
    assert manager.pay().charged == "5000 credits"
    assert len(manager.fees()) == 1


@pytest.mark.parametrize("status", [302, 304, 402, 404, 500])
def test_any_other_status_is_relayed_and_free(manager, status):
    headers = [(b"Location", b"/free")]
    manager.app.script = lambda seen: seen.answer(status, b"", headers)
    answer = manager.pay()
    assert (answer.status, answer.charged, answer.code) == (status, None, None)
    assert answer.headers["X-Billing-Call-Id"] is None
    assert (len(manager.app.requests), manager.fees()) == (1, [])


@pytest.mark.parametrize("method", ["GET", "PUT"])
@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"garbage\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 999 Odd\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\nx",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 1_000_000 + b"\r\n\r\n",
    ],
    ids=range(8),
)
def test_no_usable_answer_is_a_502_and_never_a_resend(manager, method, answer):
    manager.pay("/free")  # a pooled connection is what tempts a proxy to resend
    manager.app.script = closing_after(answer)
    refused = manager.pay(method=method, body=b"")
    assert (refused.status, refused.body) == (502, b"upstream unavailable\n")
    assert (len(manager.app.requests), manager.fees()) == (2, [])


def test_an_answer_sent_twice_never_reaches_the_next_caller(manager):
    one = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n"
    manager.app.script = lambda seen: seen.send(one + b"first" + one + b"extra")
    assert [manager.pay().body for _ in range(3)] == [b"first"] * 3


def test_an_app_that_never_answers_is_a_504(manager):
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    assert manager.pay().status == 504
    assert manager.fees() == []


def test_a_caller_who_leaves_before_the_head_pays_nothing_and_cancels_the_call(manager):
    cancelled = threading.Event()
    manager.app.script = lambda seen: (seen.wait_for_hang_up(), cancelled.set())
    before = manager.metric("tollhouse_abandoned_calls_total")
    with manager.begin():
        eventually(lambda: manager.app.requests)
    assert cancelled.wait(30)
    assert fees_at_rest(manager) == 0
    assert manager.metric("tollhouse_abandoned_calls_total") == before + 1


def reset(seen):
    seen.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    seen.stream.close()
    seen.sock.close()


@pytest.mark.parametrize(
    ("start", "ending"),
    [
        (b"Content-Length: 9\r\n\r\npart", lambda seen: seen.close()),
        (b"Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n", lambda seen: seen.close()),
        (b"Transfer-Encoding: chunked\r\n\r\n4\r\npart\r\n", lambda seen: seen.send(b"zz\r\n")),
        (b"Transfer-Encoding: chunked\r\n\r\n", lambda seen: seen.wait_for_hang_up()),
        (b"\r\npart", reset),
    ],
    ids=["short", "no last chunk", "bad chunk", "stall", "reset"],
)
def test_a_2xx_that_the_app_breaks_off_is_free_and_never_looks_complete(manager, start, ending):
    head_read = threading.Event()

    def script(seen):
        seen.send(b"HTTP/1.1 200 OK\r\n" + start)
        head_read.wait(30)
        ending(seen)

    manager.app.script = script
    with manager.begin() as sock:
        answer = http.client.HTTPResponse(sock)
        answer.begin()
        head_read.set()
        assert answer.headers["X-Billing-Charged"] == "5000 credits"
        with pytest.raises((http.client.IncompleteRead, OSError)):
            answer.read()
        answer.close()
    assert fees_at_rest(manager) == 0


def endless(seen):
    seen.start_stream()
    for _ in range(100_000):
        seen.chunk(bytes(10_000))


@pytest.mark.parametrize("script", [endless, lambda seen: seen.start_stream()])
def test_a_caller_who_hangs_up_after_a_2xx_head_pays(manager, script):
    manager.app.script = script
    with manager.begin() as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
    assert fees_at_rest(manager) == 1


def test_a_caller_who_stops_reading_pays(manager):
    manager.app.script = endless
    with manager.begin():
        eventually(manager.fees)
    assert fees_at_rest(manager) == 1


def test_a_caller_who_spoils_the_upload_after_a_2xx_head_pays(manager):
    manager.app.reads_body = False
    manager.app.script = lambda seen: (seen.start_stream(), seen.wait_for_hang_up())
    with manager.begin(headers={"Transfer-Encoding": "chunked"}, body=b"") as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        sock.sendall(b"zz\r\n")
        eventually(manager.fees)
    assert fees_at_rest(manager) == 1


def test_a_pull_sees_every_call_answered_before_it(manager):
    for expected in range(1, 21):
        with manager.begin() as sock:
            read_response(sock)
            assert len(manager.fees()) == expected


@pytest.mark.parametrize(
    "behind",
    [encode_request("GET", "/free") * 40, encode_request("POST", "/free", body=bytes(150_000))],
    ids=["many requests", "an upload"],
)
def test_leaving_is_noticed_even_while_we_have_stopped_reading(manager, behind):
    left = threading.Event()
    manager.app.script = lambda seen: (left.wait(30), seen.answer())
    with manager.begin() as sock:
        eventually(lambda: manager.app.requests)
        sock.sendall(behind)
        sock.shutdown(socket.SHUT_WR)
        eventually(lambda: sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != FIN_WAIT1)
        left.set()
        assert fees_at_rest(manager) == 0


def unstated_length(seen):
    seen.send(b"HTTP/1.0 200 OK\r\n\r\npart")


def test_a_stream_that_an_unload_cuts_is_free_and_never_looks_complete(deploy):
    manager = deploy(limits={"drain_seconds": 0.2})
    manager.app.script = unstated_length
    with manager.begin() as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        manager.admin("DELETE", "/api/v1/containers/browser")
        with contextlib.suppress(OSError):
            manager.app.requests[0].close()
        assert not sock.makefile("rb").read().endswith(b"0\r\n\r\n")
    assert fees_at_rest(manager) == 0


def test_an_http_1_0_stream_that_a_shutdown_cuts_is_reset(deploy):
    manager = deploy(limits={"drain_seconds": 0.2})
    manager.app.script = unstated_length
    with manager.connect() as sock, socket.socket(fileno=os.dup(sock.fileno())) as raw:
        sock.sendall(b"GET /free HTTP/1.0\r\nHost: localhost\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 200"
        manager.stop()
        assert raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET
