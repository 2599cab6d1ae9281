"""One route, with a price for each model."""

import pytest

from tests.support.manager import tool
from tests.support.mcp import refusal, result_of

TOOLS = [
    tool("small", 10, "/chat", when={"/model": "small"}),
    tool("large", 900, "/chat", when={"/model": "large"}),
    tool("trial", 0, "/chat", when={"/model": "trial"}),
    tool("plain", 10, "/plain", when={"/grammar": None, "/options/grammar": None}),
]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}, "limits": {"when_body_bytes": 300_000}}


def pay(manager, body, credits=10, target="/chat", headers=None):
    return manager.pay(target, headers, body, credits=credits)


def test_each_pays_its_own_price(manager):
    assert pay(manager, b'{"model":"large"}').headers["X-Billing-Price"] == "900 credits"
    assert pay(manager, b'{"model":"large"}', 900).charged == "900 credits"
    long = b'{"text":"%b", "\\u006dodel" : "sm\\u0061ll"}' % (b"x" * 200_000)
    assert pay(manager, long).charged == "10 credits"
    assert manager.request("POST", "/chat", body=b'{"model":"trial"}').status == 200
    assert [fee["function"] for fee in manager.fees()] == ["large", "small"]
    assert manager.app.requests[1].body == long
    assert manager.app.requests[1].header("content-type") == "application/json"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{}",
        b'{"model":"Small"}',
        b'{"model":["small"]}',
        b'[{"model":"small"}]',
        b'{"model":"large","model":"small"}',
        b'{"model":"small","\\u006dodel":"large"}',
        b'{"model":"small","Model":"large"}',
        b'{"model\\u0000":"large","model":"small"}',
        b'{"model":"small"}{"model":"large"}',
        b'{"model":"small", model:"large"}',
        '{"model":"small"}'.encode("utf-16"),
    ],
)
def test_a_body_that_is_not_for_exactly_one_is_told_the_values(manager, body):
    answer = pay(manager, body)
    assert (answer.status, answer.code, manager.app.requests) == (400, "unknown_choice", [])
    assert '"small", "large", "trial"' in answer.json()["error"]


@pytest.mark.parametrize(
    ("target", "headers", "status"),
    [
        ("/chat?model=large", {}, 400),
        ("/chat?a=1;Model[]=large", {}, 400),
        ("/chat", {"Content-Type": "application/x-www-form-urlencoded"}, 400),
        ("/chat", {"Content-Type": "application/json; charset=utf-7"}, 400),
        ("/chat?[model]=large", {}, 400),
        ("/chat", {"Content_Type": "application/x-www-form-urlencoded"}, 400),
        ("/chat", {"Content-Encoding": "br"}, 415),
        ("/chat?a=1", {"Content-Type": "application/json; charset=UTF-8"}, 200),
    ],
)
def test_the_app_is_given_no_other_way_to_read_it(manager, target, headers, status):
    body = b'{"model":"trial","x":"&model=large&"}'
    assert pay(manager, body, 10, target, headers).status == status


def test_a_body_past_the_limit_and_methods_with_none(manager):
    assert pay(manager, b'{"model":"small"}' + b" " * 300_000).status == 413
    assert [manager.request(m, "/chat").status for m in ("GET", "HEAD", "OPTIONS")] == [
        400,
        402,
        204,
    ]
    assert manager.app.requests == []


def test_over_mcp_the_tools_name_chooses(manager):
    approved = {"tollhouse/billing-approved": "10 credits"}
    assert not result_of(manager, "small", {"n": 1}, approved)["isError"]
    assert refusal(result_of(manager, "small", {"model": "large"}, approved)) == "bad_arguments"
    assert [seen.body for seen in manager.app.requests] == [b'{"n":1,"model":"small"}']


def test_null_lets_only_a_body_without_that_member_through(manager):
    for body in (b"{}", b'{"grammar":null,"options":{}}'):
        assert pay(manager, body, target="/plain").charged == "10 credits"
    spellings = b'"grammar":"a"', b'"grammar":0', b'"Grammar":"a"', b'"options":[{"grammar":1}]'
    for member in (*spellings, b'"options":{"grammar":[]}'):
        assert pay(manager, b"{%b}" % member, target="/plain").code == "unknown_choice"
    assert not result_of(manager, "plain", {}, {"tollhouse/billing-approved": "10 credits"})[
        "isError"
    ]
