"""Takes the ledger's figures, and holds the workers to them. `wire/balances.py` has the rules."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.messages import ApiKey, Terms
from tollhouse.proxy.fees import balances
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.wire.balances import Copy, Update


class Prepayment:
    def __init__(
        self, store: FeeStore, required: bool, forget_api_keys: Callable[[], Awaitable[None]]
    ) -> None:
        self._forget_api_keys = forget_api_keys
        self._store = store
        self._required = required
        self._reader = balances.Reader(store.issuer, secrets.token_hex(8))
        self._changing = asyncio.Lock()

    async def enforce(self) -> None:
        stored = await self._store.read(partial(balances.terms, issuer=self._reader.issuer))
        terms = Terms(stored.prepaid or self._required, stored.owners)
        if terms.prepaid != self._store.terms.prepaid:
            log("prepayment_on" if terms.prepaid else "prepayment_off")
        await self._store.set_terms(terms)

    async def describe(self, blocked: int = 0) -> Copy:
        return await self._store.read(lambda db: balances.describe(db, self._reader, blocked))

    async def find_api_keys(self, hashes: list[str]) -> list[ApiKey | None]:
        issuer = self._reader.issuer
        return await self._store.read(lambda db: balances.find_api_keys(db, hashes, issuer))

    async def update(self, update: Update) -> None:
        """Once it returns, no worker admits a call on a figure or a key that this replaces."""
        async with self._changing:
            fees = self._store.unsettled
            applied = await self._store.write(
                lambda db: balances.apply(db, self._reader, update, fees)
            )
            if applied is None:
                message = "these figures do not follow on from ours: read ours, then the ledger"
                raise Refusal(409, "stale_version", message)
            if applied.changes_keys:
                await self._forget_api_keys()
            if applied.changes_all:
                await self.enforce()
            else:
                await self._store.credit.recall(applied.poorer)

    async def forget(self) -> None:
        async with self._changing:
            await self._store.write(partial(balances.forget, fees=self._store.unsettled))
            await self._forget_api_keys()
            await self.enforce()
