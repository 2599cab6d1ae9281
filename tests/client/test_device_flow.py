"""What issuers other than oidc-provider do during a device flow, from a scripted one."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tollhouse import SignInFailed
from tollhouse.client.sign_in import oauth
from tollhouse.client.sign_in.grants import Registration

CODE = {"device_code": "d", "user_code": "u", "verification_uri": "v", "expires_in": "900"}
GRANTED = {"access_token": "token", "expires_in": "3600", "token_type": "Bearer"}


@pytest.fixture
def pauses(monkeypatch):
    asked, sleep = [], asyncio.sleep

    async def note(seconds):
        if seconds:
            asked.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return asked


async def log_in(*answers, code=CODE, **found):
    script = iter([web.json_response(code), *answers])

    async def answer(request):
        if request.method == "POST":
            return next(script)
        names = ("issuer", "jwks_uri", "token_endpoint", "device_authorization_endpoint")
        return web.json_response(dict.fromkeys(names, str(request.url.origin())) | found)

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(application) as server:
        us = Registration(str(server.make_url("").origin()), "tollhouse")
        async with oauth.reach(us) as issuer:
            return await issuer.by_device(lambda _code: None)


async def test_polling_slows_down_when_told_to_and_outlasts_an_outage(pauses):
    grant = await log_in(
        web.json_response({"error": "authorization_pending"}, status=403),
        web.json_response({"error": "slow_down"}, status=429),
        web.Response(status=502, text="<h1>Bad gateway</h1>"),
        web.json_response(GRANTED),
    )
    assert pauses[:4] == [5, 5, 10, 15]
    assert (grant.access_token, round(grant.expires_at - grant.renew_at)) == ("token", 60)


@pytest.mark.parametrize(
    ("answer", "more", "said"),
    [
        ({}, {}, "missing required field `access_token`"),
        (GRANTED | {"expires_in": "soon"}, {}, "expires_in"),
        (GRANTED | {"padding": "x" * 2**20}, {}, "more than 1 MiB"),
        (GRANTED, {"code": CODE | {"expires_in": 1}}, "the code expired"),
        (GRANTED, {"device_authorization_endpoint": None}, "no device_authorization_endpoint"),
        (GRANTED, {"token_endpoint": "http://id.example/token"}, "token_endpoint must use https"),
    ],
)
async def test_a_fault_is_named(pauses, answer, more, said):
    with pytest.raises(SignInFailed, match=said):
        await log_in(web.json_response(answer), **more)
