"""The authorization code flow with PKCE, for pages on this machine."""

import re
import secrets
from collections.abc import Callable

from aiohttp import web
from yarl import URL

from tollhouse.attestation.encoding import b64u, sha256
from tollhouse.pages import PageFiles

_LOCAL = re.compile(r"https?://(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?/\S*")
_ASKED = ("subject", "redirect_uri", "code_challenge", "state")
_MOST_CODES = 1000


class CodeFlow:
    def __init__(self, issuer: str, token_for: Callable[[str], str]) -> None:
        self._issuer = issuer
        self._token_for = token_for
        self._codes: dict[str, tuple[str, str]] = {}  # the subject, and the challenge
        self.metadata = {
            "authorization_endpoint": f"{issuer}/index.html",
            "token_endpoint": f"{issuer}/redeem",
        }

    def add_to(self, app: web.Application) -> None:
        PageFiles(__package__).add_to(app)
        app.router.add_get("/choose", self._choose)
        app.router.add_post("/redeem", self._redeem)

    async def _choose(self, request: web.Request) -> web.Response:
        subject, back, challenge, state = (request.query.get(name, "") for name in _ASKED)
        if not (subject and challenge and _LOCAL.fullmatch(back)):
            raise web.HTTPBadRequest(text="Start from a page on this machine that uses PKCE.")
        if len(self._codes) >= _MOST_CODES:
            del self._codes[next(iter(self._codes))]
        code = secrets.token_urlsafe()
        self._codes[code] = subject, challenge
        raise web.HTTPSeeOther(URL(back).update_query(code=code, state=state, iss=self._issuer))

    async def _redeem(self, request: web.Request) -> web.Response:
        form = await request.post()
        subject, challenge = self._codes.pop(str(form.get("code")), ("", ""))
        digest = sha256(str(form.get("code_verifier")).encode())
        any_page = {"Access-Control-Allow-Origin": "*"}
        if b64u(digest) != challenge:
            return web.json_response({"error": "invalid_grant"}, status=400, headers=any_page)
        granted = {"access_token": self._token_for(subject), "token_type": "Bearer"}
        return web.json_response(granted, headers=any_page)
