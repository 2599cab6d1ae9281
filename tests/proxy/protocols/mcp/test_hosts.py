"""What stock hosts and the official conformance suite expect of the endpoint."""

import threading

import pytest

from tests.support.manager import tool
from tests.support.mcp import (
    APPROVED,
    Exchange,
    envelope,
    message,
    post,
    refusal,
    result_of,
    routing,
    tool_call,
)

PLACE = {"type": "object", "properties": {"floor": {"type": "integer", "x-mcp-header": "Floor"}}}
SCHEMA = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}, "place": PLACE}}
PROGRESS = APPROVED | {"progressToken": 0}


@pytest.fixture(scope="module")
def manager_options():
    return {
        "manifest": {"tools": [tool("browse", 5000) | {"inputSchema": SCHEMA}]},
        "limits": {"mcp_progress_seconds": 0.05},
    }


@pytest.mark.parametrize(
    ("arguments", "headers", "agrees"),
    [
        ({}, {}, True),
        ({"region": None, "place": 3}, {}, True),
        ({"region": "eu"}, {"mcp-param-region": "eu"}, True),
        ({"region": "eu"}, {"Mcp-Param-Region": "=?base64?ZXU=?="}, True),
        ({"place": {"floor": 2}}, {"Mcp-Param-Floor": "2.0"}, True),
        ({"region": "eu"}, {}, False),
        ({}, {"Mcp-Param-Region": "eu"}, False),
        ({"region": "eu"}, {"Mcp-Param-Region": "us"}, False),
        ({"region": "eu"}, {"Mcp-Param-Region": "eu", "mcp-param-region": "eu"}, False),
        ({"region": "eu"}, {"Mcp-Param-Region": "=?base64?ZXU?="}, False),
        ({"region": "=?base64?ZXU=?="}, {"Mcp-Param-Region": "=?base64?ZXU=?="}, False),
        ({"place": {"floor": 2}}, {"Mcp-Param-Floor": "3"}, False),
    ],
)
def test_a_mirrored_header_must_agree_with_its_argument(manager, arguments, headers, agrees):
    call = tool_call("browse", arguments, APPROVED | envelope())
    response = post(manager, call, routing() | headers)
    outcome = response.status, response.json().get("error", {}).get("code"), len(manager.fees())
    assert outcome == ((200, None, 1) if agrees else (400, -32020, 0))


def test_the_handshake_era_has_ping_and_no_mirrored_headers(manager):
    assert post(manager, message("ping")).json()["result"] == {}
    assert not result_of(manager, arguments={"region": "eu"})["isError"]
    modern = post(manager, message("ping", {"_meta": envelope()}), routing("ping"))
    assert (modern.status, modern.json()["error"]["code"]) == (404, -32601)


def test_audio_is_audio(manager):
    manager.app.script = lambda seen: seen.answer(200, b"RIFF", [(b"Content-Type", b"audio/wav")])
    audio = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="}
    assert result_of(manager)["content"] == [audio]


@pytest.mark.parametrize("ending", ["answer", "break", "hang-up"])
def test_a_slow_call_reports_progress_and_only_its_result_is_charged(manager, ending):
    go_on = threading.Event()
    end = {"answer": "answer", "break": "close", "hang-up": "wait_for_hang_up"}[ending]
    manager.app.script = lambda seen: (go_on.wait(30), getattr(seen, end)())
    call = Exchange(manager, tool_call(meta=PROGRESS))
    first, second = call.next(), call.next()
    assert first["method"] == "notifications/progress" and first["params"]["progressToken"] == 0
    assert first["params"]["progress"] < second["params"]["progress"]
    go_on.set()
    if ending == "answer":
        assert call.result()["_meta"]["tollhouse/billing-charged"] == "5000 credits"
    elif ending == "break":
        assert refusal(call.result()) == "app_failed"
    call.hang_up()
    manager.settle_down()
    assert len(manager.fees()) == (ending == "answer")


def test_a_client_that_takes_no_events_is_sent_none(manager):
    go_on = threading.Event()
    manager.app.script = lambda seen: (go_on.wait(30), seen.answer())
    plain = Exchange(manager, tool_call(meta=PROGRESS), {"Accept": "application/json"})
    streamed = Exchange(manager, tool_call(meta=PROGRESS))
    assert streamed.next()["method"] and streamed.next()["method"]
    go_on.set()
    assert len(plain.rest()) == 1 and streamed.result()
