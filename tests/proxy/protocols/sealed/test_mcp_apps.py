"""Both sealed clients, with an app that is an MCP server."""

import json

import pytest

from tests.support.mcp import tool_call
from tests.support.mcp_servers import MANIFEST, running
from tollhouse.manifest.document import read_document
from tollhouse.proxy.core.apps import App
from tollhouse.proxy.protocols.sealed.contents import may_be_charged


@pytest.fixture(scope="module")
def module_manager(module_deploy):
    with running("python-sessions") as urls:
        load = {"upstream": urls["python-sessions"]}
        yield module_deploy(manifest=MANIFEST, load=load, cors={"origins": ["*"]})


def test_a_tool_is_paid_for_once_within_the_budget(manager, connect, request):
    owls, key = {"query": "owls"}, request.node.name
    assert connect(max_price=4999).call("search", owls).error == "ConsentRefused"
    caller = connect(max_price=None, budget=10_000)
    assert caller.call("search", {"query": "nothing"}).status == 422
    first, again = caller.call("search", owls, key), caller.call("search", owls, key)
    assert json.loads(first.text)["structuredContent"]["found"] == "all about owls"
    assert first.charged == 5000 and again.replayed and caller.spent == 5000
    assert caller.fetch("POST", "/mcp", json.dumps(tool_call("status"))).status == 200
    assert [fee["credits"] for fee in manager.fees()] == [5000]


def test_nothing_outside_the_seal_reaches_a_route_that_leads_to_a_price():
    app = App(*[None] * 6, read_document(MANIFEST), *[None] * 5)
    paths = ["/mcp", "/MCP/?a", "/__privasys/tools/search", "/__privasys/tools/status"]
    assert [may_be_charged(app, "POST", path) for path in paths] == [True, True, True, False]
