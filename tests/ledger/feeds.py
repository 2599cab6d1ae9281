"""Events, and a manager's feed in memory that can be made to misbehave."""

import itertools
import json
import secrets
import threading
from contextlib import contextmanager
from datetime import UTC, datetime

import sqlalchemy as sa

from tollhouse import ConnectionFailed, OutcomeUnknown, Response
from tollhouse.client.responses import Outcome
from tollhouse.ledger import read_page
from tollhouse.wire.balances import Copy

MANAGER = "https://manager.example"
OTHER_MANAGER = "https://other.example"
ISSUER = "https://id.example"
OTHER_ISSUER = "https://id.other.example"
NOW = datetime(2027, 1, 2, 12, tzinfo=UTC)
ADDED_TO_GO = ("time", "image_digest", "issuer")

_seq = itertools.count(1)


def event(credits=5000, payer="payer", **changes):
    return {
        "seq": next(_seq),
        "app": "browser",
        "function": "browse",
        "call_id": secrets.token_hex(16),
        "caller_sub": payer,
        "credits": credits,
        "time": "2027-01-01T10:00:00.250Z",
        "image_digest": "sha256:" + "ab" * 32,
        "issuer": ISSUER,
    } | changes


def page_of(*events, epoch="first"):
    return read_page(json.dumps({"api_fees": events, "epoch": epoch, "more": False}).encode())


def settle(ledger, *events, manager=MANAGER):
    return ledger.settle(manager, page_of(*events))


def update_for(ledger, manager=MANAGER, cursor=None):
    return ledger.next_update(manager, Copy("v", ISSUER, "first", 0, cursor, True, 0))


def pockets(ledger, account):
    balance = ledger.balance(account)
    return balance.credit, balance.earnings, balance.held


@contextmanager
def raw_connection(location):
    """Goes behind the ledger's back, as a database's administrator could."""
    url = location.replace("postgresql:", "postgresql+psycopg:")
    engine = sa.create_engine(url if "://" in url else f"sqlite:///{url}", poolclass=sa.NullPool)
    with engine.begin() as connection:
        yield connection


class _Answer(Response):
    def __init__(self, status, document):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        super().__init__(Outcome(status, {}, None, None), body)

    def __iter__(self):
        yield self.body

    def read(self, max_bytes):
        return self


class MockManager:
    """Stands in for a client and a manager that takes no balances. `plain` is the Go runtime."""

    def __init__(self, *, plain=False):
        self.plain = plain
        self.blocked = {"version": 0, "payers": [], "owners": {}}
        self.queries = []
        self.before = lambda method, query: None
        self.after = lambda method, query: None
        self.lock = threading.RLock()
        self.new_epoch()

    def new_epoch(self):
        self.epoch, self.seq, self.events = secrets.token_hex(16), 0, []

    def add(self, *events):
        with self.lock:
            for each in events:
                self.seq += 1
                kept = {k: v for k, v in each.items() if not (self.plain and k in ADDED_TO_GO)}
                self.events.append(kept | {"seq": self.seq})

    def snapshot(self):
        return self.epoch, self.seq, list(self.events), self.blocked

    def restore(self, snapshot):
        self.epoch, self.seq, events, self.blocked = snapshot
        self.events = list(events)

    def pull(self, query):
        self.queries.append(query)
        if query.get("epoch") == self.epoch:
            ack = int(query["ack"])
            named = [each.get("call_id") for each in self.events if each["seq"] == ack]
            if self.plain or "ack_id" not in query or named == [query["ack_id"]]:
                self.events = [each for each in self.events if each["seq"] > ack]
        if self.plain:
            return 200, {"api_fees": self.events, "epoch": self.epoch}
        limit = int(query["limit"])
        more = len(self.events) > limit
        return 200, {"api_fees": self.events[:limit], "epoch": self.epoch, "more": more}

    def block(self, sent):
        if self.plain:
            return 404, b"404 page not found\n"
        if sent["version"] <= self.blocked["version"] and sent != self.blocked:
            return 409, {"error": "stale", "version": self.blocked["version"]}
        self.blocked = sent
        return 200, {"version": sent["version"], "count": len(sent["payers"])}

    # What the puller uses of a client.

    def request(self, method, path, *, params=None, body=None, **_):
        query = params or {}
        self.before(method, query)
        with self.lock:
            if (method, path) == ("GET", "/api/v1/api-fees"):
                answer = _Answer(*self.pull(query))
            elif path == "/api/v1/balances":
                answer = _Answer(404, b"404 page not found\n")
            else:
                assert (method, path) == ("PUT", "/api/v1/blocked-payers")
                answer = _Answer(*self.block(json.loads(body)))
        self.after(method, query)
        return answer

    @contextmanager
    def stream(self, method, path, **options):
        yield self.request(method, path, **options)

    def close(self):
        pass


def unreachable(*_):
    raise ConnectionFailed("connection refused")


def answer_lost(*_):
    raise OutcomeUnknown("no answer", None)
