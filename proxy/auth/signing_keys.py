"""Fetches the keys of the token issuer and the wallet provider. Runs in the hub."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
import msgspec

from tollhouse.proxy.config.file import key_url_problem
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.messages import Jwks
from tollhouse.wire.sizes import MIB

_LEAST_GAP_SECONDS = 10  # so that tokens with random key ids cannot flood the issuer
_GAP_WITHOUT_KEYS_SECONDS = 1  # the issuer may simply have started after us
_FETCH_SECONDS = 5
_STALE_SECONDS = 3600  # how long keys outlive their refresh while the issuer is down


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: Jwks


class _Unusable(Exception):
    pass


class KeySource:
    """Keeps one key set fresh, and calls `changed` when it differs."""

    def __init__(
        self,
        url: str,
        changed: Callable[[], None],
        *,
        discover: bool,
        fresh_seconds: float,
        development: bool,
    ) -> None:
        self.keys: Jwks = []
        self._url = url
        self._changed = changed
        self._discover = discover
        self._fresh_seconds = fresh_seconds
        self._development = development
        self._fetch: asyncio.Task[None] | None = None
        self._next_allowed = 0.0
        self._fresh_until = 0.0

    async def keep_fresh(self) -> None:
        while True:
            if time.monotonic() >= self._fresh_until:
                await self.refresh()
            await asyncio.sleep(_LEAST_GAP_SECONDS)

    async def refresh(self) -> None:
        """Fetches the keys, unless that was done too recently."""
        if self._fetch is None or (self._fetch.done() and time.monotonic() >= self._next_allowed):
            self._fetch = asyncio.create_task(self._update())
        await asyncio.shield(self._fetch)

    async def _update(self) -> None:
        keys = self.keys
        try:
            keys = await self._download()
            self._fresh_until = time.monotonic() + self._fresh_seconds
            gap = _LEAST_GAP_SECONDS
        except (aiohttp.ClientError, OSError, ValueError, RecursionError, _Unusable) as error:
            log("signing_keys_unavailable", url=self._url, error=str(error) or "timed out")
            gap = _LEAST_GAP_SECONDS if self._fresh_until else _GAP_WITHOUT_KEYS_SECONDS
            if time.monotonic() > self._fresh_until + _STALE_SECONDS:
                keys = []
        self._next_allowed = time.monotonic() + gap
        if keys != self.keys:
            self.keys = keys
            self._changed()

    async def _download(self) -> Jwks:
        async with asyncio.timeout(_FETCH_SECONDS), aiohttp.ClientSession() as session:
            url = self._url
            if self._discover:
                body = await _get(session, f"{url.rstrip('/')}/.well-known/openid-configuration")
                found = msgspec.json.decode(body, type=_Discovery)
                # OpenID Connect Discovery 1.0, section 4.3.
                if found.issuer != url:
                    raise _Unusable(f'it calls itself "{found.issuer}"; `auth.issuer` must match')
                url = found.jwks_uri
                if problem := key_url_problem(url, development=self._development):
                    raise _Unusable(f"its jwks_uri {problem}")
            return msgspec.json.decode(await _get(session, url), type=_KeySet).keys


async def _get(session: aiohttp.ClientSession, url: str) -> bytes:
    async with session.get(url, allow_redirects=False) as response:
        if response.status != 200:
            raise _Unusable(f"{url} answered {response.status}")
        body = b""
        async for piece in response.content.iter_any():
            body += piece
            if len(body) > MIB:
                raise _Unusable(f"{url} sent more than 1 MiB")
        return body
