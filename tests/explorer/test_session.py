"""The terms on which the process calls, and the bounds on what it keeps."""

import threading

import pytest

from tests.support.explorer import finished, order_for
from tollhouse import AsyncClient, BadRequest
from tollhouse.explorer import session as bounds
from tollhouse.explorer.session import Session
from tollhouse.explorer.tab import Tab


@pytest.fixture
async def session(manager):
    trust = {"ca": manager.ca, "allow_simulated": True, "token": manager.token()}
    async with AsyncClient(manager.url, **trust) as client, Session(client, 7000) as session:
        yield session


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"approved": 0}, "declined"),
        ({"approved": 5001}, "declined"),
        ({"arguments": "[]"}, "JSON object"),
        ({"arguments": '{"a":1,"a":2}'}, "same key twice"),
    ],
    ids=str,
)
async def test_a_call_is_sent_only_on_the_terms_that_were_shown(manager, session, changes, reason):
    call = await finished(session, "browse", **changes)
    assert reason in call.document()["note"] and session.totals()["remaining"] == 7000
    assert not manager.app.requests


@pytest.mark.parametrize("changes", [{"edition": "older"}, {"tool": -1}], ids=str)
async def test_an_order_from_another_list_is_refused(session, changes):
    with pytest.raises(BadRequest, match="replaced"):
        session.place(order_for(session, "browse", **changes))


async def test_the_budget_holds_and_a_whole_answer_is_never_bought_again(manager, session):
    with pytest.raises(BadRequest, match="paying again"):
        (await finished(session, "browse")).retry()
    assert "only 2000 left" in (await finished(session, "browse")).document()["note"]
    assert session.totals() == {"spent": 5000, "held": 0, "unconfirmed": 0, "remaining": 2000}
    assert len(manager.fees()) == 1


async def test_the_oldest_calls_are_forgotten_but_not_their_fees(session, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_CALLS", 2)
    for name in ("browse", "free", "free"):
        await finished(session, name)
    news = {each["kind"]: each for each in Tab(session).news()}
    assert (news["kept"]["ids"], news["totals"]["spent"]) == ([2, 3], 5000)


async def test_answers_are_kept_within_a_size(manager, session, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_BYTES", 2_500_000)
    for size, kept in [(10**6, [1]), (10**6, [1, 2]), (10**6, [2, 3]), (10**7, [4])]:
        manager.app.script = lambda seen, size=size: seen.answer(body=bytes(size))
        call = await finished(session, "free")
        assert list(session.calls) == kept
    assert call.held_bytes <= 2_500_000 and "holds at most" in call.document()["note"]


async def test_only_so_many_calls_run_at_once(manager, session, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_RUNNING", 1)
    go_on = threading.Event()
    manager.app.script = lambda seen: (go_on.wait(30), seen.answer())
    session.place(order_for(session, "free"))
    with pytest.raises(BadRequest, match="are running"):
        session.place(order_for(session, "free"))
    go_on.set()
