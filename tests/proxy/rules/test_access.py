"""Access rules, the configure gate, the clear leg, wallets and CORS."""

import time

import jwt
import pytest
from jwt.utils import base64url_decode, base64url_encode

from tests.support.manager import APP_ID, tool
from tollhouse.attestation.certificates import new_key

P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
CLEAR = {"X-Privasys-Edge": "terminate"}
PAGE = "https://page.example"
MANIFEST = {
    "tools": [
        tool("browse", 5000, price={"free_for": ["wallet"]}),
        tool("dear", 9000),
        tool("members", auth="authenticated"),
        tool("private", auth="owner"),
        tool("staff", auth="role(Staff, ops)"),
    ],
    "configure": {"endpoint": "/configure", "optional": True},
    "surfaces": {
        "static": ["/", "/assets"],
        "public": [{"method": "POST", "path": "/hook", "headers": ["X-Signature"]}],
        "cors": "*",
        "limits": {"rps": 0.01, "burst": 3},
    },
}


@pytest.fixture(scope="module")
def manager_options():
    load = {"owners": ["owner"]}
    return {"manifest": MANIFEST, "load": load, "workers": 2, "cors": {"origins": [PAGE]}}


def callers(manager):
    role = f"privasys-platform:app:{APP_ID}"
    tokens = {
        "user": manager.token(),
        "owner": manager.token("owner"),
        "admin": manager.token(roles=[f"{role}:admin"]),
        "staff": manager.token(roles=["Staff"]),
        "wrong case": manager.token(roles=["staff"]),
        "manager": manager.operator_token(),
        "tool": manager.token("owner", aud=f"app:{APP_ID}", typ="at+jwt", act={"client_id": "a"}),
    }
    named = {name: {"Authorization": f"Bearer {token}"} for name, token in tokens.items()}
    return named | {"nobody": {}, "owner in X-App-Auth": {"X-App-Auth": tokens["owner"]}}


@pytest.mark.parametrize(
    ("path", "label", "admitted"),
    [
        ("/members", "a signed-in caller", "user,owner,admin,staff,wrong case,manager,tool"),
        ("/private", "the app owner or admin", "owner,admin"),
        ("/staff", "one of the roles Staff, ops", "staff"),
    ],
)
def test_access_rules(manager, path, label, admitted):
    for name, headers in callers(manager).items():
        for method, target in (("POST", path), ("OPTIONS", f"/{path.upper()}.json")):
            answer = manager.request(method, target, headers)
            assert answer.status == (200 if name in admitted.split(",") else 403), name
            if answer.status == 403:
                assert answer.json()["error"].startswith(f"route {path} requires {label}: ")


def test_the_app_learns_the_role_only_where_an_owner_was_required(manager):
    who = callers(manager)
    for path, name in (("/private", "owner"), ("/configure", "admin"), ("/members", "owner")):
        manager.request("POST", path, who[name])
    assert [seen.header("X-Privasys-Configure-Authorized") for seen in manager.app.requests] == [
        "role=owner; sub=owner",
        "role=admin; sub=payer",
        None,
    ]


@pytest.mark.parametrize(
    ("method", "target", "headers"),
    [
        ("POST", "/Configure/", {}),
        ("POST", "/configure.json", {}),
        ("GET", "/configure?_method=POST", {}),
        ("GET", "/configure?a=1&%5Fmethod=post", {}),
        ("GET", "/configure", {"X-HTTP-Method-Override": "post"}),
        ("PUT", "/configure", {"X_Method_Override": "POST"}),
    ],
)
def test_only_an_owner_configures(manager, method, target, headers):
    answer = manager.request(method, target, callers(manager)["manager"] | headers)
    assert answer.status == 403
    assert answer.json()["error"].startswith("configure requires the app owner or admin: ")
    assert manager.app.requests == []


@pytest.mark.parametrize("workers", [1, 2])
def test_an_app_is_frozen_until_it_is_configured(deploy, workers):
    manifest = MANIFEST | {"configure": {"endpoint": "/configure"}}
    manager = deploy(manifest=manifest, load={"owners": ["owner"]}, workers=workers)
    owner = callers(manager)["owner"]
    manager.app.script = lambda seen: seen.answer(400)
    assert manager.request("POST", "/configure", owner).status == 400
    waiting = manager.pay()
    assert (waiting.status, waiting.headers["Retry-After"]) == (503, "5")
    assert waiting.json()["error"] == "container is awaiting initial configuration"
    assert manager.request("GET", "/__privasys/manifest").status == 200
    manager.app.reset()
    assert manager.request("POST", "/configure", owner).status == 200
    assert {manager.pay().status for _ in range(6)} == {200}


def test_undeclared_routes_can_be_denied(deploy):
    manager = deploy(manifest={"tools": [tool("free")], "x-privasys": {"undeclared": "deny"}})
    assert [manager.request("GET", path).status for path in ("/free", "/other")] == [200, 404]


@pytest.mark.parametrize(
    ("method", "target", "status"),
    [
        ("GET", "/", 200),
        ("HEAD", "/assets/app.js", 200),
        ("GET", "/healthz", 200),
        ("GET", "/.well-known/x", 200),
        ("POST", "/assets/app.js", 403),
        ("GET", "/assets/../api/x", 403),
        ("GET", "/assetsX", 403),
        ("GET", "/.well-known/../members", 403),
        ("POST", "/browse", 403),
        ("GET", "/hook", 403),
    ],
)
def test_the_clear_leg_serves_only_surfaces(manager, method, target, status):
    for edge in ("terminate", "x, DIRECT"):
        answer = manager.request(method, target, manager.approval() | {"X-Privasys-Edge": edge})
        assert answer.status == status
        assert status == 200 or answer.body == b"sealed-transport-required\n"


def test_the_clear_leg_is_anonymous_and_carries_few_headers(manager):
    sent = [(b"Set-Cookie", b"a=1"), (b"ETag", b'"1"')]
    manager.app.script = lambda seen: seen.answer(headers=sent)
    extra = {"Cookie": "a", "X-Signature": "s", "Accept": "*/*", "X-Forwarded-For": "192.0.2.9"}
    headers = callers(manager)["tool"] | CLEAR | extra
    public, static = manager.request("POST", "/hook", headers), manager.request("GET", "/", headers)
    at_hook, at_root = manager.app.requests
    assert (at_hook.header("X-Signature"), at_root.header("X-Signature")) == ("s", None)
    for seen, answer in ((at_hook, public), (at_root, static)):
        assert not {"cookie", "authorization", "x-privasys-sub"} & set(seen.names)
        assert seen.header("X-Privasys-Transport") == answer.headers["X-Privasys-Transport"]
        assert (answer.headers["ETag"], answer.headers["Set-Cookie"]) == ('"1"', None)
    assert public.headers["Access-Control-Allow-Origin"] == "*"
    assert static.headers["Referrer-Policy"] == "same-origin"
    assert manager.metric("enclave_os_public_credentials_seen_total", host="localhost") == 1


def test_public_routes_have_preflights_a_rate_limit_and_no_upgrade(manager):
    def post(forwarded):
        return manager.request("POST", "/hook", CLEAR | {"X-Forwarded-For": forwarded})

    one_network = [f"192.0.2.{n}, 2001:db8::{n}" for n in range(1, 7)]
    answers = list(map(post, one_network))
    assert [answer.status for answer in answers] == [200] * 3 + [429] * 3
    assert answers[-1].headers["Retry-After"] == "1"
    assert post("2001:db8:1::1").status == 200
    assert manager.metric("enclave_os_public_requests_total", outcome="limited") == 3

    asking = CLEAR | {"Origin": "https://any.example", "Access-Control-Request-Method": "POST"}
    preflight = manager.request("OPTIONS", "/hook", asking)
    assert (preflight.status, preflight.headers["Access-Control-Max-Age"]) == (204, "600")
    upgrade = CLEAR | {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert manager.request("GET", "/", upgrade).json()["error"] == "no upgrade on a public route"


def test_cors_is_for_the_configured_origins_only(manager):
    for origin, allowed in ((PAGE, PAGE), ("https://other.example", None)):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        preflight = manager.request("OPTIONS", "/browse", asking)
        answers = [manager.pay(headers={"Origin": origin}, credits=n) for n in (1, 5000)]
        for answer in (preflight, *answers):
            assert answer.headers["Access-Control-Allow-Origin"] == allowed
        if allowed:
            assert "X-Billing-Approved" in preflight.headers["Access-Control-Allow-Headers"]
            assert "X-Billing-Price" in answers[0].headers["Access-Control-Expose-Headers"]


def wallet(manager, attested=None, proved=None, types=("wia+jwt", "wallet-pop+jwt"), signer=None):
    key = new_key()
    jwk = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    provider = signer or manager.issuer.wallet_provider.key
    attestation = {"cnf": {"jwk": jwk}} | (attested or {})
    proof = {"htm": "post", "htu": "/browse", "iat": int(time.time())} | (proved or {})
    return {
        "X-Privasys-Wallet-Attestation": jwt.encode(
            attestation, provider, "ES256", {"typ": types[0]}
        ),
        "X-Privasys-Wallet-Proof": jwt.encode(proof, key, "ES256", {"typ": types[1]}),
    }


def twin(headers):
    """The same proof, with the other valid form of its signature."""
    signed, _, signature = headers["X-Privasys-Wallet-Proof"].rpartition(".")
    raw = base64url_decode(signature)
    other = raw[:32] + (P256_ORDER - int.from_bytes(raw[32:])).to_bytes(32)
    return headers | {"X-Privasys-Wallet-Proof": f"{signed}.{base64url_encode(other).decode()}"}


def test_a_wallet_proof_exempts_one_call(deploy):
    manager = deploy(start=False, manifest=MANIFEST, workers=2)
    manager.config["auth"]["wallet_provider"] = f"{manager.issuer.url}/wallet-provider/jwks"
    manager.start()

    def status(headers, path="/browse"):
        return manager.request("POST", path, headers).status

    proof = wallet(manager)
    assert [status(twin(proof)), status(proof), status(twin(proof))] == [200, 402, 402]
    assert manager.pay(headers=wallet(manager)).charged is None
    other_key = jwt.algorithms.ECAlgorithm.to_jwk(new_key().public_key(), as_dict=True)
    for bad in (
        {"proved": {"htu": "/Browse"}},
        {"proved": {"htm": "GET"}},
        {"proved": {"iat": int(time.time()) - 130}},
        {"proved": {"iat": int(time.time()) + 180}},
        {"attested": {"exp": 1}},
        {"attested": {"cnf": {"jwk": other_key}}},
        {"attested": {"cnf": []}},
        {"types": ("JWT", "wallet-pop+jwt")},
        {"types": ("wia+jwt", "JWT")},
        {"signer": manager.issuer.key},
    ):
        assert status(wallet(manager, **bad)) == 402, bad
    assert status(wallet(manager, proved={"htu": "/dear"}), "/dear") == 402
    assert status({"Authorization": f"Bearer {manager.token(wallet=True)}"}) == 402
    assert manager.fees() == []

    manager.restart()
    assert [status(proof), status(wallet(manager))] == [402, 200]
    assert manager.pay(headers=proof).charged == "5000 credits"


def test_no_wallet_is_exempt_unless_the_config_names_a_provider(manager):
    assert manager.request("POST", "/browse", wallet(manager)).status == 402
