"""One table of gate cases, for an app behind an image's label and for a component, over TLS."""

import json
from typing import NamedTuple

import pytest

from tests.support.components import OUTCOME, component, price, wasm_entry
from tests.support.manager import APP_ID, Manager

RULES = {
    "free": {},
    "paid": {"price": {"credits": 5000}},
    "members": {"auth": "authenticated"},
    "private": {"auth": "owner", "price": {"credits": 5000}},
    "audit": {"auth": "role(auditor)"},
    "sponsored": {"price": {"credits": 5000, "payer": "sponsor"}},
}
LOAD = {"name": "shop", "app_id": APP_ID, "owners": ["owner"]}


def image_options():
    tools = [{"name": n, "endpoint": f"/rpc/shop/{n}", "x-privasys": r} for n, r in RULES.items()]
    return {"manifest": {"tools": tools}, "load": LOAD}


def wasm_options(folder):
    docs = {f"auth:{name}": rules["auth"] for name, rules in RULES.items() if "auth" in rules}
    docs |= {
        f"price:{n}": json.dumps(rules["price"]) for n, rules in RULES.items() if "price" in rules
    }
    docs["price:sponsored"] = price(5000, payer="sponsor", sponsor_from="by")
    functions = dict.fromkeys(RULES, OUTCOME) | {"sponsored": ("nothing-of", '(param "by" string)')}
    content = component(functions, docs, core='(func (export "nothing-of") (param i32 i32))')
    return {"apps": [wasm_entry(folder, content, **LOAD)]}


@pytest.fixture(scope="module", params=["image", "wasm"])
def runtime(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    options = wasm_options(folder) if request.param == "wasm" else image_options()
    manager = Manager(folder, forked=True, fees={"capacity": 3}, **options)
    manager.app.script = lambda seen: seen.answer(json.loads(seen.body)["status"])
    try:
        yield manager.start()
    finally:
        manager.close()


@pytest.fixture
def manager(runtime):
    runtime.acknowledge_all()
    return runtime


class Case(NamedTuple):
    function: str
    status: int
    code: str | None = None
    charged: bool = False
    caller: str | None = "payer"
    approvals: tuple[str, ...] = ("5000 credits",)
    outcome: int = 200
    method: str = "POST"
    claims: tuple = ()
    text: str | None = None


RETRY = "this call charges 5000 credits — retry with X-Billing-Approved: 5000 credits"
CASES = {
    "free": Case("free", 200, caller=None, approvals=()),
    "free, though approved": Case("free", 200),
    "sponsored": Case("sponsored", 200),
    "approved": Case("paid", 200, charged=True),
    "the tool fails": Case("paid", 422, outcome=422),
    "the tool crashes": Case("paid", 500, outcome=500),
    "anonymous": Case("paid", 402, "payer_required", caller=None),
    "expired": Case("paid", 402, "payer_required", claims=(("exp", 1),)),
    "another audience": Case("paid", 402, "payer_required", claims=(("aud", "other"),)),
    "unapproved": Case(
        "paid", 402, "approval_required", approvals=(), text=f"payment approval required: {RETRY}"
    ),
    "approved for more": Case(
        "paid",
        402,
        "approval_mismatch",
        approvals=("10000 credits",),
        text=f"payment approval mismatch: approved '10000 credits' but {RETRY}",
    ),
    "no unit": Case("paid", 402, "approval_mismatch", approvals=("5000",)),
    "approved twice": Case("paid", 402, "approval_mismatch", approvals=("5000 credits",) * 2),
    **{
        f"spelt {spelling}": Case(spelling, 402, "approval_required", approvals=())
        for spelling in ("PAID", "paid/", "%70aid", "x/../paid", "paid;a", "paid.json", "paid?a=b")
    },
    "undecodable": Case("paid%00", 400, "bad_path"),
    "GET": Case("paid", 402, "approval_required", approvals=(), method="GET"),
    "HEAD": Case("paid", 402, "approval_required", method="HEAD"),
    "OPTIONS": Case("paid", 204, method="OPTIONS"),
    "a member": Case("members", 200),
    "no member": Case("members", 403, "route_forbidden", caller=None),
    "the owner": Case("private", 200, charged=True, caller="owner"),
    "the owner, unapproved": Case(
        "private", 402, "approval_required", caller="owner", approvals=()
    ),
    "not the owner": Case("private", 403, "route_forbidden"),
    "with the role": Case("audit", 200, claims=(("roles", ["auditor"]),)),
    "without the role": Case("audit", 403, "route_forbidden", claims=(("roles", ["Auditor"]),)),
}


def send(manager, case, headers=()):
    headers = [*headers, *(("X-Billing-Approved", approval) for approval in case.approvals)]
    if case.caller:
        token = manager.token(case.caller, **dict(case.claims))
        headers.append(("Authorization", f"Bearer {token}"))
    body = json.dumps({"status": case.outcome, "by": "sponsor"}).encode()
    return manager.request(case.method, f"/rpc/shop/{case.function}", headers, body)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gate(manager, case):
    response = send(manager, case)
    assert (response.status, response.code) == (case.status, case.code)
    assert response.charged == ("5000 credits" if case.charged else None)
    assert response.headers["X-Billing-Price"] == ("5000 credits" if case.status == 402 else None)
    if case.code and case.method != "HEAD":
        assert response.json()["code"] == case.code
    if case.text:
        assert response.json()["error"] == case.text
    call_id = response.headers["X-Billing-Call-Id"]
    fees = [(f["function"], f["caller_sub"], f["credits"], f["call_id"]) for f in manager.fees()]
    assert fees == [(case.function, case.caller, 5000, call_id)] * case.charged


def test_a_key_is_charged_once_and_freed_by_a_failure(manager):
    key = [("Idempotency-Key", "one")]
    assert send(manager, CASES["the tool fails"], key).status == 422
    first, again = (send(manager, CASES["approved"], key) for _ in range(2))
    assert (again.status, again.body) == (200, first.body)
    assert again.headers["Idempotent-Replayed"] == "true"
    assert len(manager.fees()) == 1


def test_a_full_fee_store_stops_only_priced_calls(manager):
    codes = [send(manager, CASES["approved"]).code for _ in range(4)]
    assert codes == [None, None, None, "billing_backlog"]
    assert send(manager, CASES["free"]).status == 200


def test_a_blocked_payer(manager):
    manager.admin("PUT", "/api/v1/blocked-payers", {"version": 1, "payers": ["debtor"]})
    response = send(manager, CASES["approved"]._replace(caller="debtor"))
    assert (response.status, response.code, manager.fees()) == (402, "payer_refused", [])


def test_a_freeze(manager):
    freeze = "/api/v1/containers/shop/freeze"
    manager.admin("POST", freeze, {"frozen": True})
    frozen = send(manager, CASES["approved"])
    manager.admin("POST", freeze, {"frozen": False})
    assert (frozen.status, frozen.code, manager.fees()) == (503, "app_paused", [])
    assert send(manager, CASES["approved"]).status == 200


def test_the_clear_leg(manager):
    response = send(manager, CASES["approved"], [("X-Privasys-Edge", "terminate")])
    assert (response.status, manager.fees()) == (403, [])
