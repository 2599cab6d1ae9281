"""Serves the account page, and tells it how to sign in at the issuer."""

import asyncio
import logging
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp import web

from tollhouse.ledger.server.problems import Problem, json_answer, try_later
from tollhouse.pages import PageFiles
from tollhouse.tokens.discovery import Metadata, discover
from tollhouse.tokens.errors import Unusable
from tollhouse.tokens.urls import url_problem

log = logging.getLogger(__name__)

_FETCH_SECONDS = 5
_RETRY_SECONDS = 2
_FRESH_SECONDS = 600


@dataclass(frozen=True, slots=True)
class PageClient:
    """The page, as the issuer knows it: a public client whose redirect URI is the page's URL."""

    client_id: str
    parameters: dict[str, str] = field(default_factory=dict)  # of the authorization request


class _Endpoints(Metadata, frozen=True):
    authorization_endpoint: str
    token_endpoint: str
    end_session_endpoint: str | None = None
    authorization_response_iss_parameter_supported: bool = False


class SignIn:
    def __init__(self, issuer: str, client: PageClient | None) -> None:
        self._issuer = issuer
        self._client = client
        self._endpoints: _Endpoints | None = None
        self._asked = asyncio.Event()
        self._files = PageFiles(f"{__package__}.page")

    def add_to(self, app: web.Application) -> None:
        self._files.add_to(app)
        app.router.add_get("/sign-in.json", self._settings)

    async def keep_fresh(self) -> None:
        """On a timer of its own, so that no stranger can make us call the issuer."""
        while self._client:
            try:
                self._endpoints = await self._discover()
            except Unusable as error:
                if not self._asked.is_set():
                    log.warning("the page cannot sign in at %s: %s", self._issuer, error)
            self._asked.set()
            await asyncio.sleep(_FRESH_SECONDS if self._endpoints else _RETRY_SECONDS)

    async def _discover(self) -> _Endpoints:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_FETCH_SECONDS)) as session:
            found = await discover(session, self._issuer, _Endpoints)
        for name in ("authorization_endpoint", "token_endpoint", "end_session_endpoint"):
            if (url := getattr(found, name)) is not None and (problem := url_problem(url)):
                raise Unusable(f"its {name} {problem}")
        try:
            self._files.let_fetch(found.token_endpoint)  # Cognito's, for one, is on another host
        except ValueError as error:
            raise Unusable(f"its token_endpoint cannot be used: {error}") from None
        return found

    async def _settings(self, _request: web.Request) -> web.Response:
        if self._client is None:
            raise Problem(404, "not_found", "this ledger was started without --page-client-id")
        await self._asked.wait()
        if self._endpoints is None:
            raise try_later(503, "unavailable", "the ledger cannot reach or use its issuer")
        return json_answer(msgspec.to_builtins(self._endpoints) | msgspec.to_builtins(self._client))
