"""The account page in a real browser, signing in at a real OIDC server."""

import csv
import re
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect

from tests.ledger.server.served import Served
from tollhouse.ledger.server.sign_in import PageClient
from tollhouse.manifest.money import MAX_CREDITS

MARKUP = "<img src=x onerror=alert(1)>"
HOSTILE = MARKUP + "\u202e" + "W" * 60
PHONE = {"width": 390, "height": 800}


def fill_the_books(served):
    ledger = served.ledger
    served.days_ago = 40
    served.register(HOSTILE, MARKUP)
    for name in ("ada", "bob", "cy", MARKUP):
        ledger.topup(name, 1_000_000, note=HOSTILE if name == MARKUP else "Card")
    served.charge("ada", 9000)
    served.days_ago = 2
    served.charge("ada", *[1000] * 20)
    served.charge("ada", 10_000, function="read", usage={"input_tokens": 1200})
    served.days_ago = 0
    ledger.refund(served.charge("ada", 15_000)[0])
    ledger.pay_invoice(ledger.invoice("owner", 4000).transaction)
    served.charge("cy", 1000, app=HOSTILE, function=HOSTILE)
    ledger.invoice(MARKUP, 5, note=HOSTILE)
    ledger.create_api_key(MARKUP, cap=MAX_CREDITS, apps=[HOSTILE], name=HOSTILE)
    for number in range(7):
        served.charge(MARKUP, 20 * (number + 1), function=f"{HOSTILE}{number}")
    for credits in (MAX_CREDITS, 2):
        ledger.topup("rich", credits)


@pytest.fixture(scope="module")
def site(tmp_path_factory, oidc):
    served = Served(tmp_path_factory.mktemp("page") / "ledger.db", oidc)
    fill_the_books(served)
    client = oidc.register(redirect_uris=[served.url])["client_id"]
    with served.running(PageClient(client, {"scope": "openid pay"}), {"pay_scope": "pay"}):
        yield served


@pytest.fixture
def page(browser, site):
    """Far from UTC. No script may fail, and nothing may break the page's policy."""
    options = {
        "timezone_id": "Pacific/Kiritimati",
        "permissions": ["clipboard-read", "clipboard-write"],
    }
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        page.goto(site.url)
        yield page
        assert faults == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def part(page, name):
    return page.get_by_role("region", name=name)


def rows(within):
    return within.locator("tbody tr")


def cells(*texts):
    return re.compile(r"\s*".join(map(re.escape, texts)))


def answer_the_issuer(page, subject):
    page.locator("[name=subject]").fill(subject)
    page.keyboard.press("Enter")


def sign_in(page, subject):
    button(page, "Sign in").click()
    answer_the_issuer(page, subject)
    expect(page.locator("#who")).to_have_text(subject)
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def day(ago):
    return str(datetime.now(UTC).date() - timedelta(ago))


def test_a_payer_sees_their_balance_spending_and_statement(page, site):
    sign_in(page, "ada")
    assert page.url == site.url
    expect(part(page, "Balance")).to_contain_text(cells("Balance", "£0.961", "961,000 credits"))
    expect(part(page, "Earnings")).to_have_count(0)

    spending = part(page, "Spending")
    expect(spending).to_contain_text(
        "45,000 credits (£0.045) for 22 calls; 15,000 credits refunded"
    )
    expect(spending.get_by_role("img")).to_have_accessible_name(re.compile("45,000 credits in 30"))
    heights = spending.locator(".day").evaluate_all(
        "days => days.map(day => [...day.children].map(bar => bar.offsetHeight))"
    )
    assert heights == [[]] * 27 + [[pytest.approx(90, abs=1), 45], [], [pytest.approx(67, abs=1)]]
    expect(spending.locator(".scale span")).to_have_text(["40,000", "20,000", "0"])
    spending.get_by_text("Show as a table").click()
    expect(rows(spending).last).to_contain_text(cells("browser / browse", "20", "20,000", "0"))
    spending.get_by_label("Period").select_option("90")
    expect(spending).to_contain_text("54,000 credits")

    statement = part(page, "Statement")
    expect(rows(statement)).to_have_count(15)
    expect(rows(statement).nth(2)).to_contain_text("1,200 input tokens")
    button(statement, "Show older").click()
    expect(rows(statement)).to_have_count(25)
    expect(rows(statement).nth(15)).to_be_focused()
    expect(rows(statement).last).to_contain_text(cells("Top-up", "Card", "+1,000,000"))
    expect(button(statement, "Show older")).to_be_hidden()
    statement.get_by_label("From").fill(day(1))
    expect(statement).to_contain_text("Opening balance 961,000")
    with page.expect_download() as download:
        button(statement, "Download CSV").click()
    assert download.value.suggested_filename == f"statement-{day(1)}.csv"
    saved = csv.DictReader(download.value.path().read_text().splitlines())
    assert [row["kind"] for row in saved] == ["opening", "fee", "refund", "closing"]
    page.reload()
    expect(page.locator("#who")).to_have_text("ada")


def test_an_owner_sees_earnings_and_invoices(page):
    sign_in(page, "owner")
    earnings = part(page, "Earnings")
    expect(rows(earnings).last).to_contain_text(
        cells("browser / read", "1,200 input tokens", "1", "10,000", "0", "1,500", "8,500")
    )
    expect(earnings).to_contain_text("25,976 credits (£0.025976) earned")
    earnings.get_by_label("Period").select_option("All time")
    earnings.get_by_label("Grouping").select_option("month")
    expect(earnings).to_contain_text("33,626 credits")
    expect(rows(earnings).first).to_contain_text(f"{datetime.now(UTC):%B %Y}")
    expect(rows(part(page, "Invoices"))).to_contain_text(cells("paid", "4,000"))


def test_a_key_is_made_and_revoked_by_keyboard_alone(page, site):
    def tab_to(target):
        for _ in range(30):
            if target.evaluate("node => node === document.activeElement"):
                return keys.press("Enter")
            keys.press("Tab")
        raise AssertionError("the keyboard cannot reach it")

    keys = page.keyboard
    tab_to(button(page, "Sign in"))
    answer_the_issuer(page, "bob")
    tab_to(button(page, "New key"))
    for text in ("Agent", "25000", "7", "browser, other"):
        keys.type(text)
        keys.press("Tab")
    expect(page.get_by_role("dialog")).to_contain_text("25,000 credits (£0.025)")
    keys.press("Tab")
    keys.press("Enter")
    keys.press("Enter")
    secret = page.get_by_label("The key").input_value()
    tab_to(page.get_by_role("button", name=re.compile("Cop")))
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == secret and len(secret) == 68
    keys.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    expect(button(page, "New key")).to_be_focused()
    assert secret not in page.content() + page.evaluate(
        "JSON.stringify([sessionStorage, localStorage])"
    )
    [made] = site.ledger.api_keys("bob")
    terms = (made.name, made.cap, (made.expires - made.created).days, made.apps)
    assert terms == ("Agent", 25_000, 7, ["browser", "other"])

    listed = rows(part(page, "API keys"))
    expect(listed).to_contain_text("0 of 25,000")
    tab_to(button(page, "Revoke Agent"))
    expect(button(page, "Cancel")).to_be_focused()
    tab_to(button(page, "Revoke"))
    expect(listed).to_contain_text("revoked")
    expect(button(page, "New key")).to_be_focused()
    assert site.ledger.api_keys("bob")[0].state == "revoked"


def test_hostile_names_stay_text_and_fit_a_phone(page):
    def assert_fits():
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        clipped = "nodes => nodes.filter(n => n.scrollWidth > n.clientWidth).map(n => n.innerText)"
        assert page.locator(".card, td, dialog").evaluate_all(clipped) == []
        assert page.locator("main img").count() == 0

    page.set_viewport_size(PHONE)
    sign_in(page, MARKUP)
    page.get_by_text("Show as a table").click()
    for name in ("Earnings", "Invoices", "Spending", "API keys", "Statement"):
        expect(rows(part(page, name)).filter(has_text=HOSTILE).first).to_be_visible()
    expect(page.locator(".legend li").last).to_have_text(cells("2 more", "60"))
    assert_fits()
    page.get_by_role("button", name="Revoke").click()
    expect(page.get_by_role("dialog")).to_contain_text(HOSTILE)
    assert_fits()


def test_a_balance_is_never_rounded_and_a_proxy_may_add_a_path(page, site):
    def proxy(route):
        asked.append(route.request.url)
        route.fulfill(response=route.fetch(url=route.request.url.replace("/books/", "/")))

    sign_in(page, "rich")
    asked = []
    page.route("**/*", proxy)
    page.goto(f"{site.url}books/")
    expect(part(page, "Balance")).to_contain_text("9,007,199,254,740,993 credits")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    assert {url.split("/")[3] for url in asked} == {"books"}


def test_failures_are_explained_where_they_happen(page):
    page.route("**/spending?*", lambda route: route.abort(), times=1)
    sign_in(page, "newcomer")
    expect(part(page, "Balance")).to_contain_text("You have no credit yet")
    expect(part(page, "Spending").get_by_role("alert")).to_contain_text("out of reach")
    button(page, "Try again").click()
    expect(part(page, "Spending")).to_contain_text("Nothing was spent")
    button(page, "New key").click()
    page.get_by_label("Cap").fill("5")
    button(page, "Make key").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("no account")
    expect(page.get_by_label("Cap")).to_have_value("5")


def test_signing_out_leaves_nothing_in_any_tab_and_asks_who_is_next(page, site):
    sign_in(page, "ada")
    other = page.context.new_page()
    other.goto(site.url)
    button(other, "Sign in").click()  # the issuer remembers
    expect(other.locator("#who")).to_have_text("ada")
    settings = site.http.get("/sign-in.json").json() | {"end_session_endpoint": f"{site.url}end"}
    page.route("**/sign-in.json", lambda route: route.fulfill(json=settings))
    button(page, "Sign out").click()
    leaving = f"{site.url}end?client_id={settings['client_id']}"
    expect(page.get_by_role("link", name="Sign out of")).to_have_attribute("href", leaving)
    for tab in (page, other):
        expect(tab.get_by_role("alert")).to_contain_text("signed out")
        assert "961,000" not in tab.content() and tab.evaluate("sessionStorage.length") == 0
    button(page, "Sign in").click()
    expect(page.locator("[name=subject]")).to_be_visible()


def test_a_session_ends_when_its_token_expires_or_is_refused(page):
    page.clock.install()
    sign_in(page, "ada")
    page.clock.fast_forward("01:00:05")
    expect(page.get_by_role("alert")).to_have_text("Your sign-in has expired.")
    assert "961,000" not in page.content()
    button(page, "Sign in").click()
    expect(page.locator("#who")).to_have_text("ada")
    spoilt = {"Authorization": "Bearer a.b.c"}
    page.route("**/v1/account", lambda route: route.continue_(headers=spoilt))
    button(page, "Refresh").click()
    expect(page.get_by_role("alert")).to_contain_text("did not accept your sign-in")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state": "mine"}, "not started in this tab"),
        ({"state": None, "error": "Ring 555"}, "not started in this tab"),
        ({"iss": "https://id.other.example"}, "not from this ledger's issuer"),
        ({"iss": None}, "not from this ledger's issuer"),
        ({"code": None, "error": MARKUP}, MARKUP),
        ({"code_challenge": "x" * 43}, "grant request is invalid"),
    ],
)
def test_a_doctored_answer_signs_nobody_in(page, oidc, change, cause):
    def changed(url):
        query = dict(httpx.URL(url).params) | change
        return str(httpx.URL(url, params={name: value for name, value in query.items() if value}))

    with page.expect_request("**/auth?*") as asked:
        button(page, "Sign in").click()
    expect(page.locator("[name=subject]")).to_be_visible()
    url = changed(asked.value.url) if "code_challenge" in change else asked.value.url
    page.goto(changed(oidc.sign_in(url, "cy")))
    expect(page.get_by_role("alert")).to_contain_text(cause)
    assert page.evaluate("sessionStorage.length") == 0 and "?" not in page.url
