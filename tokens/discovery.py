"""Asks an issuer where its keys and endpoints are."""

from typing import TypeVar

import aiohttp
import msgspec

from tollhouse.tokens.errors import Unusable
from tollhouse.wire.sizes import MIB


class Metadata(msgspec.Struct, frozen=True):
    """Each reader adds the fields that it needs, so that no other field can stop it."""

    issuer: str


Document = TypeVar("Document")
Wanted = TypeVar("Wanted", bound=Metadata)


async def discover(session: aiohttp.ClientSession, issuer: str, shape: type[Wanted]) -> Wanted:
    """Raises Unusable."""
    url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
    found = await fetch(session, url, shape)
    if found.issuer != issuer:  # OpenID Connect Discovery 1.0, section 4.3
        raise Unusable(f'it calls itself "{found.issuer}"; the issuer must be named exactly so')
    return found


async def fetch(session: aiohttp.ClientSession, url: str, shape: type[Document]) -> Document:
    """Raises Unusable."""
    try:
        async with session.get(url, allow_redirects=False) as response:
            if response.status != 200:
                raise Unusable(f"{url} answered {response.status}")
            return msgspec.json.decode(await read_limited(response), type=shape)
    except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
        raise Unusable(str(error) or "timed out") from None


async def read_limited(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > MIB:
            raise Unusable(f"{response.url} sent more than 1 MiB")
    return body
