"""The process owns the calls: they outlast a tab, and their fees come to be known."""

import threading

import pytest
from playwright.sync_api import expect

import tollhouse
from tests.explorer.driving import (
    button,
    buy,
    call_for_free,
    choose,
    expect_spent,
    field,
    saved,
    schema,
    spent,
    visit,
)
from tests.support import metered
from tests.support.manager import eventually, tool
from tests.support.relays import CuttableRelay

TOOLS = [tool("browse", 5000) | schema(url={"type": "string"}), tool("free"), metered.CHAT]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}}


@pytest.fixture(scope="module")
def relay(module_manager):
    relay = CuttableRelay(module_manager.port)
    yield relay
    relay.close()


@pytest.fixture(scope="module")
def link(explore, module_manager, relay):
    return explore(module_manager, "--connect-to", "{}:{}".format(*relay.address))


@pytest.fixture
def go_on():
    yield (event := threading.Event())
    event.set()


def beginning(then):
    return lambda seen: (seen.start_stream(b"text/plain"), seen.chunk(b"the start"), then(seen))


def receipt_of(page, call):
    bundle = saved(page, call, "Save receipt").path()
    return tollhouse.verify_bundle(bundle, allow_simulated=True)


def test_calls_and_totals_are_the_same_in_every_tab_and_after_a_reload(
    manager, context, link, page, go_on
):
    before = spent(page)
    manager.app.script = beginning(lambda s: (go_on.wait(60), s.chunk(b", the end"), s.chunk(b"")))
    field(page, "url").fill("typed")
    call = buy(page)
    expect(call.locator(".answer")).to_have_text("the start")
    page.reload()
    expect(field(page, "url")).to_have_value("typed")
    # More than the six connections that a browser makes to one origin.
    tabs = [page, *(visit(context, link) for _ in range(6))]
    for tab in tabs:
        expect(tab.locator(".call .answer").first).to_have_text("the start")
        expect(tab.locator("#totals")).to_contain_text("5,000 credits held")
    go_on.set()
    expect(buy(tabs[-1])).to_contain_text("Receipt, signed")
    for tab in tabs:
        expect_spent(tab, before + 10_000)
        for index in (0, 1):
            expect(tab.locator(".call .answer").nth(index)).to_have_text("the start, the end")
    assert len(manager.fees()) == 2


def test_a_call_says_what_it_is_waiting_for(manager, page, go_on):
    manager.app.script = lambda seen: (go_on.wait(30), seen.answer())
    choose(page, "free")
    call = call_for_free(page)
    expect(call).to_contain_text("Sent. The app has not begun to answer")
    go_on.set()
    expect(call.locator(".charge")).to_have_text("No charge")
    expect(call.locator(".wait")).to_be_hidden()


def test_a_failed_call_is_free(manager, page):
    before = spent(page)
    manager.app.script = lambda seen: seen.answer(500, b"out of ink")
    call = buy(page)
    expect(call).to_contain_text("500No charge")
    expect(call.locator(".answer")).to_have_text("out of ink")
    expect_spent(page, before)
    assert not manager.fees()


@pytest.mark.parametrize("name", ["browse", "chat"])
def test_a_paid_stream_that_is_stopped_has_its_fee_and_its_receipt(manager, page, name):
    before, manager.app.script = spent(page), metered.stalling()
    choose(page, name)
    call = buy(page)
    expect(call.locator(".prose")).to_have_text("a" * 10)
    button(call, "Stop").click()
    expect(call.locator(".pill")).to_have_text("Stopped")
    receipt, [fee] = receipt_of(page, call), manager.fees()
    assert (receipt.call_id, receipt.credits) == (fee["call_id"], fee["credits"])
    expect(call).to_contain_text(f"Charged {fee['credits']:,} credits")
    expect(call.locator(".bad, .error:visible")).to_have_count(0)
    expect_spent(page, before + fee["credits"])


@pytest.mark.parametrize("status", [200, 500])
def test_the_manager_is_asked_about_a_call_stopped_before_its_answer(manager, page, go_on, status):
    before = spent(page)
    manager.app.script = lambda seen: (go_on.wait(30), seen.answer(status, b"at last"))
    call = buy(page)
    eventually(lambda: manager.app.requests)
    button(call, "Stop").click()
    expect(call).to_contain_text("May be charged. The app is still at work")
    expect(page.locator("#totals")).to_contain_text("5,000 credits unconfirmed")
    go_on.set()
    if status == 200:
        expect(call).to_contain_text("Charged 5,000 credits")
        button(call, "Retry without paying twice").click()
        expect(call.locator(".answer")).to_have_text("at last")
        assert receipt_of(page, call).credits == 5000
    else:
        expect(call.locator(".charge")).to_have_text("No charge")
    expect(button(call, "Retry")).to_be_hidden()
    expect_spent(page, before + 5000 * (status == 200))
    assert (len(manager.app.requests), len(manager.fees())) == (1, status == 200)


def test_a_stream_that_the_app_breaks_off_is_kept_and_found_to_be_free(manager, page, go_on):
    before = spent(page)
    manager.app.script = beginning(lambda seen: (go_on.wait(30), seen.close()))
    call = buy(page)
    expect(call.locator(".answer")).to_have_text("the start")
    go_on.set()
    expect(call).to_contain_text("FailedNo charge")
    expect(call.locator(".answer")).to_have_text("the start")
    expect_spent(page, before)
    assert not manager.fees()


def test_a_retry_keeps_the_part_of_a_stream_that_the_network_broke(manager, page, relay):
    before = spent(page)
    manager.app.script = beginning(lambda seen: seen.wait_for_hang_up())
    call = buy(page)
    expect(call.locator(".answer")).to_have_text("the start")
    relay.cut()
    expect(call).to_contain_text("FailedCharged 5,000 credits")
    button(call, "Retry without paying twice").click()
    expect(call).to_contain_text("did not keep the rest")
    expect(call.locator(".answer")).to_have_text("the start")
    expect(button(call, "Retry")).to_be_hidden()
    expect_spent(page, before + 5000)
    assert len(manager.app.requests) == len(manager.fees()) == 1
