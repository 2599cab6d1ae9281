"""An unchanged server on the Python SDK, bought from in each way that there is."""

import json
import subprocess
import sys

import httpx2
import pytest
from mcp import Client as Host
from mcp import StdioServerParameters

from tests.support.explorer import finished
from tests.support.manager import tool
from tests.support.mcp import APPROVED, ERAS, sdk, tool_call
from tests.support.mcp_servers import MANIFEST, running
from tollhouse import (
    AsyncClient,
    BadRequest,
    Budget,
    Client,
    Consent,
    ConsentRefused,
    HttpxTransport,
)
from tollhouse.explorer.session import Session

METER = {"unit": "words", "from": "/structuredContent/words", "credits": 100}
METERED = {"credits": 10, "max": 5000, "meters": [METER], "at_least": []}
TOOLS = [{"name": "search", "x-privasys": {"price": METERED}}, *MANIFEST["tools"][1:]]
OWLS = {"query": "barn owls"}
FOUND = {"found": "all about barn owls", "words": 2}


@pytest.fixture(scope="module")
def module_manager(module_deploy):
    with running("python-sessions") as urls:
        load = {"upstream": urls["python-sessions"]}
        yield module_deploy(manifest=MANIFEST | {"tools": TOOLS}, load=load)


def trusting(manager):
    return {"ca": manager.ca, "allow_simulated": True, "token": manager.token()}


def options_for(manager):
    token = manager.folder / "token"
    token.write_text(manager.token())
    return ["--ca", str(manager.ca), "--allow-simulated", "--token-file", str(token)]


def credits(manager):
    return [fee["credits"] for fee in manager.fees()]


class Reports(list):
    async def __call__(self, *report):
        self.append(report)


@pytest.mark.parametrize("mode", ERAS)
async def test_the_sdks_client_at_the_servers_own_path(manager, mode, tmp_path):
    (tmp_path / "go").touch()
    async with sdk(manager, mode, path="/mcp") as client:
        await client.list_tools()
        assert (await client.call_tool("local", {"region": " Zürich"})).content[0].text == " Zürich"
        arguments, reports = {"folder": str(tmp_path), "message": "half"}, Reports()
        result = await client.call_tool("slow", arguments, None, reports, meta=APPROVED)
    assert result.content[0].text == "finished" and reports == [(1, 2, "half")]
    assert credits(manager) == [5000]


@pytest.mark.parametrize("mode", ERAS)
async def test_the_bridge_passes_on_progress_and_keeps_its_budget(manager, mode):
    command = ["-m", "tollhouse", "mcp", manager.url, *options_for(manager), "--budget", "5100"]
    async with Host(StdioServerParameters(command=sys.executable, args=command), mode=mode) as host:
        reports = Reports()
        assert (await host.call_tool("search", {"query": "nothing"}, None, Reports())).is_error
        result = await host.call_tool("search", OWLS, None, reports)
        refused = await host.call_tool("search", OWLS)
    assert result.structured_content == FOUND and reports == [(1, 2, "looking for barn owls")]
    assert result.meta["tollhouse/budget-left"] == "4890 credits"
    assert refused.meta["tollhouse/refusal"] == "over_limit" and credits(manager) == [210]


def test_the_client_with_consent_a_key_and_a_receipt(manager, tmp_path):
    budget = Budget(6000)
    with Client(manager.url, **trusting(manager)) as client:
        with pytest.raises(ConsentRefused):
            client.call("search", OWLS)
        paying = {"consent": Consent(budget=budget), "receipt": True}
        failed = client.call("search", {"query": "nothing"}, **paying)
        first, again = (client.call("search", OWLS, idempotency_key="k", **paying) for _ in "12")
    assert (failed.status, failed.charged, failed.json()["isError"]) == (422, 0, True)
    assert first.json()["structuredContent"] == FOUND and first.usage == {"words": 2}
    assert again.replayed and again.body == first.body
    assert budget.spent == 210 and credits(manager) == [210]
    first.bundle.save(saved := tmp_path / "receipt.json")
    verify = ["receipt", "verify", saved, "--allow-simulated"]
    subprocess.run([sys.executable, "-m", "tollhouse", *verify], check=True, capture_output=True)


def test_under_an_sdk_no_message_can_approve_its_own_price(manager):
    with httpx2.Client(transport=HttpxTransport(manager.url, **trusting(manager))) as http:
        call = tool_call("slow", {"folder": "/nowhere"}, APPROVED)
        refused = http.post(manager.url + "/MCP/", json=call)
    assert refused.status_code == 400 and "tollhouse mcp" in refused.text and not credits(manager)


async def test_the_explorer(manager):
    async with AsyncClient(manager.url, **trusting(manager)) as client, Session(client, None) as it:
        names = [tool["name"] for tool in it.watch.document["tools"]]
        call = await finished(it, "search", OWLS)
    assert names == ["search", "slow", "local", "status"]
    assert json.loads(call.answer.body)["structuredContent"] == FOUND
    assert call.document()["receipt"]["credits"] == 210 and credits(manager) == [210]


async def test_no_tools_arguments_become_a_message_that_approves_its_own_price(deploy):
    free = [tool("page", endpoint="/{name}"), tool("notes", endpoint="/__privasys/mcp")]
    manager = deploy(manifest=MANIFEST | {"tools": free + MANIFEST["tools"]})
    arguments = tool_call("search", OWLS, APPROVED) | {"name": "MCP"}
    async with AsyncClient(manager.url, **trusting(manager)) as client:
        for name in ("page", "notes"):
            with pytest.raises(BadRequest, match="MCP endpoint"):
                await client.call(name, arguments)
        async with Session(client, None) as session:
            call = await finished(session, "page", arguments)
        assert "MCP endpoint" in call.document()["note"] and not manager.app.requests
        assert (await client.call("page", {"name": "about"})).status == 200
