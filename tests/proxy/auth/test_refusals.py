"""What payers and operators are told of their tokens, and the rules of [auth]."""

import time

import pytest

from tests.support.manager import MANIFEST, eventually, tool
from tollhouse.tokens.roles import MANAGER

FAULTS = [
    ({"exp": 1}, "the token has expired"),
    ({"aud": "other"}, "the token's audience is not privasys-platform or api://th"),
    ({"iss": "https://other.example"}, "the token is from another issuer than http://127.0.0.1"),
]


@pytest.fixture(scope="module")
def manager_options():
    auth = {
        "pay_scope": "pay",
        "other_audiences": ["api://th"],
        "client_ids": ["cli"],
        "roles_claim": ["/resource_access/th/roles"],
        "role_aliases": {"boss": MANAGER},
    }
    tools = [*MANIFEST["tools"], tool("members", auth="authenticated")]
    return {"auth": auth, "manifest": {"tools": tools}}


def pay(manager, target="/browse", header="Authorization", **claims):
    token = manager.token(**{"scope": "openid pay"} | claims)
    value = f"Bearer {token}" if header == "Authorization" else token
    headers = {header: value, "X-Billing-Approved": "5000 credits"}
    return manager.request("POST", target, headers, b"{}")


@pytest.mark.parametrize(("claims", "said"), FAULTS)
def test_everyone_is_told_what_is_wrong(manager, claims, said):
    for header in ("Authorization", "X-App-Auth"):
        refused = pay(manager, header=header, **claims)
        assert (refused.status, refused.code) == (402, "payer_required")
        assert said in refused.json()["error"]
    assert said in pay(manager, "/members", **claims).json()["error"]
    refused = manager.admin("GET", "/api/v1/status", token=manager.token(roles=[MANAGER], **claims))
    assert refused.status == 401
    assert said in refused.json()["error"]


def test_a_missing_role_is_named(manager):
    refused = manager.admin("GET", "/api/v1/status", token=manager.token())
    assert refused.status == 401
    assert f"lacks a role: it has none of {MANAGER}" in refused.json()["error"]
    token = manager.token(resource_access={"th": {"roles": ["boss"]}})
    assert manager.admin("GET", "/api/v1/status", token=token).status == 200


def test_a_token_from_a_clock_that_is_ahead_pays(manager):
    assert pay(manager, nbf=int(time.time()) + 30).charged == "5000 credits"


@pytest.mark.parametrize("claims", [{"aud": "api://th"}, {"aud": None, "client_id": "cli"}])
def test_a_configured_audience_pays_and_is_withheld_valid_or_not(manager, claims):
    assert pay(manager, **claims).charged == "5000 credits"
    assert pay(manager, "/free", header="X-App-Auth", **claims).status == 200
    assert pay(manager, "/free", exp=1, **claims).status == 200
    assert len(manager.app.requests) == 3
    assert "eyJ" not in str(manager.app.requests)


def test_without_the_scope_a_token_signs_in_but_does_not_pay(manager):
    as_tool = {"aud": f"app:{manager.config['apps'][0]['app_id']}", "typ": "at+jwt"}
    as_tool["act"] = {"client_id": "agent"}
    for how in ({}, {"header": "X-App-Auth"}, as_tool):
        for scope in (None, "openid", "payments"):
            refused = pay(manager, scope=scope, **how)
            assert (refused.status, refused.code) == (402, "payer_required")
            assert "lacks the scope pay" in refused.json()["error"]
    assert not manager.app.requests
    assert pay(manager, "/members", scope=None).status == 200
    assert pay(manager, scope=None, scp="pay").charged
    assert pay(manager, **as_tool).charged


def test_an_unusable_key_is_logged(deploy):
    manager = deploy(start=False)
    manager.issuer.more_keys = [{"kid": "k1", "kty": "EC", "crv": "secp256k1"}]
    manager.start()
    assert eventually(lambda: manager.logged("signing_key_unusable"))[0]["kid"] == "k1"
