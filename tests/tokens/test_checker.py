"""Which tokens count, and what is said of the others."""

import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from tests.support.issuer import RunningIssuer
from tollhouse.demo.issuer import Issuer
from tollhouse.tokens.checker import Checker
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.roles import BILLING, MANAGER
from tollhouse.tokens.rules import Rules


@pytest.fixture(scope="module")
def issuer():
    issuer = RunningIssuer()
    yield issuer
    issuer.stop()


async def identify(issuer, token, log=lambda *_, **__: None, **rules):
    return await Checker(Rules(issuer.url, **rules), log).identify(f"Bearer {token}")


async def test_a_real_issuers_token_names_its_subject_and_roles(oidc):
    token = oidc.token("alice", [MANAGER])
    assert jwt.get_unverified_header(token)["alg"] == "PS256"
    alice = await identify(oidc, token, pay_scope="pay")
    assert (alice.subject, alice.roles, alice.may_pay) == ("alice", {MANAGER}, True)
    assert not (await identify(oidc, oidc.token("bob", scope="openid"), pay_scope="pay")).may_pay
    with pytest.raises(BadToken, match="audience"):
        await identify(oidc, oidc.token("alice", resource="https://app.example/mcp"))


@pytest.mark.parametrize("claim", ["nbf", "iat"])
async def test_the_issuers_clock_may_be_a_minute_ahead(issuer, monkeypatch, claim):
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert await identify(issuer, issuer.token("alice", **{claim: 1060}))
    with pytest.raises(BadToken, match="not valid yet"):
        await identify(issuer, issuer.token("alice", **{claim: 1061}))
    with pytest.raises(BadToken, match="expired"):
        await identify(issuer, issuer.token("alice", exp=1000))


@pytest.mark.parametrize(
    ("claims", "said"),
    [
        ({"exp": None}, "`exp` is not a time"),
        ({"aud": "other"}, "audience is not privasys-platform"),
        ({"aud": None, "client_id": "cli"}, "audience is not"),
        ({"iss": "https://other.example"}, "another issuer than http://127"),
        ({"iss": None}, "another issuer"),
        ({"sub": "a\nb"}, "`sub`"),
    ],
)
async def test_a_refusal_says_why(issuer, claims, said):
    with pytest.raises(BadToken, match=said):
        await identify(issuer, issuer.token("alice", **claims))


async def test_another_issuer_is_told_from_a_forgery(issuer):
    with pytest.raises(BadToken, match="another issuer"):
        await identify(issuer, Issuer("https://other.example").token("alice"))
    forger = Issuer(issuer.url)
    with pytest.raises(BadToken, match="names no usable key"):
        await identify(issuer, forger.token("alice"))
    forger.key_id = issuer.key_id
    with pytest.raises(BadToken, match="signature"):
        await identify(issuer, forger.token("alice"))


@pytest.mark.parametrize(
    ("name", "algorithm", "new_key"),
    [
        ("PS512", "PS512", lambda: rsa.generate_private_key(65537, 2048)),
        ("ES512", "ES512", lambda: ec.generate_private_key(ec.SECP521R1())),
        ("EdDSA", "EdDSA", ed25519.Ed25519PrivateKey.generate),
        ("EdDSA", "EdDSA", ed448.Ed448PrivateKey.generate),
        ("Ed25519", "EdDSA", ed25519.Ed25519PrivateKey.generate),
    ],
)
async def test_algorithms(issuer, monkeypatch, name, algorithm, new_key):
    key, method = new_key(), jwt.get_algorithm_by_name(algorithm)
    jwk = method.to_jwk(key.public_key(), as_dict=True) | {"kid": "k", "alg": name}
    monkeypatch.setattr(issuer, "more_keys", [jwk])
    signer = jwt.PyJWS(algorithms=[])
    signer.register_algorithm(name, method)
    claims = jwt.utils.base64url_decode(issuer.token("alice").split(".")[1])
    token = signer.encode(claims, key, name, {"kid": "k"})
    assert (await identify(issuer, token)).subject == "alice"


async def test_each_unusable_key_is_logged_without_its_secret(issuer, monkeypatch):
    good = issuer.jwks()["keys"][0]
    keys = [
        {"kid": "shared", "kty": "oct", "k": "c2VjcmV0"},
        good | {"kid": "private", "d": "c2VjcmV0"},
        good | {"kid": "broken", "x": 5},
        good | {"kid": "odd", "crv": []},
        good | {"kid": "mismatched", "alg": "RS256"},
        good | {"kid": "for encryption", "use": "enc", "alg": "ECDH-ES"},
    ]
    monkeypatch.setattr(issuer, "more_keys", keys)
    logged = []
    await identify(issuer, issuer.token("a"), lambda event, **said: logged.append((event, said)))
    expected = [("signing_key_unusable", key["kid"]) for key in keys[:-1]]
    assert [(event, said["kid"]) for event, said in logged] == expected
    assert "c2VjcmV0" not in str(logged)


async def test_other_audiences_and_none(issuer):
    rules = {"other_audiences": ("api://tollhouse",), "client_ids": ("cli",)}
    for claims in ({}, {"aud": ["x", "api://tollhouse"]}, {"aud": None, "client_id": "cli"}):
        assert await identify(issuer, issuer.token("alice", **claims), **rules)
    for claims in (
        {"aud": None},
        {"aud": None, "client_id": "other"},
        {"aud": None, "client_id": ["cli"]},
        {"aud": "cli"},  # an ID token
        {"aud": "https://app.example/mcp", "client_id": "cli"},
    ):
        with pytest.raises(BadToken, match="audience"):
            await identify(issuer, issuer.token("alice", **claims), **rules)


@pytest.mark.parametrize(
    ("place", "claims"),
    [
        ("/resource_access/th/roles", {"resource_access": {"th": {"roles": [BILLING]}}}),
        ("scope", {"scope": f"openid {BILLING}"}),
        ("scp", {"scp": [BILLING]}),
        ("https://example.com/roles", {"https://example.com/roles": [BILLING]}),
        (("cognito:groups", "scope"), {"cognito:groups": ["a"], "scope": "th/billing"}),
    ],
)
async def test_roles_are_read_from_further_places_only_if_configured(issuer, place, claims):
    token, aliases = issuer.token("shop", **claims), {"th/billing": BILLING}
    assert BILLING in (await identify(issuer, token, roles_claim=place, role_aliases=aliases)).roles
    assert not (await identify(issuer, token, role_aliases=aliases)).roles


def test_an_issuer_beyond_loopback_must_use_https():
    with pytest.raises(ValueError, match="https"):
        Checker(Rules("http://id.example"), print)
