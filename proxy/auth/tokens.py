"""Remembers verified tokens and API keys, and recognises those that an app must not see."""

import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from tollhouse.proxy.auth.mcp_audiences import OWN_PATH_SCOPE, could_be_endpoint, mcp_hosts
from tollhouse.proxy.config.settings import Auth
from tollhouse.proxy.core.caller import Claims, KeyFault
from tollhouse.proxy.core.messages import ApiKey
from tollhouse.proxy.core.together import Together
from tollhouse.tokens.errors import BadToken
from tollhouse.tokens.identity import (
    Identity,
    audiences,
    identify,
    is_for_platform,
    is_subject,
    wrong_audience,
)
from tollhouse.tokens.roles import has_scope
from tollhouse.tokens.signatures import Jwks, KeySet, claims_in
from tollhouse.wire.api_keys import MUCH_OF_A_SECRET, hash_of
from tollhouse.wire.sizes import KIB

_PLATFORM_AUDIENCES = ("privasys-platform", "privasys-platform-test")
_MOST_SEGMENTS = 16  # in a value that is looked through for tokens
_SEGMENT = re.compile(rb"\.(e[A-Za-z0-9_-]{10,})")  # base64url of JSON, after a dot
_MAX_CACHED_TOKEN_BYTES = 4 * KIB
# Anyone can make up API keys, and every keyed call waits for the hub, which has to look them up.
_LOOKUP_GAP_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Token:
    """A verified token. One that is neither a platform nor a tool token is the app's own affair."""

    claims: Claims
    expires: float
    platform: bool
    tool_of: str | None  # for a tool token, the app's id
    via: str  # for a tool token, the client that acts for the subject
    withheld: bool
    cannot_pay: str  # why, if it lacks the scope that paying needs
    api_key: ApiKey | None = None  # if it is one. It is then neither a platform nor a tool token.
    mcp_hosts: tuple[str, ...] = ()  # of the apps at whose MCP endpoints it is good


class BadKey(BadToken):
    def __init__(self, fault: KeyFault) -> None:
        super().__init__("the API key names nobody")
        self.fault = fault


class Tokens:
    def __init__(
        self,
        auth: Auth,
        capacity: int,
        refresh: Callable[[], Awaitable[None]],
        find_api_keys: Callable[[list[str]], Awaitable[list[ApiKey | None]]],
    ) -> None:
        self.keys = KeySet(refresh)
        self.wrong_audience = wrong_audience(auth)
        self._scope = auth.pay_scope or OWN_PATH_SCOPE
        self._lacks_scope = f"the token lacks the scope {self._scope}, which paying needs"
        self._auth = auth
        self._capacity = capacity
        self._api_keys = Together(find_api_keys, _LOOKUP_GAP_SECONDS)
        self._verified: dict[bytes, Token] = {}
        self._forgettings = 0
        self._server_paths: dict[str, str] = {}

    def replace_keys(self, jwks: Jwks) -> None:
        self.keys.replace(jwks)
        self._verified.clear()  # the key that signed one may have been withdrawn

    def replace_mcp_servers(self, paths_by_host: dict[str, str]) -> None:
        if paths_by_host != self._server_paths:
            self._server_paths = paths_by_host
            self._verified.clear()

    def forget_api_keys(self) -> None:
        self._forgettings += 1
        self._verified = {sent: each for sent, each in self._verified.items() if not each.api_key}

    def remembered(self, authorization: bytes) -> Token | None:
        """By the usual spelling of a whole header, which is then never taken apart."""
        found = self._verified.get(authorization)
        return found if found and time.time() < found.expires else None

    async def verify(self, token: bytes) -> Token | None:
        """None for any token that is not good: it simply names nobody."""
        try:
            return await self.check(token)
        except BadToken:
            return None

    async def check(self, token: bytes) -> Token:
        """Raises BadToken."""
        if found := self.remembered(authorization := b"Bearer " + token):
            return found
        forgettings = self._forgettings
        if MUCH_OF_A_SECRET.match(token):
            found = _as_token(await self._api_keys.ask(hash_of(token)))
        else:
            found = self._judge(await identify(token, self.keys, self._auth))
        if len(token) <= _MAX_CACHED_TOKEN_BYTES and forgettings == self._forgettings:
            if len(self._verified) >= self._capacity:
                # The older half goes at once: evicting from the front of a dict one by one is slow.
                kept = list(self._verified.items())[(self._capacity + 1) // 2 :]
                self._verified = dict(kept)
            self._verified[authorization] = found
        return found

    def _judge(self, identity: Identity) -> Token:
        claims = identity.claims
        named = audiences(claims)
        via = _acting_client(claims)
        tool = (
            len(named) == 1
            and named[0].startswith("app:")
            and claims.get("typ") == "at+jwt"
            and is_subject(via)
            and not identity.roles
        )
        hosts = self.mcp_hosts_in(claims)
        for_own_path = not identity.platform and hosts != mcp_hosts(named, {})
        may_pay = has_scope(claims, self._scope) if for_own_path else identity.may_pay
        return Token(
            Claims(identity.subject, identity.roles, claims.get("containers", msgspec.UNSET)),
            identity.expires,
            identity.platform,
            tool_of=named[0].removeprefix("app:") if tool else None,
            via=str(via) if tool else "",
            withheld=self._spends(claims),
            cannot_pay="" if may_pay else self._lacks_scope,
            mcp_hosts=hosts,
        )

    def mcp_hosts_in(self, claims: dict[str, Any]) -> tuple[str, ...]:
        ours = claims.get("iss") == self._auth.issuer
        return mcp_hosts(audiences(claims), self._server_paths) if ours else ()

    def must_withhold(self, header_value: bytes) -> bool:
        """Whether the value holds a token that an app could spend, valid just now or not."""
        if MUCH_OF_A_SECRET.search(header_value):
            return True
        segments = _SEGMENT.findall(header_value)
        return len(segments) > _MOST_SEGMENTS or any(map(self._spends, map(claims_in, segments)))

    def _spends(self, claims: dict[str, Any]) -> bool:
        named = audiences(claims)
        ours = claims.get("iss") == self._auth.issuer
        return (
            "vault_op" in claims
            or any(name in named for name in (self._auth.audience, *_PLATFORM_AUDIENCES))
            or ("act" in claims and any(name.startswith("app:") for name in named))
            or (ours and is_for_platform(claims, self._auth))
            or (ours and has_scope(claims, self._scope) and could_be_endpoint(named))
            or bool(self.mcp_hosts_in(claims))
        )


def _as_token(key: ApiKey | None) -> Token:
    if key is None or time.time() >= key.expires:
        raise BadKey("key_expired" if key else "key_unknown")
    claims = Claims(key.subject, frozenset())
    return Token(claims, key.expires, False, None, "", withheld=True, cannot_pay="", api_key=key)


def _acting_client(claims: dict[str, Any]) -> object:
    actor = claims.get("act")
    return actor.get("client_id") if isinstance(actor, dict) else None
