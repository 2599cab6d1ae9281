"""The quote queue, against a provider that finishes each quote only when the test says so."""

import asyncio
import pickle
import queue
import threading

import pytest

from tollhouse.attestation import binding
from tollhouse.attestation.errors import ProviderError
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.evidence import quotes as module
from tollhouse.proxy.evidence.attest import Pacer
from tollhouse.proxy.evidence.quotes import Quotes
from tollhouse.wire.sockets import client_of


class SlowProvider:
    tee = "tdx"
    simulated = False  # so the queue starts from the estimate of a second a quote

    def __init__(self):
        self.asked = []
        self.collaterals = 0
        self.broken = False
        self.started = queue.Queue()
        self.free = threading.Event()

    def quote(self, report_data):
        self.asked.append(report_data)
        self.started.put(None)
        self.free.wait(60)
        if self.broken:
            raise ProviderError("the driver is broken")
        return report_data

    def collateral(self):
        self.collaterals += 1
        if self.broken:
            raise ProviderError("the service is down")
        return b"{}"


@pytest.fixture
def provider():
    provider = SlowProvider()
    yield provider
    provider.free.set()


@pytest.fixture
async def quotes(provider):
    """With one quote already in flight."""
    quotes = Quotes(provider)
    first = asyncio.create_task(quotes.challenge(b"first", "early"))
    await asyncio.to_thread(provider.started.get)
    yield quotes
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)
    quotes.close()


async def started(*calls):
    tasks = [asyncio.ensure_future(call) for call in calls]
    for _ in range(3):
        await asyncio.sleep(0)
    return tasks


def refused(tasks):
    return [task.exception() for task in tasks if task.done()]


async def test_five_hundred_connections_share_one_quote(quotes, provider):
    values = [n.to_bytes(64) for n in range(500)]
    tasks = await started(*(quotes.batched(value, "one address") for value in values))
    provider.free.set()
    results = await asyncio.gather(*tasks)
    assert len(provider.asked) == 2
    for value, result in zip(values, results, strict=True):
        assert binding.proven_data(value, result.proof) == result.quote
    assert pickle.loads(pickle.dumps(results[0])) == results[0]


async def test_a_full_queue_refuses_before_any_quote_ends(quotes):
    refusals = refused(await started(*(quotes.challenge(b"f", "flood") for _ in range(100))))
    assert len(refusals) == 94
    assert {(r.status, *r.headers) for r in refusals} == {(503, (b"Retry-After", b"2"))}


async def test_a_flood_keeps_nobody_else_from_a_turn(quotes, provider):
    flood = await started(*(quotes.challenge(b"flood", "flood") for _ in range(50)))
    others = await started(
        quotes.challenge(b"polite", "polite"),
        quotes.batched(bytes(64), "flood"),
        quotes.deterministic(bytes(32), "flood"),
    )
    flood += await started(*(quotes.challenge(b"flood", "flood") for _ in range(50)))
    provider.free.set()
    polite, batched, fixed = await asyncio.gather(*others)
    await asyncio.gather(*flood, return_exceptions=True)
    assert provider.asked[1:5] == [fixed.quote, batched.quote, b"flood", polite.quote]


async def test_a_queue_full_of_single_clients_refuses_the_newcomer(quotes):
    tasks = await started(*(quotes.challenge(b"", f"client {n}") for n in range(8)))
    assert [task.done() for task in tasks] == [False] * 6 + [True] * 2
    assert len(refused(tasks)) == 2


async def test_batches_are_bounded_and_fair(quotes, provider, monkeypatch):
    monkeypatch.setattr(module, "BATCH_SIZE", 2)
    monkeypatch.setattr(module, "MOST_BATCHED", 6)
    flood = await started(*(quotes.batched(bytes([n]), "flood") for n in range(10)))
    [polite] = await started(quotes.batched(b"polite", "polite"))
    assert len(refused(flood)) == 5
    provider.free.set()
    assert (await polite).quote == (await flood[0]).quote == provider.asked[1]


async def test_one_deterministic_quote_serves_a_key_until_it_is_old(quotes, provider, monkeypatch):
    key = b"k" * 32
    leaver, *stayers = await started(*(quotes.deterministic(key, str(n)) for n in range(20)))
    leaver.cancel()
    provider.free.set()
    [result] = set(await asyncio.gather(*stayers)) | {await quotes.deterministic(key, "later")}
    assert result.quote == binding.deterministic_data(key, result.time)
    assert len(provider.asked) == 2
    now = module.time.time()
    monkeypatch.setattr(module.time, "time", lambda: now + 23.5 * 3600)
    assert (await quotes.deterministic(key, "tomorrow")).time > result.time


async def test_no_quote_is_spent_on_a_caller_who_left(quotes, provider):
    leaver, stayer = await started(quotes.challenge(b"left", "a"), quotes.challenge(b"stayed", "b"))
    leaver.cancel()
    provider.free.set()
    await stayer
    assert provider.asked == [b"first", b"stayed"]


async def test_a_hung_driver_is_a_503(quotes, monkeypatch):
    monkeypatch.setattr(module, "DEADLINE_SECONDS", 0.01)
    for ask in (quotes.challenge, quotes.batched, quotes.deterministic):
        with pytest.raises(Refusal) as caught:
            await ask(bytes(32), "client")
        assert caught.value.code == "quotes_busy"


async def test_a_driver_fault_is_a_503_and_is_not_cached(quotes, provider):
    provider.broken = True
    provider.free.set()
    for ask in (quotes.challenge, quotes.batched, quotes.deterministic):
        with pytest.raises(Refusal) as caught:
            await ask(bytes(32), "client")
        assert caught.value.code == "no_quote"
    provider.broken = False
    assert await quotes.deterministic(bytes(32), "client")


async def test_collateral_is_read_once_for_many_and_never_waits_for_a_quote(quotes, provider):
    assert set(await asyncio.gather(*(quotes.collateral() for _ in range(50)))) == {b"{}"}
    assert provider.collaterals == 1


async def test_failing_collateral_is_a_503_that_spares_the_service(quotes, provider):
    provider.broken = True
    for _ in range(3):
        with pytest.raises(Refusal) as caught:
            await quotes.collateral()
        assert caught.value.status == 503
    assert provider.collaterals == 1


async def test_the_pacer_holds_only_a_flood_and_never_for_long(monkeypatch):
    holds = []

    async def sleep(seconds):
        holds.append(seconds)

    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: 1000.0)
        patch.setattr("asyncio.sleep", sleep)
        pacer = Pacer(rate=100)
        for _ in range(50):
            await pacer.wait()
        assert not holds
        for _ in range(1000):
            await pacer.wait()
    assert len(holds) >= 999
    assert holds[-1] == max(holds) == Pacer.LONGEST_HOLD


def test_an_ipv6_network_is_one_client():
    assert client_of("2001:db8::1") == client_of("2001:db8::ffff") != client_of("2001:db8:1::1")
    assert client_of("::ffff:192.0.2.1") == client_of("192.0.2.1") != client_of("::ffff:192.0.2.2")
