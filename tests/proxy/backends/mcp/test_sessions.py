"""Sessions with an app's server are bounded, expire, and outlive the server's own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api_keys import issue
from tests.support.manager import eventually
from tests.support.mcp import APPROVED, Exchange, bearer, refusal, result_of, tool_call
from tests.support.scripted_mcp import ScriptedServer, respond

MANIFEST = {
    "x-privasys": {"mcp": "/mcp"},
    "tools": [{"name": "browse", "x-privasys": {"price": {"credits": 5000}}}, {"name": "free"}],
}
FULL = "tollhouse_share_full_total"
ANONYMOUS = {"Authorization": None}


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": MANIFEST, "limits": {"mcp_sessions": 4}}


@pytest.fixture
def server(manager):
    return ScriptedServer(manager)


def session_of(manager, server, subject="payer"):
    assert "isError" not in result_of(manager, headers=bearer(manager, subject))
    return server.calls[-1].header("mcp-session-id")


def test_when_it_is_full_the_longest_idle_is_ended(manager, server):
    first = {subject: session_of(manager, server, subject) for subject in "abcd"}
    assert session_of(manager, server, "a") == first["a"]
    newest = session_of(manager, server, "e")
    eventually(lambda: server.sessions == {first["a"], first["c"], first["d"], newest})


def test_a_flood_of_strangers_is_refused_and_a_payer_is_not(manager, server):
    go_on = threading.Event()
    server.tool = lambda seen: (b'"free"' in seen.body and go_on.wait(30), respond(seen))
    flood = [Exchange(manager, tool_call("free"), ANONYMOUS) for _ in range(8)]
    eventually(lambda: len(server.calls) + manager.metric(FULL, action="refused") == 8)
    assert session_of(manager, server, "newcomer") and len(server.calls) <= 5
    go_on.set()
    results = [each.result() for each in flood]
    assert {refusal(each) for each in results if "isError" in each} == {"app_busy"}
    eventually(lambda: len(server.sessions) == 1)  # each stranger's ended with its call


def test_a_payers_first_calls_open_one_session(manager, server):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: session_of(manager, server, "eager"), range(6)))
    assert len(server.sessions) == 1 and len({each.message["id"] for each in server.calls}) == 6


def test_a_session_that_the_server_forgot_is_opened_again_for_one_fee(manager, server):
    first = session_of(manager, server)
    server.sessions.clear()
    assert session_of(manager, server) != first
    assert len(server.calls) == len(manager.fees()) == 2


@pytest.mark.parametrize("status", [401, 500])
def test_a_failed_handshake_costs_nothing_and_leaves_the_key_usable(manager, server, status):
    meta, payer = APPROVED | {"tollhouse/idempotency-key": "k"}, bearer(manager, str(status))
    manager.app.script = lambda seen: seen.answer(status)
    assert refusal(result_of(manager, meta=meta, headers=payer)) == "app_unreachable"
    eventually(lambda: f"answered initialize with {status}" in manager.log_path.read_text())
    manager.app.script = server
    assert "isError" not in result_of(manager, meta=meta, headers=payer)
    assert len(manager.fees()) == 1


def test_a_session_whose_caller_left_during_the_handshake_is_ended(manager, server):
    go_on = threading.Event()
    manager.app.script = lambda seen: (go_on.wait(30), server(seen))
    call = Exchange(manager, tool_call(meta=APPROVED), bearer(manager, "impatient"))
    eventually(lambda: manager.app.requests)
    call.hang_up()
    manager.settle_down()
    go_on.set()
    eventually(lambda: server.others and not server.sessions)
    assert not server.calls and not manager.fees()


def test_an_idle_session_expires_and_a_busy_one_does_not(deploy):
    manager = deploy(manifest=MANIFEST, limits={"mcp_idle_seconds": 0.1})
    server, go_on = ScriptedServer(manager), threading.Event()
    server.tool = lambda seen: (b'"free"' in seen.body and go_on.wait(30), respond(seen))
    busy = Exchange(manager, tool_call("free"))
    [seen] = eventually(lambda: server.calls[:])
    session_of(manager, server, "other")
    eventually(lambda: server.sessions == {seen.header("mcp-session-id")})
    go_on.set()
    assert "isError" not in busy.result()
    eventually(lambda: not server.sessions)


def test_each_api_key_has_a_session_apart_from_its_accounts(deploy):
    server = ScriptedServer(manager := deploy(manifest=MANIFEST))
    callers = (issue(manager).bearer, issue(manager).bearer, bearer(manager))
    for caller in callers * 2:
        assert "isError" not in result_of(manager, headers=caller)
    used = [call.header("mcp-session-id") for call in server.calls]
    assert used[:3] == used[3:] and len(set(used)) == 3
