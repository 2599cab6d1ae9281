"""Unchanged servers on the official SDKs, and every known way to a result that was not paid for."""

import json
from dataclasses import dataclass

import pytest

from tests.support.manager import eventually
from tests.support.mcp import (
    APPROVED,
    MODERN,
    Exchange,
    bearer,
    envelope,
    message,
    refusal,
    routing,
    tool_call,
)
from tests.support.mcp_servers import KINDS, MANIFEST, running

WITH_SESSIONS = ["python-sessions", "python-json", "ts-sessions"]
HANDSHAKE_ONLY = ["ts-sessions", "ts-stateless"]
# In JSON mode a server sends no progress.
STREAMING = [kind for kind in KINDS if kind != "python-json"]
FOUND = {"found": "all about owls", "words": 1}
PROGRESS = APPROVED | {"progressToken": 7}

both_eras = pytest.mark.parametrize("modern", [False, True], ids=["handshake", "modern"])


@pytest.fixture(scope="module")
def module_manager(module_deploy):
    with running(*KINDS) as urls:
        manager = module_deploy(start=False)
        manager.config["apps"] = [
            manager.entry(MANIFEST, kind, f"{kind}.test", upstream=url, app_id=f"{number:032x}")
            for number, (kind, url) in enumerate(urls.items(), 1)
        ]
        yield manager.start()


@dataclass
class Library:
    manager: object
    host: str

    def send(self, document, headers=None, path="/mcp"):
        return Exchange(self.manager, document, headers, self.host, path)

    def call(self, name, arguments=None, meta=APPROVED, modern=False, headers=None, **more):
        if modern:
            meta, headers = meta | envelope(), routing(name=name) | (headers or {})
        return self.send(tool_call(name, arguments, meta, **more), headers)

    def status(self, **options):
        return self.call("status", **options).result()["structuredContent"]

    def searches(self):
        return self.status()["searches"][self._earlier :]

    def __post_init__(self):
        self._earlier = len(self.status()["searches"])

    def fees(self):
        self.manager.settle_down()
        return [(fee["function"], fee["credits"]) for fee in self.manager.fees()]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def library(manager, kind):
    return Library(manager, f"{kind}.test")


@both_eras
def test_only_a_result_is_charged_and_it_comes_unchanged_after_its_progress(library, kind, modern):
    library.send(message("initialize", {"protocolVersion": "2025-11-25"})).result()
    assert library.send({"jsonrpc": "2.0", "method": "notifications/initialized"}).rest() == []
    listed = library.send(message("tools/list")).result()["tools"]
    assert [tool["name"] for tool in listed] == ["search", "slow", "local", "status"]

    unapproved = library.call("search", {"query": "free"}, {}, modern).result()
    assert refusal(unapproved) == "approval_required"
    failed = library.call("search", {"query": "nothing"}, PROGRESS, modern).result()
    assert failed["isError"] and "nothing was found" in failed["content"][0]["text"]
    assert library.call("search", {"query": 3}, modern=modern).result()["isError"]

    *progress, last = library.call("search", {"query": "owls"}, PROGRESS, modern, id="a").rest()
    report = {"progressToken": 7, "progress": 1, "total": 2, "message": "looking for owls"}
    assert [each["params"] for each in progress] == ([report] if kind in STREAMING else [])
    result = last["result"]
    assert last["id"] == "a" and ("resultType" in result) == modern
    assert result["structuredContent"] == json.loads(result["content"][0]["text"]) == FOUND
    assert result["_meta"]["tollhouse/billing-charged"] == "5000 credits"
    assert library.searches() == ["nothing", "owls"] and library.fees() == [("search", 5000)]


@both_eras
def test_a_call_goes_in_its_callers_era_if_the_server_speaks_that(library, kind, modern):
    expected = kind == "ts-modern-only" or (modern and kind not in HANDSHAKE_ONLY)
    assert library.status(modern=modern)["version"] == (MODERN if expected else "2025-11-25")
    headers = {"Mcp-Param-Region": "=?base64?WsO8cmljaA==?="}
    result = library.call("local", {"region": "Zürich"}, {}, modern, headers).result()
    assert result["content"][0]["text"] == "Zürich"


@pytest.mark.parametrize("kind", WITH_SESSIONS)
def test_a_session_is_one_callers_whatever_id_another_sends(manager, library):
    mine = library.status()["session"]
    assert mine and library.status()["session"] == mine
    stolen = {"Mcp-Session-Id": mine, "Mcp_Session_Id": mine}
    strangers = [bearer(manager, "other"), {"Authorization": None}, {"Authorization": None}]
    theirs = [library.status(headers=each | stolen)["session"] for each in strangers]
    assert len({mine, *theirs}) == 4


@pytest.mark.parametrize("kind", WITH_SESSIONS)
@pytest.mark.parametrize("free_id", [7, "7", "_GET_stream"])
def test_a_free_call_with_a_paid_calls_id_gets_its_own_result(library, tmp_path, free_id):
    paid = library.call("slow", {"folder": str(tmp_path)}, id=7)
    eventually((tmp_path / "begun").exists)
    assert "searches" in library.status(id=free_id)
    (tmp_path / "go").touch()
    assert paid.result()["content"][0]["text"] == "finished"
    assert library.fees() == [("slow", 5000)]


@pytest.mark.parametrize("kind", STREAMING)
@both_eras
def test_hanging_up_after_bare_numbers_stops_the_tool_for_nothing(library, tmp_path, modern):
    call = library.call("slow", {"folder": str(tmp_path)}, PROGRESS, modern)
    assert call.next()["params"] == {"progressToken": 7, "progress": 1, "total": 2}
    call.hang_up()
    eventually((tmp_path / "cancelled").exists)
    assert library.fees() == []


@pytest.mark.parametrize("kind", STREAMING)
@both_eras
def test_hanging_up_after_words_of_progress_is_charged_once(manager, library, tmp_path, modern):
    arguments = {"folder": str(tmp_path), "message": "the answer is 42"}
    call = library.call("slow", arguments, PROGRESS, modern)
    assert call.next()["params"]["message"] == "the answer is 42"
    call.hang_up()
    library.status()  # by now the manager has seen the hang-up
    assert manager.fees() == []  # until the tool has succeeded
    (tmp_path / "go").touch()
    assert library.fees() == [("slow", 5000)] and not (tmp_path / "cancelled").exists()


def test_no_other_message_or_route_leads_to_a_result(manager, library, tmp_path):
    """While a paid call runs, so that there is a result to be had."""
    paid = library.call("slow", {"folder": str(tmp_path)}, id="_GET_stream")
    eventually((tmp_path / "begun").exists)
    session = {"Mcp-Session-Id": library.status()["session"] or "none", "Last-Event-ID": "0"}
    search = tool_call("search", {"query": "stolen"})

    def get(method, path):
        headers = bearer(manager) | session | {"Accept": "text/event-stream"}
        return manager.request(method, path, headers, host=library.host).status

    assert [get(method, "/mcp") for method in ("GET", "DELETE")] == [405, 405]
    assert [get("GET", "/sse"), get("POST", "/messages"), get("POST", "/mcp/x")] == [404] * 3

    def error(document, headers=None):
        return library.send(document, session | (headers or {})).rest()[0]["error"]["code"]

    for method in ("tasks/result", "tasks/get", "subscriptions/listen", "resources/read"):
        assert error(message(method, {"taskId": "1"})) == -32601
    assert error([search, search]) == error(search | {"id": None}) == -32600
    assert error(b"\xef\xbb\xbf" + json.dumps(search).encode()) == -32700
    twice = json.dumps(tool_call("status")).replace('"name"', '"name":"search","n\\u0061me"')
    assert error(twice.encode()) == -32700
    for name in ("Search", "search ", "unlisted"):
        assert error(tool_call(name, {"query": "stolen"})) == -32602
    assert error(tool_call("search", {}, envelope()), routing(name="status")) == -32020
    assert error(search, routing(name="status")) == -32602  # a version only in the header

    for path in ("/mcp", "/mcp/", "/MCP", "/x/../mcp"):
        refused = library.send(search, {"Mcp-Name": "status"}, path).result()
        assert refusal(refused) == "approval_required"
    del search["id"]
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled"}
    for notice in (search, cancel | {"params": {"requestId": "_GET_stream"}}):
        assert library.send(notice, session).rest() == []

    (tmp_path / "go").touch()
    assert paid.result()["content"][0]["text"] == "finished"
    assert library.searches() == [] and library.fees() == [("slow", 5000)]


def test_each_run_has_one_fee_whatever_else_its_message_holds(library):
    owls = {"query": "owls"}
    results = [library.call("search", owls, id=1).result() for _ in range(2)]
    results.append(library.call("search", owls, task={"ttl": 1000}).result())
    assert [result["structuredContent"] for result in results] == [FOUND] * 3
    invented = library.call("search", owls, requestState="x", inputResponses={}, modern=True)
    assert refusal(invented.result()) == "approval_required"
    assert library.searches() == ["owls"] * 3 and library.fees() == [("search", 5000)] * 3
