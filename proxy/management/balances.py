"""The routes by which a ledger says what each payer can spend."""

from aiohttp import web

from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.web import json_response, read_body, read_json
from tollhouse.proxy.core.worker import Workers
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.management.api import requiring
from tollhouse.wire.balances import ROUTE, Update


class BalanceRoutes:
    def __init__(self, prepayment: Prepayment, workers: Workers) -> None:
        self._prepayment = prepayment
        self._workers = workers

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(ROUTE, requiring("fees", self._describe), allow_head=False),
            web.put(ROUTE, requiring("billing", self._update, "billing")),
            web.delete(ROUTE, requiring("manager", self._forget, "billing")),
        ]

    async def _describe(self, request: web.Request, claims: Claims) -> web.Response:
        return json_response(await self._prepayment.describe(len(self._workers.blocked.payers)))

    async def _update(self, request: web.Request, claims: Claims) -> web.Response:
        await self._prepayment.update(read_json(await read_body(request), Update))
        return await self._describe(request, claims)

    async def _forget(self, request: web.Request, claims: Claims) -> web.Response:
        await self._prepayment.forget()
        return await self._describe(request, claims)
