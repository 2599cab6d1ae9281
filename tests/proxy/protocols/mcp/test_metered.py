"""A price by the token over MCP, and by the byte for a Wasm function."""

import json

import pytest

from tests.support.components import ECHO, OUTCOME, component, wasm_entry
from tests.support.mcp import envelope, message, post, result_of, routing
from tests.support.metered import CHAT, FEE, RULE, answering, counts, price_of

YES = {"approve": {"action": "accept", "content": {"approve": True}}}


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": [CHAT]}}


def test_the_list_gives_the_text_to_approve_and_the_result_the_counts(manager):
    manager.app.script = answering()
    [listed] = post(manager, message("tools/list")).json()["result"]["tools"]
    assert "up to 50000 credits" in listed["description"]
    approved = {"tollhouse/billing-approved": listed["_meta"]["tollhouse/billing-price"]}
    meta = result_of(manager, "chat", meta=approved)["_meta"]
    assert meta["tollhouse/billing-charged"] == f"{FEE} credits"
    assert meta["tollhouse/billing-usage"] == "input_tokens=1000, output_tokens=2000, events=1"
    assert [fee["usage"] for fee in manager.fees()] == [counts(1)]


def test_a_person_is_asked_with_the_rates(manager):
    manager.app.script = answering()

    def call(**more):
        return result_of(
            manager, "chat", {}, envelope(elicitation={}), routing(name="chat"), **more
        )

    asked = call()
    assert str(price_of(RULE)) in asked["inputRequests"]["approve"]["params"]["message"]
    assert not call(requestState=asked["requestState"], inputResponses=YES)["isError"]
    assert [fee["credits"] for fee in manager.fees()] == [FEE]


def test_a_wasm_function_states_in_its_body_what_the_head_and_the_fee_do(deploy, tmp_path):
    rules = {
        "echo": {"max": 900, "meters": [{"unit": "response_bytes", "credits": 2}]},
        "outcome": {
            "max": 900,
            "meters": [{"unit": "n", "from": "/returns/0/value/ok", "credits": 3}],
        },
    }
    docs = {f"price:{name}": json.dumps(rule) for name, rule in rules.items()}
    shop = component({"echo": ECHO, "outcome": OUTCOME}, docs)
    manager = deploy(apps=[wasm_entry(tmp_path, shop)])

    def call(name, body):
        headers = {"X-Billing-Approved": price_of(rules[name]).text}
        answer = manager.pay(f"/rpc/shop/{name}", headers, body)
        assert answer.charged == f"{answer.json()['billing_charged']} credits"
        return answer.json()

    short, long = (call("echo", b'{"text":"%b"}' % text) for text in (b"a", b"a" * 11))
    assert long["billing_charged"] - short["billing_charged"] == 20
    counted = call("outcome", b'{"status":200}')
    assert counted["billing_charged"] == 3 * counted["returns"][0]["value"]["ok"] > 0
    stated = [each["billing_charged"] for each in (short, long, counted)]
    assert [fee["credits"] for fee in manager.fees()] == stated
