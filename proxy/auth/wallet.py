"""The per-request proof that exempts a wallet from a price that is `free_for` it."""

import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import jwt

from tollhouse.manifest.routes import decoded_path
from tollhouse.proxy.core.exchange import Request
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.identity import numeric
from tollhouse.tokens.signatures import KeySet, verify_signature

_SKEW_SECONDS = 120


async def proves_wallet(
    request: Request, provider: KeySet, first_use: Callable[[bytes, float], Awaitable[bool]]
) -> bool:
    """Any failure is silent: the caller is then asked to pay."""
    attestation = request.fields.get(b"x-privasys-wallet-attestation")
    proof = request.fields.get(b"x-privasys-wallet-proof")
    if not attestation or not proof:
        return False
    try:
        wallet_key = _wallet_key(*await provider.verify(attestation, lone_key_fits=True))
        header, claims = verify_signature(proof, wallet_key, ("ES256",))
        issued = numeric(claims, "iat")
    except BadToken:
        return False
    fits = (
        header.get("typ") == "wallet-pop+jwt"
        and str(claims.get("htm")).upper() == request.method
        and claims.get("htu") == decoded_path(request.path)
        and abs(time.time() - issued) <= _SKEW_SECONDS
    )
    # A signature (r, s) has a twin (r, -s) that anyone can compute, so r alone names the proof.
    r = jwt.utils.base64url_decode(proof.rpartition(b".")[2])[:32]
    name = hashlib.sha256(b"wallet proof" + r).digest()
    # It is remembered a little past its window, so that the two cannot cross.
    return fits and await first_use(name, issued + 2 * _SKEW_SECONDS)


def _wallet_key(header: dict[str, Any], claims: dict[str, Any]) -> Any:
    if header.get("typ") != "wia+jwt" or numeric(claims, "exp", 2**62) <= time.time():
        raise BadToken
    try:
        jwk = claims["cnf"]["jwk"]
        if (jwk["kty"], jwk["crv"]) != ("EC", "P-256"):
            raise BadToken
        return jwt.PyJWK({name: jwk[name] for name in ("kty", "crv", "x", "y")}).key
    except (jwt.PyJWTError, KeyError, TypeError, ValueError):
        raise BadToken from None
