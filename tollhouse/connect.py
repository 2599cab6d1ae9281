"""A loopback HTTP address that an SDK in any language can use as its base URL."""

import socket

from aiohttp import web

from tollhouse.client.errors import OutcomeUnknown
from tollhouse.client.sdks.answers import Answer, ErrorAnswer
from tollhouse.client.sdks.forwarder import Forwarder
from tollhouse.loopback import Guard


class LocalEndpoint:
    def __init__(self, forwarder: Forwarder, listener: socket.socket) -> None:
        self.guard = Guard(listener)
        self._forwarder = forwarder
        self._listener = listener
        app = web.Application()
        app.router.add_route("*", r"/{path:[\s\S]*}", self._handle)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,  # which is how we learn that an SDK has timed out
            shutdown_timeout=1,
        )

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        answer = await self._answer(request)
        try:
            response = web.StreamResponse(status=answer.status, headers=answer.headers)
            await response.prepare(request)
            while piece := await answer.next_piece():
                await response.write(piece)
        except (OutcomeUnknown, ConnectionError):
            if request.transport:  # so that what was sent never looks complete
                request.transport.close()
        finally:
            await answer.close()
        return response

    async def _answer(self, request: web.Request) -> Answer:
        if why := self.guard.objection(request.headers):
            message = f"use the url and api_key that `tollhouse connect` printed: {why}"
            return ErrorAnswer(403, "forbidden", message)
        secret = self.guard.secret.encode()
        headers = [(name, value) for name, value in request.raw_headers if secret not in value]
        body = request.content.iter_any() if request.body_exists else b""
        return await self._forwarder.forward(request.method, request.raw_path, headers, body)
