"""What reaches the app, and what it costs."""

import gzip
import json
import threading

import pytest
from cryptography import x509

from tests.proxy.rules.test_access import wallet
from tests.support.manager import encode_request, eventually, tool
from tests.support.mcp import APPROVED, PATH, bearer, post, refusal, result_of, tool_call
from tollhouse.attestation.receipts import read_receipt, request_hasher, response_hasher

LIMIT = 400_000
TOOLS = [
    tool("browse", 5000),
    tool("free"),
    tool("search", 5000) | {"method": "GET"},
    tool("item", endpoint="/items/{id}") | {"method": "GET"},
    tool("replace", endpoint="/items/{id}") | {"method": "PUT"},
    tool("export", 5000, "/items/export"),
    tool("pair", endpoint="/{left}/{right}/end"),
    tool("staff", auth="role(staff)"),
    tool("accent", endpoint="/café"),
]
KEYED = APPROVED | {"tollhouse/idempotency-key": "one"}


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}, "limits": {"mcp_result_bytes": LIMIT}}


def begin(manager, meta):
    sock = manager.connect()
    body = json.dumps(tool_call(meta=meta)).encode()
    sock.sendall(encode_request("POST", PATH, bearer(manager), body))
    eventually(lambda: manager.app.requests)
    return sock


@pytest.mark.parametrize(
    ("meta", "header", "code"),
    [
        (None, None, "approval_required"),
        ("10000 credits", None, "approval_mismatch"),
        ("5000", None, "approval_mismatch"),
        ("5000 credits\r\nX: y", None, "approval_mismatch"),
        ("5000 credits", "1 credits", "approval_mismatch"),
        ("1 credits", "5000 credits", "approval_mismatch"),
    ],
)
def test_only_the_exact_price_approves(manager, meta, header, code):
    arguments = {"_meta": APPROVED, "billing_approved": "5000 credits", **APPROVED}
    meta = {"tollhouse/billing-approved": meta}
    result = result_of(manager, "browse", arguments, meta, {"X-Billing-Approved": header})
    assert (refusal(result), result["_meta"]["tollhouse/billing-price"]) == (code, "5000 credits")
    assert not manager.app.requests and not manager.fees()


def test_two_approvals_that_agree_make_one_fee(manager):
    assert not result_of(manager, headers={"X-Billing-Approved": "5000 credits"})["isError"]
    assert len(manager.fees()) == 1


@pytest.mark.parametrize("name", ["browse", "staff"])
@pytest.mark.parametrize("token", [None, "Bearer forged"])
def test_no_valid_token_is_401(manager, name, token):
    response = post(manager, tool_call(name, meta=APPROVED), {"Authorization": token})
    challenge = response.headers["WWW-Authenticate"]
    assert response.status == 401 and challenge.startswith("Bearer")
    assert ("invalid_token" in challenge) == bool(token)
    assert not manager.app.requests


def test_an_access_rule_applies(manager):
    assert refusal(result_of(manager, "staff")) == "route_forbidden"
    assert not manager.app.requests
    assert not result_of(manager, "staff", headers=bearer(manager, roles=["staff"]))["isError"]


def test_the_app_gets_the_arguments_as_written_and_no_header_of_the_message(manager):
    written = b'{"n": 0.10000000000000000000001, "s":"\\u00e9"}'
    body = json.dumps(tool_call(arguments={"x": 1}, meta=APPROVED)).encode()
    withheld = ["Mcp-Session-Id", "Range", "If-None-Match", "X-HTTP-Method-Override"]
    headers = dict.fromkeys([*withheld, "Accept-Encoding", "X-Privasys-Sub", "X-Trace"], "x")
    post(manager, body.replace(b'{"x": 1}', written), headers)
    [seen] = manager.app.requests
    assert seen.body == written
    assert (seen.header("X-Trace"), seen.header("Accept-Encoding")) == ("x", "identity")
    assert seen.header("Content-Type") == "application/json"
    for name in [*withheld, "Authorization", "X-Billing-Approved", "X-Privasys-Sub"]:
        assert seen.header(name) is None


@pytest.mark.parametrize(
    ("name", "arguments", "line"),
    [
        ("search", {}, "GET /search"),
        (
            "search",
            {"q": "a b&c=#\r\n", "n": 2, "all": True, "none": None, "l": [1, "é"]},
            "GET /search?q=a%20b%26c%3D%23%0D%0A&n=2&all=true&l=1&l=%C3%A9",
        ),
        ("item", {"id": "a b?#é", "v": 1}, "GET /items/a%20b%3F%23%C3%A9?v=1"),
        ("item", {"id": "{id}.txt"}, "GET /items/%7Bid%7D.txt"),
        ("item", {"id": "100%"}, "GET /items/100%25"),
        ("replace", {"id": 7}, "PUT /items/7"),
        ("accent", {}, "POST /caf%C3%A9"),
    ],
)
def test_arguments_fill_the_path_and_the_query(manager, name, arguments, line):
    assert not result_of(manager, name, arguments)["isError"]
    [seen] = manager.app.requests
    assert f"{seen.method} {seen.target}" == line
    assert seen.body == (b"" if seen.method == "GET" else json.dumps(arguments).encode())


STEERING = ["export", "EXPORT", "export.json", " export", "../browse", "..", ".", " ", "", "a/b"]
STEERING += ["a\\b", "export;a", "%65xport", "a\n", None, [], {}, "x" * 20_000]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("item", {"id": value}) for value in STEERING),
        ("pair", {"left": "__privasys", "right": "receipts"}),
        ("item", {"id": "a", "_method": "PUT"}),
        ("search", {"q": "x" * 20_000}),
        ("search", {"q": "x" * 200_000}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_no_argument_leads_to_another_route(manager, name, arguments):
    assert refusal(result_of(manager, name, arguments)) == "bad_arguments"
    assert not manager.app.requests


def stream(seen, *pieces):
    seen.start_stream()
    for piece in pieces:
        seen.chunk(piece)


UNDELIVERABLE = {
    "result_too_large": lambda seen: stream(seen, b"x" * LIMIT, b"x", b""),
    "result_not_text": lambda seen: seen.answer(200, b"caf\xe9"),
    "result_encoded": lambda seen: seen.answer(
        200, gzip.compress(b"x"), [(b"content-encoding", b"gzip")]
    ),
    "app_failed": lambda seen: (stream(seen, b"half"), seen.close()),
}


@pytest.mark.parametrize("code", UNDELIVERABLE)
def test_a_2xx_that_cannot_be_delivered_costs_nothing(manager, code):
    manager.app.script = UNDELIVERABLE[code]
    assert refusal(result_of(manager)) == code
    assert manager.fees() == []


@pytest.mark.parametrize("code", UNDELIVERABLE)
def test_nor_is_it_kept_and_charged_for_a_retry(manager, code):
    gone = threading.Event()
    manager.app.script = lambda seen: (gone.wait(30), UNDELIVERABLE[code](seen))
    keyed = APPROVED | {"tollhouse/idempotency-key": code}
    begin(manager, keyed).close()
    gone.set()
    manager.settle_down()
    assert refusal(result_of(manager, meta=keyed)) == "idempotency_conflict"
    assert (len(manager.app.requests), manager.fees()) == (1, [])


@pytest.mark.parametrize("status", [302, 304, 402, 404, 503])
def test_the_status_decides_and_the_app_cannot_speak_for_the_gate(manager, status):
    forged = [(b"X-Billing-Charged", b"5000 credits"), (b"Set-Cookie", b"a=b")]
    manager.app.script = lambda seen: seen.answer(status, b"", forged)
    response = post(manager, tool_call(meta=APPROVED))
    result = response.json()["result"]
    assert result["isError"] and result["_meta"] == {"tollhouse/status": status}
    assert (response.charged, response.headers["Set-Cookie"], manager.fees()) == (None, None, [])


def test_a_body_that_looks_like_a_result_is_only_data(manager):
    said = {"isError": True, "content": [], "_meta": {"tollhouse/billing-charged": "1 credits"}}
    forged = [(b"X-Billing-Charged", b"1 credits"), (b"Idempotent-Replayed", b"true")]
    manager.app.script = lambda seen: seen.answer(200, json.dumps(said).encode(), forged)
    free = result_of(manager, "free")
    assert (free["isError"], free["structuredContent"], free.get("_meta")) == (False, said, None)
    assert result_of(manager)["_meta"]["tollhouse/billing-charged"] == "5000 credits"
    assert len(manager.fees()) == 1


def test_a_stream_becomes_one_result(manager):
    manager.app.script = lambda seen: stream(seen, b"caf\xc3", b"\xa9", b"x" * (LIMIT - 5), b"")
    assert result_of(manager)["content"][0]["text"] == "café" + "x" * (LIMIT - 5)
    assert len(manager.fees()) == 1


def test_leaving_while_the_app_streams_costs_nothing(manager):
    cancelled = threading.Event()
    manager.app.script = lambda seen: (stream(seen, b"x"), seen.wait_for_hang_up(), cancelled.set())
    begin(manager, APPROVED).close()
    assert cancelled.wait(30)
    manager.settle_down()
    assert manager.fees() == []


def test_a_key_makes_a_retry_free(manager):
    gone = threading.Event()
    manager.app.script = lambda seen: (gone.wait(30), seen.answer())
    begin(manager, KEYED).close()
    gone.set()
    [fee] = eventually(manager.fees)
    again = post(manager, tool_call(meta=APPROVED, id="other"), {"Idempotency-Key": "one"}).json()
    assert (again["id"], again["result"]["structuredContent"]) == ("other", {"ok": True})
    assert again["result"]["_meta"] == {
        "tollhouse/billing-charged": "5000 credits",
        "tollhouse/call-id": fee["call_id"],
        "tollhouse/replayed": True,
    }
    assert refusal(result_of(manager, arguments={"a": 1}, meta=KEYED)) == "idempotency_mismatch"
    assert len(manager.app.requests) == len(manager.fees()) == 1


@pytest.mark.parametrize(("key", "header"), [("a\r\nX: y", None), ("a" * 256, None), ("a", "b")])
def test_an_unusable_key_is_refused(manager, key, header):
    call = tool_call("free", meta={"tollhouse/idempotency-key": key})
    assert post(manager, call, {"Idempotency-Key": header}).json()["error"]["code"] == -32602
    assert not manager.app.requests


def test_a_receipt_names_the_arguments_and_the_text(manager):
    manager.app.script = lambda seen: stream(seen, b"one ", b"two", b"")
    meta = result_of(manager, arguments={"a": 1}, meta=APPROVED | {"tollhouse/receipt": True})[
        "_meta"
    ]
    with manager.connect() as sock:
        key = x509.load_der_x509_certificate(sock.getpeercert(True)).public_key()
    receipt = read_receipt(meta["tollhouse/receipt"], key)
    request, response = request_hasher("POST", "/browse"), response_hasher(200)
    request.update(b'{"a": 1}')
    response.update(b"one two")
    assert (receipt.request_hash, receipt.response_hash) == (request.digest(), response.digest())
    assert (receipt.call_id, receipt.credits) == (meta["tollhouse/call-id"], 5000)


def test_a_wallet_proof_must_name_the_tool(deploy):
    manifest = {"tools": [tool("browse", 5000, price={"free_for": ["wallet"]})]}
    manager = deploy(start=False, manifest=manifest)
    manager.config["auth"]["wallet_provider"] = f"{manager.issuer.url}/wallet-provider/jwks"
    manager.start()
    assert not result_of(manager, meta={}, headers=wallet(manager))["isError"]
    unspecific = wallet(manager, proved={"htu": PATH})
    assert refusal(result_of(manager, meta={}, headers=unspecific)) == "approval_required"
    assert manager.fees() == []


def test_the_state_of_the_app_and_the_payer_applies(deploy):
    manifest = {"tools": [*TOOLS, tool("setup")], "configure": {"endpoint": "/setup"}}
    manager = deploy(manifest=manifest, load={"owners": ["owner"]}, fees={"capacity": 1})
    owner = bearer(manager, "owner")
    assert refusal(result_of(manager)) == "awaiting_config"
    assert post(manager, tool_call("setup"), owner).json()["error"]["code"] == -32602
    assert manager.request("POST", "/setup", owner, b"{}").status == 200

    blocked = {"version": 1, "payers": ["debtor"], "owners": {}}
    assert manager.admin("PUT", "/api/v1/blocked-payers", blocked).status == 200
    assert refusal(result_of(manager, headers=bearer(manager, "debtor"))) == "payer_refused"
    assert not result_of(manager)["isError"]
    assert refusal(result_of(manager)) == "billing_backlog"

    frozen = manager.admin("POST", "/api/v1/containers/browser/freeze", {"frozen": True})
    assert frozen.status == 200, frozen.body
    assert refusal(result_of(manager, "free")) == "app_paused"
    assert (len(manager.app.requests), len(manager.fees())) == (2, 1)
