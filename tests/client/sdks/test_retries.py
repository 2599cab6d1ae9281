"""An SDK's retry never pays twice, and a second request of the user's own is a second call."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.client.sdks.chat_app import ASK, CHAT, chat, event, in_turn, say
from tests.support.manager import eventually
from tollhouse import Budget, Consent
from tollhouse.client.sdks import forwarder

IMPATIENT = openai.Timeout(10, read=0.3)


def watched(sdk, way):
    """The SDK, and an event that is set when it begins a retry."""
    retrying = threading.Event()

    def note(request):
        if request.headers["x-stainless-retry-count"] != "0":
            retrying.set()

    way["http_client"].event_hooks["request"].append(note)
    return sdk.with_options(max_retries=5), retrying


def post(way, ask, retries=None, path=CHAT, **options):
    """One attempt, as an SDK would make it."""
    headers = {"Authorization": f"Bearer {way['api_key']}"} | options.pop("headers", {})
    if retries is not None:
        headers["X-Stainless-Retry-Count"] = str(retries)
    options = options if "content" in options else {"json": ASK | ask} | options
    return way["http_client"].post(way["base_url"] + path, headers=headers, **options)


def conflicts(manager):
    return manager.metric("tollhouse_refusals_total", code="idempotency_conflict")


def calls_and_fees(manager):
    return len(manager.app.requests), len(eventually(manager.fees))


@pytest.mark.parametrize("streamed", [False, True])
def test_after_a_timeout_the_retry_gets_the_answer_of_the_call_that_went_on(
    manager, sdk, way, ask, streamed
):
    sdk, retrying = watched(sdk, way)

    def script(seen):
        retrying.wait(30)
        if not streamed:
            say(seen)
            return
        seen.start_stream()
        for piece in (event("Hi"), b"data: [DONE]\n\n", b""):
            seen.chunk(piece)

    manager.app.script = script
    answer = sdk.chat.completions.create(**ASK, **ask, stream=streamed, timeout=IMPATIENT)
    said = [c.choices[0].delta for c in answer] if streamed else [answer.choices[0].message]
    assert [each.content for each in said] == ["Hi"]
    assert retrying.is_set() and calls_and_fees(manager) == (1, 1)


def test_after_a_cut_the_retry_waits_for_the_kept_answer(manager, sdk, way, relay, ask):
    sdk, retrying = watched(sdk, way)
    before = conflicts(manager)

    def script(seen):
        relay.cut()
        eventually(lambda: conflicts(manager) > before)
        say(seen)

    manager.app.script = script
    raw = sdk.chat.completions.with_raw_response.create(**ASK, **ask)
    assert raw.headers["Idempotent-Replayed"] == "true" and raw.retries_taken == 1
    assert retrying.is_set() and calls_and_fees(manager) == (1, 1)


def test_a_cut_after_the_charge_is_an_error_and_not_a_second_fee(manager, sdk, way, relay, ask):
    def script(seen):
        seen.start_stream(b"application/json")
        seen.chunk(b'{"choices":')

    manager.app.script = script
    way["http_client"].event_hooks["response"].append(lambda got: got.is_success and relay.cut())
    with pytest.raises(openai.APIStatusError, match="may have been charged") as lost:
        chat(sdk, **ask)
    assert (lost.value.status_code, lost.value.code) == (410, "answer_lost")
    assert calls_and_fees(manager) == (1, 1)


def test_a_retry_of_an_answer_that_was_sent_whole_is_replayed(manager, way, ask):
    manager.app.script = say
    first, retry = post(way, ask, 0), post(way, ask, 1, headers={"Traceparent": "new"})
    assert retry.content == first.content and retry.headers["Idempotent-Replayed"] == "true"
    assert calls_and_fees(manager) == (1, 1)


def test_a_retry_that_overtakes_its_first_attempt_shares_its_call(manager, way, ask):
    retried = threading.Event()
    manager.app.script = lambda seen: retried.wait(30) and say(seen)
    before = conflicts(manager)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, way, ask, 0)
        eventually(lambda: manager.app.requests)
        retry = pool.submit(post, way, ask, 1)
        eventually(lambda: conflicts(manager) > before)
        retried.set()
        assert first.result().status_code == retry.result().status_code == 200
    assert calls_and_fees(manager) == (1, 1)


@pytest.mark.parametrize("failure", [lambda seen: seen.answer(429), lambda seen: seen.close()])
def test_the_retry_of_a_free_failure_runs_and_takes_no_twins_answer(manager, way, ask, failure):
    manager.app.script = in_turn(lambda seen: say(seen, "a"), failure, lambda seen: say(seen, "b"))
    assert post(way, ask, 0).json()["text"] == "a"
    failed = post(way, ask, 0)
    assert failed.is_error and failed.headers.get("X-Should-Retry") != "false"
    assert post(way, ask, 1).json()["text"] == "b"
    assert calls_and_fees(manager) == (3, 2)


def test_identical_requests_are_as_many_calls_though_all_time_out_together(manager, sdk, way, ask):
    sdk, retrying = watched(sdk, way)
    manager.app.script = lambda s: retrying.wait(30) and say(s, s.header("x-tollhouse-call-id"))
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: chat(sdk, **ask, timeout=IMPATIENT), range(4)))
    texts |= {chat(sdk, **ask), chat(sdk, **ask)}
    assert calls_and_fees(manager) == (6, 6)
    assert texts == {fee["call_id"] for fee in manager.fees()}


@pytest.mark.parametrize(("retries", "calls"), [(None, 1), (0, 2)])
def test_an_unanswered_call_goes_to_the_next_request_unless_that_says_it_is_new(
    manager, way, ask, retries, calls
):
    gone = threading.Event()
    manager.app.script = lambda seen: gone.wait(30) and say(seen)
    with pytest.raises(httpx2.ReadTimeout):
        post(way, ask, retries, timeout=IMPATIENT)
    gone.set()
    eventually(manager.fees)
    assert post(way, ask, retries).is_success
    assert calls_and_fees(manager) == (calls, calls)
    assert post(way, ask, retries).is_success
    assert calls_and_fees(manager) == (calls + 1, calls + 1)


def test_the_users_own_key_is_kept_to(manager, way, ask):
    answers = [post(way, ask, 0, headers={"Idempotency-Key": ask["user"]}) for _ in range(2)]
    assert answers[1].headers["Idempotent-Replayed"] == "true"
    assert calls_and_fees(manager) == (1, 1)


def test_an_app_cannot_ask_for_a_paid_call_again(manager, way, ask):
    manager.app.script = lambda seen: say(seen, headers=[(b"X-Should-Retry", b"true")])
    assert "X-Should-Retry" not in post(way, ask, 0).headers


@pytest.mark.parametrize("size", [100, 9_000_000])
def test_a_form_is_known_again_under_its_new_boundary(manager, sdk, relay, size):
    manager.app.script = lambda seen: relay.cut() or say(seen)
    text = sdk.audio.transcriptions.create(model="small", file=("a.wav", b"x" * size)).text
    assert text == "Hi" and calls_and_fees(manager) == (1, 1)


def test_a_budget_for_one_call_covers_its_retries_and_a_person_is_asked_once(
    manager, over_transport, relay, ask
):
    budget, asked = Budget(5000), []
    consent = Consent(budget=budget, ask=lambda offer: asked.append(offer) or True)
    way = over_transport(consent=consent)
    manager.app.script = lambda seen: relay.cut() or say(seen)
    assert post(way, ask, 0).json()["error"]["code"] == "outcome_unknown"
    assert (budget.spent, budget.reserved) == (0, 5000)
    assert post(way, ask, 1).is_success
    assert (budget.spent, budget.reserved, len(asked)) == (5000, 0, 1)


def test_a_retry_of_a_call_that_the_budget_found_to_be_free_is_a_new_call(
    manager, over_transport, relay, ask
):
    budget = Budget(5000)
    way = over_transport(consent=Consent(budget=budget))
    manager.app.script = lambda seen: relay.cut() or seen.answer(500)
    assert post(way, ask, 0).json()["error"]["code"] == "outcome_unknown"
    manager.app.script = lambda seen: seen.answer(500)
    eventually(lambda: post(way, {"user": "another call"}, 0).status_code == 500)
    manager.app.script = say
    assert post(way, ask, 1).is_success
    assert (budget.spent, budget.reserved, len(manager.fees())) == (5000, 0, 1)


def test_an_answer_that_nobody_claims_is_counted_and_still_not_paid_twice(
    manager, over_transport, ask, monkeypatch
):
    monkeypatch.setattr(forwarder, "UNCLAIMED_SECONDS", 0)
    budget, gone = Budget(10_000), threading.Event()
    way = over_transport(consent=Consent(budget=budget), max_connections=1)
    manager.app.script = lambda seen: gone.wait(30) and say(seen)
    with pytest.raises(httpx2.ReadTimeout):
        post(way, ask, 0, timeout=IMPATIENT)
    gone.set()
    eventually(lambda: budget.spent)
    assert post(way, ask, 1).headers["Idempotent-Replayed"] == "true"
    assert (budget.spent, budget.reserved, calls_and_fees(manager)) == (5000, 0, (1, 1))


@pytest.mark.parametrize("per_attempt", ["Traceparent", "X-Attempt"])
def test_requests_that_differ_only_in_a_header_each_get_their_own_answer(
    manager, way, ask, per_attempt
):
    def attempt(user, retries, **options):
        headers = {"X-User": user, per_attempt: f"{user}-{retries}"}
        return post(way, ask, retries, headers=headers, **options)

    gone, users = threading.Event(), ["a", "b"]
    manager.app.script = lambda seen: gone.wait(30) and say(seen, seen.header("x-user"))
    for user in users:
        with pytest.raises(httpx2.ReadTimeout):
            attempt(user, 0, timeout=IMPATIENT)
    gone.set()
    eventually(lambda: len(manager.fees()) == 2)
    assert attempt("c", None).json()["text"] == "c"
    assert [attempt(user, 1).json()["text"] for user in users] == users
    assert calls_and_fees(manager) == (3, 3)
