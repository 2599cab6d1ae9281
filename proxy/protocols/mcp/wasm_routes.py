"""The two plain routes by which Privasys's Wasm runtime offers tools. They are not JSON-RPC."""

from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tollhouse.manifest.mcp_catalogue import Catalogue, object_schema
from tollhouse.manifest.routes import decoded_path, route_key
from tollhouse.manifest.served import tool_document
from tollhouse.proxy.call.calls import Calls
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal, method_not_allowed
from tollhouse.proxy.core.exchange import Alias, Backend, Reply, ReplyFilter, Request
from tollhouse.proxy.protocols.wasm_rpc import Rpc
from tollhouse.wire.headers import JSON, NO_STORE, Headers, without_length

_TOOLS = "/api/v1/mcp/tools"


def is_tools_route(key: str) -> bool:
    return key == _TOOLS or key.startswith(_TOOLS + "/")


class WasmRoutes:
    def __init__(self, catalogue: Catalogue, calls: Calls) -> None:
        self._tools = {tool.name: tool for tool in catalogue.tools.values()}
        self._calls = calls
        listing = [
            {"name": name, "input_schema": object_schema(tool)}
            | {k: v for k, v in tool_document(tool).items() if k in ("description", "x-privasys")}
            for name, tool in self._tools.items()
        ]
        self._listing = msgspec.json.encode({"tools": listing}) + b"\n"

    async def serve(
        self, app: App, backend: Backend, rpc: Rpc, key: str, request: Request, reply: Reply
    ) -> None:
        """Raises Refusal."""
        if key == _TOOLS:
            if request.method not in ("GET", "HEAD"):
                raise method_not_allowed("GET", "HEAD")
            await reply.send(200, [JSON, NO_STORE], self._listing)
            return
        tool = self._tools.get(decoded_path(request.path).removeprefix(_TOOLS + "/"))
        if tool is None:
            raise Refusal(404, "not_found", f"no such tool; GET {_TOOLS} lists them")
        if request.method != "POST":
            raise method_not_allowed("POST")
        request.context.alias = Alias(request.target, _BareValue)
        request.target = request.path = tool.endpoint
        key = route_key(tool.endpoint)
        # The body is a model's arguments, so this keeps /rpc from looking there for an approval.
        request.fields.setdefault(b"x-billing-approved", b"")
        gate = partial(self._calls.serve, app, backend, key, request, reply)
        await rpc.serve(key, request, reply, gate)


class _Returned(Struct):
    value: Raw


class _Envelope(Struct):
    returns: list[_Returned] | None = None
    error: Any = None


class _BareValue(ReplyFilter):
    """A function's answer is always whole."""

    async def send(
        self, status: int, headers: Headers, body: bytes, more: bool = False, reason: bytes = b""
    ) -> None:
        envelope = msgspec.json.decode(body, type=_Envelope)
        if envelope.returns is None:
            status, body = 400, msgspec.json.encode({"error": envelope.error})
        else:
            body = bytes(envelope.returns[0].value) if envelope.returns else b"{}"
        await self._inner.send(status, without_length(headers), body + b"\n")
