"""What a call holds is in proportion to its bytes, and within the budget."""

import contextlib
import json
import re
import socket
import threading
from pathlib import Path

import pytest

from tests.support.manager import encode_request, eventually, tool
from tests.support.mcp import PATH, message, refusal, result_of, tool_call

JSON = {"Content-Type": "application/json"}
NESTED = "[" + ",".join(['{"":' * 55 + "0" + "}" * 55] * 880) + "]"


def resident_bytes(manager):
    status = Path(f"/proc/{manager.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024


@contextlib.contextmanager
def unread(manager, request, count):
    """Sends it that many times, and reads too little for the kernel to take a long answer."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            plain = socket.socket()
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            plain.settimeout(60)
            plain.connect(("127.0.0.1", manager.port))
            sock = stack.enter_context(manager.tls.wrap_socket(plain, server_hostname="localhost"))
            sock.sendall(request)
            sock.recv(1)
        yield


@pytest.mark.parametrize(
    "more",
    [
        {"meta": {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": "@"}}}},
        {"inputResponses": {"approve": "@"}},
    ],
)
def test_a_waiting_call_keeps_nothing_decoded(deploy, more):
    manager = deploy()
    go_on = threading.Event()
    manager.app.script = lambda seen: (go_on.wait(60), seen.answer())
    body = json.dumps(tool_call("free", **more)).replace('"@"', NESTED).encode()
    before = resident_bytes(manager)
    with contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        for _ in range(20):
            stack.enter_context(manager.begin(PATH, JSON, body))
        eventually(lambda: len(manager.app.requests) == 20)
        assert resident_bytes(manager) - before < 20 * 12 * len(body)


@pytest.mark.parametrize(
    ("target", "body"),
    [("/browse", b"{}"), (PATH, json.dumps(tool_call()).encode())],
    ids=["plain", "mcp"],
)
def test_a_replay_without_room_is_refused_and_stays_kept(deploy, target, body):
    manager = deploy(limits={"buffered_bytes": 8_000_000})
    manager.app.script = lambda seen: seen.answer(body=b"x" * 1_000_000)
    headers = manager.approval() | JSON | {"Idempotency-Key": "k"}

    def ask():
        return manager.request("POST", target, headers, body)

    assert ask().charged == "5000 credits"
    with unread(manager, encode_request("POST", target, headers, body), 5):
        assert manager.metric("tollhouse_share_full_total") == 3
        assert b"app_busy" in ask().body
    eventually(lambda: b"x" * 1_000_000 in ask().body)
    assert len(manager.fees()) == len(manager.app.requests) == 1


def test_a_result_counts_as_encoded_before_its_fee_is_due(deploy):
    manager = deploy(limits={"buffered_bytes": 8_000_000})
    manager.app.script = lambda seen: seen.answer(body=bytes(1_000_000))
    assert refusal(result_of(manager)) == "app_busy"
    assert manager.fees() == []


def test_unread_tool_lists_are_counted(deploy):
    tools = [tool(f"t{n}") | {"description": "d" * 900} for n in range(700)]
    manager = deploy(manifest={"tools": tools}, limits={"buffered_bytes": 1_000_000})
    body = json.dumps(message("tools/list")).encode()
    with unread(manager, encode_request("POST", PATH, JSON, body), 4):
        assert manager.metric("tollhouse_refusals_total", code="app_busy") == 3
    eventually(lambda: manager.request("POST", PATH, JSON, body).status == 200)
