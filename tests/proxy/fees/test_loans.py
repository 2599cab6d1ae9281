"""What borrowing costs in messages and memory."""

import asyncio
import gc
import tracemalloc
from collections import Counter
from datetime import UTC, datetime

import pytest

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees import unsettled
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.wire.balances import Update

WORKERS, MOST_LOANS, SLOTS = 8, 50, 100_000


class Counted:
    """Counts each use of a method, as a message."""

    def __init__(self, target, name, messages):
        self.target, self.name, self.messages = target, name, messages

    def __getattr__(self, method):
        self.messages[self.name, method] += 1
        return getattr(self.target, method)


class Hub:
    def __init__(self, store):
        self.store, self.messages = store, Counter()
        self.prepayment = Prepayment(store, False, lambda: asyncio.sleep(0))
        counted = Counted(store, "hub", self.messages)
        self.workers = [
            FeeRecorder(number, counted, Limits(cached_tokens=MOST_LOANS))
            for number in range(WORKERS)
        ]
        for number, worker in enumerate(self.workers):
            store.join(number, Counted(worker, number, self.messages))

    async def tell(self, default=0, **spendable):
        copy = await self.prepayment.describe()
        update = Update(copy.version, "cursor", 0, False, True, default, {}, spendable)
        await self.prepayment.update(update)
        self.messages.clear()

    async def hold(self, worker, payer, credits):
        """How much is missing."""
        credit = self.workers[worker].credit
        return 0 if credit.take(payer, credits) else await credit.borrow_and_take(payer, credits)

    async def buy(self, worker, payer, credits):
        await self.workers[worker].reserve("app")
        assert await self.hold(worker, payer, credits) == 0
        fee = Fee("app", "tool", "id", payer, credits, datetime.now(UTC), "digest", "issuer")
        self.workers[worker].record(fee, ((payer, credits),))

    def asked(self):
        return {name: n for (name, method), n in self.messages.items() if method == "give_back"}


@pytest.fixture
async def hub(tmp_path):
    store = FeeStore(tmp_path / "fees.db", SLOTS, Limits(), "issuer")
    await store.open()
    yield Hub(store)
    await store.close()


async def test_a_usual_call_sends_no_message(hub):
    await hub.tell(payer=1_000_000)
    for _ in range(1000):
        await hub.buy(0, "payer", 10)
    assert hub.messages["hub", "lend"] == 2  # for slots, and for credit


async def test_settling_a_payers_fees_recalls_nothing(hub):
    await hub.tell(payer=1000)
    await hub.buy(0, "payer", 10)
    await hub.store.collect()
    epoch = (await hub.prepayment.describe()).epoch
    await hub.store.pull(Ack(1, epoch, None), 0, 1)
    await hub.tell(payer=990)
    assert hub.workers[0].credit.take("payer", 10)


async def test_credit_is_recalled_only_from_the_workers_that_have_some(hub):
    await hub.tell(payer=1000)
    await hub.buy(1, "payer", 1)
    await hub.buy(2, "payer", 1)
    assert (await hub.hold(0, "payer", 998), hub.asked()) == (0, {1: 1, 2: 1})


async def test_a_payer_with_no_credit_costs_no_worker_a_message(hub):
    await hub.tell(spent=10)
    await hub.buy(1, "spent", 10)
    await hub.store.collect()
    hub.messages.clear()
    for payer in ("spent", "stranger"):
        assert [await hub.hold(0, payer, 7) for _ in range(20)] == [7] * 20
    assert hub.messages == {("hub", "lend"): 40}


async def test_refusals_that_arrive_together_share_one_recall(hub):
    await hub.tell(payer=10)
    await hub.hold(1, "payer", 10)
    missing = await asyncio.gather(*(hub.hold(0, "payer", 7) for _ in range(100)))
    assert (missing, hub.asked()) == ([7] * 100, {1: 1})


async def test_a_hold_that_outlives_its_credit_is_not_used_again(hub):
    await hub.tell(payer=100)
    await hub.hold(0, "payer", 100)
    await hub.tell(payer=30)
    hub.workers[0].credit.release("payer", 100)
    assert await hub.hold(0, "payer", 100) == 70


async def test_a_caller_who_leaves_while_borrowing_strands_nothing(hub):
    await hub.tell(payer=100)
    leaving = asyncio.create_task(hub.hold(0, "payer", 100))
    await asyncio.sleep(0)
    leaving.cancel()
    assert await hub.hold(1, "payer", 100) == 0


@pytest.mark.parametrize("default", [0, 100])
async def test_new_subjects_take_bounded_memory(hub, default):
    await hub.tell(default)

    async def strangers(numbers):
        for number in numbers:
            payer = f"stranger {number}"
            if not await hub.hold(0, payer, 7):
                hub.workers[0].credit.release(payer, 7)
        gc.collect()
        # Threads that other tests left running allocate too.
        ours = [tracemalloc.Filter(True, f"*/{folder}/*") for folder in ("fees", "asyncio")]
        return sum(each.size for each in tracemalloc.take_snapshot().filter_traces(ours).traces)

    tracemalloc.start()
    try:
        before = await strangers(range(500))
        grown = await strangers(range(500, 3500)) - before
    finally:
        tracemalloc.stop()
    assert grown < 30_000


async def test_without_figures_nothing_is_lent(hub):
    with pytest.raises(Refusal, match="awaiting_balances"):
        await hub.hold(0, "payer", 1)


@pytest.mark.parametrize("most_in_memory", [1, 3, 1000])
async def test_each_fee_counts_once_in_memory_on_disk_and_after_a_restart(
    tmp_path, monkeypatch, most_in_memory
):
    monkeypatch.setattr(unsettled, "_MOST_IN_MEMORY", most_in_memory)
    for run in range(3):
        store = FeeStore(tmp_path / "fees.db", SLOTS, Limits(), "issuer")
        await store.open()
        hub = Hub(store)
        if not run:
            await hub.tell(payer=1000)
        for bought in range(7 * run + 1, 7 * run + 8):
            await hub.buy(0, "payer", 10)
            await store.collect()
            if bought in (5, 20):  # most of the ring, then little of it
                epoch = (await hub.prepayment.describe()).epoch
                await store.pull(Ack({5: 4, 20: 6}[bought], epoch, None), 0, 1)
            assert await hub.hold(1, "payer", 1000) == 10 * bought
        await store.close()
