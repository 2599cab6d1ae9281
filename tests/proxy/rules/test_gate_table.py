from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.support.manager import tool
from tollhouse.manifest.document import read_document
from tollhouse.manifest.model import Configure
from tollhouse.manifest.price import Price
from tollhouse.manifest.routes import route_key
from tollhouse.proxy.core.caller import Caller, Claims
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.exchange import Context, Request
from tollhouse.proxy.core.logs import RequestRecord
from tollhouse.proxy.core.messages import BlockedPayers
from tollhouse.proxy.rules import gate

TOOLS = [
    tool("browse", 5000),
    tool("any", 7, "/{a}/{b}"),
    tool("free"),
    tool("members", auth="authenticated"),
    tool("staff", auth="role(staff)"),
    tool("private", auth="owner"),
]
MANIFEST = read_document({"tools": TOOLS})
CLOSED = read_document({"tools": TOOLS, "x-privasys": {"undeclared": "deny"}})


def signed_in(subject, *roles):
    caller = Caller()
    caller.platform, caller.payer = Claims(subject, frozenset(roles)), subject
    return caller


def vouched_for(subject):
    caller = Caller()
    caller.asserted = subject
    return caller


CALLERS = {
    "stranger": Caller(),
    "payer": signed_in("payer"),
    "broke": signed_in("broke"),
    "owner": signed_in("owner"),
    "staff": signed_in("clerk", "staff"),
    "admin": signed_in("deputy", "platform:app:1d:admin"),
    "session": vouched_for("someone"),
}


def app(**state):
    usual = {"manifest": MANIFEST, "frozen": None, "awaiting_config": False}
    fixed = {"name": "a", "app_id": "1d", "owners": frozenset(["owner"])}
    return SimpleNamespace(configure=Configure("PUT", "/setup"), **fixed, **usual | state)


def request(line, *headers):
    method, target = line.split()
    context = Context(RequestRecord(datetime.now(UTC), method), None)
    return Request(method, target, headers, b"", None, context)


def verdict(decide, *arguments):
    try:
        return decide(*arguments)
    except Refusal as refusal:
        return refusal.code


@pytest.mark.parametrize(
    ("state", "line", "caller", "expected"),
    [
        ({}, "GET /free", "stranger", (False, None)),
        ({}, "GET /other", "stranger", (False, None)),
        ({"manifest": CLOSED}, "GET /other", "owner", "undeclared_route"),
        ({}, "GET /members", "stranger", "route_forbidden"),
        ({}, "GET /members", "session", (False, None)),
        ({}, "GET /staff", "payer", "route_forbidden"),
        ({}, "GET /staff", "staff", (False, None)),
        ({}, "GET /private", "staff", "route_forbidden"),
        ({}, "GET /private", "owner", (False, "owner")),
        ({}, "GET /private", "admin", (False, "admin")),
        ({}, "PUT /setup", "payer", "configure_forbidden"),
        ({}, "POST /setup", "payer", "configure_forbidden"),
        ({}, "GET /setup?_method=put", "payer", "configure_forbidden"),
        ({"manifest": CLOSED}, "GET /setup", "payer", (False, None)),
        ({"awaiting_config": True}, "PUT /setup", "owner", (True, "owner")),
        ({"awaiting_config": True}, "GET /free", "owner", "awaiting_config"),
        ({"awaiting_config": True}, "GET /staff", "payer", "route_forbidden"),
        ({"frozen": "why"}, "PUT /setup", "owner", "app_paused"),
    ],
)
def test_who_may_call(state, line, caller, expected):
    called, sent = app(**state), request(line)
    key = route_key(sent.path)
    route = called.manifest.route(key)
    assert (
        verdict(gate.authorise, called, route, key, sent, CALLERS[caller], "platform") == expected
    )


@pytest.mark.parametrize(
    ("method", "path", "price"),
    [
        ("POST", "/browse", Price(5000)),
        ("GET", "/BROWSE/", Price(5000)),
        ("HEAD", "/browse", None),
        ("OPTIONS", "/browse", None),
        ("POST", "/free", None),
        ("POST", "/x/y", Price(7)),
        ("GET", "/__privasys/manifest", None),
    ],
)
def test_what_is_priced(method, path, price):
    assert MANIFEST.route(route_key(path)).price_for(method) == price


@pytest.mark.parametrize(
    ("method", "caller", "approvals", "expected"),
    [
        ("POST", "payer", [b"5000 credits"], Price(5000)),
        ("POST", "payer", [b" 5000 credits\t"], Price(5000)),
        ("POST", "payer", [], "approval_required"),
        ("HEAD", "payer", [b"5000 credits"], "approval_required"),
        ("POST", "payer", [b"5001 credits"], "approval_mismatch"),
        ("POST", "payer", [b"05000 credits"], "approval_mismatch"),
        ("POST", "payer", [b"5000 credits\xff"], "approval_mismatch"),
        ("POST", "payer", [b"5000 credits"] * 2, "approval_mismatch"),
        ("POST", "stranger", [b"5000 credits"], "payer_required"),
        ("POST", "session", [b"5000 credits"], "payer_required"),
        ("POST", "broke", [b"5000 credits"], "payer_refused"),
        ("POST", "owner", [b"5000 credits"], Price(5000)),
    ],
)
def test_what_counts_as_consent(method, caller, approvals, expected):
    sent = request(f"{method} /browse", *((b"X-Billing-Approved", each) for each in approvals))
    blocked = BlockedPayers(1, frozenset(("broke", "owner")), {"a": "owner"})
    due = MANIFEST.route("/browse").price_for(method)

    def admit():
        gate.payer_of(app(), Price(5000), CALLERS[caller], blocked, None)
        return gate.consent(Price(5000), due, sent)

    assert verdict(admit) == expected
