"""The library against a real manager."""

import asyncio
import gzip
import hashlib
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tollhouse
from tests.support.manager import eventually
from tollhouse import (
    AsyncClient,
    BadRequest,
    Client,
    ConnectionFailed,
    OutcomeUnknown,
    PaymentRefused,
    StatusError,
    TokenFile,
    VerificationError,
)


@pytest.fixture
def client(manager, settings):
    with Client(manager.url, **settings(manager)) as client:
        yield client


def test_a_paid_call_is_attested_approved_and_charged_once(manager, client):
    response = client.call("browse", {"url": "é"})
    assert (response.json(), response.charged, response.refusal) == ({"ok": True}, 5000, None)
    assert (response.attestation.mode, response.attestation.profile) == ("batched", "dev")
    assert manager.config["apps"][0]["image"].endswith(response.attestation.image_digest)
    [seen], [fee] = manager.app.requests, manager.fees()
    assert seen.body == '{"url":"é"}'.encode()
    assert seen.header("x-privasys-attestation") == "challenge"
    assert (fee["call_id"], fee["credits"]) == (response.call_id, 5000)


def test_connections_are_reused_until_they_are_due_to_be_attested_again(manager, settings):
    for seconds, attestations in ((300, 1), (0, 3)):
        with Client(manager.url, **settings(manager, reattest_seconds=seconds)) as client:
            sessions = {client.request("POST", "/free").attestation.session for _ in range(3)}
        assert len(sessions) == attestations


def test_simulated_evidence_is_refused_by_default(manager, settings):
    with (
        Client(manager.url, **settings(manager, allow_simulated=False)) as client,
        pytest.raises(VerificationError, match="--allow-simulated"),
    ):
        client.call("browse")
    assert not manager.app.requests


def test_a_get_tool_takes_its_arguments_in_the_path_and_query(manager, client):
    assert client.call("item", {"id": "a b", "q": "x&y", "n": [1, True]}).charged == 20
    [seen] = manager.app.requests
    assert (seen.method, seen.target) == ("GET", "/items/a%20b?q=x%26y&n=1&n=true")


@pytest.mark.parametrize("path", ["/Browse/", "//browse", "/%62rowse", "/browse.json?a=%20"])
def test_every_spelling_of_a_priced_route_goes_through_consent(manager, client, path):
    with pytest.raises(tollhouse.ConsentRefused):
        client.request("POST", path, consent=tollhouse.Consent())
    assert client.request("POST", path).charged == 5000
    assert [seen.target for seen in manager.app.requests] == [path]


def test_head_and_options_cost_nothing(manager, client):
    head = client.request("HEAD", "/browse")
    assert (head.status, head.headers["x-billing-price"]) == (402, "5000 credits")
    assert client.request("OPTIONS", "/browse").status == 204
    assert client.request("HEAD", "/free").headers["Content-Length"] == "11"
    assert client.request("GET", "/free").body == b'{"ok":true}'
    assert not manager.fees()


def test_a_redirect_is_returned_and_never_followed(manager, client):
    manager.app.script = lambda seen: seen.answer(307, headers=[(b"Location", b"/items/1")])
    response = client.call("browse")
    assert (response.status, response.headers["Location"], response.charged) == (307, "/items/1", 0)
    assert (len(manager.app.requests), manager.fees()) == (1, [])
    with pytest.raises(StatusError, match="307"):
        response.raise_for_status()


def test_bytes_and_repeated_headers_are_kept_and_no_cookie_is(manager, client):
    packed = gzip.compress(b"text")
    headers = [(b"Content-Encoding", b"gzip"), (b"Set-Cookie", b"a=1"), (b"Set-Cookie", b"b=2")]
    manager.app.script = lambda seen: seen.answer(body=packed, headers=headers)
    responses = [client.call("free") for _ in range(2)]
    assert (responses[0].body, responses[0].headers.getall("set-cookie")) == (
        packed,
        ["a=1", "b=2"],
    )
    assert "cookie" not in manager.app.requests[1].names


def test_only_the_managers_own_402_is_raised(manager, settings, client):
    manager.app.script = lambda seen: seen.answer(402)
    assert client.call("browse").status == 402
    with (
        Client(manager.url, **settings(manager, token=None)) as anonymous,
        pytest.raises(PaymentRefused, match="attributable") as caught,
    ):
        anonymous.call("browse")
    assert caught.value.code == "payer_required"


def test_a_wallet_proof_is_tried_without_consent_and_never_pays(manager, client):
    with pytest.raises(PaymentRefused):
        client.call("gift", headers={"X-Privasys-Wallet-Proof": "bad"}, consent=tollhouse.Consent())
    assert (manager.app.requests, manager.fees()) == ([], [])


def test_each_event_of_a_stream_arrives_before_the_next_is_written(manager, client):
    taken = threading.Semaphore(0)

    def script(seen):
        seen.start_stream()
        for event in (b"1", b"2", b"3"):
            seen.chunk(event)
            taken.acquire(timeout=60)
        seen.chunk(b"")

    manager.app.script = script
    events = []
    with client.stream("POST", "/browse") as answer:
        for piece in answer:
            events.append(piece)
            taken.release()
    assert (events, answer.charged, len(manager.fees())) == ([b"1", b"2", b"3"], 5000, 1)


@pytest.mark.parametrize("form", [bytes, io.BytesIO, lambda data: iter([data[:5], data[5:]])])
def test_large_bodies_cross_both_ways_whole(manager, client, form):
    data = hashlib.shake_128().digest(5_000_000)
    manager.app.script = lambda seen: seen.answer(body=seen.body)
    assert client.request("POST", "/browse", body=form(data)).body == data
    assert client.call("free").ok


def test_a_streamed_body_that_gets_402_is_not_touched(manager, settings, monkeypatch):
    monkeypatch.setattr("tollhouse.client.connection.CONTINUE_SECONDS", 60)
    pieces = iter([b"a", b"b"])
    with (
        Client(manager.url, **settings(manager, token=None)) as client,
        pytest.raises(PaymentRefused),
    ):
        client.request("POST", "/browse", body=pieces)
    assert list(pieces) == [b"a", b"b"]


def test_a_refusal_during_a_large_upload_reaches_the_caller(deploy, settings):
    manager, body = deploy(limits={"body_bytes": 40_000_000}), bytes(32_000_000)
    with Client(manager.url, **settings(manager, token=None)) as client:
        for too_large in (body * 2, iter([body] * 4)):
            assert client.request("POST", "/free", body=too_large).status == 413
        with pytest.raises(PaymentRefused, match="attributable"):
            client.request("POST", "/browse", body=body)
        assert client.call("free").ok


def test_a_body_whose_source_fails_never_looks_complete(manager, client):
    def pieces():
        yield b"half"
        raise RuntimeError("disk fault")

    with pytest.raises(OutcomeUnknown, match="disk fault"):
        client.request("POST", "/browse", body=pieces())
    assert not manager.fees()


def test_limits_on_size_and_silence(manager, client):
    with pytest.raises(OutcomeUnknown, match="larger than 5 bytes"):
        client.call("free", max_bytes=5)
    for script in (lambda seen: None, lambda seen: (seen.start_stream(), seen.chunk(b"1"))):
        manager.app.script = script
        with pytest.raises(OutcomeUnknown, match="timed out"):
            client.call("free", timeout=0.2)


async def test_tokens_may_come_from_a_coroutine_or_a_changing_file(manager, settings, tmp_path):
    async def fetch_token():
        return manager.token("fetched")

    async def pieces():
        yield b"{}"

    async with AsyncClient(manager.url, **settings(manager, token=fetch_token)) as client:
        await client.request("POST", "/browse", body=pieces())
    path = tmp_path / "token"
    async with AsyncClient(manager.url, **settings(manager, token=TokenFile(path))) as client:
        for subject in ("first", "the second"):
            path.write_text(manager.token(subject) + "\r\n", encoding="utf-8-sig")
            await client.call("browse")
        path.write_text("two words")
        with pytest.raises(BadRequest, match="one token"):
            await client.call("browse")
    assert [fee["caller_sub"] for fee in manager.fees()] == ["fetched", "first", "the second"]


def test_the_management_api(manager, settings, client):
    call_id = client.call("browse").call_id
    token = manager.operator_token("billing")
    with Client(manager.management_url, **settings(manager, token=token)) as platform:
        assert (platform.attest().served, platform.tools()) == (None, ())
        feed = platform.request("GET", "/api/v1/api-fees", params={"limit": 10}).json()
        document = {"version": 1, "payers": [f"payer {n}" for n in range(50_000)]}
        blocked = platform.request("PUT", "/api/v1/blocked-payers", json=document)
    assert [fee["call_id"] for fee in feed["api_fees"]] == [call_id]
    assert blocked.json()["count"] == 50_000


def test_threads_share_a_blocking_client_within_its_connections(manager, settings):
    with (
        Client(manager.url, **settings(manager, max_connections=2)) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        responses = list(threads.map(lambda _: client.call("browse"), range(40)))
    assert len({response.call_id for response in responses}) == len(manager.fees()) == 40
    assert len({response.attestation.session for response in responses}) <= 2


def test_closing_ends_the_calls_of_other_threads(manager, client):
    manager.app.script = lambda seen: seen.wait_for_hang_up()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(client.call, "free")
        eventually(lambda: manager.app.requests)
        client.close()
        assert isinstance(waiting.exception(), OutcomeUnknown)
    with pytest.raises(ConnectionFailed, match="closed"):
        client.attest()


async def test_the_blocking_client_works_inside_an_event_loop(client):
    assert asyncio.get_running_loop()
    assert client.call("free").ok


@pytest.mark.parametrize(
    "attempt",
    [
        lambda c: c.request("POST", "/browse", headers={"x-billing-approved": "5000 credits"}),
        lambda c: c.request("POST", "/free", headers={"A": "b\r\nX-Billing-Approved: 1"}),
        lambda c: c.request("POST", "/browse", idempotency_key="a\nb"),
        lambda c: c.request("POST /browse", "/free"),
        lambda c: c.request("POST", "browse"),
        lambda c: c.request("POST", "/%zz"),
        lambda c: c.request("POST", "/free", json=object()),
        lambda c: c.request("POST", "/free", body={"a": 1}),
        lambda c: c.call("absent"),
        lambda c: c.call("item"),
        lambda c: c.call("item", {"id": ".."}),
        lambda c: c.call("item", {"id": "../browse"}),
        lambda c: Client("http://localhost"),
        lambda c: Client("https://localhost:99999"),
        lambda c: Client("https://localhost/browse"),
        lambda c: Client("https://user:secret@localhost"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_sent(manager, client, attempt):
    with pytest.raises(BadRequest):
        attempt(client)
    assert not manager.app.requests


def test_a_misspelt_argument_is_not_ignored(client):
    with pytest.raises(TypeError, match="polcy"):
        Client("https://localhost", polcy="pins.toml")
    with pytest.raises(TypeError, match="max_price"):
        client.call("browse", max_price=1)


def test_the_manager_imports_neither_the_client_nor_the_verifier():
    code = "import sys, tollhouse.cli, tollhouse.commands.serve, tollhouse.proxy.run.supervisor;"
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.startswith(("tollhouse.client", "dcap_qvl"))]
    assert all(getattr(tollhouse, name) for name in dir(tollhouse))
