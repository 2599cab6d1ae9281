"""Serving a page, and its content security policy."""

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tollhouse.pages import PageFiles


async def test_a_page_gets_its_own_files_the_shared_ones_and_the_origin_that_it_names():
    app = web.Application()
    files = PageFiles("tollhouse.explorer")
    files.add_to(app)
    for url in ("https://earlier.example", "https://id.example:8443/token;a?b"):
        files.let_fetch(url)
    async with TestClient(TestServer(app)) as client:
        for path, media in [("/", "text/html"), ("/shared/dom.js", "text/javascript")]:
            assert (await client.get(path)).content_type == media
        missing = await client.get("/shared/files.py")
    policy = missing.headers["Content-Security-Policy"]
    assert missing.status == 404
    assert "connect-src 'self' https://id.example:8443;" in policy
    assert "form-action 'none';" in policy
