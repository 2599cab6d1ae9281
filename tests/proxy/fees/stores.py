"""The real fee store, in the test's own process."""

import asyncio
import contextlib
import sqlite3

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.fees.key_store import StoredKeys
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.fees.schema import MIGRATIONS
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.wire.balances import Update


@contextlib.asynccontextmanager
async def opened(path, **limits):
    store = FeeStore(path, 10, Limits(**limits), "issuer")
    await store.open()
    try:
        yield store, StoredKeys(store)
    finally:
        await store.close()


@contextlib.contextmanager
def in_format(path, version):
    with contextlib.closing(sqlite3.connect(path)) as old, old:
        old.executescript(f"{''.join(MIGRATIONS[:version])} PRAGMA user_version = {version};")
        yield old


async def pulled(store, limit, after=0):
    return b"".join([piece async for piece in await store.pull(None, after, limit)])


async def tell(store, overdraft, figures):
    """As a ledger would, once it had settled all that is acknowledged."""
    prepayment = Prepayment(store, False, lambda: asyncio.sleep(0))
    copy = await prepayment.describe()
    update = Update(copy.version, "cursor", copy.acknowledged, True, True, overdraft, {}, figures)
    await prepayment.update(update)
