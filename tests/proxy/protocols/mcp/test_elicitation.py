"""One yes pays for one call: that payer's, to that tool, with those arguments."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.mcp import bearer, envelope, refusal, result_of, routing, tool_call
from tollhouse.attestation.certificates import new_key
from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.proxy.protocols.mcp import elicitation
from tollhouse.wire.mcp import read_message

YES = {"approve": {"action": "accept", "content": {"approve": True}}}
ARGUMENTS = {"a": 1, "b": 2}


@pytest.fixture(scope="module")
def manager_options():
    return {"workers": 2}


def call(manager, name="browse", arguments=ARGUMENTS, headers=None, forms=None, **more):
    meta = envelope(elicitation=forms or {})
    return result_of(manager, name, arguments, meta, routing(name=name) | (headers or {}), **more)


def answer(manager, state, responses=YES, **changes):
    return call(manager, requestState=state, inputResponses=responses, **changes)


def test_a_yes_is_good_once_on_any_worker(manager):
    states = [call(manager)["requestState"] for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        reordered = {"b": 2, "a": 1}
        results = list(pool.map(lambda s: answer(manager, s, arguments=reordered), states * 4))
    assert sum(not result["isError"] for result in results) == 4
    assert len(manager.fees()) == len(manager.app.requests) == 4


@pytest.mark.parametrize(
    "responses",
    [
        None,
        {},
        {"approve": True},
        {"approve": {"action": "decline", "content": {"approve": True}}},
        {"approve": {"action": "cancel"}},
        {"approve": {"action": "accept", "content": {"approve": False}}},
        {"approve": {"action": "accept", "content": {"approve": 1}}},
        {"approve": {"action": "accept", "content": {"approve": "true"}}},
    ],
)
def test_anything_but_yes_is_no_and_final(manager, responses):
    state = call(manager)["requestState"]
    header = {"X-Billing-Approved": "5000 credits"}
    assert refusal(answer(manager, state, responses, headers=header)) == "approval_required"
    assert refusal(answer(manager, state)) == "approval_required"
    assert not manager.app.requests


def test_a_yes_fits_no_other_call(manager):
    state = call(manager)["requestState"]
    raw = from_b64u(state)
    altered = [b64u(raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]) for at in (7, 15, 20, 40)]
    for other in [None, "", "é", state[:20], *altered]:
        assert refusal(answer(manager, other)) == "approval_required"
    for changes in (
        {"name": "api_browse"},
        {"arguments": {"a": 1, "b": 3}},
        {"headers": bearer(manager, "other")},
    ):
        assert refusal(answer(manager, state, **changes)) == "approval_required"
    assert not manager.app.requests
    assert not answer(manager, state)["isError"]


def test_only_a_client_with_forms_and_no_approval_is_asked(manager):
    assert call(manager, forms={"form": {}})["resultType"] == "input_required"
    assert refusal(call(manager, forms={"url": {}})) == "approval_required"
    wrong = {"X-Billing-Approved": "1 credits"}
    assert refusal(call(manager, headers=wrong)) == "approval_mismatch"


def test_a_restart_voids_open_and_used_questions(deploy):
    manager = deploy()
    used, unused = call(manager)["requestState"], call(manager)["requestState"]
    assert not answer(manager, used)["isError"]
    manager.restart()
    assert refusal(answer(manager, used)) == refusal(answer(manager, unused)) == "approval_required"
    assert len(manager.fees()) == 1


async def test_a_question_expires_and_dies_with_its_image(monkeypatch):
    leaf = SimpleNamespace(key=new_key())

    def question(digest="sha256:a", **more):
        workload = SimpleNamespace(manifest_hash=b"")
        app = SimpleNamespace(name="browser", image_digest=digest, workload=workload)
        message = read_message(msgspec.json.encode(tool_call(**more)))
        return elicitation.Question(leaf, app, "payer", app, message)

    async def unused(*_):
        return True

    answered = {"requestState": question().ask(5000)["requestState"], "inputResponses": YES}
    assert await question(**answered).approved(unused) == 5000
    assert await question("sha256:b", **answered).approved(unused) is None
    later = time.monotonic() + elicitation.LIFETIME_SECONDS + 1
    monkeypatch.setattr(elicitation, "time", SimpleNamespace(monotonic=lambda: later))
    assert await question(**answered).approved(unused) is None
