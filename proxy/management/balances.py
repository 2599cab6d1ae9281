"""The routes by which a ledger says what each payer can spend. `wire/balances.py` has the rules."""

import asyncio
import secrets
from functools import partial

from aiohttp import web

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.messages import Terms
from tollhouse.proxy.core.web import json_response, read_body, read_json
from tollhouse.proxy.core.worker import Workers
from tollhouse.proxy.fees import balances
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.management.api import requiring
from tollhouse.wire.balances import ROUTE, Update


class BalanceRoutes:
    def __init__(self, config: Config, store: FeeStore, workers: Workers) -> None:
        self._always_prepaid = config.fees.prepaid
        self._reader = balances.Reader(config.auth.issuer, secrets.token_hex(8))
        self._store = store
        self._workers = workers
        self._changing = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(ROUTE, requiring("fees", self._describe), allow_head=False),
            web.put(ROUTE, requiring("billing", self._update, "billing")),
            web.delete(ROUTE, requiring("manager", self._forget, "billing")),
        ]

    async def enforce(self) -> None:
        """Holds every worker to what is stored."""
        stored = await self._store.read(partial(balances.terms, issuer=self._reader.issuer))
        terms = Terms(stored.prepaid or self._always_prepaid, stored.owners)
        if terms.prepaid != self._store.terms.prepaid:
            log("prepayment_on" if terms.prepaid else "prepayment_off")
        await self._store.set_terms(terms)

    async def _describe(self, request: web.Request, claims: Claims) -> web.Response:
        blocked = len(self._workers.blocked.payers)
        copy = await self._store.read(lambda db: balances.describe(db, self._reader, blocked))
        return json_response(copy)

    async def _update(self, request: web.Request, claims: Claims) -> web.Response:
        update = read_json(await read_body(request), Update)
        async with self._changing:
            applied = await self._store.write(lambda db: balances.apply(db, self._reader, update))
            if applied is None:
                message = "these figures do not follow on from ours: read ours, then the ledger"
                raise Refusal(409, "stale_version", message)
            if applied.changes_all:
                await self.enforce()
            else:
                await self._store.credit.recall(applied.poorer)
        return await self._describe(request, claims)

    async def _forget(self, request: web.Request, claims: Claims) -> web.Response:
        async with self._changing:
            await self._store.write(balances.forget)
            await self.enforce()
        return await self._describe(request, claims)
