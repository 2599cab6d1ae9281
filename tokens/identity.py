"""Whom a token names, and whether it is good now."""

import time
from dataclasses import dataclass
from typing import Any

from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.roles import has_scope, roles_in, strings
from tollhouse.tokens.rules import Rules
from tollhouse.tokens.signatures import KeySet, unverified_claims
from tollhouse.wire.balances import MAX_SUBJECT_BYTES

_SKEW_SECONDS = 60  # by which the issuer's clock may be ahead. A token never outlives its `exp`.


@dataclass(frozen=True, slots=True)
class Identity:
    subject: str
    roles: frozenset[str]
    expires: float
    platform: bool  # whether it is meant for us, not for one app or for some other service
    may_pay: bool  # whether it has the scope that paying needs, if any does
    claims: dict[str, Any]


async def identify(token: bytes, keys: KeySet, rules: Rules) -> Identity:
    """Checks all but the audience, which differs by route. Raises BadToken."""
    try:
        _, claims = await keys.verify(token)
    except BadToken:
        # Another issuer's token fails by its key, but it is the issuer that its holder must change.
        _check_issuer(unverified_claims(token).get("iss", rules.issuer), rules)
        raise
    _check_issuer(claims.get("iss"), rules)
    now, expires = time.time(), numeric(claims, "exp")
    if now >= expires:
        raise BadToken("the token has expired")
    if max(numeric(claims, "nbf", 0), numeric(claims, "iat", 0)) > now + _SKEW_SECONDS:
        raise BadToken("the token is not valid yet: the issuer's clock may be ahead of ours")
    if "vault_op" in claims:
        raise BadToken("the token is for a vault")
    if not is_subject(claims.get("sub")):
        raise BadToken("the token's `sub` cannot name an account")
    return Identity(
        claims["sub"],
        roles_in(claims, rules),
        expires,
        platform=is_for_platform(claims, rules),
        may_pay=rules.pay_scope is None or has_scope(claims, rules.pay_scope),
        claims=claims,
    )


def _check_issuer(issuer: object, rules: Rules) -> None:
    if issuer != rules.issuer:
        raise BadToken(f"the token is from another issuer than {rules.issuer}")


def is_for_platform(claims: dict[str, Any], rules: Rules) -> bool:
    if "aud" not in claims:
        return claims.get("client_id") in rules.client_ids
    return not {rules.audience, *rules.other_audiences}.isdisjoint(audiences(claims))


def wrong_audience(rules: Rules) -> str:
    return f"the token's audience is not {' or '.join((rules.audience, *rules.other_audiences))}"


def audiences(claims: dict[str, Any]) -> list[str]:
    audience = claims.get("aud")
    return strings(audience if isinstance(audience, list) else [audience])


def numeric(claims: dict[str, Any], name: str, default: float | None = None) -> float:
    value = claims.get(name, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > 2**63:
        raise BadToken(f"the token's `{name}` is not a time")
    return value


def is_subject(text: object) -> bool:
    """Whether it can name an account, and be written into a header."""
    return (
        isinstance(text, str)
        and text.isprintable()
        and text == text.strip()
        and 0 < len(text.encode()) <= MAX_SUBJECT_BYTES
    )


def bearer(authorization: bytes) -> bytes | None:
    return (
        authorization[7:].strip() if authorization[:7].lower() in (b"bearer ", b"bearer") else None
    )


def required_bearer(authorization: str | bytes | None) -> bytes:
    """Raises BadToken."""
    if not authorization:
        raise BadToken("missing Authorization header")
    if isinstance(authorization, str):
        authorization = authorization.encode(errors="surrogateescape")
    if not (token := bearer(authorization)):
        raise BadToken("expected Bearer token")
    return token
