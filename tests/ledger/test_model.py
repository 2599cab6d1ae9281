"""Random histories, through the puller and a feed that misbehaves, against a simple model."""

import json
import random
from contextlib import suppress

import pytest

from tests.ledger.feeds import (
    ISSUER,
    MANAGER,
    MockManager,
    answer_lost,
    event,
    page_of,
    unreachable,
    update_for,
)
from tests.ledger.model import Model
from tollhouse.ledger import LedgerError, Puller
from tollhouse.ledger.balances import Account, Balances, House

ACCOUNTS = ["owner", "rival", "platform", "payer", "guest"]
CAP = 6000
APPS = {"browser": "owner", "search": "rival", "notes": "owner", "late": "platform"}


class History:
    def __init__(self, ledger, seed):
        self.ledger = ledger
        self.random = random.Random(seed)
        self.model = Model({"browser": "owner"})
        self.manager = MockManager()
        self.snapshot = self.manager.snapshot()
        self.pages = []
        self.keys = {}  # by id: its account
        self.serve_page = self.manager.pull
        self.manager.pull = self.serve_shuffled

    def serve_shuffled(self, query):
        status, page = self.serve_page(query)
        self.random.shuffle(page["api_fees"])
        return status, page

    def calls(self):
        for _ in range(self.random.randint(1, 8)):
            credits = self.random.choice([1, 1, 7, 99, 5000, -1])
            fee = event(credits, self.random.choice(ACCOUNTS), app=self.random.choice([*APPS]))
            if self.keys and self.random.random() < 0.7:  # often another account's
                fee["api_key"] = self.random.choice([*self.keys])
            self.manager.add(fee | {"call_id": self.random.randbytes(16).hex()})

    def conflict(self):
        if self.model.fees:
            self.manager.add(self.random.choice([*self.model.fees.values()]) | {"credits": 12345})

    def pull(self):
        """Whatever fails on the way, no fee that the manager has dropped may be missing."""
        waiting, epoch = list(self.manager.events), self.manager.epoch

        faults = random.Random(self.random.random())

        def now_and_then(failure):
            return lambda *_: failure() if faults.random() < 0.08 else None

        self.manager.before, self.manager.after = map(now_and_then, (unreachable, answer_lost))
        while self.puller().once()[0].error:
            pass
        assert self.manager.events == []
        for each in waiting:
            self.model.see(each)
        self.pages.append((waiting, epoch))
        blocked = [each.account for each in self.ledger.balances().details if each.credit < 0]
        assert self.manager.blocked["payers"] == blocked

    def puller(self):
        size = self.random.randint(3, 20)
        return Puller(self.ledger, [MANAGER], lambda _: self.manager, page_size=size)

    def stale_page(self):
        if self.pages:
            events, epoch = self.random.choice(self.pages)
            self.ledger.settle(MANAGER, page_of(*events, epoch=epoch))
            for each in events:
                self.model.see(each)

    def new_epoch(self):
        self.manager.new_epoch()

    def back_up(self):
        self.snapshot = self.manager.snapshot()

    def restore(self):
        self.manager.restore(self.snapshot)

    def register(self):
        app = self.random.choice([*APPS])
        self.ledger.register(app, owner=APPS[app], manager=MANAGER, issuer=ISSUER)
        self.model.owners[app] = APPS[app]
        self.ledger.retry()
        self.model.retry()

    def topup(self):
        account, credits = self.random.choice(ACCOUNTS), self.random.choice([1, 100, 20_000])
        key = self.random.randbytes(8).hex()
        for _ in range(2):
            self.ledger.topup(account, credits, key=key)
        self.model.paid_in[account] += credits

    def make_key(self):
        account = self.random.choice([*self.ledger.balances().accounts])
        self.keys[self.ledger.create_api_key(account, cap=CAP)[0].id] = account

    def refund(self):
        if charged := self.model.charged():
            call = self.random.choice(charged)["call_id"]
            for _ in range(2):
                self.ledger.refund(call)
            self.model.refunded.add(call)

    def bill(self):
        credits = self.random.choice([1, 3000])
        self.ledger.bill("owner", credits)
        self.model.billed["owner"] += credits

    def invoice(self):
        account, credits = self.random.choice(ACCOUNTS), self.random.choice([1, 500])
        with suppress(LedgerError):
            number = self.ledger.invoice(account, credits).transaction
            self.model.invoices[number] = [account, credits, "issued"]
            assert self.model.cashed()[account] <= self.model.earned()[account]

    def close_invoice(self):
        if issued := [n for n, (*_, state) in self.model.invoices.items() if state == "issued"]:
            number, state = self.random.choice(issued), self.random.choice(["paid", "void"])
            (self.ledger.pay_invoice if state == "paid" else self.ledger.void_invoice)(number)
            self.model.invoices[number][2] = state

    def step(self):
        steps = [self.calls] * 4 + [self.pull, self.topup, self.refund, self.invoice] * 2
        steps += [self.conflict, self.stale_page, self.new_epoch, self.back_up, self.restore]
        self.random.choice([*steps, self.register, self.bill, self.close_invoice, self.make_key])()
        balances = self.ledger.balances()
        assert {k: v for k, v in balances.accounts.items() if v} == self.model.balances()
        assert balances.platform == self.model.platform()


@pytest.mark.parametrize("seed", range(3))
def test_the_ledger_agrees_with_the_model(ledger, seed):
    history = History(ledger, seed)
    for _ in range(150):
        history.step()
    model = history.model
    assert ledger.audit().fees == len(model.fees) > 20
    earned = {row.owner: row.earnings for row in ledger.earnings([]) if row.fees != row.refunds}
    assert earned == model.earned()
    for account, balance in ledger.balances().accounts.items():
        assert sum(line.credits for line in ledger.statement(account)) == balance
    ledger.retry()
    model.retry()
    parked = map(json.loads, (each.event for each in ledger.parked()))
    assert {(each["call_id"], each["credits"]) for each in parked} == model.parked.keys()
    left = {key: figure.left for key, figure in update_for(ledger).api_keys.items()}
    assert left == {key: CAP - model.spent(key, payer) for key, payer in history.keys.items()}
    assert min(left.values()) < CAP


@pytest.mark.parametrize("seed", range(20))
def test_no_more_can_be_cashed_out_than_was_paid_in(seed):
    """Everybody calls everybody, mostly on debt, and cashes out all that they may."""
    choose = random.Random(seed)
    accounts = {number: Account(number, str(number)) for number in range(1, 6)}
    pockets = Balances(House(0, 0, 0), accounts.__getitem__)
    paid_in = cashed = 0
    for _ in range(300):
        payer, owner = choose.sample([*accounts.values()], 2)
        credits = choose.choice([1, 3, 100, 10**6])
        match choose.randrange(6):
            case 0:
                pockets.give(payer, credit=credits)
                paid_in += credits
            case 1:
                cashed += owner.earnings
                owner.earnings = 0
            case 2:
                pockets.bill(payer, credits)
            case _:
                pockets.charge([(payer, owner, credits)])
        spendable = sum(max(each.credit, 0) + each.earnings for each in accounts.values())
        assert cashed + spendable <= paid_in
        held = sum(each.balance for each in accounts.values())
        assert held + pockets.house.platform + cashed == paid_in
        for each in accounts.values():
            assert sum(each.debts.values()) == max(-each.credit, 0)
            assert each.unfunded == sum(other.debts.get(each.id, 0) for other in accounts.values())
            assert each.earnings >= 0 and each.held >= 0 and not (each.debts and each.earnings)
