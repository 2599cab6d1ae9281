"""What an app's server is sent, and what each thing that it may say costs."""

import json
import threading

import pytest

from tests.support.manager import eventually, tool
from tests.support.mcp import APPROVED, Exchange, bearer, refusal, result_of, tool_call
from tests.support.metered import price_of
from tests.support.scripted_mcp import DONE, ScriptedServer, event, finish, progress, respond

RULE = {
    "credits": 100,
    "max": 9000,
    "meters": [{"unit": "words", "from": "/structuredContent/words", "credits": 7}],
    "at_least": [],
    "failed_if": "/structuredContent/error",
}
TOOLS = [
    {"name": "browse", "x-privasys": {"price": {"credits": 5000}}},
    {"name": "Browse"},
    {"name": "count", "x-privasys": {"price": RULE}},
    {"name": "admin/wipe", "x-privasys": {"auth": "owner"}},
    tool("page", endpoint="/{name}"),
]
PROGRESS = APPROVED | {"progressToken": "mine"}
KEY = {"tollhouse/idempotency-key": "once"}


@pytest.fixture(scope="module")
def manager_options():
    return {
        "manifest": {"x-privasys": {"mcp": "/mcp"}, "tools": TOOLS},
        "load": {"owners": ["owner"]},
        "limits": {"mcp_result_bytes": 20_000_000, "mcp_progress_seconds": 0.2},
    }


@pytest.fixture
def server(manager):
    return ScriptedServer(manager)


def fees(manager):
    manager.settle_down()
    return [fee["credits"] for fee in manager.fees()]


def reports(messages):
    """The app's own, among the manager's signs of life."""
    return [each["params"] for each in messages if "message" in each.get("params", {})]


def test_the_server_gets_the_arguments_as_written_and_nothing_else_of_the_message(manager, server):
    call = json.dumps(tool_call("browse", {"n": "@"}, APPROVED | {"x": 1}, task={}, id="theirs"))
    sent = {"Origin": "https://localhost", "X-Trace": "1", "X-HTTP-Method-Override": "GET"}
    Exchange(manager, call.replace('"@"', "1.000000000000000000001").encode(), sent).result()
    [seen] = server.calls
    assert seen.body.endswith(b'{"name":"browse","arguments":{"n": 1.000000000000000000001}}}')
    assert seen.message["id"] != "theirs" and seen.header("mcp-protocol-version") == "2025-06-18"
    assert seen.header("host") == f"localhost:{manager.app.port}" and seen.header("x-trace")
    assert {"origin", "authorization", "x-http-method-override"}.isdisjoint(seen.names)
    assert len(seen.names) == len(set(seen.names))


def test_a_result_is_unchanged_but_for_keys_that_would_pass_for_ours(manager, server):
    meta = {"theirs": [1], "tollhouse/refusal": "approval_required", "tollhouse/call-id": "x"}
    result = {"content": [{"type": "resource_link", "uri": "a:b"}], "later": 10**30, "_meta": meta}
    server.tool = lambda seen: respond(seen, result)
    assert result_of(manager, "Browse") == result | {"_meta": {"theirs": [1]}}
    paid = result_of(manager)["_meta"]
    assert paid.pop("tollhouse/call-id") == manager.fees()[0]["call_id"]
    assert paid == {"theirs": [1], "tollhouse/billing-charged": "5000 credits"}


def test_broken_characters_are_replaced_so_that_any_client_can_read_what_it_paid_for(
    manager, server
):
    text = rb"\ud83d\ude00 \\ud83d \ud83d " + b"\xff"
    server.tool = lambda seen: respond(seen, b'{"content":[{"type":"text","text":"%b"}]}' % text)
    assert result_of(manager)["content"][0]["text"] == "\U0001f600 \\ud83d \ufffd \ufffd"


def _stream(*messages):
    def answer(seen):
        seen.start_stream()
        for each in messages:
            event(seen, **each)
        seen.chunk(b"")

    return answer


DEEP = b"[" * 500_000 + b"]" * 500_000  # from 3.14, only the stack limits a parser in C
FAILURES = {
    "isError": lambda seen: respond(seen, DONE | {"isError": True}),
    "odd isError": lambda seen: respond(seen, DONE | {"isError": "yes"}),
    "input required": lambda seen: respond(
        seen, DONE | {"resultType": "input_required", "requestState": "secret"}
    ),
    "a task": lambda seen: respond(seen, {"task": {"taskId": "secret"}}),
    "an error": _stream({"id": None, "error": {"code": -32602, "message": "no"}}),
    "another's result": _stream({"id": "other", "result": DONE | {"secret": 1}}),
    "a log alone": _stream({"method": "notifications/message", "params": {"data": "secret"}}),
    "accepted": lambda seen: seen.answer(202, b""),
    "a page": lambda seen: seen.answer(200, b"<html>"),
    "500": lambda seen: seen.answer(500),
    "broken off": lambda seen: (seen.start_stream(), seen.chunk(b"data: {"), seen.close()),
    "too large": lambda seen: (seen.start_stream(), seen.chunk(b"data: " + b"x" * 20_000_001)),
    "too deep": lambda seen: respond(seen, b'{"content":["secret",%b]}' % DEEP),
    "not quite JSON": lambda seen: respond(seen, b'{"content":["secret"],"score":NaN}'),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_all_but_a_success_is_free_and_is_not_sent_again(manager, server, failure):
    server.tool = FAILURES[failure]
    messages = Exchange(manager, tool_call(meta=PROGRESS)).rest()
    assert messages[-1]["result"]["isError"] and "secret" not in json.dumps(messages)
    assert len(server.calls) == 1 and fees(manager) == []


def test_the_servers_own_requests_are_answered_and_not_passed_on(manager, server):
    def asks(seen):
        seen.start_stream()
        event(seen, id=0, method="ping")
        event(seen, id=seen.message["id"], method="elicitation/create", params={})
        eventually(lambda: "error" in server.others[-1])
        finish(seen)

    server.tool = asks
    assert result_of(manager)["content"] == DONE["content"]
    assert server.others[-2]["result"] == {} and server.others[-1]["error"]["code"] == -32601


def test_meters_and_failed_if_point_into_the_result(manager, server):
    approved = {"tollhouse/billing-approved": price_of(RULE).text}
    for content, charged in (({"words": 30}, 310), ({"words": 30, "error": "late"}, 0)):
        result = DONE | {"structuredContent": content}
        server.tool = lambda seen, result=result: (seen.start_stream(), finish(seen, result))
        meta = result_of(manager, "count", meta=approved)["_meta"]
        assert meta["tollhouse/billing-charged"] == f"{charged} credits"
    assert [(fee["credits"], fee["usage"]) for fee in manager.fees()] == [(310, {"words": 30})]


def test_silence_is_filled_with_progress_that_stays_below_the_apps(manager, server):
    steps = [threading.Event(), threading.Event()]

    def slow(seen):
        seen.start_stream()
        steps[0].wait(30)
        progress(seen, progress=0.5, total=1, message="half", _meta={"a": 1})
        steps[1].wait(30)
        finish(seen)

    server.tool = slow
    call = Exchange(manager, tool_call(meta=PROGRESS))
    seen = [call.next()["params"], call.next()["params"]]
    steps[0].set()
    while "message" not in seen[-1]:
        seen.append(call.next()["params"])
    half = {"progress": 0.5, "total": 1, "message": "half", "_meta": {"a": 1}}
    assert seen[-1] == {"progressToken": "mine", **half}
    seen.append(call.next()["params"])
    steps[1].set()
    numbers = [each["progress"] for each in seen]
    assert numbers == sorted(set(numbers)) and seen[-1]["total"] == 1
    assert call.result()["content"] == DONE["content"] and fees(manager) == [5000]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(finish, [5000]), (lambda seen: finish(seen, DONE | {"isError": True}), [])],
    ids=["success", "failure"],
)
def test_words_outside_the_message_also_begin_the_answer(manager, server, ending, expected):
    go_on = threading.Event()

    def slow(seen):
        seen.start_stream()
        progress(seen, progress=1, _meta={"partial": "42"})
        go_on.wait(30)
        ending(seen)

    server.tool = slow
    call = Exchange(manager, tool_call(meta=PROGRESS))
    eventually(lambda: "_meta" in call.next()["params"])
    call.hang_up()
    manager.fees()
    go_on.set()
    assert fees(manager) == expected


def test_an_empty_message_begins_nothing(manager, server):
    go_on = threading.Event()

    def slow(seen):
        seen.start_stream()
        progress(seen, progress=1, message="")
        go_on.wait(30)
        finish(seen)

    server.tool = slow
    call = Exchange(manager, tool_call(meta=PROGRESS))
    eventually(lambda: "message" in call.next()["params"])
    call.hang_up()
    manager.settle_down()
    go_on.set()
    assert fees(manager) == []


def test_a_caller_who_stops_reading_cannot_hold_the_app_up(manager, server):
    finished = threading.Event()

    def chatty(seen):
        seen.start_stream()
        for step in range(300):
            progress(seen, progress=step, message="x" * 100_000)
        finish(seen)
        finished.set()

    server.tool = chatty
    call = Exchange(manager, tool_call(meta=PROGRESS))
    assert finished.wait(30)
    messages = call.rest()
    assert 0 < len(reports(messages)) < 300 and messages[-1]["result"]["content"]
    assert fees(manager) == [5000]


def test_reading_most_of_a_result_after_signs_of_life_is_charged(manager, server):
    go_on = threading.Event()
    large = {"content": [{"type": "text", "text": "x" * 19_000_000}]}
    server.tool = lambda seen: (go_on.wait(30), respond(seen, large))
    call = Exchange(manager, tool_call(meta=PROGRESS))
    call.next()
    go_on.set()
    assert b"xxxx" in call.response.read(100_000)
    call.hang_up()
    assert fees(manager) == [5000]


@pytest.mark.parametrize("words", [{}, {"message": "half"}], ids=["numbers", "words"])
def test_a_keyed_call_runs_on_and_its_repeat_by_either_route_is_free(manager, server, words):
    go_on, key = threading.Event(), f"key-{len(words)}"

    def slow(seen):
        seen.start_stream()
        progress(seen, progress=1, **words)
        go_on.wait(30)
        finish(seen, DONE | {"_meta": {"theirs": 1}})

    server.tool = slow
    keyed = {"tollhouse/idempotency-key": key}
    call = Exchange(manager, tool_call(meta=PROGRESS | keyed))
    eventually(lambda: call.next()["params"]["progress"] >= 1)
    call.hang_up()
    assert refusal(result_of(manager, meta=APPROVED | keyed)) == "idempotency_conflict"
    go_on.set()
    assert fees(manager) == [5000]
    meta = result_of(manager, meta=APPROVED | keyed)["_meta"]
    assert meta["tollhouse/replayed"] and meta["theirs"] == 1
    plain = manager.pay("/__privasys/tools/browse", {"Idempotency-Key": key})
    assert plain.headers["Idempotent-Replayed"] and plain.json()["content"] == DONE["content"]
    assert len(server.calls) == 1 and fees(manager) == [5000]


def test_a_key_is_free_again_after_a_failure(manager, server):
    server.tool = FAILURES["isError"]
    assert result_of(manager, meta=APPROVED | KEY)["isError"]
    server.tool = respond
    assert "isError" not in result_of(manager, meta=APPROVED | KEY) and fees(manager) == [5000]


def test_the_plain_route_has_the_gates_statuses_and_keeps_a_names_case(manager, server):
    def post(name, headers, body=b"{}", method="POST"):
        return manager.request(method, f"/__privasys/tools/{name}", headers, body)

    payer = bearer(manager)
    assert [post(name, payer).status for name in ("browse", "%62rowse")] == [402, 402]
    assert [post(name, payer).status for name in ("BROWSE", "browse/", "page")] == [404] * 3
    assert post("admin%2Fwipe", payer).code == "route_forbidden"
    assert post("Browse", payer, method="GET").status == 405
    assert post("Browse", {"X-Privasys-Edge": "terminate"}).status == 403
    for body in (b'{},"name":"browse"', b"[]", b'{"a":1,"a":2}', b"\xff"):
        assert post("Browse", payer, body).code == "bad_arguments"
    assert not server.calls

    assert post("Browse", {}, b"").json() == DONE
    assert post("admin%2Fwipe", bearer(manager, "owner")).status == 200
    assert [seen.message["params"]["name"] for seen in server.calls] == ["Browse", "admin/wipe"]
    server.tool = FAILURES["isError"]
    failed = post("browse", manager.approval())
    assert (failed.status, failed.json()["isError"]) == (422, True) and fees(manager) == []


def test_another_tools_pattern_does_not_lead_to_the_server(manager):
    assert refusal(result_of(manager, "page", {"name": "mcp"})) == "undeclared_route"
    assert manager.request("POST", "//x/mcp").code == "bad_path"
    assert not manager.app.requests
    assert not result_of(manager, "page", {"name": "about"})["isError"]
