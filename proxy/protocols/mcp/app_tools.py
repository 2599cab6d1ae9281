"""The tools of an app that is itself an MCP server, and the plain route to each."""

from functools import partial

import msgspec

from tollhouse.manifest.mcp_catalogue import Catalogue
from tollhouse.manifest.mcp_paths import escaped_path, tool_named_by
from tollhouse.manifest.model import Tool
from tollhouse.proxy.backends.http.pool import HttpTarget
from tollhouse.proxy.backends.mcp.channel import Address, OnProgress
from tollhouse.proxy.backends.mcp.client import McpClient
from tollhouse.proxy.backends.mcp.sessions import Sessions
from tollhouse.proxy.backends.mcp.tool_call import ToolCall
from tollhouse.proxy.call.calls import Calls
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Backend, Reply, Request
from tollhouse.proxy.core.shares.heavy_work import json_weight
from tollhouse.wire.strict_json import read_outline


class AppTools:
    def __init__(
        self,
        app: App,
        backend: Backend,
        catalogue: Catalogue,
        calls: Calls,
        sessions: Sessions,
        result_bytes: int,
    ) -> None:
        # By default the SDKs' servers answer to no name but this, against DNS rebinding.
        port = app.target.port if isinstance(app.target, HttpTarget) else None
        host_line = b"Host: localhost:%d\r\n" % (port or 80)
        path = escaped_path(app.manifest.mcp or "")
        address = Address(backend, host_line, path, calls.heavy, result_bytes)
        self._client = McpClient(address, sessions)
        self._tools = {tool.name: tool for tool in catalogue.tools.values() if not tool.endpoint}
        self._catalogue = catalogue
        self._calls = calls

    def find(self, path: str) -> Tool:
        """Raises Refusal."""
        if tool := self._tools.get(tool_named_by(path) or ""):
            return tool
        raise Refusal(404, "not_found", "the app's MCP server sells no such tool")

    def backend_for(
        self, tool: Tool, arguments: bytes, modern: bool, on_progress: OnProgress | None
    ) -> ToolCall:
        mirrors = self._catalogue.mirrors(tool)
        return ToolCall(self._client, tool.name, arguments, mirrors, modern, on_progress)

    async def serve(
        self, app: App, tool: Tool, key: str, request: Request, body: bytes, reply: Reply
    ) -> None:
        """The body holds the arguments, and the answer is the result. Raises Refusal."""
        check = partial(_arguments_in, body)
        arguments = await self._calls.heavy.run(request.owner, json_weight(body), check)
        backend = self.backend_for(tool, arguments, False, None)
        await self._calls.serve(app, backend, key, request, reply, app.manifest.mcp_route(tool))


def _arguments_in(body: bytes) -> bytes:
    """They are written into our own message, so they must be one object and nothing more."""
    try:
        if not isinstance(read_outline(body or b"{}"), dict):
            raise ValueError("it is another kind of value")
        return bytes(msgspec.json.decode(body or b"{}", type=msgspec.Raw))
    except ValueError as error:
        reason = f"the body must be a JSON object of arguments: {error}"
        raise Refusal(400, "bad_arguments", reason) from None
