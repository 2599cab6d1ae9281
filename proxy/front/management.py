"""Forwards a management request to the hub, as to any backend."""

import asyncio
import contextlib

from msgspec.structs import replace

from tollhouse.proxy.auth.operators import identify_operator, is_operator, may_write
from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.call.relay import relay
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.apps import Target
from tollhouse.proxy.core.deadlines import NEVER
from tollhouse.proxy.core.errors import AppFault
from tollhouse.proxy.core.exchange import Backend, Reply, Request, send_json
from tollhouse.proxy.core.hub import ROUTE_HEADER

_OF_THE_HOP = (b"connection", b"date", b"server", b"transfer-encoding")
_STRANGERS_AT_ONCE = 2  # every keyed call waits for the hub, so its time is kept for operators


class Management:
    def __init__(self, hub: Target, tokens: Tokens, limits: Limits) -> None:
        self._target = hub
        self._tokens = tokens
        # An unload waits for calls and for the engine, each under a limit of its own.
        self._limits = replace(limits, first_byte_seconds=NEVER, stall_seconds=NEVER)
        self._backend: Backend | None = None
        self._strangers = asyncio.Semaphore(_STRANGERS_AT_ONCE)

    async def serve(self, request: Request, reply: Reply) -> None:
        record = request.context.record
        if request.path == "/healthz" and request.method in ("GET", "HEAD"):
            record.route = "GET /healthz"
            await send_json(reply, {"status": "ok"})
            return
        authorization = request.fields.get(b"authorization")
        claims, _ = await identify_operator(authorization, self._tokens)
        request.peer.count_as(claims.subject if claims else None)
        if not may_write(claims):  # only those who may get to make the hub hold a body
            request.body, request.websocket = b"", False
        request.check_length(self._limits.management_body_bytes)  # before the body is asked for
        lines = b"Host: hub\r\n"
        if authorization:
            lines += b"Authorization: %b\r\n" % authorization
        await self._forward(request, lines, reply, is_operator(claims))

    async def _forward(self, request: Request, lines: bytes, reply: Reply, operator: bool) -> None:
        record = request.context.record
        self._backend = self._backend or await self._target.open(self._limits)
        try:
            async with contextlib.nullcontext() if operator else self._strangers:
                answer = await self._backend.send(request, lines)
            try:
                said = dict(answer.headers)
                record.route = said.get(ROUTE_HEADER, b"other").decode()
                record.code = said.get(b"X-Tollhouse-Refusal", b"").decode()
                headers = [
                    (name, value)
                    for name, value in answer.headers
                    if name != ROUTE_HEADER and name.lower() not in _OF_THE_HOP
                ]
                await relay(answer, headers, reply)
            finally:
                answer.close()
        except AppFault as fault:
            record.fault = str(fault)
            raise fault.refusal() from None
