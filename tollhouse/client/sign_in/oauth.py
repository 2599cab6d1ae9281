"""The requests to an issuer. oauthlib writes and reads OAuth's messages; aiohttp carries them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any
from urllib.parse import quote_plus

import aiohttp
import msgspec
from msgspec import Meta
from oauthlib.common import add_params_to_qs
from oauthlib.oauth2 import BackendApplicationClient, DeviceClient, OAuth2Error
from oauthlib.oauth2.rfc6749.errors import raise_from_error

from tollhouse.client.sign_in.grants import Grant, Registration, SignInFailed
from tollhouse.tokens.discovery import Metadata, discover, read_limited
from tollhouse.tokens.errors import Unusable
from tollhouse.tokens.urls import url_problem

_REQUEST_SECONDS = 10
_RENEW_AHEAD_SECONDS = 60
_SLOW_DOWN_SECONDS = 5  # RFC 8628, section 3.5
_FORM = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}


class DeviceCode(msgspec.Struct):
    device_code: str
    user_code: str
    verification_uri: str
    expires_in: float
    verification_uri_complete: str | None = None
    interval: float = 5


class _Endpoints(Metadata, frozen=True):
    token_endpoint: str | None = None
    device_authorization_endpoint: str | None = None
    revocation_endpoint: str | None = None


class _Granted(msgspec.Struct):
    access_token: Annotated[str, Meta(min_length=1)]
    expires_in: Annotated[float, Meta(ge=0, le=2**53)] = 300  # an issuer need not say
    refresh_token: str | None = None


class _Unreachable(Unusable):
    pass


class Issuer:
    def __init__(self, session: aiohttp.ClientSession, found: _Endpoints, us: Registration) -> None:
        self._session = session
        self._found = found
        self._us = us
        self._device = DeviceClient(us.client_id)
        self._target: dict[str, Any] = {"resource": us.resource, "audience": us.audience}

    async def by_device(self, show: Callable[[DeviceCode], None]) -> Grant:
        """RFC 8628. `show` tells the user where to approve."""
        asked = _form(scope=self._us.scope, **self._target)
        answer = await self._post("device_authorization_endpoint", asked)
        code = msgspec.json.decode(answer, type=DeviceCode, strict=False)
        show(code)
        poll = self._device.prepare_request_body(code.device_code, resource=self._us.resource)
        interval, deadline = max(1, code.interval), time.monotonic() + code.expires_in
        while time.monotonic() + interval < deadline:
            await asyncio.sleep(interval)
            try:
                return await self._grant(poll)
            except _Unreachable:
                interval += _SLOW_DOWN_SECONDS
            except OAuth2Error as error:
                if error.error == "slow_down":
                    interval += _SLOW_DOWN_SECONDS
                elif error.error != "authorization_pending":
                    raise
        raise Unusable("the code expired before it was approved")

    async def by_client_credentials(self) -> Grant:
        client = BackendApplicationClient(self._us.client_id)
        return await self._grant(client.prepare_request_body(scope=self._us.scope, **self._target))

    async def by_refresh_token(self, token: str) -> Grant:
        body = self._device.prepare_refresh_body(refresh_token=token, resource=self._us.resource)
        return await self._grant(body, token)

    async def revoke(self, refresh_token: str) -> None:
        """RFC 7009."""
        body = _form(token=refresh_token, token_type_hint="refresh_token")
        await self._post("revocation_endpoint", body)

    async def _grant(self, body: str, refresh_token: str | None = None) -> Grant:
        asked_at = time.time()
        answer = await self._post("token_endpoint", body)
        granted = msgspec.json.decode(answer, type=_Granted, strict=False)
        expires_at = asked_at + granted.expires_in
        renew_at = expires_at - min(_RENEW_AHEAD_SECONDS, granted.expires_in / 2)
        refresh_token = granted.refresh_token or refresh_token  # not every issuer rotates them
        return Grant(granted.access_token, renew_at, expires_at, refresh_token)

    async def _post(self, endpoint: str, body: str) -> bytes:
        us, headers = self._us, dict(_FORM)
        if not (url := getattr(self._found, endpoint)):
            raise Unusable(f"it has no {endpoint}")
        if problem := url_problem(url):
            raise Unusable(f"its {endpoint} {problem}")
        if us.client_secret and us.auth_method == "client_secret_basic":
            pair = quote_plus(us.client_id), quote_plus(us.client_secret)  # RFC 6749, section 2.3.1
            headers["Authorization"] = aiohttp.encode_basic_auth(*pair)
        else:
            body = _form(body, client_id=us.client_id, client_secret=us.client_secret)
        try:
            request = self._session.post(url, data=body, headers=headers, allow_redirects=False)
            async with request as response:
                answer = await read_limited(response)
        except (aiohttp.ClientError, OSError) as error:
            raise _Unreachable(str(error) or "timed out") from None
        if response.status == 200:
            return answer
        if 400 <= response.status < 500 and response.content_type == "application/json":
            said = msgspec.json.decode(answer, type=dict)
            raise_from_error(str(said.get("error", response.status)), said)
        raise _Unreachable(f"{url} answered {response.status}")


def _form(body: str = "", **fields: str | None) -> str:
    return str(add_params_to_qs(body, {name: value for name, value in fields.items() if value}))


@asynccontextmanager
async def reach(us: Registration) -> AsyncIterator[Issuer]:
    """Any failure of the issuer's, also within the block, is raised as SignInFailed."""
    if problem := url_problem(us.issuer):
        raise SignInFailed(f"the issuer {problem}")
    timeout = aiohttp.ClientTimeout(_REQUEST_SECONDS)
    try:
        async with aiohttp.ClientSession(timeout=timeout) as session:
            yield Issuer(session, await discover(session, us.issuer, _Endpoints), us)
    except OAuth2Error as error:
        detail = f" ({error.description})" if error.description else ""
        raise SignInFailed(f"{us.issuer} refused: {error.error}{detail}") from None
    except (Unusable, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SignInFailed(f"cannot use the issuer {us.issuer}: {error}") from None
