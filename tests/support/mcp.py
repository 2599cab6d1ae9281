"""JSON-RPC by hand, and the official SDK, against a running manager."""

import contextlib
import http.client
import json

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.manager import encode_request

PATH = "/__privasys/mcp"
APPROVED = {"tollhouse/billing-approved": "5000 credits"}
MODERN = "2026-07-28"
ERAS = ["auto", "legacy"]


def message(method, params=None, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params or {}}


def tool_call(name="browse", arguments=None, meta=None, id=1, **more):
    params = {"name": name, "arguments": arguments or {}, "_meta": meta or {}, **more}
    return message("tools/call", params, id)


def envelope(version=MODERN, **capabilities):
    return {
        "io.modelcontextprotocol/protocolVersion": version,
        "io.modelcontextprotocol/clientCapabilities": capabilities,
    }


def routing(method="tools/call", name="browse", version=MODERN):
    return {"MCP-Protocol-Version": version, "Mcp-Method": method, "Mcp-Name": name}


def bearer(manager, subject="payer", **claims):
    return {"Authorization": f"Bearer {manager.token(subject, **claims)}"}


def post(manager, document, headers=None):
    """As the payer, unless `headers` has Authorization as None."""
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    given = bearer(manager) | {"Content-Type": "application/json"} | (headers or {})
    return manager.request("POST", PATH, {k: v for k, v in given.items() if v is not None}, body)


def result_of(manager, name="browse", arguments=None, meta=APPROVED, headers=None, **more):
    response = post(manager, tool_call(name, arguments, meta, **more), headers)
    assert response.status == 200, response.body
    result = response.json()["result"]
    assert result.get("_meta", {}).get("tollhouse/billing-charged") == response.charged
    return result


class Exchange:
    """A message as the payer, whose answer is read one message at a time, or not at all."""

    def __init__(self, manager, document, headers=None, host="localhost", path=PATH):
        accept = {"Accept": "application/json, text/event-stream"}
        given = bearer(manager) | accept | {"Content-Type": "application/json"} | (headers or {})
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        self._sock = manager.connect(host)
        sent = {name: value for name, value in given.items() if value is not None}
        self._sock.sendall(encode_request("POST", path, sent, body, host))
        self.response = http.client.HTTPResponse(self._sock, method="POST")

    def next(self):
        """None at the end."""
        response = self.response
        response.begin()
        if response.headers["Content-Type"] != "text/event-stream":
            return json.loads(response.read() or "null")
        line = response.readline()
        assert not line or (line.startswith(b"data: ") and response.readline() == b"\n")
        return json.loads(line.removeprefix(b"data: ") or "null")

    def rest(self):
        try:
            return list(iter(self.next, None))
        finally:
            self.hang_up()

    def result(self):
        return self.rest()[-1]["result"]

    def hang_up(self):
        self.response.close()
        self._sock.close()


def refusal(result):
    assert result["isError"] and "structuredContent" not in result
    return result["_meta"]["tollhouse/refusal"]


@contextlib.asynccontextmanager
async def sdk(manager, mode="auto", headers=None, path=PATH, **options):
    headers = bearer(manager) if headers is None else headers
    async with httpx2.AsyncClient(
        verify=manager.tls, headers=headers, trust_env=False, timeout=60
    ) as http:
        transport = streamable_http_client(manager.url + path, http_client=http)
        async with Client(transport, mode=mode, **options) as client:
            yield client
