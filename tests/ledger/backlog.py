"""Fills a stopped manager's fee store, with more fees than calls could make in the time."""

import asyncio
import secrets
from datetime import UTC, datetime
from functools import partial

from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees import ring
from tollhouse.proxy.fees.batches import batch_of
from tollhouse.proxy.fees.database import Database

BATCH = 1000


def prefill(manager, count, payers, credits=5000):
    """The payers take turns to call the app "browser"."""

    def fee(number):
        payer, digest = payers[number % len(payers)], "sha256:" + "ab" * 32
        call, now = secrets.token_hex(16), datetime.now(UTC)
        return Fee("browser", "browse", call, payer, credits, now, digest, manager.issuer.url)

    async def fill():
        database = Database(manager.state_dir / "fees.db")
        for start in range(0, count, BATCH):
            fees = [fee(number) for number in range(start, min(start + BATCH, count))]
            await database.write(partial(ring.append, batch=batch_of(fees)))
        await database.close()

    manager.state_dir.mkdir(mode=0o700, exist_ok=True)
    asyncio.run(fill())
