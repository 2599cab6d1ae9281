"""What the page says of the app, and how it bears the app's coming and going."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import tollhouse
from tests.explorer.driving import (
    button,
    buy,
    choose,
    expect_spent,
    field,
    pay,
    read_the_dialog,
    schema,
    visit,
)
from tests.support import hardware
from tests.support.components import ECHO, component, price, wasm_entry
from tests.support.manager import tool
from tests.support.metered import stalling
from tests.support.stand_in import Enclave, StandIn
from tollhouse.attestation import layouts
from tollhouse.attestation.simulator import Simulator

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script></textarea>"
UNPRINTABLE = {"toString": 1, "valueOf": 1}
ALIKE = [f"organisation_members_invitations_and_their_{end}" for end in ("list", "delete")]
TOOLS = [
    tool("browse", 5000) | schema(["url"], url={"type": "string"}),
    *map(tool, ALIKE),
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


def test_the_checklist_and_prices_are_shown_and_survive_a_reload(manager, page):
    assert "#" not in page.url
    page.reload()
    expect(page.locator("#verdict")).to_have_text("Simulated")
    expect(page.locator("#simulated")).to_be_visible()
    expect(page.locator("header .good, aside .good")).to_have_count(0)
    with tollhouse.Client(manager.url, ca=manager.ca, allow_simulated=True) as client:
        attestation = client.attest()
    expect(page.locator("#checks .outcome")).to_have_text([c.outcome for c in attestation.checks])
    expect(page.get_by_text("nothing, since the evidence is simulated")).to_be_visible()
    for value in (attestation.image_digest, attestation.ca, *attestation.measurements.values()):
        expect(page.locator("#measured")).to_contain_text(value)
    expect(page.locator("#tools button").first).to_have_text("browse5,000 credits £0.005")


def test_evidence_under_a_trusted_root_is_verified(context, launch, monkeypatch, tmp_path):
    enclave = Enclave(hardware.pin_as_intel(monkeypatch, Simulator()), profile="production")
    # No option of the command adds a root, so the test's own program does.
    program = (
        "from tollhouse.attestation import layouts; from tollhouse.cli import main;"
        f"layouts.INTEL_ROOTS = {layouts.INTEL_ROOTS!r}; main()"
    )
    with StandIn(enclave) as server:
        with pytest.raises(tollhouse.VerificationError) as seen, tollhouse.Client(server.url) as c:
            c.attest()
        policy = tmp_path / "policy.toml"
        policy.write_text(seen.value.attestation.as_policy(tollhouse.Policy()).to_toml())
        arguments = [sys.executable, "-c", program, "explore", server.url, "--policy", policy]
        page = visit(
            context, launch(lambda log: subprocess.Popen(arguments, stdout=log, stderr=log))
        )
        expect(page.locator("#verdict.good")).to_have_text("Verified · Intel TDX")
        expect(page.locator("#simulated")).to_be_hidden()
        expect(page.locator("#checks .good").first).to_be_visible()
        expect(page.locator("aside .warn, aside .bad")).to_have_count(0)

        enclave.load(credits=9000)  # a price list that the policy does not pin
        button(page, "Refresh").click()
        expect(page.locator("#verdict.bad")).to_have_text("Not verified")
        expect(button(page, "Call for")).to_be_hidden()


def test_long_names_are_shown_to_their_ends(page):
    for name in ALIKE:
        shown = page.locator("#tools").get_by_text(name)
        assert shown.evaluate("n => n.scrollWidth <= n.clientWidth && n.clientWidth > 0")


def test_text_from_manifests_and_tools_stays_text(manager, page):
    html = [(b"Content-Type", b"text/html")]
    manager.app.script = lambda seen: seen.answer(200, MARKUP.encode(), html)
    choose(page, TOOLS[-1]["name"])
    expect(page.locator(".description")).to_contain_text(MARKUP)
    button(page, "Call for 7 credits").click()
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    expect(page.locator("#pay")).to_be_in_viewport(ratio=1)
    expect(pay(page).locator(".answer")).to_have_text(MARKUP)
    assert json.loads(manager.app.requests[0].body) == {MARKUP: MARKUP, "__proto__": MARKUP}
    assert page.locator("#columns img, #columns script, dialog img").count() == 0
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_without_the_secret_the_page_says_so(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Open the whole link")


def test_the_page_outlives_the_manager_and_its_price_list(deploy, explore, context):
    manager = deploy(manifest={"tools": TOOLS})
    page = visit(context, explore(manager))
    field(page, "url").fill("typed before")
    button(page, "Call for").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    manager.stop()
    call = pay(page)
    expect(call).to_contain_text("FailedNo charge")
    expect(page.locator("#problem")).to_contain_text("cannot reach")
    expect(button(page, "Call for")).to_be_disabled()
    expect(page.locator("#simulated")).to_be_visible()
    manager.start()
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#verdict")).to_have_text("Simulated")
    expect(buy(page)).to_contain_text("Charged 5,000")
    assert json.loads(manager.app.requests.pop().body) == {"url": "typed before"}

    # A fee stays unconfirmed only for as long as the manager cannot be asked.
    manager.app.script = stalling()
    call = buy(page)
    expect(call.locator(".prose")).to_be_visible()
    manager.kill()
    expect(call).to_contain_text("May be charged")
    expect(page.locator("#totals")).to_contain_text("5,000 credits unconfirmed")
    manager.start()
    expect(call.locator(".charge")).to_have_text("No charge")
    expect_spent(page, 5000)
    assert len(manager.fees()) == 1
    manager.app.reset()

    # Consent to an old price pays no new one.
    button(page, "Call for").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    manager.config["apps"] = [manager.entry({"tools": [TOOLS[0] | tool("browse", 9000)]})]
    manager.restart()
    expect(page.locator("#tools")).to_contain_text("9,000 credits")
    read_the_dialog(page)
    button(page, "Pay 5,000").click()
    expect(page.locator("main")).to_contain_text("has been replaced")
    expect(field(page, "url")).to_have_value("typed before")
    assert not manager.app.requests

    # Another CA: the evidence no longer verifies, so no tool is offered.
    manager.stop()
    for name in ("ca.crt", "ca.key"):
        (manager.state_dir / name).unlink()
    manager.start()
    expect(page.locator("#verdict")).to_have_text("Not verified")
    expect(page.locator("#checks .outcome").first).to_have_text("failed")
    expect(button(page, "Call for")).to_be_hidden()


def test_a_purchase_from_a_wasm_app(context, deploy, explore, tmp_path):
    guest = component({"echo": ECHO}, {"price:echo": price(5000)})
    manager = deploy(apps=[wasm_entry(tmp_path, guest)])
    page = visit(context, explore(manager))
    field(page, "text").fill("there and back")
    call = buy(page)
    expect(call.locator(".charge")).to_have_text("Charged 5,000 credits (£0.005)")
    expect(call).to_contain_text('"value": "there and back"')
    assert [fee["credits"] for fee in manager.fees()] == [5000]
