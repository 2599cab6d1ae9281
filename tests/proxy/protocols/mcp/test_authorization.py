"""OAuth at the MCP endpoint: finding the issuer, and tokens that are good there alone."""

import asyncio
import json

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.support.manager import MANIFEST
from tests.support.mcp import APPROVED, ERAS, PATH, message, post, tool_call
from tollhouse.tokens.roles import BILLING, MANAGER

METADATA = "/.well-known/oauth-protected-resource"
SERVER = {
    "x-privasys": {"mcp": "/mcp"},
    "tools": [{"name": "browse", "x-privasys": {"price": {"credits": 5000}}}],
}


@pytest.fixture(scope="module")
def module_manager(module_deploy):
    manager = module_deploy(start=False, auth={"pay_scope": "pay"})
    manager.config["apps"] += [
        manager.entry(MANIFEST, "other", "other.test", app_id="1" * 32),
        manager.entry(SERVER, "server", "server.test", app_id="2" * 32),
    ]
    return manager.start()


@pytest.fixture(scope="module")
def oidc_manager(module_deploy, oidc):
    return module_deploy(auth={"issuer": oidc.url, "pay_scope": "pay"})


def issued(manager, audience=None, **claims):
    claims = {"aud": audience or manager.url + PATH, "scope": "pay"} | claims
    return {"Authorization": f"Bearer {manager.token(**claims)}"}


def rpc(manager, host, path, document, headers):
    return manager.request("POST", path, headers, json.dumps(document).encode(), host)


@pytest.mark.parametrize("mode", ERAS)
async def test_the_sdk_finds_the_issuer_registers_signs_in_and_pays(oidc_manager, oidc, mode):
    manager, people = oidc_manager, []

    def person(url):
        page = oidc.http.get(url).headers["Location"]
        oidc.http.get(oidc.sign_in(page, f"alice-{mode}"))

    async def open_url(url):
        people.append(asyncio.create_task(asyncio.to_thread(person, url)))

    def http_client(**more):
        return httpx2.AsyncClient(verify=manager.tls, trust_env=False, timeout=60, **more)

    auth = BrowserAuth("a host", open_url=open_url, http_client_factory=http_client)
    async with http_client(auth=auth) as http:
        transport = streamable_http_client(manager.url + PATH, http_client=http)
        async with Client(transport, mode=mode) as client:
            assert (await client.list_tools()).tools and not people
            for _ in range(2):
                result = await client.call_tool("browse", meta=APPROVED)
                assert result.meta["tollhouse/billing-charged"] == "5000 credits"
    assert len(await asyncio.gather(*people)) == 1
    assert all("authorization" not in seen.names for seen in manager.app.requests)
    feed = manager.admin("GET", "/api/v1/api-fees", token=oidc.token("ledger", [BILLING])).json()
    assert [fee["caller_sub"] for fee in feed["api_fees"][-2:]] == [f"alice-{mode}"] * 2


@pytest.mark.parametrize(
    ("host", "path"), [("localhost", PATH), ("server.test", "/mcp"), ("server.test", "/mcp/")]
)
def test_the_challenge_leads_to_metadata_whose_resource_is_accepted(manager, host, path):
    refused = rpc(manager, host, path, tool_call(), {})
    assert (refused.status, refused.headers["WWW-Authenticate"]) == (
        401,
        f'Bearer realm="tollhouse", scope="pay", resource_metadata="https://{host}{METADATA}{path}"',
    )
    assert manager.request("GET", METADATA + path, host=host).json() == {
        "resource": f"https://{host}{path}",
        "resource_name": "browser" if host == "localhost" else "server",
        "authorization_servers": [manager.issuer.url],
        "bearer_methods_supported": ["header"],
        "scopes_supported": ["pay"],
    }
    asked = rpc(manager, host, path, tool_call(), issued(manager, f"https://{host}{path}"))
    assert asked.json()["result"]["_meta"]["tollhouse/refusal"] == "approval_required"


def test_an_apps_own_metadata_is_still_its_own(manager):
    for path in (METADATA, f"{METADATA}/mcp"):
        assert manager.request("GET", path).json() == {"ok": True}


def test_the_token_pays_nowhere_else_and_no_app_sees_it(manager):
    approved = {"X-Billing-Approved": "5000 credits"}
    for audience in (manager.url + PATH, "https://server.test/mcp"):
        token = issued(manager, audience, roles=[MANAGER])
        bare = token["Authorization"].removeprefix("Bearer ")
        elsewhere = rpc(manager, "other.test", PATH, tool_call(meta=APPROVED), token)
        assert elsewhere.status == 401 and "good only there" in elsewhere.json()["error"]
        assert manager.admin("GET", "/api/v1/status", token=bare).status == 401
        for headers in (token, {"X-App-Auth": bare}, issued(manager, audience, exp=1)):
            assert rpc(manager, "localhost", "/browse", {}, headers | approved).status == 402
            plain = rpc(manager, "server.test", "/__privasys/tools/browse", {}, headers | approved)
            assert plain.status == 402
            assert rpc(manager, "other.test", "/free", {}, headers).status == 200
    assert len(manager.app.requests) == 6
    assert "eyJ" not in str(manager.app.requests)
    assert not manager.fees()


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": "https://localhost"},
        {"aud": "https://localhost/mcp"},
        {"aud": f"http://localhost{PATH}"},
        {"aud": f"https://localhost{PATH}/more"},
        {"aud": "https://localhost/%zz"},
        {"iss": "https://other.example"},
    ],
)
def test_a_token_for_something_else_does_not_pay_and_is_the_apps_affair(manager, claims):
    assert post(manager, tool_call(meta=APPROVED), issued(manager, **claims)).status == 401
    token = issued(manager, scope="read", **claims)
    assert post(manager, tool_call("free"), token).status == 200
    [seen] = manager.app.requests
    assert seen.header("Authorization") == token["Authorization"]


def test_an_expired_token_is_challenged_even_where_none_is_needed(manager):
    refused = post(manager, message("tools/list"), issued(manager, exp=1))
    assert (refused.status, refused.json()["error"]) == (401, "the token has expired")
    assert 'error="invalid_token"' in refused.headers["WWW-Authenticate"]


def test_a_token_without_the_scope_is_asked_for_it(manager):
    refused = post(manager, tool_call(meta=APPROVED), issued(manager, scope="openid"))
    assert refused.status == 403
    assert 'error="insufficient_scope", scope="pay"' in refused.headers["WWW-Authenticate"]
    assert not manager.app.requests


def test_what_the_caller_wrote_cannot_break_out_of_the_challenge(manager):
    refused = rpc(manager, "localhost", f'{PATH};"a', tool_call(), {})
    assert refused.headers["WWW-Authenticate"].endswith(f'{PATH};%22a"')


def test_no_app_sees_a_token_that_would_pay_if_it_became_an_mcp_server(manager):
    """Its owner could collect such tokens, and then load a manifest that names that path."""
    for scope, seen in (("pay", False), ("read", True)):
        token = issued(manager, "https://other.test/mcp", scope=scope)
        assert rpc(manager, "other.test", "/mcp", {}, token).status == 200
        assert bool(manager.app.requests[-1].header("authorization")) == seen


def test_by_default_a_token_for_a_path_that_the_owner_chose_pays_only_with_a_scope(deploy):
    manager = deploy(start=False)
    manager.config["apps"].append(manager.entry(SERVER, "server", "server.test", app_id="2" * 32))
    manager.start()

    def call(path, scope):
        token = issued(manager, f"https://server.test{path}", scope=scope)
        return rpc(manager, "server.test", path, tool_call(), token)

    refused = call("/mcp", "read")
    assert refused.status == 403
    assert 'scope="tollhouse:pay"' in refused.headers["WWW-Authenticate"]
    for accepted in (call("/mcp", "tollhouse:pay"), call(PATH, "read")):
        assert accepted.json()["result"]["_meta"]["tollhouse/refusal"] == "approval_required"
    for path, scopes in (("/mcp", ["tollhouse:pay"]), (PATH, None)):
        metadata = manager.request("GET", METADATA + path, host="server.test").json()
        assert metadata.get("scopes_supported") == scopes
    token = issued(manager, "https://localhost/api", scope="tollhouse:pay")
    assert manager.request("POST", "/free", token).status == 200
    assert manager.app.requests[-1].header("authorization") is None
