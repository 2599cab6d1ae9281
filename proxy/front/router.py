"""Sends each request where its Host and path say: to an app, to our own routes, or to the hub."""

from collections.abc import Awaitable
from functools import lru_cache, partial
from typing import Final

from tollhouse.manifest.mcp_paths import TOOLS_PATH
from tollhouse.manifest.routes import RESERVED, BadPath, route_key
from tollhouse.proxy.auth.callers import authenticate
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.backends.mcp.sessions import Sessions
from tollhouse.proxy.call.calls import Calls, bad_path
from tollhouse.proxy.call.charges import Charges
from tollhouse.proxy.call.receipts import serve_charge, serve_receipt
from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.errors import Refusal, method_not_allowed
from tollhouse.proxy.core.exchange import Reply, Request, refuse
from tollhouse.proxy.core.hub import Services
from tollhouse.proxy.core.metrics import Tally
from tollhouse.proxy.evidence import attest
from tollhouse.proxy.front.management import Management
from tollhouse.proxy.front.site import Site
from tollhouse.proxy.protocols import cors
from tollhouse.proxy.protocols.clear_leg import is_clear_leg, serve_clear
from tollhouse.proxy.protocols.mcp.authorization import METADATA_PATH, serve_metadata
from tollhouse.proxy.protocols.mcp.server import McpServer
from tollhouse.proxy.protocols.mcp.wasm_routes import is_tools_route
from tollhouse.proxy.protocols.sealed.door import SealedDoor, is_sealed
from tollhouse.wire.charges import PATH as CHARGES
from tollhouse.wire.headers import JSON, NO_STORE
from tollhouse.wire.mcp import PATH as MCP

_OF_A_CALL = {RESERVED + "receipts": serve_receipt, RESERVED + "charges": serve_charge}
_EVIDENCE = {
    RESERVED + "attest": attest.attest,
    RESERVED + "collateral": attest.collateral,
    RESERVED + "boot-log": attest.boot_log,
    RESERVED + "release": attest.release,
}


_route_key: Final = lru_cache(maxsize=256)(route_key)


@lru_cache(maxsize=256)
def _host_name(host: bytes) -> bytes:
    return host.partition(b":")[0].lower().removesuffix(b".")


class Front:
    def __init__(
        self, config: Config, services: Services, calls: Calls, tokens: Tokens, tally: Tally
    ) -> None:
        self.sites: dict[bytes, Site] = {}  # by host name; replaced whole
        self._config = config
        self._origins = frozenset(origin.encode() for origin in config.cors.origins)
        self._services = services
        self._calls = calls
        self._tokens = tokens
        self._tally = tally
        self._charges = Charges(services, config.limits.stored_answer_seconds)
        self._mcp_sessions = Sessions(config.limits)
        self._sealed = SealedDoor(services, tokens, calls.heavy, config.limits)
        self._management = Management(services.management, tokens, config.limits)

    async def handle(self, request: Request, reply: Reply) -> None:
        record, fields = request.context.record, request.fields
        site, refusing = None, None
        try:
            origin = fields.get(b"origin")
            allowed = origin is not None and not self._origins.isdisjoint((origin, b"*"))
            if request.target.startswith(RESERVED) and (serve := _EVIDENCE.get(request.path)):
                # On any leaf, and whatever the Host: some clients send an address here.
                record.route = request.path
                if origin and allowed:
                    reply = cors.CorsReply(reply, origin)
                await serve(request, reply, self._services)
                return

            site = self._site_of(request)
            if site is None:
                await self._management.serve(request, reply)
                return
            site.calls_in_flight += 1
            record.route, record.app = "app", site.app.name
            if origin and allowed:
                reply = cors.CorsReply(reply, origin)
                if method := cors.preflight_method(request):
                    await cors.answer_preflight(request, reply, method)
                    return
            if is_sealed(request):
                await self._sealed.serve(site.app, request, reply, partial(self.serve_app, site))
            elif b"x-privasys-edge" in fields and is_clear_leg(request):
                serve_app = partial(self.serve_app, site)
                limiter = self._services.limiter
                await serve_clear(site.app, request, reply, serve_app, limiter, self._tally)
            else:
                await self.serve_app(site, request, reply)
        except Refusal as refusal:
            refusing = refuse(request.context, reply, refusal)
        finally:
            if site:
                site.calls_in_flight -= 1
        if refusing:
            await refusing

    def _site_of(self, request: Request) -> Site | None:
        """None for the management API."""
        site = self.sites.get(_host_name(request.fields.get(b"host", b"")))
        leaf = request.peer.leaf
        if site and leaf.workload is site.app.workload and not leaf.superseded:
            return site
        if not (leaf.describes(site.app.workload) if site else leaf.workload is None):
            request.peer.close_after_reply()
            message = "this connection's certificate does not describe that host: connect again"
            raise Refusal(421, "misdirected", message)
        if leaf.superseded and site:
            request.peer.close_after_reply()
        return site

    def serve_app(self, site: Site, request: Request, reply: Reply) -> Awaitable[None]:
        """Serves a request to an app's host, however it arrived. Raises Refusal."""
        try:
            key = _route_key(request.path)
        except BadPath as error:
            raise bad_path(error) from None
        app, backend = site.app, site.backend
        if key.startswith(RESERVED):
            if key == MCP:
                return self._mcp_of(site).serve(app, request, reply)
            if site.mcp_key and request.path.startswith(TOOLS_PATH):
                return self._mcp_of(site).serve_tool(app, key, request, reply)
            if key == CHARGES:
                return self._serve_charges(site, request, reply)
            return self._serve_reserved(site, key, request, reply)
        if key.startswith(METADATA_PATH) and key[len(METADATA_PATH) :] in (MCP, site.mcp_key):
            return serve_metadata(app, self._config.auth, request, reply)
        if key == site.mcp_key:
            return self._mcp_of(site).serve(app, request, reply)
        if site.rpc is None:
            return self._calls.serve(app, backend, key, request, reply)
        if is_tools_route(key):
            return self._mcp_of(site).wasm_routes.serve(app, backend, site.rpc, key, request, reply)
        gate = partial(self._calls.serve, app, backend, key, request, reply)
        return site.rpc.serve(key, request, reply, gate)

    def _mcp_of(self, site: Site) -> McpServer:
        if site.mcp is None:
            store, sessions = self._services.keys, self._mcp_sessions
            site.mcp = McpServer(
                site.app, site.backend, self._config, self._calls, self._tokens, store, sessions
            )
        return site.mcp

    async def _serve_charges(self, site: Site, request: Request, reply: Reply) -> None:
        if request.method != "POST":
            raise method_not_allowed("POST")
        caller, _ = await authenticate(request, site.app, self._tokens)
        await self._charges.serve(site.app.name, caller, request, reply)

    async def _serve_reserved(self, site: Site, key: str, request: Request, reply: Reply) -> None:
        folder, _, call_id = key.rpartition("/")
        serve = _OF_A_CALL.get(folder)
        if key != RESERVED + "manifest" and not serve:
            raise Refusal(404, "not_found", f"paths under {RESERVED} are the manager's")
        if request.method not in ("GET", "HEAD"):
            raise method_not_allowed("GET", "HEAD")
        if serve:
            caller, _ = await authenticate(request, site.app, self._tokens)
            await serve(call_id, caller, self._services.keys, reply)
        else:
            store = await attest.store_header(self._services)
            await reply.send(200, [JSON, NO_STORE, store], site.app.served_manifest)
