"""The two sealed clients, behind one interface, so that each meets the same gateway."""

import subprocess
import sys
from dataclasses import dataclass, field

import pytest

import tollhouse
from tests.proxy.protocols.sealed.gateway import Gateway
from tests.proxy.protocols.sealed.peer import pin_of
from tests.support.browser import chromium
from tests.support.scripted_app import ScriptedApp


@dataclass
class Result:
    """A whole answer, or the name of the error that took its place."""

    status: int = 0
    headers: dict = field(default_factory=dict)
    text: str = ""
    charged: int = 0
    replayed: bool = False
    error: str | None = None
    message: str = ""
    key: str | None = None


class PythonCaller:
    def __init__(self, gateway, pin, token, max_price=None, budget=None, **more):
        self._budget = tollhouse.Budget(budget or 10**9)
        given = max_price or budget
        consent = tollhouse.Consent(max_price=max_price, budget=self._budget) if given else None
        self.client = tollhouse.SealedClient(
            gateway.url, pin, token=token, consent=consent, ca=gateway.ca, **more
        )

    def _result(self, send, *arguments, **options):
        try:
            r = send(*arguments, **options)
        except tollhouse.TollhouseError as error:
            key = getattr(error, "idempotency_key", None)
            return Result(error=type(error).__name__, message=str(error), key=key)
        return Result(r.status, dict(r.headers), r.text, r.charged, r.replayed)

    def call(self, tool, arguments=None, key=None):
        return self._result(self.client.call, tool, arguments, idempotency_key=key)

    def fetch(self, method, path, body="", headers=None):
        return self._result(self.client.request, method, path, body=body, headers=headers)

    @property
    def spent(self):
        return self._budget.spent + self._budget.reserved


_RESULT = """async ([method, ...given]) => {
  try {
    const r = await client[method](...given);
    const { status, charged, replayed } = r;
    const headers = Object.fromEntries(r.headers);
    return { status, charged, replayed, headers, text: await r.text() };
  } catch (error) {
    return { error: error.name, message: error.message, key: error.idempotencyKey };
  }
}"""


def _given(**options):
    return {name: value for name, value in options.items() if value}


class BrowserCaller:
    def __init__(self, page, gateway, pin, token, max_price=None, **more):
        self._page = page
        options = _given(token=token, maxPrice=max_price, **more)
        make = "given => { window.client = new sealed.SealedClient(...given) }"
        page.evaluate(make, [gateway.url, pin, options])

    def call(self, tool, arguments=None, key=None):
        given = ["call", tool, arguments or {}, _given(idempotencyKey=key)]
        return Result(**self._page.evaluate(_RESULT, given))

    def fetch(self, method, path, body="", headers=None):
        given = ["fetch", path, _given(method=method, body=body, headers=headers)]
        return Result(**self._page.evaluate(_RESULT, given))

    @property
    def spent(self):
        return self._page.evaluate("client.spent")


@pytest.fixture(scope="module")
def page():
    """A page of an origin of its own, with the module that the command prints as `sealed`."""
    command = [sys.executable, "-m", "tollhouse", "browser-client"]
    module = subprocess.run(command, capture_output=True, check=True).stdout
    files = {"/sealed.js": (module, b"text/javascript")}

    def serve(seen):
        body, kind = files.get(seen.target, (b"<!doctype html>", b"text/html"))
        seen.answer(200, body, [(b"Content-Type", kind)])

    site = ScriptedApp()
    site.script = serve
    with chromium() as browser:
        page = browser.new_page(ignore_https_errors=True)  # the gateway's CA is the test's own
        page.goto(site.url)
        page.evaluate("async () => { window.sealed = await import('/sealed.js') }")
        yield page
        browser.close()
    site.stop()


@pytest.fixture
def gateway(manager):
    with Gateway(manager) as gateway:
        yield gateway


@pytest.fixture(params=["python", "browser"])
def connect(request, manager, gateway):
    """Makes a caller who will pay up to 5000 credits a call, unless told otherwise."""

    def connect(pin=None, **options):
        options = {"token": manager.token(), "max_price": 5000} | options
        given = gateway, pin or pin_of(manager)
        if request.param == "browser":
            return BrowserCaller(request.getfixturevalue("page"), *given, **options)
        caller = PythonCaller(*given, **options)
        request.addfinalizer(caller.client.close)
        return caller

    return connect
