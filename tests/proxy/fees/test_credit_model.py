"""The hub, three workers and a ledger in one process, so that every step can be interleaved.

After each, what a payer can hold must be exactly: spendable - fees not included - holds.
"""

import asyncio
import copy
import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pytest

from tests.ledger.feeds import ISSUER, MANAGER, event, settle
from tollhouse.ledger import Ledger, read_page, spendable
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore

PAYERS = ("owner", 'quo"te\\', "é\U0001f600", "'; DROP TABLE fees; --", "42")
APPS = ("browser", "browser", "unregistered")
ELSEWHERE = "https://elsewhere.example"
TOO_MUCH = 10**9


@dataclass
class Disk:
    """What the manager should know."""

    fees: dict = field(default_factory=dict)  # by call id
    acknowledged: set = field(default_factory=set)
    figures: dict = field(default_factory=dict)  # by payer: spendable, and the fees in it


class World:
    def __init__(self, folder, seed):
        self.folder = folder
        self.random = random.Random(seed)
        self.seen = Counter()
        self.disk = Disk()
        self.ledger = Ledger(folder / "ledger.db")
        self.ledger.register("browser", owner="owner", manager=MANAGER, issuer=ISSUER)
        self.ledger.register("browser", owner="rival", manager=ELSEWHERE, issuer=ISSUER)
        for payer in PAYERS:
            self.ledger.topup(payer, 200)
        self.in_ledger = {}  # each fee's seq, by call id
        self.pullers = [self.puller() for _ in range(2)]
        self.backups = {}

    async def start(self):
        self.store = FeeStore(self.folder / "fees.db", 10_000, Limits(), ISSUER)
        await self.store.open()
        self.prepayment = Prepayment(self.store, False, lambda: asyncio.sleep(0))
        await self.prepayment.enforce()
        self.workers, self.holds = {}, []
        for number in range(3):
            self.join(number)

    def join(self, number):
        self.workers[number] = FeeRecorder(number, self.store, most_loans=3)
        self.store.join(number, self.workers[number])

    async def stop(self):
        await self.store.collect()
        await self.store.close()

    # The rule.

    def expected(self, payer):
        figure, included = self.disk.figures[payer]
        fees = (fee for call, fee in self.disk.fees.items() if call not in included)
        charged = (fee for fee in fees if (fee.caller_sub, fee.app) != ("owner", "browser"))
        uncounted = sum(fee.credits for fee in charged if fee.caller_sub == payer)
        return figure - uncounted - sum(held for _, _, who, held in self.holds if who == payer)

    def figure(self, payer):
        balance = self.ledger.balance(payer)
        parked = (json.loads(each.event) for each in self.ledger.parked())
        reserved = sum(fee["credits"] for fee in parked if fee["caller_sub"] == payer)
        return balance.credit + balance.earnings + balance.overdraft - reserved

    async def check(self):
        payer, worker = self.random.choice(PAYERS), self.random.choice([*self.workers.values()])
        missing = await worker.credit.borrow_and_take(payer, TOO_MUCH)
        assert TOO_MUCH - missing == self.expected(payer)

    # Calls.

    async def begin(self):
        """Several at once, from any workers."""
        payer, price = self.random.choice(PAYERS), self.random.choice((1, 7, 40))
        app = self.random.choice(APPS)
        hold = 0 if (payer, app) == ("owner", "browser") else price

        async def admit(number):
            worker = self.workers[number]
            await worker.reserve(app)
            taken = not hold or worker.credit.take(payer, hold)
            if taken or not await worker.credit.borrow_and_take(payer, hold):
                self.holds.append((number, app, payer, hold))
                return True
            worker.release(app)
            return False

        numbers = self.random.choices([*self.workers], k=self.random.randint(1, 4))
        affordable = max(self.expected(payer), 0) // price if hold else len(numbers)
        admitted = await asyncio.gather(*map(admit, numbers))
        assert sum(admitted) == min(affordable, len(numbers))
        self.seen.update(admitted=sum(admitted), refused=admitted.count(False))

    async def end(self):
        for _ in range(min(3, len(self.holds))):
            number, app, payer, held = self.holds.pop(self.random.randrange(len(self.holds)))
            holds = ((payer, held),) if held else ()
            if self.random.random() < 0.3:
                self.workers[number].release(app, holds)
                continue
            call, credits = (
                self.random.randbytes(16).hex(),
                self.random.randint(1, held or 2**53 - 1),
            )
            fee = Fee(app, "tool", call, payer, credits, datetime.now(UTC), "digest", ISSUER)
            self.disk.fees[call] = fee
            self.workers[number].record(fee, holds)

    async def lose_worker(self):
        await self.store.collect()
        number = self.random.choice([*self.workers])
        self.store.leave(number)
        self.join(max(self.workers) + 1)
        del self.workers[number]
        self.holds = [hold for hold in self.holds if hold[0] != number]

    # Pullers, which pause between any two steps.

    async def acknowledge(self, page):
        if query := page.acknowledgement():
            before = await self.waiting()
            await self.store.pull(Ack(int(query["ack"]), page.epoch, query["ack_id"]), 0, 1)
            self.disk.acknowledged |= before - await self.waiting()

    async def waiting(self):
        return {fee.call_id for fee in read_page(await self.store.pull(None, 0, 10_000)).events}

    def settle(self, page):
        """A page that fills a gap takes the ledger's cursor back. Until the fees after it have
        been pulled again, the ledger cannot say that it has them, so the manager counts them too.
        """
        incidents = self.ledger.settle(MANAGER, page).incidents
        if any(each.kind == "restored" for each in incidents):
            last = page.events[-1].seq
            self.in_ledger = {call: seq for call, seq in self.in_ledger.items() if seq <= last}
        self.in_ledger |= {fee.call_id: fee.seq for fee in page.events}

    async def puller(self):
        while True:
            page = read_page(await self.store.pull(None, 0, self.random.choice((2, 100))))
            yield
            self.settle(page)
            yield
            await self.acknowledge(page)
            while True:
                stated, gone = await self.prepayment.describe(), set(self.disk.acknowledged)
                yield
                if not (update := self.ledger.next_update(MANAGER, stated)):
                    break
                # A fee that was acknowledged and never reached this ledger is lost for good.
                figures = {
                    payer: (self.figure(payer), self.in_ledger.keys() | gone) for payer in PAYERS
                }
                yield
                try:
                    await self.prepayment.update(update)
                except Refusal:
                    self.seen["stale"] += 1
                    break
                self.seen["last" if update.last else "partial"] += 1
                for payer in PAYERS if update.last else update.spendable.keys() & PAYERS:
                    self.disk.figures[payer] = figures[payer]

    async def pull(self):
        puller = self.random.choice(self.pullers)
        for _ in range(self.random.choice((1, 2, 8))):
            await anext(puller)

    async def lose_puller(self):
        await self.pullers.pop(0).aclose()
        self.pullers.append(self.puller())

    async def acknowledge_as_another(self):
        await self.acknowledge(read_page(await self.store.pull(None, 0, 2)))

    # The ledger.

    async def transfer(self):
        payer, credits = self.random.choice(PAYERS), self.random.choice((5, 60, 300))
        match self.random.randrange(8):
            case 0:
                self.ledger.bill(payer, credits)
            case 1:
                self.ledger.set_overdraft(payer, self.random.choice((None, 0, credits)))
            case 2:
                self.ledger.set_default_overdraft(self.random.choice((0, 20)))
            case 3:
                settle(self.ledger, event(credits, payer), manager=ELSEWHERE)
            case 4:
                self.ledger.dismiss([each.id for each in self.ledger.parked()][:2])
            case _:
                self.ledger.topup(payer, credits)

    # Restarts. They back their part up and restore it, by turns.

    def back_up_or_restore(self, name, model):
        live, backup = self.folder / name, self.folder / f"backup-{name}"
        if name in self.backups:
            self.seen[f"restored {name}"] += 1
            shutil.copy(backup, live)
            return self.backups.pop(name)
        shutil.copy(live, backup)
        self.backups[name] = copy.deepcopy(model)
        return model

    async def restart_manager(self):
        await self.stop()
        self.disk = self.back_up_or_restore("fees.db", self.disk)
        await self.start()

    async def restart_ledger(self):
        for _ in self.pullers[:]:
            await self.lose_puller()
        self.ledger.close()
        self.in_ledger = self.back_up_or_restore("ledger.db", self.in_ledger)
        self.ledger = Ledger(self.folder / "ledger.db")


@pytest.mark.parametrize("seed", range(4))
async def test_a_payer_can_hold_exactly_what_the_rule_says(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(spendable, "PAGE", 3)
    world = World(tmp_path, seed)
    await world.start()
    while not world.store.terms.prepaid:
        await world.pull()
    steps = {world.begin: 20, world.end: 20, world.pull: 30, world.check: 20, world.transfer: 8}
    rare = (world.lose_worker, world.lose_puller, world.acknowledge_as_another)
    steps |= dict.fromkeys((*rare, world.restart_manager, world.restart_ledger), 1.2)
    for step in world.random.choices([*steps], [*steps.values()], k=900):
        await step()

    for _ in range(400):  # left alone, it comes to the ledger's own figures
        await anext(world.pullers[0])
    for payer in PAYERS:
        held = sum(hold[3] for hold in world.holds if hold[2] == payer)
        missing = await world.workers[max(world.workers)].credit.borrow_and_take(payer, TOO_MUCH)
        assert TOO_MUCH - missing == world.figure(payer) - held
    await world.stop()
    assert world.ledger.audit().ok
    world.ledger.close()
    assert len(+world.seen) == 7, world.seen
