import math
import random

import pytest

from tollhouse.attestation.sealed.channel import SessionKeys
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.messages import Session
from tollhouse.proxy.protocols.sealed import table as module
from tollhouse.proxy.protocols.sealed.table import SessionTable

SESSION = Session(SessionKeys(bytes(32), b"abcd", b"efgh"), b"terms", None, math.inf)


class Clock:
    now = 0.0

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(module, "time", lambda: clock.time())
    monkeypatch.setattr(module, "monotonic", clock.monotonic)
    return clock


async def verdict(table, session_id, counter):
    try:
        await table.accept(session_id, counter)
    except Refusal as refusal:
        return refusal.code
    return "accepted"


@pytest.mark.parametrize("seed", range(5))
async def test_the_window_agrees_with_a_set(seed):
    chance, table, accepted = random.Random(seed), SessionTable(Limits()), set()
    await table.add("a", SESSION)
    for _ in range(2000):
        highest = max(accepted, default=0)
        counter = max(0, highest + chance.choice([chance.randint(-70, 5)] * 30 + [64, 2**50]))
        fresh = counter not in accepted and counter > highest - 64
        assert await verdict(table, "a", counter) == ("accepted" if fresh else "sealed_replay")
        if fresh:
            accepted.add(counter)


async def test_only_an_accepted_request_renews_a_session(clock):
    table = SessionTable(Limits())
    await table.add("a", SESSION)
    clock.now = 899
    assert await verdict(table, "a", 0) == "accepted"
    clock.now = 1798
    await table.borrow("a")
    assert await verdict(table, "a", 0) == "sealed_replay"
    clock.now = 1799
    assert await verdict(table, "a", 1) == "unknown_session"


async def test_a_session_ends_with_its_voucher(clock):
    table = SessionTable(Limits())
    await table.add("a", Session(SESSION.keys, b"terms", "payer", 100))
    clock.now = 99
    assert await verdict(table, "a", 0) == "accepted"
    clock.now = 100
    assert await verdict(table, "a", 1) == "unknown_session"


async def test_a_flood_neither_evicts_sessions_in_use_nor_keeps_a_newcomer_out():
    table = SessionTable(Limits(sealed_sessions=100))
    for number in range(75):
        await table.add(f"user {number}", SESSION)
        await table.accept(f"user {number}", 0)
    for number in range(1000):
        await table.add(f"flood {number}", SESSION)
    await table.add("newcomer", SESSION)
    for number in range(1000, 1020):
        await table.add(f"flood {number}", SESSION)
    names = ["newcomer", *(f"user {n}" for n in range(75)), *(f"flood {n}" for n in range(1020))]
    alive = [await verdict(table, name, 1) == "accepted" for name in names]
    assert all(alive[:76]) and sum(alive) == 100


@pytest.mark.parametrize("capacity", [1, 2, 8])
async def test_a_table_full_of_used_sessions_still_admits_one(capacity):
    table = SessionTable(Limits(sealed_sessions=capacity))
    for name in map(str, range(20)):
        await table.add(name, SESSION)
        assert await verdict(table, name, 0) == "accepted"
    alive = [name for name in range(20) if await verdict(table, str(name), 1) == "accepted"]
    assert alive == list(range(20 - capacity, 20))


async def test_a_flood_of_used_sessions_evicts_only_its_own():
    table = SessionTable(Limits(sealed_sessions=30))
    others = {"neighbour": ("a", "near"), "another app": ("b", "flooder")}
    for name, owner in [*others.items(), *((f"{n}", ("a", "flooder")) for n in range(500))]:
        await table.add(name, SESSION, owner)
        await table.accept(name, 0)
    assert [await verdict(table, name, 1) for name in others] == ["accepted"] * 2


async def test_setting_the_clock_back_ends_every_session(clock):
    table = SessionTable(Limits())
    await table.add("a", SESSION)
    clock.time = lambda: 90_000
    assert await verdict(table, "a", 0) == "accepted"
    clock.time = lambda: 0
    assert await verdict(table, "a", 1) == "unknown_session"
    await table.add("b", SESSION)
    assert await verdict(table, "b", 0) == "accepted"
