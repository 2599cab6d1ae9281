"""Consent, budgets, keys and receipts, held against the fees that the manager records."""

import asyncio
import random
import threading

import pytest

from tests.support.manager import eventually, tool
from tollhouse import (
    AsyncClient,
    BadRequest,
    Budget,
    Client,
    ConnectionFailed,
    Consent,
    ConsentRefused,
    OutcomeUnknown,
    ReceiptError,
    verify_bundle,
)


@pytest.fixture
def budget():
    return Budget(10_000)


@pytest.fixture
def client(manager, settings, budget):
    with Client(manager.url, **settings(manager, consent=Consent(budget=budget))) as client:
        yield client


def state(budget):
    return budget.spent, budget.reserved


async def agree(offer):
    return offer.tool.name == "browse" and str(offer) == "5000 credits (£0.005)"


@pytest.mark.parametrize(
    ("consent", "paid"),
    [
        (None, False),
        (Consent(max_price=4999), False),
        (Consent(max_price=10_000), True),
        (Consent(budget=Budget(4999)), False),
        (Consent(ask=agree), True),
        (Consent(ask=agree, max_price=4999), False),
        (Consent(ask=lambda offer: False, max_price=5000), False),
        (Consent(ask=lambda offer: "no"), False),
    ],
)
def test_every_given_condition_must_allow_the_price(manager, settings, consent, paid):
    with Client(manager.url, **settings(manager, consent=consent)) as client:
        assert client.call("free").ok
        if paid:
            assert client.call("browse").charged == 5000
        else:
            with pytest.raises(ConsentRefused) as caught:
                client.call("browse")
            assert caught.value.price == 5000
    assert (len(manager.app.requests), len(manager.fees())) == (1 + paid, paid)


def test_credits_are_whole_and_not_negative():
    for make in (
        lambda: Budget(-1),
        lambda: Budget("5"),
        lambda: Consent(max_price=True),
        lambda: Consent(budget=5),
    ):
        with pytest.raises(BadRequest):
            make()


async def test_concurrent_calls_cannot_overspend(manager, settings):
    budget = Budget(52_000)
    async with AsyncClient(
        manager.url, **settings(manager, consent=Consent(budget=budget))
    ) as client:
        calls = (client.call("browse") for _ in range(40))
        results = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(isinstance(result, ConsentRefused) for result in results) == 30
    assert (len(manager.fees()), budget.spent, budget.remaining) == (10, 50_000, 2000)


def test_what_is_not_charged_is_released(manager, client, budget):
    for script in (lambda seen: seen.answer(500), lambda seen: seen.close()):
        manager.app.script = script
        assert not client.call("browse").ok
    with pytest.raises(ZeroDivisionError):
        client.call("browse", consent=Consent(budget=budget, ask=lambda offer: 1 / 0))
    assert (state(budget), manager.fees()) == ((0, 0), [])


def test_a_stream_that_we_abandon_is_spent_and_one_that_the_app_breaks_is_not(
    manager, client, budget
):
    cut = threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(b"1")
        cut.wait(60)
        seen.close()

    manager.app.script = script
    with client.stream("POST", "/browse") as answer:
        assert state(budget) == (0, 5000)
    assert state(budget) == (5000, 0)
    eventually(manager.fees)
    with client.stream("POST", "/browse") as answer:
        cut.set()
        with pytest.raises(OutcomeUnknown, match="broke off"):
            answer.read()
    assert (state(budget), answer.charged, answer.pending) == ((5000, 0), 0, False)


def test_an_unknown_outcome_stays_reserved_until_a_retry_with_its_key_settles_it(manager, settings):
    finish, budget = threading.Event(), Budget(5000)
    manager.app.script = lambda seen: (finish.wait(60), seen.answer(body=b"late"))
    with Client(manager.url, **settings(manager, consent=Consent(budget=budget))) as client:
        with pytest.raises(OutcomeUnknown) as caught:
            client.call("browse", timeout=0.2)
        eventually(lambda: manager.app.requests)
        key = caught.value.idempotency_key
        with pytest.raises(ConsentRefused, match="only 0 left"):
            client.call("browse")
        assert client.call("browse", idempotency_key=key).refusal == "idempotency_conflict"
        assert state(budget) == (0, 5000)
        finish.set()
        [fee] = eventually(manager.fees)
        retry = client.call("browse", idempotency_key=key, receipt=True)
    assert (retry.body, retry.replayed, retry.call_id) == (b"late", True, fee["call_id"])
    assert (state(budget), len(manager.app.requests)) == ((5000, 0), 1)
    assert verify_bundle(retry.bundle, allow_simulated=True).call_id == fee["call_id"]


def test_a_replay_is_not_counted_twice(manager, client, budget):
    first, second = (client.call("browse", idempotency_key="same") for _ in range(2))
    assert (first.replayed, second.replayed, first.call_id) == (False, True, second.call_id)
    assert client.call("browse", {"other": 1}, idempotency_key="same").status == 422
    assert (state(budget), len(manager.fees())) == ((5000, 0), 1)


@pytest.mark.parametrize("seed", range(2))
async def test_the_budget_never_shows_less_than_was_charged(manager, settings, seed):
    """Calls succeed, fail, break and are cancelled at random."""
    generator, budget = random.Random(seed), Budget(150_000)
    endings = {
        b'{"end":0}': lambda seen: seen.answer(),
        b'{"end":1}': lambda seen: seen.answer(500),
        b'{"end":2}': lambda seen: seen.close(),
        b'{"end":3}': lambda seen: (seen.start_stream(), seen.chunk(b"1"), seen.close()),
    }
    manager.app.script = lambda seen: endings[seen.body](seen)

    async def one(client, end, patience):
        async with asyncio.timeout(patience):
            return await client.call("browse", {"end": end})

    options = settings(manager, consent=Consent(budget=budget), max_connections=4)
    async with AsyncClient(manager.url, **options) as client:
        for _ in range(10):
            plans = [
                (generator.randrange(4), generator.choice((0.001, 0.004, 60))) for _ in range(8)
            ]
            await asyncio.gather(*(one(client, *plan) for plan in plans), return_exceptions=True)
        assert (await client.attest()).tools  # no place in the pool was lost
    manager.settle_down()
    charged = sum(fee["credits"] for fee in manager.fees())
    assert 0 < budget.spent <= charged <= budget.spent + budget.reserved <= budget.limit


def test_a_restart_at_a_new_price_is_attested_and_asked_about(deploy, settings):
    manager, asked, budget = deploy(), [], Budget(100_000)
    consent = Consent(budget=budget, ask=lambda offer: not asked.append(offer.credits))
    with Client(manager.url, **settings(manager, consent=consent)) as client:
        first = client.call("browse", receipt=True)
        manager.restart()
        replay = client.call("browse", idempotency_key=first.idempotency_key, receipt=True)
        manager.stop()
        with pytest.raises(ConnectionFailed):
            client.call("browse")
        manager.config["apps"] = [manager.entry({"tools": [tool("browse", 9000)]})]
        manager.start()
        assert client.call("browse").charged == 9000
    assert asked == [5000, 5000, 9000]
    assert [fee["credits"] for fee in manager.fees()] == [5000, 9000]
    assert state(budget) == (14_000, 0)
    assert replay.attestation.session.key != first.attestation.session.key
    receipts = {verify_bundle(each.bundle, allow_simulated=True) for each in (first, replay)}
    assert len(receipts) == 1


def test_a_receipt_states_the_fee_that_was_recorded(manager, client):
    response = client.request("POST", "/browse?a=%20", json={"q": 1}, receipt=True)
    receipt, [fee] = verify_bundle(response.bundle, allow_simulated=True), manager.fees()
    assert (
        receipt.call_id,
        receipt.payer,
        receipt.issuer,
        receipt.app,
        receipt.tool,
        receipt.credits,
        receipt.image_digest,
    ) == tuple(
        fee[name]
        for name in (
            "call_id",
            "caller_sub",
            "issuer",
            "app",
            "function",
            "credits",
            "image_digest",
        )
    )
    assert response.bundle.exchange.request_body == b'{"q":1}'
    assert manager.token().split(".")[0].encode() not in response.bundle.to_json()


@pytest.mark.parametrize("kept", [1 << 20, 10])
def test_a_stream_has_its_receipt_at_its_end(manager, client, monkeypatch, kept):
    monkeypatch.setattr("tollhouse.client.receipt_checker.KEPT_BYTES", kept)
    go_on = threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(b"first ")
        go_on.wait(60)
        seen.chunk(b"second")
        seen.chunk(b"")

    manager.app.script = script
    with client.stream("POST", "/browse", body=iter([b"a", b"b"]), receipt=True) as answer:
        with pytest.raises(ReceiptError, match="not been read to its end"):
            answer.bundle  # noqa: B018
        go_on.set()
        assert b"".join(answer) == b"first second"
    assert verify_bundle(answer.bundle, allow_simulated=True).call_id == answer.call_id
    assert (answer.bundle.exchange is None) == (kept == 10)


def test_no_charge_or_no_request_means_no_receipt(client):
    for response, words in (
        (client.call("free", receipt=True), "not charged"),
        (client.call("browse"), "asked for"),
    ):
        assert "X-Billing-Receipt" not in response.headers
        with pytest.raises(ReceiptError, match=words):
            response.bundle  # noqa: B018


@pytest.mark.parametrize("header", [None, "Authorization"])
def test_only_the_same_payer_can_take_over_an_unknown_reservation(manager, settings, header):
    """Keys are a payer's own, so under the same key another payer would be charged as well."""
    finish, budget, tokens = threading.Event(), Budget(5000), [manager.token()]
    manager.app.script = lambda seen: (finish.wait(60), seen.answer())
    options = settings(manager, consent=Consent(budget=budget), token=lambda: tokens[-1])

    def call(**more):
        headers = {header: f"Bearer {tokens[-1]}"} if header else None
        return client.call("browse", idempotency_key=f"order {header}", headers=headers, **more)

    with Client(manager.url, **options) as client:
        with pytest.raises(OutcomeUnknown):
            call(timeout=0.2)
        finish.set()
        eventually(manager.fees)
        tokens.append(manager.token("another payer"))
        with pytest.raises(ConsentRefused, match="only 0 left"):
            call()
        tokens.append(manager.token(jti="renewed"))
        assert call().replayed
    assert (state(budget), len(manager.fees())) == ((5000, 0), 1)


def test_an_empty_key_is_refused_and_not_replaced_by_a_random_one(manager, client):
    with pytest.raises(BadRequest, match="idempotency key is empty"):
        client.call("browse", idempotency_key="")
    assert not manager.app.requests


@pytest.mark.parametrize("seconds", [-1, 0, float("nan")])
def test_an_impossible_timeout_is_refused_before_paying(manager, settings, client, seconds):
    with pytest.raises(BadRequest, match="timeout"):
        client.call("browse", timeout=seconds)
    with pytest.raises(BadRequest, match="timeout"):
        Client(manager.url, **settings(manager, timeout=seconds))
    assert not manager.app.requests
