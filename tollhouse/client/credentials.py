"""A call's tokens, and the payer whom they name."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping

import jwt

from tollhouse.client.errors import BadRequest

Token = str | Callable[[], str | Awaitable[str]]


async def authorization_line(source: Token | None) -> bytes:
    token = source() if callable(source) else source
    if not isinstance(token, str | None):
        token = await token if inspect.isawaitable(token) else None
    if not token:
        return b""
    if not (token := token.strip()).isascii() or not token.isprintable():
        raise BadRequest("the token has a character that no token has")
    return b"Authorization: Bearer %s\r\n" % token.encode()


def payer_of(authorization: bytes, headers: Mapping[str, str] | None) -> Hashable:
    """Whom a call's tokens name. A key is one payer's: under it, another would be charged anew."""
    own = {name.lower(): value for name, value in credentials_in(headers).items()}
    sent = {"authorization": authorization.decode()} | own
    return tuple((name, _subject(value)) for name, value in sent.items())


def credentials_in(headers: Mapping[str, str] | None) -> dict[str, str]:
    names = ("authorization", "x-app-auth")
    return {name: value for name, value in (headers or {}).items() if name.lower() in names}


@functools.lru_cache(maxsize=64)
def _subject(credential: str) -> str:
    """The same for a renewed token. The manager verifies it; we only tell payers apart."""
    token = credential.strip().rpartition(" ")[2]
    try:
        claims = jwt.decode(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError):
        return token
    return repr((claims.get("iss"), claims.get("sub")))
