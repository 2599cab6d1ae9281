"""Both sealed clients, through an honest gateway."""

import asyncio
import json
import threading

import pytest

import tollhouse
from tests.proxy.protocols.sealed.peer import Session, pin_of, voucher
from tests.support.manager import eventually, tool
from tests.support.shared import shared_data

TOOLS = [
    tool("browse", 5000),
    tool("free"),
    tool("item", 70, "/items/{id}") | {"method": "GET"},
    tool("account", auth="authenticated"),
]


@pytest.fixture(scope="module")
def manager_options():
    limits = {"sealed_sessions": 16}
    return {"manifest": {"tools": TOOLS}, "cors": {"origins": ["*"]}, "limits": limits}


def in_page(page, gateway, manager, script):
    start = "const client = new sealed.SealedClient(url, pin, { token, budget: 1e6 });"
    given = [gateway.url, pin_of(manager), manager.token()]
    return page.evaluate(f"async ([url, pin, token]) => {{ {start} {script} }}", given)


def test_a_paid_call(manager, connect):
    result = connect().call("browse", {"url": "é"})
    [fee], [seen] = manager.fees(), manager.app.requests
    assert (result.status, result.text, result.charged) == (200, '{"ok":true}', 5000)
    assert result.headers["x-billing-call-id"] == fee["call_id"]
    assert (json.loads(seen.body), seen.header("content-type")) == (
        {"url": "é"},
        "application/json",
    )


def test_a_get_tool_with_a_placeholder(manager, connect):
    assert connect().call("item", {"id": "a b", "q": "x&y"}).charged == 70
    assert [seen.target for seen in manager.app.requests] == ["/items/a%20b?q=x%26y"]


@pytest.mark.parametrize("steering", ["..", "../browse", "a;b", "a\\b", "%2F", " "])
def test_a_placeholder_cannot_steer_the_call(manager, connect, steering):
    assert connect().call("item", {"id": steering}).error == "BadRequest"
    assert manager.app.requests == []


def test_another_payer_cannot_take_over_an_unknown_reservation(manager, gateway):
    finish, budget, tokens = threading.Event(), tollhouse.Budget(5000), [manager.token()]
    manager.app.script = lambda seen: (finish.wait(60), seen.answer())
    options = {"token": lambda: tokens[-1], "consent": tollhouse.Consent(budget=budget)}
    with tollhouse.SealedClient(gateway.url, pin_of(manager), ca=gateway.ca, **options) as client:
        with pytest.raises(tollhouse.OutcomeUnknown):
            client.call("browse", idempotency_key="order", timeout=0.2)
        finish.set()
        tokens.append(manager.token("another payer"))
        with pytest.raises(tollhouse.ConsentRefused):
            client.call("browse", idempotency_key="order")
    eventually(manager.fees)


@pytest.mark.parametrize("status", [204, 302, 401, 500])
def test_any_status_is_returned_and_no_redirect_is_followed(manager, connect, status):
    manager.app.script = lambda seen: seen.answer(status, b"", [(b"Location", b"/browse")])
    caller = connect()
    result = caller.fetch("PUT", "/browse?a=b c", "text", {"X-Note": "1"})
    assert (result.status, caller.spent) == (status, 5000 if status == 204 else 0)
    assert [seen.header("x-note") for seen in manager.app.requests] == ["1"]


def test_consent_and_the_budget(manager, connect):
    unwilling = connect(max_price=None)
    assert (unwilling.call("free").status, unwilling.call("browse").error) == (
        200,
        "ConsentRefused",
    )
    caller = connect(max_price=None, budget=12_000)
    assert [caller.call("browse").error for _ in range(3)] == [None, None, "ConsentRefused"]
    assert caller.spent == sum(fee["credits"] for fee in manager.fees()) == 10_000


def test_what_cannot_be_sealed_is_not_sent(manager, connect):
    caller = connect()
    for arguments in [
        ("POST", "/browse", "", {"X-Billing-Approved": "5000 credits"}),
        ("POST", "/browse", "", {"X-Note": "a" * 17_000}),
        ("GET", "/free", "body"),
        ("HEAD", "/free"),
        ("POST", "browse"),
    ]:
        assert caller.fetch(*arguments).error == "BadRequest"
    assert caller.call("absent").error == caller.call("item", {"id": ".."}).error == "BadRequest"
    assert caller.spent == 0 and not manager.app.requests


def test_a_session_that_was_evicted_is_opened_again(manager, connect):
    caller = connect()
    assert caller.call("browse").charged == 5000
    for _ in range(16):
        Session(manager).bare().answer()
    assert caller.call("browse").charged == 5000
    assert caller.spent == 10_000 and len(manager.fees()) == 2


def test_a_voucher(manager, connect):
    assert connect(token=None, voucher=voucher(manager)).call("account").status == 200
    assert manager.app.requests[0].header("x-privasys-sub") == "payer"
    expired = connect(voucher=voucher(manager, changes={9: 0})).call("account")
    assert expired.error == "ConnectionFailed" and "voucher-expired" in expired.message


def test_a_large_body(manager, connect):
    manager.app.script = lambda seen: seen.answer(body=seen.body)
    text = "0123456789" * 200_000
    assert connect().fetch("POST", "/browse", text).text == text


def test_python_says_why_it_cannot_begin(manager, gateway):
    pin = pin_of(manager)
    with pytest.raises(tollhouse.BadRequest, match="tollhouse attest"):
        tollhouse.SealedClient(gateway.url, pin[:-2])
    with pytest.raises(tollhouse.BadRequest, match="no PEM certificate"):
        tollhouse.SealedClient(gateway.url, pin, ca=manager.config_path)
    with (
        tollhouse.SealedClient(gateway.url, pin) as client,
        pytest.raises(tollhouse.ConnectionFailed, match=r"TLS failed: .*certificate"),
    ):
        client.call("free")


def event_that_waits_for_another_call(manager):
    called = threading.Event()

    def script(seen):
        if seen.target == "/free":
            called.set()
            return seen.answer()
        seen.start_stream()
        seen.chunk(b"first")
        called.wait(30)
        seen.chunk(b"second")
        return seen.chunk(b"")

    manager.app.script = script


def test_python_gets_each_event_as_it_comes(manager, gateway):
    event_that_waits_for_another_call(manager)
    consent = tollhouse.Consent(ask=lambda offer: offer.credits == 5000)
    settings = {"token": manager.token, "consent": consent, "ca": gateway.ca}
    with (
        tollhouse.SealedClient(gateway.url, pin_of(manager), **settings) as client,
        client.stream("POST", "/browse") as answer,
    ):
        pieces = iter(answer)
        assert next(pieces) == b"first"
        client.call("free")
        assert list(pieces) == [b"second"]
    assert len(manager.fees()) == 1


def test_the_browser_gets_each_event_as_it_comes(manager, gateway, page):
    event_that_waits_for_another_call(manager)
    script = """
        const events = [];
        for await (const piece of (await client.call("browse")).body) {
          events.push(new TextDecoder().decode(piece));
          await client.call("free");
        }
        return events;"""
    assert in_page(page, gateway, manager, script) == ["first", "second"]
    assert len(manager.fees()) == 1


def hold_the_first_call_back(gateway, others):
    """It arrives after all the others, so far outside the replay window of their session."""
    turn, forwarded = threading.Lock(), threading.Semaphore(0)

    def tamper(call):
        if turn.acquire(blocking=False):
            for _ in range(others):
                forwarded.acquire(timeout=30)
            return gateway.forward(call)
        answer = gateway.forward(call)
        forwarded.release()
        return answer

    gateway.tamper = tamper


def test_python_calls_may_overtake_each_other(manager, gateway):
    hold_the_first_call_back(gateway, 69)
    settings = {"ca": gateway.ca, "max_connections": 6}

    async def statuses(pin):
        async with tollhouse.AsyncSealedClient(gateway.url, pin, **settings) as client:
            answers = await asyncio.gather(*(client.call("free") for _ in range(70)))
        found.extend(answer.status for answer in answers)

    found = []  # Playwright may be running a loop in this thread
    thread = threading.Thread(target=asyncio.run, args=(statuses(pin_of(manager)),))
    thread.start()
    thread.join()
    assert found == [200] * 70


def test_the_browsers_calls_may_overtake_each_other(manager, gateway, page):
    hold_the_first_call_back(gateway, 69)
    script = """
        const calls = Array.from({ length: 70 }, () => client.call("free"));
        return (await Promise.all(calls)).map((response) => response.status);"""
    assert in_page(page, gateway, manager, script) == [200] * 70


def test_the_browser_asks_and_only_true_approves(manager, gateway, page):
    script = """
        const offers = [], answers = ["yes", true];
        const ask = async ({ tool, credits }) =>
          offers.push([tool.name, credits]) && answers.shift();
        const asking = new sealed.SealedClient(url, pin, { token: async () => token, ask });
        const first = await asking.call("browse").catch((error) => error.name);
        return [first, (await asking.call("browse")).charged, asking.spent, offers];"""
    expected = ["ConsentRefused", 5000, 5000, [["browse", 5000]] * 2]
    assert in_page(page, gateway, manager, script) == expected


def test_in_the_browser_mcp_is_paid_only_by_the_pages_consent(manager, gateway, page):
    script = """
        const call = (by, _meta) => {
          const params = { name: "browse", arguments: {}, _meta };
          const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "tools/call", params });
          return by.fetch("/__privasys/mcp", { method: "POST", body });
        };
        const unwilling = new sealed.SealedClient(url, pin, { token });
        const meta = { "tollhouse/billing-approved": "5000 credits" };
        const refused = await call(unwilling, meta).catch((error) => error.name);
        return [refused, (await call(client, {})).charged, client.spent];"""
    assert in_page(page, gateway, manager, script) == ["ConsentRefused", 5000, 5000]
    assert len(manager.fees()) == 1


@pytest.mark.parametrize("options", ["{ maxprice: 1 }", "{ maxPrice: NaN }", "{ budget: '5' }"])
def test_the_browser_refuses_a_limit_that_it_would_ignore(manager, gateway, page, options):
    script = f"try {{ new sealed.SealedClient(url, pin, {options}) }} catch (e) {{ return e.name }}"
    assert in_page(page, gateway, manager, script) == "BadRequest"


def test_the_browser_module_passes_the_vectors(page):
    upstream, derived = (
        json.loads(shared_data(f"sealed/{name}.json").read_bytes())
        for name in ("upstream", "derived")
    )
    messages = upstream["messages"] + derived["messages"]
    messages += [derived["sealed_head"][name] for name in ("request", "response")]
    script = """async ([session, messages]) => {
        const bytes = (hex) => Uint8Array.from(hex.match(/../g) ?? [], (two) => parseInt(two, 16));
        const hex = (data) => [...data].map((byte) => byte.toString(16).padStart(2, "0")).join("");
        const text = (hex) => btoa(String.fromCharCode(...bytes(hex)))
          .replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
        const [x, y] = session.sdk_pub_hex.slice(2).match(/.{64}/g).map(text);
        const jwk = { kty: "EC", crv: "P-256", x, y, d: text(session.sdk_private_hex) };
        const curve = { name: "ECDH", namedCurve: "P-256" };
        const key = await crypto.subtle.importKey("jwk", jwk, curve, false, ["deriveBits"]);
        const pin = text(session.enc_pub_hex);
        const channel = await sealed.Channel.agree(key, pin, session.session_id);
        return Promise.all(messages.map(async (m) => hex(await (m.direction === "c2s"
          ? channel.seal(m.ctr, bytes(m.plaintext_hex), m.method, m.target)
          : channel.open(bytes(m.envelope_hex), m.method, m.target)))));
    }"""
    expected = [m["envelope_hex" if m["direction"] == "c2s" else "plaintext_hex"] for m in messages]
    assert page.evaluate(script, [upstream["session"], messages]) == expected
