"""Nothing is paid by accident, and what would stop a payment is said before it."""

import json

import pytest
from playwright.sync_api import expect

import tollhouse
from tests.explorer.driving import (
    READING_MS,
    button,
    buy,
    choose,
    expect_spent,
    field,
    latest,
    read_the_dialog,
    saved,
    schema,
    spent,
    visit,
)
from tests.support import metered
from tests.support.api_keys import Key, tell
from tests.support.manager import tool

TOOLS = [
    tool("browse", 5000) | schema(url={"type": "string"}),
    tool("free"),
    tool("penny", 1),
    metered.CHAT,
]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}}


@pytest.fixture
def paused(context, link, manager):
    """A small window whose time passes only when the test says, however slow the machine is."""
    page = visit(context, link, (800, 600))
    context.clock.pause_at(3600)
    return page


def asked(page):
    expect(page.get_by_role("dialog")).to_be_visible()
    box = page.locator("#pay").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def expect_unpaid_until(page, manager, deliberate):
    """A payment would have closed the dialog."""
    expect(page.get_by_role("dialog")).to_be_visible()
    page.clock.run_for(READING_MS)
    expect(latest(page, deliberate)).to_contain_text("Charged 5,000")
    assert len(manager.app.requests) == 1


@pytest.mark.parametrize("device", ["mouse", "touchscreen"])
def test_presses_that_go_on_from_the_call_button_never_pay(manager, paused, device):
    press = paused.mouse.click if device == "mouse" else paused.touchscreen.tap
    button(paused, "Call for").click()
    on_pay = asked(paused)
    for pause in (0, 100, 500, 900, 900):
        paused.clock.run_for(pause)
        press(*on_pay)
    expect_unpaid_until(paused, manager, lambda: press(*on_pay))


def test_a_double_click_asks_once_and_pays_nothing(manager, paused):
    button(paused, "Call for").dblclick()
    asked(paused)
    expect_unpaid_until(paused, manager, paused.locator("#pay").click)


def test_a_press_that_began_too_early_does_not_pay_when_it_ends(manager, paused):
    button(paused, "Call for").click()
    paused.mouse.move(*asked(paused))
    paused.mouse.down()
    paused.clock.run_for(5 * READING_MS)
    paused.mouse.up()
    expect_unpaid_until(paused, manager, paused.locator("#pay").click)


@pytest.mark.parametrize("key", ["Enter", "Space"])
def test_a_held_key_never_pays(manager, paused, key):
    button(paused, "Call for").focus()
    paused.keyboard.down("Enter")
    asked(paused)
    paused.keyboard.down("Enter")  # a repeat, on Cancel
    paused.keyboard.press("Tab")
    expect(paused.locator("#pay")).to_be_focused()
    for _ in range(3):
        paused.keyboard.down(key)
        paused.clock.run_for(2 * READING_MS)
    paused.keyboard.up("Enter")
    paused.keyboard.up(key)
    expect_unpaid_until(paused, manager, lambda: paused.keyboard.press(key))


def test_typing_that_goes_on_into_the_dialog_never_pays(manager, paused):
    field(paused, "url").press("Control+Enter")
    asked(paused)
    paused.keyboard.press("Tab")  # meant for the next field
    for key in "toll gate ":
        paused.keyboard.type(key)
        paused.clock.run_for(READING_MS // 3)
    expect_unpaid_until(paused, manager, lambda: paused.keyboard.press("Space"))


@pytest.mark.parametrize("change", ["typing", "another tool"])
def test_the_dialog_is_never_about_a_request_that_the_page_no_longer_shows(manager, page, change):
    checks = []
    page.route("**/api/check", lambda route: checks.append(route))
    with page.expect_request("**/api/check"):
        button(page, "Call for").click()
    if change == "typing":
        field(page, "url").fill("corrected")
    else:
        choose(page, "penny")
    checks.pop().continue_()
    expect(page.locator("#unsent")).to_contain_text("changed while it was being checked")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_purchase_by_keyboard_alone(manager, page):
    before, press = spent(page), page.keyboard.press
    for key in ("Tab", "ArrowDown", "ArrowUp", *["Tab"] * len(TOOLS)):
        press(key)
    page.keyboard.type("here")
    for refusing in ("Enter", "Escape"):
        press("Control+Enter")
        expect(page.get_by_role("dialog")).to_contain_text("5,000 credits £0.005")
        press(refusing)
        expect(field(page, "url")).to_be_focused()
        expect(page.locator("form")).to_have_attribute("aria-busy", "false")
    assert not manager.app.requests

    press("Control+Enter")
    expect(page.locator("#pay")).to_be_enabled()
    press("Tab")
    call = latest(page, lambda: press("Enter"))
    expect(call.locator(".charge")).to_have_text("Charged 5,000 credits (£0.005)")
    expect_spent(page, before + 5000)
    [seen], [fee] = manager.app.requests, manager.fees()
    assert json.loads(seen.body) == {"url": "here"}
    bundle = tollhouse.Bundle.load(saved(page, call, "Save receipt").path())
    assert tollhouse.verify_bundle(bundle, allow_simulated=True).call_id == fee["call_id"]

    field(page, "url").press("Control+Enter")
    asked(page)
    press("Escape")  # the last answer was yes, and must not count again
    expect(page.locator("form")).to_have_attribute("aria-busy", "false")
    assert len(manager.app.requests) == 1


def test_a_metered_tool_shows_its_maximum_and_rates_and_then_its_counts_and_fee(manager, page):
    before, manager.app.script = spent(page), metered.answering()
    choose(page, "chat")
    button(page, "Call for up to 50,000 credits").click()
    for part in ("100 credits a call", "600 credits per 1,000 output tokens", "per 1,000 events"):
        expect(page.locator("#consent-terms")).to_contain_text(part)
    read_the_dialog(page)
    call = latest(page, button(page, "Pay up to 50,000 credits").click)
    expect(call).to_contain_text(f"Charged {metered.FEE:,} credits")
    expect(call).to_contain_text("input tokens: 1,000 · output tokens: 2,000")
    expect_spent(page, before + metered.FEE)


def test_a_price_above_the_budget_is_said_first(manager, context, explore):
    page = visit(context, explore(manager, "--budget", "1"))
    expect(page.locator(".obstacle")).to_contain_text("5,000 credits, and the budget has 1 credit ")
    expect(button(page, "Call for")).to_be_disabled()
    field(page, "url").press("Control+Enter")
    expect(page.locator("form")).not_to_have_attribute("aria-busy", "true")
    choose(page, "penny")
    expect(buy(page)).to_contain_text("Charged 1 credit (")
    expect(page.locator(".obstacle")).to_contain_text("the budget has 0 credits left")
    assert "1 credits" not in page.locator("body").inner_text()


def test_the_lack_of_a_token_is_said_first(manager, context, explore):
    page = visit(context, explore(manager, token=False))
    expect(page.locator(".obstacle")).to_contain_text("needs a token")
    expect(button(page, "Call for")).to_be_disabled()
    choose(page, "free")
    expect(button(page, "Call for free")).to_be_enabled()


def test_why_a_payer_or_a_key_was_refused(deploy, context, explore):
    manager = deploy(manifest={"tools": TOOLS}, fees={"top_up_url": "https://shop.example/credit"})
    keys = {
        "key has expired": Key(subject="rich", seconds=-60),
        "key is for other apps": Key(subject="rich", apps=["another"]),
        "cap does not cover": Key(subject="rich", left=1),
    }
    figures = [figure for key in keys.values() for figure in key.figure.items()]
    tell(manager, figures, first=True, payer=4999, rich=10**6)
    tokens = {words: key.secret for words, key in keys.items()}
    tokens |= {"does not know this API key": Key().secret}
    tokens |= {"1 credit short — top up at https://shop.example": manager.token()}
    tokens |= {"did not accept the token": manager.token(exp=1)}

    page = visit(context, explore(manager))
    for words, token in tokens.items():
        (manager.folder / "token").write_text(token)
        call = buy(page)
        expect(call.get_by_role("alert")).to_contain_text(words)
        expect(call.locator(".charge")).to_have_text("No charge")
    expect_spent(page, 0)
    assert not manager.app.requests
