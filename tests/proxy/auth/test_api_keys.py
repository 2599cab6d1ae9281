"""The manager holds an API key to its cap, its apps and its expiry."""

import contextlib
import http.client
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import mcp
from tests.support.api_keys import Key, issue, tell
from tests.support.manager import APP_ID, encode_request, eventually, read_response, tool
from tests.support.metered import CHAT, FEE, TOKEN, answering, price_of, streaming
from tests.support.metered import RULE as CHAT_RULE

TOOLS = [
    tool("browse", 5000),
    tool("free"),
    tool("members", auth="authenticated"),
    tool("owners", auth="owner"),
    CHAT,
]
METERED = {"X-Billing-Approved": price_of(CHAT_RULE).text}


@pytest.fixture(scope="module")
def manager_options():
    fees = {"top_up_url": "https://shop.example"}
    return {"manifest": {"tools": TOOLS}, "load": {"owners": ["payer"]}, "workers": 3, "fees": fees}


def pay(manager, key, target="/browse", headers=()):
    return manager.pay(target, key.bearer | dict(headers))


def reason(response):
    assert (response.status, response.code) == (402, "payer_refused"), response.body
    assert response.headers["X-Privasys-Payer-Refused"] == "true"
    assert "X-Billing-Price" not in response.headers
    return response.json()["reason"]


def test_a_key_pays_up_to_its_cap_and_its_fees_name_it(manager):
    key = issue(manager, 12_000)
    assert manager.request("POST", "/browse", key.bearer).code == "approval_required"
    assert [pay(manager, key).charged for _ in range(2)] == ["5000 credits"] * 2
    refused = pay(manager, key)
    assert (reason(refused), refused.json()["missing"]) == ("key_exhausted", 3000)
    assert "top_up_url" not in refused.json()
    assert manager.pay().status == 200
    named = [(fee["caller_sub"], fee.get("api_key")) for fee in manager.fees()]
    assert sorted(named, key=str) == [("payer", key.id), ("payer", key.id), ("payer", None)]


def test_racing_calls_on_every_worker_spend_exactly_the_cap(manager):
    key = issue(manager, 5000 * 17 + 4999)
    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(lambda _: pay(manager, key).status, range(40)))
    assert statuses.count(200) == len(manager.fees()) == 17


def test_a_key_needs_its_payers_credit_too_and_a_refusal_uses_none_of_its_cap(manager):
    key = Key(10_000, "poor")
    tell(manager, key.figure, poor=5000)
    assert pay(manager, key).status == 200
    assert [reason(pay(manager, key)) for _ in range(3)] == ["no_credit"] * 3
    tell(manager, poor=10**6)
    assert pay(manager, key).status == 200
    assert reason(pay(manager, key)) == "key_exhausted"


def test_a_failed_call_uses_none_of_the_cap_and_a_metered_one_only_its_fee(manager):
    key = issue(manager, 50_000 + FEE)
    manager.app.script = lambda seen: seen.answer(500)
    assert pay(manager, key, "/chat", METERED).status == 500
    manager.app.script = answering()
    assert [pay(manager, key, "/chat", METERED).status for _ in range(2)] == [200, 200]
    assert pay(manager, key, "/chat", METERED).json()["missing"] == FEE


def test_the_cap_bounds_an_owners_own_calls(manager):
    key = Key(5000, "author")
    tell(manager, key.figure, owners={"browser": "author"})
    assert pay(manager, key).status == 200
    assert reason(pay(manager, key)) == "key_exhausted"
    manager.acknowledge_all()
    assert reason(pay(manager, key)) == "key_exhausted"


def test_no_overdraft_applies_to_a_cap(manager):
    key = Key(0)
    tell(manager, key.figure, default=10**6)
    assert reason(pay(manager, key)) == "key_exhausted"


@pytest.mark.parametrize("how", ["revoked", "left out of a new set", "forgotten", "narrowed"])
def test_a_key_stops_on_every_worker_with_the_update_that_ends_it(manager, how):
    key, other = issue(manager), issue(manager)
    approved = key.bearer | {"X-Billing-Approved": "5000 credits"}

    def on_each(sockets):
        for sock in sockets:
            sock.sendall(encode_request("POST", "/browse", approved))
            yield read_response(sock)

    sockets = [manager.connect() for _ in range(12)]
    assert {response.status for response in on_each(sockets)} == {200}
    if how == "revoked":
        tell(manager, key.revoked, default=10**6)
    elif how == "narrowed":
        tell(manager, {key.id: key.figure[key.id] | {"apps": ["another"]}})
    elif how == "forgotten":
        manager.admin("DELETE", "/api/v1/balances")
    else:
        tell(manager, other.figure, first=True, payer=10**9)
    expected = "key_not_for_app" if how == "narrowed" else "key_unknown"
    assert {reason(response) for response in on_each(sockets)} == {expected}
    assert pay(manager, other).status == (402 if how == "forgotten" else 200)
    for sock in sockets:
        sock.close()


def test_a_call_in_flight_ends_as_usual_when_its_key_is_revoked(manager):
    key = issue(manager)
    manager.app.script = streaming(go_on := threading.Event())
    with manager.begin("/chat", key.bearer | METERED) as sock:
        eventually(lambda: manager.app.requests)
        tell(manager, key.revoked)
        go_on.set()
        assert read_response(sock).status == 200
    assert [(fee["api_key"], fee["credits"]) for fee in manager.fees()] == [(key.id, FEE)]


def test_a_remembered_key_expires(manager):
    key = issue(manager, seconds=2)
    eventually(lambda: pay(manager, key).status == 402)
    assert time.time() >= key.expires
    assert reason(pay(manager, key)) == "key_expired"


def test_outside_its_apps_a_key_names_nobody(manager):
    assert pay(manager, issue(manager, apps=["another", "browser"])).status == 200
    key = issue(manager, apps=["another"])
    assert reason(pay(manager, key)) == "key_not_for_app"
    assert "not for this app" in manager.request("POST", "/members", key.bearer).json()["error"]
    assert manager.request("POST", "/free", key.bearer).status == 200
    assert manager.app.requests[-1].header("x-tollhouse-caller") is None


def test_a_guess_that_has_only_a_keys_id_is_unknown(manager):
    key, guess = issue(manager), Key()
    tell(manager, {guess.id: key.figure[key.id]})
    assert reason(pay(manager, guess)) == "key_unknown"
    for sent in (key.secret[:-1], key.secret + "0", "thk_" + key.id[4:] * 4):
        assert reason(manager.pay(headers={"Authorization": f"Bearer {sent}"})) == "key_unknown"


def test_among_made_up_keys_each_good_one_names_its_own_payer(manager):
    good = [Key(subject=f"payer-{number}") for number in range(10)]
    tell(manager, [item for key in good for item in key.figure.items()], default=10**6)
    keys = [key for each in good for key in (Key(), each, Key())]
    with ThreadPoolExecutor(15) as pool:
        assert list(pool.map(lambda key: pay(manager, key).status, keys)) == [402, 200, 402] * 10
    paid = {fee["api_key"]: fee["caller_sub"] for fee in manager.fees()}
    assert paid == {key.id: f"payer-{number}" for number, key in enumerate(good)}


def test_nobody_else_pays_in_place_of_a_refused_key(manager):
    tell(manager, payer=10**9)
    claims = {"aud": f"app:{APP_ID}", "typ": "at+jwt", "act": {"client_id": "agent"}}
    tool_token = {"X-App-Auth": manager.token(**claims)}
    assert manager.pay(headers={"Authorization": "Basic eA==", **tool_token}).status == 200
    assert reason(pay(manager, Key(), headers=tool_token)) == "key_unknown"


def test_a_key_signs_its_payer_in_and_carries_no_role(manager):
    key = issue(manager)
    for headers in (key.bearer, mcp.bearer(manager)):
        assert manager.request("POST", "/members", headers).status == 200
    assert len({seen.header("x-tollhouse-caller") for seen in manager.app.requests}) == 1
    assert manager.request("POST", "/owners", mcp.bearer(manager)).status == 200
    assert "carries no role" in manager.request("POST", "/owners", key.bearer).json()["error"]
    for secret in (key.secret, Key().secret):
        refused = manager.admin("GET", "/api/v1/api-fees", token=secret)
        assert refused.status == 401 and "carries no role" in refused.json()["error"]


def test_a_key_never_reaches_the_app_the_log_or_the_disk(manager):
    good = issue(manager)
    for secret in (good.secret, Key().secret, issue(manager, apps=[]).secret, good.secret[:-1]):
        for headers in (
            {"Authorization": f"Bearer {secret}"},
            {"Authorization": f"token  {secret}"},
            {"X-App-Auth": secret},
            {"X-App-Auth": f"Bearer {secret}"},
            {"Sec-WebSocket-Protocol": f"chat, key.{secret}"},
            {"X-Api-Key": secret},  # where Anthropic's SDK puts it
            {"Cookie": f"key={secret}", "Api-Key": secret, "Authorization": f"Bearer {secret}"},
        ):
            assert manager.request("POST", "/free", {**headers, "X-Own": "thk_"}).status == 200
            assert secret not in str(manager.app.requests[-1].lines)
            assert manager.app.requests[-1].header("x-own") == "thk_"
    assert pay(manager, good).status == 200
    manager.fees()
    for path in (manager.log_path, *manager.state_dir.glob("fees.db*")):
        assert good.secret.encode() not in path.read_bytes()


def test_a_key_pays_in_x_app_auth_and_over_mcp(manager):
    key = issue(manager, 10_000)
    headers = {"X-App-Auth": key.secret, "X-Billing-Approved": "5000 credits"}
    assert manager.request("POST", "/browse", headers).charged == "5000 credits"
    assert not mcp.result_of(manager, headers=key.bearer).get("isError")
    refused = mcp.result_of(manager, headers=key.bearer)
    assert mcp.refusal(refused) == "payer_refused"
    assert "cap is used up" in refused["content"][0]["text"]
    assert [fee["api_key"] for fee in manager.fees()] == [key.id] * 2


def test_an_exhausted_key_still_collects_the_answer_that_it_paid_for(manager):
    key, once = issue(manager, 5000), {"Idempotency-Key": Key().id}
    assert pay(manager, key, headers=once).status == 200
    assert pay(manager, key, headers=once).headers["Idempotent-Replayed"] == "true"
    assert len(manager.fees()) == 1


def test_a_key_gets_nothing_of_a_call_that_it_did_not_pay_for(manager):
    mine, spent, account = issue(manager), issue(manager, 0), mcp.bearer(manager)
    for paid_by in (mine.bearer, account):
        once = {"Idempotency-Key": Key().id}
        question = json.dumps({"key": once["Idempotency-Key"]}).encode()
        assert manager.pay(headers=paid_by | once).charged
        for other in (issue(manager), spent):
            repeat = pay(manager, other, headers=once)
            assert (repeat.status, repeat.code) == (409, "idempotency_conflict")
            said = manager.request("POST", "/__privasys/charges", other.bearer, question)
            assert said.json() == {"state": "unknown"}
        for entitled in (paid_by, account):
            assert manager.pay(headers=entitled | once).headers["Idempotent-Replayed"] == "true"
            said = manager.request("POST", "/__privasys/charges", entitled, question)
            assert said.json()["credits"] == 5000
    assert len(manager.fees()) == len(manager.app.requests) == 2


@pytest.mark.parametrize("kind", ["receipts", "charges"])
def test_a_streams_receipt_and_charge_are_for_its_own_key_and_its_account(manager, kind):
    mine, other, account = issue(manager), issue(manager), mcp.bearer(manager)
    for paid_by, statuses in ((mine.bearer, [200, 404, 200]), (account, [404, 404, 200])):
        manager.app.script = streaming(go_on := threading.Event())
        with manager.begin("/chat", paid_by | METERED | {"X-Billing-Receipt": "request"}) as sock:
            (response := http.client.HTTPResponse(sock)).begin()
            go_on.set()
            response.read()
        target = f"/__privasys/{kind}/{response.headers['X-Billing-Call-Id']}"
        said = [manager.request("GET", target, who) for who in (mine.bearer, other.bearer, account)]
        assert [each.status for each in said] == statuses
        assert said[-1].json().keys() in ({"receipt"}, {"credits", "usage"})
        assert mine.id.encode() not in said[-1].body


def test_a_key_shares_no_connection_that_carried_a_body(manager):
    callers = (issue(manager).bearer, issue(manager).bearer, mcp.bearer(manager))
    for _ in range(6):
        for number, caller in enumerate(callers):
            assert manager.pay(f"/browse?{number}", caller).status == 200
    targets = {}
    for seen in manager.app.requests:
        targets.setdefault(id(seen.sock), set()).add(seen.target)
    assert {len(each) for each in targets.values()} == {1}


def test_what_is_left_of_a_cap_is_exact_through_pulls_and_restarts(deploy):
    manager, chance = deploy(), random.Random(7)
    keys = [Key(5000 * 9), Key(5000 * 4)]
    tell(manager, keys[0].figure | keys[1].figure, payer=10**9)
    left = {key: key.figure[key.id]["left"] for key in keys}
    for step in range(40):
        key = chance.choice(keys)
        assert (pay(manager, key).status == 200) == (left[key] > 0)
        left[key] = max(left[key] - 5000, 0)
        if step in (5, 12):
            manager.restart()
        elif chance.random() < 0.3:
            manager.acknowledge_all()
            if chance.random() < 0.5:
                tell(manager, {k.id: k.figure[k.id] | {"left": left[k]} for k in keys})
    assert set(left.values()) == {0}


def test_keys_for_another_issuers_subjects_are_unknown(deploy):
    manager = deploy()
    key = issue(manager)
    manager.config["auth"] = {"issuer": "http://127.0.0.1:9"}
    manager.restart()
    assert reason(pay(manager, key)) == "key_unknown"


def test_however_calls_end_the_cap_and_the_slots_lose_only_their_fees(deploy):
    dear, slots = 10**9, 200
    tools = [*TOOLS, tool("dear", dear)]
    manager = deploy(manifest={"tools": tools}, workers=2, fees={"capacity": slots})
    key, chance = issue(manager, dear - 1), random.Random(3)
    endings = {
        "whole": answering(),
        "failed": lambda seen: seen.answer(500),
        "closed": lambda seen: seen.close(),
        "broken": lambda seen: (seen.start_stream(), seen.chunk(TOKEN), seen.close()),
    }
    manager.app.script = lambda seen: endings[json.loads(seen.body)["end"]](seen)

    def plan(number):
        arguments = {"end": chance.choice([*endings])}
        name, approval = chance.choice((("browse", {}), ("chat", METERED)))
        headers = key.bearer | approval
        if chance.random() < 0.7:  # now and then a repeat
            headers["Idempotency-Key"] = f"call-{chance.randrange(number + 1)}"
        if chance.random() < 0.5:
            return f"/{name}", headers, arguments, chance.random() < 0.5
        return mcp.PATH, headers, mcp.tool_call(name, arguments), chance.random() < 0.5

    def call(target, headers, document, waits):
        sock = manager.begin(target, headers, json.dumps(document).encode())
        with sock, contextlib.suppress(OSError, http.client.HTTPException):
            if waits:
                read_response(sock)

    plans = [plan(number) for number in range(slots)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, *zip(*plans, strict=True)))
    manager.settle_down()
    fees = manager.fees()
    assert len({fee["call_id"] for fee in fees}) == len(fees) > 10
    refused = manager.pay("/dear", key.bearer, credits=dear)
    assert refused.json()["missing"] == 1 + sum(fee["credits"] for fee in fees)
    manager.app.reset()
    with manager.connect() as sock:
        for _ in range(slots - len(fees)):
            sock.sendall(encode_request("POST", "/browse", manager.approval(), b"{}"))
            assert read_response(sock).status == 200
    assert manager.pay().code == "billing_backlog"
