"""Budgets and receipts, with a price by the token."""

import json
import threading
from dataclasses import replace

import pytest
from click.testing import CliRunner

from tests.support.manager import tool
from tests.support.metered import CHAT, FEE, TOKEN, answering, breaking, counts, stalling, streaming
from tollhouse import (
    AsyncClient,
    BadRequest,
    Budget,
    Client,
    Consent,
    ConsentRefused,
    OutcomeUnknown,
    ReceiptError,
    verify_bundle,
)
from tollhouse.cli import main
from tollhouse.client.sums import redo_sum

CHOICES = [tool(name, n, "/pick", when={"/model": name}) for name, n in (("s", 10), ("l", 900))]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": [CHAT, *CHOICES]}}


@pytest.fixture
def budget():
    return Budget(51_000)


@pytest.fixture
def client(manager, settings, budget):
    with Client(manager.url, **settings(manager, consent=Consent(budget=budget))) as client:
        yield client


def test_a_budget_reserves_the_maximum_and_frees_the_rest(manager, client, budget):
    manager.app.script = streaming(go_on := threading.Event())
    with client.stream("POST", "/chat") as stream:
        assert (stream.pending, stream.charged, budget.reserved) == (True, 0, 50_000)
        go_on.set()
        answer = stream.read()
    assert (answer.pending, answer.charged, answer.usage) == (False, FEE, counts(11))
    assert (budget.spent, budget.reserved) == (FEE, 0)
    with pytest.raises(ConsentRefused, match=r"up to 50000 credits .* 600 per 1000 output_tokens"):
        client.call("chat")


def test_after_hanging_up_the_fee_is_asked_for(manager, client, budget):
    manager.app.script = stalling(tokens=10)
    with client.stream("POST", "/chat") as stream:
        assert next(iter(stream)) == TOKEN * 10
    assert (stream.charged, stream.usage["events"]) == (105, 10)
    assert (budget.spent, budget.reserved) == (manager.fees()[0]["credits"], 0)


async def test_a_stream_that_the_app_broke_frees_its_reservation(manager, settings, budget):
    manager.app.script = breaking(go_on := threading.Event())
    async with AsyncClient(manager.url, **settings(manager, consent=Consent(budget=budget))) as c:
        stream = await c.open("POST", "/chat")
        go_on.set()
        with pytest.raises(OutcomeUnknown):
            await stream.read()
    assert (budget.spent, budget.reserved, manager.fees()) == (0, 0, [])


def test_with_no_word_from_the_manager_the_maximum_stays_reserved(deploy, settings, budget):
    manager = deploy(manifest={"tools": [CHAT]})
    manager.app.script = stalling()
    with (
        Client(manager.url, **settings(manager, consent=Consent(budget=budget))) as client,
        client.stream("POST", "/chat") as stream,
    ):
        manager.kill()
    assert (stream.pending, budget.spent, budget.reserved) == (True, 0, 50_000)


def test_a_failure_by_failed_if_costs_nothing_and_has_no_receipt(manager, client, budget):
    manager.app.script = answering({"error": "no"})
    answer = client.call("chat", receipt=True)
    assert (answer.ok, answer.charged, answer.pending, budget.remaining) == (True, 0, False, 51_000)
    with pytest.raises(ReceiptError, match="not charged"):
        answer.bundle  # noqa: B018


def test_a_receipts_sum_is_redone(manager, client, tmp_path):
    manager.app.script = streaming(go_on := threading.Event())
    with client.stream("POST", "/chat", receipt=True) as stream:
        go_on.set()
        bundle = stream.read().bundle
    receipt = verify_bundle(bundle, allow_simulated=True)
    assert (receipt.credits, receipt.usage) == (FEE, counts(11))
    with pytest.raises(ReceiptError, match=f"the rates give {FEE} credits"):
        redo_sum(bundle, replace(receipt, credits=FEE + 1))
    padded = replace(receipt, credits=FEE + 600, usage=counts(11) | {"output_tokens": 3000})
    with pytest.raises(ReceiptError, match="the bodies show input_tokens=1000, output_tokens=2000"):
        redo_sum(bundle, padded)

    bundle.save(tmp_path / "bundle.json")
    command = ["receipt", "verify", str(tmp_path / "bundle.json"), "--allow-simulated"]
    shown = CliRunner().invoke(main, command, catch_exceptions=False).stdout
    assert "events=11; the bodies bear them out" in shown and "redone: up to 50000" in shown


def test_the_command_says_the_rates_and_then_the_counts(manager, tmp_path):
    manager.app.script = answering()
    (tmp_path / "token").write_text(manager.token())
    command = ["call", f"{manager.url}/chat", "--ca", str(manager.ca), "--allow-simulated"]
    command += ["--token-file", str(tmp_path / "token")]
    refused = CliRunner().invoke(main, command).stderr
    assert "150 per 1000 input_tokens" in refused and "--max-price 50000" in refused
    paid = CliRunner().invoke(main, [*command, "--max-price", "50000", "--json"])
    assert json.loads(paid.stdout)["usage"] == counts(1) and f"Charged {FEE} credits" in paid.stderr


def test_the_body_chooses_the_price_that_is_approved(manager, client, budget):
    assert client.request("POST", "/pick", json={"model": "l"}).charged == 900
    assert (client.call("s").charged, budget.spent) == (10, 910)
    for options in ({"json": {"model": "xl"}}, {"body": iter([b'{"model":"s"}'])}):
        with pytest.raises(BadRequest):
            client.request("POST", "/pick", **options)
    assert len(manager.app.requests) == 2


def test_the_verifier_counts_no_less_than_the_manager(manager, client):
    twice = b'"usage":{"completion_tokens":900},"usage":{"completion_tokens":1}'
    for padding in (0, 20_000):
        body = b'{"text":"%b",%b}' % (b"x" * padding, twice)
        manager.app.script = lambda seen, body=body: seen.answer(200, body)
        assert client.call("chat", receipt=True).bundle.exchange.response_body == body
