"""What only `tollhouse connect` does."""

import gzip
import socket
import subprocess
import threading

import httpx2
import pytest

from tests.client.sdks.chat_app import ASK, CHAT
from tests.support.api_keys import issue
from tests.support.connect import RunningConnect, connect_command
from tests.support.manager import eventually, tool


def post(connect, headers=None, path=CHAT, **options):
    given = {"Authorization": f"Bearer {connect.api_key}"} | (headers or {})
    sent = {name: value for name, value in given.items() if value is not None}
    return httpx2.post(connect.url + path, headers=sent, **(options or {"json": ASK}))


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": None},
        {"Authorization": "Bearer guess"},
        {"Authorization": b"Bearer \xe9"},
        {"Host": "other.example"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_only_the_user_is_answered(manager, connect, headers):
    refused = post(connect, headers)
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "forbidden")
    assert connect.api_key not in refused.text and not manager.app.requests


@pytest.mark.parametrize("name", ["X-Api-Key", "Api-Key", "X-Goog-Api-Key"])
def test_the_secret_opens_it_in_any_sdks_header_and_goes_no_further(manager, connect, name):
    headers = {"Authorization": None, name: connect.api_key, "X-Copy": connect.api_key}
    assert post(connect, headers).status_code == 200
    assert connect.api_key not in repr(manager.app.requests[0].lines)


def test_it_streams_both_ways(manager, connect):
    arrived = threading.Event()

    def script(seen):
        pieces = seen.pieces()
        first = next(pieces)
        arrived.set()
        seen.answer(body=first + b"".join(pieces))

    def upload():
        yield b"one "
        assert arrived.wait(30)
        yield b"two"

    manager.app.reads_body, manager.app.script = False, script
    assert post(connect, content=upload()).content == b"one two"


def test_bodies_targets_and_headers_pass_as_they_are(manager, connect):
    packed, encoding = gzip.compress(b"text"), (b"Content-Encoding", b"gzip")
    more = [(b"Set-Cookie", b"a=1"), (b"Set-Cookie", b"b=2"), (b"X-Odd", b"caf\xe9")]
    manager.app.script = lambda seen: seen.answer(body=seen.body, headers=[encoding, *more])
    answer = post(connect, dict([encoding]), "/a%2Fb?c=%20", content=packed)
    assert (answer.text, answer.headers.get_list("Set-Cookie")) == ("text", ["a=1", "b=2"])
    assert answer.headers["X-Odd"].startswith("caf")
    assert [(seen.target, seen.body) for seen in manager.app.requests] == [("/a%2Fb?c=%20", packed)]


def test_it_logs_each_charge_and_stops_at_its_budget(manager):
    url = f"{manager.url}/v1/"
    with RunningConnect(manager, "--budget", 10_001, "--listen", "127.0.0.2:0", url=url) as connect:
        assert set(connect.printed) == {"url", "api_key"}
        assert connect.url.startswith("http://127.0.0.2:") and connect.url.endswith("/v1")
        answers = [post(connect, path="/chat/completions") for _ in range(3)]
        eventually(lambda: connect.log.count("charged") == 2)
    assert [answer.status_code for answer in answers] == [200, 200, 402]
    assert "the budget has only 1 left" in answers[2].json()["error"]["message"]
    for fee, left in zip(manager.fees(), (5001, 1), strict=True):
        line = f"chat: charged 5000 credits (£0.005), call {fee['call_id']}; {left} credits left"
        assert line in connect.log.splitlines()
    assert connect.api_key not in connect.log


def test_an_answer_that_is_left_is_logged_too(manager, connect):
    manager.app.script = lambda seen: seen.start_stream() or seen.chunk(b"one")
    key = {"X-Api-Key": connect.api_key}
    with httpx2.stream("POST", connect.url + CHAT, headers=key) as answer:
        call_id = answer.headers["X-Billing-Call-Id"]
    eventually(lambda: f"ended early; at most 5000 credits (£0.005), call {call_id}" in connect.log)
    assert [fee["call_id"] for fee in eventually(manager.fees)] == [call_id]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "simulated"),
        (["--allow-simulated", "--listen", "0.0.0.0:0"], "must be a loopback address"),
        (["--allow-simulated", "--listen", "127.0.0.1:{taken}"], "cannot listen on"),
    ],
)
def test_it_does_not_start_unverified_or_exposed(manager, options, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = [each.format(taken=taken.getsockname()[1]) for each in options]
        command = connect_command(manager, "--budget", 1, *options)
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode and words in result.stderr and "api_key" not in result.stdout


def test_it_pays_with_an_api_key_up_to_its_cap(deploy):
    key = issue(manager := deploy(manifest={"tools": [tool("chat", 5000, CHAT)]}), 5000)
    with RunningConnect(manager, "--budget", 10**6, secret=key.secret) as connect:
        paid, refused = post(connect), post(connect)
    assert (paid.status_code, refused.status_code) == (200, 402)
    assert "cap is used up" in refused.text and key.secret not in connect.log
    assert [fee["api_key"] for fee in manager.fees()] == [key.id]
