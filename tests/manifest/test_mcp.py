"""A manifest that names an MCP server, and the names under which any app's tools are listed."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.lint import advice, problems
from tollhouse.manifest.mcp_catalogue import Catalogue, object_schema
from tollhouse.manifest.routes import BadPath, route_key
from tollhouse.manifest.served import read_served, serve_manifest
from tollhouse.wire.mcp import read_message

PRICE = {"x-privasys": {"price": {"credits": 5}}}
SEARCH = {"name": "search", **PRICE}


def manifest_of(*tools, mcp="/mcp", **more):
    return read_document({"x-privasys": {"mcp": mcp}, "tools": list(tools), **more})


def found(catalogue, name):
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": name}}
    return catalogue.find(read_message(json.dumps(call).encode())).name


def catalogue_of(names):
    tools = [{"name": name, "endpoint": f"/{number}"} for number, name in enumerate(names)]
    return Catalogue(read_document({"tools": tools}), "app", "")


def test_each_tool_keeps_its_own_rules_through_the_served_manifest():
    guarded = {"name": "a/b c", "x-privasys": {"auth": "owner"}}
    manifest = manifest_of(SEARCH, {"name": "Search"}, guarded, {"name": "web", "endpoint": "/web"})
    assert not problems(manifest) and not list(advice(manifest))
    blank = {"issuer": "i", "audience": "a", "port": 1, "command": (), "volumes": (), "owners": ()}
    served = read_served(serve_manifest(manifest, name="app", configure=None, **blank))
    assert served.document["version"] == 2 and served.manifest == manifest
    assert manifest.deny_undeclared

    paths = [served.invoker.request(tool, b"{}")[1] for tool in manifest.tools]
    search, free, owners, web = map(manifest.mcp_route_at, paths)
    assert search.price_for("POST").credits == 5 and not (free.priced or search.guarded)
    assert owners.guarded.access.kind == "owner" and paths[2] == "/__privasys/tools/a%2Fb%20c"
    assert web is None and manifest.mcp_route_at("/__privasys/tools/web") is None


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ({"x-privasys": {"mcp": "mcp"}}, "a path below the root"),
        ({"x-privasys": {"mcp": "/{server}"}}, "fixed path"),
        ({"x-privasys": {"mcp": "/__privasys/mcp"}}, "fixed path"),
        ({"x-privasys": {"mcp": "/mcp", "undeclared": "allow"}}, "cannot be allowed"),
        ({"tools": [SEARCH | {"endpoint": "/MCP/"}]}, "absent for a tool of the MCP server"),
        ({"tools": [SEARCH, {"name": "search"}]}, "listed once"),
        ({"tools": [{"name": "a", "x-privasys": {"when": {"/model": "b"}}}]}, "no `when`"),
        ({"tools": [{"name": "../mcp"}]}, "must not lead out"),
        ({"tools": [{"name": "a/../../../web"}]}, "must not lead out"),
    ],
)
def test_what_could_not_be_enforced_is_refused(document, reason):
    with pytest.raises(ManifestError, match=reason):
        read_document({"x-privasys": {"mcp": "/mcp"}} | document)


def test_no_pattern_opens_the_servers_path():
    manifest = manifest_of({"name": "any", "endpoint": "/{a}/{b}", **PRICE}, mcp="/v1/mcp")
    assert manifest.route(route_key("/v1/other")).priced
    assert not manifest.route(route_key("/V1/mcp/")).declared
    with pytest.raises(BadPath, match="MCP server"):
        manifest.route(route_key("//host/v1/mcp"))
    [problem] = problems(manifest_of({"name": "below", "endpoint": "/mcp/health"}))
    assert "cannot be called" in problem


@pytest.mark.parametrize("path", ["/mcp", "/api/MCP/"])
def test_lint_fails_on_a_price_for_an_mcp_path(path):
    [problem] = problems(read_document({"tools": [SEARCH | {"endpoint": path}]}))
    assert f'"x-privasys": {{"mcp": "{path}"}}' in problem
    assert not problems(read_document({"tools": [SEARCH | {"endpoint": path + "s"}]}))


def test_names_fit_strict_hosts_and_the_first_releases_still_call_the_same_tools():
    names = ["demo:text/words@0.1.0#count", "a.b", "a b", "x" * 100, "x" * 64]
    catalogue = catalogue_of(names)
    listed = ["demo_text_words_0_1_0_count", "a_b-2", "a_b", "x" * 56 + "-2", "x" * 64]
    released = ["demo_text_words_0.1.0_count", "a.b", "a_b", "x" * 100, "x" * 64]
    assert list(catalogue.tools) == listed
    assert [found(catalogue, name) for name in listed + released] == names * 2


_NAMES = st.builds(str.__add__, st.sampled_from(["a", "a" * 63]), st.text("._ -2", max_size=3))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(_NAMES, max_size=8, unique=True))
def test_no_name_of_either_kind_leads_to_another_tool(names):
    catalogue = catalogue_of(names)
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name in catalogue.tools)
    assert [found(catalogue, name) for name in catalogue.tools] == names
    assert [found(catalogue, name) for name in catalogue.first_release_names.values()] == names


def test_a_property_whose_schema_is_true_costs_the_tool_no_other():
    properties = {"any": True, "none": False, "text": {"type": "string"}}
    [tool] = manifest_of({"name": "a", "inputSchema": {"properties": properties}}).tools
    assert object_schema(tool)["properties"] == properties | {"any": {}, "none": {"not": {}}}
