"""What a stranger's token can cost."""

import asyncio

import pytest

from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.config.settings import Auth
from tollhouse.tokens import signatures
from tollhouse.wire.api_keys import new_secret


@pytest.mark.parametrize(
    "token",
    [b"." * 30_000, b"e30" + b".e" + b"A" * 11 + b".eAAAAAAAAAAA" * 2300, b"e" * 30_000 + b".e.e"],
    ids=["dots", "segments", "header"],
)
async def test_a_misshapen_one_is_never_decoded(monkeypatch, token):
    tokens = Tokens(Auth("https://id.example"), 10, refresh=None, find_api_keys=None)
    monkeypatch.setattr(signatures, "jwt", None)
    monkeypatch.setattr(signatures, "_jws", None)
    assert await tokens.verify(token) is None
    assert tokens.must_withhold(token) == (token.count(b".eA") > 1)


async def test_however_many_keys_are_made_up_the_hub_is_asked_only_so_often():
    asked, clock = [], asyncio.get_running_loop().time

    async def find(hashes):
        asked.append(len(hashes))
        return [None] * len(hashes)

    async def guess():
        for _ in range(10):
            assert await tokens.verify(new_secret().encode()) is None

    tokens, began = Tokens(Auth("https://id.example"), 10, None, find), clock()
    await asyncio.gather(*(guess() for _ in range(50)))
    assert sum(asked) == 500 and len(asked) <= 1 + (clock() - began) / 0.015
