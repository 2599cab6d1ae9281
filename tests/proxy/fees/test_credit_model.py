"""The hub, three workers and a ledger in one process, so that every step can be interleaved.

After each, what a payer can hold must be exactly: spendable - fees not included - holds. The same
goes for an API key's cap, and the manager must know just those keys that it was last told are live.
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
from tests.proxy.fees.stores import pulled
from tollhouse.ledger import Ledger, key_figures, read_page, spendable
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.messages import Fee
from tollhouse.proxy.fees.prepayment import Prepayment
from tollhouse.proxy.fees.recorder import FeeRecorder
from tollhouse.proxy.fees.ring import Ack
from tollhouse.proxy.fees.store import FeeStore
from tollhouse.wire.api_keys import hash_of

PAYERS = ("owner", 'quo"te\\', "é\U0001f600", "'; DROP TABLE fees; --", "42")
APPS = ("browser", "browser", "unregistered")
ELSEWHERE = "https://elsewhere.example"
TOO_MUCH = 10**9


def bounds(app, payer, key):
    """What a call counts against. A cap bounds an owner's own calls too."""
    return [
        *([CAP_MARK + key] if key else []),
        *([] if (payer, app) == ("owner", "browser") else [payer]),
    ]


@dataclass
class Disk:
    """What the manager should know."""

    fees: dict = field(default_factory=dict)  # by call id
    acknowledged: set = field(default_factory=set)
    figures: dict = field(default_factory=dict)  # by payer or cap: spendable, and the fees in it
    live: set = field(default_factory=set)  # the caps of API keys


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
        self.keys = {}  # payer and hash by cap, of all that were ever made
        for payer in PAYERS[:3]:
            self.make_key(payer)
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
        self.workers[number] = FeeRecorder(number, self.store, Limits(cached_tokens=3))
        self.store.join(number, self.workers[number])

    async def stop(self):
        await self.store.collect()
        await self.store.close()

    def chance(self, odds):
        return self.random.random() < odds

    # The rule.

    def expected(self, name):
        figure, included = self.disk.figures.get(name, (0, ()))
        fees = (fee for call, fee in self.disk.fees.items() if call not in included)
        counted = (fee for fee in fees if name in bounds(fee.app, fee.caller_sub, fee.api_key))
        return figure - sum(fee.credits for fee in counted) - self.held(name)

    def held(self, name):
        return sum(holds.get(name, 0) for *_, holds in self.holds)

    def figures(self):
        """The ledger's, for each payer and each live key."""
        keys = self.ledger.live_api_keys()
        figures = {CAP_MARK + key.id: key.cap - key.spent for key in keys}
        for payer in PAYERS:
            balance = self.ledger.balance(payer)
            figures[payer] = balance.credit + balance.earnings + balance.overdraft
        for fee in (json.loads(each.event) for each in self.ledger.parked()):
            for name in figures.keys() & {fee["caller_sub"], CAP_MARK + fee.get("api_key", "")}:
                figures[name] -= fee["credits"]
        return figures

    async def check(self):
        name = self.random.choice([*PAYERS, *self.keys])
        worker = self.random.choice([*self.workers.values()])
        missing = await worker.credit.borrow_and_take(name, TOO_MUCH)
        assert TOO_MUCH - missing == self.expected(name)
        found = await self.prepayment.find_api_keys([hashed for _, hashed in self.keys.values()])
        assert {CAP_MARK + key.id for key in found if key} == self.disk.live

    # Calls.

    async def begin(self):
        """Several at once, from any workers."""
        payer, price = self.random.choice(PAYERS), self.random.choice((1, 7, 40))
        app, key = self.random.choice(APPS), None
        if (live := [cap for cap in self.keys if cap in self.disk.live]) and self.chance(0.4):
            cap = self.random.choice(live)
            payer, key = self.keys[cap][0], cap.removeprefix(CAP_MARK)
        names = bounds(app, payer, key)

        async def admit(number):
            worker = self.workers[number]
            await worker.reserve(app)
            credit, holds = worker.credit, {}
            for name in names:
                if not credit.take(name, price) and await credit.borrow_and_take(name, price):
                    worker.release(app, tuple(holds.items()))
                    self.seen["over a cap"] += name != payer
                    return False
                holds[name] = price
            self.holds.append((number, app, payer, key, holds))
            return True

        numbers = self.random.choices([*self.workers], k=self.random.randint(1, 4))
        affordable = [max(self.expected(name), 0) // price for name in names]
        admitted = await asyncio.gather(*map(admit, numbers))
        assert sum(admitted) == min([*affordable, len(numbers)])
        self.seen.update(admitted=sum(admitted), refused=admitted.count(False))

    async def end(self):
        for _ in range(min(3, len(self.holds))):
            number, app, payer, key, held = self.holds.pop(self.random.randrange(len(self.holds)))
            holds = tuple(held.items())
            if self.chance(0.3):
                self.workers[number].release(app, holds)
                continue
            call, credits = (
                self.random.randbytes(16).hex(),
                self.random.randint(1, min(held.values(), default=2**53 - 1)),
            )
            fee = Fee(app, "tool", call, payer, credits, datetime.now(UTC), "digest", ISSUER)
            fee.api_key, self.disk.fees[call] = key, fee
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
        return {fee.call_id for fee in read_page(await pulled(self.store, 10_000)).events}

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
            page = read_page(await pulled(self.store, self.random.choice((2, 100))))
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
                figures, included = self.figures(), self.in_ledger.keys() | gone
                yield
                try:
                    await self.prepayment.update(update)
                except Refusal:
                    self.seen["stale"] += 1
                    break
                self.seen["last" if update.last else "partial"] += 1
                named = {*update.spendable, *(CAP_MARK + key for key in update.api_keys)}
                for name in (*PAYERS, *self.keys):
                    if update.last or name in named:
                        self.disk.figures[name] = figures.get(name, 0), included
                        self.disk.live -= {name}
                        self.disk.live |= {name} & figures.keys() & self.keys.keys()

    async def pull(self):
        puller = self.random.choice(self.pullers)
        for _ in range(self.random.choice((1, 2, 8))):
            await anext(puller)

    async def lose_puller(self):
        await self.pullers.pop(0).aclose()
        self.pullers.append(self.puller())

    async def acknowledge_as_another(self):
        await self.acknowledge(read_page(await pulled(self.store, 2)))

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

    def make_key(self, payer):
        key, secret = self.ledger.create_api_key(payer, cap=self.random.choice((30, 150)))
        self.keys[CAP_MARK + key.id] = payer, hash_of(secret.encode())

    async def change_keys(self):
        live = self.figures()
        if len(caps := [cap for cap in self.keys if cap in live]) < 3 or self.chance(0.4):
            self.make_key(self.random.choice(PAYERS))
        else:
            self.ledger.revoke_api_key(self.random.choice(caps)[1:], account=None)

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
    monkeypatch.setattr(key_figures, "PAGE", 2)
    world = World(tmp_path, seed)
    await world.start()
    while not world.store.terms.prepaid:
        await world.pull()
    steps = {world.begin: 20, world.end: 20, world.pull: 30, world.check: 20, world.transfer: 8}
    steps[world.change_keys] = 2.5
    rare = (world.lose_worker, world.lose_puller, world.acknowledge_as_another)
    steps |= dict.fromkeys((*rare, world.restart_manager, world.restart_ledger), 1.2)
    for step in world.random.choices([*steps], [*steps.values()], k=900):
        await step()

    for _ in range(400):  # left alone, it comes to the ledger's own figures
        await anext(world.pullers[0])
    for name, figure in world.figures().items():
        missing = await world.workers[max(world.workers)].credit.borrow_and_take(name, TOO_MUCH)
        assert TOO_MUCH - missing == figure - world.held(name)
    await world.stop()
    assert world.ledger.audit().ok
    world.ledger.close()
    assert len(+world.seen) == 8, world.seen
