"""Who is calling the management API."""

from tollhouse.proxy.auth.tokens import Tokens, bearer
from tollhouse.proxy.core.caller import Claims

MANAGER = "privasys-platform:manager"
MONITORING = "privasys-platform:monitoring"
BILLING = "privasys-platform:billing"
INVALID_TOKEN = "invalid or expired token"


async def identify_operator(
    authorization: bytes | None, tokens: Tokens
) -> tuple[Claims | None, str]:
    """The claims of a platform token, and what to say if they admit nobody."""
    if not authorization:
        return None, "missing Authorization header"
    if not (sent := bearer(authorization)):
        return None, "expected Bearer token"
    token = await tokens.verify(sent)
    return token.claims if token and token.platform else None, INVALID_TOKEN


def may_write(claims: Claims | None) -> bool:
    return claims is not None and not claims.roles.isdisjoint((MANAGER, BILLING))


def is_operator(claims: Claims | None) -> bool:
    return claims is not None and not claims.roles.isdisjoint((MANAGER, MONITORING, BILLING))
