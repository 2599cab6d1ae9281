"""What holds for stock SDKs on every way to the app."""

import itertools
import threading

import anthropic
import openai
import pytest

from tests.client.sdks.chat_app import ASK, CHAT, chat, event, say
from tests.support.manager import eventually

VERSIONS = itertools.count(1)
every_way = pytest.mark.parametrize("way", ["httpx2", "httpx", "connect"], indirect=True)


@every_way
def test_a_call_is_paid_by_the_payer_and_the_sdks_key_goes_nowhere(manager, sdk):
    manager.app.script = say
    others = {"api-key": "sk-1", "X-Goog-Api-Key": "sk-2", "X-App-Auth": manager.token("other")}
    raw = sdk.chat.completions.with_raw_response.create(
        **ASK, extra_headers=others | {"X-Own": "kept"}, extra_query={"q": "a b/é"}
    )
    assert raw.parse().choices[0].message.content == "Hi"
    assert raw.headers["X-Billing-Charged"] == "5000 credits"
    [fee], [seen] = manager.fees(), manager.app.requests
    assert (fee["caller_sub"], fee["call_id"]) == ("payer", raw.headers["X-Billing-Call-Id"])
    assert not {"authorization", "api-key", "x-goog-api-key", "x-app-auth"} & set(seen.names)
    assert (seen.target, seen.header("x-own")) == (f"{CHAT}?q=a+b%2F%C3%A9", "kept")
    assert seen.header("content-length") == str(len(seen.body))


def test_anthropics_sdk_pays_and_reads_refusals(manager, way):
    manager.app.script = say
    with anthropic.Anthropic(**way) as sdk:
        assert sdk.messages.create(**ASK, max_tokens=9).content[0].text == "Hi"
        with pytest.raises(anthropic.APIStatusError, match="the most allowed is 5000") as refused:
            sdk.post("/v1/completions", cast_to=object, body={})
    assert refused.value.body["error"]["type"] == "consent_refused"
    assert refused.value.request.headers["x-stainless-retry-count"] == "0"
    assert "x-api-key" not in manager.app.requests[0].names
    assert len(manager.fees()) == 1


@every_way
def test_a_stream_is_unbuffered_and_closing_it_stops_the_app(manager, sdk):
    heard, hung_up = threading.Event(), threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(event("one"))
        heard.wait(30)
        seen.chunk(event("two"))
        seen.wait_for_hang_up()
        hung_up.set()

    manager.app.script = script
    with sdk.chat.completions.create(**ASK, stream=True, timeout=10) as stream:
        assert next(stream).choices[0].delta.content == "one"
        heard.set()
        assert next(stream).choices[0].delta.content == "two"
    assert hung_up.wait(30)
    assert len(eventually(manager.fees)) == 1
    manager.app.script = say
    assert chat(sdk) == "Hi"


@every_way
@pytest.mark.parametrize("how", ["close", "wait_for_hang_up"])
def test_a_stream_that_breaks_or_stalls_never_looks_complete(manager, sdk, how):
    heard = threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(event("one"))
        heard.wait(30)
        getattr(seen, how)()

    manager.app.script = script
    chat_timeout = 10 if how == "close" else openai.Timeout(10, read=0.5)
    stream = sdk.chat.completions.create(**ASK, stream=True, timeout=chat_timeout)
    next(stream)
    heard.set()
    with pytest.raises(openai.APIConnectionError) as failed:
        next(stream)
    assert isinstance(failed.value, openai.APITimeoutError) == (how != "close")
    if how != "close":
        eventually(manager.fees)


def test_a_payer_who_is_refused_reads_why_at_once(manager, sdk):
    manager.admin("PUT", "/api/v1/blocked-payers", {"version": next(VERSIONS), "payers": ["payer"]})
    try:
        with pytest.raises(openai.APIStatusError, match="credit balance is exhausted") as refused:
            chat(sdk)
    finally:
        manager.admin("PUT", "/api/v1/blocked-payers", {"version": next(VERSIONS), "payers": []})
    assert (refused.value.status_code, refused.value.code) == (402, "payer_refused")
    assert refused.value.request.headers["x-stainless-retry-count"] == "0"


def test_nothing_that_the_sdk_sends_approves_a_price(manager, sdk):
    with pytest.raises(openai.APIStatusError, match="the most allowed is 5000"):
        approval = {"X-Billing-Approved": "5001 credits"}
        sdk.post("/completions", cast_to=object, body={}, options={"headers": approval})
    call = {"name": "dear", "_meta": {"tollhouse/billing-approved": "5001 credits"}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    for path in ("/__privasys/mcp", "/__privasys/%6Dcp/"):
        with pytest.raises(openai.BadRequestError, match="tollhouse mcp"):
            sdk.post(
                str(sdk.base_url.copy_with(raw_path=path.encode())), cast_to=object, body=message
            )
    assert not manager.app.requests


@pytest.mark.parametrize("location", ["{app}/elsewhere", "//127.0.0.1:{port}/elsewhere"])
def test_a_redirect_to_another_origin_is_not_followed(manager, sdk, location):
    location = location.format(app=manager.app.url, port=manager.app.port).encode()
    manager.app.script = lambda seen: seen.answer(307, headers=[(b"Location", location)])
    with pytest.raises(openai.PermissionDeniedError, match="another origin"):
        chat(sdk)
    assert len(manager.app.requests) == 1


def test_a_redirect_within_the_app_stays_on_the_attested_way(manager, sdk):
    moved = [(b"Location", f"{manager.url}/v1/messages".encode())]
    manager.app.script = lambda s: s.answer(307, headers=moved) if s.target == CHAT else say(s)
    assert chat(sdk) == "Hi"
    assert [fee["function"] for fee in manager.fees()] == ["messages"]
