"""The Explorer's HTTP server. It can spend the user's credits, so it answers only its own page."""

import contextlib
import socket
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from tollhouse.client.asynchronous import AsyncClient
from tollhouse.explorer.session import Order, Session
from tollhouse.loopback import Guard
from tollhouse.pages import PageFiles
from tollhouse.wire.sizes import MIB

MAX_ORDER_BYTES = 16 * MIB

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
        self._files = PageFiles(__package__)
        app = web.Application(middlewares=[self._admit], client_max_size=MAX_ORDER_BYTES)
        self._files.add_to(app)
        app.router.add_get("/api/state", self._state)
        app.router.add_post("/api/call", self._call)
        self.runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )

    async def close(self) -> None:
        """The client stays open: it is its maker's to close."""
        await self.runner.cleanup()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        public = self._files.serves(request)
        if why := self._guard.objection(request.headers, needs_secret=not public):
            raise web.HTTPForbidden(text=f"Open the whole link that the Explorer printed: {why}.")
        return await handler(request)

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
