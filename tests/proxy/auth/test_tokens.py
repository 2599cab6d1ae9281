"""What a stranger's token can cost."""

import pytest

from tollhouse.proxy.auth.tokens import Tokens
from tollhouse.proxy.config.settings import Auth
from tollhouse.tokens import signatures


@pytest.mark.parametrize(
    "token",
    [b"." * 30_000, b"e30" + b".e" + b"A" * 11 + b".eAAAAAAAAAAA" * 2300, b"e" * 30_000 + b".e.e"],
    ids=["dots", "segments", "header"],
)
async def test_a_misshapen_one_is_never_decoded(monkeypatch, token):
    tokens = Tokens(Auth("https://id.example"), 10, refresh=None, find_api_key=None)
    monkeypatch.setattr(signatures, "jwt", None)
    monkeypatch.setattr(signatures, "_jws", None)
    assert await tokens.verify(token) is None
    assert tokens.must_withhold(token) == (token.count(b".eA") > 1)
