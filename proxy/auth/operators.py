"""Who is calling the management API."""

from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.core.caller import Claims
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.identity import required_bearer
from tollhouse.tokens.roles import BILLING, MANAGER, MONITORING
from tollhouse.wire.api_keys import MUCH_OF_A_SECRET

_NO_ROLE = f"the token lacks a role: it has none of {MANAGER}, {MONITORING} and {BILLING}"


async def identify_operator(
    authorization: str | bytes | None, tokens: Tokens
) -> tuple[Claims | None, str]:
    """The claims of a platform token, and what to say if they admit nobody."""
    try:
        if MUCH_OF_A_SECRET.match(sent := required_bearer(authorization)):
            return None, "an API key carries no role"
        token = await tokens.check(sent)
    except BadToken as error:
        return None, str(error)
    return (token.claims, _NO_ROLE) if token.platform else (None, tokens.wrong_audience)


def may_write(claims: Claims | None) -> bool:
    return claims is not None and not claims.roles.isdisjoint((MANAGER, BILLING))


def is_operator(claims: Claims | None) -> bool:
    return claims is not None and not claims.roles.isdisjoint((MANAGER, MONITORING, BILLING))
