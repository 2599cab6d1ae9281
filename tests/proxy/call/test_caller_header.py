"""X-Tollhouse-Caller: one name for each caller and app."""

import json
import re

import pytest

from tests.proxy.protocols.sealed.peer import Session, voucher
from tests.support.manager import APP_ID, MANIFEST, tool
from tests.support.mcp import bearer, result_of
from tollhouse.wire.headers import JSON

CALLER = "X-Tollhouse-Caller"


@pytest.fixture(scope="module")
def manager_options():
    return {"workers": 2}


def name_given(manager, subject="payer", host="localhost"):
    assert manager.request("GET", "/free", bearer(manager, subject), host=host).status == 200
    return manager.app.requests[-1].header(CALLER)


def test_every_way_of_calling_gives_the_same_name(manager):
    acting = bearer(manager, aud=f"app:{APP_ID}", typ="at+jwt", act={"client_id": "agent"})
    manager.pay(headers={CALLER: "chosen"})
    manager.pay(headers={"Idempotency-Key": "once"})
    manager.request("GET", "/undeclared", bearer(manager))
    manager.request("GET", "/free", {"X-App-Auth": manager.token()})
    manager.request("GET", "/free", acting)
    result_of(manager)
    result_of(manager, "free")
    Session(manager).paid().answer()
    Session(manager, encauth=voucher(manager, "payer")).bare("/free").answer()
    names = [seen.header(CALLER) for seen in manager.app.requests]
    assert names == [name_given(manager)] * 9
    assert re.fullmatch("[0-9a-f]{32}", names[0])
    assert name_given(manager, "other") != names[0]


def test_no_token_outside_a_seal_names_the_caller(manager):
    acting = manager.token("eve", aud=f"app:{APP_ID}", typ="at+jwt", act={"client_id": "agent"})
    anns, anonymous = Session(manager, encauth=voucher(manager, "ann")), Session(manager)
    for token in (manager.token("eve"), acting, "the app's own"):
        anns.bare("/free").answer({"X-App-Auth": token})
        anonymous.bare("/free").answer({"X-App-Auth": token})
    assert manager.app.requests[-1].header("x-app-auth") == "the app's own"
    names = [seen.header(CALLER) for seen in manager.app.requests]
    assert names == [name_given(manager, "ann"), None] * 3


def test_an_mcp_server_gets_it_with_every_message(deploy):
    def serve(seen):
        asked = json.loads(seen.body)
        result = {"protocolVersion": "2025-06-18", "content": []}
        answer = {"jsonrpc": "2.0", "id": asked.get("id"), "result": result}
        seen.answer(body=json.dumps(answer).encode(), headers=[JSON])

    manager = deploy(manifest={"x-privasys": {"mcp": "/mcp"}, "tools": [{"name": "browse"}]})
    manager.app.script = serve
    names = []
    for subject in ("ann", "bob", "ann"):
        manager.app.requests.clear()
        result_of(manager, headers=bearer(manager, subject))
        [name] = {seen.header(CALLER) for seen in manager.app.requests}
        names.append(name)
    assert names[0] == names[2] != names[1]


def test_a_caller_who_is_not_signed_in_has_none(manager):
    for headers in ({}, bearer(manager, exp=1), bearer(manager, aud="another")):
        manager.request("GET", "/free", headers | {CALLER: "chosen"})
    assert [seen.header(CALLER) for seen in manager.app.requests] == [None] * 3


def test_it_outlasts_a_reprice_and_links_no_two_apps(deploy):
    ours = deploy(load={"owners": ["ann"]}, start=False)
    apps = ours.config["apps"]
    apps.append(ours.entry(MANIFEST, "twin", "twin.test", owners=["ann"]))
    first, twins = name_given(ours.start()), name_given(ours, host="twin.test")
    assert first != twins

    apps[0] = ours.entry({"tools": [tool("browse", 9)]}, owners=["bob", "ann"])
    apps.pop()
    ours.restart()
    assert name_given(ours) == first

    apps.append(ours.entry(MANIFEST, "twin", "twin.test", owners=["eve"]))
    ours.restart()
    assert name_given(ours) == first
    assert name_given(ours, host="twin.test") not in (first, twins)


def test_it_cannot_be_worked_out_without_the_managers_state(deploy):
    manager = deploy()
    first = name_given(manager)
    manager.stop()
    (manager.state_dir / "apps.json").unlink()
    assert name_given(manager.start()) != first
