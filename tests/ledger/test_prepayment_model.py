"""One manager with two workers, under load, kills, top-ups, refunds and racing pullers.

The seed chooses what is done. The machine chooses how it interleaves.
"""

import http.client
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.forks import Fork
from tests.support.manager import children_of, eventually, is_running, tool
from tests.support.platform import Platform
from tollhouse.ledger import Ledger

PRICES = {"cheap": 3, "dear": 70}
DEFAULT_OVERDRAFT = 10
OVERDRAFTS = {"a": 0, "b": 100, "c": DEFAULT_OVERDRAFT, "stranger": DEFAULT_OVERDRAFT}
CALLERS = 4


class History:
    def __init__(self, platform, location, seed):
        self.manager, self.ledger = platform.manager, platform.ledger
        self.random = random.Random(seed)
        self.paid_in = Counter()
        self.refunded = set()
        self.outcomes = Counter()
        self.tokens = {payer: self.manager.token(payer) for payer in OVERDRAFTS}
        token = self.manager.folder / "token"
        token.write_text(self.manager.operator_token("billing"))
        self.command = ["ledger", "--db", location, "settle", self.manager.management_url]
        self.command += ["--ca", str(self.manager.ca), "--token-file", str(token)]
        self.command += ["--allow-simulated", "--interval", "0.01", "--page-size", "5"]
        self.pullers = [Fork(self.command) for _ in range(2)]

    def call(self, payer, name, fail=False):
        headers = {"Authorization": f"Bearer {self.tokens[payer]}"}
        headers["X-Billing-Approved"] = f"{PRICES[name]} credits"
        return self.manager.request("POST", f"/{name}", headers, b"fail" if fail else b"{}")

    def keep_calling(self, seed, stop):
        chance = random.Random(seed)
        for _ in range(20_000):
            order = chance.choice([*OVERDRAFTS]), chance.choice([*PRICES]), chance.random() < 0.2
            with suppress(OSError, http.client.HTTPException):
                self.outcomes[self.call(*order).status] += 1
            if stop.wait(0.005):
                return

    def fees_of(self, payer):
        known = payer in self.ledger.balances().accounts
        return (
            [line for line in self.ledger.statement(payer) if line.kind == "fee"] if known else []
        )

    def topup(self):
        payer, credits = self.random.choice("abc"), self.random.choice((5, 80, 400))
        self.ledger.topup(payer, credits)
        self.paid_in[payer] += credits

    def refund(self):
        payer = self.random.choice([*OVERDRAFTS])
        if fees := [fee for fee in self.fees_of(payer) if fee.call_id not in self.refunded]:
            fee = self.random.choice(fees)
            self.paid_in[payer] += self.ledger.refund(fee.call_id).credits
            self.refunded.add(fee.call_id)

    def kill_puller(self):
        self.end(self.pullers.pop(self.random.randrange(2)))
        self.pullers.append(Fork(self.command))

    def kill_worker(self):
        started = self.manager.logged("worker_started")
        living = [each["pid"] for each in started if is_running(each["pid"])]
        os.kill(self.random.choice(living), signal.SIGKILL)
        eventually(lambda: len(self.manager.logged("worker_started")) > len(started))

    def kill_manager(self):
        workers = children_of(self.manager.process.pid)
        self.manager.kill()
        eventually(lambda: not any(map(is_running, workers)))
        self.manager.start()
        self.kill_puller()  # the other is pausing after its failures

    def let_calls_pass(self):
        before = self.outcomes.total()
        eventually(lambda: self.outcomes.total() > before + 10)

    @staticmethod
    def end(puller):
        assert puller.poll() is None
        puller.kill()
        puller.wait()


@pytest.mark.parametrize("seed", [1])
def test_nobody_overspends_and_nobody_with_credit_stays_refused(deploy, tmp_path, seed):
    manager = deploy(workers=2, manifest={"tools": [tool(*each) for each in PRICES.items()]})
    manager.app.script = lambda seen: seen.answer(500 if seen.body == b"fail" else 200)
    location = str(tmp_path / "ledger.db")
    with Ledger(location) as ledger:
        platform = Platform(ledger, manager)
        ledger.set_default_overdraft(DEFAULT_OVERDRAFT)
        for payer in "ab":
            ledger.set_overdraft(payer, OVERDRAFTS[payer])
        platform.pull()
        history, stop = History(platform, location, seed), threading.Event()
        steps = [history.topup] * 40 + [history.refund] * 15 + [history.kill_puller] * 6
        steps += [history.kill_worker] * 4 + [history.kill_manager] * 2
        history.random.shuffle(steps)
        with ThreadPoolExecutor(CALLERS) as threads:
            callers = [
                threads.submit(history.keep_calling, (seed << 8) + n, stop) for n in range(CALLERS)
            ]
            try:
                for step in steps:
                    step()
                    history.let_calls_pass()
            finally:
                stop.set()
                for puller in history.pullers:
                    history.end(puller)
        for caller in callers:
            caller.result()

        # Whatever is left can be spent, to the last call that it covers.
        history.topup()
        platform.pull()
        for payer in OVERDRAFTS:
            for name in ("dear", "cheap"):
                answers = (history.call(payer, name) for _ in range(500))
                refusal = next(answer for answer in answers if answer.status != 200)
            platform.pull()
            spent = -sum(fee.credits for fee in history.fees_of(payer))
            left = history.paid_in[payer] + OVERDRAFTS[payer] - spent
            assert 0 <= left == PRICES["cheap"] - refusal.json()["missing"]
            # The statement has the balance after each fee, so no later top-up can hide an excess.
            assert min(line.balance for line in ledger.statement(payer)) >= -OVERDRAFTS[payer]
        assert ledger.audit().listed == list(ledger.incidents()) == []
    assert history.refunded and history.outcomes.keys() == {200, 402, 500}
    assert min(history.outcomes.values()) > 20
