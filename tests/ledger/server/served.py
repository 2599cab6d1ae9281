"""A ledger's server on loopback. Every answer that a test gets is checked against openapi.json."""

import contextlib
import re
import socket
import time

import httpx
import jsonschema

from tests.ledger import feeds
from tollhouse.background import in_background
from tollhouse.ledger import Ledger
from tollhouse.ledger.server.limits import Limits
from tollhouse.ledger.server.running import Settings, serving
from tollhouse.tokens.roles import BILLING
from tollhouse.tokens.rules import Rules

DAY = 86_400


class Served:
    def __init__(self, location, issuer):
        self.issuer = issuer
        self.days_ago = 0
        self.ledger = Ledger(location, clock=lambda: time.time() - self.days_ago * DAY)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = self.listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}/"
        self.register("browser", "owner")

    @contextlib.contextmanager
    def running(self, page=None, rules=None, **limits):
        """Whatever a test does, the books must agree."""
        settings = Settings(Rules(self.issuer.url, **rules or {}), page, limits=Limits(**limits))
        with self.ledger, httpx.Client(base_url=self.url, timeout=60, verify=False) as self.http:
            with in_background(serving(self.ledger, self.listener, settings)) as self.stop:
                self.description = self.http.get("/openapi.json").json()
                yield self
            assert self.ledger.audit().listed == []

    def register(self, app, owner):
        self.ledger.register(app, owner=owner, manager=feeds.MANAGER, issuer=self.issuer.url)

    def charge(self, payer, *fees, **changes):
        """Settles these fees, and gives their call ids."""
        events = [feeds.event(each, payer, issuer=self.issuer.url, **changes) for each in fees]
        assert feeds.settle(self.ledger, *events).settled == len(fees)
        return [each["call_id"] for each in events]

    def operations(self):
        paths = self.description["paths"]
        return [(verb.upper(), path, each) for path in paths for verb, each in paths[path].items()]

    def send(self, token, method, path, key=None, headers=(), **content):
        named = {"Authorization": token and f"Bearer {token}", "Idempotency-Key": key}
        headers = [*((name, value) for name, value in named.items() if value), *headers]
        answer = self.http.request(method, path, headers=headers, **content)
        self._check(answer)
        return answer

    def ask(self, subject, method, path, **more):
        return self.send(self.issuer.token(subject), method, f"/v1/account{path}", **more)

    def get(self, subject, path="", **params):
        return self.ask(subject, "GET", path, params=params).raise_for_status().json()

    def make_key(self, subject, **terms):
        return self.ask(subject, "POST", "/api-keys", json=terms).raise_for_status().json()

    def bill(self, path, key=None, **body):
        return self.send(self.issuer.token("shop", [BILLING]), "POST", path, key, json=body)

    def _check(self, answer):
        sent = answer.request.url.raw_path.decode().partition("?")[0]
        [operation] = [
            each
            for method, path, each in self.operations()
            if method == answer.request.method and re.fullmatch(re.sub("{.*}", "[^/]+", path), sent)
        ]
        media = answer.headers["Content-Type"].partition(";")[0]
        schema = operation["responses"][str(answer.status_code)]["content"][media]["schema"]
        if media == "application/json":
            whole = schema | {"components": self.description["components"]}
            jsonschema.Draft202012Validator(whole).validate(answer.json())
        assert answer.headers["Cache-Control"] == "no-store"


def refusal(answer):
    return answer.status_code, answer.json().get("code")
