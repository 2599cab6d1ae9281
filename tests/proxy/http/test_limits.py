"""Each limit gives a clear refusal, and what is just inside it passes."""

import contextlib
import socket
import threading
import time
from pathlib import Path

import pytest

from tests.support.manager import encode_request, eventually, read_response


@pytest.fixture(scope="module")
def impatient(module_deploy):
    seconds = {f"{name}_seconds": 1 for name in ("handshake", "head", "idle", "stall")}
    return module_deploy(limits={"body_bytes": 100_000, **seconds})


def is_closed(sock):
    with contextlib.suppress(ConnectionError):
        return sock.recv(1) == b""
    return True


@pytest.mark.parametrize(
    ("target", "headers", "status"),
    [
        ("/free", {"X": "a" * 32_000}, 200),
        ("/free", {"X": "a" * 33_000}, 431),
        ("/free", {f"X{n}": "a" * 1000 for n in range(40)}, 431),
        ("/free", {f"X{n}": "a" * 8000 for n in range(90)}, 431),
        ("/free?" + "a" * 40_000, {}, 431),
        ("/free", {f"X{n}": "a" for n in range(99)}, 200),
        ("/free", {f"X{n}": "a" for n in range(100)}, 431),
        ("/free", {"Content-Length": 2**30 + 1}, 413),
    ],
    ids=range(8),
)
def test_the_size_of_a_request(manager, target, headers, status):
    assert manager.request("POST", target, headers).status == status
    assert len(manager.app.requests) == (status == 200)


def test_a_head_that_never_ends_is_refused_by_size(manager):
    with manager.connect() as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nX:" + b" " * 100_000)
        assert read_response(sock).status == 431


def test_a_chunked_body_is_cut_off_at_the_limit(impatient):
    with impatient.begin(headers={"Transfer-Encoding": "chunked"}, body=b"") as sock:
        sock.sendall((b"2710\r\n" + bytes(10_000) + b"\r\n") * 11 + b"0\r\n\r\n")
        assert read_response(sock).status == 413
    assert impatient.fees() == []


def test_a_silent_handshake_an_idle_connection_and_a_stalled_upload_are_closed(impatient):
    with (
        socket.create_connection(("127.0.0.1", impatient.port), 30) as unshaken,
        impatient.connect() as silent,
        impatient.begin("/free") as idle,
        impatient.begin(headers={"Content-Length": 10}, body=b"") as stalled,
    ):
        assert read_response(idle).status == 200
        assert all(map(is_closed, (unshaken, silent, idle, stalled)))
    assert impatient.fees() == []


def test_dribbling_does_not_extend_the_head_deadline(impatient):
    with impatient.connect() as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nX: ")
        sock.settimeout(0.1)
        for _ in range(300):
            sock.sendall(b"a")
            with contextlib.suppress(TimeoutError):
                assert sock.recv(12) == b"HTTP/1.1 408"
                return
    pytest.fail("the head was never refused")


def test_a_stream_that_keeps_moving_has_no_total_deadline(impatient):
    def script(seen):
        seen.start_stream()
        for _ in range(25):
            seen.chunk(b".")
            time.sleep(0.1)
        seen.chunk(b"")

    impatient.app.script = script
    assert impatient.request("GET", "/free").body == b"." * 25
    impatient.app.reset()


def test_connections_past_the_limit_are_closed_at_once(deploy):
    manager = deploy(limits={"connections": 3})
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(manager.connect())
        with pytest.raises(OSError):
            manager.connect()
    eventually(lambda: answers(manager))


def answers(manager):
    with contextlib.suppress(OSError):
        return manager.pay().status == 200


def test_an_app_that_does_not_accept_is_a_502(deploy):
    with contextlib.ExitStack() as stack:
        # Once its queue is full, the kernel ignores further attempts to connect.
        full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(full.getsockname()))
        upstream = f"http://127.0.0.1:{full.getsockname()[1]}"
        manager = deploy(load={"upstream": upstream}, limits={"connect_seconds": 0.3})
        assert manager.pay().code == "app_unreachable"


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_calls_finish_and_cuts_those_that_will_not(deploy, workers):
    manager = deploy(workers=workers, limits={"drain_seconds": 3})
    finish = threading.Event()

    def script(seen):
        if seen.target == "/browse?endless":
            seen.start_stream()
        else:
            finish.wait(30)
            seen.answer()

    manager.app.script = script
    with manager.begin() as slow, manager.begin("/browse?endless") as endless:
        eventually(lambda: len(manager.app.requests) == 2)
        with manager.connect() as idle:
            idle.sendall(encode_request("GET", "/__privasys/manifest"))
            read_response(idle)
            manager.process.terminate()
            assert is_closed(idle)
        finish.set()
        paid = read_response(slow)
        assert manager.process.wait(60) == 0
        assert not endless.makefile("rb").read().endswith(b"0\r\n\r\n")
    manager.start()
    assert [fee["call_id"] for fee in manager.fees()] == [paid.headers["X-Billing-Call-Id"]]


def resident_megabytes(manager):
    return int(Path(f"/proc/{manager.process.pid}/statm").read_text().split()[1]) * 4096 / 1e6


def test_a_finished_requests_body_is_not_held(deploy):
    manager = deploy()
    junk = encode_request(
        "POST", "/__privasys/mcp", {"Content-Type": "application/json"}, bytes(4_000_000)
    )
    before = resident_megabytes(manager)
    with contextlib.ExitStack() as stack:
        for number in range(60):
            sock = stack.enter_context(manager.connect())
            sock.sendall(junk)
            assert read_response(sock).status == 400
            if number % 2:
                sock.close()
        assert resident_megabytes(manager) - before < 50


def test_pipelined_bodies_wait_in_the_kernel(deploy):
    manager = deploy(limits={"drain_seconds": 0.1})
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    before = resident_megabytes(manager)
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            sock = stack.enter_context(manager.begin("/free"))
            sock.settimeout(0.2)
            with contextlib.suppress(TimeoutError):
                sock.sendall(encode_request("POST", "/free", body=bytes(250_000)) * 31)
        assert resident_megabytes(manager) - before < 25
