import asyncio
import random
from collections import Counter

import pytest

from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.shares import alerts
from tollhouse.proxy.core.shares.heavy_work import HeavyWork, json_weight
from tollhouse.proxy.core.shares.holdings import Holdings, Standing
from tollhouse.proxy.core.shares.queue import FairQueue
from tollhouse.proxy.core.shares.usage import Usage

OWNERS = [(app, who) for app in "abc" for who in range(4)]


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setattr(alerts, "log", lambda *_, **__: None)


def by_app(held):
    totals = Counter()
    for (app, _), amount in held.items():
        totals[app] += amount
    return totals


def holds_most(held, owner):
    totals = by_app(held)
    rivals = [amount for (app, _), amount in held.items() if app == owner[0]]
    return totals[owner[0]] == max(totals.values()) and held[owner] == max(rivals)


@pytest.mark.parametrize("seed", range(8))
def test_who_holds_most_agrees_with_a_count(seed):
    chance, usage, held = random.Random(seed), Usage(), Counter()
    for _ in range(3000):
        owner = chance.choice(OWNERS)
        change = chance.randint(-held[owner], 6)
        usage.add(owner, change)
        held[owner] += change
        if held.total() and chance.random() < 0.3:
            newcomer = chance.choice(OWNERS)
            greatest = usage.greatest(newcomer)
            assert holds_most(held, greatest) and usage.total == held.total()
            assert (greatest == newcomer) == holds_most(held, newcomer)


def test_no_number_of_payers_in_one_app_takes_the_reserve_of_another():
    usage = Usage()

    def takes(owner):
        taken = 0
        while True:
            usage.add(owner, 1)
            if not usage.fits(owner, 1000, 400):
                usage.add(owner, -1)
                return taken
            taken += 1

    assert takes(("a", 0)) == 1000
    usage.add(("b", 0), 1)
    assert 50 < takes(("a", 1)) <= 100
    assert sum(takes(("a", who)) for who in range(2, 100)) <= 100
    assert takes(("b", 0)) >= 99 and usage.total <= 1400


class Holder:
    def __init__(self, owner, amount, standing, cut):
        self.owner, self.amount, self._standing, self._cut = owner, amount, standing, cut

    def standing(self):
        return self._standing

    def shed(self, refusal):
        self._cut.append(self)


@pytest.mark.parametrize("seed", range(8))
def test_whoever_holds_most_is_cut_first_and_never_what_is_paid(seed):
    chance, holding, cut, ended = random.Random(seed), [], [], Counter()
    holdings = Holdings("test", 200, lambda: Refusal(503, "full", ""))
    for _ in range(2000):
        if holding and chance.random() < 0.2:
            holdings.release(holding.pop(chance.randrange(len(holding))))
            continue
        owner = chance.choices(OWNERS, range(len(OWNERS), 0, -1))[0]
        new = Holder(owner, chance.randint(1, 9), chance.choice(list(Standing)), cut)
        held = Counter()
        for each in (*holding, new):
            held[each.owner] += each.amount
        try:
            holdings.take(new, owner, new.amount)
            holding.append(new)
        except Refusal:
            assert held.total() > 200
            ended["refused"] += 1
        for victim in cut:
            assert held.total() > 200
            if not holds_most(held, victim.owner):
                greatest = [owner for owner in held if holds_most(held, owner)]
                cuttable = {
                    each.owner
                    for each in holding
                    if each is not new and each.standing() is not Standing.PAID
                }
                assert new.owner not in greatest and not cuttable.issuperset(greatest)
                assert victim.standing() is Standing.IDLE or held[victim.owner] > held[new.owner]
            assert victim.standing() is not Standing.PAID
            held[victim.owner] -= victim.amount
            holding.remove(victim)
            ended["cut"] += 1
        cut.clear()
        assert sum(each.amount for each in holding) <= 250
    assert ended["refused"] and ended["cut"]


def test_owners_take_turns_and_the_longest_line_loses():
    queue = FairQueue("test")
    assert [queue.add(("", "hog"), n, 4) for n in range(5)] == [None] * 4 + [4]
    assert queue.add(("", "other"), "x", 4) == 3
    queue.put_back(("", "hog"), "again")
    assert [queue.pop() for _ in range(len(queue))] == ["again", "x", 0, 1, 2]


async def test_heavy_work_goes_in_turns_and_outlives_those_who_leave():
    heavy, done = HeavyWork(), []

    def start(who, size=10**6):
        return asyncio.ensure_future(heavy.run(("", who), size, lambda: done.append(who)))

    tasks = [*(start("hog") for _ in range(5)), start("leaver"), start("payer"), start("light", 9)]
    await asyncio.sleep(0)
    for leaving in (1, 5):
        tasks[leaving].cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert [who for who in done if who != "light"] == ["hog", "payer", "hog", "hog", "hog"]
    assert done.index("light") <= 1


def test_apps_take_turns_before_their_owners():
    queue = FairQueue("test")
    for owner in [("a", 0), ("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 0)]:
        queue.add(owner, (*owner, len(queue)), 99)
    order = [queue.pop()[:2] for _ in range(len(queue))]
    assert order == [("a", 0), ("b", 0), ("a", 1), ("b", 0), ("a", 2), ("a", 0)]


@pytest.mark.parametrize("values", [1000, 20_000])
async def test_a_crowd_of_short_dense_messages_holds_up_no_other_app(values):
    heavy, done = HeavyWork(), []
    weight = json_weight(b"[%b0]" % (b"0," * values))
    owners = [*(("crowded", address) for address in range(30)), ("other", 0)]
    await asyncio.gather(*(heavy.run(o, weight, lambda o=o: done.append(o[0])) for o in owners))
    assert done.index("other") == 1
