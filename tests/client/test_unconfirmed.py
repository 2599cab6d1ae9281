"""A call whose fee is in doubt is confirmed by the manager, and its budget settled by that."""

import asyncio
import contextlib
import random
import threading

import pytest

from tests.proxy.protocols.sealed.gateway import Answer, Gateway
from tests.proxy.protocols.sealed.peer import pin_of
from tests.support.manager import eventually, tool
from tests.support.metered import CHAT, TOKEN, stalling
from tests.support.relays import CuttableRelay
from tollhouse import (
    AsyncClient,
    Budget,
    Client,
    Consent,
    ConsentRefused,
    OutcomeUnknown,
    ReceiptError,
    SealedClient,
    verify_bundle,
)

MANIFEST = {"tools": [tool("browse", 5000), CHAT]}


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": MANIFEST, "workers": 2}


@pytest.fixture
def budget():
    return Budget(5000)


@pytest.fixture
def relay(manager):
    with contextlib.closing(CuttableRelay(manager.port)) as relay:
        yield relay


@pytest.fixture
def connect(manager, settings, budget, relay):
    def connect(**changes):
        usual = {"consent": Consent(budget=budget), "connect_to": relay.address}
        return Client(manager.url, **settings(manager, max_connections=1, **usual | changes))

    return connect


def state(budget):
    return budget.spent, budget.reserved


def lost(client):
    with pytest.raises(OutcomeUnknown) as caught:
        client.call("browse")
    return caught.value.idempotency_key


def lose_call(manager, relay, client, status, finish=None):
    """The connection breaks while the app works."""

    def script(seen):
        relay.cut()
        ended.wait(30)
        if finish:
            finish.wait(30)
        seen.answer(status)

    ended, manager.app.script = threading.Event(), script
    key = lost(client)
    ended.set()
    return key


def test_a_charge_is_spent_once_and_its_answer_needs_no_room(manager, relay, connect, budget):
    with connect() as client:
        key = lose_call(manager, relay, client, 200, finish := threading.Event())
        assert (client.charge_for(key).state, state(budget)) == ("running", (0, 5000))
        finish.set()
        charges = [client.charge_for(key, wait=30) for _ in range(2)]
        [fee] = manager.fees()
        assert {(c.state, c.credits, c.call_id) for c in charges} == {
            ("charged", 5000, fee["call_id"])
        }
        assert state(budget) == (5000, 0)
        assert client.call("browse", idempotency_key=key).replayed
    assert (state(budget), len(manager.fees())) == ((5000, 0), 1)


@pytest.mark.parametrize("by", ["the same client", "a client beside it", "a later client"])
def test_a_budget_asks_before_it_refuses(manager, relay, connect, budget, by):
    with connect() as first, connect() as second:
        lose_call(manager, relay, first, 500)
        manager.settle_down()
        manager.app.reset()
        if by == "a later client":
            first.close()
        client = first if by == "the same client" else second
        assert state(budget) == (0, 5000)
        assert client.call("browse").charged == 5000
    assert (state(budget), len(manager.fees())) == ((5000, 0), 1)


def test_a_budget_that_finds_a_charge_still_refuses(manager, relay, connect, budget):
    with connect() as client:
        lose_call(manager, relay, client, 200)
        eventually(manager.fees)
        with pytest.raises(ConsentRefused, match="only 0 left"):
            client.call("browse")
    assert state(budget) == (5000, 0)


def test_another_payers_ignorance_of_a_key_releases_nothing(manager, relay, connect, budget):
    tokens = [manager.token()]
    with connect(token=lambda: tokens[-1]) as client:
        key = lose_call(manager, relay, client, 200)
        eventually(manager.fees)
        tokens.append(manager.token("another"))
        assert client.charge_for(key).state == "unknown"
        with pytest.raises(ConsentRefused):
            client.call("browse")
        assert state(budget) == (0, 5000)
        headers = {"Authorization": f"Bearer {manager.token(renewed=True)}"}
        assert (client.charge_for(key, headers=headers).credits, state(budget)) == (5000, (5000, 0))


@pytest.mark.parametrize("store_is_lost", [False, True])
def test_a_call_that_died_with_its_manager(deploy, settings, budget, store_is_lost):
    manager = deploy()
    manager.app.script = lambda seen: manager.process.kill()
    with Client(manager.url, **settings(manager, consent=Consent(budget=budget))) as client:
        key = lost(client)
        manager.kill()
        for file in manager.state_dir.glob("fees.db*") if store_is_lost else ():
            file.unlink()
        manager.start()
        expected = ("unknown", 0) if store_is_lost else ("not_charged", 5000)
        assert (client.charge_for(key).state, budget.remaining) == expected


def test_a_retry_at_another_store_needs_credits_of_its_own(deploy, settings):
    manager, budget = deploy(), Budget(15_000)
    with contextlib.closing(CuttableRelay(manager.port)) as relay:
        usual = {"consent": Consent(budget=budget), "connect_to": relay.address}
        with Client(manager.url, **settings(manager, **usual)) as client:
            confirmed, unconfirmed = (lose_call(manager, relay, client, 200) for _ in range(2))
            assert client.charge_for(confirmed, wait=30).state == "charged"
            eventually(lambda: len(manager.fees()) == 2)
            manager.stop()
            for file in manager.state_dir.glob("fees.db*"):
                file.unlink()
            manager.start().app.reset()
            assert not client.call("browse", idempotency_key=unconfirmed).replayed
            assert budget.remaining == 0
            with pytest.raises(ConsentRefused):
                client.call("browse", idempotency_key=confirmed)
    assert (len(manager.fees()), budget.remaining) == (1, 0)


def test_a_gateway_cannot_spend_a_request_that_it_held_back(manager, budget):
    held = []
    with Gateway(manager) as gateway:
        gateway.tamper = lambda call: held.append(call) or Answer(502, {}, b"")
        options = {"token": manager.token(), "consent": Consent(budget=budget), "ca": gateway.ca}
        with SealedClient(gateway.url, pin_of(manager), **options) as client:
            key = lost(client)
            assert (client.charge_for(key).state, state(budget)) == ("not_charged", (0, 0))
            assert gateway.forward(held[0]).whole().status == 409
            gateway.tamper = gateway.forward
            assert client.call("browse", idempotency_key=key).refusal == "idempotency_closed"
        assert not any(key in repr(call) for call in gateway.seen)
    assert (manager.app.requests, manager.fees(), state(budget)) == ([], [], (0, 0))


@pytest.mark.parametrize(("path", "fee"), [("/browse", 5000), ("/chat", 105)])
@pytest.mark.parametrize("end", ["stopped", "stopped unread", "cut"])
def test_a_stream_that_ends_early_gets_its_fee_and_receipt(manager, relay, connect, path, fee, end):
    manager.app.script, budget, received = stalling(), Budget(50_000), b""
    with (
        connect(consent=Consent(budget=budget)) as client,
        pytest.raises(OutcomeUnknown) if end == "cut" else contextlib.nullcontext(),
        client.stream("POST", path, receipt=True) as answer,
    ):
        while end != "stopped unread" and len(received) < len(TOKEN) * 10:
            received += next(iter(answer))
        if end == "cut":
            relay.cut()
            answer.read()
    [recorded] = manager.fees()
    receipt = verify_bundle(answer.bundle, allow_simulated=True)
    assert (answer.pending, answer.charged, receipt.credits) == (False, *[recorded["credits"]] * 2)
    assert (state(budget), answer.usage) == ((answer.charged, 0), recorded.get("usage", {}))
    if received:
        assert (answer.charged, answer.bundle.exchange.response_body) == (fee, received)


def test_a_stream_that_the_app_broke_has_no_fee_and_says_why_it_has_no_receipt(manager, connect):
    seen_head = threading.Event()
    manager.app.script = lambda seen: (seen.start_stream(), seen_head.wait(30), seen.close())
    with connect() as client:
        with pytest.raises(OutcomeUnknown), client.stream("POST", "/browse", receipt=True) as cut:
            seen_head.set()
            cut.read()
        for told in (cut, client.charge_for(cut.idempotency_key)):
            with pytest.raises(ReceiptError, match="not charged"):
                _ = told.bundle


async def test_a_call_that_is_cancelled_within_its_answer_is_asked_about(manager, settings):
    """The app has broken off, but the caller gives up before it learns so."""
    seen_head, budget = threading.Event(), Budget(5000)
    manager.app.script = lambda seen: (seen.start_stream(), seen_head.wait(30), seen.close())
    client = AsyncClient(manager.url, **settings(manager, consent=Consent(budget=budget)))
    async with client, client.stream("POST", "/browse") as answer:
        reading = asyncio.create_task(answer.read())
        await asyncio.sleep(0)
        seen_head.set()
        manager.settle_down()  # which blocks the client's loop
        reading.cancel()
        await asyncio.wait([reading])
    assert (manager.fees(), state(budget)) == ([], (0, 0))


@pytest.mark.parametrize("seed", range(2))
async def test_once_every_key_is_asked_about_the_budget_is_exact(manager, settings, seed):
    """Calls succeed, fail, break, are cancelled and are retried at random."""
    generator, budget, keys = random.Random(seed), Budget(10**6), []
    endings = [
        lambda seen: seen.answer(),
        lambda seen: seen.answer(500),
        lambda seen: seen.close(),
        lambda seen: (seen.start_stream(), seen.chunk(b"1"), seen.close()),
    ]
    manager.app.script = lambda seen: endings[int(seen.body)](seen)

    async def one(client, key, end, patiences):
        for patience in patiences:
            with contextlib.suppress(TimeoutError, OutcomeUnknown):
                async with asyncio.timeout(patience):
                    await client.request("POST", "/browse", body=end, idempotency_key=key)
                    return

    options = settings(manager, consent=Consent(budget=budget), max_connections=4)
    async with AsyncClient(manager.url, **options) as client:
        for _ in range(12):
            keys += [f"{seed} {len(keys) + n}" for n in range(4)]
            patiences = (generator.choices((0.001, 0.004, 0.02, 60), k=2) for _ in range(4))
            ends = (str(generator.randrange(4)) for _ in range(4))
            await asyncio.gather(*map(one, [client] * 4, keys[-4:], ends, patiences))
        for key in keys:
            await client.charge_for(key, wait=30)
    charged = sum(fee["credits"] for fee in manager.fees())
    assert state(budget) == (charged, 0) and charged
