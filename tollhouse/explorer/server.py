"""The Explorer's HTTP server. It can spend the user's credits, so it answers only its own page."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import msgspec
from aiohttp import web

from tollhouse.client.errors import BadRequest
from tollhouse.explorer.call import Call
from tollhouse.explorer.listing import Order
from tollhouse.explorer.session import Session
from tollhouse.explorer.tab import Tab
from tollhouse.loopback import Guard
from tollhouse.pages import PageFiles
from tollhouse.wire.sizes import MIB

MAX_ORDER_BYTES = 32 * MIB
NEWS_PAUSE_SECONDS = 0.03  # so that a fast stream makes no more messages than a screen can show
_PROTOCOL = "tollhouse"

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@contextlib.asynccontextmanager
async def serving(session: Session, listener: socket.socket) -> AsyncIterator[str]:
    """Gives the page's link."""
    guard = Guard(listener)
    app = _Routes(session, guard).app
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2)
    async with session:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            # A fragment reaches no log, and unlike a cookie it goes to no other port of this host.
            yield f"{guard.url}/#{guard.secret}"
        finally:
            await runner.cleanup()


class _Routes:
    def __init__(self, session: Session, guard: Guard) -> None:
        self._session = session
        self._guard = guard
        self._files = PageFiles(__package__)
        self.app = web.Application(middlewares=[self._admit], client_max_size=MAX_ORDER_BYTES)
        self._files.add_to(self.app)
        call = "/api/calls/{id:[0-9]{1,9}}"
        self.app.add_routes(
            [
                web.post("/api/refresh", self._refresh),
                web.get("/api/news", self._news),
                web.post("/api/check", self._check),
                web.post("/api/calls", self._place),
                web.post(call + "/stop", self._stop),
                web.post(call + "/retry", self._retry),
                web.get(call + "/answer", self._answer),
                web.get(call + "/media/{index:[0-9]{1,9}}", self._media),
                web.get(call + "/receipt", self._receipt),
            ]
        )

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        public = self._files.serves(request)
        if why := self._guard.objection(_with_secret(request), needs_secret=not public):
            raise web.HTTPForbidden(text=f"Open the whole link that the Explorer printed: {why}.")
        try:
            return await handler(request)
        except BadRequest as error:
            raise web.HTTPBadRequest(text=f"Nothing was sent: {error}.") from None

    async def _refresh(self, _request: web.Request) -> web.Response:
        self._session.watch.look_soon()
        return web.json_response(None)

    async def _news(self, request: web.Request) -> web.StreamResponse:
        tab = web.WebSocketResponse(protocols=[_PROTOCOL], compress=False, max_msg_size=1024)
        await tab.prepare(request)
        watch = self._session.watch
        watch.tabs += 1
        watch.look_soon()
        telling = asyncio.create_task(self._tell(tab))
        try:
            await tab.receive()  # the page says nothing, so this is its end
        finally:
            watch.tabs -= 1
            telling.cancel()
        return tab

    async def _tell(self, connection: web.WebSocketResponse) -> None:
        tab = Tab(self._session)
        with contextlib.suppress(ConnectionError):  # the page was closed
            while True:
                changed = self._session.changes.next
                for news in tab.news():
                    await connection.send_str(msgspec.json.encode(news).decode())
                await asyncio.sleep(NEWS_PAUSE_SECONDS)
                await changed.wait()

    async def _check(self, request: web.Request) -> web.Response:
        return web.json_response(await self._session.check(await _order(request)))

    async def _place(self, request: web.Request) -> web.Response:
        return web.json_response(self._session.place(await _order(request)).id)

    async def _stop(self, request: web.Request) -> web.Response:
        self._call(request).stop()
        return web.json_response(None)

    async def _retry(self, request: web.Request) -> web.Response:
        self._call(request).retry()
        return web.json_response(None)

    async def _answer(self, request: web.Request) -> web.Response:
        answer = self._call(request).answer
        return _download(answer.body if answer else b"")

    async def _media(self, request: web.Request) -> web.Response:
        answer, index = self._call(request).answer, int(request.match_info["index"])
        return _download(answer.media[index][1] if answer and index < len(answer.media) else b"")

    async def _receipt(self, request: web.Request) -> web.Response:
        return _download(self._call(request).fee.bundle)

    def _call(self, request: web.Request) -> Call:
        if call := self._session.calls.get(int(request.match_info["id"])):
            return call
        raise web.HTTPNotFound(text="That call is no longer kept.")


def _with_secret(request: web.Request) -> Mapping[str, str]:
    """A page cannot give a WebSocket a header, so there the secret follows the protocol's name."""
    headers = request.headers.copy()
    offered = headers.get("Sec-WebSocket-Protocol", "")
    headers.setdefault("Authorization", offered.removeprefix(f"{_PROTOCOL},"))
    return headers


async def _order(request: web.Request) -> Order:
    try:
        return msgspec.json.decode(await request.read(), type=Order)
    except web.HTTPRequestEntityTooLarge:
        raise BadRequest(f"a request may have {MAX_ORDER_BYTES // MIB} MiB") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the order cannot be read: {error}") from None


def _download(content: bytes | bytearray) -> web.Response:
    if not content:
        raise web.HTTPNotFound(text="There is nothing to save.")

    async def pieces() -> AsyncIterator[bytes]:  # so that no tab costs a copy of the whole
        for start in range(0, len(content), MIB):
            yield bytes(content[start : start + MIB])

    return web.Response(body=pieces(), content_type="application/octet-stream")
