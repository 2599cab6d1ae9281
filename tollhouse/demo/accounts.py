"""Follows credit from a top-up, through a capped key, to both sides' accounts."""

import contextlib
import http.client
import json
import random
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from tollhouse.background import in_background
from tollhouse.client.public import Client, Consent, PaymentRefused
from tollhouse.demo.stage import APP, OWNER, PAYER, DemoError, Stage
from tollhouse.demo.tour import TEXT, step
from tollhouse.ledger import Ledger, Puller
from tollhouse.ledger.server.running import Settings, serving
from tollhouse.ledger.server.sign_in import PageClient
from tollhouse.tokens.rules import Rules

TOP_UP = 1_000_000
CAP = 250_000
DAYS = 21  # by the ledger's clock, which starts so far back that the page has a history to chart
_LETTER = "Please write to ada@example.com, or ring +44 20 7946 0958, about the toll. "


class Platform:
    """The ledger's server and its puller, as `tollhouse ledger serve` runs them."""

    def __init__(self, stage: Stage, stack: contextlib.ExitStack) -> None:
        self.stage = stage
        self.days_ago = DAYS
        self.ledger = stack.enter_context(Ledger(stage.ledger, clock=self._now))
        self.ledger.register(
            APP, owner=OWNER, manager=stage.management_url, issuer=stage.issuer.url
        )
        self.puller = Puller(
            self.ledger, [stage.management_url], lambda url: stage.client(url, stage.operator_token)
        )
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        settings = Settings(Rules(stage.issuer.url), PageClient("account-page"))
        stack.enter_context(in_background(serving(self.ledger, listener, settings)))

    def _now(self) -> float:
        return time.time() - self.days_ago * 86_400

    def settle(self) -> None:
        [pulled] = self.puller.once()
        if pulled.error:
            raise DemoError(f"settling failed: {pulled.error}")

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self.puller.run, args=(stop,))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def ask(self, token: str, path: str, body: object = None, key: str | None = None) -> Any:
        headers = {"Authorization": f"Bearer {token}"} | ({"Idempotency-Key": key} if key else {})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, content = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, path, content, headers)
            answer = json.load(connection.getresponse())
        if "error" in answer:
            raise DemoError(f"{method} {path} failed: {answer['error']}")
        return answer


def tour_accounts(platform: Platform) -> None:
    _top_up(platform)
    key = _make_key(platform)
    _exhaust(platform, key)
    _both_sides(platform)


def _balances(platform: Platform) -> list[str]:
    tokens = {name: platform.stage.issuer.token(name) for name in (PAYER, OWNER)}
    found = {name: platform.ask(token, "/v1/account")["balance"] for name, token in tokens.items()}
    found["platform"] = platform.ledger.balances().platform
    return [f"{name:<12}{credits:>9,}" for name, credits in found.items()]


def _top_up(platform: Platform) -> None:
    shop = platform.stage.shop_token.read_text()
    payment = {"account": PAYER, "credits": TOP_UP, "note": "Card payment"}
    answers = [platform.ask(shop, "/v1/topups", payment, "payment-1") for _ in range(2)]
    platform.settle()
    step(
        "7. A shop's webhook tops the payer up, and comes twice. The ledger settles the fee",
        *(f"POST /v1/topups  {json.dumps(answer)}" for answer in answers),
        *_balances(platform),
    )


def _make_key(platform: Platform) -> str:
    terms = {"name": "Research agent", "cap": CAP, "apps": [APP], "days": 2 * DAYS}
    made = platform.ask(platform.stage.issuer.token(PAYER), "/v1/account/api-keys", terms)
    platform.settle()
    step(
        "8. The payer makes a key for an agent",
        f"{made['id']} pays only {APP}, and at most {made['cap']:,} credits",
    )
    return str(made["key"])


def _exhaust(platform: Platform, key: str) -> None:
    stage, choices, calls, spent = platform.stage, random.Random(3), 0, 0
    with Client(stage.url, ca=stage.ca, token=key, allow_simulated=True) as agent:
        while spent <= CAP:
            letter = _LETTER * choices.randint(1, 6)
            tool, text = choices.choice([("summarise", TEXT), ("redact", letter)])
            try:
                answer = agent.call(tool, {"text": text}, consent=Consent(max_price=5000))
            except PaymentRefused as error:
                refusal = error.response
                break
            answer.raise_for_status()
            calls, spent = calls + 1, spent + answer.charged
            if platform.days_ago and choices.random() < 1 / 3:
                platform.days_ago -= 1
                platform.settle()
        else:
            raise DemoError("the key was not stopped at its cap")
    platform.days_ago = 0
    platform.settle()
    step(
        "9. The agent has no budget of its own, and calls until the manager stops it",
        f"{calls} calls cost {spent:,} credits. The ledger's clock spreads them over {DAYS} days.",
        f"{refusal.status}  {refusal.text.strip()}",
    )


def _both_sides(platform: Platform) -> None:
    token = platform.stage.issuer.token(OWNER)
    earned = platform.ask(token, "/v1/account/earnings?by=tool")["earnings"]
    invoice = platform.ledger.invoice(OWNER, sum(row["earnings"] for row in earned) // 2)
    step(
        "10. Each side reads its own account",
        *(
            f"{row['tool']}: {row['calls']} calls cost {row['fees']:,}, earning {row['earnings']:,}"
            for row in earned
        ),
        f"The platform issues an invoice to cash out {invoice.credits:,} of that.",
        *_balances(platform),
    )
