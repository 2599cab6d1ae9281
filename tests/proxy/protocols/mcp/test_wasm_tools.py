"""A Wasm app's functions as tools."""

import json

import jwt
import pytest

from tests.support.components import ECHO, NOTHING, OUTCOME, component, price, wasm_entry
from tests.support.mcp import APPROVED, bearer, post, refusal, result_of, sdk, tool_call
from tollhouse.attestation.receipts import request_hasher, response_hasher

NESTED = "example:shop/more@1.0.0/echo"
TOOLS = "/api/v1/mcp/tools"


@pytest.fixture(scope="module")
def manager_options(tmp_path_factory):
    shop = component(
        {"echo": ECHO, "outcome": OUTCOME, "nothing": NOTHING, NESTED: ECHO},
        {"price:__default__": price(5000), "price:nothing": price(0), "echo": "Says it back."},
    )
    return {"apps": [wasm_entry(tmp_path_factory.mktemp("components"), shop)]}


async def test_the_sdk_lists_and_pays(manager):
    async with sdk(manager) as client:
        tools = {each.name: each for each in (await client.list_tools()).tools}
        nested = tools["example_shop_more_1_0_0_echo"]
        assert (nested.title, nested.input_schema["required"]) == (NESTED, ["text"])
        result = await client.call_tool(nested.name, {"text": "é"}, meta=APPROVED)
    assert result.structured_content["returns"] == [{"type": "string", "value": "é"}]
    assert not result_of(manager, "example_shop_more_1.0.0_echo", {"text": "old"})["isError"]
    assert [fee["function"] for fee in manager.fees()] == [NESTED] * 2


@pytest.mark.parametrize("status", [404, 500, "not a number"])
def test_an_err_a_trap_and_a_bad_argument_are_free(manager, status):
    assert result_of(manager, "outcome", {"status": status})["isError"]
    assert manager.fees() == []


def test_arguments_neither_approve_nor_name_a_payer(manager):
    arguments = {"text": "", "billing_approved": "5000 credits", "app_auth": manager.token("other")}
    assert refusal(result_of(manager, "echo", arguments, {})) == "approval_required"
    anonymous = post(manager, tool_call("echo", arguments, APPROVED), {"Authorization": None})
    assert anonymous.status == 401
    assert not result_of(manager, "echo", arguments)["isError"]
    assert [fee["caller_sub"] for fee in manager.fees()] == ["payer"]


def plain(manager, name, headers=(), **arguments):
    return manager.request("POST", f"{TOOLS}/{name}", headers, json.dumps(arguments).encode())


def test_the_plain_list_has_prices(manager):
    tools = {each["name"]: each for each in manager.request("GET", TOOLS).json()["tools"]}
    assert set(tools) == {"echo", "outcome", "nothing", NESTED}
    assert tools["echo"]["description"] == "Says it back."
    assert tools["echo"]["x-privasys"]["price"]["credits"] == 5000
    assert tools["echo"]["input_schema"]["required"] == ["text"]


def test_a_plain_call_gives_the_bare_value(manager):
    approved = {"X-Billing-Approved": "5000 credits"}
    paid = plain(manager, NESTED, approved, text="é", app_auth=manager.token())
    assert (paid.json(), paid.charged) == ("é", "5000 credits")
    assert plain(manager, "nothing").json() == {}
    failed = plain(manager, "outcome", manager.approval(), status=404)
    assert (failed.status, failed.json()) == (422, {"err": "no"})
    trapped = plain(manager, "outcome", manager.approval(), status=500)
    assert (trapped.status, list(trapped.json())) == (400, ["error"])
    unapproved = plain(manager, "echo", bearer(manager), text="", billing_approved="5000 credits")
    assert (unapproved.status, unapproved.code) == (402, "approval_required")
    assert plain(manager, "missing").status == 404
    assert len(manager.fees()) == 1


def test_a_plain_calls_receipt_is_of_what_the_caller_sent_and_got(manager):
    headers = manager.approval() | {"X-Billing-Receipt": "request", "Idempotency-Key": "receipted"}
    for _ in ("first", "replayed"):
        answer = plain(manager, "echo", headers, text="hi")
        receipt = jwt.decode(
            answer.headers["X-Billing-Receipt"], options={"verify_signature": False}
        )
        sent, got = request_hasher("POST", f"{TOOLS}/echo"), response_hasher(200)
        sent.update(b'{"text": "hi"}')
        got.update(answer.body)
        assert answer.json() == "hi"
        assert (receipt["request_hash"], receipt["response_hash"]) == (
            sent.hexdigest(),
            got.hexdigest(),
        )
    assert len(manager.fees()) == 1
