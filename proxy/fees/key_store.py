"""What workers ask the hub about idempotency keys, kept content and proofs that are good once."""

from functools import partial
from sqlite3 import Connection

from tollhouse.proxy.core.errors import Refusal, retry_after
from tollhouse.proxy.core.messages import CLOSED, Claim, KeyEnding, KeyHolder, KeyName
from tollhouse.proxy.core.shares.alerts import note_full
from tollhouse.proxy.fees import keys
from tollhouse.proxy.fees.packs import near_its_call
from tollhouse.proxy.fees.store import FeeStore


class StoredKeys:
    """A call may have ended a moment ago, so its worker is asked before its answer is missed."""

    def __init__(self, store: FeeStore) -> None:
        self._store = store
        self._tables = store.tables

    async def claim_key(self, claim: Claim) -> KeyHolder | None:
        claim_it = partial(self._tables.claim_or_find, claim=claim)
        holder = await self._store.write(claim_it)
        if isinstance(holder, KeyHolder) and await self._asked_after(holder):
            holder = await self._store.write(claim_it)
        if isinstance(holder, keys.TooManyKeys):
            raise _too_many("too many idempotency keys are stored: retry later, or without a key")
        return holder

    async def claim_new_keys(self, claims: list[Claim]) -> list[bool]:
        return await self._store.write(partial(self._tables.claim, claims=claims))

    async def find_key(self, key: KeyName) -> KeyHolder | None:
        holder = await self._store.read(partial(self._tables.find, key=key))
        if holder and await self._asked_after(holder):
            return await self._store.read(partial(self._tables.find, key=key))
        return holder

    async def trace_key(self, key: KeyName) -> KeyHolder | None:
        trace = partial(self._tables.trace, key=key)
        first = await self._store.read(trace)
        if not first or first.credits or first.answer or first.call_id in ("", CLOSED):
            return first
        running = await self._store.is_running(first.call_id)
        if holder := await self._store.read(trace):
            # While the store cannot be written, a fee may be waiting in memory.
            holder.running = running or holder.call_id != first.call_id or not self._store.writable
        return holder

    async def store_id(self) -> str:
        return self._tables.store_id

    async def _asked_after(self, holder: KeyHolder) -> bool:
        """Whether there may now be more to find. A released key names no call to ask about."""
        if holder.answer is not None or not holder.call_id:
            return False
        await self._store.collect(holder.call_id)
        return True

    async def keep_owed(self, ending: KeyEnding) -> bool:
        try:
            return await self._store.write(partial(self._tables.keep_owed, ending=ending))
        except Refusal:
            return False

    async def fetch_kept(self, name: bytes, call_id: str) -> bytes | None:
        def fetch(connection: Connection) -> bytes | None:
            found = self._tables.fetch(connection, near_its_call(name, call_id))
            return found or self._tables.fetch(connection, name)  # as earlier formats named it

        if (content := await self._store.read(fetch)) or not call_id:
            return content
        await self._store.collect(call_id)
        return await self._store.read(fetch)

    async def first_use(self, name: bytes, expires: float) -> bool:
        until = self._tables.clock.of_unix_time(expires)
        first = await self._store.write(partial(self._tables.first_use, name=name, expires=until))
        if isinstance(first, keys.TooManyKeys):
            raise _too_many("too many used proofs are stored: retry later")
        return first

    async def spend_id(self, name: bytes, expires: float) -> bool:
        return self._store.spent_ids.spend(name, self._tables.clock.of_unix_time(expires))


def _too_many(message: str) -> Refusal:
    note_full("stored_keys", "refused")
    return Refusal(503, "too_many_keys", message, retry_after(30))
