"""What the endpoint accepts as a message."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.types import ListToolsResult

from tests.support.manager import MANIFEST
from tests.support.mcp import (
    APPROVED,
    MODERN,
    PATH,
    envelope,
    message,
    post,
    result_of,
    routing,
    tool_call,
)
from tests.support.shared import shared_data
from tollhouse.manifest.document import read_document
from tollhouse.manifest.mcp_catalogue import Catalogue
from tollhouse.wire import strict_json
from tollhouse.wire.mcp import read_message
from tollhouse.wire.strict_json import MAX_CONTAINERS, MAX_DEPTH, MAX_VALUES, read_json

CALL = json.dumps(tool_call(arguments={"a": 1}, meta=APPROVED)).encode()


@pytest.fixture(scope="module")
def manager_options():
    return {
        "manifest": MANIFEST,
        "cors": {"origins": ["https://page.example"]},
        "limits": {"mcp_body_bytes": 100_000},
    }


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", -32700),
        (b"[" * 50_000, -32700),
        (CALL + CALL, -32700),
        (CALL.replace(b'"a"', b'"\xff"'), -32700),
        (CALL.replace(b'"a"', rb'"\ud800"'), -32700),
        (CALL.replace(b'"a": 1', b'"a": NaN'), -32700),
        (CALL.replace(b'"a": 1', b'"a": ' + b"[" * 70 + b"]" * 70), -32700),
        (CALL.replace(b'"name"', b'"name": "free", "name"'), -32700),
        (CALL.replace(b'"name"', rb'"n\u0061me": "free", "name"'), -32700),
        (CALL.replace(b'"a": 1', rb'"a": 1, "a": "\u003a"'), -32700),
        (b"[%b]" % CALL, -32600),
        (b"[]", -32600),
        (b"7", -32600),
        (CALL.replace(b'"2.0"', b'"1.0"'), -32600),
        (CALL.replace(b'"id": 1', b'"id": null'), -32600),
        (CALL.replace(b'"id": 1', b'"id": 1.5'), -32600),
        (b'{"jsonrpc":"2.0","id":1,"result":{}}', -32600),
        (CALL.replace(b'"browse"', b"7"), -32602),
        (CALL.replace(b'"5000 credits"', b"5000"), -32602),
        (CALL.replace(b'{"a": 1}', b"[1]"), -32602),
        (CALL.replace(b'"browse"', b'"Browse"'), -32602),
        (CALL.replace(b'"name"', b'"Name"'), -32602),
        (CALL.replace(b"tools/call", b"Tools/Call"), -32601),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_not_one_clear_request_is_refused(manager, body, code):
    assert post(manager, body).json()["error"]["code"] == code
    assert not manager.app.requests


def test_a_notification_runs_nothing(manager):
    response = post(manager, CALL.replace(b'"id": 1, ', b""))
    assert (response.status, response.body) == (202, b"")
    assert not manager.app.requests


@pytest.mark.parametrize("request_id", [0, -1, 2**70, "", "é\n"])
def test_an_id_comes_back_as_it_was(manager, request_id):
    assert post(manager, message("ping", id=request_id)).json() == {
        "jsonrpc": "2.0",
        "id": request_id,
        "result": {},
    }
    assert post(manager, message("ping", {"name": 1}, request_id)).json()["id"] == request_id


@pytest.mark.parametrize(
    ("asked", "agreed"),
    [("2024-11-05", "2024-11-05"), ("2025-06-18", "2025-06-18"), (MODERN, "2025-11-25")],
)
def test_the_handshake_agrees_on_a_version(manager, asked, agreed):
    result = post(manager, message("initialize", {"protocolVersion": asked})).json()["result"]
    assert (result["protocolVersion"], result["capabilities"]) == (agreed, {"tools": {}})


@pytest.mark.parametrize(
    ("meta", "headers", "code"),
    [
        ({}, routing(), -32602),
        ({"io.modelcontextprotocol/protocolVersion": MODERN}, {}, -32602),
        (envelope(), {}, -32020),
        (envelope(), routing(name="free"), -32020),
        (envelope(), routing(method="tools/list"), -32020),
        (envelope(), routing() | {"mcp-name": "browse"}, -32020),
        (envelope("2099-01-01"), routing(), -32020),
        (envelope("2099-01-01"), routing(version="2099-01-01"), -32022),
    ],
)
def test_a_request_without_a_handshake_must_agree_with_itself(manager, meta, headers, code):
    response = post(manager, tool_call(meta=meta | APPROVED), headers)
    error = response.json()["error"]
    assert (response.status, error["code"]) == (400, code)
    if code == -32022:
        assert error["data"]["requested"] == "2099-01-01" and MODERN in error["data"]["supported"]
    assert not manager.app.requests


def test_results_without_a_handshake(manager):
    def ask(method):
        return post(manager, message(method, {"_meta": envelope()}), routing(method))

    for method in ("server/discover", "tools/list"):
        wanted = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        assert wanted.items() <= ask(method).json()["result"].items()
    unknown = ask("initialize")
    assert (unknown.status, unknown.json()["error"]["code"]) == (404, -32601)
    encoded = post(manager, tool_call("free", meta=envelope()), routing(name="=?base64?ZnJlZQ==?="))
    assert encoded.json()["result"]["isError"] is False


def test_only_post_is_served(manager):
    for method in ("GET", "DELETE", "PUT"):
        response = manager.request(method, PATH)
        assert (response.status, response.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("https://page.example", 200),
        ("https://localhost", 200),
        ("https://other.example", 403),
        ("http://localhost", 403),
        ("null", 403),
    ],
)
def test_origins(manager, origin, status):
    assert post(manager, CALL, {"Origin": origin}).status == status
    assert len(manager.fees()) == (status == 200)


def test_a_gateway_that_terminated_tls_gets_nothing_unsealed(manager):
    assert post(manager, CALL, {"X-Privasys-Edge": "terminate"}).status == 403


def test_the_size_of_a_message_is_limited(manager):
    assert post(manager, tool_call("free", {"a": "x" * 99_000})).status == 200
    assert post(manager, tool_call("free", {"a": "x" * 100_000})).status == 413


def test_the_number_of_containers_is_limited_but_not_brackets_in_text():
    most = [[]] * (MAX_CONTAINERS - 1) + ["[" * 3 * MAX_CONTAINERS]
    assert read_json(json.dumps(most).encode()) == most
    with pytest.raises(ValueError, match="objects and arrays"):
        read_json(json.dumps([most]).encode())


@pytest.mark.parametrize("name", ["confidential-ai", "drive", "identity-verifier", "lightpanda"])
def test_published_manifests_keep_their_names_and_schemas(name):
    manifest = read_document(json.loads(shared_data(f"manifests/{name}.json").read_text()))
    request = read_message(json.dumps(message("tools/list")).encode())
    answer = json.loads(request.answer(Catalogue(manifest, name, "").answer(request)))
    listed = ListToolsResult.model_validate(answer["result"]).tools
    declared = {tool.name: tool.input_schema or {"type": "object"} for tool in manifest.tools}
    assert listed and all(tool.input_schema == declared[tool.name] for tool in listed)


_STRINGS = st.lists(
    st.sampled_from(["a", ":", "[", "}", r"\\", r"\"", r"\u003a", r"\u003A", "u003a", r"\u0061"]),
    max_size=3,
).map(lambda parts: '"' + "".join(parts) + '"')
_TEXTS = st.recursive(
    _STRINGS | st.just("1"),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: "[" + ",".join(items) + "]")
        | st.lists(st.tuples(_STRINGS, inner), max_size=3).map(
            lambda pairs: "{" + ",".join(f"{key} :{value}" for key, value in pairs) + "}"
        )
    ),
    max_leaves=8,
)


def _depth(value):
    members = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, members), default=0) if isinstance(value, dict | list) else 0


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(_TEXTS, st.sampled_from([0, MAX_DEPTH - 2, MAX_DEPTH - 1, MAX_DEPTH]))
def test_the_fast_checks_agree_with_a_plain_parser(text, wrapping):
    text = "[" * wrapping + text + "]" * wrapping
    repeats = []
    document = json.loads(
        text, object_pairs_hook=lambda p: repeats.append(len(p) != len(dict(p))) or dict(p)
    )
    if any(repeats) or _depth(document) > MAX_DEPTH:
        with pytest.raises(ValueError, match=r"twice|deep"):
            read_json(text.encode())
    else:
        assert read_json(text.encode()) == document


@pytest.mark.parametrize(
    ("costly", "reason"),
    [
        (b"[%b]" % b",".join([b'"ab"'] * 830_000), "keys, strings"),
        (b"{%b}" % b",".join(b'"%x":0' % n for n in range(400_000)), "keys, strings"),
        (b"[%b]" % b",".join([b"7" * 4299] * 900), "digits"),
    ],
    ids=["strings", "keys", "integers"],
)
def test_what_is_costly_is_refused_before_it_is_decoded(deploy, monkeypatch, costly, reason):
    message = (
        b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"inputResponses":{"a":%b}}}' % costly
    )
    answer = deploy().request(
        "POST", "/__privasys/mcp", {"Content-Type": "application/json"}, message
    )
    assert answer.status == 400 and reason in answer.json()["error"]["message"]
    monkeypatch.setattr(strict_json, "msgspec", None)
    with pytest.raises(ValueError, match=reason):
        read_json(message)


def test_the_limits_count_nothing_inside_text():
    document = {"text": '1,2:"3"' * MAX_VALUES + "7" * 5000, "numbers": [10**399] * 9}
    assert read_json(json.dumps(document).encode()) == document


def test_plain_values_in_arrays_are_not_limited(deploy):
    manager = deploy()
    arguments = {"v": [1, -2.5e-7, None] * 120_000, 'a"\\': ",1,", 'a\\"': 0, "a": 0}
    call = json.dumps(tool_call(arguments=arguments, meta=APPROVED)).encode()
    assert post(manager, call).charged == "5000 credits"
    for old, new in [(b"null, 1,", b"null, 1 1,"), (b"null, 1,", b"null,,"), (b'"a"', b'"v"')]:
        assert post(manager, call.replace(old, new, 1)).json()["error"]["code"] == -32700
    assert [json.loads(seen.body) for seen in manager.app.requests] == [arguments]


@pytest.mark.parametrize(
    "values", [[1] * 120_000, ["a"] * 120_000, [10**500]], ids=["numbers", "strings", "digits"]
)
def test_a_result_is_structured_whatever_its_values(manager, values):
    manager.app.script = lambda seen: seen.answer(body=json.dumps({"v": values}).encode())
    assert result_of(manager)["structuredContent"] == {"v": values}
