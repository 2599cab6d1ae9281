"""The Explorer's HTTP server. It can spend the user's credits, so it answers only its own page."""

import contextlib
import socket
from collections.abc import Awaitable, Callable
from importlib import resources

import msgspec
from aiohttp import web

from tollhouse.client.asynchronous import AsyncClient
from tollhouse.explorer.session import Order, Session
from tollhouse.loopback import Guard
from tollhouse.wire.sizes import MIB

MAX_ORDER_BYTES = 16 * MIB

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
        " img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


async def start_explorer(
    client: AsyncClient, *, port: int = 0, budget: int | None = None
) -> "Explorer":
    """Serves on the running loop until `close`. Raises OSError if the port is taken."""
    listener = socket.create_server(("127.0.0.1", port))
    explorer = Explorer(Session(client, budget), Guard(listener))
    await explorer.runner.setup()
    await web.SockSite(explorer.runner, listener).start()
    return explorer


class Explorer:
    def __init__(self, session: Session, guard: Guard) -> None:
        self._session = session
        self._guard = guard
        # A fragment reaches no log, and unlike a cookie it goes to no other port of this host.
        self.url = f"{guard.url}/#{guard.secret}"
        self._files = {
            file.name: (file.read_bytes(), _TYPES[kind])
            for file in resources.files(__package__).iterdir()
            if (kind := file.name.rpartition(".")[2]) in _TYPES
        }
        app = web.Application(middlewares=[self._admit], client_max_size=MAX_ORDER_BYTES)
        app.on_response_prepare.append(_add_headers)
        app.router.add_get("/api/state", self._state)
        app.router.add_post("/api/call", self._call)
        app.router.add_get("/{name:[^/]*}", self._file)
        self.runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )

    async def close(self) -> None:
        """The client stays open: it is its maker's to close."""
        await self.runner.cleanup()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        public = request.match_info.handler == self._file  # the same for everyone
        if why := self._guard.objection(request.headers, needs_secret=not public):
            raise web.HTTPForbidden(text=f"Open the whole link that the Explorer printed: {why}.")
        return await handler(request)

    async def _file(self, request: web.Request) -> web.Response:
        if (found := self._files.get(request.match_info["name"] or "index.html")) is None:
            raise web.HTTPNotFound
        return web.Response(body=found[0], content_type=found[1], charset="utf-8")

    async def _state(self, _request: web.Request) -> web.Response:
        state = msgspec.json.encode(await self._session.state())
        return web.Response(body=state, content_type="application/json")

    async def _call(self, request: web.Request) -> web.StreamResponse:
        try:
            order = msgspec.json.decode(await request.read(), type=Order)
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"The order cannot be read: {error}") from None
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)

        async def emit(event: object) -> None:
            await response.write(msgspec.json.encode(event) + b"\n")

        with contextlib.suppress(ConnectionError):  # the page was closed
            await self._session.call(order, emit)
        return response


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
