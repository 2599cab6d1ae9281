"""Priced MCP calls against plain priced calls, and an MCP server's tool against an HTTP tool."""

import json
from functools import partial

from bench.rig import (
    ANSWER_BODY,
    LOAD_CORE,
    REQUEST_BODY,
    Door,
    Rig,
    free_port,
    median,
    print_table,
    side_by_side,
)
from tests.support.manager import Manager
from tests.support.mcp import APPROVED, PATH, bearer, envelope, routing, tool_call

ROUNDS = 3


def _nginx_as_mcp_server(rig: Rig, streams: bool) -> int:
    """It has sessions, and its result is what the HTTP tool's 1 KiB answer becomes over MCP."""
    port = free_port()
    result = {
        "content": [{"type": "text", "text": ANSWER_BODY}],
        "structuredContent": json.loads(ANSWER_BODY),
        "isError": False,
        "protocolVersion": "2025-11-25",  # so that it also answers initialize and server/discover
        "supportedVersions": ["2026-07-28"],
    }
    answer = json.dumps({"jsonrpc": "2.0", "id": "$http_id", "result": result})
    answer = answer.replace("\\", "\\\\")  # for nginx's own escapes
    kind = "application/json"
    if streams:
        kind, answer = "text/event-stream", f"event: message\\r\\ndata: {answer}\\r\\n\\r\\n"
    # Proxying to itself makes nginx read the body, and so find the id that it must repeat.
    servers = f"""map $request_body $id {{ '~"id":"([^"]+)"' $1; }}
        upstream self {{ server 127.0.0.1:{port}; keepalive 256; keepalive_requests 100000000; }}
        server {{
            listen 127.0.0.1:{port} backlog=4096;
            location = /mcp {{
                proxy_pass http://self/answer; proxy_http_version 1.1; proxy_set_header Id $id;
                proxy_pass_request_body off; proxy_set_header Content-Length "";
                proxy_set_header Connection ""; add_header Mcp-Session-Id $request_id;
            }}
            location = /answer {{ default_type {kind}; return 200 '{answer}'; }}
        }}"""
    rig.nginx(port, LOAD_CORE, servers)
    return port


def _call(rig: Rig, modern: bool, manager: Manager) -> None:
    headers = bearer(manager) | {"Content-Type": "application/json"} | (routing() if modern else {})
    call = tool_call("browse", json.loads(REQUEST_BODY), APPROVED | (envelope() if modern else {}))
    rig.wrk(Door.of(manager), PATH, headers, body=json.dumps(call).encode(), seconds=1, paid=True)


def against_an_http_tool() -> None:
    tools, rows = [{"name": "browse", "x-privasys": {"price": {"credits": 5000}}}], []
    with Rig() as rig:
        plain = rig.manager()
        for form, streams in (("JSON", False), ("Events", True)):
            server = rig.manager(tools, app_port=_nginx_as_mcp_server(rig, streams), mcp="/mcp")
            for era, modern in (("In a session", False), ("2026-07-28", True)):
                http, mcp = side_by_side([plain, server], partial(_call, rig, modern), 4)
                rows.append([era, form, f"{http:.0f}", f"{mcp:.0f}", f"{mcp / http:.2f}"])
    print_table(["MCP call", "The server answers", "HTTP tool, CPU µs", "MCP app", "Ratio"], rows)


def against_plain_calls() -> None:
    with Rig() as rig:
        manager = rig.manager()
        signed_in = bearer(manager) | {"Content-Type": "application/json"}
        rows = []
        for size, body in (
            ("256 B", REQUEST_BODY),
            ("64 KiB", json.dumps({"url": "x" * 65_525}).encode()),
        ):

            def message(meta: object, body: bytes = body) -> bytes:
                return json.dumps(tool_call("browse", json.loads(body), meta)).encode()

            loads = {
                "Plain": ("/browse", signed_in | manager.approval(), body),
                "MCP, handshake era": (PATH, signed_in, message(APPROVED)),
                "MCP, 2026-07-28": (PATH, signed_in | routing(), message(APPROVED | envelope())),
            }
            rounds = [
                [
                    rig.wrk(Door.of(manager), path, headers, body=sent, seconds=2, paid=True)
                    for path, headers, sent in loads.values()
                ]
                for _ in range(ROUNDS)
            ]
            runs = [median(each) for each in zip(*rounds, strict=True)]
            for name, run in zip(loads, runs, strict=True):
                ratio = run.rate / runs[0].rate
                rows.append([name, size, f"{run.rate:,.0f}", f"{ratio:.2f}", f"{run.cpu_us:.0f}"])
    print_table(["Priced call", "Arguments", "Calls/s", "Against plain", "CPU µs a call"], rows)


if __name__ == "__main__":
    against_plain_calls()
    against_an_http_tool()
