"""Someone's signing keys, and the tokens that they signed."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import jwt
import msgspec

from tollhouse.tokens.errors import BadToken, Unusable

Jwks = list[dict[str, Any]]
Signed = tuple[dict[str, Any], dict[str, Any]]  # a token's header and claims

_ALGORITHMS = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA", "Ed25519"),
    ("OKP", "Ed448"): ("EdDSA", "Ed448"),
}
# Checked before any part is decoded. A header may hold a certificate chain.
_SHAPE = re.compile(rb"[\w=-]{1,8192}+\.[\w=-]++\.[\w=-]{1,2048}+")
_NOT_A_JWT = "the token is not a signed JWT"
_FORGED = "the token's signature is not the issuer's"

_jws = jwt.PyJWS()
for _curve in ("Ed25519", "Ed448"):  # RFC 9864 names EdDSA by its curve
    _jws.register_algorithm(_curve, jwt.algorithms.OKPAlgorithm())


class Key(NamedTuple):
    id: str | None
    algorithms: tuple[str, ...]
    public: Any


def signs(jwk: dict[str, Any]) -> bool:
    """Issuers list their encryption keys in the same set."""
    return bool(jwk.get("use", "sig") == "sig")


def read_key(jwk: dict[str, Any]) -> Key:
    """Raises Unusable."""
    if "d" in jwk:
        raise Unusable("its private half is published, so anyone could sign with it")
    try:
        of_its_type = _ALGORITHMS.get((jwk["kty"], jwk.get("crv")), ())
        allowed = tuple(name for name in of_its_type if jwk.get("alg", name) == name)
        if not allowed:
            raise Unusable("its type, curve or algorithm is not supported")
        return Key(jwk.get("kid"), allowed, jwt.PyJWK(jwk, of_its_type[0]).key)
    except (jwt.PyJWTError, KeyError, TypeError, ValueError):
        raise Unusable("it is malformed") from None


class KeySet:
    """`refresh` is awaited when a token names a key that is not here."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self.keys: list[Key] = []
        self.refresh = refresh

    def replace(self, jwks: Jwks) -> None:
        self.keys = []
        for jwk in filter(signs, jwks):
            with contextlib.suppress(Unusable):  # whoever fetched it has logged that
                self.keys.append(read_key(jwk))

    async def verify(self, token: bytes, lone_key_fits: bool = False) -> Signed:
        """Raises BadToken, unless one of these keys signed it."""
        if not _SHAPE.fullmatch(token):
            raise BadToken(_NOT_A_JWT)
        try:
            key_id = _jws.get_unverified_header(token).get("kid")
        except (jwt.PyJWTError, RecursionError):
            raise BadToken(_NOT_A_JWT) from None
        if not self._candidates(key_id, lone_key_fits):
            await self.refresh()
        if not self.keys:
            raise BadToken("the token cannot be checked: no usable key of the issuer's is at hand")
        candidates = self._candidates(key_id, lone_key_fits)
        for key in candidates:
            with contextlib.suppress(BadToken):
                return verify_signature(token, key.public, key.algorithms)
        raise BadToken(_FORGED if candidates else "the token names no usable key of the issuer's")

    def keys_for(self, algorithm: str) -> list[Any]:
        return [key.public for key in self.keys if algorithm in key.algorithms]

    def _candidates(self, key_id: str | None, lone_key_fits: bool) -> list[Key]:
        any_id = len(self.keys) == 1 and (lone_key_fits or key_id is None)
        return [key for key in self.keys if any_id or key.id == key_id]


def verify_signature(token: bytes, key: Any, algorithms: tuple[str, ...]) -> Signed:
    try:
        signed = _jws.decode_complete(token, key, algorithms=algorithms)
        return signed["header"], msgspec.json.decode(signed["payload"], type=dict)
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise BadToken(_FORGED) from None


def unverified_claims(token: bytes) -> dict[str, Any]:
    """What a token says of itself, which may be forged. Empty if it is no JWT."""
    return claims_in(token.split(b".")[1]) if _SHAPE.fullmatch(token) else {}


def claims_in(segment: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(jwt.utils.base64url_decode(segment), type=dict)
    except (ValueError, RecursionError):
        return {}
