"""The terms on which the process calls, and the bounds on what it keeps."""

import asyncio
import threading
import tracemalloc

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from tests.support.explorer import finished, order_for
from tests.support.stand_in import Enclave, StandIn
from tollhouse import AsyncClient, BadRequest
from tollhouse.explorer import session as bounds
from tollhouse.explorer.answer import Answer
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


@pytest.mark.parametrize("credits", [5000, 9000, 0], ids=["same price", "dearer", "free"])
async def test_nothing_goes_to_an_image_that_replaced_the_one_shown(tmp_path, credits):
    """The idle connection still proves the old image, so the call learns of it on the way."""
    enclave, ca = Enclave(), tmp_path / "ca.crt"
    enclave.load(credits and 5000)
    ca.write_bytes(enclave.authority.certificate.public_bytes(Encoding.PEM))
    with StandIn(enclave) as server:
        trust = {"ca": ca, "allow_simulated": True, "token": "token"}
        async with AsyncClient(server.url, **trust) as client, Session(client, 10**6) as session:
            enclave.load(credits)
            digest = b"\xd2" * 32
            enclave.leaf = enclave.issue(digest=digest, image_ref=f"r/b@sha256:{digest.hex()}")
            call = (await asyncio.wait_for(finished(session, "browse"), 10)).document()
            assert "/browse" not in [path for _, path, *_ in server.requests]
            assert "has been replaced" in call["note"] and not call["doubt"]
            assert session.totals()["remaining"] == 10**6


@pytest.mark.parametrize("media", [b"text/plain; charset*=a%00b''c", b"a/b; c*0=1; c*=2", b"\xff/"])
async def test_no_content_type_keeps_a_call_from_ending(manager, session, media):
    manager.app.script = lambda seen: seen.answer(200, b"words", [(b"Content-Type", media)])
    call = await finished(session, "browse")
    assert (call.stage, call.answer.text, call.fee.credits) == ("done", "words", 5000)


async def test_a_fault_of_our_own_ends_the_call_with_its_fee(session, monkeypatch):
    monkeypatch.setattr(Answer, "end", lambda _: 1 / 0)
    call = await finished(session, "browse")
    assert (call.stage, call.fee.credits, session.totals()["spent"]) == ("failed", 5000, 5000)


@pytest.mark.parametrize(
    ("media", "body"),
    [
        ("application/json", b"[%b0]" % (b"{}," * 10**6)),
        ("text/event-stream", b"data:[%b0]\n\n" % (b"[]," * 300_000)),
        ("text/event-stream", b"data:ab\n" * 200_000),
    ],
    ids=["json", "event", "lines"],
)
def test_reading_an_answer_takes_memory_in_proportion_to_it(media, body):
    tracemalloc.start()
    try:
        answer = Answer(media)
        for start in range(0, len(body), 2**16):
            answer.add(body[start : start + 2**16])
        answer.end()
        kept, most = tracemalloc.get_traced_memory()
        assert kept < 1.2 * answer.held_bytes and most < 10 * len(body)
    finally:
        tracemalloc.stop()


async def test_an_app_that_has_gone_is_waited_for(deploy):
    manager = deploy()
    trust = {"ca": manager.ca, "allow_simulated": True}
    async with AsyncClient(manager.url, **trust) as client, Session(client, None) as session:
        before, manager.config["apps"] = session.watch.document, []
        manager.restart()
        await session.watch.look()
        gone = {"error": "the manager has no app at this address", "unreachable": True}
        assert session.watch.document == before | gone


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
