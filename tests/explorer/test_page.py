"""The page, in a real browser."""

import base64
import json
import re
import threading

import pytest
from playwright.sync_api import expect

import tollhouse
from tests.support import metered
from tests.support.browser import chromium
from tests.support.components import ECHO, component, price, wasm_entry
from tests.support.manager import eventually, tool

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script></textarea>"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
UNPRINTABLE = {"toString": 1, "valueOf": 1}


def schema(required=(), **properties):
    return {"inputSchema": {"type": "object", "properties": properties, "required": list(required)}}


TOOLS = [
    tool("browse", 5000) | schema(["url"], url={"type": "string"}),
    tool("free"),
    tool("kinds")
    | schema(
        ["count", "maybe"],
        count={"type": "integer", "minimum": 1},
        ratio={"type": "number", "default": 0.5},
        loud={"type": "boolean"},
        size={"enum": ["small", 2]},
        tags={"type": "array"},
        maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
        where={"type": "object", "properties": {"city": {"type": "string"}}},
        unused={"type": "object", "properties": {"lot": {"type": "string"}}, "required": ["lot"]},
    ),
    tool(MARKUP + "W" * 150, 7, "/hostile")
    | {"description": MARKUP + "\u202e" + "x" * 5000}
    | schema(
        **{
            MARKUP: {"type": "string", "default": MARKUP, "description": MARKUP},
            "__proto__": {"enum": [MARKUP, UNPRINTABLE], "default": MARKUP},
            "odd": {"type": "string", "maxLength": UNPRINTABLE, "description": UNPRINTABLE},
            "odder": {"type": UNPRINTABLE, "anyOf": [None, 1], "properties": {"a": None}},
        }
    ),
]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def link(explore, module_manager):
    return explore(module_manager)


@pytest.fixture
def page(browser, link, manager):
    """Any script error, blocked load, alert or request to elsewhere fails the test."""
    page = browser.new_page()
    trouble, requested = [], []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda line: "Policy" in line.text and trouble.append(line.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: requested.append(request.url))
    page.goto(link)
    expect(page.locator("#verdict")).to_have_text("Simulated")
    yield page
    page.close()
    assert not trouble
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:", url) for url in requested)


def spent(page):
    return int(re.sub(r"\D", "", page.locator("#totals strong").inner_text()))


def expect_spent(page, credits):
    expect(page.locator("#totals strong")).to_have_text(f"{credits:,} credits")


def buy(page):
    page.get_by_label("url").fill("x")
    page.get_by_role("button", name="Call for").click()
    page.get_by_role("button", name="Pay 5,000").click()
    return page.locator(".call").first


def choose(page, name):
    page.locator("#tools bdi", has_text=name).click()


def test_the_checklist_and_prices_are_shown_and_survive_a_reload(manager, page):
    assert "#" not in page.url
    page.reload()
    expect(page.locator("#simulated")).to_be_visible()
    with tollhouse.Client(manager.url, ca=manager.ca, allow_simulated=True) as client:
        attestation = client.attest()
    expect(page.locator("#checks .outcome")).to_have_text([c.outcome for c in attestation.checks])
    expect(page.get_by_text("nothing, since the evidence is simulated")).to_be_visible()
    for value in (attestation.image_digest, attestation.ca, *attestation.measurements.values()):
        expect(page.locator("#measured")).to_contain_text(value)
    expect(page.locator("#tools button").first).to_have_text("browse5,000 credits £0.005")


def test_a_purchase_by_keyboard_alone(manager, page):
    before, press = spent(page), page.keyboard.press
    for key in ("Tab", "ArrowDown", "ArrowUp", *["Tab"] * len(TOOLS)):
        press(key)
    page.keyboard.type("here")
    for refusing in ("Enter", "Escape"):
        press("Control+Enter")
        expect(page.get_by_role("dialog")).to_contain_text("5,000 credits £0.005")
        press(refusing)
        expect(page.get_by_label("url")).to_be_focused()
    assert not manager.app.requests

    press("Control+Enter")
    expect(page.get_by_role("dialog")).to_be_visible()
    for key in ("Tab", "Enter"):
        press(key)
    expect(page.locator(".charge")).to_have_text("Charged 5,000 credits (£0.005)")
    expect_spent(page, before + 5000)
    [seen], [fee] = manager.app.requests, manager.fees()
    assert json.loads(seen.body) == {"url": "here"}
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save receipt").press("Enter")
    bundle = tollhouse.Bundle.load(saved.value.path())
    assert tollhouse.verify_bundle(bundle, allow_simulated=True).call_id == fee["call_id"]

    page.get_by_label("url").press("Control+Enter")
    press("Escape")  # the last answer was yes, and must not count again
    choose(page, "free")
    page.get_by_role("button", name="Call for free").click()
    expect(page.locator(".charge")).to_have_text(["No charge", "Charged 5,000 credits (£0.005)"])


def test_an_answer_is_shown_as_it_streams(manager, page):
    shown = threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(b"caf\xc3")
        shown.wait(30)
        seen.chunk(b"\xa9" + b"x" * 300_000)
        seen.chunk(b"")

    manager.app.script = script
    call = buy(page)
    expect(call.locator(".answer")).to_have_text("caf")
    shown.set()
    expect(call.locator(".answer")).to_contain_text("caféxxx")
    expect(call).to_contain_text("Receipt, signed")
    with page.expect_download() as saved:
        call.get_by_role("button", name="Save answer").click()
    assert saved.value.path().read_text() == "café" + "x" * 300_000


def test_a_failed_call_is_free(manager, page):
    before = spent(page)
    manager.app.script = lambda seen: seen.answer(500, b"out of ink")
    expect(buy(page)).to_contain_text(re.compile("500No charge.*out of ink"))
    assert (spent(page), manager.fees()) == (before, [])


def test_a_stopped_call_can_be_collected_for_one_fee(manager, page):
    before, stopped = spent(page), threading.Event()
    manager.app.script = lambda seen: (stopped.wait(30), seen.answer())
    call = buy(page)
    eventually(lambda: manager.app.requests)
    call.get_by_role("button", name="Stop").click()
    expect(call).to_contain_text("May have been charged")
    expect(page.locator("#totals")).to_contain_text("5,000 credits unconfirmed")
    stopped.set()
    eventually(manager.fees)
    call.get_by_role("button", name="Retry without paying twice").click()
    expect(call).to_contain_text("Charged once: 5,000 credits")
    expect_spent(page, before + 5000)
    assert len(manager.app.requests) == len(manager.fees()) == 1


def test_stopping_a_paid_stream_shows_its_fee(manager, page):
    before = spent(page)
    manager.app.script = lambda seen: (
        seen.start_stream(),
        seen.chunk(b"a"),
        seen.wait_for_hang_up(),
    )
    call = buy(page)
    expect(call.locator(".answer")).to_have_text("a")
    call.get_by_role("button", name="Stop").click()
    expect(call.locator(".charge")).to_have_text("Charged 5,000 credits (£0.005)")
    expect_spent(page, before + 5000)
    assert len(eventually(manager.fees)) == 1


def test_the_form_follows_the_schema_and_rounds_nothing(manager, page):
    manager.app.script = lambda seen: seen.answer(200, seen.body)
    choose(page, "kinds")
    for wrong in ("", "1.5", "0"):
        page.get_by_label("count").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.locator("input:invalid")).to_have_count(1)
    page.get_by_label("count").fill("12345678901234567891")
    page.get_by_label("loud").select_option("false")
    page.get_by_label("size").select_option("2")
    page.get_by_label("tags").fill('["a"]')
    page.get_by_label("city").fill('"Ely"')
    page.keyboard.press("Control+Enter")
    expect(page.locator(".answer .literal").first).to_have_text("12345678901234567891")
    [seen] = manager.app.requests
    assert json.loads(seen.body) == {
        "count": 12345678901234567891,
        "ratio": 0.5,
        "loud": False,
        "size": 2,
        "tags": ["a"],
        "maybe": None,
        "where": {"city": '"Ely"'},
    }

    page.get_by_role("button", name="Edit as JSON").click()
    assert json.loads(page.get_by_label("Arguments").input_value()) == json.loads(seen.body)
    page.get_by_label("Arguments").fill('{"mine": 1}')
    page.get_by_role("button", name="Back to the form").click()
    page.get_by_role("button", name="Edit as JSON").click()
    page.keyboard.press("Control+Enter")
    expect(page.locator(".answer").first).to_contain_text('"mine": 1')


def test_text_from_manifests_and_tools_stays_text(manager, page, tmp_path):
    html = [(b"Content-Type", b"text/html")]
    manager.app.script = lambda seen: seen.answer(200, MARKUP.encode(), html)
    choose(page, "onerror")
    expect(page.locator(".description")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Call for 7 credits").click()
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    expect(page.locator("#pay")).to_be_in_viewport(ratio=1)
    page.screenshot(path=tmp_path / "consent.png")
    page.locator("#pay").click()
    expect(page.locator(".answer")).to_have_text(MARKUP)
    assert json.loads(manager.app.requests[0].body) == {MARKUP: MARKUP, "__proto__": MARKUP}
    assert page.locator("#columns img, #columns script, dialog img").count() == 0
    page.screenshot(path=tmp_path / "answer.png", full_page=True)
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_picture_is_shown(manager, page):
    png = [(b"Content-Type", b"image/png")]
    manager.app.script = lambda seen: seen.answer(200, base64.b64decode(PIXEL), png)
    expect(buy(page).locator("img")).to_have_js_property("naturalWidth", 1)


def test_without_the_secret_the_page_says_so(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Open the whole link")


def test_consent_to_an_old_price_pays_no_new_one(deploy, explore, page):
    manager = deploy(manifest={"tools": TOOLS})
    page.goto(explore(manager))
    expect(page.get_by_label("url")).to_be_visible()
    manager.config["apps"] = [manager.entry({"tools": [tool("browse", 9000)]})]
    manager.restart()
    expect(buy(page)).to_contain_text("has been replaced")
    expect(page.get_by_role("button", name="Call for 9,000 credits")).to_be_visible()
    assert not manager.app.requests

    # Another CA: the evidence no longer verifies, so no tool is offered.
    manager.stop()
    for name in ("ca.crt", "ca.key"):
        (manager.state_dir / name).unlink()
    manager.start()
    page.get_by_role("button", name="Refresh").click()
    expect(page.locator("#verdict")).to_have_text("Not verified")
    expect(page.locator("#checks .outcome").first).to_have_text("failed")
    expect(page.get_by_role("button", name="Call for")).to_be_hidden()


def test_a_purchase_from_a_wasm_app(browser, deploy, explore, tmp_path):
    guest = component({"echo": ECHO}, {"price:echo": price(5000)})
    manager = deploy(apps=[wasm_entry(tmp_path, guest)])
    with browser.new_page() as page:
        page.goto(explore(manager))
        page.get_by_role("textbox", name=re.compile("^text")).fill("there and back")
        page.get_by_role("button", name=re.compile("^Call for")).click()
        page.locator("#pay").click()
        expect(page.locator(".charge")).to_have_text("Charged 5,000 credits (£0.005)")
        expect(page.locator("#calls")).to_contain_text('"value": "there and back"')
    assert [fee["credits"] for fee in manager.fees()] == [5000]


def test_a_metered_tool_shows_its_maximum_and_rates_and_then_its_fee(browser, deploy, explore):
    manager = deploy(manifest={"tools": [metered.CHAT]})
    manager.app.script = metered.answering()
    with browser.new_page() as page:
        page.goto(explore(manager))
        page.get_by_role("button", name="Call for up to 50,000").click()
        expect(page.locator("#consent-terms")).to_contain_text("600 per 1000 output_tokens")
        page.get_by_role("button", name="Pay up to 50,000").click()
        expect(page.locator(".call").first).to_contain_text(f"Charged {metered.FEE:,} credits")
        expect_spent(page, metered.FEE)
