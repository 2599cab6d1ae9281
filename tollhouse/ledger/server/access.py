"""Who may call an operation."""

from aiohttp import web

from tollhouse.ledger.server.operations import Access
from tollhouse.ledger.server.problems import Problem, bad_request
from tollhouse.tokens.checker import Checker
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.roles import BILLING


async def admit(request: web.Request, access: Access, checker: Checker) -> str:
    """The subject. Only the platform's own tokens name one: a leaked key must not make keys."""
    if len(request.headers.getall("Authorization", [])) > 1:
        raise bad_request("send one Authorization header")
    try:
        identity = await checker.identify(request.headers.get("Authorization"))
    except BadToken as error:
        raise Problem(401, "bad_token", str(error), {"WWW-Authenticate": "Bearer"}) from None
    if access is Access.BILLING and BILLING not in identity.roles:
        raise Problem(403, "role_missing", f"this needs the role {BILLING}")
    if access is Access.PAYING and not identity.may_pay:
        raise Problem(403, "scope_missing", "a key pays, so making one needs the scope for paying")
    return identity.subject
