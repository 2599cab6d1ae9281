"""What only the httpx transports do."""

import asyncio
import gc
import socket
import subprocess
import sys
import threading

import anthropic
import httpx
import httpx2
import openai
import pytest

from tests.client.sdks.chat_app import ASK, CHAT, chat, event, say
from tollhouse import AsyncHttpxTransport, Budget, Consent


def sdk_for(way, **changes):
    return openai.OpenAI(**way | {"base_url": way["base_url"] + "/v1"} | changes)


def endless(hung_up):
    def script(seen):
        seen.start_stream()
        seen.chunk(event("one"))
        seen.wait_for_hang_up()
        hung_up.set()

    return script


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_the_async_sdks_pay_stream_and_hang_up(manager, settings, library):
    budget, hung_up = Budget(15_000), threading.Event()
    transport = AsyncHttpxTransport(
        manager.url, **settings(manager, consent=Consent(budget=budget))
    )
    async with library.AsyncClient(transport=transport) as http:
        sdk = openai.AsyncOpenAI(base_url=f"{manager.url}/v1", api_key="-", http_client=http)
        manager.app.script = say
        assert (await sdk.chat.completions.create(**ASK)).choices[0].message.content == "Hi"
        if library is httpx2:
            other = anthropic.AsyncAnthropic(base_url=manager.url, api_key="-", http_client=http)
            assert (await other.messages.create(**ASK, max_tokens=9)).content[0].text == "Hi"
        else:
            answer = await http.post(manager.url + CHAT, json=ASK)
            assert answer.extensions["tollhouse"].charged == 5000
        manager.app.script = endless(hung_up)
        async with await sdk.chat.completions.create(**ASK, stream=True) as stream:
            assert (await anext(stream)).choices[0].delta.content == "one"
        assert await asyncio.to_thread(hung_up.wait, 30)
        with pytest.raises(openai.APIStatusError, match="the budget has only 0 left"):
            await sdk.chat.completions.create(**ASK)
    assert (budget.spent, budget.reserved) == (15_000, 0)


async def test_a_call_that_is_cancelled_before_it_is_sent_is_never_sent(manager, settings):
    asked, dropped = asyncio.Event(), asyncio.Event()

    async def ask(offer):
        asked.set()
        try:
            await asyncio.Future()
        finally:
            dropped.set()

    budget = Budget(5000)
    consent = Consent(budget=budget, ask=ask)
    transport = AsyncHttpxTransport(manager.url, **settings(manager, consent=consent))
    async with httpx2.AsyncClient(transport=transport) as http:
        call = asyncio.create_task(http.post(manager.url + CHAT, json=ASK))
        await asked.wait()
        call.cancel()
        await dropped.wait()
    assert (budget.remaining, manager.app.requests) == (5000, [])


@pytest.mark.parametrize(
    ("changes", "status", "code", "words"),
    [
        ({"allow_simulated": False}, 403, "attestation_failed", "simulated"),
        ({"consent": Consent(budget=Budget(4999))}, 402, "consent_refused", "only 4999 left"),
        ({"consent": Consent()}, 402, "consent_refused", "no consent to pay"),
        ({"token": None}, 402, "payer_required", "payment required"),
    ],
)
def test_a_refusal_is_readable_and_is_not_retried(
    manager, over_transport, changes, status, code, words
):
    with pytest.raises(openai.APIStatusError, match=words) as refused:
        chat(sdk_for(over_transport(**changes), api_key=manager.token()))
    assert (refused.value.status_code, refused.value.code) == (status, code)
    assert refused.value.request.headers["x-stainless-retry-count"] == "0"
    assert not manager.app.requests


def test_a_request_for_another_origin_is_not_sent(manager, over_transport):
    way = over_transport()
    for url in (manager.app.url, manager.management_url, manager.url.replace("https", "http")):
        with pytest.raises(openai.BadRequestError, match="check the base URL"):
            chat(sdk_for(way, base_url=url))
    assert not manager.app.requests


def test_the_connect_pool_and_write_timeouts_are_kept(manager, over_transport):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        http = over_transport(connect_to=silent.getsockname())["http_client"]
        with pytest.raises(httpx2.ConnectTimeout):
            http.get(manager.url, timeout=httpx2.Timeout(None, connect=0.1))
    assert "cannot reach" in http.get(manager.url).json()["error"]["message"]

    http = over_transport(max_connections=1)["http_client"]
    manager.app.script = endless(threading.Event())
    with http.stream("GET", manager.url), pytest.raises(httpx2.PoolTimeout):
        http.get(manager.url, timeout=httpx2.Timeout(None, pool=0.1))

    done = threading.Event()
    manager.app.reads_body, manager.app.script = False, lambda seen: done.wait(30)
    with pytest.raises(httpx2.WriteTimeout):
        upload = (bytes(1 << 20) for _ in range(200))
        http.post(manager.url, content=upload, timeout=httpx2.Timeout(None, write=0.3))
    done.set()


def test_a_stream_that_is_dropped_unclosed_stops_the_app(manager, over_transport):
    hung_up = threading.Event()
    manager.app.script = endless(hung_up)
    next(sdk_for(over_transport()).chat.completions.create(**ASK, stream=True))
    gc.collect()
    assert hung_up.wait(30)


def test_an_sdk_that_hangs_up_at_the_last_event_still_lets_the_answer_end(manager, over_transport):
    heard = threading.Event()

    def script(seen):
        seen.start_stream()
        seen.chunk(b"data: [DONE]\n\n")
        heard.wait(30)
        seen.chunk(b"")

    manager.app.script = script
    with over_transport()["http_client"].stream("POST", manager.url + CHAT) as answer:
        pieces = answer.iter_raw()
        next(pieces)
        threading.Timer(0.05, heard.set).start()
    # Had it been closed before its end, this would raise.
    assert asyncio.run(answer.extensions["tollhouse"].next_piece()) == b""


def test_neither_httpx_is_imported_for_it():
    code = "import sys; from tollhouse import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tollhouse.client.sdks.httpx_transport" in loaded
    assert not {"httpx", "httpx2"} & set(loaded)
