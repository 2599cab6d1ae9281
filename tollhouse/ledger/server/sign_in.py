"""Serves the account page, and tells it how to sign in at the issuer."""

import asyncio
import logging
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from tollhouse.ledger.server.problems import Problem, json_answer, try_later
from tollhouse.pages import PageFiles
from tollhouse.tokens.discovery import fetch
from tollhouse.tokens.errors import Unusable
from tollhouse.tokens.urls import url_problem

log = logging.getLogger(__name__)

_FETCH_SECONDS = 5
_RETRY_SECONDS = 2
_FRESH_SECONDS = 600
_POLICY = "Content-Security-Policy"


@dataclass(frozen=True, slots=True)
class PageClient:
    """The page, as the issuer knows it: a public client whose redirect URI is the page's URL."""

    client_id: str
    parameters: dict[str, str] = field(default_factory=dict)  # of the authorization request


class _Endpoints(msgspec.Struct):
    issuer: str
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

    def add_to(self, app: web.Application) -> None:
        PageFiles(f"{__package__}.page").add_to(app)
        app.on_response_prepare.append(self._let_the_page_fetch_tokens)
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
        url = f"{self._issuer.rstrip('/')}/.well-known/openid-configuration"
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_FETCH_SECONDS)) as session:
            found = await fetch(session, url, _Endpoints)
        if found.issuer != self._issuer:
            raise Unusable(f"it calls itself {found.issuer!r}")
        for name in ("authorization_endpoint", "token_endpoint", "end_session_endpoint"):
            if (url := getattr(found, name)) is not None and (problem := url_problem(url)):
                raise Unusable(f"its {name} {problem}")
        return found

    async def _settings(self, _request: web.Request) -> web.Response:
        if self._client is None:
            raise Problem(404, "not_found", "this ledger was started without --page-client-id")
        await self._asked.wait()
        if self._endpoints is None:
            raise try_later(503, "unavailable", "the ledger cannot reach or use its issuer")
        return json_answer(msgspec.to_builtins(self._endpoints) | msgspec.to_builtins(self._client))

    async def _let_the_page_fetch_tokens(
        self, _request: web.Request, response: web.StreamResponse
    ) -> None:
        """Only discovery tells where: Cognito's tokens, for one, come from another host."""
        if self._endpoints:
            source = f"connect-src {URL(self._endpoints.token_endpoint).origin()}"
            response.headers[_POLICY] = response.headers[_POLICY].replace("connect-src", source)
