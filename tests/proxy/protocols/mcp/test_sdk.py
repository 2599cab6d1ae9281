"""The endpoint, with the official SDK as its client."""

import base64
import json

import pytest
from mcp import MCPError
from mcp.types import ElicitResult

from tests.support.manager import tool
from tests.support.mcp import APPROVED, ERAS, MODERN, bearer, sdk

SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
TOOLS = [
    tool("browse", 5000) | {"description": "Reads a page.", "inputSchema": SCHEMA},
    tool("free") | {"title": "Free"},
    tool("members", auth="authenticated"),
    tool("a/b c", endpoint="/spaced") | {"inputSchema": {"type": "array"}},
    tool("a_b_c") | {"inputSchema": {"properties": {"x": 3}}},
    {"name": "nowhere"},
    tool("manifest", endpoint="/__privasys/manifest"),
]

pytestmark = pytest.mark.parametrize("mode", ERAS)


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}, "workers": 2}


async def test_the_list_states_each_price(manager, mode):
    async with sdk(manager, mode, headers={}) as client:
        assert client.protocol_version == (MODERN if mode == "auto" else "2025-11-25")
        assert client.server_info.name == "browser"
        tools = {each.name: each for each in (await client.list_tools()).tools}
    assert list(tools) == ["browse", "free", "members", "a_b_c-2", "a_b_c"]
    browse = tools["browse"]
    assert browse.meta == {"tollhouse/price": {"credits": 5000, "payer": "caller"}}
    assert browse.description == (
        "Reads a page.\n\nEach successful call charges 5000 credits (£0.005)."
    )
    assert browse.input_schema == SCHEMA
    assert (tools["free"].meta, tools["free"].title) == (None, "Free")
    assert tools["members"].meta == {"tollhouse/auth": "authenticated"}
    assert tools["a_b_c"].input_schema == tools["a_b_c-2"].input_schema == {"type": "object"}


async def test_refused_then_approved_then_charged(manager, mode):
    async with sdk(manager, mode) as client:
        refused = await client.call_tool("browse", {"url": "é"})
        assert refused.is_error and "charges 5000 credits" in refused.content[0].text
        assert refused.meta["tollhouse/billing-price"] == "5000 credits"
        assert not manager.app.requests
        paid = await client.call_tool("browse", {"url": "é"}, meta=APPROVED)
    assert not paid.is_error
    assert (paid.content[0].text, paid.structured_content) == ('{"ok":true}', {"ok": True})
    [seen], [fee] = manager.app.requests, manager.fees()
    assert (seen.method, seen.target, json.loads(seen.body)) == ("POST", "/browse", {"url": "é"})
    assert paid.meta["tollhouse/billing-charged"] == "5000 credits"
    assert paid.meta["tollhouse/call-id"] == fee["call_id"] == seen.header("X-Tollhouse-Call-Id")
    assert (fee["function"], fee["caller_sub"], fee["credits"]) == ("browse", "payer", 5000)


async def test_a_fixed_header_approves_only_its_price(manager, mode):
    async with sdk(manager, mode, manager.approval()) as client:
        assert not (await client.call_tool("browse")).is_error
        assert not (await client.call_tool("free")).is_error
    assert len(manager.fees()) == 1


async def test_a_failed_tool_costs_nothing(manager, mode):
    manager.app.script = lambda seen: seen.answer(500, b"out of ink")
    async with sdk(manager, mode) as client:
        result = await client.call_tool("browse", meta=APPROVED)
    assert result.is_error and result.content[0].text == "the tool answered 500: out of ink"
    assert result.meta == {"tollhouse/status": 500}
    assert manager.fees() == []


async def test_errors_reach_the_client_with_their_reason(manager, mode):
    async with sdk(manager, mode, headers={}) as client:
        assert not (await client.call_tool("free")).is_error
        for name, reason in [
            ("browse", "must be attributable to a caller"),
            ("members", "requires a signed-in caller"),
            ("missing", "unknown tool: missing"),
        ]:
            with pytest.raises(MCPError, match=reason):
                await client.call_tool(name, meta=APPROVED)
    assert len(manager.app.requests) == 1


@pytest.mark.parametrize("approve", [True, False])
async def test_elicitation(manager, mode, approve):
    asked = []

    async def person(_context, params):
        asked.append(params.message)
        return ElicitResult(action="accept", content={"approve": approve})

    async with sdk(manager, mode, bearer(manager), elicitation_callback=person) as client:
        result = await client.call_tool("browse", {"url": "x"})
    question = "Pay 5000 credits (£0.005) for one call to browse on browser?"
    assert asked == ([question] if mode == "auto" else [])
    paid = approve and mode == "auto"
    assert result.is_error != paid
    assert len(manager.fees()) == len(manager.app.requests) == paid


async def test_the_client_can_read_whatever_it_is_charged_for(manager, mode):
    texts = [
        b'{"a":' * 300 + b"1" + b"}" * 300,
        rb'{"a":"\ud800"}',
        b'{"a":NaN}',
        b'{"a":1e999}',
        b'{"a":%b}' % (b"9" * 5000),
        b'{"a":1,"a":2}',
        b"[1]",
        b"\x00\r\n\xe2\x80\xa8",
    ]
    async with sdk(manager, mode) as client:

        async def buy(body, kind=b"application/json"):
            manager.app.script = lambda seen: seen.answer(200, body, [(b"Content-Type", kind)])
            result = await client.call_tool("browse", meta=APPROVED)
            assert not result.is_error and result.structured_content is None
            return result.content

        for text in texts:
            assert (await buy(text))[0].text.encode() == text
        [picture] = await buy(b"\x89PNG", b"image/png")
        assert (picture.mime_type, base64.b64decode(picture.data)) == ("image/png", b"\x89PNG")
        [file] = await buy(b"%PDF\xff", b"Application/PDF; v=1")
        assert base64.b64decode(file.resource.blob) == b"%PDF\xff"
        assert await buy(b"") == []
    assert len(manager.fees()) == len(texts) + 3
