"""Whose a break is, when the app gives up on a caller who has held it up."""

import contextlib
import http.client
import shutil
import signal
import socket
import struct
import subprocess
import threading
import time

import pytest

from tests.support.manager import eventually, read_response
from tests.support.shared import unavailable
from tollhouse.proxy.rules.charge import UNREAD_SECONDS, UPLOAD_WAIT_SECONDS


@pytest.fixture(scope="module")
def manager_options():
    return {"limits": {"stall_seconds": 30}}


def fees_at_rest(manager):
    manager.settle_down()
    return len(manager.fees())


def read_to_break(sock):
    with contextlib.suppress(OSError):
        while sock.recv(1 << 20):
            pass


def take_result_and_wait(manager, then):
    """Declares 100 bytes, sends 5, and takes what the app makes of them."""

    def script(seen):
        seen.start_stream()
        seen.chunk(seen.stream.read(5))
        then(seen)

    manager.app.reads_body, manager.app.script = False, script
    with manager.begin(headers={"Content-Length": 100}, body=b"") as sock:
        sock.sendall(b"12345")
        received = b""
        while b"12345" not in received:
            received += sock.recv(1000)
        read_to_break(sock)


def test_an_upload_that_never_ends_is_charged_whichever_timer_fires(deploy):
    manager = deploy(limits={"stall_seconds": 0.4})
    for _ in range(12):
        take_result_and_wait(manager, lambda seen: seen.wait_for_hang_up())
    assert fees_at_rest(manager) == 12


def test_so_is_one_that_the_app_gives_up_on(manager):
    take_result_and_wait(manager, lambda seen: (time.sleep(5 * UPLOAD_WAIT_SECONDS), seen.close()))
    assert fees_at_rest(manager) == 1


def test_even_if_it_writes_an_error_into_its_stream(manager):
    error = b"HTTP/1.1 408 Request Timeout\r\n\r\n"
    take_result_and_wait(
        manager, lambda seen: (time.sleep(5 * UPLOAD_WAIT_SECONDS), seen.send(error))
    )
    assert fees_at_rest(manager) == 1


def test_but_not_if_we_stop_the_app(deploy):
    manager = deploy(limits={"drain_seconds": 0.5})
    take_result_and_wait(manager, lambda _: manager.admin("DELETE", "/api/v1/containers/browser"))
    assert fees_at_rest(manager) == 0


@pytest.fixture
def nginx(tmp_path):
    """Serves 200 MB at /browse, and gives up on a reader who pauses. Its port and its log."""
    if not (program := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        unavailable("this test needs nginx")
    with (tmp_path / "browse").open("wb") as file:
        file.truncate(200_000_000)
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid {tmp_path}/pid; error_log {tmp_path}/log info;
        events {{}}
        http {{
            {" ".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)}
            access_log off; send_timeout {UNREAD_SECONDS + 1:.0f}s;
            server {{ listen 127.0.0.1:{port}; root {tmp_path}; }}
        }}"""
    )
    with subprocess.Popen([program, "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as process:
        eventually((tmp_path / "pid").exists)
        yield port, tmp_path / "log"
        process.terminate()


def test_a_reader_who_outwaits_the_apps_send_timeout_pays(deploy, nginx):
    port, log = nginx
    manager = deploy(load={"upstream": f"http://127.0.0.1:{port}"})
    with manager.begin(method="GET", body=b"") as sock:
        answer = http.client.HTTPResponse(sock)
        answer.begin()
        answer.read(100_000_000)
        eventually(lambda: "timed out" in log.read_text())
        with pytest.raises((http.client.IncompleteRead, OSError)):
            answer.read()
        answer.close()
    assert fees_at_rest(manager) == 1


@pytest.mark.parametrize("further_pieces", [0, 10])
def test_a_pause_that_the_app_outlived_does_not_make_its_later_crash_the_callers(
    manager, further_pieces
):
    caught_up = threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(bytes(30_000_000) + b"end")
        caught_up.wait(30)
        for _ in range(further_pieces):
            time.sleep(0.15)
            seen.chunk(b".")
        time.sleep(0 if further_pieces else 1.5)
        seen.close()

    manager.app.script = script
    with manager.begin() as sock:
        time.sleep(UNREAD_SECONDS + 1)
        received = b""
        while b"end" not in received:
            received = received[-2:] + sock.recv(1 << 20)
        caught_up.set()
        read_to_break(sock)
    assert fees_at_rest(manager) == 0


@pytest.mark.parametrize("framing", [b"Content-Length: 9\r\n", b""])
def test_an_app_that_refuses_an_upload_and_closes_is_heard(manager, framing):
    def script(seen):
        seen.stream.read(100_000)
        seen.send(b"HTTP/1.1 413 Too Large\r\n%b\r\ntoo large" % framing)
        seen.stream.close()
        seen.sock.close()

    manager.app.reads_body, manager.app.script = False, script
    for _ in range(30):
        with manager.begin(body=bytes(4_000_000)) as sock:
            answer = read_response(sock)
        assert (answer.status, answer.body) == (413, b"too large")
    assert manager.fees() == []


def test_padding_that_the_app_never_reads_does_not_make_its_answer_free(manager):
    def script(seen):
        seen.send(b"HTTP/1.0 200 OK\r\n\r\npart")
        time.sleep(0.15)
        seen.send(b" and the end")
        seen.sock.shutdown(socket.SHUT_WR)
        seen.stream.close()
        seen.sock.close()

    manager.app.reads_body, manager.app.script = False, script
    for _ in range(8):
        with manager.begin(headers={"Content-Length": 30_000_000}, body=b"") as sock:
            with contextlib.suppress(OSError):
                sock.sendall(bytes(30_000_000))
            assert read_response(sock).body == b"part and the end"
    assert fees_at_rest(manager) == 8


def test_a_reset_behind_unread_bytes_cancels_the_call(deploy):
    manager, cancelled = deploy(), threading.Event()
    manager.app.reads_body = False
    manager.app.script = lambda seen: (seen.wait_for_hang_up(), cancelled.set())
    with manager.begin(headers={"Content-Length": 1_000_000}, body=b"") as sock:
        eventually(lambda: manager.app.requests)
        manager.process.send_signal(signal.SIGSTOP)  # so that both are there at the next look
        sock.sendall(b"more")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    manager.process.send_signal(signal.SIGCONT)
    assert cancelled.wait(10)
