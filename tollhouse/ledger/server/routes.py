"""Serves the declared operations: admit, read, work in a lane, answer."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from aiohttp import web

from tollhouse.ledger.errors import LedgerError
from tollhouse.ledger.ledger import Ledger
from tollhouse.ledger.server.access import admit
from tollhouse.ledger.server.connections import Connections
from tollhouse.ledger.server.inputs import read_idempotency_key, read_input
from tollhouse.ledger.server.lanes import Lane, Lanes
from tollhouse.ledger.server.limits import Limits
from tollhouse.ledger.server.openapi import describe
from tollhouse.ledger.server.operations import Access, Call, Csv, Operation
from tollhouse.ledger.server.problems import Problem, json_answer, try_later
from tollhouse.tokens.checker import Checker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_CSV_HEADERS = {"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": "attachment"}


class Routes:
    def __init__(
        self,
        ledger: Ledger,
        issuer: str,
        checker: Checker,
        connections: Connections,
        lanes: Lanes,
        limits: Limits,
    ) -> None:
        self._ledger = ledger
        self._issuer = issuer
        self._checker = checker
        self._connections = connections
        self._lanes = lanes
        self._seconds = limits.request_seconds

    def add_to(self, app: web.Application, operations: Sequence[Operation]) -> None:
        for each in operations:
            app.router.add_route(each.method, each.path, functools.partial(self._handle, each))
        for path, document in (("/openapi.json", describe(operations)), ("/healthz", {"ok": True})):
            app.router.add_get(path, _constant(document))

    async def _handle(self, operation: Operation, request: web.Request) -> web.StreamResponse:
        subject = await admit(request, operation.access, self._checker)
        billing = operation.access is Access.BILLING
        with self._connections.serving(request.transport, subject, spared=billing):
            key = read_idempotency_key(operation, request)
            try:
                async with asyncio.timeout(self._seconds):
                    given = await read_input(operation, request)
            except TimeoutError:
                raise Problem(408, "too_slow", "the body did not arrive in time") from None

            def work() -> Any:
                account = self._ledger.account_of(self._issuer, subject)
                return operation.work(Call(self._ledger, account, given, key))

            run = functools.partial(self._run, self._lanes.choose(operation), subject)
            answer = await run(work)
            if operation.gives == Csv:
                return await self._download(request, lambda: run(lambda: next(answer, None)))
            # Sent from here, or answers left unread would fill memory under no limit.
            response = json_answer(answer, operation.status)
            async with _sending(request, response), asyncio.timeout(self._seconds):
                await response.write_eof()
            return response

    async def _run(self, lane: Lane, subject: str, job: Callable[[], Result]) -> Result:
        try:
            async with asyncio.timeout(self._seconds):
                return await lane.run(subject, job)
        except TimeoutError:
            raise try_later(503, "busy", "the ledger is busy, and may yet do this") from None

    async def _download(
        self, request: web.Request, next_part: Callable[[], Awaitable[str | None]]
    ) -> web.StreamResponse:
        part = await next_part()  # before the head, so that a refusal can still be said
        response = web.StreamResponse(headers=_CSV_HEADERS)
        async with _sending(request, response):
            while part is not None:
                async with asyncio.timeout(self._seconds):
                    await response.write(part.encode())
                part = await next_part()
        return response


@contextlib.asynccontextmanager
async def _sending(request: web.Request, response: web.StreamResponse) -> AsyncIterator[None]:
    await response.prepare(request)
    try:
        yield
    except (Problem, LedgerError, TimeoutError, ConnectionError) as error:
        if not isinstance(error, OSError):  # those are the caller's doing, who could fill the log
            log.info("a download broke off: %r", error)
        if request.transport:
            request.transport.abort()  # so that a part is not taken for the whole


def _constant(document: object) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def answer(_request: web.Request) -> web.Response:
        return json_answer(document)

    return answer
