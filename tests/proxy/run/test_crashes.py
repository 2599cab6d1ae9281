"""Processes killed under load. A crash may only undercharge, and not by much."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import tempfile
import time
from pathlib import Path

import aiohttp
import pytest

from tests.proxy.run.stalls import Stalls, favour
from tests.support.manager import children_of, eventually, is_running

LOSS_BOUND_SECONDS = 0.1
CALLERS = 8


async def call_until_refused(manager, answered):
    """Notes when each paid answer arrived. The manager's going away ends it."""

    async def caller(session):
        with contextlib.suppress(aiohttp.ClientError):
            for _ in range(100_000):
                async with session.post(f"{manager.url}/browse", ssl=manager.tls) as answer:
                    await answer.read()
                    answered[answer.headers["X-Billing-Call-Id"]] = time.monotonic()

    async with aiohttp.ClientSession(headers=manager.approval()) as session:
        await asyncio.gather(*(caller(session) for _ in range(CALLERS)))


async def start_load(manager, seen):
    """The answers as they arrive, and the task that gets them. A pull has shown the first few."""
    answered = {}
    load = asyncio.create_task(call_until_refused(manager, answered))
    await asyncio.to_thread(eventually, lambda: answered)
    note(await asyncio.to_thread(manager.fees), seen)
    return answered, load


async def let_run(stalls, seconds):
    """Stalls do not count, so a busy machine does not soften the test, though a swamped one may."""
    began = time.monotonic()
    stalls.sample()
    while stalls.unhindered_since(began) < seconds and time.monotonic() - began < 4 * seconds:
        await asyncio.sleep(0.01)
        stalls.sample()


def note(fees, seen):
    assert len({fee["seq"] for fee in fees}) == len({fee["call_id"] for fee in fees}) == len(fees)
    for fee in fees:
        assert seen.setdefault(fee["seq"], fee["call_id"]) == fee["call_id"], "a seq was reused"


def worker_pids(manager):
    return [line["pid"] for line in manager.logged("worker_started")]


@pytest.fixture
def state_in_memory():
    """The bound is promised on a disk that syncs within 15 ms, which a shared one may not."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize("workers", [1, 2])
async def test_sigkill_at_random_points(state_in_memory, deploy, workers):
    """No kill loses a fee that the manager has had 100 ms to store, not counting its stalls."""
    chance = random.Random(workers)
    manager = deploy(start=False, workers=workers, state_dir=state_in_memory)
    manager.ca = Path(state_in_memory, "ca.crt")
    manager.start()
    seen = {}
    for kill in range(25):
        pids, already = worker_pids(manager), len(seen)
        processes = {manager.process.pid, *pids}
        favour(processes)
        stalls = Stalls(processes)
        answered, load = await start_load(manager, seen)
        await let_run(stalls, chance.random() / 4)
        manager.kill()
        before_kill = len(answered)
        await load
        eventually(lambda pids=pids: not any(map(is_running, pids)))
        pulled = set(list(seen.values())[already:])
        fees = manager.start().fees()
        note(fees, seen)
        charged = {fee["call_id"] for fee in fees}
        assert pulled <= charged <= answered.keys()
        lost = [when for call_id, when in answered.items() if call_id not in charged]
        oldest = max(map(stalls.unhindered_since, lost), default=0)
        assert oldest <= LOSS_BOUND_SECONDS, f"kill {kill} lost {len(lost)} fees"
        # Each caller had a call in flight, and may get in one more before its worker notices.
        assert len(answered) - before_kill <= 2 * CALLERS
        manager.acknowledge_all()
    assert sorted(seen) == list(range(1, len(seen) + 1))


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_loses_nothing(deploy, workers):
    manager = deploy(workers=workers)
    for delay in (0, 0.05, 0.2):
        answered, load = await start_load(manager, {})
        await asyncio.sleep(delay)
        await asyncio.to_thread(manager.stop)
        await load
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
