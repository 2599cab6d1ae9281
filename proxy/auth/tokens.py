"""Verifies bearer tokens, and recognises those that an app must not see."""

import base64
import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import jwt
import msgspec

from tollhouse.proxy.config.settings import Auth
from tollhouse.proxy.core.caller import Claims
from tollhouse.proxy.core.messages import Jwks
from tollhouse.wire.sizes import KIB

_ALGORITHMS = {
    ("RSA", None): ("RS256", "RS384", "RS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
}
_PLATFORM_AUDIENCES = ("privasys-platform", "privasys-platform-test")
# Checked before any part is decoded. A header may hold a certificate chain.
_SHAPE = re.compile(rb"[\w=-]{1,8192}+\.[\w=-]++\.[\w=-]{1,2048}+")
_MOST_SEGMENTS = 16  # in a value that is looked through for tokens
_SEGMENT = re.compile(rb"\.(e[A-Za-z0-9_-]{10,})")  # base64url of JSON, after a dot
_NO_ROLES: frozenset[str] = frozenset()  # one for all, since most remembered tokens have none
_MAX_SUBJECT_BYTES = 255  # OpenID Connect Core, section 2
_MAX_CACHED_TOKEN_BYTES = 4 * KIB


class BadToken(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Token:
    """A verified token. One that is neither a platform nor a tool token is the app's own affair."""

    claims: Claims
    expires: float
    platform: bool
    tool_of: str | None  # for a tool token, the app's id
    via: str  # for a tool token, the client that acts for the subject
    withheld: bool


class KeySet:
    """A worker's copy of someone's signing keys."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self.keys: list[tuple[str | None, tuple[str, ...], Any]] = []
        self.refresh = refresh

    def replace(self, jwks: Jwks) -> None:
        self.keys = []
        for jwk in jwks:
            with contextlib.suppress(jwt.PyJWTError, KeyError, TypeError, ValueError):
                allowed = _ALGORITHMS[jwk["kty"], jwk.get("crv")]
                allowed = tuple(name for name in allowed if jwk.get("alg", name) == name)
                if allowed and jwk.get("use", "sig") == "sig" and "d" not in jwk:
                    self.keys.append((jwk.get("kid"), allowed, jwt.PyJWK(jwk, allowed[0]).key))

    async def verify(
        self, token: bytes, lone_key_fits: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The header and claims of a token that one of these keys signed. Raises BadToken."""
        if not _SHAPE.fullmatch(token):
            raise BadToken
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
        except (jwt.PyJWTError, RecursionError):
            raise BadToken from None
        if not self._candidates(key_id, lone_key_fits):
            await self.refresh()
        for algorithms, key in self._candidates(key_id, lone_key_fits):
            with contextlib.suppress(BadToken):
                return verify_signature(token, key, algorithms)
        raise BadToken

    def keys_for(self, algorithm: str) -> list[Any]:
        return [key for _, algorithms, key in self.keys if algorithm in algorithms]

    def _candidates(
        self, key_id: str | None, lone_key_fits: bool
    ) -> list[tuple[tuple[str, ...], Any]]:
        any_id = len(self.keys) == 1 and (lone_key_fits or key_id is None)
        return [(names, key) for kid, names, key in self.keys if any_id or kid == key_id]


def verify_signature(
    token: bytes, key: Any, algorithms: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        signed = jwt.api_jws.decode_complete(token, key, algorithms=algorithms)
        return signed["header"], msgspec.json.decode(signed["payload"], type=dict)
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise BadToken from None


def numeric(claims: dict[str, Any], name: str, default: float | None = None) -> float:
    value = claims.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > 2**63:
        raise BadToken
    return value


def is_subject(text: object) -> bool:
    """Whether it can name an account, and be written into a header."""
    return (
        isinstance(text, str)
        and text.isprintable()
        and text == text.strip()
        and 0 < len(text.encode()) <= _MAX_SUBJECT_BYTES
    )


def bearer(authorization: bytes) -> bytes | None:
    return (
        authorization[7:].strip() if authorization[:7].lower() in (b"bearer ", b"bearer") else None
    )


class Tokens:
    def __init__(self, auth: Auth, capacity: int, refresh: Callable[[], Awaitable[None]]) -> None:
        self.keys = KeySet(refresh)
        self._auth = auth
        self._capacity = capacity
        self._verified: dict[bytes, Token] = {}

    def replace_keys(self, jwks: Jwks) -> None:
        self.keys.replace(jwks)
        self._verified.clear()  # the key that signed one may have been withdrawn

    def remembered(self, authorization: bytes) -> Token | None:
        """By the usual spelling of a whole header, which is then never taken apart."""
        found = self._verified.get(authorization)
        return found if found and time.time() < found.expires else None

    async def verify(self, token: bytes) -> Token | None:
        """None for any token that is not good: it simply names nobody."""
        if found := self.remembered(authorization := b"Bearer " + token):
            return found
        try:
            found = self._judge((await self.keys.verify(token))[1])
        except BadToken:
            return None
        if len(token) <= _MAX_CACHED_TOKEN_BYTES:
            if len(self._verified) >= self._capacity:
                # The older half goes at once: evicting from the front of a dict one by one is slow.
                kept = list(self._verified.items())[(self._capacity + 1) // 2 :]
                self._verified = dict(kept)
            self._verified[authorization] = found
        return found

    def _judge(self, claims: dict[str, Any]) -> Token:
        expires = numeric(claims, "exp")
        if not numeric(claims, "nbf", 0) <= time.time() < expires:
            raise BadToken
        if claims.get("iss") != self._auth.issuer or "vault_op" in claims:
            raise BadToken
        if not is_subject(claims.get("sub")):
            raise BadToken
        realm = claims.get("realm_access")
        roles = frozenset(
            _strings(claims.get(self._auth.roles_claim))
            + _strings(claims.get("roles"))
            + _strings(realm.get("roles") if isinstance(realm, dict) else None)
        )
        audiences = _audiences(claims)
        via = _acting_client(claims)
        tool = (
            len(audiences) == 1
            and audiences[0].startswith("app:")
            and claims.get("typ") == "at+jwt"
            and is_subject(via)
            and not roles
        )
        return Token(
            Claims(claims["sub"], roles or _NO_ROLES, claims.get("containers", msgspec.UNSET)),
            expires,
            platform=self._auth.audience in audiences,
            tool_of=audiences[0].removeprefix("app:") if tool else None,
            via=str(via) if tool else "",
            withheld=self._spends(claims),
        )

    def must_withhold(self, header_value: bytes) -> bool:
        """Whether the value holds a token that an app could spend, valid just now or not."""
        segments = _SEGMENT.findall(header_value)
        if len(segments) > _MOST_SEGMENTS:
            return True
        for segment in segments:
            with contextlib.suppress(ValueError, RecursionError):
                text = base64.urlsafe_b64decode(segment + b"==")
                if self._spends(msgspec.json.decode(text, type=dict)):
                    return True
        return False

    def _spends(self, claims: dict[str, Any]) -> bool:
        audiences = _audiences(claims)
        return (
            "vault_op" in claims
            or any(name in audiences for name in (self._auth.audience, *_PLATFORM_AUDIENCES))
            or ("act" in claims and any(name.startswith("app:") for name in audiences))
        )


def _audiences(claims: dict[str, Any]) -> list[str]:
    audience = claims.get("aud")
    if isinstance(audience, str):
        return [audience]
    return _strings(audience) if isinstance(audience, list) else []


def _acting_client(claims: dict[str, Any]) -> object:
    actor = claims.get("act")
    return actor.get("client_id") if isinstance(actor, dict) else None


def _strings(value: object) -> list[str]:
    """The strings of an array, or the keys of an object."""
    items = value if isinstance(value, list | dict) else ()
    return [item for item in items if isinstance(item, str)]
