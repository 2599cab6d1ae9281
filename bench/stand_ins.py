"""The hub's fee store, link and feed on one core, with stand-ins for busy workers on the other.

Two real workers cannot show where the hub saturates, since most of what they cost it is waking up
and syncing, which more would share. All the fees are pulled and acknowledged meanwhile.
"""

import asyncio
import itertools
import multiprocessing
import os
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from bench.kinds import PLENTY
from bench.rig import FRONT_CORE, LOAD_CORE, cpu_seconds
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.call_ids import call_ids
from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.link import Link
from tollhouse.proxy.core.messages import Claim, Fee, KeyEnding, KeyName, Loanable, Records, Terms
from tollhouse.proxy.core.randomness import random_pieces
from tollhouse.proxy.core.together import Together
from tollhouse.proxy.fees.batches import batch_of
from tollhouse.proxy.fees.key_store import StoredKeys
from tollhouse.proxy.fees.loans import Borrowed
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.fees.recorder import REST_SECONDS, FeeRecorder, end_of_rest
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.proxy.run.memory import tune_memory
from tollhouse.proxy.run.remotes import RemoteBorrower, RemoteFeeRing, RemoteKeyStore
from tollhouse.wire.balances import Update

_SECONDS, _PAGE, _CAPACITY = 4, 50_000, 1_000_000
_ISSUER, _DIGEST = "https://id.example", "sha256:" + secrets.token_hex(32)
_SERIES = 64  # for each worker, as it has connections
_ANSWER = secrets.token_bytes(1400)  # 1 KiB, with its head and its fee, encrypted

Payers = Sequence[tuple[str, str | None]]  # each with the id of its API key


def _fee(call_id: str, payer: str, key: str | None) -> Fee:
    return Fee(
        "app", "browse", call_id, payer, 5000, datetime.now(UTC), _DIGEST, _ISSUER, None, key
    )


class Keyed:
    """Has a worker's own recorder, and claims each series' next key as soon as it has the last."""

    def __init__(self, number: int, link: Link, payers: Payers, rate: float) -> None:
        self._recorder = FeeRecorder(number, RemoteFeeRing(link), Limits())
        self._new_keys = Together(RemoteKeyStore(link).claim_new_keys)
        self._ids, self._payer = call_ids(number), payers[0][0]
        link.serve(RemoteBorrower, self._recorder)

    async def borrow_credit(self) -> None:
        """One piece lasts for the whole run."""
        await self._recorder.credit.borrow_and_take(self._payer, 1)

    async def run(self) -> None:
        await asyncio.gather(*(self._call_in_series() for _ in range(_SERIES)))

    async def _call_in_series(self) -> None:
        recorder, payer, series = self._recorder, self._payer, secrets.token_bytes(32)
        for number, key_id in enumerate(random_pieces(32)):
            await recorder.reserve("app")
            key = KeyName(key_id, series, number)
            claim = Claim(key, next(self._ids), key_id[:16], "app", payer)
            if not await self._new_keys.ask(claim):
                raise SystemExit("a stand-in was refused a key")
            recorder.took_key(key)
            recorder.record(_fee(claim.call_id, payer, None), ((payer, 5000),))
            recorder.end_key(KeyEnding(claim, answer=_ANSWER, credits=5000))


class Unkeyed:
    """Borrows and rests as a worker does, but hands in a batch that was packed beforehand."""

    def __init__(self, number: int, link: Link, payers: Payers, rate: float) -> None:
        paying = itertools.islice(itertools.cycle(payers), int(rate * REST_SECONDS))
        fees = [_fee(secrets.token_hex(16), *each) for each in paying]
        self._number, self._hub, self._batch = number, RemoteFeeRing(link), batch_of(fees)
        self._borrowed = {what: Borrowed(what, number, self._hub, 10_000) for what in Loanable}
        link.serve(RemoteBorrower, self)

    async def borrow_credit(self) -> None:
        """One piece lasts each payer for the whole run."""
        credit = self._borrowed[Loanable.CREDIT]
        asked = [credit.borrow_and_take(name, 1) for name in self._batch.by_payer]
        if any(await asyncio.gather(*asked)):
            raise SystemExit("a stand-in was refused credit")

    async def run(self) -> None:
        batch, slots = self._batch, self._borrowed[Loanable.SLOTS]
        while True:
            if slots.take("app", batch.count) or not await slots.borrow_and_take(
                "app", batch.count
            ):
                self._hub.submit(self._number, Records([batch], dict(batch.by_payer)))
            await asyncio.sleep(end_of_rest(now := time.monotonic()) - now)

    def grant(self, what: Loanable, name: str, amount: int) -> None:
        self._borrowed[what].grant(name, amount)

    async def give_back(self, what: Loanable, names: list[str] | None) -> None:
        self._borrowed[what].give_back(names)

    async def hand_in(self) -> None:
        """It holds nothing back."""

    def set_terms(self, terms: Terms) -> None: ...

    def set_writable(self, writable: bool) -> None: ...

    is_running = None


@dataclass(frozen=True)
class Crowd:
    kind: type[Keyed | Unkeyed]
    workers: int
    payers: Payers


async def _be_hub(folder: Path, sockets: list[socket.socket], payers: Payers) -> None:
    store = FeeStore(folder / "fees.db", _CAPACITY, Limits(), _ISSUER)
    await store.open()
    prepayment = Prepayment(store, True, lambda: asyncio.sleep(0))
    copy = await prepayment.describe()
    caps = {CAP_MARK + key: PLENTY for _, key in payers if key}
    await prepayment.update(Update(copy.version, "cursor", 0, True, True, PLENTY, {}, caps))

    async def pull(request: web.Request) -> web.Response:
        ack = Ack(int(request.query["ack"]), copy.epoch, request.query.get("ack_id"))
        return web.Response(body=await store.pull(ack, 0, _PAGE))

    app = web.Application()
    app.router.add_get("/", pull)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.UnixSite(runner, folder / "feed").start()
    for number, sock in enumerate(sockets):
        _, link = await asyncio.get_running_loop().create_unix_connection(Link, sock=sock)
        link.serve(RemoteFeeRing, store)
        link.serve(RemoteKeyStore, StoredKeys(store))
        store.join(number, RemoteBorrower(link))
    await asyncio.Event().wait()


def _hub_process(folder: Path, sockets: list[socket.socket], payers: Payers) -> None:
    os.sched_setaffinity(0, [FRONT_CORE])
    tune_memory()
    uvloop.run(_be_hub(folder, sockets, payers))


async def _pull_for(feed: aiohttp.ClientSession, query: dict[str, str], seconds: float) -> int:
    """Returns how many it has pulled. Only the end of each page is looked at."""
    first, until = int(query["ack"]), time.monotonic() + seconds
    while time.monotonic() < until:
        end = b""
        async with feed.get("http://hub/", params=query) as page:
            async for piece in page.content.iter_any():
                end = end[-999:] + piece[-999:]
        _, any_fee, last = end.rpartition(b'{"seq":')
        if any_fee:
            query["ack"] = last.partition(b",")[0].decode()
            query["ack_id"] = last.partition(b'"call_id":"')[2][:32].decode()
        if b'"more":false' in end:
            await asyncio.sleep(0.05)
    return int(query["ack"]) - first


async def _load(
    folder: Path, sockets: list[socket.socket], crowd: Crowd, rate: float, hub: int
) -> tuple[float, float]:
    while not (folder / "feed").exists():
        await asyncio.sleep(0.05)
    stand_ins = []
    for number, sock in enumerate(sockets):
        link = Link()
        stand_ins.append(crowd.kind(number, link, crowd.payers, rate))
        await asyncio.get_running_loop().create_unix_connection(lambda link=link: link, sock=sock)
    for each in stand_ins:
        await each.borrow_credit()
    running = [asyncio.create_task(each.run()) for each in stand_ins]
    connector, query = aiohttp.UnixConnector(str(folder / "feed")), {"ack": "0"}
    async with aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as feed:
        await _pull_for(feed, query, 1)
        before, began = cpu_seconds(hub), time.monotonic()
        pulled = await _pull_for(feed, query, _SECONDS)
        used, seconds = cpu_seconds(hub) - before, time.monotonic() - began
    if any(each.done() for each in running):
        await asyncio.gather(*running)
    return used / pulled * 1e6, pulled / seconds


def hub_under(crowd: Crowd, rate: float, folder: Path) -> tuple[float, float]:
    """Its CPU µs for each call, and calls a second. An unkeyed worker offers `rate` of them."""
    ours, theirs = zip(*(socket.socketpair() for _ in range(crowd.workers)), strict=True)
    hub = multiprocessing.get_context("spawn").Process(
        target=_hub_process, args=(folder, [*theirs], crowd.payers)
    )
    hub.start()
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [LOAD_CORE])
        return uvloop.run(_load(folder, [*ours], crowd, rate, hub.pid))
    finally:
        os.sched_setaffinity(0, cores)
        hub.terminate()
        hub.join()
