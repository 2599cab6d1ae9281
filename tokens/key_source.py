"""Fetches the keys of a token issuer or a wallet provider, and keeps them fresh."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

import aiohttp
import msgspec

from tollhouse.tokens.discovery import Metadata, discover, fetch
from tollhouse.tokens.errors import Unusable
from tollhouse.tokens.signatures import Jwks, read_key, signs
from tollhouse.tokens.urls import url_problem

_LEAST_GAP_SECONDS = 10  # so that tokens with random key ids cannot flood the issuer
_GAP_WITHOUT_KEYS_SECONDS = 1  # the issuer may simply have started after us
_FETCH_SECONDS = 5
_STALE_SECONDS = 3600  # how long keys outlive their refresh while the issuer is down


class Log(Protocol):
    def __call__(self, event: str, **fields: object) -> None: ...


class _KeysAt(Metadata, frozen=True):
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: Jwks


class KeySource:
    """Keeps one key set fresh, and calls `changed` when it differs."""

    def __init__(
        self,
        url: str,
        changed: Callable[[], None],
        log: Log,
        *,
        discover: bool = True,  # otherwise `url` is that of the keys themselves
        fresh_seconds: float = 300,
        development: bool,
    ) -> None:
        self.keys: Jwks = []
        self._url = url
        self._changed = changed
        self._log = log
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
        except (Unusable, TimeoutError) as error:
            self._log("signing_keys_unavailable", url=self._url, error=str(error) or "timed out")
            gap = _LEAST_GAP_SECONDS if self._fresh_until else _GAP_WITHOUT_KEYS_SECONDS
            if time.monotonic() > self._fresh_until + _STALE_SECONDS:
                keys = []
        self._next_allowed = time.monotonic() + gap
        if keys != self.keys:
            self.keys = keys
            self._changed()
            self._log_unusable()

    def _log_unusable(self) -> None:
        for jwk in filter(signs, self.keys):
            try:
                read_key(jwk)
            except Unusable as error:
                named = {name: jwk[name] for name in ("kid", "kty", "crv", "alg") if name in jwk}
                self._log("signing_key_unusable", url=self._url, error=str(error), **named)

    async def _download(self) -> Jwks:
        async with asyncio.timeout(_FETCH_SECONDS), aiohttp.ClientSession() as session:
            url = self._url
            if self._discover:
                url = (await discover(session, url, _KeysAt)).jwks_uri
                if problem := url_problem(url, development=self._development):
                    raise Unusable(f"its jwks_uri {problem}")
            return (await fetch(session, url, _KeySet)).keys
