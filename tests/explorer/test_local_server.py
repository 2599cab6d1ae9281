"""Who may use the Explorer's token, and for what."""

import http.client
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from aiohttp import ClientSession, WSServerHandshakeError

from tests.support.manager import eventually


@pytest.fixture(scope="module")
def link(explore, module_manager):
    return urlsplit(explore(module_manager))


def send(link, method, path, document=None, headers=None):
    given = {"Authorization": f"Bearer {link.fragment}"} | (headers or {})
    connection = http.client.HTTPConnection(link.netloc, timeout=30)
    body = document and json.dumps(document)
    connection.request(method, path, body, {k: v for k, v in given.items() if v is not None})
    with connection.getresponse() as response:
        return response, response.read()


async def first_news(link, secret, **options):
    url, protocols = f"http://{link.netloc}/api/news", ["tollhouse", secret]
    async with ClientSession() as http, http.ws_connect(url, protocols=protocols, **options) as tab:
        return await tab.receive_json()


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": None},
        {"Authorization": "Bearer guess"},
        {"Authorization": "Bearer \xe9"},
        {"Host": "other.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
async def test_only_its_own_page_is_answered(manager, link, headers):
    edition = (await first_news(link, link.fragment))["edition"]
    order = {"edition": edition, "tool": 0, "arguments": "{}", "approved": 5000}
    assert send(link, "POST", "/api/check", order)[0].status == 200
    for path in ("/api/check", "/api/calls"):
        assert send(link, "POST", path, order, headers)[0].status == 403
    assert send(link, "GET", "/api/calls/1/answer", headers=headers)[0].status == 403
    assert not manager.app.requests


async def test_the_news_needs_the_secret_and_holds_no_token(manager, link):
    for secret, origin in [("guess", None), (link.fragment, "http://127.0.0.1:1")]:
        with pytest.raises(WSServerHandshakeError, match="403"):
            await first_news(link, secret, origin=origin)
    news = await first_news(link, link.fragment)
    assert news["has_token"] and (manager.folder / "token").read_text() not in str(news)


def test_it_listens_on_loopback_and_gives_away_no_secret(manager, link):
    port = f":{link.port:04X}"
    rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
    assert {row[1] for row in rows if row[1].endswith(port)} == {f"0100007F{port}"}
    page, html = send(link, "GET", "/", headers={"Authorization": None})
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert page.status == 200 and link.fragment.encode() not in html
    for path in ("/server.py", "/..%2Fcli.py", "/../cli.py"):
        assert send(link, "GET", path)[0].status == 404


def test_the_browser_is_not_handed_the_secret_on_its_command_line(
    manager, explore, tmp_path, monkeypatch
):
    browser, seen = tmp_path / "browser", tmp_path / "seen"
    browser.write_text(f'#!/bin/sh\necho "$1" > {seen}.new && mv {seen}.new {seen}\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    url = explore(manager, "--open")
    eventually(seen.exists)
    assert urlsplit(url).fragment not in seen.read_text()
    page = Path(urlsplit(seen.read_text().strip()).path)
    assert url in page.read_text() and page.parent.stat().st_mode & 0o077 == 0


def test_it_says_why_it_cannot_start(manager, link, explore_arguments):
    taken = ["--allow-simulated", "--port", str(link.port)]
    for options, reason in [([], "simulated"), (taken, "cannot listen on port")]:
        command = [sys.executable, "-m", "tollhouse", *explore_arguments(manager, *options)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 1 and reason in done.stderr and "Traceback" not in done.stderr
