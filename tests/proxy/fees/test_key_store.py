"""Keys in the real store: across an upgrade, among workers, and when a claimant is cancelled."""

import asyncio
import contextlib
import socket
import sqlite3
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from tests.proxy.fees.stores import in_format, opened
from tollhouse.proxy.call.idempotency import Key
from tollhouse.proxy.call.sale import Seller
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.call_ids import call_ids
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Context, Request
from tollhouse.proxy.core.link import Link
from tollhouse.proxy.core.messages import Claim, KeyEnding, KeyHolder, KeyName
from tollhouse.proxy.core.shares.heavy_work import HeavyWork
from tollhouse.proxy.fees.key_store import StoredKeys
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.run.remotes import RemoteFeeRing, RemoteKeyStore


def claim(number, worker=0):
    key = KeyName(b"key %d" % number, b"series", number)
    return Claim(key, next(call_ids(worker)), b"request", "app", "payer")


@pytest.mark.parametrize("answer", [b"answer", None])
async def test_a_series_key_that_the_first_format_stored_is_still_held(tmp_path, answer):
    with in_format(tmp_path / "fees.db", 1) as old:
        expires = time.time() + Limits().stored_answer_seconds
        old.execute("INSERT INTO keys VALUES (?, 'first', ?, ?)", (b"key 3", b"request", expires))
        if answer:
            row = b"answer first", expires, answer
            old.execute("INSERT INTO kept VALUES (?, 0, ?, 6, ?)", row)
    first = KeyHolder("first", b"request", answer)
    async with opened(tmp_path / "fees.db") as (_, keys):
        assert await keys.claim_key(claim(3)) == first
        for other in (2, 4):  # the series' own row, below it and then above
            together = await asyncio.gather(*(keys.claim_key(claim(n)) for n in (other, 3)))
            assert together == [None, first]
            assert await keys.find_key(claim(3).key) == first


async def test_used_proofs_are_bounded_and_leave_room_for_keys(tmp_path):
    later = time.time() + 3600
    with in_format(tmp_path / "fees.db", 1) as old:
        old.executemany("INSERT INTO used VALUES (?, ?)", [(b"live", later), (b"expired", 0)])
    for first_uses in (True, False):
        async with opened(tmp_path / "fees.db", stored_keys=4) as (store, keys):
            await store.write(partial(store.tables.tidy_some, now=store.tables.clock.now()))
            assert [await keys.first_use(bytes(n), later) for n in range(3)] == [first_uses] * 3
            with pytest.raises(Refusal, match="too_many_keys"):
                await keys.first_use(b"one more", later)
            assert await keys.first_use(b"live", later) is False
            assert await keys.claim_key(claim(0 if first_uses else 1)) is None


async def test_only_the_worker_of_a_keys_call_is_asked_about_it(tmp_path):
    asked = Counter()

    class Counting:
        def __init__(self, *arguments):
            self._recorder = FeeRecorder(*arguments)

        def __getattr__(self, name):
            asked[self._recorder.worker] += name == "hand_in"
            return getattr(self._recorder, name)

    async with opened(tmp_path / "fees.db") as (store, keys):
        for worker in range(3):
            store.join(worker, Counting(worker, store, Limits()))
        running = claim(5, worker=1)
        assert await keys.claim_key(running) is None
        for number, holder, expected in (
            (1, KeyHolder("", None), {}),
            (5, KeyHolder(running.call_id, b"request"), {1: 2}),
        ):
            assert await keys.find_key(claim(number).key) == holder
            assert await keys.claim_key(claim(number)) == holder
            assert +asked == expected


async def test_a_call_whose_fee_cannot_yet_be_stored_is_still_running(tmp_path):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    async with opened(tmp_path / "fees.db") as (store, keys):
        store.join(0, recorder := FeeRecorder(0, store, Limits()))
        paid = claim(5)
        assert await keys.claim_key(paid) is None
        store.tables.end = fail
        recorder.end_key(KeyEnding(paid, credits=7))
        waiting = await keys.trace_key(paid.key)
        assert (waiting.running, waiting.credits) == (True, 0)
        del store.tables.end
        async with asyncio.timeout(30):
            while not (holder := await keys.trace_key(paid.key)).credits:
                assert holder.running
                await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def across_a_link(store, keys):
    loop = asyncio.get_running_loop()
    ends = [(await loop.create_unix_connection(Link, sock=end))[1] for end in socket.socketpair()]
    hub, worker = ends
    hub.serve(RemoteFeeRing, store)
    hub.serve(RemoteKeyStore, keys)
    try:
        yield RemoteFeeRing(worker), RemoteKeyStore(worker)
    finally:
        for end in ends:
            end.close()
            await end.closed


@pytest.mark.parametrize("linked", [False, True])
async def test_a_call_that_is_cancelled_while_it_claims_frees_its_key(tmp_path, linked):
    async with opened(tmp_path / "fees.db") as (store, _):
        grant = store.tables.claim
        loop = asyncio.get_running_loop()

        def cancel_and_grant(connection, claims):
            loop.call_soon_threadsafe(sale.cancel)
            return grant(connection, claims)

        store.tables.claim = cancel_and_grant
        hub = store, StoredKeys(store)
        async with across_a_link(*hub) if linked else contextlib.nullcontext(hub) as (ring, asked):
            recorder = FeeRecorder(0, ring, Limits())
            app = SimpleNamespace(
                name="app", image_digest="", workload=SimpleNamespace(manifest_hash=b"")
            )
            context = Context(SimpleNamespace(time=None), None)
            request = Request("POST", "/", [(b"Idempotency-Key", b"key")], b"", None, context)
            seller = Seller(recorder, asked, HeavyWork(), "issuer", Limits())
            sale = asyncio.create_task(
                seller.sell(app, None, "tool", None, "payer", request, b"", None)
            )
            with pytest.raises(asyncio.CancelledError):
                await sale
            await recorder.hand_in()
            assert await asked.find_key(Key(b"key", "payer", "app").name) is None


async def test_the_latest_call_of_a_series_has_its_fee_noted_in_whatever_order_they_end(tmp_path):
    async with opened(tmp_path / "fees.db") as (store, keys):
        store.join(0, recorder := FeeRecorder(0, store, Limits()))
        claims = [claim(number) for number in range(3)]
        for each in claims:
            assert await keys.claim_key(each) is None
            recorder.took_key(each.key)
            if each is claims[0]:
                recorder.end_key(KeyEnding(each, credits=1))
        recorder.end_key(KeyEnding(claims[2], credits=3))
        recorder.end_key(KeyEnding(claims[1], credits=2))
        assert (await keys.trace_key(claims[2].key)).credits == 3


async def test_a_claim_that_the_disk_refused_is_not_remembered(tmp_path):
    def claim_and_fail(connection):
        assert store.tables.claim(connection, [claim(5)]) == [True]
        raise sqlite3.OperationalError("database or disk is full")

    async with opened(tmp_path / "fees.db") as (store, keys):
        with pytest.raises(Refusal):
            await store.write(claim_and_fail)
        assert await keys.claim_new_keys([claim(5), claim(5), claim(4)]) == [True, False, False]
