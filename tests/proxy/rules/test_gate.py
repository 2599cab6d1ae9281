"""Who pays, what counts as consent, and which requests are priced."""

import base64
import json
import re
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.manager import APP_ID, eventually, tool
from tests.support.shared import shared_data
from tollhouse.demo.issuer import Issuer

RETRY = "this call charges 5000 credits — retry with X-Billing-Approved: 5000 credits"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def tool_token(manager, app_id=APP_ID, **more):
    claims = {"aud": f"app:{app_id}", "typ": "at+jwt", "act": {"client_id": "agent"}}
    return manager.token("user", **claims | more)


def assert_unpaid(manager, response, code):
    assert (response.status, response.code, response.json()["code"]) == (402, code, code)
    assert response.headers["X-Billing-Price"] == "5000 credits"
    assert response.headers["Cache-Control"] == "no-store"
    assert re.search(r"charges (\d+) credits", response.json()["error"])[1] == "5000"
    assert response.charged is None
    assert manager.app.requests == []
    assert manager.fees() == []


def test_the_three_refusals_word_for_word(manager):
    signed_in = bearer(manager.token())
    answers = [
        manager.request("POST", "/browse", headers)
        for headers in ({}, signed_in, signed_in | {"X-Billing-Approved": " 1 credits "})
    ]
    assert [answer.json()["error"] for answer in answers] == [
        "payment required: this call charges 5000 credits and must be attributable to a caller —"
        " authenticate with a platform bearer token or a wallet sealed session",
        f"payment approval required: {RETRY}",
        f"payment approval mismatch: approved '1 credits' but {RETRY}",
    ]
    codes = ("payer_required", "approval_required", "approval_mismatch")
    for answer, code in zip(answers, codes, strict=True):
        assert_unpaid(manager, answer, code)
        assert answer.headers["Content-Type"] == "application/json"
        assert "—".encode() in answer.body and answer.body.endswith(b"}\n")


def test_an_approved_call_is_forwarded_and_earns_one_fee(manager):
    answer = manager.pay()
    assert (answer.status, answer.charged) == (200, "5000 credits")
    call_id = answer.headers["X-Billing-Call-Id"]
    assert re.fullmatch("[0-9a-f]{32}", call_id)
    [seen], [fee] = manager.app.requests, manager.fees()
    assert seen.header("X-Tollhouse-Call-Id") == call_id
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", fee.pop("time"))
    assert fee.pop("seq") >= 1
    assert fee == {
        "app": "browser",
        "function": "browse",
        "call_id": call_id,
        "caller_sub": "payer",
        "credits": 5000,
        "image_digest": manager.config["apps"][0]["image"].partition("@")[2],
        "issuer": manager.issuer.url,
    }


@pytest.mark.parametrize(
    "approval",
    [
        "10000 credits",
        "5000",
        "5000 Credits",
        "05000 credits",
        "5000  credits",
        "charges 1 credits",
        "charges charges 1 credits",
        "5000 credits, 5000 credits",
        "\xff\xfe" + "9" * 5000,
    ],
)
def test_only_the_exact_price_is_consent(manager, approval):
    answer = manager.pay(headers={"X-Billing-Approved": approval})
    assert_unpaid(manager, answer, "approval_mismatch")
    assert len(answer.json()["error"].split("'")[1]) <= 64


@pytest.mark.parametrize("second", ["5000 credits", ""])
def test_two_approvals_are_a_mismatch(manager, second):
    headers = [*manager.approval().items(), ("x-billing-approved", second)]
    assert_unpaid(manager, manager.request("POST", "/browse", headers), "approval_mismatch")


@pytest.mark.parametrize(
    "target",
    r"//browse /browse/ /BROWSE /%62rowse /x/../browse /browse;a /browse\ /browse.json"
    r" /api%2Fbrowse /.well-known/../browse /__privasys/../browse /browse?x=/free".split(),
)
@pytest.mark.parametrize("method", ["POST", "GET", "PURGE"])
def test_no_spelling_or_method_is_free(manager, method, target):
    assert_unpaid(manager, manager.request(method, target), "payer_required")


@pytest.mark.parametrize(
    "target",
    [
        "/browse%",
        "/browse%00",
        "/browse#x",
        "/free?a#b",
        "*",
        "https://localhost/browse",
        "http://[a]@/",
    ],
)
def test_an_unreadable_target_is_a_bad_request(manager, target):
    assert manager.request("OPTIONS" if target == "*" else "POST", target).status == 400
    assert manager.app.requests == []


@pytest.mark.parametrize("target", ["/browser", "/browse/x", "/free", "/%2562rowse"])
def test_other_routes_are_free_even_when_approved(manager, target):
    answer = manager.pay(target)
    assert (answer.status, answer.charged) == (200, None)
    assert manager.app.requests[0].target == target
    assert manager.fees() == []


def test_the_gate_answers_head_options_and_upgrades_itself(manager):
    head = manager.pay(method="HEAD", body=b"")
    assert (head.status, head.headers["X-Billing-Price"]) == (402, "5000 credits")
    assert manager.pay(method="OPTIONS", body=b"").status == 204
    for protocol in ("websocket", "h2c"):
        upgrade = {"Connection": "Upgrade", "Upgrade": protocol}
        assert manager.pay(method="GET", body=b"", headers=upgrade).status == 400
    assert manager.app.requests == manager.fees() == []


def unsigned(token):
    header = base64.urlsafe_b64encode(b'{"alg":"none"}').rstrip(b"=").decode()
    return f"{header}.{token.split('.')[1]}."


def signed_by_a_stranger(manager):
    stranger = Issuer(manager.issuer.url)
    stranger.key_id = manager.issuer.key_id
    return stranger.token("payer")


def signed_with_hmac(manager):
    claims = jwt.decode(manager.token(), options={"verify_signature": False})
    return jwt.encode(claims, "k" * 32, "HS256", {"kid": manager.issuer.key_id})


BAD_TOKENS = {
    "no exp": lambda m: m.token(exp=None),
    "text exp": lambda m: m.token(exp="99999999999"),
    "expired": lambda m: m.token(exp=int(time.time()) - 1),
    "not yet valid": lambda m: m.token(nbf=int(time.time()) + 600),
    "other audience": lambda m: m.token(aud="other"),
    "audience as a substring": lambda m: m.token(aud="not-privasys-platform"),
    "other issuer": lambda m: m.token(iss=m.issuer.url + "/"),
    "blank subject": lambda m: m.token(" "),
    "subject with a newline": lambda m: m.token("a\r\nX-Privasys-Sub: b"),
    "huge subject": lambda m: m.token("a" * 256),
    "vault": lambda m: m.token(vault_op="read"),
    "app user": lambda m: m.token(aud="localhost"),
    "tool token of another app": lambda m: tool_token(m, "f" * 32),
    "tool token with roles": lambda m: tool_token(m, roles=["admin"]),
    "tool token with no actor": lambda m: tool_token(m, act=None),
    "alg none": lambda m: unsigned(m.token()),
    "hmac": signed_with_hmac,
    "other key": signed_by_a_stranger,
    "garbage": lambda m: "\xff.\xfe.",
}


@pytest.mark.parametrize("make", BAD_TOKENS.values(), ids=BAD_TOKENS)
def test_a_bad_token_names_no_payer(manager, make):
    assert_unpaid(manager, manager.pay(headers=bearer(make(manager))), "payer_required")


def test_a_remembered_token_still_expires(manager):
    expires = time.time() + 2
    headers = bearer(manager.token(exp=expires)) | {"X-Billing-Approved": ""}
    assert manager.pay(headers=headers).code == "approval_required"
    eventually(lambda: time.time() > expires)
    assert manager.pay(headers=headers).code == "payer_required"


def test_who_pays(manager):
    platform, other, acting = manager.token(), manager.token("other"), tool_token(manager)
    cases = [
        ({"Authorization": f"bEaReR {platform}"}, "payer"),
        (bearer(manager.token(aud=["x", "privasys-platform"])), "payer"),
        ({"X-App-Auth": platform}, "payer"),
        (bearer(platform) | {"X-App-Auth": other}, "payer"),
        (bearer("junk") | {"X-App-Auth": platform}, None),
        (bearer(acting), "user"),
        (bearer("junk") | {"X-App-Auth": acting}, "user"),
        (bearer(platform) | {"X-App-Auth": acting}, "payer"),
        (bearer(platform) | {"X-Privasys-On-Behalf-Of": "other"}, "payer"),
        (bearer(platform) | {"authorization": f"Bearer {other}"}, None),
    ]
    for headers, payer in cases:
        manager.acknowledge_all()
        manager.request("POST", "/browse", headers | {"X-Billing-Approved": "5000 credits"})
        assert [fee["caller_sub"] for fee in manager.fees()] == ([payer] if payer else []), headers


def test_a_tool_token_names_its_subject_to_the_app(manager):
    manager.pay(headers=bearer(tool_token(manager)))
    manager.pay()
    acting, platform = manager.app.requests
    assert (acting.header("X-Privasys-Sub"), acting.header("X-Privasys-Sub-Via")) == (
        "user",
        "agent",
    )
    assert platform.header("X-Privasys-Sub") is None


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.token(),
        lambda m: m.token(exp=1),
        lambda m: m.token(aud="privasys-platform-test"),
        lambda m: m.token(aud="other", vault_op="read"),
        lambda m: tool_token(m, "f" * 32),
    ],
)
def test_tokens_that_can_spend_are_withheld_from_the_app(manager, make):
    token = make(manager)
    for headers in (
        bearer(token),
        [("Authorization", "Basic eDp5"), ("Authorization", f"Token {token}")],
        {"X-App-Auth": token},
        {"X_App_Auth": token},
        {"Sec-WebSocket-Protocol": f"chat, privasys.bearer.{token}"},
    ):
        manager.request("GET", "/free", headers)
        assert token not in repr(manager.app.requests[-1].lines)
    assert manager.app.requests[-1].header("Sec-WebSocket-Protocol") == "chat"


def test_the_apps_own_credentials_pass(manager):
    own = manager.token(aud="localhost")
    manager.request("GET", "/free", {"Authorization": "Basic eDp5", "X-App-Auth": own})
    [seen] = manager.app.requests
    assert (seen.header("Authorization"), seen.header("X-App-Auth")) == ("Basic eDp5", own)


def test_rsa_and_p384_keys_verify_and_the_cache_is_bounded(deploy):
    manager = deploy(start=False, limits={"cached_tokens": 2})
    keys = {"RS256": rsa.generate_private_key(65537, 2048)}
    keys |= {"RS512": keys["RS256"], "ES384": ec.generate_private_key(ec.SECP384R1())}
    for name, key in keys.items():
        jwk = jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True)
        manager.issuer.more_keys += [jwk | {"kid": name}, {"kty": "odd"}]
    manager.start()
    claims = jwt.decode(manager.token(), options={"verify_signature": False})
    for name, key in [*keys.items()] * 2:
        token = jwt.encode(claims, key, name, {"kid": name})
        assert manager.pay(headers=bearer(token)).status == 200


def test_unknown_key_ids_cannot_flood_the_issuer_and_rotation_is_followed(deploy):
    began = time.monotonic()
    manager = deploy(workers=2)
    old = manager.approval()
    assert manager.pay(headers=old).status == 200
    stranger = Issuer(manager.issuer.url)
    for number in range(200):
        stranger.key_id = str(number)
        assert manager.pay(headers=bearer(stranger.token("payer"))).status == 402
    manager.issuer.rotate()
    eventually(lambda: manager.pay().status == 200 or time.sleep(0.3))
    assert {manager.pay(headers=old).code for _ in range(8)} == {"payer_required"}
    assert manager.issuer.fetched.count("/jwks") <= 1 + (time.monotonic() - began) // 10


def test_the_served_manifest_lists_what_is_enforced(deploy):
    sponsored = tool("gift", 9, price={"payer": "sponsor"})
    manager = deploy(manifest={"tools": [tool("browse", 5000.0), sponsored]})
    served = manager.request("GET", "/__privasys/manifest").json()
    prices = {each["name"]: each.get("x-privasys", {}).get("price") for each in served["tools"]}
    assert prices == {"browse": {"credits": 5000, "payer": "caller"}, "gift": None}
    assert manager.request("POST", "/gift").status == 200
    assert "gift" in str(manager.admin("GET", "/api/v1/status").json()[0]["ignored"])


def test_the_real_manifests_are_served_with_their_prices(deploy):
    manager = deploy(start=False)
    manifests = {path.stem: path for path in shared_data("manifests").glob("*.json")}
    manager.config["apps"] = [
        manager.entry(json.loads(path.read_bytes()), name, f"{name}.test")
        for name, path in manifests.items()
    ]
    manager.start()
    prices = {
        (name, each["endpoint"]): each["x-privasys"]["price"]["credits"]
        for name in manifests
        for each in manager.request("GET", "/__privasys/manifest", host=f"{name}.test").json()[
            "tools"
        ]
        if "price" in each.get("x-privasys", {})
    }
    assert len(manifests) == 8
    assert prices == {
        ("identity-verifier", "/verify-identity"): 100_000,
        ("fixproof-holder", "/fee-ping"): 1000,
    }
    refusal = manager.request("POST", "/fee-ping", host="fixproof-holder.test")
    assert refusal.headers["X-Billing-Price"] == "1000 credits"
