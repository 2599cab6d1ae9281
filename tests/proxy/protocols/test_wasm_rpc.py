"""What is particular to calling a Wasm app, over TLS."""

import hashlib
import json
from pathlib import Path

import pytest

import tollhouse
from tests.support.api_keys import issue
from tests.support.components import ECHO, OUTCOME, SPIN, component, price, wasm_entry
from tests.support.crowds import unfinished
from tests.support.manager import encode_request, read_response

INTERFACE = "example:shop/more@1.0.0"
SHOP = component(
    {"echo": ECHO, "outcome": OUTCOME, "spin": SPIN, "free": ECHO, f"{INTERFACE}/echo": ECHO},
    {
        "price:__default__": price(5000),
        "price:free": price(0),
        f"price:{INTERFACE}/echo": price(7),
        "auth:echo": "authenticated",
        "echo": "Says it back.",
        "echo.text": "What to say.",
    },
)


@pytest.fixture(scope="module")
def manager_options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("components")
    apps = [
        wasm_entry(folder, SHOP),
        wasm_entry(folder, SHOP, "slow", hostname="slow.test", max_fuel=2**50, max_seconds=1),
    ]
    return {"apps": apps, "workers": 2}


def call(manager, function, headers=(), **fields):
    return manager.request("POST", f"/rpc/shop/{function}", headers, json.dumps(fields).encode())


def test_a_paid_answer_and_its_fee(manager):
    response = call(manager, "echo", manager.approval(), text="é")
    returns = [{"type": "string", "value": "é"}]
    assert response.json() == {"status": "ok", "returns": returns, "billing_charged": 5000}
    assert call(manager, f"{INTERFACE}/echo", manager.approval(7), text="").charged == "7 credits"
    digest = f"sha256:{hashlib.sha256(SHOP).hexdigest()}"
    assert [(fee["function"], fee["credits"], fee["image_digest"]) for fee in manager.fees()] == [
        ("echo", 5000, digest),
        (f"{INTERFACE}/echo", 7, digest),
    ]


def test_wasmtime_stays_out_of_the_process_that_holds_the_keys(deploy, tmp_path):
    manager = deploy(forked=False, apps=[wasm_entry(tmp_path, SHOP)])
    assert call(manager, "free", text="").status == 200
    libraries = Path(f"/proc/{manager.process.pid}/maps").read_text()
    assert ("uvloop" in libraries, "libwasmtime" in libraries) == (True, False)


def test_a_free_answer_claims_no_charge(manager):
    forged = {"X-Tollhouse-Call-Id": "a", **manager.approval()}
    assert "billing_charged" not in call(manager, "free", forged, text="").json()


@pytest.mark.parametrize(
    ("function", "fields", "status", "code"),
    [
        ("outcome", {"status": 500}, 500, "trapped"),
        ("outcome", {"status": -1}, 400, "bad_argument"),
        ("spin", {}, 500, "out_of_fuel"),
        ("absent", {}, 404, "not_found"),
        ("ECHO", {"text": ""}, 404, "not_found"),
        ("free/../echo", {"text": ""}, 404, "not_found"),
        ("schema", {}, 405, "method_not_allowed"),
    ],
)
def test_failures_cost_nothing(manager, function, fields, status, code):
    response = call(manager, function, manager.approval(), **fields)
    answer = response.json()
    assert (response.status, answer["status"], answer["code"]) == (status, "error", code)
    assert answer["message"] == answer["error"] != ""
    assert (response.charged, manager.fees()) == (None, [])


def test_a_top_level_err_has_the_body_of_a_result(manager):
    response = call(manager, "outcome", manager.approval(), status=1)
    returns = [{"type": "record", "value": {"err": "no"}}]
    assert (response.status, response.json()) == (422, {"status": "ok", "returns": returns})


def test_only_post_runs_a_function(manager):
    response = manager.pay("/rpc/shop/echo", body=b'{"text": ""}', method="PUT")
    assert (response.status, response.headers["Allow"], manager.fees()) == (405, "POST", [])


def test_a_timeout_costs_nothing_and_other_apps_go_on(manager):
    with manager.connect("slow.test") as sock:
        sock.sendall(encode_request("POST", "/rpc/slow/spin", manager.approval(), host="slow.test"))
        assert call(manager, "free", text="").status == 200
        response = read_response(sock)
    assert (response.status, response.json()["status"]) == (504, "error")
    assert (response.code, manager.fees()) == ("app_timeout", [])


def test_credentials_in_the_body(manager):
    token = manager.token("user")
    refused = call(manager, "echo", text="", app_auth=token)
    assert (refused.status, refused.json()["status"]) == (402, "error")
    assert "charges 5000 credits" in refused.json()["message"]
    relay = {"Authorization": f"Bearer {manager.token('relay')}"}
    for headers in ({}, relay):
        paid = call(
            manager, "echo", headers, text="", app_auth=token, billing_approved="5000 credits"
        )
        assert paid.charged == "5000 credits"
    in_header = {"X-App-Auth": token, "X-Billing-Approved": "5000 credits"}
    assert call(manager, "echo", in_header, text="", app_auth=None).status == 200
    assert [fee["caller_sub"] for fee in manager.fees()] == ["user"] * 3


@pytest.mark.parametrize(
    ("approval", "fields", "code"),
    [
        ("1 credits", {"billing_approved": "5000 credits"}, "approval_mismatch"),
        (None, {"billing_approved": 5000}, "approval_mismatch"),
        (None, {"billing_approved": ["5000 credits"]}, "approval_mismatch"),
        (None, {"billing_approved": "5000 credits" + " " * 40_000 + "x"}, "approval_mismatch"),
        (None, {"text": {"billing_approved": "5000 credits"}}, "approval_required"),
        ("5000 credits", {"app_auth": "bad\r\ntoken"}, "payer_required"),
        ("5000 credits", {"app_auth": {}}, "payer_required"),
    ],
)
def test_body_fields_that_approve_nothing(manager, approval, fields, code):
    headers = {"Authorization": f"Bearer {manager.token()}"}
    headers |= {"X-Billing-Approved": approval} if approval else {}
    response = call(manager, "outcome", headers, status=200, **fields)
    assert (response.status, response.code, manager.fees()) == (402, code, [])


def test_large_bodies(manager):
    text = "x" * 2**22
    assert call(manager, "free", text=text).json()["returns"][0]["value"] == text
    head = {"Content-Length": 2**23 + 1, **manager.approval()}
    assert manager.request("POST", "/rpc/shop/echo", head).status == 413


def test_unfinished_uploads_hold_bounded_memory_and_keep_nobody_out(deploy, tmp_path):
    manager = deploy(apps=[wasm_entry(tmp_path, SHOP)], limits={"buffered_bytes": 10_000_000})
    upload = encode_request("POST", "/rpc/shop/free", body=b" " * 1_000_000)
    with unfinished(manager, upload, 10) as waiting:
        assert 1 <= len(waiting()) <= 4
        assert call(manager, "free", text="x" * 500_000).status == 200


def test_the_schema_carries_the_price(manager):
    answer = manager.request("GET", "/rpc/shop/schema").json()
    schema = answer["schema"]
    assert (answer["status"], schema["name"], schema["hostname"]) == ("schema", "shop", "localhost")
    functions = {function["name"]: function for function in schema["functions"]}
    assert functions["echo"] == {
        "name": "echo",
        "description": "Says it back.",
        "params": [{"name": "text", "type": {"kind": "string"}, "description": "What to say."}],
        "results": [{"name": "ret0", "type": {"kind": "string"}}],
        "price": {"credits": 5000, "payer": "caller"},
    }
    assert "price" not in functions["free"]
    [interface] = schema["interfaces"]
    assert (interface["name"], interface["functions"][0]["price"]["credits"]) == (INTERFACE, 7)


def test_the_client_proves_pays_and_gets_a_receipt(manager):
    options = {"token": manager.token(), "ca": manager.ca, "allow_simulated": True}
    with tollhouse.Client(
        manager.url, consent=tollhouse.Consent(max_price=5000), **options
    ) as client:
        attestation = client.attest()
        assert attestation.image_digest.endswith(hashlib.sha256(SHOP).hexdigest())
        assert {tool.name for tool in attestation.tools if not tool.price} == {"free"}
        paid = client.call("echo", {"text": "hello"}, receipt=True)
        failed = client.call("outcome", {"status": 1})
        inner = client.call(f"{INTERFACE}/echo", {"text": ""})
        with pytest.raises(tollhouse.ConsentRefused):
            client.call("echo", {"text": ""}, consent=tollhouse.Consent(max_price=4999))
    assert (paid.charged, failed.status, failed.charged, inner.charged) == (5000, 422, 0, 7)
    receipt = tollhouse.verify_bundle(paid.bundle, allow_simulated=True)
    assert (receipt.tool, receipt.credits) == ("echo", 5000)
    assert [fee["call_id"] for fee in manager.fees()] == [receipt.call_id, inner.call_id]


def test_an_api_key_pays_from_the_body(deploy, tmp_path):
    manager = deploy(apps=[wasm_entry(tmp_path, SHOP)])
    key = issue(manager, 5000)
    fields = {"text": "", "app_auth": key.secret, "billing_approved": "5000 credits"}
    assert call(manager, "echo", **fields).charged == "5000 credits"
    assert call(manager, "echo", **fields).json()["reason"] == "key_exhausted"
