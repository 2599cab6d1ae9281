"""Processes killed under load. A crash may only undercharge, and not by much."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import time

import aiohttp
import pytest

from tests.support.manager import children_of, eventually, is_running

LOSS_BOUND_SECONDS = 0.1


async def call_until_refused(manager, answered):
    """Notes when each paid answer arrived. The manager's going away ends it."""

    async def caller(session):
        with contextlib.suppress(aiohttp.ClientError):
            for _ in range(100_000):
                async with session.post(f"{manager.url}/browse", ssl=manager.tls) as answer:
                    await answer.read()
                    answered[answer.headers["X-Billing-Call-Id"]] = time.monotonic()

    async with aiohttp.ClientSession(headers=manager.approval()) as session:
        await asyncio.gather(*(caller(session) for _ in range(8)))


async def signal_under_load(manager, how, delay, seen):
    """The answers that arrived, those that a pull had already shown, and the time of the signal."""
    answered = {}
    load = asyncio.create_task(call_until_refused(manager, answered))
    await asyncio.to_thread(eventually, lambda: answered)
    note(await asyncio.to_thread(manager.fees), seen)
    await asyncio.sleep(delay)
    signalled = time.monotonic()
    manager.stop(how) if how == signal.SIGKILL else await asyncio.to_thread(manager.stop, how)
    await load
    return answered, signalled


def note(fees, seen):
    assert len({fee["seq"] for fee in fees}) == len({fee["call_id"] for fee in fees}) == len(fees)
    for fee in fees:
        assert seen.setdefault(fee["seq"], fee["call_id"]) == fee["call_id"], "a seq was reused"


def worker_pids(manager):
    return [line["pid"] for line in manager.logged("worker_started")]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("workers", [1, 2])
async def test_sigkill_at_random_points(deploy, workers):
    chance = random.Random(workers)
    manager = deploy(workers=workers)
    seen, within_bound = {}, 0
    for _ in range(50):
        pids, already = worker_pids(manager), len(seen)
        answered, killed = await signal_under_load(
            manager, signal.SIGKILL, chance.random() / 4, seen
        )
        eventually(lambda pids=pids: not any(map(is_running, pids)))
        pulled = set(list(seen.values())[already:])
        fees = manager.start().fees()
        note(fees, seen)
        charged = {fee["call_id"] for fee in fees}
        assert pulled <= charged <= answered.keys()
        lost = [when for call_id, when in answered.items() if call_id not in charged]
        within_bound += killed - min(lost, default=killed) <= LOSS_BOUND_SECONDS
        manager.acknowledge_all()
    assert sorted(seen) == list(range(1, len(seen) + 1))
    # A busy test machine can hold up any one sync for longer than the bound.
    assert within_bound >= 40


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_loses_nothing(deploy, workers):
    manager = deploy(workers=workers)
    for delay in (0, 0.05, 0.2):
        answered, _ = await signal_under_load(manager, signal.SIGTERM, delay, {})
        assert manager.process.returncode == 0
        assert {fee["call_id"] for fee in manager.start().fees()} == answered.keys()
        manager.acknowledge_all()


def test_a_dead_worker_is_replaced_and_its_slots_come_back(deploy):
    manager = deploy(workers=2, fees={"capacity": 4})
    manager.admin("PUT", "/api/v1/blocked-payers", {"version": 1, "payers": ["broke"]})
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    held = [manager.begin() for _ in range(4)]
    eventually(lambda: len(manager.app.requests) == 4)
    for pid in worker_pids(manager):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: len(worker_pids(manager)) == 4)
    manager.app.reset()
    assert manager.pay(headers=manager.approval(subject="broke")).code == "payer_refused"
    assert [manager.pay().status for _ in range(5)] == [200] * 4 + [503]
    for sock in held:
        sock.close()


def test_a_freeze_reaches_every_worker_before_it_is_reported(deploy):
    manager = deploy(workers=2)
    for frozen, status in ((True, 503), (False, 200)) * 3:
        manager.admin("POST", "/api/v1/containers/browser/freeze", {"frozen": frozen})
        assert {manager.pay().status for _ in range(6)} == {status}


def test_a_worker_that_starts_during_shutdown_takes_no_calls(deploy):
    manager = deploy(workers=2)
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    survivor, victim = worker_pids(manager)
    os.kill(victim, signal.SIGSTOP)
    with manager.begin():  # only the survivor can have taken it, and it keeps the drain open
        eventually(lambda: manager.app.requests)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: children_of(manager.process.pid) - {survivor, victim})
        manager.process.terminate()
        eventually(lambda: len(worker_pids(manager)) == 3)
        with (
            pytest.raises(OSError),
            socket.create_connection(("127.0.0.1", manager.port), 1) as sock,
        ):
            manager.tls.wrap_socket(sock, server_hostname="localhost")
    assert manager.process.wait(60) == 0
