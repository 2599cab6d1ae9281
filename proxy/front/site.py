"""One running instance of an app, as a worker reaches it."""

import asyncio

from tollhouse.manifest.routes import route_key
from tollhouse.proxy.backends.wasm.backend import WasmTarget
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.core.exchange import Backend
from tollhouse.proxy.protocols.mcp.server import McpServer
from tollhouse.proxy.protocols.wasm_rpc import Rpc


class Site:
    __slots__ = ("app", "backend", "calls_in_flight", "mcp", "mcp_key", "rpc")

    def __init__(self, app: App, backend: Backend, limits: Limits) -> None:
        self.app = app
        self.backend = backend
        self.calls_in_flight = 0
        self.mcp: McpServer | None = None  # made on first use
        self.mcp_key = app.manifest.mcp and route_key(app.manifest.mcp)
        self.rpc: Rpc | None = None
        if isinstance(target := app.target, WasmTarget):
            self.rpc = Rpc(target.app, target.schema, target.body_limit(limits))

    async def until_idle(self) -> None:
        while self.calls_in_flight:
            await asyncio.sleep(0.01)
