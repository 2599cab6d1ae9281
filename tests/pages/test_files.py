"""Serving a page, and its content security policy."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tollhouse.pages import PageFiles


async def test_a_page_gets_its_own_files_the_shared_ones_and_the_origins_that_it_names():
    app = web.Application()
    PageFiles("tollhouse.explorer", connect=["https://id.example:8443"]).add_to(app)
    async with TestClient(TestServer(app)) as client:
        for path, media in [("/", "text/html"), ("/shared/dom.js", "text/javascript")]:
            assert (await client.get(path)).content_type == media
        missing = await client.get("/shared/files.py")
    policy = missing.headers["Content-Security-Policy"]
    assert missing.status == 404
    assert "connect-src 'self' https://id.example:8443;" in policy
    assert "form-action 'none';" in policy


@pytest.mark.parametrize("origin", ["*", "https://a.example; script-src *", "https://a.example/x"])
def test_only_an_origin_enters_the_policy(origin):
    with pytest.raises(ValueError, match="not an origin"):
        PageFiles("tollhouse.explorer", forms=[origin])
