import contextlib

import httpx
import httpx2
import openai
import pytest

from tests.client.sdks.chat_app import CHAT
from tests.support.connect import RunningConnect
from tests.support.manager import tool
from tests.support.relays import CuttableRelay
from tollhouse import HttpxTransport

MANIFEST = {
    "tools": [
        tool("chat", 5000, CHAT),
        tool("messages", 5000, "/v1/messages"),
        tool("transcribe", 5000, "/v1/audio/transcriptions"),
        tool("dear", 5001, "/v1/completions"),
    ]
}


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": MANIFEST}


@pytest.fixture(scope="module")
def relay(module_manager):
    with contextlib.closing(CuttableRelay(module_manager.port)) as relay:
        yield relay


@pytest.fixture(scope="module")
def connect(module_manager, relay):
    limits = "--budget", 10**6, "--max-price", 5000
    through = "--connect-to", f"127.0.0.1:{relay.address[1]}"
    with RunningConnect(module_manager, *limits, *through) as running:
        yield running


@pytest.fixture
def over_transport(manager, settings, relay):
    """The arguments that put an SDK over our transport."""
    with contextlib.ExitStack() as stack:

        def arguments(library=httpx2, **changes):
            changes = settings(manager, connect_to=relay.address) | changes
            http = library.Client(transport=HttpxTransport(manager.url, **changes))
            http.follow_redirects = True  # as an SDK's own client does
            stack.enter_context(http)
            return {"base_url": manager.url, "api_key": "placeholder", "http_client": http}

        yield arguments


@pytest.fixture(params=["httpx2", "connect"])
def way(request, manager, over_transport):
    """An SDK's arguments, for each way to the app."""
    if request.param == "connect":
        running = request.getfixturevalue("connect")
        with openai.DefaultHttpxClient() as http:
            yield {"base_url": running.url, "api_key": running.api_key, "http_client": http}
    else:
        yield over_transport({"httpx": httpx, "httpx2": httpx2}[request.param])


@pytest.fixture
def sdk(way):
    with openai.OpenAI(**way | {"base_url": way["base_url"] + "/v1"}) as sdk:
        yield sdk


@pytest.fixture
def ask(request):
    """Options that keep this test's requests apart from what `connect` remembers of others."""
    return {"user": request.node.name}
